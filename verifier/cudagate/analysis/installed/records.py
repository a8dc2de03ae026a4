"""Installed packages, from their installers' records, and the analysis of their Python source."""

import base64
import csv
import json
import posixpath
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from cudagate.analysis.installed.file_tree import DiskTree, is_shared_object
from cudagate.binary.source import FormatError
from cudagate.packages.inventory import (
    OPENS_LIBRARIES,
    SCANS_DIRECTORY,
    SourceAnalysis,
    build_library_pattern,
    find_top_modules,
    list_module_candidates,
    walk_imports,
)
from cudagate.packages.metadata import CondaMetadata, WheelMetadata
from cudagate.packages.metadata_parser import (
    CONDA_INDEX,
    parse_conda_metadata,
    parse_wheel_metadata,
)
from cudagate.repositories.candidates import strip_credentials
from cudagate.util.errors import CudagateError, UsageError
from cudagate.util.http import get_local_path

# Skipped in the source directory of an editable install.
_SKIPPED_DIRECTORIES = frozenset(
    {".git", ".nox", ".tox", ".venv", ".pixi", "venv", "build", "node_modules", "site-packages"}
)
_PARSE_ERRORS = (OSError, ValueError, KeyError, TypeError, AttributeError, csv.Error, FormatError)


@dataclass(frozen=True, kw_only=True, eq=False)
class InstallRecord:
    name: str
    # Maps each installed path to its recorded sha256 (shared libraries only) or "".
    files: Mapping[str, str] = field(default_factory=dict)
    conda: CondaMetadata | None = None
    wheel: WheelMetadata | None = None
    channel: str = ""  # the conda channel URL, without credentials
    note: str = ""
    # Only for a package that is planned and not installed.
    source: Callable[[], SourceAnalysis] | None = None
    facts_from: str = ""  # the published analysis cache used; empty if analyzed locally


def read_records(
    tree: DiskTree, prefix: str, sites: Sequence[str]
) -> tuple[list[InstallRecord], list[str]]:
    """Return (records, error messages for corrupt records).

    Each directory of libraries that no package owns gets a synthetic record.
    """
    paths = tree.glob_paths(prefix, "conda-meta/*.json")
    paths += [
        path
        for site in sites
        for path in tree.glob_paths(site, "*")
        if _get_suffix(path) in _PYTHON_RECORD_READERS
    ]
    records, record_errors, owned_paths = [], [], set[str]()
    for path in paths:
        if not owned_paths.isdisjoint((f"{path}/METADATA", f"{path}/PKG-INFO", path)):
            continue  # conda installed it, and its record is more complete
        try:
            record = _PYTHON_RECORD_READERS.get(_get_suffix(path), _read_conda_record)(tree, path)
        except (*_PARSE_ERRORS, CudagateError) as error:
            record_errors.append(f"{path}: {getattr(error, 'strerror', None) or error}")
        else:
            records.append(record)
            owned_paths.update(record.files)
    return [*records, *_find_unowned_libraries(tree, prefix, sites, owned_paths)], record_errors


def _get_suffix(path: str) -> str:
    return posixpath.splitext(path)[1]


def _read_conda_record(tree: DiskTree, path: str) -> InstallRecord:
    content, prefix = tree.read_bytes(path), path.rsplit("/", 2)[0]
    document, metadata = json.loads(content), parse_conda_metadata({CONDA_INDEX: content})
    files = dict.fromkeys((f"{prefix}/{name}" for name in document.get("files") or ()), "")
    for entry in (document.get("paths_data") or {}).get("paths", ()):
        # Conda rewrites files that contain the prefix, and not every installer hashes the result.
        if is_shared_object(entry["_path"]) and entry.get("path_type") != "softlink":
            is_rewritten = "prefix_placeholder" in entry or "file_mode" in entry
            files[f"{prefix}/{entry['_path']}"] = "" if is_rewritten else entry.get("sha256") or ""
    try:
        channel = strip_credentials(str(document.get("url") or "")).rsplit("/", 2)[0]
    except UsageError:
        channel = ""
    return InstallRecord(name=metadata.name, files=files, conda=metadata, channel=channel)


