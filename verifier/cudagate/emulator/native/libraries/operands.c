/* Checks strided arrays in device memory, and converts them to and from dense arrays of doubles. */

#define MAX_RANK 8

struct operand {
  const char *name; /* the parameter's name in NVIDIA's documentation */
  const void *address;
  enum data_type type;
  int rank;
  int64_t shape[MAX_RANK], strides[MAX_RANK]; /* in elements; the last index varies fastest */
};

static bool is_complex_type(enum data_type type) {
  return type == CUDA_C_32F || type == CUDA_C_64F || type == CUDA_C_8I;
}

static enum data_type get_real_type(enum data_type type) {
  return type == CUDA_C_32F   ? CUDA_R_32F
         : type == CUDA_C_64F ? CUDA_R_64F
         : type == CUDA_C_8I  ? CUDA_R_8I
                              : type;
}

static bool is_integer_type(enum data_type type) {
  return get_real_type(type) == CUDA_R_8I || type == CUDA_R_32I;
}

static int get_element_size(enum data_type type) {
  static const int sizes[] = {[CUDA_R_32F] = 4, [CUDA_R_64F] = 8, [CUDA_R_16F] = 2,
                              [CUDA_R_8I] = 1,  [CUDA_C_32F] = 8, [CUDA_C_64F] = 16,
                              [CUDA_C_8I] = 2,  [CUDA_R_32I] = 4, [CUDA_R_16BF] = 2};
  return sizes[type];
}

/* Returns the real part of the element at `data`. */
static double decode_real(const void *data, enum data_type type) {
  switch (get_real_type(type)) {
    case CUDA_R_32F: return *(const float *)data;
    case CUDA_R_64F: return *(const double *)data;
    case CUDA_R_16F: return decode_small_float(*(const uint16_t *)data, F16);
    case CUDA_R_16BF: return decode_small_float(*(const uint16_t *)data, BF16);
    case CUDA_R_8I: return *(const int8_t *)data;
    default: return *(const int32_t *)data;
  }
}

/* A NaN loses its payload, which could be the pattern of uninitialized memory. */
static void encode_real(void *data, enum data_type type, double value) {
  if (isnan(value)) value = is_integer_type(type) ? 0 : NAN;
  switch (get_real_type(type)) {
    case CUDA_R_32F: *(float *)data = value; break;
    case CUDA_R_64F: *(double *)data = value; break;
    case CUDA_R_16F: *(uint16_t *)data = encode_small_float(value, F16); break;
    case CUDA_R_16BF: *(uint16_t *)data = encode_small_float(value, BF16); break;
    default: *(int32_t *)data = (int64_t)value;
  }
}

/* Returns SIZE_MAX on overflow. */
static size_t count_elements(const struct operand *operand) {
  size_t count = 1;
  for (int axis = 0; axis < operand->rank; axis++)
    if (__builtin_mul_overflow(count, operand->shape[axis], &count)) count = SIZE_MAX;
  return count;
}

static void set_packed_strides(struct operand *operand) {
  int64_t stride = 1;
  for (int axis = operand->rank; axis--; stride *= operand->shape[axis])
    operand->strides[axis] = stride;
}

/* Returns the region that contains `size` bytes at `address`, or ends the call with a fault. */
static struct region *check_range(const char *name, uint64_t address, uint64_t size,
                                  bool is_write) {
  const char *verb = is_write ? "writes" : "reads";
  struct region *region = find_region(address);
  if (!region)
    exit_faulted(
        KIND_OUT_OF_BOUNDS, CUDA_ERROR_ILLEGAL_ADDRESS,
        format_message("%s %s at address %#lx, which is in no allocation", verb, name, address));
  uint64_t offset = address - region->address, capacity = region->storage.size;
  bool is_freed = !region->storage.data;
  if (is_freed || offset > capacity || size > capacity - offset)
    exit_faulted(is_freed ? KIND_USE_AFTER_FREE : KIND_OUT_OF_BOUNDS, CUDA_ERROR_ILLEGAL_ADDRESS,
                 format_message("%s %s, which spans %lu bytes at offset %lu of a %s%lu-byte "
                                "allocation",
                                verb, name, size, offset, is_freed ? "freed " : "", capacity));
  if (region->denied_devices >> call.machine.device & 1)
    exit_faulted(KIND_OUT_OF_BOUNDS, CUDA_ERROR_ILLEGAL_ADDRESS,
                 format_message("%s %s on device %d, which device %d has no access to", verb, name,
                                region->device, call.machine.device));
  return region;
}

