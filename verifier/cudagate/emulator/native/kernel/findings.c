/* Reports what a kernel did wrong, with the thread and the memory involved. */

/* A struct, so that a function can return text for use in one expression. */
struct text {
  char characters[300];
};

__attribute__((format(printf, 1, 2))) static struct text format_text(const char *format, ...) {
  struct text text;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text.characters, sizeof text.characters, format, arguments);
  va_end(arguments);
  return text;
}

static struct text describe_thread(uint64_t block, uint32_t warp_index, uint32_t lane) {
  const uint32_t *grid = execution.launch->grid, *shape = execution.launch->block;
  uint32_t thread = warp_index * WARP_SIZE + lane;
  return format_text("thread (%u,%u,%u) of block (%u,%u,%u)", thread % shape[0],
                     thread / shape[0] % shape[1], thread / shape[0] / shape[1],
                     (uint32_t)(block % grid[0]), (uint32_t)(block / grid[0] % grid[1]),
                     (uint32_t)(block / grid[0] / grid[1]));
}

static struct text describe_site(const struct site *site) {
  const char *file = get_site_text(site, site->file), *slash = strrchr(file, '/');
  return *file ? format_text("%s:%u", slash ? slash + 1 : file, site->line)
               : format_text("PTX line %u", site->line);
}

static struct text describe_region(const struct region *region) {
  static const char *const kinds[] = {"device", "pinned", "managed", "registered"};
  return format_text("the %" PRIu64 "-byte %s allocation at %#" PRIx64, region->storage.size,
                     region->is_array ? "array" : kinds[region->kind], region->address);
}

static struct text describe_array(enum space space, uint32_t index) {
  const struct kernel *kernel = execution.kernel;
  const struct array *arrays = space == SPACE_SHARED ? kernel->shared_arrays : kernel->local_arrays;
  return format_text("the %u-byte %s array `%.100s`", execution.arrays[space][index].size,
                     space == SPACE_SHARED ? "shared" : "local", arrays[index].name);
}

static enum space get_storage_space(const struct block *block, const struct storage *storage) {
  FOR_EACH_BLOCK(member, block->cluster)
    if (storage == &member->shared) return SPACE_SHARED;
  return storage == &block->local ? SPACE_LOCAL : SPACE_GLOBAL;
}

static struct text describe_location(const struct block *block, const struct storage *storage,
                                     uint64_t offset) {
  enum space space = get_storage_space(block, storage);
  if (space == SPACE_GLOBAL)
    return format_text("offset %" PRIu64 " of %s", offset,
                       describe_region((const struct region *)storage).characters);
  if (space == SPACE_LOCAL) offset %= execution.local_stride;
  uint32_t index = execution.array_counts[space] - 1;
  while (index && execution.arrays[space][index].offset > offset) index--;
  return format_text("offset %" PRIu64 " of %s", offset - execution.arrays[space][index].offset,
                     describe_array(space, index).characters);
}

static void send_finding(const struct warp *warp, const struct site *site, uint32_t lane,
                         const char *kind, int result, const char *format, va_list arguments) {
  struct finding finding = {kind, result, site ? get_site_text(site, site->file) : "",
                            site ? site->line : 0};
  int length = 0;
  if (kind && warp)
    length = snprintf(finding.message, sizeof finding.message,
                      "%s: ", describe_thread(warp->block->number, warp->index, lane).characters);
  vsnprintf(finding.message + length, sizeof finding.message - length, format, arguments);
  execution.launch->report_finding(execution.launch, &finding);
}

INLINE bool is_reported(const struct site *site, const char *kind) {
  const char *reported_kind = execution.site_states[site->index].reported_kind;
  return reported_kind && !strcmp(reported_kind, kind);
}

/* Reports a finding after which the launch continues, once for each site. */
__attribute__((format(printf, 5, 6))) COLD void report(const struct warp *warp,
                                                       const struct site *site, uint32_t lane,
                                                       const char *kind, const char *format, ...) {
  if (is_reported(site, kind)) return;
  execution.site_states[site->index].reported_kind = kind;
  va_list arguments;
  va_start(arguments, format);
  send_finding(warp, site, lane, kind, 0, format, arguments);
  va_end(arguments);
}

/* Reports a finding and ends the launch. */
__attribute__((format(printf, 6, 7), noreturn)) COLD void abort_launch(
    const struct warp *warp, const struct site *site, uint32_t lane, const char *kind,
    enum result result, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  send_finding(warp, site, lane, kind, result, format, arguments);
  va_end(arguments);
  execution.result = result;
  _longjmp(execution.abort_target, 1);
}

#define abort_unsupported(site, ...)                      \
  abort_launch(NULL, site, 0, NULL, RESULT_NOT_SUPPORTED, \
               "the emulator does not support " __VA_ARGS__)

static void *require_memory(void *memory) {
  if (!memory) abort_unsupported(NULL, "this launch, since the host is out of memory");
  return memory;
}

/* Consecutive blocks often access many distant rows, which is slow with small pages. */
static void *request_huge_pages(void *memory, uint64_t size) {
  const uintptr_t page_size = 2 << 20, start = ((uintptr_t)memory + page_size - 1) & -page_size;
  if (size >= 2 * page_size)
    madvise((void *)start, ((uintptr_t)memory + size - start) & -page_size, MADV_HUGEPAGE);
  return memory;
}

static void *allocate_zeros(uint64_t size) { return require_memory(calloc(size ?: 1, 1)); }
