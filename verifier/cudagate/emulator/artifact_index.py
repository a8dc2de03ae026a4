"""Tells the driver library which fatbins belong to the artifact under test.

The index has a record for each fatbin, named after its digest. The library copies its `binary`,
`fatbin_number` and `fatbin_count` into trace events. For a cubin whose source PTX the build saved,
`ptx_digest:INDEX` and `ptx_version:INDEX` make the library run that PTX.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from cudagate.binary.records import Fatbin, ImageKind
from cudagate.emulator.cubin_verification import CubinVerification, InstalledFatbin
from cudagate.emulator.kernel_cache import KernelCache
from cudagate.emulator.module_records import get_ptx_version
from cudagate.emulator.records import compute_digest, encode_record


@dataclass(frozen=True, slots=True)
class ArtifactImage:
    installed: InstalledFatbin
    content: bytes
    digest: str
    saved_ptx: dict[int, bytes]  # by the index of its cubin


def iter_artifact_images(verification: CubinVerification) -> Iterator[ArtifactImage]:
    """Yield each distinct fatbin, starting with those of the smallest binary."""
    digests = set()
    for installed in sorted(verification.fatbins, key=lambda fatbin: fatbin.path.stat().st_size):
        content, images = installed.read_content(), installed.fatbin.images
        if len(images) == 1 and images[0].kind is ImageKind.PTX and content.isascii():
            content = content.partition(b"\0")[0]  # bare PTX is loaded as a C string
        if (digest := compute_digest(content)) not in digests:
            digests.add(digest)
            saved_ptx = {
                index: ptx
                for index in range(len(images))
                if (ptx := verification.saved_ptx.get(installed.get_cubin_key(index)))
            }
            yield ArtifactImage(installed, content, digest, saved_ptx)


def write_artifact_index(verification: CubinVerification, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for image in iter_artifact_images(verification):
        installed = image.installed
        fields: dict[str, object] = {
            "binary": installed.binary,
            "fatbin_number": installed.number,
            "fatbin_count": installed.count,
        }
        fields |= get_saved_ptx_fields(installed.fatbin, image.saved_ptx)
        (directory / image.digest).write_bytes(encode_record(fields))


def get_saved_ptx_fields(fatbin: Fatbin, saved_ptx: Mapping[int, bytes]) -> dict[str, object]:
    """Store `saved_ptx`, which is keyed by image index, and return the fields that refer to it."""
    fields: dict[str, object] = {}
    for index, ptx in saved_ptx.items():
        fields[f"ptx_digest:{index}"] = KernelCache.open_default().store_ptx(ptx)
        fields[f"ptx_version:{index}"] = get_ptx_version(ptx, fatbin.images[index])
    return fields
