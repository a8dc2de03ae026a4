"""`builder: external`: the gate, the ledger and `pin` on packages that the project built."""

import pytest

from cudagate.cuda.arch import Arch
from cudagate.testing.results import CaseStatus, JobOutcome
from support.fixtures.device_code import build_library, build_windows_dll
from support.fixtures.external_packages import (
    ARM,
    LINUX,
    WINDOWS,
    build_cpu_library,
    build_kernel_library,
    make_device_code,
    make_external_conda,
    make_external_wheel,
    set_aarch64_machine,
)
from support.fixtures.releases import Project, get_blocking_rules

ARCHS = tuple(map(Arch.parse, ("sm_75", "sm_90")))
ANY_PYTHON = f"py3-none-{LINUX}"


@pytest.fixture
def project(tmp_path):
    settings = {
        "cuda": ["12.9"],
        "python": ["3.12"],
        "archs": ["sm_75", "sm_90"],
        "formats": ["wheel"],
    }
    return Project.create(
        tmp_path / "é", builder="external", gate={"evidence": "static"}, **settings
    )


@pytest.fixture
def run_pin(cli, project):
    return lambda *arguments: cli("pin", "demo", "--ledger", project.release, "--json", *arguments)


def get_cells_by_file(run):
    assert get_blocking_rules(run) == []
    return {
        entry["path"].partition("/")[2]: [record["cell"] for record in entry["serves"] or [entry]]
        for entry in run.json["artifacts"]
    }


def make_multi_cuda_wheel(project, cuda_129_archs=("sm_90",)):
    project.update_matrix(cuda=["11.8", "12.9"], archs={"11.8": "sm_75, sm_90", "12.9": "sm_90"})
    libraries = {
        "libops_cuda118.so": build_kernel_library("11.8"),
        "libops_cuda129.so": build_kernel_library("12.9", cuda_129_archs),
    }
    return make_external_wheel(project.dist, libraries, tag=ANY_PYTHON)


@pytest.mark.network
@pytest.mark.toolchain
def test_a_wheel_with_no_label_is_matched_by_the_compiler_of_its_kernels(project, run_gate):
    project.update_matrix(cuda=["12.6", "12.9"])
    cuda_126_wheel, cuda_129_wheel = (
        make_external_wheel(project.dist, build_kernel_library("12.6"), build="1"),
        make_external_wheel(project.dist, build="2"),
    )
    assert get_cells_by_file(run_gate()) == {
        cuda_126_wheel.name: ["cuda126_py312"],
        cuda_129_wheel.name: ["cuda129_py312"],
    }


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("tag", [ANY_PYTHON, f"cp312-abi3-{LINUX}"])
def test_one_wheel_covers_each_python_that_can_install_it(project, run_gate, tag):
    project.update_matrix(python=["3.12", "3.13"])
    file = make_external_wheel(project.dist, tag=tag)
    assert get_cells_by_file(run_gate()) == {file.name: ["cuda129_py312", "cuda129_py313"]}
    project.update_matrix(python=["3.11", "3.12", "3.13"])
    assert get_blocking_rules(run_gate()) == ["missing-cell"] * ("abi3" in tag)


@pytest.mark.network
@pytest.mark.toolchain
def test_feedstock_directories_and_names_work_with_pin(project, run_gate, run_pin):
    project.update_matrix(formats=["conda"], cuda=["12.9", "cpu"], axes={"torch": ["2.8", "2.9"]})
    for torch in (8, 9):
        requirements = [f"pytorch >=2.{torch}.1,<2.{torch + 1}.0a0"]
        directory = project.dist / "linux-64"
        make_external_conda(
            directory, build=f"cuda129py312h{torch}_6", build_number=6, depends=requirements
        )
        make_external_conda(
            directory,
            build_cpu_library(),
            build=f"cpu_py312h{torch}_6",
            depends=requirements,
            suffix=".tar.bz2",
        )
    assert get_cells_by_file(run_gate())["demo-1.0-cpu_py312h8_6.tar.bz2"] == ["cpu_torch28_py312"]
    result = run_pin("--gpu", "T4").json
    assert result["spec"] in ("demo=1.0=cuda129py312h8_6", "demo=1.0=cuda129py312h9_6")
    assert {record["reason"] for record in result["rejected"]} == {"is not a CUDA build"}


