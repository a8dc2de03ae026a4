"""Opens a path, URL or directory, detects its archive format and lists its members."""

import os
import stat
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
lazy import tempfile

from cudagate.binary.reader import HEAD_SIZE, detect_format, guess_format_from_name
from cudagate.binary.records import BinaryFormat
from cudagate.binary.source import FileSource, FormatError, Source, decode_name, read_up_to
from cudagate.packages.archives.members import (
    ArchiveMember,
    check_archive_limits,
    decompress_bzip2,
    decompress_zstd,
    list_zip_members,
    normalize_member_path,
    prefetch_chunks,
)
from cudagate.util import http
from cudagate.util.errors import CannotCheckError
lazy from cudagate.packages.archives.members import iter_tar_members


class ArchiveFormat(Enum):
    WHEEL = ".whl"
    CONDA = ".conda"
    TAR_BZ2 = ".tar.bz2"

    @classmethod
    def from_name(cls, name: str) -> ArchiveFormat | None:
        return next((kind for kind in cls if name.lower().endswith(kind.value)), None)

    @classmethod
    def from_content(cls, source: FileSource, head: bytes) -> ArchiveFormat | None:
        if head.startswith(b"BZh"):
            return cls.TAR_BZ2
        if not head.startswith(b"PK"):
            return None
        tail = source.read(max(0, source.size - 4096), min(source.size, 4096))
        return cls.CONDA if b"pkg-" in tail and b".tar.zst" in tail else cls.WHEEL


def iter_members(source: FileSource, archive_format: ArchiveFormat) -> Generator[ArchiveMember]:
    """Yield an archive's members in order. Close the generator to stop its prefetch thread."""
    if archive_format is ArchiveFormat.WHEEL:
        yield from list_zip_members(source)
    elif archive_format is ArchiveFormat.TAR_BZ2:
        yield from _iter_prefetched_tar(decompress_bzip2(source))
    else:
        member_count = expanded_size = 0
        for component in _find_conda_components(source):
            for member in _iter_prefetched_tar(decompress_zstd(component.chunks())):
                member_count, expanded_size = member_count + 1, expanded_size + member.size
                check_archive_limits(member_count, expanded_size)
                yield member


def iter_conda_info_members(source: Source) -> Iterator[ArchiveMember]:
    """Yield the info/ members of a .conda package without reading its other files."""
    yield from _iter_prefetched_tar(
        decompress_zstd(_find_conda_component(list_zip_members(source), "info-").chunks())
    )


def _iter_prefetched_tar(chunks: Iterator[bytes]) -> Iterator[ArchiveMember]:
    with prefetch_chunks(chunks) as prefetched_chunks:
        yield from iter_tar_members(prefetched_chunks)


def _find_conda_component(members: list[ArchiveMember], prefix: str) -> ArchiveMember:
    matches = [
        member
        for member in members
        if member.path.startswith(prefix) and member.path.endswith(".tar.zst")
    ]
    if len(matches) != 1:
        raise FormatError(
            f"the file is not a conda package: it has {len(matches)} {prefix}*.tar.zst"
        )
    return matches[0]


def _find_conda_components(source: FileSource) -> list[ArchiveMember]:
    members = list_zip_members(source)
    components = [_find_conda_component(members, prefix) for prefix in ("info-", "pkg-")]
    for member in members:
        if member not in components:
            for _ in member.chunks():  # verifies the CRC
                pass
    return components


_SUPPORTED_INPUTS = (
    "a .whl, .conda, .tar.bz2, .so, .a, .o, .dll, .fatbin, .cubin or .ptx, a directory or a URL"
)
_DESCRIPTIONS = {
    ArchiveFormat.WHEEL: "a zip file such as a wheel",
    ArchiveFormat.CONDA: "a .conda package",
    ArchiveFormat.TAR_BZ2: "bzip2 data",
    BinaryFormat.ELF: "an ELF library or object",
    BinaryFormat.ARCHIVE: "a static library",
    BinaryFormat.PE: "a Windows binary",
    BinaryFormat.FATBIN: "a fatbin",
    BinaryFormat.CUBIN: "a cubin",
    BinaryFormat.PTX: "PTX",
}
_NON_ARTIFACT_SIGNATURES = {
    (b"<!doctype", b"<html", b"<?xml"): "a web page",
    (b"version https://git-lfs",): "a Git LFS pointer",
    (b"\x1f\x8b",): "gzip data",
    (b"\x28\xb5\x2f\xfd",): "zstd data",
    (b"!<thin>",): "a thin archive, whose objects lie elsewhere",
    (b"/* gnu ld", b"input", b"group"): "a linker script",
}


def get_local_path(location: str) -> Path | None:
    return http.get_local_path(location) if http.is_url(location) else Path(location)


def get_artifact_name(location: str) -> str:
    path = get_local_path(location)
    if path is None:
        return http.get_url_file_name(location) or http.redact_urls(location)
    return decode_name(os.fsencode(os.path.basename(os.path.abspath(path)) or location))


