"""A stream's two machines: the twin that it trains, and the user's real one that it observes."""

from dataclasses import dataclass, field
from itertools import starmap
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field

from tmdiag.base.arrays import Floats, Labels, Scores
from tmdiag.base.errors import LimitError
from tmdiag.data.dataset import NO_PREDICTION, Dataset
from tmdiag.evaluation.candidates import decode_predictions
from tmdiag.evaluation.dependence import RowDependence, arrange_samples, find_resolution_rows
from tmdiag.evaluation.statistics import ScoreTable, is_worse_than_twins
from tmdiag.machine.machine import Machine
from tmdiag.machine.targets import compute_vote_targets, decode_class_sums
from tmdiag.streams.config import StreamConfig
from tmdiag.streams.schemas import Vitals
from tmdiag.streams.scoring import FlipHistory, PredictionWindow, RunningScore
from tmdiag.streams.serialization import Records, SavedArray, SavedMachine, unpack_record_bits

_MAX_PENDING = 10_000
_PEER_RNG_OFFSET = 2**52  # more draws than a stream ever makes
_SNAPSHOT_LIFETIME = 500  # samples for which a snapshot predicts in place of the real machine
_FLIP_PSEUDOCOUNT = 10  # smooths the ratio of two small flip counts
_MAX_WINDOW = 8000
# The windows of the behind-twin test: (min size, max size, min gap / the baseline's error).
# Only a short window shows a recent gap, but more of them are tested, so it needs a larger one.
_GAP_WINDOWS = (2500, _MAX_WINDOW, 0.0), (1000, 2000, 0.15), (500, 500, 0.35)
_MIN_GAP_WITHOUT_PEERS = 0.15  # the variance between seeds is unknown then


@dataclass
class Twin:
    """A machine that predicts each sample, and trains on it once its label has resolved."""

    machine: SavedMachine
    pending: SavedArray  # records that are predicted, but not yet trained on
    n_trained: Annotated[int, Field(alias="learned")] = 0
    flips: int = 0  # transitions of automata between include and exclude
    peers: list[SavedMachine] = field(default_factory=list)  # for the variance between seeds

    @classmethod
    def create(cls, config: StreamConfig) -> Self:
        peers = [config.initial_machine.copy() for _ in range(config.cost.n_peers)]
        for number, peer in enumerate(peers, 1):
            peer.rng_position += number * _PEER_RNG_OFFSET
        return cls(config.initial_machine.copy(), np.zeros(0, config.record_dtype), peers=peers)

    def check_pending_limit(self, records: Records, max_ticks: Floats) -> None:
        """Reject labels that never resolve, since every later batch would reprocess them."""
        if len(records) and len(self.pending) + len(records) > _MAX_PENDING:
            rows = np.concatenate([self.pending, records])
            pending = (rows["round"] == rows["round"][-1]) & (rows["resolved_at"] > max_ticks[-1])
            if pending.sum() > _MAX_PENDING:
                problem = f"over {_MAX_PENDING:,} labels would be unresolved"
                raise LimitError("resolvedAt", f"{problem}; it must use the same clock as order")

    def predict_and_train(self, records: Records, max_ticks: Floats) -> Labels:
        """Predict `records`, training on each sample as it resolves. `max_ticks` is their clock.

        Returns class indices (1 + n_peers, n_records), the twin's first.
        """
        n_pending, rows = len(self.pending), np.concatenate([self.pending, records])
        bits, index = unpack_record_bits(rows, self.machine.n_bits), np.arange(len(rows))
        # Pending rows were unresolved at every tick so far, so their own ticks no longer matter.
        clock = np.concatenate([np.full(n_pending, -np.inf), max_ticks])
        samples = Dataset(bits, rows["label"], index, clock, rows["round"], rows["resolved_at"])
        resolution_rows = find_resolution_rows(samples)
        # An immediate label trains before those that the next row resolves. That row may be in
        # the next batch, and the order must not depend on batch boundaries.
        is_immediate = rows["resolved_at"] <= clock
        is_due = is_immediate | (resolution_rows < len(rows))
        train_keys = (3 * resolution_rows + ~is_immediate)[is_due]
        order = np.argsort(np.concatenate([3 * index[n_pending:] + 2, train_keys]), kind="stable")
        schedule = np.concatenate([~index[n_pending:], index[is_due]])[order]  # ~row predicts

        batch = self.machine.prepare_batch(bits, rows["label"])
        twin_sums, churn = self.machine.run_schedule(batch, schedule)
        all_sums = [twin_sums, *(peer.run_schedule(batch, schedule)[0] for peer in self.peers)]
        self.pending, settings = rows[~is_due], self.machine.settings
        self.n_trained += int(is_due.sum())
        self.flips += int(churn[:, 0].sum())
        return np.array([decode_class_sums(settings, sums[n_pending:]) for sums in all_sums])


class ScoreGap(NamedTuple):
    n_samples: int
    real_score: float
    twin_score: float


@dataclass
class MachineSnapshot:
    """The real machine at one sample, with copies of the twin and its peers at that sample."""

    machine: SavedMachine
    twin: SavedMachine
    at_sample: int
    unchanged_since: Annotated[int, Field(alias="still_since")]  # in units of `Twin.n_trained`
    n_low_margin: Annotated[int, Field(alias="doubts")] = 0  # samples since then
    twin_flips: int = 0
    peers: list[SavedMachine] = field(default_factory=list)


