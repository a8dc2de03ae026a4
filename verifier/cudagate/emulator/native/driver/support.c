/* Host memory, strings and files. */

#define EXIT_INTERNAL_ERROR 70
#define ARRAY_LENGTH(array) (sizeof(array) / sizeof *(array))
#define PRINTF_LIKE(index) __attribute__((format(printf, index, index + 1)))
#define SET_OUTPUT(pointer, value) \
  ((pointer) ? (*(pointer) = (value), CUDA_SUCCESS) : CUDA_ERROR_INVALID_VALUE)

#define RETURN_IF_ERROR(expression)            \
  do {                                         \
    const CUresult first_error = (expression); \
    if (first_error) return first_error;       \
  } while (0)

/* Frees a pointer variable when it leaves its scope. */
#define AUTO_FREE __attribute__((cleanup(free_variable)))
static void free_variable(void *variable) { free(*(void **)variable); }

/* Exits with `errno`. Continuing could lose the event that fails a test. */
static _Noreturn void exit_on_system_error(const char *action, const char *object) {
  fprintf(stderr, "cudagate: the emulator cannot %s %s: %s\n", action, object, strerror(errno));
  _exit(EXIT_INTERNAL_ERROR);
}

static void *require_allocation(void *memory) {
  if (!memory) exit_on_system_error("allocate", "host memory");
  return memory;
}

static void *allocate_zeroed(size_t size) { return require_allocation(calloc(1, size ?: 1)); }

/* The caller frees the result. */
PRINTF_LIKE(1) static char *format_string(const char *format, ...) {
  char *text;
  va_list arguments;
  va_start(arguments, format);
  int length = vasprintf(&text, format, arguments);
  va_end(arguments);
  return require_allocation(length < 0 ? NULL : text);
}

static bool starts_with(const char *text, const char *prefix) {
  return !strncmp(text, prefix, strlen(prefix));
}

/* Returns the 64-bit FNV-1a hash of `text`. */
static uint64_t hash_string(const char *text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (; *text; text++) hash = (hash ^ (uint8_t)*text) * 0x100000001b3;
  return hash;
}

/* Reads a little-endian integer of `size` bytes from an unaligned `address`. */
static uint64_t read_integer(const void *address, unsigned size) {
  uint64_t value = 0;
  memcpy(&value, address, size);
  return value;
}

/* Reads `descriptor` to its end and closes it. The result has a NUL after its `size` bytes. */
static char *read_and_close(int descriptor, size_t *size) {
  size_t capacity = 4096;
  char *data = allocate_zeroed(capacity);
  ssize_t count;
  *size = 0;
  while ((count = TEMP_FAILURE_RETRY(read(descriptor, data + *size, capacity - *size - 1))) > 0)
    if ((*size += count) == capacity - 1) data = require_allocation(realloc(data, capacity *= 2));
  close(descriptor);
  data[*size] = 0;
  return data;
}

/* Returns null if `path` cannot be opened. */
static char *read_file(const char *path, size_t *size) {
  int descriptor = open(path, O_RDONLY | O_CLOEXEC);
  return descriptor < 0 ? NULL : read_and_close(descriptor, size);
}

/* Returns the path of the loaded binary that contains `address`, or null. */
static const char *find_binary_path(const void *address) {
  Dl_info info;
  return dladdr(address, &info) ? info.dli_fname : NULL;
}

typedef void *dlsym_function(void *handle, const char *name);

/* Returns the C library's dlsym, which runtime/dlsym.c interposes. */
static dlsym_function *get_system_dlsym(void) {
  static dlsym_function *function;
#ifdef __x86_64__
  if (!function) function = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
#else
  if (!function) function = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17");
#endif
  return function;
}
