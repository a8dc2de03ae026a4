# Written by `cudagate render`. Do not edit.
"""An nvcc shim: the cell's NVRTC generates PTX, ptxas assembles it, and fatbinary packs both.

It runs as $NVCC, with ptxas and fatbinary in $CUDA_HOME/bin. NVRTC is in $CUDA_HOME/nvrtc, which
must be on LD_LIBRARY_PATH because NVRTC loads its builtins library by name.
"""

import ctypes
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from nvcc_options import CompileError, CompileRequest
from nvcc_shim import (
    require_single_arch,
    run_as_nvcc,
    run_per_arch,
    run_program,
)


class Nvrtc:
    def __init__(self, directory: Path) -> None:
        libraries = sorted(directory.glob("libnvrtc.so*"))
        if not libraries:
            raise CompileError(f"libnvrtc.so was not found in {directory.resolve()}")
        self._library = ctypes.CDLL(str(libraries[0]))
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p

    def get_release(self) -> str:
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        return f"{major.value}.{minor.value}"

    def compile_to_ptx(self, source: Path, options: Sequence[str]) -> bytes:
        program = ctypes.c_void_p()
        self._library.nvrtcCreateProgram(
            ctypes.byref(program), source.read_bytes(), os.fsencode(source.name), 0, None, None
        )
        option_array = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
        status = self._library.nvrtcCompileProgram(program, len(options), option_array)
        if log := self._get_program_output(program, "ProgramLog").strip():
            print(log.decode(errors="replace"), file=sys.stderr, flush=True)
        if status:
            reason = self._library.nvrtcGetErrorString(status).decode()
            raise CompileError(f"NVRTC {self.get_release()} could not compile {source}: {reason}")
        return self._get_program_output(program, "PTX")

    def _get_program_output(self, program: ctypes.c_void_p, output_name: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(self._library, f"nvrtcGet{output_name}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        getattr(self._library, f"nvrtcGet{output_name}")(program, buffer)
        return buffer.value


def main(argv: Sequence[str]) -> int:
    return run_as_nvcc(argv, _format_version, _compile_request)


def _format_version(cuda_home: Path) -> str:
    release = Nvrtc(cuda_home / "nvrtc").get_release()
    return f"nvcc: cudagate's shim over NVRTC\nCuda compilation tools, release {release}"


def _compile_request(request: CompileRequest, cuda_home: Path, work_directory: Path) -> bytes:
    source, nvrtc = request.input_file, Nvrtc(cuda_home / "nvrtc")

    def compile_arch(virtual: int) -> None:
        options = [
            f"--gpu-architecture=compute_{virtual}",
            f"--include-path={source.parent}",
            *request.compiler_options,
            f"--include-path={cuda_home / 'include'}",
        ]
        (work_directory / f"{virtual}.ptx").write_bytes(nvrtc.compile_to_ptx(source, options))
        for real, source_arch in request.cubins.items():
            if source_arch == virtual:
                arguments = [f"-arch=sm_{real}", "-m64", *request.ptxas_options, f"{virtual}.ptx"]
                run_program(
                    cuda_home / "bin/ptxas", [*arguments, "-o", f"{real}.cubin"], work_directory
                )

    virtual_archs = sorted({*request.cubins.values(), *request.ptx})
    run_per_arch(compile_arch, virtual_archs)
    if request.phase != "fatbin":
        archs = virtual_archs if request.phase == "ptx" else list(request.cubins)
        return (
            work_directory / f"{require_single_arch(archs, request.phase)}.{request.phase}"
        ).read_bytes()
    images = [f"--image3=kind=elf,sm={arch},file={arch}.cubin" for arch in sorted(request.cubins)]
    images += [f"--image3=kind=ptx,sm={arch},file={arch}.ptx" for arch in sorted(request.ptx)]
    ptxas_arguments = ["-64", "--create=all.fatbin", *request.fatbinary_options, *images]
    run_program(cuda_home / "bin/fatbinary", ptxas_arguments, work_directory)
    return (work_directory / "all.fatbin").read_bytes()
