"""Tsetlin Machines as scikit-learn estimators, for raw numbers, frames and sparse matrices."""

from tmdiag.sklearn.encoder import TsetlinEncoder
from tmdiag.sklearn.estimators import TsetlinClassifier, TsetlinRegressor

__all__ = ["TsetlinClassifier", "TsetlinEncoder", "TsetlinRegressor"]
