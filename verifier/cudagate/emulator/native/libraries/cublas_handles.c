/* cuBLAS's handles, scalars, and copies between the host and the device. */

static const struct library CUBLAS = {"libcublas",
                                      "cublasGetProperty",
                                      CUBLAS_STATUS_NOT_INITIALIZED,
                                      CUBLAS_STATUS_EXECUTION_FAILED,
                                      CUBLAS_STATUS_NOT_SUPPORTED,
                                      CUBLAS_STATUS_NOT_INITIALIZED};

struct cublas_handle {
  struct handle base;
  int pointer_mode, atomics_mode, math_mode, sm_count_target;
};

LIBRARY_API cublasCreate_v2(struct cublas_handle **handle) {
  BEGIN_CALL(&CUBLAS, __func__);
  require_installed_library(NULL);
  require(handle, CUBLAS_STATUS_INVALID_VALUE);
  *handle = create_handle(sizeof **handle);
  return finish_call();
}

LIBRARY_API cublasDestroy_v2(struct cublas_handle *handle) {
  BEGIN_CALL(&CUBLAS, __func__);
  destroy_handle(handle);
  return finish_call();
}

#define DEFINE_SETTING(Name, Type, field, is_valid)                        \
  LIBRARY_API cublasSet##Name(struct cublas_handle *handle, Type value) {  \
    BEGIN_CALL(&CUBLAS, __func__);                                         \
    use_handle(handle);                                                    \
    require(is_valid, CUBLAS_STATUS_INVALID_VALUE);                        \
    handle->field = value;                                                 \
    return finish_call();                                                  \
  }                                                                        \
  LIBRARY_API cublasGet##Name(struct cublas_handle *handle, Type *value) { \
    BEGIN_CALL(&CUBLAS, __func__);                                         \
    use_handle(handle);                                                    \
    require(value, CUBLAS_STATUS_INVALID_VALUE);                           \
    *value = handle->field;                                                \
    return finish_call();                                                  \
  }

DEFINE_SETTING(Stream_v2, void *, base.stream, true)
DEFINE_SETTING(PointerMode_v2, int, pointer_mode, value == 0 || value == 1)
DEFINE_SETTING(AtomicsMode, int, atomics_mode, value == 0 || value == 1)
DEFINE_SETTING(MathMode, int, math_mode, value >= 0)
DEFINE_SETTING(SmCountTarget, int, sm_count_target, value >= 0)

LIBRARY_API cublasSetWorkspace_v2(struct cublas_handle *handle, void *workspace, size_t size) {
  BEGIN_CALL(&CUBLAS, __func__);
  use_handle(handle);
  require((uintptr_t)workspace % 256 == 0, CUBLAS_STATUS_INVALID_VALUE);
  return finish_call();
}

static void use_cublas_handle(const struct cublas_handle *handle) {
  use_handle(handle);
  call.has_device_scalars = handle->pointer_mode == CUBLAS_POINTER_MODE_DEVICE;
}

/* Returns whether the handle's pointer mode puts a scalar at `address` in device memory. */
static bool is_device_scalar(const char *name, const void *address) {
  require(address, CUBLAS_STATUS_INVALID_VALUE);
  if (call.has_device_scalars) return true;
  const struct region *region = find_region((uintptr_t)address);
  if (!region || region->kind != REGION_DEVICE) return false;
  report_library_fault(
      KIND_OUT_OF_BOUNDS, 0,
      format_message("gets %s in device memory under CUBLAS_POINTER_MODE_HOST", name));
  exit_call(CUBLAS_STATUS_EXECUTION_FAILED);
}

/* The call reads a host scalar, and its job reads a device scalar. */
struct scalar {
  const char *name;
  const void *address;
  enum data_type type;
  double complex host_value;
};

static struct scalar prepare_scalar(const char *name, const void *address, enum data_type type) {
  struct scalar scalar = {name, address, type};
  const char *imaginary_part = (const char *)address + get_element_size(type) / 2;
  if (!is_device_scalar(name, address))
    scalar.host_value = CMPLX(decode_real(address, type),
                              is_complex_type(type) ? decode_real(imaginary_part, type) : 0);
  return scalar;
}

static double complex load_scalar(struct scalar scalar) {
  const struct operand operand = {scalar.name, scalar.address, scalar.type};
  return call.has_device_scalars ? *(double complex *)load_operand(&operand, 2) : scalar.host_value;
}

static double complex read_scalar(const char *name, const void *address, enum data_type type) {
  return load_scalar(prepare_scalar(name, address, type));
}

