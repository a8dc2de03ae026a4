"""The library search paths of a container after the NVIDIA Container Toolkit has prepared it.

The toolkit mounts the host's driver into the system library directory, may put the image's
forward-compatibility driver first in ld.so.conf, and runs ldconfig. Source: its
cmd/nvidia-cdi-hook/cudacompat and internal/ldconfig.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from cudagate.analysis.image.file_tree import ImageTree
from cudagate.analysis.installed.file_tree import is_shared_object
from cudagate.analysis.installed.system import System, build_system
from cudagate.cuda.drivers import driver_meets_minimum
from cudagate.cuda.libraries import is_driver_library
from cudagate.cuda.version import Version

_COMPAT_DIRECTORY = "/usr/local/cuda/compat"
_MAX_CONFIG_FILES = 200


class ContainerRuntime:
    def __init__(
        self, tree: ImageTree, variables: Mapping[str, str], working_directory: str, cpu: str
    ) -> None:
        self._tree = tree
        system = build_system(tree, variables, working_directory, cpu)
        preloads = (*system.preloads, *_read_words(tree, "/etc/ld.so.preload"))
        self._system = replace(system, preloads=preloads)
        self._driver_directory = tree.resolve_path(f"/usr/{system.lib}")
        directories = (
            *_iter_configured_directories(tree, "/etc/ld.so.conf", set()),
            *system.trusted,
        )
        self._directories = list(dict.fromkeys(directories))
        for directory in (_COMPAT_DIRECTORY, *self._directories):
            self._create_soname_links(directory)

    def build_system(self, driver: Version | None) -> System:
        """Return the search paths on a host with `driver`."""
        directories = [_COMPAT_DIRECTORY] * self._uses_compat_driver(driver) + self._directories
        shadowed_paths = set(self._iter_shadowed_paths(self._system.library_path, driver))
        is_driver_on_library_path = self._driver_directory in map(
            self._tree.resolve_path, self._system.library_path
        )
        search_order = [self._driver_directory] * is_driver_on_library_path + directories
        shadowed_paths.update(self._iter_shadowed_paths(search_order, driver))
        paths_by_soname = defaultdict(list)
        for path in (path for directory in directories for path in self._list_libraries(directory)):
            name = posixpath.basename(path)
            # ldconfig lists a library under its soname, and under a development link to it.
            if path not in shadowed_paths and (
                self._tree.get_soname(path) in (name, "") or name.endswith(".so")
            ):
                paths_by_soname[name].append(path)
        return replace(
            self._system, cache=dict(paths_by_soname), shadowed_paths=frozenset(shadowed_paths)
        )

    def _list_libraries(self, directory: str) -> list[str]:
        names = filter(is_shared_object, self._tree.list_directory(directory))
        paths = (f"{directory}/{name}" for name in names)
        return [path for path in paths if self._tree.get_soname(path) is not None]

    def _create_soname_links(self, directory: str) -> None:
        """Create each missing soname link, to the highest version of the library."""
        directory = self._tree.resolve_path(directory)
        for path in sorted(self._list_libraries(directory), key=_parse_file_version, reverse=True):
            soname = self._tree.get_soname(path)
            if soname and "/" not in soname and not self._tree.is_file(f"{directory}/{soname}"):
                self._tree.add_symlink(f"{directory}/{soname}", posixpath.basename(path))

    def _iter_shadowed_paths(
        self, directories: Sequence[str], driver: Version | None
    ) -> Iterator[str]:
        """Yield the image's driver libraries that come after the host's in `directories`."""
        has_passed_driver = False
        for directory in directories:
            is_driver_directory = self._tree.resolve_path(directory) == self._driver_directory
            has_passed_driver |= is_driver_directory
            for path in self._list_libraries(directory) if has_passed_driver else ():
                # Beside the host's copy, ldconfig links the soname to the higher version.
                if is_driver_library(posixpath.basename(path)) and not (
                    is_driver_directory
                    and _is_newer_than_driver(self._tree.resolve_path(path), driver)
                ):
                    yield path

    def _uses_compat_driver(self, driver: Version | None) -> bool:
        paths = self._tree.glob_paths(_COMPAT_DIRECTORY, "libcuda.so.*.*")
        paths = [path for path in paths if not self._tree.read_link(self._resolve_parent(path))]
        if not driver or len(paths) != 1 or not _is_newer_than_driver(paths[0], driver):
            return False
        link_info = self._tree.get_link_info(paths[0])
        if link_info and link_info.compatible_branches:
            return driver.major in link_info.compatible_branches
        return driver.major < _parse_file_version(paths[0]).major

    def _resolve_parent(self, path: str) -> str:
        directory, name = posixpath.split(path)
        return posixpath.join(self._tree.resolve_path(directory), name)


def _parse_file_version(path: str) -> Version:
    match = re.search(r"\.so\.([0-9]{1,9}(\.[0-9]{1,9}){0,5})$", path)
    return Version.parse(match[1] if match else "0")


def _is_newer_than_driver(path: str, driver: Version | None) -> bool:
    return bool(driver and not driver_meets_minimum(driver, _parse_file_version(path)))


def _read_lines(tree: ImageTree, path: str) -> list[str]:
    try:
        text = tree.read_bytes(path).decode(errors="backslashreplace")
    except OSError:
        return []
    return [entry for line in text.splitlines() if (entry := line.partition("#")[0].strip())]


def _read_words(tree: ImageTree, path: str) -> list[str]:
    return re.findall(r"[^:\s]+", " ".join(_read_lines(tree, path)))


def _iter_configured_directories(tree: ImageTree, path: str, visited: set[str]) -> Iterator[str]:
    """Yield the directories of the ld.so.conf file at `path`, and of the files that it includes."""
    if tree.resolve_path(path) in visited or len(visited) > _MAX_CONFIG_FILES:
        return
    visited.add(tree.resolve_path(path))
    # The toolkit writes this ld.so.conf into an image that has none.
    lines = _read_lines(tree, path) if tree.is_file(path) else ["include ld.so.conf.d/*.conf"]
    for line in lines:
        keyword, *patterns = line.split()
        if keyword != "include":
            yield from [posixpath.normpath(line)] if line.startswith("/") else ()
            continue
        for pattern in patterns:
            absolute_pattern = posixpath.normpath(posixpath.join(posixpath.dirname(path), pattern))
            for included_path in filter(tree.is_file, tree.glob_paths("/", absolute_pattern[1:])):
                yield from _iter_configured_directories(tree, included_path, visited)
