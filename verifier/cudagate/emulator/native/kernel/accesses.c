/* Loads and stores. Each has a version for each element size and address size, and treats a chunk
   of 8 lanes as one vector if its addresses are consecutive or equal. */

INLINE void copy_chunk(uint8_t *destination, const uint8_t *source, unsigned size) {
  *(chunk *)destination = *(const chunk *)source;
  if (size == 8) ((chunk *)destination)[1] = ((const chunk *)source)[1];
}

/* Lets `cudagate_yield_if_stalled` tell whether a loop iteration observed anything new. */
INLINE void record_poll(struct warp *warp, const uint8_t *data, unsigned size) {
  warp->poll_signature =
      warp->poll_signature * 31 + ((uintptr_t)data << 16 ^ load_bytes(data, size));
}

/* Two lanes stand for any number that read the same address. */
INLINE void check_broadcast(const struct race_check *check, uint32_t lanes, uint64_t offset) {
  check_lane(check, get_first_lane(lanes), offset, false);
  if (lanes &= lanes - 1) check_lane(check, get_first_lane(lanes), offset, false);
}

static __attribute__((noinline)) void check_group_reads(struct warp *warp, const struct site *site,
                                                        const struct access_group *group,
                                                        uint32_t size) {
  const struct pattern *pattern = group->pattern;
  if (unlikely(site->ordering))
    FOR_EACH_LANE(lane, pattern->lanes)
      acquire_address(warp, group->storage->data + get_lane_offset(group, lane));
  const struct race_check check =
      begin_race_check(warp, site, group->storage, group->space, READ, size);
  uint32_t lanes = pattern->lanes & ~pattern->broadcast_lanes;
  if (pattern->consecutive_lanes)
    lanes &= ~check_chunks(&check, pattern->consecutive_lanes, group->base, pattern->offsets.lanes);
  int64_t previous_offset = -1;
  FOR_EACH_LANE(lane, pattern->broadcast_lanes & FIRST_CHUNK_LANES) {
    if (pattern->offsets.lanes[lane] != previous_offset)
      check_broadcast(&check, 3u << lane, get_lane_offset(group, lane));
    previous_offset = pattern->offsets.lanes[lane];
  }
  FOR_EACH_LANE(lane, lanes) check_lane(&check, lane, get_lane_offset(group, lane), false);
}

/* `is_scalar` is false for an element of a vector, whose neighbors lie between those of the lanes. */
INLINE void gather_elements(const struct pattern *pattern, const uint8_t *data, unsigned size,
                            bool is_scalar, void *values) {
  const uint32_t lanes = pattern->lanes, broadcast_lanes = size < 8 ? pattern->broadcast_lanes : 0;
  const uint32_t consecutive_lanes = size >= 4 && is_scalar ? pattern->consecutive_lanes : 0;
#pragma GCC unroll 4
  for (int index = 0; index < CHUNK_COUNT; index++) {
    const uint32_t first_lane = index * CHUNK_LANES, *offsets = pattern->offsets.lanes + first_lane;
    if (has_lane(consecutive_lanes, first_lane)) {
      copy_chunk((uint8_t *)values + first_lane * size, data + offsets[0], size);
    } else if (has_lane(broadcast_lanes, first_lane)) {
      ((chunk *)values)[index] = (chunk){0} + (uint32_t)load_bytes(data + offsets[0], size);
    } else if (size == 8) {
      FOR_EACH_LANE(lane, lanes & get_chunk_mask(index))
        write_lane(values, lane, size, load_bytes(data + pattern->offsets.lanes[lane], size));
    } else if (lanes & get_chunk_mask(index)) { /* an inactive lane has a valid offset too */
#define ELEMENT(lane) load_bytes(data + offsets[lane], size)
      chunk elements = {ELEMENT(0), ELEMENT(1), ELEMENT(2), ELEMENT(3),
                        ELEMENT(4), ELEMENT(5), ELEMENT(6), ELEMENT(7)};
      write_chunk((chunk *)values + index, lanes >> first_lane, elements);
#undef ELEMENT
    }
  }
}

static __attribute__((noinline)) uint32_t find_undefined_lanes(struct warp *warp,
                                                               const struct site *site,
                                                               const struct access_group *group,
                                                               uint32_t lanes, uint32_t element) {
  uint32_t undefined_lanes = 0, size = site->element_size;
  FOR_EACH_LANE(lane, lanes) {
    uint64_t offset = get_lane_offset(group, lane) + element * size;
    undefined_lanes |= (uint32_t)check_loaded_element(warp, site, group->storage, offset, size)
                       << lane;
  }
  return undefined_lanes;
}

