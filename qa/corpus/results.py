"""The result for one artifact or environment, and the totals."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import median
from textwrap import shorten

MAX_MEDIAN_WARNINGS = 2  # across valid packages


class Mismatch(StrEnum):
    FALSE_ERROR = "false error"
    MISS = "miss"
    WRONG_CAUSE = "wrong cause"
    UNCHECKED = "no verdict"
    COUNT = "wrong count"
    CLAIM = "wrong verdict for declared targets"
    LABEL = "wrong label"


@dataclass
class Outcome:
    name: str
    kind: str  # "artifact" or "environment"
    held_out: bool
    details: list[str] = field(default_factory=list)
    mismatches: list[tuple[Mismatch, str]] = field(default_factory=list)
    # Only these mismatch kinds are reported when their count is 0.
    checked_kinds: set[Mismatch] = field(default_factory=set)
    counts: Counter[str] = field(default_factory=Counter)  # items compared, by label
    warning_count: int | None = None  # from `verify`, if the artifact is valid

    def __str__(self) -> str:
        heading = f"{self.name}{' (held out)' if self.held_out else ''}"
        mismatch_lines = [
            f"{mismatch.upper()}: {shorten(detail, 300)}" for mismatch, detail in self.mismatches
        ]
        return "\n  ".join([heading, *self.details, *mismatch_lines])


def get_median_warnings(outcomes: Sequence[Outcome]) -> float | None:
    counts = [outcome.warning_count for outcome in outcomes if outcome.warning_count is not None]
    return median(counts) if counts else None


def meets_targets(outcomes: Sequence[Outcome]) -> bool:
    no_mismatch = not any(outcome.mismatches for outcome in outcomes)
    return no_mismatch and (get_median_warnings(outcomes) or 0) <= MAX_MEDIAN_WARNINGS


def format_summary(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """Yield totals, with held-out entries separate. A mismatch kind counts once per entry."""
    for held_out, kind in sorted({(outcome.held_out, outcome.kind) for outcome in outcomes}):
        group = [
            outcome for outcome in outcomes if (outcome.held_out, outcome.kind) == (held_out, kind)
        ]
        yield f"{'held-out ' if held_out else ''}{kind}s: {len(group)}"
        for label, count in sorted(
            sum((outcome.counts for outcome in group), Counter[str]()).items()
        ):
            yield f"  {label}: {count:,}"
        if (warnings := get_median_warnings(group)) is not None:
            yield f"  median warnings per valid entry: {warnings:g} (at most {MAX_MEDIAN_WARNINGS})"
        for mismatch in Mismatch:
            count = sum(mismatch in dict(outcome.mismatches) for outcome in group)
            if count or any(mismatch in outcome.checked_kinds for outcome in group):
                yield f"  with {'' if mismatch is Mismatch.UNCHECKED else 'a '}{mismatch}: {count}"
