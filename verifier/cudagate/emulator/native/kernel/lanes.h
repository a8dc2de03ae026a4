/* Lane masks, and vectors of the 8 lanes that form one chunk of a warp. */
#pragma once

#define WARP_SIZE 32
#define ALL_LANES 0xffffffffu
#define CHUNK_LANES 8
#define FIRST_CHUNK_LANES 0x01010101u
#define CHUNK_COUNT (WARP_SIZE / CHUNK_LANES)

#define INLINE static inline __attribute__((always_inline))
#define COLD static __attribute__((noinline, cold))
#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)

#define FOR_EACH_LANE(lane, lanes)                                         \
  for (uint32_t lane##_remaining = (lanes), lane;                          \
       lane##_remaining && (lane = __builtin_ctz(lane##_remaining), true); \
       lane##_remaining &= lane##_remaining - 1)

typedef uint32_t chunk __attribute__((vector_size(32), aligned(4)));
typedef int32_t signed_chunk __attribute__((vector_size(32), aligned(4)));
typedef uint64_t wide_half_chunk __attribute__((vector_size(32), aligned(8)));

static const chunk CHUNK_INDEXES = {0, 1, 2, 3, 4, 5, 6, 7};

/* Returns a mask with the highest bit of each element. */
INLINE uint32_t get_sign_bits(chunk vector) {
#ifdef __AVX__
  typedef float float_chunk __attribute__((vector_size(32)));
  return __builtin_ia32_movmskps256((float_chunk)vector);
#else
  uint32_t bits = 0;
  for (int index = 0; index < CHUNK_LANES; index++) bits |= vector[index] >> 31 << index;
  return bits;
#endif
}

INLINE bool is_zero(chunk vector) {
#ifdef __AVX__
  typedef long long operand __attribute__((vector_size(32)));
  return __builtin_ia32_ptestz256((operand)vector, (operand)vector);
#else
  wide_half_chunk halves = (wide_half_chunk)vector;
  return !(halves[0] | halves[1] | halves[2] | halves[3]);
#endif
}

/* Returns all ones in the elements whose bit is set in the lowest 8 of `bits`. */
INLINE chunk expand_mask(uint32_t bits) {
  const chunk element_bits = 1 << CHUNK_INDEXES;
  return (chunk)((bits & element_bits) == element_bits);
}

/* Assigns the elements whose bit is set in the lowest 8 of `bits`. */
INLINE void write_chunk(chunk *destination, uint32_t bits, chunk values) {
  *destination ^= (*destination ^ values) & expand_mask(bits);
}

#ifdef __AVX2__
#define get_minimum __builtin_ia32_pminsd256
#define get_maximum __builtin_ia32_pmaxsd256
#else
INLINE signed_chunk get_minimum(signed_chunk a, signed_chunk b) { return a ^ ((a ^ b) & (b < a)); }
INLINE signed_chunk get_maximum(signed_chunk a, signed_chunk b) { return a ^ ((a ^ b) & (b > a)); }
#endif

/* Defines a function that combines the signed values of all lanes. */
#define DEFINE_REDUCTION(name, combine)                                                      \
  INLINE int32_t name(const chunk *chunks) {                                                 \
    const signed_chunk *parts = (const signed_chunk *)chunks;                                \
    signed_chunk result = combine(combine(parts[0], parts[1]), combine(parts[2], parts[3])); \
    result = combine(result, __builtin_shuffle(result, CHUNK_INDEXES ^ 4));                  \
    result = combine(result, __builtin_shuffle(result, CHUNK_INDEXES ^ 2));                  \
    return combine(result, __builtin_shuffle(result, CHUNK_INDEXES ^ 1))[0];                 \
  }

DEFINE_REDUCTION(reduce_minimum, get_minimum)
DEFINE_REDUCTION(reduce_maximum, get_maximum)

/* The next warps usually access the memory just after this one's, but too sparsely in time for the
   processor to predict. */
INLINE void prefetch_ahead(const void *address) { __builtin_prefetch((const char *)address + 256); }

INLINE uint32_t get_first_lane(uint32_t lanes) { return __builtin_ctz(lanes); }

INLINE bool has_lane(uint32_t lanes, uint32_t lane) { return lanes >> lane & 1; }

/* Returns the lanes whose element of `values` equals `value`. */
INLINE uint32_t find_equal_lanes(const uint32_t *values, uint32_t value) {
  uint32_t lanes = 0;
#pragma GCC unroll 4
  for (int index = 0; index < CHUNK_COUNT; index++)
    lanes |= get_sign_bits((chunk)(((const chunk *)values)[index] == value)) << index * CHUNK_LANES;
  return lanes;
}

INLINE bool has_equal_lane(const uint32_t *values, uint32_t value) {
  const chunk *chunks = (const chunk *)values;
  return get_sign_bits((chunk)((chunks[0] == value) | (chunks[1] == value) | (chunks[2] == value) |
                               (chunks[3] == value)));
}

/* Assigns `lanes` of a predicate register. */
INLINE void write_predicate(uint32_t *predicate, uint32_t lanes, uint32_t bits) {
  *predicate = (*predicate & ~lanes) | (bits & lanes);
}

/* A register has 8 bytes for each lane if its elements have `size` 8, and otherwise 4. */
INLINE uint64_t read_lane(const void *values, uint32_t lane, unsigned size) {
  return size == 8 ? ((const uint64_t *)values)[lane] : ((const uint32_t *)values)[lane];
}

INLINE void write_lane(void *values, uint32_t lane, unsigned size, uint64_t value) {
  if (size == 8)
    ((uint64_t *)values)[lane] = value;
  else
    ((uint32_t *)values)[lane] = value;
}

INLINE uint64_t load_bytes(const uint8_t *source, unsigned size) {
  switch (size) {
    case 1: return *source;
    case 2: return *(const uint16_t *)source;
    case 4: return *(const uint32_t *)source;
    default: return *(const uint64_t *)source;
  }
}

INLINE void store_bytes(uint8_t *destination, unsigned size, uint64_t value) {
  switch (size) {
    case 1: *destination = value; break;
    case 2: *(uint16_t *)destination = value; break;
    case 4: *(uint32_t *)destination = value; break;
    default: *(uint64_t *)destination = value;
  }
}
