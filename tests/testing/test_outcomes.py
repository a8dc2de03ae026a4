"""Job outcomes of real tests, in a real environment, on the emulator."""

import os
import time
from pathlib import Path

import pytest

from cudagate.cuda.version import Version
from cudagate.matrix.model import RunnerSettings
from cudagate.testing.evaluate_job import NO_LAUNCH_REASON
from cudagate.testing.kernel_coverage import KernelCoverage
from cudagate.testing.results import ImageUse
from cudagate.util.errors import CannotCheckError

pytestmark = [pytest.mark.network, pytest.mark.toolchain, pytest.mark.slow]

ADD = "python -c 'import demo; demo.run(\"add_one\", [1.0])'"


def get_statuses(result):
    return {case.name.rpartition("::")[2]: case.status for case in result.tests}


def get_detail(result, name):
    return next(case.detail for case in result.tests if case.name.endswith(name))


def test_a_pass_records_the_image_the_ptx_and_the_hardware_only_tests(each_format_harness):
    result = each_format_harness.run("def test_conv(): assert 0", needs_hardware=("test_conv",))
    assert (result.evidence, result.passed, result.failed, result.not_run) == ("emulated", 1, 0, 1)
    assert result.images == (ImageUse(selected="sm_75", ptx_ran="compute_80"),)
    assert (result.gpu.arch.sm, str(result.gpu.driver), result.launches) == (
        "sm_75",
        "525.60.13",
        1,
    )
    assert [case.name for case in result.tests if case.needs_hardware] == [
        "tests/test_more.py::test_conv"
    ]
    assert "PASSED tests/test_demo.py::test_adds" in result.log


def test_each_pytest_outcome_maps_to_a_case_status(each_format_harness):
    result = each_format_harness.run(
        """
        # coding: utf-8
        import demo, pytest, unittest

        @pytest.fixture
        def bad_teardown():
            yield
            raise ValueError("caf\\xc3\\xa9")

        def test_wrong(): assert demo.run("add_one", [1.0]) == [3.0]
        def test_teardown(bad_teardown): pass
        def test_skipped(): pytest.skip(u"no GPU é")
        @pytest.mark.xfail
        def test_xfail(): assert 0
        def test_unwanted(): pass
        def test_undeclared(): demo.use_a_test_tool()
        def test_tools_are_there_for_tests(): import pluggy

        def test_hidden_gap():
            with pytest.raises(RuntimeError):
                demo.run("exotic", [1.0])

        class Old(unittest.TestCase):
            def test_old_style(self): pass
        """.lstrip("\n"),
        command="python -m pytest -k 'not unwanted'",
    )
    assert get_statuses(result) == {
        "test_adds": "passed",
        "test_wrong": "failed",
        "test_teardown": "failed",
        "test_skipped": "not_run",
        "test_xfail": "not_run",
        "test_unwanted": "not_run",
        "test_undeclared": "failed",
        "test_tools_are_there_for_tests": "passed",
        "test_hidden_gap": "not_run",
        "test_old_style": "passed",
    }
    assert "no GPU é" in get_detail(result, "test_skipped")
    assert "'pluggy': the artifact does not declare it" in get_detail(result, "test_undeclared")
    assert "pmevent" in get_detail(result, "test_hidden_gap")
    assert (result.outcome, result.evidence) == ("failed", "none")


@pytest.mark.parametrize("command", ["python -m pytest tests", "python -m unittest discover tests"])
def test_a_fault_fails_its_own_test_only_and_counts_as_a_launch(each_format_harness, command):
    tests = """
        import demo, unittest
        class Test(unittest.TestCase):
            def test_1_ignores_a_fault(self):
                try:
                    demo.run("overrun", [1.0])
                except RuntimeError:
                    pass
            def test_2_follows_it(self):
                for _ in range(5):
                    assert demo.run("add_one", [1.0]) == [2.0]
    """
    result = each_format_harness.run(tests, files={"tests/test_demo.py": ""}, command=command)
    assert [case.status for case in result.tests] == ["failed", "passed"], result.log
    assert result.tests[0].detail.startswith("out-of-bounds: overrun")
    assert (result.launches, result.kernels.never_launched) == (6, ("exotic",))


