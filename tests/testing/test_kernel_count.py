"""Which kernels `gate.kernels: all` requires a test to launch."""

import pytest

from cudagate.analysis.target import DeclaredTarget
from cudagate.checks.runner import analyze_artifact
from cudagate.cuda.arch import Arch
from cudagate.emulator.trace import EventKind, TraceEvent
from cudagate.packages.reader import read_artifacts
from cudagate.testing.evaluate_job import select_library_evidence
from cudagate.testing.kernel_coverage import count_kernels
from cudagate.testing.targets import ArtifactUnderTest
from support.fixtures.cuda_stacks import make_call_source
from support.fixtures.device_code import build_library, make_cubin, make_fatbin
from support.fixtures.packages import make_wheel

KERNEL_NAMES = ("gradient", "scale", "shift")
HOST_NAMES = 'const char *names[] = {"scale", "shift"};\n'
REGISTERS = make_call_source("__cudaRegisterFunction")


def create_target(wheel):
    (inventory,) = read_artifacts([wheel])
    declared_target = DeclaredTarget(archs=(Arch(80),))
    return ArtifactUnderTest(
        path=wheel,
        inventory=inventory,
        declared_target=declared_target,
        analysis=analyze_artifact(inventory, declared_target),
        min_drivers={},
        python_specs=(),
        virtual_packages={},
    )


def get_required_kernels(directory, files):
    return count_kernels(create_target(make_wheel(directory, files)), Arch(80), ()).never_launched


@pytest.mark.parametrize(("requirement", "expected_count"), [("numpy", 1), ("triton", 0)])
def test_library_calls_do_not_count_for_a_package_that_compiles_kernels(
    tmp_path, requirement, expected_count
):
    target = create_target(make_wheel(tmp_path, {"demo/__init__.py": b""}, requires=[requirement]))
    events = [TraceEvent(kind=EventKind.LIBRARY, message="cublasSgemm_v2")]
    assert len(select_library_evidence(target, events)) == expected_count


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("source", "sibling_source", "expected"),
    [
        (REGISTERS, "", ("scale", "shift")),
        (REGISTERS, make_call_source("cuModuleGetFunction"), KERNEL_NAMES),
        (REGISTERS + make_call_source("cuLibraryGetKernel"), "", KERNEL_NAMES),
        ('const char *symbol = "cuModuleGetFunction";', "", KERNEL_NAMES),
        ("", "", KERNEL_NAMES),
    ],
    ids=["runtime only", "sibling library", "imported", "dlsym", "ctypes"],
)
def test_all_kernels_count_where_a_name_can_be_looked_up(
    tmp_path, source, sibling_source, expected
):
    files = {
        "demo/libops.so": build_library(
            make_fatbin(make_cubin("sm_80", KERNEL_NAMES)), source=HOST_NAMES + source
        ),
        "demo/libloader.so": build_library(source=sibling_source),
    }
    assert get_required_kernels(tmp_path, files) == expected


def test_all_kernels_of_a_device_code_file_count(tmp_path):
    files = {"demo/ops.fatbin": make_fatbin(make_cubin("sm_80", KERNEL_NAMES))}
    assert get_required_kernels(tmp_path, files) == KERNEL_NAMES
