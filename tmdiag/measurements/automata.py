"""Group 7: automaton settledness and churn, clause diversity, and vote disagreement."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field

from tmdiag.base.arrays import Floats, Indices, Integers, PackedBits, pack_bits
from tmdiag.base.jit import compile_kernel
from tmdiag.base.schema import JsonModel
from tmdiag.data.options import Options, Thresholds
from tmdiag.encoding.features import FeatureSpec
from tmdiag.machine.kernels.simd import count_ones
from tmdiag.machine.machine import Machine
from tmdiag.measurements.clause_table import NO_SAMPLES_REASON, ClauseActivity, ClauseTable
from tmdiag.measurements.feature_usage import find_constant_bits
from tmdiag.measurements.shape import ShapeVerdict

AutomataVerdict = Literal["collapsed", "frozen", "settling", "fidgeting", "mixed", "n/a"]
ChurnTrend = Literal["falling", "flat", "rising", "frozen", "n/a"]
DiversityVerdict = Literal["scattered", "moderate", "redundant", "n/a"]

MAX_DIVERSITY_CLAUSES = 600  # a larger clause set is subsampled to this size, evenly spaced
MAX_WITHIN_CLASS_PAIRS = 2_000_000  # over all classes, so that the cost is bounded for many classes
_MAX_TRACE_POINTS = 500
_CHURN_VERDICTS = {"falling": "settling", "flat": "fidgeting", "rising": "fidgeting"}


class ChurnLevel(JsonModel):
    """A rate of change per training sample."""

    mean: float | None = None
    """Mean over the whole run."""
    early: float | None = None
    """Mean over the first quarter of the run."""
    late: float | None = None
    """Mean over the last quarter of the run."""
    trend: ChurnTrend = "n/a"
    """Classification of the ratio of `late` to `early`. `frozen` if nothing changed."""
    trace: list[float] = Field([])
    """Mean over each window."""


class Churn(ChurnLevel):
    """Fraction of the automata that flip between include and exclude per training sample."""

    clauses: ChurnLevel = ChurnLevel()
    """Fraction of the clauses whose literals change per training sample."""
    window: int | None = None
    """Number of training samples per trace point."""
    measured_on: Literal["machine", "twin", "snapshots"] | None = None
    """An exported machine's training is not observable, so a new twin is trained instead."""
    is_shuffled: bool | None = None
    """Whether the epochs were shuffled, as opposed to in time order."""
    reason: str | None = None
    """Why the trend is `n/a`."""


class Settledness(JsonModel):
    """Commitment: an automaton's distance from the include boundary, scaled to 0 to 1."""

    mean: float
    """Mean commitment."""
    settled_fraction: float
    """Fraction of the automata with a commitment of at least `thresholds.settled`."""
    verdict: Literal["wavering", "settling"]
    """`wavering` if `mean` is below `thresholds.wavering`."""
    per_clause: list[float]
    """Mean commitment of each clause, in bank order."""
    per_clause_settled: list[float]
    """Settled fraction of each clause."""


class SettlednessTrend(JsonModel):
    """Settledness early and late in training."""

    early: float
    """Mean commitment after one epoch on the first tenth of the rows."""
    late: float
    """Mean commitment at the end of training."""
    trend: Literal["rising", "flat", "falling"]
    """`flat` if the change is within `thresholds.settlednessBand`."""


class StateHistogram(JsonModel):
    """Histogram of automaton states. 0 is the last exclude state and 1 the first include state."""

    edges: list[float]
    """Bin edges."""
    counts: list[int]
    """Number of automata in each bin."""


class InputConfidence(JsonModel):
    """The commitment of one input's automata, over all clauses."""

    bit: int
    """Input index."""
    name: str
    """Input name."""
    mean_commitment: float
    """Mean commitment of the input's automata."""
    settled_fraction: float
    """Fraction of the input's automata that are settled."""
    constant: bool
    """Whether the input is equal in all samples. Its commitment can still be high."""


class Diversity(JsonModel):
    """Mean Jaccard index of pairs of non-empty clauses of equal polarity. Null without a pair."""

    overall: float | None
    """Mean over the pairs of both polarities, pooled across classes. 1 means all are identical."""
    positive: float | None
    """Mean over the pairs of positive clauses."""
    negative: float | None
    """Mean over the pairs of negative clauses."""
    within_classes: float | None
    """Mean over the pairs that also have the same class."""
    verdict: DiversityVerdict
    """`overall` compared with `thresholds.scattered` and `thresholds.redundant`."""
    is_sampled: bool
    """Whether a polarity had over 600 clauses, so that its pairs were subsampled."""
    reason: str | None = None
    """Why the verdict is `n/a`."""


