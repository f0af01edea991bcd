"""Feedback updates automata at its documented rates, and training matches the naive machine."""

import numpy as np
import pytest

from testing import naive
from tests.machine.support import assert_rate
from tmdiag import ClassicTM
from tmdiag.machine.machine import Machine
from tmdiag.machine.models import BaseTM, RegressionTM
from tmdiag.machine.settings import ClassicSettings

ROUNDS = 200


def measure_state_changes(machine, apply_feedback, rounds=ROUNDS):
    """Return the first bank's change in states after calling `apply_feedback` `rounds` times."""
    initial = machine.states
    for _ in range(rounds):
        apply_feedback()
    return (machine.states - initial)[0]


def make_case(s, n_bits=37, n_states=2000, n_clauses=70, **settings):
    """Return a machine, random literals (clauses, literals), and a mask of all its clauses."""
    machine = BaseTM(n_clauses, 10, s, n_bits, 2, n_states=n_states, seed=3, **settings)
    is_true = np.random.default_rng(0).random((n_clauses, machine.n_literals)) < 0.5
    return machine, is_true, np.ones(n_clauses, bool)


@pytest.mark.parametrize("s", [1, 1.001, 2, 3.9, 100, 20_000, 1e12])
@pytest.mark.parametrize(("n_states", "rounds"), [(256, 120), (65536, ROUNDS)])
def test_type_ib_decrements_with_probability_one_over_s(s, n_states, rounds):
    machine, _, all_clauses = make_case(s, 301, n_states)
    decrements = -measure_state_changes(machine, lambda: machine.t1b(0, all_clauses), rounds)
    assert_rate(decrements.sum(), rounds * decrements.size, 1 / s)
    assert_rate(decrements.sum(axis=0), rounds * 70, 1 / s)


def test_type_ib_draws_of_adjacent_automata_are_independent():
    machine, _, all_clauses = make_case(2.0, 5000, n_clauses=16)
    decrements = -measure_state_changes(machine, lambda: machine.t1b(0, all_clauses), 1)
    assert (decrements[:, 1:] & decrements[:, :-1]).mean() == pytest.approx(0.25, abs=0.015)
    assert (decrements[1:] & decrements[:-1]).mean() == pytest.approx(0.25, abs=0.015)


@pytest.mark.parametrize("s", [1, 3.9, 1e12])
@pytest.mark.parametrize("boost_up", [False, True])
@pytest.mark.parametrize("boost_down", [False, True])
@pytest.mark.parametrize("n_states", [256, 2000])
def test_type_ia_rates_follow_s_and_boost_settings(s, boost_up, boost_down, n_states):
    machine, is_true, all_clauses = make_case(
        s, 37, n_states, boost_tp_inc=boost_up, boost_tp_dec=boost_down
    )
    changes = measure_state_changes(machine, lambda: machine.t1a(0, all_clauses, is_true), 100)
    assert_rate(changes[is_true].sum(), 100 * is_true.sum(), 1 if boost_up else 1 - 1 / s)
    assert_rate(-changes[~is_true].sum(), 100 * (~is_true).sum(), 1 if boost_down else 1 / s)


@pytest.mark.parametrize("n_bits", [1, 32, 33, 100])
def test_type_ii_increments_only_excluded_false_literals(n_bits):
    machine, is_true, all_clauses = make_case(3.0, n_bits, 16)
    machine.states = initial = np.random.default_rng(1).integers(0, 16, machine.states.shape)
    machine.t2(0, all_clauses, is_true)
    np.testing.assert_array_equal(machine.states, initial + (~is_true & (initial < 8)))


@pytest.mark.parametrize("n_states", [2, 3, 255, 256, 257, 258, 65535, 65536])
def test_states_saturate_at_their_bounds(n_states):
    machine, is_true, all_clauses = make_case(1, 37, n_states, boost_tp_inc=True)
    machine.states = np.where(is_true, n_states - 2, 1)[None]
    measure_state_changes(machine, lambda: machine.t1a(0, all_clauses, is_true), 3)
    np.testing.assert_array_equal(machine.states[0], np.where(is_true, n_states - 1, 0))
    machine.t1b(0, all_clauses)
    np.testing.assert_array_equal(machine.states[0], np.where(is_true, n_states - 2, 0))


@pytest.mark.parametrize("n_states", [1, 2, 127, 128, 129, 32767])
def test_classic_states_saturate_at_their_bounds(n_states):
    machine = ClassicTM(3, 1, 40, n_states, 2.0, T=1e6, seed=0)
    machine.states = np.tile(np.repeat([n_states - 1, 1 - n_states], 3), (1, 40, 1))
    machine.fit(np.ones((200, 3)), np.zeros(200))
    assert (machine.states[0, :20] == np.repeat([n_states, -n_states], 3)).all()


