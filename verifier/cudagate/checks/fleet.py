"""One verdict for several machines. Each driver is checked only with the GPUs that use it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from cudagate.analysis.environment import Environment
from cudagate.analysis.system_requirements import SystemRequirements
from cudagate.analysis.target import Target
from cudagate.checks.context import Options
from cudagate.checks.finding import Finding
from cudagate.checks.result import Verdict, Verification, get_overall_verdict
from cudagate.checks.runner import run_checks
from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version


def run_checks_for_fleet(
    cases: Sequence[tuple[Environment, Target]], options: Options
) -> tuple[Verification, ...]:
    """Check each artifact against its target and against every machine of the shared fleet."""
    fleet = cases[0][1].fleet if cases else ()
    archs_by_driver: dict[Version | None, set[Arch]] = {}
    for machine in fleet:
        archs_by_driver.setdefault(machine.driver, set()).update(machine.archs)
    case_groups = [
        [
            (environment, replace(target, archs=tuple(archs), driver=driver))
            for environment, target in cases
        ]
        for driver, archs in archs_by_driver.items()
    ]
    if not fleet or any(target.archs for _, target in cases):
        case_groups.append(list(cases))
    results = zip(
        *(run_checks(case_group, options).packages for case_group in case_groups), strict=True
    )
    return tuple(map(merge_verifications, results))


def merge_verifications(verifications: Sequence[Verification]) -> Verification:
    """Merge the results for one package under several targets."""
    first_verification = verifications[0]
    if len(verifications) == 1:
        return first_verification
    verdict, drivers = (
        get_overall_verdict(verifications),
        {verification.target.driver for verification in verifications},
    )
    problem = next(
        (verification.problem for verification in verifications if verification.problem), None
    )
    return replace(
        first_verification,
        verdict=verdict,
        target=replace(
            first_verification.target,
            archs=tuple(
                sorted(
                    {arch for verification in verifications for arch in verification.target.archs}
                )
            ),
            driver=drivers.pop() if len(drivers) == 1 else None,
        ),
        needs=_merge_system_requirements([verification.needs for verification in verifications]),
        findings=_merge_findings(verifications),
        waived=_remove_duplicates(
            entry for verification in verifications for entry in verification.waived
        ),
        excused=_remove_duplicates(
            entry for verification in verifications for entry in verification.excused
        ),
        checked=_remove_duplicates(
            check for verification in verifications for check in verification.checked
        ),
        not_checked=_remove_duplicates(
            skipped_check
            for verification in verifications
            for skipped_check in verification.not_checked
        ),
        problem=None if verdict is Verdict.BLOCKED else problem,
    )


def _merge_findings(verifications: Sequence[Verification]) -> tuple[Finding, ...]:
    findings = _remove_duplicates(
        finding for verification in verifications for finding in verification.findings
    )
    # A waiver is unused only if no machine needs it.
    retained_findings = (
        finding
        for finding in findings
        if finding.code != "unused"
        or all(finding in verification.findings for verification in verifications)
    )
    return tuple(sorted(retained_findings, key=lambda finding: finding.severity.rank))


def _merge_system_requirements(
    requirement_sets: Sequence[SystemRequirements],
) -> SystemRequirements:
    """Merge `requirement_sets`, keeping the worst coverage of each GPU across drivers."""
    worst_by_gpu: dict[Arch, SystemRequirements] = {}
    for gpu in sorted({gpu for requirements in requirement_sets for gpu in requirements.coverage}):
        candidates = [
            requirements for requirements in requirement_sets if gpu in requirements.coverage
        ]
        worst_by_gpu[gpu] = min(
            candidates, key=lambda requirements: requirements.coverage[gpu].rank
        )
    return replace(
        requirement_sets[0],
        coverage={gpu: requirements.coverage[gpu] for gpu, requirements in worst_by_gpu.items()},
        min_driver={
            gpu: requirements.min_driver[gpu]
            for gpu, requirements in worst_by_gpu.items()
            if gpu in requirements.min_driver
        },
        glibc=max(
            filter(None, (requirements.glibc for requirements in requirement_sets)), default=None
        ),
        binaries={
            path: {
                gpu: requirements.binaries[path][gpu] for gpu, requirements in worst_by_gpu.items()
            }
            for path in requirement_sets[0].binaries
        },
        counted={gpu: requirements.counted[gpu] for gpu, requirements in worst_by_gpu.items()},
        variants={gpu: requirements.variants[gpu] for gpu, requirements in worst_by_gpu.items()},
        minimum_drivers={
            gpu: requirements.minimum_drivers[gpu] for gpu, requirements in worst_by_gpu.items()
        },
    )


def _remove_duplicates[T](items: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(items))
