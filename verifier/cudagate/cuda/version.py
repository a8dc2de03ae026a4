"""Dotted versions, compared by component: 3.10 is not 3.1, and 570.124.06 exceeds 570.26."""

import re
from typing import Final

from cudagate.util.serialization import Scalar

_VERSION_PATTERN = re.compile(r"[0-9]{1,9}(\.[0-9]{1,9}){0,5}")


class Version(Scalar):
    """A version that compares by number, so 9.2 equals 9.2.0, and prints as it was written."""

    __slots__ = ("parts", "text")
    PATTERN = f"^{_VERSION_PATTERN.pattern}$"

    def __init__(self, key: tuple[int, ...], parts: tuple[int, ...], text: str) -> None:
        self._key = key
        self.parts: Final = parts
        self.text: Final = text

    @classmethod
    def parse(cls, text: str) -> Version:
        """Parse `text`. Raise ValueError unless it consists of dot-separated numbers."""
        text = text.strip()
        if not _VERSION_PATTERN.fullmatch(text):
            raise ValueError(f"{text!r} is not a version such as 10.2")
        key = parts = tuple(int(part) for part in text.split("."))
        while key and key[-1] == 0:
            key = key[:-1]
        return cls(key, parts, text)

    @classmethod
    def from_parts(cls, *parts: int) -> Version:
        return cls.parse(".".join(map(str, parts)))

    @classmethod
    def from_compact(cls, number: int) -> Version:
        """Parse `number` as a CUDA version whose last digit is the minor: 102 is 10.2."""
        return cls.from_parts(*divmod(number, 10))

    @property
    def major(self) -> int:
        return self.parts[0]

    @property
    def minor(self) -> int:
        return self.parts[1] if len(self.parts) > 1 else 0

    @property
    def release(self) -> Version:
        """The version truncated to major and minor."""
        return Version.from_parts(self.major, self.minor)

    @property
    def compact(self) -> str:
        """The version in build string format: 102 for 10.2."""
        return f"{self.major}{self.minor}"

    def starts_with(self, prefix: Version) -> bool:
        """Return whether `prefix` matches this version: 7 and 7.6 both match 7.6.5."""
        padded_parts = self.parts + (0,) * len(prefix.parts)
        return padded_parts[: len(prefix.parts)] == prefix.parts

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Version(text={self.text!r})"
