"""The custom toolkit route, with NVIDIA's real nvcc 11.8 as packaged by Debian."""

import json
import shutil

import pytest

from cudagate.binary.records import ImageKind
from cudagate.builder.toolchain.setup import SHIM_WHEEL_SIZES
from cudagate.packages.device_code import get_saved_ptx_path, read_saved_ptx
from cudagate.packages.reader import read_artifact
from cudagate.repositories.pypi.download import get_unpacked_wheel
from support.fixtures.built_project import get_conda_artifact
from support.fixtures.debian import extract_debs

pytestmark = [pytest.mark.slow, pytest.mark.toolchain, pytest.mark.network]

PROFILE = """\
TOP = $(_HERE_)/..
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
PATH += $(_HERE_):
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib64"
"""


@pytest.fixture
def toolkit(tmp_path):
    """A toolkit in NVIDIA's layout, built from Debian's nvcc and the header and runtime wheels."""
    debian_prefix = extract_debs("bookworm", "nvidia-cuda-toolkit") / "usr"
    private_directory, root = debian_prefix / "lib/nvidia-cuda-toolkit", tmp_path / "cuda-11.8"
    compiler_directory, runtime_directory = (
        get_unpacked_wheel(wheel) / "nvidia" for wheel in SHIM_WHEEL_SIZES
    )
    shutil.copytree(runtime_directory / "cuda_runtime/include", root / "include")
    shutil.copytree(compiler_directory / "cuda_nvcc/include", root / "include", dirs_exist_ok=True)
    shutil.copytree(runtime_directory / "cuda_runtime/lib", root / "lib64")
    (root / "lib64/libcudart.so").symlink_to("libcudart.so.11.0")
    shutil.copytree(private_directory / "libdevice", root / "nvvm/libdevice")
    shutil.copytree(private_directory / "bin/crt", root / "bin/crt")
    shutil.copy(private_directory / "bin/nvcc", root / "bin")
    (root / "bin/nvcc.profile").write_text(PROFILE)
    (root / "bin/cicc").symlink_to(private_directory / "bin/cicc")
    for name in ("cudafe++", "ptxas", "nvlink", "fatbinary"):
        (root / "bin" / name).symlink_to(debian_prefix / "bin" / name)
    return root


def test_nvcc_11_8_builds_kepler_and_turing_cubins_and_passes_the_gate(project, toolkit, cli):
    project.edit("cuda: [10.2]\ncudnn: [7.6]", "cuda: [11.8]")
    project.edit("sm_37, sm_50, sm_52, sm_60, sm_61, sm_70, ", "")
    project.edit("requirements:\n  run: [numpy]\n", "")
    project.edit('test:\n  needs_hardware: ["*test_conv*"]\n', "gate: {evidence: static}\n")
    project.edit("source: ops_src", "source: ops_src\n  needs_python: false")
    shutil.rmtree(project.directory / "ops_src/tests")
    (project.directory / "ops_src/a.cu").write_text(
        "__global__ void fill(float *a) { *a = expf(*a); }\n"
        'extern "C" void run(float *a) { fill<<<1, 1>>>(a); }\n'
    )
    command = (
        '"$NVCC" $NVCC_GENCODE -shared -cudart shared --cudadevrt none -Xcompiler -fPIC a.cu '
        '-o "$PREFIX/lib/libfill.so"'
    )
    settings = {"toolkits": {"11.8": {"path": str(toolkit)}}, "build": {"command": command}}
    project.add("\n".join(f"{key}: {json.dumps(value)}" for key, value in settings.items()))
    project.add("builder: rattler-build")

    run = project.run("run", "--json")

    assert (run.code, run.json["verdict"]) == (0, "pass"), run.err
    inventory = read_artifact(get_conda_artifact(project.directory))
    manifest = inventory.manifest
    assert (manifest.route, manifest.toolchain["nvcc"]) == ("nvcc", "11.8.89")
    assert manifest.toolchain["gcc"].startswith("11.")
    (binary,) = inventory.device_binaries
    images = [image for fatbin in binary.fatbins for image in fatbin.images if image.kernels]
    cubins = {
        (image.arch.sm, str(image.toolkit)) for image in images if image.kind is ImageKind.CUBIN
    }
    assert cubins == {("sm_35", "11.8"), ("sm_75", "11.8")}
    saved_ptx = read_saved_ptx(get_saved_ptx_path(get_conda_artifact(project.directory)))
    assert sorted(name.partition("/")[0] for name in saved_ptx.modules) == ["sm_35", "sm_75"]
    machine_options = ("--gpu", "k40m", "--driver", "470")
    pin_run = cli("pin", "gate-ops", "--ledger", project.directory / "release", *machine_options)
    assert "native cubins" in pin_run.out and "you must provide libcudart.so.11.0" in pin_run.out
