/* The table of allocations that kernels can access. */

#define FIRST_ALLOCATION_NUMBER (4 << (WINDOW_SHIFT - ALLOCATION_SHIFT)) /* above the windows */
#define MAX_ALLOCATION_COUNT ((1u << (63 - ALLOCATION_SHIFT)) - FIRST_ALLOCATION_NUMBER)
#define ALLOCATION_ALIGNMENT 256

struct region_list {
  struct region **regions;
  uint32_t count, capacity;
};

/* By number. A freed address stays invalid until all other numbers have been used. */
static struct region_list device_regions;
static struct region_list host_regions; /* by address */

static bool reserve_region(struct region_list *list) {
  if (list->count < list->capacity) return true;
  uint32_t capacity = list->capacity * 2 + 64;
  struct region **regions = realloc(list->regions, capacity * sizeof *regions);
  if (regions) list->regions = regions, list->capacity = capacity;
  return regions;
}

/* Returns the index of the first host region that ends after `address`. */
static uint32_t search_host_regions(uint64_t address) {
  uint32_t low = 0, high = host_regions.count;
  while (low < high) {
    uint32_t middle = (low + high) / 2;
    const struct region *region = host_regions.regions[middle];
    if (region->address + region->storage.size <= address)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

struct region *find_overlapping_host_region(uint64_t address, uint64_t size) {
  uint32_t index = search_host_regions(address);
  struct region *region = index < host_regions.count ? host_regions.regions[index] : NULL;
  return region && (region->address <= address || region->address - address < size) ? region : NULL;
}

/* Returns `reservation` itself if none of its parts contains `address`. */
static struct region *find_part(struct region *reservation, uint64_t address) {
  for (struct region *part = reservation->next_part; part; part = part->next_part)
    if (address - part->address < part->storage.size) return part;
  return reservation;
}

INLINE struct region *look_up_region(uint64_t address) {
  uint64_t index = (address >> ALLOCATION_SHIFT) - FIRST_ALLOCATION_NUMBER;
  if (unlikely(index >= device_regions.count)) return find_overlapping_host_region(address, 1);
  struct region *region = device_regions.regions[index];
  return likely(region->storage.data) ? region : find_part(region, address);
}

struct region *get_next_device_region(const struct region *previous) {
  uint64_t index =
      previous ? (previous->address >> ALLOCATION_SHIFT) - FIRST_ALLOCATION_NUMBER + 1 : 0;
  return index < device_regions.count ? device_regions.regions[index] : NULL;
}

struct region *find_region(uint64_t address) { return look_up_region(address); }

/* Returns a region that has an unused device address, or null. */
static struct region *reserve_device_address(void) {
  static uint32_t next_reused_index;
  if (device_regions.count == MAX_ALLOCATION_COUNT) {
    for (uint32_t attempt = 0; attempt < MAX_ALLOCATION_COUNT; attempt++) {
      struct region *region = device_regions.regions[next_reused_index++ % MAX_ALLOCATION_COUNT];
      if (region->storage.data || region->is_reserved) continue;
      *region = (struct region){.address = region->address};
      return region;
    }
    return NULL;
  }
  struct region *region = reserve_region(&device_regions) ? calloc(1, sizeof *region) : NULL;
  if (!region) return NULL;
  region->address = (uint64_t)(FIRST_ALLOCATION_NUMBER + device_regions.count) << ALLOCATION_SHIFT;
  return device_regions.regions[device_regions.count++] = region;
}

static struct region *insert_host_region(uint64_t address) {
  struct region *region = reserve_region(&host_regions) ? calloc(1, sizeof *region) : NULL;
  if (!region) return NULL;
  uint32_t index = search_host_regions(address);
  struct region **slot = host_regions.regions + index;
  memmove(slot + 1, slot, (host_regions.count++ - index) * sizeof *slot);
  region->address = address;
  return *slot = region;
}

void mark_uninitialized(uint8_t *data, uint64_t size) { fill_with_poison(data, size); }

/* Returns null if there is no memory. */
static uint8_t *allocate_region_data(enum region_kind kind, uint64_t size) {
  /* The padding keeps a small overrun of a host region out of the next one. Such a region has its
     pages to itself, since the driver may protect them. */
  const uint64_t alignment = kind == REGION_DEVICE ? ALLOCATION_ALIGNMENT : getpagesize();
  const uint64_t padded_size = (size + ALLOCATION_ALIGNMENT + alignment - 1) & -alignment;
  void *data;
  if (posix_memalign(&data, alignment, padded_size)) return NULL;
  fill_with_poison(request_huge_pages(data, size), size);
  return data;
}

struct region *create_region(enum region_kind kind, uint64_t size, void *external_data) {
  uint8_t *data = external_data ?: allocate_region_data(kind, size);
  if (!data) return NULL;
  struct region *region =
      kind == REGION_DEVICE ? reserve_device_address() : insert_host_region((uintptr_t)data);
  if (region) {
    region->kind = kind;
    region->storage = (struct storage){data, size, .accessed_start = size};
    region->has_external_data = external_data;
  } else if (!external_data) {
    free(data);
  }
  return region;
}

struct region *create_reservation(uint64_t size) {
  struct region *region = reserve_device_address();
  if (region) region->storage.size = size, region->is_reserved = true;
  return region;
}

bool commit_region(struct region *region) {
  const uint64_t size = region->storage.size;
  region->storage =
      (struct storage){allocate_region_data(REGION_DEVICE, size), size, .accessed_start = size};
  return region->storage.data;
}

void destroy_region(struct region *region) {
  free_shadow(&region->storage.shadow);
  free_overrides(&region->storage);
  if (!region->has_external_data) free(region->storage.data);
  region->storage.data = NULL;
  if (region->kind == REGION_DEVICE) return;
  uint32_t index = search_host_regions(region->address);
  struct region **slot = host_regions.regions + index;
  memmove(slot, slot + 1, (--host_regions.count - index) * sizeof *slot);
  free(region);
}
