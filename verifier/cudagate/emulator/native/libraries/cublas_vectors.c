/* cuBLAS's level 1. Every element is a complex double between its load and its store. */

struct vector_argument {
  const void *address;
  int type;
  int64_t increment;
};

static struct operand check_vector(const char *name, struct vector_argument vector,
                                   int64_t length) {
  return describe_vector(name, vector.address, check_data_type(vector.type),
                         length > 0 ? length : 0, vector.increment);
}

/* Avoids the NaN that the zero imaginary part of a real factor gives with an infinity. */
static double complex multiply_elements(double complex factor, double complex value) {
  return cimag(factor) == 0 ? creal(factor) * value : factor * value;
}

enum reduction { DOT, CONJUGATE_DOT, NORM, ABSOLUTE_SUM, MAX_INDEX, MIN_INDEX };

static double get_magnitude(double complex value) {
  return fabs(creal(value)) + fabs(cimag(value));
}

struct reduction_job {
  enum reduction reduction;
  struct operand x, y;
  char *result;
  int result_type;
};

static void compute_reduction(const void *data) {
  const struct reduction_job *job = data;
  const enum reduction reduction = job->reduction;
  const bool is_dot = reduction <= CONJUGATE_DOT, is_index = reduction >= MAX_INDEX;
  const double complex *xs = load_operand(&job->x, 2), *ys = load_operand(&job->y, 2);
  double complex sum = 0;
  int64_t best_index = 0;
  for (int64_t index = 0; index < job->x.shape[0]; index++) {
    double magnitude = get_magnitude(xs[index]), best_magnitude = get_magnitude(xs[best_index]);
    if (is_dot)
      sum += multiply_elements(reduction == DOT ? xs[index] : conj(xs[index]), ys[index]);
    else if (reduction == NORM)
      sum = hypot(creal(sum), cabs(xs[index]));
    else
      sum += magnitude;
    if (reduction == MAX_INDEX ? magnitude > best_magnitude : magnitude < best_magnitude)
      best_index = index;
  }
  if (!is_index) {
    write_scalar("result", job->result, job->result_type,
                 is_complex_type(job->x.type) ? sum : creal(sum));
    return;
  }
  check_result_defined(creal(sum));
  uint64_t position = job->x.shape[0] ? best_index + 1 : 0;
  for (int offset = 0; offset < job->result_type; offset += 4, position >>= 32)
    write_scalar("result", job->result + offset, CUDA_R_32I, (uint32_t)position);
}

/* For an index, `result_type` is the size of the integer. */
static int reduce_vectors(const char *name, struct cublas_handle *handle, enum reduction reduction,
                          int64_t length, struct vector_argument x, struct vector_argument y,
                          void *result, int result_type) {
  BEGIN_CALL(&CUBLAS, name);
  use_cublas_handle(handle);
  call.is_synchronous = !call.has_device_scalars;
  bool is_dot = reduction <= CONJUGATE_DOT, is_index = reduction >= MAX_INDEX;
  struct operand x_operand = check_vector("x", x, is_dot || x.increment > 0 ? length : 0);
  struct operand y_operand = check_vector("y", y, is_dot ? length : 0);
  if (!is_index)
    require(!is_integer_type(x.type) && y.type == x.type &&
                result_type == (is_dot ? x.type : (int)get_real_type(x.type)),
            CUBLAS_STATUS_NOT_SUPPORTED);
  const struct reduction_job job = {reduction, x_operand, y_operand, result, result_type};
  return submit_job(compute_reduction, &job, sizeof job);
}

enum update { SCALE, AXPY, ROTATE, ROTATE_MODIFIED };

struct update_scalars {
  const void *first; /* alpha, c or param */
  int first_type;
  const void *sine;
  int sine_type;
};

/* Sets `matrix` to the H of a modified Givens rotation. Returns false for the identity. */
static bool read_modified_rotation(const struct scalar parameters[5], double complex matrix[4]) {
  double flag = creal(load_scalar(parameters[0]));
  const double implicit_values[4] = {1, -1, 1, 1};
  for (int index = 0; index < 4 && flag != -2; index++) {
    bool is_diagonal = index % 3 == 0, is_stored = flag < 0 || is_diagonal == (flag > 0);
    matrix[index] = is_stored ? load_scalar(parameters[index + 1]) : implicit_values[index];
  }
  return flag != -2;
}

struct update_job {
  enum update update;
  struct operand x, y;
  struct scalar scalars[5]; /* alpha; c and s; or param */
};

