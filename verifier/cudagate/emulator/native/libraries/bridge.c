/* The driver's side of bridge.h. This file is a part of libcuda.c. */
#include "bridge.h"

struct library_machine enter_library(void) {
  lock_driver();
  load_settings();
  return (struct library_machine){machine.arch, machine.cuda, machine.driver,
                                  context_depth ? get_current_context()->device : 0};
}

void leave_library(void) { unlock_driver(); }

bool prepare_library_context(void) {
  if (!is_initialized && cuInit(0)) return false;
  if (!context_depth) select_device(0);
  return !get_current_context()->sticky_error;
}

bool is_library_stream_capturing(void *handle) {
  CUstream stream = handle;
  return active_captures && !resolve_stream(&stream, NO_SITE) && stream->capture;
}

bool capture_library_call(void *handle, void (*run)(const void *data, void *stream),
                          const void *data, size_t size) {
  CUstream stream = handle;
  if (resolve_work_stream(&stream, NO_SITE)) return false;
  struct node_work work = begin_work(CU_GRAPH_NODE_TYPE_KERNEL);
  work.kernel.run_library_call = run;
  work.payload = create_payload(data, size);
  return !capture_work(work, stream);
}

bool begin_library_operation(void *handle, const char *name) {
  CUstream stream = handle;
  if (resolve_work_stream(&stream, NO_SITE)) return false;
  begin_operation(stream, name, NULL);
  unprotect_pages();
  return true;
}

void record_library_access(uint64_t address, uint64_t size, bool is_write) {
  record_range_access(address, size, is_write ? ACCESS_WRITE : ACCESS_READ);
}

bool end_library_operation(void *stream, bool should_wait) {
  report_conflicts();
  protect_pages();
  return !should_wait || !cuStreamSynchronize(stream);
}

void record_library_call(const char *description) {
  record_event((struct event){.kind = "library", .message = description});
}

void report_library_fault(enum check_kind check, int pending_result, const char *message) {
  (void)REPORT_FAULT(check, (CUresult)pending_result, NO_SITE, "%s", message);
  CUcontext context = get_current_context();
  if (context && !context->pending_fault) context->pending_fault = pending_result;
}

void report_library_rejection(const char *message) {
  (void)REPORT_REJECTION(KIND_NO_KERNEL_IMAGE, CUDA_ERROR_NO_BINARY_FOR_GPU, NO_SITE, "%s",
                         message);
}

void report_library_unsupported(const char *message) { REPORT_UNSUPPORTED(NO_SITE, "%s", message); }

void *open_cpu_library(const char *name, char *reason, size_t reason_size) {
  AUTO_FREE char *link_path = format_string("%s/cpu_libraries/%s", settings.cache_directory, name);
  AUTO_FREE char *reply = access(link_path, F_OK) && settings.server_name
                              ? send_request("cpu_library", name, strlen(name))
                              : NULL;
  AUTO_FREE char *path = realpath(link_path, NULL); /* for the $ORIGIN of its dependencies */
  /* The program may have another build of the library. AddressSanitizer forbids this flag. */
  int binding = dlsym(RTLD_DEFAULT, "__asan_init") ? 0 : RTLD_DEEPBIND;
  void *library = path ? dlopen(path, RTLD_NOW | binding) : NULL;
  if (!library)
    snprintf(reason, reason_size, "%s",
             path ? dlerror() : reply ?: "only the machine that runs cudagate has it");
  return library;
}
