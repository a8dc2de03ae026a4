"""`cudagate capture` around nvcc 12.9, and the use of its captures by `emulate` and `test`."""

import errno
import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import cudagate
from cudagate.binary.elf.link_digest import compute_link_digest
from cudagate.builder.capture.store import CaptureStore
from cudagate.builder.wheel.repair import ensure_wheel_tools
from cudagate.packages.device_code import read_saved_index
from support.capture_tampering import edit_members, read_member, replace_twin, truncate_file
from support.fatbin_editor import edit_fatbins, scramble_machine_code
from support.fixtures.demo_package import write_files
from support.fixtures.packages import make_wheel
from support.fixtures.toolchain import (
    TRIPLET,
    create_once,
    get_cuda_target_directory,
    get_cuda_tools,
    run_gcc,
)

pytestmark = [pytest.mark.network, pytest.mark.toolchain, pytest.mark.slow]

# Objects are relocatable, so that one compilation also covers nvlink.
KERNEL = """
extern __device__ int offset;
__global__ void never_launched(int *x) { *x = 1; }
__global__ void read_arch(int *x) {
#ifdef __CUDA_ARCH__
  *x = __CUDA_ARCH__ + offset;
#endif
}
extern "C" int run() {
  int host = 0, *device;
  if (cudaMalloc(&device, 4)) return -1;
  read_arch<<<1, 1>>>(device);
  cudaMemcpy(&host, device, 4, cudaMemcpyDeviceToHost);
  return host;
}
"""
ARCHS = "-gencode=arch=compute_75,code=sm_75 -gencode=arch=compute_80,code=sm_80"
MAIN = "int run(void); int main() { return run() / 10; }"  # exits with the arch's number


def get_nvcc():
    tools = get_cuda_tools() / "bin"
    return f"{tools}/nvcc -ccbin {tools}/{TRIPLET}-g++ -Xcompiler=-fPIC {ARCHS}"


def format_link_command(arguments):
    libraries = f"-L{get_cuda_target_directory()}/lib -lcudart_static -ldl -lrt -lpthread"
    objects = "ops.o offset.o device_link.o"
    return f"{get_cuda_tools()}/bin/{TRIPLET}-g++ {objects} {arguments} {libraries}"


