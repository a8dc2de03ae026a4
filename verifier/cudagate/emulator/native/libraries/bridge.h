/* What the replacements of NVIDIA's libraries need from the driver. bridge.c implements it. */
#pragma once
#include "../driver/checks.h"
#include "../kernel/kernel.h"

struct library_machine {
  int arch, cuda; /* such as 75 and 10020 */
  const char *driver;
  int device; /* of the current context */
};

/* The other functions require the driver's lock, which these two acquire and release. */
struct library_machine enter_library(void);
void leave_library(void);

/* Makes a context current, as the runtime does. Returns false if there is none or it has failed. */
bool prepare_library_context(void);

/* Returns whether `stream` is valid and is being captured. */
bool is_library_stream_capturing(void *stream);
/* Adds a node to that capture, which calls `run` with a copy of `data`. Returns false on an error.
 */
bool capture_library_call(void *stream, void (*run)(const void *data, void *stream),
                          const void *data, size_t size);

/* Starts the operation `name`, a string that is never freed. Returns false if `stream` is invalid.
 */
bool begin_library_operation(void *stream, const char *name);
/* Records an access of that operation, for the check of stream races. */
void record_library_access(uint64_t address, uint64_t size, bool is_write);
/* Returns false if it waits for the stream, and work in the context has faulted. */
bool end_library_operation(void *stream, bool should_wait);

/* Records that the CPU computed the result of a call. */
void record_library_call(const char *description);
/* A nonzero `pending_result` is the CUresult of the next synchronization. */
void report_library_fault(enum check_kind check, int pending_result, const char *message);
/* Reports that the installed library cannot work on this machine. */
void report_library_rejection(const char *message);
void report_library_unsupported(const char *message);

/* Returns a dlopen handle of a library of cpu_libraries.py, or writes `reason` and returns null. */
void *open_cpu_library(const char *name, char *reason, size_t reason_size);
