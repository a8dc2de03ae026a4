"""Lists and downloads the wheels of a pip index, from PEP 503 or PEP 691 pages."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache, cached_property
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from packaging.utils import (
    InvalidWheelFilename,
    canonicalize_name,
    parse_sdist_filename,
)

from cudagate.packages.metadata import PackageFormat
from cudagate.packages.wheel_variants import parse_wheel_name
from cudagate.repositories.candidates import (
    FileLocation,
    PublishedBuild,
    SourceAddress,
    inherit_credentials,
    is_link_allowed,
    to_url,
)
from cudagate.repositories.pypi.download import get_pip_index_urls, get_pip_settings
from cudagate.util import http
from cudagate.util.errors import CannotCheckError, UsageError

ACCEPT = (
    "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.2, "
    "text/html;q=0.1"
)
VARIANTS_SUFFIX = "-variants.json"
_DISTRIBUTION = re.compile(r"\.(whl|zip|egg|exe|rpm|tgz|tar(\.\w+)?)$")
# Text that index servers and static web servers put on the page of a project with no files.
_EMPTY_LISTING = re.compile(rb"(?i)links for|pypi:repository-version|index of|directory listing")
_PASSWORD = re.compile(rb"(?i)<input\b[^<>]{0,500}\bpassword")


@dataclass(frozen=True, kw_only=True)
class FileLink:
    file: str
    url: str = field(repr=False)
    hashes: dict[str, str] = field(default_factory=dict)
    requires_python: str = ""
    yanked: str | None = None  # the reason, which may be empty
    size: int | None = None
    uploaded: datetime | None = None
    metadata_sha256: str | None = None


def parse_project_names(body: bytes, url: str) -> list[str]:
    """Return the project names on an index's root page. Raises ValueError for an invalid page."""
    try:
        if _is_json(body):
            document = _parse_json_page(body)
            names = [str(project["name"]) for project in document["projects"]]
        else:
            if _PASSWORD.search(body):
                raise ValueError("the page prompts for a password")
            names = [link.file for link in _iter_html_links(body, url)]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"a JSON key is missing or has the wrong type: {error}") from None
    return sorted({canonicalize_name(name) for name in names if re.fullmatch(r"[\w.-]+", name)})


def parse_file_links(body: bytes, url: str) -> list[FileLink]:
    """Return the file links on a project's page. Raises ValueError for an invalid page."""
    try:
        links = list(_iter_json_links(body, url) if _is_json(body) else _iter_html_links(body, url))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"a JSON key is missing or has the wrong type: {error}") from None
    if not _is_json(body) and not any(_DISTRIBUTION.search(link.file) for link in links):
        reject_login_page(body, url)
        if re.sub(rb"<[^<>]*>|\s", b"", body) and not _EMPTY_LISTING.search(body):
            raise ValueError("the page lists no file, and may be a login page or an error page")
    return links


def reject_truncated_page(body: bytes, *, has_length: bool) -> None:
    """Raise ValueError for truncated HTML, which would otherwise parse as fewer files."""
    tail = body.rstrip()[-4096:].lower()
    if _is_json(body) or re.search(rb"</(body|html)>", tail):
        return
    if not has_length:
        raise ValueError("the page has no Content-Length and no </html>, and may be truncated")
    if tail.rfind(b"<") > tail.rfind(b">") or tail.rfind(b"<a ") > tail.rfind(b"</a>"):
        raise ValueError("the page is truncated inside a link")


def reject_login_page(body: bytes, url: str) -> None:
    """Raise ValueError for a login page, which would otherwise parse as a project with no files."""
    if _PASSWORD.search(body) or re.search(rb"(?i)<form\b", body):
        raise ValueError("the page contains a form, and may be a login page")


def parse_wheel_link(link: FileLink, project: str) -> PublishedBuild | None:
    """Return the wheel of `link`, or None for a source archive or a file that pip would reject."""
    try:
        name, version, build, tags = parse_wheel_name(link.file)
    except InvalidWheelFilename, ValueError:
        return None
    if name != canonicalize_name(project):
        return None
    reason = f" ({link.yanked})" if link.yanked else ""
    return PublishedBuild(
        format=PackageFormat.WHEEL,
        name=name,
        version=str(version),
        build="".join(map(str, build)),
        build_number=build[0] if build else 0,
        file=link.file,
        url=link.url,
        sha256=link.hashes.get("sha256"),
        md5=link.hashes.get("md5"),
        size=link.size,
        uploaded=link.uploaded,
        withdrawn="" if link.yanked is None else f"yanked{reason}",
        tags=tags,
        requires_python=link.requires_python,
        metadata_sha256=link.metadata_sha256,
    )


