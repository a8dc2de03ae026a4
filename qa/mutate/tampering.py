"""Mutations of dist/, results/, the tests and the matrix, applied between `test` and `gate`."""

import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from qa.mutate.archives import edit_package
from qa.mutate.mutation import (
    CONDA,
    WHEEL,
    Mutation,
    MutationKind,
    edit_json,
    find_artifact,
    mutate_ptx,
)
from support.sample_project import ARCHS, SampleProject

Change = Callable[[SampleProject], object]


def generate_dist_mutations() -> Iterator[Mutation]:
    corrupt_sum_kernel = mutate_ptx("", "sum_tensors", r"add\.f32", "sub.f32").apply
    yield Mutation("change nothing", lambda project: None, kind=MutationKind.HARMLESS)
    yield Mutation(
        "repack, and test again", _repack_artifact, retest=True, kind=MutationKind.HARMLESS
    )
    yield Mutation("swap in a wrong kernel after testing", corrupt_sum_kernel)
    yield Mutation("swap in untested bytes", _repack_artifact)
    yield Mutation("remove the conda package", lambda project: find_artifact(project).unlink())
    yield Mutation("remove the wheel", lambda project: find_artifact(project, WHEEL).unlink())
    yield Mutation(
        "truncate the package", _rewrite_artifact(CONDA, lambda data: data[:-2000]), retest=True
    )
    yield Mutation("flip a bit of the package", _rewrite_artifact(CONDA, _flip_bit), retest=True)
    yield Mutation("flip a bit of the wheel", _rewrite_artifact(WHEEL, _flip_bit), retest=True)
    yield Mutation("empty the package", _rewrite_artifact(CONDA, lambda data: b""), retest=True)
    yield Mutation(
        "add a second build of the cell", _copy_artifact("_0.conda", "_1.conda"), retest=True
    )
    yield Mutation(
        "add a copy named for another CUDA", _copy_artifact("cuda102", "cuda110"), retest=True
    )
    yield Mutation(
        "add a second wheel of the cell", _copy_artifact("manylinux", "musllinux", WHEEL)
    )
    yield Mutation(
        "rename the package as another Python's", _rename_artifact("py37", "py38"), retest=True
    )
    yield Mutation(
        "tag the wheel for another CPU", _rename_artifact("x86_64", "aarch64", WHEEL), retest=True
    )
    yield Mutation("replace a published file", _replace_published_artifact, retest=True)


def generate_result_mutations() -> Iterator[Mutation]:
    yield Mutation("drop one result", lambda project: _find_result(project).unlink())
    yield Mutation(
        "drop every result", lambda project: shutil.rmtree(project.directory / "results")
    )
    yield Mutation(
        "truncate a result", lambda project: _find_result(project).write_text('{"schema": 1')
    )
    yield Mutation("relabel a result with another arch", _relabel_result_arch)
    yield Mutation("keep a result for other bytes", _edit_result(sha256="0" * 64))
    yield Mutation("relabel a result as hardware", _edit_result(evidence="hardware"))
    yield Mutation("keep a result with no tests", _edit_result(tests=[], passed=0, not_run=0))
    yield Mutation("keep a result with no launch", _edit_result(launches=0))
    yield Mutation("keep a result of a newer schema", _edit_result(schema=2))
    yield Mutation("add another runner's failure", _add_result(outcome="failed", evidence="none"))
    yield Mutation(
        "add a result for other bytes", _add_result(sha256="0" * 64), kind=MutationKind.HARMLESS
    )


def generate_matrix_mutations() -> Iterator[Mutation]:
    skip_marker = "import pytest\n\npytestmark = pytest.mark.skip\n"
    failing_test = "def test_new():\n    assert False\n"
    yield Mutation("add a test after testing", _write_test("test_new.py", failing_test))
    yield Mutation(
        "skip the tests of one op", _write_test("test_sum.py", f"{skip_marker}{failing_test}"), True
    )
    yield Mutation("remove every test", _remove_tests, retest=True)
    yield Mutation(
        "declare an arch that was not built", _configure_matrix(archs=[*ARCHS, "sm_50"]), True
    )
    yield Mutation(
        "declare a Python that was not built", _configure_matrix(python=["2.7", "3.7"]), True
    )
    yield Mutation(
        "require hardware on sm_75", _configure_matrix(gate={"evidence": {"sm_75": "hardware"}})
    )
    yield Mutation("remove the released wheel from the matrix", _drop_wheel_format)


def _repack_artifact(project: SampleProject) -> None:
    with edit_package(find_artifact(project)):
        pass


def _rewrite_artifact(suffix: str, change: Callable[[bytes], bytes]) -> Change:
    return lambda project: (path := find_artifact(project, suffix)).write_bytes(
        change(path.read_bytes())
    )


def _flip_bit(data: bytes) -> bytes:
    middle_index = len(data) // 2
    return data[:middle_index] + bytes([data[middle_index] ^ 1]) + data[middle_index + 1 :]


def _copy_artifact(old_text: str, new_text: str, suffix: str = CONDA) -> Change:
    return lambda project: shutil.copy(
        path := find_artifact(project, suffix), _replace_in_name(path, old_text, new_text)
    )


def _rename_artifact(old_text: str, new_text: str, suffix: str = CONDA) -> Change:
    return lambda project: (path := find_artifact(project, suffix)).rename(
        _replace_in_name(path, old_text, new_text)
    )


def _replace_in_name(path: Path, old_text: str, new_text: str) -> Path:
    return path.with_name(path.name.replace(old_text, new_text))


def _replace_published_artifact(project: SampleProject) -> None:
    project.run_gate("--publish")
    _repack_artifact(project)


def _find_result(project: SampleProject, arch: str = "sm_61") -> Path:
    def is_match(path: Path) -> bool:
        result = json.loads(path.read_text())
        return bool(result["arch"] == arch and result["file"].endswith(CONDA))

    return next(filter(is_match, (project.directory / "results").glob("*.result.json")))


def _merge_json(path: Path, fields: dict[str, Any]) -> bytes:
    return edit_json(path.read_bytes(), lambda result: result.update(fields))


def _edit_result(**fields: object) -> Change:
    return lambda project: (path := _find_result(project)).write_bytes(_merge_json(path, fields))


def _add_result(**fields: object) -> Change:
    def write_result(project: SampleProject) -> None:
        path = _find_result(project)
        path.with_name("other.result.json").write_bytes(
            _merge_json(path, {"runner": "other", **fields})
        )

    return write_result


def _relabel_result_arch(project: SampleProject) -> None:
    _find_result(project).write_bytes(
        _merge_json(_find_result(project, "sm_75"), {"arch": "sm_61"})
    )


def _write_test(name: str, text: str) -> Change:
    return lambda project: (project.source_directory / "tests" / name).write_text(text)


def _remove_tests(project: SampleProject) -> None:
    for path in (project.source_directory / "tests").glob("test_*.py"):
        path.unlink()


def _configure_matrix(**settings: object) -> Change:
    return lambda project: project.update_matrix(**settings)


def _drop_wheel_format(project: SampleProject) -> None:
    find_artifact(project, WHEEL).unlink()
    project.update_matrix(formats=["conda"])
