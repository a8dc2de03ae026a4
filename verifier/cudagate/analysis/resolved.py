"""The environment and file tree that installing a set of package files would create."""

import posixpath
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain

from cudagate.analysis.environment import Environment, Installation
from cudagate.analysis.file_tree import (
    PREFIX,
    SITE_PACKAGES,
    get_install_path,
    is_loadable,
    replace_conda_placeholder,
)
from cudagate.analysis.installed import system
from cudagate.analysis.installed.discovery import find_interpreter, read_installed_package
from cudagate.analysis.installed.file_tree import DiskTree, is_fatbin_file, is_shared_object
from cudagate.analysis.installed.records import InstallRecord
from cudagate.binary.records import Binary
from cudagate.cuda.version import Version
from cudagate.packages.compatibility import is_free_threaded
from cudagate.packages.inventory import (
    Inventory,
    SkippedMember,
    SkipReason,
    SourceAnalysis,
    UnreadableArtifact,
)
from cudagate.packages.metadata import CondaMetadata
from cudagate.packages.package_analysis import PackageAnalysis
from cudagate.repositories.analysis_cache import CachedAnalysis
from cudagate.repositories.candidates import Candidate, PublishedBuild
from cudagate.repositories.conda.package import SUBDIR
from cudagate.repositories.package_reader import BuildReader
from cudagate.util.errors import CannotCheckError


class PlannedTree(DiskTree):
    def __init__(self, site: str, *, use_system: bool) -> None:
        super().__init__(PREFIX)
        self.site, self._use_system = site, use_system
        self._children: dict[str, set[str]] = defaultdict(set)  # by directory
        self._files: dict[str, Binary | Version | None] = {}  # Version: a cuDNN header
        self._links: dict[str, str] = {}

    def install_package(self, analysis: PackageAnalysis) -> dict[str, str]:
        """Add a package, overwriting earlier files. Return the path-to-sha256 map of its record."""
        inventory, sha256_by_path = analysis.inventory, {}
        binaries = {binary.path: binary for binary in inventory.binaries}
        errors = {entry.path: entry.reason for entry in inventory.unread if _is_corrupt(entry)}
        errors |= {
            name: binary.faults[0].cause
            for name, binary in binaries.items()
            if binary.faults and not binary.host
        }
        for member in sorted(inventory.members):
            path = posixpath.normpath(
                get_install_path(member, inventory).replace(SITE_PACKAGES, self.site)
            )
            if not self._is_in_prefix(path):
                continue  # installers reject paths outside the prefix
            name, sha256 = path[len(PREFIX) + 1 :], analysis.hashes.get(member, "")
            sha256_by_path[path] = sha256 if is_shared_object(member) else ""
            self._register_path(path)
            self._files[path] = inventory.cudnn_headers.get(member)
            self._links.pop(path, None)
            self.read_errors.pop(name, None)
            if member in inventory.links:
                self._links[path] = inventory.links[member]
            elif member in errors:
                self.read_errors[name] = errors[member]
            elif (binary := binaries.get(member)) and binary.host and is_loadable(binary):
                link_info = (
                    replace_conda_placeholder(binary.host) if inventory.conda else binary.host
                )
                self._files[path] = replace(binary, path=name, host=link_info)
                self.sha256[name] = sha256
            elif binary and is_fatbin_file(member):
                self._files[path] = replace(binary, path=name)
        if inventory.conda:
            self._register_path(f"{PREFIX}/conda-meta/history")
        if any(member.endswith(_AXLE_SYMLINKS) for member in inventory.members):
            sha256_by_path |= dict.fromkeys(self._add_soname_links(list(sha256_by_path)), "")
        return sha256_by_path

    def _add_soname_links(self, paths: Sequence[str]) -> list[str]:
        """Link each absent soname to the library in `paths` that has it. Return the new paths."""
        link_paths = []
        for path in paths:
            binary = self._files.get(path)
            soname = isinstance(binary, Binary) and binary.host and binary.host.soname
            if soname and "/" not in soname:
                directory, name = posixpath.split(path)
                if (link_path := f"{directory}/{soname}") not in self._files:
                    self._register_path(link_path)
                    self._files[link_path], self._links[link_path] = None, name
                    link_paths.append(link_path)
        return link_paths

    def is_file(self, path: str) -> bool:
        if self._is_in_prefix(resolved_path := self.resolve_path(path)):
            return resolved_path in self._files
        return self._use_system and super().is_file(path)

    def is_directory(self, resolved: str) -> bool:
        if self._is_in_prefix(resolved):
            return resolved in self._children
        return self._use_system and super().is_directory(resolved)

    def glob_paths(self, directory: str, pattern: str) -> list[str]:
        if not self._is_in_prefix(self.resolve_path(directory)):
            return super().glob_paths(directory, pattern) if self._use_system else []
        matches = [directory]
        for segment_pattern in pattern.split("/"):
            matches = [
                f"{parent}/{name}"
                for parent in matches
                for name in self._children.get(self.resolve_path(parent), ())
                if fnmatchcase(name, segment_pattern)
            ]
        return sorted(matches)

    def read_link(self, path: str) -> str | None:
        if self._is_in_prefix(path):
            return self._links.get(path)
        return super().read_link(path) if self._use_system else None

    def get_binary(self, path: str) -> Binary | None:
        if self._is_in_prefix(resolved_path := self.resolve_path(path)):
            return entry if isinstance(entry := self._files.get(resolved_path), Binary) else None
        return super().get_binary(path) if self._use_system else None

    def read_cudnn_version(self, path: str) -> Version | None:
        if self._is_in_prefix(resolved_path := self.resolve_path(path)):
            return entry if isinstance(entry := self._files.get(resolved_path), Version) else None
        return super().read_cudnn_version(path) if self._use_system else None

    def _is_in_prefix(self, path: str) -> bool:
        return path == PREFIX or path.startswith(f"{PREFIX}/")

    def _register_path(self, path: str) -> None:
        while path != PREFIX:
            path, _, name = path.rpartition("/")
            if name in self._children[path]:
                return
            self._children[path].add(name)


