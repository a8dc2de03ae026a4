"""`cudagate publish`: uploads a gated release, and reports each upload."""

import argparse
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from cudagate.output.terminal import print_json
from cudagate.packages.metadata import PublishService
from cudagate.release.publish.upload import FileState, Publication, publish_release
from cudagate.util.errors import ExitCode
from cudagate.util.text import escape_control_characters

_FIXES = {
    FileState.DIFFERENT: "a service has a different file under a gated name; increase "
    "`package.version`, or for a service other than PyPI `package.build_number`, then build, test "
    "and gate again",
    FileState.MISSING: "run `cudagate publish` to upload what is missing",
    FileState.UNCONFIRMED: "an upload is not listed yet; run `cudagate publish --check` later",
}
_VERDICTS = {
    ExitCode.PASSED: "PUBLISHED",
    ExitCode.BLOCKED: "BLOCKED",
    ExitCode.UNCHECKED: "NOT CONFIRMED",
}


def format_publication(publication: Publication) -> Iterator[str]:
    for destination, files in groupby(publication.files, lambda file: file.destination):
        yield str(destination)
        yield from (f"  {file.state:<11}  {file.entry.file}" for file in files)
    states = {file.state for file in publication.files}
    if fix := next((fix for state, fix in _FIXES.items() if state in states), None):
        yield f"fix: {fix}"
    confirmation = "" if fix else "; each file was downloaded again, and has the gated sha256"
    yield f"{_VERDICTS[publication.exit_code]}: {publication.release}{confirmation}"


def publication_to_json(publication: Publication) -> dict[str, object]:
    files = [
        {
            "service": file.destination.service,
            "url": file.destination.url,
            "file": file.entry.file,
            "state": file.state,
            "sha256": file.entry.sha256,
            "served_sha256": file.served_sha256,
        }
        for file in publication.files
    ]
    return {"schema": 1, "published": publication.exit_code is ExitCode.PASSED, "files": files}


_DEFAULT_WAIT_SECONDS = 900  # PyPI and anaconda.org cache index pages for minutes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--release",
        type=Path,
        default=Path("release"),
        metavar="DIRECTORY",
        help="where the release is (default: ./release)",
    )
    parser.add_argument(
        "--to",
        action="append",
        default=[],
        choices=[service.value for service in PublishService],
        help="only this service; may be repeated",
    )
    parser.add_argument(
        "--check", action="store_true", help="upload nothing; exit 1 if a file is missing"
    )
    parser.add_argument(
        "--wait",
        type=int,
        metavar="SECONDS",
        help=(
            f"how long a service may take to list a file (default: {_DEFAULT_WAIT_SECONDS}; 0 "
            f"with --check)"
        ),
    )


def run(args: argparse.Namespace) -> int:
    default_timeout = 0 if args.check else _DEFAULT_WAIT_SECONDS
    timeout = default_timeout if args.wait is None else args.wait
    publication = publish_release(args.release, services=args.to, check=args.check, wait=timeout)
    if args.json:
        print_json(publication_to_json(publication))
    else:
        print(escape_control_characters("\n".join(format_publication(publication))))
    return publication.exit_code
