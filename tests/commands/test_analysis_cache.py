"""Package analyses: minimal downloads, and published analysis caches."""

import json
import random
import zipfile
from collections import Counter
from compression import zstd
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudagate.analysis.resolved import open_planned_environment
from cudagate.analysis.target import MachineTarget
from cudagate.checks.runner import run_checks
from cudagate.commands.common.machines import find_machine
from cudagate.cuda.version import Version
from cudagate.packages.package_analysis import analyze_package
from cudagate.repositories import analysis_cache
from cudagate.repositories.package_reader import SMALL_FILE_SIZE, BuildReader
from cudagate.repositories.package_set import PackageSet, parse_conda_url, parse_wheel_url
from support.fixtures.channels import add_conda, compute_sha256
from support.fixtures.cuda_stacks import (
    build_kernel_library,
    build_module,
    make_call_source,
    make_definition_source,
)
from support.fixtures.device_code import build_library
from support.fixtures.installed_environments import SITE_PACKAGES
from support.fixtures.packages import make_conda, make_wheel

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

MACHINE = find_machine(["A100"], "580")
PYTHON = Version.from_parts(3, 7)
PADDING = random.Random(0).randbytes(SMALL_FILE_SIZE * 2)


def open_package_set(packages, reader):
    return open_planned_environment(packages.download_candidates, reader, python=packages.python)


def make_served_set(server, *paths):
    def make_candidate(path):
        url = f"{server.url}/{path.relative_to(server.directory)}"
        return (parse_wheel_url if path.suffix == ".whl" else parse_conda_url)(
            url, sha256=compute_sha256(path)
        )

    return PackageSet(builds=tuple(map(make_candidate, paths)), python=PYTHON)


def get_verdicts(environment):
    results = run_checks(
        [(environment, MachineTarget.from_machine(MACHINE, python=PYTHON))]
    ).packages
    return {
        result.package.name: (
            result.verdict.value,
            sorted((finding.severity.value, finding.check) for finding in result.findings),
        )
        for result in results
    }


def make_nccl_files(*symbols):
    library = build_kernel_library(
        "sm_80", soname="libnccl.so.2", source=make_definition_source(*symbols)
    )
    return {"nvidia/nccl/lib/libnccl.so.2": library}


def make_dependent_files(source, **link_options):
    module = build_module(
        needed=("libnccl.so.2",), source=make_call_source("ncclNew"), **link_options
    )
    return {"ops/__init__.py": source, "ops/_C.so": module}


SIBLING_RPATH = {"rpath": "$ORIGIN/../nvidia/nccl/lib"}
PACKAGE_SETS = {
    "valid": (
        "pass",
        lambda: {
            "ops": make_dependent_files("", **SIBLING_RPATH),
            "nvidia-nccl-cu13": make_nccl_files("ncclNew"),
        },
    ),
    "an older library": (
        "blocked",
        lambda: {
            "ops": make_dependent_files("", **SIBLING_RPATH),
            "nvidia-nccl-cu13": make_nccl_files(),
        },
    ),
    "out of reach": (
        "blocked",
        lambda: {"ops": make_dependent_files(""), "nvidia-nccl-cu13": make_nccl_files("ncclNew")},
    ),
    "preloaded": (
        "pass",
        lambda: {
            "ops": make_dependent_files("CDLL('libnccl.so.2')"),
            "nvidia-nccl-cu13": make_nccl_files("ncclNew"),
        },
    ),
    "overwritten": (
        "blocked",
        lambda: {
            "ops": {"ops/_C.so": build_module(), "ops/libgpu.so": build_kernel_library("sm_80")},
            "ops-cpu": {"ops/_C.so": build_library()},
        },
    ),
    "imports what is absent": (
        "blocked",
        lambda: {"ops": {"ops/__init__.py": "import nvidia.nccl", "ops/_C.so": build_module()}},
    ),
}


