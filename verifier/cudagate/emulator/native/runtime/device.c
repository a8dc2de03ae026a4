/* The runtime's calls that select, describe and synchronize devices. */

RUNTIME_API cudaRuntimeGetVersion(int *version) {
  SELECT_RUNTIME_VERSION();
  return SET_RUNTIME_OUTPUT(version,
                            find_loaded_version(runtime_version / 1000) ?: runtime_version);
}

RUNTIME_API cudaDriverGetVersion(int *version) {
  return convert_result(cuDriverGetVersion(version));
}

RUNTIME_API cudaGetDevice(int *device) {
  ENTER_DRIVER;
  return SET_RUNTIME_OUTPUT(device, context_depth ? get_current_context()->device : 0);
}

RUNTIME_API cudaGetDeviceCount(int *count) {
  if (count) *count = 0;
  ENTER_DRIVER;
  return SET_RUNTIME_OUTPUT(count, machine.device_count);
}

RUNTIME_API cudaSetDevice(int device) {
  ENTER_DEVICE(device);
  if (!context_depth || get_current_context()->device != device) select_device(device);
  return cudaSuccess;
}

RUNTIME_API cudaInitDevice(int device, unsigned device_flags, unsigned flags) {
  ENTER_DEVICE(device);
  return cudaSuccess;
}
RUNTIME_API cudaDeviceSynchronize(void) {
  ENTER_CONTEXT;
  return convert_result(cuCtxSynchronize());
}
RUNTIME_API cudaThreadSynchronize(void) { return cudaDeviceSynchronize(); }
RUNTIME_API cudaGetDeviceFlags(unsigned *flags) {
  ENTER_DRIVER;
  return SET_RUNTIME_OUTPUT(flags, 0);
}

RUNTIME_API cudaDeviceCanAccessPeer(int *can_access, int device, int peer) {
  ENTER_DRIVER;
  return convert_result(cuDeviceCanAccessPeer(can_access, device, peer));
}

RUNTIME_API cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  ENTER_CONTEXT;
  return convert_result(flags ? CUDA_ERROR_INVALID_VALUE : switch_peer_access(peer, true));
}

RUNTIME_API cudaDeviceDisablePeerAccess(int peer) {
  ENTER_CONTEXT;
  return convert_result(switch_peer_access(peer, false));
}

/* These tune a GPU, and change no result. */
RUNTIME_API cudaSetDeviceFlags(unsigned flags) {
  ENTER_DRIVER;
  return cudaSuccess;
}
RUNTIME_API cudaDeviceSetCacheConfig(enum cudaFuncCache preference) { return check_context(); }
RUNTIME_API cudaDeviceSetSharedMemConfig(enum cudaSharedMemConfig bank_size) {
  return check_context();
}
RUNTIME_API cudaProfilerStart(void) { return check_context(); }
RUNTIME_API cudaProfilerStop(void) { return check_context(); }
RUNTIME_API cudaDeviceGetCacheConfig(enum cudaFuncCache *preference) {
  ENTER_CONTEXT;
  return SET_RUNTIME_OUTPUT(preference, 0);
}

RUNTIME_API cudaDeviceSetLimit(enum cudaLimit limit, size_t value) {
  ENTER_CONTEXT;
  return convert_result(cuCtxSetLimit((CUlimit)limit, value));
}
RUNTIME_API cudaDeviceGetLimit(size_t *value, enum cudaLimit limit) {
  ENTER_CONTEXT;
  return convert_result(cuCtxGetLimit(value, (CUlimit)limit));
}

RUNTIME_API cudaDeviceGetPCIBusId(char *text, int size, int device) {
  ENTER_DEVICE(device);
  return convert_result(cuDeviceGetPCIBusId(text, size, device));
}

/* The runtime numbers attributes as the driver does. */
RUNTIME_API cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  ENTER_DEVICE(device);
  return convert_result(cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, device));
}

VERSIONED_RUNTIME_API(cudaGetDeviceProperties, void *properties, int device) {
  ENTER_DEVICE(device);
  if (!properties) return set_error(cudaErrorInvalidValue);
  get_layout_writers()->write_device_properties(properties, device);
  return cudaSuccess;
}

VERSIONED_RUNTIME_API(cudaGetDriverEntryPointByVersion, const char *name, void **call,
                      unsigned cuda, unsigned long long flags, int *status) {
  ENTER_DRIVER;
  if (status) *status = 0;
  return convert_result(find_driver_call(name, call, cuda, NULL));
}

/* `status` is a parameter from CUDA 12. */
VERSIONED_RUNTIME_API(cudaGetDriverEntryPoint, const char *name, void **call,
                      unsigned long long flags, int *status) {
  ENTER_DRIVER;
  if (runtime_version >= 12000 && status) *status = 0;
  return convert_result(find_driver_call(name, call, runtime_version, NULL));
}
