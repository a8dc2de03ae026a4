"""Generate the JSON schemas of cudagate's stored files from the classes that parse them."""

from typing import Any

from cudagate.builder import lock
from cudagate.commands.test.report import VERDICTS
from cudagate.matrix.loader import build_matrix_schema
from cudagate.matrix.schema.value_parsers import Schema
from cudagate.packages import metadata
from cudagate.release import ledger
from cudagate.release.ledger import Ledger
from cudagate.testing import results
from cudagate.testing.results import JobResult
from cudagate.testing.targets import UntestedItem
from cudagate.util.serialization import build_json_schema


def build_schemas() -> dict[str, Schema]:
    """Return the schemas by file stem."""
    return {
        "matrix": build_matrix_schema(),
        "lock": _build_file_schema("lock file (matrix.lock)", lock.LockFile, lock.SCHEMA),
        "manifest": _build_manifest_schema(),
        "results": _build_results_schema(),
        "verified": _build_file_schema("ledger (verified.json)", Ledger, ledger.SCHEMA),
    }


def _build_file_schema(title: str, model_type: object, version: int) -> dict[str, Any]:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"cudagate {title}",
        **_build_object_schema(schema={"const": version}),
        **build_json_schema(model_type),
    }


def _build_manifest_schema() -> Schema:
    schema = _build_file_schema("manifest", metadata.Manifest, metadata.SCHEMA)
    record = schema["$defs"]["Manifest"]
    properties = record["properties"]
    properties |= {"min_driver": properties.pop("min_drivers"), "archs": properties["cubins"]}
    record["required"].remove("min_drivers")
    record["required"] += metadata.REQUIRED_KEYS
    return schema


def _build_results_schema() -> Schema:
    """Build the schema of result files (`JobResult` plus `ResultTotals`) and of `test --json`."""
    model_types = tuple[JobResult, results.ResultTotals, UntestedItem]
    schema = _build_file_schema("test results", model_types, results.SCHEMA)
    result_schema, totals_schema, untested_schema = schema["prefixItems"]
    schema["$defs"]["JobResult"]["required"] += results.REQUIRED_KEYS
    origin_schema = _build_object_schema(
        reused={"type": "boolean"}, path={"type": ["string", "null"]}
    )
    result_array = {
        "type": "array",
        "items": {"allOf": [result_schema, totals_schema, origin_schema]},
    }
    output_schema = _build_object_schema(
        verdict={"enum": list(VERDICTS.values())},
        results=result_array,
        earlier_failures=result_array,
        untested={"type": "array", "items": untested_schema},
    )
    return {
        **{key: schema[key] for key in ("$schema", "title", "properties", "required", "$defs")},
        "oneOf": [
            {
                "title": "A file in results/",
                "allOf": [result_schema, totals_schema],
                "required": ["log"],
            },
            {"title": "The output of cudagate test --json", **output_schema},
        ],
    }


def _build_object_schema(**properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}
