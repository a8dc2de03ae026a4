"""Package metadata: formats, conda and wheel records, the manifest and version labels."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Protocol

from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version
from cudagate.util.serialization import SchemaNumberError, from_document, read_document, to_document


@dataclass(frozen=True)
class CondaMetadata:
    """The contents of info/index.json, and the build's host packages from the packaged recipe."""

    name: str
    version: str
    build: str = ""
    build_number: int = 0
    subdir: str = ""
    depends: tuple[str, ...] = ()
    constrains: tuple[str, ...] = ()
    timestamp: int | None = None  # milliseconds since 1970
    noarch: str | None = None
    host_packages: tuple[str, ...] = ()  # as solved: "cudnn 7.6.5.32 ha8d7eb6_1"

    @property
    def host_cudnn(self) -> Version | None:
        """The cuDNN that was in the host environment of the build."""
        for package in self.host_packages:
            name, version, *_ = [*package.split(), ""]
            if name in ("cudnn", "libcudnn", "libcudnn-dev"):
                try:
                    return Version.from_parts(*Version.parse(version).parts[:3])
                except ValueError:
                    continue
        return None


@dataclass(frozen=True)
class DeclaredVariant:
    """A wheel's variant.json."""

    label: str = ""
    # Values by namespace and feature.
    properties: Mapping[str, Mapping[str, tuple[str, ...]]] = field(
        default_factory=dict, hash=False
    )
    error: str = ""  # why the file is invalid


@dataclass(frozen=True)
class WheelMetadata:
    """METADATA, WHEEL and variant.json."""

    name: str
    version: str
    tags: tuple[str, ...] = ()  # expanded, from the file name, as installers take them
    build: str = ""
    requires_dist: tuple[str, ...] = ()
    requires_python: str | None = None
    variant: DeclaredVariant | None = None


class PackageLike(Protocol):
    """A package file, or an installed package, with the metadata of its format."""

    @property
    def file(self) -> str: ...

    @property
    def conda(self) -> CondaMetadata | None: ...

    @property
    def wheel(self) -> WheelMetadata | None: ...


class PackageFormat(StrEnum):
    CONDA = "conda"
    WHEEL = "wheel"


SCHEMA = 1
REQUIRED_KEYS = ("route", "min_driver", "toolchain")  # besides the fields with no default
WHEEL_MANIFEST = "cudagate.json"  # inside the .dist-info directory
CUDNN_ARCHIVE = "cudnn-archive"  # in `toolchain`: the sha256 of the archive that cuDNN came from
_CONDA_MANIFEST_DIRECTORY = "share/cudagate"


def get_conda_manifest_path(package_name: str) -> str:
    return f"{_CONDA_MANIFEST_DIRECTORY}/{package_name}.json"


def is_manifest_path(path: str) -> bool:
    directory, _, name = path.rpartition("/")
    if directory == _CONDA_MANIFEST_DIRECTORY:
        return name.endswith(".json")
    return name == WHEEL_MANIFEST and directory.endswith(".dist-info") and "/" not in directory


@dataclass(frozen=True, kw_only=True)
class TorchBuild:
    """The PyTorch that a package was compiled against."""

    version: str  # such as 2.10.0 or 2.14.1+cu126
    cuda: Version | None  # that this PyTorch was built for
    cxx11_abi: bool  # the value of _GLIBCXX_USE_CXX11_ABI

    @property
    def requirement(self) -> str:
        """The versions that the package runs with, in pip's syntax: torch==2.10.*.

        torch keeps its C++ interface only within a minor release, and a patch may add to it.
        """
        release = re.fullmatch(r"([0-9]+\.[0-9]+)\.([0-9]+)(\.post[0-9]+)?", self.version)
        if not release:
            return f"torch=={self.version}"  # a pre-release, or one index's own build
        lower_bound = f",>={release[1]}.{release[2]}" if int(release[2]) else ""
        return f"torch=={release[1]}.*{lower_bound}"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    cell: str
    build_string: str = ""
    cuda: Version
    cudnn: Version | None = None  # as planned
    cudnn_header: Version | None = None  # of the cudnn.h that the build really used
    python: Version
    route: str = "nvcc"
    cubins: tuple[Arch, ...]
    ptx: tuple[Arch, ...]
    min_drivers: Mapping[Arch, Version]  # by target GPU
    toolchain: Mapping[str, str] = field(default_factory=dict)  # tool → version
    provided: tuple[str, ...] = ()  # globs over the sonames that the system must provide
    keeps_ptx: bool = False  # the PTX of its cubins is saved in a sibling file
    torch: TorchBuild | None = None

    @property
    def archs(self) -> tuple[Arch, ...]:
        """The declared target GPUs."""
        return tuple(sorted(self.min_drivers))

    def to_json(self) -> dict[str, Any]:
        document = {"schema": SCHEMA, **to_document(self)}
        drivers = document.pop("min_drivers")
        return document | {
            "archs": [arch.sm for arch in self.archs],
            "ptx": [arch.compute for arch in self.ptx],
            "min_driver": {arch.sm: drivers[arch.sm] for arch in self.archs},
        }


def parse_manifest(data: bytes | str) -> Manifest:
    """Read a manifest. Raises ValueError, with the cause, if the data cannot be read as one."""
    try:
        document = read_document(data, SCHEMA, *REQUIRED_KEYS)
    except SchemaNumberError as error:
        raise ValueError(f"{error}; upgrade cudagate to read it") from None
    return from_document(document | {"min_drivers": document["min_driver"]}, Manifest)


