"""`Dataset`, and the validation that builds one from a request's `SampleTable`."""

import base64
import re
from collections.abc import Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tmdiag.base.arrays import Array, Bits, Floats, Indices, Labels, Mask
from tmdiag.base.errors import InputError
from tmdiag.base.limits import Limits
from tmdiag.base.validation import as_bits, as_finite, as_numbers, require_all, require_length
from tmdiag.data.labels import MAX_CLASSES, LabelHints, LabelSpace, is_string_list
from tmdiag.data.options import Options
from tmdiag.data.request import SampleTable
from tmdiag.machine.descriptions import MachineDescription
from tmdiag.machine.machine import Machine

NO_PREDICTION = -1

_DIGIT_TO_BIT = bytes.maketrans(b"01", b"\0\1")


@dataclass(frozen=True, eq=False)
class Dataset:
    """Validated rows of bits with their labels. Each optional array has the shape (rows,)."""

    bits: Bits  # (rows, bits)
    labels: Labels  # class indices (rows,), floats (rows,), or indicators (rows, classes)
    source_rows: Indices  # each row's index in the user's input, by which reports name it
    order: Array | None = None
    rounds: Array | None = None
    resolved_at: Array | None = None
    independent: bool = False
    # The user's prequential predictions: class indices or `NO_PREDICTION`, or floats or NaN.
    predictions: Labels | None = None
    numeric_labels: Floats | None = None  # set if the labels are numeric or ordinal
    within: Array | None = None  # the maximum absolute error of a hit
    subjects: Indices | None = None

    def __len__(self) -> int:
        return len(self.bits)

    @property
    def n_bits(self) -> int:
        return int(self.bits.shape[1])

    @property
    def has_time_columns(self) -> bool:
        return any(column is not None for column in (self.order, self.rounds, self.resolved_at))

    @property
    def has_constant_label(self) -> bool:
        labels = self.labels if self.numeric_labels is None else self.numeric_labels
        return bool((labels == labels[0]).all())

    def take(self, rows: Array | slice) -> Self:
        columns: dict[str, Any] = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, **columns)

    def take_without_bits(self, rows: Array | slice = slice(None)) -> Self:
        """Return `rows` with zero-width `bits`, which scoring doesn't need."""
        return replace(self, bits=self.bits[:, :0]).take(rows)

    def with_labels_from(self, rows: Indices) -> Self:
        """Return a copy in which row `i` has the label of row `rows[i]`."""
        numeric_labels = None if self.numeric_labels is None else self.numeric_labels[rows]
        return replace(self, labels=self.labels[rows], numeric_labels=numeric_labels)

    def compute_strata(self) -> Indices:
        """Return each row's stratum: its class, its label combination or its label's quintile."""
        if self.labels.ndim == 2:
            return compute_row_ids(self.labels)
        if self.labels.dtype.kind == "f":
            return np.digitize(self.labels, np.quantile(self.labels, [0.2, 0.4, 0.6, 0.8]), True)
        return self.labels


def has_prediction(predictions: Labels) -> Mask:
    """Return a mask of the entries of `Dataset.predictions` that are not missing."""
    is_float = predictions.dtype.kind == "f"
    return np.asarray(~np.isnan(predictions) if is_float else predictions != NO_PREDICTION)


def compute_row_ids(bits: Bits) -> Indices:
    """Return each row's index among the distinct rows of `bits` (rows, bits)."""
    packed = np.ascontiguousarray(np.packbits(bits, axis=1))
    return np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_inverse=True)[1]


def read_bits(table: SampleTable, limits: Limits) -> Bits:
    """Validate the table's `bits`, `lits` or `packed_bits`, and return the bits (rows, bits)."""
    inputs = [rows for rows in (table.bits, table.lits, table.packed_bits) if rows is not None]
    if len(inputs) != 1:
        raise InputError("bits", "give exactly one of bits, lits and packedBits")
    if table.packed_bits is not None:
        return _unpack_rows(table.packed_bits, table.n_bits, limits)
    limits.check("rows", len(inputs[0]) if isinstance(inputs[0], Sized) else 0, "bits")
    if table.bits is not None:
        bits = as_bits(_parse_rows(table.bits, "bits"), "bits", table.n_bits)
    else:
        width = table.n_bits and 2 * table.n_bits
        bits = _drop_negations(as_bits(_parse_rows(table.lits, "lits"), "lits", width))
    limits.check("cells", bits.size, "bits")
    if len(bits) and not bits.shape[1]:
        raise InputError("bits", "rows must have at least one bit", 0)
    if not len(bits) and (not isinstance(table.labels, Sized) or len(table.labels)):
        raise InputError("bits", "has no rows, but there are labels")
    return bits


