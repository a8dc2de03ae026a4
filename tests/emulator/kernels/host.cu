// `host NAME 0` runs the sound variant of a case, and `host NAME 1` the faulty one.
#include <cuda_occupancy.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *selected_name;
#define CASE(name) else if (!strcmp(selected_name, #name))

extern "C" cudaError_t cudaMemsetAsync_ptsz(void *, int, size_t, cudaStream_t);
extern "C" cudaError_t cudaStreamSynchronize_ptsz(cudaStream_t);
extern "C" cudaError_t cudaLaunchKernel_ptsz(const void *, dim3, dim3, void **, size_t, cudaStream_t);

__global__ void fill(int *values) { values[blockIdx.x * blockDim.x + threadIdx.x] = threadIdx.x; }
__global__ void fill_alternate(char *bytes) { bytes[2 * threadIdx.x] = 1; }
__global__ void copy(int *output, const int *input) { output[threadIdx.x] = input[threadIdx.x]; }
__global__ void count(int *total) { atomicAdd(total, 1); }
__global__ void publish(int *values, volatile int *flag) {
  for (int index = 0; index < 1024; index++) values[index] = index;
  __threadfence_system();
  if (flag) *flag = 1;
}
__global__ void consume(int *values, volatile int *flag) {
  while (flag && !*flag) {}
  values[0]++;
}
__global__ void __launch_bounds__(128) bounded(int *values) {
  __shared__ int tile[3000];
  volatile int history[100];
  tile[threadIdx.x] = history[threadIdx.x % 100] = threadIdx.x;
  __syncthreads();
  values[threadIdx.x] = tile[127 - threadIdx.x] + history[threadIdx.x % 100];
}
__global__ void mix(int *values, int round_count) {
  int state[96], bits = 0;
#pragma unroll
  for (int index = 0; index < 96; index++) state[index] = values[index];
#pragma unroll 1
  for (int round = 0; round < round_count; round++)
#pragma unroll
    for (int index = 0; index < 96; index++) state[index] = state[index] * state[(index + 7) % 96] + 1;
#pragma unroll
  for (int index = 0; index < 96; index++) bits |= state[index];
  if (!threadIdx.x) values[100] = bits;
}

// Prints the attributes of `kernel`, and at how many sizes its occupancy differs from the toolkit's.
static void print_resources(const void *kernel) {
  cudaDeviceProp properties;
  cudaFuncAttributes attributes;
  cudaGetDeviceProperties(&properties, 0);
  cudaFuncGetAttributes(&attributes, kernel);
  cudaOccDeviceProp device(properties);
  cudaOccFuncAttributes function(attributes);
  cudaOccDeviceState state;
  int mismatch_count = 0;
  for (int threads = 1; threads <= attributes.maxThreadsPerBlock; threads += 29)
    for (int shared_size = 0; shared_size < 60000; shared_size += 3001) {
      cudaOccResult expected = {};
      int actual = -1;
      cudaOccMaxActiveBlocksPerMultiprocessor(&expected, &device, &function, &state, threads, shared_size);
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&actual, kernel, threads, shared_size);
      mismatch_count += actual != expected.activeBlocksPerMultiprocessor;
    }
  printf("%d %zu %zu %d\n", attributes.numRegs, attributes.sharedSizeBytes,
         attributes.localSizeBytes, mismatch_count);
}

