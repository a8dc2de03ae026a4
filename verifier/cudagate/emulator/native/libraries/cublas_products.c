/* cuBLAS's GEMM and GEMV families. OpenBLAS computes each product in double precision. */

enum { CBLAS_ROW_MAJOR = 101, CBLAS_NO_TRANSPOSE = 111 };

struct matrix_argument {
  const void *address; /* of the first matrix, or of the array of pointers */
  int type;
  int64_t stride;       /* the leading dimension of a matrix, or the increment of a vector */
  int64_t batch_stride; /* in elements */
};

/* C = alpha * op(A) * op(B) + beta * C. For a GEMV, B is x, C is y, and A is m by n. */
struct product {
  int a_operation, b_operation;
  int64_t m, n, k;
  const void *alpha, *beta;
  struct matrix_argument a, b, c;
  int compute_type; /* a cublasComputeType_t, or a cudaDataType_t as before CUDA 11 */
  int64_t batch_count;
  bool has_pointer_arrays;
};

/* Returns the type of alpha and beta, if cuBLAS accepts the types of `product`. */
static enum data_type check_product_types(const struct product *product) {
  enum data_type input = check_data_type(product->a.type),
                 output = check_data_type(product->c.type);
  enum data_type scale;
  switch (product->compute_type) {
    case CUBLAS_COMPUTE_16F:
    case CUBLAS_COMPUTE_16F_PEDANTIC: scale = CUDA_R_16F; break;
    case CUBLAS_COMPUTE_32F:
    case CUBLAS_COMPUTE_32F_PEDANTIC:
    case CUBLAS_COMPUTE_32F_FAST_16F:
    case CUBLAS_COMPUTE_32F_FAST_16BF:
    case CUBLAS_COMPUTE_32F_FAST_TF32:
    case CUBLAS_COMPUTE_32F_EMULATED_16BFX9: scale = CUDA_R_32F; break;
    case CUBLAS_COMPUTE_64F:
    case CUBLAS_COMPUTE_64F_PEDANTIC: scale = CUDA_R_64F; break;
    case CUBLAS_COMPUTE_32I:
    case CUBLAS_COMPUTE_32I_PEDANTIC: scale = CUDA_R_32I; break;
    default: scale = get_real_type(check_data_type(product->compute_type));
  }
  bool is_16_bit = input == CUDA_R_16F || input == CUDA_R_16BF, is_supported;
  if (scale == CUDA_R_32F)
    is_supported = (input == output && (is_16_bit || get_real_type(input) == CUDA_R_32F)) ||
                   (output == CUDA_R_32F && (is_16_bit || input == CUDA_R_8I)) ||
                   (output == CUDA_C_32F && input == CUDA_C_8I);
  else if (scale == CUDA_R_32I)
    is_supported = input == CUDA_R_8I && output == CUDA_R_32I;
  else
    is_supported = input == output && get_real_type(input) == scale && !is_integer_type(scale) &&
                   scale != CUDA_R_16BF;
  require(is_supported && product->b.type == (int)input, CUBLAS_STATUS_NOT_SUPPORTED);
  require(scale != CUDA_R_16F || call.machine.arch >= 53, CUBLAS_STATUS_ARCH_MISMATCH);
  return is_complex_type(output) ? output : scale;
}

/* Returns op(matrix), which has `row_count` rows, indexed by row and then by column. */
static struct operand describe_matrix(const char *name, struct matrix_argument matrix,
                                      int operation, int64_t row_count, int64_t column_count) {
  require(operation >= CUBLAS_OP_N && operation <= CUBLAS_OP_C && row_count >= 0 &&
              column_count >= 0 && matrix.stride >= 1 &&
              matrix.stride >= (operation == CUBLAS_OP_N ? row_count : column_count),
          CUBLAS_STATUS_INVALID_VALUE);
  struct operand operand = {name, NULL, matrix.type, 2, {row_count, column_count}, {1, 1}};
  operand.strides[operation == CUBLAS_OP_N] = matrix.stride;
  return operand;
}

