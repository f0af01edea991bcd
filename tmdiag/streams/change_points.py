"""Detecting concept drift: a change in the rule that generates the labels.

The twin's accuracy is a poor signal, since it drifts during training and recovers quickly. So
predictors are frozen periodically: on a stationary stream, a fixed function's accuracy is constant.
Each accuracy and class frequency is a series of counts per block, and is tested for a change point
with a binomial likelihood ratio, divided by the variance inflation from serial correlation.

A frozen predictor also fails under covariate shift, as when an opponent enters a corner. So if the
inputs have shifted too, a change point stays pending until it has persisted.
"""

import math
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field
from scipy.special import entr

from tmdiag.base.arrays import Bits, Floats, Indices, Integers, Labels, PackedBits, find_top_indices
from tmdiag.machine.kernels.packing import count_set_bits, count_shared_bits, pack_columns
from tmdiag.machine.machine import Machine
from tmdiag.streams.serialization import Records, SavedArray, SavedMachine, unpack_record_bits

# In samples: between tests, in one count of a series, and in all that a test reads.
STEP_SIZE, BLOCK_SIZE, HISTORY_SIZE = 100, 25, 2000
_BLOCKS_PER_STEP = STEP_SIZE // BLOCK_SIZE

# These lengths are in blocks.
_MIN_BEFORE, _LENGTHS_AFTER = 8, np.arange(3, 25)  # on either side of a candidate change point
_TABLE_INTERVAL, _TWIN_INTERVAL, _MAX_PREDICTOR_AGE = 12, 36, 72
_EMBARGO = 2  # the samples just after a freeze are correlated with the last training samples

# Log likelihood ratios that signal a change in accuracy, error runs and class frequency.
_ACCURACY_LLR, _ERROR_RUN_LLR, _FREQUENCY_LLR = 8.0, 12.0, 18.0
_MIN_FREQUENCY_SHIFT = 0.25
_ACCURACY_SHIFT_BOUNDS = 0.02, 0.12  # the minimum shift is half the baseline's error, within these
_DECAY = 0.99  # per step, of the variance sums
_SHIFTED_DISTANCE_RATIO, _N_PROBES = 1.25, 100
_CHECK_WINDOW = 400  # samples between checks of a pending change point
_WINDOWS_ACROSS_ROUNDS, _WINDOWS_IN_ONE_ROUND = 3, 8  # that confirm one
_MAX_TABLE_BITS, _MAX_PAIR_CANDIDATES, _TOGGLE_LLR = 6, 64, 2.0

ChangeKind = Literal["old rule fails", "new rule holds", "class share"]


class SplitComparison(NamedTuple):
    """Arrays (n_series, n_splits). If too few blocks precede a split, `before` and `llr` are 0."""

    before: Floats
    after: Floats
    llr: Floats  # the log likelihood ratio, if samples were independent


def _compare_splits(
    groups: list[tuple[Integers, Indices | int]], splits: Indices
) -> list[SplitComparison]:
    """Compare rates around each split. A group is counts (n_series, n_blocks) and start blocks."""
    counts = np.concatenate([series for series, _ in groups])
    starts = np.concatenate([np.full(len(series), start) for series, start in groups]).clip(0)
    n_series, n_blocks = counts.shape
    totals = np.zeros((n_series, n_blocks + 1))
    np.cumsum(counts, axis=1, out=totals[:, 1:])
    blocks_before = splits - starts[:, None]
    is_valid = blocks_before >= _MIN_BEFORE
    n_before, n_after = np.maximum(blocks_before, 1) * BLOCK_SIZE, (n_blocks - splits) * BLOCK_SIZE
    total_at_start = totals[np.arange(n_series), np.minimum(starts, n_blocks)][:, None]
    before = (totals[:, splits] - total_at_start) * is_valid / n_before
    after = (totals[:, -1:] - totals[:, splits]) / n_after
    llr = _compute_llr(before, n_before, after, n_after) * is_valid
    bounds = pairwise(accumulate((len(series) for series, _ in groups), initial=0))
    return [SplitComparison(before[a:b], after[a:b], llr[a:b]) for a, b in bounds]