def get_project_name(link: FileLink) -> str | None:
    """Return the project name from the file name of any file of a release, or None."""
    parse = parse_wheel_name if link.file.endswith(".whl") else parse_sdist_filename
    try:
        return parse(link.file.replace(VARIANTS_SUFFIX, ".zip"))[0]
    except ValueError:
        return None


def _is_json(body: bytes) -> bool:
    return body.lstrip().startswith(b"{")


def _parse_json_page(body: bytes) -> dict[str, list[dict[str, object]]]:
    document = json.loads(body)
    _check_api_version(document["meta"]["api-version"])
    return dict(document)


def _check_api_version(version: str) -> None:
    if version.partition(".")[0] != "1":
        raise ValueError(f"the page uses version {version} of the index API, expected 1.x")


def _iter_json_links(body: bytes, url: str) -> Iterator[FileLink]:
    for entry in _parse_json_page(body)["files"]:
        hashes, size, yanked = entry["hashes"], entry.get("size"), entry.get("yanked")
        if not isinstance(hashes, dict):
            raise TypeError("'hashes'")
        yield FileLink(
            file=str(entry["filename"]),
            url=_join_url(url, str(entry["url"])).partition("#")[0],
            hashes={name.lower(): digest.lower() for name, digest in hashes.items()},
            requires_python=str(entry.get("requires-python") or ""),
            yanked=(yanked if isinstance(yanked, str) else "") if yanked else None,
            size=size if isinstance(size, int) else None,
            uploaded=_parse_timestamp(entry.get("upload-time")),
            metadata_sha256=_parse_json_digest(
                entry.get("core-metadata", entry.get("dist-info-metadata"))
            ),
        )


def _join_url(page_url: str, link: str) -> str:
    """Resolve `link` against `page_url`.

    Absolute links skip urljoin, which dominates parse time.
    """
    return link if link.startswith(("https://", "http://")) else urljoin(page_url, link)


def _parse_json_digest(value: object) -> str | None:
    if isinstance(value, dict):
        return str(value.get("sha256", "")).lower()
    return "" if value else None


def _parse_html_digest(anchor: dict[str, str]) -> str | None:
    value = anchor.get("data-core-metadata", anchor.get("data-dist-info-metadata", "false"))
    algorithm, _, digest = value.lower().partition("=")
    return None if algorithm == "false" else digest if algorithm == "sha256" else ""


