"""The user's conda configuration (.condarc, CONDA_* variables), and channel name resolution."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
lazy import ssl

lazy from rattler import Channel as RattlerChannel

from cudagate.util.errors import UsageError
from cudagate.util.serialization import YamlSyntaxError, parse_yaml

_LIST_KEYS = ("channels", "default_channels", "pinned_packages")
_MAP_KEYS = ("custom_channels", "custom_multichannels", "mirrored_channels", "proxy_servers")
_TLS_KEYS = ("ssl_verify", "client_ssl_cert", "client_ssl_cert_key")
_SCALAR_KEYS = ("channel_alias", "channel_priority", "offline", *_TLS_KEYS)
_TRUE_VALUES = ("true", "yes", "on", "1")
_FALSE_VALUES = ("false", "no", "off", "0")


@dataclass(frozen=True, repr=False)  # any field may contain a password
class CondaConfig:
    channels: tuple[str, ...] = ()
    default_channels: tuple[str, ...] = ()
    channel_alias: str = ""
    custom_channels: Mapping[str, str] = field(default_factory=dict)
    custom_multichannels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    mirrored_channels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    proxy_servers: Mapping[str, str] = field(default_factory=dict)
    ssl_verify: bool | str = True  # or the path of a certificate bundle
    client_cert: str | tuple[str, str] | None = None
    offline: bool = False
    channel_priority: str = "flexible"
    pinned_packages: tuple[str, ...] = ()


def load_conda_config() -> CondaConfig:
    """Merge the user's conda settings. Later sources take precedence, also in channel order."""
    settings: dict[str, Any] = {}
    for source in (*map(_read_config_file, _iter_config_files()), _read_environment_settings()):
        for key, value in source.items():
            if key in _LIST_KEYS:
                value = (*map(os.path.expandvars, value), *settings.get(key, ()))
            elif key in _MAP_KEYS:
                value = {**settings.get(key, {}), **value}
            settings[key] = value
    cert, key_file = (
        _expand_path(settings.get("client_ssl_cert")),
        _expand_path(settings.get("client_ssl_cert_key")),
    )
    return CondaConfig(
        channels=tuple(dict.fromkeys(settings.get("channels", ()))),
        default_channels=settings.get("default_channels", ()),
        channel_alias=os.path.expandvars(settings.get("channel_alias", "")),
        custom_channels=_expand_string_values(settings.get("custom_channels", {})),
        custom_multichannels=_expand_list_values(settings.get("custom_multichannels", {})),
        mirrored_channels=_expand_list_values(settings.get("mirrored_channels", {})),
        proxy_servers=_expand_string_values(settings.get("proxy_servers", {})),
        ssl_verify=_parse_ssl_verify(settings.get("ssl_verify", "true")),
        client_cert=(cert, key_file) if cert and key_file else cert or None,
        offline=settings.get("offline", "").lower() in _TRUE_VALUES,
        channel_priority=settings.get("channel_priority", "flexible").lower(),
        pinned_packages=settings.get("pinned_packages", ()),
    )


def _iter_config_files() -> Iterator[Path]:
    environ, home = os.environ, Path.home()
    directories = [
        "/etc/conda",
        "/var/lib/conda",
        _find_conda_root(),
        environ.get("XDG_CONFIG_HOME") and f"{environ['XDG_CONFIG_HOME']}/conda",
        home / ".config" / "conda",
        home / ".conda",
    ]
    for directory in filter(None, directories):
        yield from _list_config_files(Path(directory))
    yield home / ".condarc"
    yield home / ".mambarc"
    if prefix := environ.get("CONDA_PREFIX"):
        yield from _list_config_files(Path(prefix))
    if condarc_path := environ.get("CONDARC"):
        yield Path(condarc_path).expanduser()


def _find_conda_root() -> str | None:
    """Return conda's base prefix.

    CONDA_ROOT is set only inside conda; an activated shell has _CONDA_ROOT and CONDA_EXE.
    """
    executable = os.environ.get("CONDA_EXE")
    root = os.environ.get("CONDA_ROOT") or os.environ.get("_CONDA_ROOT")
    return root or (executable and os.path.dirname(os.path.dirname(executable)))


def _list_config_files(directory: Path) -> list[Path]:
    return [
        directory / ".condarc",
        directory / "condarc",
        *sorted(directory.glob("condarc.d/*.y*ml")),
    ]


def _read_config_file(path: Path) -> dict[str, Any]:
    if not os.path.isfile(path):
        return {}
    try:
        document = parse_yaml(path.read_bytes()) or {}
    except YamlSyntaxError as error:
        location = error.format_location(path)  # `error.problem` may contain a password
        raise UsageError(f"{location}: this is not valid YAML", "correct that file") from None
    if not isinstance(document, dict):
        raise UsageError(f"{path}: expected `key: value` lines", "correct that file")
    settings = {}
    for keys, expected_type, type_name in (
        (_LIST_KEYS, list, "list"),
        (_MAP_KEYS, dict, "map"),
        (_SCALAR_KEYS, str, "value"),
    ):
        for key in keys:
            value = document.get(key)
            if value in (None, "", "null", "~"):
                continue
            if not isinstance(value, expected_type) or (
                isinstance(value, list) and not all(isinstance(item, str) for item in value)
            ):
                raise UsageError(
                    f"{path}: `{key}` must be a plain {type_name}", "correct that file"
                )
            settings[key] = value
    return settings


def _read_environment_settings() -> dict[str, Any]:
    return {
        key: _split_list_setting(key, value) if key in _LIST_KEYS else value
        for key in (*_LIST_KEYS, *_SCALAR_KEYS)
        if (value := os.environ.get(f"CONDA_{key.upper()}"))
    }


