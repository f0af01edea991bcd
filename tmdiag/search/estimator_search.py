"""The scikit-learn estimators' search for `s` and `T`, since no single pair suits all tables."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from tmdiag.base.arrays import Indices
from tmdiag.machine.settings import WeightedSettings

MAX_TRIAL_ROWS = 4000

_MAX_TRIAL_CLAUSES = {"multiclass": 150, "regression": 800}
_S_GRID = (1.5, 2.5, 5.0, 10.0, 20.0)
_T_PER_CLAUSE = {"multiclass": (0.1, 0.3, 1.0, 3.0, 9.0), "regression": (0.2, 0.6, 2.0, 6.0, 18.0)}
_T_EXPONENT = 0.75  # an equivalent T scales with this power of the number of clauses
_FOLD_COUNT, _TARGET_TEST_ROWS = 3, 2000


def split_stratified(strata: Indices, rng: np.random.RandomState) -> list[tuple[Indices, Indices]]:
    """Return (shuffled training rows, test rows) for three folds, or one if rows are plentiful."""
    order = rng.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    stride = max(_FOLD_COUNT, len(order) // _TARGET_TEST_ROWS)
    fold_count = 1 if len(order) >= _FOLD_COUNT * _TARGET_TEST_ROWS else _FOLD_COUNT
    test_masks = (np.arange(len(order)) % stride == fold for fold in range(fold_count))
    usable_masks = (mask for mask in test_masks if mask.any() and not mask.all())
    return [(rng.permutation(order[~mask]), order[mask]) for mask in usable_masks]


def search_s_and_threshold(
    settings: WeightedSettings,
    free_names: Sequence[str],
    compute_loss: Callable[[WeightedSettings], float] | None,
) -> WeightedSettings:
    """Set those of "s" and "T" that are in `free_names`, by hill climbing with small machines.

    Without `compute_loss`, they get the values of the grid's starting point.
    """
    clause_count = min(settings.n_clauses, _MAX_TRIAL_CLAUSES[settings.task])
    t_scale = (settings.n_clauses / clause_count) ** _T_EXPONENT
    s_values = _S_GRID if "s" in free_names else (settings.s,) * len(_S_GRID)
    t_values = [ratio * clause_count for ratio in _T_PER_CLAUSE[settings.task]]
    if "T" not in free_names:
        t_values = [settings.vote_range[1] / t_scale] * len(t_values)

    @cache
    def evaluate_pair(s: float, T: float) -> float:
        trial = settings.model_copy(update={"n_clauses": clause_count, "s": s, "T": max(1.0, T)})
        return compute_loss(trial) if compute_loss and free_names else 0.0

    best, previous = (1, 2), None  # indices into `s_values` and `t_values`
    while best != previous:
        previous = i, j = best
        points = [(i, j), (i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1)]
        points = [(i, j) for i, j in points if 0 <= i < len(s_values) and 0 <= j < len(t_values)]
        best = min(points, key=lambda point: evaluate_pair(s_values[point[0]], t_values[point[1]]))
    values = {"s": s_values[best[0]], "T": float(max(1, round(t_values[best[1]] * t_scale)))}
    return settings.model_copy(update={name: values[name] for name in free_names})