/* Iterates over the elements of an operand. */
struct cursor {
  struct region *region;
  uint64_t offset; /* of the current element in `region` */
  int element_size;
  int64_t indexes[MAX_RANK];
};

/* Checks the bounds and the alignment of `operand`, which is not empty. */
static struct cursor open_cursor(const struct operand *operand, bool is_write) {
  int element_size = get_element_size(operand->type);
  uint64_t address = (uintptr_t)operand->address;
  __int128 first_offset = 0, size = element_size;
  for (int axis = 0; axis < operand->rank; axis++) {
    int64_t step_count = operand->shape[axis] - 1, extent;
    if (__builtin_mul_overflow(step_count, operand->strides[axis], &extent)) extent = INT64_MAX;
    if (extent < 0) first_offset += (__int128)extent * element_size;
    size += (__int128)extent * (extent < 0 ? -element_size : element_size);
  }
  struct region *region = check_range(operand->name, address + first_offset,
                                      size > UINT64_MAX ? UINT64_MAX : size, is_write);
  if (address % element_size)
    exit_faulted(KIND_MISALIGNED, CUDA_ERROR_MISALIGNED_ADDRESS,
                 format_message("gets %s at an address that is not a multiple of %d", operand->name,
                                element_size));
  /* Another stream may use the gaps of a strided operand, so only its first element counts. */
  if (size <= (__int128)count_elements(operand) * element_size)
    record_library_access(address + first_offset, size, is_write);
  else
    record_library_access(address, element_size, is_write);
  return (struct cursor){region, address - region->address, element_size};
}

static void advance_cursor(struct cursor *cursor, const struct operand *operand) {
  for (int axis = operand->rank; axis--;) {
    int64_t step = operand->strides[axis] * cursor->element_size;
    cursor->offset += step;
    if (++cursor->indexes[axis] < operand->shape[axis]) return;
    cursor->offset -= step * operand->shape[axis];
    cursor->indexes[axis] = 0;
  }
}

/* Returns the elements of `operand`, each as `part_count` doubles: 1 if real, and 2 if complex.
   An uninitialized element is NaN, and is an error only if a result is NaN too. */
static void *load_operand(const struct operand *operand, int part_count) {
  size_t count = count_elements(operand);
  struct cursor cursor = count ? open_cursor(operand, false) : (struct cursor){0};
  double *values = allocate_buffer(count, part_count * sizeof *values);
  int part_size = get_element_size(get_real_type(operand->type));
  bool is_integer = is_integer_type(operand->type);
  for (size_t index = 0; index < count; index++, advance_cursor(&cursor, operand))
    for (int part = 0; part * part_size < cursor.element_size; part++) {
      uint64_t offset = cursor.offset + part * part_size;
      double value = decode_real(cursor.region->storage.data + offset, operand->type);
      if ((is_integer || isnan(value)) && is_uninitialized(cursor.region, offset, part_size)) {
        value = NAN;
        if (!*call.uninitialized_read)
          snprintf(call.uninitialized_read, MESSAGE_SIZE,
                   "%s, at offset %lu of a %lu-byte allocation", operand->name, offset,
                   cursor.region->storage.size);
      }
      values[index * part_count + part] = value;
    }
  return values;
}

static void check_result_defined(double value) {
  if (!isnan(value) || !*call.uninitialized_read) return;
  report_library_fault(
      KIND_UNINITIALIZED_READ, 0,
      format_message("computes a result from uninitialized memory: %s", call.uninitialized_read));
  *call.uninitialized_read = 0;
}

/* The inverse of `load_operand`. A real operand ignores the imaginary parts. */
static void store_operand(const struct operand *operand, const void *elements, int part_count) {
  const double *values = elements;
  size_t count = count_elements(operand);
  struct cursor cursor = count ? open_cursor(operand, true) : (struct cursor){0};
  int part_size = get_element_size(get_real_type(operand->type));
  for (size_t index = 0; index < count; index++, advance_cursor(&cursor, operand)) {
    for (int part = 0; part * part_size < cursor.element_size; part++) {
      double value = values[index * part_count + part];
      check_result_defined(value);
      encode_real(cursor.region->storage.data + cursor.offset + part * part_size, operand->type,
                  value);
    }
    mark_initialized(cursor.region, cursor.offset, cursor.element_size);
  }
  call.has_computed = true;
}
