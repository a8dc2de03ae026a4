"""The GitHub Actions workflows, and the data that their jobs exchange with cudagate."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata, resources
from pathlib import PurePosixPath

from cudagate.builder.toolchain.activation import get_placeholder_values
from cudagate.builder.toolchain.setup import uses_compiler_cache
from cudagate.cuda.arch import Arch
from cudagate.cuda.drivers import driver_meets_minimum
from cudagate.matrix.model import Matrix, RunnerSettings
from cudagate.matrix.plan import Cell, Plan
from cudagate.matrix.schema.publish_keys import HOSTED_RUNNERS, PagesContent
from cudagate.packages.compatibility import Platform
from cudagate.packages.metadata import PackageFormat, PublishService
from cudagate.util.errors import UsageError

WORKFLOW_FILE = ".github/workflows/release.yml"
PULL_REQUEST_WORKFLOW_FILE = ".github/workflows/gpu-tests.yml"

_SOURCE_VARIABLE = "${{ vars.CUDAGATE_SOURCE }}"
# GitHub evaluates ${{ }} even inside quotes, and its artifact actions read paths as globs.
_UNSAFE_TEXT_PATTERN = re.compile(r"\$\{\{|[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_GLOB = re.compile(r"[*?\[\]\\]|^[!#~ ]")

_CHECKOUT_STEP = """\
- uses: actions/checkout@v7
        with:
          persist-credentials: false
          submodules: ${{ env.SUBMODULES }}
      """
_FETCH_TAGS = "    fetch-depth: 0  # the version may come from a tag\n      "
# setup-python has no Python for most GPU runners' systems, and uv has. The environment is new for
# each job, so a self-hosted runner cannot keep an earlier cudagate of the same version.
_INSTALL_STEPS = """\
- uses: astral-sh/setup-uv@v10.4.2
        with:
          version: latest
          enable-cache: false
      - name: Install cudagate
        run: |
          uv venv --no-config --python 3.15 "$RUNNER_TEMP/cudagate"
          uv pip install --no-config --no-cache --python "$RUNNER_TEMP/cudagate" \\
            "${CUDAGATE_SOURCE:?set this repository variable to the git URL of cudagate}"
          echo "$RUNNER_TEMP/cudagate/bin" >> "$GITHUB_PATH\""""

_WHEEL_COMMAND = "cudagate capture -- pip wheel . --no-deps -w dist"
_TORCH_WHEEL_COMMAND = f"""\
pip install "torch${{TORCH_VERSION:+==$TORCH_VERSION.*}}" ninja numpy setuptools
          {_WHEEL_COMMAND} --no-build-isolation"""


@dataclass(frozen=True, kw_only=True)
class ExternalBuild:
    """What the pull-request workflow needs to know about a project's own build."""

    format: PackageFormat
    uses_torch: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)  # that enable the CUDA build


def render_release_workflow(matrix_file: str = "matrix.yaml", source: str | None = None) -> str:
    """Return the workflow's YAML text.

    `matrix_file` is relative to the repository root. `source` is the path or URL that pip installs
    cudagate from; if None, the repository variable CUDAGATE_SOURCE is used.
    """
    values = _get_template_values(matrix_file, source)
    build_steps = _render_template("build_steps", {"BUILD_OPTIONS": "", "CACHE_NAME": "objects"})
    return _render_template("release", {**values, "BUILD": build_steps.strip()})


def render_pull_request_workflow(
    matrix_file: str = "matrix.yaml",
    source: str | None = None,
    external_build: ExternalBuild | None = None,
) -> str:
    """Like `render_release_workflow`. Without `external_build`, cudagate builds the cells."""
    values = _get_template_values(matrix_file, source)
    if external_build:
        template_name = f"external_{external_build.format}_steps"
        values["BUILD_COMMAND"] = (
            _TORCH_WHEEL_COMMAND if external_build.uses_torch else _WHEEL_COMMAND
        )
        values["BUILD_VARIABLES"] = "".join(
            f"\n          {name}: {_quote_yaml(value)}"
            for name, value in external_build.variables.items()
        )
    else:
        template_name = "build_steps"
        values |= {"BUILD_OPTIONS": " --line-info", "CACHE_NAME": "test-objects"}
    build_steps = _render_template(template_name, values)
    return _render_template("pull_request", {**values, "BUILD": build_steps.strip()})