static void compute_update(const void *data) {
  const struct update_job *job = data;
  const enum update update = job->update;
  const int64_t length = job->x.shape[0];
  double complex h[4]; /* column-major: (x, y) becomes H * (x, y) */
  h[0] = h[3] = load_scalar(job->scalars[0]);
  if (update == ROTATE) {
    h[0] = h[3] = creal(h[0]);
    h[2] = load_scalar(job->scalars[1]);
    h[1] = -conj(h[2]);
  }
  if (update == ROTATE_MODIFIED && !read_modified_rotation(job->scalars, h)) return;
  if (update == AXPY && h[0] == 0) return;
  double complex *xs = load_operand(&job->x, 2);
  double complex *ys = update == SCALE ? xs : load_operand(&job->y, 2);
  for (int64_t index = 0; index < length; index++) {
    double complex old_x = xs[index], old_y = ys[index];
    if (update == SCALE) {
      xs[index] = multiply_elements(h[0], old_x);
    } else if (update == AXPY) {
      ys[index] += multiply_elements(h[0], old_x);
      if (!job->y.strides[0] && index + 1 < length) ys[index + 1] = ys[index];
    } else {
      xs[index] = multiply_elements(h[0], old_x) + multiply_elements(h[2], old_y);
      ys[index] = multiply_elements(h[1], old_x) + multiply_elements(h[3], old_y);
    }
  }
  if (update != AXPY) store_operand(&job->x, xs, 2);
  if (update != SCALE) store_operand(&job->y, ys, 2);
}

static int update_vectors(const char *name, struct cublas_handle *handle, enum update update,
                          int64_t length, struct vector_argument x, struct vector_argument y,
                          struct update_scalars scalars) {
  BEGIN_CALL(&CUBLAS, name);
  use_cublas_handle(handle);
  struct operand x_operand = check_vector("x", x, length), y_operand = check_vector("y", y, length);
  enum data_type scalar_type = check_data_type(scalars.first_type);
  require(x.type == y.type && !is_integer_type(x.type), CUBLAS_STATUS_NOT_SUPPORTED);
  if (length <= 0 || (update == SCALE && x.increment <= 0)) exit_call(0);
  struct update_job job = {update, x_operand, y_operand};
  const char *first_name = update == ROTATE_MODIFIED ? "param" : update == ROTATE ? "c" : "alpha";
  for (int index = 0; index < (update == ROTATE_MODIFIED ? 5 : 1); index++)
    job.scalars[index] = prepare_scalar(
        first_name, (const char *)scalars.first + index * get_element_size(scalar_type),
        scalar_type);
  if (update == ROTATE) job.scalars[1] = prepare_scalar("s", scalars.sine, scalars.sine_type);
  return submit_job(compute_update, &job, sizeof job);
}

struct copy_job {
  struct operand x, y;
  bool is_swap;
};

/* Copies bytes, so an uninitialized element stays uninitialized. */
static void compute_copy(const void *data) {
  const struct copy_job *job = data;
  struct cursor source = open_cursor(&job->x, job->is_swap), target = open_cursor(&job->y, true);
  for (int64_t index = 0; index < job->x.shape[0]; index++) {
    char old_element[sizeof(double complex)];
    uint8_t *from = source.region->storage.data + source.offset;
    uint8_t *to = target.region->storage.data + target.offset;
    memcpy(old_element, to, target.element_size);
    memmove(to, from, target.element_size);
    if (job->is_swap) memcpy(from, old_element, target.element_size);
    advance_cursor(&source, &job->x);
    advance_cursor(&target, &job->y);
  }
  call.has_computed = true;
}

static int copy_vector(const char *name, struct cublas_handle *handle, bool is_swap, int64_t length,
                       struct vector_argument x, struct vector_argument y) {
  BEGIN_CALL(&CUBLAS, name);
  use_cublas_handle(handle);
  struct operand x_operand = check_vector("x", x, length), y_operand = check_vector("y", y, length);
  if (x.type != y.type)
    exit_unsupported(format_message("converts types, which the emulator lacks"));
  if (length <= 0) exit_call(0);
  const struct copy_job job = {x_operand, y_operand, is_swap};
  return submit_job(compute_copy, &job, sizeof job);
}

static int construct_rotation(const char *name, struct cublas_handle *handle, enum data_type type,
                              void *a_address, void *b_address, void *c_address, void *s_address) {
  BEGIN_CALL(&CUBLAS, name);
  use_cublas_handle(handle);
  start_operation();
  double complex a = read_scalar("a", a_address, type), cosine = 0, sine = 0;
  double complex b = read_scalar("b", b_address, type);
  /* The real form uses only the real parts. */
  const char *function = is_complex_type(type) ? "zrotg_" : "drotg_";
  ((void (*)(void *, void *, void *, void *))find_provider_call(&openblas, function))(
      &a, &b, &cosine, &sine);
  write_scalar("a", a_address, type, a);
  if (!is_complex_type(type)) write_scalar("b", b_address, type, b);
  write_scalar("c", c_address, get_real_type(type), cosine);
  write_scalar("s", s_address, type, sine);
  return finish_call();
}