/* `operand.address` is the offset of the first element in each matrix of the batch. */
static struct operand select_batch_item(struct operand operand, struct matrix_argument matrix,
                                        const struct product *product, int64_t index) {
  uintptr_t address = (uintptr_t)matrix.address;
  if (product->has_pointer_arrays) {
    char name[40];
    sprintf(name, "the array of pointers to %s", operand.name);
    address += index * sizeof address;
    struct region *region = check_range(name, address, sizeof address, false);
    memcpy(&address, region->storage.data + (address - region->address), sizeof address);
  } else {
    address += (uint64_t)index * matrix.batch_stride * get_element_size(operand.type);
  }
  operand.address = (const char *)operand.address + address;
  return operand;
}

static double *load_factor(struct operand operand, int operation, int part_count) {
  double *values = load_operand(&operand, part_count);
  if (operation == CUBLAS_OP_C && part_count == 2)
    for (size_t index = count_elements(&operand); index--;) values[2 * index + 1] *= -1;
  return values;
}

/* All matrices are dense and row-major. */
static void multiply_matrices(int part_count, int m, int n, int k, double complex alpha,
                              const double *a, const double *b, double complex beta, double *c) {
  typedef void dgemm(int, int, int, int, int, int, double, const double *, int, const double *, int,
                     double, double *, int);
  typedef void zgemm(int, int, int, int, int, int, const void *, const void *, int, const void *,
                     int, const void *, void *, int);
  if (part_count == 1)
    ((dgemm *)find_provider_call(&openblas, "cblas_dgemm"))(
        CBLAS_ROW_MAJOR, CBLAS_NO_TRANSPOSE, CBLAS_NO_TRANSPOSE, m, n, k, creal(alpha), a, k ?: 1,
        b, n, creal(beta), c, n);
  else
    ((zgemm *)find_provider_call(&openblas, "cblas_zgemm"))(CBLAS_ROW_MAJOR, CBLAS_NO_TRANSPOSE,
                                                            CBLAS_NO_TRANSPOSE, m, n, k, &alpha, a,
                                                            k ?: 1, b, n, &beta, c, n);
}

struct product_job {
  struct product product;
  struct operand a, b, c;
  int64_t m, n, k;
  struct scalar alpha, beta;
};

static void compute_product(const void *data) {
  const struct product_job *job = data;
  const struct product *product = &job->product;
  const struct operand a = job->a, b = job->b, c = job->c;
  const double complex alpha = load_scalar(job->alpha), beta = load_scalar(job->beta);
  int64_t m = job->m, n = job->n, k = job->k;
  int part_count = is_complex_type(c.type) ? 2 : 1;
  if (alpha == 0) k = 0; /* A and B are not read */
  for (int64_t index = 0; index < product->batch_count; index++) {
    struct buffer *earlier_buffers = call.buffers;
    struct operand output = select_batch_item(c, product->c, product, index);
    open_cursor(&output, true);
    const double *a_values = NULL, *b_values = NULL;
    if (k) {
      a_values = load_factor(select_batch_item(a, product->a, product, index), product->a_operation,
                             part_count);
      b_values = load_factor(select_batch_item(b, product->b, product, index), product->b_operation,
                             part_count);
    }
    double *values = beta != 0 ? load_operand(&output, part_count)
                               : allocate_buffer(m * n, part_count * sizeof *values);
    multiply_matrices(part_count, m, n, k, alpha, a_values, b_values, beta, values);
    store_operand(&output, values, part_count);
    free_buffers(earlier_buffers);
  }
}

