/* The memory in which the race check remembers accesses.

   A stamp identifies one lane of one access record. Stamps grow with time, so most questions about
   order are comparisons with the thresholds in `struct history`. For each granule, a shadow has the
   stamp of the last weak write, and the stamp of one read or strong access. A granule is as large
   as the smallest access to its storage, so the check is exact to the byte. */

#define STAMP_LANE_MASK 31
#define STAMP_HAS_PEER 32   /* another thread did the same, with no synchronization between them */
#define STAMP_IS_STRONG 64u /* only among `reads` */
#define STAMP_IS_SILENT \
  64u /* only among `writes`: the granule has its value from before the launch */
#define STAMP_STEP 128u
#define MAX_FIRST_STAMP (1u << 29)
#define MAX_RECORD_COUNT ((INT32_MAX - MAX_FIRST_STAMP) / STAMP_STEP)
#define MIN_COMPACTION_THRESHOLD (1u << 16)
#define MAX_GRANULE_SHIFT 4

struct access_record {
  uint32_t block, clock;
  uint32_t site_offset : 27, warp : 5; /* the offset is in words */
};

static struct history global_history;

INLINE struct access_record *get_record(const struct history *history, uint32_t stamp) {
  return &history->records[(stamp - history->first_stamp) / STAMP_STEP];
}

static uint64_t get_granule_count(const struct storage *storage) {
  return (storage->size >> storage->shadow.granule_shift) + 1;
}

static void free_shadow(struct shadow *shadow) {
  free(shadow->writes);
  *shadow = (struct shadow){0};
}

static void reset_thresholds(struct history *history) {
  history->block_stamp = history->barrier_stamp = history->next_stamp;
  history->warp_stamp = history->sync_stamp = history->next_stamp;
}

/* Forgets all accesses, since they are ordered before every later one. */
static void restart_history(struct history *history) {
  if (unlikely(!history->generation || history->next_stamp >= MAX_FIRST_STAMP)) {
    history->generation++;
    history->next_stamp = STAMP_STEP;
  }
  history->first_stamp = history->next_stamp;
  history->storages = NULL;
  history->may_strong_accesses_race = false;
  history->compaction_threshold = MIN_COMPACTION_THRESHOLD;
  reset_thresholds(history);
}

/* Gives `storage` a shadow with granules of `1 << shift` bytes, and keeps the stamps it has. */
COLD void resize_shadow(struct storage *storage, const struct history *history, uint32_t shift) {
  struct shadow *shadow = &storage->shadow;
  if (shadow->generation != history->generation) free_shadow(shadow);
  uint64_t count = (storage->size >> shift) + 1;
  uint32_t *writes = allocate_zeros(2 * count * sizeof *writes), *reads = writes + count;
  request_huge_pages(writes, 2 * count * sizeof *writes);
  for (uint64_t index = 0; shadow->writes && index < count; index++) {
    uint64_t old_index = index >> (shadow->granule_shift - shift);
    if (shadow->writes[old_index] >= history->first_stamp)
      writes[index] = shadow->writes[old_index];
    if (shadow->reads[old_index] >= history->first_stamp) reads[index] = shadow->reads[old_index];
  }
  free(shadow->writes);
  shadow->writes = writes;
  shadow->reads = reads;
  shadow->granule_shift = shift;
  shadow->generation = history->generation;
}

#define FOR_EACH_LIVE_STAMP(stamp, history)                                                       \
  for (struct storage *storage = (history)->storages; storage; storage = storage->shadow.next)    \
    for (uint32_t *stamp = storage->shadow.writes, *end = stamp + 2 * get_granule_count(storage); \
         stamp < end; stamp++)                                                                    \
      if (*stamp >= (history)->first_stamp)

/* Removes the records to which no shadow refers. The next compaction is far enough away to make
   the time of scanning the shadows negligible. */