def _split_list_setting(key: str, value: str) -> list[str]:
    items = value.split("&" if key == "pinned_packages" else ",")  # a spec may contain commas
    return [item.strip() for item in items if item.strip()]


def _expand_string_values(mapping: Mapping[str, Any]) -> dict[str, str]:
    return {name: os.path.expandvars(str(value)) for name, value in mapping.items()}


def _expand_list_values(mapping: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    return {
        name: tuple(os.path.expandvars(str(item)) for item in _ensure_list(value))
        for name, value in mapping.items()
    }


def _ensure_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _expand_path(text: str | None) -> str:
    return os.path.expanduser(os.path.expandvars(text or ""))


def _parse_ssl_verify(setting: str) -> bool | str:
    if setting.lower() in (*_TRUE_VALUES, *_FALSE_VALUES):
        return setting.lower() in _TRUE_VALUES
    if setting == "truststore":
        default_paths = ssl.get_default_verify_paths()
        return default_paths.cafile or default_paths.capath or True
    if not os.path.exists(_expand_path(setting)):
        raise UsageError(
            f"conda's ssl_verify is set to {_expand_path(setting)}, which does not exist",
            "correct the path in your .condarc or in CONDA_SSL_VERIFY",
        )
    return _expand_path(setting)


CONDA_FORGE = "conda-forge"
NO_DEFAULTS = "nodefaults"
_TOKEN = re.compile(r"/t/[^/]+")


@dataclass(frozen=True)
class Channel:
    name: str  # safe to print and to store: no host, no credentials
    urls: tuple[str, ...] = field(repr=False)  # mirrors, in order; these may contain credentials


def get_search_order(requested_channels: Iterable[str] = ()) -> tuple[Channel, ...]:
    """Return `requested_channels`, then conda-forge, then the user's configured channels.

    If `requested_channels` contains `nodefaults`, return only the requested channels.
    """
    config, locations = load_conda_config(), list(requested_channels)
    if NO_DEFAULTS not in locations:
        # Anaconda's `defaults` has its own terms of use, so it must be requested explicitly.
        locations += [
            CONDA_FORGE,
            *(location for location in config.channels if location != "defaults"),
        ]
    channels_by_name: dict[str, Channel] = {}
    for location in locations:
        for channel in resolve_channels(location, config) if location != NO_DEFAULTS else ():
            if channel.name not in channels_by_name:
                channels_by_name[channel.name] = channel
            elif location in requested_channels and not set(channel.urls) & set(
                channels_by_name[channel.name].urls
            ):
                raise UsageError(
                    f"two channels are both named {channel.name!r}",
                    "rename one channel, or define it under custom_multichannels in your .condarc",
                )
    return tuple(channels_by_name.values())


def find_channel(name: str, requested_channels: Iterable[str] = ()) -> Channel:
    """Resolve a stored channel `name` with this machine's configuration."""
    channels_by_name = {channel.name: channel for channel in get_search_order(requested_channels)}
    return channels_by_name.get(name) or resolve_channels(name)[0]


def resolve_channels(location: str, config: CondaConfig | None = None) -> tuple[Channel, ...]:
    """Resolve a name, URL or path to channels. A multichannel resolves to several."""
    config = config or load_conda_config()
    members = config.custom_multichannels.get(location)
    if location == "defaults":
        members = members or config.default_channels
        if not members:
            raise UsageError(
                "the channel `defaults` has no URL on this machine",
                "list the channel's URLs under default_channels in your .condarc",
            )
    if members and len(members) == 1:
        return (Channel(location, _resolve_channel(members[0], config).urls),)
    return tuple(_resolve_channel(member, config) for member in members or [location])


def resolve_channel_url(url: str) -> Channel:
    """Resolve a channel URL from a lock file, using the user's mirror if one is configured."""
    config, alias = load_conda_config(), _get_default_alias()
    return _resolve_channel(url.removeprefix(alias) or url, config)


def _resolve_channel(location: str, config: CondaConfig) -> Channel:
    if _is_url_or_path(location):
        return Channel(_get_channel_name(location), (_to_url(location),))
    name = location.strip("/")
    if mirrors := config.mirrored_channels.get(name):
        return Channel(name, tuple(_to_url(mirror) for mirror in mirrors))
    for prefix, base_url in config.custom_channels.items():
        if f"{name}/".startswith(f"{prefix.strip('/')}/"):
            return Channel(name, (f"{_to_url(base_url)}/{name}",))
    # A corporate mirror is configured by URL, and users often cannot reach the upstream channel.
    mirror_urls = [
        url for url in config.channels if _is_url_or_path(url) and _get_channel_name(url) == name
    ]
    if mirror_urls:
        return Channel(name, tuple(_to_url(url) for url in mirror_urls))
    return Channel(name, (f"{_to_url(config.channel_alias or _get_default_alias())}/{name}",))


def _get_default_alias() -> str:
    return RattlerChannel(CONDA_FORGE).base_url.rstrip("/").removesuffix(CONDA_FORGE)


def _is_url_or_path(location: str) -> bool:
    return "://" in location or location.startswith(("/", ".", "~"))


def _to_url(location: str) -> str:
    if "://" in location:
        return location.rstrip("/")
    return Path(os.path.abspath(os.path.expanduser(location))).as_uri()


def _get_channel_name(location: str) -> str:
    """Return the last path component, with its label if present: `team` or `team/label/dev`."""
    url = urlsplit(_to_url(location))
    path = url.path if url.scheme == "file" else _TOKEN.sub("", url.path)
    path_components = [unquote(part) for part in path.split("/") if part]
    name_parts = (
        path_components[-3:] if path_components[-2:-1] == ["label"] else path_components[-1:]
    )
    return "/".join(name_parts) or "root"
