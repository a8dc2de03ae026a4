"""Converts the agent's report of an emulated or hardware job into a result."""

import re
from collections.abc import Sequence
from dataclasses import replace

from cudagate.binary.device_code.kernel_names import format_short_name
from cudagate.cuda.arch import Coverage, select_image
from cudagate.cuda.drivers import get_driver_cuda_version
from cudagate.emulator.check_kinds import CheckKind
from cudagate.emulator.hooks.cudagate_trace import get_error_cause
from cudagate.emulator.trace import (
    FAILURE_KINDS,
    EventKind,
    TraceEvent,
    describe_library_calls,
    drop_handled_errors,
)
from cudagate.packages.providers import find_component
from cudagate.testing.gpus import DetectedGpu, parse_probe
from cudagate.testing.job import AgentReport, RunnerJob
from cudagate.testing.kernel_coverage import KernelCoverage, count_kernels, get_first_party_binaries
from cudagate.testing.outcomes import SuiteRun, parse_reported_run, parse_suite_run
from cudagate.testing.results import (
    CaseResult,
    CaseStatus,
    ImageUse,
    JobOutcome,
    JobResult,
    SanitizerError,
)
from cudagate.testing.targets import ArtifactUnderTest
from cudagate.util.capture_files import CAPTURE_FIX, SHARED_CUDART_FIX, describe_twin_use
from cudagate.util.text import format_count, format_list

_MAX_TRACE_LINES = 200
_MAX_ERROR_COUNT = 50
_MAX_CAPTURE_PROBLEMS = 3
NO_LAUNCH_REASON = (
    "the tests passed but launched no kernel of the artifact, so they show nothing about its GPU "
    "code; a launch outside a test, as in conftest.py, does not count"
)


def build_emulated_result(
    base_result: JobResult, job: RunnerJob, report: AgentReport, run: SuiteRun
) -> JobResult:
    driver = job.emulated_driver
    outcome, reason = get_suite_outcome(run)
    launches = [event for event in run.test_events if event.kind is EventKind.LAUNCH]
    kernels = count_kernels(job.bundle.target, job.arch, launches)
    library_calls = select_library_evidence(job.bundle.target, run.test_events)
    if outcome is JobOutcome.PASSED and not has_first_party_launch(
        launches + library_calls, kernels
    ):
        outcome, reason = JobOutcome.UNCHECKED, NO_LAUNCH_REASON
    if outcome is JobOutcome.UNSUPPORTED:
        reason += _format_runtime_hint(job.bundle.target, run.events)
    ran_matching_ptx = not run.foreign_ptx if run.events and not run.shadowed_modules else None
    if ran_matching_ptx is False and outcome is not JobOutcome.FAILED:
        outcome, reason = JobOutcome.UNCHECKED, _explain_foreign_ptx(job, run)
    problems = job.bundle.cubin_verification.captures.problems
    capture_notes = sorted(problems)[:_MAX_CAPTURE_PROBLEMS]
    if capture_notes and (outcome is JobOutcome.UNSUPPORTED or ran_matching_ptx is False):
        reason += f". Also, {capture_notes.pop(0)}"
    used_images = {
        (event.image, event.ptx) for event in run.events if event.kind is EventKind.LAUNCH
    }
    loaded_images = {event.image for event in run.events if event.kind is EventKind.IMAGE}
    used_images |= {(image, "") for image in loaded_images - {image for image, _ in used_images}}
    host_op_notes = {event.message for event in run.events if event.kind is EventKind.HOST_OPS}
    trace_text = "\n".join(str(event) for event in run.events[:_MAX_TRACE_LINES])
    result = replace(
        base_result,
        outcome=outcome,
        reason=_prepend_crash(reason, run),
        crash=run.crash,
        errors=_list_errors(run) if outcome is JobOutcome.FAILED else (),
        host=report["host"],
        gpu=DetectedGpu(
            name="emulator",
            arch=job.arch.base_arch,
            driver=driver,
            cuda=get_driver_cuda_version(driver),
            real=False,
        ),
        images=tuple(sorted(ImageUse(selected=image, ptx_ran=ptx) for image, ptx in used_images)),
        launches=run.launch_count or len(library_calls),
        own_code=ran_matching_ptx,
        checks=tuple(kind for kind in CheckKind if kind in job.bundle.checks),
        exempt_checks=job.bundle.exempt_checks,
        kernels=kernels,
        twins=job.bundle.twins,
        tests=run.cases,
        notes=(
            *map(describe_twin_use, job.bundle.twins),
            *capture_notes,
            *_explain_emulator_fallback(job, report),
            *host_op_notes,
            *describe_library_calls(run.events),
            *_list_check_notes(job, run),
            *run.notes,
        ),
        log=f"{report['emulated']['log']}\n--- emulator trace ---\n{trace_text or 'not called'}\n",
    )
    return result if job.bundle.has_tests else to_import_only_result(result, job)


