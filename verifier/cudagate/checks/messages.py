"""Renders the message of a finding, and provides the formatters that several rules share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Concatenate, NamedTuple

from cudagate.binary.device_code.kernel_names import format_short_name
from cudagate.checks.advice import suggest_other_build
from cudagate.checks.coverage_helpers import FatbinSubset
from cudagate.checks.finding import Finding, FindingText, Problem, Severity
from cudagate.cuda.gpus import describe_arch
from cudagate.cuda.version import Version
from cudagate.packages.requirements import Requirement
from cudagate.util.text import format_count, format_list

NO_IMAGE = (
    "no kernel image is available for execution on the device (error 209), "
    "or invalid device function"
)
NO_DLL = "DLL load failed: The specified module could not be found"
SLOW_START = "a slow first launch, or error 222 on a driver older than the PTX"
OLDER_CODE_SYMPTOM = "these GPUs run code that was compiled for an older one"
ARCH_GUARD_FIX = (
    "check for `#if __CUDA_ARCH__` around these kernels; waive them if they are never launched"
)
INVALID_IMAGE_SYMPTOM = "device kernel image is invalid (error 200)"
PROVIDED_FIX = "if users must install it themselves, list it under `provided`"
_MAX_GPU_COUNT = 8


class Message(NamedTuple):
    problem: str  # follows the binary's path, if the finding has one
    symptom: str = ""  # the failure that users observe
    fix: str = ""  # for the maintainer
    installer_fix: str | None = None  # None suggests another build
    names_gpus: bool = False  # `problem` already names the GPUs


def define_problem[**P](
    code: str,
) -> Callable[[Callable[Concatenate[Finding, P], Message]], Callable[P, Problem]]:
    """Turn a message function into a factory of problems with `code`.

    The factory takes the parameters after `finding`, which become `Finding.fields`. The function
    runs only when the text is read, after the runner has set the archs and the installer.
    """

    def decorator(describe: Callable[Concatenate[Finding, P], Message]) -> Callable[P, Problem]:
        names = describe.__code__.co_varnames[1:]

        def create_problem(*args: P.args, **kwargs: P.kwargs) -> Problem:
            return Problem(
                code,
                dict(zip(names, args, strict=False)) | kwargs,
                lambda finding: _render_message(finding, describe(finding, *args, **kwargs)),
            )

        return create_problem

    return decorator


def create_inherited_problem(cause: Finding, owner: str) -> Problem:
    """Return the problem for a binary that loads a failing library of the package `owner`.

    `cause` is the error that was found in the library.
    """

    def render_finding(_finding: Finding) -> FindingText:
        message = f"loads {_format_path(cause)}, which fails: see {owner}"
        return FindingText(message, cause.symptom, cause.fix)

    return Problem("inherited", {"cause": cause, "owner": owner}, render_finding)


def _render_message(finding: Finding, message: Message) -> FindingText:
    sentences = [f"{_format_path(finding)} {message.problem}".lstrip()]
    installer = finding.installer
    has_single_gpu = installer is not None and len(installer.machine.archs) == 1
    if finding.archs and not (message.names_gpus or has_single_gpu):
        example_count = 2 if len(finding.archs) <= 4 else 1
        gpus = (describe_arch(arch, example_count) for arch in finding.archs)
        sentences.append(f"GPUs: {format_list(gpus, _MAX_GPU_COUNT)}")
    if finding.kernels:
        sentences.append(f"Kernels: {format_kernels(finding.kernels, 2 if installer else 5)}")
    if not installer:
        fix = message.fix
    elif finding.severity is Severity.NOTE and not finding.optional:
        fix = ""
    else:
        fix = message.installer_fix or f"install another build; {suggest_other_build(installer)}"
        fix = f"if you use that part, {fix}" if finding.optional else fix
    if fix.count("`") == 2 and fix[0] == fix[-1] == "`":
        fix = fix.strip("`")  # the fix is a single command
    return FindingText(". ".join(sentences), message.symptom, fix)


def _format_path(finding: Finding) -> str:
    """Return the binary's path, without the site-packages prefix for an installer."""
    path = finding.binary or ""
    return path.rpartition("-packages/")[2] if finding.installer else path


def format_subject(finding: Finding) -> str:
    return "it" if finding.installer else "the artifact"


def format_implicit_subject(finding: Finding) -> str:
    """Return the subject and a space, or nothing if the binary's path starts the message."""
    return "" if finding.binary else f"{format_subject(finding)} "


def format_gpus(finding: Finding) -> str:
    installer = finding.installer
    return installer.machine.format_gpus(finding.archs) if installer else "a declared GPU"


def format_load_error(finding: Finding) -> str:
    is_windows = (finding.binary or "").lower().endswith((".dll", ".pyd", ".exe"))
    error = NO_DLL if is_windows else "cannot open shared object file"
    return f"{error}, or a silent fallback to the CPU"


def format_kernels(kernels: Sequence[str], max_count: int) -> str:
    names = list(dict.fromkeys(map(format_short_name, kernels[: 20 * max_count])))[:max_count]
    other_count = len(kernels) - len(names)
    return "; ".join(names) + (f" and {format_count(other_count, 'other')}" if other_count else "")


def format_images(subset: FatbinSubset) -> str:
    """Return text such as "sm_35, sm_50 and PTX compute_50"."""
    ptx = f"PTX {format_list(arch.compute for arch in subset.ptx)}" if subset.ptx else "no PTX"
    return f"{format_list(subset.cubins)} and {ptx}" if subset.cubins else f"only {ptx}"


def format_span(releases: Sequence[Version]) -> str:
    oldest_release, newest_release = min(releases), max(releases)
    return (
        str(oldest_release)
        if oldest_release == newest_release
        else f"{oldest_release} to {newest_release}"
    )


def format_copies(copies: Iterable[tuple[Version, str]]) -> str:
    return format_list(f"{version} in {location}" for version, location in copies)


def format_requirements(requirements: Iterable[Requirement], max_count: int | None = None) -> str:
    return format_list((f"`{requirement}`" for requirement in requirements), max_count)
