"""Read matrix.yaml into a Matrix."""

from dataclasses import replace
from pathlib import Path

from cudagate.matrix.model import Matrix
from cudagate.matrix.project_metadata import PROJECT, TAG, read_project_version, read_tag_version
from cudagate.matrix.schema.document import MatrixError, read_yaml_document
from cudagate.matrix.schema.keys import AXES, get_top_level_keys
from cudagate.matrix.schema.value_parsers import (
    Schema,
    make_object_schema,
    normalize_key_name,
    read_keys,
)
from cudagate.util.errors import UsageError


def load_matrix(file: Path) -> Matrix:
    """Read a matrix file. Raise UsageError, with the file and line, if it is invalid."""
    root = read_yaml_document(file)
    entries = {normalize_key_name(key): (key, value) for key, value in root.get_entries()}
    # The extra axes come first, since `include` and `exclude` take their names as keys.
    axes = AXES.read(entries["axes"][1]) if "axes" in entries else {}
    for name, axis_values in axes.items():
        if not axis_values:
            raise entries["axes"][1].make_error(
                f"the axis `{name}` is empty", "list at least one value"
            )
    values = read_keys(root, get_top_level_keys(axes))
    if values.get("formats") == ():
        raise entries["formats"][0].make_error("`formats` is empty", "list conda, wheel or both")
    if values.get("platforms") == ():
        raise entries["platforms"][0].make_error(
            "`platforms` is empty", "list at least one platform, such as linux-64"
        )
    lines = {name: key.line for name, (key, _) in entries.items()}
    return _resolve_package_version(Matrix(file=file, lines=lines, **values))


def _resolve_package_version(matrix: Matrix) -> Matrix:
    keyword = matrix.package.version
    if not (read_version := {PROJECT: read_project_version, TAG: read_tag_version}.get(keyword)):
        return matrix
    try:
        return replace(matrix, package=replace(matrix.package, version=read_version(matrix.source)))
    except UsageError as error:
        cause = f"`package.version` is `{keyword}`, but {error.cause}"
        raise MatrixError(matrix.file, matrix.lines["package"], cause, error.fix) from None


def build_matrix_schema() -> Schema:
    """Return the JSON schema of matrix.yaml, for use by editors."""
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "cudagate matrix.yaml",
        **make_object_schema(get_top_level_keys()),
    }
