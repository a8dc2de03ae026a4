/* Records errors, with what may excuse them: a waiver, or host code that reads a recoverable one.
 */

static bool matches_glob(const char *pattern, const char *text) {
  return text && (!strcmp(pattern, text) || !fnmatch(pattern, text, 0));
}

/* A kernel matches by its mangled name, its declaration, or its name without any arguments. */
static bool matches_kernel(const char *pattern, struct site site) {
  const char *declaration = site.kernel_short_name ?: "";
  size_t length = 0;
  while (declaration[length] && (!strchr("<(", declaration[length]) ||
                                 starts_with(declaration + length, "(anonymous namespace)")))
    length++;
  AUTO_FREE char *name = require_allocation(strndup(declaration, length));
  return matches_glob(pattern, site.kernel) || matches_glob(pattern, declaration) ||
         matches_glob(pattern, name);
}

/* A pattern matches the binary's whole path, or the part after any slash. */
static bool matches_binary(const char *pattern, struct site site) {
  AUTO_FREE char *suffix_pattern = format_string("*/%s", pattern);
  const char *path = site.module && site.module->binary ? site.module->binary : "";
  return matches_glob(pattern, path) || matches_glob(suffix_pattern, path);
}

/* `settings.waivers` has three lines for each waiver: its check, its kernel and its binary. */
static bool is_waived(const struct event *event) {
  AUTO_FREE char *text = require_allocation(strdup(settings.waivers ?: ""));
  for (char *rest = text; rest;) {
    const char *check = strsep(&rest, "\n"), *kernel = strsep(&rest, "\n");
    const char *binary = strsep(&rest, "\n");
    if (binary && !strcmp(check, event->check) && matches_kernel(kernel, event->site) &&
        matches_binary(binary, event->site))
      return true;
  }
  return false;
}

/* The latest recoverable error of this thread, until the host code reads it. */
static __thread struct {
  CUresult result;
  struct site site;
  char message[MAX_MESSAGE_SIZE];
} unread_error;

/* These errors refuse one call, and leave the context usable. */
static bool is_recoverable(CUresult result) {
  return result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_INVALID_HANDLE ||
         (result >= CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED &&
          result <= CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD) ||
         result == CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
}

PRINTF_LIKE(2) static CUresult record_error(struct event event, const char *format, ...) {
  char message[MAX_MESSAGE_SIZE];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  event.message = message;
  if (is_waived(&event)) {
    event.kind = "waived";
  } else if (is_recoverable(event.result)) {
    unread_error.result = event.result;
    unread_error.site = (struct site){.kernel = event.site.kernel};
    strcpy(unread_error.message, message);
  }
  return record_event(event);
}

/* Call this when the host code retrieves the last error, or asks for an error's name or text. */
static void acknowledge_error(void) {
  if (!unread_error.result) return;
  record_event((struct event){"handled", NULL, unread_error.message, unread_error.result,
                              unread_error.site});
  unread_error.result = CUDA_SUCCESS;
}
