"""The inputs of a build: its source files, and the digests that decide when to rebuild."""

import functools
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from cudagate.matrix.model import CudartLinking, Matrix
from cudagate.matrix.plan import Cell
from cudagate.packages.metadata import PackageFormat
from cudagate.util.errors import UsageError
from cudagate.util.files import compute_file_sha256
from cudagate.util.version import __version__
lazy from cudagate.builder.conda.recipe import Recipe
lazy from cudagate.builder.environments import CellPackages
lazy from cudagate.builder.toolchain.custom_toolkit import LocalTools


def digest_planned_inputs(
    cell: Cell, format: PackageFormat, matrix: Matrix, source_digest: str
) -> dict[str, str]:
    """Return the digests of the inputs that depend on neither the lock nor the toolchain."""
    wheel = (matrix.wheel, matrix.build.wheel_command) if format is PackageFormat.WHEEL else None
    settings = (matrix.build.command, dict(matrix.build.env), cell.requirements.run, wheel)
    # Omitted when unset, so that the stamps of earlier builds stay valid.
    optional_settings = (
        matrix.build.cudart is CudartLinking.SHARED and matrix.build.cudart,
        matrix.build.force_archs and "force_archs",
        wheel and matrix.wheel.manylinux,
        wheel and matrix.wheel.abi3 and "abi3",
        wheel and cell.torch and ("pip's torch", cell.torch_index),
    )
    return {
        "sources": source_digest,
        "archs": compute_digest((cell.cubins, cell.ptx, cell.min_drivers)),
        "settings": compute_digest(
            (settings, cell.package, matrix.provided, *filter(None, optional_settings))
        ),
    }


def digest_toolchain_inputs(
    recipe: Recipe, packages: CellPackages, local_tools: LocalTools
) -> dict[str, str]:
    return {
        "recipe": digest_recipe(recipe),
        "lock": digest_packages(packages),
        "toolchain": compute_digest((local_tools.compute_digest(), _digest_builder_code())),
    }


def digest_recipe(recipe: Recipe) -> str:
    return compute_digest(dict(recipe))


def digest_packages(packages: CellPackages) -> str:
    archives = [packages.cudnn_archive.sha256] if packages.cudnn_archive else []
    archives += (wheel.sha256 or wheel.file for wheel in packages.wheels)
    return compute_digest([*(package.sha256 for package in packages.conda_packages), *archives])


def find_changed_inputs(
    previous_digests: Mapping[str, str], current_digests: Mapping[str, str]
) -> tuple[str, ...]:
    return tuple(
        name for name, digest in current_digests.items() if previous_digests.get(name) != digest
    )


def compute_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


@functools.cache
def _digest_builder_code() -> str:
    """Return a digest of the builder package, whose nvcc shims are part of the toolchain."""
    files = sorted(
        path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".h")
    )
    return compute_digest([__version__, *(file.read_bytes() for file in files)])


# Files that version control, Python, editors and file managers create in any directory.
_TOOL_FILES = re.compile(
    r"\.(git|hg|svn|cudagate|nox|tox|eggs|pixi|hypothesis|\w+_cache)|__pycache__|nohup\.out"
    r"|.*\.(egg-info|pyc)|\.(DS_Store|idea|vscode|ipynb_checkpoints|coverage|nfs[0-9a-f]+)"
    r"|Thumbs\.db|\.[_#].*|\..*\.(sw[a-px]|kate-swp)|.*~|#.*#",
    re.DOTALL,
)
_NOT_SOURCE = re.compile(
    rf"{_TOOL_FILES.pattern}|\.release.*|_skbuild|CMakeCache\.txt|CMakeFiles|\.ninja_(log|deps)"
    r"|.*\.(o|log|cpython-\d+[^.]*\.so|abi3t?(-[^.]+)?\.so)",
    re.DOTALL,
)
# A directory that contains one of these is an environment or an earlier build tree.
_OUTPUT_MARKERS = re.compile(r"pyvenv\.cfg|conda-meta|CMakeCache\.txt|CACHEDIR\.TAG")
_SETUPTOOLS_OUTPUT = re.compile(r"(temp|lib|bdist)\.linux-.*")
# Either an input, such as a vendored library, or the output of an earlier build.
_COMPILED = re.compile(r".*\.(a|cubin|fatbin|ptx|so(\.[0-9]+)*)", re.DOTALL)
_OLD_TIMESTAMP = 347_155_200  # 1981, which a zip file can represent


