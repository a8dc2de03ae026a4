/* The part of the CUDA runtime API that the emulator implements and that is the same in CUDA 8 to
   13; layouts.h has the rest. A test compiles the emulator with each real cuda_runtime_api.h
   instead of this file, and compares every constant and offset. */
#pragma once

/* Each error: its name, its number before CUDA 10.1, its current number and its description. */
#define RUNTIME_ERRORS(X)                                                                        \
  X(cudaSuccess, 0, 0, "no error")                                                               \
  X(cudaErrorInvalidValue, 11, 1, "invalid argument")                                            \
  X(cudaErrorMemoryAllocation, 2, 2, "out of memory")                                            \
  X(cudaErrorInitializationError, 3, 3, "initialization error")                                  \
  X(cudaErrorInvalidConfiguration, 9, 9, "invalid configuration argument")                       \
  X(cudaErrorInvalidPitchValue, 12, 12, "invalid pitch argument")                                \
  X(cudaErrorInvalidSymbol, 13, 13, "invalid device symbol")                                     \
  X(cudaErrorInvalidTexture, 18, 18, "invalid texture reference")                                \
  X(cudaErrorInvalidTextureBinding, 19, 19, "texture is not bound to a pointer")                 \
  X(cudaErrorInvalidChannelDescriptor, 20, 20, "invalid channel descriptor")                     \
  X(cudaErrorInvalidMemcpyDirection, 21, 21, "invalid copy direction for memcpy")                \
  X(cudaErrorInvalidFilterSetting, 26, 26, "linear filtering not supported for non-float type")  \
  X(cudaErrorInvalidNormSetting, 27, 27, "read as normalized float not supported for data type") \
  X(cudaErrorInsufficientDriver, 35, 35,                                                         \
    "CUDA driver version is insufficient for CUDA runtime version")                              \
  X(cudaErrorCallRequiresNewerDriver, 36, 36,                                                    \
    "API call is not supported in the installed CUDA driver")                                    \
  X(cudaErrorInvalidSurface, 37, 37, "invalid surface reference")                                \
  X(cudaErrorMissingConfiguration, 1, 52, "__global__ function call is not configured")          \
  X(cudaErrorInvalidDeviceFunction, 8, 98, "invalid device function")                            \
  X(cudaErrorNoDevice, 38, 100, "no CUDA-capable device is detected")                            \
  X(cudaErrorInvalidDevice, 10, 101, "invalid device ordinal")                                   \
  X(cudaErrorInvalidKernelImage, 47, 200, "device kernel image is invalid")                      \
  X(cudaErrorNoKernelImageForDevice, 48, 209,                                                    \
    "no kernel image is available for execution on the device")                                  \
  X(cudaErrorPeerAccessUnsupported, 64, 217,                                                     \
    "peer access is not supported between these two devices")                                    \
  X(cudaErrorInvalidPtx, 78, 218, "a PTX JIT compilation failed")                                \
  X(cudaErrorUnsupportedPtxVersion, 78, 222,                                                     \
    "the provided PTX was compiled with an unsupported toolchain.")                              \
  X(cudaErrorJitCompilationDisabled, 78, 223, "PTX JIT compilation was disabled")                \
  X(cudaErrorOperatingSystem, 63, 304, "OS call failed or operation not supported on this OS")   \
  X(cudaErrorInvalidResourceHandle, 33, 400, "invalid resource handle")                          \
  X(cudaErrorIllegalState, 83, 401, "the operation cannot be performed in the present state")    \
  X(cudaErrorLossyQuery, 402, 402, "attempted introspection would be semantically lossy")        \
  X(cudaErrorIllegalAddress, 77, 700, "an illegal memory access was encountered")                \
  X(cudaErrorLaunchOutOfResources, 7, 701, "too many resources requested for launch")            \
  X(cudaErrorPeerAccessAlreadyEnabled, 50, 704, "peer access is already enabled")                \
  X(cudaErrorPeerAccessNotEnabled, 51, 705, "peer access has not been enabled")                  \
  X(cudaErrorAssert, 59, 710, "device-side assert triggered")                                    \
  X(cudaErrorHostMemoryAlreadyRegistered, 61, 712,                                               \
    "part or all of the requested memory range is already mapped")                               \
  X(cudaErrorHostMemoryNotRegistered, 62, 713,                                                   \
    "pointer does not correspond to a registered memory region")                                 \
  X(cudaErrorHardwareStackError, 72, 714, "hardware stack error")                                \
  X(cudaErrorIllegalInstruction, 73, 715, "an illegal instruction was encountered")              \
  X(cudaErrorMisalignedAddress, 74, 716, "misaligned address")                                   \
  X(cudaErrorInvalidAddressSpace, 75, 717,                                                       \
    "operation not supported on global/shared address space")                                    \
  X(cudaErrorInvalidPc, 76, 718, "invalid program counter")                                      \
  X(cudaErrorLaunchFailure, 4, 719, "unspecified launch failure")                                \
  X(cudaErrorNotSupported, 71, 801, "operation not supported")                                   \
  X(cudaErrorNotPermitted, 70, 800, "operation not permitted")                                   \
  X(cudaErrorInvalidClusterSize, -1, 912, "invalid cluster size")                                \
  X(cudaErrorStreamCaptureUnsupported, 900, 900,                                                 \
    "operation not permitted when stream is capturing")                                          \
  X(cudaErrorStreamCaptureInvalidated, 901, 901,                                                 \
    "operation failed due to a previous error during capture")                                   \
  X(cudaErrorStreamCaptureMerge, 902, 902,                                                       \
    "operation would result in a merge of separate capture sequences")                           \
  X(cudaErrorStreamCaptureUnmatched, 903, 903,                                                   \
    "capture was not ended in the same stream as it began")                                      \
  X(cudaErrorStreamCaptureUnjoined, 904, 904, "capturing stream has unjoined work")              \
  X(cudaErrorStreamCaptureIsolation, 905, 905,                                                   \
    "dependency created on uncaptured work in another stream")                                   \
  X(cudaErrorStreamCaptureImplicit, 906, 906,                                                    \
    "operation would make the legacy stream depend on a capturing blocking stream")              \
  X(cudaErrorCapturedEvent, 907, 907,                                                            \
    "operation not permitted on an event last recorded in a capturing stream")                   \
  X(cudaErrorStreamCaptureWrongThread, 908, 908,                                                 \
    "attempt to terminate a thread-local capture sequence from another thread")                  \
  X(cudaErrorGraphExecUpdateFailure, 910, 910,                                                   \
    "the graph update was not performed because it included changes which violated constraints " \
    "specific to instantiated graph update")                                                     \
  X(cudaErrorUnknown, 30, 999, "unknown error")

