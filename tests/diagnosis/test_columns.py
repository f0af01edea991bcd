"""Findings about a table's columns: leaks, ids, clocks and lossy thresholds."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris

from tests.diagnosis.cases import run_diagnosis

N_ROWS = 1200
rng = np.random.RandomState(1)
A, B, C = rng.uniform(size=(3, N_ROWS))
RANDOM_BITS = rng.randint(2, size=N_ROWS)


COLUMN_FINDING_IDS = {"label-leak", "id-column", "clock-column", "lossy-encoding"}


def find_column_findings(frame, eval_samples=None, trusted_inputs=(), **options):
    report = run_diagnosis(
        frame, None, eval_samples=eval_samples, trusted_inputs=trusted_inputs, **options
    )
    return {finding.id: finding for finding in report.findings if finding.id in COLUMN_FINDING_IDS}


def make_table(y, **columns):
    return pd.DataFrame({"a": A, "b": B, **columns, "y": y})


@pytest.mark.parametrize(
    ("label", "column"),
    [
        (np.digitize(C, [0.02, 0.05, 0.3, 0.33, 0.6, 0.97]), C),
        (abs(C - 0.5) < 0.2, C),
        (RANDOM_BITS, np.where(RANDOM_BITS, np.nan, C)),
        (RANDOM_BITS, 1 - RANDOM_BITS),
        (RANDOM_BITS, np.array(list("pqrstuvw"))[RANDOM_BITS + 2 * (4 * C).astype(int)]),
        (100 * C, np.log(C)),
    ],
    ids=["binned", "band", "missing", "negated", "finer categories", "regression"],
)
def test_a_transform_of_the_label_is_a_leak(label, column):
    findings = find_column_findings(make_table(label, z=column))
    assert list(findings) == ["label-leak"]
    assert findings["label-leak"].evidence["column"] == "z"


@pytest.mark.parametrize("start", range(0, 600, 100))
def test_a_leak_is_found_in_a_small_table_of_many_classes(start):
    frame = make_table((7 * C).astype(int), z=C)[start : start + 100]
    assert list(find_column_findings(frame)) == ["label-leak"]


def test_a_table_with_a_class_for_nearly_every_row_has_no_leak():
    assert not find_column_findings(make_table((20 * C).astype(int), z=C)[:28])


def test_a_leak_can_be_trusted_and_must_hold_on_the_evaluation_table():
    frame = make_table(RANDOM_BITS, z=RANDOM_BITS + C / 2)
    assert "label-leak" in find_column_findings(frame[:800], frame[800:])
    assert not find_column_findings(frame[:800], make_table(RANDOM_BITS, z=1.5 * C)[800:])
    assert not find_column_findings(frame, trusted_inputs=["z"])


def test_a_strong_but_imperfect_input_is_not_a_leak():
    odor = np.where(RANDOM_BITS ^ (C < 0.015), "foul", "almond")
    assert not find_column_findings(make_table(RANDOM_BITS, odor=odor))
    assert not find_column_findings(load_iris(as_frame=True).frame)


def test_the_row_number_of_a_sorted_table_is_an_id_and_a_leak():
    findings = find_column_findings(make_table(np.sort(RANDOM_BITS), Id=np.arange(N_ROWS)))
    assert findings["id-column"].evidence["columns"] == ["Id"]
    assert findings["label-leak"].evidence["column"] == "Id"


def test_a_clock_column_is_reported_unless_it_is_the_order():
    frame = make_table(RANDOM_BITS, turn=np.arange(N_ROWS))
    assert list(find_column_findings(frame)) == ["clock-column"]
    assert not find_column_findings(frame, order="turn")


@pytest.mark.parametrize(
    "label",
    [(C * 24).astype(int) % 2, abs(C - 0.5) < 0.015, np.sin(60 * C)],
    ids=["stripes", "narrow band", "regression"],
)
def test_a_signal_between_the_thresholds_is_found_and_its_remedy_works(label):
    frame = make_table(label, z=C)
    findings = find_column_findings(frame)
    assert list(findings) == ["lossy-encoding"]
    assert findings["lossy-encoding"].evidence["columns"] == ["z"]
    evidence = findings["lossy-encoding"].evidence
    assert evidence["rawAccuracy"] > evidence["encodedAccuracy"]
    assert label.dtype.kind == "f" or evidence["accuracyWithRemedy"] > evidence["encodedAccuracy"]
    assert not find_column_findings(frame, bits={"z": 256})


@pytest.mark.parametrize("label", [RANDOM_BITS, A + B > 1, (A > 0.5) ^ (B > 0.3) ^ (C < 0.1)])
def test_an_encoding_that_keeps_the_signal_is_not_reported(label):
    assert not find_column_findings(make_table(label))
