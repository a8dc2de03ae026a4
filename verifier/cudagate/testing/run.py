"""Runs a plan's tests: assigns each artifact and arch to a runner, and reuses valid results."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version
from cudagate.matrix.model import KernelRequirement, RunnerSettings
from cudagate.matrix.plan import Plan
from cudagate.testing.backends.base import Runner, make_runner
from cudagate.testing.config import TestConfig
from cudagate.testing.results import JobResult, compute_arch_evidence, load_results
from cudagate.testing.session import Assignment, Session
from cudagate.testing.stale_coverage import discard_stale_coverage
from cudagate.testing.suite import compute_suite_digest, has_no_tests, require_tests
from cudagate.testing.targets import InventoryMap, UntestedItem, find_targets, read_dist_inventories
from cudagate.util.cache import Workspace
from cudagate.util.errors import ExitCode, UsageError, suggest_choice
from cudagate.util.policy import CheckKind, Evidence
from cudagate.util.subprocesses import ProcessLauncher
from cudagate.util.text import format_list


def create_runners(
    runner_settings: Sequence[RunnerSettings], launcher: ProcessLauncher
) -> tuple[Runner, ...]:
    """Create the configured runners, adding default `local` and `emulated` runners if needed."""
    configured_settings = list(runner_settings)
    if not any(entry.kind == "local" for entry in configured_settings):
        configured_settings.append(_make_default_settings("local", configured_settings))
    if not any(
        entry.kind == "emulated" and not (entry.archs or entry.driver)
        for entry in configured_settings
    ):
        configured_settings.append(_make_default_settings("emulated", configured_settings))
    return tuple(make_runner(settings, launcher) for settings in configured_settings)


def _make_default_settings(
    kind: str, configured_settings: Sequence[RunnerSettings]
) -> RunnerSettings:
    is_name_used = any(settings.name == kind for settings in configured_settings)
    return RunnerSettings(kind=kind, name=f"{kind}-default" if is_name_used else kind)


def filter_runners(runners: Sequence[Runner], names: Sequence[str]) -> tuple[Runner, ...]:
    """Return the runners whose name or kind is in `names` (the --runner values)."""
    valid_names = dict.fromkeys(
        name for runner in runners for name in (runner.name, runner.settings.kind)
    )
    for name in names:
        if name not in valid_names:
            raise UsageError(
                f"--runner: unknown runner {name!r}", suggest_choice(name, valid_names)
            )
    return tuple(runner for runner in runners if {runner.name, runner.settings.kind} & set(names))


def select_runner(runners: Sequence[Runner], arch: Arch, minimum_driver: Version) -> Runner | None:
    """Return the first hardware runner with `arch` and `minimum_driver`, or else the emulator.

    As a last resort, return a runner with an older driver; its job then runs on the emulator.
    """
    return min(
        (runner for runner in runners if runner.supports_arch(arch)),
        key=lambda runner: (
            not runner.meets_minimum_driver(minimum_driver),
            not runner.tries_hardware,
        ),
        default=None,
    )


@dataclass(frozen=True, kw_only=True)
class SessionResults:
    results: tuple[JobResult, ...]  # one for each artifact and arch
    reused: tuple[JobResult, ...] = ()  # the subset of `results` from an earlier run
    earlier_failures: tuple[JobResult, ...] = ()  # stored failures that this run has not replaced
    untested: tuple[UntestedItem, ...] = ()
    paths: Mapping[JobResult, Path] = field(default_factory=dict)
    # (sha256, arch) of the jobs whose policy accepts `static`. Other jobs need passing tests.
    accepts_static: frozenset[tuple[str, Arch]] = frozenset()

    def has_enough_evidence(self, result: JobResult) -> bool:
        is_static_accepted = (result.sha256, result.arch) in self.accepts_static
        return result.evidence.meets(Evidence.STATIC if is_static_accepted else Evidence.EMULATED)

    @property
    def exit_code(self) -> ExitCode:
        if self.earlier_failures or any(result.is_failure for result in self.results):
            return ExitCode.BLOCKED
        lacks_evidence = not all(map(self.has_enough_evidence, self.results))
        if lacks_evidence or any(item.required for item in self.untested):
            return ExitCode.UNCHECKED
        return ExitCode.PASSED


def run_tests(
    plan: Plan,
    workspace: Workspace,
    *,
    archs: Sequence[Arch] = (),
    runner_names: Sequence[str] = (),
    force: bool = False,
    reinstall: bool = False,
    skipped_checks: frozenset[CheckKind] = frozenset(),
    inventories: InventoryMap | None = None,
) -> SessionResults:
    """Test the artifacts in `workspace.dist`. Pass their `inventories` if they are already read."""
    config = TestConfig.from_matrix(plan.matrix)
    config = replace(config, skipped_checks=skipped_checks, reinstall=reinstall)
    matrix, launcher = plan.matrix, ProcessLauncher(plan.matrix.file.absolute().parent)
    archs = _filter_declared_archs(plan, archs)
    runners = create_runners(matrix.runners, launcher)
    if runner_names:
        runners = filter_runners(runners, runner_names)
    else:
        runners = tuple(
            runner for runner in runners if runner.is_enabled_by_default(archs_named=bool(archs))
        )
    if _are_tests_optional(plan, config) and not matrix.gate.install:
        reason = "the project has no tests, and gate.evidence requires none"
        return SessionResults(
            results=(), untested=(UntestedItem("every cell", reason, required=False),)
        )
    if not _are_tests_optional(plan, config):
        require_tests(matrix)
    digest, stored_results = compute_suite_digest(config), load_results(workspace.results)
    if inventories is None:
        inventories = read_dist_inventories(plan, workspace.dist, archs)
    targets, untested_items = find_targets(plan, workspace.dist, archs, inventories)
    assignments, unassigned_archs = [], set()
    for target in targets:
        for arch in (arch for arch in target.archs if not archs or arch in archs):
            if runner := select_runner(runners, arch, target.min_drivers[arch]):
                assignments.append(Assignment(target, arch, runner))
            else:
                unassigned_archs.add(arch)
    if unassigned_archs:
        untested_items += (
            make_no_runner_item(runners, unassigned_archs, required=bool(archs) or not assignments),
        )
    reusable_results = [
        None if force else _find_reusable_result(job, stored_results.results, digest, plan)
        for job in assignments
    ]
    pending_assignments = [
        assignment
        for assignment, result in zip(assignments, reusable_results, strict=True)
        if not result
    ]
    new_results = (
        Session(config, digest, workspace.results, launcher).run_assignments(pending_assignments)
        if pending_assignments
        else []
    )
    reused_results = tuple(result for result in reusable_results if result)
    sha256_order = [target.inventory.sha256 for target in targets]
    results = sorted(
        [*new_results, *reused_results],
        key=lambda result: (sha256_order.index(result.sha256), result.arch),
    )
    stored_results = load_results(workspace.results)
    jobs = dict.fromkeys((result.sha256, result.arch) for result in results)
    return SessionResults(
        results=tuple(results),
        reused=reused_results,
        earlier_failures=tuple(
            failure
            for sha256, arch in jobs
            for failure in compute_arch_evidence(
                stored_results.results, sha256, arch, digest
            ).results
            if failure.is_failure and failure not in results
        ),
        untested=(
            *untested_items,
            *(
                UntestedItem("a stored result", f"{error}; delete it")
                for error in stored_results.read_errors
            ),
        ),
        paths={result: path for path, result in stored_results.files.items()},
        accepts_static=frozenset(
            (job.target.inventory.sha256, job.arch)
            for job in assignments
            if _accepts_static(job, plan)
        ),
    )


def _accepts_static(job: Assignment, plan: Plan) -> bool:
    """Return whether the policy accepts `static` for `job`. A CPU variant only has to import."""
    cell, policy = job.target.cell, plan.matrix.gate
    policy = policy.for_platform(cell.platform) if cell else policy
    return job.target.only_imports or policy.get_required_evidence(job.arch) is Evidence.STATIC


def _are_tests_optional(plan: Plan, config: TestConfig) -> bool:
    """Return whether the project has no tests and needs none. Tests in matrix.yaml must exist."""
    matrix = plan.matrix
    declared_archs = [arch for cell in plan.cells for arch in cell.archs]
    archs = plan.archs if "test" in matrix.lines else declared_archs
    required_evidence = set(map(matrix.gate.get_required_evidence, archs))
    return has_no_tests(config) and required_evidence == {Evidence.STATIC}


def _filter_declared_archs(plan: Plan, archs: Sequence[Arch]) -> tuple[Arch, ...]:
    """Return the `archs` that a selected cell declares. An arch range may include others."""
    declared_archs = sorted({arch for cell in plan.cells for arch in cell.archs})
    selected_archs = tuple(
        arch
        for arch in declared_archs
        if arch.base_arch in {requested_arch.base_arch for requested_arch in archs}
    )
    if archs and not selected_archs:
        raise UsageError(
            f"no selected cell declares {format_list(archs)}",
            f"use one of: {format_list(declared_archs)}",
        )
    return selected_archs


def make_no_runner_item(
    runners: Sequence[Runner], archs: Iterable[Arch], *, required: bool
) -> UntestedItem:
    names = format_list(runner.name for runner in runners)
    reason = f"no selected runner ({names}) has that GPU; omit --runner to use the emulator"
    return UntestedItem(format_list(sorted(archs)), reason, required)


def _find_reusable_result(
    job: Assignment, stored_results: Sequence[JobResult], digest: str, plan: Plan
) -> JobResult | None:
    """Return a stored passing result that rerunning `job` could not improve, or None."""
    arch_evidence = compute_arch_evidence(
        stored_results, job.target.inventory.sha256, job.arch, digest
    )
    if arch_evidence.failed:
        return None
    if plan.matrix.gate.kernels is KernelRequirement.ALL:
        results = discard_stale_coverage(arch_evidence.results, job.target.inventory)
        if not replace(arch_evidence, results=tuple(results)).kernels:
            return None
    runner = job.runner
    for result in arch_evidence.results:
        if result.evidence is Evidence.HARDWARE:
            return result
        if result.evidence is not Evidence.EMULATED or result.gpu is None:
            continue
        if runner.tries_hardware:
            # The runner had no GPU in the previous run. Retry only if the policy requires hardware.
            meets_policy = result.evidence.meets(plan.matrix.gate.get_required_evidence(job.arch))
            if meets_policy and result.runner == runner.name:
                return result
        elif runner.settings.driver in (None, result.gpu.driver):
            return result
    return None
