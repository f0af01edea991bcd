"""A fix's code reaches its reported accuracy in the real library. test_importers.py runs this."""

import tests.machine.peers.tmu_bridge  # noqa: F401

# isort: split
import green_tsetlin as gt
import numpy as np
import pytest
from pyTsetlinMachine import tm as pytm
from pyTsetlinMachineParallel import tm as parallel
from tmu.models.classification.coalesced_classifier import TMCoalescedClassifier
from tmu.models.classification.vanilla_classifier import TMClassifier
from tmu.models.regression.vanilla_regressor import TMRegressor

from tests.machine.peers.support import DIGITS, IMAGES, PARITY, SUM, assert_fix_holds


def predict_labels(model, rows):
    if isinstance(model, gt.TsetlinMachine):
        return list(map(model.get_predictor().predict, rows.astype(np.uint8)))
    return model.predict(rows)


def train_model(model, data, epochs=3):
    for _ in range(epochs):
        model.fit(data[0][:1000], data[1][:1000])
    return model


@pytest.mark.parametrize(
    ("options", "data", "finding_id"),
    [
        ({"literal_drop_p": 0.7}, PARITY, "literal-drop-too-high"),
        ({"type_i_ii_ratio": 20}, PARITY, "feedback-ratio"),
        ({"clause_drop_p": 0.95}, DIGITS, "clause-drop-too-high"),
        ({"patch_dim": (2, 2)}, IMAGES, "patch-size"),
    ],
)
def test_harmful_tmu_option_is_reported(options, data, finding_id):
    model = train_model(TMClassifier(40, 10, 3.9, seed=1, **options), data)
    report = assert_fix_holds(model, data)
    assert finding_id in [item.id for item in report.findings]


def test_fix_disables_unsupported_option():
    options = {"weighted_clauses": True, "seed": 1}
    model = train_model(TMClassifier(40, 45, 6.0, type_ii_feedback=False, **options), PARITY)
    fix = assert_fix_holds(model, PARITY).diagnosis.fix
    assert "type_ii_feedback off" in fix.summary
    assert "what matters is type_ii_feedback" in fix.summary
    assert "type_ii_feedback" not in fix.code


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (TMCoalescedClassifier(10, 4, 1.5), DIGITS),
        (TMRegressor(10, 5, 2.0), SUM),
        (pytm.MultiClassTsetlinMachine(4, 2, 1.5), DIGITS),
        (pytm.RegressionTsetlinMachine(10, 5, 2.0), SUM),
        (parallel.MultiClassTsetlinMachine(4, 2, 1.5), DIGITS),
        (parallel.RegressionTsetlinMachine(10, 5, 2.0), SUM),
        (gt.TsetlinMachine(64, 10, 10, 1.5, 4), DIGITS),
    ],
    ids=lambda value: f"{type(value).__module__}.{type(value).__name__}",
)
def test_fix_holds_for_untrained_model(model, data):
    assert_fix_holds(model, data, predict_labels)
