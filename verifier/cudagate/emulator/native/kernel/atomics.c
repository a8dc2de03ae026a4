/* `atom` and `red`. The lanes of a warp take effect in their order. */

enum atomic_operation {
  ADD,
  MIN,
  MAX,
  AND,
  OR,
  XOR,
  INCREMENT,
  DECREMENT,
  EXCHANGE,
  COMPARE_AND_SWAP
};
enum atomic_type { TYPE_UNSIGNED, TYPE_SIGNED, TYPE_F16, TYPE_BF16, TYPE_F32, TYPE_F64 };

/* `operand` and `old_value` are zero-extended from `size` bytes. */
INLINE uint64_t combine_integers(enum atomic_operation operation, bool is_signed, unsigned size,
                                 uint64_t old_value, uint64_t operand) {
  uint64_t sign = (uint64_t)is_signed << (8 * size - 1);
  switch (operation) {
    case ADD: return old_value + operand;
    case MIN: return (old_value ^ sign) < (operand ^ sign) ? old_value : operand;
    case MAX: return (old_value ^ sign) > (operand ^ sign) ? old_value : operand;
    case AND: return old_value & operand;
    case OR: return old_value | operand;
    case XOR: return old_value ^ operand;
    case INCREMENT: return old_value >= operand ? 0 : old_value + 1;
    case DECREMENT: return !old_value || old_value > operand ? operand : old_value - 1;
    default: return operand;
  }
}

static uint64_t combine_halves(enum atomic_operation operation, struct float_format format,
                               unsigned size, uint64_t old_value, uint64_t operand) {
  uint64_t result = 0;
  for (unsigned shift = 0; shift < 8 * size; shift += 16) {
    double a = decode_small_float(old_value >> shift, format),
           b = decode_small_float(operand >> shift, format);
    double value = operation == ADD ? a + b : operation == MIN ? fmin(a, b) : fmax(a, b);
    result |= (uint64_t)encode_small_float(value, format) << shift;
  }
  return result;
}

INLINE uint32_t flush_subnormal(uint32_t bits) {
  return likely(bits & 0x7f800000) ? bits : bits & 0x80000000;
}

INLINE uint64_t combine_values(enum atomic_operation operation, enum atomic_type type,
                               unsigned size, enum space space, uint64_t old_value,
                               uint64_t operand) {
  switch (type) {
    case TYPE_F16: return combine_halves(operation, F16, size, old_value, operand);
    case TYPE_BF16: return combine_halves(operation, BF16, size, old_value, operand);
    case TYPE_F64: return encode_f64(decode_f64(old_value) + decode_f64(operand));
    case TYPE_F32: /* global memory flushes subnormals, and shared memory does not */
      if (space != SPACE_GLOBAL) return encode_f32(decode_f32(old_value) + decode_f32(operand));
      return flush_subnormal(encode_f32(decode_f32(flush_subnormal(old_value)) +
                                        decode_f32(flush_subnormal(operand))));
    default: return combine_integers(operation, type == TYPE_SIGNED, size, old_value, operand);
  }
}

static void check_group_updates(struct warp *warp, const struct site *site,
                                const struct access_group *group) {
  const uint8_t *data = group->storage->data + group->base;
  if (site->result_count && sync_graph.location_count)
    FOR_EACH_LANE(lane, group->pattern->lanes)
      acquire_address(warp, data + group->pattern->offsets.lanes[lane]);
  const struct race_check check =
      begin_race_check(warp, site, group->storage, group->space, UPDATE, site->element_size);
  FOR_EACH_LANE(lane, group->pattern->lanes)
    check_lane(&check, lane, get_lane_offset(group, lane), false);
  FOR_EACH_LANE(lane, has_release(warp, site) ? group->pattern->lanes : 0) {
    const uint8_t *address = data + group->pattern->offsets.lanes[lane];
    /* The lanes take effect in order, so this one reads what an earlier one released there. */
    if (site->result_count) acquire_address(warp, address);
    release_address(warp, site, address, group->space);
  }
  if (!(site->flags & IS_COMPARE_AND_SWAP) || group->space != SPACE_GLOBAL) return;
  FOR_EACH_LANE(lane, group->pattern->lanes) {
    const uint8_t *address = data + group->pattern->offsets.lanes[lane];
    uint64_t expected = read_lane(get_operand(warp, site, 1), lane, site->element_size);
    if (load_bytes(address, site->element_size) != expected) continue;
    record_lock(warp, site, lane, address, expected);
    break;
  }
}

