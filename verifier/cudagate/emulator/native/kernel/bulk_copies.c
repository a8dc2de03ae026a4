/* `cp.async.bulk` and `cp.reduce.async.bulk`, of a range of bytes or of a box in a tensor.

   Operands: the address in shared memory; the generic address of the other range or of the tensor
   map; the mbarrier; the multicast mask; and then the size, or the box's coordinates. */

#define BOX_ALIGNMENT 128
#define NAN_FILL 0x7ff7 /* repeated, this is a NaN in every floating-point format */
#define FIRST_COORDINATE_OPERAND 4

struct bulk_immediates {
  int32_t rank;         /* 0 for a range of bytes */
  int32_t is_multicast; /* of a load */
  int32_t operation;    /* of a store: an `enum atomic_operation`, which is EXCHANGE for a copy */
  int32_t element_type; /* of a range of bytes: an `enum tensor_type` */
};

/* A range of bytes is a box in a tensor of rank 1. */
struct box {
  struct tensor_map map;
  int32_t corner[MAX_TENSOR_RANK];
  uint32_t shared_address, unit_count, row_unit_count;
};

/* One unit of a box. Only its first `size` bytes are inside the tensor. */
struct box_unit {
  uint64_t address;
  uint32_t shared_address, size;
};

static const struct bulk_immediates *get_bulk_immediates(const struct site *site) {
  return (const struct bulk_immediates *)get_immediates(site);
}

/* Exchanges the 16-byte units within each `span` bytes, by bits 7 to 9 of their address. */
INLINE uint32_t swizzle_address(uint32_t address, uint32_t span) {
  return address ^ (address >> 3 & (span - TRANSFER_UNIT));
}

static uint32_t count_box_rows(const struct tensor_map *map, int axis) {
  return (map->box_sizes[axis] + map->element_strides[axis] - 1) / map->element_strides[axis];
}

static void read_tensor_map(struct warp *warp, const struct site *site, uint32_t lane,
                            uint64_t address, struct tensor_map *map) {
  /* A reduction's site would record an atomic write. `read_bulk_source` has checked this read. */
  for (uint32_t offset = 0; offset < sizeof *map; offset += TENSOR_MAP_ALIGNMENT) {
    const uint64_t part = address + offset;
    const struct target target =
        require_target(warp, site, lane, SPACE_GLOBAL, part, TENSOR_MAP_ALIGNMENT, READ);
    if (!site->ordering)
      access_lane(warp, site, lane, SPACE_GLOBAL, part, TENSOR_MAP_ALIGNMENT, READ, NULL);
    memcpy((uint8_t *)map + offset, target.storage->data + (part - target.address),
           TENSOR_MAP_ALIGNMENT);
  }
  const int rank = get_bulk_immediates(site)->rank;
  if (map->last_axis + 1 != rank || !is_tensor_map_valid(map))
    abort_launch(warp, site, lane, "invalid-handle", RESULT_ILLEGAL_INSTRUCTION,
                 "expected a valid tensor map of rank %d at address %#" PRIx64, rank, address);
  if (map->interleave || map->swizzle > SWIZZLE_128 || map->swizzle_atomicity ||
      map->element_type >= TENSOR_FIRST_PACKED_TYPE)
    abort_unsupported(site, "a tensor map with interleaving, packed elements or swizzle atoms");
  if (map->swizzle && rank > 1 && get_box_row_size(map) != TRANSFER_UNIT << map->swizzle)
    abort_unsupported(site, "a swizzle of %u bytes on box rows of %u bytes",
                      TRANSFER_UNIT << map->swizzle, get_box_row_size(map));
}

static void require_multiple(struct warp *warp, const struct site *site, uint32_t lane,
                             const char *name, int64_t value, int divisor) {
  if (value % divisor)
    abort_launch(warp, site, lane, "misaligned", RESULT_MISALIGNED_ADDRESS,
                 "expected %s to be a multiple of %d bytes, got %#" PRIx64, name, divisor, value);
}

