"""Imports from the real torchtsetlin. PyTorch is too large for CI: see docs/importing.md."""

import numpy as np
import pytest
import torch
from torchtsetlin import models

from tests.machine.peers.support import PARITY, assert_code_rebuilds, assert_fix_holds
from tmdiag import InputError
from tmdiag.machine.serialization import import_machine

X = np.random.default_rng(0).random((400, 60)) < 0.4
Y = X[:, :3].sum(axis=1)
IMAGE = (3, 4, 5)
CASES = [
    (models.TsetlinMachine(60, 4, 21, 10, 4.0), (60,), Y),
    (
        models.TsetlinMachine(60, 4, 20, 3, 4.0, weighted=True, clamp_prediction_votes=True),
        (60,),
        Y,
    ),
    (models.CoalescedTsetlinMachine(60, 4, 40, 30, 4.0, n_states=1000), (60,), Y),
    (models.CoalescedTsetlinMachine(60, 3, 40, 30, 4.0, multi_label=True), (60,), X[:, :3]),
    (models.RegressionTsetlinMachine(60, 40, 30, 2.0, y_range=(0, 3), weighted=True), (60,), Y),
    (models.ConvTsetlinMachine(4, 20, 10, 4.0, patch_size=(2, 3)), IMAGE, Y),
    (models.ConvTsetlinMachine(4, 20, 10, 4.0, patch_size=(4, 5)), IMAGE, Y),
    (models.ConvTsetlinMachine(4, 20, 10, 4.0, patch_size=3, position_encoding=False), (6, 10), Y),
    (models.Conv1dTsetlinMachine(4, 20, 10, 4.0, kernel_size=4), (2, 30), Y),
    (models.ConvCoalescedTsetlinMachine(4, 40, 30, 4.0, patch_size=(3, 2)), IMAGE, Y),
    (models.ConvRegressionTsetlinMachine(40, 30, 4.0, patch_size=2, y_range=(0, 3)), IMAGE, Y),
]


@pytest.mark.parametrize(("model", "shape", "labels"), CASES)
def test_generated_code_rebuilds_model(model, shape, labels):
    assert_code_rebuilds(model, X[:60].reshape(-1, *shape), labels[:60])


@pytest.mark.parametrize(("model", "shape", "labels"), CASES)
def test_class_sums_and_predictions_match(model, shape, labels):
    torch.manual_seed(0)
    images = X.reshape(-1, *shape)
    for batch in np.split(np.arange(400), 40):
        model.update(images[batch], labels[batch])
    machine, sums = import_machine(model), model.eval()(images).numpy()
    actual_sums = machine.score(images)
    if model.clamp_prediction_votes:
        actual_sums = np.clip(actual_sums, *machine.settings.vote_range)
    assert len(np.unique(sums)) > 3
    np.testing.assert_array_equal(actual_sums, sums)
    np.testing.assert_allclose(machine.predict(images), model.predict(images).numpy(), atol=1e-5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (models.TsetlinMachine(None, 2, 4, 4), "untrained"),
        (models.ConvTsetlinMachine(2, 4, 4, patch_size=2, stride=2, input_shape=IMAGE), "stride"),
        (models.Conv3dTsetlinMachine(2, 4, 4, patch_size=2), "Conv3dTsetlinMachine"),
    ],
)
def test_unsupported_model_is_rejected(model, message):
    with pytest.raises(InputError, match=message):
        import_machine(model)


def test_a_fix_holds():
    model = models.TsetlinMachine(None, 2, 2, 1, 1.5)
    assert_fix_holds(model, PARITY, lambda model, rows: model.predict(rows.astype(bool)).numpy())
