"""The immutable records that describe a binary: images, link information and symbols."""

import re
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version

# Suffixes of export keys. Names contain no NUL, so keys are unambiguous.
ANY_VERSION = b""  # an unversioned definition matches any import
NO_VERSION = b"\0"  # a versioned definition that also matches unversioned imports


@dataclass(frozen=True, slots=True)
class Import:
    """A symbol that the loader looks up for a file."""

    name: str  # mangled; "#12" for a Windows import by ordinal
    version: str | None = None
    # ELF: the file that must define `version`. The symbol itself may come from any loaded library.
    # Windows: the DLL that must export the name.
    library: str | None = None
    weak: bool = False  # the symbol may remain unresolved
    lazy: bool = False  # under lazy binding, or when delay-loaded, it fails at its first call
    copied: bool = False  # a program's copy of a library's data, so its own export does not count


@dataclass(frozen=True, slots=True)
class Exports:
    """The symbols that a file defines, as 8-byte hashes: libtorch_cpu alone has 70,000 names."""

    hashes: bytes = field(default=b"", repr=False)  # sorted, in this machine's byte order
    defined_versions: tuple[str, ...] = ()  # such as GLIBCXX_3.4.30; the first names the file

    def provides_symbol(self, name: str, version: str | None = None) -> bool:
        """Whether the loader would bind an import of `name@version` to this file."""
        return not self.find_unresolved([Import(name, version)])

    def find_unresolved(self, imports: Iterable[Import]) -> list[Import]:
        """Return the `imports` that the loader would not bind to this file."""
        hashes = memoryview(self.hashes).cast("Q")

        def has_hash(key: int) -> bool:
            index = bisect_left(hashes, key)
            return index < len(hashes) and hashes[index] == key

        return [
            symbol
            for symbol in imports
            if not any(map(has_hash, _get_lookup_hashes(symbol.name, symbol.version)))
        ]

    def accepts_version(self, version: str) -> bool:
        """Whether a file that needs `version` of this library passes the loader's version check.

        A library that defines no version at all passes, with "no version information available".
        """
        return not self.defined_versions or version in self.defined_versions


class ExportsBuilder:
    def __init__(self) -> None:
        self._hashes = array("Q")

    def add(self, key: bytes) -> None:
        """Add `key`: a symbol name followed by ANY_VERSION, NO_VERSION or a version suffix."""
        self._hashes.frombytes(_hash_key(key))

    def build(self, defined_versions: tuple[str, ...] = ()) -> Exports:
        return Exports(array("Q", sorted(self._hashes)).tobytes(), defined_versions)


def encode_version_suffix(version: str) -> bytes:
    return b"\0@" + version.encode()


@lru_cache(maxsize=1 << 14)
def _get_lookup_hashes(name: str, version: str | None) -> tuple[int, ...]:
    """Return the hashes of the export keys that satisfy an import of `name@version`."""
    suffixes = (ANY_VERSION, encode_version_suffix(version) if version else NO_VERSION)
    return tuple(array("Q", b"".join(_hash_key(name.encode() + suffix) for suffix in suffixes)))


def _hash_key(key: bytes) -> bytes:
    return blake2b(key, digest_size=8).digest()


PYTHON_API_PREFIXES = ("Py", "_Py")
PYTHON_EXPORT_HOOKS = ("PyModExport_", "PyModExportU_")  # PEP 793, since Python 3.15
PYTHON_3_INIT_PREFIXES = ("PyInit_", "PyInitU_", *PYTHON_EXPORT_HOOKS)
CUDA_API_PATTERN = re.compile(
    r"cu[A-Z]|(__)?cuda[A-Z]|(cudnn|cublas|cufft|curand|cusolver|cusparse|cutensor|cupti|nccl"
    r"|nvrtc|nvjpeg|nvml|nvJitLink)[A-Z]"
)


FATBIN_SECTION = ".nv_fatbin"
RELOCATABLE_SECTION = "__nv_relfatbin"