/* Results: the elements, and with CHECKS_DEFINEDNESS their shadows. */
INLINE int load_lanes(struct warp *warp, const struct site *site, uint32_t mask, unsigned size,
                      unsigned address_size) {
  struct access_group group;
  const uint32_t count = site->element_count;
  for (uint32_t remaining = mask; remaining; remaining &= ~group.pattern->lanes) {
    resolve_group(warp, site, mask, remaining, address_size, size * count, READ, &group);
    const uint8_t *data = group.storage->data + group.base;
    if (unlikely(site->ordering))
      record_poll(warp, data + group.pattern->offsets.lanes[get_first_lane(remaining)], size);
    if (site->flags & CHECKS_RACES && group.space != SPACE_LOCAL)
      check_group_reads(warp, site, &group, size * count);
    uint32_t element = 0;
    do {
      void *values = get_result(warp, site, element);
      gather_elements(group.pattern, data + element * size, size, count == 1, values);
      if (!(site->flags & CHECKS_DEFINEDNESS)) continue;
      uint32_t lanes = group.pattern->lanes;
      if (likely(!group.storage->has_undefined_overrides)) lanes &= find_poison_lanes(values, size);
      if (unlikely(lanes)) lanes = find_undefined_lanes(warp, site, &group, lanes, element);
      write_predicate(get_result(warp, site, count + element), group.pattern->lanes, lanes);
    } while (++element < count);
  }
  return 0;
}

/* A load from one address for all lanes, whose results are uniform registers. */
RUNTIME_CALL(load_uniform, uint64_t address) {
  const uint32_t size = site->element_size, count = site->element_count;
  address += site->address_offset;
  if (site->space == SPACE_SHARED) address = (uint32_t)address;
  struct target target =
      require_target(warp, site, get_first_lane(mask), site->space, address, size * count, READ);
  uint64_t offset = target.offset + (address - target.address);
  const uint8_t *data = target.storage->data + offset;
  if (site->ordering) record_poll(warp, data, size);
  if (site->flags & CHECKS_RACES) {
    if (site->ordering) acquire_address(warp, data);
    const struct race_check check =
        begin_race_check(warp, site, target.storage, target.space, READ, size * count);
    check_broadcast(&check, mask, offset);
  }
  for (uint32_t element = 0; element < count; element++) {
    *(uint64_t *)get_result(warp, site, element) = load_bytes(data + element * size, size);
    if (!(site->flags & CHECKS_DEFINEDNESS)) continue;
    bool is_undefined =
        check_loaded_element(warp, site, target.storage, offset + element * size, size);
    write_predicate(get_result(warp, site, count + element), mask, -(uint32_t)is_undefined);
  }
  return 0;
}

INLINE void scatter_elements(const struct pattern *pattern, uint8_t *data, unsigned size,
                             bool is_scalar, const void *values) {
  const uint32_t lanes = pattern->lanes,
                 consecutive_lanes = size >= 4 && is_scalar ? pattern->consecutive_lanes : 0;
#pragma GCC unroll 4
  for (int index = 0; index < CHUNK_COUNT; index++) {
    const uint32_t first_lane = index * CHUNK_LANES;
    if (has_lane(consecutive_lanes, first_lane))
      copy_chunk(data + pattern->offsets.lanes[first_lane],
                 (const uint8_t *)values + first_lane * size, size);
    else
      FOR_EACH_LANE(lane, lanes & get_chunk_mask(index))
        store_bytes(data + pattern->offsets.lanes[lane], size, read_lane(values, lane, size));
  }
}

/* For consecutive chunks: whether memory already has the first element that any lane stores. */
INLINE bool may_store_silently(struct warp *warp, const struct site *site,
                               const struct access_group *group) {
  const void *values = get_operand(warp, site, 1);
  const uint32_t size = site->element_size;
  const bool is_vector = size == 4 && site->element_count == 1;
  FOR_EACH_LANE(lane, group->pattern->lanes & (is_vector ? FIRST_CHUNK_LANES : ALL_LANES)) {
    const uint8_t *data = group->storage->data + get_lane_offset(group, lane);
    if (is_vector ? get_sign_bits((chunk)(*(const chunk *)data ==
                                          ((const chunk *)values)[lane / CHUNK_LANES]))
                  : !((load_bytes(data, size) ^ read_lane(values, lane, size)) << (64 - 8 * size)))
      return true;
  }
  return false;
}

