"""Rows of text: decoding, line reading, JSON parsing, and detection of the title and header."""

import codecs
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pydantic_core

from tmdiag.base.arrays import Indices
from tmdiag.base.errors import InputError
from tmdiag.base.limits import UNLIMITED, Limits
from tmdiag.io.options import TableOptions
from tmdiag.io.parsing import MISSING_TOKENS, is_number_like
from tmdiag.io.table import (
    INDEX_COLUMN_NAME,
    Cells,
    NumericCells,
    RawTable,
    TableFormat,
    TextCells,
    check_table_size,
    make_column_name,
)

NumberedRow = tuple[int, Sequence[str]]  # a line number and that line's cells

_MAX_HEAD_ROWS, _MAX_HEAD_CELLS, _MIN_ROWS_FOR_SECOND_HEADER = 300, 100_000, 20
_TOTALS_LABELS = {"total", "totals", "sum", "grand total"}
_REMEDY = "if it is a table, save it as UTF-8, or set `encoding` (such as cp1252 or utf-16)"


def as_utf8(data: bytes, encoding: str | None) -> bytes:
    """Transcode `data` to UTF-8 with LF or CRLF line endings. Reject binary content."""
    try:
        codec = codecs.lookup(encoding or "utf-8").name
        if codec != "utf-8" or not data.isascii():  # avoid copying a large ASCII file
            text = data.decode(codec)
            data = data if codec == "utf-8" else text.encode()
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError("", f"is not {encoding or 'UTF-8'} text; {_REMEDY}", line=line) from None
    except LookupError, ValueError:
        raise InputError("", f"`encoding` is {encoding!r}, which is not a text encoding") from None
    if b"\0" in data:
        raise InputError("", f"is not text; {_REMEDY}")
    if b"\r" in data and data.count(b"\r") > data.count(b"\r\n"):
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data


def parse_json(body: bytes, limits: Limits = UNLIMITED, *, line: int | None = None) -> Any:
    """Parse JSON within `limits`. NaN is accepted, so that validation can report its location."""
    limits.check_json(body)
    try:
        return pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=True)
    except ValueError as error:
        subject = "the content is" if line is None else "is"
        raise InputError("", f"{subject} not JSON: {error}", line=line) from None


class LineReader(Iterator[str]):
    """Reads UTF-8 text by line or by chunk of lines, and tracks the line number."""

    def __init__(self, utf8: bytes, options: TableOptions) -> None:
        self._utf8, self._file, self._skip_lines = utf8, io.BytesIO(utf8), options.skip_lines
        self._file.seek(len(codecs.BOM_UTF8) * utf8.startswith(codecs.BOM_UTF8))
        self.line_number = 0  # of the last line read, from 1

    def __next__(self) -> str:
        """Return skipped lines and Markdown code fences as blank lines, to keep the numbering."""
        line = next(self._file)
        self.line_number += 1
        if self.line_number <= self._skip_lines or line.startswith(b"```"):
            return "\n"
        return line.replace(b"\r\n", b"\n").decode()

    def iter_content(self, *comment_prefixes: str) -> Iterator[tuple[int, str]]:
        """Yield the number and stripped text of each line that is not blank or a comment."""
        for line in map(str.strip, self):
            if line and not line.startswith(comment_prefixes):
                yield self.line_number, line

    @property
    def offset(self) -> int:
        return self._file.tell()

    def peek(self, size: int) -> bytes:
        """Return the next `size` bytes and the rest of their last line, without advancing."""
        line_end = self._utf8.find(b"\n", self.offset + size)
        return self._utf8[self.offset : None if line_end < 0 else line_end + 1]

    def skip(self, n_bytes: int, n_lines: int) -> None:
        self._file.seek(n_bytes, io.SEEK_CUR)
        self.line_number += n_lines


