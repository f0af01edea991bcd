"""Group 1, `data` in the report: the label distribution, and the shuffled-label control."""

from dataclasses import replace

import numpy as np

from tmdiag.base.arrays import Labels
from tmdiag.base.schema import JsonModel
from tmdiag.data.dataset import Dataset
from tmdiag.evaluation import trials
from tmdiag.evaluation.dependence import Arrangement
from tmdiag.evaluation.metrics import Metric
from tmdiag.evaluation.statistics import Z_95, ScoreTable
from tmdiag.evaluation.study import Study
from tmdiag.evaluation.task_runner import Deferred, TaskRunner

_CONTROL_SECONDS = 0.06


class ShuffledControl(JsonModel):
    """The machine retrained on permuted labels. Its score should not exceed `majority`."""

    acc: float
    """Score against the true labels."""
    majority: float
    """Score of the best constant prediction on the same rows."""
    margin: float
    """`acc` minus `majority`."""
    noise: float
    """Half-width of the 95% confidence interval of `margin`."""
    held_out: bool = True
    """The scored rows were not trained on."""
    training: trials.TrainingSize
    """Training size of the control."""


class DataChecks(JsonModel):
    """The label distribution of `samples`."""

    n_samples: int
    """Number of rows."""
    classes: list[str]
    """Class names, in the order that every list in the report uses."""
    class_counts: list[int]
    """Number of rows of each class. Empty for regression."""
    class_shares: list[float]
    """`classCounts` as fractions of all rows."""
    majority_class: int | None
    """Index of the most frequent class."""
    majority_share: float | None
    """Fraction of the rows that have the most frequent class."""
    majority_accuracy: float
    """Score of the best constant prediction."""
    over_threshold: list[int]
    """Classes whose share is above `thresholds.classShare`."""
    flags: list[str]
    """A message for each class that is over the threshold or absent."""
    arrangement: Arrangement = "independent"
    """The detected order of the rows. Folds keep ordered rows in contiguous blocks."""
    gap: int = 0
    """Number of rows purged between training and test blocks, because they are near duplicates."""
    shuffled_control: ShuffledControl | None = None
    """The shuffled-label control. Null without retraining."""


def report_data(study: Study, metric: Metric, control: ShuffledControl | None) -> DataChecks | None:
    """Compute the report's `data` group, or None without samples."""
    if not len(study.samples):
        return None
    checks = check_labels(study.samples, metric, study.options.thresholds.class_share)
    row_order = {"arrangement": study.dependence.arrangement, "gap": study.dependence.gap}
    return checks.model_copy(update=row_order | {"shuffled_control": control})


def check_labels(samples: Dataset, metric: Metric, threshold: float) -> DataChecks:
    """Count each class's rows, and flag absent classes and those with a share over `threshold`."""
    labels, class_names = samples.labels, list(metric.space.names)
    if labels.ndim == 2:
        counts = labels.sum(axis=0, dtype=np.int64)
    elif labels.dtype.kind == "f":
        counts = np.zeros(0, np.int64)
    else:
        counts = np.bincount(labels, minlength=len(class_names))
    shares = counts / len(labels)
    large_classes = np.flatnonzero(shares > threshold).tolist()
    flags = [f"class {class_names[k]} has {shares[k]:.1%} of the rows" for k in large_classes]
    flags += [f"class {class_names[k]} has no rows" for k in np.flatnonzero(counts == 0)]
    return DataChecks(
        n_samples=len(labels),
        classes=class_names,
        class_counts=counts.tolist(),
        class_shares=shares.tolist(),
        majority_class=int(counts.argmax()) if len(counts) else None,
        majority_share=shares.max() if len(counts) else None,
        majority_accuracy=metric.score_samples(samples, metric.predict_baseline(samples)).mean(),
        over_threshold=large_classes,
        flags=flags,
    )


def start_shuffled_control(runner: TaskRunner, table: ScoreTable) -> Deferred[ShuffledControl]:
    """Submit a trial that trains on permuted labels and is scored against the true labels."""
    study = runner.study
    trial = replace(trials.make_full_trial(study, study.candidate), scrambles_labels=True)
    trial = trials.shrink_to_budget(study, trial, study.scale_budget(_CONTROL_SECONDS))

    def score_control(runs: list[Labels]) -> ShuffledControl:
        scores, baseline = table.score_samples(runs[0]), table.baseline_scores[: len(runs[0])]
        return ShuffledControl(
            acc=scores.mean(),
            majority=baseline.mean(),
            margin=(scores - baseline).mean(),
            noise=Z_95 * table.estimate_mean(scores - baseline).standard_error,
            training=trials.describe_training(study, trial),
        )

    return trials.submit_trials(runner, "shuffled-label control", [trial]).map(score_control)