def _compute_llr(rate_a: Floats, n_a: Integers, rate_b: Floats, n_b: Integers) -> Floats:
    """The log likelihood ratio of two binomial samples having separate rates, against one."""
    pooled_rate = (rate_a * n_a + rate_b * n_b) / (n_a + n_b)
    separate_entropy = n_a * _compute_entropy(rate_a) + n_b * _compute_entropy(rate_b)
    return np.asarray((n_a + n_b) * _compute_entropy(pooled_rate) - separate_entropy)


def _compute_entropy(rates: Floats) -> Floats:
    return np.asarray(entr(rates) + entr(np.maximum(0, 1 - rates)))


@dataclass
class Dispersion:
    """Estimates overdispersion: the variance of per-step counts over their binomial variance."""

    observed: Annotated[float, Field(alias="seen")] = 0.0
    expected: float = 0.0
    updates: int = 0

    def update(self, counts: Integers) -> None:
        """Add `counts` (n_series, n_blocks) to the exponentially decayed variance sums."""
        # Exclude the latest blocks, where an undetected change would inflate the variance.
        stable = counts[:, : max(counts.shape[1] - _LENGTHS_AFTER[-1], 2 * _MIN_BEFORE)]
        steps = stable.reshape(len(stable), -1, _BLOCKS_PER_STEP).sum(axis=2)
        mean = steps.sum(axis=1, keepdims=True) / steps.shape[1]
        binomial = (mean * (1 - mean / STEP_SIZE)).sum() * (steps.shape[1] - 1)
        self.observed = _DECAY * self.observed + float(((steps - mean) ** 2).sum()) / len(steps)
        self.expected = _DECAY * self.expected + float(binomial) / len(steps)
        self.updates += 1

    @property
    def inflation(self) -> float:
        """The variance inflation factor: samples per effectively independent sample."""
        ratio = max(1.0, self.observed / max(self.expected, 1e-9))
        # Add margins for correlation that extends beyond a step, and for an early estimate's error.
        return ratio * (1 + ratio / STEP_SIZE) * (1 + 3 / max(1, self.updates))


@dataclass
class LookupClassifier:
    """A decision table over a few bits. It needs far fewer samples than a Tsetlin machine."""

    inputs: SavedArray  # bit indices
    labels: SavedArray  # the majority class for each value of those bits, `inputs[0]` lowest

    @classmethod
    def fit(cls, bits: Bits, labels: Labels, inflation: float) -> Self:
        """Select bits greedily by Gini purity, while the gain exceeds chance times `inflation`."""
        classes = np.flatnonzero(np.bincount(labels))
        columns, cells = pack_columns(bits), pack_columns(labels[:, None] == classes)[:, None]
        inputs = _select_toggling_bits(bits, labels) or [_select_first_of_pair(cells, columns)]
        for bit in inputs:
            cells = _split_cells(cells, columns[bit : bit + 1])
        while len(inputs) < _MAX_TABLE_BITS:
            counts, purities = count_set_bits(cells), _score_splits(cells, columns).sum(axis=0)
            gain = purities.max() - _compute_purity(counts).sum()
            if gain <= inflation * _estimate_chance_gain(counts, len(columns)):
                break
            inputs.append(int(purities.argmax()))
            cells = _split_cells(cells, columns[inputs[-1:]])
        counts = count_set_bits(cells)
        priors = counts.sum(axis=1, keepdims=True) / (len(labels) + 1)  # for ties and empty cells
        return cls(np.array(inputs), classes[(counts + priors).argmax(axis=0)])

    def predict(self, bits: Bits) -> Labels:
        return np.asarray(self.labels[bits[:, self.inputs] @ (1 << np.arange(len(self.inputs)))])


def _select_toggling_bits(bits: Bits, labels: Labels) -> list[int]:
    """The bits whose toggles coincide with label changes significantly more often than by chance.

    Differencing removes the spurious correlation between slowly varying bits and labels.
    """
    toggles = pack_columns(bits[1:] ^ bits[:-1])
    # Exclude repeated rows, which would make every bit seem to toggle with the label.
    row_changes = np.bitwise_or.reduce(toggles, keepdims=True)
    label_changes = pack_columns((labels[1:] != labels[:-1])[:, None]) & row_changes
    n_toggles, n_joint = count_set_bits(toggles), count_shared_bits(label_changes, toggles)[0]
    n_others = np.maximum(1, count_set_bits(row_changes)) - n_toggles
    rate_with = n_joint / np.maximum(1, n_toggles)
    rate_without = (count_set_bits(label_changes) - n_joint) / np.maximum(1, n_others)
    llr = _compute_llr(rate_with, n_toggles, rate_without, n_others) * (rate_with > rate_without)
    ranking = find_top_indices(llr, _MAX_TABLE_BITS)
    return [int(bit) for bit in ranking if llr[bit] > _TOGGLE_LLR + math.log(len(llr))]


