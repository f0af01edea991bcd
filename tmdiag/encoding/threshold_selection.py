"""Supervised discretization: thresholds are placed where gradient-boosted trees split.

scikit-learn's boosters grow a tree for each class and do not expose their splits. These trees are
multi-output, which makes them cheap enough to fit inside every fold.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tmdiag.base.arrays import Floats, Indices, Integers, Labels, find_top_indices
from tmdiag.base.cancellation import raise_if_cancelled
from tmdiag.base.jit import compile_kernel
from tmdiag.encoding.derived_features import find_parities, iter_derived_inputs
from tmdiag.encoding.encoder import DerivationFamily, EncodedInput, Encoder, InputExpression
from tmdiag.io.columns import ColumnSchema

_Split = tuple[int, int]
"""(input, bin): a row goes right if its bin for that input is higher."""
_Buffers = tuple[Indices, Floats, Floats, Floats, Floats]
"""Each row's node; the sums by (node, bin), by node, and left of a split; each node's best split
as (gain, input, bin). The last axis of the sums holds each target's residual, then a row count."""

_MAX_DEPTH, _LEARNING_RATE, _INPUT_SUBSAMPLE = 5, 0.3, 0.6
_L2 = 8.0  # the regularization of leaf values, in rows
_MAX_BINS, _SCREENING_BINS = 200, 24
_N_TREES, _SCREENING_TREES = 20, 8
_MAX_CELLS = 30_000_000  # rows * inputs * targets, for each level of a tree
_MIN_ROWS, _MAX_ROWS = 1500, 10_000
_MAX_TARGETS, _MAX_DERIVED_INPUTS, _MAX_CATEGORIES = 32, 24, 64
# A derived input's gain is discounted, and more so if its expression is harder to read.
_GAIN_FACTORS, _DEFAULT_GAIN_FACTOR = {"column": 1.0, "difference": 0.75, "projection": 0.65}, 0.7
_MIN_GAIN_SHARE = 0.01  # of the total gain, for a derived input to be kept


class FittedEncoding(NamedTuple):
    encoding: Encoder
    gain_shares: dict[InputExpression, float]
    """Each input's fraction of the trees' total gain."""


class BoostingResult(NamedTuple):
    gains: Floats
    """The reduction in squared error from splits above each bin, (n_inputs, _MAX_BINS)."""
    predictions: Floats
    """The in-sample predictions, (n_rows, n_targets)."""


class _BinnedInput(NamedTuple):
    expression: InputExpression
    edges: Floats
    """The adjacent values below and above each candidate threshold, (n_bins - 1, 2)."""
    bins: Integers
    has_missing: bool

    @property
    def median_bin(self) -> int:
        """The bin above which a split is most balanced."""
        cumulative = np.cumsum(np.bincount(self.bins))
        return int(np.abs(cumulative - cumulative[-1] / 2).argmin())


@dataclass(frozen=True, eq=False)
class ThresholdGains:
    """The candidate inputs, with the gain (n_inputs, _MAX_BINS) of each candidate threshold."""

    sources: tuple[ColumnSchema, ...]
    inputs: list[_BinnedInput]
    gains: Floats
    category_counts: Mapping[int, Integers]
    """For each categorical column, the number of rows in each category."""

    def select_thresholds(self, n_bits: int) -> FittedEncoding:
        """Build an encoder with about `n_bits` numeric thresholds, plus the category bits."""
        counts = self._allocate_thresholds(n_bits)
        encodings = [
            _encode_categories(item, self.category_counts[item.expression.columns[0]])
            if item.expression.columns[0] in self.category_counts
            else _encode_thresholds(item, gains, count)
            for item, gains, count in zip(self.inputs, self.gains, counts, strict=True)
        ]
        inputs = [e for e in encodings if e.n_bits] or [EncodedInput(columns=(0,), above=(0.0,))]
        shares = self.gains.sum(axis=1) / np.maximum(self.gains.sum(), 1e-30)
        gain_shares = {item.expression: float(shares[k]) for k, item in enumerate(self.inputs)}
        return FittedEncoding(Encoder(sources=self.sources, inputs=tuple(inputs)), gain_shares)

    def _allocate_thresholds(self, n_bits: int) -> Integers:
        """Apportion `n_bits` thresholds by the square root of each input's gain (Sainte-Laguë)."""
        is_numeric = [i.expression.columns[0] not in self.category_counts for i in self.inputs]
        weights = self.gains.sum(axis=1) ** 0.5 * is_numeric
        capacities = np.array([len(item.edges) for item in self.inputs])
        counts = np.zeros(len(self.inputs), np.int64)
        for _ in range(n_bits):
            if (quotients := weights / (counts + 0.5) * (counts < capacities)).max() <= 0:
                break
            counts[quotients.argmax()] += 1
        return counts


