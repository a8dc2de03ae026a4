/* The runtime's calls that have the parameters of a driver call. */
#include "forwarding.h"

static cudaError_t prepare_forwarded_call(int first_driver) {
  LOCK_DRIVER;
  return initialize_context()
             ?: machine.cuda < first_driver ? set_error(cudaErrorCallRequiresNewerDriver)
                                            : cudaSuccess;
}

int forward_runtime_call(const void *return_address, const struct forwarding_target *targets,
                         FORWARDED_PARAMETERS) {
  select_runtime_version(return_address);
  while (targets->first_runtime > runtime_version) targets++;
  return prepare_forwarded_call(targets->first_driver)
             ?: convert_result(targets->call(FORWARDED_ARGUMENTS));
}
