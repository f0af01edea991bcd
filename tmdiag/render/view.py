"""The view model of reports and comparisons. Its text is unescaped: each format escapes it."""

import json
from collections.abc import Sequence
from heapq import nlargest
from operator import attrgetter
from typing import NamedTuple

from tmdiag.evaluation.metrics import TITLES
from tmdiag.evaluation.statistics import Interval
from tmdiag.gate import Gate, GateFailure
from tmdiag.io.table import quote_text
from tmdiag.measurements.accuracy import Accuracy, ScoreSummary
from tmdiag.measurements.feature_usage import Contribution, Features
from tmdiag.measurements.shape import BlockContribution, Shape
from tmdiag.reports.comparison import Comparison, Difference
from tmdiag.reports.formatting import format_setting
from tmdiag.reports.revisions import RevisionComparison
from tmdiag.reports.schemas import Finding, Fix, LiveRun, Report, Subject

HEADLINES = {
    "healthy": "The machine and the data are both fine",
    "model": "The machine is learning badly",
    "data": "The data is the limit",
    "both": "Both the machine and the data fall short",
    "inconclusive": "The evidence doesn't settle it",
}
INTERPRETATION_TITLES = {
    "after the change": "From the change on",
    "labels realigned": "With the labels realigned",
    "without the leak": "Without the leak",
    "independent rows": "If the rows are independent",
}
_MACHINE_BASIS_DESCRIPTIONS = {
    "retrained": "your settings, trained afresh",
    "picked": "settings that the search picked",
    "exported": "your exported machine",
    "exported, may have seen the rows": "your exported machine, on rows that it may have seen",
    "twin": "a fresh machine with your settings",
    "predictions": "what your machine really scored",
}
_DIFFERENCE_COLUMNS = ("Before", "After", "Change", "Noise", "Verdict")
_MAX_LISTED_INPUTS = 50
_MIN_VISIBLE_SHARE = 0.005  # a smaller share is formatted as 0%


class ScoreRow(NamedTuple):
    name: str
    value: float
    interval: Interval | None
    description: str