def _render_template(name: str, values: Mapping[str, str]) -> str:
    path = resources.files("cudagate.release").joinpath(f"templates/{name}.yml.in")
    return re.sub("<<([A-Z_]+)>>", lambda match: values[match[1]], path.read_text("utf-8"))


def _get_template_values(matrix_file: str, source: str | None) -> dict[str, str]:
    matrix_path = PurePosixPath(matrix_file)
    if _UNSAFE_TEXT_PATTERN.search(matrix_file) or _GLOB.search(matrix_file):
        raise UsageError(
            f"GitHub would not read the path {matrix_file!r} as plain text",
            "rename the file without control characters, ${{, or any of * ? [ ] \\",
        )
    if matrix_path.is_absolute() or ".." in matrix_path.parts:
        raise UsageError(
            f"{matrix_file} is outside the repository",
            "specify its path relative to the repository root",
        )
    if source is not None and (
        _UNSAFE_TEXT_PATTERN.search(source) or not re.match(r"\.|.*/", source)
    ):
        raise UsageError(
            f"{source!r} is not a path or URL to install cudagate from",
            "cudagate is not on PyPI; specify a URL such as git+https://HOST/OWNER/cudagate@COMMIT",
        )
    return {
        "SET_UP": _CHECKOUT_STEP + _INSTALL_STEPS,
        "SET_UP_WITH_TAGS": _CHECKOUT_STEP + _FETCH_TAGS + _INSTALL_STEPS,
        "PROJECT": _quote_yaml(str(matrix_path.parent)),
        # The job with the upload tokens needs a checkout only if cudagate is installed from the
        # repository.
        "SET_UP_ALONE": (_CHECKOUT_STEP if source and "://" not in source else "") + _INSTALL_STEPS,
        "SOURCE": _SOURCE_VARIABLE if source is None else _quote_yaml(source),
        "MATRIX": _quote_yaml(str(matrix_path)),
        "DIST": _quote_yaml(str(matrix_path.parent / "dist")),
        "RESULTS": _quote_yaml(str(matrix_path.parent / "results")),
        "REPORT": _quote_yaml(str(matrix_path.parent / "results" / "report.html")),
        "RELEASE": _quote_yaml(str(matrix_path.parent / "release")),
    }


