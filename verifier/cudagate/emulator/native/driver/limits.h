/* Device limits. Those by compute capability are from the CUDA Programming Guide. */
#pragma once

#define MAX_DEVICES 16 /* as in machine.py */
#define DEFAULT_SHARED_LIMIT 49152
#define DEVICE_MEMORY_SIZE (4ull << 30)
#define TEXTURE_ALIGNMENT 512
#define FIRST_CUDA_WITH_POOLS 11020

static const struct shared_limits {
  int first_arch;
  int block_kib; /* the maximum of CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES */
  int multiprocessor_kib;
} shared_limits[] = {
    {120, 99, 100}, {90, 227, 228}, {88, 99, 100}, {87, 163, 164}, {86, 99, 100},
    {80, 163, 164}, {75, 64, 64},   {70, 96, 96},  {62, 48, 64},   {61, 48, 96},
    {53, 48, 64},   {52, 48, 96},   {50, 48, 64},  {37, 48, 112},  {0, 48, 48},
};

static inline const struct shared_limits *get_shared_limits(int arch) {
  const struct shared_limits *limits = shared_limits;
  while (limits->first_arch && limits->first_arch > arch) limits++;
  return limits;
}

static inline unsigned get_max_block_shared(int arch) {
  return get_shared_limits(arch)->block_kib << 10;
}

static inline unsigned get_max_multiprocessor_shared(int arch) {
  return get_shared_limits(arch)->multiprocessor_kib << 10;
}

static inline unsigned get_max_grid_x(int arch) { return arch < 30 ? 65535 : INT32_MAX; }
static inline unsigned get_reserved_block_shared(int arch) { return arch < 80 ? 0 : 1024; }

static inline int get_multiprocessor_registers(int arch) {
  return arch < 30 ? 32768 : arch == 37 ? 131072 : 65536;
}

static inline int get_max_block_registers(int arch) {
  return arch < 30 || arch == 32 || arch == 53 || arch == 62 ? 32768 : 65536;
}

static inline int get_max_resident_blocks(int arch) {
  if (arch < 30) return 8;
  if (arch < 50 || arch == 75 || (arch > 80 && arch < 89) || arch == 107) return 16;
  return arch == 89 || arch == 101 || arch >= 110 ? 24 : 32;
}

static inline int get_max_resident_threads(int arch) {
  if (arch == 75 || arch == 107) return 1024;
  return arch < 30 || arch == 101 || arch > 103 || (arch > 80 && arch < 90) ? 1536 : 2048;
}

/* Few, because benchmarks scale their work by it. Each block of a cluster needs one of its own. */
static inline int get_multiprocessor_count(int arch) { return arch >= 90 ? 16 : 2; }
