/* Host functions in streams. One runs inside the call that enqueues it, and may tell any thread
   that the earlier work of its stream has finished. */

/* Releases the driver's lock for the call, since `function` may wait for another thread. */
static void call_host_function(CUhostFn function, void *data) {
  unlock_driver();
  function(data);
  lock_driver();
}

API cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data) {
  REQUIRE_WORK_STREAM(stream);
  if (!function) return CUDA_ERROR_INVALID_VALUE;
  if (stream->capture) return capture_host_function(function, data, stream);
  wait_for_stream(stream);
  if (!get_current_context()->pending_fault) call_host_function(function, data);
  return CUDA_SUCCESS;
}

/* Sets `*status` to the result of the earlier work, which a callback gets. */
static CUresult prepare_callback(CUstream stream, CUresult *status) {
  REQUIRE_WORK_STREAM(stream);
  if (stream->capture) return reject_in_capture(stream, "adds a callback to");
  wait_for_stream(stream);
  return SET_OUTPUT(status, deliver_fault());
}

API cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void *data, unsigned flags) {
  CUresult status;
  RETURN_IF_ERROR(callback ? prepare_callback(stream, &status) : CUDA_ERROR_INVALID_VALUE);
  callback(stream, status, data);
  return CUDA_SUCCESS;
}
