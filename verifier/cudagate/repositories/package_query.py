"""Parses the PACKAGE argument and conda match specs."""

import re
from dataclasses import dataclass
from functools import cache

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
lazy from rattler import BuildString, MatchSpec, PackageRecord
lazy from rattler.exceptions import InvalidMatchSpecError

from cudagate.packages.metadata import PackageFormat
from cudagate.repositories.candidates import PublishedBuild
from cudagate.util.errors import UsageError

_QUERY = r"(\w[\w.-]*)\s*(?:\[([\w., -]*)\])?\s*([=<>!~ ][ \w.*+,|=<>!~-]*)?"
_FIX = "write a name, or a name with versions: gate-ops, 'gate-ops=0.1', 'gate-ops>=0.1,<2'"


@dataclass(frozen=True)
class PackageQuery:
    name: str
    versions: str = ""
    extras: tuple[str, ...] = ()

    @classmethod
    def from_string(cls, text: str) -> PackageQuery:
        match = re.fullmatch(_QUERY, text.strip(), re.ASCII)
        if not match:
            raise UsageError(f"{text!r} is not a package", _FIX)
        extras = tuple(map(canonicalize_name, re.findall(r"[\w.-]+", match[2] or "")))
        return cls(match[1].lower(), (match[3] or "").strip(), extras)

    def to_requirement(self, format: PackageFormat) -> str:
        """Return the query in the requirement syntax of the installer for `format`."""
        if format == "wheel":
            return f"{self.name_with_extras}{self._parse_specifier()}"
        if self.extras:
            raise UsageError(f"{self} has extras, and conda packages have none", "use --index-url")
        return str(self)

    @property
    def name_with_extras(self) -> str:
        return f"{self.name}[{','.join(self.extras)}]" if self.extras else self.name

    def matches_name(self, name: str) -> bool:
        return canonicalize_name(name) == canonicalize_name(self.name)

    def matches_version(self, build: PublishedBuild) -> bool:
        if not self.versions:
            return True
        if build.format == "wheel":
            return self._parse_specifier().contains(build.version, prereleases=True)
        try:
            spec = MatchSpec(f"{build.name} {self.versions}")
        except InvalidMatchSpecError:
            raise UsageError(f"{self.versions!r} is not a range of versions", _FIX) from None
        record = PackageRecord(
            build.name,
            build.version,
            BuildString.new_unchecked(build.build),
            build.build_number,
            build.subdir,
        )
        return spec.matches(record)

    def _parse_specifier(self) -> SpecifierSet:
        try:
            return SpecifierSet(re.sub(r"^=([0-9.]+?)(\.?\*)?$", r"==\1.*", self.versions))
        except InvalidSpecifier:
            raise UsageError(f"{self.versions!r} is not a range of versions", _FIX) from None

    def __str__(self) -> str:
        separator = " " * self.versions[:1].isalnum()
        return f"{self.name_with_extras}{separator}{self.versions}"


_BARE_VERSION = re.compile(r"[\w.:/-]+ +\d[\w.]*(?<!\.)")
_BRACKETED_CHANNEL = re.compile(r"""\bchannel\s*=\s*["']?([^"',\]\s]+)["']?\s*,?""")
_SUBDIR = re.compile(r"/(noarch|(linux|osx|win)-\w+)/?$")
# Conda packages whose name belongs to another project on PyPI, or to none.
_PIP_NAMES = {
    "pytorch": "torch",
    "opencv": "opencv-python-headless",
    "py-opencv": "opencv-python-headless",
    "matplotlib-base": "matplotlib",
    "msgpack-python": "msgpack",
    "pytables": "tables",
}


@cache
def get_spec_name(spec: str) -> str:
    """Return the package name in `spec`.

    A malformed spec is returned unchanged, so that the solver reports the error.
    """
    try:
        return MatchSpec(spec).name.normalized
    except InvalidMatchSpecError:
        return spec


def add_version_wildcard(spec: str) -> str:
    """Rewrite `numpy 1.16` as `numpy 1.16.*`, as conda-build does; rattler would read 1.16.0."""
    return f"{spec}.*" if _BARE_VERSION.fullmatch(spec) else spec


def convert_to_pip_requirement(spec: str) -> str | None:
    """Convert a conda spec. Return None for one with a channel, a build or other conda syntax."""
    if not (match := re.fullmatch(r"(\w[\w.-]*)\s*([\w.*+,=<>!~ ]*)", spec.strip())):
        return None
    versions = re.sub(r"(^|,) *=?(\d[\w.]*?)(\.?\*)? *(?=,|$)", r"\1==\2.*", match[2])
    name = _PIP_NAMES.get(match[1], match[1])
    try:
        requirement = Requirement(f"{name} {versions.removeprefix('*')}")
    except InvalidRequirement:
        return None
    return None if name == "python" else str(requirement)


def split_channel(spec: str) -> tuple[str, str]:
    """Split `spec` into its channel, without a subdir, and the rest of the spec."""
    channel, _, remainder = spec.rpartition("::")
    if match := _BRACKETED_CHANNEL.search(remainder):
        channel, remainder = match[1], remainder[: match.start()] + remainder[match.end() :]
        remainder = re.sub(r"\[\s*\]", "", re.sub(r",\s*\]", "]", remainder))
    return _SUBDIR.sub("", channel.strip()), remainder
