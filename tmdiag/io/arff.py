"""Weka's ARFF, dense or sparse. SciPy's reader supports neither strings nor sparse rows."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
lazy import polars as pl

from tmdiag.base.errors import InputError
from tmdiag.base.limits import Limits
from tmdiag.io.options import TableOptions
from tmdiag.io.parsing import parse_numbers
from tmdiag.io.table import Cells, NumericCells, RawTable, TextCells, check_table_size, quote_text
from tmdiag.io.text import LineReader

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\S.*)", re.IGNORECASE)
_TOKEN = rf"{_QUOTED}|%.*|[^\s,{{}}%]+"
_NUMERIC_TYPES = ("numeric", "real", "integer")
_CHUNK_CELLS, _BYTES_PER_FILE_BYTE = 1_000_000, 6


class _Attribute(NamedTuple):
    name: str
    type: str  # in lower case; "{" is a nominal attribute
    default: str  # the value in a sparse row that omits it


def is_arff(data: bytes, options: TableOptions) -> bool:
    _, first_line = next(LineReader(data, options).iter_content("%"), (0, ""))
    return re.match(r"@(relation|attribute)\s", first_line, re.IGNORECASE) is not None


def read_arff(data: bytes, options: TableOptions, limits: Limits) -> RawTable:
    rows = LineReader(data, options).iter_content("%")
    attributes = _read_attributes(rows, limits)
    width, buffer_bytes = len(attributes), _BYTES_PER_FILE_BYTE * len(data)
    chunks_by_column: list[list[TextCells]] = [[] for _ in attributes]
    lines: list[int] = []
    while chunk := list(islice(rows, max(100, _CHUNK_CELLS // width))):
        check_table_size(limits, len(lines) + len(chunk), width, buffer_bytes=buffer_bytes)
        for index, texts in enumerate(_split_columns(chunk, attributes, len(lines))):
            chunks_by_column[index].append(TextCells.from_series("", texts))
        lines += [line for line, _ in chunk]
    if not lines:
        raise InputError("", "has no rows of data after `@data`")
    line_numbers, columns = np.array(lines), []
    for chunks, attribute in zip(chunks_by_column, attributes, strict=True):
        cells = replace(TextCells.concatenate(chunks), name=attribute.name, lines=line_numbers)
        columns.append(_apply_type(cells, attribute.type, attribute is attributes[-1]))
    return RawTable("arff", columns)


def _read_attributes(lines: Iterator[tuple[int, str]], limits: Limits) -> list[_Attribute]:
    """Consume `lines` up to and including `@data`."""
    attributes: list[_Attribute] = []
    name_length = 0
    for line, text in lines:
        keyword = text.split()[0].lower()
        if keyword == "@data" and attributes:
            return attributes
        if match := _ATTRIBUTE.fullmatch(text):
            name, kind = match[1], "{" if match[2][0] == "{" else match[2].split()[0].lower()
            if kind not in (*_NUMERIC_TYPES, "{", "string", "date"):
                raise InputError("", f"the type {quote_text(kind)} is not supported", line=line)
            token = re.search(_TOKEN, match[2])
            default = token[0] if kind == "{" and token else "0" if kind in _NUMERIC_TYPES else "?"
            attributes.append(_Attribute(_strip_quotes(pl.Series([name]))[0], kind, default))
            name_length += len(name)
            check_table_size(limits, 0, len(attributes), name_length=name_length)
        elif text.startswith("@") and keyword != "@relation":
            raise InputError("", f"{quote_text(text)} is not `@attribute NAME TYPE`", line=line)
    raise InputError("", "is ARFF without attributes, or without `@data`")


def _split_columns(
    chunk: list[tuple[int, str]], attributes: list[_Attribute], first_row: int
) -> Iterator[pl.Series]:
    """Tokenize dense or sparse data lines, and return one string series per attribute."""
    rows, width = pl.Series([text for _, text in chunk]), len(attributes)
    frame = pl.DataFrame({"token": rows.str.extract_all(_TOKEN)}).with_row_index("row")
    frame = frame.explode("token").filter(~pl.col("token").str.starts_with("%"))
    tokens, row = frame["token"], frame["row"].to_numpy().astype(np.intp)
    counts = np.bincount(row, minlength=len(chunk))
    position = np.arange(len(row)) - (np.cumsum(counts) - counts)[row]
    is_sparse = rows.str.starts_with("{").to_numpy()  # pairs of a column index and a value
    is_value = ~is_sparse[row] | (position % 2 == 1)
    sparse_column = np.roll(tokens.cast(pl.UInt32, strict=False).fill_null(width).to_numpy(), 1)
    column = np.where(is_sparse[row], sparse_column, position)
    is_invalid = np.where(is_sparse, counts % 2 == 1, counts != width)
    is_invalid[row[is_value & (column >= width)]] = True
    if is_invalid.any():
        index = int(is_invalid.argmax())
        problem = f"has {counts[index]} cells where the table has {width}"
        if is_sparse[index]:
            problem = f"is not {{INDEX VALUE, ...}} with indices from 0 to {width - 1}"
        raise InputError("", problem, first_row + index, line=chunk[index][0])
    defaults = pl.Series("token", [attribute.default for attribute in attributes])
    texts = _strip_quotes(pl.concat([defaults, tokens]))
    text_indices = np.repeat(np.arange(width)[:, None], len(chunk), axis=1)
    text_indices[column[is_value], row[is_value]] = width + np.flatnonzero(is_value)
    return map(texts.gather, text_indices)


def _strip_quotes(tokens: pl.Series) -> pl.Series:
    """Unquote and unescape `tokens`. An unquoted "?" becomes empty."""
    is_quoted = tokens.str.contains("""^(?:'.*'|".*")$""")
    contents = tokens.str.slice(1).str.head(-1).str.replace_all(r"\\(.)", "$1")
    return contents.zip_with(is_quoted, tokens.replace("?", ""))


def _apply_type(cells: TextCells, attribute_type: str, is_last: bool) -> Cells:
    numbers, is_invalid = parse_numbers(cells.texts, ".")
    if attribute_type in _NUMERIC_TYPES:
        if is_invalid.any():
            problem = f"is not a number, but the column is {attribute_type}"
            raise cells.build_error(is_invalid, problem)
        name, values = cells.name, cells.expand_to_rows(numbers)
        return replace(NumericCells.from_numbers(name, values, cells.as_text), lines=cells.lines)
    # ARFF also declares bits, and class indices in the last column, as nominal.
    is_binary = np.isin(numbers[(cells.texts != "").to_numpy()], (0, 1)).all()
    is_numeric = is_binary or (is_last and not is_invalid.any())
    return replace(cells, is_categorical=attribute_type == "{" and not is_numeric)
