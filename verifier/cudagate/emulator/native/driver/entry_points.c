/* Looks up driver calls by name, and detects NVIDIA's own runtime by how it reaches the driver. */

/* The binary that last called cuGetProcAddress on this thread, and the newest CUDA it requested. */
static __thread struct {
  const char *path;
  int cuda;
} last_requester;

/* Returns this library's definition of `name`, or null. */
static void *find_export(const char *name) {
  static void *library;
  load_settings();
  if (!library) library = dlopen(settings.library_path, RTLD_LAZY | RTLD_NOLOAD);
  void *address = library ? get_system_dlsym()(library, name) : NULL;
  dlerror(); /* a failed lookup is not the caller's error */
  return address;
}

/* NVIDIA's compilers request an export table too, and work without it. */
static bool is_compiler_library(const char *file_name) {
  return starts_with(file_name, "libnvrtc") || starts_with(file_name, "libnvJitLink") ||
         starts_with(file_name, "libnvfatbin") || starts_with(file_name, "libnvvm");
}

/* NVIDIA's runtime reaches the driver through these undocumented tables. From CUDA 12 it requests
   one before it checks the driver's version, and a driver that is too old must remain an error. */
API cuGetExportTable(const void **table, const CUuuid *id) {
  const char *path = find_binary_path(__builtin_return_address(0));
  struct site site = {.runtime_file = basename(path ?: "the program")};
  if (table) *table = NULL;
  if (is_compiler_library(site.runtime_file)) return CUDA_ERROR_NOT_SUPPORTED;
  if (path == last_requester.path && last_requester.cuda / 1000 > machine.cuda / 1000)
    return REPORT_REJECTION(KIND_NO_KERNEL_IMAGE, CUDA_ERROR_NOT_SUPPORTED, site,
                            "%s has the CUDA %d runtime, for which driver %s is too old (error 35)",
                            site.runtime_file, last_requester.cuda / 1000, machine.driver);
  struct event event = {.kind = "runtime", .result = CUDA_ERROR_NOT_SUPPORTED, .site = site};
  return record_message(event,
                        "%s uses the CUDA runtime API (cudaMalloc, <<<>>> launches) through "
                        "its own copy of NVIDIA's runtime, which needs NVIDIA's driver",
                        site.runtime_file);
}

static CUresult report_unknown_call(void) {
  return REPORT_UNSUPPORTED(
      NO_SITE, "the emulator does not support a driver call that cuGetProcAddress returned");
}

/* exports.py generates this list of the calls with a suffix such as _v2 that CUDA 8 lacks. */
extern const struct call_version {
  const char *name;
  int first_cuda;
} later_call_versions[];

static bool is_call_in_version(const char *name, int cuda) {
  const struct call_version *version = later_call_versions;
  while (version->name && strcmp(version->name, name)) version++;
  return cuda >= version->first_cuda;
}

/* Returns the newest form of the call `name` in version `cuda`, or null. */
static void *find_call_in_version(const char *name, int cuda) {
  for (int number = 4; number > 1; number--) {
    AUTO_FREE char *versioned_name = format_string("%s_v%d", name, number);
    void *call = is_call_in_version(versioned_name, cuda) ? find_export(versioned_name) : NULL;
    if (call) return call;
  }
  return find_export(name);
}

static CUresult find_driver_call(const char *name, void **call, int cuda,
                                 const char *requester_path) {
  if (!name || !call) return CUDA_ERROR_INVALID_VALUE;
  if (requester_path != last_requester.path || cuda > last_requester.cuda)
    last_requester.cuda = cuda;
  last_requester.path = requester_path;
  *call = find_call_in_version(name, cuda) ?: (void *)report_unknown_call;
  return CUDA_SUCCESS;
}

API cuGetProcAddress(const char *name, void **call, int cuda, cuuint64_t flags) {
  return find_driver_call(name, call, cuda, find_binary_path(__builtin_return_address(0)));
}

API cuGetProcAddress_v2(const char *name, void **call, int cuda, cuuint64_t flags,
                        CUdriverProcAddressQueryResult *status) {
  if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
  return find_driver_call(name, call, cuda, find_binary_path(__builtin_return_address(0)));
}
