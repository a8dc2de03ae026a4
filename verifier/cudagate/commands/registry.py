"""The table of commands, and the argument parser that imports only the requested ones."""

import argparse
import importlib
from collections.abc import Sequence

from cudagate.util.version import __version__

# Each is a module of `cudagate.commands` with `add_arguments(parser)` and `run(args) -> int`.
COMMANDS = {
    "inspect": "show the device code and dependencies of artifacts",
    "verify": "check artifacts against the GPUs, CUDA and cuDNN that they declare",
    "diff": "show the regressions and additions of a new build",
    "init": "write a matrix.yaml and a release workflow for a project",
    "plan": "list the cells of a matrix, and how each covers each arch",
    "render": "write a recipe for each cell",
    "lock": "solve the build environments into a lock file",
    "build": "build the cells into dist/",
    "capture": "run your own build, and save the PTX and test twins that the emulator needs",
    "test": "install each artifact and run its tests on matching runners",
    "emulate": "run any command with its CUDA kernels on the CPU, and check them",
    "gate": "decide the release, and on a pass write release/",
    "run": "plan, build, verify, test and gate in one command",
    "publish": "upload a gated release to PyPI, anaconda.org or GitHub Releases",
    "audit": "verify what a channel or index has already published",
    "pin": "print the newest verified build for a GPU and driver",
    "doctor": "check whether an environment or a lock file will run on your GPUs",
    "cache": "show the size of the cache, or clear it",
    "completion": "print a script with which your shell completes commands and options",
}

EXIT_CODES = "exit codes: 0 passed, 1 blocked, 2 invalid usage or matrix file, 3 could not check"


def build_parser(loaded_commands: Sequence[str]) -> argparse.ArgumentParser:
    """Build the parser with options for `loaded_commands` only, since importing all is slow."""
    parser = argparse.ArgumentParser(
        prog="cudagate",
        description="Build, verify, test and gate CUDA packages.",
        epilog=EXIT_CODES,
    )
    parser.add_argument("--version", action="version", version=f"cudagate {__version__}")
    commands = parser.add_subparsers(dest="command_name", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", epilog=EXIT_CODES
        )
        if name in loaded_commands:
            module = importlib.import_module(f"cudagate.commands.{name}")
            module.add_arguments(command)
            if name not in ("capture", "emulate"):  # its stdout belongs to the command that it runs
                command.add_argument(
                    "--json", action="store_true", help="print only JSON on stdout"
                )
            command.set_defaults(run=module.run)
    return parser
