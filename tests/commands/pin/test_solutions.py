"""`pin` on packages with dependencies, solved by uv or rattler and installed by pip or uv."""

import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from cudagate.repositories.conda.install import install_packages
from cudagate.repositories.conda.solve import solve_environment
from support.fixtures.channels import BodyWithoutLength, add_conda, add_wheel, publish_wheel
from support.fixtures.cuda_stacks import (
    build_kernel_library,
    build_module,
    make_call_source,
    make_torch_files,
)
from support.fixtures.device_code import build_library
from support.fixtures.installed_environments import MODULE_SOURCE, build_cudnn_library
from support.fixtures.ledgers import make_arch_record, make_released_file, write_ledger
from support.fixtures.venvs import Venv

V100 = ("--machine", "V100:535")
LOGIN = b"<html><body><h1>Sign in</h1><a href='/sso'>Continue</a></body></html>"


@pytest.fixture
def run_pin(cli, server):
    return lambda *arguments: cli("pin", *arguments, "--index-url", f"{server.url}/simple", *V100)


@pytest.fixture
def install_and_diagnose(cli, tmp_path):
    """Return a function that installs `pin_output` in a new virtualenv and runs `doctor`.

    The function returns the exit code of `doctor`.
    """

    def install_pins(pin_output, installer="uv"):
        venv = Venv(tmp_path / installer, cli)
        Path("pinned.txt").write_text(pin_output.replace("--extra-index-url", "--index-url"))
        arguments = ["--python", venv.python, "install", "--isolated"]
        if installer == "uv":
            arguments = ["pip", "install", "--python", venv.python, "--no-config"]
        subprocess.run(
            [sys.executable, "-m", installer, *arguments, "-qr", "pinned.txt"], check=True
        )
        return cli("doctor", "-p", venv.prefix, *V100).code

    return install_pins


def publish_jax(root):
    """Publish a pure Python package whose extra installs a plugin that accepts any cuDNN 9."""
    extras = [f'jax-cuda{n}-plugin; extra == "cuda{n}"' for n in (12, 13)]
    publish_wheel(root, "jax", "1.0", {"jax/__init__.py": ""}, requires=extras)
    plugin = build_module("sm_70", needed=("libcudnn.so.9",), rpath="$ORIGIN/../nvidia/cudnn/lib")
    requirements = ["nvidia-cudnn-cu12>=9,<10"]
    publish_wheel(root, "jax-cuda12-plugin", "1.0", {"plugin/_C.so": plugin}, requires=requirements)
    for version, number in (("9.10.2.21", 91002), ("9.11.0.98", 91100), ("9.13.0.50", 91300)):
        files = {
            "nvidia/cudnn/lib/libcudnn.so.9": build_cudnn_library(
                number, 12090, soname="libcudnn.so.9"
            )
        }
        publish_wheel(root, "nvidia-cudnn-cu12", version, files)


def publish_torch(root, version, cuda, *archs, **options):
    runtime = f"nvidia-cuda-runtime-cu{cuda}"
    publish_wheel(root, runtime, f"{cuda}.{version}")
    files = make_torch_files(*archs or ["sm_70"], defines=(f"at_{version.replace('.', '_')}",))
    return publish_wheel(root, "torch", version, files, requires=[runtime], **options)


def publish_extension(root, version, torch_version, requirement):
    source = make_call_source(f"at_{torch_version.replace('.', '_')}")
    files = {"vision/_C.so": build_module("sm_70", source=source, needed=("libc10.so",))}
    return publish_wheel(root, "vision", version, files, requires=[requirement])


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_an_extra_is_solved_with_a_cudnn_upper_bound_and_passes_doctor(
    run_pin, server, install_and_diagnose, installer
):
    publish_jax(server.directory)
    run = run_pin("jax[cuda12]")
    assert "# nvidia-cudnn-cu12<9.11, because 9.13.0.50 no longer supports Tesla V100" in run.out
    assert not [name for name in server.downloads if "9.13" in name or "9.11" in name]
    if installer == "pip":  # the short form: only the upper bound restricts cuDNN
        arguments = shlex.split(next(x for x in run.out.splitlines() if "#   pip install" in x)[1:])
        assert (
            install_and_diagnose("\n".join([" ".join(arguments[2:4]), *arguments[4:]]), "pip") == 0
        )
    else:
        assert install_and_diagnose(run.out) == 0


