/* The virtual memory API. A reservation is a region without data, and an inaccessible range of host
   addresses with the same size. Each run of adjacent mappings with the same access is one of its
   `parts`, so an access to any other address is out of bounds. */

#define MAPPING_GRANULARITY (2 << 20)

/* What a CUmemGenericAllocationHandle points to. It lives while it is retained or mapped. */
struct physical_memory {
  struct handle handle;
  struct memory_file_header header;
  int descriptor;
  unsigned retain_count, mapping_count;
};

struct mapping {
  uint64_t address, size;
  struct physical_memory *memory;
  uint32_t accessor_mask;
  struct mapping *next; /* in ascending order */
};

static struct reservation {
  struct region *region;
  uint8_t *data;
  struct mapping *mappings;
  struct reservation *next;
} *reservations;

static struct handle_pool physical_memory_pool = {"allocation handle", 0x6c69766570687973,
                                                  sizeof(struct physical_memory)};

#define REQUIRE_PHYSICAL_MEMORY(memory, handle)               \
  REQUIRE_DRIVER;                                             \
  struct physical_memory *memory = (void *)(uintptr_t)handle; \
  RETURN_IF_ERROR(check_object(&physical_memory_pool, memory))

static CUresult check_physical_properties(const CUmemAllocationProp *properties) {
  return properties ? check_allocation_properties(properties->type, properties->location,
                                                  properties->requestedHandleTypes)
                    : CUDA_ERROR_INVALID_VALUE;
}

API cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                  CUmemAllocationGranularity_flags option) {
  REQUIRE_DRIVER;
  return check_physical_properties(properties) ?: SET_OUTPUT(granularity, MAPPING_GRANULARITY);
}

static uintptr_t create_physical_memory(struct memory_file_header header, int descriptor) {
  struct physical_memory *memory = create_handle(&physical_memory_pool);
  *memory = (struct physical_memory){memory->handle, header, descriptor, .retain_count = 1};
  allocated_size += header.size;
  return (uintptr_t)memory;
}

static void destroy_if_unused(struct physical_memory *memory) {
  if (memory->retain_count || memory->mapping_count) return;
  allocated_size -= memory->header.size;
  close(memory->descriptor);
  destroy_handle(&physical_memory_pool, memory);
}

API cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                const CUmemAllocationProp *properties, unsigned long long flags) {
  REQUIRE_DRIVER;
  if (!handle || !size || size % MAPPING_GRANULARITY || flags) return CUDA_ERROR_INVALID_VALUE;
  RETURN_IF_ERROR(check_physical_properties(properties) ?: check_free_memory(size));
  const struct memory_file_header header = {FILE_OF_ALLOCATION, size, *properties};
  const int descriptor = create_memory_file(header);
  uint8_t *data = map_memory_file(descriptor, 0, size, NULL);
  mark_uninitialized(data, size);
  munmap(data, size);
  return SET_OUTPUT(handle, create_physical_memory(header, descriptor));
}

API cuMemRelease(CUmemGenericAllocationHandle handle) {
  REQUIRE_PHYSICAL_MEMORY(memory, handle);
  if (!memory->retain_count) return CUDA_ERROR_INVALID_VALUE;
  memory->retain_count--;
  destroy_if_unused(memory);
  return CUDA_SUCCESS;
}

API cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties,
                                           CUmemGenericAllocationHandle handle) {
  REQUIRE_PHYSICAL_MEMORY(memory, handle);
  return SET_OUTPUT(properties, memory->header.properties);
}

API cuMemExportToShareableHandle(void *output, CUmemGenericAllocationHandle handle,
                                 CUmemAllocationHandleType type, unsigned long long flags) {
  REQUIRE_PHYSICAL_MEMORY(memory, handle);
  return memory->header.properties.requestedHandleTypes && !flags
             ? export_memory_file(memory->descriptor, output, type)
             : CUDA_ERROR_INVALID_VALUE;
}

API cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shareable_handle,
                                   CUmemAllocationHandleType type) {
  REQUIRE_DRIVER;
  struct memory_file_header header = {FILE_OF_ALLOCATION};
  const int descriptor = handle ? import_memory_file(shareable_handle, type, &header) : -1;
  if (descriptor < 0) return CUDA_ERROR_INVALID_VALUE;
  note_shared_memory();
  return SET_OUTPUT(handle, create_physical_memory(header, descriptor));
}

/* `address` is null, or where the range must be. Returns null if there is no room. */
static uint8_t *reserve_host_range(void *address, size_t size) {
  void *data = mmap(address, size, PROT_NONE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0), -1, 0);
  return data == MAP_FAILED ? NULL : data;
}

/* `preferred_address` is a hint, which a driver may ignore. */
API cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment,
                        CUdeviceptr preferred_address, unsigned long long flags) {
  REQUIRE_DRIVER;
  if (!address || !size || size % getpagesize() || alignment & (alignment - 1) || flags)
    return CUDA_ERROR_INVALID_VALUE;
  uint8_t *data = size <= MAX_ALLOCATION_SIZE ? reserve_host_range(NULL, size) : NULL;
  if (!data)
    return REPORT_UNSUPPORTED(NO_SITE, "the emulator cannot reserve %zu bytes of addresses", size);
  struct reservation *reservation = allocate_zeroed(sizeof *reservation);
  *reservation =
      (struct reservation){reserve_device_range(size, INTERNAL_REGION), data, .next = reservations};
  reservations = reservation;
  return SET_OUTPUT(address, reservation->region->address);
}

/* Returns the link to the reservation that contains the range. Its target is null if none does. */
static struct reservation **find_reservation_link(CUdeviceptr address, size_t size) {
  struct reservation **link = &reservations;
  while (*link && !contains_range((*link)->region, address, size)) link = &(*link)->next;
  return link;
}