@pytest.mark.parametrize(
    ("tests", "options", "reason"),
    [
        ("import pytest\ndef test_x(): pytest.skip('no GPU')", {}, "1 test did not run"),
        ("import pytest\npytest.importorskip('absent')", {}, "tests/test_more.py"),
        ("import pytest\ndef test_x(): pytest.exit('', 0)\ndef test_y(): pass", {}, "2 tests did"),
        ("", {"command": "pytest tests/test_more.py || true"}, "no tests were collected"),
        ("", {"command": "pytest tests/test_more.py"}, "no tests were collected"),
        ("", {"command": "pytest --collect-only"}, "did not run"),
        ("", {"needs_hardware": ("tests",)}, "no test passed"),
        ("def test_on_cpu(): pass", {"needs_hardware": ("test_adds",)}, NO_LAUNCH_REASON),
        ("import ctypes\nctypes.CDLL('libx.so')", {"provided": ("libx*",)}, "listed as provided"),
        ("", {"command": "true"}, NO_LAUNCH_REASON),
        ("", {"files": {"demo.py": "def run(_, x): return [2.0, 3.0]"}}, "not from the installed"),
    ],
)
def test_an_unchecked_job_produces_no_evidence(harness, tests, options, reason):
    result = harness.run(tests, **options)
    assert (result.outcome, result.evidence) == ("unchecked", "none")
    assert reason in result.reason


@pytest.mark.parametrize(
    ("tests", "command", "reason"),
    [
        (
            "import os\ndef test_x(): os.abort()",
            "pytest",
            "crashed with SIGABRT during tests/test_more.py::test_x",
        ),
        (
            "import os\ndef test_x(): os._exit(0)",
            "pytest",
            "exited with status 0 during tests/test_more.py::test_x",
        ),
        ("import atexit, os\natexit.register(os.abort)", "pytest", "crashed with SIGABRT"),
        ("def test_x(): assert 0", "pytest || true", "test_x"),
        ("import absent", "pytest", "absent"),
        ("", f"false\n{ADD}", "exited with status 1"),
        ("", f"({ADD}; false) | tee log", "exited with status 1"),
        ("", "pytest; pytest tests/test_more.py", "exited with status 5"),
    ],
)
def test_a_crash_or_a_hidden_failure_fails(harness, tests, command, reason):
    result = harness.run(tests, command=command)
    assert (result.outcome, result.evidence) == ("failed", "none")
    assert reason in result.reason


@pytest.mark.parametrize("first_statement", ["assert 0", "demo.run('exotic', [1])"])
def test_a_crash_leads_the_reason(harness, first_statement):
    result = harness.run(
        f"""
        import demo, os
        def test_a(): {first_statement}
        def test_b(): os.abort()
        def test_c(): pass
        """
    )
    assert result.crash == (
        "the test process crashed with SIGABRT during tests/test_more.py::test_b, "
        "and 1 test never started"
    )
    assert result.reason.startswith(result.crash)


def test_a_timeout_fails_the_job_and_kills_its_process_tree(each_format_harness, tmp_path):
    pid_file = tmp_path / "pid"
    command = f"(setsid sh -c 'echo $$ > \"{pid_file}\"; exec sleep 600' &); sleep 600"
    start_time = time.monotonic()
    result = each_format_harness.run(command=command, timeout=2)
    assert (result.outcome, time.monotonic() - start_time < 300) == ("failed", True)
    assert "timed out after 2 s" in result.reason
    stat_file = Path(f"/proc/{pid_file.read_text().strip()}/stat")
    assert not stat_file.exists() or ") Z " in stat_file.read_text()


def test_a_killed_agent_raises_cannot_check_error(harness):
    with pytest.raises(CannotCheckError, match="without a report"):
        harness.run(command=f"{ADD}; kill -9 $PPID")


