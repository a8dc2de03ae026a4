# Written by `cudagate render`. Do not edit.
"""Code shared by the two nvcc shims: the entry point, parallel compilation and subprocess calls."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from nvcc_options import CompileError, CompileRequest, parse_command_line


def run_as_nvcc(
    argv: Sequence[str],
    format_version: Callable[[Path], str],
    compile_file: Callable[[CompileRequest, Path, Path], bytes],
) -> int:
    """Emulate nvcc and return the exit status. `argv` is $CUDA_HOME, then nvcc's arguments.

    `compile_file` takes the request, $CUDA_HOME and a temporary directory, and returns the output.
    """
    cuda_home, arguments = Path(argv[0]), list(argv[1:])
    try:
        if arguments in (["--version"], ["-V"]):
            print(format_version(cuda_home))
            return 0
        request = parse_command_line(arguments)
        with tempfile.TemporaryDirectory() as work_directory:
            output = compile_file(request, cuda_home, Path(work_directory))
        (request.output or Path(f"{request.input_file.stem}.{request.phase}")).write_bytes(output)
    except (CompileError, OSError) as error:
        print(f"nvcc fatal   : {error}", file=sys.stderr)
        return 1
    return 0


def require_single_arch(archs: Sequence[int], phase: str) -> int:
    if len(archs) != 1:
        raise CompileError(f"--{phase} requires exactly one arch")
    return archs[0]


def run_per_arch(task: Callable[[int], None], archs: Sequence[int]) -> None:
    """Call `task` for each arch in up to $CPU_COUNT processes, because NVRTC serializes threads."""
    worker_count = max(1, min(len(archs), int(os.environ.get("CPU_COUNT") or 1)))
    children = []
    for worker_index in range(1, worker_count):
        if child := os.fork():
            children.append(child)
            continue
        status = 1
        try:
            for arch in archs[worker_index::worker_count]:
                task(arch)
            status = 0
        except (CompileError, OSError) as error:
            print(f"nvcc error   : {error}", file=sys.stderr, flush=True)
        finally:
            os._exit(status)
    try:
        for arch in archs[::worker_count]:
            task(arch)
    finally:
        statuses = [os.waitpid(child, 0)[1] for child in children]
    if any(statuses):
        raise CompileError("not every arch could be compiled")


def run_program(program: Path, arguments: Sequence[str], cwd: Path | None = None) -> None:
    if status := subprocess.call([program, *arguments], cwd=cwd):
        raise CompileError(f"{program.name} {' '.join(arguments)} exited with status {status}")
