"""Run a random draw of NVIDIA's cuda-samples on the emulator. Each sample checks its own result."""

import fnmatch
import json
import os
import random
import re
import subprocess
import sys
import time
import tomllib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import msgspec

from cudagate.repositories.conda.install import C_COMPILER_SPECS, ensure_tool_env
from cudagate.repositories.conda.package import SUBDIR
from cudagate.util.errors import CannotCheckError
from qa.sanitizer.programs import (
    LABELS,
    TIMEOUT_EXIT_CODES,
    Program,
    emulate_program,
    fetch_repository,
    format_findings,
)
from qa.suites.definition import Explanation
from qa.suites.sample_run import CaseResult, Status
from qa.suites.summary import print_summary
from support.fixtures.toolchain import TRIPLET

SUITE_NAME = "cuda_samples"
_SAMPLE_COUNT = 60
_DEVICE_COUNT = 2
_TIMEOUT_SECONDS = 120  # of CPU time, for each executable
_ARCH_NUMBER = 80
_TOOLS = (
    *("cuda-version 13.2.*", "cuda-nvcc-impl", "cuda-driver-dev", "cuda-profiler-api"),
    *("cuda-nvrtc-dev", "libnvjitlink-dev", "libcublas-dev", "libcufft-dev", "libcurand-dev"),
    *("cuda-nvtx-dev", "cmake", "ninja", f"gxx_impl_{SUBDIR} 13.*", *C_COMPILER_SPECS),
)
# A sample whose CMakeLists.txt matches is outside the population. It needs a display, software
# from outside the toolkit, or a library whose kernels the emulator does not replace.
_EXCLUDED_REQUIREMENT = re.compile(
    r"find_package\((?!CUDAToolkit|Threads|OpenMP)|CPMAddPackage|d3d1[12]|CUDA::(curand|cusparse)"
)
# Some samples print a wrong result, and exit with 0.
_FAILURE_MESSAGE = re.compile(r".*(mismatch|\bFAIL(ED|URE)?\b|Test failed).*")


class SampleSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    arguments: tuple[str, ...] = ()
    constants: dict[str, int] = {}  # new values of the source's `#define NAME` or `NAME = ...;`
    literals: dict[str, int] = {}  # new values of expressions that have no name


class SuiteSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    samples: dict[str, SampleSettings]
    explanations: tuple[Explanation, ...] = ()


def load_settings() -> SuiteSettings:
    document = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    return msgspec.convert(document, SuiteSettings)


def list_population(checkout: Path) -> list[Path]:
    return [
        path.parent
        for path in sorted(checkout.glob("cpp/[0-6]_*/*/CMakeLists.txt"))
        if not _EXCLUDED_REQUIREMENT.search(path.read_text())
    ]


def reduce_sizes(sample: Path, settings: SampleSettings) -> None:
    """Apply `settings.constants` and `settings.literals` to the source of `sample`."""
    sources = [path for pattern in ("*.cu", "*.cpp", "*.h") for path in sample.rglob(pattern)]
    for path in sources:
        text = original_text = path.read_text("latin-1", newline="")
        for name, value in settings.constants.items():
            words = name.replace(" ", " +")
            text = re.sub(rf"(#define {words} +).*|(\b{words} += )[^;,]*", rf"\1\g<2>{value}", text)
        for literal, value in settings.literals.items():
            text = text.replace(literal, str(value))
        if text != original_text:
            path.write_text(text, "latin-1", newline="")


def build_samples(samples: Sequence[Path], build_directory: Path) -> None:
    """Build `samples` with their own CMake files. A sample that fails has no executable."""
    tools = ensure_tool_env("cuda-samples-tools", _TOOLS)
    build_directory.mkdir(parents=True, exist_ok=True)
    lines = ["cmake_minimum_required(VERSION 3.20)", "project(samples LANGUAGES C CXX CUDA)"]
    lines.append(f'include("{samples[0].parents[2]}/cmake/CudaSampleCommon.cmake")')
    lines += (f'add_subdirectory("{sample}" {sample.name})' for sample in samples)
    (build_directory / "CMakeLists.txt").write_text("\n".join(lines))
    variables = {
        "C_COMPILER": f"{TRIPLET}-gcc",
        "CXX_COMPILER": f"{TRIPLET}-g++",
        "CUDA_HOST_COMPILER": f"{TRIPLET}-g++",
        "CUDA_ARCHITECTURES": _ARCH_NUMBER,
        "CUDA_RUNTIME_LIBRARY": "Shared",
        "CXX_FLAGS": "-O1 -w",
        "CUDA_FLAGS": "-O1 -w",
        "EXE_LINKER_FLAGS": "-Wl,--allow-shlib-undefined -ldl",  # for the old sysroot
    }
    environment = {**os.environ, "PATH": f"{tools}/bin:{os.environ['PATH']}"}
    log_path = build_directory / "build.log"
    with log_path.open("w") as log:

        def run_tool(*command: str) -> int:
            return subprocess.call(
                command, cwd=build_directory, env=environment, stdout=log, stderr=log
            )

        if run_tool(
            "cmake", "-GNinja", ".", *(f"-DCMAKE_{key}={value}" for key, value in variables.items())
        ):
            raise CannotCheckError(f"cmake could not configure the samples; see {log_path}")
        # Some samples ship only cubins, whose PTX the capture saves in dist/.ptx/.
        ninja_command = "ninja", "-k0", f"-j{os.process_cpu_count()}"
        run_tool(sys.executable, "-m", "cudagate", "capture", "--", *ninja_command)


