import html
import re

import numpy as np
import pandas
import pytest

import tmdiag
from testing.reports import REPORT_BUILDERS, build_report, make_diagnosed_report, make_finding
from tmdiag.render.formats import render


@pytest.mark.parametrize("kind", REPORT_BUILDERS)
def test_report_repr_is_one_line(kind):
    report = build_report(kind)
    assert re.fullmatch(r"<Report: .{10,100}>", repr(report))
    assert str(report) == repr(report)


def test_repr_has_cause_and_scores():
    report = make_diagnosed_report("model", [make_finding("drift")], machine=0.7)
    assert "cause model, accuracy, machine 0.700, baseline 0.500, best 0.950" in repr(report)
    assert repr(tmdiag.compare(make_diagnosed_report(), report)).startswith(
        "<Comparison: regressed. Worse"
    )


def test_notebook_page_is_in_a_sandboxed_iframe():
    report = build_report("hostile names")
    for result in (report, tmdiag.compare(report, report)):
        frame = re.fullmatch(
            r'<iframe sandbox [^<>]*srcdoc="([^"<>]*)"></iframe>', result._repr_html_()
        )
        assert html.unescape(frame[1]).endswith(render(result, "html").partition("<head>")[2])


def test_tuned_model_page_renders_with_and_without_a_report():
    frame = pandas.DataFrame({"<speed>": np.arange(60) % 12, "hit": np.arange(60) % 12 % 7 > 3})
    model = tmdiag.tune(frame, effort="quick", independent=True, trusted_inputs=["<speed>"])
    tuned_page, loaded_page = (
        html.unescape(result._repr_html_())
        for result in (model, tmdiag.load_model(model.to_json()))
    )
    assert "&lt;speed&gt; &gt;" in loaded_page
    assert 'id="answer"' in tuned_page
    assert 'id="answer"' not in loaded_page


def test_finding_clause_and_trial_rows_convert_to_frames():
    bits = np.random.default_rng(0).integers(0, 2, (200, 4))
    options = {"effort": "quick", "groups": ["diagnosis", "clauses"], "independent": True}
    report = tmdiag.diagnose(bits, bits[:, 0] ^ bits[:, 1], {"nClauses": 2}, **options)
    findings, clauses, trials = map(
        pandas.DataFrame, (report.finding_rows(), report.clause_rows(), report.trial_rows())
    )
    assert list(findings["id"]) == [finding.id for finding in report.findings] != []
    assert clauses.groupby("class").size().tolist() == [2, 2]
    assert trials.sort_values("accuracy")["nClauses"].iloc[-1] > 2
    assert build_report("no groups").clause_rows() == build_report("no groups").trial_rows() == []
