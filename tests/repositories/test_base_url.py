"""A channel whose repodata moves its packages elsewhere with `base_url` (CEP 15)."""

import json

import pytest

from cudagate.repositories.conda.package import SUBDIR
from cudagate.repositories.conda.package_cache import fetch_packages, get_download_size
from cudagate.repositories.conda.solve import solve_conda, solve_environment
from cudagate.util.errors import CannotCheckError
from support.fixtures.locked_packages import round_trip_lock


def move_packages(channel_server, base_url):
    directory = channel_server.directory / "conda-forge" / SUBDIR
    (pool := channel_server.directory / "pool").mkdir()
    for path in directory.glob("*.tar.bz2"):
        path.rename(pool / path.name)
    repodata = json.loads((directory / "repodata.json").read_bytes())
    repodata["info"]["base_url"], repodata["repodata_version"] = base_url, 2
    (directory / "repodata.json").write_text(json.dumps(repodata))
    (directory / "repodata.json.zst").unlink(missing_ok=True)


@pytest.mark.parametrize("base_url", ["{}/pool/", "../../pool/", "/pool"])
def test_solved_and_locked_packages_are_downloaded_from_the_base_url(
    channel_server, base_url, tmp_path
):
    move_packages(channel_server, base_url.format(channel_server.url))
    (build,) = solve_conda(["lib"], cuda=None).builds
    assert build.url == f"{channel_server.url}/pool/lib-2-0.tar.bz2"
    packages = round_trip_lock(solve_environment(["app"]), tmp_path)
    fetch_packages(packages)
    assert get_download_size(packages) == 0


def test_a_remote_channel_cannot_name_a_local_directory(channel_server):
    move_packages(channel_server, (channel_server.directory / "pool").as_uri())
    with pytest.raises(CannotCheckError, match="is not an HTTP URL"):
        solve_conda(["lib"], cuda=None)
