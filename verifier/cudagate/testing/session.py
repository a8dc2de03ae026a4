"""Runs test jobs in parallel, and annotates and stores the result of each."""

import os
import re
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path, PurePosixPath

from cudagate.checks.result import Verdict, Verification
from cudagate.checks.runner import check_artifact
from cudagate.cuda.arch import Arch
from cudagate.emulator.compile_server import use_compile_server
from cudagate.emulator.cubin_verification import CubinVerification
from cudagate.emulator.launched_code import LaunchedCode
from cudagate.emulator.trace import TraceEvent
from cudagate.testing.backends.base import Runner
from cudagate.testing.bundle import build_bundle
from cudagate.testing.config import TestConfig
from cudagate.testing.environment import ArtifactInstallError
from cudagate.testing.environment_cache import (
    compute_environment_key,
    has_mutable_requirement,
    lease_environment,
)
from cudagate.testing.evaluate_job import build_emulated_result, build_hardware_result
from cudagate.testing.job import AgentReport, JobBundle, RunnerJob, run_job
from cudagate.testing.outcomes import merge_isolated_rerun, parse_suite_run
from cudagate.testing.results import (
    NOT_VERIFIED_REASON,
    CaseStatus,
    JobOutcome,
    JobResult,
    get_log_path,
    load_results,
    save_result,
    supersedes_result,
)
from cudagate.testing.suite import copy_suite, hash_suite_files
from cudagate.testing.targets import ArtifactUnderTest
from cudagate.testing.undeclared_libraries import fail_on_undeclared_libraries
from cudagate.util import progress
from cudagate.util.cache import create_scratch_directory
from cudagate.util.errors import CannotCheckError
from cudagate.util.policy import Evidence
from cudagate.util.subprocesses import ProcessLauncher
from cudagate.util.text import format_count, format_list


def fail_on_cubin_mismatch(result: JobResult, verification: CubinVerification) -> JobResult:
    """Fail `result` if its arch selects a cubin that the build did not produce, even on a GPU."""
    if error := verification.find_error(result.arch.base_arch):
        return replace(result, outcome=JobOutcome.FAILED, reason=error, bound=False, unbound=error)
    return result


def apply_cubin_verification(
    result: JobResult, launched_code: LaunchedCode, events: Iterable[TraceEvent]
) -> JobResult:
    """Return the emulated `result` updated with the verification of the artifact's cubins."""
    verification = launched_code.verification
    if verification.find_error(result.arch.base_arch):
        return fail_on_cubin_mismatch(result, verification)
    if verification.unchecked_reason:
        result = replace(result, unbound=verification.unchecked_reason)
        if result.is_failure:
            return result
        return replace(
            result,
            outcome=JobOutcome.UNCHECKED,
            reason=verification.unchecked_reason,
            own_code=None,
        )
    reason = launched_code.explain_unverified(events)
    return replace(result, bound=not reason and result.own_code is not False, unbound=reason)


# Does not match the import guard's message for a module that only the test tools install.
_MISSING_MODULE_PATTERN = re.compile(r"No module named '?(\w+)'?(?![\w.':])")


def annotate_missing_dependencies(result: JobResult, job: RunnerJob) -> JobResult:
    return _add_missing_module_hint(_exempt_missing_libraries(result, job), job)


def _exempt_missing_libraries(result: JobResult, job: RunnerJob) -> JobResult:
    """Mark `result` UNCHECKED if all failures come from a `provided` library the runner lacks."""
    failed_cases = [case for case in result.tests if case.status is CaseStatus.FAILED]
    missing_libraries = [
        job.bundle.find_missing_provided_library(case.detail) for case in failed_cases
    ]
    if not failed_cases or not all(missing_libraries):
        return result
    fix = "pass the library's NVIDIA package to --with"
    if job.bundle.target.cell:
        fix = "set the toolkit's directory, or add a package with the library to requirements.host"
    return replace(
        result,
        outcome=JobOutcome.UNCHECKED,
        reason=(
            f"{missing_libraries[0]} is listed as provided, but the runner does not have it; {fix}"
        ),
        tests=tuple(
            replace(case, status=CaseStatus.NOT_RUN) if case in failed_cases else case
            for case in result.tests
        ),
    )


def _add_missing_module_hint(result: JobResult, job: RunnerJob) -> JobResult:
    """Append a hint to `result.reason`. The job still fails: the artifact may be the importer."""
    details = (case.detail for case in result.tests if case.status is CaseStatus.FAILED)
    missing_modules = {
        name for detail in details for name in _MISSING_MODULE_PATTERN.findall(detail)
    } - job.bundle.first_party_modules
    if not missing_modules or not result.is_failure:
        return result
    location = "under requirements.test" if job.bundle.target.cell else "with --with"
    hint = (
        f"If only the tests need {format_list(sorted(missing_modules))}, add each one's package "
        f"{location}"
    )
    return replace(result, reason=f"{result.reason.rstrip('.')}. {hint}")


