"""Reads each artifact into an inventory in one streaming pass, with members in parallel."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from cudagate.binary import cudnn
from cudagate.binary import source as binary_source
from cudagate.binary.fatbin.payloads import ImagePool, KernelReader, get_thread_count
from cudagate.binary.reader import (
    HEAD_SIZE,
    detect_format,
    guess_format_from_name,
    read_source,
    read_stream,
)
from cudagate.binary.records import Binary, BinaryFormat
from cudagate.binary.source import (
    FileSource,
    FormatError,
    MiB,
    Source,
    Stream,
    iter_windows,
    read_up_to,
)
from cudagate.cuda.version import Version
from cudagate.packages import metadata_parser
from cudagate.packages.archives.formats import (
    ArchiveFormat,
    DirectoryEntry,
    detect_artifact_format,
    get_artifact_name,
    get_local_path,
    iter_members,
    list_directory_tree,
    open_location,
)
from cudagate.packages.archives.members import ArchiveMember, list_zip_members, prefetch_chunks
from cudagate.packages.inventory import (
    ArtifactKind,
    Inventory,
    SkippedMember,
    SkipReason,
    UnreadableArtifact,
    configures_library_loading,
    is_runtime_source,
)
from cudagate.util import progress
from cudagate.util.errors import CannotCheckError

_NESTED_PACKAGES = (".whl", ".conda", ".tar.bz2", ".egg", ".jar")
_FOREIGN_BINARIES = {
    b"\x7fELF": SkipReason.OTHER_ACCELERATOR,
    b"\xcf\xfa\xed\xfe": SkipReason.MACH_O,
    b"\xce\xfa\xed\xfe": SkipReason.MACH_O,
    b"\xca\xfe\xba\xbe": SkipReason.MACH_O,
    b"\0asm": SkipReason.WEBASSEMBLY,
    b"BC\xc0\xde": SkipReason.LLVM_BITCODE,
    b"!<th": SkipReason.THIN_ARCHIVE,
}
_APPLE_DOUBLE = b"\0\5\x16\7"  # macOS packs a file's attributes as ._NAME
_CONDA_INFO_PREFIX = "info/"  # not installed
_MAX_SOURCE_SIZE = binary_source.MiB  # a larger file is assumed to be data


class CancelledError(Exception):
    """Another member has failed, or the user has interrupted."""


@dataclass(frozen=True, slots=True)
class _Link:
    target: str


@dataclass(frozen=True)
class MemberCapture:
    """The contents of the members that the caller requests during the same pass."""

    should_capture: Callable[[str], bool]
    contents: dict[str, bytes]


class InventoryCollector:
    def __init__(
        self,
        kind: ArtifactKind,
        image_pool: ImagePool | None,
        interrupted: threading.Event,
        capture: MemberCapture | None = None,
    ) -> None:
        self._kind, self._image_pool, self._interrupted = kind, image_pool, interrupted
        self._capture = capture
        self.failed = threading.Event()
        self._entries: dict[str, Binary | SkippedMember | Version | _Link | bytes | None] = {}
        self._metadata_size = self._captured_size = 0
        self._arranges_libraries = False

    def add_member(self, member: ArchiveMember, disk_source: Source | None = None) -> None:
        """Read `member`. `disk_source` is its content if that needs no spooling or CRC check."""
        if member.link is not None:
            self._entries[member.path] = _Link(member.link)
            return
        stream = Stream(self.iter_until_cancelled(member.chunks()))
        self._entries[member.path] = self._parse_member(member, stream, disk_source)
        if disk_source is None:
            stream.read_to_end()

    def iter_until_cancelled(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            if self.failed.is_set() or self._interrupted.is_set():
                raise CancelledError
            yield chunk

    def _parse_member(
        self, member: ArchiveMember, stream: Stream, disk_source: Source | None
    ) -> Binary | SkippedMember | Version | bytes | None:
        path, size = member.path, member.size
        if metadata_parser.is_metadata(path):
            self._metadata_size += size
            binary_source.check_limit(size, binary_source.MAX_METADATA_SIZE, f"the member {path}")
            binary_source.check_limit(
                self._metadata_size, binary_source.MAX_TABLE_SIZE, "the metadata"
            )
            return stream.read(size)
        is_installed = not (
            self._kind is ArtifactKind.CONDA and path.startswith(_CONDA_INFO_PREFIX)
        )
        if is_installed and not self._arranges_libraries and is_runtime_source(path):  # noqa: SIM102
            if configures_library_loading(stream.peek(min(size, _MAX_SOURCE_SIZE))):
                self._arranges_libraries = True
        if self._capture and self._capture.should_capture(path):
            self._captured_size += min(size, binary_source.MAX_METADATA_SIZE)
            binary_source.check_limit(self._captured_size, binary_source.GiB, "the Python source")
            self._capture.contents[path] = stream.read(min(size, binary_source.MAX_METADATA_SIZE))
            return None
        if not is_installed:
            return None
        if "cudnn" in path and cudnn.HEADER_NAME.fullmatch(path.rpartition("/")[2]):
            return cudnn.parse_header_version(
                stream.read(min(size, binary_source.MAX_METADATA_SIZE))
            )
        if path.endswith(_NESTED_PACKAGES):
            return SkippedMember(path, SkipReason.NESTED_PACKAGE)

        head, name_format = stream.peek(HEAD_SIZE), guess_format_from_name(path)
        if head.startswith(_APPLE_DOUBLE):
            return None
        kind = detect_format(path, head)
        if kind is None:
            if name_format is None or _is_linker_script(head, stream):
                return None
            if reason := _get_non_library_reason(path, head):
                return SkippedMember(path, reason)
            kind = name_format  # a library with a corrupt header
        kernel_reader = KernelReader(self._image_pool) if self._image_pool else None
        if disk_source is None:
            binary = read_stream(path, kind, stream, size, kernel_reader)
        else:
            binary = read_source(path, kind, disk_source, kernel_reader)
        if binary.faults and not binary.has_device_code and not _must_be_valid(binary, name_format):
            return None if kind is BinaryFormat.PE else SkippedMember(path, binary.faults[0].cause)
        return binary

    def build_inventory(self, file: str, sha256: str, size: int, location: str) -> Inventory:
        entries = sorted(self._entries.items())
        contents = {path: item for path, item in entries if isinstance(item, bytes)}
        is_directory = self._kind is ArtifactKind.DIRECTORY
        conda = wheel = None
        if self._kind is ArtifactKind.CONDA or (
            is_directory and metadata_parser.CONDA_INDEX in contents
        ):
            conda = metadata_parser.parse_conda_metadata(contents)
            entries = [
                (path, item) for path, item in entries if not path.startswith(_CONDA_INFO_PREFIX)
            ]
        elif not is_directory or len(metadata_parser.find_dist_info_directories(contents)) == 1:
            wheel = metadata_parser.parse_wheel_metadata(contents, file)
        return Inventory(
            file=file,
            sha256=sha256,
            kind=self._kind,
            size=size,
            location=location,
            conda=conda,
            wheel=wheel,
            manifest=metadata_parser.read_package_manifest(contents, conda)
            if conda or wheel
            else None,
            members=frozenset(path for path, _ in entries),
            links={path: item.target for path, item in entries if isinstance(item, _Link)},
            binaries=tuple(item for _, item in entries if isinstance(item, Binary)),
            cudnn_headers={path: item for path, item in entries if isinstance(item, Version)},
            unread=tuple(item for _, item in entries if isinstance(item, SkippedMember)),
            kernels_read=self._image_pool is not None,
            arranges_libraries=self._arranges_libraries,
        )


def _is_linker_script(head: bytes, stream: Stream) -> bool:
    return b"\0" not in head and any(
        keyword in stream.peek(4096) for keyword in (b"INPUT", b"GROUP")
    )


def _get_non_library_reason(path: str, head: bytes) -> SkipReason | None:
    """Return why the member at `path` is not a library, or None if it may be a corrupt library."""
    if skip_reason := _FOREIGN_BINARIES.get(head[:4]):
        return skip_reason
    if path.endswith((".fatbin", ".cubin")):
        return None
    if not head:
        return SkipReason.EMPTY
    if b"\0" not in head and head.isascii():
        return SkipReason.TEXT
    return SkipReason.UNKNOWN_FORMAT if path.endswith((".o", ".a")) else None


def _must_be_valid(binary: Binary, name_format: BinaryFormat | None) -> bool:
    """Return whether parse errors in `binary` count as corruption.

    Data files may start like a binary, and test suites include intentionally corrupt binaries.
    """
    if binary.format is BinaryFormat.PTX:
        return False
    return (
        name_format is not None
        or binary.format is BinaryFormat.CUBIN
        or any(error.section for error in binary.faults)
    )


Location = str | os.PathLike[str]

_LARGE_FILE_SIZE = 32 * MiB  # justifies a prefetch thread and a progress message
_BATCH_SIZE = 4 * MiB
_MAX_BATCH_MEMBERS = 1000
_HOST_FORMATS = (BinaryFormat.ELF, BinaryFormat.ARCHIVE, BinaryFormat.PE)
_DEFAULT_FIX = "download or rebuild it"


def read_artifact(location: Location, kernels: bool = True) -> Inventory:
    """Read one artifact, or a directory as one tree. Raises CannotCheckError.

    With `kernels=False` no image is decompressed, so corruption inside one is not detected.
    """
    return _read_inventory(location, kernels)


def read_and_capture(
    location: Location, should_capture: Callable[[str], bool]
) -> tuple[Inventory, dict[str, bytes]]:
    """Return the inventory and the contents of the members that `should_capture` selects."""
    capture = MemberCapture(should_capture, {})
    return _read_inventory(location, True, capture), capture.contents


def _read_inventory(
    location: Location, kernels: bool, capture: MemberCapture | None = None
) -> Inventory:
    with _ArtifactReader.create_with_pools(kernels) as reader:
        result = replace(reader, capture=capture).read_location(os.fspath(location))
    if isinstance(result, UnreadableArtifact):
        raise CannotCheckError(f"{result.file}: {result.cause}", result.fix)
    return result


def read_artifacts(
    locations: Iterable[Location], kernels: bool = True
) -> tuple[Inventory | UnreadableArtifact, ...]:
    """Read the artifacts at `locations` in order.

    A directory expands to the packages in it, plus the directory itself if it contains binaries.
    """
    expanded_locations = [
        item for location in locations for item in _expand_location(os.fspath(location))
    ]
    executor = ThreadPoolExecutor(get_thread_count(), "cudagate-artifacts")
    try:
        with _ArtifactReader.create_with_pools(kernels) as reader:
            return tuple(executor.map(reader.read_location, expanded_locations))
    finally:
        executor.shutdown(wait=False, cancel_futures=True)  # a download may be stalled


def _expand_location(location: str) -> list[str | UnreadableArtifact]:
    root = get_local_path(location)
    if root is None or not location or not os.path.isdir(root):
        return [location]
    try:
        files = list_directory_tree(root)
        packages = [file for file in files if file.is_package]
        if any(file.may_be_binary for file in files if not file.is_package):
            # Packages in subdirectories are data: the tree's inventory lists them as skipped.
            return [location, *(str(file.path) for file in packages if "/" not in file.member)]
    except (OSError, CannotCheckError) as error:
        return [_to_unreadable_artifact(location, error)]
    cause, fix = (
        "the directory contains no package and no binary",
        "build first, or specify another directory",
    )
    return [str(file.path) for file in packages] or [
        UnreadableArtifact(get_artifact_name(location), cause, fix, location)
    ]


def _to_unreadable_artifact(location: str, error: Exception) -> UnreadableArtifact:
    if isinstance(error, CannotCheckError):
        cause, fix = error.cause, error.fix
    elif isinstance(error, OSError):
        prefix = (
            "" if error.filename in (None, get_artifact_name(location)) else f"{error.filename}: "
        )
        cause = f"{prefix}{error.strerror or error}"
        fix = "check the path and its permissions"
        if not error.filename or isinstance(error.filename, int):
            fix = "check the disk, and that TMPDIR has space for the largest library"
    elif isinstance(error, MemoryError):
        cause, fix = "there is not enough memory to read it", "check fewer artifacts at once"
    else:
        cause, fix = str(error), _DEFAULT_FIX
    return UnreadableArtifact(get_artifact_name(location), cause, fix, location)


@dataclass(frozen=True)
class _ArtifactReader:
    executor: ThreadPoolExecutor
    image_pool: ImagePool | None  # None: do not read kernels
    interrupted: threading.Event
    capture: MemberCapture | None = None

    @classmethod
    @contextmanager
    def create_with_pools(cls, kernels: bool) -> Iterator[_ArtifactReader]:
        interrupted = threading.Event()
        with (
            ImagePool() as image_pool,
            ThreadPoolExecutor(get_thread_count(), "cudagate") as executor,
        ):
            try:
                yield cls(executor, image_pool if kernels else None, interrupted)
            finally:
                interrupted.set()

    def read_location(self, location: str | UnreadableArtifact) -> Inventory | UnreadableArtifact:
        if isinstance(location, UnreadableArtifact):
            return location
        try:
            if not location or "\0" in location:
                raise CannotCheckError(f"{location!r} is not a path", "specify an artifact")
            path = get_local_path(location)
            if path is not None and path.is_dir():
                return self._read_directory(location, path)
            with open_location(location) as source:
                return self._read_file(location, source)
        except (FormatError, CannotCheckError, OSError, MemoryError) as error:
            return _to_unreadable_artifact(location, error)

    def _read_file(self, location: str, source: FileSource) -> Inventory:
        name = get_artifact_name(location)
        kind = detect_artifact_format(name, source)
        is_wheel = kind is ArchiveFormat.WHEEL
        collector = self._create_collector(ArtifactKind.WHEEL if is_wheel else ArtifactKind.CONDA)
        with ExitStack() as stack:
            if source.size >= _LARGE_FILE_SIZE:
                stack.enter_context(progress.track_task(f"reading {name}"))
            hasher = stack.enter_context(ThreadPoolExecutor(1, "cudagate-sha256"))
            stack.callback(collector.failed.set)
            sha256 = hasher.submit(_compute_sha256, source, collector)
            if isinstance(kind, BinaryFormat):
                return self._read_standalone_binary(location, kind, source, sha256)
            if is_wheel:
                self._collect_in_parallel(collector, list_zip_members(source), _add_zip_member)
            else:
                with closing(iter_members(source, kind)) as members:
                    for member in members:
                        collector.add_member(member)
            return collector.build_inventory(name, sha256.result(), source.size, location)

    def _read_standalone_binary(
        self, location: str, kind: BinaryFormat, source: FileSource, sha256: Future[str]
    ) -> Inventory:
        name = get_artifact_name(location)
        binary = read_source(
            name, kind, source, KernelReader(self.image_pool) if self.image_pool else None
        )
        for error in binary.faults:
            if kind not in _HOST_FORMATS or not error.section:
                raise FormatError(error.cause)
        return Inventory(
            file=name,
            sha256=sha256.result(),
            kind=ArtifactKind.BINARY,
            size=source.size,
            location=location,
            members=frozenset({name}),
            binaries=(binary,),
            kernels_read=self.image_pool is not None,
        )

    def _read_directory(self, location: str, root: Path) -> Inventory:
        collector, files = self._create_collector(ArtifactKind.DIRECTORY), list_directory_tree(root)
        self._collect_in_parallel(collector, files, _add_file)
        return collector.build_inventory(
            get_artifact_name(location), "", sum(file.size for file in files), location
        )

    def _create_collector(self, kind: ArtifactKind) -> InventoryCollector:
        return InventoryCollector(kind, self.image_pool, self.interrupted, self.capture)

    def _collect_in_parallel[T: (ArchiveMember, DirectoryEntry)](
        self,
        collector: InventoryCollector,
        items: Sequence[T],
        add_item: Callable[[InventoryCollector, T], None],
    ) -> None:
        def run_batch(batch: list[T]) -> None:
            try:
                for item in batch:
                    add_item(collector, item)
            except BaseException:
                collector.failed.set()
                raise

        futures = [self.executor.submit(run_batch, batch) for batch in _iter_batches(items)]
        errors = [error for future in futures if (error := future.exception())]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, CancelledError))


def _iter_batches[T: (ArchiveMember, DirectoryEntry)](items: Sequence[T]) -> Iterator[list[T]]:
    """Yield `items` in batches, largest (slowest) first, grouping small items together."""
    batch: list[T] = []
    size = 0
    for item in sorted(items, key=lambda item: -item.size):
        batch.append(item)
        size += item.size
        if size >= _BATCH_SIZE or len(batch) >= _MAX_BATCH_MEMBERS:
            yield batch
            batch, size = [], 0
    yield batch


def _add_zip_member(collector: InventoryCollector, member: ArchiveMember) -> None:
    if member.size < _LARGE_FILE_SIZE:
        collector.add_member(member)
        return
    with prefetch_chunks(member.chunks()) as chunks:
        collector.add_member(replace(member, chunks=lambda: chunks))


def _add_file(collector: InventoryCollector, file: DirectoryEntry) -> None:
    if file.link is not None:
        collector.add_member(ArchiveMember(file.member, link=file.link))
        return
    with file.path.open("rb") as stream:
        source = FileSource(stream)
        collector.add_member(
            ArchiveMember(file.member, source.size, partial(_iter_file_chunks, source)),
            disk_source=source,
        )


def _iter_file_chunks(source: FileSource) -> Iterator[bytes]:
    """Yield one page first, which is enough to classify most files, then larger chunks."""
    yield read_up_to(source, 0, 4096)
    for offset in range(4096, source.size, MiB):
        yield read_up_to(source, offset, MiB)


def _compute_sha256(source: FileSource, collector: InventoryCollector) -> str:
    digest = hashlib.sha256()
    for chunk in collector.iter_until_cancelled(data for _, data in iter_windows(source)):
        digest.update(chunk)
    return digest.hexdigest()
