"""The file format and the digest that the driver library shares with Python."""

import hashlib
from collections.abc import Mapping

_BLOB_HEADER_SIZE = 8


def compute_digest(content: bytes) -> str:
    """Return the digest that native/driver/digest.c computes."""
    return hashlib.blake2b(content, digest_size=16).hexdigest()


def encode_record(fields: Mapping[str, object]) -> bytes:
    """Return NUL-terminated keys and values, then an empty key, for native/driver/records.c."""
    strings = (str(part).replace("\0", "") for field in fields.items() for part in field)
    return "".join(f"{string}\0" for string in (*strings, "")).encode(errors="replace")


def decode_blobs(payload: bytes) -> list[bytes]:
    """Return the byte strings of a `blob_list` of native/compilers/cubin_sources.c."""
    blobs, offset = [], 0
    while offset < len(payload):
        start = offset + _BLOB_HEADER_SIZE
        offset = start + int.from_bytes(payload[offset:start], "little")
        blobs.append(payload[start:offset])
    return blobs
