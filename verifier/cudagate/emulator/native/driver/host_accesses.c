/* Finds host accesses to pinned and managed memory that race with an unfinished operation.

   A page is protected only if the operation accesses all of the allocation's bytes in it, so every
   access that the protection stops is a race. A sound program therefore never gets a signal, nor
   EFAULT from a system call. After a report, the access is repeated without the protection. */

#define MAX_PROTECTED_RANGES 16

static struct protected_range {
  struct region *region;
  uint64_t start, end; /* offsets, at page boundaries */
  bool is_written;
  struct operation operation;
  uint64_t address; /* of `region`, for readers without the lock */
} protected_ranges[MAX_PROTECTED_RANGES];
static unsigned protected_count;

static struct sigaction previous_action;
static bool is_handler_installed;

static void set_protection(const struct protected_range *range, int protection) {
  mprotect(range->region->storage.data + range->start, range->end - range->start, protection);
}

/* Lets the emulator itself access the pages, until `protect_pages`. */
static void unprotect_pages(void) {
  for (unsigned index = 0; index < protected_count; index++)
    set_protection(&protected_ranges[index], PROT_READ | PROT_WRITE);
}

/* Needs no lock: a range that changes at the same time is only missed. */
static bool may_be_protected(uint64_t address, uint64_t size) {
  for (unsigned index = 0; index < protected_count; index++) {
    const struct protected_range *range = &protected_ranges[index];
    if (address < range->address + range->end && range->address + range->start < address + size)
      return true;
  }
  return false;
}

static void report_host_access(const struct protected_range *range, uint64_t offset) {
  AUTO_FREE char *location = describe_offset(range->region, offset);
  AUTO_FREE char *operation = describe_operation(&range->operation);
  (void)REPORT_FAULT(KIND_STREAM_RACE, CUDA_SUCCESS,
                     range->operation.site ? *range->operation.site : NO_SITE,
                     "the host %s %s while %s may still %s it; synchronize first",
                     range->is_written ? "accesses" : "writes", location, operation,
                     range->is_written ? "write" : "read");
}

static void protect_pages(void);

/* Removes the ranges in `region`, and those whose operation the host has waited for. */
static void release_pages(const struct region *region) {
  unsigned kept_count = 0, count = protected_count;
  for (unsigned index = 0; index < count; index++) {
    const struct protected_range *range = &protected_ranges[index];
    if (range->region == region || is_ordered_before(&range->operation, &host_clock))
      set_protection(range, PROT_READ | PROT_WRITE);
    else
      protected_ranges[kept_count++] = *range;
  }
  protected_count = kept_count;
  if (kept_count < count) protect_pages(); /* ranges can overlap */
}

static void release_finished_pages(void) { release_pages(NULL); }

/* Reports a race at `address`, and makes it accessible. Returns false if it is other memory. */
static bool resolve_page_fault(uint64_t address) {
  LOCK_DRIVER;
  const struct region *region = find_overlapping_host_region(address & -getpagesize(), 1);
  if (!region || region->kind == REGION_REGISTERED) return false;
  const uint64_t offset = address - region->address;
  const struct protected_range *cause = NULL;
  for (unsigned index = 0; index < protected_count; index++) {
    const struct protected_range *range = &protected_ranges[index];
    if (range->region == region && range->start <= offset && offset < range->end &&
        (!cause || range->is_written))
      cause = range;
  }
  if (cause && offset < region->storage.size) report_host_access(cause, offset);
  release_pages(region);
  /* Without a cause, another thread has released the page, or the program protected it itself. */
  static __thread uint64_t retried_address;
  bool is_repeated = !cause && retried_address == address;
  retried_address = cause ? 0 : address;
  return !is_repeated;
}

