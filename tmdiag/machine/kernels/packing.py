"""Packing, transposing and counting bits in matrices of 64-bit words."""

import math

import numpy as np

from tmdiag.base import arrays
from tmdiag.base.arrays import Array, Bits, Indices, Integers, PackedBits, allocate_empty
from tmdiag.base.jit import compile_inline, compile_kernel
from tmdiag.machine.kernels import simd
from tmdiag.machine.kernels.simd import TILE_BITS, TILE_WORDS, WORD_BITS, Pointer, locate

_NON_BINARY_BITS = ~0x0101010101010101


@compile_inline
def mask_valid_bits(word: int, n_bits: int) -> int:
    """Return a mask of the bits that are not padding in word `word` of a row of `n_bits` bits."""
    return int(simd.shift_right(-1, max(0, (word + 1) * WORD_BITS - n_bits)))


@compile_inline
def read_mask_word(literal_mask: Pointer, word: int) -> int:
    """Return one word of a mask of undropped literals, or all ones if the mask is None."""
    if literal_mask is None:
        return -1
    return int(literal_mask[word])


@compile_kernel
def pack_bytes(bits: Bits, out: PackedBits) -> bool:
    """Pack `bits` (rows, bits) into `out` (rows, words). Return whether every byte was 0 or 1."""
    n_bits, tile_union, tail_union = bits.shape[1], simd.broadcast(0), 0
    for row in range(len(bits)):
        source, target = locate(bits, row), locate(out, row)
        n_remaining = (len(bits) - row) * n_bits
        for start in range(0, n_bits, WORD_BITS):
            word = 0
            if start + WORD_BITS <= n_remaining:  # may read into the next row, not past the array
                tile = simd.load_tile(locate(source, start))
                word, tile_union = simd.extract_signs(tile << simd.broadcast(7)), tile_union | tile
            else:
                for lane in range(n_remaining - start):
                    word |= (source[start + lane] & 1) << lane
                    tail_union |= source[start + lane]
            target[start >> 6] = word & mask_valid_bits(0, n_bits - start)
    invalid_bits = (tile_union | simd.broadcast(tail_union)) & simd.broadcast(_NON_BINARY_BITS)
    return bool(simd.mask_zero_words(invalid_bits) == simd.ALL_WORDS)


@compile_kernel
def pack_sparse(indptr: Indices, indices: Indices, row_indices: Indices, out: PackedBits) -> None:
    """Pack the rows `row_indices` of a binary CSR matrix into the zeroed `out` (rows, words)."""
    for out_row, row in enumerate(row_indices):
        for entry in range(indptr[row], indptr[row + 1]):
            locate(out, out_row)[indices[entry] >> 6] |= 1 << (indices[entry] & 63)


@compile_kernel
def append_negations(rows: PackedBits, n_bits: int, literals: PackedBits) -> None:
    """Fill each packed row of `literals` with that row's `n_bits` bits, then their negations."""
    n_words, n_full_words, offset = rows.shape[1], n_bits >> 6, n_bits & 63
    for row in range(len(rows)):
        source, target = locate(rows, row), locate(literals, row)
        carry = source[n_full_words] if offset else 0
        for word in range(n_words):
            negations = ~source[word] & mask_valid_bits(word, n_bits)
            if word < n_full_words:
                target[word] = source[word]
            target[n_full_words + word] = carry | negations << offset
            carry = simd.shift_right(simd.shift_right(negations, 1), 63 - offset)
        if n_full_words + n_words < literals.shape[1]:
            target[n_full_words + n_words] = carry


def to_literal_columns(rows: PackedBits, n_bits: int, with_negations: bool = False) -> PackedBits:
    """Transpose packed rows to (literals + 1, row words). The last column is 1 on every row."""
    shape = 1, n_bits * (1 + with_negations) + 1, math.ceil(len(rows) / TILE_BITS) * TILE_WORDS
    return np.asarray(_build_columns(rows, np.arange(len(rows)), n_bits, shape, invert=False)[0])


def to_false_literal_tiles(rows: PackedBits, row_indices: Indices, n_bits: int) -> PackedBits:
    """Return (tiles, literals + 1, 8): inverted literal columns per 512 of `rows[row_indices]`."""
    shape = math.ceil(len(row_indices) / TILE_BITS), 2 * n_bits + 1, TILE_WORDS
    return _build_columns(rows, row_indices, n_bits, shape, invert=True)


def pack_columns(bits: Bits) -> PackedBits:
    """Pack each column of `bits` (rows, bits), giving (bits, row words)."""
    columns = to_literal_columns(arrays.pack_bits(bits), bits.shape[1])
    return np.ascontiguousarray(columns[:-1, : math.ceil(len(bits) / WORD_BITS)])