@contextmanager
def open_location(location: str) -> Iterator[FileSource]:
    """Open a path or URL. Download to a file, because a zip's central directory is at its end."""
    path = get_local_path(location)
    if path is None:
        with tempfile.TemporaryFile(prefix="cudagate-") as download:
            http.download_to_file(location, download)
            yield FileSource(download)
        return
    if "://" in location and not os.path.lexists(path) and not http.is_url(location):
        raise CannotCheckError("this kind of URL is not supported", "use http, https or file")
    if not stat.S_ISREG(path.stat().st_mode):
        raise CannotCheckError("the path is not a regular file", f"give {_SUPPORTED_INPUTS}")
    with path.open("rb") as file:
        yield FileSource(file)


def detect_artifact_format(name: str, source: FileSource) -> ArchiveFormat | BinaryFormat:
    """Detect the format from the content. `name` must match it, since installers use the suffix."""
    if not source.size:
        raise FormatError("the file is empty")
    head = read_up_to(source, 0, HEAD_SIZE)
    name_format = ArchiveFormat.from_name(name) or guess_format_from_name(name)
    content_format = ArchiveFormat.from_content(source, head) or detect_format(name, head)
    if (name_format, content_format) in (
        (ArchiveFormat.CONDA, ArchiveFormat.WHEEL),
        (ArchiveFormat.WHEEL, ArchiveFormat.CONDA),
    ):
        # The zip format is validated later, from the members.
        return ArchiveFormat.CONDA if name_format is ArchiveFormat.CONDA else ArchiveFormat.WHEEL
    if content_format and (
        name_format in (None, content_format)
        or (content_format is BinaryFormat.CUBIN and name.endswith(".o"))
    ):
        return content_format
    normalized_head = head.lower().lstrip()
    guessed_type = next(
        (
            description
            for signatures, description in _NON_ARTIFACT_SIGNATURES.items()
            if normalized_head.startswith(signatures)
        ),
        None,
    )
    actual_type = _DESCRIPTIONS[content_format] if content_format else guessed_type
    if name_format is None:
        cause = (
            f"the file is {actual_type}, not an artifact"
            if actual_type
            else "the file is not an artifact"
        )
        raise CannotCheckError(cause, f"give {_SUPPORTED_INPUTS}")
    if actual_type is None:
        raise FormatError(
            f"the file is corrupt or misnamed: it is not {_DESCRIPTIONS[name_format]}"
        )
    raise CannotCheckError(
        f"the file is misnamed: it is {actual_type}, not {_DESCRIPTIONS[name_format]}",
        "correct the suffix, or download the actual artifact",
    )


_SKIPPED_DIRECTORIES = (".git", ".hg", ".svn")


@dataclass(frozen=True, slots=True)
class DirectoryEntry:
    member: str
    path: Path
    size: int = 0
    link: str | None = None

    @property
    def is_package(self) -> bool:
        return self.link is None and ArchiveFormat.from_name(self.member) is not None

    @property
    def may_be_binary(self) -> bool:
        if self.link is not None or guess_format_from_name(self.member):
            return self.link is None
        with self.path.open("rb") as file:
            return detect_format(self.member, file.read(HEAD_SIZE)) is not None


def list_directory_tree(root: Path) -> list[DirectoryEntry]:
    files = []
    for file in _walk_directory(root.resolve(), root, ""):
        files.append(file)
        check_archive_limits(len(files), 0)
    return files


def _walk_directory(real_root: Path, directory: Path, prefix: str) -> Iterator[DirectoryEntry]:
    with os.scandir(directory) as iterator:
        entries = sorted(iterator, key=lambda entry: entry.name)
    for entry in entries:
        member, path = (
            normalize_member_path(prefix + decode_name(os.fsencode(entry.name))),
            Path(entry.path),
        )
        if entry.is_symlink():
            yield _resolve_symlink(real_root, member, path)
        elif entry.is_dir() and entry.name not in _SKIPPED_DIRECTORIES:
            yield from _walk_directory(real_root, path, f"{member}/")
        elif entry.is_file():
            yield DirectoryEntry(member, path, entry.stat().st_size)


def _resolve_symlink(real_root: Path, member: str, path: Path) -> DirectoryEntry:
    """Return a symlink's entry. A link to an external file counts as that file (Bazel, Nix)."""
    target = Path(os.path.realpath(path))
    if target.is_relative_to(real_root):
        link = os.path.relpath(target, real_root / os.path.dirname(member))
    elif os.path.isfile(target):
        return DirectoryEntry(member, path, target.stat().st_size)
    else:
        link = os.readlink(path)
    if ArchiveFormat.from_name(member) and not os.path.exists(target):
        return DirectoryEntry(member, path)  # reading it will report the dangling link
    return DirectoryEntry(member, path, link=decode_name(os.fsencode(link)))
