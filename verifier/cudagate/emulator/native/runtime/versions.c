/* Determines which version of the CUDA runtime a call is for.

   One process can have several. The version is that of the libcudart that the calling binary
   links. If it links none, as after a tail call or with ctypes, it is the last one that the thread
   used, or else that of the first loaded libcudart. A version has the format of CUDART_VERSION. */
#include "layout_writers.h"

static __thread int runtime_version;

/* Returns the version in a name like libcudart-c3a75b33.so.12.8, or 0 if it is not a libcudart. */
static int parse_runtime_version(const char *path) {
  const char *name = basename(path), *suffix = strstr(name, ".so.");
  int major = 0, minor = 0;
  if (starts_with(name, "libcudart") && suffix) sscanf(suffix, ".so.%2d.%1d", &major, &minor);
  return major < 64 ? major * 1000 + minor * 10 : 0;
}

/* Like `parse_runtime_version`, but follows links: libcudart.so.12 is often libcudart.so.12.9.79.
 */
static int read_runtime_version(const char *path) {
  if (!starts_with(basename(path), "libcudart")) return 0;
  AUTO_FREE char *real_path = realpath(path, NULL);
  return (real_path ? parse_runtime_version(real_path) : 0) ?: parse_runtime_version(path);
}

struct version_search {
  uintptr_t address; /* for `visit_caller` */
  int major;         /* for `visit_runtime`; 0 matches any */
  int version;
};

static int visit_runtime(struct dl_phdr_info *binary, size_t size, void *data) {
  struct version_search *search = data;
  int version = read_runtime_version(binary->dlpi_name);
  if (!search->major || version / 1000 == search->major) search->version = version;
  return search->version;
}

/* Returns the version of the first loaded libcudart with `major`, or 0. */
static int find_loaded_version(int major) {
  struct version_search search = {.major = major};
  dl_iterate_phdr(visit_runtime, &search);
  return search.version;
}

static int find_needed_version(const ElfW(Dyn) * dynamic_section, uintptr_t base_address) {
  uintptr_t strings = 0;
  int version = 0;
  for (const ElfW(Dyn) *entry = dynamic_section; entry->d_tag != DT_NULL; entry++)
    if (entry->d_tag == DT_STRTAB) strings = entry->d_un.d_ptr;
  if (strings < base_address) strings += base_address; /* a read-only section is not relocated */
  for (const ElfW(Dyn) *entry = dynamic_section; entry->d_tag != DT_NULL && !version; entry++)
    if (entry->d_tag == DT_NEEDED)
      version = parse_runtime_version((char *)strings + entry->d_un.d_val);
  return version;
}

static int visit_caller(struct dl_phdr_info *binary, size_t size, void *data) {
  struct version_search *search = data;
  const ElfW(Dyn) *dynamic_section = NULL;
  bool is_caller = false;
  for (int index = 0; index < binary->dlpi_phnum; index++) {
    const ElfW(Phdr) *segment = &binary->dlpi_phdr[index];
    uintptr_t start = binary->dlpi_addr + segment->p_vaddr;
    if (segment->p_type == PT_DYNAMIC) dynamic_section = (const ElfW(Dyn) *)start;
    if (segment->p_type == PT_LOAD && search->address - start < segment->p_memsz) is_caller = true;
  }
  if (is_caller && dynamic_section)
    search->version = find_needed_version(dynamic_section, binary->dlpi_addr);
  return is_caller;
}

/* Each entry is a return address, shifted left by 16 bits, and its version. */
static uint64_t caller_cache[1024];

static int find_caller_version(uintptr_t address) {
  uint64_t *cache_entry = &caller_cache[(address ^ address >> 10) % ARRAY_LENGTH(caller_cache)];
  uint64_t entry = __atomic_load_n(cache_entry, __ATOMIC_RELAXED);
  if (entry >> 16 == address) return entry & 0xffff;
  struct version_search search = {.address = address};
  dl_iterate_phdr(visit_caller, &search);
  __atomic_store_n(cache_entry, address << 16 | search.version, __ATOMIC_RELAXED);
  return search.version;
}

static void select_runtime_version(const void *return_address) {
  load_settings();
  runtime_version = find_caller_version((uintptr_t)return_address) ?: runtime_version
                    ?: find_loaded_version(0) ?: machine.cuda;
}

/* Sets `runtime_version`. Use it in the exported function, or in one that it calls last. */
#define SELECT_RUNTIME_VERSION() select_runtime_version(__builtin_return_address(0))

/* The stubs that exports.py generates call this, since they hide their caller's address. */
void select_caller_version(const void *return_address);
void select_caller_version(const void *return_address) { select_runtime_version(return_address); }

static const struct layout_writers *get_layout_writers(void) {
#define WRITERS_ADDRESS(version) &layout_writers_##version,
  static const struct layout_writers *const writers[] = {LAYOUT_VERSIONS(WRITERS_ADDRESS)};
  size_t index = 0;
  while (index + 1 < ARRAY_LENGTH(writers) && writers[index]->first_version > runtime_version)
    index++;
  return writers[index];
}
