"""`RawTable`, the result of every reader: columns of text or numbers with no inferred type.

Columns are dictionary-encoded, so a repeated value is stored and parsed once, as one *entry*.
"""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal, Self
from weakref import WeakValueDictionary

import numpy as np
lazy import polars as pl

from tmdiag.base.arrays import Array, Floats, Indices, Mask
from tmdiag.base.errors import InputError, LimitError
from tmdiag.base.limits import Limits
from tmdiag.io.options import DecimalMark

type _Series = pl.Series  # a dataclass evaluates its annotations, which would import Polars

TableFormat = Literal[
    "delimited", "json", "npz", "frame", "parquet", "feather", "xlsx", "arff", "libsvm"
]
INDEX_COLUMN_NAME = "Unnamed: 0"  # pandas' name for the unnamed row index that it and R write
MAX_COLUMN_NAME_LENGTH = 1000

_MAX_QUOTE_LENGTH, _MAX_LISTED_TEXTS = 60, 12
_SAMPLE_SIZE, _MAX_SAMPLE_ENTRIES, _MAX_COUNTING_RANGE = 2048, 256, 2**16
_IDENTITY_CODES: WeakValueDictionary[int, Indices] = WeakValueDictionary()
# Memory from reading to the report. A column's name is copied several times for each of its bits.
_BYTES_PER_COLUMN, _BYTES_PER_NAME_CHARACTER, _BYTES_PER_CELL = 12_000, 100, 3
_CHUNK_CELLS, _BYTES_PER_CHUNK_CELL = 200_000, 150


@dataclass(frozen=True, eq=False, kw_only=True)
class Cells:
    """One dictionary-encoded column."""

    name: str
    codes: Indices  # (rows,): the index of each row's entry
    lines: Indices | None = None  # (rows,): each row's line number in the file

    @staticmethod
    def from_values(name: str, values: Sequence[Any]) -> Cells:
        """Convert Python values, to numeric cells if they are all numbers. None is missing."""
        read_text = partial(TextCells.from_strings, name, values)
        if set(map(type, values)) <= {int, float, bool, type(None)}:
            with suppress(OverflowError):
                return NumericCells.from_numbers(name, np.array(values, float), read_text)
        return read_text()

    @staticmethod
    def from_array(name: str, values: Array) -> Cells:
        """Convert a 1-D array of any dtype. Datetimes and timedeltas become seconds."""
        kind = values.dtype.kind

        def read_text() -> TextCells:
            normalized = values + 0.0 if kind == "f" else values  # -0.0 becomes 0.0
            return TextCells.from_strings(name, normalized.astype(str).tolist())

        if kind in "biuf":
            return NumericCells.from_numbers(name, values, read_text)
        if kind in "mM":
            durations = values - np.datetime64(0, "s") if kind == "M" else values
            cells = NumericCells.from_numbers(name, durations / np.timedelta64(1, "s"), read_text)
            return replace(cells, is_date=kind == "M")
        return Cells.from_values(name, values.tolist()) if kind == "O" else read_text()

    def as_text(self) -> TextCells:
        """Return the cells as the source spells them, where 007 differs from 7."""
        raise NotImplementedError

    @cached_property
    def counts(self) -> Indices:
        """The row count of each entry."""
        if self.has_identity_codes:
            return np.broadcast_to(1, self.codes.shape)
        return np.bincount(self.codes)

    @property
    def has_identity_codes(self) -> bool:
        return self.codes is _IDENTITY_CODES.get(len(self.codes))

    def expand_to_rows(self, by_entry: Array, rows: slice = slice(None)) -> Array:
        """Map an array indexed by entry to one indexed by `rows`."""
        return by_entry[rows] if self.has_identity_codes else by_entry.take(self.codes[rows], 0)

    def build_error(self, is_invalid_entry: Mask, problem: str) -> InputError:
        """Return an error that quotes and locates the first row whose entry is invalid."""
        return self.build_row_error(int(np.argmax(is_invalid_entry[self.codes])), problem)

    def build_row_error(self, row: int, problem: str) -> InputError:
        """Return an error whose message is the quoted cell of `row`, followed by `problem`."""
        cells = self.as_text()
        text = cells.texts[int(cells.codes[row])]
        line = None if self.lines is None else int(self.lines[row])
        subject = quote_text(text) if text else "an empty cell"
        return InputError("", f"{subject} {problem}", row, self.name, line)


