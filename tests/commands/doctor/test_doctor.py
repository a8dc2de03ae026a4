import json
import shutil
from pathlib import Path

import pytest

from cudagate.analysis.installed.system import read_ld_cache
from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version
from cudagate.packages.metadata import Manifest
from support.fixtures.channels import build_ops_library
from support.fixtures.device_code import (
    build_library,
    compile_cuda,
    make_cubin,
    make_cuda_source,
    make_fatbin,
    remove_images,
)
from support.fixtures.installed_environments import (
    LIB_RPATH,
    MODULE_SOURCE,
    SITE_PACKAGES,
    build_cudnn_library,
    build_extension,
    make_cudnn_header,
    write_tree,
)
from support.fixtures.toolchain import get_cuda_target_directory


@pytest.mark.network
@pytest.mark.toolchain
def test_a_valid_environment_has_no_findings(env):
    env.install_cudnn()
    runtime_files = {"lib/libcudart.so.10.2": build_library(soname="libcudart.so.10.2")}
    runtime_files["lib/libcufile_rdma.so.1"] = build_library(needed=["libmlx5.so.99"])
    runtime_files["lib/stubs/libcuda.so"] = build_library(
        soname="libcuda.so.1", source="int cuInit() {}"
    )
    env.install_conda("cudatoolkit", runtime_files)
    module = build_extension("libcudart.so.10.2", "libcudnn.so.7", "libcuda.so.1", rpath=LIB_RPATH)
    env.install_conda(
        "ops", {f"{SITE_PACKAGES}/ops/_C.so": module}, depends=["cudnn >=7.6.5,<8.0a0"]
    )
    env.install_conda("zlib", {"lib/libz.so.1": build_library(needed=["libabsent.so.1"])})
    assert env.get_doctor_findings("--driver", "470.82.01") == {}
    names = [package["name"] for package in env.run_doctor("--json").json["packages"]]
    assert names == ["cudatoolkit", "cudnn", "ops"]


@pytest.mark.network
@pytest.mark.toolchain
def test_incident_a_undeclared_nccl_is_reported(env):
    env.install_conda(
        "caffe2",
        {f"{SITE_PACKAGES}/caffe2/_C.so": build_extension("libnccl.so.2", rpath=LIB_RPATH)},
    )
    ((key, finding),) = env.get_doctor_findings().items()
    assert key == ("caffe2", "error", "needed-libs")
    assert "libnccl.so.2: cannot open shared object file" in finding["symptom"]
    assert finding["fix"].endswith("-c conda-forge nccl=2")
    env.install_conda("nccl", {"lib/libnccl.so.2": build_library(soname="libnccl.so.2")})
    assert env.get_doctor_findings() == {}


@pytest.fixture
def real_library(env):
    """A library compiled by nvcc, with two fatbins."""
    runtime = (get_cuda_target_directory() / "lib/libcudart.so.12").read_bytes()
    env.install_conda("cuda-cudart", {"lib/libcudart.so.12": runtime})
    sources = {
        "narrow.cu": make_cuda_source("SpatialNarrowAsGradient"),
        "sum.cu": make_cuda_source("Sum"),
    }
    return compile_cuda(("sm_52", "sm_61"), sources=sources, flags=("-Xlinker=-rpath=$ORIGIN",))


@pytest.mark.network
@pytest.mark.toolchain
def test_incident_b_one_library_without_the_gpu_arch_is_reported(env, real_library):
    files = {"lib/libcaffe2_gpu.so": real_library}
    files["lib/libcaffe2_detectron_ops_gpu.so"] = remove_images(real_library, "sm_61")
    env.install_conda("caffe2", files)
    ((key, finding),) = env.get_doctor_findings().items()
    assert key == ("caffe2", "error", "arch-coverage")
    assert finding["binary"] == "lib/libcaffe2_detectron_ops_gpu.so"
    assert "no kernel image" in finding["symptom"]
    assert env.get_doctor_findings(gpu="GTX 980") == {}
    assert env.get_doctor_findings("--skip", "*detectron*") == {}


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("gpu", ["Tesla K40m", "GTX 1060"])
def test_incident_c_missing_code_for_the_gpu_is_reported(env, gpu):
    env.install_conda(
        "caffe2", {"lib/libcaffe2_gpu.so": build_ops_library("sm_52")}, build="cuda80_0"
    )
    finding = env.get_doctor_findings("--driver", "375.39", gpu=gpu)[
        "caffe2", "error", "arch-coverage"
    ]
    assert "invalid device function" in finding["symptom"]
    assert f"cudagate pin caffe2 --gpu '{gpu}' --driver 375.39 --channel " in finding["fix"]


