/* The runtime's errors, and the initialization at the start of each call. */

static __thread cudaError_t last_error; /* always by its current number */

static const struct runtime_error {
  int old_number, number;
  const char *name, *text;
} runtime_errors[] = {
#define ERROR_ENTRY(name, old_number, number, text) {old_number, number, #name, text},
    RUNTIME_ERRORS(ERROR_ENTRY)};

static bool uses_old_numbers(void) { return runtime_version < 10010; }

/* Returns null for an unknown `number`. */
static const struct runtime_error *find_runtime_error(int number, bool is_old_number) {
  for (size_t index = 0; index < ARRAY_LENGTH(runtime_errors); index++) {
    const struct runtime_error *error = &runtime_errors[index];
    if ((is_old_number ? error->old_number : error->number) == number) return error;
  }
  return NULL;
}

/* Sets the thread's last error, and returns the number of `error` in the caller's version. */
static cudaError_t set_error(cudaError_t error) {
  if (!error) return cudaSuccess;
  SELECT_RUNTIME_VERSION();
  bool is_ptx_error =
      error == cudaErrorUnsupportedPtxVersion || error == cudaErrorJitCompilationDisabled;
  last_error = is_ptx_error && runtime_version < 11000 ? cudaErrorInvalidPtx : error;
  return uses_old_numbers() ? (cudaError_t)find_runtime_error(last_error, false)->old_number
                            : last_error;
}

/* From CUDA 10.1, the runtime's errors have the numbers of the driver's. */
static cudaError_t convert_result(CUresult result) {
  if (result == CUDA_SUCCESS) return cudaSuccess;
  if (result == CUDA_ERROR_NOT_FOUND) return set_error(cudaErrorInvalidDeviceFunction);
  return set_error(find_runtime_error(result, false) ? (cudaError_t)result : cudaErrorUnknown);
}

#define SET_RUNTIME_OUTPUT(pointer, value) convert_result(SET_OUTPUT(pointer, value))
#define REPORT_RUNTIME_UNSUPPORTED(...) convert_result(REPORT_UNSUPPORTED(NO_SITE, __VA_ARGS__))

RUNTIME_API cudaPeekAtLastError(void) {
  SELECT_RUNTIME_VERSION();
  /* The error may be from an earlier test, and must not fail the one that reads it. */
  if (last_error == cudaErrorNotSupported)
    REPORT_UNSUPPORTED(NO_SITE, "the host code read the error of an earlier unsupported call");
  if (last_error) acknowledge_error();
  if (last_error || !context_depth) return set_error(last_error);
  return convert_result(get_current_context()->sticky_error);
}

RUNTIME_API cudaGetLastError(void) {
  SELECT_RUNTIME_VERSION();
  cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

EXPORTED const char *cudaGetErrorName(cudaError_t number) {
  SELECT_RUNTIME_VERSION();
  const struct runtime_error *error = find_runtime_error(number, uses_old_numbers());
  if (number && error && error->number == (int)last_error) acknowledge_error();
  return error ? error->name : "unrecognized error code";
}

EXPORTED const char *cudaGetErrorString(cudaError_t number) {
  SELECT_RUNTIME_VERSION();
  const struct runtime_error *error = find_runtime_error(number, uses_old_numbers());
  if (number && error && error->number == (int)last_error) acknowledge_error();
  return error ? error->text : "unrecognized error code";
}

/* The stubs that exports.py generates call these two. */
int report_missing_runtime_call(const char *name);
int report_missing_runtime_call(const char *name) {
  return REPORT_RUNTIME_UNSUPPORTED("the emulator does not support the runtime call %s", name);
}

int report_library_call(const char *name);
int report_library_call(const char *name) {
  REPORT_UNSUPPORTED(NO_SITE,
                     "%s is a call into one of NVIDIA's libraries, which run only on a GPU", name);
  return 1; /* an error in cuBLAS, cuDNN and the other libraries alike */
}

static cudaError_t initialize_driver(void) {
  /* From CUDA 11, a runtime starts on any driver of its major version. */
  int minimum_cuda = runtime_version < 11000 ? runtime_version : runtime_version / 1000 * 1000;
  if (!machine.arch || machine.cuda >= minimum_cuda)
    return is_initialized ? cudaSuccess : convert_result(cuInit(0));
  (void)REPORT_REJECTION(
      KIND_NO_KERNEL_IMAGE, CUDA_ERROR_NOT_SUPPORTED, NO_SITE,
      "the program has the CUDA %d.%d runtime, for which driver %s is too old (error 35)",
      minimum_cuda / 1000, minimum_cuda % 1000 / 10, machine.driver);
  return set_error(cudaErrorInsufficientDriver);
}

/* Makes the primary context of `device` current. The runtime retains it once. */
static void select_device(int device) {
  static CUcontext contexts[MAX_DEVICES];
  if (!contexts[device]) cuDevicePrimaryCtxRetain(&contexts[device], device);
  cuCtxSetCurrent(contexts[device]);
}

static cudaError_t initialize_context(void) {
  cudaError_t error = initialize_driver();
  if (error) return error;
  if (!context_depth) select_device(0);
  return convert_result(get_current_context()->sticky_error);
}

/* Each call starts with one of these, which holds the driver's lock until the call returns. */
#define ENTER_WITH(initialize)                     \
  SELECT_RUNTIME_VERSION();                        \
  LOCK_DRIVER;                                     \
  cudaError_t initialization_error = initialize(); \
  if (initialization_error) return initialization_error
#define ENTER_DRIVER ENTER_WITH(initialize_driver)
#define ENTER_CONTEXT ENTER_WITH(initialize_context)
#define ENTER_DEVICE(device) \
  ENTER_DRIVER;              \
  if (!is_valid_device(device)) return set_error(cudaErrorInvalidDevice)

#define ENTER_STREAM(stream)                                \
  ENTER_CONTEXT;                                            \
  CUresult stream_error = resolve_stream(&stream, NO_SITE); \
  if (stream_error) return convert_result(stream_error)

/* The body of a call that changes no result on the emulator. */
static cudaError_t check_context(void) {
  ENTER_CONTEXT;
  return cudaSuccess;
}
