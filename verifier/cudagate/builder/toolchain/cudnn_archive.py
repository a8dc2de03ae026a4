"""Extract a cuDNN that no channel provides from a package or archive pinned by sha256."""

import os
import posixpath
import re
import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
lazy from compression import zstd

from cudagate.binary.reader import read_binary
from cudagate.builder.lock import LockedArchive
from cudagate.builder.programs.versions import get_cudnn_header_version
from cudagate.builder.toolchain.custom_toolkit import InstallDirectories
from cudagate.matrix.model import CudnnArchive, Matrix
from cudagate.matrix.plan import Cell
from cudagate.repositories.pypi.download import download_exact_wheel
from cudagate.util import http, progress
from cudagate.util.cache import get_cache_directory, get_or_create_entry
from cudagate.util.errors import CannotCheckError, UsageError
from cudagate.util.files import compute_file_sha256
from cudagate.util.text import format_list

_SIZE_FILE = "archive-size"
_SIBLING_LIBRARY = re.compile(r"libcudnn\w*\.so[.0-9]*")
_FIX_ARCHIVE_ENTRY = "correct that entry of `cudnn_archives`"


def is_unpacked(archive: CudnnArchive) -> bool:
    return _get_cache_entry(archive).is_dir()


def ensure_cudnn_unpacked(archive: CudnnArchive, matrix: Matrix) -> InstallDirectories:
    """Return the read-only cache directories of the cuDNN in `archive`, downloading if needed."""

    def populate_cache_entry(staging_directory: Path) -> None:
        file = _download_archive(archive, matrix, staging_directory / "download")
        (staging_directory / _SIZE_FILE).write_text(str(file.stat().st_size))
        with progress.track_task(f"unpacking cuDNN from {archive.file}"):
            _unpack_archive(archive, file, staging_directory)
        shutil.rmtree(staging_directory / "download")
        progress.show_status(f"fetched cuDNN from {archive.file}")

    root = get_or_create_entry(_get_cache_entry(archive), archive.file, populate_cache_entry)
    return InstallDirectories(root, root / "include", root / "lib")


def create_archive_lock_entry(archive: CudnnArchive, matrix: Matrix) -> LockedArchive:
    """Validate the contents of `archive` and return its lock file entry."""
    cudnn = ensure_cudnn_unpacked(archive, matrix)
    header_version = get_cudnn_header_version(cudnn.include)
    assert header_version  # unpacking has validated the header
    binary = read_binary(cudnn.libraries / posixpath.basename(archive.library), kernels=False)
    if not binary or not binary.cudnn or not binary.host:
        raise UsageError(f"{archive.library} in {archive.file} is not libcudnn", _FIX_ARCHIVE_ENTRY)
    if binary.host.soname != f"libcudnn.so.{header_version.major}":
        raise UsageError(
            f"{archive.library} in {archive.file} has the soname {binary.host.soname}, "
            f"expected libcudnn.so.{header_version.major}",
            "use an archive whose cuDNN has not been renamed",
        )
    if binary.cudnn.version not in (None, header_version):
        raise UsageError(
            f"{archive.file} has the header of cuDNN {header_version} "
            f"but the library of cuDNN {binary.cudnn.version}",
            _FIX_ARCHIVE_ENTRY,
        )
    return LockedArchive(
        file=archive.file,
        sha256=archive.sha256,
        size=int((cudnn.root / _SIZE_FILE).read_text()),
        cudnn=header_version,
        cuda=binary.cudnn.cuda,
    )


def validate_cudnn_for_cell(cell: Cell, locked_archive: LockedArchive) -> None:
    """Raise UsageError if the cuDNN or CUDA version of `locked_archive` differs from `cell`."""
    if cell.cudnn and not locked_archive.cudnn.starts_with(cell.cudnn):
        raise UsageError(
            (
                f"{locked_archive.file} contains cuDNN {locked_archive.cudnn}, but this cell is "
                f"for cuDNN {cell.cudnn}"
            ),
            _FIX_ARCHIVE_ENTRY,
        )
    # Later cuDNNs support an entire major release.
    if locked_archive.cuda and locked_archive.cuda.major < 11:
        is_compatible = locked_archive.cuda.release == cell.cuda.release
    else:
        is_compatible = not locked_archive.cuda or locked_archive.cuda.major == cell.cuda.major
    if not is_compatible:
        raise UsageError(
            f"{locked_archive.file} contains a cuDNN for CUDA {locked_archive.cuda}, "
            f"but this cell is for CUDA {cell.cuda}",
            _FIX_ARCHIVE_ENTRY,
        )


def _get_cache_entry(archive: CudnnArchive) -> Path:
    return get_cache_directory("cudnn") / archive.key


