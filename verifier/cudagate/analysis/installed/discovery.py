"""Discovers the environments in a directory."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from cudagate.analysis.environment import Environment, Installation, Interpreter, Package
from cudagate.analysis.file_tree import is_in_site_packages
from cudagate.analysis.installed import system
from cudagate.analysis.installed.file_tree import DiskTree, is_fatbin_file, is_shared_object
from cudagate.analysis.installed.records import InstallRecord, read_records
from cudagate.cuda.version import Version
from cudagate.packages.inventory import ArtifactKind, Inventory, SkippedMember
from cudagate.packages.metadata import Manifest, is_manifest_path, parse_manifest
from cudagate.util import progress
from cudagate.util.errors import CannotCheckError, UsageError
from cudagate.util.text import format_count

_PYTHON = re.compile(r"python([23]\.[0-9]{1,2})(t?)")
_SITE_PATTERNS = ("lib*/python*/*-packages", "local/lib/python*/*-packages")
_MARKER_FILES = ("conda-meta", "pyvenv.cfg")
_MAX_SEARCH_DEPTH = 5  # reaches /home/user/miniforge3/envs/name
_SKIPPED_DIRECTORIES = frozenset({"proc", "sys", "dev", "lib", "lib64", "share", "include", "pkgs"})


def get_active_prefix() -> Path:
    """Return the prefix of the activated environment; if two are active, the first on PATH."""
    active_prefixes = list(filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX"))))
    if not active_prefixes:
        raise UsageError(
            "no environment is active", "activate an environment, or pass --prefix DIR"
        )
    directories = os.environ.get("PATH", "").split(os.pathsep)
    prefixes_on_path = (
        prefix
        for directory in directories
        for prefix in active_prefixes
        if directory == f"{prefix}/bin"
    )
    return Path(next(prefixes_on_path, active_prefixes[0]))


def open_environments(directory: Path) -> list[Environment]:
    """Open the environment at `directory`, or every environment in an unpacked image there."""
    if not directory.is_dir():
        raise CannotCheckError(
            f"{directory} is not a directory", "set --prefix to an environment directory"
        )
    real_path = str(directory.resolve())
    has_marker = any((directory / marker).exists() for marker in _MARKER_FILES)
    if (directory / "usr").is_dir() and not has_marker:
        tree = DiskTree("/", real_path.rstrip("/"))
        sites_by_prefix = find_image_environments(tree)
    else:
        tree = DiskTree(real_path)
        sites_by_prefix = find_environments(tree, [real_path])
    environments = [
        open_environment(tree, prefix, sites, system.read_system(tree))
        for prefix, sites in sites_by_prefix.items()
    ]
    if not environments:
        raise CannotCheckError(
            (
                f"{real_path} is not a conda environment, a virtualenv or an image root that "
                "contains one"
            ),
            (
                "set --prefix to the directory that contains bin/ and lib/; `cudagate verify` "
                "checks others"
            ),
        )
    return environments


def find_image_environments(tree: DiskTree) -> dict[str, list[str]]:
    """Map the prefix of each environment in a root file system to its site directories."""
    prefixes = ["/usr", "/usr/local", *_find_environment_prefixes(tree, "", _MAX_SEARCH_DEPTH)]
    return find_environments(tree, prefixes)


def find_environments(tree: DiskTree, prefixes: Sequence[str]) -> dict[str, list[str]]:
    """Map each of `prefixes` that is an environment to its site directories."""
    sites_by_prefix = {prefix: _find_site_directories(tree, prefix) for prefix in prefixes}
    if set(sites_by_prefix.get("/usr/local", ())) <= set(sites_by_prefix.get("/usr", ())):
        sites_by_prefix.pop("/usr/local", None)  # Debian's Python owns both
    elif "/usr" in sites_by_prefix:
        sites_by_prefix["/usr"] = [
            site for site in sites_by_prefix["/usr"] if site not in sites_by_prefix["/usr/local"]
        ]
    return {
        prefix: sites
        for prefix, sites in sites_by_prefix.items()
        if sites or tree.is_directory(tree.resolve_path(f"{prefix}/conda-meta"))
    }


def _find_environment_prefixes(tree: DiskTree, directory: str, depth: int) -> Iterator[str]:
    entries = tree.list_directory(f"{directory}/")
    if any(name in entries for name in _MARKER_FILES):
        yield directory
    for name, is_directory in entries.items() if depth else ():
        if is_directory and name not in _SKIPPED_DIRECTORIES:
            yield from _find_environment_prefixes(tree, f"{directory}/{name}", depth - 1)


def _read_pyvenv_cfg(tree: DiskTree, prefix: str) -> str:
    path = f"{prefix}/pyvenv.cfg"
    return tree.read_bytes(path).decode(errors="replace") if tree.is_file(path) else ""


def _find_site_directories(tree: DiskTree, prefix: str) -> list[str]:
    sites = [path for pattern in _SITE_PATTERNS for path in tree.glob_paths(prefix, pattern)]
    if text := _read_pyvenv_cfg(tree, prefix):
        home = re.search(r"(?m)^home\s*=\s*(/.+)$", text)
        if home and re.search(r"(?mi)^include-system-site-packages\s*=\s*true", text):
            python_names = {"python3", *(site.split("/")[-2] for site in sites)}
            base = posixpath.dirname(home[1].strip())
            system_sites = (
                path for pattern in _SITE_PATTERNS for path in tree.glob_paths(base, pattern)
            )
            sites += [site for site in system_sites if site.split("/")[-2] in python_names]
    return list(dict.fromkeys(map(tree.resolve_path, sites)))


def open_environment(
    tree: DiskTree,
    prefix: str,
    sites: list[str],
    search_paths: system.System,
    launcher: str | None = None,
) -> Environment:
    records, record_errors = read_records(tree, prefix, sites)
    python = find_interpreter(tree, prefix, sites, launcher)
    with progress.track_task(f"reading {format_count(len(records), 'package')}"):
        packages = [
            read_installed_package(tree, record, python, _read_manifest(tree, record))
            for record in records
        ]
    installation = Installation(
        disk=tree,
        prefix=prefix,
        sites=tuple(sites),
        python=python,
        system=search_paths,
        made_by_uv=bool(re.search(r"(?m)^uv\s*=", _read_pyvenv_cfg(tree, prefix))),
        unreadable=tuple(record_errors),
    )
    return Environment(tree, packages, installation)


def find_interpreter(
    tree: DiskTree, prefix: str, sites: list[str], launcher: str | None = None
) -> Interpreter:
    launchers = (f"{prefix}/bin/{name}" for name in ("python", "python3"))
    launcher = launcher or next(filter(tree.is_file, launchers), None)
    real_path = tree.resolve_path(launcher) if launcher else ""
    match = _PYTHON.fullmatch(posixpath.basename(real_path))
    site_matches = {
        site_match[0]: site_match
        for site in sites
        if (site_match := _PYTHON.search(site[len(prefix) :]))
    }
    match = match or (site_matches.popitem()[1] if len(site_matches) == 1 else None)
    return Interpreter(
        launcher=launcher,
        program=tree.get_binary(real_path) if real_path else None,
        version=Version.parse(match[1]) if match else None,
        is_free_threaded=bool(match and match[2])
        or any("t/site-packages" in site for site in sites),
    )


def read_installed_package(
    tree: DiskTree,
    record: InstallRecord,
    python: Interpreter,
    manifest: Manifest | None,
    programs: Sequence[str] = (),
) -> Package:
    candidates = [
        path
        for path in record.files
        if is_shared_object(path) or "/bin/" in path[-80:] or path in programs
    ]
    # The kernels of a package without libraries are the fatbin files that its Python code loads.
    if not any(map(is_shared_object, candidates)):
        candidates += [
            path for path in filter(is_fatbin_file, record.files) if is_in_site_packages(path)
        ]
    # A symlink to another package's library does not belong to this package.
    owned_paths = [
        path
        for path in candidates
        if not path.endswith((".py", ".pyc"))
        and (not tree.read_link(path) or tree.get_real_path(path) in record.files)
    ]
    binaries = {binary.path: binary for path in owned_paths if (binary := tree.get_binary(path))}
    names = dict.fromkeys(map(tree.get_display_name, owned_paths))
    kind = ArtifactKind.CONDA if record.conda else ArtifactKind.WHEEL
    inventory = Inventory(
        file=record.name,
        sha256="",
        kind=kind if record.conda or record.wheel else ArtifactKind.DIRECTORY,
        conda=record.conda,
        wheel=record.wheel,
        manifest=manifest,
        binaries=tuple(binaries[path] for path in sorted(binaries)),
        unread=tuple(
            SkippedMember(name, tree.read_errors[name])
            for name in names
            if name in tree.read_errors
        ),
    )
    libraries = [path for path in candidates if is_shared_object(path) and tree.get_binary(path)]
    return Package(inventory, tuple(libraries), record, python.version, tree.is_image)


def _read_manifest(tree: DiskTree, record: InstallRecord) -> Manifest | None:
    for path in (path for path in record.files if path.endswith(".json") and "cudagate" in path):
        if any(is_manifest_path("/".join(path.split("/")[-count:])) for count in (2, 3)):
            try:
                return parse_manifest(tree.read_bytes(path))
            except OSError, ValueError:
                return None  # the binaries can be checked without a manifest
    return None
