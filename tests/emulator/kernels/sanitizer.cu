// Kernels that are sound if `is_faulty` is 0, and otherwise have one bug.
// `data` has 4096 zeros, and `fresh` has 4096 uninitialized words.
#define KERNEL(name) extern "C" __global__ void name(int *data, int *fresh, int is_faulty)
#define THREAD threadIdx.x
#define GLOBAL_THREAD (blockIdx.x * blockDim.x + threadIdx.x)

__device__ void use(int *data, int value) { data[2048 + GLOBAL_THREAD] = value; }

KERNEL(read_after_write) {
  __shared__ int tile[128];
  tile[THREAD] = THREAD; // the first access
  if (!is_faulty) __syncthreads();
  use(data, tile[THREAD / 32 ? THREAD - 32 : THREAD]); // the second access
}

KERNEL(write_after_read) {
  __shared__ volatile int tile[128];
  tile[THREAD] = THREAD;
  __syncthreads();
  use(data, tile[min(THREAD + 32, 127)]);
  if (!is_faulty) __syncthreads();
  tile[THREAD] = -1;
}

KERNEL(write_after_broadcast) {
  __shared__ volatile int value;
  if (!THREAD) value = 1;
  __syncthreads();
  if (THREAD < 32) use(data, value);
  if (!is_faulty) __syncwarp();
  if (!THREAD) value = 2;
}

KERNEL(within_warp) {
  __shared__ volatile int tile[128];
  tile[THREAD] = THREAD;
  if (!is_faulty) __syncwarp();
  use(data, tile[THREAD ^ 1]);
}

KERNEL(half_warp_mask) {
  __shared__ volatile int tile[128];
  tile[THREAD] = THREAD;
  __syncwarp(THREAD & 16 ? 0xffff0000 : 0xffff);
  use(data, tile[THREAD ^ (is_faulty ? 16 : 8)]);
}

KERNEL(named_barrier) {
  __shared__ volatile int tile[128];
  tile[THREAD] = THREAD;
  asm volatile("bar.sync %0, 64;" ::"r"(1 + THREAD / 64) : "memory");
  use(data, tile[THREAD ^ (is_faulty ? 64 : 32)]);
}

KERNEL(adjacent_bytes) {
  ((char *)data)[GLOBAL_THREAD] = 1;
  use(data, ((volatile char *)data)[GLOBAL_THREAD - (is_faulty && THREAD == 2)]);
}

KERNEL(word_then_byte) {
  data[GLOBAL_THREAD] = 0x01010101;
  use(data, ((volatile char *)data)[GLOBAL_THREAD * 4 - (is_faulty && THREAD == 1)]);
}

KERNEL(equal_stores) { data[0] = is_faulty ? THREAD : 7; }

KERNEL(unchanged_in_place) {
  int value = __ldg(data + GLOBAL_THREAD);
  if (!THREAD && blockIdx.x) use(data, data[GLOBAL_THREAD - 1]);
  data[GLOBAL_THREAD] = value + is_faulty;
}

KERNEL(between_blocks) {
  if (!THREAD) data[is_faulty ? 0 : blockIdx.x] += 1;
}

KERNEL(clear_then_add) {
  if (is_faulty && !GLOBAL_THREAD) data[0] = 0;
  __syncthreads();
  atomicAdd(data, 1);
}

KERNEL(volatile_clear_then_add) {
  if (GLOBAL_THREAD)
    atomicAdd(data, 1);
  else
    ((volatile int *)data)[!is_faulty] = 0;
}

// Each block overwrites the input of the previous one, once that has signaled without a fence.
KERNEL(overwrite_loaded_tile) {
  __shared__ volatile int tile[128];
  volatile int *flags = data;
  tile[THREAD] = data[256 + GLOBAL_THREAD];
  if (!is_faulty) __syncthreads();
  if (!THREAD) flags[blockIdx.x] = 1;
  if (!blockIdx.x) return;
  while (!flags[blockIdx.x - 1]) {
  }
  data[128 + GLOBAL_THREAD] = tile[THREAD] + 1;
}