@pytest.mark.network
@pytest.mark.toolchain
def test_a_local_version_in_the_file_name_selects_the_axis_value(project, run_gate, run_pin):
    project.update_matrix(axes={"torch": ["2.2", "2.20"]})
    for torch in ("2.2", "2.20"):
        file = make_external_wheel(project.dist, requires=["torch"])
        file.rename(file.with_name(file.name.replace("1.0", f"1.0+cu12torch{torch}cxx11abiTRUE")))
    assert list(get_cells_by_file(run_gate()).values()) == [
        ["cuda129_torch22_py312"],
        ["cuda129_torch220_py312"],
    ]
    assert run_pin("--gpu", "T4").code == 0


@pytest.mark.network
@pytest.mark.toolchain
def test_each_library_is_checked_against_the_archs_of_its_cuda(project, run_gate, cli):
    file = make_multi_cuda_wheel(project)
    assert get_cells_by_file(run_gate()) == {file.name: ["cuda118_py312", "cuda129_py312"]}
    assert cli("verify", "--matrix", project.matrix).code == 0
    make_multi_cuda_wheel(project, cuda_129_archs=("sm_75",))
    (block,) = run_gate("--restage").json["blocks"]
    assert (block["rule"], block["archs"]) == ("arch-coverage", ["sm_90"])
    assert "libops_cuda129.so" in block["message"]
    assert cli("verify", "--matrix", project.matrix).code == 1


@pytest.mark.network
@pytest.mark.toolchain
def test_a_library_for_an_unlisted_cuda_is_reported_as_not_checked(project, run_gate):
    make_multi_cuda_wheel(project, cuda_129_archs=("sm_75",))
    project.update_matrix(cuda=["11.8"])
    run = run_gate()
    assert get_blocking_rules(run) == []
    assert any(
        "libops_cuda129.so: a variant for a CUDA" in message for message in run.json["not_checked"]
    )


@pytest.mark.network
@pytest.mark.toolchain
def test_pin_lists_the_compatible_cuda_versions(project, run_gate, run_pin):
    make_multi_cuda_wheel(project)
    run_gate()
    result = run_pin("--gpu", "H100", "--driver", "520.61.05", "--python", "3.13").json
    assert result["spec"] == "demo==1.0"
    assert result["notes"][1].endswith("must be among 11.8")
    assert run_pin("--gpu", "H100").json["notes"][1].endswith("among 11.8, 12.9")
    failed_result = run_pin("--gpu", "H100", "--driver", "520.56").json
    assert [record["reason"] for record in failed_result["rejected"]] == [
        "requires driver 520.61.05 or newer"
    ]


@pytest.mark.network
@pytest.mark.toolchain
def test_a_waived_glibc_requirement_excludes_only_that_cuda(project, run_gate, run_pin):
    newer_libc = build_library(
        source="int f(void) { return 0; }", versions={"GLIBC_2.34": "f"}, soname="libc.so.6"
    )
    dependent_library = build_library(
        make_device_code(), source="int f(void); int g(void) { return f(); }", against=[newer_libc]
    )
    libraries = {
        "libops_cuda118.so": build_kernel_library("11.8"),
        "libops_cuda129.so": dependent_library,
    }
    project.update_matrix(cuda=["11.8", "12.9"])
    make_external_wheel(project.dist, libraries)
    assert get_blocking_rules(run_gate()) == ["glibc"]
    project.update_matrix(waivers=[{"check": "glibc", "binary": "*129.so", "reason": "known"}])
    run = run_gate()
    assert get_blocking_rules(run) == [] and not [
        text for text in run.json["warnings"] if "[waiver]" in text
    ]
    assert run_pin("--gpu", "T4", "--glibc", "2.28").json["notes"][1].endswith("among 11.8")


