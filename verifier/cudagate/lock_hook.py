"""Runs `doctor --lock` on each file that pre-commit or the check-lock action passes."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cudagate.cli import main as run_cli
from cudagate.cli import run_with_error_reporting
from cudagate.commands import doctor
from cudagate.commands.common.options import get_output_format, remove_junit_report
from cudagate.util.errors import CudagateError, ExitCode
from cudagate.util.files import write_atomically
lazy from cudagate.commands.doctor.fleet_report import merge_junit_reports


def main(argv: Sequence[str]) -> int:
    """Run with `argv`: doctor's options, then the files. Return 1 if any file is blocked."""
    parser = argparse.ArgumentParser(prog="cudagate doctor --lock")
    doctor.add_arguments(parser)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("files", nargs="+", metavar="FILE")
    try:
        args = parser.parse_args(argv)
        get_output_format(args)
    except CudagateError as error:
        parser.error(str(error))
    files = args.files
    if list(argv[-len(files) :]) != files:
        parser.error("pass the options before the files")
    options = [argument for argument in argv[: -len(files)] if argument != "--"]
    return run_with_error_reporting(lambda: _check_lock_files(files, options, args.junit), options)


def _check_lock_files(files: Sequence[str], options: Sequence[str], junit_path: Path | None) -> int:
    if junit_path:
        remove_junit_report(junit_path)
        exit_codes = _check_with_merged_report(files, options, junit_path)
    else:
        exit_codes = [run_cli(["doctor", *options, f"--lock={file}"]) for file in files]
    return ExitCode.BLOCKED if ExitCode.BLOCKED in exit_codes else max(exit_codes)


def _check_with_merged_report(
    files: Sequence[str], options: Sequence[str], junit_path: Path
) -> list[int]:
    exit_codes, reports = [], {}
    with tempfile.TemporaryDirectory() as directory:
        for index, file in enumerate(files):
            report_path = Path(directory, str(index))
            exit_codes.append(
                run_cli(["doctor", *options, f"--junit={report_path}", f"--lock={file}"])
            )
            reports[file] = report_path.read_text() if report_path.exists() else None
    write_atomically(junit_path, merge_junit_reports(reports))
    return exit_codes


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