static int run_product(const char *name, struct cublas_handle *handle, bool is_gemv,
                       const struct product *product) {
  BEGIN_CALL(&CUBLAS, name);
  use_cublas_handle(handle);
  enum data_type scale_type = check_product_types(product);
  bool swaps_sizes = is_gemv && product->a_operation != CUBLAS_OP_N;
  int64_t m = swaps_sizes ? product->n : product->m, n = is_gemv ? 1 : product->n;
  int64_t k = swaps_sizes ? product->m : is_gemv ? product->n : product->k;
  struct operand a = describe_matrix("A", product->a, product->a_operation, m, k), b, c;
  if (is_gemv) {
    require(product->b.stride && product->c.stride, CUBLAS_STATUS_INVALID_VALUE);
    b = describe_vector("x", NULL, product->b.type, k, product->b.stride);
    c = describe_vector("y", NULL, product->c.type, m, product->c.stride);
  } else {
    b = describe_matrix("B", product->b, product->b_operation, k, n);
    c = describe_matrix("C", product->c, CUBLAS_OP_N, m, n);
  }
  require(product->batch_count >= 0, CUBLAS_STATUS_INVALID_VALUE);
  if (!m || !n || (is_gemv && !k) || !product->batch_count) exit_call(0);
  if ((m | n | k) > INT32_MAX) exit_unsupported(format_message("has a size of 2^31 or more"));
  const struct product_job job = {*product,
                                  a,
                                  b,
                                  c,
                                  m,
                                  n,
                                  k,
                                  prepare_scalar("alpha", product->alpha, scale_type),
                                  prepare_scalar("beta", product->beta, scale_type)};
  return submit_job(compute_product, &job, sizeof job);
}

/* The parameters of a matrix or vector `x`, and its `struct matrix_argument`, in each form. */
#define PLAIN(Int, x) const void *x, Int x##_stride
#define STRIDED(Int, x) PLAIN(Int, x), long long x##_batch_stride
#define TYPED(Int, x) const void *x, int x##_type, Int x##_stride
#define TYPED_STRIDED(Int, x) TYPED(Int, x), long long x##_batch_stride
#define READ_PLAIN(x, type) {x, type, x##_stride}
#define READ_STRIDED(x, type) {x, type, x##_stride, x##_batch_stride}
#define READ_TYPED(x, type) READ_PLAIN(x, x##_type)
#define READ_TYPED_STRIDED(x, type) READ_STRIDED(x, x##_type)

/* The last parameters, and the last fields of `struct product`, in each form. */
#define SINGLE(Int)
#define BATCH(Int) , Int batch_count
#define POINTERS(Int) BATCH(Int)
#define SINGLE_EX(Int) , int compute_type, int algorithm
#define BATCH_EX(Int) BATCH(Int) SINGLE_EX(Int)
#define POINTERS_EX(Int) BATCH_EX(Int)
#define READ_SINGLE(type) type, 1
#define READ_BATCH(type) type, batch_count
#define READ_POINTERS(type) type, batch_count, true
#define READ_SINGLE_EX(type) READ_SINGLE(compute_type)
#define READ_BATCH_EX(type) READ_BATCH(compute_type)
#define READ_POINTERS_EX(type) READ_POINTERS(compute_type)

