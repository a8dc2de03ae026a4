"""The suites that `cudagate test` runs on a released artifact, with cubin verification."""

import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rattler.package_streaming import extract

from qa.suites.installation import clone_repository
from support.corpus.cli_client import CudagateCli, Json, NoReportError
from support.corpus.releases import Release, fetch_releases, select_releases

_TIMEOUT_SECONDS = 4 * 3600
# PyPI has no torchvision sdist, and this is the last conda-forge build that includes tests.
_VISION_TESTS = Release(
    "torchvision-0.20.1-cuda118py310habec9e3_0.conda",
    "8f567cc9270a0018d51ea46ea96332e00ca832e3ff475f07cc2359a4c1ecb9e7",
    size=11_588_705,
    subdir="linux-64",
)
_VISION_FILES = ("test_ops.py", "conftest.py", "common_utils.py", "optests_failures_dict.json")
_SCATTER = "pytorch_scatter-2.1.2-cuda118py311h4e39ce5_6.conda"
_SCATTER_REPOSITORY = "https://github.com/rusty1s/pytorch_scatter"
_SCATTER_COMMIT = "140d3ad677aae615767412873b90982cbf97d35d"  # 2.1.2


@dataclass(frozen=True)
class ArtifactSuite:
    artifact: str  # in support/corpus/releases.toml
    fetch_tests: Callable[[Path, Path], None]  # (corpus directory, output directory)
    selection: str  # for -k
    arch: str
    test_tools: tuple[str, ...] = ()


def _fetch_vision_tests(corpus_directory: Path, test_directory: Path) -> None:
    (package,) = fetch_releases([_VISION_TESTS], corpus_directory)
    test_directory.mkdir()
    with tempfile.TemporaryDirectory() as extract_directory:
        extract(package, Path(extract_directory))
        for name in _VISION_FILES:
            shutil.copy(Path(extract_directory, "info/test/test", name), test_directory)


def _fetch_scatter_tests(_corpus: Path, test_directory: Path) -> None:
    with tempfile.TemporaryDirectory() as clone_directory:
        clone_repository(_SCATTER_REPOSITORY, _SCATTER_COMMIT, Path(clone_directory))
        shutil.copytree(Path(clone_directory, "test"), test_directory)


def _copy_host_op_tests(_corpus: Path, test_directory: Path) -> None:
    test_directory.mkdir()
    shutil.copy(Path(__file__).with_name("host_ops.py"), test_directory / "test_host_ops.py")


ARTIFACT_SUITES = {
    "torchvision": ArtifactSuite(
        "torchvision-0.20.1-cp311-cp311-manylinux1_x86_64.whl",
        _fetch_vision_tests,
        "needs_cuda and (roi or nms or DeformConv)",
        "sm_90",
        ("expecttest", "setuptools"),
    ),
    "pytorch_scatter": ArtifactSuite(
        _SCATTER, _fetch_scatter_tests, "cuda_device or multi_gpu", "sm_89"
    ),
    "host_ops": ArtifactSuite(_SCATTER, _copy_host_op_tests, "", "sm_89"),
}


def run_artifact_suite(
    suite: ArtifactSuite, corpus_directory: Path, sample_size: int | None, skip_patterns: list[str]
) -> bool:
    """Run `suite` and print its results. Return True if each of them passed."""
    (artifact,) = fetch_releases(select_releases([suite.artifact]), corpus_directory)
    with tempfile.TemporaryDirectory() as directory:
        test_directory = Path(directory, "test")
        suite.fetch_tests(corpus_directory, test_directory)
        shutil.copy(
            Path(__file__).with_name("select_tests.py"), test_directory.with_name("conftest.py")
        )
        (test_directory / "sample.json").write_text(
            json.dumps({"sample": sample_size, "skip": skip_patterns})
        )
        options = [f"--arch={suite.arch}", f"--timeout={_TIMEOUT_SECONDS}", "-k", suite.selection]
        options += [f"--with={tool}" for tool in suite.test_tools]
        report = CudagateCli().run_json("test", artifact, "--tests", test_directory, *options)
    if not report.document.get("results"):
        raise NoReportError(f"{suite.artifact} was not tested: {json.dumps(report.document)}")
    outcomes = [_print_result(result) for result in report.document["results"]]
    return all(outcomes)


def _print_result(result: Json) -> bool:
    """Print a summary of `result`. Return True if at least one test passed and none failed."""
    counts = ", ".join(f"{result[key]} {key}" for key in ("passed", "failed", "not_run"))
    print(f"{result['file']} on {result['arch']}: {counts.replace('_', ' ')}")
    if kernels := result["kernels"]:
        print(f"  {kernels['launched']} of {kernels['shipped']} kernels ran")
    causes = Counter(
        (test["status"].replace("_", " "), test["detail"])
        for test in result["tests"]
        if test["status"] != "passed"
    )
    for (status, cause), count in sorted(causes.items()):
        print(f"  {count} {status}: {cause}")
    for line in (*result["notes"], *([] if result["tests"] else [result["reason"]])):
        print(f"  {line}")
    print(f"  result: {result['path']}")
    return bool(result["passed"] and not result["failed"])