class TableView(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


class ReportView:
    """A report's headline, scores, error budget, live runs and fixes. Absent parts are empty."""

    def __init__(self, report: Report) -> None:
        self.report, diagnosis = report, report.diagnosis
        self.metric, self.scores = get_metric_title(report), list_scores(report)
        self.metric_heading = self.metric[0].upper() + self.metric[1:]
        self.headline = "Measurements, without a diagnosis"
        self.fixes: list[tuple[str, str, Fix]] = []  # (JSON field, title, fix)
        self.budget_shares: list[tuple[str, float, str]] = []  # (CSS class, share, description)
        self.other_inputs_share = 0.0  # of the baseline's errors, removed by derived inputs
        self.live_runs: dict[str, LiveRun] = {}
        self.live_period = ""  # what each score of a live run covers
        if not diagnosis:
            return
        self.headline = HEADLINES[diagnosis.cause]
        weighted_fix = diagnosis.weighted_fix != diagnosis.best_fix and diagnosis.weighted_fix
        fixes = [
            ("fix", "The fix", diagnosis.fix),
            ("weightedFix", "With a weighted machine", weighted_fix),
            ("bestFix", "The best fix", diagnosis.best_fix),
        ]
        self.fixes = [(key, title, fix) for key, title, fix in fixes if isinstance(fix, Fix)]
        if budget := diagnosis.budget:
            self.budget_shares = [
                ("learned", budget.learned, "learned"),
                ("model", budget.lost_by_model, "lost by the model"),
                ("data", budget.left_by_data, "left by the data"),
            ]
            if budget.in_other_inputs >= _MIN_VISIBLE_SHARE:
                self.other_inputs_share = budget.in_other_inputs
        if live := diagnosis.live:
            runs = live.real, live.twin, live.fix, live.best_fix
            named_runs = zip(("your machine", "twin", "fix", "best fix"), runs, strict=True)
            self.live_runs = {name: run for name, run in named_runs if run}
            self.live_period = "round" if live.is_by_round else "tenth of the rows"

    @property
    def summary(self) -> str:
        """The diagnosis's summary without its sentences on `fixes`, or why there is none."""
        if self.report.diagnosis:
            summary = self.report.diagnosis.summary
            for *_, fix in self.fixes:
                summary = summary.replace(f" {fix.summary}", "")
            return summary
        if "diagnosis" not in self.report.unavailable:
            return "The request left the diagnosis out of options.groups."
        return "An inspection doesn't retrain, so it names no cause. Diagnose the machine for that."

    @property
    def label_notice(self) -> str:
        """Names a label that defaulted to the last column, which an appended column changes."""
        if not self.report.table or (name := self.report.table.assumed_label) is None:
            return ""
        return f"The label is {quote_text(name)}, as the last column. Name another with `label`."

    @property
    def metric_notice(self) -> str:
        """The metric and its reason, plain accuracy, and whether scoring was prequential."""
        if not (diagnosis := self.report.diagnosis) or not diagnosis.budget:
            return ""
        reason = f", {diagnosis.metric_reason}" if diagnosis.metric_reason else ""
        text = f"The metric is {self.metric}{reason}."
        if plain := diagnosis.plain:
            machine, baseline = map(format_score, (plain.machine_accuracy, plain.baseline_accuracy))
            text += f" Plain accuracy is {machine}, against a baseline of {baseline}."
        is_live = diagnosis.regime == "live"
        return text + " Every learner guessed each row before it learned from it." * is_live

    @property
    def score_table(self) -> TableView:
        metric, heading = self.metric, self.metric_heading
        rows = [
            (name, format_score(value, metric), format_interval(interval, metric), description)
            for name, value, interval, description in self.scores
        ]
        return TableView("Scores", ("", heading, "95% interval", "What it is"), rows)

    @property
    def live_table(self) -> TableView | None:
        if not (live := self.report.diagnosis and self.report.diagnosis.live):
            return None
        rows = [
            (
                name,
                format_score(run.by_round[0], self.metric),
                format_score(run.by_round[-1], self.metric),
                "never" if run.useful_after is None else f"{run.useful_after:,} rows",
                "" if run is live.real else f"{run.tick_microseconds:,.1f} µs",
            )
            for name, run in self.live_runs.items()
        ]
        title = f"Live, by {self.live_period}"
        return TableView(title, ("", "First", "Last", "Useful after", "A tick"), rows)


class ComparisonView:
    """The sections of a comparison, which are the same for two reports and for two revisions."""

    def __init__(self, result: Comparison | RevisionComparison) -> None:
        self.verdict, self.is_revision = result.verdict, isinstance(result, RevisionComparison)
        self.finding_sections: dict[str, list[Finding]] = {}
        if isinstance(result, RevisionComparison):
            self.paragraphs = [result.title, result.summary]
            rows = [_build_row(case.case, case.score, case.verdict) for case in result.cases]
            if mean := result.mean:
                rows.append(_build_row(mean.name, mean, mean.direction))
            self.table = TableView("Cases", ("Case", *_DIFFERENCE_COLUMNS), rows)
            self.changes = [f"{case.case}: {case.summary}" for case in result.notable_cases]
            self.cause_change = ""
            return
        self.paragraphs = [result.summary, *result.notes]
        self.cause_change = f"cause: {result.cause_before or 'n/a'} → {result.cause_after or 'n/a'}"
        rows = [_build_row(row.name, row, row.direction) for row in result.differences]
        self.table = TableView("Figures", ("Figure", *_DIFFERENCE_COLUMNS), rows)
        self.finding_sections["New findings"] = result.new_findings
        self.finding_sections["Findings that are gone"] = result.gone_findings
        self.changes = [
            f"{change.setting}: {format_option(change.before)} → {format_option(change.after)}"
            for change in result.settings
        ]


def _build_row(name: str, difference: Difference | None, verdict: str) -> tuple[str, ...]:
    """Return `name` and the cells under `_DIFFERENCE_COLUMNS`."""
    if difference is None:
        return name, "", "", "", "", verdict
    noise = "" if difference.noise is None else f"± {difference.noise:.3f}"
    before, after = f"{difference.before:.3f}", f"{difference.after:.3f}"
    return name, before, after, f"{difference.delta:+.3f}", noise, verdict


def get_metric_title(report: Report) -> str:
    scored_group = report.diagnosis or report.accuracy
    return TITLES[scored_group.metric if scored_group else "accuracy"]


def list_scores(report: Report) -> list[ScoreRow]:
    """Return those of the baseline's, machine's, twin's and best scores that the report has."""
    diagnosis, accuracy = report.diagnosis, report.accuracy
    baseline = "a guess that ignores the inputs"
    if diagnosis and diagnosis.intervals:
        descriptions = {
            "baseline": "the best fixed aim" if diagnosis.metric == "hit" else baseline,
            "machine": _MACHINE_BASIS_DESCRIPTIONS.get(diagnosis.machine_basis or "", ""),
            "best": diagnosis.best_learner or "",
        }
        rows = []
        for name, description in descriptions.items():
            value, interval = map(attrgetter(f"{name}_accuracy"), (diagnosis, diagnosis.intervals))
            rows.append(ScoreRow(name.title(), value, interval, description))
        if (twin := diagnosis.twin_accuracy) is not None and twin != diagnosis.machine_accuracy:
            rows.insert(2, ScoreRow("Twin", twin, None, _MACHINE_BASIS_DESCRIPTIONS["twin"]))
        return rows
    if not accuracy:
        return []
    description = "on held-out rows" if accuracy.held_out else "on rows that it may have seen"
    return [
        ScoreRow("Baseline", accuracy.majority_baseline, None, baseline),
        ScoreRow("Machine", accuracy.acc, accuracy.interval, description),
    ]


def list_score_summaries(accuracy: Accuracy) -> list[tuple[str, str, ScoreSummary]]:
    """Return (name in text, title in HTML, summary) for each scored set. No title: text only."""
    is_held_out = accuracy.held_out
    rows = [
        (accuracy.metric, "Held out" if is_held_out else "On rows it may have seen", accuracy),
        ("training", "On its training rows" if is_held_out else "", accuracy.training),
        ("twin", "A fresh twin, held out", accuracy.twin),
        ("warm", "Learning in live order", accuracy.warm),
    ]
    return [(name, title, summary) for name, title, summary in rows if summary]


def list_secondary_metrics(accuracy: Accuracy) -> list[tuple[str, str, float, str]]:
    """Return (name in text, title in HTML, value, format spec in HTML). An empty name omits it."""
    rmse = accuracy.root_mean_squared_error
    rows = [
        ("", "Plain accuracy", accuracy.plain.acc if accuracy.plain else None, ".1%"),
        ("balanced", "Mean recall", accuracy.balanced_acc, ".1%"),
        ("predMajorityShare", "", accuracy.pred_majority_share, ""),
        ("exactMatch", "Rows with every label right", accuracy.exact_match, ".1%"),
        ("meanAbsoluteError", "Mean absolute error", accuracy.mean_absolute_error, ".4g"),
        ("rootMeanSquaredError", "Root mean squared error", rmse, ".4g"),
    ]
    return [(name, title, value, spec) for name, title, value, spec in rows if value is not None]


def list_top_features(features: Features, count: int) -> list[Contribution]:
    """Return the first `count` of `ranked_inputs`, without those that contribute no votes."""
    top = (features.contributions[bit] for bit in features.ranked_inputs[:count])
    return [feature for feature in top if feature.weighted]


def list_top_blocks(shape: Shape, count: int) -> list[BlockContribution]:
    return nlargest(count, shape.blocks, key=lambda block: block.share)


def describe_unused_inputs(features: Features) -> dict[str, str]:
    """Return the names of the dead, never used and constant inputs, joined for each category."""
    names = [contribution.name for contribution in features.contributions]

    def join_names(indices: Sequence[int], has_names: bool = True) -> str:
        labels = [names[i] if has_names else f"bit[{i}]" for i in indices[:_MAX_LISTED_INPUTS]]
        omitted_count = len(indices) - len(labels)
        return (", ".join(labels) or "none") + f" and {omitted_count} more" * (omitted_count > 0)

    constant = "n/a (there are no samples)"
    if features.constant_inputs is not None:
        # `constant_inputs` indexes input bits, even where `names` are those of patch features.
        constant = join_names(features.constant_inputs, features.level == "input bit")
    dead, never_used = join_names(features.dead_inputs), join_names(features.never_used_inputs)
    return {"dead inputs": dead, "never used": never_used, "constant": constant}


def format_number(value: float | None, format_spec: str = ".3f") -> str:
    return "n/a" if value is None else format(value, format_spec)


def is_fraction_metric(metric: str) -> bool:
    """Whether the metric with this title lies in [0, 1], and so is shown as a percentage."""
    return metric not in ("R²", "payoff")


def format_score(value: float | None, metric: str = "accuracy") -> str:
    return format_number(value, ".1%" if is_fraction_metric(metric) else ".3f")


def format_interval(interval: Interval | None, metric: str = "accuracy") -> str:
    return " to ".join(format_score(bound, metric) for bound in interval or ())


def format_option(value: object) -> str:
    return "default" if value is None else format_setting(value)


def format_request_json(settings: Fix | Subject) -> str:
    return json.dumps({"machine": settings.machine, "options": settings.options})


def format_gate_outcome(failures: list[GateFailure]) -> str:
    return f"failed: {', '.join(failure.reason for failure in failures)}" if failures else "passed"


def format_gate_line(gate: Gate, failures: list[GateFailure]) -> str:
    return f"The gate on {', '.join(gate.terms)} {format_gate_outcome(failures)}."


def escape_unprintable(line: str) -> str:
    """Replace each unprintable character, such as a terminal control code, by its Python escape."""
    if line.isprintable():
        return line
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
