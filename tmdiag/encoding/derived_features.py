"""Candidate features derived from the inputs: lags, pairs, linear projections and bit parities.

Trees split on one bit at a time, so among many bits they miss a parity, where no single bit is
informative. The XOR of bits coded as ±1 is their product, so one matrix product tests all parities.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, islice

import numpy as np
from scipy.special import expit

from tmdiag.base.arrays import Bits, Floats, find_top_indices
from tmdiag.base.cancellation import raise_if_cancelled
from tmdiag.encoding.encoder import DerivationFamily, InputExpression, Operation
from tmdiag.io.columns import ColumnSchema

Parity = tuple[int, ...]

MAX_PARITY_ORDER = 4
PRODUCTS_PER_SECOND = 4e9
_MIN_PARITY_ROWS, _MAX_PARITY_ROWS = 1000, 4000
_MAX_PARITY_TARGETS, _MAX_PARITIES_PER_ORDER = 10, 24

# In priority order: with many columns, only the first lags fit within `_MAX_PER_FAMILY`.
_LAGS = (1, 2, 3, 5, 10, 20, 30, 4, 8, 15, 6, 12, 7, 25, 9, 11, 13, 14, 40, 50, *range(1, 61))
_DIFFERENCE_LAGS = (1, 2, 3, 5, 10, 20, 30)
_MAX_PER_FAMILY, _MAX_COLUMNS, _MAX_CLASSES, _MAX_CLASS_PAIRS = 300, 100, 100, 24
_NEWTON_STEPS = 5


def iter_derived_inputs(
    families: Sequence[DerivationFamily],
    sources: Sequence[ColumnSchema],
    values: Floats,
    ranking: list[int],
    targets: Floats,
) -> Iterator[InputExpression]:
    """Yield candidate expressions over `values` (n_rows, n_sources), by the columns' `ranking`."""
    numeric_columns = [column for column in ranking if sources[column].kind in ("number", "date")]
    if "history" in families:
        yield from islice(_iter_lags(sources, ranking), _MAX_PER_FAMILY)
    if "combinations" in families:
        yield from islice(_iter_pairs(values, numeric_columns[:_MAX_COLUMNS]), _MAX_PER_FAMILY)
    if "projections" in families:
        finite_columns = [k for k in numeric_columns if np.isfinite(values[:, k]).all()]
        if len(finite_columns) > 1:
            yield from _iter_projections(values, finite_columns[:_MAX_COLUMNS], targets)


def _iter_lags(sources: Sequence[ColumnSchema], columns: list[int]) -> Iterator[InputExpression]:
    """Yield the lagged values of `columns` and, for numbers, their lagged differences."""
    for lag in dict.fromkeys(_LAGS):
        for column in columns:
            yield InputExpression(op="earlier", columns=(column,), lag=lag)
            if lag in _DIFFERENCE_LAGS and sources[column].kind == "number":
                yield InputExpression(op="change", columns=(column,), lag=lag)


def _iter_pairs(values: Floats, columns: list[int]) -> Iterator[InputExpression]:
    """Yield differences, sums and ratios of column pairs, by descending absolute correlation:
    thresholds on single columns represent the difference of a correlated pair worst.
    """
    z_scores = _standardize(values[:, columns])[0]
    correlations = np.abs(z_scores.T @ z_scores)
    is_positive = (np.nan_to_num(values[:, columns], nan=1) > 0).mean(axis=0) > 0.95
    operations: tuple[Operation, ...] = ("difference", "sum", "ratio")
    for pair in sorted(combinations(range(len(columns)), 2), key=lambda pair: -correlations[pair]):
        left, right = sorted(pair, key=lambda k: (is_positive[k], -columns[k]))
        for op in operations if is_positive[right] else operations[:2]:
            yield InputExpression(op=op, columns=(columns[left], columns[right]))


