"""The decision is a pure function, so each of its rules is tested on constructed evidence."""

from dataclasses import replace

import pytest

from tmdiag import Thresholds
from tmdiag.diagnosis.decision import Decision, Evidence, decide, estimate_row_multiplier
from tmdiag.evaluation.statistics import Estimate


def make_evidence(gain=0.8, loss=0.0, error=0.01, n_rows=3000, **values):
    """Build evidence whose estimates all have the standard error `error`."""
    gain, loss = (Estimate.from_standard_error(value, error) for value in (gain, loss))
    estimates = {name: Estimate.from_standard_error(value, error) for name, value in values.items()}
    return replace(Evidence(n_rows, n_rows, n_rows // 2, 0.5, gain, gain, loss), **estimates)


def decide_cause(*args, effects=(), after_change=None, **keywords):
    return decide(make_evidence(*args, **keywords), effects, Thresholds(), after_change).cause


def decide_with_target(*margins):
    estimates = tuple(Estimate.from_standard_error(margin, 0.01) for margin in margins)
    return decide(replace(make_evidence(), target_margins=estimates), (), Thresholds())


@pytest.mark.parametrize(
    ("gain", "loss", "expected"),
    [
        (0.8, 0.0, "healthy"),
        (0.8, 0.09, "healthy"),
        (0.8, 0.10, "model"),
        (0.25, 0.0, "healthy"),
        (0.24, 0.0, "data"),
        (0.0, 0.0, "data"),
        (0.2, 0.15, "both"),
    ],
)
def test_gain_and_loss_thresholds_select_the_cause(gain, loss, expected):
    assert decide_cause(gain, loss) == expected


@pytest.mark.parametrize(
    ("gain", "loss", "expected"),
    [(0.97, 0.06, "model"), (0.89, 0.06, "model"), (0.87, 0.06, "healthy"), (1, 0.04, "healthy")],
)
def test_loss_of_a_third_of_the_machines_error_blames_the_model(gain, loss, expected):
    assert decide_cause(gain, loss) == expected


@pytest.mark.parametrize(
    ("gain", "loss", "error"), [(0.8, 0.2, 0.15), (0.2, 0.0, 0.2), (0.3, 0.0, 0.11)]
)
def test_insignificant_effects_are_inconclusive(gain, loss, error):
    evidence = make_evidence(gain, loss, error)
    decision = decide(evidence, (), Thresholds())
    assert (decision.cause, decision.doubt) == ("inconclusive", "few rows")
    assert estimate_row_multiplier(evidence, decision.doubt, Thresholds()) >= 2


def test_loss_near_chance_needs_a_higher_z_score():
    assert decide_cause(0.9, 0.12, error=0.05) == "model"
    assert decide_cause(0.12, 0.12, error=0.05) == "data"


def test_blaming_the_data_needs_more_rows_than_blaming_the_model():
    assert [decide_cause(0.0, n_rows=n) for n in (79, 80)] == ["inconclusive", "data"]
    assert [decide_cause(0.9, 0.5, n_rows=n) for n in (29, 30)] == ["inconclusive", "model"]


@pytest.mark.parametrize(("n_errors", "expected"), [(39, "inconclusive"), (40, "data")])
def test_blaming_the_data_needs_enough_baseline_errors(n_errors, expected):
    errors = {"n_baseline_errors": n_errors, "baseline_error_rate": n_errors / 3000}
    assert decide(replace(make_evidence(0.0), **errors), (), Thresholds()).cause == expected


def test_derived_inputs_blame_the_data_but_lossy_default_thresholds_do_not():
    assert decide_cause(derived_gain=0.1) == "data"
    assert decide_cause(loss=0.2, derived_gain=0.1) == "both"
    assert decide_cause(derived_gain=0.09) == decide_cause(gain_on_bits=0.5) == "healthy"
    assert decide(make_evidence(gain_on_bits=0.1), (), Thresholds()).doubt == "encoding"


def test_finding_effects_add_blame_or_invalidate_the_scores():
    assert decide_cause(effects=["blames the model"]) == "model"
    assert decide_cause(loss=0.3, effects=["blames the data"]) == "both"
    assert decide_cause(1.0, 0.5, effects=["inflates the scores"]) == "inconclusive"
    assert decide_cause(0.1, effects=["inflates the scores"]) == "data"


def test_model_is_judged_on_the_rows_after_a_change_point():
    effects, model_blamed = ["blames the data"], Decision(blames_model=True)
    assert decide_cause(0.5, 0.3, effects=effects, after_change=Decision()) == "data"
    assert decide_cause(0.5, 0.0, effects=effects, after_change=model_blamed) == "both"


def test_in_sample_score_can_blame_the_model_but_not_clear_it():
    assert decide_cause(min_loss=0.3) == "model"
    assert decide(make_evidence(loss=0.3, min_loss=0), (), Thresholds()).doubt == "seen rows"


@pytest.mark.parametrize(
    ("machine", "best", "expected"),
    [(0.1, 0.1, "healthy"), (-0.05, 0, "model"), (-0.1, -0.1, "data"), (-0.01, 0, "inconclusive")],
)
def test_margins_from_a_target_select_the_cause(machine, best, expected):
    assert decide_with_target(machine, best, best).cause == expected


def test_target_that_only_the_default_thresholds_miss_is_inconclusive():
    assert decide_with_target(-0.1, -0.1, 0.1).doubt == "encoding"
