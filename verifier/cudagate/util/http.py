"""The shared HTTP session: timeouts, retries, redirects, credentials and certificates.

requests itself handles proxies, ~/.netrc, `user:password@` in a URL and REQUESTS_CA_BUNDLE.
"""

import hashlib
import io
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO
from urllib.parse import unquote

lazy import requests
lazy from urllib3.exceptions import HTTPError as TransportError

from cudagate.util import progress
from cudagate.util.errors import CannotCheckError, UsageError
from cudagate.util.files import atomic_write
from cudagate.util.text import format_byte_size
from cudagate.util.version import __version__

MAX_ATTEMPTS = 4
INITIAL_BACKOFF = 0.5  # seconds; doubled after each attempt
MAX_BACKOFF = 30
DEFAULT_TIMEOUT = 30.0
MAX_DOCUMENT_BYTES = 2 << 30
MAX_DOWNLOAD_BYTES = 64 << 30
DEFAULT_DOWNLOAD_LIMIT = 20 * 10**9  # total bytes of packages per command
_RETRYABLE_STATUSES = frozenset({408, 425, 429, 500, 502, 503, 504, 520, 522, 524})
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "PIP_CERT")
_CHUNK_SIZE = 1 << 20
_IDENTITY_ENCODING = {"Accept-Encoding": "identity"}


class HttpError(CannotCheckError):
    """A request failed. `status` is None without a response, and 404 for a missing local file."""

    def __init__(
        self, cause: str, fix: str = "", status: int | None = None, challenge: str = ""
    ) -> None:
        super().__init__(cause, fix)
        self.status = status
        self.challenge = challenge  # the WWW-Authenticate header, if the requested origin sent it

    @property
    def may_be_missing(self) -> bool:
        """Whether the file may be missing. S3 and similar servers return 403 for a missing file."""
        return self.status in (403, 404, 410)


class RangeRequestError(HttpError):
    """The server did not return the requested byte range."""


@dataclass(frozen=True)
class FetchedDocument:
    url: str = field(repr=False)  # after redirects; the base for relative links
    content: bytes = field(repr=False)
    # False if the server closed the connection without a length: `content` may be truncated.
    is_known_complete: bool = True


def is_url(location: str) -> bool:
    return location.lower().startswith(("http://", "https://", "file://"))


def redact_urls(text: str) -> str:
    """Hide the passwords, conda tokens and signed queries of every URL in `text`."""
    text = re.sub(r"(?<=://)[^/\s]*@", "***@", text)
    text = re.sub(r"(://[^\s]*?/t/)[^/\s]+(?=/)", r"\1***", text)
    return re.sub(r"(://[^\s?#]*\?)[^\s#]+", r"\1***", text)


def get_url_file_name(url: str) -> str:
    """Return the last component of the path of `url`."""
    return unquote(re.split("[?#]", redact_urls(url))[0].rstrip("/").rpartition("/")[2])


def get_local_path(url: str) -> Path | None:
    """Return the path of a file:// `url`, or None for any other scheme."""
    if not url.lower().startswith("file://"):
        return None
    return Path(unquote("/" + re.split("[?#]", url)[0].removeprefix(url[:7]).partition("/")[2]))


@cache
def get_session() -> requests.Session:
    session = requests.Session()
    session.headers["User-Agent"] = f"cudagate/{__version__}"
    return session


def fetch_document(
    url: str, headers: Mapping[str, str] | None = None, *, verify: str | bool = True
) -> FetchedDocument:
    """Fetch a document into memory. Raises HttpError. `verify` may name a CA bundle."""
    if path := get_local_path(url):
        try:
            if path.is_dir():
                return FetchedDocument(url, (path / "index.html").read_bytes())
            return FetchedDocument(url, path.read_bytes())
        except OSError as error:
            raise _build_file_error(url, error) from None

    def handle_response(response: requests.Response) -> FetchedDocument:
        body = io.BytesIO()
        for chunk in response.iter_content(_CHUNK_SIZE):
            body.write(chunk)
            _check_size_limit(MAX_DOCUMENT_BYTES, body.tell(), url)
        has_length = "Content-Length" in response.headers or bool(response.raw.chunked)
        return FetchedDocument(response.url, body.getvalue(), has_length)

    return _send_request(url, headers or {}, verify, handle_response)


def fetch_if_exists(
    url: str, headers: Mapping[str, str] | None = None, *, verify: str | bool = True
) -> FetchedDocument | None:
    try:
        return fetch_document(url, headers, verify=verify)
    except HttpError as error:
        if error.status in (404, 410):
            return None
        raise


def url_exists(url: str) -> bool:
    """Return whether `url` exists, without downloading it."""
    try:
        return _send_request(url, {}, True, lambda _response: True)
    except HttpError as error:
        if error.may_be_missing:
            return False
        raise


