from itertools import product

import numpy as np

from tmdiag.encoding.features import ConditionFormatter, FeatureSpec

SPEC = (
    FeatureSpec()
    .add_block("speed", 4, ["speed > -1", "speed > 10", "speed > 2.5", "speed is missing"])
    .add_block("wall", 2, ["wall<50", "wall<100"])
    .add_block("colour", 3, ["colour = red", "colour = blue", "colour is another"])
)
ROWS = np.array(
    [
        [speed > -1, speed > 10, speed > 2.5, np.isnan(speed), wall < 50, wall < 100, *colour]
        for speed, wall, colour in product([-2, 0, 5, 11, np.nan], [0, 70, 200], np.eye(3))
    ],
    np.uint8,
)


def test_only_the_tightest_threshold_on_each_side_is_shown():
    text = ConditionFormatter(SPEC).describe([0, 2, 4, 5, 6, 9 + 1, 9 + 7, 9 + 8])
    assert text == "NOT speed > 10 AND speed > 2.5 AND wall<50 AND colour = red"


def test_date_thresholds_form_a_thermometer_code():
    spec = FeatureSpec().add_block("day", 2, ["day > 2020-01-31", "day > 2020-02-01 12:00"])
    assert ConditionFormatter(spec).remove_implied_literals([0, 1]) == [1]


def test_reduced_clause_matches_the_same_rows():
    formatter, literal_values = ConditionFormatter(SPEC, ROWS), np.hstack([ROWS, 1 - ROWS])
    for included in np.random.default_rng(0).random((500, 18)) < 0.25:
        reduced = formatter.remove_implied_literals(np.flatnonzero(included))
        assert (
            literal_values[:, reduced].all(axis=1) == literal_values[:, included].all(axis=1)
        ).all()


def test_code_contradicted_by_the_rows_is_ignored():
    disjoint_bins = ROWS.copy()
    disjoint_bins[:, 5] -= disjoint_bins[:, 4]
    assert ConditionFormatter(SPEC, disjoint_bins).remove_implied_literals([9 + 4, 9 + 5]) == [
        9 + 4,
        9 + 5,
    ]


def test_description_is_truncated_to_100_literals():
    text = ConditionFormatter(FeatureSpec.from_bit_count(2000)).describe(range(1500))
    assert text.endswith("bit[98] AND bit[99] and 1,400 more")
