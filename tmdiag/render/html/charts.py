"""The plots and bar charts of a report page. `metric` is always a metric's title."""

import math
from collections.abc import Iterable, Sequence
from heapq import nlargest, nsmallest
from itertools import pairwise

from tmdiag.measurements.ablation import Ablation
from tmdiag.measurements.accuracy import Accuracy
from tmdiag.measurements.automata import Churn, StateHistogram
from tmdiag.measurements.feature_usage import Features
from tmdiag.measurements.learning_curve import Curve
from tmdiag.measurements.shape import Shape
from tmdiag.measurements.sweeps import SweepPoint
from tmdiag.render import view as views
from tmdiag.render.html import plots
from tmdiag.render.html.plots import Axis, Bar, BarChart, Plot, Series
from tmdiag.render.view import ReportView, format_score, is_fraction_metric
from tmdiag.reports.schemas import DerivedInput, LearnerScore, LiveScores

_MAX_HISTOGRAM_BINS = 60
_MAX_SWEEP_TICKS = 8
_MAX_BARS = 12
_SCORE_STYLES = {"Baseline": "reference", "Machine": "main", "Twin": "data", "Best": "second"}
_RUN_STYLES: dict[str, plots.SeriesStyle] = {
    "your machine": "main",
    "twin": "data",
    "fix": "learned",
    "best fix": "second",
}


def plot_learning_curve(curve: Curve, metric: str) -> Plot:
    sizes = [max(1, size) for size in curve.points]  # 0 if no label resolves in time
    x = _build_log_axis("training rows", sizes)
    points = list(zip(map(math.log10, sizes), curve.accs, curve.noise, strict=True))
    baseline = Series("baseline", "reference", [(end, curve.majority_baseline) for end in x.bounds])
    return _plot_scores(x, metric, points, baseline)


def plot_sweep(points: Sequence[SweepPoint], setting: str, metric: str) -> Plot:
    """Plot the score against `setting` ("s" or "nStates"), with its values evenly spaced."""
    by_value = {point.s if setting == "s" else point.n_states: point for point in points}
    ticks = [(index, f"{value:g}") for index, value in enumerate(sorted(by_value))]
    stride = math.ceil(len(ticks) / _MAX_SWEEP_TICKS)
    x = Axis(setting, [(-0.3, ""), *ticks[::stride], (len(ticks) - 0.7, "")])
    ordered = enumerate(by_value[value] for value in sorted(by_value))
    scores = [(i, point.acc, point.noise or 0.0) for i, point in ordered if point.acc is not None]
    return _plot_scores(x, metric, scores)


def _plot_scores(
    x: Axis, metric: str, points: Sequence[tuple[float, float, float]], *references: Series
) -> Plot:
    """Plot (x, score, half-width) points as a line inside its 95% band, and `references`."""
    floor, ceiling = (0, 1) if is_fraction_metric(metric) else (-math.inf, math.inf)
    lows = [max(floor, score - half_width) for _, score, half_width in points]
    highs = [min(ceiling, score + half_width) for _, score, half_width in points]
    y = build_score_axis(metric, [*lows, *highs, *(line.points[0][1] for line in references)])
    band = plots.build_band("95% interval", [point[0] for point in points], lows, highs)
    machine = Series("machine", "main", [point[:2] for point in points])
    return plots.build_line_plot(x, y, band, machine, *references)


def plot_live_scores(view: ReportView, live: LiveScores, baseline: float) -> Plot:
    points = {name: list(enumerate(run.by_round, 1)) for name, run in view.live_runs.items()}
    lines = [Series(name, _RUN_STYLES[name], points[name]) for name in points]
    scores = [score for line in lines for _, score in line.points if score is not None]
    x = Axis.from_values(view.live_period, [1, len(live.first_rows)], plots.format_compact, 1)
    y = build_score_axis(view.metric, [*scores, baseline], "live")
    fixed_aim = Series("fixed aim", "reference", [(end, baseline) for end in x.bounds])
    return plots.build_line_plot(x, y, fixed_aim, *reversed(lines))


