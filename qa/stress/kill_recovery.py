"""Send SIGKILL to each command at random times. No output may be partial; a rerun must succeed."""

import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from support.sample_project import SampleProject, SampleProjectError

_MACHINE_OPTIONS = ("--gpu", "k40m", "--driver", "470.82.01")


def kill_commands(
    baseline: SampleProject, temp_directory: Path, rng: random.Random, kill_count: int
) -> Iterator[tuple[str, bool]]:
    package = f"dist/{next(baseline.directory.glob('dist/[!.]*')).name}"
    prefix = _install_package(baseline.directory / package, temp_directory / "environment")
    # (command arguments, paths to delete so that the command has work to do)
    commands: list[tuple[tuple[str, ...], tuple[str, ...]]] = [
        (("init", "ops_src", "--force"), ()),
        (("plan",), ()),
        (("render",), ("recipes",)),
        (("lock",), ("matrix.lock",)),
        (("build", "--force"), ()),
        (("inspect", "dist"), ()),
        (("verify", "--junit", "junit.xml"), ()),
        (("test",), ("results",)),
        (("gate",), ()),
        (("gate", "--publish"), ("release",)),
        (("run",), ("results", "release")),
        (("diff", package, package), ()),
        (("audit", "./release"), ()),
        (("pin", "gate-ops", *_MACHINE_OPTIONS), ()),
        (("doctor", "--prefix", str(prefix), *_MACHINE_OPTIONS), ()),
        (("cache",), ()),
    ]
    directory = temp_directory / "victim"
    for argv, excluded_paths in commands:
        _reset_project(baseline.directory, directory, excluded_paths)
        seconds = _run_to_completion(argv, directory)
        problems: list[str] = []
        killed_count = 0
        for _ in range(kill_count):
            _reset_project(baseline.directory, directory, excluded_paths)
            killed_count += _kill_after(rng.uniform(0.1, 0.95) * seconds, argv, directory)
            problems += _find_corruption(directory)
            _run_to_completion(argv, directory)
            problems += _find_corruption(directory)
        _run_to_completion(("run",), directory)
        name = " ".join(argv[:2] if argv[-1] == "--publish" else argv[:1])
        yield (
            f"{name}: killed {killed_count} of {kill_count} times {' '.join(problems)}".strip(),
            not problems,
        )


def kill_cold_build(
    temp_directory: Path, rng: random.Random, kill_count: int
) -> Iterator[tuple[str, bool]]:
    """Kill `run` with an empty cache, so that it is interrupted during downloads and installs."""
    directory, env = (
        SampleProject.from_template(temp_directory / "cold").directory,
        {"XDG_CACHE_HOME": str(temp_directory / "cache")},
    )
    killed_count = sum(
        _kill_after(rng.uniform(3, 25), ("run",), directory, env) for _ in range(kill_count)
    )
    _run_to_completion(("run",), directory, env)
    problems = " ".join(_find_corruption(directory))
    yield (
        f"run from an empty cache: killed {killed_count} times in a row {problems}".strip(),
        not problems,
    )


def _install_package(package: Path, prefix: Path) -> Path:
    from cudagate.repositories.conda.install import install_packages
    from cudagate.repositories.conda.package import read_package_file
    from cudagate.repositories.conda.solve import solve_environment

    record = read_package_file(package)
    install_packages(solve_environment([record.match_spec], include=[record]), prefix)
    return prefix


def _reset_project(baseline: Path, directory: Path, excluded_paths: tuple[str, ...]) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(
        baseline, directory, ignore=lambda path, _: excluded_paths if Path(path) == baseline else ()
    )


def _start_command(
    argv: tuple[str, ...], directory: Path, env: Mapping[str, str] | None
) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-m", "cudagate", *argv],
        cwd=directory,
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def _run_to_completion(
    argv: tuple[str, ...], directory: Path, env: Mapping[str, str] | None = None
) -> float:
    start_time = time.monotonic()
    with _start_command(argv, directory, env) as process:
        output = process.communicate()[0]
    if process.returncode or "Traceback" in output:
        raise SampleProjectError(
            f"`cudagate {' '.join(argv)}` exited {process.returncode}:\n{output}"
        )
    return time.monotonic() - start_time


def _kill_after(
    delay: float, argv: tuple[str, ...], directory: Path, env: Mapping[str, str] | None = None
) -> bool:
    """Kill the command (not its children) after `delay` seconds. Return whether it was running."""
    with _start_command(argv, directory, env) as process:
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=delay)
        process.kill()
    return process.returncode < 0


def _find_corruption(directory: Path) -> Iterator[str]:
    for artifact in (directory / "dist").glob("[!.]*"):
        if not zipfile.is_zipfile(artifact) or zipfile.ZipFile(artifact).testzip():
            yield f"dist/{artifact.name} is partial;"
    for result in (directory / "results").rglob("*.json"):
        try:
            json.loads(result.read_text())
        except ValueError:
            yield f"results/{result.name} is partial;"
    release = directory / "release"
    if release.exists():
        repodata = json.loads((release / "linux-64/repodata.json").read_text())["packages.conda"]
        ledger = (release / "verified.json").read_text()
        for name, record in repodata.items():
            digest = hashlib.sha256((release / "linux-64" / name).read_bytes()).hexdigest()
            if digest != record["sha256"] or digest not in ledger:
                yield f"release/ is inconsistent for {name};"
