// Programs that each have one bug.
#pragma once
#include <cassert>

#include "harness.cuh"

KERNEL_CASE(bug_missing_barrier_read_earlier, 4, 256) {
  __shared__ int shared[256];
  shared[thread] = data[index];
  data[index] = thread >= 32 ? ((volatile int *)shared)[thread - 32] : 0;
}

KERNEL_CASE(bug_missing_barrier_broadcast, 4, 256) {
  __shared__ int shared;
  if (!thread) shared = data[blockIdx.x + 2000];
  data[index] = *(volatile int *)&shared;
}

KERNEL_CASE(bug_missing_barrier_reuse, 1, 256) {
  __shared__ volatile int shared[256];
  shared[thread] = data[thread];
  __syncthreads();
  int value = shared[min(thread + 32, 255)];
  shared[thread] = 0;
  data[thread] = value;
}

KERNEL_CASE(bug_warp_synchronous, 1, 32) {
  __shared__ volatile int shared[64];
  shared[thread] = data[thread];
  shared[thread + 32] = 0;
  __syncthreads();
  for (int offset = 16; offset; offset /= 2) shared[thread] += shared[thread + offset];
  data[thread] = shared[0];
}

KERNEL_CASE(bug_nonatomic_shared_counter, 1, 256) {
  __shared__ int shared;
  if (!thread) shared = 0;
  __syncthreads();
  shared += 1;
  __syncthreads();
  data[thread] = shared;
}

KERNEL_CASE(bug_nonatomic_global_counter, 8, 256) { data[0] += 1; }

KERNEL_CASE(bug_interblock_dependency, 16, 32) {
  if (!thread && blockIdx.x) data[blockIdx.x] += data[blockIdx.x - 1];
}

KERNEL_CASE(bug_uninitialized_shared, 1, 64) {
  __shared__ volatile int shared[64];
  if (thread < 32) shared[thread] = 1;
  __syncthreads();
  data[thread] = max(shared[thread], 0) & 0;
}

KERNEL_CASE(bug_global_overrun, 1, 32) { data[4065 + thread] = 1; }

KERNEL_CASE(bug_shared_overrun, 1, 64) {
  __shared__ volatile int shared[63];
  shared[thread] = thread;
  __syncthreads();
  data[thread] = shared[thread % 63];
}

KERNEL_CASE(bug_misaligned, 1, 1) { *(int *)((char *)data + 1 + data[0]) = 1; }

KERNEL_CASE(bug_divergent_barrier, 1, 64) {
  if (thread % 2) {
    data[thread] = 1;
    __syncthreads();
    data[thread + 64] = 3;
  } else {
    data[thread] = 2;
  }
}

KERNEL_CASE(bug_syncwarp_mask, 1, 32) {
  if (thread < 17) {
    __syncwarp(0xffff);
    data[thread] = 1;
  }
}

KERNEL_CASE(bug_assert, 1, 1) { assert(data[0] == 5); }

CASE(bug_uninitialized_global) {
  int *data;
  cudaMalloc(&data, 256);
  increment<<<1, 64>>>(data);
  finish_launch();
}

CASE(bug_use_after_free) {
  int *data = upload_sequence(64), *keep = upload_sequence(64);
  (void)keep;
  cudaFree(data);
  increment<<<1, 64>>>(data);
  finish_launch();
}

CASE(bug_host_pointer) {
  std::vector<int> host(64);
  increment<<<1, 64>>>(host.data());
  finish_launch();
}

CASE(bug_device_pointer_on_host) {
  int *data = upload_sequence(64);
  printf("value=%d ", *(volatile int *)(data + 5));
}

__global__ void fill_slowly(int *data) {
  float x = 1;
  for (int i = 0; i < 2000000; i++) x = x * 1.0000001f + 1e-9f;
  data[threadIdx.x] = x > 0 ? 42 : 0;
}

CASE(bug_async_copy_unsynchronized) {
  int *data = upload_sequence(64), *host;
  cudaMallocHost(&host, 256);
  host[0] = -1;
  fill_slowly<<<1, 1>>>(data);
  cudaMemcpyAsync(host, data, 256, cudaMemcpyDeviceToHost);
  printf("value=%d ", *(volatile int *)host);
  finish_launch();
}

CASE(bug_wrong_stream) {
  int *data = upload_sequence(64);
  increment<<<1, 1>>>(data);
  cudaDeviceSynchronize();
  cudaStream_t stream;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  fill_slowly<<<1, 1, 0, stream>>>(data);
  increment<<<1, 1>>>(data);
  print_checksum(data, 1);
}

CASE(bug_too_many_registers) {
  use_many_registers<<<1, 1024>>>(upload_sequence<float>(4096));
  finish_launch();
}

__global__ void __launch_bounds__(128) increment_with_bounds(int *data) { data[threadIdx.x]++; }

CASE(bug_launch_bounds) {
  increment_with_bounds<<<1, 256>>>(upload_sequence(256));
  finish_launch();
}
