/* Allocates device, pinned and managed memory. kernel/regions.c has the table of regions. */

#define HOST_ADDRESS_BITS 48 /* every device address is higher */
#define MAX_ALLOCATION_SIZE ((1ull << (ALLOCATION_SHIFT - 1)) - 1) /* more than any GPU has */

static uint64_t allocated_size;
static bool has_device_allocations;

/* Bit `1 << device` of `peer_masks[peer]` is set if `device` has enabled access to `peer`. */
static uint32_t peer_masks[MAX_DEVICES];

/* Visits every device allocation so far, live or freed. */
#define FOR_EACH_DEVICE_REGION(region)                               \
  for (struct region *region = get_next_device_region(NULL); region; \
       region = get_next_device_region(region))

static bool is_device_address(uint64_t address) { return address >> HOST_ADDRESS_BITS; }

/* Like `find_region`, but returns null for a freed allocation. */
static struct region *find_live_region(uint64_t address) {
  struct region *region = find_region(address);
  return region && region->storage.data ? region : NULL;
}

static bool has_region_kind(uint64_t address, enum region_kind kind) {
  const struct region *region = find_live_region(address);
  return region && region->kind == kind;
}

static bool contains_range(const struct region *region, uint64_t address, uint64_t size) {
  uint64_t offset = address - region->address;
  return offset <= region->storage.size && size <= region->storage.size - offset;
}

static CUresult report_memory_limit(size_t size) {
  struct event event = {.kind = "unsupported", .result = CUDA_ERROR_OUT_OF_MEMORY};
  return record_message(event,
                        "the emulator cannot allocate %zu bytes: %llu of its %llu are in use", size,
                        (unsigned long long)allocated_size, DEVICE_MEMORY_SIZE);
}

static CUresult check_free_memory(size_t size) {
  if (size > MAX_ALLOCATION_SIZE) return CUDA_ERROR_OUT_OF_MEMORY;
  return allocated_size + size <= DEVICE_MEMORY_SIZE ? CUDA_SUCCESS : report_memory_limit(size);
}

static void note_device_allocation(void) {
  if (!has_device_allocations) install_device_pointer_handler();
  has_device_allocations = true;
}

/* Allocates memory, or else makes a region of `external_data`. Every device can access it. */
static CUresult allocate_region(CUdeviceptr *address, size_t size, enum region_kind kind,
                                void *external_data) {
  REQUIRE_CONTEXT;
  RETURN_IF_ERROR(address && size ? check_free_memory(size) : CUDA_ERROR_INVALID_VALUE);
  struct region *region = create_region(kind, size, external_data);
  if (!region) return report_memory_limit(size);
  allocated_size += size;
  region->device = get_current_context()->device;
  if (kind == REGION_DEVICE) note_device_allocation();
  return SET_OUTPUT(address, region->address);
}

static CUresult allocate_memory(CUdeviceptr *address, size_t size, enum region_kind kind) {
  return allocate_region(address, size, kind, NULL);
}

static struct region *reserve_device_range(size_t size, CUdevice device) {
  struct region *region = require_allocation(create_reservation(size));
  region->device = device;
  note_device_allocation();
  return region;
}

static void return_to_pool(struct region *region); /* memory_pools.c */

static CUresult free_memory(CUdeviceptr address) {
  if (!address) return CUDA_SUCCESS;
  struct region *region = find_live_region(address);
  if (!region || region->address != address || region->kind == REGION_REGISTERED || region->is_part)
    return CUDA_ERROR_INVALID_VALUE;
  return_to_pool(region);
  allocated_size -= region->storage.size;
  forget_accesses(region);
  destroy_region(region);
  return CUDA_SUCCESS;
}

/* Operations before and after a device or pinned allocation do not overlap. */
static CUresult allocate_in_order(CUdeviceptr *address, size_t size, enum region_kind kind) {
  REQUIRE_CONTEXT;
  RETURN_IF_ERROR(check_capture_allows_allocation("allocates memory"));
  join_device(&issue_clock, get_current_context()->device);
  return allocate_memory(address, size, kind);
}

