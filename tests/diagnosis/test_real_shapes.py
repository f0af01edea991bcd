"""Properties of real data: near misses, rare classes, changes and subjects."""

import numpy as np
import pandas as pd
import pytest

import tmdiag
from testing import faults
from tests.diagnosis.cases import (
    GOOD_MACHINE,
    find_finding,
    list_finding_ids,
    list_warning_ids,
    make_xor,
    run_diagnosis,
)


@pytest.mark.parametrize(("fault", "metric"), [("ordered bins", "r2"), ("rare class", "balanced")])
@pytest.mark.slow
def test_auto_selects_another_metric_only_if_it_shows_signal(fault, metric):
    data = faults.generate_dataset(faults.sample_conjunctions, fault, 3000, seed=0)
    report = run_diagnosis(data.bits, data.labels, {"nClauses": 10})
    assert (report.diagnosis.metric, report.diagnosis.cause) == (metric, "model")
    assert report.diagnosis.plain.machine_accuracy > 0
    assert "label-noise" not in list_finding_ids(report)
    shuffled = np.random.RandomState(0).permutation(data.labels)
    control = run_diagnosis(data.bits, shuffled, {"nClauses": 10}).diagnosis
    assert (control.metric, control.cause, control.best_fix) == ("accuracy", "data", None)


@pytest.mark.slow
def test_the_fix_for_a_rare_class_balances_and_can_be_run():
    data, eval_data = (
        faults.generate_dataset(faults.sample_keywords, "rare class", 4000, seed) for seed in (0, 1)
    )
    fix = run_diagnosis(data.bits[:, 8:], data.labels).diagnosis.fix
    assert fix.options["balanceClasses"]
    rerun = run_diagnosis(
        data.bits[:, 8:],
        data.labels,
        fix.machine,
        options=fix.options,
        eval_samples=(eval_data.bits[:, 8:], eval_data.labels),
        groups=["accuracy"],
    )
    assert rerun.accuracy.acc == pytest.approx(fix.accuracy, abs=0.1)
    assert rerun.accuracy.acc > 0.7


def test_numeric_class_names_do_not_imply_an_order():
    bits, _ = make_xor(n_bits=8)
    labels = np.array([3, 0, 6, 2, 7, 1, 5, 4])[bits[:, :3] @ [1, 2, 4]]
    noisy = np.where(np.arange(1200) % 5 < 4, labels[::-1], labels)
    assert run_diagnosis(bits, noisy, independent=True).diagnosis.metric == "accuracy"


@pytest.mark.parametrize("starts", [[300], [1000], [1750], [600, 1300]])
def test_summary_and_fix_use_the_last_change_point(starts):
    bits, labels = make_xor(2000, 8)
    for index, start in enumerate(starts, 1):
        labels[start:] = bits[start:, 2 * index] & bits[start:, 2 * index + 1] ^ bits[start:, 7]
    diagnosis = run_diagnosis(bits, labels).diagnosis
    assert diagnosis.changed_at == pytest.approx(starts[-1], abs=25)
    assert diagnosis.cause in ("data", "both")
    assert diagnosis.summary.startswith(f"The rule changes at row {diagnosis.changed_at:,}")
    assert diagnosis.best_fix.options["sinceRow"] == diagnosis.changed_at
    assert diagnosis.best_fix.accuracy > 0.9
    assert diagnosis.rows_needed is None


def test_covariate_shift_is_not_a_change_point():
    bits, _ = make_xor(2000, 8)
    bits[:, 7] = np.arange(2000) >= 1200
    labels = np.where(bits[:, 7], bits[:, 2] ^ bits[:, 3], bits[:, 0] ^ bits[:, 1])
    report = run_diagnosis(bits, labels)
    assert (report.diagnosis.changed_at, find_finding(report, "drift").severity) == (
        None,
        "warning",
    )


@pytest.mark.slow
def test_rows_of_one_subject_share_a_fold():
    data = faults.generate_dataset(faults.sample_majority, "noisy subjects", 2400, seed=0)
    assert run_diagnosis(data.bits, data.labels, independent=True).diagnosis.best_accuracy > 0.9
    diagnosis = run_diagnosis(data.bits, data.labels, subjects=data.subjects).diagnosis
    assert diagnosis.cause == "data"
    assert diagnosis.independent_rows == pytest.approx(200, rel=0.2)


def test_a_leak_gets_a_diagnosis_with_and_without_it():
    bits, labels = make_xor(600, 8)
    diagnosis = run_diagnosis(np.c_[bits, labels], labels).diagnosis
    (alternative,) = diagnosis.alternatives
    assert (diagnosis.cause, alternative.reading) == ("inconclusive", "without the leak")
    assert alternative.diagnosis.best_accuracy == 1
    assert "If it is known when you predict, the cause is healthy" in diagnosis.summary


