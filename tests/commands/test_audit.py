import json
from pathlib import Path

import pytest

from cudagate.repositories.conda.local_channel import index_channel
from support.fixtures.channels import (
    add_conda,
    add_wheel,
    build_ops_library,
    compute_sha256,
    edit_repodata,
)

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

PATCH = Path("patches/linux-64/patch_instructions.json")


def get_statuses(run):
    return [build["status"] for build in run.json["packages"][0]["builds"]]


@pytest.fixture
def regressed_channel(server):
    """Incident C: builds after 14 May 2018 have code only for the build machine's GPU."""
    for day in (10, 14, 15, 16):
        images = ("sm_35", "sm_61", "sm_70") if day <= 14 else ("sm_70",)
        add_conda(server.directory, "0.8.dev", images, build=f"d2018.05.{day}", day=day)
    return server


def test_the_first_bad_and_the_last_good_build_are_marked(cli, regressed_channel):
    original_hashes = {
        path: compute_sha256(path)
        for path in regressed_channel.directory.rglob("*")
        if path.is_file()
    }
    run = cli("audit", regressed_channel.url, "ops")
    assert run.code == 1
    assert [" ".join(line.split()) for line in run.out.splitlines()[:5]] == [
        "date ops sm_35 sm_61 sm_70",
        "2018-05-10 0.8.dev-d2018.05.10.conda yes yes yes good",
        "2018-05-14 0.8.dev-d2018.05.14.conda yes yes yes good <- last good",
        "2018-05-15 0.8.dev-d2018.05.15.conda NO NO yes BROKEN (arch-coverage) <- first bad",
        "2018-05-16 0.8.dev-d2018.05.16.conda NO NO yes BROKEN (arch-coverage)",
    ]
    assert json.loads(PATCH.read_bytes())["remove"] == [
        "ops-0.8.dev-d2018.05.15.conda",
        "ops-0.8.dev-d2018.05.16.conda",
    ]
    assert original_hashes == {
        path: compute_sha256(path)
        for path in regressed_channel.directory.rglob("*")
        if path.is_file()
    }


def test_the_arch_option_sets_the_declared_targets(cli, regressed_channel):
    assert cli("audit", regressed_channel.url, "ops", "--arch", "Volta").code == 0
    assert not PATCH.exists()
    run = cli("audit", regressed_channel.url, "ops", "--gpu", "A100", "--json", "--no-patches")
    assert (get_statuses(run), run.json["packages"][0]["last_good"]) == (["broken"] * 4, None)
    assert len(regressed_channel.downloads) == 4


@pytest.mark.parametrize(
    ("build", "images", "status"),
    [
        ("cuda120_0", ("sm_61", "sm_70"), "good"),  # CUDA 12 has no Kepler
        ("cuda118_0", ("sm_70",), "good"),  # the new CUDA dropped the oldest GPUs
        ("cuda118_0", ("sm_35", "sm_62", "sm_72"), "broken"),  # Jetson archs by mistake
        ("cuda102_1", ("sm_61", "sm_70"), "broken"),
        ("cuda102_1", (), "broken"),
        ("cuda92_0", ("sm_35", "sm_61", "sm_70"), "good"),
        ("h1_0", (), "skipped"),  # the CPU variant
    ],
)
def test_a_build_must_support_the_archs_of_earlier_builds(cli, server, build, images, status):
    add_conda(server.directory, "1.0", ("sm_35", "sm_61", "sm_70", "sm_75"), build="cuda102_0")
    add_conda(server.directory, "2.0", images, build=build, day=2)
    assert get_statuses(cli("audit", server.url, "ops", "--json")) == ["good", status]


def test_any_failing_check_breaks_a_build_unless_ignored(cli, server):
    files = {"lib/libops.so": build_ops_library("sm_35", needed=("libnccl.so.2",))}
    add_conda(server.directory, "1.0", files=files)
    run = cli("audit", server.url, "ops")
    assert (run.code, "libnccl.so.2" in run.out) == (1, True)
    assert cli("audit", server.url, "ops", "--ignore", "needed-libs").code == 0


def test_a_channel_audit_lists_only_cuda_packages(cli, regressed_channel):
    add_conda(regressed_channel.directory, "1.0", (), name="plain")
    run = cli("audit", regressed_channel.directory, "--json")
    assert [package["name"] for package in run.json["packages"]] == ["ops"]


