"""Mutations of an external build under `cudagate capture`, with a static cudart and no PTX.

Most build a defect, and then edit the capture so that the tests would run a correct build's code.
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from cudagate.packages.device_code import read_saved_index
from qa.mutate.mutation import Mutation, MutationKind
from support.capture_tampering import edit_members, read_member, replace_twin, truncate_file
from support.fixtures.packages import make_wheel
from support.fixtures.toolchain import TRIPLET, create_once, get_cuda_tools
from support.sample_project import SampleProject, SampleProjectError

_KERNEL = """
__global__ void add_one(int *x) {
#if __CUDA_ARCH__ < 800
  *x += TURING_STEP;
#else
  *x += 1;
#endif
}
extern "C" int run(int value) {
  int *device;
  if (cudaMalloc(&device, 4)) return -1;
  cudaMemcpy(device, &value, 4, cudaMemcpyHostToDevice);
  add_one<<<1, 1>>>(device);
  cudaMemcpy(&value, device, 4, cudaMemcpyDeviceToHost);
  return value + HOST_OFFSET;
}
"""
_MODULE = "import ctypes\nrun = ctypes.CDLL(__path__[0] + '/libops.so').run\n"
_TEST = "import ops\ndef test_run(): assert ops.run(1) == 2\n"
_MATRIX = {
    "package": {"name": "ops", "version": "1.0"},
    "builder": "external",
    "formats": ["wheel"],
    "cuda": ["12.9"],
    "python": ["3.13"],
    "archs": ["sm_75", "sm_80"],
    "test": {"files": ["tests"]},
}
# TURING_STEP and HOST_OFFSET
_BUILDS = {"correct": (1, 0), "wrong-branch": (2, 0), "wrong-host-code": (1, 1)}


def generate_mutations() -> Iterator[Mutation]:
    yield _make_mutation("change nothing", "correct", kind=MutationKind.HARMLESS)
    yield _make_mutation("add 2 below sm_80", "wrong-branch", blocked_by="failed-tests")
    yield _make_mutation("remove the capture", "correct", Path.unlink)
    yield _make_mutation("truncate the capture", "correct", truncate_file)
    yield _make_mutation("keep a stale capture of a correct kernel", "wrong-branch", _copy_capture)
    yield _make_mutation(
        "keep a stale capture of correct host code", "wrong-host-code", _copy_capture
    )
    yield _make_mutation("save the correct build's sm_75 PTX", "wrong-branch", _copy_correct_ptx)
    yield _make_mutation("save the correct build's twin", "wrong-host-code", _copy_correct_twin)
    yield _make_mutation("forge the hash of that twin", "wrong-host-code", _forge_twin_hash)
    yield _make_mutation(
        "forge the link of a twin with other kernels", "wrong-branch", _forge_twin_link
    )


def _make_mutation(
    name: str,
    build: str,
    edit_capture: Callable[[Path], object] = lambda capture: None,
    *,
    kind: MutationKind = MutationKind.HARMFUL,
    blocked_by: str = "evidence",
) -> Mutation:
    def apply_mutation(project: SampleProject) -> None:
        shutil.rmtree(project.directory)
        shutil.copytree(_ensure_build(build), project.directory)
        edit_capture(_find_capture(project.directory))

    return Mutation(
        f"capture: {name}", apply_mutation, retest=True, kind=kind, blocked_by=blocked_by
    )


def _ensure_build(name: str) -> Path:
    def build_project(directory: Path) -> None:
        (directory / "tests").mkdir()
        (directory / "tests/test_ops.py").write_text(_TEST)
        (directory / "matrix.yaml").write_text(json.dumps(_MATRIX))
        (directory / "ops.cu").write_text(_KERNEL)
        tools, (step, offset) = get_cuda_tools() / "bin", _BUILDS[name]
        process = subprocess.run(
            [
                *(sys.executable, "-m", "cudagate", "capture", "--", tools / "nvcc"),
                *("-ccbin", tools / f"{TRIPLET}-g++", "-shared", "-Xcompiler=-fPIC"),
                *(f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in (75, 80)),
                *(f"-DTURING_STEP={step}", f"-DHOST_OFFSET={offset}", "ops.cu", "-o", "libops.so"),
            ],
            cwd=directory,
            capture_output=True,
            text=True,
        )
        if process.returncode:
            raise SampleProjectError(f"the captured build failed:\n{process.stderr}")
        files = {
            "ops/__init__.py": _MODULE,
            "ops/libops.so": (directory / "libops.so").read_bytes(),
        }
        make_wheel(directory / "dist", files, name="ops", tag="py3-none-manylinux_2_28_x86_64")

    return Path(create_once(f"capture-{name}", build_project))


def _find_capture(directory: Path) -> Path:
    return next(directory.glob("dist/.ptx/*.zip"))


def _read_correct_member(prefix: str) -> bytes:
    return read_member(_find_capture(_ensure_build("correct")), prefix)


def _copy_capture(capture: Path) -> None:
    shutil.copy(_find_capture(_ensure_build("correct")), capture)


def _copy_correct_ptx(capture: Path) -> None:
    edit_members(capture, "sm_75/", lambda ptx: _read_correct_member("sm_75/"))


def _copy_correct_twin(capture: Path) -> None:
    edit_members(capture, "twins/", lambda twin: _read_correct_member("twins/"))


def _forge_twin_hash(capture: Path) -> None:
    replace_twin(capture, _read_correct_member("twins/"))


def _forge_twin_link(capture: Path) -> None:
    """Also give the correct build's twin the build ID that this capture's twin has."""
    old_id, new_id = (
        bytes.fromhex(read_saved_index(path).binaries[0].link_digest)
        for path in (_find_capture(_ensure_build("correct")), capture)
    )
    replace_twin(capture, _read_correct_member("twins/").replace(old_id, new_id))
