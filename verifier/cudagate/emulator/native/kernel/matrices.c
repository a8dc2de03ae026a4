/* Matrices whose elements are spread over the registers of a warp, as the PTX manual lays them out
   under "Matrix Fragments". Operand 0 of each site is the member mask. */

enum element_type {
  E_F16,
  E_BF16,
  E_TF32,
  E_F32,
  E_F64,
  E_E4M3,
  E_E5M2,
  E_S4,
  E_U4,
  E_S8,
  E_U8,
  E_S32
};
static const uint8_t ELEMENT_WIDTHS[] = {16, 16, 32, 32, 64, 8, 8, 4, 4, 8, 8, 32};

#define MAX_FRAGMENT_ELEMENTS 64
#define MAX_DEPTH 64

/* The immediates of `mma`: D = A × B + C, where A is m × k and B is k × 8. */
struct matrix_product {
  int32_t collective, m, k, a_type, b_type, c_type, d_type, a_registers, b_registers, c_registers;
  int32_t saturates, is_sparse, is_volta, is_a_by_column, is_b_by_row;
};

/* For each element of a fragment, its value in each lane. */
typedef double fragment[MAX_FRAGMENT_ELEMENTS][WARP_SIZE];

typedef float float_chunk __attribute__((vector_size(32), aligned(4)));
typedef double double_chunk __attribute__((vector_size(64), aligned(8)));
typedef double double_half_chunk __attribute__((vector_size(32), aligned(8)));

INLINE double decode_element(uint64_t bits, enum element_type type) {
  switch (type) {
    case E_F16: return decode_small_float(bits, F16);
    case E_BF16: return decode_small_float(bits, BF16);
    case E_TF32: return decode_f32(bits & ~0x1fff);
    case E_F32: return decode_f32(bits);
    case E_F64: return decode_f64(bits);
    case E_E4M3: return decode_small_float(bits, E4M3);
    case E_E5M2: return decode_small_float(bits, E5M2);
    case E_S4: return (int8_t)(bits << 4) >> 4;
    case E_U4: return bits & 15;
    case E_S8: return (int8_t)bits;
    case E_U8: return (uint8_t)bits;
    default: return (int32_t)bits;
  }
}

static int count_register_elements(enum element_type type) {
  return type == E_F64 ? 1 : 32 / ELEMENT_WIDTHS[type];
}

/* The vector form of `decode_small_float`, for formats with fewer exponent bits than f32. */
INLINE float_chunk decode_small_floats(chunk bits, struct float_format format) {
  const uint32_t max_exponent = (1u << format.exponent_width) - 1,
                 unit = 1u << format.fraction_width;
  const chunk exponent = bits >> format.fraction_width & max_exponent, fraction = bits & (unit - 1),
              is_subnormal = (chunk)(exponent == 0);
  const chunk scale = exponent - is_subnormal + (127 - max_exponent / 2 - format.fraction_width);
  chunk magnitude = (chunk)(__builtin_convertvector(
                                (signed_chunk)(fraction | (unit & ~is_subnormal)), float_chunk) *
                            (float_chunk)(scale << 23));
  chunk is_special = (chunk)(exponent == max_exponent);
  if (!format.has_infinity) is_special &= (chunk)(fraction == unit - 1);
  magnitude ^= (magnitude ^ (0x7f800000 | ((chunk)(fraction != 0) & CANONICAL_NAN))) & is_special;
  return (float_chunk)(magnitude | bits >> (format.exponent_width + format.fraction_width) << 31);
}