def collect_label_hints(
    tables: Mapping[str, SampleTable],
    machine: MachineDescription | None,
    exported: Machine | None,
    options: Options,
) -> LabelHints:
    """Gather what a request says about its labels. `tables` is keyed by field name."""
    classes = None
    for key, table in tables.items():
        if table.classes is not None:
            if classes not in (None, table.classes):
                raise InputError(f"{key}.classes", "must be the same in both sets")
            classes = table.classes
    task = None if options.task == "ordered" else options.task
    if machine and "task" in machine.model_fields_set:
        task = machine.task
    n_classes = exported.n_classes if exported else machine.n_classes if machine else None
    is_weighted = machine is not None and machine.kind == "weighted"
    can_regress = machine is None or (is_weighted and (n_classes or 1) == 1)
    tolerances = [options.within, *(table.within for table in tables.values())]
    return LabelHints(
        task=task,
        n_classes=n_classes,
        classes=classes,
        label_range=options.label_range,
        needs_classes=task == "multiclass" or not can_regress or bool(options.label_range),
        allows_multilabel=machine is None or task == "multilabel" or (not task and is_weighted),
        is_trained=exported is not None,
        is_ordered=options.task == "ordered",
        is_distance_scored=any(within is not None for within in tolerances),
        predicted_classes=_find_class_indices(next((t.predictions for t in tables.values()), None)),
    )


def read_dataset(table: SampleTable, bits: Bits, space: LabelSpace) -> Dataset:
    """Validate the labels and auxiliary columns of `table`, and combine them with its `bits`."""
    n_rows = len(bits)
    labels, numeric_labels = space.parse_labels(table.labels)
    require_length(labels, "labels", n_rows)
    order = _read_numeric_column(table.order, "order", n_rows)
    resolved_at = _read_numeric_column(table.resolved_at, "resolvedAt", n_rows)
    if order is not None and resolved_at is not None:
        require_all(resolved_at >= order, resolved_at, "resolvedAt", "at or after the row's order")
    elif order is not None and len(order) > 1 and (order == order[0]).all():
        order = None  # a client that never sets the field sends a constant
    subjects = _read_group_ids(table.subjects, "subjects", n_rows)
    return Dataset(
        bits,
        labels,
        source_rows=np.arange(n_rows),
        order=order,
        rounds=_read_group_ids(table.rounds, "rounds", n_rows),
        resolved_at=resolved_at,
        independent=table.independent,
        predictions=read_predictions(table.predictions, n_rows, space),
        numeric_labels=numeric_labels,
        within=read_tolerances(table.within, n_rows),
        subjects=None if subjects is None else np.unique(subjects, return_inverse=True)[1],
    )


def read_tolerances(within: Any, n_rows: int) -> Array | None:
    """Validate `within`, a scalar or one distance per row, and return it as (rows,)."""
    is_scalar = isinstance(within, int | float | np.number)
    tolerances = _read_numeric_column([within] * n_rows if is_scalar else within, "within", n_rows)
    if tolerances is not None:
        require_all(tolerances >= 0, tolerances, "within", "a distance, 0 or more")
    return tolerances


def read_predictions(values: Any, n_rows: int, space: LabelSpace) -> Labels | None:
    """Return `Dataset.predictions`. For binned labels, `values` may be bin indices or numbers."""
    if values is None:
        return None
    if not isinstance(values, list | np.ndarray):
        raise InputError("predictions", "must be a list")
    if space.task == "multilabel":
        raise InputError("predictions", "are not supported for multi-label tasks")
    require_length(np.empty(len(values)), "predictions", n_rows)
    rows = np.flatnonzero([value is not None and value == value for value in values])
    try:
        targets, numbers = space.parse_labels([values[row] for row in rows])
    except InputError as error:
        row = None if error.row is None else int(rows[error.row])
        raise type(error)("predictions", error.problem, row, error.column) from None
    predictions = np.full(n_rows, np.nan if space.label_range else NO_PREDICTION)
    if not space.label_range or numbers is None:
        predictions[rows] = targets
    elif space.is_binned and np.isin(numbers, range(len(space.names))).all():
        predictions[rows] = space.to_numeric(numbers.astype(np.int64))
    else:
        predictions[rows] = numbers
    return predictions


