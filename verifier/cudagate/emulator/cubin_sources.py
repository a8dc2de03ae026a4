"""The PTX from which a cubin was compiled at run time, stored by the digest of the cubin.

Programs keep such cubins in their own disk caches, so the store is shared by all runs and by all
versions of cudagate. native/compilers/ sends the inputs and the output of each compilation.
"""

from pathlib import Path
lazy from compression import zstd

from cudagate.emulator.records import compute_digest
from cudagate.util.cache import compress_with_checksum, get_cache_directory
from cudagate.util.capture_files import CAPTURE_FIX
from cudagate.util.files import write_atomically


def store_cubin_source(cubin: bytes, ptx: bytes) -> None:
    write_atomically(_get_source_path(cubin), compress_with_checksum(ptx))


def load_cubin_source(cubin: bytes) -> bytes | None:
    """Return the PTX that was last compiled to `cubin`; None if it is unknown."""
    try:
        return zstd.decompress(_get_source_path(cubin).read_bytes())
    except FileNotFoundError, zstd.ZstdError:
        return None


def store_missing_source_reason(cubin: bytes, reason: str) -> None:
    write_atomically(_get_source_path(cubin).with_suffix(".error"), reason)


def explain_missing_source(cubin: bytes) -> str:
    try:
        return _get_source_path(cubin).with_suffix(".error").read_text()
    except FileNotFoundError:
        return (
            "if the program compiles this cubin at run time, delete it from the program's disk "
            f"cache, so that it is compiled under the emulator; if a build does, {CAPTURE_FIX}"
        )


def _get_source_path(cubin: bytes) -> Path:
    return get_cache_directory("cubin_sources") / f"{compute_digest(cubin)}.ptx.zst"
