/* Fills the structs of the runtime version RUNTIME_VERSION. This is a translation unit of its own.
 */
#include "layout_writers.h"
#include "layouts.h"
#include "../driver/texture_limits.h"

API cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device);
API cuDeviceGetName(char *name, int size, CUdevice device);
API cuDeviceTotalMem_v2(size_t *size, CUdevice device);
API cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function);

static int query_device(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  cuDeviceGetAttribute(&value, attribute, device);
  return value;
}

static int query_function(CUfunction function, CUfunction_attribute attribute) {
  int value = 0;
  cuFuncGetAttribute(&value, attribute, function);
  return value;
}

#define DEVICE_ATTRIBUTE(name) query_device(device, CU_DEVICE_ATTRIBUTE_##name)
#define FUNCTION_ATTRIBUTE(name) query_function(function, CU_FUNC_ATTRIBUTE_##name)

/* `fields` are the consecutive limits of a cudaDeviceProp. CUDA 13 removed one of them. */
static void write_texture_limits(char *fields, CUdevice device) {
#define LIMIT_ATTRIBUTE(name, attribute, old_value, value) attribute,
  static const int attributes[] = {TEXTURE_LIMITS(LIMIT_ATTRIBUTE)};
  for (size_t index = 0; index < sizeof attributes / sizeof *attributes; index++) {
    if (RUNTIME_VERSION >= 13000 && attributes[index] == MAX_TEXTURE1D_LINEAR_WIDTH) continue;
    *(int *)fields = query_device(device, attributes[index]);
    fields += sizeof(int);
  }
}

static void write_device_properties(void *output, CUdevice device) {
  struct cudaDeviceProp *properties = output;
  *properties = (struct cudaDeviceProp){
      .pciBusID = DEVICE_ATTRIBUTE(PCI_BUS_ID),
      .sharedMemPerBlock = DEVICE_ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK),
      .regsPerBlock = DEVICE_ATTRIBUTE(MAX_REGISTERS_PER_BLOCK),
      .warpSize = DEVICE_ATTRIBUTE(WARP_SIZE),
      .memPitch = DEVICE_ATTRIBUTE(MAX_PITCH),
      .maxThreadsPerBlock = DEVICE_ATTRIBUTE(MAX_THREADS_PER_BLOCK),
      .maxThreadsDim = {DEVICE_ATTRIBUTE(MAX_BLOCK_DIM_X), DEVICE_ATTRIBUTE(MAX_BLOCK_DIM_Y),
                        DEVICE_ATTRIBUTE(MAX_BLOCK_DIM_Z)},
      .maxGridSize = {DEVICE_ATTRIBUTE(MAX_GRID_DIM_X), DEVICE_ATTRIBUTE(MAX_GRID_DIM_Y),
                      DEVICE_ATTRIBUTE(MAX_GRID_DIM_Z)},
      .totalConstMem = DEVICE_ATTRIBUTE(TOTAL_CONSTANT_MEMORY),
      .major = DEVICE_ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR),
      .minor = DEVICE_ATTRIBUTE(COMPUTE_CAPABILITY_MINOR),
      .textureAlignment = DEVICE_ATTRIBUTE(TEXTURE_ALIGNMENT),
      .surfaceAlignment = DEVICE_ATTRIBUTE(SURFACE_ALIGNMENT),
      .texturePitchAlignment = DEVICE_ATTRIBUTE(TEXTURE_PITCH_ALIGNMENT),
      .multiProcessorCount = DEVICE_ATTRIBUTE(MULTIPROCESSOR_COUNT),
      .canMapHostMemory = DEVICE_ATTRIBUTE(CAN_MAP_HOST_MEMORY),
      .concurrentKernels = DEVICE_ATTRIBUTE(CONCURRENT_KERNELS),
      .asyncEngineCount = DEVICE_ATTRIBUTE(ASYNC_ENGINE_COUNT),
      .unifiedAddressing = DEVICE_ATTRIBUTE(UNIFIED_ADDRESSING),
      .memoryBusWidth = DEVICE_ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH),
      .l2CacheSize = DEVICE_ATTRIBUTE(L2_CACHE_SIZE),
      .maxThreadsPerMultiProcessor = DEVICE_ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR),
      .streamPrioritiesSupported = DEVICE_ATTRIBUTE(STREAM_PRIORITIES_SUPPORTED),
      .sharedMemPerMultiprocessor = DEVICE_ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
      .regsPerMultiprocessor = DEVICE_ATTRIBUTE(MAX_REGISTERS_PER_MULTIPROCESSOR),
      .managedMemory = DEVICE_ATTRIBUTE(MANAGED_MEMORY),
      .concurrentManagedAccess = DEVICE_ATTRIBUTE(CONCURRENT_MANAGED_ACCESS),