@dataclass(frozen=True)
class TableHead:
    """The layout detected in a file's first rows, and the data rows among them."""

    width: int
    header: Sequence[str] | None
    rows: list[NumberedRow]
    notes: list[str]

    def build_table(
        self, table_format: TableFormat, cells: list[Cells], lines: Indices, skipped: list[int]
    ) -> RawTable:
        """Name the columns `cells` by the header. `skipped` are the line numbers of non-rows."""
        names = [" ".join(name.split()) for name in self.header or [""] * self.width]
        notes = list(self.notes)
        if skipped:
            note = f"Skipped {len(skipped)} comments or repeated headers, from line {skipped[0]}."
            notes.append(note)
        columns = [
            replace(column, name=name or make_column_name(index), lines=lines)
            for index, (name, column) in enumerate(zip(names, cells, strict=True))
        ]
        _reject_totals_row(columns[0])
        # A trailing separator on each line makes a column with no name and no values.
        while len(columns) > 1 and not names[len(columns) - 1] and _is_blank(columns[-1]):
            columns.pop()
            notes += [] if self.header else ["Skipped an empty column at the end."]
        if self.header and not names[0]:
            columns[0] = replace(columns[0], name=INDEX_COLUMN_NAME)
        return RawTable(table_format, columns, self.header is not None, notes=notes)


def take_head_rows(rows: Iterable[NumberedRow], limits: Limits) -> list[NumberedRow]:
    """Consume enough of `rows` for `detect_head`."""
    head, n_cells = [], 0
    for row in rows:
        check_table_size(limits, 1, len(row[1]))
        head.append(row)
        n_cells += len(row[1])
        if len(head) == _MAX_HEAD_ROWS or (n_cells > _MAX_HEAD_CELLS and len(head) >= 10):
            break
    if not head:
        raise InputError("", "the file is empty")
    return head


def detect_head(rows: list[NumberedRow], has_header: bool | None, *, is_spaced: bool) -> TableHead:
    """Split a file's first `rows` into title, header and data. `is_spaced`: space-separated."""
    # Later rows weigh more, so that a long preamble doesn't outvote a short table.
    weights = Counter[int]()
    for index, (_, cells) in enumerate(rows):
        weights[len(cells)] += (len(rows) + index) * min(len(cells), 3)
    width = weights.most_common(1)[0][0]
    used_width = max(_measure_used_width(cells) for _, cells in rows if len(cells) == width)

    rows = [_strip_comment_prefix(row, width) for row in rows[:-1]] + rows[-1:]
    # The table starts at a row of its own width: any other row above it is a title or a header.
    for start in (index for index, (_, cells) in enumerate(rows) if len(cells) == width):
        if start + 2 >= len(rows) or not _is_padded_title(rows[start:], used_width):
            break
    title, rows = rows[:start], rows[start:]

    header: Sequence[str] | None = None
    if has_header is not False:
        is_header = _is_header(rows)
        if not is_header and title and (header := _align_header(title[-1], rows, used_width)):
            title = title[:-1]
        elif is_header or has_header:
            header, rows = rows[0][1], rows[1:]
    if header is None and not is_spaced:
        _reject_short_rows(title, width)
    if header is not None and has_header is None and len(rows) >= _MIN_ROWS_FOR_SECOND_HEADER:
        name_votes, value_votes = _count_header_votes(rows)
        if name_votes >= 3 and not value_votes:
            problem = "looks like a second row of names or units; remove it, or set `skipLines`"
            raise InputError("", f"{problem}, or `header` if it is data", 0, line=rows[0][0])
    notes = [f"Skipped a title above the table, up to line {title[-1][0]}."] if title else []
    return TableHead(width, header, rows, notes)


def _is_blank(cells: Cells) -> bool:
    if isinstance(cells, NumericCells) and not np.isnan(cells.numbers).all():
        return False
    return bool((cells.as_text().texts == "").all())


def _reject_totals_row(first_column: Cells) -> None:
    last_entry = int(first_column.codes[-1])
    is_unique = isinstance(first_column, TextCells) and first_column.counts[last_entry] == 1
    text = first_column.as_text().texts[last_entry] if is_unique else ""
    if text.casefold().rstrip(":") in _TOTALS_LABELS:
        problem = "starts a row of totals, which is not a sample; remove it"
        raise first_column.build_row_error(len(first_column.codes) - 1, problem)


def _measure_used_width(cells: Sequence[str]) -> int:
    """Return the number of cells up to the last non-blank one."""
    return next(width for width in range(len(cells), 0, -1) if cells[width - 1].strip())