def get_installed_source() -> str | None:
    """Return the public git URL and commit that cudagate was installed from, or None."""
    try:
        origin = json.loads(metadata.distribution("cudagate").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError, ValueError:
        return None
    url, commit = origin.get("url", ""), origin.get("vcs_info", {}).get("commit_id")
    return f"git+{url}@{commit}" if commit and re.fullmatch("https://[^@]+", url) else None


def _quote_yaml(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # a JSON string is a YAML string


HOSTED_RUNNER = HOSTED_RUNNERS[Platform.LINUX_64]
_ARM_LABEL = re.compile(r"(?<![a-z])(arm|aarch64)(?![a-z])", re.IGNORECASE)
_MAX_JOB_COUNT = 256  # GitHub's limit for one matrix


def build_job_matrices(plan: Plan) -> dict[str, dict[str, list[dict[str, object]]]]:
    """Return one build job per cell, and one test job per target arch and platform."""
    _check_job_count(plan)
    platforms = [
        platform for platform in Platform if any(cell.platform is platform for cell in plan.cells)
    ]
    test_jobs = [
        _create_test_job(plan, arch, platform, platforms)
        for platform in [platform for platform in platforms if platform.is_linux] or platforms
        for arch in sorted(
            {arch for cell in plan.cells if cell.platform is platform for arch in cell.archs}
        )
    ]
    return {
        "build": {"include": [_create_build_job(cell, plan.matrix) for cell in plan.cells]},
        "test": {"include": test_jobs},
    }


def build_cell_matrix(plan: Plan) -> dict[str, list[dict[str, object]]]:
    """Return the pull-request workflow's jobs: one for each cell that the emulator can test."""
    _check_job_count(plan)
    jobs = []
    for cell in plan.cells:
        if cell.platform.is_linux and not cell.is_cpu:
            job = _create_build_job(cell, plan.matrix)
            job["labels"] = list(plan.matrix.workflow.get_runner_labels(cell.platform))
            job["hosted_runner"] = HOSTED_RUNNERS[cell.platform]
            if plan.matrix.is_external:
                values = get_placeholder_values(cell)
                job |= {key: values.get(key, "") for key in ("cudaarchs", "torch_archs", "torch")}
                job["cuda"] = str(cell.cuda.release)
                job["python"] = f"{cell.python.release}{'t' * cell.is_free_threaded}"
            jobs.append(job)
    if not jobs:
        raise UsageError(
            "no selected cell has CUDA code for Linux", "the emulator runs only on Linux"
        )
    return {"include": jobs}


def _check_job_count(plan: Plan) -> None:
    if len(plan.cells) > _MAX_JOB_COUNT:
        raise UsageError(
            f"the plan has {len(plan.cells):,} cells, and GitHub allows {_MAX_JOB_COUNT} jobs",
            "exclude cells, or split the matrix file",
        )


def format_github_output(plan: Plan) -> str:
    """Return the job matrices and the non-default settings as lines for $GITHUB_OUTPUT."""
    lines = [f"{name}={json.dumps(jobs)}" for name, jobs in build_job_matrices(plan).items()]
    lines += [
        f"{name}={text}" for name, text in _get_workflow_settings(plan.matrix).items() if text
    ]
    return "\n".join(lines)


def _get_workflow_settings(matrix: Matrix) -> dict[str, str]:
    pages = matrix.workflow.pages
    repositories = [
        target.repository for target in matrix.publish if target.to is PublishService.GITHUB
    ]
    if pages is PagesContent.NONE and not repositories:
        raise UsageError(
            "with `workflow.pages: none`, the next release would find no ledger",
            "add `{to: github, repository: OWNER/NAME}` under `publish`, which stores the ledger",
        )
    if pages is PagesContent.LEDGER and not matrix.publish:
        raise UsageError(
            "with `workflow.pages: ledger` and no `publish`, the packages have no destination",
            "add an entry under `publish`, or set `workflow.pages` to channel",
        )
    return {
        "services": " ".join(dict.fromkeys(target.to for target in matrix.publish)),
        "pages": "" if pages is PagesContent.CHANNEL else pages,
        "ledger_repository": (
            "/".join(repositories[0].split("/")[-2:]) if pages is PagesContent.NONE else ""
        ),
    }


def parse_job_results(needs_json: str) -> dict[str, str]:
    """Return the result of each job, parsed from the workflow's `toJSON(needs)`."""
    try:
        results = {name: str(job["result"]) for name, job in json.loads(needs_json).items()}
    except ValueError, AttributeError, KeyError, TypeError, RecursionError:
        results = {}
    if not results:
        raise UsageError(
            "--jobs lists no job with a result",
            'pass ${{ toJSON(needs) }}, which looks like {"build": {"result": "success"}}',
        )
    return results


def _create_build_job(cell: Cell, matrix: Matrix) -> dict[str, object]:
    job: dict[str, object] = {"cell": cell.id, "container": cell.toolkit.container or ""}
    if uses_compiler_cache(cell, matrix):
        job["cache"] = True
    labels = list(matrix.workflow.get_runner_labels(cell.platform))
    return job if labels == [HOSTED_RUNNER] else {**job, "labels": labels}


def _create_test_job(
    plan: Plan, arch: Arch, platform: Platform, platforms: list[Platform]
) -> dict[str, object]:
    """Return the job for `arch`, on the first runner whose driver supports the most cells."""
    cells = (cell for cell in plan.cells if cell.platform is platform)
    minimum_drivers = [cell.min_drivers[arch] for cell in cells if arch in cell.min_drivers]
    has_both_cpus = sum(platform.is_linux for platform in platforms) > 1

    def count_supported_cells(runner: RunnerSettings) -> int:
        labels = runner.labels.get_value(arch) if runner.kind == "github" else None
        if not labels or arch.base_arch not in runner.archs:
            return 0
        is_arm = any(map(_ARM_LABEL.search, labels))
        if has_both_cpus and is_arm != (platform is Platform.LINUX_AARCH64):
            return 0
        return sum(
            runner.driver is None or driver_meets_minimum(runner.driver, minimum)
            for minimum in minimum_drivers
        )

    hosted_label = HOSTED_RUNNERS[platform] if platform.is_linux else HOSTED_RUNNER
    job: dict[str, object] = {"arch": arch.sm, "labels": [hosted_label], "runner": ""}
    if best_runner := max(
        filter(count_supported_cells, plan.matrix.runners), key=count_supported_cells, default=None
    ):
        job |= {
            "labels": list(best_runner.labels.get_value(arch) or ()),
            "runner": best_runner.name,
        }
    return {**job, "platform": platform} if len(platforms) > 1 else job
