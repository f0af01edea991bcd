"""The crisp and fuzzy engines, which allocate the kernels' buffers and call them."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from tmdiag.base import arrays
from tmdiag.base.arrays import Array, Indices, Integers, PackedBits, Scores, allocate_zeros
from tmdiag.machine.geometry import Geometry
from tmdiag.machine.kernels import clauses, fuzzy, packing, structs, training
from tmdiag.machine.kernels.rng import RandomTables
from tmdiag.machine.kernels.simd import TILE_BITS, TILE_WORDS, WORD_BITS
from tmdiag.machine.kernels.structs import ClauseBanks, LearningRules, SampleBuffers
from tmdiag.machine.kernels.training import TrainingBatch, TrainingSchedule

Runner = Callable[[LearningRules, RandomTables, TrainingSchedule], None]

FUZZY_CHUNK_BYTES = 2**22
"""The approximate working memory for a chunk of rows, unless a single tile needs more."""
# Kernels return to Python after about this many clause words, to check for cancellation.
_WORDS_PER_CALL = 50_000_000
# Banks that together exceed a core's cache are trained one at a time.
_CACHE_BYTES = 2**19


class Engine(ABC):
    """Runs the kernels on one machine's clause banks, with thread-local scratch buffers."""

    _ranges_per_thread = 1

    def __init__(self, geometry: Geometry, banks: ClauseBanks) -> None:
        self.geometry, self.banks = geometry, banks
        self.n_banks, self.n_clauses = banks.states.shape[:2]
        self.n_outputs = len(banks.weights)
        self.all_clauses_mask = arrays.pack_bits(np.ones((self.n_banks, self.n_clauses), bool))
        self._local = threading.local()

    def partition_outputs(self, rules: LearningRules, n_threads: int) -> list[tuple[int, int]]:
        """Return (start, stop) ranges of outputs that can be trained independently."""
        if self.n_banks == 1 or rules.negatives == structs.FOCUSED_NEGATIVE:
            return [(0, self.n_outputs)]
        is_large = self.banks.states.nbytes > _CACHE_BYTES
        n_ranges = 1 if n_threads == 1 else self._ranges_per_thread * n_threads
        n_ranges = self.n_outputs if is_large else min(n_ranges, self.n_outputs)
        return list(pairwise(self.n_outputs * index // n_ranges for index in range(n_ranges + 1)))

    @abstractmethod
    def compute_steps_per_call(self, n_outputs: int) -> int:
        """Return how many steps a kernel may run on `n_outputs` between cancellation checks."""

    @abstractmethod
    def bind_batch(self, batch: TrainingBatch, steps: Indices, masks: PackedBits | None) -> Runner:
        """Bind a batch and literal `masks` to a function that runs `steps` on some outputs."""

    @property
    @abstractmethod
    def rows_per_chunk(self) -> int: ...

    @abstractmethod
    def evaluate_clauses(self, rules: LearningRules, rows: PackedBits) -> Array:
        """Return the clause outputs (banks, clauses, ...) of packed rows, in the native format."""

    @abstractmethod
    def sum_votes(self, outputs: Array, weights: Integers) -> Scores:
        """Return the class sums (outputs, padded rows) of native clause outputs."""

    @abstractmethod
    def unpack_outputs(self, outputs: Array, n_rows: int) -> Array:
        """Convert native clause outputs to (banks, clauses, rows)."""

    @abstractmethod
    def count_firings(self, outputs: Array, n_rows: int) -> Integers:
        """Return the number of rows with a nonzero output for each clause (banks, clauses)."""


class CrispEngine(Engine):
    """For Boolean clauses. Native clause outputs are packed, with a bit per row."""

    def compute_steps_per_call(self, n_outputs: int) -> int:
        n_words = self.geometry.n_words
        if self.geometry.is_convolutional:
            n_words *= TILE_WORDS * math.ceil(self.geometry.n_patches / TILE_BITS)
        return max(1, _WORDS_PER_CALL // (n_outputs * self.n_clauses * (n_words + 2)))

    def bind_batch(self, batch: TrainingBatch, steps: Indices, masks: PackedBits | None) -> Runner:
        def run(rules: LearningRules, tables: RandomTables, schedule: TrainingSchedule) -> None:
            if not hasattr(local := self._local, "buffers"):
                shapes = (self.n_outputs + 1,), (self.n_outputs,), self.all_clauses_mask.shape
                local.buffers = SampleBuffers(*(allocate_zeros(size, np.int64) for size in shapes))
                local.patches = self.geometry.allocate_patch_buffers(self.n_banks, self.n_clauses)
            buffers = local.patches, local.buffers
            training.run_schedule(self.banks, rules, tables, *buffers, masks, batch, schedule)

        return run

    @property
    def rows_per_chunk(self) -> int:
        n_rows = compute_crisp_chunk_rows(self.n_banks * self.n_clauses)
        if self.geometry.is_convolutional:
            return min(n_rows, self.compute_steps_per_call(self.n_outputs))
        return n_rows

    def evaluate_clauses(self, rules: LearningRules, rows: PackedBits) -> PackedBits:
        geometry, includes = self.geometry, self.banks.includes
        n_words = arrays.round_up(len(rows), TILE_BITS) // WORD_BITS
        outputs = allocate_zeros((self.n_banks, self.n_clauses, n_words), np.int64)
        if patches := geometry.allocate_patch_buffers(self.n_banks, self.n_clauses):
            clauses.evaluate_images(includes, patches, geometry.to_kernel_layout(rows), outputs)
        else:
            columns = packing.to_literal_columns(rows, geometry.n_bits, geometry.negated_literals)
            clauses.evaluate_columns(includes, columns, outputs)
        if not rules.empty_clause_fires:
            clauses.clear_empty_clauses(includes, outputs)
        return outputs

    def sum_votes(self, outputs: PackedBits, weights: Integers) -> Scores:
        sums = allocate_zeros((self.n_outputs, outputs.shape[2] * WORD_BITS), np.int32)
        clauses.accumulate_votes(outputs, weights, sums)
        return sums

    def unpack_outputs(self, outputs: PackedBits, n_rows: int) -> Array:
        return arrays.unpack_bits(outputs, n_rows)

    def count_firings(self, outputs: PackedBits, n_rows: int) -> Integers:
        return packing.count_set_bits(outputs)


class FuzzyEngine(Engine):
    """For fuzzy clauses. Native clause outputs are votes, as a uint8 or uint16 per row."""

    _ranges_per_thread = 4  # classes need unequal work, so smaller tasks balance the load

    def __init__(
        self, geometry: Geometry, banks: ClauseBanks, max_vote: int, rules: fuzzy.FuzzyRules
    ) -> None:
        super().__init__(geometry, banks)
        self._max_vote, self._dtype = max_vote, choose_vote_dtype(max_vote)
        self._fuzzy_rules = rules

    def compute_steps_per_call(self, n_outputs: int) -> int:
        words_per_step = n_outputs * self.n_clauses * (self._fuzzy_rules.n_decrements + 2)
        max_steps = 8 * FUZZY_CHUNK_BYTES // self.geometry.n_literals
        return _round_to_tiles(min(max_steps, _WORDS_PER_CALL // words_per_step), max_tiles=32)

    def bind_batch(self, batch: TrainingBatch, steps: Indices, masks: PackedBits | None) -> Runner:
        row_indices = np.maximum(steps, ~steps)
        columns = packing.to_false_literal_tiles(batch.rows, row_indices, self.geometry.n_bits)
        batch = batch._replace(target_indices=batch.target_indices[row_indices])

        def run(rules: LearningRules, tables: RandomTables, schedule: TrainingSchedule) -> None:
            if not hasattr(self._local, "cache"):
                self._local.cache = self._allocate_vote_cache()
            inputs = self._fuzzy_rules, self._local.cache, columns, batch
            fuzzy.run_schedule(self.banks, rules, tables, *inputs, schedule)

        return run

    def _allocate_vote_cache(self) -> fuzzy.VoteCache:
        # With a row pitch of 512, the lanes of one step would map to only a few cache sets.
        lanes = allocate_zeros((self.n_clauses, TILE_BITS + WORD_BITS), self._dtype)
        max_excluded = 2 * self._fuzzy_rules.n_decrements + 1
        # In the order of VoteCache's fields: three per-clause arrays, a list, and the scratch.
        sizes = *[self.n_clauses + 2] * 3, max_excluded, fuzzy.SCRATCH_WORDS
        buffers = (allocate_zeros((size,), np.int64) for size in sizes)
        slack = int(np.iinfo(self._dtype).max) - self._max_vote
        return fuzzy.VoteCache(self._max_vote, slack, lanes, *buffers)

    @property
    def rows_per_chunk(self) -> int:
        row_bytes = self.n_banks * self.n_clauses + 4 * self.n_outputs
        row_bytes += self.geometry.n_literals // 5
        return _round_to_tiles(FUZZY_CHUNK_BYTES // 4 // row_bytes, max_tiles=16)

    def evaluate_clauses(self, rules: LearningRules, rows: PackedBits) -> Array:
        tiles = packing.to_false_literal_tiles(rows, np.arange(len(rows)), self.geometry.n_bits)
        shape = self.n_banks, self.n_clauses, len(tiles) * TILE_BITS
        votes = arrays.allocate_empty(shape, self._dtype)
        scratch = arrays.allocate_empty((fuzzy.SCRATCH_WORDS,), np.int64)
        fuzzy.compute_votes(self.banks.includes, tiles, self._max_vote, votes, scratch)
        return votes

    def sum_votes(self, outputs: Array, weights: Integers) -> Scores:
        sums = allocate_zeros((self.n_outputs, outputs.shape[2]), np.int32)
        fuzzy.accumulate_votes(outputs, weights, sums)
        return sums

    def unpack_outputs(self, outputs: Array, n_rows: int) -> Array:
        return outputs[..., :n_rows].astype(np.int32)

    def count_firings(self, outputs: Array, n_rows: int) -> Integers:
        return np.asarray(np.count_nonzero(outputs[..., :n_rows], axis=2))


def compute_crisp_chunk_rows(n_clauses: int) -> int:
    """Return the rows per prediction chunk that keep packed clause outputs within about 16 MiB."""
    return _round_to_tiles(8 * 2**24 // n_clauses, max_tiles=4)


def choose_vote_dtype(max_vote: int) -> type[np.uint8] | type[np.uint16]:
    """Return uint8 if that leaves `VoteCache` enough slack above `max_vote`, else uint16."""
    return np.uint8 if max_vote <= 208 else np.uint16


def _round_to_tiles(n_rows: int, max_tiles: int) -> int:
    """Round `n_rows` down to whole tiles of 512 rows, from 1 to `max_tiles` of them."""
    return TILE_BITS * min(max_tiles, max(1, n_rows // TILE_BITS))
