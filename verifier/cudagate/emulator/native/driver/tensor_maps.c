/* Encodes the tensor maps that kernel/bulk_copies.c reads. */

/* The two enums differ only in the order of the floating-point types. */
static enum tensor_type convert_tensor_type(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT64: return TENSOR_F64;
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16: return TENSOR_BF16;
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32_FTZ: return TENSOR_F32_FTZ;
    default: return (enum tensor_type)type;
  }
}

API cuTensorMapEncodeTiled(CUtensorMap *output, CUtensorMapDataType type, cuuint32_t rank,
                           void *address, const cuuint64_t *sizes, const cuuint64_t *strides,
                           const cuuint32_t *box_sizes, const cuuint32_t *element_strides,
                           CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                           CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  REQUIRE_CONTEXT;
  if (machine.arch < 90) return CUDA_ERROR_NOT_SUPPORTED;
  if (interleave || (unsigned)swizzle > SWIZZLE_128 || (unsigned)type >= TENSOR_FIRST_PACKED_TYPE)
    return REPORT_UNSUPPORTED(NO_SITE,
                              "the emulator does not support a tensor map with "
                              "interleaving, packed elements or swizzle atoms");
  if (!output || (uintptr_t)output % TENSOR_MAP_ALIGNMENT || rank - 1 >= MAX_TENSOR_RANK ||
      !sizes || (rank > 1 && !strides) || !box_sizes || !element_strides ||
      (fill && convert_tensor_type(type) < TENSOR_F16))
    return CUDA_ERROR_INVALID_VALUE;
  struct tensor_map map;
  memset(&map, 0, sizeof map); /* also its padding */
  map.address = (uintptr_t)address;
  map.last_axis = rank - 1;
  map.element_type = convert_tensor_type(type);
  map.swizzle = swizzle;
  map.fills_with_nan = fill;
  for (unsigned axis = 0; axis < rank; axis++) {
    if (sizes[axis] - 1 > UINT32_MAX) return CUDA_ERROR_INVALID_VALUE;
    map.sizes[axis] = sizes[axis] - (sizes[axis] >> 32); /* no coordinate reaches 2^32 - 1 */
    map.box_sizes[axis] = box_sizes[axis];
    map.element_strides[axis] = element_strides[axis];
    if (axis) map.strides[axis - 1] = strides[axis - 1];
  }
  if (!is_tensor_map_valid(&map)) return CUDA_ERROR_INVALID_VALUE;
  memcpy(output, &map, sizeof map);
  return CUDA_SUCCESS;
}

API cuTensorMapReplaceAddress(CUtensorMap *map, void *address) {
  REQUIRE_CONTEXT;
  if (!map || (uintptr_t)address % TENSOR_ALIGNMENT) return CUDA_ERROR_INVALID_VALUE;
  ((struct tensor_map *)map)->address = (uintptr_t)address;
  return CUDA_SUCCESS;
}
