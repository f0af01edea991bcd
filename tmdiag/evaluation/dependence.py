"""Row order and dependence: time ordering, autocorrelation, and the detection of sorted data."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.random import RandomState

from tmdiag.base.arrays import Bits, Floats, Indices, Integers, pack_bits
from tmdiag.base.errors import InputError
from tmdiag.data.dataset import Dataset, compute_row_ids
from tmdiag.machine.kernels.packing import count_set_bits

Arrangement = Literal[
    "independent", "sorted by label", "enumerated", "stated order", "detected order", "subjects"
]

_SHORT_LAGS = 8  # interleaved series show no autocorrelation at lag 1
_CRITICAL_Z = 4.0
_NEGLIGIBLE_CORRELATION = 0.05
_MAX_KEY_VALUES, _MIN_KEYS, _MIN_RUNS, _MAX_PERIODS = 12, 3, 16, 20


@dataclass(frozen=True)
class RowDependence:
    arrangement: Arrangement
    label_correlation: float = 0.0
    """Cohen's kappa between the labels of nearby rows, or of one subject's rows, from 0 to 1."""
    input_correlation: float = 0.0
    """The same chance-corrected agreement for their bits."""
    gap: int = 0
    """The lag from which rows are no longer near duplicates."""
    effective_fraction: float = 1.0
    """The effective sample size as a fraction of the rows. Every such size derives from this."""

    @property
    def is_ordered(self) -> bool:
        return self.arrangement in ("stated order", "detected order")

    @property
    def was_shuffled(self) -> bool:
        return self.arrangement in ("sorted by label", "enumerated")

    @property
    def design_effect(self) -> float:
        """The variance inflation of a mean under AR(1) dependence, (1 + r) / (1 - r)."""
        return (2 - self.effective_fraction) / self.effective_fraction


def arrange_samples(samples: Dataset, rng: RandomState) -> tuple[Dataset, RowDependence]:
    """Sort timed rows, shuffle rows that were merely sorted, and measure the rows' dependence."""
    if not len(samples):
        return samples, RowDependence("independent")
    if is_timed := samples.has_time_columns:
        samples = sort_by_time(samples)
    if samples.subjects is not None:
        return samples, _measure_subject_dependence(samples, samples.subjects)
    if not is_timed and _is_sorted_by_label(samples):
        return samples.take(rng.permutation(len(samples))), RowDependence("sorted by label")
    if not is_timed and samples.independent:
        return samples, RowDependence("independent")
    label_kappa, input_kappa, gap = _measure_autocorrelation(samples)
    if not is_timed and label_kappa and _is_enumerated(samples.bits):
        return samples.take(rng.permutation(len(samples))), RowDependence("enumerated")
    statistics = label_kappa, input_kappa, gap, 1 - min(label_kappa, input_kappa, 0.999)
    if is_timed:
        return samples, RowDependence("stated order", *statistics)
    return samples, RowDependence("detected order" if label_kappa else "independent", *statistics)


def sort_by_time(samples: Dataset) -> Dataset:
    """Sort by subject, round and `order`. Each subject has its own clock."""
    if samples.rounds is None and samples.subjects is None and samples.order is not None:
        _reject_clock_restart(samples.order)
    keys = [key for key in (samples.order, samples.rounds, samples.subjects) if key is not None]
    indices = np.lexsort(keys) if keys else np.arange(len(samples))
    return samples if (np.diff(indices) == 1).all() else samples.take(indices)


def find_round_starts(samples: Dataset) -> Indices:
    """Return the index of each round's first row. `samples` must be in time order."""
    if samples.rounds is None:
        return np.zeros(1, np.int64)
    return np.flatnonzero(np.r_[True, samples.rounds[1:] != samples.rounds[:-1]])


def compute_row_ages(samples: Dataset) -> Integers:
    """For each row in time order, count the preceding rows of the same round and subject."""
    rows, is_first = np.arange(len(samples)), np.zeros(len(samples), bool)
    for groups in (samples.rounds, samples.subjects):
        if groups is not None:
            is_first[1:] |= groups[1:] != groups[:-1]
    return np.asarray(rows - np.maximum.accumulate(rows * is_first))