def test_a_detected_order_gets_an_alternative_for_independent_rows():
    bits, labels = (np.repeat(part, 40, axis=0) for part in make_xor(20, 12))
    bits[:, 2:] ^= np.random.RandomState(0).rand(800, 10) < 0.01
    diagnosis = run_diagnosis(bits, labels).diagnosis
    assert (diagnosis.cause, diagnosis.alternatives[0].reading) == (
        "inconclusive",
        "independent rows",
    )
    assert "set `independent`: the cause is healthy" in diagnosis.summary
    assert diagnosis.rows_needed > 800


def test_a_smooth_learner_finds_a_count_in_few_rows():
    bits = np.random.RandomState(0).randint(2, size=(250, 9))
    diagnosis = run_diagnosis(bits, 1 * (bits[:, :7].sum(axis=1) == 3)).diagnosis
    assert (diagnosis.cause, diagnosis.best_accuracy > 0.95) == ("model", True)


def test_a_missing_input_is_not_label_noise():
    bits, labels = make_xor(2000, 10)
    hidden = np.random.RandomState(1).rand(2000) < 0.3
    assert "label-noise" not in list_finding_ids(
        run_diagnosis(bits, labels ^ (hidden & bits[:, 5]))
    )
    assert "label-noise" not in list_finding_ids(
        run_diagnosis(bits, labels ^ (np.arange(2000) % 200 < 20), order=range(2000))
    )


def test_constant_bits_among_rare_ones_are_not_a_warning():
    bits, labels = make_xor(400, 60)
    bits[:, 10:] = np.random.RandomState(1).rand(400, 50) < 0.002
    assert find_finding(run_diagnosis(bits, labels), "constant-inputs").severity == "info"


@pytest.mark.slow
def test_a_derived_input_blames_the_data_and_is_the_fix():
    rng = np.random.RandomState(0)
    bid = rng.uniform(10, 90, 1500)
    table = pd.DataFrame({"bid": bid, "ask": bid + rng.normal(0, 2, 1500), "size": rng.rand(1500)})
    table["crossed"] = table.ask < table.bid
    diagnosis = run_diagnosis(table, None, effort="normal").diagnosis
    assert diagnosis.cause in ("data", "both")
    fix = diagnosis.best_fix
    assert fix.accuracy > 0.97
    assert all(name in fix.derived_inputs[0].name for name in ("ask", "bid"))
    rerun = tmdiag.diagnose(table, machine=fix.machine, options=fix.options, effort="quick")
    assert (rerun.diagnosis.cause, list_warning_ids(rerun)) == ("healthy", set())
    assert "bid" in rerun.clauses.top_clauses[0].text


def test_realigned_labels_come_with_their_tested_score():
    bits, labels = make_xor(800, 10)
    fix = run_diagnosis(bits, shifted := np.roll(labels, 2)).diagnosis.best_fix
    assert (fix.options["labelShift"], fix.accuracy > 0.95) == (2, True)
    assert (
        run_diagnosis(bits, shifted, GOOD_MACHINE, options=fix.options).diagnosis.cause == "healthy"
    )


@pytest.mark.slow
def test_a_label_that_depends_on_two_lags_is_not_a_label_shift():
    speed = np.random.RandomState(0).uniform(-1, 1, 1500)
    label = np.roll(speed, 3) + 1.2 * np.roll(speed, 8) > 0
    report = run_diagnosis(
        pd.DataFrame({"t": range(1500), "speed": speed, "y": label}), None, order="t"
    )
    assert "label-shift" not in list_finding_ids(report)
    assert (report.diagnosis.cause, report.diagnosis.best_fix.accuracy > 0.9) == ("data", True)


def test_no_fix_is_offered_for_a_rule_that_turns_into_noise():
    bits, labels = make_xor(900, 6)
    diagnosis = run_diagnosis(bits, np.r_[labels[:450], labels[:450]]).diagnosis
    assert (diagnosis.changed_at, diagnosis.best_fix) == (pytest.approx(450, abs=20), None)


def test_ordered_subjects_each_count_as_one_independent_row():
    bits, labels = (np.tile(part.T, 30).T for part in make_xor(20, 12, noise=0.5))
    columns = {"subjects": np.arange(600) % 20, "order": np.arange(600) // 20}
    diagnosis = run_diagnosis(bits, labels, epochs=1, shuffle=False, **columns).diagnosis
    assert (diagnosis.cause, diagnosis.regime, diagnosis.independent_rows) == (
        "inconclusive",
        "batch",
        20,
    )


def test_supervised_thresholds_do_not_inflate_held_out_scores():
    rng = np.random.RandomState(0)
    table = pd.DataFrame(rng.rand(200, 60)).add_prefix("x").assign(y=rng.randint(2, size=200))
    report = run_diagnosis(table, None, derive=["projections"], groups=["curve", "accuracy"])
    assert max(report.accuracy.acc, *report.curve.accs) < 0.7


def test_predictions_without_settings_are_not_compared_with_a_twin():
    bits, labels = make_xor(600, 8)
    report = run_diagnosis(bits, labels + 1, None, predictions=np.zeros(600, int))
    assert (report.diagnosis.cause, report.diagnosis.twin_accuracy) == ("model", None)
    assert "behind-twin" not in list_finding_ids(report)
