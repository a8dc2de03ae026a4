// Reverses 64 numbers, and lacks a __syncthreads() between its two lines.
__global__ void reverse(int *data) {
  __shared__ int tile[64];
  tile[threadIdx.x] = data[threadIdx.x];
  data[threadIdx.x] = tile[63 - threadIdx.x];
}

int main() {
  int *data;
  cudaMalloc(&data, 256), cudaMemset(data, 0, 256);
  reverse<<<1, 64>>>(data);
  return cudaDeviceSynchronize();
}