def _count_non_blank(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _strip_comment_prefix(row: NumberedRow, width: int) -> NumberedRow:
    """Remove the "# " that `numpy.savetxt` writes before a header of `width` cells."""
    line, (first, *rest) = row
    if first == "#" and len(rest) == width:
        return line, rest
    return (line, [first[2:], *rest]) if first.startswith("# ") and len(rest) == width - 1 else row


def _is_padded_title(rows: list[NumberedRow], used_width: int) -> bool:
    """Return whether `rows[0]` is a title padded with blank cells, above a header or numbers."""
    texts = [cell for cell in rows[0][1] if cell.strip()]
    if len(texts) > max(1, used_width / 2) or is_number_like(texts[0]):
        return False
    wider = (k for k in range(1, len(rows)) if _count_non_blank(rows[k][1]) > len(texts))
    if (start := next(wider, None)) is None:
        return False
    if _measure_used_width(rows[0][1]) == len(texts) and is_number_like(rows[start][1][0].strip()):
        return True
    return _is_header(rows[start:]) or _is_padded_title(rows[start:], used_width)


def _is_header(rows: list[NumberedRow]) -> bool:
    name_votes, value_votes = _count_header_votes(rows)
    return name_votes > value_votes or name_votes == value_votes == 0


def _count_header_votes(rows: list[NumberedRow]) -> tuple[int, int]:
    """Count the cells of `rows[0]` that resemble names, and those that resemble values."""
    first_row = rows[0][1]
    body = [cells for _, cells in rows[1:] if len(cells) == len(first_row)]
    if 4 * body.count(first_row) < len(body):  # a header may be repeated, but rarely
        body = [cells for cells in body if cells != first_row]
    name_votes, value_votes, numbers = 0, 0, []
    for index, cell in enumerate(map(str.strip, first_row)):
        if is_number_like(cell):
            numbers.append(cell)
        elif cell.lower() not in MISSING_TOKENS:
            texts = (cells[index].strip() for cells in body)
            column = [text for text in texts if text.lower() not in MISSING_TOKENS]
            half = len(column) / 2
            if cell.casefold() in map(str.casefold, column):
                value_votes += 1
            elif len(set(column)) <= half or sum(map(is_number_like, column)) > half:
                name_votes += 1
    # pandas names columns 0, 1, 2. So short a run could be data, but not above fractions or text.
    body_cells = (cell.strip().removeprefix("-") for cells in body for cell in cells)
    is_index_range = numbers == list(map(str, range(len(first_row))))
    is_pandas_header = is_index_range and not all(map(str.isdecimal, body_cells))
    if _is_consecutive(numbers) and (name_votes or len(numbers) >= 4 or is_pandas_header):
        return name_votes + 1, value_votes
    return name_votes, value_votes + len(numbers)


def _is_consecutive(numbers: list[str]) -> bool:
    """Return whether the texts are consecutive integers, such as 2019, 2020, 2021."""
    if not all(number.isdecimal() and len(number) < 9 for number in numbers):
        return False
    return len(numbers) > 1 and all(int(b) - int(a) == 1 for a, b in pairwise(numbers))


def _align_header(row: NumberedRow, body: list[NumberedRow], used_width: int) -> list[str] | None:
    """Return `row` padded or cut to the width of `body`, if that makes it a header."""
    line, cells = row
    width = len(body[0][1])
    if _measure_used_width(cells) == used_width:  # only one of them has trailing separators
        header = [*cells, *[""] * width][:width]
    elif len(cells) == width - 1 > 1 and len({cells[0] for _, cells in body}) == len(body):
        header = ["", *cells]  # R writes no name above the row names
    else:
        return None
    return header if _is_header([(line, header), *body]) else None


def _reject_short_rows(title: list[NumberedRow], width: int) -> None:
    """Reject a line of several cells above a headerless table: it is a malformed row."""
    for line, cells in title:
        is_title = _count_non_blank(cells) <= max(1, width // 3) and not is_number_like(cells[0])
        if len(cells) != width and not is_title and not cells[0].startswith("#"):
            problem = f"has {len(cells)} cells where the table has {width}"
            raise InputError("", f"{problem}; if it is a title, set `skipLines`", line=line)
