"""All checks, in report order. To add one, create a module in rules/ and list it here."""

from collections.abc import Callable, Iterable

from cudagate.checks.context import CheckContext, Options
from cudagate.checks.finding import Check, CheckOutput
from cudagate.checks.rules import (
    arch_coverage,
    bundled_driver,
    cross_check,
    cuda_version,
    cudnn_arch,
    cudnn_files,
    cudnn_version,
    device_code,
    driver_floor,
    executable_stack,
    fatbin_integrity,
    glibc,
    hollow_kernels,
    imports,
    installed_files,
    kernel_coverage,
    library_path,
    needed_libs,
    opened_libs,
    ptx_fallback,
    python_abi,
    requirements,
    rpath,
    runtime_compiler,
    symbols,
    wheel_variant,
)
from cudagate.util.errors import UsageError, suggest_choice
from cudagate.util.policy import CheckKind

Rule = Callable[[CheckContext], CheckOutput]

RULES: dict[Check, Rule] = {
    module.CHECK: module.run
    for module in (
        installed_files,
        requirements,
        device_code,
        arch_coverage,
        kernel_coverage,
        hollow_kernels,
        ptx_fallback,
        driver_floor,
        runtime_compiler,
        fatbin_integrity,
        needed_libs,
        opened_libs,
        symbols,
        library_path,
        cuda_version,
        cudnn_version,
        cudnn_arch,
        bundled_driver,
        rpath,
        glibc,
        executable_stack,
        python_abi,
        wheel_variant,
    )
}
CHECK_NAMES = tuple(check.name for check in RULES if not check.installed_only)
# These rules receive all packages of an installation and report environment-wide findings.
ENVIRONMENT_RULES = (library_path.run_on_environment, cudnn_files.run_on_environment)


def get_applicable_rules(context: CheckContext) -> list[tuple[Check, Rule]]:
    rules = [
        (check, rule)
        for check, rule in RULES.items()
        if context.installation or not check.installed_only
    ]
    optional_rules = (
        (cross_check, context.options.cross_check),
        (imports, context.options.imports),
    )
    return rules + [
        (module.CHECK, module.run) for module, is_enabled in optional_rules if is_enabled
    ]


def get_disabled_reason(check: str, options: Options) -> str | None:
    if check in options.ignore:
        return "ignored"
    is_deselected = options.select and check in CHECK_NAMES and check not in options.select
    return "not selected" if is_deselected else None


def validate_options(options: Options) -> None:
    validate_check_names(options.select, "--select")
    validate_check_names(options.ignore, "--ignore")
    if all(get_disabled_reason(name, options) for name in CHECK_NAMES):
        raise UsageError("--select and --ignore leave no check to run", "enable at least one check")


def validate_waived_checks(names: Iterable[str], source: str) -> None:
    """A waiver can also name a check of the emulator."""
    validate_check_names(names, source, (*CHECK_NAMES, *map(str, CheckKind)))


def validate_check_names(
    names: Iterable[str], source: str, known_names: tuple[str, ...] = CHECK_NAMES
) -> None:
    for name in names:
        if name not in known_names:
            raise UsageError(f"{source}: unknown check {name!r}", suggest_choice(name, known_names))
