/* Kernel handles and their attributes. A kernel is compiled when it is first launched or queried.
 */

/* CU_FUNC_ATTRIBUTE_SHARED_MEMORY_MODE and its values, which the headers have after CUDA 13.2. */
#define SHARED_MODE_ATTRIBUTE 17
#define LAST_CUDA_WITHOUT_SHARED_MODE 13020
enum { SHARED_MODE_DEFAULT, SHARED_MODE_PORTABLE, LAST_SHARED_MODE = 4 };

struct CUfunc_st {
  CUmodule module;
  struct site site;
  const void *host_stub;           /* null unless the runtime has looked the kernel up */
  const char *empty_body_message;  /* null unless the body is empty in the selected image alone */
  const struct kernel *kernel;     /* null until `prepare_function` succeeds */
  CUdeviceptr *variable_addresses; /* parallel to the variables of the kernel's code */
  struct resources resources;
  uint64_t static_shared_size, parameter_size;
  uint64_t shared_limit;          /* for static and dynamic shared memory together */
  uint64_t opted_in_shared_limit; /* `shared_limit` in SHARED_MODE_DEFAULT */
  int shared_mode;
  struct event_counter launch_counter, substitution_counter;
  uint32_t required_cluster[3];
  bool allows_non_portable_cluster, has_register_note;
  CUfunction next;
};

API cuModuleGetFunction(CUfunction *output, CUmodule module, const char *name) {
  REQUIRE_MODULE(module);
  if (!output || !name) return CUDA_ERROR_INVALID_VALUE;
  for (CUfunction function = module->functions; function; function = function->next)
    if (!strcmp(function->site.kernel, name)) return SET_OUTPUT(output, function);

  struct site site = {&module->info, name, find_named_field(module->record, "kernel:", name)};
  /* A failed lookup is always an error: host code that falls back to the CPU would hide it. */
  if (!site.kernel_short_name && find_field(module->record, "has_kernel_names"))
    return REPORT_REJECTION(KIND_NO_KERNEL_IMAGE, CUDA_ERROR_NOT_FOUND, site, "%s",
                            find_named_field(module->record, "absent:", name)
                                ?: "the host code requests this kernel, and no image has it");
  site.kernel = require_allocation(strdup(name));
  CUfunction function = allocate_zeroed(sizeof *function);
  *function = (struct CUfunc_st){
      .module = module,
      .site = site,
      .empty_body_message = find_named_field(module->record, "empty:", name),
      .shared_limit = DEFAULT_SHARED_LIMIT,
      .opted_in_shared_limit = DEFAULT_SHARED_LIMIT,
      .next = module->functions,
  };
  return SET_OUTPUT(output, module->functions = function);
}

static CUresult load_kernel(CUfunction function) {
  struct site site = function->site;
  if (!site.kernel_short_name)
    return REPORT_UNSUPPORTED(site, "the kernels of the selected image cannot be read");
  const struct code *code;
  CUresult result = load_symbol_code(function->module, site.kernel, site, &code);
  if (result) return result;
  const struct kernel *kernel = code->kernel;
  if (!kernel) return REPORT_UNSUPPORTED(site, "the fatbin's PTX does not have this kernel");
  free(function->variable_addresses);
  if ((result = bind_variables(function->module, code, &function->variable_addresses)))
    return result;

  function->resources = read_resources(function->module, kernel, site.kernel);
  function->static_shared_size = function->resources.shared_size;
  for (const struct parameter *parameter = kernel->parameters; parameter->size; parameter++)
    function->parameter_size = parameter->offset + parameter->size;
  for (int axis = 0; axis < 3; axis++)
    function->required_cluster[axis] = kernel->required_cluster[axis];
  function->kernel = kernel;
  return CUDA_SUCCESS;
}

static CUresult prepare_function(CUfunction function) {
  /* Recorded before the PTX has any effect, so that it also precedes a hang or a crash. */
  if (function->module->is_substituted)
    record_counted_event("substitution", function->site, &function->substitution_counter);
  return function->kernel ? CUDA_SUCCESS : load_kernel(function);
}

/* Replaces a library's kernel by its function for the current device. */
#define REQUIRE_FUNCTION(function)                                                  \
  REQUIRE_CONTEXT;                                                                  \
  if (!function || function->module->is_unloaded) return CUDA_ERROR_INVALID_HANDLE; \
  if (select_device_module(function->module) != function->module)                   \
  cuModuleGetFunction(&function, select_device_module(function->module), function->site.kernel)
#define REQUIRE_KERNEL(function)                           \
  REQUIRE_FUNCTION(function);                              \
  CUresult preparation_error = prepare_function(function); \
  if (preparation_error) return preparation_error

static unsigned get_max_threads(CUfunction function) {
  return get_minimum(function->resources.max_threads ?: MAX_BLOCK_THREADS,
                     get_register_thread_limit(function->resources.register_count));
}

