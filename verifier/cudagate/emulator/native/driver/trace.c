/* Appends events to the trace. trace.py describes the trace and its counter file. */

#define MAX_MESSAGE_SIZE 2000
#define COUNTER_COUNT (1 << 20)
#define ALLOCATED_COUNTERS_SIZE (64 << 10)
#define RUNNING_FILE_SIZE 4096
enum { EPOCH_COUNTER, ALLOCATED_COUNTER, FIRST_EVENT_COUNTER };

/* Where a module is from, and which of its images runs. Any string may be null. */
struct module_info {
  const char *binary, *image, *coverage, *ptx;
  int fatbin_number, fatbin_count; /* 0 unless the fatbin belongs to the artifact under test */
};

/* Where an event happened. Any field may be zero. */
struct site {
  const struct module_info *module;
  const char *kernel, *kernel_short_name;
  const char *file; /* a source file */
  int line;
  const char *runtime_file; /* the binary that contains NVIDIA's runtime */
};

#define NO_SITE ((struct site){0})

struct event {
  const char *kind, *check, *message;
  CUresult result;
  struct site site;
};

/* The counter of an event that the trace already has for `epoch`. */
struct event_counter {
  uint64_t epoch;
  uint64_t *count;
};

static uint64_t *counters;

/* Another process may ignore this one's exit status. Removing a file also works on a full disk. */
static void exit_on_trace_error(const char *action, const char *path) {
  int error = errno;
  unlink(format_string("%s.complete", settings.trace_path));
  errno = error;
  exit_on_system_error(action, path);
}

/* Maps `size` bytes of the file `path`, of which `allocated_size` cannot raise SIGBUS. */
static void *map_trace_file(const char *path, size_t size, size_t allocated_size) {
  int descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0 || ftruncate(descriptor, size) ||
      (errno = posix_fallocate(descriptor, 0, allocated_size)))
    exit_on_trace_error("write", path);
  void *mapping = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (mapping == MAP_FAILED) exit_on_trace_error("map", path);
  close(descriptor);
  return mapping;
}

/* Publishes the kernel that this process is running, or "". The caller holds the driver lock. */
static void set_running_kernel(const char *name) {
  static char *mapping;
  static pid_t mapping_pid;
  if (!settings.trace_path) return;
  if (*name && mapping_pid != getpid()) {
    AUTO_FREE char *path = format_string("%s.running.%d", settings.trace_path, (int)getpid());
    mapping = map_trace_file(path, RUNNING_FILE_SIZE, RUNNING_FILE_SIZE);
    mapping_pid = getpid();
  }
  if (mapping) *(char *)mempcpy(mapping, name, strnlen(name, RUNNING_FILE_SIZE - 1)) = 0;
}

static void map_counters(void) {
  AUTO_FREE char *path = format_string("%s.counters", settings.trace_path);
  size_t size = COUNTER_COUNT * sizeof *counters;
  void *mapping = map_trace_file(path, size, ALLOCATED_COUNTERS_SIZE);
  madvise(mapping, size, MADV_RANDOM); /* avoids the read-ahead of a sparse file */
  counters = mapping;
}

/* Counts a repetition of an event. Returns false if the event is new in this epoch. */
static bool count_repetition(const struct event_counter *counter) {
  if (!counter->count) return false;
  if (counter->epoch != __atomic_load_n(&counters[EPOCH_COUNTER], __ATOMIC_RELAXED)) return false;
  __atomic_fetch_add(counter->count, 1, __ATOMIC_RELAXED);
  return true;
}

/* Returns the index of a new counter, or 0 if all are in use. */
static uint64_t allocate_counter(struct event_counter *counter) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, map_counters);
  uint64_t index = __atomic_fetch_add(&counters[ALLOCATED_COUNTER], 1, __ATOMIC_RELAXED);
  if ((index += FIRST_EVENT_COUNTER) >= COUNTER_COUNT) index = 0;
  *counter = (struct event_counter){counters[EPOCH_COUNTER], index ? &counters[index] : NULL};
  return index;
}

static void write_string_field(FILE *stream, const char *key, const char *value) {
  if (!value) return;
  fprintf(stream, ",\"%s\":\"", key);
  for (const unsigned char *byte = (const unsigned char *)value; *byte; byte++)
    if (*byte < ' ' || *byte == '"' || *byte == '\\')
      fprintf(stream, "\\u%04x", *byte);
    else
      fputc(*byte, stream);
  fputc('"', stream);
}

