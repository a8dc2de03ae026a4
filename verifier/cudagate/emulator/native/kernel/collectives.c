/* The instructions in which the lanes of a warp exchange values. Operand 0 is the member mask,
   operand 1 is the value that each lane provides, and immediate 0 is the `enum collective`. */

enum collective {
  SYNC,
  SHUFFLE,
  VOTE,
  MATCH,
  REDUCE,
  ELECT,
  MULTIPLY_MATRICES,
  LOAD_MATRICES,
  STORE_MATRICES,
  TRANSPOSE_MATRIX,
  MULTIPLY_FRAGMENTS,
  LOAD_FRAGMENT,
  STORE_FRAGMENT,
  MULTIPLY_IN_WARPGROUP,
};
enum shuffle_mode { SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_BUTTERFLY, SHUFFLE_INDEX };
enum vote_mode { VOTE_BALLOT, VOTE_ANY, VOTE_ALL, VOTE_UNIFORM };

/* What the lanes that take part have provided. They may be at different sites. */
struct exchange {
  uint32_t present_lanes, true_lanes, undefined_lanes;
  uint32_t values[WARP_SIZE], high_values[WARP_SIZE];
};

static enum collective get_collective(const struct site *site) { return get_immediates(site)[0]; }

static void provide_values(struct warp *warp, const struct site *site, uint32_t lanes,
                           struct exchange *exchange) {
  const enum collective collective = get_collective(site);
  exchange->present_lanes |= lanes;
  if (collective == VOTE) exchange->true_lanes |= *get_words(warp, site, 1) & lanes;
  if (collective != SHUFFLE && collective != MATCH && collective != REDUCE) return;
  if (site->flags & CHECKS_DEFINEDNESS)
    exchange->undefined_lanes |= *get_words(warp, site, 4) & lanes;
  const void *values = get_operand(warp, site, 1);
  if (collective == MATCH) {
    FOR_EACH_LANE(lane, lanes) {
      uint64_t value = read_lane(values, lane, get_immediates(site)[2] ? 8 : 4);
      exchange->values[lane] = value, exchange->high_values[lane] = value >> 32;
    }
  } else if (lanes == ALL_LANES) {
    memcpy(exchange->values, values, sizeof exchange->values);
  } else {
    FOR_EACH_LANE(lane, lanes) exchange->values[lane] = read_lane(values, lane, 4);
  }
}

/* Returns the lanes that one chunk reads. A lane whose source is out of range reads itself. */
INLINE chunk find_shuffle_sources(struct warp *warp, const struct site *site, int index,
                                  uint32_t *in_range_lanes) {
  const enum shuffle_mode mode = get_immediates(site)[1];
  const signed_chunk lane = (signed_chunk)CHUNK_INDEXES + index * CHUNK_LANES;
  const signed_chunk step = ((signed_chunk *)get_operand(warp, site, 2))[index] & 31;
  const signed_chunk control = ((signed_chunk *)get_operand(warp, site, 3))[index];
  const signed_chunk segment = control >> 8 & 31, first = lane & segment,
                     bound = first | (control & 31 & ~segment);
  const signed_chunk source = mode == SHUFFLE_UP          ? lane - step
                              : mode == SHUFFLE_DOWN      ? lane + step
                              : mode == SHUFFLE_BUTTERFLY ? lane ^ step
                                                          : first | (step & ~segment);
  const signed_chunk is_outside = mode == SHUFFLE_UP ? source < bound : source > bound;
  *in_range_lanes |= get_sign_bits((chunk)~is_outside) << index * CHUNK_LANES;
  return (chunk)((source & ~is_outside) | (lane & is_outside));
}

/* Results: the value, whether the source lane was in range, and possibly the value's shadow.
   `is_regular` promises that all 32 lanes are members, and that no value is undefined. */
