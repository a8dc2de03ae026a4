"""Repeats the ptxas and nvlink steps that a capture recorded, and compares the machine code."""

from collections.abc import Mapping

from cudagate.binary.device_code.machine_code import MachineCode, read_variable_names
from cudagate.binary.source import FormatError
from cudagate.cuda.version import Version
from cudagate.packages.device_code import CubinSource
from cudagate.repositories.conda.ptxas import (
    Assembler,
    AssemblyError,
    find_assembler,
    get_or_assemble_cubin,
)


class MissingToolError(Exception):
    """The build's ptxas or nvlink is neither in the cache nor published."""


def describe_mismatch(
    cubin: bytes, source: CubinSource, modules: Mapping[str, bytes], default_version: Version | None
) -> str:
    """Return what the tools make of `source`, or "" if that is the machine code of `cubin`.

    Raise MissingToolError, or CannotCheckError if a tool cannot be downloaded or run.
    """
    tool = _require_tool(source, default_version)
    try:
        expected_code = MachineCode.from_cubin(cubin)
        if source.ptx:
            actual_cubin = _assemble(tool, source, modules)
        else:
            inputs = [
                _assemble(_require_tool(input_source, default_version), input_source, modules)
                for input_source in source.inputs
            ]
            # In the build, nvlink read from the host objects which symbols it could remove.
            used_names = {
                "--kernels-used": sorted(expected_code.kernels),
                "--variables-used": read_variable_names(cubin),
            }
            actual_cubin = tool.link_cubins(inputs, source.options, used_names)
        kernels = None if source.ptx else expected_code.kernels
        actual_digest = MachineCode.from_cubin(actual_cubin).compute_digest(kernels)
    except (AssemblyError, FormatError) as error:
        return f"{tool.program.name} {tool.version} gives an error: {error}"
    if actual_digest == expected_code.compute_digest():
        return ""
    return f"{tool.program.name} {tool.version} gives other code"


def _require_tool(source: CubinSource, default_version: Version | None) -> Assembler:
    name = "ptxas" if source.ptx else "nvlink"
    if not (version := source.ptxas or default_version):
        raise MissingToolError(f"the build's {name} did not report its version")
    if not (tool := find_assembler(version, name)):
        raise MissingToolError(f"{name} {version} is not published, and no build here used it")
    return tool


def _assemble(ptxas: Assembler, source: CubinSource, modules: Mapping[str, bytes]) -> bytes:
    ptx = modules[source.ptx]
    return get_or_assemble_cubin(
        ptxas.version, ptx, source.options, lambda: ptxas.assemble_ptx(ptx, source.options)
    )
