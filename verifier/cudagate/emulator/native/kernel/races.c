/* Finds data races: two threads access a byte, one of them writes it, and nothing orders them. */

enum access_kind { READ, WRITE, UPDATE };

/* Those of `struct history`, in the form that makes each comparison one vector instruction. */
struct thresholds {
  int32_t last_forgotten, block_stamp, before_barrier, warp_stamp, before_sync;
};

/* One instruction's accesses to one storage. */
struct race_check {
  struct warp *warp;
  const struct site *site;
  struct storage *storage;
  struct history *history;
  enum space space;
  enum access_kind kind;
  uint32_t size, stamp;
  struct thresholds thresholds;
  bool is_strong, has_writes, has_reads; /* the last two: whether the shadow has any to check */
};

/* A volatile access to shared memory is weak unless it polls: `volatile` there is the usual way to
   write warp-synchronous code, or to omit a barrier. */
INLINE bool is_strong_site(const struct site *site, enum space space) {
  return site->ordering > VOLATILE ||
         (site->ordering == VOLATILE && (space != SPACE_SHARED || site->flags & IS_POLLING));
}

INLINE struct race_check begin_race_check(struct warp *warp, const struct site *site,
                                          struct storage *storage, enum space space,
                                          enum access_kind kind, uint32_t size) {
  struct history *history =
      space == SPACE_SHARED ? &warp->block->cluster->shared_history : &global_history;
  if (execution.is_lockstep) {
    history->sync_stamp = history->next_stamp;
    execution.interval += kind != READ;
  }
  uint32_t stamp = get_site_stamp(history, warp, site, space), first_stamp = history->first_stamp;
  struct shadow *shadow = prepare_shadow(storage, history, size);
  bool is_strong = site->ordering && is_strong_site(site, space);
  if (is_strong && space == SPACE_GLOBAL)
    history->may_strong_accesses_race |= site->scope == SCOPE_BLOCK ||
                                         site->flags & IS_VOLATILE_DATA ||
                                         (site->ordering == VOLATILE && kind == WRITE);
  if (is_strong)
    shadow->strong_accesses |= (kind == READ ? STRONG_READ : STRONG_WRITE) |
                               (site->result_count ? STRONG_RESULT_IS_USED : 0);
  *(kind == READ || is_strong ? &shadow->last_read : &shadow->last_write) = stamp;
  return (struct race_check){warp,
                             site,
                             storage,
                             history,
                             space,
                             kind,
                             size,
                             stamp | is_strong * STAMP_IS_STRONG,
                             {first_stamp - 1, history->block_stamp, history->barrier_stamp - 1,
                              history->warp_stamp, history->sync_stamp - 1},
                             is_strong,
                             shadow->last_write >= first_stamp,
                             shadow->last_read >= first_stamp};
}

/* False if the thresholds alone show that `stamp` precedes `lane`. For scalars and for chunks. */
#define MAY_BE_UNORDERED(thresholds, stamp, lane)                                     \
  (((stamp) > (thresholds).last_forgotten) &                                          \
   (((thresholds).block_stamp > (stamp)) | ((stamp) > (thresholds).before_barrier)) & \
   (((thresholds).warp_stamp > (stamp)) |                                             \
    (((stamp) > (thresholds).before_sync) &                                           \
     ((((stamp) & (STAMP_LANE_MASK | STAMP_HAS_PEER)) ^ (lane)) > 0))))

static const struct site *get_record_site(const struct access_record *record) {
  return (const struct site *)(execution.kernel->sites + record->site_offset * 4);
}

/* Returns whether the access of `stamp`, and that of its peer, happen before those of `lane`. */
static bool happens_before(const struct race_check *check, uint32_t stamp, uint32_t lane,
                           bool is_weak_write) {
  const struct warp *warp = check->warp;
  if (stamp < check->history->first_stamp) return true;
  const struct access_record *record = get_record(check->history, stamp);
  uint32_t other_lane = stamp & STAMP_LANE_MASK;
  if (record->block == warp->block->number) {
    if (record->clock < warp->block->barrier_clock) return true;
    if (record->warp == warp->index) {
      if (execution.is_lockstep)
        return (stamp ^ check->stamp) >= STAMP_STEP || check->kind != WRITE;
      if (other_lane == lane)
        return !(stamp & STAMP_HAS_PEER) || record->clock < warp->partial_sync_clock;
      if (record->clock < warp->sync_clock) return true;
      if (warp->lane_clocks && record->clock < warp->lane_clocks[lane][other_lane]) return true;
    }
  }
  return has_acquired(warp, lane, record->block, record->warp, other_lane, record->clock,
                      !is_weak_write && !(get_record_site(record)->flags & WRITES_MEMORY));
}