INLINE void shuffle_values(struct warp *warp, const struct site *site, uint32_t lanes,
                           const uint32_t *values, const struct exchange *exchange,
                           bool is_regular) {
  const chunk *inputs = (const chunk *)values;
  const chunk quarters[] = {inputs[0], inputs[1], inputs[2], inputs[3]};
  uint32_t in_range_lanes = 0, absent_lanes = 0, undefined_lanes = 0;
  chunk *results = get_result(warp, site, 0);
  for (int index = 0; index < CHUNK_COUNT; index++) {
    const int shift = index * CHUNK_LANES;
    const chunk sources = find_shuffle_sources(warp, site, index, &in_range_lanes);
    const chunk low = __builtin_shuffle(quarters[0], quarters[1], sources);
    const chunk high = __builtin_shuffle(quarters[2], quarters[3], sources);
    const chunk shuffled = low ^ ((low ^ high) & (chunk)((signed_chunk)sources >= WARP_SIZE / 2));
    if (is_regular) {
      results[index] = shuffled;
      continue;
    }
    chunk members = ((chunk *)get_operand(warp, site, 0))[index] | 1 << (CHUNK_INDEXES + shift);
    chunk is_present = -((members & exchange->present_lanes) >> sources & 1);
    write_chunk(results + index, lanes >> shift, shuffled & is_present);
    absent_lanes |= get_sign_bits(~is_present) << shift;
    undefined_lanes |= get_sign_bits(exchange->undefined_lanes >> sources << 31) << shift;
  }
  write_predicate(get_result(warp, site, 1), lanes, in_range_lanes);
  if (!(site->flags & CHECKS_DEFINEDNESS)) return;
  if (absent_lanes & lanes && execution.launch->checks & CHECK_INVALID_SYNC) {
    warp->block->absent_lane_site = site;
    undefined_lanes |= absent_lanes;
  }
  write_predicate(get_result(warp, site, 2), lanes, undefined_lanes);
}

static void write_lanes(struct warp *warp, const struct site *site, uint32_t lanes,
                        uint32_t value) {
  uint32_t *results = get_result(warp, site, 0);
  FOR_EACH_LANE(lane, lanes) results[lane] = value;
}

static void count_votes(struct warp *warp, const struct site *site, uint32_t lanes,
                        uint32_t members, uint32_t votes) {
  const enum vote_mode mode = get_immediates(site)[1];
  bool outcome =
      mode == VOTE_ANY ? votes != 0 : votes == members || (mode == VOTE_UNIFORM && !votes);
  if (mode == VOTE_BALLOT)
    write_lanes(warp, site, lanes, votes);
  else
    write_predicate(get_result(warp, site, 0), lanes, -(uint32_t)outcome);
}

static void match_values(struct warp *warp, const struct site *site, uint32_t lanes,
                         uint32_t members, const struct exchange *exchange) {
  FOR_EACH_LANE(lane, lanes) {
    uint32_t equal_lanes = members & find_equal_lanes(exchange->values, exchange->values[lane]) &
                           find_equal_lanes(exchange->high_values, exchange->high_values[lane]);
    write_lanes(warp, site, 1u << lane,
                get_immediates(site)[1] && equal_lanes != members ? 0 : equal_lanes);
    write_predicate(get_result(warp, site, 1), 1u << lane, -(uint32_t)(equal_lanes == members));
  }
}

static uint32_t reduce_values(const struct site *site, uint32_t members,
                              const struct exchange *exchange) {
  uint32_t total = exchange->values[get_first_lane(members)];
  FOR_EACH_LANE(lane, members & (members - 1))
    total = combine_integers(get_immediates(site)[1], get_immediates(site)[2], 4, total,
                             exchange->values[lane]);
  return total;
}

static void run_matrix_collective(struct warp *warp, const struct site *site, uint32_t lanes) {
  const enum collective collective = get_collective(site);
  if (lanes != ALL_LANES)
    abort_unsupported(site, "a matrix instruction that only the lanes %#010x execute", lanes);
  if (collective == MULTIPLY_MATRICES) return multiply_matrices(warp, site);
  if (collective == MULTIPLY_FRAGMENTS) return multiply_fragments(warp, site);
  if (collective == TRANSPOSE_MATRIX) {
    *(struct tile *)get_result(warp, site, 0) =
        transpose_tile(*(struct tile *)get_operand(warp, site, 1));
    return;
  }
  if (execution.checks_races) record_warp_sync(warp, lanes);
  if (collective == MULTIPLY_IN_WARPGROUP)
    multiply_in_warpgroup(warp, site);
  else if (collective >= LOAD_FRAGMENT)
    move_fragment(warp, site, collective == STORE_FRAGMENT);
  else
    move_matrices(warp, site, collective == STORE_MATRICES);
  if (execution.checks_races) record_warp_sync(warp, lanes);
}

/* Writes the results of `lanes`, which are at `site`. Every `.sync` collective also orders the
   memory accesses of its members, as it does on a GPU, although PTX promises that only for SYNC. */
