"""Formats the result of `pin` as text or JSON."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from cudagate.commands.common import metadata_filters
from cudagate.commands.pin.incompatibilities import format_upgrade_advice
from cudagate.commands.pin.install_commands import (
    format_install_text,
    format_pip_command,
    get_pip_installer,
)
from cudagate.commands.pin.result import Pin, PinAnswer, RejectedBuild
from cudagate.cuda.arch import Coverage
from cudagate.util.policy import Evidence
from cudagate.util.text import escape_control_characters, format_count, format_list

_MAX_CAUSES = 8
_MAX_FILES = 4
_COVERAGE_DESCRIPTIONS = {
    Coverage.NATIVE: "native cubins",
    Coverage.COMPATIBLE: "compatible cubins",
    Coverage.JIT: "PTX only, so the first start is slow",
}
_EVIDENCE_DESCRIPTIONS = {
    Evidence.STATIC: "the device code is present, but was not tested",
    Evidence.EMULATED: "its tests passed on an emulated GPU",
    Evidence.HARDWARE: "its tests passed on such a GPU",
}
_CUBIN_VERIFICATION_DESCRIPTIONS = {
    True: "cubin-verified: they ran the code that this GPU gets",
    False: "not cubin-verified: they ran this arch's PTX, not shown to assemble to its cubin",
}


def format_pin_result(result: PinAnswer, style: str) -> str:
    """Format `result`. With a pin, every line except the install text is a `#` comment."""
    if result.pin is None:
        return "\n".join(map(_collapse_lines, _describe_no_match(result)))
    comments = [
        f"# {_collapse_lines(line)}" for line in _iter_comment_lines(result, result.pin, style)
    ]
    # pip joins a line that ends in a backslash to the next, even in a comment.
    return "\n".join(
        [*(line.rstrip("\\") for line in comments), format_install_text(result.pin, style)]
    )


def pin_result_to_json(result: PinAnswer, style: str) -> dict[str, object]:
    pin, machine = result.pin, result.request.machine
    document: dict[str, object] = {
        "schema": 1,
        "spec": pin and pin.spec,
        "sha256": pin and pin.sha256,
        "evidence": (pin.evidence if pin else Evidence.NONE).value,
        "gpus": [{"name": gpu.name, "arch": gpu.arch.sm} for gpu in machine.gpus],
        "driver": machine.driver and str(machine.driver),
        "machines": [machine.label for machine in result.request.machines],
        "rejected": [
            {
                "file": rejection.build.file,
                "reason": rejection.cause,
                "verified": rejection.verified,
            }
            for rejection in result.rejected
        ],
    }
    if pin is None:
        other_packages = list(result.other_packages)
        return {
            **document,
            "would_fit": list(format_upgrade_advice(result.rejected)),
            "other_packages": other_packages,
        }
    records, dependencies = pin.records.items(), pin.dependencies
    return {
        **document,
        "file": pin.build.file,
        "format": pin.build.format,
        "source": pin.source.text,
        "install": format_install_text(pin, style),
        "coverage": {arch.sm: record.coverage.value for arch, record in records},
        "min_driver": {
            arch.sm: str(record.min_driver) for arch, record in records if record.min_driver
        },
        "bound": {arch.sm: record.bound for arch, record in records},
        "notes": list(_iter_notes(pin)),
        "requirements": list(dependencies.requirements),
        "caps": [
            {"spec": constraint.text, "reason": f"{constraint.name} {constraint.reason}"}
            for constraint in dependencies.caps
        ],
        "python": dependencies.python and str(dependencies.python),
        "set_verified": dependencies.is_verified,
        "to_supply": list(dependencies.system_libraries),
        "set": [
            {
                "name": member.build.name,
                "version": member.build.version,
                "file": member.build.file,
                "sha256": member.sha256,
                "size": member.size,
                "facts_from": member.facts_from or None,
            }
            for member in dependencies.files
        ],
    }


def _iter_notes(pin: Pin) -> Iterator[str]:
    dependencies = pin.dependencies
    if dependencies.system_libraries:
        yield (
            f"you must provide {format_list(dependencies.system_libraries)}, which no resolved "
            "package provides"
        )
    if dependencies.unbuilt:
        yield (
            f"not verified, as the installer builds them from source: "
            f"{format_list(dependencies.unbuilt)}"
        )
    for origin, count in Counter(member.facts_from for member in dependencies.files).items():
        if origin:
            yield f"{format_count(count, 'package')}: analysis from {origin}, not from the file"
    yield from pin.notes


def _iter_comment_lines(result: PinAnswer, pin: Pin, style: str) -> Iterator[str]:
    machine = result.request.machine
    pythons = metadata_filters.get_python_versions(pin.build)
    yield pin.build.file + (
        f", for {metadata_filters.describe_pythons(pythons)}" if pythons else ""
    )
    for arch, record in pin.records.items():
        driver_text = (
            f"driver {record.min_driver} or newer" if record.min_driver else "driver unknown"
        )
        yield (
            f"{machine.format_gpus([arch])}: {_COVERAGE_DESCRIPTIONS[record.coverage]}, "
            f"{driver_text}"
        )
        evidence = record.proven_evidence
        yield f"  evidence: {evidence.value} ({_EVIDENCE_DESCRIPTIONS[evidence]})"
        if evidence is Evidence.EMULATED:
            yield f"  {_CUBIN_VERIFICATION_DESCRIPTIONS[record.bound]}"
    if machine.driver is None:
        yield "the driver was not checked: pass --driver"
    if dependencies := pin.dependencies.files[:-1]:
        python_clause = (
            f", as solved for Python {pin.dependencies.python.release}"
            if pin.dependencies.python
            else ""
        )
        yield f"verified with {format_count(len(dependencies), 'other package')}{python_clause}"
    yield from (
        f"{constraint.text}, because {constraint.reason}" for constraint in pin.dependencies.caps
    )
    yield from _iter_notes(pin)
    if pin.source.had_credentials:
        yield f"your credentials are omitted; the installer requires its own for {pin.source}"
    if style != "pip" and pin.build.format == "conda" and "%20" in pin.source.text:
        yield "conda can install from a path with a space; micromamba cannot"
    if pin.build.format == "wheel" and re.match(r"http://(?!localhost\b|127\.)", pin.source.text):
        yield "pip ignores an http index unless you pass --trusted-host"
    skipped_builds = [
        rejection for rejection in result.rejected if _should_report_rejection(rejection, pin)
    ]
    if skipped_builds:
        yield "skipped:"
        yield from (f"  {line}" for line in _format_rejections(skipped_builds))
    yield f"sha256 {pin.sha256}"
    if style == "pip" and (command := format_pip_command(pin)):
        if pin.dependencies.files[1:] or pin.dependencies.additional_requirements:
            yield f"save what follows for `{get_pip_installer(pin)} -r`, or run:"
        else:
            yield "--hash makes pip require a hash for every requirement; this does not:"
        yield f"  {command}"


def _describe_no_match(result: PinAnswer) -> Iterator[str]:
    request = result.request
    python_clause = f" and Python {request.python}" if request.python else ""
    machines = " and on ".join(map(str, request.machines))
    requirements = (*request.additional_queries, *request.fixed_queries)
    requirements_text = f" with {format_list(requirements)}" if requirements else ""
    yield (
        f"No verified build of {request.query}{requirements_text} runs on "
        f"{machines}{python_clause}."
    )
    yield from (f"  {line}" for line in _format_rejections(result.rejected))
    if result.other_packages:
        yield f"Pin this instead, which may be compatible: {' or '.join(result.other_packages)}"
    if fixes := format_upgrade_advice(result.rejected):
        yield "A build would be compatible with one of these changes:"
        yield from (f"  {line}" for line in fixes)
    elif result.rejected and not any(rejection.unreadable for rejection in result.rejected):
        yield "No other driver or Python would help."
        runnable_build = next(
            (rejection for rejection in result.rejected if rejection.runs_on), None
        )
        if runnable_build and not set(request.machine.archs) <= set(runnable_build.runs_on):
            yield f"{runnable_build.build.file} has code for {format_list(runnable_build.runs_on)}."


def _format_rejections(rejections: Sequence[RejectedBuild]) -> Iterator[str]:
    files_by_cause: dict[str, list[str]] = {}
    for rejection in sorted(rejections, key=lambda rejection: not rejection.verified):
        files_by_cause.setdefault(rejection.cause, []).append(rejection.build.file)
    for cause, names in list(files_by_cause.items())[:_MAX_CAUSES]:
        yield f"{names[0]} {cause}"
        if names[1:]:
            yield f"  likewise {format_list(names[1:], _MAX_FILES)}"
    if len(files_by_cause) > _MAX_CAUSES:
        yield f"{format_count(len(files_by_cause) - _MAX_CAUSES, 'more reason')}: see --json"


def _should_report_rejection(rejection: RejectedBuild, pin: Pin) -> bool:
    """Return whether `rejection` explains why `pin` was selected.

    Builds for other Python versions and non-CUDA builds are not reported.
    """
    build = rejection.build
    if any(
        incompatibility.pythons for incompatibility in rejection.incompatibilities
    ) or metadata_filters.is_non_cuda_variant(build):
        return False
    return rejection.verified or (
        build.version != pin.build.version and metadata_filters.supports_standard_python(build)
    )


def _collapse_lines(text: str) -> str:
    """Join `text` into one line, so that text from a server cannot escape its comment."""
    return " ".join(escape_control_characters(text).splitlines())
