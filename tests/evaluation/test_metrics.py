import numpy as np
import pytest
from sklearn.metrics import accuracy_score, balanced_accuracy_score, r2_score

import tmdiag
from tmdiag.data.dataset import Dataset
from tmdiag.data.labels import LabelSpace
from tmdiag.evaluation.metrics import Metric, MetricState

rng = np.random.RandomState(0)
LABELS, PREDICTIONS = rng.choice(3, (2, 500), p=[0.7, 0.2, 0.1])
SPACE = LabelSpace("multiclass", ("0", "5", "6"), (0.0, 5.0, 6.0))
PAYOFF = np.array([[1, 0, 0], [-2, 4, 1], [-9, 0, 3.0]])
VALUES = np.array(SPACE.values)
TARGETS = Dataset(
    np.zeros((500, 0)), LABELS, np.arange(500), numeric_labels=VALUES[LABELS], within=np.ones(500)
)
EXPECTED = {
    "accuracy": accuracy_score(LABELS, PREDICTIONS),
    "balanced": balanced_accuracy_score(LABELS, PREDICTIONS),
    "r2": r2_score(VALUES[LABELS], VALUES[PREDICTIONS]),
    "hit": np.mean((LABELS > 0) == (PREDICTIONS > 0)),
    "payoff": PAYOFF[LABELS, PREDICTIONS].mean(),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_mean_sample_score_matches_the_reference_and_baseline_is_the_best_constant(name):
    metric = Metric(name, SPACE, payoff=PAYOFF)
    assert metric.score_samples(TARGETS, PREDICTIONS).mean() == pytest.approx(EXPECTED[name])
    constants = [metric.score_samples(TARGETS, np.full(500, k)).mean() for k in range(3)]
    baseline = metric.score_samples(TARGETS, metric.predict_baseline(TARGETS)).mean()
    assert baseline >= max(constants) - 1e-9


@pytest.mark.parametrize("name", EXPECTED)
def test_running_score_and_baseline_match_the_batch_computation(name):
    metric = Metric(name, SPACE, payoff=PAYOFF)
    state = MetricState.create(metric)
    for rows in slice(0, 1), slice(1, 130), slice(130, 500):
        metric.update(state, TARGETS.take(rows), PREDICTIONS[rows], rows.start)
    baseline = metric.score_samples(TARGETS, metric.predict_baseline(TARGETS)).mean()
    assert metric.compute(state, np.bincount(LABELS)) == pytest.approx((EXPECTED[name], baseline))


@pytest.mark.parametrize(
    ("name", "expected"), [("accuracy", 0), ("balanced", 2), ("r2", 3.3), ("hit", 5), ("payoff", 1)]
)
def test_the_optimal_prediction_depends_on_the_metric(name, expected):
    probabilities = np.array([[0.4, 0.3001, 0.2999]])
    (prediction,) = Metric(name, SPACE, payoff=PAYOFF).choose_predictions(
        probabilities, SPACE, TARGETS
    )
    assert prediction == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0, 1, 2], {"metric": "hit"}, "within: is needed"),
        (["a", "b", "c"], {"metric": "r2"}, "task=ordered"),
        ([0, 1, 2], {"payoff": [[1, 0], [0, 1]]}, "3 rows of 3"),
        ([0, 1, 2], {"within": [1, -1, 1]}, "within, row 1: -1 is not a distance"),
        ([0.1, 1, 2], {"task": "regression", "metric": "balanced"}, "needs classes"),
        ([0, 1, 2], {"replay": 2}, "replay: needs the regime live"),
        ([0, 1, 2], {"derive": ["history"]}, "derive: needs time columns"),
    ],
)
def test_options_that_do_not_apply_to_the_labels_are_rejected(labels, options, message):
    with pytest.raises(tmdiag.InputError, match=message):
        tmdiag.diagnose(np.eye(3, dtype=int), labels, **options)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"metric": "balanced"}, "balanced"),
        ({"within": 1}, "hit"),
        ({"task": "ordered"}, "r2"),
        ({"payoff": (3 - np.abs(np.arange(5) - np.arange(5)[:, None])).tolist()}, "payoff"),
    ],
)
@pytest.mark.slow
def test_every_measurement_group_uses_the_chosen_metric(options, name):
    bits = np.random.RandomState(0).randint(2, size=(300, 6))
    machine = {"nClauses": 20, "T": 4}
    report = tmdiag.diagnose(bits, bits[:, :4].sum(axis=1), machine, effort="quick", **options)
    diagnosis, baseline = report.diagnosis, report.diagnosis.baseline_accuracy
    assert (diagnosis.metric, report.accuracy.metric, report.unavailable) == (name, name, {})
    assert report.data.majority_accuracy == pytest.approx(baseline, abs=1e-9)
    assert report.accuracy.majority_baseline == baseline
    for score in (report.accuracy.acc, report.ablation.baseline_acc, report.curve.accs[-1]):
        assert score == pytest.approx(diagnosis.machine_accuracy, abs=0.2)
    assert diagnosis.plain.baseline_accuracy == report.data.majority_share
    assert name in tmdiag.format_report(report)