def test_feedback_updates_only_filtered_clauses_of_the_bank():
    machine, is_true, _ = make_case(1, coalesced=False)
    clause_filter, initial = np.arange(70) % 3 == 0, machine.states
    for apply_feedback, literals in (
        (machine.t1a, [is_true]),
        (machine.t1b, []),
        (machine.t2, [is_true]),
    ):
        machine.states = initial
        apply_feedback(1, clause_filter, *literals)
        assert (machine.states != initial).any(axis=2).tolist() == [
            [False] * 70,
            clause_filter.tolist(),
        ]


@pytest.mark.parametrize("prob", [0, 1e-5, 0.01, 0.37, 0.9999, 1])
def test_feedback_selects_clauses_at_its_probability(prob):
    machine, is_true, all_clauses = make_case(3.0, 1, n_clauses=3000, negative_clauses=False)
    dropped = np.arange(3000) % 10 == 0
    for _ in range(ROUNDS):
        machine.feedback(1, is_true, all_clauses, dropped, +1, prob)
    selected = machine.weights[1] - 1
    assert not selected[dropped].any()
    assert_rate(selected.sum(), ROUNDS * 2700, prob)
    assert_rate(selected[~dropped], ROUNDS, prob)


@pytest.mark.parametrize("target", [1, -1])
@pytest.mark.parametrize("may_change_sign", [False, True])
@pytest.mark.parametrize("max_includes", [None, 37])
def test_deterministic_feedback_matches_naive_machine(target, may_change_sign, max_includes):
    settings = {"max_includes": max_includes, "allow_polarity_change": may_change_sign}
    machine, is_true, all_clauses = make_case(1, n_states=4, **settings)
    rng = np.random.default_rng(2)
    machine.states = rng.integers(0, 4, machine.states.shape)
    machine.weights = rng.choice([-2, -1, 1, 2], (2, 70))
    reference = naive.NaiveMachine(
        machine.states.copy(), machine.weights.copy(), 4, (-10, 10), 1, **settings
    )
    clause_outputs = rng.random(70) < 0.7
    machine.feedback(1, is_true, clause_outputs, ~all_clauses, target, 1.0)
    for clause in range(70):
        reference.apply_feedback(1, clause, clause_outputs[clause], is_true[clause], target)
    np.testing.assert_array_equal(machine.states, reference.states)
    np.testing.assert_array_equal(machine.weights, reference.weights)


def test_a_very_large_threshold_selects_half_the_clauses():
    machine = BaseTM(100, 1e9, 1e12, 1, 1, negative_clauses=False, seed=0)
    machine.fit(np.ones((1000, 1)), np.zeros(1000))
    assert_rate((machine.weights - 1).sum(), 100_000, 0.5)


def test_tiny_feedback_probability_is_exact():
    machine = RegressionTM(1000, 1e8, 1e12, 1, (0, 1), n_states=60000, seed=0, learn_weights=False)
    machine.fit(np.ones((10_000, 1)), np.full(10_000, 3e-5))
    assert_rate(np.concatenate([*machine.iter_centered_states()])[:, 0].sum(), 10**7, 2e-5)


def assert_same_step(machine, reference_settings, row, label, target_sums, *geometry):
    """Assert that one training step has the same mean effect as in the naive machine."""
    min_state = machine.settings.state_range[0]
    states, weights, literals = (
        machine.states,
        machine.weights,
        naive.extract_patch_literals(row, *geometry),
    )
    batch, rng, steps = machine.prepare_batch([row], [label]), np.random.default_rng(0), []
    for _ in range(300):
        machine.states, machine.weights = states, weights
        machine.train_epoch(batch)
        include_offset = machine.settings.include_state - min_state
        shift = reference_settings["n_states"] // 2 - include_offset - min_state
        reference = naive.NaiveMachine(
            states + shift, weights.copy(), rng=rng, **reference_settings
        )
        reference.train_sample(literals, target_sums)
        steps.append(
            [
                np.append(machine.states - states, machine.weights - weights),
                np.append(reference.states - shift - states, reference.weights - weights),
            ]
        )
    steps = np.array(steps)
    assert steps.any()
    # Single automata show a wrong rule; the total for a class shows a slightly wrong rate.
    totals = [
        np.abs(section).sum(axis=2, keepdims=True) for section in np.array_split(steps, 4, axis=2)
    ]
    steps = np.concatenate([steps, *totals], axis=2)
    actual, expected = steps.mean(axis=0)
    standard_error = np.sqrt(steps.var(axis=0).sum(axis=0) / len(steps))
    assert (np.abs(actual - expected) <= 5 * standard_error + 0.01).all()


def randomize_states(machine, rng):
    """Set states near the include boundary, with about one included literal per clause."""
    include_state, shape = machine.settings.include_state, machine.states.shape
    included = rng.random(shape) < 1.2 / machine.n_literals
    machine.states = (
        include_state
        + np.where(included, 0, -1)
        + np.where(included, 1, -1) * rng.integers(0, 2, shape)
    )