class PublishService(StrEnum):
    PYPI = "pypi"
    ANACONDA = "anaconda"
    GITHUB = "github"


# A conda hash follows the number directly (cuda118hf323835), and may itself start with digits.
_CUDA_PATTERN = re.compile(
    r"(?:(?<![a-z])(?:cuda[_-]?|cu)|(?<=with)cuda)"
    r"(?:(?P<dotted>[0-9]{1,2}\.[0-9])(?![0-9])|(?P<compact>[0-9]{1,3})(?![0-9]))"
)
_CUDNN_PATTERN = re.compile(
    r"cudnn[_-]?(?:(?P<dotted>[5-9]\.[0-9]{1,2})|(?P<compact>[5-9][0-9]{0,3}))"
)
_PYTHON_PATTERN = re.compile(r"(?<![a-z])py([23])\.?([0-9]{1,2})(?![0-9])")
_GPU_KEYWORD = re.compile(r"(?<![a-z])(?<!no[_-])(?<!non[_-])(cuda|gpu)(?![a-z])")
_NON_CUDA_KEYWORD = re.compile(r"(?<![a-z])(cpu|nocuda|no[_-]cuda|cuda_?none|rocm|xpu)")
_CUDA_MAJORS = range(7, 20)


@dataclass(frozen=True)
class PackageLabel:
    """The versions in a package's name. Each may be a bare major, as in cupy-cuda12x."""

    is_cuda: bool = False
    cuda: Version | None = None
    cudnn: Version | None = None
    python: Version | None = None
    text: str = ""  # the part that indicates CUDA
    is_without_cuda: bool = False  # built for the CPU or for another vendor's GPU


def get_package_label(package: PackageLike) -> PackageLabel:
    if conda := package.conda:
        # In h1a2b3c4_cuda_10, the 10 is the build number.
        build = re.sub(rf"(?<=cuda)_{conda.build_number}$", "", conda.build)
        return parse_label(conda.name, build, conda.version.partition("+")[2])
    if wheel := package.wheel:
        local_versions = (_parse_local_version(package.file), wheel.version.partition("+")[2])
        variant_label = wheel.variant.label if wheel.variant else ""
        return parse_label(wheel.name, *filter(None, (*local_versions, variant_label)))
    return PackageLabel()


def get_variant_text(package: PackageLike) -> str:
    """Return the build string or local version, which identifies the build variant."""
    if conda := package.conda:
        return conda.build
    local_version = package.wheel.version.partition("+")[2] if package.wheel else ""
    variant = package.wheel and package.wheel.variant
    return _parse_local_version(package.file) or local_version or (variant.label if variant else "")


def get_metadata_label(wheel: WheelMetadata) -> PackageLabel:
    """Return the label from METADATA only, which can differ from a renamed wheel's file name."""
    return parse_label(wheel.name, wheel.version.partition("+")[2])


def _parse_local_version(file: str) -> str:
    match = re.fullmatch(r"[^-]+-[^-+]+\+([^-]+)-.*\.whl", file)
    return match[1] if match else ""


def parse_label(name: str, *variants: str) -> PackageLabel:
    """Parse a label. `variants` (build string, local version) take precedence over `name`."""
    texts = [text.lower() for text in (*variants, name) if text]
    versions = [(cuda, text) for text in texts if (cuda := parse_cuda_label(text))]
    cuda, text = versions[0] if versions else (None, "")
    is_without_cuda = not cuda and any(
        _NON_CUDA_KEYWORD.search(variant.lower()) for variant in variants
    )
    if not cuda and not is_without_cuda:
        text = next((text for text in texts if _GPU_KEYWORD.search(text)), "")
    python = _PYTHON_PATTERN.search(variants[0]) if variants else None
    return PackageLabel(
        is_cuda=bool(text),
        cuda=cuda,
        cudnn=next(filter(None, map(_parse_cudnn_label, texts)), None),
        python=Version.from_parts(int(python[1]), int(python[2])) if python else None,
        text=text,
        is_without_cuda=is_without_cuda,
    )


def parse_cuda_label(text: str) -> Version | None:
    """Parse the CUDA version in `text`: cuda102 and cuda10.2 are 10.2, cu92 is 9.2, cu12 is 12."""
    for match in _CUDA_PATTERN.finditer(text.lower()):
        if match["dotted"]:
            version = Version.parse(match["dotted"])
        elif (number := int(match["compact"])) in _CUDA_MAJORS:
            version = Version.from_parts(number)
        else:
            version = Version.from_compact(number)
        if version.major in _CUDA_MAJORS:
            return version
    return None


def _parse_cudnn_label(text: str) -> Version | None:
    match = _CUDNN_PATTERN.search(text)
    if not match:
        return None
    if match["dotted"]:
        return Version.parse(match["dotted"])
    major, minor_digits = match["compact"][0], match["compact"][1:]
    # Only cuDNN 9 has minors of two digits: 910 is 9.10, and 765 is 7.6.5.
    minor = (
        minor_digits[:2] if major == "9" and not minor_digits.startswith("0") else minor_digits[:1]
    )
    return Version.parse(f"{major}.{minor}" if minor else major)