def _is_corrupt(member: SkippedMember) -> bool:
    """Return whether `member` is corrupt. As on disk, text and foreign binaries are not errors."""
    if member.reason == SkipReason.EMPTY:
        return is_shared_object(member.path)
    return member.reason not in SkipReason


# wheel-axle creates the symlinks of this list when Python first starts.
_AXLE_SYMLINKS = ".dist-info/symlinks.txt"
_STDLIB = r"lib/python[23]\.[0-9]+t?/os\.py"
_SITE_PACKAGES = re.compile(r"lib/python([23])\.([0-9]+t?)/site-packages/")
_ABI_TAG = re.compile(r"cp([23])([0-9]+t?)")


def open_planned_environment(
    candidates: Sequence[Candidate],
    reader: BuildReader,
    *,
    python: Version | None = None,
    subdir: str = SUBDIR,
    on_this_system: bool = True,
    unbuilt: frozenset[str] = frozenset(),
) -> Environment:
    """Simulate installing `candidates` in order. Later packages overwrite files of earlier ones.

    As for an installed prefix, this machine provides the libraries that no package contains. For
    another platform, or without `on_this_system`, only the libraries common to every Linux are
    assumed.
    """
    if not subdir.startswith("linux-"):
        raise CannotCheckError(
            f"cannot check a package set for {subdir}: only the Linux dynamic loader is supported",
            "check each file with `cudagate verify`",
        )
    results = list(zip(candidates, reader.analyze_candidates(candidates), strict=True))
    analyzed_candidates = [
        (candidate, cached_analysis)
        for candidate, cached_analysis in results
        if isinstance(cached_analysis, CachedAnalysis)
    ]
    site = _infer_site_packages(
        [cached_analysis.analysis.inventory for _, cached_analysis in analyzed_candidates], python
    )
    use_system = on_this_system and subdir == SUBDIR and sys.platform == "linux"
    tree = PlannedTree(site, use_system=use_system)
    records = [
        _install_candidate(tree, candidate, cached_analysis, reader)
        for candidate, cached_analysis in analyzed_candidates
    ]
    interpreter = find_interpreter(tree, PREFIX, [site])
    packages = [
        read_installed_package(
            tree, record, interpreter, cached_analysis.analysis.inventory.manifest
        )
        for record, (_, cached_analysis) in zip(records, analyzed_candidates, strict=True)
    ]
    installation = Installation(
        disk=tree,
        prefix=PREFIX,
        sites=(site,),
        python=interpreter,
        system=system.read_system(tree) if use_system else system.NO_SYSTEM,
        unreadable=tuple(
            result.cause for _, result in results if isinstance(result, UnreadableArtifact)
        ),
        is_planned=True,
        unbuilt=unbuilt,
    )
    return Environment(tree, packages, installation)


