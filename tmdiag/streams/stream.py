"""A stream's state machine: it applies batches, and reports scores, vitals and alerts."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, TypeAdapter

from tmdiag.base.arrays import Floats
from tmdiag.base.errors import SequenceError, locate_errors
from tmdiag.base.limits import UNLIMITED, Limits
from tmdiag.evaluation.candidates import decode_predictions
from tmdiag.machine.machine import Machine
from tmdiag.measurements import automata
from tmdiag.measurements.clause_table import ClauseActivity, ClauseTable
from tmdiag.measurements.shape import clause_shape_verdict, length_stats
from tmdiag.streams import alerts, change_points, schemas
from tmdiag.streams.batches import ParsedBatch, StreamClock, parse_batch
from tmdiag.streams.change_points import HISTORY_SIZE, STEP_SIZE, ChangePointDetector
from tmdiag.streams.config import LabelMode, StreamConfig
from tmdiag.streams.machines import RealMachineMonitor, Twin
from tmdiag.streams.schemas import MachineStatus, Vitals
from tmdiag.streams.scoring import RECENT_WINDOW, FlipHistory, RunningScore, compare_with_majority
from tmdiag.streams.serialization import Records, SavedArray, unpack_record_bits

_MAX_TIMELINE_POINTS = 200
_CHECK_INTERVAL = 500  # samples between the behind-twin tests, and between checks of the twin
_VITALS_WINDOW = 500  # the latest samples, on which disagreement and collapse are measured
_MIN_SAMPLES, _MIN_LOW_MARGINS = 300, 10  # before the real machine counts as frozen or collapsed


class ValidatedBatch(NamedTuple):
    """A batch that is valid as the stream's next."""

    batch: ParsedBatch
    clock: StreamClock  # after the batch
    max_ticks: Floats  # the highest tick so far, at each sample


@dataclass
class StreamState:
    """Everything derived from a stream's batches. Its size does not grow with their number."""

    history: SavedArray  # the last `HISTORY_SIZE` records
    twin: Twin
    twin_score: Annotated[RunningScore, Field(alias="tally")]
    real: RealMachineMonitor
    inputs: alerts.DeadInputDetector
    format_version: Literal[1, 2] = 2
    next_seq: int = 0
    n_seen: Annotated[int, Field(alias="seen")] = 0
    n_dropped: Annotated[int, Field(alias="dropped")] = 0
    clock: StreamClock = field(default_factory=StreamClock)
    twin_flips: Annotated[FlipHistory, Field(alias="odometer")] = field(
        default_factory=lambda: FlipHistory([0], [0])
    )
    last_flip: Annotated[tuple[int, int], Field(alias="still")] = (0, 0)
    """The twin's `flips` and `n_trained` at the last check that found new flips."""
    changes: ChangePointDetector = field(default_factory=ChangePointDetector)
    log: alerts.AlertLog = field(default_factory=alerts.AlertLog)
    points: list[schemas.StreamTimelinePoint] = field(default_factory=list)
    stride: int = STEP_SIZE  # samples between timeline points
    label_mode: Annotated[LabelMode | None, Field(alias="labelling")] = None


_STATE_ADAPTER = TypeAdapter(StreamState)


