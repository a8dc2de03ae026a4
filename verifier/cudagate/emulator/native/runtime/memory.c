/* The runtime's calls that allocate and describe memory. */

static bool defers_faults_on_free;

RUNTIME_API cudaMalloc(void **pointer, size_t size) {
  ENTER_CONTEXT;
  return size ? convert_result(cuMemAlloc_v2((CUdeviceptr *)pointer, size))
              : SET_RUNTIME_OUTPUT(pointer, NULL);
}

RUNTIME_API cudaMallocHost(void **pointer, size_t size) {
  ENTER_CONTEXT;
  return size ? convert_result(cuMemAllocHost_v2(pointer, size))
              : SET_RUNTIME_OUTPUT(pointer, NULL);
}

RUNTIME_API cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
  return cudaMallocHost(pointer, size);
}

RUNTIME_API cudaMallocManaged(void **pointer, size_t size, unsigned flags) {
  ENTER_CONTEXT;
  return size ? convert_result(cuMemAllocManaged((CUdeviceptr *)pointer, size, flags))
              : SET_RUNTIME_OUTPUT(pointer, NULL);
}

RUNTIME_API cudaMallocPitch(void **pointer, size_t *pitch, size_t width, size_t height) {
  ENTER_CONTEXT;
  if (!width || !height)
    return SET_RUNTIME_OUTPUT(pitch, align_pitch(width)) ?: SET_RUNTIME_OUTPUT(pointer, NULL);
  return convert_result(cuMemAllocPitch_v2((CUdeviceptr *)pointer, pitch, width, height, 4));
}

RUNTIME_API cudaMalloc3D(struct cudaPitchedPtr *volume, struct cudaExtent extent) {
  size_t row_count;
  if (!volume || __builtin_mul_overflow(extent.height, extent.depth, &row_count))
    return set_error(cudaErrorInvalidValue);
  volume->xsize = extent.width, volume->ysize = extent.height;
  return cudaMallocPitch(&volume->ptr, &volume->pitch, extent.width, row_count);
}

RUNTIME_API cudaFree(void *pointer) {
  SELECT_RUNTIME_VERSION();
  LOCK_DRIVER;
  bool has_fault = context_depth && get_current_context()->pending_fault;
  wait_for_device(ALL_DEVICES);
  if (has_fault && defers_faults_on_free) return convert_result(free_memory((uintptr_t)pointer));
  return initialize_context() ?: convert_result(cuMemFree_v2((uintptr_t)pointer));
}

RUNTIME_API cudaFreeHost(void *pointer) {
  ENTER_CONTEXT;
  return convert_result(cuMemFreeHost(pointer));
}
RUNTIME_API cudaMemGetInfo(size_t *free_size, size_t *total_size) {
  ENTER_CONTEXT;
  return convert_result(cuMemGetInfo_v2(free_size, total_size));
}

RUNTIME_API cudaHostGetDevicePointer(void **address, void *pointer, unsigned flags) {
  ENTER_CONTEXT;
  return convert_result(cuMemHostGetDevicePointer_v2((CUdeviceptr *)address, pointer, flags));
}

RUNTIME_API cudaHostRegister(void *pointer, size_t size, unsigned flags) {
  ENTER_CONTEXT;
  return convert_result(cuMemHostRegister_v2(pointer, size, flags));
}

RUNTIME_API cudaHostUnregister(void *pointer) {
  ENTER_CONTEXT;
  return convert_result(cuMemHostUnregister(pointer));
}

static struct pointer_info describe_pointer(const void *pointer) {
  const struct region *region = find_live_region((uintptr_t)pointer);
  struct pointer_info info = {(void *)pointer, region ? region->device : 0, POINTER_UNREGISTERED};
  if (region)
    info.kind = region->kind == REGION_DEVICE    ? POINTER_DEVICE
                : region->kind == REGION_MANAGED ? POINTER_MANAGED
                                                 : POINTER_HOST;
  return info;
}

VERSIONED_RUNTIME_API(cudaPointerGetAttributes, void *attributes, const void *pointer) {
  ENTER_CONTEXT;
  bool is_valid = attributes && get_layout_writers()->write_pointer_attributes(
                                    attributes, describe_pointer(pointer));
  return is_valid ? cudaSuccess : set_error(cudaErrorInvalidValue);
}
