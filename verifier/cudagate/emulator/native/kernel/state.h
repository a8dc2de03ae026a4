/* The state of a running launch. ir/layout.py, ir/model.py and codegen/sites.py have the same
   constants and layouts. */
#pragma once

/* Generated code calls these functions. Each runs one instruction for the lanes of `mask`. */
#define RUNTIME_CALL(name, ...)                               \
  __attribute__((visibility("default"))) int cudagate_##name( \
      struct warp *warp, const struct site *site, uint32_t mask, ##__VA_ARGS__)

#define ARRAY_SHIFT 20
#define ARRAY_OFFSET_MASK ((1u << ARRAY_SHIFT) - 1)
#define MAX_ARRAY_COUNT 4096
#define DYNAMIC_SHARED_INDEX 1
#define STACK_INDEX 1
#define WINDOW_SHIFT 48
#define FRAME_HEADER_SIZE 1792
#define MAX_PARAMETERS_SIZE 32768
#define MAX_VARIABLE_COUNT 16384
#define MAX_WARPS (MAX_BLOCK_THREADS / WARP_SIZE)
#define BARRIER_COUNT 16
#define WARPGROUP_WARP_COUNT 4
/* An address in another block of the cluster is `REMOTE_ADDRESS_BIT | rank << RANK_SHIFT | own`. */
#define REMOTE_ADDRESS_BIT (1u << 30)
#define RANK_SHIFT 26
#define OWN_ADDRESS_MASK ((1u << RANK_SHIFT) - 1)

/* CUresult values. */
enum result {
  RESULT_ILLEGAL_ADDRESS = 700,
  RESULT_ASSERT = 710,
  RESULT_HARDWARE_STACK_ERROR = 714,
  RESULT_ILLEGAL_INSTRUCTION = 715,
  RESULT_MISALIGNED_ADDRESS = 716,
  RESULT_LAUNCH_FAILED = 719,
  RESULT_NOT_SUPPORTED = 801,
};

enum space { SPACE_GLOBAL, SPACE_SHARED, SPACE_LOCAL, SPACE_GENERIC };
enum ordering { WEAK, VOLATILE, RELAXED, ACQUIRE, RELEASE, ACQUIRE_RELEASE };
enum scope { SCOPE_BLOCK, SCOPE_DEVICE };
enum site_flag {
  CHECKS_RACES = 1,
  CHECKS_DEFINEDNESS = 2,
  IS_POLLING = 4,
  STORES_COMPUTED_VALUE = 8,
  WRITES_MEMORY = 16,
  IS_COMPARE_AND_SWAP = 32,
  REUSES_PATTERN = 64,
  IS_VOLATILE_DATA = 128,
  MAY_BE_REPLICATED = 256,
};

/* One call in a kernel. A negative offset refers to constant data, from the site's own address. */
struct site {
  uint32_t index, line;
  int32_t file, text, live_uniforms; /* the last is a list of frame offsets that ends with 0 */
  int32_t address_offset;
  union {
    uint32_t resume_block; /* of a call that may suspend */
    uint32_t pattern_slot; /* of a load, store or atomic */
  };
  uint8_t space : 4, scope : 4, ordering;
  uint16_t flags;
  uint8_t element_size, element_count, operand_count, result_count;
  int32_t values[]; /* the offsets of the operands and of the results, and then immediates */
};

struct launch_values {
  uint32_t block[3], grid[3], dynamic_shared_size, total_shared_size, multiprocessor_count;
  uint32_t has_cluster_dimension;
  uint64_t parameters_address, grid_barrier_address;
  uint32_t cluster[3], cluster_size;
  _Alignas(64) uint8_t parameters[MAX_PARAMETERS_SIZE];
  uint64_t variable_addresses[MAX_VARIABLE_COUNT];
};

/* Lanes of a warp that are suspended at `site`, and that have the same uniform registers. */
struct strand {
  uint32_t lanes;
  enum { READY, YIELDED, POLLING_BARRIER, AT_COLLECTIVE, AT_BARRIER, IN_BARRIER } state;
  const struct site *site;
  uint64_t *saved_uniforms; /* null if the frame still has them */
};

/* What a release after this fence publishes: the accesses before these clocks (ordering.c). */
struct fence {
  uint32_t warp_clock, block_clock, knowledge;
};

/* A warp's latest successful relaxed compare-and-swap, which may have taken a lock. */
struct lock {
  uint32_t address_hash, unlocked_value, lane, clock;
  uint32_t fence_clocks[2]; /* by scope: those of the first fences after it, or 0 */
};

/* The header of a warp's frame. Generated code reads the fields up to `earliest_waiting_block`. */
struct warp {
  uint32_t thread_index[3][WARP_SIZE], lane_index[WARP_SIZE];
  uint64_t block_index[3], index, multiprocessor, block_rank;
  uint32_t earliest_waiting_block;

  uint32_t live_lanes, waiting_count, strand_count;
  struct block *block;
  uint64_t poll_signature, last_poll_signature; /* of the values that a loop iteration observed */
  uint32_t stall_count, iteration_count;
  bool is_yielding_in_lockstep; /* the lanes in `waiting` stay there until the strand resumes */
  struct pending_copies *copies;

