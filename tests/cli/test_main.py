import errno
import os
import subprocess
import sys

import pytest

import cudagate
from cudagate.commands import plan as plan_command
from cudagate.commands.registry import COMMANDS
from cudagate.util.files import write_atomically
from support.fixtures.built_project import ROOT
from support.fixtures.device_code import build_library, make_cubin, make_fatbin
from support.fixtures.packages import make_wheel


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_json(cli, command):
    result = cli(command, "--help")
    # The stdout of `emulate` and of `capture` belongs to the command that they run.
    assert (result.code, "--json" in result.out) == (0, command not in ("emulate", "capture"))


def test_a_misspelled_command_prints_a_suggestion(cli):
    result = cli("verfy", "x.whl")
    assert (result.code, "did you mean 'verify'" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("error", "exit_code", "expected_message"),
    [
        (OSError(errno.ENOSPC, "No space left on device", "dist/x"), 3, "free disk space"),
        (MemoryError(), 3, "not enough memory"),
        (RuntimeError("can't start new thread"), 3, "not enough memory"),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), 3, "not enough memory"),
        (KeyError("sm_70"), 3, "failed internally: KeyError: 'sm_70' (test_main.py, line"),
        (type("PanicException", (BaseException,), {})("in Rust"), 3, "failed internally"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_system_errors_are_reported_as_messages(
    cli, monkeypatch, error, exit_code, expected_message
):
    def raise_error(args):
        raise error

    monkeypatch.setattr(plan_command, "run", raise_error)
    result = cli("plan")
    assert (result.code, expected_message in result.err) == (exit_code, True)


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("megabytes", [45, 60, 80, 150, 400])
def test_verify_under_a_memory_limit_passes_or_exits_3(tmp_path, megabytes):
    wheel = make_wheel(tmp_path, {"demo/ops.so": build_library(make_fatbin(make_cubin("sm_70")))})
    argv = [sys.executable, "-m", "cudagate", "verify", wheel, "--arch", "7.0"]
    limited_argv = ["sh", "-c", f'ulimit -v {megabytes * 1000}; exec "$@"', "sh", *argv]
    result = subprocess.run(limited_argv, capture_output=True, text=True, timeout=120)
    assert "Traceback" not in result.stderr
    if result.returncode:
        assert (result.returncode, megabytes < 150) == (3, True)
        assert "memory" in result.stdout + result.stderr or "ulimit" in result.stderr


@pytest.mark.network
@pytest.mark.toolchain
def test_the_api_matches_the_cli(cli, tmp_path):
    wheel = make_wheel(tmp_path, {"demo/ops.so": build_library(make_fatbin(make_cubin("sm_70")))})
    result = cudagate.verify(wheel, arch="6.1;7.5")
    cli_result = cli("verify", wheel, "--arch", "6.1;7.5", "--json")
    assert (result.verdict, result.exit_code) == (cli_result.json["verdict"], cli_result.code)
    coverage = {arch.sm: level for arch, level in result.artifacts[0].coverage.items()}
    assert coverage == {"sm_61": "none", "sm_75": "compatible"}
    (inspection,) = cudagate.inspect(wheel)
    assert [binary.path for binary in inspection.artifact.binaries] == ["demo/ops.so"]
    cells = cudagate.plan(ROOT / "matrix.yaml", only="cuda92").cells
    assert [cell.id for cell in cells] == ["cuda92_cudnn76_py27", "cuda92_cudnn76_py37"]


def test_output_is_escaped_without_a_traceback_in_an_ascii_locale():
    env = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    argv = [sys.executable, "-m", "cudagate", "plan"]
    result = subprocess.run(argv, cwd=ROOT, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "CUDA 8.0 \\xd7 cuDNN 7.6" in result.stdout


def test_a_failed_write_reports_its_path_and_leaves_no_temporary_file(tmp_path):
    (tmp_path / "report").mkdir()
    with pytest.raises(IsADirectoryError) as exc_info:
        write_atomically(tmp_path / "report", "text")
    assert exc_info.value.filename == str(tmp_path / "report")
    assert [path.name for path in tmp_path.iterdir()] == ["report"]


@pytest.mark.parametrize(
    ("partial_command", "expected_completion"),
    [("doc", "doctor"), ("doctor --mach", "--machine"), ("doctor --lock uv", "uv.lock")],
)
def test_bash_completes_commands_options_and_files(
    cli, tmp_path, partial_command, expected_completion
):
    (tmp_path / "uv.lock").touch()
    script = cli("completion", "bash").out + (
        f"\nCOMP_WORDS=(cudagate {partial_command}) COMP_CWORD={len(partial_command.split())}\n"
        '_shtab_cudagate; echo "${COMPREPLY[@]}"'
    )
    result = subprocess.run(["bash"], input=script, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.split() == [expected_completion]
