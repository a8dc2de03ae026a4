"""Matrix entries that are syntactically valid but probably unintended."""

import pytest

from cudagate.cuda.toolkits import TOOLKITS

MATRIX_HEADER = "package: {name: demo, version: 1.0}\npython: [3.11]\n"


@pytest.mark.parametrize(
    ("entries", "key"),
    [
        ("archs: {default: [sm_75], 11.8: [sm_35]}", "archs"),
        ("archs: [sm_75]\ntoolkits: {11.8: {gcc: 11}}", "toolkits"),
    ],
)
def test_an_entry_for_a_cuda_that_is_not_listed_is_a_warning(run_plan, entries, key):
    result = run_plan(f"{MATRIX_HEADER}cuda: [12.6]\n{entries}\n")
    assert result.code == 0
    assert f"`{key}` has an entry for CUDA 11.8" in " ".join((result.out + result.err).split())


def test_an_entry_for_a_major_or_an_included_cuda_is_used(run_plan):
    archs = "archs: {12: [sm_75], 11.8: [sm_35]}\ninclude: [{cuda: 11.8}]"
    result = run_plan(f"{MATRIX_HEADER}cuda: [12.6]\n{archs}\n")
    assert (result.code, "has an entry" in result.out + result.err) == (0, False)


@pytest.mark.parametrize(
    "entries",
    [
        "archs: [sm_75]\ngate: {evidence: {sm_75: hardware, 7.5: static}}",
        "archs: [sm_75]\ngate: {evidence: {default: hardware, Default: static}}",
        "archs: {12: [sm_75], 12.x: [sm_80]}",
    ],
)
def test_two_aliases_of_one_key_are_an_error(run_plan, entries):
    result = run_plan(f"{MATRIX_HEADER}cuda: [12.6]\n{entries}\n")
    assert (result.code, "duplicate key" in result.err) == (2, True)


def test_a_minor_version_newer_than_the_tables_is_planned_with_a_warning(run_plan, cli, tmp_path):
    newest_version = TOOLKITS[-1].version
    cuda = f"{newest_version.major}.{newest_version.minor + 1}"
    text = f"{MATRIX_HEADER}cuda: [{cuda}]\narchs: [sm_80]\n"

    assert len(run_plan(text, "--json").json["cells"]) == 1
    result = run_plan(text)
    assert f"CUDA {cuda} is newer than this cudagate supports" in result.out + result.err
    assert cli("render", "--matrix", tmp_path / "matrix.yaml").code == 0
    assert run_plan(text.replace(cuda, f"{newest_version.major + 1}.0")).code == 2
