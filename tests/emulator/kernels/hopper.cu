// Clusters, tensor copies and wgmma. Needs sm_90a. `fault` selects one mistake in each kernel.
#include <cooperative_groups.h>
#include <cuda.h>
#include <cuda_fp16.h>

#define KERNEL extern "C" __global__ void
#define CLUSTER_KERNEL(...) extern "C" __global__ void __cluster_dims__(__VA_ARGS__)

namespace cg = cooperative_groups;

enum Fault { NONE, NO_FIRST_WAIT, NO_LAST_WAIT, WRONG_SIZE };

__device__ unsigned get_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

__device__ void initialize_barrier(uint64_t *barrier) {
  if (!threadIdx.x) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(get_address(barrier)));
  asm volatile("fence.proxy.async;" ::: "memory");
}

__device__ void expect_bytes(uint64_t *barrier, int size) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(get_address(barrier)),
               "r"(size));
}

__device__ void wait_for_barrier(uint64_t *barrier) {
  asm volatile("{ .reg .pred p; retry: mbarrier.try_wait.parity.shared.b64 p, [%0], 0;"
               "@!p bra retry; }" ::"r"(get_address(barrier))
               : "memory");
}

__device__ void load_box(void *tile, const CUtensorMap *map, int x, int y, uint64_t *barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];" ::"r"(get_address(tile)),
               "l"(map), "r"(x), "r"(y), "r"(get_address(barrier))
               : "memory");
}

CLUSTER_KERNEL(2, 2, 1) report_cluster(int *output) {
  auto cluster = cg::this_cluster();
  int *row = output + (blockIdx.y * gridDim.x + blockIdx.x) * 6;
  __shared__ int variable;
  row[0] = cluster.block_rank();
  row[1] = cluster.num_blocks();
  row[2] = cg::this_grid().cluster_rank();
  row[3] = cg::this_grid().num_clusters();
  row[4] = cluster.query_shared_rank(cluster.map_shared_rank(&variable, 3));
  row[5] = __clusterDimIsSpecified();
}

// Rank 0 runs first, so the order in which threads run hides both mistakes.
CLUSTER_KERNEL(2, 1, 1) read_first_block(int *data, Fault fault) {
  __shared__ int values[64];
  auto cluster = cg::this_cluster();
  cluster.sync();
  values[threadIdx.x] = data[blockIdx.x * 64 + threadIdx.x];
  if (fault != NO_FIRST_WAIT) cluster.sync();
  data[blockIdx.x * 64 + threadIdx.x] = cluster.map_shared_rank(values, 0)[63 - threadIdx.x];
  if (fault != NO_LAST_WAIT) cluster.sync();
}

CLUSTER_KERNEL(2, 1, 1) add_in_last_block(int *total, Fault fault) {
  __shared__ int counter;
  auto cluster = cg::this_cluster();
  counter = 0;
  cluster.sync();
  atomicAdd(cluster.map_shared_rank(&counter, 1), 1);
  if (fault == NO_LAST_WAIT) return;
  cluster.sync();
  if (!threadIdx.x) atomicAdd(total, counter);
}

CLUSTER_KERNEL(4, 1, 1) multicast(const int *input, int *output) {
  __shared__ alignas(16) int values[32];
  __shared__ uint64_t barrier;
  initialize_barrier(&barrier);
  cg::this_cluster().sync();
  if (!threadIdx.x) expect_bytes(&barrier, sizeof values);
  if (!threadIdx.x && blockIdx.x == 2)
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1], 128, [%2], 15;" ::"r"(get_address(values)),
                 "l"(input), "r"(get_address(&barrier)));
  wait_for_barrier(&barrier);
  output[blockIdx.x * 32 + threadIdx.x] = values[threadIdx.x];
  cg::this_cluster().sync();
}

CLUSTER_KERNEL(2, 1, 1) send_to_peer(int *output) {
  __shared__ int values[32];
  __shared__ uint64_t barrier;
  auto cluster = cg::this_cluster();
  initialize_barrier(&barrier);
  cluster.sync();
  if (!threadIdx.x) expect_bytes(&barrier, sizeof values);
  asm volatile("st.async.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"l"(
                   cluster.map_shared_rank(values + threadIdx.x, blockIdx.x ^ 1)),
               "r"(blockIdx.x * 32 + threadIdx.x),
               "l"(cluster.map_shared_rank(&barrier, blockIdx.x ^ 1)));
  wait_for_barrier(&barrier);
  output[blockIdx.x * 32 + threadIdx.x] = values[threadIdx.x];
  cluster.sync();
}

// Copies a box of 8 rows, with `size` bytes in all, to `output` as it lies in shared memory.
KERNEL dump_box(const __grid_constant__ CUtensorMap map, int *output, int x, int y, int size,
                Fault fault) {
  __shared__ alignas(1024) int tile[256];
  __shared__ uint64_t barrier;
  initialize_barrier(&barrier);
  __syncthreads();
  if (!threadIdx.x) {
    expect_bytes(&barrier, size + 16 * (fault == WRONG_SIZE));
    load_box(tile, &map, x, y, &barrier);
  }
  __syncthreads();
  if (fault != NO_FIRST_WAIT) wait_for_barrier(&barrier);
  for (int index = threadIdx.x; index < size / 4; index += blockDim.x)
    output[index] = tile[index] + 1;
}

