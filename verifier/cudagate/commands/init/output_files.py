"""Chooses the paths of the files that `init` writes, and writes them without losing any."""

from collections.abc import Mapping
from pathlib import Path

from cudagate.util.errors import UsageError
from cudagate.util.files import write_atomically
from cudagate.util.text import format_list

GITIGNORE_ADVICE = "Add dist/, results/, release, .release* and .cudagate/ to .gitignore."
SOURCE_ADVICE = (
    "For the workflows, set the repository variable CUDAGATE_SOURCE to cudagate's git URL."
)
_WORKFLOW_HEADER = b"# Written by cudagate."


def find_repository_root(matrix_file: Path) -> Path:
    roots = (parent for parent in matrix_file.parents if (parent / ".git").exists())
    return next(roots, matrix_file.parent)


def select_workflow_path(path: Path) -> Path:
    """Return `path`, or another name if the user's own workflow is there."""
    is_user_file = path.exists() and not path.read_bytes().startswith(_WORKFLOW_HEADER)
    return path.with_name(f"cudagate-{path.name}") if is_user_file else path


def write_files(files: Mapping[Path, str], *, force: bool) -> None:
    if not force and (existing_paths := [path for path in files if path.exists()]):
        raise UsageError(
            f"init would replace {format_list(existing_paths)}",
            "move the file, or pass --force to overwrite it",
        )
    for path, text in files.items():
        write_atomically(path, text)
