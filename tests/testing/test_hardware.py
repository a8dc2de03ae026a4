"""The hardware path, with a mock libcuda that lists GPUs and runs nothing.

A patched copy of the probe accepts /dev/null as NVIDIA's device node, so that the mock is detected
as real hardware.
"""

import shutil
from dataclasses import replace

import pytest

from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version
from cudagate.matrix.model import RunnerSettings
from cudagate.testing import gpus
from cudagate.testing.evaluate_job import NO_LAUNCH_REASON
from cudagate.testing.results import ImageUse
from cudagate.testing.run import create_runners, select_runner
from cudagate.util.subprocesses import ProcessLauncher
from support.fixtures.device_code import build_library, make_cubin, make_fatbin
from support.fixtures.emulator_driver import get_emulator, get_emulator_variables

pytestmark = [pytest.mark.network, pytest.mark.toolchain, pytest.mark.slow]

DRIVER = """
#include <stdlib.h>
#include <string.h>
static const int archs[] = {ARCHS};
static const char *visible(void) { return getenv("CUDA_VISIBLE_DEVICES"); }
int cuInit(int flags) { INIT; }
int cuDriverGetVersion(int *version) { *version = 12090; return 0; }
int cuDeviceGetCount(int *n) { *n = visible() ? 1 : sizeof archs / sizeof *archs; return 0; }
int cuDeviceGet(int *device, int at) { *device = visible() ? atoi(visible()) : at; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Mock GPU"); return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = which == 75 ? archs[device] / 10 : archs[device] % 10;
    return 0;
}
"""
ON_GPU = {
    "tests/test_demo.py": """
        import ctypes, demo, os
        def test_op():
            driver = ctypes.CDLL("libcuda.so.1")
            assert driver.cuInit(0) == 0
            if hasattr(driver, "cuLaunchKernel"):  # the mock has none
                demo.run("add_one", [1.0])
            print("on device {}, {}".format(*map(os.getenv, ASSIGNING)))
        ASSIGNING = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
        def test_conv():
            assert "CUDA_FORCE_PTX_JIT" not in os.environ
    """
}
GPU_RUNNER = RunnerSettings(kind="github", name="box", archs=(Arch(75), Arch(80)))


@pytest.fixture
def install_driver(tmp_path, monkeypatch):
    def install_mock_driver(archs, release="575.57.08", init="return 0"):
        directory = tmp_path / "driver"
        directory.mkdir()
        source = DRIVER.replace("ARCHS", archs).replace("INIT", init)
        (directory / f"libcuda.so.{release}").write_bytes(
            build_library(source=source, soname="libcuda.so.1")
        )
        (directory / "libcuda.so.1").symlink_to(f"libcuda.so.{release}")
        (directory / "libneighbour.so").write_bytes(build_library())
        monkeypatch.setenv("LD_LIBRARY_PATH", str(directory))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install_mock_driver


def patch_probe(probe):
    probe.write_text(probe.read_text().replace("/dev/(nvidia|", "/dev/(null|"))


def run_on_gpu_runner(harness, **options):
    patch_probe(harness.bundle.directory / "agent/cudagate_probe.py")
    options = {"files": ON_GPU, "needs_hardware": ("test_conv",), "arch": "sm_80"} | options
    return harness.run(runner=GPU_RUNNER, **options)


@pytest.fixture
def patched_local_probe(tmp_path, monkeypatch):
    shutil.copy(gpus._PROBE_SCRIPT, tmp_path / "probe.py")
    patch_probe(tmp_path / "probe.py")
    monkeypatch.setattr(gpus, "_PROBE_SCRIPT", tmp_path / "probe.py")


def test_the_matching_gpu_runs_every_test_and_then_again_with_jit(
    each_format_harness, install_driver
):
    install_driver("75, 80")
    result = run_on_gpu_runner(each_format_harness, command="python -m pytest -s")
    assert (result.evidence, result.passed, result.not_run) == ("hardware", 2, 0), result.reason
    assert (result.gpu.name, str(result.gpu.driver)) == ("Mock GPU", "575.57.08")
    assert result.images == (ImageUse(selected="sm_80", observed=False),)
    assert [case.status for case in result.jit_tests] == ["passed", "not_run"]
    assert result.log.count("on device 1") == 2
    assert result.kernels.never_launched == ("exotic", "overrun")