@pytest.mark.network
@pytest.mark.toolchain
def test_doctor_fails_the_set_without_the_upper_bound(server, install_and_diagnose):
    publish_jax(server.directory)
    assert install_and_diagnose(f"--index-url {server.url}/simple\njax[cuda12]") == 1


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("requested_spec", "reason"),
    [
        ("jax", "contains no device code, and installs no package that does"),
        ("jax[cuda13]", "is for CUDA 13.0, which no longer supports Tesla V100 (sm_70)"),
        ("jax[cuda]", "has no extra cuda that installs anything"),
    ],
)
def test_a_compatible_extra_is_suggested(run_pin, server, requested_spec, reason):
    publish_jax(server.directory)
    run = run_pin(requested_spec, "--json")
    assert (run.code, run.json["rejected"][0]["reason"]) == (1, reason)
    assert (run.json["other_packages"], run.json["would_fit"]) == (["jax[cuda12]"], [])


@pytest.mark.network
@pytest.mark.toolchain
def test_the_package_variant_for_another_cuda_is_suggested(cli, server):
    for name in ("cupy-cuda11x", "cupy-cuda12x"):
        publish_wheel(server.directory, name, "13.0", {"cupy/_C.so": build_module("sm_75")})
    run = cli("pin", "cupy-cuda12x", "--index-url", f"{server.url}/simple", "--machine", "T4:470")
    assert (run.code, server.downloads) == (1, [])
    assert "Pin this instead, which may be compatible: cupy-cuda11x" in run.out


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("metadata_source", ["core metadata", "ranges"])
def test_requirements_exclude_a_wheel_without_a_download(
    run_pin, server, monkeypatch, metadata_source
):
    if metadata_source == "ranges":
        server.ranges = bytes
        monkeypatch.setattr("cudagate.repositories.package_reader.SMALL_FILE_SIZE", 0)
    compatible_wheel = publish_torch(server.directory, "2.10", 12)
    publish_torch(server.directory, "2.11", 13, core_metadata=metadata_source != "ranges")
    result = run_pin("torch", "--json").json
    assert (result["spec"], result["set_verified"]) == ("torch==2.10", True)
    assert "is for CUDA 13.0" in result["rejected"][0]["reason"]
    assert [name for name in server.downloads if "torch" in name] == [compatible_wheel.name]
    server.requests.clear()
    assert (run_pin("torch", "--json").json, server.downloads) == (result, [])


@pytest.mark.network
@pytest.mark.toolchain
def test_another_python_is_not_suggested_for_a_build_with_incompatible_cuda(run_pin, server):
    publish_torch(server.directory, "2.10", 12, tag="cp312-cp312-linux_x86_64")
    publish_torch(server.directory, "2.11", 13, tag="cp313-cp313-linux_x86_64")
    assert run_pin("torch", "--python", "3.9", "--json").json["would_fit"] == [
        "with Python 3.12, torch-2.10-cp312-cp312-linux_x86_64.whl "
        "may be compatible (it was not verified)"
    ]


@pytest.mark.network
@pytest.mark.toolchain
def test_multiple_packages_and_version_constraints_are_solved_together(
    run_pin, server, install_and_diagnose
):
    for version, cuda in (("2.9", 12), ("2.10", 12), ("2.11", 13)):
        publish_torch(server.directory, version, cuda)
        publish_extension(server.directory, f"0.{version}", version, f"torch=={version}")
    joint_result = run_pin("vision", "torch", "--json").json
    assert (joint_result["spec"], joint_result["requirements"]) == (
        "vision==0.2.10",
        ["torch==2.10"],
    )
    assert joint_result["rejected"][0]["reason"].startswith(
        "depends on torch 2.11, which is for CUDA 13"
    )
    constrained_result = run_pin("vision", "--with", "torch==2.9.*", "--json").json
    assert constrained_result["spec"] == "vision==0.2.9"
    assert "cannot be installed: " in constrained_result["rejected"][0]["reason"]
    assert install_and_diagnose(constrained_result["install"]) == 0


