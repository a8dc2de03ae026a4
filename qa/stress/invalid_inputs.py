"""Malicious lock, fleet and analysis cache files must be handled quickly under a memory limit."""

import hashlib
import sys
import zipfile
from collections.abc import Iterator
from compression import zstd
from pathlib import Path

from cudagate.repositories.analysis_cache import get_entry_name
from cudagate.util.errors import CannotCheckError, ExitCode
from cudagate.util.text import MAX_TEXT_BYTES
from qa.stress.large_inputs import MEMORY_LIMIT_MIB
from support.measurement import measure_command

TIMEOUT_SECONDS = 15
_FILE_SIZE = MAX_TEXT_BYTES - 1000
_ALIASES = "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 30))
_LOCK_FILES = {
    "too-large.txt": "#" * (MAX_TEXT_BYTES + 1),
    "many.txt": "a\n" * (_FILE_SIZE // 2),
    "one-line.txt": "a" * _FILE_SIZE + "!",
    "brackets.txt": "a; " + "(" * (_FILE_SIZE - 3),
    "spaces.txt": "a" + " \n" * (_FILE_SIZE // 2) + "!",
    "blank.txt": " " * _FILE_SIZE,
    "nested.toml": "lock-version = " + "[" * _FILE_SIZE,
    "many.toml": 'lock-version = "1.0"\n' + '[[packages]]\nname = "a"\n' * (_FILE_SIZE // 24),
    "aliases.yml": f"a0: &a0 [a]\n{_ALIASES}dependencies: *a29\n",
    "nested.yml": "dependencies: " + "[" * _FILE_SIZE,
    "many.yml": "dependencies:\n" + "- a\n" * (_FILE_SIZE // 4),
    "explicit.txt": "@EXPLICIT\n" + "a\n" * (_FILE_SIZE // 2),
    "pixi.lock": f"version: 6\na0: &a0 [a]\n{_ALIASES}environments: *a29\n",
}


def check_malicious_files(temp_directory: Path) -> Iterator[tuple[str, bool]]:
    for name, text in _LOCK_FILES.items():
        (temp_directory / name).write_text(text)
        yield _run_doctor(name, ExitCode.USAGE, "--lock", temp_directory / name, "--machine=T4:535")
    (fleet := temp_directory / "fleet.csv").write_text(
        "Tesla T4, 535.1\n" * (_FILE_SIZE // 16) + "?"
    )
    yield _run_doctor(fleet.name, ExitCode.USAGE, "--prefix", temp_directory, "--machine", fleet)
    cache_directory = _write_decompression_bomb(temp_directory)
    arguments = (
        "--lock",
        temp_directory / "wheel.txt",
        "--machine=T4:535",
        "--facts",
        cache_directory,
    )
    # UNCHECKED is expected, because the wheel has no CUDA content.
    yield _run_doctor(
        "an analysis cache entry that expands to 1 GB", ExitCode.UNCHECKED, *arguments
    )


def _write_decompression_bomb(temp_directory: Path) -> Path:
    with zipfile.ZipFile(wheel := temp_directory / "plain-1.0-py3-none-any.whl", "w") as archive:
        archive.writestr("plain-1.0.dist-info/METADATA", "Name: plain\nVersion: 1.0\n")
        archive.writestr("plain-1.0.dist-info/WHEEL", "Tag: py3-none-any\n")
    sha256 = hashlib.sha256(wheel.read_bytes()).hexdigest()
    (temp_directory / "wheel.txt").write_text(
        f"@EXPLICIT\n# pip plain @ {wheel.as_uri()}#sha256={sha256}"
    )
    (directory := temp_directory / "facts").mkdir()
    (directory / get_entry_name(sha256)).write_bytes(zstd.compress(b"[" * 10**9, 1))
    return directory


def _run_doctor(
    label: str, expected_exit_code: ExitCode, *arguments: str | Path
) -> tuple[str, bool]:
    limit_wrapper = [
        "sh",
        "-c",
        f'ulimit -d {MEMORY_LIMIT_MIB * 1024} && exec timeout {TIMEOUT_SECONDS} "$@"',
        "sh",
    ]
    try:
        measurement = measure_command(
            [*limit_wrapper, sys.executable, "-m", "cudagate", "doctor", *arguments],
            exit_codes=(expected_exit_code,),
        )
    except CannotCheckError as error:
        return f"{label}: {error.cause.partition(' exited ')[2][:200].strip()}", False
    return (
        (
            f"{label}: exit {expected_exit_code:d} in {measurement.seconds:.1f} s, "
            f"{measurement.peak_mib:.0f} MiB"
        ),
        True,
    )