API cuMemAddressFree(CUdeviceptr address, size_t size) {
  REQUIRE_DRIVER;
  struct reservation **link = find_reservation_link(address, size), *reservation = *link;
  if (!reservation || reservation->region->storage.size != size || reservation->mappings)
    return CUDA_ERROR_INVALID_VALUE;
  *link = reservation->next;
  reservation->region->is_reserved = false;
  munmap(reservation->data, size);
  free(reservation);
  return CUDA_SUCCESS;
}

static uint8_t *get_reserved_data(const struct reservation *reservation, CUdeviceptr address) {
  return reservation->data + (address - reservation->region->address);
}

/* Call this after a change of the mappings. The sanitizer forgets their earlier accesses. */
static void rebuild_parts(struct reservation *reservation) {
  struct region **link = &reservation->region->next_part, *part;
  for (; (part = *link); free(part)) {
    *link = part->next_part;
    forget_accesses(part);
    destroy_region(part);
  }
  for (const struct mapping *mapping = reservation->mappings; mapping; mapping = mapping->next) {
    if (!mapping->accessor_mask) continue;
    if (!part || part->address + part->storage.size != mapping->address ||
        part->denied_devices != ~mapping->accessor_mask) {
      part = *link = allocate_zeroed(sizeof *part);
      *part = (struct region){.storage.data = get_reserved_data(reservation, mapping->address),
                              .address = mapping->address,
                              .kind = REGION_DEVICE,
                              .device = mapping->memory->header.properties.location.id,
                              .denied_devices = ~mapping->accessor_mask,
                              .has_external_data = true,
                              .is_part = true};
      link = &part->next_part;
    }
    part->storage.accessed_start = part->storage.size += mapping->size;
  }
}

/* Returns the link to the first mapping that ends after `address`. */
static struct mapping **find_mapping_link(struct reservation *reservation, CUdeviceptr address) {
  struct mapping **link = &reservation->mappings;
  while (*link && (*link)->address + (*link)->size <= address) link = &(*link)->next;
  return link;
}

API cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
             unsigned long long flags) {
  REQUIRE_PHYSICAL_MEMORY(memory, handle);
  struct reservation *reservation = *find_reservation_link(address, size);
  if (!reservation || !size || (address | size) % MAPPING_GRANULARITY || offset || flags ||
      size > memory->header.size)
    return CUDA_ERROR_INVALID_VALUE;
  struct mapping **link = find_mapping_link(reservation, address), *next = *link;
  if (next && next->address < address + size) return CUDA_ERROR_INVALID_VALUE;
  map_memory_file(memory->descriptor, 0, size, get_reserved_data(reservation, address));
  *link = allocate_zeroed(sizeof **link);
  **link = (struct mapping){address, size, memory, .next = next};
  if (memory->mapping_count++)
    record_message((struct event){.kind = "unchecked"},
                   "races between two mappings of the same memory are not detected");
  return CUDA_SUCCESS;
}

/* Returns the link to the first of some whole mappings that make up the range, or null. */
static struct mapping **find_mapped_range(CUdeviceptr address, size_t size) {
  struct reservation *reservation = *find_reservation_link(address, size);
  if (!reservation || !size) return NULL;
  struct mapping **link = find_mapping_link(reservation, address);
  CUdeviceptr end = address;
  for (struct mapping *mapping = *link; mapping && mapping->address == end && end < address + size;
       mapping = mapping->next)
    end += mapping->size;
  return end == address + size ? link : NULL;
}

API cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *descriptors,
                   size_t count) {
  REQUIRE_DRIVER;
  struct mapping **link = find_mapped_range(address, size);
  if (!link) return CUDA_ERROR_INVALID_VALUE;
  CUresult result = CUDA_SUCCESS;
  for (; !result && *link && (*link)->address < address + size; link = &(*link)->next)
    result = apply_access_descriptors(&(*link)->accessor_mask, descriptors, count);
  rebuild_parts(*find_reservation_link(address, size));
  return result;
}

API cuMemUnmap(CUdeviceptr address, size_t size) {
  REQUIRE_DRIVER;
  struct mapping **link = find_mapped_range(address, size);
  if (!link) return CUDA_ERROR_INVALID_VALUE;
  struct reservation *reservation = *find_reservation_link(address, size);
  for (struct mapping *mapping; (mapping = *link) && mapping->address < address + size;
       free(mapping)) {
    *link = mapping->next;
    mapping->memory->mapping_count--;
    destroy_if_unused(mapping->memory);
  }
  require_allocation(reserve_host_range(get_reserved_data(reservation, address), size));
  rebuild_parts(reservation);
  return CUDA_SUCCESS;
}

/* Returns the mapping that contains `address`, or null. */
static struct mapping *find_mapping(CUdeviceptr address) {
  struct reservation *reservation = *find_reservation_link(address, 1);
  struct mapping *mapping = reservation ? *find_mapping_link(reservation, address) : NULL;
  return mapping && mapping->address <= address ? mapping : NULL;
}

API cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location, CUdeviceptr address) {
  REQUIRE_DRIVER;
  const struct mapping *mapping = find_mapping(address);
  RETURN_IF_ERROR(mapping ? check_location(location) : CUDA_ERROR_INVALID_VALUE);
  return SET_OUTPUT(flags, get_access(mapping->accessor_mask, location));
}

API cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
  REQUIRE_DRIVER;
  const struct mapping *mapping = find_mapping((uintptr_t)address);
  if (!handle || !mapping) return CUDA_ERROR_INVALID_VALUE;
  mapping->memory->retain_count++;
  return SET_OUTPUT(handle, (uintptr_t)mapping->memory);
}
