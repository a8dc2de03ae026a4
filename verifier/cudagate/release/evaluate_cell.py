"""Evaluates one cell in one format: its findings, its test evidence and its ledger entry."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from cudagate.analysis.build_targets import BuildTargets, get_common_ptx
from cudagate.analysis.cell_targets import build_cell_target, build_combined_target
from cudagate.checks.result import Verdict, Verification
from cudagate.checks.runner import check_artifact
from cudagate.cuda.arch import Arch, Coverage
from cudagate.matrix.model import WHEEL_SIZE_FIX, GatePolicy, KernelRequirement, Matrix
from cudagate.matrix.plan import BuiltCell, Cell
from cudagate.packages.compatibility import get_host_platform
from cudagate.packages.inventory import Inventory, UnreadableArtifact
from cudagate.packages.metadata import CUDNN_ARCHIVE, PackageFormat
from cudagate.release.collect_artifacts import CandidateFile
from cudagate.release.decision import ArchStatus, BlockReason, CellStatus, GateRule
from cudagate.release.ledger import ArchRecord, CudnnOrigin, ReleasedFile
from cudagate.release.validate_metadata import (
    filter_cell_results,
    get_index_version,
    iter_plan_mismatches,
)
from cudagate.testing.kernel_coverage import format_kernel_names
from cudagate.testing.results import ArchEvidence, CaseStatus, JobResult, compute_arch_evidence
from cudagate.testing.stale_coverage import discard_stale_coverage
from cudagate.util.capture_files import CAPTURE_FIX
from cudagate.util.policy import Evidence, select_emulator_waivers
from cudagate.util.text import format_count, format_list


def list_system_libraries(
    inventory: Inventory, provided_globs: Sequence[str], matrix: Matrix
) -> tuple[str, ...]:
    """Return the linked sonames that match `provided_globs`, plus the matrix's unmatched globs.

    The matrix may list a library that is loaded at run time, whereas a build lists its entire
    toolkit.
    """
    linked_sonames = {
        name for binary in inventory.binaries if binary.host for name in binary.host.needed
    }
    linked_sonames -= {binary.name for binary in inventory.binaries}
    sonames = {
        name for name in linked_sonames if any(fnmatchcase(name, glob) for glob in provided_globs)
    }
    runtime_globs = {
        glob for glob in matrix.provided if not any(fnmatchcase(soname, glob) for soname in sonames)
    }
    return tuple(sorted(sonames | runtime_globs))


def get_cudnn_origin(inventory: Inventory, cell: Cell) -> CudnnOrigin | None:
    """Return the cell's cuDNN archive, or None if the build used a custom directory instead."""
    archive, manifest = cell.cudnn_archive, inventory.manifest
    if not archive or not manifest or manifest.toolchain.get(CUDNN_ARCHIVE) != archive.sha256:
        return None
    return CudnnOrigin(file=archive.file, sha256=archive.sha256, library=archive.library)


def iter_system_library_notes(entry: ReleasedFile) -> Iterator[str]:
    """Yield notes for the user about the libraries that `entry` needs from the system."""
    for soname in entry.provided:
        version_note = ""
        if soname.startswith("libcudnn.") and entry.cudnn:
            version_note = f" (cuDNN {entry.cudnn} for CUDA {entry.cuda})"
        yield (
            f"you must provide {soname}{version_note} on the library path; it is not installed "
            "with this"
        )
    if origin := entry.cudnn_archive:
        yield f"the package was built and tested with {origin.library} from {origin.file}"
        yield f"  that file has sha256 {origin.sha256}"


WHEEL_DIRECTORY = "wheels"
_NOT_INSTALLED_MESSAGE = "no run shows that the package installs and imports"


