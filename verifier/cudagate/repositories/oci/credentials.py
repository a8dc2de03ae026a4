"""The registry logins that `docker login` and `podman login` store."""

import base64
import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from cudagate.util.errors import CannotCheckError

DOCKER_HUB = "docker.io"
_DOCKER_HUB_LOGIN_KEY = "https://index.docker.io/v1/"
_IDENTITY_TOKEN_USER = "<token>"  # a credential helper's user name for an identity token
_HELPER_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Login:
    user: str
    secret: str = field(repr=False)

    @property
    def is_identity_token(self) -> bool:
        """Whether `secret` is an OAuth 2 refresh token rather than a password."""
        return self.user == _IDENTITY_TOKEN_USER

    @property
    def basic_authorization(self) -> str:
        return "Basic " + base64.b64encode(f"{self.user}:{self.secret}".encode()).decode()


class _StoredLogin(msgspec.Struct):
    auth: str = ""
    username: str = ""
    password: str = ""
    identitytoken: str = ""


class _LoginFile(msgspec.Struct, rename="camel"):
    auths: dict[str, _StoredLogin] | None = None
    cred_helpers: dict[str, str] | None = None
    creds_store: str = ""


class _HelperOutput(msgspec.Struct, rename="pascal"):
    username: str
    secret: str


def find_login(registry: str, repository: str) -> Login | None:
    for path in _iter_login_files():
        try:
            login_file = msgspec.json.decode(path.read_bytes(), type=_LoginFile)
            if login := _select_login(login_file, registry, repository):
                return login
        except FileNotFoundError, NotADirectoryError:
            continue
        except (OSError, ValueError) as error:
            # A decoding error may quote the secret.
            cause = error.strerror if isinstance(error, OSError) else "its format is invalid"
            raise CannotCheckError(
                f"cannot read the login for {registry} in {path}: {cause}",
                f"run `docker login {registry}` again",
            ) from None
    return None


def _iter_login_files() -> Iterator[Path]:
    """Yield the files in the order of containers-auth.json(5)."""
    if path := os.environ.get("REGISTRY_AUTH_FILE"):
        yield Path(path)
    if runtime_directory := os.environ.get("XDG_RUNTIME_DIR"):
        yield Path(runtime_directory, "containers/auth.json")
    yield Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "containers/auth.json")
    yield Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")


def _select_login(login_file: _LoginFile, registry: str, repository: str) -> Login | None:
    server = _DOCKER_HUB_LOGIN_KEY if registry == DOCKER_HUB else registry
    helpers = {_normalize_key(key): name for key, name in (login_file.cred_helpers or {}).items()}
    helper = helpers.get(registry) or login_file.creds_store
    if helper and (login := _run_credential_helper(helper, server)):
        return login
    entries = {_normalize_key(key): entry for key, entry in (login_file.auths or {}).items()}
    scope = f"{registry}/{repository}"  # Podman also stores logins for a namespace
    while scope and scope not in entries:
        scope = scope.rpartition("/")[0]
    entry = entries.get(scope, _StoredLogin())
    if entry.identitytoken:
        return Login(_IDENTITY_TOKEN_USER, entry.identitytoken)
    if entry.auth:
        user, _, password = base64.b64decode(entry.auth).decode().partition(":")
        return Login(user, password)
    return Login(entry.username, entry.password) if entry.password else None


def _normalize_key(key: str) -> str:
    return normalize_registry(match[1] if (match := re.match(r"https?://([^/]*)", key)) else key)


def normalize_registry(registry: str) -> str:
    return DOCKER_HUB if registry in ("index.docker.io", "registry-1.docker.io") else registry


def _run_credential_helper(name: str, server: str) -> Login | None:
    program = f"docker-credential-{name}"
    try:
        process = subprocess.run(
            [program, "get"],
            input=server.encode(),
            capture_output=True,
            timeout=_HELPER_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CannotCheckError(
            f"the credential helper {program} failed: {getattr(error, 'strerror', 'timeout')}",
            "install it, or remove it from Docker's config.json",
        ) from None
    if process.returncode:
        return None  # it has no login for `server`
    output = msgspec.json.decode(process.stdout, type=_HelperOutput)
    return Login(output.username, output.secret) if output.secret else None
