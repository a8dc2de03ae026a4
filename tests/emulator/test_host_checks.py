"""Stream races, handles and launch limits, with the cases of kernels/host.cu."""

import re
import signal
from pathlib import Path

import pytest

import cudagate
from support.fixtures.toolchain import (
    create_once,
    get_cuda_target_directory,
    run_cuobjdump,
    run_nvcc,
)

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

SOURCE = Path(__file__).parent / "kernels/host.cu"
STREAM_RACES = """
    event_between_streams interleaved_bytes adjacent_memset write_after_two_reads legacy_stream
    per_thread_stream atomics_after_memset flag_between_kernels many_streams pageable_destination
    reused_source managed_result system_call_on_neighbor polled_flag host_function
    program_signal_handler
"""
EXPECTED_CHECKS = {
    **dict.fromkeys(STREAM_RACES.split(), "stream-race"),
    **dict.fromkeys(["destroyed_stream", "destroyed_event"], "invalid-handle"),
    **dict.fromkeys(["register_limit", "launch_bounds"], "launch-resources"),
}
CUBIN_ARCHS = ("sm_75", "sm_90")


@pytest.fixture(scope="module")
def program():
    def build_program(directory):
        rpath = f"-rpath,{get_cuda_target_directory() / 'lib'}"
        code = f"-code={','.join(CUBIN_ARCHS)},compute_75"
        flags = "-arch=compute_75", code, "-cudart=shared", "-Xlinker", rpath
        run_nvcc(*flags, SOURCE, "-o", directory / "host")

    return create_once("emulator-host", build_program) / "host"


@pytest.fixture
def run_case(program):
    def emulate_case(name, *, is_faulty=False, arch="sm_75", **options):
        return cudagate.emulate([program, name, str(int(is_faulty))], arch=arch, **options).runs[0]

    return emulate_case


@pytest.mark.parametrize(("name", "check"), EXPECTED_CHECKS.items())
def test_only_the_faulty_variant_is_reported_and_both_get_their_results(run_case, name, check):
    sound, faulty = run_case(name), run_case(name, is_faulty=True)
    assert (sound.exit_code, sound.errors, sound.unsupported) == (0, (), ())
    assert (faulty.exit_code, {error.kind for error in faulty.errors}) == (0, {check})


def test_a_stream_race_names_both_operations_and_the_first_byte(run_case):
    (error,) = run_case("adjacent_memset", is_faulty=True, skip_check="data-race").errors
    assert error.kernel == "fill(int*)"
    assert re.match(
        r"the memset in stream 2 writes offset 4095 of the 8192-byte device allocation at \w+ "
        r"while kernel fill\(int\*\) in stream 1 may still write it",
        error.message,
    )


def test_a_skipped_check_reports_nothing(run_case):
    run = run_case("managed_result", is_faulty=True, skip_check="stream-race")
    assert (run.exit_code, run.errors) == (0, ())


def test_a_device_pointer_on_the_host_is_reported_and_still_crashes(run_case):
    run = run_case("device_pointer", is_faulty=True)
    assert run.exit_code == 128 + signal.SIGSEGV
    assert [error.kind for error in run.errors] == ["out-of-bounds"]


@pytest.mark.parametrize("arch", CUBIN_ARCHS)
def test_attributes_match_cuobjdump_and_occupancy_matches_the_toolkit(
    run_case, program, capfd, arch
):
    usage, expected_lines = run_cuobjdump("--dump-resource-usage", "-arch", arch, program), []
    for kernel, shared_size in (("bounded", 12000), ("mix", 0)):
        match = re.search(rf"{kernel}\w+:\s+REG:(\d+) STACK:(\d+)", usage)
        expected_lines.append(f"{match[1]} {shared_size} {match[2]} 0")
    run_case("resources", arch=arch)
    assert capfd.readouterr().out.splitlines() == expected_lines


def test_the_register_limit_is_not_checked_if_the_gpu_gets_ptx(run_case):
    run = run_case("large_block", arch="sm_80")
    assert not run.errors
    (note,) = run.notes
    assert "mix(int*, int): the register limit is not checked" in note