@pytest.mark.network
@pytest.mark.toolchain
def test_incident_d_a_stale_object_in_a_source_build_is_reported(env, real_library):
    write_tree(
        env.prefix, {"lib/libcaffe2_gpu.so": remove_images(real_library, "sm_61", container=-1)}
    )
    ((key, finding),) = env.get_doctor_findings(gpu="TITAN X (Pascal)").items()
    assert key == ("lib/", "error", "kernel-coverage")
    assert "Sum(float*)" in finding["message"] and "SpatialNarrow" not in finding["message"]
    assert "clean directory" in finding["fix"]


@pytest.mark.network
@pytest.mark.toolchain
def test_incident_e1_a_build_against_another_cudnn_is_reported(env):
    env.install_cudnn(7103, "7.1.3", 9000)
    parse_version = Version.parse
    manifest = Manifest(
        cell="c",
        cuda=parse_version("9.0"),
        cudnn_header=parse_version("6.0.21"),
        python=parse_version("3.7"),
        cubins=(Arch(61),),
        ptx=(),
        min_drivers={},
    )
    env.install_wheel(
        "ops", {"ops/_C.so": build_extension("libcudnn.so.7", rpath=LIB_RPATH)}, manifest=manifest
    )
    ((key, finding),) = env.get_doctor_findings().items()
    assert key == ("ops", "error", "cudnn-version")
    assert "compiled (6.0.21) and runtime (7.1.3)" in finding["symptom"]


@pytest.mark.network
@pytest.mark.toolchain
def test_incident_e1_a_header_and_library_mismatch_is_reported(env, tmp_path, monkeypatch):
    env.install_cudnn(7103, "7.1.3", 9000)
    write_tree(tmp_path, {"cuda/include/cudnn.h": make_cudnn_header(6, 0, 21)})
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    finding = env.get_doctor_findings()[None, "warning", "cudnn-version"]
    assert finding["code"] == "compiler-header" and "6.0.21" in finding["message"]
    shutil.copy(tmp_path / "cuda/include/cudnn.h", env.prefix / "include")
    finding = env.get_doctor_findings()["cudnn", "error", "cudnn-version"]
    assert finding["code"] == "header-differs"
    assert all(value in finding["message"] for value in ("include/cudnn.h", "6.0.21", "7.1.3"))


@pytest.mark.network
@pytest.mark.toolchain
def test_incident_e2_a_static_cudnn_older_than_the_gpu_is_reported(env):
    fatbin = make_fatbin(make_cubin("sm_61"), make_cubin("sm_70"))
    env.install_wheel(
        "torch",
        {"torch/lib/libcaffe2_gpu.so": build_cudnn_library(7402, 9000, fatbin, soname=None)},
    )
    assert env.get_doctor_findings(gpu="GTX 1070") == {}
    env.install_cudnn(7501, "7.5.1", 10000)
    findings = env.get_doctor_findings(gpu="RTX 2080 Ti")
    assert set(findings) == {("torch", "error", "cudnn-arch"), (None, "warning", "cudnn-version")}
    assert "CUDNN_STATUS_EXECUTION_FAILED" in findings["torch", "error", "cudnn-arch"]["symptom"]
    assert findings[None, "warning", "cudnn-version"]["code"] == "several"


@pytest.mark.network
@pytest.mark.toolchain
def test_a_stale_copy_is_detected_by_content_and_fails_its_dependents(env):
    files = {
        "lib/libcudnn.so.7": build_cudnn_library(7005),
        "lib/libcudnn.so.7.0.5": build_cudnn_library(7005),
    }
    write_tree(env.prefix, {**files, "lib/libcudnn.so.7.1.1": build_cudnn_library(7101)})
    env.install_conda(
        "ops", {f"{SITE_PACKAGES}/ops/_C.so": build_extension("libcudnn.so.7", rpath=LIB_RPATH)}
    )
    findings = env.get_doctor_findings()
    assert set(findings) == {("lib/", "error", "cudnn-version"), ("ops", "error", "cudnn-version")}
    stale_copy_finding = findings["lib/", "error", "cudnn-version"]
    assert stale_copy_finding["code"] == "stale-link" and "7.0.5" in stale_copy_finding["message"]
    assert stale_copy_finding["fix"].startswith("ln -sf libcudnn.so.7.1.1 ")


