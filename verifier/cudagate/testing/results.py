"""The result of a test job, its file in results/, and the evidence that results provide."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any

from cudagate.cuda.arch import Arch
from cudagate.emulator.selection import is_ptx_for_arch
from cudagate.testing.gpus import DetectedGpu
from cudagate.testing.kernel_coverage import KernelCoverage
from cudagate.util.files import write_atomically, write_json
from cudagate.util.policy import CheckKind, Evidence
from cudagate.util.serialization import SchemaNumberError, from_document, read_document, to_document
from cudagate.util.text import format_list


class CaseStatus(StrEnum):
    """The outcome of one test."""

    PASSED = "passed"
    FAILED = "failed"
    NOT_RUN = "not_run"


NOT_VERIFIED_REASON = "`cudagate verify` does not pass the artifact either"
FAILURE_SEPARATOR = "; then the test failed: "  # in the `detail` of a test that is `not_run`


class JobOutcome(StrEnum):
    """The outcome of one job."""

    PASSED = "passed"
    FAILED = "failed"  # a test failed, crashed or hung, or the artifact does not install
    UNSUPPORTED = "unsupported"  # the emulator cannot run this package
    UNCHECKED = "unchecked"  # runner error, wrong GPU or PTX, skipped test, or no launch


@dataclass(frozen=True, kw_only=True)
class CaseResult:
    """The result of one test."""

    name: str
    status: CaseStatus
    detail: str = ""  # why it failed or did not run
    needs_hardware: bool = False  # skipped because `test.needs_hardware` lists it


@dataclass(frozen=True, kw_only=True)
class SanitizerError:
    """An error that a check of the emulator found."""

    kind: str
    message: str
    kernel: str = ""  # mangled; empty for an error of the host code
    file: str = ""  # as the build saw it; empty without line information
    line: int = 0
    test: str = ""  # the pytest test in which it first occurred


@dataclass(frozen=True, kw_only=True, order=True)
class ImageUse:
    """A device code image that was selected for the job's GPU."""

    selected: str  # sm_70 for a cubin, compute_70 for PTX
    ptx_ran: str = ""  # the PTX that the emulator executed instead
    observed: bool = True  # False on a real driver: inferred from NVIDIA's rules


