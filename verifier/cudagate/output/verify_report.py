"""Formats a verification result as messages and as JSON (see schemas/verify.schema.json)."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from cudagate.analysis.target import Target, TargetSource
from cudagate.binary.device_code.kernel_names import demangle_symbol
from cudagate.checks.finding import Finding, NotChecked
from cudagate.checks.result import Verdict, Verification, WaivedFinding, get_overall_verdict
from cudagate.cuda.arch import Arch, Coverage, get_weakest_coverage
from cudagate.cuda.gpus import get_gpu_names
from cudagate.util.text import escape_control_characters, format_count, format_list

VERDICTS = {Verdict.PASS: "PASS", Verdict.BLOCKED: "BLOCKED", Verdict.UNCHECKED: "NOT CHECKED"}
_MAX_NAMES_PER_ROW = 2


@dataclass(frozen=True)
class GpuRow:
    arch: str
    names: str
    coverage: Coverage
    driver: str
    note: str


def escape_line(text: str) -> str:
    """Escape line breaks in `text`, so that a name from an artifact cannot inject a line."""
    return (
        escape_control_characters(text)
        .replace("\n", "\\n")
        .replace("\u2028", " ")
        .replace("\u2029", " ")
    )


def describe_target(verification: Verification) -> str:
    target, label = verification.target, verification.label
    sources = {
        TargetSource.MATRIX: f"cell{'s' * (' ' in str(target.cell))} {target.cell} of the matrix",
        TargetSource.MANIFEST: f"cell {target.cell}, by its own manifest",
    }
    ptx = [f"PTX {arch.compute}" for arch in target.ptx]
    target_labels = [sources.get(target.source) or format_list([*target.archs, *ptx])]
    if target.fleet:
        target_labels[0] += f" ({format_list(machine.label for machine in target.fleet)})"
    elif target.driver:
        target_labels.append(f"driver {target.driver}")
    description = format_list(filter(None, target_labels))
    line = f"claim: {description}" if description else "no claim"
    labels = {"CUDA": label.cuda, "cuDNN": label.cudnn}
    label_text = format_list(f"{name} {version}" for name, version in labels.items() if version)
    return f"{line}; labelled {label_text}" if label_text and not target.cell else line


def build_gpu_rows(verification: Verification) -> list[GpuRow]:
    """Return one row per target GPU or, if there are none, per GPU that has any code."""
    unsupported_gpus = list_unsupported_gpus(verification)
    return [
        GpuRow(
            arch=gpu.sm,
            names=format_list(get_gpu_names(gpu)[:_MAX_NAMES_PER_ROW]) or gpu.generation,
            coverage=coverage,
            driver=str(
                verification.min_driver.get(gpu) or ("unknown" if coverage.is_runnable else "-")
            ),
            note=_format_gpu_note(verification, gpu),
        )
        for gpu, coverage in verification.coverage.items()
        if gpu not in unsupported_gpus
    ]


def _format_gpu_note(verification: Verification, gpu: Arch) -> str:
    """Return a remark that keeps the row of `gpu` consistent with the findings listed below it."""
    relevant_binaries = {
        path: verification.binaries[path] for path in verification.needs.counted[gpu]
    }
    failing_paths = [path for path, row in relevant_binaries.items() if not row[gpu].is_runnable]
    working_coverage = [row[gpu] for row in relevant_binaries.values() if row[gpu].is_runnable]
    if failing_paths and working_coverage:
        names = format_list((path.rpartition("/")[2] for path in failing_paths), 1)
        return f"in {names}; the rest is {get_weakest_coverage(working_coverage)}"
    if failing_paths or not working_coverage:
        return ""
    kernel_warnings = (
        finding
        for finding in verification.warnings
        if finding.kernels and verification.target.archs
    )
    checks = {
        finding.check
        for finding in (*verification.errors, *kernel_warnings)
        if gpu in finding.archs
    }
    checks.update(verification.get_incompatible_checks(gpu))
    variants = [path.rpartition("/")[2] for path in verification.needs.variants.get(gpu, ())]
    return (
        f"but see {format_list(sorted(checks))}"
        if checks
        else f"by {format_list(variants, 1)}" * bool(variants)
    )


def list_unsupported_gpus(verification: Verification) -> list[Arch]:
    """Return the GPUs for which no binary has code, or [] if the target declares GPUs."""
    if verification.target.archs:
        return []
    rows = verification.binaries.values()
    return [gpu for gpu in verification.coverage if all(row[gpu] is Coverage.NONE for row in rows)]


def format_finding_details(finding: Finding) -> list[str]:
    lines = {"users see": finding.symptom, "fix": finding.fix}
    return [f"{name}: {text}" for name, text in lines.items() if text]


def format_waived_finding(entry: WaivedFinding) -> str:
    return f"[{entry.finding.check}] {entry.finding.message}. Reason: {entry.waiver.reason}"


def format_exemptions(verification: Verification) -> list[str]:
    reasons: dict[str, list[str]] = defaultdict(list)
    for exemption in verification.excused:
        reasons[exemption.binary].append(
            f"{format_count(exemption.fatbins, 'fatbin')} {exemption.reason}"
        )
    return [f"{binary}: {format_list(descriptions)}" for binary, descriptions in reasons.items()]


def format_not_checked(
    skipped_checks: Sequence[NotChecked], max_binaries: int | None = 3
) -> list[str]:
    """Return one line for each distinct reason in `skipped_checks`."""
    checks_by_reason: dict[str, list[NotChecked]] = defaultdict(list)
    for skipped_check in skipped_checks:
        checks_by_reason[skipped_check.reason].append(skipped_check)
    lines = []
    for reason, group in checks_by_reason.items():
        checks = format_list(dict.fromkeys(skipped_check.check for skipped_check in group))
        binaries = format_list(
            dict.fromkeys(skipped_check.binary for skipped_check in group if skipped_check.binary),
            max_binaries,
        )
        lines.append(f"[{checks}] {f'{binaries}: ' if binaries else ''}{reason}")
    return lines


def format_verify_summary(verifications: Sequence[Verification]) -> str:
    verdicts = Counter(verification.verdict for verification in verifications)
    states = {Verdict.PASS: "passed", Verdict.BLOCKED: "blocked", Verdict.UNCHECKED: "not checked"}
    artifacts = format_list(
        f"{format_count(verdicts[verdict], 'artifact')} {state}"
        for verdict, state in states.items()
        if verdicts[verdict]
    )
    counts = [
        format_count(sum(len(verification.errors) for verification in verifications), "error"),
        format_count(sum(len(verification.warnings) for verification in verifications), "warning"),
    ]
    if waived_count := sum(len(verification.waived) for verification in verifications):
        counts.append(f"{waived_count} waived")
    verdict = get_overall_verdict(verifications)
    scope = " The evidence is static: nothing was run." if verdict is Verdict.PASS else ""
    return f"{VERDICTS[verdict]}: {artifacts}; {format_list(counts)}.{scope}"


MAX_KERNELS = 100  # per finding; tens of thousands can be missing

Json = dict[str, Any]


def verify_report_to_json(verifications: Sequence[Verification]) -> Json:
    return {
        "schema": 1,
        "verdict": get_overall_verdict(verifications).value,
        "artifacts": [verification_to_json(verification) for verification in verifications],
    }


def verification_to_json(verification: Verification) -> Json:
    label = verification.label
    return {
        "file": verification.file,
        "sha256": verification.sha256,
        "verdict": verification.verdict.value,
        "problem": verification.problem,
        "claim": _target_to_json(verification.target),
        "label": {
            "cuda": _to_optional_string(label.cuda),
            "cudnn": _to_optional_string(label.cudnn),
        },
        "coverage": _arch_mapping_to_json(verification.coverage),
        "min_driver": _arch_mapping_to_json(verification.min_driver),
        "glibc": _to_optional_string(verification.needs.glibc),
        "evidence": {
            arch.sm: verification.get_evidence(arch).value for arch in verification.coverage
        },
        "gpus": {arch.sm: list(get_gpu_names(arch)) for arch in verification.coverage},
        "binaries": {
            path: _arch_mapping_to_json(row) for path, row in verification.binaries.items()
        },
        "roles": {path: role.value for path, role in verification.roles.items()},
        "findings": [finding_to_json(finding) for finding in verification.findings],
        "waived": [
            {
                **finding_to_json(entry.finding),
                "waiver": {**asdict(entry.waiver), "archs": list(entry.waiver.archs)},
            }
            for entry in verification.waived
        ],
        "excused": [
            {**asdict(exemption), "archs": [arch.sm for arch in exemption.archs]}
            for exemption in verification.excused
        ],
        "checked": list(verification.checked),
        "not_checked": [asdict(skipped_check) for skipped_check in verification.not_checked],
    }


def finding_to_json(finding: Finding) -> Json:
    return {
        "check": finding.check,
        "code": finding.code,
        "severity": finding.severity.value,
        "optional": finding.optional,
        "binary": finding.binary,
        "message": finding.message,
        "archs": [arch.sm for arch in finding.archs],
        "kernels": [demangle_symbol(name) for name in finding.kernels[:MAX_KERNELS]],
        "kernel_count": len(finding.kernels),
        "symptom": finding.symptom,
        "fix": finding.fix,
    }


def _target_to_json(target: Target) -> Json:
    return {
        "source": target.source.value,
        "cell": target.cell,
        "archs": [arch.sm for arch in target.archs],
        "cubins": [arch.sm for arch in target.cubins],
        "ptx": [arch.compute for arch in target.ptx],
        "driver": _to_optional_string(target.driver),
        "machines": [machine.label for machine in target.fleet],
        "cuda": _to_optional_string(target.cuda),
        "cudnn": _to_optional_string(target.cudnn),
        "python": _to_optional_string(target.python),
        "provided": list(target.provided),
    }


def _arch_mapping_to_json(values: Mapping[Arch, object]) -> dict[str, str]:
    return {arch.sm: str(value) for arch, value in values.items()}


def _to_optional_string(value: object) -> str | None:
    return None if value is None else str(value)
