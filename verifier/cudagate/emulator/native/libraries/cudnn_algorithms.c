/* The calls that choose a convolution's algorithm. None needs a workspace on the emulator. */

struct algorithm_performance {
  int algorithm, status;
  float time;
  size_t workspace_size;
  int determinism, math_type, reserved[3];
};

/* Algorithm 1 is general and deterministic in each direction. */
#define PREFERRED_ALGORITHM 1

/* Lists the algorithms that accept the convolution, and then the others. */
static int list_algorithms(const char *name, struct cudnn_handle *handle,
                           struct convolution_arguments arguments, int capacity, int *count,
                           struct algorithm_performance *results) {
  BEGIN_CALL(&CUDNN, name);
  use_cudnn_handle(handle);
  struct convolution convolution = read_convolution(arguments);
  require(capacity > 0 && count && results, CUDNN_STATUS_BAD_PARAM);
  const struct algorithm_table *table = &algorithm_tables[arguments.direction];
  *count = 0;
  for (int index = 0; index < 2 * table->count && *count < capacity; index++) {
    int algorithm = (index + PREFERRED_ALGORITHM) % table->count;
    int status = get_algorithm_status(&convolution, algorithm);
    if (!status != (index < table->count)) continue;
    bool uses_atomics = arguments.direction != FORWARD && table->kinds[algorithm] == GENERAL &&
                        algorithm != PREFERRED_ALGORITHM;
    results[*count] = (struct algorithm_performance){
        algorithm, convert_cudnn_status(status),           status ? -1 : *count + 1,
        0,         uses_atomics ? 0 : CUDNN_DETERMINISTIC, convolution.math_type};
    ++*count;
  }
  return finish_call();
}

static int get_preferred_algorithm(const char *name, struct cudnn_handle *handle,
                                   struct convolution_arguments arguments, int *algorithm) {
  BEGIN_CALL(&CUDNN, name);
  use_cudnn_handle(handle);
  read_convolution(arguments);
  require(algorithm, CUDNN_STATUS_BAD_PARAM);
  *algorithm = PREFERRED_ALGORITHM;
  return finish_call();
}

static int get_workspace_size(const char *name, struct cudnn_handle *handle,
                              struct convolution_arguments arguments, int algorithm, size_t *size) {
  BEGIN_CALL(&CUDNN, name);
  use_cudnn_handle(handle);
  struct convolution convolution = read_convolution(arguments);
  require(size, CUDNN_STATUS_BAD_PARAM);
  require_algorithm(&convolution, algorithm);
  *size = 0;
  return finish_call();
}

static int get_algorithm_count(const char *name, struct cudnn_handle *handle,
                               enum direction direction, int *count) {
  BEGIN_CALL(&CUDNN, name);
  use_cudnn_handle(handle);
  require(count, CUDNN_STATUS_BAD_PARAM);
  *count = algorithm_tables[direction].count;
  return finish_call();
}

#define DESCRIPTORS(first, second, output)                                                      \
  struct cudnn_handle *handle, const void *first##_descriptor, const void *second##_descriptor, \
      const void *descriptor, const void *output##_descriptor
#define RESULTS int capacity, int *count, struct algorithm_performance *results
#define LIST_ALGORITHMS(direction) \
  list_algorithms(__func__, handle, CONVOLUTION_ARGUMENTS(direction), capacity, count, results)

#define DEFINE_ALGORITHM_CALLS(Name, direction, first, second, output)                             \
  LIBRARY_API cudnnGetConvolution##Name##AlgorithmMaxCount(struct cudnn_handle *handle,            \
                                                           int *count) {                           \
    return get_algorithm_count(__func__, handle, direction, count);                                \
  }                                                                                                \
  LIBRARY_API cudnnGetConvolution##Name##Algorithm(DESCRIPTORS(first, second, output),             \
                                                   int preference, size_t limit, int *result) {    \
    return get_preferred_algorithm(__func__, handle, CONVOLUTION_ARGUMENTS(direction), result);    \
  }                                                                                                \
  LIBRARY_API cudnnGetConvolution##Name##WorkspaceSize(DESCRIPTORS(first, second, output),         \
                                                       int algorithm, size_t *size) {              \
    return get_workspace_size(__func__, handle, CONVOLUTION_ARGUMENTS(direction), algorithm,       \
                              size);                                                               \
  }                                                                                                \
  LIBRARY_API cudnnGetConvolution##Name##Algorithm_v7(DESCRIPTORS(first, second, output),          \
                                                      RESULTS) {                                   \
    return LIST_ALGORITHMS(direction);                                                             \
  }                                                                                                \
  LIBRARY_API cudnnFindConvolution##Name##Algorithm(DESCRIPTORS(first, second, output), RESULTS) { \
    return LIST_ALGORITHMS(direction);                                                             \
  }                                                                                                \
  LIBRARY_API cudnnFindConvolution##Name##AlgorithmEx(                                             \
      struct cudnn_handle *handle, const void *first##_descriptor, const void *first,              \
      const void *second##_descriptor, const void *second, const void *descriptor,                 \
      const void *output##_descriptor, void *output, RESULTS, void *workspace, size_t size) {      \
    return LIST_ALGORITHMS(direction);                                                             \
  }

DEFINE_ALGORITHM_CALLS(Forward, FORWARD, x, w, y)
DEFINE_ALGORITHM_CALLS(BackwardData, BACKWARD_DATA, w, y, x)
DEFINE_ALGORITHM_CALLS(BackwardFilter, BACKWARD_FILTER, x, y, w)
