/* The replacements of NVIDIA's libraries, as one translation unit. Each file uses only those above
   it. cuda/library_calls.txt lists the calls that are interposed, implemented or not. */
#define _GNU_SOURCE
#include <complex.h>
#include <dlfcn.h>
#include <link.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "abi.h"
#include "bridge.h"

#define INLINE static inline
#include "../kernel/small_floats.c"

#include "calls.c"
#include "jobs.c"
#include "operands.c"
#include "providers.c"
#include "cudnn_handles.c"
#include "cudnn_tensors.c"
#include "cudnn_convolution.c"
#include "cudnn_algorithms.c"
#include "cublas_handles.c"
#include "cublas_products.c"
#include "cublas_vectors.c"
#include "cufft.c"
#include "missing_calls.c"
