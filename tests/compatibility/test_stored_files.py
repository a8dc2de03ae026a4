"""Files that earlier releases wrote must open with every key. Never edit those in released/.

Commit 7ad26b4 wrote the files at the top of released/. The serializers of commit 95e7a92 wrote
released/95e7a92/, with sample values for the keys that were added in between. Its facts/ is the
output of that commit's `audit --write-facts` for the packages that channel/ and index/ list.
"""

import copy
import json
from compression import zstd
from dataclasses import fields, is_dataclass
from importlib import resources
from pathlib import Path

import jsonschema
import pytest
import yaml

import cudagate
from cudagate.builder.lock import Lock, SolveRequest
from cudagate.packages.metadata import parse_manifest
from cudagate.release.ledger import read_ledger, serialize_ledger
from cudagate.repositories import analysis_cache
from cudagate.testing.results import load_results, save_result

RELEASES = {
    "7ad26b4": Path(__file__).parent / "released",
    "95e7a92": Path(__file__).parent / "released/95e7a92",
}
FACTS_RELEASE = RELEASES["95e7a92"]
MATRIX_LINE_NUMBER = 1234

for_each_release = pytest.mark.parametrize("directory", RELEASES.values(), ids=RELEASES)


def read_json(path):
    return json.loads(path.read_bytes())