def evaluate_cell(
    row: CellStatus,
    candidate: CandidateFile | None,
    matrix: Matrix,
    results: Sequence[JobResult],
    suite: str,
    suite_files: Sequence[tuple[str, str]] = (),
) -> tuple[CellStatus, list[BlockReason]]:
    """Return `row` filled in from `candidate`, and the reasons that it blocks the release."""
    cell, rebuild_fix = row.cell, row.cell.rebuild_fix
    if candidate is None:
        message = cell.describe_missing_artifact(row.format)
        return row, [] if row.is_exempt else [
            BlockReason(GateRule.MISSING, message, rebuild_fix, row.subject)
        ]
    name, inventory = candidate.name, candidate.content
    if isinstance(inventory, UnreadableArtifact):
        cause = inventory.cause.replace(str(candidate.copy), name)
        return replace(row, file=name), [BlockReason(GateRule.UNREADABLE, cause, rebuild_fix, name)]

    target, policy = build_cell_target(cell, matrix), matrix.gate.for_platform(cell.platform)
    tested_archs = {result.arch for result in results if result.sha256 == inventory.sha256}
    all_evidence = [
        compute_arch_evidence(results, inventory.sha256, arch, suite)
        for arch in sorted(tested_archs)
    ]
    if candidate.build_targets:
        target = build_combined_target(
            candidate.build_targets, candidate.cells, matrix, single_cell=cell
        )
        results = filter_cell_results(candidate.build_targets, cell, results)
    if policy.kernels is KernelRequirement.ALL:
        results = discard_stale_coverage(results, inventory)
    verification = check_artifact(inventory, target)
    arch_statuses = {
        arch: _build_arch_status(
            arch,
            verification,
            compute_arch_evidence(results, inventory.sha256, arch, suite, suite_files),
            policy,
        )
        for arch in cell.archs
    }
    row = replace(row, file=name, verification=verification, arch_statuses=arch_statuses)
    row = replace(
        row,
        imports=any(
            test_evidence.results[0].imported
            for test_evidence in all_evidence
            if test_evidence.results
        ),
    )
    reasons = [
        *_iter_failed_check_reasons(name, verification),
        *_iter_evidence_reasons(row, candidate, policy),
    ]
    reasons += _check_cpu_variant(row, all_evidence, policy) if cell.is_cpu else ()
    if row.format is PackageFormat.WHEEL and (cause := matrix.wheel.get_size_error(inventory.size)):
        reasons.append(BlockReason(GateRule.SIZE, cause, WHEEL_SIZE_FIX, name))
    if differences := list(iter_plan_mismatches(name, inventory, cell, row.format, matrix)):
        reasons.insert(0, BlockReason(GateRule.PLAN, "; ".join(differences), rebuild_fix, name))
    return replace(row, entry=_build_ledger_entry(row, inventory, verification, matrix)), reasons


def _build_arch_status(
    arch: Arch, verification: Verification, test_evidence: ArchEvidence, policy: GatePolicy
) -> ArchStatus:
    static_evidence = Evidence.NONE if test_evidence.failed else verification.get_evidence(arch)
    is_tested = test_evidence.evidence.meets(Evidence.EMULATED)
    tests = test_evidence.results[0].tests if is_tested else ()
    coverage = verification.coverage.get(arch, Coverage.NONE)
    min_driver = verification.min_driver.get(arch)
    if verification.needs_tests and is_tested and (gpu := test_evidence.results[0].gpu):
        coverage, min_driver = Coverage.JIT, gpu.driver  # no older driver is known to work
    required_evidence = policy.get_required_evidence(arch)
    if verification.needs_tests and required_evidence is Evidence.STATIC:
        required_evidence = Evidence.EMULATED  # no static evidence exists for such kernels
    return ArchStatus(
        coverage=coverage,
        min_driver=min_driver,
        evidence=test_evidence.evidence if is_tested else static_evidence,
        required=required_evidence,
        test_evidence=test_evidence,
        not_run=tuple(test.name for test in tests if test.status is CaseStatus.NOT_RUN),
    )


def _iter_failed_check_reasons(name: str, verification: Verification) -> Iterator[BlockReason]:
    for error in verification.errors:
        yield BlockReason(error.check, error.message, error.fix, name, error.archs)
    if verification.verdict is Verdict.UNCHECKED and not verification.needs_tests:
        message = f"the package could not be checked: {verification.problem}"
        yield BlockReason(GateRule.UNREADABLE, message, "`cudagate verify` shows more", name)


def _check_cpu_variant(
    row: CellStatus, all_evidence: Sequence[ArchEvidence], policy: GatePolicy
) -> Iterator[BlockReason]:
    """Check that the CPU variant installs and imports; only a `static` policy can skip this."""
    retest_fix = _format_retest_fix(row.cell)
    if failed_result := next(
        (test_evidence.results[0] for test_evidence in all_evidence if test_evidence.failed), None
    ):
        fix = f"fix the cause, then {retest_fix}"
        yield BlockReason(GateRule.TESTS, failed_result.reason, fix, row.subject)
    elif not row.imports and (policy.install or policy.evidence.default is not Evidence.STATIC):
        yield BlockReason(GateRule.INSTALL, _NOT_INSTALLED_MESSAGE, retest_fix, row.subject)


