/* cuDNN's convolution in 2 and 3 dimensions, and its gradients. */

enum direction { FORWARD, BACKWARD_DATA, BACKWARD_FILTER };

/* One spatial axis. A 2-D convolution has a first axis of size 1. */
struct convolution_axis {
  int64_t x_size, w_size, y_size, padding, stride, dilation;
};

struct convolution {
  enum direction direction;
  struct operand x, w, y; /* or their gradients */
  struct convolution_axis axes[3];
  int group_count, math_type;
  bool is_flipped;
};

/* The descriptors of a convolution, and the data if the call has any. */
struct convolution_arguments {
  enum direction direction;
  const void *x_descriptor, *w_descriptor, *descriptor, *y_descriptor;
  const void *x, *w, *y;
};

static struct convolution read_convolution(struct convolution_arguments arguments) {
  enum direction direction = arguments.direction;
  struct convolution convolution = {
      direction,
      read_tensor(direction == BACKWARD_DATA ? "dx" : "x", arguments.x_descriptor, arguments.x),
      read_filter(direction == BACKWARD_FILTER ? "dw" : "w", arguments.w_descriptor, arguments.w),
      read_tensor(direction == FORWARD ? "y" : "dy", arguments.y_descriptor, arguments.y)};
  const struct operand *x = &convolution.x, *w = &convolution.w, *y = &convolution.y;
  int axis_count = 0, mode, compute_type;
  int paddings[CUDNN_DIM_MAX], strides[CUDNN_DIM_MAX], dilations[CUDNN_DIM_MAX];
  require(arguments.descriptor, CUDNN_STATUS_BAD_PARAM);
  CALL_CUDNN(cudnnGetConvolutionNdDescriptor, arguments.descriptor, CUDNN_DIM_MAX - 2, &axis_count,
             paddings, strides, dilations, &mode, &compute_type);
  CALL_CUDNN(cudnnGetConvolutionGroupCount, arguments.descriptor, &convolution.group_count);
  CALL_CUDNN(cudnnGetConvolutionMathType, arguments.descriptor, &convolution.math_type);
  convolution.is_flipped = mode == CUDNN_CONVOLUTION;

  require(x->rank == axis_count + 2 && w->rank == x->rank && y->rank == x->rank &&
              w->type == x->type && y->type == x->type && convolution.group_count > 0 &&
              x->shape[0] == y->shape[0] && w->shape[0] == y->shape[1] &&
              x->shape[1] == w->shape[1] * convolution.group_count &&
              w->shape[0] % convolution.group_count == 0,
          CUDNN_STATUS_BAD_PARAM);
  require(axis_count == 2 || axis_count == 3, CUDNN_STATUS_NOT_SUPPORTED);
  enum data_type sum_type = convert_cudnn_type(compute_type);
  require(x->type == CUDA_R_64F
              ? sum_type == CUDA_R_64F
              : sum_type == CUDA_R_32F || (sum_type == CUDA_R_16F && x->type == CUDA_R_16F),
          CUDNN_STATUS_NOT_SUPPORTED);
  convolution.axes[0] = (struct convolution_axis){1, 1, 1, 0, 1, 1};
  for (int index = 0; index < axis_count; index++) {
    struct convolution_axis axis = {x->shape[index + 2], w->shape[index + 2], y->shape[index + 2],
                                    paddings[index],     strides[index],      dilations[index]};
    int64_t last_start = axis.x_size + 2 * axis.padding - (axis.w_size - 1) * axis.dilation - 1;
    require(axis.stride > 0 && last_start >= 0 && axis.y_size == last_start / axis.stride + 1,
            CUDNN_STATUS_BAD_PARAM);
    convolution.axes[3 - axis_count + index] = axis;
  }
  return convolution;
}

/* All algorithms give the same result here. They differ in which convolutions they accept. */
enum algorithm_kind { GENERAL, UNIMPLEMENTED, FFT, WINOGRAD, WINOGRAD_NONFUSED };

static const struct algorithm_table {
  int count;
  enum algorithm_kind kinds[8];
} algorithm_tables[] = {
    [FORWARD] = {8,
                 {GENERAL, GENERAL, GENERAL, UNIMPLEMENTED, FFT, FFT, WINOGRAD, WINOGRAD_NONFUSED}},
    [BACKWARD_DATA] = {6, {GENERAL, GENERAL, FFT, FFT, WINOGRAD, WINOGRAD_NONFUSED}},
    [BACKWARD_FILTER] = {7,
                         {GENERAL, GENERAL, FFT, GENERAL, UNIMPLEMENTED, WINOGRAD_NONFUSED, FFT}}};

static int get_algorithm_status(const struct convolution *convolution, int algorithm) {
  const struct algorithm_table *table = &algorithm_tables[convolution->direction];
  if (algorithm < 0 || algorithm >= table->count) return CUDNN_STATUS_BAD_PARAM;
  enum algorithm_kind kind = table->kinds[algorithm];
  const struct convolution_axis *axes = convolution->axes;
  bool is_supported = kind != UNIMPLEMENTED;
  for (int index = 0; index < 3 && kind != GENERAL; index++)
    is_supported &= axes[index].stride == 1 && axes[index].dilation == 1;
  if (kind == WINOGRAD || kind == WINOGRAD_NONFUSED)
    is_supported &= convolution->x.rank == 4 && axes[1].w_size == axes[2].w_size &&
                    (axes[1].w_size == 3 || (axes[1].w_size == 5 && kind == WINOGRAD_NONFUSED));
  return is_supported ? 0 : CUDNN_STATUS_NOT_SUPPORTED;
}

