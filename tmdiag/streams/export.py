"""Exporting a stream as the JSON body of a diagnosis request."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import Field
from pydantic_core import to_json

from tmdiag.base.errors import InputError
from tmdiag.base.schema import JsonModel
from tmdiag.data.dataset import NO_PREDICTION
from tmdiag.machine.descriptions import describe_machine
from tmdiag.machine.machine import Machine
from tmdiag.streams.config import LabelMode, StreamConfig
from tmdiag.streams.schemas import DiagnoseStreamRequest
from tmdiag.streams.serialization import Records, unpack_record_bits
from tmdiag.streams.stream import Stream

_CELLS_PER_CHUNK = 200_000


class ExportSelection(JsonModel):
    """Which part of a stream to export."""

    last: int | None = Field(None, ge=1)
    """Keep only this many of the latest samples."""
    since: int = Field(0, ge=0)
    """Skip this many samples from the start, such as an alert's `sinceSample`."""
    teams: bool | None = None
    """Whether the machine is the last snapshot. By default it is, unless most samples follow it."""


@dataclass(frozen=True, eq=False)
class StreamExport:
    """Everything for the request except the records. Later batches do not change it."""

    config: StreamConfig
    first_sample: int
    n_samples: int
    n_batches: int
    time_columns: list[str]
    snapshot: Machine | None

    @classmethod
    def from_stream(cls, stream: Stream, selection: ExportSelection) -> Self:
        state, snapshot = stream.state, stream.state.real.snapshot
        if selection.since and selection.since >= state.n_seen:
            raise InputError("since", f"the stream has only {state.n_seen} samples")
        if selection.teams and snapshot is None:
            raise InputError("teams", "is true, but the stream has no snapshot")
        count = min(state.n_seen - selection.since, selection.last or state.n_seen)
        # A stale snapshot would be scored mostly on samples that it never trained on.
        is_recent = snapshot is not None and state.n_seen - snapshot.at_sample <= count / 2
        has_teams = is_recent if selection.teams is None else selection.teams
        machine = snapshot.machine if snapshot and has_teams else None
        columns = state.clock.columns or []
        return cls(stream.config, state.n_seen - count, count, state.next_seq, columns, machine)

    @property
    def n_bytes(self) -> int:
        """The approximate memory that the records and the snapshot need during serialisation."""
        machine = self.snapshot
        n_automata = machine.n_banks * machine.n_clauses * machine.n_literals if machine else 0
        return self.n_samples * int(self.config.record_dtype.itemsize) + 12 * n_automata

    def iter_json(
        self, records: Records, overrides: DiagnoseStreamRequest | None = None
    ) -> Iterator[bytes]:
        """Yield the request's JSON in small chunks, so that other threads can take the GIL."""
        n_bits, classes = self.config.initial_machine.n_bits, self.config.request.classes
        columns = {"bits": "bits", "labels": "label", "order": "order"}
        # Without `rounds`, a diagnosis would read late samples as a restart of `order`.
        if "rounds" in self.time_columns or (np.diff(records["order"]) < 0).any():
            columns["rounds"] = "round"
        if "resolvedAt" in self.time_columns:
            columns["resolvedAt"] = "resolved_at"
        mode = self.config.label_mode or LabelMode()
        if (records["prediction"] != NO_PREDICTION).any():
            columns["predictions"] = "aim" if mode.is_raw else "prediction"
        columns |= {"labels": "number"} if mode.is_raw else {}
        columns |= {"within": "within"} if mode.has_within else {}
        chunk_size = max(1, _CELLS_PER_CHUNK // max(n_bits, 40))

        fields = self._build_fields(overrides or DiagnoseStreamRequest())
        yield to_json(fields)[:-1] + b',"samples":{"nBits":%d' % n_bits
        if classes:
            yield b',"classes":' + to_json(classes)
        for name, column in columns.items():
            yield b',"%s":[' % name.encode()
            for start in range(0, len(records), chunk_size):
                values = _to_json_values(records[start : start + chunk_size], column, n_bits)
                yield b"," * bool(start) + to_json(values)[1:-1]
            yield b"]"
        yield b"}}"

    def _build_fields(self, overrides: DiagnoseStreamRequest) -> dict[str, Any]:
        """The request's fields other than `samples`."""
        request, array_fields = self.config.request, {"teams", "states", "weights"}
        description = describe_machine(self.snapshot or self.config.initial_machine)
        machine = description.model_dump(mode="json", exclude=array_fields, exclude_none=True)
        if self.snapshot:
            machine |= {name: rows.tolist() for name, rows in description if name in array_fields}

        extra_fields = overrides.model_dump(mode="json", exclude_unset=True, warnings=False)
        options = request.options.model_dump(mode="json", exclude_unset=True)
        options |= extra_fields.pop("options", {})
        if not options.keys() & {"epochs", "regime"}:
            options = {"epochs": 1, "shuffle": False, "regime": "live"} | options
        if label_range := self.config.space.label_range:
            options["labelRange"] = label_range
        spec = request.model_dump(mode="json", include={"spec"}, exclude_none=True)
        return {"machine": machine, "options": options} | spec | extra_fields


def _to_json_values(records: Records, column: str, n_bits: int) -> Any:
    """One field of `records` as a list, with bits as strings and missing predictions as None."""
    if column == "bits":
        return (unpack_record_bits(records, n_bits) + ord("0")).view(f"S{n_bits}").ravel().tolist()
    values = records[column]
    if column == "prediction":
        return [None if value == NO_PREDICTION else value for value in values.tolist()]
    if column == "aim":
        return [None if math.isnan(value) else value for value in values.tolist()]
    are_integers = ((values == np.floor(values)) & (np.abs(values) < 2**53)).all()
    return (values.astype(np.int64) if are_integers else values).tolist()
