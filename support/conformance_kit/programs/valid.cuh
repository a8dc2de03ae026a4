// Valid programs.
#pragma once
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda_fp16.h>
#include <mma.h>
#include <thrust/device_vector.h>
#include <thrust/scan.h>
#include <thrust/sort.h>
#include <cub/cub.cuh>
#include <cuda/barrier>
#include <cuda/pipeline>

#include "harness.cuh"

namespace cg = cooperative_groups;

KERNEL_CASE(ok_shared_reverse, 4, 256) {
  __shared__ int shared[256];
  shared[thread] = data[index];
  __syncthreads();
  data[index] = shared[255 - thread];
}

KERNEL_CASE(ok_syncwarp_reduce, 4, 32) {
  __shared__ int shared[32];
  shared[thread] = data[index];
  __syncwarp();
  for (int offset = 16; offset; offset /= 2) {
    int value = thread < offset ? shared[thread] + shared[thread + offset] : 0;
    __syncwarp();
    if (thread < offset) shared[thread] = value;
    __syncwarp();
  }
  data[index] = shared[0];
}

KERNEL_CASE(ok_atomic_histogram, 8, 256) { atomicAdd(&data[4000 + data[index] % 16], 1); }

KERNEL_CASE(ok_same_value_stores, 8, 256) { data[4095] = 1; }

KERNEL_CASE(ok_early_exit_barrier, 1, 128) {
  __shared__ int shared[128];
  if (thread >= 64) return;
  shared[thread] = data[thread];
  __syncthreads();
  data[thread] = shared[63 - thread];
}

KERNEL_CASE(ok_threadfence_last_block, 8, 32) {
  if (!thread) {
    data[100 + blockIdx.x] = blockIdx.x;
    __threadfence();
    if (atomicAdd(&data[0], 1) == 7) {
      int sum = 0;
      for (int i = 0; i < 8; i++) sum += ((volatile int *)data)[100 + i];
      data[1] = sum;
    }
  }
}

KERNEL_CASE(ok_spin_lock, 4, 64) {
  while (atomicCAS(&data[0], 0, 1)) {
  }
  __threadfence();
  ((volatile int *)data)[1]++;
  __threadfence();
  atomicExch(&data[0], 0);
}

KERNEL_CASE(ok_wait_for_later_warp, 1, 64) {
  __shared__ int flag;
  if (!thread) flag = 0;
  __syncthreads();
  if (thread == 32) atomicExch(&flag, 1);
  if (!thread) {
    while (!atomicAdd(&flag, 0)) {
    }
    data[0] = 7;
  }
}

KERNEL_CASE(ok_cub_block_scan, 4, 128) {
  using Scan = cub::BlockScan<int, 128>;
  __shared__ Scan::TempStorage shared;
  int value = data[index];
  Scan(shared).ExclusiveSum(value, value);
  data[index] = value;
}

KERNEL_CASE(ok_cg_reduce, 4, 128) {
  auto tile = cg::tiled_partition<16>(cg::this_thread_block());
  data[index] = cg::reduce(tile, data[index], cg::plus<int>());
}

KERNEL_CASE(ok_coalesced_threads, 1, 64) {
  if (thread % 3 == 0) {
    auto group = cg::coalesced_threads();
    data[thread] = group.thread_rank();
  }
}

KERNEL_CASE(ok_device_malloc, 1, 32) {
  int *buffer = (int *)malloc(64);
  ((volatile int *)buffer)[3] = thread;
  data[thread] = ((volatile int *)buffer)[3] * 2;
  free(buffer);
}

KERNEL_CASE(ok_clock, 1, 32) {
  long long start = clock64();
  data[thread] = clock64() >= start;
}

KERNEL_CASE(ok_simd_intrinsics, 1, 256) {
  data[thread] =
      (__vsubss4(data[thread] * 0x01030507, 0x20202020) ^ __vcmpgtu2(data[thread], 40)) & 0xffff;
}

KERNEL_CASE(ok_math_library, 4, 256) {
  float x = data[index] * 0.37f + 0.1f;
  data[index] = __float2int_rn(
      100 * (sinf(x) + logf(x) + erff(x) + powf(x, 0.3f) + (float)lgamma((double)x)));
}

KERNEL_CASE(ok_mbarrier, 1, 128) {
  __shared__ int shared[128];
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  if (!thread) init(&barrier, 128);
  __syncthreads();
  shared[thread] = data[thread];
  barrier.arrive_and_wait();
  data[thread] = shared[127 - thread];
}

KERNEL_CASE(ok_memcpy_async, 1, 128) {
  __shared__ int shared[128];
  auto pipe = cuda::make_pipeline();
  pipe.producer_acquire();
  cuda::memcpy_async(&shared[thread], &data[thread], cuda::aligned_size_t<4>(4), pipe);
  pipe.producer_commit();
  pipe.consumer_wait();
  __syncthreads();
  data[thread] = shared[127 - thread];
}

KERNEL_CASE(ok_wmma, 1, 32) {
  using namespace nvcuda::wmma;
  __shared__ __align__(32) half a[256];
  __shared__ __align__(32) float c[256];
  for (int i = thread; i < 256; i += 32) a[i] = data[i] % 7;
  __syncwarp();
  fragment<matrix_a, 16, 16, 16, half, row_major> x;
  fragment<matrix_b, 16, 16, 16, half, col_major> y;
  fragment<accumulator, 16, 16, 16, float> z;
  fill_fragment(z, 0.f);
  load_matrix_sync(x, a, 16);
  load_matrix_sync(y, a, 16);
  mma_sync(z, x, y, z);
  store_matrix_sync(c, z, 16, mem_row_major);
  __syncwarp();
  for (int i = thread; i < 256; i += 32) data[i] = c[i];
}

