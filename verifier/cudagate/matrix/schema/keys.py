"""Defines the matrix.yaml keys, from which the parser, JSON schema and reference are generated."""

from collections.abc import Iterable

from packaging.version import InvalidVersion
from packaging.version import Version as PackageVersion
lazy from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

from cudagate.cuda.version import Version
from cudagate.matrix import model
from cudagate.matrix.project_metadata import PROJECT, TAG
from cudagate.matrix.schema.cuda_keys import (
    ARCH_LIST,
    CUDA_OR_CPU,
    CUDNN,
    CUDNN_ARCHIVES,
    GPUS,
    PYTHON,
    PYTHON_OR_MAJOR,
    VERSION,
    VERSION_OR_CPU,
    make_per_arch_parser,
    make_per_cuda_parser,
)
from cudagate.matrix.schema.document import YamlNode
from cudagate.matrix.schema.publish_keys import PUBLISH, WORKFLOW
from cudagate.matrix.schema.runner_keys import RUNNERS
from cudagate.matrix.schema.value_parsers import (
    BOOLEAN,
    BYTE_COUNT,
    FREE_TEXT,
    LINE,
    SCALAR_SCHEMA,
    SCRIPT,
    Key,
    ValueParser,
    make_choice_parser,
    make_integer_parser,
    make_list_parser,
    make_mapping_parser,
    make_object_schema,
    make_record_parser,
    make_regex_parser,
    make_scalar_parser,
    make_token_list_parser,
    read_keys,
)
from cudagate.packages.compatibility import CXX_RUNTIMES, Platform
from cudagate.packages.metadata import PackageFormat
from cudagate.util.errors import UsageError
from cudagate.util.policy import CheckKind, Evidence, Waiver

_REGRESSION_KINDS = ("cell", "arch", "coverage", "driver", "evidence", "ptx", "glibc")


def _parse_package_version(text: str) -> str:
    if text in (PROJECT, TAG):
        return text  # resolved by `load_matrix`
    try:
        version = PackageVersion(text)
    except InvalidVersion:
        raise UsageError(
            f"{text!r} is not a version", "use a value such as 1.2.0 or 2.0rc1"
        ) from None
    if version.local or version.epoch:
        raise UsageError(
            f"{text!r} has a local part or an epoch, which would clash with the variant's",
            f"write {version.public.rpartition('!')[2]}",
        )
    return str(version)


def _parse_manylinux_tag(text: str) -> Version:
    name = text.lower().removeprefix("manylinux").strip("_").replace("2014", "2_17")
    known_tags = [f"2_{minor}" for minor in CXX_RUNTIMES]
    if name.replace(".", "_") not in known_tags:
        raise UsageError(f"{text!r} is not a manylinux tag", f"use one of {', '.join(known_tags)}")
    return Version.parse(name.replace("_", "."))


def normalize_spdx_expression(text: str) -> str:
    """Return the licence `text` in canonical SPDX form, as rattler-build requires."""
    try:
        return canonicalize_license_expression(text)
    except InvalidLicenseExpression:
        raise UsageError(
            f"{text!r} is not an SPDX licence",
            "use a value such as MIT or BSD-3-Clause, or LicenseRef-Proprietary",
        ) from None


_NAME = make_regex_parser(
    r"[a-z0-9]([a-z0-9._-]*[a-z0-9])?",
    "a package name",
    "use letters, digits, `-`, `_` and `.` only",
    lower=True,
)
_AXIS_NAME = make_regex_parser(
    r"(?!(cuda|cudnn|python|archs|reason|cell|version|gencode|cubins|ptx|cudaarchs"
    r"|(torch|cupy|tensorflow)_archs)$)[a-z][a-z0-9_]*",
    "a name for an extra axis",
    "use letters, digits and `_`, and no name of a built-in axis or placeholder",
    lower=True,
)
_AXIS_VALUE = make_regex_parser(
    r"[A-Za-z0-9][A-Za-z0-9._-]*", "an axis value", "use letters, digits and `.`"
)
_VARIABLE = make_regex_parser(
    r"[A-Za-z_][A-Za-z0-9_]*", "a variable name", "use letters, digits and `_`"
)
_SPECS = make_list_parser(
    make_regex_parser(
        r"[A-Za-z0-9_]([A-Za-z0-9_ .*<>=!~,|+:/-]|\{\w+\})*",
        "a conda requirement",
        'write a name, a version and a build, such as "numpy >=1.16,<2", in quotes; '
        "recipes' selectors and Jinja, and pip's extras and markers, are not supported here",
    )
)

