/* The kinds of error that the emulator reports, in the order of `CheckKind` in util/policy.py.
   Bit `1 << check` of the mask of enabled checks belongs to `check`. */
#pragma once

#define CHECKS(X)                                  \
  X(KIND_OUT_OF_BOUNDS, "out-of-bounds")           \
  X(KIND_MISALIGNED, "misaligned")                 \
  X(KIND_USE_AFTER_FREE, "use-after-free")         \
  X(KIND_DATA_RACE, "data-race")                   \
  X(KIND_STREAM_RACE, "stream-race")               \
  X(KIND_UNINITIALIZED_READ, "uninitialized-read") \
  X(KIND_INVALID_SYNC, "invalid-sync")             \
  X(KIND_LAUNCH_RESOURCES, "launch-resources")     \
  X(KIND_STACK_OVERFLOW, "stack-overflow")         \
  X(KIND_INVALID_HANDLE, "invalid-handle")         \
  X(KIND_DEVICE_ASSERT, "device-assert")           \
  X(KIND_NO_KERNEL_IMAGE, "no-kernel-image")       \
  X(KIND_EMPTY_KERNEL, "empty-kernel")

#define CHECK_CONSTANT(constant, name) constant,
enum check_kind { CHECKS(CHECK_CONSTANT) };
