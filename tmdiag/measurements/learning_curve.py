"""Group 5: the held-out score as a function of the training set size."""

from dataclasses import replace
from typing import Literal

import numpy as np

from tmdiag.base.arrays import Labels
from tmdiag.base.schema import JsonModel
from tmdiag.evaluation import trials
from tmdiag.evaluation.statistics import Z_95, Estimate, ScoreTable
from tmdiag.evaluation.task_runner import Deferred, TaskRunner

Trend = Literal["flat", "rising", "falling", "rising-then-falling"]

_BUDGET_SECONDS = 0.3
_MIN_ROWS = 20


class Curve(JsonModel):
    """The learning curve."""

    points: list[int]
    """Training set sizes, spaced quadratically because the score changes fastest at the start."""
    accs: list[float]
    """Held-out score of a new machine at each size."""
    noise: list[float]
    """Half-width of the 95% confidence interval of each score."""
    majority_baseline: float
    """Score of the best constant prediction on the scored rows."""
    trend: Trend
    """Direction of the changes that are significant and at least `thresholds.curveBand`."""
    is_still_rising: bool
    """Whether the second half of the rows raised the score, so that more would probably help."""
    held_out: bool = True
    """The scored rows were not trained on."""
    training: trials.TrainingSize
    """Training size of the last point."""

    @property
    def halfway_index(self) -> int:
        return _find_halfway_index(self.points)


def start_curve(runner: TaskRunner, table: ScoreTable) -> Deferred[Curve]:
    """Submit one trial for each of `options.curve_points` training set sizes."""
    study, band = runner.study, runner.study.options.thresholds.curve_band
    fractions = np.linspace(0, 1, study.options.curve_points + 1)[1:] ** 2
    seconds = study.scale_budget(_BUDGET_SECONDS) / fractions.sum()
    trial = trials.shrink_to_budget(study, trials.make_full_trial(study, study.candidate), seconds)
    max_rows = trials.count_training_rows(study, trial)
    min_rows = min(_MIN_ROWS, max_rows // 4)
    sizes = np.unique(np.ceil(min_rows + (max_rows - min_rows) * fractions).astype(int)).tolist()

    def build_curve(runs: list[Labels]) -> Curve:
        means = [table.estimate_mean(table.score_samples(predictions)) for predictions in runs]
        second_half_gain = means[-1] - means[_find_halfway_index(sizes)]
        return Curve(
            points=sizes,
            accs=[mean.value for mean in means],
            noise=[Z_95 * mean.standard_error for mean in means],
            majority_baseline=table.baseline_scores[: len(runs[0])].mean(),
            trend=_classify_trend(means, band),
            is_still_rising=second_half_gain.is_significant_effect(band),
            training=trials.describe_training(study, trial),
        )

    point_trials = [replace(trial, max_rows=size) for size in sizes]
    return trials.submit_trials(runner, "learning curve", point_trials).map(build_curve)


def _find_halfway_index(sizes: list[int]) -> int:
    """Return the index of the last of the ascending `sizes` that is at most half the largest."""
    return int(np.searchsorted(sizes, sizes[-1] / 2, side="right")) - 1


def _classify_trend(means: list[Estimate], band: float) -> Trend:
    """Compare the first, highest and last score by paired tests with minimum effect `band`."""
    first, peak, last = means[0], max(means, key=lambda mean: mean.value), means[-1]
    if all((peak - endpoint).is_significant_effect(band) for endpoint in (first, last)):
        return "rising-then-falling"
    if (last - first).is_significant_effect(band):
        return "rising"
    return "falling" if (first - last).is_significant_effect(band) else "flat"