_MAX_ENVIRONMENTS = 8  # concurrent

_OUTCOME_LABELS = {JobOutcome.UNSUPPORTED: "with static evidence"}


@dataclass(frozen=True)
class Assignment:
    target: ArtifactUnderTest
    arch: Arch
    runner: Runner


class Session:
    def __init__(
        self,
        config: TestConfig,
        suite_digest: str,
        results_directory: Path,
        launcher: ProcessLauncher,
    ) -> None:
        self._config = config
        self._suite_digest = suite_digest
        self._results_directory = results_directory
        self._launcher = launcher
        self._suite_files = hash_suite_files(config)
        self._previous_results = load_results(results_directory).files
        self._install_semaphore = threading.Semaphore(len(os.sched_getaffinity(0)))
        self._pools: dict[Runner, ThreadPoolExecutor] = {}
        self._verifications: dict[Path, Verification] = {}
        self._verifications_lock = threading.Lock()

    def run_assignments(self, assignments: Sequence[Assignment]) -> list[JobResult]:
        assignments_by_file: dict[Path, list[Assignment]] = {}
        for assignment in assignments:
            assignments_by_file.setdefault(assignment.target.path, []).append(assignment)
        runners = {assignment.runner for assignment in assignments}
        max_workers = min(_MAX_ENVIRONMENTS, 1 + sum(runner.jobs for runner in runners))
        with ExitStack() as stack:
            suite_directory = stack.enter_context(create_scratch_directory("test")) / "suite"
            copy_suite(self._config, suite_directory)
            stack.enter_context(use_compile_server())  # all jobs share its workers
            self._pools = {
                runner: stack.enter_context(ThreadPoolExecutor(runner.jobs)) for runner in runners
            }
            artifact_pool = stack.enter_context(ThreadPoolExecutor(max_workers))
            try:
                result_lists = artifact_pool.map(
                    lambda jobs: self._test_artifact(jobs, suite_directory),
                    assignments_by_file.values(),
                )
                return [result for results in result_lists for result in results]
            except BaseException:
                self._launcher.cancel_all()
                raise

    def _test_artifact(
        self, assignments: Sequence[Assignment], suite_directory: Path
    ) -> list[JobResult]:
        """Install one artifact, and run all its jobs."""
        self._launcher.raise_if_cancelled()
        target = assignments[0].target
        key = compute_environment_key(target, self._config)
        reinstall = self._config.reinstall or has_mutable_requirement(target)
        with lease_environment(key, self._launcher, reinstall=reinstall) as environment:
            try:
                with self._install_semaphore, progress.track_task(f"installing {target.path.name}"):
                    self._launcher.raise_if_cancelled()
                    archs = {assignment.arch for assignment in assignments}
                    remote_archs = {
                        assignment.arch for assignment in assignments if assignment.runner.is_remote
                    }
                    bundle = build_bundle(
                        target,
                        self._config,
                        suite_directory,
                        environment,
                        self._launcher,
                        archs=archs,
                        remote_archs=remote_archs,
                    )
            except (ArtifactInstallError, CannotCheckError) as error:
                results = self._record_setup_error(assignments, error)
            else:
                results = self._run_jobs(assignments, bundle)
        outcomes = Counter(
            _OUTCOME_LABELS.get(result.outcome, result.outcome) for result in results
        )
        outcome_summary = format_list(
            f"{format_count(count, 'job')} {label}" for label, count in outcomes.items()
        )
        progress.show_status(f"tested {target.path.name}: {outcome_summary}")
        return results

    def _run_jobs(self, assignments: Sequence[Assignment], bundle: JobBundle) -> list[JobResult]:
        results, pending_futures = [], []
        runners = dict.fromkeys(assignment.runner for assignment in assignments)
        with ExitStack() as stack:
            # Start the emulator first: it needs no staging, so it runs while the bundle is copied.
            for runner in sorted(runners, key=lambda runner: runner.tries_hardware):
                runner_assignments = [
                    assignment for assignment in assignments if assignment.runner is runner
                ]
                try:
                    with progress.track_task(f"sending {bundle.target.path.name} to {runner.name}"):
                        root = stack.enter_context(runner.stage_bundle(bundle.directory))
                except CannotCheckError as error:
                    results += self._record_setup_error(runner_assignments, error)
                    continue
                timeout = runner.settings.timeout or self._config.test.timeout
                runner_futures = [
                    self._pools[runner].submit(
                        self._run_assignment,
                        assignment,
                        RunnerJob(bundle, assignment.arch, runner, timeout),
                        root,
                    )
                    for assignment in runner_assignments
                ]
                stack.callback(wait, runner_futures)  # finish before the bundle is removed
                pending_futures += runner_futures
        return results + [future.result() for future in pending_futures]

    def _run_assignment(
        self, assignment: Assignment, job: RunnerJob, root: PurePosixPath
    ) -> JobResult:
        base_result, start_time = self._make_base_result(assignment), time.monotonic()
        try:
            with progress.track_task(
                f"testing {base_result.file} on {job.arch} ({base_result.runner})"
            ):
                result = execute_job(base_result, job, root)
        except CannotCheckError as error:
            result = replace(base_result, reason=error.cause, log=str(error))
        if result.evidence is Evidence.STATIC and (cause := self._run_checks(assignment.target)):
            reason = f"{result.reason}. Also, {cause}, so {NOT_VERIFIED_REASON}"
            result = replace(result, outcome=JobOutcome.UNCHECKED, reason=reason)
        return self._store_result(replace(result, seconds=round(time.monotonic() - start_time, 1)))

    def _run_checks(self, target: ArtifactUnderTest) -> str:
        """Return why `verify` does not pass `target`, or "". The checks run once per artifact."""
        with self._verifications_lock:
            if target.path not in self._verifications:
                verification = check_artifact(target.inventory, target.declared_target)
                self._verifications[target.path] = verification
            verification = self._verifications[target.path]
        if verification.verdict is Verdict.PASS:
            return ""
        errors = (f"{error.message.rstrip('.')} [{error.check}]" for error in verification.errors)
        return next(errors, verification.problem or "a check could not run")

    def _record_setup_error(
        self, assignments: Collection[Assignment], error: ArtifactInstallError | CannotCheckError
    ) -> list[JobResult]:
        outcome = (
            JobOutcome.FAILED if isinstance(error, ArtifactInstallError) else JobOutcome.UNCHECKED
        )
        reason = error.cause.partition("\n")[0].removesuffix(":")
        reason += f"; {error.fix}" if error.fix else ""
        return [
            self._store_result(
                replace(
                    self._make_base_result(assignment),
                    outcome=outcome,
                    reason=reason,
                    log=str(error),
                )
            )
            for assignment in assignments
        ]

    def _make_base_result(self, assignment: Assignment) -> JobResult:
        return JobResult(
            file=assignment.target.inventory.file,
            sha256=assignment.target.inventory.sha256,
            cell=assignment.target.cell_id,
            arch=assignment.arch,
            runner=assignment.runner.name,
            suite=self._suite_digest,
            suite_files=self._suite_files,
            outcome=JobOutcome.UNCHECKED,
        )

    def _store_result(self, result: JobResult) -> JobResult:
        result = replace(result, finished=datetime.now(UTC).isoformat(timespec="seconds"))
        save_result(self._results_directory, result)
        for path, previous_result in self._previous_results.items():
            if supersedes_result(result, previous_result):
                path.unlink(missing_ok=True)
                get_log_path(path).unlink(missing_ok=True)
        return result


