"""Let a recipe build with conda-build or rattler-build alone, without cudagate.

`cudagate build` provides a prepared toolchain. Otherwise the recipe's activate.sh creates one from
the build environment, pip's index and the programs that `render` copies to recipes/toolchain/.
"""

import json
import posixpath
import shlex
from collections.abc import Iterator
from importlib import resources

from cudagate.builder.programs.write_manifest import PLANNED_MANIFEST
from cudagate.builder.requirements import (
    CLANG_SPECS,
    FATBINARY_SPECS,
    FIRST_CONDA_NVCC,
    OLDEST_CONDA_GCC,
    select_host_gcc,
)
from cudagate.builder.toolchain import activation
from cudagate.builder.toolchain.custom_toolkit import (
    CONTAINER_CUDA_HOME,
    INCLUDE_DIRECTORIES,
    LIBRARY_DIRECTORIES,
    OLD_GXX_NAMES,
    expand_platform_paths,
    get_nvrtc_glob,
)
from cudagate.matrix.model import Matrix, Route
from cudagate.matrix.plan import Cell
from cudagate.matrix.planning_rules import get_directory_variable
from cudagate.packages.metadata import CUDNN_ARCHIVE
from cudagate.repositories.package_query import get_spec_name
from cudagate.repositories.pypi.download import get_pip_arguments

PROGRAMS_DIRECTORY = "toolchain"
PIP_VARIABLES = ("PIP_INDEX_URL", "PIP_CERT", "PIP_CONFIG_FILE")

_TOOLS, _HOME = "$_tools", "$_tools/cuda"
_PYTHON = '"$BUILD_PREFIX/bin/python3"'
_MAX_GCC_FOR_FATBINARY = 12  # fatbinary's package conflicts with later versions
_SHIM_FILES = ("nvcc_options.py", "nvcc_shim.py")
_PROGRAMS = {
    Route.NVCC: (),
    Route.NVRTC: (*_SHIM_FILES, "nvrtc_nvcc.py"),
    Route.CLANG: (*_SHIM_FILES, "clang_nvcc.py", "clang_prelude.h", "cuda8_fatbin.py"),
}
PROGRAM_FILES = {"write_manifest.py"}.union(*_PROGRAMS.values())
_SHELL_FUNCTIONS = """\
_fail() { echo "error: $*" >&2; exit 1; }
_find_directory() {  # ROOT GLOB DIRECTORY...
  for _name in "${@:3}"; do
    if (cd "$1/$_name" && compgen -G "$2") >/dev/null 2>&1; then echo "$1/$_name"; return; fi
  done
  _fail "$1 has no $2"
}"""


def read_route_programs(route: Route) -> dict[str, str]:
    """Return the source of each program that `route` runs, by file name.

    Imports are rewritten for a flat directory.
    """
    directory = resources.files("cudagate.builder.programs")
    return {
        name: directory.joinpath(name).read_text("utf-8").replace("cudagate.builder.programs.", "")
        for name in ("write_manifest.py", *_PROGRAMS[route])
    }


