/* cuFFT's plans and transforms on one GPU. FFTW computes each in double precision. */

#define MAX_FFT_RANK 3
#define FFTW_ESTIMATE 64u

static const struct library CUFFT = {"libcufft",        "cufftGetVersion",   CUFFT_INTERNAL_ERROR,
                                     CUFFT_EXEC_FAILED, CUFFT_NOT_SUPPORTED, CUFFT_INVALID_PLAN};

/* NVIDIA's advanced data layout, in elements. */
struct fft_layout {
  int64_t embedding[MAX_FFT_RANK], stride, distance;
};

struct fft {
  int type, rank; /* `type` is 0 until the plan is made */
  int64_t sizes[MAX_FFT_RANK], batch_count;
  bool has_layouts, has_null_sizes;
  struct fft_layout input, output;
};

/* A handle is an index plus 1, and is never reused. */
static struct fft_plan {
  struct fft fft;
  void *stream;
  bool is_destroyed;
} *fft_plans;
static int fft_plan_count;

static struct fft_plan *find_plan(int handle) {
  require(handle > 0 && handle <= fft_plan_count && !fft_plans[handle - 1].is_destroyed,
          CUFFT_INVALID_PLAN);
  return &fft_plans[handle - 1];
}

static void create_plan(int *handle, struct fft fft) {
  require_installed_library(NULL);
  require(handle, CUFFT_INVALID_VALUE);
  require(prepare_library_context(), CUFFT_INTERNAL_ERROR);
  fft_plans = require_memory(realloc(fft_plans, (fft_plan_count + 1) * sizeof *fft_plans));
  fft_plans[fft_plan_count] = (struct fft_plan){fft};
  *handle = ++fft_plan_count;
}

static void check_fft(const struct fft *fft) {
  int type = fft->type;
  require(fft->rank >= 1 && fft->rank <= MAX_FFT_RANK && !fft->has_null_sizes, CUFFT_INVALID_VALUE);
  require(type == CUFFT_C2C || type == CUFFT_R2C || type == CUFFT_C2R || type == CUFFT_Z2Z ||
              type == CUFFT_D2Z || type == CUFFT_Z2D,
          CUFFT_INVALID_TYPE);
  for (int axis = 0; axis < fft->rank; axis++) require(fft->sizes[axis] > 0, CUFFT_INVALID_SIZE);
  require(fft->batch_count > 0, CUFFT_INVALID_SIZE);
  require(!fft->has_layouts || (fft->input.stride > 0 && fft->output.stride > 0),
          CUFFT_INVALID_VALUE);
}

static int create_made_plan(const char *name, int *handle, struct fft fft) {
  BEGIN_CALL(&CUFFT, name);
  check_fft(&fft);
  create_plan(handle, fft);
  return finish_call();
}

/* `handle` is null for an estimate. No plan needs a work area on the emulator. */
static int get_work_size(const char *name, const int *handle, bool makes_plan, struct fft fft,
                         size_t *size) {
  BEGIN_CALL(&CUFFT, name);
  struct fft_plan *plan = handle ? find_plan(*handle) : NULL;
  check_fft(&fft);
  require(size, CUFFT_INVALID_VALUE);
  if (makes_plan) plan->fft = fft;
  *size = 0;
  return finish_call();
}

#define MANY_PARAMETERS(Int)                                                              \
  int rank, const Int *n, const Int *inembed, Int istride, Int idist, const Int *onembed, \
      Int ostride, Int odist, int type, Int batch
#define MANY_ARGUMENTS rank, n, inembed, istride, idist, onembed, ostride, odist, type, batch

#define DEFINE_DESCRIBE_MANY(name, Int)                                                        \
  static struct fft name(MANY_PARAMETERS(Int)) {                                               \
    struct fft fft = {type,                                                                    \
                      rank,                                                                    \
                      {0},                                                                     \
                      batch,                                                                   \
                      inembed && onembed,                                                      \
                      !n,                                                                      \
                      {{0}, istride, idist},                                                   \
                      {{0}, ostride, odist}};                                                  \
    for (int axis = 0; n && axis < rank && axis < MAX_FFT_RANK; axis++) {                      \
      fft.sizes[axis] = n[axis];                                                               \
      if (fft.has_layouts)                                                                     \
        fft.input.embedding[axis] = inembed[axis], fft.output.embedding[axis] = onembed[axis]; \
    }                                                                                          \
    return fft;                                                                                \
  }

