"""Infers a matrix from cibuildwheel options, built packages or a conda-forge feedstock."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from cudagate.analysis.build_targets import (
    BuildTargets,
    get_common_ptx,
    normalize_name,
    strip_variant_suffix,
)
from cudagate.analysis.coverage import BinaryCode
from cudagate.commands.init.inferred_matrix import (
    GUESSED_ARCHS_ADVICE,
    InferenceSource,
    InferredCell,
    InferredMatrix,
    compute_supported_archs,
    find_arch_list,
    find_cuda_version,
    get_default_archs,
)
from cudagate.cuda.toolkits import TOOLKITS, find_or_extrapolate_toolkit
from cudagate.cuda.version import Version
from cudagate.matrix.model import NO_CUDA
from cudagate.matrix.project_metadata import read_metadata, read_text, read_toml
from cudagate.matrix.schema.document import read_yaml_document
from cudagate.packages.compatibility import Platform
from cudagate.packages.inventory import Inventory
from cudagate.packages.metadata import PackageFormat
from cudagate.packages.reader import read_artifacts
from cudagate.packages.requirements import build_python_requirement, filter_allowed_releases
from cudagate.repositories.candidates import get_version_key
from cudagate.testing.targets import PACKAGE_SUFFIXES
from cudagate.util.errors import UsageError
from cudagate.util.files import iter_visible_files
from cudagate.util.text import format_list

# Platform -> (suffix of the build identifier, name of the OS-specific options table).
_IDENTIFIERS = {
    Platform.LINUX_64: ("manylinux_x86_64", "linux"),
    Platform.LINUX_AARCH64: ("manylinux_aarch64", "linux"),
    Platform.WIN_64: ("win_amd64", "windows"),
}
_PYTHONS = tuple(Version.from_parts(3, minor) for minor in range(8, 16))  # of cibuildwheel 3 and 4
_DEFAULT_CUDA = Version.from_parts(12, 9)
_SCRIPT_PATH_PATTERN = re.compile(r"(?<![\w/.-])(?:\{(?:project|package)\}/)?([\w.][\w./-]*\.sh)\b")
Options = Mapping[str, Any]


def infer_from_cibuildwheel(directory: Path) -> InferredMatrix | None:
    """Infer the matrix; None if no config in `directory` targets a supported platform."""
    documents = (read_toml(directory / name) for name in ("cibuildwheel.toml", "pyproject.toml"))
    tables = (_get_table(_get_table(document, "tool"), "cibuildwheel") for document in documents)
    if not (config := next(filter(None, tables), None)):
        return None
    metadata = read_metadata(directory)
    pythons = filter_allowed_releases(_PYTHONS, [build_python_requirement(metadata.pythons or "")])
    cells, archs, advice = set(), {}, []
    for platform, (suffix, system) in _IDENTIFIERS.items():
        options = {**config, **_get_table(config, system)}
        for python in pythons if _targets_platform(platform, options, config) else ():
            identifier = f"cp{python.compact}-{suffix}"
            if not _matches_selector(options.get("build") or "*", identifier):
                continue
            if _matches_selector(options.get("skip", ""), identifier):
                continue
            text = _collect_build_text(directory, options, identifier)
            if not (cuda := find_cuda_version(text)):
                advice.append(f"No CUDA version was found for {platform}, so `cuda` is a guess.")
            cuda = cuda or _DEFAULT_CUDA
            if not (script_archs := find_arch_list(text, cuda)):
                advice.append(GUESSED_ARCHS_ADVICE)
            cells.add(InferredCell(platform, cuda, python))
            archs[platform, cuda] = script_archs or get_default_archs(cuda)
    if not cells:
        return None
    advice.append("Pass `--output-dir dist` to cibuildwheel. Its CIBW_ variables were not read.")
    return InferredMatrix(
        source=InferenceSource.CIBUILDWHEEL,
        name=metadata.name or directory.resolve().name,
        version=metadata.version,
        formats=(PackageFormat.WHEEL,),
        cells=frozenset(cells),
        archs=archs,
        advice=tuple(dict.fromkeys(advice)),
    )


def _get_table(document: Options, name: str) -> Options:
    return table if isinstance(table := document.get(name), dict) else {}


def _targets_platform(platform: Platform, options: Options, config: Options) -> bool:
    """Return whether `config` mentions `platform`. This is a heuristic: CI selects platforms."""
    archs = " ".join(_split_tokens(options.get("archs", "auto")))
    build = " ".join(_split_tokens(options.get("build", "")))
    if platform is Platform.LINUX_AARCH64:
        return "aarch64" in f"{archs} {build}" or "manylinux-aarch64-image" in options
    if platform is Platform.WIN_64:
        return "windows" in config or "win" in build
    return bool(re.search("auto|native|all|x86_64", archs))


def _split_tokens(value: object) -> list[str]:
    return " ".join(map(str, value if isinstance(value, list) else [value])).split()


def _matches_selector(patterns: object, identifier: str) -> bool:
    globs = (glob for token in _split_tokens(patterns) for glob in _expand_braces(token))
    return any(fnmatchcase(identifier, glob) for glob in globs)


def _expand_braces(pattern: str) -> Iterator[str]:
    """Expand braces as a shell does: cp3{10,11}-* and cp3{10..11}-* yield cp310-* and cp311-*."""
    if not (match := re.search(r"\{([^{}]*)\}", pattern)):
        yield pattern
        return
    range_match = re.fullmatch(r"([0-9]{1,3})\.\.([0-9]{1,3})", match[1])
    for choice in (
        range(int(range_match[1]), int(range_match[2]) + 1) if range_match else match[1].split(",")
    ):
        yield from _expand_braces(f"{pattern[: match.start()]}{choice}{pattern[match.end() :]}")


def _collect_build_text(directory: Path, options: Options, identifier: str) -> str:
    """Return the options for `identifier` as `key=value` lines, then the scripts they call."""
    overrides = options.get("overrides")
    for override in overrides if isinstance(overrides, list) else ():
        if isinstance(override, dict) and _matches_selector(override.get("select", ""), identifier):
            options = {**options, **override}
    image_key = f"manylinux-{identifier.partition('manylinux_')[2]}-image"
    lines = []
    for key in (image_key, "before-all", "before-build", "config-settings", "environment"):
        value = options.get(key, "")
        if isinstance(value, dict):
            lines += [f"{name}='{text}'" for name, text in value.items()]
        else:
            lines += map(str, value if isinstance(value, list) else [value])
    text = "\n".join(lines)
    return "\n".join(
        [text, *(read_text(directory / name) for name in _SCRIPT_PATH_PATTERN.findall(text))]
    )


_DEFAULT_PYTHON = Version.from_parts(3, 11)
_TORCH_VERSIONS = tuple(f"{major}.{minor}" for major in (1, 2) for minor in range(30))


def infer_from_dist(directory: Path) -> InferredMatrix | None:
    """Infer the matrix; None if `directory` has no externally built CUDA package."""
    paths = [path for path in iter_visible_files(directory) if path.name.endswith(PACKAGE_SUFFIXES)]
    artifacts = read_artifacts(paths) if paths else ()
    packages = [
        BuildTargets(artifact)
        for artifact in artifacts
        if isinstance(artifact, Inventory) and artifact.name
    ]
    packages = [package for package in packages if not package.out_of_scope_target]
    cuda_packages = [
        package for package in packages if not (package.is_cpu_only or package.inventory.manifest)
    ]
    if not cuda_packages:
        return None
    kernel_counts = Counter[str]()
    for package in cuda_packages:
        kernel_counts[_get_package_name(package)] += 1 + sum(
            len(code.kernels) for code in package.device_code
        )
    name = kernel_counts.most_common(1)[0][0]
    version = max(
        (
            _get_public_version(package)
            for package in cuda_packages
            if _get_package_name(package) == name
        ),
        key=lambda text: get_version_key(PackageFormat.CONDA, text),
    )
    selected_packages = [
        package
        for package in packages
        if (_get_package_name(package), _get_public_version(package)) == (name, version)
    ]
    torch_versions = [_get_torch_version(package) for package in selected_packages]
    cells, codes = set(), defaultdict[tuple[Platform, Version], list[BinaryCode]](list)
    for package, torch in zip(selected_packages, torch_versions, strict=True):
        for platform in package.platforms if len(package.platforms) == 1 else package.platforms[:1]:
            for cuda in _get_cuda_versions(package):
                codes[platform, cuda] += package.get_code_for_cuda(cuda)
                cells |= {
                    InferredCell(platform, cuda, python, torch if all(torch_versions) else None)
                    for python in _get_python_versions(package, selected_packages)
                }
    names = {package.inventory.name or "" for package in selected_packages}
    unmatched_files = [
        artifact.file
        for artifact in artifacts
        if all(artifact is not package.inventory for package in selected_packages)
    ]
    return InferredMatrix(
        source=InferenceSource.DIST,
        name=names.pop().lower() if len(set(map(normalize_name, names))) == 1 else name,
        version=version,
        formats=tuple(
            package_format
            for package_format in PackageFormat
            if any(package.format is package_format for package in selected_packages)
        ),
        cells=frozenset(cells),
        archs={
            (platform, cuda): (
                compute_supported_archs(
                    cuda,
                    {arch for c in cuda_codes for arch in c.cubins},
                    get_common_ptx(cuda_codes),
                )
                if cuda_codes
                else get_default_archs(cuda)
            )
            for (platform, cuda), cuda_codes in codes.items()
            if cuda != NO_CUDA
        },
        advice=tuple(_iter_advice(unmatched_files)),
    )


def _get_package_name(package: BuildTargets) -> str:
    return strip_variant_suffix(package.inventory.name or "")


def _get_public_version(package: BuildTargets) -> str:
    return (package.inventory.version or "").partition("+")[0]


def _get_cuda_versions(package: BuildTargets) -> list[Version]:
    """Return the CUDA versions of `package`. A bare major resolves to its newest release."""
    if package.is_cpu_only:
        return [NO_CUDA]
    known_versions = [toolkit.version for toolkit in TOOLKITS]
    known_versions += [
        c.release
        for c in package.cuda_versions
        if c > known_versions[-1] and find_or_extrapolate_toolkit(c)
    ]
    matches = [
        [cuda for cuda in known_versions if cuda.starts_with(declared_cuda)]
        for declared_cuda in package.cuda_versions
    ]
    if not matches or not all(matches):
        declared_cuda = (
            f"CUDA {format_list(package.cuda_versions)}, including a version unknown to cudagate"
        )
        raise UsageError(
            (
                f"{package.inventory.file} is for "
                f"{declared_cuda if matches else 'an undetermined CUDA version'}"
            ),
            "move the file, or write matrix.yaml manually (docs/matrix.md)",
        )
    return [releases[-1] for releases in matches]


def _get_python_versions(package: BuildTargets, siblings: Sequence[BuildTargets]) -> set[Version]:
    """Return the Python versions of `package` that a single-Python sibling also targets.

    If `siblings` has no such package, return one default version that `package` supports.
    """
    sibling_pythons = {sibling.pythons[0] for sibling in siblings if len(sibling.pythons) == 1}
    default_python = min(
        package.pythons, key=lambda python: (python < _DEFAULT_PYTHON, python.minor)
    )
    return sibling_pythons.intersection(package.pythons) or {default_python}


def _get_torch_version(package: BuildTargets) -> Version | None:
    releases = package.get_axis_values("torch", _TORCH_VERSIONS)
    return Version.parse(releases[0]) if len(releases) == 1 else None


def _iter_advice(unmatched_files: Sequence[str]) -> Iterator[str]:
    if unmatched_files:
        yield f"No cell is for {format_list(unmatched_files, 3)}."
    yield "The archs are those that these packages have code for. Add any that they should have."


_RECIPE_PATHS = ("recipe/recipe.yaml", "recipe/meta.yaml")
_VERSION_PATTERN = re.compile(r"[0-9]{1,3}\.[0-9]{1,3}")
_JINJA_EXPRESSION = re.compile(r"\$?\{\{\s*(\w+)[^}]*\}\}")
_DEFAULT_FEEDSTOCK_PYTHON = "3.12"


def infer_from_feedstock(directory: Path) -> InferredMatrix | None:
    """Infer the matrix; None without a recipe and a rendered conda-smithy CUDA variant."""
    recipe = "\n".join(read_text(directory / name) for name in _RECIPE_PATHS)
    files = sorted(directory.glob(".ci_support/*.yaml")) if recipe.strip() else []
    cells = frozenset(cell for file in files for cell in _iter_variant_cells(file))
    platform_cudas = {(cell.platform, cell.cuda) for cell in cells if cell.cuda != NO_CUDA}
    if not platform_cudas:
        return None
    scripts = "\n".join([recipe, *map(read_text, sorted(directory.glob("recipe/*.sh")))])
    archs_by_cuda = {cuda: find_arch_list(scripts, cuda) for _, cuda in platform_cudas}
    advice = [] if all(archs_by_cuda.values()) else [GUESSED_ARCHS_ADVICE]
    return InferredMatrix(
        source=InferenceSource.FEEDSTOCK,
        name=_read_package_field(recipe, "name")
        or directory.resolve().name.removesuffix("-feedstock"),
        version=_read_package_field(recipe, "version"),
        formats=(PackageFormat.CONDA,),
        cells=cells,
        archs={key: archs_by_cuda[key[1]] or get_default_archs(key[1]) for key in platform_cudas},
        advice=(
            *advice,
            "Copy the packages from build_artifacts/ into dist/; subdirectories are allowed.",
        ),
    )


def _iter_variant_cells(file: Path) -> Iterator[InferredCell]:
    document = {key.get_text(): value for key, value in read_yaml_document(file).get_entries()}

    def get_values(key: str, default: str) -> list[str]:
        items = document[key].get_items() if key in document else []
        return [str(item.yaml.value) for item in items] or [default]

    for subdir, cuda, python, torch in itertools.product(
        get_values("target_platform", Platform.LINUX_64),
        get_values("cuda_compiler_version", "None"),
        get_values("python", get_values("python_min", _DEFAULT_FEEDSTOCK_PYTHON)[0]),
        get_values("pytorch", ""),
    ):
        cuda_version, python_version = _parse_version_prefix(cuda), _parse_version_prefix(python)
        if cuda_version and not find_or_extrapolate_toolkit(cuda_version):
            raise UsageError(f"{file} is for CUDA {cuda_version}, which is unknown to cudagate")
        is_standard_cpython = not re.search(r"cp[0-9]+t|pypy|graalpy", python)
        if subdir in list(Platform) and python_version and is_standard_cpython:
            yield InferredCell(
                Platform(subdir),
                cuda_version or NO_CUDA,
                python_version,
                _parse_version_prefix(torch),
            )


def _parse_version_prefix(text: str) -> Version | None:
    return Version.parse(match[0]) if (match := _VERSION_PATTERN.match(text)) else None


def _read_package_field(recipe: str, key: str) -> str | None:
    """Return `key` under `package:`, expanding variables from `{% set %}` or `context:`."""

    def get_section_value(section: str, name: str) -> str:
        section_match = re.search(rf"(?m)^(?:{section}):.*\n((?:(?:[ \t#].*)?\n)*)", recipe)
        line_match = (
            re.search(rf"(?m)^\s+{name}:[ \t]*([^#\n]*)", section_match[1])
            if section_match
            else None
        )
        return line_match[1].strip().strip("\"'") if line_match else ""

    def resolve_variable(match: re.Match[str]) -> str:
        assignment_match = re.search(
            rf"""\{{%-?\s*set\s+{match[1]}\s*=\s*["']([^"']*)["']""", recipe
        )
        return (
            assignment_match[1]
            if assignment_match
            else get_section_value("context", match[1]) or match[0]
        )

    text = _JINJA_EXPRESSION.sub(resolve_variable, get_section_value("package|recipe", key)).lower()
    return text if re.fullmatch(r"[a-z0-9][a-z0-9._-]*", text) else None
