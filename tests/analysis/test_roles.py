"""An error fails a package only if it is in a binary that the package requires."""

import pytest

from support.fixtures.cuda_stacks import (
    DRIVER_ARGUMENTS,
    build_kernel_library,
    build_module,
    get_doctor_problems,
    get_package_report,
    get_verify_problems,
    make_torch_files,
)
from support.fixtures.device_code import build_library
from support.fixtures.installed_environments import MODULE_SOURCE
from support.fixtures.packages import make_wheel

pytestmark = [pytest.mark.network, pytest.mark.toolchain]


def get_variant_note(env, name, **machine):
    [note] = [
        finding
        for finding in get_package_report(env, name, **machine)["findings"]
        if finding["check"] == "device-code"
    ]
    return note["message"]


def test_a_linked_library_is_required(env):
    core_library = build_kernel_library("sm_90", soname="libcore.so")
    env.install_wheel(
        "ops",
        {
            "ops/_C.so": build_module(needed=("libcore.so",), rpath="$ORIGIN"),
            "ops/libcore.so": core_library,
        },
    )
    assert set(get_doctor_problems(env)) == {("ops", "error", "arch-coverage")}


def test_a_library_that_nothing_links_is_optional_and_its_kernels_are_counted(env):
    linalg_library = build_kernel_library("sm_80", names=("a", "b", "c", "d"))
    env.install_wheel(
        "torch",
        make_torch_files("sm_75", "sm_80") | {"torch/lib/libtorch_cuda_linalg.so": linalg_library},
    )

    assert get_package_report(env, "torch")["except"] == []
    t4_report = get_package_report(env, "torch", gpu="T4")
    assert (t4_report["verdict"], t4_report["except"]) == (
        "pass",
        ["4 kernels of libtorch_cuda_linalg.so"],
    )
    report = " ".join(env.run_doctor(*DRIVER_ARGUMENTS, gpu="T4").out.split())
    assert "runs, except" in report and "4 kernels of libtorch_cuda_linalg.so" in report


def test_a_library_for_hopper_is_optional_on_an_a100(env):
    env.install_wheel(
        "attn", {"attn/_C.so": build_module(), "attn/_C_flash3.so": build_module("sm_90a")}
    )
    assert get_package_report(env, "attn")["verdict"] == "pass"
    assert "_C_flash3.so" in get_package_report(env, "attn")["except"][0]
    assert get_package_report(env, "attn", gpu="T4")["verdict"] == "blocked"


@pytest.mark.parametrize("soname", ["libcudnn.so.8", "libcutensor.so.2", "libnccl.so.2"])
@pytest.mark.parametrize(
    ("init_code", "verdict"),
    [
        ("", "pass"),
        ("try:\n    from . import binding\nexcept ImportError:\n    pass", "pass"),
        ("from . import binding", "blocked"),
    ],
)
def test_the_binding_of_an_add_on_is_optional_unless_it_is_always_imported(
    env, soname, init_code, verdict
):
    binding = build_library(source=MODULE_SOURCE, needed=[soname])
    env.install_wheel(
        "arr",
        {"arr/__init__.py": init_code, "arr/_C.so": build_module(), "arr/binding.so": binding},
    )
    package = get_package_report(env, "arr")
    assert (package["verdict"], package["except"]) == (
        verdict,
        ["binding.so"] * (verdict == "pass"),
    )


@pytest.mark.parametrize(
    ("requires", "verdict"), [(["nvidia-nccl-cu12; extra == 'mp'"], "pass"), ([], "blocked")]
)
def test_a_library_for_an_extra_is_optional_but_its_base_is_not(env, requires, verdict):
    files = {
        "ops/libcore.so": build_kernel_library("sm_80", names=("sum", "mean"), soname="libcore.so"),
        "ops/libmp.so": build_kernel_library(
            "sm_80", needed=("libcore.so", "libnccl.so.2"), rpath="$ORIGIN"
        ),
    }
    env.install_wheel("ops", files, requires=requires)
    assert get_package_report(env, "ops")["verdict"] == verdict
    assert get_package_report(env, "ops", gpu="T4")["verdict"] == "blocked"


def test_a_missing_toolkit_library_is_not_optional(env):
    binding = build_library(source=MODULE_SOURCE, needed=["libcublas.so.12"])
    env.install_wheel("arr", {"arr/_C.so": build_module(), "arr/blas.so": binding})
    assert ("arr", "error", "needed-libs") in get_doctor_problems(env)


