/* The fatbins, kernels and variables that nvcc's host code registers when a binary is loaded
   (crt/host_runtime.h). A fatbin is read only when one of its symbols is first used. */

struct registered_fatbin {
  const void *image; /* null once its library is unloaded */
  CUmodule modules[MAX_DEVICES];
  struct registered_symbol *managed_variables;
  struct registered_fatbin *next;
};

/* A kernel or variable, which host code identifies by the address of its stub or shadow variable.
 */
struct registered_symbol {
  const void *host_address;
  const char *name;
  struct registered_fatbin *fatbin;
  size_t managed_size;
  bool is_selected;    /* among the symbols with this `host_address` */
  CUfunction function; /* the result of the last lookup */
  struct registered_symbol *next;
};

static struct registered_fatbin *registered_fatbins;

static struct registered_symbol **get_symbol_bucket(const void *host_address) {
  static struct registered_symbol *buckets[1 << 14];
  return &buckets[((uintptr_t)host_address >> 4) % ARRAY_LENGTH(buckets)];
}

/* Registration takes no lock: it runs under the loader's lock, for which a launch may be waiting.
 */
#define PREPEND(list, entry)  \
  do (entry)->next = *(list); \
  while (!__sync_bool_compare_and_swap(list, (entry)->next, entry))

static void add_symbol(struct registered_symbol **list, struct registered_symbol value) {
  struct registered_symbol *symbol = memcpy(allocate_zeroed(sizeof value), &value, sizeof value);
  PREPEND(list, symbol);
}

static void register_symbol(struct registered_fatbin *fatbin, const void *host_address,
                            const char *name) {
  add_symbol(get_symbol_bucket(host_address),
             (struct registered_symbol){host_address, name, fatbin});
}

EXPORTED void **__cudaRegisterFatBinary(void *image) {
  struct registered_fatbin *fatbin = allocate_zeroed(sizeof *fatbin);
  fatbin->image = image;
  PREPEND(&registered_fatbins, fatbin);
  return (void **)fatbin;
}

EXPORTED void __cudaUnregisterFatBinary(struct registered_fatbin *fatbin) { fatbin->image = NULL; }

EXPORTED void __cudaRegisterFunction(struct registered_fatbin *fatbin, const void *host_address,
                                     char *unused, const char *name) {
  register_symbol(fatbin, host_address, name);
}

EXPORTED void __cudaRegisterVar(struct registered_fatbin *fatbin, const void *host_address,
                                char *unused, const char *name) {
  register_symbol(fatbin, host_address, name);
}

/* Host code accesses the variable through `*host_pointer`. */
EXPORTED void __cudaRegisterManagedVar(struct registered_fatbin *fatbin, void **host_pointer,
                                       char *unused, const char *name, int is_extern, size_t size) {
  add_symbol(&fatbin->managed_variables,
             (struct registered_symbol){host_pointer, name, fatbin, size});
}

EXPORTED void __cudaRegisterHostVar(void) {}
EXPORTED void __cudaRegisterUnifiedTable(void) {}
EXPORTED void __cudaRegisterFatBinaryEnd(void) {}

/* Each device has its own module, unless managed variables must be common to all devices. */
static CUmodule *get_module_slot(struct registered_fatbin *fatbin) {
  return &fatbin->modules[fatbin->managed_variables ? 0 : get_current_context()->device];
}

static CUresult load_registered_fatbin(struct registered_fatbin *fatbin) {
  CUmodule *module = get_module_slot(fatbin);
  if (*module) return CUDA_SUCCESS;
  CUresult result = cuModuleLoadData(module, fatbin->image);
  for (struct registered_symbol *symbol = fatbin->managed_variables; symbol && !result;
       symbol = symbol->next)
    result = cuModuleGetGlobal_v2((CUdeviceptr *)symbol->host_address, NULL, *module, symbol->name);
  return result;
}

/* Host code calls this before it accesses a managed variable, and ignores the result. */
EXPORTED char __cudaInitModule(struct registered_fatbin *fatbin) {
  SELECT_RUNTIME_VERSION();
  LOCK_DRIVER;
  if (!initialize_context() && !convert_result(load_registered_fatbin(fatbin))) return 1;
  for (struct registered_symbol *symbol = fatbin->managed_variables; symbol; symbol = symbol->next)
    *(void **)symbol->host_address = allocate_zeroed(symbol->managed_size);
  return 1;
}

static bool is_symbol_at(const struct registered_symbol *symbol, const void *host_address) {
  return symbol->host_address == host_address && symbol->fatbin->image;
}

/* Several binaries can register the stub of one template instance. Returns the first registration
   by the artifact under test, or else the first of all, or null. */
static struct registered_symbol *find_symbol(const void *host_address) {
  struct registered_symbol *symbol, *first_symbol = NULL, *artifact_symbol = NULL;
  for (symbol = *get_symbol_bucket(host_address); symbol; symbol = symbol->next)
    if (is_symbol_at(symbol, host_address) && symbol->is_selected) return symbol;
  for (symbol = *get_symbol_bucket(host_address); symbol; symbol = symbol->next) {
    if (!is_symbol_at(symbol, host_address)) continue;
    if (first_symbol && is_artifact_image(unwrap_fatbin(first_symbol->fatbin->image)))
      artifact_symbol = first_symbol;
    first_symbol = symbol; /* the list has the newest registration first */
  }
  if (!first_symbol) return NULL;
  bool prefers_first =
      !artifact_symbol || is_artifact_image(unwrap_fatbin(first_symbol->fatbin->image));
  symbol = prefers_first ? first_symbol : artifact_symbol;
  symbol->is_selected = true;
  return symbol;
}

