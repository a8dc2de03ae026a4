/* Saves the input of a ptxas process, which Triton, PyCUDA and XLA start to compile at run time.
   The process inherits LD_PRELOAD, so this library can read its files when it exits. */

static bool is_regular_file(const char *path) {
  struct stat status;
  return !stat(path, &status) && S_ISREG(status.st_mode);
}

static void save_ptxas_input(int exit_status, void *argv) {
  if (exit_status) return;
  const char *cubin_path = "elf.o";
  struct blob_list inputs = {0};
  for (char **argument = (char **)argv + 1; *argument; argument++) {
    if (argument[1] && (!strcmp(*argument, "-o") || !strcmp(*argument, "--output-file")))
      cubin_path = *++argument;
    else if (starts_with(*argument, "-o=") || starts_with(*argument, "--output-file="))
      cubin_path = strchr(*argument, '=') + 1;
    else if (**argument != '-' && is_regular_file(*argument))
      append_file(&inputs, *argument);
  }
  size_t size = 0;
  AUTO_FREE char *cubin = is_regular_file(cubin_path) ? read_file(cubin_path, &size) : NULL;
  save_cubin_source(cubin, size, inputs);
}

/* glibc passes the program's arguments to constructors. Triton also has a `ptxas-blackwell`. */
__attribute__((constructor)) static void register_ptxas_exit_handler(int argc, char **argv) {
  if (starts_with(program_invocation_short_name, "ptxas")) on_exit(save_ptxas_input, argv);
}
