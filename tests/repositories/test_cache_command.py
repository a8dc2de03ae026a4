import subprocess
import sys

from cudagate.repositories.conda.install import ensure_tool_env
from cudagate.util.cache import get_cache_directory

CACHE_USER_SCRIPT = (
    "from cudagate.util.cache import get_cache_directory; print(get_cache_directory('x'), "
    "flush=True); "
    "input()"
)


def test_a_missing_cache_is_reported_as_empty(cli, tmp_path):
    assert cli("cache").out == f"{tmp_path}/cache/cudagate: empty\n"
    assert cli("cache", "clear", "--json").json["cleared"] == 0
    assert not (tmp_path / "cache").exists()


def test_a_linked_file_counts_once(cli, channel_server):
    channel_server.add("big", files={"big": "x" * 1_000_000})
    ensure_tool_env("tool", ["big"])
    report = cli("cache", "--json").json
    sizes = {component["name"]: component["size"] for component in report["parts"]}
    assert sizes["packages"] > 1_000_000 > 10 * sizes["envs"]
    assert report["size"] == sum(sizes.values())
    assert "1 MB" in cli("cache").out


def test_clear_empties_the_cache_and_nothing_else(cli, channel_server, tmp_path, home_directory):
    prefix = ensure_tool_env("tool", ["app"])
    (home_directory / "mine").write_text("kept")
    (prefix / "link").symlink_to(home_directory)
    (prefix / "share").chmod(0o500)
    assert cli("cache", "clear", "--json").json["cleared"] > 0
    assert cli("cache", "--json").json["size"] == 0
    assert (home_directory / "mine").read_text() == "kept"
    assert (ensure_tool_env("tool", ["app"]) / "share/app.txt").exists()


def test_clear_fails_while_another_process_uses_the_cache(cli, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", CACHE_USER_SCRIPT], **pipes) as process:
        process.stdout.readline()
        failed_run = cli("cache", "clear")
        process.communicate(b"\n")
    assert (failed_run.code, "another cudagate is using" in failed_run.err) == (3, True)
    assert (tmp_path / "cache/cudagate/x").exists()
    assert cli("cache", "clear").code == 0


def test_clear_retains_directories_that_cudagate_did_not_create(cli, tmp_path):
    root = tmp_path / "cache/cudagate"
    user_files = [root / "README.md", root / "work/notes.txt"]
    for path in user_files:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("user content")
    package_directory = get_cache_directory("packages")

    assert cli("cache", "clear").code == 0

    assert [path.exists() for path in (*user_files, package_directory)] == [True, True, False]


def test_clear_empties_a_cache_without_a_registry(cli, tmp_path):
    (tmp_path / "cache/cudagate/packages/entry").mkdir(parents=True)
    assert cli("cache", "clear", "--json").json["parts"] == []
