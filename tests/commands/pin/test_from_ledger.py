import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from cudagate.commands.common import machines
from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version
from cudagate.testing import gpus
from cudagate.util.policy import Waiver
from support.fixtures.channels import add_conda, add_wheel, compute_sha256, edit_repodata
from support.fixtures.emulator_driver import get_emulator_variables
from support.fixtures.ledgers import make_arch_record, make_released_file, write_ledger

K40 = ("--gpu", "Tesla K40m", "--driver", "470.82.01")


@pytest.fixture
def release_directory():
    return Path("release").absolute()


def add_gated_build(release_directory, version="0.1.0", build="h1_0", **entry_options):
    return make_released_file(add_conda(release_directory, version, build=build), **entry_options)


@pytest.mark.network
@pytest.mark.toolchain
def test_prints_the_newest_build_that_runs_with_its_evidence(cli, release_directory):
    old_build, compatible_build = (
        add_gated_build(release_directory, "0.9.0"),
        add_gated_build(release_directory, "0.10.0"),
    )
    write_ledger(
        release_directory,
        old_build,
        add_gated_build(release_directory, "0.11.0", sm_70=make_arch_record()),
        compatible_build,
    )
    run = cli("pin", "ops", *K40)
    *comments, line = run.out.splitlines()
    assert run.code == 0
    assert line == f"conda install -c {release_directory.as_uri()} -c conda-forge ops=0.10.0=h1_0"
    assert all(comment.startswith("# ") for comment in comments)
    assert "evidence: emulated" in run.out
    assert "ops-0.11.0-h1_0.conda was verified for sm_70, not for Tesla K40m" in run.out
    result = cli("pin", "ops", *K40, "--json").json
    expected = {"schema": 1, "spec": "ops=0.10.0=h1_0", "sha256": compatible_build.sha256}
    assert result.items() >= {**expected, "evidence": "emulated"}.items()


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("preferred_record", "other_record"),
    [
        (make_arch_record("native", "emulated"), make_arch_record("jit", "hardware")),
        (make_arch_record("native", "hardware"), make_arch_record("native", "emulated")),
        (make_arch_record("native", "emulated"), make_arch_record("compatible", "emulated")),
    ],
)
def test_cubins_and_hardware_evidence_take_precedence_over_a_newer_cuda(
    cli, release_directory, preferred_record, other_record
):
    write_ledger(
        release_directory,
        add_gated_build(release_directory, build="worse", cuda="10.2", sm_35=other_record),
        add_gated_build(release_directory, build="better", cuda="9.2", sm_35=preferred_record),
    )
    assert cli("pin", "ops", *K40, "--json").json["spec"] == "ops=0.1.0=better"


@pytest.mark.network
@pytest.mark.toolchain
def test_strict_selects_an_older_version_with_a_native_cubin(cli, release_directory):
    write_ledger(
        release_directory,
        add_gated_build(release_directory, "2.0.0", sm_35=make_arch_record("jit")),
        add_gated_build(release_directory, "1.0.0"),
    )
    assert cli("pin", "ops", *K40, "--json").json["spec"] == "ops=2.0.0=h1_0"
    assert cli("pin", "ops", *K40, "--strict", "--json").json["spec"] == "ops=1.0.0=h1_0"


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    "arch_record",
    [make_arch_record("partial"), make_arch_record("none"), make_arch_record(evidence="none")],
)
def test_a_waived_or_untested_gpu_is_not_selected(cli, release_directory, arch_record):
    write_ledger(release_directory, add_gated_build(release_directory, sm_35=arch_record))
    run = cli("pin", "ops", *K40, "--json")
    assert (run.code, run.json["spec"]) == (1, None)


@pytest.mark.network
@pytest.mark.toolchain
def test_one_build_must_support_every_local_gpu(cli, release_directory, monkeypatch):
    arch_records = {"sm_35": make_arch_record(evidence="hardware"), "sm_61": make_arch_record()}
    write_ledger(
        release_directory,
        add_gated_build(release_directory, "2.0.0"),
        add_gated_build(release_directory, "1.0.0", **arch_records),
    )
    driver = Version.parse("470.82.01")
    local_gpus = [
        gpus.DetectedGpu(name=name, arch=Arch(number), driver=driver, cuda=None, real=True)
        for name, number in (("Tesla K40m", 35), ("GeForce GTX 1060 6GB", 61))
    ]
    monkeypatch.setattr(machines, "probe_local_driver", lambda: gpus.GpuProbe(tuple(local_gpus)))
    result = cli("pin", "ops", "--json").json
    assert (result["spec"], result["evidence"]) == ("ops=1.0.0=h1_0", "emulated")
    assert result["driver"] == "470.82.01"
    assert cli("pin", "ops", "--gpu", "V100", "--json").json["driver"] is None


