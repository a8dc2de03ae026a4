/* Calls that enumerate or describe kernels, and that select a block size. */

API cuModuleGetLoadingMode(CUmoduleLoadingMode *mode) {
  return SET_OUTPUT(mode, CU_MODULE_LAZY_LOADING);
}

/* Returns the name of kernel number `index` of `module`, or null. */
static const char *find_kernel_name(CUmodule module, unsigned index) {
  for (const char *key = module->record.data; *key; key = strchr(strchr(key, 0) + 1, 0) + 1)
    if (starts_with(key, "kernel:") && !index--) return key + strlen("kernel:");
  return NULL;
}

API cuModuleGetFunctionCount(unsigned *function_count, CUmodule module) {
  REQUIRE_MODULE(module);
  unsigned count = 0;
  while (find_kernel_name(module, count)) count++;
  return SET_OUTPUT(function_count, count);
}

API cuModuleEnumerateFunctions(CUfunction *functions, unsigned capacity, CUmodule module) {
  REQUIRE_MODULE(module);
  CUresult result = functions ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  const char *name;
  for (unsigned index = 0; !result && index < capacity && (name = find_kernel_name(module, index));
       index++)
    result = cuModuleGetFunction(&functions[index], module, name);
  return result;
}

API cuFuncGetModule(CUmodule *module, CUfunction function) {
  REQUIRE_FUNCTION(function);
  return SET_OUTPUT(module, function->module);
}

API cuFuncGetName(const char **name, CUfunction function) {
  REQUIRE_FUNCTION(function);
  return SET_OUTPUT(name, function->site.kernel);
}

API cuFuncGetParamInfo(CUfunction function, size_t index, size_t *offset, size_t *size) {
  REQUIRE_KERNEL(function);
  const struct parameter *parameter = function->kernel->parameters;
  while (parameter->size && index--) parameter++;
  if (!parameter->size) return CUDA_ERROR_INVALID_VALUE;
  if (size) *size = parameter->size;
  return SET_OUTPUT(offset, parameter->offset);
}

/* These affect only performance. */
API cuFuncLoad(CUfunction function) {
  REQUIRE_FUNCTION(function);
  return CUDA_SUCCESS;
}
API cuFuncSetCacheConfig(CUfunction function, CUfunc_cache preference) {
  return cuFuncLoad(function);
}
API cuFuncSetSharedMemConfig(CUfunction function, CUsharedconfig bank_size) {
  return cuFuncLoad(function);
}

API cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *block_count, CUfunction function,
                                                         int thread_count, size_t shared_size,
                                                         unsigned flags) {
  return cuOccupancyMaxActiveBlocksPerMultiprocessor(block_count, function, thread_count,
                                                     shared_size);
}

/* Selects the largest block with the most resident threads. */
API cuOccupancyMaxPotentialBlockSize(int *grid_size, int *block_size, CUfunction function,
                                     CUoccupancyB2DSize get_shared_size, size_t shared_size,
                                     int max_block_size) {
  REQUIRE_KERNEL(function);
  if (!grid_size || !block_size || max_block_size < 0) return CUDA_ERROR_INVALID_VALUE;
  int limit = get_minimum(max_block_size ?: MAX_BLOCK_THREADS, get_max_threads(function));
  int best_thread_count = *grid_size = *block_size = 0;
  for (int aligned_size = round_up(limit, WARP_THREADS); aligned_size;
       aligned_size -= WARP_THREADS) {
    int size = get_minimum(aligned_size, limit), block_count = 0;
    cuOccupancyMaxActiveBlocksPerMultiprocessor(
        &block_count, function, size, get_shared_size ? get_shared_size(size) : shared_size);
    if (size * block_count <= best_thread_count) continue;
    best_thread_count = size * block_count;
    *block_size = size, *grid_size = block_count * get_multiprocessor_count(machine.arch);
  }
  return CUDA_SUCCESS;
}

API cuOccupancyMaxPotentialBlockSizeWithFlags(int *grid_size, int *block_size, CUfunction function,
                                              CUoccupancyB2DSize get_shared_size,
                                              size_t shared_size, int max_block_size,
                                              unsigned flags) {
  return cuOccupancyMaxPotentialBlockSize(grid_size, block_size, function, get_shared_size,
                                          shared_size, max_block_size);
}

API cuOccupancyAvailableDynamicSMemPerBlock(size_t *shared_size, CUfunction function,
                                            int block_count, int thread_count) {
  REQUIRE_KERNEL(function);
  if (block_count < 1) return CUDA_ERROR_INVALID_VALUE;
  size_t min_size = 0, max_size = get_max_block_shared(machine.arch);
  while (min_size < max_size) {
    size_t size = (min_size + max_size + 1) / 2;
    int resident_count;
    CUresult result =
        cuOccupancyMaxActiveBlocksPerMultiprocessor(&resident_count, function, thread_count, size);
    if (result) return result;
    if (resident_count >= block_count)
      min_size = size;
    else
      max_size = size - 1;
  }
  return SET_OUTPUT(shared_size, min_size);
}