def _select_first_of_pair(cells: PackedBits, columns: PackedBits) -> int:
    """One bit of the pair with the purest split. Neither bit of an XOR is informative alone."""
    ranking = find_top_indices(_score_splits(cells, columns).sum(axis=0), _MAX_PAIR_CANDIDATES)
    columns = columns[ranking]
    purities = _score_splits(_split_cells(cells, columns), columns)
    return int(ranking[purities.reshape(2, len(columns), -1).sum(axis=0).max(axis=1).argmax()])


def _split_cells(cells: PackedBits, columns: PackedBits) -> PackedBits:
    """Split row masks (n_classes, n_cells, n_words) by each column: its zeros, then its ones."""
    return np.concatenate([cells & ~columns, cells & columns], axis=1)


def _compute_purity(counts: Integers) -> Floats:
    """Each cell's size times (1 - Gini impurity). The first axis of `counts` is the class."""
    return np.asarray((counts * counts).sum(axis=0) / np.maximum(1, counts.sum(axis=0)))


def _score_splits(cells: PackedBits, columns: PackedBits) -> Floats:
    """The purity (n_cells, n_columns) of each cell after splitting it by each column."""
    n_classes, n_cells, n_words = cells.shape
    ones = count_shared_bits(cells.reshape(-1, n_words), columns).reshape(n_classes, n_cells, -1)
    return _compute_purity(ones) + _compute_purity(count_set_bits(cells)[..., None] - ones)


def _estimate_chance_gain(counts: Integers, n_columns: int) -> float:
    """The expected purity gain of the best of `n_columns` irrelevant bits, on independent rows."""
    sizes = counts.sum(axis=0)
    impurity = (sizes - _compute_purity(counts)) / np.maximum(1, sizes)
    return float(impurity.sum() + impurity.max() * math.log(n_columns)) + 1e-6


class ChangePoint(NamedTuple):
    kind: ChangeKind
    samples_ago: int
    before: float  # the accuracy or class frequency
    after: float
    series: int  # the index of the frozen predictor, or of the class


@dataclass
class FrozenPredictor:
    """A lookup table, which finds a simple rule quickly, or a copy of the twin for other rules."""

    frozen_at: int  # `ChangePointDetector.age` when it was frozen
    table: LookupClassifier | None = None
    machine: SavedMachine | None = None
    record: SavedArray = field(default_factory=lambda: np.zeros((2, 0), np.int64))
    """(2, n_blocks): the number of correct predictions, and of error runs that started."""

    def predict(self, bits: Bits) -> Labels:
        predictor = self.table or self.machine
        assert predictor
        return predictor.predict(bits)


@dataclass
class PendingChangePoint:
    """A change point that coincides with covariate shift, and has yet to be confirmed."""

    change: ChangePoint
    predictor: Annotated[FrozenPredictor | None, Field(alias="witness")]  # None for a class share
    round: int
    samples: int = 0
    count: int = 0  # correct predictions, or samples of the class, in the current window

    def update(self, bits: Bits, labels: Labels) -> bool:
        """Add a step. False if it ends a window whose rate is nearer `before` than `after`."""
        predictions = self.predictor.predict(bits) if self.predictor else self.change.series
        self.samples += len(labels)
        self.count += int(np.count_nonzero(predictions == labels))
        if self.samples % _CHECK_WINDOW:
            return True
        rate, self.count = self.count / _CHECK_WINDOW, 0
        return abs(rate - self.change.after) < abs(rate - self.change.before)

    def confirm(self, rounds: Integers) -> ChangePoint | None:
        """The change point, once it has persisted. Covariate shift may last for a whole round."""
        is_same_round = rounds[-_CHECK_WINDOW:][0] == self.round
        min_windows = _WINDOWS_IN_ONE_ROUND if is_same_round else _WINDOWS_ACROSS_ROUNDS
        if self.samples < min_windows * _CHECK_WINDOW or self.samples % _CHECK_WINDOW:
            return None
        return self.change._replace(samples_ago=self.change.samples_ago + self.samples)


