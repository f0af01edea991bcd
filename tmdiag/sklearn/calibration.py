"""Calibration of class sums to probabilities, preserving the machine's predicted class."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from tmdiag.base.arrays import Floats, Labels, Scores

# Precisions of the Gaussian priors on the parameters' logarithms.
_SHARED_SLOPE_PRECISION = 0.2  # keeps a few error-free rows from giving probabilities of 1
_PRECISION = 2.0  # shrinks each class's slope to the shared slope, and the exponent to 1


@dataclass(frozen=True, eq=False)
class Calibration:
    """A class whose sum is `gap` below the top has the logit `-slope * (gap / scale) ** exponent`.

    Each top class has its own slope, as a narrow lead is weaker evidence for a rare class.
    """

    scale: float
    slopes: Floats
    exponent: float

    def compute_logits(self, sums: Scores) -> Scores:
        gaps = _compute_gaps(sums) / self.scale
        return np.asarray(-self.slopes[sums.argmax(axis=1), None] * gaps**self.exponent)

    def predict_log_proba(self, sums: Scores) -> Scores:
        return np.asarray(log_softmax(self.compute_logits(sums), axis=1))

    def compute_log_loss(self, sums: Scores, labels: Labels) -> float:
        return float(-self.predict_log_proba(sums)[np.arange(len(sums)), labels].mean())


def fit_calibration(sums: Scores, labels: Labels) -> Calibration:
    """Fit by maximum a posteriori to the class sums (rows, classes) of held-out rows."""
    class_count, top_classes, gaps = sums.shape[1], sums.argmax(axis=1), _compute_gaps(sums)
    scale = max(1.0, float(gaps.mean())) if len(sums) else 1.0
    log_gaps = np.log(np.where(gaps > 0, gaps / scale, 1))
    is_true = labels[:, None] == np.arange(class_count)
    precisions = np.r_[_SHARED_SLOPE_PRECISION, np.full(class_count + 1, _PRECISION)]

    def unpack_parameters(theta: Floats) -> Calibration:
        """`theta` has the logarithms of the shared slope, the exponent and each class's factor."""
        return Calibration(scale, np.exp(theta[0] + theta[2:]), float(np.exp(theta[1])))

    def compute_loss_and_gradient(theta: Floats) -> tuple[float, Floats]:
        model = unpack_parameters(theta)
        logits = model.compute_logits(sums)
        log_proba = log_softmax(logits, axis=1)
        slope_gradients = (np.exp(log_proba) - is_true) * logits
        by_class = np.bincount(top_classes, slope_gradients.sum(axis=1), class_count)
        exponent_gradient = model.exponent * (slope_gradients * log_gaps).sum()
        gradient = np.r_[by_class.sum(), exponent_gradient, by_class] + precisions * theta
        return float(precisions @ theta**2 / 2 - log_proba[is_true].sum()), gradient

    start, bounds = np.zeros(class_count + 2), [(-8, 6), (-1.5, 1)] + [(-3, 3)] * class_count
    # Not L-BFGS-B: it wakes the BLAS threads at each step, which costs far more than the step.
    solver = {"method": "TNC", "jac": True, "options": {"ftol": 1e-3, "maxfun": 100}}
    return unpack_parameters(minimize(compute_loss_and_gradient, start, bounds=bounds, **solver).x)


def _compute_gaps(sums: Scores) -> Scores:
    return np.asarray(sums.max(axis=1, keepdims=True) - sums.astype(float))