def execute_job(base_result: JobResult, job: RunnerJob, root: PurePosixPath) -> JobResult:
    """Run `job` and return `base_result` filled in. Raise CannotCheckError if no report arrives."""
    report = run_job(job, root)
    base_result = replace(base_result, installed=job.bundle.installed_packages)
    result = _parse_report(base_result, job, root, report)
    return fail_on_undeclared_libraries(result, job.bundle, report)


def _parse_report(
    base_result: JobResult, job: RunnerJob, root: PurePosixPath, report: AgentReport
) -> JobResult:
    if "emulated" not in report:
        result = annotate_missing_dependencies(build_hardware_result(base_result, job, report), job)
        return fail_on_cubin_mismatch(result, job.bundle.cubin_verification)
    launched_code = LaunchedCode(job.bundle.cubin_verification)
    read_emulated_run = partial(
        parse_suite_run,
        skip_patterns=job.bundle.needs_hardware,
        timeout=job.timeout,
        explain_foreign_ptx=launched_code.explain_foreign_ptx,
    )
    run = read_emulated_run(report["emulated"])
    with suppress(CannotCheckError):  # if the rerun has no report, keep the failures
        if run.suspect_tests and (rerun := run_job(job, root, isolate=True).get("emulated")):
            run = merge_isolated_rerun(run, read_emulated_run(rerun, isolated=True))
    result = annotate_missing_dependencies(
        build_emulated_result(base_result, job, report, run), job
    )
    return apply_cubin_verification(result, launched_code, run.events)
