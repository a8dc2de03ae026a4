/* Traps, assertions, the stack limit and clocks. */

#define CLOCK_STEP 1000 /* for each read, so that times are repeatable and a timed loop ends */

RUNTIME_CALL(unsupported) {
  if (mask) abort_unsupported(site, "%s", get_site_text(site, site->text));
  return 0;
}

RUNTIME_CALL(trap) {
  abort_launch(warp, site, get_first_lane(mask), "device-assert", RESULT_LAUNCH_FAILED, "%s",
               get_site_text(site, site->text));
}

/* Operands: the condition's text, the file and the line. */
RUNTIME_CALL(fail_assertion) {
  const struct printf_call call = {warp, site, get_first_lane(mask)};
  char condition[256], file[256];
  read_string(&call, read_lane(get_operand(warp, site, 0), call.lane, 8), sizeof condition - 1,
              condition);
  read_string(&call, read_lane(get_operand(warp, site, 1), call.lane, 8), sizeof file - 1, file);
  struct text location = format_text(" at %s:%u", file, get_words(warp, site, 2)[call.lane]);
  abort_launch(warp, site, call.lane, "device-assert", RESULT_ASSERT, "assertion `%s` failed%s",
               condition, *get_site_text(site, site->file) ? "" : location.characters);
}

/* Operands: the emulator's stack pointer, and a lower bound of the stack that a GPU would use. */
RUNTIME_CALL(check_stack) {
  const struct launch *launch = execution.launch;
  FOR_EACH_LANE(lane, mask) {
    uint32_t usage = get_words(warp, site, 1)[lane],
             size = execution.arrays[SPACE_LOCAL][STACK_INDEX].size;
    if (usage > launch->stack_limit && launch->checks & CHECK_STACK_OVERFLOW)
      abort_launch(warp, site, lane, "stack-overflow", RESULT_HARDWARE_STACK_ERROR,
                   "recursion needs at least %u bytes of stack, and cudaLimitStackSize is %u",
                   usage, launch->stack_limit);
    if (read_lane(get_operand(warp, site, 0), lane, 8) - (STACK_INDEX << ARRAY_SHIFT) > size)
      abort_unsupported(site, "recursion that needs more than %u bytes of its own stack", size);
  }
  return 0;
}

/* Operands: the handle of a graph's condition, which is the address of its value, and the value. */
RUNTIME_CALL(set_condition) {
  FOR_EACH_LANE(lane, mask) {
    access_lane(warp, site, lane, SPACE_GLOBAL, read_lane(get_operand(warp, site, 0), lane, 8), 4,
                WRITE, &get_words(warp, site, 1)[lane]);
  }
  return 0;
}

RUNTIME_CALL(read_clock) {
  execution.time += CLOCK_STEP;
  FOR_EACH_LANE(lane, mask) write_lane(get_result(warp, site, 0), lane, 8, execution.time);
  return 0;
}
