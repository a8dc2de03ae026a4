/* `mbarrier` objects in shared memory. Operand 0 is the object's address. An arrival is a release,
   and a successful wait is an acquire. */

/* PTX leaves the 8 bytes of the object open. */
struct memory_barrier {
  uint64_t phase : 1, expected_count : 20, pending_count : 20;
  int64_t pending_bytes : 23;
};

enum barrier_update {
  ARRIVES = 1,
  DROPS_OUT = 2,
  EXPECTS_BYTES = 4,
  COMPLETES_BYTES = 8,
  AWAITS_COPIES = 16
};

static uint64_t get_barrier_address(struct warp *warp, const struct site *site, uint32_t lane) {
  return get_lane_address(site, get_operand(warp, site, 0), lane, get_address_size(site));
}

static struct memory_barrier *find_memory_barrier(struct warp *warp, const struct site *site,
                                                  uint32_t lane, uint64_t address) {
  struct target target = require_target(warp, site, lane, site->space, address, 8, UPDATE);
  if (target.space != SPACE_SHARED)
    abort_launch(warp, site, lane, "invalid-sync", RESULT_LAUNCH_FAILED,
                 "expected an mbarrier in shared memory, got address %#" PRIx64, address);
  return (struct memory_barrier *)(target.storage->data + target.offset +
                                   (address - target.address));
}

static struct memory_barrier *find_initialized_barrier(struct warp *warp, const struct site *site,
                                                       uint32_t lane, uint64_t address) {
  struct memory_barrier *barrier = find_memory_barrier(warp, site, lane, address);
  if (*(const uint64_t *)barrier == POISON * 0x100000001ull)
    abort_launch(warp, site, lane, "invalid-sync", RESULT_LAUNCH_FAILED,
                 "the mbarrier is not initialized");
  return barrier;
}

static void advance_barrier(struct warp *warp, struct memory_barrier *barrier, int32_t byte_count) {
  barrier->pending_bytes += byte_count;
  if (!barrier->pending_count && !barrier->pending_bytes) {
    barrier->phase++;
    barrier->pending_count = barrier->expected_count;
  }
  warp->block->change_count++;
}

/* Returns the object, after completing its bulk copies if its phase waits for nothing else. */
static struct memory_barrier *poll_memory_barrier(struct warp *warp, const struct site *site,
                                                  uint32_t lane) {
  const uint64_t address = get_barrier_address(warp, site, lane);
  struct memory_barrier *barrier = find_initialized_barrier(warp, site, lane, address);
  const uint32_t size =
      barrier->pending_count ? 0 : deliver_copies(get_owner_block(warp, address), barrier);
  if (size) advance_barrier(warp, barrier, -size);
  return barrier;
}

/* Operand: the number of arrivals in each phase, or 0 to invalidate the object. */
RUNTIME_CALL(initialize_memory_barrier) {
  FOR_EACH_LANE(lane, mask) {
    uint32_t count = get_words(warp, site, 1)[lane];
    struct memory_barrier *barrier =
        find_memory_barrier(warp, site, lane, get_barrier_address(warp, site, lane));
    if (sync_graph.location_count) find_sync_location((uint8_t *)barrier)->node = 0;
    *barrier = (struct memory_barrier){0, count, count};
    if (!count) fill_with_poison((uint8_t *)barrier, sizeof *barrier);
  }
  return 0;
}

static void update_barrier(struct warp *warp, const struct site *site, uint32_t lane,
                           struct memory_barrier *barrier, uint32_t arrival_count,
                           int32_t byte_count) {
  if (arrival_count > barrier->pending_count)
    abort_launch(warp, site, lane, "invalid-sync", RESULT_LAUNCH_FAILED,
                 "%u arrivals at an mbarrier that expects %u more", arrival_count,
                 (unsigned)barrier->pending_count);
  barrier->pending_count -= arrival_count;
  advance_barrier(warp, barrier, byte_count);
  if (execution.checks_races && site->ordering == RELEASE)
    release_address(warp, site, (uint8_t *)barrier, SPACE_SHARED);
}

/* Operand: the number of arrivals, or of bytes. Immediate: `enum barrier_update` flags.
   The result is the object's previous state, which a later wait compares. */
RUNTIME_CALL(update_memory_barrier) {
  const int32_t update = get_immediates(site)[0];
  if (update & AWAITS_COPIES) complete_copies(warp, mask, NULL);
  FOR_EACH_LANE(lane, mask) {
    struct memory_barrier *barrier = poll_memory_barrier(warp, site, lane);
    uint32_t count = get_words(warp, site, 1)[lane];
    uint32_t arrival_count = !(update & ARRIVES) ? 0 : update & EXPECTS_BYTES ? 1 : count;
    if (site->result_count)
      write_lane(get_result(warp, site, 0), lane, 8, *(const uint64_t *)barrier);
    if (update & DROPS_OUT) barrier->expected_count -= arrival_count;
    update_barrier(warp, site, lane, barrier, arrival_count,
                   update & EXPECTS_BYTES     ? count
                   : update & COMPLETES_BYTES ? -count
                                              : 0);
  }
  return 0;
}

/* Operand: a state or a parity, of which the lowest bit is the phase. Result: whether it is over. */
RUNTIME_CALL(test_memory_barrier) {
  uint32_t complete_lanes = 0;
  FOR_EACH_LANE(lane, mask) {
    const struct memory_barrier *barrier = poll_memory_barrier(warp, site, lane);
    record_poll(warp, (const uint8_t *)barrier, sizeof *barrier);
    if (barrier->phase == (get_words(warp, site, 1)[lane] & 1)) continue;
    complete_lanes |= 1u << lane;
    if (execution.checks_races) acquire_address(warp, (const uint8_t *)barrier);
  }
  write_predicate(get_result(warp, site, 0), mask, complete_lanes);
  return 0;
}
