/* Saves the inputs of each cubin that a program gets from nvJitLink.

   nvJitLink converts LTO IR to PTX only with the option -ptx, and then makes no cubin. So a link
   with -lto runs twice. exports.py adds the versioned names of these calls. */

#define NVJITLINK_ERROR_INTERNAL 6
#define NVJITLINK_ERROR_NULL_INPUT 10
#define NVJITLINK_INPUT_LTOIR 3
#define NVJITLINK_UNWRAPPED_CALL "nvJitLinkComplete"

static struct jit_link {
  void *handle, *library;
  char **ptx_options; /* the program's options and -ptx; null without -lto */
  uint32_t ptx_option_count;
  void *ptx_handle;        /* the link of the LTO IR; null if there is none */
  struct blob_list inputs; /* those that have no LTO IR */
  bool is_saved;
  struct jit_link *next;
} *jit_links;

/* Returns the list pointer that points to the link of `handle`, or to null. */
static struct jit_link **find_jit_link_pointer(void *handle) {
  struct jit_link **pointer = &jit_links;
  while (*pointer && (*pointer)->handle != handle) pointer = &(*pointer)->next;
  return pointer;
}

static struct jit_link *find_jit_link(void *handle) {
  LOCK_DRIVER;
  return *find_jit_link_pointer(handle);
}

#define REQUIRE_JIT_LINK(handle)                 \
  struct jit_link *link = find_jit_link(handle); \
  if (!link) return NVJITLINK_ERROR_NULL_INPUT

static bool has_option(const char **options, uint32_t option_count, const char *option) {
  while (option_count--)
    if (!strcmp(options[option_count], option)) return true;
  return false;
}

static int create_jit_link(void *library, void **handle, uint32_t option_count,
                           const char **options) {
  if (!library) return NVJITLINK_ERROR_INTERNAL;
  int result = CALL_COMPILER(library, nvJitLinkCreate, handle, option_count, options);
  if (!handle) return result;
  /* A failed call also returns a handle, which has the error log and must be destroyed. */
  struct jit_link *link = allocate_zeroed(sizeof *link);
  if (!result && has_option(options, option_count, "-lto") &&
      !has_option(options, option_count, "-ptx")) {
    link->ptx_option_count = option_count + 1;
    link->ptx_options = allocate_zeroed(link->ptx_option_count * sizeof *options);
    for (uint32_t index = 0; index <= option_count; index++)
      link->ptx_options[index] = format_string("%s", index ? options[index - 1] : "-ptx");
  }
  LOCK_DRIVER;
  link->handle = *handle, link->library = library, link->next = jit_links;
  jit_links = link;
  return result;
}

EXPORTED int nvJitLinkCreate(void **handle, uint32_t option_count, const char **options) {
  void *library =
      open_compiler_library(RTLD_DEFAULT, NVJITLINK_UNWRAPPED_CALL, __builtin_return_address(0));
  return create_jit_link(library, handle, option_count, options);
}

/* Adds an input to the link with -ptx in `*handle`, which it creates if that is null. */
static int add_lto_input(const struct jit_link *link, void **handle, int type, const void *data,
                         size_t size) {
  if (!*handle)
    CALL_COMPILER(link->library, nvJitLinkCreate, handle, link->ptx_option_count,
                  link->ptx_options);
  return CALL_COMPILER(link->library, nvJitLinkAddData, *handle, type, data, size, "input");
}

/* A fatbin or an object can contain LTO IR. A link with -ptx fails for an input that has none. */
static bool has_lto_ir(const struct jit_link *link, int type, const void *data, size_t size) {
  if (type == NVJITLINK_INPUT_LTOIR) return true;
  void *handle = NULL;
  int result = add_lto_input(link, &handle, type, data, size)
                   ?: CALL_COMPILER(link->library, nvJitLinkComplete, handle);
  CALL_COMPILER(link->library, nvJitLinkDestroy, &handle);
  return !result;
}

