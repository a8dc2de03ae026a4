"""Mutations that involve a weakened policy, an uncounted kernel or an undeclared library."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from functools import partial

from ruamel.yaml import YAML

from cudagate.repositories.conda.install import ensure_c_compiler
from qa.mutate.mutation import WHEEL, Mutation, MutationKind, mutate_file
from support.sample_project import SampleProject

_LAZY_LOAD = """
import ctypes as _ctypes
_sum_tensors = sum_tensors
def sum_tensors(*arguments):
    _ctypes.CDLL({path!r})
    return _sum_tensors(*arguments)
"""


def generate_mutations() -> Iterator[Mutation]:
    yield Mutation(
        "use the policy that init writes for a project with no tests",
        _use_init_policy,
        retest=True,
        blocked_by="evidence",
    )
    yield Mutation(
        "test every kernel but one whose name occurs only in Python",
        _skip_gradient_kernel,
        retest=True,
        blocked_by="unlaunched-kernels",
    )
    yield Mutation(
        "keep results that count one kernel too few",
        _undercount_kernels,
        blocked_by="unlaunched-kernels",
    )
    yield Mutation(
        "wheel: load the runner's NCCL at the first call",
        partial(_load_system_library, is_provided=False),
        retest=True,
        blocked_by="failed-tests",
    )
    yield Mutation(
        "wheel: load the runner's NCCL, listed as provided",
        partial(_load_system_library, is_provided=True),
        retest=True,
        kind=MutationKind.HARMLESS,
    )


def _use_init_policy(project: SampleProject) -> None:
    for directory in (
        project.source_directory / "tests",
        project.directory / "release",
        project.directory / "results",
    ):
        shutil.rmtree(directory)
    project_copy = shutil.copytree(project.source_directory, project.directory / "init")
    (project_copy / ".git").mkdir()  # init writes its workflow at the repository's root
    project.run_cli("init", str(project_copy))
    (project.source_directory / "tests").mkdir()
    project.update_matrix(gate=YAML(typ="safe").load(project_copy / "matrix.yaml")["gate"])


def _skip_gradient_kernel(project: SampleProject) -> None:
    (project.source_directory / "tests/test_affine_channel.py").unlink()
    gate = json.loads((project.directory / "matrix.yaml").read_text())["gate"]
    project.update_matrix(gate=gate | {"allow_unlaunched": ["affine_channel"]})


def _undercount_kernels(project: SampleProject) -> None:
    for path in (project.directory / "results").glob("*.result.json"):
        result = json.loads(path.read_text())
        result["kernels"]["shipped"] -= 1
        result["kernels"]["launched"] -= 1
        path.write_text(json.dumps(result))


def _load_system_library(project: SampleProject, *, is_provided: bool) -> None:
    path = project.directory / "libnccl.so.2"
    command = [str(ensure_c_compiler()), "-shared", "-x", "c", "-", "-o", str(path)]
    subprocess.run(command, input=b"int value;", check=True)
    if is_provided:
        project.update_matrix(provided=[path.name])
    loader_code = _LAZY_LOAD.format(path=str(path)).encode()
    mutate_file("", r"gate_ops/__init__\.py", lambda source: source + loader_code, WHEEL).apply(
        project
    )
