"""Code and drivers that are newer than the toolkit table."""

from dataclasses import replace

import pytest

from cudagate.binary.records import Fatbin
from cudagate.cuda.arch import Arch
from cudagate.cuda.drivers import NEWEST_CUDA, NEWEST_DRIVER
from cudagate.cuda.version import Version
from support.fixtures.channels import add_conda
from support.fixtures.inventories import (
    make_binary,
    make_binary_inventory,
    make_fatbin_record,
    make_image,
    make_target,
    verify_inventory,
)

FUTURE_DRIVER = str(NEWEST_DRIVER.major + 5)
FUTURE_CUDA = f"{NEWEST_CUDA.major}.{NEWEST_CUDA.minor + 1}"
FUTURE_MAJOR = NEWEST_CUDA.major + 1


def make_ptx_library(isa):
    return make_binary(Fatbin((replace(make_image("c90"), ptx_isa=Version.parse(isa)),)))


def check_driver_requirement(binary, gpu, driver):
    target = replace(make_target(driver=driver), archs=(Arch.parse(gpu),))
    result = verify_inventory(make_binary_inventory(binary), target, select=("driver-floor",))
    return result.verdict.exit_code, [finding.code for finding in result.errors]


@pytest.mark.parametrize(
    ("driver", "expected"), [("580", (1, ["too-old"])), ("615", (1, ["too-old"])), ("620", (0, []))]
)
def test_ptx_of_cuda_13_5_requires_driver_620(driver, expected):
    assert check_driver_requirement(make_ptx_library("9.5"), "90", driver) == expected


@pytest.mark.parametrize(
    "binary",
    [
        make_ptx_library("19.0"),
        make_binary(make_fatbin_record("90", cuda=f"{FUTURE_MAJOR}.0")),
        make_binary(make_fatbin_record("90"), needed=(f"libcudart.so.{FUTURE_MAJOR}",)),
    ],
    ids=["ptx", "cubin", "runtime"],
)
def test_newer_code_requires_at_least_the_newest_driver(binary):
    assert check_driver_requirement(binary, "90", "580") == (1, ["too-old"])
    assert check_driver_requirement(binary, "90", FUTURE_DRIVER) == (3, [])
    assert check_driver_requirement(binary, "90", None) == (0, [])
    assert not verify_inventory(make_binary_inventory(binary), "90").min_driver


def test_cubins_of_a_later_minor_require_only_the_driver_of_their_major():
    assert check_driver_requirement(
        make_binary(make_fatbin_record("90", cuda=FUTURE_CUDA)), "90", "580"
    ) == (
        0,
        [],
    )


def test_a_newer_gpu_requires_at_least_the_newest_driver():
    binary = make_ptx_library("8.0")
    assert check_driver_requirement(binary, "190", "580") == (1, ["driver-predates-gpu"])
    assert check_driver_requirement(binary, "190", FUTURE_DRIVER) == (0, [])


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("requirement", "driver", "expected_code"),
    [
        (">=13.5", "615", 1),
        (">=13.5", "620", 0),
        (">=13.5", FUTURE_DRIVER, 0),
        (f">={FUTURE_CUDA}", str(NEWEST_DRIVER), 1),
        (f">={FUTURE_CUDA}", FUTURE_DRIVER, 3),
        (f">={FUTURE_MAJOR}", FUTURE_DRIVER, 3),
        ("<13", FUTURE_DRIVER, 1),
    ],
)
def test_a_newer_driver_has_at_least_the_newest_cuda(
    cli, server, tmp_path, requirement, driver, expected_code
):
    add_conda(server.directory, "1.0.0", ("sm_90",), depends=[f"__cuda {requirement}"])
    path = tmp_path / "environment.yml"
    path.write_text(f"channels: [{server.url}]\ndependencies: [ops]\n")
    machine = ("--machine", f"H100:{driver}")
    assert cli("pin", "ops", "--channel", server.url, *machine).code == expected_code
    assert cli("doctor", "--lock", path, *machine).code == expected_code


@pytest.mark.parametrize(("pattern", "expected"), [("12.x", "12.9"), ("13.x", "13.2")])
def test_a_wildcard_plans_the_newest_cuda_on_conda_forge(cli, tmp_path, pattern, expected):
    path = tmp_path / "matrix.yaml"
    path.write_text(
        "package: {name: ops, version: '1'}\npython: ['3.12']\n"
        f"cuda: [{pattern}]\narchs: [sm_80]\n"
    )
    assert [cell["cuda"] for cell in cli("plan", "--matrix", path, "--json").json["cells"]] == [
        expected
    ]
