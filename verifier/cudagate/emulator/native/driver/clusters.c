/* The cluster dimensions of a kernel and of a launch. */

#define MAX_PORTABLE_CLUSTER_SIZE 8

/* Only data-center GPUs have clusters above the portable size. */
static unsigned get_max_cluster_size(CUfunction function) {
  if (machine.arch < 90) return 1;
  bool is_large = function->allows_non_portable_cluster && machine.arch < 110;
  return get_minimum(is_large ? MAX_CLUSTER_SIZE : MAX_PORTABLE_CLUSTER_SIZE,
                     function->kernel->max_cluster_size ?: MAX_CLUSTER_SIZE);
}

/* Sets `launch->cluster` to the dimensions that the kernel requires, if it has none. */
static CUresult resolve_cluster(struct launch *launch, CUfunction function) {
  uint32_t *cluster = launch->cluster;
  const uint32_t *required = function->required_cluster, *grid = launch->grid;
  if (!cluster[0] && !cluster[1] && !cluster[2]) {
    if (!required[0] && !function->kernel->requires_cluster) return CUDA_SUCCESS;
    memcpy(cluster, required, sizeof launch->cluster);
  }
  if (required[0] && memcmp(cluster, required, sizeof launch->cluster))
    return REPORT_FAULT(KIND_LAUNCH_RESOURCES, CUDA_ERROR_INVALID_CLUSTER_SIZE, function->site,
                        "the cluster is (%u,%u,%u), and the kernel requires (%u,%u,%u)", cluster[0],
                        cluster[1], cluster[2], required[0], required[1], required[2]);
  double size = (double)cluster[0] * cluster[1] * cluster[2];
  if (!size || size > get_max_cluster_size(function))
    return REPORT_FAULT(KIND_LAUNCH_RESOURCES, CUDA_ERROR_INVALID_CLUSTER_SIZE, function->site,
                        "the cluster is (%u,%u,%u), and the kernel needs one of 1 to %u blocks",
                        cluster[0], cluster[1], cluster[2], get_max_cluster_size(function));
  if (grid[0] % cluster[0] || grid[1] % cluster[1] || grid[2] % cluster[2])
    return REPORT_FAULT(KIND_LAUNCH_RESOURCES, CUDA_ERROR_INVALID_CLUSTER_SIZE, function->site,
                        "the grid (%u,%u,%u) is not a multiple of the cluster (%u,%u,%u)", grid[0],
                        grid[1], grid[2], cluster[0], cluster[1], cluster[2]);
  return CUDA_SUCCESS;
}

static CUresult count_resident_config_blocks(int *count, CUfunction function,
                                             const CUlaunchConfig *config) {
  if (!config) return CUDA_ERROR_INVALID_VALUE;
  return cuOccupancyMaxActiveBlocksPerMultiprocessor(
      count, function, config->blockDimX * config->blockDimY * config->blockDimZ,
      config->sharedMemBytes);
}

API cuOccupancyMaxPotentialClusterSize(int *size, CUfunction function,
                                       const CUlaunchConfig *config) {
  REQUIRE_KERNEL(function);
  const uint32_t *required = function->required_cluster;
  const unsigned required_size = required[0] * required[1] * required[2];
  int block_count;
  return count_resident_config_blocks(&block_count, function, config)
             ?: SET_OUTPUT(size, block_count ? required_size ?: get_max_cluster_size(function) : 0);
}

API cuOccupancyMaxActiveClusters(int *count, CUfunction function, const CUlaunchConfig *config) {
  REQUIRE_KERNEL(function);
  struct launch launch = {0};
  int block_count;
  CUresult result = count_resident_config_blocks(&block_count, function, config)
                        ?: apply_launch_attributes(&launch, config->attrs, config->numAttrs)
                        ?: resolve_cluster(&launch, function);
  if (result) return result;
  int size = launch.cluster[0] * launch.cluster[1] * launch.cluster[2];
  if (!size) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  return SET_OUTPUT(count, block_count * get_multiprocessor_count(machine.arch) / size);
}
