"""Comparison of two reports: which scores, causes and findings changed significantly.

"Noise" is the half-width of the 95% interval of a difference, from sampling and training seeds.
"""

import math
from collections.abc import Iterator
from statistics import NormalDist
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field
from scipy.special import stdtrit

from tmdiag.base.arrays import Scores
from tmdiag.base.display import DisplayMixin
from tmdiag.base.errors import InputError
from tmdiag.base.schema import JsonModel
from tmdiag.data.options import MetricName
from tmdiag.evaluation.metrics import TITLES
from tmdiag.evaluation.statistics import Z_95, Interval
from tmdiag.measurements.accuracy import ScoreSummary
from tmdiag.reports.schemas import SEVERITIES, Cause, Finding, Report

Verdict = Literal["regressed", "improved", "unchanged", "incomparable"]
Direction = Literal["better", "worse", "within noise", "not judged"]

DEFAULT_TOLERANCE = 0.01
INFLATING_FINDING_IDS = {"label-leak", "repeated-rows"}
"""The checks whose effect is to inflate the scores. `reports` may not import `diagnosis`."""

_MACHINE, _BASELINE, _BALANCED = "machine score", "baseline score", "balanced score"
# Fixing the data typically changes the cause from `data` to `model`, so they rank equally.
_CAUSE_RANKS = {"healthy": 0, "inconclusive": 1, "model": 1, "data": 1, "both": 2}
_RARE_CLASS_FRACTION = 0.02  # a class with fewer of the rows may be absent from a log by chance
_MAX_SEED_NOISE = 0.05
_MIN_PAIRED_BLOCKS = 5


class Difference(JsonModel):
    """One quantity in both reports."""

    name: str
    """The quantity's name."""
    before: float
    """Its old value."""
    after: float
    """Its new value."""
    delta: float
    """`after` minus `before`."""
    noise: float | None
    """The 95% half-width of `delta` from sampling and training seeds; at least the tolerance."""
    direction: Direction
    """`not judged` for descriptive quantities, and for scores that are not comparable."""

    @property
    def description(self) -> str:
        verb = "rose" if self.delta > 0 else "fell"
        return f"the {self.name} {verb} from {self.before:.3f} to {self.after:.3f}"


class ChangedSetting(JsonModel):
    """A setting of the machine or its training. Null stands for the default."""

    setting: str
    """Its name in a request."""
    before: Any
    """Its old value."""
    after: Any
    """Its new value."""


class Comparison(DisplayMixin, JsonModel):
    """The changes from one report to another."""

    schema_version: Literal[1] = 1
    """The version of this schema."""
    verdict: Verdict
    """`regressed` if `worse` is not empty, regardless of `better`."""
    summary: str
    """The verdict in a sentence."""
    worse: list[str]
    """Significantly lower scores, a significantly worse cause, and new critical findings."""
    better: list[str]
    """Significantly higher scores, a significantly milder cause, and resolved critical findings."""
    notes: list[str]
    """Why the reports are not comparable, and other caveats."""
    metric: MetricName | None = None
    """The scores' metric: that of both reports or, if theirs differ, plain accuracy."""
    is_paired: bool = False
    """Whether a paired test was used, because both reports score the same rows."""
    cause_before: Cause | None
    """The old report's cause, or null if it has no diagnosis."""
    cause_after: Cause | None
    """The new report's cause, or null if it has no diagnosis."""
    differences: list[Difference]
    """Every quantity that both reports have."""
    compares_findings: bool
    """Whether both reports ran the same checks."""
    new_findings: list[Finding] = Field([])
    """Findings that are new, or more severe than before."""
    gone_findings: list[Finding] = Field([])
    """Findings that only the old report has."""
    settings: list[ChangedSetting]
    """The settings that differ."""

    @property
    def score(self) -> Difference | None:
        """The difference in the machine's score."""
        return next((entry for entry in self.differences if entry.name == _MACHINE), None)

    def _format_summary(self) -> str:
        return f"{self.verdict}. {self.summary}"