static void handle_page_fault(int number, siginfo_t *info, void *context) {
  int saved_errno = errno;
  bool is_resolved = info->si_code == SEGV_ACCERR && resolve_page_fault((uintptr_t)info->si_addr);
  errno = saved_errno;
  if (is_resolved) return;
  if (previous_action.sa_handler == SIG_DFL || previous_action.sa_handler == SIG_IGN ||
      previous_action.sa_flags & SA_RESETHAND) {
    sigaction(number, &previous_action, NULL);
    if (info->si_code <= 0) raise(number); /* a real fault recurs without this */
  } else if (previous_action.sa_flags & SA_SIGINFO) {
    previous_action.sa_sigaction(number, info, context);
  } else {
    previous_action.sa_handler(number);
  }
}

/* The handler is installed only while a page is protected. If the program has replaced it in that
   time, the new one may chain to it, so it is not installed again on top of that one. Returns
   whether it is the current handler. */
static bool update_handler(bool is_needed) {
  struct sigaction current, action = {.sa_sigaction = handle_page_fault,
                                      .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER};
  sigaction(SIGSEGV, NULL, &current);
  bool is_current = current.sa_sigaction == handle_page_fault;
  if (is_handler_installed && !is_current && current.sa_handler != SIG_DFL) return false;
  if (is_needed && !is_current) sigaction(SIGSEGV, &action, &previous_action);
  if (!is_needed && is_current) sigaction(SIGSEGV, &previous_action, NULL);
  return is_handler_installed = is_needed;
}

static void protect_pages(void) {
  if (!protected_count && !is_handler_installed) return;
  if (!update_handler(protected_count)) {
    unprotect_pages();
    protected_count = 0;
  }
  for (int is_written = 0; is_written < 2; is_written++)
    for (unsigned index = 0; index < protected_count; index++)
      if (protected_ranges[index].is_written == is_written)
        set_protection(&protected_ranges[index], is_written ? PROT_NONE : PROT_READ);
}

static bool is_protectable(const struct region *region) {
  return region && (region->kind == REGION_PINNED || region->kind == REGION_MANAGED);
}

/* Adds the whole pages of a byte range, in place of an equal range or else of the oldest. Call it
   between `unprotect_pages` and `protect_pages`. */
static void add_protected_range(struct protected_range range) {
  const uint64_t page_mask = getpagesize() - 1;
  range.start = (range.start + page_mask) & ~page_mask;
  range.end = (range.end + (range.end == range.region->storage.size ? page_mask : 0)) & ~page_mask;
  if (range.start >= range.end || is_ordered_before(&range.operation, &host_clock)) return;
  unsigned index = 0;
  for (const struct protected_range *old = protected_ranges; index < protected_count;
       old++, index++)
    if (old->region == range.region && old->start == range.start && old->end == range.end &&
        old->is_written == range.is_written)
      break;
  if (index == MAX_PROTECTED_RANGES) index = 0;
  if (index < protected_count)
    memmove(protected_ranges + index, protected_ranges + index + 1,
            (--protected_count - index) * sizeof range);
  range.address = range.region->address;
  protected_ranges[protected_count++] = range;
}

/* A device address is not canonical, so its fault has no address, and the registers are searched.
   The handler is then reset, and the repeated access ends the program as it would with a GPU. */
static void handle_device_pointer_fault(int number, siginfo_t *info, void *context) {
  const greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  for (int index = 0; info->si_code == SI_KERNEL && index < REG_RIP; index++) {
    const struct region *region = find_region(registers[index]);
    if (!region || region->kind != REGION_DEVICE) continue;
    (void)REPORT_REJECTION(KIND_OUT_OF_BOUNDS, CUDA_SUCCESS, NO_SITE,
                           "the host code crashed on an invalid address, and a register has the "
                           "device pointer %#llx; copy device memory to the host before using it",
                           (unsigned long long)registers[index]);
    break;
  }
  signal(number, SIG_DFL);
  if (info->si_code <= 0) raise(number);
}

/* Leaves a handler of the program in place. */
static void install_device_pointer_handler(void) {
  struct sigaction current,
      action = {.sa_sigaction = handle_device_pointer_fault, .sa_flags = SA_SIGINFO};
  if (!sigaction(SIGSEGV, NULL, &current) && current.sa_handler == SIG_DFL)
    sigaction(SIGSEGV, &action, NULL);
}
