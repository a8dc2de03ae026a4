"""Records the inputs of ptxas, nvlink and the host linker when each of them exits."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from cudagate.binary.device_code.images import read_cubin
from cudagate.binary.fatbin.extract import extract_images
from cudagate.binary.reader import read_binary
from cudagate.binary.records import Image, ImageKind
from cudagate.binary.source import FormatError, MemorySource
from cudagate.builder.capture.command_lines import expand_response_files, find_library, split_option
from cudagate.builder.capture.store import CaptureStore
from cudagate.builder.capture.tracer import ExitHandler, Invocation, TracedProcess
from cudagate.builder.capture.twin_linking import record_twin
from cudagate.builder.programs.cached_nvcc import parse_compilation
from cudagate.builder.programs.versions import get_nvidia_tool_version
from cudagate.cuda.arch import Arch, select_cubin
from cudagate.cuda.version import Version
from cudagate.packages.device_code import CubinSource, hash_content
from cudagate.repositories.conda.ptxas import cache_assembler, get_or_assemble_cubin

_LINKER_NAME = re.compile(r"(.*-)?(ld(\.(bfd|gold|lld|mold))?|mold)(-\d+)?")
_OUTPUT_OPTIONS = ("-o", "--output-file", "--output")
_PARTIAL_LINK_OPTIONS = {"-r", "--relocatable", "-Ur"}
_RELOCATABLE_OPTIONS = {"-c", "--compile-only"}  # of ptxas
_DEVICE_FILE_OPTIONS = {"-cubin", "--cubin", "-fatbin", "--fatbin"}
# The programs with which CMake and Meson probe a compiler.
_PROBE_PATH = re.compile(r"/CMakeFiles/(.*/CompilerId\w+|CMakeScratch|CMakeTmp)/|/meson-private/")
# Code generation does not depend on nvlink's other options, which name host files and tools.
_DEVICE_LINK_FLAGS = {"-g", "--debug", "-preserve-relocs", "--preserve-relocs"}


class BuildRecorder:
    """Selects the exit handler of each process of a build.

    `on_output` gets each linked binary and each .cubin or .fatbin file, while it exists.
    """

    def __init__(
        self, store: CaptureStore, on_output: Callable[[Path], None] = lambda path: None
    ) -> None:
        self.has_assembled = False  # whether a run of ptxas was recorded
        self._store = store
        self._on_output = on_output
        self._cache_tool = functools.cache(_cache_tool)
        self._recompiled_hashes: set[str] = set()

    def select_handler(self, executable: Path, argv: Sequence[str]) -> ExitHandler | None:
        if executable.name == "ptxas":
            return self._record_assembly
        if executable.name == "nvlink":
            return self._record_device_link
        if executable.name == "nvcc":
            return self._record_device_file if _DEVICE_FILE_OPTIONS.intersection(argv) else None
        if argv and _LINKER_NAME.fullmatch(argv[0].rpartition("/")[2]):
            return self._record_host_link
        return None if _find_nvcc_argument(argv) is None else self._record_launcher_output

    def _record_assembly(self, ptxas: Invocation, process: TracedProcess) -> None:
        output, arguments = _parse_output(ptxas)
        inputs = [argument for argument in arguments if argument.endswith(".ptx")]
        if not output or len(inputs) != 1 or not (ptxas.directory / inputs[0]).is_file():
            return
        ptx, cubin = (ptxas.directory / inputs[0]).read_bytes().rstrip(b"\0"), output.read_bytes()
        options = tuple(argument for argument in arguments if argument not in inputs)
        with suppress(FormatError):  # no cubin, as with --compile-as-tools-patch
            name = f"{read_cubin(MemorySource(cubin)).arch.sm}/{hash_content(ptx)[:16]}.ptx"
            version = self._cache_tool(ptxas.executable, "ptxas")
            self._store.add_member(name, ptx)
            self._store.add_cubin(cubin, CubinSource(name, options, ptxas=version))
            self.has_assembled = True
            if version:
                get_or_assemble_cubin(version, ptx, options, lambda: cubin)

    def _record_device_link(self, nvlink: Invocation, process: TracedProcess) -> None:
        output, arguments = _parse_output(nvlink)
        if not output:
            return
        with suppress(FormatError):
            arch = read_cubin(MemorySource(cubin := output.read_bytes())).arch
            sources = [
                source
                for path in _list_device_link_inputs(arguments, nvlink.directory)
                for image, input_cubin in _iter_cubins(path, arch)
                if (source := self._store.find_cubin(image, input_cubin))
                if _RELOCATABLE_OPTIONS.intersection(source.options)
            ]
            archs, _ = split_option(arguments, "-arch", "--arch")
            options = (
                f"--arch={archs[-1] if archs else arch.sm}",
                *(argument for argument in arguments if argument in _DEVICE_LINK_FLAGS),
            )
            version = self._cache_tool(nvlink.executable, "nvlink")
            self._store.add_cubin(cubin, CubinSource("", options, tuple(sources), version))

    def _record_host_link(self, linker: Invocation, process: TracedProcess) -> None:
        output, arguments = _parse_output(linker, default_name="a.out")
        if (
            output
            and not _PROBE_PATH.search(str(output))
            and _PARTIAL_LINK_OPTIONS.isdisjoint(arguments)
        ):
            record_twin(linker, arguments, output, process, self._store)
            self._on_output(output)

    def _record_device_file(self, nvcc: Invocation, process: TracedProcess) -> None:
        if output := _parse_output(nvcc)[0]:
            self._on_output(output)

    def _record_launcher_output(self, launcher: Invocation, process: TracedProcess) -> None:
        """Compile again if a cache such as ccache returned cubins whose PTX is not in the store.

        The new output is discarded, so the build still gets the cached file.
        """
        nvcc, *arguments = launcher.argv[_find_nvcc_argument(launcher.argv) :]
        compilation = parse_compilation(arguments)
        if not compilation or not (output := launcher.directory / compilation.output).is_file():
            return
        missing_hashes = {
            hash_content(cubin)
            for image, cubin in _iter_cubins(output)
            if not self._store.find_cubin(image, cubin)
        }
        if missing_hashes - self._recompiled_hashes:  # launchers can be nested
            self._recompiled_hashes |= missing_hashes
            with (
                tempfile.TemporaryDirectory(prefix="cudagate-nvcc-") as directory,
                suppress(FileNotFoundError),  # the launcher ran nvcc on another host
            ):
                process.run_helper(
                    [nvcc, *compilation.options, "-o", f"{directory}/{output.name}"],
                    lambda executable, argv: (
                        self._record_assembly if executable.name == "ptxas" else None
                    ),
                    cwd=launcher.directory,
                    env={**launcher.environment, "CCACHE_DISABLE": "1"},  # `nvcc` may be ccache
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
        if _DEVICE_FILE_OPTIONS.intersection(arguments):
            self._on_output(output)


def _find_nvcc_argument(argv: Sequence[str]) -> int | None:
    names = (argument.rpartition("/")[2] for argument in argv)
    return next((index for index, name in enumerate(names) if name == "nvcc"), None)


def _parse_output(tool: Invocation, default_name: str = "") -> tuple[Path | None, list[str]]:
    """Return the regular file that `tool` wrote, if there is one, and its other arguments."""
    try:
        arguments = list(expand_response_files(tool.argv[1:], tool.directory))
    except FileNotFoundError, ValueError:  # an unclosed quotation
        return None, []
    names, arguments = split_option(arguments, *_OUTPUT_OPTIONS)
    names = names or [argument[2:] for argument in arguments if argument.startswith("-o")]
    output = tool.directory / (names[-1] if names else default_name)
    return output if output.is_file() else None, arguments


def _cache_tool(program: Path, name: str) -> Version | None:
    """Keep `program` for the verification, since a build's toolkit may be temporary."""
    if version := get_nvidia_tool_version(program):
        cache_assembler(program, version, name)
    return version


