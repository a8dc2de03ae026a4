"""Fetches, builds and runs the programs of a suite."""

import functools
import random
import shlex
import subprocess
import tomllib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cudagate.commands.emulate import EmulatorRun, emulate
from cudagate.util.errors import CannotCheckError
from support.fixtures.toolchain import TRIPLET, get_cuda_target_directory, get_cuda_tools

_COMMITS = {
    "burtscher/IndigoSuite": "c95ac19c761f6d1db2c6a247a691cc739468ee2e",
    "csl-iisc/ScoR": "6dc3507ecc419aac6ea3a49ec746b610d5029219",
    "NVIDIA/cuda-samples": "0ec046d5e99d7214cc8e9fbac2cc1e66f3019878",
}
TIMEOUT_EXIT_CODES = (128 + 9, 128 + 24)  # SIGKILL and SIGXCPU
LABELS = tomllib.loads(Path(__file__).with_name("labels.toml").read_text())


class BuildError(Exception):
    pass


@dataclass(frozen=True)
class Program:
    name: str
    build: Callable[[], Path]  # returns the executable
    is_held_out: bool
    has_bug: bool = False  # as labelled by the suite's authors
    arguments: Sequence[str] = ()
    input_text: str = ""
    arch: str = "sm_80"
    device_count: int = 1
    working_directory: Path | None = None
    capture_directory: Path | None = None


@dataclass(frozen=True)
class Outcome:
    findings: Sequence[str] = ()
    failure: str = ""  # why the program could not run
    is_truncated: bool = False  # the timeout ended it after at least one complete launch


def fetch_repository(repository: str, directory: Path) -> Path:
    """Return the checkout of `repository` in `directory`, and create it if it is missing."""
    checkout = directory / repository.partition("/")[2]
    if not checkout.exists():
        (partial := checkout.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
        url, commit = f"https://github.com/{repository}", _COMMITS[repository]
        for arguments in ["init"], ["fetch", "--depth=1", url, commit], ["checkout", commit]:
            git = subprocess.run(["git", *arguments], cwd=partial, capture_output=True, text=True)
            if git.returncode:
                raise CannotCheckError(f"git could not fetch {url}: {git.stderr.strip()}")
        partial.rename(checkout)
    return checkout


def shuffle_and_split(paths: Iterable[Path], seed: int) -> list[tuple[Path, bool]]:
    """Return `paths` in a random order, each with whether it is in the held-out third."""
    shuffled = sorted(paths)
    random.Random(seed).shuffle(shuffled)
    return [(path, index % 3 == 2) for index, path in enumerate(shuffled)]


def build_executable(executable: Path, arch: str, *arguments: str | Path) -> Path:
    """Compile `executable` with PTX for `arch`, unless it exists."""
    if not executable.exists() and (error := _run_nvcc(executable, arch, *arguments)):
        raise BuildError(error)
    return executable


@functools.cache
def _run_nvcc(executable: Path, arch: str, *arguments: str | Path) -> str:
    """Return the first error, or an empty string."""
    executable.parent.mkdir(parents=True, exist_ok=True)
    tools, virtual_arch = get_cuda_tools() / "bin", arch.replace("sm_", "compute_")
    options = ["-w", "-lineinfo", "-cudart=shared", f"-arch={virtual_arch}"]
    options += [f"-ccbin={tools}/{TRIPLET}-g++", f"-Xlinker=-rpath={get_cuda_tools()}/lib"]
    options += [f"-L{get_cuda_target_directory()}/lib"]
    nvcc = subprocess.run(
        [tools / "nvcc", *options, *arguments, "-o", executable], capture_output=True, text=True
    )
    errors = (line for line in nvcc.stderr.splitlines() if "error" in line)
    return next(errors, f"nvcc exited with {nvcc.returncode}") if nvcc.returncode else ""


def build_dispatcher(sources: Sequence[Path], executable: Path, arch: str, *options: str) -> Path:
    """Compile `sources` in one nvcc run. `executable INDEX ARGUMENT...` runs the `main` of one."""
    lines = [f"#include <{name}>" for name in ("algorithm", "cstdio", "cstdlib", "cuda.h")]
    cases = []
    for index, source in enumerate(sources):
        lines += [f"namespace program_{index} {{", f'#include "{source}"', "}"]
        lines += ["#undef NBLOCKS", "#undef TPERBLK"]
        cases.append(f"case {index}: return call_main(program_{index}::main, argc - 1, argv + 1);")
    lines += [
        "int call_main(int (*entry)(), int, char **) { return entry(); }",
        "int call_main(int (*entry)(int, char **), int argc, char **argv) {",
        "  int status = 0;  // one call for each group of 3 arguments",
        "  for (; argc > 3; argc -= 3, argv += 3) status |= entry(4, argv);",
        "  return status;",
        "}",
        "int main(int argc, char **argv) { switch (atoi(argv[1])) {",
        *cases,
        "} return 2; }",
    ]
    executable.parent.mkdir(parents=True, exist_ok=True)
    executable.with_suffix(".cu").write_text("\n".join(lines))
    return build_executable(executable, arch, *options, executable.with_suffix(".cu"))


def emulate_program(
    program: Program, log_directory: Path, timeout_seconds: int
) -> tuple[EmulatorRun, Path]:
    """Build and run `program`, for at most `timeout_seconds` of CPU time. Also return its log."""
    executable = program.build()
    log_directory.mkdir(parents=True, exist_ok=True)
    input_path, log_path = (log_directory / f"{program.name}.{end}" for end in ("input", "log"))
    input_path.write_text(program.input_text)
    script = f'ulimit -t {timeout_seconds} && cd "$1" && exec <"$2" >"$3" 2>&1 && exec '
    script += shlex.join([str(executable), *program.arguments])
    paths = program.working_directory or log_directory, input_path, log_path
    command = ["sh", "-c", script, "sh", *map(str, paths)]
    (run,) = emulate(
        command,
        arch=program.arch,
        device_count=program.device_count,
        capture_directory=program.capture_directory,
    ).runs
    return run, log_path


def format_findings(run: EmulatorRun) -> list[str]:
    return [
        f"{error.kind} at {Path(error.file or '?').name}:{error.line}: {error.message}"
        for error in run.errors
    ]


def run_program(program: Program, log_directory: Path, timeout_seconds: int) -> Outcome:
    try:
        run, log_path = emulate_program(program, log_directory, timeout_seconds)
    except BuildError as error:
        return Outcome(failure=f"build error: {error}")
    findings = format_findings(run)
    if run.unsupported:
        return Outcome(findings, f"unsupported: {next(iter(run.unsupported))}")
    if run.exit_code in TIMEOUT_EXIT_CODES:
        return Outcome(findings, is_truncated=True) if run.kernels else Outcome(findings, "timeout")
    if run.exit_code and not findings:
        return Outcome(findings, f"exit code: {run.exit_code}, see {log_path}")
    return Outcome(findings, "" if run.kernels or findings else "no launch")
