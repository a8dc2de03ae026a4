/* Translates the addresses of an access to memory, and checks their bounds and alignment. */

/* The allocation or variable that an address belongs to. */
struct target {
  struct storage *storage; /* null if there is none */
  enum space space;
  uint64_t address, size;
  uint64_t offset; /* in `storage`; for local memory, that of the first thread's copy */
};

/* Lanes whose accesses are all valid, and in one target. */
struct access_group {
  struct storage *storage;
  enum space space;
  const struct pattern *pattern;
  uint64_t base; /* the offset in `storage` at which the pattern starts */
};

INLINE enum space get_address_space(enum space space, uint64_t address) {
  if (space != SPACE_GENERIC) return space;
  uint64_t window = address >> 32, shift = WINDOW_SHIFT - 32;
  return window == SPACE_SHARED << shift  ? SPACE_SHARED
         : window == SPACE_LOCAL << shift ? SPACE_LOCAL
                                          : SPACE_GLOBAL;
}

INLINE bool is_remote_address(enum space space, uint32_t address) {
  return space == SPACE_SHARED && address / REMOTE_ADDRESS_BIT == 1;
}

static uint32_t get_address_rank(const struct warp *warp, uint32_t address) {
  return address & REMOTE_ADDRESS_BIT ? (address & ~REMOTE_ADDRESS_BIT) >> RANK_SHIFT
                                      : warp->block->rank;
}

/* Returns the block that has a shared `address`, or null if the cluster has no such rank. */
static struct block *get_owner_block(const struct warp *warp, uint32_t address) {
  const uint32_t rank = get_address_rank(warp, address);
  return rank < execution.values.cluster_size ? warp->block->cluster->blocks[rank] : NULL;
}

INLINE struct target get_array_target(struct storage *storage, enum space space, uint32_t index,
                                      uint64_t address) {
  const struct extent array = execution.arrays[space][index];
  return (struct target){storage, space, (address & ~(uint64_t)ARRAY_OFFSET_MASK) | array.start,
                         array.size, array.offset};
}

static __attribute__((noinline)) struct target find_remote_target(struct warp *warp,
                                                                  uint64_t address) {
  struct block *block = get_owner_block(warp, address);
  const uint32_t index = (address & OWN_ADDRESS_MASK) >> ARRAY_SHIFT;
  if (!block || !block->live_warps || index >= execution.array_counts[SPACE_SHARED])
    return (struct target){.space = SPACE_SHARED};
  return get_array_target(&block->shared, SPACE_SHARED, index, address);
}

INLINE struct target find_target(struct warp *warp, enum space space, uint64_t address) {
  space = get_address_space(space, address);
  if (space == SPACE_GLOBAL) {
    struct region *region = look_up_region(address);
    if (unlikely(!region || !region->storage.data || region->denied_devices & execution.device_bit))
      return (struct target){0};
    return (struct target){&region->storage, space, region->address, region->storage.size};
  }
  uint32_t index = (uint32_t)address >> ARRAY_SHIFT;
  if (unlikely(index >= execution.array_counts[space]))
    return is_remote_address(space, address) ? find_remote_target(warp, address)
                                             : (struct target){.space = space};
  return get_array_target(space == SPACE_SHARED ? &warp->block->shared : &warp->block->local, space,
                          index, address);
}

INLINE bool is_in_bounds(struct target target, uint64_t address, uint64_t size) {
  return size <= target.size && address - target.address <= target.size - size;
}

__attribute__((noreturn)) COLD void abort_access(struct warp *warp, const struct site *site,
                                                 uint32_t lane, enum space space, uint64_t address,
                                                 uint32_t size, enum access_kind kind) {
  static const char *const names[] = {"read", "write", "atomic update"};
  struct target target = find_target(warp, space, address);
  const char *finding_kind = "out-of-bounds";
  struct text where = format_text("address %#" PRIx64 ", which is in no allocation", address);
  int64_t offset;
  /* An address just below an allocation has the number of the one before. */
  if (target.space == SPACE_GLOBAL) {
    bool is_on_device = address >> WINDOW_SHIFT;
    struct region *region = is_on_device
                                ? find_region(address + (1ull << (ALLOCATION_SHIFT - 1)))
                                : find_overlapping_host_region(address - ALLOCATION_ALIGNMENT,
                                                               ALLOCATION_ALIGNMENT + size);
    if (region && region->next_part) region = find_part(region, address);
    if (region && is_virtual_reservation(region)) {
      where = format_text("offset %" PRId64 " of the reserved range at %#" PRIx64
                          ", where no accessible memory is mapped",
                          address - region->address, region->address);
    } else if (region && region->storage.data && region->denied_devices & execution.device_bit) {
      where = format_text("offset %" PRId64 " of %s on device %d, which device %d has no access to",
                          address - region->address, describe_region(region).characters,
                          region->device, __builtin_ctz(execution.device_bit));
    } else if (region) {
      offset = address - region->address;
      where = format_text("offset %" PRId64 " of %s%s", offset, describe_region(region).characters,
                          region->storage.data ? "" : ", which was freed");
      if (!region->storage.data) finding_kind = "use-after-free";
    }
  } else {
    const bool is_remote = is_remote_address(target.space, address);
    const uint32_t own_address = is_remote ? address & OWN_ADDRESS_MASK : address;
    uint32_t index = (own_address + (1u << (ARRAY_SHIFT - 1))) >> ARRAY_SHIFT;
    if (index && index < execution.array_counts[target.space]) {
      offset = (int32_t)(own_address - (index << ARRAY_SHIFT) -
                         execution.arrays[target.space][index].start);
      where = format_text("offset %" PRId64 " of %s", offset,
                          describe_array(target.space, index).characters);
    }
    if (is_remote) {
      const struct block *block = get_owner_block(warp, address);
      where = format_text("%.200s in the block of rank %u%s", where.characters,
                          get_address_rank(warp, address),
                          !block               ? ", which the cluster does not have"
                          : !block->live_warps ? ", which has exited"
                                               : "");
      if (block && !block->live_warps) finding_kind = "use-after-free";
    }
  }
  bool is_misaligned = is_in_bounds(target, address, size) && target.storage;
  abort_launch(warp, site, lane, is_misaligned ? "misaligned" : finding_kind,
               is_misaligned ? RESULT_MISALIGNED_ADDRESS : RESULT_ILLEGAL_ADDRESS,
               "%s of %u bytes at %s", names[kind], size, where.characters);
}

