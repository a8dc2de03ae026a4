"""Load the environments in environments.toml and create them with uv and micromamba."""

import json
import os
import shlex
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from cudagate.repositories.conda.install import ensure_tool_env
from cudagate.util import progress
from cudagate.util.cache import remove_tree
from cudagate.util.errors import CannotCheckError

PINS_DIRECTORY = Path(__file__).with_name("pins")
PYTHON_VERSION = "3.11"
_STAMP_FILE = ".made-from"
# The solve must not depend on whether this machine has a driver.
_CUDA_OVERRIDE = "13.0"


@dataclass(frozen=True)
class Environment:
    name: str
    steps: Sequence[str]  # shell commands: "pip install …" or "conda remove …"
    imports: Sequence[str]  # in this order, in one process
    machines: Sequence[str]  # GPU:DRIVER, which the stock packages support
    then: str = ""  # Python code that triggers lazy loading after the imports
    fault: str = ""  # what the steps break; empty for a valid environment
    cause: str = ""  # a regex for "check: message", which one of doctor's errors must match
    held_out: bool = False

    @property
    def is_conda(self) -> bool:
        return self.steps[0].startswith("conda ")

    @property
    def pins_file(self) -> Path:
        return PINS_DIRECTORY / f"{self.name}.txt"


def load_environments() -> list[Environment]:
    tables = tomllib.loads(Path(__file__).with_name("environments.toml").read_text())
    return [Environment(name, **fields) for name, fields in tables.items()]


def read_pins(environment: Environment) -> list[list[str]] | None:
    """Return the pinned versions for each step, or None if the current steps have no pins file."""
    if not environment.pins_file.exists():
        return None
    blocks = [block.splitlines() for block in environment.pins_file.read_text().split("\n\n")]
    if [heading for heading, *_ in blocks] != [f"# {step}" for step in environment.steps]:
        return None
    return [pins for _, *pins in blocks]


def create_environment(environment: Environment, directory: Path) -> Path:
    """Create the environment unless it is cached, pin any new steps, and return its prefix."""
    prefix = directory / "environments" / environment.name
    pins, stamp = read_pins(environment), prefix / _STAMP_FILE
    if pins and stamp.exists() and stamp.read_text() == environment.pins_file.read_text():
        return prefix
    progress.log(f"creating the environment {environment.name}")
    remove_tree(prefix)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    installers = _Installers(directory, prefix)
    installers.create_prefix(conda=environment.is_conda)
    blocks = []
    for index, step in enumerate(environment.steps):
        previous_pins = list_installed_pins(prefix)
        installers.run_step(step, pins[index] if pins else [])
        blocks.append(
            "\n".join([f"# {step}", *sorted(list_installed_pins(prefix) - previous_pins)])
        )
    if not pins:
        environment.pins_file.write_text("\n\n".join(blocks) + "\n")
    stamp.write_text(environment.pins_file.read_text())
    return prefix


def list_installed_pins(prefix: Path) -> set[str]:
    """Return NAME==VERSION for each pip package and NAME=VERSION=BUILD for each conda package."""
    records = [json.loads(path.read_text()) for path in prefix.glob("conda-meta/*.json")]
    pins = {"{name}={version}={build}".format_map(record) for record in records}
    for installer in prefix.glob("lib/python*/site-packages/*.dist-info/INSTALLER"):
        if installer.read_text().strip() == "uv":
            pins.add(installer.parent.stem.replace("-", "=="))
    return pins


@dataclass(frozen=True)
class _Installers:
    """Runs uv and micromamba with caches next to the environments, to allow hard links."""

    directory: Path
    prefix: Path

    def create_prefix(self, *, conda: bool) -> None:
        if conda:
            self._run_conda("create")
        else:
            is_same_version = sys.version.startswith(f"{PYTHON_VERSION}.")
            self._run_uv(
                "venv",
                "--python",
                sys.executable if is_same_version else PYTHON_VERSION,
                str(self.prefix),
            )

    def run_step(self, step: str, pins: Sequence[str]) -> None:
        tool, action, *arguments = shlex.split(step)
        if tool == "conda":
            self._run_conda(action, *arguments, *pins)
            return
        if action == "install":
            arguments += ["--only-binary=:all:", "--link-mode=hardlink", "--constraints=-"]
        self._run_uv("pip", action, "--python", str(self.prefix), *arguments, stdin="\n".join(pins))

    def _run_uv(self, *arguments: str, stdin: str = "") -> None:
        self._run_command(
            [find_uv_bin(), *arguments, "--cache-dir", str(self.directory / "uv")], stdin
        )

    def _run_conda(self, action: str, *arguments: str) -> None:
        micromamba = ensure_tool_env("micromamba", ["micromamba 2.*"]) / "bin" / "micromamba"
        options = ["--yes", "--root-prefix", str(self.directory / "mamba"), "-p", str(self.prefix)]
        if action != "remove":
            options += ["--override-channels", "--channel", "conda-forge"]
        self._run_command([str(micromamba), action, *options, *arguments])

    def _run_command(self, command: list[str], stdin: str = "") -> None:
        env = {**os.environ, "CONDA_OVERRIDE_CUDA": _CUDA_OVERRIDE}
        process = subprocess.run(
            command, input=stdin, env=env, cwd=self.directory, capture_output=True, text=True
        )
        if process.returncode:
            raise CannotCheckError(
                f"the environment {self.prefix.name} could not be "
                f"created:\n{process.stderr[-2000:]}",
                "check its steps, and the index or channel that uv and conda are configured to use",
            )