AXES = make_mapping_parser(_AXIS_NAME, make_token_list_parser(_AXIS_VALUE))

_PACKAGE = make_record_parser(
    model.PackageSettings,
    name=Key(_NAME, "The package's name.", required=True),
    version=Key(
        make_scalar_parser(_parse_package_version),
        "The package's version; or `project` or `tag`, to read it from the project or from git.",
        required=True,
    ),
    source=Key(
        LINE, "The source directory, relative to this file. Default: this file's directory."
    ),
    build_number=Key(
        make_integer_parser(0), "Increment to publish a rebuild of the same version. Default: 0."
    ),
    summary=Key(FREE_TEXT, "One line about the package."),
    license=Key(
        make_scalar_parser(normalize_spdx_expression), "The package's licence, as an SPDX name."
    ),
    license_file=Key(LINE, "The licence's text, relative to the source."),
    homepage=Key(
        make_regex_parser(
            r"https?://[^\s/]+\S*", "a web address", "use a URL that starts with https://"
        ),
        "The package's web page.",
    ),
    needs_python=Key(BOOLEAN, "Whether the conda package depends on Python. Default: true."),
)
_TOOLKIT = make_record_parser(
    model.ToolkitSettings,
    route=Key(
        make_choice_parser(model.Route),
        "Default: clang for CUDA 8.0 and nvrtc for 9 to 11 where no toolkit is named, else nvcc.",
    ),
    path=Key(LINE, "The directory of a custom toolkit. Its libraries count as provided."),
    cudnn_path=Key(LINE, "The directory of a custom cuDNN, with both its header and its library."),
    gcc=Key(
        make_integer_parser(4),
        "The host gcc's major version. Default: one that the toolkit accepts.",
    ),
    container=Key(LINE, "The image that has this toolkit, for the release workflow's build job."),
)
_REQUIREMENTS = make_record_parser(
    model.RequirementLists,
    build=Key(_SPECS, "Tools that the build runs, such as cmake."),
    host=Key(_SPECS, "What the build compiles and links against."),
    run=Key(_SPECS, "What the installed conda package requires."),
    test=Key(_SPECS, "What only the tests need."),
)
_BUILD = make_record_parser(
    model.BuildSettings,
    command=Key(SCRIPT, "Installs the project into $PREFIX. Default: pip install."),
    wheel_command=Key(SCRIPT, "Builds the project's wheel. Default: pip wheel."),
    env=Key(
        make_mapping_parser(_VARIABLE, ValueParser(lambda node: node.get_text())),
        "More variables for the build. A value may contain placeholders such as {cudaarchs}.",
    ),
    cuda_arch_constraint=Key(
        BOOLEAN,
        "Constrain `__cuda_arch`, which older conda clients do not provide. Default: false.",
    ),
    cudart=Key(
        make_choice_parser(model.CudartLinking),
        "`shared` links the CUDA runtime so that tests can run with no GPU. Default: project.",
    ),
    force_archs=Key(
        BOOLEAN, "Override the project's nvcc archs with the cell's archs. Default: false."
    ),
    compiler_cache=Key(BOOLEAN, "Reuse nvcc's output for unchanged files. Default: false."),
    exclude=Key(
        make_list_parser(LINE), "Globs over source paths that builds do not see, such as tests."
    ),
)
_WHEEL = make_record_parser(
    model.WheelSettings,
    variant=Key(
        make_choice_parser(model.WheelVariant),
        "Name the variant in the local version (default) or in the name; `none` if there is one.",
    ),
    manylinux=Key(
        make_scalar_parser(_parse_manylinux_tag),
        "The tag, such as 2_28. Default: the oldest compatible, linking for 2_28.",
    ),
    abi3=Key(BOOLEAN, "Use the oldest Python's abi3 wheel for later versions. Default: false."),
    max_size=Key(BYTE_COUNT, "The largest wheel that may be released, such as 100 MB."),
    torch_index=Key(
        make_regex_parser(
            r"(https?|file)://[^\s@]+", "an index's URL", "specify a URL with no password"
        ),
        "A pip index with torch for the cell's CUDA; {cuda_digits} stands for 126 in CUDA 12.6.",
    ),
)
_TEST = make_record_parser(
    model.TestSettings,
    files=Key(
        make_list_parser(LINE),
        "Test files and directories, relative to the source. Default: tests.",
    ),
    command=Key(SCRIPT, "Runs the tests. Default: pytest on `files`."),
    needs_hardware=Key(
        make_list_parser(LINE), "Globs over the ids of tests that only a real GPU can run."
    ),
    skip_checks=Key(
        make_token_list_parser(make_choice_parser(CheckKind)),
        "Checks of the emulator that do not run, and that the gate does not require.",
    ),
    timeout=Key(make_integer_parser(1), "Seconds for one artifact on one arch. Default: 600."),
)
_WAIVER = make_record_parser(
    Waiver,
    check=Key(
        make_regex_parser("[a-z-]+", "a check", "see docs/checks.md", lower=True),
        "The check name.",
        True,
    ),
    reason=Key(FREE_TEXT, "Why the finding is acceptable.", required=True),
    binary=Key(LINE, "A glob over the binary's path or name. Default: all."),
    kernel=Key(LINE, "A glob over the kernel's name. Default: all."),
    archs=Key(
        ValueParser(lambda node: tuple(gpu.sm for gpu in GPUS.read(node)), GPUS.schema),
        "The archs that it applies to. Default: all.",
    ),
)
_ALLOWED_REGRESSION = make_record_parser(
    model.AllowedRegression,
    reason=Key(FREE_TEXT, "Why the regression is acceptable.", required=True),
    cells=Key(LINE, "A glob over cell ids. Default: all."),
    archs=Key(GPUS, "The archs that it applies to. Default: all."),
    what=Key(
        make_token_list_parser(make_choice_parser(_REGRESSION_KINDS)),
        "The allowed kinds of regression. Default: all.",
    ),
)
_GATE = make_record_parser(
    model.GatePolicy,
    evidence=Key(
        make_per_arch_parser(
            make_choice_parser(level for level in Evidence if level is not Evidence.NONE)
        ),
        "The level required: one for all, or by arch with `default`. Default: emulated.",
    ),
    install=Key(
        BOOLEAN, "Even `static` evidence requires an install and an import to pass. Default: false."
    ),
    kernels=Key(
        make_choice_parser(model.KernelRequirement),
        "Which kernels the tests must launch. Default: any.",
    ),
    allow_unlaunched=Key(
        make_list_parser(LINE), "Globs over the kernels that `kernels: all` exempts."
    ),
    untested=Key(
        make_token_list_parser(make_choice_parser(Platform)),
        "Platforms that need only `static` evidence, and no install.",
    ),
    allow_loss=Key(
        make_list_parser(_ALLOWED_REGRESSION), "Allowed regressions from the previous release."
    ),
)


