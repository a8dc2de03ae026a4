"""The HTML report of a gate decision: one self-contained file without scripts."""

from collections.abc import Iterable, Iterator, Mapping
from importlib import resources

from cudagate.checks.finding import Finding
from cudagate.commands.gate import report as gate_report
from cudagate.cuda.arch import Arch, Coverage
from cudagate.output.html import Content, Html, render_tag
from cudagate.release.decision import ArchStatus, BlockReason, CellStatus, GateDecision
from cudagate.testing.kernel_coverage import describe_kernels
from cudagate.testing.results import CaseStatus, JobResult
from cudagate.util.policy import Evidence
from cudagate.util.text import format_byte_size, format_list

_MAX_LOG_CHARACTERS = 200_000


def get_panel_id(row_index: int, arch: Arch | None = None) -> str:
    return f"row{row_index}-{arch}" if arch else f"row{row_index}"


def render_panels(decision: GateDecision, row: CellStatus, row_index: int) -> Iterator[Html]:
    yield _render_panel(
        get_panel_id(row_index),
        row.subject,
        _render_artifact_details(row),
        _render_problems(decision, row, None),
    )
    for arch, arch_status in row.arch_statuses.items():
        yield _render_panel(
            get_panel_id(row_index, arch),
            f"{row.cell.id} ({row.format}) on {arch}",
            _render_arch_details(arch_status),
            _render_problems(decision, row, arch),
            map(_render_job_result, arch_status.test_evidence.results),
        )


def render_reason_list(reasons: Iterable[BlockReason], *, with_subjects: bool = False) -> Html:
    items = (
        render_tag(
            "li",
            render_tag("code", reason.rule, class_="rule"),
            render_tag("b", f" {reason.subject}:") if with_subjects and reason.subject else None,
            f" {reason.message}",
            _render_aside("Fix", reason.fix),
        )
        for reason in reasons
    )
    return render_tag("ul", items)


def _render_panel(element_id: str, title: str, *content: Content) -> Html:
    close_link = render_tag("a", "close", href="#grid", class_="close")
    return render_tag(
        "section", close_link, render_tag("h2", title), content, id=element_id, class_="panel"
    )


def _render_artifact_details(row: CellStatus) -> Html:
    entry, verification = row.entry, row.verification
    undeclared_archs = (
        f"{support.arch}: {support.reason}"
        for support in row.cell.gpu_coverages
        if not support.is_declared
    )
    return _render_definition_list(
        {
            "Build string": row.cell.planned_build_string or "",
            "Optional": row.cell.optional,
            "sha256": entry.sha256 if entry else "",
            "Size": format_byte_size(entry.size) if entry else "",
            "Checks that ran": format_list(verification.checked) if verification else "",
            "Not declared": "; ".join(undeclared_archs),
        }
    )


def _render_arch_details(arch_status: ArchStatus) -> Html:
    return _render_definition_list(
        {
            "Evidence": f"{arch_status.evidence} (the policy requires {arch_status.required})",
            "Evidence limited by": ""
            if arch_status.test_evidence.failed
            else "; ".join(arch_status.test_evidence.reasons),
            "Coverage": arch_status.coverage,
            "Oldest driver": str(arch_status.min_driver or ""),
        }
    )


def _render_problems(
    decision: GateDecision, row: CellStatus, arch: Arch | None
) -> Iterator[Content]:
    def affects_arch(finding: Finding) -> bool:
        return arch is None or not finding.archs or arch in finding.archs

    verification = row.verification
    failed_checks = {error.check for error in verification.errors} if verification else set()
    reasons = [
        reason
        for reason in decision.get_block_reasons(row, arch)
        if reason.rule not in failed_checks
    ]
    if reasons:
        yield render_tag("h3", "Blocked by"), render_reason_list(reasons)
    if verification:
        items = [
            _render_finding(finding, finding.severity)
            for finding in verification.findings
            if affects_arch(finding)
        ]
        items += [
            _render_finding(waived_finding.finding, "waived", waived_finding.waiver.reason)
            for waived_finding in verification.waived
            if affects_arch(waived_finding.finding)
        ]
        yield (
            render_tag("h3", "Findings"),
            render_tag("ul", items) if items else render_tag("p", "None."),
        )


