/* The memory side of the check for uninitialized reads; passes/definedness.py tracks registers.

   New memory is filled with POISON, which is a NaN in every floating-point format, and a word that
   still has this value is uninitialized. So every copy, by a kernel or by the host, also copies the
   state, and no shadow memory is needed. The rare exceptions are in `storage->overrides`. */

#define POISON 0xfff5ffa7u
#define WORD_SIZE 4

enum override { BY_VALUE, DEFINED, UNDEFINED };

static void fill_with_poison(uint8_t *data, uint64_t size) {
  uint64_t offset = 0;
  for (; offset + sizeof(chunk) <= size; offset += sizeof(chunk))
    *(chunk *)(data + offset) = (chunk){0} + POISON;
  for (; offset < size; offset += WORD_SIZE) *(uint32_t *)(data + offset) = POISON;
}

static void free_overrides(struct storage *storage) {
  free(storage->overrides);
  storage->overrides = NULL;
  storage->has_undefined_overrides = false;
}

/* Words are aligned in the host's memory, and `data` may not be. */
static uint64_t get_word_index(const struct storage *storage, uint64_t offset) {
  return (offset + (uintptr_t)storage->data % WORD_SIZE) / WORD_SIZE;
}

static bool is_poison_word(const struct storage *storage, uint64_t offset) {
  return *(const uint32_t *)((uintptr_t)(storage->data + offset) & -WORD_SIZE) == POISON;
}

/* Returns false if there is no memory for the overrides. */
static bool set_override(struct storage *storage, uint64_t offset, enum override override) {
  if (!storage->overrides && override == BY_VALUE) return true;
  if (!storage->overrides && !(storage->overrides = calloc(storage->size / WORD_SIZE + 2, 1)))
    return false;
  storage->overrides[get_word_index(storage, offset)] = override;
  storage->has_undefined_overrides |= override == UNDEFINED;
  return true;
}

void mark_initialized(struct region *region, uint64_t offset, uint64_t size) {
  struct storage *storage = &region->storage;
  for (uint64_t end = offset + size; offset < end;) {
    uint64_t misalignment = (uintptr_t)(storage->data + offset) % WORD_SIZE;
    if (!misalignment && offset + WARP_SIZE * WORD_SIZE <= end &&
        !has_equal_lane((const uint32_t *)(storage->data + offset), POISON)) {
      offset += WARP_SIZE * WORD_SIZE;
      continue;
    }
    if (is_poison_word(storage, offset)) set_override(storage, offset, DEFINED);
    offset += WORD_SIZE - misalignment;
  }
}

/* Returns whether all words of an element are undefined. */
static bool is_undefined_in_memory(const struct storage *storage, uint64_t offset, unsigned size) {
  for (uint64_t end = offset + size; offset < end; offset += WORD_SIZE) {
    uint8_t override =
        storage->overrides ? storage->overrides[get_word_index(storage, offset)] : BY_VALUE;
    if (override == BY_VALUE ? !is_poison_word(storage, offset) : override == DEFINED) return false;
  }
  return true;
}

bool is_uninitialized(const struct region *region, uint64_t offset, unsigned size) {
  return is_undefined_in_memory(&region->storage, offset, size);
}

/* Returns the lanes whose element of `values` may be a part of POISON. */
INLINE uint32_t find_poison_lanes(const void *values, unsigned size) {
  const uint32_t *words = values;
  uint32_t lanes = 0;
  if (size == WORD_SIZE)
    return unlikely(has_equal_lane(words, POISON)) ? find_equal_lanes(words, POISON) : 0;
  if (size > WORD_SIZE)
    return has_equal_lane(words, POISON) || has_equal_lane(words + WARP_SIZE, POISON) ? ALL_LANES
                                                                                      : 0;
  for (int index = 0; index < CHUNK_COUNT; index++) {
    uint32_t element_mask = (1u << 8 * size) - 1;
    chunk elements = ((const chunk *)words)[index] & element_mask, is_part = {0};
    for (unsigned shift = 0; shift < 32; shift += 8 * size)
      is_part |= (chunk)(elements == (POISON >> shift & element_mask));
    lanes |= get_sign_bits(is_part) << index * CHUNK_LANES;
  }
  return lanes;
}

static bool has_only_poison_bytes(uint64_t value, unsigned size) {
  static const uint32_t poison = POISON;
  for (; size; size--, value >>= 8)
    if (!memchr(&poison, value & 0xff, sizeof poison)) return false;
  return true;
}

/* Returns whether a load reads an undefined element, and remembers where for a later report. */
static bool check_loaded_element(struct warp *warp, const struct site *site,
                                 struct storage *storage, uint64_t offset, unsigned size) {
  struct block *block = warp->block;
  if (!is_undefined_in_memory(storage, offset, size)) return false;
  if (!is_poison_word(storage, offset)) return true; /* its origin is known already */
  if (!(execution.launch->checks & CHECK_UNINITIALIZED_READ)) return false;
  block->uninitialized_site = site;
  block->uninitialized_storage = storage;
  block->uninitialized_offset = offset;
  return true;
}

/* A value does not record its origin, so the message names the block's latest one. */
COLD void report_undefined_use(struct warp *warp, const struct site *site, uint32_t lane,
                               const char *use) {
  const struct block *block = warp->block;
  if (block->uninitialized_site && !is_reported(site, "uninitialized-read"))
    report(warp, site, lane, "uninitialized-read",
           "%s depends on uninitialized memory; the block's latest such read was at %s, of %s", use,
           describe_site(block->uninitialized_site).characters,
           describe_location(block, block->uninitialized_storage, block->uninitialized_offset)
               .characters);
  else if (!block->uninitialized_site && block->absent_lane_site)
    report(warp, site, lane, "invalid-sync",
           "%s depends on the shuffle at %s, whose source lane has exited or is not in the mask",
           use, describe_site(block->absent_lane_site).characters);
}

RUNTIME_CALL(report_undefined) {
  if (unlikely(mask))
    report_undefined_use(warp, site, get_first_lane(mask), get_site_text(site, site->text));
  return 0;
}

static bool is_row_padding(const struct storage *storage, uint64_t offset) {
  return storage->pitch && offset % storage->pitch >= storage->row_size;
}

/* Updates the state of an element that was just written. The padding of a pitched allocation holds
   no result, so an undefined value that is stored there only makes it uninitialized. */
static void track_stored_element(struct warp *warp, const struct site *site, uint32_t lane,
                                 struct storage *storage, uint64_t offset, unsigned size,
                                 bool is_undefined) {
  bool is_copy = is_undefined && !(site->flags & STORES_COMPUTED_VALUE) &&
                 has_only_poison_bytes(load_bytes(storage->data + offset, size), size);
  if (is_undefined && is_row_padding(storage, offset)) {
    for (uint64_t index = offset; index < offset + size; index++)
      storage->data[index] = POISON >> index % WORD_SIZE * 8;
    is_copy = true;
  }
  bool is_computed = is_undefined && !is_copy;
  bool is_global = get_storage_space(warp->block, storage) == SPACE_GLOBAL;
  if (is_computed && is_global)
    report_undefined_use(warp, site, lane, "a value stored in global memory");
  for (uint64_t end = offset + size; offset < end; offset += WORD_SIZE) {
    enum override override = is_computed && !is_global && size >= WORD_SIZE ? UNDEFINED
                             : !is_copy && is_poison_word(storage, offset)  ? DEFINED
                                                                            : BY_VALUE;
    if (!set_override(storage, offset, override)) require_memory(NULL);
  }
}
