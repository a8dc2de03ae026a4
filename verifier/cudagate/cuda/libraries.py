"""Shared library names: NVIDIA's sonames, and the libraries of the driver and the system.

Sources: the file list of NVIDIA's Linux driver, and auditwheel's manylinux policy.

Sources: the library lists in pytorch/builder's manywheel/build_cuda.sh, and the released packages.
"""

import re
from functools import cache
from pathlib import Path

from cudagate.cuda.toolkits import TOOLKITS
from cudagate.cuda.version import Version

DRIVER_SONAMES = frozenset({"libcuda.so", "libcuda.so.1", "libnvidia-ml.so", "libnvidia-ml.so.1"})

# From this CUDA on, the library's soname version. None: the toolkit's own X.Y.
_SonameHistory = tuple[tuple[str, str | None], ...]
_BY_MAJOR: _SonameHistory = (
    ("8.0", None),
    ("10.1", "10"),
    ("11.0", "11"),
    ("12.0", "12"),
    ("13.0", "13"),
)
_SONAME_VERSIONS: dict[str, _SonameHistory] = {
    "libcudart": (("8.0", None), ("11.0", "11.0"), ("12.0", "12"), ("13.0", "13")),
    "libnvrtc": (("8.0", None), ("11.2", "11.2"), ("12.0", "12"), ("13.0", "13")),
    "libcublas": _BY_MAJOR,
    "libcublasLt": _BY_MAJOR[1:],
    "libnvJitLink": _BY_MAJOR[3:],
    "libcusparse": _BY_MAJOR[:4],
    "libcufft": (("8.0", None), ("10.1", "10"), ("12.0", "11"), ("13.0", "12")),
    "libcurand": (("8.0", None), ("10.1", "10")),
    "libcusolver": (("8.0", None), ("10.1", "10"), ("11.1", "11"), ("13.0", "12")),
}
# The call with which every user of a library starts.
LIBRARY_BY_CONSTRUCTOR = {
    "cublasCreate_v2": "libcublas",
    "cublasLtCreate": "libcublasLt",
    "cudnnCreate": "libcudnn",
    "cufftCreate": "libcufft",
    "curandCreateGenerator": "libcurand",
    "cusolverDnCreate": "libcusolver",
    "cusparseCreate": "libcusparse",
    "nvrtcCreateProgram": "libnvrtc",
}
_NVJITLINK_SYMBOL = re.compile(r"__nvJitLink[A-Za-z]+_([0-9]{2})_([0-9]{1,2})")
_VENDORED_HASH = re.compile(r"[-.][0-9a-f]{8}(?=[-.])|-[0-9a-f]{32}(?=(?i:\.dll)$)")


def is_ptxas_name(file_name: str) -> bool:
    """Return whether `file_name` is ptxas, or a renamed copy such as ptxas-blackwell."""
    return bool(re.fullmatch(r"ptxas([-_][\w.]+)?", file_name))


def strip_vendor_hash(name: str) -> str:
    """Remove the hash that auditwheel or delvewheel adds, as in libcudart-c3a75b33.so.12."""
    return _VENDORED_HASH.sub("", name)


def split_soname(name: str) -> tuple[str, str]:
    """Split `name` into stem and version: ("libcudart", "10.2") for libcudart.so.10.2."""
    stem, _, version = strip_vendor_hash(name).partition(".so")
    return stem, version.lstrip(".")


def get_toolkit_soname(library: str, cuda: Version) -> str | None:
    """Return the soname of `library`, such as "libcublas", in release `cuda`, or None."""
    history = [
        entry for entry in _SONAME_VERSIONS.get(library, ()) if Version.parse(entry[0]) <= cuda
    ]
    return f"{library}.so.{history[-1][1] or cuda.release}" if history else None


def get_toolkit_sonames(cuda: Version) -> frozenset[str]:
    return frozenset(
        filter(None, (get_toolkit_soname(library, cuda) for library in _SONAME_VERSIONS))
    )


def list_sonames(library: str, cuda: Version | None) -> list[str]:
    """Return the sonames of `library` in the major release of `cuda`, or in any release."""
    if library == "libcudnn":  # versioned independently of CUDA
        return [f"libcudnn.so.{major}" for major in (7, 8, 9)]
    releases = (row.version for row in TOOLKITS if not cuda or row.version.major == cuda.major)
    return list(dict.fromkeys(filter(None, (get_toolkit_soname(library, row) for row in releases))))


