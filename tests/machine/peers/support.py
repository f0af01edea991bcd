"""Data sets and assertions that the checks against other libraries share."""

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score, r2_score

import tmdiag
from tmdiag import import_machine
from tmdiag.machine.importers.registry import generate_training_code
from tmdiag.machine.machine import Machine
from tmdiag.machine.serialization import describe_model

_rng = np.random.RandomState(0)
_bits = _rng.randint(2, size=(1797, 12)).astype(np.uint32)
_digits, _order = load_digits(), _rng.permutation(1797)
_pixels = (_digits.images[_order] > 7).astype(np.uint32)

PARITY = _bits, _bits[:, :3].sum(axis=1).astype(np.uint32) % 2
SUM = _bits, _bits[:, :6] @ [1.1, 2, 3, 4, 5, 6] + 3 * _bits[:, 0] * _bits[:, 7]
IMAGES = _pixels, _digits.target[_order].astype(np.uint32)
DIGITS = _pixels.reshape(-1, 64), IMAGES[1]
BITS, LABELS = (_digits.data > 7).astype(np.uint32), _digits.target.astype(np.uint32)


def assert_equal_and_varied(actual, expected):
    assert len(np.unique(expected)) > 3
    np.testing.assert_array_equal(actual, expected)


def assert_retraining_matches(machine, epochs):
    """Assert that retraining reproduces `machine`, trained for `epochs` on the first 1,000 rows.

    The libraries' rules differ from ours in small ways, which docs/importing.md lists.
    """

    def compute_statistics(candidate):
        accuracy = (candidate.predict(BITS[1000:]) == LABELS[1000:]).mean()
        return accuracy, candidate.included.mean(), np.abs(candidate.weights).mean()

    twins = (Machine(machine.settings, 64, 10, seed) for seed in range(10))
    twin_statistics = np.mean(
        [
            compute_statistics(candidate.fit(BITS[:1000], LABELS[:1000], epochs=epochs))
            for candidate in twins
        ],
        axis=0,
    )
    assert twin_statistics[0] == pytest.approx(compute_statistics(machine)[0], abs=0.07)
    assert twin_statistics[1:] == pytest.approx(compute_statistics(machine)[1:], rel=0.3)


def assert_code_rebuilds(untrained, rows, labels):
    """Assert that the generated code trains a model of the same class and settings."""
    settings, namespace = (
        describe_model(untrained, rows.shape[1:]).settings,
        {"X": rows, "Y": labels},
    )
    exec(generate_training_code(settings, epochs=1), namespace)
    assert type(namespace["model"]) is type(untrained)
    machine = import_machine(namespace["model"])
    fitted_fields = {"y_range": None, "dim": settings.dim, "not_reproduced": ()}
    assert machine.settings.model_copy(update=fitted_fields) == settings.model_copy(
        update=fitted_fields
    )
    assert machine.geometry.n_literals == settings.build_geometry(rows[0].size).n_literals
    assert machine.included.any()


def assert_fix_holds(model, data, predict=lambda model, rows: model.predict(rows)):
    """Assert that the fix's code reaches its reported accuracy in the library. Return the report.

    The first 1,000 rows are for training, and the rest for testing.
    """
    (X, test_X), (Y, test_Y) = (np.split(array, [1000]) for array in data)
    report = tmdiag.diagnose(
        X, Y, machine=model, eval_samples=(test_X, test_Y), groups=["diagnosis"], effort="quick"
    )
    fix, namespace = report.diagnosis.fix, {"X": X, "Y": Y}
    exec(fix.code, namespace)
    assert type(namespace["model"]) is type(model)
    score = r2_score if Y.dtype == float else accuracy_score
    accuracy = score(test_Y, predict(namespace["model"], test_X))
    print(f"reported {fix.accuracy:.3f}, measured {accuracy:.3f}: {fix.summary}")
    assert accuracy >= fix.accuracy - 0.03
    assert accuracy > report.diagnosis.machine_accuracy
    return report
