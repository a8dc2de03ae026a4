/* The happens-before relation of PTX's memory model, within one launch.

   Each access has the value that `execution.clock` had when it ran. A barrier or a warp
   synchronization orders the accesses before its own clock. Releases and acquires form a graph: a
   warp's `knowledge` is the node from which every release that it has acquired is reachable.

   Where the model is stricter than what GPUs and working programs do, this is lenient: any strong
   read acquires, even without a fence after it, and a warp's lanes share their fences. Two critical
   sections of one lock are the exception: they can run in either order, so both need that fence. */

#define MAX_SEARCH_STEPS 2048 /* beyond this many later releases, an access counts as ordered */
#define SEARCH_CACHE_SIZE 31

/* A release, or the union of `previous` and `knowledge` if its clocks are zero. */
struct sync_node {
  uint32_t previous; /* the preceding release at the same location */
  struct fence fence;
  struct lock lock; /* the lock that this releases, if its clock is not zero */
  uint32_t block, latest_clock, search_number;
  uint8_t warp, scope;
  bool releases_only_reads;
};

/* The elements of a tile were usually written together, so they repeat one search. */
struct search {
  uint32_t knowledge, own_block, block, clock, warp_and_kind;
  bool is_acquired;
};

static struct {
  struct search searches[SEARCH_CACHE_SIZE];
  struct sync_node *nodes; /* node 0 is "none" */
  uint32_t node_count, node_capacity, search_number;
  struct sync_location {
    const uint8_t *address;
    uint32_t node;
  } *locations; /* a hash table of the latest release at each address */
  uint32_t location_count, location_capacity;
} sync_graph;

static void reset_sync_graph(void) {
  free(sync_graph.nodes);
  free(sync_graph.locations);
  memset(&sync_graph, 0, sizeof sync_graph);
}

INLINE uint32_t advance_clock(void) {
  execution.interval++;
  if (unlikely(execution.clock == UINT32_MAX))
    abort_unsupported(NULL, "race checks in a launch with more than 2^32 synchronizations");
  return ++execution.clock;
}

static uint32_t add_sync_node(struct sync_node node) {
  if (sync_graph.node_count + 1 >= sync_graph.node_capacity) {
    uint64_t capacity = sync_graph.node_capacity * 2ull + 256;
    sync_graph.nodes = require_memory(realloc(sync_graph.nodes, capacity * sizeof node));
    sync_graph.node_capacity = capacity;
  }
  node.latest_clock = execution.clock;
  sync_graph.nodes[++sync_graph.node_count] = node;
  return sync_graph.node_count;
}

static uint32_t join_knowledge(uint32_t first, uint32_t second) {
  if (!second || first == second) return first;
  if (!first || sync_graph.nodes[second].previous == first) return second;
  return add_sync_node((struct sync_node){first, {.knowledge = second}, .scope = SCOPE_DEVICE});
}

static struct sync_location *find_sync_location(const uint8_t *address) {
  uint32_t index = (uintptr_t)address * 0x9e3779b97f4a7c15 >> 32;
  for (;; index++) {
    struct sync_location *slot = &sync_graph.locations[index & (sync_graph.location_capacity - 1)];
    if (!slot->address || slot->address == address) return slot;
  }
}

static struct sync_location *add_sync_location(const uint8_t *address) {
  if (sync_graph.location_count * 2 >= sync_graph.location_capacity) {
    struct sync_location *old = sync_graph.locations;
    uint32_t old_capacity = sync_graph.location_capacity, capacity = old_capacity * 2 ?: 64;
    sync_graph.locations = allocate_zeros(capacity * sizeof *old);
    sync_graph.location_capacity = capacity;
    for (uint32_t index = 0; index < old_capacity; index++)
      if (old[index].address) *find_sync_location(old[index].address) = old[index];
    free(old);
  }
  struct sync_location *location = find_sync_location(address);
  sync_graph.location_count += !location->address;
  location->address = address;
  return location;
}

static struct fence create_fence(struct warp *warp) {
  return (struct fence){advance_clock(), warp->block->barrier_clock, warp->knowledge};
}

/* Returns the node of a release by `warp` that follows the node `previous`. */
static uint32_t add_release(struct warp *warp, struct fence fence, enum scope scope,
                            uint32_t previous, struct lock lock) {
  const struct sync_node *last = previous ? &sync_graph.nodes[previous] : NULL;
  if (last && !last->releases_only_reads && last->block == warp->block->number &&
      last->warp == warp->index && last->scope >= scope &&
      !memcmp(&last->fence, &fence, sizeof fence))
    return previous;
  return add_sync_node((struct sync_node){previous, fence, lock, warp->block->number,
                                          .warp = warp->index, .scope = scope});
}

