"""Analyzes published packages, using the cache and range requests to minimize downloads."""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from packaging.utils import canonicalize_name, canonicalize_version

from cudagate.binary.source import FormatError, LimitError, check_range
from cudagate.packages.inventory import Inventory, UnreadableArtifact
from cudagate.packages.metadata import WheelMetadata
from cudagate.packages.metadata_parser import parse_wheel_metadata
from cudagate.packages.package_analysis import PackageAnalysis, analyze_package
from cudagate.repositories.analysis_cache import AnalysisCache, CachedAnalysis
from cudagate.repositories.candidates import (
    Candidate,
    PackageFileSource,
    PublishedBuild,
    SeekableSource,
)
from cudagate.util import http, progress
from cudagate.util.cache import (
    RecordCache,
    create_scratch_directory,
)
from cudagate.util.errors import CannotCheckError
from cudagate.util.files import compute_file_sha256
from cudagate.util.text import format_byte_size
lazy from cudagate.packages.package_analysis import read_package_summary

_METADATA_CACHE = RecordCache("metadata", WheelMetadata, revision=1)


def get_cached_metadata(build: PublishedBuild) -> WheelMetadata | None:
    return _METADATA_CACHE.get(_get_cache_key(build)) if build.sha256 else None


def _get_cache_key(build: PublishedBuild) -> str:
    return f"{build.sha256} {build.file}"


def fetch_core_metadata(source: PackageFileSource, build: PublishedBuild) -> WheelMetadata | None:
    """Return the METADATA of `build`, or None if `source` does not serve it separately.

    Raises CannotCheckError if its hash or project name differs from the index entry.
    """
    if build.metadata_sha256 is None or not isinstance(source, SeekableSource):
        return None
    if build.variant_label:
        return None  # its markers refer to the variant.json inside the wheel
    if not (location := source.locate_file(build)):
        return None
    path, separator, query = location.url.partition("?")
    try:
        content = http.fetch_document(
            f"{path}.metadata{separator}{query}", verify=location.verify
        ).content
    except http.HttpError as error:
        if error.may_be_missing:  # mirrors may copy the index page without these files
            return None
        raise
    metadata = parse_wheel_metadata({"-.dist-info/METADATA": content}, build.file)
    hash_matches = build.metadata_sha256 in ("", hashlib.sha256(content).hexdigest())
    if not hash_matches or canonicalize_name(metadata.name) != build.name:
        raise CannotCheckError(
            f"{source.address} sent metadata for {build.file} with an unexpected hash or name",
            "try again, and check whether a proxy or a login page intercepts the request",
        )
    _METADATA_CACHE.put(_get_cache_key(build), metadata)
    return metadata


_BLOCK_SIZE = 1 << 17  # fits the end-of-central-directory record of any zip file


class RemoteFile:
    def __init__(self, url: str, size: int, verify: str | bool) -> None:
        self._url, self.size, self._verify = url, size, verify
        self._parts: dict[int, bytes] = {}  # by offset

    def read(self, offset: int, count: int) -> bytes:
        check_range(self, offset, count)
        for start, block in self._parts.items():
            if start <= offset and offset + count <= start + len(block):
                return block[offset - start : offset - start + count]
        start = max(0, min(offset, self.size - _BLOCK_SIZE))
        end = min(self.size, max(offset + count, start + _BLOCK_SIZE))
        self._parts[start] = http.fetch_range(self._url, start, end, self.size, verify=self._verify)
        return self._parts[start][offset - start : offset - start + count]


SMALL_FILE_SIZE = 300_000  # below this, a download is as cheap as range requests
_MAX_LISTING_WORKERS, _MAX_DOWNLOAD_WORKERS = 8, 3
_SHA256_BY_MD5 = RecordCache("sha256-by-md5", str, revision=1)


