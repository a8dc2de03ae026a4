"""The emulator as the CUDA runtime of a program compiled by nvcc."""

import shutil
import subprocess
from pathlib import Path

import pytest

from cudagate.emulator import trace
from support.fixtures.emulator_driver import get_emulator_variables, read_events
from support.fixtures.toolchain import create_once, get_cuda_target_directory, run_nvcc

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

SOURCE = Path(__file__).parent / "kernels" / "runtime_user.cu"
SCALED = "cudaSuccess 112 114 116"


@pytest.fixture(scope="module")
def program_directory():
    """The test programs and their libcudart. `vendored` links it under an auditwheel-style name."""

    def build_programs(directory):
        flags = "-cudart", "shared", "-arch=sm_75", "-Xlinker", "-rpath,$ORIGIN", "-Xcompiler=-fPIC"
        run_nvcc(*flags, SOURCE, "-o", directory / "plain")
        run_nvcc(*flags, "--default-stream=per-thread", SOURCE, "-o", directory / "per-thread")
        shutil.copy(get_cuda_target_directory() / "lib/libcudart.so.12", directory)
        # A name of the same length, so that no string table moves.
        original_soname, vendored_soname = b"libcudart.so.12\0", b"libcudart-1.s.o\0"
        (directory / "vendored").write_bytes(
            (directory / "plain").read_bytes().replace(original_soname, vendored_soname)
        )
        (directory / "vendored").chmod(0o755)
        library = (directory / "libcudart.so.12").read_bytes()
        (directory / vendored_soname[:-1].decode()).write_bytes(
            library.replace(original_soname, vendored_soname)
        )

    return create_once("runtime-user", build_programs)


@pytest.fixture
def run_scenario(program_directory, tmp_path):
    def run_program(scenario, program="plain", gpu=75, driver="580"):
        log = tmp_path / "trace"
        log.write_text("")
        env = get_emulator_variables(log, f"sm_{gpu}", driver)
        output = subprocess.check_output(
            [program_directory / program, scenario], env=env, text=True
        )
        return output, read_events(log)

    return run_program


@pytest.mark.parametrize("interface", ["chevrons", "cuda 8", "cuda 13", "extended"])
def test_each_launch_interface_runs_the_kernel(run_scenario, interface):
    output, events = run_scenario(interface)
    assert output == SCALED
    assert [(event.kind, event.kernel, event.image, event.ptx) for event in events] == [
        ("image", "", "sm_75", "compute_75"),
        ("launch", "_Z5scalePicd", "sm_75", "compute_75"),
    ]


@pytest.mark.parametrize(
    ("scenario", "expected_output"),
    [
        ("symbols", "3 11 cudaSuccess 7 14 21"),
        ("streams", "called 1 cudaSuccess 0 2 3"),
        ("properties", "7.5 65536, 75 40 64, 2 4, cudaSuccess 1 2 3"),
        ("many arrays", "cudaSuccess 1 2 3"),
        ("volume", "cudaSuccess 0 2 3"),
        ("limits", "4096 cudaSuccess 1 2 3"),
        ("empty grid", "cudaErrorInvalidConfiguration 1 2 3"),
        ("large parameters", "cudaSuccess 7 2 3"),
        ("untimed event", "cudaErrorInvalidResourceHandle 1 2 3"),
    ],
)
def test_runtime_calls_return_the_expected_values(run_scenario, scenario, expected_output):
    output, events = run_scenario(scenario)
    assert output == expected_output
    assert trace.compute_verdict(events, passed=True).outcome == "passed"


def test_a_copy_past_the_end_is_an_error_that_the_host_code_may_expect(run_scenario):
    output, events = run_scenario("copy overrun")
    assert output.split()[0] == "cudaErrorInvalidValue"
    assert {event.check for event in events if event.check} == {"out-of-bounds"}
    assert trace.compute_verdict(events, passed=True).outcome == "passed"


@pytest.mark.parametrize(
    ("scenario", "machine", "expected_output", "outcome", "reason"),
    [
        ("kernel overrun", {}, "cudaErrorIllegalAddress", "failed", "offset 12 of the 12-byte"),
        ("chevrons", {"gpu": 70}, "cudaErrorNoKernelImageForDevice", "failed", "error 209"),
        ("chevrons", {"driver": "470"}, "35", "failed", "driver 470 is too old"),
        ("large parameters", {"driver": "525"}, "cudaErrorNotSupported", "failed", "driver 530"),
        ("memory: pool", {"gpu": 52}, "cudaErrorNotSupported", "not_run", "memory pools"),
        (
            "memory: prefetch too much",
            {},
            "cudaErrorNotSupported",
            "not_run",
            "exceeds its allocation",
        ),
        (
            "external memory",
            {},
            "cudaErrorNotSupported",
            "not_run",
            "call cudaDestroyExternalMemory",
        ),
        ("cusparse", {}, "cudaSuccess", "not_run", "cusparseCreate is a call into one of NVIDIA's"),
    ],
)
def test_an_ignored_error_still_determines_the_test_outcome(
    run_scenario, scenario, machine, expected_output, outcome, reason
):
    output, events = run_scenario(scenario, **machine)
    verdict = trace.compute_verdict(events, passed=True)
    assert (output.split()[0], verdict.outcome) == (expected_output, outcome)
    assert reason in verdict.reason


@pytest.mark.parametrize(
    ("call", "machine", "error"),
    [
        *((call, {}, "cudaSuccess") for call in ("free each", "prefetch", "advise", "pool")),
        ("free pinned", {}, "cudaErrorInvalidValue"),
        ("free device as host", {}, "cudaErrorInvalidValue"),
        ("prefetch", {"gpu": 52}, "cudaErrorInvalidDevice"),
        ("advise", {"gpu": 52}, "cudaErrorInvalidDevice"),
        ("prefetch device", {}, "cudaErrorInvalidValue"),
        ("advise pinned", {}, "cudaErrorInvalidValue"),
        ("prefetch to a location", {}, "cudaSuccess"),
        ("prefetch to a location", {"driver": "530"}, "cudaErrorCallRequiresNewerDriver"),
        ("register halves", {}, "cudaSuccess"),
        ("register twice", {}, "cudaErrorHostMemoryAlreadyRegistered"),
    ],
)
def test_memory_calls_return_the_errors_documented_in_the_nvidia_header(
    run_scenario, call, machine, error
):
    output, events = run_scenario(f"memory: {call}", **machine)
    assert (output.split()[0], events) == (error, ())


def test_reading_the_error_of_an_unsupported_call_is_also_unsupported(run_scenario):
    call_event, read_event = run_scenario("external memory")[1]
    assert (call_event.kind, read_event.kind) == ("unsupported", "unsupported")
    assert "read the error of an earlier unsupported call" in read_event.message


@pytest.mark.parametrize("program", ["vendored", "per-thread"])
def test_the_emulator_supports_a_renamed_runtime_and_per_thread_streams(run_scenario, program):
    assert run_scenario("chevrons", program)[0] == SCALED