static int construct_modified_rotation(const char *name, struct cublas_handle *handle,
                                       enum data_type type, void *const addresses[4],
                                       char *parameters) {
  BEGIN_CALL(&CUBLAS, name);
  use_cublas_handle(handle);
  start_operation();
  static const char *const names[] = {"d1", "d2", "x1", "y1"};
  double values[4], results[5] = {0};
  for (int index = 0; index < 4; index++)
    values[index] = creal(read_scalar(names[index], addresses[index], type));
  ((void (*)(double *, double *, double *, double *, double *))find_provider_call(
      &openblas, "drotmg_"))(&values[0], &values[1], &values[2], &values[3], results);
  for (int index = 0; index < 3; index++)
    write_scalar(names[index], addresses[index], type, values[index]);
  for (int index = 0; index < 5; index++)
    write_scalar("param", parameters + index * get_element_size(type), type, results[index]);
  return finish_call();
}

/* `FORM` is PLAIN or TYPED, as in cublas_products.c. A TYPED call also gives its scalar's type. */
#define VECTOR(FORM, x, type) (struct vector_argument) READ_##FORM(x, type)
#define SCALAR_PLAIN(x) void *x
#define SCALAR_TYPED(x) void *x, int x##_type
#define TYPE_PLAIN(x, type) type
#define TYPE_TYPED(x, type) x##_type
#define LAST_PLAIN
#define LAST_TYPED , int execution_type
#define VECTOR_CALL(name, Int, ...) \
  LIBRARY_API name(struct cublas_handle *handle, Int length, __VA_ARGS__)

