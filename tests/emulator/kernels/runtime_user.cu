// A program that uses the CUDA runtime. Its argument names one scenario, which prints what it saw.
#include <cstdio>
#include <string>

__constant__ int factor = 2;
__device__ int total;
__managed__ int shared_count = 5;

__global__ void scale(int *values, char offset, double more) {
  values[threadIdx.x] = values[threadIdx.x] * factor + offset + (int)more;
  atomicAdd(&total, 1);
}
__global__ void count() { atomicAdd(&shared_count, total); }
__global__ void __launch_bounds__(64) tile(int *out) {
  __shared__ int cells[10];
  cells[threadIdx.x] = threadIdx.x;
  __syncthreads();
  out[threadIdx.x] = cells[1 - threadIdx.x];
}

struct Table { int cells[2000]; };
__global__ void last_of(const __grid_constant__ Table table, int *out) { *out = table.cells[1999]; }

extern "C" int cusparseCreate(void **) __attribute__((weak));
extern "C" cudaError_t cudaConfigureCall(dim3, dim3, size_t, cudaStream_t) __attribute__((weak));
extern "C" cudaError_t cudaSetupArgument(const void *, size_t, size_t) __attribute__((weak));
extern "C" cudaError_t cudaLaunch(const void *) __attribute__((weak));
extern "C" cudaError_t __cudaGetKernel(cudaKernel_t *, const void *) __attribute__((weak));
extern "C" cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void **, size_t, cudaStream_t)
    __attribute__((weak));

