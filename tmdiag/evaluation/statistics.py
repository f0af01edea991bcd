"""Held-out scores by candidate, seed and row, and the standard errors of all estimates.

Dependent rows share a block, which is the sampling unit. Means and their ratios get a closed-form
cluster-robust variance; the selection bias of the best entry needs a block bootstrap.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

import numpy as np
from scipy.special import stdtrit

from tmdiag.base.arrays import Floats, Indices, Labels, Mask, Scores
from tmdiag.data.dataset import Dataset
from tmdiag.evaluation.dependence import RowDependence
from tmdiag.evaluation.metrics import Metric

Interval = tuple[float, float]
InputLevel = Literal["bits", "columns", "more"]
"""A learner's inputs: the machine's bits, its columns at other thresholds, or derived features."""
ALL_INPUT_LEVELS: tuple[InputLevel, ...] = get_args(InputLevel)

Z_95, Z_ONE_SIDED = 1.96, 1.645  # two-sided and one-sided, at 95% confidence
Z_SIGNIFICANT = 3.0
"""The critical z of a claim. Folds share training rows, so `Z_95` is too liberal near chance."""
BASELINE_NAME = "baseline"
ALL_ROWS = slice(None)

_MIN_TIME_BLOCKS, _MAX_TIME_BLOCKS, _MAX_BLOCKS = 10, 30, 400
_N_RESAMPLES = 300
_MIN_TWIN_GAP = 0.03  # as a fraction of the baseline's error


@dataclass(frozen=True, eq=False)
class Estimate:
    """A point estimate with its variance. `-` and `/` propagate it by the delta method."""

    value: float
    influence: Floats = field(default_factory=lambda: np.zeros(1))
    """Per-block influence values; their sum of squares is the cluster-robust variance. Estimates
    from the same rows are paired: their influence values cancel in a difference."""
    extra_variance: float = 0.0
    """The variance that is independent of other estimates: from seeds, and from a small sample."""

    @classmethod
    def from_standard_error(cls, value: float, standard_error: float) -> Estimate:
        return cls(value, extra_variance=standard_error**2)

    def __sub__(self, other: Estimate) -> Estimate:
        variance = self.extra_variance + other.extra_variance
        return Estimate(self.value - other.value, self.influence - other.influence, variance)

    def __truediv__(self, other: Estimate) -> Estimate:
        if other.value <= 1e-12:
            return Estimate(0.0, extra_variance=math.inf)
        ratio = self.value / other.value
        influence = self.influence - np.clip(ratio, -1, 1) * other.influence
        return Estimate(ratio, influence / other.value, self.extra_variance / other.value**2)

    @property
    def standard_error(self) -> float:
        return math.sqrt(float(self.influence @ self.influence) + self.extra_variance)

    @property
    def unpaired(self) -> Estimate:
        """This estimate without its pairing, for comparison with one from other rows."""
        return Estimate.from_standard_error(self.value, self.standard_error)

    def with_seed_variance(self, runs: Scores) -> Estimate:
        """Add the between-seed variance of `runs` (n_seeds, n_rows) to a single run's estimate."""
        return replace(self, extra_variance=self.extra_variance + _compute_seed_variance(runs))

    def compute_bound(self, z: float) -> float:
        """Return the confidence bound `z` standard errors above the value; `z` may be negative."""
        return self.value + z * self.standard_error

    def is_significant_effect(self, min_effect: float) -> bool:
        """Whether the value is at least `min_effect`, and over `Z_SIGNIFICANT` standard errors."""
        return self.value >= min_effect and self.compute_bound(-Z_SIGNIFICANT) > 0

    def compute_interval(self, minimum: float = 0.0, maximum: float = 1.0) -> Interval:
        """Return the 95% Wald confidence interval, clipped to [minimum, maximum]."""
        low, high = np.clip([self.compute_bound(z) for z in (-Z_95, Z_95)], minimum, maximum)
        return float(low), float(high)