/* Limits how much of a shadow the check of stream races has to scan. */
INLINE void extend_accessed_range(struct storage *storage, uint64_t offset, uint64_t size) {
  if (unlikely(offset < storage->accessed_start)) storage->accessed_start = offset;
  storage->accessed_end =
      offset + size > storage->accessed_end ? offset + size : storage->accessed_end;
}

INLINE struct target require_target(struct warp *warp, const struct site *site, uint32_t lane,
                                    enum space space, uint64_t address, uint32_t size,
                                    enum access_kind kind) {
  struct target target = find_target(warp, space, address);
  if (unlikely(!target.storage || !is_in_bounds(target, address, size) || address & (size - 1)))
    abort_access(warp, site, lane, space, address, size, kind);
  extend_accessed_range(target.storage, address - target.address, size);
  return target;
}

/* `address_size` is 4 for the shared and local spaces, and 8 for the others. */
INLINE uint64_t get_lane_address(const struct site *site, const void *addresses, uint32_t lane,
                                 unsigned address_size) {
  uint64_t address = read_lane(addresses, lane, address_size) + site->address_offset;
  return address_size == 8 ? address : (uint32_t)address;
}

INLINE unsigned get_address_size(const struct site *site) {
  return site->space == SPACE_SHARED || site->space == SPACE_LOCAL ? 4 : 8;
}

INLINE uint64_t get_lane_offset(const struct access_group *group, uint32_t lane) {
  return group->base + group->pattern->offsets.lanes[lane];
}

static __attribute__((noinline)) void analyze_narrow_pattern(struct pattern *pattern,
                                                             const void *addresses, uint32_t size,
                                                             uint32_t lanes) {
  analyze_pattern(pattern, addresses, 4, size, lanes);
}

static __attribute__((noinline)) void analyze_wide_pattern(struct pattern *pattern,
                                                           const void *addresses, uint32_t size,
                                                           uint32_t lanes) {
  analyze_pattern(pattern, addresses, 8, size, lanes);
}

/* Sets `group`, and returns true, if all accesses of `pattern` are valid and in one target. */
INLINE bool try_group(struct warp *warp, const struct site *site, const struct pattern *pattern,
                      unsigned address_size, uint32_t size, struct access_group *group) {
  uint64_t address = pattern->lowest_address + site->address_offset;
  enum space space = site->space;
  if (address_size == 4)
    address = (uint32_t)address, space = space == SPACE_SHARED ? SPACE_SHARED : SPACE_LOCAL;
  struct target target = find_target(warp, space, address);
  if (unlikely(!is_in_bounds(target, address, pattern->size) || address & (size - 1))) return false;
  *group = (struct access_group){target.storage, target.space, pattern,
                                 target.offset + (address - target.address)};
  if (address_size == 8) {
    extend_accessed_range(target.storage, group->base, pattern->size);
    prefetch_ahead(target.storage->data + group->base);
    prefetch_ahead(target.storage->data + get_lane_offset(group, WARP_SIZE / 2));
  }
  if (unlikely(target.space == SPACE_LOCAL)) { /* each thread has its own copy */
    static struct pattern local_pattern;
    for (uint32_t index = 0; index < CHUNK_COUNT; index++)
      local_pattern.offsets.chunks[index] =
          pattern->offsets.chunks[index] +
          (CHUNK_INDEXES + index * CHUNK_LANES) * execution.local_stride;
    local_pattern.lanes = pattern->lanes;
    group->pattern = &local_pattern;
    group->base += warp->index * WARP_SIZE * execution.local_stride;
  }
  return true;
}

