"""A seed determines a machine, regardless of the CPU, the process and how work is partitioned."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.machine.support import (
    FACTORIES,
    X,
    Y,
    hash_machine,
    hash_trained_machines,
    make_prequential_schedule,
)
from tmdiag.machine.models import MultiClassTM


@pytest.mark.integration
@pytest.mark.slow
def test_generic_cpu_target_trains_identical_machines():
    script = "from tests.machine import support; print(*support.hash_trained_machines())"
    env = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", script], env=env, cwd=root, text=True)
    assert output.split() == hash_trained_machines()


@pytest.mark.parametrize("negatives", ["all", "one", "sampled", "focused"])
@pytest.mark.parametrize("patch", [None, (3, 3)])
def test_training_one_bank_at_a_time_gives_identical_results(monkeypatch, negatives, patch):
    def train_and_hash():
        settings = {"coalesced": False, "patch_dim": patch, "negatives": negatives, "seed": 1}
        machine, rows = MultiClassTM(20, 20, 5, (17, 17), 3, **settings), np.arange(300)
        results = machine.run_schedule(machine.prepare_batch(X, Y), make_prequential_schedule(rows))
        return hash_machine(machine), [array.tolist() for array in results]

    expected = train_and_hash()
    monkeypatch.setattr("tmdiag.machine.engines._CACHE_BYTES", 0)
    assert train_and_hash() == expected


@pytest.mark.parametrize("make_machine", FACTORIES.values(), ids=FACTORIES)
class TestEachKind:
    def test_only_equal_seeds_give_equal_machines(self, make_machine):
        first, repeat, *others = (
            hash_machine(make_machine(seed).fit(X, Y)) for seed in (1, 1, 2, None, None)
        )
        assert first == repeat
        assert len({first, *others}) == 4

    def test_thread_count_does_not_change_results(self, make_machine, monkeypatch):
        def train_and_hash(threads):
            machine, bits, labels = make_machine(1), np.tile(X, (8, 1)), np.tile(Y, 8)
            machine.threads, rows = threads, np.arange(len(bits))
            machine.fit(bits, labels, clause_drop_p=0.1, epochs=2)
            steps = make_prequential_schedule(rows)
            results = (
                *machine.run_schedule(machine.prepare_batch(bits, labels), steps),
                machine.score(bits),
            )
            return hash_machine(machine), [array.tolist() for array in results]

        monkeypatch.setattr("tmdiag.machine.machine._MIN_SECONDS_PER_THREAD", 1e-9)
        assert train_and_hash(3) == train_and_hash(1)

    def test_repeated_fit_equals_multiple_epochs(self, make_machine):
        assert hash_machine(make_machine(1).fit(X, Y, epochs=2)) == hash_machine(
            make_machine(1).fit(X, Y).fit(X, Y)
        )

    def test_prediction_steps_do_not_affect_training(self, make_machine):
        reference, machine = make_machine(1), make_machine(1)
        batch, rows = reference.prepare_batch(X, Y), np.arange(300)
        reference.run_schedule(batch, rows)
        for chunk in np.array_split(make_prequential_schedule(rows), 7):
            machine.run_schedule(batch, chunk)
        assert hash_machine(reference) == hash_machine(machine)

    def test_copies_train_identically_and_independently(self, make_machine):
        original = make_machine(1).fit(X, Y)
        digest, buffers = hash_machine(original), []
        # Dask sends arrays out of band, and may hand them over read-only.
        payload = pickle.dumps(original, 5, buffer_callback=buffers.append)
        restored = make_machine(1)
        restored.states, restored.weights = original.states, original.weights
        restored.rng_position = original.rng_position
        copies = [original.copy(), copy.deepcopy(original), restored]
        copies.append(pickle.loads(payload, buffers=[bytes(buffer) for buffer in buffers]))
        digests = {hash_machine(machine.fit(X, Y)) for machine in copies}
        assert hash_machine(original) == digest
        assert digests == {hash_machine(original.fit(X, Y))}