@pytest.mark.network
@pytest.mark.toolchain
def test_a_pass_counts_only_for_the_library_that_the_tests_loaded(project, run_gate):
    file = make_multi_cuda_wheel(project)
    project.write_results(file, ARCHS[1:], installed=("nvidia_cuda_runtime_cu12==12.9.79",))
    project.update_matrix(gate={"evidence": "static", "install": True})
    cuda_118_record, cuda_129_record = run_gate().json["artifacts"][0]["serves"]
    assert [
        record["archs"]["sm_90"]["evidence"] for record in (cuda_118_record, cuda_129_record)
    ] == ["static", "emulated"]
    project.update_matrix(gate={"evidence": "emulated"})
    (block,) = run_gate().json["blocks"]
    assert block["rule"] == "evidence" and "the CUDA 11.8 library" in block["message"]


@pytest.mark.network
@pytest.mark.toolchain
def test_dropping_one_library_is_a_regression(project, run_gate):
    make_multi_cuda_wheel(project)
    assert run_gate("--publish").code == 0
    next(project.dist.iterdir()).unlink()
    project.set_version("1.1")
    project.update_matrix(cuda=["11.8"])
    make_external_wheel(project.dist, build_kernel_library("11.8"), version="1.1")
    (block,) = run_gate().json["blocks"]
    assert (block["rule"], block["subject"]) == ("loss", "cuda129_py312 (wheel)")


@pytest.mark.network
@pytest.mark.toolchain
def test_a_cuda_build_without_kernels_does_not_pass_as_either_variant(project, run_gate):
    project.update_matrix(cuda=["12.9", "cpu"])
    make_external_wheel(project.dist, build_cpu_library(), version="1.0+cpu")
    unlabeled_wheel = make_external_wheel(project.dist, build_cpu_library())
    assert get_blocking_rules(run_gate()) == ["duplicate", "missing-cell"]
    unlabeled_wheel.unlink()
    make_external_wheel(project.dist, build_cpu_library(), version="1.0+cu129")
    assert get_blocking_rules(run_gate()) == ["device-code"]


@pytest.mark.network
@pytest.mark.toolchain
def test_a_cpu_variant_must_require_no_cuda_and_must_import(project, run_gate):
    project.update_matrix(cuda=["12.9", "cpu"], gate={"evidence": "emulated"})
    project.write_results(make_external_wheel(project.dist, version="1.0+cu129"), ARCHS)
    make_external_wheel(project.dist, build_cpu_library(("libcudart.so.12",)), version="1.0+cpu")
    assert get_blocking_rules(run_gate()) == ["device-code", "not-installed"]
    file = make_external_wheel(project.dist, build_cpu_library(), version="1.0+cpu")
    project.write_results(file, ARCHS[:1], outcome=JobOutcome.UNSUPPORTED, tests=())
    assert get_blocking_rules(run_gate()) == []
    assert "CPU variant" in (project.results / "report.html").read_text()
    project.write_results(file, ARCHS[:1], status=CaseStatus.FAILED)
    assert get_blocking_rules(run_gate()) == ["failed-tests"]


@pytest.mark.network
@pytest.mark.toolchain
def test_platforms_listed_as_untested_are_gated_and_pinned(project, run_gate, run_pin, cli):
    project.update_matrix(platforms=["linux-64", "linux-aarch64", "win-64"], gate={})
    project.write_results(make_external_wheel(project.dist), ARCHS)
    arm_wheel = make_external_wheel(
        project.dist, set_aarch64_machine(build_kernel_library()), tag=f"cp312-cp312-{ARM}"
    )
    windows_wheel = make_external_wheel(
        project.dist,
        {"ops.dll": build_windows_dll(make_device_code())},
        tag=f"cp312-cp312-{WINDOWS}",
    )
    fixes = [block["fix"] for block in run_gate().json["blocks"]]
    assert "on linux-aarch64" in fixes[0] and "untested: [win-64]" in fixes[1]
    assert cli("test", "--matrix", project.matrix, "--only", "win-64").code == 3
    project.update_matrix(gate={"untested": ["linux-aarch64", "win-64"]})
    assert "[tests] win-64: listed under gate.untested" in run_gate().json["not_checked"]
    for platform, file in (("linux-aarch64", arm_wheel), ("win-64", windows_wheel)):
        result = run_pin("--gpu", "H100", "--platform", platform).json
        assert (result["file"], result["evidence"], result["rejected"]) == (file.name, "static", [])
    make_external_wheel(project.dist, build_kernel_library(), tag=f"cp312-cp312-{ARM}")
    make_external_wheel(
        project.dist,
        {"ops.dll": build_windows_dll(make_device_code(archs=["sm_75"]))},
        tag=f"cp312-cp312-{WINDOWS}",
    )
    assert set(get_blocking_rules(run_gate("--restage"))) == {"python-abi", "arch-coverage"}


