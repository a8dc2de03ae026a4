/* Sends requests to the compile server. compile_worker.py defines them. */

#define NO_SERVER_MESSAGE \
  "this code was not compiled in advance, and cudagate's compile server cannot be reached"

/* Returns a socket, or -1. The server listens in the abstract namespace. */
static int connect_to_server(void) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  if (!settings.server_name) return -1;
  strncpy(address.sun_path + 1, settings.server_name, sizeof address.sun_path - 2);
  socklen_t size = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address.sun_path + 1);
  int descriptor = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (descriptor >= 0 &&
      TEMP_FAILURE_RETRY(connect(descriptor, (struct sockaddr *)&address, size))) {
    close(descriptor);
    return -1;
  }
  return descriptor;
}

static void send_bytes(int descriptor, const char *data, size_t size) {
  for (ssize_t count; size; data += count, size -= count)
    if ((count = TEMP_FAILURE_RETRY(send(descriptor, data, size, MSG_NOSIGNAL))) < 0) return;
}

/* Sends a request and waits for the server to finish it. Returns the reason to give if the cache
   still lacks the result. The caller frees it. */
static char *send_request(const char *command, const void *payload, size_t payload_size) {
  int descriptor = connect_to_server();
  if (descriptor < 0) return format_string(NO_SERVER_MESSAGE);
  send_bytes(descriptor, settings.cache_directory, strlen(settings.cache_directory) + 1);
  send_bytes(descriptor, command, strlen(command) + 1);
  send_bytes(descriptor, payload, payload_size);
  shutdown(descriptor, SHUT_WR);
  size_t size;
  AUTO_FREE char *reply = read_and_close(descriptor, &size);
  return format_string("%s", size ? reply : "cudagate's compile server exited without a result");
}
