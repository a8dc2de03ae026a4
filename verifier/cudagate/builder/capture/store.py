"""A directory of what builds compiled and linked, addressed by the content of their output.

A later build that reuses an object or a binary, incrementally or from ccache, finds it here.

cubins/SIGNATURE/DIGEST   a `CubinSource`, under both the cubin's hash and its machine code digest
twins/LINK_DIGEST         a `TwinRecord`
members/NAME              the compressed PTX or twin that a record names
"""

import os
from compression import zstd
from contextlib import suppress
from pathlib import Path

from cudagate.binary.device_code.images import read_cubin
from cudagate.binary.device_code.machine_code import MachineCode
from cudagate.binary.records import Image
from cudagate.binary.source import FormatError, MemorySource
from cudagate.packages.device_code import CubinSource, TwinRecord, hash_content
from cudagate.util.cache import get_cache_directory, walk_files
from cudagate.util.files import write_atomically
from cudagate.util.serialization import decode_json, encode_json

MAX_SIZE = 2_000_000_000
_ZSTD_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: True,
}


class CaptureStore:
    """Concurrent builds can share a store: each file is replaced atomically."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._used_paths: set[Path] = set()

    @classmethod
    def open_default(cls) -> CaptureStore:
        return cls(get_cache_directory("captures"))

    def add_member(self, name: str, content: bytes) -> None:
        self._write(
            self._directory / "members" / name, zstd.compress(content, options=_ZSTD_OPTIONS)
        )

    def read_member(self, name: str) -> bytes:
        """Raise OSError if `name` is missing or corrupt."""
        path = self._directory / "members" / name
        try:
            return zstd.decompress(path.read_bytes())
        except zstd.ZstdError as error:
            path.unlink(missing_ok=True)
            raise OSError(0, f"the file is corrupt: {error}", str(path)) from None

    def add_cubin(self, cubin: bytes, source: CubinSource) -> None:
        """Raise FormatError if `cubin` is invalid."""
        directory = self._get_signature_directory(read_cubin(MemorySource(cubin)))
        for digest in (hash_content(cubin), MachineCode.from_cubin(cubin).compute_digest()):
            self._write(directory / digest, encode_json(source))

    def has_signature(self, image: Image) -> bool:
        """Return whether a recorded cubin has the arch and the kernel names of `image`."""
        return self._get_signature_directory(image).is_dir()

    def find_cubin(self, image: Image, cubin: bytes) -> CubinSource | None:
        """Return the source of `cubin`, or else of a cubin with the same machine code."""
        directory = self._get_signature_directory(image)
        source = self._read_record(directory / hash_content(cubin), CubinSource)
        with suppress(FormatError):
            source = source or self._read_record(
                directory / MachineCode.from_cubin(cubin).compute_digest(), CubinSource
            )
        return source

    def add_twin(self, link_digest: str, record: TwinRecord) -> None:
        self._write(self._directory / "twins" / link_digest, encode_json(record))

    def find_twin(self, link_digest: str) -> TwinRecord | None:
        return self._read_record(self._directory / "twins" / link_digest, TwinRecord)

    def prune(self, max_unused_size: int = MAX_SIZE) -> None:
        """Delete files that this object did not use, oldest first, down to `max_unused_size`."""
        files = []
        for entry in walk_files(self._directory) if self._directory.is_dir() else ():
            with suppress(FileNotFoundError):
                if (path := Path(entry.path)) not in self._used_paths:
                    files.append((entry.stat().st_mtime, entry.stat().st_size, path))
        for _, size, path in sorted(files, reverse=True):
            if (max_unused_size := max_unused_size - size) < 0:
                path.unlink(missing_ok=True)
                with suppress(OSError):  # not empty
                    path.parent.rmdir()

    def _get_signature_directory(self, image: Image) -> Path:
        signature = ascii((image.arch.number, sorted(image.kernels or ())))
        return self._directory / "cubins" / hash_content(signature.encode())[:32]

    def _write(self, path: Path, content: bytes) -> None:
        write_atomically(path, content)
        self._used_paths.add(path)

    def _read_record[T: (CubinSource, TwinRecord)](
        self, path: Path, record_type: type[T]
    ) -> T | None:
        """Return None unless the record and all its members exist."""
        try:
            record: T = decode_json(path.read_bytes(), record_type)
            for used_path in (path, *(self._directory / "members" / n for n in record.members)):
                os.utime(used_path)
                self._used_paths.add(used_path)
        except FileNotFoundError, ValueError:
            return None
        return record
