"""In-memory tables with typed values: DataFrames, arrays, and JSON-like records."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
lazy import narwhals as nw
lazy import polars as pl

from tmdiag.base.arrays import Array, Indices
from tmdiag.base.errors import InputError, LimitError
from tmdiag.base.limits import Limits
from tmdiag.io.table import (
    Cells,
    NumericCells,
    RawTable,
    TableFormat,
    TextCells,
    check_column_name,
    check_table_size,
    make_column_name,
)

NumberedRecord = tuple[int | None, Any]  # the line number in JSON Lines, and the row's value

_NESTED_TYPES = frozenset([dict, list, tuple, np.ndarray])
_BYTES_PER_NUMBER, _BYTES_PER_RECORD_VALUE, _BYTES_PER_RECORD = 8, 70, 200
_MAX_SPARSE_CELLS, _MAX_CELLS_PER_VALUE = 30_000_000, 500


def is_frame(source: Any) -> bool:
    """Return whether `source` is a pandas or Polars DataFrame, or an Arrow table."""
    return not isinstance(source, np.ndarray) and hasattr(source, "columns")


def read_frame(source: Any, limits: Limits, table_format: TableFormat = "frame") -> RawTable:
    try:
        frame = nw.from_native(source, eager_only=True)
    except (TypeError, ValueError) as error:
        raise InputError("", f"can't be read as a DataFrame: {error}") from None
    columns: list[Cells] = []
    for series in frame.iter_columns():
        columns += _convert_series(str(series.name).strip(), series, limits)
        check_table_size(limits, len(frame), len(columns))
    return RawTable(table_format, columns)


def _convert_series(name: str, series: Any, limits: Limits) -> list[Cells]:
    """Convert a Narwhals series to one column, or to several if its values are nested."""
    dtype, backend = series.dtype, series.implementation
    is_categorical = dtype in (nw.Categorical, nw.Enum)
    is_text = is_categorical or dtype == nw.String

    def list_values() -> list[Any]:
        values: list[Any] = series.to_list()
        for row in np.flatnonzero(series.is_null().to_numpy()):
            values[row] = None
        return values

    def read_text() -> TextCells:
        if is_text and backend.is_polars():
            return TextCells.from_series(name, series.to_native().cast(pl.String))
        return TextCells.from_strings(name, list_values())

    # Narwhals reports a pandas object column as strings after checking only its first values.
    if is_text and not (backend.is_pandas() and series.to_native().dtype == object):
        return [replace(read_text(), is_categorical=is_categorical)]
    if dtype in (nw.Datetime, nw.Date):
        seconds = series.dt.timestamp("us").cast(nw.Float64).to_numpy() / 1e6
        return [replace(NumericCells.from_numbers(name, seconds, read_text), is_date=True)]
    if dtype == nw.Duration:
        return _convert_series(name, series.dt.total_microseconds().cast(nw.Float64) / 1e6, limits)
    if dtype.is_numeric() or dtype == nw.Boolean:
        if dtype != nw.Decimal and not series.null_count():
            return [Cells.from_array(name, series.to_numpy())]
        floats = series if dtype.is_float() else series.cast(nw.Float64)
        return [NumericCells.from_numbers(name, floats.to_numpy(), read_text)]
    values = list_values()
    if _NESTED_TYPES.isdisjoint(map(type, values)):
        return [Cells.from_values(name, values)]
    records = ((None, {} if value is None else {name: value}) for value in values)
    return read_records(records, limits).columns


def read_arrays(arrays: Mapping[str, Array], limits: Limits) -> RawTable:
    """Read arrays of equal length. One of shape (rows, n) gives `name[0]` to `name[n - 1]`."""
    n_rows = max((len(array) for array in arrays.values() if array.ndim), default=0)
    widths = {name: array.size // max(1, n_rows) for name, array in arrays.items()}
    length = sum(len(name) * width for name, width in widths.items())
    n_bytes = sum(array.nbytes + _BYTES_PER_NUMBER * array.size for array in arrays.values())
    check_table_size(limits, n_rows, sum(widths.values()), name_length=length, buffer_bytes=n_bytes)
    columns = []
    for name, array in arrays.items():
        if array.shape[:1] != (n_rows,):
            raise InputError(name, f"has the shape {array.shape}, but others have {n_rows} rows")
        if array.size == n_rows:
            columns.append(Cells.from_array(name, array.ravel()))
        elif n_rows:
            by_column = enumerate(array.reshape(n_rows, -1).T)
            columns += [Cells.from_array(f"{name}[{k}]", values) for k, values in by_column]
    return RawTable("npz", columns)


def read_matrix(matrix: Array, limits: Limits) -> RawTable:
    """Read an array of shape (rows, ...). Only a structured array has column names."""
    if matrix.dtype.names:
        table = read_arrays({name: matrix[name] for name in matrix.dtype.names}, limits)
        return replace(table, format="frame")
    if matrix.ndim < 2:
        raise InputError("", f"must have rows and columns, not the shape {matrix.shape}")
    arrays = matrix.reshape(len(matrix), math.prod(matrix.shape[1:])).T
    check_table_size(limits, len(matrix), len(arrays), buffer_bytes=_BYTES_PER_NUMBER * matrix.size)
    columns = [Cells.from_array(make_column_name(k), array) for k, array in enumerate(arrays)]
    return RawTable("frame", columns, has_header=False)


def read_records(records: Iterable[NumberedRecord], limits: Limits) -> RawTable:
    """Read one object or array per row. Nested values become columns such as `a.x` and `v[0]`."""
    builder, lines, shape = _RecordTableBuilder(limits), [], None
    for row, (line, record) in enumerate(records):
        shape = shape or _describe_shape(record)
        if _describe_shape(record) != shape or not isinstance(record, dict | list | tuple):
            problem = "but each row must be an object or an array like the first"
            raise InputError("", f"is {_describe_shape(record)}, {problem}", row, line=line)
        if not isinstance(record, dict):
            record = {make_column_name(index): value for index, value in enumerate(record)}
        builder.add_record(record)
        lines.append(line)
    line_numbers = np.array(lines, np.uint32) if lines and lines[0] is not None else None
    columns = [replace(cells, lines=line_numbers) for cells in builder.build_columns()]
    return RawTable("json", columns, shape == _describe_shape({}))


class _RecordTableBuilder:
    """Groups records by their keys, so that absent values take no memory until the end."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._groups: dict[tuple[Any, ...], tuple[list[int], list[tuple[Any, ...]]]] = {}
        self._names: dict[Any, None] = {}
        self._n_rows = self._n_values = self._name_length = 0

    def add_record(self, record: dict[Any, Any]) -> None:
        if not _NESTED_TYPES.isdisjoint(map(type, record.values())):
            # Check each name as it is made: a long key is repeated for each item of its array.
            cells = (cell for name, value in record.items() for cell in _flatten_value(name, value))
            record = {self._register_name(name): value for name, value in cells}
        if (keys := tuple(record)) not in self._groups:
            self._groups[tuple(map(self._register_name, keys))] = [], []
        rows, values = self._groups[keys]
        rows.append(self._n_rows)
        values.append(tuple(record.values()))
        self._n_rows += 1
        self._n_values += len(keys)
        if not self._n_rows % 1000:
            self._check_size()

    def build_columns(self) -> list[Cells]:
        self._check_size()
        parts = defaultdict(list)
        for keys, (rows, values) in self._groups.items():
            for name, column in zip(keys, zip(*values, strict=True), strict=True):
                parts[name].append((rows, column))
        # The most frequent keys come last, so that a rare key doesn't become the default label.
        frequent_keys = max(self._groups, key=lambda keys: len(self._groups[keys][0]), default=())
        last_names = dict.fromkeys(frequent_keys)
        names = [*(name for name in self._names if name not in last_names), *last_names]
        return [_merge_column_parts(str(name), parts[name], self._n_rows) for name in names]

    def _register_name(self, name: Any) -> Any:
        if name not in self._names:
            self._name_length += len(check_column_name(str(name)))
            self._names[name] = None
            self._check_size()
        return name

    def _check_size(self) -> None:
        n_rows, width, length = self._n_rows, len(self._names), self._name_length
        if n_rows * width > max(_MAX_SPARSE_CELLS, _MAX_CELLS_PER_VALUE * self._n_values):
            problem = f"the first {n_rows:,} rows have {width:,} distinct keys"
            raise LimitError("", f"{problem}, and share almost none; use libsvm for sparse rows")
        n_bytes = _BYTES_PER_RECORD_VALUE * self._n_values + _BYTES_PER_RECORD * n_rows
        check_table_size(self._limits, n_rows, width, name_length=length, buffer_bytes=n_bytes)


