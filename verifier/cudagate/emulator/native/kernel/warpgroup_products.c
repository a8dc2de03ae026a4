/* `wgmma.mma_async`. Each warp computes its 16 rows of D = A × B + D at once, and its reads of
   shared memory stay pending until `wgmma.wait_group` (transfers.c).

   Operands: the member mask, whether D is added, the descriptor of B, the descriptor or the
   registers of A, and the registers of D. */

#define B_OPERAND 2
#define A_OPERAND 3
#define TILE_ELEMENT_COUNT 4 /* of D, in each lane */
#define DESCRIPTOR_ADDRESS_MASK 0x3ffff

struct warpgroup_product {
  struct matrix_product tile; /* the `mma` that computes 16 rows and 8 columns */
  int32_t n, sign, a_operand_count;
};

struct matrix_descriptor {
  uint32_t address, leading_offset, stride_offset;
  uint32_t span; /* of the swizzle; 16 if there is none */
  bool is_transposed;
};

/* A descriptor has only 18 bits of an address. They differ between arrays (lowering/symbols.py). */
static uint32_t restore_shared_address(uint32_t low_bits) {
  uint32_t index = execution.array_counts[SPACE_SHARED] - 1;
  const struct extent *arrays = execution.arrays[SPACE_SHARED];
  while (index > DYNAMIC_SHARED_INDEX && low_bits - arrays[index].start >= arrays[index].size)
    index--;
  return index << ARRAY_SHIFT | low_bits;
}

static struct matrix_descriptor parse_descriptor(struct warp *warp, const struct site *site,
                                                 int operand, bool is_transposed) {
  const uint64_t bits = read_lane(get_operand(warp, site, operand), 0, 8);
  static const uint8_t spans[] = {16, 128, 64, 32};
  if (bits >> 49 & 7) abort_unsupported(site, "a matrix descriptor with a base offset");
  return (struct matrix_descriptor){restore_shared_address(bits << 4 & DESCRIPTOR_ADDRESS_MASK),
                                    bits >> 12 & DESCRIPTOR_ADDRESS_MASK & -TRANSFER_UNIT,
                                    bits >> 28 & DESCRIPTOR_ADDRESS_MASK & -TRANSFER_UNIT,
                                    spans[bits >> 62], is_transposed};
}

/* The manual's canonical layouts. A line is a row of A or a column of B. A unit has one `half` of a
   line, or if it is transposed, the elements of 8 lines at one `depth`. */
static uint32_t locate_line_half(struct matrix_descriptor matrix, uint32_t line, uint32_t half) {
  const uint32_t half_offset = matrix.span == TRANSFER_UNIT ? matrix.leading_offset : TRANSFER_UNIT;
  return swizzle_address(matrix.address + line / 8 * matrix.stride_offset + line % 8 * matrix.span +
                             half * half_offset,
                         matrix.span);
}

static uint32_t locate_transposed_unit(struct matrix_descriptor matrix, uint32_t first_line,
                                       uint32_t depth) {
  const bool is_swizzled = matrix.span != TRANSFER_UNIT;
  const uint32_t offset = first_line / 8 * TRANSFER_UNIT;
  const uint32_t line_step = is_swizzled ? matrix.leading_offset : matrix.stride_offset,
                 depth_step = is_swizzled ? matrix.stride_offset : matrix.leading_offset;
  return swizzle_address(matrix.address + offset / matrix.span * line_step + offset % matrix.span +
                             depth % 8 * matrix.span + depth / 8 * depth_step,
                         matrix.span);
}

/* Reads one `half` of 8 lines, as the register that `ldmatrix` would load for `mma`. */
static void read_shared_tile(struct warp *warp, struct transfer *transfer,
                             struct matrix_descriptor matrix, uint32_t first_line, uint32_t half,
                             enum element_type type, double elements[][WARP_SIZE]) {
  struct tile tile;
  for (int row = 0; row < 8; row++)
    transfer->units[transfer->unit_count + row].address =
        matrix.is_transposed ? locate_transposed_unit(matrix, first_line, half * 8 + row)
                             : locate_line_half(matrix, first_line + row, half);
  const struct transfer_unit *units = start_reads(warp, transfer, 8);
  for (int row = 0; row < 8; row++) memcpy(tile.rows[row], units[row].bytes, TRANSFER_UNIT);
  if (matrix.is_transposed) tile = transpose_tile(tile);
  decode_register(&tile, type, elements);
}

static void read_left_factor(struct warp *warp, const struct site *site,
                             const struct warpgroup_product *product, struct transfer *transfer,
                             fragment a) {
  const enum element_type type = product->tile.a_type;
  const int run = count_register_elements(type), count = product->tile.a_registers;
  if (product->a_operand_count == count) {
    read_fragment(warp, site, A_OPERAND, count, type, a);
  } else {
    const struct matrix_descriptor matrix =
        parse_descriptor(warp, site, A_OPERAND, product->tile.is_a_by_column);
    const uint32_t first_row = warp->index % WARPGROUP_WARP_COUNT * product->tile.m;
    for (int index = 0; index < count; index++)
      read_shared_tile(warp, transfer, matrix, first_row + index % 2 * 8, index / 2, type,
                       a + index * run);
  }
  for (int index = 0; product->sign < 0 && index < count * run; index++)
    for (int lane = 0; lane < WARP_SIZE; lane++) a[index][lane] = -a[index][lane];
}

static void multiply_in_warpgroup(struct warp *warp, const struct site *site) {
  const struct warpgroup_product *product = (const struct warpgroup_product *)get_immediates(site);
  const struct matrix_product *tile = &product->tile;
  static _Alignas(64) fragment a, b, c;
  struct transfer *transfer =
      add_transfer(warp->block, (struct transfer){NULL, PRODUCT_OPERAND, site, warp->index},
                   2 * (tile->m + product->n));
  const struct matrix_descriptor matrix =
      parse_descriptor(warp, site, B_OPERAND, tile->is_b_by_row);
  read_left_factor(warp, site, product, transfer, a);
  for (int index = 0; index < product->n / 8; index++) {
    for (int half = 0; half < 2; half++)
      read_shared_tile(warp, transfer, matrix, index * 8, half, tile->b_type,
                       b + half * count_register_elements(tile->b_type));
    if (*get_words(warp, site, 1))
      read_fragment(warp, site, A_OPERAND + product->a_operand_count + index * tile->c_registers,
                    tile->c_registers, tile->c_type, c);
    else
      memset(c, 0, TILE_ELEMENT_COUNT * sizeof *c);
    write_product(warp, site, tile, a, b, c, index * TILE_ELEMENT_COUNT);
  }
}
