"""Renders the machine-independent recipe of each cell, and writes recipes/."""

import hashlib
import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from cudagate.builder.conda import standalone
from cudagate.builder.conda.standalone import (
    PROGRAM_FILES,
    PROGRAMS_DIRECTORY,
    read_route_programs,
    render_activation_script,
)
from cudagate.builder.requirements import get_conda_requirements
from cudagate.builder.toolchain.activation import FORCE_ARCHS_SCRIPT, get_cell_variables
from cudagate.matrix.model import Builder, Matrix
from cudagate.matrix.plan import Cell, Plan
from cudagate.packages.compatibility import Platform
from cudagate.packages.metadata import get_conda_manifest_path
from cudagate.repositories.package_query import get_spec_name
from cudagate.util import progress
from cudagate.util.errors import UsageError
from cudagate.util.files import back_up_file
from cudagate.util.text import format_list

HEADER = "# Written by `cudagate render`"
DEFAULT_COMMAND = '"$PYTHON" -m pip install . --no-deps --no-build-isolation -v'

Recipe = Mapping[str, str]  # file name → text

_PLAIN_SCALAR = re.compile(r"[A-Za-z_][\w .*<>=,+/-]*[\w*]", re.ASCII)
_YAML_KEYWORDS = re.compile(r"y|n|yes|no|on|off|true|false|null|none", re.IGNORECASE)
# conda-build reads selectors and Jinja from the raw text, before YAML undoes these escapes.
_NEEDS_ESCAPE = re.compile(r'["\\{}\[\]#]|[^ -~]')
_JINJA_START = re.compile(r"\{(?=[{%#])")
# conda-build pins these to its own defaults unless the recipe specifies a version.
_PINNED_BY_DEFAULT = ("python", "numpy", "perl", "lua", "r-base")
_SOURCE_LINE = re.compile(r"^(source:\n  path: ).*$", re.MULTILINE)

_STANDALONE_MARKER = "  # only without cudagate"

# Python is still a host package, and its run exports would add python_abi.
_NO_PYTHON_FOR_CONDA_BUILD = "\n  ignore_run_exports_from:\n    - python"
_NO_PYTHON_FOR_RATTLER_BUILD = "\n  ignore_run_exports:\n    from_package:\n      - python"


def render_recipe(cell: Cell, matrix: Matrix) -> Recipe:
    """Return the recipe files of `cell`.

    Each file starts with a digest that distinguishes a stale file from an edited one.
    """
    manifest = f'"$PREFIX"/{shlex.quote(get_conda_manifest_path(cell.package.name))}'
    files = {
        "build.sh": render_build_script(
            cell, matrix, matrix.build.command or DEFAULT_COMMAND, manifest
        )
    }
    if matrix.builder is Builder.CONDA_BUILD:
        files["meta.yaml"] = _render_metadata(cell, matrix)
        python = cell.conda_python if cell.is_free_threaded else cell.python
        files["conda_build_config.yaml"] = f'python:\n  - "{python}"\n'
        if cell.platform is not Platform.LINUX_64:
            files["conda_build_config.yaml"] += f"target_platform:\n  - {cell.platform}\n"
    else:
        files["recipe.yaml"] = _render_metadata(cell, matrix)
    return _add_headers(files)


def is_edited(recipe: Recipe) -> bool:
    """Return whether the files of `recipe`, in rendering order, differ from their digest."""
    return recipe != _add_headers({name: text.partition("\n")[2] for name, text in recipe.items()})


def _add_headers(files: Recipe) -> Recipe:
    digest = hashlib.sha256(ascii(files).encode()).hexdigest()[:12]
    return {name: f"{HEADER} ({digest}). Edit the matrix.\n{text}" for name, text in files.items()}


def replace_source_path(recipe: Recipe, path: str) -> Recipe:
    """Return `recipe` with its source path replaced by `path`."""
    return {
        name: _SOURCE_LINE.sub(lambda line: line[1] + _format_yaml_scalar(path), text, count=1)
        if name.endswith(".yaml")
        else text
        for name, text in recipe.items()
    }


def strip_standalone_lines(recipe: Recipe) -> Recipe:
    """Return `recipe` without the toolchain setup lines of a standalone build."""
    return {
        name: re.sub(f"(?m)^.*{_STANDALONE_MARKER}\n", "", text) for name, text in recipe.items()
    }


def render_build_script(cell: Cell, matrix: Matrix, command: str, quoted_manifest_path: str) -> str:
    """Return a bash script that runs `command` for `cell` and then writes the manifest."""
    variables = get_cell_variables(cell, matrix)
    exports = "\n".join(f"export {name}={shlex.quote(text)}" for name, text in variables.items())
    force_archs = FORCE_ARCHS_SCRIPT if matrix.build.force_archs else ""
    return f"""\
set -eo pipefail

# Sets NVCC, CUDA_HOME{", CUDNN_ROOT" if cell.cudnn else ""} and CUDACXX for the {cell.route} route.
source "${{CUDAGATE_TOOLCHAIN:-$RECIPE_DIR}}/activate.sh"

{exports}
{force_archs}
(
{command.rstrip()}
)

cudagate-write-manifest {quoted_manifest_path}
"""


