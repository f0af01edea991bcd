"""A machine's time and memory as closed-form estimates, so that no report depends on a clock."""

import math
from dataclasses import dataclass

from tmdiag.base.arrays import round_up
from tmdiag.machine.engines import compute_crisp_chunk_rows
from tmdiag.machine.geometry import Geometry, count_words
from tmdiag.machine.kernels.rng import TABLE_SIZE
from tmdiag.machine.kernels.simd import TILE_BITS, TILE_WORDS, WORD_BITS


@dataclass(frozen=True)
class MachineDimensions:
    """The sizes that determine a machine's cost."""

    geometry: Geometry
    n_banks: int
    n_clauses: int
    n_outputs: int
    state_bytes: int

    @property
    def n_automata(self) -> int:
        return self.n_banks * self.n_clauses * self.geometry.n_literals

    @property
    def setup_nanoseconds(self) -> float:
        return 1e6 + 4 * self.n_automata + self.n_outputs * (8 * self.n_clauses + self.n_outputs)

    def estimate_crisp_row_ns(self, n_summed: float, n_updated: float, is_weighted: bool) -> float:
        """Estimate the nanoseconds to train on a row, from its summed and its updated outputs."""
        n_words, n_clauses = self.geometry.n_words, self.n_clauses
        match_ns = 0.5 + 0.2 * n_words
        if self.geometry.is_convolutional:
            match_ns += 15 * n_words * math.ceil(self.geometry.n_patches / TILE_BITS)
        evaluation_ns = min(n_summed, self.n_banks) * round_up(n_clauses, TILE_WORDS) * match_ns
        sum_ns = n_summed * (12 + 4 * is_weighted * count_words(n_clauses))
        feedback_ns = n_updated * (20 + n_clauses * (0.8 + 0.2 * is_weighted + 0.2 * n_words))
        return 100 + 2 * self.n_outputs + evaluation_ns + sum_ns + feedback_ns

    @property
    def resident_bytes(self) -> int:
        """The memory held for the machine's lifetime."""
        states = self.n_banks * self.n_clauses * self._n_padded_literals * self.state_bytes
        tables, targets = 3 * TABLE_SIZE + 2 * self._n_padded_literals, 9 * self.n_outputs**2
        buffers = self._include_bytes + self._weight_bytes + self._patch_bytes
        return states + tables + targets + buffers

    @property
    def construction_bytes(self) -> int:
        """The peak temporary memory while the machine is constructed."""
        tables = 16 * TABLE_SIZE + self._n_padded_literals
        return max(12 * self._include_bytes, 2 * self._weight_bytes, tables)

    @property
    def crisp_working_bytes(self) -> int:
        """The peak temporary memory of `CrispEngine` on one chunk of rows."""
        geometry, n_clauses = self.geometry, self.n_banks * self.n_clauses
        row_bytes = n_clauses // 8 + 1 + 4 * self.n_outputs + geometry.n_bits // 8
        n_rows = compute_crisp_chunk_rows(n_clauses)
        total = 2 * self._weight_bytes + self._patch_bytes + n_rows * row_bytes
        if geometry.is_convolutional:
            return total + (3 * geometry.n_features + 24) * geometry.n_patches
        return total + n_rows * (self._n_padded_literals // 8)

    @property
    def _n_padded_literals(self) -> int:
        return self.geometry.n_words * WORD_BITS

    @property
    def _include_bytes(self) -> int:
        return self.n_banks * round_up(self.n_clauses, TILE_WORDS) * self._n_padded_literals // 8

    @property
    def _weight_bytes(self) -> int:
        return 4 * self.n_outputs * round_up(self.n_clauses, WORD_BITS)

    @property
    def _patch_bytes(self) -> int:
        geometry = self.geometry
        if not geometry.is_convolutional:
            return 0
        n_columns = geometry.n_literals + 1 + self.n_banks * round_up(self.n_clauses, TILE_WORDS)
        column_bytes = round_up(geometry.n_patches, TILE_BITS) // 8
        return n_columns * column_bytes + 8 * self.n_clauses * geometry.n_words
