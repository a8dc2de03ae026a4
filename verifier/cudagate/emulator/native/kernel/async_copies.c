/* `cp.async`. A copy is written to shared memory only when its thread waits for it, so a kernel
   that does not wait reads the previous contents. */

struct pending_copy {
  const struct site *site;
  uint32_t lanes, groups[WARP_SIZE];
  uint64_t addresses[WARP_SIZE];
  lane_bytes bytes[WARP_SIZE];
};

struct pending_copies {
  uint32_t open_groups[WARP_SIZE]; /* for each lane, the number of its uncommitted group */
  uint32_t count, capacity;
  struct pending_copy copies[];
};

static struct pending_copy *append_copy(struct warp *warp) {
  struct pending_copies *pending = warp->copies ?: (warp->copies = allocate_zeros(sizeof *pending));
  if (pending->count == pending->capacity) {
    uint32_t capacity = pending->capacity * 2 + 4;
    pending =
        require_memory(realloc(pending, sizeof *pending + capacity * sizeof *pending->copies));
    (warp->copies = pending)->capacity = capacity;
  }
  return &pending->copies[pending->count++];
}

/* Has a version of `access_lanes` for the usual size, in which each copy is one instruction. */
INLINE void access_copied_bytes(struct warp *warp, const struct site *site, uint32_t lanes,
                                enum space space, const uint64_t *addresses, lane_bytes *bytes) {
  const enum access_kind kind = space == SPACE_SHARED ? WRITE : READ;
  if (site->element_size == MAX_ACCESS_SIZE)
    access_lanes(warp, site, lanes, space, addresses, MAX_ACCESS_SIZE, kind, bytes);
  else
    access_lanes(warp, site, lanes, space, addresses, site->element_size, kind, bytes);
}

/* Reads the first `size` bytes, at most 16, of an aligned unit at a generic `address`. */
static void read_prefix(struct warp *warp, const struct site *site, uint32_t lane, uint64_t address,
                        uint32_t size, uint8_t *bytes) {
  for (uint32_t offset = 0, part_size = MAX_ACCESS_SIZE; offset < size; offset += part_size) {
    while (offset + part_size > size) part_size /= 2;
    memcpy(bytes + offset,
           access_lane(warp, site, lane, SPACE_GENERIC, address + offset, part_size, READ, NULL),
           part_size);
  }
}

/* Operands: the shared address, the global address, and how many bytes to read; the rest are zero.
   Immediate: the offset of the global address. */
RUNTIME_CALL(start_copy) {
  if (!mask) return 0;
  const uint32_t size = site->element_size;
  struct pending_copy *copy = append_copy(warp);
  copy->site = site;
  copy->lanes = mask;
  uint64_t sources[WARP_SIZE];
  uint32_t complete_lanes = 0; /* those that read `size` bytes */
  FOR_EACH_LANE(lane, mask) {
    uint64_t source = sources[lane] =
        read_lane(get_operand(warp, site, 1), lane, 8) + get_immediates(site)[0];
    uint32_t source_size = get_words(warp, site, 2)[lane];
    copy->groups[lane] = warp->copies->open_groups[lane];
    copy->addresses[lane] = get_lane_address(site, get_operand(warp, site, 0), lane, 4);
    if (source_size > size)
      abort_unsupported(site, "a cp.async of %u bytes that reads %u", size, source_size);
    if (source_size && source % size)
      abort_launch(warp, site, lane, "misaligned", RESULT_MISALIGNED_ADDRESS,
                   "cp.async of %u bytes from address %#" PRIx64, size, source);
    if (source_size == size) {
      complete_lanes |= 1u << lane;
      continue;
    }
    memset(copy->bytes[lane], 0, MAX_ACCESS_SIZE);
    read_prefix(warp, site, lane, source, source_size, copy->bytes[lane]);
  }
  /* The write may happen at any time from now on, so it must not race with an earlier access. */
  access_copied_bytes(warp, site, mask, SPACE_SHARED, copy->addresses, NULL);
  access_copied_bytes(warp, site, complete_lanes, SPACE_GLOBAL, sources, copy->bytes);
  return 0;
}

RUNTIME_CALL(commit_copies) {
  FOR_EACH_LANE(lane, warp->copies ? mask : 0) warp->copies->open_groups[lane]++;
  return 0;
}

/* Each lane's latest `kept_groups` committed groups remain pending. If that is null, no copy does. */
static void complete_copies(struct warp *warp, uint32_t mask, const uint32_t *kept_groups) {
  struct pending_copies *pending = warp->copies;
  if (!pending) return;
  uint32_t kept_count = 0;
  for (struct pending_copy *copy = pending->copies; copy < pending->copies + pending->count;
       copy++) {
    uint32_t lanes = copy->lanes & mask;
    for (int part = 0; kept_groups && part < CHUNK_COUNT; part++) {
      chunk ages =
          ((const chunk *)pending->open_groups)[part] - ((const chunk *)copy->groups)[part];
      lanes &= ~(get_sign_bits((chunk)(ages <= ((const chunk *)kept_groups)[part]))
                 << part * CHUNK_LANES);
    }
    access_copied_bytes(warp, copy->site, lanes, SPACE_SHARED, copy->addresses, copy->bytes);
    copy->lanes &= ~lanes;
    if (copy->lanes && pending->copies + kept_count++ != copy)
      pending->copies[kept_count - 1] = *copy;
  }
  pending->count = kept_count;
}

RUNTIME_CALL(wait_for_copies) {
  complete_copies(warp, mask, get_words(warp, site, 0));
  return 0;
}
