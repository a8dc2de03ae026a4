/* Validates a launch against the limits of the GPU and the kernel, and runs it. */

#define MAX_PARAMETER_COUNT 4096

static unsigned count_block_threads(const struct launch *launch) {
  return launch->block[0] * launch->block[1] * launch->block[2];
}

/* These limits hold whichever PTX runs. */
static CUresult check_device_limits(const struct launch *launch, struct site site) {
  const unsigned *grid = launch->grid, *block = launch->block;
  if (grid[0] > get_max_grid_x(machine.arch) || grid[1] > 65535 || grid[2] > 65535)
    return REPORT_REJECTION(KIND_LAUNCH_RESOURCES, CUDA_ERROR_INVALID_VALUE, site,
                            "the grid is (%u,%u,%u), and the GPU allows (%u,65535,65535)", grid[0],
                            grid[1], grid[2], get_max_grid_x(machine.arch));
  if (block[0] > MAX_BLOCK_THREADS || block[1] > MAX_BLOCK_THREADS || block[2] > 64 ||
      count_block_threads(launch) > MAX_BLOCK_THREADS)
    return REPORT_REJECTION(
        KIND_LAUNCH_RESOURCES, CUDA_ERROR_INVALID_VALUE, site,
        "the block is (%u,%u,%u), and the GPU allows %d threads, with 64 along z", block[0],
        block[1], block[2], MAX_BLOCK_THREADS);
  if (launch->dynamic_shared_size > get_max_block_shared(machine.arch))
    return REPORT_REJECTION(KIND_LAUNCH_RESOURCES, CUDA_ERROR_INVALID_VALUE, site,
                            "the block needs %u bytes of shared memory, and the GPU allows %u",
                            launch->dynamic_shared_size, get_max_block_shared(machine.arch));
  return CUDA_SUCCESS;
}

static CUresult check_kernel_limits(const struct launch *launch, CUfunction function) {
  unsigned long long shared_size = launch->dynamic_shared_size + function->static_shared_size;
  if (function->parameter_size > 4096 && (machine.cuda < 12010 || machine.arch < 70))
    return REPORT_REJECTION(KIND_LAUNCH_RESOURCES, CUDA_ERROR_NOT_SUPPORTED, function->site,
                            "the parameters have %u bytes, and more than 4096 need sm_70 and "
                            "driver 530; pass a pointer to them",
                            (unsigned)function->parameter_size);
  const struct resources *resources = &function->resources;
  if (resources->max_threads && count_block_threads(launch) > resources->max_threads)
    return REPORT_FAULT(KIND_LAUNCH_RESOURCES, CUDA_ERROR_INVALID_VALUE, function->site,
                        "the block has %u threads, and the kernel's launch bounds allow %u",
                        count_block_threads(launch), resources->max_threads);
  if (count_block_threads(launch) > get_max_threads(function))
    return REPORT_FAULT(KIND_LAUNCH_RESOURCES, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, function->site,
                        "the block has %u threads with %u registers each, and the GPU's %d "
                        "registers allow %u threads; use a smaller block or __launch_bounds__",
                        count_block_threads(launch), resources->register_count,
                        get_max_block_registers(machine.arch), get_max_threads(function));
  if (!resources->max_threads &&
      count_block_threads(launch) > get_register_thread_limit(MAX_THREAD_REGISTERS))
    note_unknown_registers(function);
  if (resources->stack_size > MAX_THREAD_STACK_SIZE)
    return REPORT_FAULT(KIND_LAUNCH_RESOURCES, CUDA_ERROR_INVALID_VALUE, function->site,
                        "each thread needs %u bytes of stack, and the GPU allows %d",
                        resources->stack_size, MAX_THREAD_STACK_SIZE);
  const uint64_t *required = function->kernel->required_block;
  const uint32_t *block = launch->block;
  if (required[0] &&
      (block[0] != required[0] || block[1] != required[1] || block[2] != required[2]))
    return REPORT_FAULT(KIND_LAUNCH_RESOURCES, CUDA_ERROR_INVALID_VALUE, function->site,
                        "the block is (%u,%u,%u), and the kernel requires (%u,%u,%u)", block[0],
                        block[1], block[2], (unsigned)required[0], (unsigned)required[1],
                        (unsigned)required[2]);
  if (shared_size > function->shared_limit)
    return REPORT_FAULT(KIND_LAUNCH_RESOURCES, CUDA_ERROR_INVALID_VALUE, function->site,
                        "the block needs %llu bytes of shared memory, and the kernel may use %u; "
                        "its MaxDynamicSharedMemorySize attribute raises that to at most %u",
                        shared_size, (unsigned)function->shared_limit,
                        get_max_block_shared(machine.arch));
  return CUDA_SUCCESS;
}

