/* The executor, as one translation unit, so that its hot paths are inlined across files. Each
   file uses only those above it. docs/emulator.md describes the design. */
#define _GNU_SOURCE
#include <fenv.h>
#include <inttypes.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernel.h"
#include "lanes.h"
#include "state.h"
#include "tensor_map.h"

#include "findings.c"
#include "ordering.c"
#include "shadows.c"
#include "races.c"
#include "definedness.c"
#include "regions.c"
#include "footprints.c"
#include "patterns.c"
#include "addresses.c"
#include "accesses.c"
#include "small_floats.c"
#include "atomics.c"
#include "async_copies.c"
#include "transfers.c"
#include "memory_barriers.c"
#include "heap.c"
#include "strands.c"
#include "clusters.c"
#include "bulk_copies.c"
#include "matrices.c"
#include "fragments.c"
#include "warpgroup_products.c"
#include "collectives.c"
#include "barriers.c"
#include "scheduler.c"
#include "printf.c"
#include "system_calls.c"
#include "grid.c"
