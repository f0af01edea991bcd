"""The reference learners, which are not Tsetlin Machines.

Each predicts *outputs* (n_rows, n_outputs): a probability per class or label, or one number.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController
lazy from scipy.linalg import solve
lazy from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
lazy from sklearn.linear_model import LogisticRegression, Ridge
lazy from sklearn.metrics.pairwise import euclidean_distances, rbf_kernel
lazy from sklearn.svm import SVC
lazy from sklearn.tree import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreeClassifier,
    ExtraTreeRegressor,
)

from tmdiag.base.arrays import Floats, Indices, Labels
from tmdiag.base.cancellation import raise_if_cancelled
from tmdiag.data.labels import LabelSpace

Predictor = Callable[[Floats], Floats]

_MIN_TREES, _DEFAULT_TREES = 16, 48
_MIN_ROUNDS, _MAX_ROUNDS = 20, 200
_MIN_ROWS = 4000
_SECONDS_PER_TREE, _SECONDS_PER_CELL = 6e-4, 1.2e-7
# A scikit-learn fit can't be cancelled, so none gets more than about a second's work.
_MAX_TREE_CELLS, _MAX_LOGISTIC_CELLS, _MAX_CELLS = 1_500_000, 6_000_000, 50_000_000
_MIN_LANDMARKS, _MAX_LANDMARKS, _MAX_KERNEL_CELLS = 200, 1500, 12_000_000
_KERNEL_PRODUCTS_PER_SECOND = 1.5e9


@dataclass(frozen=True, eq=False)
class LearningTask:
    features: Floats  # float32 (n_rows, n_features)
    labels: Labels
    targets: Floats  # (n_rows, n_outputs): the ideal outputs
    space: LabelSpace
    seconds: float  # the nominal CPU budget
    seed: int
    design_effect: float  # rows per independent observation
    effort_factor: float


def import_learners() -> None:
    """Import scikit-learn, which takes a second, before threads race to do so or are limited."""
    for module in ("ensemble", "linear_model", "svm", "tree"):
        import_module(f"sklearn.{module}")


def count_affordable_rows(n_features: int, n_classes: int, seconds: float) -> int:
    """Return how many training rows the learners can fit in `seconds` of nominal CPU time."""
    n_cells = min(seconds / (1.5 * _MIN_TREES * _SECONDS_PER_CELL), _MAX_TREE_CELLS)
    n_rows = max(_MIN_ROWS, int(n_cells / _count_split_features(n_features)))
    return max(100, min(n_rows, _MAX_CELLS // max(n_features, n_classes)))


def count_boosting_rounds(space: LabelSpace, n_cells: int, seconds: float) -> int:
    """Return how many boosting rounds fit in `seconds`, or 0 if they are too few to be useful."""
    n_trees = len(space.names) if len(space.names) > 2 else 1
    count = int(seconds / (n_trees * (2.5e-3 + 4e-9 * n_cells)))
    return min(count, _MAX_ROUNDS) if count >= _MIN_ROUNDS and space.task != "multilabel" else 0


def fit_pruned_tree(task: LearningTask) -> Predictor:
    """Fit a decision tree, and prune the splits that the best feature would match by chance."""
    n_rows, n_features = task.features.shape
    penalty = (math.log(n_features) + 1) * task.design_effect**0.5 / n_rows
    settings = {
        "max_features": min(n_features, max(1, 2 * _MAX_TREE_CELLS // n_rows)),
        "max_leaf_nodes": max(2, min(400, n_rows // 8)),
        "random_state": task.seed,
    }
    if task.space.has_classes:
        tree = DecisionTreeClassifier(criterion="entropy", ccp_alpha=1.5 * penalty, **settings)
    else:
        tree = DecisionTreeRegressor(ccp_alpha=penalty * task.labels.var(axis=0).mean(), **settings)
    return _fit_estimator(task, tree, task.features)


def fit_extra_trees(task: LearningTask) -> Predictor:
    """Fit extremely randomised trees one at a time, so that the fit can be cancelled."""
    n_rows, max_features = len(task.features), _count_split_features(task.features.shape[1])
    tree_seconds = _SECONDS_PER_TREE + _SECONDS_PER_CELL * n_rows * max_features
    max_trees = min(0.6 * task.seconds / tree_seconds, _DEFAULT_TREES * task.effort_factor)
    n_trees = max(_MIN_TREES, int(max_trees))
    tree_class = ExtraTreeClassifier if task.space.has_classes else ExtraTreeRegressor
    leaf_size = 2 + task.targets.size // 2_000_000  # limits memory: a leaf has a value per class
    make_tree = partial(tree_class, max_features=max_features, min_samples_leaf=leaf_size)
    trees = [  # validating the input would take as long as growing a small tree
        _fit_estimator(task, make_tree(random_state=seed), task.features, check_input=False)
        for seed in np.random.RandomState(task.seed).randint(2**31, size=n_trees)
    ]
    return lambda rows: np.asarray(sum(tree(rows) for tree in trees)) / n_trees


def fit_linear_model(task: LearningTask) -> Predictor:
    """Fit logistic regression to a small classification task, and otherwise ridge regression."""
    features, labels = task.features, task.labels
    is_small = features.size * task.targets.shape[1] <= _MAX_LOGISTIC_CELLS
    if task.space.has_classes and is_small and labels.min() < labels.max():
        mean = features.mean(axis=0, dtype=float)  # centred features converge in far fewer steps
        estimator = LogisticRegression(tol=1e-3, max_iter=10_000)
        predict = _fit_estimator(task, estimator, features - mean)
        return lambda rows: predict(rows - mean)
    raise_if_cancelled()
    ridge = Ridge(len(features) ** 0.5 / 10, solver="lsqr").fit(features, task.targets)
    return lambda rows: ridge.predict(rows).reshape(len(rows), -1)


def fit_kernel_ridge(task: LearningTask) -> Predictor:
    """Fit Nystroem RBF ridge regression; select gamma and penalty on the last fifth, then refit."""
    n_rows, mean = len(task.features), task.targets.mean(axis=0)
    n_affordable = math.sqrt(task.seconds * _KERNEL_PRODUCTS_PER_SECOND / n_rows)
    n_landmarks = np.clip(n_affordable, _MIN_LANDMARKS, _MAX_LANDMARKS)
    rows = np.linspace(0, n_rows - 1, min(n_rows, int(_MAX_KERNEL_CELLS / n_landmarks))).astype(int)
    features, targets = task.features[rows], task.targets[rows] - mean
    order = np.random.RandomState(task.seed).permutation(len(rows))
    landmarks, n_train = features[order[: int(n_landmarks)]], 4 * len(rows) // 5
    scale, fits = 2 * float(features.var(axis=0).sum()) + 1e-9, []
    for gamma in (0.4 / scale, 2.5 / scale):
        raise_if_cancelled()
        kernel = rbf_kernel(features, landmarks, gamma).astype(float)
        regularizer = rbf_kernel(landmarks, gamma=gamma) + 1e-3 * np.eye(len(landmarks))
        train, validation = kernel[:n_train], kernel[n_train:]
        gram = train.T @ train
        for penalty in (0.003, 0.1, 3.0):
            system = gram + penalty * regularizer
            weights = solve(system, train.T @ targets[:n_train], assume_a="pos")
            error = float(((validation @ weights - targets[n_train:]) ** 2).sum())
            fits.append((error, gamma, system, validation, kernel.T @ targets))
    _, gamma, system, validation, moments = min(fits, key=lambda fit: fit[0])
    weights = solve(system + validation.T @ validation, moments, assume_a="pos")
    return lambda rows: np.asarray(rbf_kernel(rows, landmarks, gamma) @ weights + mean)


def estimate_kernel_bytes(n_rows: int, seconds: float) -> int:
    """Return an upper bound of the memory of `fit_kernel_ridge` on up to `n_rows` rows."""
    n_products = seconds * _KERNEL_PRODUCTS_PER_SECOND
    n_landmarks = min(n_rows, np.clip(n_products ** (1 / 3), _MIN_LANDMARKS, _MAX_LANDMARKS))
    n_cells = min(n_rows * n_landmarks, max(n_rows * _MIN_LANDMARKS, (n_products * n_rows) ** 0.5))
    return int(24 * min(n_cells, _MAX_KERNEL_CELLS) + 80 * n_landmarks**2)


def fit_quadratic_svm(task: LearningTask) -> Predictor:
    """Fit a degree-2 SVM, which finds exact rules in products of inputs from few rows."""
    if task.labels.min() == task.labels.max():
        return fit_pruned_tree(task)
    mean, scale = task.features.mean(axis=0), task.features.std(axis=0) + 1e-6
    svm = SVC(C=100, kernel="poly", degree=2, gamma="auto", coef0=1, tol=1e-2)
    svm.fit((task.features - mean) / scale, task.labels)
    one_hot = np.eye(len(task.space.names), dtype=np.float32)
    return lambda rows: np.asarray(one_hot[svm.predict((rows - mean) / scale)])


def fit_boosting(task: LearningTask) -> Predictor:
    """Fit histogram gradient boosting on one OpenMP thread, for as many rounds as time allows."""
    n_rounds = max(1, count_boosting_rounds(task.space, task.features.size, task.seconds))
    has_classes = task.space.has_classes
    estimator = (HistGradientBoostingClassifier if has_classes else HistGradientBoostingRegressor)(
        max_iter=n_rounds,
        learning_rate=min(0.35, 14 / n_rounds),
        l2_regularization=1.0,
        random_state=task.seed,
        scoring=_poll_cancellation,
        early_stopping=True,
        validation_fraction=None,
        n_iter_no_change=n_rounds + 1,
    )
    # OpenMP's limit holds only for the thread that sets it, so each task must set it.
    limit_threads = partial(_get_thread_controller().limit, limits=1, user_api="openmp")
    with limit_threads():
        predict = _fit_estimator(task, estimator, task.features)

    def predict_on_one_thread(rows: Floats) -> Floats:
        with limit_threads():
            return predict(rows)

    return predict_on_one_thread


def predict_nearest_neighbors(
    features: Floats, targets: Floats, resolved_at: Indices, test_rows: Indices, window: int
) -> Floats:
    """Predict each test row by distance-weighted k-NN over the last `window` resolved rows."""
    outputs = []
    for rows in np.array_split(test_rows, math.ceil(len(test_rows) / 256)):
        raise_if_cancelled()
        pool = np.flatnonzero(resolved_at[: rows[-1]] <= rows[-1])[-window:]
        distances = euclidean_distances(features[rows], features[pool], squared=True)
        distances[resolved_at[pool] > rows[:, None]] = np.inf
        k = min(len(pool), int(np.clip(len(pool) // 150, 3, 40)))
        nearest = np.argpartition(distances, k - 1, axis=1)[:, :k]
        weights = 1 / (np.take_along_axis(distances, nearest, axis=1) + 0.1) ** 0.5
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-12)
        outputs.append(np.einsum("rn,rnk->rk", weights, targets[pool[nearest]]))
    return np.concatenate(outputs)


def _fit_estimator(task: LearningTask, estimator: Any, features: Floats, **flags: Any) -> Predictor:
    """Fit a scikit-learn `estimator`. Classes that the training rows lack get probability 0."""
    raise_if_cancelled()
    estimator.fit(features, task.labels, **flags)

    def predict(rows: Floats) -> Floats:
        if not task.space.has_classes:
            return np.asarray(estimator.predict(rows, **flags).reshape(len(rows), -1))
        outputs = np.zeros((len(rows), len(task.space.names)), np.float32)
        probabilities = estimator.predict_proba(rows, **flags)
        outputs[:, estimator.classes_] = probabilities[:, : len(estimator.classes_)]
        return outputs

    return predict


def _poll_cancellation(*_: object) -> float:
    """Act as a constant scorer, which is the only hook that runs in every boosting round."""
    raise_if_cancelled()
    return 0.0


_get_thread_controller = cache(ThreadpoolController)


def _count_split_features(n_features: int) -> int:
    return min(n_features, math.ceil(2 * math.sqrt(n_features)))
