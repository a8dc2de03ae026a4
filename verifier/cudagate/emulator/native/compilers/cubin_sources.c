/* Sends the inputs of a cubin that is compiled at run time to cubin_sources.py, which saves them.
 */

/* A sequence of byte strings, each preceded by its size as a 64-bit integer. */
struct blob_list {
  char *data;
  size_t size;
};

static void append_blob(struct blob_list *list, const void *blob, uint64_t size) {
  list->data = require_allocation(realloc(list->data, list->size + sizeof size + size));
  memcpy(mempcpy(list->data + list->size, &size, sizeof size), blob, size);
  list->size += sizeof size + size;
}

/* Returns false if `path` cannot be read. */
static bool append_file(struct blob_list *list, const char *path) {
  size_t size;
  AUTO_FREE char *content = read_file(path, &size);
  if (content) append_blob(list, content, size);
  return content;
}

/* Frees `inputs`. If the request fails, a launch from `cubin` is reported as unsupported. */
static void save_cubin_source(const void *cubin, size_t size, struct blob_list inputs) {
  load_settings();
  if (size >= SELFMAG && !memcmp(cubin, ELFMAG, SELFMAG)) {
    /* A module is identified by these bytes, which exclude trailing padding. */
    append_blob(&inputs, cubin, get_image_size(cubin, size));
    free(send_request("cubin_source", inputs.data, inputs.size));
  }
  free(inputs.data);
}