class ImageKind(StrEnum):
    CUBIN = "cubin"
    PTX = "ptx"
    LTO = "lto"  # input for link-time optimisation; not loadable by itself
    TILE = "tile"  # Tile IR bytecode

    @property
    def is_jit_compiled(self) -> bool:
        """Whether the driver JIT-compiles images of this kind."""
        return self in (ImageKind.PTX, ImageKind.TILE)


class Compression(StrEnum):
    NONE = "none"
    LZ4 = "lz4"
    ZSTD = "zstd"


class Encoding(NamedTuple):
    """The compression and sizes of a fatbin entry's payload."""

    compression: Compression
    stored_size: int
    size: int  # decompressed


@dataclass(frozen=True, slots=True)
class Image:
    """One entry of a fatbin, or one member of a concatenated entry."""

    kind: ImageKind
    arch: Arch
    compression: Compression = Compression.NONE
    stored_size: int = 0
    size: int = 0  # decompressed
    ptx_isa: Version | None = None  # PTX only
    # The following fields come from the payload: None if it was not read or is unreadable.
    # `toolkit` is the CUDA version that assembled a cubin; for Tile IR, the header's bytecode
    # version.
    toolkit: Version | None = None
    kernels: frozenset[str] | None = None  # mangled; equal sets are one object
    # Kernels that only exit, trap, fail an assertion or print. Not detected below sm_32.
    hollow_kernels: frozenset[str] = frozenset()
    silent_kernels: frozenset[str] = frozenset()  # the subset that only exits
    # Compressed together with other images; `stored_size` is then its proportional share.
    concatenated: bool = False

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.compression, self.stored_size, self.size)


@dataclass(frozen=True, slots=True)
class Fatbin:
    """One container: the unit from which the driver selects an image."""

    images: tuple[Image, ...]
    section: str = FATBIN_SECTION
    offset: int = 0  # in the binary
    size: int = 0
    source: str | None = None  # the .cu file, where the compiler recorded it
    object_name: str | None = None  # the member of a static library that contains the fatbin
    unknown_kinds: tuple[int, ...] = ()  # of the entries that were not, or not fully, decoded
    # Kernels of its images that the host code never registers, so that nothing can launch them.
    # None if unknown, as when the host may load the fatbin through the driver API.
    unregistered: frozenset[str] | None = None

    @property
    def kernels(self) -> frozenset[str] | None:
        """The kernels of all loadable images, or None if the kernels of any image are unknown."""
        name_sets = {image.kernels for image in self.images if image.kind is not ImageKind.LTO}
        return None if None in name_sets else frozenset().union(*filter(None, name_sets))

    @property
    def registered(self) -> frozenset[str] | None:
        """The kernels that the host code can launch, or None if unknown."""
        return (
            None if self.unregistered is None else (self.kernels or frozenset()) - self.unregistered
        )

    @property
    def cubins(self) -> tuple[Image, ...]:
        return tuple(image for image in self.images if image.kind is ImageKind.CUBIN)

    @property
    def ptx(self) -> tuple[Image, ...]:
        return tuple(image for image in self.images if image.kind is ImageKind.PTX)


@dataclass(frozen=True, slots=True)
class ParseError:
    """A corrupt part of a binary. An unparsable container yields this instead of a `Fatbin`."""

    cause: str
    offset: int = 0
    section: str = ""  # empty if the host file itself is corrupt


class DriverKind(StrEnum):
    REAL = "driver"
    STUB = "stub"


