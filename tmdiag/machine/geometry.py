"""Input rows: their validation, their packing, and their mapping to literals."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tmdiag.base import arrays
from tmdiag.base.arrays import Indices, PackedBits, allocate_zeros, pack_bits
from tmdiag.base.errors import InputError
from tmdiag.base.validation import as_bits
from tmdiag.machine.kernels.packing import append_negations, pack_bytes, pack_sparse
from tmdiag.machine.kernels.simd import TILE_WORDS, WORD_BITS
from tmdiag.machine.kernels.structs import PatchBuffers


def count_words(n_bits: int) -> int:
    """Return the number of 64-bit words that hold `n_bits` bits."""
    return -(-n_bits // WORD_BITS)


@dataclass(frozen=True)
class Geometry:
    """An input `shape` of (height, width, channels) bits, and the sliding `patch` that clauses see.

    A patch's features are its y position bits, its x position bits, then its pixels by row, column
    and channel. Position bit k is 1 when the coordinate exceeds k. The literals are the features
    and then their negations. A flat input is a single patch.
    """

    shape: tuple[int, int, int]
    patch: tuple[int, int]
    position_literals: bool = True
    negated_literals: bool = True
    channels_first: bool = False

    @property
    def n_bits(self) -> int:
        return math.prod(self.shape)

    @property
    def patch_grid(self) -> tuple[int, int]:
        """The number of patch positions along y and along x."""
        return self.shape[0] - self.patch[0] + 1, self.shape[1] - self.patch[1] + 1

    @property
    def n_patches(self) -> int:
        return math.prod(self.patch_grid)

    @property
    def is_convolutional(self) -> bool:
        return self.n_patches > 1

    @property
    def n_position_bits(self) -> int:
        return sum(self.patch_grid) - 2 if self.position_literals else 0

    @property
    def n_features(self) -> int:
        return self.n_position_bits + self.patch[0] * self.patch[1] * self.shape[2]

    @property
    def n_literals(self) -> int:
        return self.n_features * (2 if self.negated_literals else 1)

    @property
    def n_words(self) -> int:
        return count_words(self.n_literals)

    @property
    def n_row_words(self) -> int:
        """The words per row in the kernel layout. An image ends in one padding word."""
        return count_words(self.n_bits) + 1 if self.is_convolutional else self.n_words

    def to_kernel_layout(self, rows: PackedBits, out: PackedBits | None = None) -> PackedBits:
        """Convert packed input rows to packed literals, or for convolution to (C, H, W) images."""
        out = np.empty((len(rows), self.n_row_words), np.int64) if out is None else out
        if self.is_convolutional:
            if not self.channels_first:
                images = arrays.unpack_bits(rows, self.n_bits).reshape(len(rows), *self.shape)
                rows = pack_bits(images.transpose(0, 3, 1, 2).reshape(len(rows), self.n_bits))
            out[:, :-1], out[:, -1] = rows, 0
        elif self.negated_literals:
            append_negations(rows, self.n_bits, out)
        else:
            out[...] = rows
        return out

    def allocate_patch_buffers(self, n_banks: int, n_clauses: int) -> PatchBuffers | None:
        """Return convolution buffers with the position literals filled in, or None if flat."""
        if not self.is_convolutional:
            return None
        y, x = np.divmod(np.arange(self.n_patches), self.patch_grid[1])
        features = np.zeros((self.n_features, self.n_patches), bool)
        if self.n_position_bits:
            y_levels, x_levels = (np.arange(size - 1)[:, None] for size in self.patch_grid)
            features[: self.n_position_bits] = np.vstack([y > y_levels, x > x_levels])
        patch_mask = pack_bits(np.ones(self.n_patches, bool), multiple=TILE_WORDS)
        columns = allocate_zeros((self.n_literals + 1, len(patch_mask)), np.int64)
        columns[: self.n_features] = pack_bits(features, multiple=TILE_WORDS)
        columns[-1] = patch_mask
        if self.negated_literals:
            np.bitwise_xor(columns[: self.n_features], patch_mask, columns[self.n_features : -1])
        matches_shape = n_banks, arrays.round_up(n_clauses, TILE_WORDS), len(patch_mask)
        return PatchBuffers(
            *(*self.shape, *self.patch, self.n_patches, self.n_position_bits, self.n_features),
            columns=columns,
            matches=allocate_zeros(matches_shape, np.int64),
            strip=np.zeros(self.shape[0] * self.patch_grid[1] // WORD_BITS + 3, np.int64),
            sampled_literals=np.zeros((n_clauses, self.n_words), np.int64),
        )


class DenseRows:
    """A dense bit matrix `X`, which is validated and packed one chunk of rows at a time."""

    def __init__(self, X: ArrayLike, n_bits: int) -> None:
        is_bytes = isinstance(X, np.ndarray) and X.dtype in (np.uint8, np.bool_)
        # Bytes are validated while they are packed, which saves two passes over them.
        if is_bytes and np.ndim(X) > 1 and np.prod(np.shape(X)[1:]) == n_bits:
            self._bits = np.ascontiguousarray(X).view(np.uint8).reshape(-1, n_bits)
        else:
            self._bits = as_bits(X, "X", n_bits)

    def __len__(self) -> int:
        return len(self._bits)

    def pack_rows(self, row_indices: slice | Indices) -> PackedBits:
        bits = self._bits[row_indices]
        words = np.empty((len(bits), count_words(bits.shape[1])), np.int64)
        if not pack_bytes(bits, words):
            as_bits(self._bits, "X")  # raises an InputError with the row and column
        return words


class SparseRows:
    """A SciPy sparse bit matrix `X`, which is packed one chunk of rows at a time."""

    def __init__(self, X: Any, n_bits: int) -> None:
        if X.ndim != 2 or X.shape[1] != n_bits:
            raise InputError("X", f"rows have {X.shape[-1]} bits, but {n_bits} are expected")
        matrix = X.tocsr()
        if matrix.nnz and not 0 <= matrix.indices.min() <= matrix.indices.max() < n_bits:
            raise InputError("X", f"has an entry outside its {n_bits} columns")
        if not matrix.has_canonical_format or not matrix.data.all():
            matrix = matrix.copy()
            matrix.sum_duplicates()
            matrix.eliminate_zeros()
        self._indptr, self._indices, self._n_bits = matrix.indptr, matrix.indices, n_bits
        if (is_invalid := matrix.data != 1).any():
            entry = is_invalid.argmax()
            row = int(np.searchsorted(self._indptr, entry, "right")) - 1
            problem = f"{matrix.data[entry]:g} is not a bit (0 or 1)"
            raise InputError("X", problem, row, int(self._indices[entry]))

    def __len__(self) -> int:
        return len(self._indptr) - 1

    def pack_rows(self, row_indices: slice | Indices) -> PackedBits:
        if isinstance(row_indices, slice):
            row_indices = np.arange(*row_indices.indices(len(self)))
        words = np.zeros((len(row_indices), count_words(self._n_bits)), np.int64)
        pack_sparse(self._indptr, self._indices, row_indices, words)
        return words


def wrap_rows(X: ArrayLike, n_bits: int) -> DenseRows | SparseRows:
    return SparseRows(X, n_bits) if hasattr(X, "tocsr") else DenseRows(X, n_bits)