/* Groups the first lane of `mask` with the others that are near it in the same target. */
static __attribute__((noinline)) void resolve_partial_group(struct warp *warp,
                                                            const struct site *site, uint32_t mask,
                                                            uint32_t size, enum access_kind kind,
                                                            struct access_group *group) {
  const unsigned address_size = get_address_size(site);
  const void *addresses = get_operand(warp, site, 0);
  const uint64_t first = get_lane_address(site, addresses, get_first_lane(mask), address_size);
  const struct target target =
      require_target(warp, site, get_first_lane(mask), site->space, first, size, kind);
  uint32_t lanes = 0;
  FOR_EACH_LANE(lane, mask) {
    uint64_t address = get_lane_address(site, addresses, lane, address_size);
    uint64_t distance = read_lane(addresses, lane, address_size) ^
                        read_lane(addresses, get_first_lane(mask), address_size);
    if (is_in_bounds(target, address, size) && !(address & (size - 1)) &&
        distance < MAX_PATTERN_SPAN)
      lanes |= 1u << lane;
  }
  (address_size == 8 ? analyze_wide_pattern : analyze_narrow_pattern)(&patterns[0], addresses, size,
                                                                      lanes);
  try_group(warp, site, &patterns[0], address_size, size, group);
}

/* Finds a group among the `remaining_lanes` of `mask`, or ends the launch if the first is invalid. */
INLINE void resolve_group(struct warp *warp, const struct site *site, uint32_t mask,
                          uint32_t remaining_lanes, unsigned address_size, uint32_t size,
                          enum access_kind kind, struct access_group *group) {
  struct pattern *pattern = &patterns[site->pattern_slot];
  if (likely(remaining_lanes == mask)) {
    if (!(site->flags & REUSES_PATTERN))
      (address_size == 8 ? analyze_wide_pattern : analyze_narrow_pattern)(
          pattern, get_operand(warp, site, 0), size, mask);
    if (likely(try_group(warp, site, pattern, address_size, size, group))) return;
  }
  resolve_partial_group(warp, site, remaining_lanes, size, kind, group);
}

/* Returns the memory of one lane's access, after the checks of bounds and races. */
static uint8_t *access_lane(struct warp *warp, const struct site *site, uint32_t lane,
                            enum space space, uint64_t address, uint32_t size,
                            enum access_kind kind, const void *new_bytes) {
  struct target target = require_target(warp, site, lane, space, address, size, kind);
  uint64_t offset = target.offset + (address - target.address);
  if (target.space == SPACE_LOCAL)
    offset += (warp->index * WARP_SIZE + lane) * execution.local_stride;
  uint8_t *data = target.storage->data + offset;
  if (site->flags & CHECKS_RACES && target.space != SPACE_LOCAL) {
    struct race_check check =
        begin_race_check(warp, site, target.storage, target.space, kind, size);
    check_lane(&check, lane, offset, new_bytes && !memcmp(data, new_bytes, size));
  }
  if (new_bytes && target.storage->overrides)
    for (uint32_t index = 0; index < size; index += WORD_SIZE)
      set_override(target.storage, offset + index, BY_VALUE);
  return new_bytes ? memcpy(data, new_bytes, size) : data;
}

#define MAX_ACCESS_SIZE 16
typedef uint8_t lane_bytes[MAX_ACCESS_SIZE];

/* Like `access_lane` for each of `lanes`, but with one lookup for those that share a target. A read
   fills `bytes`, and a write stores them. If `bytes` is null, this only checks the accesses. */
INLINE void access_lanes(struct warp *warp, const struct site *site, uint32_t lanes,
                         enum space space, const uint64_t *addresses, uint32_t size,
                         enum access_kind kind, lane_bytes *bytes) {
  while (lanes) {
    const uint32_t first_lane = get_first_lane(lanes);
    const struct target target =
        require_target(warp, site, first_lane, space, addresses[first_lane], size, kind);
    if (unlikely(target.space == SPACE_LOCAL))
      abort_unsupported(site, "a copy or a matrix in local memory");
    const bool checks_races = site->flags & CHECKS_RACES, is_store = kind == WRITE && bytes;
    struct race_check check;
    if (checks_races)
      check = begin_race_check(warp, site, target.storage, target.space, kind, size);
    FOR_EACH_LANE(lane, lanes) {
      const uint64_t address = addresses[lane], offset = target.offset + (address - target.address);
      if (unlikely(!is_in_bounds(target, address, size) || address & (size - 1))) break;
      lanes &= lanes - 1;
      uint8_t *data = target.storage->data + offset;
      if (target.space == SPACE_GLOBAL) extend_accessed_range(target.storage, offset, size);
      if (checks_races)
        check_lane(&check, lane, offset, is_store && !memcmp(data, bytes[lane], size));
      if (is_store && target.storage->overrides)
        for (uint32_t index = 0; index < size; index += WORD_SIZE)
          set_override(target.storage, offset + index, BY_VALUE);
      if (bytes) memcpy(is_store ? data : bytes[lane], is_store ? bytes[lane] : data, size);
    }
  }
}