def _prepend_crash(reason: str, run: SuiteRun) -> str:
    """Start with the crash, which replaces a `reason` that reports nothing but the crashed test."""
    if not run.crash:
        return reason
    is_only_failure = reason.startswith("1 test failed: ") and reason.endswith(" during this test")
    return run.crash if is_only_failure else f"{run.crash}; {reason}"


def _list_errors(run: SuiteRun) -> tuple[SanitizerError, ...]:
    """Return one error for each cause. After another arch's PTX, only a test's verdict counts."""
    failure_details = {case.detail for case in run.cases if case.status is CaseStatus.FAILED}
    unhandled_events = set() if run.foreign_ptx else set(drop_handled_errors(run.events))
    errors: dict[tuple[object, ...], SanitizerError] = {}
    for event in run.events:
        if event.kind in FAILURE_KINDS and (
            event in unhandled_events or str(event) in failure_details
        ):
            kind = str(event.check or CheckKind.DEVICE_ASSERT)
            errors.setdefault(
                get_error_cause(kind, event.kernel, event.message, event.file, event.line),
                SanitizerError(
                    kind=kind,
                    message=event.message,
                    kernel=event.kernel,
                    file=event.file,
                    line=event.line,
                    test=event.test.rpartition(" (")[0],  # without the phase
                ),
            )
    return tuple(errors.values())[:_MAX_ERROR_COUNT]


def _list_check_notes(job: RunnerJob, run: SuiteRun) -> list[str]:
    """Return what was not checked, and each kind and kernel in which a waiver accepted an error."""
    notes = [str(event) for event in run.events if event.kind is EventKind.UNCHECKED]
    notes += (
        f"waived: {event.check} in {format_short_name(event.kernel) or 'the host code'}"
        for event in run.events
        if event.kind is EventKind.WAIVED
    )
    if skipped_checks := [kind for kind in CheckKind if kind not in job.bundle.checks]:
        notes.append(f"these checks were skipped: {', '.join(skipped_checks)}")
    return list(dict.fromkeys(notes))


def _explain_foreign_ptx(job: RunnerJob, run: SuiteRun) -> str:
    event, cause = next(iter(run.foreign_ptx.items()))
    kernel = f" for {format_short_name(event.kernel)}" if event.kernel else ""
    ptx = event.image.replace("sm_", "compute_")
    return (
        f"only another arch's PTX could run{kernel}, which decides nothing about {job.arch} "
        f"({cause}). To get evidence, {CAPTURE_FIX}, ship PTX for that arch (nvcc -gencode "
        f"arch={ptx},code=[{event.image},{ptx}]), build with `cudagate build`, "
        "or test on a runner with that GPU"
    )