// The first block waits for the last. A plain load races with the store, but must not hang.
KERNEL(uncached_poll) {
  if (THREAD) return;
  if (blockIdx.x == gridDim.x - 1) __stcg(data, 1);
  if (blockIdx.x) return;
  if (is_faulty)
    while (!data[0]) __threadfence();
  else
    while (!__ldcv(data)) __threadfence();
}

KERNEL(block_scope) { atomicAdd_block(data + (is_faulty ? 0 : blockIdx.x), 1); }

KERNEL(compare_and_swap_loop) {
  int old_value = data[0], expected;
  do {
    expected = old_value;
    old_value = atomicCAS(data, expected, expected + 1);
  } while (old_value != expected);
  if (is_faulty) atomicAdd(data, 1);
}

KERNEL(last_block) {
  __shared__ bool is_last;
  data[128 + GLOBAL_THREAD] = 1;
  is_faulty ? __threadfence_block() : __threadfence();
  __syncthreads();
  if (!THREAD) is_last = atomicAdd(data, 1) == gridDim.x - 1;
  __syncthreads();
  if (is_last) use(data, data[128 + THREAD]);
  if (is_last && !THREAD) data[0] = 0;
}

// The second lane of each pair to arrive reads the first one's value, as in a tree's refit.
KERNEL(last_lane) {
  data[1024 + GLOBAL_THREAD] = 1;
  __threadfence();
  int arrival_index = atomicAdd(data + (is_faulty ? GLOBAL_THREAD : GLOBAL_THREAD / 2), 1);
  if (arrival_index == !is_faulty) use(data, data[1024 + (GLOBAL_THREAD ^ 1)]);
}

KERNEL(release_and_acquire) {
  if (THREAD) return;
  if (blockIdx.x == gridDim.x - 1) {
    data[1] = 5;
    if (is_faulty) asm volatile("st.relaxed.gpu.u32 [%0], 1;" ::"l"(data) : "memory");
    if (!is_faulty) asm volatile("st.release.gpu.u32 [%0], 1;" ::"l"(data) : "memory");
    return;
  }
  int flag;
  do {
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(flag) : "l"(data) : "memory");
  } while (!flag);
  use(data, data[1]);
}

KERNEL(lock) {
  int *mutex = data + (is_faulty ? blockIdx.x : 0);
  while (atomicCAS(mutex, 0, 1)) {
  }
  __threadfence();
  data[100] += 1;
  __threadfence();
  atomicExch(mutex, 0);
}

// It has enough accesses to compact the history between the two that race.
KERNEL(long_history) {
  if (GLOBAL_THREAD == 1) data[0] = 1;
  for (int round = 0; round < 12000; round++) {
    ((volatile int *)data)[1024 + GLOBAL_THREAD] = round;
    __syncwarp();
  }
  if (GLOBAL_THREAD == (is_faulty ? 511 : 1)) use(data, *(volatile int *)data);
}

KERNEL(async_copy) {
#if __CUDA_ARCH__ >= 800
  __shared__ int tile[128];
  unsigned address = __cvta_generic_to_shared(tile + THREAD);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address), "l"(data) : "memory");
  if (is_faulty) __syncthreads();
  asm volatile("cp.async.wait_all;" ::: "memory");
  if (!is_faulty) __syncthreads();
  use(data, tile[THREAD / 32 ? THREAD - 32 : THREAD]);
#endif
}

KERNEL(copy_padding) { use(data, is_faulty ? max(fresh[THREAD], 0) : fresh[THREAD]); }

KERNEL(discard_result) {
  int value = ((volatile int *)fresh)[THREAD] * 3;
  use(data, is_faulty ? value : 0);
}

KERNEL(partial_tile) {
  __shared__ float tile[128];
  if (THREAD < 100) tile[THREAD] = THREAD;
  __syncthreads();
  float maximum = fmaxf(tile[THREAD], tile[THREAD ^ 1]);
  __syncthreads();
  tile[THREAD] = maximum;
  __syncthreads();
  if (THREAD < 100 + is_faulty) use(data, __float_as_int(tile[THREAD]));
}