/* The vector form of `decode_element`, for the types that f32 represents exactly. */
INLINE float_chunk decode_elements(chunk bits, enum element_type type) {
  const int unused_width = 32 - ELEMENT_WIDTHS[type];
  switch (type) {
    case E_F16: return decode_small_floats(bits, F16);
    case E_BF16: return (float_chunk)(bits << 16);
    case E_TF32: return (float_chunk)(bits & ~0x1fff);
    case E_F32: return (float_chunk)bits;
    case E_E4M3: return decode_small_floats(bits, E4M3);
    case E_E5M2: return decode_small_floats(bits, E5M2);
    case E_S4:
    case E_S8:
      return __builtin_convertvector((signed_chunk)(bits << unused_width) >> unused_width,
                                     float_chunk);
    default:
      return __builtin_convertvector((signed_chunk)(bits << unused_width >> unused_width),
                                     float_chunk);
  }
}

/* Sets as many of `elements` as one register has. */
INLINE void decode_register(const void *values, enum element_type type,
                            double elements[][WARP_SIZE]) {
  for (int element = 0; element < count_register_elements(type); element++) {
    double *lanes = elements[element];
    if (type == E_F64 || type == E_S32) {
      for (int lane = 0; lane < WARP_SIZE; lane++)
        lanes[lane] = decode_element(read_lane(values, lane, type == E_F64 ? 8 : 4), type);
      continue;
    }
    for (int part = 0; part < CHUNK_COUNT; part++)
      ((double_chunk *)lanes)[part] = __builtin_convertvector(
          decode_elements(((const chunk *)values)[part] >> element * ELEMENT_WIDTHS[type], type),
          double_chunk);
  }
}

static void read_fragment(struct warp *warp, const struct site *site, int first_operand,
                          int register_count, enum element_type type, fragment elements) {
  for (int index = 0; index < register_count; index++)
    decode_register(get_operand(warp, site, first_operand + index), type,
                    elements + index * count_register_elements(type));
}

static void write_element(struct warp *warp, const struct site *site,
                          const struct matrix_product *product, int index, int lane, double value) {
  if (product->d_type == E_F16) {
    ((uint16_t *)get_result(warp, site, index / 2))[lane * 2 + index % 2] =
        encode_small_float(value, F16);
  } else if (product->d_type == E_F64) {
    write_lane(get_result(warp, site, index), lane, 8, encode_f64(value));
  } else if (product->d_type == E_F32) {
    write_lane(get_result(warp, site, index), lane, 4, encode_f32(value));
  } else {
    if (product->saturates) value = fmax(INT32_MIN, fmin(value, INT32_MAX));
    write_lane(get_result(warp, site, index), lane, 4, (int64_t)value);
  }
}

/* A sparse A has two of every four 16-bit columns, and two bits of a lane's metadata select each. */
static int get_dense_column(const uint32_t *metadata, int selector, int k, int row, int column) {
  int lane = row % 8 * 4 + (selector * (k / 16) + column / 8) % 4;
  return column / 2 * 4 + (metadata[lane] >> (row / 8 * 16 + column % 8 * 2) & 3);
}

/* Volta's m8n8k4 is four products. Lanes 4n to 4n+3 and 4n+16 to 4n+19 share the nth. This
   returns the position of an accumulator's element in its 8 × 8 matrix. */
static int get_volta_position(int lane, int index, enum element_type type) {
  int upper_row = lane / 16 * 4;
  if (type == E_F16) return (lane % 4 + upper_row) * 8 + index;
  return ((lane & 1) + (index & 2) + upper_row) * 8 + (index & 4) + (lane & 2) + (index & 1);
}

static void multiply_volta_fragments(struct warp *warp, const struct site *site,
                                     const struct matrix_product *product, fragment a, fragment b,
                                     fragment c) {
  double rows[4][8][4], columns[4][8][4], sums[4][64];
  for (int lane = 0; lane < WARP_SIZE; lane++) {
    int group = lane / 4 % 4, own = lane % 4, upper = lane / 16 * 4;
    for (int index = 0; index < 4; index++) {
      *(product->is_a_by_column ? &rows[group][index + upper][own]
                                : &rows[group][own + upper][index]) = a[index][lane];
      *(product->is_b_by_row ? &columns[group][index + upper][own]
                             : &columns[group][own + upper][index]) = b[index][lane];
    }
    for (int index = 0; index < 8; index++)
      sums[group][get_volta_position(lane, index, product->c_type)] = c[index][lane];
  }
  for (int lane = 0; lane < WARP_SIZE; lane++)
    for (int index = 0; index < 8; index++) {
      int group = lane / 4 % 4, position = get_volta_position(lane, index, product->d_type);
      double sum = sums[group][position];
      for (int k = 0; k < 4; k++)
        sum += rows[group][position / 8][k] * columns[group][position % 8][k];
      write_element(warp, site, product, index, lane, sum);
    }
}