def _format_runtime_hint(target: ArtifactUnderTest, events: Sequence[TraceEvent]) -> str:
    """Return a hint for getting more than static evidence if NVIDIA's runtime was loaded."""
    file_names = {event.runtime_file for event in events if event.kind is EventKind.RUNTIME}
    first_party_names = {
        binary.name for binary in target.inventory.binaries if not find_component(binary.name)
    }
    if not file_names & first_party_names:
        return ". Only a GPU can run the tests that reach this library" if file_names else ""
    fix = (
        f"set `build: {{cudart: shared}}`, or {SHARED_CUDART_FIX}"
        if target.declared_target.is_planned
        else SHARED_CUDART_FIX
    )
    return (
        f". The artifact links cudart statically. To test without a GPU, {CAPTURE_FIX}, or link "
        f"it shared: {fix}"
    )


def select_library_evidence(
    target: ArtifactUnderTest, events: Sequence[TraceEvent]
) -> list[TraceEvent]:
    """Return the library calls that count as launches if `target` ships no kernels.

    None counts if it compiles kernels at run time, since only a launch checks those.
    """
    if target.analysis.compiles_kernels:
        return []
    return [event for event in events if event.kind is EventKind.LIBRARY]


def has_first_party_launch(launches: Sequence[TraceEvent], kernels: KernelCoverage | None) -> bool:
    """Return whether a kernel of the artifact ran. Any launch counts if it ships no kernels."""
    if kernels is None:  # its kernel names cannot be read
        return any(event.fatbin_number for event in launches)
    return bool(kernels.launched if kernels.shipped else launches)


def to_import_only_result(result: JobResult, job: RunnerJob) -> JobResult:
    """Convert `result` for a job that only imported the artifact."""
    cause = "is the CPU variant" if job.bundle.target.only_imports else "the project has no tests"
    if not result.passed or result.is_failure:
        return result
    reason = f"the artifact installs and imports, and {cause}"
    return replace(result, outcome=JobOutcome.UNSUPPORTED, reason=reason, tests=())


def _explain_emulator_fallback(job: RunnerJob, report: AgentReport) -> tuple[str, ...]:
    if "probe" not in report:
        return ()
    probe = parse_probe(report["probe"])
    if not probe.gpus:
        cause = probe.problem
    elif not probe.gpus[0].real:
        cause = "the runner's libcuda is not NVIDIA's driver"
    else:
        cause = f"the artifact needs driver {job.minimum_driver}, but found {probe.gpus[0].driver}"
    return (f"{job.runner.name} used the emulator: {cause}",)


def get_suite_outcome(run: SuiteRun) -> tuple[JobOutcome, str]:
    if run.shadowed_modules:
        return JobOutcome.UNCHECKED, (
            f"{run.shadowed_modules[0]}, not from the installed artifact; "
            "leave the package's sources out of test.files or --tests, and out of PYTHONPATH"
        )
    if failed_cases := [case for case in run.cases if case.status is CaseStatus.FAILED]:
        return JobOutcome.FAILED, _summarize_cases(failed_cases, "failed")
    if run.unsupported_reasons:
        return (
            JobOutcome.UNSUPPORTED,
            f"the emulator cannot run this package: {run.unsupported_reasons[0]}",
        )
    if skipped_cases := [
        case for case in run.cases if case.status is CaseStatus.NOT_RUN and not case.needs_hardware
    ]:
        return JobOutcome.UNCHECKED, _summarize_cases(skipped_cases, "did not run")
    if not run.cases:
        return JobOutcome.UNCHECKED, "no tests were collected"
    if not any(case.status is CaseStatus.PASSED for case in run.cases):
        return JobOutcome.UNCHECKED, "no test passed: all are listed under test.needs_hardware"
    return JobOutcome.PASSED, ""


def _summarize_cases(cases: Sequence[CaseResult], verb: str) -> str:
    first_case_summary = f"{cases[0].name}: {' '.join(cases[0].detail.split())}"
    return (
        f"{format_count(len(cases), 'test')} {verb}{', first' if len(cases) > 1 else ':'} "
        f"{first_case_summary}"
    )