def _infer_site_packages(inventories: Sequence[Inventory], python: Version | None) -> str:
    """Return the site-packages path for the packages in `inventories`.

    The Python version comes from the conda `python` package, else from `python`, else from wheel
    tags and conda paths, else from the running interpreter.
    """
    for conda_python in (
        inventory for inventory in inventories if inventory.conda and inventory.name == "python"
    ):
        if os_modules := sorted(
            path for path in conda_python.members if re.fullmatch(_STDLIB, path)
        ):
            return f"{PREFIX}/{os_modules[-1].removesuffix('os.py')}site-packages"
    version_counts = Counter(chain.from_iterable(map(_get_python_versions, inventories)))
    version = max(version_counts, key=version_counts.__getitem__, default=None)
    if python:
        is_threaded = is_free_threaded(python) or (version or "").endswith("t")
        version = f"{python.release}{'t' * is_threaded}"
    version = version or "{}.{}".format(*sys.version_info)
    return f"{PREFIX}/lib/python{version}/site-packages"


def _get_python_versions(inventory: Inventory) -> list[str]:
    """Return the Python versions, such as "3.15t", in a package's ABI tags or conda paths."""
    if inventory.wheel:
        matches = (_ABI_TAG.match(tag.split("-")[1]) for tag in inventory.wheel.tags)
    else:
        matches = (_SITE_PACKAGES.match(member) for member in inventory.members)
    return sorted({"{}.{}".format(*match.groups()) for match in matches if match})


def _install_candidate(
    tree: PlannedTree, candidate: Candidate, cached_analysis: CachedAnalysis, reader: BuildReader
) -> InstallRecord:
    inventory = cached_analysis.analysis.inventory
    return InstallRecord(
        name=inventory.name or candidate.build.name,
        files=tree.install_package(cached_analysis.analysis),
        conda=inventory.conda and _apply_repodata_patches(inventory.conda, candidate.build),
        wheel=inventory.wheel,
        channel=candidate.source.address.text.removesuffix(f"/{candidate.build.subdir}")
        if inventory.conda
        else "",
        note=f"analysis from {cached_analysis.origin}" if cached_analysis.origin else "",
        facts_from=cached_analysis.origin,
        source=partial(_load_source_analysis, candidate, reader),
    )


def _apply_repodata_patches(conda: CondaMetadata, build: PublishedBuild) -> CondaMetadata:
    """Use the requirements from the repodata, which channels patch and installers record."""
    if not build.requirements:
        return conda
    return replace(conda, depends=build.depends, constrains=build.constrains)


def _load_source_analysis(candidate: Candidate, reader: BuildReader) -> SourceAnalysis:
    """Analyze the Python source on demand. A package without binaries is downloaded only here."""
    cached_analysis = reader.analyze_fully(*candidate)
    if isinstance(cached_analysis, UnreadableArtifact):
        raise CannotCheckError(cached_analysis.cause, cached_analysis.fix)
    return cached_analysis.analysis.source or SourceAnalysis()
