/* What the modules in hooks/ need from this library. */

EXPORTED void cudagate_clear_faults(void);
EXPORTED void cudagate_defer_faults_on_free(void);
EXPORTED void *cudagate_get_host_view(const void *pointer, size_t size);
EXPORTED void cudagate_save_cubin_source(const void *cubin, size_t size, const char *ptx);

/* Lets the tests after a fault run. Unlike a device reset, it keeps memory and modules. */
void cudagate_clear_faults(void) {
  LOCK_DRIVER;
  last_error = cudaSuccess;
  wait_for_device(ALL_DEVICES);
  for (int device = 0; device < MAX_DEVICES; device++) clear_fault(&primary_contexts[device]);
  for (CUcontext context = created_contexts; context; context = context->next)
    if (context->pending_fault && context->sticky_error != CUDA_ERROR_INVALID_CONTEXT)
      clear_fault(context);
}

/* With its memory pool off, PyTorch calls cudaFree in destructors, where an error aborts. */
void cudagate_defer_faults_on_free(void) { defers_faults_on_free = is_torch_adapted = true; }

/* Synchronizes, and returns the host memory behind a device range, or null after any error. */
void *cudagate_get_host_view(const void *pointer, size_t size) {
  LOCK_DRIVER;
  if (active_captures) {
    abandon_torch_captures();
    return NULL;
  }
  wait_for_device(ALL_DEVICES);
  return context_depth && cuCtxSynchronize() ? NULL : translate_range((uintptr_t)pointer, size);
}

void cudagate_save_cubin_source(const void *cubin, size_t size, const char *ptx) {
  struct blob_list inputs = {0};
  append_blob(&inputs, ptx, strlen(ptx));
  save_cubin_source(cubin, size, inputs);
}

extern int Py_IsInitialized(void) __attribute__((weak));

/* Restores the hooks in a Python that is started with another path: `PYTHONPATH=src pytest`. */
__attribute__((constructor)) static void add_hooks_to_python_path(void) {
  const char *directory = getenv(VARIABLE("HOOKS")), *path = getenv("PYTHONPATH") ?: "";
  if (!Py_IsInitialized || !directory || starts_with(path, directory)) return;
  AUTO_FREE char *new_path = format_string("%s%s%s", directory, *path ? ":" : "", path);
  setenv("PYTHONPATH", new_path, 1);
}