/* Returns whether the two accesses race if they are unordered. */
static bool is_conflict(const struct race_check *check, const struct access_record *record,
                        bool is_other_write) {
  const struct site *site = check->site, *other = get_record_site(record);
  if (check->kind == READ && !is_other_write) return false;
  if (site == other && site->flags & MAY_BE_REPLICATED) return false;
  if (site->flags & other->flags & IS_VOLATILE_DATA) return true;
  /* A volatile store and an atomic write, neither of which observes the other, lose one value. */
  if (site->ordering && other->ordering &&
      (site->ordering == VOLATILE) != (other->ordering == VOLATILE) && !site->result_count &&
      !other->result_count)
    return true;
  if (site->ordering && other->ordering &&
      (check->is_strong || is_strong_site(other, check->space)))
    return record->block != check->warp->block->number &&
           (site->scope == SCOPE_BLOCK || other->scope == SCOPE_BLOCK);
  /* A compare-and-swap loop starts with a weak read, and retries if that value was stale. */
  return !(check->kind == READ && other->flags & IS_COMPARE_AND_SWAP) &&
         !(!is_other_write && site->flags & IS_COMPARE_AND_SWAP);
}

static const char *name_access(const struct site *site, bool is_write) {
  static const char *const names[][2] = {
      {"read", "write"}, {"volatile read", "volatile write"}, {"atomic read", "atomic write"}};
  return names[site->ordering < RELAXED ? site->ordering : RELAXED][is_write];
}

COLD void report_race(const struct race_check *check, uint32_t lane, uint64_t offset,
                      uint32_t stamp, bool is_other_write) {
  const struct warp *warp = check->warp;
  const struct access_record *record = get_record(check->history, stamp);
  const struct site *other = get_record_site(record);
  uint32_t other_lane = stamp & STAMP_LANE_MASK;
  bool is_own_warp = record->block == warp->block->number && record->warp == warp->index;
  report(warp, check->site, lane, "data-race", "%s at %s races with the %s by %s at %s",
         name_access(check->site, check->kind != READ),
         describe_location(warp->block, check->storage, offset).characters,
         name_access(other, is_other_write),
         is_own_warp && other_lane == lane
             ? "another thread"
             : describe_thread(record->block, record->warp, other_lane).characters,
         describe_site(other).characters);
}

/* An in-place algorithm may store unchanged values while other blocks read them. */
INLINE uint32_t get_silent_bit(const struct race_check *check, uint32_t previous_write,
                               bool is_silent) {
  bool is_unchanged =
      previous_write < check->history->first_stamp || previous_write & STAMP_IS_SILENT;
  return is_silent && is_unchanged && check->space == SPACE_GLOBAL && check->has_reads
             ? STAMP_IS_SILENT
             : 0;
}

/* The exact check of one granule. A store `is_silent` if memory already has its value. */
static __attribute__((noinline)) void check_granule(const struct race_check *check, uint32_t lane,
                                                    uint64_t index, bool is_silent) {
  const struct history *history = check->history;
  struct shadow *shadow = &check->storage->shadow;
  uint64_t offset = index << shadow->granule_shift;
  uint32_t write = shadow->writes[index], read = shadow->reads[index], stamp = check->stamp | lane;
  bool needs_report = !is_silent && !is_reported(check->site, "data-race"), has_peer = false;

  if (write >= history->first_stamp) {
    const struct access_record *record = get_record(history, write);
    /* After several lanes of this warp stored one value, each may read it or replace it. */
    bool is_own = write & STAMP_HAS_PEER && record->block == check->warp->block->number &&
                  record->warp == check->warp->index && check->kind == READ;
    bool is_harmless = is_own || (write & STAMP_IS_SILENT && check->kind == READ);
    has_peer = !is_harmless && !happens_before(check, write, lane, true);
    if (has_peer && needs_report && is_conflict(check, record, true))
      report_race(check, lane, offset, write, true);
    /* A thread that has polled a volatile flag may reset it. */
    if (has_peer && check->is_strong && check->site->result_count &&
        get_record_site(record)->ordering)
      shadow->writes[index] = 0;
  }
  bool is_read_ordered = happens_before(check, read, lane, false), is_read_modifying = false;
  if (!is_read_ordered) {
    const struct access_record *record = get_record(history, read);
    is_read_modifying = read & STAMP_IS_STRONG && get_record_site(record)->flags & WRITES_MEMORY;
    if (needs_report && is_conflict(check, record, is_read_modifying))
      report_race(check, lane, offset, read, is_read_modifying);
  }

  if (check->kind != READ && !check->is_strong)
    shadow->writes[index] =
        stamp | (has_peer && is_silent) * STAMP_HAS_PEER | get_silent_bit(check, write, is_silent);
  else if (is_read_ordered ||
           (check->is_strong && (check->site->result_count || !is_read_modifying)))
    shadow->reads[index] = stamp; /* a strong read has observed the earlier strong writes */
  else if (!check->is_strong && !(read & STAMP_IS_STRONG))
    shadow->reads[index] = read | STAMP_HAS_PEER;
}

