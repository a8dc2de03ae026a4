import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_pytest_collects_every_test_file():
    """pytest silently skips directories with certain names, such as `build` and `dist`."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--collect-only",
        "--quiet",
        "--assert=plain",
        "-p",
        "no:cacheprovider",
    ]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    collected_files = {line.partition("::")[0] for line in output.splitlines() if "::" in line}
    existing_files = {str(file.relative_to(ROOT)) for file in (ROOT / "tests").rglob("test_*.py")}
    assert collected_files == existing_files
