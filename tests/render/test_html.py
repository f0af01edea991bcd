import html
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tmdiag
from service.web import plots
from testing.reports import (
    REPORT_BUILDERS,
    build_report,
    make_diagnosed_report,
    make_finding,
    make_fix,
)
from tmdiag.render.formats import render
from tmdiag.render.html import charts
from tmdiag.render.html.page import TEMPLATES
from tmdiag.render.html.plots import Axis, BarChart, Series, build_line_plot, format_compact
from tmdiag.streams.schemas import Alert, MachineStatus, StreamTimeline, StreamTimelinePoint, Vitals

INSPECTION_CHARTS = {
    "Churn",
    "Automaton states",
    "Clause lengths",
    "Feature contributions",
    "Top rules",
}
RETRAINING_CHARTS = INSPECTION_CHARTS | {"Learning curve", "Ablation", "Scores"}
EXPECTED_CHARTS = {
    "classic": RETRAINING_CHARTS | {"Confusion", "Sweep of s", "Sweep of nStates"},
    "five classes": RETRAINING_CHARTS | {"Confusion"},
    "weighted": RETRAINING_CHARTS | {"Confusion"},
    "binary": RETRAINING_CHARTS | {"Confusion"},
    "convolutional": RETRAINING_CHARTS | {"Patches", "Block contributions"},
    "multi-label": RETRAINING_CHARTS | {"Recall"},
    "regression": RETRAINING_CHARTS,
    "many classes": RETRAINING_CHARTS | {"Confusion", "Recall"},
    "hostile names": RETRAINING_CHARTS | {"Block contributions", "Explained rows"},
    "one row": INSPECTION_CHARTS | {"Not measured", "Sweep of s"},
    "no groups": {"The machine"},
    "inspection": INSPECTION_CHARTS | {"Confusion", "Not measured"},
    "wide table": {"Clause lengths", "How the table was read"},
    "untrained, without samples": INSPECTION_CHARTS | {"Not measured"},
}


def extract_figures(page):
    """Return each figure's HTML by its title."""
    matches = re.findall(r"<figure[^>]*>\s*<h3>([^<]*)(.*?)</figure>", page, re.DOTALL)
    return {html.unescape(title).strip(): body for title, body in matches}


@pytest.mark.parametrize("kind", REPORT_BUILDERS)
def test_page_has_captioned_charts_and_no_external_resources(kind):
    page = render(build_report(kind), "html")
    assert EXPECTED_CHARTS[kind] <= extract_figures(page).keys()
    assert all(re.search(r"<figcaption>\s*\w", body) for body in extract_figures(page).values())
    assert not re.search(r">None<|\bnan\b|<script|<img|url\(|href=\"(?!#|data:)", page)
    assert page == render(build_report(kind), "html")


def test_sections_are_ordered_and_budget_widths_match():
    page = render(
        make_diagnosed_report("model", [make_finding("drift")], machine=0.7, fix=make_fix()), "html"
    )
    expected_order = [
        "<h1>The machine is learning badly",
        "Error budget",
        "Raise s",
        "drift",
        "<svg",
    ]
    offsets = [page.index(text) for text in expected_order]
    assert offsets == sorted(offsets)
    widths = re.findall(
        r'<i class="(\w+)" style="width:([\d.]+)%', extract_figures(page)["Error budget"]
    )
    assert widths == [("learned", "40.00"), ("model", "50.00"), ("data", "10.00")]


def test_critical_finding_adds_a_warning_to_the_scores():
    for severity in ("warning", "critical"):
        page = render(make_diagnosed_report("data", [make_finding("label-leak", severity)]), "html")
        assert ("before you rely on these figures" in page) == (severity == "critical")


def render_svg(plot):
    markup = TEMPLATES.get_template("macros.html").module.plot(plot)
    return ElementTree.fromstring(re.search("<svg.*</svg>", markup, re.DOTALL)[0])


def test_timeline_marks_alerts_and_plots_snapshots_at_their_sample():
    def make_status(sample_index):
        return MachineStatus(
            score=None, vitals=Vitals.model_construct(at_sample=sample_index, diversity=0.5)
        )

    sample_indices = range(100, 20_001, 100)
    points = [
        StreamTimelinePoint(samples_seen=k, twin=make_status(k), real=make_status(50))
        for k in sample_indices
    ]
    alerts = [Alert.model_construct(at_sample=sample_index) for sample_index in (700, 9000)]
    timeline = StreamTimeline(points=points, alerts=alerts)
    plot = plots.plot_vital(timeline, "diversity", "overlap")
    points_by_name = {series.name: series.points for series in plot.legend}
    assert (points_by_name["twin"][-1], points_by_name["your machine"]) == (
        (20_000, 0.5),
        [(50, 0.5)],
    )
    assert render_svg(plot).find("*[@class='series mark']/path").get("d").count("M") == 2
    assert plots.plot_recent_score(timeline) is None


