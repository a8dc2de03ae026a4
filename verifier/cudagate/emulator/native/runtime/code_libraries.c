/* The runtime's libraries and kernel handles, which are the driver's. Headers before CUDA 12.8 do
   not have their types. */

VERSIONED_RUNTIME_API(cudaLibraryLoadData, CUlibrary *library, const void *image,
                      CUjit_option *jit_options, void **jit_values, unsigned jit_option_count) {
  ENTER_DRIVER;
  return convert_result(
      cuLibraryLoadData(library, image, jit_options, jit_values, jit_option_count, NULL, NULL, 0));
}

VERSIONED_RUNTIME_API(cudaLibraryLoadFromFile, CUlibrary *library, const char *path,
                      CUjit_option *jit_options, void **jit_values, unsigned jit_option_count) {
  ENTER_DRIVER;
  return convert_result(cuLibraryLoadFromFile(library, path, jit_options, jit_values,
                                              jit_option_count, NULL, NULL, 0));
}

VERSIONED_RUNTIME_API(cudaLibraryUnload, CUlibrary library) {
  ENTER_DRIVER;
  return convert_result(cuLibraryUnload(library));
}

VERSIONED_RUNTIME_API(cudaLibraryGetKernel, CUkernel *kernel, CUlibrary library, const char *name) {
  ENTER_DRIVER;
  return convert_result(cuLibraryGetKernel(kernel, library, name));
}

VERSIONED_RUNTIME_API(cudaLibraryGetKernelCount, unsigned *kernel_count, CUlibrary library) {
  ENTER_DRIVER;
  return convert_result(cuLibraryGetKernelCount(kernel_count, library));
}

VERSIONED_RUNTIME_API(cudaLibraryEnumerateKernels, CUkernel *kernels, unsigned capacity,
                      CUlibrary library) {
  ENTER_DRIVER;
  return convert_result(cuLibraryEnumerateKernels(kernels, capacity, library));
}

VERSIONED_RUNTIME_API(cudaLibraryGetGlobal, CUdeviceptr *address, size_t *size, CUlibrary library,
                      const char *name) {
  ENTER_CONTEXT;
  return convert_result(cuLibraryGetGlobal(address, size, library, name));
}

VERSIONED_RUNTIME_API(cudaLibraryGetManaged, CUdeviceptr *address, size_t *size, CUlibrary library,
                      const char *name) {
  ENTER_DRIVER;
  return convert_result(cuLibraryGetManaged(address, size, library, name));
}

VERSIONED_RUNTIME_API(cudaKernelSetAttributeForDevice, CUkernel kernel,
                      CUfunction_attribute attribute, int value, int device) {
  ENTER_DEVICE(device);
  return convert_result(cuKernelSetAttribute(attribute, value, kernel, device));
}

VERSIONED_RUNTIME_API(cudaGetFuncBySymbol, CUfunction *output, const void *stub) {
  ENTER_FUNCTION(stub);
  return SET_RUNTIME_OUTPUT(output, function);
}

VERSIONED_RUNTIME_API(cudaGetKernel, CUfunction *output, const void *stub) {
  return versioned_cudaGetFuncBySymbol(output, stub);
}