def test_a_driver_that_loads_a_second_libcuda_as_in_wsl(harness, install_driver, tmp_path):
    install_driver("80")
    inner_library = tmp_path / "store" / "libcuda.so.1.1"
    inner_library.parent.mkdir()
    inner_library.write_bytes(build_library(source="int proper;"))
    source = DRIVER.replace("ARCHS", "80").replace("INIT", "return 0") + "void *dlopen();"
    source += f'__attribute__((constructor)) static void load() {{ dlopen("{inner_library}", 2); }}'
    (tmp_path / "driver/libcuda.so.1").write_bytes(
        build_library(source=source, soname="libcuda.so.1")
    )
    result = run_on_gpu_runner(harness)
    assert (result.evidence, result.passed) == ("hardware", 2), result.reason


def test_a_failure_under_jit_alone_fails(harness, install_driver):
    install_driver("80")
    result = run_on_gpu_runner(harness, needs_hardware=())
    assert (result.evidence, result.passed, result.failed) == ("none", 2, 1)
    assert result.reason.startswith("with PTX JIT forced, 1 test failed")


@pytest.mark.parametrize(
    ("arch", "release", "expected_value"),
    [("75", "575.57.08", "sm_75"), ("80", "535.54.03", "575.51.03")],
)
def test_jit_is_not_forced_where_it_cannot_work(
    harness, install_driver, arch, release, expected_value
):
    install_driver(arch, release)
    result = run_on_gpu_runner(harness, arch=arch)
    (note,) = result.notes
    assert (result.evidence, result.jit_tests) == ("hardware", ())
    assert "JIT" in note and expected_value in note


def test_a_gpu_with_an_undeclared_arch_produces_no_evidence(harness, install_driver):
    install_driver("86")
    result = run_on_gpu_runner(harness)
    assert (result.outcome, result.evidence, result.gpu.arch) == ("unchecked", "none", Arch(86))
    assert "sm_80" in result.reason and "Mock GPU (sm_86)" in result.reason


@pytest.mark.parametrize(
    ("driver", "expected_reason"),
    [
        ({"release": "470.57.02"}, "525.60.13, but found 470.57.02"),
        ({"init": "return 803"}, "cuInit returned error 803"),
        ({"init": "abort()"}, "crashed"),
    ],
)
def test_an_old_or_broken_driver_falls_back_to_the_emulator(
    harness, install_driver, driver, expected_reason
):
    install_driver("80", **driver)
    result = run_on_gpu_runner(harness, files={})
    assert result.evidence == "emulated"
    assert expected_reason in result.notes[0]


def test_tests_that_pass_without_the_gpu_driver_produce_no_evidence(harness, install_driver):
    install_driver("80")
    test = """
        import ctypes, pytest
        def test_on_cpu():
            with pytest.raises(OSError):
                ctypes.CDLL("libneighbour.so")
    """
    result = run_on_gpu_runner(harness, files={"tests/test_demo.py": test})
    assert (result.evidence, result.passed) == ("none", 1)
    assert "never loaded the GPU's driver" in result.reason


def test_tests_that_launch_no_kernel_produce_no_evidence(each_format_harness, install_driver):
    install_driver("80")
    test = "import ctypes\ndef test_import(): ctypes.CDLL('libcuda.so.1').cuInit(0)"
    result = run_on_gpu_runner(each_format_harness, files={"tests/test_demo.py": test})
    assert (result.evidence, result.passed) == ("none", 1)
    assert result.reason == NO_LAUNCH_REASON


def test_an_empty_kernel_body_fails_tests_that_a_gpu_passes(empty_kernel_harness, install_driver):
    install_driver("75")
    result = run_on_gpu_runner(empty_kernel_harness, arch="sm_75")
    assert (result.outcome, result.passed, result.on_hardware) == ("failed", 2, True)
    assert "empty-kernel: add_one" in result.reason


def test_a_changed_cubin_fails_tests_that_a_gpu_passes(harness, install_driver):
    install_driver("80")
    (shipped_fatbin,) = harness.bundle.cubin_verification.fatbins
    errors = {
        shipped_fatbin.get_cubin_key(index): "it was changed"
        for index in range(len(shipped_fatbin.fatbin.images))
    }
    result = run_on_gpu_runner(
        harness, cubin_verification=replace(harness.bundle.cubin_verification, errors=errors)
    )
    assert (result.evidence, result.passed, result.on_hardware) == ("none", 2, True)
    assert result.reason.endswith("it was changed")


