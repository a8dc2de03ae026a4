/* Loads modules and their variables. module_records.py decides which image the GPU gets. */

#define FATBIN_MAGIC 0xBA55ED50
#define FATBIN_HEADER_SIZE 16
#define FATBIN_WRAPPER_MAGIC 0x466243B1

/* A variable gets its memory when a kernel or the host first uses it. */
struct module_variable {
  const struct variable *variable;
  CUdeviceptr address;
  bool is_initialized;
  struct module_variable *next;
};

struct CUmod_st {
  struct module_info info;
  struct record record;
  const char *ptx_digest; /* of the PTX that runs; null if there is none */
  int ptx_version;        /* its arch number, such as 70 */
  bool is_substituted;    /* that PTX is not the source of the selected cubin */
  struct event_counter substitution_counter;
  struct module_variable *variables;
  CUfunction functions;
  bool is_unloaded; /* a module is never freed, so that a stale handle is an error and no crash */
  CUdevice device;
  CUmodule *device_modules; /* of a library, its module for each device; otherwise null */
  CUmodule next;
};

static CUmodule loaded_modules;

static CUmodule add_module(struct CUmod_st module) {
  module.device = get_current_context()->device;
  module.next = loaded_modules;
  return loaded_modules = memcpy(allocate_zeroed(sizeof module), &module, sizeof module);
}

/* A library has separate functions and variables on each device. */
static CUmodule select_device_module(CUmodule module) {
  if (!module->device_modules) return module;
  CUmodule *device_module = &module->device_modules[get_current_context()->device];
  if (!*device_module) {
    *device_module = add_module(*module);
    (*device_module)->variables = NULL;
    (*device_module)->functions = NULL;
  }
  return *device_module;
}

/* strncmp stops at a NUL, so it does not read past the end of short PTX text. */
static bool has_magic(const void *image, uint32_t magic) {
  return !strncmp(image, (const char *)&magic, 4);
}

static const void *unwrap_fatbin(const void *image) {
  return image && has_magic(image, FATBIN_WRAPPER_MAGIC) ? ((const void *const *)image)[1] : image;
}

static bool is_mapped(const void *start, size_t size) {
  uintptr_t page_offset = (uintptr_t)start % getpagesize();
  return size < PTRDIFF_MAX && !msync((char *)start - page_offset, page_offset + size, MS_ASYNC);
}

/* Returns the size of a fatbin, a cubin or PTX text, or 0 if that exceeds `max_size` or its
 * mapping. */
static size_t get_image_size(const char *image, size_t max_size) {
  size_t size;
  if (max_size >= FATBIN_HEADER_SIZE && has_magic(image, FATBIN_MAGIC)) {
    size = read_integer(image + 6, 2) + read_integer(image + 8, 8);
  } else if (max_size >= sizeof(Elf64_Ehdr) && !strncmp(image, ELFMAG, SELFMAG)) {
    Elf64_Ehdr header;
    memcpy(&header, image, sizeof header);
    size_t sections_end = header.e_shoff + (size_t)header.e_shnum * header.e_shentsize;
    size_t segments_end = header.e_phoff + (size_t)header.e_phnum * header.e_phentsize;
    size = sections_end > segments_end ? sections_end : segments_end;
  } else {
    return max_size == SIZE_MAX ? strlen(image) : strnlen(image, max_size);
  }
  return size <= max_size && is_mapped(image, size) ? size : 0;
}

/* Returns the record that artifact_index.py wrote, if the image belongs to the artifact under test.
 */
static struct record read_artifact_record(struct digest digest) {
  if (!settings.artifact_directory) return (struct record){0};
  AUTO_FREE char *path = format_string("%s/%s", settings.artifact_directory, digest.hex);
  return read_record(path);
}

/* Has the compile server look for `image` in the captures. `path` is its file, or null. */
static struct record request_captured_record(const void *image, size_t size, struct digest digest,
                                             const char *path) {
  /* dladdr gives argv[0] as the path of the program. */
  bool is_program = path && !strcmp(path, program_invocation_name);
  AUTO_FREE char *real_path = realpath(is_program ? "/proc/self/exe" : path ?: "", NULL);
  size_t path_size = strlen(real_path ?: "") + 1;
  AUTO_FREE char *payload = allocate_zeroed(path_size + size);
  memcpy(mempcpy(payload, real_path ?: "", path_size), image, size);
  AUTO_FREE char *command =
      format_string("captured_ptx %s %d", settings.artifact_directory, machine.arch);
  free(send_request(command, payload, path_size + size));
  return read_artifact_record(digest);
}