def get_size_if_seekable(url: str, *, verify: str | bool = True) -> int | None:
    """Return the size of `url` if it supports range requests. Raise HttpError if unreachable."""

    def handle_response(response: requests.Response) -> int | None:
        length, unit = (
            response.headers.get(name, "") for name in ("Content-Length", "Accept-Ranges")
        )
        return int(length) if length.isdecimal() and unit == "bytes" else None

    try:
        return (
            None
            if get_local_path(url)
            else _send_request(url, _IDENTITY_ENCODING, verify, handle_response, "HEAD")
        )
    except HttpError as error:
        if error.status is None:
            raise
        return None  # e.g. a signed URL is valid only for GET


def fetch_range(url: str, start: int, end: int, size: int, *, verify: str | bool = True) -> bytes:
    """Return bytes [`start`, `end`) of `url`, whose total length is `size`. Raises HttpError."""

    def handle_response(response: requests.Response) -> bytes:
        expected_range = f"bytes {start}-{end - 1}/{size}"
        if (content_range := response.headers.get("Content-Range")) == expected_range:
            data: bytes = response.raw.read(end - start, decode_content=False)
            if len(data) == end - start:
                return data
        raise RangeRequestError(
            f"range request to {redact_urls(url)} failed: expected {end - start:,} bytes "
            f"with Content-Range {expected_range!r}, got Content-Range {content_range!r}"
        )

    return _send_request(
        url, {**_IDENTITY_ENCODING, "Range": f"bytes={start}-{end - 1}"}, verify, handle_response
    )


def download_file(
    url: str,
    path: Path,
    sha256: str | None = None,
    *,
    advance: progress.AdvanceCallback | None = None,
    verify: str | bool = True,
) -> str:
    """Download `url` to `path` atomically, verify `sha256`, and return the actual sha256.

    Show a progress bar, unless the caller passes an `advance` callback.
    """
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as output:
        return download_to_file(url, output, sha256, advance=advance, verify=verify)


def download_to_file(
    url: str,
    output: IO[bytes],
    sha256: str | None = None,
    *,
    advance: progress.AdvanceCallback | None = None,
    verify: str | bool = True,
) -> str:
    """Download `url` into `output`. A `#sha256=` fragment is also verified."""

    def write_chunks(read_chunk: Callable[[], bytes], size: int | None) -> str:
        _check_size_limit(MAX_DOWNLOAD_BYTES, size or 0, url)
        output.seek(0)
        output.truncate()
        digest = hashlib.sha256()
        progress_bar = (
            nullcontext(advance) if advance else progress.track_task(get_url_file_name(url), size)
        )
        with progress_bar as advance_bar:
            for chunk in iter(read_chunk, b""):
                output.write(chunk)
                digest.update(chunk)
                advance_bar(len(chunk))
                _check_size_limit(MAX_DOWNLOAD_BYTES, output.tell(), url)
        output.flush()
        return digest.hexdigest()

    def handle_response(response: requests.Response) -> str:
        length = response.headers.get("Content-Length", "")
        # Some servers label an archive as gzip-encoded; the sha256 is of the bytes as stored.
        return write_chunks(
            lambda: response.raw.read(_CHUNK_SIZE, decode_content=False),
            int(length) if length.isdecimal() else None,
        )

    if source := get_local_path(url):
        try:
            stream = source.open("rb")
        except OSError as error:
            raise _build_file_error(url, error) from None
        with stream:
            actual_sha256 = write_chunks(lambda: stream.read(_CHUNK_SIZE), source.stat().st_size)
    else:
        actual_sha256 = _send_request(url, _IDENTITY_ENCODING, verify, handle_response)
    fragment_match = re.search("#(?:.*&)?sha256=([^&]*)", url)
    for expected_sha256 in (sha256, fragment_match and fragment_match[1]):
        if expected_sha256 and expected_sha256.lower() != actual_sha256:
            raise HttpError(
                f"{redact_urls(url)} has sha256 {actual_sha256}, expected {expected_sha256}",
                "the file changed on the server or was corrupted in transit; try again",
            )
    return actual_sha256


def stream_response[T](
    url: str,
    headers: Mapping[str, str],
    consume_chunks: Callable[[Iterator[bytes]], T],
    form: Mapping[str, str] | None = None,
) -> T:
    """Pass the response body to `consume_chunks`, which is called again after a broken transfer.

    With `form`, send a POST request.
    """

    def handle_response(response: requests.Response) -> T:
        return consume_chunks(
            iter(lambda: response.raw.read(_CHUNK_SIZE, decode_content=False), b"")
        )

    method = "POST" if form else "GET"
    return _send_request(
        url, _IDENTITY_ENCODING | dict(headers), True, handle_response, method, form
    )


