"""Detects every change to a directory tree without reading unchanged files.

The kernel sets a file's ctime on each write, and no call sets it back, even for root. It also sets
the ctime when another hard link is made or removed, so a file with several links has a checksum.
"""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

lazy from isal import isal_zlib

type FileState = tuple[int, int, int, int, int]  # mode, inode, size, mtime and ctime in ns

_CHUNK_SIZE = 1 << 20


@dataclass(frozen=True)
class TreeChanges:
    """Paths relative to the root of the tree."""

    added: list[str]
    modified: list[str]  # or removed

    def __bool__(self) -> bool:
        return bool(self.added or self.modified)

    @property
    def added_roots(self) -> list[str]:
        """The added paths whose parent directory existed before."""
        added = set(self.added)
        return [path for path in self.added if os.path.dirname(path) not in added]


@dataclass
class TreeSnapshot:
    states: dict[str, FileState] = field(default_factory=dict)  # by relative path
    checksums: dict[str, int] = field(default_factory=dict)  # of the files with several links
    private_size: int = 0  # bytes on disk of the other files

    def update(self, root: Path) -> None:
        """Record the current contents of `root`."""
        states, checksums, private_size = {}, {}, 0
        for path, status in _iter_entries(root):
            states[path] = _get_state(status)
            if status.st_nlink == 1 or not stat.S_ISREG(status.st_mode):
                private_size += status.st_blocks * 512
            elif states[path] == self.states.get(path) and path in self.checksums:
                checksums[path] = self.checksums[path]
            else:
                checksums[path] = _compute_checksum(root / path)
        self.states, self.checksums, self.private_size = states, checksums, private_size

    def find_changes(self, root: Path) -> TreeChanges:
        """Compare `root` with the snapshot. Record the new ctime of a file that was only linked."""
        states = {path: _get_state(status) for path, status in _iter_entries(root)}
        modified_paths = []
        for path, expected_state in self.states.items():
            if (state := states.get(path)) == expected_state:
                continue
            may_be_intact = state and state[:-1] == expected_state[:-1] and path in self.checksums
            if may_be_intact and _compute_checksum(root / path) == self.checksums[path]:
                self.states[path] = states[path]
            else:
                modified_paths.append(path)
        return TreeChanges([path for path in states if path not in self.states], modified_paths)

    def is_shared_inode(self, root: Path, path: str) -> bool:
        """Return whether `path` still is the inode that had other hard links in the snapshot."""
        try:
            return path in self.checksums and (root / path).lstat().st_ino == self.states[path][1]
        except OSError:
            return False


def _iter_entries(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    directories = [""] if root.exists() else []
    for directory in directories:  # extended during iteration
        descriptor = os.open(f"{root}/{directory}", os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in os.listdir(descriptor):
                status = os.lstat(name, dir_fd=descriptor)
                if stat.S_ISDIR(status.st_mode):
                    directories.append(f"{directory}{name}/")
                yield directory + name, status
        finally:
            os.close(descriptor)


def _get_state(status: os.stat_result) -> FileState:
    if stat.S_ISDIR(status.st_mode):  # its entries have their own states
        return status.st_mode, 0, 0, 0, 0
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as stream:
        while chunk := stream.read(_CHUNK_SIZE):
            checksum = isal_zlib.crc32(chunk, checksum)
    return checksum
