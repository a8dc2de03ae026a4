/* Contexts. Memory and modules are common to all contexts and devices.

   A kernel has finished when its launch returns. As on a GPU, its fault stays pending until the
   next synchronization, and every later call in the context returns it. */

struct CUctx_st {
  CUdevice device;
  CUresult pending_fault, sticky_error;
  unsigned flags;
  int retain_count; /* of a primary context */
  CUcontext next;
};

static struct CUctx_st primary_contexts[MAX_DEVICES];
static CUcontext created_contexts; /* never freed, because another thread may still use one */
static __thread CUcontext context_stack[64];
static __thread unsigned context_depth;

static CUcontext get_current_context(void) {
  return context_depth ? context_stack[context_depth - 1] : NULL;
}

static void clear_fault(CUcontext context) {
  context->pending_fault = context->sticky_error = CUDA_SUCCESS;
}

#define REQUIRE_CONTEXT                                  \
  REQUIRE_DRIVER;                                        \
  if (!context_depth) return CUDA_ERROR_INVALID_CONTEXT; \
  if (get_current_context()->sticky_error) return get_current_context()->sticky_error

/* Returns the fault of an earlier launch, as every call that waits for the device does. */
static CUresult deliver_fault(void) {
  REQUIRE_CONTEXT;
  return get_current_context()->sticky_error = get_current_context()->pending_fault;
}

API cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  REQUIRE_DEVICE(device);
  primary_contexts[device].device = device;
  primary_contexts[device].retain_count++;
  return SET_OUTPUT(context, &primary_contexts[device]);
}

API cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  REQUIRE_DEVICE(device);
  CUcontext context = &primary_contexts[device];
  if (!context->retain_count) return CUDA_ERROR_INVALID_CONTEXT;
  if (!--context->retain_count) clear_fault(context);
  return CUDA_SUCCESS;
}

API cuDevicePrimaryCtxRelease(CUdevice device) { return cuDevicePrimaryCtxRelease_v2(device); }

API cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
  REQUIRE_DEVICE(device);
  return SET_OUTPUT(flags, primary_contexts[device].flags)
             ?: SET_OUTPUT(is_active, primary_contexts[device].retain_count > 0);
}

static CUresult push_context(CUcontext context) {
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  if (context_depth == ARRAY_LENGTH(context_stack))
    return REPORT_UNSUPPORTED(NO_SITE, "the emulator stacks at most %u contexts", context_depth);
  context_stack[context_depth++] = context;
  return CUDA_SUCCESS;
}

API cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
  REQUIRE_DEVICE(device);
  if (!context) return CUDA_ERROR_INVALID_VALUE;
  *context = allocate_zeroed(sizeof **context);
  **context = (struct CUctx_st){.device = device, .flags = flags, .next = created_contexts};
  return push_context(created_contexts = *context);
}

API cuCtxCreate_v3(CUcontext *context, CUexecAffinityParam *affinity, int count, unsigned flags,
                   CUdevice device) {
  return cuCtxCreate_v2(context, flags, device);
}

API cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *options, unsigned flags,
                   CUdevice device) {
  return cuCtxCreate_v2(context, flags, device);
}

API cuCtxDestroy_v2(CUcontext context) {
  REQUIRE_DRIVER;
  if (!context || context == &primary_contexts[context->device]) return CUDA_ERROR_INVALID_CONTEXT;
  if (context == get_current_context()) context_depth--;
  context->sticky_error = CUDA_ERROR_INVALID_CONTEXT;
  return CUDA_SUCCESS;
}

API cuCtxPushCurrent_v2(CUcontext context) {
  REQUIRE_DRIVER;
  return push_context(context);
}

API cuCtxPopCurrent_v2(CUcontext *context) {
  REQUIRE_DRIVER;
  if (!context_depth) return CUDA_ERROR_INVALID_CONTEXT;
  if (context) *context = get_current_context();
  context_depth--;
  return CUDA_SUCCESS;
}

API cuCtxSetCurrent(CUcontext context) {
  REQUIRE_DRIVER;
  if (context_depth) context_depth--;
  return context ? push_context(context) : CUDA_SUCCESS;
}

API cuCtxGetCurrent(CUcontext *context) {
  REQUIRE_DRIVER;
  return SET_OUTPUT(context, get_current_context());
}
API cuCtxGetDevice(CUdevice *device) {
  REQUIRE_CONTEXT;
  return SET_OUTPUT(device, get_current_context()->device);
}
