/* The contents of a CUtensorMap, which the driver encodes and kernels read and modify.
   lowering/bulk_copies.py has the offsets of its fields. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define MAX_TENSOR_RANK 5
#define MAX_BOX_SIZE 256
#define MAX_ELEMENT_STRIDE 8
#define MAX_TENSOR_STRIDE (1ull << 40)
#define TENSOR_ALIGNMENT 16
#define TENSOR_MAP_ALIGNMENT 64

/* The values of `tensormap.replace.elemtype`. Packed types of 4 and 6 bits follow these. */
enum tensor_type {
  TENSOR_U8,
  TENSOR_U16,
  TENSOR_U32,
  TENSOR_S32,
  TENSOR_U64,
  TENSOR_S64,
  TENSOR_F16,
  TENSOR_F32,
  TENSOR_F32_FTZ,
  TENSOR_F64,
  TENSOR_BF16,
  TENSOR_TF32,
  TENSOR_TF32_FTZ,
  TENSOR_FIRST_PACKED_TYPE,
};

enum swizzle { SWIZZLE_NONE, SWIZZLE_32, SWIZZLE_64, SWIZZLE_128 };

struct tensor_map {
  uint64_t address;
  uint64_t reserved; /* CUTLASS and Triton clear a bit here, to work around a bug of some drivers */
  uint64_t strides[MAX_TENSOR_RANK]; /* in bytes, from axis 1 on; the last one is unused */
  uint32_t sizes[MAX_TENSOR_RANK], box_sizes[MAX_TENSOR_RANK], element_strides[MAX_TENSOR_RANK];
  uint8_t last_axis, element_type, interleave, swizzle, swizzle_atomicity, fills_with_nan;
};
_Static_assert(sizeof(struct tensor_map) == 128, "the size of a CUtensorMap");

static inline uint32_t get_tensor_element_size(const struct tensor_map *map) {
  static const uint8_t sizes[TENSOR_FIRST_PACKED_TYPE] = {1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2, 4, 4};
  return map->element_type < TENSOR_FIRST_PACKED_TYPE ? sizes[map->element_type] : 1;
}

static inline uint32_t get_box_row_size(const struct tensor_map *map) {
  return map->box_sizes[0] * get_tensor_element_size(map);
}

/* The requirements that the documentation of cuTensorMapEncodeTiled lists. */
static inline bool is_tensor_map_valid(const struct tensor_map *map) {
  if (map->last_axis >= MAX_TENSOR_RANK || map->address % TENSOR_ALIGNMENT) return false;
  for (int axis = 0; axis <= map->last_axis; axis++)
    if (map->box_sizes[axis] - 1 >= MAX_BOX_SIZE ||
        map->element_strides[axis] - 1 >= MAX_ELEMENT_STRIDE ||
        (axis && (map->strides[axis - 1] % TENSOR_ALIGNMENT ||
                  map->strides[axis - 1] >= MAX_TENSOR_STRIDE)))
      return false;
  const uint32_t row_size = get_box_row_size(map);
  return map->interleave || (row_size % TENSOR_ALIGNMENT == 0 &&
                             (!map->swizzle || row_size <= TENSOR_ALIGNMENT << map->swizzle));
}