/* Adds 32-bit values while the sums need no special treatment. Returns the remaining lanes. */
INLINE uint32_t add_words(struct warp *warp, const struct site *site,
                          const struct access_group *group, bool is_float) {
  const uint32_t *operands = get_operand(warp, site, 1), *offsets = group->pattern->offsets.lanes;
  uint32_t unused_results[WARP_SIZE], lanes = group->pattern->lanes;
  uint32_t *results = site->result_count ? get_result(warp, site, 0) : unused_results;
  uint8_t *const base = group->storage->data + group->base;
  warp->block->change_count += operands[get_first_lane(lanes)] != 0;
  for (; lanes; lanes &= lanes - 1) {
    uint32_t lane = get_first_lane(lanes), *word = (uint32_t *)(base + offsets[lane]),
             old_value = *word;
    uint32_t sum = is_float ? encode_raw_f32(decode_f32(old_value) + decode_f32(operands[lane]))
                            : old_value + operands[lane];
    /* A subnormal operand cannot change a finite sum whose exponent field is at least 32. */
    if (unlikely(is_float ? (sum << 1) - (32u << 24) >= 223u << 24
                          : old_value == POISON || sum == POISON))
      break;
    *word = sum;
    results[lane] = old_value;
  }
  return lanes;
}

static void update_lanes(struct warp *warp, const struct site *site,
                         const struct access_group *group, uint32_t lanes,
                         uint32_t undefined_lanes) {
  const enum atomic_operation operation = get_immediates(site)[0];
  const enum atomic_type type = get_immediates(site)[1];
  const unsigned size = site->element_size;
  const bool tracks_definedness = site->flags & CHECKS_DEFINEDNESS;
  const uint64_t value_mask = -1ull >> (64 - 8 * size);
  const void *operands = get_operand(warp, site, 1);
  void *results = site->result_count ? get_result(warp, site, 0) : NULL;
  struct storage *storage = group->storage;
  uint8_t *const base = storage->data + group->base;
  uint32_t suspect_lanes = storage->has_undefined_overrides ? ALL_LANES : undefined_lanes;
  uint64_t changes = 0;
  FOR_EACH_LANE(lane, lanes) {
    uint8_t *data = base + group->pattern->offsets.lanes[lane];
    uint64_t old_value = load_bytes(data, size),
             operand = read_lane(operands, lane, size) & value_mask;
    uint64_t value =
        combine_values(operation, type, size, group->space, old_value, operand) & value_mask;
    if (operation == COMPARE_AND_SWAP)
      value = old_value == operand ? read_lane(get_operand(warp, site, 2), lane, size) & value_mask
                                   : old_value;
    bool is_suspect =
        tracks_definedness && unlikely(has_lane(suspect_lanes, lane) || size < WORD_SIZE ||
                                       (uint32_t)old_value == POISON || (uint32_t)value == POISON);
    bool was_undefined = is_suspect && operation != EXCHANGE &&
                         check_loaded_element(warp, site, storage, data - storage->data, size);
    bool is_undefined = was_undefined || has_lane(undefined_lanes, lane);
    if (was_undefined && results) report_undefined_use(warp, site, lane, "the result of an atomic");
    store_bytes(data, size, value);
    if (is_suspect)
      track_stored_element(warp, site, lane, storage, data - storage->data, size, is_undefined);
    if (results) write_lane(results, lane, size, old_value);
    changes |= value ^ old_value;
  }
  warp->block->change_count += changes != 0;
}

/* Operands: the address, one or two values, and with CHECKS_DEFINEDNESS the last one's shadow.
   Immediates: the operation and the type. */
RUNTIME_CALL(atomic) {
  const enum atomic_operation operation = get_immediates(site)[0];
  const enum atomic_type type = get_immediates(site)[1];
  const unsigned size = site->element_size;
  struct access_group group;
  for (uint32_t remaining = mask; remaining; remaining &= ~group.pattern->lanes) {
    if (get_address_size(site) == 8)
      resolve_group(warp, site, mask, remaining, 8, size, UPDATE, &group);
    else
      resolve_group(warp, site, mask, remaining, 4, size, UPDATE, &group);
    if (site->flags & CHECKS_RACES && group.space != SPACE_LOCAL)
      check_group_updates(warp, site, &group);
    uint32_t lanes = group.pattern->lanes, undefined_lanes = 0;
    if (site->flags & CHECKS_DEFINEDNESS)
      undefined_lanes = lanes & *get_words(warp, site, site->operand_count - 1);
    if (operation == ADD && size == 4 && !undefined_lanes &&
        !group.storage->has_undefined_overrides) {
      if (type == TYPE_F32) lanes = add_words(warp, site, &group, true);
      if (type <= TYPE_SIGNED) lanes = add_words(warp, site, &group, false);
    }
    if (lanes) update_lanes(warp, site, &group, lanes, undefined_lanes);
    record_poll(
        warp,
        group.storage->data + group.base + group.pattern->offsets.lanes[get_first_lane(remaining)],
        size);
  }
  return 0;
}