DEFINE_DESCRIBE_MANY(describe_many, int)
DEFINE_DESCRIBE_MANY(describe_many_64, long long)

#define DEFINE_HANDLE_PLANS(Suffix, fft, ...)                                \
  LIBRARY_API cufftMakePlan##Suffix(int handle, __VA_ARGS__, size_t *size) { \
    return get_work_size(__func__, &handle, true, fft, size);                \
  }                                                                          \
  LIBRARY_API cufftGetSize##Suffix(int handle, __VA_ARGS__, size_t *size) {  \
    return get_work_size(__func__, &handle, false, fft, size);               \
  }
#define DEFINE_PLANS(Suffix, fft, ...)                           \
  DEFINE_HANDLE_PLANS(Suffix, fft, __VA_ARGS__)                  \
  LIBRARY_API cufftPlan##Suffix(int *handle, __VA_ARGS__) {      \
    return create_made_plan(__func__, handle, fft);              \
  }                                                              \
  LIBRARY_API cufftEstimate##Suffix(__VA_ARGS__, size_t *size) { \
    return get_work_size(__func__, NULL, false, fft, size);      \
  }

DEFINE_PLANS(1d, ((struct fft){type, 1, {nx}, batch}), int nx, int type, int batch)
DEFINE_PLANS(2d, ((struct fft){type, 2, {nx, ny}, 1}), int nx, int ny, int type)
DEFINE_PLANS(3d, ((struct fft){type, 3, {nx, ny, nz}, 1}), int nx, int ny, int nz, int type)
DEFINE_PLANS(Many, describe_many(MANY_ARGUMENTS), MANY_PARAMETERS(int))
DEFINE_HANDLE_PLANS(Many64, describe_many_64(MANY_ARGUMENTS), MANY_PARAMETERS(long long))

LIBRARY_API cufftCreate(int *handle) {
  BEGIN_CALL(&CUFFT, __func__);
  create_plan(handle, (struct fft){0});
  return finish_call();
}

LIBRARY_API cufftDestroy(int handle) {
  BEGIN_CALL(&CUFFT, __func__);
  find_plan(handle)->is_destroyed = true;
  return finish_call();
}

LIBRARY_API cufftSetStream(int handle, void *stream) {
  BEGIN_CALL(&CUFFT, __func__);
  find_plan(handle)->stream = stream;
  return finish_call();
}

LIBRARY_API cufftGetSize(int handle, size_t *size) {
  BEGIN_CALL(&CUFFT, __func__);
  find_plan(handle);
  require(size, CUFFT_INVALID_VALUE);
  *size = 0;
  return finish_call();
}

static int check_plan(const char *name, int handle) {
  BEGIN_CALL(&CUFFT, name);
  find_plan(handle);
  return finish_call();
}

LIBRARY_API cufftSetWorkArea(int handle, void *area) { return check_plan(__func__, handle); }
LIBRARY_API cufftSetAutoAllocation(int handle, int flag) { return check_plan(__func__, handle); }

/* Returns the input or the output of `fft`, with the batch as its first axis. */
static struct operand describe_signal(const struct fft *fft, bool is_output, const void *address,
                                      enum data_type type, bool is_in_place) {
  const struct fft_layout *layout = is_output ? &fft->output : &fft->input;
  struct operand signal = {
      is_output ? "odata" : "idata", address, type, fft->rank + 1, {fft->batch_count}};
  memcpy(signal.shape + 1, fft->sizes, fft->rank * sizeof *fft->sizes);
  int64_t *last_size = &signal.shape[fft->rank], spectrum_size = *last_size / 2 + 1;
  if (is_complex_type(type) && fft->type != CUFFT_C2C && fft->type != CUFFT_Z2Z)
    *last_size = spectrum_size;
  int64_t stride = fft->has_layouts ? layout->stride : 1;
  for (int axis = fft->rank; axis; axis--) {
    bool is_padded = axis == fft->rank && is_in_place && !is_complex_type(type);
    signal.strides[axis] = stride;
    stride *= fft->has_layouts ? layout->embedding[axis - 1]
              : is_padded      ? 2 * spectrum_size
                               : signal.shape[axis];
  }
  signal.strides[0] = fft->has_layouts ? layout->distance : stride;
  return signal;
}

struct fftw_dimension {
  ptrdiff_t size, input_stride, output_stride;
};

