/* Analyzes the addresses of a warp's lanes. The result does not depend on a site's constant offset,
   so accesses with the same base register share it, and each needs only a scalar bounds check. */

#define PATTERN_SLOT_COUNT 16
#define MAX_PATTERN_SPAN (1u << 30)

struct pattern {
  union {
    chunk chunks[CHUNK_COUNT];
    uint32_t lanes[WARP_SIZE];
  } offsets; /* from `lowest_address` */
  uint64_t lowest_address;
  uint64_t size; /* up to the end of the highest access; huge if the lanes are no single group */
  uint32_t lanes;
  uint32_t consecutive_lanes; /* those of full chunks that access adjacent elements, in order */
  uint32_t broadcast_lanes;   /* those of full chunks that access one element */
};

static _Alignas(64) struct pattern patterns[PATTERN_SLOT_COUNT];

INLINE uint32_t get_chunk_mask(int index) { return 0xffu << index * CHUNK_LANES; }

INLINE bool are_chunks_consecutive(const void *addresses, unsigned address_size, uint32_t size) {
  chunk differences = {0};
#pragma GCC unroll 4
  for (int index = 0; index < CHUNK_COUNT; index++) {
    const uint64_t start = read_lane(addresses, index * CHUNK_LANES, address_size);
    if (address_size == 8) {
      const wide_half_chunk *halves = (const wide_half_chunk *)addresses + 2 * index;
      wide_half_chunk expected = ((wide_half_chunk){0, 1, 2, 3} << __builtin_ctz(size)) + start;
      differences |=
          (chunk)((halves[0] ^ expected) | (halves[1] ^ (expected + size * CHUNK_LANES / 2)));
    } else {
      differences |= ((const chunk *)addresses)[index] ^
                     ((CHUNK_INDEXES << __builtin_ctz(size)) + (uint32_t)start);
    }
  }
  return is_zero(differences);
}

/* The common case: all lanes are active, each chunk is consecutive, and lane 0 is the lowest. */
INLINE bool analyze_consecutive_pattern(struct pattern *pattern, const void *addresses,
                                        unsigned address_size, uint32_t size) {
  if (!are_chunks_consecutive(addresses, address_size, size)) return false;
  const uint64_t first = read_lane(addresses, 0, address_size);
  uint64_t all_bits = 0, highest = 0;
#pragma GCC unroll 4
  for (int index = 0; index < CHUNK_COUNT; index++) {
    const uint64_t offset = read_lane(addresses, index * CHUNK_LANES, address_size) - first;
    pattern->offsets.chunks[index] = (CHUNK_INDEXES << __builtin_ctz(size)) + (uint32_t)offset;
    all_bits |= offset;
    highest = offset > highest ? offset : highest;
  }
  pattern->lowest_address = first;
  pattern->size = highest + CHUNK_LANES * size;
  pattern->consecutive_lanes = ALL_LANES;
  return all_bits < MAX_PATTERN_SPAN && !(all_bits & (size - 1));
}

/* Returns the bitwise OR of the differences between the high halves of the addresses. */
INLINE chunk read_low_halves(const void *addresses, unsigned address_size, uint32_t lanes,
                             chunk *low_halves) {
  const uint64_t first = read_lane(addresses, get_first_lane(lanes), address_size);
  chunk high_differences = {0};
#pragma GCC unroll 4
  for (int index = 0; index < CHUNK_COUNT; index++) {
    chunk is_active = expand_mask(lanes >> index * CHUNK_LANES),
          low = ((const chunk *)addresses)[index];
    if (address_size == 8) {
      chunk left = ((const chunk *)addresses)[2 * index],
            right = ((const chunk *)addresses)[2 * index + 1];
      low = __builtin_shuffle(left, right, CHUNK_INDEXES * 2);
      high_differences |=
          (__builtin_shuffle(left, right, CHUNK_INDEXES * 2 + 1) ^ (uint32_t)(first >> 32)) &
          is_active;
    }
    low_halves[index] = (low - (uint32_t)first) & is_active;
  }
  return high_differences;
}

/* `address_size` is 4 or 8, and each lane accesses `size` bytes. */
INLINE void analyze_pattern(struct pattern *pattern, const void *addresses, unsigned address_size,
                            uint32_t size, uint32_t lanes) {
  const uint64_t first = read_lane(addresses, get_first_lane(lanes), address_size);
  pattern->lanes = lanes;
  pattern->broadcast_lanes = 0;
  if (lanes == ALL_LANES && analyze_consecutive_pattern(pattern, addresses, address_size, size))
    return;
  chunk deltas[CHUNK_COUNT]; /* from `first`, and 0 for an inactive lane */
  chunk errors = read_low_halves(addresses, address_size, lanes, deltas);
  errors |= (deltas[0] | deltas[1] | deltas[2] | deltas[3]) & (size - 1);
  const int32_t lowest = reduce_minimum(deltas), highest = reduce_maximum(deltas);
  const int64_t low_start = (int64_t)(uint32_t)first + lowest, span = (int64_t)highest - lowest;
  const bool is_group = is_zero(errors) && low_start >= 0 && low_start + span <= UINT32_MAX &&
                        span < MAX_PATTERN_SPAN;
  pattern->lowest_address = first + lowest;
  pattern->size = is_group ? span + size : UINT64_MAX;
  uint32_t consecutive_lanes = 0, broadcast_lanes = 0;
#pragma GCC unroll 4
  for (int index = 0; index < CHUNK_COUNT; index++) {
    chunk steps = deltas[index] - deltas[index][0];
    pattern->offsets.chunks[index] = deltas[index] - lowest;
    if (~lanes & get_chunk_mask(index)) continue;
    if (is_zero(steps ^ CHUNK_INDEXES << __builtin_ctz(size)))
      consecutive_lanes |= get_chunk_mask(index);
    if (is_zero(steps)) broadcast_lanes |= get_chunk_mask(index);
  }
  pattern->consecutive_lanes = consecutive_lanes;
  pattern->broadcast_lanes = broadcast_lanes;
}
