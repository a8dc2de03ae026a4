/* The driver's 2-D and 3-D copies, and its copies to and from arrays. */

/* One side of a copy: an array, or else linear memory. A pitch or a height of 0 means no padding. */
struct copy_operand {
  bool is_array;
  CUarray array;
  uint64_t address;
  size_t x, y, z; /* x counts bytes */
  size_t pitch, height;
};

static bool is_range_within(size_t start, size_t count, size_t size) {
  return start <= size && count <= size - start;
}

static CUresult locate_operand(struct copy_operand operand, struct pitched_extent extent,
                               struct pitched_pointer *pointer) {
  if (operand.is_array) {
    const CUarray array = operand.array;
    CUresult result = check_array(array);
    if (result) return result;
    operand.address = array->level.address, operand.pitch = array->level.pitch,
    operand.height = array->level.size[1];
    if (!is_range_within(operand.x, extent.width, operand.pitch) ||
        !is_range_within(operand.y, extent.height, operand.height) ||
        !is_range_within(operand.z, extent.depth, array->slice_count))
      return REPORT_FAULT(KIND_OUT_OF_BOUNDS, CUDA_ERROR_INVALID_VALUE, NO_SITE,
                          "the host copies %zu bytes by %zu rows by %zu slices at (%zu,%zu,%zu) of "
                          "an array of %zu by %zu by %zu",
                          extent.width, extent.height, extent.depth, operand.x, operand.y,
                          operand.z, operand.pitch, operand.height, array->slice_count);
  }
  const size_t pitch = operand.pitch ?: extent.width, height = operand.height ?: extent.height;
  if ((extent.width > pitch && (extent.height > 1 || extent.depth > 1)) ||
      (extent.height > height && extent.depth > 1))
    return CUDA_ERROR_INVALID_VALUE;
  *pointer = (struct pitched_pointer){
      operand.address + (operand.z * height + operand.y) * pitch + operand.x, pitch,
      height * pitch};
  return CUDA_SUCCESS;
}

/* Completes `copy`, which has its extent and its flags. */
static CUresult locate_operands(struct copy_operand destination, struct copy_operand source,
                                struct memory_copy *copy) {
  if (is_empty_extent(copy->extent)) return CUDA_SUCCESS;
  return locate_operand(destination, copy->extent, &copy->destination)
             ?: locate_operand(source, copy->extent, &copy->source);
}

static bool is_device_type(CUmemorytype type) {
  return type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_ARRAY;
}

static bool is_valid_memory_type(CUmemorytype type) {
  return type >= CU_MEMORYTYPE_HOST && type <= CU_MEMORYTYPE_UNIFIED;
}

static CUresult parse_copy_3d(const CUDA_MEMCPY3D *parameters, struct memory_copy *copy) {
  if (!parameters || !is_valid_memory_type(parameters->dstMemoryType) ||
      !is_valid_memory_type(parameters->srcMemoryType))
    return CUDA_ERROR_INVALID_VALUE;
  *copy = (struct memory_copy){
      .extent = {parameters->WidthInBytes, parameters->Height, parameters->Depth},
      .flags = is_device_type(parameters->dstMemoryType) * COPY_TO_DEVICE |
               is_device_type(parameters->srcMemoryType) * COPY_FROM_DEVICE};
#define OPERAND(side)                                                                          \
  (struct copy_operand) {                                                                      \
    parameters->side##MemoryType == CU_MEMORYTYPE_ARRAY, parameters->side##Array,              \
        parameters->side##MemoryType == CU_MEMORYTYPE_HOST ? (uintptr_t)parameters->side##Host \
                                                           : parameters->side##Device,         \
        parameters->side##XInBytes, parameters->side##Y, parameters->side##Z,                  \
        parameters->side##Pitch, parameters->side##Height                                      \
  }
  return locate_operands(OPERAND(dst), OPERAND(src), copy);
#undef OPERAND
}

/* A synchronous copy returns the fault of an earlier launch, unless it is within the device. */
static CUresult submit_copy(struct memory_copy copy, CUstream stream) {
  const bool is_within_device =
      is_device_address(copy.destination.address) && is_device_address(copy.source.address);
  return (stream == SYNCHRONOUS_CALL && !is_within_device ? deliver_fault() : CUDA_SUCCESS)
             ?: copy_pitched_memory(copy, stream);
}

API cuMemcpy3DAsync_v2(const CUDA_MEMCPY3D *parameters, CUstream stream) {
  REQUIRE_CONTEXT;
  struct memory_copy copy;
  return parse_copy_3d(parameters, &copy) ?: submit_copy(copy, stream);
}

API cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *parameters, CUstream stream) {
  if (!parameters) return CUDA_ERROR_INVALID_VALUE;
#define FIELD(name) .name = parameters->name
#define SIDE(side)                                                                   \
  FIELD(side##XInBytes), FIELD(side##Y), FIELD(side##MemoryType), FIELD(side##Host), \
      FIELD(side##Device), FIELD(side##Array), FIELD(side##Pitch)
  const CUDA_MEMCPY3D volume = {SIDE(src), SIDE(dst), FIELD(WidthInBytes), FIELD(Height),
                                .Depth = 1};
#undef SIDE
#undef FIELD
  return cuMemcpy3DAsync_v2(&volume, stream);
}

API cuMemcpy3DPeerAsync(const CUDA_MEMCPY3D_PEER *parameters, CUstream stream) {
  return cuMemcpy3DAsync_v2((const CUDA_MEMCPY3D *)parameters, stream);
}

API cuMemcpy2D_v2(const CUDA_MEMCPY2D *parameters) {
  return cuMemcpy2DAsync_v2(parameters, SYNCHRONOUS_CALL);
}
API cuMemcpy2DUnaligned_v2(const CUDA_MEMCPY2D *parameters) { return cuMemcpy2D_v2(parameters); }
API cuMemcpy3D_v2(const CUDA_MEMCPY3D *parameters) {
  return cuMemcpy3DAsync_v2(parameters, SYNCHRONOUS_CALL);
}
API cuMemcpy3DPeer(const CUDA_MEMCPY3D_PEER *parameters) {
  return cuMemcpy3DPeerAsync(parameters, SYNCHRONOUS_CALL);
}

#define ARRAY_OPERAND(handle, x_offset, y_offset) \
  ((struct copy_operand){true, (CUarray)(handle), .x = x_offset, .y = y_offset})
#define LINEAR_OPERAND(pointer, row_pitch) \
  ((struct copy_operand){.address = (uintptr_t)(pointer), .pitch = row_pitch})

/* Copies `size` consecutive bytes, which in an array continue from one row to the next. */
static CUresult copy_array_bytes(struct copy_operand destination, struct copy_operand source,
                                 size_t size, enum copy_flags flags, CUstream stream) {
  REQUIRE_CONTEXT;
  struct memory_copy copy = {.extent = {size > 0, 1, 1}, .flags = flags};
  CUresult result = locate_operands(destination, source, &copy);
  copy.extent.width = size;
  return result ?: submit_copy(copy, stream);
}

API cuMemcpyHtoAAsync_v2(CUarray destination, size_t offset, const void *source, size_t size,
                         CUstream stream) {
  return copy_array_bytes(ARRAY_OPERAND(destination, offset, 0), LINEAR_OPERAND(source, 0), size, 0,
                          stream);
}

API cuMemcpyAtoHAsync_v2(void *destination, CUarray source, size_t offset, size_t size,
                         CUstream stream) {
  return copy_array_bytes(LINEAR_OPERAND(destination, 0), ARRAY_OPERAND(source, offset, 0), size, 0,
                          stream);
}

API cuMemcpyHtoA_v2(CUarray destination, size_t offset, const void *source, size_t size) {
  return cuMemcpyHtoAAsync_v2(destination, offset, source, size, SYNCHRONOUS_CALL);
}

API cuMemcpyAtoH_v2(void *destination, CUarray source, size_t offset, size_t size) {
  return cuMemcpyAtoHAsync_v2(destination, source, offset, size, SYNCHRONOUS_CALL);
}

API cuMemcpyDtoA_v2(CUarray destination, size_t offset, CUdeviceptr source, size_t size) {
  return copy_array_bytes(ARRAY_OPERAND(destination, offset, 0), LINEAR_OPERAND(source, 0), size,
                          COPY_FROM_DEVICE, SYNCHRONOUS_CALL);
}

API cuMemcpyAtoD_v2(CUdeviceptr destination, CUarray source, size_t offset, size_t size) {
  return copy_array_bytes(LINEAR_OPERAND(destination, 0), ARRAY_OPERAND(source, offset, 0), size,
                          COPY_TO_DEVICE, SYNCHRONOUS_CALL);
}

API cuMemcpyAtoA_v2(CUarray destination, size_t destination_offset, CUarray source,
                    size_t source_offset, size_t size) {
  return copy_array_bytes(ARRAY_OPERAND(destination, destination_offset, 0),
                          ARRAY_OPERAND(source, source_offset, 0), size, 0, SYNCHRONOUS_CALL);
}
