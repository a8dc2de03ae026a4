/* Streams and events. An operation runs inside the call that enqueues it, and timelines.c tracks
   when it would be certain to have finished on a GPU. */

struct CUevent_st {
  struct handle handle;
  unsigned flags;
  struct timespec record_time; /* zero until the event is recorded */
  struct vector_clock clock;
  CUdevice device;
  uint64_t capture_id; /* of the capture that recorded it last, or 0 */
};

/* A destroyed handle keeps its memory, and is reused only after this many others. */
#define QUARANTINE_SIZE 4096
#define HANDLE_DESTROYED 0x64657374726f7965

static struct handle_pool {
  const char *name;
  uint64_t live_state;
  size_t size, destroyed_count;
  struct handle *oldest, *newest; /* of the destroyed ones */
} stream_pool = {"stream", 0x6c69766573747265, sizeof(struct CUstream_st)},
  event_pool = {"event", 0x6c6976656576656e, sizeof(struct CUevent_st)};

static void *create_handle(struct handle_pool *pool) {
  struct handle *handle = pool->oldest;
  if (pool->destroyed_count > QUARANTINE_SIZE) {
    pool->oldest = handle->next_destroyed;
    pool->destroyed_count--;
    memset(handle, 0, pool->size);
  } else {
    handle = allocate_zeroed(pool->size);
  }
  handle->state = pool->live_state;
  return handle;
}

/* The null stream, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD are 0, 1 and 2. */
static bool is_default_stream(const void *handle) { return (uintptr_t)handle <= 2; }

/* A null handle is not reported: cleanup code often passes one, and ignores the error. */
static CUresult check_handle(const struct handle_pool *pool, const void *pointer,
                             struct site site) {
  const struct handle *handle = pointer;
  if (is_default_stream(handle)) return CUDA_ERROR_INVALID_HANDLE;
  if (handle->state == pool->live_state) return CUDA_SUCCESS;
  return REPORT_REJECTION(KIND_INVALID_HANDLE, CUDA_ERROR_INVALID_HANDLE, site,
                          "the host code uses the %s %p, which was %s", pool->name, pointer,
                          handle->state == HANDLE_DESTROYED ? "destroyed" : "never created");
}

/* Like `check_handle`, for a type of object whose null handle is an invalid value. */
static CUresult check_object(const struct handle_pool *pool, const void *pointer) {
  return pointer ? check_handle(pool, pointer, NO_SITE) : CUDA_ERROR_INVALID_VALUE;
}

static CUresult destroy_handle(struct handle_pool *pool, void *pointer) {
  REQUIRE_DRIVER;
  CUresult result = check_handle(pool, pointer, NO_SITE);
  if (result) return result;
  struct handle *handle = pointer;
  handle->state = HANDLE_DESTROYED;
  *(pool->destroyed_count++ ? &pool->newest->next_destroyed : &pool->oldest) = handle;
  pool->newest = handle;
  return CUDA_SUCCESS;
}

/* The stubs that exports.py generates set this during a call with the suffix _ptsz or _ptds. */
extern __thread bool is_per_thread_call;
__thread bool is_per_thread_call;

/* What a copy or a fill without the suffix Async passes on as its stream: the null stream. */
#define SYNCHRONOUS_CALL ((CUstream) - 1)

/* Replaces a default stream's handle in `*stream` by its object, and validates any other. */
static CUresult resolve_stream(CUstream *stream, struct site site) {
  static __thread CUstream per_thread_streams[MAX_DEVICES];
  uintptr_t handle = *stream == SYNCHRONOUS_CALL ? 0 : (uintptr_t)*stream;
  if (!is_default_stream((void *)handle)) return check_handle(&stream_pool, *stream, site);
  CUdevice device = get_current_context()->device;
  bool is_per_thread = handle == 2 || (!handle && is_per_thread_call);
  if (is_per_thread && !per_thread_streams[device])
    per_thread_streams[device] = create_handle(&stream_pool);
  *stream = is_per_thread ? per_thread_streams[device] : &legacy_streams[device];
  (*stream)->type = is_per_thread ? STREAM_PER_THREAD : STREAM_LEGACY;
  (*stream)->device = device;
  return CUDA_SUCCESS;
}

