"""The target interpreter for wheel selection: its supported tags and environment markers."""

import platform
from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from functools import cached_property
from string import digits

from packaging.markers import Marker, UndefinedComparison, UndefinedEnvironmentName
from packaging.specifiers import SpecifierSet
from packaging.tags import Tag

from cudagate.cuda.version import Version
from cudagate.packages.compatibility import get_supported_tags
from cudagate.packages.wheel_variants import VariantTarget
from cudagate.repositories.candidates import PublishedBuild

# The default is RHEL 9's version, the oldest that most new wheels still support.
DEFAULT_GLIBC = Version.from_parts(2, 34)
_LEGACY_MANYLINUX_TAGS = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


@dataclass(frozen=True)
class WheelHost:
    python: Version
    glibc: Version = DEFAULT_GLIBC
    processor: str = field(default_factory=platform.machine)
    use_pip_order: bool = False  # pip prefers linux_* to manylinux tags; uv does not
    variant_target: VariantTarget | None = None  # None: the installer selects no wheel variant

    @property
    def full_version(self) -> str:
        """The three-part version. 3.12 means its latest patch release, and becomes 3.12.99."""
        return ".".join(map(str, (*self.python.parts, 99)[:3]))

    def satisfies_python(self, requires_python: str) -> bool:
        """Return whether this Python satisfies `requires_python`.

        Raises ValueError if `requires_python` is malformed.
        """
        return SpecifierSet(requires_python).contains(self.full_version)

    def evaluate_marker(self, marker: str | None, **overrides: str | Set[str]) -> bool:
        """Return whether `marker` is true for this interpreter. Raises ValueError if malformed."""
        try:
            return not marker or Marker(marker).evaluate(
                {**self._marker_environment, **overrides}, "lock_file"
            )
        except UndefinedComparison, UndefinedEnvironmentName, KeyError, RecursionError:
            raise ValueError(f"the marker {str(marker)[:200]!r} cannot be evaluated") from None

    def select_best_wheel(self, wheels: Iterable[PublishedBuild]) -> PublishedBuild | None:
        """Return the wheel that an installer would select among the `wheels` of one release."""
        ranks = self._tag_ranks
        selectable_wheels = (
            wheel for wheel in wheels if wheel.variant_priority or not wheel.variant_label
        )
        return max(
            (wheel for wheel in selectable_wheels if any(tag in ranks for tag in wheel.tags)),
            key=lambda wheel: (
                wheel.variant_priority,
                -min(ranks[tag] for tag in wheel.tags if tag in ranks),
                wheel.build_number,
                wheel.build.lstrip(digits),
            ),
            default=None,
        )

    @cached_property
    def _tag_ranks(self) -> dict[Tag, int]:
        platform_names = [
            name
            for minor in range(self.glibc.minor, 4, -1)
            for name in (f"manylinux_2_{minor}", _LEGACY_MANYLINUX_TAGS.get(minor))
            if name
        ]
        platform_names.insert(0 if self.use_pip_order else len(platform_names), "linux")
        tags = get_supported_tags(
            self.python, [f"{name}_{self.processor}" for name in platform_names]
        )
        return {tag: rank for rank, tag in enumerate(dict.fromkeys(tags))}

    @cached_property
    def _marker_environment(self) -> dict[str, str]:
        return {
            "implementation_name": "cpython",
            "implementation_version": self.full_version,
            "os_name": "posix",
            "platform_machine": self.processor,
            "platform_python_implementation": "CPython",
            "platform_system": "Linux",
            "python_full_version": self.full_version,
            "python_version": str(self.python.release),
            "sys_platform": "linux",
            "extra": "",
        }

    def __str__(self) -> str:
        return f"Python {self.python} on {self.processor} Linux with glibc {self.glibc}"