def find_cuda_releases(name: str) -> tuple[Version, ...]:
    """Return the CUDA releases that ship a library called `name`; empty if it is unknown."""
    library, version = split_soname(name)
    if library not in _SONAME_VERSIONS:
        return ()
    parts = version.split(".")
    # A vendored copy is named for its file (.so.12.8.90), not its soname; the longest match wins.
    for length in range(len(parts), 0, -1):
        soname = f"{library}.so.{'.'.join(parts[:length])}"
        if releases := [
            row.version for row in TOOLKITS if get_toolkit_soname(library, row.version) == soname
        ]:
            return tuple(releases)
    return ()


def get_future_runtime_release(name: str) -> Version | None:
    """Return the CUDA major of the runtime library `name` if it is newer than TOOLKITS."""
    library, version = split_soname(name)
    major = version.partition(".")[0]
    is_runtime = library == "libcudart" and re.fullmatch(r"[0-9]{2}", major)
    return Version.parse(major) if is_runtime and int(major) > TOOLKITS[-1].version.major else None


# Shipped with Windows 10 and later. Only the N editions omit Media Foundation.
_SYSTEM_DLLS = frozenset(
    """
    ntdll kernel32 kernelbase advapi32 sechost psapi userenv version powrprof pdh wtsapi32 ktmw32
    cfgmgr32 setupapi hid winusb dbghelp dbgcore dbgeng imagehlp tdh wevtapi wer cabinet msi
    ucrtbase msvcrt msvcp_win normaliz icu icuuc icuin xmllite odbc32 mscoree
    ole32 oleaut32 oleacc combase rpcrt4 propsys shell32 shlwapi shcore
    user32 gdi32 gdiplus msimg32 imm32 comdlg32 comctl32 dwmapi uxtheme usp10 uiautomationcore
    dwrite d2d1 dcomp windowscodecs mscms opengl32 glu32
    dxgi dxcore dxva2 d3d9 d3d10 d3d10_1 d3d11 d3d12 d3dcompiler_47 ddraw dinput8 dsound
    xinput1_4 xinput9_1_0 xaudio2_9 winmm avrt mmdevapi ksuser avicap32 avifil32 msvfw32 msacm32
    mf mfplat mfplay mfreadwrite mfsensorgroup evr msdmo quartz
    ws2_32 wsock32 mswsock iphlpapi dnsapi netapi32 mpr winhttp wininet urlmon httpapi
    webservices websocket wldap32 wlanapi fwpuclnt
    crypt32 cryptui bcrypt bcryptprimitives ncrypt secur32 sspicli wintrust authz credui winscard
    """.split()  # noqa: SIM905
)
# The Visual C++ redistributable, assumed to be installed, under its original DLL names.
_VISUAL_CPP = (
    r"(msvc[rp]|vcomp)(90|1[0-2]0|140){0}|(concrt|vccorlib|vcamp)140{0}"
    r"|vcruntime140(_1|_threads)?{0}|msvcp140_[12]{0}|msvcp140{0}_(atomic_wait|codecvt_ids)"
)
_RUNTIME_DLL_PATTERN = re.compile(rf"(api|ext)-ms-.*|python3[0-9]*t?|{_VISUAL_CPP.format('')}")
_DEBUG_DLL_PATTERN = re.compile(rf"ucrtbased|{_VISUAL_CPP.format('d')}")


def is_windows_system_dll(name: str) -> bool:
    stem, _, suffix = name.lower().rpartition(".")
    if suffix == "drv":
        return stem == "winspool"
    return suffix == "dll" and (stem in _SYSTEM_DLLS or bool(_RUNTIME_DLL_PATTERN.fullmatch(stem)))


def is_debug_runtime(name: str) -> bool:
    """Return whether `name` is a debug runtime DLL, which only Visual Studio installs."""
    stem, _, suffix = name.lower().rpartition(".")
    return suffix == "dll" and bool(_DEBUG_DLL_PATTERN.fullmatch(stem))


