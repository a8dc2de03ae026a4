"""The root file system that applying an image's layers gives, in a temporary SQLite database."""

import errno
import posixpath
import sqlite3
import weakref
from compression import zstd
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from cudagate.analysis.image.layer_index import EntryKind, is_layer_cached, open_layer_index
from cudagate.analysis.installed.file_tree import ANALYSIS_CACHE, DiskTree, FileAnalysis
from cudagate.binary.source import FormatError, check_limit
from cudagate.repositories.oci.image import ContainerImage
from cudagate.repositories.oci.layout import MAX_EXPANDED_SIZE
from cudagate.util.errors import CannotCheckError
from cudagate.util.text import format_byte_size

MAX_ENTRY_COUNT = 3_000_000  # of all layers together
_WHITEOUT_PREFIX, _OPAQUE_WHITEOUT = ".wh.", ".wh..wh..opq"
_NO_FILE_KINDS = (EntryKind.DIRECTORY, EntryKind.SYMLINK, EntryKind.SPECIAL)


class _Node(NamedTuple):
    kind: EntryKind
    detail: str = ""
    layer_index: int = 0  # with `row_id`, where the content is stored
    row_id: int = 0


class ImageTree(DiskTree):
    def __init__(self) -> None:
        super().__init__("/")
        self._layers: list[sqlite3.Connection] = []
        self._database = sqlite3.connect("", check_same_thread=False)  # an unnamed file
        # `generation` is the number of the last layer that wrote the node or one below it.
        self._database.executescript(
            "PRAGMA journal_mode = OFF;"
            "CREATE TABLE nodes (directory TEXT, name TEXT, generation INTEGER, kind INTEGER,"
            " detail TEXT, layer_index INTEGER, row_id INTEGER, PRIMARY KEY (directory, name))"
            " WITHOUT ROWID;"
        )
        self._entry_count = 0
        weakref.finalize(self, _close_connections, self._database, self._layers)

    @property
    def is_image(self) -> bool:
        return True

    def read_link(self, path: str) -> str | None:
        node = self._get_node(path)
        return node.detail if node and node.kind == EntryKind.SYMLINK else None

    def is_file(self, path: str) -> bool:
        node = self._get_node(self.resolve_path(path))
        return node is not None and node.kind not in _NO_FILE_KINDS

    def is_directory(self, resolved: str) -> bool:
        node = self._get_node(resolved)
        return resolved == "/" or (node is not None and node.kind == EntryKind.DIRECTORY)

    def list_directory(self, directory: str) -> dict[str, bool]:
        rows = self._database.execute(
            "SELECT name, kind FROM nodes WHERE directory = ? ORDER BY name",
            (_escape_surrogates(self.resolve_path(directory)),),
        )
        return {name: kind == EntryKind.DIRECTORY for name, kind in rows}

    def glob_paths(self, directory: str, pattern: str) -> list[str]:
        matches = [directory]
        for segment_pattern in pattern.split("/"):
            matches = [
                posixpath.join(parent, name)
                for parent in matches
                for name in self.list_directory(parent)
                if fnmatchcase(name, segment_pattern)
            ]
        return sorted(matches)

    def read_bytes(self, path: str) -> bytes:
        node = self._get_node(self.resolve_path(path))
        if node is None or node.kind in _NO_FILE_KINDS:
            raise FileNotFoundError(errno.ENOENT, "No such file", path)
        if node.kind == EntryKind.EMPTY:
            return b""
        if node.kind != EntryKind.TEXT:
            reason = node.detail if node.kind == EntryKind.OVERSIZED else "it was not indexed"
            raise OSError(errno.EIO, reason, path)
        return zstd.decompress(self._read_content(node))

    def get_soname(self, path: str) -> str | None:
        """Return the soname of the binary at `path`, "" if it has none, or None for other files."""
        node = self._get_node(self.resolve_path(path))
        return node.detail if node and node.kind == EntryKind.BINARY else None

    def add_symlink(self, path: str, target: str) -> None:
        self._put_node(*posixpath.split(path), _Node(EntryKind.SYMLINK, target))
        self._resolved.clear()

    def apply_layer(self, layer_index: sqlite3.Connection) -> None:
        self._layers.append(layer_index)
        parent = directory = ""
        for row_id, path, kind, detail in layer_index.execute(
            "SELECT rowid, path, kind, detail FROM entries ORDER BY rowid"
        ):
            self._entry_count += 1
            self.check_entry_count(0)
            entry_parent, name = posixpath.split(path)
            if entry_parent != parent:
                parent, directory = entry_parent, self._create_directories(entry_parent)
            if name == _OPAQUE_WHITEOUT:
                self._remove_descendants(directory, len(self._layers))
            elif name.startswith(_WHITEOUT_PREFIX):
                self._apply_whiteout(directory, name.removeprefix(_WHITEOUT_PREFIX))
            elif kind == EntryKind.HARD_LINK:
                self._put_node(directory, name, self._find_link_target(path, detail))
            elif name:
                self._put_node(directory, name, _Node(kind, detail, len(self._layers) - 1, row_id))
        self._resolved.clear()

    def check_entry_count(self, additional_count: int) -> None:
        entry_count = self._entry_count + additional_count
        check_limit(entry_count, MAX_ENTRY_COUNT, "the number of files", "files")

    def _read_analysis(self, path: str) -> FileAnalysis | None:
        node = self._get_node(self.resolve_path(path))
        if node and node.kind == EntryKind.OVERSIZED:
            raise CannotCheckError(node.detail)
        if not node or node.kind != EntryKind.BINARY:
            return None
        return ANALYSIS_CACHE.decode_value(self._read_content(node))

    def _is_empty_file(self, path: str) -> bool:
        node = self._get_node(self.resolve_path(path))
        return node is not None and node.kind == EntryKind.EMPTY

    def _read_content(self, node: _Node) -> bytes:
        query = "SELECT content FROM entries WHERE rowid = ?"
        content: bytes = self._layers[node.layer_index].execute(query, (node.row_id,)).fetchone()[0]
        return content

    def _get_node(self, path: str) -> _Node | None:
        row = self._database.execute(
            "SELECT kind, detail, layer_index, row_id FROM nodes WHERE directory = ? AND name = ?",
            posixpath.split(_escape_surrogates(path)),
        ).fetchone()
        return _Node(*row) if row else None

    def _put_node(self, directory: str, name: str, node: _Node) -> None:
        if node.kind != EntryKind.DIRECTORY:  # only two directories are merged
            self._remove_descendants(posixpath.join(directory, name), len(self._layers) + 1)
        self._database.execute(
            "INSERT OR REPLACE INTO nodes VALUES (?, ?, ?, ?, ?, ?, ?)",
            (directory, name, len(self._layers), *node),
        )

    def _create_directories(self, path: str) -> str:
        """Resolve `path` inside the root, and create its directories for the current layer."""
        self._resolved.clear()
        resolved_path, directory = self.resolve_path(path), "/"
        for name in filter(None, resolved_path.split("/")):
            self._put_node(directory, name, _Node(EntryKind.DIRECTORY))
            directory = posixpath.join(directory, name)
        return directory

    def _apply_whiteout(self, directory: str, name: str) -> None:
        """Remove `name` from the lower layers. A whiteout does not affect its own layer."""
        if name:
            self._remove_descendants(posixpath.join(directory, name), len(self._layers))
        self._database.execute(
            "DELETE FROM nodes WHERE directory = ? AND name = ? AND generation < ?",
            (directory, name, len(self._layers)),
        )

    def _remove_descendants(self, path: str, generation_limit: int) -> None:
        stem = path.rstrip("/")
        self._database.execute(  # "0" follows "/" in ASCII
            "DELETE FROM nodes WHERE (directory = ? OR directory > ? AND directory < ?)"
            " AND generation < ?",
            (path, f"{stem}/", f"{stem}0", generation_limit),
        )

    def _find_link_target(self, path: str, target: str) -> _Node:
        self._resolved.clear()
        directory, name = posixpath.split(target)
        node = self._get_node(posixpath.join(self.resolve_path(directory), name))
        if node is None or node.kind == EntryKind.DIRECTORY:
            raise FormatError(f"the hard link {path} refers to {target}, which is not a file")
        return node


