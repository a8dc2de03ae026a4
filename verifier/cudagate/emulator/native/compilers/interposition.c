/* Locates NVIDIA's compiler libraries, whose calls nvrtc.c and nvjitlink.c wrap.

   A process can load several versions of one library. dlsym therefore returns a different wrapper
   for each, which has the library's index. A call that the loader bound is resolved by its caller.
 */

#define FOR_EACH_LIBRARY_INDEX(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7)

static void *compiler_libraries[8]; /* dlopen handles, which are never closed */

/* nvJitLink has only versioned names before CUDA 12.3. */
static void *find_compiler_function(void *library, const char *name) {
  AUTO_FREE char *versioned_name = format_string("__%s_12_0", name);
  void *function = get_system_dlsym()(library, name) ?: get_system_dlsym()(library, versioned_name);
  dlerror();
  return function;
}

#define CALL_COMPILER(library, name, ...) \
  ((int (*)())find_compiler_function(library, #name))(__VA_ARGS__)

/* Returns the library that defines `name`, which must not be a wrapped call, or null. With
   RTLD_DEFAULT as `scope`, the dependencies of the binary at `caller_address` are searched first.
 */
static void *open_compiler_library(void *scope, const char *name, const void *caller_address) {
  const char *caller_path = scope == RTLD_DEFAULT ? find_binary_path(caller_address) : NULL;
  void *caller = caller_path ? dlopen(caller_path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
  void *function = caller ? find_compiler_function(caller, name) : NULL;
  if (caller) dlclose(caller);
  const char *path = find_binary_path(function ?: find_compiler_function(scope, name));
  return path ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

/* Returns the index of `library` in `compiler_libraries`, or -1 if that is full. */
static int register_compiler_library(void *library) {
  for (size_t index = 0; index < ARRAY_LENGTH(compiler_libraries); index++) {
    void *previous = __sync_val_compare_and_swap(&compiler_libraries[index], NULL, library);
    if (!previous || previous == library) return index;
  }
  return -1;
}
