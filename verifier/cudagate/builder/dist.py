"""The dist/ directory, the input stamp of each artifact, and the outcome of each build."""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path

from cudagate.builder.job import BuildError
from cudagate.builder.toolchain.custom_toolkit import NoToolchainError
from cudagate.matrix.model import PackageSettings
from cudagate.matrix.plan import Cell
from cudagate.packages.device_code import (
    SavedPtx,
    get_saved_ptx_path,
    write_saved_ptx,
)
from cudagate.packages.metadata import PackageFormat
from cudagate.repositories.conda.solve import UnsolvableError
from cudagate.util import progress
from cudagate.util.cache import Workspace
from cudagate.util.capture_files import SAVED_PTX_DIRECTORY
from cudagate.util.errors import CudagateError, ExitCode
from cudagate.util.files import atomic_write, compute_file_sha256, get_backup_path, write_json

SCHEMA = 1
_TEMPORARY_NAME = f".{'[0-9a-f]' * 16}.part"  # glob for the temporary files of atomic writes


@dataclass(frozen=True)
class BuildStamp:
    sha256: str
    inputs: Mapping[str, str]  # input name → digest
    kept_ptx: str = ""  # sha256 of the saved PTX file
    files: Mapping[str, str] = field(default_factory=dict)  # source file → digest


class DistDirectory:
    def __init__(self, workspace: Workspace) -> None:
        self._directory = workspace.dist
        self._state_directory = workspace.state
        self._stamps_directory = workspace.state / "stamps"
        self._withdrawn_directory = workspace.state / "withdrawn"

    def find_artifacts(self, cell: Cell, format: PackageFormat) -> list[Path]:
        if format is PackageFormat.CONDA:
            return [path for path in self._list_files() if path.name == cell.conda_filename]
        return [path for path in self._list_files() if cell.matches_wheel_name(path.name)]

    def read_stamp(self, artifact: Path, *, with_ptx: bool = True) -> BuildStamp | None:
        """Return the stamp of `artifact`, or None if it is missing, corrupt or stale.

        `with_ptx` also verifies the saved PTX file, which a copy of the artifact does not have.
        """
        try:
            document = json.loads((self._stamps_directory / f"{artifact.name}.json").read_bytes())
            stamp = BuildStamp(
                document["sha256"],
                dict(document["inputs"]),
                document.get("kept_ptx", ""),
                dict(document.get("files", {})),
            )
            if (
                with_ptx
                and stamp.kept_ptx
                and stamp.kept_ptx != compute_file_sha256(get_saved_ptx_path(artifact))
            ):
                return None
            return (
                stamp
                if document["schema"] == SCHEMA and stamp.sha256 == compute_file_sha256(artifact)
                else None
            )
        except OSError, ValueError, KeyError, TypeError:
            return None

    def add_artifact(
        self,
        artifact: Path,
        inputs: Mapping[str, str],
        saved_ptx: SavedPtx | None = None,
        files: Mapping[str, str] | None = None,
    ) -> tuple[Path, BuildStamp]:
        """Copy `artifact` into dist/, and return its new path and its stamp.

        The stamp and the saved PTX are written first, so the artifact never exists without them.
        """
        target = self._directory / artifact.name
        if saved_ptx:
            write_saved_ptx(saved_ptx, get_saved_ptx_path(target))
        stamp = BuildStamp(
            compute_file_sha256(artifact),
            inputs,
            compute_file_sha256(get_saved_ptx_path(target)) if saved_ptx else "",
            files or {},
        )
        write_json(
            self._stamps_directory / f"{artifact.name}.json", {"schema": SCHEMA, **asdict(stamp)}
        )
        staging_path = self._stamps_directory / artifact.name
        try:
            _copy_atomically(artifact, staging_path)
            _move_file(staging_path, target)
        finally:
            staging_path.unlink(missing_ok=True)
        return target, stamp

    def withdraw_artifact(self, artifact: Path, reason: str) -> None:
        """Move `artifact` out of dist/. It is not deleted, because it may be the only copy."""
        target = self._withdrawn_directory / artifact.name
        if artifact.is_file() and not self.read_stamp(artifact, with_ptx=False):
            # The next withdrawal of this name overwrites `target`, and no build can recreate this.
            target = get_backup_path(artifact, self._state_directory)
            reason = reason or "the artifact was not built in this directory"
        _move_file(artifact, target)
        if get_saved_ptx_path(artifact).exists():
            _move_file(get_saved_ptx_path(artifact), get_saved_ptx_path(target))
        if reason:
            progress.log(f"moved {artifact.name} to {target.parent}: {reason}")

    def withdraw_unplanned(
        self, package: PackageSettings, planned_artifacts: Iterable[Path]
    ) -> None:
        """Withdraw only the cudagate builds of `package` that are not in `planned_artifacts`."""
        name_pattern = re.sub(r"[-_.]+", "[-_.]", package.name)
        filename_pattern = re.compile(
            rf"{name_pattern}(-[^-]+-cuda\d+_\w+_h[0-9a-f]{{7}}_\d+\.conda|(_cu\d\w*-|-[^-]+\+cu\d).*\.whl)"
        )
        for path in sorted(set(self._list_files()) - set(planned_artifacts)):
            if filename_pattern.fullmatch(path.name):
                self.withdraw_artifact(path, "the artifact is no longer in the matrix")

    def remove_temporary_files(self) -> None:
        for directory in (
            self._directory,
            self._directory / SAVED_PTX_DIRECTORY,
            self._stamps_directory,
            self._withdrawn_directory,
        ):
            for temporary_path in directory.glob(_TEMPORARY_NAME):
                temporary_path.unlink()

    def _list_files(self) -> list[Path]:
        return sorted(self._directory.iterdir()) if self._directory.is_dir() else []


def _move_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _copy_atomically(source, target)
        source.unlink()


def _copy_atomically(source: Path, target: Path) -> None:
    try:
        with atomic_write(target) as temporary_path:
            shutil.copyfile(source, temporary_path)
    except OSError as error:  # shutil names the source even when the target's disk is full
        raise OSError(error.errno, error.strerror, str(target.parent)) from None


class BuildStatus(StrEnum):
    BUILT = "built"
    UNCHANGED = "unchanged"
    REUSED = "reused"
    NOT_BUILT = "not built"
    FAILED = "failed"


@dataclass(frozen=True, kw_only=True)
class BuildOutcome:
    cell: Cell
    format: PackageFormat
    status: BuildStatus
    file: Path | None = None
    sha256: str | None = None
    changed: tuple[str, ...] = ()  # the inputs that triggered the rebuild
    error: CudagateError | None = None
    log: Path | None = None
    seconds: float = 0.0

    @classmethod
    def from_error(
        cls, cell: Cell, format: PackageFormat, error: CudagateError, log: Path | None = None
    ) -> BuildOutcome:
        status = BuildStatus.FAILED if isinstance(error, BuildError) else BuildStatus.NOT_BUILT
        return cls(cell=cell, format=format, status=status, error=error, log=log)

    @property
    def exit_code(self) -> ExitCode:
        return get_cell_exit_code(self.cell, self.error)


def get_cell_exit_code(cell: Cell, error: CudagateError | None) -> ExitCode:
    """Return the exit code for `cell` after `error`.

    An optional cell passes if its toolchain is missing or its environment is unsolvable.
    """
    if not error or (cell.optional and isinstance(error, NoToolchainError | UnsolvableError)):
        return ExitCode.PASSED
    return error.exit_code


def combine_exit_codes(codes: Iterable[ExitCode]) -> ExitCode:
    return min((code for code in codes if code), default=ExitCode.PASSED)
