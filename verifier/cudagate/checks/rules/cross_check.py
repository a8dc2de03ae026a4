"""`verify --cross-check`: compares cudagate's image counts with those of cuobjdump."""

from cudagate.checks.context import CheckContext
from cudagate.checks.finding import Check, CheckOutput, Finding, InconclusiveReason
from cudagate.checks.messages import Message, define_problem
from cudagate.util.text import format_count
lazy from cudagate.packages.cross_check import run_cross_check

CHECK = Check("cross-check")


def run(context: CheckContext) -> CheckOutput:
    result = run_cross_check(context.inventory)
    if not result.ran:
        yield CHECK.skip_all(result.reason)
        return
    tool = f"cuobjdump {result.version}"
    for entry in result.refused:
        yield CHECK.skip_part(entry.binary, f"{tool}: {entry.text}")
    for entry in result.differences:
        yield CHECK.warning(
            _describe_count_mismatch(tool=tool, difference=entry.text), entry.binary
        )
        yield InconclusiveReason(f"{tool} and cudagate report different image counts")
    if result.agreed:
        yield CHECK.note(_describe_count_match(tool=tool, count=len(result.agreed)))


# Messages


@define_problem("differs")
def _describe_count_mismatch(_finding: Finding, tool: str, difference: str) -> Message:
    return Message(
        f"is read differently by {tool}: {difference}",
        fix="try cuobjdump 12.9; if that differs too, report this artifact to cudagate",
    )


@define_problem("agrees")
def _describe_count_match(_finding: Finding, tool: str, count: int) -> Message:
    return Message(
        f"{tool} reports the same image counts in {format_count(count, 'binary', 'binaries')}"
    )
