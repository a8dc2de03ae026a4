"""The `--machine` option of each command that accepts it."""

from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cudagate.commands.common.machines import find_machines
from cudagate.util.errors import UsageError
from cudagate.util.text import MAX_TEXT_BYTES
from support.fixtures.channels import add_conda, build_ops_library
from support.fixtures.cuda_stacks import build_module
from support.fixtures.packages import make_wheel

SMI = "name, driver_version\nTesla V100-SXM2-16GB, 535.183.01\nTesla T4, 470.256.02\n"
FLEET = [("sm_70", "535.183.01"), ("sm_75", "470.256.02")]
# The A100's driver supports CUDA 12, and the T4's does not.
MIXED = ("--machine", "T4:470", "--machine", "A100:535")


def parse_machines(*machines):
    return [(machine.archs[0].sm, str(machine.driver)) for machine in find_machines(machines)]


@pytest.mark.parametrize(
    "content",
    [
        SMI.encode(),
        SMI.replace("\n", "\r\n").encode("utf-8-sig"),
        SMI.replace("\n", "\r\n").encode("utf-16"),
        SMI.replace(", ", ";").encode(),
        SMI.replace(", ", "\t").encode(),
        f"Our GPUs\n\n{SMI}{SMI}".encode(),
        SMI.partition("\n")[2].encode(),
        b"node1: Tesla V100-SXM2-16GB, 535.183.01\nnode2: Tesla T4, 470.256.02\n",
        b"index, driver_version, name, memory.total [MiB]\n0, 535.183.01, Tesla V100, 16384 MiB\n"
        b"1, 470.256.02, Tesla T4, 15360 MiB\n",
        b"name, compute_cap, driver_version\nUnheard Of, 7.0, 535.183.01\nT4, 7.5, 470.256.02\n",
        b"# ours\nV100:535.183.01\nT4:470.256.02\n",
    ],
)
def test_a_fleet_file_is_parsed_in_any_encoding_and_layout(content):
    Path("fleet.csv").write_bytes(content)
    assert parse_machines("fleet.csv") == FLEET


def test_nvidia_smi_output_is_accepted_as_an_option_value():
    assert parse_machines(SMI) == parse_machines("V100:535.183.01, T4:470.256.02") == FLEET


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("V100", "has no driver"),
        ("V100:12.2", "looks like a CUDA version"),
        ("V101:535", "not a known GPU"),
        ("gone.csv", "does not exist"),
        ("name\nTesla T4\n", "line 2"),
        (f"{SMI}NVIDIA-SMI has failed because it couldn't communicate with the driver", "line 4"),
        (f"Failed to initialize NVML: Driver/library version mismatch\n{SMI}", "line 1"),
        (f"No devices were found\n{SMI}", "line 1"),
        (",".join(f"T4:535.{n}" for n in range(101)), "101.*100"),
    ],
)
def test_no_machine_is_silently_dropped(text, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        parse_machines(text)


def test_a_file_over_the_size_limit_is_rejected():
    with open("fleet.csv", "wb") as file:
        file.truncate(MAX_TEXT_BYTES + 1)
    with pytest.raises(UsageError, match="larger than 20 MB"):
        parse_machines("fleet.csv")


_PIECES = st.sampled_from(
    [*SMI.split(), "T4", ":", ",", ";", '"', "\n", "\0", "+", "~", "9" * 5000]
)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(_PIECES | st.text(max_size=4), max_size=10).map("".join))
def test_any_text_parses_to_complete_machines_or_raises_a_usage_error(text):
    try:
        fleet = find_machines(f" ,{text}" if text.strip() == "-" else text)
    except UsageError as error:
        assert error.fix
    else:
        assert fleet and all(machine.gpus and machine.driver for machine in fleet)


def test_options_override_the_fleet_in_pyproject(monkeypatch):
    Path("pyproject.toml").write_text('[tool.cudagate]\nmachines = ["fleet.csv", "H100:580"]\n')
    Path("fleet.csv").write_text(SMI)
    Path("src").mkdir()
    monkeypatch.chdir("src")
    assert parse_machines() == [*FLEET, ("sm_90", "580")]
    assert parse_machines("A100:550") == [("sm_80", "550")]


