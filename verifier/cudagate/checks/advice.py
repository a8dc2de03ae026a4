"""The fixes and commands that several rules suggest.

`installer` is None in a maintainer's report, which never shows the installer fix.
"""

import re
import shlex
from collections.abc import Sequence

from cudagate.checks.finding import Installer
from cudagate.cuda.arch import Arch
from cudagate.cuda.libraries import find_cuda_releases
from cudagate.packages.providers import find_component
from cudagate.packages.requirements import Requirement
from cudagate.util.text import format_list


def suggest_archs(archs: Sequence[Arch]) -> str:
    if not archs:
        return ""
    flag = f"-gencode arch={archs[0].compute},code={archs[0].sm}"
    return f"add {format_list(archs)} to the build's arch list ({flag})"


def suggest_other_build(installer: Installer | None) -> str:
    if not installer:
        return ""
    machine = installer.machine
    if not installer.package:
        archs = format_list(machine.archs)
        return f"if you built the package, rebuild it from a clean directory, for {archs}"
    argv = ["cudagate", "pin", installer.package]
    if len(installer.fleet) > 1:
        argv += [arg for member in installer.fleet for arg in ("--machine", member.label)]
    else:
        argv += [arg for gpu in machine.gpus for arg in ("--gpu", gpu.name)]
        argv += ["--driver", str(machine.driver)] if machine.driver else []
    argv += ["--python", str(installer.python)] if installer.python else []
    argv += ["--index-url"] if installer.channel is None else ["--channel", installer.channel]
    return f"`{shlex.join(filter(None, argv))}` searches for one"


def is_from_pip(installer: Installer | None) -> bool:
    return bool(installer and installer.package and installer.channel is None)


def suggest_reinstall(installer: Installer | None) -> str:
    """Return the command that restores the package's files and changes no other package."""
    if not (installer and installer.package):
        return "reinstall the package"
    if installer.is_planned:
        return "lock again"
    flags = ["--force-reinstall", "--no-deps"]
    if installer.channel is not None:
        return _format_conda_command(installer, [*flags, installer.package])
    return _format_pip_command(installer, [*flags, _format_pin(installer)])


def suggest_rebuild(installer: Installer | None) -> str:
    """Return the command that compiles the package against the installed dependencies."""
    flags = ["--force-reinstall", "--no-deps", "--no-build-isolation", "--no-binary", ":all:"]
    return _format_pip_command(installer, [*flags, _format_pin(installer)]) if installer else ""


def suggest_update(installer: Installer | None, package: str, version: str) -> str:
    return _format_conda_command(installer, [f"{package}>{version}"])


def suggest_removal(installer: Installer | None, package: str, is_conda: bool) -> str:
    if installer and installer.is_planned:
        return f"remove {package} from your requirements"
    if installer and installer.conda_prefix and is_conda:
        return f"`{shlex.join(['conda', 'remove', '-p', installer.conda_prefix, package])}`"
    return _format_pip_command(installer, [package], "uninstall")


def suggest_install(installer: Installer | None, requirements: Sequence[Requirement]) -> str:
    specs = [requirement.text for requirement in requirements]
    if installer and installer.is_planned:
        return _suggest_requirements(specs)
    return (_format_conda_command if requirements[0].is_conda else _format_pip_command)(
        installer, specs
    )


def suggest_dependencies(installer: Installer | None, requirements: Sequence[Requirement]) -> str:
    """Return the command that installs the package's missing `requirements`."""
    if not installer or installer.channel is not None or installer.is_planned:
        return suggest_install(installer, requirements)
    return _format_pip_command(installer, [_format_pin(installer)])


def suggest_matching_release(installer: Installer | None, dependency: str, version: str) -> str:
    """Return the command that finds a release of the package for `version` of `dependency`."""
    if not installer:
        return ""
    if installer.is_planned:
        return f"relax your requirement on {installer.package}, and lock again"
    specs = [installer.package, f"{dependency}=={version}"]
    if installer.channel is not None:
        return _format_conda_command(installer, specs)
    return _format_pip_command(installer, ["--upgrade", *specs])


def suggest_library(
    installer: Installer | None, soname: str, provider: Requirement | None = None
) -> str:
    component, releases = find_component(soname), find_cuda_releases(soname)
    if provider and component:
        return f"install the package that provides it: {suggest_install(installer, [provider])}"
    if provider:
        return f"install a build of {provider.name} that has {soname}, such as one with CUDA"
    if component and installer and installer.conda_prefix:
        specs = [component.conda[0]]
        if component.in_toolkit and releases and releases[0].major < 12:
            specs = [f"cudatoolkit={releases[-1]}"]
        elif component.in_toolkit and releases:
            specs.append(f"cuda-version={releases[0].major}")
        elif major := re.search(r"\.so\.([0-9]+)", soname):
            specs[0] += f"={major[1]}"
        return _format_conda_command(installer, ["-c", "conda-forge", *specs])
    library = f"the package that provides {soname}"
    if component:
        library = f"NVIDIA's {soname}{f' of CUDA {releases[0].major}' if releases else ''}"
    if installer and installer.is_planned:
        return f"add {library} to your requirements; if the machines provide it, pass --provided"
    return f"install {library}, or add its directory to LD_LIBRARY_PATH"


def _suggest_requirements(specs: Sequence[str]) -> str:
    return f"add {format_list(f'`{spec}`' for spec in specs)} to your requirements"


def _format_pin(installer: Installer) -> str:
    return f"{installer.package}=={installer.version}"


def _format_pip_command(
    installer: Installer | None, args: Sequence[str], command: str = "install"
) -> str:
    python = (installer.launcher if installer and not installer.is_planned else None) or "python"
    argv = [python, "-m", "pip", command]
    if installer and installer.made_by_uv:
        argv = ["uv", "pip", command, "--python", python]
    elif installer and not (installer.has_pip or installer.is_planned):
        argv = ["pip", "--python", python, command]
    return f"`{shlex.join([*argv, *args])}`"


def _format_conda_command(installer: Installer | None, args: Sequence[str]) -> str:
    if installer and installer.is_planned:
        return _suggest_requirements(args[2:] if args[0] == "-c" else args)
    prefix_args = ["-p", installer.conda_prefix] if installer and installer.conda_prefix else []
    return f"`{shlex.join(['conda', 'install', *prefix_args, *args])}`"
