"""The fuzzy-pattern machine against the naive one."""

import numpy as np
import pytest

import tmdiag
from testing import naive
from tests.machine.support import assert_rate, make_prequential_schedule
from tmdiag import FuzzyTM, InputError
from tmdiag.machine.descriptions import describe_machine
from tmdiag.machine.machine import Machine
from tmdiag.machine.settings import FuzzySettings


def make_noisy_prototypes(n_rows, n_bits, n_classes=3):
    rng = np.random.default_rng(0)
    labels = rng.integers(n_classes, size=n_rows)
    prototypes = rng.random((n_classes, n_bits)) < 0.5
    return (prototypes[labels] ^ (rng.random((n_rows, n_bits)) < 0.25)).astype(np.uint8), labels


@pytest.mark.parametrize(
    ("n_bits", "LF"), [(1, 1), (31, 3), (64, 20), (97, 40), (700, 208), (900, 300)]
)
def test_votes_match_naive_machine(n_bits, LF):
    X, _ = make_noisy_prototypes(530, n_bits)
    machine, rng = FuzzyTM(n_bits, 3, 10, 5, 5, 10, LF), np.random.default_rng(1)
    include_rates = np.linspace(0, 1, 10)[:, None]  # from an empty clause to one with every literal
    machine.states = 127 + (rng.random(machine.states.shape) < include_rates)
    included = machine.included
    votes = np.array([naive.compute_fuzzy_votes(included, row, LF) for row in X])
    assert np.array_equal(machine.clause_outputs(X), votes)
    assert np.array_equal(machine.score(X), votes[..., :5].sum(axis=2) - votes[..., 5:].sum(axis=2))


@pytest.mark.parametrize(
    ("n_bits", "n_states", "include_limit"), [(37, 256, 128), (64, 6, 2), (300, 256, 220)]
)
@pytest.mark.slow
def test_each_clause_gets_expected_feedback_or_none(n_bits, n_states, include_limit):
    X, Y = make_noisy_prototypes(250, n_bits)
    T, L, LF = 12, n_bits // 2, n_bits // 6
    machine = FuzzyTM(n_bits, 3, 6, T, 9, L, LF, n_states, include_limit, seed=1)
    batch, n_decrements = machine.prepare_batch(X, Y), round(n_bits / 9)
    signs, probabilities, n_selected, outcomes = np.repeat([1, -1], 3), [], 0, set()
    for step, (row, label) in enumerate(zip(X, Y, strict=True)):
        states_before, churn = machine.states, machine.run_schedule(batch, [step])[1]
        states_after, votes = (
            machine.states,
            naive.compute_fuzzy_votes(states_before >= include_limit, row, LF),
        )
        flips = ((states_before >= include_limit) != (states_after >= include_limit)).sum(axis=2)
        assert churn.tolist() == [[flips.sum(), np.count_nonzero(flips), 0]]
        for bank, clause in np.ndindex(3, 6):
            old_states, new_states, direction = (
                states_before[bank, clause],
                states_after[bank, clause],
                1 if bank == label else -1,
            )
            is_type_i, has_changed = (
                signs[clause] == direction,
                not np.array_equal(old_states, new_states),
            )
            if votes[bank, clause]:
                expected = naive.apply_fuzzy_feedback(
                    old_states, row, LF, L, include_limit, n_states, is_type_i
                )
                assert not has_changed or np.array_equal(new_states, expected)
                if not np.array_equal(old_states, expected):
                    probabilities.append(
                        (T - direction * np.clip(votes[bank] @ signs, -T, T)) / (2 * T)
                    )
                    n_selected += has_changed
            elif has_changed:
                assert is_type_i
                assert (new_states <= old_states).all()
                assert (old_states - new_states).reshape(2, -1).sum(axis=1).max() <= n_decrements
            outcomes.add((bool(votes[bank, clause]), is_type_i, has_changed))
    assert {(True, True, True), (True, False, True), (False, True, True)} <= outcomes
    assert_rate(n_selected, len(probabilities), np.mean(probabilities))


