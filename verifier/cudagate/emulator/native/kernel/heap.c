/* A kernel's `malloc` and `free`. Each block is an allocation of its own, with exact bounds. */

static uint64_t heap_usage;

RUNTIME_CALL(malloc) {
  FOR_EACH_LANE(lane, mask) {
    uint64_t size = read_lane(get_operand(warp, site, 0), lane, 8),
             limit = execution.launch->heap_limit;
    struct region *region = NULL;
    if (size && size <= limit && heap_usage <= limit - size) {
      region = require_memory(create_region(REGION_DEVICE, size, NULL));
      region->is_in_heap = true;
      region->device = INTERNAL_REGION;
      heap_usage += size;
    }
    write_lane(get_result(warp, site, 0), lane, 8, region ? region->address : 0);
  }
  return 0;
}

static void remove_from_history(struct storage *storage) {
  if (storage->shadow.last_write < global_history.first_stamp &&
      storage->shadow.last_read < global_history.first_stamp)
    return;
  struct storage **link = &global_history.storages;
  while (execution.checks_races && *link && *link != storage) link = &(*link)->shadow.next;
  if (*link == storage) *link = storage->shadow.next;
}

RUNTIME_CALL(free) {
  FOR_EACH_LANE(lane, mask) {
    uint64_t address = read_lane(get_operand(warp, site, 0), lane, 8);
    if (!address) continue;
    struct region *region = find_region(address);
    if (!region || region->address != address || !region->is_in_heap || !region->storage.data)
      abort_launch(
          warp, site, lane, region && !region->storage.data ? "use-after-free" : "out-of-bounds",
          RESULT_ILLEGAL_ADDRESS,
          "free of address %#" PRIx64 ", which is not a live result of a kernel's malloc", address);
    heap_usage -= region->storage.size;
    region->is_in_heap = false;
    remove_from_history(&region->storage);
    destroy_region(region);
  }
  return 0;
}
