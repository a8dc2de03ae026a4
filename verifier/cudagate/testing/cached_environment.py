"""A test environment that outlives a run, and is restored to its installed state after each.

A snapshot of the prefix detects what tests changed. Added files are removed. A modified file of the
artifact makes the next run install the artifact again, and any other the whole environment.
"""

import os
import pickle
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from cudagate.repositories.conda.package import CondaPackage
from cudagate.testing.tree_snapshot import TreeSnapshot
from cudagate.util.cache import remove_tree
from cudagate.util.errors import CannotCheckError
from cudagate.util.files import write_atomically
from cudagate.util.subprocesses import ProcessLauncher
lazy from cudagate.repositories.conda.package_cache import fetch_packages

MAX_AGE_SECONDS = 7 * 24 * 3600  # then unpinned dependencies are resolved again
_BYTECODE_PATTERN = re.compile(r"(.*/)(?:__pycache__/([^./]+)\.cpython-\d+|([^./]+))\.pyc")
# The project directory leaves sys.path, where pip would treat its packages as installed. The
# process group dies when stdin closes, so that no child of a killed run writes to the environment.
_SCRIPT_PROLOGUE = """\
import os, sys
del sys.path[0]
import threading
thread = threading.Thread(target=lambda fd=os.dup(0): (os.read(fd, 1), os.killpg(0, 9)))
thread.daemon = True
thread.start()
"""
_COMPILE_SCRIPT = "import py_compile; list(map(py_compile.compile, sys.argv[1:]))"
_COMPILE_BATCH_SIZE = 2000  # paths on one command line
_COMPILE_TIMEOUT_SECONDS = 600


@dataclass
class EnvironmentState:
    """What is installed. Paths are relative to the prefix."""

    creation_time: float = field(default_factory=time.time)
    snapshot: TreeSnapshot = field(default_factory=TreeSnapshot)
    conda_packages: tuple[CondaPackage, ...] = ()  # without the test tools
    conda_tools: tuple[CondaPackage, ...] = ()
    artifact_key: str = ""  # empty until an artifact is installed and imported
    artifact_files: frozenset[str] | None = None  # None if removing them is no clean uninstall
    tool_paths: tuple[str, ...] | None = None  # what the test tools added; None without them
    test_only_modules: frozenset[str] = frozenset()


