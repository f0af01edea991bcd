from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tmdiag
from testing import faults
from tests.diagnosis.cases import (
    GOOD_MACHINE,
    find_finding,
    list_warning_ids,
    make_xor,
    run_diagnosis,
)

WEAK_MACHINE = {"nClauses": 2}


@pytest.mark.parametrize(
    ("noise", "machine", "cause"),
    [
        (0, GOOD_MACHINE, "healthy"),
        (0.1, GOOD_MACHINE, "healthy"),
        (0, WEAK_MACHINE, "model"),
        (0.5, WEAK_MACHINE, "data"),
    ],
)
def test_cause_and_error_budget_match_the_planted_fault(noise, machine, cause):
    diagnosis = run_diagnosis(*make_xor(noise=noise), machine).diagnosis
    assert diagnosis.cause == cause
    assert diagnosis.best_accuracy == pytest.approx(1 - noise, abs=0.04)
    budget, errors = diagnosis.budget, 1 - diagnosis.baseline_accuracy
    assert budget.learned + budget.lost_by_model + budget.left_by_data == pytest.approx(1)
    assert budget.left_by_data == pytest.approx((1 - diagnosis.best_accuracy) / errors)
    low, high = diagnosis.intervals.machine_accuracy
    assert low <= diagnosis.machine_accuracy <= high
    assert (diagnosis.fix is not None) == (cause == "model")


def test_weak_signal_and_a_weak_machine_blame_both():
    assert (
        run_diagnosis(*make_xor(6000, 8, noise=0.4), {"nClauses": 2, "s": 1}).diagnosis.cause
        == "both"
    )


def test_few_rows_are_inconclusive_with_a_row_estimate():
    diagnosis = run_diagnosis(*make_xor(24, noise=0.2)).diagnosis
    assert diagnosis.cause == "inconclusive"
    assert diagnosis.rows_needed >= 80
    assert f"{diagnosis.rows_needed:,}" in diagnosis.summary


def test_target_accuracy_changes_the_cause():
    data = make_xor(noise=0.1)
    assert run_diagnosis(*data, target_accuracy=0.8).diagnosis.cause == "healthy"
    assert run_diagnosis(*data, target_accuracy=0.97).diagnosis.cause == "data"
    assert run_diagnosis(*data, WEAK_MACHINE, target_accuracy=0.97).diagnosis.cause == "both"
    loose_options = {"target_accuracy": 0.85, "thresholds": {"modelLoss": 0.9}}
    assert run_diagnosis(*data, WEAK_MACHINE, **loose_options).diagnosis.cause == "model"


@pytest.mark.slow
def test_parity_among_many_bits_is_not_blamed_on_the_data():
    bits, labels = make_xor(2000, 40)
    diagnosis = run_diagnosis(bits, labels ^ bits[:, 33], WEAK_MACHINE, effort="normal").diagnosis
    assert (diagnosis.cause, diagnosis.best_accuracy) == ("model", 1)


@pytest.mark.parametrize("fault", ["slow noise", "drifting noise"])
@pytest.mark.parametrize("has_order", [True, False])
@pytest.mark.slow
def test_autocorrelated_noise_is_not_signal(fault, has_order):
    data = faults.generate_dataset(faults.sample_majority, fault, 3000, seed=1)
    report = run_diagnosis(data.bits, data.labels, **({"order": range(3000)} if has_order else {}))
    assert report.diagnosis.cause == "data"
    assert report.diagnosis.independent_rows < 1000
    evidence = find_finding(report, "serial-dependence").evidence
    assert evidence["randomSplitAccuracy"] > evidence["blockedAccuracy"] + 0.15


def test_shuffled_duplicates_are_not_blamed_on_the_model():
    data = faults.generate_dataset(faults.sample_majority, "slow noise", 2000, seed=1)
    rows = np.random.RandomState(0).permutation(2000)
    report = run_diagnosis(data.bits[rows], data.labels[rows], WEAK_MACHINE)
    assert (report.diagnosis.cause, report.findings[0].id) == ("inconclusive", "repeated-rows")
    as_independent = run_diagnosis(
        data.bits[rows], data.labels[rows], WEAK_MACHINE, independent=True
    )
    assert as_independent.diagnosis.cause == "model"


def test_rows_sorted_by_label_are_diagnosed_as_shuffled():
    bits, labels = make_xor()
    rows = np.lexsort((*bits.T, labels))
    report = run_diagnosis(bits[rows], labels[rows])
    assert (report.diagnosis.cause, list_warning_ids(report)) == ("healthy", set())


def test_noisy_training_rows_with_clean_evaluation_rows_are_healthy():
    report = run_diagnosis(*make_xor(3000, 12, noise=0.2), eval_samples=make_xor(1000, 12, seed=1))
    assert (report.diagnosis.cause, report.diagnosis.rows_scored) == ("healthy", 1000)
    assert "label-noise" in list_warning_ids(report)


