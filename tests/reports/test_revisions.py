import json
from xml.etree import ElementTree

import pytest

from testing.reports import HOSTILE_TEXT, build_report, make_diagnosed_report, make_finding
from tmdiag.gate import COMPARISON_TERMS, NO_GATE, Gate
from tmdiag.render.formats import render
from tmdiag.reports.comparison import compare
from tmdiag.reports.revisions import CaseJob, compare_revisions


def make_job(score=0.8, **fields):
    return CaseJob("job", "done", make_diagnosed_report(machine=score, reach=0.02, **fields))


def compare_cases(changes, n_cases=12, old=None):
    """Compare cases that score 0.8, overridden by `old` and `changes`. None omits a case."""
    before = {f"case {k}": make_job() for k in range(n_cases)}
    revisions = (
        {name: job for name, job in (before | overrides).items() if job}
        for overrides in (old or {}, changes)
    )
    return compare_revisions(*revisions, project="gun", revision="b", against="a")


def list_failure_reasons(revision, terms):
    return [failure.reason for failure in Gate.parse(terms, COMPARISON_TERMS).failures(revision)]


def test_single_case_equals_the_report_comparison():
    (case,) = compare_cases({"case 0": make_job(0.765)}, n_cases=1).cases
    assert case.comparison == compare(make_job().report, make_job(0.765).report)
    assert case.verdict == "regressed"


def test_noise_is_bonferroni_corrected():
    revision = compare_cases({"case 0": make_job(0.765)})
    # Twelve cases and their mean: 2.5% / 13 in a normal tail is 2.89 standard errors.
    assert revision.cases[0].comparison.score.noise == pytest.approx(
        0.02 * 2**0.5 * 2.89 / 1.96, 0.01
    )
    assert revision.verdict == "unchanged"
    assert not list_failure_reasons(revision, "regression")


def test_regression_in_one_case_outweighs_improvements():
    revision = compare_cases(
        {"case 0": make_job(0.75), "case 1": make_job(0.9), "case 2": make_job(0.9)}
    )
    assert revision.verdict == "regressed"
    assert "1 regressed (case 0), 2 improved (case 1, case 2), 9 unchanged" in revision.summary
    assert list_failure_reasons(revision, "regression") == ["the verdict is regressed"]


def test_mean_detects_a_small_shared_regression():
    revision = compare_cases({f"case {k}": make_job(0.78) for k in range(12)})
    assert {case.verdict for case in revision.cases} == {"unchanged"}
    assert (revision.mean.direction, revision.verdict) == ("worse", "regressed")
    assert list_failure_reasons(revision, "regression")


@pytest.mark.parametrize("terms", ["regression", "critical", "label-leak"])
@pytest.mark.parametrize(
    ("new", "old", "verdict"),
    [
        (None, make_job, "missing"),
        (lambda: CaseJob("job", "running", None), make_job, "unfinished"),
        (make_job, lambda: CaseJob("job", "failed", None), "unfinished"),
    ],
)
def test_missing_or_unfinished_case_fails_every_gate(new, old, verdict, terms):
    revision = compare_cases({"case 3": new and new()}, old={"case 3": old()})
    assert revision.verdict == "incomplete"
    assert list_failure_reasons(revision, terms) == [f"a case is {verdict}"]
    assert not NO_GATE.failures(revision)


def test_new_case_is_gated_on_its_cause_and_findings():
    revision = compare_cases({"another": make_job(cause="model", findings=[make_finding("drift")])})
    assert (revision.verdict, revision.cases[0].verdict) == ("unchanged", "new")
    assert not list_failure_reasons(revision, "regression")
    assert list_failure_reasons(revision, "model,drift") == [
        "the cause is model",
        "warning finding drift",
    ]


def test_incomparable_revision_fails_the_regression_term():
    first = compare_revisions({}, {"a": make_job()}, project="gun", revision="a", against=None)
    incomparable = compare_cases({"case 0": CaseJob("job", "done", build_report("regression"))})
    for revision in (first, incomparable):
        assert list_failure_reasons(revision, "regression") == ["the verdict is incomparable"]


def test_every_format_lists_and_escapes_case_names():
    revision = compare_cases(
        {HOSTILE_TEXT: make_job(), "case 0": make_job(0.7), "case 1": None}, n_cases=3
    )
    gate = Gate.parse("regression", COMPARISON_TERMS)
    assert json.loads(render(revision, "json"))["cases"][1]["comparison"]["verdict"] == "regressed"
    for name in ("text", "markdown", "html"):
        document = render(revision, name, gate)
        assert all(part in document for part in ("case 0", "0.700", "missing", "gate on"))
        assert "\x1b" not in document
        assert name == "text" or "<script>" not in document
    tests = ElementTree.fromstring(render(revision, "junit", gate)).iter("testcase")
    failed = [test.get("name") for test in tests if test.find("failure") is not None]
    assert failed == ["regression", "case 0", "case 1"]