class CachedEnvironment:
    """The prefix `directory`/env. The caller has exclusive use of `directory`."""

    def __init__(self, directory: Path, launcher: ProcessLauncher) -> None:
        self.directory, self.prefix = directory, directory / "env"
        self.state = EnvironmentState()
        self.is_intact = True  # False once a dependency's file is modified
        self._launcher, self.state_path = launcher, directory / ".state"

    def load_state(self) -> None:
        """Continue from the saved state if it is valid, or else from an empty prefix."""
        try:
            self.state = pickle.loads(self.state_path.read_bytes())
        except Exception:  # missing or corrupt
            self.is_intact = False
        if self.is_intact:
            self.restore_files()
        if not self.is_intact or time.time() > self.state.creation_time + MAX_AGE_SECONDS:
            self.clear()

    def save_state(self) -> None:
        write_atomically(self.state_path, pickle.dumps(self.state))

    def clear(self) -> None:
        self.state_path.unlink(missing_ok=True)
        remove_tree(self.prefix)
        self.state, self.is_intact = EnvironmentState(), True

    def accept_changes(self) -> None:
        self.state.snapshot.update(self.prefix)

    def restore_files(self, *, compile_bytecode: bool = False) -> None:
        """Undo the changes since `accept_changes`, or record what must be installed again.

        Bytecode that a test wrote is never kept. `compile_bytecode` compiles its sources instead.
        """
        try:
            if not (changes := self.state.snapshot.find_changes(self.prefix)):
                return
        except OSError:  # such as a directory that a test made unreadable
            self.is_intact = False
            return
        self._repair_package_cache(changes.modified)
        sources = {
            path: source
            for path in (*changes.added, *changes.modified)
            if (source := _get_source_path(path)) in self.state.snapshot.states
        }
        damaged_paths = {
            path
            for path in changes.modified
            if path not in sources and not path.endswith("/__pycache__")
        }
        if not damaged_paths <= (self.state.artifact_files or set()):
            self.is_intact = False
            return
        if damaged_paths:
            self.state.artifact_key = ""
        for path in (*changes.added_roots, *sources):
            remove_tree(self.prefix / path)
        if compile_bytecode:
            self._compile_sources(sorted(set(sources.values())))
        self.accept_changes()

    @contextmanager
    def replace_artifact(self, artifact_key: str) -> Iterator[None]:
        """Remove the artifact, and hide the test tools while the block installs and imports one.

        The block calls `accept_changes` after the installation; later changes are undone.
        """
        self.state_path.unlink(missing_ok=True)  # a kill must not leave a partial environment
        if self.state.artifact_files is None:
            self.clear()
        hidden_directory, is_complete = self.directory / "hidden-tools", False
        tool_paths, self.state.tool_paths = self.state.tool_paths, None
        _move_paths(tool_paths or (), self.prefix, hidden_directory)
        if self.state.artifact_files is not None:
            self._remove_artifact(self.state.artifact_files)
        self.accept_changes()
        try:
            yield
            is_complete = True
        finally:
            self.restore_files(compile_bytecode=is_complete)
            if tool_paths and not any(os.path.lexists(self.prefix / path) for path in tool_paths):
                _move_paths(tool_paths, hidden_directory, self.prefix)
                self.accept_changes()
                self.state.tool_paths = tool_paths
            remove_tree(hidden_directory)
        self.state.artifact_key = artifact_key

    @contextmanager
    def record_test_tools(self) -> Iterator[None]:
        """Record the paths that the block adds as the test tools. Undo them if it fails."""
        try:
            yield
        except BaseException:
            self.restore_files()
            raise
        changes = self.state.snapshot.find_changes(self.prefix)
        self.state.tool_paths = tuple(
            path for path in changes.added_roots if not path.endswith((".pyc", "/__pycache__"))
        )
        if not all(map(_get_source_path, changes.modified)):
            self.state.artifact_files = None  # the tools cannot be hidden
        self.accept_changes()

    def _remove_artifact(self, files: frozenset[str]) -> None:
        bytecode_paths = [
            path for path in self.state.snapshot.states if _get_source_path(path) in files
        ]
        directories = set[Path]()
        for path in (*files, *bytecode_paths):
            remove_tree(self.prefix / path)
            directories.update(Path(path).parents[:-1])
        for directory in sorted(directories, reverse=True):  # an empty one is a namespace package
            with suppress(OSError):
                if os.listdir(self.prefix / directory) == ["__pycache__"]:
                    remove_tree(self.prefix / directory / "__pycache__")
                (self.prefix / directory).rmdir()
        self.state.artifact_key, self.state.artifact_files = "", frozenset()

    def _compile_sources(self, paths: Sequence[str]) -> None:
        argv = build_python_command(self.prefix, _COMPILE_SCRIPT, "-S")
        for start in range(0, len(paths), _COMPILE_BATCH_SIZE):
            batch = [f"{self.prefix}/{path}" for path in paths[start:][:_COMPILE_BATCH_SIZE]]
            self._launcher.run_process([*argv, *batch], _COMPILE_TIMEOUT_SECONDS, env={})

    def _repair_package_cache(self, modified_paths: Sequence[str]) -> None:
        """Restore the cached conda packages that a test wrote to through a hard link."""
        snapshot = self.state.snapshot
        paths = [path for path in modified_paths if snapshot.is_shared_inode(self.prefix, path)]
        for path in paths:
            os.utime(self.prefix / path, (0, 1))  # the package cache compares only size and mtime
        if paths:
            with suppress(CannotCheckError):  # the next installation restores them
                packages = (*self.state.conda_packages, *self.state.conda_tools)
                fetch_packages(package for package in packages if not package.file)


def _move_paths(paths: Sequence[str], source_directory: Path, target_directory: Path) -> None:
    # Python 2 imports a .pyc without its source.
    for path in (*paths, *(f"{path}c" for path in paths if path.endswith(".py"))):
        if os.path.lexists(source_directory / path):
            (target_directory / path).parent.mkdir(parents=True, exist_ok=True)
            (source_directory / path).replace(target_directory / path)


def build_python_command(prefix: Path, script: str, *options: str) -> list[str]:
    """Return the command for `ProcessLauncher` that runs `script` in the environment `prefix`."""
    return [f"{prefix}/bin/python", "-E", "-s", *options, "-c", _SCRIPT_PROLOGUE + script]


def _get_source_path(path: str) -> str:
    """Return the source of the bytecode file `path`, or "" if it is not one."""
    match = path.endswith(".pyc") and _BYTECODE_PATTERN.fullmatch(path)
    return f"{match[1]}{match[2] or match[3]}.py" if match else ""
