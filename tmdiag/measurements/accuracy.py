"""Group 4: the machine's score, compared with the best constant prediction."""

import math
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field

from tmdiag.base.arrays import Integers, Labels
from tmdiag.base.schema import JsonModel
from tmdiag.data.dataset import Dataset
from tmdiag.data.options import MetricName
from tmdiag.evaluation.dependence import RowDependence
from tmdiag.evaluation.metrics import Metric
from tmdiag.evaluation.statistics import Interval, ScoreTable
from tmdiag.evaluation.study import Study

ScoredOn = Literal["cross-validation", "evalSamples", "samples", "live order"]


class ScoreSummary(JsonModel):
    """A score, and the rows that it was measured on."""

    acc: float
    """The score, in the units of `metric`."""
    interval: Interval
    """95% confidence interval of the score."""
    majority_baseline: float
    """Score of the best constant prediction on these rows."""
    margin: float
    """`acc` minus `majorityBaseline`."""
    held_out: bool
    """False if the machine was, or may have been, trained on these rows."""
    scored_on: ScoredOn
    """Origin of the rows."""
    n_rows: int
    """Number of rows."""


class Accuracy(ScoreSummary):
    """The machine's score, on held-out rows if there are any."""

    metric: MetricName
    """The metric of every "accuracy" in the report."""
    plain: ScoreSummary | None = None
    """Plain accuracy on the same rows, for classification with another metric."""
    confusion: list[list[int]] | None = None
    """Confusion matrix, indexed by true class and then predicted class. Only for single labels."""
    per_class_recall: list[float | None] = Field([])
    """Fraction of each class's rows that are predicted as it. Null for a class without rows."""
    per_class_precision: list[float | None] = Field([])
    """Fraction of each class's predictions that are correct. Null if there are none."""
    balanced_acc: float | None = None
    """Mean recall over the classes."""
    pred_majority_share: float | None = None
    """Fraction of the predictions that are the most frequently predicted class."""
    exact_match: float | None = None
    """For multi-label data, the fraction of rows with every label correct."""
    mean_absolute_error: float | None = None
    """For numeric labels, in the labels' units."""
    root_mean_squared_error: float | None = None
    """For numeric labels, in the labels' units."""
    training: ScoreSummary | None = None
    """Score on `samples`, which the machine was or may have been trained on."""
    twin: ScoreSummary | None = None
    """For an exported machine, the held-out score of a new machine with the same settings."""
    warm: ScoreSummary | None = None
    """For ordered rows, the prequential (test-then-train) score of a new machine."""


class MachinePredictions(NamedTuple):
    """The reported machine's predictions for `study.samples` and `study.scored_samples`."""

    on_samples: Labels
    on_scored: Labels


class _TestSet(NamedTuple):
    truth: Dataset
    dependence: RowDependence
    origin: ScoredOn


def report_accuracy(
    study: Study,
    metric: Metric,
    predictions: MachinePredictions,
    cv_predictions: Labels | None,
    warm: ScoreSummary | None,
) -> Accuracy | None:
    """Compute the `accuracy` group. `cv_predictions` are retrained machines' held-out ones."""
    split, samples, rows = study.split, study.samples, study.held_out_rows
    origin: ScoredOn = "live order" if split.is_prequential else "cross-validation"
    cv_set = _TestSet(study.scored_samples.take_without_bits(rows), split.scored_dependence, origin)
    test_set = _TestSet(study.scored_samples, split.scored_dependence, "samples")
    if split.scores_on_evaluation:
        cv_set, test_set = (subset._replace(origin="evalSamples") for subset in (cv_set, test_set))
    if samples.predictions is not None and study.folds:
        accuracy = _measure_accuracy(samples.predictions[rows], metric, cv_set)
    elif cv_predictions is not None and not study.exported_machine:
        accuracy = _measure_accuracy(cv_predictions, metric, cv_set)
    elif len(study.scored_samples):
        accuracy = _measure_accuracy(predictions.on_scored, metric, test_set)
    else:
        return None
    scores, training_set = {"warm": warm}, _TestSet(samples, study.dependence, "samples")
    if len(samples):
        scores["training"] = _summarize_score(predictions.on_samples, metric, training_set)
    if cv_predictions is not None and (study.exported_machine or samples.predictions is not None):
        scores["twin"] = _summarize_score(cv_predictions, metric, cv_set)
    return accuracy.model_copy(update=scores)


def summarize_warm_score(study: Study, metric: Metric, predictions: Labels) -> ScoreSummary:
    """Score prequential `predictions` of all samples, on the rows after `options.warm_up`."""
    rows = slice(int(study.options.warm_up * len(predictions)), None)
    test_set = _TestSet(study.samples.take_without_bits(rows), study.dependence, "live order")
    return _summarize_score(predictions[rows], metric, test_set)


def _summarize_score(predictions: Labels, metric: Metric, test_set: _TestSet) -> ScoreSummary:
    table = ScoreTable(metric, test_set.truth, test_set.dependence)
    score = table.estimate_mean(table.score_samples(predictions))
    return ScoreSummary(
        acc=score.value,
        interval=table.compute_interval(score),
        majority_baseline=table.baseline_scores.mean(),
        margin=score.value - table.baseline_scores.mean(),
        held_out=test_set.origin != "samples",
        scored_on=test_set.origin,
        n_rows=len(test_set.truth),
    )


def _measure_accuracy(predictions: Labels, metric: Metric, test_set: _TestSet) -> Accuracy:
    """Score `predictions`, and add the per-class or regression statistics of the task."""
    space, truth, fields = metric.space, test_set.truth, dict[str, object](metric=metric.name)
    y_true, y_pred, n_classes = truth.labels, space.to_targets(predictions), len(space.names)
    if space.task == "multilabel":
        fields |= _compute_class_rates(*(y.sum(axis=0) for y in (y_true & y_pred, y_true, y_pred)))
        fields["exact_match"] = (y_true == y_pred).all(axis=1).mean()
    elif space.has_classes:
        counts = np.bincount(y_true * n_classes + y_pred, minlength=n_classes**2)
        matrix = counts.reshape(n_classes, n_classes)
        fields |= _compute_class_rates(matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0))
        fields["confusion"] = matrix.tolist()
        fields["pred_majority_share"] = matrix.sum(axis=0).max() / len(truth)
    if truth.numeric_labels is not None and metric.name in ("hit", "r2"):
        residuals = truth.numeric_labels - space.to_numeric(predictions)
        fields["mean_absolute_error"] = np.abs(residuals).mean()
        fields["root_mean_squared_error"] = math.sqrt((residuals**2).mean())
    if metric.name != "accuracy" and space.task != "regression":
        fields["plain"] = _summarize_score(predictions, Metric("accuracy", space), test_set)
    return Accuracy.model_validate(vars(_summarize_score(predictions, metric, test_set)) | fields)


def _compute_class_rates(hits: Integers, n_true: Integers, n_pred: Integers) -> dict[str, object]:
    """Compute recall, precision and balanced accuracy from per-class counts (n_classes,)."""
    recalls, precisions = (
        [count / total if total else None for count, total in zip(hits, totals, strict=True)]
        for totals in (n_true, n_pred)
    )
    mean = np.mean([recall for recall in recalls if recall is not None]) if n_true.any() else None
    return {"per_class_recall": recalls, "per_class_precision": precisions, "balanced_acc": mean}
