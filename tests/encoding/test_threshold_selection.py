import numpy as np
import pytest

from tmdiag.encoding.encoder import InputExpression
from tmdiag.encoding.threshold_selection import compute_threshold_gains, fit_boosted_trees
from tmdiag.io.columns import ColumnSchema

VALUES = np.random.RandomState(0).uniform(1, 9, (1500, 3))
ROWS, SOURCES = np.arange(1500), [ColumnSchema(name=name) for name in "abc"]
A, B, C = VALUES.T


def fit_encoding(labels, *families, values=VALUES, rows=ROWS):
    targets = labels[rows, None].astype(float)
    gains = compute_threshold_gains(SOURCES, values, ROWS, rows, targets, families)
    return gains.select_thresholds(20)


def test_the_root_split_gain_matches_a_direct_computation():
    bins = np.random.RandomState(1).randint(6, size=(4, 200)).astype(np.uint8)
    masks = bins[2] > 3, bins[2] <= 3
    targets = np.column_stack(masks).astype(float)
    residuals = targets - targets.mean(axis=0)
    expected = sum((residuals[mask].sum(axis=0) ** 2).sum() / (mask.sum() + 8) for mask in masks)
    gains = fit_boosted_trees(bins, targets, 1).gains
    assert (gains[2, 3], gains.sum()) == pytest.approx((expected, expected), rel=1e-4)


def test_thresholds_are_placed_at_the_decision_boundary():
    thresholds = {item.columns: item.above for item in fit_encoding(B > 8.7).encoding.inputs}[1,]
    assert min(abs(threshold - 8.7) for threshold in thresholds) < 0.02
    assert len(thresholds) >= 15


@pytest.mark.parametrize(
    ("labels", "family", "expected_names"),
    [
        (A - C > 1, "combinations", {"(a - c)", "(c - a)"}),
        (A / B > 2, "combinations", {"(a / b)", "(b / a)"}),
        (np.roll(B, 7) > 5, "history", {"b 7 rows ago"}),
        ((np.roll(A, 3) > 5) ^ (np.roll(C, 20) > 5), "history", {"a 3 rows ago", "c 20 rows ago"}),
    ],
)
def test_the_planted_derived_input_has_the_highest_gain(labels, family, expected_names):
    shares = fit_encoding(labels, family).gain_shares
    assert max(shares, key=shares.get).format_name(SOURCES) in expected_names


def test_a_projection_recovers_the_planted_weights():
    shares = fit_encoding(2 * A - B + 0.5 * C > 7.5, "projections").gain_shares
    projection = max(shares, key=shares.get)
    assert projection.columns == (0, 1, 2)
    assert projection.weights == pytest.approx((1, -0.5, 0.25), abs=0.06)


def test_held_out_rows_do_not_affect_the_encoding():
    scaled_values, rows = np.r_[VALUES[:1000], 100 * VALUES[1000:]], ROWS[:1000]
    expected = fit_encoding(A > B, "combinations", rows=rows)
    assert fit_encoding(A > B, "combinations", values=scaled_values, rows=rows) == expected


@pytest.mark.parametrize(
    ("op", "lag", "expected"),
    [("earlier", 2, [0, 0, 0, 3, 3, 3]), ("change", 1, [0, 1, 1, 0, 1, 1])],
)
def test_lags_do_not_cross_a_round_boundary(op, lag, expected):
    values, ages = np.arange(6.0)[:, None], np.array([0, 1, 2, 0, 1, 2])
    assert InputExpression(op=op, columns=(0,), lag=lag).evaluate(values, ages).tolist() == expected
