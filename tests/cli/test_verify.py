import json
import re
from importlib.resources import files
from xml.etree import ElementTree

import jsonschema
import pytest

from cudagate.commands.verify import verify
from cudagate.matrix.loader import load_matrix
from cudagate.matrix.planner import make_plan
from cudagate.output.verify_report import verify_report_to_json
from support.fixtures import toolchain
from support.fixtures.device_code import (
    build_library,
    compile_cuda,
    make_cubin,
    make_fatbin,
    make_ptx,
)
from support.fixtures.inventories import make_manifest
from support.fixtures.packages import make_conda, make_wheel

SCHEMA = json.loads((files("cudagate") / "schemas/verify.schema.json").read_text())
MATRIX = """
package: {name: demo, version: "1.0"}
cuda: [10.0, 10.2]
cudnn: [7.6]
python: [3.7]
archs: [sm_70, sm_75]
"""
SPECIAL_CHARACTER_NAME = "p/a\n::error::x\x1b[2J|<b>%0A.so"
WAIVER = 'check = "arch-coverage"\nbinary = "hopper.so"\nreason = "chosen at run time"\n'


def build_ops_library(*archs, kernel="_Z3sumPf"):
    return build_library(
        make_fatbin(*(make_cubin(arch, kernel) for arch in archs), make_ptx(archs[-1], kernel))
    )


@pytest.fixture(scope="module")
def valid_library():
    return build_ops_library("sm_70", "sm_75")


@pytest.fixture(scope="module")
def hopper_library():
    return build_ops_library("sm_90a")


@pytest.fixture(autouse=True)
def isolated_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


@pytest.fixture
def valid_wheel(tmp_path, valid_library):
    return make_wheel(tmp_path, {"p/ops.so": valid_library}, name="good", version="1.0+cu100")


@pytest.fixture
def mixed_wheel(tmp_path, valid_library, hopper_library):
    return make_wheel(
        tmp_path, {"p/ops.so": valid_library, "p/hopper.so": hopper_library}, name="mixed"
    )


@pytest.fixture
def corrupt_wheel(tmp_path):
    (tmp_path / "broken-1.0-py3-none-any.whl").write_bytes(b"PK\x03\x04")
    return tmp_path / "broken-1.0-py3-none-any.whl"


@pytest.mark.network
@pytest.mark.toolchain
def test_without_targets_the_report_lists_gpus_and_minimum_drivers(cli, valid_wheel):
    cli_result = cli("verify", valid_wheel)
    assert cli_result.code == 0
    assert len(cli_result.out.splitlines()) <= 24
    assert re.search(r"sm_75 .*Tesla T4.* native +410\.48", cli_result.out)
    assert "labelled CUDA 10.0" in cli_result.out


@pytest.mark.network
@pytest.mark.toolchain
def test_the_colored_report_has_the_same_text(cli, mixed_wheel, monkeypatch):
    plain_output = cli("verify", mixed_wheel).out
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    coloured_output = cli("verify", mixed_wheel).out
    assert coloured_output != plain_output
    assert re.sub(r"\x1b\[[0-9;]*m", "", coloured_output).split() == plain_output.split()


@pytest.mark.network
@pytest.mark.toolchain
def test_an_unreadable_artifact_is_reported_and_the_others_are_still_checked(
    cli, valid_wheel, corrupt_wheel, mixed_wheel
):
    cli_result = cli("verify", corrupt_wheel, valid_wheel, "--json")
    assert (cli_result.code, cli_result.json["verdict"]) == (3, "unchecked")
    assert [artifact["verdict"] for artifact in cli_result.json["artifacts"]] == [
        "unchecked",
        "pass",
    ]
    assert corrupt_wheel.name in cli("verify", corrupt_wheel).out
    assert cli("verify", corrupt_wheel, mixed_wheel, "--arch", "75").code == 1