def _send_request[T](
    url: str,
    headers: Mapping[str, str],
    verify: str | bool,
    handle_response: Callable[[requests.Response], T],
    method: str = "GET",
    form: Mapping[str, str] | None = None,
) -> T:
    """Request `url` and pass the response to `handle_response`. Retry transient failures."""
    redacted_url, timeout, ca_bundle = (
        redact_urls(url),
        get_http_timeout(),
        _resolve_ca_bundle(verify),
    )
    # Without `auth`, requests replaces an Authorization header with the login in ~/.netrc.
    auth = (lambda request: request) if "Authorization" in headers else None
    for attempt in range(1, MAX_ATTEMPTS + 1):
        backoff_seconds = INITIAL_BACKOFF * 2 ** (attempt - 1)
        try:
            with get_session().request(
                method,
                url,
                headers=headers,
                data=form,
                auth=auth,
                stream=True,
                timeout=timeout,
                verify=ca_bundle,
            ) as response:
                if response.status_code in ((200, 206) if "Range" in headers else (200,)):
                    return handle_response(response)
                failure = _build_status_error(redacted_url, response)
                if response.status_code not in _RETRYABLE_STATUSES:
                    raise failure
                if (retry_after := response.headers.get("Retry-After", "")).isdecimal():
                    backoff_seconds = min(int(retry_after), MAX_BACKOFF)
        except requests.exceptions.SSLError as error:
            raise HttpError(
                f"no secure connection to {redacted_url}: {_describe_root_cause(error)}",
                "set REQUESTS_CA_BUNDLE to a file with the certificate of that server's authority",
            ) from None
        except requests.TooManyRedirects:
            raise HttpError(f"{redacted_url} redirects too many times", "check the URL") from None
        except ValueError:
            raise HttpError(
                f"{redacted_url} is not a URL that can be fetched", "check the URL"
            ) from None
        except (requests.RequestException, TransportError) as error:
            failure = HttpError(
                (
                    f"cannot fetch {redacted_url} ({MAX_ATTEMPTS} attempts): "
                    f"{_describe_root_cause(error)}"
                ),
                "check the URL, the network and HTTPS_PROXY; for a slow server increase "
                "CUDAGATE_HTTP_TIMEOUT",
            )
        if attempt < MAX_ATTEMPTS:
            time.sleep(backoff_seconds)
    raise failure


def get_http_timeout() -> float:
    setting = os.environ.get("CUDAGATE_HTTP_TIMEOUT") or str(DEFAULT_TIMEOUT)
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", setting) or not float(setting):
        raise UsageError(
            f"CUDAGATE_HTTP_TIMEOUT is {setting!r}", "set the variable to a number of seconds"
        )
    return float(setting)


def _resolve_ca_bundle(verify: str | bool) -> str | bool:
    if verify is True:
        verify = next(filter(None, map(os.environ.get, _CA_VARIABLES)), True)
    if isinstance(verify, str) and not os.path.exists(verify):
        raise HttpError(
            f"the CA bundle {verify} does not exist", f"check {', '.join(_CA_VARIABLES)}"
        )
    return verify


def _build_status_error(redacted_url: str, response: requests.Response) -> HttpError:
    status = response.status_code
    fix = "try again later" if status in _RETRYABLE_STATUSES else "check the URL"
    if status in (401, 403):
        fix = "put credentials for that host in ~/.netrc, or as user:password@ in the URL"
    cause = f"{redacted_url} returned {status} {response.reason or ''}".rstrip()
    # A challenge names the server that gets the login, so a redirect's target must not supply it.
    is_other_origin = response.history and get_session().should_strip_auth(  # type: ignore[no-untyped-call]
        response.history[0].url, response.url
    )
    challenge = "" if is_other_origin else response.headers.get("WWW-Authenticate", "")
    return HttpError(cause, fix, status, challenge)


def _build_file_error(url: str, error: OSError) -> HttpError:
    status = 404 if isinstance(error, FileNotFoundError | NotADirectoryError) else None
    return HttpError(f"{url}: {error.strerror}", "check the path", status)


def _check_size_limit(limit: int, size: int, url: str) -> None:
    if size > limit:
        raise HttpError(
            f"{redact_urls(url)} is larger than {format_byte_size(limit)}", "check the URL"
        )


def _describe_root_cause(error: BaseException) -> str:
    """Describe the innermost error: the outer ones repeat the URL, which may contain a token."""
    while inner_error := error.__cause__ or error.__context__:
        error = inner_error
    message = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return redact_urls(re.sub(r"with url: \S+", "", message))
