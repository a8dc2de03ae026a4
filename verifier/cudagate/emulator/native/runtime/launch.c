/* What <<<>>> compiles to: cudaConfigureCall, cudaSetupArgument and cudaLaunch until CUDA 9.1; then
   __cudaPushCallConfiguration and cudaLaunchKernel; and __cudaLaunchKernel from CUDA 13. */

/* A stack, because the arguments of one launch can contain another launch. */
static __thread struct configuration {
  dim3 grid, block;
  size_t shared_size;
  cudaStream_t stream;
  bool is_cooperative;
  const void *attributes;
  unsigned attribute_count;
  char *arguments;
  size_t argument_size;
  struct configuration *outer;
} *configuration_stack;

static CUresult check_launch_stream(CUstream stream, struct site site) {
  const CUdevice device = get_current_context()->device;
  RETURN_IF_ERROR(resolve_stream(&stream, site));
  if (stream->device == device) return CUDA_SUCCESS;
  return REPORT_REJECTION(KIND_INVALID_HANDLE, CUDA_ERROR_INVALID_HANDLE, site,
                          "the launch is in a stream of device %d, and the current device is %d",
                          stream->device, device);
}

static cudaError_t launch_configured(const void *stub, struct configuration config,
                                     void **arguments, void **extra) {
  ENTER_CONTEXT;
  CUfunction function;
  cudaError_t error = find_function(stub, &function);
  if (error) return error;
  update_bound_textures();
  if ((error = convert_result(check_launch_stream(config.stream, function->site)))) return error;
  struct launch launch = {
      .arguments = arguments,
      .grid = {config.grid.x, config.grid.y, config.grid.z},
      .block = {config.block.x, config.block.y, config.block.z},
      .dynamic_shared_size = config.shared_size > UINT32_MAX ? UINT32_MAX : config.shared_size,
      .is_cooperative = config.is_cooperative};
  CUresult result = apply_launch_attributes(&launch, config.attributes, config.attribute_count)
                        ?: launch_function(function, launch, config.stream, extra);
  return result == CUDA_ERROR_INVALID_VALUE ? set_error(cudaErrorInvalidConfiguration)
                                            : convert_result(result);
}

static struct configuration pop_configuration(void) {
  struct configuration innermost = *configuration_stack;
  free(configuration_stack);
  configuration_stack = innermost.outer;
  return innermost;
}

RUNTIME_API __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_size,
                                        cudaStream_t stream) {
  struct configuration *inner = allocate_zeroed(sizeof *inner);
  *inner = (struct configuration){grid, block, shared_size, stream, .outer = configuration_stack};
  configuration_stack = inner;
  return cudaSuccess;
}

RUNTIME_API __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_size,
                                       cudaStream_t *stream) {
  if (!configuration_stack) return set_error(cudaErrorMissingConfiguration);
  struct configuration config = pop_configuration();
  *grid = config.grid, *block = config.block, *shared_size = config.shared_size,
  *stream = config.stream;
  return cudaSuccess;
}

RUNTIME_API cudaLaunchKernel(const void *stub, dim3 grid, dim3 block, void **arguments,
                             size_t shared_size, cudaStream_t stream) {
  return launch_configured(stub, (struct configuration){grid, block, shared_size, stream},
                           arguments, NULL);
}

RUNTIME_API cudaLaunchCooperativeKernel(const void *stub, dim3 grid, dim3 block, void **arguments,
                                        size_t shared_size, cudaStream_t stream) {
  struct configuration config = {grid, block, shared_size, stream, .is_cooperative = true};
  return launch_configured(stub, config, arguments, NULL);
}

/* A kernel's handle is the address of its host stub. */
RUNTIME_API __cudaGetKernel(const void **kernel, const void *stub) {
  return SET_RUNTIME_OUTPUT(kernel, stub);
}

RUNTIME_API __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                               size_t shared_size, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_size, stream);
}

RUNTIME_API cudaConfigureCall(dim3 grid, dim3 block, size_t shared_size, cudaStream_t stream) {
  return __cudaPushCallConfiguration(grid, block, shared_size, stream);
}