@pytest.mark.parametrize("negatives", ["all", "one"])
def test_classic_step_matches_naive_machine_on_average(negatives):
    machine = ClassicTM(5, 3, 10, 8, 2.5, T=3, negatives=negatives, seed=1)
    randomize_states(machine, np.random.default_rng(1))
    reference_settings = {"n_states": 18, "T": (-3, 3), "s": 2.5, "negatives": negatives}
    reference_settings |= {"boost_tp_inc": False, "learn_weights": False}
    assert_same_step(machine, reference_settings, [1, 0, 0, 1, 1], 1, [-3, 3, -3], 5)


@pytest.mark.parametrize(
    ("coalesced", "patch", "settings"),
    [
        (True, None, {}),
        (True, None, {"negatives": "focused"}),
        (False, None, {"negatives": "focused", "boost_tp_inc": False}),
        (False, None, {"q": 0.4, "allow_polarity_change": False, "boost_tp_dec": True}),
        (True, (2, 2), {"q": 2, "max_includes": 2}),
        (False, (1, 2), {"negatives": "one"}),
    ],
)
def test_weighted_step_matches_naive_machine_on_average(coalesced, patch, settings):
    rng, settings = np.random.default_rng(4), settings | {"n_states": 16, "T": (-4, 6), "s": 2.5}
    machine = BaseTM(
        10, dim=(3, 3), n_classes=3, coalesced=coalesced, patch_dim=patch, seed=1, **settings
    )
    randomize_states(machine, rng)
    machine.weights = rng.choice([-2, -1, 1, 2], (3, 10))
    assert_same_step(machine, settings, [1, 0, 0, 1, 1, 0, 1, 0, 1], 2, [-4, -4, 6], (3, 3), patch)


@pytest.mark.parametrize("n_bits", [37, 300])
def test_churn_counts_flips_changed_clauses_and_sign_changes(n_bits):
    rng = np.random.default_rng(5)
    machine = BaseTM(70, 10, 3.0, n_bits, 3, coalesced=False, n_states=4, negatives="all", seed=0)
    batch = machine.prepare_batch(rng.integers(0, 2, (40, n_bits)), rng.integers(0, 3, 40))
    for row in range(40):
        included, is_positive = machine.included, machine.weights > 0
        (churn,) = machine.run_schedule(batch, [row])[1]
        flips, sign_changes = included != machine.included, is_positive != (machine.weights > 0)
        assert churn.tolist() == [flips.sum(), flips.any(axis=2).sum(), sign_changes.sum()]


def train_with_fault(fault, rows, labels):
    """Return the state changes of a positive clause that does not fire, and of a negative one."""
    machine = Machine(ClassicSettings(n_clauses=2, s=1, T=1e-9), 2, 2, seed=0, fault=fault)
    machine.states = initial = np.tile([[0, 5, 0, 0], [0, 0, 0, 0]], (2, 1, 1))
    return (machine.fit(rows, labels).states - initial)[0].tolist()


def test_each_fault_disables_only_its_own_feedback():
    assert train_with_fault(None, [[1, 0]], [0]) == [[-1, -1, -1, -1], [0, 1, 1, 0]]
    assert train_with_fault("no-type-ii", [[1, 0]], [0]) == [[-1, -1, -1, -1], [0, 0, 0, 0]]
    assert train_with_fault("no-forgetting", [[1, 0]], [0]) == [[0, -1, -1, 0], [0, 1, 1, 0]]


@pytest.mark.parametrize("patch", [None, (2, 2)])
def test_dropped_literals_are_neither_updated_nor_matched(patch):
    machine = BaseTM(2, 1e9, 1, (10, 10), 2, patch_dim=patch, literal_drop_p=0.5, seed=1)
    rows, labels = np.zeros((60, 100), int), np.arange(60) % 2
    initial = machine.states
    changes = (machine.fit(rows, labels).states != initial).any(axis=(0, 1))
    assert_rate(changes.sum(), changes.size, 0.5)
    # Each clause includes one false pixel, so only those whose literal is dropped can fire.
    machine = BaseTM(100, 1e9, 1e9, (10, 10), 2, patch_dim=patch, literal_drop_p=0.3, seed=1)
    pixels = machine.geometry.n_position_bits + np.arange(100) % (4 if patch else 100)
    machine.states = 200 * np.eye(machine.n_literals, dtype=int)[None, pixels]
    initial = machine.weights
    for _ in range(10 if patch else 1):
        machine.fit(rows[:20], np.zeros(20, int))
    has_fired = (machine.weights != initial).any(axis=0)
    assert has_fired.any() if patch else 15 < has_fired.sum() < 45


@pytest.mark.parametrize(("ratio", "type_i", "type_ii"), [(4, 0.5, 0.125), (0.2, 0.1, 0.5)])
def test_type_i_ii_ratio_subsamples_the_rarer_type(ratio, type_i, type_ii):
    machine = BaseTM(8000, 1e9, 3, 4, 2, coalesced=False, type_i_ii_ratio=ratio, seed=1)
    initial = machine.states
    changes = (machine.fit([[1, 1, 0, 0]], [0]).states != initial)[0].any(axis=1)
    assert_rate(changes[:4000].sum(), 4000, type_i)
    assert_rate(changes[4000:].sum(), 4000, type_ii)