def _iter_projections(X: Floats, columns: list[int], targets: Floats) -> Iterator[InputExpression]:
    """Yield linear discriminants: one-vs-rest for each target, one-vs-one for near classes."""
    (z_scores, scales), n_targets = _standardize(X[:, columns]), targets.shape[1]
    problems = [(np.ones(len(X), bool), y) for y in targets.T[: 1 if n_targets == 2 else None]]
    if n_targets > 2 and (targets.sum(axis=1) == 1).all():
        pairs = _find_nearest_classes(z_scores, targets)
        problems += [(targets[:, a] + targets[:, b] > 0, targets[:, a]) for a, b in pairs]
    for rows, y in problems:
        weights = _fit_linear_weights(z_scores[rows], y[rows])
        order = np.argsort(-abs(weights))[: (abs(weights) > 0.03 * abs(weights).max()).sum()]
        if len(order) > 1:
            raw_weights = weights[order] / scales[order]
            coefficients = tuple(float(f"{weight:.3g}") for weight in raw_weights / raw_weights[0])
            terms = tuple(columns[k] for k in order)
            yield InputExpression(op="projection", columns=terms, weights=coefficients)


def _fit_linear_weights(X: Floats, y: Floats) -> Floats:
    """Fit ridge regression or, for binary `y`, L2 logistic regression by Newton's method."""
    design = np.column_stack([X - X.mean(axis=0), np.ones(len(X))])
    penalty, weights = np.diag([1.0] * X.shape[1] + [1e-6]), np.zeros(design.shape[1])
    if not np.isin(y, (0, 1)).all():
        return np.asarray(np.linalg.solve(design.T @ design + penalty, design.T @ y)[:-1])
    for _ in range(_NEWTON_STEPS):
        probabilities = expit(design @ weights)
        hessian = (design.T * (probabilities * (1 - probabilities))) @ design + penalty
        weights += np.linalg.solve(hessian, design.T @ (y - probabilities) - penalty @ weights)
    return weights[:-1]


def _find_nearest_classes(X: Floats, one_hot: Floats) -> list[tuple[int, int]]:
    """Return the class pairs whose means are nearest in Mahalanobis distance."""
    sizes = one_hot.sum(axis=0)
    means = one_hot.T @ X / np.maximum(1, sizes)[:, None]
    residuals = X - one_hot @ means
    points = means @ np.linalg.cholesky(np.linalg.inv(residuals.T @ residuals + np.eye(X.shape[1])))
    pairs = list(combinations(np.flatnonzero(sizes > 1)[:_MAX_CLASSES].tolist(), 2))
    pairs.sort(key=lambda pair: np.linalg.norm(points[pair[0]] - points[pair[1]]))
    return pairs[:_MAX_CLASS_PAIRS]


def _standardize(values: Floats) -> tuple[Floats, Floats]:
    """Return the columns' z-scores, with 0 for missing values, and their standard deviations."""
    finite = np.ma.masked_invalid(values)
    stds = finite.std(axis=0).filled(0)
    scales = np.where(stds > 0, stds, 1)
    return np.asarray(((finite - finite.mean(axis=0)) / scales).filled(0)), scales


def find_parities(
    bits: Bits,
    targets: Floats,
    design_effect: float,
    seconds: float,
    max_order: int = MAX_PARITY_ORDER,
) -> list[Parity]:
    """Find XORs of 2 to `max_order` bits that correlate with the residuals of the lower orders.

    `seconds` bounds the work for each order. `design_effect` corrects for dependent rows.
    """
    targets, n_bits = select_varying_targets(targets), bits.shape[1]
    max_products = min(seconds, 1.0) * PRODUCTS_PER_SECOND / targets.shape[1]
    parities: list[Parity] = []
    for order in range(2, min(max_order, n_bits) + 1):
        raise_if_cancelled()
        n_tests = count_parity_tests(n_bits, order)
        n_rows = min(len(bits), _MAX_PARITY_ROWS, int(max_products / n_tests))
        if n_rows < min(len(bits), _MIN_PARITY_ROWS):
            break
        rows = np.linspace(0, len(bits) - 1, n_rows).astype(int)
        residuals = _compute_residuals(append_parities(bits[rows], parities), targets[rows])
        if residuals.var() < 1e-3 * targets.var():
            break
        inflation = math.sqrt(max(1.0, design_effect * n_rows / len(bits)))
        critical_z = compute_critical_z(n_tests * targets.shape[1]) * inflation
        parities += ParityScreen(bits[rows], order).select_significant(residuals, critical_z)
    return parities