RUNTIME_API cudaSetupArgument(const void *argument, size_t size, size_t offset) {
  enum { ARGUMENT_CAPACITY = 4096 };
  if (!configuration_stack) return set_error(cudaErrorMissingConfiguration);
  if (!argument || offset > ARGUMENT_CAPACITY || size > ARGUMENT_CAPACITY - offset)
    return set_error(cudaErrorInvalidValue);
  if (!configuration_stack->arguments)
    configuration_stack->arguments = allocate_zeroed(ARGUMENT_CAPACITY);
  memcpy(configuration_stack->arguments + offset, argument, size);
  if (offset + size > configuration_stack->argument_size)
    configuration_stack->argument_size = offset + size;
  return cudaSuccess;
}

RUNTIME_API cudaLaunch(const void *stub) {
  if (!configuration_stack) return set_error(cudaErrorMissingConfiguration);
  struct configuration config = pop_configuration();
  void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, config.arguments, CU_LAUNCH_PARAM_BUFFER_SIZE,
                   &config.argument_size, CU_LAUNCH_PARAM_END};
  cudaError_t error = launch_configured(stub, config, NULL, extra);
  free(config.arguments);
  return error;
}

RUNTIME_API cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *stub,
                                void **arguments) {
  ENTER_CONTEXT;
  if (!config) return set_error(cudaErrorInvalidValue);
  struct configuration configuration = {config->gridDim,
                                        config->blockDim,
                                        config->dynamicSmemBytes,
                                        config->stream,
                                        .attributes = config->attrs,
                                        .attribute_count = config->numAttrs};
  return launch_configured(stub, configuration, arguments, NULL);
}

#define ENTER_FUNCTION(stub)                                 \
  ENTER_CONTEXT;                                             \
  CUfunction function;                                       \
  cudaError_t lookup_error = find_function(stub, &function); \
  if (lookup_error) return lookup_error

VERSIONED_RUNTIME_API(cudaFuncGetAttributes, void *attributes, const void *stub) {
  ENTER_FUNCTION(stub);
  CUresult result = attributes ? prepare_function(function) : CUDA_ERROR_INVALID_VALUE;
  if (!result) get_layout_writers()->write_function_attributes(attributes, function);
  return convert_result(result);
}

/* The runtime numbers attributes as the driver does. */
RUNTIME_API cudaFuncSetAttribute(const void *stub, enum cudaFuncAttribute attribute, int value) {
  ENTER_FUNCTION(stub);
  return convert_result(cuFuncSetAttribute(function, (CUfunction_attribute)attribute, value));
}

RUNTIME_API cudaFuncSetCacheConfig(const void *stub, enum cudaFuncCache preference) {
  ENTER_FUNCTION(stub);
  return cudaSuccess;
}
RUNTIME_API cudaFuncSetSharedMemConfig(const void *stub, enum cudaSharedMemConfig bank_size) {
  ENTER_FUNCTION(stub);
  return cudaSuccess;
}

RUNTIME_API cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *block_count, const void *stub,
                                                          int thread_count, size_t shared_size) {
  ENTER_FUNCTION(stub);
  return convert_result(cuOccupancyMaxActiveBlocksPerMultiprocessor(block_count, function,
                                                                    thread_count, shared_size));
}

RUNTIME_API cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *block_count, const void *stub, int thread_count, size_t shared_size, unsigned flags) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(block_count, stub, thread_count,
                                                       shared_size);
}

static CUlaunchConfig convert_launch_config(const cudaLaunchConfig_t *config) {
  return (CUlaunchConfig){.blockDimX = config->blockDim.x,
                          .blockDimY = config->blockDim.y,
                          .blockDimZ = config->blockDim.z,
                          .sharedMemBytes = config->dynamicSmemBytes,
                          .attrs = (void *)config->attrs,
                          .numAttrs = config->numAttrs};
}

RUNTIME_API cudaOccupancyMaxPotentialClusterSize(int *size, const void *stub,
                                                 const cudaLaunchConfig_t *config) {
  ENTER_FUNCTION(stub);
  if (!config) return set_error(cudaErrorInvalidValue);
  const CUlaunchConfig driver_config = convert_launch_config(config);
  return convert_result(cuOccupancyMaxPotentialClusterSize(size, function, &driver_config));
}

RUNTIME_API cudaOccupancyMaxActiveClusters(int *count, const void *stub,
                                           const cudaLaunchConfig_t *config) {
  ENTER_FUNCTION(stub);
  if (!config) return set_error(cudaErrorInvalidValue);
  const CUlaunchConfig driver_config = convert_launch_config(config);
  return convert_result(cuOccupancyMaxActiveClusters(count, function, &driver_config));
}
