"""Metrics: per-sample scores, whose mean is a report's score, and running scores for streams."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from tmdiag.base.arrays import Floats, Integers, Labels, Scores
from tmdiag.base.errors import InputError
from tmdiag.data.dataset import Dataset
from tmdiag.data.labels import LabelSpace
from tmdiag.data.options import MetricName, Options

TITLES: dict[MetricName, str] = {
    "accuracy": "accuracy",
    "balanced": "balanced accuracy",
    "hit": "hit rate",
    "r2": "R²",
    "payoff": "payoff",
}

_GRID_SIZE = 201  # evenly spaced constants that the hit-rate baseline chooses from
_EPSILON = 1e-9  # so that an error of exactly `within` is a hit despite rounding


@dataclass
class MetricState:
    """The sufficient statistics of a running score, apart from the class counts."""

    class_sums: Scores  # for each class, the sum of its samples' unnormalised scores
    baseline_sums: Scores  # hit: each constant's hit count; r2: the labels' mean and Welford M2

    @classmethod
    def create(cls, metric: Metric) -> Self:
        size = len(metric.list_constants()) if metric.name == "hit" else 2
        return cls(np.zeros(len(metric.space.names)), np.zeros(size))


@dataclass(frozen=True, eq=False)
class Metric:
    """Scores predictions: class indices of `space`, floats if continuous, or rows of bits."""

    name: MetricName
    space: LabelSpace
    reason: str = "as asked"
    payoff: Scores = field(default_factory=lambda: np.zeros((0, 0)))  # [true, predicted]

    @classmethod
    def choose_default(cls, space: LabelSpace) -> Self:
        if space.label_range:
            return cls("r2", space, "as the labels are quantities")
        return cls("accuracy", space, "as it is a fair summary of these classes")

    @classmethod
    def from_options(cls, options: Options, space: LabelSpace, has_within: bool) -> Self:
        """The metric that `options` name or imply. Raises if it does not apply to `space`."""
        name, reason = options.metric, "as asked"
        if name == "auto" and has_within:
            name, reason = "hit", "as `within` was given"
        elif name == "auto" and options.payoff is not None:
            name, reason = "payoff", "as `payoff` was given"
        elif name == "auto" and options.task == "ordered":
            name, reason = "r2", "as the classes are ordered"
        elif name == "auto":
            return cls.choose_default(space)
        if name == "hit" and not has_within:
            raise InputError("options.within", "is needed with the metric hit")
        if name in ("hit", "r2") and not (space.label_range or space.values):
            problem = "needs numeric labels, or `classes` in ascending order with task=ordered"
            raise InputError("options.metric", f"{name} {problem}")
        if name not in ("hit", "r2") and space.task == "regression":
            raise InputError("options.metric", f"{name} needs classes, but the task is regression")
        rows, n_classes = options.payoff or [], len(space.names)
        is_square = space.has_classes and [len(row) for row in rows] == [n_classes] * n_classes
        if name == "payoff" and not is_square:
            problem = f"must have {n_classes} rows of {n_classes} numbers, for single-label classes"
            raise InputError("options.payoff", problem)
        return cls(name, space, reason, np.array(rows if name == "payoff" else [], float))

    def _score_unnormalized(self, targets: Dataset, predictions: Labels) -> Scores:
        """Each prediction's squared error (r2), payoff, or correctness (the other metrics)."""
        count = len(predictions)
        if self.name in ("hit", "r2"):
            assert targets.numeric_labels is not None
            errors = np.abs(self.space.to_numeric(predictions) - targets.numeric_labels[:count])
            if self.name == "r2":
                return np.asarray(errors**2)
            assert targets.within is not None
            return np.asarray(errors <= targets.within[:count] + _EPSILON, float)
        y_pred, y_true = self.space.to_targets(predictions), targets.labels[:count]
        return self.payoff[y_true, y_pred] if self.name == "payoff" else y_pred == y_true

    def score_samples(self, targets: Dataset, predictions: Labels) -> Scores:
        """Score the first `len(predictions)` targets, with the variance or class weights of all."""
        scores = self._score_unnormalized(targets, predictions)
        if self.name in ("hit", "payoff"):
            return scores
        if self.name == "r2":
            assert targets.numeric_labels is not None
            return np.asarray(1 - scores / (targets.numeric_labels.var() or math.inf))
        losses = (~scores).astype(float)
        if self.name == "balanced":
            losses *= compute_class_weights(targets.labels)[: len(scores)]
        return np.asarray(1 - (losses.mean(axis=1) if losses.ndim == 2 else losses))

    def update(self, state: MetricState, targets: Dataset, y_pred: Labels, n_previous: int) -> None:
        """Add a batch of single-label samples to `state`, which holds `n_previous` so far."""
        scores = self._score_unnormalized(targets, y_pred)
        state.class_sums += np.bincount(targets.labels, scores, len(state.class_sums))
        values = targets.numeric_labels
        if self.name == "r2" and values is not None:  # Chan's parallel variance update
            delta, n_total = values.mean() - state.baseline_sums[0], n_previous + len(values)
            squares = len(values) * (values.var() + delta**2 * n_previous / n_total)
            state.baseline_sums += [delta * len(values) / n_total, squares]
        elif self.name == "hit" and values is not None:
            errors = np.abs(self.list_constants()[:, None] - values)
            state.baseline_sums += (errors <= targets.within).sum(axis=1)

    def compute(self, state: MetricState, class_counts: Integers) -> tuple[float, float]:
        """The score of all samples in `state`, and that of the best constant prediction."""
        total, n_samples = state.class_sums.sum(), int(class_counts.sum())
        if self.name == "balanced":
            present = class_counts > 0
            return (state.class_sums[present] / class_counts[present]).mean(), 1 / present.sum()
        if self.name == "r2":
            return 1 - total / state.baseline_sums[1] if state.baseline_sums[1] else 0, 0
        sums = state.baseline_sums if self.name == "hit" else self._apply_payoff(class_counts)
        return total / n_samples, sums.max() / n_samples

    def compute_max_scores(self, targets: Dataset) -> Scores:
        """The highest score that any prediction could get on each sample."""
        if self.name == "payoff":
            return np.asarray(self.payoff.max(axis=1)[targets.labels])
        return np.ones(len(targets))

    def list_constants(self, bounds: tuple[float, float] | None = None) -> Floats:
        """The class values, then a grid over `bounds` (by default the range of the labels)."""
        values = np.array(self.space.values or ())
        low, high = bounds or self.space.label_range or (values.min(), values.max())
        return np.concatenate([values, np.linspace(low, high, _GRID_SIZE)])

    def predict_baseline(self, targets: Dataset) -> Labels:
        """The constant prediction with the highest score on `targets`, repeated for each."""
        labels, values, within = targets.labels, targets.numeric_labels, targets.within
        best: Any
        if self.name == "r2" and values is not None:
            best = values.mean()
        elif self.name == "hit" and values is not None and within is not None:
            constants = self.list_constants((float(values.min()), float(values.max())))
            n_opened = np.searchsorted(np.sort(values - within - _EPSILON), constants, side="right")
            n_closed = np.searchsorted(np.sort(values + within + _EPSILON), constants)
            best = constants[(n_opened - n_closed).argmax()]  # in the most tolerance intervals
        elif labels.ndim == 2:
            best = (labels.mean(axis=0) > 0.5).astype(np.uint8)
        else:
            best = self._apply_payoff(np.bincount(labels, minlength=len(self.space.names))).argmax()
        return np.broadcast_to(best, (len(targets), *np.shape(best)))

    def choose_predictions(self, outputs: Scores, space: LabelSpace, training: Dataset) -> Labels:
        """The predictions that maximise the expected score (the Bayes decision rule).

        `outputs` are probabilities (n_samples, classes of `space`), or a regression's means.
        """
        if space.task == "regression":
            return np.asarray(outputs[:, 0], float)
        if space.task == "multilabel":
            threshold = training.labels.mean(axis=0) if self.name == "balanced" else 0.5
            return np.asarray(outputs > threshold, np.uint8)
        values = np.array(space.values or ())
        if self.name == "r2":
            center = values.mean()  # a linear model's probabilities sum to 1 only approximately
            return np.asarray(center + outputs @ (values - center))
        if self.name == "hit" and training.within is not None:
            tolerances = np.quantile(training.within, np.linspace(0.1, 0.9, 9)) + _EPSILON
            hit_rates = (np.abs(values[:, None, None] - values[:, None]) <= tolerances).mean(axis=2)
            hit_rates += 1e-3 * np.eye(len(values))  # ties go to the most probable class
            return np.asarray(values[(outputs @ hit_rates).argmax(axis=1)])
        if self.name == "balanced":
            counts = np.bincount(training.labels, minlength=len(space.names))
            outputs = outputs * (counts > 0) / np.maximum(1, counts)
        return np.asarray(self._apply_payoff(outputs).argmax(axis=1))

    def _apply_payoff(self, class_weights: Scores) -> Scores:
        """The expected score of predicting each class, given the true classes' weights."""
        return class_weights @ self.payoff if self.name == "payoff" else class_weights

    def format_score(self, score: float) -> str:
        if self.name in ("r2", "payoff"):
            return f"{TITLES[self.name]} {score:z.3f}"
        return f"{score:z.1%}"

    def format_difference(self, difference: float) -> str:
        if self.name in ("r2", "payoff"):
            return f"{difference:z.3f} of {TITLES[self.name]}"
        return f"{100 * difference:z.1f} points"


def compute_class_weights(labels: Labels) -> Floats:
    """Each sample's inverse class frequency, scaled to mean 1. Per column if multilabel."""
    if labels.ndim == 2:
        return np.column_stack([compute_class_weights(column) for column in labels.T])
    counts = np.bincount(labels)
    return np.asarray(len(labels) / (counts[labels] * np.count_nonzero(counts)))
