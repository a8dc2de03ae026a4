"""`doctor --lock`, on lock files generated here by uv and on recorded output of other tools."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cudagate import lock_hook
from cudagate.cuda.version import Version
from cudagate.lockfiles.format_detection import read_lock
from cudagate.lockfiles.model import MAX_LINES, MAX_PACKAGES, InstallOptions
from cudagate.util.errors import CudagateError
from support.fixtures import github_actions, lock_repositories
from support.fixtures.built_project import ROOT
from support.fixtures.channels import BodyWithoutLength
from support.fixtures.cuda_stacks import build_module
from support.fixtures.device_code import build_library
from support.fixtures.venvs import Venv

FLEET = ("--machine", "V100:535", "--machine", "A100:535")
ONLY_THE_A100 = [{"ops": "blocked"}, {"ops": "pass"}]
PROJECT = """\
[project]
name = "app"
version = "1"
requires-python = ">=3.11"
dependencies = ["ops"]
optional-dependencies = {more = ["more-ops"]}
"""
HANDWRITTEN_FILES = {
    "requirements.txt": "--index-url @URL@/simple\n\nops >= 1  # the newest\n",
    "environment.yml": "channels: [@URL@/channel, nodefaults]\ndependencies:\n- conda-ops\n",
    "explicit.txt": "@EXPLICIT\n@URL@/channel/linux-64/python-3.11.0-h0_0.conda\n"
    "@URL@/channel/linux-64/conda-ops-2.0-h0_0.conda#@md5 conda-ops-2.0-h0_0.conda@\n",
    "conda-lock.yml": "version: 1\nmetadata:\n  platforms: [linux-64]\npackage:\n"
    + "".join(
        f"- {{name: {name}, version: '{version}', manager: conda, platform: linux-64,\n"
        f"   url: '@URL@/channel/linux-64/{name}-{version}-h0_0.conda',\n"
        f"   hash: {{sha256: '@sha256 {name}-{version}-h0_0.conda@'}}}}\n"
        for name, version in (("python", "3.11.0"), ("conda-ops", "2.0"))
    ),
}
UV_FILES = ("uv.lock", "pylock.toml", "exported.txt")
FILES = (
    *HANDWRITTEN_FILES,
    *UV_FILES,
    *sorted(path.name for path in lock_repositories.LOCK_TEMPLATES.iterdir()),
)


def run_uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--no-config", "-q", *arguments], check=True)


@pytest.fixture
def write_lock(server, monkeypatch):
    """Return a function that writes the lock file `name` to the working directory."""
    lock_repositories.populate_repositories(server.directory)
    substitutions, index = (
        lock_repositories.get_placeholder_values(server.directory, server.url),
        f"{server.url}/simple",
    )
    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", index)

    def write_file(name):
        if name in UV_FILES:
            Path("pyproject.toml").write_text(PROJECT)
            options = ("--default-index", index, "--python", sys.executable)
            run_uv("lock", *options)
            if name != "uv.lock":
                run_uv("export", *options, "--output-file", name)
        else:
            text = (
                HANDWRITTEN_FILES.get(name) or (lock_repositories.LOCK_TEMPLATES / name).read_text()
            )
            Path(name).write_text(lock_repositories.fill_placeholders(text, substitutions))
        server.requests.clear()
        return Path(name)

    return write_file


def get_verdicts(run):
    return [
        {
            package["name"].removeprefix("conda-"): package["verdict"]
            for package in machine["packages"]
        }
        for machine in run.json["machines"]
    ]


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("name", FILES)
def test_each_format_produces_a_verdict_per_machine_in_any_encoding(cli, write_lock, name):
    file = write_lock(name)
    text = file.read_text()
    for content in (
        text.encode(),
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
    ):
        file.write_bytes(content)
        run = cli("doctor", "--lock", file, *FLEET, "--json")
        assert (run.code, get_verdicts(run)) == (1, ONLY_THE_A100), run.err


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_the_lock_verdict_matches_the_installed_prefix_verdict(cli, write_lock, tmp_path, version):
    file = write_lock("requirements.txt")
    file.write_text(file.read_text().replace(">= 1", f"=={version}"))
    venv = Venv(tmp_path / "venv", cli)
    run_uv("pip", "install", "--python", venv.python, "-r", file)
    lock_run = cli("doctor", "--lock", file, *FLEET, "--json")
    prefix_run = cli("doctor", "--prefix", venv.prefix, *FLEET, "--json")
    assert (lock_run.code, get_verdicts(lock_run)) == (prefix_run.code, get_verdicts(prefix_run))
    assert lock_run.code == (version == "2.0")


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("uv.lock", "--extra"),
        ("poetry.lock", "--extra"),
        ("poetry-1.lock", "--extra"),
        ("pixi.lock", "--environment"),
    ],
)
def test_optional_dependencies_are_listed_and_can_be_selected(cli, write_lock, name, option):
    arguments = ("doctor", "--lock", write_lock(name), "--machine", "A100:535", "--json")
    assert cli(*arguments).json["lock"]["left_out"] == [f"what {option} can add: more"]
    assert get_verdicts(cli(*arguments, option, "more")) == [{"ops": "pass", "more-ops": "blocked"}]
    misspelt_run = cli(*arguments, option, "mroe")
    assert misspelt_run.code == 2 and "more" in misspelt_run.err


@pytest.mark.network
@pytest.mark.toolchain
def test_conda_selects_builds_by_each_machines_driver(cli, write_lock):
    arguments = ("--machine", "V100:470", "--machine", "V100:535", "--json")
    machines = cli("doctor", "--lock", write_lock("environment.yml"), *arguments).json["machines"]
    selections = [(machine["packages"][0]["version"], machine["verdict"]) for machine in machines]
    assert selections == [("1.0", "pass"), ("2.0", "blocked")]


@pytest.mark.network
@pytest.mark.toolchain
def test_the_table_omits_packages_without_cuda_and_a_second_run_downloads_nothing(
    cli, write_lock, server
):
    file = write_lock("uv.lock")
    first_run = cli("doctor", "--lock", file, *FLEET)
    assert "ops 2.0" in first_run.out and "helper" not in first_run.out
    server.requests.clear()
    assert cli("doctor", "--lock", file, *FLEET).out == first_run.out
    assert server.requests == []


@pytest.mark.network
@pytest.mark.toolchain
def test_junit_and_github_report_the_failing_machine(cli, write_lock):
    run = cli(
        "doctor", "--lock", write_lock("uv.lock"), *FLEET, "--format=github", "--junit=out.xml"
    )
    (error,) = [line for line in run.out.splitlines() if line.startswith("::error")]
    assert "file=uv.lock" in error and "V100" in error
    cases = ElementTree.parse("out.xml").iter("testcase")
    failed_cases = [str(case.attrib) for case in cases if case.find("failure") is not None]
    assert failed_cases and all("V100" in case for case in failed_cases)


@pytest.mark.network
@pytest.mark.toolchain
def test_no_code_of_a_package_runs_and_one_that_builds_cuda_is_not_checked(cli, write_lock, server):
    file = write_lock("requirements.txt")
    setup = f"open({str(Path('ran').resolve())!r}, 'w')\n"
    lock_repositories.add_sdist(server.directory, "plain", "1.0", {"setup.py": setup}, ["ops==1.0"])
    lock_repositories.add_sdist(server.directory, "built", "1.0", {"setup.py": setup, "k.cu": ""})
    file.write_text("plain\n")
    assert get_verdicts(cli("doctor", "--lock", file, *FLEET, "--json")) == [{"ops": "pass"}] * 2
    file.write_text("plain\nbuilt\n")
    run = cli("doctor", "--lock", file, *FLEET)
    assert run.code == 3 and "k.cu" in run.out
    assert cli("doctor", "--lock", file, *FLEET, "--skip", "built").code == 0
    assert not Path("ran").exists()


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("name", ["requirements.txt", "uv.lock", "poetry.lock"])
@pytest.mark.parametrize(
    "response", [401, 500, b"<html>Sign in</html>", BodyWithoutLength(b"PK\3\4")]
)
def test_a_failed_or_invalid_package_response_exits_3(
    cli, write_lock, server, monkeypatch, name, response
):
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")  # uv's backoff takes 10 seconds
    file = write_lock(name)
    server.responses[f"ops-2.0-{lock_repositories.LINUX}.whl"] = response
    assert cli("doctor", "--lock", file, "--machine", "A100:535").code == 3


@pytest.mark.network
@pytest.mark.toolchain
def test_a_login_page_as_metadata_does_not_select_an_older_release(cli, write_lock, server):
    file, page = write_lock("requirements.txt"), server.directory / "simple/ops/index.html"
    page.write_text(
        page.read_text().replace(
            '<a href="../../files/ops-2.0', '<a data-core-metadata="true" href="../../files/ops-2.0'
        )
    )
    server.responses[".metadata"] = b"<html>Sign in</html>"
    assert cli("doctor", "--lock", file, "--machine", "A100:535").code == 3


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("requirements.txt", "", "is empty"),
        ("requirements.txt", "ops=1.0\n", "pip writes == where conda writes ="),
        ("requirements.txt", "ops\n<<<<<<< HEAD\n", "line 2 is a conflict marker"),
        ("requirements.txt", "-r gone.txt\n", "gone.txt"),
        ("requirements.txt", "ops\n" * (MAX_PACKAGES + 1), "more than 20,000 packages"),
        ("environment.yml", "- a\n" * (MAX_LINES + 1), "more than 200,000 lines"),
        ("uv.lock", 'version = 2\nrequires-python = ""\npackage = []\n', "version is 2"),
        ("pylock.toml", "lock-version = " + "[" * 5000, "nested too deeply"),
        ("environment.yml", "dependencies:\n\t- ops\n", "line 2 is not valid YAML"),
        ("Pipfile.lock", '{"_meta": {}}', "no format that cudagate reads"),
    ],
    ids=lambda value: value[:24],
)
def test_an_invalid_file_is_rejected_with_the_cause(cli, name, text, expected_message):
    Path(name).write_text(text)
    run = cli("doctor", "--lock", name, *FLEET)
    assert run.code == 2 and expected_message in run.err


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("name", [name for name in FILES if not name.startswith("poetry")])
def test_a_mutated_file_parses_or_raises_a_clear_error(write_lock, name):
    file = write_lock(name)
    text, install_options = file.read_text(), InstallOptions(glibc=Version.from_parts(2, 28))
    fragments = st.sampled_from([*"\n\"'[]{}#@:=-,;* \\\0é", "", "null", "0", "-r ", "&a ", "*a"])

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(st.integers(0, len(text)), st.integers(0, 40), fragments)
    def check_mutation(start, length, fragment):
        file.write_text(text[:start] + fragment + text[start + length :])
        try:
            contents = read_lock(file, install_options)
        except CudagateError as error:
            assert error.cause
        else:
            assert contents.packages is not None or contents.pip or contents.conda

    check_mutation()


@pytest.mark.network
@pytest.mark.toolchain
def test_the_action_checks_each_file_and_does_not_expand_its_inputs(write_lock, tmp_path):
    write_lock("uv.lock")
    Path("my old.txt").write_text("ops==1.0\n")
    action = github_actions.load_yaml(ROOT / ".github/actions/check-lock/action.yml")
    step = action["runs"]["steps"][-1]
    (tmp_path / "temp").mkdir()
    (tmp_path / "temp/cudagate").symlink_to(Path(sys.executable).parents[1])

    def run_action(**inputs):
        context = {"inputs": {"arguments": "", "machines": "V100:535\nA100:535\n"} | inputs}
        variables = {
            key: github_actions.expand_expressions(value, context)
            for key, value in step["env"].items()
        }
        variables["RUNNER_TEMP"] = str(tmp_path / "temp")
        return github_actions.run_script(step["run"], Path.cwd(), variables).returncode

    assert run_action(files="my *.txt") == 0
    assert run_action(files="uv.lock\nmy old.txt") == 1
    assert run_action(files="$(touch ran)", machines="$(touch ran)") == 2
    assert not Path("ran").exists()


@pytest.mark.network
@pytest.mark.toolchain
def test_several_files_share_a_junit_report_and_failure_takes_precedence(write_lock, capsys):
    write_lock("uv.lock")
    Path("old.txt").write_text("ops==1.0\n")
    options = ["--machine=V100:535", "--format=github", "--junit", "all.xml"]
    assert lock_hook.main([*options, "uv.lock", "absent.txt", "old.txt"]) == 1
    suites = ElementTree.parse("all.xml").getroot()
    assert [
        (suite.get("name"), suite.get("failures") != "0", suite.get("errors")) for suite in suites
    ] == [
        ("uv.lock: Tesla V100:535", True, "0"),
        ("absent.txt", False, "1"),
        ("old.txt: Tesla V100:535", False, "0"),
    ]
    assert re.search("^::error title=cudagate error::.*absent.txt", capsys.readouterr().err, re.M)


@pytest.mark.parametrize("arguments", [("doctor", *FLEET, "--lock"), ("verify", "--arch=banana")])
def test_an_error_leaves_no_earlier_junit_report(cli, arguments):
    Path("report.xml").write_text("<testsuites/>")
    assert cli(*arguments, "absent.txt", "--junit", "report.xml").code == 2
    assert not Path("report.xml").exists()


@pytest.mark.network
@pytest.mark.toolchain
def test_the_fleet_in_the_lock_directory_takes_precedence(write_lock, cli):
    write_lock("requirements.txt")
    Path("service").mkdir()
    shutil.copy("requirements.txt", "service")
    Path("pyproject.toml").write_text('[tool.cudagate]\nmachines = ["A100:535"]')
    Path("service/pyproject.toml").write_text("[project]")
    assert cli("doctor", "--lock", "service/requirements.txt").code == 0
    Path("service/pyproject.toml").write_text('[tool.cudagate]\nmachines = ["V100:535"]')
    assert cli("doctor", "--lock", "service/requirements.txt").code == 1


@pytest.mark.network
@pytest.mark.toolchain
def test_pre_commit_runs_the_hook_only_on_lock_files(write_lock):
    write_lock("uv.lock")
    Path("notes.txt").write_text("not a lock file")
    shutil.copy(ROOT / ".pre-commit-hooks.yaml", "hooks.yaml")
    (hook,) = github_actions.load_yaml(Path("hooks.yaml"))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run("git init -q && git add .", shell=True, check=True)

    def run_pre_commit(*arguments):
        return subprocess.run(
            ["pre-commit", *arguments], env=os.environ | {"PATH": path}
        ).returncode

    def run_hook(machine):
        local_hook = hook | {"language": "system", "args": ["--machine", machine]}  # no install
        del local_hook["language_version"]
        Path("config").write_text(json.dumps({"repos": [{"repo": "local", "hooks": [local_hook]}]}))
        return run_pre_commit("run", "--all-files", "--config", "config")

    assert run_pre_commit("validate-manifest", "hooks.yaml") == 0
    assert (run_hook("A100:535"), run_hook("V100:535")) == (0, 1)


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("lists_symlinks", [True, False])
def test_a_wheel_axle_wheel_gets_its_soname_links(cli, server, write_lock, lists_symlinks):
    files = {
        "net/_C.so": build_module(needed=("libnet.so.4",), runpath="$ORIGIN"),
        "net/libnet.so.4.6.0": build_library(soname="libnet.so.4"),
    }
    if lists_symlinks:
        files["net-1.0.dist-info/symlinks.txt"] = "net/libnet.so.4,libnet.so.4.6.0,False"
    lock_repositories.add_wheel(server.directory, "net", "1.0", files)
    Path("requirements.txt").write_text("net\n")
    run = cli("doctor", "--lock", "requirements.txt", "--machine", "A100:535", "--python", "3.11")
    assert run.code == (0 if lists_symlinks else 1)
