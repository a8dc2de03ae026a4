"""Downloads wheels by running pip, so that all of the user's pip configuration applies."""

import hashlib
import os
import re
import subprocess
import sys
import threading
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, lru_cache
from pathlib import Path
lazy import ast

from packaging.utils import parse_wheel_filename

from cudagate.util import progress
from cudagate.util.cache import get_cache_directory, get_or_create_entry, walk_files
from cudagate.util.errors import CannotCheckError
from cudagate.util.http import get_local_path, redact_urls
from cudagate.util.text import format_byte_size

_PIP_COMMAND = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input")
_PROGRESS = re.compile(r"Progress (\d+) of (\d+)")
_MIN_REPORTED_SIZE = 1_000_000
_PIP_CONFIG_LOCK = threading.Lock()
_SOURCE_SETTING = re.compile(r"(?:index.url|find.links)\s*[=:](.*(?:\n[ \t].*)*)", re.IGNORECASE)


def fetch_wheel(requirement: str, pip_options: Sequence[str] = ()) -> Path:
    """Download the wheel for `requirement` without dependencies, and return its cached path.

    The cache entry never expires, so `requirement` should pin a version.
    """

    def download_requirement(directory: Path) -> None:
        run_pip_download([requirement], directory, ["--no-deps", *pip_options])

    directory = get_or_create_entry(
        _get_cache_path("wheels", requirement, pip_options), requirement, download_requirement
    )
    return next(directory.glob("*.whl"))


def is_wheel_cached(requirement: str, pip_options: Sequence[str] = ()) -> bool:
    return _get_cache_path("wheels", requirement, pip_options).is_dir()


def get_unpacked_wheel(requirement: str) -> Path:
    """Return a cached directory with the extracted wheel. Callers must not write to it.

    Its programs are executable.
    """

    def unpack_wheel(directory: Path) -> None:
        extract_wheel(fetch_wheel(requirement), directory)

    return get_or_create_entry(
        _get_cache_path("wheels", requirement, ["unpacked"]), requirement, unpack_wheel
    )


def install_python_tools(name: str, requirements: Sequence[str]) -> Path:
    """Install `requirements` for the running Python into a cached directory and return it.

    The directory is intended for PYTHONPATH; programs are in its bin/.
    """

    def install_requirements(directory: Path) -> None:
        options = ["--target", str(directory), "--only-binary=:all:", "--no-user", "--no-compile"]
        _run_pip(["install", *options], requirements)

    key_parts = [*requirements, sys.implementation.cache_tag]
    return get_or_create_entry(
        _get_cache_path("wheels", name, key_parts), name, install_requirements
    )


def run_pip_download(
    requirements: Sequence[str], directory: Path, options: Sequence[str] = ()
) -> None:
    _run_pip(["download", "--only-binary=:all:", "--dest", str(directory), *options], requirements)


def download_exact_wheel(file_name: str, directory: Path) -> Path:
    """Download the wheel `file_name` into an empty `directory`, for any Python and platform."""
    requirement, options = get_pip_arguments(file_name)
    run_pip_download([requirement], directory, options)
    return next(directory.glob("*.whl"))


def get_pip_arguments(file_name: str) -> tuple[str, list[str]]:
    """Return the requirement and options that make pip select `file_name` on any machine."""
    name, version, _, tags = parse_wheel_filename(file_name)
    tag = min(tags, key=str)
    options = ["--no-deps", "--ignore-requires-python", f"--platform={tag.platform}"]
    if (python := tag.interpreter).startswith("cp"):
        options += [f"--python-version={python[2]}.{python[3:]}", f"--abi={tag.abi}"]
    return f"{name}=={version}", options


def extract_wheel(wheel: Path, directory: Path) -> None:
    try:
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.infolist():
                path = Path(archive.extract(member, directory))
                if member.external_attr >> 16 & 0o111 or path.parent.name == "bin":
                    path.chmod(0o755)
    except zipfile.BadZipFile as error:
        raise CannotCheckError(
            f"{wheel} is corrupt: {error}", "delete the wheel's cache directory"
        ) from None


def get_pip_settings() -> dict[str, str]:
    """Return the `pip install` settings, such as "cert", from pip.conf and PIP_* variables."""
    with _PIP_CONFIG_LOCK:
        return dict(_read_pip_config(tuple(os.environ.items())))