/* `input` and `output` give the shapes and types of the dense arrays. */
static void transform_values(const struct fft *fft, struct operand input, double *input_values,
                             struct operand output, double *output_values, int direction) {
  typedef void *complex_planner(int, const void *, int, const void *, void *, void *, int,
                                unsigned);
  typedef void *real_planner(int, const void *, int, const void *, void *, void *, unsigned);
  struct fftw_dimension axes[MAX_FFT_RANK + 1];
  set_packed_strides(&input);
  set_packed_strides(&output);
  for (int axis = 0; axis <= fft->rank; axis++)
    axes[axis] = (struct fftw_dimension){axis ? fft->sizes[axis - 1] : fft->batch_count,
                                         input.strides[axis], output.strides[axis]};
  const char *real_name =
      is_complex_type(input.type) ? "fftw_plan_guru64_dft_c2r" : "fftw_plan_guru64_dft_r2c";
  void *plan =
      input.type == output.type
          ? ((complex_planner *)find_provider_call(&fftw, "fftw_plan_guru64_dft"))(
                fft->rank, axes + 1, 1, axes, input_values, output_values, direction, FFTW_ESTIMATE)
          : ((real_planner *)find_provider_call(&fftw, real_name))(
                fft->rank, axes + 1, 1, axes, input_values, output_values, FFTW_ESTIMATE);
  if (!plan) exit_unsupported(format_message("has sizes for which FFTW makes no plan"));
  ((void (*)(void *))find_provider_call(&fftw, "fftw_execute"))(plan);
  ((void (*)(void *))find_provider_call(&fftw, "fftw_destroy_plan"))(plan);
}

struct fft_job {
  struct fft fft;
  struct operand input, output;
  int direction;
};

static void compute_fft(const void *data) {
  const struct fft_job *job = data;
  int part_count = is_complex_type(job->output.type) ? 2 : 1;
  open_cursor(&job->output, true);
  double *input_values = load_operand(&job->input, is_complex_type(job->input.type) ? 2 : 1);
  double *values = allocate_buffer(count_elements(&job->output), part_count * sizeof *values);
  transform_values(&job->fft, job->input, input_values, job->output, values, job->direction);
  store_operand(&job->output, values, part_count);
}

static int execute_fft(const char *name, int handle, int type, const void *input_data,
                       enum data_type input_type, void *output_data, enum data_type output_type,
                       int direction) {
  BEGIN_CALL(&CUFFT, name);
  const struct fft_plan *plan = find_plan(handle);
  call.stream = plan->stream;
  require(plan->fft.type == type, CUFFT_INVALID_PLAN);
  require(input_data && output_data && (direction == CUFFT_FORWARD || direction == CUFFT_INVERSE),
          CUFFT_INVALID_VALUE);
  /* Real data must be aligned like complex data. */
  int alignment = 2 * get_element_size(get_real_type(input_type));
  require(((uintptr_t)input_data | (uintptr_t)output_data) % alignment == 0, CUFFT_INVALID_VALUE);
  bool is_in_place = input_data == output_data;
  const struct fft_job job = {
      plan->fft, describe_signal(&plan->fft, false, input_data, input_type, is_in_place),
      describe_signal(&plan->fft, true, output_data, output_type, is_in_place), direction};
  return submit_job(compute_fft, &job, sizeof job);
}

#define DEFINE_TRANSFORM(Kind, input_type, output_type, direction, ...)                        \
  LIBRARY_API cufftExec##Kind(int handle, void *input, void *output, ##__VA_ARGS__) {          \
    return execute_fft(__func__, handle, CUFFT_##Kind, input, input_type, output, output_type, \
                       direction);                                                             \
  }

DEFINE_TRANSFORM(C2C, CUDA_C_32F, CUDA_C_32F, direction, int direction)
DEFINE_TRANSFORM(Z2Z, CUDA_C_64F, CUDA_C_64F, direction, int direction)
DEFINE_TRANSFORM(R2C, CUDA_R_32F, CUDA_C_32F, CUFFT_FORWARD)
DEFINE_TRANSFORM(D2Z, CUDA_R_64F, CUDA_C_64F, CUFFT_FORWARD)
DEFINE_TRANSFORM(C2R, CUDA_C_32F, CUDA_R_32F, CUFFT_INVERSE)
DEFINE_TRANSFORM(Z2D, CUDA_C_64F, CUDA_R_64F, CUFFT_INVERSE)