def get_build_specs(cell: Cell, specs: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Return (`specs` relaxed for both build modes, additional specs for a standalone build)."""
    if cell.route is Route.NVRTC:
        specs = tuple(map(_widen_gcc_spec, specs))
    route_specs = {
        Route.NVCC: (),
        Route.NVRTC: FATBINARY_SPECS,
        Route.CLANG: (*CLANG_SPECS, "cramjam"),
    }[cell.route]
    python_specs = ("python 3.12.*", "pip") if _uses_pip(cell) else ()
    spec_names = set(map(get_spec_name, specs))
    return list(specs), [
        spec for spec in (*route_specs, *python_specs) if get_spec_name(spec) not in spec_names
    ]


def get_directory_variables(cell: Cell) -> list[str]:
    """Return the environment variables that override the cell's toolkit and cuDNN paths."""
    components = {"CUDA": _get_toolkit_path(cell), "CUDNN": _has_local_cudnn(cell)}
    return [
        get_directory_variable(component, cell.cuda)
        for component, is_configured in components.items()
        if is_configured
    ]


def get_secret_variables(cell: Cell) -> tuple[str, ...]:
    return PIP_VARIABLES if _uses_pip(cell) else ()


def render_activation_script(cell: Cell, matrix: Matrix) -> str:
    render_route = {
        Route.NVCC: _render_nvcc_setup,
        Route.NVRTC: _render_nvrtc_setup,
        Route.CLANG: _render_clang_setup,
    }[cell.route]
    cpu_variables = (name for name in activation.CPU_COUNT_VARIABLES if name != "CPU_COUNT")
    lines = [
        "# Creates the toolchain when `cudagate build` does not provide one.",
        *([_SHELL_FUNCTIONS] if get_directory_variables(cell) else []),
        '_tools="$BUILD_PREFIX/cudagate"',
        f'cp -r "$RECIPE_DIR/../{PROGRAMS_DIRECTORY}" {_TOOLS}',
        f"mkdir -p {_TOOLS}/bin {_HOME}",
        f'export PATH="{_TOOLS}/bin:$PATH" '
        + " ".join(f'{variable}="$CPU_COUNT"' for variable in cpu_variables),
        *(_render_toolchain_python_setup(cell) if _uses_pip(cell) else ()),
        "",
        *render_route(cell),
        activation.EXPORT_CUDA_ALIASES,
        *_render_host_compiler_setup(cell, matrix),
        activation.EXPORT_LINKERS,
        *(["", *_render_cudnn_setup(cell)] if cell.cudnn else ()),
        "",
        f"echo {shlex.quote(_render_planned_manifest(cell, matrix))} > {_TOOLS}/{PLANNED_MANIFEST}",
        f'cudagate-write-manifest() {{ "$PYTHON" -BE {_TOOLS}/write_manifest.py {_TOOLS} "$1"; }}',
    ]
    return "\n".join(lines) + "\n"


def _widen_gcc_spec(spec: str) -> str:
    name, _, version = spec.removesuffix(".*").partition(" ")
    is_gcc = name.startswith(("gcc_linux", "gxx_linux")) and version.isdecimal()
    if is_gcc and int(version) > _MAX_GCC_FOR_FATBINARY:
        return f"{name} >={_MAX_GCC_FOR_FATBINARY},<{int(version) + 1}"
    return spec


def _uses_pip(cell: Cell) -> bool:
    return cell.route is not Route.NVCC or bool(_get_cudnn_wheel(cell))


def _get_cudnn_wheel(cell: Cell) -> str:
    return cell.cudnn_archive.wheel if cell.cudnn_archive and not cell.toolkit.cudnn_path else ""


def _get_toolkit_path(cell: Cell) -> str:
    return cell.toolkit.path or (CONTAINER_CUDA_HOME if cell.toolkit.container else "")


def _has_local_cudnn(cell: Cell) -> bool:
    """Return whether cuDNN must come from a local directory.

    An archive URL may contain a password, so recipes never include the URL.
    """
    return bool(cell.cudnn and (cell.toolkit.cudnn_path or cell.cudnn_archive)) and not (
        _get_cudnn_wheel(cell)
    )


def _render_toolchain_python_setup(cell: Cell) -> Iterator[str]:
    yield f"_python=$(realpath {_PYTHON})"
    yield '_pip() { env -u PIP_NO_INDEX "$_python" -I -m pip --quiet "$@"; }'
    if "python" not in map(get_spec_name, cell.requirements.build):
        yield "# Hide the toolchain's Python, so that the build uses the cell's Python."
        yield 'rm -f "$BUILD_PREFIX"/bin/{python,python3,pip,pip3,wheel}{,-config}'


def _render_root_lookup(component: str, cell: Cell, path: str) -> list[str]:
    """Return bash lines that set $_root from `component`'s environment variable or `path`."""
    variable = get_directory_variable(component, cell.cuda)
    prefix = "" if path.startswith("/") else '"$RECIPE_DIR"/../../'
    default_root = (
        f'"$HOME"{shlex.quote(path[1:])}' if path[:2] == "~/" else prefix + shlex.quote(path)
    )
    return [
        f'_root="${{{variable}:-}}"',
        *([f'[ -n "$_root" ] || _root={default_root}'] if path else []),
        f'[ -d "$_root" ] || _fail "directory $_root does not exist; set {variable}"',
    ]


def _render_directory_search(
    cell: Cell, variable: str, glob: str, directories: tuple[str, ...]
) -> str:
    names = " ".join(expand_platform_paths(cell, directories))
    return f'{variable}=$(_find_directory "$_root" {shlex.quote(glob)} {names})'


def _render_nvcc_setup(cell: Cell) -> list[str]:
    if path := _get_toolkit_path(cell):
        return [
            *_render_root_lookup("CUDA", cell, path),
            f'[[ $("$_root/bin/nvcc" --version) == *"release {cell.cuda.release},"* ]] ||',
            f'  _fail "$_root/bin/nvcc is not CUDA {cell.cuda.release}"',
            _render_directory_search(cell, "_include", "cuda.h", INCLUDE_DIRECTORIES),
            _render_directory_search(cell, "_libraries", "libcudart*", LIBRARY_DIRECTORIES),
            f'ln -s "$_root"/* {_HOME}/',
            f'ln -sfn "$_include" {_HOME}/include',
            f'ln -sfn "$_libraries" {_HOME}/lib64',
            f'export CUDA_HOME={_HOME} NVCC={_HOME}/bin/nvcc PATH="{_HOME}/bin:$PATH"',
            f'export PATH="{_TOOLS}/bin:$PATH"',
        ]
    if cell.cuda >= FIRST_CONDA_NVCC:
        return activation.render_cuda_home_setup(_HOME)
    return [
        'CUDA_HOME="$BUILD_PREFIX"',
        '[ -e "$CUDA_HOME/bin/nvcc" ] || CUDA_HOME="$PREFIX"',
        'export CUDA_HOME NVCC="$CUDA_HOME/bin/nvcc"',
    ]


def _render_nvrtc_setup(cell: Cell) -> list[str]:
    lookup_lines = ['_libraries="$PREFIX/lib"']
    if path := _get_toolkit_path(cell):
        lookup_lines = _render_root_lookup("CUDA", cell, path)
        lookup_lines.append(
            _render_directory_search(cell, "_libraries", get_nvrtc_glob(cell), LIBRARY_DIRECTORIES)
        )
    return [
        *lookup_lines,
        *_render_shim_setup("nvrtc_nvcc"),
        f"mkdir {_HOME}/nvrtc",
        f'ln -s "$_libraries"/libnvrtc* "$BUILD_PREFIX"/lib/lib{{stdc++.so.6,gcc_s.so.1}} '
        f"{_HOME}/nvrtc/",
        f'ln -s "$BUILD_PREFIX/bin/fatbinary" {_HOME}/bin/',
    ]


def _render_clang_setup(cell: Cell) -> list[str]:
    return [
        '_libraries="$PREFIX/lib"',
        *_render_shim_setup("clang_nvcc"),
        f'ln -s "$BUILD_PREFIX/bin/clang-18" {_HOME}/bin/clang',
    ]


def _render_shim_setup(module: str) -> list[str]:
    nvidia_directory = f"{_TOOLS}/wheels/nvidia"
    code = f"import sys; from {module} import main; sys.exit(main(sys.argv[1:]))"
    return [
        f"_pip install --no-deps --target {_TOOLS}/wheels "
        f"{activation.PTXAS_WHEEL} {activation.HEADERS_WHEEL}",
        f"mkdir {_HOME}/bin {_HOME}/include",
        (
            f"ln -s {nvidia_directory}/cuda_runtime/include/* "
            f"{nvidia_directory}/cuda_nvcc/include/crt {_HOME}/include/"
        ),
        f"ln -s {nvidia_directory}/cuda_nvcc/nvvm {_HOME}/",
        f'ln -s "$_libraries" {_HOME}/lib64',
        f"install {nvidia_directory}/cuda_nvcc/bin/ptxas {_HOME}/bin/",
        f"cat > {_HOME}/bin/nvcc <<END",
        "#!/bin/sh",
        f"export LD_LIBRARY_PATH={_HOME}/nvrtc PYTHONPATH={_TOOLS}",
        f'exec $_python -Ps -c "{code}" {_HOME} "\\$@"',
        "END",
        f"chmod +x {_HOME}/bin/nvcc",
        f"ln -s {_HOME}/bin/nvcc {_TOOLS}/bin/",
        f"export CUDA_HOME={_HOME} NVCC={_HOME}/bin/nvcc",
    ]


def _render_host_compiler_setup(cell: Cell, matrix: Matrix) -> list[str]:
    max_gcc = select_host_gcc(cell, matrix)
    if cell.route is not Route.NVCC or max_gcc >= OLDEST_CONDA_GCC:
        return activation.render_conda_compiler_setup(f"{_TOOLS}/bin")
    return [
        f"for _name in {' '.join(OLD_GXX_NAMES)}; do",
        '  _gxx=$(command -v "$_name") || continue',
        f'  if [ "$("$_gxx" -dumpversion | cut -d. -f1)" -le {max_gcc} ]; then',
        f'    ln -s "$_gxx" {_TOOLS}/bin/g++',
        f'    ln -s "${{_gxx%/*}}/${{_name/g++/gcc}}" {_TOOLS}/bin/gcc',
        "    break",
        "  fi",
        "done",
        f'[ -e {_TOOLS}/bin/g++ ] || {{ echo "error: no g++ {max_gcc} or older" >&2; exit 1; }}',
        f"export CUDAHOSTCXX={_TOOLS}/bin/g++",
    ]


def _render_cudnn_setup(cell: Cell) -> list[str]:
    assert cell.cudnn
    archive, root, archive_directory = cell.cudnn_archive, f"{_TOOLS}/cudnn", f"{_TOOLS}/archive"
    soname = library = f"libcudnn.so.{cell.cudnn.major}"
    if archive and _get_cudnn_wheel(cell):
        requirement, options = get_pip_arguments(archive.wheel)
        library = shlex.quote(posixpath.basename(archive.library))
        lookup_lines = [
            f"_pip download --dest {archive_directory} {shlex.join([*options, requirement])}",
            f"echo {archive.sha256} {archive_directory}/*.whl | sha256sum --check",
            f'"$_python" -I -m zipfile --extract {archive_directory}/*.whl {archive_directory}',
            f"_include={archive_directory}/{shlex.quote(posixpath.dirname(archive.header))}",
            f"_libraries={archive_directory}/{shlex.quote(posixpath.dirname(archive.library))}",
        ]
    elif _has_local_cudnn(cell):
        lookup_lines = _render_root_lookup("CUDNN", cell, cell.toolkit.cudnn_path or "")
        lookup_lines += [_render_directory_search(cell, "_include", "cudnn.h", INCLUDE_DIRECTORIES)]
        lookup_lines += [_render_directory_search(cell, "_libraries", soname, LIBRARY_DIRECTORIES)]
    else:
        return activation.render_cudnn_exports(_TOOLS, from_channel=True)
    return [
        *lookup_lines,
        f"mkdir -p {root}/include {root}/lib",
        f"ln -s lib {root}/lib64",
        f'ln -s "$_include"/cudnn* {root}/include/',
        f'ln -s "$_libraries"/libcudnn* {root}/lib/',
        f"for _name in libcudnn.so {soname}; do",
        f'  ln -sf "$_libraries"/{library} "{root}/lib/$_name"',
        "done",
        *activation.render_cudnn_exports(_TOOLS, from_channel=False),
    ]


def _render_planned_manifest(cell: Cell, matrix: Matrix) -> str:
    tools = {} if cell.route is Route.NVCC else {"ptxas": activation.ASSEMBLER_VERSION}
    if cell.route is Route.CLANG:
        tools["clang"] = CLANG_SPECS[0].split()[1].removesuffix(".*")
    if cell.cudnn_archive and _get_cudnn_wheel(cell):
        tools[CUDNN_ARCHIVE] = cell.cudnn_archive.sha256
    cudnn_sonames = []
    if cell.cudnn and (_has_local_cudnn(cell) or _get_cudnn_wheel(cell)):
        cudnn_sonames = [f"libcudnn.so.{cell.cudnn.major}", f"libcudnn_*.so.{cell.cudnn.major}"]
    manifest = activation.create_planned_manifest(
        cell,
        matrix,
        tools,
        has_custom_toolkit=bool(_get_toolkit_path(cell)),
        cudnn_sonames=cudnn_sonames,
        keeps_ptx=False,
    )
    return json.dumps(manifest.to_json())
