"""Maps shared libraries to the packages that provide them.

Sources: the file lists of conda-forge's and NVIDIA's packages.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from cudagate.cuda.libraries import split_soname, to_linux_soname
from cudagate.cuda.version import Version
from cudagate.packages.requirements import Requirement


@dataclass(frozen=True)
class NvidiaComponent:
    """An NVIDIA library component, with its sonames and package names."""

    libraries: str  # a regular expression over sonames, without `.so.N`
    conda: tuple[str, ...]  # the first is the one to suggest
    wheel: str = ""  # nvidia-<wheel>[-cuNN], unpacked to nvidia/<wheel>/lib
    in_toolkit: bool = True  # so in cudatoolkit and the metapackages too
    # Frameworks link it on every GPU, and call it only for one feature and where it works.
    on_demand: bool = False

    @property
    def wheel_directories(self) -> tuple[str, ...]:
        component_directory = f"nvidia/{self.wheel.replace('-', '_')}/lib"
        return (
            (component_directory, "nvidia/cu13/lib") if self.in_toolkit else (component_directory,)
        )

    def get_directories_in(self, wheel: Requirement) -> tuple[str, ...]:
        """Return the component's library directories in `wheel`.

        From CUDA 13 on, all toolkit components share one directory.
        """
        if not self.in_toolkit or re.search(r"-cu1[12]$", wheel.name):
            return self.wheel_directories[:1]
        if wheel.name != "cuda-toolkit":
            return self.wheel_directories[1:]
        directories = zip(self.wheel_directories, (12, 13), strict=True)
        allowed_directories = tuple(
            directory
            for directory, major in directories
            if wheel.allows_release(Version.from_parts(major))
        )
        return allowed_directories or self.wheel_directories

    def is_package(self, name: str) -> bool:
        """Return whether the conda package or wheel `name` contains only this component."""
        if name.removesuffix("-dev") in self.conda:
            return True
        return bool(self.wheel and re.fullmatch(rf"nvidia-{self.wheel}(-cu[0-9]+)?", name))

    def is_provided_by(self, requirement: Requirement) -> bool:
        if self.is_package(requirement.name):
            return True
        if requirement.is_conda:
            return self.in_toolkit and requirement.name in _FULL_TOOLKIT_PACKAGES
        extra = "cudart" if self.wheel == "cuda-runtime" else self.wheel.removeprefix("cuda-")
        requested_extras = requirement.extras & {extra, "all"}
        return self.in_toolkit and requirement.name == "cuda-toolkit" and bool(requested_extras)


CUDART = NvidiaComponent("libcudart", ("cuda-cudart",), "cuda-runtime")
CUDNN = NvidiaComponent("libcudnn(_.*)?", ("cudnn", "libcudnn"), "cudnn", in_toolkit=False)
NVRTC = NvidiaComponent("libnvrtc(-builtins)?(\\.alt)?", ("cuda-nvrtc",), "cuda-nvrtc")
CUBLAS = NvidiaComponent("libcublas(Lt)?|libnvblas", ("libcublas",), "cublas")
COMPONENTS = (
    CUDART,
    CUDNN,
    NVRTC,
    CUBLAS,
    NvidiaComponent("libcufftw?", ("libcufft",), "cufft"),
    NvidiaComponent("libcurand", ("libcurand",), "curand"),
    NvidiaComponent("libcusolver(Mg)?", ("libcusolver",), "cusolver"),
    NvidiaComponent("libcusparse", ("libcusparse",), "cusparse"),
    NvidiaComponent("libnpp[a-z]*", ("libnpp",), "npp"),
    NvidiaComponent("libnvjpeg", ("libnvjpeg",), "nvjpeg", on_demand=True),
    NvidiaComponent("libnvJitLink", ("libnvjitlink",), "nvjitlink"),
    NvidiaComponent("libnvfatbin", ("libnvfatbin",), "nvfatbin"),
    NvidiaComponent("libcufile(_rdma)?", ("libcufile",), "cufile", on_demand=True),
    NvidiaComponent(
        "libcupti|libnvperf_(host|target)", ("cuda-cupti",), "cuda-cupti", on_demand=True
    ),
    NvidiaComponent("libnvToolsExt", ("cuda-nvtx",), "nvtx"),
    NvidiaComponent("libnvvm", ("cuda-nvvm-impl", "cuda-nvvm", "cuda-nvvm-tools"), "nvvm"),
    NvidiaComponent("libnvgraph", ("cudatoolkit",)),
    NvidiaComponent("libnccl", ("nccl",), "nccl", in_toolkit=False),
    NvidiaComponent(
        "libcusparseLt", ("cusparselt",), "cusparselt", in_toolkit=False, on_demand=True
    ),
    NvidiaComponent("libcudss", ("libcudss",), "cudss", in_toolkit=False, on_demand=True),
    NvidiaComponent(
        "libnvshmem_host",
        ("libnvshmem3", "libnvshmem"),
        "nvshmem",
        in_toolkit=False,
        on_demand=True,
    ),
)
_FULL_TOOLKIT_PACKAGES = {
    "cudatoolkit",
    "cuda",
    "cuda-toolkit",
    "cuda-runtime",
    "cuda-libraries",
    "cuda-libraries-dev",
}
_COMPONENT_DEPENDENCIES = {
    "libcublas": ("cuda-nvrtc",),
    "libcusparse": ("libnvjitlink",),
    "libcusolver": ("libcublas", "libcusparse", "libnvjitlink", "cuda-nvrtc"),
}

# cuDNN loads these engines only where they apply; its precompiled engines are separate.
_OPTIONAL_CUDNN_ENGINE = re.compile(r"libcudnn_engines_(?!precompiled)")

# Packages that load CUDA themselves before any extension of theirs, and their own libraries.
_TORCH_LIBRARIES = "libtorch* libc10* libcaffe2* libshm.* libgomp* torch*.dll c10*.dll"
_TENSORFLOW_LIBRARIES = "libtensorflow* _pywrap_tensorflow*"
FRAMEWORKS = {
    **dict.fromkeys(("torch", "pytorch", "pytorch-gpu", "libtorch"), _TORCH_LIBRARIES),
    **dict.fromkeys(("tensorflow", "tensorflow-gpu", "tensorflow-base"), _TENSORFLOW_LIBRARIES),
}
# Conda packages whose libraries are all known, including those of their dependencies.
_GCC_LIBRARIES = "libgomp.* libitm.* libquadmath.*"
_PYTHON_LIBRARIES = (
    "libpython* libssl.* libcrypto.* libffi.* libbz2.* liblzma.* libsqlite3.* libuuid.* "
    "libreadline.* libncurses* libtinfo* libtcl* libtk* libzstd.* libmpdec* libnsl.* libcrypt.*"
)
_KNOWN_CONDA_LIBRARIES = {
    "python": f"{_PYTHON_LIBRARIES} {_GCC_LIBRARIES}",
    "numpy": (
        f"libblas.* libcblas.* liblapack.* libopenblas* libgfortran.* libmkl_* {_GCC_LIBRARIES}"
    ),
    **dict.fromkeys(
        ("libgcc", "libgcc-ng", "libgomp", "_openmp_mutex"), f"{_GCC_LIBRARIES} libomp.*"
    ),
    **dict.fromkeys(("libstdcxx", "libstdcxx-ng", "zlib", "libzlib"), _GCC_LIBRARIES),
    "libxcrypt": f"libcrypt.* {_GCC_LIBRARIES}",
    **dict.fromkeys(("python_abi", "cuda-version", "pip", "setuptools", "six", "future"), ""),
}
_KERNEL_COMPILERS = re.compile(
    r"(pytorch-)?triton|numba-cuda|warp-lang|pycuda|cupy(-cuda.*)?|cuda-(core|python)"
)
_CUDA_DEPENDENT_PATTERN = re.compile(
    r"cuda|gpu|cu[0-9]{2}|^(lib)?(cu(df|ml|vs|py|graph|quantum|tensor|pynumeric)|nv|rmm|raft)|"
    r"torch|tensorflow|tensorrt|^jax|mxnet|magma|rapids|faiss|xgboost"
)


@cache
def find_component(soname: str) -> NvidiaComponent | None:
    stem, _ = split_soname(to_linux_soname(soname))
    return next(
        (component for component in COMPONENTS if re.fullmatch(component.libraries, stem)), None
    )


@cache
def is_nvidia_package(name: str) -> bool:
    """Return whether `name` is part of CUDA itself, so its CUDA label does not imply kernels."""
    normalized_name = name.lower().replace("_", "-")
    if normalized_name.startswith(("nvidia-", "cuda-")) or normalized_name == "cudatoolkit":
        return True
    return any(component.is_package(normalized_name) for component in COMPONENTS)


def is_optional_cudnn_engine(soname: str) -> bool:
    return bool(_OPTIONAL_CUDNN_ENGINE.match(soname))


def is_on_demand(soname: str) -> bool:
    """Return whether programs still work on a GPU that the library `soname` does not support."""
    component = find_component(soname)
    return bool(component and component.on_demand) or is_optional_cudnn_engine(soname)


def is_kernel_compiler(requirement: Requirement) -> bool:
    """Return whether `requirement` compiles its dependents' kernels at run time."""
    return NVRTC.is_provided_by(requirement) or bool(_KERNEL_COMPILERS.fullmatch(requirement.name))