__device__ __noinline__ int twice(int x) { return 2 * x; }

__device__ __noinline__ int square(int x) { return x * x; }

__device__ int (*operations[2])(int) = {twice, square};

KERNEL_CASE(ok_function_pointer, 1, 64) {
  data[thread] = operations[data[thread] & 1](data[thread]);
}

__global__ void synchronize_grid(int *data) {
  int index = blockIdx.x * blockDim.x + threadIdx.x, value = data[255 - index];
  cg::this_grid().sync();
  data[index] = value;
}

CASE(ok_grid_sync) {
  int *data = upload_sequence(256);
  void *args[] = {&data};
  SHOW(cudaLaunchCooperativeKernel((void *)synchronize_grid, 4, 64, args));
  print_checksum(data, 256);
}

__global__ void __cluster_dims__(2, 1, 1) swap_in_cluster(int *data) {
  __shared__ int shared[32];
  auto cluster = cg::this_cluster();
  shared[threadIdx.x] = data[blockIdx.x * 32 + threadIdx.x];
  cluster.sync();
  data[blockIdx.x * 32 + threadIdx.x] =
      cluster.map_shared_rank(shared, cluster.block_rank() ^ 1)[threadIdx.x];
  cluster.sync();
}

CASE(ok_cluster) {
  int *data = upload_sequence(128);
  swap_in_cluster<<<4, 32>>>(data);
  print_checksum(data, 128);
}

__global__ void sample_texture(cudaTextureObject_t texture, float *data) {
  data[threadIdx.x] = tex2D<float>(texture, threadIdx.x * 0.25f, threadIdx.x * 0.125f);
}

CASE(ok_texture_2d) {
  float *data = upload_sequence<float>(256);
  cudaArray_t array;
  auto format = cudaCreateChannelDesc<float>();
  SHOW(cudaMallocArray(&array, &format, 16, 16));
  cudaMemcpy2DToArray(array, 0, 0, data, 64, 64, 16, cudaMemcpyDeviceToDevice);
  cudaResourceDesc resource{};
  resource.resType = cudaResourceTypeArray;
  resource.res.array.array = array;
  cudaTextureDesc sampler{};
  sampler.filterMode = cudaFilterModeLinear;
  sampler.addressMode[0] = sampler.addressMode[1] = cudaAddressModeClamp;
  cudaTextureObject_t texture = 0;
  cudaCreateTextureObject(&texture, &resource, &sampler, nullptr);
  sample_texture<<<1, 64>>>(texture, data);
  print_checksum(data, 64);
}

CASE(ok_thrust_sort_scan) {
  int *data = upload_sequence(100000);
  thrust::device_ptr<int> pointer(data);
  thrust::sort(pointer, pointer + 100000);
  thrust::inclusive_scan(pointer, pointer + 100000, pointer);
  print_checksum(data, 100000);
}

CASE(ok_graph_capture) {
  int *data = upload_sequence(64);
  cudaStream_t stream;
  cudaStreamCreate(&stream);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  SHOW(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  increment<<<1, 64, 0, stream>>>(data);
  cudaStreamEndCapture(stream, &graph);
  cudaGraphInstantiate(&executable, graph);
  for (int i = 0; i < 3; i++) cudaGraphLaunch(executable, stream);
  print_checksum(data, 64);
}

CASE(ok_stream_event) {
  int *data = upload_sequence(64);
  cudaDeviceSynchronize();
  cudaStream_t producer, consumer;
  cudaEvent_t event;
  cudaStreamCreateWithFlags(&producer, cudaStreamNonBlocking);
  cudaStreamCreateWithFlags(&consumer, cudaStreamNonBlocking);
  cudaEventCreate(&event);
  increment<<<1, 64, 0, producer>>>(data);
  cudaEventRecord(event, producer);
  cudaStreamWaitEvent(consumer, event);
  increment<<<1, 64, 0, consumer>>>(data);
  print_checksum(data, 64);
}

CASE(ok_memory_pool) {
  cudaMemPool_t pool = nullptr;
  SHOW(cudaDeviceGetDefaultMemPool(&pool, 0));
  int *data = nullptr;
  cudaMallocFromPoolAsync(&data, 256, pool, 0);
  cudaMemsetAsync(data, 0, 256);
  increment<<<1, 64>>>(data);
  print_checksum(data, 64);
}

CASE(ok_memcpy_2d) {
  int *data = upload_sequence(256), *buffer;
  size_t pitch;
  cudaMallocPitch(&buffer, &pitch, 40, 8);
  printf("pitch=%zu ", pitch);
  cudaMemcpy2D(buffer, pitch, data, 64, 40, 8, cudaMemcpyDeviceToDevice);
  cudaMemcpy2D(data, 40, buffer, pitch, 40, 8, cudaMemcpyDeviceToDevice);
  print_checksum(data, 256);
}

CASE(ok_host_function) {
  int count = 0;
  SHOW(cudaLaunchHostFunc(0, [](void *c) { ++*(int *)c; }, &count));
  finish_launch();
  printf("count=%d ", count);
}

CASE(ok_two_devices_query) {
  int peer = 0;
  SHOW(cudaDeviceCanAccessPeer(&peer, 0, 0));
}
