// Kinds of kernel, each beside a plain one-thread C++ loop that does the same work.
// For each it prints: the name, the best seconds of the kernel and of the loop, and whether their
// results agree. An argument selects one kernel by name.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <vector>

constexpr int COUNT = 1 << 22, SIDE = 2048, MATRIX = 384, ROW = 1024, BODIES = 2048;

__global__ void saxpy(const float *x, float *y) {
  int i = blockIdx.x * 256 + threadIdx.x;
  y[i] = 2 * x[i] + x[COUNT - 1 - i];
}
__global__ void stencil(const float *x, float *y) {
  int column = blockIdx.x * 16 + threadIdx.x, row = blockIdx.y * 16 + threadIdx.y,
      i = row * SIDE + column;
  if (column && row && column < SIDE - 1 && row < SIDE - 1)
    y[i] = x[i - 1] + x[i + 1] + x[i - SIDE] + x[i + SIDE] - 4 * x[i];
}
__global__ void tiled_matmul(const float *x, float *y) {
  __shared__ float a[16][16], b[16][16];
  int tx = threadIdx.x, ty = threadIdx.y, column = blockIdx.x * 16 + tx, row = blockIdx.y * 16 + ty;
  float sum = 0;
  for (int tile = 0; tile < MATRIX; tile += 16) {
    a[ty][tx] = x[row * MATRIX + tile + tx];
    b[ty][tx] = x[(tile + ty) * MATRIX + column];
    __syncthreads();
    for (int k = 0; k < 16; k++) sum += a[ty][k] * b[k][tx];
    __syncthreads();
  }
  y[row * MATRIX + column] = sum;
}
__global__ void tree_reduce(const float *x, float *y) {
  __shared__ float s[256];
  s[threadIdx.x] = x[blockIdx.x * 256 + threadIdx.x];
  for (int offset = 128; offset; offset /= 2) {
    __syncthreads();
    if (threadIdx.x < offset) s[threadIdx.x] += s[threadIdx.x + offset];
  }
  if (!threadIdx.x) y[blockIdx.x] = s[0];
}
__global__ void warp_softmax(const float *x, float *y) {
  int base = (blockIdx.x * 4 + threadIdx.x / 32) * ROW + threadIdx.x % 32;
  float sum = 0;
  for (int i = 0; i < ROW; i += 32) sum += expf(x[base + i]);
  for (int offset = 16; offset; offset /= 2) sum += __shfl_xor_sync(~0u, sum, offset);
  for (int i = 0; i < ROW; i += 32) y[base + i] = expf(x[base + i]) / sum;
}
__global__ void histogram(const float *x, float *y) {
  atomicAdd(&y[int(x[blockIdx.x * 256 + threadIdx.x] * 255)], 1.f);
}
__host__ __device__ float count_collatz_steps(unsigned long long n) {
  int steps = 0;
  for (; n > 1; steps++) n = n % 2 ? 3 * n + 1 : n / 2;
  return steps;
}
__global__ void divergent_loop(const float *, float *y) {
  int i = blockIdx.x * 256 + threadIdx.x;
  y[i] = count_collatz_steps(i);
}
__global__ void transpose(const float *x, float *y) {
  __shared__ float tile[32][33];
  int column = blockIdx.x * 32, row = blockIdx.y * 32;
  for (int i = threadIdx.y; i < 32; i += 8)
    tile[i][threadIdx.x] = x[(row + i) * SIDE + column + threadIdx.x];
  __syncthreads();
  for (int i = threadIdx.y; i < 32; i += 8)
    y[(column + i) * SIDE + row + threadIdx.x] = tile[threadIdx.x][i];
}
__host__ __device__ float sum_sparse_row(const float *x, unsigned row) {
  float sum = 0;
  for (unsigned i = 0; i < 4 + row % 23; i++)
    sum += x[row * 16 + i] * x[(row * 7919 + i * 104729) % 65536];
  return sum;
}
__global__ void sparse_rows(const float *x, float *y) {
  int i = blockIdx.x * 256 + threadIdx.x;
  y[i] = sum_sparse_row(x, i);
}
__host__ __device__ float sum_potential(const float *x, int body) {
  float sum = 0;
  for (int other = 0; other < BODIES; other++) {
    float dx = x[2 * other] - x[2 * body], dy = x[2 * other + 1] - x[2 * body + 1];
    sum += 1 / sqrtf(dx * dx + dy * dy + 0.01f);
  }
  return sum;
}
__global__ void n_body(const float *x, float *y) {
  int i = blockIdx.x * 128 + threadIdx.x;
  y[i] = sum_potential(x, i);
}
__global__ void warp_scan(const float *x, float *y) {
  int i = blockIdx.x * 256 + threadIdx.x;
  float sum = x[i];
  for (int offset = 1; offset < 32; offset *= 2) {
    float other = __shfl_up_sync(~0u, sum, offset);
    if (threadIdx.x % 32 >= offset) sum += other;
  }
  y[i] = sum;
}
__global__ void vector_relu(const float4 *x, float4 *y) {
  for (int i = blockIdx.x * 256 + threadIdx.x; i < COUNT / 4; i += gridDim.x * 256) {
    float4 v = x[i];
    y[i] = {fmaxf(v.x - .5f, 0), fmaxf(v.y - .5f, 0), fmaxf(v.z - .5f, 0), fmaxf(v.w - .5f, 0)};
  }
}
__global__ void tiny_launch(const float *x, float *y) { y[threadIdx.x] += x[threadIdx.x]; }

