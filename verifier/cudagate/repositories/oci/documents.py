"""The JSON documents of the OCI image specification, and the digests that link them."""

import hashlib
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from cudagate.binary.source import FormatError, MiB, check_limit
from cudagate.util.errors import UsageError

MAX_DOCUMENT_SIZE = 16 * MiB
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class ImagePlatform(msgspec.Struct, frozen=True):
    os: str = ""
    architecture: str = ""

    @classmethod
    def parse(cls, text: str) -> ImagePlatform:
        if not (match := re.fullmatch(r"(?:linux/)?(\w+)(?:/v[0-9.]+)?", text)):
            raise UsageError(f"--platform {text} is not a Linux platform", "pass linux/arm64")
        return cls("linux", _ARCHITECTURES.get(match[1], match[1]))

    @classmethod
    def get_default(cls) -> ImagePlatform:
        return cls.parse(platform.machine())

    @property
    def cpu(self) -> str:
        """The architecture as `uname -m` prints it."""
        cpus = {architecture: cpu for cpu, architecture in _ARCHITECTURES.items()}
        return cpus.get(self.architecture, self.architecture)

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"


class Descriptor(msgspec.Struct, rename="camel"):
    digest: str
    size: int
    media_type: str = ""
    platform: ImagePlatform | None = None
    annotations: dict[str, str] | None = None


class ImageManifest(msgspec.Struct, rename="camel"):
    """An image manifest, which has `config`, or an index, which has `manifests`."""

    schema_version: int = 0
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None
    manifests: list[Descriptor] | None = None


class SavedImage(msgspec.Struct, rename="pascal"):
    """An entry of the manifest.json that `docker save` writes. It refers to archive members."""

    config: str
    layers: list[str] | None = None
    repo_tags: list[str] | None = None


class ProcessConfig(msgspec.Struct, rename="pascal"):
    env: list[str] | None = None
    entrypoint: list[str] | None = None
    cmd: list[str] | None = None
    working_dir: str | None = None
    user: str | None = None


class RootFileSystem(msgspec.Struct):
    diff_ids: list[str] | None = None  # the digest of each uncompressed layer


class ImageConfig(msgspec.Struct):
    os: str
    architecture: str
    rootfs: RootFileSystem
    config: ProcessConfig | None = None


@dataclass(frozen=True)
class Blob:
    path: str  # relative to the image layout
    digest: str | None = None  # None in an archive of Docker 24 or older
    size: int | None = None

    @classmethod
    def from_descriptor(cls, descriptor: Descriptor) -> Blob:
        digest = validate_digest(descriptor.digest)
        return cls(f"blobs/{digest.replace(':', '/')}", digest, descriptor.size)

    def __str__(self) -> str:
        return self.digest or self.path


def validate_digest(digest: str) -> str:
    if not _DIGEST.fullmatch(digest):
        raise FormatError(f"{digest[:150]!r} is not a sha256 or sha512 digest")
    return digest


def verify_chunks(
    chunks: Iterator[bytes], subject: str, digest: str | None, size: int | None = None
) -> Iterator[bytes]:
    """Yield `chunks`, and raise FormatError after them unless they match `digest` and `size`."""
    algorithm = (digest or "sha256").partition(":")[0]
    hasher, actual_size = hashlib.new(algorithm), 0
    for chunk in chunks:
        hasher.update(chunk)
        actual_size += len(chunk)
        if size is not None and actual_size > size:
            raise FormatError(f"{subject} has more than the expected {size:,} bytes")
        yield chunk
    if size is not None and actual_size != size:
        raise FormatError(f"{subject} has {actual_size:,} bytes, expected {size:,}")
    if digest and (actual_digest := f"{algorithm}:{hasher.hexdigest()}") != digest:
        raise FormatError(f"{subject} has the digest {actual_digest}, expected {digest}")


def join_document(chunks: Iterator[bytes]) -> bytes:
    content = bytearray()
    for chunk in chunks:
        content += chunk
        check_limit(len(content), MAX_DOCUMENT_SIZE, "a manifest or config")
    return bytes(content)


def parse_document[T](content: bytes, document_type: type[T], subject: str) -> T:
    try:
        return msgspec.json.decode(content, type=document_type)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{subject} is invalid: {error}") from None
