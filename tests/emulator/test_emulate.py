"""`cudagate emulate` and `cudagate.emulate`, with programs that use kernels/ops.cu."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import cudagate
from cudagate.emulator import run as run_module
from cudagate.emulator.processes import find_live_processes, read_running_kernels
from support.fixtures.servers import wait_until
from support.fixtures.toolchain import get_cuda_target_directory, get_cuda_tools, run_gcc

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

EMULATE = (sys.executable, "-m", "cudagate", "emulate")


@pytest.fixture
def make_command(ops_library):
    def make_python_command(code):
        prologue = f"import ctypes, os, sys; ops = ctypes.CDLL({str(ops_library)!r})"
        return [sys.executable, "-S", "-c", f"{prologue}\n{code}"]

    return make_python_command


def test_the_command_runs_once_for_each_arch_and_owns_stdout(make_command, tmp_path):
    command = make_command("print(ops.fill_values(8, 8), ops.fill_values(4, 4))")
    options = "--gpu", "T4", "--arch", "sm_90", "--report", tmp_path / "report.json"
    process = subprocess.run([*EMULATE, *options, "--", *command], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, "7 3\n7 3\n")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["schema"] == 1
    assert [
        (run["arch"], run["exit_code"], run["errors"], run["unsupported"], run["kernels"])
        for run in report["runs"]
    ] == [(arch, 0, [], [], {"fill(int*)": 2}) for arch in ("sm_75", "sm_90")]


def test_an_error_has_its_kind_kernel_and_source_line_and_overrides_exit_0(make_command):
    result = cudagate.emulate(make_command("ops.fill_values(8, 9)"))
    (run,) = result.runs
    (error,) = run.errors
    assert (result.exit_code, run.exit_code, run.kernels) == (1, 0, {"fill(int*)": 1})
    assert (error.kind, error.kernel, Path(error.file).name, error.line) == (
        ("out-of-bounds", "fill(int*)", "ops.cu", 2)
    )
    assert "thread (8,0,0)" in error.message and "32-byte" in error.message


def test_a_fault_is_returned_from_the_next_synchronization_on(make_command, capfd):
    code = "errors = (ctypes.c_int * 4)(); ops.get_errors_after_fault(errors); print(*errors)"
    cudagate.emulate(make_command(code))
    assert capfd.readouterr().out == "0 0 700 700\n"


@pytest.mark.parametrize(
    ("code", "options", "exit_code", "kinds"),
    [
        ("sys.exit(ops.fill_values(8, 8))", {}, 7, set()),
        ("os.kill(os.getpid(), 9)", {}, 137, set()),
        ("ops.make_unsupported_call(); sys.exit(5)", {}, 3, set()),
        ("ops.make_unsupported_call(); ops.race()", {}, 1, {"data-race"}),
        ("sys.exit(ops.race())", {"skip_check": "data-race,misaligned"}, 0, set()),
        ("ops.fill_values(8, 8)", {"arch": "sm_70"}, 1, {"no-kernel-image"}),
        ("ops.fill_values(8, 8)", {"driver": "470"}, 1, {"no-kernel-image"}),
        ("ops.fill_values(8, 2000)", {}, 1, {"launch-resources"}),
        ("sys.exit(ops.describe_devices())", {"device_count": 3}, 32, set()),
    ],
)
def test_the_exit_code(make_command, code, options, exit_code, kinds):
    result = cudagate.emulate(make_command(code), **options)
    assert (result.exit_code, {error.kind for error in result.runs[0].errors}) == (exit_code, kinds)


def test_an_error_that_recurs_with_other_addresses_is_listed_once(make_command):
    errors = [
        cudagate.emulate(make_command(f"for _ in range({count}): ops.race()")).runs[0].errors
        for count in (1, 5)
    ]
    assert errors[0] == errors[1] != ()


def test_launches_in_forks_and_child_processes_are_counted(make_command):
    child = make_command("ops.fill_values(2, 2)")
    code = f"""