static bool is_artifact_image(const void *image) {
  if (!settings.artifact_directory) return false;
  AUTO_FREE char *data =
      read_artifact_record(compute_digest(image, get_image_size(image, SIZE_MAX))).data;
  return data;
}

/* Selects the PTX that runs. A cubin's saved source PTX has priority over the fatbin's PTX. */
static void select_ptx(CUmodule module, struct record artifact) {
  struct record record = module->record;
  const char *image_index = find_field(record, "image_index");
  module->info.image = find_field(record, "image");
  module->info.coverage = find_field(record, "coverage");
  if ((module->ptx_digest = find_named_field(artifact, "ptx_digest:", image_index))) {
    module->info.ptx = module->info.image;
    module->ptx_version = atoi(find_named_field(artifact, "ptx_version:", image_index));
  } else {
    module->ptx_digest = find_field(record, "ptx_digest");
    module->info.ptx = find_field(record, "ptx");
    module->ptx_version = get_integer_field(record, "ptx_version");
    module->is_substituted = module->ptx_digest && strcmp(module->info.ptx, module->info.image);
  }
}

static bool is_jit_compiled(CUmodule module) { return !strcmp(module->info.coverage, "jit"); }

static CUresult report_load_error(struct site site, CUresult result, const char *reason) {
  if (result == CUDA_ERROR_NOT_SUPPORTED) return REPORT_UNSUPPORTED(site, "%s", reason);
  return REPORT_REJECTION(KIND_NO_KERNEL_IMAGE, result, site,
                          "error %d on sm_%d with driver %s: %s", (int)result, machine.arch,
                          machine.driver, reason);
}

/* `path` is the file that contains `image`, or null. */
static CUresult load_module(CUmodule *output, const void *image, size_t max_size,
                            const char *path) {
  REQUIRE_CONTEXT;
  if (!output || !image) return CUDA_ERROR_INVALID_VALUE;
  struct CUmod_st module = {.info.binary = path};
  struct site site = {&module.info};
  size_t size = get_image_size(image, max_size);
  if (!size)
    return report_load_error(site, CUDA_ERROR_INVALID_IMAGE, "the image is empty or truncated");

  struct digest digest = compute_digest(image, size);
  struct record artifact = read_artifact_record(digest);
  if (!artifact.data && settings.requests_captures)
    artifact = request_captured_record(image, size, digest, path);
  module.info.binary = find_field(artifact, "binary") ?: path;
  module.info.fatbin_number = get_integer_field(artifact, "fatbin_number");
  module.info.fatbin_count = get_integer_field(artifact, "fatbin_count");

  AUTO_FREE char *reason = NULL;
  module.record = fetch_module_record(image, size, digest, &reason);
  CUresult result =
      module.record.data ? get_integer_field(module.record, "result") : CUDA_ERROR_NOT_SUPPORTED;
  if (result) {
    report_load_error(site, result, find_field(module.record, "message") ?: reason);
  } else {
    select_ptx(&module, artifact);
    if (is_jit_disabled && is_jit_compiled(&module))
      result = report_load_error(site, CUDA_ERROR_JIT_COMPILATION_DISABLED,
                                 "only PTX supports this GPU, and CUDA_DISABLE_PTX_JIT is set");
  }
  if (result) {
    free(module.record.data);
    free(artifact.data);
    return result;
  }
  record_event((struct event){.kind = "image", .site = site});
  if (module.info.binary) module.info.binary = require_allocation(strdup(module.info.binary));
  *output = add_module(module);
  return CUDA_SUCCESS;
}

API cuModuleLoadData(CUmodule *module, const void *image) {
  return load_module(module, unwrap_fatbin(image), SIZE_MAX, find_binary_path(image));
}

API cuModuleLoadFatBinary(CUmodule *module, const void *image) {
  return cuModuleLoadData(module, image);
}

API cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned option_count,
                       CUjit_option *options, void **values) {
  return cuModuleLoadData(module, image);
}

API cuModuleLoad(CUmodule *module, const char *path) {
  size_t size;
  AUTO_FREE char *image = path ? read_file(path, &size) : NULL;
  return image ? load_module(module, image, size, path) : CUDA_ERROR_FILE_NOT_FOUND;
}

#define REQUIRE_MODULE(module) \
  REQUIRE_CONTEXT;             \
  if (!module || module->is_unloaded) return CUDA_ERROR_INVALID_HANDLE

API cuModuleUnload(CUmodule module) {
  REQUIRE_MODULE(module);
  module->is_unloaded = true;
  for (struct module_variable *entry = module->variables; entry; entry = entry->next)
    free_memory(entry->address);
  return CUDA_SUCCESS;
}

