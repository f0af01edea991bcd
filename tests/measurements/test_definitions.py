"""Each measurement against values derived analytically for a machine with eight clauses."""

import numpy as np
import pytest

import tmdiag

X = [[1, 1], [1, 0], [0, 1], [0, 0]]
Y = [0, 0, 1, 1]
SPEC = tmdiag.FeatureSpec().add_block("near", 1).add_block("fast", 1)
# Literals are near, fast, NOT near, NOT fast. The first two clauses of a class vote for it.
STATES = [
    [[4, 0, -4, -2], [2, 1, -4, -4], [-4, 4, 0, 0], [0, 0, 0, 0]],
    [[-4, -4, 4, -4], [-4, -4, 4, -4], [3, -1, -1, -1], [1, 0, 1, 0]],
]


@pytest.fixture(scope="module")
def machine():
    return tmdiag.machine_from_teams(2, 2, 4, 4, 3.0, np.reshape(STATES, (2, -1)))


@pytest.fixture(scope="module")
def report(machine):
    return tmdiag.inspect(machine, X, Y, spec=SPEC, explain_rows=[0])


def test_clause_counts_faults_and_rule_texts(report):
    clauses = report.clauses
    assert [info.votes for info in clauses.infos] == [2, 1, 2, 0, 2, 2, 2, 0]
    assert (clauses.summary.empty, clauses.summary.never_fired) == (1, 1)
    assert (clauses.faults.contradictory, clauses.faults.duplicates) == (1, 1)
    assert clauses.infos[1].text == "class=0 IF near AND fast"
    assert clauses.infos[2].text == "NOT class=0 IF fast"
    assert [rule.literals for rule in clauses.necessary_literals] == [[0], [2]]
    assert clauses.necessary_literals[1].text == "class=1 NEEDS NOT near"


def test_feature_contributions(report):
    assert [entry.weighted for entry in report.features.contributions] == [9, 3]
    assert [entry.appearances for entry in report.features.contributions] == [6, 2]


def test_a_constant_bit_in_every_clause_is_reported_as_dead_by_name():
    states = np.array(STATES)
    states[..., 1] = 4
    machine = tmdiag.machine_from_teams(2, 2, 4, 4, 3.0, states.reshape(2, -1))
    report = tmdiag.inspect(machine, [[1, 1], [0, 1]], [0, 1], spec=SPEC)
    assert (report.features.ranked_inputs, report.features.dead_inputs) == ([0, 1], [1])
    assert [entry.constant for entry in report.features.contributions] == [False, True]
    text = tmdiag.format_report(report)
    assert "dead inputs: fast\n" in text
    assert "constant: fast\n" in text
    assert "fast (in" not in text.partition("FEATURES")[2].partition("dead inputs")[0]


def test_a_tie_is_not_a_confident_error(machine):
    def list_confident_errors(machine):
        report = tmdiag.inspect(machine, X, [1, 1, 1, 1], explain_rows=[3])
        return [row.row for row in report.explanations if row.why == "confident error"]

    assert sorted(list_confident_errors(machine)) == [0, 1]
    assert (
        list_confident_errors(tmdiag.machine_from_teams(2, 2, 4, 4, 3.0, np.zeros((2, 16), int)))
        == []
    )


def test_settledness_diversity_and_disagreement(report):
    automata, commitment = report.automata, np.abs(STATES) / 4
    assert automata.settledness.mean == pytest.approx(commitment.mean())
    assert automata.settledness.settled_fraction == pytest.approx((commitment >= 0.5).mean())
    # Six positive pairs overlap by 1/2 + 1 in all, and three negative pairs by 1/2.
    assert automata.diversity.positive == pytest.approx(1.5 / 6)
    assert automata.diversity.negative == pytest.approx(0.5 / 3)
    assert automata.diversity.overall == pytest.approx(2 / 9)
    # Class 0 votes on three rows, and only on the first does one of three clauses oppose.
    assert automata.disagreement.per_class == pytest.approx([1 / 9, 0])
    assert sum(automata.histogram.counts) == 32
    assert automata.churn.trend == automata.verdict == "n/a"