@dataclass
class ChangePointDetector:
    """Freezes predictors periodically, and tests their accuracies and the class frequencies."""

    age: int = 0  # blocks since the last change point
    predictors: Annotated[list[FrozenPredictor], Field(alias="witnesses")] = field(
        default_factory=list
    )
    hits: Annotated[Dispersion, Field(alias="of_hits")] = field(default_factory=Dispersion)
    error_runs: Annotated[Dispersion, Field(alias="of_slips")] = field(default_factory=Dispersion)
    classes: Annotated[Dispersion, Field(alias="of_labels")] = field(default_factory=Dispersion)
    pending: Annotated[PendingChangePoint | None, Field(alias="suspicion")] = None

    def update(self, twin: Machine, history: Records) -> ChangePoint | None:
        """Process the last step of `history`, and return a change point if one is confirmed."""
        self.age += _BLOCKS_PER_STEP
        history, change = history[-self.age * BLOCK_SIZE :], None
        if self.predictors:
            step = history[-STEP_SIZE:]
            bits, labels = unpack_record_bits(step, twin.n_bits), step["label"]
            _evaluate_predictors(self.predictors, bits, labels)
            if self.pending and not self.pending.update(bits, labels):
                was_long, self.pending = self.pending.samples > _CHECK_WINDOW, None
                if was_long:  # reset, or the return to the old rate would be a change point
                    self.age, self.predictors = 0, []
                    return None
            change = self._find_change_point(history["label"].astype(np.int64))
            if change and _has_covariate_shift(history["bits"], change.samples_ago):
                predictor = None if change.kind == "class share" else self.predictors[change.series]
                pending = PendingChangePoint(change, predictor, int(step["round"][-1]))
                self.pending, change = self.pending or pending, None
            if self.pending:
                change = change or self.pending.confirm(history["round"])
        if change:
            self.age, self.predictors, self.pending = 0, [], None
        elif self.age % _TABLE_INTERVAL == 0:
            self._add_frozen_predictors(twin, history)
        return change

    def _add_frozen_predictors(self, twin: Machine, history: Records) -> None:
        bits, labels = unpack_record_bits(history, twin.n_bits), history["label"]
        table = LookupClassifier.fit(bits, labels, self.classes.inflation)
        additions = [FrozenPredictor(self.age, table=table)]
        if self.age % _TWIN_INTERVAL == 0:
            additions.append(FrozenPredictor(self.age, machine=twin.copy()))
        _evaluate_predictors(additions, bits, labels)
        cutoff = self.age - _MAX_PREDICTOR_AGE
        self.predictors = [old for old in self.predictors if old.frozen_at > cutoff] + additions

    def _find_change_point(self, labels: Labels) -> ChangePoint | None:
        """Test each series at each recent split, and return the strongest significant change."""
        hits, error_runs = np.array([frozen.record for frozen in self.predictors]).swapaxes(0, 1)
        class_counts, n_blocks = _count_classes_by_block(labels), hits.shape[1]
        self.hits.update(hits)
        self.error_runs.update(error_runs)
        self.classes.update(class_counts)
        frequencies = class_counts.sum(axis=1) / len(labels)
        label_inflation = max(self.classes.inflation, _estimate_inflation(labels, frequencies))
        min_accuracy_llr = _ACCURACY_LLR * max(label_inflation, self.hits.inflation)

        # A drop is measured on held-out blocks. A rise may be measured against training blocks,
        # since their optimistic accuracy can only hide it.
        frozen_at = np.array([frozen.frozen_at for frozen in self.predictors])
        test_start = frozen_at + _EMBARGO - self.age + n_blocks
        splits = n_blocks - _LENGTHS_AFTER[n_blocks >= _LENGTHS_AFTER + _MIN_BEFORE]
        drop, runs, rise, share = _compare_splits(
            [(hits, test_start), (error_runs, test_start), (hits, 0), (class_counts, 0)], splits
        )

        # A weak predictor's accuracy varies with the inputs. So a drop must leave every predictor
        # below this one's earlier accuracy, and a rise must exceed every earlier accuracy.
        is_held_out = splits >= test_start[:, None]
        best_before, best_after = drop.before.max(axis=0), (drop.after * is_held_out).max(axis=0)
        baseline, (low, high) = float(frequencies.max()), _ACCURACY_SHIFT_BOUNDS
        min_shift = min(max((1 - baseline) / 2, low), high)
        has_dropped = drop.before - best_after >= min_shift
        has_risen = is_held_out & (rise.after - np.maximum(rise.before, best_before) >= min_shift)
        is_explained = best_after > np.maximum(best_before - min_shift / 2, baseline + min_shift)
        has_shifted = (np.abs(share.after - share.before) >= _MIN_FREQUENCY_SHIFT) & ~is_explained

        # Under serial correlation, error runs are closer to independent than single errors are.
        run_llr = runs.llr * (runs.after > runs.before) / self.error_runs.inflation
        drop_strength = np.maximum(drop.llr / min_accuracy_llr, run_llr / _ERROR_RUN_LLR)
        tests: list[tuple[ChangeKind, SplitComparison, Floats]] = [
            ("old rule fails", drop, drop_strength * has_dropped),
            ("new rule holds", rise, rise.llr * has_risen / min_accuracy_llr),
            ("class share", share, share.llr * has_shifted / (_FREQUENCY_LLR * label_inflation)),
        ]
        kind, rates, strength = max(tests, key=lambda test: test[2].max())
        series, split = divmod(int(strength.argmax()), len(splits))
        if strength[series, split] < 1:
            return None
        before, after = float(rates.before[series, split]), float(rates.after[series, split])
        return ChangePoint(kind, int(n_blocks - splits[split]) * BLOCK_SIZE, before, after, series)


