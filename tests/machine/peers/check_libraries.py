"""Imports from the real libraries. test_importers.py runs this file in .venv-peers."""

import pickle
import subprocess
from pathlib import Path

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

from tests.machine.peers.support import (
    BITS,
    LABELS,
    assert_code_rebuilds,
    assert_equal_and_varied,
    assert_retraining_matches,
)
from tmdiag import InputError, diagnose, import_machine
from tmdiag.machine.machine import Machine

ROOT = Path(__file__).parents[3]
X, Y = BITS[:300], LABELS[:300]
GEOMETRIES = [
    ((64,), None),
    ((8, 8), (3, 3)),
    ((4, 16), (2, 5)),
    ((8, 4, 2), (3, 2)),
    ((8, 8), (8, 8)),
]


@pytest.mark.parametrize("model_class", [TMClassifier, TMCoalescedClassifier])
@pytest.mark.parametrize(
    ("shape", "patch", "options"),
    [
        *((shape, patch, {"weighted_clauses": True}) for shape, patch in GEOMETRIES),
        ((64,), None, {"number_of_state_bits_ta": 11, "max_included_literals": 4}),
        ((64,), None, {"feature_negation": False}),
        ((8, 8), (3, 3), {"feature_negation": False, "number_of_state_bits_ta": 4}),
    ],
)
def test_tmu_class_sums_are_identical(model_class, shape, patch, options):
    model, images = (
        model_class(20, 15, 4.0, patch_dim=patch, seed=1, **options),
        X.reshape(-1, *shape),
    )
    model.fit(images[:200], Y[:200])
    predictions, sums = model.predict(images, return_class_sums=True)
    assert_equal_and_varied(import_machine(model).score(images), sums)
    np.testing.assert_array_equal(import_machine(model).predict(images), predictions)


@pytest.mark.parametrize(
    "model",
    [
        TMClassifier(40, 20, 5.0, seed=1),
        TMClassifier(40, 40, 5.0, weighted_clauses=True, max_included_literals=5, seed=1),
        TMCoalescedClassifier(200, 200, 5.0, focused_negative_sampling=True, seed=1),
        TMClassifier(40, 20, 5.0, literal_drop_p=0.3, seed=1),
        TMClassifier(40, 20, 5.0, type_i_ii_ratio=0.1, seed=1),
        TMClassifier(40, 20, 5.0, type_i_ii_ratio=20, seed=1),
    ],
)
def test_retraining_matches_tmu(model):
    for _ in range(3):
        model.fit(BITS[:1000], LABELS[:1000])
    assert_retraining_matches(import_machine(model), 3)


def test_tmu_subclass_keeps_states_and_options():
    class CustomClassifier(TMClassifier):
        pass

    model = CustomClassifier(
        4, 15, 4.0, literal_drop_p=0.1, clause_drop_p=0.2, type_iii_feedback=True, seed=1
    )
    model.fit(X, Y)
    machine = import_machine(model)
    assert machine.states[2, 3].tolist() == [
        model.clause_banks[2].get_ta_state(3, k) for k in range(128)
    ]
    assert (machine.settings.clause_drop_p, machine.settings.literal_drop_p) == (0.2, 0.1)
    assert machine.settings.not_reproduced == ("type_iii_feedback",)
    assert machine.settings.origin == "tmu.TMClassifier"


@pytest.mark.parametrize(("shape", "patch"), GEOMETRIES)
@pytest.mark.parametrize(
    "options",
    [{}, {"weighted_clauses": True, "number_of_state_bits": 10}, {"append_negated": False}],
)
def test_pytsetlinmachine_predictions_are_identical(shape, patch, options):
    # With so low a T, many sums are clipped into a tie.
    if patch:
        model = pytm.MultiClassConvolutionalTsetlinMachine2D(21, 3, 4.0, patch, **options)
    else:
        model = pytm.MultiClassTsetlinMachine(21, 3, 4.0, **options)
    images = BITS.reshape(-1, *shape)
    model.fit(images[:300], Y, epochs=3)
    machine = import_machine(model)
    assert_equal_and_varied(machine.predict(images), model.predict(images))
    outputs = machine.clause_outputs(images).reshape(len(images), -1)
    if patch:
        np.testing.assert_array_equal(outputs, model.transform(images, inverted=False))