def _render_finding(finding: Finding, label: str, waiver_reason: str = "") -> Html:
    return render_tag(
        "li",
        render_tag("b", f"{label} "),
        render_tag("code", finding.check, class_="rule"),
        f" {finding.message}",
        _render_aside("Users would see", finding.symptom),
        _render_aside("Waived", waiver_reason) or _render_aside("Fix", finding.fix),
    )


def _render_job_result(result: JobResult) -> Content:
    gpu, unverified_reason = result.gpu, result.unbound or "no reason was recorded"
    images = (
        image.selected + (f" (ran {image.ptx_ran} on the CPU)" if image.ptx_ran else "")
        for image in result.images
    )
    details = {
        "Outcome": f"{result.outcome}: {result.reason}" if result.reason else result.outcome,
        "Tests": f"{result.passed} passed, {result.failed} failed, {result.not_run} not run",
        "GPU": f"{gpu.name} ({gpu.arch}), driver {gpu.driver or 'unknown'}" if gpu else "",
        "Kernels": describe_kernels(result.kernels, None),
        "Image": format_list(images),
        "Cubin-verified": "yes"
        if result.bound or result.on_hardware
        else f"no: {unverified_reason}",
        "Notes": "; ".join(result.notes),
        "Installed": format_list(result.installed),
    }
    return (
        render_tag("h3", f"Tests on runner {result.runner}"),
        _render_definition_list(details),
        render_tag("ul", _render_unpassed_tests(result)),
        render_tag("pre", _truncate_log(result.log) or "The log is empty.", tabindex="0"),
    )


def _render_unpassed_tests(result: JobResult) -> Iterator[Html]:
    """Yield one list item per group of non-passing tests with the same status and detail."""
    names_by_outcome: dict[tuple[str, str], list[str]] = {}
    for suffix, tests in (("", result.tests), (" with PTX JIT forced", result.jit_tests)):
        for test in tests:
            if test.status is not CaseStatus.PASSED:
                label = f"{test.status.replace('_', ' ')}{suffix} "
                names_by_outcome.setdefault((label, test.detail), []).append(test.name)
    for (label, detail), names in names_by_outcome.items():
        yield render_tag(
            "li",
            render_tag("b", label),
            render_tag("code", format_list(names)),
            _render_aside("Why", detail),
        )


def _truncate_log(log: str) -> str:
    half_length = _MAX_LOG_CHARACTERS // 2
    if len(log) <= 2 * half_length:
        return log
    marker = (
        f"… {len(log) - 2 * half_length:,} characters omitted; the result file has the full log …"
    )
    return f"{log[:half_length]}\n{marker}\n{log[-half_length:]}"


def _render_definition_list(definitions: Mapping[str, str]) -> Html:
    return render_tag(
        "dl",
        (
            (render_tag("dt", name), render_tag("dd", text))
            for name, text in definitions.items()
            if text
        ),
    )


def _render_aside(label: str, text: str) -> Html | None:
    return render_tag("div", f"{label}: {text}", class_="aside") if text else None


_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_COVERAGE_DESCRIPTIONS = {
    Coverage.NATIVE: "every kernel has a cubin for that arch",
    Coverage.COMPATIBLE: "a lower cubin of the same major runs there",
    Coverage.JIT: "the driver must compile PTX first",
    Coverage.PARTIAL: "some kernels have no image for it",
    Coverage.NONE: "a library has no image for it",
}


def render_gate_html(decision: GateDecision) -> str:
    verdict = gate_report.format_verdict(decision)
    style = resources.files("cudagate.commands.gate").joinpath("gate.css").read_text("utf-8")
    page = render_tag(
        "html",
        render_tag("head", _HEAD, render_tag("title", verdict), render_tag("style", Html(style))),
        render_tag(
            "body",
            _render_header(decision, verdict),
            render_tag(
                "main",
                _render_grid(decision),
                (
                    render_panels(decision, row, row_index)
                    for row_index, row in enumerate(decision.rows)
                ),
                _render_outcome(decision),
                _render_caveats(decision),
                _render_legend(),
            ),
        ),
        lang="en",
    )
    return f"<!DOCTYPE html>\n{page.source}\n"


def _render_header(decision: GateDecision, verdict: str) -> Html:
    release = decision.release
    timestamp_text = f"Gated {release.gated[:16].replace('T', ' ')} UTC by cudagate {release.tool}."
    return render_tag(
        "header",
        render_tag("h1", "✓ " if decision.passed else "✗ ", verdict),
        render_tag("p", " ".join((timestamp_text, *gate_report.iter_scope_notes(decision)))),
        class_="passed" if decision.passed else "blocked",
    )


