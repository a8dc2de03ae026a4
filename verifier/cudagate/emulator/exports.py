"""Generates the stubs and aliases that complete the exports of the driver library.

Every call of the driver and the runtime is exported, and an unimplemented one reports itself.
Without it a program would fail to load, or would reach NVIDIA's runtime.
"""

import re
from itertools import product

from cudagate.cuda.arch import Arch
from cudagate.cuda.cudnn import (
    NEWEST_KNOWN_CUDNN,
    cudnn_runs_by_jit,
    get_cudnn_cuda_versions,
    get_cudnn_gpu_range,
)
from cudagate.cuda.drivers import load_driver_call_versions
from cudagate.cuda.libraries import load_library_calls, load_runtime_calls
from cudagate.cuda.version import Version
from cudagate.emulator.forwarded_calls import FORWARDED_CALLS, generate_forwarding_stubs

_PER_THREAD_SUFFIX = re.compile(r"_pt(sz|ds)$")
# In a call with that suffix, the null stream is the thread's own. No such call has a floating-point
# parameter, so the wrapper forwards the six integer registers and enough words of the stack.
_PER_THREAD_WRAPPER = r"""
extern __thread _Bool is_per_thread_call;
void select_caller_version(const void *return_address);
struct stack_words { long words[10]; };
#define PARAMETERS long a, long b, long c, long d, long e, long f, struct stack_words stack
#define PER_THREAD_WRAPPER(name, target)                                   \
  __attribute__((visibility("default"))) int name(PARAMETERS) {            \
    int (*volatile call)(PARAMETERS) = (int (*)(PARAMETERS))(void *)target; \
    select_caller_version(__builtin_return_address(0));                    \
    is_per_thread_call = 1;                                                \
    int result = call(a, b, c, d, e, f, stack);                            \
    is_per_thread_call = 0;                                                \
    return result;                                                         \
  }
"""
# The implementation of the unsuffixed call serves these too.
_VERSIONED_CALLS = (
    "cudaEventElapsedTime_v2",
    "cudaGetDeviceProperties_v2",
)
# native/compilers/nvjitlink.c wraps these. nvJitLink.h adds the CUDA version to each name.
_NVJITLINK_CALLS = ("Create", "AddData", "AddFile", "GetLinkedCubin", "Destroy")
_NVJITLINK_VERSIONS = tuple(product((12, 13, 14), range(10)))
_EMULATED_CUDNN_MAJORS = (7, 8, 9)
# Every use of NVIDIA's other libraries on a GPU starts with one of these.
_LIBRARY_CALLS = (
    "curandCreateGenerator",
    *("cusolverDnCreate", "cusolverSpCreate", "cusparseCreate", "cutensorCreate"),
    *("ncclCommInitAll", "ncclCommInitRank"),
    *("nvjpegCreate", "nvjpegCreateEx", "nvjpegCreateSimple"),
)


def _resolve_alias(name: str) -> str:
    """Return the name of the function that implements the call `name`."""
    name = _PER_THREAD_SUFFIX.sub("", name)
    return name.rpartition("_")[0] if name in _VERSIONED_CALLS else name


def _generate_call_versions() -> str:
    """Return the definition of `later_call_versions` in native/driver/entry_points.c."""
    rows = "".join(
        f'{{"{name}", {cuda.major * 1000 + cuda.minor * 10}}},'
        for name, cuda in load_driver_call_versions().items()
        if re.search(r"_v\d$", name) and cuda.major > 8
    )
    return (
        f"const struct {{ const char *name; int cuda; }} later_call_versions[] = {{{rows} {{0}}}};"
    )


def generate_stubs() -> str:
    """Return C with a weak definition of each call, which an implementation overrides."""
    calls_by_reporter = {
        "report_missing_driver_call": load_driver_call_versions(),
        "report_missing_runtime_call": load_runtime_calls(),
        "report_library_call": _LIBRARY_CALLS,
        "report_missing_library_call": load_library_calls(),
    }
    lines = []
    for reporter, calls in calls_by_reporter.items():
        lines.append(f"int {reporter}(const char *name);")
        lines += (
            f'__attribute__((weak, visibility("default"))) int {name}(void) '
            f'{{ return {reporter}("{name}"); }}'
            for name in sorted(set(map(_resolve_alias, calls)) - FORWARDED_CALLS.keys())
        )
    lines += _generate_call_versions(), generate_forwarding_stubs(), _PER_THREAD_WRAPPER
    lines += (
        f"PER_THREAD_WRAPPER({name}, {_resolve_alias(name)})"
        for name in (*load_driver_call_versions(), *load_runtime_calls())
        if _PER_THREAD_SUFFIX.search(name)
    )
    return "\n".join((*lines, ""))


def generate_alias_script() -> str:
    """Return a linker script that defines each alias."""
    nvjitlink_aliases = "".join(
        f"__nvJitLink{name}_{major}_{minor} = nvJitLink{name};\n"
        for name, (major, minor) in product(_NVJITLINK_CALLS, _NVJITLINK_VERSIONS)
    )
    return nvjitlink_aliases + "".join(
        f"{name} = {target};\n"
        for name in (*load_driver_call_versions(), *load_runtime_calls())
        if (target := _resolve_alias(name)) != name and not _PER_THREAD_SUFFIX.search(name)
    )


def generate_cudnn_builds() -> str:
    """Return the rows of `cudnn_builds` in native/libraries/cudnn_handles.c."""
    rows = []
    for major, minor in product(_EMULATED_CUDNN_MAJORS, range(NEWEST_KNOWN_CUDNN.minor + 1)):
        cudnn = Version.from_parts(major, minor)
        for cuda_major in sorted({cuda.major for cuda in get_cudnn_cuda_versions(cudnn)}):
            cuda = Version.from_parts(cuda_major)
            if gpu_range := get_cudnn_gpu_range(cudnn, cuda):
                min_arch, max_arch = (arch.number for arch in gpu_range)
                has_jit = cudnn_runs_by_jit(cudnn, cuda, Arch(max_arch + 10))
                fields = major, minor, cuda_major, min_arch, max_arch, int(has_jit)
                rows.append(f"{{{', '.join(map(str, fields))}}},\n")
    return "".join(rows)
