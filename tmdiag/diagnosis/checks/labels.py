"""Checks of the labels: class frequencies, conflicts and noise."""

from dataclasses import replace
from typing import Any

import numpy as np

from tmdiag.base.arrays import Indices, Labels, Mask
from tmdiag.data.dataset import Dataset, compute_row_ids
from tmdiag.data.labels import LabelSpace
from tmdiag.diagnosis import constants as const
from tmdiag.diagnosis.checks.base import CheckResult, DataContext, ReportContext, check
from tmdiag.diagnosis.reference_models import is_imbalanced
from tmdiag.evaluation import trials
from tmdiag.evaluation.metrics import Metric
from tmdiag.evaluation.statistics import Z_95, Z_SIGNIFICANT, ScoreTable
from tmdiag.evaluation.study import Study
from tmdiag.reports.formatting import format_count, format_list

_RETRAIN_SECONDS = 0.15


@check("single-class", DataContext, "samples")
def check_single_class(context: DataContext) -> CheckResult | None:
    if not context.study.samples.has_constant_label:
        return None
    return CheckResult(
        "critical",
        message=f"All {format_count(len(context.study.samples), 'row')} have the same label.",
        meaning="Any machine that always says so is perfect, so no score means anything.",
        remedy="Check the code that writes the label, and collect rows of other classes.",
    )


@check("class-imbalance", ReportContext, "samples")
def check_class_imbalance(context: ReportContext) -> CheckResult | None:
    """Report imbalanced classes; as a warning if plain accuracy hides signal."""
    study, balanced = context.study, context.diagnosis.balanced if context.diagnosis else None
    is_nominal = study.space.has_classes and context.metric.name not in ("hit", "r2")
    if not is_nominal or not is_imbalanced(study):
        return None
    shares = np.bincount(study.samples.labels) / len(study.samples)
    present, names = np.flatnonzero(shares), study.space.names
    minority, majority = int(present[shares[present].argmin()]), int(shares.argmax())
    meaning = "Accuracy mostly shows the common classes, so read the recall of each class too."
    if balanced and balanced.has_hidden_signal:
        meaning = (
            "There is signal that plain accuracy can't show: with all classes weighted alike, a "
            f"learner has {balanced.best_accuracy:.1%} against {balanced.baseline_accuracy:.1%}."
        )
    return CheckResult(
        "warning" if balanced and balanced.has_hidden_signal else "info",
        message=f"Class {names[majority]} has {shares[majority]:.1%} of the rows and class "
        f"{names[minority]} has {shares[minority]:.1%}, where equal shares would be "
        f"{1 / len(present):.1%}.",
        meaning=meaning,
        remedy="If the rare classes matter as much, train on each class equally often.",
        evidence={"classShares": shares.tolist()},
    )


@check("unseen-class", DataContext, "samples")
def check_unseen_classes(context: DataContext) -> CheckResult | None:
    """Report classes without training rows; as a warning if evaluation rows have them."""
    study = context.study
    if not study.space.has_classes or study.space.label_range or study.samples.has_constant_label:
        return None
    unseen = np.flatnonzero(np.bincount(study.samples.labels, minlength=study.n_classes) == 0)
    if not len(unseen):
        return None
    n_rows = int(np.isin(study.eval_samples.labels, unseen).sum()) if study.eval_samples else 0
    return CheckResult(
        "warning" if n_rows else "info",
        message=f"No training row has class {format_list(study.space.names[k] for k in unseen)}"
        + (f", which {format_count(n_rows, 'evaluation row')} have." if n_rows else "."),
        meaning="A machine can't learn a class that it never sees.",
        remedy="Collect rows of it, or check that labels are numbered from 0 as the machine's are.",
        evidence={"classes": unseen.tolist(), "evalRows": n_rows},
    )