COLD void compact_history(struct history *history, struct block *block) {
  uint32_t count = get_record(history, history->next_stamp) - history->records, live_count = 0;
  uint64_t granule_count = 0;
  for (struct storage *storage = history->storages; storage; storage = storage->shadow.next)
    granule_count += get_granule_count(storage);
  if (count < granule_count / 4 && count < MAX_RECORD_COUNT / 2) {
    history->compaction_threshold = count * 2;
    return;
  }
  uint32_t *new_indexes = allocate_zeros(count * sizeof *new_indexes);
  FOR_EACH_LIVE_STAMP(stamp, history) new_indexes[(*stamp - history->first_stamp) / STAMP_STEP] = 1;
  for (uint32_t index = 0; index < count; index++)
    if (new_indexes[index])
      history->records[new_indexes[index] = live_count++] = history->records[index];
  FOR_EACH_LIVE_STAMP(stamp, history) {
    uint32_t index = (*stamp - history->first_stamp) / STAMP_STEP;
    *stamp -= (index - new_indexes[index]) * STAMP_STEP;
  }
  free(new_indexes);
  history->next_stamp = history->first_stamp + live_count * STAMP_STEP;
  reset_thresholds(history);
  block->was_suspended = true;
  execution.are_stamps_exact = false;
  execution.interval++;
  if (live_count >= MAX_RECORD_COUNT / 4 * 3)
    abort_unsupported(NULL,
                      "race checks in a launch with more than %u distinct accesses; "
                      "skip the checks data-race and stream-race",
                      MAX_RECORD_COUNT / 4 * 3);
  if (live_count * 2 > count)
    history->compaction_threshold = count < MAX_RECORD_COUNT / 2 ? count * 2 : MAX_RECORD_COUNT - 1;
}

COLD void grow_history(struct history *history) {
  uint32_t capacity = history->capacity * 2 + 256;
  history->records = require_memory(realloc(history->records, capacity * sizeof *history->records));
  history->capacity = capacity;
}

/* Returns the stamp of lane 0. A loop without synchronization uses one record for each site. */
INLINE uint32_t get_site_stamp(struct history *history, struct warp *warp, const struct site *site,
                               enum space space) {
  struct site_state *state = &execution.site_states[site->index];
  if (state->interval[space] == execution.interval) return state->stamp[space];
  if (unlikely(history->next_stamp - history->first_stamp >=
               history->compaction_threshold * STAMP_STEP))
    compact_history(history, warp->block);
  uint32_t stamp = history->next_stamp, index = (stamp - history->first_stamp) / STAMP_STEP;
  if (unlikely(index == history->capacity)) grow_history(history);
  uint32_t site_offset = ((const uint8_t *)site - execution.kernel->sites) / 4;
  history->records[index] =
      (struct access_record){warp->block->number, execution.clock, site_offset, warp->index};
  history->next_stamp += STAMP_STEP;
  state->interval[space] = execution.interval;
  return state->stamp[space] = stamp;
}

/* Call this at the first access to `storage` since `history` was restarted. */
static void add_storage(struct storage *storage, struct history *history, uint32_t shift) {
  struct shadow *shadow = &storage->shadow;
  if (history == &global_history) execution.launch->prepare_region((struct region *)storage);
  if (shadow->generation != history->generation) resize_shadow(storage, history, shift);
  shadow->strong_accesses = 0;
  shadow->next = history->storages;
  history->storages = storage;
}

/* Makes the shadow of `storage` fine enough for accesses of `size` bytes. */
INLINE struct shadow *prepare_shadow(struct storage *storage, struct history *history,
                                     uint32_t size) {
  struct shadow *shadow = &storage->shadow;
  uint32_t shift = __builtin_ctz(size | (uintptr_t)storage->data | 1 << MAX_GRANULE_SHIFT);
  if (shadow->generation != history->generation ||
      (shadow->last_write < history->first_stamp && shadow->last_read < history->first_stamp))
    add_storage(storage, history, shift);
  if (unlikely(shift < shadow->granule_shift)) resize_shadow(storage, history, shift);
  return shadow;
}