@dataclass(frozen=True, eq=False)
class ScoreEntry:
    """One learner's per-sample `scores`, (n_seeds, n_rows)."""

    name: str
    scores: Scores
    input_level: InputLevel = "bits"


class ScoreTable:
    """Estimates from scores, (n_rows,) or (n_seeds, n_rows), for `truth` or a prefix of it.

    The first `n_validation` rows select settings, and the remaining rows test them.
    """

    def __init__(
        self, metric: Metric, truth: Dataset, dependence: RowDependence, n_validation: int = 0
    ) -> None:
        self.metric, self.truth = metric, truth
        self.validation_rows, self.test_rows = slice(n_validation), slice(n_validation, None)
        self.baseline_scores = self.score_samples(metric.predict_baseline(truth))
        self.max_scores = metric.compute_max_scores(truth)
        self.entries = [ScoreEntry(BASELINE_NAME, self.baseline_scores[None])]
        self._blocks = _assign_blocks(truth, dependence)
        self._n_blocks = int(self._blocks.max()) + 1
        self._effective_fraction = dependence.effective_fraction
        self._score_range = float(np.ptp(metric.payoff)) if metric.name == "payoff" else 1.0

    def score_samples(self, *runs: Labels) -> Scores:
        """Score one run's predictions as (n_rows,), or several runs' as (n_runs, n_rows)."""
        scores = np.array([self.metric.score_samples(self.truth, y_pred) for y_pred in runs])
        return scores if len(runs) > 1 else np.asarray(scores[0])

    def add_entry(self, name: str, scores: Scores, input_level: InputLevel = "bits") -> None:
        self.entries.append(ScoreEntry(name, np.atleast_2d(scores), input_level))

    def estimate_mean(self, scores: Scores, rows: slice | Indices | Mask = ALL_ROWS) -> Estimate:
        """Estimate the mean score on `rows`, with cluster-robust and between-seed variance."""
        runs = np.atleast_2d(scores)
        blocks, runs = self._blocks[: runs.shape[1]][rows], runs[:, rows]
        if not (n_rows := len(blocks)):
            return Estimate(0.0, extra_variance=math.inf)
        row_means = runs.mean(axis=0)
        mean = float(row_means.mean())
        influence = np.bincount(blocks, row_means - mean, self._n_blocks) / n_rows
        # Few blocks need Bessel's correction, and Student's t in place of the normal quantile.
        n_blocks = max(2, int(np.count_nonzero(np.bincount(blocks))))
        correction = math.sqrt(n_blocks / (n_blocks - 1)) * stdtrit(n_blocks - 1, 0.975) / Z_95
        # Add one pseudo-observation, so that constant scores have nonzero variance.
        floor = (self._score_range / max(1.0, n_rows * self._effective_fraction)) ** 2 / 2
        extra_variance = _compute_seed_variance(runs) / len(runs) + floor
        return Estimate(mean, correction * influence, extra_variance)

    def compute_interval(self, estimate: Estimate) -> Interval:
        """Return the 95% confidence interval of a score, clipped to the metric's range."""
        minimum = -math.inf if self.metric.name in ("r2", "payoff") else 0.0
        maximum = self.metric.payoff.max() if self.metric.name == "payoff" else 1.0
        return estimate.compute_interval(minimum, maximum)

    def estimate_baseline_error(self, rows: slice = ALL_ROWS) -> Estimate:
        """Estimate the maximum score minus the baseline's, the denominator of all skill scores."""
        return self.estimate_mean(self.max_scores - self.baseline_scores, rows)

    def estimate_advantage(self, scores: Scores, other: Scores, rows: slice = ALL_ROWS) -> Estimate:
        """Estimate `scores` minus `other` on their common rows, divided by the baseline's error."""
        rows = slice(*rows.indices(min(scores.shape[-1], other.shape[-1])))
        difference = self.estimate_mean(scores, rows) - self.estimate_mean(other, rows)
        return difference / self.estimate_baseline_error(rows)

    def estimate_gain(self, scores: Scores) -> Estimate:
        """Estimate the skill score: the fraction of the baseline's error that `scores` remove."""
        return self.estimate_advantage(scores, self.baseline_scores)

    def clamp_to_baseline(self, scores: Scores) -> Scores:
        """Return `scores` if their mean exceeds the baseline's, or else the baseline's scores."""
        return select_best_scores(self.baseline_scores, scores)

    def find_best_entry(self, levels: Iterable[InputLevel] = ALL_INPUT_LEVELS) -> ScoreEntry:
        """Return the entry at `levels` with the highest mean. That mean has a selection bias."""
        return max(self._filter_entries(levels), key=lambda entry: entry.scores.mean())

    def estimate_best_score(
        self, levels: Iterable[InputLevel] = ALL_INPUT_LEVELS
    ) -> tuple[ScoreEntry, Estimate]:
        """Return the best entry, and its score with a bootstrap bias correction: each resample
        selects on its blocks and scores out of bag, so more entries can't inflate the result.
        """
        entries, blocks, n_blocks = self._filter_entries(levels), self._blocks, self._n_blocks
        best = max(entries, key=lambda entry: entry.scores.mean())
        differences = [entry.scores.mean(axis=0) - best.scores.mean(axis=0) for entry in entries]
        block_sums = np.array([np.bincount(blocks, values, n_blocks) for values in differences])
        probabilities = np.full(n_blocks, 1 / n_blocks)
        counts = np.random.RandomState(0).multinomial(n_blocks, probabilities, _N_RESAMPLES)
        winners, is_out_of_bag = (counts @ block_sums.T).argmax(axis=1), counts == 0
        n_out_of_bag = max(1, (is_out_of_bag * np.bincount(blocks)).sum())
        correction = min(0.0, float((is_out_of_bag * block_sums[winners]).sum() / n_out_of_bag))
        score = self.estimate_mean(best.scores)
        value = max(score.value + correction, float(self.baseline_scores.mean()))
        return best, Estimate(value, score.influence, score.extra_variance + correction**2 / 4)

    def _filter_entries(self, levels: Iterable[InputLevel]) -> list[ScoreEntry]:
        level_set = set(levels)
        return [entry for entry in self.entries if entry.input_level in level_set]


