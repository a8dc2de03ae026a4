"""Arrays, textures and surfaces give the Programming Guide's results, and misuse is reported."""

import shutil
import subprocess

import pytest

from cudagate.emulator import trace
from support.fixtures.emulator_driver import get_emulator_variables
from support.fixtures.toolchain import create_once, get_cuda_target_directory, run_nvcc
from tests.emulator.conftest import KERNELS

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

# Unless a scenario uploads other values, each texel contains its own row-major index.
EXPECTED_VALUES = {
    "address_modes": [6, 1, 4, 3, 5, 2, 9, 9],  # wrap, clamp, mirror and border
    "unnormalized_wrap": [0, 2, 3, 0, 3],
    "filter_fraction": [0, 1 / 256, 77 / 256, 1, 3],
    "filter_2d_and_3d": [1.25 + 1.5 * 4, 1.25 + 1.5 * 4 + 0.75 * 16, 15 / 2],
    "layers": [8.5, 5, 10],
    "cubemaps": [0, 5, 11, 13, 17, 20, 24 + 5],
    "mipmaps": [100, 201, 300, 125, 200, 8, 2, 0, 200],
    "gather_offset_and_half": [5, 6, 2, 1, 13, 6],
    "formats": [-3, 4, 65535, 7, 1.5, -2, 0, 1, 0.2, -1, 1],
    "linear_and_pitched_memory": [2, 0, 0, (1 + 2 + 9 + 10) / 4, 10, 32, 32, 1],
    "array_copies": [0, 10, 11, 3, 14, 15, 7, 8, 41, 42, 57, 58],
    "refused_calls": [20, 1, 1, 26, 27, 12, 21],
    "limits": [16384, 131072, 65536, 2046],
    "surface_boundary_modes": [200, 4, 7, 0, 4],
    "surface_slices": [21, 100, -100, 100],
    "surface_formats_and_reductions": [-128, 5, 81, -7],
    "references": [6, 0, 2, 1.75, 3],
    "driver_objects": [0.4, 1, 0.6, 3, 3],
    "driver_references": [1.5],
    "scaled_padding": [9],
    "unweighted_texel": [3],
    "disjoint_streams": [7],
    "fetch_before_write": [2, 3],
}


@pytest.fixture(scope="module")
def run_scenarios(tmp_path_factory):
    """Return a function that returns the values that each scenario prints, and the verdict."""

    def build_program(directory):
        flags = "-cudart", "shared", "-arch=sm_75", "-std=c++20", "-w", "-ldl"
        linker_flags = "-Xlinker", "-rpath,$ORIGIN"
        run_nvcc(KERNELS / "textures.cu", *flags, *linker_flags, "-o", directory / "program")
        shutil.copy(get_cuda_target_directory() / "lib/libcudart.so.12", directory)

    program = create_once("textures", build_program) / "program"

    def run_program(*scenarios):
        log = tmp_path_factory.mktemp("textures") / "trace"
        log.touch()
        env = get_emulator_variables(log, driver="580")
        lines = subprocess.check_output([program, *scenarios], env=env, text=True).splitlines()
        verdict = trace.compute_verdict(trace.parse_trace(log.read_text()), passed=True)
        return [list(map(float, line.split())) for line in lines], verdict

    return run_program


@pytest.mark.parametrize("scenario", EXPECTED_VALUES)
def test_a_valid_program_gives_the_expected_values_and_no_finding(run_scenarios, scenario):
    (_, values), verdict = run_scenarios("layers", scenario)  # a verdict needs a launch
    assert values == pytest.approx(EXPECTED_VALUES[scenario], rel=1e-7)
    assert verdict.outcome == "passed", verdict.reason


@pytest.mark.parametrize(
    ("scenario", "kind"),
    [
        ("uninitialized_texel", "uninitialized-read"),
        ("uninitialized_surface", "uninitialized-read"),
        ("uninitialized_row", "uninitialized-read"),
        ("summed_padding", "uninitialized-read"),
        ("copy_during_fetch", "stream-race"),
        ("surface_stream_race", "stream-race"),
        ("fetch_after_write", "data-race"),
        ("surface_race", "data-race"),
        ("surface_out_of_range", "out-of-bounds"),
        ("beyond_allocation", "out-of-bounds"),
        ("copy_out_of_range", "out-of-bounds"),
        ("surface_misaligned", "misaligned"),
        ("misaligned_memory", "misaligned"),
        ("fetch_from_freed_array", "use-after-free"),
        ("copy_to_freed_array", "invalid-handle"),
        ("destroyed_object", "invalid-handle"),
        ("destroyed_twice", "invalid-handle"),
        ("unbound_reference", "invalid-handle"),
    ],
)
def test_a_bug_is_reported_with_its_kind(run_scenarios, scenario, kind):
    _, verdict = run_scenarios(scenario)
    assert verdict.outcome == "failed"
    assert verdict.reason.startswith(kind)


@pytest.mark.parametrize(
    ("scenario", "reason"),
    [("other_geometry", "2-D layered access to a 2-D array"), ("compressed_format", "compressed")],
)
def test_an_unsupported_use_is_named_and_not_run(run_scenarios, scenario, reason):
    _, verdict = run_scenarios(scenario)
    assert verdict.outcome == "not_run"
    assert reason in verdict.reason
