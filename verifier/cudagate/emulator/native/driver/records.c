/* Reads the records that records.py writes: NUL-terminated keys and values, then an empty key. */

struct record {
  char *data; /* null if there is no record */
  size_t size;
};

/* A file that is absent or truncated gives no record. */
static struct record read_record(const char *path) {
  struct record record = {0};
  record.data = read_file(path, &record.size);
  const char *end = record.data + record.size;
  if (record.size > 2 && !end[-1] && !end[-2]) return record;
  free(record.data);
  return (struct record){0};
}

/* Returns the value of the key that is `prefix` followed by `name`, or null. */
static const char *find_named_field(struct record record, const char *prefix, const char *name) {
  size_t prefix_length = strlen(prefix);
  for (const char *key = record.data; key < record.data + record.size && *key;) {
    const char *value = key + strlen(key) + 1;
    if (!strncmp(key, prefix, prefix_length) && !strcmp(key + prefix_length, name)) return value;
    key = value + strlen(value) + 1;
  }
  return NULL;
}

static const char *find_field(struct record record, const char *key) {
  return find_named_field(record, "", key);
}

/* Returns 0 if `key` is absent. */
static int get_integer_field(struct record record, const char *key) {
  return atoi(find_field(record, key) ?: "0");
}
