/* The stubs that exports.py generates for cuda/library_calls.txt call this. */

int report_missing_library_call(const char *name) {
  BEGIN_CALL(!strncmp(name, "cudnn", 5)   ? &CUDNN
             : !strncmp(name, "cufft", 5) ? &CUFFT
                                          : &CUBLAS,
             name);
  void *binary = call.library == &CUDNN && !cudnn.binary ? find_installed_library(NULL) : NULL;
  if (binary) identify_cudnn(binary); /* its version decides the status */
  exit_unsupported(format_message("is a call of %s that the emulator lacks", call.library->name));
}
