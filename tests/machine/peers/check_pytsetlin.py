"""Imports from the real pytsetlin. It compiles too slowly for CI: see docs/importing.md."""

import numpy as np
import pytest
import pytsetlin

from tests.machine.peers.support import (
    BITS,
    DIGITS,
    LABELS,
    assert_code_rebuilds,
    assert_equal_and_varied,
    assert_fix_holds,
    assert_retraining_matches,
)
from tmdiag import InputError, import_machine


def test_class_sums_and_retraining_match(tmp_path):
    model = pytsetlin.TsetlinMachine(200, 5.0, 200, n_literal_budget=8, seed=1)
    rows = BITS.astype(np.uint8)
    model.set_train_data(rows[:1000], LABELS[:1000])
    model.train(3, hide_progress_bar=True, location_dir=str(tmp_path))
    model.save_state("state.npz", str(tmp_path))
    sums = [model.W @ model.evaluate_clauses(row) for row in rows]
    for machine in (import_machine(model), import_machine(tmp_path / "state.npz")):
        assert_equal_and_varied(machine.score(rows), sums)
        assert_equal_and_varied(machine.predict(rows), [model.predict(row) for row in rows])
    assert_retraining_matches(import_machine(model), 3)


def test_untrained_model_is_rejected():
    with pytest.raises(InputError, match="untrained"):
        import_machine(pytsetlin.TsetlinMachine())


def test_generated_code_rebuilds_model():
    model = pytsetlin.TsetlinMachine(20, 5.0, 20, n_literal_budget=8, boost_true_positives=False)
    assert_code_rebuilds(model, BITS[:300], LABELS[:300])


def test_a_fix_holds():
    def predict(model, rows):
        return [model.predict(row) for row in rows.astype(np.uint8)]

    assert_fix_holds(pytsetlin.TsetlinMachine(10, 1.5, 4), DIGITS, predict)