def test_every_command_selects_the_cuda_variant_that_supports_the_gpu(env, cli, tmp_path):
    files = {
        "ops/libops_cuda130.so": build_kernel_library("sm_75"),
        "ops/libops_cuda131.so": build_kernel_library("sm_90"),
    }
    wheel = make_wheel(tmp_path / "dist", files, name="ops")
    page = tmp_path / "simple/ops/index.html"
    page.parent.mkdir(parents=True)
    page.write_text(f'<a href="{wheel.as_uri()}">{wheel.name}</a>')
    env.install_wheel("ops", files)

    assert get_doctor_problems(env, gpu="T4", driver="590.48.01") == {}
    assert "libops_cuda130.so" in get_variant_note(env, "ops", gpu="T4", driver="590.48.01")
    machine = ("--gpu", "T4", "--driver", "590.48.01")
    assert cli("pin", "ops", "--index-url", tmp_path / "simple", *machine).code == 0
    assert cli("audit", tmp_path / "simple", "ops", "--kind=pip", "--gpu=T4").code == 0
    assert get_package_report(env, "ops", gpu="A100")["verdict"] == "blocked"


def test_a_variant_is_exempt_only_where_its_cuda_cannot_target_the_gpu(cli, tmp_path):
    def get_blocked_binaries(newer_variant_path):
        files = {
            "ops/libops_cuda118.so": build_kernel_library("sm_70", "sm_80"),
            newer_variant_path: build_kernel_library("sm_80"),
        }
        findings = get_verify_problems(cli, make_wheel(tmp_path, files), "--arch", "70,80")
        return [
            finding["binary"] for (severity, _), finding in findings.items() if severity == "error"
        ]

    assert get_blocked_binaries("ops/libops_cuda130.so") == []
    assert get_blocked_binaries("ops/libops_cuda126.so") == ["ops/libops_cuda126.so"]


def test_the_framework_cuda_version_selects_the_library_variant(env):
    env.install_wheel("torch", make_torch_files(), version="2.5.1+cu124")
    files = {
        "bits/libbits_cuda123.so": build_kernel_library("sm_80"),
        "bits/libbits_cuda124.so": build_kernel_library("sm_90"),
    }
    env.install_wheel("bits", files, requires=["torch"])
    assert get_doctor_problems(env)["bits", "error", "arch-coverage"]["binary"].endswith(
        "cuda124.so"
    )


def test_a_missing_variant_for_the_framework_cuda_is_reported(env):
    env.install_wheel("torch", make_torch_files(), version="2.5.1+cu124")
    env.install_wheel(
        "bits",
        {f"bits/libbits_cuda{cuda}.so": build_kernel_library("sm_80") for cuda in (118, 123)},
    )
    [finding] = get_doctor_problems(env).values()
    assert "CUDA 12.4" in finding["message"]


@pytest.mark.parametrize(("gpu", "arch"), [("A100", "sm80"), ("H100", "sm90")])
def test_the_arch_variant_that_matches_the_gpu_is_loaded(env, gpu, arch):
    env.install_wheel(
        "ops",
        {f"ops/libops_sm{number}.so": build_kernel_library(f"sm_{number}") for number in (80, 90)},
    )
    assert get_doctor_problems(env, gpu=gpu) == {}
    assert f"libops_{arch}.so" in get_variant_note(env, "ops", gpu=gpu)
    assert get_package_report(env, "ops", gpu="T4")["verdict"] == "blocked"


def test_plugins_for_other_vendors_do_not_block_cuda(env, cli, tmp_path):
    files = {
        "bits/libbits_cuda126.so": build_kernel_library("sm_80"),
        "bits/libbits_rocm64.so": build_library(needed=["libamdhip64.so.6"]),
        "bits/libbits_xpu.so": build_library(needed=["libsycl.so.8"], runpath="/opt/intel/lib"),
    }
    env.install_wheel("bits", files)
    assert get_doctor_problems(env) == {}
    assert "libbits_cuda126.so" in get_variant_note(env, "bits")
    findings = get_verify_problems(cli, make_wheel(tmp_path, files), "--arch", "80")
    assert set(findings) == {("warning", "ptx-fallback")}


@pytest.mark.parametrize("installed_versions", [[], [59]])
def test_ffmpeg_version_variants_are_optional(env, installed_versions):
    files = {"audio/_C.so": build_module()}
    for ffmpeg, avcodec in ((4, 58), (5, 59), (6, 60)):
        needed = [f"libmadeupcodec.so.{avcodec}"]
        files[f"audio/_ffmpeg{ffmpeg}.so"] = build_library(
            source=MODULE_SOURCE, needed=needed, rpath="$ORIGIN"
        )
    env.install_wheel(
        "audio",
        files | {f"audio/libmadeupcodec.so.{n}": build_library() for n in installed_versions},
    )
    assert get_package_report(env, "audio")["verdict"] == "pass"


def test_a_cpu_only_extension_with_a_cuda_torch_is_reported(env, cli, tmp_path):
    files = {"vision/_ext.so": build_library(needed=["libc10.so"])}
    env.install_wheel("torch", make_torch_files())
    env.install_wheel("vision", files, requires=["torch"])

    assert set(get_doctor_problems(env)) == {("vision", "warning", "device-code")}
    assert "vision 1.0" in env.run_doctor(*DRIVER_ARGUMENTS, gpu="A100").out
    wheel = make_wheel(tmp_path, files, requires=["torch"])
    assert ("error", "device-code") in get_verify_problems(cli, wheel, "--arch", "80")