class _Quantity(NamedTuple):
    value: float | None
    half_width: float | None = None
    """Of its 95% interval. None for a quantity that is reported but not tested."""


def compare(
    before: Report,
    after: Report,
    tolerance: float = DEFAULT_TOLERANCE,
    *,
    comparison_count: int = 1,
) -> Comparison:
    """Compare two reports. A score change counts if it exceeds both its noise and `tolerance`.

    The noise is Bonferroni-corrected for `comparison_count` simultaneous comparisons.
    """
    check_tolerance(tolerance)
    correction = NormalDist().inv_cdf(NormalDist().cdf(-Z_95) / comparison_count) / -Z_95
    incompatibilities = list(_iter_incompatibilities(before, after))
    old_cause, new_cause = get_cause(before), get_cause(after)
    has_same_checks = has_run_checks(before) and has_run_checks(after)
    has_same_checks &= (old_cause is None) == (new_cause is None)
    added, removed = _compare_findings(before, after) if has_same_checks else ([], [])
    added_ids, removed_ids = (
        [finding.id for finding in findings if finding.severity == "critical"]
        for findings in (added, removed)
    )
    leak_ids = [id for id in removed_ids + added_ids if id in INFLATING_FINDING_IDS]
    is_tested = not incompatibilities and not leak_ids
    differences = [
        build_difference(name, old, new, max(correction * noise, tolerance))
        if is_tested and noise is not None
        else build_difference(name, old, new, None)
        for name, old, new, noise in _iter_shared_quantities(before, after)
    ]

    worse = [entry.description for entry in differences if entry.direction == "worse"]
    worse += [f"{id} is a new critical finding" for id in added_ids]
    better = [entry.description for entry in differences if entry.direction == "better"]
    better += [f"the critical finding {id} is gone" for id in removed_ids]
    notes = incompatibilities + list(_iter_caveats(before, after, differences, has_same_checks))
    if leak_ids:
        notes.append(f"The scores aren't judged, as {leak_ids[0]} inflates those of one report.")
    elif sign := is_tested and _compare_causes(before, after, correction):
        (worse if sign > 0 else better).insert(0, f"the cause went from {old_cause} to {new_cause}")
    elif old_cause != new_cause and has_same_checks and is_tested:
        notes.append("The cause changed, but to one that is no graver or milder beyond noise.")
    verdict: Verdict
    if incompatibilities:
        verdict, summary = "incomparable", "The reports can't be compared."
    elif worse:
        verdict, summary = "regressed", f"Worse than before: {'; '.join(worse)}."
    elif better:
        verdict, summary = "improved", f"Better than before: {'; '.join(better)}."
    else:
        verdict, summary = "unchanged", "No score moved beyond noise."
    return Comparison(
        verdict=verdict,
        summary=summary,
        worse=worse,
        better=better,
        notes=notes,
        metric=_find_shared_metric(before, after),
        is_paired=is_tested and _compute_paired_deltas(before, after) is not None,
        cause_before=old_cause,
        cause_after=new_cause,
        differences=differences,
        compares_findings=has_same_checks,
        new_findings=added,
        gone_findings=removed,
        settings=_compare_settings(before, after),
    )


def check_tolerance(tolerance: float) -> None:
    if not 0 <= tolerance <= 1:
        raise InputError("tolerance", f"must be from 0 to 1, not {tolerance}")


def has_run_checks(report: Report) -> bool:
    """Whether the checks for findings ran. An inspection runs them without a diagnosis."""
    return report.diagnosis is not None or "diagnosis" in report.unavailable


def get_cause(report: Report) -> Cause | None:
    return report.diagnosis.cause if report.diagnosis else None


def build_difference(name: str, old: float, new: float, noise: float | None) -> Difference:
    """Classify the change from `old` to `new` against `noise`. With None, it is not tested."""
    direction: Direction = "not judged" if noise is None else "within noise"
    if noise is not None and abs(new - old) > noise:
        direction = "better" if new > old else "worse"
    values = {"before": old, "after": new, "delta": new - old}
    return Difference(name=name, **values, noise=noise, direction=direction)


