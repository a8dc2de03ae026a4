"""The gate reports what PyPI would reject before it freezes a name. PyPI is a loopback server."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from cudagate.release.publish import pypi_limits
from support.fixtures.releases import (
    Project,
    get_blocking_rules,
    serve_directory,
    snapshot_directory,
)

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

BLOCKED = ["unpublishable"]


@pytest.fixture
def project(tmp_path):
    settings = {"formats": ["wheel"], "wheel": {"variant": "none"}, "publish": [{"to": "pypi"}]}
    return Project.create(tmp_path / "project", python=["3.7"], **settings).build_and_test()


@pytest.fixture(autouse=True)
def index_page(tmp_path, monkeypatch):
    page = tmp_path / "index/demo/index.html"
    page.parent.parent.mkdir()
    with serve_directory(page.parent.parent) as url:
        monkeypatch.setattr(pypi_limits, "get_pypi_url", lambda: url)
        yield page


def write_index_page(page, file_name, *, age, size=1, sha256="0" * 64):
    """Write a PEP 691 project page with one file. `age` None omits its upload time."""
    entry = {"filename": file_name, "url": file_name, "hashes": {"sha256": sha256}, "size": size}
    if age is not None:
        entry["upload-time"] = f"{datetime.now(UTC) - age:%Y-%m-%dT%H:%M:%S.%f}Z"
    page.parent.mkdir(exist_ok=True)
    page.write_text(json.dumps({"meta": {"api-version": "1.1"}, "files": [entry]}))


@pytest.mark.parametrize(
    ("file_name", "age", "expected_rules", "warning_count"),
    [
        ("demo-1.0.tar.gz", timedelta(days=14, minutes=1), BLOCKED, 0),
        ("demo-1.0.0-py3-none-any.whl", timedelta(days=400), BLOCKED, 0),
        ("demo-1.0.tar.gz", timedelta(days=13, hours=23), [], 1),
        ("demo-1.0.tar.gz", timedelta(days=1), [], 0),
        ("demo-0.9.tar.gz", timedelta(days=400), [], 0),
        ("demo-1.0.tar.gz", None, [], 1),
    ],
)
def test_a_version_accepts_files_for_14_days(
    project, run_gate, index_page, file_name, age, expected_rules, warning_count
):
    write_index_page(index_page, file_name, age=age)

    run = run_gate("--publish")

    assert (get_blocking_rules(run), len(run.json["warnings"])) == (expected_rules, warning_count)
    assert bool(project.ledger.published_files) == (not expected_rules)


def test_a_file_that_is_already_uploaded_passes_only_with_the_same_bytes(
    project, run_gate, index_page
):
    ((file_name, sha256),) = snapshot_directory(project.dist).items()
    write_index_page(index_page, file_name, age=timedelta(days=1))
    assert get_blocking_rules(run_gate("--publish")) == BLOCKED
    write_index_page(index_page, file_name, age=timedelta(days=30), sha256=sha256)
    assert get_blocking_rules(run_gate("--publish")) == []


def test_the_ledger_timestamp_is_used_only_if_the_index_is_unreadable(
    project, run_gate, index_page
):
    assert get_blocking_rules(run_gate("--publish")) == []
    ledger_file = project.release / "verified.json"
    ledger = json.loads(ledger_file.read_text())
    ledger["releases"][0]["gated"] = (datetime.now(UTC) - timedelta(days=15)).isoformat()
    ledger_file.write_text(json.dumps(ledger))
    project.set_version("1.0", build_number=1)
    project.build_and_test()
    index_page.parent.mkdir()
    index_page.write_text("{")

    stage_result, publish_result = run_gate(), run_gate("--publish")

    assert (get_blocking_rules(stage_result), len(stage_result.json["warnings"])) == ([], 1)
    assert (get_blocking_rules(publish_result), len(publish_result.json["warnings"])) == (
        BLOCKED,
        1,
    )
    index_page.unlink()  # the first upload never happened
    assert get_blocking_rules(run_gate("--publish")) == []


def test_a_file_over_100_mib_requires_a_raised_limit(project, run_gate, monkeypatch):
    assert pypi_limits.DEFAULT_MAX_FILE_SIZE == 104_857_600
    size = next(project.dist.iterdir()).stat().st_size
    monkeypatch.setattr(pypi_limits, "DEFAULT_MAX_FILE_SIZE", size)
    assert get_blocking_rules(run_gate()) == []
    monkeypatch.setattr(pypi_limits, "DEFAULT_MAX_FILE_SIZE", size - 1)
    assert get_blocking_rules(run_gate()) == get_blocking_rules(run_gate("--publish")) == BLOCKED
    project.update_matrix(publish=[{"to": "pypi", "max_file_size": "200 MiB"}])
    assert get_blocking_rules(run_gate("--publish")) == []


def test_a_project_over_10_gib_requires_a_raised_limit(project, run_gate, index_page):
    write_index_page(index_page, "demo-0.9.tar.gz", age=timedelta(days=99), size=(10 << 30) - 1)
    assert get_blocking_rules(run_gate("--publish")) == BLOCKED
    project.update_matrix(publish=[{"to": "pypi", "max_project_size": "20 GiB"}])
    assert get_blocking_rules(run_gate("--publish")) == []


def test_another_index_has_only_the_configured_limits(project, run_gate, index_page, monkeypatch):
    monkeypatch.setattr(pypi_limits, "DEFAULT_MAX_FILE_SIZE", 1)
    write_index_page(index_page, "demo-1.0.tar.gz", age=timedelta(days=400))
    url = pypi_limits.get_pypi_url()
    target = {"to": "pypi", "url": url, "upload_url": url}
    project.update_matrix(publish=[target | {"max_file_size": "1 kB"}])
    assert get_blocking_rules(run_gate("--publish")) == BLOCKED
    project.update_matrix(publish=[target])
    assert get_blocking_rules(run_gate("--publish")) == []
