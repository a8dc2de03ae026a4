/* cuDNN's tensors and filters, and the calls that set, scale, add and transform them. */

static enum data_type convert_cudnn_type(int type) {
  switch (type) {
    case CUDNN_DATA_FLOAT: return CUDA_R_32F;
    case CUDNN_DATA_DOUBLE: return CUDA_R_64F;
    case CUDNN_DATA_HALF: return CUDA_R_16F;
    case CUDNN_DATA_BFLOAT16: return CUDA_R_16BF;
  }
  exit_unsupported(format_message("uses cudnnDataType_t %d, which the emulator lacks", type));
}

static struct operand read_tensor(const char *name, const void *descriptor, const void *address) {
  int type, rank = 0, shape[CUDNN_DIM_MAX], strides[CUDNN_DIM_MAX];
  require(descriptor, CUDNN_STATUS_BAD_PARAM);
  CALL_CUDNN(cudnnGetTensorNdDescriptor, descriptor, CUDNN_DIM_MAX, &type, &rank, shape, strides);
  require(rank > 0, CUDNN_STATUS_BAD_PARAM);
  struct operand tensor = {name, address, convert_cudnn_type(type), rank};
  for (int axis = 0; axis < rank; axis++)
    tensor.shape[axis] = shape[axis], tensor.strides[axis] = strides[axis];
  return tensor;
}

static struct operand read_filter(const char *name, const void *descriptor, const void *address) {
  int type, format, rank = 0, shape[CUDNN_DIM_MAX];
  require(descriptor, CUDNN_STATUS_BAD_PARAM);
  CALL_CUDNN(cudnnGetFilterNdDescriptor, descriptor, CUDNN_DIM_MAX, &type, &format, &rank, shape);
  require(rank > 2, CUDNN_STATUS_BAD_PARAM);
  struct operand filter = {name, address, convert_cudnn_type(type), rank};
  for (int axis = 0; axis < rank; axis++) filter.shape[axis] = shape[axis];
  set_packed_strides(&filter);
  if (format == CUDNN_TENSOR_NHWC) {
    filter.strides[1] = 1;
    for (int axis = 2; axis < rank; axis++) filter.strides[axis] *= shape[1];
  }
  return filter;
}

static double *load_tensor(const struct operand *tensor) {
  require(tensor->address, CUDNN_STATUS_BAD_PARAM);
  return load_operand(tensor, 1);
}

/* A scaling factor is a double for a tensor of doubles, and otherwise a float. */
static double read_factor(const void *factor, const struct operand *tensor) {
  require(factor, CUDNN_STATUS_BAD_PARAM);
  return decode_real(factor, tensor->type == CUDA_R_64F ? CUDA_R_64F : CUDA_R_32F);
}

/* Stores `alpha * values + beta * tensor`. The tensor is not read if `beta` is 0. */
static void blend_tensor(const struct operand *tensor, double *values, double alpha, double beta) {
  require(tensor->address, CUDNN_STATUS_BAD_PARAM);
  const double *old_values = beta ? load_tensor(tensor) : NULL;
  for (size_t index = 0, count = count_elements(tensor); index < count; index++)
    values[index] = alpha * values[index] + (beta ? beta * old_values[index] : 0);
  store_operand(tensor, values, 1);
}

/* Computes `alpha * input + beta * output`. An input of rank 0 stands for ones. */
struct blend_job {
  struct operand input, output;
  double alpha, beta;
};

static void compute_blend(const void *data) {
  const struct blend_job *job = data;
  const size_t count = count_elements(&job->output);
  double *values =
      job->input.rank ? load_tensor(&job->input) : allocate_buffer(count, sizeof *values);
  for (size_t index = 0; !job->input.rank && index < count; index++) values[index] = 1;
  blend_tensor(&job->output, values, job->alpha, job->beta);
}

static int submit_blend(struct blend_job job) {
  return submit_job(compute_blend, &job, sizeof job);
}

static void require_equal_shapes(const struct operand *first, const struct operand *second) {
  require(first->rank == second->rank && !memcmp(first->shape, second->shape, sizeof first->shape),
          CUDNN_STATUS_BAD_PARAM);
}

