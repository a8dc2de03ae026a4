/* Runs one cluster. Its blocks, and their warps, take turns in order, each until it waits. */

/* After this many rounds with a yield, the block may be waiting for one that has not started. */
#define STALLED_ROUNDS_BEFORE_SWITCH 4
#define YIELDING_ROUNDS_BEFORE_SWITCH 1024
/* A loop may also wait for other blocks while it changes memory, as in work stealing. */
#define LONG_LOOPS_BEFORE_SWITCH 8
#define CLUSTER_PASSES_BEFORE_SWITCH 1024
/* A loop that polls an mbarrier may have a timeout, of up to about 1 s on the emulated clock. */
#define BLOCKED_PASSES_BEFORE_DEADLOCK (1 << 20)

/* Returns whether any lane ran. */
static __attribute__((noinline)) bool run_strands(struct warp *warp) {
  bool is_ready = false;
  FOR_EACH_STRAND(strand, warp) {
    if (strand->state == YIELDED || strand->state == POLLING_BARRIER) strand->state = READY;
    is_ready |= strand->state == READY;
  }
  if (!is_ready) return false;
  if (execution.checks_races) record_warp_run(warp);
  run_ready_strands(warp);
  return true;
}

/* Returns whether any lane ran. */
INLINE bool run_warp(struct warp *warp) {
  const struct strand *first = warp->strands;
  if (likely(first->state == READY && !first->saved_uniforms)) { /* so it is the only strand */
    if (execution.checks_races) record_warp_run(warp);
    warp->strand_count = 0;
    run_lanes(warp, first->site ? first->site->resume_block : 0, first->lanes);
  } else if (!run_strands(warp)) {
    return false;
  }
  while (unlikely(warp->strand_count && first->saved_uniforms) &&
         complete_suspended_collectives(warp))
    run_ready_strands(warp);
  if (!warp->strand_count)
    warp->block->live_warps &= ~(1u << warp->index);
  else if (first->state == AT_BARRIER)
    arrive_at_barrier(warp);
  return true;
}

static const char *name_wait(const struct strand *strand) {
  return strand->state == AT_COLLECTIVE ? "warp operation" : "barrier";
}

/* Names a wait for an mbarrier if there is one, since the other threads usually wait for that. */
__attribute__((noreturn)) COLD void abort_deadlock(struct cluster *cluster) {
  struct warp *warp = NULL;
  const struct strand *first = NULL, *other = NULL;
  FOR_EACH_BLOCK(block, cluster)
    FOR_EACH_LANE(index, block->live_warps)
      FOR_EACH_STRAND(strand, block->warps[index]) {
        if (!first || (strand->state == POLLING_BARRIER && first->state != POLLING_BARRIER))
          first = other = strand, warp = block->warps[index];
        if (other->site == first->site) other = strand;
      }
  if (first->state == POLLING_BARRIER)
    abort_launch(warp, first->site, get_first_lane(first->lanes), "invalid-sync",
                 RESULT_LAUNCH_FAILED,
                 "deadlock: this mbarrier lacks arrivals or bytes, and all other threads wait too");
  abort_launch(warp, first->site, get_first_lane(first->lanes), "invalid-sync",
               RESULT_LAUNCH_FAILED, "deadlock: this %s waits for threads that wait at a %s at %s",
               name_wait(first), name_wait(other), describe_site(other->site).characters);
}

static void start_block(struct block *block, uint64_t number, const uint32_t index[3]) {
  memset(block, 0, offsetof(struct block, shared));
  block->number = number;
  discard_transfers(block);
  block->live_warps = ALL_LANES >> (MAX_WARPS - execution.warp_count);
  block->uninitialized_site = block->absent_lane_site = NULL;
  if (unlikely(block->shared.overrides)) free_overrides(&block->shared);
  fill_with_poison(block->shared.data, block->shared.size);
  if (execution.checks_races) block->barrier_clock = advance_clock();
  const uint32_t multiprocessor = (uint32_t)number % execution.values.multiprocessor_count;
  for (uint32_t warp_index = 0; warp_index < execution.warp_count; warp_index++) {
    struct warp *warp = block->warps[warp_index];
    uint32_t remaining_count = execution.thread_count - warp_index * WARP_SIZE;
    for (int axis = 0; axis < 3; axis++) warp->block_index[axis] = index[axis];
    warp->multiprocessor = multiprocessor;
    warp->live_lanes = remaining_count < WARP_SIZE ? (1u << remaining_count) - 1 : ALL_LANES;
    warp->strand_count = 1;
    warp->strands[0] = (struct strand){warp->live_lanes, READY};
    warp->knowledge = warp->last_acquired = 0;
    warp->lock.clock = 0;
    memset(warp->fences, 0, sizeof warp->fences);
    if (unlikely(warp->copies)) warp->copies->count = 0;
  }
}

/* Returns whether only another block of the cluster can let a thread go on. */
static bool is_blocked(struct block *block) {
  FOR_EACH_LANE(index, block->live_warps)
    FOR_EACH_STRAND(strand, block->warps[index])
      if (strand->state == READY || strand->state == YIELDED) return false;
  return true;
}

/* Runs the block until it has finished, or until other blocks should run first. */
static void continue_block(struct block *block) {
  if (execution.checks_races) record_block_run(block);
  for (uint32_t stalled_rounds = 0, yielding_rounds = 0; block->live_warps;) {
    const uint32_t yield_count = block->yield_count, change_count = block->change_count;
    bool has_run = false;
    FOR_EACH_LANE(index, block->live_warps) has_run |= run_warp(block->warps[index]);
    if (block->live_warps && !release_complete_barrier(block) && !has_run) break;
    if (block->change_count != change_count)
      stalled_rounds = 0;
    else if (unlikely(block->polls_barriers) && is_blocked(block))
      break;
    if (likely(block->yield_count == yield_count)) continue;
    if (++stalled_rounds > STALLED_ROUNDS_BEFORE_SWITCH ||
        ++yielding_rounds > YIELDING_ROUNDS_BEFORE_SWITCH ||
        block->long_loop_count >= LONG_LOOPS_BEFORE_SWITCH) {
      block->long_loop_count = 0;
      break;
    }
  }
  block->was_suspended = true;
  if (!block->live_warps && execution.values.cluster_size > 1 && execution.checks_races)
    check_accesses_before_exit(block);
}

/* Returns true when the cluster has finished, and false when other clusters should run first. */
static bool continue_cluster(struct cluster *cluster) {
  for (uint32_t pass_count = 1, blocked_count = 0;; pass_count++) {
    bool is_finished = true, are_all_blocked = true, has_changed = false, polls_barriers = false;
    FOR_EACH_BLOCK(block, cluster) {
      const uint32_t change_count = block->change_count;
      if (block->live_warps) continue_block(block);
      has_changed |= block->change_count != change_count;
      is_finished &= !block->live_warps;
      are_all_blocked &= is_blocked(block);
      polls_barriers |= block->polls_barriers;
    }
    if (likely(is_finished)) return true;
    has_changed |= release_cluster_barrier(cluster);
    blocked_count = are_all_blocked && !has_changed ? blocked_count + 1 : 0;
    if (blocked_count > polls_barriers * BLOCKED_PASSES_BEFORE_DEADLOCK) abort_deadlock(cluster);
    if (!are_all_blocked && (execution.values.cluster_size == 1 || !has_changed ||
                             pass_count > CLUSTER_PASSES_BEFORE_SWITCH))
      return false;
  }
}
