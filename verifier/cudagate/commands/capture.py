"""`cudagate capture`: runs a build unchanged, and saves what the emulator needs to test it."""

import argparse
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from cudagate.binary.reader import read_binary
from cudagate.builder.capture.collector import build_index, load_members
from cudagate.builder.capture.recorder import BuildRecorder
from cudagate.builder.capture.store import CaptureStore
from cudagate.builder.capture.tracer import TracedProcess
from cudagate.packages.archives.formats import ArchiveFormat
from cudagate.packages.device_code import (
    CapturedBinary,
    SavedPtxIndex,
    get_saved_ptx_path,
    hash_content,
    iter_package_binaries,
    write_saved_ptx,
)
from cudagate.util.capture_files import DEFAULT_OUTPUT_DIRECTORY, SAVED_PTX_DIRECTORY
from cudagate.util.errors import CannotCheckError, UsageError
from cudagate.util.signals import STOP_SIGNALS, forward_signals
from cudagate.util.text import escape_control_characters, format_count

_MAX_CAPTURES_PER_NAME = 16  # of binaries that are in no package
_DIGEST_LENGTH = 12
_NO_LINK_NOTE = "note: the build linked no CUDA code; capture the step that links it, too"
_NO_CUDA_WARNING = (
    "warning: the build compiled, linked and packaged no CUDA code, so nothing was saved. If it "
    "was up to date, delete its build directory; if it compiles in a container, run "
    "`cudagate capture` inside that"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "exit codes: the build's own, or 3 if it cannot be traced or recorded"
    parser.add_argument(
        "--output-directory",
        type=Path,
        default=DEFAULT_OUTPUT_DIRECTORY,
        metavar="DIR",
        help="where the build writes its packages; captures go to DIR/.ptx/ (default: %(default)s)",
    )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="-- BUILD", help="the command that builds"
    )


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    directory: Path = args.output_directory
    if not command:
        fix = "write `cudagate capture -- pip wheel . --no-deps -w dist`"
        raise UsageError("expected a build command after --", fix)
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"--output-directory: {directory} is not a directory")
    if sys.platform != "linux":
        raise CannotCheckError(f"`cudagate capture` needs Linux, not {sys.platform}")
    store, initial_packages = CaptureStore.open_default(), _stat_packages(directory)
    outputs: list[SavedPtxIndex] = []

    def index_output(path: Path) -> None:
        if (binary := read_binary(path)) and (
            index := build_index([(binary, path)], store)
        ).binaries:
            outputs.append(index)

    recorder = BuildRecorder(store, index_output)
    try:
        process = TracedProcess(command, recorder.select_handler, close_fds=False)
    except OSError as error:
        fix = "give a program on PATH or an executable file after --"
        raise UsageError(f"cannot run {command[0]!r}: {error.strerror}", fix) from None
    with forward_signals(process.send_signal) as received_signals:
        try:
            status = process.wait()
        except OSError as error:
            raise CannotCheckError(
                f"the build ran, but was not recorded completely: {error.filename or directory}: "
                f"{error.strerror}",
                "correct that, delete the build directory, and run the command again",
            ) from None
        is_interrupted = status != 0 and not received_signals.isdisjoint(STOP_SIGNALS)
        packages = [
            path
            for path, stamp in _stat_packages(directory).items()
            if stamp != initial_packages.get(path) and not is_interrupted
        ]
        indexes = dict(_iter_captures(packages, outputs, directory, store))
        for path, index in indexes.items():
            if any(binary.cubin_count or binary.twin for binary in index.binaries):
                write_saved_ptx(load_members(index, store), path)
    _prune_binary_captures(indexes, directory)
    store.prune()
    for line in _format_summary(indexes):
        _print_diagnostic(line)
    if status == 0 and not any(index.binaries for index in indexes.values()):
        _print_diagnostic(_NO_LINK_NOTE if recorder.has_assembled else _NO_CUDA_WARNING)
    return 128 - status if status < 0 else status


def _stat_packages(directory: Path) -> dict[Path, tuple[int, int]]:
    """Return the inode and change time of each package, also in a subdirectory like linux-64/."""
    stamps = {}
    for path in sorted((*directory.glob("[!.]*"), *directory.glob("[!.]*/[!.]*"))):
        with suppress(FileNotFoundError):
            if ArchiveFormat.from_name(path.name) and path.is_file():
                stamps[path] = path.stat().st_ino, path.stat().st_ctime_ns
    return stamps


def _iter_captures(
    packages: Sequence[Path], outputs: Sequence[SavedPtxIndex], directory: Path, store: CaptureStore
) -> Iterator[tuple[Path, SavedPtxIndex]]:
    """Yield the path and index of a capture for each package, and each output that is in none."""
    packaged_links, packaged_cubins = set[str](), set[str]()
    for package in packages:
        try:
            index = build_index(iter_package_binaries(package), store)
        except CannotCheckError as error:  # another build may still be writing it
            _print_diagnostic(f"warning: {error.cause}")
            continue
        packaged_links.update(binary.link_digest for binary in index.binaries)
        packaged_cubins.update(index.cubins)
        yield get_saved_ptx_path(package), index
    for index in outputs:
        (binary,) = index.binaries
        if binary.link_digest in packaged_links and packaged_cubins.issuperset(index.cubins):
            continue
        digest = binary.link_digest or hash_content("".join(index.cubins).encode())
        name = f"{binary.name}-{digest[:_DIGEST_LENGTH]}.zip"
        yield directory / SAVED_PTX_DIRECTORY / name, index


def _prune_binary_captures(indexes: Mapping[Path, SavedPtxIndex], directory: Path) -> None:
    """Delete the oldest captures of the binaries that were linked again."""
    names = {binary.name for index in indexes.values() for binary in index.binaries}
    paths_by_name: dict[str, list[Path]] = {name: [] for name in names}
    for path in directory.glob(f"{SAVED_PTX_DIRECTORY}/*-{'[0-9a-f]' * _DIGEST_LENGTH}.zip"):
        if path not in indexes:
            paths_by_name.get(path.name.rpartition("-")[0], []).append(path)
    for paths in paths_by_name.values():
        with suppress(FileNotFoundError):  # a concurrent capture prunes them too
            for path in sorted(paths, key=os.path.getmtime)[: 1 - _MAX_CAPTURES_PER_NAME]:
                path.unlink()


def _format_summary(indexes: Mapping[Path, SavedPtxIndex]) -> Iterator[str]:
    for path, index in indexes.items():
        cubin_count = sum(binary.cubin_count for binary in index.binaries)
        twin_count = sum(bool(binary.twin and binary.twin.sha256) for binary in index.binaries)
        if cubin_count or twin_count:
            twins = f" and {format_count(twin_count, 'test twin')}" if twin_count else ""
            yield f"saved the PTX of {format_count(cubin_count, 'cubin')}{twins} in {path}"
        for binary in index.binaries:
            yield from _format_warnings(binary)


def _format_warnings(binary: CapturedBinary) -> Iterator[str]:
    if binary.twin and binary.twin.error:
        yield f"warning: {binary.name} has no test twin: {binary.twin.error}"
    if binary.missing_cubin_count:
        yield (
            f"warning: no PTX was recorded for {format_count(binary.missing_cubin_count, 'cubin')} "
            f"of {binary.name}. Unless that code is prebuilt or linked with -dlto, delete the "
            "build directory and capture the build again (with ccache, set CCACHE_RECACHE=1)"
        )


def _print_diagnostic(line: str) -> None:
    print(escape_control_characters(f"cudagate: {line}"), file=sys.stderr, flush=True)