static void write_scalar(const char *name, void *address, enum data_type type,
                         double complex value) {
  if (is_device_scalar(name, address)) {
    store_operand(&(struct operand){name, address, type}, &value, 2);
    return;
  }
  check_result_defined(creal(value) + cimag(value));
  encode_real(address, type, creal(value));
  if (is_complex_type(type))
    encode_real((char *)address + get_element_size(type) / 2, type, cimag(value));
  call.has_computed = true;
}

/* With a negative `increment`, the first element has the highest address. */
static struct operand describe_vector(const char *name, const void *address, enum data_type type,
                                      int64_t length, int64_t increment) {
  uintptr_t first_offset = increment < 0 ? (1 - length) * increment * get_element_size(type) : 0;
  return (struct operand){name,       (const char *)address + first_offset, type, 1, {length},
                          {increment}};
}

static enum data_type check_data_type(int type) {
  if (type < CUDA_R_32F || type > CUDA_R_16BF || !get_element_size(type))
    exit_unsupported(format_message("uses cudaDataType_t %d, which the emulator lacks", type));
  return type;
}

/* Most calls have a second form with 64-bit sizes. */
#define DEFINE_BOTH_WIDTHS(define, name, ...) \
  define(name, int, __VA_ARGS__) define(name##_64, int64_t, __VA_ARGS__)

int cuMemcpyHtoDAsync_v2(void *destination, const void *source, size_t size, void *stream);
int cuMemcpyDtoHAsync_v2(void *destination, const void *source, size_t size, void *stream);
int cuMemcpyHtoD_v2(void *destination, const void *source, size_t size);
int cuMemcpyDtoH_v2(void *destination, const void *source, size_t size);

/* `stream` is null for a synchronous copy. */
static int copy_matrix(const char *name, bool is_upload, int64_t row_count, int64_t column_count,
                       int64_t element_size, const char *source, int64_t source_stride,
                       char *destination, int64_t destination_stride, void **stream) {
  BEGIN_CALL(&CUBLAS, name);
  require_installed_library(NULL);
  require(row_count >= 0 && column_count >= 0 && element_size > 0 && source_stride > 0 &&
              destination_stride > 0,
          CUBLAS_STATUS_INVALID_VALUE);
  require(prepare_library_context(), CUBLAS_STATUS_MAPPING_ERROR);
  if (source_stride == row_count && destination_stride == row_count)
    row_count *= column_count, column_count = 1;
  for (int64_t column = 0; column < column_count; column++) {
    char *to = destination + column * destination_stride * element_size;
    const char *from = source + column * source_stride * element_size;
    size_t size = row_count * element_size;
    int result =
        stream ? (is_upload ? cuMemcpyHtoDAsync_v2 : cuMemcpyDtoHAsync_v2)(to, from, size, *stream)
               : (is_upload ? cuMemcpyHtoD_v2 : cuMemcpyDtoH_v2)(to, from, size);
    require(!result, CUBLAS_STATUS_MAPPING_ERROR);
  }
  return finish_call();
}

#define DEFINE_VECTOR_COPY(name, Int, is_upload, stream_address, ...)                            \
  LIBRARY_API name(Int n, Int size, const void *x, Int incx, void *y, Int incy, ##__VA_ARGS__) { \
    return copy_matrix(__func__, is_upload, 1, n, size, x, incx, y, incy, stream_address);       \
  }
#define DEFINE_MATRIX_COPY(name, Int, is_upload, stream_address, ...)                             \
  LIBRARY_API name(Int rows, Int columns, Int size, const void *a, Int lda, void *b,              \
                   Int ldb, ##__VA_ARGS__) {                                                      \
    return copy_matrix(__func__, is_upload, rows, columns, size, a, lda, b, ldb, stream_address); \
  }
#define DEFINE_COPIES(Verb, is_upload)                                                  \
  DEFINE_BOTH_WIDTHS(DEFINE_VECTOR_COPY, cublas##Verb##Vector, is_upload, NULL)         \
  DEFINE_BOTH_WIDTHS(DEFINE_MATRIX_COPY, cublas##Verb##Matrix, is_upload, NULL)         \
  DEFINE_BOTH_WIDTHS(DEFINE_VECTOR_COPY, cublas##Verb##VectorAsync, is_upload, &stream, \
                     void *stream)                                                      \
  DEFINE_BOTH_WIDTHS(DEFINE_MATRIX_COPY, cublas##Verb##MatrixAsync, is_upload, &stream, \
                     void *stream)

DEFINE_COPIES(Set, true)
DEFINE_COPIES(Get, false)
