"""CSV, TSV and space-separated text, read in chunks of lines to bound memory.

Polars parses a chunk in which each line is one complete row. It pads short rows silently and has no
line numbers, so any other chunk goes through `csv`, which can locate an error.
"""

import csv
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
lazy import clevercsv
lazy import polars as pl

from tmdiag.base.arrays import Array, Indices
from tmdiag.base.errors import InputError
from tmdiag.base.limits import Limits
from tmdiag.io.options import DecimalMark, TableOptions
from tmdiag.io.parsing import infer_majority_mark, parse_number_series, sample_marked_texts
from tmdiag.io.table import Cells, NumericCells, RawTable, TextCells, check_table_size
from tmdiag.io.text import LineReader, NumberedRow, TableHead, detect_head, take_head_rows

type _DataFrame = pl.DataFrame  # a class evaluates its annotations, which would import Polars
type _Schema = dict[str, type[pl.DataType]]

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "pipes", " ": "spaces"}
_CHUNK_CELLS, _MIN_CHUNK_ROWS = 200_000, 1000
_MAX_TYPED_PARSE_FAILURES, _MAX_REREADS = 3, 8
_FLOAT_LIKE = re.compile(r"[\W\de]*(?:nan|inf|infinity)?\s*", re.IGNORECASE)
_SNIFFED_LINES, _SNIFFED_CHARACTERS = 100, 20_000
_SNIFFER_LOCK = threading.Lock()  # CleverCSV changes a global field limit while it runs
_BYTES_PER_FILE_BYTE = 4


class CsvDialect(NamedTuple):
    separator: str
    quote: str = '"'


class CsvChunk(NamedTuple):
    frame: _DataFrame  # strings, or numbers where those were expected; empty cells may be null
    lines: Indices
    has_ambiguous_marks: bool  # a cell parsed as an integer could be a fraction, such as 1,000