@pytest.mark.network
@pytest.mark.toolchain
def test_the_json_follows_its_schema_and_matches_the_api(
    cli, valid_wheel, corrupt_wheel, mixed_wheel
):
    mixed_wheel.with_name("w.toml").write_text(f"[[waivers]]\n{WAIVER}")
    cli_result = cli(
        "verify",
        valid_wheel,
        corrupt_wheel,
        mixed_wheel,
        "--arch=61,75",
        "--waivers=w.toml",
        "--json",
    )

    jsonschema.validate(cli_result.json, SCHEMA)
    assert set(cli_result.json["artifacts"][0]) == set(SCHEMA["$defs"]["artifact"]["properties"])
    assert cli_result.json["artifacts"][0]["evidence"] == {"sm_61": "none", "sm_75": "static"}
    result = verify([valid_wheel, corrupt_wheel, mixed_wheel], arch="61,75", waivers="w.toml")
    assert (verify_report_to_json(result.artifacts), result.exit_code) == (
        cli_result.json,
        cli_result.code,
    )


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("report_format", ["text", "json", "junit", "github"])
def test_a_waiver_of_the_project_appears_in_every_report(cli, tmp_path, mixed_wheel, report_format):
    (tmp_path / "pyproject.toml").write_text(f"[[tool.cudagate.waivers]]\n{WAIVER}")
    cli_result = cli("verify", mixed_wheel, "--arch", "75", "--format", report_format)
    assert cli_result.code == 0
    assert "chosen at run time" in cli_result.out
    assert cli("verify", mixed_wheel, "--arch", "75", "--isolated").code == 1


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_output"),
    [
        (["--binary", "ops.so"], 0, "p/hopper.so: not selected by --binary"),
        (["--ignore", "arch-coverage"], 0, "[arch-coverage] ignored"),
        (["--select", "rpath,needed-libs"], 0, "not selected"),
        (["--binary", "nothing*"], 3, "matches none"),
        (["--binary", "ops.so", "--binary", "typo.so"], 3, "matches none"),
        (["--select", "glibc"], 3, "none of the selected checks applies"),
    ],
)
def test_items_excluded_by_a_filter_are_reported(
    cli, mixed_wheel, arguments, exit_code, expected_output
):
    cli_result = cli("verify", mixed_wheel, "--arch", "75", *arguments)
    assert cli_result.code == exit_code
    assert expected_output in cli_result.out


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--select", "arch-coverge"], "did you mean 'arch-coverage'"),
        (["--select", ""], "unknown check"),
        (["--select", "rpath", "--ignore", "rpath"], "no check to run"),
        (["--arch", ""], "empty"),
        (["--driver", "12.4"], "looks like a CUDA version"),
        (["--waivers", "absent.toml"], "absent.toml"),
        (["--junit", "."], "is a directory"),
        (["--matrix", "absent.yaml"], "absent.yaml"),
    ],
)
def test_invalid_arguments_exit_2_with_a_message(cli, valid_wheel, arguments, expected_message):
    cli_result = cli("verify", valid_wheel, *arguments)
    assert cli_result.code == 2
    assert expected_message in cli_result.err


def test_a_package_without_cuda_content_does_not_pass(cli, tmp_path):
    assert cli("verify", make_wheel(tmp_path, {"p/__init__.py": ""})).code == 3


@pytest.mark.network
@pytest.mark.toolchain
def test_junit_has_a_case_for_each_check(cli, tmp_path, hopper_library, corrupt_wheel):
    wheel = make_wheel(tmp_path, {SPECIAL_CHARACTER_NAME: hopper_library})
    cli(
        "verify",
        wheel,
        corrupt_wheel,
        "--arch",
        "75",
        "--ignore",
        "rpath",
        "--junit",
        "out/verify.xml",
    )

    root = ElementTree.parse(tmp_path / "out/verify.xml").getroot()

    assert (root.get("failures"), root.get("errors")) == ("1", "1")
    assert "sum(float*)" in root.find(".//testcase[@name='arch-coverage']/failure").text
    assert root.find(".//testcase[@name='rpath']/skipped") is not None


