"""Checks along the row order: drift, a different evaluation set, and shifted labels."""

import math
from typing import Any, NamedTuple

import numpy as np

from tmdiag.base.arrays import Floats
from tmdiag.data.dataset import Dataset
from tmdiag.diagnosis import constants as const
from tmdiag.diagnosis.checks.base import CheckResult, DataContext, check
from tmdiag.diagnosis.reference_models import decode_outputs, fit_probe, fit_reference_models
from tmdiag.encoding import derived_features as parity
from tmdiag.evaluation.candidates import build_targets
from tmdiag.evaluation.cross_validation import Fold, subsample_rows
from tmdiag.evaluation.metrics import Metric
from tmdiag.evaluation.statistics import Estimate, ScoreTable
from tmdiag.evaluation.study import Study
from tmdiag.evaluation.variants import DataRepair
from tmdiag.reports.formatting import format_count, format_list

_SECONDS = 0.1
_MAX_DRIFT_ROWS, _MAX_SHIFT_ROWS, _MAX_LISTED_CHANGES = 20_000, 3000, 100
_SHORT_OFFSET, _MAX_OFFSET = 2, 12


class _ScoreDrop(NamedTuple):
    """A learner that is trained on one end of the rows fails beyond `row_index`."""

    row_index: int
    is_forward: bool
    near_score: float
    far_score: float
    z: float


@check("drift", DataContext, "retraining", effect="blames the data", is_slow=True)
def check_drift(context: DataContext) -> CheckResult | None:
    """Report a change of the labelling rule as critical, and any other drift as a warning."""
    study, samples, metric = context.study, context.study.samples, context.metric
    is_sequence = not study.dependence.was_shuffled and samples.subjects is None
    if not is_sequence or len(samples) < 2 * const.DRIFT_MIN_ROWS:
        return None
    drops = [_find_score_drop(study, metric, is_forward) for is_forward in (True, False)]
    drop = max(filter(None, drops), key=lambda drop: drop.z, default=None)
    index = drop.row_index if drop else len(samples) // 2
    before, after = samples.take(slice(index)), samples.take(slice(index, None))
    changes, row = _find_frequency_changes(study, before, after), int(samples.source_rows[index])
    evidence: dict[str, Any] = {"moved": changes}
    parts = _describe_changes(f"From the rows before row {row:,} to those after", changes)
    if drop:
        end, side = ("first", "from") if drop.is_forward else ("last", "before")
        near, far = metric.format_score(drop.near_score), metric.format_score(drop.far_score)
        text = f"A learner trained on the {end} rows scores {near} near them, but {far}"
        parts.insert(0, f"{text} {side} row {row:,}.")
        evidence |= {"nearAccuracy": drop.near_score, "farAccuracy": drop.far_score, "row": row}
    if drop and not samples.independent and _is_concept_drift(study, metric, drop, changes):
        return CheckResult(
            "critical",
            message=f"The rule changes at row {row:,}. {parts[0]}",
            meaning="Like inputs have other labels from there on, so the older rows teach the "
            "wrong thing, and a score over all rows describes neither stretch.",
            remedy=f"Forget the older rows (sinceRow={row}), or add an input that tells the "
            "stretches apart.",
            evidence=evidence,
            repair=DataRepair(since_row=row),
        )
    if not parts:
        return None
    return CheckResult(
        "warning",
        message=" ".join(parts),
        meaning="The data changes along the rows, so old rows say less about new ones, and scores "
        "over all of them blur what held at any one time.",
        remedy="Diagnose each stretch by itself. Favour recent rows in training, or add an input "
        "that tells the stretches apart. If the rows are merely sorted, ignore this.",
        evidence=evidence,
    )


@check("eval-drift", DataContext, "samples", "evaluation", is_slow=True)
def check_eval_drift(context: DataContext) -> CheckResult | None:
    """Report evaluation rows whose frequencies or scores differ from the training rows'."""
    study, metric, eval_samples = context.study, context.metric, context.study.eval_samples
    if not eval_samples or min(len(study.samples), len(eval_samples)) < const.DRIFT_MIN_ROWS:
        return None
    changes = _find_frequency_changes(study, study.samples, eval_samples)
    parts = _describe_changes("From the training to the evaluation rows", changes)
    evidence: dict[str, Any] = {"moved": changes}
    if context.outputs and study.split.scores_on_evaluation:
        train_table, train_scores = context.outputs.evaluate(study, metric)
        fold = Fold(study.split.cv_folds[0].train, study.held_out_rows)
        seconds, table = study.scale_budget(_SECONDS), study.create_score_table(metric)
        outputs = fit_reference_models(study, metric, fold, seconds, uses_scored=True)
        scores = outputs.score_best(study, table)
        if _compute_drop_z(train_table.estimate_gain(train_scores), table.estimate_gain(scores)):
            before, after = float(train_scores.mean()), float(scores.mean())
            text = f"A learner scores {metric.format_score(before)} on held-out training rows"
            parts.append(f"{text}, but {metric.format_score(after)} on the evaluation rows.")
            evidence |= {"trainingAccuracy": before, "evalAccuracy": after}
    if not parts:
        return None
    return CheckResult(
        "warning",
        message=" ".join(parts),
        meaning="The two sets don't come from the same source, so what is learned from one may "
        "not hold in the other.",
        remedy="Check that both are encoded and labelled alike, and train on rows like those that "
        "you will meet.",
        evidence=evidence,
    )


