"""Run the real auditwheel, patchelf, pip and loader on small libraries with CUDA sonames."""

import json
import os
import platform
import subprocess
import sys
import zipfile

import pytest

from cudagate.binary.reader import read_binary
from cudagate.builder.job import BuildError
from cudagate.builder.wheel.repair import ensure_wheel_tools, finalize_wheel
from cudagate.cuda.version import Version
from cudagate.matrix.loader import load_matrix
from cudagate.matrix.planner import make_plan
from cudagate.packages.metadata import Manifest, TorchBuild
from cudagate.repositories.pypi.download import extract_wheel
from support.fixtures.toolchain import run_gcc

pytestmark = [pytest.mark.toolchain, pytest.mark.network]

HOST_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
CPU = platform.machine()
METADATA = (
    "Metadata-Version: 2.1\nName: demo\nVersion: 0.0\nAuthor: Zoë\nLicense: one\n  two\n\n"
    "Name: not a header\n"
)


def link_library(path, body, *dependencies, flags=()):
    path.parent.mkdir(parents=True, exist_ok=True)
    source = path.with_name("source.c")
    source.write_text(body)
    run_gcc(
        "-shared", "-fPIC", f"-Wl,-soname,{path.name}", source, *dependencies, *flags, "-o", path
    )
    return path


@pytest.fixture(scope="module")
def library_directory(tmp_path_factory):
    """A build's library directory. libhelper depends on libcudart."""
    directory = tmp_path_factory.mktemp("lib")
    link_library(directory / "libcuda.so.1", "int cuInit(int flags) { return 0; }")
    for name in ("libcudnn.so.7", "libcudnn.so.9"):
        link_library(directory / name, "int dnn(void) { return 40; }")
    runtime = link_library(directory / "libcudart.so.12", "int rt(void) { return 2; }")
    link_library(
        directory / "libhelper.so.1", "int rt(void); int helper(void) { return rt(); }", runtime
    )
    return directory


def build_extension(
    tmp_path,
    library_directory,
    *dependencies,
    body="int dnn(void); int answer(void) { return dnn(); }",
):
    flags = [f"-Wl,-rpath,{library_directory}:$ORIGIN/own", "-Wl,--enable-new-dtags"]
    return link_library(
        tmp_path / "ext/_ext.so",
        body,
        *(library_directory / name for name in dependencies),
        flags=flags,
    )


def repair_wheel(
    tmp_path,
    library_directory,
    files,
    *,
    cuda="12.9",
    cudnn="9.10.2",
    python=HOST_PYTHON,
    tag=None,
    extra="",
    torch=None,
    requires="",
):
    (tmp_path / "matrix.yaml").write_text(
        f"package: {{name: demo-ops, version: '1.2'}}\ncuda: [{cuda}]\npython: [{python}]\n"
        f"cudnn: [{cudnn.rpartition('.')[0]}]\narchs: [sm_75]\nformats: wheel\n{extra}"
    )
    plan = make_plan(load_matrix(tmp_path / "matrix.yaml"))
    (cell,) = plan.cells
    tag = tag or f"{cell.python_tag}-{cell.abi_tag}-linux_{CPU}"
    raw_wheel = tmp_path / f"demo-0.0-{tag}.whl"
    with zipfile.ZipFile(raw_wheel, "w") as wheel:
        for member, file in files.items():
            wheel.write(file, member)
        wheel.writestr("demo-0.0.dist-info/METADATA", METADATA.replace("\n\n", f"\n{requires}\n"))
        wheel.writestr("demo-0.0.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")
        member_names = [*wheel.namelist(), "demo-0.0.dist-info/RECORD"]
        wheel.writestr(member_names[-1], "".join(f"{name},,\n" for name in member_names))
    manifest = Manifest(
        cell=cell.id,
        cuda=cell.cuda,
        cudnn=cell.cudnn,
        cudnn_header=Version.parse(cudnn),
        python=cell.python,
        cubins=cell.cubins,
        ptx=cell.ptx,
        min_drivers=cell.min_drivers,
        torch=torch and TorchBuild(version=torch, cuda=cell.cuda, cxx11_abi=True),
    )

    def run_command(argv, environment):
        process = subprocess.run(argv, env=environment, capture_output=True, text=True)
        if process.returncode:
            raise BuildError(process.stderr)

    repaired_wheel = finalize_wheel(
        raw_wheel,
        cell,
        manifest,
        manylinux=plan.matrix.wheel.manylinux,
        library_directories=[library_directory],
        work_directory=tmp_path / "work",
        run_command=run_command,
    )
    assert cell.matches_wheel_name(repaired_wheel.name) and "-manylinux" in repaired_wheel.name
    extract_wheel(repaired_wheel, tmp_path / "out")
    return repaired_wheel, next((tmp_path / "out").glob("*.dist-info"))


