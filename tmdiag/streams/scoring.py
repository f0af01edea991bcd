"""A machine's running score and churn, in memory that does not grow with the stream."""

from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from pydantic import Field

from tmdiag.base.arrays import Bits, Labels
from tmdiag.data.dataset import Dataset
from tmdiag.data.options import Thresholds
from tmdiag.evaluation.metrics import Metric, MetricState
from tmdiag.measurements.automata import Churn, classify_churn_trend
from tmdiag.streams.schemas import StreamScore
from tmdiag.streams.serialization import SavedArray

RECENT_WINDOW = 1000
_N_FLIP_POINTS = 128  # a `FlipHistory` keeps up to about twice this many points


@dataclass
class PredictionWindow:
    """A sliding window of targets, with the predictions of one or more machines."""

    columns: SavedArray = field(default_factory=lambda: np.zeros((0, 0)))
    """(3 + n_machines, n_samples): class index, numeric label, `within`, then the predictions."""

    def __len__(self) -> int:
        return int(self.columns.shape[1])

    def append(self, targets: Dataset, predictions: list[Labels], max_size: int) -> None:
        optional = targets.numeric_labels, targets.within
        filled = (targets.labels if column is None else column for column in optional)
        batch = np.array([targets.labels, *filled, *predictions], float)
        self.columns = (np.hstack([self.columns, batch]) if len(self) else batch)[:, -max_size:]

    def take_last(self, count: int, metric: Metric) -> tuple[Dataset, Labels]:
        """The last `count` targets, and the predictions (n_machines, count) for them."""
        (labels, values, within), predictions = np.split(self.columns[:, -count:], [3])
        rows, bits = np.arange(len(labels)), np.zeros((len(labels), 0), np.uint8)
        targets = Dataset(bits, labels.astype(np.int64), rows, numeric_labels=values, within=within)
        return targets, predictions if metric.space.label_range else predictions.astype(np.int64)


@dataclass
class MetricAccumulator(MetricState):
    """A `MetricState` that can be saved, with the window for the recent score."""

    class_sums: Annotated[SavedArray, Field(alias="by_class")]
    baseline_sums: Annotated[SavedArray, Field(alias="blind")]
    recent: PredictionWindow = field(default_factory=PredictionWindow)


@dataclass
class RunningScore:
    """A machine's prequential accuracy, and its score in the stream's metric if that differs."""

    class_counts: SavedArray
    n_correct: Annotated[int, Field(alias="hits")] = 0
    recent: SavedArray = field(default_factory=lambda: np.zeros((2, 0), np.int16))
    """(2, up to `RECENT_WINDOW`): the latest labels, and whether each was predicted correctly."""
    accumulator: Annotated[MetricAccumulator | None, Field(alias="earnings")] = None

    def update(self, metric: Metric, targets: Dataset, predictions: Labels) -> None:
        if metric.name != "accuracy":
            self.accumulator = self.accumulator or MetricAccumulator.create(metric)
            metric.update(self.accumulator, targets, predictions, int(self.class_counts.sum()))
            self.accumulator.recent.append(targets, [predictions], RECENT_WINDOW)
        labels, is_correct = targets.labels, metric.space.to_targets(predictions) == targets.labels
        self.class_counts += np.bincount(labels, minlength=len(self.class_counts))
        self.n_correct += int(np.count_nonzero(is_correct))
        self.recent = np.hstack([self.recent, [labels, is_correct]])[:, -RECENT_WINDOW:]

    def compute(self, metric: Metric) -> StreamScore | None:
        """The overall and recent scores in `metric`. None before the first prediction."""
        if not (n_samples := int(self.class_counts.sum())):
            return None
        if self.accumulator:
            score, baseline = metric.compute(self.accumulator, self.class_counts)
            targets, (predictions,) = self.accumulator.recent.take_last(RECENT_WINDOW, metric)
            constants = metric.predict_baseline(targets)
            recent = float(metric.score_samples(targets, predictions).mean())
            recent_baseline = float(metric.score_samples(targets, constants).mean())
        else:
            score, baseline = self.n_correct / n_samples, self.class_counts.max() / n_samples
            recent, recent_baseline = compare_with_majority(*self.recent)
        return StreamScore(
            samples=n_samples,
            accuracy=score,
            baseline_accuracy=baseline,
            recent_accuracy=recent,
            recent_baseline_accuracy=recent_baseline,
            plain_accuracy=self.n_correct / n_samples if self.accumulator else None,
        )


def compare_with_majority(labels: Labels, is_correct: Bits) -> tuple[float, float]:
    """The accuracy of some predictions, and that of always predicting the majority class."""
    return float(is_correct.mean()), float(np.bincount(labels).max() / len(labels))


@dataclass
class FlipHistory:
    """Cumulative include/exclude flips against samples trained, at points spread over the run."""

    samples: list[int] = field(default_factory=list)
    flips: list[int] = field(default_factory=list)

    def record(self, n_samples: int, n_flips: int) -> None:
        """Append a point. It replaces the last if that is too close to its predecessor."""
        counts = self.samples
        if len(counts) > 2 and counts[-1] - counts[-2] < (counts[-1] - counts[0]) / _N_FLIP_POINTS:
            del counts[-1], self.flips[-1]
        if len(counts) > 2 * _N_FLIP_POINTS:
            del counts[1::2], self.flips[1::2]
        counts.append(n_samples)
        self.flips.append(n_flips)

    def measure_churn(
        self, n_samples: int, n_flips: int, n_automata: int, thresholds: Thresholds
    ) -> Churn:
        """Flips per automaton and sample up to the current totals, `n_samples` and `n_flips`."""
        counts, flips = [*self.samples, n_samples], [*self.flips, n_flips]
        if not (span := n_samples - counts[0]):
            return Churn()
        mean, quarter = (n_flips - flips[0]) / (span * n_automata), span / 4
        if mean and len(set(counts)) < 3:
            return Churn(mean=mean)  # a single interval has no trend
        at_q1, at_q3 = np.interp([counts[0] + quarter, n_samples - quarter], counts, flips)
        early, late = np.array([at_q1 - flips[0], n_flips - at_q3]) / quarter / n_automata
        trend = classify_churn_trend(early, late, mean, thresholds)
        return Churn(mean=mean, early=early, late=late, trend=trend)