@dataclass(frozen=True, eq=False, kw_only=True)
class TextCells(Cells):
    texts: _Series  # the entries, stripped of whitespace, in order of first occurrence
    is_categorical: bool = False  # declared by the source

    @staticmethod
    def from_series(name: str, texts: pl.Series) -> TextCells:
        """Dictionary-encode a string series, unless nearly all of its first values are distinct."""
        texts = texts.fill_null("")
        entries = texts.head(_SAMPLE_SIZE).unique(maintain_order=True)
        if len(texts) < 2 or len(entries) > 0.97 * _SAMPLE_SIZE:
            codes = _get_identity_codes(len(texts))
            return TextCells(name=name, codes=codes, texts=texts.str.strip_chars())
        if (encoded := texts.cast(pl.Enum(entries), strict=False)).has_nulls():
            new_entries = texts.filter(encoded.is_null()).unique(maintain_order=True)
            entries = pl.concat([entries, new_entries])
            encoded = texts.cast(pl.Enum(entries))
        codes = encoded.to_physical().to_numpy().copy()  # Polars is slow to release memory
        return TextCells(name=name, codes=codes, texts=entries.str.strip_chars())

    @staticmethod
    def from_strings(name: str, values: Sequence[Any]) -> TextCells:
        texts = ["" if value is None else str(value) for value in values]
        return TextCells.from_series(name, pl.Series(texts, dtype=pl.String))

    @staticmethod
    def concatenate(chunks: Sequence[TextCells]) -> TextCells:
        """Join consecutive chunks of one column, merging their dictionaries."""
        if len(chunks) == 1:
            return chunks[0]
        entries = pl.concat([chunk.texts for chunk in chunks], rechunk=True)
        merged = TextCells.from_series(chunks[0].name, entries)
        ends = np.cumsum([len(chunk.texts) for chunk in chunks])
        if ends[-1] == sum(len(chunk.codes) for chunk in chunks):
            return merged
        codes = map(Cells.expand_to_rows, chunks, np.split(merged.codes, ends[:-1]), strict=True)
        return replace(merged, codes=np.concatenate(list(codes)))

    def as_text(self) -> TextCells:
        return self


@dataclass(frozen=True, eq=False, kw_only=True)
class NumericCells(Cells):
    numbers: Floats  # the entries; NaN is missing
    read_text: Callable[[], TextCells]  # rereads the source, which few columns need
    is_date: bool = False  # the numbers are Unix timestamps
    decimal_mark: DecimalMark = "."  # with which a text file's numbers were parsed
    marked_texts: Sequence[str] = ()  # a sample of the cells that contain a point or a comma

    @classmethod
    def from_numbers(cls, name: str, values: Array, read_text: Callable[[], TextCells]) -> Self:
        numbers, codes = _factorize(values)
        return cls(name=name, codes=codes, numbers=numbers, read_text=read_text)

    def as_text(self) -> TextCells:
        return replace(self.read_text(), name=self.name, lines=self.lines)