DRIVER_SONAME = "libcuda.so.1"
_DRIVER_LIBRARY = re.compile(
    r"lib(cuda|nvidia-(?!container)[\w-]+|nvcuvid|nvoptix|cudadebugger)\.so(\.[0-9]+)*"
    r"|(?i:nvcuda|nvml|nvcuvid|nvapi64|nvEncodeAPI64|nvofapi64)\.dll"
)
_C_LIBRARY = re.compile(r"(ld-linux.*|ld64|ld-musl.*|linux-vdso|libc\.musl.*)\.so\.[0-9]")
# Sonames match exactly: a system need not have another version of the library.
_SYSTEM_SONAMES = frozenset(
    """
    libc.so.6 libm.so.6 libmvec.so.1 libdl.so.2 librt.so.1 libpthread.so.0 libutil.so.1 libanl.so.1
    libresolv.so.2 libnsl.so.1 libcrypt.so.1 libgcc_s.so.1 libatomic.so.1 libstdc++.so.6 libz.so.1
    libexpat.so.1 libX11.so.6 libXext.so.6 libXrender.so.1 libICE.so.6 libSM.so.6 libGL.so.1
    libEGL.so.1 libOpenGL.so.0 libGLX.so.0 libglib-2.0.so.0 libgobject-2.0.so.0 libgthread-2.0.so.0
    """.split()  # noqa: SIM905
)
_NVIDIA_DLL = re.compile(r"([a-z_-]+?)64_([0-9]+)(?:_0)?(?:\.alt)?\.dll")
_NEWER_NVIDIA_DLL = re.compile(r"(nvjitlink|nvfatbin)_([0-9]+)_0\.dll")
# CUPTI 12 is numbered by its year, which no soname shows.
_UNNUMBERED_DLL = re.compile(r"(cupti|cusparselt|nvperf_host|nvperf_target)(?:64_[0-9.]+)?\.dll")
_MIXED_CASE_NAMES = {
    name.lower(): name
    for name in ("cublasLt", "cusparseLt", "cusolverMg", "nvJitLink", "nvToolsExt")
}
_COMPACT_CUDA_RELEASES = ("80", "90", "91", "92", "100", "101", "102", "110", "111", "112")


def is_driver_library(name: str) -> bool:
    """Return whether `name`, ignoring any vendor hash, is a library of the GPU driver."""
    return bool(_DRIVER_LIBRARY.fullmatch(strip_vendor_hash(name)))


def is_system_library(soname: str) -> bool:
    """Return whether `soname` is a standard Linux, Windows or GPU driver library."""
    directory, _, name = soname.rpartition("/")
    if directory and not name.startswith("ld"):  # only the loader has the same path everywhere
        return False
    is_known = any(pattern.fullmatch(name) for pattern in (_DRIVER_LIBRARY, _C_LIBRARY))
    return is_known or name in _SYSTEM_SONAMES or is_windows_system_dll(name)


def to_linux_soname(name: str) -> str:
    """Map cublas64_12.dll to libcublas.so.12, so that one table covers both systems."""
    normalized_name = strip_vendor_hash(name).lower()
    if not (
        match := _NVIDIA_DLL.fullmatch(normalized_name)
        or _NEWER_NVIDIA_DLL.fullmatch(normalized_name)
    ):
        match = _UNNUMBERED_DLL.fullmatch(normalized_name)
        return f"lib{_MIXED_CASE_NAMES.get(match[1], match[1])}.so" if match else name
    stem, number = match[1], match[2]
    if number in _COMPACT_CUDA_RELEASES:
        number = f"{number[:-1]}.{number[-1]}"
    elif len(number) == 3:  # nvrtc64_120_0.dll covers all of CUDA 12
        number = number[:2]
    return f"lib{_MIXED_CASE_NAMES.get(stem, stem)}.so.{number}"


def load_library_calls() -> list[str]:
    """Return the calls of NVIDIA's libraries that the emulator interposes."""
    return Path(__file__).with_name("library_calls.txt").read_text().partition("\n\n")[2].split()


def load_runtime_calls() -> list[str]:
    """Return the symbols that libcudart exports in any release."""
    return Path(__file__).with_name("runtime_calls.txt").read_text().partition("\n\n")[2].split()


@cache
def _load_runtime_additions() -> dict[tuple[int, str], Version]:
    _, *releases = Path(__file__).with_name("runtime_additions.txt").read_text().split("\n\n")
    rows = ((Version.parse(cuda), names) for cuda, *names in map(str.split, releases))
    return {(cuda.major, name): cuda for cuda, names in rows for name in names}


def find_symbol_release(soname: str, symbol: str) -> Version | None:
    """Return the CUDA minor release that added `symbol` to the library `soname`, if it is known."""
    library, version = split_soname(soname)
    if library == "libnvJitLink" and (match := _NVJITLINK_SYMBOL.fullmatch(symbol)):
        return Version.from_parts(int(match[1]), int(match[2]))
    major = version.partition(".")[0]
    if library == "libcudart" and major.isdecimal():
        return _load_runtime_additions().get((int(major), symbol))
    return None
