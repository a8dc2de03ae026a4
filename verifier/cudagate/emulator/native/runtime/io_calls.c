/* Interposes the C library's usual calls that pass a buffer to the kernel. On a page that
   host_accesses.c protects, they would fail with EFAULT, so the race is reported here instead. */

static void check_buffer(const void *buffer, size_t size, bool is_write) {
  const uint64_t start = (uintptr_t)buffer;
  if (!may_be_protected(start, size)) return; /* other I/O must not wait for a running kernel */
  LOCK_DRIVER;
  for (unsigned index = 0; index < protected_count; index++) {
    const struct protected_range *range = &protected_ranges[index];
    const uint64_t range_start = range->region->address + range->start;
    if (!(is_write || range->is_written) || start + size <= range_start ||
        start >= range->region->address + range->end)
      continue;
    resolve_page_fault(start > range_start ? start : range_start);
    return;
  }
}

/* The symbol is given by name, since the headers may define a call as a macro or inline. The next
   definition is looked up at load time, since dlsym is not async-signal-safe and resets dlerror. */
#define INTERPOSE(Result, name, parameters, arguments, size, is_write) \
  static Result(*next_##name) parameters;                              \
  __attribute__((constructor)) static void find_next_##name(void) {    \
    next_##name = get_system_dlsym()(RTLD_NEXT, #name);                \
  }                                                                    \
  EXPORTED Result interposed_##name parameters __asm__(#name);         \
  Result interposed_##name parameters {                                \
    if (!next_##name) find_next_##name();                              \
    check_buffer(buffer, size, is_write);                              \
    return next_##name arguments;                                      \
  }
#define INTERPOSE_DESCRIPTOR_CALL(name, is_write)                       \
  INTERPOSE(ssize_t, name, (int descriptor, void *buffer, size_t size), \
            (descriptor, buffer, size), size, is_write)
#define INTERPOSE_STREAM_CALL(name, is_write)                                    \
  INTERPOSE(size_t, name, (void *buffer, size_t size, size_t count, FILE *file), \
            (buffer, size, count, file), size *count, is_write)

INTERPOSE_DESCRIPTOR_CALL(read, true)
INTERPOSE_DESCRIPTOR_CALL(write, false)
INTERPOSE_STREAM_CALL(fread, true)
INTERPOSE_STREAM_CALL(fwrite, false)
