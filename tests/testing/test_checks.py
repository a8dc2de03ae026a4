"""A job applies waivers and skipped checks, and records them in its result."""

import pytest

from cudagate.util.policy import ALL_CHECKS, CheckKind, Waiver

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

OVERSIZED_BLOCK_TEST = """
import demo

def test_oversized_block():
    try:
        demo.run("add_one", [1.0] * 2048)
    except Exception:
        pass
"""


def test_a_waived_error_is_a_note(harness):
    waiver = Waiver(check="launch-resources", kernel="add_one", reason="the test probes the limit")
    result = harness.run(OVERSIZED_BLOCK_TEST, waivers=(waiver,))
    assert (result.evidence, result.checks) == ("emulated", tuple(CheckKind))
    assert "waived: launch-resources in add_one" in result.notes


def test_a_skipped_check_gives_static_evidence(harness):
    result = harness.run(OVERSIZED_BLOCK_TEST, checks=ALL_CHECKS - {CheckKind.LAUNCH_RESOURCES})
    assert (result.outcome, result.evidence) == ("passed", "static")
    assert result.missing_checks == ["launch-resources"]