def test_an_installed_wheel_finds_nvidia_wheels_and_its_bundled_libraries(
    tmp_path, library_directory
):
    body = "int dnn(void), helper(void); int answer(void) { return dnn() + helper(); }"
    extension = build_extension(
        tmp_path, library_directory, "libcudnn.so.9", "libhelper.so.1", body=body
    )
    wheel, dist_info = repair_wheel(tmp_path, library_directory, {"demo/sub/_ext.so": extension})
    assert (dist_info / "METADATA").read_text() == (
        "Metadata-Version: 2.1\nName: demo-ops\nVersion: 1.2+cu129.cudnn910\nAuthor: Zoë\n"
        "License: one\n  two\nRequires-Dist: nvidia-cuda-runtime-cu12==12.9.*\n"
        "Requires-Dist: nvidia-cudnn-cu12==9.10.*\n\nName: not a header\n"
    )
    assert [path.name.split("-")[0] for path in tmp_path.glob("out/*.libs/*")] == ["libhelper"]
    host = read_binary(tmp_path / "out/demo/sub/_ext.so").host
    assert (host.runpath, host.rpath[-1]) == ((), "$ORIGIN/../../nvidia/cudnn/lib")
    assert all(entry.startswith("$ORIGIN") for entry in host.rpath)

    site_directory = tmp_path / "site"
    pip_argv = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--target",
        site_directory,
    ]
    subprocess.run([*pip_argv, wheel], check=True, capture_output=True)
    for directory, name in (("cudnn", "libcudnn.so.9"), ("cuda_runtime", "libcudart.so.12")):
        (site_directory / "nvidia" / directory / "lib").mkdir(parents=True)
        os.link(library_directory / name, site_directory / "nvidia" / directory / "lib" / name)
    call_script = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).answer())"
    assert (
        subprocess.check_output(
            [sys.executable, "-c", call_script, site_directory / "demo/sub/_ext.so"]
        )
        == b"42\n"
    )


def test_a_wheel_for_an_old_cuda_declares_its_libraries_as_provided(tmp_path, library_directory):
    body = "int dnn(void), cuInit(int); int answer(void) { return dnn() + cuInit(0); }"
    extension = build_extension(
        tmp_path, library_directory, "libcudnn.so.7", "libcuda.so.1", body=body
    )
    files = {"demo/_ext.so": extension}
    wheel, dist_info = repair_wheel(
        tmp_path, library_directory, files, cuda="10.2", cudnn="7.6.5", python="2.7"
    )
    assert wheel.name.startswith("demo_ops-1.2+cu102.cudnn76-cp27-cp27mu-manylinux1_")
    assert json.loads((dist_info / "cudagate.json").read_text())["provided"] == ["libcudnn.so.7"]
    assert "Requires-Dist" not in (dist_info / "METADATA").read_text()
    assert not list(tmp_path.glob("out/**/libcu*"))
    assert read_binary(tmp_path / "out/demo/_ext.so").host.rpath == ("$ORIGIN/own",)


def test_the_tag_is_derived_from_symbol_versions_and_matches_auditwheel(
    tmp_path, library_directory
):
    body = "#include <sys/auxv.h>\nint dnn(void); long answer(void) { return getauxval(dnn()); }"
    # getauxval was added in glibc 2.16.
    extension = build_extension(tmp_path, library_directory, "libcudnn.so.9", body=body)
    wheel, _ = repair_wheel(tmp_path, library_directory, {"demo/_ext.so": extension})
    assert wheel.name.endswith(f"-manylinux2014_{CPU}.manylinux_2_17_{CPU}.whl")
    repair_argv = [sys.executable, "-m", "auditwheel", "repair", "--exclude=libcudnn.so.9", wheel]
    environment = {
        **os.environ,
        "PYTHONPATH": str(ensure_wheel_tools()),
        "PATH": str(ensure_wheel_tools() / "bin"),
    }
    subprocess.run(
        [*repair_argv, "-w", tmp_path / "again"], env=environment, check=True, capture_output=True
    )
    assert [path.name for path in (tmp_path / "again").iterdir()] == [wheel.name]