static bool is_function_handle(const void *handle) {
  for (CUmodule module = loaded_modules; module; module = module->next)
    for (CUfunction function = module->functions; function; function = function->next)
      if (function == handle) return true;
  return false;
}

/* `host_address` is a kernel's stub, or a cudaKernel_t. */
static cudaError_t find_function(const void *host_address, CUfunction *function) {
  struct registered_symbol *symbol = find_symbol(host_address);
  if (!symbol && is_function_handle(host_address))
    return convert_result(cuKernelGetFunction(function, (CUkernel)host_address));
  if (!symbol)
    return convert_result(
        REPORT_REJECTION(KIND_NO_KERNEL_IMAGE, CUDA_ERROR_NOT_FOUND, NO_SITE,
                         "the host code uses a kernel that no binary has registered"));
  CUmodule *module = get_module_slot(symbol->fatbin);
  CUresult result = load_registered_fatbin(symbol->fatbin);
  if (!result && (!symbol->function || symbol->function->module != *module))
    result = cuModuleGetFunction(&symbol->function, *module, symbol->name);
  if (!result) symbol->function->host_stub = host_address;
  *function = symbol->function;
  return convert_result(result);
}

static struct registered_symbol *find_managed_variable(const void *host_address) {
  for (struct registered_fatbin *fatbin = registered_fatbins; fatbin; fatbin = fatbin->next)
    for (struct registered_symbol *symbol = fatbin->managed_variables; symbol && fatbin->image;
         symbol = symbol->next)
      if (symbol->host_address == host_address || *(void **)symbol->host_address == host_address)
        return symbol;
  return NULL;
}

static cudaError_t find_variable(const void *host_address, CUdeviceptr *address, size_t *size) {
  struct registered_symbol *symbol =
      find_symbol(host_address) ?: find_managed_variable(host_address);
  if (!symbol) return set_error(cudaErrorInvalidSymbol);
  CUmodule *module = get_module_slot(symbol->fatbin);
  CUresult result = load_registered_fatbin(symbol->fatbin)
                        ?: cuModuleGetGlobal_v2(address, size, *module, symbol->name);
  if (result == CUDA_ERROR_NOT_FOUND) /* the PTX that runs may be another arch's */
    result = REPORT_UNSUPPORTED((struct site){&(*module)->info},
                                "the fatbin's PTX does not have the variable %s", symbol->name);
  return convert_result(result);
}

RUNTIME_API cudaGetSymbolAddress(void **address, const void *symbol) {
  ENTER_CONTEXT;
  return find_variable(symbol, (CUdeviceptr *)address, NULL);
}
RUNTIME_API cudaGetSymbolSize(size_t *size, const void *symbol) {
  ENTER_CONTEXT;
  return find_variable(symbol, NULL, size);
}

RUNTIME_API cudaMemcpyToSymbolAsync(const void *symbol, const void *source, size_t size,
                                    size_t offset, enum cudaMemcpyKind kind, cudaStream_t stream) {
  void *start;
  return cudaGetSymbolAddress(&start, symbol)
             ?: cudaMemcpyAsync((char *)start + offset, source, size, kind, stream);
}

RUNTIME_API cudaMemcpyFromSymbolAsync(void *destination, const void *symbol, size_t size,
                                      size_t offset, enum cudaMemcpyKind kind,
                                      cudaStream_t stream) {
  void *start;
  return cudaGetSymbolAddress(&start, symbol)
             ?: cudaMemcpyAsync(destination, (char *)start + offset, size, kind, stream);
}

RUNTIME_API cudaMemcpyToSymbol(const void *symbol, const void *source, size_t size, size_t offset,
                               enum cudaMemcpyKind kind) {
  return wait_before_copy(kind)
             ?: cudaMemcpyToSymbolAsync(symbol, source, size, offset, kind, SYNCHRONOUS_CALL);
}

RUNTIME_API cudaMemcpyFromSymbol(void *destination, const void *symbol, size_t size, size_t offset,
                                 enum cudaMemcpyKind kind) {
  return wait_before_copy(kind)
             ?: cudaMemcpyFromSymbolAsync(destination, symbol, size, offset, kind,
                                          SYNCHRONOUS_CALL);
}

/* Discards the current device's fault, memory and variables. Host memory stays. */
RUNTIME_API cudaDeviceReset(void) {
  ENTER_DRIVER;
  int device = context_depth ? get_current_context()->device : 0;
  last_error = cudaSuccess;
  for (struct registered_fatbin *fatbin = registered_fatbins; fatbin; fatbin = fatbin->next)
    fatbin->modules[device] = NULL;
  return convert_result(cuDevicePrimaryCtxReset_v2(device));
}

RUNTIME_API cudaThreadExit(void) { return cudaDeviceReset(); }
