"""Assigns a release's files to upload services, and locates them there for installers."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import quote

from packaging.utils import parse_wheel_filename

from cudagate.matrix.model import Matrix
from cudagate.matrix.schema.publish_keys import PagesContent, PublishTarget
from cudagate.packages.metadata import PackageFormat, PublishService
from cudagate.release.decision import BlockReason, GateRule
from cudagate.release.ledger import Destination, Ledger, Release, ReleasedFile
from cudagate.release.publish.pypi_limits import is_warehouse
from cudagate.repositories.candidates import BuildSource, PublishedBuild, SourceAddress
from cudagate.repositories.conda.index import NoChannelError, open_channels
from cudagate.repositories.pypi.download import get_pypi_url
from cudagate.repositories.pypi.index import FileLink, PipIndex, open_indexes, parse_wheel_link
from cudagate.util import http

_FORMATS = {
    PublishService.PYPI: (PackageFormat.WHEEL,),
    PublishService.ANACONDA: (PackageFormat.CONDA,),
    PublishService.GITHUB: tuple(PackageFormat),
}


def build_destinations(matrix: Matrix, files: Sequence[ReleasedFile]) -> tuple[Destination, ...]:
    return tuple(
        _build_destination(target, matrix.package.version, files) for target in matrix.publish
    )


def _build_destination(
    target: PublishTarget, version: str, files: Sequence[ReleasedFile]
) -> Destination:
    supported_files = (entry.file for entry in files if entry.format in _FORMATS[target.to])
    selected_files = (
        name for name in supported_files if any(fnmatchcase(name, glob) for glob in target.files)
    )
    destination = Destination(
        service=target.to,
        url=target.url,
        upload_url=target.upload_url,
        files=tuple(dict.fromkeys(selected_files)),
    )
    if target.to is PublishService.ANACONDA:
        channel = target.owner + ("" if target.label == "main" else f"/label/{target.label}")
        return replace(
            destination, url=target.url or channel, account=target.owner, label=target.label
        )
    if target.to is PublishService.GITHUB:
        # Include the host, so that GH_HOST on the uploading machine cannot redirect the upload.
        host = "" if target.repository.count("/") == 2 else "github.com/"
        repository = host + target.repository
        tag = target.tag.replace("{version}", version)
        url = f"https://{repository}/releases/download/{tag}"
        return replace(destination, url=url, account=repository, label=tag)
    return destination


def check_publishable(release: Release, matrix: Matrix) -> Iterator[BlockReason]:
    """Yield the reasons that an upload would fail, before the gate freezes any file name."""
    if (pages := matrix.workflow.pages) is not PagesContent.CHANNEL:
        assigned_files = {
            name for destination in release.destinations for name in destination.files
        }
        for name in sorted({entry.file for entry in release.artifacts} - assigned_files):
            yield BlockReason(
                GateRule.UNPUBLISHABLE,
                f"the file has no destination: no `publish` entry matches, and `pages` is {pages}",
                "add an entry under `publish`, or set `workflow.pages` to channel",
                name,
            )
    for destination in release.destinations:
        if not destination.files and release.artifacts and not release.partial:
            yield BlockReason(
                GateRule.UNPUBLISHABLE,
                f"no file of the release goes to {destination}",
                "correct `formats`, or `files` in that entry of `publish`",
            )
        if is_warehouse(destination):
            yield from filter(None, map(_check_pypi_file_name, destination.files))


def _check_pypi_file_name(name: str) -> BlockReason | None:
    _, version, _, tags = parse_wheel_filename(name)
    if version.local:
        cause, fix = f"a local version, +{version.local}", "set `wheel.variant` to name"
    elif linux_tags := sorted({tag.platform for tag in tags if tag.platform.startswith("linux_")}):
        cause, fix = f"the tag {linux_tags[0]}", "build the wheel for manylinux"
    else:
        return None
    return BlockReason(
        GateRule.UNPUBLISHABLE,
        f"PyPI rejects a wheel with {cause}",
        f"{fix}, or exclude it with `files` under `publish`",
        name,
    )


def find_file_sources(
    ledger: Ledger, entry: ReleasedFile, sibling_sources: Sequence[BuildSource]
) -> list[BuildSource]:
    """Return the destinations of `entry`, then the `sibling_sources` adjacent to the ledger."""
    sources: list[BuildSource] = []
    destinations = ledger.get_destinations(entry)
    for destination in sorted(
        destinations, key=lambda destination: destination.service is PublishService.GITHUB
    ):
        if destination.service is not PublishService.GITHUB:
            sources += iter_destination_sources(destination, entry, through_mirror=True)
        elif entry.format == PackageFormat.WHEEL:  # conda skips dependencies for a URL
            sources.append(UnindexedWheel(destination.url, entry))
    if not destinations:
        return list(sibling_sources)
    if matching_sources := [source for source in sources if _lists_file(source, entry)]:
        return matching_sources
    # The ledger may have been published without a channel or index next to it.
    with suppress(NoChannelError, http.HttpError):
        sources += [source for source in sibling_sources if _lists_file(source, entry)]
    return sources or list(sibling_sources)


def _lists_file(source: BuildSource, entry: ReleasedFile) -> bool:
    return any(build.file == entry.file for build in source.list_builds(entry.name))


def iter_destination_sources(
    destination: Destination, entry: ReleasedFile, *, through_mirror: bool = False
) -> Iterator[BuildSource]:
    """Yield the current index or channel of `destination`, unless the channel has no uploads."""
    if destination.service is PublishService.PYPI:
        if through_mirror and not destination.url:
            yield from open_indexes([""])
        else:
            yield PipIndex(destination.url or get_pypi_url())
        return
    for channel in open_channels([destination.url], [entry.path.partition("/")[0]]):
        with suppress(NoChannelError):
            if channel.repodata_by_subdir:
                yield channel


class UnindexedWheel:
    """A source for one wheel that no index lists, such as a GitHub release asset."""

    format = PackageFormat.WHEEL

    def __init__(self, base_url: str, entry: ReleasedFile) -> None:
        self.address = replace(SourceAddress.from_location(base_url), is_listed=False)
        self._url = f"{base_url}/{quote(entry.file)}"
        self._entry = entry

    def list_names(self) -> list[str]:
        return [self._entry.name]

    def list_builds(self, name: str) -> list[PublishedBuild]:
        link = FileLink(file=self._entry.file, url=self._url)
        return (
            [build]
            if http.url_exists(self._url) and (build := parse_wheel_link(link, name))
            else []
        )

    def download_file(self, build: PublishedBuild, target: Path) -> None:
        http.download_file(self._url, target)