def plot_churn(churn: Churn) -> Plot:
    steps = [(index + 1) * (churn.window or 1) for index in range(len(churn.trace))]
    x = Axis.from_counts("training steps", steps)
    y = Axis.from_fractions("automata that flip in a step", [0, *churn.trace], min_step=1e-7)
    line = Series("", "main", list(zip(steps, churn.trace, strict=True)))
    return plots.build_line_plot(x, y, line)


def plot_states(histogram: StateHistogram) -> Plot:
    """Plot automaton states, coloured by their side of the include boundary at state 1."""
    counts, edges = histogram.counts, histogram.edges
    bins = [(count, *bounds) for count, bounds in zip(counts, pairwise(edges), strict=True)]
    ticks = [edges[0], (edges[0] + edges[-1]) / 2, edges[-1]]
    return plots.build_histogram(
        Axis("state", [(tick, f"{round(tick):,}") for tick in ticks]),
        Axis.from_counts("automata", counts),
        Series("excluded", "second", [bar for bar in bins if bar[2] <= 1]),
        Series("at the boundary", "reference", [bar for bar in bins if bar[1] < 1 < bar[2]]),
        Series("included", "main", [bar for bar in bins if bar[1] >= 1]),
    )


def plot_clause_lengths(shape: Shape) -> Plot:
    counts, (low, high) = shape.summary.length_hist[1:], shape.healthy_band
    width = max(1, math.ceil(len(counts) / _MAX_HISTOGRAM_BINS))
    bins = [
        (sum(counts[start : start + width]), start + 0.5, start + width + 0.5)
        for start in range(0, len(counts), width)
    ]
    # The band is user-defined, so it is clipped: a huge one would shrink the bars to nothing.
    left, right = (min(bound, 2 * len(counts) + 20) for bound in (max(0, low - 0.5), high + 0.5))
    x = Axis.from_counts("literals in the clause", [len(counts) + width, left, right])
    y = Axis.from_counts("clauses", [bar[0] for bar in bins])
    band = Series(f"healthy band, {low:g} to {high:g}", "good", [(y.bounds[1], left, right)])
    bars = Series("clauses", "main", [bar for bar in bins if bar[0]])
    return plots.build_histogram(x, y, band, bars)


def build_score_axis(metric: str, values: Iterable[float], kind: str = "held-out") -> Axis:
    if is_fraction_metric(metric):
        return Axis.from_fractions(f"{kind} {metric}", values)
    return Axis.from_values(f"{kind} {metric}", values, plots.format_compact, 0.01)


def _build_log_axis(title: str, values: Sequence[int]) -> Axis:
    """Build an axis whose positions are the base-10 logarithms of its labels."""
    low, high = min(values), max(values)
    factors = (1,) if high > 1000 * low else (1, 3) if high > 20 * low else (1, 2, 5)
    candidates = [factor * 10**power for power in range(len(str(high))) for factor in factors]
    if len(tick_values := [value for value in candidates if low <= value <= high]) < 2:
        tick_values = sorted({low, high})
    ticks = [(math.log10(value), plots.format_compact(value)) for value in tick_values]
    return Axis(title, [(math.log10(low) - 0.05, ""), *ticks, (math.log10(high) + 0.05, "")])


def build_score_bars(view: ReportView) -> BarChart:
    bars = [
        Bar(name, value, format_score(value, view.metric), _SCORE_STYLES[name], interval, note)
        for name, value, interval, note in view.scores
    ]
    return _build_unit_range_chart(bars)


def build_learner_bars(learners: Sequence[LearnerScore], metric: str) -> BarChart:
    bars = [
        Bar(learner.name, learner.accuracy, format_score(learner.accuracy, metric), "second")
        for learner in sorted(learners, key=lambda learner: -learner.accuracy)
    ]
    return _build_unit_range_chart(bars)


