/* Runs a launch's blocks on the calling thread, in the order of their numbers, so that results and
   findings are repeatable. A later block starts early only if the resident ones wait for it. */

#define MAX_RESIDENT_BLOCKS 4608 /* more than any GPU has */
#define MAX_IDLE_PASSES 200      /* over that many resident blocks, of which none finishes */
#define ARRAY_ALIGNMENT 16
#define FRAME_ALIGNMENT 64
#define GRID_WORKSPACE_SIZE 8

static struct {
  struct cluster *clusters[MAX_RESIDENT_BLOCKS]; /* resident ones, then finished ones for reuse */
  uint32_t resident_count, prepared_count;
} pool;

static uint64_t align_up(uint64_t value, uint64_t alignment) {
  return (value + alignment - 1) / alignment * alignment;
}

uint64_t get_static_shared_size(const struct kernel *kernel) {
  uint64_t size = 0;
  for (const struct array *array = kernel->shared_arrays; array->name; array++)
    if (array->size) size = align_up(size, array->alignment) + array->size;
  return size;
}

/* Returns the size of all arrays together. */
static uint64_t place_arrays(enum space space, const struct array *arrays) {
  uint64_t end = 0;
  uint32_t count = 0;
  for (; arrays[count].name; count++) {
    bool is_dynamic = space == SPACE_SHARED && count == DYNAMIC_SHARED_INDEX;
    uint32_t size = is_dynamic ? execution.launch->dynamic_shared_size : arrays[count].size;
    execution.arrays[space][count] = (struct extent){end, size, arrays[count].start};
    end = align_up(end + size, ARRAY_ALIGNMENT);
  }
  execution.array_counts[space] = count;
  return end;
}

/* A kernel that takes the address of a parameter reads it as global memory. */
static void copy_parameters(const struct launch *launch) {
  static struct region *region;
  struct launch_values *values = &execution.values;
  if (!region)
    region = require_memory(create_region(REGION_DEVICE, MAX_PARAMETERS_SIZE, values->parameters));
  region->device = INTERNAL_REGION;
  values->parameters_address = region->address;
  uint64_t size = 0;
  for (const struct parameter *parameter = launch->kernel->parameters; parameter->size;
       parameter++) {
    memcpy(values->parameters + parameter->offset,
           launch->arguments[parameter - launch->kernel->parameters], parameter->size);
    size = parameter->offset + parameter->size;
  }
  mark_initialized(region, 0, size);
  memcpy(values->variable_addresses, launch->variable_addresses,
         launch->kernel->variable_count * sizeof(uint64_t));
}

/* Returns the address of the zeroed workspace on which cooperative groups synchronize a grid. */
static uint64_t reset_grid_barrier(void) {
  static struct region *region;
  if (!region) region = require_memory(create_region(REGION_DEVICE, GRID_WORKSPACE_SIZE, NULL));
  region->device = INTERNAL_REGION;
  memset(region->storage.data, 0, GRID_WORKSPACE_SIZE);
  return region->address;
}

static void begin_launch(const struct launch *launch) {
  const struct kernel *kernel = execution.kernel = launch->kernel;
  struct launch_values *values = &execution.values;
  execution.thread_count = launch->block[0] * launch->block[1] * launch->block[2];
  execution.warp_count = (execution.thread_count + WARP_SIZE - 1) / WARP_SIZE;
  execution.checks_races = launch->checks & CHECK_DATA_RACE;
  execution.is_lockstep = launch->arch < 70;
  execution.clock = 0;
  execution.site_states = allocate_zeros(kernel->site_count * sizeof *execution.site_states);
  execution.shared_size = place_arrays(SPACE_SHARED, kernel->shared_arrays);
  uint64_t local_size = place_arrays(SPACE_LOCAL, kernel->local_arrays);
  if (local_size > UINT32_MAX / MAX_BLOCK_THREADS)
    abort_unsupported(NULL, "%" PRIu64 " bytes of local memory for each thread", local_size);
  execution.local_stride = local_size;
  memcpy(values->block, launch->block, sizeof values->block);
  memcpy(values->grid, launch->grid, sizeof values->grid);
  values->has_cluster_dimension = launch->cluster[0] != 0;
  for (int axis = 0; axis < 3; axis++) values->cluster[axis] = launch->cluster[axis] ?: 1;
  values->cluster_size = values->cluster[0] * values->cluster[1] * values->cluster[2];
  values->dynamic_shared_size = launch->dynamic_shared_size;
  values->total_shared_size = launch->dynamic_shared_size + get_static_shared_size(kernel);
  values->multiprocessor_count = launch->multiprocessor_count;
  values->grid_barrier_address = launch->is_cooperative ? reset_grid_barrier() : 0;
  copy_parameters(launch);
  if (execution.checks_races) restart_history(&global_history);
}

