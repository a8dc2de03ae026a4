"""Tracing of real processes: exit handlers, signals and the processes that remain."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from cudagate.builder.capture.tracer import TracedProcess

CAPTURE = (sys.executable, "-m", "cudagate", "capture", "--")


def run_script(script, directory, handler=None, program_name="cp"):
    def select_handler(executable, argv):
        return handler if executable.name == program_name else None

    return TracedProcess(["sh", "-c", script], select_handler, cwd=directory).wait()


def wait_until(predicate):
    deadline = time.monotonic() + 60
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def read_pid(path):
    wait_until(lambda: path.exists() and path.read_text().endswith("\n"))
    return int(path.read_text())


def read_process_status(pid):
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except FileNotFoundError, ProcessLookupError:
        return {"State": "X"}
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def has_exited(pid):
    return read_process_status(pid)["State"][0] in "XZ"


def test_a_handler_runs_before_the_parent_continues_even_with_a_cleared_environment(tmp_path):
    observations = []

    def read_output(invocation, process):
        time.sleep(0.05)
        output = invocation.directory / invocation.argv[2]
        observations.append((output.read_text(), invocation.environment))

    script = "echo data > a; /bin/cp missing b; env -i NAME=value /bin/cp a 'b c'; rm 'b c'; exit 7"
    assert run_script(script, tmp_path, read_output) == 7
    assert observations == [("data\n", {"NAME": "value"})]  # none for the cp that failed


def test_a_handler_error_is_raised_after_the_command_has_finished(tmp_path):
    def fail(invocation, process):
        raise OSError(28, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        run_script("touch a; cp a b; touch finished", tmp_path, fail)
    assert (tmp_path / "finished").exists()


@pytest.mark.parametrize("exit_status", [0, 1])
def test_a_daemon_outlives_only_a_successful_command(tmp_path, exit_status):
    assert run_script(f"sleep 60 & echo $! > pid; exit {exit_status}", tmp_path) == exit_status

    pid = read_pid(tmp_path / "pid")
    assert has_exited(pid) == bool(exit_status)
    if not exit_status:
        tracer_pid = read_process_status(pid)["TracerPid"]
        os.kill(pid, signal.SIGKILL)
        assert tracer_pid == "0"


def test_job_control_stops_and_continues_a_process(tmp_path):
    script = "echo $$ > pid; kill -STOP $$; touch resumed"
    process = TracedProcess(["sh", "-c", script], lambda executable, argv: None, cwd=tmp_path)
    pid = read_pid(tmp_path / "pid")
    time.sleep(0.2)
    assert not (tmp_path / "resumed").exists()

    wait_until(lambda: process.send_signal(signal.SIGCONT) or has_exited(pid))
    assert process.wait() == 0 and (tmp_path / "resumed").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process(tmp_path, number):
    script = "setsid sleep 60 & echo $! > pid; wait"
    process = subprocess.Popen([*CAPTURE, "sh", "-c", script], cwd=tmp_path, start_new_session=True)
    pid = read_pid(tmp_path / "pid")
    time.sleep(0.1)

    process.send_signal(number)

    assert process.wait() == (-number if number == signal.SIGKILL else 128 + number)
    wait_until(lambda: has_exited(pid))


def test_a_nested_capture_is_refused_before_its_build_starts(cli, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    assert cli("capture", "--", *CAPTURE, "touch", "built").code == 3
    assert "cannot be traced" in capfd.readouterr().err and not (tmp_path / "built").exists()


@pytest.mark.parametrize(
    "arguments", [(), ("--", "/no/such/program"), ("--output-directory", __file__, "--", "true")]
)
def test_invalid_arguments_are_usage_errors(cli, arguments):
    assert cli("capture", *arguments).code == 2