@dataclass(frozen=True)
class SourceTree:
    root: Path
    directories: tuple[Path, ...]  # all relative to the root
    files: tuple[Path, ...]
    links: tuple[Path, ...]
    excluded: tuple[Path, ...]

    @property
    def compiled_files(self) -> tuple[Path, ...]:
        return tuple(name for name in self.files if _COMPILED.fullmatch(name.name))

    def compute_digest(self) -> str:
        """Return a digest of the files' names, contents and execute bits."""
        root = self.root
        rows = [(str(name), os.readlink(root / name)) for name in self.links]
        for name in self.files:
            execute_bit = (root / name).stat().st_mode & 0o100
            rows.append((str(name), f"{compute_file_sha256(root / name)} {execute_bit}"))
        return hashlib.sha256(ascii(rows).encode()).hexdigest()

    def compute_file_digests(self) -> dict[str, str]:
        """Return a short digest of each file and the target of each symlink, by path."""
        links = {str(name): os.readlink(self.root / name) for name in self.links}
        return links | {
            str(name): compute_file_sha256(self.root / name)[:12] for name in self.files
        }

    def copy_to(self, destination: Path) -> SourceTree:
        destination.mkdir(parents=True)
        for name in self.directories:
            (destination / name).mkdir()
        for name in self.files:
            shutil.copy2(self.root / name, destination / name)
            (destination / name).chmod((destination / name).stat().st_mode | 0o200)
        for name in self.compiled_files:  # so that make rebuilds it if it has a rule
            os.utime(destination / name, (_OLD_TIMESTAMP, _OLD_TIMESTAMP))
        for name in self.links:
            (destination / name).symlink_to(os.readlink(self.root / name))
        return replace(self, root=destination)


def find_sources(
    root: Path, outputs: Collection[Path], *, is_data: bool = False, exclude: Collection[str] = ()
) -> SourceTree:
    """Return the files under `root`, except `outputs`, editor and VCS files, and build output.

    If `is_data` is set, nothing was built in `root`, so logs, object files and dist/ are included.
    A relative path that matches a glob in `exclude` is omitted with its children.
    """
    if not root.is_dir():
        raise UsageError(
            f"the source directory {root} does not exist",
            "set package.source to a directory, relative to matrix.yaml",
        )
    root = root.resolve()
    output_paths = {path.parent.resolve() / path.name for path in outputs}
    output_paths |= set() if is_data else {root / "dist"}
    excluded_names = _TOOL_FILES if is_data else _NOT_SOURCE

    def should_exclude(path: Path) -> bool:
        is_excluded = any(path.relative_to(root).full_match(glob) for glob in exclude)
        return is_excluded or path in output_paths or bool(excluded_names.fullmatch(path.name))

    paths_by_kind: dict[str, list[Path]] = {"directory": [], "file": [], "link": [], "excluded": []}
    for kind, path in _walk_source_tree(root, root, should_exclude, {root}):
        paths_by_kind[kind].append(path.relative_to(root))
    return SourceTree(root, *(tuple(kind_paths) for kind_paths in paths_by_kind.values()))


def _walk_source_tree(
    directory: Path, root: Path, should_exclude: Callable[[Path], bool], ancestors: set[Path]
) -> Iterator[tuple[str, Path]]:
    for path in sorted(directory.iterdir()):
        if should_exclude(path):
            yield "excluded", path
        elif path.is_symlink() and _should_preserve_symlink(path, root):
            yield "link", path
        elif path.is_file():
            yield "file", path
        elif path.is_dir() and path.resolve() not in ancestors and not _is_build_output(path):
            yield "directory", path
            yield from _walk_source_tree(path, root, should_exclude, ancestors | {path.resolve()})
        else:
            yield "excluded", path


def _should_preserve_symlink(link: Path, root: Path) -> bool:
    """Return whether `link` resolves the same way in the copy. Other symlinks are dereferenced."""
    if not link.exists():
        return True
    target = link.readlink()
    normalized_target = Path(os.path.normpath(link.parent / target))
    # Below a dereferenced directory symlink, `..` resolves differently in the copy.
    is_inside = (
        normalized_target.is_relative_to(root) and normalized_target.resolve() == link.resolve()
    )
    return is_inside and not target.is_absolute()


def _is_build_output(directory: Path) -> bool:
    names = os.listdir(directory)
    if directory.name == "build" and any(map(_SETUPTOOLS_OUTPUT.fullmatch, names)):
        return True
    return any(map(_OUTPUT_MARKERS.fullmatch, names))
