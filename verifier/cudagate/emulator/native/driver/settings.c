/* The variables that environment.py sets. They are copied, since a test may change them later. */

#define VARIABLE(name) "CUDAGATE_EMULATOR_" name

static struct {
  int arch, device_count;
  int cuda; /* the newest version that the driver supports, in the format of CUDA_VERSION */
  bool is_gpu_supported;
  const char *driver;
} machine;

static struct {
  unsigned checks; /* the mask of enabled checks */
  const char *trace_path, *cache_directory, *artifact_directory,
      *server_name; /* each may be null */
  const char *waivers; /* see verdicts.c; may be null */
  bool requests_captures; /* see capture_requests.py */
  const char *library_path;
} settings;

static long long get_integer_variable(const char *name) { return atoll(getenv(name) ?: "0"); }

static const char *copy_variable(const char *name) {
  const char *value = getenv(name);
  return value && *value ? require_allocation(strdup(value)) : NULL;
}

/* Also called directly: a preloaded library is initialized after the program's own libraries. */
__attribute__((constructor)) static void load_settings(void) {
  if (settings.library_path) return;
  machine.arch = get_integer_variable(VARIABLE("ARCH"));
  machine.device_count = get_integer_variable(VARIABLE("DEVICE_COUNT"));
  if (machine.device_count < 1 || machine.device_count > MAX_DEVICES) machine.device_count = 1;
  machine.cuda = get_integer_variable(VARIABLE("CUDA"));
  machine.is_gpu_supported = get_integer_variable(VARIABLE("GPU_SUPPORTED"));
  machine.driver = copy_variable(VARIABLE("DRIVER")) ?: "unknown";
  settings.checks = get_integer_variable(VARIABLE("CHECKS"));
  settings.waivers = copy_variable(VARIABLE("WAIVERS"));
  settings.trace_path = copy_variable(VARIABLE("TRACE"));
  settings.cache_directory = copy_variable(VARIABLE("CACHE"));
  settings.artifact_directory = copy_variable(VARIABLE("ARTIFACT"));
  settings.requests_captures = get_integer_variable(VARIABLE("REQUESTS_CAPTURES"));
  settings.server_name = copy_variable(VARIABLE("SERVER"));
  settings.library_path = find_binary_path(&settings);
}

static bool is_check_enabled(enum check_kind check) { return settings.checks >> check & 1; }
