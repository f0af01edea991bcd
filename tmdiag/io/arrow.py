"""Parquet and Feather, read by Polars after a size check on the footer, which it can't do."""

import io
import json
import re
import struct
from dataclasses import replace
from typing import Any, NamedTuple

lazy import polars as pl

from tmdiag.base.errors import InputError
from tmdiag.base.limits import Limits
from tmdiag.io.frames import read_frame
from tmdiag.io.table import RawTable, TableFormat, check_table_size

_BYTES_PER_VALUE, _BYTES_PER_NESTED_VALUE = 24, 150
_PANDAS_METADATA = re.compile(rb'\{"index_columns": (\[.*?\]), "')
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _, _STRUCT = range(1, 13)


class ArrowFileSize(NamedTuple):
    n_rows: int
    n_values: int  # including those inside lists
    n_bytes: int  # uncompressed


def read_arrow(data: bytes, table_format: TableFormat, limits: Limits) -> RawTable:
    """Read a "parquet" or "feather" file."""
    format_errors = (ArithmeticError, AttributeError, LookupError, OSError, RecursionError)
    polars_errors = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
    try:
        frame = _load_frame(data, table_format == "parquet", limits)
        match = _PANDAS_METADATA.match(data, max(0, data.rfind(b'{"index_columns"')))
        index_names = list(json.loads(match[1])) if match else []
    except InputError:
        raise
    except (*format_errors, *polars_errors, TypeError, ValueError, struct.error) as error:
        cause = f": {str(error)[:200]}" if isinstance(error, polars_errors) else ""
        problem = f"is a {table_format.title()} file that is damaged or truncated{cause}"
        raise InputError("", problem) from None
    # pandas saves its index as the last columns, where it would become the default label.
    index_names = [name for name in index_names if name in frame.columns]
    names = [*index_names, *(name for name in frame.columns if name not in index_names)]
    columns = [frame.get_column(name) for name in names if not _UNNAMED_INDEX.fullmatch(name)]
    table = read_frame(pl.DataFrame(columns), limits, table_format)
    return table if len(columns) == len(names) else replace(table, notes=["Skipped pandas' index."])


def _load_frame(data: bytes, is_parquet: bool, limits: Limits) -> pl.DataFrame:
    size = _read_parquet_size(data) if is_parquet else _read_feather_size(data)
    limits.check("bytes", size.n_bytes, "")
    schema = (pl.read_parquet_schema if is_parquet else pl.read_ipc_schema)(io.BytesIO(data))
    n_flat = size.n_rows * sum(not dtype.is_nested() for dtype in schema.values())
    n_nested = max(0, size.n_values - n_flat)
    n_bytes = size.n_bytes + _BYTES_PER_VALUE * n_flat + _BYTES_PER_NESTED_VALUE * n_nested
    length = sum(map(len, schema))
    check_table_size(limits, size.n_rows, len(schema), name_length=length, buffer_bytes=n_bytes)
    frame = pl.read_parquet(io.BytesIO(data)) if is_parquet else pl.read_ipc(io.BytesIO(data))
    # The file stores a repeated string once, so the expanded size is known only now.
    limits.check("bytes", sum(map(_count_text_bytes, frame)), "")
    return frame


def _count_text_bytes(series: pl.Series) -> int:
    if series.dtype == pl.Struct:
        return sum(map(_count_text_bytes, series.struct.unnest()))
    if series.dtype.is_nested():
        return _count_text_bytes(series.explode())
    if series.dtype in (pl.String, pl.Binary, pl.Categorical, pl.Enum):
        texts = series if series.dtype == pl.Binary else series.cast(pl.String).cast(pl.Binary)
        return int(texts.bin.size().cast(pl.UInt64).sum())
    return 0


def _read_parquet_size(data: bytes) -> ArrowFileSize:
    """Sum the sizes in the footer. The subscripts are field ids in `parquet.thrift`."""
    (length,) = struct.unpack_from("<I", data, len(data) - 8)
    metadata = _ThriftReader(data, len(data) - 8 - length).read(_STRUCT)
    row_groups = metadata.get(4, [])
    chunks = [chunk[3] for group in row_groups for chunk in group[1]]
    n_rows = max(metadata[3], sum(abs(group[3]) for group in row_groups))
    n_values, n_bytes = (sum(abs(chunk[field_id]) for chunk in chunks) for field_id in (5, 6))
    return ArrowFileSize(n_rows, n_values, n_bytes)