static void complete_collective(struct warp *warp, const struct site *site, uint32_t lanes,
                                const struct exchange *exchange, bool is_synchronizing) {
  const enum collective collective = get_collective(site);
  if (collective >= MULTIPLY_MATRICES) return run_matrix_collective(warp, site, lanes);
  uint32_t member_masks[WARP_SIZE]; /* a result may be the same register */
  memcpy(member_masks, get_operand(warp, site, 0), sizeof member_masks);
  if (collective == SHUFFLE) shuffle_values(warp, site, lanes, exchange->values, exchange, false);
  for (uint32_t group; lanes; lanes &= ~group) {
    uint32_t member_mask = member_masks[get_first_lane(lanes)];
    group = lanes & find_equal_lanes(member_masks, member_mask);
    uint32_t members = (member_mask | group) & exchange->present_lanes,
             leader = get_first_lane(members);
    if (is_synchronizing && execution.checks_races) record_warp_sync(warp, members);
    if (collective == VOTE) count_votes(warp, site, group, members, exchange->true_lanes & members);
    if (collective == MATCH) match_values(warp, site, group, members, exchange);
    if (collective == REDUCE)
      write_lanes(warp, site, group, reduce_values(site, members, exchange));
    if (collective == ELECT) {
      write_lanes(warp, site, group, leader);
      write_predicate(get_result(warp, site, 1), group, 1u << leader);
    }
  }
}

static int exchange_among(struct warp *warp, const struct site *site, uint32_t lanes,
                          bool is_synchronizing) {
  struct exchange exchange;
  exchange.present_lanes = exchange.true_lanes = exchange.undefined_lanes = 0;
  provide_values(warp, site, lanes, &exchange);
  complete_collective(warp, site, lanes, &exchange, is_synchronizing);
  return 1;
}

/* Returns the live lanes that the member masks of `lanes` name. */
static uint32_t get_required_lanes(struct warp *warp, const struct site *site, uint32_t lanes) {
  const uint32_t *member_masks = get_words(warp, site, 0);
  uint32_t required_lanes = 0;
  for (uint32_t group; lanes; lanes &= ~group) {
    uint32_t member_mask = member_masks[get_first_lane(lanes)];
    group = lanes & find_equal_lanes(member_masks, member_mask);
    if (unlikely(group & ~member_mask) && execution.launch->checks & CHECK_INVALID_SYNC)
      report(warp, site, get_first_lane(group & ~member_mask), "invalid-sync",
             "the member mask %#010x does not include the thread's own lane", member_mask);
    required_lanes |= member_mask;
  }
  return required_lanes & warp->live_lanes;
}

RUNTIME_CALL(exchange_active) { return mask && exchange_among(warp, site, mask, false); }

/* Before sm_70 the members must already be converged, so nothing waits. */
RUNTIME_CALL(exchange) {
  if (get_collective(site) == SHUFFLE && mask == ALL_LANES &&
      find_equal_lanes(get_words(warp, site, 0), ALL_LANES) == ALL_LANES &&
      !(site->flags & CHECKS_DEFINEDNESS && *get_words(warp, site, 4))) {
    shuffle_values(warp, site, mask, get_words(warp, site, 1), NULL, true);
    if (execution.checks_races) record_warp_sync(warp, mask);
    return 1;
  }
  if (likely(!(get_required_lanes(warp, site, mask) & ~mask)) || execution.is_lockstep)
    return exchange_among(warp, site, mask, true);
  const uint32_t *member_masks = get_words(warp, site, 0);
  for (uint32_t group; mask; mask &= ~group) { /* each member mask waits on its own */
    group = mask & find_equal_lanes(member_masks, member_masks[get_first_lane(mask)]);
    suspend_lanes(warp, site, group, AT_COLLECTIVE);
  }
  return 0;
}

/* Returns the lanes at collectives that match that of `first`, or 0 if a member is absent. */
static uint32_t find_collective_group(struct warp *warp, const struct strand *first) {
  const uint32_t members = get_member_mask(warp, first) & warp->live_lanes;
  uint32_t present_lanes = 0;
  FOR_EACH_STRAND(strand, warp)
    if (strand->state == AT_COLLECTIVE &&
        get_collective(strand->site) == get_collective(first->site) &&
        (get_member_mask(warp, strand) & warp->live_lanes) == members)
      present_lanes |= strand->lanes;
  return members & ~present_lanes ? 0 : present_lanes;
}

/* Completes the collectives whose members have all arrived. Returns whether there was one. */
static bool complete_suspended_collectives(struct warp *warp) {
  bool has_completed = false;
  FOR_EACH_STRAND(first, warp) {
    uint32_t group = first->state == AT_COLLECTIVE ? find_collective_group(warp, first) : 0;
    if (!group) continue;
    struct exchange exchange = {0};
    FOR_EACH_STRAND(strand, warp)
      if (strand->lanes & group) provide_values(warp, strand->site, strand->lanes, &exchange);
    FOR_EACH_STRAND(strand, warp) {
      uint32_t lanes = 0;
      if (!(strand->lanes & group) || strand->state == READY) continue;
      FOR_EACH_STRAND(other, warp)
        if (other->lanes & group && other->site == strand->site)
          lanes |= other->lanes, other->state = READY;
      complete_collective(warp, strand->site, lanes, &exchange, true);
    }
    has_completed = true;
  }
  return has_completed;
}
