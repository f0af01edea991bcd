"""Train/test splits: stratified, group, purged and prequential k-fold, and leakage detection."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.random import RandomState

from tmdiag.base.arrays import Indices, Mask, find_top_indices
from tmdiag.base.errors import locate_errors
from tmdiag.data.dataset import Dataset, compute_row_ids, has_prediction
from tmdiag.evaluation.dependence import (
    RowDependence,
    arrange_samples,
    find_resolution_rows,
    find_round_starts,
)

N_FOLDS = 5
_MAX_BLOCKS = 20
_SUFFICIENT_TEST_ROWS = 12_000  # beyond this, another fold adds too little precision for its cost
_VALIDATION_END = 0.6  # the fraction of a prequential run at which the test folds start
_NOMINAL_TRAIN_FRACTION = 0.6


class Fold(NamedTuple):
    """Row indices, ascending."""

    train: Indices
    test: Indices


@dataclass(frozen=True, eq=False)
class TrainTestOverlap:
    is_duplicate: Mask
    """For each evaluation row, whether its bits equal those of a training row."""
    chance_rate: float
    """The duplicate rate expected of new rows from the same distribution."""

    @property
    def duplicate_rate(self) -> float:
        return float(self.is_duplicate.mean())


@dataclass(frozen=True, eq=False)
class DataSplit:
    samples: Dataset
    dependence: RowDependence
    cv_folds: list[Fold]
    """Cross-validation folds of `samples`, which may train on rows before and after the test."""
    eval_samples: Dataset | None
    overlap: TrainTestOverlap | None
    scored_samples: Dataset
    """The rows that `folds` test: the usable part of `eval_samples`, or else `samples`."""
    scored_dependence: RowDependence
    scores_on_evaluation: bool
    folds: list[Fold]
    """The folds of every held-out score: `train` indexes `samples`, `test` `scored_samples`."""
    warm_up: float | None
    """In the live regime, the fraction of the rows that precedes scoring."""

    @property
    def is_prequential(self) -> bool:
        """Whether machines predict the test rows while they continue to train."""
        return self.warm_up is not None and not self.scores_on_evaluation

    @property
    def effective_test_size(self) -> int:
        return max(1, round(len(self.scored_samples) * self.scored_dependence.effective_fraction))

    @property
    def effective_train_size(self) -> float:
        """The effective sample size for training, reduced further if wide gaps purge many rows."""
        n_usable = max(len(fold.train) for fold in self.folds) / _NOMINAL_TRAIN_FRACTION
        return min(len(self.samples), n_usable) * self.dependence.effective_fraction


def split_samples(
    samples: Dataset, eval_samples: Dataset | None, warm_up: float | None, rng: RandomState
) -> DataSplit:
    """Order the rows, measure their dependence and build folds, prequential if `warm_up` is set."""
    if warm_up is not None and not samples.has_time_columns:
        samples = replace(samples, order=np.arange(len(samples)))
    with locate_errors("samples"):
        samples, dependence = arrange_samples(samples, rng)
    eval_samples, eval_dependence = eval_samples or None, dependence
    if eval_samples:
        with locate_errors("evalSamples"):
            eval_samples, eval_dependence = arrange_samples(eval_samples, rng)
    cv_folds = _make_cv_folds(samples, dependence, rng)
    overlap = _find_overlap(samples, eval_samples, dependence, cv_folds) if eval_samples else None
    test_samples = None if warm_up is not None and samples.predictions is not None else eval_samples
    if test_samples and overlap:
        # Among autocorrelated rows, exact duplicates imply near duplicates that are undetectable.
        is_repairable = not dependence.gap and overlap.duplicate_rate <= 0.5
        test_samples = test_samples.take(~overlap.is_duplicate) if is_repairable else None
    n_folds = min(N_FOLDS, math.ceil(_SUFFICIENT_TEST_ROWS * N_FOLDS / max(1, len(samples))))
    if test_samples:
        # The folds differ only in seed and test rows, so that one outlying run decides nothing.
        parts = np.array_split(np.arange(len(test_samples)), min(n_folds, len(test_samples)))
        folds = [Fold(np.arange(len(samples)), part) for part in parts]
    else:
        folds = cv_folds[:n_folds] if warm_up is None else _make_prequential_folds(samples, warm_up)
    source = (test_samples, eval_dependence, True) if test_samples else (samples, dependence, False)
    return DataSplit(samples, dependence, cv_folds, eval_samples, overlap, *source, folds, warm_up)


def _make_cv_folds(samples: Dataset, dependence: RowDependence, rng: RandomState) -> list[Fold]:
    """Choose group, purged or stratified k-fold. There are no folds without training rows."""
    if len(samples) < 2:
        return []
    if samples.subjects is not None:
        return make_group_folds(samples.subjects, rng)
    if dependence.is_ordered:
        return _make_purged_folds(samples, dependence.gap)
    return make_stratified_folds(samples, rng)


def make_group_folds(groups: Indices, rng: RandomState) -> list[Fold]:
    """Group k-fold: assign whole groups, largest first, to the smallest fold. Needs two groups."""
    sizes = np.bincount(groups)
    order = rng.permutation(len(sizes))
    group_folds, fold_sizes = np.zeros(len(sizes), np.int64), np.zeros(N_FOLDS)
    for group in order[find_top_indices(sizes[order])]:
        group_folds[group] = fold_sizes.argmin()
        fold_sizes[group_folds[group]] += sizes[group]
    folds = _make_folds_from_ids(group_folds[groups])
    return folds if len(folds) > 1 else []


def make_stratified_folds(samples: Dataset, rng: RandomState) -> list[Fold]:
    """Shuffled stratified k-fold: each fold has an equal share of each label stratum."""
    order = np.lexsort((rng.permutation(len(samples)), samples.compute_strata()))
    return _make_folds_from_ids(np.argsort(order) % N_FOLDS)


def _make_folds_from_ids(fold_ids: Indices) -> list[Fold]:
    test_masks = (fold_ids == fold for fold in np.unique(fold_ids))
    return [Fold(np.flatnonzero(~is_test), np.flatnonzero(is_test)) for is_test in test_masks]


def _make_purged_folds(samples: Dataset, gap: int) -> list[Fold]:
    """Purged k-fold on contiguous blocks. Training excludes rows within `gap` of a test block, and
    rows whose labels were pending at the same time as the block's, as they share events.
    """
    n_rows, resolution_rows = len(samples), find_resolution_rows(samples)
    label_delay = int(np.median(resolution_rows - np.arange(n_rows))) - 1
    blocks = list(pairwise(_choose_block_edges(samples, max(gap, label_delay, 1))))
    folds = []
    for fold in range(min(N_FOLDS, len(blocks))):
        is_test, is_purged = np.zeros((2, n_rows), bool)
        for start, end in blocks[fold::N_FOLDS]:
            is_test[start:end] = True
            is_purged[max(0, start - gap) : max(end + gap, resolution_rows[start:end].max())] = True
            is_purged[:start] |= resolution_rows[:start] > start
        folds.append(Fold(np.flatnonzero(~is_purged), np.flatnonzero(is_test)))
    return [fold for fold in folds if len(fold.train)]


def _choose_block_edges(samples: Dataset, margin: int) -> Indices:
    """Return the edges of blocks about 10 `margin`s long, between rounds if there are enough."""
    n_rows = len(samples)
    n_blocks = int(np.clip(n_rows // (10 * margin * N_FOLDS) * N_FOLDS, N_FOLDS, _MAX_BLOCKS))
    round_edges = np.r_[find_round_starts(samples), n_rows]
    if np.diff(round_edges).max() <= 1.5 * n_rows / N_FOLDS:
        max_blocks = (len(round_edges) - 1) // N_FOLDS * N_FOLDS
        grid = np.linspace(0, n_rows, min(n_blocks, max_blocks) + 1)
        edges = np.unique(round_edges[np.abs(round_edges[:, None] - grid).argmin(axis=0)])
        if len(edges) > N_FOLDS:
            return edges
    return np.unique(np.linspace(0, n_rows, n_blocks + 1).astype(np.int64))


def _make_prequential_folds(samples: Dataset, warm_up: float) -> list[Fold]:
    """Make two validation and two test segments, each trained on the rows resolved at its start."""
    resolution_rows, middle = find_resolution_rows(samples), max(_VALIDATION_END, (1 + warm_up) / 2)
    fractions = np.r_[np.linspace(warm_up, middle, 3), (1 + middle) / 2, 1]
    predictions = samples.predictions
    is_scored = np.ones(len(samples), bool) if predictions is None else has_prediction(predictions)
    folds = [
        Fold(np.flatnonzero(resolution_rows <= start), start + np.flatnonzero(is_scored[start:end]))
        for start, end in pairwise(np.rint(fractions * len(samples)).astype(int))
    ]
    return [fold for fold in folds if len(fold.train) and len(fold.test)]


def _find_overlap(
    samples: Dataset, eval_samples: Dataset, dependence: RowDependence, folds: list[Fold]
) -> TrainTestOverlap | None:
    """Detect evaluation rows that duplicate training rows significantly more often than chance."""
    if not folds:
        return None
    all_ids = compute_row_ids(np.concatenate([samples.bits, eval_samples.bits]))
    ids, eval_ids = np.split(all_ids, [len(samples)])
    if dependence.is_ordered:
        miss_rate = 1 - np.concatenate([np.isin(ids[f.test], ids[f.train]) for f in folds]).mean()
        # Extrapolate from a fold's training rows to all rows, which hold more potential matches.
        mean_train_size = sum(len(fold.train) for fold in folds) / len(folds)
        chance = 1 - miss_rate ** (len(samples) / max(1, mean_train_size))
    else:
        chance = (np.bincount(ids)[ids] > 1).mean()
    overlap = TrainTestOverlap(np.isin(eval_ids, ids), float(chance))
    effective_size = min(len(samples), len(eval_samples)) / dependence.design_effect
    standard_error = math.sqrt(2 * (chance * (1 - chance) + 1 / effective_size) / effective_size)
    return overlap if overlap.duplicate_rate > chance + max(0.02, 4 * standard_error) else None


def subsample_rows(rows: Indices, count: int, is_ordered: bool, seed: int = 0) -> Indices:
    """Select at most `count` of `rows`: at random or, if ordered, as contiguous segments."""
    if count >= len(rows):
        return rows
    if not is_ordered:
        return np.sort(RandomState(seed).permutation(rows)[:count])
    sizes = [len(part) for part in np.array_split(np.arange(count), N_FOLDS)]
    segments = np.array_split(rows, N_FOLDS)
    return np.concatenate([segment[:size] for segment, size in zip(segments, sizes, strict=True)])