def _build_columns(
    rows: PackedBits, row_indices: Indices, n_bits: int, shape: tuple[int, ...], invert: bool
) -> PackedBits:
    """Allocate an array of `shape`, and fill it with the bit transpose of `rows[row_indices]`."""
    out, scratch = (
        allocate_empty(shape, np.int64),
        allocate_empty((WORD_BITS, TILE_WORDS), np.int64),
    )
    _transpose_bits(rows, row_indices, n_bits, -invert, out, scratch)
    return out


@compile_inline
def _transpose_blocks(blocks: Pointer) -> None:
    """Transpose eight 64 x 64 bit matrices in place, one per lane (Hacker's Delight, 7-3)."""
    half, mask = 32, 0xFFFFFFFF
    while half:
        shifts, masks = simd.broadcast(half), simd.broadcast(mask)
        for pair in range(WORD_BITS // 2):
            upper = locate(blocks, (pair + (pair & -half)) * TILE_WORDS)
            lower = locate(upper, half * TILE_WORDS)
            top, bottom = simd.load_tile(upper), simd.load_tile(lower)
            swap = ((top >> shifts) ^ bottom) & masks
            simd.store_tile(upper, top ^ (swap << shifts))
            simd.store_tile(lower, bottom ^ swap)
        half >>= 1
        mask ^= mask << half


@compile_kernel
def _transpose_bits(
    rows: PackedBits,
    row_indices: Indices,
    n_bits: int,
    xor_mask: int,
    out: PackedBits,
    scratch: PackedBits,
) -> None:
    """Write the literal columns of `rows[row_indices]`, XORed with `xor_mask`, 512 rows at a time.

    `out` is (sections, literals + 1, row words). Its last column marks the rows that exist.
    """
    n_columns, n_words = out.shape[1:]
    for start in range(0, len(row_indices), TILE_BITS):
        n_rows, tile_rows = min(TILE_BITS, len(row_indices) - start), locate(row_indices, start)
        section, word = divmod(start >> 6, n_words)
        last_column = locate(out, section, n_columns - 1, word)
        for lane in range(TILE_WORDS):
            last_column[lane] = mask_valid_bits(lane, n_rows) if n_rows > lane * WORD_BITS else 0
        row_mask, inversion = simd.load_tile(last_column), simd.broadcast(xor_mask)
        simd.store_tile(last_column, row_mask ^ inversion)
        for first_bit in range(0, n_bits, WORD_BITS):
            words = locate(rows, 0, first_bit >> 6)
            for lane in range((n_rows + 63) >> 6):
                for line in range(min(WORD_BITS, n_rows - lane * WORD_BITS)):
                    row = tile_rows[lane * WORD_BITS + line]
                    locate(scratch, line)[lane] = words[row * rows.shape[1]]
            _transpose_blocks(locate(scratch))
            for bit in range(first_bit, min(n_bits, first_bit + WORD_BITS)):
                column = (simd.load_tile(locate(scratch, bit - first_bit)) & row_mask) ^ inversion
                simd.store_tile(locate(out, section, bit, word), column)
                if n_columns > n_bits + 1:
                    simd.store_tile(locate(out, section, n_bits + bit, word), column ^ row_mask)


def count_set_bits(words: Array) -> Integers:
    """Return the population count along the last axis."""
    rows = np.ascontiguousarray(words).reshape(math.prod(words.shape[:-1]), words.shape[-1])
    counts = np.zeros(len(rows), np.int64)
    _count_set_bits(rows, counts)
    return counts.reshape(words.shape[:-1])


def count_shared_bits(left: PackedBits, right: PackedBits) -> Integers:
    """Return the population count of `left[i] & right[j]` for every pair of rows i, j."""
    counts = np.zeros((len(left), len(right)), np.int64)
    _count_shared_bits(np.ascontiguousarray(left), np.ascontiguousarray(right), counts)
    return counts


@compile_kernel
def _count_set_bits(rows: PackedBits, counts: Integers) -> None:
    for row in range(len(rows)):
        total = 0
        for word in range(rows.shape[1]):
            total += simd.count_ones(rows[row, word])
        counts[row] = total


@compile_kernel
def _count_shared_bits(left: PackedBits, right: PackedBits, counts: Integers) -> None:
    for i in range(len(left)):
        for j in range(len(right)):
            total = 0
            for word in range(left.shape[1]):
                total += simd.count_ones(left[i, word] & right[j, word])
            counts[i, j] = total
