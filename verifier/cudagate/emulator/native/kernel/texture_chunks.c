/* Filters a texture of single floats for 8 lanes at once, which is the most common kind of fetch.
   Its results are those of texture_filters.c, to which it leaves every case that needs a report. */

typedef float float_chunk __attribute__((vector_size(32), aligned(4)));
typedef double double_half_chunk __attribute__((vector_size(32)));

#define SIGN_BIT 0x80000000u
#define WIDEN_HALF_CHUNK(vector, first) \
  ((double_half_chunk){vector[first], vector[first + 1], vector[first + 2], vector[first + 3]})

INLINE chunk select_chunk(signed_chunk condition, chunk if_true, chunk if_false) {
  return (if_true & (chunk)condition) | (if_false & ~(chunk)condition);
}

INLINE chunk load_words(const void *base, chunk indexes) {
  const uint32_t *words = base;
  return (chunk){words[indexes[0]], words[indexes[1]], words[indexes[2]], words[indexes[3]],
                 words[indexes[4]], words[indexes[5]], words[indexes[6]], words[indexes[7]]};
}

INLINE chunk flush_subnormals(chunk bits) {
  return select_chunk((bits & 0x7f800000) == 0, bits & SIGN_BIT, bits);
}

/* Like `struct texel_pair`. An offset counts words, and is valid also for a border texel. */
struct chunk_pair {
  chunk offsets[2], weight;
  signed_chunk is_border[2];
};

INLINE struct chunk_pair find_chunk_pair(const struct texture *texture, unsigned axis, chunk bits,
                                         uint32_t stride) {
  const int32_t size = texture->levels[0].size[axis];
  const signed_chunk zero = {0}, last_index = zero + size - 1;
  float_chunk scaled = (float_chunk)bits * (2 * FULL_WEIGHT);
  const float_chunk limit = (float_chunk){0} + 2.0f * FULL_WEIGHT * (size + 1);
  scaled = (float_chunk)select_chunk(scaled > limit, (chunk)limit, (chunk)scaled);
  scaled = (float_chunk)select_chunk(scaled < -limit, (chunk)-limit,
                                     (chunk)scaled & (chunk)(scaled == scaled));
  signed_chunk fixed = __builtin_convertvector(scaled, signed_chunk);
  fixed += __builtin_convertvector(fixed, float_chunk) > scaled; /* rounds down */
  fixed = ((fixed + 1) >> 1) - FULL_WEIGHT / 2;
  if (texture->address_modes[axis] == ADDRESS_CLAMP)
    fixed = get_minimum(get_maximum(fixed, zero), last_index * FULL_WEIGHT);
  struct chunk_pair pair = {.weight = (chunk)fixed & (FULL_WEIGHT - 1)};
#pragma GCC unroll 2
  for (int side = 0; side < 2; side++) {
    const signed_chunk index = (fixed >> WEIGHT_BITS) + side;
    const signed_chunk clamped = get_minimum(get_maximum(index, zero), last_index);
    pair.offsets[side] = (chunk)clamped * stride;
    pair.is_border[side] = index != clamped;
  }
  return pair;
}

/* Most texels were read by other threads before, in which case `check_lane` would change nothing. */
INLINE void check_chunk_reads(const struct fetch *fetch, uint32_t first_lane, chunk offsets,
                              signed_chunk is_read) {
  const struct race_check *check = &fetch->race_check;
  if (execution.are_stamps_exact) {
    const signed_chunk stamps = (signed_chunk)load_words(fetch->storage->shadow.reads, offsets);
    is_read &= ~(MAY_BE_UNORDERED(check->thresholds, stamps,
                                  (signed_chunk)CHUNK_INDEXES + (int32_t)first_lane) &
                 ((stamps & (STAMP_HAS_PEER | (int32_t)STAMP_IS_STRONG)) == STAMP_HAS_PEER));
  }
  FOR_EACH_LANE(index, get_sign_bits((chunk)is_read))
    check_lane(check, first_lane + index, (uint64_t)offsets[index] * WORD_SIZE, false);
}

INLINE chunk multiply_chunk_weights(chunk first, chunk second) {
  return (first * second + FULL_WEIGHT / 2) >> WEIGHT_BITS;
}

