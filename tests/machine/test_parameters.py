"""The effect of each parameter of the weighted machines. The boosts are in test_feedback."""

import numpy as np
import pytest
from scipy.sparse import csr_matrix

from tmdiag import InputError
from tmdiag.machine.models import BaseTM, BinaryTM, MultiClassTM, MultiOutputTM, RegressionTM

X = np.random.default_rng(0).integers(0, 2, (1000, 12))
Y = np.where(X[:, 0] & X[:, 1], 2, X[:, 2] ^ X[:, 3])


def make_machine(**settings):
    defaults = {"n_clauses": 30, "T": 30, "s": 4.0, "dim": 12, "n_classes": 3, "seed": 1}
    return MultiClassTM(**defaults | settings)


def count_literals(machine):
    return machine.included.sum(axis=2)


@pytest.mark.parametrize(("coalesced", "banks"), [(True, 1), (False, 3)])
def test_coalesced_machine_shares_one_bank(coalesced, banks):
    machine = make_machine(coalesced=coalesced)
    assert machine.states.shape == (banks, 30, 24)
    assert machine.weights.sum(axis=1).tolist() == [0, 0, 0]
    assert (machine.weights == np.repeat([1, -1], 15)).all() != coalesced
    assert len(np.unique(machine.weights, axis=0)) == (3 if coalesced else 1)
    assert machine.fit(X, Y, epochs=10).clause_outputs(X).shape == (1000, banks, 30)
    assert (machine.predict(X) == Y).all()


@pytest.mark.parametrize(
    ("T", "vote_range"), [(9, [-9, 9]), ((-2, 40), [-2, 40]), ([5, 20], [5, 20])]
)
def test_t_sets_vote_targets_and_clipping(T, vote_range):
    machine = make_machine(T=T).fit(X, Y, epochs=10)
    outputs, sums = machine.clause_outputs(X), machine.score(X)
    assert sums.dtype == np.float32
    np.testing.assert_array_equal(machine.calc_class_sums(outputs, clip=False), sums)
    clipped = machine.calc_class_sums(outputs, clip=True)
    np.testing.assert_array_equal(clipped, np.clip(sums, *vote_range))
    is_true = np.eye(3, dtype=bool)[Y]
    assert [np.median(clipped[~is_true]), np.median(clipped[is_true])] == pytest.approx(
        vote_range, abs=3
    )


def test_higher_s_makes_longer_clauses():
    short_length, long_length = (
        count_literals(make_machine(s=s).fit(X, Y, epochs=5)).mean() for s in (1.5, 20)
    )
    assert long_length > 1.5 * short_length


@pytest.mark.parametrize(("q", "fraction"), [(0, 0), (1, 0.25), (2, 0.5), (4, 1), (9, 1)])
def test_q_is_the_expected_number_of_negative_classes(q, fraction):
    machine = make_machine(T=1e9, s=1e12, n_classes=5, q=q, coalesced=False)
    machine.fit(np.ones((2000, 12)), np.zeros(2000))
    assert machine.weights[1:, 15:].mean() / -1000 == pytest.approx(fraction, abs=0.03)


def test_convolution_is_translation_invariant():
    rng = np.random.default_rng(1)
    images, labels = np.zeros((300, 8, 8), int), rng.integers(0, 2, 300)
    for image, label, (y, x) in zip(images, labels, rng.integers(0, 7, (300, 2)), strict=True):
        image[y : y + 2, x : x + 2] = np.eye(2)[:: 1 if label else -1]
    flat, convolutional = (
        make_machine(dim=(8, 8), n_classes=2, patch_dim=patch, position_literals=False)
        for patch in (None, (2, 2))
    )
    for machine in (flat, convolutional):
        machine.fit(images[:60], labels[:60], epochs=40)
    assert (convolutional.predict(images) == labels).mean() > 0.97
    assert (flat.predict(images) == labels).mean() < 0.85


@pytest.mark.parametrize(("positions", "n_literals", "accuracy"), [(True, 24, 1), (False, 2, 0.5)])
def test_position_literals_encode_patch_position(positions, n_literals, accuracy):
    dots, labels = np.eye(12), np.arange(12) >= 6
    machine = make_machine(dim=(1, 12), n_classes=2, patch_dim=(1, 1), position_literals=positions)
    assert machine.n_literals == n_literals
    assert (machine.fit(dots, labels, epochs=200).predict(dots) == labels).mean() == accuracy


def test_disabling_negated_literals_halves_the_literals():
    assert make_machine(negated_literals=False).fit(X, Y).states.shape == (1, 30, 12)


def test_without_negative_clauses_weights_stay_at_one_or_more():
    assert make_machine(negative_clauses=False).fit(X, Y, epochs=3).weights.min() == 1


@pytest.mark.parametrize("may_change_sign", [False, True])
def test_weights_change_sign_only_if_allowed(may_change_sign):
    machine = make_machine(allow_polarity_change=may_change_sign)
    signs = np.sign(machine.weights)
    assert machine.fit(X, Y).weights.all()
    assert (np.sign(machine.weights) != signs).any() == may_change_sign


def test_max_includes_limits_clause_length():
    unlimited = make_machine(s=20).fit(X, Y, epochs=5)
    # Type II feedback ignores the budget, so some clauses are over it.
    limited = make_machine(s=20, max_includes=2).fit(X, Y, epochs=5)
    assert np.median(count_literals(limited)) <= 3 < np.median(count_literals(unlimited))
    for no_limit in (0, -1, 25):
        machine = make_machine(s=20, max_includes=no_limit).fit(X, Y, epochs=5)
        np.testing.assert_array_equal(machine.states, unlimited.states)


