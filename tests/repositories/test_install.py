import json
import subprocess

import pytest

from cudagate.repositories.conda.install import ensure_shared_env, ensure_tool_env, install_packages
from cudagate.repositories.conda.local_channel import (
    create_conda_pkgs_dir,
    create_local_channel,
    index_channel,
)
from cudagate.repositories.conda.package import SUBDIR, read_package_file
from cudagate.repositories.conda.package_cache import ensure_package_unpacked
from cudagate.repositories.conda.solve import solve_environment
from cudagate.util.errors import CannotCheckError


def test_files_are_hard_linked_and_the_prefix_placeholder_is_replaced(channel_server, tmp_path):
    channel_server.add(
        "tool", files={"bin/tool": "#!/bin/sh\necho '/placeholder'\n"}, depends=["lib"]
    )
    lib, _ = packages = solve_environment(["tool"])
    prefix = tmp_path / "my café"
    install_packages(packages, prefix)
    assert (prefix / "share/lib.txt").samefile(ensure_package_unpacked(lib) / "share/lib.txt")
    assert subprocess.check_output(prefix / "bin/tool", text=True) == f"{prefix}\n"
    assert json.loads((prefix / "conda-meta/lib-2-0.json").read_text())["version"] == lib.version


def test_a_rebuild_with_the_same_name_installs_its_own_files(channel_server, tmp_path):
    for text in ("first", "second"):
        built_package = read_package_file(
            channel_server.add("own", channel="dist", files={"which": text})
        )
        install_packages(solve_environment([], include=[built_package]), tmp_path / text)
        assert (tmp_path / text / "which").read_text() == text
    assert not list((tmp_path / "cache").rglob("own-*"))


def test_a_file_that_changed_after_it_was_read_is_not_installed(channel_server, tmp_path):
    built_package = read_package_file(channel_server.add("own", channel="dist"))
    channel_server.add("own", channel="dist", files={"other": "bytes"})
    with pytest.raises(CannotCheckError, match="changed while it was in use"):
        install_packages([built_package], tmp_path / "env")


def test_a_tool_env_is_created_once_and_then_requires_no_channel(channel_server, monkeypatch):
    prefix = ensure_tool_env("tool", ["app"])
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", f"{channel_server.url}/gone")
    assert ensure_tool_env("tool", ["app"]) == prefix


def test_an_incomplete_env_is_recreated(channel_server):
    prefix = ensure_tool_env("tool", ["app"])
    (prefix / ".complete").unlink()
    (prefix / "share/lib.txt").unlink()
    assert (ensure_tool_env("tool", ["app"]) / "share/lib.txt").exists()


def test_different_packages_produce_a_different_shared_env(channel_server):
    old_prefix, new_prefix = (
        ensure_shared_env("tool", solve_environment([f"lib {version}"])) for version in (1, 2)
    )
    assert (old_prefix / "share/lib.txt").read_text() != (new_prefix / "share/lib.txt").read_text()


def test_a_local_channel_contains_only_the_solved_packages(channel_server, tmp_path):
    packages = solve_environment(["app", "lib 1"])
    directory = create_local_channel(packages, tmp_path / "a channél")
    local_packages = solve_environment(["app"], [str(directory), "nodefaults"])
    assert [package.filename for package in local_packages] == ["app-1-0.conda", "lib-1-0.conda"]
    install_packages(local_packages, tmp_path / "env")
    assert (tmp_path / "env/share/lib.txt").read_text() == "lib 1 from conda-forge"


def test_the_repodata_record_is_not_written_to_the_cache(channel_server, tmp_path):
    (lib,) = packages = solve_environment(["lib"])
    directory = (
        create_conda_pkgs_dir(packages, tmp_path / "channel", tmp_path / "pkgs") / lib.file_stem
    )
    record = json.loads((directory / "info/repodata_record.json").read_text())
    assert record["url"] == (tmp_path / "channel" / SUBDIR / "lib-2-0.conda").as_uri()
    assert (directory / "share/lib.txt").samefile(ensure_package_unpacked(lib) / "share/lib.txt")
    assert not (ensure_package_unpacked(lib) / "info/repodata_record.json").exists()


def test_the_index_matches_the_directory_contents(channel_server):
    channel = channel_server.directory / "conda-forge"
    (channel / SUBDIR / "lib-2-0.tar.bz2").unlink()
    index_channel(channel)
    repodata = json.loads((channel / SUBDIR / "repodata.json").read_text())
    assert sorted(repodata["packages"]) == ["app-1-0.tar.bz2", "lib-1-0.tar.bz2"]
    assert (channel / "noarch/repodata.json").exists()


def test_a_corrupt_package_fails_indexing(channel_server):
    (channel_server.directory / "conda-forge" / SUBDIR / "bad-1-0.conda").write_text("no")
    with pytest.raises(CannotCheckError, match="could not index"):
        index_channel(channel_server.directory / "conda-forge")