static struct box get_box(struct warp *warp, const struct site *site, uint32_t lane) {
  const struct bulk_immediates *immediates = get_bulk_immediates(site);
  const uint64_t address = read_lane(get_operand(warp, site, 1), lane, 8);
  struct box box = {.shared_address = get_lane_address(site, get_operand(warp, site, 0), lane, 4)};
  if (immediates->rank) {
    read_tensor_map(warp, site, lane, address, &box.map);
    for (int axis = 0; axis < immediates->rank; axis++)
      box.corner[axis] = get_words(warp, site, FIRST_COORDINATE_OPERAND + axis)[lane];
    require_multiple(warp, site, lane, "the shared address of a box", box.shared_address,
                     BOX_ALIGNMENT);
    require_multiple(warp, site, lane, "the offset of a box in its row",
                     (int64_t)box.corner[0] * get_tensor_element_size(&box.map), TRANSFER_UNIT);
  } else {
    const uint32_t size = get_words(warp, site, FIRST_COORDINATE_OPERAND)[lane];
    require_multiple(warp, site, lane, "the size of a bulk copy", size, TRANSFER_UNIT);
    box.map = (struct tensor_map){address, .element_type = immediates->element_type};
    box.map.sizes[0] = box.map.box_sizes[0] = size / get_tensor_element_size(&box.map);
  }
  uint64_t count = box.row_unit_count = get_box_row_size(&box.map) / TRANSFER_UNIT;
  for (int axis = 1; axis <= box.map.last_axis; axis++) count *= count_box_rows(&box.map, axis);
  if (count * TRANSFER_UNIT > execution.shared_size)
    abort_launch(warp, site, lane, "out-of-bounds", RESULT_ILLEGAL_ADDRESS,
                 "a bulk copy of %" PRIu64 " bytes, but the block has %" PRIu64
                 " bytes of shared memory",
                 count * TRANSFER_UNIT, execution.shared_size);
  box.unit_count = count;
  return box;
}

static struct box_unit locate_unit(const struct box *box, uint32_t index) {
  const struct tensor_map *map = &box->map;
  const int64_t element_size = get_tensor_element_size(map);
  const int64_t offset =
      box->corner[0] * element_size + index % box->row_unit_count * TRANSFER_UNIT;
  const int64_t remaining_size = offset < 0 ? 0 : map->sizes[0] * element_size - offset;
  struct box_unit unit = {
      map->address + offset,
      swizzle_address(box->shared_address + index * TRANSFER_UNIT, TRANSFER_UNIT << map->swizzle),
      remaining_size < 0               ? 0
      : remaining_size < TRANSFER_UNIT ? remaining_size
                                       : TRANSFER_UNIT};
  for (uint32_t axis = 1, row = index / box->row_unit_count; axis <= map->last_axis; axis++) {
    const uint32_t row_count = count_box_rows(map, axis);
    const int64_t coordinate =
        box->corner[axis] + (int64_t)(row % row_count) * map->element_strides[axis];
    if (coordinate < 0 || coordinate >= map->sizes[axis]) unit.size = 0;
    unit.address += coordinate * map->strides[axis - 1];
    row /= row_count;
  }
  return unit;
}

