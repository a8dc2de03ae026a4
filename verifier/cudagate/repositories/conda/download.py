"""Downloads from a channel, with conda's settings for mirrors, certificates and proxies."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

lazy from requests.adapters import HTTPAdapter

from cudagate.repositories.candidates import FileLocation
from cudagate.repositories.conda.config import Channel, CondaConfig, load_conda_config
from cudagate.util import http, progress
from cudagate.util.errors import CannotCheckError

MIN_PROGRESS_BAR_SIZE = 5_000_000
_MAX_HASH_ATTEMPTS = 2  # util.http already retries interrupted transfers


class NotFoundError(CannotCheckError):
    """No mirror of the channel has the file."""


def download_from_channel(
    channel: Channel,
    path: str,
    target: Path,
    *,
    sha256: str | None = None,
    size: int | None = None,
    check_cancelled: Callable[[], None] = lambda: None,
) -> None:
    """Download `path` to `target` from the first mirror of `channel` that has it.

    `check_cancelled` is called during the transfer and may raise to abort it.
    """
    config, failures = load_conda_config(), []
    name = path.rpartition("/")[2] if size else f"{channel.name}/{path}"
    for base_url in channel.urls:
        if config.offline and not http.get_local_path(base_url):
            raise CannotCheckError(
                f"{name} is not in the cache, and conda is set to be offline",
                "unset `offline` in your .condarc, or CONDA_OFFLINE",
            )
        _configure_session(base_url, config)
        url = f"{base_url}/{path}"
        for _ in range(_MAX_HASH_ATTEMPTS):
            is_small = size is not None and size < MIN_PROGRESS_BAR_SIZE
            progress_bar = (
                nullcontext(lambda _count: None) if is_small else progress.track_task(name, size)
            )
            try:
                with progress_bar as advance, target.open("wb") as stream:
                    on_progress = add_cancellation_check(advance, check_cancelled)
                    actual_sha256 = http.download_to_file(
                        url, stream, advance=on_progress, verify=config.ssl_verify
                    )
            except http.HttpError as error:
                failures.append(error)
                break
            if sha256 in (None, actual_sha256):
                return
            failures.append(
                http.HttpError(
                    f"{name} from {channel.name} has sha256 {actual_sha256}, expected {sha256}",
                    "try again; if the channel has replaced the file, run `cudagate lock`",
                )
            )
    if other_errors := [failure for failure in failures if failure.status not in (404, 410)]:
        raise other_errors[0]
    raise NotFoundError(
        f"the channel {channel.name} has no {path}",
        "if a lock file lists it, run `cudagate lock`; else check the channel's mirror",
    )


def get_file_location(channel: Channel, path: str) -> FileLocation | None:
    """Return the location of `path` in `channel`.

    Return None if conda is offline or `channel` has several mirrors.
    """
    config = load_conda_config()
    if config.offline or len(channel.urls) > 1:
        return None
    _configure_session(channel.urls[0], config)
    return FileLocation(f"{channel.urls[0]}/{path}", config.ssl_verify)


def add_cancellation_check(
    advance: progress.AdvanceCallback, check_cancelled: Callable[[], None]
) -> progress.AdvanceCallback:
    def on_progress(count: int) -> None:
        check_cancelled()
        advance(count)

    return on_progress


def _configure_session(base_url: str, config: CondaConfig) -> None:
    """Apply conda's proxies, and its client certificate for `base_url`, to the shared session."""
    if config.proxy_servers:
        http.get_session().proxies.update(config.proxy_servers)
    if config.client_cert and base_url.startswith("https://"):

        class WithCertificate(HTTPAdapter):
            def send(self, *args: Any, **options: Any) -> Any:
                return super().send(*args, **{**options, "cert": config.client_cert})

        # Replace the dict, since other threads may be iterating over the old one.
        session = http.get_session()
        session.adapters = {f"{base_url}/": WithCertificate(), **session.adapters}
