import json
from importlib import resources

import jsonschema
import pytest

from cudagate.release.ledger import parse_ledger, serialize_ledger
from cudagate.util.errors import CannotCheckError

SCHEMA = json.loads((resources.files("cudagate") / "schemas/verified.schema.json").read_text())


@pytest.fixture
def ledger_document(project, run_gate):
    """A ledger that contains every record type."""
    project.update_matrix(
        formats=["conda", "wheel"],
        optional=[{"python": "3.8", "reason": "no toolkit"}],
        waivers=[{"check": "kernel-coverage", "reason": "unused"}],
    )
    project.build_and_test().add_tested_artifact(stale=True)
    assert run_gate().code == 0
    return json.loads((project.release / "verified.json").read_text())


def parse_document(document):
    return parse_ledger(json.dumps(document).encode(), "the ledger")


@pytest.mark.network
@pytest.mark.toolchain
def test_the_ledger_matches_its_schema_and_round_trips(ledger_document):
    jsonschema.validate(ledger_document, SCHEMA)
    assert (
        json.loads(json.dumps(serialize_ledger(parse_document(ledger_document)))) == ledger_document
    )


@pytest.mark.network
@pytest.mark.toolchain
def test_the_schema_lists_every_key(ledger_document):
    release = ledger_document["releases"][0]
    entry = release["artifacts"][0]
    records = {"Release": release, "ReleasedFile": entry}
    records |= {"ArchRecord": entry["archs"]["sm_35"], "Waiver": entry["waivers"][0]}
    for name, record in records.items():
        assert set(record) == set(SCHEMA["$defs"][name]["properties"])


def test_a_newer_schema_is_rejected_with_its_version():
    with pytest.raises(CannotCheckError, match="has schema 2"):
        parse_document({"schema": 2})


@pytest.mark.parametrize(
    "data", [b"", b"\xff\xfe{", b"[]", b"<html>", b'{"schema": 1}', b"[" * 9999]
)
def test_a_file_that_is_not_a_ledger_is_rejected(data):
    with pytest.raises(CannotCheckError, match="the ledger is not a valid ledger"):
        parse_ledger(data, "the ledger")


@pytest.mark.network
@pytest.mark.toolchain
def test_an_invalid_value_in_any_field_is_rejected(ledger_document):
    release = ledger_document["releases"][0]
    entry = release["artifacts"][0]
    invalid_values = {
        "path": "../../x.conda",
        "build": "$(reboot)",
        "sha256": "00",
        "format": "rpm",
    }
    changes = [(entry, key, value) for key, value in invalid_values.items()]
    changes.append((entry, "name", "ops\n"))
    changes += [
        (record, key, 1.5) for record in (release, entry, entry["archs"]["sm_35"]) for key in record
    ]
    for record, key, value in changes:
        original_value, record[key] = record[key], value
        with pytest.raises(CannotCheckError):
            parse_document(ledger_document)
        record[key] = original_value


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("key", ["published", "partial", "artifacts"])
def test_a_release_with_a_missing_key_is_rejected(ledger_document, key):
    del ledger_document["releases"][0][key]
    with pytest.raises(CannotCheckError, match=rf"(?s)`{key}` - at `\$.releases\[0\]`.*restore"):
        parse_document(ledger_document)
