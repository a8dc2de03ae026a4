"""Writes a release directory: artifacts, the conda and PEP 503 indexes, and the ledger."""

import json
import os
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from email.parser import BytesHeaderParser
from html import escape
from pathlib import Path
from urllib.parse import quote

from packaging.utils import canonicalize_name

from cudagate.release.history import PreviousLedger, download_previous_file
from cudagate.release.ledger import LEDGER_FILE, Ledger, ReleasedFile, read_ledger, serialize_ledger
from cudagate.repositories.conda.local_channel import index_channel
from cudagate.util.errors import CannotCheckError
from cudagate.util.files import compute_file_sha256, write_atomically, write_json
from cudagate.util.text import format_count, format_list


def write_simple_index(directory: Path, wheels: Iterable[ReleasedFile]) -> None:
    """Write simple/ under `directory`, which already contains `wheels` at their recorded paths."""
    projects: dict[str, list[str]] = defaultdict(list)
    for wheel in sorted(wheels, key=lambda wheel: wheel.file):
        link = f"../../{quote(wheel.path)}#sha256={wheel.sha256}"
        python = _read_requires_python(directory / wheel.path)
        projects[canonicalize_name(wheel.name)].append(_format_anchor(link, wheel.file, python))
    for project, anchors in projects.items():
        _write_page(directory / "simple" / project, f"Links for {project}", anchors)
    if projects:
        anchors = [_format_anchor(f"{project}/", project) for project in sorted(projects)]
        _write_page(directory / "simple", "Simple index", anchors)


def _read_requires_python(wheel: Path) -> str:
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if name.endswith(".dist-info/METADATA") and name.count("/") == 1:
                return str(
                    BytesHeaderParser().parsebytes(archive.read(name))["Requires-Python"] or ""
                )
    return ""


def _format_anchor(link: str, text: str, requires_python: str = "") -> str:
    python_attribute = (
        f' data-requires-python="{escape(requires_python)}"' if requires_python else ""
    )
    return f'<a href="{escape(link)}"{python_attribute}>{escape(text)}</a><br>'


def _write_page(directory: Path, title: str, anchors: list[str]) -> None:
    lines = [
        "<!DOCTYPE html>",
        '<html><head><meta charset="utf-8"><meta name="pypi:repository-version" content="1.0">',
        f"<title>{escape(title)}</title></head><body>",
        *anchors,
        "</body></html>\n",
    ]
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "index.html").write_text("\n".join(lines), "utf-8")


CHECKSUMS_FILE = "SHA256SUMS"


def populate_staging_directory(
    staging_directory: Path,
    ledger: Ledger,
    checked_files: Mapping[str, Path],
    release_directory: Path,
    previous_ledger: PreviousLedger | None,
) -> list[str]:
    """Populate `staging_directory`; return warnings. `checked_files` maps sha256 to a new file."""
    present_entries: list[ReleasedFile] = []
    missing_entries: list[ReleasedFile] = []
    for entry in ledger.entries:
        target = staging_directory / entry.path
        target.parent.mkdir(exist_ok=True)
        is_present = _copy_verified_file(
            checked_files.get(entry.sha256, release_directory / entry.path), target, entry.sha256
        ) or (
            previous_ledger is not None and download_previous_file(entry, previous_ledger, target)
        )
        if not is_present and entry.sha256 in checked_files:
            raise CannotCheckError(
                f"{entry.file} changed while the gate was checking it", "run the gate again"
            )
        (present_entries if is_present else missing_entries).append(entry)
    _write_conda_index(
        staging_directory, [entry for entry in present_entries if entry.format == "conda"]
    )
    write_simple_index(
        staging_directory, [entry for entry in present_entries if entry.format == "wheel"]
    )
    write_json(staging_directory / LEDGER_FILE, serialize_ledger(ledger))
    read_ledger(staging_directory)  # an unreadable ledger would block every later release
    latest_entries = [entry for release in ledger.releases[:1] for entry in release.artifacts]
    checksums = {entry.path: entry.sha256 for entry in latest_entries}
    checksums[LEDGER_FILE] = compute_file_sha256(staging_directory / LEDGER_FILE)
    write_atomically(
        staging_directory / CHECKSUMS_FILE,
        "".join(f"{checksums[name]}  {name}\n" for name in checksums),
    )
    return _format_missing_files_warning(
        [entry for entry in missing_entries if not ledger.get_destinations(entry)]
    )


def _copy_verified_file(source: Path, target: Path, sha256: str) -> bool:
    """Link or copy `source` to `target`, and return whether `target` then has `sha256`."""
    if not source.is_file():
        return False
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)
    if compute_file_sha256(target) == sha256:
        return True
    target.unlink()
    return False


def _write_conda_index(staging_directory: Path, entries: Sequence[ReleasedFile]) -> None:
    if not entries:
        return
    index_channel(staging_directory)
    shutil.rmtree(staging_directory / ".tmp", ignore_errors=True)  # left by the indexer
    sha256_by_path = {}
    for path in staging_directory.glob("*/repodata.json"):
        repodata = json.loads(path.read_bytes())
        for name, record in (repodata["packages"] | repodata["packages.conda"]).items():
            sha256_by_path[f"{path.parent.name}/{name}"] = record["sha256"]
    if unindexed_files := [
        entry.file for entry in entries if sha256_by_path.get(entry.path) != entry.sha256
    ]:
        raise CannotCheckError(
            f"the channel's index would omit {format_list(unindexed_files)}", "rebuild the package"
        )


def _format_missing_files_warning(missing_entries: Sequence[ReleasedFile]) -> list[str]:
    if not missing_entries:
        return []
    return [
        f"the ledger lists {format_count(len(missing_entries), 'file')} of earlier releases that "
        "are not in the channel, because no file has the recorded sha256: "
        f"{format_list((entry.file for entry in missing_entries), 3)}"
    ]
