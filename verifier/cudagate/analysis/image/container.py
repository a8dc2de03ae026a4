"""The container that an image starts: its variables, its program and its Python environments."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from cudagate.analysis.environment import Environment, Installation, Interpreter
from cudagate.analysis.image.container_runtime import ContainerRuntime
from cudagate.analysis.image.file_tree import ImageTree
from cudagate.analysis.installed.discovery import (
    find_environments,
    find_image_environments,
    find_interpreter,
    open_environment,
    read_installed_package,
)
from cudagate.analysis.installed.records import InstallRecord
from cudagate.analysis.installed.system import NO_SYSTEM
from cudagate.cuda.version import Version
from cudagate.repositories.oci.image import ContainerImage

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"  # Docker's
_PYTHON_NAME = re.compile(r"python[0-9.]*t?")


class Container:
    def __init__(
        self, image: ContainerImage, tree: ImageTree, overrides: Mapping[str, str]
    ) -> None:
        process = image.process
        assignments = (entry.partition("=") for entry in process.env or ())
        self.variables = {name: value for name, _, value in assignments} | dict(overrides)
        self._tree, self._user = tree, (process.user or "root").partition(":")[0]
        self._working_directory = posixpath.join("/", process.working_dir or "")
        self._arguments = [*(process.entrypoint or ()), *(process.cmd or ())]
        self._runtime = ContainerRuntime(
            tree, self.variables, self._working_directory, image.platform.cpu
        )

    def open_default_environment(self) -> Environment | None:
        """Open the environment of the Python that the command names, or else of that on PATH."""
        words = [word for argument in self._arguments for word in argument.split()]
        commands = [word for word in words if _PYTHON_NAME.fullmatch(posixpath.basename(word))]
        launcher = next(
            filter(None, map(self._find_program, (*commands, "python", "python3"))), None
        )
        if not launcher:
            return None
        prefix = posixpath.dirname(self._tree.resolve_path(posixpath.dirname(launcher)))
        if not self._tree.is_file(f"{prefix}/pyvenv.cfg"):
            prefix = posixpath.dirname(posixpath.dirname(self._tree.resolve_path(launcher)))
        sites = find_environments(self._tree, [prefix]).get(prefix, [])
        if version := find_interpreter(self._tree, prefix, sites, launcher).version:
            # /usr may have several Pythons.
            sites = [site for site in sites if re.search(rf"/python(3|{version}t?)/[^/]+$", site)]
        sites = list(dict.fromkeys((*self._iter_extra_sites(prefix, version), *sites)))
        return open_environment(self._tree, prefix, sites, NO_SYSTEM, launcher)

    def list_prefixes(self) -> list[str]:
        return list(find_image_environments(self._tree))

    def open_prefix(self, prefix: str) -> Environment | None:
        sites = find_image_environments(self._tree).get(prefix)
        if sites is None:
            sites = find_environments(self._tree, [prefix]).get(prefix)
        return None if sites is None else open_environment(self._tree, prefix, sites, NO_SYSTEM)

    def open_programs(self) -> Environment | None:
        """Open the compiled programs that the command names, as the packages of one environment."""
        words = (word for argument in self._arguments for word in argument.split())
        paths = dict.fromkeys(
            map(self._tree.resolve_path, filter(None, map(self._find_program, words)))
        )
        records = [
            InstallRecord(
                name=posixpath.basename(path), files={path: ""}, note="the image's command"
            )
            for path in paths
            if self._tree.get_binary(path) and not _PYTHON_NAME.fullmatch(posixpath.basename(path))
        ]
        if not records:
            return None
        packages = [
            read_installed_package(self._tree, record, Interpreter(), None, list(record.files))
            for record in records
        ]
        installation = Installation(
            disk=self._tree, prefix="/", sites=(), python=Interpreter(), system=NO_SYSTEM
        )
        return Environment(self._tree, packages, installation)

    def start_on_host(self, environment: Environment, driver: Version | None) -> Environment:
        """Return `environment` with the search paths that it has on a host with `driver`."""
        assert environment.installation
        system = self._runtime.build_system(driver)
        installation = replace(environment.installation, system=system)
        return environment.get_or_compute(
            (Container, system.search_directories, system.shadowed_paths),
            lambda: Environment(self._tree, environment.packages, installation),
        )

    def _find_program(self, command: str) -> str | None:
        search_path = (
            [""] if "/" in command else self.variables.get("PATH", _DEFAULT_PATH).split(":")
        )
        paths = (
            posixpath.normpath(posixpath.join(self._working_directory, directory, command))
            for directory in search_path
        )
        return next(filter(self._tree.is_file, paths), None)

    def _iter_extra_sites(self, prefix: str, version: Version | None) -> Iterator[str]:
        """Yield the directories of PYTHONPATH, and the one that `pip install --user` fills."""
        paths = [path for path in self.variables.get("PYTHONPATH", "").split(":") if path]
        is_isolated = self._tree.is_file(f"{prefix}/pyvenv.cfg") or self.variables.get(
            "PYTHONNOUSERSITE"
        )
        if not is_isolated:
            user_base = self.variables.get("PYTHONUSERBASE") or f"{self._find_home()}/.local"
            paths.append(f"{user_base}/lib/python{version}/site-packages")
        for path in paths:
            site = self._tree.resolve_path(posixpath.join(self._working_directory, path))
            # Only a directory with install records holds packages; others may be as wide as /.
            if self._tree.glob_paths(site, "*.dist-info"):
                yield site

    def _find_home(self) -> str:
        if home := self.variables.get("HOME"):
            return home
        try:
            lines = self._tree.read_bytes("/etc/passwd").decode(errors="replace").splitlines()
        except OSError:
            lines = []
        rows = (row for line in lines if len(row := line.split(":")) > 5)
        default_home = "/root" if self._user in ("root", "0") else "/"
        return next((row[5] for row in rows if self._user in (row[0], row[2])), default_home)
