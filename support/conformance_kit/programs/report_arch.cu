// Each image reports its __CUDA_ARCH__, plus 1 for an architecture-specific target.
extern "C" __global__ void report_arch(int *output) {
#ifdef __CUDA_ARCH__
  *output = __CUDA_ARCH__;
#endif
#ifdef __CUDA_ARCH_SPECIFIC__
  *output += 1;
#endif
}
