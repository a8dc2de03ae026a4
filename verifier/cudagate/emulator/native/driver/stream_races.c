/* Finds stream races: two operations access a byte, one of them writes it, and nothing orders them.

   Each allocation has a footprint for each of its latest unfinished operations. That of a launch
   is at first only a range of stamps. It is expanded to runs of bytes when an unordered operation
   accesses the same allocation, which never happens in a program with one stream. */

#define MAX_FOOTPRINTS 64 /* for each allocation */

struct access_run {
  uint64_t start, end : 62, type : 2;
};

struct footprint {
  struct operation operation;
  struct stamp_range stamps; /* empty once `runs` is valid; until then `only_run` encloses them */
  unsigned strong_accesses;
  size_t run_count;
  struct access_run *runs, only_run; /* in ascending order; null stands for `only_run` */
};

struct footprint_list {
  unsigned count, capacity;
  struct footprint footprints[];
};

static void expand_footprint(struct footprint *footprint, const struct region *region) {
  if (!footprint->stamps.end) return;
  size_t capacity = 0;
  for (uint64_t start = footprint->only_run.start, end; start < footprint->only_run.end;
       start = end) {
    end = footprint->only_run.end;
    enum access_type type = find_access_run(region, footprint->stamps, start, &end);
    if (type == ACCESS_NONE) continue;
    if (footprint->run_count == capacity)
      footprint->runs = require_allocation(
          realloc(footprint->runs, (capacity = capacity * 2 + 4) * sizeof *footprint->runs));
    footprint->runs[footprint->run_count++] = (struct access_run){start, end, type};
  }
  footprint->stamps = (struct stamp_range){0};
}

/* A shadow does not show whether a strong access writes, so it counts only if none is a read. */
static bool is_writing(const struct footprint *footprint, enum access_type type) {
  return type == ACCESS_WRITE ||
         (type == ACCESS_STRONG && !(footprint->strong_accesses & STRONG_READ));
}

struct conflict {
  const struct region *region; /* null if there is no conflict */
  uint64_t offset;
  bool is_write, is_earlier_write;
  struct operation earlier;
};

/* Sets `*conflict` to the first one, unless it is set. Returns whether `later` may have observed a
   strong access of `earlier`, which is how concurrent kernels synchronize with each other. */
static bool compare_footprints(const struct footprint *earlier, const struct footprint *later,
                               const struct region *region, struct conflict *conflict) {
  const struct access_run *left = earlier->runs ?: &earlier->only_run,
                          *right = later->runs ?: &later->only_run;
  const struct access_run *left_end = left + earlier->run_count,
                          *right_end = right + later->run_count;
  for (; left < left_end && right < right_end; left->end < right->end ? left++ : right++) {
    if (left->end <= right->start || right->end <= left->start) continue;
    if (left->type == ACCESS_STRONG && right->type == ACCESS_STRONG) {
      if (later->strong_accesses & STRONG_RESULT_IS_USED) return true;
      continue;
    }
    bool is_write = is_writing(later, right->type),
         is_earlier_write = is_writing(earlier, left->type);
    if (!conflict->region && (is_write || is_earlier_write))
      *conflict = (struct conflict){region, left->start > right->start ? left->start : right->start,
                                    is_write, is_earlier_write, earlier->operation};
  }
  return false;
}

/* The operation that is running, and its first conflict with each other stream. */
static struct {
  struct operation operation;
  CUstream stream;
  bool has_unordered_footprints;
  struct conflict conflicts[SLOT_COUNT];
} running;

/* The executor calls this before a launch replaces any stamp of `region`. */
static void preserve_footprints(struct region *region) {
  for (unsigned index = 0; region->footprints && index < region->footprints->count; index++) {
    struct footprint *footprint = &region->footprints->footprints[index];
    if (!is_ordered_before(&footprint->operation, &running.stream->clock))
      expand_footprint(footprint, region);
  }
}

static void check_footprint(struct footprint *footprint, struct region *region) {
  for (unsigned index = 0; region->footprints && index < region->footprints->count; index++) {
    struct footprint *earlier = &region->footprints->footprints[index];
    if (is_ordered_before(&earlier->operation, &running.stream->clock)) continue;
    if (!running.has_unordered_footprints) memset(running.conflicts, 0, sizeof running.conflicts);
    running.has_unordered_footprints = true;
    expand_footprint(earlier, region);
    expand_footprint(footprint, region);
    unsigned slot = earlier->operation.slot;
    if (!compare_footprints(earlier, footprint, region, &running.conflicts[slot])) continue;
    running.stream->clock.ticks[slot] = earlier->operation.tick;
    publish_clock(running.stream);
  }
}

/* Appends `footprint`, and drops those of finished operations, or else the oldest if necessary. */
static void store_footprint(const struct footprint *footprint, struct region *region) {
  struct footprint_list *list = region->footprints;
  unsigned count = 0, capacity = list ? list->capacity : 0;
  if (list && (count = list->count) == capacity) {
    count = 0;
    for (unsigned index = 0; index < capacity; index++) {
      const struct footprint *old = &list->footprints[index];
      bool is_evicted = capacity == MAX_FOOTPRINTS && index < MAX_FOOTPRINTS / 4;
      if (is_evicted || is_ordered_before(&old->operation, &issue_clock))
        free(old->runs);
      else
        list->footprints[count++] = *old;
    }
  }
  if (count == capacity) {
    capacity = capacity ? capacity * 2 : 2;
    list = require_allocation(realloc(list, sizeof *list + capacity * sizeof *footprint));
    list->capacity = capacity;
  }
  list->footprints[count] = *footprint;
  list->count = count + 1;
  region->footprints = list;
}

