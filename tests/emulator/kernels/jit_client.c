/* Compiles and loads code as argv[1] selects, launches its kernel and prints the results. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <nvJitLink.h>
#include <nvrtc.h>
#include <stdio.h>
#include <string.h>

#define CHECK(call)                                       \
  do {                                                    \
    int status = (call);                                  \
    if (status) printf("%s: %d\n", #call, status), exit(2); \
  } while (0)

#define SCALE "__device__ int scale(int x)"
#define KERNEL "extern \"C\" __global__ void fill(int *p) { p[threadIdx.x] = scale(threadIdx.x); }"

/* Each unit has its own `table`, and both have the weak `twice`. */
static const char *const caller_source =
    "extern " SCALE "; __device__ int offset = 100; static __device__ int table[2] = {1, 2};\n"
    "__noinline__ inline __device__ int twice(int x) { return 2 * x; }\n"
    "__global__ void modify() { table[0] = twice(table[1]); }\n" KERNEL;
static const char *const callee_source =
    "extern __device__ int offset; static __device__ int table[4] = {0, 5, 10, 15};\n"
    "__noinline__ inline __device__ int twice(int x) { return 2 * x; }\n" SCALE
    "{ return offset + twice(table[x]); }";
static const char *const whole_source = SCALE "{ return 100 + 10 * x; }\n" KERNEL;

struct image {
  size_t size;
  char data[1 << 16];
};

static struct image *compile_source(const char *source, const char *format, int is_relocatable) {
  struct image *image = calloc(1, sizeof *image);
  const char *options[] = {"-arch=sm_75", "-lineinfo", "-rdc=true", "-dlto"};
  int is_lto = !strcmp(format, "ltoir");
  nvrtcProgram program;
  CHECK(nvrtcCreateProgram(&program, source, source == callee_source ? "callee.cu" : "main.cu", 0,
                           NULL, NULL));
  CHECK(nvrtcCompileProgram(program, 2 + is_relocatable + is_lto, options));
  if (is_lto)
    CHECK(nvrtcGetLTOIRSize(program, &image->size) || nvrtcGetLTOIR(program, image->data));
  else if (!strcmp(format, "cubin"))
    CHECK(nvrtcGetCUBINSize(program, &image->size) || nvrtcGetCUBIN(program, image->data));
  else
    CHECK(nvrtcGetPTXSize(program, &image->size) || nvrtcGetPTX(program, image->data));
  return image;
}

static void *link_with_nvjitlink(char **formats) {
  const char *options[] = {"-arch=sm_75", "-lto"}, *sources[] = {caller_source, callee_source};
  nvJitLinkHandle linker;
  CHECK(nvJitLinkCreate(&linker, strcmp(formats[0], "ltoir") ? 1 : 2, options));
  for (int index = 0; index < 2; index++) {
    struct image *input = compile_source(sources[index], formats[index], 1);
    CHECK(nvJitLinkAddData(linker, NVJITLINK_INPUT_ANY, input->data, input->size, "input"));
  }
  struct image *cubin = calloc(1, sizeof *cubin);
  CHECK(nvJitLinkComplete(linker) || nvJitLinkGetLinkedCubin(linker, cubin->data));
  CHECK(nvJitLinkDestroy(&linker));
  return cubin->data;
}

static void *link_with_driver(char **formats) {
  static char log[200];
  CUjit_option options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  void *values[] = {log, (void *)sizeof log}, *image;
  CUlinkState linker;
  CHECK(cuLinkCreate(2, options, values, &linker));
  for (int index = 0; formats[index]; index++) {
    struct image *input = compile_source(index ? callee_source : caller_source, formats[index], 1);
    CUjitInputType type = strcmp(formats[index], "ptx") ? CU_JIT_INPUT_CUBIN : CU_JIT_INPUT_PTX;
    CHECK(cuLinkAddData(linker, type, input->data, input->size, "input", 0, NULL, NULL));
  }
  if (cuLinkComplete(linker, &image, NULL)) puts(log), exit(2);
  return image;
}

int main(int argc, char **argv) {
  int *device_values, values[4];
  CHECK(cudaSetDevice(atoi(getenv("DEVICE") ?: "0")));
  CHECK(cudaMalloc((void **)&device_values, sizeof values));
  void *image = !strcmp(argv[1], "nvjitlink") ? link_with_nvjitlink(argv + 2)
                : !strcmp(argv[1], "culink")  ? link_with_driver(argv + 2)
                                              : compile_source(whole_source, argv[2], 0)->data;
  unsigned thread_count = atoi(getenv("THREAD_COUNT") ?: "4");
  void *arguments[] = {&device_values};
  cudaLibrary_t library;
  cudaKernel_t kernel;
  CHECK(cudaLibraryLoadData(&library, image, NULL, NULL, 0, NULL, NULL, 0));
  CHECK(cudaLibraryGetKernel(&kernel, library, "fill"));
  CHECK(cudaLaunchKernel(kernel, (dim3){1, 1, 1}, (dim3){thread_count, 1, 1}, arguments, 0, 0));
  CHECK(cudaMemcpy(values, device_values, sizeof values, cudaMemcpyDeviceToHost));
  CHECK(cudaLibraryUnload(library));
  printf("%d %d %d %d\n", values[0], values[1], values[2], values[3]);
}