class Disagreement(JsonModel):
    """Fraction of the firing clauses' weight that opposes the class sum's sign. A tie counts 0."""

    overall: float | None
    """Mean over the classes."""
    per_class: list[float | None]
    """Mean over the samples where a clause of the class fires. Null if there are none."""
    verdict: Literal["coherent", "conflicted", "n/a"]
    """`conflicted` if `overall` is at least `thresholds.conflicted`."""
    reason: str | None = None
    """Why the verdict is `n/a`."""


class Automata(JsonModel):
    """The automaton measurements."""

    verdict: AutomataVerdict
    """Summary of settledness, diversity, churn and disagreement. It attributes no cause."""
    reason: str | None
    """Why the verdict is `n/a`."""
    settledness: Settledness
    """Distance of the automata from the include boundary."""
    settledness_trend: SettlednessTrend | None
    """Change of settledness in training (the twin's, if exported). Null without training."""
    diversity: Diversity
    """Overlap of the clauses' literal sets."""
    churn: Churn
    """Rate at which automata flip in training."""
    disagreement: Disagreement
    """Extent to which firing clauses vote against each other."""
    histogram: StateHistogram
    """Histogram of the automaton states."""
    input_confidence: list[InputConfidence]
    """Commitment for each input."""


class TrainingHistory(NamedTuple):
    """The measurements that can only be taken during training."""

    churn: Churn
    settledness_trend: SettlednessTrend | None = None
    polarity_flips: int | None = None


def measure_automata(
    activity: ClauseActivity, history: TrainingHistory, options: Options
) -> Automata:
    """Compute the report's `automata` group."""
    table, machine, thresholds = activity.table, activity.machine, options.thresholds
    churn, constant_bits = history.churn, find_constant_bits(activity.bits)
    settledness = measure_settledness(machine, thresholds)
    diversity = measure_diversity(table, thresholds)
    disagreement = measure_disagreement(activity, thresholds)
    n_clauses = int(np.count_nonzero(table.lengths))
    verdict = classify_automata(n_clauses, settledness, diversity, churn, disagreement, thresholds)
    inputs = measure_input_confidence(machine, table.features, constant_bits, thresholds.settled)
    return Automata(
        verdict=verdict,
        reason=churn.reason if verdict == "n/a" else None,
        settledness=settledness,
        settledness_trend=history.settledness_trend,
        diversity=diversity,
        churn=churn,
        disagreement=disagreement,
        histogram=state_histogram(machine, options.n_hist_bins),
        input_confidence=inputs,
    )


def classify_automata(
    n_non_empty: int,
    settledness: Settledness,
    diversity: Diversity,
    churn: Churn,
    disagreement: Disagreement,
    thresholds: Thresholds,
) -> AutomataVerdict:
    """Combine the four measurements and the number of non-empty clauses into one verdict."""
    if not n_non_empty or (diversity.within_classes or 0) >= thresholds.collapsed_diversity:
        return "collapsed"
    if churn.trend == "frozen" or churn.trend == "n/a":
        return churn.trend
    if churn.trend == "falling":
        return "settling" if disagreement.verdict == "coherent" else "mixed"
    return "fidgeting" if settledness.verdict == "wavering" else "mixed"


def format_health_line(
    settledness: Settledness,
    diversity: Diversity,
    churn: Churn,
    disagreement: Disagreement,
    mean_length: float | None,
    shape: ShapeVerdict,
) -> str:
    """Format the four measurements and the mean clause length, with verdicts, as one line."""

    def format_value(value: float | None, verdict: str, digits: int = 3) -> str:
        return "n/a" if value is None else f"{value:.{digits}f} ({verdict})"

    churn_text, churn_verdict = "n/a", _CHURN_VERDICTS.get(churn.trend, churn.trend)
    if churn.mean is not None:
        churn_text = f"{100 * churn.mean:.3f}/100 {churn.trend} ({churn_verdict})"
    return (
        f"settledness={format_value(settledness.mean, settledness.verdict)} | "
        f"diversity={format_value(diversity.overall, diversity.verdict)} | churn={churn_text} | "
        f"disagreement={format_value(disagreement.overall, disagreement.verdict)} | "
        f"shape={format_value(mean_length, shape, digits=2)}"
    )


def classify_churn_trend(
    early: float, late: float, mean: float, thresholds: Thresholds
) -> ChurnTrend:
    if mean == 0:
        return "frozen"
    if late <= thresholds.churn_falling * early:
        return "falling"
    return "rising" if late >= thresholds.churn_rising * early else "flat"


