// Ordinary kernels; test_programs.py knows what each should compute.
#define KERNEL extern "C" __global__ void
#define ALL_LANES 0xffffffffu

KERNEL coordinates(int* out) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  out[block * blockDim.x * blockDim.y * blockDim.z + thread] = block * 1000 + thread;
}

KERNEL matrix_product(const float* a, const float* b, float* c, int n) {
  __shared__ float left[8][8], right[8][8];
  int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 8 + y, column = blockIdx.x * 8 + x;
  float sum = 0;
  for (int tile = 0; tile < n; tile += 8) {
    left[y][x] = a[row * n + tile + x];
    right[y][x] = b[(tile + y) * n + column];
    __syncthreads();
    for (int k = 0; k < 8; k++) sum += left[y][k] * right[k][x];
    __syncthreads();
  }
  c[row * n + column] = sum;
}

KERNEL reverse_some(int* data, int count) {
  extern __shared__ int staged[];
  if (threadIdx.x >= count) return;  // threads that have ended do not hold up a barrier
  staged[threadIdx.x] = data[threadIdx.x];
  __syncthreads();
  data[threadIdx.x] = staged[count - 1 - threadIdx.x];
}

KERNEL histogram(const unsigned char* values, unsigned* bins, float* total, int* greatest) {
  __shared__ unsigned mine[16];
  if (threadIdx.x < 16) mine[threadIdx.x] = 0;
  __syncthreads();
  unsigned char value = values[blockIdx.x * blockDim.x + threadIdx.x];
  atomicAdd(&mine[value % 16], 1u);
  atomicAdd(total, (float)value);
  atomicMax(greatest, value);
  __syncthreads();
  if (threadIdx.x < 16) atomicAdd(&bins[threadIdx.x], mine[threadIdx.x]);
}

KERNEL count_under_lock(int* state) {
  while (atomicCAS(&state[0], 0, 1)) {}
  __threadfence();
  *(volatile int*)&state[1] += 1;
  __threadfence();
  atomicExch(&state[0], 0);
}

KERNEL warp_steps(const int* in, int* out) {
  int value = in[threadIdx.x], *mine = out + threadIdx.x * 7;
  mine[0] = __shfl_down_sync(ALL_LANES, value, 3);
  mine[1] = __shfl_up_sync(ALL_LANES, value, 2, 8);
  mine[2] = __shfl_xor_sync(ALL_LANES, value, 5);
  mine[3] = __shfl_sync(ALL_LANES, value, 1, 16);
  mine[4] = __ballot_sync(ALL_LANES, value & 1);
  mine[5] = __syncthreads_count(value & 1);
  mine[6] = __match_any_sync(ALL_LANES, value & 3);
}

// The reduction of CUDA 8's samples, which counts on a warp moving in step.
KERNEL lockstep_sum(int* data) {
  __shared__ volatile int sums[64];
  sums[threadIdx.x] = data[threadIdx.x];
  __syncthreads();
  if (threadIdx.x < 32)
    for (int half = 32; half; half /= 2) sums[threadIdx.x] += sums[threadIdx.x + half];
  if (!threadIdx.x) data[0] = sums[0];
}

__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
__device__ __noinline__ void fill(short* to, int count) {
  for (int i = 0; i < count; i++) to[i] = -fibonacci(i);
}

KERNEL calls(int* out, int count) {
  short table[12];
  fill(table, count);
  out[threadIdx.x] = table[threadIdx.x];
}

struct Settings { char sign; double scale; int offsets[3]; };
__constant__ float weights[3] = {0.5f, -2, 8};
__device__ int launches = 40;

KERNEL structs_and_globals(char extra, Settings settings, float4* data) {
  float4 v = data[threadIdx.x];
  float shift = settings.offsets[threadIdx.x] + extra;
  data[threadIdx.x] = make_float4(v.w * weights[threadIdx.x], v.z * settings.scale, v.y + shift,
                                  v.x * (signed char)settings.sign);
  atomicAdd(&launches, 1);
}

KERNEL math_library(const float* in, double* out) {
  float x = in[threadIdx.x];
  double* mine = out + threadIdx.x * 6;
  mine[0] = sinf(x);
  mine[1] = expf(-x / 1e5f);
  mine[2] = logf(x);
  mine[3] = rsqrtf(x);
  mine[4] = cos((double)x);
  mine[5] = pow((double)x, 0.3);
}
