/* Loads the CPU libraries that cpu_libraries.py installs on first use. */

struct provider {
  const char *name; /* a key of CPU_LIBRARIES */
  void *binary;
};

static struct provider openblas = {"openblas"}, fftw = {"fftw"};

static void *find_provider_call(struct provider *provider, const char *name) {
  char reason[MESSAGE_SIZE];
  if (!provider->binary) {
    provider->binary = open_cpu_library(provider->name, reason, sizeof reason);
    /* Like a launch, a call runs on one thread, so its result is repeatable. */
    if (provider->binary && provider == &openblas)
      ((void (*)(int))find_provider_call(provider, "openblas_set_num_threads"))(1);
  }
  void *function = provider->binary ? dlsym(provider->binary, name) : NULL;
  if (function) return function;
  exit_unsupported(format_message("needs the CPU library %s: %s", provider->name,
                                  provider->binary ? dlerror() : reason));
}