static void record_link_input(struct jit_link *link, int type, const void *data, size_t size) {
  if (!link->ptx_options || !has_lto_ir(link, type, data, size) ||
      add_lto_input(link, &link->ptx_handle, type, data, size))
    append_blob(&link->inputs, data, size);
}

EXPORTED int nvJitLinkAddData(void *handle, int type, const void *data, size_t size,
                              const char *name) {
  REQUIRE_JIT_LINK(handle);
  int result = CALL_COMPILER(link->library, nvJitLinkAddData, handle, type, data, size, name);
  if (!result) record_link_input(link, type, data, size);
  return result;
}

EXPORTED int nvJitLinkAddFile(void *handle, int type, const char *path) {
  REQUIRE_JIT_LINK(handle);
  int result = CALL_COMPILER(link->library, nvJitLinkAddFile, handle, type, path);
  size_t size;
  AUTO_FREE char *data = result ? NULL : read_file(path, &size);
  if (data) record_link_input(link, type, data, size);
  return result;
}

/* Adds the PTX of the LTO inputs to `link->inputs`. Returns false if nvJitLink produces none. */
static bool append_lto_ptx(struct jit_link *link) {
  size_t size;
  if (CALL_COMPILER(link->library, nvJitLinkComplete, link->ptx_handle) ||
      CALL_COMPILER(link->library, nvJitLinkGetLinkedPtxSize, link->ptx_handle, &size))
    return false;
  AUTO_FREE char *ptx = allocate_zeroed(size + 1);
  if (CALL_COMPILER(link->library, nvJitLinkGetLinkedPtx, link->ptx_handle, ptx)) return false;
  append_blob(&link->inputs, ptx, size);
  return true;
}

EXPORTED int nvJitLinkGetLinkedCubin(void *handle, void *cubin) {
  REQUIRE_JIT_LINK(handle);
  size_t size;
  int result = CALL_COMPILER(link->library, nvJitLinkGetLinkedCubin, handle, cubin);
  if (result || link->is_saved ||
      CALL_COMPILER(link->library, nvJitLinkGetLinkedCubinSize, handle, &size))
    return result;
  link->is_saved = true;
  if (!link->ptx_handle || append_lto_ptx(link)) {
    save_cubin_source(cubin, size, link->inputs);
    link->inputs = (struct blob_list){0};
  }
  return result;
}

EXPORTED int nvJitLinkDestroy(void **handle) {
  LOCK_DRIVER;
  struct jit_link **pointer = find_jit_link_pointer(handle ? *handle : NULL);
  AUTO_FREE struct jit_link *link = *pointer;
  if (!link) return NVJITLINK_ERROR_NULL_INPUT;
  *pointer = link->next;
  free(link->inputs.data);
  while (link->ptx_option_count) free(link->ptx_options[--link->ptx_option_count]);
  free(link->ptx_options);
  if (link->ptx_handle) CALL_COMPILER(link->library, nvJitLinkDestroy, &link->ptx_handle);
  return CALL_COMPILER(link->library, nvJitLinkDestroy, handle);
}

#define DEFINE_NVJITLINK_WRAPPER(index)                                                     \
  static int create_jit_link_##index(void **handle, uint32_t count, const char **options) { \
    return create_jit_link(compiler_libraries[index], handle, count, options);              \
  }
FOR_EACH_LIBRARY_INDEX(DEFINE_NVJITLINK_WRAPPER)

/* Returns the result of `dlsym(scope, name)` for a call that this file wraps. */
static void *find_nvjitlink_wrapper(void *scope, const char *name, const void *caller_address) {
#define NVJITLINK_WRAPPER(index) create_jit_link_##index,
  static void *const create_wrappers[] = {FOR_EACH_LIBRARY_INDEX(NVJITLINK_WRAPPER)};
  void *library = open_compiler_library(scope, NVJITLINK_UNWRAPPED_CALL, caller_address);
  void *function = library ? get_system_dlsym()(library, name) : NULL;
  int index = function ? register_compiler_library(library) : -1;
  if (index < 0) return function;
  return strstr(name, "Create") ? create_wrappers[index] : find_export(name);
}