def test_confusion_matrix_has_true_classes_in_rows():
    report = build_report("weighted")
    cells = re.findall(
        r'class="cell[^>]*>(\d+)', extract_figures(render(report, "html"))["Confusion"]
    )
    assert list(map(int, cells)) == [count for row in report.accuracy.confusion for count in row]


def test_patch_svg_matches_clause_pixels():
    report = build_report("convolutional")
    svgs = re.findall(
        r"<svg.*?</svg>", extract_figures(render(report, "html"))["Patches"], re.DOTALL
    )
    for svg, clause in zip(svgs, report.clauses.top_clauses, strict=True):
        rows = [["."] * 2 for _ in range(2)]
        for symbol, path in zip("10X", ElementTree.fromstring(svg), strict=True):
            for x, y in re.findall(r"M(\d) (\d)", path.get("d")):
                rows[int(y)][int(x)] = symbol
        assert [["".join(row) for row in rows]] == clause.patch.pixels


def test_truncated_column_list_keeps_the_label():
    table = extract_figures(render(build_report("wide table"), "html"))["How the table was read"]
    assert "the label</bdi>" in table
    assert "51 more" in table


def test_ablation_bars_start_at_zero_and_stay_within_the_axis():
    chart = charts.build_ablation_bars(build_report("classic").ablation, "accuracy")
    assert chart.rows[0].name in ("bit[0]", "bit[1]")
    assert all(chart.low <= bound <= chart.high for bar in chart.rows for bound in bar.whisker)
    assert BarChart([], -3, 1, 0).format_span(0, -2) == "left:25.00%;width:50.00%"
    assert BarChart([], 0, 1, 0).format_span(0, -2) == "left:0.00%;width:0.00%"


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.floats(-1e7, 1e7).map(lambda value: round(value, 3)), min_size=1, max_size=5))
def test_axis_covers_its_values_with_two_to_seven_ticks(values):
    axis = Axis.from_values("", values, format_compact, 0.01)
    assert 2 <= len(axis.ticks) <= 7
    assert axis.bounds[0] - 1e-6 <= min(values) <= max(values) <= axis.bounds[1] + 1e-6


def test_markers_align_with_axis_ticks():
    axis = Axis.from_counts("", [10])
    plot = build_line_plot(axis, axis, Series("", "main", [(2, 4), (8, 10)]))
    svg = render_svg(plot)
    x_by_label, y_by_label = (
        {
            text.text: text.get(dimension)
            for text in svg.findall(f"*[@class='axis {dimension}']/text")
        }
        for dimension in "xy"
    )
    assert float(y_by_label["10"]) < float(y_by_label["0"])
    markers = [
        float(marker.get(key)) for marker in svg.findall(".//{*}circle") for key in ("cx", "cy")
    ]
    ticks = x_by_label["2"], y_by_label["4"], x_by_label["8"], y_by_label["10"]
    assert markers == pytest.approx(list(map(float, ticks)), abs=0.01)


def test_live_report_shows_real_scores_by_round():
    bits = np.random.default_rng(0).integers(0, 2, (600, 3))
    factors = bits @ [4, 2, 1] / 3.5 - 1
    times = {"rounds": np.arange(600) // 200, "order": np.arange(600) % 200}
    settings = {"within": 0.1, "effort": "quick", "groups": ["diagnosis"]}
    predictions = np.where(np.arange(600) < 400, factors, 9.0)
    report = tmdiag.diagnose(
        bits, factors, {"nClasses": 8}, predictions=predictions, **times, **settings
    )
    for name in ("html", "markdown"):
        page = render(report, name)
        assert all(
            part in page for part in ("Hit rate", "really scored", "Twin", "Plain accuracy is")
        )
        assert re.search(r"your machine\W+(td>)?(<td>)?100\.0%\W+(td>)?(<td>)?0\.0%", page)
    assert "fixed aim</li>" in extract_figures(render(report, "html"))["As it plays"]


def test_suspect_rows_fix_code_and_best_fix_are_rendered():
    evidence = {"rows": [17, 4], "labels": [0, 1], "likelyLabels": [1, 0]}
    noise_finding = make_finding("label-noise").model_copy(update={"evidence": evidence})
    best_fix = make_fix("Add the speed ten rows before.")
    code_fix = make_fix() | {"code": "model = TM(40)\nfor epoch in range(3):\n    model.fit(X, Y)"}
    report = make_diagnosed_report(
        "model", [noise_finding], fix=code_fix, weightedFix=best_fix, bestFix=best_fix
    )
    assert "<b>17</b> <bdi>0</bdi> → <bdi>1</bdi>" in render(report, "html")
    for name in ("html", "markdown"):
        page = render(report, name)
        assert code_fix["code"] in page
        assert page.count("Add the speed") == 1


def test_feature_bars_descend_even_if_a_constant_input_is_ranked_last():
    features = build_report("classic").features
    ascending = features.model_copy(update={"ranked_inputs": features.ranked_inputs[::-1]})
    shares = [bar.value for bar in charts.build_feature_bars(ascending).rows]
    assert len(set(shares)) > 1
    assert shares == sorted(shares, reverse=True)
