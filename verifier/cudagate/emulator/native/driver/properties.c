/* Calls that get or set the properties of devices, contexts, streams and events. */

API cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
  REQUIRE_DEVICE(device);
  if (!uuid) return CUDA_ERROR_INVALID_VALUE;
  char bytes[16] = "cudagate";
  bytes[sizeof bytes - 1] = device;
  memcpy(uuid, bytes, sizeof bytes);
  return CUDA_SUCCESS;
}

API cuDeviceGetUuid(CUuuid *uuid, CUdevice device) { return cuDeviceGetUuid_v2(uuid, device); }

API cuDeviceGetPCIBusId(char *text, int size, CUdevice device) {
  REQUIRE_DEVICE(device);
  if (!text || size < 1) return CUDA_ERROR_INVALID_VALUE;
  snprintf(text, size, "0000:%02x:00.0", device);
  return CUDA_SUCCESS;
}

API cuDeviceGetByPCIBusId(CUdevice *device, const char *text) {
  unsigned bus;
  if (!text || sscanf(text, "%*x:%x:", &bus) != 1) return CUDA_ERROR_INVALID_VALUE;
  return cuDeviceGet(device, bus);
}

/* Discards the device's fault and memory. A module's variables are created again when used. */
API cuDevicePrimaryCtxReset_v2(CUdevice device) {
  REQUIRE_DEVICE(device);
  clear_fault(&primary_contexts[device]);
  free_device_memory(device);
  reset_peer_access(device);
  for (CUmodule module = loaded_modules; module; module = module->next) {
    if (module->device != device) continue;
    module->variables = NULL;
    for (CUfunction function = module->functions; function; function = function->next)
      function->kernel = NULL;
  }
  return CUDA_SUCCESS;
}

API cuDevicePrimaryCtxReset(CUdevice device) { return cuDevicePrimaryCtxReset_v2(device); }

API cuDevicePrimaryCtxSetFlags_v2(CUdevice device, unsigned flags) {
  REQUIRE_DEVICE(device);
  primary_contexts[device].flags = flags;
  return CUDA_SUCCESS;
}

API cuDevicePrimaryCtxSetFlags(CUdevice device, unsigned flags) {
  return cuDevicePrimaryCtxSetFlags_v2(device, flags);
}

API cuCtxGetFlags(unsigned *flags) {
  REQUIRE_CONTEXT;
  return SET_OUTPUT(flags, get_current_context()->flags);
}

/* CUDA 13 adds these. A null `context` is the current one. */
API cuCtxGetDevice_v2(CUdevice *device, CUcontext context);
API cuCtxSynchronize_v2(CUcontext context);

API cuCtxGetDevice_v2(CUdevice *device, CUcontext context) {
  return context ? SET_OUTPUT(device, context->device) : cuCtxGetDevice(device);
}

API cuCtxSynchronize_v2(CUcontext context) {
  CUresult result = context ? cuCtxPushCurrent_v2(context) : CUDA_SUCCESS;
  if (result) return result;
  result = cuCtxSynchronize();
  if (context) cuCtxPopCurrent_v2(NULL);
  return result;
}

API cuCtxGetApiVersion(CUcontext context, unsigned *version) {
  REQUIRE_DRIVER;
  return context || context_depth ? SET_OUTPUT(version, 3020) : CUDA_ERROR_INVALID_CONTEXT;
}

API cuCtxGetId(CUcontext context, unsigned long long *id) {
  REQUIRE_DRIVER;
  context = context ?: get_current_context();
  return context ? SET_OUTPUT(id, (uintptr_t)context) : CUDA_ERROR_INVALID_CONTEXT;
}

#define REQUIRE_LIMIT(limit)                          \
  REQUIRE_CONTEXT;                                    \
  if ((unsigned)limit >= ARRAY_LENGTH(device_limits)) \
  return REPORT_UNSUPPORTED(NO_SITE, "the emulator does not support device limit %d", (int)limit)

API cuCtxSetLimit(CUlimit limit, size_t value) {
  REQUIRE_LIMIT(limit);
  device_limits[limit] = value;
  return CUDA_SUCCESS;
}

API cuCtxGetLimit(size_t *value, CUlimit limit) {
  REQUIRE_LIMIT(limit);
  return SET_OUTPUT(value, device_limits[limit]);
}

API cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  REQUIRE_CONTEXT;
  if (least) *least = 0;
  if (greatest) *greatest = -1;
  return CUDA_SUCCESS;
}

/* These affect only performance or profiling. */
static CUresult check_current_context(void) {
  REQUIRE_CONTEXT;
  return CUDA_SUCCESS;
}
API cuCtxSetCacheConfig(CUfunc_cache preference) { return check_current_context(); }
API cuCtxSetSharedMemConfig(CUsharedconfig bank_size) { return check_current_context(); }
API cuCtxGetCacheConfig(CUfunc_cache *preference) {
  return check_current_context() ?: SET_OUTPUT(preference, 0);
}

API cuProfilerStart(void); /* from cudaProfiler.h */
API cuProfilerStop(void);
API cuProfilerStart(void) { return check_current_context(); }
API cuProfilerStop(void) { return check_current_context(); }

API cuStreamGetFlags(CUstream stream, unsigned *flags) {
  REQUIRE_STREAM(stream);
  return SET_OUTPUT(flags, stream->flags);
}

API cuStreamGetPriority(CUstream stream, int *priority) {
  REQUIRE_STREAM(stream);
  return SET_OUTPUT(priority, stream->priority);
}

API cuStreamGetDevice(CUstream stream, CUdevice *device) {
  REQUIRE_STREAM(stream);
  return SET_OUTPUT(device, stream->device);
}

API cuStreamGetId(CUstream stream, unsigned long long *id) {
  REQUIRE_STREAM(stream);
  return SET_OUTPUT(id, (uintptr_t)stream);
}

API cuStreamGetCtx(CUstream stream, CUcontext *context) {
  REQUIRE_DRIVER;
  if (is_default_stream(stream))
    return context_depth ? cuCtxGetCurrent(context) : CUDA_ERROR_INVALID_CONTEXT;
  return check_handle(&stream_pool, stream, NO_SITE) ?: SET_OUTPUT(context, stream->context);
}

API cuStreamGetCtx_v2(CUstream stream, CUcontext *context, CUgreenCtx *green_context) {
  if (green_context) *green_context = NULL;
  return cuStreamGetCtx(stream, context);
}

static bool has_timestamp(CUevent event) {
  return !check_event(event) && event->record_time.tv_sec &&
         !(event->flags & CU_EVENT_DISABLE_TIMING);
}

API cuEventElapsedTime_v2(float *milliseconds, CUevent start, CUevent end) {
  LOCK_DRIVER;
  if (!has_timestamp(start) || !has_timestamp(end)) return CUDA_ERROR_INVALID_HANDLE;
  wait_for_clock(&start->clock); /* success implies that both events have completed */
  wait_for_clock(&end->clock);
  double seconds = end->record_time.tv_sec - start->record_time.tv_sec;
  double nanoseconds = end->record_time.tv_nsec - start->record_time.tv_nsec;
  return SET_OUTPUT(milliseconds, seconds * 1e3 + nanoseconds / 1e6);
}

API cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  return cuEventElapsedTime_v2(milliseconds, start, end);
}
