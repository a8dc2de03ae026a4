/* Block barriers. A warp arrives when all its live lanes have, and no barrier waits for a warp that
   has exited. Operands: the barrier's index, its thread count or 0, and for a reduction the vote. */

/* The indexes of the barriers that an instruction implies. They have no other operand. */
enum { CLUSTER_ARRIVAL = -1, CLUSTER_WAIT = -2, WARPGROUP_WAIT = -3 };
enum barrier_mode { BARRIER_SYNC, BARRIER_ARRIVE, BARRIER_COUNT_VOTES, BARRIER_AND, BARRIER_OR };

RUNTIME_CALL(barrier) { return suspend_lanes(warp, site, mask, AT_BARRIER); }

/* `__syncthreads()`, which has the same operands. A converged warp arrives at once. */
RUNTIME_CALL(sync_threads) {
  if (unlikely(mask != warp->live_lanes)) return cudagate_barrier(warp, site, mask);
  warp->block->barriers[0].waiting_warps |= 1u << warp->index;
  warp->block->barriers[0].arrived_count += WARP_SIZE;
  return suspend_lanes(warp, site, mask, IN_BARRIER);
}

INLINE uint32_t get_barrier_operand(struct warp *warp, const struct strand *strand,
                                    unsigned index) {
  return get_words(warp, strand->site, index)[get_first_lane(strand->lanes)];
}

static void write_barrier_result(struct warp *warp, const struct strand *strand,
                                 const struct barrier *barrier) {
  const enum barrier_mode mode = get_immediates(strand->site)[0];
  bool outcome =
      mode == BARRIER_AND ? barrier->vote_count == barrier->voter_count : barrier->vote_count != 0;
  if (mode == BARRIER_COUNT_VOTES)
    write_lanes(warp, strand->site, strand->lanes, barrier->vote_count);
  else
    write_predicate(get_result(warp, strand->site, 0), strand->lanes, -(uint32_t)outcome);
}

static void release_barrier(struct block *block, struct barrier *barrier) {
  const bool is_whole_block = barrier->waiting_warps == block->live_warps;
  FOR_EACH_LANE(index, barrier->waiting_warps) {
    struct warp *warp = block->warps[index];
    if (unlikely(barrier->releases) && !is_whole_block) acquire_node(warp, barrier->releases);
    FOR_EACH_STRAND(strand, warp) {
      if (strand->state != IN_BARRIER) continue;
      if (unlikely(strand->site->result_count)) write_barrier_result(warp, strand, barrier);
      strand->state = READY;
    }
  }
  if (is_whole_block && execution.checks_races) record_block_barrier(block);
  *barrier = (struct barrier){0};
}

/* On a GPU the four warps execute `wgmma` together, so after its wait any one of them may hand the
   operands' memory to a producer. This orders their reads, and nothing else. */
static void wait_in_warpgroup(struct warp *warp) {
  struct block *block = warp->block;
  const uint32_t warps = block->live_warps & ((1u << WARPGROUP_WARP_COUNT) - 1)
                                                 << (warp->index & -WARPGROUP_WARP_COUNT);
  if (warps & ~(block->warpgroup_waiting_warps |= 1u << warp->index)) return;
  block->warpgroup_waiting_warps &= ~warps;
  uint32_t releases = 0;
  FOR_EACH_LANE(index, execution.checks_races ? warps : 0)
    releases = add_sync_node((struct sync_node){
        releases, create_fence(block->warps[index]), .block = block->number, .warp = index,
        .scope = get_shared_scope(), .releases_only_reads = true});
  FOR_EACH_LANE(index, warps) resume_warp(block->warps[index], releases);
}

static void arrive_at_implicit_barrier(struct warp *warp, int32_t index) {
  FOR_EACH_STRAND(strand, warp) strand->state = index == CLUSTER_ARRIVAL ? READY : IN_BARRIER;
  if (index == CLUSTER_ARRIVAL) arrive_in_cluster(warp, warp->strands->site);
  if (index == CLUSTER_WAIT) wait_in_cluster(warp);
  if (index == WARPGROUP_WAIT) wait_in_warpgroup(warp);
}

/* Lets the warp arrive if all its lanes are at one barrier. */
static void arrive_at_barrier(struct warp *warp) {
  struct block *block = warp->block;
  const struct strand *first = warp->strands;
  const uint32_t index = get_barrier_operand(warp, first, 0);
  for (const struct strand *strand = first + 1; strand < first + warp->strand_count; strand++)
    if (strand->state != AT_BARRIER || get_barrier_operand(warp, strand, 0) != index) return;
  if (unlikely(first->site->operand_count == 1)) return arrive_at_implicit_barrier(warp, index);
  const uint32_t thread_count = get_barrier_operand(warp, first, 1);
  if (unlikely(index >= BARRIER_COUNT || thread_count % WARP_SIZE))
    abort_launch(
        warp, first->site, get_first_lane(first->lanes), "invalid-sync", RESULT_LAUNCH_FAILED,
        "expected a barrier below %d and a multiple of %d threads, got barrier %u of %u threads",
        BARRIER_COUNT, WARP_SIZE, index, thread_count);
  struct barrier *barrier = &block->barriers[index];
  FOR_EACH_STRAND(strand, warp) {
    const enum barrier_mode mode = get_immediates(strand->site)[0];
    if (unlikely(mode >= BARRIER_COUNT_VOTES)) {
      barrier->vote_count += __builtin_popcount(*get_words(warp, strand->site, 2) & strand->lanes);
      barrier->voter_count += __builtin_popcount(strand->lanes);
    }
    strand->state = mode == BARRIER_ARRIVE ? READY : IN_BARRIER;
    if (mode != BARRIER_ARRIVE) barrier->waiting_warps |= 1u << warp->index;
  }
  barrier->arrived_count += WARP_SIZE;
  if (unlikely(thread_count) && execution.checks_races)
    barrier->releases =
        add_release(warp, create_fence(warp), SCOPE_BLOCK, barrier->releases, (struct lock){0});
  if (barrier->waiting_warps == block->live_warps ||
      (thread_count && barrier->arrived_count >= thread_count))
    release_barrier(block, barrier);
}

/* Releases a barrier at which all live warps wait. Returns whether there was one. */
static bool release_complete_barrier(struct block *block) {
  for (struct barrier *barrier = block->barriers; barrier < block->barriers + BARRIER_COUNT;
       barrier++) {
    if (barrier->waiting_warps != block->live_warps) continue;
    release_barrier(block, barrier);
    return true;
  }
  return false;
}
