/* The functions that fill the structs of layouts.h for one version of the runtime. */
#pragma once
#include <stdbool.h>

#include "../driver/abi.h"

struct pointer_info {
  void *pointer;
  int device;
  enum { POINTER_UNREGISTERED, POINTER_HOST, POINTER_DEVICE, POINTER_MANAGED } kind;
};

struct layout_writers {
  int first_version;
  void (*write_device_properties)(void *output, CUdevice device);
  void (*write_function_attributes)(void *output, CUfunction function);
  /* Returns false if this version rejects the pointer. */
  bool (*write_pointer_attributes)(void *output, struct pointer_info info);
};

/* Each version in which a layout changed, newest first. library.py reads this list, and compiles
   layout_writers.c once for each. */
#define LAYOUT_VERSIONS(X) X(13000) X(12000) X(11000) X(10000) X(9020) X(9000) X(8000)

#define DECLARE_WRITERS(version) extern const struct layout_writers layout_writers_##version;
LAYOUT_VERSIONS(DECLARE_WRITERS)
