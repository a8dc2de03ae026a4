"""The uploads that PyPI rejects for their size, their name or the age of their release.

Source: warehouse/constants.py and warehouse/forklift/legacy.py in github.com/pypi/warehouse.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from cudagate.matrix.schema.publish_keys import PublishTarget
from cudagate.packages.metadata import PublishService
from cudagate.release.decision import BlockReason, GateRule
from cudagate.release.ledger import Destination, Ledger, Release, ReleasedFile
from cudagate.repositories.pypi.download import get_pypi_url
from cudagate.repositories.pypi.index import FileLink, PipIndex
from cudagate.util.errors import CannotCheckError

_MIB = 1 << 20
DEFAULT_MAX_FILE_SIZE = 100 * _MIB
DEFAULT_MAX_PROJECT_SIZE = 10 * 1024 * _MIB
UPLOAD_WINDOW = timedelta(days=14)  # from a version's first upload
_WAREHOUSE_HOSTS = ("upload.pypi.org", "test.pypi.org")
_NEW_VERSION_FIX = "increase `package.version`, for example with a .post1 suffix, and rebuild"


@dataclass
class UploadProblems:
    reasons: list[BlockReason] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def is_warehouse(destination: Destination) -> bool:
    """Return whether `destination` is PyPI or TestPyPI. Other indexes have their own rules."""
    host = urlsplit(destination.upload_url).hostname
    return destination.service is PublishService.PYPI and (host is None or host in _WAREHOUSE_HOSTS)


def check_upload_limits(
    release: Release, targets: Sequence[PublishTarget], ledger: Ledger, *, query_index: bool
) -> UploadProblems:
    """Check the files of `release` against each pip index in `targets`.

    Without `query_index` there is no network access, and only the file sizes can block.
    """
    problems = UploadProblems()
    for target, destination in zip(targets, release.destinations, strict=True):
        if destination.service is not PublishService.PYPI:
            continue
        entries_by_project: dict[str, list[ReleasedFile]] = {}
        for entry in release.get_destination_files(destination):
            entries_by_project.setdefault(canonicalize_name(entry.name), []).append(entry)
        for project, entries in entries_by_project.items():
            upload = _ProjectUpload(target, destination, project, datetime.now(UTC))
            upload.check_limits(entries, ledger, problems, query_index=query_index)
    return problems


@dataclass(frozen=True)
class _ProjectUpload:
    target: PublishTarget
    destination: Destination
    project: str
    now: datetime

    def check_limits(
        self,
        entries: Sequence[ReleasedFile],
        ledger: Ledger,
        problems: UploadProblems,
        *,
        query_index: bool,
    ) -> None:
        has_default_limits = is_warehouse(self.destination)
        links = None
        if query_index and (has_default_limits or self.target.max_project_size):
            try:
                links = PipIndex(self.destination.url or get_pypi_url()).list_files(self.project)
            except CannotCheckError as error:
                problems.warnings.append(
                    f"not checked: whether {self.destination} accepts new files of "
                    f"{self.project}, because its index could not be read: {error.cause}"
                )
        uploaded_names = {link.file for link in links or ()}
        pending_entries = [entry for entry in entries if entry.file not in uploaded_names]
        problems.reasons += self._check_file_sizes(pending_entries)
        if links is not None:
            problems.reasons += self._check_names(entries, links)
            problems.reasons += self._check_project_size(pending_entries, links)
        if not has_default_limits:
            return
        if links is None:
            links = list(self._list_ledger_files(ledger))
            pending_entries = [
                entry for entry in pending_entries if entry.path not in ledger.published_files
            ]
            if not query_index:  # the ledger does not prove that its files were uploaded
                age_reasons = self._check_release_age(pending_entries, links, problems.warnings)
                problems.warnings += [f"{reason.message}; {reason.fix}" for reason in age_reasons]
                return
        problems.reasons += self._check_release_age(pending_entries, links, problems.warnings)

    def _check_file_sizes(self, pending_entries: Sequence[ReleasedFile]) -> Iterator[BlockReason]:
        limit = self._resolve_limit(self.target.max_file_size, DEFAULT_MAX_FILE_SIZE)
        for entry in pending_entries:
            if limit is not None and entry.size > limit:
                yield BlockReason(
                    GateRule.UNPUBLISHABLE,
                    f"the file size is {_format_size(entry.size)}, and {self.destination} accepts "
                    f"at most {_format_size(limit)}",
                    "reduce the wheel size; if the project's limit was raised, set "
                    "`max_file_size` in that entry of `publish`",
                    entry.file,
                )

    def _check_project_size(
        self, pending_entries: Sequence[ReleasedFile], links: Sequence[FileLink]
    ) -> Iterator[BlockReason]:
        limit = self._resolve_limit(self.target.max_project_size, DEFAULT_MAX_PROJECT_SIZE)
        total_size = sum(link.size or 0 for link in links) + sum(
            entry.size for entry in pending_entries
        )
        if pending_entries and limit is not None and total_size > limit:
            yield BlockReason(
                GateRule.UNPUBLISHABLE,
                f"the files of {self.project} would total {_format_size(total_size)}, and "
                f"{self.destination} accepts at most {_format_size(limit)}",
                "delete old releases there; if the project's limit was raised, set "
                "`max_project_size` in that entry of `publish`",
            )

    def _check_names(
        self, entries: Sequence[ReleasedFile], links: Sequence[FileLink]
    ) -> Iterator[BlockReason]:
        sha256_by_name = {link.file: link.hashes.get("sha256") for link in links}
        for entry in entries:
            if (sha256 := sha256_by_name.get(entry.file)) and sha256 != entry.sha256:
                yield BlockReason(
                    GateRule.UNPUBLISHABLE,
                    f"{self.destination} has this name with sha256 {sha256[:12]}, and the new "
                    f"file has {entry.sha256[:12]}",
                    _NEW_VERSION_FIX,
                    entry.file,
                )

    def _check_release_age(
        self,
        pending_entries: Sequence[ReleasedFile],
        links: Sequence[FileLink],
        warnings: list[str],
    ) -> list[BlockReason]:
        reasons = []
        for version in sorted(
            filter(None, {_parse_version(entry.file) for entry in pending_entries})
        ):
            times = [link.uploaded for link in links if _parse_version(link.file) == version]
            release_label = f"{self.project} {version}"
            if first_upload := min(filter(None, times), default=None):
                deadline = first_upload + UPLOAD_WINDOW
                message = (
                    f"{release_label} was first published on {first_upload:%Y-%m-%d}, and "
                    f"{self.destination} accepts new files of it only for {UPLOAD_WINDOW.days} "
                    f"days, until {deadline:%Y-%m-%d %H:%M} UTC"
                )
                if self.now > deadline:
                    reasons.append(BlockReason(GateRule.UNPUBLISHABLE, message, _NEW_VERSION_FIX))
                elif self.now > deadline - timedelta(days=1):
                    warnings.append(message)
            elif times:
                warnings.append(
                    f"not checked: the age of {release_label}, because {self.destination} lists no "
                    "upload times"
                )
        return reasons

    def _list_ledger_files(self, ledger: Ledger) -> Iterator[FileLink]:
        """Yield the project's files that `ledger` sent to this index, dated by their gate run."""
        for release in ledger.releases:
            for destination in release.destinations if release.published else ():
                if is_warehouse(destination) and destination.url == self.destination.url:
                    for entry in release.get_destination_files(destination):
                        if canonicalize_name(entry.name) == self.project:
                            yield FileLink(
                                file=entry.file, url="", uploaded=_parse_gate_time(release)
                            )

    def _resolve_limit(self, configured_limit: int | None, default_limit: int) -> int | None:
        if configured_limit is not None:
            return configured_limit
        return default_limit if is_warehouse(self.destination) else None


def _parse_version(file_name: str) -> Version | None:
    parse_file_name = parse_wheel_filename if file_name.endswith(".whl") else parse_sdist_filename
    try:
        return parse_file_name(file_name)[1]
    except ValueError:
        return None


def _parse_gate_time(release: Release) -> datetime | None:
    try:
        return datetime.fromisoformat(release.gated).astimezone(UTC)
    except ValueError:
        return None


def _format_size(byte_count: int) -> str:
    return f"{byte_count / _MIB:,.1f} MiB ({byte_count:,} bytes)"
