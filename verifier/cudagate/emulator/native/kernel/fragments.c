/* `wmma`. PTX leaves the layout of its fragments open. An accumulator here has that of sm_80, on
   which some programs rely, and a factor is in row-major order. Operand 0 is the member mask. */

#define MAX_MATRIX_ELEMENTS 512
#define FRAGMENT_ROW_ALIGNMENT 16

enum matrix_role { MATRIX_A, MATRIX_B, MATRIX_C };

struct fragment_layout {
  int32_t role, row_count, column_count, type, register_count;
};

static int count_fragment_elements(const struct fragment_layout *layout) {
  return layout->register_count * count_register_elements(layout->type);
}

/* Returns the row-major position of a lane's element. */
INLINE int get_fragment_position(const struct fragment_layout *layout, int lane, int index) {
  if (layout->role != MATRIX_C)
    return (lane * count_fragment_elements(layout) + index) &
           (layout->row_count * layout->column_count - 1);
  int tile_rows = layout->row_count / 8, tile = index / 2;
  return (tile % tile_rows * 8 + lane / 4) * layout->column_count + tile / tile_rows * 8 +
         lane % 4 * 2 + index % 2;
}

/* Operands: the address, the stride in elements, and for a store the registers.
   Immediates: the collective, whether memory is in column-major order, and the layout. */
static void move_fragment(struct warp *warp, const struct site *site, bool is_store) {
  const struct fragment_layout *layout = (const struct fragment_layout *)(get_immediates(site) + 2);
  const uint32_t size = site->element_size, per_register = count_register_elements(layout->type);
  const uint64_t address =
      get_lane_address(site, get_operand(warp, site, 1), 0, get_address_size(site));
  const uint64_t stride = (int32_t)get_words(warp, site, 2)[0] * (int64_t)size;
  if ((address | stride) % FRAGMENT_ROW_ALIGNMENT)
    abort_launch(
        warp, site, 0, "misaligned", RESULT_MISALIGNED_ADDRESS,
        "expected a matrix whose address and stride are multiples of %d bytes, got %#" PRIx64
        " and %" PRId64,
        FRAGMENT_ROW_ALIGNMENT, address, stride);
  for (int index = 0; index < count_fragment_elements(layout); index++) {
    uint8_t *values = is_store ? get_operand(warp, site, 3 + index / per_register)
                               : get_result(warp, site, index / per_register);
    for (int lane = 0; lane < WARP_SIZE; lane++) {
      int position = get_fragment_position(layout, lane, index);
      uint64_t row = position / layout->column_count, column = position % layout->column_count;
      uint64_t offset =
          get_immediates(site)[1] ? column * stride + row * size : row * stride + column * size;
      uint8_t *element = values + (lane * per_register + index % per_register) * size;
      const uint8_t *data = access_lane(warp, site, lane, site->space, address + offset, size,
                                        is_store ? WRITE : READ, is_store ? element : NULL);
      if (!is_store) memcpy(element, data, size);
    }
  }
}

/* Returns the index of the operand after the fragment. */
static int gather_matrix(struct warp *warp, const struct site *site, int operand,
                         const struct fragment_layout *layout, double *matrix) {
  static fragment elements;
  read_fragment(warp, site, operand, layout->register_count, layout->type, elements);
  for (int index = 0; index < count_fragment_elements(layout); index++)
    for (int lane = 0; lane < WARP_SIZE; lane++)
      matrix[get_fragment_position(layout, lane, index)] = elements[index][lane];
  return operand + layout->register_count;
}

/* Immediates: the collective, whether integers saturate, and the layouts of D, A, B and C. */
static void multiply_fragments(struct warp *warp, const struct site *site) {
  const struct fragment_layout *layouts =
      (const struct fragment_layout *)(get_immediates(site) + 2);
  const int m = layouts[0].row_count, n = layouts[0].column_count, k = layouts[1].column_count;
  double a[MAX_MATRIX_ELEMENTS], b[MAX_MATRIX_ELEMENTS], sums[MAX_MATRIX_ELEMENTS];
  int operand = gather_matrix(warp, site, 1, &layouts[1], a);
  operand = gather_matrix(warp, site, operand, &layouts[2], b);
  gather_matrix(warp, site, operand, &layouts[3], sums);
  for (int row = 0; row < m; row++)
    for (int depth = 0; depth < k; depth++)
      for (int column = 0; column < n; column++)
        sums[row * n + column] =
            fma(a[row * k + depth], b[depth * n + column], sums[row * n + column]);
  const struct matrix_product output = {.d_type = layouts[0].type,
                                        .saturates = get_immediates(site)[1]};
  for (int index = 0; index < count_fragment_elements(layouts); index++)
    for (int lane = 0; lane < WARP_SIZE; lane++)
      write_element(warp, site, &output, index, lane,
                    sums[get_fragment_position(layouts, lane, index)]);
}
