/* The driver and the runtime, as one translation unit. Each file uses only those above it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "driver/abi.h"
#include "driver/checks.h"
#include "driver/client_abi.h"
#include "driver/limits.h"
#include "driver/texture_abi.h"
#include "driver/texture_limits.h"
#include "driver/memory_abi.h"
#include "graphs/abi.h"
#include "kernel/kernel.h"
#include "kernel/textures.h"
#include "kernel/tensor_map.h"
#include "runtime/abi.h"
#include "runtime/texture_abi.h"

EXPORTED const int cudagate_emulator = 1; /* distinguishes this library from a real driver */

/* AddressSanitizer otherwise refuses to start in a process with a preloaded library. */
EXPORTED const char *__asan_default_options(void);
const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

#include "driver/support.c"
#include "driver/digest.c"
#include "driver/records.c"
#include "driver/settings.c"
#include "driver/trace.c"
#include "driver/verdicts.c"
#include "driver/device.c"
#include "driver/context.c"
#include "driver/timelines.c"
#include "graphs/capture.h"
#include "driver/streams.c"
#include "driver/host_functions.c"
#include "driver/host_accesses.c"
#include "driver/stream_races.c"
#include "driver/memory.c"
#include "driver/copies.c"
#include "driver/arrays.c"
#include "driver/array_copies.c"
#include "driver/server_connection.c"
#include "driver/peers.c"
#include "driver/memory_pools.c"
#include "driver/memory_files.c"
#include "driver/shared_pools.c"
#include "driver/virtual_memory.c"
#include "driver/compile_client.c"
#include "driver/modules.c"
#include "driver/textures.c"
#include "driver/texture_references.c"
#include "driver/resources.c"
#include "driver/functions.c"
#include "driver/launch_attributes.c"
#include "driver/stream_attributes.c"
#include "driver/function_queries.c"
#include "driver/code_libraries.c"
#include "driver/pointers.c"
#include "driver/properties.c"
#include "driver/clusters.c"
#include "driver/launch.c"
#include "driver/tensor_maps.c"
#include "compilers/cubin_sources.c"
#include "compilers/driver_linker.c"
#include "compilers/ptxas.c"
#include "graphs/user_objects.c"
#include "graphs/model.c"
#include "graphs/topology.c"
#include "graphs/executables.c"
#include "graphs/allocations.c"
#include "graphs/conditions.c"
#include "graphs/node_work.c"
#include "graphs/node_calls.c"
#include "graphs/capture.c"
#include "graphs/captured_work.c"
#include "graphs/execution.c"
#include "driver/errors.c"
#include "driver/entry_points.c"

/* A test requires a prototype in cuda.h for each call above. Calls below vary by release. */
#pragma GCC diagnostic ignored "-Wmissing-prototypes"
#include "runtime/versions.c"
#include "runtime/errors.c"
#include "runtime/device.c"
#include "runtime/memory.c"
#include "runtime/managed.c"
#include "runtime/copies.c"
#include "runtime/arrays.c"
#include "runtime/array_copies.c"
#include "runtime/streams.c"
#include "runtime/registry.c"
#include "runtime/textures.c"
#include "runtime/texture_references.c"
#include "runtime/launch.c"
#include "runtime/code_libraries.c"
#include "compilers/interposition.c"
#include "compilers/nvrtc.c"
#include "compilers/nvjitlink.c"
#include "runtime/graphs.c"
#include "runtime/forwarding.c"
#include "runtime/dlsym.c"
#include "runtime/io_calls.c"

#include "libraries/bridge.c"
#include "python_hooks.c"
