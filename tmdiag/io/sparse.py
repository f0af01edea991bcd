"""Sparse tables: SciPy matrices, their npz files, and libsvm text."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, starmap
from typing import Any

import numpy as np
lazy import scipy.sparse
lazy from sklearn.datasets import load_svmlight_file

from tmdiag.base.arrays import Array, Mask
from tmdiag.base.errors import InputError
from tmdiag.base.limits import Limits
from tmdiag.io.options import TableOptions
from tmdiag.io.table import Cells, RawTable, check_table_size, make_column_name, quote_text
from tmdiag.io.text import LineReader

_BYTES_PER_NONZERO = 50
_MATRIX_KEYS = ("format", "shape", "data", "indices", "indptr", "row", "col", "coords", "offsets")
_NUMBER = r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?"
_LIBSVM_ROW = re.compile(rf"(?:{_NUMBER}(?:,\d+)*)?(?:\s+qid:\d+)?(?:(?:^|\s+)\d+:{_NUMBER})*")


def is_sparse(source: Any) -> bool:
    return hasattr(source, "tocsc")


def read_sparse(matrix: Any, limits: Limits) -> RawTable:
    if matrix.ndim != 2:
        raise InputError("", f"must have rows and columns, not the shape {matrix.shape}")
    return RawTable("frame", _split_into_columns(matrix, 0, limits), has_header=False)


def read_sparse_npz(arrays: Mapping[str, Array], limits: Limits) -> RawTable:
    """Read the output of `scipy.sparse.save_npz`. Any other arrays become further columns."""
    file = io.BytesIO()
    np.savez(file, **{name: arrays[name] for name in _MATRIX_KEYS if name in arrays})  # type: ignore[arg-type]
    file.seek(0)
    try:
        n_rows, n_columns = map(int, arrays["shape"])
        check_table_size(limits, n_rows, n_columns)
        matrix = scipy.sparse.load_npz(file)
        if hasattr(matrix, "check_format"):  # SciPy doesn't validate indices by default
            matrix.check_format(full_check=True)
        columns = _split_into_columns(matrix, 0, limits)
    except InputError:
        raise
    except (KeyError, NotImplementedError, OverflowError, TypeError, ValueError) as error:
        raise InputError("", f"is a damaged sparse matrix: {error}") from None
    for name in (name for name in arrays if name not in (*_MATRIX_KEYS, "_is_array")):
        if arrays[name].shape not in ((n_rows,), (n_rows, 1)):
            raise InputError(name, f"has the shape {arrays[name].shape} for {n_rows} rows")
        columns.append(Cells.from_array(name, arrays[name].ravel()))
    return RawTable("npz", columns, has_header=False)


def is_libsvm(data: bytes, options: TableOptions) -> bool:
    """Return whether most of the first 10 rows are libsvm rows."""
    rows = [text for _, text in islice(_iter_libsvm_rows(data, options), 10)]
    # A leading zero after the colon indicates a time of day, not INDEX:VALUE.
    matches = [row for row in rows if _LIBSVM_ROW.fullmatch(row) and not re.search(r":0\d", row)]
    return 2 * len(matches) > len(rows) and any(re.search(r"\s\d+:", row) for row in matches)


def read_libsvm(data: bytes, options: TableOptions, limits: Limits) -> RawTable:
    """Read libsvm text. Columns are named by their index in the file, zero- or one-based."""
    buffer_bytes = 2 * len(data) + _BYTES_PER_NONZERO * data.count(b":")
    check_table_size(limits, 0, 1, buffer_bytes=buffer_bytes)
    lines, rows = zip(*_iter_libsvm_rows(data, options), strict=True)
    is_multilabel, file = any("," in row for row in rows), io.BytesIO("\n".join(rows).encode())
    try:
        with file:
            matrix, labels, query_ids = load_svmlight_file(
                file, zero_based=True, multilabel=is_multilabel, query_id=True
            )
    except (OverflowError, ValueError) as error:
        index = next((k for k, row in enumerate(rows) if not _is_libsvm_row(row)), None)
        if index is None:
            raise InputError("", f"is not a libsvm file: {error}") from None
        problem = f"{quote_text(rows[index])} is not a label, then INDEX:NUMBER by ascending index"
        raise InputError("", problem, index, line=lines[index]) from None
    columns = _split_into_columns(matrix, int(not (matrix.indices == 0).any()), limits)
    if "qid:" in rows[0] and len(query_ids) == len(rows):
        columns.append(Cells.from_array("qid", query_ids))
    label_columns = _build_label_indicators(labels, limits) if is_multilabel else {"label": labels}
    columns += starmap(Cells.from_array, label_columns.items())
    line_numbers = np.array(lines)
    columns = [replace(cells, lines=line_numbers) for cells in columns]
    return RawTable("libsvm", columns, label_names=tuple(label_columns), is_sparse=True)


def restore_zero_columns(table: RawTable, names: Sequence[str]) -> RawTable:
    """Add an all-zero column for each of `names` that a sparse file omitted."""
    if not table.is_sparse:
        return table
    zeros, lines = Cells.from_array("", np.zeros(table.n_rows)), table.columns[0].lines
    omitted_names = (name for name in names if table.find_column(name) is None)
    columns = [replace(zeros, name=name, lines=lines) for name in omitted_names]
    return replace(table, columns=columns + table.columns)


def _split_into_columns(matrix: Any, first_column: int, limits: Limits) -> list[Cells]:
    n_rows, n_columns = matrix.shape
    buffer_bytes = _BYTES_PER_NONZERO * matrix.nnz
    check_table_size(limits, n_rows, n_columns - first_column, buffer_bytes=buffer_bytes)
    matrix = matrix.tocsc(copy=True)
    matrix.sum_duplicates()

    def convert_column(index: int) -> Any:
        values, span = np.zeros(n_rows, matrix.dtype), slice(*matrix.indptr[index : index + 2])
        values[matrix.indices[span]] = matrix.data[span]
        return Cells.from_array(make_column_name(index), values)

    # `read_text` is rarely called, so it rebuilds the dense column instead of retaining it.
    return [
        replace(convert_column(index), read_text=lambda k=index: convert_column(k).as_text())
        for index in range(first_column, n_columns)
    ]


def _iter_libsvm_rows(data: bytes, options: TableOptions) -> Iterator[tuple[int, str]]:
    lines = LineReader(data, options).iter_content("#")
    return ((line, text.partition("#")[0].rstrip()) for line, text in lines)


def _is_libsvm_row(row: str) -> bool:
    indices = [int(index) for index in re.findall(r"\b(\d{1,30}):", row)]
    is_ascending = indices == sorted(set(indices)) and max(indices, default=0) < 2**31
    return is_ascending and _LIBSVM_ROW.fullmatch(row) is not None


def _build_label_indicators(labels: Sequence[Any], limits: Limits) -> dict[str, Mask]:
    """Convert each row's list of classes to one named boolean column per class."""
    classes = sorted({label for row in labels for label in row})
    check_table_size(limits, len(labels), len(classes))
    indicators = {label: np.zeros(len(labels), bool) for label in classes}
    for row, row_labels in enumerate(labels):
        for label in row_labels:
            indicators[label][row] = True
    return {f"label {label:g}": values for label, values in indicators.items()}