static void reserve_buffer(uint8_t **buffer, uint64_t *capacity, uint64_t size) {
  if (size <= *capacity) return;
  free(*buffer);
  *buffer = NULL, *capacity = 0;
  *buffer = require_memory(aligned_alloc(FRAME_ALIGNMENT, align_up(size, FRAME_ALIGNMENT)));
  *capacity = size;
}

/* Gives `block` the memory and the thread indexes of this launch. */
static void prepare_block(struct block *block) {
  const uint64_t frame_size = align_up(execution.kernel->frame_size, FRAME_ALIGNMENT);
  const uint32_t *shape = execution.launch->block;
  reserve_buffer(&block->frames, &block->frames_capacity, execution.warp_count * frame_size);
  reserve_buffer(&block->shared.data, &block->shared_capacity,
                 block->shared.size = execution.shared_size);
  block->local.size = (uint64_t)execution.local_stride * execution.warp_count * WARP_SIZE;
  if (block->local.size) block->local.data = allocate_zeros(block->local.size);
  for (uint32_t index = 0, x = 0, y = 0, z = 0; index < execution.warp_count; index++) {
    struct warp *warp = block->warps[index] = (struct warp *)(block->frames + index * frame_size);
    memset(warp->block_index, 0,
           offsetof(struct warp, waiting) - offsetof(struct warp, block_index));
    warp->index = index;
    warp->block = block;
    warp->block_rank = block->rank;
    for (int lane = 0; lane < WARP_SIZE; lane++) {
      warp->lane_index[lane] = lane;
      warp->thread_index[0][lane] = x, warp->thread_index[1][lane] = y,
      warp->thread_index[2][lane] = z;
      if (++x == shape[0]) x = 0, y++;
      if (y == shape[1]) y = 0, z++;
    }
  }
}

/* Frees what `prepare_block` and the launch allocated, except the buffers that are used again. */
static void release_block(struct block *block) {
  for (uint32_t index = 0; index < MAX_WARPS && block->warps[index]; index++) {
    free(block->warps[index]->copies);
    free(block->warps[index]->lane_clocks);
    block->warps[index] = NULL;
  }
  discard_transfers(block);
  free_shadow(&block->shared.shadow);
  free_overrides(&block->shared);
  free_overrides(&block->local);
  free(block->local.data);
  free(block->saved_uniforms);
  block->local.data = block->saved_uniforms = NULL;
}

/* Frees the blocks from `first_rank` on. */
static void free_blocks(struct cluster *cluster, uint32_t first_rank) {
  for (struct block **slot = cluster->blocks + first_rank; *slot; *slot++ = NULL) {
    free((*slot)->frames);
    free((*slot)->shared.data);
    free(*slot);
  }
}

static void end_launch(void) {
  while (pool.prepared_count) {
    struct cluster *cluster = pool.clusters[--pool.prepared_count];
    FOR_EACH_BLOCK(block, cluster) release_block(block);
    free_blocks(cluster, !pool.prepared_count); /* the next launch uses the first block again */
    if (!pool.prepared_count) break;
    free(cluster->shared_history.records);
    free(cluster);
    pool.clusters[pool.prepared_count] = NULL;
  }
  pool.resident_count = 0;
  free(execution.site_states);
  execution.site_states = NULL;
  reset_sync_graph();
}