/* `coordinates` has those of `first_lane` for each axis. Returns the lanes that read POISON. */
INLINE uint32_t filter_chunk(const struct fetch *fetch, const uint32_t *const coordinates[3],
                             uint32_t first_lane, uint32_t lanes, chunk *result) {
  const struct texture *texture = fetch->texture;
  const uint32_t strides[3] = {1, fetch->level->pitch / WORD_SIZE,
                               fetch->level->slice_pitch / WORD_SIZE};
#define FIND_PAIR(axis) \
  find_chunk_pair(texture, axis, *(const chunk *)(coordinates[axis] + first_lane), strides[axis])
  const struct chunk_pair x = FIND_PAIR(0), y = FIND_PAIR(1);
  const struct chunk_pair z =
      texture->geometry.dimension_count == 3 ? FIND_PAIR(2) : (struct chunk_pair){0};
#undef FIND_PAIR
  const chunk active = expand_mask(lanes), border = (chunk){0} + texture->border_texel[0];
  double_half_chunk low_sums = -(double_half_chunk){0}, high_sums = low_sums;
  signed_chunk has_poison = {0};
  for (unsigned slice = 0; slice < 2; slice++) {
    const chunk slice_weight = (slice ? z.weight : FULL_WEIGHT - z.weight) & active;
    if (is_zero(slice_weight)) continue;
    const chunk right = multiply_chunk_weights(slice_weight, x.weight), left = slice_weight - right;
    const chunk first = multiply_chunk_weights(left, FULL_WEIGHT - y.weight),
                last = multiply_chunk_weights(right, y.weight);
    const chunk weights[4] = {first, right - last, left - first, last};
#pragma GCC unroll 4
    for (unsigned corner = 0; corner < 4; corner++) {
      const signed_chunk has_weight = weights[corner] != 0;
      const signed_chunk is_read =
          has_weight & ~(x.is_border[corner & 1] | y.is_border[corner >> 1] | z.is_border[slice]);
      chunk texels = border;
      if (!is_zero((chunk)is_read)) {
        const chunk offsets = x.offsets[corner & 1] + y.offsets[corner >> 1] + z.offsets[slice] +
                              (uint32_t)(fetch->level_offset / WORD_SIZE);
        if (fetch->site->flags & CHECKS_RACES)
          check_chunk_reads(fetch, first_lane, offsets, is_read);
        texels = select_chunk(is_read, load_words(fetch->storage->data, offsets), border);
        has_poison |= texels == POISON;
      }
      texels = select_chunk(has_weight, flush_subnormals(texels), (chunk){0} + SIGN_BIT);
      const float_chunk values = (float_chunk)texels;
      const signed_chunk factors = (signed_chunk)weights[corner];
      low_sums += WIDEN_HALF_CHUNK(values, 0) * WIDEN_HALF_CHUNK(factors, 0);
      high_sums += WIDEN_HALF_CHUNK(values, 4) * WIDEN_HALF_CHUNK(factors, 4);
    }
  }
  low_sums *= FILTER_OUTPUT_SCALE, high_sums *= FILTER_OUTPUT_SCALE;
  const float_chunk values = {low_sums[0],  low_sums[1],  low_sums[2],  low_sums[3],
                              high_sums[0], high_sums[1], high_sums[2], high_sums[3]};
  *result =
      select_chunk(values == values, flush_subnormals((chunk)values), (chunk){0} + CANONICAL_NAN);
  return get_sign_bits((chunk)has_poison) & lanes;
}

/* Returns whether `filter_chunk` can sample the texture of `fetch`, and if so selects its level. */
static bool prepare_chunk_filter(struct fetch *fetch) {
  const struct texture *texture = fetch->texture;
  const struct texture_level *level = texture->levels;
  if (!texture->filters_texels || texture->has_normalized_coordinates ||
      texture->geometry.is_layered)
    return false;
  select_level(fetch, 0);
  struct storage *storage = fetch->storage;
  const uint64_t span = (level->size[2] - 1) * level->slice_pitch +
                        (level->size[1] - 1) * level->pitch + level->size[0] * WORD_SIZE;
  if (fetch->level_offset + span > storage->size) return false;
  extend_accessed_range(storage, fetch->level_offset, span);
  return !(fetch->site->flags & CHECKS_RACES) ||
         (!fetch->race_check.has_writes && 1 << storage->shadow.granule_shift == WORD_SIZE);
}