/* Checks and records the access of one lane. Among concurrent reads the shadow keeps the first. */
INLINE void check_lane(const struct race_check *check, uint32_t lane, uint64_t offset,
                       bool is_silent) {
  const struct history *history = check->history;
  const struct shadow *shadow = &check->storage->shadow;
  uint64_t index = offset >> shadow->granule_shift,
           end = (offset + check->size) >> shadow->granule_shift;
  do {
    int32_t write = check->has_writes ? shadow->writes[index] : 0;
    int32_t read = check->has_reads ? shadow->reads[index] : 0;
    if (write > check->thresholds.last_forgotten &&
        MAY_BE_UNORDERED(check->thresholds, write, (int32_t)lane)) {
      check_granule(check, lane, index, is_silent);
    } else if (!MAY_BE_UNORDERED(check->thresholds, read, (int32_t)lane)) {
      if (check->kind == READ || check->is_strong)
        shadow->reads[index] = check->stamp | lane;
      else
        shadow->writes[index] = check->stamp | lane | get_silent_bit(check, write, is_silent);
    } else if (check->is_strong && read & STAMP_IS_STRONG && !history->may_strong_accesses_race) {
      if (check->site->result_count) shadow->reads[index] = check->stamp | lane;
    } else if (check->kind == READ && !((read | check->stamp) & STAMP_IS_STRONG) &&
               execution.are_stamps_exact) {
      shadow->reads[index] = read | STAMP_HAS_PEER;
    } else {
      check_granule(check, lane, index, is_silent);
    }
  } while (++index < end);
}

/* Checks and records full chunks of `lanes` that access consecutive elements, at `base` plus their
   `offsets`. Returns the lanes that do not also need `check_lane`. */
INLINE uint32_t check_chunks(const struct race_check *check, uint32_t lanes, uint64_t base,
                             const uint32_t *offsets) {
  const struct thresholds thresholds = check->thresholds;
  const struct shadow shadow = check->storage->shadow;
  const uint32_t lane_shift = __builtin_ctz(check->size) - shadow.granule_shift;
  if (check->is_strong) return 0;
  FOR_EACH_LANE(first_lane, lanes & FIRST_CHUNK_LANES) {
    const uint64_t index = (base + offsets[first_lane]) >> shadow.granule_shift;
    signed_chunk *writes = (signed_chunk *)(shadow.writes + index),
                 *reads = (signed_chunk *)(shadow.reads + index);
    if (check->has_writes) prefetch_ahead(writes);
    if (check->has_reads) prefetch_ahead(reads);
    for (uint32_t part = 0; part < 1u << lane_shift; part++) {
      signed_chunk lane =
          (signed_chunk)(((CHUNK_INDEXES + part * CHUNK_LANES) >> lane_shift) + first_lane);
      signed_chunk read = {0}, is_unordered = {0}, stamps = lane | (int32_t)check->stamp;
      if (check->has_reads)
        read = reads[part], is_unordered = MAY_BE_UNORDERED(thresholds, read, lane);
      signed_chunk needs_check = is_unordered;
      if (check->kind == READ && execution.are_stamps_exact)
        needs_check &= read << __builtin_clz(STAMP_IS_STRONG);
      if (check->has_writes) needs_check |= MAY_BE_UNORDERED(thresholds, writes[part], lane);
      if (unlikely(get_sign_bits((chunk)needs_check))) {
        lanes &= ~(0xffu << first_lane);
        break;
      }
      if (check->kind == READ)
        reads[part] = (stamps & ~is_unordered) | ((read | STAMP_HAS_PEER) & is_unordered);
      else
        writes[part] = stamps;
    }
  }
  return lanes;
}

/* The following keep the thresholds of both histories up to date. */

static void record_block_run(struct block *block) {
  reset_thresholds(&global_history);
  if (execution.values.cluster_size > 1) reset_thresholds(&block->cluster->shared_history);
}

INLINE void record_warp_run(struct warp *warp) {
  struct block *block = warp->block;
  execution.interval++;
  execution.are_stamps_exact = !block->was_suspended && warp->run_clock != block->barrier_clock;
  warp->run_clock = block->barrier_clock;
  global_history.warp_stamp = global_history.sync_stamp = global_history.next_stamp;
  struct history *shared = &block->cluster->shared_history;
  shared->warp_stamp = shared->sync_stamp = shared->next_stamp;
}

static void record_warp_sync(struct warp *warp, uint32_t lanes) {
  synchronize_lanes(warp, lanes);
  if (lanes != warp->live_lanes) {
    execution.are_stamps_exact = false;
    return;
  }
  global_history.sync_stamp = global_history.next_stamp;
  struct history *shared = &warp->block->cluster->shared_history;
  shared->sync_stamp = shared->next_stamp;
}

static void record_block_barrier(struct block *block) {
  synchronize_block(block);
  global_history.barrier_stamp = global_history.next_stamp;
  struct history *shared = &block->cluster->shared_history;
  if (execution.values.cluster_size > 1)
    shared->barrier_stamp = shared->next_stamp;
  else
    restart_history(shared);
}