def _render_metadata(cell: Cell, matrix: Matrix) -> str:
    is_rattler_build = matrix.builder is Builder.RATTLER_BUILD
    package, cell_requirements = cell.package, get_conda_requirements(cell, matrix)

    def format_value(value: str) -> str:
        # rattler-build evaluates Jinja after YAML, so the brace must be escaped in Jinja.
        return _format_yaml_scalar(
            _JINJA_START.sub("${{ '{' }}", value) if is_rattler_build else value
        )

    def format_specs(key: str, items: Iterable[str]) -> str:
        return f"  {key}:" + "".join(f"\n    - {format_value(item)}" for item in items)

    def normalize_specs(items: Iterable[str]) -> list[str]:
        # Strip channel prefixes, because the lock determines the channel.
        unqualified_specs = (item.rpartition("::")[2] for item in items)
        return [
            f"{spec} *" if spec == get_spec_name(spec) and spec in _PINNED_BY_DEFAULT else spec
            for spec in unqualified_specs
        ]

    build_section = (
        _render_rattler_script_section(cell)
        if is_rattler_build
        else _render_conda_script_section(cell)
    )
    compilers, toolchain = standalone.get_build_specs(cell, cell_requirements.build)
    sections = {
        "host": normalize_specs(cell_requirements.host),
        "run": cell_requirements.run,
        "run_constraints" if is_rattler_build else "run_constrained": cell_requirements.constraints,
    }
    requirements = format_specs("build", normalize_specs(compilers))
    requirements += "".join(f"\n    - {spec}{_STANDALONE_MARKER}" for spec in toolchain)
    requirements += "".join(
        f"\n{format_specs(key, items)}" for key, items in sections.items() if items
    )
    if not package.needs_python and is_rattler_build:
        requirements += _NO_PYTHON_FOR_RATTLER_BUILD
    elif not package.needs_python:
        build_section += _NO_PYTHON_FOR_CONDA_BUILD
    about_fields = {
        "homepage" if is_rattler_build else "home": package.homepage,
        "summary": package.summary or f"{package.name} for CUDA {cell.cuda}",
        "license": package.license,
        "license_file": package.license_file,
    }
    about_lines = "".join(
        f"  {key}: {format_value(value)}\n" for key, value in about_fields.items() if value
    )
    return f"""\
# Cubins: {format_list(cell.cubins) or "none"}
# PTX: {format_list(arch.compute for arch in cell.ptx) or "none"}
# Route: {cell.route}. It requires driver {cell.min_driver} or newer.

package:
  name: {format_value(package.name)}
  version: {format_value(package.version)}

source:
  path: {format_value(posixpath.normpath(posixpath.join("../..", package.source)))}
{"  use_gitignore: false" + chr(10) if is_rattler_build else ""}
build:
  number: {package.build_number}
  string: {cell.build_string}
{build_section}

requirements:
{requirements}

about:
{about_lines}"""


def _render_conda_script_section(cell: Cell) -> str:
    names = (*standalone.get_directory_variables(cell), *standalone.get_secret_variables(cell))
    lines = ["  script_env:", "    - CUDAGATE_TOOLCHAIN"]
    return "\n".join([*lines, *(f"    - {name}{_STANDALONE_MARKER}" for name in names)])


def _render_rattler_script_section(cell: Cell) -> str:
    def format_env_entry(name: str) -> str:
        return f'      {name}: ${{{{ env.get("{name}", default="") }}}}'

    lines = ["  script:", "    file: build.sh", "    env:", format_env_entry("CUDAGATE_TOOLCHAIN")]
    standalone_lines = list(map(format_env_entry, standalone.get_directory_variables(cell)))
    # A value under `env` ends up in the package.
    if secrets := standalone.get_secret_variables(cell):
        standalone_lines += ["    secrets:", *(f"      - {name}" for name in secrets)]
    return "\n".join([*lines, *(line + _STANDALONE_MARKER for line in standalone_lines)])


def _format_yaml_scalar(text: str) -> str:
    if _PLAIN_SCALAR.fullmatch(text) and not _YAML_KEYWORDS.fullmatch(text):
        return text
    return f'"{_NEEDS_ESCAPE.sub(_escape_character, text)}"'


def _escape_character(match: re.Match[str]) -> str:
    code = ord(match[0])
    if code > 0x7F and match[0].isprintable():
        return match[0]
    return f"\\x{code:02x}" if code <= 0xFF else f"\\U{code:08x}"