// A merge reads one key beyond its input, and that key decides only which one is loaded next.
KERNEL(conditional_load) {
  int key = (THREAD < 100 ? data : fresh)[THREAD];
  if (key < 5) key = ((volatile int *)data)[THREAD + 1];
  __syncwarp();
  if (THREAD < 100 + is_faulty) use(data, key + 1);
}

KERNEL(undefined_branch) {
  if ((is_faulty ? fresh : data)[THREAD] < 5) use(data, data[THREAD]);
}

KERNEL(undefined_index) { use(data, data[(is_faulty ? fresh : data)[THREAD] & 7]); }

KERNEL(undefined_accumulator) { atomicMax(is_faulty ? fresh : data, (int)THREAD); }

KERNEL(unchanged_accumulator) { atomicMax((unsigned *)(is_faulty ? fresh : data), THREAD); }

KERNEL(shared_counter) {
  __shared__ int counter;
  if (!is_faulty && !THREAD) counter = 0;
  __syncthreads();
  use(data, atomicAdd(&counter, 1));
}

KERNEL(defined_poison) {
  if (!is_faulty) fresh[GLOBAL_THREAD] = 0xfff5ffa7;
  use(data, ((volatile int *)fresh)[GLOBAL_THREAD] + 1);
}

KERNEL(exited_lane) {
  if (THREAD >= 20) return;
  int value = __shfl_down_sync(~0u, THREAD, 4);
  if (THREAD < 16 + is_faulty) use(data, value + 1);
}

KERNEL(own_lane_in_mask) {
  if (THREAD < 16 + is_faulty) __syncwarp(0xffff);
}

__device__ __noinline__ int count_depth(int depth) {
  volatile int frame[64];
  frame[depth % 64] = 1;
  return depth ? count_depth(depth - 1) + frame[depth % 64] : 0;
}
KERNEL(recursion) { use(data, count_depth(is_faulty ? 100 : 2)); }

// Sound for any `is_faulty`: the two halves of a warp meet at different instructions.
KERNEL(shuffle_across_branches) {
  int value;
  if (THREAD & 1)
    asm volatile("shfl.sync.bfly.b32 %0, %1, 1, 31, -1; // odd" : "=r"(value) : "r"(THREAD + 100));
  else
    asm volatile("shfl.sync.bfly.b32 %0, %1, 1, 31, -1; // even" : "=r"(value) : "r"(THREAD * 2));
  use(data, value);
}

KERNEL(volatile_data) {
  volatile int *words = data;
  if (THREAD) return;
  if (!blockIdx.x) {
    words[1] = 5;
    is_faulty ? __threadfence_block() : __threadfence();
    words[0] = 1;
  } else {
    while (!words[0]) {
    }
    use(data, words[1]);
  }
}

// The volatile accesses to `data[0]` are unordered in both variants, as those to a flag may be.
KERNEL(early_exit_flag) {
  volatile int *words = data;
  if (THREAD || words[0] == 3) return;
  data[is_faulty ? 1 : 1 + blockIdx.x] = blockIdx.x;
  __threadfence();
  if (blockIdx.x == 2) words[0] = 3;
  if (is_faulty) data[1] = -1;
}

// The block that lacks the fence takes the lock first, so its bug is in an order that does not run.
KERNEL(lock_without_acquire) {
  if (THREAD) return;
  while (atomicCAS(data, 0, 1)) {
  }
  if (!is_faulty || blockIdx.x) __threadfence();
  data[100] += 1;
  __threadfence();
  atomicExch(data, 0);
}

// A slot that is claimed once needs no fence after the claim.
KERNEL(claim_and_publish) {
  if (THREAD) return;
  if (!atomicCAS(data, 0, 1)) {
    data[1] = 5;
    if (!is_faulty) __threadfence();
    atomicExch(data, 2);
  } else if (atomicCAS(data, 2, 3) == 2) {
    __threadfence();
    use(data, data[1]);
  }
}

KERNEL(reset_polled_flag) {
  __shared__ volatile int flag, payload;
  if (!THREAD) flag = 0;
  __syncthreads();
  if (!THREAD) {
    payload = 5;
    if (!is_faulty) __threadfence_block();
    flag = 1;
  } else if (THREAD == 32) {
    while (!flag) {
    }
    flag = 0;
    use(data, payload);
  }
}