def run_executable(executable: Path, arguments: Sequence[str], log_directory: Path) -> CaseResult:
    """A finding that labels.toml confirms as a bug of the sample is no failure of the emulator."""
    name, capture_directory = executable.parent.name, executable.parents[1] / "dist"
    program = Program(
        executable.name,
        lambda: executable,
        is_held_out=False,
        arguments=arguments,
        arch=f"sm_{_ARCH_NUMBER}",
        device_count=_DEVICE_COUNT,
        working_directory=executable.parent,
        capture_directory=capture_directory if any(capture_directory.glob(".ptx/*")) else None,
    )
    start_time = time.monotonic()
    run, log_path = emulate_program(program, log_directory, _TIMEOUT_SECONDS)
    patterns = LABELS["real_bugs"].get(name, {}).get("findings", ())
    findings = [
        finding
        for finding in format_findings(run)
        if not any(fnmatch.fnmatchcase(finding, f"{pattern}:*") for pattern in patterns)
    ]
    output = log_path.read_text(errors="replace")
    status, detail = Status.PASSED, ""
    if run.unsupported:
        status, detail = Status.UNSUPPORTED, next(iter(run.unsupported))
    elif findings:
        status, detail = Status.FAILED, findings[0]
    elif run.exit_code in TIMEOUT_EXIT_CODES:
        status = Status.TIMEOUT
    elif run.exit_code:
        last_line = output.strip().rpartition("\n")[2]
        status, detail = Status.FAILED, f"exit code {run.exit_code}: {last_line}"
    elif message := _FAILURE_MESSAGE.search(output):
        status, detail = Status.FAILED, message[0]
    return CaseResult(name, status, detail, time.monotonic() - start_time, bool(run.kernels))


def run_sample(directory: Path, arguments: Sequence[str], log_directory: Path) -> CaseResult:
    """Run each executable in the build `directory`. Return the first failure, or the last pass."""
    result = CaseResult(directory.name, Status.FAILED, "it did not build; see build/build.log")
    for path in sorted(directory.iterdir()):
        if path.is_file() and not path.suffix and os.access(path, os.X_OK):
            result = run_executable(path, arguments, log_directory)
            if result.status is not Status.PASSED:
                break
    return result


def run_cuda_samples(
    directory: Path, sample_count: int | None, seed: int, kept_statuses: Sequence[Status]
) -> bool:
    """Print the results, and return whether they meet the target.

    A sample does not run again if its result in `directory` has one of `kept_statuses`.
    """
    settings = load_settings()
    population = list_population(fetch_repository("NVIDIA/cuda-samples", directory).resolve())
    count = min(sample_count or _SAMPLE_COUNT, len(population))
    samples = sorted(random.Random(seed).sample(population, count))
    for sample in samples:
        reduce_sizes(sample, settings.samples.get(sample.name, SampleSettings()))
    build_directory = (directory / "build").resolve()
    build_samples(samples, build_directory)
    (directory / "results").mkdir(exist_ok=True)
    results = []
    for sample in samples:
        path = directory / "results" / f"{sample.name}.json"
        result = msgspec.json.decode(path.read_bytes(), type=CaseResult) if path.exists() else None
        if not result or result.status not in kept_statuses:
            arguments = settings.samples.get(sample.name, SampleSettings()).arguments
            result = run_sample(build_directory / sample.name, arguments, directory / "logs")
            path.write_text(json.dumps(asdict(result)))
        results.append(result)
    title = f"{SUITE_NAME}, {count} of {len(population)} samples"
    return print_summary(title, results, settings.explanations)