static struct cluster *add_resident_cluster(void) {
  struct cluster **slot = &pool.clusters[pool.resident_count];
  if (pool.resident_count == pool.prepared_count) {
    struct cluster *cluster = *slot ?: (*slot = allocate_zeros(sizeof **slot));
    pool.prepared_count++;
    for (uint32_t rank = 0; rank < execution.values.cluster_size; rank++) {
      struct block *block = cluster->blocks[rank] ?: allocate_zeros(sizeof *block);
      block->cluster = cluster;
      block->rank = rank;
      prepare_block(cluster->blocks[rank] = block);
    }
  }
  pool.resident_count++;
  return *slot;
}

/* `corner` is the index of its first block. */
static void start_cluster(struct cluster *cluster, const uint32_t corner[3]) {
  const uint32_t *grid = execution.values.grid;
  uint32_t offsets[3] = {0};
  cluster->arrivals = cluster->completed_arrivals = 0;
  if (execution.checks_races) restart_history(&cluster->shared_history);
  FOR_EACH_BLOCK(block, cluster) {
    const uint32_t index[] = {corner[0] + offsets[0], corner[1] + offsets[1],
                              corner[2] + offsets[2]};
    start_block(block, ((uint64_t)index[2] * grid[1] + index[1]) * grid[0] + index[0], index);
    for (int axis = 0; axis < 3 && ++offsets[axis] == execution.values.cluster[axis]; axis++)
      offsets[axis] = 0;
  }
}

/* Runs each resident cluster until it finishes or waits. Returns whether one finished. */
static bool run_resident_clusters(void) {
  uint32_t count = pool.resident_count, kept_count = 0;
  for (uint32_t index = 0; index < count; index++) {
    struct cluster *cluster = pool.clusters[index];
    if (continue_cluster(cluster)) continue;
    pool.clusters[index] = pool.clusters[kept_count];
    pool.clusters[kept_count++] = cluster;
  }
  pool.resident_count = kept_count;
  return kept_count < count;
}

static void run_blocks(const uint32_t grid[3]) {
  const uint32_t max_resident_count = MAX_RESIDENT_BLOCKS / execution.values.cluster_size;
  uint64_t remaining_count = (uint64_t)grid[0] * grid[1] * grid[2] / execution.values.cluster_size;
  uint32_t corner[3] = {0}, idle_passes = 0;
  while (remaining_count || pool.resident_count) {
    /* While no cluster finishes, the number of resident clusters doubles. */
    uint32_t new_count = idle_passes ? pool.resident_count : !pool.resident_count;
    for (; new_count && remaining_count && pool.resident_count < max_resident_count;
         new_count--, remaining_count--) {
      start_cluster(add_resident_cluster(), corner);
      for (int axis = 0; axis < 3 && (corner[axis] += execution.values.cluster[axis]) == grid[axis];
           axis++)
        corner[axis] = 0;
    }
    idle_passes = run_resident_clusters() ? 0 : idle_passes + 1;
    if (idle_passes > MAX_IDLE_PASSES && remaining_count)
      abort_unsupported(NULL, "more than %d blocks that wait for each other", MAX_RESIDENT_BLOCKS);
  }
}

/* Kernels need the default rounding and subnormals, whatever the program has set. */
int run_launch(const struct launch *launch) {
  static fenv_t host_environment;
  fegetenv(&host_environment);
  fesetenv(FE_DFL_ENV);
  execution.launch = launch;
  execution.device_bit = launch->device_bit;
  execution.result = 0;
  if (!_setjmp(execution.abort_target)) {
    begin_launch(launch);
    run_blocks(launch->grid);
  }
  end_launch();
  fesetenv(&host_environment);
  return execution.result;
}