/* Call this before `region` is destroyed. */
static void forget_accesses(struct region *region) {
  release_pages(region);
  for (unsigned index = 0; region->footprints && index < region->footprints->count; index++)
    free(region->footprints->footprints[index].runs);
  free(region->footprints);
  region->footprints = NULL;
}

static void begin_operation(CUstream stream, const char *name, const struct site *site) {
  running.operation = enqueue_operation(running.stream = stream, name, site);
  running.has_unordered_footprints = false;
}

static void report_conflicts(void) {
  for (unsigned slot = 0; running.has_unordered_footprints && slot < used_slot_count; slot++) {
    const struct conflict *conflict = &running.conflicts[slot];
    if (!conflict->region || is_ordered_before(&conflict->earlier, &running.stream->clock))
      continue;
    AUTO_FREE char *later = describe_operation(&running.operation);
    AUTO_FREE char *earlier = describe_operation(&conflict->earlier);
    AUTO_FREE char *location = describe_offset(conflict->region, conflict->offset);
    const bool is_in_graph = running.operation.stream_type == STREAM_GRAPH &&
                             conflict->earlier.stream_type == STREAM_GRAPH;
    const struct site *site = running.operation.site ?: conflict->earlier.site;
    (void)REPORT_FAULT(KIND_STREAM_RACE, CUDA_SUCCESS, site ? *site : NO_SITE,
                       "%s %s %s while %s may still %s it; order them with %s", later,
                       conflict->is_write ? "writes" : "reads", location, earlier,
                       conflict->is_earlier_write ? "write" : "read",
                       is_in_graph ? "a dependency or an event" : "an event");
  }
}

/* The size of a copy or a fill: `depth` slices of `height` rows of `width` bytes. */
struct pitched_extent {
  size_t width, height, depth;
};

/* The first byte of a copy or a fill, and the distances between its rows and between its slices. */
struct pitched_pointer {
  uint64_t address;
  size_t pitch, slice_pitch;
};

/* `row` counts through all slices. */
static uint64_t get_row_offset(struct pitched_pointer pointer, struct pitched_extent extent,
                               size_t row) {
  return row / extent.height * pointer.slice_pitch + row % extent.height * pointer.pitch;
}

/* Records one side of the running copy or fill. Pageable memory has no region. */
static void record_pitched_access(struct pitched_pointer pointer, struct pitched_extent extent,
                                  enum access_type type) {
  struct region *region = find_region(pointer.address);
  if (!region || !is_check_enabled(KIND_STREAM_RACE)) return;
  const size_t row_count = extent.height * extent.depth;
  struct footprint footprint = {running.operation};
  if (row_count > 1) footprint.runs = allocate_zeroed(row_count * sizeof *footprint.runs);
  struct access_run *runs = footprint.runs ?: &footprint.only_run;
  for (size_t row = 0; row < row_count; row++) {
    const uint64_t start = pointer.address - region->address + get_row_offset(pointer, extent, row);
    if (!row || runs[footprint.run_count - 1].end != start)
      runs[footprint.run_count++] = (struct access_run){start, .type = type};
    runs[footprint.run_count - 1].end = start + extent.width;
  }
  check_footprint(&footprint, region);
  store_footprint(&footprint, region);
  for (size_t index = 0; index < footprint.run_count && is_protectable(region); index++)
    add_protected_range((struct protected_range){region, runs[index].start, runs[index].end,
                                                 type == ACCESS_WRITE, running.operation});
}

static void record_range_access(uint64_t address, uint64_t size, enum access_type type) {
  record_pitched_access((struct pitched_pointer){address}, (struct pitched_extent){size, 1, 1},
                        type);
}

/* A page that the launch did not access from its first byte costs one comparison. */
static void protect_launch_pages(struct region *region, struct stamp_range stamps) {
  const uint64_t size = region->storage.accessed_end, page_mask = getpagesize() - 1;
  for (uint64_t start, end = region->storage.accessed_start;
       (start = (end + page_mask) & ~page_mask) < size;) {
    end = start + 1;
    enum access_type type = find_access_run(region, stamps, start, &end);
    if (type != ACCESS_READ && type != ACCESS_WRITE) continue;
    end = size;
    find_access_run(region, stamps, start, &end);
    add_protected_range(
        (struct protected_range){region, start, end, type == ACCESS_WRITE, running.operation});
  }
}

/* Records the accesses of the launch that has just run. */
static void record_launch_accesses(void) {
  const struct stamp_range stamps = get_launch_stamps();
  bool may_signal_host = false;
  for (struct region *region = NULL; (region = get_next_accessed_region(region));) {
    const struct shadow *shadow = &region->storage.shadow;
    if (region->device == INTERNAL_REGION) continue;
    struct footprint footprint = {running.operation, stamps, shadow->strong_accesses};
    footprint.only_run =
        (struct access_run){region->storage.accessed_start, region->storage.accessed_end};
    check_footprint(&footprint, region);
    store_footprint(&footprint, region);
    if (is_protectable(region)) protect_launch_pages(region, stamps);
    region->storage.accessed_start = region->storage.size;
    region->storage.accessed_end = 0;
    may_signal_host |= region->kind != REGION_DEVICE && shadow->strong_accesses & STRONG_WRITE;
  }
  report_conflicts();
  /* The host can poll a volatile or atomic write to its memory, instead of synchronizing. */
  if (may_signal_host || is_launch_blocking) wait_for_stream(running.stream);
}
