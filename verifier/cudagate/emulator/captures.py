"""Finds the captures of a binary by its content, since repair and installation rename files."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cudagate.binary.elf.link_digest import compute_link_digest
from cudagate.packages.device_code import (
    CubinSource,
    SavedPtxIndex,
    TwinRecord,
    hash_content,
    read_saved_index,
    read_saved_members,
)
from cudagate.util.capture_files import (
    DEFAULT_OUTPUT_DIRECTORY,
    SAVED_PTX_DIRECTORY,
    is_trusted_directory,
    list_capture_files,
)


@dataclass(frozen=True)
class Capture:
    path: Path
    index: SavedPtxIndex

    def read_members(self, names: Iterable[str]) -> dict[str, bytes]:
        """Raise ValueError if the file is corrupt."""
        return read_saved_members(self.path, names)


def get_capture_directories(artifact: Path) -> list[Path]:
    """Return the output directories in which to look for the captures of `artifact`."""
    paths = (*artifact.absolute().parents[:2], DEFAULT_OUTPUT_DIRECTORY)
    return [path for path in paths if is_trusted_directory(path / SAVED_PTX_DIRECTORY, artifact)]


def get_name_stem(file_name: str) -> str:
    """Return the part of a name that auditwheel and version suffixes do not change."""
    return re.split(r"[.-]", file_name, maxsplit=1)[0]


class CaptureSet:
    """The captures that a run can use. `problems` collects why one was not used."""

    def __init__(self, captures: Sequence[Capture] = (), expected_path: Path | None = None) -> None:
        self.problems: set[str] = set()
        self._captures = captures
        self._expected_path = expected_path

    @classmethod
    def from_directories(
        cls, output_directories: Iterable[Path], expected_path: Path | None = None
    ) -> CaptureSet:
        """`expected_path` is the capture that is named after the artifact, and has priority."""
        if expected_path:
            expected_path = expected_path.parent.resolve() / expected_path.name
        captures, problems = [], set()
        paths = list_capture_files(output_directories)
        for path in sorted(paths, key=lambda path: path != expected_path):
            try:
                captures.append(Capture(path, read_saved_index(path)))
            except ValueError as error:
                problems.add(f"the capture {_format_path(path)} cannot be read: {error}")
        capture_set = cls(captures, expected_path)
        capture_set.problems = problems
        return capture_set

    def __bool__(self) -> bool:
        return bool(self._captures)

    @property
    def twin_name_stems(self) -> set[str]:
        binaries = (binary for capture in self._captures for binary in capture.index.binaries)
        return {get_name_stem(binary.name) for binary in binaries if binary.twin}

    def find_sources(self, cubin: bytes) -> list[tuple[Capture, CubinSource]]:
        digest = hash_content(cubin)
        return [
            (capture, source)
            for capture in self._captures
            if (source := capture.index.cubins.get(digest))
        ]

    def find_twins(self, link_digest: str) -> list[tuple[Capture, TwinRecord]]:
        return [
            (capture, binary.twin)
            for capture in self._captures
            for binary in capture.index.binaries
            if binary.twin and binary.link_digest == link_digest
        ]

    def has_link(self, link_digest: str) -> bool:
        binaries = (binary for capture in self._captures for binary in capture.index.binaries)
        return any(binary.link_digest == link_digest for binary in binaries)

    def report_unusable(self, capture_path: Path, binary: Path, cause: str) -> None:
        self.problems.add(
            f"the capture {_format_path(capture_path)} is not used for {binary.name}: {cause}"
        )

    def report_missing(self, binary: Path) -> None:
        """Explain why no capture has the code of `binary`, if one was expected to."""
        stem = get_name_stem(binary.name)
        entries = [
            (capture.path, entry)
            for capture in self._captures
            for entry in capture.index.binaries
            if get_name_stem(entry.name) == stem
        ]
        link_digest = compute_link_digest(binary) if entries else ""
        for path, entry in entries:
            if link_digest and entry.link_digest == link_digest:
                cause = "some of its cubins were prebuilt, compiled earlier, or linked with -dlto"
                self.report_unusable(path, binary, cause)
                return
        if entries:
            cause = "it is stale, as the binary was rebuilt or modified after the capture"
            self.report_unusable(entries[0][0], binary, cause)
        elif self._captures and (path := self._captures[0].path) == self._expected_path:
            self.report_unusable(path, binary, "it is from another build, with no such binary")


def _format_path(path: Path) -> str:
    return str(Path(*path.parts[-3:]))