def is_worse_than_twins(table: ScoreTable, scores: Scores, twins: Scores) -> bool:
    """Whether one run's `scores` are significantly below `twins` (n_seeds, n_rows)."""
    gap = table.estimate_mean(twins) - table.estimate_mean(scores).with_seed_variance(twins)
    return (gap / table.estimate_baseline_error()).is_significant_effect(_MIN_TWIN_GAP)


def select_best_scores(*alternatives: Scores) -> Scores:
    """Return the array with the highest mean, or the first of those that tie."""
    return max(alternatives, key=lambda scores: scores.mean())


def _compute_seed_variance(runs: Scores) -> float:
    """Return the sample variance of the means of `runs` (n_seeds, n_rows), or 0 for one run."""
    return float(runs.mean(axis=1).var(ddof=1)) if runs.ndim > 1 and len(runs) > 1 else 0.0


def _assign_blocks(truth: Dataset, dependence: RowDependence) -> Indices:
    """Return each row's block: by subject, by contiguous time segment, or else round-robin."""
    if truth.subjects is not None:
        return np.asarray(np.unique(truth.subjects, return_inverse=True)[1] % _MAX_BLOCKS)
    n_rows, min_length = len(truth), 4 * max(dependence.gap, dependence.design_effect)
    if not dependence.is_ordered:
        return np.arange(n_rows) % _MAX_BLOCKS
    n_blocks = min(n_rows, int(np.clip(n_rows // min_length, _MIN_TIME_BLOCKS, _MAX_TIME_BLOCKS)))
    return np.arange(n_rows) * n_blocks // n_rows  # each fold's test segments are contiguous
