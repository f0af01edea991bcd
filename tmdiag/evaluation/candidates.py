"""`Candidate`, one configuration of inputs, machine and training, and the trainer that fits it."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from pydantic.alias_generators import to_camel

from tmdiag.base.arrays import Bits, Floats, Indices, Integers, Labels, Mask, find_top_indices
from tmdiag.data.dataset import Dataset
from tmdiag.data.labels import LabelSpace
from tmdiag.data.options import Options
from tmdiag.encoding.encoder import DerivationFamily
from tmdiag.encoding.threshold_selection import fit_boosted_trees
from tmdiag.evaluation.dependence import build_live_schedule, find_resolution_rows
from tmdiag.evaluation.metrics import compute_class_weights
from tmdiag.machine.kernels.training import TrainingBatch
from tmdiag.machine.machine import FeedbackFault, Machine
from tmdiag.machine.settings import MachineSettings
from tmdiag.machine.targets import decode_class_sums

DEFAULT_FITTED_BITS = 250

_MAX_REPEATS = 50  # of one row in an epoch
_FILTER_TREES, _MAX_FILTER_BITS = 12, 400
_SUSPECT_RATIO = 0.4  # a label is suspect below this fraction of the top class's probability


@dataclass(frozen=True)
class Candidate:
    """A configuration to train. Each field after `n_bins` mirrors the option of the same name."""

    settings: MachineSettings
    n_bins: int | None = None
    """The number of classes that a numeric label is discretized into, if it is."""
    epochs: int = 1
    shuffle: bool = True
    clause_drop_p: float = 0.0
    balance_classes: bool = False
    replay: int = 0
    hit_targets: bool = False
    drop_suspects: bool = False
    fitted_bits: int | None = None
    derive: tuple[DerivationFamily, ...] = ()

    @classmethod
    def from_options(
        cls, settings: MachineSettings, space: LabelSpace, options: Options, **overrides: Any
    ) -> Self:
        values = {name: getattr(options, name) for name in CANDIDATE_OPTIONS} | overrides
        if values["derive"]:
            values["fitted_bits"] = values["fitted_bits"] or DEFAULT_FITTED_BITS
        return cls(settings, len(space.names) if space.is_binned else None, **values)

    def with_settings(self, **changes: Any) -> Self:
        return replace(self, settings=self.settings.model_copy(update=changes))

    @property
    def without_fitted_bits(self) -> Self:
        return replace(self, fitted_bits=None, derive=())

    def resolve_space(self, data_space: LabelSpace) -> LabelSpace:
        """Return the label space that the machine predicts in, for labels in `data_space`."""
        is_numeric = self.n_bins or self.settings.task == "regression"
        return data_space.as_continuous(self.n_bins) if is_numeric else data_space

    def to_machine_json(self) -> dict[str, Any]:
        """Return a request's `machine` field: the main settings, and the non-default others."""
        main = self.settings.model_dump(mode="json", include={"n_clauses", "n_states", "s", "T"})
        main["T"] = main["T"] or self.settings.vote_range[1]
        non_defaults = self.settings.model_dump(mode="json", exclude_defaults=True)
        bins = {"nClasses": self.n_bins} if self.n_bins else {}
        return {"kind": self.settings.kind} | main | non_defaults | bins

    def to_options_json(self, data_space: LabelSpace) -> dict[str, Any]:
        """Return a request's `options` field: the epochs, and the non-default other options."""
        defaults = Candidate(self.settings, epochs=0)
        options = {
            to_camel(name): list(value) if isinstance(value, tuple) else value
            for name in CANDIDATE_OPTIONS
            if (value := getattr(self, name)) != getattr(defaults, name)
        }
        label_range = self.resolve_space(data_space).label_range
        return options | ({"labelRange": list(label_range)} if label_range and self.n_bins else {})


CANDIDATE_OPTIONS = tuple(field.name for field in fields(Candidate))[2:]