def test_signal_about_a_rare_class_shows_in_balanced_accuracy():
    bits, _ = make_xor(4000)
    labels = np.random.RandomState(1).rand(4000) < np.where(bits[:, 3] & bits[:, 4], 0.3, 0.01)
    assert run_diagnosis(bits, labels.astype(int)).diagnosis.metric == "balanced"
    report = run_diagnosis(bits, labels.astype(int), metric="accuracy")
    assert report.diagnosis.cause == "data"
    assert report.diagnosis.balanced.has_hidden_signal
    assert report.diagnosis.balanced.best_accuracy == pytest.approx(0.85, abs=0.05)
    assert "metric=balanced" in report.diagnosis.summary
    assert find_finding(report, "class-imbalance").severity == "warning"


def test_without_a_machine_the_search_picks_one():
    report = run_diagnosis(*make_xor(), None, epochs=7)
    assert (report.subject.source, report.subject.options) == ("picked", {"epochs": 7})
    assert (report.diagnosis.cause, report.diagnosis.machine_basis) == ("healthy", "picked")


def test_no_twins_are_trained_unless_a_requested_group_needs_them(monkeypatch):
    monkeypatch.setattr(
        "tmdiag.diagnosis.pipeline.submit_seed_runs", lambda *_: pytest.fail("twins were submitted")
    )
    bits, labels = make_xor(200)
    report = run_diagnosis(bits, np.ones_like(labels), None, groups=["automata"])
    assert report.automata is not None


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_regression_and_multilabel_tasks_get_a_cause_and_a_fix(task):
    bits, labels = make_xor()
    labels = 3.0 * labels + bits[:, 2] if task == "regression" else np.c_[labels, bits[:, 2:4]]
    machine = {"kind": "weighted", "task": task, "nClauses": 2}
    underfit, unrelated = (
        run_diagnosis(bits, labels, machine),
        run_diagnosis(bits, labels[::-1], machine),
    )
    assert (underfit.diagnosis.cause, unrelated.diagnosis.cause) == ("model", "data")
    assert underfit.diagnosis.metric == {"regression": "r2", "multilabel": "accuracy"}[task]
    assert underfit.diagnosis.fix.machine["task"] == task
    assert underfit.diagnosis.fix.accuracy > 0.9


def test_a_convolutional_machine_gets_every_group():
    rng = np.random.RandomState(0)
    images, labels = np.zeros((400, 6, 6), np.uint8), rng.randint(2, size=400)
    for image, label, (y, x) in zip(images, labels, rng.randint(5, size=(400, 2)), strict=True):
        image[y : y + 2, x : x + 2] = np.eye(2)[:: 1 if label else -1]
    machine = {"kind": "weighted", "dim": [6, 6], "patchDim": [2, 2], "nClauses": 20, "s": 10}
    report = tmdiag.diagnose(images.reshape(400, -1), labels, machine, effort="quick")
    assert (report.diagnosis.cause, report.unavailable) == ("healthy", {})
    assert "a patch at y" in report.clauses.top_clauses[0].text


def test_report_does_not_depend_on_the_worker_count():
    with ThreadPoolExecutor(1) as serial, ThreadPoolExecutor(5) as parallel:
        reports = [
            run_diagnosis(*make_xor(400, noise=0.1), WEAK_MACHINE, executor=pool)
            for pool in (serial, parallel)
        ]
    assert reports[0] == reports[1]


@pytest.mark.parametrize("delay", [780, 10**6])
def test_labels_that_resolve_too_late_for_training_are_inconclusive(delay):
    order = np.arange(1000)
    report = run_diagnosis(*make_xor(1000), order=order, resolved_at=order + delay)
    assert report.diagnosis.cause == "inconclusive"


TRUTH_TABLE = np.arange(1024)[:, None] >> np.arange(10) & 1
CATEGORIES = np.eye(4, dtype=int)[[2, 0, 3, 1]][np.indices([4] * 5).reshape(5, -1).T]


@pytest.mark.parametrize(
    ("bits", "first", "second"),
    [
        (TRUTH_TABLE, 8, 9),
        (TRUTH_TABLE[::-1, ::-1], 0, 1),
        (np.unique(make_xor()[0], axis=0), 0, 1),
        (CATEGORIES.reshape(1024, -1), 0, 5),
        (np.tile(TRUTH_TABLE[:4, :2], (100, 1)), 0, 1),
        (np.repeat(TRUTH_TABLE[:4, :2], 100, axis=0), 0, 1),
    ],
)
def test_enumerated_rows_are_not_treated_as_a_time_series(bits, first, second):
    report = run_diagnosis(bits, bits[:, first] ^ bits[:, second], groups=["data", "diagnosis"])
    assert (report.data.arrangement, report.diagnosis.best_accuracy) == ("enumerated", 1)


@pytest.mark.parametrize("n_runs", [6, 12, 40])
def test_long_runs_are_not_treated_as_an_enumeration(n_runs):
    for seed in range(20):
        bits, labels = (
            np.repeat(part, 30, axis=0) for part in make_xor(n_runs, noise=0.5, seed=seed)
        )
        assert (
            run_diagnosis(bits, labels, groups=["data"], epochs=1).data.arrangement != "enumerated"
        )


@pytest.mark.slow
def test_a_rare_rule_with_too_few_examples_is_not_blamed_on_the_data():
    data = faults.generate_dataset(faults.sample_rare_event, "slow rows", 1500, seed=17)
    diagnosis = run_diagnosis(data.bits, data.labels, WEAK_MACHINE, effort="normal").diagnosis
    assert diagnosis.cause in ("inconclusive", "model")