def _read_wheel_record(tree: DiskTree, path: str) -> InstallRecord:
    site, files = posixpath.dirname(path), {}
    # Linux distributions leave RECORD out.
    for name, digest, *_ in (
        [*row, ""] for row in csv.reader(_read_lines(tree, f"{path}/RECORD")) if row
    ):
        is_hashed = digest.startswith("sha256=") and is_shared_object(name)
        sha256 = base64.urlsafe_b64decode(f"{digest[7:]}=").hex() if is_hashed else ""
        files[posixpath.normpath(posixpath.join(site, name))] = sha256
    if tree.is_file(f"{path}/direct_url.json"):
        origin = json.loads(tree.read_bytes(f"{path}/direct_url.json"))
        if origin.get("dir_info", {}).get("editable") and (source := get_local_path(origin["url"])):
            files |= dict.fromkeys(
                _iter_shared_objects(tree, str(source), _SKIPPED_DIRECTORIES), ""
            )
    return _build_python_record(tree, f"{path}/METADATA", files)


def _read_egg_record(tree: DiskTree, path: str) -> InstallRecord:
    names = _read_lines(tree, f"{path}/installed-files.txt")
    files = dict.fromkeys((posixpath.normpath(posixpath.join(path, name)) for name in names), "")
    return _build_python_record(tree, path if tree.is_file(path) else f"{path}/PKG-INFO", files)


def _read_egg_link_record(tree: DiskTree, path: str) -> InstallRecord:
    directory, _, name = path.rpartition("/")
    source = posixpath.join(directory, "".join(_read_lines(tree, path)[:1]).strip())
    files = dict.fromkeys(_iter_shared_objects(tree, source, _SKIPPED_DIRECTORIES), "")
    return InstallRecord(name=name.removesuffix(".egg-link"), files=files)


def _build_python_record(
    tree: DiskTree, metadata_file: str, files: dict[str, str]
) -> InstallRecord:
    directory = posixpath.dirname(metadata_file)
    stem = f"{posixpath.splitext(posixpath.basename(directory))[0]}.dist-info"
    texts = {f"{stem}/METADATA": tree.read_bytes(metadata_file)}
    for name in ("WHEEL", "variant.json"):
        if tree.is_file(f"{directory}/{name}"):
            texts[f"{stem}/{name}"] = tree.read_bytes(f"{directory}/{name}")
    metadata = parse_wheel_metadata(texts, "")
    return InstallRecord(name=metadata.name, files=files, wheel=metadata)


_PYTHON_RECORD_READERS = {
    ".dist-info": _read_wheel_record,
    ".egg-info": _read_egg_record,
    ".egg-link": _read_egg_link_record,
}


def _read_lines(tree: DiskTree, path: str) -> list[str]:
    if not tree.is_file(path):
        return []
    return tree.read_bytes(path).decode("utf-8-sig", errors="surrogateescape").splitlines()


def _find_unowned_libraries(
    tree: DiskTree, prefix: str, sites: Sequence[str], owned_paths: set[str]
) -> Iterator[InstallRecord]:
    """Yield a record per directory of libraries left by `make install` or a manual copy."""
    # /usr/lib is owned by the system package manager.
    names = () if prefix == "/usr" else ("lib", "lib64")
    groups = {
        f"{posixpath.basename(directory)}/": list(
            filter(is_shared_object, tree.glob_paths(directory, "*.so*"))
        )
        for directory in dict.fromkeys(tree.resolve_path(f"{prefix}/{name}") for name in names)
    }
    for site in sites:
        for path in _iter_shared_objects(tree, site):
            groups.setdefault(path[len(site) + 1 :].partition("/")[0], []).append(path)
    for name, paths in groups.items():
        if files := {path: "" for path in paths if path not in owned_paths}:
            yield InstallRecord(name=name, files=files, note="no package's record lists its files")


