// Launches a kernel that calls into another object file, and prints the error code and the result.
#include <cstdio>

extern __device__ int get_arch();

__global__ void store_arch(int *output) { *output = get_arch(); }

int main() {
  int *output, value = 0;
  cudaMalloc(&output, sizeof value);
  store_arch<<<1, 1>>>(output);
  int error = cudaGetLastError();
  cudaMemcpy(&value, output, sizeof value, cudaMemcpyDeviceToHost);
  printf("error=%d value=%d\n", error, value);
}