@lru_cache(maxsize=1)
def _read_pip_config(_variables: object) -> dict[str, str]:
    """Run `pip config list`. It is slow, so the result is cached until `_variables` changes."""
    output = subprocess.run(
        [*_PIP_COMMAND, "config", "list"], capture_output=True, text=True
    ).stdout
    pairs = [line.split("=", 1) for line in output.splitlines() if "=" in line]
    return {
        key.removeprefix(section): str(ast.literal_eval(value))
        for section in ("global.", "install.", ":env:.")
        for key, value in pairs
        if key.startswith(section)
    }


def iter_pip_source_state(ignored_prefix: str) -> Iterator[object]:
    """Yield values that change with pip's settings and local sources, without starting pip.

    Local files whose name starts with `ignored_prefix` are left out.
    """
    home, variables = Path.home(), os.environ
    config_directories = variables.get("XDG_CONFIG_DIRS", "/etc/xdg").split(os.pathsep)
    config_directories.append(variables.get("XDG_CONFIG_HOME", f"{home}/.config"))
    directories = [
        "/etc",
        f"{home}/.pip",
        sys.prefix,
        *(f"{path}/pip" for path in config_directories),
    ]
    paths = [Path(directory, "pip.conf") for directory in directories]
    paths.append(Path(variables.get("PIP_CONFIG_FILE", os.devnull)))
    settings = [
        f"{name}={variables[name]}" for name in sorted(variables) if name.startswith("PIP_")
    ]
    settings += (
        path.read_text(errors="replace")
        for path in paths
        if os.path.isfile(path) and os.access(path, os.R_OK)
    )
    yield from settings
    for location in " ".join(_SOURCE_SETTING.findall("\n".join(settings))).split():
        if (directory := get_local_path(location) or Path(location).expanduser()).is_dir():
            yield sorted(
                (file.path, file.stat(follow_symlinks=False).st_mtime_ns)
                for file in walk_files(directory)
                if file.name.endswith((".whl", ".tar.gz", ".zip", ".html"))
                and not file.name.startswith(ignored_prefix)
            )


def is_enabled(setting: str) -> bool:
    return setting.lower() in ("1", "true", "t", "yes", "y", "on")


def get_pip_index_urls() -> tuple[str, ...]:
    """Return the index URLs that pip would search, in order. They may contain credentials."""
    settings = get_pip_settings()
    if is_enabled(settings.get("no-index", "")):
        return ()
    urls = [settings.get("index-url") or get_pypi_url()]
    return tuple(url.rstrip("/") for url in urls + settings.get("extra-index-url", "").split())


@cache
def get_pypi_url() -> str:
    """Return the URL of PyPI, ignoring any mirror in pip's configuration."""
    script = "from pip._internal.models.index import PyPI; print(PyPI.simple_url)"
    return subprocess.check_output([sys.executable, "-c", script], text=True).strip()


def _get_cache_path(kind: str, label: str, key_parts: Iterable[str]) -> Path:
    digest = hashlib.sha256(ascii([label, *key_parts]).encode()).hexdigest()[:12]
    return get_cache_directory(kind) / f"{re.sub(r'[^A-Za-z0-9.]+', '-', label)[:60]}-{digest}"


def _run_pip(arguments: Sequence[str], requirements: Sequence[str]) -> None:
    description, output_lines = ", ".join(requirements), []
    # These two settings protect the user's environment, which this command does not modify.
    environment = {**os.environ, "PIP_REQUIRE_VIRTUALENV": "0", "PIP_REQUIRE_HASHES": "0"}
    command = [
        *_PIP_COMMAND,
        *arguments,
        "--no-cache-dir",
        "--progress-bar=raw",
        "--",
        *requirements,
    ]
    with (
        subprocess.Popen(
            command,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process,
        ExitStack() as progress_stack,
    ):
        assert process.stdout
        advance, reported_bytes, total_bytes = None, 0, 0
        for line in process.stdout:
            if not (match := _PROGRESS.match(line)):
                output_lines.append(line.rstrip())
                continue
            received_bytes, size = int(match[1]), int(match[2])
            if advance is None or received_bytes < reported_bytes or size != total_bytes:
                progress_stack.close()
                if size >= _MIN_REPORTED_SIZE:
                    progress.show_status(f"downloading {format_byte_size(size)} for {description}")
                advance, reported_bytes, total_bytes = (
                    progress_stack.enter_context(progress.track_task(description, size)),
                    0,
                    size,
                )
            advance(received_bytes - reported_bytes)
            reported_bytes = received_bytes
    if process.returncode:
        errors = [line for line in output_lines if line.startswith("ERROR")] or output_lines[-3:]
        raise CannotCheckError(
            f"pip could not fetch {description}:\n"
            + "\n".join(f"  {redact_urls(line)[:300]}" for line in errors[:5]),
            "check the network, and the index that `pip config list` shows",
        )