@dataclass(frozen=True, slots=True)
class DynamicLinkInfo:
    """The dynamic linking information of an ELF or PE file."""

    machine: str = "x86_64"  # as in wheel tags: aarch64, ppc64le, i686 ...
    bits: int = 64
    type: str = "shared"  # or executable, object, other
    soname: str | None = None
    needed: tuple[str, ...] = ()
    rpath: tuple[str, ...] = ()  # split at colons; $ORIGIN is left as written
    runpath: tuple[str, ...] = ()
    # Per needed library, such as {"libc.so.6": ("GLIBC_2.14", "GLIBC_2.2.5")}.
    symbol_versions: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    python_imports: frozenset[str] = frozenset()  # undefined Py* and _Py* symbols
    python_inits: frozenset[str] = frozenset()  # PyInit_*; init* only with Py_InitModule4*
    cuda_imports: frozenset[str] = frozenset()  # undefined cuda*, cudnn*, cuInit, nccl* ...
    driver: DriverKind | None = None  # set if the file is libcuda or libnvidia-ml
    # Like `symbol_versions`, for weak (optional) version requirements.
    weak_symbol_versions: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    imports: tuple[Import, ...] = field(default=(), repr=False)  # sorted by name
    exports: Exports = field(default_factory=Exports, repr=False)
    executable_stack: bool = False  # from glibc 2.41 on, dlopen rejects such a library
    # Library names among its constants, if it calls dlopen. Some are printf patterns.
    opened_names: tuple[str, ...] = ()
    delay_loaded: tuple[str, ...] = ()  # Windows only: DLLs that load at their first call
    # The handle constructors of CUDA libraries, such as cufftCreate, that it may pass to dlsym.
    dlsym_names: tuple[str, ...] = ()
    release: Version | None = None  # the CUDA release of a ptxas, or the version of a libcuda
    # The driver branches that a forward-compatibility libcuda lists; empty if it has no list.
    compatible_branches: tuple[int, ...] = ()

    @property
    def unicode_width(self) -> int | None:
        """The bytes per character, 2 or 4, of a Python 2 extension that uses the Unicode API."""
        for width in (2, 4):
            if any(f"PyUnicodeUCS{width}_" in name for name in self.python_imports):
                return width
        return None

    @property
    def imports_cudnn(self) -> bool:
        return any(name.startswith("cudnn") for name in self.cuda_imports)


@dataclass(frozen=True, slots=True)
class CudnnBuild:
    """The cuDNN build of a cuDNN library or of a binary that links cuDNN statically.

    A version that cannot be read is None.
    """

    version: Version | None
    cuda: Version | None = None  # the CUDA that it was built for
    static: bool = False  # linked into something that is not a libcudnn itself


class BinaryFormat(StrEnum):
    ELF = "elf"
    ARCHIVE = "ar"
    PE = "pe"
    FATBIN = "fatbin"
    CUBIN = "cubin"
    PTX = "ptx"


@dataclass(frozen=True, slots=True)
class Binary:
    """A library, program, object or device-code file. A bare cubin or PTX file is one fatbin."""

    path: str  # the member path, or the name of a bare file
    format: BinaryFormat = BinaryFormat.ELF
    size: int = 0
    # Loaded by the driver: .nv_fatbin, or __nv_relfatbin in an object without .nv_fatbin.
    fatbins: tuple[Fatbin, ...] = ()
    relocatable: tuple[Fatbin, ...] = ()  # __nv_relfatbin of a linked file: input for JIT linking
    embedded: tuple[Fatbin, ...] = ()  # in other sections; loaded explicitly by the library
    faults: tuple[ParseError, ...] = ()
    host: DynamicLinkInfo | None = None  # ELF and static libraries only
    cudnn: CudnnBuild | None = None
    windows: DynamicLinkInfo | None = (
        None  # PE only; apart from `host`, as no ELF rule applies to it
    )

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def link_info(self) -> DynamicLinkInfo | None:
        """The dynamic linking information, for either ELF or PE."""
        return self.host or self.windows

    @property
    def has_device_code(self) -> bool:
        """Whether any section contains an image or a fatbin entry of an unknown kind."""
        fatbins = self.fatbins + self.relocatable + self.embedded
        return any(fatbin.images or fatbin.unknown_kinds for fatbin in fatbins)


def count_images(fatbins: Iterable[Fatbin], kind: ImageKind) -> dict[Arch, int]:
    """Return the number of images of `kind` for each arch, in ascending arch order."""
    counts = Counter(
        image.arch for fatbin in fatbins for image in fatbin.images if image.kind is kind
    )
    return dict(sorted(counts.items()))