def compute_threshold_gains(
    sources: Sequence[ColumnSchema],
    values: Floats,
    ages: Integers,
    rows: Indices,
    targets: Floats,
    families: Sequence[DerivationFamily] = (),
) -> ThresholdGains:
    """Fit boosted trees to `rows` of `values` (n_rows, n_sources) and to `targets` for those rows.

    Other rows are read only as lags, at most `ages` back. `families` are the inputs to derive.
    """
    codes = {k: values[rows, k] for k, source in enumerate(sources) if source.kind == "category"}
    category_counts = {k: np.bincount(v[v >= 0].astype(np.int64)) for k, v in codes.items()}
    if targets.shape[1] > _MAX_TARGETS:
        targets = targets[:, find_top_indices(targets.var(axis=0), _MAX_TARGETS)]
    size = int(np.clip(_MAX_CELLS / (len(sources) * targets.shape[1]), _MIN_ROWS, _MAX_ROWS))
    subsample = np.sort(np.random.RandomState(0).permutation(len(rows))[:size])
    rows, targets = rows[subsample], targets[subsample]
    # Targets are partly standardized, or no threshold would be allocated to a rare class.
    stds = targets.std(axis=0, dtype=float)
    y = (targets - targets.mean(axis=0)) / np.where(stds > 0, stds * stds.max(), 1) ** 0.5
    X = values[rows]

    def bin_inputs(expressions: list[InputExpression], n_bins: int) -> list[_BinnedInput]:
        if any(expression.lag for expression in expressions):
            return [_discretize(e, e.evaluate(values, ages)[rows], n_bins) for e in expressions]
        return [_discretize(e, e.evaluate(X, ages[rows]), n_bins) for e in expressions]

    expressions = [InputExpression(columns=(k,)) for k in range(len(sources))]
    xor_inputs: list[int] = []
    if families:
        inputs = bin_inputs(expressions, _SCREENING_BINS)
        ranking = find_top_indices(_compute_gains(inputs, y, _SCREENING_TREES).sum(axis=1)).tolist()
        derivations = iter_derived_inputs(families, sources, X.astype(float), ranking, targets)
        inputs += bin_inputs(list(derivations), _SCREENING_BINS)
        expressions, xor_inputs = _screen_inputs(inputs, len(sources), y)
    inputs = bin_inputs(expressions, _MAX_BINS)
    gains = _compute_gains(inputs, y, _N_TREES, xor_inputs)
    return ThresholdGains(tuple(sources), inputs, gains, category_counts)


def _screen_inputs(
    inputs: list[_BinnedInput], n_columns: int, y: Floats
) -> tuple[list[InputExpression], list[int]]:
    """Keep the first `n_columns` inputs, and the derived ones that gain alone or in an XOR.

    Returns the kept expressions, and the indices among them of the XORs' members.
    """
    is_above_median = np.array([item.bins > item.median_bin for item in inputs])
    pairs = find_parities(is_above_median.T.view(np.uint8), y, 1.0, 0.1, max_order=2)[:2]
    xor_inputs = list(dict.fromkeys(index for pair in pairs for index in pair))
    gains = _compute_gains(inputs, y, _SCREENING_TREES, xor_inputs).sum(axis=1)
    ranking = find_top_indices(gains[n_columns:], _MAX_DERIVED_INPUTS) + n_columns
    top_inputs = ranking[gains[ranking] > _MIN_GAIN_SHARE * gains.sum()].tolist()
    indices = dict.fromkeys([*range(n_columns), *top_inputs, *xor_inputs])
    expressions = [inputs[k].expression for k in indices]
    return expressions, [expressions.index(inputs[k].expression) for k in xor_inputs]


