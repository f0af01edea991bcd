"""The training loop, which splits a schedule into chunks of steps and ranges of outputs."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, cast

import numpy as np

from tmdiag.base.arrays import Indices, Integers, PackedBits, Scores, pack_bits
from tmdiag.base.cancellation import raise_if_cancelled
from tmdiag.machine.engines import Engine
from tmdiag.machine.geometry import DenseRows, Geometry, SparseRows
from tmdiag.machine.kernels.rng import RandomStream
from tmdiag.machine.kernels.structs import LearningRules
from tmdiag.machine.kernels.training import TrainingBatch, TrainingSchedule
from tmdiag.machine.settings import MachineSettings

# Sparse rows that would exceed this size once packed are packed lazily, one chunk at a time.
_MAX_PACKED_BYTES = 2**25
_CHUNK_BYTES = 2**19
_CHURN_LOCK = threading.Lock()


class OrderedThreadPool:
    """Runs tasks with the same key in order, and others concurrently. Size 1 runs them inline."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._executor = ThreadPoolExecutor(size) if size > 1 else None
        self._pending: dict[int, Future[None]] = {}

    def submit(self, key: int, task: Callable[..., None], *arguments: Any) -> None:
        """Wait for the previous task with `key`, which bounds the queue, and then start `task`."""
        raise_if_cancelled()
        if not self._executor:
            task(*arguments)
            return
        if key in self._pending:
            self._pending.pop(key).result()
        self._pending[key] = self._executor.submit(task, *arguments)

    def submit_chunks(self, length: int, chunk_size: int, task: Callable[[slice], None]) -> None:
        """Submit `task` for each consecutive slice of `range(length)`."""
        for index, start in enumerate(range(0, length, chunk_size)):
            self.submit(index % (4 * self.size), task, slice(start, start + chunk_size))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._executor:
            self._executor.shutdown(cancel_futures=error_type is not None)
            if error_type is None:
                for future in self._pending.values():
                    future.result()  # raises the task's exception, if any


@dataclass(frozen=True)
class _LazyPackedRows:
    """A substitute for `TrainingBatch.rows` that packs rows when they are indexed."""

    geometry: Geometry
    rows: SparseRows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row_indices: Indices) -> PackedBits:
        return self.geometry.to_kernel_layout(self.rows.pack_rows(row_indices))


def pack_training_rows(
    geometry: Geometry, rows: DenseRows | SparseRows, pool: OrderedThreadPool
) -> PackedBits:
    """Pack `rows` in the kernel layout. The result is complete when `pool` exits."""
    row_bytes = 8 * geometry.n_row_words
    if isinstance(rows, SparseRows) and len(rows) * row_bytes > _MAX_PACKED_BYTES:
        return cast(PackedBits, _LazyPackedRows(geometry, rows))
    packed_rows = np.empty((len(rows), geometry.n_row_words), np.int64)

    def pack_chunk(chunk: slice) -> None:
        geometry.to_kernel_layout(rows.pack_rows(chunk), packed_rows[chunk])

    pool.submit_chunks(len(rows), max(1, _CHUNK_BYTES // row_bytes), pack_chunk)
    return packed_rows


class ScheduleRunner:
    """Runs training steps under one draw of the clause and literal dropout masks."""

    def __init__(self, engine: Engine, rules: LearningRules, rng: RandomStream) -> None:
        self._engine, self._rules, self._rng = engine, rules, rng
        self._clause_masks = engine.all_clauses_mask
        self._literal_masks: PackedBits | None = None

    def draw_dropout_masks(self, settings: MachineSettings, clause_drop_p: float) -> None:
        """Draw the clauses that neither vote nor get feedback, then the literals to ignore."""
        n_banks, n_literals = self._engine.n_banks, self._engine.geometry.n_literals
        if clause_drop_p:
            draws = self._rng.draw_uniform(n_banks * settings.n_clauses)
            self._clause_masks = pack_bits(draws.reshape(n_banks, -1) >= clause_drop_p)
        if settings.literal_drop_p:
            n_masks = n_banks if settings.library_profile.drops_literals_per_bank else 1
            draws = self._rng.draw_uniform(n_masks * n_literals)
            is_active = np.ones((n_banks + 1, n_literals), bool)  # the last row is for prediction
            is_active[:-1] = draws.reshape(n_masks, -1) >= settings.literal_drop_p
            self._literal_masks = pack_bits(is_active)

    def submit_steps(
        self,
        pool: OrderedThreadPool,
        batch: TrainingBatch,
        steps: Indices,
        churn: Integers | None = None,
        class_sums: Scores | None = None,
    ) -> None:
        """Submit `steps` to `pool` without waiting, so that consecutive epochs can overlap.

        Accumulates into `churn` (steps, 3). Prediction steps write `class_sums` (steps, outputs).
        """
        engine, is_lazy = self._engine, not isinstance(batch.rows, np.ndarray)
        sums = np.empty((0, engine.n_outputs), np.int32) if class_sums is None else class_sums
        output_ranges = engine.partition_outputs(self._rules, pool.size)
        chunk_size = engine.compute_steps_per_call(engine.n_outputs // len(output_ranges))
        if is_lazy:
            max_rows = _MAX_PACKED_BYTES // 32 // engine.geometry.n_row_words
            chunk_size = min(chunk_size, max(512, max_rows))
        for start in range(0, len(steps), chunk_size):
            chunk = slice(start, start + chunk_size)
            rows, order = _gather_rows(batch, steps[chunk]) if is_lazy else (batch, steps[chunk])
            run = engine.bind_batch(rows, order, self._literal_masks)
            run = partial(run, self._rules, self._rng.tables)
            key = self._rng.reserve_key(int(np.count_nonzero(order >= 0)))
            for index, output_range in enumerate(output_ranges):
                outputs = np.zeros((len(order), 3), np.int32), sums[chunk]
                task = TrainingSchedule(order, key, *output_range, self._clause_masks, *outputs)
                pool.submit(index, _run_task, run, task, None if churn is None else churn[chunk])


def _gather_rows(batch: TrainingBatch, steps: Indices) -> tuple[TrainingBatch, Indices]:
    """Return a batch with one packed row per step, and `steps` renumbered to index it."""
    indices, new_indices = np.maximum(steps, ~steps), np.arange(len(steps))
    batch = TrainingBatch(batch.rows[indices], batch.target_indices[indices], batch.vote_targets)
    return batch, np.where(steps < 0, ~new_indices, new_indices)


def _run_task(run: Callable[..., None], schedule: TrainingSchedule, churn: Integers | None) -> None:
    """Run `schedule`, and add its churn to the total `churn` that the threads share."""
    run(schedule)
    if churn is not None:
        with _CHURN_LOCK:
            churn += schedule.churn