/* Host code divides by this attribute, so an unknown count cannot be 0. */
#define PLACEHOLDER_REGISTER_COUNT 32

/* Call this where a result depends on the register count. */
static void note_unknown_registers(CUfunction function) {
  if (function->resources.register_count || function->has_register_note) return;
  function->has_register_note = true;
  record_message((struct event){.kind = "unchecked", .site = function->site},
                 "the register limit is not checked, and numRegs is a placeholder: %s",
                 is_jit_compiled(function->module)
                     ? "the GPU gets PTX, and its driver allocates the registers"
                     : "the cubin is relocatable, or was not compiled from the PTX that ran");
}

API cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  REQUIRE_KERNEL(function);
  CUmodule module = function->module;
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return SET_OUTPUT(value, get_max_threads(function));
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
      return SET_OUTPUT(value, function->static_shared_size);
    case CU_FUNC_ATTRIBUTE_NUM_REGS:
      note_unknown_registers(function);
      return SET_OUTPUT(value, function->resources.register_count ?: PLACEHOLDER_REGISTER_COUNT);
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES:
      return SET_OUTPUT(value, function->resources.stack_size);
    case CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES:
    case CU_FUNC_ATTRIBUTE_CACHE_MODE_CA: return SET_OUTPUT(value, 0);
    /* CUB selects launch dimensions by this number, so it must match the PTX that runs. */
    case CU_FUNC_ATTRIBUTE_PTX_VERSION: return SET_OUTPUT(value, module->ptx_version);
    case CU_FUNC_ATTRIBUTE_BINARY_VERSION:
      return SET_OUTPUT(value, get_integer_field(module->record, "binary_version"));
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
      return SET_OUTPUT(value, function->shared_limit - function->static_shared_size);
    case CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT: return SET_OUTPUT(value, -1);
    case CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET:
      return SET_OUTPUT(value, function->kernel->requires_cluster);
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH ... CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH:
      return SET_OUTPUT(
          value, function->required_cluster[attribute - CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH]);
    case CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED:
      return SET_OUTPUT(value, function->allows_non_portable_cluster);
    case CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE: return SET_OUTPUT(value, 0);
    default:
      return REPORT_UNSUPPORTED(NO_SITE, "the emulator does not support function attribute %d",
                                (int)attribute);
  }
}

/* Any mode but the default overrides CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES. */
static CUresult set_shared_mode(CUfunction function, int mode) {
  if (mode < 0 || mode > LAST_SHARED_MODE) return CUDA_ERROR_INVALID_VALUE;
  function->shared_mode = mode;
  function->shared_limit = mode == SHARED_MODE_DEFAULT    ? function->opted_in_shared_limit
                           : mode == SHARED_MODE_PORTABLE ? DEFAULT_SHARED_LIMIT
                                                          : get_max_block_shared(machine.arch);
  return CUDA_SUCCESS;
}

API cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  REQUIRE_KERNEL(function);
  const uint64_t shared_limit = function->static_shared_size + value;
  if ((int)attribute == SHARED_MODE_ATTRIBUTE) /* Triton probes for it */
    return machine.cuda > LAST_CUDA_WITHOUT_SHARED_MODE ? set_shared_mode(function, value)
                                                        : CUDA_ERROR_INVALID_VALUE;
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
      /* Not reported: programs probe for the maximum this way, and a launch above it fails. */
      if (value < 0 || shared_limit > get_max_block_shared(machine.arch))
        return CUDA_ERROR_INVALID_VALUE;
      function->opted_in_shared_limit = shared_limit;
      return set_shared_mode(function, function->shared_mode);
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH ... CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH:
      if (function->kernel->required_cluster[0]) return CUDA_ERROR_NOT_PERMITTED;
      function->required_cluster[attribute - CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH] = value;
      return CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED:
      function->allows_non_portable_cluster = value;
      return CUDA_SUCCESS;
    /* These two are only hints. */
    case CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT:
      return value < -1 || value > 100 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE: return CUDA_SUCCESS;
    default:
      return REPORT_UNSUPPORTED(NO_SITE, "the emulator does not support function attribute %d",
                                (int)attribute);
  }
}

API cuOccupancyMaxActiveBlocksPerMultiprocessor(int *block_count, CUfunction function,
                                                int thread_count, size_t dynamic_shared_size) {
  REQUIRE_KERNEL(function);
  if (thread_count < 1) return CUDA_ERROR_INVALID_VALUE;
  note_unknown_registers(function);
  if ((unsigned)thread_count > get_max_threads(function) ||
      dynamic_shared_size > function->shared_limit - function->static_shared_size)
    return SET_OUTPUT(block_count, 0);
  return SET_OUTPUT(block_count,
                    count_resident_blocks(function->resources.register_count, thread_count,
                                          function->static_shared_size + dynamic_shared_size));
}