@pytest.mark.network
@pytest.mark.toolchain
def test_a_driver_that_is_too_old_is_an_error(env):
    env.install_conda("ops", {"lib/libops.so": build_ops_library("sm_61", toolkit="12.4")})
    env.install_conda(
        "cuda-cudart", {"lib/libcudart.so.12": build_library(soname="libcudart.so.12")}
    )
    findings = env.get_doctor_findings("--driver", "470.82.01")
    assert set(findings) == {(name, "error", "driver-floor") for name in ("ops", "cuda-cudart")}
    assert all(
        "install driver 525.60.13 or newer" in finding["fix"] for finding in findings.values()
    )
    assert "The driver was not checked" in env.run_doctor().out


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("kind", ["runpath", "rpath"])
def test_ld_library_path_overrides_runpath_but_not_rpath(env, tmp_path, monkeypatch, kind):
    env.install_cudnn()
    module = build_extension("libcudnn.so.7", **{kind: LIB_RPATH})
    env.install_conda("ops", {f"{SITE_PACKAGES}/ops/_C.so": module}, depends=["cudnn >=7.6,<8"])
    write_tree(tmp_path, {"old/libcudnn.so.7": build_cudnn_library(7005)})
    monkeypatch.setenv("LD_LIBRARY_PATH", f"/nowhere:{tmp_path}/old")
    findings = {
        key[1:]: finding for key, finding in env.get_doctor_findings().items() if key[0] == "ops"
    }
    if kind == "rpath":
        assert findings == {}
    else:
        assert set(findings) == {("warning", "library-path"), ("error", "cudnn-version")}
        assert (
            findings["warning", "library-path"]["fix"]
            == f"remove {tmp_path}/old from LD_LIBRARY_PATH"
        )


@pytest.mark.network
@pytest.mark.toolchain
def test_extensions_inherit_the_rpath_of_python(env):
    env.install_cudnn()
    env.install_conda("ops", {f"{SITE_PACKAGES}/ops/_C.so": build_extension("libcudnn.so.7")})
    assert env.get_doctor_findings()["ops", "error", "needed-libs"]["code"] == "out-of-reach"
    env.install_conda("python", {"bin/python": build_library(rpath="$ORIGIN/../lib")})
    assert env.get_doctor_findings() == {}


@pytest.mark.network
@pytest.mark.toolchain
def test_a_library_outside_the_prefix_is_checked(env, tmp_path, monkeypatch):
    env.install_wheel("ops", {"ops/_C.so": build_extension("libcublas.so.9.0")})
    write_tree(
        tmp_path, {"cuda/libcublas.so.9.0": build_ops_library("sm_35", soname="libcublas.so.9.0")}
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "cuda"))
    assert env.get_doctor_findings(gpu="k40m") == {}
    assert ("ops", "error", "arch-coverage") in env.get_doctor_findings()


@pytest.mark.network
@pytest.mark.toolchain
def test_a_stub_that_shadows_the_driver_is_reported(env, tmp_path, monkeypatch):
    env.install_wheel("ops", {"ops/_C.so": build_extension()})
    stub = build_library(soname="libcuda.so.1", source="int cuInit(int flags) { return 34; }")
    write_tree(tmp_path, {"stubs/libcuda.so.1": stub})
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "stubs"))
    assert "stub library" in env.get_doctor_findings()["ops", "error", "bundled-driver"]["symptom"]


@pytest.mark.network
@pytest.mark.toolchain
def test_wheels_that_rely_on_torch_or_select_a_cuda_variant_are_valid(env):
    runtime = build_library(soname="libcudart.so.12")
    env.install_wheel(
        "nvidia-cuda-runtime-cu12", {"nvidia/cuda_runtime/lib/libcudart.so.12": runtime}
    )
    env.install_wheel(
        "nvidia-cusparselt-cu12", {"nvidia/lt/libcusparseLt.so.0": build_ops_library("sm_80")}
    )
    rpath = "$ORIGIN/../../nvidia/cuda_runtime/lib:$ORIGIN/../../nvidia/lt"
    torch_library = build_ops_library(
        "sm_61", needed=("libcudart.so.12", "libcusparseLt.so.0"), rpath=rpath
    )
    env.install_wheel("torch", {"torch/lib/libtorch.so": torch_library})
    vision_files = {"vision/_C.so": build_extension("libtorch.so", "libcudart.so.12")}
    env.install_wheel("vision", vision_files, requires=["torch==1.0"])
    variants = {
        f"bits/libbits_cuda{cuda}.so": build_ops_library(
            "sm_61", needed=(f"libcudart.so.{soname}",)
        )
        for cuda, soname in (("118", "11.0"), ("126", "12"), ("130", "13"))
    }
    variants["bits/libbits_xpu.so"] = build_library(needed=["libsycl.so.8"])
    embedded_code_library = build_library(sections={".rodata": make_fatbin(make_cubin("sm_90"))})
    env.install_wheel("compiler", {"compiler/cupti/libcheckpoint.so": embedded_code_library})
    env.install_wheel("bits", variants, requires=["torch"])
    assert set(env.get_doctor_findings()) == {
        ("nvidia-cusparselt-cu12", "warning", "arch-coverage")
    }


