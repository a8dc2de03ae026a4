/* Runs the computation of a call at once, or at each launch of the graph that captures it. */

/* A job has the validated arguments of a call. It points to no handle, descriptor or host scalar.
 */
typedef void job_function(const void *job);

struct captured_call {
  const struct library *library;
  const char *name;
  bool has_device_scalars;
  job_function *compute;
  _Alignas(16) char job[];
};

static int run_captured_call(const struct captured_call *captured, void *stream) {
  BEGIN_CALL(captured->library, captured->name);
  call.stream = stream;
  call.has_device_scalars = captured->has_device_scalars;
  start_operation();
  captured->compute(captured->job);
  return finish_call();
}

/* Only a null pointer makes a job fail without a report, and no caller gets its status here. */
static void run_graph_node(const void *data, void *stream) {
  const struct captured_call *captured = data;
  if (run_captured_call(captured, stream) && call.status != captured->library->unsupported_status)
    report_library_fault(KIND_OUT_OF_BOUNDS, CUDA_ERROR_ILLEGAL_ADDRESS,
                         format_message("fails in a graph with status %d", call.status));
}

/* A call can end with `return submit_job(...)` instead of `return finish_call()`. */
static int submit_job(job_function *compute, const void *job, size_t size) {
  require(prepare_library_context(), call.library->execution_status);
  if (call.is_synchronous || !is_library_stream_capturing(call.stream)) {
    start_operation();
    compute(job);
    return finish_call();
  }
  struct captured_call *captured = allocate_buffer(1, sizeof *captured + size);
  *captured = (struct captured_call){call.library, call.name, call.has_device_scalars, compute};
  memcpy(captured->job, job, size);
  require(capture_library_call(call.stream, run_graph_node, captured, sizeof *captured + size),
          call.library->execution_status);
  return finish_call();
}