@pytest.mark.network
@pytest.mark.toolchain
def test_two_platforms_may_share_a_conda_file_name(project, run_gate):
    project.update_matrix(formats=["conda"], platforms=["linux-64", "linux-aarch64"])
    make_external_conda(project.dist / "linux-64")
    make_external_conda(
        project.dist / "linux-aarch64",
        set_aarch64_machine(build_kernel_library()),
        subdir="linux-aarch64",
    )
    assert [run_gate("--publish").code, run_gate("--publish").code] == [0, 0]
    assert len(project.ledger.published_files) == 2


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("wheel_options", "rule", "expected_message"),
    [
        ({"content": "12.6"}, "stray-file", "for CUDA 12.6, Python 3.12, linux-64"),
        ({"name": "other"}, "stray-file", "package of other 1.0"),
        ({"version": "0.9"}, "not-as-planned", "0.9, expected 1.0"),
        ({"content": "13.0", "version": "1.0+cu129"}, "cuda-version", "13.0"),
    ],
)
def test_a_file_of_another_release_blocks(project, run_gate, wheel_options, rule, expected_message):
    make_external_wheel(
        project.dist,
        **{**wheel_options, "content": build_kernel_library(wheel_options.get("content", "12.9"))},
    )
    block = run_gate().json["blocks"][0]
    assert block["rule"] == rule and expected_message in block["message"]


@pytest.mark.network
@pytest.mark.toolchain
def test_two_variants_under_one_name_block(project, run_gate):
    project.update_matrix(cuda=["12.6", "12.9"])
    make_external_wheel(project.dist / "cu126", build_kernel_library("12.6"))
    make_external_wheel(project.dist / "cu129")
    assert get_blocking_rules(run_gate())[0] == "duplicate"


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("tag", ["py3-none-macosx_14_0_arm64", f"cp313-cp313t-{LINUX}"])
def test_a_wheel_with_an_unsupported_tag_is_skipped_with_a_warning(project, run_gate, cli, tag):
    file, unsupported_wheel = (
        make_external_wheel(project.dist),
        make_external_wheel(project.dist, build_cpu_library(), tag=tag),
    )
    run = run_gate()
    assert list(get_cells_by_file(run)) == [file.name]
    assert unsupported_wheel.name in run.json["warnings"][0]
    verify_result = cli("verify", "--matrix", project.matrix)
    assert verify_result.code == 0 and "is not checked" in verify_result.err


@pytest.mark.parametrize("command", ["build", "lock", "render"])
def test_build_commands_reject_an_external_project(project, cli, command):
    run = cli(command, "--matrix", project.matrix)
    assert run.code == 2 and "own builds into dist/" in run.err


def test_only_an_external_build_has_a_cpu_variant(project, cli):
    project.update_matrix(cuda=["12.9", "cpu"])
    cell = cli("plan", "--matrix", project.matrix, "--json").json["cells"][1]
    assert (cell["id"], cell["cuda"], cell["archs"]) == ("cpu_py312", None, [])
    project.update_matrix(builder="conda-build")
    assert "does not build a CPU variant" in cli("plan", "--matrix", project.matrix).err