def _read_feather_size(data: bytes) -> ArrowFileSize:
    """Sum the sizes of all batches. Field ids are from Arrow's `File.fbs` and `Message.fbs`."""
    (length,) = struct.unpack_from("<I", data, len(data) - 10)
    footer = _FlatBufferTable(data, len(data) - 10 - length)
    n_rows = n_values = n_bytes = 0
    for field_id in (2, 3):  # dictionaries, and record batches
        for start, metadata_size, _ in footer.read_structs(field_id, "<QI4xQ"):
            has_continuation = data[start : start + 4] == b"\xff" * 4
            batch = _FlatBufferTable(data, start + (8 if has_continuation else 4)).read_table(2)
            batch = batch.read_table(1) if field_id == 2 else batch
            n_rows += batch.read_integer(0) * (field_id == 3)
            n_values += sum(count for count, _ in batch.read_structs(1, "<QQ"))
            for offset, size in batch.read_structs(2, "<QQ"):
                if size and batch.locate_field(3):  # a compressed buffer starts with its full size
                    (full_size,) = struct.unpack_from("<q", data, start + metadata_size + offset)
                    size = max(size, full_size)
                n_bytes += size
    return ArrowFileSize(n_rows, n_values, n_bytes)


class _ThriftReader:
    """A reader for Thrift's compact protocol."""

    def __init__(self, data: bytes, offset: int) -> None:
        self._data, self._offset = data, offset

    def read(self, type_id: int) -> Any:
        """Read an integer, a list, or a struct as a dict by field id. Skip any other type."""
        if type_id in (_I16, _I32, _I64):
            zigzag = self._read_varint()
            return (zigzag >> 1) ^ -(zigzag & 1)
        if type_id in (_LIST, _SET):
            count, item_type = divmod(self._read_byte(), 16)
            count = self._read_varint() if count == 15 else count
            return [self.read(item_type) for _ in range(count)]
        if type_id == _STRUCT:
            fields, field_id = {}, 0
            while header := self._read_byte():
                delta, item_type = divmod(header, 16)
                field_id = field_id + delta if delta else self.read(_I16)
                is_boolean = item_type <= _FALSE
                fields[field_id] = item_type == _TRUE if is_boolean else self.read(item_type)
            return fields
        self._data[self._offset]  # raises IndexError, which ends a list that overruns the data
        size = self._read_varint() if type_id == _BINARY else {_DOUBLE: 8}.get(type_id, 1)
        self._offset += size
        return None

    def _read_byte(self) -> int:
        self._offset += 1
        return self._data[self._offset - 1]

    def _read_varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            value |= ((byte := self._read_byte()) & 127) << shift
            if byte < 128:
                break
        return value


class _FlatBufferTable:
    """The FlatBuffers table that the relative offset stored at `pointer` refers to."""

    def __init__(self, data: bytes, pointer: int) -> None:
        self._data = data
        self._start = pointer + self._unpack("<I", pointer)
        self._vtable = self._start - self._unpack("<i", self._start)

    def locate_field(self, field_id: int) -> int:
        """Return the field's absolute offset, or 0 if it is absent."""
        slot = 4 + 2 * field_id
        offset = slot < self._unpack("<H", self._vtable) and self._unpack("<H", self._vtable + slot)
        return offset and self._start + offset

    def read_integer(self, field_id: int) -> int:
        return self.locate_field(field_id) and self._unpack("<Q", self.locate_field(field_id))

    def read_table(self, field_id: int) -> _FlatBufferTable:
        return _FlatBufferTable(self._data, self.locate_field(field_id))

    def read_structs(self, field_id: int, layout: str) -> list[tuple[int, ...]]:
        if not (pointer := self.locate_field(field_id)):
            return []
        start = pointer + self._unpack("<I", pointer) + 4
        end = start + self._unpack("<I", start - 4) * struct.calcsize(layout)
        return list(struct.iter_unpack(layout, self._data[start:end]))

    def _unpack(self, layout: str, offset: int) -> int:
        return int(struct.unpack_from(layout, self._data, offset)[0])
