/* Memory pools that other processes can import. Each allocation has a range of the pool's file. */

#define SHARED_POOL_SIZE (1ull << 46)

struct shared_pool {
  int descriptor;
  bool is_imported;
  uint64_t next_offset;
};

/* The contents of a CUmemPoolPtrExportData. */
struct exported_range {
  uint64_t offset, size;
};

static void attach_pool_file(CUmemoryPool pool, struct shared_pool file) {
  pool->shared = memcpy(allocate_zeroed(sizeof file), &file, sizeof file);
}

static void share_pool(CUmemoryPool pool) {
  const struct memory_file_header header = {
      FILE_OF_POOL, SHARED_POOL_SIZE, {.location = {CU_MEM_LOCATION_TYPE_DEVICE, pool->device}}};
  attach_pool_file(pool, (struct shared_pool){create_memory_file(header)});
}

static void unshare_pool(CUmemoryPool pool) {
  if (pool->shared) close(pool->shared->descriptor);
  free(pool->shared);
}

/* The mapping has one more header's size before the data. It holds the `struct shared_prefix`. */
struct shared_prefix {
  struct exported_range range;
  pid_t owner;
};

static struct shared_prefix *get_shared_prefix(const struct region *region) {
  return (struct shared_prefix *)(region->storage.data - FILE_HEADER_SIZE);
}

static CUresult map_shared_range(CUdeviceptr *address, CUmemoryPool pool,
                                 struct exported_range range) {
  RETURN_IF_ERROR(check_free_memory(range.size));
  uint8_t *mapping =
      map_memory_file(pool->shared->descriptor, range.offset, FILE_HEADER_SIZE + range.size, NULL);
  return allocate_region(address, range.size, REGION_DEVICE, mapping + FILE_HEADER_SIZE);
}

static CUresult allocate_shared_memory(CUdeviceptr *address, size_t size, CUmemoryPool pool) {
  const struct exported_range range = {pool->shared->next_offset, size};
  if (pool->shared->is_imported) return CUDA_ERROR_INVALID_VALUE;
  if (size > MAX_ALLOCATION_SIZE || range.offset > SHARED_POOL_SIZE - 2 * MAX_ALLOCATION_SIZE)
    return CUDA_ERROR_OUT_OF_MEMORY;
  RETURN_IF_ERROR(map_shared_range(address, pool, range));
  pool->shared->next_offset += (size / FILE_HEADER_SIZE + 2) * FILE_HEADER_SIZE;
  struct region *region = find_region(*address);
  *get_shared_prefix(region) = (struct shared_prefix){range, getpid()};
  mark_uninitialized(region->storage.data, size);
  return CUDA_SUCCESS;
}

static void release_shared_memory(struct region *region) {
  struct shared_prefix *prefix = get_shared_prefix(region);
  const size_t size = FILE_HEADER_SIZE + region->storage.size;
  if (prefix->owner == getpid()) madvise(prefix, size, MADV_REMOVE);
  munmap(prefix, size);
}

API cuMemPoolExportToShareableHandle(void *handle, CUmemoryPool pool,
                                     CUmemAllocationHandleType type, unsigned long long flags) {
  REQUIRE_POOL(pool);
  return pool->shared && !flags ? export_memory_file(pool->shared->descriptor, handle, type)
                                : CUDA_ERROR_INVALID_VALUE;
}

API cuMemPoolImportFromShareableHandle(CUmemoryPool *pool, void *handle,
                                       CUmemAllocationHandleType type, unsigned long long flags) {
  REQUIRE_DRIVER;
  struct memory_file_header header = {FILE_OF_POOL};
  const int descriptor = pool && !flags ? import_memory_file(handle, type, &header) : -1;
  if (descriptor < 0) return CUDA_ERROR_INVALID_VALUE;
  *pool = create_memory_pool(header.properties.location.id);
  attach_pool_file(*pool, (struct shared_pool){descriptor, .is_imported = true});
  note_shared_memory();
  return CUDA_SUCCESS;
}

API cuMemPoolExportPointer(CUmemPoolPtrExportData *data, CUdeviceptr address) {
  REQUIRE_DRIVER;
  const struct region *region = find_live_region(address);
  if (!data || !region || region->address != address || !region->pool || !region->pool->shared)
    return CUDA_ERROR_INVALID_VALUE;
  *data = (CUmemPoolPtrExportData){0};
  memcpy(data, &get_shared_prefix(region)->range, sizeof(struct exported_range));
  return CUDA_SUCCESS;
}

API cuMemPoolImportPointer(CUdeviceptr *address, CUmemoryPool pool, CUmemPoolPtrExportData *data) {
  REQUIRE_CONTEXT;
  RETURN_IF_ERROR(check_memory_pool(pool));
  if (!address || !data || !pool->shared) return CUDA_ERROR_INVALID_VALUE;
  struct exported_range range, stored_range;
  memcpy(&range, data, sizeof range);
  if (pread(pool->shared->descriptor, &stored_range, sizeof range,
            FILE_HEADER_SIZE + range.offset) != sizeof range ||
      !range.size || memcmp(&range, &stored_range, sizeof range))
    return CUDA_ERROR_INVALID_VALUE;
  RETURN_IF_ERROR(map_shared_range(address, pool, range));
  assign_to_pool(*address, pool, NULL);
  return CUDA_SUCCESS;
}