@check("conflicting-labels", DataContext, "samples")
def check_conflicting_labels(context: DataContext) -> CheckResult | None:
    """Report equal inputs with different labels, and the ceiling that they put on the score."""
    study, samples = context.study, context.study.samples
    if study.candidate.fitted_bits or (study.table and not study.has_machine):
        return None  # the machine is not limited to these bits
    ids = compute_row_ids(samples.bits)
    repeated_share = float((np.bincount(ids)[ids] > 1).mean())
    if not repeated_share or samples.has_constant_label:
        return None
    # A lookup table is the optimal predictor only for these two metrics.
    is_numeric = context.metric.name in ("hit", "r2")
    metric = Metric("r2" if is_numeric else "accuracy", study.space)
    table = ScoreTable(metric, samples, study.dependence)
    scores = table.score_samples(predict_by_group(samples, study.space, ids, is_numeric))
    is_conflict, cost = scores < 1 - 1e-9, table.estimate_advantage(table.max_scores, scores).value
    if not is_conflict.any() or (is_numeric and cost < const.CONFLICT_MIN_COST):
        return None  # measured numbers always differ slightly
    ceiling, n_inputs = float(scores.mean()), len(np.unique(ids[is_conflict]))
    unit = "" if metric.name == context.metric.name or is_numeric else " plain accuracy"
    meaning = f"No learner can score above {metric.format_score(ceiling)}{unit} on these bits."
    if repeated_share < const.CONFLICT_RELIABLE_FRACTION:
        meaning += (
            f" That ceiling is optimistic, since {1 - repeated_share:.0%} of the rows have an "
            "input that occurs only once, and so can't show a conflict."
        )
    return CheckResult(
        "warning" if cost >= const.CONFLICT_MIN_COST else "info",
        message=f"{n_inputs:,} of the {ids.max() + 1:,} distinct inputs have more than one label.",
        meaning=meaning,
        remedy="Add inputs, or finer bands, that tell those rows apart; or correct their labels.",
        evidence={
            "ceiling": ceiling,
            "conflictingInputs": n_inputs,
            "distinctInputs": int(ids.max()) + 1,
            "repeatedShare": repeated_share,
            "rows": np.sort(samples.source_rows[is_conflict])[: const.MAX_EVIDENCE_ROWS].tolist(),
        },
    )


@check("label-noise", ReportContext, "retraining")
def check_label_noise(context: ReportContext) -> CheckResult | None:
    """Report errors that are as frequent where the reference learners are most confident.

    Hard rows and missing inputs lower a learner's confidence. Random label noise is independent of
    confidence, of time and of class.
    """
    study, scores, diagnosis = context.study, context.scores, context.diagnosis
    if not (scores and scores.outputs and diagnosis and diagnosis.budget):
        return None
    is_nominal = study.space.has_classes and not study.space.label_range
    if not is_nominal or context.metric.name == "r2" or diagnosis.changed_at is not None:
        return None
    table, best = scores.outputs.evaluate(study, Metric("accuracy", study.space))
    probabilities, y_true = scores.outputs.mean, table.truth.labels
    y_pred, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
    n_confident = int(const.NOISE_CONFIDENT_FRACTION * len(y_pred))
    confident = np.argsort(-confidence, kind="stable")[:n_confident]
    is_error, n_effective = y_pred != y_true, n_confident * study.dependence.effective_fraction
    rate = float(is_error[confident].mean()) if n_confident else 0.0
    min_rate = max(const.NOISE_MIN_RATE, const.NOISE_MIN_ERRORS / max(1, n_effective))
    if rate < min_rate or not table.estimate_gain(best).is_significant_effect(const.NOISE_MIN_GAIN):
        return None
    # Noise bounds every learner's error from below, and is about as frequent in all rows as here.
    rate_by_class = np.bincount(y_pred, 1 - best) / np.maximum(1, np.bincount(y_pred))
    expected_rate = const.NOISE_MIN_RATE_RATIO * rate_by_class[y_pred[confident]].mean()
    is_uniform = rate + Z_95 * (rate / n_effective) ** 0.5 >= expected_rate
    residual = diagnosis.budget.left_by_data - diagnosis.budget.in_other_inputs
    max_rate = const.NOISE_MAX_FLOOR_RATIO * residual * table.estimate_baseline_error().value
    if not (is_uniform and (study.split.scores_on_evaluation or rate <= max_rate)):
        return None
    if _has_near_misses(study, y_pred, y_true) or _has_error_runs(study, is_error):
        return None

    suspects = np.flatnonzero(is_error)
    margins = probabilities[suspects, y_true[suspects]] - confidence[suspects]
    suspects = suspects[np.argsort(margins, kind="stable")[: const.MAX_EVIDENCE_ROWS]]
    evidence: dict[str, Any] = {"share": rate, "rows": table.truth.source_rows[suspects].tolist()}
    evidence |= {"labels": y_true[suspects].tolist(), "likelyLabels": y_pred[suspects].tolist()}
    remedy = (
        "Look at the rows in the evidence, the likeliest mistakes first, and at the code that "
        "labels them. If they are right, add the input that tells them apart."
    )
    if study.regime == "batch":
        trial = trials.make_full_trial(study, replace(scores.subject, drop_suspects=True))
        size = trials.shrink_to_budget(study, trial, study.scale_budget(_RETRAIN_SECONDS))
        trial, runner = replace(trial, folds=size.folds), scores.evaluator.runner
        runs = trials.submit_trials(runner, "label noise", [trial])
        cleaned = scores.table.score_samples(*runs())
        evidence["accuracyWithRemedy"] = after = float(cleaned.mean())
        change = context.metric.format_difference(after - scores.twin[..., : len(cleaned)].mean())
        remedy += " Trained without suspect rows (dropSuspects=true), the machine scores "
        remedy += f"{context.metric.format_score(after)}, a change of {change}."
    return CheckResult(
        "warning",
        message="Even among the quarter of rows that the reference learners are surest of, "
        f"{rate:.1%} have another label than they predict.",
        meaning="Either about that share of labels is wrong, or something that isn't in the inputs "
        "overturns them at random; the rows can't say which. No machine can get them right.",
        remedy=remedy,
        evidence=evidence,
    )