def iterate_leaves(node, path=()):
    """Yield (key path, value) for each scalar under dictionaries, sequences and dataclasses."""
    if is_dataclass(node):
        node = {field.name: getattr(node, field.name) for field in fields(node)}
    if isinstance(node, dict | list | tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from iterate_leaves(child, (*path, key))
    else:
        yield path, node


def find_lost_values(stored_document, rewritten_document):
    """Return the leaves of `stored_document` that `rewritten_document` omits or changes."""
    return set(iterate_leaves(stored_document)) - set(iterate_leaves(rewritten_document))


def load_plan_values(document):
    """Return all values in the plan of `document`, or None if `document` is rejected."""
    # A plan records the line of each key. A single, known line number can be filtered out.
    Path("matrix.yaml").write_text("\n" * (MATRIX_LINE_NUMBER - 1) + json.dumps(document))
    try:
        plan = cudagate.plan("matrix.yaml")
    except cudagate.CudagateError:
        return None
    return [value for _, value in iterate_leaves(plan) if value != MATRIX_LINE_NUMBER]


def remove_key(document, path):
    result = parent = copy.deepcopy(document)
    for key in path[:-1]:
        parent = parent[key]
    del parent[path[-1]]
    return result


@pytest.mark.parametrize(
    ("release", "keys_with_default_values"),
    [("7ad26b4", ["package.source", "package.needs_python"]), ("95e7a92", [])],
)
def test_every_matrix_key_affects_the_plan(release, keys_with_default_values):
    document = yaml.load((RELEASES[release] / "matrix.yaml").read_text(), yaml.BaseLoader)
    expected_values = load_plan_values(document)
    assert expected_values

    ignored_keys = [
        ".".join(map(str, path))
        for path, _ in iterate_leaves(document)
        if load_plan_values(remove_key(document, path)) == expected_values
    ]

    assert ignored_keys == keys_with_default_values


@pytest.mark.parametrize(
    ("release", "expected_build_strings"),
    [
        (
            "7ad26b4",
            [
                "cuda80_cudnn72_flavoursmall_py37_hddc6ce6_2",
                "cuda80_cudnn72_flavoursmall_py310_hddc6ce6_2",
                "cuda102_cudnn76_flavoursmall_py37_hdd6aa24_2",
                "cuda102_cudnn76_flavoursmall_py310_hdd6aa24_2",
                "cuda129_cudnn920_flavoursmall_py310_hba829b1_2",
                "cuda118_cudnn89_flavoursmall_py310_h294435f_2",
            ],
        ),
        (
            "95e7a92",
            [
                "cuda80_cudnn71_py37_h857de98_0",
                "cuda129_cudnn910_py312_h5713f08_0",
                "cuda129_cudnn910_py313t_h5713f08_0",
                "cuda129_cudnn910_py312_aarch64_h5713f08_0",
                "cuda129_cudnn910_py313t_aarch64_h5713f08_0",
                "cuda128_cudnn910_py312_aarch64_h196c8d3_0",
            ],
        ),
    ],
)
def test_a_stored_matrix_produces_the_same_build_strings(cli, release, expected_build_strings):
    run = cli("plan", "--matrix", RELEASES[release] / "matrix.yaml", "--json")
    assert [cell["build_string"] for cell in run.json["cells"]] == expected_build_strings


@for_each_release
def test_the_lock_is_found_by_its_specs_and_preserves_every_value(directory, tmp_path):
    stored_document = read_json(directory / "matrix.lock")
    (environment,) = stored_document["environments"].values()
    lock = Lock.from_file((directory / "matrix.lock").copy_into(tmp_path))

    packages = lock.get_packages(SolveRequest(tuple(environment["specs"]), ()), ())
    (tmp_path / "matrix.lock").unlink()
    lock.write_file()

    assert [f"{package.channel}/{package.filename}" for package in packages] == (
        environment["packages"]
    )
    assert find_lost_values(stored_document, read_json(tmp_path / "matrix.lock")) == set()


@for_each_release
def test_the_manifest_preserves_every_value(directory):
    path = directory / "manifest.json"
    assert find_lost_values(read_json(path), parse_manifest(path.read_bytes()).to_json()) == set()


@pytest.mark.parametrize(
    ("release", "expected_evidence"),
    [
        ("7ad26b4", {"sm_61 emulated": "static", "sm_61 box": "none", "sm_61 cluster": "none"}),
        ("95e7a92", {"sm_70 emulated": "static", "sm_75 emulated": "static"}),
    ],
)
def test_the_results_preserve_every_value(release, expected_evidence, tmp_path):
    """`evidence` is derived: a pass is `static` unless it records its own code and checks."""
    directory, actual_evidence = RELEASES[release], {}
    loaded_results = load_results(directory / "results")

    assert sorted(loaded_results.files) == sorted((directory / "results").iterdir())
    for path, result in loaded_results.files.items():
        document = read_json(save_result(tmp_path, result))
        assert find_lost_values(remove_key(read_json(path), ["evidence"]), document) == set()
        actual_evidence[f"{document['arch']} {document['runner']}"] = document["evidence"]
    assert actual_evidence == expected_evidence


@for_each_release
def test_the_ledger_preserves_every_value(directory):
    rewritten_document = serialize_ledger(read_ledger(directory))
    assert find_lost_values(read_json(directory / "verified.json"), rewritten_document) == set()


def decode_analysis(data):
    """Return the package analysis in an entry, independent of how its lists are encoded."""
    text = zstd.decompress(data)
    shared_lists = json.loads(text)["lists"]

    def normalize_object(node):
        if "\0" in node:  # a reference to a shared list
            return shared_lists[node["\0"]]
        # Sets are stored as lists in arbitrary order.
        return {
            key: sorted(value) if is_string_list(value) else value for key, value in node.items()
        }

    return json.loads(text, object_hook=normalize_object)["facts"]


def is_string_list(value):
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


@pytest.mark.parametrize(
    "path", sorted((FACTS_RELEASE / "facts").iterdir()), ids=lambda path: path.name[:8]
)
def test_published_analyses_preserve_every_value(path):
    data = path.read_bytes()

    analysis = analysis_cache.deserialize_analysis(data, path.name.removesuffix(".json.zst"))

    assert analysis is not None, "the entry is rejected: its format number or schema digest differs"
    lost_values = find_lost_values(
        decode_analysis(data), decode_analysis(analysis_cache.serialize_analysis(analysis))
    )
    # That release marked these kernels as unreachable, although Python looks them up by name.
    corrected_names = {"affine_channel_gradient", "spatial_narrow_as_gradient"}
    assert {(keys[-2], value) for keys, value in lost_values} == {
        ("unregistered", name) for name in corrected_names if analysis.inventory.name == "gate-ops"
    }


@pytest.mark.parametrize(
    ("source", "package", "arch", "expected_checks"),
    [
        ("channel", "gate-ops", "sm_75", set()),
        ("channel", "gate-ops", "sm_30", {"arch-coverage"}),
        ("index", "ops", "sm_75", {"fatbin-integrity"}),
    ],
)
def test_published_analyses_replace_the_download(
    cli, empty_cache, source, package, arch, expected_checks
):
    """The stored channel and index list the packages, but do not contain them."""
    kind = "conda" if source == "channel" else "pip"

    run = cli(
        *("audit", (FACTS_RELEASE / source).as_uri(), package, "--kind", kind, "--arch", arch),
        *("--facts", FACTS_RELEASE / "facts", "--no-patches", "--json"),
    )

    assert run.code == (1 if expected_checks else 0), run.out
    (build,) = run.json["packages"][0]["builds"]
    assert build["facts_from"] == (FACTS_RELEASE / "facts").as_uri()
    assert expected_checks <= {finding["check"] for finding in build["findings"]}


@for_each_release
@pytest.mark.parametrize(
    ("schema_name", "pattern"),
    [
        ("lock", "matrix.lock"),
        ("manifest", "manifest.json"),
        ("results", "results/*"),
        ("verified", "verified.json"),
    ],
)
def test_a_stored_file_follows_the_current_schema(directory, schema_name, pattern):
    schema = read_json(resources.files("cudagate") / f"schemas/{schema_name}.schema.json")
    validator = jsonschema.Draft202012Validator(schema)
    documents = [read_json(path) for path in directory.glob(pattern)]

    assert documents
    assert [error for document in documents for error in validator.iter_errors(document)] == []
    assert not validator.is_valid({"schema": 2})
