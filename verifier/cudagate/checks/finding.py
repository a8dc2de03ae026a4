"""The definition of a check, and its findings. Each rule module defines their text."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from cudagate.analysis.target import Machine
from cudagate.binary.records import Binary
from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version


class Severity(StrEnum):
    ERROR = "error"  # a declared or labelled use will fail
    WARNING = "warning"  # a use may fail, or is slow
    NOTE = "note"

    @property
    def rank(self) -> int:
        """The sort key, which is 0 for the most severe level."""
        return list(Severity).index(self)


class FindingText(NamedTuple):
    message: str
    symptom: str
    fix: str


@dataclass(frozen=True)
class Problem:
    """A finding code and the values for its message. See `messages.define_problem`."""

    code: str
    fields: Mapping[str, Any] = field(hash=False)
    render_text: Callable[[Finding], FindingText] = field(compare=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class Installer:
    """The installation details needed to suggest a fix to a user who cannot rebuild the package."""

    machine: Machine
    package: str  # empty for files that no package owns
    version: str = ""
    python: Version | None = None
    launcher: str | None = None  # the environment's bin/python
    has_pip: bool = True
    made_by_uv: bool = False
    channel: str | None = None  # None for a wheel
    conda_prefix: str | None = None
    is_planned: bool = False  # nothing is installed yet, so a fix changes the requirements
    fleet: tuple[Machine, ...] = ()  # a replacement build must support all of these


@dataclass(frozen=True, kw_only=True)
class Finding:
    check: str
    code: str  # identifies the kind of problem within the check
    severity: Severity
    binary: str | None = None  # the member path
    archs: tuple[Arch, ...] = ()
    kernels: tuple[str, ...] = ()  # mangled names; see `demangle`
    fields: Mapping[str, Any] = field(default_factory=dict, hash=False)
    optional: bool = False  # the package runs, except for this part
    installer: Installer | None = None  # None if the report is for a maintainer
    render_text: Callable[[Finding], FindingText] = field(compare=False, repr=False)

    @property
    def message(self) -> str:
        """The description of the problem, with the affected binary, kernels and GPUs."""
        return self._rendered_text.message

    @property
    def symptom(self) -> str:
        """The failure that users would observe."""
        return self._rendered_text.symptom

    @property
    def fix(self) -> str:
        return self._rendered_text.fix

    @cached_property
    def _rendered_text(self) -> FindingText:
        return self.render_text(self)


@dataclass(frozen=True, kw_only=True)
class NotChecked:
    """A check, or a part of one, that did not run."""

    check: str
    reason: str
    binary: str | None = None
    entirely: bool = False


@dataclass(frozen=True)
class InconclusiveReason:
    """A reason why the package cannot pass although no error was found."""

    problem: str


CheckOutput = Iterator[Finding | NotChecked | InconclusiveReason]


@dataclass(frozen=True)
class Check:
    name: str
    # Codes of metadata errors that affect only other machines. An installer sees them as notes.
    packaging_codes: tuple[str, ...] = ()
    installed_only: bool = False  # the check requires an installation

    def create_finding(
        self,
        severity: Severity,
        problem: Problem,
        binary: Binary | str | None = None,
        /,
        **fields: Any,
    ) -> Finding:
        """Create a finding of this check.

        `archs`, `kernels` and `optional` become attributes. Other `fields` are added to those
        of `problem`.
        """
        return Finding(
            check=self.name,
            code=problem.code,
            severity=severity,
            binary=binary.path if isinstance(binary, Binary) else binary,
            archs=tuple(sorted(fields.pop("archs", ()))),
            kernels=tuple(sorted(fields.pop("kernels", ()))),
            optional=fields.pop("optional", False),
            fields={**problem.fields, **fields},
            render_text=problem.render_text,
        )

    def error(
        self, problem: Problem, binary: Binary | str | None = None, /, **fields: Any
    ) -> Finding:
        return self.create_finding(Severity.ERROR, problem, binary, **fields)

    def warning(
        self, problem: Problem, binary: Binary | str | None = None, /, **fields: Any
    ) -> Finding:
        return self.create_finding(Severity.WARNING, problem, binary, **fields)

    def note(
        self, problem: Problem, binary: Binary | str | None = None, /, **fields: Any
    ) -> Finding:
        return self.create_finding(Severity.NOTE, problem, binary, **fields)

    def skip_all(self, reason: str) -> NotChecked:
        """Return a record that the entire check could not run."""
        return NotChecked(check=self.name, reason=reason, entirely=True)

    def skip_part(self, binary: Binary | str | None, reason: str) -> NotChecked:
        """Return a record that a part of the check could not run."""
        path = binary.path if isinstance(binary, Binary) else binary
        return NotChecked(check=self.name, reason=reason, binary=path)


def get_severity(is_error: bool) -> Severity:
    return Severity.ERROR if is_error else Severity.WARNING
