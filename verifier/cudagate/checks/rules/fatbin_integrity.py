"""Checks that fatbin containers are complete and internally consistent."""

import re

from cudagate.binary.fatbin.container import describe_unknown_kinds
from cudagate.binary.records import ParseError
from cudagate.checks import advice
from cudagate.checks.context import CheckContext
from cudagate.checks.finding import Check, CheckOutput, Finding, get_severity
from cudagate.checks.messages import INVALID_IMAGE_SYMPTOM, Message, define_problem
from cudagate.util.text import format_count

CHECK = Check("fatbin-integrity")
_LIBRARY_PATTERN = re.compile(r"\.(so(\.[0-9]+)*|dll|pyd)$")
_MODULE_PATTERN = re.compile(r"\.((cpython-[^.]+|abi3t?(-[^.]+)?)\.so|pyd)$")
# Outside these directories, a corrupt file without a library name may be test data.
_PROGRAM_PATTERN = re.compile(r"(.*/)?bin/[^/]+$|[^/]+\.data/scripts/")


def run(context: CheckContext) -> CheckOutput:
    for binary in context.binaries:
        if binary.faults:
            yield CHECK.error(
                _describe_corrupt_binary(
                    offset=hex(binary.faults[0].offset),
                    error=binary.faults[0],
                    other_count=len(binary.faults) - 1,
                ),
                binary,
            )
        if kinds := sorted({kind for fatbin in binary.fatbins for kind in fatbin.unknown_kinds}):
            yield CHECK.skip_part(binary, f"fatbin {describe_unknown_kinds(kinds)}")
    for member in context.inventory.unread:
        if not context.is_selected(member.path):
            continue
        if _LIBRARY_PATTERN.search(member.path) and member.has_no_content:
            severity = get_severity(_is_expected_to_load(context, member.path))
            yield CHECK.create_finding(
                severity, _describe_no_content(reason=member.reason), member.path
            )
        elif member.is_truncated and (_PROGRAM_PATTERN.match(member.path) or context.installation):
            yield CHECK.error(_describe_truncated_file(reason=member.reason), member.path)
        else:
            yield CHECK.skip_part(member.path, member.reason)


def _is_expected_to_load(context: CheckContext, path: str) -> bool:
    directory, _, name = path.rpartition("/")
    if _MODULE_PATTERN.search(name) or any(
        soname == name for _, soname in context.iter_linked_names()
    ):
        return True
    # If libops.so.1 exists, libops.so was a symlink that only the linker uses.
    siblings = (binary.path.rpartition("/") for binary in context.inventory.binaries)
    was_symlink = any(
        sibling_directory == directory and sibling_name.startswith(f"{name}.")
        for sibling_directory, _, sibling_name in siblings
    )
    return bool(context.target.archs) and not (was_symlink or context.target.machine)


# Messages


@define_problem("damaged")
def _describe_corrupt_binary(
    finding: Finding, offset: str, error: ParseError, other_count: int
) -> Message:
    return Message(
        "is corrupt"
        + (f" in {error.section} at offset {offset}" if error.section else "")
        + f": {error.cause}"
        + (f" (and {format_count(other_count, 'more error')})" if other_count else ""),
        f"{INVALID_IMAGE_SYMPTOM}, or a crash on loading",
        "rebuild the binary, and check the tools that modify it (strip, patchelf)",
        "the file is corrupt, so reinstall the package: "
        f"{advice.suggest_reinstall(finding.installer)}",
    )


@define_problem("no-content")
def _describe_no_content(finding: Finding, reason: str) -> Message:
    return Message(
        f"has the name of a library, but {reason}",
        "file too short, or invalid ELF header, on loading",
        "pack the library itself, not a Git LFS pointer or a link (wheels do not support links)",
        "the file is corrupt, so reinstall the package: "
        f"{advice.suggest_reinstall(finding.installer)}",
    )


@define_problem("truncated")
def _describe_truncated_file(finding: Finding, reason: str) -> Message:
    return Message(
        f"is corrupt: {reason}",
        "a crash on loading",
        "rebuild the package",
        "the file is corrupt, so reinstall the package: "
        f"{advice.suggest_reinstall(finding.installer)}",
    )
