"""`pin` for a package whose kernels are all compiled by its own ptxas."""

import random

import pytest

from support.fixtures.channels import publish_wheel
from support.fixtures.cuda_stacks import build_ptxas

pytestmark = [pytest.mark.network, pytest.mark.toolchain]


@pytest.mark.parametrize(
    ("machine", "expected_version"), [("A100:470", "1.0"), ("A100:535", "2.0"), ("B200:575", "2.0")]
)
def test_releases_are_ruled_out_by_a_range_read_of_their_ptxas(
    cli, server, machine, expected_version
):
    server.ranges = bytes
    for version, release in (("1.0", "11.4"), ("2.0", "12.8"), ("2.1", "13.0"), ("2.2", "13.0")):
        files = {"triton/bin/ptxas": build_ptxas(release) + bytes(4096)}
        files["triton/data"] = random.Random(0).randbytes(400_000)
        publish_wheel(server.directory, "triton", version, files)

    result = cli(
        "pin", "triton", "--index-url", f"{server.url}/simple", "--machine", machine, "--json"
    )

    assert result.json["spec"] == f"triton=={expected_version}", result.out
    assert {name.split("-")[1] for name in server.downloads} == {expected_version}
