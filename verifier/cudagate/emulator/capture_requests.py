"""Uses captures on demand, for `cudagate emulate`, which cannot know what a command will load.

The driver library and the twin loader send requests to the compile server. A run's directory has:

output   a symlink to the output directory of `cudagate capture`
DIGEST   the record of a fatbin, as artifact_index.py defines it
twins/   see twins.py; its names/ has the digest of each name stem that may have a twin
notes/   a text file for each twin that was used and each capture that was not
"""

import functools
import os
from collections.abc import Iterable
from pathlib import Path

from cudagate.binary.reader import HEAD_SIZE, detect_format, read_source
from cudagate.binary.source import MemorySource
from cudagate.cuda.arch import Arch
from cudagate.emulator.artifact_index import get_saved_ptx_fields
from cudagate.emulator.captures import CaptureSet
from cudagate.emulator.cubin_verification import find_captured_ptx
from cudagate.emulator.records import compute_digest, encode_record
from cudagate.emulator.selection import find_selected_cubin
from cudagate.emulator.twins import install_twin
from cudagate.util.capture_files import describe_twin_use, list_package_directories
from cudagate.util.files import write_atomically

_OUTPUT_LINK = "output"


def prepare_run_directory(directory: Path, output_directory: Path) -> Path | None:
    """Return the twin directory, or None if the captures have no twin."""
    (directory / _OUTPUT_LINK).symlink_to(output_directory.absolute())
    captures = _load_captures(directory)
    _write_notes(directory, captures.problems)
    for stem in captures.twin_name_stems:
        write_atomically(directory / "twins/names" / compute_digest(os.fsencode(stem)), "")
    return directory / "twins" if captures.twin_name_stems else None


def read_notes(directory: Path) -> list[str]:
    return sorted(path.read_text(errors="replace") for path in directory.glob("notes/[!.]*"))


def serve_ptx_request(directory: Path, gpu: Arch, binary: Path, content: bytes) -> None:
    """Write the record of the fatbin or cubin `content`, which `binary` loads on `gpu`."""
    captures, fields = _load_captures(directory), dict[str, object]()
    if binary.is_relative_to(twin_directory := directory / "twins"):
        binary = Path("/", *binary.relative_to(twin_directory).parts[1:])
    if binary_format := detect_format("", content[:HEAD_SIZE]):
        for fatbin in read_source("", binary_format, MemorySource(content), None).fatbins[:1]:
            if (index := find_selected_cubin(fatbin.images, gpu)) is not None:
                saved_ptx = find_captured_ptx(captures, binary, fatbin, content, [index])
                fields = get_saved_ptx_fields(fatbin, saved_ptx)
    write_atomically(directory / compute_digest(content), encode_record({"captured": 1, **fields}))
    _write_notes(directory, captures.problems)


def serve_twin_request(directory: Path, binary: Path) -> None:
    captures = _load_captures(directory)
    if install_twin(captures, binary, Path("/"), directory / "twins"):
        _write_notes(directory, [describe_twin_use(binary.name)])
    _write_notes(directory, captures.problems)


@functools.lru_cache(maxsize=1)
def _load_captures(directory: Path) -> CaptureSet:
    return CaptureSet.from_directories(list_package_directories(directory / _OUTPUT_LINK))


def _write_notes(directory: Path, notes: Iterable[str]) -> None:
    for note in notes:
        content = note.encode(errors="replace")
        write_atomically(directory / "notes" / compute_digest(content), content)
