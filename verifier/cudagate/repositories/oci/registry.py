"""Image references, and the pull requests of the OCI distribution API."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import urlencode

import msgspec

from cudagate.binary.source import FormatError
from cudagate.repositories.oci.credentials import DOCKER_HUB, Login, find_login, normalize_registry
from cudagate.repositories.oci.documents import Blob, join_document, parse_document, verify_chunks
from cudagate.util import http
from cudagate.util.errors import CannotCheckError, UsageError

_PATH_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    r"(?:(?P<scheme>docker|https?)://)?"
    r"(?:(?P<registry>(?:localhost|[\w-]+(?:\.[\w-]+)+|\[[0-9a-f:]+\]|[\w-]+(?=:[0-9]))"
    r"(?::[0-9]{1,5})?)/)?"
    rf"(?P<repository>{_PATH_COMPONENT}(?:/{_PATH_COMPONENT})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_LOOPBACK = re.compile(r"(localhost|127(\.[0-9]+){3}|\[::1\])(:[0-9]+)?")
_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


@dataclass(frozen=True, kw_only=True)
class Reference:
    scheme: str
    registry: str
    repository: str
    tag: str
    digest: str | None

    @classmethod
    def parse(cls, text: str) -> Reference:
        """Parse `text` as Docker does. A loopback registry uses HTTP unless `text` names HTTPS."""
        if not (match := _REFERENCE.fullmatch(text)):
            raise UsageError(
                f"{re.sub(r'[^/]*:[^/]*@(?=.*/)', '***@', text)} is not a file, an OCI layout or "
                "an image reference",
                "pass a path, or a reference such as ghcr.io/team/train:1.0",
            )
        registry, repository = (
            normalize_registry(match["registry"] or DOCKER_HUB),
            match["repository"],
        )
        if registry == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        default_scheme = "http" if _LOOPBACK.fullmatch(registry) else "https"
        return cls(
            scheme=default_scheme if match["scheme"] in (None, "docker") else match["scheme"],
            registry=registry,
            repository=repository,
            tag=match["tag"] or "latest",
            digest=match["digest"],
        )

    @property
    def base_url(self) -> str:
        host = "registry-1.docker.io" if self.registry == DOCKER_HUB else self.registry
        return f"{self.scheme}://{host}/v2/{self.repository}"


class _TokenResponse(msgspec.Struct):
    token: str = ""
    access_token: str = ""


class Registry:
    """One repository of a registry. A stored login is read only when the registry asks for it."""

    is_remote = True

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._auth_headers: dict[str, str] = {}

    def read_root_manifest(self) -> bytes:
        return self._fetch_manifest(self._reference.digest, None)

    def read_manifest(self, blob: Blob) -> bytes:
        return self._fetch_manifest(blob.digest, blob.size)

    def has_blob(self, blob: Blob) -> bool:
        return True

    def stream_blob[T](self, blob: Blob, consume_chunks: Callable[[Iterator[bytes]], T]) -> T:
        return self._stream_path(f"blobs/{blob.digest}", {}, consume_chunks)

    def _fetch_manifest(self, digest: str | None, size: int | None) -> bytes:
        return self._stream_path(
            f"manifests/{digest or self._reference.tag}",
            {"Accept": ", ".join(_MANIFEST_TYPES)},
            lambda chunks: join_document(verify_chunks(chunks, "the manifest", digest, size)),
        )

    def _stream_path[T](
        self, path: str, headers: Mapping[str, str], consume_chunks: Callable[[Iterator[bytes]], T]
    ) -> T:
        def consume_response(chunks: Iterator[bytes]) -> T:
            try:
                return consume_chunks(chunks)
            except FormatError as error:  # `http` would report a ValueError as an invalid URL
                raise CannotCheckError(str(error), "try again, or push the image again") from None

        def send_request() -> T:
            url = f"{self._reference.base_url}/{path}"
            return http.stream_response(url, {**headers, **self._auth_headers}, consume_response)

        try:
            try:
                return send_request()
            except http.HttpError as error:
                if error.status != 401 or not self._authenticate(error.challenge):
                    raise
            return send_request()
        except http.HttpError as error:
            raise self._add_fix(error) from None

    def _add_fix(self, error: http.HttpError) -> http.HttpError:
        if error.status in (401, 403):
            login_state = "with the stored login" if self._login else "with no stored login"
            fix = f"check the image's name, and run `docker login {self._reference.registry}`"
            return http.HttpError(f"{error.cause}, {login_state}", fix, error.status)
        if error.status == 404:
            return http.HttpError(error.cause, "check the image's name and tag", error.status)
        return error

    @cached_property
    def _login(self) -> Login | None:
        return find_login(self._reference.registry, self._reference.repository)

    def _authenticate(self, challenge: str) -> bool:
        """Answer a WWW-Authenticate `challenge`. Return whether to send the request again."""
        scheme = challenge.partition(" ")[0].lower()
        if scheme == "bearer":
            matches = re.findall(r'(\w+)=(?:"([^"]*)"|([^,\s]+))', challenge)
            parameters = {name.lower(): quoted or bare for name, quoted, bare in matches}
            self._auth_headers = {"Authorization": f"Bearer {self._fetch_token(parameters)}"}
            return True
        if scheme == "basic" and self._login:
            self._auth_headers = {"Authorization": self._login.basic_authorization}
            return True
        return False

    def _fetch_token(self, parameters: Mapping[str, str]) -> str:
        realm, login = parameters.get("realm", ""), self._login
        if not realm.startswith(("https://", f"{self._reference.scheme}://")):
            raise CannotCheckError(
                f"{self._reference.registry} names the token server {http.redact_urls(realm)!r}, "
                "expected an https:// URL",
                "correct the registry's `realm`",
            )
        query = {"scope": f"repository:{self._reference.repository}:pull"}
        query |= {"service": parameters["service"]} if "service" in parameters else {}
        if login and login.is_identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": login.secret}
            form = {**query, **grant, "client_id": "cudagate"}
            content = http.stream_response(realm, {}, join_document, form)
        else:
            url = f"{realm}{'&' if '?' in realm else '?'}{urlencode(query)}"
            headers = {"Authorization": login.basic_authorization} if login else {}
            content = http.stream_response(url, headers, join_document)
        response = parse_document(content, _TokenResponse, "the token server's response")
        if not re.fullmatch(r"[!-~]+", token := response.token or response.access_token):
            raise FormatError("the token server's response has no valid token")
        return token