def test_a_sticky_error_exempts_only_tests_that_are_unsupported_in_isolation(each_format_harness):
    tests = """
        import demo
        def test_first(): demo.run_exotic_like_cudart()
        def test_second(): demo.run_exotic_like_cudart()
        def test_broken(): assert 0
    """
    result = each_format_harness.run(tests)
    assert list(get_statuses(result).values()) == ["passed", "not_run", "not_run", "failed"]
    result = each_format_harness.run(tests.replace("assert 0", "pass"))
    assert (result.outcome, result.evidence) == ("unsupported", "static")
    assert "the emulator cannot run this package" in result.reason


def test_an_outdated_driver_fails_with_the_driver_error(harness):
    old_driver_runner = RunnerSettings(kind="emulated", driver=Version.parse("470.57.02"))
    result = harness.run(runner=old_driver_runner)
    assert (result.outcome, str(result.gpu.driver)) == ("failed", "470.57.02")
    assert "gave error" in result.log


def test_unittest_reports_an_outcome_for_each_test(each_format_harness):
    result = each_format_harness.run(
        """
        import demo, unittest
        class Ops(unittest.TestCase):
            def test_adds(self): self.assertEqual(demo.run("add_one", [1.0]), [2.0])
            def test_conv(self): self.fail()
            def test_skips(self): self.skipTest("later")
            def test_wrong(self): self.assertEqual(1, 2)
        """,
        command="python -m unittest discover -s tests",
        needs_hardware=("test_conv",),
    )
    assert [(case.name, case.status, case.needs_hardware) for case in result.tests] == [
        ("test_more.Ops.test_adds", "passed", False),
        ("test_more.Ops.test_conv", "not_run", True),
        ("test_more.Ops.test_skips", "not_run", False),
        ("test_more.Ops.test_wrong", "failed", False),
    ]


def test_any_other_command_reports_in_junit_or_counts_as_one_test(harness):
    assert [(case.name, case.status) for case in harness.run(command=ADD).tests] == [
        ("(the test command)", "passed")
    ]
    junit_xml = """<testsuite><testcase classname="Ops" name="Add"/>
        <testcase classname="Ops" name="Conv"><failure message="no cuDNN"/></testcase>
    </testsuite>"""
    options = {"files": {"out.xml": junit_xml}, "command": f'{ADD}; cp out.xml "$CUDAGATE_JUNIT"'}
    assert harness.run(**options).reason == "1 test failed: Ops.Conv: no cuDNN"
    result = harness.run(**options, needs_hardware=("Ops.Conv",))
    assert (result.evidence, result.passed, result.not_run) == ("emulated", 1, 1)


def test_junit_and_pytest_results_are_merged_without_duplicates(harness):
    junit_files = {"out.xml": '<testsuite><testcase name="Add"><skipped/></testcase></testsuite>'}
    result = harness.run(files=junit_files, command='pytest; cp out.xml "$CUDAGATE_JUNIT"')
    assert (result.evidence, get_statuses(result)) == (
        "none",
        {"Add": "not_run", "test_adds": "passed"},
    )
    assert harness.run(command='pytest --junitxml "$CUDAGATE_JUNIT"').passed == 1


def test_failures_are_retained_if_the_runner_is_lost_during_the_rerun(harness, tmp_path):
    tests = """
        import demo
        def test_first(): demo.run_exotic_like_cudart()
        def test_broken(): assert 0
    """
    command = f"mkdir {tmp_path}/once || kill -9 $PPID; pytest"
    assert harness.run(tests, command=command).outcome == "failed"


def test_nothing_leaks_from_the_caller(harness, tmp_path, monkeypatch):
    for directory in ("path", ".local/lib/python3.13/site-packages", "."):
        (tmp_path / directory).mkdir(parents=True, exist_ok=True)
        (tmp_path / directory / "leaked.py").touch()
    (tmp_path / "conftest.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH", "SECRET"):
        monkeypatch.setenv(name, str(tmp_path / "path"))
    monkeypatch.setenv("PATH", f"{tmp_path}/path:{os.environ['PATH']}")
    monkeypatch.setenv("PYTEST_ADDOPTS", "--collect-only")
    result = harness.run(f"""
        import importlib.util, os
        def test_clean():
            assert importlib.util.find_spec("leaked") is None
            assert not [value for value in os.environ.values() if "{tmp_path}/path" in value]
    """)
    assert (result.evidence, result.passed) == ("emulated", 2), result.log