INLINE double_half_chunk multiply_add(double factor, double_half_chunk row, double_half_chunk sum,
                                      bool is_fused) {
  if (!is_fused) return sum + factor * row; /* the product of narrower types is exact */
  for (int index = 0; index < 4; index++) sum[index] = fma(factor, row[index], sum[index]);
  return sum;
}

/* Adds A × B to 4 rows of `c`, which start at `first_row`. In a fragment, the 4 lanes from 4r on
   have row r of an 8-row tile. So in `c` the even columns of a row are one vector, as are the odd
   ones, and `b_rows` has the same layout. `metadata` is null for a dense A. */
INLINE void accumulate_rows(const struct matrix_product *product, fragment a,
                            const double_half_chunk b_rows[][2], fragment c, int first_row,
                            const uint32_t *metadata, int selector, bool is_fused) {
  const int run = count_register_elements(product->a_type), halves = product->m / 8;
  const int half = first_row / 8, first_lane = first_row % 8 * 4;
  double_half_chunk *even = (double_half_chunk *)&c[2 * half][first_lane],
                    *odd = (double_half_chunk *)&c[2 * half + 1][first_lane];
  double_half_chunk sums[4][2] = {
      {even[0], odd[0]}, {even[1], odd[1]}, {even[2], odd[2]}, {even[3], odd[3]}};
  for (int tile = half, column = 0; tile < product->a_registers; tile += halves)
    for (int lane = first_lane; lane < first_lane + 4; lane++)
      for (int element = 0; element < run; element++, column++)
#pragma GCC unroll 4
        for (int row = 0; row < 4; row++) {
          const double factor = a[tile * run + element][lane + 4 * row];
          const double_half_chunk *b_row =
              b_rows[metadata
                         ? get_dense_column(metadata, selector, product->k, first_row + row, column)
                         : column];
          sums[row][0] = multiply_add(factor, b_row[0], sums[row][0], is_fused);
          sums[row][1] = multiply_add(factor, b_row[1], sums[row][1], is_fused);
        }
#pragma GCC unroll 4
  for (int row = 0; row < 4; row++) even[row] = sums[row][0], odd[row] = sums[row][1];
}

/* Writes A × B + C to the elements of the result from `first_element` on. The manual leaves the
   order and the rounding of the sum open. This one is rounded at its end. */
static void write_product(struct warp *warp, const struct site *site,
                          const struct matrix_product *product, fragment a, fragment b, fragment c,
                          int first_element) {
  const int run = count_register_elements(product->a_type);
  _Alignas(64) double_half_chunk b_rows[MAX_DEPTH][2];
  for (int tile = 0, row = 0; tile < product->b_registers; tile++)
    for (int lane = 0; lane < 4; lane++)
      for (int element = 0; element < run; element++, row++) {
        const double *values = &b[tile * run + element][lane]; /* column n is at 4n */
        b_rows[row][0] = (double_half_chunk){values[0], values[8], values[16], values[24]};
        b_rows[row][1] = (double_half_chunk){values[4], values[12], values[20], values[28]};
      }
  const int metadata_operand = site->operand_count - 2;
  for (int row = 0; row < product->m; row += 4)
    if (product->is_sparse)
      accumulate_rows(product, a, b_rows, c, row, get_words(warp, site, metadata_operand),
                      get_words(warp, site, metadata_operand + 1)[0] & 3, false);
    else if (product->a_type == E_F64)
      accumulate_rows(product, a, b_rows, c, row, NULL, 0, true);
    else
      accumulate_rows(product, a, b_rows, c, row, NULL, 0, false);

  for (int index = 0; index < product->m / 4; index++)
    if (product->d_type == E_F32)
      for (int part = 0; part < CHUNK_COUNT; part++) {
        float_chunk sums = __builtin_convertvector(((double_chunk *)c[index])[part], float_chunk);
        ((chunk *)get_result(warp, site, first_element + index))[part] =
            (chunk)sums ^ (((chunk)sums ^ CANONICAL_NAN) & (chunk)(sums != sums));
      }
    else
      for (int lane = 0; lane < WARP_SIZE; lane++)
        write_element(warp, site, product, first_element + index, lane, c[index][lane]);
}