def _has_covariate_shift(packed_rows: Integers, n_recent: int) -> bool:
    """Whether the last `n_recent` rows are further from the earlier rows than those are apart."""
    earlier = packed_rows[:-n_recent]

    def measure_distance(start: int, stop: int) -> float:
        """The mean Hamming distance from rows `start:stop` to their nearest earlier row."""
        distances = []
        for row in np.linspace(start, stop - 1, _N_PROBES, dtype=int):
            mask = np.abs(np.arange(len(earlier)) - row) >= STEP_SIZE  # neighbours are correlated
            distances.append(np.bitwise_count(earlier[mask] ^ packed_rows[row]).sum(axis=1).min())
        return float(np.mean(distances)) + 0.5

    threshold = _SHIFTED_DISTANCE_RATIO * measure_distance(0, len(earlier))
    return measure_distance(len(earlier), len(packed_rows)) > threshold


def _evaluate_predictors(predictors: list[FrozenPredictor], bits: Bits, labels: Labels) -> None:
    """Append each predictor's per-block counts of hits and error runs to its `record`."""
    events = np.zeros((len(predictors), 2, len(labels)), bool)
    events[:, 0] = [predictor.predict(bits) == labels for predictor in predictors]
    events[:, 1, 1:] = events[:, 0, :-1] > events[:, 0, 1:]
    all_counts = events.reshape(len(predictors), 2, -1, BLOCK_SIZE).sum(axis=3)
    for predictor, counts in zip(predictors, all_counts, strict=True):
        predictor.record = np.hstack([predictor.record, counts])[:, -HISTORY_SIZE // BLOCK_SIZE :]


def _count_classes_by_block(labels: Labels) -> Integers:
    """Count each class in each block of `BLOCK_SIZE` labels, as (n_classes, n_blocks)."""
    n_blocks = len(labels) // BLOCK_SIZE
    cells = labels * n_blocks + np.arange(len(labels)) // BLOCK_SIZE
    return np.bincount(cells, minlength=(int(labels.max()) + 1) * n_blocks).reshape(-1, n_blocks)


def _estimate_inflation(labels: Labels, frequencies: Floats) -> float:
    """Variance inflation from the label's switch rate. It converges faster than the dispersion."""
    switch_rate = (np.count_nonzero(labels[1:] != labels[:-1]) + 1) / len(labels)
    return float(2 * (1 - frequencies @ frequencies) / switch_rate - 1)