for _ in range(1000): ops.fill_values(2, 2)
if not os.fork(): os._exit(ops.fill_values(3, 3))
assert os.wait()[1] >> 8 == 2
os.execv(sys.executable, {child!r})"""
    result = cudagate.emulate(make_command(code))
    assert (result.exit_code, result.runs[0].kernels) == (0, {"fill(int*)": 1002})


def test_a_static_runtime_is_unsupported(tmp_path):
    (tmp_path / "static.c").write_text("int cudaFree(void *); int main() { cudaFree(0); }")
    libraries = "-lcudart_static", "-ldl", "-lrt", "-lpthread"
    library_directory = get_cuda_target_directory() / "lib"
    run_gcc("static.c", "-o", "static", "-L", library_directory, *libraries, cwd=tmp_path)
    result = cudagate.emulate([tmp_path / "static"])
    (reason,) = result.runs[0].unsupported
    assert result.exit_code == 3 and "-cudart=shared" in reason


def test_a_command_without_cuda_keeps_its_stdin_environment_and_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("VALUE = 'customized'")
    code = "import os, sitecustomize as s; print(input(), os.environ['NAME'], os.getcwd(), s.VALUE)"
    process = subprocess.run(
        [*EMULATE, "--", sys.executable, "-c", code, "--json"],
        input="typed",
        cwd=tmp_path,
        env=os.environ | {"NAME": "kept", "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (process.stdout, process.stderr) == (f"typed kept {tmp_path} customized\n", "")


def test_a_program_with_address_sanitizer_starts(tmp_path):
    (tmp_path / "main.c").write_text("int main(void) { return 7; }")
    rpath = f"-Wl,-rpath,{get_cuda_tools() / 'lib'}"
    run_gcc("-fsanitize=address", rpath, "main.c", "-o", "main", cwd=tmp_path)
    assert cudagate.emulate([tmp_path / "main"]).exit_code == 7


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_an_endless_kernel_and_names_it(make_command, signal_number):
    """Python defers SIGINT until the launch returns, and the shell does not forward SIGTERM."""
    code = "print(os.environ['CUDAGATE_EMULATOR_TRACE'], flush=True); ops.hang()"
    shell = ["sh", "-c", '"$@"; :', "sh"] if signal_number == signal.SIGTERM else []
    with subprocess.Popen(
        [*EMULATE, "--", *shell, *make_command(code)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        trace_path = process.stdout.readline().strip()
        wait_until(lambda: any(read_running_kernels(Path(trace_path)).values()), lambda: "", 300)
        process.send_signal(signal_number)
        assert "while it ran the kernel spin(" in process.communicate()[1]
    assert process.returncode > 128
    assert (find_live_processes(Path(trace_path)), Path(trace_path).parent.exists()) == ({}, False)


def test_an_error_of_a_background_process_is_reported(make_command):
    code = "import time\nif not os.fork(): time.sleep(0.3); ops.fill_values(8, 9)"
    assert cudagate.emulate(make_command(code)).exit_code == 1


def test_a_process_that_launches_kernels_and_outlives_the_command_is_killed(
    make_command, monkeypatch
):
    monkeypatch.setattr(run_module, "_CHILD_GRACE_SECONDS", 0.1)
    code = """
import time
reader, writer = os.pipe()
if not os.fork(): ops.fill_values(1, 1); os.write(writer, b"."); time.sleep(600)
os.read(reader, 1)"""
    result = cudagate.emulate(make_command(code))
    assert (result.exit_code, "outlived the command" in result.runs[0].unsupported[0]) == (3, True)


def test_events_that_a_child_could_not_write_give_no_pass(make_command):
    code = """
import resource, signal
if not os.fork():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    ops.fill_values(8, 9)
    os._exit(0)
os.wait()"""
    result = cudagate.emulate(make_command(code))
    assert (result.runs[0].exit_code, result.exit_code) == (0, 3)


def test_a_signal_reaches_the_command_and_no_process_remains(make_command, tmp_path):
    # PTX that no other run has cached starts a compile worker.
    ptx = f"// {tmp_path} {os.urandom(8).hex()}\n.version 7.0\n.target sm_75\n".encode()
    code = f"""
