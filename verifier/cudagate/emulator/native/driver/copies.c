/* The copies and fills that the host requests, with their bounds checks. */

static CUresult report_invalid_range(CUdeviceptr address, size_t size) {
  const struct region *region = find_region(address);
  if (!region || is_virtual_reservation(region))
    return REPORT_FAULT(
        KIND_OUT_OF_BOUNDS, CUDA_ERROR_INVALID_VALUE, NO_SITE,
        "the host copies or sets %zu bytes at address %#llx, which is in no allocation", size,
        address);
  bool is_freed = !region->storage.data;
  return REPORT_FAULT(
      is_freed ? KIND_USE_AFTER_FREE : KIND_OUT_OF_BOUNDS, CUDA_ERROR_INVALID_VALUE, NO_SITE,
      "the host copies or sets %zu bytes at offset %llu of a %s%llu-byte allocation", size,
      address - region->address, is_freed ? "freed " : "",
      (unsigned long long)region->storage.size);
}

/* Returns the host memory behind a device range, or reports an error and returns null. */
static uint8_t *translate_range(CUdeviceptr address, size_t size) {
  const struct region *region = find_live_region(address);
  if (region && contains_range(region, address, size))
    return region->storage.data + (address - region->address);
  report_invalid_range(address, size);
  return NULL;
}

/* Returns the host memory behind a host or device `address`, or null if the range is invalid. */
static uint8_t *translate_address(uint64_t address, size_t size, bool must_have_region) {
  bool has_region = must_have_region || is_device_address(address) || find_region(address);
  return has_region ? translate_range(address, size) : (uint8_t *)address;
}

static void mark_range_initialized(uint64_t address, size_t size) {
  struct region *region = find_region(address);
  if (region) mark_initialized(region, address - region->address, size);
}

enum copy_flags { COPY_TO_DEVICE = 1, COPY_FROM_DEVICE = 2 };

/* A default stream's copy of another device's memory is serialized with the work of all devices. */
static void order_peer_copy(CUstream stream, uint64_t destination, uint64_t source) {
  const bool is_implicit = stream->type == STREAM_LEGACY || stream->type == STREAM_PER_THREAD;
  for (int side = 0; side < 2 && is_implicit; side++) {
    const struct region *region = find_region(side ? source : destination);
    if (region && region->kind == REGION_DEVICE && region->device != stream->device)
      join_device(&issue_clock, ALL_DEVICES);
  }
}

static bool is_empty_extent(struct pitched_extent extent) {
  return !extent.width || !extent.height || !extent.depth;
}

/* Returns the distance from the first byte to the end of the last row; SIZE_MAX on overflow. */
static size_t get_pitched_span(struct pitched_pointer pointer, struct pitched_extent extent) {
  const unsigned __int128 span = (unsigned __int128)(extent.depth - 1) * pointer.slice_pitch +
                                 (unsigned __int128)(extent.height - 1) * pointer.pitch +
                                 extent.width;
  return span > SIZE_MAX ? SIZE_MAX : span;
}

/* Without its flag, an address can be of either kind. The rows of a side must not overlap. */
struct memory_copy {
  struct pitched_pointer destination, source;
  struct pitched_extent extent;
  enum copy_flags flags;
};

static CUresult copy_pitched_memory(struct memory_copy copy, CUstream stream) {
  const bool is_synchronous_call = stream == SYNCHRONOUS_CALL;
  const uint64_t destination = copy.destination.address, source = copy.source.address;
  const struct pitched_extent extent = copy.extent;
  REQUIRE_WORK_STREAM(stream);
  if (is_empty_extent(extent)) return CUDA_SUCCESS;
  if (stream->capture)
    return is_synchronous_call ? reject_in_capture(stream, "makes a synchronous copy in")
                               : capture_copy(&copy, stream);
  uint8_t *destination_data = translate_address(
      destination, get_pitched_span(copy.destination, extent), copy.flags & COPY_TO_DEVICE);
  const uint8_t *source_data = translate_address(source, get_pitched_span(copy.source, extent),
                                                 copy.flags & COPY_FROM_DEVICE);
  if (!destination_data || !source_data) return CUDA_ERROR_INVALID_VALUE;
  const bool is_within_device = is_device_address(destination) && is_device_address(source);
  /* A copy between allocations preserves which bytes are uninitialized. */
  const bool is_source_initialized =
      !is_device_address(source) && !has_region_kind(source, REGION_MANAGED);
  if (!is_within_device) unprotect_pages();
  for (size_t row = 0; row < extent.height * extent.depth; row++) {
    const uint64_t offset = get_row_offset(copy.destination, extent, row);
    memmove(destination_data + offset, source_data + get_row_offset(copy.source, extent, row),
            extent.width);
    if (is_source_initialized) mark_range_initialized(destination + offset, extent.width);
  }
  order_peer_copy(stream, destination, source);
  begin_operation(stream, "copy", NULL);
  record_pitched_access(copy.source, extent, ACCESS_READ);
  record_pitched_access(copy.destination, extent, ACCESS_WRITE);
  report_conflicts();
  order_peer_copy(stream, destination, source);
  if (is_within_device) return CUDA_SUCCESS;
  /* Any copy may block if it involves pageable memory, or no device memory. */
  const bool may_block = !find_region(destination) || !find_region(source) ||
                         !(is_device_address(destination) || is_device_address(source));
  if (is_synchronous_call || (may_block && stream->type != STREAM_GRAPH)) wait_for_stream(stream);
  protect_pages();
  return CUDA_SUCCESS;
}