// Stores a box of 8 × 8 elements, and then adds it to the same elements.
KERNEL store_box_twice(const __grid_constant__ CUtensorMap map, int x, int y, Fault fault) {
  __shared__ alignas(128) int tile[64];
  for (int round = 0; round < 2; round++) {
    tile[threadIdx.x] = threadIdx.x + 100 * round;
    asm volatile("fence.proxy.async;" ::: "memory");
    __syncthreads();
    if (!threadIdx.x) {
#define OPERANDS " [%0, {%1, %2}], [%3];" ::"l"(&map), "r"(x), "r"(y), "r"(get_address(tile))
      if (round)
        asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group" OPERANDS);
      else
        asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group" OPERANDS);
      asm volatile("cp.async.bulk.commit_group;");
      if (round || fault != NO_FIRST_WAIT) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    }
    __syncthreads();
  }
}

// `map` describes another tensor. A copy of it is changed to describe `input`, with 3 rows.
KERNEL replace_fields(const __grid_constant__ CUtensorMap map, CUtensorMap *copy, const int *input,
                      int *output) {
  __shared__ alignas(128) int shared_map[32], tile[64];
  __shared__ uint64_t barrier;
  shared_map[threadIdx.x] = ((const int *)&map)[threadIdx.x];
  initialize_barrier(&barrier);
  __syncwarp();
  if (!threadIdx.x)
    asm volatile("tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%0], %1;"
                 "tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [%0], 1, 3;" ::"r"(
                     get_address(shared_map)),
                 "l"(input)
                 : "memory");
  __syncwarp();
  asm volatile("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu"
               ".sync.aligned [%0], [%1], 128;"
               "fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(copy),
               "r"(get_address(shared_map))
               : "memory");
  if (!threadIdx.x) {
    expect_bytes(&barrier, sizeof tile);
    load_box(tile, copy, 0, 0, &barrier);
  }
  wait_for_barrier(&barrier);
  for (int index = threadIdx.x; index < 64; index += 32) output[index] = tile[index];
}

__device__ uint64_t describe_matrix(const void *start, int span, int leading, int stride) {
  uint64_t mode = span == 128 ? 1 : span == 64 ? 2 : 3;
  return (get_address(start) & 0x3ffff) >> 4 | leading >> 4 << 16 | (uint64_t)stride >> 4 << 32 |
         mode << 62;
}

// D = A × Bᵀ, for A of 64 × 16 and B of 16 × 16. Each box row is `span` bytes, the swizzle's size.
// With `IS_TRANSPOSED`, the second map holds Bᵀ and the product is negated.
template <int IS_TRANSPOSED>
__device__ void multiply(const CUtensorMap *a_map, const CUtensorMap *b_map, float *output,
                         int span, Fault fault) {
  __shared__ alignas(1024) half a[64 * 64], b[16 * 64];
  __shared__ uint64_t barrier;
  initialize_barrier(&barrier);
  __syncthreads();
  if (!threadIdx.x) {
    expect_bytes(&barrier, 80 * span);
    load_box(a, a_map, 0, 0, &barrier);
    load_box(b, b_map, 0, 0, &barrier);
  }
  wait_for_barrier(&barrier);
  float d[8] = {};
  asm volatile("wgmma.fence.sync.aligned;"
               "wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16"
               " {%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9, 0, 1, %10, 0, %11;"
               "wgmma.commit_group.sync.aligned;"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]),
                 "+f"(d[6]), "+f"(d[7])
               : "l"(describe_matrix(a, span, 16, 8 * span)),
                 "l"(describe_matrix(b, span, 16, 8 * span)), "n"(IS_TRANSPOSED ? -1 : 1),
                 "n"(IS_TRANSPOSED)
               : "memory");
  if (fault == NO_LAST_WAIT) {
    __syncthreads();
    b[threadIdx.x] = 9;
    __syncthreads();
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  b[threadIdx.x] = 9; // no warp of the warpgroup reads it any more
  int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  for (int index = 0; index < 8; index++)
    output[(row + index / 2 % 2 * 8) * 16 + column + index / 4 * 8 + index % 2] = d[index];
}

#define MULTIPLY_KERNEL(name, is_transposed)                                                     \
  KERNEL name(const __grid_constant__ CUtensorMap a, const __grid_constant__ CUtensorMap b,      \
              float *output, int span, Fault fault) {                                            \
    multiply<is_transposed>(&a, &b, output, span, fault);                                        \
  }
MULTIPLY_KERNEL(multiply_plain, 0)
MULTIPLY_KERNEL(multiply_transposed, 1)
