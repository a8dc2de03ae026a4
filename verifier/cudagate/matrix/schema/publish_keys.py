"""The `publish` and `workflow` keys: the upload targets of a release and its CI job settings."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from cudagate.matrix.schema.document import YamlNode
from cudagate.matrix.schema.value_parsers import (
    BYTE_COUNT,
    LINE,
    Key,
    ValueParser,
    make_choice_parser,
    make_list_parser,
    make_object_schema,
    make_record_parser,
    make_regex_parser,
    make_scalar_parser,
    make_token_list_parser,
    read_keys,
)
from cudagate.packages.compatibility import Platform
from cudagate.packages.metadata import PublishService
from cudagate.util.errors import UsageError
from cudagate.util.http import redact_urls

HOSTED_RUNNERS = {
    Platform.LINUX_64: "ubuntu-latest",
    Platform.LINUX_AARCH64: "ubuntu-24.04-arm",
    Platform.WIN_64: "windows-latest",
}


class PagesContent(StrEnum):
    CHANNEL = "channel"
    LEDGER = "ledger"
    NONE = "none"


@dataclass(frozen=True, kw_only=True)
class PublishTarget:
    to: PublishService
    files: tuple[str, ...] = ("*",)  # globs over file names
    owner: str = ""
    label: str = "main"
    repository: str = ""
    tag: str = "v{version}"
    url: str = ""  # with `upload_url`: a server other than the service's default
    upload_url: str = ""
    max_file_size: int | None = None  # bytes. None: the service's default
    max_project_size: int | None = None


@dataclass(frozen=True, kw_only=True)
class WorkflowSettings:
    build_runners: Mapping[Platform, tuple[str, ...]] = field(default_factory=dict)
    pages: PagesContent = PagesContent.CHANNEL

    def get_runner_labels(self, platform: Platform) -> tuple[str, ...]:
        return self.build_runners.get(platform) or (HOSTED_RUNNERS[platform],)


def _validate_public_url(text: str) -> str:
    """Return `text` if it is an HTTP URL with no password, token or query. The ledger is public."""
    if not re.fullmatch(r"(?!.*/t/)https?://[\w.:\[\]-]+(/[\w.~%+/-]*)?", text, re.ASCII):
        raise UsageError(
            f"{redact_urls(text)!r} is not an http address with no credentials",
            "pass credentials to the uploading tool through its own variables",
        )
    return text


_URL = make_scalar_parser(_validate_public_url)
_NAME_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_NAME = make_regex_parser(_NAME_PATTERN, "a name", "use letters, digits, `-`, `_` and `.` only")
_TARGET_KEYS = {
    "to": Key(make_choice_parser(PublishService), "The service.", required=True),
    "files": Key(
        make_list_parser(LINE), "Globs over file names. Default: all that the service accepts."
    ),
    "owner": Key(_NAME, "anaconda: the user or organisation."),
    "label": Key(_NAME, "anaconda: the label. Default: main."),
    "repository": Key(
        make_regex_parser(
            rf"({_NAME_PATTERN}(:[0-9]+)?/)?{_NAME_PATTERN}/{_NAME_PATTERN}",
            "a repository",
            "use the format OWNER/NAME",
        ),
        "github: OWNER/NAME, or HOST/OWNER/NAME.",
    ),
    "tag": Key(
        make_regex_parser(
            r"(?![-./])(?!.*\.\.)([A-Za-z0-9_./-]|\{version\})+",
            "a tag",
            "use letters, digits, `-`, `_`, `.`, `/` and {version} only",
        ),
        "github: the release's tag. Default: v{version}.",
    ),
    "upload_url": Key(_URL, "pypi, anaconda: another server's upload address."),
    "url": Key(_URL, "With `upload_url`: that server's index or channel."),
    "max_file_size": Key(BYTE_COUNT, "pypi: the project's limit for one file. Default: 100 MiB."),
    "max_project_size": Key(BYTE_COUNT, "pypi: its limit for all files. Default: 10 GiB."),
}
_REQUIRED_KEY = {PublishService.ANACONDA: "owner", PublishService.GITHUB: "repository"}
_OPTIONAL_KEYS = {
    PublishService.PYPI: ("url", "upload_url", "max_file_size", "max_project_size"),
    PublishService.ANACONDA: ("label", "url", "upload_url"),
    PublishService.GITHUB: ("tag",),
}


def _read_target(node: YamlNode) -> PublishTarget:
    values = read_keys(node, _TARGET_KEYS)
    service = values["to"]
    required_key = _REQUIRED_KEY.get(service, "to")
    if required_key not in values:
        raise node.make_error(
            f"publishing to {service} requires `{required_key}`", f"add `{required_key}:`"
        )
    if unsupported_keys := sorted(
        values.keys() - {"to", "files", required_key, *_OPTIONAL_KEYS[service]}
    ):
        raise node.make_error(
            f"`{unsupported_keys[0]}` is not valid for {service}", "remove the key"
        )
    if ("url" in values) != ("upload_url" in values):
        # With `url` alone, a private package would go to the public service.
        raise node.make_error(
            "`url` and `upload_url` name one server, and one of them is missing",
            f"set both, or neither for {service} itself",
        )
    return PublishTarget(**values)


PUBLISH = make_list_parser(ValueParser(_read_target, make_object_schema(_TARGET_KEYS)))

_LABELS = make_token_list_parser(LINE)


def _read_runners(node: YamlNode) -> dict[Platform, tuple[str, ...]]:
    if not node.is_mapping:
        return {Platform.LINUX_64: _LABELS.read(node)}
    return {
        make_choice_parser(Platform).read(key): _LABELS.read(labels)
        for key, labels in node.get_entries()
    }


WORKFLOW = make_record_parser(
    WorkflowSettings,
    build_runners=Key(
        ValueParser(
            _read_runners,
            {"anyOf": [_LABELS.schema, {"type": "object", "additionalProperties": _LABELS.schema}]},
        ),
        "The build jobs' labels: for linux-64, or by platform. Default: GitHub's hosted runners.",
    ),
    pages=Key(make_choice_parser(PagesContent), "What goes to GitHub Pages. Default: channel."),
)