@dataclass(frozen=True, eq=False)
class RawTable:
    """Uniquely named columns with at least one row, and what their source declares about them."""

    format: TableFormat
    columns: list[Cells]
    has_header: bool = True
    separator: str | None = None
    notes: list[str] = field(default_factory=list)
    auxiliary_names: tuple[str, ...] = ()  # columns that the source names after their role
    label_names: tuple[str, ...] = ()  # the last columns, if the source declares them as labels
    is_sparse: bool = False  # the file omits all-zero columns

    def __post_init__(self) -> None:
        if not self.columns or not self.n_rows:
            raise InputError("", "the table has no rows of data")
        check_column_name(max(self.names, key=len))
        name, count = Counter(self.names).most_common(1)[0]
        if count > 1:
            problem = f"{count} columns are named {quote_text(name)}; rename all but one"
            raise InputError("", problem)

    @property
    def n_rows(self) -> int:
        return len(self.columns[0].codes)

    @property
    def has_inferred_layout(self) -> bool:
        """Whether the format declares neither a header nor a decimal mark."""
        return self.format in ("delimited", "xlsx")

    @cached_property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def find_column(self, name: str) -> int | None:
        """Return the index of the exact match, or of the only one ignoring case and punctuation."""
        if name in self._index_by_name:
            return self._index_by_name[name]
        matches = self._indices_by_normalized_name.get(_normalize_name(name), [])
        return matches[0] if len(matches) == 1 else None

    def resolve_column(self, name: str) -> int:
        """Return the index of the column with this name or number, or raise `InputError`."""
        if (index := self.find_column(name)) is not None:
            return index
        width = len(self.columns)
        if re.fullmatch(r"-?\d{1,9}", name.strip()) and -width <= int(name) < width:
            return int(name) % width
        if not self.has_header:
            hint = f"no header was found, so the columns are numbered from 0 to {width - 1}"
        elif matches := difflib.get_close_matches(name[:_MAX_QUOTE_LENGTH], self.names, 1):
            hint = f"did you mean {quote_text(matches[0])}?"
        else:
            hint = f"the columns are {format_quoted_list(self.names)}"
        raise InputError("", f"no column is named {quote_text(name)}; {hint}")

    def resolve_columns(self, name_lists: Iterable[str]) -> list[int]:
        """Resolve comma-separated lists to distinct indices. An exact name may contain a comma."""
        groups = ([text] if text in self._index_by_name else text.split(",") for text in name_lists)
        names = (name for group in groups for name in group if name.strip())
        return list(dict.fromkeys(map(self.resolve_column, names)))

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def _indices_by_normalized_name(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, name in enumerate(self.names):
            indices[_normalize_name(name) or name].append(index)
        return indices


def check_table_size(
    limits: Limits, n_rows: int, n_columns: int, *, name_length: int = 0, buffer_bytes: float = 0
) -> None:
    """Raise `LimitError` if a table of this shape would exceed `limits`. Call before allocating.

    `name_length` is the total length of the column names, and `buffer_bytes` the reader's memory.
    """
    limits.check("rows", n_rows, "")
    limits.check("columns", n_columns, "")
    limits.check("bits", n_columns - 1, "")
    check_total_name_length(name_length)
    limits.check("cells", n_rows * (n_columns - 1), "")
    n_cells = n_rows * n_columns
    name_bytes = n_columns * _BYTES_PER_COLUMN + name_length * _BYTES_PER_NAME_CHARACTER
    chunk_bytes = min(n_cells, _CHUNK_CELLS) * _BYTES_PER_CHUNK_CELL
    limits.check("memory", name_bytes + n_cells * _BYTES_PER_CELL + chunk_bytes + buffer_bytes, "")


def check_total_name_length(length: int, max_length: int = 2_000_000) -> None:
    if length > max_length:
        raise LimitError("", f"the names have over {max_length:,} characters in all; shorten them")


def check_column_name(name: str) -> str:
    if len(name) > MAX_COLUMN_NAME_LENGTH:
        problem = f"has over {MAX_COLUMN_NAME_LENGTH:,} characters"
        raise LimitError("", f"the column name {quote_text(name)} {problem}")
    return name


def make_column_name(index: int) -> str:
    return f"x{index}"


def _normalize_name(name: str) -> str:
    # A leading minus sign stays before a digit, so that column -1 differs from one named 1.
    return re.sub(r"(?!^-\d)[\W_]", "", name.strip().casefold())


def quote_text(text: str) -> str:
    """Return the `repr` of `text`, truncated for a message."""
    return repr(text if len(text) <= _MAX_QUOTE_LENGTH else f"{text[:_MAX_QUOTE_LENGTH]}...")


def format_quoted_list(texts: Sequence[str]) -> str:
    suffix = f" and {excess:,} more" if (excess := len(texts) - _MAX_LISTED_TEXTS) > 0 else ""
    return ", ".join(map(quote_text, texts[:_MAX_LISTED_TEXTS])) + suffix


def as_float64(values: Array) -> Floats:
    """Widen to float64 by the shortest decimal that round-trips: 0.1, not 0.10000000149."""
    doubles = np.asarray(values, float)
    if values.dtype.kind != "f" or values.itemsize >= 8:
        return doubles
    min_digits, result = np.finfo(values.dtype).precision, doubles.copy()
    with np.errstate(all="ignore"):
        exponent = np.floor(np.log10(np.abs(doubles)))
        for digits in range(min_digits + 3, min_digits - 1, -1):
            shift = digits - 1 - exponent  # only non-negative powers of ten are exact
            multiplier, divisor = 10 ** np.maximum(shift, 0), 10 ** np.maximum(-shift, 0)
            rounded = np.rint(doubles * multiplier / divisor) * divisor / multiplier
            np.copyto(result, rounded, where=rounded.astype(values.dtype) == values)
    return result


def _factorize(values: Array) -> tuple[Floats, Indices]:
    """Return the entries and codes of numbers. High-cardinality columns get identity codes."""
    is_long = len(values) > _SAMPLE_SIZE
    if is_long and values.dtype.kind in "biu" and values.itemsize <= 2:
        low = int(values.min())
        return _factorize_offsets(np.subtract(values, low, dtype=np.intp), low, 1)
    values = as_float64(values)
    # Fixed-point values, such as counts and sensor readings, need no sort.
    for scale in (1, 10, 100, 1000) if is_long else ():
        if _quantize(values[:_SAMPLE_SIZE], scale) and (quantized := _quantize(values, scale)):
            steps, low, high = quantized
            offsets = (np.fmin(steps, high + 1, out=steps) - low).astype(np.intp)  # NaN is high + 1
            entries, codes = _factorize_offsets(offsets, low, scale)
            return np.where(entries > high / scale, np.nan, entries), codes
    if len(values) < 2 or (is_long and len(np.unique(values[:_SAMPLE_SIZE])) > _MAX_SAMPLE_ENTRIES):
        return np.ascontiguousarray(values), _get_identity_codes(len(values))
    entries = np.unique(values)
    return entries, np.searchsorted(entries, values).astype(np.min_scalar_type(len(entries)))


def _quantize(values: Floats, scale: int) -> tuple[Floats, int, int] | None:
    """Return `values * scale` with its minimum and maximum, if it is integral in a small range."""
    with np.errstate(all="ignore"):
        steps = np.rint(values * scale)
        low, high = np.fmin.reduce(steps), np.fmax.reduce(steps)
        if not (high - low < _MAX_COUNTING_RANGE and abs(low) < 2**40):
            return None
    is_exact = (steps / scale == values) | np.isnan(values)
    return (steps, int(low), int(high)) if is_exact.all() else None


def _factorize_offsets(offsets: Indices, low: int, scale: int) -> tuple[Floats, Indices]:
    """Return the entries and codes of `(offsets + low) / scale`, by counting sort."""
    distinct_offsets = np.flatnonzero(np.bincount(offsets))
    codes = np.zeros(distinct_offsets[-1] + 1, np.min_scalar_type(len(distinct_offsets)))
    codes[distinct_offsets] = np.arange(len(distinct_offsets))
    return (distinct_offsets + low) / scale, codes.take(offsets)


def _get_identity_codes(n_rows: int) -> Indices:
    """Return the `arange(n_rows)` that all columns with one entry per row share."""
    if (codes := _IDENTITY_CODES.get(n_rows)) is None:
        codes = _IDENTITY_CODES[n_rows] = np.arange(n_rows, dtype=np.uint32)
    return codes
