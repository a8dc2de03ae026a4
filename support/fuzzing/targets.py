"""Fuzz targets. A target raises only if it has found a bug."""

import re
from collections.abc import Callable
from compression import zstd
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from cudagate.binary.fatbin.payloads import KernelReader
from cudagate.binary.reader import read_source, read_stream
from cudagate.binary.records import BinaryFormat
from cudagate.binary.source import LimitError, MemorySource, Stream
from cudagate.commands.common.machines import find_machines
from cudagate.cuda.arch import Arch, parse_arch_list
from cudagate.cuda.version import Version
from cudagate.emulator.compiler import INSTRUMENTED_CHECKS, generate_llvm
from cudagate.emulator.errors import InvalidPtxError, UnsupportedPtxError
from cudagate.emulator.ptx.module import PtxModule
from cudagate.lockfiles.format_detection import read_lock
from cudagate.lockfiles.model import InstallOptions
from cudagate.repositories import analysis_cache
from cudagate.util.errors import CudagateError, UsageError
from support.fuzzing.text_seeds import ARTIFACT_SHA256


def make_binary_target(kind: BinaryFormat) -> Callable[[bytes], None]:
    def fuzz_binary(data: bytes) -> None:
        """Parse `data` from memory, and as a stream in chunks that split every structure."""
        chunk_size = max(7, len(data) // 50)
        stream = Stream(
            data[offset : offset + chunk_size] for offset in range(0, len(data), chunk_size)
        )
        with suppress(LimitError):
            memory_binary = read_source("input", kind, MemorySource(data), KernelReader(None))
            stream_binary = read_stream("input", kind, stream, len(data), KernelReader(None))
            assert (
                memory_binary.faults
                or stream_binary.faults
                or memory_binary.fatbins == stream_binary.fatbins
            )
            for fatbin in (
                memory_binary.fatbins + memory_binary.relocatable + memory_binary.embedded
            ):
                assert 0 <= fatbin.offset <= len(data)
                assert all(Arch.parse(image.arch.sm) == image.arch for image in fatbin.images)
                assert (fatbin.unregistered or set()) <= (fatbin.kernels or set())
                for image in fatbin.images:
                    assert image.silent_kernels <= image.hollow_kernels <= (image.kernels or set())
            if host := memory_binary.host or memory_binary.windows:
                for symbol in host.imports:
                    host.exports.provides_symbol(symbol.name, symbol.version)

    return fuzz_binary


def fuzz_arch_list(data: bytes) -> None:
    with suppress(UsageError):
        parse_arch_list(data.decode(errors="surrogateescape"))


def fuzz_ptx_translation(data: bytes) -> None:
    with suppress(InvalidPtxError, UnsupportedPtxError):
        module = PtxModule(data.decode("latin-1"))
        for name in sorted(module.kernel_names):
            generate_llvm(module, name, INSTRUMENTED_CHECKS, portable=True)


def fuzz_lock_file(data: bytes) -> None:
    """Fuzz all lock file formats. For poetry.lock, the index lookup is mocked."""
    with TemporaryDirectory() as directory, suppress(CudagateError):
        (file := Path(directory, "lock")).write_bytes(data)
        # Skip the -r and -c options, which include other files.
        if not re.search(rb"-[rc]|--(req|con)", data.replace(b"\0", b"")):
            with mock.patch(
                "cudagate.lockfiles.poetry_lock._resolve_index_urls", lambda packages, _: packages
            ):
                read_lock(
                    file,
                    InstallOptions(
                        glibc=Version.from_parts(2, 28), python=Version.from_parts(3, 12)
                    ),
                )


def fuzz_published_analysis(data: bytes) -> None:
    """Fuzz the JSON in an analysis cache entry. The zstd checksum catches other corruption."""
    if analysis := analysis_cache.deserialize_analysis(zstd.compress(data), ARTIFACT_SHA256):
        assert analysis_cache.deserialize_analysis(
            analysis_cache.serialize_analysis(analysis), ARTIFACT_SHA256
        )


def fuzz_fleet(data: bytes) -> None:
    with TemporaryDirectory() as directory, suppress(UsageError):
        (file := Path(directory, "fleet.csv")).write_bytes(data)
        assert all(machine.gpus and machine.driver for machine in find_machines(str(file)))


TARGETS: dict[str, Callable[[bytes], None]] = {
    "fatbin": make_binary_target(BinaryFormat.FATBIN),
    "cubin": make_binary_target(BinaryFormat.CUBIN),
    "ptx": make_binary_target(BinaryFormat.PTX),
    "elf": make_binary_target(BinaryFormat.ELF),
    "ar": make_binary_target(BinaryFormat.ARCHIVE),
    "pe": make_binary_target(BinaryFormat.PE),
    "ptx-program": fuzz_ptx_translation,
    "arch-list": fuzz_arch_list,
    "lock-file": fuzz_lock_file,
    "facts": fuzz_published_analysis,
    "fleet": fuzz_fleet,
}
