/* An LD_AUDIT module that makes the dynamic loader use a binary's test twin. twins.py defines the
   twin directory. The module runs in its own namespace, so it shares no state with the driver. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "driver/abi.h"
#include "driver/checks.h"
#include "driver/limits.h"

#include "driver/support.c"
#include "driver/digest.c"
#include "driver/settings.c"
#include "driver/server_connection.c"

static char *twin_directory, *root_prefix; /* the prefix ends with a slash */

/* Whether a capture has a twin for a binary with the name of `path`; see capture_requests.py. */
static bool may_have_twin(const char *path) {
  const char *name = basename(path);
  AUTO_FREE char *marker =
      format_string("%s/names/%s", twin_directory, compute_digest(name, strcspn(name, ".-")).hex);
  return !access(marker, F_OK);
}

/* Returns the path of the twin of the file `name`, or null. */
static char *find_twin(const char *name) {
  struct stat status;
  if (!twin_directory || !root_prefix || stat(name, &status)) return NULL;
  AUTO_FREE char *path = realpath(name, NULL);
  if (!path || !starts_with(path, root_prefix) || starts_with(path, twin_directory)) return NULL;
  const char *relative_path = path + strlen(root_prefix);
  AUTO_FREE char *key = format_string("%lld-%lld-%s", (long long)status.st_size,
                                      (long long)status.st_mtime, relative_path);
  AUTO_FREE char *twin = format_string("%s/%s/%s", twin_directory,
                                       compute_digest(key, strlen(key)).hex, relative_path);
  if (access(twin, F_OK) && may_have_twin(path)) {
    AUTO_FREE char *command = format_string("twin %s", settings.artifact_directory);
    free(send_request(command, path, strlen(path)));
  }
  return access(twin, F_OK) ? NULL : strdup(twin);
}

/* The kernel loads a program, so its twin takes a second exec, before any of its code has run. */
__attribute__((constructor)) static void execute_program_twin(int argc, char **argv, char **envp) {
  load_settings();
  AUTO_FREE char *root = realpath(getenv(VARIABLE("TWIN_ROOT")) ?: "", NULL);
  if (root) root_prefix = format_string("%s%s", root, root[1] ? "/" : "");
  twin_directory = realpath(getenv(VARIABLE("TWINS")) ?: "", NULL);
  const char *twin = find_twin("/proc/self/exe");
  if (twin && execve(twin, argv, envp)) exit_on_system_error("execute", twin);
}

EXPORTED unsigned la_version(unsigned version) {
  return version < LAV_CURRENT ? version : LAV_CURRENT;
}

/* The loader calls this for a name that it is asked to load, and for each path that it tries. */
EXPORTED char *la_objsearch(const char *name, uintptr_t *cookie, unsigned flag) {
  return (strchr(name, '/') ? find_twin(name) : NULL) ?: (char *)name;
}