#if RUNTIME_VERSION >= 9000
      .cooperativeLaunch = DEVICE_ATTRIBUTE(COOPERATIVE_LAUNCH),
      .sharedMemPerBlockOptin = DEVICE_ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
#endif
#if RUNTIME_VERSION >= 11000
      .persistingL2CacheMaxSize = DEVICE_ATTRIBUTE(MAX_PERSISTING_L2_CACHE_SIZE),
      .accessPolicyMaxWindowSize = DEVICE_ATTRIBUTE(MAX_ACCESS_POLICY_WINDOW_SIZE),
      .reservedSharedMemPerBlock = DEVICE_ATTRIBUTE(RESERVED_SHARED_MEMORY_PER_BLOCK),
      .maxBlocksPerMultiProcessor = DEVICE_ATTRIBUTE(MAX_BLOCKS_PER_MULTIPROCESSOR),
#endif
#if RUNTIME_VERSION >= 12000
      .memoryPoolsSupported = DEVICE_ATTRIBUTE(MEMORY_POOLS_SUPPORTED),
#endif
#if RUNTIME_VERSION < 13000
      .clockRate = DEVICE_ATTRIBUTE(CLOCK_RATE),
      .memoryClockRate = DEVICE_ATTRIBUTE(MEMORY_CLOCK_RATE),
      .deviceOverlap = DEVICE_ATTRIBUTE(GPU_OVERLAP),
#endif
  };
  write_texture_limits((char *)output + offsetof(struct cudaDeviceProp, maxTexture1D), device);
  cuDeviceGetName(properties->name, sizeof properties->name, device);
  cuDeviceTotalMem_v2(&properties->totalGlobalMem, device);
}

static void write_function_attributes(void *output, CUfunction function) {
  *(struct cudaFuncAttributes *)output = (struct cudaFuncAttributes){
      .sharedSizeBytes = FUNCTION_ATTRIBUTE(SHARED_SIZE_BYTES),
      .localSizeBytes = FUNCTION_ATTRIBUTE(LOCAL_SIZE_BYTES),
      .maxThreadsPerBlock = FUNCTION_ATTRIBUTE(MAX_THREADS_PER_BLOCK),
      .numRegs = FUNCTION_ATTRIBUTE(NUM_REGS),
      .ptxVersion = FUNCTION_ATTRIBUTE(PTX_VERSION),
      .binaryVersion = FUNCTION_ATTRIBUTE(BINARY_VERSION),
#if RUNTIME_VERSION >= 9000
      .maxDynamicSharedSizeBytes = FUNCTION_ATTRIBUTE(MAX_DYNAMIC_SHARED_SIZE_BYTES),
      .preferredShmemCarveout = FUNCTION_ATTRIBUTE(PREFERRED_SHARED_MEMORY_CARVEOUT),
#endif
  };
}

static bool write_pointer_attributes(void *output, struct pointer_info info) {
  bool is_registered = info.kind != POINTER_UNREGISTERED;
  struct cudaPointerAttributes attributes = {
      .device = is_registered ? info.device : -2,
      .devicePointer = is_registered ? info.pointer : NULL,
      .hostPointer = info.kind == POINTER_DEVICE ? NULL : info.pointer,
  };
#if RUNTIME_VERSION < 11000
  if (!is_registered) return false;
  attributes.memoryType = info.kind == POINTER_HOST ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  attributes.isManaged = info.kind == POINTER_MANAGED;
#endif
#if RUNTIME_VERSION >= 10000
  attributes.type = info.kind == POINTER_DEVICE    ? cudaMemoryTypeDevice
                    : info.kind == POINTER_MANAGED ? cudaMemoryTypeManaged
                    : info.kind == POINTER_HOST    ? cudaMemoryTypeHost
                                                   : cudaMemoryTypeUnregistered;
#endif
  *(struct cudaPointerAttributes *)output = attributes;
  return true;
}

#define DEFINE_WRITERS(version)                            \
  const struct layout_writers layout_writers_##version = { \
      version, write_device_properties, write_function_attributes, write_pointer_attributes};
#define DEFINE_EXPANDED_WRITERS(version) DEFINE_WRITERS(version)
DEFINE_EXPANDED_WRITERS(RUNTIME_VERSION)
