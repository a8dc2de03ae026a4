"""The cache of test environments: their keys, exclusive use by one run, and eviction."""

import fcntl
import hashlib
import itertools
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from cudagate.repositories.conda.config import (
    CONDA_FORGE,
    NO_DEFAULTS,
    load_conda_config,
    resolve_channels,
)
from cudagate.repositories.pypi.download import iter_pip_source_state
from cudagate.testing.cached_environment import MAX_AGE_SECONDS, CachedEnvironment
from cudagate.testing.config import TestConfig
from cudagate.testing.environment import AGENT_DIRECTORY, get_channels, get_locked_packages
from cudagate.testing.suite import get_test_tool_specs
from cudagate.testing.targets import PACKAGE_SUFFIXES, ArtifactUnderTest
from cudagate.util import http
from cudagate.util.cache import get_cache_directory, remove_tree
from cudagate.util.files import compute_file_sha256
from cudagate.util.subprocesses import ProcessLauncher
from cudagate.util.version import __version__

MAX_ENTRY_COUNT = 64
MAX_TOTAL_SIZE = 16 << 30
_MAX_DISK_FRACTION = 1 / 3  # of the space that is free or holds environments
_REVISION = 1  # of the layout and of `EnvironmentState`
# Its lock marks an entry in use, its mtime is the last use, and its content is the entry's size.
_LEASE_FILE = ".lease"
_MUTABLE_URL_PATTERN = re.compile(r"@\s*+(?!https?://\S+\.whl)")  # a repository or a local path


def compute_environment_key(target: ArtifactUnderTest, config: TestConfig) -> str:
    """Return a digest of what selects the environment's packages, other than the artifact's files.

    A wheel's version is left out, since it may change with each commit and pip checks it again.
    """
    wheel, conda = target.inventory.wheel, target.inventory.conda
    identity: list[object] = [
        (
            __version__,
            _REVISION,
            [path.read_bytes() for path in sorted(AGENT_DIRECTORY.glob("*.py"))],
        ),
        (target.cell_id, target.python_specs, sorted(target.virtual_packages.items())),
        get_test_tool_specs(target.test_tools, config),
        [
            (Path(spec).name, compute_file_sha256(Path(spec)))
            if spec.endswith(PACKAGE_SUFFIXES) and "://" not in spec
            else spec
            for spec in target.extra_requirements
        ],
        sorted(package.sha256 for package in get_locked_packages(target, config)),
    ]
    identity += _iter_channel_state(get_channels(config))
    if wheel:
        identity += [wheel.name, wheel.requires_dist, target.cell and target.cell.torch_index]
        identity += iter_pip_source_state(ignored_prefix=f"{target.path.name.split('-')[0]}-")
    elif conda:
        identity += [conda.name, conda.version, conda.build, conda.depends, conda.constrains]
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:12]


def _iter_channel_state(locations: Sequence[str]) -> Iterator[object]:
    """Yield values that change with conda's settings and with the index of a local channel."""
    conda_config = load_conda_config()
    yield locations, vars(conda_config)
    for location in sorted({*locations, *conda_config.channels} - {CONDA_FORGE, NO_DEFAULTS}):
        for channel in resolve_channels(location, conda_config):
            if directory := http.get_local_path(channel.urls[0]):
                yield sorted(path.stat().st_mtime_ns for path in directory.glob("*/repodata.json"))


def has_mutable_requirement(target: ArtifactUnderTest) -> bool:
    """Return whether a requirement names a source that can change under the same key."""
    requirements = target.inventory.wheel.requires_dist if target.inventory.wheel else ()
    return any(
        _MUTABLE_URL_PATTERN.search(spec)
        for spec in (*requirements, *target.extra_requirements)
        if not spec.startswith("/") and "extra ==" not in spec
    )


@contextmanager
def lease_environment(
    key: str, launcher: ProcessLauncher, *, reinstall: bool = False
) -> Iterator[CachedEnvironment]:
    """Yield an environment for `key` that no other run uses, as it was installed or else empty.

    Whatever else the block writes to the environment's directory is removed.
    """
    parent = get_cache_directory("test-environments")
    with _lock_directory(parent):
        directories = (parent / f"{key}-{index}" for index in itertools.count())
        lease_file = next(filter(None, map(_try_lease, directories)))
    environment = CachedEnvironment(Path(lease_file.name).parent, launcher)
    with lease_file:
        _remove_run_files(environment)
        environment.load_state()
        if reinstall:
            environment.clear()
        is_complete = False
        try:
            yield environment
            is_complete = True
        finally:
            with suppress(OSError):  # such as a full disk; the next lease validates the entry
                _remove_run_files(environment)
                environment.restore_files(compile_bytecode=is_complete)
                _save_entry(environment, lease_file)
                with _lock_directory(parent):
                    _evict_entries(parent)


def _save_entry(environment: CachedEnvironment, lease_file: IO[bytes]) -> None:
    state = environment.state
    lease_file.truncate(0)
    if environment.is_intact and (state.artifact_key or state.artifact_files is not None):
        environment.save_state()
        lease_file.write(str(state.snapshot.private_size).encode())
    else:
        environment.clear()


def _remove_run_files(environment: CachedEnvironment) -> None:
    for path in environment.directory.iterdir():
        if path not in (environment.prefix, environment.state_path) and path.name != _LEASE_FILE:
            remove_tree(path)


@contextmanager
def _lock_directory(parent: Path) -> Iterator[None]:
    """Serialize the creation and removal of entries."""
    with (parent / ".lock").open("ab") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield


def _try_lease(directory: Path) -> IO[bytes] | None:
    """Return the locked lease file of `directory`, or None if another run holds it."""
    directory.mkdir(exist_ok=True)
    lease_file = (directory / _LEASE_FILE).open("ab", buffering=0)
    try:
        fcntl.flock(lease_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lease_file.close()
        return None
    return lease_file


def _evict_entries(parent: Path) -> None:
    """Remove the unused entries that are incomplete, expired or beyond the cache's limits."""
    entries = sorted(map(_read_usage, parent.glob("[!.]*/")), reverse=True)
    available_size = shutil.disk_usage(parent).free + sum(size for _, size, _ in entries)
    remaining_size = min(MAX_TOTAL_SIZE, available_size * _MAX_DISK_FRACTION)
    remaining_count = MAX_ENTRY_COUNT
    for last_use, size, directory in entries:
        is_current = size and time.time() < last_use + MAX_AGE_SECONDS
        is_within_limits = size <= remaining_size and remaining_count > 0
        if not (is_current and is_within_limits) and (lease_file := _try_lease(directory)):
            with lease_file:
                remove_tree(directory)
        else:
            remaining_size, remaining_count = remaining_size - size, remaining_count - 1


def _read_usage(directory: Path) -> tuple[float, int, Path]:
    """Return the time of the entry's last use, its size (0 if incomplete) and `directory`."""
    try:
        lease_path = directory / _LEASE_FILE
        return lease_path.stat().st_mtime, int(lease_path.read_bytes()), directory
    except OSError, ValueError:
        return 0, 0, directory
