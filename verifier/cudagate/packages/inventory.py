"""The inventory of an artifact, and the static analysis of its Python source."""

import ast
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from cudagate.binary.records import Binary
from cudagate.binary.source import TRUNCATED
from cudagate.cuda.version import Version
from cudagate.packages.metadata import CondaMetadata, Manifest, WheelMetadata


class SkipReason(StrEnum):
    """Why a member that is not corrupt was skipped. Published analyses store these values."""

    EMPTY = "it is empty"
    TEXT = "it is text, not a library"
    NESTED_PACKAGE = "a package inside another is not opened"
    UNKNOWN_FORMAT = "it is not in a format that cudagate reads"
    OTHER_ACCELERATOR = "it is code for another kind of accelerator"
    MACH_O = "it is a macOS binary"
    WEBASSEMBLY = "it is WebAssembly"
    LLVM_BITCODE = "it is LLVM bitcode"
    THIN_ARCHIVE = "it is a thin archive, whose objects lie elsewhere"


class ArtifactKind(StrEnum):
    WHEEL = "wheel"
    CONDA = "conda"  # .conda and .tar.bz2
    BINARY = "binary"
    DIRECTORY = "folder"


@dataclass(frozen=True)
class SkippedMember:
    """A member that may contain device code but was not parsed."""

    path: str
    reason: str  # a SkipReason, or the cause of a parse error

    @property
    def has_no_content(self) -> bool:
        return self.reason in (SkipReason.EMPTY, SkipReason.TEXT)

    @property
    def is_truncated(self) -> bool:
        return self.reason.startswith(TRUNCATED)


@dataclass(frozen=True)
class Inventory:
    file: str  # the base name
    sha256: str  # empty for a directory
    kind: ArtifactKind
    size: int = 0
    # The path or URL as given. It may contain credentials: display it through `http.redact_urls`.
    location: str = field(default="", repr=False, compare=False)
    conda: CondaMetadata | None = None  # also set for an unpacked package
    wheel: WheelMetadata | None = None
    manifest: Manifest | None = None
    members: frozenset[str] = field(default=frozenset(), repr=False)  # files and links
    # Link path → target, absolute or relative to the link's directory. Includes hard links.
    links: Mapping[str, str] = field(default_factory=dict, hash=False)
    binaries: tuple[Binary, ...] = ()  # with device code or without, sorted by path
    cudnn_headers: Mapping[str, Version] = field(default_factory=dict, hash=False)
    unread: tuple[SkippedMember, ...] = ()
    kernels_read: bool = True
    arranges_libraries: bool = False  # Python code may preload a library or add a search path

    @property
    def name(self) -> str | None:
        """The package name; None for a standalone binary or a directory without metadata."""
        package = self.conda or self.wheel
        return package.name if package else None

    @property
    def version(self) -> str | None:
        package = self.conda or self.wheel
        return package.version if package else None

    @property
    def device_binaries(self) -> tuple[Binary, ...]:
        return tuple(binary for binary in self.binaries if binary.has_device_code)


@dataclass(frozen=True)
class UnreadableArtifact:
    """An artifact that could not be read. It always results in exit code 3."""

    file: str
    cause: str
    fix: str = ""
    location: str = field(default="", repr=False, compare=False)


_LOAD_FUNCTIONS = (b"CDLL", b"LoadLibrary", b"dlopen", b"load_library", b"load_nvidia_dynamic_lib")
_DLL_FUNCTIONS = (b"add_dll_directory", b"DllDirectory", b"WinDLL")
_SETS_PATH = re.compile(rb"""PATH["']\]\s*\+?=[^=]""")
OPENS_LIBRARIES = re.compile(b"|".join(_LOAD_FUNCTIONS))
SCANS_DIRECTORY = re.compile(rb"glob\(|listdir|iterdir|scandir|walk\(")
_LIBRARY_TOKEN = re.compile(rb"""(?i)(?:lib|["'])[\w+.-]+""")
_TOP_MODULE = re.compile(r"(\w+)(/__init__\.py|\.py|(\.[^/]+)?\.so)", re.ASCII)
_DEVELOPMENT_NAMES = {"test", "tests", "setup", "conftest", "benchmarks", "examples", "docs"}


@dataclass(frozen=True, kw_only=True)
class SourceAnalysis:
    """The source properties that checks need for a package that is not on disk."""

    opens_libraries: bool = False
    scans_a_folder: bool = False  # in a file that opens libraries
    names: str = ""  # possible library names; empty unless `opens_libraries`
    start_files: tuple[str, ...] = ()  # from `walk_imports`, relative to site-packages
    start_imports: Mapping[str, str] = field(default_factory=dict, hash=False)


