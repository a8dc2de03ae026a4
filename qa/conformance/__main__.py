"""Pack the kit that records a GPU, or compare the emulator with such a recording."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from qa.conformance.comparison import compare_section, get_section_path
from qa.conformance.kit import pack_kit, replay_recording
from support.conformance_kit.main import SECTIONS

# compute-sanitizer needs a GPU, so that section is reference data only.
_COMPARED_SECTIONS = [section for section in SECTIONS if section != "sanitizer"]


def compare_recording(directory: Path, sections: list[str], job_count: int) -> int:
    difference_count = 0
    with tempfile.TemporaryDirectory(prefix="conformance-") as temporary_name:
        output_directory = Path(temporary_name)
        for section in sections:
            diagnostics = replay_recording(directory, output_directory, [section], job_count)
            if not get_section_path(output_directory, section).exists():
                print(f"The emulator did not record {section}:\n{diagnostics}", file=sys.stderr)
                return 3
            comparison = compare_section(directory, output_directory, section)
            summary = f"{section}: {comparison.format_summary()}"
            print(summary, *comparison.differences, sep="\n  ", flush=True)
            difference_count += len(comparison.differences)
    return 1 if difference_count else 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="nox -s conformance --", description=__doc__)
    parser.set_defaults(command="pack", directory=Path("conformance-kit"))
    commands = parser.add_subparsers(dest="command")
    pack = commands.add_parser("pack", help="write the kit (the default command)")
    pack.add_argument("directory", type=Path, nargs="?", default=Path("conformance-kit"))
    compare = commands.add_parser("compare", help="exit with 1 if the emulator differs")
    compare.add_argument("directory", type=Path, help="a recording")
    compare.add_argument("--sections", nargs="+", choices=_COMPARED_SECTIONS)
    compare.add_argument("--jobs", type=int, default=os.process_cpu_count(), metavar="N")
    args = parser.parse_args()

    if args.command == "compare":
        recorded = [x for x in _COMPARED_SECTIONS if get_section_path(args.directory, x).exists()]
        if missing := sorted(set(args.sections or ()) - set(recorded)):
            parser.error(f"{args.directory} has no recording of {', '.join(missing)}")
        if not recorded or not (args.directory / "machine.json").exists():
            parser.error(f"{args.directory} is not a recording")
        return compare_recording(args.directory, args.sections or recorded, args.jobs)
    if args.directory.exists():
        parser.error(f"{args.directory} exists; remove it, or name a new directory")
    pack_kit(args.directory)
    print(f"Copy {args.directory} to the GPU machine, and run:")
    print(f"  python3 {args.directory.name}/run.py recording")
    return 0


if __name__ == "__main__":
    sys.exit(main())