static void require_algorithm(const struct convolution *convolution, int algorithm) {
  int status = get_algorithm_status(convolution, algorithm);
  require(!status, status);
}

/* The indexes of y, from `begin` to `end`, for which a filter index reads x inside its bounds. The
   index of x is `index * stride + x_offset`. */
struct output_range {
  int64_t begin, end, x_offset;
};

static struct output_range get_output_range(const struct convolution *convolution, int axis_index,
                                            int64_t w_index) {
  const struct convolution_axis *axis = &convolution->axes[axis_index];
  if (convolution->is_flipped) w_index = axis->w_size - 1 - w_index;
  int64_t offset = w_index * axis->dilation - axis->padding;
  int64_t end = (axis->x_size - offset + axis->stride - 1) / axis->stride;
  return (struct output_range){offset < 0 ? (axis->stride - 1 - offset) / axis->stride : 0,
                               end < axis->y_size ? end : axis->y_size, offset};
}

/* Accumulates the products of one filter element, for one channel of x and one of y. */
static void accumulate_filter_element(const struct convolution *convolution, double *x, double *w,
                                      double *y, const struct output_range *ranges) {
  const struct convolution_axis *axes = convolution->axes;
  int64_t stride = axes[2].stride, begin = ranges[2].begin, end = ranges[2].end;
  double weight = *w;
  for (int64_t depth = ranges[0].begin; depth < ranges[0].end; depth++)
    for (int64_t row = ranges[1].begin; row < ranges[1].end; row++) {
      int64_t x_row_index = (depth * axes[0].stride + ranges[0].x_offset) * axes[1].x_size +
                            row * axes[1].stride + ranges[1].x_offset;
      double *x_row = x + x_row_index * axes[2].x_size + ranges[2].x_offset;
      double *y_row = y + (depth * axes[1].y_size + row) * axes[2].y_size;
      if (convolution->direction == FORWARD)
        for (int64_t i = begin; i < end; i++) y_row[i] += weight * x_row[i * stride];
      else if (convolution->direction == BACKWARD_DATA)
        for (int64_t i = begin; i < end; i++) x_row[i * stride] += weight * y_row[i];
      else
        for (int64_t i = begin; i < end; i++) weight += x_row[i * stride] * y_row[i];
    }
  *w = weight;
}

static const struct operand *get_convolution_output(const struct convolution *convolution) {
  return convolution->direction == FORWARD         ? &convolution->y
         : convolution->direction == BACKWARD_DATA ? &convolution->x
                                                   : &convolution->w;
}

/* Returns the dense values of the output. */
static double *compute_convolution(const struct convolution *convolution) {
  const struct operand *x = &convolution->x, *w = &convolution->w, *y = &convolution->y;
  const struct operand *output = get_convolution_output(convolution);
  require(x->address && w->address && y->address, CUDNN_STATUS_BAD_PARAM);
  open_cursor(output, true);
  double *result = allocate_buffer(count_elements(output), sizeof *result);
  double *x_values = output == x ? result : load_tensor(x);
  double *w_values = output == w ? result : load_tensor(w);
  double *y_values = output == y ? result : load_tensor(y);
  const struct convolution_axis *axes = convolution->axes;
  int64_t x_size = axes[0].x_size * axes[1].x_size * axes[2].x_size;
  int64_t w_size = axes[0].w_size * axes[1].w_size * axes[2].w_size;
  int64_t y_size = axes[0].y_size * axes[1].y_size * axes[2].y_size;
  struct output_range(*ranges)[3] = allocate_buffer(w_size, sizeof *ranges);
  for (int64_t index = 0; index < w_size; index++)
    for (int64_t axis = 3, quotient = index; axis--; quotient /= axes[axis].w_size)
      ranges[index][axis] = get_output_range(convolution, axis, quotient % axes[axis].w_size);

  for (int64_t y_plane = 0; y_plane < y->shape[0] * y->shape[1]; y_plane++) {
    int64_t image = y_plane / y->shape[1], filter = y_plane % y->shape[1];
    int64_t group = filter / (y->shape[1] / convolution->group_count);
    for (int64_t channel = 0; channel < w->shape[1]; channel++) {
      int64_t x_plane = image * x->shape[1] + group * w->shape[1] + channel;
      for (int64_t index = 0; index < w_size; index++)
        accumulate_filter_element(convolution, x_values + x_plane * x_size,
                                  w_values + (filter * w->shape[1] + channel) * w_size + index,
                                  y_values + y_plane * y_size, ranges[index]);
    }
  }
  return result;
}

