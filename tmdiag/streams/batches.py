"""Parsing a batch into records, and assigning their rounds and ticks."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Self

import numpy as np
from pydantic_core import to_json

from tmdiag.base.arrays import Bits, Floats
from tmdiag.base.errors import InputError, locate_errors
from tmdiag.base.limits import UNLIMITED, Limits
from tmdiag.base.validation import as_finite, require_all, require_length
from tmdiag.data import dataset
from tmdiag.data.labels import ClassIndexError, UnknownClassError
from tmdiag.data.request import SampleTable, as_sample_table
from tmdiag.machine.machine import Machine
from tmdiag.streams.config import StreamConfig
from tmdiag.streams.schemas import BatchRequest
from tmdiag.streams.serialization import Records

# Ticks by which a sample may be late without implying a restart: in general, and at the first tick.
_MAX_DELAY, _MAX_DELAY_AT_START = 64, 8
_TIME_FIELDS = "round", "order", "resolved_at"
_MAX_GUESS_FACTOR = 1.5  # an inexact escape angle gives guess factors beyond 1


@dataclass(frozen=True, eq=False)
class ParsedBatch:
    """A batch's content, which does not depend on the stream's state."""

    seq: int
    config: StreamConfig  # with its label mode set, if these are the first samples
    records: Records  # `StreamClock.assign_times` fills in their times from `table`
    table: SampleTable
    snapshot: Machine | None
    dropped: int

    def compute_fingerprint(self) -> bytes:
        """A hash of the content that does not depend on its JSON representation."""
        table, records = self.table, self.records
        times = [table.order, table.rounds, table.resolved_at] if len(records) else []
        digest = hashlib.sha256(to_json([self.dropped, len(records), *times]))
        columns = [records[name] for name in records.dtype.names or () if name not in _TIME_FIELDS]
        parameters = [self.snapshot.states, self.snapshot.weights] if self.snapshot else []
        for array in columns + parameters:
            digest.update(array.tobytes())
        return digest.digest()[:16]


def parse_batch(
    batch: BatchRequest, config: StreamConfig, limits: Limits = UNLIMITED
) -> ParsedBatch:
    """Validate a batch's samples, predictions and snapshot against `config` and `limits`."""
    if batch.model_fields_set == {"seq"}:
        raise InputError("samples", "a batch needs samples or a snapshot")
    with locate_errors("samples"):
        table = as_sample_table(batch.samples or [])
        bits = _read_bits(table, config, limits)
        if len(bits) and not config.label_mode:
            config = config.infer_label_mode(table, len(bits))
        records = _build_records(table, bits, config)
    if table.predictions is not None and batch.predictions is not None:
        raise InputError("predictions", "are given both here and in `samples`")
    predictions = table.predictions if batch.predictions is None else batch.predictions
    _fill_predictions(records, predictions, config)
    snapshot = config.read_snapshot(batch)
    return ParsedBatch(batch.seq, config, records, table, snapshot, batch.dropped)


def _read_bits(table: SampleTable, config: StreamConfig, limits: Limits) -> Bits:
    n_bits, names = config.initial_machine.n_bits, config.space.names
    if table.n_bits not in (None, n_bits):
        raise InputError("nBits", f"is {table.n_bits}, but the stream's machine has {n_bits}")
    if table.classes is not None and tuple(table.classes) != names[: len(table.classes)]:
        raise InputError("classes", "must match the `classes` that the stream was opened with")
    if table.subjects is not None:
        raise InputError("subjects", "are for independent rows; use `rounds` in a stream")
    bits = dataset.read_bits(table.model_copy(update={"n_bits": n_bits}), limits)
    config.cost.check_batch(len(bits), limits)
    return bits


def _build_records(table: SampleTable, bits: Bits, config: StreamConfig) -> Records:
    """Records with the bits, labels and tolerances filled in."""
    records, mode = np.zeros(len(bits), config.record_dtype), config.label_mode
    records["bits"] = np.packbits(bits, axis=1)
    with _add_label_remedy(config):
        samples = dataset.read_dataset(SampleTable(labels=table.labels), bits, config.space)
    records["label"] = samples.labels
    if not (mode and len(bits)):
        return records
    within = config.request.options.within if table.within is None else table.within
    _require_same_presence("within", within is not None, mode.has_within)
    if mode.has_numbers:
        _ = config.metric  # raises if the classes have no numeric values
        values = samples.numeric_labels
        records["number"] = samples.labels if values is None else values
        records["within"] = 0 if within is None else dataset.read_tolerances(within, len(bits))
    if mode.is_raw and not config.request.options.label_range:
        rule = "a guess factor, from -1 to 1; for other numbers, open with `options.labelRange`"
        is_valid = np.abs(records["number"]) <= _MAX_GUESS_FACTOR
        require_all(is_valid, records["number"], "labels", rule)
    return records