/* Gets the compiled code of the kernel or variable `name`, or reports why there is none. */
static CUresult load_symbol_code(CUmodule module, const char *name, struct site site,
                                 const struct code **code) {
  if (!module->ptx_digest)
    return REPORT_UNSUPPORTED(site,
                              "the GPU gets the %s image, and there is no PTX to run instead%s",
                              module->info.image, find_field(module->record, "no_ptx_hint") ?: "");
  struct compiled_symbol symbol = fetch_compiled_symbol(module->ptx_digest, name);
  if ((*code = symbol.code)) return CUDA_SUCCESS;
  /* A driver that loads a cubin never reads the PTX, so it does not reject it. */
  return report_load_error(site, is_jit_compiled(module) ? symbol.result : CUDA_ERROR_NOT_SUPPORTED,
                           symbol.reason);
}

static struct module_variable *find_own_variable(CUmodule module, const char *name) {
  struct module_variable *entry = module ? module->variables : NULL;
  while (entry && strcmp(entry->variable->name, name)) entry = entry->next;
  return entry;
}

/* The modules of a library share its managed variables. */
static struct module_variable *find_module_variable(CUmodule module, const char *name) {
  for (int device = 0; module->device_modules && device < machine.device_count; device++) {
    struct module_variable *entry = find_own_variable(module->device_modules[device], name);
    if (entry && entry->variable->is_managed) return entry;
  }
  return find_own_variable(module, name);
}

static CUresult allocate_variable(CUmodule module, const struct variable *variable,
                                  CUdeviceptr *address) {
  CUresult result = allocate_memory(address, variable->size ?: 1,
                                    variable->is_managed ? REGION_MANAGED : REGION_DEVICE);
  if (result) return result;
  struct module_variable *entry = allocate_zeroed(sizeof *entry);
  *entry = (struct module_variable){variable, *address, false, module->variables};
  module->variables = entry;
  return CUDA_SUCCESS;
}

/* `addresses` has the address of each variable of the code that contains `variable`. */
static void initialize_variable(const struct variable *variable, CUdeviceptr address,
                                const CUdeviceptr *addresses) {
  uint8_t *data = translate_range(address, variable->size);
  memset(data, 0, variable->size);
  if (variable->initial_size) memcpy(data, variable->initial_bytes, variable->initial_size);
  for (const struct relocation *relocation = variable->relocations; relocation->size;
       relocation++) {
    uint64_t value = addresses[relocation->variable] + relocation->addend;
    memcpy(data + relocation->offset, (uint8_t *)&value + relocation->first_byte, relocation->size);
  }
  mark_range_initialized(address, variable->size);
}

/* Creates the variables of `code` that `module` lacks. Sets `*output` to the addresses of all,
   which the caller frees. */
static CUresult bind_variables(CUmodule module, const struct code *code, CUdeviceptr **output) {
  size_t count = 0;
  while (code->variables[count].name) count++;
  CUdeviceptr *addresses = *output = allocate_zeroed(count * sizeof *addresses);
  for (size_t index = 0; index < count; index++) {
    const struct variable *variable = &code->variables[index];
    const struct module_variable *entry = find_module_variable(module, variable->name);
    CUresult result = entry ? CUDA_SUCCESS : allocate_variable(module, variable, &addresses[index]);
    if (entry) addresses[index] = entry->address;
    if (result) return result;
  }
  for (size_t index = 0; index < count; index++) {
    struct module_variable *entry = find_module_variable(module, code->variables[index].name);
    if (!entry->is_initialized)
      initialize_variable(&code->variables[index], entry->address, addresses);
    entry->is_initialized = true;
  }
  return CUDA_SUCCESS;
}

static CUresult load_variable(CUmodule module, const char *name) {
  const struct code *code;
  AUTO_FREE CUdeviceptr *addresses = NULL;
  CUresult result = load_symbol_code(module, name, (struct site){&module->info}, &code)
                        ?: bind_variables(module, code, &addresses);
  return result ?: find_module_variable(module, name) ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

API cuModuleGetGlobal_v2(CUdeviceptr *address, size_t *size, CUmodule module, const char *name) {
  REQUIRE_MODULE(module);
  if (!name) return CUDA_ERROR_INVALID_VALUE;
  if (module->is_substituted)
    record_counted_event("substitution", (struct site){&module->info},
                         &module->substitution_counter);
  CUresult result = find_module_variable(module, name) ? CUDA_SUCCESS : load_variable(module, name);
  if (result) return result;
  const struct module_variable *entry = find_module_variable(module, name);
  if (address) *address = entry->address;
  if (size) *size = entry->variable->size;
  return CUDA_SUCCESS;
}
