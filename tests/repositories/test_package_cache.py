import dataclasses
import os
import random
import signal
import subprocess
import sys
import tarfile
import time
import zipfile

import pytest

from cudagate.repositories.conda.package import SUBDIR, read_package_file
from cudagate.repositories.conda.package_cache import (
    ensure_package_unpacked,
    fetch_packages,
    get_download_size,
)
from cudagate.repositories.conda.solve import solve_environment
from cudagate.util.errors import CannotCheckError
from cudagate.util.files import compute_file_sha256

INSTALL = """
import sys
from cudagate.repositories.conda.install import ensure_tool_env
print(ensure_tool_env("tool", [sys.argv[1]]))
"""
LIB = "lib-2-0.tar.bz2"


def start_install(spec="app", preamble=""):
    command = [sys.executable, "-c", preamble + INSTALL, spec]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def list_partial_files(tmp_path):
    return list((tmp_path / "cache").rglob("*.part"))


def test_the_size_is_known_in_advance_and_each_package_is_downloaded_once(channel_server):
    packages = solve_environment(["app"])
    expected_size = sum(
        next(channel_server.directory.rglob(package.filename)).stat().st_size
        for package in packages
    )
    assert get_download_size([*packages, *packages]) == expected_size
    fetch_packages(packages)
    fetch_packages(packages)
    assert sorted(channel_server.list_downloads()) == ["app-1-0.tar.bz2", LIB]
    assert get_download_size(packages) == 0


def test_a_tar_bz2_becomes_a_conda_with_the_same_files(channel_server):
    channel_server.add(
        "odd", files={"bin/é x": "#!/bin/sh", "information": "a"}, links={"bin/y": "é x"}
    )
    (cache_entry,) = fetch_packages(solve_environment(["odd"])).values()
    assert sorted(zipfile.ZipFile(cache_entry.archive).namelist()) == [
        "info-odd-1-0.tar.zst",
        "metadata.json",
        "pkg-odd-1-0.tar.zst",
    ]
    assert read_package_file(cache_entry.archive).sha256 == cache_entry.sha256
    assert (cache_entry.directory / "bin/y").read_text() == "#!/bin/sh"
    assert (cache_entry.directory / "bin/y").is_symlink()
    assert os.access(cache_entry.directory / "bin/é x", os.X_OK)


def test_a_hard_link_between_metadata_and_payload_is_extracted(channel_server, tmp_path):
    source, tree = channel_server.add("linked", channel="dist"), tmp_path / "tree"
    subprocess.run(["tar", "xf", source, f"--one-top-level={tree}"], check=True)
    os.link(tree / "share/linked.txt", tree / "info/LICENSE")
    with tarfile.open(source, "w:bz2") as archive:
        for name in ("info", "share"):
            archive.add(tree / name, name)
    directory = ensure_package_unpacked(read_package_file(source))
    assert (
        (directory / "share/linked.txt").read_text()
        == (directory / "info/LICENSE").read_text()
        != ""
    )


@pytest.mark.parametrize("failure_mode", ["cut", "garble", "busy"])
def test_a_transient_error_is_retried(channel_server, failure_mode):
    channel_server.faults[LIB] = [failure_mode]
    assert (
        ensure_package_unpacked(solve_environment(["lib"])[0]) / "share/lib.txt"
    ).read_text() == "lib 2 from conda-forge"


@pytest.mark.parametrize(
    ("failure_mode", "expected_message"), [("cut", "cannot fetch"), ("garble", "has sha256")]
)
def test_a_persistent_error_is_reported_and_leaves_no_partial_file(
    channel_server, tmp_path, failure_mode, expected_message
):
    packages = solve_environment(["lib"])
    channel_server.faults[LIB] = [failure_mode] * 99
    with pytest.raises(CannotCheckError, match=expected_message):
        fetch_packages(packages)
    assert not list_partial_files(tmp_path)
    assert get_download_size(packages) > 0
    channel_server.faults.clear()
    assert len(fetch_packages(packages)) == 1


@pytest.mark.parametrize("corruption_kind", ["edit", "delete", "record", "archive"])
def test_a_corrupt_cache_entry_is_restored(channel_server, corruption_kind):
    (lib,) = solve_environment(["lib"])
    cache_entry = fetch_packages([lib])[lib]
    file = cache_entry.directory / "share/lib.txt"
    {
        "edit": lambda: file.write_text("lib 2 from somewhere x"),
        "delete": file.unlink,
        "record": lambda: (cache_entry.directory.parent / "entry.json").write_text("{"),
        "archive": lambda: cache_entry.archive.write_text("x"),
    }[corruption_kind]()
    assert fetch_packages([lib])[lib] == cache_entry
    assert file.read_text() == "lib 2 from conda-forge"
    assert len(channel_server.list_downloads()) == (
        1 if corruption_kind in ("edit", "delete") else 2
    )


def test_two_runs_share_one_cache(channel_server):
    runs = [start_install() for _ in range(3)]
    prefixes = {run.communicate()[0] for run in runs}
    assert [run.returncode for run in runs] == [0, 0, 0]
    assert len(prefixes) == 1
    assert sorted(channel_server.list_downloads()) == ["app-1-0.tar.bz2", LIB]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_the_next_run_recovers_from_a_killed_download(channel_server, tmp_path, signal_number):
    channel_server.faults[LIB] = ["stall"]
    run = start_install(
        preamble="import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    )
    assert channel_server.stalled.wait(60)
    run.send_signal(signal_number)
    time.sleep(0.2)
    channel_server.resume.set()
    run.communicate()
    assert run.returncode != 0
    prefix = start_install().communicate()[0].strip()
    assert open(f"{prefix}/share/lib.txt").read() == "lib 2 from conda-forge"  # noqa: SIM115
    assert not list_partial_files(tmp_path)


@pytest.mark.parametrize("limit", [20_000, 150_000], ids=["downloading", "unpacking"])
def test_the_next_run_recovers_from_a_failed_write(channel_server, tmp_path, limit):
    text = random.Random(0).randbytes(40_000).hex() + "0" * 200_000
    channel_server.add("big", files={"big": text})
    limit_code = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))"
    run = start_install("big", preamble=limit_code)
    assert "File too large" in run.communicate()[1]
    assert not list_partial_files(tmp_path)
    assert (ensure_package_unpacked(solve_environment(["big"])[0]) / "big").read_text() == text


@pytest.mark.parametrize("truncated_size", [0, 10, 200], ids=["empty", "header", "half"])
def test_a_truncated_published_package_is_reported_by_filename(channel_server, truncated_size):
    file = channel_server.directory / "conda-forge" / SUBDIR / LIB
    file.write_bytes(file.read_bytes()[:truncated_size])
    truncated_package = dataclasses.replace(
        solve_environment(["lib"])[0], sha256=compute_file_sha256(file)
    )
    with pytest.raises(CannotCheckError, match=f"{LIB} cannot be unpacked"):
        fetch_packages([truncated_package])