def _compare_findings(before: Report, after: Report) -> tuple[list[Finding], list[Finding]]:
    """Return the findings that are new or more severe in `after`, and those absent from it."""
    rank, new_ids = SEVERITIES.index, {finding.id for finding in after.findings}
    # Findings are sorted by severity: reversed, the most severe with a duplicate id prevails.
    old_ranks = {finding.id: rank(finding.severity) for finding in reversed(before.findings)}
    added = [new for new in after.findings if rank(new.severity) > old_ranks.get(new.id, -1)]
    return added, [old for old in before.findings if old.id not in new_ids]


def _compare_settings(before: Report, after: Report) -> list[ChangedSetting]:
    old, new = (report.subject.machine | report.subject.options for report in (before, after))
    return [
        ChangedSetting(setting=name, before=old.get(name), after=new.get(name))
        for name in old | new
        if old.get(name) != new.get(name)
    ]


def _compare_causes(before: Report, after: Report, correction: float) -> int:
    """Return 1 for a worse cause and -1 for a milder one, if a budget share moved significantly.

    Otherwise return 0: near a threshold, the cause can flip by chance.
    """
    old, new = before.diagnosis, after.diagnosis
    if not old or not new or _CAUSE_RANKS[old.cause] == _CAUSE_RANKS[new.cause]:
        return 0
    milder, worse = sorted((old, new), key=lambda diagnosis: _CAUSE_RANKS[diagnosis.cause])
    sign = 1 if worse is new else -1
    # With far fewer rows the intervals widen until no change is significant, so that counts too.
    lacks_rows = worse.cause == "inconclusive" and 2 * worse.rows_scored < milder.rows_scored
    if lacks_rows or not (milder.budget and worse.budget):
        return sign
    seed_noise = _estimate_seed_noise(before) / max(1 - (worse.baseline_accuracy or 0), 1e-9)
    for share, extra_noise in (("lost_by_model", seed_noise), ("left_by_data", 0)):
        low, high = getattr(milder.budget, share), getattr(worse.budget, share)
        low_width = _compute_half_width(low, getattr(milder.intervals, share))
        high_width = _compute_half_width(high, getattr(worse.intervals, share))
        if high - low > correction * math.hypot(low_width, high_width, extra_noise):
            return sign
    return 0


def _iter_incompatibilities(before: Report, after: Report) -> Iterator[str]:
    """Yield a sentence for each reason that the reports' scores are not comparable."""
    old, new, shared = _get_metric(before), _get_metric(after), _find_shared_metric(before, after)
    if not old or not new:
        prefix = "One report has no" if old or new else "Neither report has a"
        yield f"{prefix} score: that needs samples, and the group 'accuracy' or 'diagnosis'."
    elif shared is None:
        yield f"One report is scored by {TITLES[old]}, the other by {TITLES[new]}."
    elif _is_held_out(before) != _is_held_out(after):
        yield "One machine is scored on held-out rows, the other on rows that it may have seen."
    # Hit rate and R² score numeric values, so they are independent of a machine's bins.
    classes_differ = _has_extra_classes(before, after) or _has_extra_classes(after, before)
    if classes_differ and shared not in ("hit", "r2"):
        yield "The reports have different classes, so they are about different problems."


def _has_extra_classes(report: Report, other: Report) -> bool:
    """Whether classes that `other` lacks hold over `_RARE_CLASS_FRACTION` of `report`'s rows."""
    classes, shared = report.subject.classes, set(other.subject.classes)
    counts = report.data.class_counts if report.data else None
    if not counts or len(counts) != len(classes):
        return not shared.issuperset(classes)
    extra_rows = sum(n for name, n in zip(classes, counts, strict=True) if name not in shared)
    return extra_rows > _RARE_CLASS_FRACTION * sum(counts)


