"""Checks of the input bits and of a table's columns."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tmdiag.base.arrays import Bits
from tmdiag.data.schema import ColumnReport
from tmdiag.diagnosis import constants as const
from tmdiag.diagnosis.checks.base import CheckResult, DataContext, ScoreContext, check
from tmdiag.evaluation import trials
from tmdiag.evaluation.candidates import DEFAULT_FITTED_BITS
from tmdiag.evaluation.fold_encoding import fit_fold_encoding
from tmdiag.evaluation.study import Study
from tmdiag.machine.kernels.packing import pack_columns
from tmdiag.measurements.feature_usage import find_constant_bits
from tmdiag.reports.formatting import format_count, format_list

_MAX_SCREENED_ROWS, _MAX_BLOCK_WIDTH = 2000, 64
_MAX_LISTED_ROWS, _MAX_LISTED_COLUMNS = 20, 5
_REFIT_SECONDS = 0.3


@check("constant-inputs", DataContext, "samples")
def check_constant_bits(context: DataContext) -> CheckResult | None:
    """Report bits that never change. They are expected in an image, and among many rare bits."""
    study, bits = context.study, context.study.samples.bits
    if len(bits) < const.BITS_MIN_ROWS or not (constant := find_constant_bits(bits)):
        return None
    n_ones = bits.sum(axis=0, dtype=np.int64)
    max_minority = max(const.RARE_BIT_MAX_ROWS, len(bits) / const.RARE_BIT_ROW_DIVISOR)
    n_rare = (np.minimum(n_ones, len(bits) - n_ones) <= max_minority).sum() - len(constant)
    min_rare = max(const.MIN_RARE_BITS, len(constant) / const.CONSTANT_BITS_PER_RARE_BIT)
    names = format_list(map(study.spec.describe, constant))
    message = f"{len(constant):,} of the {study.n_bits:,} bits never change: {names}."
    if isinstance(getattr(study.candidate.settings, "dim", None), tuple) or n_rare >= min_rare:
        meaning = "They tell a machine nothing. That is usual for rare words or an image's border."
        remedy = "Leave them out, to save time."
        return CheckResult("info", message, meaning, remedy, {"bits": constant})
    meaning = "They tell a machine nothing. Often the code that should set them never runs."
    remedy = "Check the code that writes them. If they are spare, remove them."
    return CheckResult("warning", message, meaning, remedy, {"bits": constant})


@check("redundant-inputs", DataContext, "samples")
def check_redundant_bits(context: DataContext) -> CheckResult | None:
    """Report non-constant bits that equal another bit or its complement in every row."""
    describe, bits = context.study.spec.describe, context.study.samples.bits
    if len(bits) < const.BITS_MIN_ROWS:
        return None
    # Flipped to start with 0, a bit and its complement have the same column.
    columns, constant = pack_columns(bits ^ bits[0]), set(find_constant_bits(bits))
    groups: dict[bytes, list[int]] = {}
    for bit in (bit for bit in range(context.study.n_bits) if bit not in constant):
        groups.setdefault(columns[bit].tobytes(), []).append(bit)
    if not (pairs := [(first, other) for first, *others in groups.values() for other in others]):
        return None
    duplicates = [(a, b) for a, b in pairs if bits[0, a] == bits[0, b]]
    complements = [(a, b) for a, b in pairs if bits[0, a] != bits[0, b]]
    equations = [f"{describe(b)} repeats {describe(a)}" for a, b in duplicates]
    equations += [f"{describe(b)} negates {describe(a)}" for a, b in complements]
    return CheckResult(
        "info",
        f"Another bit already tells {format_count(len(pairs), 'bit')}: {format_list(equations)}.",
        meaning="A machine already sees each bit and its negation, so these add only automata.",
        remedy="Remove them, unless they should differ: then check the code that writes them.",
        evidence={"duplicates": duplicates, "complements": complements},
    )


@check("broken-one-hot", DataContext, "samples")
def check_one_hot_blocks(context: DataContext) -> CheckResult | None:
    """Report blocks of bits that are one-hot in most rows, but not in all."""
    spec, samples = context.study.spec, context.study.samples
    if len(samples) < const.BITS_MIN_ROWS:
        return None
    declared = [block for block in spec.list_block_ranges() if len(block[1]) > 2]
    screened, blocks = samples.bits[:: -(-len(samples) // _MAX_SCREENED_ROWS)], []
    if not (declared and context.study.has_spec):
        spans = _infer_one_hot_blocks(screened)
        declared = [(f"{spec.describe(s[0])} to {spec.describe(s[-1])}", s) for s in spans]
    for name, span in declared:
        if not _is_nearly_one_hot(screened[:, span.start : span.stop]):
            continue
        n_ones = samples.bits[:, span.start : span.stop].sum(axis=1)
        if rows := np.sort(samples.source_rows[n_ones != 1])[:_MAX_LISTED_ROWS].tolist():
            n_none, n_several = int((n_ones == 0).sum()), int((n_ones > 1).sum())
            counts = {"rowsWithNone": n_none, "rowsWithSeveral": n_several}
            blocks.append({"name": name, "bits": list(span), **counts, "rows": rows})
    if not blocks:
        return None
    template = "{name} (none set in {rowsWithNone} rows, several in {rowsWithSeveral})"
    descriptions = format_list(map(template.format_map, blocks))
    return CheckResult(
        "warning" if any(block["rowsWithSeveral"] for block in blocks) else "info",
        message=f"Nearly every row, but not all, sets exactly one bit of {descriptions}.",
        meaning="Bands that overlap set several bits, and a value outside all bands sets none.",
        remedy="Check the edges of the bands, and that bits are cleared between samples.",
        evidence={"blocks": blocks},
    )


@check("id-column", DataContext, "samples", "table")
def check_id_columns(context: DataContext) -> CheckResult | None:
    columns = _find_untrusted_columns(context.study, "id")
    inputs = [column.name for column in columns if column.role == "input"]
    if not (names := inputs or [column.name for column in columns]):
        return None
    message = f"Nearly every row has its own value of {format_list(names)}, like an id."
    return CheckResult(
        "warning" if inputs else "info",
        message=message if inputs else f"{message} It was left out.",
        meaning="An id says which row this is. What is learned from it won't hold for new rows.",
        remedy=f"Leave it out with ignore={','.join(names)}.",
        evidence={"columns": names},
    )


@check("clock-column", DataContext, "samples", "table")
def check_clock_columns(context: DataContext) -> CheckResult | None:
    if not (names := [column.name for column in _find_untrusted_columns(context.study, "clock")]):
        return None
    return CheckResult(
        "warning",
        f"Among the inputs, {format_list(names)} seem{'s' * (len(names) == 1)} to tell the time.",
        meaning="A machine can learn when a label was common, which won't hold later.",
        remedy="Name the time columns in `order`, `rounds` and `resolvedAt`, so that they "
        f"steer the splits instead, or leave them out with ignore={','.join(names)}.",
        evidence={"columns": names},
    )


@check("lossy-encoding", ScoreContext, "retraining", "table")
def check_lossy_encoding(context: ScoreContext) -> CheckResult | None:
    """Report a significant gain of raw columns over their bits, and test fitted thresholds."""
    study, table, runner = context.study, context.table, context.evaluator.runner
    if not study.table or context.subject.fitted_bits or "label-leak" in context.data_finding_ids:
        return None
    on_bits = table.estimate_best_score(["bits"])[1]
    learner, on_raw = table.estimate_best_score(["bits", "columns"])
    loss = (on_raw - on_bits) / table.estimate_baseline_error()
    if not loss.is_significant_effect(study.options.thresholds.model_loss):
        return None
    refit = replace(context.subject, fitted_bits=DEFAULT_FITTED_BITS)
    seconds = study.scale_budget(_REFIT_SECONDS)
    trial = trials.shrink_to_budget(study, trials.make_full_trial(study, refit), seconds)
    runs = trials.submit_trials(runner, "other thresholds", [replace(trial, candidate=refit)])
    encoder, gains = runner.submit("encoding", fit_fold_encoding, refit)()
    lossy = {column.name for column in study.table.inputs if column.lossy_thresholds is not None}
    shares = {expression.format_name(encoder.sources): gain for expression, gain in gains.items()}
    ranked = sorted(lossy & shares.keys(), key=lambda name: (-shares[name], name))
    top = ranked[:_MAX_LISTED_COLUMNS]
    names = [name for name in top if shares[name] >= shares[top[0]] / const.LOSSY_COLUMN_DIVISOR]
    score, format_score = float(table.score_samples(*runs()).mean()), table.metric.format_score
    scores = {"rawAccuracy": on_raw.value, "encodedAccuracy": on_bits.value}
    return CheckResult(
        "warning",
        message=f"The best learner scores {format_score(on_raw.value)} on the raw numbers, but "
        f"{format_score(on_bits.value)} on what the bits keep of them. Most depends on "
        f"{format_list(names)}.",
        meaning="The signal is in your table, but the thresholds that it got here are too far "
        "apart to show it. That is neither your machine's fault nor your data's.",
        remedy=f"Let the labels choose the thresholds with fittedBits={DEFAULT_FITTED_BITS}: your "
        f"settings then score {format_score(score)}. Or give those columns more `bits`.",
        evidence={"columns": names, "learner": learner.name, **scores, "accuracyWithRemedy": score},
    )


def _is_nearly_one_hot(block: Bits) -> bool:
    is_one_hot = (block.sum(axis=1) == 1).mean() >= const.ONE_HOT_MIN_FRACTION
    return bool(is_one_hot and block.mean(axis=0).max() < const.ONE_HOT_MAX_BIT_FREQUENCY)


def _infer_one_hot_blocks(bits: Bits) -> Iterator[range]:
    """Greedily yield disjoint runs of 3 or more adjacent bits, the most often one-hot first."""
    prefix_sums = np.zeros((bits.shape[1] + 1, len(bits)), np.int32)
    np.cumsum(bits.T, axis=0, out=prefix_sums[1:])
    means, runs, tolerance = prefix_sums.mean(axis=1), [], 1 - const.ONE_HOT_MIN_FRACTION
    for start in range(bits.shape[1]):
        ends = np.arange(start + 2, min(start + _MAX_BLOCK_WIDTH, bits.shape[1]) + 1)
        for end in ends[np.abs(means[ends] - means[start] - 1) <= tolerance].tolist():
            fraction = np.count_nonzero(prefix_sums[end] - prefix_sums[start] == 1) / len(bits)
            if fraction >= const.ONE_HOT_MIN_FRACTION:
                runs.append((-fraction, end - start, start))
    used_bits: set[int] = set()
    for _, width, start in sorted(runs):
        if used_bits.isdisjoint(span := range(start, start + width)):
            used_bits.update(span)
            yield from [span] * (width > 2)


def _find_untrusted_columns(study: Study, kind: str) -> list[ColumnReport]:
    """Return the columns that look like an id or a clock (`kind`) and are not trusted inputs."""
    columns = study.table.report.columns if study.table else []
    trusted = study.options.trusted_inputs
    return [c for c in columns if c.looks_like == kind and c.name not in trusted]