@pytest.mark.network
@pytest.mark.toolchain
def test_a_wheel_may_depend_on_a_conda_package_of_another_name(env):
    files = {f"{SITE_PACKAGES}/torch/lib/libtorch.so": build_ops_library("sm_61")}
    env.install_conda("pytorch", {**files, f"{SITE_PACKAGES}/torch-1.0.dist-info/METADATA": ""})
    env.install_wheel(
        "vision", {"vision/_C.so": build_extension("libtorch.so")}, requires=["torch"]
    )
    assert env.get_doctor_findings() == {}


@pytest.mark.network
@pytest.mark.toolchain
def test_symlinks_into_an_installer_cache_preserve_origin(env, tmp_path):
    env.install_cudnn()
    env.install_wheel("ops", {"ops/_C.so": build_extension("libcudnn.so.7", rpath=LIB_RPATH)})
    for name in (f"{SITE_PACKAGES}/ops/_C.so", "lib/libcudnn.so.7.6.5"):
        (env.prefix / name).symlink_to(shutil.move(env.prefix / name, tmp_path))
    assert env.get_doctor_findings() == {}
    assert ("ops", "error", "arch-coverage") in env.get_doctor_findings(gpu="V100")


@pytest.mark.network
@pytest.mark.toolchain
def test_two_cudnns_in_one_process_are_an_error(env):
    env.install_cudnn()
    bundled_files = {
        "ops/libcudnn-0123abcd.so.7": build_cudnn_library(7005, soname="libcudnn-0123abcd.so.7")
    }
    module = build_extension(
        "libcudnn.so.7", "libcudnn-0123abcd.so.7", rpath=f"$ORIGIN:{LIB_RPATH}"
    )
    env.install_wheel("ops", {"ops/_C.so": module, **bundled_files})
    assert env.get_doctor_findings()["ops", "error", "cudnn-version"]["code"] == "two"


@pytest.mark.network
@pytest.mark.toolchain
def test_an_extension_with_only_manually_loaded_code_is_not_checked(env):
    env.install_wheel(
        "ops",
        {
            "ops/_C.so": build_library(
                source=MODULE_SOURCE, sections={".rodata": make_fatbin(make_cubin("sm_35"))}
            )
        },
    )
    assert env.run_doctor().code == 3


@pytest.mark.network
@pytest.mark.toolchain
def test_a_cpu_build_with_a_cuda_label_is_an_error(env):
    env.install_conda("ops", {"lib/libops.so": build_library()}, build="cuda102_0")
    assert set(env.get_doctor_findings()) == {("ops", "error", "device-code")}


@pytest.mark.network
@pytest.mark.toolchain
def test_an_editable_install_is_checked_without_executing_code(env, tmp_path):
    marker_code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    write_tree(
        tmp_path,
        {"src/ops/_C.so": build_extension(images=["sm_35"]), "src/ops/__init__.py": marker_code},
    )
    origin = json.dumps({"url": (tmp_path / "src").as_uri(), "dir_info": {"editable": True}})
    env.install_wheel(
        "ops", {"ops-1.0.dist-info/direct_url.json": origin, "ops.pth": f"import os; {marker_code}"}
    )
    assert set(env.get_doctor_findings()) == {("ops", "error", "arch-coverage")}
    assert not (tmp_path / "ran").exists()


