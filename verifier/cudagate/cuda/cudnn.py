"""cuDNN releases: the CUDA versions that each was built for, and the GPUs that it supports.

Sources: NVIDIA's cuDNN support matrices (7.6.0, 8.0.3, 8.2.2, 8.5.0, 8.9.1, 8.9.6, 9.5.1, 9.10.2),
the download tables of cudnnenv and Spack, and conda-forge's cudnn-feedstock for 9.11.
For sm_107, the strings of libcudnn_engines_runtime_compiled in NVIDIA's wheels 9.20 to 9.28.
For later GPUs, "Hardware Forward Compatibility" in the cuDNN developer guide.
"""

from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version

# First release, last release, and the CUDA versions (or whole majors) built for.
_BUILDS = tuple(
    (Version.parse(first), Version.parse(last), tuple(map(Version.parse, cuda_versions.split())))
    for first, last, cuda_versions in (
        ("5.0", "5.1", "8.0"),
        ("6.0", "6.0", "8.0"),
        ("7.0.1", "7.0.4", "8.0 9.0"),
        ("7.0.5", "7.1.3", "8.0 9.0 9.1"),
        ("7.1.4", "7.2.1", "8.0 9.0 9.2"),
        ("7.3.0", "7.4.2", "9.0 9.2 10.0"),
        ("7.5.0", "7.6.4", "9.0 9.2 10.0 10.1"),
        ("7.6.5", "7.6.5", "9.0 9.2 10.0 10.1 10.2"),
        ("8.0.0", "8.0.1", "10.2 11.0"),
        ("8.0.2", "8.0.3", "10.1 10.2 11.0"),
        ("8.0.4", "8.0.5", "10.1 10.2 11.0 11.1"),
        ("8.1", "8.7", "10.2 11"),
        ("8.8", "8.9.7", "11 12"),
        ("9.0", "9.10.2", "11 12"),
        ("9.11", "9.11", "12"),
        ("9.12", "9.20", "12 13"),
    )
)
NEWEST_KNOWN_CUDNN = _BUILDS[-1][1]
CUDNN_JIT_LIMITATIONS = (
    "its kernels are compiled at first use, and not every operation is supported"
)

# First cuDNN version, CUDA major, lowest arch, highest arch. The last matching row applies. Ada
# runs Ampere's kernels, so the Ampere rows extend to 89.
_GPU_RANGES = tuple(
    (Version.parse(cudnn), cuda_major, lowest, highest)
    for cudnn, cuda_major, lowest, highest in (
        ("5.0", 8, 30, 62),
        ("7.0", 9, 30, 72),
        ("7.3", 10, 30, 75),
        ("8.0", 11, 35, 89),
        ("8.6", 11, 35, 90),
        ("8.8", 11, 50, 90),
        ("8.8", 12, 50, 90),
        ("9.7", 12, 50, 121),
        ("9.11", 12, 75, 121),
        ("9.12", 13, 75, 121),
    )
)
# GPUs inside those ranges that came later, with the first release whose engines name them.
_FIRST_CUDNN_BY_GPU = {Arch(107): Version.parse("9.25")}


def get_first_cudnn(gpu: Arch) -> Version | None:
    """Return the first cuDNN for `gpu`, if it is later than that of the other GPUs in its range."""
    return _FIRST_CUDNN_BY_GPU.get(gpu.base_arch)


def _predates_gpu(cudnn: Version, gpu: Arch) -> bool:
    first_release = get_first_cudnn(gpu)
    return bool(first_release and cudnn < first_release and not first_release.starts_with(cudnn))


def get_cudnn_cuda_versions(cudnn: Version) -> tuple[Version, ...]:
    """Return the CUDA versions that releases matching `cudnn` were built for, if any."""
    return tuple(
        sorted({cuda for _, _, cuda_versions in _find_builds(cudnn) for cuda in cuda_versions})
    )


def resolve_cudnn(requested_version: Version, cuda: Version) -> Version | None:
    """Return `requested_version` if built for `cuda`; for a bare major, the newest such release."""
    newest_version = max(
        (
            last_release
            for _, last_release, cuda_versions in _find_builds(requested_version)
            if any(map(cuda.starts_with, cuda_versions))
        ),
        default=None,
    )
    if newest_version is None:
        return None
    return newest_version.release if len(requested_version.parts) == 1 else requested_version


def _find_builds(cudnn: Version) -> list[tuple[Version, Version, tuple[Version, ...]]]:
    if cudnn.major == NEWEST_KNOWN_CUDNN.major and cudnn > NEWEST_KNOWN_CUDNN:
        return [_BUILDS[-1]]
    return [
        (first_release, last_release, cuda_versions)
        for first_release, last_release, cuda_versions in _BUILDS
        if (first_release <= cudnn or first_release.starts_with(cudnn))
        and (cudnn <= last_release or cudnn.starts_with(last_release))
    ]


def get_cudnn_gpu_range(cudnn: Version, cuda: Version | None) -> tuple[Arch, Arch] | None:
    """Return the oldest and newest supported GPU, or None for an unknown `cudnn` release.

    If `cuda` is None, consider all builds of the release.
    """
    cuda_majors = {version.major for version in get_cudnn_cuda_versions(cudnn)}
    if cuda and cuda.major in cuda_majors:
        cuda_majors = {cuda.major}
    ranges_by_cuda = {
        major: (min_arch, max_arch)
        for first_release, major, min_arch, max_arch in _GPU_RANGES
        if major in cuda_majors and (first_release <= cudnn or first_release.starts_with(cudnn))
    }
    if not ranges_by_cuda:
        return None
    min_archs, max_archs = zip(*ranges_by_cuda.values(), strict=True)
    return Arch(min(min_archs)), Arch(max(max_archs))


def cudnn_supports_gpu(cudnn: Version, cuda: Version | None, gpu: Arch) -> bool | None:
    """Return whether `cudnn` has native code for `gpu`, or None for an unknown release."""
    gpu_range = get_cudnn_gpu_range(cudnn, cuda)
    if gpu_range is None:
        return None
    return gpu_range[0] <= gpu.base_arch <= gpu_range[1] and not _predates_gpu(cudnn, gpu)


def cudnn_runs_by_jit(cudnn: Version, cuda: Version | None, gpu: Arch) -> bool:
    """Return whether `gpu` is newer than `cudnn` and runs it with CUDNN_JIT_LIMITATIONS.

    This requires cuDNN 9.0 or later, built for CUDA 12 or later. `cuda=None` means any build.
    """
    gpu_range = get_cudnn_gpu_range(cudnn, cuda)
    supports_jit = cudnn.major >= 9 and (cuda is None or cuda.major >= 12)
    if not (supports_jit and gpu_range):
        return False
    return gpu.base_arch > gpu_range[1] or _predates_gpu(cudnn, gpu)


def cudnn_is_compatible(*, header: Version, library: Version) -> bool:
    """Return whether `library` is compatible with `header` under NVIDIA's versioning rule.

    The majors must match. From cuDNN 7 the library's minor may be newer; before 7 it must match.
    """
    if header.major != library.major:
        return False
    return library.minor >= header.minor if header.major >= 7 else library.minor == header.minor


def decode_cudnn_version(number: int) -> Version:
    """Decode a CUDNN_VERSION `number`. The major's multiplier is 1000, or 10000 from cuDNN 9."""
    major, remainder = divmod(number, 10000 if number >= 90000 else 1000)
    return Version.from_parts(major, *divmod(remainder, 100))