@pytest.fixture
def project(cli, tmp_path, monkeypatch):
    """A directory with libops.so, a program that links it, and dist/.ptx/ with its capture."""

    def build(directory):
        sources = {"ops.cu": KERNEL, "offset.cu": "__device__ int offset = 1;", "main.c": MAIN}
        write_files(directory, sources)
        script = f"""
            cd {shlex.quote(str(directory))} && mkdir lib
            {get_nvcc()} -dc ops.cu & {get_nvcc()} -dc offset.cu; wait
            {get_nvcc()} -dlink ops.o offset.o -o device_link.o
            env -i {format_link_command("-shared -o lib/libops.so -Wl,-Map=link.map")}
        """
        run = cli("capture", "--output-directory", directory / "dist", "--", "sh", "-ec", script)
        assert run.code == 0 and "warning" not in run.err, run.err
        run_gcc("main.c", "-o", "main", "-Llib", "-lops", "-Wl,-rpath,$ORIGIN/lib", cwd=directory)

    shutil.copytree(create_once("captured-project", build), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def find_capture():
    (capture,) = Path("dist/.ptx").iterdir()
    return capture


def emulate_program(path="./main", arch="75"):
    return cudagate.emulate([path], arch=arch).runs


def test_the_shipped_files_are_those_of_an_uncaptured_link(project):
    captured_files = {name: Path(name).read_bytes() for name in ("lib/libops.so", "link.map")}

    command = format_link_command("-shared -o lib/libops.so -Wl,-Map=link.map")
    subprocess.run(command, shell=True, check=True)

    assert captured_files == {name: Path(name).read_bytes() for name in captured_files}


def test_each_arch_runs_its_own_ptx_in_the_twin_of_a_stripped_library(project):
    subprocess.run([get_cuda_tools() / f"bin/{TRIPLET}-strip", "lib/libops.so"], check=True)

    runs = emulate_program(arch="75,86")

    assert [(run.exit_code, run.unsupported) for run in runs] == [(75, ()), (80, ())]
    assert (
        "libops.so links cudart statically, so the emulator used its test twin" in runs[0].notes[0]
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change an owner")
def test_another_users_capture_is_used_only_when_it_is_named(project):
    os.chown("dist", 12345, -1)

    assert cudagate.emulate(["./main"], arch="75").exit_code == 3
    assert cudagate.emulate(["./main"], arch="75", capture_directory="dist").exit_code == 75


def replace_ptx_with_newer_arch(cli):
    edit_members(find_capture(), "sm_75/", lambda ptx: ptx.replace(b"750", b"800"))


def modify_twin(cli):
    edit_members(find_capture(), "twins/", lambda twin: twin + b"\0")


def replace_twin_device_code(cli):
    twin = read_member(find_capture(), "twins/")
    twin = edit_fatbins(twin, "", lambda images: list(map(scramble_machine_code, images)))
    replace_twin(find_capture(), twin)


def replace_twin_with_another_link(cli):
    command = format_link_command("-shared -o other.so -x c main.c -x none")
    cli("capture", "--output-directory", "other", "--", *shlex.split(command))
    replace_twin(find_capture(), read_member(next(Path("other/.ptx").iterdir()), "twins/"))


def relink_without_capture(cli):
    command = format_link_command("-shared -o lib/libops.so -x c main.c -x none")
    subprocess.run(command, shell=True, check=True)


@pytest.mark.parametrize(
    ("tamper", "expected_cause"),
    [
        (replace_ptx_with_newer_arch, "is not its saved PTX assembled"),
        (replace_twin_device_code, "twin has other device code"),
        (replace_twin_with_another_link, "twin is from another link"),
        (relink_without_capture, "it is stale"),
        (lambda cli: truncate_file(find_capture()), "cannot be read"),
    ],
)
def test_an_invalid_capture_runs_no_kernel_and_gives_the_cause(
    cli, project, tamper, expected_cause
):
    tamper(cli)

    (run,) = emulate_program()

    assert not run.kernels and "cudagate capture" in run.unsupported[0]
    assert expected_cause in " ".join(run.notes)


def test_the_twin_of_a_program_has_the_library_search_path_of_the_shipped_file(cli, project):
    shutil.rmtree("dist")
    Path("helper.c").write_text("int helper;")
    run_gcc("-shared", "helper.c", "-o", "lib/libhelper.so", cwd=project)
    Path("arguments").write_text("-o 'tool' -x c main.c -x none")
    options = f"-Wl,--no-as-needed -Llib -lhelper -Wl,-rpath,{project}/lib"
    cli("capture", "--", *shlex.split(format_link_command(f"@arguments {options}")))
    patchelf, link_digest = ensure_wheel_tools() / "bin/patchelf", compute_link_digest(Path("tool"))

    subprocess.run([patchelf, "--remove-rpath", "tool"], check=True)
    shutil.move("lib/libhelper.so", "libhelper-0123abcd.so")
    subprocess.run([patchelf, "--set-rpath", "$ORIGIN", "tool"], check=True)
    assert emulate_program("./tool")[0].exit_code == 127  # the loader's error

    renaming = ("--replace-needed", "libhelper.so", "libhelper-0123abcd.so")
    subprocess.run([patchelf, *renaming, "tool"], check=True)
    assert compute_link_digest(Path("tool")) == link_digest
    assert emulate_program("./tool")[0].exit_code == 75


def test_a_cache_hit_that_was_never_captured_is_compiled_again(cli, project, monkeypatch):
    """The launcher behaves as ccache does on a hit."""
    monkeypatch.setattr(CaptureStore, "open_default", lambda: CaptureStore(project / "store"))
    Path("launcher").write_text("#!/bin/sh\ncp offset.o restored.o\n")
    Path("launcher").chmod(0o755)
    arguments = shlex.split(
        f"{get_nvcc().replace(ARCHS, '-arch=sm_75')} -dc offset.cu -o restored.o"
    )

    assert cli("capture", "--", "./launcher", *arguments).code == 0

    assert Path("restored.o").read_bytes() == Path("offset.o").read_bytes()
    assert {path.name for path in project.glob("store/members/*")} == {"sm_75"}


def test_objects_that_were_compiled_outside_a_capture_give_a_warning(cli, project, monkeypatch):
    monkeypatch.setattr(CaptureStore, "open_default", lambda: CaptureStore(project / "store"))

    run = cli("capture", "--", *shlex.split(format_link_command("-shared -o libnew.so")))

    assert run.code == 0 and "no PTX was recorded for 2 cubins of libnew.so" in run.err


def test_a_full_disk_keeps_the_build_and_the_previous_capture(cli, project, monkeypatch):
    def fail_write(store, path, content):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    monkeypatch.setattr(CaptureStore, "_write", fail_write)
    previous_content = find_capture().read_bytes()

    run = cli("capture", "--", *shlex.split(format_link_command("-shared -o libnew.so")))

    assert run.code == 3 and "No space left" in run.err
    assert Path("libnew.so").exists() and find_capture().read_bytes() == previous_content


def test_a_wheel_gets_evidence_from_its_capture_and_only_while_that_exists(cli, project):
    module = "import ctypes\nrun = ctypes.CDLL(__path__[0] + '/libops.so').run"
    files = {"ops/__init__.py": module, "ops/libops.so": Path("lib/libops.so").read_bytes()}
    wheel = make_wheel(project, files, tag=f"py3-none-linux_{platform.machine()}")
    write_files(project, {"tests/test_ops.py": "import ops\ndef test(): assert ops.run() == 751"})
    shutil.rmtree("dist")
    cli("capture", "--", "install", "-D", wheel, f"dist/{wheel.name}")  # nothing is linked again
    assert find_capture().name == f"{wheel.name}.zip"
    assert read_saved_index(find_capture()).binaries[0].cubin_count == 2
    arguments = ("test", f"dist/{wheel.name}", "--tests", "tests", "--arch", "75", "--json")

    (result,) = cli(*arguments).json["results"]
    assert (result["evidence"], result["bound"]) == ("emulated", True), result["reason"]
    assert result["twins"] == ["ops/libops.so"]

    modify_twin(cli)
    (result,) = cli(*arguments).json["results"]
    assert (result["evidence"], result["twins"]) == ("static", [])
    assert "twin was modified" in result["reason"] and "cudagate capture" in result["reason"]
