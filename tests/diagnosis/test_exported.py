"""Diagnoses of machines that users trained and exported."""

import numpy as np
import pytest

import tmdiag
from tests.diagnosis.cases import find_finding, list_warning_ids, make_xor, run_diagnosis

BITS, LABELS = make_xor(1500, 10)
SETTINGS = {"nClauses": 20, "nStates": 64, "s": 3.0, "T": 5}


def train_teams(bits=BITS, labels=LABELS, epochs=10, **settings):
    machine = tmdiag.ClassicTM(bits.shape[1], 2, 20, 64, 3.0, 5, seed=1, **settings)
    return machine.fit(bits, labels, epochs=epochs).states


def export_teams(states, **settings):
    return SETTINGS | settings | {"teams": np.reshape(states, (2, -1)).tolist()}


@pytest.mark.parametrize(
    ("evaluation", "basis"), [(None, "twin"), (make_xor(500, 10, seed=1), "exported")]
)
def test_well_trained_teams_are_healthy(evaluation, basis):
    report = run_diagnosis(BITS, LABELS, export_teams(train_teams()), eval_samples=evaluation)
    assert (report.diagnosis.cause, report.diagnosis.machine_basis) == ("healthy", basis)
    assert not list_warning_ids(report)


def test_an_in_sample_score_is_not_signal():
    bits, labels = make_xor(300, 60, noise=0.5)
    machine = tmdiag.ClassicTM(60, 2, 200, 64, 10.0, 10, seed=1).fit(bits, labels, epochs=30)
    report = run_diagnosis(bits, labels, machine, groups=["diagnosis", "accuracy"], epochs=3)
    assert report.accuracy.acc > 0.95
    assert report.diagnosis.cause == "data"


def test_teams_that_beat_their_twin_need_evaluation_rows():
    machine = export_teams(train_teams(), s=1.0)
    assert "evalSamples" in run_diagnosis(BITS, LABELS, machine).diagnosis.summary
    assert run_diagnosis(BITS, LABELS, machine).diagnosis.cause == "inconclusive"
    evaluated = run_diagnosis(BITS, LABELS, machine, eval_samples=make_xor(500, 10, seed=1))
    assert evaluated.diagnosis.cause == "healthy"


def test_teams_trained_on_wrong_labels_blame_the_learning_code():
    report = run_diagnosis(BITS, LABELS, export_teams(train_teams(labels=LABELS[::-1])))
    assert (report.diagnosis.cause, report.findings[0].id) == ("model", "exported-underperforms")
    assert "learning code" in report.diagnosis.summary


def test_one_epoch_is_undertraining_and_not_a_bug():
    bits, labels = make_xor(250, 20)
    report = run_diagnosis(
        bits, labels, export_teams(train_teams(bits, labels, epochs=1)), epochs=40
    )
    assert "undertrained" in list_warning_ids(report)
    assert "exported-underperforms" not in list_warning_ids(report)


INTERLEAVED = np.arange(20).reshape(2, 10).T.ravel()


@pytest.mark.parametrize(
    ("machine", "expected_layout"),
    [
        (export_teams(train_teams(polarity="alternating")), {"polarity": "alternating"}),
        (export_teams(train_teams()[..., INTERLEAVED]), {"literalOrder": "interleaved"}),
        (
            export_teams(train_teams(), literalOrder="interleaved"),
            {"literalOrder": "positive-first"},
        ),
    ],
)
def test_layout_mismatch_names_the_correct_layout(machine, expected_layout):
    inspection = tmdiag.inspect(machine, BITS, LABELS)
    assert find_finding(inspection, "layout-mismatch").evidence["machine"] == expected_layout
    assert tmdiag.inspect(machine | expected_layout, BITS, LABELS).accuracy.acc > 0.99
    report = run_diagnosis(BITS, LABELS, machine)
    assert (report.diagnosis.cause, report.findings[0].id) == ("model", "layout-mismatch")


def test_clause_defects_are_reported():
    states = train_teams().copy()
    states[1] = states[0]
    states[:, 0, [4, 14]] = states[:, 1, 9] = 5
    report = tmdiag.inspect(
        export_teams(states, s=1), np.c_[BITS[:, :9], np.ones(1500, int)], LABELS
    )
    assert find_finding(report, "identical-teams").evidence == {"classes": [[0, 1]]}
    for id in ("degenerate-s", "contradictory-clauses", "duplicate-clauses", "padded-clauses"):
        assert find_finding(report, id).remedy


def test_saturated_votes_are_reported():
    assert find_finding(
        tmdiag.inspect(export_teams(train_teams(), T=1), BITS, LABELS), "saturated-votes"
    )


def test_untrained_teams_blame_the_model():
    report = run_diagnosis(BITS, LABELS, export_teams(np.zeros((2, 20, 20), int)))
    assert (report.diagnosis.cause, report.findings[0].id) == ("model", "untrained")


def test_logged_predictions_far_below_the_twin_blame_the_model():
    predictions = [None] * 500 + LABELS[::-1][500:].tolist()
    report = run_diagnosis(BITS, LABELS, SETTINGS, predictions=predictions)
    assert (report.diagnosis.cause, report.findings[0].id) == ("model", "behind-twin")
    assert run_diagnosis(BITS, LABELS, SETTINGS, predictions=LABELS).diagnosis.cause == "healthy"