class BuildReader:
    """Analyzes builds, downloading at most `max_download` bytes in total.

    `facts` lists published analysis caches; `write_facts` is a directory to which this run's
    analyses are published. Each method raises CannotCheckError on a server error.
    """

    def __init__(
        self,
        max_download: int = http.DEFAULT_DOWNLOAD_LIMIT,
        facts: Iterable[str] = (),
        write_facts: Path | None = None,
    ) -> None:
        self._max_download, self._downloaded_bytes = max_download, 0
        sources = list(facts) or os.environ.get("CUDAGATE_FACTS", "").split()
        self._cache = AnalysisCache(filter(None, sources), write_facts)
        self._analyses: dict[PublishedBuild, CachedAnalysis | None] = {}
        self._counter_lock = threading.Lock()

    def check_download_limit(self, size: int) -> None:
        if self._downloaded_bytes + size > self._max_download:
            raise CannotCheckError(
                (
                    "reading more builds would download more than "
                    f"{format_byte_size(self._max_download)}"
                ),
                "narrow the versions, as in 'name>=1.2', or increase --max-download; completed "
                "downloads stay cached",
            )

    def get_cached(self, build: PublishedBuild) -> CachedAnalysis | None:
        """Return the cached analysis of `build`, or None, without contacting its server."""
        if build not in self._analyses:
            sha256 = build.sha256 or (build.md5 and _SHA256_BY_MD5.get(build.md5)) or ""
            cached_analysis = _filter_by_file_name(self._cache.get_local(sha256), build)
            if not (cached_analysis and cached_analysis.analysis.is_sufficient):
                cached_analysis = (
                    _filter_by_file_name(self._cache.fetch_published(sha256), build)
                    or cached_analysis
                )
            self._record_analysis(build, cached_analysis)
        return self._analyses[build]

    def is_cached(self, build: PublishedBuild) -> bool:
        return bool(
            (cached_analysis := self.get_cached(build)) and cached_analysis.analysis.is_sufficient
        )

    def evict_analysis(self, build: PublishedBuild) -> None:
        """Free the in-memory analysis of `build`. It stays in the disk cache."""
        self._analyses.pop(build, None)

    def read_summary(
        self, source: PackageFileSource, build: PublishedBuild
    ) -> CachedAnalysis | None:
        """Return at least the metadata and file list of `build`.

        Return None if reading them requires a full download.
        """
        if not (cached_analysis := self.get_cached(build)) and (
            analysis := _read_summary_by_ranges(source, build)
        ):
            self._cache.save_local(analysis)
            self._record_analysis(build, cached_analysis := CachedAnalysis(analysis))
        return cached_analysis

    def read_metadata(
        self, source: PackageFileSource, build: PublishedBuild
    ) -> WheelMetadata | None:
        """Return a wheel's METADATA, or None if that needs a full download."""
        if metadata := self.get_cached_metadata(build) or fetch_core_metadata(source, build):
            return metadata
        cached_analysis = self.read_summary(source, build)
        return cached_analysis.analysis.inventory.wheel if cached_analysis else None

    def get_cached_metadata(self, build: PublishedBuild) -> WheelMetadata | None:
        cached_analysis = self.get_cached(build)
        return (
            cached_analysis.analysis.inventory.wheel
            if cached_analysis
            else get_cached_metadata(build)
        )

    def analyze_fully(
        self, source: PackageFileSource, build: PublishedBuild
    ) -> CachedAnalysis | UnreadableArtifact:
        if (cached_analysis := self.get_cached(build)) and cached_analysis.analysis.is_complete:
            return cached_analysis
        size = self._get_size(build)
        with self._counter_lock:
            self.check_download_limit(size)
            self._downloaded_bytes += size
        log = progress.show_status if 0 < size < SMALL_FILE_SIZE else progress.log
        log(f"verifying {build.file}{f' ({format_byte_size(size)})' if size else ''}")
        with download_verified(source, build) as (path, sha256):
            with self._counter_lock:
                self._downloaded_bytes += path.stat().st_size - size
            analysis = _analyze_download(path, source, build)
        if isinstance(analysis, UnreadableArtifact):
            return analysis
        self._cache.save_local(analysis)
        if build.md5 and not build.sha256:
            _SHA256_BY_MD5.put(build.md5, sha256)
        self._record_analysis(build, cached_analysis := CachedAnalysis(analysis))
        return cached_analysis

    def analyze_candidates(
        self, candidates: Sequence[Candidate]
    ) -> list[CachedAnalysis | UnreadableArtifact]:
        """Return the analysis of each candidate.

        A package that lists no binary is not downloaded.
        """
        self.read_summaries(candidates)
        uncached_candidates = [
            candidate for candidate in candidates if not self.is_cached(candidate.build)
        ]
        self.check_download_limit(
            sum(self._get_size(candidate.build) for candidate in uncached_candidates)
        )
        uncached_candidates.sort(key=lambda candidate: -self._get_size(candidate.build))
        results = dict(
            zip(
                uncached_candidates,
                _map_concurrently(self.analyze_fully, uncached_candidates, _MAX_DOWNLOAD_WORKERS),
                strict=True,
            )
        )
        return [
            results.get(candidate)
            or self.get_cached(candidate.build)
            or self.analyze_fully(*candidate)
            for candidate in candidates
        ]

    def read_summaries(self, candidates: Sequence[Candidate]) -> list[CachedAnalysis | None]:
        return _map_concurrently(self.read_summary, candidates, _MAX_LISTING_WORKERS)

    def read_inventory(
        self, source: PackageFileSource, build: PublishedBuild
    ) -> Inventory | UnreadableArtifact:
        (cached_analysis,) = self.analyze_candidates([Candidate(source, build)])
        return (
            cached_analysis
            if isinstance(cached_analysis, UnreadableArtifact)
            else cached_analysis.analysis.inventory
        )

    def _get_size(self, build: PublishedBuild) -> int:
        cached_analysis = self.get_cached(build)
        return build.size or (cached_analysis.analysis.inventory.size if cached_analysis else 0)

    def _record_analysis(
        self, build: PublishedBuild, cached_analysis: CachedAnalysis | None
    ) -> None:
        self._analyses[build] = cached_analysis
        if cached_analysis:
            self._cache.publish_analysis(cached_analysis)


