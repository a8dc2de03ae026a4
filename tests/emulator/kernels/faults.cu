// Kernels that go wrong, or that the emulator cannot run, for some values of `at`.
#include <assert.h>
#include <stdio.h>
#define KERNEL extern "C" __global__ void

KERNEL read_global(int* data, int at) { data[0] = data[at]; }
KERNEL write_global(int* data, int at) { data[at] = 1; }
KERNEL update_global(int* data, int at) { atomicAdd(data + at, 1); }
KERNEL write_bytes_on(int* data, int at) { *(int*)((char*)data + at) = 1; }

KERNEL write_shared(int* data, int at) {
  __shared__ volatile int before[8], middle[8], after[8];
  before[0] = after[0] = 0;
  middle[at] = 1;
}

KERNEL write_dynamic_shared(int* data, int at) {
  extern __shared__ volatile int allotment[];
  allotment[at] = 1;
}

KERNEL write_local(int* data, int at) {
  volatile int mine[8];
  mine[at] = 1;
}

KERNEL read_unwritten_shared(float* data, int at) {
  __shared__ volatile float never_written[8];
  data[0] = never_written[at];
}

KERNEL checks(int* data, int at) { assert(at == 0); }
KERNEL traps(int* data, int at) { if (at) __trap(); }
KERNEL breaks(int* data, int at) { if (at) __brkpt(); }

KERNEL deadlocks(int* data, int at) {
  if (threadIdx.x == at) __syncwarp(); else __syncthreads();
}

KERNEL prints(int* data, int at) { if (at) printf("%d", at); }
KERNEL executes_unsupported(int* data, int at) { if (at) asm volatile("pmevent 1;"); }

__device__ __noinline__ int descend(volatile int* data, int depth) {
  return depth ? descend(data, depth - 1) ^ data[0] : 0;
}
KERNEL recurses(int* data, int at) { data[0] = descend(data, at); }
