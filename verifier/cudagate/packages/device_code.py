"""The device code of a package, and the capture of its build: PTX and test twins.

A capture is a zip file with `index.json` and one member per PTX module or twin. The index lists
every cubin that the artifact had at build time, so an unlisted cubin has been modified.
"""

import hashlib
import json
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from compression import zstd
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from cudagate.binary.records import Binary
from cudagate.binary.source import FileSource
from cudagate.cuda.version import Version
from cudagate.packages.archives.formats import ArchiveFormat, iter_members
from cudagate.packages.reader import read_artifact
from cudagate.util.capture_files import SAVED_PTX_DIRECTORY
from cudagate.util.files import atomic_write
from cudagate.util.serialization import from_document, read_document, to_document

SCHEMA = 1
_INDEX = "index.json"


@dataclass(frozen=True)
class CubinSource:
    """How ptxas made a cubin from `ptx`, or how nvlink made it from `inputs`."""

    ptx: str  # a member's name; empty for nvlink
    options: tuple[str, ...]  # without file names
    inputs: tuple[CubinSource, ...] = ()
    ptxas: Version | None = None  # the tool's version, if it is not the index's

    @property
    def members(self) -> tuple[str, ...]:
        return (self.ptx,) if self.ptx else tuple(source.ptx for source in self.inputs)


@dataclass(frozen=True, kw_only=True)
class TwinRecord:
    """The test twin of a binary that links cudart statically, or the `error` that prevented it."""

    sha256: str = ""
    runtime: str = ""  # the file name of the shared runtime, such as libcudart.so.12.9.79
    error: str = ""

    @property
    def members(self) -> tuple[str, ...]:
        return (f"twins/{self.sha256}",) if self.sha256 else ()


@dataclass(frozen=True)
class CapturedBinary:
    name: str
    link_digest: str  # `compute_link_digest`
    cubin_count: int  # with PTX
    missing_cubin_count: int  # with kernels, and without PTX
    twin: TwinRecord | None


@dataclass(frozen=True, kw_only=True)
class SavedPtxIndex:
    ptxas: Version | None
    # Keyed by `hash_content`. None: a prebuilt cubin among those that the build assembled.
    cubins: Mapping[str, CubinSource | None]
    other_fatbins: tuple[str, ...]  # hashes of fatbins with no cubin from this build
    binaries: tuple[CapturedBinary, ...] = ()

    @property
    def members(self) -> list[str]:
        records = (*self.cubins.values(), *(binary.twin for binary in self.binaries))
        return sorted({name for record in records if record for name in record.members})


@dataclass(frozen=True)
class SavedPtx:
    index: SavedPtxIndex
    modules: Mapping[str, bytes]  # by member name


def hash_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def get_saved_ptx_path(artifact: Path) -> Path:
    return artifact.parent / SAVED_PTX_DIRECTORY / f"{artifact.name}.zip"


def write_saved_ptx(saved_ptx: SavedPtx, path: Path) -> None:
    index = json.dumps({"schema": SCHEMA, **to_document(saved_ptx.index)}, indent=2).encode()
    with atomic_write(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for name, content in {_INDEX: index, **saved_ptx.modules}.items():
            # A default ZipInfo has a fixed date, which keeps the file reproducible.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_ZSTANDARD)


def read_saved_ptx(path: Path) -> SavedPtx:
    """Read the whole capture at `path`. Raise ValueError if the file is missing or corrupt."""
    index = read_saved_index(path)
    return SavedPtx(index, read_saved_members(path, index.members))


def read_saved_index(path: Path) -> SavedPtxIndex:
    with _open_capture(path) as archive:
        return from_document(read_document(archive.read(_INDEX), SCHEMA), SavedPtxIndex)


def read_saved_members(path: Path, names: Iterable[str]) -> dict[str, bytes]:
    with _open_capture(path) as archive:
        return {name: archive.read(name) for name in names}


@contextmanager
def _open_capture(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except OSError as error:
        raise ValueError(error.strerror or str(error)) from None
    except (
        zipfile.BadZipFile,
        zlib.error,
        zstd.ZstdError,
        KeyError,
        EOFError,
        RuntimeError,
    ) as error:
        raise ValueError(f"the file is corrupt: {error}") from None


def iter_package_binaries(package: Path) -> Iterator[tuple[Binary, Path]]:
    """Yield each binary with a temporary copy of it. Raises CannotCheckError."""
    binaries = {binary.path: binary for binary in read_artifact(package).binaries}
    archive_format = ArchiveFormat.from_name(package.name)
    assert archive_format
    with package.open("rb") as file:
        for member in iter_members(FileSource(file), archive_format):
            if binary := binaries.get(member.path):
                with tempfile.NamedTemporaryFile() as temporary_file:
                    temporary_file.writelines(member.chunks())
                    temporary_file.flush()
                    yield binary, Path(temporary_file.name)
