"""Checks that a CUDA build contains kernels."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cudagate.analysis.compilers import find_ptxas_binaries
from cudagate.analysis.coverage import LoadableFatbin, collect_kernels
from cudagate.analysis.roles import get_variant_cuda
from cudagate.analysis.target import TargetSource
from cudagate.binary.records import Binary, Fatbin
from cudagate.checks import advice
from cudagate.checks.context import CheckContext
from cudagate.checks.finding import Check, CheckOutput, Finding
from cudagate.checks.messages import Message, define_problem, format_subject
from cudagate.cuda.libraries import is_driver_library, is_system_library
from cudagate.cuda.version import Version
from cudagate.packages.metadata import parse_cuda_label
from cudagate.packages.providers import (
    CUDART,
    NVRTC,
    find_component,
    is_framework,
    is_kernel_compiler,
    is_nvidia_package,
    may_install_cuda,
)
from cudagate.packages.requirements import Requirement
from cudagate.util.text import format_count, format_list

CHECK = Check("device-code")
_LINK_SYMBOL = "__cudaRegisterLinkedBinary"  # an -rdc object calls it; the device link defines it


class _PackageSummary(NamedTuple):
    """The message values for a package without kernels."""

    label: str
    stub_count: int  # fatbins without a kernel
    is_narrowed: bool  # by --binary

    def format_problem(self, finding: Finding, has_declared_gpus: bool = False) -> str:
        subject = format_subject(finding)
        subject = "what --binary selects" if self.is_narrowed else subject
        expectation = (
            "declared for GPUs" if has_declared_gpus else f"labelled as CUDA ({self.label})"
        )
        problem = f"{subject} is {expectation} but has no device code"
        if self.stub_count:
            fatbins = format_count(self.stub_count, "fatbin")
            problem += f" that a GPU can run: no kernel in its {fatbins}"
        return problem


def run(context: CheckContext) -> CheckOutput:
    unlinked_binaries = [
        binary for binary in context.loadable_binaries if _is_missing_device_link(context, binary)
    ]
    for binary in unlinked_binaries:
        yield CHECK.error(
            _describe_missing_device_link(), binary, kernels=_get_kernel_names(binary.relocatable)
        )
    yield from _check_selected_variants(context)
    if context.target.is_cpu_variant and (context.device_code or context.cuda_libraries):
        yield CHECK.error(_describe_cpu_variant(names=sorted(context.cuda_libraries)))
    compilers = find_runtime_compilers(context)
    if not all(map(is_driver_library, compilers)) or find_ptxas_binaries(context.package):
        yield CHECK.skip_part(None, "kernels that it compiles at run time")
    if (
        unlinked_binaries
        or context.device_code
        or any(binary.faults for binary in context.binaries)
    ):
        return
    if any(binary.embedded for binary in context.binaries):
        yield CHECK.note(_describe_manual_loading())
        return
    stub_count = sum(len(binary.fatbins) for binary in context.binaries)
    summary = _PackageSummary(context.label.text, stub_count, bool(context.options.binaries))
    uses_cuda = any(load.uses_cuda for load in context.loads)
    if context.target.archs and not context.target.machine:
        yield _check_declared_package(context, summary)
    elif context.label.is_cuda and context.loadable_binaries and context.installation and uses_cuda:
        return
    elif context.label.is_cuda:
        yield from _check_labelled_package(context, summary)
    else:
        yield from _check_cpu_only_extension(context)


def find_runtime_compilers(context: CheckContext) -> list[str]:
    """Return the NVRTC and driver libraries with which the package can compile at run time."""
    names = {
        name for binary in context.binaries if binary.host for name in binary.host.opened_names
    }
    names |= {name for _, name in context.iter_linked_names()}
    libraries = [
        name for name in sorted(names) if find_component(name) is NVRTC or is_driver_library(name)
    ]
    libraries = [] if context.package.is_nvidia else libraries
    return libraries + [
        requirement.name
        for requirement in context.requirements
        if NVRTC.is_provided_by(requirement)
    ]


def _check_declared_package(context: CheckContext, summary: _PackageSummary) -> Finding:
    """Check a package without kernels for which a maintainer declares GPUs.

    A matrix or a manifest promises kernels, which may be compiled at run time. Other packages may
    also leave them to a library.
    """
    is_matrix_build = context.target.source in (TargetSource.MATRIX, TargetSource.MANIFEST)
    names = list_kernel_compilers(context) if is_matrix_build else _list_kernel_sources(context)
    if names:
        problem = _describe_external_kernels(names=names)
        return CHECK.note(problem, archs=context.target.archs)
    return CHECK.error(_describe_target_without_kernels(summary), archs=context.target.archs)


def list_kernel_compilers(context: CheckContext) -> list[str]:
    """Return the run-time compilers that explain why the package ships no kernels.

    A dependency such as Triton explains it only for pure Python: beside an extension, it may be the
    fallback for kernels that the build dropped.
    """
    if context.binaries:
        return [name for name in find_runtime_compilers(context) if find_component(name) is NVRTC]
    return [entry.name for entry in context.requirements if is_kernel_compiler(entry)]


def _list_kernel_sources(context: CheckContext) -> list[str]:
    """Return the compilers, CUDA libraries and dependencies that may supply the package's kernels.

    An extension that was built without nvcc can link the runtime and a framework, so these do not
    count.
    """
    opened_names = (
        name
        for binary in context.binaries
        if binary.host
        for name in binary.host.opened_names
        if find_component(name)
    )
    libraries = {*context.cuda_libraries, *opened_names}
    requirements = (
        requirement.name
        for requirement in context.requirements
        if is_kernel_compiler(requirement)
        or (is_nvidia_package(requirement.name) and not _is_runtime_requirement(requirement))
        or (requirement.is_required and _may_provide_kernels(context, requirement))
    )
    names = (
        *(binary.name for binary in find_ptxas_binaries(context.package)),
        *sorted(name for name in libraries if find_component(name) is not CUDART),
        *requirements,
    )
    own_name = context.inventory.name or ""
    return list(dict.fromkeys(names)) or ["CUDA itself"] * is_nvidia_package(own_name)


def _is_runtime_requirement(requirement: Requirement) -> bool:
    return CUDART.is_package(requirement.name) or requirement.name in (
        "cudatoolkit",
        "cuda-version",
    )


def _check_labelled_package(context: CheckContext, summary: _PackageSummary) -> CheckOutput:
    """Check a CUDA-labelled package without kernels. A dependency may provide the kernels."""
    libraries = sorted(
        name for name in context.cuda_libraries if find_component(name) is not CUDART
    )
    kernel_providers = [
        requirement.name
        for requirement in context.dependencies
        if _may_provide_kernels(context, requirement)
    ]
    # A static runtime always contains the driver's name, so that name is no evidence.
    compilers = [name for name in find_runtime_compilers(context) if not is_driver_library(name)]
    compilers += [binary.name for binary in find_ptxas_binaries(context.package)]
    if is_nvidia_package(context.inventory.name or ""):
        yield CHECK.note(_describe_cuda_component(summary))
    elif libraries or compilers:
        yield CHECK.note(_describe_library_kernels(summary, names=libraries or compilers))
    elif not context.inventory.binaries and not context.label.cuda:
        yield CHECK.note(_describe_no_binary(summary))
    elif kernel_providers:
        yield CHECK.note(_describe_dependency_kernels(summary, names=kernel_providers))
    elif context.cuda_libraries or find_runtime_compilers(context):
        yield CHECK.warning(_describe_runtime_only(summary))
    elif context.inventory.binaries or not context.installation:
        yield CHECK.error(_describe_label_without_kernels(summary))


def _check_cpu_only_extension(context: CheckContext) -> CheckOutput:
    """Warn about a CPU-only extension of a CUDA framework, probably built without nvcc."""
    owners = (
        context.environment.owner_by_path.get(link.library.path)
        for link in context.iter_links()
        if link.library
    )
    for owner in dict.fromkeys(owners):
        is_host_framework = owner and owner.is_framework and not context.package.is_framework
        if (
            owner
            and is_host_framework
            and any(binary.has_device_code for binary in owner.loadable_binaries)
        ):
            if not context.cuda_libraries:
                yield CHECK.warning(_describe_cpu_extension(framework=str(owner)), optional=True)
            return


def _check_selected_variants(context: CheckContext) -> CheckOutput:
    usage = context.usage
    families = {family[0].path: family for family in usage.variant_groups.values()}
    for family in families.values() if context.target.machine else ():
        selected_names = [binary.name for binary in family if usage.is_checked(binary.path)]
        yield CHECK.note(_describe_variant(count=len(family), chosen=selected_names))
        cuda_versions = sorted(set(filter(None, map(get_variant_cuda, family))))
        if cuda_versions and usage.framework_cuda:
            framework, cuda = usage.framework_cuda
            if not any(cuda.starts_with(version) for version in cuda_versions):
                yield CHECK.warning(
                    _describe_no_variant(
                        cuda=cuda, framework=str(framework), available=cuda_versions
                    )
                )


def _get_kernel_names(fatbins: Iterable[Fatbin]) -> frozenset[str]:
    return collect_kernels(map(LoadableFatbin, fatbins))


def _is_missing_device_link(context: CheckContext, binary: Binary) -> bool:
    imports = binary.host.cuda_imports if binary.host else ()
    if not any(name.startswith(_LINK_SYMBOL) for name in imports):
        return False
    # The device link's output, with the kernels, may be in another library.
    kernels = _get_kernel_names(binary.relocatable)
    libraries = (
        candidate for candidate in context.package.loadable_binaries if candidate is not binary
    )
    return not any(
        kernels <= _get_kernel_names(library.fatbins) for library in libraries if library.fatbins
    )


def _may_provide_kernels(context: CheckContext, requirement: Requirement) -> bool:
    if not may_install_cuda(requirement) or is_nvidia_package(requirement.name):
        return False
    if not context.inventory.binaries or parse_cuda_label(requirement.name):
        return True
    # Language bindings link the library that has the kernels. Frameworks are excluded, because an
    # extension that was built without its kernels still links the framework.
    return not is_framework(requirement) and any(
        not (
            is_system_library(soname)
            or find_component(soname)
            or context.find_bundled_library(soname)
        )
        for _, soname in context.iter_linked_names()
    )


# Messages

_NO_GPU_SYMPTOM = "no GPU is used, or an error that the package was built without CUDA"
_NVCC_FIX = "make the build fail when it does not find nvcc"


@define_problem("not-device-linked")
def _describe_missing_device_link(_finding: Finding) -> Message:
    return Message(
        "has relocatable device code (-rdc) that was never device-linked",
        "undefined symbol: __cudaRegisterLinkedBinary..., on loading",
        "link the binary with nvcc, or add the object that `nvcc -dlink` produces "
        "(CUDA_RESOLVE_DEVICE_SYMBOLS in CMake)",
    )


@define_problem("loaded-by-hand")
def _describe_manual_loading(_finding: Finding) -> Message:
    return Message("all device code is outside .nv_fatbin, to be loaded manually")


@define_problem("claimed")
def _describe_target_without_kernels(finding: Finding, summary: _PackageSummary) -> Message:
    return Message(
        summary.format_problem(finding, has_declared_gpus=True),
        _NO_GPU_SYMPTOM,
        f"{_NVCC_FIX}; if the package intentionally has no kernels, declare no GPU",
    )


@define_problem("kernels-elsewhere")
def _describe_external_kernels(_finding: Finding, names: Sequence[str]) -> Message:
    return Message(
        f"the artifact has no kernels of its own, and works through {format_list(names, 3)}; "
        "`cudagate doctor --lock` checks it with its dependencies",
        names_gpus=True,
    )


@define_problem("cpu-variant")
def _describe_cpu_variant(finding: Finding, names: Sequence[str]) -> Message:
    return Message(
        f"{format_subject(finding)} is declared as the CPU variant, but "
        + (f"links {format_list(names, 3)}" if names else "has device code"),
        "an import that fails, or an unnecessary download, on a machine with no CUDA",
        "build with CUDA disabled, or add the CUDA version to the label",
    )


@define_problem("labelled")
def _describe_label_without_kernels(finding: Finding, summary: _PackageSummary) -> Message:
    return Message(
        summary.format_problem(finding),
        _NO_GPU_SYMPTOM,
        f"{_NVCC_FIX}, or drop the CUDA label",
        f"install a real CUDA build; {advice.suggest_other_build(finding.installer)}",
    )


@define_problem("runtime-only")
def _describe_runtime_only(finding: Finding, summary: _PackageSummary) -> Message:
    return Message(
        f"{summary.format_problem(finding)}, although it links the CUDA runtime",
        _NO_GPU_SYMPTOM,
        f"{_NVCC_FIX}, or drop the CUDA label",
        f"install a real CUDA build; {advice.suggest_other_build(finding.installer)}",
    )


@define_problem("part-of-cuda")
def _describe_cuda_component(finding: Finding, summary: _PackageSummary) -> Message:
    return Message(f"{summary.format_problem(finding)}; it is a part of CUDA itself")


@define_problem("through-libraries")
def _describe_library_kernels(
    finding: Finding, summary: _PackageSummary, names: Sequence[str]
) -> Message:
    return Message(f"{summary.format_problem(finding)}; it works through {format_list(names, 3)}")


@define_problem("no-binary")
def _describe_no_binary(finding: Finding, summary: _PackageSummary) -> Message:
    return Message(
        f"{summary.format_problem(finding)}; it has no binary, and its name contains no CUDA "
        "version"
    )


@define_problem("in-dependency")
def _describe_dependency_kernels(
    finding: Finding, summary: _PackageSummary, names: Sequence[str]
) -> Message:
    return Message(
        f"{summary.format_problem(finding)}; its kernels may be in {format_list(names, 3)}"
    )


@define_problem("cpu-extension")
def _describe_cpu_extension(finding: Finding, framework: str) -> Message:
    return Message(
        f"{format_subject(finding)} has no device code, so it was built without CUDA, "
        f"although {framework} has it",
        "could not run its operators with arguments from the 'CUDA' backend",
        "build with nvcc on PATH, if the package has CUDA sources",
        f"install a build of it with CUDA; {advice.suggest_other_build(finding.installer)}",
    )


@define_problem("variant")
def _describe_variant(_finding: Finding, count: int, chosen: Sequence[str]) -> Message:
    return Message(f"of {count} variants of one library, {format_list(chosen)} would be loaded")


@define_problem("no-variant")
def _describe_no_variant(
    _finding: Finding, cuda: Version, framework: str, available: Sequence[Version]
) -> Message:
    return Message(
        f"no library is named for CUDA {cuda}, which {framework} uses; there is one for "
        f"{format_list(available)}",
        "a library that is not found, where the package selects one by the exact CUDA version",
        installer_fix=f"install a release of it that has a library for CUDA {cuda}",
    )