def find_resolution_rows(samples: Dataset) -> Indices:
    """For each row in time order, return the first later row at which its label is available."""
    rows = np.arange(1, len(samples) + 1)
    if samples.resolved_at is None:
        return rows
    for start, end in pairwise([*find_round_starts(samples), len(samples)]):
        clock = np.arange(end - start) if samples.order is None else samples.order[start:end]
        offsets = np.searchsorted(clock, samples.resolved_at[start:end])
        rows[start:end] = np.maximum(rows[start:end], start + offsets)
    return rows


def build_live_schedule(
    samples: Dataset, train_rows: Indices | None = None, triggers: Indices | None = None
) -> Integers:
    """Build steps for `Machine.run_schedule`: predict each row (~row), and train once it resolves.

    If `train_rows` are given, `train_rows[i]` is trained on when row `triggers[i]` resolves.
    """
    rows, resolution_rows = np.arange(len(samples)), find_resolution_rows(samples)
    train_times = resolution_rows if triggers is None else resolution_rows[triggers]
    steps = np.concatenate([~rows, rows if train_rows is None else train_rows])
    return steps[np.argsort(np.concatenate([2 * rows + 1, 2 * train_times]), kind="stable")]


def _reject_clock_restart(order: Floats) -> None:
    """Raise if `order` covers one time range twice. Rows that are only unsorted are accepted."""
    if not len(restarts := np.flatnonzero(order[1:] < order[:-1]) + 1):
        return
    runs, row = np.split(order, restarts), int(restarts[0])
    has_repeats = sum(len(np.unique(run)) for run in runs) > len(np.unique(order))
    has_overlap = len(runs) <= len(order) / 10 and runs[1][0] < np.median(runs[0]) < runs[1][-1]
    if has_repeats or has_overlap:
        problem = f"restarts (from {order[row - 1]} to {order[row]})"
        raise InputError("order", f"{problem}; add `rounds` to give the round of each row", row)


def _measure_subject_dependence(samples: Dataset, subjects: Indices) -> RowDependence:
    """Estimate the intraclass correlation from random within-subject pairs, and Kish's effect."""
    order = np.lexsort((RandomState(0).rand(len(subjects)), subjects))
    if not (is_pair := np.diff(subjects[order]) == 0).any():
        return RowDependence("subjects")
    left, right, strata = order[:-1][is_pair], order[1:][is_pair], samples.compute_strata()
    chance = float(((np.bincount(strata) / len(strata)) ** 2).sum())
    kappa = max(0.0, ((strata[left] == strata[right]).mean() - chance) / max(1e-9, 1 - chance))
    words = pack_bits(samples.bits)
    distance = count_set_bits(words[left] ^ words[right]).mean()
    input_kappa = max(0.0, 1 - distance / _compute_chance_distance(samples.bits))
    mean_size = float((np.bincount(subjects) ** 2).sum() / len(subjects))
    return RowDependence("subjects", kappa, input_kappa, 0, 1 / (1 + (mean_size - 1) * kappa))


def _compute_chance_distance(bits: Bits) -> float:
    """Return the expected Hamming distance between two independent rows."""
    density = bits.mean(axis=0)
    return max(float(2 * density @ (1 - density)), 1e-12)


