/* What a kernel needs on the real GPU, and how many of its blocks fit on a multiprocessor. The
   allocation rules are those that the toolkit's cuda_occupancy.h describes. */

#define WARP_THREADS 32
#define REGISTER_ALLOCATION_UNIT 256 /* for each warp */
#define MAX_THREAD_REGISTERS 255
#define MAX_THREAD_STACK_SIZE (512 << 10)

/* From the cubin that the GPU gets. `register_count` is 0 if there is none. */
struct resources {
  unsigned register_count, shared_size, stack_size, max_threads;
};

static unsigned round_up(unsigned value, unsigned unit) { return (value + unit - 1) / unit * unit; }
static uint64_t get_minimum(uint64_t left, uint64_t right) { return left < right ? left : right; }

/* The cubin does not apply if its launch bounds differ from those of `kernel`: that is another
   arch's PTX, and host code such as CUB's selects its block size for the PTX that runs. */
static struct resources read_resources(CUmodule module, const struct kernel *kernel,
                                       const char *name) {
  struct resources resources = {0};
  sscanf(find_named_field(module->record, "resources:", name) ?: "", "%u %u %u %u",
         &resources.register_count, &resources.shared_size, &resources.stack_size,
         &resources.max_threads);
  if (resources.register_count && resources.max_threads == kernel->max_threads) return resources;
  return (struct resources){0, get_static_shared_size(kernel), 0, kernel->max_threads};
}

static unsigned count_warp_registers(unsigned register_count) {
  return round_up(register_count * WARP_THREADS, REGISTER_ALLOCATION_UNIT);
}

/* Returns the most threads of a block for which there are registers. A GPU checks a launch as if
   its warps filled all four partitions of a multiprocessor equally. */
static unsigned get_register_thread_limit(unsigned register_count) {
  if (!register_count) return MAX_BLOCK_THREADS;
  unsigned warp_count =
      get_max_block_registers(machine.arch) / count_warp_registers(register_count);
  return get_minimum(warp_count / 4 * 4 * WARP_THREADS, MAX_BLOCK_THREADS);
}

static unsigned count_resident_blocks(unsigned register_count, unsigned thread_count,
                                      unsigned shared_size) {
  const int arch = machine.arch;
  unsigned warp_count = round_up(thread_count, WARP_THREADS) / WARP_THREADS;
  unsigned count = get_minimum(get_max_resident_threads(arch) / WARP_THREADS / warp_count,
                               get_max_resident_blocks(arch));
  shared_size = round_up(shared_size + get_reserved_block_shared(arch), arch < 80 ? 256 : 128);
  if (shared_size) count = get_minimum(count, get_max_multiprocessor_shared(arch) / shared_size);
  if (!register_count) return count;
  unsigned partition_count = arch == 60 ? 2 : 4;
  unsigned partition_warps =
      get_multiprocessor_registers(arch) / partition_count / count_warp_registers(register_count);
  return get_minimum(count, partition_warps * partition_count / warp_count);
}
