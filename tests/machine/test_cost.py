"""The closed-form estimates of time and memory."""

import tracemalloc

import numpy as np
import pytest

from tmdiag.machine.machine import Machine
from tmdiag.machine.settings import ClassicSettings, FuzzySettings, WeightedSettings


@pytest.mark.parametrize(
    ("settings", "n_bits", "n_classes"),
    [
        (ClassicSettings(n_clauses=500), 300, 10),
        (ClassicSettings(n_clauses=500, n_states=500), 300, 10),
        (ClassicSettings(n_clauses=20_000), 1, 2),
        (ClassicSettings(n_clauses=100_000), 1, 2),
        (ClassicSettings(n_clauses=1), 4, 1000),
        (ClassicSettings(n_clauses=1), 10_000, 2),
        (WeightedSettings(n_clauses=2000), 4, 200),
        (WeightedSettings(n_clauses=8, dim=(120, 120), patch_dim=(4, 4)), 14_400, 2),
        (FuzzySettings(n_clauses=2000), 100, 10),
        (FuzzySettings(n_clauses=20, LF=500), 30_000, 2),
    ],
)
@pytest.mark.slow
def test_memory_estimate_bounds_peak_allocation(settings, n_bits, n_classes):
    n_rows = 2 if settings.build_geometry(n_bits).is_convolutional else 2048
    X = np.zeros((n_rows, n_bits), np.uint8)

    def train_and_score():
        """Return the bytes that scale with the row count, which the estimate excludes."""
        machine = Machine(settings, n_bits, n_classes, 0)
        batch = machine.prepare_batch(X[:1100], np.arange(len(X[:1100])) % 2)
        machine.train_epoch(batch)
        return batch.rows.nbytes + machine.score(X).nbytes

    train_and_score()  # loading the kernels allocates too
    tracemalloc.start()
    peak_bytes = -train_and_score() + tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0.95 * peak_bytes <= settings.estimate_memory_bytes(n_bits, n_classes) <= 2 * peak_bytes


def test_time_estimate_grows_with_evaluated_and_updated_banks():
    costs = [
        WeightedSettings(coalesced=False, negatives=negatives).estimate_seconds(10_000, 100, 20, 10)
        for negatives in ("one", "focused", "all")
    ]
    assert 2 * costs[0] < costs[1] < costs[2]