def _iter_caveats(
    before: Report, after: Report, differences: list[Difference], has_same_checks: bool
) -> Iterator[str]:
    if not has_same_checks:
        yield "Findings are left out, as the reports didn't both look for the same ones."
    if _get_metric(before) != _get_metric(after) and _find_shared_metric(before, after):
        yield "The reports have different metrics, so the scores here are plain accuracy."
    for difference in differences:
        if difference.name == _BASELINE and abs(difference.delta) > 0.05:
            yield f"{difference.description.capitalize()}, which moves every score with it."
    if ("predictions" in before.subject.given) != ("predictions" in after.subject.given):
        yield "One score is that of real predictions, the other that of a machine trained here."
    if before.subject.source != "exported" and not (before.ablation or _get_seed_spread(before)):
        yield "Without the group 'ablation', the noise may leave out the luck of training."
    if not _is_held_out(before) and not _is_held_out(after):
        yield "Both machines may have seen the rows that they are scored on."


def _is_held_out(report: Report) -> bool:
    if report.diagnosis:
        return report.diagnosis.machine_basis != "exported, may have seen the rows"
    return report.accuracy is None or report.accuracy.held_out


def _get_metric(report: Report) -> MetricName | None:
    if report.diagnosis and report.diagnosis.intervals:
        return report.diagnosis.metric
    return report.accuracy.metric if report.accuracy else None


def _find_shared_metric(before: Report, after: Report) -> MetricName | None:
    """Return the metric of both reports or, if theirs differ, plain accuracy if both have it."""
    if _get_metric(before) == _get_metric(after):
        return _get_metric(before)
    is_shared = all(_MACHINE in _collect_quantities(side, "accuracy") for side in (before, after))
    return "accuracy" if is_shared else None


def _iter_shared_quantities(
    before: Report, after: Report
) -> Iterator[tuple[str, float, float, float | None]]:
    """Yield (name, old value, new value, noise or None) for each quantity in both reports."""
    metric = _find_shared_metric(before, after)
    new_quantities = _collect_quantities(after, metric)
    for name, (old, old_width) in _collect_quantities(before, metric).items():
        new, new_width = new_quantities.get(name, _Quantity(None))
        if name == _BALANCED:  # tested if it is either report's metric, with that one's interval
            old_width, new_width = old_width or new_width, new_width or old_width
        noise = None if old_width is None or new_width is None else math.hypot(old_width, new_width)
        if name == _MACHINE and noise is not None:
            noise = _estimate_machine_noise(before, after, noise)
        if old is not None and new is not None:
            yield name, old, new, noise


def _estimate_machine_noise(before: Report, after: Report, unpaired_noise: float) -> float:
    """Return the noise of the machine's score: a paired t interval on the same rows."""
    if (deltas := _compute_paired_deltas(before, after)) is None:
        return math.hypot(unpaired_noise, _estimate_seed_noise(before))
    noise = stdtrit(len(deltas) - 1, 0.975) * deltas.std(ddof=1) / math.sqrt(len(deltas))
    # The deltas include seed variance, except for a seed effect that is common to all blocks.
    return max(float(noise), _estimate_seed_noise(before, is_paired=True))


def _compute_paired_deltas(before: Report, after: Report) -> Scores | None:
    """Return the score change in each block of rows, or None if the rows or metrics differ."""
    old, new = (report.diagnosis and report.diagnosis.trace for report in (before, after))
    if not old or not new or _get_metric(before) != _get_metric(after):
        return None
    is_paired = old.rows == new.rows and len(old.blocks) == len(new.blocks) >= _MIN_PAIRED_BLOCKS
    return np.array(new.blocks) - np.array(old.blocks) if is_paired else None


def _get_seed_spread(report: Report) -> float:
    return report.diagnosis.trace.seed_spread if report.diagnosis and report.diagnosis.trace else 0