def _make_cell_pattern_parser(
    axes: Iterable[str], **keys: Key
) -> ValueParser[tuple[model.CellPattern, ...]]:
    """Return a parser for entries that select cells by the built-in `keys` and extra `axes`."""
    axis_keys = {axis: Key(_AXIS_VALUE, "A value of this axis.") for axis in axes}

    def read_pattern(node: YamlNode) -> model.CellPattern:
        values = read_keys(node, {**keys, **axis_keys})
        if not values:
            raise node.make_error(
                f"an empty entry in `{node.label}`", "use a value such as {cuda: 9.2}"
            )
        axis_values = {axis: values.pop(axis) for axis in axis_keys if axis in values}
        return model.CellPattern(line=node.line, axes=axis_values, **values)

    return make_list_parser(
        ValueParser(
            read_pattern, {**make_object_schema(keys), "additionalProperties": SCALAR_SCHEMA}
        )
    )


def get_top_level_keys(axes: Iterable[str] = ()) -> dict[str, Key]:
    selector_keys = {
        "cuda": Key(VERSION_OR_CPU, "A CUDA version, a major, or `cpu`."),
        "cudnn": Key(VERSION, "A cuDNN version, or a major."),
        "python": Key(PYTHON_OR_MAJOR, "A Python version, or a major."),
        "platform": Key(make_choice_parser(Platform), "A platform."),
    }
    include_keys = {
        "cuda": Key(CUDA_OR_CPU, "The cell's CUDA version. Default: all listed values."),
        "cudnn": Key(CUDNN, "The cell's cuDNN version. Default: all listed values."),
        "python": Key(PYTHON, "The cell's Python version. Default: all listed values."),
        "platform": Key(
            make_choice_parser(Platform), "The cell's platform. Default: all listed values."
        ),
        "archs": Key(ARCH_LIST, "The cell's archs. Default: those of its CUDA version."),
    }
    return {
        "package": Key(_PACKAGE, "The name, version and source of the package.", required=True),
        "cuda": Key(
            make_token_list_parser(CUDA_OR_CPU),
            "CUDA versions; 13.x is the newest 13 on conda-forge. An external build may add `cpu`.",
            required=True,
        ),
        "cudnn": Key(
            make_token_list_parser(CUDNN),
            "cuDNN versions, if any; 7 is the newest 7 for each CUDA.",
        ),
        "python": Key(
            make_token_list_parser(PYTHON),
            "Python versions; 3.13t is free-threaded.",
            required=True,
        ),
        "archs": Key(
            make_per_cuda_parser(ARCH_LIST, allow_single_value=True),
            "The GPUs to support: one list, or lists by CUDA version with `default`.",
            required=True,
        ),
        "platforms": Key(
            make_token_list_parser(make_choice_parser(Platform)),
            "Default: linux-64. win-64 requires `builder: external`.",
        ),
        "axes": Key(AXES, "Extra axes by name, such as `torch: [2.5, 2.6]`."),
        "include": Key(
            _make_cell_pattern_parser(axes, **include_keys),
            "Cells to add, or whose archs to override.",
        ),
        "exclude": Key(
            _make_cell_pattern_parser(
                axes, **selector_keys, reason=Key(FREE_TEXT, "Shown in the plan.")
            ),
            "Cells to drop.",
        ),
        "optional": Key(
            _make_cell_pattern_parser(
                axes,
                **selector_keys,
                reason=Key(FREE_TEXT, "Why they may be missing.", required=True),
            ),
            "Cells that a release may omit.",
        ),
        "formats": Key(
            make_token_list_parser(make_choice_parser(PackageFormat)),
            "What to build. Default: conda.",
        ),
        "builder": Key(
            make_choice_parser(model.Builder),
            "What builds conda packages. Default: conda-build. With external, the project builds "
            "every format itself.",
        ),
        "channels": Key(make_list_parser(LINE), "Conda channels to search before conda-forge."),
        "toolkits": Key(
            make_per_cuda_parser(_TOOLKIT, allow_single_value=False),
            "How to build, by CUDA version or major.",
        ),
        "cudnn_archives": Key(
            CUDNN_ARCHIVES, "Published files that contain a cuDNN which no channel has."
        ),
        "provided": Key(
            make_token_list_parser(LINE), "Globs over the sonames that the user's system supplies."
        ),
        "requirements": Key(
            _REQUIREMENTS, "Conda specs; {cuda}, {cudnn}, {python} and {<axis>} are filled in."
        ),
        "build": Key(_BUILD, "How the project is built."),
        "wheel": Key(_WHEEL, "How wheels are named and built."),
        "test": Key(_TEST, "How the project is tested."),
        "runners": Key(
            RUNNERS, "Where tests run. Default: a local GPU that matches, else emulated."
        ),
        "waivers": Key(make_list_parser(_WAIVER), "Findings to accept."),
        "gate": Key(_GATE, "The evidence that a release requires."),
        "publish": Key(PUBLISH, "Where `cudagate publish` uploads a release."),
        "workflow": Key(WORKFLOW, "How the release workflow runs."),
    }
