"""`Machine`, which is classic, weighted, coalesced, convolutional or fuzzy by its settings."""

import copy
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from tmdiag.base import arrays
from tmdiag.base.arrays import Array, Indices, Integers, Labels, Mask, Scores, allocate_zeros
from tmdiag.base.cancellation import raise_if_cancelled
from tmdiag.base.errors import InputError
from tmdiag.base.limits import count_usable_cores
from tmdiag.base.validation import as_integers, require_length
from tmdiag.machine import targets
from tmdiag.machine.engines import Engine
from tmdiag.machine.geometry import count_words, wrap_rows
from tmdiag.machine.kernels.rng import RandomStream
from tmdiag.machine.kernels.simd import TILE_WORDS, WORD_BITS
from tmdiag.machine.kernels.structs import FAULTS, ClauseBanks
from tmdiag.machine.kernels.training import TrainingBatch
from tmdiag.machine.settings import MachineSettings
from tmdiag.machine.training import OrderedThreadPool, ScheduleRunner, pack_training_rows

FeedbackFault = Literal["no-type-ii", "no-forgetting"]

# Below this much estimated work per thread, starting another thread does not pay off.
_MIN_SECONDS_PER_THREAD = 0.004
_MAX_CLASS_SUM = 2**31 - 1


class Machine:
    """A Tsetlin Machine with states (banks, clauses, literals) and weights (outputs, clauses).

    `fault` injects a common implementation bug, for comparison with a user's machine, and is not
    saved. With "no-type-ii", Type II feedback updates no automaton. With "no-forgetting", Type Ib
    feedback decrements only false literals.
    """

    threads: int | None = 1
    """The maximum threads per call, or None for all usable cores. It never changes a result."""

    def __init__(
        self,
        settings: MachineSettings,
        n_bits: int,
        n_classes: int,
        seed: int | None = None,
        fault: FeedbackFault | None = None,
    ) -> None:
        n_bits, n_classes = _to_int(n_bits, "nBits", 1), _to_int(n_classes, "nClasses", 1)
        seed = None if seed is None else _to_int(seed, "seed")
        if fault not in FAULTS:
            raise InputError("fault", f"must be one of {FAULTS}, got {fault!r}")
        dims = settings.compute_dimensions(n_bits, n_classes)
        self.settings, self.geometry, self.n_clauses = settings, dims.geometry, dims.n_clauses
        self.n_bits, self.n_literals = n_bits, dims.geometry.n_literals
        self.n_classes = 2 if settings.task == "binary" else dims.n_outputs
        self.n_outputs, self.n_banks = dims.n_outputs, dims.n_banks

        rules = settings.build_rules(self.n_literals, self.n_outputs)
        self._rules = rules._replace(fault=FAULTS.index(fault))
        self._rng = RandomStream(seed, settings.s, rules.n_words * WORD_BITS)
        n_groups, n_blocks = math.ceil(self.n_clauses / TILE_WORDS), count_words(self.n_clauses)
        states_shape = self.n_banks, self.n_clauses, rules.n_words * WORD_BITS
        self._banks = ClauseBanks(
            states=allocate_zeros(states_shape, np.int8 if dims.state_bytes == 1 else np.int16),
            includes=allocate_zeros((self.n_banks, n_groups, rules.n_words, TILE_WORDS), np.int64),
            weights=allocate_zeros((self.n_outputs, n_blocks * WORD_BITS), np.int32),
            polarities=np.zeros((self.n_outputs, n_blocks), np.int64),
        )
        self._banks.states.fill(-1)  # padding literals stay excluded
        self._store_states(np.array(settings.initial_state))
        self._store_weights(self._draw_initial_weights())
        self.is_untrained = True
        """True until the machine is trained, or is assigned states or weights."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_engine"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Unpickled arrays may be unaligned, read-only or shared with the original.
        vars(self).update(state)
        self._banks = ClauseBanks(*map(arrays.copy_aligned, self._banks))
        self._rng = copy.deepcopy(self._rng)

    def copy(self) -> Self:
        """Return an independent machine that continues training exactly as this one would."""
        return copy.copy(self)

    @property
    def rng_position(self) -> int:
        """The random draws consumed. With the seed, states and weights, it determines training."""
        return self._rng.position

    @rng_position.setter
    def rng_position(self, position: int) -> None:
        self._rng.position = position

    @property
    def states(self) -> Integers:
        """A read-only copy of the states (banks, clauses, literals). Assign to replace them."""
        states = self._banks.states[..., : self.n_literals]
        return _make_read_only(np.add(states, self.settings.include_state, dtype=np.int32))

    @states.setter
    def states(self, states: ArrayLike) -> None:
        states = as_integers(states, "states", *self.settings.state_range)
        require_shape(states, "states", (self.n_banks, self.n_clauses, self.n_literals))
        self._store_states(states)
        self.is_untrained = False

    @property
    def weights(self) -> Integers:
        """A read-only copy of the signed weights (outputs, clauses). Assign to replace them."""
        return _make_read_only(self._banks.weights[:, : self.n_clauses].copy())

    @weights.setter
    def weights(self, weights: ArrayLike) -> None:
        weights = as_integers(weights, "weights", -_MAX_CLASS_SUM, _MAX_CLASS_SUM).astype(np.int64)
        require_shape(weights, "weights", (self.n_outputs, self.n_clauses))
        if np.abs(weights).sum(axis=1).max() > _MAX_CLASS_SUM // self.settings.max_vote:
            raise InputError("weights", f"a class sum could exceed {_MAX_CLASS_SUM} in magnitude")
        self._store_weights(weights)
        self.is_untrained = False

    @property
    def included(self) -> Mask:
        """Whether each clause includes each literal (banks, clauses, literals)."""
        return self._banks.states[..., : self.n_literals] >= 0

    def iter_centered_states(self) -> Iterator[Integers]:
        """Yield blocks (clauses, literals) of states, shifted so the highest exclude state is 0."""
        states = self._banks.states
        for block in arrays.iter_row_blocks(states.reshape(-1, states.shape[2])):
            yield np.add(block[:, : self.n_literals], 1, dtype=np.int32)

    def fit(
        self,
        X: ArrayLike,
        Y: ArrayLike,
        shuffle: bool = True,
        clause_drop_p: float = 0.0,
        *,
        epochs: int = 1,
    ) -> Self:
        """Continue training from the current state. Dropped clauses are redrawn every epoch."""
        if not 0 <= clause_drop_p <= 1:
            raise InputError("clause_drop_p", f"must be from 0 to 1, got {clause_drop_p}")
        epochs, batch = _to_int(epochs, "epochs"), self.prepare_batch(X, Y)
        with self._create_pool(len(batch.rows), epochs) as pool:
            for _ in range(epochs):
                runner, steps = self._prepare_epoch(len(batch.rows), shuffle, clause_drop_p)
                runner.submit_steps(pool, batch, steps)
        return self

    def score(self, X: ArrayLike) -> Scores:
        """Return the unclipped class sums (rows, outputs)."""
        return self._compute_class_sums(X)

    def predict(self, X: ArrayLike) -> Labels:
        return targets.decode_class_sums(self.settings, self._compute_class_sums(X))

    def clause_outputs(self, X: ArrayLike) -> Array:
        """Return (rows, banks, clauses): whether each clause fires, or a fuzzy clause's vote."""
        chunks = (self._engine.unpack_outputs(*chunk) for chunk in self.iter_clause_outputs(X))
        return np.concatenate([chunk.transpose(2, 0, 1) for chunk in chunks])

    def prepare_batch(self, X: ArrayLike, Y: ArrayLike) -> TrainingBatch:
        """Validate and pack training rows for `train_epoch` and `run_schedule`."""
        rows = wrap_rows(X, self.n_bits)
        with OrderedThreadPool(self._count_threads(1e-9 * len(rows) * self.n_bits)) as pool:
            packed_rows = pack_training_rows(self.geometry, rows, pool)
        labels = targets.validate_labels(Y, "Y", self.settings.task, self.n_classes)
        require_length(labels, "Y", len(rows))
        self.settings = targets.with_label_range(self.settings, labels)
        vote_targets = targets.compute_vote_targets(self.settings, self.n_outputs, labels)
        return TrainingBatch(packed_rows, *vote_targets)

    def train_epoch(
        self, batch: TrainingBatch, shuffle: bool = True, clause_drop_p: float = 0.0
    ) -> Integers:
        """Train on each row once, and return the churn (steps, 3) as `run_schedule` does."""
        churn = np.zeros((len(batch.rows), 3), np.int32)
        with self._create_pool(len(batch.rows)) as pool:
            runner, steps = self._prepare_epoch(len(batch.rows), shuffle, clause_drop_p)
            runner.submit_steps(pool, batch, steps, churn)
        return churn

    def run_schedule(
        self, batch: TrainingBatch, schedule: Indices, clause_drop_p: float = 0.0
    ) -> tuple[Scores, Integers]:
        """Train on row `r` at each step `r` of `schedule`, and predict it at each step `~r`.

        Returns the class sums of the predicted rows (rows, outputs), and the churn (steps, 3):
        the numbers of flipped automata, of changed clauses and of polarity changes.
        """
        steps, n_rows = np.array(schedule, np.int64), len(batch.rows)
        if len(steps) and not -n_rows <= steps.min() <= steps.max() < n_rows:
            raise InputError("schedule", f"has a row index outside the batch's {n_rows} rows")
        step_sums = np.zeros((len(steps), self.n_outputs), np.int32)
        churn = np.zeros((len(steps), 3), np.int32)
        with self._create_pool(len(steps)) as pool:
            runner = self._create_runner(len(steps), clause_drop_p)
            runner.submit_steps(pool, batch, steps, churn, step_sums)
        class_sums, is_prediction = np.zeros((n_rows, self.n_outputs), np.int32), steps < 0
        class_sums[~steps[is_prediction]] = step_sums[is_prediction]
        return class_sums, churn

    def iter_clause_outputs(self, X: ArrayLike) -> Iterator[tuple[Array, int]]:
        """Yield the clause outputs (banks, clauses, ...) and the row count of each chunk of `X`.

        The last axis is packed with a bit per row, or for a fuzzy machine has a vote per row.
        """
        rows, chunk_size = wrap_rows(X, self.n_bits), self._engine.rows_per_chunk
        for start in range(0, max(1, len(rows)), chunk_size):
            raise_if_cancelled()
            chunk = rows.pack_rows(slice(start, start + chunk_size))
            yield self._engine.evaluate_clauses(self._rules, chunk), len(chunk)

    def count_firings(self, outputs: Array, n_rows: int) -> Integers:
        """Count the nonzero outputs (banks, clauses) in a chunk from `iter_clause_outputs`."""
        return self._engine.count_firings(outputs, n_rows)

    def sum_votes(self, outputs: Array, weights: Integers | None = None) -> Scores:
        """Return the class sums (padded rows, outputs) of a chunk from `iter_clause_outputs`.

        `weights` (outputs, clauses) overrides the machine's own weights.
        """
        if weights is None:
            return self._engine.sum_votes(outputs, self._banks.weights).T
        weights = np.array(weights, np.int32, order="C")
        require_shape(weights, "weights", (self.n_outputs, self.n_clauses))
        return self._engine.sum_votes(outputs, weights).T

    def _compute_class_sums(self, X: ArrayLike) -> Scores:
        rows, engine = wrap_rows(X, self.n_bits), self._engine
        class_sums = np.empty((len(rows), self.n_outputs), np.int32)

        def score_chunk(chunk: slice) -> None:
            packed_rows = rows.pack_rows(chunk)
            outputs = engine.evaluate_clauses(self._rules, packed_rows)
            class_sums[chunk] = self.sum_votes(outputs)[: len(packed_rows)]

        with self._create_pool(len(rows) // 4) as pool:
            pool.submit_chunks(len(rows), engine.rows_per_chunk, score_chunk)
        return class_sums

    @cached_property
    def _engine(self) -> Engine:
        return self.settings.create_engine(self.geometry, self._banks)

    def _create_pool(self, n_steps: int, epochs: int = 1) -> OrderedThreadPool:
        """Return a thread pool sized for `epochs` passes over `n_steps` training steps."""
        if self.threads == 1:
            return OrderedThreadPool(1)
        estimate, sizes = self.settings.estimate_seconds, (self.n_bits, self.n_classes, epochs)
        seconds = estimate(n_steps, *sizes) - estimate(0, *sizes)
        return OrderedThreadPool(self._count_threads(seconds))

    def _count_threads(self, seconds: float) -> int:
        """Return the number of threads to use for `seconds` of estimated CPU work."""
        limit = count_usable_cores() if self.threads is None else self.threads
        return max(1, min(_to_int(limit, "threads", 1), int(seconds / _MIN_SECONDS_PER_THREAD)))

    def _prepare_epoch(
        self, n_rows: int, shuffle: bool, clause_drop_p: float
    ) -> tuple[ScheduleRunner, Indices]:
        """Draw an epoch's row order and then its dropout masks. Return its runner and the order."""
        order = self._rng.draw_permutation(n_rows) if shuffle else np.arange(n_rows)
        return self._create_runner(n_rows, clause_drop_p or self.settings.clause_drop_p), order

    def _create_runner(self, n_steps: int, clause_drop_p: float) -> ScheduleRunner:
        """Return a runner with new dropout masks. Mark the machine as trained if `n_steps` > 0."""
        self.is_untrained &= not n_steps
        runner = ScheduleRunner(self._engine, self._rules, self._rng)
        runner.draw_dropout_masks(self.settings, clause_drop_p)
        return runner

    def _draw_initial_weights(self) -> Integers:
        """Return the clause polarities, shuffled for each output if the machine is coalesced."""
        signs = self.settings.compute_polarities().astype(np.int8)
        if not self.settings.coalesced:
            return signs
        orders = (self._rng.draw_permutation(len(signs)) for _ in range(self.n_outputs))
        return np.array([signs[order] for order in orders])

    def _store_states(self, states: Integers) -> None:
        """Store `states` relative to the include state, and rebuild the include masks."""
        banks, include_state = self._banks, np.int32(self.settings.include_state)
        np.subtract(states, include_state, banks.states[..., : self.n_literals], casting="unsafe")
        n_banks, n_groups, n_words, _ = banks.includes.shape
        masks = np.zeros((n_banks, n_groups * TILE_WORDS, n_words), int)
        masks[:, : self.n_clauses] = arrays.pack_bits(self.included)
        banks.includes[...] = masks.reshape(n_banks, -1, TILE_WORDS, n_words).transpose(0, 1, 3, 2)

    def _store_weights(self, weights: Integers) -> None:
        """Store `weights`, rebuild the polarity masks, and enable the unit-weight fast path."""
        self._banks.weights[:, : self.n_clauses] = weights
        self._banks.polarities[...] = arrays.pack_bits(self._banks.weights >= 0)
        has_unit_weights = bool((np.abs(weights) == 1).all()) and not self._rules.learn_weights
        self._rules = self._rules._replace(has_unit_weights=has_unit_weights)


def _to_int(value: Any, name: str, minimum: int = 0) -> int:
    """Validate an integer and return a Python int: sizes could overflow a narrow numpy dtype."""
    if not isinstance(value, int | np.integer) or value < minimum:
        raise InputError(name, f"must be an integer >= {minimum}, got {value!r:.40}")
    return int(value)


def _make_read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array


def require_shape(array: Array, name: str, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise InputError(name, f"has shape {list(array.shape)}, expected {list(shape)}")
