"""Edits of a capture file, as a careless copy or a dishonest build would make them."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from cudagate.packages.device_code import SavedPtx, hash_content, read_saved_ptx, write_saved_ptx


def edit_members(capture: Path, prefix: str, transform: Callable[[bytes], bytes]) -> None:
    """Apply `transform` to each member whose name starts with `prefix`. The index is unchanged."""
    saved = read_saved_ptx(capture)
    modules = {
        name: transform(content) if name.startswith(prefix) else content
        for name, content in saved.modules.items()
    }
    if modules == saved.modules:
        raise ValueError(f"the edit changed no member of {capture} that starts with {prefix!r}")
    write_saved_ptx(replace(saved, modules=modules), capture)


def read_member(capture: Path, prefix: str) -> bytes:
    """Return the largest member whose name starts with `prefix`."""
    modules = read_saved_ptx(capture).modules
    return max((content for name, content in modules.items() if name.startswith(prefix)), key=len)


def replace_twin(capture: Path, content: bytes) -> None:
    """Replace the only twin with `content`, and update its hash in the index."""
    saved = read_saved_ptx(capture)
    (binary,) = saved.index.binaries
    assert binary.twin
    twin = replace(binary.twin, sha256=hash_content(content))
    index = replace(saved.index, binaries=(replace(binary, twin=twin),))
    write_saved_ptx(SavedPtx(index, {**saved.modules, twin.members[0]: content}), capture)


def truncate_file(path: Path) -> None:
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
