"""Mutations in which another arch's PTX, or an unsupported call, could hide a wrong result."""

import shutil
from collections.abc import Iterator
from dataclasses import replace

from qa.mutate.archives import edit_package
from qa.mutate.mutation import (
    CONDA,
    WHEEL,
    Mutation,
    MutationKind,
    edit_json,
    find_artifact,
    find_member,
)
from support.sample_project import SampleProject

_STORE = "total[i] = value;"
_UNSUPPORTED_TEARDOWN = """
import ctypes

import pytest


@pytest.fixture
def graph():
    yield
    ctypes.CDLL("libcuda.so.1").cuGraphCreate(ctypes.byref(ctypes.c_void_p()), 0)


def test_new(graph):
    assert False
"""


def generate_mutations() -> Iterator[Mutation]:
    yield Mutation(
        "store a wrong sum below sm_60, in a build with no saved PTX",
        _build_wrong_branch,
        retest=True,
        blocked_by="evidence",
    )
    static_policy_mutation = Mutation(
        "save no PTX, under a static policy", _accept_foreign_ptx, retest=True
    )
    yield replace(static_policy_mutation, kind=MutationKind.HARMLESS)
    yield Mutation(
        "fail a test before an unsupported call, under a static policy",
        _fail_before_unsupported_call,
        retest=True,
        blocked_by="failed-tests",
    )


def _disable_saved_ptx(project: SampleProject) -> None:
    """Remove the saved PTX and `keeps_ptx`, as if another tool had built the packages."""
    shutil.rmtree(project.directory / "dist/.ptx")
    for suffix in (CONDA, WHEEL):
        with edit_package(find_artifact(project, suffix)) as files:
            path = find_member(files, r"/cudagate(/[^/]*)?\.json")
            files[path] = edit_json(files[path], lambda manifest: manifest.pop("keeps_ptx"))


def _set_static_policy(project: SampleProject) -> None:
    reason = "this release accepts static evidence"
    project.update_matrix(gate={"evidence": "static", "allow_loss": [{"reason": reason}]})


def _build_wrong_branch(project: SampleProject) -> None:
    branches = f"\n#if __CUDA_ARCH__ >= 600\n{_STORE}\n#else\ntotal[i] = value + 1;\n#endif\n"
    project.edit_source("kernels/sum.cu", _STORE, branches)
    project.run_cli("build")
    _disable_saved_ptx(project)


def _accept_foreign_ptx(project: SampleProject) -> None:
    _disable_saved_ptx(project)
    _set_static_policy(project)


def _fail_before_unsupported_call(project: SampleProject) -> None:
    (project.source_directory / "tests/test_new.py").write_text(_UNSUPPORTED_TEARDOWN)
    _set_static_policy(project)
