import compileall
import contextlib
import io
import json
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

import cudagate
from cudagate.cli import main
from support.fixtures import markers

# readline sets COLUMNS for xdist's workers, which changes the report width.
os.environ.pop("COLUMNS", None)
# A background job starts with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # An editable install has no bytecode. With PYTHONDONTWRITEBYTECODE, each subprocess
    # would compile the package again.
    if not hasattr(config, "workerinput"):  # xdist's controller runs before its workers
        compileall.compile_dir(Path(cudagate.__file__).parent, quiet=2)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    markers.running_test = item


@dataclass
class CliResult:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(scope="session")
def cli():
    """Run a cudagate command in this process."""

    def run_cli(*argv):
        stdout, stderr = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            exit_code = main([str(argument) for argument in argv])
        return CliResult(exit_code, stdout.getvalue(), stderr.getvalue())

    return run_cli
