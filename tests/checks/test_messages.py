"""A message function defines the code, the fields and the text of a finding."""

from dataclasses import replace

import pytest

from cudagate.analysis.target import Machine
from cudagate.checks.finding import Check, Installer, Severity
from cudagate.checks.messages import Message, create_inherited_problem, define_problem
from cudagate.cuda.arch import Arch

CHECK = Check("example")
BINARY = "lib/site-packages/ops/libops.so"


@define_problem("missing")
def describe_missing(finding, soname, count):
    problem = f"requires {soname} {count} times on {len(finding.archs)} archs"
    return Message(problem, "a load error", "bundle it", f"`install {soname}`", names_gpus=True)


def test_arguments_and_extra_keywords_become_fields():
    finding = CHECK.error(describe_missing("libx.so", count=2), BINARY, provider="x")

    assert (finding.check, finding.code, finding.binary) == ("example", "missing", BINARY)
    assert finding.fields == {"soname": "libx.so", "count": 2, "provider": "x"}


def test_findings_are_equal_if_their_fields_are():
    findings = [CHECK.error(describe_missing("libx.so", count)) for count in (1, 1, 2)]

    assert len(set(findings)) == 2


def test_text_reflects_archs_that_are_replaced_later():
    finding = CHECK.error(describe_missing("libx.so", 2), BINARY, archs=[Arch(75), Arch(80)])

    assert finding.message == f"{BINARY} requires libx.so 2 times on 2 archs"
    assert replace(finding, archs=(Arch(75),)).message.endswith("on 1 archs")
    assert (finding.symptom, finding.fix) == ("a load error", "bundle it")


@pytest.mark.parametrize(
    ("severity", "is_optional", "expected"),
    [
        (Severity.ERROR, False, "install libx.so"),
        (Severity.NOTE, False, ""),
        (Severity.NOTE, True, "if you use that part, `install libx.so`"),
    ],
)
def test_a_finding_with_an_installer_shows_the_installer_fix(severity, is_optional, expected):
    finding = CHECK.create_finding(severity, describe_missing("libx.so", 2), optional=is_optional)
    installer = Installer(machine=Machine(gpus=()), package="ops")

    assert replace(finding, installer=installer).fix == expected


def test_inherited_problem_has_the_symptom_and_fix_of_its_cause():
    cause = CHECK.error(describe_missing("libx.so", 2), BINARY)
    finding = CHECK.error(create_inherited_problem(cause, "ops 1.0"))

    assert (finding.code, finding.fields["cause"]) == ("inherited", cause)
    assert (finding.symptom, finding.fix) == (cause.symptom, cause.fix)
