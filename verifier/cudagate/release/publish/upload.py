"""Uploads the latest release in release/, and verifies the sha256 of what each service serves."""

import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from cudagate.packages.metadata import PublishService
from cudagate.release.ledger import LEDGER_FILE, Destination, Release, ReleasedFile, read_ledger
from cudagate.release.publish.uploaders import (
    AnacondaUploader,
    GitHubUploader,
    PypiUploader,
    Uploader,
)
from cudagate.util import progress
from cudagate.util.cache import create_scratch_directory
from cudagate.util.errors import BlockedError, CannotCheckError, ExitCode, UsageError
from cudagate.util.files import compute_file_sha256
from cudagate.util.text import format_count

_UPLOADERS: Mapping[PublishService, type[Uploader]] = {
    PublishService.PYPI: PypiUploader,
    PublishService.ANACONDA: AnacondaUploader,
    PublishService.GITHUB: GitHubUploader,
}
_POLL_INTERVAL_SECONDS = 15


class FileState(StrEnum):
    UPLOADED = "uploaded"  # and verified by downloading it
    PRESENT = "present"  # uploaded by an earlier run
    MISSING = "missing"
    UNCONFIRMED = "unconfirmed"  # the tool succeeded, and the service does not list the file
    DIFFERENT = "different"


@dataclass(frozen=True)
class PublishedFile:
    destination: Destination
    entry: ReleasedFile
    state: FileState
    served_sha256: str | None


@dataclass(frozen=True)
class Publication:
    release: Release
    files: tuple[PublishedFile, ...]

    @property
    def exit_code(self) -> ExitCode:
        states = {file.state for file in self.files}
        if states & {FileState.DIFFERENT, FileState.MISSING}:
            return ExitCode.BLOCKED
        return ExitCode.UNCHECKED if FileState.UNCONFIRMED in states else ExitCode.PASSED


def publish_release(
    directory: Path, *, services: Sequence[str] = (), check: bool = False, wait: int = 0
) -> Publication:
    """Upload the latest release, or only `check` it. Poll the listings for `wait` seconds."""
    release = _read_latest_release(directory)
    uploaders = [
        _UPLOADERS[destination.service](destination)
        for destination in _select_destinations(release, services)
    ]
    files = {
        uploader: release.get_destination_files(uploader.destination) for uploader in uploaders
    }
    if not check:
        for uploader in uploaders:
            uploader.find_executable()
    served_hashes = {
        uploader: _wait_for_hashes(uploader, files[uploader], wait if check else 0)
        for uploader in uploaders
    }
    initial_states = [
        file
        for uploader in uploaders
        for file in _get_file_states(uploader, files[uploader], served_hashes[uploader], ())
    ]
    # A name conflict on any service requires a new build number, so upload nothing.
    if check or any(file.state is FileState.DIFFERENT for file in initial_states):
        return Publication(release, tuple(initial_states))

    pending_entries = {
        uploader: [entry for entry in files[uploader] if entry.path not in served_hashes[uploader]]
        for uploader in uploaders
    }
    with create_scratch_directory() as copy_directory:
        _copy_gated_files(
            directory,
            release,
            {entry.path for group in pending_entries.values() for entry in group},
            copy_directory,
        )
        for uploader, entries in pending_entries.items():
            progress.show_status(
                f"uploading {format_count(len(entries), 'file')} to {uploader.destination}"
            )
            uploader.upload_files(
                [copy_directory / entry.path for entry in entries], copy_directory / LEDGER_FILE
            )
    final_states: list[PublishedFile] = []
    for uploader, entries in pending_entries.items():
        hashes = served_hashes[uploader] | _wait_for_hashes(uploader, entries, wait)
        final_states += _get_file_states(uploader, files[uploader], hashes, entries)
    return Publication(release, tuple(final_states))


def _read_latest_release(directory: Path) -> Release:
    releases = read_ledger(directory).releases
    if not releases:
        raise CannotCheckError(
            f"{directory} contains no release", "run `cudagate gate --publish`, or pass --release"
        )
    if not releases[0].published:
        raise BlockedError(
            f"{releases[0]} is only staged, so the contents of its files can still change",
            "run `cudagate gate --publish` first",
        )
    return releases[0]


def _select_destinations(release: Release, services: Sequence[str]) -> list[Destination]:
    gated_services = {destination.service.value for destination in release.destinations}
    if not gated_services or set(services) - gated_services:
        missing_services = " or ".join(sorted(set(services) - gated_services)) or "any service"
        raise UsageError(
            f"{release} was not gated for {missing_services}",
            "add the service under `publish` in the matrix, and run `cudagate gate --publish` "
            "again",
        )
    return [
        destination
        for destination in release.destinations
        if not services or destination.service in services
    ]


def _copy_gated_files(
    directory: Path, release: Release, paths: set[str], copy_directory: Path
) -> None:
    """Copy `paths` to the private `copy_directory` for upload, and verify each copy's sha256."""
    shutil.copyfile(directory / LEDGER_FILE, copy_directory / LEDGER_FILE)
    for path, sha256 in {
        entry.path: entry.sha256 for entry in release.artifacts if entry.path in paths
    }.items():
        (copy_directory / path).parent.mkdir(exist_ok=True)
        shutil.copyfile(directory / path, copy_directory / path)
        if compute_file_sha256(copy_directory / path) != sha256:
            raise BlockedError(
                f"{directory / path} is not the file that passed the gate, so nothing was uploaded",
                "run `cudagate gate --publish` again, which restores it from dist/",
            )


def _wait_for_hashes(
    uploader: Uploader, entries: Sequence[ReleasedFile], timeout: int
) -> dict[str, str]:
    """Poll until all `entries` are served or `timeout` seconds pass. Return sha256 by path."""
    deadline = time.monotonic() + timeout
    hashes: dict[str, str] = {}
    while True:
        hashes |= uploader.fetch_served_hashes(
            [entry for entry in entries if entry.path not in hashes]
        )
        remaining_seconds = deadline - time.monotonic()
        if len(hashes) == len(entries) or remaining_seconds <= 0:
            return hashes
        progress.show_status(f"waiting for {uploader.destination} to list the files")
        time.sleep(min(_POLL_INTERVAL_SECONDS, remaining_seconds))


def _get_file_states(
    uploader: Uploader,
    entries: Sequence[ReleasedFile],
    hashes: Mapping[str, str],
    uploaded_entries: Sequence[ReleasedFile],
) -> list[PublishedFile]:
    def get_state(entry: ReleasedFile) -> FileState:
        if entry.path not in hashes:
            return FileState.UNCONFIRMED if entry in uploaded_entries else FileState.MISSING
        if hashes[entry.path] != entry.sha256:
            return FileState.DIFFERENT
        return FileState.UPLOADED if entry in uploaded_entries else FileState.PRESENT

    return [
        PublishedFile(uploader.destination, entry, get_state(entry), hashes.get(entry.path))
        for entry in entries
    ]
