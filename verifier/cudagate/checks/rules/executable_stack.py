"""Checks for libraries that request an executable stack, which dlopen rejects since glibc 2.41."""

from collections.abc import Sequence

from cudagate.analysis.dynamic_linking import is_program
from cudagate.checks.context import NO_HOST_CODE, CheckContext
from cudagate.checks.finding import Check, CheckOutput, Finding, Severity
from cudagate.checks.messages import Message, define_problem
from cudagate.cuda.version import Version

CHECK = Check("executable-stack")
_FIRST_REJECTING_GLIBC = Version.from_parts(2, 41)


def run(context: CheckContext) -> CheckOutput:
    if not context.loadable_binaries:
        yield CHECK.skip_all(NO_HOST_CODE)
    glibc, severity = context.target.glibc, Severity.WARNING
    if glibc:
        severity = Severity.ERROR if glibc >= _FIRST_REJECTING_GLIBC else Severity.NOTE
    # Executables and the libraries that they link may still have an executable stack.
    dlopened_paths = {
        path for load in context.loads if not is_program(load.root) for path in load.binaries
    }
    for binary in context.loadable_binaries:
        if binary.host and binary.host.executable_stack and binary.path in dlopened_paths:
            yield CHECK.create_finding(
                severity, _describe_executable_stack(first=_FIRST_REJECTING_GLIBC), binary
            )
    for load in context.loads if context.installation and severity is Severity.ERROR else ():
        # CUDA libraries are checked with their own package, so report only the other dependencies.
        names = tuple(
            binary.name
            for binary in load.binaries.values()
            if binary.host
            and binary.host.executable_stack
            and not (context.owns_binary(binary) or context.graph.load_standalone(binary).uses_cuda)
        )
        if names and not is_program(load.root):
            yield CHECK.error(
                _describe_dependency_stack(names=names, first=_FIRST_REJECTING_GLIBC), load.root
            )


# Messages

_STACK_SYMPTOM = "cannot enable executable stack as shared object requires: Invalid argument"


@define_problem("asked")
def _describe_executable_stack(_finding: Finding, first: Version) -> Message:
    return Message(
        f"requires an executable stack, which glibc {first} and later reject",
        _STACK_SYMPTOM,
        "link the binary with -Wl,-z,noexecstack",
        "install a later release of the package, or clear the flag with `patchelf "
        "--clear-execstack`",
    )


@define_problem("asked-by-dependency")
def _describe_dependency_stack(_finding: Finding, names: Sequence[str], first: Version) -> Message:
    return Message(
        f"loads {names[0]}, which requires an executable stack; glibc {first} and later reject "
        "that",
        _STACK_SYMPTOM,
        installer_fix=f"install a later release of {names[0]}, or clear its flag with `patchelf "
        "--clear-execstack`",
    )