class Stream:
    """The twin and the alerts about the data depend on the samples, not on batch boundaries."""

    def __init__(self, config: StreamConfig, state: StreamState) -> None:
        self.config, self.state = config, state
        self._thresholds = config.request.options.thresholds
        self._vitals: Vitals | None = None  # the twin's, cached

    @classmethod
    def open(cls, config: StreamConfig) -> Self:
        initial, twin = config.initial_machine, Twin.create(config)
        twin_score, real_score = map(RunningScore, np.zeros((2, initial.n_classes), np.int64))
        inputs = alerts.DeadInputDetector(*np.zeros((4, initial.n_bits), np.int64))
        state = StreamState(twin.pending, twin, twin_score, RealMachineMonitor(real_score), inputs)
        state.stride = config.cost.choose_stride(STEP_SIZE)
        stream = cls(config, state)
        if not initial.is_untrained:
            stream._apply_snapshot(initial)
        return stream

    @classmethod
    def restore(cls, config: StreamConfig, saved: bytes) -> Self:
        state = _STATE_ADAPTER.validate_json(saved, context=config.initial_machine)
        if state.format_version == 1:
            _migrate_to_v2(state)
        return cls(replace(config, label_mode=state.label_mode), state)

    def save(self) -> bytes:
        return _STATE_ADAPTER.dump_json(self.state, by_alias=True)

    def warm_up_kernels(self) -> None:
        """Load every kernel that this stream will need, so that no batch waits for compilation."""
        bits = np.eye(2, self.config.initial_machine.n_bits, dtype=np.uint8)
        machine = self.config.initial_machine.copy().fit(bits, [0, 0])
        automata.measure_diversity(ClauseTable(machine), self._thresholds, skip_empty=False)
        machine.predict(bits)
        change_points.LookupClassifier.fit(bits, np.arange(2), 1.0)

    def post_batch(self, request: schemas.BatchRequest) -> schemas.BatchReceipt:
        return self.accept_batch(self.validate_batch(parse_batch(request, self.config)))

    def validate_batch(self, batch: ParsedBatch, limits: Limits = UNLIMITED) -> ValidatedBatch:
        """Check the batch's `seq`, size and times against the state, without changing the state."""
        self.require_next_seq(batch.seq)
        limits.check("samples", self.state.n_seen + len(batch.records), "")
        with locate_errors("samples"):
            clock, max_ticks = self.state.clock.assign_times(batch.table, batch.records)
            self.state.twin.check_pending_limit(batch.records, max_ticks)
        return ValidatedBatch(batch, clock, max_ticks)

    def require_next_seq(self, seq: int) -> None:
        if seq != (expected := self.state.next_seq):
            problem = "leaves a gap" if seq > expected else "is already used by another batch"
            raise SequenceError(f"seq {seq} {problem}", expected)

    def accept_batch(self, validated: ValidatedBatch) -> schemas.BatchReceipt:
        """Apply the batch, and build the response to it."""
        new_alerts = self.apply_batch(validated)
        return schemas.BatchReceipt(seq=validated.batch.seq, alerts=new_alerts, **self._summarize())

    def apply_batch(self, validated: ValidatedBatch) -> list[schemas.Alert]:
        """Update the state with the batch, and return the alerts that it raised."""
        state, batch, start = self.state, validated.batch, 0
        if batch.config.label_mode and not state.label_mode:
            self.config, state.label_mode = batch.config, batch.config.label_mode
            state.history = state.twin.pending = batch.records[:0]
        while start < len(batch.records):
            rows = slice(start, start + STEP_SIZE - state.n_seen % STEP_SIZE)
            self._apply_records(batch.records[rows], validated.max_ticks[rows])
            start = rows.stop
        state.clock, state.next_seq = validated.clock, batch.seq + 1
        state.n_dropped += batch.dropped
        if batch.snapshot:
            self._apply_snapshot(batch.snapshot)
        return state.log.collect_new()

    def build_status(self) -> schemas.StreamStatus:
        return schemas.StreamStatus(alerts=self.state.log.latest, **self._summarize())

    def build_timeline(self) -> schemas.StreamTimeline:
        points = self.state.points + ([self._build_point()] if self.state.n_seen else [])
        return schemas.StreamTimeline(points=points, alerts=self.state.log.latest)

    def _apply_records(self, records: Records, max_ticks: Floats) -> None:
        """Train and score on records within one step, then run the checks that are due."""
        state, config = self.state, self.config
        if state.n_seen and state.n_seen % state.stride == 0:
            state.points.append(self._build_point())
            if len(state.points) == _MAX_TIMELINE_POINTS:
                state.points, state.stride = state.points[1::2], 2 * state.stride
        classes = state.twin.predict_and_train(records, max_ticks)
        predictions = decode_predictions(config.space, classes)
        state.twin_score.update(config.metric, config.extract_targets(records), predictions[0])
        state.real.update(config, records, predictions, state.n_seen)
        state.history = np.concatenate([state.history, records])[-HISTORY_SIZE:]
        state.n_seen += len(records)
        if state.n_seen % STEP_SIZE == 0:
            state.twin_flips.record(state.twin.n_trained, state.twin.flips)
            self._check_data()
        if state.n_seen % _CHECK_INTERVAL == 0:
            gap = state.real.find_score_gap(config, state.history)
            draft = alerts.describe_score_gap(gap, config) if gap else None
            state.log.update_condition("behind", draft, state.n_seen)
        if state.n_seen % config.cost.choose_stride(_CHECK_INTERVAL) == 0:
            self._check_twin()

    def _check_data(self) -> None:
        """Raise the dead-input and behaviour-change alerts for the step that just ended."""
        state, config, machine = self.state, self.config, self.state.twin.machine
        bits = unpack_record_bits(state.history[-STEP_SIZE - 1 :], machine.n_bits)
        if dead_bits := state.inputs.update(bits).tolist():
            n_idle = STEP_SIZE * int(state.inputs.idle_steps[dead_bits].min())
            state.log.add(alerts.describe_dead_inputs(dead_bits, n_idle, config), state.n_seen)
        if change := state.changes.update(machine, state.history):
            state.log.add(alerts.describe_change(change, config), state.n_seen)

    def _check_twin(self) -> None:
        """Raise the frozen and collapsed alerts for a twin with a poor recent accuracy."""
        state, twin = self.state, self.state.twin
        accuracy, baseline = compare_with_majority(*state.twin_score.recent)
        if twin.flips != state.last_flip[0]:
            state.last_flip = twin.flips, twin.n_trained
        n_frozen = twin.n_trained - state.last_flip[1]
        frozen = collapse = None
        if _is_poor_accuracy(accuracy, baseline):
            if n_frozen >= RECENT_WINDOW:
                frozen = alerts.describe_frozen_twin(n_frozen, accuracy)
            if twin.n_trained and (vitals := self._measure_twin()).verdict == "collapsed":
                collapse = alerts.describe_collapse("twin", vitals)
        state.log.update_condition("twin frozen", frozen, state.n_seen)
        state.log.update_condition("twin collapsed", collapse, state.n_seen)

    def _apply_snapshot(self, machine: Machine) -> None:
        """Record and measure the real machine, and raise its frozen and collapsed alerts."""
        state, real, initial = self.state, self.state.real, self.config.initial_machine
        real.add_snapshot(machine, state.twin, initial, state.n_seen)
        real.flip_history.record(n_samples := state.n_seen + state.n_dropped, real.flips)
        real.vitals = self._measure_vitals(machine, real.flip_history, n_samples, real.flips)
        assert real.snapshot
        n_frozen = state.twin.n_trained - real.snapshot.unchanged_since
        frozen = collapse = None
        if n_frozen >= _MIN_SAMPLES and real.snapshot.n_low_margin >= _MIN_LOW_MARGINS:
            frozen = alerts.describe_frozen_real(n_frozen)
        if real.vitals.verdict == "collapsed" and state.twin.n_trained >= _MIN_SAMPLES:
            recent = state.history[-_VITALS_WINDOW:]
            hits = machine.predict(unpack_record_bits(recent, machine.n_bits)) == recent["label"]
            if _is_poor_accuracy(*compare_with_majority(recent["label"], hits)):
                collapse = alerts.describe_collapse("real", real.vitals)
        state.log.update_condition("frozen", frozen, state.n_seen)
        state.log.update_condition("collapsed", collapse, state.n_seen)

    def _measure_vitals(
        self, machine: Machine, flip_history: FlipHistory, n_samples: int, n_flips: int
    ) -> Vitals:
        """The automata and shape statistics of a machine that flipped `n_flips` in `n_samples`."""
        clauses, thresholds = ClauseTable(machine), self._thresholds
        churn = flip_history.measure_churn(n_samples, n_flips, clauses.included.size, thresholds)
        settledness = automata.measure_settledness(machine, thresholds)
        diversity = automata.measure_diversity(clauses, thresholds)
        bits = unpack_record_bits(self.state.history[-_VITALS_WINDOW:], machine.n_bits)
        disagreement = automata.measure_disagreement(ClauseActivity(clauses, bits), thresholds)
        lengths = length_stats(clauses.lengths)
        length_bounds = thresholds.healthy_lo, thresholds.healthy_hi, thresholds.collapsed_max
        shape = clause_shape_verdict(lengths, *length_bounds)
        statistics = settledness, diversity, churn, disagreement
        return Vitals(
            at_sample=self.state.n_seen,
            health_line=automata.format_health_line(*statistics, lengths.mean_length, shape),
            verdict=automata.classify_automata(lengths.non_empty, *statistics, thresholds),
            settledness=settledness.mean,
            diversity=diversity.overall,
            churn=churn.mean,
            churn_trend=churn.trend,
            disagreement=disagreement.overall,
            mean_length=lengths.mean_length,
            shape=shape,
        )

    def _measure_twin(self) -> Vitals:
        """The twin's vitals, cached until the next sample."""
        twin, flips = self.state.twin, self.state.twin_flips
        if self._vitals is None or self._vitals.at_sample != self.state.n_seen:
            self._vitals = self._measure_vitals(twin.machine, flips, twin.n_trained, twin.flips)
        return self._vitals

    def _build_point(self) -> schemas.StreamTimelinePoint:
        state, metric = self.state, self.config.metric
        twin = MachineStatus(score=state.twin_score.compute(metric), vitals=self._measure_twin())
        real = MachineStatus(score=state.real.score.compute(metric), vitals=state.real.vitals)
        return schemas.StreamTimelinePoint(samples_seen=state.n_seen, twin=twin, real=real)

    def _summarize(self) -> dict[str, Any]:
        """The fields of `StreamStatus`, except `alerts`."""
        state, point = self.state, self._build_point()
        score = point.real.score or point.twin.score
        return dict(point) | {
            "next_seq": state.next_seq,
            "samples_pending": len(state.twin.pending),
            "samples_dropped": state.n_dropped,
            "snapshots": state.real.n_snapshots,
            "health_line": (point.real.vitals or self._measure_twin()).health_line,
            "health_line_of": "real" if point.real.vitals else "twin",
            "metric": self.config.metric.name,
            "accuracy": score and score.accuracy,
            "baseline_accuracy": score and score.baseline_accuracy,
            "accuracy_of": "real" if point.real.score else "twin",
            "alert_count": state.log.count,
        }


def _migrate_to_v2(state: StreamState) -> None:
    """Version 1 counted only the net flips between snapshots. Rescale them to the twin's total."""
    state.format_version, real, twin = 2, state.real, state.twin_flips
    state.label_mode = LabelMode() if state.n_seen else None
    if real.snapshot:
        span = [real.flip_history.samples[0], real.snapshot.at_sample]
        start_flips, end_flips = map(int, np.interp(span, twin.samples, twin.flips))
        scale = max(1, (end_flips - start_flips) / max(1, real.flips))
        real.flip_history.flips = [round(scale * flips) for flips in real.flip_history.flips]
        real.flips, real.snapshot.twin_flips = real.flip_history.flips[-1], end_flips


def _is_poor_accuracy(accuracy: float, baseline: float) -> bool:
    """Under 90% and within 5 points of the baseline. A high accuracy is never poor."""
    return accuracy < min(0.9, baseline + 0.05)