def is_framework(requirement: Requirement) -> bool:
    return requirement.name in FRAMEWORKS


def may_install_cuda(requirement: Requirement) -> bool:
    """Return whether `requirement` may install CUDA libraries as dependencies."""
    if requirement.name.startswith("__") or requirement.name == "cuda-version":
        return False
    return is_framework(requirement) or bool(
        _CUDA_DEPENDENT_PATTERN.search(requirement.text.lower())
    )


def has_known_libraries(requirement: Requirement) -> bool:
    name = requirement.name
    is_nvidia = name in _FULL_TOOLKIT_PACKAGES or any(
        component.is_package(name) for component in COMPONENTS
    )
    return is_nvidia or name.startswith("__") or name in _KNOWN_CONDA_LIBRARIES


def find_provider(soname: str, requirements: Iterable[Requirement]) -> Requirement | None:
    """Return the requirement that provides `soname`, by table lookup or by name.

    Required dependencies take precedence over optional ones.
    """
    component = find_component(soname)
    for requirement in sorted(requirements, key=lambda candidate: not candidate.is_required):
        if (
            component.is_provided_by(requirement)
            if component
            else _provides_library(requirement, soname)
        ):
            return requirement
    return None


def _provides_library(requirement: Requirement, soname: str) -> bool:
    patterns = FRAMEWORKS.get(requirement.name, "")
    if requirement.is_conda:
        patterns += f" {_KNOWN_CONDA_LIBRARIES.get(requirement.name, '')}"
    if any(fnmatchcase(soname, pattern) for pattern in patterns.split()):
        return True
    stem = split_soname(soname)[0]
    if requirement.is_conda:
        return _get_name_stem(requirement.name) == _get_name_stem(stem) != ""
    # The few wheels that provide a library to others are named after it, like librmm-cu12.
    return _strip_cuda_suffix(requirement.name).removeprefix("lib") == _to_wheel_name(stem)


