"""Mutations after which all reported tests pass although the release has insufficient evidence."""

import json
import shutil
from collections.abc import Iterator
from functools import partial

from qa.mutate.mutation import WHEEL, Mutation, MutationKind, find_artifact, mutate_file
from support.sample_project import SampleProject

_FAILING_TEST = "def test_new():\n    assert False\n"
_WARM_UP = "import gate_ops\nimport numpy\n\ngate_ops.sum_tensors([numpy.ones(3, 'float32')])\n"
_LAUNCH = '    launch(op, "sum", "sum_tensors", (stacked,), (total,), (total.size, len(tensors)))\n'
_FALLBACK = f"""    try:
    {_LAUNCH}    except RuntimeError:
        total[...] = sum(parts[1:], parts[0])
"""


def generate_mutations() -> Iterator[Mutation]:
    make_unlaunched_mutation = partial(Mutation, retest=True, blocked_by="unlaunched-kernels")
    make_failed_mutation = partial(Mutation, retest=True, blocked_by="failed-tests")
    make_not_run_mutation = partial(Mutation, retest=True, blocked_by="evidence")
    yield make_unlaunched_mutation(
        "make Sum write zeros, and rename its tests so that they are not collected",
        _write_zeros_and_hide_tests,
    )
    yield make_unlaunched_mutation("launch Sum only in conftest.py", _launch_in_conftest)
    yield make_failed_mutation(
        'drop extern "C" from Sum, and fall back to the CPU', _fall_back_to_cpu
    )
    yield make_failed_mutation(
        "list a second directory named tests, with a failing test", _add_second_test_directory
    )
    yield make_failed_mutation(
        "add a failing test that only an unlisted pytest.ini collects", _add_unlisted_config
    )
    yield make_not_run_mutation("hide a failing test with collect_ignore", _add_collect_ignore)
    yield make_not_run_mutation("hide a failing test with --ignore", _add_ignore_option)
    yield make_not_run_mutation(
        "hide a failing test in tests/dist/",
        _make_file_writer("tests/dist/test_new.py", _FAILING_TEST),
    )
    yield make_failed_mutation(
        "wheel: break the import of a project with no tests", _break_untested_import
    )
    yield Mutation("fail on a GPU after staging", _add_later_failure, withdraws=True)
    yield Mutation(
        "edit a kernel, and publish with no rebuild",
        _write_zeros,
        publish=True,
        blocked_by="outdated-build",
    )
    make_harmless_mutation = partial(Mutation, kind=MutationKind.HARMLESS, publish=True)
    yield make_harmless_mutation(
        "leave a swap file in tests/", _make_file_writer("tests/.test_sum.py.swp", "vim")
    )
    yield make_harmless_mutation("read test data named .log", _add_log_reading_test, retest=True)


def _make_file_writer(name: str, text: str) -> partial[None]:
    return partial(_write_file, name=name, text=text)


def _write_file(project: SampleProject, name: str, text: str) -> None:
    (project.source_directory / name).parent.mkdir(exist_ok=True)
    (project.source_directory / name).write_text(text)


def _configure_tests(project: SampleProject, **settings: object) -> None:
    project.update_matrix(
        test=json.loads((project.directory / "matrix.yaml").read_text()).get("test", {}) | settings
    )


def _write_zeros(project: SampleProject) -> None:
    project.edit_source("kernels/sum.cu", "total[i] = value;", "total[i] = 0.0f * value;")


def _write_zeros_and_hide_tests(project: SampleProject) -> None:
    _write_zeros(project)
    project.edit_source("tests/test_sum.py", "def test_", "def old_test_")
    project.run_cli("build")


def _launch_in_conftest(project: SampleProject) -> None:
    (project.source_directory / "tests/test_sum.py").unlink()
    project.edit_source("tests/conftest.py", "import pytest\n", f"import pytest\n{_WARM_UP}")


def _fall_back_to_cpu(project: SampleProject) -> None:
    project.edit_source("kernels/sum.cu", 'extern "C" ', "")
    project.edit_source("src/gate_ops/_ops.py", _LAUNCH, _FALLBACK)
    project.run_cli("build")


def _add_second_test_directory(project: SampleProject) -> None:
    _write_file(project, "../tests/test_new.py", _FAILING_TEST)
    _configure_tests(project, files=["tests", "../tests"])


def _add_unlisted_config(project: SampleProject) -> None:
    _write_file(project, "pytest.ini", "[pytest]\npython_files = test_*.py check_*.py\n")
    _write_file(project, "tests/check_new.py", _FAILING_TEST)


def _add_collect_ignore(project: SampleProject) -> None:
    ignore_code = (
        "try:\n    import absent\nexcept ImportError:\n    collect_ignore = ['test_new.py']\n"
    )
    _write_file(project, "tests/test_new.py", _FAILING_TEST)
    project.edit_source("tests/conftest.py", "import pytest\n", f"import pytest\n{ignore_code}")


def _add_ignore_option(project: SampleProject) -> None:
    _write_file(project, "tests/test_new.py", _FAILING_TEST)
    _configure_tests(project, command="python -m pytest tests --ignore tests/test_new.py")


def _break_untested_import(project: SampleProject) -> None:
    """Break the wheel's import under the policy that `init` writes for a project without tests."""
    for directory in (
        project.source_directory / "tests",
        project.directory / "release",
        project.directory / "results",
    ):
        shutil.rmtree(directory)
    project.update_matrix(gate={"evidence": "static", "install": True})
    mutate_file("", r"gate_ops/__init__\.py", lambda text: text + b"\nundefined\n", WHEEL).apply(
        project
    )


def _add_later_failure(project: SampleProject) -> None:
    for path in list((project.directory / "results").glob("*.result.json")):
        if (result := json.loads(path.read_text()))["file"] == find_artifact(project).name:
            failure = result | {"runner": "gpu-box", "outcome": "failed", "evidence": "none"}
            path.with_name(f"later.{path.name}").write_text(json.dumps(failure))


def _add_log_reading_test(project: SampleProject) -> None:
    _write_file(project, "tests/expected.log", "42")
    test = "def test_new():\n    assert open('tests/expected.log').read() == '42'\n"
    _write_file(project, "tests/test_new.py", test)
