/* Tells the driver which bytes of global memory a launch accessed, for its check of stream races.
   They are read from the stamps in the shadows, and only on request. */

struct stamp_range get_launch_stamps(void) {
  return (struct stamp_range){global_history.generation, global_history.first_stamp,
                              global_history.next_stamp};
}

struct region *get_next_accessed_region(const struct region *previous) {
  return (struct region *)(previous ? previous->storage.shadow.next : global_history.storages);
}

INLINE uint32_t get_granule_access(const struct shadow *shadow, struct stamp_range stamps,
                                   uint64_t index) {
  const uint32_t count = stamps.end - stamps.first, read = shadow->reads[index];
  if (shadow->writes[index] - stamps.first < count) return ACCESS_WRITE;
  if (read - stamps.first >= count) return ACCESS_NONE;
  return read & STAMP_IS_STRONG ? ACCESS_STRONG : ACCESS_READ;
}

enum access_type find_access_run(const struct region *region, struct stamp_range stamps,
                                 uint64_t start, uint64_t *end) {
  enum { BATCH_SIZE = 64 }; /* a constant trip count lets the compiler vectorize the loop */
  const struct shadow shadow = region->storage.shadow;
  if (!shadow.writes || shadow.generation != stamps.generation) return ACCESS_NONE;
  uint64_t index = start >> shadow.granule_shift, last = (*end - 1) >> shadow.granule_shift;
  const uint32_t type = get_granule_access(&shadow, stamps, index);
  const uint32_t count = stamps.end - stamps.first;
  for (; type != ACCESS_STRONG && index + BATCH_SIZE <= last; index += BATCH_SIZE) {
    const uint32_t *writes = shadow.writes + index, *reads = shadow.reads + index;
    uint32_t write_count = 0, read_count = 0, read_bits = 0;
    for (uint32_t part = 0; part < BATCH_SIZE; part++) {
      write_count += writes[part] - stamps.first < count;
      read_count += reads[part] - stamps.first < count;
      read_bits |= reads[part];
    }
    bool is_uniform = type == ACCESS_WRITE  ? write_count == BATCH_SIZE
                      : type == ACCESS_READ ? !write_count && read_count == BATCH_SIZE &&
                                                  !(read_bits & STAMP_IS_STRONG)
                                            : !write_count && !read_count;
    if (!is_uniform) break;
  }
  while (index <= last && get_granule_access(&shadow, stamps, index) == type) index++;
  if (index <= last) *end = index << shadow.granule_shift;
  return type;
}