def _format_retest_fix(cell: Cell) -> str:
    retest_fix = f"run `cudagate test --only {cell.id}`"
    exemption_fix = f"accept static evidence with `gate: {{untested: [{cell.platform}]}}`"
    if not cell.platform.is_linux:
        return f"{exemption_fix}; cudagate runs no tests on Windows"
    if cell.platform is not get_host_platform():
        return f"{retest_fix} on {cell.platform} and copy its results/ here, or {exemption_fix}"
    return retest_fix


def _iter_evidence_reasons(
    row: CellStatus, candidate: CandidateFile, policy: GatePolicy
) -> Iterator[BlockReason]:
    """Yield block reasons for insufficient evidence, one per group of archs with one problem."""
    has_library_per_cuda = bool(candidate.build_targets and candidate.build_targets.cuda_by_library)
    if row.imports and (has_library_per_cuda or len(candidate.cells) > 1):
        policy = replace(policy, install=False)  # the file is installed once for all its cells
    archs_by_problem: dict[tuple[GateRule, str, str], list[Arch]] = {}
    for arch, arch_status in row.arch_statuses.items():
        problem = _check_evidence_level(arch_status, row.cell) or _check_policy_requirements(
            arch_status, row.cell, policy
        )
        if (
            problem
            and has_library_per_cuda
            and row.imports
            and not arch_status.test_evidence.results
        ):
            message = f"no test ran the CUDA {row.cell.cuda} library: an environment loads only one"
            problem = (
                problem[0],
                message,
                "set `gate: {evidence: static}`; failed tests still block",
            )
        if problem:
            archs_by_problem.setdefault(problem, []).append(arch)
    for (rule, message, fix), archs in archs_by_problem.items():
        yield BlockReason(
            rule, f"on {format_list(archs)}, {message}", fix, row.subject, tuple(archs)
        )


def _check_evidence_level(arch_status: ArchStatus, cell: Cell) -> tuple[GateRule, str, str] | None:
    test_evidence, retest_fix = arch_status.test_evidence, _format_retest_fix(cell)
    if test_evidence.failed:
        result = test_evidence.results[0]
        tests = (*result.tests, *result.jit_tests)
        failed_tests = dict.fromkeys(
            test.name for test in tests if test.status is CaseStatus.FAILED
        )
        details = format_list(failed_tests, 3)
        details = result.reason if result.crash or not details else details
        fix = f"the report has the log; fix the cause, then {retest_fix}"
        return GateRule.TESTS, f"the tests failed on runner {result.runner}: {details}", fix
    if arch_status.evidence.meets(arch_status.required) or arch_status.required is Evidence.STATIC:
        return None  # a failed check is the only cause; it blocks or is waived
    message = (
        f"the evidence is {arch_status.evidence} and the policy requires {arch_status.required}"
    )
    if test_evidence.reasons:
        message += f" ({'; '.join(test_evidence.reasons)})"
    if arch_status.required is Evidence.HARDWARE and cell.platform is get_host_platform():
        return (
            GateRule.EVIDENCE,
            message,
            f"list a runner with such a GPU under `runners`, and {retest_fix}",
        )
    if test_evidence.results and test_evidence.results[0].needs_checks:
        was_skipped = test_evidence.results[0].checks is not None
        fix = f"{retest_fix} without --skip-check, or list those checks under `test.skip_checks`"
        return GateRule.EVIDENCE, message, fix if was_skipped else retest_fix
    if test_evidence.results and test_evidence.results[0].needs_own_code:
        fix = (
            f"{CAPTURE_FIX}, include PTX for that arch, build with `cudagate build`, or add a "
            "runner with that GPU"
        )
        # Release 0.1.0 did not record `own_code`.
        was_recorded = test_evidence.results[0].own_code is not None
        return (
            GateRule.EVIDENCE,
            message,
            f"{fix}; then {retest_fix}" if was_recorded else retest_fix,
        )
    if any(CAPTURE_FIX in reason for reason in test_evidence.reasons):
        return GateRule.EVIDENCE, message, f"{CAPTURE_FIX}; then {retest_fix}"
    if test_evidence.evidence is Evidence.STATIC and (result := test_evidence.results[0]).launches:
        emulatable_tests = (test for test in result.tests if not test.needs_hardware)
        not_run_names = (
            test.name.partition("[")[0]
            for test in emulatable_tests
            if test.status is CaseStatus.NOT_RUN
        )
        if names := format_list(dict.fromkeys(not_run_names), 3):
            return (
                GateRule.EVIDENCE,
                message,
                f"list {names} under `test.needs_hardware`; {retest_fix}",
            )
    if test_evidence.evidence is Evidence.STATIC:
        return (
            GateRule.EVIDENCE,
            message,
            "run the tests on a GPU, or set `gate: {evidence: static}`",
        )
    fix = f"fix that cause, then {retest_fix}" if test_evidence.results else retest_fix
    return GateRule.EVIDENCE, message, fix