def test_parallel_classifier_predictions_are_identical():
    flat = parallel.MultiClassTsetlinMachine(21, 8, 4.0, weighted_clauses=True)
    convolutional = parallel.MultiClassConvolutionalTsetlinMachine2D(20, 8, 4.0, (2, 5))
    for model, rows in ((flat, X), (convolutional, X.reshape(-1, 4, 16))):
        model.fit(rows, Y, epochs=3)
        assert_equal_and_varied(import_machine(model).predict(rows), model.predict(rows))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "model_class", [pytm.RegressionTsetlinMachine, parallel.RegressionTsetlinMachine, TMRegressor]
)
def test_regressor_predictions_and_retraining_match(model_class, weighted):
    labels = BITS[:, 18:22] @ [1.5, 3, -2, 4]
    model = model_class(60, 40, 3.0, weighted_clauses=weighted)
    model.fit(BITS, labels, epochs=1)
    machine = import_machine(model)
    assert_equal_and_varied(machine.predict(BITS).round(9), model.predict(BITS).round(9))
    twins = [Machine(machine.settings, 64, 1, seed).fit(BITS, labels) for seed in range(10)]
    include_rate = np.mean([twin.included.mean() for twin in twins])
    # One run's clause lengths are too variable, so compare the means of ten runs.
    models = [model_class(60, 40, 3.0, weighted_clauses=weighted) for _ in range(10)]
    for repeat in models:
        repeat.fit(BITS, labels, epochs=1)
    expected_rate = np.mean([import_machine(repeat).included.mean() for repeat in models])
    assert include_rate == pytest.approx(expected_rate, rel=0.3)


def test_retraining_matches_pytsetlinmachine():
    model = pytm.MultiClassTsetlinMachine(40, 40, 5.0, weighted_clauses=True)
    model.fit(BITS[:1000], LABELS[:1000], epochs=5)
    assert_retraining_matches(import_machine(model), 5)


@pytest.mark.parametrize("options", [{}, {"literal_budget": 6, "boost_true_positives": True}])
def test_green_tsetlin_class_sums_and_retraining_match(tmp_path, options):
    model, rows = gt.TsetlinMachine(64, 200, 10, 5.0, 200, **options), BITS.astype(np.uint8)
    trainer = gt.Trainer(model, n_epochs=5, seed=1, load_best_state=False, progress_bar=False)
    trainer.set_train_data(rows[:1000], LABELS[:1000])
    trainer.set_eval_data(rows[1000:], LABELS[1000:])
    trainer.train()
    model.save_state(str(tmp_path / "state.npz"))
    predictor = model.get_predictor()
    results = [(predictor.predict(row), np.array(predictor.get_votes())) for row in rows]
    predictions, sums = zip(*results, strict=True)
    for machine in (import_machine(model), import_machine(tmp_path / "state.npz")):
        assert_equal_and_varied(machine.score(rows), sums)
        assert_equal_and_varied(machine.predict(rows), predictions)
    assert_retraining_matches(import_machine(model), 5)


@pytest.mark.parametrize(
    "model",
    [
        TMClassifier(20, 15, 4.0, seed=1),
        TMCoalescedClassifier(20, 15, 4.0, seed=1),
        pytm.MultiClassTsetlinMachine(20, 15, 4.0),
    ],
)
def test_unpickled_model_is_imported(model):
    model.fit(X, Y, epochs=1)
    assert_equal_and_varied(
        import_machine(pickle.loads(pickle.dumps(model))).predict(X), model.predict(X)
    )


