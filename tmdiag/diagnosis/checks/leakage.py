"""Checks for inflated scores: an input that reveals the label, and rows that copy other rows."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from tmdiag.base.arrays import Floats, Indices
from tmdiag.base.cancellation import raise_if_cancelled
from tmdiag.data.dataset import Dataset, compute_row_ids
from tmdiag.diagnosis import constants as const
from tmdiag.diagnosis.checks.base import CheckResult, DataContext, check
from tmdiag.diagnosis.checks.labels import predict_by_group
from tmdiag.diagnosis.reference_models import fit_probe
from tmdiag.evaluation.cross_validation import make_group_folds, make_stratified_folds
from tmdiag.evaluation.metrics import Metric
from tmdiag.evaluation.statistics import ScoreTable
from tmdiag.evaluation.study import Study
from tmdiag.evaluation.variants import DataRepair
from tmdiag.machine.kernels.packing import count_set_bits, count_shared_bits, pack_columns
from tmdiag.reports.formatting import format_list

_MAX_STRATA, _MAX_TREE_ROWS = 256, 20_000


class _InputScore(NamedTuple):
    """How well one raw column, or the bits of one variable, predicts the label alone."""

    gain: float
    is_leak: bool
    message: str
    evidence: dict[str, Any]


@check("label-leak", DataContext, "retraining", effect="inflates the scores")
def check_label_leak(context: DataContext) -> CheckResult | None:
    """Report the inputs that each predict the label almost perfectly."""
    if not (leaks := [s for s in context.study.compute_once(_score_single_inputs) if s.is_leak]):
        return None
    columns = [leak.evidence["column"] for leak in leaks if "column" in leak.evidence]
    remedy = "Remove it. If it really is known beforehand, name it in options.trustedInputs."
    if names := ",".join(dict.fromkeys(columns)):
        remedy = f"Leave it out with ignore={names}, or say that it is known with "
        remedy += f"trustedInputs={names}."
    bits = {bit for leak in leaks for bit in leak.evidence["bits"]}
    return CheckResult(
        "critical",
        message=f"One input decides the label: {leaks[0].message}"
        + f" So does {format_list(columns[1:])}." * (len(columns) > 1),
        meaning="It is the label in disguise, or the problem is easy; the rows can't say which. If "
        "it isn't known when you predict, every score here is too good.",
        remedy=remedy,
        evidence=leaks[0].evidence,
        repair=DataRepair(hidden_bits=tuple(sorted(bits))),
    )


@check("dominant-input", DataContext, "retraining")
def check_dominant_input(context: DataContext) -> CheckResult | None:
    strongest = next(iter(context.study.compute_once(_score_single_inputs)), None)
    if not strongest or strongest.gain < const.DOMINANT_GAIN or strongest.is_leak:
        return None
    return CheckResult(
        "info",
        message=f"One input carries most of the signal: {strongest.message}",
        meaning="That is fine if it is known when you predict.",
        remedy="Make sure that it is computed before the outcome is.",
        evidence=strongest.evidence,
    )


@check("serial-dependence", DataContext, "samples", is_slow=True)
def check_serial_dependence(context: DataContext) -> CheckResult | None:
    """Report autocorrelated rows, and how much a random split would overstate the score."""
    study, metric, dependence = context.study, context.metric, context.study.dependence
    if not dependence.label_correlation or not dependence.is_ordered:
        return None
    message = (
        f"Neighbouring rows resemble each other: correlation {dependence.label_correlation:.2f} "
        f"in the labels and {dependence.input_correlation:.2f} in the inputs."
    )
    evidence = {"correlation": dependence.label_correlation, "gap": dependence.gap}
    is_misleading = False
    if context.outputs:
        rng = np.random.RandomState(study.derive_seed("random split"))
        folds = make_stratified_folds(study.samples, rng)[: min(2, len(study.folds))]
        table, blocked_scores = context.outputs.evaluate(study, metric)
        shuffled_scores = fit_probe(study, metric, folds).evaluate(study, metric)[1]
        shuffled, blocked = float(shuffled_scores.mean()), float(blocked_scores.mean())
        message += f" A random split would have claimed {metric.format_score(shuffled)}, "
        message += f"not {metric.format_score(blocked)}."
        evidence |= {"randomSplitAccuracy": shuffled, "blockedAccuracy": blocked}
        max_bias = const.RANDOM_SPLIT_GAIN * table.estimate_baseline_error().value
        is_misleading = shuffled - blocked > max_bias
    method = f"holds out contiguous blocks, with a gap of {dependence.gap:,} rows"
    return CheckResult(
        "warning" if is_misleading else "info",
        message,
        meaning="A random split tests a learner on near copies of its training rows. This report "
        f"{'scores each row before its label is known' if study.split.is_prequential else method}.",
        remedy="Split by round or by time in your own tests too. More rounds help more than more "
        "rows from each.",
        evidence=evidence,
    )


@check("repeated-rows", DataContext, "retraining", effect="inflates the scores", is_slow=True)
def check_repeated_rows(context: DataContext) -> CheckResult | None:
    """Report shuffled rows whose gain vanishes when equal inputs are kept in the same fold."""
    study, samples, metric = context.study, context.study.samples, context.metric
    is_grouped = study.dependence.is_ordered or samples.subjects is not None
    if is_grouped or samples.independent or study.split.scores_on_evaluation or not context.outputs:
        return None
    ids = compute_row_ids(samples.bits)
    n_distinct, n_possible = int(ids.max()) + 1, 2.0 ** min(study.n_bits, 60)
    max_distinct = (1 - const.REPEATS_MIN_FRACTION) * len(ids)
    max_distinct = min(max_distinct, n_possible / const.REPEATS_INPUT_SPACE_DIVISOR)
    if not const.REPEATS_MIN_DISTINCT <= n_distinct <= max_distinct:
        return None
    table, scores = context.outputs.evaluate(study, metric)
    if (gain := table.estimate_gain(scores).value) < const.REPEATS_MIN_GAIN:
        return None
    folds = make_group_folds(ids, np.random.RandomState(study.derive_seed("repeats")))[:3]
    table, grouped_scores = fit_probe(study, metric, folds).evaluate(study, metric)
    if table.estimate_gain(grouped_scores).value > gain / const.REPEATS_GAIN_DIVISOR:
        return None
    score, grouped = float(scores.mean()), float(grouped_scores.mean())
    return CheckResult(
        "critical",
        message=f"The {len(ids):,} rows have only {n_distinct:,} distinct inputs. A learner scores "
        f"{metric.format_score(score)} with copies among its training rows, but "
        f"{metric.format_score(grouped)} on inputs that are new to it.",
        meaning="The signal is only a memory of copies, as when ticks are shuffled or rows are "
        "oversampled.",
        remedy="Send the rows in the order in which they happened, or without the copies. If "
        "future rows will repeat these very inputs, set `independent` on the samples.",
        evidence={"distinctInputs": n_distinct, "accuracy": score, "accuracyOnNewInputs": grouped},
    )


@check("eval-overlap", DataContext, "samples", "evaluation")
def check_eval_overlap(context: DataContext) -> CheckResult | None:
    """Report evaluation rows that duplicate training inputs more often than chance would."""
    split = context.study.split
    if not (overlap := split.overlap) or not split.eval_samples:
        return None
    action = "The copies were left out of the scores here."
    if not split.scores_on_evaluation:
        action = "So they were not used, and the scores here come from `samples`."
    duplicates = split.eval_samples.source_rows[overlap.is_duplicate]
    rows = np.sort(duplicates)[: const.MAX_EVIDENCE_ROWS].tolist()
    return CheckResult(
        "critical",
        message=f"{overlap.duplicate_rate:.1%} of the evaluation rows repeat a training input, "
        f"where chance would give {overlap.chance_rate:.1%}.",
        meaning=f"They are not unseen, and a score on them is too good. {action}",
        remedy="Take the evaluation rows from other rounds, or split before copying any row.",
        evidence={"share": overlap.duplicate_rate, "chance": overlap.chance_rate, "rows": rows},
    )


def _score_single_inputs(study: Study) -> list[_InputScore]:
    """Score a lookup table on each untrusted input that may be a leak, highest gain first."""
    # A leak inflates the scored rows' scores, so those are tested unless they are too few.
    has_enough = len(study.scored_samples) >= const.LEAK_MIN_SCORED_ROWS
    samples = study.scored_samples if has_enough else study.samples
    metric, is_numeric = Metric.choose_default(study.space), bool(study.space.label_range)
    table = ScoreTable(metric, samples, study.dependence)
    n_rows = len(samples) * study.dependence.effective_fraction
    if table.estimate_baseline_error().value * n_rows < const.LEAK_MIN_BASELINE_ERRORS:
        return []
    trusted, spec = set(study.options.trusted_inputs), study.spec
    skipped = {bit for name, span in spec.list_block_ranges() if name in trusted for bit in span}
    skipped |= {bit for bit, name in enumerate(spec.names) if name in trusted} | study.hidden_bits
    leak_gain = const.CONTINUOUS_LEAK_GAIN if is_numeric else const.LEAK_GAIN
    results, baseline = [], metric.format_score(table.baseline_scores.mean())
    for name, bits, groups in _iter_variables(study, table, skipped):
        if skipped.isdisjoint(bits) and (groups.max() + 1) * const.LEAK_MIN_ROWS_PER_BIN <= n_rows:
            scores = table.score_samples(predict_by_group(samples, study.space, groups, is_numeric))
            score, gain = float(scores.mean()), table.estimate_gain(scores).value
            message = f"{name} alone scores {metric.format_score(score)}, against {baseline} "
            message += "for a blind guess."
            names = {"name": name, "column": name} if study.table else {"name": name}
            evidence = {**names, "bits": list(bits), "accuracy": score}
            results.append(_InputScore(gain, gain >= leak_gain, message, evidence))
    return sorted(results, key=lambda result: -result.gain)


def _iter_variables(
    study: Study, table: ScoreTable, skipped: set[int]
) -> Iterator[tuple[str, Sequence[int], Indices]]:
    """Yield each input's name, its bits, and its discrete value in each row of `table.truth`."""
    samples, fraction = table.truth, study.dependence.effective_fraction
    max_values = len(samples) * fraction / const.LEAK_MIN_ROWS_PER_CATEGORY
    for column in study.table.inputs if study.table else ():
        raise_if_cancelled()
        values = column.take(samples.source_rows, is_training=samples is study.samples)
        if column.is_numeric and study.task != "multilabel":
            if (bins := _fit_supervised_bins(study, table, values)) is not None:
                yield column.name, column.bits, bins
        elif len(column.training.levels) <= max_values:
            yield column.name, column.bits, np.unique(values, return_inverse=True)[1]
    for name, bits in () if study.table else _iter_bit_groups(study, samples, skipped):
        # One variable has about as many patterns as bits. A rule over independent bits is no leak.
        block = samples.bits[:, bits]
        counts = np.sort(np.bincount(patterns := compute_row_ids(block)))[::-1]
        n_values = 1 + np.count_nonzero(block.min(axis=0) != block.max(axis=0))
        is_one_variable = counts[n_values:].sum() <= const.LEAK_MAX_IMPURITY * len(block)
        if is_one_variable and len(counts) <= max_values:
            yield name, bits, patterns


