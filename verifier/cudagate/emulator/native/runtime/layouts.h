/* The structs whose layout depends on RUNTIME_VERSION, a number like CUDART_VERSION. A test
   compares every offset with each real cuda_runtime_api.h. Fields named unused stay zero. */
#pragma once
#include <stddef.h>

enum cudaMemoryType {
  cudaMemoryTypeHost = 1,
  cudaMemoryTypeDevice = 2,
#if RUNTIME_VERSION >= 10000
  cudaMemoryTypeUnregistered = 0,
  cudaMemoryTypeManaged = 3,
#endif
};

struct cudaPointerAttributes {
#if RUNTIME_VERSION < 11000
  enum cudaMemoryType memoryType;
#endif
#if RUNTIME_VERSION >= 10000
  enum cudaMemoryType type;
#endif
  int device;
  void *devicePointer, *hostPointer;
#if RUNTIME_VERSION < 11000
  int isManaged;
#elif RUNTIME_VERSION >= 13000
  long unused[8];
#endif
};

struct cudaFuncAttributes {
  size_t sharedSizeBytes, constSizeBytes, localSizeBytes;
  int maxThreadsPerBlock, numRegs, ptxVersion, binaryVersion, cacheModeCA;
#if RUNTIME_VERSION >= 9000
  int maxDynamicSharedSizeBytes, preferredShmemCarveout;
#endif
#if RUNTIME_VERSION >= 12000
  int unused[22];
#endif
};

#if RUNTIME_VERSION < 13000
#define BEFORE_13(field) field
#else
#define BEFORE_13(field)
#endif

struct cudaDeviceProp {
  char name[256];
#if RUNTIME_VERSION >= 10000
  char unused_identifiers[28];
#endif
  size_t totalGlobalMem, sharedMemPerBlock;
  int regsPerBlock, warpSize;
  size_t memPitch;
  int maxThreadsPerBlock, maxThreadsDim[3], maxGridSize[3];
  BEFORE_13(int clockRate;)
  size_t totalConstMem;
  int major, minor;
  size_t textureAlignment, texturePitchAlignment;
  BEFORE_13(int deviceOverlap;)
  int multiProcessorCount;
  BEFORE_13(int kernelExecTimeoutEnabled;)
  int integrated, canMapHostMemory;
  BEFORE_13(int computeMode;)
  int maxTexture1D, unused_texture_limits[RUNTIME_VERSION < 13000 ? 39 : 38]; /* TEXTURE_LIMITS */
  size_t surfaceAlignment;
  int concurrentKernels, ECCEnabled, pciBusID, pciDeviceID, pciDomainID, tccDriver;
  int asyncEngineCount, unifiedAddressing;
  BEFORE_13(int memoryClockRate;)
  int memoryBusWidth, l2CacheSize;
#if RUNTIME_VERSION >= 11000
  int persistingL2CacheMaxSize;
#endif
  int maxThreadsPerMultiProcessor, streamPrioritiesSupported;
  int globalL1CacheSupported, localL1CacheSupported;
  size_t sharedMemPerMultiprocessor;
  int regsPerMultiprocessor, managedMemory, isMultiGpuBoard, multiGpuBoardGroupID;
  int hostNativeAtomicSupported;
  BEFORE_13(int singleToDoublePrecisionPerfRatio;)
  int pageableMemoryAccess, concurrentManagedAccess;
#if RUNTIME_VERSION >= 9000
  int computePreemptionSupported, canUseHostPointerForRegisteredMem, cooperativeLaunch;
  BEFORE_13(int cooperativeMultiDeviceLaunch;)
  size_t sharedMemPerBlockOptin;
#endif
#if RUNTIME_VERSION >= 9020
  int pageableMemoryAccessUsesHostPageTables, directManagedMemAccessFromHost;
#endif
#if RUNTIME_VERSION >= 11000
  int maxBlocksPerMultiProcessor, accessPolicyMaxWindowSize;
  size_t reservedSharedMemPerBlock;
#endif
#if RUNTIME_VERSION >= 12000
  int unused_interop[4], memoryPoolsSupported, unused_features[71];
#endif
};
