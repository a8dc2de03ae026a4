"""Fatbin entries of an unknown kind or format, which may contain loadable code."""

from collections.abc import Sequence

from cudagate.binary.fatbin.container import describe_unknown_kinds
from cudagate.binary.records import Fatbin
from cudagate.checks.context import CheckContext
from cudagate.checks.finding import Finding, InconclusiveReason, Severity
from cudagate.cuda.arch import is_same_chip

# These checks report absent or unusable code, which an unknown entry could disprove.
_IMAGE_CHECKS = frozenset(
    {
        "device-code",
        "arch-coverage",
        "kernel-coverage",
        "hollow-kernels",
        "ptx-fallback",
        "driver-floor",
    }
)


def filter_refutable_findings(
    context: CheckContext, findings: Sequence[Finding]
) -> tuple[list[Finding], list[InconclusiveReason]]:
    """Return the `findings` that no unknown entry could disprove, and the inconclusive reasons."""
    kinds_by_path = {
        binary.path: kinds
        for binary in context.binaries
        if context.usage.is_checked(binary.path)
        if (
            kinds := {
                kind
                for fatbin in binary.fatbins
                if _has_relevant_unknown_entries(fatbin, context)
                for kind in fatbin.unknown_kinds
            }
        )
    }
    inconclusive_reasons = [
        InconclusiveReason(
            f"{path} has fatbin {describe_unknown_kinds(kinds)}, which may contain code for these "
            "GPUs; upgrade cudagate"
        )
        for path, kinds in kinds_by_path.items()
    ]

    def is_refutable(finding: Finding) -> bool:
        is_affected = finding.binary in kinds_by_path if finding.binary else bool(kinds_by_path)
        return is_affected and finding.severity is Severity.ERROR and finding.check in _IMAGE_CHECKS

    return [finding for finding in findings if not is_refutable(finding)], inconclusive_reasons


def _has_relevant_unknown_entries(fatbin: Fatbin, context: CheckContext) -> bool:
    """Return whether the driver could load an unknown entry of `fatbin`.

    A native cubin takes precedence over an unknown entry.
    """
    if not fatbin.unknown_kinds:
        return False
    has_cubins = bool(context.gpus) and all(
        any(is_same_chip(image.arch, gpu) for image in fatbin.cubins) for gpu in context.gpus
    )
    return not (has_cubins and {image.arch for image in fatbin.ptx}.issuperset(context.target.ptx))