@check("label-shift", DataContext, "retraining", effect="blames the data", is_slow=True)
def check_label_shift(context: DataContext) -> CheckResult | None:
    """Report labels that are predicted significantly better from a row at a fixed offset."""
    study, metric = context.study, context.metric
    can_test = not study.dependence.was_shuffled and len(study.samples) >= const.SHIFT_MIN_ROWS
    if not can_test or not (shift := _find_label_offset(study)):
        return None
    repair = DataRepair(label_shift=shift)
    gains, means = [], []
    for variant in (study, study.compute_once(repair)):
        if not (folds := variant.split.cv_folds[:2]):
            return None
        table, scores = fit_probe(variant, metric, folds).evaluate(variant, metric)
        gains.append(table.estimate_gain(scores).unpaired)
        means.append(float(scores.mean()))
    if not (gains[1] - gains[0]).is_significant_effect(const.SHIFT_MIN_GAIN):
        return None
    distance, side = format_count(abs(shift), "row"), "earlier" if shift > 0 else "later"
    return CheckResult(
        "critical",
        message=f"Each label fits the inputs {distance} {side}: paired so, a learner scores "
        f"{metric.format_score(means[1])} instead of {metric.format_score(means[0])}.",
        meaning="The labels were probably stored out of step with their inputs.",
        remedy=f"Give row i the label that now stands in row i{shift:+d} (labelShift={shift}), and "
        "fix the code that pairs them.",
        evidence={"shift": shift, "accuracy": means[0], "shiftedAccuracy": means[1]},
        repair=repair,
    )


