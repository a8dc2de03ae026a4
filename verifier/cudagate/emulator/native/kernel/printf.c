/* A kernel's printf, which writes to the host's standard output. */

#define MAX_STRING_LENGTH 4096

/* One thread's call. Its arguments are in one buffer, each aligned to its own size. */
struct printf_call {
  struct warp *warp;
  const struct site *site;
  uint32_t lane;
  uint64_t next_argument;
  int argument_count;
};

static uint64_t read_memory(const struct printf_call *call, uint64_t address, unsigned size) {
  return load_bytes(
      access_lane(call->warp, call->site, call->lane, SPACE_GENERIC, address, size, READ, NULL),
      size);
}

/* Copies at most `max_length` characters and a terminator. Returns the length. */
static int read_string(const struct printf_call *call, uint64_t address, int max_length,
                       char *string) {
  int length = 0;
  while (length < max_length && (string[length] = read_memory(call, address + length, 1))) length++;
  if (length == MAX_STRING_LENGTH)
    abort_unsupported(call->site, "a printf string of %d characters or more", length);
  string[length] = 0;
  return length;
}

static uint64_t read_argument(struct printf_call *call, unsigned size) {
  uint64_t address = (call->next_argument + size - 1) & -(uint64_t)size;
  call->next_argument = address + size;
  call->argument_count++;
  return read_memory(call, address, size);
}

static int parse_width(const char **cursor, struct printf_call *call) {
  if (**cursor == '*') return ++*cursor, (int)read_argument(call, 4);
  int width = 0;
  for (; **cursor >= '0' && **cursor <= '9'; ++*cursor)
    if (width < 100000) width = width * 10 + **cursor - '0';
  return width;
}

/* Prints the conversion whose % is at `start`, and returns the text after it. The host's printf
   gets a specification that is built here, and never the kernel's own text. */
static const char *print_conversion(const char *start, struct printf_call *call) {
  char specification[20] = "%", *end = specification + 1, string[MAX_STRING_LENGTH + 1];
  const char *cursor = start + 1;
  for (; *cursor && strchr("#+- 0", *cursor); cursor++)
    if (!strchr(specification, *cursor)) *end++ = *cursor;
  int width = parse_width(&cursor, call),
      precision = *cursor == '.' ? (cursor++, parse_width(&cursor, call)) : -1;
  size_t short_count = strspn(cursor, "h"), long_count = strspn(cursor + short_count, "l");
  char conversion = *(cursor += short_count + long_count);
  if (conversion == '%') return putchar('%'), cursor + 1;
  if (!conversion || !strchr("diouxXcpseEfFgGaA", conversion))
    return fwrite(start, 1, cursor - start, stdout), cursor;

  bool is_integer = strchr("diouxX", conversion);
  sprintf(end, "*.*%s%c",
          !is_integer       ? ""
          : long_count      ? "ll"
          : short_count > 1 ? "hh"
          : short_count     ? "h"
                            : "",
          conversion);
  if (conversion == 'c' || (is_integer && !long_count)) {
    printf(specification, width, precision, (int)read_argument(call, 4));
    return cursor + 1;
  }
  uint64_t bits = read_argument(call, 8);
  if (conversion == 's') {
    if (bits)
      read_string(call, bits,
                  precision >= 0 && precision < MAX_STRING_LENGTH ? precision : MAX_STRING_LENGTH,
                  string);
    printf(specification, width, precision, bits ? string : "(null)");
  } else if (is_integer || conversion == 'p') {
    printf(specification, width, precision, bits);
  } else {
    printf(specification, width, precision, decode_f64(bits));
  }
  return cursor + 1;
}

/* Operands: the format and the arguments. Unlike C's, it returns the number of arguments, or -1 if
   the format is null. */
RUNTIME_CALL(printf) {
  char format[MAX_STRING_LENGTH + 1];
  FOR_EACH_LANE(lane, mask) {
    uint64_t address = read_lane(get_operand(warp, site, 0), lane, 8);
    struct printf_call call = {warp, site, lane, read_lane(get_operand(warp, site, 1), lane, 8)};
    read_string(&call, address, address ? MAX_STRING_LENGTH : 0, format);
    for (const char *cursor = format; *cursor;)
      cursor = *cursor == '%' ? print_conversion(cursor, &call) : (putchar(*cursor), cursor + 1);
    write_lane(get_result(warp, site, 0), lane, 4, address ? call.argument_count : -1);
  }
  fflush(stdout);
  return 0;
}