static void acquire_node(struct warp *warp, uint32_t node) {
  if (!node || node == warp->last_acquired) return;
  warp->knowledge = join_knowledge(warp->knowledge, warp->last_acquired = node);
  warp->partial_sync_clock = advance_clock();
}

RUNTIME_CALL(fence) {
  if (!mask || !execution.checks_races) return 0;
  for (int scope = SCOPE_BLOCK; warp->lock.clock && scope <= site->scope; scope++)
    if (!warp->lock.fence_clocks[scope]) warp->lock.fence_clocks[scope] = advance_clock();
  if (site->ordering == ACQUIRE) return 0;
  warp->fences[SCOPE_BLOCK] = warp->fences[site->scope] = create_fence(warp);
  warp->block->has_device_fence |= site->scope == SCOPE_DEVICE;
  return 0;
}

static uint32_t hash_lock_address(const uint8_t *address) {
  return (uintptr_t)address * 0x9e3779b97f4a7c15 >> 32;
}

/* Records a successful compare-and-swap by `lane`. */
static void record_lock(struct warp *warp, const struct site *site, uint32_t lane,
                        const uint8_t *address, uint32_t unlocked_value) {
  warp->lock = (struct lock){hash_lock_address(address), unlocked_value, lane};
  if (site->ordering == RELAXED) warp->lock.clock = advance_clock();
}

/* Returns whether an earlier access and the current one are in critical sections of one lock,
   and one of them precedes the fence that its section must start with. */
static bool lacks_acquire_fence(const struct warp *warp, uint32_t lane,
                                const struct sync_node *node, uint32_t other_lane,
                                uint32_t other_clock) {
  const struct lock *own = &warp->lock, *other = &node->lock;
  if (!own->clock || !other->clock || own->address_hash != other->address_hash ||
      own->unlocked_value != other->unlocked_value || own->lane != lane ||
      other->lane != other_lane || other_clock < other->clock)
    return false;
  enum scope scope = node->block == warp->block->number ? SCOPE_BLOCK : SCOPE_DEVICE;
  return !own->fence_clocks[scope] || !other->fence_clocks[scope] ||
         other_clock < other->fence_clocks[scope];
}

/* A strong read synchronizes with the releases at its address. */
INLINE void acquire_address(struct warp *warp, const uint8_t *address) {
  if (unlikely(sync_graph.location_count)) acquire_node(warp, find_sync_location(address)->node);
}

/* A release in shared memory reaches the whole cluster: CUTLASS omits the scope of remote ones. */
INLINE enum scope get_shared_scope(void) {
  return execution.values.cluster_size > 1 ? SCOPE_DEVICE : SCOPE_BLOCK;
}

/* An asynchronous copy releases its writes at its mbarrier. */
static void release_copy(struct warp *warp, const uint8_t *address) {
  struct sync_location *location = add_sync_location(address);
  location->node =
      add_release(warp, create_fence(warp), get_shared_scope(), location->node, (struct lock){0});
}

static void release_address(struct warp *warp, const struct site *site, const uint8_t *address,
                            enum space space) {
  struct fence device = warp->fences[SCOPE_DEVICE], block = warp->fences[SCOPE_BLOCK];
  enum scope scope = space == SPACE_SHARED ? get_shared_scope() : site->scope;
  if (site->ordering >= RELEASE) device = block = create_fence(warp);
  if (warp->block->fence.block_clock > device.block_clock) {
    device.block_clock = warp->block->fence.block_clock;
    if (device.warp_clock < device.block_clock) device.knowledge = warp->block->fence.knowledge;
  }
  struct sync_location *location = add_sync_location(address);
  struct lock lock = {0};
  if (warp->lock.address_hash == hash_lock_address(address)) lock = warp->lock;
  if (scope == SCOPE_DEVICE && (device.warp_clock || device.block_clock))
    location->node = add_release(warp, device, SCOPE_DEVICE, location->node, lock);
  if (block.warp_clock > (scope == SCOPE_DEVICE ? device.warp_clock : 0))
    location->node = add_release(warp, block, SCOPE_BLOCK, location->node, lock);
}

/* A store to a flag needs no fence to follow the block's loads before its latest barrier. CUB's
   in-place algorithms rely on that, since those loads have completed. */