class ParityScreen:
    """All XORs of `order` bits, as products of a left and a right subset. Shared bits cancel."""

    def __init__(self, bits: Bits, order: int) -> None:
        self._n_bits, self._sizes = bits.shape[1], (order - order // 2, order // 2)
        signs = 1 - 2 * np.ascontiguousarray(bits.T, np.float32)
        self._left, self._right = (_multiply_subsets(signs, size) for size in self._sizes)

    def compute_z_scores(self, targets: Floats) -> Floats:
        """Return each XOR's largest |z| over the centered `targets`, as (n_left, n_right)."""
        units = targets / np.maximum(np.linalg.norm(targets, axis=0), 1e-12)
        return np.asarray(np.abs([self._left @ (self._right * unit).T for unit in units.T]).max(0))

    def select_significant(self, targets: Floats, critical_z: float) -> list[Parity]:
        """Return the distinct full-order parities with the largest |z| above `critical_z`."""
        z_scores = self.compute_z_scores(targets).ravel()
        if not len(indices := np.flatnonzero(z_scores > critical_z)):
            return []
        lefts, rights = (list(combinations(range(self._n_bits), size)) for size in self._sizes)
        indices = indices[find_top_indices(z_scores[indices], 50 * _MAX_PARITIES_PER_ORDER)]
        bit_sets = ({*lefts[k // len(rights)], *rights[k % len(rights)]} for k in indices)
        parities = (tuple(sorted(bits)) for bits in bit_sets if len(bits) == sum(self._sizes))
        return list(dict.fromkeys(parities))[:_MAX_PARITIES_PER_ORDER]


def append_parities(bits: Bits, parities: list[Parity]) -> Floats:
    """Return `bits` plus a column for each parity, as the float32 that scikit-learn's trees use."""
    features = np.empty((len(bits), bits.shape[1] + len(parities)), np.float32, order="F")
    features[:, : bits.shape[1]] = bits
    for column, parity in enumerate(parities, bits.shape[1]):
        features[:, column] = np.bitwise_xor.reduce(bits[:, parity], axis=1)
    return features


def select_varying_targets(targets: Floats) -> Floats:
    """Return the highest-variance columns, centered. Of two complementary ones, one is kept."""
    if targets.shape[1] == 2 and (targets.sum(axis=1) == 1).all():
        targets = targets[:, :1]
    targets = targets[:, find_top_indices(targets.var(axis=0), _MAX_PARITY_TARGETS)]
    return np.asarray(targets - targets.mean(axis=0), np.float32)


def count_parity_tests(n_bits: int, order: int) -> int:
    """Count the z-scores that a `ParityScreen` of this order computes."""
    return math.comb(n_bits, order - order // 2) * math.comb(n_bits, order // 2)


def compute_critical_z(n_tests: int) -> float:
    """Return a z that the maximum of `n_tests` null z-scores rarely reaches: √(2 ln n) + 0.7."""
    return math.sqrt(2 * math.log(max(2, n_tests))) + 0.7


def _multiply_subsets(signs: Floats, size: int) -> Floats:
    """Return the product of each subset of `size` (0 to 2) rows of `signs` (n_bits, n_rows)."""
    if size == 2:
        return np.concatenate([signs[bit] * signs[bit + 1 :] for bit in range(len(signs))])
    return signs if size else np.ones((1, signs.shape[1]), np.float32)


def _compute_residuals(features: Floats, targets: Floats) -> Floats:
    """Return the residuals of a ridge regression of `targets` on the centered `features`."""
    X = features - features.mean(axis=0)
    gram = (X.T @ X).astype(float) + np.eye(X.shape[1])
    return np.asarray(targets - X @ np.linalg.solve(gram, X.T @ targets).astype(np.float32))