import signal, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
ops.fill_values(1, 1)
print(ctypes.CDLL(None).cuModuleLoadData(ctypes.byref(ctypes.c_void_p()), {ptx!r}), flush=True)
for _ in range(1000): time.sleep(0.02)"""
    argv = [*EMULATE, "--arch", "sm_80,sm_90", "--", *make_command(code)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"0\n"
        children = [
            pid
            for path in Path(f"/proc/{process.pid}/task").glob("*/children")
            for pid in path.read_text().split()
        ]
        process.send_signal(signal.SIGTERM)
        assert (process.wait(), process.stdout.read()) == (42, b"")
    assert len(children) >= 2
    assert not any(Path("/proc", pid).exists() for pid in children)


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        ("--", "no-such-program"),
        ("--skip-check", "data-rase", "--", "true"),
        ("--device-count", "0", "--", "true"),
        ("--gpu", "H100", "--driver", "470", "--", "true"),
        ("--report", "no-such-directory/report.json", "--", "true"),
    ],
)
def test_bad_usage_exits_with_2(cli, arguments):
    assert cli("emulate", *arguments).code == 2


def test_a_report_replaces_only_an_earlier_report(cli, tmp_path):
    report, notes = tmp_path / "report.json", tmp_path / "notes.json"
    notes.write_text('{"notes": 1}')
    codes = [
        cli("emulate", "--report", path, "--", "true").code for path in (report, report, notes)
    ]
    assert (codes, notes.read_text()) == ([0, 0, 2], '{"notes": 1}')


PYTEST_SUITE = """
import ctypes, pytest
ops = ctypes.CDLL({library!r})

def test_ignored_fault(): ops.fill_values(8, 9)
def test_after_a_fault(): assert ops.fill_values(8, 8) == 7
def test_checked_fault(): assert ops.fill_values(8, 9) == 7
def test_race(): assert ops.race() == 0
def test_same_race(): assert ops.race() == 0
def test_skip_after_fault(): ops.fill_values(8, 9); pytest.skip()
def test_last(): assert ops.fill_values(4, 4) == 3
"""


@pytest.fixture
def pytest_command(ops_library, tmp_path, monkeypatch):
    (tmp_path / "test_ops.py").write_text(PYTEST_SUITE.format(library=str(ops_library)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    # A script that sets its own PYTHONPATH must not lose the hooks.
    return ["env", "PYTHONPATH=src", sys.executable, "-m", "pytest", "-q", "-rA"]


@pytest.mark.parametrize("options", [(), ("-p", "xdist", "-n2")], ids=["serial", "xdist"])
def test_under_pytest_an_error_fails_its_own_test_only(pytest_command, options, capfd, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert cudagate.emulate([*pytest_command, *options]).exit_code == 1
    summary = [
        line.split() for line in capfd.readouterr().out.splitlines() if "test_ops.py::" in line
    ]
    assert {(line[0], line[1].partition("::")[2], *line[3:5]) for line in summary} == {
        ("FAILED", "test_ignored_fault", "Failed:", "out-of-bounds:"),
        ("PASSED", "test_after_a_fault"),
        ("FAILED", "test_checked_fault", "out-of-bounds:", "fill(int*)"),
        ("FAILED", "test_race", "Failed:", "data-race:"),
        ("FAILED", "test_same_race", "Failed:", "data-race:"),
        ("FAILED", "test_skip_after_fault", "Failed:", "out-of-bounds:"),
        ("PASSED", "test_last"),
    }


def test_pytest_stops_and_enters_pdb_at_the_first_error(pytest_command):
    argv = [*EMULATE, "--", *pytest_command, "-x", "--pdb"]
    process = subprocess.run(argv, input="p 6 * 7\nc\n", capture_output=True, text=True)
    assert process.returncode == 1
    assert "(Pdb) 42" in process.stdout and "1 failed in" in process.stdout
    assert "test_ops.py::test_ignored_fault" in process.stderr