def _download_archive(archive: CudnnArchive, matrix: Matrix, directory: Path) -> Path:
    directory.mkdir()
    if archive.wheel:
        file = download_exact_wheel(archive.wheel, directory)
    elif http.is_url(archive.location):
        http.download_file(archive.location, file := directory / "archive")
    else:
        file = matrix.resolve_path(archive.location)
        if not file.is_file():
            raise CannotCheckError(f"the archive {file} does not exist", _FIX_ARCHIVE_ENTRY)
    if (actual_sha256 := compute_file_sha256(file)) != archive.sha256:
        raise CannotCheckError(
            f"{archive.file} has sha256 {actual_sha256}, and the matrix pins {archive.sha256}",
            f"retry; if the change is expected, {_FIX_ARCHIVE_ENTRY}",
        )
    return file


def _unpack_archive(archive: CudnnArchive, file: Path, root: Path) -> None:
    """Extract the header and the library, plus the sibling files that cuDNN 8 and later have."""
    member_specs = (
        (archive.header, "cudnn*.h", root / "include"),
        (archive.library, "libcudnn*.so*", root / "lib"),
    )
    try:
        with _open_archive(file, archive.file, root / "download") as contents:
            for member, sibling_glob, directory in member_specs:
                _require_member(archive, member, contents.names)
                directory.mkdir()
                for name in contents.names:
                    parent, basename = posixpath.split(name)
                    is_sibling = parent == posixpath.dirname(member) and fnmatchcase(
                        basename, sibling_glob
                    )
                    if is_sibling or name == member:
                        contents.extract_member(name, directory / basename)
    except tarfile.TarError, zipfile.BadZipFile, EOFError, KeyError:
        raise UsageError(
            f"{archive.file} is not a valid zip, tar or conda archive", _FIX_ARCHIVE_ENTRY
        ) from None
    if not (header_version := get_cudnn_header_version(root / "include")):
        raise UsageError(
            f"{archive.header} in {archive.file} is not a cuDNN header", _FIX_ARCHIVE_ENTRY
        )
    for name in ("libcudnn.so", f"libcudnn.so.{header_version.major}"):
        if not os.path.lexists(root / "lib" / name):
            (root / "lib" / name).symlink_to(posixpath.basename(archive.library))


def _require_member(archive: CudnnArchive, member: str, names: list[str]) -> None:
    if member not in names:
        candidates = [name for name in names if "cudnn" in posixpath.basename(name).lower()]
        fix = (
            f"{_FIX_ARCHIVE_ENTRY}; the archive has {format_list(candidates, 6) or 'no cuDNN file'}"
        )
        raise UsageError(f"{archive.file} has no {member}", fix)


class _ArchiveReader:
    """Reads members of a zip or tar archive. Only a member's basename is used on disk."""

    def __init__(self, archive: zipfile.ZipFile | tarfile.TarFile) -> None:
        self._archive = archive
        if isinstance(archive, zipfile.ZipFile):
            member_names = archive.namelist()
        else:
            member_names = [
                info.name for info in archive if info.isreg() or info.islnk() or info.issym()
            ]
        self._stored_names = {posixpath.normpath(name): name for name in member_names}
        self.names = list(self._stored_names)

    def extract_member(self, name: str, target: Path) -> None:
        stored_name = self._stored_names[name]
        if isinstance(self._archive, zipfile.ZipFile):
            source = self._archive.open(stored_name)
        else:
            member = self._archive.getmember(stored_name)
            if member.issym() and _SIBLING_LIBRARY.fullmatch(member.linkname):
                target.symlink_to(member.linkname)
                return
            if not (member_file := self._archive.extractfile(member)):
                raise KeyError(name)
            source = member_file
        with source, target.open("wb") as output:
            shutil.copyfileobj(source, output)


@contextmanager
def _open_archive(file: Path, name: str, temporary_directory: Path) -> Iterator[_ArchiveReader]:
    if name.endswith(".conda"):
        file = _extract_conda_payload(file, temporary_directory / "payload.tar")
    opener = zipfile.ZipFile if name.endswith((".zip", ".whl")) else tarfile.open
    with opener(file) as archive:
        yield _ArchiveReader(archive)


def _extract_conda_payload(file: Path, target: Path) -> Path:
    with zipfile.ZipFile(file) as package, target.open("wb") as output:
        payloads = [name for name in package.namelist() if name.startswith("pkg-")]
        try:
            shutil.copyfileobj(zstd.open(package.open(min(payloads, default=""))), output)
        except (EOFError, zstd.ZstdError) as error:
            raise tarfile.ReadError(str(error)) from None
    return target