def _map_concurrently[T](
    read_build: Callable[[PackageFileSource, PublishedBuild], T],
    candidates: Sequence[Candidate],
    max_workers: int,
) -> list[T]:
    if len(candidates) < 2:
        return [read_build(*candidate) for candidate in candidates]
    executor = ThreadPoolExecutor(max_workers, "cudagate-facts")
    try:
        return list(executor.map(lambda candidate: read_build(*candidate), candidates))
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def _filter_by_file_name(
    cached_analysis: CachedAnalysis | None, build: PublishedBuild
) -> CachedAnalysis | None:
    """Return `cached_analysis` if its file name matches `build`, else None.

    The file name must match because it determines the wheel tags.
    """
    return (
        cached_analysis
        if cached_analysis and cached_analysis.analysis.inventory.file == build.file
        else None
    )


def open_remote_file(source: PackageFileSource, build: PublishedBuild) -> RemoteFile | None:
    """Open `build` for range requests, or return None if they are impossible or save nothing."""
    is_small = build.size is not None and build.size < SMALL_FILE_SIZE
    if is_small or not build.sha256 or not build.file.endswith((".whl", ".conda")):
        return None
    location = source.locate_file(build) if isinstance(source, SeekableSource) else None
    size = location and http.get_size_if_seekable(location.url, verify=location.verify)
    if not (location and size) or size < SMALL_FILE_SIZE or build.size not in (None, size):
        return None
    return RemoteFile(location.url, size, location.verify)


def _read_summary_by_ranges(
    source: PackageFileSource, build: PublishedBuild
) -> PackageAnalysis | None:
    """Read the summary of `build` with range requests, or return None on any inconsistency.

    Ranges cannot be verified by hash, so the caller then falls back to a full download.
    """
    if not (remote_file := open_remote_file(source, build)) or not build.sha256:
        return None
    try:
        analysis = read_package_summary(remote_file, build.file, build.sha256)
    except FormatError, LimitError, http.RangeRequestError:
        return None
    name, version = analysis.inventory.name or "", analysis.inventory.version or ""
    name_matches = canonicalize_name(name) == canonicalize_name(build.name)
    return (
        analysis
        if name_matches and _get_public_version(version) == _get_public_version(build.version)
        else None
    )


def _get_public_version(version: str) -> str:
    """Strip the local version, which projects often add by renaming the wheel."""
    return canonicalize_version(version.partition("+")[0])


def _analyze_download(
    path: Path, source: PackageFileSource, build: PublishedBuild
) -> PackageAnalysis | UnreadableArtifact:
    try:
        return analyze_package(path)
    except CannotCheckError as error:
        cause = error.cause.replace(f"{path.parent}/", "")
        if build.sha256 or build.md5 or http.get_local_path(build.url):
            return UnreadableArtifact(build.file, cause, error.fix)
        raise CannotCheckError(
            f"{source.address} lists no hash, and returned a file that cannot be read: {cause}",
            "try again, and check whether a proxy or a login page intercepts the request",
        ) from None


@contextmanager
def download_verified(
    source: PackageFileSource, build: PublishedBuild
) -> Iterator[tuple[Path, str]]:
    """Download `build` to a temporary file, verify its listed hash, and yield (path, sha256)."""
    if not re.fullmatch(r"[^./\0][^/\0]{0,254}", build.file):
        raise CannotCheckError(f"{source.address} lists {build.file!r}, which is not a file name")
    with create_scratch_directory() as directory:
        path = directory / build.file
        source.download_file(build, path)
        _reject_web_page(path, source)
        sha256 = compute_file_sha256(path)
        if build.sha256:
            _verify_digest("sha256", sha256, build.sha256, source, build)
        elif build.md5:
            with path.open("rb") as stream:
                md5 = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False))
            _verify_digest("md5", md5.hexdigest(), build.md5, source, build)
        yield path, sha256


def _reject_web_page(path: Path, source: PackageFileSource) -> None:
    with path.open("rb") as stream:
        header = stream.read(1024).removeprefix(b"\xef\xbb\xbf").lstrip()
    if header.startswith(b"<"):
        raise CannotCheckError(
            f"{source.address} sent a web page instead of {path.name}",
            "if the server requires a login, put credentials for that host in ~/.netrc",
        )


def _verify_digest(
    algorithm: str,
    actual_digest: str,
    expected_digest: str,
    source: PackageFileSource,
    build: PublishedBuild,
) -> None:
    if actual_digest != expected_digest:
        raise CannotCheckError(
            (
                f"{source.address} sent a {build.file} with {algorithm} {actual_digest}, and "
                f"lists it as "
                f"{expected_digest}"
            ),
            "try again; if the mismatch persists, do not install it, and notify the maintainer",
        )