class _PageParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.base = ""
        self.anchors: list[dict[str, str]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = {name: value or "" for name, value in attrs}
        if tag == "a" and attributes.get("href"):
            self.anchors.append(attributes)
        elif tag == "base" and not self.base:
            self.base = attributes.get("href", "")
        elif tag == "meta" and attributes.get("name") == "pypi:repository-version":
            _check_api_version(attributes.get("content", ""))


def _iter_html_links(body: bytes, url: str) -> Iterator[FileLink]:
    parser = _PageParser()
    parser.feed(body.decode(errors="replace"))
    for anchor in parser.anchors:
        target, fragment = urldefrag(urljoin(urljoin(url, parser.base), anchor["href"]))
        algorithm, _, digest = fragment.partition("&")[0].lower().partition("=")
        path = unquote(urlsplit(target).path).removesuffix("index.html")
        yield FileLink(
            file=path.rstrip("/").rpartition("/")[2],
            url=target,
            hashes={algorithm: digest} if digest else {},
            requires_python=anchor.get("data-requires-python", ""),
            yanked=anchor.get("data-yanked"),
            uploaded=_parse_timestamp(anchor.get("data-upload-time")),
            metadata_sha256=_parse_html_digest(anchor),
        )


def _parse_timestamp(text: object) -> datetime | None:
    try:
        timestamp = datetime.fromisoformat(str(text))
    except ValueError:
        return None
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


class PipIndex:
    format: PackageFormat = PackageFormat.WHEEL

    def __init__(
        self, location: str, *, configured: bool = False, cache_pages: bool = False
    ) -> None:
        """With `cache_pages`, each project's page is fetched only once."""
        self._url = to_url(location)
        self.address = SourceAddress.from_location(self._url, configured=configured)
        self._get_links = cache(self._read_links) if cache_pages else self._read_links

    @property
    def url(self) -> str:
        """The index URL including credentials, for a solver."""
        return self._url

    def list_names(self) -> list[str]:
        names = self._fetch_page("", parse_project_names)
        if names is None:
            raise CannotCheckError(
                f"{self.address} does not list its projects",
                "check the URL, or specify the PACKAGE",
            )
        return names

    def list_builds(self, name: str) -> list[PublishedBuild]:
        links = self._get_links(canonicalize_name(name))
        wheels = filter(None, (parse_wheel_link(link, name) for link in links))
        return list({wheel.file: wheel for wheel in wheels}.values())

    def list_files(self, name: str) -> list[FileLink]:
        """Return all files of project `name`, including source archives, with downloadable URLs."""
        links = self._get_links(canonicalize_name(name))
        allowed_links = [link for link in links if is_link_allowed(self._url, link.url)]
        if not self.address.had_credentials:
            return allowed_links
        return [
            replace(link, url=inherit_credentials(self._url, link.url)) for link in allowed_links
        ]

    def require_access(self, name: str) -> None:
        """Raise HttpError if the request for project `name` fails or requires authentication."""
        try:
            self._get_links(name)
        except http.HttpError as error:
            if error.status != 403:
                raise
            # Object stores return 403 for a missing project, but serve their root page.
            self._fetch_page("", reject_login_page)

    def locate_file(self, build: PublishedBuild) -> FileLocation:
        if not is_link_allowed(self._url, build.url):
            raise CannotCheckError(f"{self.address} has no HTTP URL for {build.file}")
        return FileLocation(inherit_credentials(self._url, build.url), self._tls_verify)

    def download_file(self, build: PublishedBuild, target: Path) -> None:
        location = self.locate_file(build)
        http.download_file(location.url, target, verify=location.verify)

    @cached_property
    def _tls_verify(self) -> str | bool:
        is_secure = self._url.lower().startswith("https://")
        return (is_secure and get_pip_settings().get("cert")) or True

    def _read_links(self, name: str) -> list[FileLink]:
        return self._fetch_page(f"{name}/", parse_file_links) or []

    def _fetch_page[T](self, path: str, parse: Callable[[bytes, str], T]) -> T | None:
        try:
            page = http.fetch_if_exists(
                f"{self._url}/{path}", {"Accept": ACCEPT}, verify=self._tls_verify
            )
        except http.HttpError as error:
            # A 403 means a missing project only if the root page does not list it either.
            if not path or not error.may_be_missing:
                raise
            projects = self._fetch_page("", parse_project_names)
            if not projects or canonicalize_name(path.rstrip("/")) in map(
                canonicalize_name, projects
            ):
                raise
            page = None
        if page is None:
            return None
        try:
            reject_truncated_page(page.content, has_length=page.is_known_complete)
            return parse(page.content, page.url)
        except (ValueError, RecursionError) as error:
            raise CannotCheckError(
                (
                    f"{self.address}/{path} is not a page of a pip index: "
                    f"{http.redact_urls(str(error))}"
                ),
                "check the URL, which usually ends in /simple; for a login, use ~/.netrc",
            ) from None


def open_indexes(locations: Iterable[str], *, cache_pages: bool = False) -> list[PipIndex]:
    """Open indexes by URL or path. An empty string selects the indexes in pip's configuration."""
    indexes = []
    for location in locations:
        indexes += (
            [PipIndex(location, cache_pages=cache_pages)]
            if location
            else _open_configured_indexes(cache_pages)
        )
    return indexes


def _open_configured_indexes(cache_pages: bool) -> list[PipIndex]:
    if urls := get_pip_index_urls():
        return [PipIndex(url, configured=True, cache_pages=cache_pages) for url in urls]
    raise UsageError("pip is set to use no index", "specify an index: --index-url URL")