def wheel_may_provide(wheel: Requirement, soname: str, search_directories: Iterable[str]) -> bool:
    """Return whether the name of `wheel` prefixes `soname` or is in `search_directories`."""
    name = _strip_cuda_suffix(wheel.name)
    top_level_names = (
        re.split(r"[./]", directory)[0].lower().replace("_", "-")
        for directory in search_directories
    )
    is_similar = (
        _to_wheel_name(soname).startswith((f"{name}-", f"{name}.")) or name in top_level_names
    )
    return is_similar and not is_framework(wheel)


def _strip_cuda_suffix(name: str) -> str:
    return re.sub(r"-cu[0-9]+$", "", name)


def _to_wheel_name(library: str) -> str:
    return library.removeprefix("lib").lower().replace("_", "-")


def _get_name_stem(name: str) -> str:
    """Return the stem of `name`: `png` for libpng16, `boost` for libboost_python312."""
    return re.split(r"[^a-z]", name.lower().removeprefix("lib"))[0]


def depends_on_toolkit(requirement: Requirement, component: NvidiaComponent) -> bool:
    """Return whether the NVIDIA package `requirement` may install `component` as a dependency."""
    name = requirement.name
    return component.conda[0] in _COMPONENT_DEPENDENCIES.get(name, ()) or name in (
        "cudnn",
        "libcudnn",
        "nccl",
    )