@dataclass(frozen=True, kw_only=True)
class JobResult:
    file: str
    sha256: str
    arch: Arch
    runner: str  # its name in matrix.yaml, or "local" or "emulated"
    suite: str  # `runners.suite.compute_suite_digest` of the tests that ran
    outcome: JobOutcome
    reason: str = ""  # why the job did not pass
    crash: str = ""  # how the test process ended, if that cut the run short
    errors: tuple[SanitizerError, ...] = ()  # those that failed the job
    cell: str = ""
    host: str = ""
    gpu: DetectedGpu | None = None  # the GPU actually used
    images: tuple[ImageUse, ...] = ()
    launches: int | None = None  # counted only by the emulator
    own_code: bool | None = None  # False: another arch's PTX ran; None: not recorded
    checks: tuple[CheckKind, ...] | None = None  # those that the emulator ran; None: not recorded
    exempt_checks: tuple[CheckKind, ...] = ()  # test.skip_checks, which `suite` also covers
    bound: bool = False  # every launched kernel is cubin-verified for this arch
    unbound: str = ""  # the reason if `bound` is False
    twins: tuple[str, ...] = ()  # the binaries that the emulator replaced with their test twins
    kernels: KernelCoverage | None = None  # None: not recorded
    installed: tuple[str, ...] = ()  # name, version and conda build of each package
    suite_files: tuple[tuple[str, str], ...] = ()  # each test file, with a short digest
    tests: tuple[CaseResult, ...] = ()
    jit_tests: tuple[CaseResult, ...] = ()  # the second run on hardware, with PTX JIT forced
    notes: tuple[str, ...] = ()
    log: str = ""
    finished: str = ""  # UTC, ISO 8601
    seconds: float = 0.0

    @property
    def passed(self) -> int:
        return sum(test.status is CaseStatus.PASSED for test in self.tests)

    @property
    def failed(self) -> int:
        return sum(test.status is CaseStatus.FAILED for test in self.tests + self.jit_tests)

    @property
    def not_run(self) -> int:
        return sum(test.status is CaseStatus.NOT_RUN for test in self.tests)

    @property
    def on_hardware(self) -> bool:
        return self.gpu is not None and self.gpu.real

    @property
    def imported(self) -> bool:
        return self.evidence is not Evidence.NONE or self.reason.endswith(NOT_VERIFIED_REASON)

    @property
    def is_failure(self) -> bool:
        return self.outcome is JobOutcome.FAILED or self.failed > 0

    @property
    def ran_own_code(self) -> bool:
        """Whether every emulated launch ran this arch's code. Inferred if `own_code` is None."""
        if self.own_code is not None:
            return self.own_code
        images = [image for image in self.images if image.ptx_ran]
        matches = [is_ptx_for_arch(image.ptx_ran, image.selected) for image in images]
        return self.bound or (bool(matches) and all(matches))

    @property
    def needs_own_code(self) -> bool:
        """Whether the evidence is `static` because the tests did not run this arch's code."""
        is_static = self.evidence is Evidence.STATIC and self.outcome is not JobOutcome.UNSUPPORTED
        return is_static and not self.ran_own_code

    @property
    def missing_checks(self) -> list[CheckKind]:
        """The checks that `emulated` evidence needs and that did not run."""
        return [
            kind for kind in CheckKind if kind not in (*(self.checks or ()), *self.exempt_checks)
        ]

    @property
    def needs_checks(self) -> bool:
        """Whether the evidence is `static` only because of `missing_checks`."""
        is_static = self.evidence is Evidence.STATIC and self.outcome is JobOutcome.PASSED
        return is_static and self.ran_own_code

    @property
    def evidence(self) -> Evidence:
        """The evidence level, always recomputed so that a stored value cannot overstate it."""
        if self.is_failure:
            return Evidence.NONE
        if self.outcome is JobOutcome.UNSUPPORTED:
            return Evidence.STATIC
        if self.outcome is JobOutcome.UNCHECKED and self.own_code is False:
            return Evidence.NONE if self.reason.endswith(NOT_VERIFIED_REASON) else Evidence.STATIC
        if self.outcome is not JobOutcome.PASSED or not self.passed:
            return Evidence.NONE
        if self.gpu is None or self.gpu.arch != self.arch.base_arch:
            return Evidence.NONE
        if self.gpu.real:
            is_complete = not self.not_run and _skips_only_hardware_tests(self.jit_tests)
            return Evidence.HARDWARE if is_complete else Evidence.NONE
        if not self.launches or not _skips_only_hardware_tests(self.tests):
            return Evidence.NONE
        is_complete = self.ran_own_code and not self.missing_checks
        return Evidence.EMULATED if is_complete else Evidence.STATIC


def _skips_only_hardware_tests(tests: Iterable[CaseResult]) -> bool:
    return all(test.needs_hardware for test in tests if test.status is CaseStatus.NOT_RUN)


@dataclass(frozen=True, kw_only=True)
class ArchEvidence:
    """The combined evidence of all results for one artifact on one arch."""

    evidence: Evidence  # NONE where the tests prove nothing; `verify` may still give STATIC
    failed: bool = False  # blocks a release under any policy
    reasons: tuple[str, ...] = ()  # why the evidence is no higher
    results: tuple[JobResult, ...] = ()  # the deciding result is first

    @property
    def bound(self) -> bool:
        """Whether the tests passed on hardware or with cubin-verified code for this arch."""
        passing_results = (
            result for result in self.results if result.evidence.meets(Evidence.EMULATED)
        )
        return not self.failed and any(
            result.bound or result.on_hardware for result in passing_results
        )

    @property
    def checks(self) -> tuple[CheckKind, ...]:
        """The checks of the best emulated run that passed."""
        passing_results = (result for result in self.results if result.outcome is JobOutcome.PASSED)
        return next((result.checks for result in passing_results if result.checks), ())

    @property
    def kernels(self) -> KernelCoverage | None:
        """The highest kernel coverage of any passing run, or of any run if none passed."""
        passing_results = [
            result for result in self.results if result.evidence.meets(Evidence.EMULATED)
        ]
        coverages = (result.kernels for result in passing_results or self.results if result.kernels)
        return max(coverages, key=lambda kernels: kernels.launched, default=None)