_RECIPE_FILES = ("build.sh", "meta.yaml", "conda_build_config.yaml", "recipe.yaml")
_ALL_FILES = (*_RECIPE_FILES, "activate.sh", *PROGRAM_FILES)
_NOTICE = f"{HEADER}. Do not edit.\n"


@dataclass(frozen=True)
class RecipeChanges:
    """The writes and removals that bring recipes/ up to date."""

    to_write: dict[Path, str]
    to_remove: tuple[Path, ...]

    @property
    def stale_directories(self) -> list[str]:
        return sorted({path.parent.name for path in (*self.to_write, *self.to_remove)})

    def apply_changes(self, state_directory: Path) -> None:
        for path in (*self.to_write, *self.to_remove):
            if path.name in _RECIPE_FILES and path.exists() and _has_edited_recipe(path.parent):
                back_up_file(path, state_directory, "is overwritten, but contained manual edits")
        for path, text in self.to_write.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            # Use a fixed temporary name, so that the next run overwrites a killed run's leftover.
            temporary_path = path.with_name(".tmp")
            temporary_path.write_bytes(text.encode())
            temporary_path.replace(path)
        for path in self.to_remove:
            path.unlink()
            if not any(path.parent.iterdir()):
                path.parent.rmdir()


def compute_recipe_changes(plan: Plan, directory: Path) -> RecipeChanges:
    """Return the changes that update recipes/. Only generated files are affected."""
    files_to_write, paths_to_remove = {}, []
    for subdirectory, rendered_files in _iter_rendered_directories(plan):
        existing_files = _read_recipe_files(directory / subdirectory, _ALL_FILES)
        for name, text in rendered_files.items():
            if not _is_generated(existing_files.get(name, HEADER)):
                raise UsageError(
                    f"{directory / subdirectory / name} was not written by cudagate",
                    "move the file, or choose another directory with --recipes",
                )
            if existing_files.get(name) != text:
                files_to_write[directory / subdirectory / name] = text
        paths_to_remove += [
            path
            for path in _iter_generated_paths(directory / subdirectory, existing_files)
            if path.name not in rendered_files
        ]
    cell_ids = {cell.id for cell in plan.all_cells}
    for cell_directory in sorted(directory.glob("cuda*")):
        if cell_directory.name not in cell_ids and cell_directory.is_dir():
            paths_to_remove += _iter_generated_paths(
                cell_directory, _read_recipe_files(cell_directory, _ALL_FILES)
            )
    return RecipeChanges(files_to_write, tuple(paths_to_remove))


def _iter_rendered_directories(plan: Plan) -> Iterator[tuple[str, Recipe]]:
    for cell in plan.cells:
        activation = {"activate.sh": _NOTICE + render_activation_script(cell, plan.matrix)}
        yield cell.id, {**render_recipe(cell, plan.matrix), **activation}
    programs = {
        name: f"{'//' if name.endswith('.h') else ''}{_NOTICE}{text}"
        for route in {cell.route for cell in plan.all_cells}
        for name, text in read_route_programs(route).items()
    }
    yield PROGRAMS_DIRECTORY, programs


def select_recipe(cell: Cell, matrix: Matrix, directory: Path) -> Recipe:
    """Return the possibly edited recipe in `directory`, or a new one if the matrix changed."""
    rendered_files, existing_files = (
        render_recipe(cell, matrix),
        _read_recipe_files(directory / cell.id),
    )
    header = rendered_files["build.sh"].partition("\n")[0]
    if all(existing_files.get(name, "").startswith(header) for name in rendered_files):
        return {name: existing_files[name] for name in rendered_files}
    return rendered_files


def warn_about_recipe_changes(plan: Plan, directory: Path) -> None:
    for cell in plan.cells:
        rendered_files, existing_files = (
            render_recipe(cell, plan.matrix),
            _read_recipe_files(directory / cell.id),
        )
        if not existing_files or all(
            existing_files.get(name) == text for name, text in rendered_files.items()
        ):
            continue
        if select_recipe(cell, plan.matrix, directory) == rendered_files:
            state = "is stale, so the build follows the matrix; `cudagate render` updates it"
        else:
            state = "was edited; the build uses the edits, and `cudagate render` will undo them"
        progress.log(f"warning: {directory.name}/{cell.id} {state}")


def _read_recipe_files(directory: Path, names: Iterable[str] = _RECIPE_FILES) -> dict[str, str]:
    paths = (directory / name for name in names)
    return {
        path.name: path.read_bytes().decode(errors="replace") for path in paths if path.exists()
    }


def _has_edited_recipe(directory: Path) -> bool:
    return is_edited(
        {name: text for name, text in _read_recipe_files(directory).items() if _is_generated(text)}
    )


def _iter_generated_paths(directory: Path, existing_files: Recipe) -> Iterator[Path]:
    return (directory / name for name, text in existing_files.items() if _is_generated(text))


def _is_generated(text: str) -> bool:
    return text.removeprefix("//").startswith(HEADER)
