/* CUlibrary and CUkernel, which need no context. A library is its module for device 0, and a kernel
   is a function of that module. REQUIRE_FUNCTION maps it to another device's copy. */

static void pop_context_at_scope_end(CUresult *push_error) {
  if (!*push_error) context_depth--;
}

/* Makes a context of `device` current until the call returns. It has no earlier error. */
#define USE_TEMPORARY_CONTEXT(device_number)                               \
  REQUIRE_DEVICE(device_number);                                           \
  struct CUctx_st temporary_context = {.device = device_number};           \
  __attribute__((cleanup(pop_context_at_scope_end))) CUresult push_error = \
      push_context(&temporary_context);                                    \
  if (push_error) return push_error

static CUresult convert_to_library(CUmodule module, CUlibrary *library) {
  module->device_modules = allocate_zeroed(MAX_DEVICES * sizeof *module->device_modules);
  module->device_modules[0] = module;
  return SET_OUTPUT(library, (CUlibrary)module);
}

API cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *jit_options,
                      void **jit_values, unsigned jit_option_count, CUlibraryOption *options,
                      void **values, unsigned option_count) {
  USE_TEMPORARY_CONTEXT(0);
  CUmodule module;
  return cuModuleLoadDataEx(&module, image, jit_option_count, jit_options, jit_values)
             ?: convert_to_library(module, library);
}

API cuLibraryLoadFromFile(CUlibrary *library, const char *path, CUjit_option *jit_options,
                          void **jit_values, unsigned jit_option_count, CUlibraryOption *options,
                          void **values, unsigned option_count) {
  USE_TEMPORARY_CONTEXT(0);
  CUmodule module;
  return cuModuleLoad(&module, path) ?: convert_to_library(module, library);
}

#define REQUIRE_LIBRARY(library)                                                            \
  if (!library || ((CUmodule)library)->is_unloaded || !((CUmodule)library)->device_modules) \
  return CUDA_ERROR_INVALID_HANDLE

API cuLibraryUnload(CUlibrary library) {
  USE_TEMPORARY_CONTEXT(0);
  REQUIRE_LIBRARY(library);
  for (int device = 0; device < MAX_DEVICES; device++)
    cuModuleUnload(((CUmodule)library)->device_modules[device]);
  return CUDA_SUCCESS;
}

API cuLibraryGetModule(CUmodule *module, CUlibrary library) {
  REQUIRE_CONTEXT;
  REQUIRE_LIBRARY(library);
  return SET_OUTPUT(module, select_device_module((CUmodule)library));
}

API cuLibraryGetGlobal(CUdeviceptr *address, size_t *size, CUlibrary library, const char *name) {
  CUmodule module;
  return cuLibraryGetModule(&module, library) ?: cuModuleGetGlobal_v2(address, size, module, name);
}

API cuLibraryGetManaged(CUdeviceptr *address, size_t *size, CUlibrary library, const char *name) {
  USE_TEMPORARY_CONTEXT(0);
  return cuLibraryGetGlobal(address, size, library, name);
}

API cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
  USE_TEMPORARY_CONTEXT(0);
  return cuModuleGetFunction((CUfunction *)kernel, (CUmodule)library, name);
}

API cuLibraryGetKernelCount(unsigned *kernel_count, CUlibrary library) {
  USE_TEMPORARY_CONTEXT(0);
  return cuModuleGetFunctionCount(kernel_count, (CUmodule)library);
}

API cuLibraryEnumerateKernels(CUkernel *kernels, unsigned capacity, CUlibrary library) {
  USE_TEMPORARY_CONTEXT(0);
  return cuModuleEnumerateFunctions((CUfunction *)kernels, capacity, (CUmodule)library);
}

API cuKernelGetFunction(CUfunction *output, CUkernel kernel) {
  CUfunction function = (CUfunction)kernel;
  REQUIRE_FUNCTION(function);
  return SET_OUTPUT(output, function);
}

API cuKernelGetLibrary(CUlibrary *library, CUkernel kernel) {
  USE_TEMPORARY_CONTEXT(0);
  return cuFuncGetModule((CUmodule *)library, (CUfunction)kernel);
}

API cuKernelGetName(const char **name, CUkernel kernel) {
  USE_TEMPORARY_CONTEXT(0);
  return cuFuncGetName(name, (CUfunction)kernel);
}

API cuKernelGetParamInfo(CUkernel kernel, size_t index, size_t *offset, size_t *size) {
  USE_TEMPORARY_CONTEXT(0);
  return cuFuncGetParamInfo((CUfunction)kernel, index, offset, size);
}

API cuKernelGetAttribute(int *value, CUfunction_attribute attribute, CUkernel kernel,
                         CUdevice device) {
  USE_TEMPORARY_CONTEXT(device);
  return cuFuncGetAttribute(value, attribute, (CUfunction)kernel);
}

API cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                         CUdevice device) {
  USE_TEMPORARY_CONTEXT(device);
  return cuFuncSetAttribute((CUfunction)kernel, attribute, value);
}

API cuKernelSetCacheConfig(CUkernel kernel, CUfunc_cache preference, CUdevice device) {
  USE_TEMPORARY_CONTEXT(device);
  return cuFuncSetCacheConfig((CUfunction)kernel, preference);
}