def _escape_surrogates(path: str) -> str:
    """Spell the bytes that are not UTF-8 as the tar reader does."""
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _close_connections(database: sqlite3.Connection, layers: list[sqlite3.Connection]) -> None:
    for connection in (database, *layers):
        connection.close()


def build_image_tree(image: ContainerImage, download_limit: int) -> ImageTree:
    """Apply the layers of `image`. A registry sends only those that the cache does not have."""
    uncached_layers = {layer for layer in set(image.layers) if not is_layer_cached(layer)}
    download_size = sum(layer.blob.size or 0 for layer in uncached_layers)
    if image.store.is_remote and download_size > download_limit:
        raise CannotCheckError(
            f"the layers to download have {format_byte_size(download_size)}, and the limit is "
            f"{format_byte_size(download_limit)}",
            "raise --max-download",
        )
    tree, expanded_sizes = ImageTree(), [0] * len(image.layers)

    def check_limits(index: int, entry_count: int, expanded_size: int) -> None:
        expanded_sizes[index] = expanded_size
        tree.check_entry_count(entry_count)
        check_limit(sum(expanded_sizes), MAX_EXPANDED_SIZE, "the expanded size")

    try:
        for index, layer in enumerate(image.layers):
            if layer not in uncached_layers and not image.store.is_remote:
                image.stream_layer(layer, lambda _chunks: None)  # verifies this copy
            description = f"reading layer {index + 1} of {len(image.layers)}"
            tree.apply_layer(
                open_layer_index(image, layer, description, partial(check_limits, index))
            )
    except sqlite3.OperationalError as error:
        raise CannotCheckError(
            f"cannot store the image's file list: {error}",
            "free space in TMPDIR and in the cache",
        ) from None
    return tree