static void write_integer_field(FILE *stream, const char *key, int value) {
  if (value) fprintf(stream, ",\"%s\":%d", key, value);
}

/* Returns `event` as a JSON object without its closing brace. The caller frees it. */
static char *format_event(const struct event *event) {
  const struct site *site = &event->site;
  char *text;
  size_t size;
  FILE *stream = require_allocation(open_memstream(&text, &size));
  fprintf(stream, "{\"kind\":\"%s\"", event->kind);
  write_integer_field(stream, "code", event->result);
  write_string_field(stream, "check", event->check);
  write_string_field(stream, "message", event->message);
  write_string_field(stream, "kernel", site->kernel);
  if (event->message) write_string_field(stream, "kernel_short_name", site->kernel_short_name);
  write_string_field(stream, "file", site->file);
  write_integer_field(stream, "line", site->line);
  write_string_field(stream, "runtime_file", site->runtime_file);
  if (site->module) {
    write_string_field(stream, "binary", site->module->binary);
    write_integer_field(stream, "fatbin_number", site->module->fatbin_number);
    write_integer_field(stream, "fatbin_count", site->module->fatbin_count);
    write_string_field(stream, "image", site->module->image);
    write_string_field(stream, "coverage", site->module->coverage);
    write_string_field(stream, "ptx", site->module->ptx);
  }
  write_string_field(stream, "worker", getenv("PYTEST_XDIST_WORKER"));
  if (event->message) write_string_field(stream, "test", getenv("PYTEST_CURRENT_TEST"));
  return require_allocation(fclose(stream) ? NULL : text);
}

static void append_event(const char *text, struct event_counter *counter) {
  AUTO_FREE char *line =
      format_string("%s,\"counter\":%d}\n", text, (int)allocate_counter(counter));
  ssize_t size = strlen(line);
  int descriptor = open(settings.trace_path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0 || write(descriptor, line, size) != size || close(descriptor))
    exit_on_trace_error("write", settings.trace_path);
}

/* Records an event of the launch path. A repetition costs no system call and no formatting. */
static void record_counted_event(const char *kind, struct site site,
                                 struct event_counter *counter) {
  if (!settings.trace_path || count_repetition(counter)) return;
  AUTO_FREE char *text = format_event(&(struct event){.kind = kind, .site = site});
  append_event(text, counter);
}

/* Returns `event.result`. */
static CUresult record_event(struct event event) {
  static __thread struct {
    uint64_t hash;
    struct event_counter counter;
  } recent_events[16];
  load_settings();
  if (!settings.trace_path) return event.result;
  AUTO_FREE char *text = format_event(&event);
  uint64_t hash = hash_string(text), index = hash % ARRAY_LENGTH(recent_events);
  if (recent_events[index].hash != hash || !count_repetition(&recent_events[index].counter)) {
    recent_events[index].hash = hash;
    append_event(text, &recent_events[index].counter);
  }
  return event.result;
}

PRINTF_LIKE(2) static CUresult record_message(struct event event, const char *format, ...) {
  char message[MAX_MESSAGE_SIZE];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  event.message = message;
  return record_event(event);
}

#define CHECK_NAME(constant, name) name,
static const char *const check_names[] = {CHECKS(CHECK_NAME)};

/* Each of these takes a printf format and its arguments, and returns the event's result. */
#define REPORT_ERROR(kind, check, result, site, ...)                                               \
  (is_check_enabled(check)                                                                         \
       ? record_error((struct event){kind, check_names[check], NULL, result, site}, __VA_ARGS__)   \
       : (result))
/* An error that can depend on which PTX ran. */
#define REPORT_FAULT(...) REPORT_ERROR("fault", __VA_ARGS__)
/* An error that a real driver returns, whichever PTX ran. */
#define REPORT_REJECTION(...) REPORT_ERROR("rejected", __VA_ARGS__)
#define REPORT_UNSUPPORTED(site, ...)                                                       \
  record_message((struct event){"unsupported", NULL, NULL, CUDA_ERROR_NOT_SUPPORTED, site}, \
                 __VA_ARGS__)

/* The stubs that exports.py generates call this. */
CUresult report_missing_driver_call(const char *name);
CUresult report_missing_driver_call(const char *name) {
  return REPORT_UNSUPPORTED(NO_SITE, "the emulator does not support the driver call %s", name);
}