/* Sets `arguments` to point into the buffer in `extra`. Returns false if the buffer is too small.
 */
static bool unpack_arguments(const struct kernel *kernel, void **extra, void **arguments) {
  char *buffer = NULL;
  size_t size = 0;
  for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = extra[1];
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE) size = *(size_t *)extra[1];
  }
  for (int index = 0; kernel->parameters[index].size; index++) {
    struct parameter parameter = kernel->parameters[index];
    if (!buffer || index == MAX_PARAMETER_COUNT || parameter.offset + parameter.size > size)
      return false;
    arguments[index] = buffer + parameter.offset;
  }
  return true;
}

struct traced_launch {
  struct launch launch; /* first, so that `report_finding` can cast its pointer */
  CUfunction function;
};

static enum check_kind parse_check_kind(const char *name) {
  enum check_kind kind = 0;
  while (kind + 1 < ARRAY_LENGTH(check_names) && strcmp(check_names[kind], name)) kind++;
  return kind;
}

static void report_finding(const struct launch *launch, const struct finding *finding) {
  struct site site = ((const struct traced_launch *)launch)->function->site;
  char ptx_location[40] = "";
  if (*finding->file) {
    site.file = finding->file;
    site.line = finding->line;
  } else if (finding->line) {
    snprintf(ptx_location, sizeof ptx_location, " (PTX line %u)", finding->line);
  }
  if (finding->kind)
    (void)REPORT_FAULT(parse_check_kind(finding->kind), (CUresult)finding->result, site, "%s%s",
                       finding->message, ptx_location);
  else
    REPORT_UNSUPPORTED(site, "%s%s", finding->message, ptx_location);
}

static uint32_t get_executor_checks(void) {
  bool needs_shadows = is_check_enabled(KIND_DATA_RACE) || is_check_enabled(KIND_STREAM_RACE);
  return (needs_shadows ? CHECK_DATA_RACE : 0) |
         (is_check_enabled(KIND_UNINITIALIZED_READ) ? CHECK_UNINITIALIZED_READ : 0) |
         (is_check_enabled(KIND_INVALID_SYNC) ? CHECK_INVALID_SYNC : 0) |
         (is_check_enabled(KIND_STACK_OVERFLOW) ? CHECK_STACK_OVERFLOW : 0);
}

static CUresult execute_launch(const struct launch *launch, CUfunction function, CUstream stream) {
  CUcontext context = get_current_context();
  if (context->pending_fault) return CUDA_SUCCESS; /* a GPU discards the work after a fault */
  begin_operation(stream, NULL, &function->site);
  unprotect_pages();
  set_running_kernel(function->site.kernel);
  CUresult result = run_launch(&(struct traced_launch){*launch, function}.launch);
  set_running_kernel("");
  if (!result && is_check_enabled(KIND_STREAM_RACE)) record_launch_accesses();
  protect_pages();
  if (result == CUDA_ERROR_NOT_SUPPORTED) return result;
  record_counted_event("launch", function->site, &function->launch_counter);
  context->pending_fault = result;
  return CUDA_SUCCESS;
}

/* A GPU accepts this launch, and the kernel computes nothing. */
static CUresult launch_empty_kernel(CUfunction function) {
  record_counted_event("launch", function->site, &function->launch_counter);
  return REPORT_FAULT(KIND_EMPTY_KERNEL, CUDA_SUCCESS, function->site, "%s",
                      function->empty_body_message);
}

/* The blocks of a cooperative launch wait for each other, so all must be resident at once. */
static CUresult check_cooperative_limits(const struct launch *launch, CUfunction function) {
  unsigned long long count = 1ull * launch->grid[0] * launch->grid[1] * launch->grid[2];
  int resident_count = 0;
  if (machine.arch < 60) return CUDA_ERROR_NOT_SUPPORTED;
  cuOccupancyMaxActiveBlocksPerMultiprocessor(
      &resident_count, function, count_block_threads(launch), launch->dynamic_shared_size);
  if (count <= (unsigned)resident_count * get_multiprocessor_count(machine.arch))
    return CUDA_SUCCESS;
  return REPORT_UNSUPPORTED(function->site,
                            "the cooperative launch has %llu blocks, and the emulator's %d "
                            "multiprocessors can keep %d resident",
                            count, get_multiprocessor_count(machine.arch),
                            resident_count * get_multiprocessor_count(machine.arch));
}

