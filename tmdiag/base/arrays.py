"""Array type aliases, cache-aligned allocation and bit packing."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
"""An array of any content, for generic code. Prefer one of the aliases below."""
Bits = NDArray[Any]
"""Values of 0 or 1, one for each element, as bool or uint8. Usually (n_samples, n_bits)."""
PackedBits = NDArray[np.int64]
"""Bits packed along the last axis into 64-bit words, least significant bit first."""
Labels = NDArray[Any]
"""Targets or predictions: class indices or numbers (n_samples,), or (n_samples, n_classes) bits."""
Scores = NDArray[Any]
"""Per-sample metric values, class sums or class probabilities."""
Indices = NDArray[np.integer[Any]]
"""Indices into another array: rows, columns, clauses or classes."""
Mask = NDArray[np.bool_]
"""A boolean selection of another array's elements."""
Integers = NDArray[np.integer[Any]]
"""Counts, automaton states, weights and other integers that are not indices."""
Floats = NDArray[np.floating[Any]]
"""Feature values, thresholds and other real numbers that are not scores."""

CELLS_PER_BLOCK = 2**19


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def find_top_indices(values: Array, count: int | None = None) -> Indices:
    """Return the indices of the `count` (or all) largest values, descending. Ties keep order."""
    return np.argsort(-values, kind="stable")[:count]


def iter_row_blocks(matrix: Array) -> Iterator[Array]:
    """Yield row slices of about `CELLS_PER_BLOCK` cells, so that temporaries fit in the cache."""
    stride = max(1, CELLS_PER_BLOCK // matrix.shape[1])
    return (matrix[start : start + stride] for start in range(0, len(matrix), stride))


def allocate_empty(shape: tuple[int, ...], dtype: Any, allocate: Any = np.empty) -> Array:
    """Allocate an array on a 64-byte boundary, so that no vector load spans two cache lines."""
    buffer = allocate(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % 64)


def allocate_zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    """Allocate a zero-filled array on a 64-byte boundary."""
    return allocate_empty(shape, dtype, np.zeros)


def copy_aligned(array: Array) -> Array:
    copy = allocate_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy


def pack_bits(bits: Bits, *, multiple: int = 1) -> PackedBits:
    """Pack the last axis into int64 words, zero-padded to a multiple of `multiple` words."""
    octets = np.packbits(bits, axis=-1, bitorder="little")
    words = allocate_zeros((*bits.shape[:-1], round_up(octets.shape[-1], 8 * multiple)), np.uint8)
    words[..., : octets.shape[-1]] = octets
    return words.view(np.int64)


def unpack_bits(words: Integers, count: int) -> Bits:
    """Unpack the first `count` bits of the last axis as booleans."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    return np.unpackbits(octets, axis=-1, count=count, bitorder="little").view(bool)
