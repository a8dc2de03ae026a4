"""Fast smoke tests for the replay and the mutation run, which take minutes."""

import shutil

import pytest

from cudagate.packages.reader import read_artifact
from qa.mutate import faulty_builds
from qa.mutate.__main__ import GROUPS
from qa.mutate.mutation import MutationKind, find_artifact
from qa.replay.faults import DEFECTS, find_gate_mismatches
from support import defects
from support.fixtures.built_project import get_built_project
from support.sample_project import SampleProject

BY_NAME = {fault.name: fault for fault in DEFECTS}


def test_the_replay_accepts_only_the_expected_blocking_rules():
    stale_object_defect = BY_NAME["D"]
    expected_blocks = {"kernel-coverage": "sum_tensors lacks sm_61", "failed-tests": "test_sum.py"}

    assert (
        find_gate_mismatches(stale_object_defect, expected_blocks)
        == find_gate_mismatches(BY_NAME["sound"], {})
        == []
    )
    assert find_gate_mismatches(stale_object_defect, {}) == ["the gate did not block the defect"]
    assert find_gate_mismatches(stale_object_defect, expected_blocks | {"glibc": ""}) == [
        "blocked for the wrong reason: glibc"
    ]
    assert find_gate_mismatches(stale_object_defect, {"failed-tests": "test_sum"}) == [
        "kernel-coverage did not block the release"
    ]
    assert (
        len(
            find_gate_mismatches(
                stale_object_defect, expected_blocks | {"kernel-coverage": "something"}
            )
        )
        == 2
    )
    assert find_gate_mismatches(BY_NAME["sound"], {"evidence": ""})


@pytest.mark.parametrize("inject_defect", [defects.add_library_for_one_gpu, defects.compute_zeros])
def test_the_defects_still_apply_to_the_source(tmp_path, cli, inject_defect):
    project = SampleProject.from_template(tmp_path)
    project.update_matrix(build={"command": inject_defect(project)})

    run = cli("plan", "--matrix", tmp_path / "matrix.yaml", "--json")

    assert [cell["id"] for cell in run.json["cells"]] == ["cuda102_cudnn76_py37"]


@pytest.mark.network
@pytest.mark.toolchain
def test_there_are_at_least_fifty_harmful_mutations_each_with_its_own_name():
    mutations = [mutation for group in GROUPS.values() for mutation in group()]

    assert len({mutation.name for mutation in mutations}) == len(mutations)
    assert sum(mutation.kind is MutationKind.HARMFUL for mutation in mutations) >= 50


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.slow
def test_each_mutation_of_content_changes_a_real_package_and_leaves_it_readable(tmp_path):
    groups = [group for group in GROUPS.values() if group.__module__ == faulty_builds.__name__]
    mutations = [
        candidate
        for group in groups
        for candidate in group()
        if not candidate.name.startswith("wheel")
    ]
    project = SampleProject(tmp_path)
    for mutation in mutations:
        shutil.copytree(get_built_project() / "dist", tmp_path / "dist", dirs_exist_ok=True)
        original_bytes = find_artifact(project).read_bytes()

        mutation.apply(project)

        assert find_artifact(project).read_bytes() != original_bytes, mutation.name
        assert read_artifact(find_artifact(project)).name == "gate-ops", mutation.name
