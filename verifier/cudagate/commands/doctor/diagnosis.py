"""The result of `doctor`, with its errors grouped by root cause."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from cudagate.analysis.environment import Environment
from cudagate.analysis.target import Machine, MachineTarget
from cudagate.checks.context import Options
from cudagate.checks.finding import Finding, Problem, Severity
from cudagate.checks.fleet import merge_verifications
from cudagate.checks.result import Verdict, Verification, get_overall_verdict
from cudagate.checks.rules.arch_coverage import (
    describe_stack_dropped_gpu,
    describe_stack_predates_gpu,
)
from cudagate.checks.rules.driver_floor import describe_stack_driver_requirement
from cudagate.checks.runner import run_checks
from cudagate.cuda.toolkits import find_first_toolkit, find_last_toolkit
from cudagate.cuda.version import Version
from cudagate.packages.providers import find_component
from cudagate.util.errors import ExitCode

_COVERAGE_CHECKS = ("arch-coverage", "kernel-coverage", "cudnn-arch")
_GPU_CHECKS = (*_COVERAGE_CHECKS, "driver-floor")
_LOADING_CHECKS = ("needed-libs", "opened-libs", "symbols", "cudnn-version", "import")
_CHECK_PRIORITY = {"cudnn-arch": -1, "import": 1}  # a lower value is tried first as the cause
_DRIVER_CODES = ("driver-dropped-gpu", "driver-predates-gpu")


@dataclass(frozen=True, eq=False)
class PackageFinding:
    package: Verification
    finding: Finding


@dataclass(frozen=True)
class RootCause:
    finding: Finding  # provides the recommended fix
    package: Verification | None  # None if the cause is the CUDA stack or the driver
    consequences: tuple[PackageFinding, ...]  # the other errors that it explains


@dataclass(frozen=True)
class _CauseCandidate:
    finding: Finding
    package: Verification | None
    explains: Callable[[PackageFinding], bool]


def find_root_causes(packages: Sequence[Verification]) -> tuple[RootCause, ...]:
    findings = [
        PackageFinding(package, finding)
        for package in sorted(packages, key=_is_nvidia_package)
        for finding in package.findings
        if finding.severity is not Severity.NOTE and finding.code != "inherited"
    ]
    errors = [item for item in findings if item.finding.severity is Severity.ERROR]
    causes: list[RootCause] = []
    for candidate in list(_iter_cause_candidates(findings, errors)):
        explained_errors = [
            e for e in errors if e.finding is candidate.finding or candidate.explains(e)
        ]
        if explained_errors and not any(cause.finding is candidate.finding for cause in causes):
            errors = [error for error in errors if error not in explained_errors]
            consequences = tuple(
                item for item in explained_errors if item.finding is not candidate.finding
            )
            causes.append(RootCause(candidate.finding, candidate.package, consequences))
    return tuple(causes)


def _iter_cause_candidates(
    findings: Sequence[PackageFinding], errors: Sequence[PackageFinding]
) -> Iterator[_CauseCandidate]:
    """Yield candidates, most fundamental first: driver, CUDA stack, Python, files, requirements."""
    for error in [e for e in errors if e.finding.code in _DRIVER_CODES][:1]:
        yield _CauseCandidate(error.finding, None, lambda e: e.finding.code in _DRIVER_CODES)
    if stack_finding := _find_cuda_stack_error(errors):
        yield _CauseCandidate(stack_finding, None, lambda e: e.finding.check in _GPU_CHECKS)
    for error in [e for e in errors if e.finding.check == "python-abi"][:1]:
        yield _CauseCandidate(
            error.finding,
            error.package,
            lambda e: e.finding.check in ("python-abi", "symbols", "import"),
        )
    for check in ("installed-files", "requirements", "library-path"):
        check_findings = [item for item in findings if item.finding.check == check]
        for item in sorted(check_findings, key=lambda item: item.finding.severity.rank):
            yield _CauseCandidate(item.finding, item.package, _build_consequence_predicate(item))
    for error in sorted(errors, key=lambda error: _CHECK_PRIORITY.get(error.finding.check, 0)):
        yield _CauseCandidate(error.finding, error.package, _build_duplicate_predicate(error))


def _find_cuda_stack_error(errors: Sequence[PackageFinding]) -> Finding | None:
    """Return a finding if the installed CUDA version is incompatible with the GPU or the driver."""
    gpu_errors = [error for error in errors if error.finding.check in _GPU_CHECKS]
    # Recommend replacing the package that pulled in the CUDA stack: a framework, else the most
    # loaded.
    primary_error = min(gpu_errors, key=_get_primary_sort_key, default=None)
    driver_errors = [
        e
        for e in gpu_errors
        if e.finding.code == "too-old" and e.finding.fields["minimum_driver"].kind == "runtime"
    ]
    if primary_error is None or not (
        primary_error.finding.installer and primary_error.finding.installer.package
    ):
        return None
    installer = primary_error.finding.installer

    def build_stack_finding(cause: Finding, problem: Problem) -> Finding:
        return replace(
            cause,
            code=problem.code,
            binary=None,
            kernels=(),
            fields=problem.fields,
            render_text=problem.render_text,
            installer=installer,
        )

    for error in (error.finding for error in gpu_errors if error.finding.check == "arch-coverage"):
        cuda: Version | None = error.fields.get("cuda")
        for gpu in error.archs if cuda else ():
            first_toolkit, last_toolkit = find_first_toolkit(gpu), find_last_toolkit(gpu)
            if cuda and last_toolkit and cuda.major > last_toolkit.version.major:
                problem = describe_stack_dropped_gpu(
                    cuda, gpu.generation, installer.package, last_toolkit.version
                )
                return build_stack_finding(error, problem)
            if cuda and first_toolkit and cuda < first_toolkit.version:
                problem = describe_stack_predates_gpu(
                    cuda, installer.package, first_toolkit.version
                )
                return build_stack_finding(error, problem)
    if driver_errors and len(driver_errors) == len(
        [e for e in gpu_errors if e.finding.check != "driver-floor"]
    ) + len(driver_errors):
        highest_driver_finding = max(
            (e.finding for e in driver_errors),
            key=lambda finding: finding.fields["minimum_driver"].driver,
        )
        problem = describe_stack_driver_requirement(
            highest_driver_finding.fields["minimum_driver"],
            highest_driver_finding.fields["driver"],
            installer.package,
        )
        return build_stack_finding(highest_driver_finding, problem)
    return None


def _get_primary_sort_key(error: PackageFinding) -> tuple[bool, bool]:
    package = error.package.package
    return not (package and package.is_framework), _is_nvidia_package(error.package)


def _build_consequence_predicate(cause: PackageFinding) -> Callable[[PackageFinding], bool]:
    """Return a predicate for loading errors that involve the files or the package of `cause`."""
    fields = cause.finding.fields
    files = {
        path.rpartition("/")[2] for path in (*fields.get("files", ()), fields.get("library", ""))
    }
    packages = {
        fields.get("installed"),
        fields.get("writer"),
        fields.get("package"),
        fields.get("loaded_path"),
    } - {None}
    missing_names = {requirement.name for requirement in fields.get("requirements", ())}

    def is_consequence(error: PackageFinding) -> bool:
        error_fields = error.finding.fields
        if error.finding.check not in _LOADING_CHECKS:
            return False
        is_same_package = error.package is cause.package
        # Changing a dependency's version does not provide a library that belongs to a third
        # package.
        is_unrelated_library = "requirement" in fields and find_component(
            "".join(error_fields.get("names", ())[:1])
        )
        if (
            cause.finding.severity is Severity.ERROR
            and is_same_package
            and not is_unrelated_library
        ):
            return True
        if fields.get("is_replaceable") is False and not is_same_package:
            return False  # the fix for `cause` does not change the dependency
        provider = error_fields.get("provider")
        return (
            not files.isdisjoint((*error_fields.get("names", ()), error_fields.get("library")))
            or not packages.isdisjoint(error_fields.get("provider_paths", ()))
            or bool(provider and provider == fields.get("requirement"))
            or bool(
                missing_names and (is_same_package or (provider and provider.name in missing_names))
            )
        )

    return is_consequence


def _build_duplicate_predicate(cause: PackageFinding) -> Callable[[PackageFinding], bool]:
    """Return a predicate for errors that repeat `cause` in the same package or library."""
    cause_finding = cause.finding

    def is_duplicate(error: PackageFinding) -> bool:
        finding = error.finding
        if finding.check == "import":
            return cause_finding.check != "import" and cause_finding.check not in _GPU_CHECKS
        if cause_finding.check in _COVERAGE_CHECKS and error.package is cause.package:
            return finding.check in _COVERAGE_CHECKS
        has_same_subject = any(
            key in cause_finding.fields and cause_finding.fields[key] == finding.fields.get(key)
            for key in ("names", "symbols", "loaded_path")
        )
        return (finding.check, finding.code) == (cause_finding.check, cause_finding.code) and (
            has_same_subject or error.package is cause.package
        )

    return is_duplicate


def _is_nvidia_package(verification: Verification) -> bool:
    return bool(verification.package and verification.package.is_nvidia)


@dataclass(frozen=True, kw_only=True)
class LockSummary:
    """The checked lock file and its target Python and glibc versions."""

    file: Path
    format: str
    is_solved: bool  # the file is not fully pinned, so a later solve may select other packages
    python: Version | None
    glibc: Version
    unbuilt: tuple[str, ...] = ()  # packages that may compile CUDA code when they are installed
    omitted_sections: tuple[str, ...] = ()  # sections of the file that were not requested


@dataclass(frozen=True, kw_only=True)
class ImageSummary:
    location: str
    image_id: str
    platform: str
    omitted_prefixes: tuple[str, ...] = ()  # the image's environments that were not checked

    def __str__(self) -> str:
        return f"{self.location} ({self.platform})"


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """The result of `doctor`. For a fleet, the fields aggregate the entries of `machines`."""

    prefix: Path  # or the lock file
    machine: Machine
    packages: tuple[Verification, ...]  # each has its `package` field set
    findings: tuple[Finding, ...] = ()  # findings not specific to one package
    not_checked: tuple[str, ...] = ()  # records that cannot be read
    is_image: bool = False  # `prefix` is the root of an unpacked image
    imported: bool = False
    is_emulated: bool = False  # the imports ran on the emulator
    lock: LockSummary | None = None
    image: ImageSummary | None = None
    start_errors: tuple[Finding, ...] = ()  # why the container runtime rejects this machine
    refusal: str = ""  # why the installer rejects this machine; empty if it does not
    machines: tuple[Diagnosis, ...] = ()

    @classmethod
    def from_fleet(cls, machines: Sequence[Diagnosis]) -> Diagnosis:
        if len(machines) == 1:
            return machines[0]
        packages: dict[object, list[Verification]] = {}
        for package in (package for diagnosis in machines for package in diagnosis.packages):
            packages.setdefault(get_package_key(package), []).append(package)
        locks = [
            diagnosis.lock for diagnosis in machines if diagnosis.lock and not diagnosis.refusal
        ]
        unbuilt = tuple(dict.fromkeys(name for lock in locks for name in lock.unbuilt))
        return replace(
            machines[0],
            lock=replace(locks[0], unbuilt=unbuilt) if locks else machines[0].lock,
            refusal="",
            machine=Machine.from_fleet([diagnosis.machine for diagnosis in machines]),
            packages=tuple(map(merge_verifications, packages.values())),
            findings=tuple(
                dict.fromkeys(finding for diagnosis in machines for finding in diagnosis.findings)
            ),
            not_checked=tuple(
                dict.fromkeys(reason for diagnosis in machines for reason in diagnosis.not_checked)
            ),
            machines=tuple(machines),
        )

    @property
    def machine_results(self) -> tuple[Diagnosis, ...]:
        return self.machines or (self,)

    @property
    def verdict(self) -> Verdict:
        if verdicts := {diagnosis.verdict for diagnosis in self.machines}:
            by_severity = (Verdict.BLOCKED, Verdict.UNCHECKED, Verdict.PASS)
            return next(verdict for verdict in by_severity if verdict in verdicts)
        if self.refusal or self.start_errors:
            return Verdict.BLOCKED
        if self.packages and any(finding.severity is Severity.ERROR for finding in self.findings):
            return Verdict.BLOCKED
        verdict = get_overall_verdict(self.packages)
        return Verdict.UNCHECKED if verdict is Verdict.PASS and self.not_checked else verdict

    @property
    def exit_code(self) -> ExitCode:
        return self.verdict.exit_code

    @cached_property
    def causes(self) -> tuple[RootCause, ...]:
        """The root causes of the errors, the most fundamental first."""
        if self.machines:
            return tuple(cause for diagnosis in self.machines for cause in diagnosis.causes)
        start_causes = (RootCause(error, None, ()) for error in self.start_errors)
        return (*start_causes, *find_root_causes(self.packages))


def get_package_key(verification: Verification) -> tuple[object, ...]:
    """Return a key that identifies the package across all machines of a fleet."""
    return verification.prefix, str(verification.package)


def diagnose_machine(
    template: Diagnosis,
    cases: Sequence[tuple[Environment, MachineTarget]],
    machine: Machine,
    options: Options,
) -> Diagnosis:
    """Return `template` with the results of checking `cases` on `machine`."""
    results = run_checks(cases, options)
    return replace(template, machine=machine, packages=results.packages, findings=results.findings)
