"""Real builds, by conda-build and rattler-build."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from rattler.package_streaming import extract

from cudagate.builder.environments import LockResolver
from cudagate.builder.lock import Lock
from cudagate.repositories.conda.package_cache import ensure_package_unpacked
from support import defects
from support.fixtures.built_project import CELL, get_built_project, get_conda_artifact
from support.fixtures.toolchain import get_cuda_tools, run_cuobjdump
from support.sample_project import SampleProject

pytestmark = [pytest.mark.slow, pytest.mark.toolchain, pytest.mark.network]

ARCHS = "sm_35, sm_37, sm_50, sm_52, sm_60, sm_61, sm_70, sm_75"


class UnpackedPackage:
    def __init__(self, project, directory):
        extract(get_conda_artifact(project), directory)
        self.directory = directory
        self.index = json.loads((directory / "info/index.json").read_text())
        self.manifest = json.loads((directory / "share/cudagate/gate-ops.json").read_text())

    def list_cubins(self):
        (library,) = self.directory.rglob("_native*.so")
        (self.directory / "cubins").mkdir()
        run_cuobjdump("--extract-elf", "all", library, cwd=self.directory / "cubins")
        return {path.name: path.read_bytes() for path in (self.directory / "cubins").iterdir()}

    def dump_ptx(self):
        return run_cuobjdump("--dump-ptx", *self.directory.rglob("_native*.so"))


def set_build_command(project, command, **env):
    """Configure `project` to run only `command`, with rattler-build, the faster builder."""
    project.add(f"builder: rattler-build\nbuild: {json.dumps({'command': command, 'env': env})}")


def test_the_package_has_every_image_exact_pins_and_a_correct_manifest(tmp_path):
    package = UnpackedPackage(get_built_project(), tmp_path / "package")
    archs = sorted(name.split(".")[-2] for name in package.list_cubins())
    assert archs == sorted(ARCHS.split(", ") * 3)
    assert package.dump_ptx().count(".version 6.5\n.target sm_75") == 3
    assert {"cudatoolkit 10.2.*", "cudnn 7.6.*"} <= set(package.index["depends"])
    assert package.index["constrains"] == ["__cuda >=11.0"]
    manifest = package.manifest
    assert (manifest["cell"], manifest["cudnn_header"]) == (CELL, "7.6.5")
    assert manifest["archs"] == ARCHS.split(", ")
    assert manifest["toolchain"].items() >= {("nvrtc", "10.2"), ("ptxas", "11.8.89")}
    assert manifest["toolchain"]["gcc"].startswith("13.")


def test_rattler_build_produces_the_same_images_and_run_requirements(
    project, tmp_path, special_characters
):
    command = f'{defects.INSTALL_COMMAND}\nprintenv TEXT > "$PREFIX/text"\nls -A > "$PREFIX/seen"'
    set_build_command(project, command, TEXT=special_characters)
    for path in (project.directory / "ops_src").iterdir():
        path.rename(project.directory / path.name)
    project.edit("source: ops_src", f"source: .\n  summary: {json.dumps(special_characters)}")
    for name in ("dist", "release", ".git"):
        (project.directory / name).mkdir()
        (project.directory / name / "file").touch()
    project.build()

    rattler_package, conda_package = (
        UnpackedPackage(project.directory, tmp_path / "a"),
        UnpackedPackage(get_built_project(), tmp_path / "b"),
    )
    assert (
        rattler_package.list_cubins() == conda_package.list_cubins()
        and rattler_package.dump_ptx() == conda_package.dump_ptx()
    )
    for key in ("depends", "constrains"):
        assert sorted(rattler_package.index[key]) == sorted(conda_package.index[key])
    assert (rattler_package.directory / "text").read_text() == special_characters + "\n"
    assert (
        json.loads((rattler_package.directory / "info/about.json").read_text())["summary"]
        == special_characters
    )
    assert not {"dist", "release", ".git"} & set(
        (rattler_package.directory / "seen").read_text().split()
    )
    assert project.build()[CELL]["status"] == "unchanged"


def test_a_broken_build_is_blocked_with_library_kernel_and_gpus_reported(
    project, cli, special_characters
):
    """The build omits sm_35 from every fatbin, and sm_61 from a stale one."""
    project.edit(ARCHS, "sm_35, sm_61, sm_75")
    project.edit("source: ops_src", f"source: ops_src\n  summary: {json.dumps(special_characters)}")
    command = 'export NVCC_GENCODE="${NVCC_GENCODE/-gencode arch=compute_35,code=sm_35}"'
    command += defects.reuse_stale_object(SampleProject(project.directory))
    project.add(f"build: {json.dumps({'command': command})}")
    project.build()
    run = cli("verify", "--matrix", project.matrix, "--json", get_conda_artifact(project.directory))
    assert run.code == 1
    findings = run.json["artifacts"][0]["findings"]
    errors = [finding for finding in findings if finding["severity"] == "error"]
    for check, expected_terms in {
        "arch-coverage": ["sm_35", "K40", "sum_tensors"],
        "kernel-coverage": ["sm_61", "GTX 1080", "sum_tensors"],
    }.items():
        (finding,) = [error for error in errors if error["check"] == check]
        assert "gate_ops/_native" in finding["binary"]
        assert [term for term in expected_terms if term not in json.dumps(finding)] == []
    assert project.run("gate").code == 1


@pytest.mark.parametrize(
    "is_custom", [False, True], ids=["from the channel", "from a named directory"]
)
def test_a_real_nvcc_builds_the_same_device_code_twice(
    project, tmp_path, monkeypatch, cli, is_custom
):
    if is_custom:
        (tmp_path / "my cuda").symlink_to(get_cuda_tools())
        monkeypatch.setenv("CUDAGATE_CUDA_12_9", str(tmp_path / "my cuda"))
    project.edit("cuda: [10.2]\ncudnn: [7.6]", "cuda: [12.9]")
    project.edit(ARCHS, "sm_75")
    project.edit("requirements:\n  run: [numpy]\n", "")
    project.edit("source: ops_src", "source: ops_src\n  needs_python: false")
    (project.directory / "ops_src/a.cu").write_text(
        "namespace { __global__ void fill(int *a) { *a = 1; } }\n"
        'extern "C" void run(int *a) { fill<<<1, 1>>>(a); }\n'
    )
    set_build_command(
        project,
        'test -f "$CUDA_HOME/include/cuda.h"\n'
        'test -f "$CUDA_HOME/include/crt/host_config.h" -a -f "$CUDA_HOME/lib64/libcudart.so"\n'
        'nvcc --version && "$CUDA_HOME/bin/nvcc" $NVCC_GENCODE '
        "-shared -cudart shared -Xcompiler -fPIC a.cu "
        '-o "$PREFIX/lib/_native.so"',
    )
    packages = []
    for name in ("a", "b"):
        project.build("--force")
        packages.append(UnpackedPackage(project.directory, tmp_path / name))
    first_package, second_package = packages
    assert (
        first_package.dump_ptx() == second_package.dump_ptx() and "fill" in first_package.dump_ptx()
    )
    assert first_package.manifest["toolchain"]["nvcc"].startswith("12.9.")
    assert not any(spec.startswith("python") for spec in first_package.index.get("depends", ()))
    assert ("libcudart.so.12" in first_package.manifest["provided"]) == is_custom
    assert (
        any(spec.startswith("cuda-") for spec in first_package.index.get("depends", ()))
        != is_custom
    )
    run = cli("verify", "--matrix", project.matrix, get_conda_artifact(project.directory))
    assert run.code == 0, run.out


def test_a_build_with_custom_cuda_10_directories_passes_the_gate(project, tmp_path):
    plan = project.plan
    lock = Lock.from_file(project.directory / "matrix.lock")
    for package in LockResolver(lock, plan.matrix).resolve_packages(plan.cells[0]).host:
        if package.name in ("cudatoolkit", "cudnn"):
            (project.directory / f"my {package.name}").symlink_to(ensure_package_unpacked(package))
    project.edit(ARCHS, "sm_61")
    project.add("toolkits: {10.2: {route: nvcc, path: my cudatoolkit, cudnn_path: my cudnn}}")
    assert "route` to nvrtc" in project.build(code=2)[CELL]["fix"]
    project.edit("route: nvcc", "route: nvrtc")
    set_build_command(project, defects.INSTALL_COMMAND)
    project.build()

    package = UnpackedPackage(project.directory, tmp_path / "package")
    assert not [spec for spec in package.index["depends"] if spec.startswith("cud")]
    assert {"libcudart.so.10.2", "libcudnn.so.7"} <= set(package.manifest["provided"])
    for command in ("test", "gate"):
        run = project.run(command)
        assert run.code == 0, run.out + run.err


def create_cudnn_directory(root, version):
    (root / "include").mkdir(parents=True)
    (root / "lib64").mkdir()
    version_macros = zip(("MAJOR", "MINOR", "PATCHLEVEL"), version.split("."), strict=True)
    (root / "include/cudnn.h").write_text(
        "".join(f"#define CUDNN_{name} {value}\n" for name, value in version_macros)
    )
    (root / "lib64/libcudnn.so.7").touch()
    return root


@pytest.mark.parametrize(
    ("flags", "expected_version"), [("", "7.6.2"), ("-Isystem/include", "7.1.3")]
)
def test_the_manifest_has_the_cudnn_header_that_the_compiler_read(
    project, tmp_path, flags, expected_version
):
    create_cudnn_directory(project.directory / "my cudnn", "7.6.2")
    create_cudnn_directory(project.directory / "ops_src/system", "7.1.3")
    (project.directory / "ops_src/a.c").write_text("#include <cudnn.h>\n")
    project.add("toolkits: {10.2: {cudnn_path: my cudnn}}")
    set_build_command(project, f'test -f "$CUDNN_ROOT/lib/libcudnn.so.7"\n"$CC" {flags} -c a.c')
    project.build()
    package = UnpackedPackage(project.directory, tmp_path / "package")
    assert package.manifest["cudnn_header"] == expected_version
    assert package.manifest["provided"] == ["libcudnn.so.7"]
    assert not any(spec.startswith("cudnn") for spec in package.index["depends"])


def test_a_compiler_error_is_shown_with_its_log(project):
    (project.directory / "ops_src/a.cu").write_text("__global__ void a() { oops(); }\n")
    set_build_command(project, '"$NVCC" --fatbin $NVCC_GENCODE a.cu')
    outcome = project.build(code=1)[CELL]
    assert 'a.cu(1): error: identifier "oops" is undefined' in outcome["error"]
    assert "oops" in Path(outcome["log"]).read_text()
    assert project.dist == []


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except FileNotFoundError, ProcessLookupError:
        return False


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_a_killed_build_leaves_no_artifact_or_process_and_can_be_rerun(project, signal_number):
    pid_file = project.directory / "started"
    set_build_command(
        project, '[ -e "$MARK" ] || { echo $BASHPID > "$MARK"; sleep 600; }', MARK=str(pid_file)
    )
    process = subprocess.Popen(
        [sys.executable, "-m", "cudagate", "build"],
        cwd=project.directory,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        wait_until(
            lambda: process.poll() is not None or (pid_file.exists() and pid_file.read_text())
        )
    finally:
        os.kill(process.pid, signal_number)
    assert b"Traceback" not in process.communicate(timeout=120)[1]
    assert process.returncode == (130 if signal_number == signal.SIGINT else -signal_number)
    wait_until(lambda: not is_running(pid_file.read_text().strip()))
    assert project.dist == []
    assert project.build()[CELL]["status"] == "built"