def test_new_patches_preserve_the_channel_patches(cli, regressed_channel):
    edit_repodata(
        regressed_channel.directory, lambda repodata: repodata.update(removed=["old-1-0.conda"])
    )
    channel_patch = {"packages": {"x-1-0.tar.bz2": {"license": "MIT"}}, "remove": ["y-1-0.conda"]}
    (regressed_channel.directory / "linux-64" / PATCH.name).write_text(json.dumps(channel_patch))
    cli("audit", regressed_channel.url, "ops")
    patch = json.loads(PATCH.read_bytes())
    assert patch["packages"] == channel_patch["packages"]
    assert {"old-1-0.conda", "y-1-0.conda"} < set(patch["remove"])


def test_never_writes_into_the_channel(cli, regressed_channel):
    assert (
        cli("audit", regressed_channel.directory, "--patches", regressed_channel.directory).code
        == 2
    )
    assert not list(regressed_channel.directory.rglob(PATCH.name))


def test_an_unreadable_build_is_neither_good_nor_withdrawn(cli, server):
    add_conda(server.directory, "1.0")
    truncated_package = add_conda(server.directory, "2.0", day=2)
    truncated_package.write_bytes(truncated_package.read_bytes()[:200])
    hashes = {"sha256": compute_sha256(truncated_package)}
    edit_repodata(
        server.directory, lambda data: data["packages.conda"][truncated_package.name].update(hashes)
    )
    run = cli("audit", server.url, "ops", "--json")
    assert (run.code, get_statuses(run), run.json["patches"]) == (3, ["good", "unchecked"], [])


def test_a_wrong_hash_stops_the_audit_and_writes_nothing(cli, regressed_channel):
    regressed_channel.responses["05.16.conda"] = b"other bytes"
    run = cli("audit", regressed_channel.url, "ops")
    assert (run.code, run.out, PATCH.exists()) == (3, "", False)


def test_an_empty_audit_does_not_pass(cli, server):
    (server.directory / "linux-64").mkdir()
    index_channel(server.directory)
    assert cli("audit", server.url, "ops").code == 3
    add_conda(server.directory, "1.0", ())
    assert cli("audit", server.url).code == 3


@pytest.mark.parametrize("directory", ["simple", "cu102"])
def test_audits_a_pip_index(cli, server, directory):
    add_wheel(server.directory, "1.9")
    add_wheel(server.directory, "1.10", ["sm_70"])
    add_wheel(server.directory, "1.11", ["sm_70"], yanked="broken")
    (server.directory / "simple").rename(server.directory / directory)
    run = cli("audit", f"{server.url}/{directory}/", "--json")
    assert (run.code, get_statuses(run)) == (1, ["good", "broken", "skipped"])
    assert run.json["patches"] == []


def test_an_existing_patch_file_is_merged_with_the_channels(cli, regressed_channel):
    channel_patch = {
        "packages": {"x-1-0.tar.bz2": {"license": "MIT", "depends": ["a"]}},
        "revoke": ["r"],
    }
    local_patch = {
        "packages": {"x-1-0.tar.bz2": {"depends": ["b"]}},
        "remove": ["old"],
        "comment": "c",
    }
    (regressed_channel.directory / "linux-64" / PATCH.name).write_text(json.dumps(channel_patch))
    PATCH.parent.mkdir(parents=True)
    Path("target.json").write_text(json.dumps(local_patch))
    PATCH.symlink_to(Path("target.json").absolute())

    assert cli("audit", regressed_channel.url, "ops").code == 1

    merged_patch = json.loads(Path("target.json").read_bytes())
    assert merged_patch["packages"] == {"x-1-0.tar.bz2": {"license": "MIT", "depends": ["b"]}}
    assert (merged_patch["revoke"], merged_patch["comment"]) == (["r"], "c")
    assert (len(merged_patch["remove"]), merged_patch["remove"][0]) == (3, "old")
    cli("audit", regressed_channel.url, "ops")
    assert json.loads(PATCH.read_bytes()) == merged_patch


@pytest.mark.parametrize(
    "content",
    ["{", "[]", '{"patch_instructions_version": 2}', '{"remove": "a"}', '{"packages": {"a": 1}}'],
)
def test_an_invalid_patch_file_is_an_error_and_is_not_modified(cli, regressed_channel, content):
    PATCH.parent.mkdir(parents=True)
    PATCH.write_text(content)
    assert (cli("audit", regressed_channel.url, "ops").code, PATCH.read_text()) == (2, content)
    assert not regressed_channel.downloads