std::vector<float> input(COUNT), expected(COUNT), actual(COUNT);
float *device_input, *device_output;
const char *selected_name;

template <class Setup, class Work>
double measure_seconds(Setup setup, Work work) {
  double best = 1e9;
  for (int run = 0; run < 4; run++) {
    setup();
    auto start = std::chrono::steady_clock::now();
    work();
    if (run)
      best = std::min(
          best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}
template <class Launch, class Loop>
void compare(const char *name, Launch launch, Loop loop) {
  if (selected_name && strcmp(name, selected_name)) return;
  double kernel_seconds = measure_seconds(
      [] {
        cudaMemset(device_output, 0, COUNT * 4);
        cudaDeviceSynchronize();
      },
      [&] {
        launch();
        cudaDeviceSynchronize();
      });
  double loop_seconds =
      measure_seconds([] { std::fill(expected.begin(), expected.end(), 0); }, loop);
  bool agrees = !cudaMemcpy(actual.data(), device_output, COUNT * 4, cudaMemcpyDeviceToHost);
  for (int i = 0; i < COUNT; i++)
    agrees &= std::fabs(actual[i] - expected[i]) <= 1e-3f * std::fabs(expected[i]) + 1e-5f;
  printf("%s\t%.6f\t%.6f\t%s\n", name, kernel_seconds, loop_seconds, agrees ? "ok" : "WRONG");
}

int main(int, char **arguments) {
  selected_name = arguments[1];
  for (int i = 0; i < COUNT; i++) input[i] = i * 2654435761u % 1000 / 1000.f;
  cudaMalloc(&device_input, COUNT * 4), cudaMalloc(&device_output, COUNT * 4);
  cudaMemcpy(device_input, input.data(), COUNT * 4, cudaMemcpyHostToDevice);
  float *in = device_input, *out = device_output, *x = input.data(), *y = expected.data();
  compare(
      "saxpy", [=] { saxpy<<<COUNT / 256, 256>>>(in, out); },
      [=] {
        for (int i = 0; i < COUNT; i++) y[i] = 2 * x[i] + x[COUNT - 1 - i];
      });
  compare(
      "stencil", [=] { stencil<<<dim3(SIDE / 16, SIDE / 16), dim3(16, 16)>>>(in, out); },
      [=] {
        for (int row = 1; row < SIDE - 1; row++)
          for (int i = row * SIDE + 1; i < row * SIDE + SIDE - 1; i++)
            y[i] = x[i - 1] + x[i + 1] + x[i - SIDE] + x[i + SIDE] - 4 * x[i];
      });
  compare(
      "tiled_matmul",
      [=] { tiled_matmul<<<dim3(MATRIX / 16, MATRIX / 16), dim3(16, 16)>>>(in, out); },
      [=] {
        for (int i = 0; i < MATRIX; i++)
          for (int k = 0; k < MATRIX; k++)
            for (int j = 0; j < MATRIX; j++)
              y[i * MATRIX + j] += x[i * MATRIX + k] * x[k * MATRIX + j];
      });
  compare(
      "tree_reduce", [=] { tree_reduce<<<COUNT / 256, 256>>>(in, out); },
      [=] {
        for (int i = 0; i < COUNT; i++) y[i / 256] += x[i];
      });
  compare(
      "warp_softmax", [=] { warp_softmax<<<COUNT / ROW / 4, 128>>>(in, out); },
      [=] {
        for (int base = 0; base < COUNT; base += ROW) {
          float sum = 0;
          for (int i = base; i < base + ROW; i++) sum += expf(x[i]);
          for (int i = base; i < base + ROW; i++) y[i] = expf(x[i]) / sum;
        }
      });
  compare(
      "histogram", [=] { histogram<<<COUNT / 256, 256>>>(in, out); },
      [=] {
        for (int i = 0; i < COUNT; i++) y[int(x[i] * 255)]++;
      });
  compare(
      "divergent_loop", [=] { divergent_loop<<<512, 256>>>(in, out); },
      [=] {
        for (int i = 0; i < 512 * 256; i++) y[i] = count_collatz_steps(i);
      });
  compare(
      "transpose", [=] { transpose<<<dim3(SIDE / 32, SIDE / 32), dim3(32, 8)>>>(in, out); },
      [=] {
        for (int i = 0; i < COUNT; i++) y[i] = x[i % SIDE * SIDE + i / SIDE];
      });
  compare(
      "sparse_rows", [=] { sparse_rows<<<512, 256>>>(in, out); },
      [=] {
        for (int i = 0; i < 512 * 256; i++) y[i] = sum_sparse_row(x, i);
      });
  compare(
      "n_body", [=] { n_body<<<BODIES / 128, 128>>>(in, out); },
      [=] {
        for (int i = 0; i < BODIES; i++) y[i] = sum_potential(x, i);
      });
  compare(
      "warp_scan", [=] { warp_scan<<<COUNT / 256, 256>>>(in, out); },
      [=] {
        for (int i = 0; i < COUNT; i++) y[i] = x[i] + (i % 32 ? y[i - 1] : 0);
      });
  compare(
      "vector_relu", [=] { vector_relu<<<64, 256>>>((float4 *)in, (float4 *)out); },
      [=] {
        for (int i = 0; i < COUNT; i++) y[i] = std::max(x[i] - .5f, 0.f);
      });
  compare(
      "tiny_launch",
      [=] {
        for (int i = 0; i < 2000; i++) tiny_launch<<<1, 32>>>(in, out);
      },
      [=] {
        for (int i = 0; i < 2000 * 32; i++) y[i % 32] += x[i % 32];
      });
}
