/* Runs the lanes of a warp through a kernel's blocks, and suspends them.

   When lanes diverge, those at the earliest block run first, and lanes that meet at a block merge.
   Lanes that must wait for other threads become a strand of their own, and the rest go on. So every
   lane makes progress, as from sm_70 on. */

#define STALLS_BEFORE_YIELD 2
/* Before sm_70, code may rely on reconvergence after a loop, so a warp is split only if stuck. */
#define STALLS_BEFORE_LOCKSTEP_SPLIT 1024
#define ITERATIONS_BEFORE_YIELD 4096

INLINE void add_waiting_lanes(struct warp *warp, uint32_t block, uint32_t lanes) {
  if (block >= BLOCK_SUSPENDED) {
    if (block == BLOCK_EXITED) warp->live_lanes &= ~lanes, warp->block->change_count++;
    return;
  }
  uint32_t index = warp->waiting_count;
  while (index && warp->waiting[index - 1].block < block) index--;
  if (index && warp->waiting[index - 1].block == block) {
    warp->waiting[index - 1].lanes |= lanes;
    return;
  }
  for (struct waiting_lanes entry = {block, lanes}, next; index <= warp->waiting_count;
       entry = next) {
    next = warp->waiting[index];
    warp->waiting[index++] = entry;
  }
  warp->waiting_count++;
}

/* Runs `lanes` from `block` until each has exited or is suspended. */
INLINE void run_lanes(struct warp *warp, uint32_t block, uint32_t lanes) {
  block_function *const *functions = execution.kernel->block_functions;
  warp->earliest_waiting_block = BLOCK_EXITED;
  if (unlikely(warp->is_yielding_in_lockstep)) {
    warp->is_yielding_in_lockstep = false;
    warp->earliest_waiting_block = warp->waiting[warp->waiting_count - 1].block;
  }
  if (block == BLOCK_EXITED) return add_waiting_lanes(warp, block, lanes);
  for (;;) {
    struct branch branch = functions[block](warp, &execution.values, lanes, block);
    add_waiting_lanes(warp, branch.taken, lanes & branch.taken_lanes);
    if (lanes & ~branch.taken_lanes)
      add_waiting_lanes(warp, branch.other, lanes & ~branch.taken_lanes);
    if (!warp->waiting_count || unlikely(warp->is_yielding_in_lockstep)) return;
    uint32_t count = --warp->waiting_count;
    block = warp->waiting[count].block;
    lanes = warp->waiting[count].lanes;
    warp->earliest_waiting_block = count ? warp->waiting[count - 1].block : BLOCK_EXITED;
  }
}

/* Operand: the index of a block among the immediates, which start with their count. */
RUNTIME_CALL(branch_indexed) {
  const uint32_t *indexes = get_words(warp, site, 0),
                 *table = (const uint32_t *)get_immediates(site);
  for (uint32_t lanes; mask; mask &= ~lanes) {
    uint32_t lane = get_first_lane(mask);
    if (indexes[lane] >= table[0])
      abort_launch(warp, site, lane, "out-of-bounds", RESULT_ILLEGAL_ADDRESS,
                   "branch to index %u of a table of %u targets", indexes[lane], table[0]);
    lanes = mask & find_equal_lanes(indexes, indexes[lane]);
    add_waiting_lanes(warp, table[1 + indexes[lane]], lanes);
  }
  return 0;
}

#define FOR_EACH_STRAND(item, warp) \
  for (struct strand *item = (warp)->strands; item < (warp)->strands + (warp)->strand_count; item++)

#define FOR_EACH_LIVE_UNIFORM(uniform, index, warp, site)                                     \
  for (uint64_t index = 0, *uniform;                                                          \
       (uniform = (uint64_t *)((char *)(warp) + ((const uint32_t *)get_site_text(             \
                                                    site, (site)->live_uniforms))[index])) != \
       (uint64_t *)(warp);                                                                    \
       index++)

/* For a strand AT_COLLECTIVE, whose lanes all have the same one. */
static uint32_t get_member_mask(struct warp *warp, const struct strand *strand) {
  return get_words(warp, strand->site, 0)[get_first_lane(strand->lanes)];
}

