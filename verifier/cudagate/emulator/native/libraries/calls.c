/* The state of the current call, its errors, and the lookup of the installed library. */

#define ARRAY_LENGTH(array) (sizeof(array) / sizeof *(array))
#define PRINTF_LIKE(index) __attribute__((format(printf, index, index + 1)))
#define MESSAGE_SIZE 500

struct library {
  const char *name;
  const char *probe_symbol; /* a call that only the installed library defines */
  int initialization_status, execution_status, unsupported_status, invalid_handle_status;
  int (*convert_status)(int status); /* may be null */
};

struct buffer {
  struct buffer *next;
  _Alignas(16) char data[];
};

/* The driver's lock protects this. */
static struct {
  const struct library *library;
  const char *name;
  struct library_machine machine;
  void *stream;
  jmp_buf exit_point;
  int status;
  bool has_operation;                    /* it has enqueued work in `stream` */
  bool is_synchronous;                   /* it returns a result to the host */
  bool has_device_scalars;               /* cuBLAS's pointer mode */
  bool has_computed;                     /* it has written a result */
  char uninitialized_read[MESSAGE_SIZE]; /* describes the first one; otherwise empty */
  struct buffer *buffers;
} call;

/* Returns `format` after the name of the call. The next use overwrites the result. */
PRINTF_LIKE(1) static const char *format_message(const char *format, ...) {
  static char message[2 * MESSAGE_SIZE];
  int length = sprintf(message, "%s ", call.name);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + length, sizeof message - length, format, arguments);
  va_end(arguments);
  return message;
}

static void start_call(const struct library *library, const char *name) {
  call.machine = enter_library();
  call.library = library;
  call.name = name;
  call.stream = NULL;
  call.status = call.uninitialized_read[0] = 0;
  call.has_operation = call.is_synchronous = call.has_computed = call.has_device_scalars = false;
}

/* Frees the buffers that were allocated after `last_kept_buffer`. */
static void free_buffers(struct buffer *last_kept_buffer) {
  for (struct buffer *buffer; (buffer = call.buffers) != last_kept_buffer; free(buffer))
    call.buffers = buffer->next;
}

static int finish_call(void) {
  int status = call.status;
  if (call.has_operation && !end_library_operation(call.stream, call.is_synchronous))
    status = call.library->execution_status;
  if (status && call.library->convert_status) status = call.library->convert_status(status);
  if (call.has_computed) record_library_call(call.name);
  free_buffers(NULL);
  leave_library();
  return status;
}

/* A call starts with this, and ends with `return finish_call()` or with `exit_call`. */
#define BEGIN_CALL(library, name) \
  start_call(library, name);      \
  if (_setjmp(call.exit_point)) return finish_call()

static _Noreturn void exit_call(int status) {
  call.status = status;
  _longjmp(call.exit_point, 1);
}

static void require(bool condition, int status) {
  if (!condition) exit_call(status);
}

static _Noreturn void exit_unsupported(const char *message) {
  report_library_unsupported(message);
  exit_call(call.library->unsupported_status);
}

/* Call this before the first access to device memory, unless `submit_job` runs the access. */
static void start_operation(void) {
  require(prepare_library_context(), call.library->execution_status);
  if (is_library_stream_capturing(call.stream)) {
    if (!call.is_synchronous)
      exit_unsupported(format_message("cannot be captured on the emulator"));
    end_library_operation(call.stream, true); /* invalidates the capture */
    exit_call(call.library->execution_status);
  }
  call.has_operation = begin_library_operation(call.stream, call.name);
  require(call.has_operation, call.library->execution_status);
}

static _Noreturn void exit_rejected(int status, const char *message) {
  report_library_rejection(message);
  exit_call(status);
}

/* As with a kernel, an asynchronous call succeeds and the next synchronization fails. */
static _Noreturn void exit_faulted(enum check_kind check, int result, const char *message) {
  report_library_fault(check, result, message);
  exit_call(call.is_synchronous ? call.library->execution_status : 0);
}

static void *require_memory(void *memory) {
  if (!memory) exit_unsupported(format_message("needs more host memory than is available"));
  return memory;
}

/* Returns zeroed memory that lasts until the call returns. */
static void *allocate_buffer(size_t count, size_t element_size) {
  bool is_too_large = count > (SIZE_MAX / 2) / element_size;
  struct buffer *buffer =
      require_memory(is_too_large ? NULL : calloc(1, sizeof *buffer + count * element_size));
  buffer->next = call.buffers;
  return (call.buffers = buffer)->data;
}

struct binary_search {
  int remaining_count;
  const char *path;
};

static int visit_binary(struct dl_phdr_info *binary, size_t size, void *data) {
  struct binary_search *search = data;
  search->path = binary->dlpi_name;
  return !search->remaining_count--;
}

/* Returns a dlopen handle of the loaded binary at `path` if it or a dependency has the library. */
static void *open_if_installed(const char *path) {
  void *binary = dlopen(*path ? path : NULL, RTLD_LAZY | RTLD_NOLOAD);
  if (binary && dlsym(binary, call.library->probe_symbol)) return binary;
  if (binary) dlclose(binary);
  dlerror(); /* a failed lookup is not the caller's error */
  return NULL;
}

/* Returns a dlopen handle that resolves the installed library's symbols, or null. It prefers the
   library that the binary at `caller` links. */
static void *find_installed_library(const void *caller) {
  Dl_info info;
  void *binary = caller && dladdr(caller, &info) ? open_if_installed(info.dli_fname) : NULL;
  for (int index = 0; !binary; index++) {
    struct binary_search search = {index};
    if (!dl_iterate_phdr(visit_binary, &search)) break;
    binary = open_if_installed(search.path);
  }
  return binary;
}

/* Without the emulator, a program that does not link the library fails with an undefined symbol. */
static void *require_installed_library(const void *caller) {
  void *binary = find_installed_library(caller);
  if (binary) return binary;
  exit_rejected(call.library->initialization_status,
                format_message("is an undefined symbol without the emulator: the process has not "
                               "loaded %s. Link the library",
                               call.library->name));
}

/* The header of each handle. It is preceded by zeros, which an installed library reads as an
   uninitialized handle if it gets one through a call that library_calls.txt lacks. */
#define HANDLE_PADDING 16384
struct handle {
  char padding[HANDLE_PADDING];
  struct handle *next;
  const struct library *library;
  void *stream;
};

static struct handle *live_handles;

static void *create_handle(size_t size) {
  require(prepare_library_context(), call.library->initialization_status);
  struct handle *handle = require_memory(calloc(1, size));
  handle->library = call.library;
  handle->next = live_handles;
  return live_handles = handle;
}

/* Returns the link of `live_handles` that points to `handle`. */
static struct handle **find_handle_link(const void *handle) {
  require(handle, call.library->invalid_handle_status);
  for (struct handle **link = &live_handles; *link; link = &(*link)->next)
    if (*link == handle && (*link)->library == call.library) return link;
  report_library_fault(KIND_INVALID_HANDLE, 0,
                       format_message("got a handle that was destroyed or never created"));
  exit_call(call.library->invalid_handle_status);
}

static void use_handle(const void *handle) { call.stream = (*find_handle_link(handle))->stream; }

static void destroy_handle(void *handle) {
  *find_handle_link(handle) = ((struct handle *)handle)->next;
  free(handle);
}
