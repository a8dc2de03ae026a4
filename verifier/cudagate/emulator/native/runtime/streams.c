/* The runtime's streams and events. */

RUNTIME_API cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  ENTER_CONTEXT;
  return convert_result(cuStreamCreateWithPriority(stream, flags, priority));
}

RUNTIME_API cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
RUNTIME_API cudaStreamCreate(cudaStream_t *stream) { return cudaStreamCreateWithFlags(stream, 0); }
RUNTIME_API cudaStreamDestroy(cudaStream_t stream) {
  ENTER_CONTEXT;
  return convert_result(cuStreamDestroy_v2(stream));
}
RUNTIME_API cudaStreamGetFlags(cudaStream_t stream, unsigned *flags) {
  ENTER_STREAM(stream);
  return SET_RUNTIME_OUTPUT(flags, stream->flags);
}
RUNTIME_API cudaStreamGetPriority(cudaStream_t stream, int *priority) {
  ENTER_STREAM(stream);
  return SET_RUNTIME_OUTPUT(priority, stream->priority);
}
RUNTIME_API cudaStreamGetDevice(cudaStream_t stream, int *device) {
  ENTER_STREAM(stream);
  return SET_RUNTIME_OUTPUT(device, stream->device);
}
RUNTIME_API cudaStreamGetId(cudaStream_t stream, unsigned long long *id) {
  return SET_RUNTIME_OUTPUT(id, (uintptr_t)stream);
}
RUNTIME_API cudaStreamSynchronize(cudaStream_t stream) {
  ENTER_CONTEXT;
  return convert_result(cuStreamSynchronize(stream));
}
RUNTIME_API cudaStreamQuery(cudaStream_t stream) { return cudaStreamSynchronize(stream); }
RUNTIME_API cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  ENTER_CONTEXT;
  return convert_result(cuStreamWaitEvent(stream, event, flags));
}

RUNTIME_API cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  if (least) *least = 0;
  if (greatest) *greatest = -1;
  return check_context();
}

RUNTIME_API cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void *data,
                                  unsigned flags) {
  SELECT_RUNTIME_VERSION();
  CUresult status;
  cudaError_t error = check_context()
                          ?: convert_result(callback ? prepare_callback(stream, &status)
                                                     : CUDA_ERROR_INVALID_VALUE);
  if (!error) callback(stream, convert_result(status), data);
  return error;
}

RUNTIME_API cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  ENTER_CONTEXT;
  return convert_result(cuEventCreate(event, flags));
}
RUNTIME_API cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }
RUNTIME_API cudaEventDestroy(cudaEvent_t event) {
  ENTER_CONTEXT;
  return convert_result(cuEventDestroy_v2(event));
}
RUNTIME_API cudaEventSynchronize(cudaEvent_t event) {
  ENTER_CONTEXT;
  return convert_result(cuEventSynchronize(event));
}
RUNTIME_API cudaEventQuery(cudaEvent_t event) { return cudaEventSynchronize(event); }
RUNTIME_API cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  ENTER_CONTEXT;
  return convert_result(cuEventRecord(event, stream));
}

VERSIONED_RUNTIME_API(cudaEventElapsedTime, float *milliseconds, cudaEvent_t start,
                      cudaEvent_t end) {
  return convert_result(cuEventElapsedTime_v2(milliseconds, start, end));
}
