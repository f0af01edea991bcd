"""The examples of the Nim kit's manual, in Python."""

import numpy as np
import pytest

import tmdiag
from testing.datasets import make_planted_workload

DATA, SPEC = make_planted_workload(1500), tmdiag.draft_tm_spec()
DATA.X[:, 48] = DATA.test_X[:, 48] = 0
TRAIN, EVALUATION = (DATA.X, DATA.Y), (DATA.test_X, DATA.test_Y)
SAMPLES = [tmdiag.make_sample(49, *row) for row in zip(*TRAIN, range(1500), strict=True)]
TEMPLATE = tmdiag.ClassicTM(49, 3, 40, 64, 3.0)


@pytest.fixture(scope="module")
def diagnostics():
    return tmdiag.automata_diagnostics(TEMPLATE, SAMPLES, SPEC, epochs=15, seed=777)


def test_data_checks_count_classes_and_shuffled_control_is_at_baseline():
    checks = tmdiag.data_checks([0, 0, 0, 1], 3, threshold=0.3)
    assert (checks.class_counts, checks.majority_share, checks.over_threshold) == (
        [3, 1, 0],
        0.75,
        [0],
    )
    assert tmdiag.shuffled_label_control(TEMPLATE, SAMPLES).margin < 0.05


@pytest.mark.parametrize("samples", [SAMPLES, TRAIN])
def test_functions_agree_with_the_report(diagnostics, samples):
    machine = tmdiag.machine_from_teams(49, 3, 40, 64, 3.0, diagnostics.machine.states)
    report = tmdiag.inspect(machine, *TRAIN, spec=SPEC)
    infos = tmdiag.clause_info(machine, samples, SPEC)
    assert infos == report.clauses.infos
    assert tmdiag.clause_summary(infos) == report.clauses.summary
    assert tmdiag.top_clauses(infos, 1) == report.clauses.top_clauses[:1]
    assert tmdiag.clause_balance_by_class(infos, 3) == report.clauses.balance_by_class
    assert tmdiag.necessary_literals(machine, samples, 2) == [0, 45]

    contributions = tmdiag.feature_contributions(machine, samples, SPEC)
    assert contributions == report.features.contributions
    assert {entry.bit for entry in tmdiag.ranked_inputs(contributions)[:5]} >= {0, 10, 20, 45}
    assert set(tmdiag.dead_inputs(contributions)) >= set(tmdiag.never_used_inputs(contributions))
    assert tmdiag.constant_inputs(samples, 49) == [48]
    assert tmdiag.accuracy_diagnostics(machine, samples).confusion == report.accuracy.confusion

    shape = tmdiag.clause_shape_diagnostics(machine, samples, SPEC)
    assert shape == report.shape == diagnostics.shape
    assert tmdiag.shape_line(shape) == report.shape_line
    assert tmdiag.block_length_contributions(machine, SPEC) == shape.blocks
    assert tmdiag.clause_coverage(machine, samples) == shape.coverage

    assert tmdiag.settledness(machine) == diagnostics.settledness
    assert tmdiag.clause_diversity(machine) == diagnostics.diversity
    assert tmdiag.vote_disagreement(machine, samples) == diagnostics.disagreement
    assert tmdiag.state_histogram(machine, 9) == diagnostics.histogram
    assert tmdiag.per_input_confidence(machine, SPEC, samples) == diagnostics.input_confidence


def test_text_summaries_contain_their_sections(diagnostics):
    assert tmdiag.automata_verdict(diagnostics) == "settling"
    assert tmdiag.health_line(diagnostics).startswith("settledness=0.9")
    text = tmdiag.format_automata_report(diagnostics)
    assert diagnostics.summary in text
    assert tmdiag.format_clause_shape_report(diagnostics.shape) in text
    assert len(tmdiag.histogram_text(diagnostics.histogram).splitlines()) == 9


def test_retraining_functions_find_the_planted_inputs(diagnostics):
    assert tmdiag.churn_trace(TEMPLATE, SAMPLES) == diagnostics.churn
    assert not tmdiag.churn_trace(TEMPLATE, SAMPLES, 1, shuffle=False).is_shuffled
    assert tmdiag.learning_curve(TEMPLATE, TRAIN, EVALUATION, 5).trend == "rising"
    assert tmdiag.ablate_baseline(diagnostics.machine, TRAIN, EVALUATION) > 0.97
    dropped = tmdiag.ablate_drop_all_blocks(TEMPLATE, TRAIN, EVALUATION, SPEC)
    assert [result.name for result in dropped if result.delta < -0.05] == [
        block.name for block in SPEC.blocks
    ]
    assert tmdiag.ablate_scramble_feature(TEMPLATE, TRAIN, EVALUATION, SPEC, 45).is_real
    assert TEMPLATE.is_untrained


def test_standalone_statistics_match_known_values():
    assert [tmdiag.commitment(state, 64) for state in (0, -32, 64)] == [0, 0.5, 1]
    assert tmdiag.jaccard([1, 2], [2, 3]) == pytest.approx(1 / 3)
    assert tmdiag.percentile([1, 2, 3, 4], 0.9) == pytest.approx(3.7)
    stats = tmdiag.length_stats([0, 2, 4, 9])
    assert (stats.mean_length, stats.median_length, stats.empty) == (5, 4, 1)
    assert tmdiag.clause_shape_verdict(stats, healthy_hi=4.5) == "too long"


def test_rows_of_the_wrong_width_are_rejected():
    with pytest.raises(tmdiag.InputError, match="49"):
        tmdiag.vote_disagreement(TEMPLATE, np.zeros((3, 48), int))