@pytest.mark.network
@pytest.mark.toolchain
def test_an_open_range_is_limited_to_releases_with_the_symbols_and_gpu(
    run_pin, server, install_and_diagnose
):
    publish_torch(server.directory, "2.8", 12)
    publish_torch(server.directory, "2.9", 12)
    publish_torch(server.directory, "2.10", 12, "sm_75")
    publish_extension(server.directory, "1.0", "2.8", "torch")
    result = run_pin("vision", "--json").json
    reason = "torch 2.9 does not define symbols that vision uses"
    assert result["caps"] == [{"spec": "torch<2.9", "reason": reason}]
    assert install_and_diagnose(result["install"]) == 0


@pytest.mark.network
@pytest.mark.toolchain
def test_a_build_without_kernels_is_rejected_despite_framework_kernels(run_pin, server):
    publish_torch(server.directory, "2.9", 12)
    publish_extension(server.directory, "1.0", "2.9", "torch")
    files = {"vision/_C.so": build_library(source=MODULE_SOURCE, needed=["libc10.so"])}
    publish_wheel(server.directory, "vision", "2.0", files, requires=["torch"])
    result = run_pin("vision", "--json").json
    assert result["spec"] == "vision==1.0"
    assert result["rejected"][0]["reason"] == "has operators only for the CPU"


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("has_extra", [True, False])
def test_an_external_library_is_installed_by_its_extra_or_reported(run_pin, server, has_extra):
    curand_files = {
        "nvidia/curand/lib/libcurand.so.10": build_kernel_library("sm_70", soname="libcurand.so.10")
    }
    publish_wheel(server.directory, "nvidia-curand-cu12", "10.3", curand_files)
    publish_wheel(server.directory, "numpy", "2.0")
    extension = build_module(
        "sm_70", needed=("libcurand.so.10",), rpath="$ORIGIN/../nvidia/curand/lib"
    )
    requirements = ["numpy", *['nvidia-curand-cu12; extra == "ctk"'] * has_extra]
    publish_wheel(server.directory, "ops", "1.0", {"ops/_C.so": extension}, requires=requirements)
    result = run_pin("ops", "--json").json
    assert ("ops[ctk]==1.0" in result["install"]) == has_extra
    assert result["to_supply"] == ([] if has_extra else ["libcurand.so.10"])


@pytest.mark.network
@pytest.mark.toolchain
def test_dependencies_that_no_given_source_has_are_reported_as_not_verified(run_pin, server):
    publish_wheel(
        server.directory, "ops", "1.0", {"ops/_C.so": build_module("sm_70")}, requires=["numpy"]
    )
    result = run_pin("ops", "--json").json
    assert (result["spec"], result["set_verified"]) == ("ops==1.0", False)
    assert "no specified source has numpy" in result["notes"][-1]
    assert run_pin("ops", "--with", "numpy<2").code == 3


@pytest.mark.network
@pytest.mark.toolchain
def test_a_split_conda_package_is_checked_by_its_dependency_kernels(cli, server, tmp_path):
    for version, cuda, arch in (("1.9", "11.8", "sm_75"), ("1.10", "11.8", "sm_80")):
        core_files = {"lib/libcore.so": build_kernel_library(arch, soname="libcore.so")}
        requirements = [f"cuda-version >={cuda}"]
        add_conda(server.directory, version, name="libcore", files=core_files, depends=requirements)
        add_conda(server.directory, version, name="meta", files={}, depends=[f"libcore {version}"])
    for cuda in ("11.8", "12.9"):
        add_conda(server.directory, cuda, name="cuda-version", files={})
    run = cli("pin", "meta", "-c", server.url, "--machine", "T4:470", "--json")
    assert run.json["rejected"][0]["reason"] == (
        "depends on libcore 1.10, which has no code for Tesla T4 (sm_75)"
    )
    specs = shlex.split(run.json["install"])[4:]
    assert specs == ["meta==1.9=h1_0", "cuda-version<12.0"]
    install_packages(solve_environment(specs, [server.url, "nodefaults"]), tmp_path / "env")
    assert cli("doctor", "-p", tmp_path / "env", "--machine", "T4:470").code == 0


