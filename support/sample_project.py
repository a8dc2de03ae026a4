"""A single-cell copy of the gate_ops project, controlled through the cudagate CLI."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

ROOT = Path(__file__).resolve().parent.parent
# The GPUs in the 2018 user reports: Tesla K40m, GTX 1060 and TITAN X (Pascal), RTX 2080 Ti.
ARCHS = ("sm_35", "sm_61", "sm_75")


class SampleProjectError(Exception):
    """Setting up or running the sample project failed, so the gate was not evaluated."""


@dataclass(frozen=True)
class SampleProject:
    directory: Path

    @classmethod
    def from_template(cls, directory: Path) -> SampleProject:
        """Copy the project to `directory`, with its matrix reduced to one cell and three archs."""
        ignore_patterns = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")
        shutil.copytree(ROOT / "ops_src", directory / "ops_src", ignore=ignore_patterns)
        base_matrix = YAML(typ="base").load(ROOT / "matrix.yaml")
        settings = {key: base_matrix[key] for key in ("package", "requirements", "gate")}
        project = cls(directory)
        (directory / "matrix.yaml").write_text(json.dumps(settings))
        project.update_matrix(cuda=["10.2"], cudnn=["7.6"], python=["3.7"], archs=ARCHS)
        return project

    def use_cuda_8(self, *other_versions: str) -> None:
        """Configure the 2018 case: CUDA 8 and Python 2.7, on a Tesla K40m and a GTX 1060."""
        base_matrix = YAML(typ="base").load(ROOT / "matrix.yaml")
        self.update_matrix(
            cuda=["8.0", *other_versions],
            cudnn=["7.1", "7.6"],
            python=["2.7"],
            archs=ARCHS[:2],
            cudnn_archives=base_matrix["cudnn_archives"],
        )
        shutil.copy(ROOT / "matrix.lock", self.directory)

    @property
    def source_directory(self) -> Path:
        return self.directory / "ops_src"

    def update_matrix(self, **settings: object) -> None:
        """Set top-level keys of matrix.yaml, which is stored as JSON."""
        matrix = self.directory / "matrix.yaml"
        matrix.write_text(json.dumps(json.loads(matrix.read_text()) | settings, indent=2))

    def edit_source(self, name: str, old: str, new: str) -> None:
        """Replace `old` with `new` in the source file `name`."""
        path = self.source_directory / name
        if old not in (text := path.read_text()):
            raise SampleProjectError(f"ops_src/{name} does not contain the text {old!r}")
        path.write_text(text.replace(old, new))

    def run_cli(self, *arguments: str, exit_codes: tuple[int, ...] = (0,)) -> Any:
        """Run a cudagate command and return its JSON output, with the exit code under "exit"."""
        command = [sys.executable, "-m", "cudagate", *arguments, "--json"]
        process = subprocess.run(command, cwd=self.directory, capture_output=True, text=True)
        if process.returncode not in exit_codes or not process.stdout:
            output = f"{process.stderr[-3000:]}{process.stdout[-3000:]}"
            raise SampleProjectError(
                f"`cudagate {' '.join(arguments)}` exited {process.returncode}:\n{output}"
            )
        return json.loads(process.stdout) | {"exit": process.returncode}

    def run_tests(self) -> Any:
        """Run `cudagate test`. Test failures do not raise; the gate evaluates them."""
        return self.run_cli("test", exit_codes=(0, 1, 3))

    def run_gate(self, *arguments: str) -> Any:
        decision = self.run_cli("gate", *arguments, exit_codes=(0, 1))
        if decision["exit"] != {"pass": 0, "blocked": 1}[decision["verdict"]]:
            raise SampleProjectError(
                f"the gate returned {decision['verdict']} with exit code {decision['exit']}"
            )
        return decision