_ERROR_NOT_FOUND = 500  # CUDA_ERROR_NOT_FOUND
_NON_LAUNCH_KINDS = (EventKind.IMAGE, EventKind.SUBSTITUTION)
# Errors from a library that, under forced JIT, has no PTX or exceeds the timeout compiling it.
_FORCED_JIT_ERROR = re.compile(
    r"no kernel image|NO_BINARY_FOR_GPU|error 209\b|invalid device function|timed out after"
    r"|\bCU(BLAS|DNN|RAND|SOLVER|SPARSE)_STATUS_|\bCUFFT_"
)


def build_hardware_result(base_result: JobResult, job: RunnerJob, report: AgentReport) -> JobResult:
    probe = parse_probe(report["probe"])
    result = replace(base_result, host=report["host"], gpu=next(iter(probe.gpus), None))
    if "hardware" not in report:
        gpu_names = format_list(dict.fromkeys(f"{gpu.name} ({gpu.arch})" for gpu in probe.gpus))
        probe_summary = f"found {gpu_names}" if gpu_names else probe.problem
        return replace(
            result, reason=f"expected an {job.arch} GPU on the runner, but {probe_summary}"
        )
    run = parse_suite_run(report["hardware"], (), job.timeout)
    outcome, reason = _get_hardware_outcome(run, report["hardware"]["drivers"], report)
    result = replace(
        result,
        outcome=outcome,
        reason=_prepend_crash(reason, run),
        crash=run.crash,
        images=_predict_selected_images(job),
        bound=True,
        tests=run.cases,
        notes=run.notes,
        log=report["hardware"]["log"],
    )
    if not job.bundle.has_tests:
        return to_import_only_result(result, job)
    for step in (_check_kernel_launches, _apply_jit_run):
        if result.outcome is JobOutcome.PASSED:
            result = step(result, job, report)
    return result


def _check_kernel_launches(result: JobResult, job: RunnerJob, report: AgentReport) -> JobResult:
    """Keep a passing `result` only if the emulated or control run shows a kernel launch."""
    run = parse_suite_run(report["launch"], (), job.timeout)
    if missing_kernel_events := [
        event for event in run.events if event.code == _ERROR_NOT_FOUND and event.kernel
    ]:
        reason = f"the tests passed, but a requested kernel is missing: {missing_kernel_events[0]}"
        return replace(result, outcome=JobOutcome.FAILED, reason=reason)
    if empty_launches := [event for event in run.events if event.check is CheckKind.EMPTY_KERNEL]:
        reason = (
            f"the tests passed, but they launch a kernel with an empty body: {empty_launches[0]}"
        )
        return replace(result, outcome=JobOutcome.FAILED, reason=reason)
    # Every launch attempted on the emulator ran on the GPU, even if the emulator could not run it.
    attempted_launches = [
        event for event in run.test_events if event.kernel and event.kind not in _NON_LAUNCH_KINDS
    ]
    kernels = count_kernels(job.bundle.target, job.arch, attempted_launches)
    if "control" not in report or (kernels and not kernels.never_launched):
        result = replace(result, kernels=kernels)  # otherwise the count may be incomplete
    if has_first_party_launch(attempted_launches, kernels):
        return result
    if "control" in report and _fails_without_kernels(report["control"]):
        note = "the emulator saw no launch, but the tests fail when no kernel can load"
        return replace(result, notes=(*result.notes, note))
    return replace(result, outcome=JobOutcome.UNCHECKED, reason=NO_LAUNCH_REASON)


def _fails_without_kernels(control_run: AgentReport) -> bool:
    """Return whether a test failed in `control_run`. Collection errors do not count."""
    cases = parse_reported_run(control_run, "").cases.values()
    has_spans = '"session"' in control_run["events"]
    has_failure = any(
        test.get_outcome("")[0] is CaseStatus.FAILED and (test.spans or not has_spans)
        for test in cases
    )
    return has_failure and control_run["status"] is not None