static void free_device_memory(CUdevice device) {
  wait_for_device(device);
  FOR_EACH_DEVICE_REGION(region) {
    if (region->device == device) free_memory(region->address);
  }
}

static void apply_peer_access(struct region *region) {
  region->follows_peer_access = true;
  region->denied_devices = ~(peer_masks[region->device] | 1u << region->device);
}

API cuMemAlloc_v2(CUdeviceptr *address, size_t size) {
  REQUIRE_CONTEXT;
  RETURN_IF_ERROR(allocate_in_order(address, size, REGION_DEVICE));
  apply_peer_access(find_region(*address));
  return CUDA_SUCCESS;
}

static size_t align_pitch(size_t width) {
  return (width + TEXTURE_ALIGNMENT - 1) & -TEXTURE_ALIGNMENT;
}

API cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height,
                       unsigned element_size) {
  size_t size;
  if (width > INT32_MAX || __builtin_mul_overflow(align_pitch(width), height, &size) ||
      (element_size != 4 && element_size != 8 && element_size != 16))
    return CUDA_ERROR_INVALID_VALUE;
  REQUIRE_CONTEXT;
  CUresult result = SET_OUTPUT(pitch, align_pitch(width)) ?: cuMemAlloc_v2(address, size);
  if (result) return result;
  struct storage *storage = &find_region(*address)->storage;
  storage->pitch = *pitch, storage->row_size = width;
  return CUDA_SUCCESS;
}

API cuMemAllocManaged(CUdeviceptr *address, size_t size, unsigned flags) {
  REQUIRE_CONTEXT;
  return check_capture_allows_allocation("allocates memory")
             ?: allocate_memory(address, size, REGION_MANAGED);
}
API cuMemAllocHost_v2(void **pointer, size_t size) {
  return allocate_in_order((CUdeviceptr *)pointer, size, REGION_PINNED);
}
API cuMemHostAlloc(void **pointer, size_t size, unsigned flags) {
  return cuMemAllocHost_v2(pointer, size);
}

/* Like REQUIRE_CONTEXT, for a call that frees memory and so waits for all work that may use it. */
#define REQUIRE_IDLE_DEVICES    \
  REQUIRE_CONTEXT;              \
  wait_for_device(ALL_DEVICES); \
  if (deliver_fault()) return deliver_fault()

API cuMemFree_v2(CUdeviceptr address) {
  REQUIRE_IDLE_DEVICES;
  if (address) RETURN_IF_ERROR(check_capture_allows_allocation("frees memory"));
  return has_region_kind(address, REGION_PINNED) ? CUDA_ERROR_INVALID_VALUE : free_memory(address);
}

API cuMemFreeHost(void *pointer) {
  REQUIRE_IDLE_DEVICES;
  if (pointer) RETURN_IF_ERROR(check_capture_allows_allocation("frees memory"));
  if (pointer && !has_region_kind((uintptr_t)pointer, REGION_PINNED))
    return CUDA_ERROR_INVALID_VALUE;
  return free_memory((uintptr_t)pointer);
}

API cuMemHostGetDevicePointer_v2(CUdeviceptr *address, void *pointer, unsigned flags) {
  REQUIRE_CONTEXT;
  return find_live_region((uintptr_t)pointer) ? SET_OUTPUT(address, (uintptr_t)pointer)
                                              : CUDA_ERROR_INVALID_VALUE;
}

API cuMemGetInfo_v2(size_t *free_size, size_t *total_size) {
  REQUIRE_CONTEXT;
  return SET_OUTPUT(free_size, DEVICE_MEMORY_SIZE - allocated_size)
             ?: SET_OUTPUT(total_size, DEVICE_MEMORY_SIZE);
}