  uint32_t run_clock, sync_clock, partial_sync_clock, knowledge, last_acquired;
  struct fence fences[2]; /* by scope */
  struct lock lock;
  uint32_t (*lane_clocks)[WARP_SIZE]; /* [a][b]: lane a has synchronized with lane b at this time */

  /* The diverged lanes of the running strand, with the earliest block last. */
  struct waiting_lanes {
    uint32_t block, lanes;
  } waiting[WARP_SIZE + 1];
  struct strand strands[WARP_SIZE];
};
_Static_assert(offsetof(struct warp, earliest_waiting_block) == 560, "see ir/layout.py");
_Static_assert(sizeof(struct warp) <= FRAME_HEADER_SIZE, "see ir/layout.py");
_Static_assert(offsetof(struct launch_values, parameters) == 128, "see ir/layout.py");

/* The accesses to shared or global memory that may still race, in the order of their stamps. */
struct history {
  uint32_t first_stamp, next_stamp, generation;
  uint32_t block_stamp, barrier_stamp; /* stamps between these are before this block's barrier */
  uint32_t warp_stamp, sync_stamp;     /* the running warp's first, and first since it synced */
  bool may_strong_accesses_race;       /* one had the scope of a block, or was volatile */
  struct access_record *records;
  uint32_t capacity, compaction_threshold;
  struct storage *storages; /* those that have stamps from `first_stamp` on */
};

struct barrier {
  uint32_t waiting_warps; /* a mask, like `live_warps` */
  uint32_t arrived_count, vote_count, voter_count, releases;
};

/* Blocks that are resident together. Without a cluster dimension, each block is a cluster. */
struct cluster {
  struct block *blocks[MAX_CLUSTER_SIZE + 1]; /* by rank, and then null */
  uint32_t arrivals, completed_arrivals;      /* nodes of the releases at its barrier */
  struct history shared_history;
};

#define FOR_EACH_BLOCK(item, cluster)                                                      \
  for (struct block *const *item##_slot = (cluster)->blocks, *item; (item = *item##_slot); \
       item##_slot++)

/* A resident thread block. The object and its buffers are used again by later blocks. */
struct block {
  uint64_t number;
  uint32_t live_warps, barrier_clock;
  uint32_t yield_count, change_count; /* the second counts exits and modifying atomics */
  uint32_t long_loop_count;           /* the yields of loops that have not stalled */
  uint32_t cluster_arrived_warps, cluster_waiting_warps, cluster_passed_warps;
  uint32_t warpgroup_waiting_warps;
  bool was_suspended, has_device_fence, polls_barriers;
  struct fence fence; /* a device fence that a barrier has passed on to all warps */
  struct barrier barriers[BARRIER_COUNT];
  struct storage shared, local;
  struct cluster *cluster;
  uint32_t rank;
  struct transfer *transfers;
  const struct site *uninitialized_site, *absent_lane_site; /* the sources of undefined values */
  struct storage *uninitialized_storage;
  uint64_t uninitialized_offset;

  uint8_t *frames, *saved_uniforms;
  uint64_t frames_capacity, shared_capacity;
  struct warp *warps[MAX_WARPS];
};

struct extent {
  uint32_t offset, size; /* in the storage */
  uint32_t start;        /* the bits of its address below ARRAY_SHIFT */
};

struct site_state {
  uint64_t interval[2]; /* for global and shared memory: when `stamp` was created */
  uint32_t stamp[2];
  const char *reported_kind;
};

static struct execution {
  const struct launch *launch;
  const struct kernel *kernel;
  uint32_t warp_count, thread_count, device_bit;
  bool checks_races, is_lockstep; /* before sm_70, the lanes of a warp execute in lockstep */
  uint32_t array_counts[3], local_stride;
  uint64_t shared_size;
  struct site_state *site_states;
  uint64_t interval;     /* changes whenever another warp runs, or the running one synchronizes */
  uint32_t clock;        /* advances at each synchronization */
  bool are_stamps_exact; /* whether no earlier stamp since the barrier is the running warp's */
  uint64_t time;
  int result;
  jmp_buf abort_target;
  struct extent arrays[3][MAX_ARRAY_COUNT]; /* by space */
  struct launch_values values;
} execution;

INLINE void *get_operand(struct warp *warp, const struct site *site, unsigned index) {
  int32_t offset = site->values[index];
  return (offset < 0 ? (char *)site : (char *)warp) + offset;
}

INLINE uint32_t *get_words(struct warp *warp, const struct site *site, unsigned index) {
  return get_operand(warp, site, index);
}

INLINE void *get_result(struct warp *warp, const struct site *site, unsigned index) {
  return (char *)warp + site->values[site->operand_count + index];
}

INLINE const int32_t *get_immediates(const struct site *site) {
  return site->values + site->operand_count + site->result_count;
}

INLINE const char *get_site_text(const struct site *site, int32_t offset) {
  return (const char *)site + offset;
}