def compute_arch_evidence(
    results: Iterable[JobResult],
    sha256: str,
    arch: Arch,
    suite_digest: str,
    suite_files: Sequence[tuple[str, str]] = (),
) -> ArchEvidence:
    """Return the best evidence for the artifact `sha256` on `arch`, or NONE if any job failed.

    A pass counts only if its digest equals `suite_digest`. A failure with another digest counts
    until a comparable run supersedes it; otherwise any edit to a test file would clear the failure.
    """
    matching_results = [
        result for result in results if (result.sha256, result.arch) == (sha256, arch)
    ]
    current_results = [result for result in matching_results if result.suite == suite_digest]
    relevant_results = current_results + [
        old_result
        for old_result in matching_results
        if old_result.is_failure and old_result.suite != suite_digest
        if not any(supersedes_result(new_result, old_result) for new_result in current_results)
    ]
    if not relevant_results:
        reason = (
            "the tests have changed since they ran"
            if matching_results
            else "no result matches the artifact's SHA-256"
        )
        latest_files = (
            max(matching_results, key=lambda result: result.finished).suite_files
            if matching_results
            else ()
        )
        if latest_files and suite_files:
            changed_files = sorted({name for name, _ in {*latest_files} ^ {*suite_files}})
            reason += f": {format_list(changed_files, 3) or 'their settings in the matrix'}"
        return ArchEvidence(evidence=Evidence.NONE, reasons=(reason,))
    relevant_results.sort(
        key=lambda result: (result.is_failure, result.evidence.rank, result.finished), reverse=True
    )
    reasons = (
        f"runner {result.runner}: {result.reason or _describe_unproven_pass(result)}"
        for result in relevant_results
        if not result.evidence.meets(Evidence.EMULATED)
    )
    return ArchEvidence(
        evidence=relevant_results[0].evidence,
        failed=relevant_results[0].is_failure,
        reasons=tuple(dict.fromkeys(reasons)),
        results=tuple(relevant_results),
    )


def _describe_unproven_pass(result: JobResult) -> str:
    if result.needs_checks and result.checks is None:
        return "the result is from an earlier cudagate, and no sanitizer check ran"
    if result.needs_checks:
        return f"the run skipped {format_list(result.missing_checks)}"
    missing_evidence = (
        "that this arch's own code ran" if result.needs_own_code else "a complete pass"
    )
    return f"the result does not show {missing_evidence}"


def supersedes_result(new_result: JobResult, old_result: JobResult) -> bool:
    """Return whether `new_result` replaces `old_result`.

    Only a conclusive result of a comparable run replaces a conclusive `old_result`.
    """
    if (new_result.sha256, new_result.arch) != (old_result.sha256, old_result.arch):
        return False
    same_runner, is_conclusive = (
        new_result.runner == old_result.runner,
        new_result.outcome is not JobOutcome.UNCHECKED,
    )
    # A foreign-PTX result is conclusive, unless `old_result` ran this arch's code on the same
    # suite.
    is_conclusive |= new_result.needs_own_code and not (
        old_result.ran_own_code and old_result.suite == new_result.suite
    )
    if old_result.outcome is JobOutcome.UNCHECKED or (
        old_result.suite != new_result.suite and not old_result.is_failure
    ):
        return same_runner
    if (
        not {*new_result.missing_checks} <= {*old_result.missing_checks}
        and new_result.checks is not None
    ):
        return False  # skipping a check must not clear what it found
    if old_result.gpu is None:  # the installation failed, independently of the runner
        return is_conclusive
    if not old_result.on_hardware:  # the emulator is identical on every runner
        same_driver = new_result.gpu is not None and new_result.gpu.driver == old_result.gpu.driver
        return is_conclusive and not new_result.on_hardware and (same_runner or same_driver)
    return is_conclusive and same_runner and new_result.on_hardware