def test_a_kernel_that_is_missing_fails_tests_that_a_gpu_passes(harness, install_driver):
    install_driver("80")
    fallback_test_source = """
        import demo
        def test_falls_back():
            try:
                demo.run("add_two", [1.0])
            except (RuntimeError, AttributeError):
                pass
    """
    result = run_on_gpu_runner(harness, tests=fallback_test_source)
    assert (result.outcome, result.on_hardware) == ("failed", True)
    assert "kernel is missing" in result.reason


# Simulates a static cudart: the emulator cannot run it, and a launch fails if no kernel loads.
STATIC_RUNTIME = """
    import ctypes, os
    def test_it():
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuInit(0)
        if hasattr(driver, "cuGetExportTable"):
            assert driver.cuGetExportTable(None, None) == 0
        assert not (LAUNCHES and "CUDA_DISABLE_PTX_JIT" in os.environ)
"""


@pytest.mark.parametrize(("launches_kernel", "evidence"), [(False, "none"), (True, "hardware")])
def test_runtime_initialization_does_not_count_as_a_launch(
    harness, install_driver, launches_kernel, evidence
):
    install_driver("80")
    test = STATIC_RUNTIME.replace("LAUNCHES", str(launches_kernel))
    result = run_on_gpu_runner(harness, files={"tests/test_demo.py": test})
    assert (result.evidence, result.kernels) == (evidence, None), result.reason


@pytest.mark.parametrize(
    ("loads_dependency", "error", "evidence"),
    [
        (True, "no kernel image is available", "hardware"),
        (False, "no kernel image is available", "none"),
        (True, "wrong values", "none"),
    ],
)
def test_a_forced_jit_failure_in_a_dependency_does_not_fail_the_artifact(
    each_format_harness, install_driver, tmp_path, loads_dependency, error, evidence
):
    install_driver("80")
    (tmp_path / "libtorch_cuda.so").write_bytes(
        build_library(make_fatbin(make_cubin(Arch(80), "theirs")))
    )
    test = f"""
        import ctypes, os
        def test_with_torch():
            {loads_dependency} and ctypes.CDLL("{tmp_path}/libtorch_cuda.so")
            if "CUDA_FORCE_PTX_JIT" in os.environ:
                raise RuntimeError("{error}")
    """
    result = run_on_gpu_runner(each_format_harness, tests=test)
    assert result.evidence == evidence, result.reason
    assert ("also forces libtorch_cuda.so" in str(result.notes)) == (evidence == "hardware")


def test_a_slurm_assigned_gpu_is_indexed_in_pci_bus_order(harness, install_driver, monkeypatch):
    install_driver("75, 80")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    assert "on device 1, PCI_BUS_ID" in run_on_gpu_runner(harness, command="pytest -s").log


def test_tests_that_load_another_libcuda_produce_no_evidence(harness, install_driver):
    install_driver("80")
    other_libcuda = get_emulator().library_directory / "libcuda.so.1"
    result = run_on_gpu_runner(
        harness, command=f"python -c 'import ctypes; ctypes.CDLL(\"{other_libcuda}\")'"
    )
    assert result.evidence == "none"
    assert result.reason.endswith(f"{other_libcuda}, not the GPU's driver")


def test_a_libcuda_with_no_kernel_driver_is_not_hardware(harness, install_driver):
    install_driver("80")
    assert [(gpu.arch, gpu.real) for gpu in gpus.detect_local_gpus()] == [(Arch(80), False)]
    assert harness.run(runner=GPU_RUNNER, arch="sm_80").evidence == "emulated"


def test_the_emulator_is_never_detected_as_hardware(
    harness, tmp_path, monkeypatch, patched_local_probe
):
    for name, value in get_emulator_variables(tmp_path / "trace", "sm_80", "575.57.08").items():
        monkeypatch.setenv(name, value)
    assert [(gpu.arch, gpu.real) for gpu in gpus.detect_local_gpus()] == [(Arch(80), False)]
    assert run_on_gpu_runner(harness, files={}).evidence == "emulated"


def test_the_local_runner_is_selected_for_its_detected_archs(
    tmp_path, install_driver, patched_local_probe
):
    install_driver("80", "535.54.03")
    runners = create_runners((), ProcessLauncher(tmp_path))

    def select_runner_name(arch, minimum_driver):
        return select_runner(runners, Arch(arch), Version.parse(minimum_driver)).name

    assert [
        select_runner_name(80, "525.60"),
        select_runner_name(80, "575.51"),
        select_runner_name(75, "525.60"),
    ] == [
        "local",
        "emulated",
        "emulated",
    ]
