"""The file tree of an installed environment and its system. Each file is read only once."""

import os
import posixpath
import re
import stat
from dataclasses import dataclass, replace
from pathlib import Path

from cudagate.analysis.file_tree import FileTree, is_loadable
from cudagate.binary.cudnn import parse_header_version
from cudagate.binary.reader import read_binary
from cudagate.binary.records import Binary
from cudagate.cuda.version import Version
from cudagate.packages.inventory import SkipReason
from cudagate.util.cache import RecordCache
from cudagate.util.errors import CudagateError
from cudagate.util.files import compute_file_sha256

_SHARED_OBJECT = re.compile(r"\.so(\.[0-9][^/]*)?$")


@dataclass(frozen=True)
class FileAnalysis:
    binary: Binary
    sha256: str


ANALYSIS_CACHE = RecordCache("binaries", FileAnalysis, revision=2)


def is_shared_object(path: str) -> bool:
    """Return whether `path` has the file name of a shared library."""
    return ".so" in path and bool(_SHARED_OBJECT.search(path))


class DiskTree(FileTree):
    """A file tree on disk, with paths as seen by a process whose root directory is `root`.

    A binary is named by its real path: relative if inside `prefix`, otherwise absolute.
    """

    def __init__(self, prefix: str, root: str = "") -> None:
        super().__init__()
        self.prefix, self.root = prefix, root
        self.read_errors: dict[str, str] = {}  # by name: why the file could not be read
        self.sha256: dict[str, str] = {}  # of each binary, by name
        self._binary_by_name: dict[str, Binary | None] = {}
        self._binary_by_path: dict[str, Binary | None] = {}

    def _get_host_path(self, path: str) -> Path:
        """Map `path` to a path for this process, resolving absolute symlinks inside `root`."""
        return Path(self.root + self.resolve_path(path))

    @property
    def is_image(self) -> bool:
        """Whether the tree is the root file system of a container, which may not be run."""
        return bool(self.root)

    def read_bytes(self, path: str) -> bytes:
        """Return the content of the file at `path`. Raises OSError."""
        return self._get_host_path(path).read_bytes()

    def list_directory(self, directory: str) -> dict[str, bool]:
        """Map each name in `directory`, sorted, to whether it is a directory and not a symlink."""
        try:
            with os.scandir(self._get_host_path(directory)) as entries:
                return dict(
                    sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries)
                )
        except OSError, ValueError:
            return {}

    def is_file(self, path: str) -> bool:
        return os.path.isfile(self.root + self.resolve_path(path))

    def is_directory(self, resolved: str) -> bool:
        return os.path.isdir(self.root + resolved)

    def glob_paths(self, directory: str, pattern: str) -> list[str]:
        base = self._get_host_path(directory)
        names = (path.relative_to(base).as_posix() for path in base.glob(pattern))
        return sorted(posixpath.join(directory, name) for name in names)

    def get_display_name(self, path: str) -> str:
        """Return `path` relative to the prefix if it is inside. Symlinks are not resolved."""
        return posixpath.normpath(path).removeprefix(f"{self.prefix.rstrip('/')}/")

    def get_path(self, binary: Binary) -> str:
        return posixpath.join(self.prefix, binary.path)

    def read_link(self, path: str) -> str | None:
        try:
            return os.readlink(self.root + path)
        except OSError, ValueError:
            return None

    def get_binary(self, path: str) -> Binary | None:
        if path not in self._binary_by_path:
            name = self.get_display_name(self.get_real_path(path))
            if name not in self._binary_by_name:
                self._binary_by_name[name] = self._load_binary(path, name)
            self._binary_by_path[path] = self._binary_by_name[name]
        return self._binary_by_path[path]

    def read_cudnn_version(self, path: str) -> Version | None:
        try:
            return parse_header_version(self.read_bytes(path))
        except OSError:
            return None

    def get_real_path(self, path: str) -> str:
        """Resolve `path`, except for a symlink from the prefix into an installer's cache."""
        resolved_path = self.resolve_path(path)
        if self.get_display_name(resolved_path) == resolved_path:
            link = posixpath.join(
                self.resolve_path(posixpath.dirname(path)), posixpath.basename(resolved_path)
            )
            if self.get_display_name(link) != link and self.resolve_path(link) == resolved_path:
                return link
        return resolved_path

    def _read_analysis(self, path: str) -> FileAnalysis | None:
        """Return the analysis of the binary at `path`, or None for any other kind of file."""
        return _analyze_file(self._get_host_path(path))

    def _is_empty_file(self, path: str) -> bool:
        return self.is_file(path) and not self._get_host_path(path).stat().st_size

    def _load_binary(self, path: str, name: str) -> Binary | None:
        try:
            analysis = self._read_analysis(path)
        except FileNotFoundError, NotADirectoryError, ValueError:
            return None
        except OSError as error:
            self.read_errors[name] = error.strerror or str(error)
            return None
        except CudagateError as error:
            self.read_errors[name] = error.cause
            return None
        if analysis is None:
            if is_shared_object(name) and self._is_empty_file(path):
                self.read_errors[name] = SkipReason.EMPTY
            return None
        if not (is_loadable(analysis.binary) or is_fatbin_file(name)):
            if analysis.binary.faults:
                self.read_errors[name] = analysis.binary.faults[0].cause
            return None
        self.sha256[name] = analysis.sha256
        return replace(analysis.binary, path=name)


def is_fatbin_file(path: str) -> bool:
    return path.endswith(".fatbin")


def _analyze_file(file: Path) -> FileAnalysis | None:
    """Analyze `file`, with caching. The key includes ctime, which programs cannot reset."""
    file_stat = file.stat()
    if not stat.S_ISREG(file_stat.st_mode):
        return None
    key = repr(
        (
            str(file),
            file_stat.st_ino,
            file_stat.st_size,
            file_stat.st_mtime_ns,
            file_stat.st_ctime_ns,
        )
    )
    if analysis := ANALYSIS_CACHE.get(key):
        return analysis
    if not (binary := read_binary(file)):
        return None
    analysis = FileAnalysis(binary, compute_file_sha256(file))
    ANALYSIS_CACHE.put(key, analysis)
    return analysis
