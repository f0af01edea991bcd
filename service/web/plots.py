"""The plots of a stream's timeline and of a case's history."""

import math
from collections.abc import Sequence

from service.projects.history import CaseResult, Revision
from tmdiag.render.html import plots
from tmdiag.render.html.charts import build_score_axis
from tmdiag.render.html.plots import Axis, Plot, Series
from tmdiag.streams.schemas import StreamTimeline

_MAX_POINTS = 80  # about one for every four pixels; rendering competes with batches for CPU time
_MIN_SCORE_RANGE = 0.1  # so that noise in a constant score is not magnified


def plot_recent_score(timeline: StreamTimeline, metric: str = "accuracy") -> Plot | None:
    """Plot both machines' recent score and the baseline's. Return None if there are no values."""
    baseline = _extract_points(timeline, "twin", "score", "recent_baseline_accuracy")
    machine_series = _build_machine_series(timeline, "score", "recent_accuracy")
    series = [Series("baseline", "reference", baseline), *machine_series]
    if not (values := [point[1] for line in series for point in line.points]):
        return None
    return _plot_with_alerts(timeline, build_score_axis(metric, values, "recent"), series)


def plot_vital(timeline: StreamTimeline, field: str, title: str) -> Plot | None:
    """Plot one field of both machines' `vitals`. Return None if it has no values yet."""
    series = _build_machine_series(timeline, "vitals", field)
    if not (values := [point[1] for line in series for point in line.points]):
        return None
    if field == "churn":
        y_axis = Axis.from_fractions(title, [0, *values], min_step=1e-7)
    else:
        y_axis = Axis.from_values(title, [0, *values], plots.format_compact, 0.01)
    return _plot_with_alerts(timeline, y_axis, series)


def _build_machine_series(timeline: StreamTimeline, group: str, field: str) -> list[Series]:
    return [
        Series("twin", "second", _extract_points(timeline, "twin", group, field)),
        Series("your machine", "main", _extract_points(timeline, "real", group, field)),
    ]


def _extract_points(
    timeline: StreamTimeline, machine: str, group: str, field: str
) -> list[tuple[float, float]]:
    """Return (sample count, `point.<machine>.<group>.<field>`) for the subsampled timeline."""
    values = {}
    step = math.ceil(len(timeline.points) / _MAX_POINTS) or 1
    for point in reversed(timeline.points[::-step]):
        measurements = getattr(getattr(point, machine), group)
        if (value := getattr(measurements, field, None)) is not None:
            # A snapshot's values belong to the sample at which it was taken.
            values[getattr(measurements, "at_sample", point.samples_seen)] = value
    return list(values.items())


def _plot_with_alerts(timeline: StreamTimeline, y_axis: Axis, series: list[Series]) -> Plot:
    """Plot `series` against the sample count, with a vertical line at each alert."""
    x_axis = Axis.from_counts("samples", [timeline.points[-1].samples_seen])
    alert_samples = sorted({alert.at_sample for alert in timeline.alerts})
    marks = [(x, y) for x in alert_samples for y in (*y_axis.bounds, None)]
    return plots.build_line_plot(x_axis, y_axis, Series("alert", "mark", marks), *series)


def plot_case_trend(results: Sequence[CaseResult], revisions: Sequence[Revision]) -> Plot | None:
    """Plot a case's score and its 95% interval against the index in `revisions`."""
    indices = {revision.revision: index for index, revision in enumerate(revisions)}
    points: list[tuple[float, ...]] = [
        (indices[result.revision], score.value, *(score.interval or (score.value, score.value)))
        for result in results
        if (score := result.score)
    ]
    if not points:
        return None
    if len(points) == 1:  # a line needs two points, so draw a short horizontal segment
        points = [(points[0][0] + offset, *points[0][1:]) for offset in (-0.1, 0.1)]
    xs, values, lows, highs = zip(*points, strict=True)
    margin = max(0, _MIN_SCORE_RANGE - max(highs) + min(lows)) / 2
    x_axis = Axis("revision", [(-0.2, ""), (len(revisions) - 0.8, "")])
    y_axis = Axis("score", [(min(lows) - margin, ""), (max(highs) + margin, "")])
    line = Series("score", "main", list(zip(xs, values, strict=True)))
    return Plot(x_axis, y_axis, [plots.build_band("95% interval", xs, lows, highs), line])