def test_clause_lengths_and_coverage(report):
    summary, coverage = report.shape.summary, report.shape.coverage
    assert (summary.mean_length, summary.max_length) == (pytest.approx(9 / 7), 2)
    assert report.shape.verdict == "collapsed"
    assert [block.total_lits for block in report.shape.blocks] == [7, 2]
    assert coverage.mean_firing_fraction == pytest.approx(11 / 32)
    assert coverage.effective_clauses == pytest.approx(11**2 / 21)
    assert coverage.top3_share == pytest.approx(6 / 11)


def test_a_score_on_possible_training_rows_is_not_marked_held_out(report):
    assert (report.accuracy.acc, report.accuracy.confusion) == (1, [[2, 0], [0, 2]])
    assert not report.accuracy.held_out


def test_an_explanation_lists_the_clauses_that_fired(report):
    (row,) = report.explanations
    assert (row.row, row.predicted, row.class_sums) == (0, 0, [1, -1])
    assert {(vote.text, vote.vote) for vote in row.votes} == {
        ("class=0 IF near", 1),
        ("class=0 IF near AND fast", 1),
        ("NOT class=0 IF fast", -1),
        ("NOT class=1 IF near", -1),
    }


def test_thresholds_are_parameters(machine):
    thresholds = {"collapsedMax": 0.5, "healthyLo": 1, "healthyHi": 2, "wavering": 0.99}
    report = tmdiag.inspect(machine, X, Y, thresholds=thresholds)
    assert (report.shape.verdict, report.automata.settledness.verdict) == ("healthy", "wavering")


def test_a_weighted_machine_with_unit_weights_matches_the_classic_machine(report):
    description = {
        "kind": "weighted",
        "nStates": 8,
        "emptyClause": 0,
        "T": 2,
        "states": np.clip(np.add(STATES, 3), 0, 7).tolist(),
        "weights": [[1, 1, -1, -1]] * 2,
    }
    weighted_report = tmdiag.inspect(description, X, Y, spec=SPEC)
    for group in ("shape", "features", "accuracy"):
        assert getattr(weighted_report, group) == getattr(report, group)
    assert weighted_report.automata.diversity == report.automata.diversity
    assert weighted_report.automata.disagreement == report.automata.disagreement
    assert weighted_report.automata.settledness.mean == pytest.approx(
        np.abs(np.clip(STATES, -3, 4)).mean() / 4
    )
    assert weighted_report.clauses.weights.mean_magnitude == 1


def test_ablation_of_wide_unnamed_inputs_is_bounded_and_finds_the_planted_bits():
    bits = np.random.RandomState(0).randint(2, size=(600, 300))
    labels = bits[:, 7] & bits[:, 200]
    ablation = tmdiag.diagnose(bits, labels, {"nClauses": 10}, groups=["ablation"]).ablation
    assert len(ablation.dropped) == 20
    assert not ablation.is_complete
    for result in ablation.dropped:
        has_planted_bit = any(0 <= bit - result.first_bit < result.n_bits for bit in (7, 200))
        assert result.is_real == has_planted_bit, result


def test_warm_accuracy_learns_a_label_only_once_it_has_resolved():
    rng = np.random.RandomState(0)
    bits, labels = (np.repeat(rng.randint(2, size=s), 40, axis=0) for s in ((60, 24), 60))
    order = np.arange(len(labels))

    def measure_warm_score(**times):
        return tmdiag.diagnose(bits, labels, {"T": 5}, groups=["accuracy"], **times).accuracy.warm

    assert measure_warm_score(order=order).acc > 0.85
    assert measure_warm_score(order=order, resolved_at=order + 40).acc < 0.7