SCHEMA = 1
_SUFFIX = ".result.json"
# `JobResult` has defaults for these keys, but a file without one is corrupt.
REQUIRED_KEYS = (
    *("reason", "cell", "host", "gpu", "images", "launches", "tests", "jit_tests", "notes"),
    *("finished", "seconds"),
)


@dataclass(frozen=True)
class ResultTotals:
    """The derived keys of a result file. They are recomputed and validated when it is read."""

    evidence: Evidence
    passed: int
    failed: int  # includes the run with PTX JIT forced
    not_run: int

    @classmethod
    def from_result(cls, result: JobResult) -> ResultTotals:
        return cls(result.evidence, result.passed, result.failed, result.not_run)


@dataclass(frozen=True)
class StoredResults:
    files: Mapping[Path, JobResult] = field(default_factory=dict)
    read_errors: tuple[str, ...] = ()  # one per unreadable file, which may hide a failure

    @property
    def results(self) -> tuple[JobResult, ...]:
        return tuple(self.files.values())

    @cached_property
    def by_sha256(self) -> Mapping[str, list[JobResult]]:
        results_by_sha256: dict[str, list[JobResult]] = {}
        for result in self.files.values():
            results_by_sha256.setdefault(result.sha256, []).append(result)
        return results_by_sha256


def load_results(directory: Path) -> StoredResults:
    """Load the result files in `directory` and its subdirectories, such as one per machine."""
    files, read_errors = {}, []
    for path in sorted(directory.rglob(f"[!.]*{_SUFFIX}")):
        try:
            files[path] = parse_result(path.read_bytes())
        except (OSError, ValueError) as error:
            fix = "; upgrade cudagate" if isinstance(error, SchemaNumberError) else ""
            read_errors.append(f"{path} cannot be read as a test result: {error}{fix}")
    return StoredResults(files, tuple(read_errors))


def save_result(directory: Path, result: JobResult) -> Path:
    name_parts = (
        result.cell,
        result.sha256[:12],
        result.arch.sm,
        result.runner,
        os.urandom(4).hex(),
    )
    name = ".".join(
        re.sub(r"[^\w-]", "_", part, flags=re.ASCII)[:80] for part in name_parts if part
    )
    path = directory / f"{name}{_SUFFIX}"
    large_fields = {"suite_files": result.suite_files, "log": result.log}
    write_json(path, {"schema": SCHEMA, **serialize_result(result), **large_fields})
    if result.reason and result.log:
        write_atomically(get_log_path(path), result.log.encode(errors="backslashreplace"))
    return path


def get_log_path(result_path: Path) -> Path:
    """Return the text copy of the log, which is written for a job that did not pass."""
    return result_path.with_name(result_path.name.removesuffix(_SUFFIX) + ".log")


def serialize_result(result: JobResult) -> dict[str, Any]:
    """Return `result` as a JSON object without the `log` and `suite_files` keys."""
    document = {**to_document(result), **to_document(ResultTotals.from_result(result))}
    return {key: value for key, value in document.items() if key not in ("log", "suite_files")}


def parse_result(data: bytes) -> JobResult:
    """Parse the contents of a result file. Raise ValueError if they are invalid."""
    document = read_document(data, SCHEMA, *REQUIRED_KEYS, "log")
    result, stored_totals = (
        from_document(document, JobResult),
        from_document(document, ResultTotals),
    )
    result_as_stored = result
    if "checks" not in document:  # an earlier release wrote `emulated` without any check
        result_as_stored = replace(result_as_stored, checks=tuple(CheckKind))
    if "own_code" not in document:  # 0.1.0 wrote `emulated` regardless of which PTX ran
        result_as_stored = replace(result_as_stored, own_code=True)
    expected_totals = ResultTotals.from_result(result_as_stored)
    for key, value in vars(expected_totals).items():
        if getattr(stored_totals, key) != value:
            raise ValueError(f"{key!r} is {document[key]}, but the other fields give {value}")
    return result