def analyze_sources(sources: Mapping[str, bytes], modules: Collection[str]) -> SourceAnalysis:
    """Analyze `sources`. `modules` lists the site-packages path of each .py and .so file."""
    loader_sources = [source for source in sources.values() if OPENS_LIBRARIES.search(source)]
    tokens = (
        {token for text in sources.values() for token in _LIBRARY_TOKEN.findall(text)}
        if loader_sources
        else ()
    )
    abi_tagged_paths = {
        re.sub(r"\.[^/]+\.so$", "", path): path for path in sorted(modules, reverse=True)
    }

    def find_module_file(module: str) -> str | None:
        stem = module.replace(".", "/")
        return next(
            (path for path in list_module_candidates(stem) if path in modules),
            abi_tagged_paths.get(stem),
        )

    files, external_imports = walk_imports(
        find_top_modules(modules), find_module_file, lambda path: sources.get(path, b"")
    )
    return SourceAnalysis(
        opens_libraries=bool(loader_sources),
        scans_a_folder=any(map(SCANS_DIRECTORY.search, loader_sources)),
        names=b" ".join(sorted({token.lower() for token in tokens})).decode(),
        start_files=tuple(sorted(files)),
        start_imports=external_imports,
    )


def is_runtime_source(path: str) -> bool:
    """Return whether `path` is Python source other than a test or an example."""
    return path.endswith((".py", ".pth")) and _DEVELOPMENT_NAMES.isdisjoint(path[:-3].split("/"))


def configures_library_loading(source: bytes) -> bool:
    """Return whether `source` loads a library explicitly or extends the Windows DLL search path."""
    # This runs on every source file, and `in` is ten times faster than a regex.
    return any(name in source for name in _LOAD_FUNCTIONS + _DLL_FUNCTIONS) or bool(
        _SETS_PATH.search(source)
    )


def build_library_pattern(soname: str) -> re.Pattern[bytes]:
    """Return a pattern that matches references to `soname` in source text."""
    stem = re.escape(soname.partition(".so")[0].removeprefix("lib").encode(errors="replace"))
    return re.compile(rb"""(?i)(?:lib|["'])%b(?![a-z])""" % stem)


def list_module_candidates(stem: str) -> tuple[str, ...]:
    """Return the candidate files for a module in import order, excluding ABI-tagged fallbacks."""
    return f"{stem}/__init__.py", f"{stem}.so", f"{stem}.py"


def find_top_modules(paths: Iterable[str]) -> list[str]:
    """Return the top-level module names in `paths`; only the public ones, if there are any."""
    names = {
        match[1] for path in paths if (match := _TOP_MODULE.fullmatch(path))
    } - _DEVELOPMENT_NAMES
    return sorted(name for name in names if not name.startswith("_")) or sorted(names)


def walk_imports(
    top_modules: Collection[str],
    find_module_file: Callable[[str], str | None],
    read_file: Callable[[str], bytes],
) -> tuple[set[str], dict[str, str]]:
    """Follow the unconditional imports of `top_modules` (not in `if`, `try` or a function).

    Return the package's own files, and a map from each external top-level module to an importer.
    """
    files, external_imports = set[str](), dict[str, str]()
    pending, visited = [(name, "") for name in top_modules], set(top_modules)
    while pending:
        module, importer = pending.pop()
        if (top_module := module.partition(".")[0]) not in top_modules:
            external_imports.setdefault(top_module, importer)
        elif file := find_module_file(module):
            files.add(file)
            parents = [module.rpartition(".")[0]] if "." in module else []
            source = read_file(file) if file.endswith(".py") else b""
            for name in sorted({*parents, *_iter_imports(source, file, module)} - visited):
                visited.add(name)
                pending.append((name, file))
    return files, external_imports


def _iter_imports(source: bytes, file: str, module: str) -> Iterator[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            body = ast.parse(source).body
    except SyntaxError, ValueError, RecursionError:  # written for another Python version
        return
    package = module.split(".") if file.endswith("/__init__.py") else module.split(".")[:-1]
    for node in body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) - node.level + 1] if node.level else []
            if base := ".".join([*parents, *filter(None, [node.module])]):
                yield base
                yield from (f"{base}.{alias.name}" for alias in node.names if alias.name != "*")