def _check_policy_requirements(
    arch_status: ArchStatus, cell: Cell, policy: GatePolicy
) -> tuple[GateRule, str, str] | None:
    """Check the install and kernel coverage requirements of `policy`."""
    test_evidence, retest_fix = arch_status.test_evidence, _format_retest_fix(cell)
    if policy.install and test_evidence.evidence is Evidence.NONE:
        message = f"{_NOT_INSTALLED_MESSAGE} ({'; '.join(test_evidence.reasons)})"
        return GateRule.INSTALL, message, retest_fix
    if policy.kernels is not KernelRequirement.ALL or arch_status.required is Evidence.STATIC:
        return None
    if not (kernels := test_evidence.kernels):
        message = "the policy requires every kernel to run, and kernel coverage is not recorded"
        return GateRule.KERNELS, message, retest_fix
    if unlaunched_kernels := kernels.find_unlaunched_kernels(policy.allow_unlaunched):
        message = (
            f"{kernels.launched} of {format_count(kernels.shipped, 'kernel')} ran, and the policy "
            f"requires all; no test launches {format_kernel_names(unlaunched_kernels)}"
        )
        return (
            GateRule.KERNELS,
            message,
            "add a test for each, or list it under gate.allow_unlaunched",
        )
    return None


def _build_ledger_entry(
    row: CellStatus, inventory: Inventory, verification: Verification, matrix: Matrix
) -> ReleasedFile:
    cell, is_conda = row.cell, row.format is PackageFormat.CONDA
    directory = inventory.conda.subdir if inventory.conda else WHEEL_DIRECTORY
    entry = ReleasedFile(
        name=cell.package.name if is_conda else cell.wheel_name,
        version=inventory.version or cell.package.version,
        build=cell.build_string,
        build_number=cell.package.build_number,
        format=row.format,
        path=f"{directory}/{inventory.file}",
        sha256=inventory.sha256,
        size=inventory.size,
        cell=cell.id,
        python=cell.python if cell.package.needs_python or inventory.wheel else None,
        is_free_threaded=cell.is_free_threaded,
        cuda=None if cell.is_cpu else cell.cuda,
        cudnn=cell.cudnn,
        axes=cell.axes,
        archs={
            arch: ArchRecord(
                coverage=arch_status.coverage,
                min_driver=arch_status.min_driver,
                evidence=arch_status.evidence,
                not_run=arch_status.not_run,
                bound=arch_status.test_evidence.bound,
                own_code=arch_status.evidence.meets(Evidence.EMULATED),
                checks=tuple(map(str, arch_status.test_evidence.checks)),
            )
            for arch, arch_status in row.arch_statuses.items()
        },
        ptx=cell.ptx,
        glibc=verification.needs.glibc,
        waivers=(
            *dict.fromkeys(waived_finding.waiver for waived_finding in verification.waived),
            *select_emulator_waivers(matrix.waivers),
        ),
        provided=list_system_libraries(inventory, verification.target.provided, matrix),
        cudnn_archive=get_cudnn_origin(inventory, cell),
        torch=inventory.manifest.torch if inventory.manifest else None,
    )
    if isinstance(cell, BuiltCell):
        return entry
    package = inventory.conda
    return replace(
        entry,
        name=inventory.name or entry.name,
        version=get_index_version(inventory),
        build=package.build if package else cell.id,
        build_number=package.build_number if package else entry.build_number,
        ptx=get_common_ptx(BuildTargets(inventory).get_code_for_cuda(cell.cuda)),
    )