int main(int argc, char **argv) {
  selected_name = argv[1];
  const bool is_faulty = atoi(argv[2]);
  const size_t size = 8192;
  const auto to_host = cudaMemcpyDeviceToHost, to_device = cudaMemcpyHostToDevice;
  int *device, *other, *pinned, *managed, pageable[64] = {};
  cudaStream_t first, second, blocking;
  cudaEvent_t event;
  cudaMalloc(&device, size), cudaMalloc(&other, size);
  cudaMallocHost(&pinned, size), cudaMallocManaged(&managed, size);
  for (int *memory : {device, other, pinned, managed}) cudaMemset(memory, 0, size);
  cudaStreamCreateWithFlags(&first, cudaStreamNonBlocking);
  cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking);
  cudaStreamCreate(&blocking);
  cudaEventCreate(&event);
  cudaDeviceSynchronize();

  if (false) {}
  CASE(event_between_streams) {
    if (is_faulty) cudaEventRecord(event, first);
    fill<<<1, 64, 0, first>>>(device);
    if (!is_faulty) cudaEventRecord(event, first);
    cudaStreamWaitEvent(second, event);
    copy<<<1, 64, 0, second>>>(other, device);
  }
  CASE(interleaved_bytes) {
    fill_alternate<<<1, 256, 0, first>>>((char *)device);
    fill_alternate<<<1, 256, 0, second>>>((char *)device + (is_faulty ? 510 : 1));
  }
  CASE(adjacent_memset) {
    fill<<<4, 256, 0, first>>>(device);
    cudaMemsetAsync((char *)device + 4096 - is_faulty, 0, 16, second);
  }
  CASE(write_after_two_reads) {
    copy<<<1, 64, 0, first>>>(other, device);
    copy<<<1, 64, 0, second>>>(other + 64, device);
    if (!is_faulty) cudaStreamQuery(first);
    fill<<<1, 64, 0, second>>>(device);
  }
  CASE(legacy_stream) {
    cudaMemsetAsync(device, 0, size);
    fill<<<1, 64, 0, is_faulty ? first : blocking>>>(device);
    cudaMemcpy(pageable, device, sizeof pageable, to_host);
  }
  CASE(per_thread_stream) {
    void *arguments[] = {&device};
    cudaLaunchKernel_ptsz((void *)fill, 1, 64, arguments, 0, 0);
    cudaMemsetAsync(device, 0, 4, cudaStreamPerThread);
    cudaMemsetAsync_ptsz(device, 0, 4, 0);
    if (!is_faulty) cudaStreamSynchronize_ptsz(0);
    fill<<<1, 64, 0, blocking>>>(device);
  }
  CASE(atomics_after_memset) {
    cudaMemsetAsync(device, 0, 4, first);
    if (!is_faulty) cudaStreamSynchronize(first);
    count<<<1, 64, 0, first>>>(device);
    count<<<1, 64, 0, second>>>(device);
  }
  CASE(flag_between_kernels) {
    publish<<<1, 1, 0, first>>>(device, other);
    consume<<<1, 1, 0, second>>>(device, is_faulty ? nullptr : other);
  }
  CASE(many_streams) {
    for (int index = 0; index < 100; index++) {
      cudaStreamCreate(&second);
      fill<<<1, 8, 0, second>>>(device + 8 * (index - (is_faulty && index == 99)));
      cudaStreamDestroy(second);
    }
  }
  CASE(pageable_destination) {
    int *host = is_faulty ? pinned + 1024 : (int *)malloc(4096);
    fill<<<4, 256, 0, first>>>(device);
    cudaMemcpyAsync(host, device, 4096, to_host, first);
    return host[255] != 255;
  }
  CASE(reused_source) {
    pinned[0] = 5;
    cudaMemcpyAsync(device, pinned, size, to_device, first);
    cudaEventRecord(event, first);
    if (*(volatile int *)pinned != 5) return 1;
    if (!is_faulty) cudaEventQuery(event);
    pinned[0] = 6;
  }
  CASE(managed_result) {
    fill<<<8, 256, 0, first>>>(managed);
    cudaStreamSynchronize(is_faulty ? second : first);
    return managed[2047] != 255;
  }
  CASE(system_call_on_neighbor) {
    fill<<<5, 256, 0, first>>>(managed);
    int *source = managed + (is_faulty ? 0 : 1280), pipe_ends[2];
    return pipe(pipe_ends) || write(pipe_ends[1], source, 64) != 64;
  }
  CASE(polled_flag) {
    publish<<<1, 1, 0, first>>>(pinned, is_faulty ? nullptr : pinned + 2000);
    while (!is_faulty && !((volatile int *)pinned)[2000]) {}
    return pinned[9] != 9;
  }
  CASE(host_function) {
    fill<<<8, 256, 0, first>>>(managed);
    cudaLaunchHostFunc(is_faulty ? second : first, [](void *data) { ++*(int *)data; }, managed);
  }
  CASE(program_signal_handler) {
    signal(SIGSEGV, [](int) { _exit(0); });
    fill<<<8, 256, 0, first>>>(managed);
    if (is_faulty && managed[1] != 1) return 1;
    fill<<<8, 256, 0, first>>>(managed);
    return *(volatile int *)(size_t)argc + 1;
  }
  CASE(destroyed_stream) {
    if (is_faulty) cudaStreamDestroy(first);
    cudaStreamCreate(&second);
    fill<<<1, 64, 0, first>>>(device);
    return cudaGetLastError() != (is_faulty ? cudaErrorInvalidResourceHandle : cudaSuccess);
  }
  CASE(destroyed_event) {
    cudaEventRecord(event, first);
    if (is_faulty) cudaEventDestroy(event);
    cudaStreamWaitEvent(second, event);
    cudaEventDestroy(event);
  }
  CASE(register_limit) {
    cudaFuncAttributes attributes;
    cudaFuncGetAttributes(&attributes, mix);
    mix<<<1, attributes.maxThreadsPerBlock + is_faulty>>>(device, 1);
    return cudaGetLastError() != (is_faulty ? cudaErrorLaunchOutOfResources : cudaSuccess);
  }
  CASE(launch_bounds) { bounded<<<1, 128 + is_faulty>>>(device); }
  CASE(device_pointer) { return *(volatile int *)(is_faulty ? device : managed); }
  CASE(large_block) { mix<<<1, 1024>>>(device, 1); }
  CASE(resources) { print_resources((void *)bounded), print_resources((void *)mix); }
  else return 2;
}
