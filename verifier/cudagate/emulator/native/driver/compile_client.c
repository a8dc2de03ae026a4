/* Reads module records and compiled kernels from the cache, and asks the compile server for those
   that are missing. kernel_cache.py defines the paths. */

/* Returns the module record of `image` for this machine. If there is none, sets `*reason`. */
static struct record fetch_module_record(const void *image, size_t size, struct digest digest,
                                         char **reason) {
  AUTO_FREE char *path = format_string("%s/modules/%s-%d-%s-%d", settings.cache_directory,
                                       digest.hex, machine.arch, machine.driver, is_jit_forced);
  /* The saved source of a cubin can change: ptxas makes the same cubin of different PTX. */
  bool may_be_stale = settings.server_name && !strncmp(image, ELFMAG, SELFMAG);
  struct record record = may_be_stale ? (struct record){0} : read_record(path);
  if (record.data) return record;
  AUTO_FREE char *command =
      format_string("module %d %s %d", machine.arch, machine.driver, is_jit_forced);
  *reason = send_request(command, image, size);
  return read_record(path);
}

/* The compiled code of a kernel or variable, or the result and the reason why there is none. */
struct compiled_symbol {
  const struct code *code;
  CUresult result;
  const char *reason; /* never freed */
};

static struct compiled_symbol read_compiled_symbol(const char *stem) {
  AUTO_FREE char *library_path = format_string("%s.so", stem);
  AUTO_FREE char *error_path = format_string("%s.error", stem);
  struct record error = read_record(error_path);
  if (error.data)
    return (struct compiled_symbol){NULL, get_integer_field(error, "result"),
                                    find_field(error, "message")};
  if (access(library_path, F_OK)) return (struct compiled_symbol){0};
  void *library = dlopen(library_path, RTLD_NOW);
  if (library) return (struct compiled_symbol){dlsym(library, "cudagate_code")};
  char *reason = format_string("the emulator cannot load a compiled kernel: %s", dlerror());
  AUTO_FREE char *link_target = realpath(library_path, NULL);
  if (link_target) unlink(link_target); /* it may be corrupt, so it is compiled again */
  return (struct compiled_symbol){.reason = reason};
}

static struct compiled_symbol fetch_compiled_symbol(const char *ptx_digest, const char *name) {
  AUTO_FREE char *stem = format_string("%s/symbols/%s-%s-%x", settings.cache_directory, ptx_digest,
                                       compute_digest(name, strlen(name)).hex, settings.checks);
  struct compiled_symbol symbol = read_compiled_symbol(stem);
  if (symbol.code || symbol.result) return symbol;
  AUTO_FREE char *command = format_string("symbol %s %u", ptx_digest, settings.checks);
  char *reason = send_request(command, name, strlen(name));
  symbol = read_compiled_symbol(stem);
  if (!symbol.code && !symbol.result)
    return (struct compiled_symbol){NULL, CUDA_ERROR_NOT_SUPPORTED, symbol.reason ?: reason};
  free(reason);
  return symbol;
}