int main(int, char **arguments) {
  std::string scenario = arguments[1];
  int host[3] = {1, 2, 3}, *device;
  char offset = 10;
  double more = 100;
  if (cudaError_t error = cudaMalloc(&device, sizeof host)) return !printf("%d", error);
  cudaMemcpy(device, host, sizeof host, cudaMemcpyHostToDevice);

  if (scenario == "chevrons") scale<<<1, 3>>>(device, offset, more);
  if (scenario == "cuda 8") {
    cudaConfigureCall(1, 3, 0, 0);
    cudaSetupArgument(&device, 8, 0);
    cudaSetupArgument(&offset, 1, 8);
    cudaSetupArgument(&more, 8, 16);
    cudaLaunch((void *)scale);
  }
  if (scenario == "cuda 13") {
    cudaKernel_t kernel;
    void *given[] = {&device, &offset, &more};
    __cudaGetKernel(&kernel, (void *)scale);
    __cudaLaunchKernel(kernel, 1, 3, given, 0, 0);
  }
  if (scenario == "extended") {
    cudaLaunchAttribute priority = {cudaLaunchAttributePriority};
    cudaLaunchConfig_t with = {1, 3, 0, 0, &priority, 1};
    cudaLaunchKernelEx(&with, scale, device, offset, more);
  }
  if (scenario == "symbols") {
    int seven = 7, seen;
    cudaMemcpyToSymbol(factor, &seven, 4);
    scale<<<1, 3>>>(device, 0, 0);
    count<<<1, 2>>>();
    cudaMemcpyFromSymbol(&seen, total, 4);
    printf("%d %d ", seen, shared_count);
  }
  if (scenario == "streams") {
    cudaStream_t stream;
    cudaEvent_t start, end;
    float time = -1;
    cudaStreamCreate(&stream);
    cudaEventCreate(&start);
    cudaEventCreate(&end);
    cudaEventRecord(start, stream);
    cudaMemsetAsync(device, 0, 4, stream);
    cudaLaunchHostFunc(stream, [](void *) { printf("called "); }, 0);
    cudaEventRecord(end, stream);
    cudaEventElapsedTime(&time, start, end);
    cudaStreamDestroy(stream);
    printf("%d ", time >= 0);
  }
  if (scenario == "properties") {
    cudaDeviceProp gpu;
    cudaFuncAttributes kernel;
    cudaPointerAttributes pointer;
    int blocks;
    cudaGetDeviceProperties(&gpu, 0);
    cudaFuncGetAttributes(&kernel, tile);
    cudaPointerGetAttributes(&pointer, device + 1);
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, scale, 256, 0);
    printf("%d.%d %zu, %d %zu %d, %d %d, ", gpu.major, gpu.minor, gpu.sharedMemPerBlockOptin,
           kernel.ptxVersion, kernel.sharedSizeBytes, kernel.maxThreadsPerBlock, pointer.type, blocks);
  }
  if (scenario == "many arrays")  // as PyTorch makes with no pool: more than there are addresses
    for (int *more, i = 0; i < 8500000; i++) cudaMalloc(&more, 4), cudaFree(more);
  if (scenario == "volume") {
    cudaMemcpy3DParms with = {};
    with.extent = make_cudaExtent(4, 1, 2);
    cudaMalloc3D(&with.dstPtr, make_cudaExtent(4, 2, 3));
    cudaMemset3D(with.dstPtr, 0, make_cudaExtent(4, 2, 3));
    with.srcPtr = make_cudaPitchedPtr(host + 1, 4, 4, 1);
    with.dstPos = make_cudaPos(0, 1, 1);
    with.kind = cudaMemcpyDefault;
    cudaMemcpy3D(&with);
    size_t pitch = with.dstPtr.pitch;
    cudaMemcpy2D(device, 4, (char *)with.dstPtr.ptr + pitch, 2 * pitch, 4, 3, cudaMemcpyDefault);
  }
  if (scenario == "limits") {
    size_t heap;
    cudaDeviceSetLimit(cudaLimitMallocHeapSize, 4096);
    cudaDeviceGetLimit(&heap, cudaLimitMallocHeapSize);
    printf("%zu ", heap);
  }
  if (scenario == "large parameters") {
    Table table;
    table.cells[1999] = 7;
    last_of<<<1, 1>>>(table, device);
  }
  if (scenario.find("memory: ") == 0) {
    std::string call = scenario.substr(8);
    int *pinned, *managed;
    alignas(4096) static char own[8192];
    cudaMallocHost(&pinned, 4);
    cudaMallocManaged(&managed, 4);
    if (call == "free each") cudaFreeHost(pinned), cudaFree(managed), cudaFreeHost(0);
    if (call == "free pinned") cudaFree(pinned);
    if (call == "free device as host") cudaFreeHost(device);
    if (call == "prefetch") cudaMemPrefetchAsync(managed, 4, 0);
    if (call == "prefetch to a location") cudaMemPrefetchAsync_v2(managed, 4, {cudaMemLocationTypeHost}, 0);
    if (call == "prefetch too much") cudaMemPrefetchAsync(managed, 8, 0);
    if (call == "prefetch device") cudaMemPrefetchAsync(device, 4, 0);
    if (call == "advise") cudaMemAdvise(managed, 4, cudaMemAdviseSetAccessedBy, 0);
    if (call == "advise pinned") cudaMemAdvise(pinned, 4, cudaMemAdviseSetReadMostly, 0);
    if (call == "register halves") cudaHostRegister(own, 4096, 0), cudaHostRegister(own + 4096, 4096, 0);
    if (call == "register twice") cudaHostRegister(own + 4096, 4096, 0), cudaHostRegister(own, 8192, 0);
    cudaMemPool_t pool;
    if (call == "pool" && !cudaDeviceGetDefaultMemPool(&pool, 0) && !cudaMallocFromPoolAsync(&managed, 4, pool, 0))
      cudaFreeAsync(managed, 0);
  }
  if (scenario == "untimed event") {
    cudaEvent_t start, end;
    float time;
    cudaEventCreate(&start);
    cudaEventCreateWithFlags(&end, cudaEventDisableTiming);
    cudaEventRecord(start), cudaEventRecord(end);
    cudaEventElapsedTime(&time, start, end);
  }
  if (scenario == "empty grid") scale<<<0, 3>>>(device, offset, more);
  if (scenario == "kernel overrun") scale<<<1, 4>>>(device, offset, more), cudaDeviceSynchronize();
  if (scenario == "copy overrun") cudaMemcpy(device + 1, host, sizeof host, cudaMemcpyDefault);
  if (scenario == "external memory") cudaDestroyExternalMemory(0);
  if (scenario == "cusparse") cusparseCreate(0);

  printf("%s", cudaGetErrorName(cudaGetLastError()));
  if (!cudaMemcpy(host, device, sizeof host, cudaMemcpyDeviceToHost)) printf(" %d %d %d", host[0], host[1], host[2]);
}