@pytest.mark.parametrize("name", PACKAGE_SETS)
def test_a_package_set_has_the_same_verdict_as_its_installation(env, server, name):
    expected_verdict, make_files = PACKAGE_SETS[name]
    wheels = [
        make_wheel(
            server.directory,
            files,
            name=package,
            requires=["nvidia-nccl-cu13"] * (package == "ops"),
        )
        for package, files in make_files().items()
    ]
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(env.prefix / SITE_PACKAGES)
    installed_verdicts = {
        report["name"]: (
            report["verdict"],
            sorted((finding["severity"], finding["check"]) for finding in report["findings"]),
        )
        for report in env.run_doctor("--json", "--driver", "580", gpu="A100").json["packages"]
    }
    packages = make_served_set(server, *wheels)
    assert installed_verdicts["ops"][0] == expected_verdict
    assert get_verdicts(open_package_set(packages, BuildReader())) == installed_verdicts
    remote_environment = open_planned_environment(
        packages.download_candidates, BuildReader(), python=PYTHON, on_this_system=False
    )
    assert get_verdicts(remote_environment) == installed_verdicts
    assert sorted(server.downloads) == sorted(wheel.name for wheel in wheels)


@pytest.mark.parametrize("make_package", [make_wheel, make_conda])
def test_only_a_package_that_lists_a_binary_is_downloaded(server, make_package):
    server.ranges = bytes
    directory = server.directory / "c/linux-64"
    data_package = make_package(directory, {"data/weights.bin": PADDING}, name="data")
    ops_package = make_package(
        directory,
        {"data/more.bin": PADDING, "lib/libops.so": build_kernel_library("sm_70")},
        name="ops",
    )
    environment = open_package_set(
        make_served_set(server, data_package, ops_package), BuildReader()
    )
    assert [package.name for package in environment.packages] == ["data", "ops"]
    assert get_verdicts(environment)["ops"][0] == "blocked"
    assert server.downloads == [ops_package.name]


@pytest.mark.parametrize("scenario", ["another wheel", "noise", "another size"])
def test_incorrect_range_responses_do_not_hide_kernels(server, tmp_path, scenario):
    ops = make_wheel(
        server.directory, {"a.bin": PADDING, "libops.so": build_kernel_library("sm_70")}, name="ops"
    )
    other_wheel = make_wheel(tmp_path, {"a.bin": PADDING}, name="other").read_bytes()
    size = ops.stat().st_size
    responses = {
        "another wheel": other_wheel.rjust(size),
        "noise": PADDING.rjust(size),
        "another size": other_wheel,
    }
    server.ranges = lambda _: responses[scenario]
    assert (
        get_verdicts(open_package_set(make_served_set(server, ops), BuildReader()))["ops"][0]
        == "blocked"
    )


@pytest.fixture
def pin_with_shared_cache(cli, server, tmp_path, monkeypatch):
    """Return a function that runs `pin --facts` with an empty local cache.

    The published cache that `--facts` names is populated by `audit`.
    """
    add_conda(server.directory, "1.0.0")
    audit_run = cli(
        "audit", server.url, "--no-patches", "--write-facts", server.directory / "facts"
    )
    assert audit_run.code == 0
    server.requests.clear()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "colleague"))
    arguments = ("pin", "ops", "-c", server.url, "--machine", "V100:535")
    return lambda *options, facts=f"{server.url}/facts": cli(*arguments, "--facts", facts, *options)


def test_a_published_cache_avoids_the_download_and_is_reported(pin_with_shared_cache, cli, server):
    label = f"analysis from {server.url}/facts"
    assert label in pin_with_shared_cache().out
    assert pin_with_shared_cache("--json").json["set"][0]["facts_from"] == f"{server.url}/facts"
    assert label in cli("audit", server.url, "--no-patches", "--facts", f"{server.url}/facts").out
    assert server.downloads == []
    assert len([path for path in server.requests if "/facts/" in path]) == 1


def test_published_analyses_are_not_stored_as_local_ones(pin_with_shared_cache, server, tmp_path):
    assert pin_with_shared_cache("--write-facts", tmp_path / "mine").code == 0
    assert not (tmp_path / "mine").exists()
    assert "analysis from" not in pin_with_shared_cache(facts="").out
    assert len(server.downloads) == 1


def rewrite_entry(data, change):
    document = json.loads(zstd.decompress(data))
    change(document)
    return zstd.compress(json.dumps(document).encode())