def _build_unit_range_chart(bars: Sequence[Bar]) -> BarChart:
    """Chart `bars` over [0, 1], widened for a payoff or an R² outside that range."""
    values = [0, 1, *(bar.value for bar in bars)]
    return BarChart(bars, min(values), max(values))


def build_derived_input_bars(inputs: Sequence[DerivedInput], metric: str) -> BarChart:
    losses = [derived.accuracy_lost_without for derived in inputs]
    bars = [
        Bar(derived.name, loss, _format_delta(loss, metric), "good" if loss > 0 else "reference")
        for derived, loss in zip(inputs, losses, strict=True)
    ]
    low = min([0, *losses])
    return BarChart(bars, low, max(0, *losses, low + 0.01))


def build_ablation_bars(ablation: Ablation, metric: str) -> BarChart:
    """Chart the largest score changes, preferring significant ones, with their noise."""
    bars = []
    for note, results in (("dropped", ablation.dropped), ("scrambled", ablation.scrambled)):
        for result in results:
            delta, noise = result.delta, result.noise
            style = ("main" if delta < 0 else "second") if result.is_real else "reference"
            whisker = delta - noise, delta + noise
            bars.append(Bar(result.name, delta, _format_delta(delta, metric), style, whisker, note))
    top = nlargest(_MAX_BARS, bars, key=lambda bar: (bar.style != "reference", abs(bar.value)))
    bounds = [0, *(bound for bar in top for bound in bar.whisker or ())]
    low, high = min(bounds), max(*bounds, min(bounds) + 0.01)
    return BarChart(sorted(top, key=lambda bar: bar.value), low, high, len(bars) - len(top))


def _format_delta(delta: float, metric: str) -> str:
    """Format a score change, in percentage points for a metric in [0, 1]."""
    return f"{100 * delta:+.1f}" if is_fraction_metric(metric) else f"{delta:+.3f}"


def build_recall_bars(accuracy: Accuracy, classes: Sequence[str]) -> BarChart:
    """Chart the classes with the lowest recall."""
    rows = zip(classes, accuracy.per_class_recall, accuracy.per_class_precision, strict=True)
    bars = [
        Bar(name, recall, format_score(recall), note=f"precision {format_score(precision)}")
        for name, recall, precision in rows
        if recall is not None
    ]
    lowest = nsmallest(_MAX_BARS, bars, key=lambda bar: bar.value)
    return BarChart(lowest, 0, 1, len(classes) - len(lowest))


def build_confusion_bars(confusion: Sequence[Sequence[int]], classes: Sequence[str]) -> BarChart:
    """Chart the largest off-diagonal cells of a confusion matrix that is too large to show."""
    cells = [
        (count, true, predicted)
        for true, row in enumerate(confusion)
        for predicted, count in enumerate(row)
        if count and true != predicted
    ]
    bars = [
        Bar(f"{classes[true]} → {classes[predicted]}", count, f"{count:,}", "second")
        for count, true, predicted in nlargest(_MAX_BARS, cells)
    ]
    return _build_top_chart(bars, len(cells))


def build_feature_bars(features: Features) -> BarChart:
    total = sum(feature.weighted for feature in features.contributions)
    top = views.list_top_features(features, _MAX_BARS)
    bars = [Bar(item.name, item.weighted / total, f"{item.weighted / total:.1%}") for item in top]
    return _build_top_chart(bars, len(features.contributions))


def build_block_bars(shape: Shape) -> BarChart:
    top = views.list_top_blocks(shape, _MAX_BARS)
    bars = [Bar(block.name, block.share, f"{block.share:.1%}") for block in top if block.share]
    return _build_top_chart(bars, len(shape.blocks))


def _build_top_chart(bars: Sequence[Bar], total_count: int) -> BarChart:
    """Chart `bars` in descending order. They are a selection from `total_count` values."""
    bars = sorted(bars, key=lambda bar: -bar.value)
    return BarChart(bars, 0, bars[0].value if bars else 1, total_count - len(bars))