static bool has_current_uniforms(struct warp *warp, const struct strand *strand) {
  FOR_EACH_LIVE_UNIFORM(uniform, index, warp, strand->site)
    if (strand->saved_uniforms[index] != *uniform) return false;
  return true;
}

/* Other lanes will overwrite the uniform registers. Returns null if `strand` joined another. */
static uint64_t *save_uniforms_or_merge(struct warp *warp, struct strand strand) {
  struct block *block = warp->block;
  const uint64_t size = execution.kernel->uniform_size;
  FOR_EACH_STRAND(other, warp) {
    if (other->site != strand.site || other->state != strand.state ||
        !has_current_uniforms(warp, other))
      continue;
    if (strand.state == AT_COLLECTIVE &&
        get_member_mask(warp, other) != get_member_mask(warp, &strand))
      continue;
    other->lanes |= strand.lanes;
    return NULL;
  }
  if (!block->saved_uniforms)
    block->saved_uniforms = allocate_zeros(execution.warp_count * WARP_SIZE * size);
  uint64_t *saved = (uint64_t *)(block->saved_uniforms +
                                 (warp->index * WARP_SIZE + get_first_lane(strand.lanes)) * size);
  FOR_EACH_LIVE_UNIFORM(uniform, index, warp, strand.site) saved[index] = *uniform;
  return saved;
}

/* Returns 0, which tells generated code that the lanes do not continue. */
INLINE int suspend_lanes(struct warp *warp, const struct site *site, uint32_t lanes, int state) {
  uint64_t *saved_uniforms = NULL;
  if (likely(lanes == warp->live_lanes) ||
      (saved_uniforms = save_uniforms_or_merge(warp, (struct strand){lanes, state, site})))
    warp->strands[warp->strand_count++] = (struct strand){lanes, state, site, saved_uniforms};
  return 0;
}

/* Runs each strand that is ready, once. */
static void run_ready_strands(struct warp *warp) {
  for (uint32_t index = 0; index < warp->strand_count;) {
    struct strand strand = warp->strands[index];
    if (strand.state != READY) {
      index++;
      continue;
    }
    for (uint32_t later = index + 1; later < warp->strand_count; later++)
      warp->strands[later - 1] = warp->strands[later];
    warp->strand_count--;
    if (unlikely(strand.saved_uniforms))
      FOR_EACH_LIVE_UNIFORM(uniform, position, warp, strand.site)
        *uniform = strand.saved_uniforms[position];
    run_lanes(warp, strand.site ? strand.site->resume_block : 0, strand.lanes);
  }
}

/* Ends each iteration of a loop that may wait for another thread. */
RUNTIME_CALL(yield_if_stalled) {
  warp->stall_count = warp->poll_signature == warp->last_poll_signature ? warp->stall_count + 1 : 0;
  warp->last_poll_signature = warp->poll_signature;
  warp->poll_signature = 0;
  if (warp->stall_count < STALLS_BEFORE_YIELD && ++warp->iteration_count % ITERATIONS_BEFORE_YIELD)
    return 1;
  warp->block->yield_count++;
  warp->block->long_loop_count += warp->stall_count < STALLS_BEFORE_YIELD;
  if (execution.is_lockstep && warp->waiting_count && !warp->strand_count &&
      warp->stall_count < STALLS_BEFORE_LOCKSTEP_SPLIT) {
    warp->is_yielding_in_lockstep = true;
    warp->strands[warp->strand_count++] = (struct strand){mask, YIELDED, site};
    return 0;
  }
  warp->stall_count = 0;
  return suspend_lanes(warp, site, mask, YIELDED);
}

/* Ends each iteration of a loop that only tests mbarriers. No other cluster can change those. */
RUNTIME_CALL(yield_for_barrier) {
  warp->block->polls_barriers = true;
  return suspend_lanes(warp, site, mask, POLLING_BARRIER);
}

/* Ends each iteration of a loop with a fence and weak loads, whose values are not recorded. */
RUNTIME_CALL(yield_periodically) {
  warp->poll_signature = warp->last_poll_signature + 1;
  return cudagate_yield_if_stalled(warp, site, mask);
}
