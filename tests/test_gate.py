import pytest

from testing.reports import build_report, make_diagnosed_report, make_finding
from tmdiag import InputError
from tmdiag.gate import CAUSES, COMPARISON_TERMS, Gate
from tmdiag.reports.comparison import compare


def list_failure_subjects(terms, result, valid_terms=COMPARISON_TERMS):
    return [failure.subject for failure in Gate.parse(terms, valid_terms).failures(result)]


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("model", {"model", "both", "inconclusive"}),
        ("data", {"data", "both", "inconclusive"}),
        ("both", {"both", "inconclusive"}),
        ("inconclusive", {"inconclusive"}),
        ("model,data", {"model", "data", "both", "inconclusive"}),
        ("critical,drift", set()),
        (None, set()),
    ],
)
def test_cause_terms_match_their_causes(terms, expected):
    assert {
        cause for cause in CAUSES if list_failure_subjects(terms, make_diagnosed_report(cause))
    } == expected


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("critical", ["label-leak"]),
        ("warning", ["label-leak", "drift"]),
        ("info", ["label-leak", "drift", "padded-clauses"]),
        ("padded-clauses", ["padded-clauses"]),
        ("overfitted,model", []),
    ],
)
def test_severity_matches_more_severe_findings(terms, expected):
    findings = (
        make_finding("label-leak", "critical"),
        make_finding("drift"),
        make_finding("padded-clauses", "info"),
    )
    assert list_failure_subjects(terms, make_diagnosed_report("healthy", findings)) == expected


def test_parse_normalizes_case_and_separators():
    gate = Gate.parse(["Model, LABEL_LEAK,", "critical model"])
    assert gate.terms == ("model", "label-leak", "critical")


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("modle", "Did you mean 'model'"),
        ("model,constant-input", "Did you mean 'constant-inputs'"),
        ("model;data", "is unknown"),
        ("regression", "is unknown"),
        ("x" * 10_000, "Use healthy, model"),
        ("", "is empty"),
        (" ,", "is empty"),
    ],
    ids=lambda text: text[:20],
)
def test_parse_rejects_unknown_or_empty_terms(terms, message):
    with pytest.raises(InputError, match=message) as error:
        Gate.parse(terms)
    assert error.value.field == "failOn"
    assert len(str(error.value)) < 250


@pytest.mark.parametrize(
    ("kind", "term", "requirement"),
    [
        ("no groups", "model", "the group 'diagnosis'"),
        ("classic", "critical", "the group 'diagnosis'"),
        ("inspection", "data", "retraining"),
        ("inspection", "overfitted", "retraining"),
        ("inspection", "id-column", "samples that come as a table"),
        ("one row", "layout-mismatch", "an exported machine"),
        ("untrained, without samples", "constant-inputs", "samples"),
        ("one row", "eval-overlap", "evalSamples"),
        ("one row", "behind-twin", "your machine's predictions"),
    ],
)
def test_term_with_unmet_requirement_is_rejected(kind, term, requirement):
    with pytest.raises(InputError, match=f"could never fail, as it needs {requirement}"):
        list_failure_subjects(term, build_report(kind))


def test_inspection_is_gated_on_its_findings():
    report = build_report("untrained, without samples")
    assert (
        list_failure_subjects("untrained", report)
        == list_failure_subjects("critical", report)
        == ["untrained"]
    )


def test_comparison_fails_only_on_new_causes_and_findings():
    old = make_diagnosed_report("model", [make_finding("drift")], machine=0.7)
    new = make_diagnosed_report(
        "model", [make_finding("drift"), make_finding("overfitted")], machine=0.7
    )
    assert list_failure_subjects("regression,model,warning", compare(old, old)) == []
    assert list_failure_subjects("regression,model,warning", compare(old, new)) == ["overfitted"]
    assert list_failure_subjects("regression,model", compare(make_diagnosed_report(), old)) == [
        "regressed",
        "model",
    ]


def test_incomparable_reports_fail_the_regression_term():
    comparison = compare(build_report("classic"), build_report("regression"))
    assert list_failure_subjects("regression", comparison) == ["incomparable"]
    with pytest.raises(InputError, match="could never fail"):
        list_failure_subjects("critical", comparison)
