import os
import pty
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest

from support.fixtures.built_project import CELL, create_project, get_built_project

pytestmark = [pytest.mark.slow, pytest.mark.toolchain, pytest.mark.network]


def run_in_pty(arguments, cwd):
    """Run cudagate with `arguments` on an 80-column pseudo-terminal and return its output."""
    master_fd, slave_fd = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    command = [sys.executable, "-m", "cudagate", *arguments]
    with subprocess.Popen(
        command, cwd=cwd, env=env, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd
    ):
        os.close(slave_fd)
        output = b""
        with open(master_fd, "rb", buffering=0) as terminal, suppress(OSError):  # EIO at the end
            while chunk := terminal.read(65536):
                output += chunk
    return output.decode()


def render_screen(output):
    """Return the lines that remain after applying the cursor moves and erasures in `output`."""
    lines, row = [""], 0
    for token in re.findall(r"\x1b\[[0-9;?]*[A-Za-z]|\n|[^\x1b\r\n]+", output):
        if token == "\n":
            row += 1
            lines += [""] * (row == len(lines))
        elif token == "\x1b[1A":
            row -= 1
        elif token == "\x1b[2K":
            lines[row] = ""
        elif not token.startswith("\x1b"):
            lines[row] += token
    return "\n".join(lines).strip().splitlines()


def test_run_output_on_a_terminal_in_a_log_and_as_json(cli, tmp_path):
    project = shutil.copytree(get_built_project(), tmp_path / "my projé")
    output = run_in_pty(["run"], project)
    screen = render_screen(output)
    assert "stage 3 of 4: test" in output
    assert len(screen) <= 24 and not [line for line in screen if "stage " in line]
    (row,) = [line.split() for line in screen if line.startswith(CELL)]
    assert row[1:] == ["sm_35..sm_75", "native", ">=450.80.02", "emulated"]
    assert screen[-1].startswith("PASSED")

    result = cli("run", "--matrix", project / "matrix.yaml", "--json")
    assert (result.code, result.json["verdict"]) == (0, "pass")
    assert (project / "release/verified.json").is_file()
    assert (
        "build is done: 1 unchanged\nverify is done: 1 pass\ntest is done: 8 passed\n" in result.err
    )
    assert "\x1b" not in result.err


def test_a_failed_build_still_reaches_the_gate_and_blocks(cli, tmp_path):
    settings = "builder: rattler-build\nbuild: {command: 'echo error: injected; exit 1'}\n"
    project = create_project(tmp_path, settings)
    result = cli("run", "--matrix", project / "matrix.yaml")
    assert result.code == 1
    assert "error: injected" in result.out
    assert "was not built" in result.out
    assert not (project / "release").exists()
