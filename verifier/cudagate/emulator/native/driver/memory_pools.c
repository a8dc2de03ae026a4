/* Memory pools and stream-ordered allocation. A pool only counts the memory that it would keep:
   each allocation has a new address and exact bounds. */

struct CUmemPoolHandle_st {
  struct handle handle;
  CUdevice device;
  uint32_t accessor_mask; /* has bit `1 << device` for each device that can access its memory */
  uint64_t max_size;      /* 0 for no limit */
  uint64_t attributes[CU_MEMPOOL_ATTR_USED_MEM_HIGH + 1];
  struct shared_pool *shared; /* null unless other processes can use it (shared_pools.c) */
};

/* A pool's `max_size` counts as a multiple of this. */
#define POOL_GRANULARITY (32 << 20)

static struct handle_pool memory_pool_handles = {"memory pool", 0x6c697665706f6f6c,
                                                 sizeof(struct CUmemPoolHandle_st)};
static CUmemoryPool default_pools[MAX_DEVICES], selected_pools[MAX_DEVICES];

static CUresult check_memory_pool(CUmemoryPool pool) {
  return check_object(&memory_pool_handles, pool);
}

#define REQUIRE_POOL(pool) \
  REQUIRE_DRIVER;          \
  RETURN_IF_ERROR(check_memory_pool(pool))

static CUresult check_pool_support(void) {
  if (get_device_attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 0)) return CUDA_SUCCESS;
  return REPORT_UNSUPPORTED(NO_SITE,
                            "the emulator cannot determine whether sm_%d has the memory pools "
                            "that cudaMallocAsync needs",
                            machine.arch);
}

static CUmemoryPool create_memory_pool(CUdevice device) {
  CUmemoryPool pool = create_handle(&memory_pool_handles);
  pool->device = device;
  pool->accessor_mask = 1u << device;
  pool->attributes[CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES] = 1;
  pool->attributes[CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC] = 1;
  pool->attributes[CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES] = 1;
  return pool;
}

API cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device) {
  REQUIRE_DEVICE(device);
  RETURN_IF_ERROR(check_pool_support());
  if (!default_pools[device]) default_pools[device] = create_memory_pool(device);
  return SET_OUTPUT(pool, default_pools[device]);
}

API cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device) {
  REQUIRE_DEVICE(device);
  return selected_pools[device] ? SET_OUTPUT(pool, selected_pools[device])
                                : cuDeviceGetDefaultMemPool(pool, device);
}

API cuDeviceSetMemPool(CUdevice device, CUmemoryPool pool) {
  REQUIRE_DEVICE(device);
  RETURN_IF_ERROR(check_memory_pool(pool));
  if (pool->device != device) return CUDA_ERROR_INVALID_VALUE;
  selected_pools[device] = pool;
  return CUDA_SUCCESS;
}

static CUresult check_pool_properties(const CUmemPoolProps *properties) {
  return check_pool_support()
             ?: check_allocation_properties(properties->allocType, properties->location,
                                            properties->handleTypes);
}

static void share_pool(CUmemoryPool pool);   /* shared_pools.c */
static void unshare_pool(CUmemoryPool pool); /* shared_pools.c */
static CUresult allocate_shared_memory(CUdeviceptr *address, size_t size, CUmemoryPool pool);
static void release_shared_memory(struct region *region);

API cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(pool && properties ? check_pool_properties(properties)
                                     : CUDA_ERROR_INVALID_VALUE);
  *pool = create_memory_pool(properties->location.id);
  (*pool)->max_size = (properties->maxSize + POOL_GRANULARITY - 1) & -POOL_GRANULARITY;
  if (properties->handleTypes) share_pool(*pool);
  return CUDA_SUCCESS;
}

/* Its allocations stay valid. */
API cuMemPoolDestroy(CUmemoryPool pool) {
  REQUIRE_POOL(pool);
  if (pool == default_pools[pool->device]) return CUDA_ERROR_INVALID_VALUE;
  if (pool == selected_pools[pool->device]) selected_pools[pool->device] = NULL;
  FOR_EACH_DEVICE_REGION(region) {
    if (region->pool == pool) region->pool = NULL;
  }
  unshare_pool(pool);
  return destroy_handle(&memory_pool_handles, pool);
}

static void trim_pool(CUmemoryPool pool, uint64_t kept_size) {
  uint64_t *reserved_size = &pool->attributes[CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT];
  const uint64_t used_size = pool->attributes[CU_MEMPOOL_ATTR_USED_MEM_CURRENT];
  if (*reserved_size > kept_size) *reserved_size = kept_size;
  if (*reserved_size < used_size) *reserved_size = used_size;
}

API cuMemPoolTrimTo(CUmemoryPool pool, size_t kept_size) {
  REQUIRE_POOL(pool);
  trim_pool(pool, kept_size);
  return CUDA_SUCCESS;
}

/* Returns 0 if `attribute` is invalid. */
static size_t get_attribute_size(CUmemPool_attribute attribute) {
  if (!attribute || attribute > CU_MEMPOOL_ATTR_USED_MEM_HIGH) return 0;
  return attribute < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? sizeof(int) : sizeof(cuuint64_t);
}

API cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
  REQUIRE_POOL(pool);
  if (attribute > CU_MEMPOOL_ATTR_USED_MEM_HIGH)
    return REPORT_UNSUPPORTED(NO_SITE, "the emulator does not support memory pool attribute %d",
                              (int)attribute);
  if (!value || !attribute) return CUDA_ERROR_INVALID_VALUE;
  memcpy(value, &pool->attributes[attribute], get_attribute_size(attribute));
  return CUDA_SUCCESS;
}

/* A maximum can only be reset, to the current value that precedes it in `attributes`. */
API cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
  REQUIRE_POOL(pool);
  if (!value || !get_attribute_size(attribute)) return CUDA_ERROR_INVALID_VALUE;
  const uint64_t number = read_integer(value, get_attribute_size(attribute));
  const bool is_maximum =
      attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH || attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH;
  if (is_maximum ? number : attribute > CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
    return CUDA_ERROR_INVALID_VALUE;
  pool->attributes[attribute] = is_maximum ? pool->attributes[attribute - 1] : number;
  return CUDA_SUCCESS;
}

API cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc *descriptors, size_t count) {
  REQUIRE_POOL(pool);
  uint32_t accessor_mask = pool->accessor_mask;
  RETURN_IF_ERROR(apply_access_descriptors(&accessor_mask, descriptors, count));
  if (!(accessor_mask >> pool->device & 1)) return CUDA_ERROR_INVALID_DEVICE;
  pool->accessor_mask = accessor_mask;
  FOR_EACH_DEVICE_REGION(region) {
    if (region->pool == pool) region->denied_devices = ~accessor_mask;
  }
  return CUDA_SUCCESS;
}

API cuMemPoolGetAccess(CUmemAccess_flags *flags, CUmemoryPool pool, CUmemLocation *location) {
  REQUIRE_POOL(pool);
  return check_location(location) ?: SET_OUTPUT(flags, get_access(pool->accessor_mask, location));
}

/* For the check of stream races, allocating and freeing write the whole allocation. */
static void record_lifetime_operation(struct region *region, const char *name, CUstream stream) {
  begin_operation(stream, name, NULL);
  record_range_access(region->address, region->storage.size, ACCESS_WRITE);
  report_conflicts();
}

static void begin_pool_allocation(struct region *region, CUstream stream) {
  uint64_t *attributes = region->pool->attributes;
  attributes[CU_MEMPOOL_ATTR_USED_MEM_CURRENT] += region->storage.size;
  trim_pool(region->pool, UINT64_MAX);
  for (int high = CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH; high <= CU_MEMPOOL_ATTR_USED_MEM_HIGH;
       high += 2)
    if (attributes[high] < attributes[high - 1]) attributes[high] = attributes[high - 1];
  if (stream) record_lifetime_operation(region, "allocation", stream);
}

static void return_to_pool(struct region *region) {
  CUmemoryPool pool = region->pool;
  if (region->has_external_data && region->kind == REGION_DEVICE) release_shared_memory(region);
  if (!pool) return;
  pool->attributes[CU_MEMPOOL_ATTR_USED_MEM_CURRENT] -= region->storage.size;
  trim_pool(pool, pool->attributes[CU_MEMPOOL_ATTR_RELEASE_THRESHOLD]);
}

static void assign_to_pool(CUdeviceptr address, CUmemoryPool pool, CUstream stream) {
  struct region *region = find_region(address);
  region->pool = pool;
  region->device = pool->device;
  region->denied_devices = ~pool->accessor_mask;
  begin_pool_allocation(region, stream);
}

API cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream stream) {
  REQUIRE_WORK_STREAM(stream);
  RETURN_IF_ERROR(check_memory_pool(pool) ?: SET_OUTPUT(address, 0));
  if (!size) return CUDA_SUCCESS;
  if (stream->capture) return capture_allocation(address, size, pool, stream);
  if (pool->max_size && size > pool->max_size - pool->attributes[CU_MEMPOOL_ATTR_USED_MEM_CURRENT])
    return CUDA_ERROR_OUT_OF_MEMORY;
  RETURN_IF_ERROR(pool->shared ? allocate_shared_memory(address, size, pool)
                               : allocate_memory(address, size, REGION_DEVICE));
  assign_to_pool(*address, pool, stream);
  return CUDA_SUCCESS;
}

API cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream) {
  CUstream resolved_stream = stream;
  REQUIRE_STREAM(resolved_stream);
  CUmemoryPool pool;
  return cuDeviceGetMemPool(&pool, resolved_stream->device)
             ?: cuMemAllocFromPoolAsync(address, size, pool, stream);
}

static CUresult free_in_stream(CUdeviceptr address, CUstream stream) {
  struct region *region = find_live_region(address);
  if (!region || region->address != address || region->kind == REGION_PINNED)
    return CUDA_ERROR_INVALID_VALUE;
  record_lifetime_operation(region, "deallocation", stream);
  return free_memory(address);
}

API cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  REQUIRE_WORK_STREAM(stream);
  RETURN_IF_ERROR(check_pool_support());
  if (!address) return CUDA_SUCCESS;
  return stream->capture ? capture_free(address, stream) : free_in_stream(address, stream);
}
