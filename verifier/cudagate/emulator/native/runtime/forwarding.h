/* How the stubs of forwarded_calls.py pass a runtime call on to the driver. */
#pragma once

/* No such call has a floating-point parameter, a struct by value, or more than seven. */
#define FORWARDED_PARAMETERS long a, long b, long c, long d, long e, long f, long g
#define FORWARDED_ARGUMENTS a, b, c, d, e, f, g

/* The versions have the format of CUDA_VERSION. */
struct forwarding_target {
  int first_runtime, first_driver;
  int (*call)(FORWARDED_PARAMETERS);
};

/* `targets` has the newest runtime first, and ends with one whose `first_runtime` is 0. */
int forward_runtime_call(const void *return_address, const struct forwarding_target *targets,
                         FORWARDED_PARAMETERS);