#define DEFINE_DOT(name, Int, FORM, type, reduction)                                      \
  VECTOR_CALL(name, Int, FORM(Int, x), FORM(Int, y), SCALAR_##FORM(result) LAST_##FORM) { \
    return reduce_vectors(__func__, handle, reduction, length, VECTOR(FORM, x, type),     \
                          VECTOR(FORM, y, type), result, TYPE_##FORM(result, type));      \
  }
#define DEFINE_NORM(name, Int, FORM, type, reduction)                                 \
  VECTOR_CALL(name, Int, FORM(Int, x), SCALAR_##FORM(result) LAST_##FORM) {           \
    return reduce_vectors(__func__, handle, reduction, length, VECTOR(FORM, x, type), \
                          VECTOR(FORM, x, type), result,                              \
                          TYPE_##FORM(result, get_real_type(type)));                  \
  }
#define DEFINE_INDEX(name, Int, FORM, type, reduction)                                \
  VECTOR_CALL(name, Int, FORM(Int, x), Int *result) {                                 \
    return reduce_vectors(__func__, handle, reduction, length, VECTOR(FORM, x, type), \
                          VECTOR(FORM, x, type), result, sizeof *result);             \
  }
#define DEFINE_SCALE(name, Int, FORM, type, scalar_type)                                    \
  VECTOR_CALL(name, Int, SCALAR_##FORM(alpha), FORM(Int, x) LAST_##FORM) {                  \
    return update_vectors(__func__, handle, SCALE, length, VECTOR(FORM, x, type),           \
                          VECTOR(FORM, x, type),                                            \
                          (struct update_scalars){alpha, TYPE_##FORM(alpha, scalar_type)}); \
  }
#define DEFINE_AXPY(name, Int, FORM, type)                                               \
  VECTOR_CALL(name, Int, SCALAR_##FORM(alpha), FORM(Int, x), FORM(Int, y) LAST_##FORM) { \
    return update_vectors(__func__, handle, AXPY, length, VECTOR(FORM, x, type),         \
                          VECTOR(FORM, y, type),                                         \
                          (struct update_scalars){alpha, TYPE_##FORM(alpha, type)});     \
  }
#define DEFINE_ROTATION(name, Int, FORM, type, sine_type)                                     \
  VECTOR_CALL(name, Int, FORM(Int, x), FORM(Int, y), void *c, SCALAR_##FORM(s) LAST_##FORM) { \
    return update_vectors(__func__, handle, ROTATE, length, VECTOR(FORM, x, type),            \
                          VECTOR(FORM, y, type),                                              \
                          (struct update_scalars){c, get_real_type(TYPE_##FORM(s, type)), s,  \
                                                  TYPE_##FORM(s, sine_type)});                \
  }
#define DEFINE_MODIFIED_ROTATION(name, Int, FORM, type)                                     \
  VECTOR_CALL(name, Int, FORM(Int, x), FORM(Int, y), SCALAR_##FORM(h) LAST_##FORM) {        \
    return update_vectors(__func__, handle, ROTATE_MODIFIED, length, VECTOR(FORM, x, type), \
                          VECTOR(FORM, y, type),                                            \
                          (struct update_scalars){h, TYPE_##FORM(h, type)});                \
  }
#define DEFINE_COPY(name, Int, FORM, type, is_swap)                              \
  VECTOR_CALL(name, Int, FORM(Int, x), FORM(Int, y)) {                           \
    return copy_vector(__func__, handle, is_swap, length, VECTOR(FORM, x, type), \
                       VECTOR(FORM, y, type));                                   \
  }

#define DEFINE_V2(define, name, ...) \
  DEFINE_BOTH_WIDTHS(define, cublas##name##_v2, PLAIN, __VA_ARGS__)
#define DEFINE_EX(define, name, ...) \
  DEFINE_BOTH_WIDTHS(define, cublas##name##Ex, TYPED, __VA_ARGS__)

#define DEFINE_COMMON_CALLS(prefix, index_prefix, norm_prefix, type)                           \
  DEFINE_V2(DEFINE_INDEX, index_prefix##amax, type, MAX_INDEX)                                 \
  DEFINE_V2(DEFINE_INDEX, index_prefix##amin, type, MIN_INDEX)                                 \
  DEFINE_V2(DEFINE_NORM, norm_prefix##nrm2, type, NORM)                                        \
  DEFINE_V2(DEFINE_NORM, norm_prefix##asum, type, ABSOLUTE_SUM)                                \
  DEFINE_V2(DEFINE_SCALE, prefix##scal, type, type)                                            \
  DEFINE_V2(DEFINE_AXPY, prefix##axpy, type)                                                   \
  DEFINE_V2(DEFINE_COPY, prefix##copy, type, false)                                            \
  DEFINE_V2(DEFINE_COPY, prefix##swap, type, true)                                             \
  DEFINE_V2(DEFINE_ROTATION, prefix##rot, type, type)                                          \
  LIBRARY_API cublas##prefix##rotg_v2(struct cublas_handle *handle, void *a, void *b, void *c, \
                                      void *s) {                                               \
    return construct_rotation(__func__, handle, type, a, b, c, s);                             \
  }
#define DEFINE_REAL_CALLS(prefix, index_prefix, type)                                              \
  DEFINE_COMMON_CALLS(prefix, index_prefix, prefix, type)                                          \
  DEFINE_V2(DEFINE_DOT, prefix##dot, type, DOT)                                                    \
  DEFINE_V2(DEFINE_MODIFIED_ROTATION, prefix##rotm, type)                                          \
  LIBRARY_API cublas##prefix##rotmg_v2(struct cublas_handle *handle, void *d1, void *d2, void *x1, \
                                       void *y1, void *parameters) {                               \
    return construct_modified_rotation(__func__, handle, type, (void *[]){d1, d2, x1, y1},         \
                                       parameters);                                                \
  }
#define DEFINE_COMPLEX_CALLS(prefix, index_prefix, norm_prefix, real_prefix, type) \
  DEFINE_COMMON_CALLS(prefix, index_prefix, norm_prefix, type)                     \
  DEFINE_V2(DEFINE_DOT, prefix##dotu, type, DOT)                                   \
  DEFINE_V2(DEFINE_DOT, prefix##dotc, type, CONJUGATE_DOT)                         \
  DEFINE_V2(DEFINE_SCALE, real_prefix##scal, type, get_real_type(type))            \
  DEFINE_V2(DEFINE_ROTATION, real_prefix##rot, type, get_real_type(type))

DEFINE_REAL_CALLS(S, Is, CUDA_R_32F)
DEFINE_REAL_CALLS(D, Id, CUDA_R_64F)
DEFINE_COMPLEX_CALLS(C, Ic, Sc, Cs, CUDA_C_32F)
DEFINE_COMPLEX_CALLS(Z, Iz, Dz, Zd, CUDA_C_64F)
DEFINE_EX(DEFINE_INDEX, Iamax, 0, MAX_INDEX)
DEFINE_EX(DEFINE_INDEX, Iamin, 0, MIN_INDEX)
DEFINE_EX(DEFINE_NORM, Nrm2, 0, NORM)
DEFINE_EX(DEFINE_NORM, Asum, 0, ABSOLUTE_SUM)
DEFINE_EX(DEFINE_DOT, Dot, 0, DOT)
DEFINE_EX(DEFINE_DOT, Dotc, 0, CONJUGATE_DOT)
DEFINE_EX(DEFINE_SCALE, Scal, 0, 0)
DEFINE_EX(DEFINE_AXPY, Axpy, 0)
DEFINE_EX(DEFINE_COPY, Copy, 0, false)
DEFINE_EX(DEFINE_COPY, Swap, 0, true)
DEFINE_EX(DEFINE_ROTATION, Rot, 0, 0)
DEFINE_EX(DEFINE_MODIFIED_ROTATION, Rotm, 0)
