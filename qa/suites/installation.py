"""Installs the packages of a suite, and fetches its tests."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from uv import find_uv_bin

from cudagate.repositories.conda.install import install_packages
from cudagate.repositories.conda.solve import solve_environment
from cudagate.repositories.pypi.index import open_indexes
from cudagate.util.cache import get_or_create_entry, remove_tree
from cudagate.util.errors import CannotCheckError
from cudagate.util.http import download_file
from qa.suites.definition import (
    DEFINITIONS_DIRECTORY,
    GitTests,
    InstalledTests,
    SdistTests,
    SuiteDefinition,
)


def _run_program(*argv: str | Path, cwd: Path | None = None) -> None:
    process = subprocess.run(argv, cwd=cwd, capture_output=True, text=True)
    if process.returncode:
        command = " ".join(map(str, argv))
        raise CannotCheckError(
            f"`{command}` exited with {process.returncode}: {process.stderr.strip()[-2000:]}"
        )


def ensure_environment(suite: SuiteDefinition, prefix: Path) -> Path:
    """Install the packages of `suite` in `prefix`, unless it has them. Return `prefix`."""
    python, stamp_path = prefix / "bin/python", prefix / ".suite-requirements"
    requirements = repr((suite.python, suite.packages, suite.conda_packages))
    if not stamp_path.exists() or stamp_path.read_text() != requirements:
        remove_tree(prefix)
        if suite.conda_packages:
            specs = (f"python {suite.python}.*", *suite.conda_packages)
            install_packages(solve_environment(specs, ["conda-forge"]), prefix)
        else:
            _run_program(find_uv_bin(), "venv", "--python", suite.python, prefix)
        _run_program(find_uv_bin(), "pip", "install", "--python", python, "pytest", *suite.packages)
        stamp_path.write_text(requirements)
    if suite.setup_script:
        _run_program(python, DEFINITIONS_DIRECTORY / suite.setup_script)
    return prefix


def ensure_tests(suite: SuiteDefinition, prefix: Path, suite_directory: Path) -> Path:
    """Return the directory to which the `test_paths` of `suite` are relative."""
    tests = suite.tests
    if isinstance(tests, InstalledTests):
        return next(prefix.glob("lib/python3.??/site-packages"))

    def copy_tests(output_directory: Path) -> None:
        with tempfile.TemporaryDirectory() as directory:
            if isinstance(tests, GitTests):
                source_root = clone_repository(tests.url, tests.commit, Path(directory))
            else:
                source_root = _unpack_sdist(tests, Path(directory))
            for path in tests.paths:
                (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
                (source_root / path).copy(output_directory / path)

    revision = tests.commit if isinstance(tests, GitTests) else tests.version
    return get_or_create_entry(suite_directory / f"tests-{revision}", "the tests", copy_tests)


def clone_repository(url: str, commit: str, output_directory: Path) -> Path:
    for arguments in ["init"], ["fetch", "--depth=1", url, commit], ["checkout", "FETCH_HEAD"]:
        _run_program("git", *arguments, cwd=output_directory)
    return output_directory


def _unpack_sdist(tests: SdistTests, output_directory: Path) -> Path:
    links = (link for index in open_indexes([""]) for link in index.list_files(tests.project))
    link = next((link for link in links if link.file.endswith(f"-{tests.version}.tar.gz")), None)
    if not link:
        raise CannotCheckError(f"the index has no sdist of {tests.project} {tests.version}")
    download_file(link.url, output_directory / link.file, link.hashes.get("sha256"))
    shutil.unpack_archive(output_directory / link.file, output_directory, filter="data")
    return output_directory / link.file.removesuffix(".tar.gz")
