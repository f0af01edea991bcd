"""Reports and comparisons as JUnit XML, which CI systems show as a list of tests."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from tmdiag.diagnosis.checks import FINDING_IDS
from tmdiag.gate import NO_GATE, REGRESSION, Gate, GateFailure
from tmdiag.render.text import format_comparison, format_summary
from tmdiag.render.view import HEADLINES, escape_unprintable
from tmdiag.reports.comparison import Comparison, get_cause
from tmdiag.reports.revisions import AnyReport, RevisionComparison
from tmdiag.reports.schemas import Finding, Report


class _XmlCase(NamedTuple):
    group: str
    name: str
    message: str
    details: str
    has_failed: bool = False


def format_junit(result: AnyReport, gate: Gate = NO_GATE) -> str:
    """`gate` decides which cases fail: by default, a bad cause, critical finding or regression."""
    if isinstance(result, RevisionComparison):
        return _serialize_cases(list(_iter_revision_cases(result, gate or Gate((REGRESSION,)))))
    if isinstance(result, Comparison):
        cases = list(_iter_comparison_cases(result, gate or Gate((REGRESSION,))))
    else:
        cases = list(_iter_report_cases(result, gate))
    # A gated finding that is absent still gets a passing case, so that CI shows it as fixed.
    names = {case.name for case in cases}
    absent = [term for term in gate.terms if term in FINDING_IDS and term not in names]
    cases += [_XmlCase("findings", name, "", "Not found.") for name in absent]
    return _serialize_cases(cases)


def _iter_report_cases(report: Report, gate: Gate) -> Iterator[_XmlCase]:
    failures = gate.failures(report)
    if not gate:  # unlike a user's gate, the default one accepts a report without a diagnosis
        default_gate = Gate(("model", "data", "critical"))
        failures = default_gate.match_diagnosis(get_cause(report), report.findings)
    if diagnosis := report.diagnosis:
        message = f"{diagnosis.cause}: {diagnosis.summary}"
        has_failed = any(failure.on == "cause" for failure in failures)
        yield _XmlCase("diagnosis", "cause", message, format_summary(report), has_failed)
    yield from _iter_finding_cases(report.findings, failures)
    yield _XmlCase("machine", "health", "", f"{report.health_line}\n{report.shape_line}")


def _iter_comparison_cases(comparison: Comparison, gate: Gate) -> Iterator[_XmlCase]:
    failures, details = gate.failures(comparison), format_comparison(comparison)
    kinds = {failure.on for failure in failures}
    yield _XmlCase("comparison", REGRESSION, comparison.summary, details, REGRESSION in kinds)
    if comparison.cause_after:
        message = HEADLINES[comparison.cause_after]
        yield _XmlCase("comparison", "cause", message, message, "cause" in kinds)
    yield from _iter_finding_cases(comparison.new_findings, failures)


def _iter_revision_cases(revision: RevisionComparison, gate: Gate) -> Iterator[_XmlCase]:
    details, has_failed = format_comparison(revision), bool(gate.match_verdict(revision.verdict))
    yield _XmlCase("revision", REGRESSION, revision.summary, details, has_failed)
    for case in revision.cases:
        details = format_comparison(case.comparison) if case.comparison else case.summary
        has_failed = bool(gate.match_case(case))
        yield _XmlCase("cases", escape_unprintable(case.case), case.summary, details, has_failed)


def _iter_finding_cases(findings: list[Finding], failures: list[GateFailure]) -> Iterator[_XmlCase]:
    failed_ids = {failure.subject for failure in failures if failure.on == "finding"}
    for finding in findings:
        message = f"{finding.severity}: {finding.message}"
        lines = map(escape_unprintable, [message, finding.meaning, f"Remedy: {finding.remedy}"])
        yield _XmlCase("findings", finding.id, message, "\n".join(lines), finding.id in failed_ids)


def _serialize_cases(cases: list[_XmlCase]) -> str:
    """Return the XML document. Control characters are escaped, as XML cannot represent most."""
    failure_count = sum(case.has_failed for case in cases)
    counts = {"tests": str(len(cases)), "failures": str(failure_count), "errors": "0"}
    root = Element("testsuites", counts, name="tmdiag")
    suite = SubElement(root, "testsuite", counts, name="tmdiag", skipped="0")
    occurrences = Counter[tuple[str, str]]()
    for group, name, message, details, has_failed in cases:
        occurrences[group, name] += 1
        if occurrences[group, name] > 1:  # GitLab keeps only the first case with each name
            name = f"{name} ({occurrences[group, name]})"
        test = SubElement(suite, "testcase", classname=f"tmdiag.{group}", name=name)
        attributes = {"message": escape_unprintable(message), "type": group} if has_failed else {}
        body = SubElement(test, "failure" if has_failed else "system-out", attributes)
        body.text = "\n".join(map(escape_unprintable, details.split("\n")))
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, "unicode")}\n'