@pytest.mark.parametrize(("n_states", "middle"), [(2, 0), (7, 2), (256, 127), (300, 149)])
def test_n_states_sets_state_range_and_include_boundary(n_states, middle):
    machine = make_machine(n_states=n_states, T=1e6)
    assert (machine.states == middle).all()
    states = machine.fit(X, Y, epochs=10).states
    assert (states.min(), states.max()) == (0, n_states - 1)
    np.testing.assert_array_equal(machine.included, states > middle)


def test_ta_init_sets_initial_state():
    assert (make_machine(ta_init=5).states == 5).all()
    assert make_machine(ta_init=127).clause_outputs(X).all()
    assert not make_machine(ta_init=128).clause_outputs(X).any()


def test_weights_stay_fixed_without_learn_weights():
    np.testing.assert_array_equal(
        make_machine(learn_weights=False).fit(X, Y).weights, make_machine().weights
    )


def test_clip_sums_makes_saturated_classes_tie():
    for clip_sums, expected_class in ((False, 1), (True, 0)):
        machine = make_machine(n_clauses=1, T=5, clip_sums=clip_sums)
        machine.weights = [[6], [9], [1]]
        assert machine.predict(X[:1]) == expected_class


@pytest.mark.parametrize("is_setting", [False, True])
def test_dropped_clauses_are_redrawn_each_epoch(is_setting):
    machine = make_machine(n_clauses=1000, T=1000, clause_drop_p=0.3 * is_setting)
    for fraction in (0.3, 0.09):
        machine.fit(X, Y, clause_drop_p=0.3 * (not is_setting))
        assert (machine.states == 127).all(axis=2).mean() == pytest.approx(fraction, abs=0.05)


def test_dropped_clauses_do_not_vote():
    machine = make_machine(n_clauses=40, T=5, n_classes=1, negative_clauses=False)
    assert machine.fit(X[:50], np.zeros(50)).weights.max() == 1
    assert machine.fit(X[:50], np.zeros(50), clause_drop_p=0.93).weights.max() > 1


def test_without_shuffling_rows_are_learned_in_order():
    single_fit = make_machine().fit(X, Y, shuffle=False)
    split_fit = make_machine().fit(X[:400], Y[:400], False).fit(X[400:], Y[400:], False)
    np.testing.assert_array_equal(single_fit.states, split_fit.states)
    assert (make_machine().fit(X, Y).states != single_fit.states).any()


def test_numpy_integers_and_sparse_matrices_are_accepted():
    machine = make_machine(n_classes=np.uint8(200), seed=np.uint8(1)).fit(csr_matrix(X), Y)
    np.testing.assert_array_equal(machine.score(X), make_machine(n_classes=200).fit(X, Y).score(X))


def test_binary_machine_learns_with_fixed_polarities():
    machine = BinaryTM(30, 30, 4.0, 12, seed=1)
    signs = np.sign(machine.weights)
    assert (machine.fit(X, Y == 1, epochs=10).predict(X) == (Y == 1)).all()
    assert machine.score(X).shape == (1000, 1)
    np.testing.assert_array_equal(np.sign(machine.weights), signs)


def test_multi_output_machine_learns_each_label():
    labels = np.column_stack([X[:, 0] & X[:, 1], X[:, 2] ^ X[:, 3], X[:, 0]])
    machine = MultiOutputTM(30, 30, 4.0, 12, 3, seed=1).fit(X, labels, epochs=10)
    np.testing.assert_array_equal(machine.predict(X), labels)


@pytest.mark.parametrize("y_range", [None, (-20, 100)])
def test_regression_machine_learns_within_y_range(y_range):
    values = X[:, :3] @ [10, 20, 40] - 5
    machine = RegressionTM(60, 200, 2.0, 12, y_range, seed=1).fit(X, values, epochs=20)
    assert np.abs(machine.predict(X) - values).mean() < values.std() / 5
    assert machine.weights.min() >= 1
    assert machine.settings.y_range == (y_range or (-5, 65))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"s": 0.5}, "s"),
        ({"T": 0}, "T"),
        ({"T": (3, 3)}, "T"),
        ({"n_clauses": 0}, "n_clauses"),
        ({"n_classes": 0}, "nClasses"),
        ({"n_classes": 2.5}, "nClasses"),
        ({"seed": -1}, "seed"),
        ({"ta_init": 256}, "taInit"),
        ({"y_range": (1, 1)}, "yRange"),
        ({"ta_init": 256, "y_range": (1, 1)}, "taInit"),
        ({"dim": (3, 4), "patch_dim": (4, 1)}, "patchDim"),
        ({"clauses": 5}, "clauses"),
    ],
)
def test_invalid_setting_is_named_in_error(settings, name):
    with pytest.raises(InputError, match=f"^{name}"):
        make_machine(**settings)


@pytest.mark.parametrize(
    ("method", "arguments", "name"),
    [
        ("t1b", (1, [True] * 30), "bank"),
        ("t1b", (0, [True] * 31), "clause_filter"),
        ("t2", (0, [True] * 30, np.ones((30, 12))), "X"),
        ("feedback", (3, np.ones((30, 24)), [1] * 30, [0] * 30, 1, 0.5), "class_id"),
        ("feedback", (0, np.ones((30, 24)), [1] * 30, [0] * 30, 0, 0.5), "target"),
        ("calc_class_sums", (np.ones((4, 3, 30)), True), "clause_outputs"),
        ("fit", (X, Y + 1), "Y"),
        ("fit", (X, Y[1:]), "Y"),
        ("fit", (X, Y, True, 1.5), "clause_drop_p"),
    ],
)
def test_invalid_argument_is_named_in_error(method, arguments, name):
    with pytest.raises(InputError, match=f"^{name}"):
        getattr(BaseTM(30, 30, 4.0, 12, 3), method)(*arguments)
