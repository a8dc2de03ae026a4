"""Checks that no library from LD_LIBRARY_PATH or the system shadows one in the environment."""

import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence

from cudagate.analysis.file_tree import is_in_site_packages
from cudagate.binary.records import Binary
from cudagate.checks.context import CheckContext
from cudagate.checks.finding import Check, CheckOutput, Finding
from cudagate.checks.messages import Message, define_problem
from cudagate.cuda.libraries import is_driver_library, is_system_library, split_soname
from cudagate.cuda.version import Version
from cudagate.packages.providers import CUDNN, find_component

CHECK = Check("library-path", installed_only=True)
_FULL_VERSION = re.compile(r"([0-9]{1,4}\.[0-9]{1,4})\.[0-9]")  # a soname has fewer parts


def run(context: CheckContext) -> CheckOutput:
    yield from _check_shadowed_libraries(context)
    yield from _check_mixed_releases(context)


def _check_shadowed_libraries(context: CheckContext) -> CheckOutput:
    environment, installation = context.environment, context.installation
    for link in {link.library_path: link for link in context.iter_links()}.values():
        library = link.library
        if (
            not (installation and library and link.library_path)
            or library.path in environment.owner_by_path
        ):
            continue
        directory = posixpath.dirname(link.library_path)
        is_on_library_path = directory in installation.system.library_path
        is_cuda = find_component(link.soname) or (
            library.has_device_code and not is_driver_library(link.soname)
        )
        if not is_cuda and (not is_on_library_path or is_system_library(link.soname)):
            continue
        related_packages = {context.package, *environment.get_all_dependencies(context.package)}
        copies = [
            (path, copy)
            for path, copy, owner in environment.find_library_copies(link.soname)
            if owner in related_packages or not is_in_site_packages(path)
        ]
        sha256 = installation.disk.sha256
        if copies and all(sha256[copy.path] != sha256[library.path] for _, copy in copies):
            yield CHECK.warning(
                _describe_library_path_shadowing(
                    loaded_path=link.library_path,
                    environment_path=installation.disk.get_display_name(copies[0][0]),
                    library=link.soname,
                    directory=directory,
                )
                if is_on_library_path
                else _describe_system_shadowing(
                    loaded_path=link.library_path,
                    environment_path=installation.disk.get_display_name(copies[0][0]),
                    library=link.soname,
                    environment_directory=posixpath.dirname(copies[0][0]),
                ),
                link.root,
            )


def _check_mixed_releases(context: CheckContext) -> CheckOutput:
    """Check that the parts of each library, which share a private ABI, come from one release.

    cudnn-version checks the parts of cuDNN.
    """
    reported_paths = set()
    for load in context.loads:
        first_parts: dict[tuple[object, int], tuple[Binary, Version]] = {}
        for library in load.binaries.values():
            component = find_component(library.name)
            release = _get_library_release(context, library) if component else None
            if component is CUDNN or release is None:
                continue
            first_part, first_release = first_parts.setdefault(
                (component, release.parts[0]), (library, release)
            )
            are_parts = split_soname(first_part.name)[0] != split_soname(library.name)[0]
            is_adjacent = posixpath.dirname(first_part.path) == posixpath.dirname(library.path)
            owners = map(context.environment.owner_by_path.get, (first_part.path, library.path))
            is_one_package = is_adjacent and len(set(owners)) == 1
            is_mixed = are_parts and not is_one_package and release != first_release
            if is_mixed and (load.root.path, library.path) not in reported_paths:
                reported_paths.add((load.root.path, library.path))
                problem = _describe_mixed_releases(
                    first_part.path, first_release, library.path, release
                )
                yield CHECK.error(problem, load.root)


def _get_library_release(context: CheckContext, library: Binary) -> Version | None:
    """Return the major and minor version of `library`, from its file name or its package."""
    owner, component = (
        context.environment.owner_by_path.get(library.path),
        find_component(library.name),
    )
    is_own_package = owner and component and component.is_package(owner.name)
    for text in (split_soname(library.name)[1], owner.version if owner and is_own_package else ""):
        if match := _FULL_VERSION.match(text):
            return Version.parse(match[1])
    return None


def run_on_environment(contexts: Sequence[CheckContext]) -> Iterator[Finding]:
    installation = contexts[0].installation
    for path in installation.system.preloads if installation else ():
        if find_component(name := posixpath.basename(path)) or is_driver_library(name):
            yield CHECK.warning(_describe_preloaded_library(path=path))


# Messages


@define_problem("from-variable")
def _describe_library_path_shadowing(
    _finding: Finding, loaded_path: str, environment_path: str, library: str, directory: str
) -> Message:
    return Message(
        f"will load {loaded_path} from LD_LIBRARY_PATH, and not the environment's "
        f"{environment_path}",
        f"undefined symbol, or a version mismatch, in {library}",
        installer_fix=f"remove {directory} from LD_LIBRARY_PATH",
    )


@define_problem("from-system")
def _describe_system_shadowing(
    _finding: Finding,
    loaded_path: str,
    environment_path: str,
    library: str,
    environment_directory: str,
) -> Message:
    return Message(
        f"will load {loaded_path}, and not the environment's {environment_path}",
        f"undefined symbol, or a version mismatch, in {library}",
        installer_fix=f"`export LD_LIBRARY_PATH={shlex.quote(environment_directory)}`",
    )


@define_problem("mixed-releases")
def _describe_mixed_releases(
    _finding: Finding, first_path: str, first_release: Version, loaded_path: str, release: Version
) -> Message:
    return Message(
        f"will load {first_path} of release {first_release} with {loaded_path} of release "
        f"{release}; the parts of one library work only within a release",
        "an undefined symbol, or an error such as CUBLAS_STATUS_INVALID_VALUE",
        installer_fix="take both from one directory: remove the other from LD_LIBRARY_PATH and "
        "LD_PRELOAD",
    )


@define_problem("preloaded")
def _describe_preloaded_library(_finding: Finding, path: str) -> Message:
    return Message(
        f"LD_PRELOAD loads {path} instead of each package's copy",
        "undefined symbol, or a version mismatch",
        "unset LD_PRELOAD",
    )
