// Updates an array in place, which needs the most shadow memory: a read and a write of each element.
// Arguments: the size of an element in bytes, and the size of the array in MiB.
// Prints the peak memory of the process in KiB.
#include <sys/resource.h>

#include <cstdio>
#include <cstdlib>

template <class T>
__global__ void increment(T *data) {
  data[blockIdx.x * 256 + threadIdx.x]++;
}

int main(int, char **arguments) {
  const size_t element_size = atoi(arguments[1]), size = size_t(atoi(arguments[2])) << 20;
  const unsigned block_count = size / element_size / 256;
  void *data;
  cudaMalloc(&data, size), cudaMemset(data, 0, size);
  if (element_size == 1) increment<<<block_count, 256>>>((char *)data);
  if (element_size == 2) increment<<<block_count, 256>>>((short *)data);
  if (element_size == 4) increment<<<block_count, 256>>>((int *)data);
  rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  printf("%ld\n", usage.ru_maxrss);
  return cudaDeviceSynchronize();
}
