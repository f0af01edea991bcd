"""Clause outputs and class sums are exactly those of the naive machine."""

import numpy as np
import pytest

from testing import naive
from tmdiag import ClassicTM, InputError, machine_from_teams
from tmdiag.machine.models import BaseTM


def randomize_states(machine, rng, length=3):
    """Include about `length` literals per clause, none in the first. Return the include mask."""
    low, high = machine.settings.state_range
    include_state, shape = machine.settings.include_state, machine.states.shape
    included = rng.random(shape) < min(0.3, length / machine.n_literals)
    included[:, 0] = False
    machine.states = np.where(
        included,
        rng.integers(include_state, high + 1, shape),
        rng.integers(low, include_state, shape),
    )
    return included


def assert_matches_naive(machine, X, included, empty_fires, *geometry):
    literals = [naive.extract_patch_literals(row, *geometry) for row in X]
    expected = np.array(
        [naive.compute_clause_outputs(included, row, empty_fires) for row in literals]
    )
    assert 0 < expected.mean() < 1
    np.testing.assert_array_equal(machine.clause_outputs(X), expected)
    sums = naive.compute_class_sums(expected, machine.weights)
    np.testing.assert_array_equal(machine.score(X), sums)
    # Training evaluates clauses in another kernel, which `run_schedule` exposes.
    batch = machine.prepare_batch(X, np.zeros(len(X), int))
    np.testing.assert_array_equal(machine.run_schedule(batch, ~np.arange(len(X)))[0], sums)


@pytest.mark.parametrize(
    ("n_bits", "n_clauses", "n_states", "n_rows"),
    [
        (1, 9, 1, 5),
        (3, 7, 127, 2049),
        (31, 8, 128, 63),
        (32, 63, 64, 64),
        (33, 64, 32767, 65),
        (64, 65, 2, 513),
        (65, 130, 64, 40),
        (200, 41, 64, 40),
        (785, 70, 64, 20),
    ],
)
@pytest.mark.parametrize("empty_clause", [0, 1])
def test_classic_machine_matches_naive(n_bits, n_clauses, n_states, n_rows, empty_clause):
    rng = np.random.default_rng(n_bits)
    machine = ClassicTM(n_bits, 3, n_clauses, n_states, 3.0, empty_clause=empty_clause)
    X = rng.integers(0, 2, (n_rows, n_bits))
    assert_matches_naive(machine, X, randomize_states(machine, rng), bool(empty_clause), n_bits)


@pytest.mark.parametrize(
    ("dim", "patch"),
    [
        (70, None),
        ((4, 5, 2), None),
        ((5, 7), (2, 3)),
        ((6, 4, 3), (3, 4)),
        ((9, 9), (2, 2)),
        ((1, 150), (1, 3)),
        ((3, 70), (2, 68)),
        ((26, 27), (3, 2)),
        (40, (5, 1)),
    ],
)
@pytest.mark.parametrize(("coalesced", "positions", "negated"), [(1, 1, 1), (0, 0, 1), (0, 1, 0)])
def test_weighted_machine_matches_naive(dim, patch, coalesced, positions, negated):
    rng = np.random.default_rng(1)
    flags = {"coalesced": coalesced, "position_literals": positions, "negated_literals": negated}
    machine = BaseTM(67, 10, 3.0, dim, 3, patch_dim=patch, **flags)
    machine.weights = rng.integers(-1000, 1000, (3, 67))
    X = rng.random((5, np.prod(dim))) < np.linspace(0.02, 0.8, 5)[:, None]
    assert_matches_naive(
        machine, X, randomize_states(machine, rng, 6), True, dim, patch, positions, negated
    )


def test_channels_first_only_changes_the_layout_of_rows():
    rng = np.random.default_rng(2)
    channels_last, channels_first = (
        BaseTM(20, 10, 3.0, (4, 5, 3), 2, patch_dim=(2, 2), seed=1, channels_first=flag)
        for flag in (False, True)
    )
    X, Y = rng.integers(0, 2, (50, 4, 5, 3)), rng.integers(0, 2, 50)
    planes = X.transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(
        channels_last.fit(X, Y).score(X), channels_first.fit(planes, Y).score(planes)
    )


def test_ties_go_to_the_lowest_class_and_no_rows_give_no_predictions():
    machine = ClassicTM(4, 3, 4, 8, 3.0)
    assert machine.predict([[0, 1, 0, 1]]).tolist() == [0]
    assert machine.score(np.zeros((0, 4))).shape == (0, 3)


@pytest.mark.parametrize(
    ("polarity", "weights"),
    [
        ("halves", [1, 1, -1, -1]),
        ("alternating", [1, -1, 1, -1]),
        ("halves-reversed", [-1, -1, 1, 1]),
        ("alternating-reversed", [-1, 1, -1, 1]),
    ],
)
def test_polarity_sets_weight_signs(polarity, weights):
    assert ClassicTM(2, 1, 4, 8, 3.0, polarity=polarity).weights.tolist() == [weights]


@pytest.mark.parametrize(
    ("order", "clause"),
    [
        ("positive-first", [5, 0, 0, 7]),
        ("negated-first", [0, 7, 5, 0]),
        ("interleaved", [5, 0, 0, 7]),
    ],
)
def test_teams_are_read_in_each_literal_order(order, clause):
    machine = machine_from_teams(2, 1, 2, 8, 3.0, [clause + [0] * 4], literal_order=order)
    assert machine.score([[0, 0], [0, 1], [1, 0], [1, 1]]).ravel().tolist() == [0, 0, 1, 0]
    assert machine.export_teams() == [[5, 0, 0, 7, 0, 0, 0, 0]]


def test_non_binary_value_is_rejected_with_row_and_column():
    with pytest.raises(InputError, match="X, row 1, column 0: 2 is not a bit"):
        ClassicTM(2, 2, 4, 8, 3.0).predict([[0, 1], [2, 1]])
