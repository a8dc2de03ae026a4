// Registers the cases, and defines the functions and kernels that several of them use.
#pragma once
#include <cstdio>
#include <map>
#include <string>
#include <vector>

static std::map<std::string, void (*)()> cases;

#define CASE(name)                                          \
  static void name();                                       \
  static bool name##_is_registered = (cases[#name] = name); \
  static void name()

// The block that follows is the kernel's body. `data` has 4,096 elements.
#define KERNEL_CASE(name, block_count, thread_count)                             \
  __device__ __forceinline__ void name##_body(int *data, int thread, int index); \
  __global__ void name##_kernel(int *data) {                                     \
    name##_body(data, threadIdx.x, blockIdx.x * blockDim.x + threadIdx.x);       \
  }                                                                              \
  CASE(name) {                                                                   \
    int *data = upload_sequence(4096);                                           \
    name##_kernel<<<block_count, thread_count>>>(data);                          \
    print_checksum(data, 4096);                                                  \
  }                                                                              \
  __device__ __forceinline__ void name##_body(int *data, int thread, int index)

#define SHOW(call) printf("%s=%d ", get_function_name(#call).c_str(), (int)(call))

static std::string get_function_name(const std::string &call) {
  return call.substr(0, call.find('('));
}

static void finish_launch() {
  int launch = cudaGetLastError();
  printf("launch=%d sync=%d ", launch, (int)cudaDeviceSynchronize());
}

template <class T = int>
static T *upload_sequence(int count) {
  std::vector<T> host(count);
  for (int i = 0; i < count; i++) host[i] = T(i % 97);
  T *device = nullptr;
  cudaMalloc(&device, count * sizeof(T));
  cudaMemcpy(device, host.data(), count * sizeof(T), cudaMemcpyHostToDevice);
  return device;
}

template <class T>
static void print_checksum(const T *device, int count) {
  finish_launch();
  std::vector<T> host(count);
  cudaMemcpy(host.data(), device, count * sizeof(T), cudaMemcpyDeviceToHost);
  double sum = 0;
  for (int i = 0; i < count; i++) sum += double(host[i]) * (i % 13 + 1);
  printf("checksum=%.6g ", sum);
}

__global__ void increment(int *data) { data[blockIdx.x * blockDim.x + threadIdx.x]++; }

__global__ void do_nothing() {}

__global__ void use_dynamic_shared(int *data) {
  extern __shared__ int shared[];
  shared[threadIdx.x] = 1;
  __syncthreads();
  data[threadIdx.x] = shared[31 - threadIdx.x];
}

__global__ void use_many_registers(float *data) {
  float values[160];
#pragma unroll
  for (int i = 0; i < 160; i++) values[i] = data[i * 2 + threadIdx.x];
  for (int k = 0; k < data[1]; k++) {
#pragma unroll
    for (int i = 0; i < 160; i++) values[i] = values[i] * values[(i + 7) % 160] + 1;
  }
#pragma unroll
  for (int i = 0; i < 160; i++) data[2048 + threadIdx.x] += values[i];
}