struct convolution_job {
  struct convolution convolution;
  const void *workspace;
  size_t workspace_size;
  double result_factor, addend_factor; /* the addend is the old output, or else `z` */
  struct operand z, bias;              /* this and the rest only with bias and activation */
  bool is_relu, propagates_nan;
};

static double *compute_with_workspace(const struct convolution_job *job) {
  if (job->workspace && job->workspace_size)
    check_range("workSpace", (uintptr_t)job->workspace, job->workspace_size, true);
  return compute_convolution(&job->convolution);
}

static void compute_plain_convolution(const void *data) {
  const struct convolution_job *job = data;
  blend_tensor(get_convolution_output(&job->convolution), compute_with_workspace(job),
               job->result_factor, job->addend_factor);
}

static void compute_fused_convolution(const void *data) {
  const struct convolution_job *job = data;
  const double *biases = load_tensor(&job->bias);
  const double *z_values = job->addend_factor ? load_tensor(&job->z) : NULL;
  double *values = compute_with_workspace(job);
  for (size_t index = 0, count = count_elements(&job->z); index < count; index++) {
    double sum = job->result_factor * values[index] +
                 (z_values ? job->addend_factor * z_values[index] : 0) + biases[index];
    check_result_defined(sum);
    bool is_clamped = job->is_relu && (sum < 0 || (isnan(sum) && !job->propagates_nan));
    values[index] = is_clamped ? 0 : sum;
  }
  store_operand(&job->convolution.y, values, 1);
}

static int run_convolution(const char *name, struct cudnn_handle *handle,
                           struct convolution_arguments arguments, int algorithm, void *workspace,
                           size_t workspace_size, const void *alpha, const void *beta) {
  BEGIN_CALL(&CUDNN, name);
  start_cudnn_work(handle);
  struct convolution convolution = read_convolution(arguments);
  const struct operand *output = get_convolution_output(&convolution);
  const struct convolution_job job = {convolution, workspace, workspace_size,
                                      read_factor(alpha, output), read_factor(beta, output)};
  require_algorithm(&convolution, algorithm);
  return submit_job(compute_plain_convolution, &job, sizeof job);
}

#define CONVOLUTION_ARGUMENTS(direction, ...)                                      \
  (struct convolution_arguments) {                                                 \
    direction, x_descriptor, w_descriptor, descriptor, y_descriptor, ##__VA_ARGS__ \
  }

#define DEFINE_CONVOLUTION(name, direction, first, second, output)                                 \
  LIBRARY_API name(struct cudnn_handle *handle, const void *alpha, const void *first##_descriptor, \
                   const void *first, const void *second##_descriptor, const void *second,         \
                   const void *descriptor, int algorithm, void *workspace, size_t workspace_size,  \
                   const void *beta, const void *output##_descriptor, void *output) {              \
    return run_convolution(__func__, handle, CONVOLUTION_ARGUMENTS(direction, x, w, y), algorithm, \
                           workspace, workspace_size, alpha, beta);                                \
  }

DEFINE_CONVOLUTION(cudnnConvolutionForward, FORWARD, x, w, y)
DEFINE_CONVOLUTION(cudnnConvolutionBackwardData, BACKWARD_DATA, w, y, x)
DEFINE_CONVOLUTION(cudnnConvolutionBackwardFilter, BACKWARD_FILTER, x, y, w)

/* y = activation(alpha1 * convolution(x) + alpha2 * z + bias) */
LIBRARY_API cudnnConvolutionBiasActivationForward(
    struct cudnn_handle *handle, const void *alpha1, const void *x_descriptor, const void *x,
    const void *w_descriptor, const void *w, const void *descriptor, int algorithm, void *workspace,
    size_t workspace_size, const void *alpha2, const void *z_descriptor, const void *z_data,
    const void *bias_descriptor, const void *bias_data, const void *activation,
    const void *y_descriptor, void *y) {
  BEGIN_CALL(&CUDNN, __func__);
  start_cudnn_work(handle);
  struct convolution convolution = read_convolution(CONVOLUTION_ARGUMENTS(FORWARD, x, w, y));
  struct operand z = read_tensor("z", z_descriptor, z_data);
  struct operand bias = read_tensor("bias", bias_descriptor, bias_data);
  int mode, nan_mode;
  double coefficient;
  require(activation && z_data, CUDNN_STATUS_BAD_PARAM);
  CALL_CUDNN(cudnnGetActivationDescriptor, activation, &mode, &nan_mode, &coefficient);
  require(mode == CUDNN_ACTIVATION_RELU ||
              (mode == CUDNN_ACTIVATION_IDENTITY &&
               algorithm == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM),
          CUDNN_STATUS_NOT_SUPPORTED);
  require_algorithm(&convolution, algorithm);
  require_equal_shapes(&z, &convolution.y);
  broadcast_tensor(&bias, &z);
  const struct convolution_job job = {convolution,
                                      workspace,
                                      workspace_size,
                                      read_factor(alpha1, &z),
                                      read_factor(alpha2, &z),
                                      z,
                                      bias,
                                      mode == CUDNN_ACTIVATION_RELU,
                                      nan_mode};
  return submit_job(compute_fused_convolution, &job, sizeof job);
}
