// A library for the tests of `cudagate emulate`. Each function returns a value or a cudaError_t.
__global__ void fill(int *values) { values[threadIdx.x] = threadIdx.x; }
__global__ void count_without_atomics(int *values) { values[0] += threadIdx.x; }

static int *allocate(int count) {
  int *values = nullptr;
  cudaMalloc(&values, count * sizeof(int));
  cudaMemset(values, 0, count * sizeof(int));
  return values;
}

// Returns the last of `count` values, or the negated error.
extern "C" int fill_values(int count, int thread_count) {
  int *values = allocate(count), last = 0;
  fill<<<1, thread_count>>>(values);
  cudaError_t error = cudaMemcpy(&last, values + count - 1, sizeof last, cudaMemcpyDeviceToHost);
  return error ? -error : last;
}

// Sets the errors after a faulting launch, a second launch, a synchronization and an allocation.
extern "C" void get_errors_after_fault(int errors[4]) {
  int *values = allocate(1);
  for (int index = 0; index < 2; index++) {
    fill<<<1, 2>>>(values);
    errors[index] = cudaGetLastError();
  }
  errors[2] = cudaDeviceSynchronize();
  errors[3] = cudaMalloc(&values, 4);
}

extern "C" int race() {
  count_without_atomics<<<1, 64>>>(allocate(1));
  return cudaDeviceSynchronize();
}

extern "C" int make_unsupported_call() {
  cudaExternalMemory_t memory = nullptr;
  return cudaDestroyExternalMemory(memory);
}

// Returns 10 times the number of devices, plus the device of memory allocated on the last one.
extern "C" int describe_devices() {
  int count = 0;
  cudaPointerAttributes attributes;
  cudaGetDeviceCount(&count);
  cudaSetDevice(count - 1);
  cudaPointerGetAttributes(&attributes, allocate(1));
  return 10 * count + attributes.device;
}

extern "C" void launch_unchecked(int thread_count) { fill<<<1, thread_count>>>(allocate(1024)); }
extern "C" int get_last_error() { return cudaGetLastError(); }

__global__ void spin(volatile int *flag) {
  *flag = 1;
  while (*flag) {}
}
extern "C" void hang() { spin<<<1, 1>>>(allocate(1)); }
