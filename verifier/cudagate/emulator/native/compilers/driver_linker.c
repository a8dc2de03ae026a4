/* The driver's linker. Its result is PTX, which link_inputs.py links, in place of a cubin. */

struct CUlinkState_st {
  struct blob_list inputs;
  struct record result;
  char *error_log;
  size_t error_log_size;
};

API cuLinkCreate_v2(unsigned option_count, CUjit_option *options, void **values,
                    CUlinkState *output) {
  REQUIRE_CONTEXT;
  if (!output || (option_count && !(options && values))) return CUDA_ERROR_INVALID_VALUE;
  CUlinkState state = *output = allocate_zeroed(sizeof *state);
  for (unsigned index = 0; index < option_count; index++) {
    if (options[index] == CU_JIT_ERROR_LOG_BUFFER) state->error_log = values[index];
    if (options[index] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
      state->error_log_size = (unsigned)(uintptr_t)values[index];
  }
  return CUDA_SUCCESS;
}

API cuLinkAddData_v2(CUlinkState state, CUjitInputType type, void *data, size_t size,
                     const char *name, unsigned option_count, CUjit_option *options,
                     void **values) {
  if (!state) return CUDA_ERROR_INVALID_HANDLE;
  if (!data || !size) return CUDA_ERROR_INVALID_VALUE;
  const void *image = size >= FATBIN_HEADER_SIZE ? unwrap_fatbin(data) : data;
  append_blob(&state->inputs, image, image == data ? size : get_image_size(image, SIZE_MAX));
  return CUDA_SUCCESS;
}

API cuLinkAddFile_v2(CUlinkState state, CUjitInputType type, const char *path,
                     unsigned option_count, CUjit_option *options, void **values) {
  if (!state) return CUDA_ERROR_INVALID_HANDLE;
  return path && append_file(&state->inputs, path) ? CUDA_SUCCESS : CUDA_ERROR_FILE_NOT_FOUND;
}

API cuLinkComplete(CUlinkState state, void **image, size_t *size) {
  if (!state) return CUDA_ERROR_INVALID_HANDLE;
  AUTO_FREE char *command = format_string("link %d", machine.arch);
  AUTO_FREE char *reason = send_request(command, state->inputs.data, state->inputs.size);
  AUTO_FREE char *path =
      format_string("%s/links/%s-%d", settings.cache_directory,
                    compute_digest(state->inputs.data, state->inputs.size).hex, machine.arch);
  free(state->result.data);
  state->result = read_record(path);
  const char *ptx = find_field(state->result, "ptx");
  if (ptx) {
    if (size) *size = strlen(ptx) + 1;
    return SET_OUTPUT(image, (void *)ptx);
  }
  const char *message = find_field(state->result, "message") ?: reason;
  if (state->error_log) snprintf(state->error_log, state->error_log_size, "error: %s", message);
  CUresult result = get_integer_field(state->result, "result") ?: CUDA_ERROR_NOT_SUPPORTED;
  return result == CUDA_ERROR_NOT_SUPPORTED ? REPORT_UNSUPPORTED(NO_SITE, "%s", message) : result;
}

API cuLinkDestroy(CUlinkState state) {
  if (!state) return CUDA_ERROR_INVALID_HANDLE;
  free(state->inputs.data);
  free(state->result.data);
  free(state);
  return CUDA_SUCCESS;
}
