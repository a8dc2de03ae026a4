/* cuDNN's handles. The installed cuDNN still serves the calls that need no GPU: its version, its
   error strings and all descriptors, which the emulator reads through the documented getters. */

/* exports.py generates the rows from cuda/cudnn.py, in ascending order of `first_minor`. */
static const struct cudnn_build {
  int major, first_minor, cuda_major, min_arch, max_arch;
  bool runs_on_later_archs;
} cudnn_builds[] = {
#include "cudnn_builds.inc"
};

struct installed_cudnn {
  void *binary;
  int major, minor, patch, cuda;
  const struct cudnn_build *build;
};

struct cudnn_handle {
  struct handle base;
  struct installed_cudnn installed;
};

static struct installed_cudnn cudnn; /* that of the latest handle in use */

/* cuDNN 9 renumbered its statuses. */
static int convert_cudnn_status(int status) {
  static const int statuses[] = {[CUDNN_STATUS_NOT_INITIALIZED] = 1001,
                                 [CUDNN_STATUS_BAD_PARAM] = 2000,
                                 [CUDNN_STATUS_NOT_SUPPORTED] = 3000,
                                 [CUDNN_STATUS_ARCH_MISMATCH] = 3007,
                                 [CUDNN_STATUS_EXECUTION_FAILED] = 5000};
  return cudnn.major >= 9 && status < (int)ARRAY_LENGTH(statuses) ? statuses[status] : status;
}

static const struct library CUDNN = {"libcudnn",
                                     "cudnnGetCudartVersion",
                                     CUDNN_STATUS_NOT_INITIALIZED,
                                     CUDNN_STATUS_EXECUTION_FAILED,
                                     CUDNN_STATUS_NOT_SUPPORTED,
                                     CUDNN_STATUS_BAD_PARAM,
                                     convert_cudnn_status};

static void *find_cudnn_call(const char *name) {
  void *function = dlsym(cudnn.binary, name);
  if (!function) exit_unsupported(format_message("needs %s, which this cuDNN lacks", name));
  return function;
}

/* Calls the installed library, and ends the current call with its status if that is an error. */
#define CALL_CUDNN(name, ...)                                            \
  do {                                                                   \
    int cudnn_status = ((int (*)())find_cudnn_call(#name))(__VA_ARGS__); \
    require(!cudnn_status, cudnn_status);                                \
  } while (0)

static void identify_cudnn(void *binary) {
  cudnn = (struct installed_cudnn){binary};
  size_t version = ((size_t (*)(void))find_cudnn_call("cudnnGetVersion"))();
  size_t major_unit = version >= 90000 ? 10000 : 1000;
  cudnn.major = version / major_unit;
  cudnn.minor = version % major_unit / 100;
  cudnn.patch = version % 100;
  cudnn.cuda = ((size_t (*)(void))find_cudnn_call("cudnnGetCudartVersion"))();
  for (size_t index = 0; index < ARRAY_LENGTH(cudnn_builds); index++) {
    const struct cudnn_build *build = &cudnn_builds[index];
    if (build->major == cudnn.major && build->first_minor <= cudnn.minor &&
        build->cuda_major == cudnn.cuda / 1000)
      cudnn.build = build;
  }
}

static const char *describe_cudnn(void) {
  static char text[100];
  sprintf(text, "cuDNN %d.%d.%d for CUDA %d.%d", cudnn.major, cudnn.minor, cudnn.patch,
          cudnn.cuda / 1000, cudnn.cuda % 1000 / 10);
  return text;
}

static _Noreturn void reject_cudnn_arch(int status) {
  exit_rejected(status,
                format_message("fails on sm_%d: %s supports sm_%d to sm_%d", call.machine.arch,
                               describe_cudnn(), cudnn.build->min_arch, cudnn.build->max_arch));
}

static void use_cudnn_handle(const struct cudnn_handle *handle) {
  use_handle(handle);
  cudnn = handle->installed;
}

/* Like `use_cudnn_handle`, for a call that launches kernels on a GPU. */
static void start_cudnn_work(const struct cudnn_handle *handle) {
  use_cudnn_handle(handle);
  if (call.machine.arch > cudnn.build->max_arch && !cudnn.build->runs_on_later_archs)
    reject_cudnn_arch(CUDNN_STATUS_EXECUTION_FAILED);
}

LIBRARY_API cudnnCreate(struct cudnn_handle **handle) {
  BEGIN_CALL(&CUDNN, __func__);
  identify_cudnn(require_installed_library(__builtin_return_address(0)));
  require(handle, CUDNN_STATUS_BAD_PARAM);
  *handle = NULL;
  if (!cudnn.build)
    exit_unsupported(format_message("is from %s, which the emulator lacks", describe_cudnn()));
  /* From CUDA 11, a runtime starts on any driver of its major version. */
  if (call.machine.cuda < (cudnn.cuda < 11000 ? cudnn.cuda : cudnn.cuda / 1000 * 1000))
    exit_rejected(CUDNN_STATUS_NOT_INITIALIZED,
                  format_message("fails: driver %s is too old for %s", call.machine.driver,
                                 describe_cudnn()));
  if (call.machine.arch < cudnn.build->min_arch) reject_cudnn_arch(CUDNN_STATUS_ARCH_MISMATCH);
  *handle = create_handle(sizeof **handle);
  (*handle)->installed = cudnn;
  return finish_call();
}

LIBRARY_API cudnnDestroy(struct cudnn_handle *handle) {
  BEGIN_CALL(&CUDNN, __func__);
  if (handle) destroy_handle(handle);
  return finish_call();
}

LIBRARY_API cudnnSetStream(struct cudnn_handle *handle, void *stream) {
  BEGIN_CALL(&CUDNN, __func__);
  use_cudnn_handle(handle);
  handle->base.stream = stream;
  return finish_call();
}

LIBRARY_API cudnnGetStream(struct cudnn_handle *handle, void **stream) {
  BEGIN_CALL(&CUDNN, __func__);
  use_cudnn_handle(handle);
  require(stream, CUDNN_STATUS_BAD_PARAM);
  *stream = call.stream;
  return finish_call();
}