/* Validates and completes `launch`, which has the caller's dimensions and arguments. */
static CUresult prepare_launch(CUfunction function, struct launch *launch, void **extra) {
  static void *unpacked_arguments[MAX_PARAMETER_COUNT];
  void *const *arguments = launch->arguments;
  /* Not reported: code that ignores this error for empty input loses no work. */
  for (int axis = 0; axis < 3; axis++)
    if (!launch->grid[axis] || !launch->block[axis]) return CUDA_ERROR_INVALID_VALUE;
  launch->arguments = arguments ?: unpacked_arguments;
  launch->device_bit = 1u << get_current_context()->device;
  launch->arch = machine.arch;
  launch->multiprocessor_count = get_multiprocessor_count(machine.arch);
  launch->stack_limit = device_limits[LIMIT_STACK_SIZE];
  launch->heap_limit = device_limits[LIMIT_MALLOC_HEAP_SIZE];
  launch->checks = get_executor_checks();
  launch->report_finding = report_finding;
  launch->prepare_region = preserve_footprints;
  CUresult result = check_device_limits(launch, function->site);
  if (result) return result;
  if (function->empty_body_message) return CUDA_SUCCESS;
  if ((result = prepare_function(function) ?: check_kernel_limits(launch, function) ?: resolve_cluster(launch, function)))
    return result;
  if (launch->is_cooperative && (result = check_cooperative_limits(launch, function)))
    return result;

  launch->kernel = function->kernel;
  launch->variable_addresses = (const uint64_t *)function->variable_addresses;
  if (arguments ? extra != NULL : !unpack_arguments(launch->kernel, extra, unpacked_arguments))
    return REPORT_FAULT(KIND_LAUNCH_RESOURCES, CUDA_ERROR_INVALID_VALUE, function->site,
                        "the launch must pass the kernel's %u bytes of arguments in either "
                        "kernelParams or extra",
                        (unsigned)function->parameter_size);
  return CUDA_SUCCESS;
}

static CUresult launch_function(CUfunction function, struct launch launch, CUstream stream,
                                void **extra) {
  REQUIRE_FUNCTION(function);
  RETURN_IF_ERROR(resolve_work_stream(&stream, function->site));
  if (stream->capture) return capture_launch(function, launch, extra, stream);
  RETURN_IF_ERROR(prepare_launch(function, &launch, extra));
  return function->empty_body_message ? launch_empty_kernel(function)
                                      : execute_launch(&launch, function, stream);
}

API cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z,
                   unsigned dynamic_shared_size, CUstream stream, void **arguments, void **extra) {
  struct launch launch = {.arguments = arguments,
                          .grid = {grid_x, grid_y, grid_z},
                          .block = {block_x, block_y, block_z},
                          .dynamic_shared_size = dynamic_shared_size};
  return launch_function(function, launch, stream, extra);
}

API cuLaunchCooperativeKernel(CUfunction function, unsigned grid_x, unsigned grid_y,
                              unsigned grid_z, unsigned block_x, unsigned block_y, unsigned block_z,
                              unsigned dynamic_shared_size, CUstream stream, void **arguments) {
  struct launch launch = {.arguments = arguments,
                          .grid = {grid_x, grid_y, grid_z},
                          .block = {block_x, block_y, block_z},
                          .dynamic_shared_size = dynamic_shared_size,
                          .is_cooperative = true};
  return launch_function(function, launch, stream, NULL);
}

API cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                     void **extra) {
  if (!config) return CUDA_ERROR_INVALID_VALUE;
  struct launch launch = {.arguments = arguments,
                          .grid = {config->gridDimX, config->gridDimY, config->gridDimZ},
                          .block = {config->blockDimX, config->blockDimY, config->blockDimZ},
                          .dynamic_shared_size = config->sharedMemBytes};
  return apply_launch_attributes(&launch, config->attrs, config->numAttrs)
             ?: launch_function(function, launch, config->hStream, extra);
}
