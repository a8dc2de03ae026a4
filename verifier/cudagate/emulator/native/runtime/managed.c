/* Hints about managed memory. It never migrates, so a hint is only validated as a GPU does. */

static cudaError_t check_hint(const void *pointer, size_t size, int device) {
  ENTER_CONTEXT;
  if (!has_region_kind((uintptr_t)pointer, REGION_MANAGED)) return set_error(cudaErrorInvalidValue);
  if (!is_valid_device(device) && device != cudaCpuDeviceId)
    return set_error(cudaErrorInvalidDevice);
  if (size && contains_range(find_region((uintptr_t)pointer), (uintptr_t)pointer, size))
    return cudaSuccess;
  /* A driver rounds the range to pages. */
  return REPORT_RUNTIME_UNSUPPORTED(
      "the emulator cannot validate a hint whose range is empty or exceeds its allocation");
}

static bool can_migrate_pages(void) {
  return get_device_attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, 0);
}

static cudaError_t check_prefetch(const void *pointer, size_t size, int device) {
  return check_hint(pointer, size, device)
             ?: can_migrate_pages() ? cudaSuccess
                                    : set_error(cudaErrorInvalidDevice);
}

static cudaError_t check_advice(const void *pointer, size_t size, enum cudaMemoryAdvise advice,
                                int device) {
  bool has_location =
      advice == cudaMemAdviseSetPreferredLocation || advice >= cudaMemAdviseSetAccessedBy;
  cudaError_t error = check_hint(pointer, size, has_location ? device : cudaCpuDeviceId);
  if (error || can_migrate_pages()) return error;
  if (has_location && device != cudaCpuDeviceId) return set_error(cudaErrorInvalidDevice);
  return REPORT_RUNTIME_UNSUPPORTED(
      "the emulator cannot determine whether sm_%d accepts this advice", machine.arch);
}

static int get_location_device(struct cudaMemLocation location) {
  return location.type == cudaMemLocationTypeDevice ? location.id : cudaCpuDeviceId;
}

#define ENTER_LOCATION_CALL \
  ENTER_CONTEXT;            \
  if (machine.cuda < 12020) return set_error(cudaErrorCallRequiresNewerDriver)

RUNTIME_API cudaMemPrefetchAsync_v2(const void *pointer, size_t size,
                                    struct cudaMemLocation location, unsigned flags,
                                    cudaStream_t stream) {
  ENTER_LOCATION_CALL;
  return check_prefetch(pointer, size, get_location_device(location));
}

RUNTIME_API cudaMemAdvise_v2(const void *pointer, size_t size, enum cudaMemoryAdvise advice,
                             struct cudaMemLocation location) {
  ENTER_LOCATION_CALL;
  return check_advice(pointer, size, advice, get_location_device(location));
}

/* A device number before CUDA 13, and a location from then on. Either is passed in one register. */
union hint_target {
  int device;
  struct cudaMemLocation location;
};

static int get_target_device(union hint_target target) {
  return runtime_version < 13000 ? target.device : get_location_device(target.location);
}

VERSIONED_RUNTIME_API(cudaMemPrefetchAsync, const void *pointer, size_t size,
                      union hint_target target) {
  ENTER_CONTEXT;
  return check_prefetch(pointer, size, get_target_device(target));
}

VERSIONED_RUNTIME_API(cudaMemAdvise, const void *pointer, size_t size, enum cudaMemoryAdvise advice,
                      union hint_target target) {
  ENTER_CONTEXT;
  return check_advice(pointer, size, advice, get_target_device(target));
}

RUNTIME_API cudaStreamAttachMemAsync(cudaStream_t stream, void *pointer, size_t size,
                                     unsigned flags) {
  ENTER_CONTEXT;
  return has_region_kind((uintptr_t)pointer, REGION_MANAGED) ? cudaSuccess
                                                             : set_error(cudaErrorInvalidValue);
}
