/* Saves the PTX of each cubin that a program gets from NVRTC. */

#define NVRTC_ERROR_INTERNAL_ERROR 11
#define NVRTC_UNWRAPPED_CALL "nvrtcVersion"

static int get_nvrtc_cubin(void *library, void *program, char *cubin) {
  if (!library) return NVRTC_ERROR_INTERNAL_ERROR;
  size_t cubin_size, ptx_size;
  int result = CALL_COMPILER(library, nvrtcGetCUBIN, program, cubin);
  if (result || CALL_COMPILER(library, nvrtcGetCUBINSize, program, &cubin_size) ||
      CALL_COMPILER(library, nvrtcGetPTXSize, program, &ptx_size))
    return result;
  AUTO_FREE char *ptx = allocate_zeroed(ptx_size);
  if (CALL_COMPILER(library, nvrtcGetPTX, program, ptx)) return result;
  struct blob_list inputs = {0};
  append_blob(&inputs, ptx, ptx_size);
  save_cubin_source(cubin, cubin_size, inputs);
  return result;
}

EXPORTED int nvrtcGetCUBIN(void *program, char *cubin) {
  void *library =
      open_compiler_library(RTLD_DEFAULT, NVRTC_UNWRAPPED_CALL, __builtin_return_address(0));
  return get_nvrtc_cubin(library, program, cubin);
}

#define DEFINE_NVRTC_WRAPPER(index)                                    \
  static int get_nvrtc_cubin_##index(void *program, char *cubin) {     \
    return get_nvrtc_cubin(compiler_libraries[index], program, cubin); \
  }
FOR_EACH_LIBRARY_INDEX(DEFINE_NVRTC_WRAPPER)

/* Returns the result of `dlsym(scope, "nvrtcGetCUBIN")`. */
static void *find_nvrtc_wrapper(void *scope, const void *caller_address) {
#define NVRTC_WRAPPER(index) get_nvrtc_cubin_##index,
  static void *const wrappers[] = {FOR_EACH_LIBRARY_INDEX(NVRTC_WRAPPER)};
  void *library = open_compiler_library(scope, NVRTC_UNWRAPPED_CALL, caller_address);
  void *function = library ? find_compiler_function(library, "nvrtcGetCUBIN") : NULL;
  int index = function ? register_compiler_library(library) : -1;
  return index < 0 ? function : wrappers[index];
}