@pytest.mark.parametrize(
    "corrupt_entry",
    [
        lambda data: data[:-20],
        lambda data: b"<html>Sign in</html>",
        lambda data: rewrite_entry(data, lambda d: d.update(schema=2)),
        lambda data: rewrite_entry(data, lambda d: d["facts"]["inventory"].update(sha256="0" * 64)),
    ],
    ids=["truncated", "a web page", "newer", "of another file"],
)
def test_an_invalid_published_entry_is_reread_from_the_package(
    pin_with_shared_cache, server, corrupt_entry
):
    (entry,) = (server.directory / "facts").iterdir()
    entry.write_bytes(corrupt_entry(entry.read_bytes()))
    run = pin_with_shared_cache()
    assert (run.code, "analysis from" in run.out, len(server.downloads)) == (0, False, 1)


@pytest.mark.parametrize(("status", "code"), [(404, 0), (403, 0), (401, 3), (500, 3)])
def test_a_cache_miss_is_ignored_but_a_server_error_is_not(
    pin_with_shared_cache, server, status, code
):
    server.responses = {
        f"{compute_sha256(next(server.directory.glob('*/*.conda')))}.json.zst": status
    }
    assert pin_with_shared_cache().code == code


def test_a_missing_cache_directory_is_a_usage_error(pin_with_shared_cache):
    assert pin_with_shared_cache(facts="no/such").code == 2


@cache
def make_valid_entry():
    with TemporaryDirectory() as directory:
        analysis = analyze_package(
            make_wheel(
                Path(directory), make_dependent_files("import os; CDLL('libnccl')"), name="ops"
            )
        )
    return analysis, analysis_cache.serialize_analysis(analysis)


@given(st.data())
def test_a_mutated_entry_deserializes_to_the_same_analysis_or_none(data):
    analysis, serialized_entry = make_valid_entry()
    offset = data.draw(st.integers(0, len(serialized_entry) - 1))
    mutated_entry = (
        serialized_entry[:offset]
        + data.draw(st.binary(max_size=4))
        + serialized_entry[offset + data.draw(st.integers(0, 99)) :]
    )
    assert (
        analysis_cache.deserialize_analysis(serialized_entry, analysis.inventory.sha256) == analysis
    )
    assert analysis_cache.deserialize_analysis(mutated_entry, analysis.inventory.sha256) in (
        None,
        analysis,
    )


def iter_json_slots(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from iter_json_slots(node[key])


INVALID_VALUES = st.sampled_from(
    [None, True, -1, 2**70, 1.5, "", "../x", "\0", [], {}, [[]], {"\0": 99}]
)


def check_modified_entry(modify_document):
    """Return the verdict for the modified entry, or "miss" if it cannot replace the package."""
    original_analysis, serialized_entry = make_valid_entry()
    analysis = analysis_cache.deserialize_analysis(
        rewrite_entry(serialized_entry, modify_document), original_analysis.inventory.sha256
    )
    if not (analysis and analysis.is_complete):
        return "miss"
    packages = PackageSet(builds=(parse_wheel_url(f"file:///{original_analysis.inventory.file}"),))
    reader = BuildReader()
    reader._record_analysis(packages.builds[0], analysis_cache.CachedAnalysis(analysis))
    results = get_verdicts(
        open_planned_environment(packages.download_candidates, reader, on_this_system=False)
    )
    return next((verdict for verdict, _ in results.values()), "no CUDA package")


def test_any_value_in_an_entry_is_a_miss_or_can_be_checked():
    outcome_counts = Counter()

    @settings(max_examples=300)
    @given(st.data())
    def check_random_modification(data):
        def modify_document(document):
            parent, key = data.draw(st.sampled_from(list(iter_json_slots(document))))
            parent[key] = data.draw(INVALID_VALUES)

        outcome_counts[check_modified_entry(modify_document)] += 1

    check_random_modification()

    assert check_modified_entry(lambda document: None) == "blocked"  # libnccl is missing
    assert outcome_counts["miss"] >= 100
    assert outcome_counts["blocked"] >= 20
