"""A package with sm_75 and sm_80 cubins and compute_80 PTX, whose kernels branch on the arch."""

import pytest

from cudagate.cuda.version import Version
from cudagate.matrix.model import RunnerSettings
from support.fixtures.demo_package import build_package_files, create_demo_project, write_files

pytestmark = [pytest.mark.network, pytest.mark.toolchain, pytest.mark.slow]

STEP = 'def test_step(): assert demo.run("step", [1.0]) == [2.0]'
TILE = 'def test_tile(): assert demo.run("tile", [0.0]) == [1.0]'
WRONG = 'def test_wrong(): assert demo.run("add_one", [1.0]) == [3.0]'
CORRECT = 'def test_correct(): assert demo.run("add_one", [1.0]) == [2.0]'
RUN_STEP = "python -c 'import demo; demo.run(\"step\", [1.0])'"


def run_tests(harness, *tests, **options):
    return harness.run("\n".join(["import contextlib, demo, pytest", *tests]), **options)


def get_statuses(result):
    return {case.name.rpartition("::")[2]: case.status for case in result.tests}


def test_a_pass_counts_only_for_the_archs_whose_code_ran(arch_branch_harness):
    runner = RunnerSettings(kind="emulated", driver=Version.parse("580.65.06"))
    archs = ("sm_75", "sm_86", "sm_90")

    results = [run_tests(arch_branch_harness, STEP, arch=arch, runner=runner) for arch in archs]

    assert [(result.outcome, result.evidence, result.own_code) for result in results] == [
        ("unchecked", "static", False),
        ("passed", "emulated", True),  # the sm_80 cubin
        ("passed", "emulated", True),  # the PTX itself
    ]
    assert get_statuses(results[0]) == {"test_adds": "passed", "test_step": "not_run"}


def test_newer_ptx_that_assembles_to_the_cubin_is_its_own_code(arch_branch_harness):
    result = run_tests(arch_branch_harness, STEP, needs_hardware=("test_step",))

    assert (result.evidence, result.bound, result.images[0].ptx_ran) == (
        "emulated",
        True,
        "compute_80",
    )


def test_a_fault_in_foreign_ptx_fails_neither_its_test_nor_the_next(arch_branch_harness):
    result = run_tests(arch_branch_harness, TILE, CORRECT)

    assert (result.outcome, result.evidence, result.failed) == ("unchecked", "static", 0)
    assert run_tests(arch_branch_harness, TILE, arch="sm_80").outcome == "failed"


def test_a_hang_in_foreign_ptx_is_no_failure(arch_branch_harness):
    result = run_tests(arch_branch_harness, 'def test_spin(): demo.run("spin", [1.0])', timeout=15)

    assert result.crash.endswith("::test_spin, in the kernel spin")
    assert (result.outcome, result.evidence) == ("unchecked", "static")


@pytest.mark.parametrize(
    "failing_test",
    [
        WRONG,
        "def test_wrong(): assert 0",
        'def test_wrong(): demo.run("overrun", [1.0]); demo.run("step", [1.0])',
        'def test_wrong(): demo.run("step", [1.0]); demo.run("absent", [1.0])',
        'def test_wrong(): demo.run("step", [1.0]); demo.run("step", [1.0] * 2048)',
    ],
    ids=["value", "host", "earlier fault", "missing kernel", "block size"],
)
def test_a_failure_not_caused_by_foreign_ptx_is_retained(arch_branch_harness, failing_test):
    result = run_tests(arch_branch_harness, STEP, failing_test)

    assert (result.outcome, result.evidence) == ("failed", "none")
    assert get_statuses(result)["test_wrong"] == "failed"


def test_a_failure_is_retained_after_a_fault_in_foreign_ptx(arch_branch_harness):
    statuses = get_statuses(run_tests(arch_branch_harness, TILE, WRONG))

    assert (statuses["test_tile"], statuses["test_wrong"]) == ("not_run", "failed")


@pytest.mark.parametrize(
    "command",
    [RUN_STEP, f"{RUN_STEP}; false", f'{RUN_STEP}; cp passed.xml "$CUDAGATE_JUNIT"'],
    ids=["exit 0", "exit 1", "junit"],
)
def test_a_custom_command_that_runs_foreign_ptx_is_unchecked(arch_branch_harness, command):
    files = {"passed.xml": '<testsuite><testcase name="Step"/></testsuite>'}

    result = arch_branch_harness.run(command=command, files=files)

    assert (result.outcome, result.evidence) == ("unchecked", "static")


def test_an_unsupported_call_in_a_teardown_does_not_mask_the_failure(harness):
    result = harness.run(
        """
        import contextlib, demo, pytest
        @pytest.fixture
        def cleanup():
            yield
            with contextlib.suppress(RuntimeError):
                demo.run("exotic", [1.0])
        def test_wrong(cleanup): assert demo.run("add_one", [1.0]) == [3.0]
    """,
        arch="sm_80",
    )

    assert (result.outcome, get_statuses(result)["test_wrong"]) == ("failed", "failed")


@pytest.mark.parametrize(
    ("kernel", "arch", "outcome"),
    [("step", "sm_75", "unchecked"), ("exotic", "sm_80", "unsupported")],
)
def test_only_a_static_policy_accepts_an_inconclusive_job(
    cli, tmp_path, monkeypatch, kernel, arch, outcome
):
    source = """
    extern "C" __global__ void exotic(float *x, int n) { asm volatile("pmevent 1;"); x[0] += 1; }
    extern "C" __global__ void step(float *x, int n) {
    #ifdef __CUDA_ARCH__
      x[0] += __CUDA_ARCH__;
    #endif
    }
    """
    create_demo_project(tmp_path, files=build_package_files(kernels=source))
    test_source = f"import demo\ndef test_value(): assert demo.run('{kernel}', [0.0]) == [750.0]"
    write_files(tmp_path, {"tests/test_demo.py": test_source})
    monkeypatch.chdir(tmp_path)

    default_policy_run = cli("test", "--arch", arch, "--json")
    with (tmp_path / "matrix.yaml").open("a") as matrix_file:
        matrix_file.write("gate: {evidence: static}\n")
    static_policy_run = cli("test", "--arch", arch, "--json")

    (result,) = default_policy_run.json["results"]
    assert (default_policy_run.code, static_policy_run.code) == (3, 0)
    assert (result["outcome"], result["evidence"]) == (outcome, "static")
    assert "then the test failed" in result["tests"][0]["detail"]
    assert len(list((tmp_path / "results").glob("*.result.json"))) == 1