def test_an_export_from_an_older_python_gives_the_machine_of_the_live_model(tmp_path):
    script, python = Path(__file__).with_name("export_models.py"), ROOT / ".venv-tmu/bin/python"
    subprocess.run([python, script, ROOT / "docs/importing.md"], cwd=tmp_path, check=True)
    paths = list(tmp_path.glob("*-*.npz"))
    assert len(paths) == 7
    for path in paths:
        machine = import_machine(path)
        assert_equal_and_varied(
            machine.predict(X).round(9), np.load(path.with_suffix(".npy")).round(9)
        )
        if path.stem != "py-regressor":  # which its library can't unpickle
            expected = import_machine(pickle.loads(path.with_suffix(".pkl").read_bytes()))
            assert machine.settings == expected.settings
            np.testing.assert_array_equal(machine.states, expected.states)
    report = diagnose(
        tmp_path / "samples.npz", machine=tmp_path / "tmu-vanilla.npz", groups=["data"]
    )
    assert report.subject.machine["origin"] == "tmu.TMClassifier"
    assert import_machine(tmp_path / "tmu-vanilla.npz").settings.not_reproduced == (
        "type_iii_feedback",
    )


_DROPS = {"clause_drop_p": 0.1, "literal_drop_p": 0.2, "max_included_literals": 5}
_TMU = _DROPS | {"number_of_state_bits_ta": 6, "boost_true_positive_feedback": 0}


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (TMClassifier(6, 5, 3.0, type_i_ii_ratio=2, weighted_clauses=True, **_TMU), (64,)),
        (TMClassifier(6, 5, 3.0, patch_dim=(2, 3), feature_negation=False), (8, 4, 2)),
        (TMCoalescedClassifier(6, 5, 3.0, focused_negative_sampling=True, **_TMU), (64,)),
        (TMRegressor(6, 5, 3.0, patch_dim=(2, 5), weighted_clauses=True, **_TMU), (4, 16)),
        (pytm.MultiClassTsetlinMachine(6, 5, 3.0, append_negated=False, **_DROPS), (64,)),
        (pytm.MultiClassConvolutionalTsetlinMachine2D(6, 5, 3.0, (2, 5), **_DROPS), (4, 16)),
        (pytm.RegressionTsetlinMachine(6, 5, 3.0, number_of_state_bits=9), (64,)),
        (parallel.MultiClassTsetlinMachine(6, 5, 3.0, weighted_clauses=True), (64,)),
        (parallel.MultiClassConvolutionalTsetlinMachine2D(6, 5, 3.0, (3, 3)), (8, 8)),
        (parallel.RegressionTsetlinMachine(6, 5, 3.0), (64,)),
        (gt.TsetlinMachine(64, 6, 10, 3.0, 5, literal_budget=4, boost_true_positives=True), (64,)),
    ],
)
def test_generated_code_rebuilds_untrained_model(model, shape):
    assert_code_rebuilds(model, X.reshape(-1, *shape), Y)


def initialize_model(model, images=X):
    model.init(images, Y)
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (TMClassifier(4, 4, 4.0), "TMClassifier is untrained"),
        (pytm.MultiClassTsetlinMachine(4, 4, 4.0), "untrained"),
        (TMClassifier(4, 4, 4.0, patch_dim=(2, 2)), "X in the shape of its images"),
        (initialize_model(TMClassifier(4, 4, 4.0, platform="CPU_sparse")), "CPU_sparse"),
        (initialize_model(TMClassifier(4, 4, 4.0, number_of_state_bits_ta=17)), "17 state bits"),
        (pytm.EmbeddingTsetlinMachine(4, 4, 4.0), "EmbeddingTsetlinMachine"),
        (gt.SparseTsetlinMachine(4, 4, 2, 4.0, 4), "SparseTsetlinMachine"),
        (gt.TsetlinMachine(4, 4, 2, 4.0, 4, multi_label=True), "multi_label"),
    ],
)
def test_unsupported_model_is_rejected(model, message):
    with pytest.raises(InputError, match=message):
        import_machine(model)