def _measure_autocorrelation(samples: Dataset) -> tuple[float, float, int]:
    """Return the label kappa and input kappa at the peak lag, and the gap; 0s if insignificant."""
    n_rows, strata = len(samples), samples.compute_strata()
    shares = np.bincount(strata) / n_rows
    if (chance := float(shares @ shares)) == 1 or n_rows < 2 * _SHORT_LAGS:
        return 0.0, 0.0, 0
    long_lags = np.geomspace(_SHORT_LAGS, max(_SHORT_LAGS, n_rows // 20), 24).astype(int)
    lags = np.unique(np.r_[1 : _SHORT_LAGS + 1, long_lags])
    agreements = np.array([(strata[lag:] == strata[:-lag]).mean() for lag in lags])
    label_kappas = (agreements - chance) / (1 - chance)
    peak = int(label_kappas[:_SHORT_LAGS].argmax())
    # Kappa's test of independence; 2 / n_rows allows for a chance pair of a very rare class.
    standard_error = math.sqrt((chance + chance**2 - 2 * (shares**3).sum()) / n_rows)
    if agreements[peak] - chance < _CRITICAL_Z * standard_error + 2 / n_rows:
        return 0.0, 0.0, 0
    words = pack_bits(samples.bits)
    distances = np.array([count_set_bits(words[lag:] ^ words[:-lag]).mean() for lag in lags])
    input_kappas = 1 - distances / _compute_chance_distance(samples.bits)
    label_lag = _find_decay_lag(lags, label_kappas, _NEGLIGIBLE_CORRELATION)
    input_margin = max(0.01, _NEGLIGIBLE_CORRELATION * input_kappas[peak])
    decay_lag = min(label_lag, _find_decay_lag(lags, input_kappas, input_margin))
    gap = min(math.ceil(1.5 * decay_lag), n_rows // 10)
    return float(label_kappas[peak]), max(0.0, float(input_kappas[peak])), gap


def _find_decay_lag(lags: Integers, correlations: Floats, margin: float) -> int:
    """Return the first lag within `margin` of the long-lag correlation, which no gap removes."""
    is_above = correlations > max(0.0, correlations[-1]) + margin
    is_above[:_SHORT_LAGS] = np.logical_or.accumulate(is_above[:_SHORT_LAGS][::-1])[::-1]
    return int(lags[np.argmin(is_above)])


def _is_sorted_by_label(samples: Dataset) -> bool:
    """Whether numeric labels are monotonic, or each label stratum is one contiguous run."""
    steps = np.diff(samples.labels) if samples.labels.dtype.kind == "f" else None
    if steps is not None and ((steps >= 0).all() or (steps <= 0).all()):
        return True
    strata = samples.compute_strata()
    return bool(1 < 1 + np.count_nonzero(np.diff(strata)) == len(np.unique(strata)) < len(strata))


def _is_enumerated(bits: Bits) -> bool:
    """Whether the rows repeat periodically, or are sorted from either end like a truth table."""
    ids = compute_row_ids(bits)
    restarts = np.flatnonzero((ids[1:] == ids[0]) & (ids[:-1] != ids[0])) + 1
    periods = restarts[restarts <= len(ids) // 2][:_MAX_PERIODS]
    is_periodic = any((ids[period:] == ids[:-period]).all() for period in periods)
    return is_periodic or _is_sorted_by_keys(bits) or _is_sorted_by_keys(bits[:, ::-1])


def _is_sorted_by_keys(bits: Bits) -> bool:
    """Whether rows with an equal key prefix are contiguous, in any order of the key's values.

    A time series can pass for one key, so several keys of few values each are required.
    """
    n_runs = _count_prefix_runs(bits)
    n_prefixes = _count_prefix_runs(bits[np.argsort(compute_row_ids(bits), kind="stable")])
    counts = np.unique(np.r_[1, n_runs[n_runs == n_prefixes]])
    values_per_key = counts[1:] / counts[:-1]
    if n_runs[-1] != n_prefixes[-1] or (values_per_key > _MAX_KEY_VALUES).any():
        return False
    has_keys = (values_per_key >= 1.5).sum() >= _MIN_KEYS and n_runs[-1] >= _MIN_RUNS
    return bool(has_keys or int(n_runs[-1]) == 2 ** bits.shape[1])


def _count_prefix_runs(bits: Bits) -> Integers:
    """For each prefix length from 1 to n_bits, count the runs of rows with an equal prefix."""
    is_changed = bits[1:] != bits[:-1]
    first_changes = is_changed.argmax(axis=1)[is_changed.any(axis=1)]
    return np.asarray(1 + np.bincount(first_changes, minlength=bits.shape[1]).cumsum())