@pytest.mark.network
@pytest.mark.toolchain
def test_github_annotations_and_summary_escape_file_names(
    cli, tmp_path, hopper_library, monkeypatch
):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    cli_result = cli(
        "verify",
        make_wheel(tmp_path, {SPECIAL_CHARACTER_NAME: hopper_library}),
        "--arch=75",
        "--format=github",
    )

    [error] = [line for line in cli_result.out.splitlines() if line.startswith("::error")]
    assert error.startswith("::error title=cudagate arch-coverage::")
    assert "%250A" in error
    assert "\x1b" not in cli_result.out
    summary = (tmp_path / "summary.md").read_text()
    assert "| sm_75 |" in summary
    assert "\\|&lt;b&gt;" in summary


@pytest.mark.network
@pytest.mark.toolchain
def test_cross_check_reports_whether_it_ran(cli, valid_wheel, monkeypatch):
    monkeypatch.setenv("CUOBJDUMP", "/absent/cuobjdump")
    cli_result = cli("verify", valid_wheel, "--cross-check")
    assert (cli_result.code, "not checked [cross-check]" in cli_result.out) == (0, True)


@pytest.mark.network
@pytest.mark.toolchain
def test_cross_check_agrees_with_cuobjdump(cli, tmp_path, monkeypatch):
    (tmp_path / "libops.so").write_bytes(compile_cuda())
    monkeypatch.setenv("CUOBJDUMP", str(toolchain.get_cuda_tools() / "bin/cuobjdump"))
    cli_result = cli("verify", "libops.so", "--cross-check")
    assert (cli_result.code, "reports the same image counts in 1 binary" in cli_result.out) == (
        0,
        True,
    )


@pytest.fixture
def cell(tmp_path):
    (tmp_path / "matrix.yaml").write_text(MATRIX)
    return make_plan(load_matrix(tmp_path / "matrix.yaml")).cells[-1]


@pytest.mark.network
@pytest.mark.toolchain
def test_the_matrix_overrides_a_manifest_with_fewer_targets(cli, tmp_path, cell):
    package_manifest = make_manifest("70", cudnn="7.6", header="7.6.5", cell=cell.id)
    files = {"lib/libops.so": build_ops_library("sm_70")}
    package = make_conda(
        tmp_path / "dist", files, build=cell.build_string, manifest=package_manifest
    )

    assert cli("verify", package).code == 0
    assert cli("verify", package, "--matrix", "matrix.yaml", "--arch", "70").code == 0
    cli_result = cli("verify")
    assert cli_result.code == 1
    assert re.search(
        r"lib/libops.so is missing the planned cubin sm_75.*T4.*sum\(float\*\)", cli_result.out
    )

    waivers = "waivers: [{check: arch-coverage, reason: a}, {check: ptx-fallback, reason: b}]"
    (tmp_path / "matrix.yaml").write_text(MATRIX + waivers)
    assert cli("verify").code == 0


@pytest.mark.network
@pytest.mark.toolchain
def test_a_manifest_that_declares_missing_archs_is_blocked(cli, tmp_path, valid_library):
    package = make_conda(
        tmp_path, {"lib/libops.so": valid_library}, manifest=make_manifest("60,70,75")
    )
    assert cli("verify", package).code == 1


@pytest.mark.network
@pytest.mark.toolchain
def test_a_wheel_is_matched_to_its_cell_and_an_unmatched_one_is_unchecked(
    cli, cell, valid_library, valid_wheel
):
    tag = "cp37-cp37m-manylinux2014_x86_64"
    cell_wheel = make_wheel(
        valid_wheel.parent, {"p/ops.so": valid_library}, version=cell.wheel_version, tag=tag
    )

    cli_result = cli("verify", cell_wheel, valid_wheel, "--matrix", "matrix.yaml", "--json")

    results = [
        (artifact["claim"]["cell"], artifact["verdict"])
        for artifact in cli_result.json["artifacts"]
    ]
    assert results == [(cell.id, "pass"), (None, "unchecked")]


