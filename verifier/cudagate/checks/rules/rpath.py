"""Checks that RPATH and RUNPATH entries are $ORIGIN-relative and system-independent."""

from collections import defaultdict
from collections.abc import Sequence

from cudagate.analysis.file_tree import is_conda_placeholder
from cudagate.analysis.loader import has_lib_token, is_origin_relative
from cudagate.checks.context import NO_HOST_CODE, CheckContext
from cudagate.checks.finding import Check, CheckOutput, Finding
from cudagate.checks.messages import Message, define_problem
from cudagate.util.text import format_list

CHECK = Check("rpath", packaging_codes=("absolute", "relative", "varies"))


def run(context: CheckContext) -> CheckOutput:
    if not context.loadable_binaries:
        yield CHECK.skip_all(NO_HOST_CODE)
    prefix = f"{context.installation.prefix}/" if context.installation else None
    for binary in context.loadable_binaries:
        if not (host := binary.host):
            continue
        entries_by_code = defaultdict(list)
        for entry in dict.fromkeys(host.runpath or host.rpath):
            is_in_prefix = is_conda_placeholder(entry) or (prefix and entry.startswith(prefix))
            if not is_origin_relative(entry) and not (context.inventory.conda and is_in_prefix):
                entries_by_code["absolute"].append(entry)
            elif has_lib_token(entry):
                entries_by_code["varies"].append(entry)
        for code, entries in entries_by_code.items():
            is_relative = code == "absolute" and not all(entry.startswith("/") for entry in entries)
            yield CHECK.warning(
                (
                    _describe_relative_rpath
                    if is_relative
                    else _describe_absolute_rpath
                    if code == "absolute"
                    else _describe_lib_token
                )(
                    tag="RUNPATH" if host.runpath else "RPATH",
                    entries=tuple(entry or "an empty entry" for entry in entries),
                ),
                binary,
            )


# Messages

_WRONG_LIBRARY_SYMPTOM = "an arbitrary library in that directory is loaded, or none is found"
_ORIGIN_FIX = "use paths that start with $ORIGIN (patchelf --set-rpath)"


@define_problem("absolute")
def _describe_absolute_rpath(_finding: Finding, tag: str, entries: Sequence[str]) -> Message:
    return Message(
        f"has an absolute {tag}: {format_list(entries, 4)}", _WRONG_LIBRARY_SYMPTOM, _ORIGIN_FIX
    )


@define_problem("relative")
def _describe_relative_rpath(_finding: Finding, tag: str, entries: Sequence[str]) -> Message:
    return Message(
        f"has an absolute or working-directory {tag}: {format_list(entries, 4)}",
        _WRONG_LIBRARY_SYMPTOM,
        _ORIGIN_FIX,
    )


@define_problem("varies")
def _describe_lib_token(_finding: Finding, tag: str, entries: Sequence[str]) -> Message:
    return Message(
        f"has $LIB in its {tag}, which is lib64 on some systems and not on others: "
        f"{format_list(entries, 4)}",
        "cannot open shared object file, on Debian or on Red Hat",
        "replace $LIB with the literal directory name",
    )