def test_the_variant_can_be_part_of_the_name(tmp_path, library_directory):
    extension = build_extension(tmp_path, library_directory, "libcudnn.so.9")
    files = {
        "demo-0.0.data/platlib/demo/_ext.so": extension,
        "demo-0.0.data/data/lib/_ext.so": extension,
    }
    tag = f"py3-none-linux_{CPU}"
    wheel, dist_info = repair_wheel(
        tmp_path, library_directory, files, tag=tag, extra="wheel: {variant: name}"
    )
    assert wheel.name.startswith("demo_ops_cu129_cudnn910-1.2-cp3")
    assert "Name: demo-ops-cu129-cudnn910\nVersion: 1.2\n" in (dist_info / "METADATA").read_text()
    data_directory = dist_info.with_suffix(".data")
    assert [
        read_binary(data_directory / path).host.rpath[-1]
        for path in ("platlib/demo/_ext.so", "data/lib/_ext.so")
    ] == [
        "$ORIGIN/../nvidia/cudnn/lib",
        f"$ORIGIN/python{HOST_PYTHON}/site-packages/nvidia/cudnn/lib",
    ]


def test_the_same_input_produces_the_same_wheel(tmp_path, library_directory):
    files = {"demo/_ext.so": build_extension(tmp_path, library_directory, "libcudnn.so.9")}
    for name in "ab":
        (tmp_path / name).mkdir()
    first_content, second_content = (
        repair_wheel(tmp_path / name, library_directory, files)[0].read_bytes() for name in "ab"
    )
    assert first_content == second_content


def test_a_bundled_driver_is_rejected(tmp_path, library_directory):
    with pytest.raises(BuildError, match=r"demo/driver\.so.* driver library"):
        repair_wheel(
            tmp_path, library_directory, {"demo/driver.so": library_directory / "libcuda.so.1"}
        )


def test_a_wheel_for_another_python_is_rejected(tmp_path, library_directory):
    with pytest.raises(BuildError, match="not for cp27-cp27mu"):
        repair_wheel(tmp_path, library_directory, {}, python="2.7", tag=f"cp27-cp27m-linux_{CPU}")


def test_a_missing_library_fails_the_build(tmp_path, library_directory):
    missing_library = link_library(tmp_path / "gone/libgone.so.1", "int dnn(void) { return 1; }")
    with pytest.raises(BuildError, match=r"libgone\.so\.1.*could not be located"):
        repair_wheel(
            tmp_path,
            library_directory,
            {"demo/_ext.so": build_extension(tmp_path, library_directory, missing_library)},
        )


def test_an_abi3_wheel_without_a_variant_has_the_requested_tag(tmp_path, library_directory):
    files = {"demo/_ext.abi3.so": build_extension(tmp_path, library_directory, "libcudnn.so.9")}
    extra_yaml, tag = "wheel: {variant: none, manylinux: 2_28}", f"cp311-abi3-linux_{CPU}"
    wheel, _ = repair_wheel(
        tmp_path, library_directory, files, python="3.12", tag=tag, extra=extra_yaml
    )
    assert wheel.name == f"demo_ops-1.2-cp311-abi3-manylinux_2_28_{CPU}.whl"


def test_a_tag_older_than_the_symbol_versions_is_rejected(tmp_path, library_directory):
    (tmp_path / "new.map").write_text("GLIBC_2.34 { dnn; };")
    flags = [f"-Wl,--version-script={tmp_path}/new.map", "-nostdlib"]
    newer_library = link_library(
        tmp_path / "system/libm.so.6", "int dnn(void) { return 1; }", flags=flags
    )
    files = {"demo/_ext.so": build_extension(tmp_path, library_directory, newer_library)}
    with pytest.raises(BuildError, match=r"expected 2_28: demo/_ext.so requires GLIBC_2.34"):
        repair_wheel(tmp_path, library_directory, files, extra="wheel: {manylinux: 2_28}")


@pytest.mark.parametrize("requires", ["", "Requires-Dist: torch\n", "Requires-Dist: Torch>=2\n"])
def test_a_wheel_requires_the_torch_that_it_was_built_for(tmp_path, library_directory, requires):
    c10 = link_library(tmp_path / "torch/libc10.so", "int dnn(void) { return 1; }")
    files = {"demo/_ext.so": build_extension(tmp_path, library_directory, c10)}
    _, dist_info = repair_wheel(
        tmp_path, library_directory, files, torch="2.10.0", requires=requires
    )
    lines = (dist_info / "METADATA").read_text().splitlines()
    assert [line for line in lines if "Requires" in line] == ["Requires-Dist: torch==2.10.*"]
    assert json.loads((dist_info / "cudagate.json").read_text())["torch"]["cxx11_abi"] is True
    assert "$ORIGIN/../torch/lib" in read_binary(tmp_path / "out/demo/_ext.so").host.rpath


def test_a_torch_outside_the_required_range_is_rejected(tmp_path, library_directory):
    with pytest.raises(BuildError, match=r"requires torch<2\.9, and was built against 2\.10\.0"):
        repair_wheel(
            tmp_path, library_directory, {}, torch="2.10.0", requires="Requires-Dist: torch<2.9\n"
        )