class CandidateTrainer:
    """Trains a new machine on `samples`, with the candidate's bits and `data_space` labels."""

    def __init__(
        self,
        candidate: Candidate,
        data_space: LabelSpace,
        samples: Dataset,
        seed: int,
        fault: FeedbackFault | None = None,
    ) -> None:
        self.space = space = candidate.resolve_space(data_space)
        self._candidate, self._samples, self._rng = candidate, samples, np.random.RandomState(seed)
        self._labels = convert_labels(space, samples)
        self.machine = Machine(candidate.settings, samples.n_bits, len(space.names), seed, fault)
        self.batch = self.machine.prepare_batch(samples.bits, self._labels)
        if candidate.hit_targets:
            low, high = self.machine.settings.vote_range
            vote_targets = np.where(compute_hit_mask(space, samples), high, low)
            self.batch = TrainingBatch(self.batch.rows, np.arange(len(samples)), vote_targets)

    def iter_epochs(self) -> Iterator[Integers]:
        """Train one epoch per iteration, and yield its churn counts (n_steps, 3)."""
        candidate, weights = self._candidate, self._compute_sample_weights()
        drop_p = candidate.clause_drop_p or candidate.settings.clause_drop_p
        for _ in range(candidate.epochs):
            if candidate.replay:
                schedule = self.build_schedule()
                yield self.machine.run_schedule(self.batch, schedule[schedule >= 0], drop_p)[1]
            elif weights is None:
                yield self.machine.train_epoch(self.batch, candidate.shuffle, drop_p)
            else:
                rows = np.repeat(np.arange(len(weights)), self._draw_repeat_counts(weights))
                rows = self._rng.permutation(rows) if candidate.shuffle else rows
                yield self.machine.run_schedule(self.batch, rows, drop_p)[1]

    def fit(self) -> Machine:
        deque(self.iter_epochs(), maxlen=0)
        return self.machine

    def build_schedule(self, train_rows: Indices | None = None) -> Integers:
        """Build a prequential schedule that trains on `train_rows` (or all) as they resolve.

        Each new row follows `candidate.replay` rows drawn uniformly from those resolved so far.
        """
        rows = np.arange(len(self._samples)) if train_rows is None else train_rows
        queue = rows[np.argsort(find_resolution_rows(self._samples)[rows], kind="stable")]
        draws = self._rng.rand(len(queue), self._candidate.replay)
        replay_rows = queue[(draws * np.arange(1, len(queue) + 1)[:, None]).astype(np.int64)]
        steps = np.column_stack([replay_rows, queue]).ravel()
        triggers = queue.repeat(1 + self._candidate.replay)
        if self._candidate.balance_classes and self.space.has_classes:
            weights = np.ones(len(self._samples))
            weights[queue] = _compute_running_class_weights(self._labels[queue])
            repeats = self._draw_repeat_counts(weights[steps])
            steps, triggers = steps.repeat(repeats), triggers.repeat(repeats)
        return build_live_schedule(self._samples, steps, triggers)

    def predict_prequential(self, train_rows: Indices | None = None) -> Labels:
        """Predict each row before training on it (test-then-train)."""
        sums = self.machine.run_schedule(self.batch, self.build_schedule(train_rows))[0]
        return self.predict_from_sums(sums)

    def predict_from_sums(self, sums: Integers) -> Labels:
        return decode_predictions(self.space, decode_class_sums(self.machine.settings, sums))

    def _compute_sample_weights(self) -> Floats | None:
        """Return each row's expected number of updates per epoch, or None if that is always 1."""
        labels, weights = self._labels, None
        if self._candidate.balance_classes and self.space.task != "regression":
            weights = compute_class_weights(labels).reshape(len(labels), -1).mean(axis=1)
        if self._candidate.drop_suspects and self.space.has_classes:
            is_suspect = _find_suspect_labels(self._samples.bits, labels)
            weights = ~is_suspect * (1.0 if weights is None else weights)
        return weights

    def _draw_repeat_counts(self, weights: Floats) -> Integers:
        """Round `weights` stochastically, after capping them at `_MAX_REPEATS`."""
        counts = np.minimum(weights, _MAX_REPEATS) + self._rng.rand(len(weights))
        return np.asarray(counts, np.int64)


def convert_labels(space: LabelSpace, samples: Dataset) -> Labels:
    """Return the training labels of `samples` for a machine that predicts in `space`."""
    values = samples.numeric_labels
    return space.to_targets(values) if space.label_range and values is not None else samples.labels


def decode_predictions(space: LabelSpace, predictions: Labels) -> Labels:
    """Map predicted bins to their centers if `space` is binned. Other predictions are unchanged."""
    return space.to_numeric(predictions) if space.is_binned else predictions


def compute_hit_mask(space: LabelSpace, samples: Dataset) -> Mask:
    """Mark each row's class and those within its tolerance `within`, as (n_rows, n_classes)."""
    is_hit = convert_labels(space, samples)[:, None] == np.arange(len(space.names))
    if samples.numeric_labels is not None and samples.within is not None and space.values:
        is_hit |= np.abs(samples.numeric_labels[:, None] - space.values) <= samples.within[:, None]
    return np.asarray(is_hit)


def build_targets(space: LabelSpace, samples: Dataset) -> Floats:
    """Return regression targets: one-hot or multi-hot (n_rows, n_classes), or else (n_rows, 1)."""
    labels = convert_labels(space, samples)
    if space.has_classes:
        return np.asarray(labels[:, None] == np.arange(len(space.names)), np.float32)
    return labels.reshape(len(labels), -1).astype(float)


def _compute_running_class_weights(labels: Labels) -> Floats:
    """Compute each row's balanced class weight from the labels up to it, with no lookahead."""
    order, n_earlier = np.argsort(labels, kind="stable"), np.empty(len(labels))
    n_earlier[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return np.asarray(np.arange(1, len(labels) + 1) / ((n_earlier + 1) * np.cumsum(n_earlier == 0)))


def _find_suspect_labels(bits: Bits, labels: Labels) -> Mask:
    """Mark the probably mislabeled rows, whose label boosted trees rate far below the top class."""
    classes, labels = np.unique(labels, return_inverse=True)
    one_hot = (labels[:, None] == np.arange(len(classes))).astype(np.float32)
    features = np.ascontiguousarray(bits[:, find_top_indices(bits.std(axis=0), _MAX_FILTER_BITS)].T)
    scores = fit_boosted_trees(features, one_hot, _FILTER_TREES).predictions
    return np.asarray(scores[np.arange(len(labels)), labels] < _SUSPECT_RATIO * scores.max(axis=1))