def read_delimited(data: bytes, options: TableOptions, limits: Limits) -> RawTable:
    dialect = _detect_dialect(LineReader(data, options), options)
    open_reader = partial(CsvBodyReader, data, dialect, options, limits)
    reader = open_reader()
    head, name_length = reader.head, sum(map(len, reader.head.header or ()))
    mark = options.decimal or _estimate_decimal_mark(head)
    max_rows = 1 + min(count_byte(data, b"\n"), len(data) // head.width)
    builders = [_ColumnBuilder(max_rows, _can_be_numeric(head, k)) for k in range(head.width)]
    lines, n_bytes = [], _BYTES_PER_FILE_BYTE * len(data)
    for chunk in reader:
        shape = reader.n_rows, head.width
        check_table_size(limits, *shape, name_length=name_length, buffer_bytes=n_bytes)
        lines.append(chunk.lines)
        for builder, cells in zip(builders, chunk.frame, strict=True):
            builder.extend(cells, chunk, mark)
        dtypes = enumerate(builder.dtype for builder in builders)
        reader.expected_dtypes = {index: dtype for index, dtype in dtypes if dtype and mark == "."}
    if not lines:  # `curl -d` joins all lines into one
        raise InputError("", "has a header but no rows of data; with curl, use --data-binary")
    text_columns: dict[int, TextCells] = {}

    def read_column_text(index: int) -> TextCells:
        """Read a column again, and cache it with its neighbours to bound the number of passes."""
        if index not in text_columns:
            size = -(-head.width // _MAX_REREADS)
            group = [k for k in range(head.width) if k // size == index // size]
            frames = (chunk.frame for chunk in open_reader())
            chunks = [[TextCells.from_series("", frame[str(k)]) for k in group] for frame in frames]
            by_column = map(TextCells.concatenate, zip(*chunks, strict=True))
            text_columns.update(zip(group, by_column, strict=True))
        return text_columns[index]

    columns = [builders.pop(0).build(partial(read_column_text, k), mark) for k in range(head.width)]
    table = head.build_table("delimited", columns, np.concatenate(lines), reader.skipped_lines)
    return replace(table, separator=dialect.separator)


class CsvBodyReader:
    """Detects a table's head, then iterates over chunks of its data rows."""

    def __init__(
        self, data: bytes, dialect: CsvDialect, options: TableOptions, limits: Limits
    ) -> None:
        self._lines, self._dialect = LineReader(data, options), dialect
        rows = take_head_rows(self._iter_rows(), limits)
        self.head = detect_head(rows, options.header, is_spaced=dialect.separator == " ")
        self._schema: _Schema = dict.fromkeys(map(str, range(self.head.width)), pl.String)
        self._typed_parse_failures = self.n_rows = 0
        self.expected_dtypes: dict[int, type[pl.DataType]] = {}  # columns to parse as numbers
        self.skipped_lines: list[int] = []  # comments, and headers repeated in an appended log

    def __iter__(self) -> Iterator[CsvChunk]:
        lines, width = self._lines, self.head.width
        row_bytes = lines.offset / max(1, len(self.head.rows))
        size = int(row_bytes * max(_CHUNK_CELLS / width, _MIN_CHUNK_ROWS))
        size = min(size, 20 * max(_CHUNK_CELLS, width * _MIN_CHUNK_ROWS))
        chunk = self._collect_rows(self.head.rows)
        while True:
            if len(chunk.lines):
                self.n_rows += len(chunk.lines)
                yield chunk
            if not (text := lines.peek(size)):
                return
            end = lines.offset + len(text)
            chunk = self._parse_with_polars(text) or self._collect_rows(self._iter_rows(end))

    def _iter_rows(self, end_offset: float = np.inf) -> Iterator[NumberedRow]:
        """Yield the non-blank rows that start before `end_offset`, using the `csv` module."""
        lines, (separator, quote) = self._lines, self._dialect
        texts: Iterable[str] = lines
        if separator == " ":
            texts = (line.replace("\t", " ").strip() + "\n" for line in lines)
        rows = csv.reader(
            texts, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True
        )
        line = lines.line_number + 1
        try:
            while lines.offset < end_offset and (cells := next(rows, None)) is not None:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = lines.line_number + 1
        except csv.Error as error:
            problem = f"a quote is misplaced or never closed, or a cell is too long ({error})"
            raise InputError("", problem, line=line) from None

    def _collect_rows(self, rows: Iterable[NumberedRow]) -> CsvChunk:
        """Build a chunk from `rows`, skipping comments and headers and checking each width."""
        width, data_rows = self.head.width, []
        lines: list[int] = []
        for line, cells in rows:
            if cells == self.head.header or (cells[0].startswith("#") and len(cells) != width):
                self.skipped_lines.append(line)
                continue
            if len(cells) < width or any(map(str.strip, cells[width:])):
                problem = f"has {len(cells)} cells where the table has {width}"
                problem += f", split at {_SEPARATORS[self._dialect.separator]}"
                raise InputError("", problem, self.n_rows + len(lines), line=line)
            data_rows.append(cells[:width])
            lines.append(line)
        by_column = dict(zip(self._schema, zip(*data_rows, strict=True), strict=False))
        frame = pl.DataFrame(by_column or None, self._schema)
        is_ambiguous = self._has_ambiguous_marks("".join(map("".join, data_rows)).encode(), True)
        return CsvChunk(frame, np.array(lines, np.uint32), is_ambiguous)

    def _has_ambiguous_marks(self, text: bytes, is_quoted: bool) -> bool:
        separator = self._dialect.separator
        can_have_comma_in_cell = is_quoted or separator != ","
        return (can_have_comma_in_cell and b"," in text) or (separator == ";" and b"." in text)

    def _parse_with_polars(self, text: bytes) -> CsvChunk | None:
        """Parse and consume `text`, or return None unless each line is one complete data row."""
        separator, quote = map(str.encode, self._dialect)
        is_quoted = quote in text
        if is_quoted and (separator == b" " or b" " + quote in text or count_byte(text, quote) % 2):
            return None
        normalized = _normalize_spaces(text) if separator == b" " else text
        body = normalized.rstrip(b"\r\n")
        is_ambiguous, frame = self._has_ambiguous_marks(body, is_quoted), None
        if self._can_parse_typed() and not is_ambiguous:
            dtypes = {str(index): dtype for index, dtype in self.expected_dtypes.items()}
            frame = self._read_frame(body, is_quoted, self._schema | dtypes)
            self._typed_parse_failures += frame is None
        if frame is None and (frame := self._read_frame(body, is_quoted, self._schema)) is None:
            return None
        n_lines = count_byte(body, b"\n") + 1
        if frame.height != n_lines or not self._has_only_data_rows(frame, body, is_quoted):
            return None
        lines = np.arange(1, n_lines + 1, dtype=np.uint32) + self._lines.line_number
        self._lines.skip(len(text), n_lines - 1 + normalized.count(b"\n", len(body)))
        return CsvChunk(frame, lines, is_ambiguous)

    def _can_parse_typed(self) -> bool:
        """Return whether to use `expected_dtypes`. A repeated header must fail to parse as them."""
        header = self.head.header
        is_text = (not header or not _FLOAT_LIKE.fullmatch(header[k]) for k in self.expected_dtypes)
        return self._typed_parse_failures < _MAX_TYPED_PARSE_FAILURES and any(is_text)

    def _read_frame(self, body: bytes, is_quoted: bool, schema: _Schema) -> pl.DataFrame | None:
        separator, quote = self._dialect.separator, self._dialect.quote if is_quoted else None
        with suppress(pl.exceptions.PolarsError):
            return pl.read_csv(
                body, has_header=False, schema=schema, separator=separator, quote_char=quote
            )
        return None

    def _has_only_data_rows(self, frame: pl.DataFrame, body: bytes, is_quoted: bool) -> bool:
        """Return whether each line of `body` is complete, not blank and not the header."""
        if frame.to_series(-1).has_nulls():  # empty cells, or the padding of short rows
            separator = self._dialect.separator
            counts = pl.col(pl.String).str.count_matches(separator, literal=True).sum()
            n_quoted = sum(column.sum() for column in frame.select(counts)) if is_quoted else 0
            if count_byte(body, separator.encode()) - n_quoted != frame.height * (frame.width - 1):
                return False
        numeric_columns = [column for column in frame if column.dtype != pl.String]
        if not numeric_columns:
            return not (_has_blank_row(frame) or _has_header_row(frame, self.head.header))
        has_full_column = any(not column.has_nulls() for column in numeric_columns)
        return has_full_column or not _has_blank_row(frame.cast(pl.String))


def _has_blank_row(frame: pl.DataFrame) -> bool:
    for index in range(frame.width):
        # Comparing is faster than stripping, and a leading space sorts before "!".
        if not (is_blank := (frame.to_series(index) < "!").fill_null(True)).any():
            return False
        frame = frame.filter(is_blank)
        frame = frame.filter(frame.to_series(index).str.strip_chars().fill_null("") == "")
    return not frame.is_empty()


def _has_header_row(frame: pl.DataFrame, header: Sequence[str] | None) -> bool:
    for index, name in enumerate(header or ()):
        cells = frame.to_series(index).fill_null("")
        if not (is_name := cells.str.ends_with(name) if name else cells == name).any():
            return False
        frame = frame.filter(is_name)
    return header is not None


def count_byte(text: bytes, byte: bytes) -> int:
    """Return `text.count(byte)`, several times faster."""
    chunks = np.array_split(np.frombuffer(text, np.uint8), 1 + len(text) // 2**18)
    return sum(int(np.count_nonzero(chunk == byte[0])) for chunk in chunks)


def _normalize_spaces(text: bytes) -> bytes:
    text = text.replace(b"\t", b" ").replace(b"\r", b"")
    while b"  " in text:
        text = text.replace(b"  ", b" ")
    return text.replace(b" \n", b"\n").replace(b"\n ", b"\n").strip(b" ")


class _ColumnBuilder:
    """Accumulates a column's chunks: as numbers while all cells are numeric, otherwise as text."""

    def __init__(self, max_rows: int, can_be_numeric: bool) -> None:
        # As float64, short integers would take several times their size in the file.
        self._numbers: Array | None = np.empty(max_rows, np.int16) if can_be_numeric else None
        self._n_rows = 0
        self._text_chunks: list[TextCells] | None = []  # None once a chunk's text is discarded
        self._marked_texts: Sequence[str] = ()

    @property
    def dtype(self) -> type[pl.DataType] | None:
        if self._numbers is None:
            return None
        return pl.Float64 if self._numbers.dtype == float else pl.Int16

    def extend(self, cells: pl.Series, chunk: CsvChunk, mark: DecimalMark) -> None:
        if self._numbers is not None:
            is_text = cells.dtype == pl.String
            numbers = parse_number_series(cells, mark) if is_text else cells
            if not (is_text and numbers.has_nulls()):
                self._numbers = _write_or_widen(self._numbers, self._n_rows, numbers.to_numpy())
                self._n_rows += len(cells)
                # Unambiguous integers say nothing about the decimal mark.
                if is_text and (self._numbers.dtype == float or chunk.has_ambiguous_marks):
                    self._marked_texts = self._marked_texts or sample_marked_texts(cells)
                self._text_chunks = None
                return
            self._numbers = None
        if self._text_chunks is not None:
            self._text_chunks.append(TextCells.from_series("", cells))

    def build(self, read_text: Callable[[], TextCells], mark: DecimalMark) -> Cells:
        if self._numbers is None:
            return TextCells.concatenate(self._text_chunks) if self._text_chunks else read_text()
        cells = NumericCells.from_numbers("", self._numbers[: self._n_rows], read_text)
        return replace(cells, decimal_mark=mark, marked_texts=self._marked_texts)


def _write_or_widen(buffer: Array, start: int, values: Array) -> Array:
    """Write `values` at `start` and return `buffer`, or a float64 copy if they need that."""
    target = buffer[start : start + len(values)]
    with np.errstate(invalid="ignore"):
        target[:] = values
    if buffer.dtype in (float, values.dtype) or (target == values).all():
        return buffer
    float_buffer = np.empty(len(buffer))
    float_buffer[:start] = buffer[:start]
    return _write_or_widen(float_buffer, start, values)


def _estimate_decimal_mark(head: TableHead) -> DecimalMark:
    """Return a provisional mark. If `detect_decimal_mark` disagrees, columns are read again."""
    texts = [cell for _, cells in head.rows for cell in cells if "," in cell or "." in cell]
    return (infer_majority_mark(texts) if any("," in text for text in texts) else None) or "."


def _can_be_numeric(head: TableHead, index: int) -> bool:
    """Return False if the column has bit strings, or is empty so far and so may have them."""
    texts = (cells[index].strip() for _, cells in head.rows if len(cells) > index)
    sample = list(islice((text for text in texts if text[:1].isdigit() or len(text) > 3), 10))
    return 2 * sum(len(text) > 1 and not text.strip("01") for text in sample) < len(sample)


def _detect_dialect(lines: Iterable[str], options: TableOptions) -> CsvDialect:
    """Use a `sep=` line, an unambiguous separator or CleverCSV. `options.separator` overrides."""
    sample: list[str] = []
    for line in islice((line for line in lines if line.strip()), _SNIFFED_LINES):
        if match := re.fullmatch(r"sep=([,;\t|])\s*", line):
            return CsvDialect(options.separator or match[1])
        if not line.startswith("#") and sum(map(len, sample)) < _SNIFFED_CHARACTERS:
            sample.append(line.strip(" \n")[: _SNIFFED_CHARACTERS // 2])
    text = "\n".join(sample)
    if not options.separator and len(sample) > 2 and '"' not in text and "'" not in text:
        candidates = [separator for separator in _SEPARATORS if separator in text]
        uniform = _find_uniform_separators(sample, candidates)
        if len(uniform) == 1 and set(candidates) <= {*uniform, " "}:
            return CsvDialect(uniform[0])
    with _SNIFFER_LOCK:
        dialect = clevercsv.Sniffer().sniff(text, options.separator or _SEPARATORS)
    if dialect is None and options.separator is None:
        raise InputError("", "the cell separator can't be detected; set `separator`")
    separator = dialect.delimiter if dialect and dialect.delimiter in _SEPARATORS else ","
    # Spaces may be inside a cell, such as a printed array. Then the header has fewer of them, or
    # there are brackets, and another separator is uniform.
    if separator == " " and len(sample) > 2:
        has_inner_spaces = len(sample[0].split()) != len(sample[1].split()) or "[" in sample[1]
        if has_inner_spaces and (uniform := _find_uniform_separators(sample[:-1], ",;|")):
            separator = uniform[0]
    quote = "'" if dialect and dialect.quotechar == "'" else '"'
    return CsvDialect(options.separator or separator, quote)


def _find_uniform_separators(lines: list[str], candidates: Iterable[str]) -> list[str]:
    """Return the candidates that occur in every line, the same number of times."""
    counts = {separator: {line.count(separator) for line in lines} for separator in candidates}
    return [separator for separator, values in counts.items() if len(values) == 1 and any(values)]