@pytest.mark.network
@pytest.mark.toolchain
def test_an_object_that_was_never_device_linked_is_blocked(cli, tmp_path):
    (tmp_path / "rdc.o").write_bytes(compile_cuda(output="-c", flags=("-rdc=true",)))
    other_fatbin = make_fatbin(make_cubin("sm_75", "other"), make_ptx("sm_75", "other"))
    (tmp_path / "ops.so").write_bytes(build_library(other_fatbin, flags=[str(tmp_path / "rdc.o")]))
    (tmp_path / "linked.so").write_bytes(compile_cuda(flags=("-rdc=true",)))

    cli_result = cli("verify", "ops.so", "--arch=7.5")

    assert cli_result.code == 1
    assert "never device-linked. Kernels: scale(float*)" in cli_result.out
    assert cli("verify", "linked.so", "--arch=7.5").code == 0


@pytest.mark.network
@pytest.mark.toolchain
def test_each_gpu_has_a_row_that_references_its_errors(cli, valid_wheel):
    lines = cli("verify", valid_wheel, "--arch=7.0;7.5", "--driver=396").out.splitlines()
    rows = [line for line in lines if line.startswith("  sm_")]
    assert lines[2].startswith("  error [driver-floor]")
    assert re.fullmatch(
        r"  sm_70 +Tesla V100, TITAN V +native +410.48 +but see driver-floor", rows[0]
    )
    assert rows[1].startswith("  sm_75  Tesla T4")


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("member", "content", "code_without_arch", "code_with_arch"),
    [
        ("p/_C.cpython-37m-x86_64-linux-gnu.so", b"", 1, 1),
        ("p/libmore.so", "version https://git-lfs.github.com/spec/v1\n", 0, 1),
        ("p/libops.so", "libops.so.1", 0, 0),
        ("p/libdep.so.1", "libdep.so.1.2", 1, 1),
    ],
)
def test_an_empty_or_text_file_with_a_library_name_is_reported(
    cli, tmp_path, member, content, code_without_arch, code_with_arch
):
    valid_content = build_library(make_fatbin(make_cubin("sm_75")), needed=["libdep.so.1"])
    package = make_wheel(tmp_path, {"p/libops.so.1": valid_content, member: content})
    cli_result = cli("verify", package)
    assert f"{member} has the name of a library" in cli_result.out
    assert (cli_result.code, cli("verify", package, "--arch=7.5").code) == (
        code_without_arch,
        code_with_arch,
    )


@pytest.mark.network
@pytest.mark.toolchain
def test_a_directory_with_an_unread_package_does_not_pass(
    cli, tmp_path, valid_library, hopper_library
):
    make_wheel(tmp_path / "out/wheels", {"p/ops.so": hopper_library})
    (tmp_path / "out/ops.so").write_bytes(valid_library)
    cli_result = cli("verify", "out", "--arch=7.5")
    assert (cli_result.code, "wheels/demo-1.0" in cli_result.out) == (3, True)
    assert cli("verify", "out", "--arch=7.5", "--binary=ops.so").code == 0


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("report_format", ["text", "junit", "github"])
def test_files_with_the_same_name_are_distinguished_by_directory(
    cli, tmp_path, valid_library, report_format
):
    for directory in ("first", "second"):
        make_wheel(tmp_path / "dist" / directory, {"p/ops.so": valid_library})
    report = cli("verify", "dist", "--format", report_format).out
    assert ("dist/first/demo" in report, "dist/second/demo" in report) == (True, True)


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(("member", "exit_code"), [("bin/tool", 1), ("tests/input", 0)])
def test_a_truncated_program_is_reported(cli, tmp_path, valid_library, member, exit_code):
    cli_result = cli(
        "verify",
        make_conda(tmp_path, {"lib/libops.so": valid_library, member: valid_library[:200]}),
    )
    assert (cli_result.code, "truncated" in cli_result.out) == (exit_code, True)
