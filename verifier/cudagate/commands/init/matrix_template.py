"""Renders the commented matrix.yaml, for a conda-build or an external builder."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from cudagate.matrix.model import Builder
from cudagate.packages.compatibility import Platform
from cudagate.util.text import format_list

_MATRIX_TEMPLATE = """\
# The contents of a release, and the evidence it requires. `cudagate plan` lists the cells.
package:
  name: "{name}"
  version: {version}
{package_fields}
{builder}formats: {formats}

# There is one cell for each combination of these.
{axes}
{archs_comment}archs:{archs}

{sections}
# With no runner, tests use a matching local GPU, or else the emulator.
# runners:
#   - {{kind: ssh, host: gpu-box, archs: [sm_86]}}
#   - {{kind: github, labels: [self-hosted, t4], archs: [sm_75]}}

# waivers: [{{check: glibc, binary: "*_cuda126.so", reason: why that is acceptable}}]

gate:
  evidence: emulated  # or by arch: {{default: emulated, sm_75: hardware}}
  install: true  # where you lower that to `static`, the package must still install and import
  # kernels: all  # every kernel must be launched by a test
{untested}"""
_UNKNOWN_VERSION = '"0.1.0"  # not found in the project: set it'
_EXTERNAL_BUILDER = """\
# The project builds its own packages into dist/. Each is matched to one or more cells.
builder: external
"""
_ARCHS_COMMENTS = {
    Builder.CONDA_BUILD: """\
# Each arch gets a cubin, and the highest also gets PTX. The build receives the list as CUDAARCHS,
# TORCH_CUDA_ARCH_LIST and NVCC_GENCODE; a build that ignores them is blocked.
""",
    Builder.EXTERNAL: "# The GPUs that each CUDA version must support. +PTX also requires PTX.\n",
}


@dataclass(frozen=True, kw_only=True)
class MatrixValues:
    """The project-specific parts of matrix.yaml. Each `str` except `name` is YAML text."""

    builder: Builder
    name: str
    version: str | None  # None if the project declares none
    package_fields: str = ""  # additional lines under `package`
    formats: str
    platforms: Sequence[Platform] = ()
    cuda: Sequence[object]
    python: Sequence[object]
    torch: Sequence[object]
    archs: str  # a flow sequence, or a block mapping that starts with a newline
    tests: Sequence[str]  # for `test.files`
    sections: Sequence[str]  # additional top-level keys; empty strings are skipped


def render_matrix(values: MatrixValues) -> str:
    axes = f"platforms: [{join_values(values.platforms)}]\n" if values.platforms else ""
    axes += f"cuda: [{join_values(values.cuda)}]\npython: [{join_values(values.python)}]\n"
    axes += f"axes:\n  torch: [{join_values(values.torch)}]\n" if values.torch else ""
    untested_platforms = _format_other_platforms(values.platforms)
    return _MATRIX_TEMPLATE.format(
        name=values.name,
        version=values.version or _UNKNOWN_VERSION,
        package_fields=values.package_fields,
        builder=_EXTERNAL_BUILDER if values.builder is Builder.EXTERNAL else "",
        formats=values.formats,
        axes=axes,
        archs_comment=_ARCHS_COMMENTS[values.builder],
        archs=f" {values.archs}" if values.archs.startswith("[") else values.archs,
        sections="\n".join(filter(None, (*values.sections, _render_test_section(values.tests)))),
        untested=untested_platforms
        and f"  # untested: [{untested_platforms}]  # accept these with no test run\n",
    )


def join_values(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def _render_test_section(tests: Sequence[str]) -> str:
    if not tests:
        return (
            "# No pytest files were found. Any command can test the installed package:\n"
            "# test:\n#   command: my-self-test\n"
        )
    return (
        f"test:\n  files: {json.dumps(tests)}\n"
        "  # command: python -m pytest -x\n"
        '  # needs_hardware: ["*test_tensor_cores*"]\n'
    )


def get_evidence_advice(*, has_tests: bool, platforms: Iterable[Platform] = ()) -> Iterator[str]:
    """Yield each reason for which the gate will block until the user acts."""
    if not has_tests:
        yield (
            "No pytest files were found, so the gate will block. Set `test.files` or "
            "`test.command`, or accept kernels that never ran with `gate: {evidence: static}`."
        )
    if other_platforms := _format_other_platforms(platforms):
        yield (
            f"The gate also requires test results for {other_platforms}. Tests run only on a "
            "package's own platform, and never on Windows; `gate.untested` exempts a platform."
        )


def _format_other_platforms(platforms: Iterable[Platform]) -> str:
    return format_list(sorted(set(platforms) - {Platform.LINUX_64}))
