/* Initialization, and the attributes of the emulated devices. All devices have the same arch. */

static bool is_initialized, is_jit_forced, is_jit_disabled, is_launch_blocking;

/* Indexed by CUlimit. Only the stack size is enforced. */
enum { LIMIT_STACK_SIZE, LIMIT_PRINTF_FIFO_SIZE, LIMIT_MALLOC_HEAP_SIZE };
static size_t device_limits[8] = {[LIMIT_STACK_SIZE] = 1024,
                                  [LIMIT_PRINTF_FIFO_SIZE] = 1 << 20,
                                  [LIMIT_MALLOC_HEAP_SIZE] = 8 << 20};

static pthread_mutex_t driver_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static void lock_driver(void) { pthread_mutex_lock(&driver_lock); }
static void unlock_driver(void) { pthread_mutex_unlock(&driver_lock); }
static void unlock_at_scope_end(int *guard) { unlock_driver(); }

/* A forked child has another thread ID, so it cannot unlock a recursive mutex of its parent. */
static void reset_driver_lock(void) {
  driver_lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
}

static bool is_valid_device(int device) { return device >= 0 && device < machine.device_count; }

/* Each call starts with one of these, which holds the lock until the call returns. */
#define LOCK_DRIVER \
  __attribute__((cleanup(unlock_at_scope_end))) int guard = pthread_mutex_lock(&driver_lock)
#define REQUIRE_DRIVER \
  LOCK_DRIVER;         \
  if (!is_initialized) return CUDA_ERROR_NOT_INITIALIZED
#define REQUIRE_DEVICE(device) \
  REQUIRE_DRIVER;              \
  if (!is_valid_device(device)) return CUDA_ERROR_INVALID_DEVICE

API cuInit(unsigned flags) {
  LOCK_DRIVER;
  load_settings();
  if (flags) return CUDA_ERROR_INVALID_VALUE;
  if (!machine.arch) return CUDA_ERROR_NO_DEVICE;
  if (!machine.is_gpu_supported)
    return REPORT_REJECTION(KIND_NO_KERNEL_IMAGE, CUDA_ERROR_NO_DEVICE, NO_SITE,
                            "driver %s does not support sm_%d", machine.driver, machine.arch);
  is_jit_forced = get_integer_variable("CUDA_FORCE_PTX_JIT") == 1;
  is_jit_disabled = get_integer_variable("CUDA_DISABLE_PTX_JIT") == 1;
  is_launch_blocking = get_integer_variable("CUDA_LAUNCH_BLOCKING") == 1;
  if (!is_initialized) pthread_atfork(lock_driver, unlock_driver, reset_driver_lock);
  is_initialized = true;
  return CUDA_SUCCESS;
}

API cuDriverGetVersion(int *version) {
  load_settings();
  return SET_OUTPUT(version, machine.cuda);
}

API cuDeviceGetCount(int *count) {
  REQUIRE_DRIVER;
  return SET_OUTPUT(count, machine.device_count);
}
API cuDeviceGet(CUdevice *device, int ordinal) {
  REQUIRE_DEVICE(ordinal);
  return SET_OUTPUT(device, ordinal);
}
API cuDeviceTotalMem_v2(size_t *size, CUdevice device) {
  REQUIRE_DEVICE(device);
  return SET_OUTPUT(size, DEVICE_MEMORY_SIZE);
}

API cuDeviceGetName(char *name, int size, CUdevice device) {
  REQUIRE_DEVICE(device);
  if (!name || size < 1) return CUDA_ERROR_INVALID_VALUE;
  snprintf(name, size, "cudagate emulator (sm_%d)", machine.arch);
  return CUDA_SUCCESS;
}

API cuDeviceComputeCapability(int *major, int *minor, CUdevice device) {
  REQUIRE_DEVICE(device);
  return SET_OUTPUT(major, machine.arch / 10) ?: SET_OUTPUT(minor, machine.arch % 10);
}

API cuDeviceCanAccessPeer(int *can_access, CUdevice device, CUdevice peer) {
  REQUIRE_DEVICE(device);
  return is_valid_device(peer) ? SET_OUTPUT(can_access, device != peer) : CUDA_ERROR_INVALID_DEVICE;
}

/* Returns -1 if the emulator does not support `attribute`. */
static int get_device_attribute(CUdevice_attribute attribute, CUdevice device) {
  int arch = machine.arch;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return MAX_BLOCK_THREADS;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return get_max_grid_x(arch);
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return DEFAULT_SHARED_LIMIT;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return get_max_block_shared(arch);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return get_max_multiprocessor_shared(arch);
    case CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY: return 65536;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return get_multiprocessor_count(machine.arch);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return arch / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return arch % 10;
    case CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH:
    case CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED: return arch >= 90;
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return get_max_block_registers(arch);
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR:
      return get_multiprocessor_registers(arch);
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 1000000;
    case CU_DEVICE_ATTRIBUTE_SURFACE_ALIGNMENT:
    case CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT: return TEXTURE_ALIGNMENT;
    case CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT: return TEXTURE_PITCH_ALIGNMENT;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 256;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 4 << 20;
    case CU_DEVICE_ATTRIBUTE_MAX_PERSISTING_L2_CACHE_SIZE: return arch < 80 ? 0 : 3 << 20;
    case CU_DEVICE_ATTRIBUTE_MAX_ACCESS_POLICY_WINDOW_SIZE: return arch < 80 ? 0 : 128 << 20;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return get_max_resident_threads(arch);
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return get_max_resident_blocks(arch);
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return device;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_GPU_OVERLAP:
    case CU_DEVICE_ATTRIBUTE_GLOBAL_L1_CACHE_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_LOCAL_L1_CACHE_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS:
    case CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT:
    case CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY: return 1;
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
    case CU_DEVICE_ATTRIBUTE_COMPUTE_PREEMPTION_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH: return arch >= 60;
    case CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT:
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:
    case CU_DEVICE_ATTRIBUTE_MULTI_GPU_BOARD_GROUP_ID:
    case CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES:
    case CU_DEVICE_ATTRIBUTE_DIRECT_MANAGED_MEM_ACCESS_FROM_HOST:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_NUMA_CONFIG:
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MPS_ENABLED:
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
    case CU_DEVICE_ATTRIBUTE_ECC_ENABLED:
    case CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID:
    case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID:
    case CU_DEVICE_ATTRIBUTE_TCC_DRIVER:
    case CU_DEVICE_ATTRIBUTE_MULTI_GPU_BOARD:
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS: return 0;
    case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK:
      return get_reserved_block_shared(arch);
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
      return machine.cuda >= 10020;
    case CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES: /* 1 stands for file descriptors */
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
      return arch >= 60 && machine.cuda >= FIRST_CUDA_WITH_POOLS;
    default: return get_texture_limit(attribute, arch);
  }
}

API cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  REQUIRE_DEVICE(device);
  int result = get_device_attribute(attribute, device);
  if (result >= 0) return SET_OUTPUT(value, result);
  return REPORT_UNSUPPORTED(NO_SITE, "the emulator does not support device attribute %d",
                            (int)attribute);
}
