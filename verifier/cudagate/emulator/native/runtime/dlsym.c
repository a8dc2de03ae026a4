/* Interposes dlsym. A lookup in a dlopen handle of libcudart would bypass a preloaded library. */

static __attribute__((noinline)) void *find_runtime_call(void *handle, const char *name) {
  void *address = get_system_dlsym()(handle, name);
  const char *path = address ? find_binary_path(address) : NULL;
  if (!path || !starts_with(basename(path), "libcudart")) return address;
  runtime_version = read_runtime_version(path) ?: runtime_version;
  return find_export(name) ?: address;
}

/* A call that the library lacks stays absent, and one that the emulator lacks stays NVIDIA's. */
static __attribute__((noinline)) void *find_library_call(void *handle, const char *name) {
  void *address = get_system_dlsym()(handle, name);
  return address ? find_export(name) ?: address : NULL;
}

EXPORTED void *dlsym(void *handle, const char *name) {
  bool is_runtime_call = starts_with(name, "cuda") || starts_with(name, "__cuda");
  if (is_runtime_call && handle != RTLD_DEFAULT && handle != RTLD_NEXT)
    return find_runtime_call(handle, name);
  bool is_library_call =
      starts_with(name, "cudnn") || starts_with(name, "cublas") || starts_with(name, "cufft");
  if (is_library_call && handle != RTLD_DEFAULT && handle != RTLD_NEXT)
    return find_library_call(handle, name);
  if (handle != RTLD_NEXT && !strcmp(name, "nvrtcGetCUBIN"))
    return find_nvrtc_wrapper(handle, __builtin_return_address(0));
  if (handle != RTLD_NEXT && strstr(name, "nvJitLink") && find_export(name))
    return find_nvjitlink_wrapper(handle, name, __builtin_return_address(0));
  /* This must compile to a tail call: dlsym resolves RTLD_NEXT by its return address. */
  return get_system_dlsym()(handle, name);
}