def measure_churn(
    machine: Machine, epochs: Iterable[Integers], n_steps: int, options: Options
) -> tuple[Churn, int]:
    """Consume a training run of `n_steps` steps, and return its churn and weight sign changes.

    Each epoch yields (its steps, 3) counts of automaton flips, changed clauses and sign changes.
    Only cumulative counts at window edges are kept, so memory does not grow with the run.
    """
    window = max(options.window, -(-n_steps // _MAX_TRACE_POINTS))
    edges, quarter = np.r_[0:n_steps:window, n_steps], max(1, n_steps // 4)
    steps = np.r_[quarter, n_steps - quarter, edges]
    totals, epoch_start = np.zeros((len(steps), 3), np.int64), 0
    for counts in epochs:
        cumulative = np.vstack([np.zeros(3, np.int64), counts.cumsum(axis=0, dtype=np.int64)])
        totals += cumulative[np.clip(steps - epoch_start, 0, len(counts))]
        epoch_start += len(counts)

    def compute_level(counts: Integers, size: int) -> ChurnLevel:
        mean, early = counts[-1] / (size * n_steps), counts[0] / (size * quarter)
        late = (counts[-1] - counts[1]) / (size * quarter)
        trace = np.diff(counts[2:]) / (size * np.diff(edges))
        trend = classify_churn_trend(early, late, mean, options.thresholds)
        return ChurnLevel(mean=mean, early=early, late=late, trend=trend, trace=trace.tolist())

    n_clauses = machine.n_banks * machine.n_clauses
    automaton_level = compute_level(totals[:, 0], n_clauses * machine.n_literals)
    clause_level = compute_level(totals[:, 1], n_clauses)
    return Churn(**vars(automaton_level), clauses=clause_level, window=window), int(totals[-1, 2])


def measure_settledness(machine: Machine, thresholds: Thresholds) -> Settledness:
    """Measure the automata's mean commitment and settled fraction, overall and per clause."""
    means, settled_fractions = _compute_commitment(machine, thresholds.settled, axis=1)
    return Settledness(
        mean=means.mean(),
        settled_fraction=settled_fractions.mean(),
        verdict="wavering" if means.mean() < thresholds.wavering else "settling",
        per_clause=_to_interned_list(means),
        per_clause_settled=_to_interned_list(settled_fractions),
    )


def compute_mean_commitment(machine: Machine) -> float:
    return float(_compute_commitment(machine, 0, axis=1)[0].mean())


def settledness_trend(
    early: Settledness, late: Settledness, band: float = Thresholds().settledness_band
) -> SettlednessTrend:
    """Report whether the mean commitment rose or fell by more than `band`."""
    return build_settledness_trend(early.mean, late.mean, band)


def build_settledness_trend(early: float, late: float, band: float) -> SettlednessTrend:
    if abs(late - early) <= band:
        return SettlednessTrend(early=early, late=late, trend="flat")
    return SettlednessTrend(early=early, late=late, trend="rising" if late > early else "falling")


def state_histogram(machine: Machine, n_bins: int = 9) -> StateHistogram:
    """Count the automata in `n_bins` equal-width bins over the whole state range."""
    low, high = _compute_centered_range(machine)
    state_counts = np.zeros(high - low + 1, np.int64)
    for block in machine.iter_centered_states():
        state_counts += np.bincount((block - low).ravel(), minlength=len(state_counts))
    counts, edges = np.histogram(np.arange(low, high + 1), n_bins, weights=state_counts)
    return StateHistogram(edges=edges.tolist(), counts=counts.tolist())


def measure_input_confidence(
    machine: Machine, features: FeatureSpec, constant_bits: Sequence[int], threshold: float
) -> list[InputConfidence]:
    """Average the commitment of each feature's automata over both literals and all clauses."""
    means, settled_fractions = (
        literal_values.reshape(-1, features.n_bits).mean(axis=0).tolist()
        for literal_values in _compute_commitment(machine, threshold, axis=0)
    )
    constant_features = set() if machine.geometry.is_convolutional else set(constant_bits)
    return [
        InputConfidence(
            bit=bit,
            name=name,
            mean_commitment=means[bit],
            settled_fraction=settled_fractions[bit],
            constant=bit in constant_features,
        )
        for bit, name in enumerate(features.names)
    ]


def ranked_input_confidence(confidence: Sequence[InputConfidence]) -> list[InputConfidence]:
    """Sort the inputs by descending mean commitment."""
    return sorted(confidence, key=lambda entry: -entry.mean_commitment)


def _compute_commitment(machine: Machine, threshold: float, axis: int) -> tuple[Floats, Floats]:
    """Return the mean commitment and the settled fraction over `axis` of (clauses, literals)."""
    max_distance = _compute_centered_range(machine)[1]
    shape = machine.n_banks * machine.n_clauses, machine.n_literals
    sums, start = np.zeros((2, shape[1 - axis])), 0
    for distances in map(np.abs, machine.iter_centered_states()):
        columns = slice(start, start + len(distances)) if axis else slice(None)
        start += len(distances)
        sums[0, columns] += distances.sum(axis=axis)
        sums[1, columns] += (distances >= threshold * max_distance).sum(axis=axis)
    sums /= shape[axis]
    return sums[0] / max_distance, sums[1]


def _to_interned_list(values: Floats) -> list[float]:
    """Round to 4 decimals. Equal values share one object, which saves 3/4 of the list's memory."""
    unique_values, indices = np.unique(values.round(4), return_inverse=True)
    return list(unique_values.astype(object)[indices])


def _compute_centered_range(machine: Machine) -> tuple[int, int]:
    """Return the lowest and highest state, relative to the last exclude state."""
    (low, high), boundary = machine.settings.state_range, machine.settings.include_state - 1
    return low - boundary, high - boundary


def jaccard(a: Iterable[int], b: Iterable[int]) -> float:
    """Return the Jaccard index of two sets of literals, which is 1 if both are empty."""
    left, right = set(a), set(b)
    return len(left & right) / len(left | right) if left | right else 1.0


def measure_diversity(
    table: ClauseTable, thresholds: Thresholds, skip_empty: bool = True
) -> Diversity:
    """Measure the mean pairwise Jaccard index of the clauses, by polarity and within classes."""
    literals, is_counted = pack_bits(table.included), (table.lengths > 0) | (not skip_empty)

    def estimate_jaccard_sum(clauses: Indices, limit: int) -> tuple[float, int]:
        """Return the sum over all pairs, estimated from `limit` clauses, and the pair count."""
        n_pairs, size = len(clauses) * (len(clauses) - 1) // 2, min(len(clauses), limit)
        if not n_pairs:
            return 0.0, 0
        subsample = clauses[np.arange(size) * len(clauses) // size]
        total = _sum_jaccard_indices(literals, table.lengths, subsample)
        return 2 * total / (size * (size - 1)) * n_pairs, n_pairs

    groups = [np.flatnonzero(is_counted & (sign * table.main_weights > 0)) for sign in (1, -1)]
    polarity_sums = [estimate_jaccard_sum(group, MAX_DIVERSITY_CLAUSES) for group in groups]
    limit = min(MAX_DIVERSITY_CLAUSES, 2 + math.isqrt(MAX_WITHIN_CLASS_PAIRS // len(table.outputs)))
    class_sums = [
        estimate_jaccard_sum(voters[is_counted[voters] & (sign * weights > 0)], limit)
        for voters, weights in map(table.select_voters, table.outputs)
        for sign in (1, -1)
    ]
    overall = _compute_pooled_mean(polarity_sums)
    verdict: DiversityVerdict = "n/a"
    if overall is not None:
        verdict = "redundant" if overall > thresholds.redundant else "moderate"
        verdict = "scattered" if overall < thresholds.scattered else verdict
    return Diversity(
        overall=overall,
        positive=_compute_pooled_mean(polarity_sums[:1]),
        negative=_compute_pooled_mean(polarity_sums[1:]),
        within_classes=_compute_pooled_mean(class_sums),
        verdict=verdict,
        is_sampled=max(map(len, groups)) > MAX_DIVERSITY_CLAUSES,
        reason="no two non-empty clauses have the same polarity" if overall is None else None,
    )


@compile_kernel
def _sum_jaccard_indices(literals: PackedBits, lengths: Integers, clauses: Indices) -> float:
    """Sum the Jaccard index over all pairs of `clauses`. `literals` is (n_clauses, n_words)."""
    total = 0.0
    for index, a in enumerate(clauses):
        for b in clauses[:index]:
            intersection = 0
            for word in range(literals.shape[1]):
                intersection += count_ones(literals[a, word] & literals[b, word])
            union = lengths[a] + lengths[b] - intersection
            total += intersection / union if union else 1.0
    return total


def _compute_pooled_mean(sums_and_counts: list[tuple[float, int]]) -> float | None:
    totals, counts = zip(*sums_and_counts, strict=True)
    return sum(totals) / sum(counts) if any(counts) else None


def measure_disagreement(activity: ClauseActivity, thresholds: Thresholds) -> Disagreement:
    """Measure the fraction of the absolute votes that opposes the sign of the class sum."""
    votes, margins = activity.absolute_sums, np.abs(activity.class_sums)
    rates = np.divide(votes - margins, 2.0 * votes, out=np.zeros(votes.shape), where=margins > 0)
    sums_and_counts = zip(rates.sum(axis=0), np.count_nonzero(votes, axis=0), strict=True)
    per_class = [total / n_rows if n_rows else None for total, n_rows in sums_and_counts]
    if not (means := [mean for mean in per_class if mean is not None]):
        reason = "no clause fires" if len(activity) else NO_SAMPLES_REASON
        return Disagreement(overall=None, per_class=per_class, verdict="n/a", reason=reason)
    if (overall := sum(means) / len(means)) < thresholds.conflicted:
        return Disagreement(overall=overall, per_class=per_class, verdict="coherent")
    return Disagreement(overall=overall, per_class=per_class, verdict="conflicted")
