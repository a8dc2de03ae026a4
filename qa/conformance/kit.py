"""Packs the conformance kit, and runs it on the emulator."""

import dataclasses
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from support import conformance_kit
from support.fixtures.instructions import get_all_cases

_RUN_SCRIPT = """import sys

from kit.main import main

if __name__ == "__main__":
    sys.exit(main())
"""


def pack_kit(directory: Path) -> None:
    """Write a directory whose run.py needs only the standard library."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(conformance_kit.__file__).parent, directory / "kit", ignore=ignore)
    cases = [dataclasses.asdict(case) for case in get_all_cases()]
    (directory / "kit/cases.json").write_text(json.dumps(cases))
    (directory / "run.py").write_text(_RUN_SCRIPT)


def replay_recording(
    reference_directory: Path, output_directory: Path, sections: Sequence[str], job_count: int
) -> str:
    """Record `sections` on an emulated GPU of the reference's architecture. Return the stderr.

    The exit status of `cudagate emulate` is ignored, since some programs are meant to fault.
    """
    machine = json.loads((reference_directory / "machine.json").read_text())
    with tempfile.TemporaryDirectory(prefix="conformance-kit-") as kit_directory:
        pack_kit(Path(kit_directory))
        command: list[str | Path] = [
            *(sys.executable, "-m", "cudagate", "emulate", f"--arch=sm_{machine['arch']}", "--"),
            *(sys.executable, Path(kit_directory) / "run.py", output_directory),
            *(f"--reference={reference_directory}", f"--jobs={job_count}", "--sections", *sections),
        ]
        return subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace").stderr
