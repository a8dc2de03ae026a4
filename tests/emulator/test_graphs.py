"""Graphs, stream capture, pools, virtual memory and peers, with the cases of kernels/graphs.cu."""

import re
from pathlib import Path

import pytest

import cudagate
from support.fixtures.emulator_driver import get_emulator
from support.fixtures.toolchain import create_once, get_cuda_target_directory, run_nvcc

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

SOURCE = Path(__file__).parent / "kernels/graphs.cu"
SOUND_CASES = """
    every_node_type queries_and_clones updates user_object conditional_loop relaxed_capture
    pool_attributes stream_attributes shared_pool
"""
STREAM_RACES = """
    missing_edge wide_graph fork_and_join graph_beside_stream free_in_other_stream
    use_before_allocation
"""
INVALID_HANDLES = "destroyed_graph destroyed_exec unfreed_graph_allocation stream_of_other_device"
EXPECTED_CHECKS = {
    **dict.fromkeys(STREAM_RACES.split(), "stream-race"),
    **dict.fromkeys(INVALID_HANDLES.split(), "invalid-handle"),
    **dict.fromkeys(["peer_access", "pool_access", "virtual_memory"], "out-of-bounds"),
    "graph_allocation": "use-after-free",
}
CAPTURE_ERRORS = """
    synchronize_stream synchronize_device allocate_in_other_thread legacy_stream
    query_captured_event wait_for_outside_event merge_captures end_in_other_stream unjoined_stream
"""


@pytest.fixture(scope="module")
def run_case():
    def build_program(directory):
        library_directory = get_cuda_target_directory() / "lib"
        flags = "-arch=compute_75", "-cudart=shared", "-Xlinker", f"-rpath,{library_directory}"
        driver_path = get_emulator().library_directory / "libcuda.so"
        run_nvcc(*flags, SOURCE, driver_path, "-lpthread", "-o", directory / "graphs")

    program = create_once("emulator-graphs", build_program) / "graphs"

    def emulate_case(name, *, is_faulty=False):
        command = [program, name, str(int(is_faulty))]
        return cudagate.emulate(command, arch="sm_75", device_count=2).runs[0]

    return emulate_case


@pytest.mark.parametrize("name", SOUND_CASES.split())
def test_a_sound_program_gets_its_results(run_case, name):
    run = run_case(name)
    assert (run.exit_code, run.errors, run.unsupported) == (0, (), ())


@pytest.mark.parametrize(("name", "check"), EXPECTED_CHECKS.items())
def test_only_the_faulty_variant_is_reported_and_both_get_their_results(run_case, name, check):
    sound, faulty = run_case(name), run_case(name, is_faulty=True)
    assert (sound.exit_code, sound.errors, sound.unsupported) == (0, (), ())
    assert (faulty.exit_code, {error.kind for error in faulty.errors}) == (0, {check})


@pytest.mark.parametrize("name", CAPTURE_ERRORS.split())
def test_a_call_that_a_capture_forbids_returns_its_error_and_is_reported_once(run_case, name):
    run = run_case(name)
    assert (run.exit_code, [error.kind for error in run.errors]) == (0, ["invalid-handle"])


def test_a_missing_edge_names_both_nodes(run_case):
    error = run_case("missing_edge", is_faulty=True).errors[0]
    assert re.search(r"kernel add\S* .*in graph node 3 writes .* in graph node 1 ", error.message)


def test_an_access_without_peer_access_names_both_devices(run_case):
    (error,) = run_case("peer_access", is_faulty=True).errors
    assert "on device 0, which device 1 has no access to" in error.message