/* Repeats `tensor` along each axis of size 1, to the shape of `target`. */
static void broadcast_tensor(struct operand *tensor, const struct operand *target) {
  for (int axis = 0; axis < tensor->rank; axis++)
    if (tensor->shape[axis] == 1)
      tensor->shape[axis] = target->shape[axis], tensor->strides[axis] = 0;
  require_equal_shapes(tensor, target);
}

LIBRARY_API cudnnAddTensor(struct cudnn_handle *handle, const void *alpha, const void *a_descriptor,
                           const void *a_data, const void *beta, const void *c_descriptor,
                           void *c_data) {
  BEGIN_CALL(&CUDNN, __func__);
  start_cudnn_work(handle);
  struct operand a = read_tensor("A", a_descriptor, a_data);
  struct operand c = read_tensor("C", c_descriptor, c_data);
  require(a.type == c.type, CUDNN_STATUS_BAD_PARAM);
  require(c.rank <= 5, CUDNN_STATUS_NOT_SUPPORTED);
  broadcast_tensor(&a, &c);
  return submit_blend((struct blend_job){a, c, read_factor(alpha, &c), read_factor(beta, &c)});
}

LIBRARY_API cudnnTransformTensor(struct cudnn_handle *handle, const void *alpha,
                                 const void *x_descriptor, const void *x_data, const void *beta,
                                 const void *y_descriptor, void *y_data) {
  BEGIN_CALL(&CUDNN, __func__);
  start_cudnn_work(handle);
  struct operand x = read_tensor("x", x_descriptor, x_data);
  struct operand y = read_tensor("y", y_descriptor, y_data);
  require_equal_shapes(&x, &y);
  if (x.type != y.type && (x.type == CUDA_R_64F || y.type == CUDA_R_64F))
    exit_unsupported(format_message("converts to or from double, which the emulator lacks"));
  return submit_blend((struct blend_job){x, y, read_factor(alpha, &y), read_factor(beta, &y)});
}

LIBRARY_API cudnnScaleTensor(struct cudnn_handle *handle, const void *y_descriptor, void *y_data,
                             const void *alpha) {
  BEGIN_CALL(&CUDNN, __func__);
  start_cudnn_work(handle);
  struct operand y = read_tensor("y", y_descriptor, y_data);
  return submit_blend((struct blend_job){.output = y, .beta = read_factor(alpha, &y)});
}

LIBRARY_API cudnnSetTensor(struct cudnn_handle *handle, const void *y_descriptor, void *y_data,
                           const void *value) {
  BEGIN_CALL(&CUDNN, __func__);
  start_cudnn_work(handle);
  struct operand y = read_tensor("y", y_descriptor, y_data);
  require(value, CUDNN_STATUS_BAD_PARAM);
  return submit_blend((struct blend_job){.output = y, .alpha = decode_real(value, y.type)});
}

/* Like `compute_blend`, with the sum of each channel of the input. */
static void compute_bias_gradient(const void *data) {
  const struct blend_job *job = data;
  const struct operand *dy = &job->input;
  size_t channel_count = dy->shape[1], count = count_elements(dy);
  const double *gradients = load_tensor(dy);
  double *sums = allocate_buffer(channel_count, sizeof *sums);
  for (size_t index = 0; index < count; index++)
    sums[index / (count / dy->shape[0] / channel_count) % channel_count] += gradients[index];
  blend_tensor(&job->output, sums, job->alpha, job->beta);
}

LIBRARY_API cudnnConvolutionBackwardBias(struct cudnn_handle *handle, const void *alpha,
                                         const void *dy_descriptor, const void *dy_data,
                                         const void *beta, const void *db_descriptor,
                                         void *db_data) {
  BEGIN_CALL(&CUDNN, __func__);
  start_cudnn_work(handle);
  struct operand dy = read_tensor("dy", dy_descriptor, dy_data);
  struct operand db = read_tensor("db", db_descriptor, db_data);
  require(dy.type == db.type && db.shape[1] == dy.shape[1] &&
              count_elements(&db) == (size_t)dy.shape[1],
          CUDNN_STATUS_BAD_PARAM);
  const struct blend_job job = {dy, db, read_factor(alpha, &db), read_factor(beta, &db)};
  return submit_job(compute_bias_gradient, &job, sizeof job);
}