static void multiply_matrices(struct warp *warp, const struct site *site) {
  const struct matrix_product *product = (const struct matrix_product *)get_immediates(site);
  const int c_operand = 1 + product->a_registers + product->b_registers;
  static _Alignas(64) fragment a, b, c;
  read_fragment(warp, site, 1, product->a_registers, product->a_type, a);
  read_fragment(warp, site, 1 + product->a_registers, product->b_registers, product->b_type, b);
  read_fragment(warp, site, c_operand, product->c_registers, product->c_type, c);
  if (product->is_volta) return multiply_volta_fragments(warp, site, product, a, b, c);
  write_product(warp, site, product, a, b, c, 0);
}

/* An 8 × 8 tile of 16-bit elements. As a register, lane n has elements 2n and 2n+1. */
struct tile {
  uint16_t rows[8][8];
};

/* Interleaving rows n and n+4, three times over, transposes 8 rows. */
INLINE struct tile transpose_tile(struct tile tile) {
  typedef uint16_t tile_row __attribute__((vector_size(16), aligned(2)));
#pragma GCC unroll 3
  for (int round = 0; round < 3; round++) {
    const struct tile source = tile;
#pragma GCC unroll 4
    for (int row = 0; row < 4; row++) {
      const tile_row upper = *(const tile_row *)source.rows[row],
                     lower = *(const tile_row *)source.rows[row + 4];
      *(tile_row *)tile.rows[2 * row] =
          __builtin_shuffle(upper, lower, (tile_row){0, 8, 1, 9, 2, 10, 3, 11});
      *(tile_row *)tile.rows[2 * row + 1] =
          __builtin_shuffle(upper, lower, (tile_row){4, 12, 5, 13, 6, 14, 7, 15});
    }
  }
  return tile;
}

/* `ldmatrix` and `stmatrix`: lane 8n+r has the address of row r of tile n.
   Immediates: the collective, the number of tiles, and whether they are transposed. */
static void move_matrices(struct warp *warp, const struct site *site, bool is_store) {
  const int count = get_immediates(site)[1], is_transposed = get_immediates(site)[2];
  struct tile tiles[4];
  for (int index = 0; is_store && index < count; index++) {
    tiles[index] = *(const struct tile *)get_operand(warp, site, 2 + index);
    if (is_transposed) tiles[index] = transpose_tile(tiles[index]);
  }
  uint64_t addresses[WARP_SIZE];
  for (int lane = 0; lane < WARP_SIZE; lane++)
    addresses[lane] =
        get_lane_address(site, get_operand(warp, site, 1), lane, get_address_size(site));
  access_lanes(warp, site, ALL_LANES >> (WARP_SIZE - 8 * count), site->space, addresses,
               MAX_ACCESS_SIZE, is_store ? WRITE : READ, (lane_bytes *)tiles);
  for (int index = 0; !is_store && index < count; index++)
    *(struct tile *)get_result(warp, site, index) =
        is_transposed ? transpose_tile(tiles[index]) : tiles[index];
}