@pytest.mark.parametrize("fault", [None, "no-forgetting"])
def test_type_ib_decrements_uniformly_sampled_literals(fault):
    settings = FuzzySettings(n_clauses=2, T=1, S=10, LF=1, n_states=60_000, include_limit=30_000)
    machine = Machine(settings, 50, 2, seed=1, fault=fault)
    machine.states = states_before = np.full((2, 2, 100), 59_999)
    machine.fit(np.ones((4000, 50), int), np.zeros(4000, int))
    decrements = (states_before - machine.states)[0, 0].reshape(2, 50)
    assert (decrements.sum(axis=1) % 5 == 0).all()
    assert_rate(decrements[1].sum() // 5, 4000, 0.5)
    assert_rate(decrements[1], decrements[1].sum(), 1 / 50)
    assert decrements[0].sum() == (0 if fault else decrements[1].sum())


@pytest.mark.parametrize(
    ("n_bits", "S", "L", "LF"),
    [(40, 8, 10, 3), (900, 4, 50, 8), (900, 10, 500, 208), (2000, 50, 900, 500)],
)
def test_vote_cache_matches_full_evaluation(n_bits, S, L, LF):
    X, Y = make_noisy_prototypes(400, n_bits)
    batched, stepwise = (FuzzyTM(n_bits, 3, 6, 2 * LF, S, L, LF, seed=1) for _ in range(2))
    batch, rows = batched.prepare_batch(X, Y), np.arange(len(X))
    sums, _ = batched.run_schedule(batch, make_prequential_schedule(rows))
    for row in rows:
        assert np.array_equal(stepwise.score(X[[row]])[0], sums[row])
        stepwise.run_schedule(batch, [row])
    assert np.array_equal(batched.states, stepwise.states)


@pytest.mark.parametrize(("task", "n_classes", "n_banks"), [("multiclass", 4, 4), ("binary", 2, 1)])
@pytest.mark.parametrize("suffix", ["json", "npz"])
def test_trained_machine_round_trips_through_file(tmp_path, task, n_classes, n_banks, suffix):
    X, Y = make_noisy_prototypes(1500, 60, n_classes)
    machine = FuzzyTM(60, n_classes, 6, 10, 20, 30, 12, 200, 150, seed=1, task=task)
    assert (machine.fit(X[:1000], Y[:1000], epochs=3).predict(X[1000:]) == Y[1000:]).mean() > 0.95
    tmdiag.save_machine(machine, path := tmp_path / f"machine.{suffix}")
    loaded = tmdiag.load_machine(path)
    assert (type(loaded), loaded.settings, loaded.n_banks) == (FuzzyTM, machine.settings, n_banks)
    assert np.array_equal(loaded.score(X), machine.score(X))
    assert (loaded.threads, describe_machine(machine).build_exported_machine(60).threads) == (
        None,
        1,
    )


def test_measurements_use_fuzzy_votes():
    X, Y = make_noisy_prototypes(300, 40)
    machine = FuzzyTM(40, 3, 6, 10, 10, 20, 8, seed=1).fit(X, Y, epochs=3)
    report = tmdiag.inspect(machine, X, Y, explain_rows=[0])
    votes = np.array([naive.compute_fuzzy_votes(machine.included, row, 8) for row in X])
    assert [info.votes for info in report.clauses.infos] == (votes > 0).sum(axis=0).ravel().tolist()
    assert " IF fewer than 8 of these fail: " in report.clauses.top_clauses[0].text
    assert report.shape.healthy_band == (8, 40)
    explanation = report.explanations[0]
    vote_total = sum(vote.vote for vote in explanation.votes if vote.cls == Y[0])
    assert vote_total == explanation.class_sums[Y[0]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"includeLimit": 256}, "includeLimit: must be from 1 to 255"),
        ({"LF": 0}, "LF"),
        ({"S": 0.5}, "s: .* equal to 1"),
        ({"task": "regression"}, "task"),
        ({"states": [[[0, 256]]]}, "256 is not a whole number from 0 to 255"),
        ({"states": [[[0, 1, 2]]]}, "has shape"),
    ],
)
def test_invalid_setting_is_named_in_error(settings, message):
    with pytest.raises(InputError, match=message):
        tmdiag.import_machine({"kind": "fuzzy"} | settings)
