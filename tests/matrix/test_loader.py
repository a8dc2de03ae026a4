import json
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from cudagate.cuda.arch import Arch
from cudagate.matrix.loader import build_matrix_schema, load_matrix

ROOT = Path(__file__).parents[2]
ARCHS = "[sm_35, sm_37, sm_50, sm_52, sm_60, sm_61, sm_70, sm_75]"

SYNTAX_VARIANTS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "upper case": lambda text: text.upper(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "anchors": lambda text: "x-old: &old {cuda: 9.2}\n" + text.replace("{cuda: 9.2,", "{<<: *old,"),
    "one value for a list": lambda text: text.replace("exclude:\n  - ", "exclude: "),
    "a list with no brackets": lambda text: text.replace("[2.7, 3.7]", "2.7, 3.7"),
    "quotes": lambda text: text.replace("10.0", "'10.0'"),
    "an arch range": lambda text: text.replace(ARCHS, "sm_35..sm_75"),
    "torch archs": lambda text: text.replace(ARCHS, "3.5;3.7;5.0;5.2;6.0;6.1;7.0;7.5+PTX"),
    "CMake archs": lambda text: text.replace("sm_", ""),
    "named archs": lambda text: text.replace(
        ARCHS, "[Kepler, 3.7, Maxwell, Pascal, Volta, Turing]"
    ),
}


@pytest.mark.parametrize("transform", SYNTAX_VARIANTS.values(), ids=SYNTAX_VARIANTS)
def test_each_syntax_variant_produces_the_same_plan(run_plan, example_matrix, transform):
    assert (
        run_plan(transform(example_matrix), "--json").json
        == run_plan(example_matrix, "--json").json
    )


@pytest.mark.parametrize(
    ("old_text", "new_text", "line_number", "cause", "fix"),
    [
        ("  version", "\tversion", 3, "tab", "spaces"),
        ("formats:", "cuda:", 9, "duplicate key 'cuda', first defined on line 5", "remove one"),
        ("formats:", "CUDA:", 9, "duplicate key 'CUDA'", "remove one"),
        ("cudnn: [", "cudn: [", 6, "unknown key 'cudn'", "did you mean 'cudnn'"),
        ("  source", "  sorce", 4, "unknown key 'sorce' in `package`", "'source'"),
        ("{cuda: 9.2", "{cdua: 9.2", 11, "unknown key 'cdua'", "'cuda'"),
        ("10.2]", "10.3]", 5, "CUDA version 10.3", "10.0, 10.1, 10.2"),
        ("10.2]", "102]", 5, "CUDA version 102", "did you mean 10.2"),
        ("10.2]", "10]", 5, "could be 10.0, 10.1, 10.2", "10.x"),
        ("7.6]", "7.9]", 6, "cuDNN version 7.9", "such as"),
        ("3.7]", "3.1]", 7, "Python 3.1", "did you mean 3.10"),
        ("sm_75]", "\n  sm_76]", 9, "unknown arch sm_76", "sm_75"),
        ("wheel]", "wheels]", 9, "'wheels'", "did you mean 'wheel'"),
        ("[conda, wheel]", "[]", 9, "is empty", "conda"),
        ("[2.7, 3.7]", "", 7, "`python` is empty", "set a value"),
        ("python: [2.7, 3.7]\n", "", 1, "is missing the key `python`", "add `python:`"),
        ("3.7]", "3.7", 8, "not valid YAML", "brackets"),
        ("gate-ops", "$(reboot)", 2, "'$(reboot)' is not a package name", "letters"),
        ("0.1.0", "'{{ v }}'", 3, "is not a version", "1.2.0"),
        ("0.1.0", "{{ v }}", 3, "must be one value", "quotes"),
        ("ops_src", "ops\x07", 4, "control character", "remove"),
        ("{cuda: 9.2, cudnn: 7.1}", "{}", 11, "empty entry", "{cuda: 9.2}"),
        ("{cuda: 9.2, cudnn: 7.1}", "&a {<<: *a}", 11, "into itself", "another anchor"),
    ],
)
def test_a_matrix_error_reports_file_line_cause_and_fix(
    run_plan, example_matrix, old_text, new_text, line_number, cause, fix
):
    result = run_plan(example_matrix.replace(old_text, new_text))
    message, _, fix_text = result.err.partition("fix:")
    assert (result.code, result.out) == (2, "")
    assert f"matrix.yaml:{line_number}: " in message
    assert cause in message
    assert fix in fix_text


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "empty"), (b"- a\n", "mapping"), (b"a: caf\xe9", "UTF-8"), (b"[" * 9999, "deep")],
    ids=["empty", "list", "latin-1", "nested"],
)
def test_a_file_that_is_not_a_matrix_is_rejected(run_plan, content, cause):
    result = run_plan(content, "--json")
    assert result.code == 2
    assert cause in result.json["error"]


def test_a_missing_file_error_suggests_init(cli, tmp_path):
    result = cli("plan", "--matrix", tmp_path / "matrix.yaml")
    assert (result.code, "cudagate init" in result.err) == (2, True)


def test_the_narrower_arch_list_sets_the_policy(tmp_path, example_matrix):
    file = tmp_path / "matrix.yaml"
    file.write_text(example_matrix + "gate: {evidence: {sm_75: hardware, sm_60..sm_75: static}}")
    policy = load_matrix(file).gate
    assert [policy.get_required_evidence(Arch(n)) for n in (35, 60, 75)] == [
        "emulated",
        "static",
        "hardware",
    ]


@pytest.mark.parametrize(
    "file", [ROOT / "matrix.yaml", *sorted(ROOT.glob("examples/*/matrix.yaml"))]
)
def test_the_schema_accepts_our_matrices_and_rejects_a_misspelled_key(file):
    document = json.loads(json.dumps(YAML(typ="safe").load(file)))
    jsonschema.validate(document, build_matrix_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**document, "cudn": 7}, build_matrix_schema())


@pytest.mark.parametrize(
    "spec",
    ["numpy # [linux]", "numpy [a, b]", "numpy {{ v }}", "{% x %}", "a $(b)", 'a "b"', "a[gpu]"],
)
def test_a_requirement_that_a_recipe_would_misparse_is_rejected(run_plan, example_matrix, spec):
    run = run_plan(f"{example_matrix}requirements: {json.dumps({'run': [spec]})}")
    assert (run.code, f"{spec!r} is not a conda requirement" in run.err) == (2, True)


@pytest.mark.parametrize(
    ("extra_yaml", "expected_message"),
    [
        ("axes: {torch: 1.10}\nrequirements: {run: 'pytorch {troch}'}", "did you mean 'torch'"),
        ("axes: {version: [a, b]}", "'version' is not a name for an extra axis"),
    ],
)
def test_an_unknown_placeholder_or_reserved_axis_name_is_rejected(
    run_plan, example_matrix, extra_yaml, expected_message
):
    run = run_plan(example_matrix + extra_yaml)
    assert (run.code, expected_message in run.err) == (2, True)


def test_a_non_spdx_license_is_rejected_with_its_line_number(run_plan, example_matrix):
    run = run_plan(example_matrix.replace("source: ops_src", "license: BSD"))
    assert run.code == 2
    assert ":4: `package.license`: 'BSD' is not an SPDX licence" in run.err
