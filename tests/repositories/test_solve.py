import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from cudagate.repositories.conda.package import read_package_file
from cudagate.repositories.conda.solve import UnsolvableError, search_packages, solve_environment
from cudagate.util.errors import CannotCheckError, CudagateError, UsageError
from support.fixtures.locked_packages import round_trip_lock


def get_stems(packages):
    return [package.file_stem for package in packages]


def backdate_index(tmp_path, seconds):
    for path in (tmp_path / "cache/cudagate/repodata").glob("*.json"):
        os.utime(path, (path.stat().st_mtime - seconds,) * 2)


def test_a_solve_selects_the_newest_builds_and_their_dependencies(channel_server):
    assert get_stems(solve_environment(["app"])) == ["app-1-0", "lib-2-0"]
    assert get_stems(solve_environment(["app", "lib <2"])) == ["app-1-0", "lib-1-0"]
    assert get_stems(search_packages("lib")) == ["lib-2-0", "lib-1-0"]
    assert channel_server.list_downloads() == []


def test_a_bare_version_matches_its_series_as_in_a_recipe(channel_server):
    channel_server.add("lib", "1.5")
    assert get_stems(solve_environment(["lib 1"])) == ["lib-1.5-0"]


def test_an_impossible_request_reports_the_specs_and_the_channels(channel_server):
    with pytest.raises(UnsolvableError, match=r"from conda-forge has app, lib >=3"):
        solve_environment(["app", "lib >=3"])


def test_the_first_line_and_the_fix_name_the_package_that_cannot_be_installed(channel_server):
    channel_server.add("tool", "1", depends=["absent >=2"])
    with pytest.raises(UnsolvableError) as error_info:
        solve_environment(["app", "tool"])
    error = error_info.value
    assert "(tool cannot be installed: tool 1 needs absent >=2)" in error.cause.splitlines()[0]
    assert error.fix.startswith("relax tool,")


def test_an_invalid_spec_is_a_usage_error(channel_server):
    with pytest.raises(UsageError, match="lib >=<3"):
        solve_environment(["lib >=<3"])


def test_an_unknown_channel_is_reported(channel_server):
    with pytest.raises(CannotCheckError, match="'taem'"):
        solve_environment(["app"], ["taem"])


def test_virtual_packages_come_from_the_caller_and_not_the_host(channel_server, monkeypatch):
    monkeypatch.setenv("CONDA_OVERRIDE_CUDA", "9.0")
    monkeypatch.setenv("CONDA_OVERRIDE_GLIBC", "2.12")
    channel_server.add("gpu", depends=["__glibc >=2.28"], constrains=["__cuda >=11"])
    assert (
        get_stems(solve_environment(["gpu"]))
        == get_stems(solve_environment(["gpu"], virtual_packages={"__cuda": "11.4"}))
        == ["gpu-1-0"]
    )
    with pytest.raises(UnsolvableError, match="__cuda"):
        solve_environment(["gpu"], virtual_packages={"__cuda": "10.2"})


def test_an_earlier_channel_has_priority_unless_it_has_no_match(channel_server):
    channel_server.add("lib", "0.5", channel="team")
    assert [
        (package.channel, package.version) for package in solve_environment(["lib"], ["team"])
    ] == [("team", "0.5")]
    assert [package.channel for package in solve_environment(["lib >=2"], ["team"])] == [
        "conda-forge"
    ]
    assert [package.channel for package in solve_environment(["conda-forge::lib"], ["team"])] == [
        "conda-forge"
    ]
    with pytest.raises(UnsolvableError):
        solve_environment(["app"], ["team", "nodefaults"])


def test_an_included_file_overrides_a_published_build_of_the_same_name(channel_server):
    built_package = read_package_file(channel_server.add("app", channel="dist", depends=["lib <2"]))
    app, lib = solve_environment([], include=[built_package])
    assert (app.sha256, app.file, lib.version) == (built_package.sha256, built_package.file, "1")


def test_an_unreadable_package_file_is_reported(tmp_path):
    (tmp_path / "x-1-0.conda").write_text("no")
    with pytest.raises(CannotCheckError, match=r"x-1-0\.conda is not a readable conda package"):
        read_package_file(tmp_path / "x-1-0.conda")


def test_threads_share_one_download_of_the_index(channel_server):
    with ThreadPoolExecutor(8) as pool:
        solutions = set(pool.map(lambda _: solve_environment(["app"]), range(16)))
    assert [get_stems(solution) for solution in solutions] == [["app-1-0", "lib-2-0"]]
    assert len(channel_server.requests) == len(set(channel_server.requests))


def test_an_index_without_a_new_package_is_refetched(channel_server, tmp_path, monkeypatch):
    solve_environment(["app"])
    channel_server.add("new")
    monkeypatch.setattr("cudagate.repositories.conda.index._PROCESS_START_TIME", float("inf"))
    assert get_stems(solve_environment(["new"])) == ["new-1-0"]


def test_a_stale_index_is_used_when_the_channel_is_unreachable(channel_server, tmp_path):
    initial_solution = solve_environment(["app"])
    backdate_index(tmp_path, 10**6)
    channel_server.faults["repodata.json.zst"] = ["busy"] * 99
    assert solve_environment(["app"]) == initial_solution


def test_a_login_page_is_not_cached_as_the_index(channel_server):
    channel_server.faults = {"repodata.json.zst": ["login"], "repodata.json": ["login"]}
    with pytest.raises(CannotCheckError, match="not a package index"):
        solve_environment(["app"])
    assert get_stems(solve_environment(["app"])) == ["app-1-0", "lib-2-0"]


def test_records_round_trip_and_contain_no_host(channel_server, tmp_path):
    channel_server.add("own", channel="team", depends=["app"], constrains=["lib <9"])
    packages = solve_environment(["own"], [f"{channel_server.url}/team"])
    assert round_trip_lock(packages, tmp_path) == packages
    assert "127.0.0.1" not in (tmp_path / "matrix.lock").read_text() + repr(packages)
    assert [package.channel for package in packages] == ["conda-forge", "conda-forge", "team"]


@pytest.mark.parametrize(
    "change",
    [{"filename": "../x.conda"}, {"sha256": "abc"}, {"name": "../a"}, {"size": None}, {"build": 3}],
)
def test_an_invalid_record_is_rejected(channel_server, tmp_path, change):
    with pytest.raises(CudagateError, match="cudagate lock"):
        round_trip_lock(solve_environment(["lib"]), tmp_path, **change)


def test_a_lock_cannot_reference_a_local_file(channel_server, tmp_path):
    (package,) = round_trip_lock(
        solve_environment(["lib"]), tmp_path, file="lib.conda", channels=["other"]
    )
    assert (package.file, package.channels) == (None, ())


def test_a_process_may_exit_immediately_after_a_solve(channel_server):
    code = (
        "from cudagate.repositories.conda.solve import solve_environment as solve; solve(['app'])"
    )
    runs = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(4)]
    assert [run.wait() for run in runs] == [0] * 4