def _fit_supervised_bins(study: Study, table: ScoreTable, values: Floats) -> Indices | None:
    """Bin a column with a tree too small to overfit; return None if deciles show little signal."""
    samples, is_numeric = table.truth, bool(study.space.label_range)
    labels = samples.numeric_labels if is_numeric else samples.labels
    assert labels is not None
    quantiles = np.nanquantile(values[np.isfinite(values)], np.linspace(0, 1, 12)[1:-1])
    coarse_bins = np.where(np.isnan(values), 11, np.searchsorted(quantiles, values))
    predictions = predict_by_group(samples, study.space, coarse_bins, is_numeric)
    gain = table.estimate_gain(table.score_samples(predictions)).value
    n_classes, is_strong = len(np.unique(labels)), gain >= const.LEAK_MIN_COARSE_GAIN
    if not is_numeric and const.LEAK_MIN_ROWS_PER_BIN * n_classes > len(labels):
        return None
    if not is_strong and (is_numeric or gain < 2 / n_classes):
        return None
    ranks = np.unique(values, return_inverse=True)[1][:, None]
    rows = slice(None, None, -(-len(ranks) // _MAX_TREE_ROWS))
    # A class may lie on both sides of another, as misses do around hits.
    n_bins = min(256, len(ranks) // 10) if is_numeric else n_classes * (2 if is_strong else 1)
    tree = DecisionTreeRegressor() if is_numeric else DecisionTreeClassifier(criterion="entropy")
    tree.set_params(max_leaf_nodes=max(2, n_bins), random_state=0).fit(ranks[rows], labels[rows])
    return np.asarray(np.unique(tree.apply(ranks), return_inverse=True)[1])


def _iter_bit_groups(
    study: Study, samples: Dataset, skipped: set[int]
) -> Iterator[tuple[str, Sequence[int]]]:
    """Yield named sets of bits that may each encode one input.

    They are the most predictive bit, the bits that are a function of the label, and spec blocks.
    """
    strata = samples.compute_strata()
    largest = np.argsort(-np.bincount(strata), kind="stable")[:_MAX_STRATA]
    members = pack_columns((strata[:, None] == largest).astype(np.uint8))
    n_ones = count_shared_bits(pack_columns(samples.bits), members)  # (n_bits, n_strata)
    n_zeros = count_set_bits(members) - n_ones
    n_exceptions = np.minimum(n_ones, n_zeros).sum(axis=1)
    n_minority = np.minimum(n_ones.sum(axis=1), n_zeros.sum(axis=1))
    is_allowed = ~np.isin(np.arange(study.n_bits), list(skipped))
    best_bit = int(((n_ones.max(axis=1) + n_zeros.max(axis=1)) * is_allowed).argmax())
    is_pure = n_exceptions < const.LEAK_MAX_IMPURITY * n_minority
    pure = np.flatnonzero(is_allowed & is_pure).tolist()
    # Duplicates and complements of a bit would hide that the others encode one variable.
    codes = n_ones[pure] > n_zeros[pure]
    distinct = np.unique(compute_row_ids(codes ^ codes[:, :1]), return_index=True)[1]
    for bits in filter(None, ([best_bit], pure, [pure[index] for index in sorted(distinct)])):
        yield format_list(map(study.spec.describe, bits)), bits
    if study.has_spec:
        yield from ((name, span) for name, span in study.spec.list_block_ranges() if len(span) > 1)