def _list_device_link_inputs(arguments: Sequence[str], directory: Path) -> list[Path]:
    names, other_arguments = split_option(arguments, "-l", "--library")
    paths = [directory / argument for argument in other_arguments if not argument.startswith("-")]
    paths += filter(None, (find_library(f"lib{name}.a", arguments, directory) for name in names))
    return list(dict.fromkeys(path.resolve() for path in paths if path.is_file()))


def _iter_cubins(path: Path, arch: Arch | None = None) -> Iterator[tuple[Image, bytes]]:
    """Yield the cubins in `path`. With `arch`, yield the one of each fatbin that links for it."""
    if not (binary := read_binary(path, kernels=False)):
        return
    with path.open("rb") as file:
        for fatbin in binary.relocatable + binary.fatbins:
            archs = {image.arch for image in fatbin.cubins}
            if arch:
                archs &= {arch if arch in archs else select_cubin(archs, arch.base_arch)}
            if not archs:
                continue
            file.seek(fatbin.offset)
            with suppress(FormatError):
                payloads = extract_images(fatbin, file.read(fatbin.size), (ImageKind.CUBIN,))
                for image, payload in zip(fatbin.images, payloads, strict=True):
                    if payload and image.arch in archs:
                        yield read_cubin(MemorySource(payload)), payload
