"""Counter-based random numbers, and precomputed tables of Bernoulli draws.

Training needs a Bernoulli draw per clause and per automaton, which would cost more than the update
itself. So each machine shuffles one table, and an update reads a window of it at a random offset.
A given clause or automaton then sees independent draws with the exact probability. Within one
update, draws are sampled without replacement from 8,192 entries.

Offsets come from the stateless `draw_bits(key, index)`. Keys are derived per step, output and
clause, so results do not depend on the order in which banks are trained.
"""

import math
from typing import NamedTuple

import numpy as np

from tmdiag.base.arrays import Floats, Indices, Integers
from tmdiag.base.jit import compile_inline, compile_kernel
from tmdiag.machine.kernels import simd
from tmdiag.machine.kernels.simd import WORD_BITS, Pointer, locate, shift_right

TABLE_SIZE = 8192
_UINT32_RANGE = 2**32
_WYRAND_INCREMENT = 0x2D358DCCAA6C78A5


class RandomTables(NamedTuple):
    permutation: Integers  # int16: a shuffle of range(TABLE_SIZE), wrapped around by one word
    decrements: Integers  # int8: -1 with probability 1/s, else 0; followed by a run of zeros
    acceptance_threshold: int  # of 2**32: how often a window is read from the draws, not the zeros


class RandomStream:
    """A seeded stream of random draws. `position` counts the draws consumed so far."""

    def __init__(self, seed: int | None, s: float, n_padded_literals: int) -> None:
        self._base_key = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        self.position = 0
        permutation = self.draw_permutation(TABLE_SIZE).astype(np.int16)
        # The table holds an integer number of hits. Round up, and cancel the excess by sometimes
        # reading zeros instead, which keeps the probability 1/s exact for any s.
        n_hits = math.ceil(TABLE_SIZE / s)
        draws = np.resize(-(permutation < n_hits).astype(np.int8), TABLE_SIZE + n_padded_literals)
        self.tables = RandomTables(
            np.resize(permutation, TABLE_SIZE + WORD_BITS),
            np.concatenate([draws, np.zeros(n_padded_literals, np.int8)]),
            round(TABLE_SIZE / s / n_hits * _UINT32_RANGE),
        )

    def reserve_key(self, n_draws: int) -> int:
        """Consume `n_draws` draws. Return the key for which `draw_bits(key, i)` is the i-th."""
        key = self._base_key + self.position * _WYRAND_INCREMENT
        self.position += n_draws
        return (key + 2**63) % 2**64 - 2**63

    def draw_permutation(self, length: int) -> Indices:
        indices = np.arange(length, dtype=np.int64)
        _shuffle_in_place(self.reserve_key(length), indices)
        return indices

    def draw_uniform(self, length: int) -> Floats:
        values = np.empty(length)
        _fill_uniform(self.reserve_key(length), values)
        return values


@compile_inline
def draw_bits(key: int, index: int) -> int:
    """Return 64 random bits: Wang Yi's wyrand generator, `index` steps after the state `key`."""
    state = simd.multiply_add(index, _WYRAND_INCREMENT, key)
    return int(simd.fold_product(state, state ^ -0x7447B46C69D15337))


@compile_inline
def to_index(random_bits: int, length: int) -> int:
    """Map the high 32 random bits to `range(length)`, by multiply and shift."""
    return int(shift_right(shift_right(random_bits, 32) * length, 32))


@compile_inline
def to_uniform(random_bits: int) -> float:
    """Map the high 32 random bits to [0, 1)."""
    return float(shift_right(random_bits, 32) / _UINT32_RANGE)


@compile_inline
def draw_mask(tables: RandomTables, random_bits: int, probability: float) -> int:
    """Return a word in which each bit is set with the given probability."""
    # Stochastic rounding of the bound keeps probabilities exact far below 1 / TABLE_SIZE.
    bound = int(probability * TABLE_SIZE + to_uniform(random_bits))
    return int(simd.mask_below(locate(tables.permutation, random_bits & (TABLE_SIZE - 1)), bound))


@compile_inline
def draw_decrements(tables: RandomTables, random_bits: int, n_padded_literals: int) -> Pointer:
    """Return a pointer to one draw per literal: -1 with probability 1/s, else 0."""
    is_accepted = shift_right(random_bits, 32) < tables.acceptance_threshold
    offset = random_bits & (TABLE_SIZE - 1) if is_accepted else TABLE_SIZE + n_padded_literals
    return locate(tables.decrements, offset)


@compile_kernel
def _shuffle_in_place(key: int, indices: Indices) -> None:
    """Fisher-Yates shuffle."""
    items = locate(indices)
    for i in range(1, len(indices)):
        j = to_index(draw_bits(key, i), i + 1)
        items[i], items[j] = items[j], items[i]


@compile_kernel
def _fill_uniform(key: int, values: Floats) -> None:
    for index in range(len(values)):
        values[index] = to_uniform(draw_bits(key, index))
