"""The sections of a recording that are tables: each maps a name to an outcome."""

import json
import re
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from .case import Case
from .driver import Driver, DriverError
from .processes import KitError, call_in_new_process, run_nvcc, run_program

_PACKAGE_DIRECTORY = Path(__file__).parent
_SOURCE_DIRECTORY = _PACKAGE_DIRECTORY / "programs"
_IMAGE_TARGETS = [
    *("sm_75", "sm_89", "sm_90", "sm_90a", "sm_100f", "lto_90"),
    *("compute_75", "compute_89", "compute_90", "compute_90a", "compute_100"),
]
_JIT_SETTINGS = [{}, {"CUDA_FORCE_PTX_JIT": "1"}, {"CUDA_DISABLE_PTX_JIT": "1"}]
_BOTH_TARGETS = "[sm_75,compute_75]"
_LINKED_TARGETS = [
    (_BOTH_TARGETS, _BOTH_TARGETS),
    ("sm_75", "sm_75"),
    (_BOTH_TARGETS, "sm_75"),
    ("compute_75", "compute_75"),
]
_SANITIZER_TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")

type Table = dict[str, str]


@dataclass(frozen=True)
class Settings:
    arch: int
    job_count: int
    build_directory: Path


def write_table(path: Path, table: Table) -> None:
    path.write_text("".join(f"{name}\t{outcome}\n" for name, outcome in sorted(table.items())))


def read_table(path: Path) -> Table:
    return dict(line.split("\t", 1) for line in path.read_text().splitlines())


def _run_cases(cases: list[Case]) -> Table:
    """Stop after a driver error, since a fault invalidates the context."""
    driver = Driver()
    table: Table = {}
    for case in cases:
        name = " ".join(case.name.split())
        try:
            outputs = driver.launch_kernel(
                driver.get_kernel(driver.load_module(case.ptx.encode()), case.kernel),
                list(map(bytes.fromhex, case.arrays)),
                grid=case.grid,
                block=case.block,
                shared_bytes=case.shared,
            )
        except DriverError as error:
            return table | {name: str(error)}
        table[name] = next(iter(case.find_differences(outputs[0])), "passes")
    return table


def record_cases(settings: Settings) -> Table:
    """Run the kernels of the emulator's instruction tests, whose expected results are known."""
    all_cases = json.loads((_PACKAGE_DIRECTORY / "cases.json").read_text())
    cases = [Case(**fields) for fields in all_cases]
    cases = [case for case in cases if case.supports_arch(settings.arch)]
    table: Table = {}
    while cases:
        results = call_in_new_process(_run_cases, cases)
        table |= results
        del cases[: len(results)]
    return table


def _probe_image(path: Path) -> str:
    try:
        driver = Driver()
        kernel = driver.get_kernel(driver.load_module(path.read_bytes()), "report_arch")
        (output,) = driver.launch_kernel(kernel, [bytes(4)], grid=1, block=1)
    except DriverError as error:
        return f"error {error.code}"
    return str(int.from_bytes(output, "little"))


def record_image_selection(settings: Settings) -> Table:
    """Record which image of a fatbin runs: by default, with JIT forced, and with JIT disabled."""

    def probe_targets(targets: tuple[str, ...]) -> tuple[str, str]:
        name = "+".join(targets)
        path = settings.build_directory / f"{name}.fatbin"
        flags = [f"-gencode=arch=compute_{x.split('_')[1]},code={x}" for x in targets]
        try:
            run_nvcc("--fatbin", *flags, "-o", path, _SOURCE_DIRECTORY / "report_arch.cu")
        except KitError:
            if len(targets) == 1:
                raise
            return name, "nvcc rejects the combination"
        # The driver's cache would supply compiled code even with JIT disabled.
        return name, "\t".join(
            call_in_new_process(_probe_image, path, CUDA_CACHE_DISABLE="1", **variables)
            for variables in _JIT_SETTINGS
        )

    target_lists = [*combinations(_IMAGE_TARGETS, 1), *combinations(_IMAGE_TARGETS, 2)]
    with ThreadPoolExecutor(settings.job_count) as pool:
        return dict(pool.map(probe_targets, target_lists))


def record_linking(settings: Settings) -> Table:
    """Record whether the driver links relocatable PTX, for each pair of caller and callee."""
    table, executable = {}, settings.build_directory / "linked"
    for targets in _LINKED_TARGETS:
        flags = [f"-gencode=arch=compute_75,code={target}" for target in targets]
        objects = [settings.build_directory / f"{name}.o" for name in ("caller", "callee")]
        for flag, path in zip(flags, objects, strict=True):
            run_nvcc("-dc", flag, "-o", path, _SOURCE_DIRECTORY / f"{path.stem}.cu")
        run_nvcc(flags[0], "-cudart=shared", "-o", executable, *objects)
        table[" calls ".join(targets)] = run_program(executable)[1]
    return table


def _build_programs(settings: Settings) -> tuple[Path, list[str]]:
    executable = settings.build_directory / "programs"
    if not executable.exists():
        flags = f"-arch=sm_{settings.arch}", "-std=c++17", "-lineinfo", "-cudart=shared"
        run_nvcc(*flags, "-o", executable, _SOURCE_DIRECTORY / "main.cu")
    status, output = run_program(executable)
    if status != "0":
        raise KitError(f"{executable.name} exited with status {status} when listing its cases")
    return executable, output.split()


def record_programs(settings: Settings) -> Table:
    """Record the exit status and the output of each program."""
    executable, names = _build_programs(settings)
    with ThreadPoolExecutor(settings.job_count) as pool:
        outcomes = pool.map(lambda name: "\t".join(run_program(executable, name)), names)
        return dict(zip(names, outcomes, strict=True))


def record_sanitizer(settings: Settings) -> Table:
    """Record the tools of compute-sanitizer that report an error in each program."""
    if not shutil.which("compute-sanitizer"):
        raise KitError("compute-sanitizer is not on PATH")
    executable, names = _build_programs(settings)

    def find_reporting_tools(name: str) -> tuple[str, str]:
        outputs = {
            tool: run_program("compute-sanitizer", f"--tool={tool}", executable, name)[1]
            for tool in _SANITIZER_TOOLS
        }
        tools = [tool for tool, output in outputs.items() if re.search("SUMMARY: [1-9]", output)]
        return name, " ".join(tools)

    with ThreadPoolExecutor(settings.job_count) as pool:
        return dict(pool.map(find_reporting_tools, [x for x in names if not x.startswith("api_")]))


TABLE_RECORDERS: dict[str, Callable[[Settings], Table]] = {
    "cases": record_cases,
    "image_selection": record_image_selection,
    "linking": record_linking,
    "programs": record_programs,
    "sanitizer": record_sanitizer,
}