def _iter_shared_objects(
    tree: DiskTree, root: str, skipped_directories: frozenset[str] = frozenset()
) -> Iterator[str]:
    pending_directories = [tree.resolve_path(root)]
    while pending_directories:
        directory = pending_directories.pop()
        subdirectories = []
        for name, is_directory in tree.list_directory(directory).items():
            if not is_directory and is_shared_object(name):
                yield f"{directory}/{name}"
            elif is_directory and name != "__pycache__" and name not in skipped_directories:
                subdirectories.append(f"{directory}/{name}")
        pending_directories += reversed(subdirectories)


@dataclass
class UnconditionalImports:
    """The imports that run whenever a package is imported: outside `if`, `try` and functions."""

    files: set[str] = field(default_factory=set)  # first-party modules, including compiled ones
    missing: dict[str, str] = field(default_factory=dict)  # module → the file that imports it


def calls_dlopen(tree: DiskTree, record: InstallRecord) -> bool:
    if record.source:
        return record.source().opens_libraries
    return any(map(OPENS_LIBRARIES.search, _iter_sources(tree, record)))


def preloads_library(tree: DiskTree, record: InstallRecord, soname: str) -> bool | None:
    """Return whether the package's source loads `soname` explicitly.

    Return None if the source loads every library in a directory.
    """
    name_pattern = build_library_pattern(soname)
    if record.source:
        analysis = record.source()
        return bool(name_pattern.search(analysis.names.encode())) or (
            None if analysis.scans_a_folder else False
        )
    has_dlopen = has_name = has_scan = False
    for source in _iter_sources(tree, record):
        has_name = has_name or bool(name_pattern.search(source))
        if OPENS_LIBRARIES.search(source):
            has_dlopen, has_scan = True, has_scan or bool(SCANS_DIRECTORY.search(source))
        if has_dlopen and has_name:
            return True
    return None if has_scan else False


def get_top_level_modules(record: InstallRecord, sites: Sequence[str]) -> list[str]:
    """Return the top-level module names; only the public ones, if there are any."""
    return find_top_modules(
        path[len(site) + 1 :]
        for site in sites
        for path in record.files
        if path.startswith(f"{site}/")
    )


def find_unconditional_imports(
    tree: DiskTree, record: InstallRecord, sites: Sequence[str]
) -> UnconditionalImports:
    if record.source:
        analysis = record.source()
        files = {f"{sites[0]}/{path}" for path in analysis.start_files}
        external_imports = {
            name: f"{sites[0]}/{path}" for name, path in analysis.start_imports.items()
        }
    else:
        find_file = partial(_find_module_file, tree, sites)
        files, external_imports = walk_imports(
            get_top_level_modules(record, sites), find_file, partial(_read_source, tree)
        )
    missing_imports = {
        name: importer
        for name, importer in external_imports.items()
        if name not in sys.stdlib_module_names and not _is_importable(tree, name, sites)
    }
    return UnconditionalImports(files, missing_imports)


def _is_importable(tree: DiskTree, name: str, sites: Sequence[str]) -> bool:
    return any(tree.glob_paths(site, name) or tree.glob_paths(site, f"{name}.*") for site in sites)


def _find_module_file(tree: DiskTree, sites: Sequence[str], module: str) -> str | None:
    for site in sites:
        stem = f"{site}/{module.replace('.', '/')}"
        if source_file := next(filter(tree.is_file, list_module_candidates(stem)), None):
            return source_file
        directory, name = posixpath.split(stem)
        if extension_files := tree.glob_paths(directory, f"{name}.*.so"):
            return extension_files[0]
    return None


def _iter_sources(tree: DiskTree, record: InstallRecord) -> Iterator[bytes]:
    paths = sorted(
        (path for path in record.files if path.endswith(".py")), key=lambda path: path.count("/")
    )
    return (_read_source(tree, path) for path in paths)


def _read_source(tree: DiskTree, path: str) -> bytes:
    try:
        return tree.read_bytes(path)
    except OSError:
        return b""