#define REQUIRE_STREAM(stream)                              \
  REQUIRE_CONTEXT;                                          \
  CUresult stream_error = resolve_stream(&stream, NO_SITE); \
  if (stream_error) return stream_error

/* Like `resolve_stream`, for a call that enqueues work. That call must test `stream->capture`. */
static CUresult resolve_work_stream(CUstream *stream, struct site site) {
  return resolve_stream(stream, site) ?: check_capture_allows_work(*stream);
}

#define REQUIRE_WORK_STREAM(stream) \
  REQUIRE_CONTEXT;                  \
  RETURN_IF_ERROR(resolve_work_stream(&stream, NO_SITE))

static CUresult check_event(CUevent event) { return check_handle(&event_pool, event, NO_SITE); }

API cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
  static unsigned stream_count;
  REQUIRE_CONTEXT;
  if (!stream) return CUDA_ERROR_INVALID_VALUE;
  *stream = create_handle(&stream_pool);
  (*stream)->flags = flags;
  (*stream)->priority = priority < 0 ? -1 : 0;
  (*stream)->device = get_current_context()->device;
  (*stream)->context = get_current_context();
  (*stream)->number = ++stream_count;
  return CUDA_SUCCESS;
}

API cuStreamCreate(CUstream *stream, unsigned flags) {
  return cuStreamCreateWithPriority(stream, flags, 0);
}

API cuEventCreate(CUevent *event, unsigned flags) {
  REQUIRE_CONTEXT;
  if (!event) return CUDA_ERROR_INVALID_VALUE;
  *event = create_handle(&event_pool);
  (*event)->flags = flags;
  (*event)->device = get_current_context()->device;
  return CUDA_SUCCESS;
}

static void set_event_clock(CUevent event, const struct vector_clock *clock) {
  clock_gettime(CLOCK_MONOTONIC, &event->record_time);
  event->clock = *clock;
  event->capture_id = 0;
}

API cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
  REQUIRE_WORK_STREAM(stream);
  RETURN_IF_ERROR(check_event(event));
  if (event->device != stream->device)
    return REPORT_REJECTION(KIND_INVALID_HANDLE, CUDA_ERROR_INVALID_HANDLE, NO_SITE,
                            "the host code records an event of device %d in a stream of device %d",
                            event->device, stream->device);
  if (stream->capture) return capture_event_record(event, stream, flags);
  join_implicit_clocks(stream);
  set_event_clock(event, &stream->clock);
  return CUDA_SUCCESS;
}

API cuEventRecord(CUevent event, CUstream stream) {
  return cuEventRecordWithFlags(event, stream, 0);
}

API cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  REQUIRE_WORK_STREAM(stream);
  RETURN_IF_ERROR(check_event(event));
  if (stream->capture || is_captured_event(event)) return capture_event_wait(event, stream, flags);
  wait_in_stream(stream, &event->clock);
  return CUDA_SUCCESS;
}

API cuStreamSynchronize(CUstream stream) {
  REQUIRE_STREAM(stream);
  RETURN_IF_ERROR(check_capture_allows_stream_wait(stream));
  wait_for_stream(stream);
  return deliver_fault();
}

API cuEventSynchronize(CUevent event) {
  REQUIRE_CONTEXT;
  RETURN_IF_ERROR(check_event(event) ?: check_capture_allows_event_wait(event));
  wait_for_clock(&event->clock);
  return deliver_fault();
}

/* A query always finds the work finished, which the program may then rely on. */
API cuStreamQuery(CUstream stream) { return cuStreamSynchronize(stream); }
API cuEventQuery(CUevent event) { return cuEventSynchronize(event); }

API cuCtxSynchronize(void) {
  REQUIRE_CONTEXT;
  RETURN_IF_ERROR(check_capture_allows_device_wait());
  wait_for_device(get_current_context()->device);
  return deliver_fault();
}

API cuStreamDestroy_v2(CUstream stream) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(destroy_handle(&stream_pool, stream));
  remove_from_capture(stream);
  return CUDA_SUCCESS;
}

API cuEventDestroy_v2(CUevent event) { return destroy_handle(&event_pool, event); }
