"""Formats a pin as exact requirements and install commands.

conda reads `name=1.2=build` as version 1.2 exactly. mamba reads it as 1.2.*, and so prefers a 1.2.1
that has the same build string. Both read `name==1.2=build` as exact. To pip and uv, `name==1.2`
also matches 1.2+cu128, which they prefer; `name===1.2` does not.
"""

import json
import re
import shlex
from collections.abc import Iterable, Sequence

from cudagate.commands.pin.result import Pin, format_pip_spec
from cudagate.repositories.candidates import PublishedBuild, strip_credentials
from cudagate.util.errors import CannotCheckError

_LITERAL = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+!-]*")


def is_version_ambiguous(build: PublishedBuild, candidates: Iterable[PublishedBuild]) -> bool:
    if build.format == "wheel":
        return any(candidate.version.startswith(f"{build.version}+") for candidate in candidates)
    return any(
        candidate.build == build.build
        and candidate.version != build.version
        and candidate.version.startswith(build.version)
        for candidate in candidates
    )


def format_exact_requirement(
    build: PublishedBuild, extras: Sequence[str] = (), *, is_ambiguous: bool = False
) -> str:
    """Return a requirement for exactly `build`. A conda spec ignores `is_ambiguous`."""
    if build.format == "conda":
        return _format_conda_spec(build, may_be_ambiguous=True)
    name = f"{build.name}[{','.join(extras)}]" if extras else build.name
    return format_pip_spec(name, build.version, is_ambiguous=is_ambiguous)


def format_exact_spec(pin: Pin) -> str:
    return _format_conda_spec(pin.build, may_be_ambiguous=pin.has_ambiguous_version)


def _format_conda_spec(build: PublishedBuild, *, may_be_ambiguous: bool) -> str:
    for part in (build.name, build.version, build.build):
        if not _LITERAL.fullmatch(part):
            raise CannotCheckError(
                f"no conda spec can match {build.file!r}, because of {part!r}",
                "download that file and install it by its path",
            )
    # A short version can become ambiguous later, when a longer one is published.
    requires_exact_operator = may_be_ambiguous or build.version.count(".") < 2
    return f"{build.name}{'==' if requires_exact_operator else '='}{build.version}={build.build}"


STYLES = ("conda", "environment", "pip")


def format_install_text(pin: Pin, style: str) -> str:
    requirements = pin.dependencies.requirements
    if style == "conda":
        flags = [argument for channel in _list_channels(pin) for argument in ("-c", channel)]
        return shlex.join(["conda", "install", *flags, format_exact_spec(pin), *requirements])
    if style == "pip":
        return "\n".join(_format_requirements_file(pin))
    if pin.build.format == "conda":
        channels = [f"  - {_quote_yaml(channel)}" for channel in _list_channels(pin)]
        specs = (f"  - {_quote_yaml(spec)}" for spec in (format_exact_spec(pin), *requirements))
        return "\n".join(["channels:", *channels, "dependencies:", *specs])
    lines = (f"      - {_quote_yaml(entry)}" for entry in _build_pip_arguments(pin))
    return "\n".join(["dependencies:", "  - pip", "  - pip:", *lines])


def format_pip_command(pin: Pin) -> str | None:
    """Return a `pip install` command, or None if the bare requirement suffices.

    It does not require hashes, but checks the pinned file's hash if its URL is public.
    """
    if not (
        _format_direct_reference(pin)
        or pin.dependencies.files[1:]
        or pin.dependencies.requirements
        or has_wheel_variants(pin)
    ):
        return None
    arguments = (
        part
        for argument in _build_pip_arguments(pin)
        for part in (argument.split() if argument[0] == "-" else [argument])
    )
    return f"{get_pip_installer(pin)} {shlex.join(arguments)}"


def has_wheel_variants(pin: Pin) -> bool:
    return any(file.build.variant_label for file in pin.dependencies.files)


def get_pip_installer(pin: Pin) -> str:
    return (
        "uv pip install --preview-features wheel-variants"
        if has_wheel_variants(pin)
        else "pip install"
    )


def _format_requirements_file(pin: Pin) -> list[str]:
    """Return the requirements.txt lines for `pin`.

    One hash makes pip require hashes for all packages, so list every dependency if known.
    """
    dependencies, pinned_line = (
        pin.dependencies,
        f"{_format_pip_requirement(pin)} --hash=sha256:{pin.sha256}",
    )
    if not pin.source.is_listed:
        pinned_line = f"{pin.build.name} @ {pin.build.url} --hash=sha256:{pin.sha256}"
    if dependencies.files[1:] and not dependencies.unbuilt:
        files = sorted(dependencies.files[:-1], key=lambda file: file.build.name)
        hashed_lines = (
            f"{m.build.name}=={m.build.version} --hash=sha256:{m.sha256}" for m in files
        )
        return [*_build_index_options(pin), *hashed_lines, pinned_line]
    if dependencies.unbuilt or dependencies.additional_requirements or dependencies.frameworks:
        return _build_pip_arguments(pin)
    return [*_build_index_options(pin), pinned_line]


def _build_pip_arguments(pin: Pin) -> list[str]:
    direct_reference = _format_direct_reference(pin)
    has_dependencies = pin.dependencies.files[1:] or pin.dependencies.requirements
    options = _build_index_options(pin) if has_dependencies or not direct_reference else []
    return [
        *options,
        direct_reference or _format_pip_requirement(pin),
        *pin.dependencies.requirements,
    ]


def _format_name_with_extras(pin: Pin) -> str:
    extras = pin.dependencies.extras
    return f"{pin.build.name}[{','.join(extras)}]" if extras else pin.build.name


def _format_pip_requirement(pin: Pin) -> str:
    return format_exact_requirement(
        pin.build, pin.dependencies.extras, is_ambiguous=pin.has_ambiguous_version
    )


def _list_channels(pin: Pin) -> list[str]:
    """Return the channels, the pin's source first so that it has priority for identical builds."""
    return list(dict.fromkeys(address.text for address in (pin.source, *pin.channels)))


def _build_index_options(pin: Pin) -> list[str]:
    sources = dict.fromkeys((pin.source, *(pin.channels if pin.dependencies.files[1:] else ())))
    return [
        f"--extra-index-url {source}"
        for source in sources
        if source.is_listed and not source.configured
    ]


def _format_direct_reference(pin: Pin) -> str | None:
    """Return `name @ url#sha256=...`, or None if the URL is private or needs credentials."""
    url = pin.build.url
    if pin.source.configured or pin.source.had_credentials or url != strip_credentials(url):
        return None
    if re.search(r"[^!-~]", url):
        return None
    return f"{_format_name_with_extras(pin)} @ {url}#sha256={pin.sha256}"


def _quote_yaml(text: str) -> str:
    return text if re.fullmatch(r"[A-Za-z][\w.+=/%:-]*[\w/]", text, re.ASCII) else json.dumps(text)