@pytest.mark.network
@pytest.mark.toolchain
def test_the_with_option_selects_a_ledger_entry_by_axis(cli, monkeypatch):
    release = Path("release").absolute()
    entries = [
        replace(
            make_released_file(
                add_conda(release, "1.0.0", build=f"t{index}"), sm_70=make_arch_record()
            ),
            axes=axes,
        )
        for index, axes in enumerate(({"torch": "2.9"}, {"torch": "2.10"}))
    ]
    write_ledger(release, *entries)
    for requested_spec, build in (("pytorch=2.9", "t0"), ("torch==2.10.*", "t1")):
        assert (
            cli("pin", "ops", *V100, "--with", requested_spec).out.split()[-2]
            == f"ops=1.0.0={build}"
        )
    assert cli("pin", "ops", *V100, "--json").json["requirements"] == ["pytorch=2.10"]
    Path("env/lib/python3.11/site-packages/torch-2.9.1.dist-info").mkdir(parents=True)
    monkeypatch.setenv("VIRTUAL_ENV", str(Path("env").absolute()))
    assert cli("pin", "ops", *V100, "--json").json["requirements"] == ["pytorch=2.9"]
    failed_run = cli("pin", "ops", *V100, "--with", "pytorch>=2.11")
    assert failed_run.code == 1
    assert "is built for torch 2.9, not for pytorch>=2.11" in failed_run.out


def test_without_a_source_the_error_starts_with_suggested_commands(cli):
    run = cli("pin", "jax[cuda12]", "--gpu", "V100")
    line = "cudagate pin 'jax[cuda12]' --gpu 'Tesla V100'"
    assert run.code == 3
    assert [text.strip() for text in run.err.splitlines()[1:3]] == [
        f"{line} --index-url",
        f"{line} --channel conda-forge",
    ]


def get_first_link(server, project):
    return (server.directory / "simple" / project / "index.html").read_bytes().splitlines()[0]


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("url_suffix", "response", "expected_message"),
    [
        ("/vision/", LOGIN, "may be a login page"),
        ("/vision/", "no length", "may be truncated"),
        ("/vision/", "half a link", "truncated inside a link"),
        ("/torch/", LOGIN, "may be a login page"),
        ("/torch/", "no length", "may be truncated"),
        ("/torch/", 401, "401"),
        ("/nvidia-cuda-runtime-cu12/", LOGIN, "may be a login page"),
        ("vision-2.0-py3-none-linux_x86_64.whl.metadata", LOGIN, "unexpected hash"),
        ("torch-2.10-py3-none-linux_x86_64.whl", LOGIN, "sent a web page"),
        ("torch-2.10-py3-none-linux_x86_64.whl", b"PK other bytes", "and lists it as"),
        ("torch-2.10-py3-none-linux_x86_64.whl", "stall", "timed out"),
    ],
)
def test_a_timeout_invalid_response_or_login_page_exits_3(
    run_pin, server, monkeypatch, url_suffix, response, expected_message
):
    for version in ("2.9", "2.10"):
        publish_torch(server.directory, version, 12)
    for version in ("1.0", "2.0"):
        files = {"vision/_C.so": build_module("sm_70")}
        publish_wheel(server.directory, "vision", version, files, requires=["torch"])
    if response in ("no length", "half a link"):
        link = get_first_link(server, url_suffix.strip("/"))
        response = BodyWithoutLength(link) if response == "no length" else link + link[:30]
    if response == "stall":
        monkeypatch.setenv("CUDAGATE_HTTP_TIMEOUT", "0.6")
        monkeypatch.setattr("cudagate.util.http.MAX_ATTEMPTS", 1)
    server.responses[url_suffix] = response
    run = run_pin("vision")
    assert (run.code, run.out) == (3, "")
    assert expected_message in run.err


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("response", [LOGIN, b"PK\3\4 cut short"])
def test_a_corrupt_download_without_a_hash_does_not_select_an_older_build(
    run_pin, server, response
):
    add_wheel(server.directory, "1.0")
    newer_wheel = add_wheel(server.directory, "2.0")
    page = server.directory / "simple/ops/index.html"
    page.write_text(page.read_text().replace("#sha256=", "#x"))
    server.responses[newer_wheel.name] = response
    assert run_pin("ops").code == 3


@pytest.mark.network
@pytest.mark.toolchain
def test_a_login_page_for_a_ledger_file_exits_3_instead_of_a_hash_mismatch(cli, server):
    package = add_conda(server.directory, "1.0.0")
    write_ledger(server.directory, make_released_file(package, sm_70=make_arch_record()))
    server.responses[package.name] = LOGIN
    assert cli("pin", "ops", *V100, "--ledger", server.url).code == 3