def _merge_column_parts(name: str, parts: Sequence[tuple[list[int], Any]], n_rows: int) -> Cells:
    """Build a column from pairs of row indices and values. All other rows are missing."""
    if len(parts[0][0]) == n_rows:
        return Cells.from_values(name, parts[0][1])
    rows = np.concatenate([rows for rows, _ in parts])
    values, order = [value for _, column in parts for value in column], np.argsort(rows)
    values = [values[index] for index in order] + [None] * (len(rows) < n_rows)
    return _expand(Cells.from_values(name, values), rows[order], n_rows)


def _expand[T: Cells](cells: T, rows: Indices, n_rows: int) -> T:
    """Scatter `cells` to `rows` of a column of `n_rows`. Other rows get the last cell's value."""
    codes = np.full(n_rows, cells.codes[-1])
    codes[rows] = cells.codes[: len(rows)]
    if not isinstance(cells, NumericCells):
        return replace(cells, codes=codes)
    return replace(cells, codes=codes, read_text=lambda: _expand(cells.as_text(), rows, n_rows))


def _describe_shape(record: Any) -> str:
    if isinstance(record, list | tuple):
        return f"an array of {len(record)}"
    return "an object" if isinstance(record, dict) else "a single value"


def _flatten_value(name: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the path and value of each scalar in a nested `value`."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten_value(check_column_name(f"{name}.{key}"), item)
    elif type(value) in _NESTED_TYPES:
        for index, item in enumerate(value):
            yield from _flatten_value(f"{name}[{index}]", item)
    else:
        yield name, value
