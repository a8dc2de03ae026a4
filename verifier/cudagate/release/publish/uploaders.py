"""The uploaders for anaconda.org, GitHub Releases and PyPI."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from packaging.version import Version

from cudagate.release.ledger import LEDGER_FILE, Destination, ReleasedFile, read_ledger
from cudagate.release.publish.destinations import iter_destination_sources
from cudagate.repositories.package_reader import download_verified
from cudagate.util import progress
from cudagate.util.cache import create_scratch_directory
from cudagate.util.errors import BlockedError, CannotCheckError
from cudagate.util.files import compute_file_sha256
from cudagate.util.text import format_list

_STDERR_DESCRIPTOR = 2


class Uploader(ABC):
    program: ClassVar[str]
    install_hint: ClassVar[str]

    def __init__(self, destination: Destination) -> None:
        self.destination = destination

    @abstractmethod
    def upload_files(self, files: Sequence[Path], ledger_file: Path) -> None:
        """Upload `files`, and `ledger_file` too if the service can store it."""

    def fetch_served_hashes(self, entries: Sequence[ReleasedFile]) -> dict[str, str]:
        """Download those of `entries` that the service has, and return their sha256 by path."""
        hashes = {}
        for entry in entries:
            for source in iter_destination_sources(self.destination, entry):
                for build in source.list_builds(entry.name):
                    if build.file == entry.file and entry.path.startswith(build.subdir):
                        unhashed_build = replace(build, sha256=None, md5=None)  # hash the content
                        with download_verified(source, unhashed_build) as (_, actual_sha256):
                            hashes[entry.path] = actual_sha256
        return hashes

    def find_executable(self) -> str:
        """Return the path of `program`, searching PATH and then the interpreter's directory."""
        search_path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
        if not (executable := shutil.which(self.program, path=search_path)):
            raise CannotCheckError(
                f"publishing to {self.destination} requires `{self.program}`, which is not on PATH",
                self.install_hint,
            )
        return executable

    def run_tool(self, *arguments: str | Path, env: Mapping[str, str] | None = None) -> None:
        """Run `program` with `arguments`. It inherits the terminal for password prompts."""
        status = subprocess.call(
            [self.find_executable(), *arguments],
            env={**os.environ, **(env or {})},
            stdout=_STDERR_DESCRIPTOR,
        )
        if status:
            raise CannotCheckError(
                f"{self.program} exited with status {status} on {self.destination}",
                "see the tool's output, then run `cudagate publish` again: it skips uploaded files",
            )


class AnacondaUploader(Uploader):
    program = "anaconda"
    install_hint = "run `pip install anaconda-client`"

    def upload_files(self, files: Sequence[Path], ledger_file: Path) -> None:
        if not files:
            return
        destination = self.destination
        arguments = ("upload", "--user", destination.account, "--label", destination.label)
        if not destination.upload_url:
            self.run_tool(*arguments, *files)
            return
        # The client reads the server URL only from config files, and the one in $CONDA_PREFIX has
        # priority.
        with tempfile.TemporaryDirectory() as prefix:
            config_directory = Path(prefix, "etc/anaconda-client")
            config_directory.mkdir(parents=True)
            server = {"url": destination.upload_url.rstrip("/")}
            settings = {**server, "default_site": "cudagate", "sites": {"cudagate": server}}
            (config_directory / "config.yaml").write_text(json.dumps(settings))
            self.run_tool(*arguments, *files, env={"CONDA_PREFIX": prefix})


class GitHubUploader(Uploader):
    program = "gh"
    install_hint = "install GitHub's command line tool"

    def upload_files(self, files: Sequence[Path], ledger_file: Path) -> None:
        assets = self._list_asset_names()
        if assets is None:
            # Use a single call, since an immutable release accepts no files after its creation.
            version = Version(read_ledger(ledger_file.parent).releases[0].version)
            options = ["--verify-tag", "--notes", "", *["--prerelease"] * version.is_prerelease]
            self._run_release_command("create", *options, *files, ledger_file)
            return
        is_current = LEDGER_FILE in assets and self._is_remote_ledger_current(ledger_file)
        if files:
            self._run_release_command("upload", *files)
        if not is_current:
            self._run_release_command("upload", "--clobber", ledger_file)

    def fetch_served_hashes(self, entries: Sequence[ReleasedFile]) -> dict[str, str]:
        assets, hashes = self._list_asset_names() or (), {}
        for entry in (entry for entry in entries if entry.file in assets):
            with create_scratch_directory() as directory:
                self._run_release_command("download", "--pattern", entry.file, "--dir", directory)
                hashes[entry.path] = compute_file_sha256(directory / entry.file)
        return hashes

    def _is_remote_ledger_current(self, ledger_file: Path) -> bool:
        """Return whether the remote ledger equals `ledger_file`.

        Raise BlockedError if the remote ledger lists published files that `ledger_file` does not.
        """
        with create_scratch_directory() as directory:
            self._run_release_command("download", "--pattern", LEDGER_FILE, "--dir", directory)
            remote_ledger, local_ledger = read_ledger(directory), read_ledger(ledger_file.parent)
        if remote_only_paths := sorted(
            remote_ledger.published_files.keys() - local_ledger.published_files.keys()
        ):
            raise BlockedError(
                (
                    f"the ledger of {self.destination} has "
                    f"{format_list(remote_only_paths, 3)}, and "
                    f"the local ledger does not"
                ),
                "run `cudagate gate --publish` again, with that ledger as --previous",
            )
        return remote_ledger == local_ledger

    def _list_asset_names(self) -> set[str] | None:
        """Return the names of the release's assets, or None if the tag has no release."""
        arguments = [
            self.find_executable(),
            *self._build_release_arguments("view"),
            "--json",
            "assets,isDraft",
        ]
        process = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
        if process.returncode and "release not found" in process.stderr:
            return None
        if process.returncode:
            raise CannotCheckError(
                f"gh cannot read {self.destination}: {' '.join(process.stderr.split())}",
                "check the repository's name, and GH_TOKEN or `gh auth login`",
            )
        release = json.loads(process.stdout)
        if release["isDraft"]:
            progress.log(f"warning: {self.destination} is a draft, which installers cannot see")
        return {asset["name"] for asset in release["assets"]}

    def _run_release_command(self, action: str, *arguments: str | Path) -> None:
        self.run_tool(*self._build_release_arguments(action), *arguments)

    def _build_release_arguments(self, action: str) -> list[str]:
        return ["release", action, self.destination.label, "--repo", self.destination.account]


class PypiUploader(Uploader):
    program = "twine"
    install_hint = "run `pip install twine`"

    def upload_files(self, files: Sequence[Path], ledger_file: Path) -> None:
        if not files:
            return
        # Always pass both options, since twine's environment variables could select another index.
        repository_options = (
            "--repository",
            "pypi",
            "--repository-url",
            self.destination.upload_url,
        )
        self.run_tool("upload", "--disable-progress-bar", *repository_options, "--", *files)
