"""Each fault in the data is planted, and must be found with the right evidence."""

import numpy as np
import pytest

import tmdiag
from testing import faults
from tests.diagnosis.cases import find_finding, list_warning_ids, make_xor, run_diagnosis
from tmdiag.reports.schemas import SEVERITIES

LARGE_MACHINE = {"nClauses": 100, "T": 15, "s": 5.0}


@pytest.mark.parametrize(
    "rule", [faults.sample_conjunctions, faults.sample_bands, faults.sample_priorities]
)
@pytest.mark.slow
def test_clean_data_gets_nothing_above_info(rule):
    data = faults.generate_dataset(rule, "none", 2000, seed=0)
    report = run_diagnosis(
        data.bits, data.labels, LARGE_MACHINE | {"kind": "weighted", "T": 200}, epochs=40
    )
    assert (report.diagnosis.cause, list_warning_ids(report)) == ("healthy", set())


def test_constant_and_redundant_bits_are_reported_in_order_of_severity():
    bits, labels = make_xor()
    bits[:, 5], bits[:, 6], bits[:, 7] = 0, bits[:, 2], 1 - bits[:, 3]
    report = run_diagnosis(bits, labels)
    assert find_finding(report, "constant-inputs").evidence == {"bits": [5]}
    evidence = find_finding(report, "redundant-inputs").evidence
    assert evidence == {"duplicates": [(2, 6)], "complements": [(3, 7)]}
    severities = [SEVERITIES.index(finding.severity) for finding in report.findings]
    assert severities == sorted(severities, reverse=True)


@pytest.mark.parametrize("has_spec", [True, False])
def test_broken_one_hot_block_is_reported_with_its_rows(has_spec):
    bits, labels = make_xor(600, 12)
    bands = np.eye(4, dtype=np.uint8)[np.random.RandomState(1).randint(4, size=(600, 2))]
    bits[:, 4:] = bands.reshape(600, 8)
    bits[[17, 40], 8:10] = 1
    spec = tmdiag.FeatureSpec().add_block("other", 4).add_block("wall", 4).add_block("speed", 4)
    report = run_diagnosis(bits, labels, spec=spec if has_spec else None)
    (block,) = find_finding(report, "broken-one-hot").evidence["blocks"]
    assert (block["bits"], block["rows"]) == ([8, 9, 10, 11], [17, 40])


def test_conflicting_labels_give_a_score_ceiling():
    bits = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (100, 1))
    labels = bits[:, 0] ^ bits[:, 1]
    labels[:160:4] = 1
    evidence = find_finding(
        run_diagnosis(bits, labels, independent=True), "conflicting-labels"
    ).evidence
    assert (evidence["ceiling"], evidence["conflictingInputs"]) == (pytest.approx(0.9), 1)


def test_label_noise_lists_the_mislabelled_rows():
    bits, labels = make_xor(noise=0.08)
    evidence = find_finding(run_diagnosis(bits, labels), "label-noise").evidence
    assert evidence["share"] == pytest.approx(0.08, abs=0.04)
    assert (labels != bits[:, 0] ^ bits[:, 1])[evidence["rows"]].all()


@pytest.mark.parametrize(
    ("shift", "width", "n_bits"), [(-3, 2, 20), (9, 2, 20), (1, 3, 20), (1, 2, 150)]
)
def test_label_shift_is_reported_with_its_offset(shift, width, n_bits):
    bits, _ = make_xor(n_bits=n_bits)
    report = run_diagnosis(bits, np.roll(bits[:, :width].sum(axis=1) % 2, shift))
    assert (report.diagnosis.cause, report.findings[0].id) == ("data", "label-shift")
    assert report.findings[0].evidence["shift"] == shift


def test_a_rule_that_changes_halfway_is_drift():
    bits, labels = make_xor(2000)
    labels[1000:] = bits[1000:, 2] ^ bits[1000:, 3]
    evidence = find_finding(run_diagnosis(bits, labels), "drift").evidence
    assert evidence["nearAccuracy"] > 0.95 > 0.6 > evidence["farAccuracy"]


def test_an_input_that_becomes_constant_is_drift():
    bits, labels = make_xor()
    bits[600:, 9] = 0
    (change,) = find_finding(run_diagnosis(bits, labels), "drift").evidence["moved"]
    assert (change["name"], change["after"]) == ("bit[9]", 0)


def test_evaluation_rows_with_another_rule_are_eval_drift():
    eval_bits, _ = make_xor(seed=1)
    report = run_diagnosis(*make_xor(), eval_samples=(eval_bits, eval_bits[:, 2] ^ eval_bits[:, 3]))
    assert find_finding(report, "eval-drift").evidence["evalAccuracy"] < 0.6


def test_overlap_counts_only_beyond_chance():
    (bits, labels), (eval_bits, eval_labels) = make_xor(n_bits=30), make_xor(400, 30, seed=1)
    report = run_diagnosis(
        bits, labels, eval_samples=(np.r_[eval_bits, bits[:100]], np.r_[eval_labels, labels[:100]])
    )
    assert find_finding(report, "eval-overlap").evidence["share"] == pytest.approx(0.2)
    assert report.diagnosis.rows_scored == 400
    assert not list_warning_ids(
        run_diagnosis(*make_xor(n_bits=8), eval_samples=make_xor(400, 8, seed=1))
    )


@pytest.mark.parametrize("encode", [np.equal, np.greater])
def test_the_label_among_the_inputs_is_a_leak_unless_trusted(encode):
    bits, _ = make_xor()
    labels = np.random.RandomState(1).randint(3, size=len(bits))
    bits[:, 10:13] = encode(labels[:, None], np.arange(3))
    report = run_diagnosis(bits, labels)
    assert (report.diagnosis.cause, report.findings[0].id) == ("inconclusive", "label-leak")
    trusted_report = run_diagnosis(bits, labels, trusted_inputs=["bit[10]", "bit[11]", "bit[12]"])
    assert trusted_report.diagnosis.cause == "healthy"


def test_a_strong_input_and_a_rule_within_one_block_are_no_leak():
    bits, labels = make_xor()
    bits[:, 7] = labels ^ (np.arange(len(bits)) % 40 == 0)
    spec = tmdiag.FeatureSpec().add_block("rule", 2).add_block("rest", 18)
    report = run_diagnosis(bits, labels, spec=spec)
    assert "label-leak" not in list_warning_ids(report)
    assert find_finding(report, "dominant-input").evidence["bits"] == [7]


def test_the_worst_slice_is_a_short_rule():
    bits, labels = make_xor(3000)
    labels = np.where(bits[:, 4] & ~bits[:, 5] & 1, labels[::-1], labels)
    (worst_slice,) = find_finding(run_diagnosis(bits, labels), "weak-slices").evidence["slices"]
    assert set(worst_slice["rule"].split(" AND ")) == {"bit[4]", "NOT bit[5]"}
    assert worst_slice["accuracy"] == pytest.approx(0.5, abs=0.1)


def test_memorised_noise_is_overfitting():
    report = run_diagnosis(*make_xor(300, 60, noise=0.5), {"nClauses": 100, "T": 10, "s": 10})
    assert find_finding(report, "overfitted").evidence["trainingAccuracy"] > 0.75


@pytest.mark.slow
def test_a_rising_learning_curve_asks_for_more_data():
    data = faults.generate_dataset(faults.sample_parity, "none", 1200, seed=0)
    report = run_diagnosis(data.bits, data.labels, LARGE_MACHINE | {"s": 12}, effort="normal")
    assert find_finding(report, "more-data-would-help").severity == "info"
