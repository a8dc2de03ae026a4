/* What the blocks of a cluster share: the addresses of their shared memory, and a barrier. */

/* Returns the address in block `rank` of what is at the shared `address` in any block. */
static uint32_t map_to_rank(const struct warp *warp, const struct site *site, uint32_t address,
                            uint32_t rank) {
  if (address & REMOTE_ADDRESS_BIT) address &= OWN_ADDRESS_MASK;
  if (rank == warp->block->rank) return address;
  if (address >> RANK_SHIFT)
    abort_unsupported(site, "distributed shared memory in a kernel with more than %u shared arrays",
                      (1u << (RANK_SHIFT - ARRAY_SHIFT)) - 2);
  return rank < MAX_CLUSTER_SIZE ? address | REMOTE_ADDRESS_BIT | rank << RANK_SHIFT : 0;
}

/* `mapa`. Operands: a shared or generic address, and a rank. */
RUNTIME_CALL(map_address) {
  FOR_EACH_LANE(lane, mask) {
    const uint64_t address = read_lane(get_operand(warp, site, 0), lane, 8);
    write_lane(
        get_result(warp, site, 0), lane, 8,
        address >> 32 << 32 | map_to_rank(warp, site, address, get_words(warp, site, 1)[lane]));
  }
  return 0;
}

/* `getctarank`. */
RUNTIME_CALL(get_address_rank) {
  FOR_EACH_LANE(lane, mask)
    write_lane(get_result(warp, site, 0), lane, 8,
               get_address_rank(warp, read_lane(get_operand(warp, site, 0), lane, 8)));
  return 0;
}

static void arrive_in_cluster(struct warp *warp, const struct site *site) {
  struct cluster *cluster = warp->block->cluster;
  warp->block->cluster_arrived_warps |= 1u << warp->index;
  warp->block->cluster_passed_warps &= ~(1u << warp->index);
  warp->block->change_count++;
  if (!execution.checks_races) return;
  const struct fence fence =
      site->ordering == RELEASE ? create_fence(warp) : warp->fences[SCOPE_DEVICE];
  cluster->arrivals = add_release(warp, fence, SCOPE_DEVICE, cluster->arrivals, (struct lock){0});
}

static void resume_warp(struct warp *warp, uint32_t releases) {
  acquire_node(warp, releases);
  FOR_EACH_STRAND(strand, warp) strand->state = READY;
}

static void wait_in_cluster(struct warp *warp) {
  struct block *block = warp->block;
  if (has_lane(block->cluster_passed_warps, warp->index))
    resume_warp(warp, block->cluster->completed_arrivals);
  else
    block->cluster_waiting_warps |= 1u << warp->index;
}

/* Completes the barrier if all live warps have arrived. Returns whether they have. */
static bool release_cluster_barrier(struct cluster *cluster) {
  uint32_t arrived_warps = 0;
  FOR_EACH_BLOCK(block, cluster) {
    if (block->live_warps & ~block->cluster_arrived_warps) return false;
    arrived_warps |= block->cluster_arrived_warps;
  }
  if (!arrived_warps) return false;
  cluster->completed_arrivals = cluster->arrivals;
  FOR_EACH_BLOCK(block, cluster) {
    FOR_EACH_LANE(index, block->cluster_waiting_warps)
      resume_warp(block->warps[index], cluster->arrivals);
    block->cluster_passed_warps = block->cluster_arrived_warps;
    block->cluster_arrived_warps = block->cluster_waiting_warps = 0;
  }
  return true;
}

/* A block's shared memory ends with it, so the other blocks' accesses must precede its exit. */
static void check_accesses_before_exit(struct block *block) {
  const struct history *history = &block->cluster->shared_history;
  const struct shadow *shadow = &block->shared.shadow;
  struct warp *warp = block->warps[0];
  if (shadow->generation != history->generation) return;
  synchronize_block(block);
  const uint64_t granule_count = get_granule_count(&block->shared);
  for (uint64_t index = 0, previous = 0; index < 2 * granule_count; index++) {
    const uint32_t stamp = shadow->writes[index];
    if (stamp < history->first_stamp || stamp / STAMP_STEP == previous) continue;
    previous = stamp / STAMP_STEP;
    const struct access_record *record = get_record(history, stamp);
    const uint32_t lane = stamp & STAMP_LANE_MASK;
    const uint64_t offset = index % granule_count << shadow->granule_shift;
    if (record->block != block->number &&
        !has_acquired(warp, 0, record->block, record->warp, lane, record->clock, true))
      report(NULL, get_record_site(record), 0, "data-race",
             "%s: the access at %s in the block of rank %u races with the exit of that block",
             describe_thread(record->block, record->warp, lane).characters,
             describe_location(block, &block->shared, offset).characters, block->rank);
  }
}