def _drop_third_party_failures(run: SuiteRun, job: RunnerJob, report: AgentReport) -> SuiteRun:
    """Remove failures caused by forcing JIT on third-party libraries that lack PTX, like cuBLAS."""
    first_party_names = {binary.name for binary in get_first_party_binaries(job.bundle.target)}
    # A library may be loaded through a link with a shorter name: libx.so.1 for libx.so.1.2.
    loaded_libraries = report["jit"]["with_kernels"]
    third_party_libraries = [
        name
        for name in loaded_libraries
        if not any(binary_name.startswith(name) for binary_name in first_party_names)
    ]
    failed_cases = [case for case in run.cases if case.status is CaseStatus.FAILED]
    exempt_cases = [
        case
        for case in failed_cases
        if third_party_libraries and _FORCED_JIT_ERROR.search(case.detail)
    ]
    if not exempt_cases:
        return replace(run, notes=())
    if report["jit"]["status"] is None:
        exempt_cases += [case for case in run.cases if case.status is CaseStatus.NOT_RUN]
    note = (
        f"{format_count(len(exempt_cases), 'test')} could not run with PTX JIT forced, "
        f"which also forces {format_list(sorted(third_party_libraries), 3)}"
    )
    return replace(
        run, cases=tuple(case for case in run.cases if case not in exempt_cases), notes=(note,)
    )


def _apply_jit_run(result: JobResult, job: RunnerJob, report: AgentReport) -> JobResult:
    if "jit" not in report:
        cause = (
            f"the PTX needs driver {job.minimum_jit_driver}"
            if job.minimum_jit_driver
            else f"no PTX supports {job.arch}"
        )
        return replace(result, notes=(*result.notes, f"not run with PTX JIT forced: {cause}"))
    run = parse_suite_run(report["jit"], job.bundle.needs_hardware, job.timeout)
    run = _drop_third_party_failures(run, job, report)
    log = f"{result.log}\n--- with PTX JIT forced ---\n{report['jit']['log']}"
    result = replace(result, jit_tests=run.cases, notes=(*result.notes, *run.notes), log=log)
    if run.notes and all(case.needs_hardware for case in run.cases):
        return result
    if run.cases and all(case.needs_hardware for case in run.cases):
        note = "not run with PTX JIT forced: every test is excluded"
        return replace(result, notes=(*result.notes, note))
    outcome, reason = _get_hardware_outcome(run, report["jit"]["drivers"], report)
    return replace(result, outcome=outcome, reason=reason and f"with PTX JIT forced, {reason}")


def _get_hardware_outcome(
    run: SuiteRun, drivers: Sequence[str], report: AgentReport
) -> tuple[JobOutcome, str]:
    outcome, reason = get_suite_outcome(run)
    if outcome is not JobOutcome.PASSED:
        return outcome, reason
    if not drivers:
        return JobOutcome.UNCHECKED, "the tests passed but never loaded the GPU's driver"
    if unexpected_drivers := set(drivers) - {
        report["probe"]["library"],
        *report["probe"]["libraries"],
    }:
        return (
            JobOutcome.UNCHECKED,
            f"the tests loaded {format_list(unexpected_drivers)}, not the GPU's driver",
        )
    return outcome, reason


def _predict_selected_images(job: RunnerJob) -> tuple[ImageUse, ...]:
    selected_images = set()
    for binary in job.bundle.target.inventory.device_binaries:
        for fatbin in binary.fatbins + binary.embedded:
            cubins, ptx = (
                [image.arch for image in images] for images in (fatbin.cubins, fatbin.ptx)
            )
            coverage, arch = select_image(cubins, ptx, job.arch.base_arch)
            if arch and any(image.kernels for image in fatbin.images):
                selected_images.add(arch.compute if coverage is Coverage.JIT else arch.sm)
    return tuple(ImageUse(selected=name, observed=False) for name in sorted(selected_images))
