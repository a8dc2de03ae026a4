"""`cudagate verify`: checks artifacts against their declared targets, and reports the findings."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

lazy from rich.console import Console
lazy from rich.text import Text

from cudagate.analysis.build_targets import BuildTargets
from cudagate.analysis.cell_targets import (
    build_cell_target,
    build_combined_target,
    find_cell,
    find_matching_cells,
    get_no_cell_reason,
)
from cudagate.analysis.environment import Environment
from cudagate.analysis.target import DeclaredTarget, Target
from cudagate.checks.context import Options
from cudagate.checks.finding import Finding, NotChecked, Severity
from cudagate.checks.fleet import run_checks_for_fleet
from cudagate.checks.registry import CHECK_NAMES, validate_options, validate_waived_checks
from cudagate.checks.result import Verdict, Verification, get_overall_verdict
from cudagate.checks.waivers import Settings, load_project_settings, read_settings
from cudagate.commands.common.machines import (
    get_configured_fleet,
    parse_gpu_names,
    split_tokens,
    to_path_tuple,
    to_string_tuple,
)
from cudagate.commands.common.options import (
    SingleDriverAction,
    add_fleet_option,
    add_format_options,
    get_output_format,
    print_for_github,
    remove_junit_report,
)
from cudagate.cuda.arch import Coverage, parse_arch_list
from cudagate.cuda.drivers import driver_predates_gpu, parse_driver
from cudagate.output.terminal import (
    create_console,
    get_terminal_width,
    is_color_enabled,
    print_json,
    wrap_text,
)
from cudagate.packages.inventory import Inventory, UnreadableArtifact
from cudagate.packages.reader import Location, read_artifacts
from cudagate.util import progress
from cudagate.util.cache import Workspace
from cudagate.util.errors import ExitCode, UsageError
from cudagate.util.files import write_atomically
from cudagate.util.http import redact_urls
from cudagate.util.text import format_count, format_list
lazy from cudagate.matrix.loader import load_matrix
lazy from cudagate.matrix.model import Matrix
lazy from cudagate.matrix.plan import Plan
lazy from cudagate.matrix.planner import make_plan
lazy from cudagate.output import verify_report
lazy from cudagate.output.github import format_step_summary, iter_annotations
lazy from cudagate.output.junit import format_verify_junit
lazy from cudagate.output.verify_report import verify_report_to_json


@dataclass(frozen=True)
class VerifyResult:
    artifacts: tuple[Verification, ...]

    @property
    def verdict(self) -> Verdict:
        return get_overall_verdict(self.artifacts)

    @property
    def exit_code(self) -> ExitCode:
        return self.verdict.exit_code


def verify(
    artifacts: Location | Iterable[Location],
    *,
    arch: str | Iterable[str] = (),
    driver: str | None = None,
    matrix: Location | None = None,
    select: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
    binary: str | Iterable[str] = (),
    strict: bool = False,
    waivers: Location | Iterable[Location] = (),
    provided: str | Iterable[str] = (),
    cross_check: bool = False,
    isolated: bool = False,
    gpu: str | Iterable[str] = (),
    machine: str | Iterable[str] = (),
) -> VerifyResult:
    """Check artifacts against target GPUs. Each argument matches the CLI option of that name.

    Raises UsageError for an invalid argument. An unreadable artifact does not raise: its verdict is
    `unchecked`, and the other artifacts are still checked.
    """
    settings = Settings() if isolated else load_project_settings(Path.cwd())
    settings = sum((read_settings(Path(file)) for file in to_path_tuple(waivers)), settings)
    selected_checks = split_tokens(select)
    options = Options(
        select=selected_checks,
        ignore=split_tokens(ignore)
        + tuple(name for name in settings.ignore if name not in selected_checks),
        binaries=to_string_tuple(binary),
        strict=strict,
        waivers=settings.waivers,
        cross_check=cross_check,
    )
    validate_options(options)
    has_explicit_target = bool(to_string_tuple(arch)) or matrix is not None
    fleet = get_configured_fleet(
        machine, to_string_tuple(gpu), driver, Settings() if has_explicit_target else settings
    )
    archs = (
        *to_string_tuple(arch),
        *(named_gpu.arch.sm for named_gpu in parse_gpu_names(to_string_tuple(gpu))),
    )
    requested_target = _build_requested_target(
        archs, driver, split_tokens(provided) + settings.provided
    )
    requested_target = replace(requested_target, fleet=fleet)
    plan = _load_plan(Path(matrix)) if matrix is not None else None
    if not (locations := to_path_tuple(artifacts)):
        raise UsageError("there is no artifact to verify", "specify a file, a directory or a URL")

    return _verify_inventories(read_artifacts(locations), requested_target, plan, options)


def verify_against_plan(
    inventories: Sequence[Inventory | UnreadableArtifact], plan: Plan
) -> VerifyResult:
    """Check `inventories` against `plan`. As in the gate, only the matrix settings apply."""
    _validate_matrix_waivers(plan.matrix)
    return _verify_inventories(inventories, DeclaredTarget(), plan, Options())


def _verify_inventories(
    inventories: Sequence[Inventory | UnreadableArtifact],
    requested_target: DeclaredTarget,
    plan: Plan | None,
    options: Options,
) -> VerifyResult:
    if plan and plan.matrix.is_external and not (requested_target.archs or requested_target.fleet):
        inventories = (
            tuple(inventory for inventory in inventories if _is_in_gate_scope(inventory, plan))
            or inventories
        )
    return VerifyResult(
        verify_artifacts(
            inventories,
            lambda inventory: _get_artifact_target(inventory, requested_target, plan),
            options,
        )
    )


def verify_artifacts(
    artifacts: Sequence[Inventory | UnreadableArtifact],
    get_target: Callable[[Inventory], Target],
    options: Options,
) -> tuple[Verification, ...]:
    """Return one verification per artifact, in order, with the other artifacts as siblings."""
    inventories = [artifact for artifact in artifacts if isinstance(artifact, Inventory)]
    cases = [
        (Environment.from_artifact(inventory, inventories), get_target(inventory))
        for inventory in inventories
    ]
    results = iter(run_checks_for_fleet(cases, options))
    names = [artifact.file for artifact in artifacts]
    return tuple(
        next(results)
        if isinstance(artifact, Inventory)
        else _build_unreadable_result(artifact, names.count(artifact.file) > 1)
        for artifact in artifacts
    )


def _build_unreadable_result(
    artifact: UnreadableArtifact, has_duplicate_name: bool
) -> Verification:
    return Verification(
        file=artifact.file,
        sha256=None,
        verdict=Verdict.UNCHECKED,
        not_checked=(NotChecked(check="all", reason="the artifact cannot be read", entirely=True),),
        location=redact_urls(artifact.location) if has_duplicate_name else None,
        problem=f"{artifact.cause}; {artifact.fix}" if artifact.fix else artifact.cause,
    )


def _build_requested_target(
    arch_texts: tuple[str, ...], driver: str | None, provided: tuple[str, ...]
) -> DeclaredTarget:
    arch_lists = [parse_arch_list(text) for text in arch_texts]
    driver_version = None if driver is None else parse_driver(str(driver))
    # A range skips a GPU that is newer than the driver, such as sm_107 in sm_75..sm_120.
    gpus = {
        gpu
        for arch_list in arch_lists
        for gpu in arch_list.gpus
        if not (
            driver_version and gpu in arch_list.implied and driver_predates_gpu(driver_version, gpu)
        )
    }
    return DeclaredTarget(
        archs=tuple(sorted(gpus)),
        ptx=tuple(sorted({target for arch_list in arch_lists for target in arch_list.ptx})),
        driver=driver_version,
        provided=provided,
    )


def _load_plan(file: Path) -> Plan:
    matrix = load_matrix(file)
    _validate_matrix_waivers(matrix)
    return make_plan(matrix)


def _validate_matrix_waivers(matrix: Matrix) -> None:
    location = f"{matrix.file}:{matrix.lines.get('waivers', 1)}: waivers"
    validate_waived_checks((waiver.check for waiver in matrix.waivers), location)


def _is_in_gate_scope(artifact: Inventory | UnreadableArtifact, plan: Plan) -> bool:
    if not isinstance(artifact, Inventory) or find_matching_cells(
        build_targets := BuildTargets(artifact), plan
    ):
        return True
    if unsupported_target := build_targets.out_of_scope_target:
        progress.log(f"warning: {artifact.file} is for {unsupported_target}, and is not checked")
    return not unsupported_target


def _get_artifact_target(
    inventory: Inventory, requested_target: DeclaredTarget, plan: Plan | None
) -> DeclaredTarget:
    if plan is None:
        return requested_target
    provided = requested_target.provided + plan.matrix.provided
    has_explicit_target = bool(requested_target.archs or requested_target.fleet)
    if plan.matrix.is_external and not has_explicit_target:
        build_targets = BuildTargets(inventory)
        if not (matched_cells := find_matching_cells(build_targets, plan)):
            no_cell_reason = get_no_cell_reason(build_targets, plan)
            return replace(
                requested_target,
                provided=provided,
                waivers=plan.matrix.waivers,
                no_cell_reason=no_cell_reason,
            )
        target = build_combined_target(build_targets, matched_cells, plan.matrix)
        return replace(target, driver=requested_target.driver, provided=provided)
    if not has_explicit_target and (cell := find_cell(inventory, plan)):
        return replace(
            build_cell_target(cell, plan.matrix), driver=requested_target.driver, provided=provided
        )
    cells = format_list((cell.id for cell in plan.all_cells), 4)
    no_cell_reason = (
        f"the artifact matches no single cell of {plan.matrix.file.name} "
        f"({plan.matrix.package.name}: {cells}) by name or manifest; remove it, or declare its "
        "GPUs with --arch"
    )
    no_cell_reason = "" if has_explicit_target else no_cell_reason
    return replace(
        requested_target,
        provided=provided,
        waivers=plan.matrix.waivers,
        no_cell_reason=no_cell_reason,
    )


StyledLine = list[tuple[str, str]]  # (text, style) segments

_VERDICT_STYLES = {Verdict.PASS: "green", Verdict.BLOCKED: "red", Verdict.UNCHECKED: "yellow"}
_SEVERITY_STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "yellow", Severity.NOTE: "cyan"}
_COVERAGE_STYLES = {Coverage.NATIVE: "green", Coverage.COMPATIBLE: "green", Coverage.JIT: "yellow"}
_MAX_FINDINGS_PER_CHECK = {Severity.ERROR: 4, Severity.WARNING: 2, Severity.NOTE: 2}


def print_verifications(
    console: Console, verifications: Sequence[Verification], *, verbose: bool = False
) -> None:
    for line in _iter_report_lines(verifications, verbose):
        # Wrap here instead of in rich, so that names and commands can be copied.
        console.print(Text.assemble(*_wrap_line(line, console.width)), soft_wrap=True)


def _wrap_line(line: StyledLine, width: int) -> StyledLine:
    if not (0 < len(line) <= 2 and line[0][0].startswith(" ")):
        return line  # a title, or a row of the table
    *heading, (text, style) = line
    indent = len(text) - len(text.lstrip())
    start_column = indent + sum(len(segment) for segment, _ in heading)
    return [*heading, (text[:indent] + wrap_text(text, width, start_column, 8), style)]


def format_plain_report(verifications: Sequence[Verification], *, verbose: bool = False) -> str:
    """Return the report without colour, which avoids the slow import of rich."""
    lines = _iter_report_lines(verifications, verbose)
    if "COLUMNS" in os.environ:  # otherwise keep each finding on one line for grep
        lines = (_wrap_line(line, get_terminal_width()) for line in lines)
    return "\n".join("".join(text for text, _ in line).rstrip() for line in lines)


def _iter_report_lines(
    verifications: Sequence[Verification], verbose: bool
) -> Iterator[StyledLine]:
    for verification in verifications:
        for line in _format_verification(verification, verbose):
            yield [(verify_report.escape_line(text), style) for text, style in line]
        yield []
    style = f"bold {_VERDICT_STYLES[get_overall_verdict(verifications)]}"
    yield [(verify_report.format_verify_summary(verifications), style)]


def _format_labelled_line(heading: str, style: str, text: str) -> StyledLine:
    return [(f"  {heading}", style), (f" {text}", "")]


def _format_verification(verification: Verification, verbose: bool) -> Iterator[StyledLine]:
    verdict = verification.verdict
    verdict_style = f"bold {_VERDICT_STYLES[verdict]}"
    yield [(verification.title, "bold"), (f"  {verify_report.VERDICTS[verdict]}", verdict_style)]
    if verification.problem:
        yield [(f"  {verification.problem}", "yellow")]
    if not verification.checked and not verification.coverage:
        return
    yield [(f"  {verify_report.describe_target(verification)}", "dim")]
    yield from _format_findings(verification.errors, verbose)  # the cause comes first
    yield from _format_gpu_table(verification)
    if unsupported_gpus := verify_report.list_unsupported_gpus(verification):
        yield _format_labelled_line("no code for", "dim", format_list(unsupported_gpus))
    yield from _format_findings(verification.findings[len(verification.errors) :], verbose)
    for entry in verification.waived:
        yield _format_labelled_line("waived", "magenta", verify_report.format_waived_finding(entry))
    for line in verify_report.format_exemptions(verification):
        yield _format_labelled_line("excused", "dim", line)
    for line in verify_report.format_not_checked(verification.not_checked, None if verbose else 3):
        yield _format_labelled_line("not checked", "dim", line)


def _format_gpu_table(verification: Verification) -> Iterator[StyledLine]:
    rows = verify_report.build_gpu_rows(verification)
    if not rows:
        return
    table = [("arch", "GPUs such as", "code", "oldest driver")]
    table += [(row.arch, row.names, row.coverage.value, row.driver) for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    padded_rows = [
        [f"  {cell:{width}}" for cell, width in zip(cells, widths, strict=True)] for cells in table
    ]
    yield [("".join(padded_rows[0]), "bold")]
    for row, (arch, names, coverage, driver) in zip(rows, padded_rows[1:], strict=True):
        style = _COVERAGE_STYLES.get(row.coverage, "bold red")
        yield [(arch + names, ""), (coverage, style), (driver, ""), (f"  {row.note}", "dim")]


def _format_findings(findings: Sequence[Finding], verbose: bool) -> Iterator[StyledLine]:
    printed_counts: Counter[tuple[str, Severity]] = Counter()
    hidden_counts: Counter[tuple[str, Severity]] = Counter()
    seen_details: set[tuple[str, ...]] = set()
    for finding, other_binaries in _group_findings(findings, verbose):
        kind = (finding.check, finding.severity)
        if not verbose and printed_counts[kind] >= _MAX_FINDINGS_PER_CHECK[finding.severity]:
            hidden_counts[kind] += 1 + len(other_binaries)
            continue
        printed_counts[kind] += 1
        style = _SEVERITY_STYLES[finding.severity]
        yield _format_labelled_line(finding.severity, style, f"[{finding.check}] {finding.message}")
        lines = [f"likewise: {format_list(other_binaries, 3)}"] if other_binaries else []
        details = tuple(verify_report.format_finding_details(finding))
        if verbose or (finding.severity is not Severity.NOTE and details not in seen_details):
            lines += details
            seen_details.add(details)
        yield from ([(f"      {line}", "dim")] for line in lines)
    if hidden_counts:
        counts = (
            format_count(count, f"{check} {severity}")
            for (check, severity), count in hidden_counts.items()
        )
        yield _format_labelled_line("--verbose", "dim", f"shows more: {format_list(counts)}")


def _group_findings(findings: Sequence[Finding], verbose: bool) -> list[tuple[Finding, list[str]]]:
    """Return each distinct finding with the names of the other binaries that it affects."""
    if verbose:
        return [(finding, []) for finding in findings]
    groups: dict[object, tuple[Finding, list[str]]] = {}
    for finding in findings:
        problem = finding.message.removeprefix(finding.binary or "")
        key = (finding.check, finding.severity, problem, finding.fix)
        if key in groups and finding.binary:
            groups[key][1].append(finding.binary.rpartition("/")[2])
        else:
            groups[key] = (finding, [])
    return list(groups.values())


_DEFAULT_MATRIX = Path("matrix.yaml")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "artifacts",
        nargs="*",
        metavar="ARTIFACT",
        help="a .whl, .conda, .tar.bz2, .so, .a, .o, .dll, .fatbin, .cubin, directory or URL "
        "(default: dist/ next to the matrix file)",
    )

    def add_repeatable_option(
        group: argparse._ActionsContainer, name: str, value_name: str, help_text: str
    ) -> None:
        group.add_argument(name, action="append", default=[], metavar=value_name, help=help_text)

    target_group = parser.add_argument_group(
        "the declared targets",
        "With none of these, the targets come from the artifact's manifest, else its name.",
    )
    add_repeatable_option(
        target_group, "--arch", "LIST", "GPUs that must run it: '7.5;9.0+PTX', sm_35..sm_75, Pascal"
    )
    add_repeatable_option(target_group, "--gpu", "NAME", "the same, by name, such as T4")
    add_fleet_option(target_group)
    target_group.add_argument(
        "--driver",
        action=SingleDriverAction,
        metavar="V",
        help="the minimum driver version that must work",
    )
    target_group.add_argument(
        "--matrix", type=Path, metavar="FILE", help="require everything that its cell plans"
    )
    target_group.add_argument(
        "--strict", action="store_true", help="require a native cubin for each GPU"
    )

    scope_group = parser.add_argument_group("what is checked", f"Checks: {', '.join(CHECK_NAMES)}.")
    add_repeatable_option(scope_group, "--select", "CHECKS", "run only these checks")
    add_repeatable_option(scope_group, "--ignore", "CHECKS", "do not run these checks")
    add_repeatable_option(
        scope_group, "--binary", "GLOB", "check only the binaries whose path or name matches"
    )
    add_repeatable_option(
        scope_group, "--waivers", "FILE", "findings to accept, in TOML, YAML or JSON"
    )
    add_repeatable_option(
        scope_group, "--provided", "GLOB", "sonames that users install for themselves"
    )
    scope_group.add_argument("--isolated", action="store_true", help="do not read [tool.cudagate]")
    scope_group.add_argument("--cross-check", action="store_true", help="compare with cuobjdump")

    add_format_options(parser)


def run(args: argparse.Namespace) -> int:
    output_format = get_output_format(args)
    remove_junit_report(args.junit)
    artifacts, matrix = args.artifacts, args.matrix
    if not artifacts and (matrix or _DEFAULT_MATRIX.is_file()):
        matrix = matrix or _DEFAULT_MATRIX
        artifacts = [Workspace.from_matrix_file(matrix).dist]
    result = verify(
        artifacts,
        arch=args.arch,
        driver=args.driver,
        matrix=matrix,
        select=args.select,
        ignore=args.ignore,
        binary=args.binary,
        strict=args.strict,
        waivers=args.waivers,
        provided=args.provided,
        cross_check=args.cross_check,
        isolated=args.isolated,
        gpu=args.gpu,
        machine=args.machine,
    )
    _print_report(result.artifacts, output_format, args.verbose)
    if args.junit:
        write_atomically(args.junit, format_verify_junit(result.artifacts))
    return result.exit_code


def _print_report(verifications: Sequence[Verification], output_format: str, verbose: bool) -> None:
    if output_format == "json":
        print_json(verify_report_to_json(verifications))
    elif output_format == "junit":
        print(format_verify_junit(verifications), end="")
    elif output_format == "github":
        _print_for_github(verifications)
    else:
        _print_text(verifications, verbose)


def _print_text(verifications: Sequence[Verification], verbose: bool) -> None:
    if is_color_enabled():
        print_verifications(create_console(), verifications, verbose=verbose)
    else:
        encoding = sys.stdout.encoding or "utf-8"
        report = format_plain_report(verifications, verbose=verbose)
        print(report.encode(encoding, "replace").decode(encoding))


def _print_for_github(verifications: Sequence[Verification]) -> None:
    print_for_github(
        lambda: _print_text(verifications, verbose=True),
        iter_annotations(verifications),
        format_step_summary(verifications),
    )