/* Rounds to the nearest even value with a 10-bit fraction. */
static uint32_t round_to_tf32(uint32_t bits) {
  return isnan(decode_f32(bits)) ? CANONICAL_NAN & ~0x1fff
                                 : (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fff;
}

static void load_unit(struct warp *warp, const struct site *site, uint32_t lane,
                      const struct tensor_map *map, struct box_unit unit, uint8_t *bytes) {
  for (int offset = 0; offset < TRANSFER_UNIT; offset += 2)
    store_bytes(bytes + offset, 2, map->fills_with_nan ? NAN_FILL : 0);
  read_prefix(warp, site, lane, unit.address, unit.size, bytes);
  if (map->element_type == TENSOR_TF32 || map->element_type == TENSOR_TF32_FTZ)
    for (uint32_t *word = (uint32_t *)bytes; word < (uint32_t *)(bytes + unit.size); word++)
      if (*word != POISON) *word = round_to_tf32(*word);
}

static void load_box(struct warp *warp, const struct site *site, uint32_t lane,
                     const struct box *box, uint32_t barrier_address) {
  static const uint32_t poison[] = {POISON, POISON, POISON, POISON};
  struct memory_barrier *barrier = find_initialized_barrier(warp, site, lane, barrier_address);
  struct block *block = get_owner_block(warp, barrier_address);
  struct transfer *copy = add_transfer(
      block, (struct transfer){.kind = INCOMING_COPY, .barrier = barrier}, box->unit_count);
  for (uint32_t index = 0; index < box->unit_count; index++) {
    const struct box_unit unit = locate_unit(box, index);
    struct transfer_unit *pending = &copy->units[copy->unit_count++];
    load_unit(warp, site, lane, &box->map, unit, pending->bytes);
    pending->data = access_lane(warp, site, lane, SPACE_SHARED, unit.shared_address, TRANSFER_UNIT,
                                WRITE, poison);
  }
  block->change_count++;
  if (execution.checks_races) release_copy(warp, (const uint8_t *)barrier);
}

RUNTIME_CALL(load_bulk) {
  FOR_EACH_LANE(lane, mask) {
    struct box box = get_box(warp, site, lane);
    const uint32_t barrier_address = get_words(warp, site, 2)[lane];
    if (!get_bulk_immediates(site)->is_multicast) {
      load_box(warp, site, lane, &box, barrier_address);
      continue;
    }
    FOR_EACH_LANE(rank, get_words(warp, site, 3)[lane] & 0xffff) {
      box.shared_address = map_to_rank(warp, site, box.shared_address, rank);
      load_box(warp, site, lane, &box, map_to_rank(warp, site, barrier_address, rank));
    }
  }
  return 0;
}

/* The first half of a store. It has its own site, since the read is weak even in a reduction. */
RUNTIME_CALL(read_bulk_source) {
  FOR_EACH_LANE(lane, execution.checks_races ? mask : 0) {
    const struct box box = get_box(warp, site, lane);
    struct transfer *copy =
        add_transfer(warp->block, (struct transfer){NULL, OUTGOING_COPY, site, warp->index, lane},
                     box.unit_count);
    uint32_t count = 0;
    for (uint32_t index = 0; index < box.unit_count; index++) {
      const struct box_unit unit = locate_unit(&box, index);
      if (unit.size) copy->units[count++].address = unit.shared_address;
    }
    start_reads(warp, copy, count);
  }
  return 0;
}

static void reduce_element(struct warp *warp, const struct site *site, uint32_t lane,
                           const struct tensor_map *map, uint64_t address, const uint8_t *source) {
  static const enum atomic_type types[TENSOR_FIRST_PACKED_TYPE] = {
      [TENSOR_S32] = TYPE_SIGNED, [TENSOR_S64] = TYPE_SIGNED,  [TENSOR_F16] = TYPE_F16,
      [TENSOR_F32] = TYPE_F32,    [TENSOR_F32_FTZ] = TYPE_F32, [TENSOR_F64] = TYPE_F64,
      [TENSOR_BF16] = TYPE_BF16,  [TENSOR_TF32] = TYPE_F32,    [TENSOR_TF32_FTZ] = TYPE_F32};
  const uint32_t size = get_tensor_element_size(map);
  uint8_t *data = access_lane(warp, site, lane, SPACE_GENERIC, address, size, UPDATE, NULL);
  const struct target target = find_target(warp, SPACE_GENERIC, address);
  if (check_loaded_element(warp, site, target.storage, data - target.storage->data, size))
    report_undefined_use(warp, site, lane, "a bulk reduction");
  store_bytes(data, size,
              combine_values(get_bulk_immediates(site)->operation, types[map->element_type], size,
                             target.space, load_bytes(data, size), load_bytes(source, size)));
}

static void store_unit(struct warp *warp, const struct site *site, uint32_t lane,
                       const struct tensor_map *map, struct box_unit unit) {
  const struct target source =
      require_target(warp, site, lane, SPACE_SHARED, unit.shared_address, TRANSFER_UNIT, READ);
  const uint8_t *bytes =
      source.storage->data + source.offset + (unit.shared_address - source.address);
  const bool is_reduction = get_bulk_immediates(site)->operation != EXCHANGE;
  const uint32_t step =
      is_reduction || unit.size < TRANSFER_UNIT ? get_tensor_element_size(map) : TRANSFER_UNIT;
  for (uint32_t offset = 0; offset < unit.size; offset += step) {
    if (is_reduction)
      reduce_element(warp, site, lane, map, unit.address + offset, bytes + offset);
    else
      access_lane(warp, site, lane, SPACE_GENERIC, unit.address + offset, step, WRITE,
                  bytes + offset);
  }
}

RUNTIME_CALL(store_bulk) {
  FOR_EACH_LANE(lane, mask) {
    const struct box box = get_box(warp, site, lane);
    for (int axis = 0; axis <= box.map.last_axis; axis++)
      if (box.corner[axis] < 0)
        abort_launch(warp, site, lane, "out-of-bounds", RESULT_ILLEGAL_INSTRUCTION,
                     "expected no negative coordinate in a store to a tensor, got %d on axis %d",
                     box.corner[axis], axis);
    for (uint32_t index = 0; index < box.unit_count; index++)
      store_unit(warp, site, lane, &box.map, locate_unit(&box, index));
  }
  return 0;
}