FAILING_TEST = "def test_more(): assert 0"


@pytest.mark.parametrize(
    ("files", "command", "ignored_file"),
    [
        ({"tests/conftest.py": "collect_ignore = ['test_more.py']"}, "pytest", "test_more.py"),
        ({}, "pytest --ignore tests/test_more.py tests", "test_more.py"),
        (
            {"tests/test_more.py": "", "tests/dist/test_x.py": FAILING_TEST},
            "pytest",
            "dist/test_x.py",
        ),
    ],
)
def test_a_file_that_pytest_ignores_is_reported_as_not_run(
    each_format_harness, files, command, ignored_file
):
    result = each_format_harness.run(FAILING_TEST, files=files, command=command)
    assert get_statuses(result) == {"test_adds": "passed", f"tests/{ignored_file}": "not_run"}
    assert result.evidence == "none"


def test_a_file_that_the_command_omits_is_reported(harness):
    result = harness.run(FAILING_TEST, command="pytest tests/test_demo.py")
    assert result.evidence == "emulated"
    assert result.notes == ("the test command does not run tests/test_more.py",)


def test_an_unsupported_call_outside_a_test_is_not_counted_as_a_test(harness):
    tests = """
        import contextlib, demo, pytest
        with contextlib.suppress(RuntimeError):
            demo.run("exotic", [1.0])
        def test_skipped(): pytest.skip("no GPU")
    """
    result = harness.run(tests)
    assert (result.evidence, result.passed, result.not_run) == ("static", 1, 1)


def test_a_class_that_skips_itself_is_not_counted_as_a_test(harness):
    tests = """
        import unittest
        class Ops(unittest.TestCase):
            @classmethod
            def setUpClass(cls): raise unittest.SkipTest("no GPU")
            def test_one(self): pass
    """
    result = harness.run(tests, command="python -m unittest discover -s tests")
    assert [(case.name, case.detail) for case in result.tests] == [
        ("test_more.Ops.test_one", "no GPU")
    ]


LAUNCH = 'demo.run("add_one", [1.0])'


@pytest.mark.parametrize(
    ("conftest", "test", "launch_count"),
    [
        ("", f"def test_x(): {LAUNCH}", 1),
        (f"@pytest.fixture\ndef out(): return {LAUNCH}", "def test_x(out): assert out", 1),
        (LAUNCH, "", 0),
        (f"@pytest.fixture(autouse=True, scope='session')\ndef warm_up(): {LAUNCH}", "", 0),
        (f"@pytest.fixture\ndef end(): yield; {LAUNCH}", "def test_x(end): pass", 0),
        ("", f"@pytest.mark.xfail\ndef test_x(): assert not {LAUNCH}", 0),
    ],
)
def test_only_a_launch_by_a_test_counts(each_format_harness, conftest, test, launch_count):
    imports = "import demo, pytest\n"
    files = {"tests/conftest.py": imports + conftest, "tests/test_demo.py": "def test_cpu(): pass"}
    result = each_format_harness.run(imports + test, files=files)
    never_launched = ("add_one", "exotic", "overrun")[launch_count:]
    assert result.kernels == KernelCoverage(
        shipped=3, launched=launch_count, never_launched=never_launched
    )
    assert result.evidence == ("emulated" if launch_count else "none"), result.log


def test_a_runtime_in_a_dependency_is_not_attributed_to_the_artifact(harness):
    runtime_call = "ctypes.CDLL('libcuda.so.1').cuGetExportTable(None, None)"
    result = harness.run(f"import ctypes\ndef test_x(): assert {runtime_call} == 0")
    assert (result.evidence, "cudart" in result.reason) == ("static", False)
    assert result.reason.endswith("Only a GPU can run the tests that reach this library")
