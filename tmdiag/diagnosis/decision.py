"""The pure function from evidence to a cause. No other module sets or changes the cause."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from tmdiag.data.options import Thresholds
from tmdiag.diagnosis import constants as const
from tmdiag.evaluation.statistics import Z_95, Z_ONE_SIDED, Z_SIGNIFICANT, Estimate
from tmdiag.reports.schemas import Cause

Effect = Literal["blames the model", "blames the data", "inflates the scores"]
Doubt = Literal["one class", "few rows", "near target", "seen rows", "inflated", "encoding"]


@dataclass(frozen=True)
class Evidence:
    """The input of `decide`. Each estimate is a fraction of the baseline error."""

    n_train_rows: float  # effective sample size
    n_scored_rows: float  # effective sample size
    n_baseline_errors: int  # scored rows on which the baseline errs; only they are informative
    baseline_error_rate: float
    gain: Estimate  # the error that the best learner removes, on any inputs
    gain_on_bits: Estimate  # the same, on the machine's own bits
    loss: Estimate  # the part of `gain_on_bits` that the machine does not remove
    derived_gain: Estimate | None = None  # of derived inputs, unless new thresholds do as well
    min_loss: Estimate | None = None  # if `loss` is a twin's: the export's, on rows it may know
    target_margins: tuple[Estimate, ...] = ()  # score - target: machine, best on bits, best


@dataclass(frozen=True)
class Decision:
    blames_model: bool = False
    blames_data: bool = False
    doubt: Doubt | None = None

    @property
    def cause(self) -> Cause:
        if self.blames_model:
            return "both" if self.blames_data else "model"
        return "data" if self.blames_data else "inconclusive" if self.doubt else "healthy"


DECISION_WITHOUT_EVIDENCE = Decision(doubt="few rows")  # if no row can be held out


def decide(
    evidence: Evidence,
    effects: Collection[Effect],
    thresholds: Thresholds,
    after_change: Decision | None = None,
) -> Decision:
    """Blame the model, the data, both or neither, given the `effects` of the critical findings.

    If the labelling rule changes, `after_change` is the decision on the rows after that point.
    """
    gain, loss, derived_gain = evidence.gain, evidence.loss, evidence.derived_gain
    min_gain, max_loss = thresholds.data_gain, thresholds.model_loss
    n_rows = min(evidence.n_train_rows, evidence.n_scored_rows)
    can_decide = n_rows >= const.MIN_ROWS_TO_DECIDE and evidence.n_baseline_errors > 0
    is_inflated = "inflates the scores" in effects
    machine_margin, bits_margin, best_margin = evidence.target_margins or (None, None, None)

    def is_significant_loss(estimate: Estimate) -> bool:
        """Test against `max_loss`, or less if that is a large part of the machine's own error."""
        own_error = 1 - evidence.gain_on_bits.value + estimate.value
        relative = max(max_loss / const.MIN_LOSS_DIVISOR, own_error / const.OWN_ERROR_DIVISOR)
        # The 95% interval suffices once the scores are certainly not near chance.
        z = Z_95 if gain.compute_bound(-Z_SIGNIFICANT) > min_gain else Z_SIGNIFICANT
        return estimate.value >= min(max_loss, relative) and estimate.compute_bound(-z) > 0

    misses_target = machine_margin is not None and machine_margin.compute_bound(Z_95) < 0
    is_reachable = bits_margin is not None and bits_margin.value >= 0
    is_beaten = is_significant_loss(evidence.min_loss or loss) or (misses_target and is_reachable)
    is_beaten = after_change.blames_model if after_change else is_beaten
    lacks_signal = (
        _compute_row_shortage(evidence) <= 1
        and gain.value < min_gain
        and gain.compute_bound(Z_ONE_SIDED) < const.NO_SIGNAL_BOUND_RATIO * min_gain
    )
    lacks_inputs = derived_gain is not None and derived_gain.is_significant_effect(max_loss)
    is_unreachable = best_margin is not None and best_margin.compute_bound(Z_95) < 0
    is_data_limited = lacks_signal or (lacks_inputs and not is_inflated) or is_unreachable
    blames_model = "blames the model" in effects or (can_decide and is_beaten and not is_inflated)
    blames_data = "blames the data" in effects or (can_decide and is_data_limited)
    if blames_model or blames_data:
        return Decision(blames_model, blames_data)

    is_healthy = (
        gain.is_significant_effect(min_gain)
        and gain.compute_bound(-Z_95) > const.SIGNAL_BOUND_RATIO * min_gain
        and loss.value < max_loss
        and loss.compute_bound(Z_ONE_SIDED) < max_loss + const.LOSS_BOUND_MARGIN
    )
    doubts: dict[Doubt, bool] = {
        "one class": not evidence.n_baseline_errors,
        "inflated": is_inflated,
        "seen rows": can_decide and evidence.min_loss is not None and is_significant_loss(loss),
        "few rows": not (can_decide and is_healthy),
        "encoding": evidence.gain_on_bits.value < min(min_gain, gain.value - max_loss)
        or (misses_target and best_margin is not None and best_margin.value >= 0),
        "near target": machine_margin is not None and machine_margin.value < 0,
    }
    return Decision(doubt=next((doubt for doubt, applies in doubts.items() if applies), None))


def estimate_row_multiplier(
    evidence: Evidence, doubt: Doubt | None, thresholds: Thresholds
) -> float | None:
    """Estimate how many times the rows would resolve `doubt`, as errors scale by 1/sqrt(n)."""
    if doubt == "near target" and evidence.target_margins:
        margin = evidence.target_margins[0]
        gap = max(const.MIN_TARGET_GAP, -margin.value)
        return max(const.MIN_ROW_MULTIPLIER, (Z_SIGNIFICANT * margin.standard_error / gap) ** 2)
    if doubt != "few rows":
        return None
    # Standard errors of a third of each threshold separate a clear case from a borderline one.
    relative_error = max(
        evidence.gain.standard_error / (thresholds.data_gain + 1e-3),
        evidence.loss.standard_error / (thresholds.model_loss + 1e-3),
    )
    multiplier = (Z_SIGNIFICANT * relative_error) ** 2 if math.isfinite(relative_error) else 0
    multiplier = min(multiplier, const.MAX_ROW_MULTIPLIER)
    return max(const.MIN_ROW_MULTIPLIER, _compute_row_shortage(evidence), multiplier)


def _compute_row_shortage(evidence: Evidence) -> float:
    """Return the factor by which the rows must grow for absent signal to blame the data."""
    n_independent_errors = evidence.n_train_rows * evidence.baseline_error_rate
    return max(
        const.MIN_ROWS_TO_BLAME_DATA / max(1, evidence.n_train_rows),
        const.MIN_ERRORS_TO_BLAME_DATA / max(1, evidence.n_baseline_errors),
        const.MIN_INDEPENDENT_ERRORS_TO_BLAME_DATA / max(0.5, n_independent_errors),
    )