def _fill_predictions(records: Records, raw_predictions: Any, config: StreamConfig) -> None:
    """Set the records' `prediction` (a class index) and, for continuous labels, their `aim`."""
    with _add_label_remedy(config):
        predictions = dataset.read_predictions(raw_predictions, len(records), config.space)
    if not (bounds := config.space.label_range):
        records["prediction"] = dataset.NO_PREDICTION if predictions is None else predictions
        return
    records["prediction"], records["aim"] = dataset.NO_PREDICTION, np.nan
    if predictions is not None:
        # A short batch of aims may all be 0.0, and only the float type tells that from bin 0.
        mask, values = dataset.has_prediction(predictions), np.array(raw_predictions, float)
        are_aims = any(isinstance(value, float | np.floating) for value in raw_predictions)
        are_aims &= bool(((bounds[0] <= values[mask]) & (values[mask] <= bounds[1])).all())
        records["aim"] = values if are_aims else predictions
        records["prediction"][mask] = config.space.to_targets(records["aim"][mask])


@contextmanager
def _add_label_remedy(config: StreamConfig) -> Iterator[None]:
    """Extend an invalid label's error with the stream setting that would make it valid."""
    try:
        yield
    except InputError as error:
        remedy = ""
        if isinstance(error, UnknownClassError) and config.request.classes is None:
            remedy = "; to use names, open the stream with `classes`"
        elif isinstance(error, ClassIndexError) and not config.space.label_range:
            remedy = "; to send raw numbers, open the stream with `options.labelRange`"
        raise InputError(error.field, error.problem + remedy, error.row, error.column) from None


def _require_same_presence(name: str, is_present: bool, was_present: bool) -> None:
    if is_present != was_present:
        verb = "had" if was_present else "did not have"
        raise InputError(name, f"must be in every batch or in none; earlier ones {verb} it")


@dataclass(frozen=True)
class StreamClock:
    """The current round and tick, carried from batch to batch."""

    columns: list[str] | None = None  # the time columns of the first samples
    round_name: int | float | str | None = None  # as the client sent it
    round: int = -1  # strictly increasing
    count: int = 0  # samples in this round
    start: float = 0.0  # its first tick
    now: float = 0.0  # its highest tick

    def assign_times(self, table: SampleTable, records: Records) -> tuple[Self, Floats]:
        """Fill in the records' times. Return the new clock, and the highest tick at each record."""
        if not len(records):
            return self, np.zeros(0)
        times = {"order": table.order, "rounds": table.rounds, "resolvedAt": table.resolved_at}
        present = [name for name, column in times.items() if column is not None]
        clock = replace(self, columns=present) if self.columns is None else self
        for name in sorted(times):
            _require_same_presence(name, name in present, name in (clock.columns or ()))
        order = _read_column(table.order, "order", len(records))
        resolved_at = _read_column(table.resolved_at, "resolvedAt", len(records))
        max_ticks, start = np.empty(len(records)), 0
        for round_name, members in groupby(_read_round_names(table.rounds, len(records))):
            rows = slice(start, start + len(list(members)))
            if round_name != clock.round_name:  # the client's numbers are kept while they increase
                number = max(clock.round + 1, round_name if type(round_name) is int else 0)
                clock = replace(clock, round_name=round_name, round=number, count=0)
            ticks = clock.count + np.arange(rows.stop - start) if order is None else order[rows]
            records["round"][rows], records["order"][rows] = clock.round, ticks
            records["resolved_at"][rows] = ticks if resolved_at is None else resolved_at[rows]
            clock, max_ticks[rows] = clock._advance(records[rows], start)
            start = rows.stop
        if resolved_at is not None:
            rule = "at or after the row's order" + (" in its round" if order is None else "")
            require_all(resolved_at >= records["order"], resolved_at, "resolvedAt", rule)
        return clock, max_ticks

    def _advance(self, records: Records, row_offset: int) -> tuple[Self, Floats]:
        """Advance over records of the current round. Raises if their ticks restart."""
        ticks = records["order"]
        start, now = (self.start, self.now) if self.count else (ticks[0], ticks[0])
        max_ticks = np.maximum(np.maximum.accumulate(ticks), now)
        # Labels resolve out of order, so a sample may be late. One from the first half of the
        # round that resolved long ago implies a restart.
        cutoff = max_ticks - np.where(ticks == start, _MAX_DELAY_AT_START, _MAX_DELAY)
        is_restart = (records["resolved_at"] < cutoff) & (ticks < start / 2 + max_ticks / 2)
        if is_restart.any():
            row = int(is_restart.argmax())
            problem = f"restarts (from {max_ticks[row]:.15g} to {ticks[row]:.15g})"
            remedy = "add `rounds` with each row's round, and start a new round at this row"
            raise InputError("order", f"{problem}; {remedy}", row_offset + row)
        count = self.count + len(ticks)
        return replace(self, count=count, start=float(start), now=float(max_ticks[-1])), max_ticks


def _read_column(values: Any, name: str, n_rows: int) -> Floats | None:
    if values is None:
        return None
    column = as_finite(values, name)
    require_length(column, name, n_rows)
    if column.ndim != 1:
        raise InputError(name, "must have one number for each row")
    return column


def _read_round_names(rounds: Any, n_rows: int) -> list[int | float | str]:
    """Each row's round as a string or number, with whole numbers as `int`. 0 if there are none."""
    if isinstance(rounds, list) and len(rounds) == n_rows and set(map(type, rounds)) == {str}:
        return rounds
    if (numbers := _read_column(rounds, "rounds", n_rows)) is None:
        return [0] * n_rows
    return [int(n) if n.is_integer() and abs(n) < 2**53 else n for n in numbers.tolist()]
