/* The order of operations (launches, copies and fills) that CUDA guarantees, as vector clocks.

   Every operation gets the next tick of one counter. A stream with unfinished operations owns a
   slot, and `ticks[slot]` of a clock is the latest of them that is ordered before the clock's
   owner. All host threads share one clock, since the program may synchronize them with each other.
   Where the documentation leaves an order open, it is assumed, so that no report is false. */

#define SLOT_COUNT 64
#define ACCESS_POLICY_WINDOW_SIZE 32 /* the largest attribute of a stream */

struct vector_clock {
  uint64_t ticks[SLOT_COUNT];
};

/* The start of a stream or an event (streams.c). */
struct handle {
  uint64_t state;
  struct handle *next_destroyed;
};

struct CUstream_st {
  struct handle handle;
  unsigned flags;
  int priority;
  uint32_t attributes[4][ACCESS_POLICY_WINDOW_SIZE / 4]; /* stream_attributes.c */
  CUcontext context; /* of a created stream */
  CUdevice device;
  enum { STREAM_CREATED, STREAM_LEGACY, STREAM_PER_THREAD, STREAM_GRAPH } type;
  unsigned number; /* of a created stream, in the order of creation from 1; or of a graph node */
  unsigned slot;   /* valid only while `slots[slot].owner` is this stream */
  struct vector_clock clock;
  struct capture_member *capture; /* null unless the stream is being captured */
};

struct operation {
  uint64_t tick;
  unsigned slot, stream_type, stream_number;
  const char *name;        /* "copy" or "memset"; null for a launch */
  const struct site *site; /* of the kernel of a launch */
};

static struct {
  CUstream owner;
  CUdevice device;
  uint64_t last_tick;
} slots[SLOT_COUNT];
static unsigned used_slot_count;
static uint64_t last_tick;
static struct vector_clock host_clock;                   /* what the host has waited for */
static struct vector_clock issue_clock;                  /* what precedes every later operation */
static struct vector_clock blocking_clocks[MAX_DEVICES]; /* what the legacy stream waits for */
static struct vector_clock awaited_clocks[MAX_DEVICES];  /* the events that streams wait for */
static struct CUstream_st legacy_streams[MAX_DEVICES];

static void release_finished_pages(void); /* host_accesses.c */

static void join_clock(struct vector_clock *clock, const struct vector_clock *other) {
  for (unsigned slot = 0; slot < used_slot_count; slot++)
    if (other->ticks[slot] > clock->ticks[slot]) clock->ticks[slot] = other->ticks[slot];
}

static bool is_ordered_before(const struct operation *operation, const struct vector_clock *clock) {
  return operation->tick <= clock->ticks[operation->slot];
}

static void wait_for_clock(const struct vector_clock *clock) {
  join_clock(&host_clock, clock);
  join_clock(&issue_clock, clock);
  release_finished_pages();
}

#define ALL_DEVICES (-1)

/* Advances `clock` past all operations so far on `device`, and those that they waited for. */
static void join_device(struct vector_clock *clock, CUdevice device) {
  if (device != ALL_DEVICES) join_clock(clock, &awaited_clocks[device]);
  for (unsigned slot = 0; slot < used_slot_count; slot++) {
    if (device != ALL_DEVICES && slots[slot].device != device) continue;
    join_clock(clock, &slots[slot].owner->clock);
    clock->ticks[slot] = slots[slot].last_tick;
  }
}

static void wait_for_device(CUdevice device) {
  join_device(&host_clock, device);
  wait_for_clock(&host_clock);
}

static bool is_blocking(CUstream stream) { return !(stream->flags & CU_STREAM_NON_BLOCKING); }

/* Call this before a command in `stream`, and `publish_clock` after one that changes its clock. */
static void join_implicit_clocks(CUstream stream) {
  if (stream->type == STREAM_GRAPH) return; /* only its edges order a node */
  join_clock(&stream->clock, &issue_clock);
  if (stream->type == STREAM_LEGACY)
    join_clock(&stream->clock, &blocking_clocks[stream->device]);
  else if (is_blocking(stream))
    join_clock(&stream->clock, &legacy_streams[stream->device].clock);
}

static void publish_clock(CUstream stream) {
  if (is_blocking(stream)) join_clock(&blocking_clocks[stream->device], &stream->clock);
}

/* Makes later operations in `stream` wait for `clock`. */
static void wait_in_stream(CUstream stream, const struct vector_clock *clock) {
  join_implicit_clocks(stream);
  join_clock(&stream->clock, clock);
  publish_clock(stream);
  join_clock(&awaited_clocks[stream->device], clock);
}

static void wait_for_stream(CUstream stream) {
  join_implicit_clocks(stream);
  wait_for_clock(&stream->clock);
}

/* If every slot has unfinished operations, the oldest stream counts as finished. */
static void assign_slot(CUstream stream) {
  unsigned chosen = 0;
  for (unsigned slot = 0; slot < used_slot_count; slot++) {
    if (slots[slot].last_tick < slots[chosen].last_tick) chosen = slot;
    if (slots[slot].last_tick > host_clock.ticks[slot]) continue;
    chosen = slot;
    break;
  }
  bool is_finished = used_slot_count && slots[chosen].last_tick <= host_clock.ticks[chosen];
  if (!is_finished && used_slot_count < SLOT_COUNT) {
    chosen = used_slot_count++;
  } else if (!is_finished) {
    host_clock.ticks[chosen] = slots[chosen].last_tick;
    join_clock(&host_clock, &slots[chosen].owner->clock);
    wait_for_clock(&host_clock);
  }
  slots[stream->slot = chosen].owner = stream;
}

static struct operation enqueue_operation(CUstream stream, const char *name,
                                          const struct site *site) {
  if (slots[stream->slot].owner != stream) assign_slot(stream);
  join_implicit_clocks(stream);
  slots[stream->slot].device = stream->device;
  slots[stream->slot].last_tick = stream->clock.ticks[stream->slot] = ++last_tick;
  publish_clock(stream);
  return (struct operation){last_tick, stream->slot, stream->type, stream->number, name, site};
}

/* Returns text such as "the copy in stream 2", which the caller frees. */
static char *describe_operation(const struct operation *operation) {
  AUTO_FREE char *stream =
      operation->stream_type == STREAM_CREATED
          ? format_string("stream %u", operation->stream_number)
      : operation->stream_type == STREAM_GRAPH
          ? format_string("graph node %u", operation->stream_number)
          : format_string("the %s default stream",
                          operation->stream_type == STREAM_LEGACY ? "legacy" : "per-thread");
  if (operation->name) return format_string("the %s in %s", operation->name, stream);
  return format_string("kernel %.200s in %s", operation->site->kernel_short_name, stream);
}

/* Returns text such as "offset 4 of the 64-byte pinned allocation", which the caller frees. */
static char *describe_offset(const struct region *region, uint64_t offset) {
  static const char *const kinds[] = {"device", "pinned", "managed", "registered"};
  return format_string("offset %llu of the %llu-byte %s allocation at %#llx",
                       (unsigned long long)offset, (unsigned long long)region->storage.size,
                       region->is_array ? "array" : kinds[region->kind],
                       (unsigned long long)region->address);
}
