"""The mask of enabled checks that the driver library reads: each kind has the bit of its index."""

from collections.abc import Collection

from cudagate.util.policy import ALL_CHECKS, CheckKind

__all__ = ["ALL_CHECKS", "CheckKind", "decode_checks", "encode_checks"]


def encode_checks(checks: Collection[CheckKind]) -> int:
    return sum(1 << bit for bit, kind in enumerate(CheckKind) if kind in checks)


def decode_checks(mask: int) -> frozenset[CheckKind]:
    return frozenset(kind for bit, kind in enumerate(CheckKind) if mask >> bit & 1)