def _find_class_indices(predictions: Any) -> set[int]:
    """Return the predictions that could be class indices. `read_predictions` validates them."""
    values = predictions.tolist() if isinstance(predictions, np.ndarray) else predictions
    numbers = (v for v in values if isinstance(v, int | float)) if isinstance(values, list) else ()
    return {int(number) for number in numbers if 0 <= number < MAX_CLASSES and number % 1 == 0}


def _parse_rows(rows: Any, name: str) -> Any:
    """Convert lists or strings of bits to a uint8 matrix if possible, and otherwise to lists."""
    if not isinstance(rows, list):
        return rows
    with suppress(TypeError, ValueError):
        buffers = list(map(_convert_row_to_bytes, rows))
        if len(set(map(len, buffers))) == 1:
            return np.frombuffer(bytearray().join(buffers), np.uint8).reshape(len(rows), -1)
    for index, row in enumerate(rows):
        if isinstance(row, str) and (match := re.search("[^01]", row)):
            raise InputError(name, f"{match[0]!r} is not a bit (0 or 1)", index, match.start())
    return [list(map(int, row)) if isinstance(row, str) else row for row in rows]


def _convert_row_to_bytes(row: Any) -> bytes:
    if type(row) is list:
        return bytes(row)
    if type(row) is str and not (digits := row.encode("ascii")).translate(None, b"01"):
        return digits.translate(_DIGIT_TO_BIT)
    raise TypeError


def _unpack_rows(packed_bits: Any, n_bits: int | None, limits: Limits) -> Bits:
    """Unpack `packedBits`, which is base64 in JSON and a uint8 array in npz."""
    if n_bits is None:
        raise InputError("nBits", "is needed with packedBits")
    row_bytes = -(-n_bits // 8)
    if isinstance(packed_bits, np.ndarray) and packed_bits.dtype == np.uint8:
        if packed_bits.shape[1:] != (row_bytes,):
            problem = f"has the shape {packed_bits.shape}, not (rows, {row_bytes})"
            raise InputError("packedBits", problem)
        data = packed_bits.tobytes()
    else:
        try:
            data = base64.b64decode("".join(str.split(packed_bits)), validate=True)
        except (TypeError, ValueError) as error:
            raise InputError("packedBits", f"is not base64, or bytes in npz: {error}") from None
    if len(data) % row_bytes:
        problem = f"has {len(data)} bytes, which is not a multiple of the row size {row_bytes}"
        raise InputError("packedBits", problem)
    rows = np.frombuffer(data, np.uint8).reshape(-1, row_bytes)
    limits.check("rows", len(rows), "packedBits")
    limits.check("bits", n_bits, "nBits")
    limits.check("cells", len(rows) * n_bits, "packedBits")
    return np.unpackbits(rows, axis=1, count=n_bits)


def _drop_negations(literals: Bits) -> Bits:
    """Return the first half of each row, after checking that the second half negates it."""
    n_bits, is_odd = divmod(literals.shape[1], 2)
    if is_odd:
        raise InputError("lits", "rows need an even length: the bits, then their negations", 0)
    if len(conflicts := np.argwhere(literals[:, :n_bits] == literals[:, n_bits:])):
        row, bit = map(int, conflicts[0])
        raise InputError("lits", f"is not the negation of column {bit}", row, n_bits + bit)
    return np.ascontiguousarray(literals[:, :n_bits])


def _read_numeric_column(values: Any, name: str, n_rows: int) -> Array | None:
    if values is None:
        return None
    column = as_numbers(values, name)
    column = column.astype(np.int64) if column.dtype.kind in "bi" else as_finite(column, name)
    require_length(column, name, n_rows)
    if column.ndim != 1:
        raise InputError(name, "must have one number for each row")
    return column


def _read_group_ids(values: Any, name: str, n_rows: int) -> Array | None:
    """Validate numeric group ids, or number string ids in order of first occurrence."""
    if values is not None and is_string_list(values, name):
        index_by_group = {group: index for index, group in enumerate(dict.fromkeys(values))}
        values = [index_by_group[group] for group in values]
    return _read_numeric_column(values, name, n_rows)
