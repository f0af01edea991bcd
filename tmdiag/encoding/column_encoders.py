"""The default bits of a table's column, fitted to the training rows without labels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tmdiag.base.arrays import Array, Bits, Floats, Mask, find_top_indices
from tmdiag.io.columns import Column
from tmdiag.io.parsing import format_float, format_timestamp
from tmdiag.io.table import format_quoted_list

DEFAULT_THRESHOLD_COUNT = 10
DEFAULT_MAX_CATEGORIES = 64

_MAX_ROUNDING = 0.1  # the share of a bin's rows by which rounding may move a threshold
_MAX_LINEAR_SEARCH = 64  # up to this many thresholds, a linear search beats a binary search
_DATE_UNIT_SECONDS = (86_400.0, 3600.0, 60.0, 1.0)


@dataclass(frozen=True)
class ColumnEncoder:
    bit_names: Sequence[str]
    description: str
    # Returns a column's bit patterns (patterns, bits), without the missing indicator, and each
    # entry's pattern index.
    build_codebook: Callable[[Column], tuple[Mask, Array]]
    lossy_thresholds: Floats | None = None  # the thresholds, if they merge training values

    def make_writer(self, column: Column) -> Callable[[Bits, slice], None]:
        """Return `write(output, rows)`, which writes the bits of `rows` of `column` to `output`."""
        patterns, indices = self.build_codebook(column)
        codebook = np.zeros((len(patterns) + 1, len(self.bit_names)), np.uint8)
        codebook[:-1, : patterns.shape[1]], codebook[-1, patterns.shape[1] :] = patterns, 1
        indices = indices.astype(np.min_scalar_type(len(patterns)))
        indices[np.isnan(column.levels)] = len(patterns)
        row_dtype = np.dtype(f"V{codebook.shape[1]}")  # a row copies much faster as one item

        def write(output: Bits, rows: slice) -> None:
            row_indices = column.cells.expand_to_rows(indices, rows)
            output.view(row_dtype)[:, 0] = codebook.view(row_dtype).take(row_indices)

        return write


def fit_column_encoder(column: Column, max_bits: int | None) -> ColumnEncoder:
    """Fit the encoder for `column.kind`, with an indicator bit if any value is missing."""
    if column.kind == "bit":
        encoder = ColumnEncoder([column.name], "one bit", partial(_build_thermometer, np.zeros(1)))
    elif column.kind == "bit string":
        names = [f"{column.name}[{digit}]" for digit in range(column.n_digits)]
        encoder = ColumnEncoder(names, f"{len(names)} bits", partial(_parse_digits, len(names)))
    elif column.kind == "category":
        encoder = _fit_one_hot(column, max_bits or DEFAULT_MAX_CATEGORIES)
    else:
        encoder = _fit_thermometer(column, max_bits or DEFAULT_THRESHOLD_COUNT)
    if not column.n_missing:
        return encoder
    names = [*encoder.bit_names, f"{column.name} is missing"]
    description = f"{encoder.description}, and a bit for missing"
    return replace(encoder, bit_names=names, description=description)


def compute_quantile_thresholds(
    values: Floats, counts: Array, max_count: int, is_date: bool = False
) -> Floats:
    """Return up to `max_count` round thresholds near the quantiles of a sorted histogram."""
    if len(values) <= max_count + 1:
        return np.array(values[: max(1, len(values) - 1)])
    # Cap each value's weight at one bin, so that a frequent value doesn't use up the thresholds.
    weights = counts
    for _ in range(30):
        if weights.max() <= (bin_weight := weights.sum() / (max_count + 1)):
            break
        weights = np.minimum(weights, bin_weight)
    positions = (np.cumsum(weights) / weights.sum() * (max_count + 1))[:-1]  # in bins
    thresholds = []
    for edge in range(1, max_count + 1):
        below = max(0, int(np.searchsorted(positions, edge)) - 1)
        nearest = below + int(np.argmin(np.abs(positions[below : below + 2] - edge)))
        low, high = np.searchsorted(positions, [edge - _MAX_ROUNDING, edge + _MAX_ROUNDING])
        bounds = values[min(int(low), nearest)], values[max(int(high), nearest + 1)]
        thresholds.append(_round_within(float(values[nearest]), *bounds, is_date))
    return np.unique(thresholds)


def _round_within(value: float, low: float, high: float, is_date: bool) -> float:
    """Round `value` to the fewest digits, or the largest time unit, that stays in [low, high)."""
    if not math.isfinite(value):
        return value
    if is_date:
        candidates = [value // unit * unit for unit in _DATE_UNIT_SECONDS]
    else:
        candidates = [0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 16))]
    return next((candidate for candidate in candidates if low <= candidate < high), value)


def _fit_thermometer(column: Column, max_bits: int) -> ColumnEncoder:
    values, counts = column.compute_histogram()
    thresholds = compute_quantile_thresholds(values, counts, max_bits, column.kind == "date")
    texts = list(map(format_timestamp if column.kind == "date" else format_float, thresholds))
    description = f"{len(texts)} thresholds, from {texts[0]} to {texts[-1]}"
    description = description if len(texts) > 1 else f"one threshold, at {texts[0]}"
    names = [f"{column.name} > {text}" for text in texts]
    lossy = thresholds if len(values) > len(thresholds) + 1 else None
    return ColumnEncoder(names, description, partial(_build_thermometer, thresholds), lossy)


def _build_thermometer(thresholds: Floats, column: Column) -> tuple[Mask, Array]:
    """Return the thermometer code of each bin, and each entry's bin index."""
    if len(thresholds) > _MAX_LINEAR_SEARCH:
        bins = np.searchsorted(thresholds, column.levels)
    else:
        bins = np.zeros(len(column.levels), np.uint8)
        for threshold in thresholds:
            bins += (column.levels > threshold).view(np.uint8)
    return np.tri(len(thresholds) + 1, len(thresholds), -1, bool), bins


def _fit_one_hot(column: Column, max_bits: int) -> ColumnEncoder:
    """Give each category a bit. With more than `max_bits`, the rarest share the last bit."""
    is_exact = len(column.categories) <= max_bits
    counts = column.compute_histogram()[1]
    indices = np.sort(find_top_indices(counts, max_bits if is_exact else max_bits - 1))
    categories = [column.categories[index] for index in indices]
    names = [f"{column.name} = {category}" for category in categories]
    description = f"a bit for each of {format_quoted_list(categories)}"
    if not is_exact:
        names.append(f"{column.name} is another")
        description += f", and one for the {len(column.categories) - len(categories):,} rarest"

    def build_codebook(column: Column) -> tuple[Mask, Array]:
        bits = np.nan_to_num(column.align_levels(categories), nan=len(categories))
        return np.eye(len(categories) + 1, len(names), dtype=bool), bits

    return ColumnEncoder(names, description, build_codebook)


def _parse_digits(width: int, column: Column) -> tuple[Mask, Array]:
    """Return the digits (strings, `width`) of a column's bit strings, and each entry's index."""
    is_invalid = [len(text) != width or bool(text.strip("01")) for text in column.categories]
    if any(is_invalid):
        problem = f"is not a string of {width} bits, as the others are"
        raise column.cells.build_error(np.isin(column.levels, np.flatnonzero(is_invalid)), problem)
    digits = np.frombuffer("".join(column.categories).encode(), np.uint8).reshape(-1, width)
    return digits == ord("1"), np.nan_to_num(column.levels)
