"""Conversion of user input to arrays, with errors that give the row and column."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tmdiag.base.arrays import Array, Bits, Floats, Mask
from tmdiag.base.errors import InputError


def as_numbers(values: ArrayLike, name: str) -> Array:
    """Convert `values` to a rectangular numeric array, or raise an `InputError` for `name`."""
    if hasattr(values, "toarray"):  # a SciPy sparse matrix
        values = values.toarray()
    if isinstance(values, list | tuple):
        _reject_non_numbers(values, name)
    try:
        array = np.asarray(values)
    except ValueError:
        raise _build_ragged_error(values, name) from None
    try:
        return array if array.dtype.kind in "biuf" else array.astype(float)
    except TypeError, ValueError, OverflowError:
        raise InputError(name, "must contain only numbers") from None


def as_integers(values: ArrayLike, name: str, low: int, high: int, meaning: str = "") -> Array:
    """Convert `values` to an array of integral values in [low, high], keeping their dtype."""
    array = as_numbers(values, name)
    is_float = array.dtype.kind == "f"
    if is_float or (array.size and not low <= int(array.min()) <= int(array.max()) <= high):
        is_integral = array == np.floor(array) if is_float else True
        expected = meaning or f"a whole number from {low} to {high}"
        require_all((array >= low) & (array <= high) & is_integral, array, name, expected)
    return array


def as_finite(values: ArrayLike, name: str) -> Floats:
    array = as_numbers(values, name).astype(float)
    require_all(np.isfinite(array), array, name, "a finite number")
    return array


def as_bits(values: ArrayLike, name: str, width: int | None = None) -> Bits:
    """Convert `values` to a C-ordered uint8 matrix of 0 and 1, flattening each sample to a row."""
    array = as_numbers(values, name)
    if array.shape == (0,):
        array = array.reshape(0, width or 0)
    if array.ndim < 2:
        raise InputError(name, "must have a row of bits for each sample")
    array = array.reshape(len(array), int(np.prod(array.shape[1:])))
    if width is not None and array.shape[1] != width:
        raise InputError(name, f"rows have {array.shape[1]} bits, but {width} are expected")
    return np.ascontiguousarray(as_integers(array, name, 0, 1, "a bit (0 or 1)"), dtype=np.uint8)


def require_all(is_valid: Mask, array: Array, name: str, expected: str) -> None:
    """Raise "<value> is not <expected>" for the first element of `array` that is not valid."""
    if not is_valid.all():
        index = tuple(map(int, np.unravel_index(np.argmin(is_valid), is_valid.shape)))
        text = repr(array[index].item()).removesuffix(".0")
        raise InputError(name, f"{text} is not {expected}", *_to_row_and_column(index))


def require_length(array: Array, name: str, n_rows: int) -> None:
    if array.ndim == 0 or len(array) != n_rows:
        raise InputError(name, f"has {len(np.atleast_1d(array))} entries for {n_rows} rows")


def _reject_non_numbers(values: Sequence[Any], name: str, prefix: tuple[int, ...] = ()) -> None:
    """Reject None, str and dict items early, as numpy would pad all to the longest string."""
    if set(map(type, values)) <= {int, float, bool}:
        return
    for index, value in enumerate(values):
        if isinstance(value, list | tuple):
            _reject_non_numbers(value, name, (*prefix, index))
        elif value is None or isinstance(value, str | dict):
            problem = f"{'null' if value is None else reprlib.repr(value)} is not a number"
            raise InputError(name, problem, *_to_row_and_column((*prefix, index)))


def _to_row_and_column(index: tuple[int, ...]) -> tuple[int | None, int | None]:
    return index[0] if index else None, index[-1] if len(index) > 1 else None


def _build_ragged_error(rows: Any, name: str) -> InputError:
    """Locate the first row whose length differs from the modal length, or whose nesting differs."""
    lengths = [len(row) if hasattr(row, "__len__") else 1 for row in rows]
    mode = max(set(lengths[:101]), key=lambda length: (lengths.count(length), length == lengths[0]))
    for row, length in enumerate(lengths):
        if length != mode:
            return InputError(name, f"has {length} values where other rows have {mode}", row)
    for row, values in enumerate(rows):
        for column, value in enumerate(values if isinstance(values, list) else ()):
            if isinstance(value, list) != isinstance(rows[0][0], list):
                return InputError(name, "is nested differently from the first value", row, column)
    return InputError(name, "has rows of different shapes")
