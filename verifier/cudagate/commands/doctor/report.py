"""The terminal and JSON reports of `doctor`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cudagate.checks.finding import Finding, Severity
from cudagate.checks.result import Verdict, Verification
from cudagate.commands.doctor.diagnosis import Diagnosis, ImageSummary, LockSummary, RootCause
from cudagate.cuda.arch import Coverage
from cudagate.output.terminal import wrap_text
from cudagate.output.verify_report import escape_line, finding_to_json, format_not_checked
from cudagate.util.text import format_count, format_list

_SHELL_COMMAND_PATTERN = re.compile(r"(conda|export|ln) ")
_MAX_CAUSES = 3
_MAX_WARNINGS = 4
_MAX_PACKAGES = 8
HEADINGS = {
    Verdict.BLOCKED: ("WILL FAIL", "bold red"),
    Verdict.UNCHECKED: ("not checked", "yellow"),
    Verdict.PASS: ("runs", "green"),
}
_STYLES = {Severity.ERROR: "red", Severity.WARNING: "yellow", Severity.NOTE: "dim"}
_COVERAGE_TEMPLATES = {
    Coverage.NONE: "no code for {}",
    Coverage.PARTIAL: "some kernels have no image for {}",
}


class DoctorLine(NamedTuple):
    heading: str = ""  # includes the indentation
    text: str = ""
    style: str = ""  # applies to the heading


def format_diagnosis(
    diagnosis: Diagnosis, width: int, *, verbose: bool = False
) -> Iterator[DoctorLine]:
    return wrap_lines(_iter_diagnosis_lines(diagnosis, verbose), width)


def wrap_lines(lines: Iterable[DoctorLine], width: int) -> Iterator[DoctorLine]:
    for heading, text, style in lines:
        indent = min(
            len(heading), 12 if heading[:1] != " " else len(heading) - len(heading.lstrip()) + 4
        )
        yield DoctorLine(
            escape_line(heading), wrap_text(escape_line(text), width, len(heading), indent), style
        )


def list_unsupported_parts(package: Verification) -> list[str]:
    """Describe the unsupported parts of a passing `package`, such as "4 kernels of libx.so"."""
    kernels_by_binary: dict[str, set[str]] = {}
    failing_binaries = set()
    for finding in (warning for warning in package.warnings if warning.optional):
        part = finding.binary or finding.fields.get("part", "its GPU operators")
        name = part.rpartition("/")[2].partition(".cpython")[0]
        kernels_by_binary.setdefault(name, set()).update(finding.kernels)
        failing_binaries.update([] if finding.kernels else [name])
    return [
        name
        if name in failing_binaries
        else f"{format_count(len(kernel_names), 'kernel')} of {name}"
        for name, kernel_names in kernels_by_binary.items()
    ]


def _iter_diagnosis_lines(diagnosis: Diagnosis, verbose: bool) -> Iterator[DoctorLine]:
    yield DoctorLine(f"{diagnosis.image or diagnosis.prefix} on {diagnosis.machine}", style="bold")
    causes = diagnosis.causes
    for cause in causes if verbose else causes[:_MAX_CAUSES]:
        yield DoctorLine()
        yield from format_cause(cause)
    if not verbose and (omitted_count := len(causes) - _MAX_CAUSES) > 0:
        yield DoctorLine(text=f"There are more causes; -v shows the other {omitted_count}.")
    yield DoctorLine()
    sorted_packages = sorted(
        diagnosis.packages, key=lambda verification: list(HEADINGS).index(verification.verdict)
    )
    if verbose:
        yield from (
            line
            for verification in sorted_packages
            for line in format_package_details(verification)
        )
    else:
        yield from _format_brief_packages(sorted_packages, causes)
    if diagnosis.findings or diagnosis.not_checked:
        yield DoctorLine("The environment as a whole:")
        yield from (line for finding in diagnosis.findings for line in format_finding(finding))
        yield from (
            DoctorLine("    not checked: ", reason, "yellow") for reason in diagnosis.not_checked
        )
    if diagnosis.packages:
        yield from format_limitations(diagnosis, verbose)
        yield DoctorLine()
    yield DoctorLine(text=_format_summary(diagnosis))
    if diagnosis.packages and not diagnosis.machine.driver:
        yield DoctorLine(text="The driver was not checked: pass --driver.")


def format_cause(cause: RootCause) -> Iterator[DoctorLine]:
    finding = cause.finding
    prefix = f"{cause.package.package}: " if cause.package else ""
    label = "error" if finding.severity is Severity.ERROR else "cause"
    yield DoctorLine(f"{label} [{finding.check}] ", prefix + finding.message, "bold red")
    yield from _format_symptom_and_fix(finding, "  ")
    if cause.consequences:
        names = dict.fromkeys(consequence.package.file for consequence in cause.consequences)
        count_text = format_count(len(cause.consequences), "more error")
        yield DoctorLine("  it explains: ", f"{count_text}, in {format_list(names, 3)}", "dim")


def _format_brief_packages(
    packages: Sequence[Verification], causes: Sequence[RootCause]
) -> Iterator[DoctorLine]:
    """Yield one line per package. NVIDIA packages without problems or warnings share a line."""
    reported_findings = [cause.finding for cause in causes]
    remaining_warning_count = max(_MAX_WARNINGS - 2 * len(causes), 1)
    hidden_count = 0
    for verdict, (heading, style) in HEADINGS.items():
        group = [verification for verification in packages if verification.verdict is verdict]
        is_blocked = verdict is Verdict.BLOCKED
        listed_packages = [
            verification
            for verification in group
            if not is_nvidia_library_package(verification)
            or verification.problem
            or (verification.warnings and not is_blocked and not causes)
        ]
        listed_packages = sorted(
            listed_packages,
            key=lambda verification: (
                is_nvidia_library_package(verification),
                not verification.warnings,
            ),
        )
        listed_packages = listed_packages[:_MAX_PACKAGES]
        for verification in listed_packages:
            yield _format_headline(verification)
            warnings = [
                warning
                for warning in verification.warnings
                if warning not in reported_findings and not warning.optional
            ]
            warnings = list({(warning.code, warning.fix): warning for warning in warnings}.values())
            for warning in warnings[: max(min(remaining_warning_count, 2), 0)]:
                yield from format_finding(warning)
                remaining_warning_count, hidden_count = (
                    remaining_warning_count - 1,
                    hidden_count - 1,
                )
            hidden_count += len(warnings)
        if remaining_files := [
            verification.file for verification in group if verification not in listed_packages
        ]:
            names = format_list(remaining_files, 3)
            yield DoctorLine(f"{heading:<12}", names, style)
    if hidden_count:
        yield DoctorLine(text=f"-v shows {format_count(hidden_count, 'more warning')}.")


def format_package_details(package: Verification) -> Iterator[DoctorLine]:
    yield _format_headline(package)
    seen_explanations = set()
    for finding in package.findings:
        lines = list(format_finding(finding))
        yield from lines[:1] if (finding.symptom, finding.fix) in seen_explanations else lines
        seen_explanations.add((finding.symptom, finding.fix))
    for line in format_not_checked(
        [skipped_check for skipped_check in package.not_checked if not skipped_check.entirely]
    ):
        yield DoctorLine("    not checked ", line, "dim")


def _format_headline(verification: Verification) -> DoctorLine:
    assert verification.package and verification.package.record
    heading, style = HEADINGS[verification.verdict]
    if verification.verdict is Verdict.PASS:
        details = [
            f"{arch} {level}" for arch, level in verification.coverage.items() if level.is_runnable
        ]
        details += (
            [f"driver {max(verification.min_driver.values())} or newer"]
            if details and verification.min_driver
            else []
        )
    else:
        details = [
            _COVERAGE_TEMPLATES[level].format(arch)
            for arch, level in verification.coverage.items()
            if not level.is_runnable
        ]
        details = details or [
            verification.problem
            or format_list(dict.fromkeys(error.check for error in verification.errors))
        ]
    details += filter(None, [verification.package.record.note])
    details += [f"in {verification.prefix}"] if verification.package.is_in_image else []
    text = (
        f"{verification.package} ({format_list(details)})" if details else str(verification.package)
    )
    if verification.verdict is Verdict.PASS and (parts := list_unsupported_parts(verification)):
        return DoctorLine("runs, except ", f"parts of {text}: {format_list(parts, 4)}", "yellow")
    return DoctorLine(f"{heading:<12}", text, style)


def format_finding(finding: Finding) -> Iterator[DoctorLine]:
    yield DoctorLine(
        f"    {finding.severity} [{finding.check}] ", finding.message, _STYLES[finding.severity]
    )
    if finding.severity is not Severity.NOTE:
        yield from _format_symptom_and_fix(finding, "      ")


def _format_symptom_and_fix(finding: Finding, indent: str) -> Iterator[DoctorLine]:
    if finding.symptom and finding.symptom not in finding.message:
        yield DoctorLine(f"{indent}you may have seen: ", finding.symptom, "dim")
    if _SHELL_COMMAND_PATTERN.match(finding.fix):
        yield DoctorLine(f"{indent}fix: {finding.fix}", style="bold")  # unwrapped, for pasting
    elif finding.fix:
        yield DoctorLine(f"{indent}fix: ", finding.fix, "bold")


def format_limitations(diagnosis: Diagnosis, verbose: bool) -> Iterator[DoctorLine]:
    """Yield a line that lists what static analysis could not check."""
    skipped_parts = [
        (verification, skipped_check)
        for verification in diagnosis.packages
        for skipped_check in verification.not_checked
        if not skipped_check.entirely
    ]
    descriptions = {
        "device-code": "kernels compiled at run time",
        "opened-libs": "libraries other than CUDA's that are opened by name",
        "arch-coverage": "explicitly loaded device code",
        "symbols": "symbols of libraries that may be loaded first",
        "all": "binaries that you skipped",
    }
    limitations = (
        []
        if verbose
        else [
            f"{description} ({format_list(names, 2)})"
            for check, description in descriptions.items()
            if (
                names := dict.fromkeys(
                    verification.file
                    for verification, skipped_check in skipped_parts
                    if skipped_check.check == check and not is_nvidia_library_package(verification)
                )
            )
        ]
    )
    limitations += ["the image's own LD_LIBRARY_PATH"] if diagnosis.is_image else []
    if diagnosis.image and (prefixes := diagnosis.image.omitted_prefixes):
        limitations.append(
            f"other environments, which --prefix selects ({format_list(prefixes, 4)})"
        )
    if limitations:
        yield DoctorLine("not checked ", "; ".join(limitations), "dim")


def _format_summary(diagnosis: Diagnosis) -> str:
    total_text = format_count(len(diagnosis.packages), "CUDA package")
    if diagnosis.start_errors:
        return "The container will not start."
    if not diagnosis.packages:
        return "Not checked: no package here contains or loads CUDA code."
    if failing_count := sum(
        verification.verdict is Verdict.BLOCKED for verification in diagnosis.packages
    ):
        return f"{failing_count} of {total_text} will fail. -v shows every finding."
    if diagnosis.verdict is Verdict.BLOCKED:
        return "The environment has an error."
    if diagnosis.verdict is Verdict.UNCHECKED:
        return "No error was found, but not everything could be checked."
    qualifier = ", except the parts named (-v shows the reasons)" * any(
        map(list_unsupported_parts, diagnosis.packages)
    )
    if diagnosis.is_emulated:
        method = "static analysis and imports on the emulator"
    elif diagnosis.imported:
        method = "static analysis and imports; no kernel was run"
    else:
        method = "static analysis; nothing was run"
    return f"No errors in {total_text}{qualifier}, by {method}."


def is_nvidia_library_package(verification: Verification) -> bool:
    return bool(
        verification.package
        and verification.package.is_nvidia
        and not any(
            binary.host and binary.host.python_inits
            for binary in verification.package.loadable_binaries
        )
    )


def diagnosis_to_json(diagnosis: Diagnosis) -> dict[str, object]:
    lock, image = diagnosis.lock, diagnosis.image
    return {
        "schema": 1,
        "prefix": None if lock or image else str(diagnosis.prefix),
        "lock": lock and _lock_to_json(lock),
        "image": image and _image_to_json(image),
        **_verdict_to_json(diagnosis),
        "machines": [
            {"machine": result.machine.label, **_verdict_to_json(result)}
            for result in diagnosis.machine_results
        ],
    }


def _image_to_json(image: ImageSummary) -> dict[str, object]:
    return {
        "location": image.location,
        "id": image.image_id,
        "platform": image.platform,
        "left_out": list(image.omitted_prefixes),
    }


def _lock_to_json(lock: LockSummary) -> dict[str, object]:
    return {
        "file": str(lock.file),
        "format": lock.format,
        "solved": lock.is_solved,
        "python": lock.python and str(lock.python),
        "glibc": str(lock.glibc),
        "left_out": list(lock.omitted_sections),
    }


def _verdict_to_json(diagnosis: Diagnosis) -> dict[str, object]:
    machine = diagnosis.machine
    return {
        "verdict": diagnosis.verdict.value,
        "gpus": [{"name": gpu.name, "arch": gpu.arch.sm} for gpu in machine.gpus],
        "driver": machine.driver and str(machine.driver),
        "causes": [_cause_to_json(cause) for cause in diagnosis.causes],
        "packages": [_package_to_json(package) for package in diagnosis.packages],
        "findings": [finding_to_json(finding) for finding in diagnosis.findings],
        "not_checked": list(diagnosis.not_checked),
        "refusal": diagnosis.refusal or None,
    }


def _cause_to_json(cause: RootCause) -> dict[str, object]:
    package = cause.package and cause.package.package
    return {
        **finding_to_json(cause.finding),
        "package": package and package.name,
        "consequences": len(cause.consequences),
    }


def _package_to_json(verification: Verification) -> dict[str, object]:
    assert verification.package
    conda = verification.package.inventory.conda
    return {
        "name": verification.package.name,
        "version": verification.package.version,
        "build": conda.build if conda else None,
        "prefix": verification.prefix,
        "verdict": verification.verdict.value,
        "roles": {path: role.value for path, role in verification.roles.items()},
        "except": list_unsupported_parts(verification),
        "coverage": {arch.sm: coverage.value for arch, coverage in verification.coverage.items()},
        "min_driver": {arch.sm: str(driver) for arch, driver in verification.min_driver.items()},
        "findings": [finding_to_json(finding) for finding in verification.findings],
        "not_checked": [verification.problem] if verification.problem else [],
        "limits": format_not_checked(
            [
                skipped_check
                for skipped_check in verification.not_checked
                if not skipped_check.entirely
            ]
        ),
    }