def _estimate_seed_noise(before: Report, *, is_paired: bool = False) -> float:
    """Return the 95% half-width of the score difference between two training seeds.

    It is the old machine's, and capped, so that an erratic machine cannot excuse a regression.
    """
    has_predictions = before.diagnosis and before.diagnosis.machine_basis == "predictions"
    spread = _get_seed_spread(before)
    # An exported machine has no seed. The interval of a mean over seeds has their variance.
    if not has_predictions and (before.subject.source == "exported" or (spread and not is_paired)):
        return 0
    spread = spread or (before.ablation.seed_spread if before.ablation else 0)
    return min(Z_95 * math.sqrt(2) * spread, _MAX_SEED_NOISE)


def _compute_half_width(value: float | None, interval: Interval) -> float:
    """Return the larger distance from `value` to a bound, as intervals are clipped to [0, 1]."""
    return max(abs(bound - (value or 0)) for bound in interval)


def _collect_quantities(report: Report, metric: MetricName | None) -> dict[str, _Quantity]:
    """Return the scores in `metric`, then those without a known noise, which are not tested."""
    accuracy, diagnosis, automata = report.accuracy, report.diagnosis, report.automata
    is_own = metric == _get_metric(report)
    scores = _collect_scores(report) if is_own else _collect_plain_scores(report) if metric else {}
    balanced = diagnosis.balanced.machine_accuracy if diagnosis and diagnosis.balanced else None
    untested = {
        _BALANCED: balanced or (accuracy.balanced_acc if accuracy else None),
        "warm score": accuracy.warm.acc if is_own and accuracy and accuracy.warm else None,
        "settledness": automata.settledness.mean if automata else None,
        "diversity": automata.diversity.overall if automata else None,
        "disagreement": automata.disagreement.overall if automata else None,
        "mean clause length": report.shape.summary.mean_length if report.shape else None,
    }
    quantities = scores | {name: _Quantity(value) for name, value in untested.items()}
    if _get_metric(report) == "balanced":
        quantities[_BALANCED] = _Quantity(None) if is_own else _collect_scores(report)[_MACHINE]
    return quantities


def _collect_scores(report: Report) -> dict[str, _Quantity]:
    """Return the scores in the report's own metric."""
    if not (diagnosis := report.diagnosis) or not diagnosis.intervals:
        return _collect_summary_scores(report.accuracy)
    machine = _compute_half_width(diagnosis.machine_accuracy, diagnosis.intervals.machine_accuracy)
    best = _compute_half_width(diagnosis.best_accuracy, diagnosis.intervals.best_accuracy)
    # The best reference learner represents the data, as the best score varies with the search.
    reference = max((learner.accuracy for learner in diagnosis.learners), default=None)
    budget, plain = diagnosis.budget, diagnosis.plain
    return {
        _MACHINE: _Quantity(diagnosis.machine_accuracy, machine),
        "reference score": _Quantity(reference, max(machine, best)),
        "twin score": _Quantity(diagnosis.twin_accuracy),
        "best score": _Quantity(diagnosis.best_accuracy),
        _BASELINE: _Quantity(diagnosis.baseline_accuracy),
        "plain accuracy": _Quantity(plain.machine_accuracy if plain else None),
        "share lost by the model": _Quantity(budget.lost_by_model if budget else None),
        "share left by the data": _Quantity(budget.left_by_data if budget else None),
    }


def _collect_plain_scores(report: Report) -> dict[str, _Quantity]:
    """Return the plain accuracies of a report that has another metric."""
    if report.diagnosis and (plain := report.diagnosis.plain):
        half_width = _compute_half_width(plain.machine_accuracy, plain.interval)
        machine = _Quantity(plain.machine_accuracy, half_width)
        return {_MACHINE: machine, _BASELINE: _Quantity(plain.baseline_accuracy)}
    return _collect_summary_scores(report.accuracy.plain if report.accuracy else None)


def _collect_summary_scores(summary: ScoreSummary | None) -> dict[str, _Quantity]:
    if summary is None:
        return {}
    machine = _Quantity(summary.acc, _compute_half_width(summary.acc, summary.interval))
    return {_MACHINE: machine, _BASELINE: _Quantity(summary.majority_baseline)}