def _compute_gains(
    inputs: list[_BinnedInput], y: Floats, n_trees: int, root_inputs: Sequence[int] = ()
) -> Floats:
    """Return the split gains of `n_trees`, plus one tree rooted at each of `root_inputs`."""
    factors = np.array([_GAIN_FACTORS.get(i.expression.op, _DEFAULT_GAIN_FACTOR) for i in inputs])
    roots = [(index, inputs[index].median_bin) for index in root_inputs]
    bins = np.array([item.bins for item in inputs])
    return fit_boosted_trees(bins, y, n_trees + len(roots), roots, factors).gains


def _discretize(expression: InputExpression, values: Floats, n_bins: int) -> _BinnedInput:
    """Bin `values` by distinct value or, past `n_bins`, by quantiles, denser in the tails."""
    values = values.astype(float)
    ordered = np.sort(values[np.isfinite(values)])
    steps = np.flatnonzero(ordered[1:] != ordered[:-1])
    if len(steps) >= n_bins:
        quantiles = (1 - np.cos(np.linspace(0, np.pi, n_bins + 1)[1:-1])) / 2
        indices = np.searchsorted(steps, quantiles * len(ordered))
        steps = np.unique(steps[np.minimum(indices, len(steps) - 1)])
    edges = np.stack([ordered[steps], ordered[steps + 1]])
    bins = np.searchsorted(edges[0], np.nan_to_num(values, nan=-np.inf)).astype(np.uint8)
    return _BinnedInput(expression, edges.T, bins, bool(np.isnan(values).any()))


def _encode_categories(item: _BinnedInput, counts: Integers) -> EncodedInput:
    """One-hot encode the most frequent categories. A complete binary column needs one bit."""
    codes = find_top_indices(counts, min(_MAX_CATEGORIES, int(np.count_nonzero(counts)))).tolist()
    equals = tuple(sorted(codes[:1] if len(codes) == 2 and not item.has_missing else codes))
    return EncodedInput(**dict(item.expression), equals=equals, missing=item.has_missing)


