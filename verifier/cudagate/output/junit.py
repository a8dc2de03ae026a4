"""`verify` as JUnit XML: a suite for each artifact and a case for each check."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from cudagate.checks.finding import Finding, Severity
from cudagate.checks.result import Verification
from cudagate.output import verify_report

_TOTALS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def format_verify_junit(verifications: Sequence[Verification]) -> str:
    return format_junit_document("cudagate verify", map(_build_suite, verifications))


def format_junit_document(name: str, suites: Iterable[Element]) -> str:
    root = Element("testsuites", name=name)
    root.extend(list(suites))
    for element in (root, *root):
        _set_totals(element)
    indent(root)
    document: bytes = tostring(root, encoding="us-ascii", xml_declaration=True)
    return f"{document.decode()}\n"


def sanitize_xml_text(text: str) -> str:
    """Replace control characters, U+FFFE and U+FFFF, which XML does not allow even when escaped."""
    return verify_report.escape_line(text).replace("\ufffe", "\ufffd").replace("\uffff", "\ufffd")


def _set_totals(element: Element) -> None:
    for attribute, tag in _TOTALS.items():
        element.set(attribute, str(sum(1 for _ in element.iter(tag))))


def _build_suite(verification: Verification) -> Element:
    suite = Element("testsuite", name=sanitize_xml_text(verification.title))
    properties = SubElement(suite, "properties")
    property_values = {"verdict": verification.verdict.value, "sha256": verification.sha256 or ""}
    property_values |= {
        f"coverage.{gpu}": level.value for gpu, level in verification.coverage.items()
    }
    property_values |= {
        f"min_driver.{gpu}": str(minimum_driver)
        for gpu, minimum_driver in verification.min_driver.items()
    }
    property_values |= {
        f"evidence.{gpu}": verification.get_evidence(gpu).value for gpu in verification.coverage
    }
    for name, value in property_values.items():
        SubElement(properties, "property", name=name, value=value)

    def add_case(name: str) -> Element:
        return SubElement(
            suite,
            "testcase",
            classname=sanitize_xml_text(verification.title),
            name=sanitize_xml_text(name),
        )

    if verification.problem:
        SubElement(add_case("artifact"), "error", message=sanitize_xml_text(verification.problem))
    reported_checks = (finding.check for finding in verification.findings)
    for check in dict.fromkeys([*verification.checked, *reported_checks]):
        _populate_case(add_case(check), verification, check)
    for skipped_check in verification.not_checked:
        suffix = "" if skipped_check.entirely else f" ({skipped_check.binary or 'in part'})"
        SubElement(
            add_case(skipped_check.check + suffix),
            "skipped",
            message=sanitize_xml_text(f"not checked: {skipped_check.reason}"),
        )
    return suite


def _populate_case(case: Element, verification: Verification, check: str) -> None:
    findings = [finding for finding in verification.findings if finding.check == check]
    if errors := [finding for finding in findings if finding.severity is Severity.ERROR]:
        failure = SubElement(
            case, "failure", type=check, message=sanitize_xml_text(errors[0].message)
        )
        failure.text = "\n".join(
            sanitize_xml_text(line) for error in errors for line in describe_finding(error)
        )
    lines = [
        line for finding in findings if finding not in errors for line in describe_finding(finding)
    ]
    waived_findings = (entry for entry in verification.waived if entry.finding.check == check)
    lines += [f"waived: {verify_report.format_waived_finding(entry)}" for entry in waived_findings]
    if check == "kernel-coverage":
        lines += [f"excused: {line}" for line in verify_report.format_exemptions(verification)]
    if lines:
        SubElement(case, "system-out").text = "\n".join(map(sanitize_xml_text, lines))


def describe_finding(finding: Finding) -> list[str]:
    details = (f"  {line}" for line in verify_report.format_finding_details(finding))
    return [f"{finding.severity}: {finding.message}", *details]