#ifndef CUDART_VERSION
#define ERROR_NUMBER(name, old_number, number, text) name = number,
typedef enum cudaError { RUNTIME_ERRORS(ERROR_NUMBER) } cudaError_t;

typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
typedef struct dim3 {
  unsigned x, y, z;
} dim3;
typedef void (*cudaStreamCallback_t)(cudaStream_t, cudaError_t, void *);

enum cudaMemcpyKind {
  cudaMemcpyHostToHost = 0,
  cudaMemcpyHostToDevice = 1,
  cudaMemcpyDeviceToHost = 2,
  cudaMemcpyDeviceToDevice = 3,
  cudaMemcpyDefault = 4,
};

enum cudaMemoryAdvise {
  cudaMemAdviseSetPreferredLocation = 3,
  cudaMemAdviseSetAccessedBy = 5,
};

#define cudaCpuDeviceId (-1)
#define cudaEventDisableTiming 2

/* The emulator ignores or forwards these values. */
enum cudaDeviceAttr { ANY_DEVICE_ATTRIBUTE };
enum cudaFuncAttribute { ANY_FUNCTION_ATTRIBUTE };
enum cudaLimit { ANY_LIMIT };
enum cudaFuncCache { ANY_CACHE_PREFERENCE };
enum cudaSharedMemConfig { ANY_BANK_SIZE };

struct cudaExtent {
  size_t width, height, depth;
};
struct cudaPos {
  size_t x, y, z;
};

struct cudaPitchedPtr {
  void *ptr;
  size_t pitch, xsize, ysize;
};

struct cudaMemcpy3DParms {
  void *srcArray;
  struct cudaPos srcPos;
  struct cudaPitchedPtr srcPtr;
  void *dstArray;
  struct cudaPos dstPos;
  struct cudaPitchedPtr dstPtr;
  struct cudaExtent extent;
  enum cudaMemcpyKind kind;
};

enum cudaMemLocationType { cudaMemLocationTypeDevice = 1 };
struct cudaMemLocation {
  int type, id;
};

typedef struct cudaLaunchAttribute_st {
  int id;
  uint64_t unused[8];
} cudaLaunchAttribute;

typedef struct cudaLaunchConfig_st {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute *attrs;
  unsigned numAttrs;
} cudaLaunchConfig_t;

#endif

#define RUNTIME_API EXPORTED cudaError_t

/* Defines the call `name`, whose declaration differs between versions of the real header. */
#define VERSIONED_RUNTIME_API(name, ...)                    \
  RUNTIME_API versioned_##name(__VA_ARGS__) __asm__(#name); \
  RUNTIME_API versioned_##name(__VA_ARGS__)
