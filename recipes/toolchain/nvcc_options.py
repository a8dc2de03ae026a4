# Written by `cudagate render`. Do not edit.
"""Parse the subset of nvcc's command line that the NVRTC and clang shims support."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

USE_NVCC_HINT = "set a toolkit path in matrix.yaml to build with a real nvcc"
_PHASES = ("fatbin", "cubin", "ptx")
_TARGET = re.compile(r"(sm|compute)_(\d+)")
_GENCODE = re.compile(r"arch=compute_(\d+),code=(.+)")

# Maps each alias of an option that takes a value (without dashes) to its canonical name.
_VALUE_OPTIONS = {
    "o": "output-file",
    "gencode": "generate-code",
    "arch": "gpu-architecture",
    "I": "include-path",
    "isystem": "include-path",
    "D": "define-macro",
    "U": "undefine-macro",
    "include": "pre-include",
    "O": "optimize",
    "ccbin": "compiler-bindir",
    "Xcompiler": "compiler-options",
    "Xptxas": "ptxas-options",
    "Xfatbin": "fatbin-options",
    **{name: name for name in ("std", "fmad", "ftz", "prec-div", "prec-sqrt", "maxrregcount")},
}
_VALUE_OPTIONS |= {name: name for name in _VALUE_OPTIONS.values()}
_HOST_OPTIONS = ("optimize", "compiler-bindir", "compiler-options")
_SWITCHES = {
    "use_fast_math": ["--use_fast_math"],
    "lineinfo": ["--generate-line-info"],
    "generate-line-info": ["--generate-line-info"],
    "restrict": ["--restrict"],
    "w": ["--disable-warnings"],
    "disable-warnings": ["--disable-warnings"],
    "m64": [],
    "Wno-deprecated-gpu-targets": [],
}


class CompileError(Exception):
    """An error in an nvcc shim, printed in the format of nvcc's fatal errors."""


@dataclass
class CompileRequest:
    """A parsed nvcc command line. Archs are integers: 35 for both sm_35 and compute_35."""

    phase: str = ""
    source: Path | None = None
    output: Path | None = None
    cubins: dict[int, int] = field(default_factory=dict)  # real arch -> virtual arch
    ptx: set[int] = field(default_factory=set)
    compiler_options: list[str] = field(default_factory=list)  # in NVRTC's syntax
    ptxas_options: list[str] = field(default_factory=list)
    fatbinary_options: list[str] = field(default_factory=list)

    @property
    def input_file(self) -> Path:
        if self.source is None:
            raise CompileError("no input file was specified")
        return self.source


def parse_command_line(arguments: Sequence[str]) -> CompileRequest:
    request = CompileRequest()
    remaining = iter(arguments)
    for argument in remaining:
        name = argument.lstrip("-")
        if name == argument:
            if request.source:
                raise CompileError(f"expected one input file, got {request.source} and {argument}")
            request.source = Path(argument)
        elif name in _PHASES:
            request.phase = name
        elif name in _SWITCHES:
            request.compiler_options += _SWITCHES[name]
        else:
            _apply_option(request, *_parse_value_option(argument, remaining))
    if not request.phase:
        raise CompileError(
            f"this route compiles no host code: pass --fatbin, --cubin or --ptx, or {USE_NVCC_HINT}"
        )
    if not request.cubins and not request.ptx:
        raise CompileError("no arch was specified: pass $NVCC_GENCODE")
    return request


def _parse_value_option(argument: str, remaining: Iterator[str]) -> tuple[str, str]:
    name, equals, value = argument.lstrip("-").partition("=")
    if name in _VALUE_OPTIONS:
        option_value = value if equals else next(remaining, None)
        if option_value is None:
            raise CompileError(f"{argument} requires a value")
        return _VALUE_OPTIONS[name], option_value
    if argument[1:2] in ("I", "D", "U", "O"):
        return _VALUE_OPTIONS[argument[1]], argument[2:]
    raise CompileError(f"this route does not support {argument}: remove it, or {USE_NVCC_HINT}")


def _apply_option(request: CompileRequest, name: str, value: str) -> None:
    if name == "output-file":
        request.output = Path(value)
    elif name == "generate-code":
        if not (match := _GENCODE.fullmatch(value)):
            raise CompileError(
                f"-gencode {value} does not have the form arch=compute_70,code=sm_70"
            )
        for code in match[2].strip("\"'[]").split(","):
            _add_target(request, code, virtual=int(match[1]))
    elif name == "gpu-architecture":
        request.ptx.add(_add_target(request, value, virtual=None))
    elif name == "ptxas-options":
        request.ptxas_options += value.split(",")
    elif name == "fatbin-options":
        request.fatbinary_options += value.split(",")
    elif name not in _HOST_OPTIONS:
        request.compiler_options.append(f"--{name}={value}")
        if name in ("fmad", "maxrregcount"):  # ptxas also fuses operations and allocates registers
            request.ptxas_options.append(f"--{name}={value}")


def _add_target(request: CompileRequest, code: str, virtual: int | None) -> int:
    if not (match := _TARGET.fullmatch(code)):
        raise CompileError(f"unsupported GPU architecture {code!r}")
    number = int(match[2])
    if match[1] == "sm":
        request.cubins[number] = virtual or number
    else:
        request.ptx.add(number)
    return number
