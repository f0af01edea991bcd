"""Excel xlsx workbooks, read row by row with openpyxl. Row numbers serve as line numbers."""

import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
lazy import openpyxl

from tmdiag.base.errors import InputError
from tmdiag.base.limits import Limits
from tmdiag.io.options import TableOptions
from tmdiag.io.table import Cells, RawTable, check_table_size, format_quoted_list, quote_text
from tmdiag.io.text import detect_head, take_head_rows

_SheetRow = tuple[int, Sequence[Any]]

_BYTES_PER_CELL, _BYTES_PER_XML_BYTE = 70, 8


def read_workbook(data: bytes, xml_bytes: int, options: TableOptions, limits: Limits) -> RawTable:
    """Read one worksheet. `xml_bytes` is the uncompressed size of `data`."""
    check_table_size(limits, 0, 1, buffer_bytes=_BYTES_PER_XML_BYTE * xml_bytes)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles, which are unused
            rows = _read_sheet(data, options, limits)
    except InputError:
        raise
    except Exception as error:  # openpyxl propagates any error of its parsers and converters
        raise InputError("", f"is a damaged workbook: {str(error)[:200]}") from None
    # A table need not start in the first column.
    left = min((next(_iter_non_blank(cells))[0] for _, cells in rows), default=0)
    right = max((len(cells) for _, cells in rows), default=0)
    rows = [(line, (*cells[left:], *[None] * (right - len(cells)))) for line, cells in rows]
    text_rows = ((line, ["" if v is None else str(v) for v in cells]) for line, cells in rows)
    head_rows = take_head_rows(text_rows, limits)
    head = detect_head(head_rows, options.header, is_spaced=False)
    start = len(head_rows) - len(head.rows)
    header = rows[start - 1][1] if head.header else None
    skipped_lines = [line for line, cells in rows[start:] if cells == header]
    if not (body := {line: cells for line, cells in rows[start:] if cells != header}):
        raise InputError("", "has a header but no rows of data")
    columns = [Cells.from_values("", values) for values in zip(*body.values(), strict=True)]
    return head.build_table("xlsx", columns, np.array(list(body)), skipped_lines)


def _read_sheet(data: bytes, options: TableOptions, limits: Limits) -> list[_SheetRow]:
    """Return the rows of `options.sheet`, or by default of the only visible non-empty sheet."""
    file = io.BytesIO(data)
    book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if (name := options.sheet) is None:
        visible = (title for title in sheets if sheets[title].sheet_state == "visible")
        titles = [title for title in visible if next(_iter_rows(sheets[title], 0, limits), None)]
        if len(titles) > 1:
            problem = f"is a workbook with the sheets {format_quoted_list(titles)}"
            raise InputError("", f"{problem}; name one with `sheet`")
        return list(_iter_rows(sheets[titles[0]], options.skip_lines, limits)) if titles else []
    by_key = {str(index): sheet for index, sheet in enumerate(sheets.values())}
    by_key |= {title.casefold(): sheet for title, sheet in sheets.items()}
    if name.casefold() not in by_key:
        hint = f"the sheets are {format_quoted_list(list(sheets))}"
        raise InputError("", f"has no sheet {quote_text(name)}; {hint}")
    return list(_iter_rows(by_key[name.casefold()], options.skip_lines, limits))


def _iter_rows(sheet: Any, skip_lines: int, limits: Limits) -> Iterator[_SheetRow]:
    """Yield the non-blank rows, each up to its last value."""
    sheet.reset_dimensions()  # the declared dimensions are often wrong
    n_rows = width = text_length = 0
    for line, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        limits.check("rows", line - 1, "")
        if line > skip_lines and (values := list(_iter_non_blank(cells))):
            n_rows, width = n_rows + 1, max(width, values[-1][0] + 1)
            # The file stores a repeated string once, but each cell gets a copy here.
            text_length += sum(len(value) for _, value in values if isinstance(value, str))
            buffer_bytes = _BYTES_PER_CELL * n_rows * width + 3 * text_length
            check_table_size(limits, n_rows - 1, width, buffer_bytes=buffer_bytes)
            yield line, cells[: values[-1][0] + 1]


def _iter_non_blank(cells: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    for index, value in enumerate(cells):
        if value is not None and not (isinstance(value, str) and not value.strip()):
            yield index, value