def _find_score_drop(study: Study, metric: Metric, is_forward: bool) -> _ScoreDrop | None:
    """Train on one end of the rows, and find a significant step down in the others' scores."""
    rows = np.arange(len(study.samples))[:: 1 if is_forward else -1]
    n_train = int(const.DRIFT_TRAIN_FRACTION * len(rows))
    test = rows[n_train + study.dependence.gap :]
    test = test[:: -(-len(test) // _MAX_DRIFT_ROWS)]
    outputs = fit_probe(study, metric, [Fold(np.sort(rows[:n_train]), test)]).mean
    predictions = decode_outputs(study, metric, outputs)
    margin = int(const.DRIFT_MIN_SEGMENT_FRACTION * len(test) / (1 - const.DRIFT_TRAIN_FRACTION))
    margin = max(const.DRIFT_MIN_SEGMENT_ROWS, margin)
    scores = metric.score_samples(study.samples.take_without_bits(test), predictions)
    sizes = np.arange(1, len(test))
    cusum = np.cumsum(scores - scores.mean())[:-1] / np.sqrt(sizes * (len(test) - sizes))
    if len(cusum) <= 2 * margin:
        return None
    index, gains, means = margin + 1 + int(cusum[margin:-margin].argmax()), [], []
    for segment in (slice(index), slice(index, None)):
        table = ScoreTable(metric, study.samples.take_without_bits(test[segment]), study.dependence)
        scores = table.score_samples(predictions[segment])
        gains.append(table.estimate_gain(scores))
        means.append(float(scores.mean()))
    row_index, z = int(test[index if is_forward else index - 1]), _compute_drop_z(*gains)
    return _ScoreDrop(row_index, is_forward, means[0], means[1], z) if z else None


def _is_concept_drift(
    study: Study, metric: Metric, drop: _ScoreDrop, changes: list[dict[str, Any]]
) -> bool:
    """Distinguish a changed rule from covariate shift, on which a learner fails too.

    Under covariate shift, pooling both segments does no harm, and the bits' frequencies change.
    """
    before, after = np.split(np.arange(len(study.samples)), [drop.row_index])
    gains = []
    for segment, other in ((after, before), (before, after))[:: 1 if drop.is_forward else -1]:
        first, second = np.array_split(segment, 2)
        second = second[min(study.dependence.gap, len(segment) // 10) :]
        folds = [Fold(first, second), Fold(second, first)]
        pooled_folds = [Fold(np.sort(np.r_[fold.train, other]), fold.test) for fold in folds]
        table, scores = fit_probe(study, metric, folds).evaluate(study, metric)
        pooled_scores = fit_probe(study, metric, pooled_folds).evaluate(study, metric)[1]
        pooling_loss = table.estimate_advantage(scores, table.clamp_to_baseline(pooled_scores))
        if pooling_loss.is_significant_effect(const.DRIFT_MIN_LOSS):
            return True
        gains.append(table.estimate_gain(scores))
    if any(change["name"] in study.spec.names for change in changes):
        return False
    z = const.DRIFT_SEGMENT_Z  # the far segment has no signal, and the near one has plenty
    return gains[0].compute_bound(z) < const.DRIFT_MIN_LOSS < gains[1].compute_bound(-z) / 2


def _compute_drop_z(before: Estimate, after: Estimate) -> float:
    """Return the z-score of the drop between two gains, or 0 unless it is large and significant."""
    drop = before.unpaired - after.unpaired
    is_large = drop.value > max(const.DRIFT_MIN_LOSS, const.DRIFT_LOSS_Z * drop.standard_error)
    has_signal = before.is_significant_effect(const.DRIFT_MIN_LOSS)
    return drop.value / drop.standard_error if is_large and has_signal else 0.0


def _find_frequency_changes(study: Study, before: Dataset, after: Dataset) -> list[dict[str, Any]]:
    """List the labels and bits with a large and significant change in frequency, largest first."""
    old, old_variance = _estimate_frequencies(study, before)
    new, new_variance = _estimate_frequencies(study, after)
    change, standard_error = np.abs(new - old), np.sqrt(old_variance + new_variance)
    is_significant = change > const.DRIFT_FREQUENCY_Z * standard_error
    is_significant &= change >= const.DRIFT_MIN_FREQUENCY_CHANGE
    classes = [f"class {name}" for name in study.space.names]
    names = ["a label above the median"] if study.task == "regression" else classes
    # Ids and clocks always change, and have their own findings.
    for column in study.table.report.columns if study.table else ():
        if column.looks_like and column.first_bit is not None:
            is_significant[len(names) + column.first_bit :][: len(column.bit_names)] = False
    names += study.spec.names
    largest = np.argsort(-change, kind="stable")[:_MAX_LISTED_CHANGES]
    indices = largest[is_significant[largest]]
    return [{"name": names[i], "before": float(old[i]), "after": float(new[i])} for i in indices]


def _estimate_frequencies(study: Study, samples: Dataset) -> tuple[Floats, Floats]:
    """Return the frequency of each label and bit, and its variance under serial dependence."""
    rows = subsample_rows(np.arange(len(samples)), _MAX_DRIFT_ROWS, is_ordered=True)
    samples = samples.take(rows)
    threshold = np.median(study.samples.labels) if study.task == "regression" else 0.5
    label_bits = (build_targets(study.space, samples) > threshold).view(np.uint8)
    columns = np.concatenate([label_bits, samples.bits], axis=1)
    frequencies, n_rows = columns.mean(axis=0), len(columns)
    variance = frequencies * (1 - frequencies) + 1 / n_rows
    # The flip rate gives a Markov chain's design effect, and batch means capture slower trends.
    flip_rate = ((columns[1:] != columns[:-1]).sum(axis=0) + 1) / n_rows
    design_effect = np.clip(4 * variance / flip_rate - 1, 1, n_rows)
    block_means = [block.mean(axis=0) for block in np.array_split(columns, const.DRIFT_N_BLOCKS)]
    batch_variance = np.var(block_means, axis=0, ddof=1) / const.DRIFT_N_BLOCKS
    return frequencies, np.maximum(variance * design_effect / n_rows, batch_variance)


def _describe_changes(prefix: str, changes: list[dict[str, Any]]) -> list[str]:
    """Return a sentence on the frequency `changes` in a list, which is empty if there are none."""
    template = "{name} goes from {before:.0%} to {after:.0%}"
    return [f"{prefix}, {format_list(map(template.format_map, changes))}."] if changes else []


def _find_label_offset(study: Study) -> int:
    """Return the offset at which a bit, or an XOR of bits, best predicts the labels, or 0."""
    samples = study.samples.take(slice(_MAX_SHIFT_ROWS))
    targets = parity.select_varying_targets(build_targets(study.space, samples))
    budget = study.scale_budget(_SECONDS) * parity.PRODUCTS_PER_SECOND / targets.size
    for order in range(1, min(parity.MAX_PARITY_ORDER, study.n_bits) + 1):
        n_tests = parity.count_parity_tests(study.n_bits, order)
        # If the budget doesn't cover all offsets, the smallest are by far the most likely.
        reach = _MAX_OFFSET if order == 1 or 2 * _MAX_OFFSET * n_tests <= budget else _SHORT_OFFSET
        if order > 1 and 2 * reach * n_tests > 4 * budget:
            break
        offsets, screen = range(-reach, reach + 1), parity.ParityScreen(samples.bits, order)
        z = np.array([screen.compute_z_scores(np.roll(targets, -k, axis=0)).max() for k in offsets])
        peak = int(z.argmax())
        critical_z = parity.compute_critical_z(len(offsets) * n_tests * targets.shape[1])
        # A label that describes the future fits later rows gradually better; a shift peaks sharply.
        sidelobe = z[np.abs(np.arange(len(z)) - peak) == 2].max()
        is_sharp = sidelobe < const.SHIFT_MAX_SIDELOBE * z[peak]
        is_interior = 0 < peak < len(z) - 1 or reach < _MAX_OFFSET
        is_significant = z[peak] > critical_z * math.sqrt(study.dependence.design_effect)
        if offsets[peak] and is_significant and is_sharp and is_interior:
            return offsets[peak]
    return 0
