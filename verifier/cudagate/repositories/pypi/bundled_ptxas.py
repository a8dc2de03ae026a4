"""Reads the CUDA release of the ptxas in a Triton wheel with range requests."""

import posixpath

from cudagate.binary.elf.constants import find_ptxas_release
from cudagate.binary.source import FormatError, LimitError, MemorySource
from cudagate.cuda.libraries import is_ptxas_name
from cudagate.cuda.version import Version
from cudagate.packages.archives.members import ArchiveMember, list_zip_members
from cudagate.repositories.candidates import Candidate
from cudagate.repositories.package_reader import BuildReader, open_remote_file
from cudagate.util import http
from cudagate.util.cache import RecordCache

_RELEASE_CACHE = RecordCache("ptxas-releases", list[Version], revision=1)
_CHUNK_OVERLAP = 256  # longer than the version banner


def read_triton_ptxas_releases(wheel: Candidate, reader: BuildReader) -> list[Version]:
    """Return the release of each ptxas in `wheel`, or [] if it is not Triton or any is unknown.

    Triton has no kernels but those that its ptxas compiles. A wheel that was analyzed gives [].
    """
    if "triton" not in wheel.build.name or reader.is_cached(wheel.build):
        return []
    key = f"wheel {wheel.build.sha256}"
    if (releases := _RELEASE_CACHE.get(key)) is not None:
        return releases
    if not (remote_file := open_remote_file(*wheel)):
        return []
    try:
        results = [
            _read_release(member)
            for member in list_zip_members(remote_file)
            if member.path.startswith("triton/") and is_ptxas_name(posixpath.basename(member.path))
        ]
    except FormatError, LimitError, http.RangeRequestError:
        return []
    releases = [result[0] for result in results] if all(results) else []
    _RELEASE_CACHE.put(key, releases)
    return releases


def _read_release(ptxas: ArchiveMember) -> list[Version]:
    """Read `ptxas` up to its version banner. Many wheels have the same file."""
    key = f"member {ptxas.size} {ptxas.crc}"
    if releases := _RELEASE_CACHE.get(key):
        return releases
    tail = b""
    for chunk in ptxas.chunks():
        data = tail + chunk
        # The end of `data` may cut a version short.
        if find_ptxas_release([MemorySource(data[: -_CHUNK_OVERLAP // 2])]) and (
            release := find_ptxas_release([MemorySource(data)])
        ):
            _RELEASE_CACHE.put(key, [release.release])
            return [release.release]
        tail = data[-_CHUNK_OVERLAP:]
    return []