/* Returns whether this has also stored the values. It does so if a lane is checked alone, since
   that check must see whether an earlier lane stored the same value. */
static __attribute__((noinline)) bool check_group_writes(struct warp *warp, const struct site *site,
                                                         const struct access_group *group) {
  const struct pattern *pattern = group->pattern;
  const uint32_t count = site->element_count, size = site->element_size;
  const struct race_check check =
      begin_race_check(warp, site, group->storage, group->space, WRITE, size * count);
  uint32_t checked_lanes = 0;
  if (pattern->consecutive_lanes == pattern->lanes &&
      !(check.has_reads && group->space == SPACE_GLOBAL && may_store_silently(warp, site, group)))
    checked_lanes = check_chunks(&check, pattern->lanes, group->base, pattern->offsets.lanes);
  if (likely(checked_lanes == pattern->lanes)) return false;
  FOR_EACH_LANE(lane, pattern->lanes) {
    uint8_t *data = group->storage->data + get_lane_offset(group, lane);
    bool is_silent = true;
    for (uint32_t element = 0; element < count; element++, data += size) {
      uint64_t old_value = load_bytes(data, size);
      store_bytes(data, size, read_lane(get_operand(warp, site, 1 + element), lane, size));
      is_silent &= load_bytes(data, size) == old_value;
    }
    if (!has_lane(checked_lanes, lane))
      check_lane(&check, lane, get_lane_offset(group, lane), is_silent);
  }
  if (site->ordering && site->scope == SCOPE_DEVICE && group->space == SPACE_GLOBAL &&
      !(pattern->lanes & (pattern->lanes - 1)))
    release_reads(warp,
                  group->storage->data + get_lane_offset(group, get_first_lane(pattern->lanes)));
  if (has_release(warp, site))
    FOR_EACH_LANE(lane, pattern->lanes)
      release_address(warp, site, group->storage->data + get_lane_offset(group, lane),
                      group->space);
  return true;
}

static __attribute__((noinline)) void track_stored_lanes(struct warp *warp, const struct site *site,
                                                         const struct access_group *group,
                                                         uint32_t lanes, uint32_t undefined_lanes,
                                                         uint32_t element) {
  FOR_EACH_LANE(lane, lanes) {
    uint64_t offset = get_lane_offset(group, lane) + element * site->element_size;
    track_stored_element(warp, site, lane, group->storage, offset, site->element_size,
                         has_lane(undefined_lanes, lane));
  }
}

/* Operands: the address, the elements, and with CHECKS_DEFINEDNESS their shadows. */
INLINE int store_lanes(struct warp *warp, const struct site *site, uint32_t mask, unsigned size,
                       unsigned address_size) {
  struct access_group group;
  const uint32_t count = site->element_count;
  for (uint32_t remaining = mask; remaining; remaining &= ~group.pattern->lanes) {
    resolve_group(warp, site, mask, remaining, address_size, size * count, WRITE, &group);
    bool checks_races = site->flags & CHECKS_RACES && group.space != SPACE_LOCAL;
    bool is_stored = checks_races && check_group_writes(warp, site, &group);
    uint32_t element = 0;
    do {
      const void *values = get_operand(warp, site, 1 + element);
      if (!is_stored)
        scatter_elements(group.pattern, group.storage->data + group.base + element * size, size,
                         count == 1, values);
      if (!(site->flags & CHECKS_DEFINEDNESS)) continue;
      uint32_t undefined_lanes = *get_words(warp, site, 1 + count + element),
               lanes = group.pattern->lanes;
      if (likely(!group.storage->has_undefined_overrides))
        lanes &= undefined_lanes | find_poison_lanes(values, size);
      if (unlikely(lanes)) track_stored_lanes(warp, site, &group, lanes, undefined_lanes, element);
    } while (++element < count);
  }
  return 0;
}

#define DEFINE_ACCESSES(size)                                                            \
  RUNTIME_CALL(load_##size##_at_u32) { return load_lanes(warp, site, mask, size, 4); }   \
  RUNTIME_CALL(load_##size##_at_u64) { return load_lanes(warp, site, mask, size, 8); }   \
  RUNTIME_CALL(store_##size##_at_u32) { return store_lanes(warp, site, mask, size, 4); } \
  RUNTIME_CALL(store_##size##_at_u64) { return store_lanes(warp, site, mask, size, 8); }

DEFINE_ACCESSES(1)
DEFINE_ACCESSES(2)
DEFINE_ACCESSES(4)
DEFINE_ACCESSES(8)
