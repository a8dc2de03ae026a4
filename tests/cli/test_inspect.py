import json
from importlib.resources import files

import jsonschema
import pytest

from cudagate.packages import cross_check
from support.fixtures import toolchain
from support.fixtures.device_code import (
    build_library,
    build_windows_dll,
    compile_cuda,
    corrupt_container,
    make_cubin,
    make_fatbin,
    make_ptx,
)
from support.fixtures.packages import make_conda, make_wheel

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

SCHEMA = json.loads((files("cudagate") / "schemas/inspect.schema.json").read_text())


@pytest.fixture(scope="module")
def ops_library():
    return build_library(
        make_fatbin(make_cubin("sm_35", ["_Z3sumPf", "old"]), make_cubin("sm_100f", ["_Z3sumPf"])),
        make_fatbin(make_cubin("sm_35", []), make_ptx("compute_70", [], compression="lz4")),
        relocatable=[make_fatbin(make_ptx("compute_90"))],
        sections={".cask": make_fatbin(make_cubin("sm_120"))},
        needed=["libcudnn.so.7"],
    )


@pytest.fixture
def with_cuobjdump(monkeypatch):
    monkeypatch.setenv("CUOBJDUMP", str(toolchain.get_cuda_tools() / "bin/cuobjdump"))


def test_json_counts_only_nv_fatbin_and_follows_its_schema(cli, tmp_path, ops_library):
    wheel = make_wheel(tmp_path, {"p/ops.so": ops_library, "p/host.so": build_library()})
    result = cli("inspect", wheel, tmp_path / "absent.whl", "--json", "--kernels", "--cross-check")
    jsonschema.validate(result.json, SCHEMA)
    artifact, missing_artifact = result.json["artifacts"]
    assert (list(artifact["binaries"]), list(artifact["host_binaries"])) == (
        ["p/ops.so"],
        ["p/host.so"],
    )
    binary = artifact["binaries"]["p/ops.so"]
    assert (binary["cubins"], binary["ptx"]) == ({"sm_35": 2, "sm_100f": 1}, {"compute_70": 1})
    assert binary["needed"] == ["libcudnn.so.7"]
    assert binary["kernels"]["sm_35"] == ["_Z3sumPf", "old"]
    assert binary["other_sections"]["__nv_relfatbin"]["ptx"] == {"compute_90": 1}
    assert binary["other_sections"][".cask"]["cubins"] == {"sm_120": 1}
    assert "No such file" in missing_artifact["error"]["cause"]
    assert result.code == 3


def test_the_report_groups_demangled_kernels_by_arch(cli, tmp_path, ops_library):
    result = cli("inspect", make_conda(tmp_path, {"lib/ops.so": ops_library}), "--kernels")
    assert result.code == 0
    assert "cubins     sm_35 ×2, sm_100f ×1" in result.out
    assert "__nv_relfatbin (for JIT linking): compute_90 ×1" in result.out
    assert "1 kernel for sm_35, sm_100f:\n      sum(float*)" in result.out
    assert "1 kernel for sm_35:\n      old" in result.out


def test_a_corrupt_fatbin_in_a_valid_archive_exits_1(cli, tmp_path, ops_library):
    result = cli("inspect", make_wheel(tmp_path, {"ops.so": corrupt_container(ops_library)}))
    assert result.code == 1
    assert "DAMAGED    .nv_fatbin at 0x" in result.out


def test_control_characters_in_names_are_escaped(cli, tmp_path, ops_library):
    output = cli("inspect", make_wheel(tmp_path, {"\x1b[2J\n::error::a.so": ops_library})).out
    assert "\\x1b[2J\\n::error::a.so" in output


@pytest.mark.usefixtures("with_cuobjdump")
def test_cross_check_reports_matching_and_rejected_binaries(cli, tmp_path):
    members = {
        "real.so": compile_cuda(["sm_75", "compute_75"]),
        "fermi.so": build_library(make_fatbin(make_cubin("sm_20"))),
        "ops.dll": build_windows_dll(make_fatbin(make_cubin("sm_75"))),
    }
    result = cli("inspect", make_conda(tmp_path, members), "--cross-check", "--json")
    report = result.json["artifacts"][0]["cross_check"]
    assert (result.code, report["cuobjdump"], report["agreed"]) == (0, "12.9", ["real.so"])
    assert [rejection["binary"] for rejection in report["refused"]] == ["fermi.so", "ops.dll"]


@pytest.mark.usefixtures("with_cuobjdump")
def test_a_disagreement_exits_3(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(cross_check, "count_images", lambda _: cross_check.ImageCounts())
    (tmp_path / "real.so").write_bytes(compile_cuda(["sm_75", "compute_75"]))
    result = cli("inspect", tmp_path / "real.so", "--cross-check")
    assert result.code == 3
    assert "DISAGREES on real.so: sm_75: cudagate counts 0, cuobjdump 2" in result.out


def test_cross_check_without_a_cuobjdump_reports_not_checked(
    cli, tmp_path, ops_library, monkeypatch
):
    monkeypatch.setenv("CUOBJDUMP", str(tmp_path / "absent"))
    result = cli("inspect", make_wheel(tmp_path, {"ops.so": ops_library}), "--cross-check")
    assert result.code == 0
    assert "cross-check: not checked" in result.out