#define DEFINE_GEMM(name, Int, MATRIX, BATCHING, type)                                             \
  LIBRARY_API name(struct cublas_handle *handle, int a_operation, int b_operation, Int m, Int n,   \
                   Int k, const void *alpha, MATRIX(Int, a), MATRIX(Int, b), const void *beta,     \
                   MATRIX(Int, c) BATCHING(Int)) {                                                 \
    return run_product(                                                                            \
        __func__, handle, false,                                                                   \
        &(struct product){a_operation, b_operation, m, n, k, alpha, beta, READ_##MATRIX(a, type),  \
                          READ_##MATRIX(b, type), READ_##MATRIX(c, type), READ_##BATCHING(type)}); \
  }

#define DEFINE_GEMV(name, Int, MATRIX, BATCHING, input, output, scale)                           \
  LIBRARY_API name(struct cublas_handle *handle, int operation, Int m, Int n, const void *alpha, \
                   MATRIX(Int, a), MATRIX(Int, x), const void *beta,                             \
                   MATRIX(Int, y) BATCHING(Int)) {                                               \
    return run_product(__func__, handle, true,                                                   \
                       &(struct product){operation, CUBLAS_OP_N, m, n, 0, alpha, beta,           \
                                         READ_##MATRIX(a, input), READ_##MATRIX(x, input),       \
                                         READ_##MATRIX(y, output), READ_##BATCHING(scale)});     \
  }

#define DEFINE_BATCHED_GEMM(name, type)                                 \
  DEFINE_BOTH_WIDTHS(DEFINE_GEMM, name##Batched, PLAIN, POINTERS, type) \
  DEFINE_BOTH_WIDTHS(DEFINE_GEMM, name##StridedBatched, STRIDED, BATCH, type)
#define DEFINE_BATCHED_GEMV(name, ...)                                         \
  DEFINE_BOTH_WIDTHS(DEFINE_GEMV, name##Batched, PLAIN, POINTERS, __VA_ARGS__) \
  DEFINE_BOTH_WIDTHS(DEFINE_GEMV, name##StridedBatched, STRIDED, BATCH, __VA_ARGS__)
#define DEFINE_PRODUCTS(prefix, type)                                                       \
  DEFINE_BOTH_WIDTHS(DEFINE_GEMM, cublas##prefix##gemm_v2, PLAIN, SINGLE, type)             \
  DEFINE_BOTH_WIDTHS(DEFINE_GEMV, cublas##prefix##gemv_v2, PLAIN, SINGLE, type, type, type) \
  DEFINE_BATCHED_GEMM(cublas##prefix##gemm, type)                                           \
  DEFINE_BATCHED_GEMV(cublas##prefix##gemv, type, type, type)

DEFINE_PRODUCTS(S, CUDA_R_32F)
DEFINE_PRODUCTS(D, CUDA_R_64F)
DEFINE_PRODUCTS(C, CUDA_C_32F)
DEFINE_PRODUCTS(Z, CUDA_C_64F)
DEFINE_BOTH_WIDTHS(DEFINE_GEMM, cublasHgemm, PLAIN, SINGLE, CUDA_R_16F)
DEFINE_BOTH_WIDTHS(DEFINE_GEMM, cublasCgemm3m, PLAIN, SINGLE, CUDA_C_32F)
DEFINE_BOTH_WIDTHS(DEFINE_GEMM, cublasZgemm3m, PLAIN, SINGLE, CUDA_C_64F)
DEFINE_BATCHED_GEMM(cublasHgemm, CUDA_R_16F)
DEFINE_BATCHED_GEMM(cublasCgemm3m, CUDA_C_32F)
DEFINE_BOTH_WIDTHS(DEFINE_GEMM, cublasSgemmEx, TYPED, SINGLE, CUDA_R_32F)
DEFINE_BOTH_WIDTHS(DEFINE_GEMM, cublasCgemmEx, TYPED, SINGLE, CUDA_C_32F)
DEFINE_BOTH_WIDTHS(DEFINE_GEMM, cublasCgemm3mEx, TYPED, SINGLE, CUDA_C_32F)
DEFINE_BOTH_WIDTHS(DEFINE_GEMM, cublasGemmEx, TYPED, SINGLE_EX, 0)
DEFINE_BOTH_WIDTHS(DEFINE_GEMM, cublasGemmBatchedEx, TYPED, POINTERS_EX, 0)
DEFINE_BOTH_WIDTHS(DEFINE_GEMM, cublasGemmStridedBatchedEx, TYPED_STRIDED, BATCH_EX, 0)
DEFINE_BATCHED_GEMV(cublasHSHgemv, CUDA_R_16F, CUDA_R_16F, CUDA_R_32F)
DEFINE_BATCHED_GEMV(cublasHSSgemv, CUDA_R_16F, CUDA_R_32F, CUDA_R_32F)
DEFINE_BATCHED_GEMV(cublasTSTgemv, CUDA_R_16BF, CUDA_R_16BF, CUDA_R_32F)
DEFINE_BATCHED_GEMV(cublasTSSgemv, CUDA_R_16BF, CUDA_R_32F, CUDA_R_32F)
