"""Loads earlier releases, and selects those to retain, freeze or compare with."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote, urlsplit, urlunsplit

lazy from rattler import Version
lazy from rattler.exceptions import InvalidVersionError

from cudagate.release.ledger import LEDGER_FILE, Ledger, Release, ReleasedFile, parse_ledger
from cudagate.util import http
from cudagate.util.errors import CannotCheckError, UsageError


def merge_ledgers(*ledgers: Ledger) -> Ledger:
    """Merge `ledgers`, latest release first. A release stays published if any ledger
    marks it so.
    """
    releases = [release for ledger in ledgers for release in ledger.releases]
    releases.sort(key=lambda release: release.gated, reverse=True)
    published_keys = {_get_content_key(release) for release in releases if release.published}
    releases_by_key: dict[object, Release] = {}
    for release in releases:
        content_key = _get_content_key(release)
        releases_by_key.setdefault(
            content_key, replace(release, published=content_key in published_keys)
        )
    return Ledger(tuple(releases_by_key.values()))


def add_release(ledger: Ledger, new_release: Release) -> Ledger:
    """Return `ledger` with `new_release` added, replacing the files staged for it earlier."""
    sha256_by_path = {
        entry.path: entry.sha256
        for entry in (*ledger.published_files.values(), *new_release.artifacts)
    }
    retained_releases, content_key = [], _get_content_key(new_release)
    for old_release in ledger.releases:
        if _get_content_key(old_release) == content_key:
            new_release = replace(new_release, published=old_release.published)
        elif old_release.published:
            retained_releases.append(old_release)
        elif staged_entries := tuple(
            _iter_still_staged_files(old_release, new_release, sha256_by_path)
        ):
            retained_releases.append(_restrict_artifacts(old_release, staged_entries))
            sha256_by_path |= {entry.path: entry.sha256 for entry in staged_entries}
    return Ledger((new_release, *retained_releases))


def mark_published(ledger: Ledger) -> Ledger:
    """Return `ledger` with complete releases marked as published, and partial ones removed."""
    complete_releases = (release for release in ledger.releases if not release.partial)
    return Ledger(tuple(replace(release, published=True) for release in complete_releases))


def remove_staged_releases(ledger: Ledger, package: str) -> Ledger:
    return Ledger(
        tuple(
            release
            for release in ledger.releases
            if release.published or release.package != package
        )
    )


def remove_staged_files(ledger: Ledger, sha256s: Collection[str]) -> Ledger:
    """Return `ledger` without the staged files in `sha256s`. Their releases become partial."""
    releases = []
    for release in ledger.releases:
        retained_entries = tuple(
            entry for entry in release.artifacts if release.published or entry.sha256 not in sha256s
        )
        if retained_entries:
            releases.append(_restrict_artifacts(release, retained_entries))
    return Ledger(tuple(releases))


def _restrict_artifacts(release: Release, retained_entries: tuple[ReleasedFile, ...]) -> Release:
    return replace(
        release,
        artifacts=retained_entries,
        partial=release.partial or retained_entries != release.artifacts,
    )


def select_baselines(ledger: Ledger, new_release: Release) -> tuple[Release, ...]:
    """Return the releases that `new_release` is checked against for regressions.

    These are the last published release, staged releases, and partial releases. Without the partial
    releases, a partial run could hide a regression.
    """
    earlier_releases = [
        release for release in ledger.releases if release.package == new_release.package
    ]
    if not earlier_releases:
        return ()
    reruns = [release for release in earlier_releases if release.key == new_release.key]
    other_releases = sorted(
        (
            release
            for release in reversed(earlier_releases)
            if release.key != new_release.key and not release.partial
        ),
        key=_get_version_key,
    )
    # Compare a fix to an old series with that series, and a version below all others with the
    # lowest.
    preceding_releases = [
        release
        for release in other_releases
        if _get_version_key(release)[0] <= _get_version_key(new_release)[0]
    ]
    if not preceding_releases and all(release.partial for release in reruns):
        preceding_releases = other_releases[:1]
    published_releases = [release for release in preceding_releases if release.published]
    partial_releases = [
        release
        for release in earlier_releases
        if release.partial and _get_version_key(release)[0] <= _get_version_key(new_release)[0]
    ]
    return tuple(
        {
            id(release): release
            for release in (
                *published_releases[-1:],
                *preceding_releases[-1:],
                *reruns,
                *partial_releases,
            )
        }.values()
    )


def iter_replaced_files(
    ledger: Ledger, new_release: Release
) -> Iterator[tuple[ReleasedFile, ReleasedFile]]:
    """Yield (file, published file) for each pair with the same path but a different sha256.

    Such a conflict can also come from merging two ledgers.
    """
    published_files = ledger.published_files
    releases = (
        new_release,
        *(old_release for old_release in ledger.releases if old_release.published),
    )
    entries = {
        (entry.path, entry.sha256): entry for release in releases for entry in release.artifacts
    }
    for entry in entries.values():
        if (
            published_entry := published_files.get(entry.path)
        ) and published_entry.sha256 != entry.sha256:
            yield entry, published_entry


def _iter_still_staged_files(
    old_release: Release, new_release: Release, sha256_by_path: dict[str, str]
) -> Iterator[ReleasedFile]:
    rechecked_cells = {
        (cell_entry.cell, cell_entry.format)
        for entry in new_release.artifacts
        for cell_entry in entry.split_by_cell()
    }
    if not old_release.partial and _get_file_hashes(new_release) <= _get_file_hashes(old_release):
        rechecked_cells = set()  # rechecking a subset of the files keeps a release complete
    for entry in old_release.artifacts:
        if sha256_by_path.get(entry.path, entry.sha256) != entry.sha256:
            continue
        if old_release.key == new_release.key:
            if new_release.partial and rechecked_cells.isdisjoint(
                (cell_entry.cell, cell_entry.format) for cell_entry in entry.split_by_cell()
            ):
                yield entry
        elif not old_release.partial or old_release.package != new_release.package:
            yield entry


def _get_version_key(release: Release) -> tuple[Version, int]:
    try:
        return Version(release.version), release.build_number
    except InvalidVersionError:
        raise CannotCheckError(
            f"the ledger has a release whose version, {release.version!r}, cannot be ordered",
            f"restore the {LEDGER_FILE} that `cudagate gate` wrote",
        ) from None


def _get_content_key(release: Release) -> object:
    return release.key, release.partial, _get_file_hashes(release)


def _get_file_hashes(release: Release) -> frozenset[tuple[str, str]]:
    return frozenset((entry.path, entry.sha256) for entry in release.artifacts)


@dataclass(frozen=True)
class PreviousLedger:
    ledger: Ledger
    url: str = field(repr=False)  # of the ledger; it may contain credentials

    def get_file_url(self, entry: ReleasedFile) -> str:
        url_parts = urlsplit(self.url)
        directory = url_parts.path.rpartition("/")[0]
        return urlunsplit(url_parts._replace(path=f"{directory}/{quote(entry.path)}"))


def read_previous_ledger(location: str, package: str, *, first_release: bool) -> PreviousLedger:
    """Read the ledger at `location`. It must list `package` unless `first_release` is set.

    Otherwise a mistyped location would silently disable the regression checks.
    """
    if not location.strip():
        raise UsageError("--previous is empty", "specify the path or URL of the published release")
    url = _get_ledger_url(location)
    display_name = http.redact_urls(url) if http.is_url(location) else location
    try:
        page = http.fetch_if_exists(url)
    except http.HttpError as error:
        if not error.may_be_missing:
            raise
        if not first_release:
            fix = f"{error.fix}; or add --first-release if nothing has been released yet"
            raise CannotCheckError(error.cause, fix) from None
        page = None
    ledger = parse_ledger(page.content, display_name) if page else Ledger()
    if not first_release and all(release.package != package for release in ledger.releases):
        raise CannotCheckError(
            f"{display_name} has no release of {package}"
            if page
            else f"there is no ledger at {display_name}",
            "check the location, or add --first-release if nothing has been released yet",
        )
    return PreviousLedger(ledger, url)


def download_previous_file(
    entry: ReleasedFile, previous_ledger: PreviousLedger, target: Path
) -> bool:
    """Download `entry` from the directory of `previous_ledger`. Return False if it is absent."""
    if entry.sha256 not in previous_ledger.ledger.sha256s:
        return False
    try:
        http.download_file(previous_ledger.get_file_url(entry), target, entry.sha256)
    except http.HttpError as error:
        if error.may_be_missing:
            return False
        raise
    return True


def _get_ledger_url(location: str) -> str:
    if not http.is_url(location):
        path = Path(location).absolute()
        return (path if path.is_file() else path / LEDGER_FILE).as_uri()
    url_parts = urlsplit(location)
    if url_parts.path.endswith(".json"):
        return location
    return urlunsplit(url_parts._replace(path=f"{url_parts.path.rstrip('/')}/{LEDGER_FILE}"))
