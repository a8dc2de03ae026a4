"""Repeats a link that used libcudart_static.a, with the shared runtime in its place."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from cudagate.binary.elf.link_digest import compute_link_digest
from cudagate.binary.reader import read_file_link_info
from cudagate.builder.capture.command_lines import find_library, format_response_file, split_option
from cudagate.builder.capture.store import CaptureStore
from cudagate.builder.capture.tracer import Invocation, TracedProcess
from cudagate.packages.device_code import TwinRecord, hash_content

_STATIC_RUNTIME = "libcudart_static.a"
_STATIC_RUNTIME_OPTION = re.compile(r"(-l|--library=)(cudart_static|:libcudart_static\.a)")
# These name other output files, which the second link must not overwrite.
_OUTPUT_OPTIONS = ("-Map", "--Map", "--dependency-file", "--out-implib", "--reproduce")
_MAX_ERROR_LENGTH = 300


def record_twin(
    linker: Invocation,
    arguments: Sequence[str],
    output: Path,
    process: TracedProcess,
    store: CaptureStore,
) -> None:
    """Store a twin of `output`, or why there is none. `arguments` has no output option."""
    arguments = list(_join_library_options(arguments))
    static_options = [argument for argument in arguments if _is_static_runtime(argument)]
    if not static_options or not (link_digest := compute_link_digest(output)):
        return
    archive = (
        find_library(_STATIC_RUNTIME, arguments, linker.directory)
        if _STATIC_RUNTIME_OPTION.fullmatch(static_options[0])
        else linker.directory / static_options[0]
    )
    if not (runtime := archive and _find_shared_runtime(archive)):
        error = f"there is no libcudart.so beside {archive or _STATIC_RUNTIME}"
        store.add_twin(link_digest, TwinRecord(error=error))
        return
    with tempfile.TemporaryDirectory(prefix="cudagate-twin-") as directory:
        twin, log_path = Path(directory, "output", output.name), Path(directory, "log")
        twin.parent.mkdir()
        twin_arguments = [
            *_replace_static_runtime(split_option(arguments, *_OUTPUT_OPTIONS)[1], runtime),
            *(f"--build-id=0x{link_digest}", "-o", str(twin)),
        ]
        (response_file := Path(directory, "arguments")).write_bytes(
            format_response_file(twin_arguments)
        )
        with log_path.open("wb") as log:
            status = process.run_helper(
                [linker.argv[0], f"@{response_file}"],
                lambda executable, argv: None,
                executable=linker.executable,
                cwd=linker.directory,
                # The descriptors of make's jobserver, which LTO would use, are not inherited.
                env={**linker.environment, "MAKEFLAGS": ""},
                stdout=log,
                stderr=log,
            )
        if status:
            message = " ".join(log_path.read_text(errors="replace").split())[:_MAX_ERROR_LENGTH]
            error = f"its link with {runtime.name} exited with status {status}: {message}"
            store.add_twin(link_digest, TwinRecord(error=error))
        elif _read_cuda_imports(twin) - _read_cuda_imports(output):  # else the archive was unused
            record = TwinRecord(
                sha256=hash_content(content := twin.read_bytes()), runtime=runtime.name
            )
            store.add_member(record.members[0], content)
            store.add_twin(link_digest, record)


def _join_library_options(arguments: Sequence[str]) -> Iterator[str]:
    remaining = iter(arguments)
    for argument in remaining:
        yield f"-l{next(remaining, '')}" if argument in ("-l", "--library") else argument


def _is_static_runtime(argument: str) -> bool:
    is_path = not argument.startswith("-") and Path(argument).name == _STATIC_RUNTIME
    return is_path or bool(_STATIC_RUNTIME_OPTION.fullmatch(argument))


def _find_shared_runtime(archive: Path) -> Path | None:
    """Return the real file, whose name has the full version."""
    for directory in (archive.resolve().parent, archive.parent):
        if paths := sorted(filter(Path.is_file, directory.glob("libcudart.so*"))):
            return paths[0].resolve()
    return None


def _replace_static_runtime(arguments: Sequence[str], runtime: Path) -> Iterator[str]:
    for previous_argument, argument in zip(["", *arguments], arguments, strict=False):
        if _is_static_runtime(argument) and previous_argument.lstrip("-") != "exclude-libs":
            yield from ("--push-state", "-Bdynamic", str(runtime), "--pop-state")
        else:
            yield argument


def _read_cuda_imports(path: Path) -> frozenset[str]:
    link_info = read_file_link_info(path)
    return link_info.cuda_imports if link_info else frozenset()
