// Tensor cores, mbarriers, bulk copies, grid barriers and the heap. Needs sm_90.
#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <mma.h>

#include <cuda/barrier>
#include <cuda/pipeline>
#define KERNEL extern "C" __global__ void
using namespace nvcuda::wmma;
using block_barrier = cuda::barrier<cuda::thread_scope_block>;

// `a` is in row-major order, `b` in column-major order, and all strides are 32 elements.
template <int m, int n, int k, class Element, class Factor, class Sum>
__device__ void multiply(const float *a, const float *b, float *c) {
  __shared__ __align__(32) Element left[1024], right[1024];
  __shared__ __align__(32) Sum sums[1024];
  for (int i = threadIdx.x; i < 1024; i += 32) left[i] = a[i], right[i] = b[i], sums[i] = c[i];
  __syncwarp();
  fragment<matrix_a, m, n, k, Factor, row_major> x;
  fragment<matrix_b, m, n, k, Factor, col_major> y;
  fragment<accumulator, m, n, k, Sum> z;
  load_matrix_sync(x, left, 32);
  load_matrix_sync(y, right, 32);
  load_matrix_sync(z, sums, 32, mem_row_major);
  mma_sync(z, x, y, z);
  store_matrix_sync(sums, z, 32, mem_row_major);
  __syncwarp();
  for (int i = threadIdx.x; i < 1024; i += 32) c[i] = sums[i];
}

#define PRODUCT(name, m, n, k, ...)                             \
  KERNEL name##_##m##_##n##_##k(float *a, float *b, float *c) { \
    multiply<m, n, k, __VA_ARGS__>(a, b, c);                    \
  }
PRODUCT(half, 16, 16, 16, half, half, float)
PRODUCT(half, 32, 8, 16, half, half, half)
PRODUCT(bfloat, 8, 32, 16, __nv_bfloat16, __nv_bfloat16, float)
PRODUCT(tf32, 16, 16, 8, float, precision::tf32, float)
PRODUCT(int8, 32, 8, 16, signed char, signed char, int)
PRODUCT(double, 8, 8, 4, double, double, double)

// Each of these reverses 128 integers, and omits its wait if `is_faulty`.
KERNEL reverse_with_barrier(int *data, int is_faulty) {
  __shared__ int tile[128];
  __shared__ block_barrier barrier;
  if (!threadIdx.x) init(&barrier, 128);
  __syncthreads();
  for (int round = 0; round < 3; round++) {
    tile[threadIdx.x] = data[threadIdx.x];
    auto token = barrier.arrive();
    if (!is_faulty) barrier.wait(std::move(token));
    data[threadIdx.x] = tile[127 - threadIdx.x];
    is_faulty ? __syncthreads() : barrier.arrive_and_wait();
  }
}

template <int alignment>
__device__ void reverse_with_copy(int *data, int is_faulty) {
  __shared__ __align__(16) int tile[128];
  __shared__ block_barrier barrier;
  if (!threadIdx.x) init(&barrier, 128);
  __syncthreads();
  if (threadIdx.x == 100)
    cuda::memcpy_async(tile, data, cuda::aligned_size_t<alignment>(512), barrier);
  auto token = barrier.arrive();
  if (!is_faulty) barrier.wait(std::move(token));
  data[threadIdx.x] = tile[127 - threadIdx.x];
}
KERNEL reverse_with_small_copies(int *data, int is_faulty) {
  reverse_with_copy<4>(data, is_faulty);
}
KERNEL reverse_with_bulk_copy(int *data, int is_faulty) { reverse_with_copy<16>(data, is_faulty); }

KERNEL reverse_across_blocks(int* data, int is_faulty) {
  auto grid = cooperative_groups::this_grid();
  for (int round = 0; round < 3; round++) {
    int value = data[127 - grid.thread_rank()];
    if (!is_faulty) grid.sync();
    data[grid.thread_rank()] = value;
    grid.sync();
  }
}

KERNEL use_heap(int *data, int size, int index, int free_count) {
  volatile int *block = (int *)malloc(size);
  if (!block) return;
  block[index] = threadIdx.x + 1;
  data[threadIdx.x] = block[index];
  while (free_count--) free((void *)block);
}