def predict_by_group(
    samples: Dataset, space: LabelSpace, groups: Indices, is_numeric: bool
) -> Labels:
    """Predict each row by its group's mean label if `is_numeric`, and otherwise by its mode."""
    labels, n_classes = samples.numeric_labels if is_numeric else samples.labels, len(space.names)
    assert labels is not None
    if space.has_classes and not is_numeric:
        pairs, counts = np.unique(groups * n_classes + labels, return_counts=True)
        modes = np.zeros(groups.max() + 1, np.int64)
        pair_groups, pair_labels = np.divmod(pairs[np.argsort(counts, kind="stable")], n_classes)
        np.put(modes, pair_groups, pair_labels)  # a group's last write is its most frequent label
        return np.asarray(modes[groups])
    sizes, columns = np.maximum(1, np.bincount(groups)), labels.reshape(len(labels), -1).T
    means = np.array([np.bincount(groups, column) / sizes for column in columns]).T[groups]
    return np.asarray(means > 0.5 if labels.ndim == 2 else means[:, 0])


def _has_near_misses(study: Study, y_pred: Labels, y_true: Labels) -> bool:
    """Test for errors that are smaller than random ones, which come from coarse inputs."""
    if not study.space.values or study.n_classes < 3:
        return False
    y_pred, y_true = (study.space.to_numeric(y[y_pred != y_true]) for y in (y_pred, y_true))
    shuffled = np.random.RandomState(0).permutation(y_true)
    if not (is_different := shuffled != y_pred).any():
        return False
    errors, random_errors = np.abs(y_pred - y_true), np.abs(y_pred - shuffled)[is_different]
    upper_bound = errors.mean() + Z_SIGNIFICANT * errors.std() / len(errors) ** 0.5
    return bool(upper_bound < const.NOISE_NEAR_MISS_RATIO * random_errors.mean())


def _has_error_runs(study: Study, is_error: Mask) -> bool:
    """Test for errors with more lag-1 autocorrelation than the inputs, from a hidden state."""
    if not study.dependence.is_ordered or is_error.all():
        return False
    limit = study.dependence.input_correlation + const.NOISE_MAX_EXTRA_CORRELATION
    correlation = np.corrcoef(is_error[1:], is_error[:-1])[0, 1]
    return bool(correlation > limit + Z_SIGNIFICANT / len(is_error) ** 0.5)