static void release_reads(struct warp *warp, const uint8_t *address) {
  struct sync_location *location = add_sync_location(address);
  location->node =
      add_sync_node((struct sync_node){location->node,
                                       {0, warp->block->barrier_clock, warp->knowledge},
                                       .block = warp->block->number,
                                       .scope = SCOPE_DEVICE,
                                       .releases_only_reads = true});
}

/* A strong write releases what precedes the warp's latest fence, or itself if it is `.release`. */
INLINE bool has_release(const struct warp *warp, const struct site *site) {
  return site->ordering >= RELEASE || (site->ordering && (warp->fences[SCOPE_BLOCK].warp_clock ||
                                                          warp->block->fence.block_clock));
}

static bool search_releases(const struct warp *warp, uint32_t lane, uint32_t block,
                            uint32_t warp_index, uint32_t other_lane, uint32_t clock,
                            bool is_read) {
  uint32_t pending[MAX_SEARCH_STEPS + 2], count = 0, search_number = ++sync_graph.search_number;
  pending[count++] = warp->knowledge;
  for (uint32_t steps = 0; count;) {
    if (!pending[--count]) continue;
    struct sync_node *node = &sync_graph.nodes[pending[count]];
    if (node->latest_clock <= clock || node->search_number == search_number) continue;
    if (++steps == MAX_SEARCH_STEPS) return true;
    node->search_number = search_number;
    if ((is_read || !node->releases_only_reads) &&
        (node->scope == SCOPE_DEVICE || node->block == warp->block->number)) {
      bool is_own_warp = node->warp == warp_index && clock < node->fence.warp_clock;
      if (node->block == block && (is_own_warp || clock < node->fence.block_clock) &&
          !(is_own_warp && lacks_acquire_fence(warp, lane, node, other_lane, clock)))
        return true;
      pending[count++] = node->fence.knowledge;
    }
    pending[count++] = node->previous;
  }
  return false;
}

/* Returns whether `lane` has acquired a release of an access by that thread at `clock`. */
static bool has_acquired(const struct warp *warp, uint32_t lane, uint32_t block,
                         uint32_t warp_index, uint32_t other_lane, uint32_t clock, bool is_read) {
  if (!warp->knowledge) return false;
  if (warp->lock.clock) /* only then do the lanes matter */
    return search_releases(warp, lane, block, warp_index, other_lane, clock, is_read);
  const struct search key = {warp->knowledge, warp->block->number, block, clock,
                             warp_index * 2 + is_read};
  struct search *search = &sync_graph.searches[(clock * 2 + is_read) % SEARCH_CACHE_SIZE];
  if (memcmp(search, &key, offsetof(struct search, is_acquired))) {
    *search = key;
    search->is_acquired = search_releases(warp, 0, block, warp_index, 0, clock, is_read);
  }
  return search->is_acquired;
}

/* Orders the earlier accesses of `lanes` before their later ones. */
static void synchronize_lanes(struct warp *warp, uint32_t lanes) {
  uint32_t clock = warp->partial_sync_clock = advance_clock(), known[WARP_SIZE] = {0};
  if (lanes == warp->live_lanes) {
    warp->sync_clock = clock;
    return;
  }
  if (!warp->lane_clocks) warp->lane_clocks = allocate_zeros(WARP_SIZE * sizeof known);
  FOR_EACH_LANE(lane, lanes)
    for (int other = 0; other < WARP_SIZE; other++)
      known[other] = known[other] > warp->lane_clocks[lane][other] ? known[other]
                                                                   : warp->lane_clocks[lane][other];
  FOR_EACH_LANE(lane, lanes) known[lane] = clock;
  FOR_EACH_LANE(lane, lanes) memcpy(warp->lane_clocks[lane], known, sizeof known);
}

/* Orders all earlier accesses of the block before its later ones. */
static void synchronize_block(struct block *block) {
  uint32_t knowledge = 0;
  block->barrier_clock = advance_clock();
  for (uint32_t index = 0; sync_graph.node_count && index < execution.warp_count; index++)
    knowledge = join_knowledge(knowledge, block->warps[index]->knowledge);
  for (uint32_t index = 0; knowledge && index < execution.warp_count; index++)
    block->warps[index]->knowledge = knowledge;
  if (block->has_device_fence) block->fence = (struct fence){0, block->barrier_clock, knowledge};
  block->has_device_fence = false;
}