@pytest.mark.network
@pytest.mark.toolchain
def test_the_active_environment_is_the_default(env, cli, monkeypatch):
    env.install_conda("ops", {"lib/libops.so": build_ops_library("sm_61")})
    assert cli("doctor", "--gpu", "1060").code == 2
    monkeypatch.setenv("CONDA_PREFIX", str(env.prefix))
    run = cli("doctor", "--gpu", "1060")
    assert (run.code, "runs        ops 1.0 0 (sm_61 native" in run.out) == (0, True)


@pytest.mark.network
@pytest.mark.toolchain
def test_unreadable_input_never_passes(env):
    assert "is not a directory" in env.run_doctor().err
    env.install_conda("zlib", {"lib/libz.so.1": build_library()})
    assert env.run_doctor().code == 3
    env.install_conda("ops", {"lib/libops.so": build_ops_library("sm_61")})
    write_tree(env.prefix, {"conda-meta/cut-1-0.json": '{"name": '})
    assert env.run_doctor().code == 3
    (env.prefix / "conda-meta/cut-1-0.json").unlink()
    for corrupt_content in (build_ops_library("sm_61")[:3000], b""):
        env.install_conda("cut", {"lib/libcut.so": corrupt_content}, build="cuda102_0")
        assert env.run_doctor().code != 0


@pytest.mark.network
@pytest.mark.toolchain
def test_a_file_that_its_record_lists_may_not_be_missing(env):
    env.install_conda(
        "ops", {"lib/libops.so": build_ops_library("sm_61"), "lib/libmore.so": build_library()}
    )
    (env.prefix / "lib/libmore.so").unlink()
    run = env.run_doctor()
    assert (run.code, "lib/libmore.so" in run.out) == (3, True)


def test_the_host_ld_cache_is_parsed(tmp_path):
    assert any(
        Path(path).is_file() for path in read_ld_cache(Path("/etc/ld.so.cache"))["libc.so.6"]
    )
    (tmp_path / "cut").write_bytes(Path("/etc/ld.so.cache").read_bytes()[:100])
    assert read_ld_cache(tmp_path / "cut") == {}


@pytest.mark.network
@pytest.mark.toolchain
def test_a_plugin_package_is_checked_with_the_host_that_loads_it(env):
    core_library = build_library(soname="libsim.so")
    module = build_library(source=MODULE_SOURCE, needed=["libsim.so"], rpath="$ORIGIN/../sim.libs")
    host_files = {"sim/_C.so": module, "sim.libs/libsim.so": core_library}
    env.install_wheel("sim", host_files, requires=["sim-cuda; extra == 'cuda'"])
    base_library = build_ops_library("sm_61", soname="libsimcuda.so", needed=("libsim.so",))
    plugin = build_ops_library("sm_61", needed=("libsimcuda.so", "libsim.so"))
    env.install_wheel(
        "sim-cuda", {"plugins/libsimcuda.so": base_library, "plugins/libmore.so": plugin}
    )
    assert env.get_doctor_findings() == {}

    broken_module = build_library(
        source=MODULE_SOURCE, needed=["libsim.so", "libabsent.so"], rpath="$ORIGIN/../sim.libs"
    )
    env.install_wheel(
        "sim", host_files | {"sim/_C.so": broken_module}, requires=["sim-cuda; extra == 'cuda'"]
    )
    assert set(env.get_doctor_findings()) == {("sim", "error", "needed-libs")}


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("ctypes.CDLL('deps/libdep.so')", set()),
        ("[ctypes.CDLL(path) for path in glob('deps/*')]", {("ops", "warning", "needed-libs")}),
        ("ctypes.CDLL('libops.so')", {("ops", "error", "needed-libs")}),
    ],
)
def test_a_library_outside_the_search_path_is_loaded_only_if_the_source_opens_it(
    env, source, expected
):
    files = {
        "ops/libops.so": build_ops_library("sm_61", needed=("libdep.so",)),
        "ops/__init__.py": source,
    }
    env.install_wheel("ops", {**files, "ops/deps/libdep.so": build_library(soname="libdep.so")})
    assert set(env.get_doctor_findings()) == expected


@pytest.mark.parametrize(("gpu", "is_covered"), [("P100", False), ("V100", True)])
def test_the_fatbin_files_of_a_package_without_libraries_are_its_kernels(env, gpu, is_covered):
    env.install_wheel("ops", {"ops/gemm.fatbin": make_fatbin(make_cubin("sm_70"))})
    findings = env.get_doctor_findings("--driver", "535", gpu=gpu)
    assert list(findings) == ([] if is_covered else [("ops", "error", "arch-coverage")])