@pytest.mark.network
@pytest.mark.toolchain
def test_suggests_a_compatible_driver_or_python(cli, release_directory):
    write_ledger(
        release_directory,
        add_gated_build(release_directory, build="a", sm_35=make_arch_record(driver="450.80.02")),
        add_gated_build(release_directory, build="b", sm_35=make_arch_record(driver="396.26")),
        add_gated_build(
            release_directory, build="c", python="2.7", sm_35=make_arch_record(driver="367.48")
        ),
        add_gated_build(release_directory, build="d", sm_35=make_arch_record(driver="520.61.05")),
    )
    run = cli("pin", "ops", "--gpu", "k40m", "--driver", "375.39", "--python", "3.7")
    assert run.code == 1
    assert run.out.partition("one of these changes:\n")[2].splitlines() == [
        "  with driver 396.26 or newer, ops-0.1.0-b.conda is compatible",
        "  with Python 2.7, ops-0.1.0-c.conda is compatible",
    ]
    assert "requires driver 520.61.05, and 470 is the last for Tesla K40m" in run.out


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    "name", ["1060", "GeForce GTX 1060 6GB", "sm_61", "6.1", "TITAN X (Pascal)"]
)
def test_accepts_common_gpu_name_formats(cli, release_directory, name):
    write_ledger(release_directory, add_gated_build(release_directory, sm_61=make_arch_record()))
    assert cli("pin", "ops", "--gpu", name).code == 0


@pytest.mark.parametrize(
    ("arguments", "code", "expected_message"),
    [
        (["--gpu", "TITAN X"], 2, "GTX TITAN X (sm_52), TITAN X (Pascal) (sm_61)"),
        (["--gpu", "k40m", "--driver", "11.4"], 2, "looks like a CUDA version"),
        (["--gpu", "k40m", "--driver", "535.54.03"], 1, "branch 470"),
        (["--gpu", "k40m", "--python", "3"], 2, "--python '3'"),
        (["--gpu", "k40m"], 3, "there is no ledger at"),
        (["--gpu", "k40m", "--ledger", "http://me:se/cret@127.0.0.1/x"], 2, "***@127.0.0.1"),
        ([], 3, "--gpu"),
    ],
)
def test_invalid_input_reports_its_cause(cli, arguments, code, expected_message):
    run = cli("pin", "ops", *arguments)
    assert (run.code, run.out) == (code, "")
    assert expected_message in run.err


@pytest.mark.network
@pytest.mark.toolchain
def test_a_misspelled_package_prints_a_suggestion(cli, release_directory):
    write_ledger(release_directory, add_gated_build(release_directory))
    assert "did you mean 'ops'" in cli("pin", "opps", *K40).err


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("is_reindexed", [True, False])
def test_a_hash_that_differs_from_the_ledger_is_rejected(cli, server, is_reindexed):
    entry = add_gated_build(server.directory)
    write_ledger(server.directory, add_gated_build(server.directory, "0.0.9"), entry)
    assert cli("pin", "ops", *K40, "--ledger", server.url).code == 0
    if is_reindexed:
        add_conda(server.directory, "0.1.0", ["sm_70"])
    else:
        server.responses[entry.file] = b"other bytes"
    run = cli("pin", "ops", *K40, "--ledger", f"{server.url}/verified.json")
    assert (run.code, run.out) == (1, "")
    assert entry.sha256 in run.err


@pytest.mark.network
@pytest.mark.toolchain
def test_a_build_withdrawn_since_the_gate_is_skipped(cli, release_directory):
    write_ledger(
        release_directory,
        *(add_gated_build(release_directory, f"{major}.0.0") for major in (1, 2, 3)),
    )

    def withdraw_builds(repodata):
        del repodata["packages.conda"]["ops-3.0.0-h1_0.conda"]
        repodata["packages.conda"]["ops-2.0.0-h1_0.conda"]["depends"] = ["package_has_been_revoked"]

    edit_repodata(release_directory, withdraw_builds)
    result = cli("pin", "ops", *K40, "--json").json
    assert result["spec"] == "ops=1.0.0=h1_0"
    assert result["rejected"][1]["reason"] == "is revoked"