@pytest.mark.parametrize("command", [["doctor"], ["pin", "x"], ["verify", "x.whl"]])
def test_a_second_driver_is_not_dropped(cli, command):
    result = cli(*command, "--gpu", "T4", "--driver", "470", "--gpu", "H100", "--driver", "580")
    assert result.code == 2 and "--machine T4:470" in result.err
    assert cli(*command, "--machine", "T4:470", "--gpu", "H100").code == 2


@pytest.mark.network
@pytest.mark.toolchain
def test_verify_checks_each_gpu_against_its_machine_driver(cli, tmp_path):
    wheel = make_wheel(tmp_path, {"x/libx.so": build_ops_library("sm_75", "sm_80", toolkit="12.4")})
    (artifact,) = cli("verify", wheel, *MIXED, "--json").json["artifacts"]
    errors = [(f["check"], f["archs"]) for f in artifact["findings"] if f["severity"] == "error"]
    assert errors == [("driver-floor", ["sm_75"])]
    assert artifact["claim"]["machines"] == ["Tesla T4:470", "A100:535"]
    assert artifact["evidence"] == {"sm_75": "none", "sm_80": "static"}
    assert cli("verify", wheel, "--machine", "T4:535", "--machine", "A100:580").code == 0
    assert cli("verify", wheel, "--machine", "T4:535", "--arch", "7.0").code == 1
    assert cli("verify", wheel, "--gpu", "V100").code == 1
    Path("pyproject.toml").write_text('[tool.cudagate]\nmachines = ["V100:535"]\n')
    assert cli("verify", wheel).code == 1
    assert (
        cli("verify", wheel, "--isolated").code == cli("verify", wheel, "--arch", "8.0").code == 0
    )


@pytest.fixture
def channel(tmp_path):
    archs, directory = ("sm_75", "sm_80"), tmp_path / "channel"
    add_conda(directory, "1.0", archs, toolkit="11.4", build="cuda114_0")
    add_conda(directory, "2.0", ["sm_80"], toolkit="11.4", build="cuda114_0", day=2)
    add_conda(directory, "3.0", archs, toolkit="12.4", build="cuda124_0", day=3)
    return directory


@pytest.mark.network
@pytest.mark.toolchain
def test_pin_finds_one_build_for_the_fleet(cli, channel):
    assert cli("pin", "ops", "-c", channel, *MIXED, "--json").json["spec"] == "ops=1.0=cuda114_0"


@pytest.mark.network
@pytest.mark.toolchain
def test_audit_does_not_mark_a_build_broken_for_requiring_a_newer_cuda(cli, channel):
    result = cli("audit", channel, "ops", *MIXED, "--no-patches", "--json")
    builds = [(build["status"], build["held_to"]) for build in result.json["packages"][0]["builds"]]
    all_archs = ["sm_75", "sm_80"]
    assert builds == [("good", all_archs), ("broken", all_archs), ("good", ["sm_80"])]
    table = cli("audit", channel, "ops", *MIXED, "--no-patches").out.splitlines()
    assert table[3].split()[2:4] == ["-", "yes"]


@pytest.mark.network
@pytest.mark.toolchain
def test_doctor_checks_a_prefix_for_each_machine(cli, env):
    env.install_wheel("ops", {"ops/_C.so": build_module("sm_80")})
    arguments = ["doctor", "-p", env.prefix, "--machine", "T4:535", "--machine", "A100:535"]
    result = cli(*arguments, "--junit", "junit.xml")
    rows = [line.split("  ") for line in result.out.splitlines() if line.startswith("ops 1.0")]
    assert result.code == 1
    assert [cell.strip() for cell in rows[0] if cell] == ["ops 1.0", "WILL FAIL", "runs"]
    assert "pin ops --machine 'Tesla T4:535' --machine A100:535" in result.out
    machines = cli(*arguments, "--json").json["machines"]
    assert [machine["verdict"] for machine in machines] == ["blocked", "pass"]
    suites = ElementTree.parse("junit.xml").getroot()
    assert [(suite.get("name"), suite.get("failures")) for suite in suites] == [
        ("Tesla T4:535", "2"),
        ("A100:535", "0"),
    ]