def _render_grid(decision: GateDecision) -> Html:
    archs = decision.plan.archs
    headers = (
        render_tag("th", arch.sm, render_tag("small", arch.generation), scope="col")
        for arch in archs
    )
    rows = (
        render_tag("tr", _render_row(decision, row, row_index))
        for row_index, row in enumerate(decision.rows)
    )
    table = render_tag(
        "table",
        render_tag(
            "caption", "Evidence and coverage. Click a cell or a square for its findings and logs."
        ),
        render_tag("thead", render_tag("tr", render_tag("th", "Cell", scope="col"), headers)),
        render_tag("tbody", rows),
    )
    return render_tag("div", table, id="grid")


def _render_row(decision: GateDecision, row: CellStatus, row_index: int) -> Iterator[Html]:
    cell_link = render_tag("a", row.cell.id, href=f"#{get_panel_id(row_index)}")
    yield render_tag("th", cell_link, render_tag("small", row.format), scope="row")
    archs = decision.plan.archs
    if row.arch_statuses:
        yield from (_render_arch_cell(decision, row, row_index, arch) for arch in archs)
    elif row.verification:
        css_class = "blocked" if decision.get_block_reasons(row) else "evidence-static"
        label = "✗ blocked" if css_class == "blocked" else f"✓ {gate_report.get_cpu_evidence(row)}"
        link = render_tag(
            "a",
            render_tag("b", label),
            render_tag("small", "CPU variant"),
            href=f"#{get_panel_id(row_index)}",
        )
        yield render_tag("td", link, colspan=str(len(archs)), class_=css_class)
    elif row.is_exempt:
        text = f"optional, not built: {row.cell.optional}"
        yield render_tag("td", render_tag("span", text), colspan=str(len(archs)), class_="absent")
    else:
        text = "✗ unreadable" if row.file else "✗ missing"
        link = render_tag("a", render_tag("b", text), href=f"#{get_panel_id(row_index)}")
        yield render_tag("td", link, colspan=str(len(archs)), class_="blocked")


def _render_arch_cell(decision: GateDecision, row: CellStatus, row_index: int, arch: Arch) -> Html:
    arch_status = row.arch_statuses.get(arch)
    if arch_status is None:
        return render_tag("td", render_tag("span", "not declared"), class_="absent")
    if decision.get_block_reasons(row, arch):
        css_class, label = "blocked", "✗ blocked"
    else:
        css_class, label = f"evidence-{arch_status.evidence}", f"✓ {arch_status.evidence}"
    link = render_tag(
        "a",
        render_tag("b", label),
        render_tag("small", arch_status.coverage),
        href=f"#{get_panel_id(row_index, arch)}",
    )
    return render_tag("td", link, class_=f"{css_class} coverage-{arch_status.coverage}")


def _render_outcome(decision: GateDecision) -> Html:
    if not decision.passed:
        reasons = render_reason_list(decision.reasons, with_subjects=True)
        return render_tag("section", render_tag("h2", "Block reasons"), reasons, id="reasons")
    specs = (
        render_tag("li", render_tag("code", spec))
        for spec in gate_report.list_verified_specs(decision)
    )
    return render_tag(
        "section", render_tag("h2", "Verified"), render_tag("ul", specs), id="verified"
    )


def _render_caveats(decision: GateDecision) -> Content:
    return (
        render_tag(
            "section",
            render_tag("h2", heading),
            render_tag("ul", (render_tag("li", item) for item in items)),
        )
        for heading, items in gate_report.collect_caveats(decision).items()
    )


def _render_legend() -> Html:
    evidence_entries = (
        (render_tag("dt", level, class_=f"evidence-{level}"), render_tag("dd", description))
        for level, description in gate_report.EVIDENCE_DESCRIPTIONS.items()
        if level is not Evidence.NONE
    )
    coverage_entries = (
        (render_tag("dt", level, class_=f"coverage-{level}"), render_tag("dd", description))
        for level, description in _COVERAGE_DESCRIPTIONS.items()
    )
    return render_tag(
        "section",
        render_tag("div", render_tag("h2", "Evidence"), render_tag("dl", evidence_entries)),
        render_tag("div", render_tag("h2", "Coverage"), render_tag("dl", coverage_entries)),
        id="legend",
    )