@dataclass
class RealMachineMonitor:
    """Tracks the user's machine through its predictions and snapshots."""

    score: Annotated[RunningScore, Field(alias="tally")]
    snapshot: Annotated[MachineSnapshot | None, Field(alias="last")] = None
    n_snapshots: Annotated[int, Field(alias="snapshots")] = 0
    vitals: Vitals | None = None
    flips: int = 0  # estimated from the snapshots
    flip_history: Annotated[FlipHistory, Field(alias="odometer")] = field(
        default_factory=FlipHistory
    )
    window: Annotated[PredictionWindow, Field(alias="faced")] = field(
        default_factory=PredictionWindow  # paired predictions: real, twin, then the peers
    )

    def update(self, config: StreamConfig, records: Records, twins: Labels, n_seen: int) -> None:
        """Score `records`, which follow `n_seen` samples, beside the predictions of the `twins`."""
        mask = records["prediction"] != NO_PREDICTION
        if mask.any():
            targets = config.extract_targets(records[mask])
            predictions = records["aim" if config.space.label_range else "prediction"][mask]
            self.score.update(config.metric, targets, predictions)
            self.window.append(targets, [predictions, *twins[:, mask]], _MAX_WINDOW)
        if not (snapshot := self.snapshot):
            return
        bits = unpack_record_bits(records, snapshot.machine.n_bits)
        class_sums = snapshot.machine.score(bits)
        snapshot.n_low_margin += _count_low_margins(snapshot.machine, class_sums, records["label"])
        # If the client sends no predictions, compare the snapshot with the twins of its time.
        if n_seen - snapshot.at_sample < _SNAPSHOT_LIFETIME and not self.score.class_counts.any():
            classes = [decode_class_sums(snapshot.machine.settings, class_sums)]
            classes += [twin.predict(bits) for twin in (snapshot.twin, *snapshot.peers)]
            decoded = [decode_predictions(config.space, row) for row in classes]
            self.window.append(config.extract_targets(records), decoded, _MAX_WINDOW)

    def add_snapshot(self, machine: Machine, twin: Twin, initial: Machine, n_seen: int) -> None:
        """Store `machine`, and estimate its flips since the previous snapshot or `initial`."""
        previous = self.snapshot
        snapshot = MachineSnapshot(machine, twin.machine.copy(), n_seen, twin.n_trained)
        if previous and _has_same_parameters(machine, previous.machine):
            snapshot.unchanged_since = previous.unchanged_since
            snapshot.n_low_margin = previous.n_low_margin
        if twin.n_trained and not previous:
            self.flip_history.record(0, 0)
            previous = MachineSnapshot(initial, initial, 0, 0)
        if previous:
            # Most flips are reversed between snapshots, so scale by the twin's total/net ratio.
            total = twin.flips - previous.twin_flips + _FLIP_PSEUDOCOUNT
            net = _count_net_flips(twin.machine, previous.twin) + _FLIP_PSEUDOCOUNT
            self.flips += round(total / net * _count_net_flips(machine, previous.machine))
        snapshot.twin_flips, snapshot.peers = twin.flips, [peer.copy() for peer in twin.peers]
        self.snapshot, self.n_snapshots = snapshot, self.n_snapshots + 1

    def find_score_gap(self, config: StreamConfig, history: Records) -> ScoreGap | None:
        """The longest window in which the real machine is significantly worse than the twins."""
        for min_size, max_size, min_gap in _GAP_WINDOWS:
            if len(self.window) < min_size:
                continue
            targets, predictions = self.window.take_last(max_size, config.metric)
            scores = np.array([config.metric.score_samples(targets, row) for row in predictions])
            real, twins = scores[0], scores[1:]
            threshold = min_gap if len(twins) > 1 else max(min_gap, _MIN_GAP_WITHOUT_PEERS)
            if twins.mean() > real.mean():
                table = ScoreTable(config.metric, targets, _estimate_dependence(history, config))
                is_significant = is_worse_than_twins(table, real, twins)
                if is_significant and table.estimate_advantage(twins, real).value >= threshold:
                    return ScoreGap(len(targets), real.mean(), twins.mean())
        return None


def _estimate_dependence(history: Records, config: StreamConfig) -> RowDependence:
    """The serial dependence among the latest samples."""
    bits, rows = unpack_record_bits(history, config.initial_machine.n_bits), np.arange(len(history))
    samples = Dataset(bits, history["label"].astype(np.int64), rows, rows)
    return arrange_samples(samples, np.random.RandomState(0))[1]


def _count_net_flips(machine: Machine, previous: Machine) -> int:
    return int(np.count_nonzero(machine.included != previous.included))


def _has_same_parameters(machine: Machine, other: Machine) -> bool:
    pairs = zip(machine.iter_centered_states(), other.iter_centered_states(), strict=True)
    return all(starmap(np.array_equal, pairs)) and np.array_equal(machine.weights, other.weights)


def _count_low_margins(machine: Machine, class_sums: Scores, labels: Labels) -> int:
    """Count samples whose true class's sum misses its target by over a quarter of the range."""
    target_indices, targets = compute_vote_targets(machine.settings, machine.n_outputs, labels)
    rows, outputs = np.arange(len(labels)), np.minimum(labels, machine.n_outputs - 1)
    low, high = machine.settings.vote_range
    errors = targets[target_indices, outputs] - np.clip(class_sums[rows, outputs], low, high)
    return int(np.count_nonzero(np.abs(errors) > (high - low) / 4))