static CUresult copy_memory(uint64_t destination, uint64_t source, size_t size,
                            enum copy_flags flags, CUstream stream) {
  return copy_pitched_memory((struct memory_copy){{destination}, {source}, {size, 1, 1}, flags},
                             stream);
}

API cuMemcpyHtoDAsync_v2(CUdeviceptr destination, const void *source, size_t size,
                         CUstream stream) {
  return copy_memory(destination, (uintptr_t)source, size, COPY_TO_DEVICE, stream);
}

API cuMemcpyDtoHAsync_v2(void *destination, CUdeviceptr source, size_t size, CUstream stream) {
  return copy_memory((uintptr_t)destination, source, size, COPY_FROM_DEVICE, stream);
}

API cuMemcpyDtoDAsync_v2(CUdeviceptr destination, CUdeviceptr source, size_t size,
                         CUstream stream) {
  return copy_memory(destination, source, size, COPY_TO_DEVICE | COPY_FROM_DEVICE, stream);
}

API cuMemcpyHtoD_v2(CUdeviceptr destination, const void *source, size_t size) {
  return deliver_fault() ?: cuMemcpyHtoDAsync_v2(destination, source, size, SYNCHRONOUS_CALL);
}

API cuMemcpyDtoH_v2(void *destination, CUdeviceptr source, size_t size) {
  return deliver_fault() ?: cuMemcpyDtoHAsync_v2(destination, source, size, SYNCHRONOUS_CALL);
}

/* A copy within the device, like a fill, does not wait for the device. */
API cuMemcpyDtoD_v2(CUdeviceptr destination, CUdeviceptr source, size_t size) {
  return cuMemcpyDtoDAsync_v2(destination, source, size, SYNCHRONOUS_CALL);
}

/* Writes the first `element_size` bytes of `value` to each element. */
struct memory_fill {
  struct pitched_pointer destination;
  struct pitched_extent extent;
  uint32_t value, element_size;
};

static CUresult fill_pitched_memory(struct memory_fill fill, CUstream stream) {
  const bool is_synchronous_call = stream == SYNCHRONOUS_CALL;
  const uint64_t address = fill.destination.address;
  const struct pitched_extent extent = fill.extent;
  REQUIRE_WORK_STREAM(stream);
  if (is_empty_extent(extent)) return CUDA_SUCCESS;
  if ((extent.height > 1 && extent.width > fill.destination.pitch) ||
      (extent.depth > 1 && extent.height * fill.destination.pitch > fill.destination.slice_pitch))
    return CUDA_ERROR_INVALID_VALUE;
  if (stream->capture) return capture_fill(&fill, stream);
  uint8_t *data = translate_range(address, get_pitched_span(fill.destination, extent));
  if (!data || (address | fill.destination.pitch) % fill.element_size)
    return CUDA_ERROR_INVALID_VALUE;
  if (!is_device_address(address)) unprotect_pages();
  for (size_t row = 0; row < extent.height * extent.depth; row++) {
    const uint64_t start = get_row_offset(fill.destination, extent, row);
    if (fill.element_size == 1)
      memset(data + start, fill.value, extent.width);
    else
      for (size_t offset = 0; offset < extent.width; offset += fill.element_size)
        memcpy(data + start + offset, &fill.value, fill.element_size);
    mark_range_initialized(address + start, extent.width);
  }
  begin_operation(stream, "memset", NULL);
  record_pitched_access(fill.destination, extent, ACCESS_WRITE);
  report_conflicts();
  if (is_device_address(address)) return CUDA_SUCCESS;
  if (is_synchronous_call) wait_for_stream(stream);
  protect_pages();
  return CUDA_SUCCESS;
}

/* Describes a fill of `height` rows of `count` elements. */
static struct memory_fill describe_fill(CUdeviceptr address, size_t pitch, uint32_t value,
                                        unsigned element_size, size_t count, size_t height) {
  const size_t width = count > SIZE_MAX / element_size ? SIZE_MAX : count * element_size;
  return (struct memory_fill){{address, pitch}, {width, height, 1}, value, element_size};
}

#define DEFINE_MEMSETS(bits, Value)                                                               \
  API cuMemsetD2D##bits##Async(CUdeviceptr address, size_t pitch, Value value, size_t count,      \
                               size_t height, CUstream stream) {                                  \
    return fill_pitched_memory(describe_fill(address, pitch, value, sizeof value, count, height), \
                               stream);                                                           \
  }                                                                                               \
  API cuMemsetD2D##bits##_v2(CUdeviceptr address, size_t pitch, Value value, size_t count,        \
                             size_t height) {                                                     \
    return cuMemsetD2D##bits##Async(address, pitch, value, count, height, SYNCHRONOUS_CALL);      \
  }                                                                                               \
  API cuMemsetD##bits##Async(CUdeviceptr address, Value value, size_t count, CUstream stream) {   \
    return cuMemsetD2D##bits##Async(address, 0, value, count, 1, stream);                         \
  }                                                                                               \
  API cuMemsetD##bits##_v2(CUdeviceptr address, Value value, size_t count) {                      \
    return cuMemsetD##bits##Async(address, value, count, SYNCHRONOUS_CALL);                       \
  }

DEFINE_MEMSETS(8, unsigned char)
DEFINE_MEMSETS(16, unsigned short)
DEFINE_MEMSETS(32, unsigned)