@pytest.mark.network
@pytest.mark.toolchain
def test_the_files_may_be_in_another_channel_than_the_ledger(cli, release_directory, server):
    write_ledger(
        release_directory, add_gated_build(server.directory), channels=("team", "nodefaults")
    )
    run = cli("pin", "ops", *K40, "--ledger", release_directory, "--channel", server.url)
    assert run.out.endswith(f"conda install -c {server.url} -c team ops=0.1.0=h1_0\n")


@pytest.mark.network
@pytest.mark.toolchain
def test_environment_entry_is_yaml_and_text_cannot_escape_its_comment(cli, tmp_path):
    release = tmp_path / "déjà $(vu): #1"
    waiver = Waiver(check="rpath", reason="fine\nrm -rf x\u2028evil: 1\x1b[2J")
    write_ledger(release, add_gated_build(release, waivers=(waiver,)))
    run = cli("pin", "ops", *K40, "--ledger", release, "--format", "environment")
    assert YAML(typ="safe").load(run.out) == {
        "channels": [release.as_uri(), "conda-forge"],
        "dependencies": ["ops=0.1.0=h1_0"],
    }
    assert "waived, rpath: fine rm -rf x" in run.out


@pytest.mark.network
@pytest.mark.toolchain
def test_pip_installs_the_printed_requirement_and_the_printed_command(cli, server, tmp_path):
    python = "{}.{}".format(*sys.version_info)
    tag = "cp{0}{1}-cp{0}{1}-linux_x86_64".format(*sys.version_info)
    compatible_wheel = add_wheel(server.directory, "0.1.0+cu102", tag=tag)
    wheels = [
        make_released_file(compatible_wheel, python=python),
        make_released_file(add_wheel(server.directory, "0.2.0+cu102")),
    ]
    newer_entry = make_released_file(
        add_wheel(server.directory, "0.3.0+cu102", tag=tag), sm_70=make_arch_record()
    )
    write_ledger(server.directory, add_gated_build(server.directory), newer_entry, *wheels)
    run = cli("pin", "ops", *K40, "--ledger", server.url, "--python", python, "--format", "pip")
    assert run.out.endswith(f"ops==0.1.0+cu102 --hash=sha256:{compute_sha256(compatible_wheel)}\n")
    Path("requirements.txt").write_text(run.out)
    command = next(line for line in run.out.splitlines() if "pip install" in line)
    for index, arguments in enumerate((["-r", "requirements.txt"], shlex.split(command)[3:])):
        target = tmp_path / f"site{index}"
        options = ["--isolated", "--index-url", f"{server.url}/none", "--target", target]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *arguments], check=True)
        assert (target / "ops-0.1.0+cu102.dist-info").is_dir()


@pytest.mark.network
@pytest.mark.toolchain
def test_a_wheel_with_a_hash_mismatch_is_rejected(cli, server):
    wheel = add_wheel(server.directory, "0.1.0")
    write_ledger(server.directory, make_released_file(wheel))
    assert cli("pin", "ops", *K40, "--ledger", server.url, "--json").json["spec"] == "ops==0.1.0"
    wheel.write_bytes(b"other bytes")
    assert cli("pin", "ops", *K40, "--ledger", server.url).code == 1


@pytest.mark.network
@pytest.mark.toolchain
def test_queries_the_driver_when_no_gpu_is_given(release_directory, tmp_path):
    write_ledger(
        release_directory,
        add_gated_build(release_directory, "2.0.0"),
        add_gated_build(release_directory, "1.0.0", sm_61=make_arch_record()),
    )
    emulator_variables = get_emulator_variables(tmp_path / "trace", "sm_61", "470.82.01")
    arguments = [sys.executable, "-m", "cudagate", "pin", "ops", "--json"]
    result = json.loads(subprocess.check_output(arguments, env=os.environ | emulator_variables))
    assert (result["spec"], result["gpus"][0]["arch"]) == ("ops=1.0.0=h1_0", "sm_61")
    assert result["driver"].startswith("470")