def _encode_thresholds(item: _BinnedInput, gains: Floats, count: int) -> EncodedInput:
    """Choose `count` thresholds: half by gain, the rest by bisecting the most populous interval."""
    bins = {k for k in find_top_indices(gains, (count + 1) // 2).tolist() if gains[k] > 0}
    cumulative = np.cumsum(np.bincount(item.bins, minlength=len(item.edges) + 1))
    while len(bins) < count:
        boundaries = np.r_[0, cumulative[-1], cumulative[list(bins)]]
        if (best := int(np.abs(cumulative[:-1, None] - boundaries).min(axis=1).argmax())) in bins:
            break
        bins.add(best)
    above = tuple(_round_midpoint(*item.edges[k]) for k in sorted(bins))
    has_missing_bit = item.has_missing and bool(above)
    return EncodedInput(**dict(item.expression), above=above, missing=has_missing_bit)


def _round_midpoint(low: float, high: float) -> float:
    """Return the number with the fewest digits in the middle half of [low, high), or else `low`."""
    middle, radius = float(low / 2 + high / 2), float(high / 4 - low / 4)
    roundings = [0.0, *(float(f"{middle:.{digits}g}") for digits in range(1, 17))]
    return next((x for x in roundings if abs(x - middle) <= radius and x < high), float(low))


def fit_boosted_trees(
    bins: Integers,
    targets: Labels,
    n_trees: int,
    roots: Sequence[_Split] = (),
    gain_factors: Floats | float = 1.0,
) -> BoostingResult:
    """Fit least-squares boosting to uint8 `bins` (n_inputs, n_rows) and `targets` (n_rows, n).

    The first trees have forced `roots`, so that they can find an XOR, whose first split gains 0.
    An unused input's gain is multiplied by its `gain_factors` entry, to exclude near duplicates.
    """
    residuals = np.ascontiguousarray(targets - targets.mean(axis=0), np.float32)
    gains, n_nodes, n_sums = np.zeros((len(bins), _MAX_BINS)), 2**_MAX_DEPTH, targets.shape[1] + 1
    histograms = np.zeros((n_nodes // 2, _MAX_BINS, n_sums), np.float32)
    node_buffers = np.zeros((n_nodes, n_sums)), np.zeros(n_sums), np.zeros((n_nodes, 3))
    max_bins, rng = bins.max(axis=1, initial=0).astype(np.int64), np.random.RandomState(0)
    for tree in range(n_trees):
        raise_if_cancelled()
        is_sampled = (rng.rand(len(bins)) < _INPUT_SUBSAMPLE) | (tree < max(1, len(roots)))
        root = roots[tree] if tree < len(roots) else (-1, 0)
        factors = np.where(gains.any(axis=1), 1.0, gain_factors)
        buffers = np.zeros(len(residuals), np.int64), histograms, *node_buffers
        _fit_tree(bins, max_bins * is_sampled, factors, residuals, gains, root, buffers)
    return BoostingResult(gains, targets - residuals)


@compile_kernel
def _fit_tree(
    bins: Integers,
    max_bins: Integers,
    factors: Floats,
    residuals: Floats,
    gains: Floats,
    root: _Split,
    buffers: _Buffers,
) -> None:
    """Grow one tree level by level, add to `gains`, and subtract its leaves from `residuals`."""
    (n_rows, n_targets), (nodes, _, totals, _, best) = residuals.shape, buffers
    for depth in range(_MAX_DEPTH + 1):
        totals[:], best[:, 0], best[:, 1] = 0, 0, -1
        for row in range(n_rows):
            totals[nodes[row], n_targets] += 1
            for k in range(n_targets):
                totals[nodes[row], k] += residuals[row, k]
        if depth == _MAX_DEPTH:
            break
        for index in range(len(bins)):
            if max_bins[index]:
                last_split = index, max_bins[index]
                _scan_splits(bins[index], last_split, factors[index], depth, residuals, buffers)
        if depth == 0 and root[0] >= 0:
            best[0, 0], best[0, 1], best[0, 2] = 0, root[0], root[1]
        for node in range(1 << depth):
            if best[node, 1] >= 0:
                gains[int(best[node, 1]), int(best[node, 2])] += best[node, 0]
        for row in range(n_rows):
            index, split_bin = int(best[nodes[row], 1]), best[nodes[row], 2]
            nodes[row] = 2 * nodes[row] + (index >= 0 and bins[index, row] > split_bin)
    for row in range(n_rows):
        step = _LEARNING_RATE / (totals[nodes[row], n_targets] + _L2)
        for k in range(n_targets):
            residuals[row, k] -= step * totals[nodes[row], k]


@compile_kernel
def _scan_splits(
    bins: Integers, last: _Split, factor: float, depth: int, residuals: Floats, buffers: _Buffers
) -> None:
    """Update each node's best split with one input's splits. `last` is (input, highest bin)."""
    (n_rows, n_targets), (nodes, histograms, totals, left_sums, best) = residuals.shape, buffers
    index, max_bin = last
    for node in range(1 << depth):
        for bin_index in range(max_bin + 1):
            for k in range(n_targets + 1):
                histograms[node, bin_index, k] = 0
    for row in range(n_rows):
        node, bin_index = nodes[row], bins[row]
        histograms[node, bin_index, n_targets] += 1
        for k in range(n_targets):
            histograms[node, bin_index, k] += residuals[row, k]
    for node in range(1 << depth):
        parent_score, size, n_left = 0.0, totals[node, n_targets], 0.0
        for k in range(n_targets):
            left_sums[k] = 0
            parent_score += totals[node, k] ** 2 / (size + _L2)
        for bin_index in range(max_bin):
            if histograms[node, bin_index, n_targets] == 0:
                continue
            left = right = 0.0
            n_left += histograms[node, bin_index, n_targets]
            for k in range(n_targets):
                left_sums[k] += histograms[node, bin_index, k]
                left += left_sums[k] ** 2
                right += (totals[node, k] - left_sums[k]) ** 2
            gain = factor * (left / (n_left + _L2) + right / (size - n_left + _L2) - parent_score)
            if gain > best[node, 0] and n_left < size:
                best[node, 0], best[node, 1], best[node, 2] = gain, index, bin_index
