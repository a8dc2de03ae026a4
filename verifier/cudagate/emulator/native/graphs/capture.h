/* What the calls on streams need from capture.c and captured_work.c. */
#pragma once

struct memory_copy;
struct memory_fill;

/* Each of these returns an error, and invalidates a capture, if that capture forbids the call. */
static CUresult check_capture_allows_work(CUstream stream);
static CUresult check_capture_allows_stream_wait(CUstream stream);
static CUresult check_capture_allows_event_wait(CUevent event);
static CUresult check_capture_allows_device_wait(void);
static CUresult check_capture_allows_allocation(const char *action);

/* `action` is a verb whose object is the capturing `stream`. */
static CUresult reject_in_capture(CUstream stream, const char *action);

static bool is_captured_event(CUevent event);
static void remove_from_capture(CUstream stream);

/* Each of these replaces the operation in a capturing `stream`. */
static CUresult capture_event_record(CUevent event, CUstream stream, unsigned flags);
static CUresult capture_event_wait(CUevent event, CUstream stream, unsigned flags);
static CUresult capture_host_function(CUhostFn function, void *data, CUstream stream);
static CUresult capture_copy(const struct memory_copy *copy, CUstream stream);
static CUresult capture_fill(const struct memory_fill *fill, CUstream stream);
static CUresult capture_launch(CUfunction function, struct launch launch, void **extra,
                               CUstream stream);
static CUresult capture_allocation(CUdeviceptr *address, size_t size, CUmemoryPool pool,
                                   CUstream stream);
static CUresult capture_free(CUdeviceptr address, CUstream stream);
