"""Confidence intervals cover a known mean under row dependence and seed variance."""

import numpy as np
import pytest

from tmdiag.data.dataset import Dataset
from tmdiag.data.labels import LabelSpace
from tmdiag.evaluation.dependence import RowDependence
from tmdiag.evaluation.metrics import Metric
from tmdiag.evaluation.statistics import ScoreTable, is_worse_than_twins

N_ROWS, TRUE_MEAN = 1200, 0.7
ACCURACY = Metric("accuracy", LabelSpace("multiclass", ("0", "1")))
INDEPENDENT = RowDependence("independent")
AUTOCORRELATED = RowDependence("stated order", 0.9, 0.9, 15, 0.1)


def make_table(dependence=INDEPENDENT, subjects=None):
    rows = np.arange(N_ROWS)
    truth = Dataset(np.zeros((N_ROWS, 0)), rows % 2, rows, subjects=subjects)
    return ScoreTable(ACCURACY, truth, dependence)


def measure_coverage(table, draw_scores):
    """Return the fraction of 300 simulated 95% intervals that contain `TRUE_MEAN`."""
    runs = (draw_scores(np.random.RandomState(seed)) for seed in range(300))
    intervals = [table.estimate_mean(scores).compute_interval() for scores in runs]
    return np.mean([low <= TRUE_MEAN <= high for low, high in intervals])


def draw_independent_scores(rng, mean=TRUE_MEAN):
    return (rng.rand(N_ROWS) < mean).astype(float)


def draw_clustered_scores(rng):
    return (rng.rand(N_ROWS // 10) < TRUE_MEAN).repeat(10).astype(float)


def draw_seed_scores(rng, n_seeds=5, seed_std=0.05):
    return (rng.rand(n_seeds, N_ROWS) < rng.normal(TRUE_MEAN, seed_std, (n_seeds, 1))).astype(float)


def test_independent_rows_have_the_binomial_standard_error():
    estimate = make_table().estimate_mean(draw_independent_scores(np.random.RandomState(0)))
    assert estimate.standard_error == pytest.approx((0.21 / N_ROWS) ** 0.5, rel=0.1)
    assert 0.92 < measure_coverage(make_table(), draw_independent_scores) < 0.98


def test_cluster_robust_intervals_cover_for_time_blocks_and_subjects():
    subject_table = make_table(subjects=np.arange(N_ROWS) // 10)
    assert measure_coverage(make_table(), draw_clustered_scores) < 0.6
    assert measure_coverage(make_table(AUTOCORRELATED), draw_clustered_scores) > 0.92
    assert measure_coverage(subject_table, draw_clustered_scores) > 0.92


def test_intervals_include_the_between_seed_variance():
    assert measure_coverage(make_table(), draw_seed_scores) > 0.9


def test_a_paired_difference_has_more_power_than_an_unpaired_one():
    scores = draw_independent_scores(np.random.RandomState(0))
    lower_scores = np.where(np.arange(N_ROWS) < 40, 0, scores)
    higher, lower = map(make_table().estimate_mean, (scores, lower_scores))
    assert (higher - lower).is_significant_effect(0.01)
    assert not (higher.unpaired - lower.unpaired).is_significant_effect(0.01)


def test_constant_scores_have_nonzero_variance():
    assert make_table().estimate_mean(np.ones(N_ROWS)).compute_interval()[0] < 1


def test_the_best_score_is_corrected_for_selection_bias():
    naive_means, corrected_means = [], []
    for seed in range(30):
        rng, table = np.random.RandomState(seed), make_table()
        for index in range(20):
            table.add_entry(str(index), draw_independent_scores(rng))
        naive_means.append(table.find_best_entry().scores.mean())
        corrected_means.append(table.estimate_best_score()[1].value)
    assert np.mean(naive_means) > 0.72
    assert np.mean(corrected_means) == pytest.approx(TRUE_MEAN, abs=0.008)


def test_a_dominant_entry_is_uncorrected_and_input_levels_filter_the_entries():
    table, rng = make_table(), np.random.RandomState(0)
    table.add_entry("on bits", bit_scores := draw_independent_scores(rng))
    table.add_entry("on columns", column_scores := draw_independent_scores(rng, 0.9), "columns")
    assert table.estimate_best_score()[1].value == column_scores.mean()
    assert table.estimate_best_score(["bits"])[1].value == bit_scores.mean()


def test_the_twin_comparison_accepts_another_seed_and_detects_a_lower_mean():
    table, rng = make_table(AUTOCORRELATED), np.random.RandomState(0)
    experiments = [draw_seed_scores(rng, n_seeds=6, seed_std=0.01) for _ in range(100)]
    assert sum(is_worse_than_twins(table, runs[0], runs[1:]) for runs in experiments) <= 1
    for runs in experiments:
        assert is_worse_than_twins(table, runs[0] * draw_independent_scores(rng), runs[1:])
