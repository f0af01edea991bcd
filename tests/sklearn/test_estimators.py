import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.datasets import load_digits, make_friedman1
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from tmdiag import InputError
from tmdiag.sklearn import TsetlinClassifier, TsetlinEncoder, TsetlinRegressor

SMALL_PARAMS = {"n_clauses": 40, "epochs": 10, "s": 2.5, "T": 40}
rng = np.random.RandomState(0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        TsetlinClassifier(n_clauses=20, epochs=4),
        TsetlinRegressor(n_clauses=100, epochs=10),
        TsetlinEncoder(),
    ],
    ids=repr,
)
def test_check_estimator_passes(estimator):
    results = check_estimator(estimator)
    assert len(results) > 40
    # This check runs only with SCIPY_ARRAY_API set.
    skipped = {result["check_name"] for result in results if result["status"] != "passed"}
    assert skipped <= {"check_array_api_input"}


@pytest.mark.slow
def test_default_parameters_fit_digits_and_friedman1():
    X, y = load_digits(return_X_y=True)
    assert TsetlinClassifier().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.95
    X, y = make_friedman1(2000, noise=1, random_state=0)
    assert TsetlinRegressor().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.87


def make_logistic_data(row_count):
    X = rng.randn(row_count, 3)
    true_proba = 1 / (1 + np.exp(1.5 - 2 * X[:, 0] - X[:, 1]))
    return X, np.where(rng.rand(row_count) < true_proba, "yes", "no"), true_proba


@pytest.mark.parametrize("in_batches", [False, True])
def test_probabilities_are_calibrated(in_batches):
    (X, y, _), (X_test, _, true_proba) = make_logistic_data(3000), make_logistic_data(4000)
    model = TsetlinClassifier(n_clauses=100)
    for rows in np.split(np.arange(3000), [1, 2, 5, *range(50, 3000, 50)]) if in_batches else ():
        model.partial_fit(X[rows], y[rows], classes=["no", "yes"])
    predicted_proba = (model if in_batches else model.fit(X, y)).predict_proba(X_test)[:, 1]
    bins = np.digitize(predicted_proba, [0.1, 0.3, 0.5, 0.7, 0.9])
    assert np.abs(np.bincount(bins, predicted_proba - true_proba)).sum() / len(X_test) < 0.04
    assert np.mean((predicted_proba > 0.5) == (true_proba > 0.5)) > 0.88


def test_regressor_learns_by_partial_fit():
    X, y = make_friedman1(1500, 5, random_state=0)
    model = TsetlinRegressor(n_clauses=300)
    for rows in np.split(np.arange(1200), [*range(1, 20), *range(20, 1200, 20)]):
        model.partial_fit(X[rows], y[rows])
    assert model.score(X[1200:], y[1200:]) > 0.6


FRAME = pd.DataFrame(
    {
        "distance": np.where(rng.rand(400) < 0.1, np.nan, rng.uniform(0, 800, 400)),
        "wall": rng.choice(["left", "right", "far"], 400),
        "moving": rng.rand(400) < 0.5,
        "id": [f"shot {k}" for k in range(400)],
    }
)
HITS = ((FRAME["distance"] > 310) & (FRAME["wall"] != "far")).to_numpy()


@pytest.mark.parametrize(
    "X", [FRAME, pl.DataFrame(FRAME.to_dict("list")), FRAME.to_numpy()], ids=["pd", "pl", "objects"]
)
def test_frames_may_have_strings_and_missing_values(X):
    model = pickle.loads(pickle.dumps(TsetlinClassifier(**SMALL_PARAMS).fit(X[:300], HITS[:300])))
    assert model.score(X[300:], HITS[300:]) > 0.96


def test_encoder_names_bits_and_ignores_unseen_categories():
    encoder = TsetlinEncoder(n_bits=1).set_output(transform="pandas").fit(FRAME, HITS)
    bits = encoder.transform(FRAME[:1].assign(distance=500, wall="new", moving=True))
    unset = ["distance is missing", "wall = far", "wall = left", "wall = right"]
    assert bits[["distance > 310", "moving", *unset]].values.tolist() == [[1, 1, 0, 0, 0, 0]]


def test_encoder_keeps_bits_that_matter_only_in_interactions():
    X = np.c_[rng.randint(2, size=(600, 6)), rng.rand(600)]
    names = TsetlinEncoder(n_bits=2).fit(X, X[:, :3].sum(axis=1) % 2).get_feature_names_out()
    assert names[:6].tolist() == [f"x{k}" for k in range(6)]


@pytest.mark.parametrize("width", [20, 2000])
def test_sparse_matrices_are_learned(width):
    X = scipy.sparse.random(400, width, 10 / width, "lil", random_state=0)
    X[:, 0] = (y := rng.randint(2, size=400))[:, None] * 2.5
    model = TsetlinClassifier(**SMALL_PARAMS).fit(X[:300], y[:300])
    assert model.score(X[300:], y[300:]) > 0.95
    assert scipy.sparse.issparse(model.encoder_.transform(X)) == (width > 1000)


def test_estimators_work_in_pipelines_and_grid_search():
    X, y, _ = make_logistic_data(300)
    pipeline = make_pipeline(
        StandardScaler(), TsetlinEncoder(20), TsetlinClassifier(**SMALL_PARAMS)
    )
    assert cross_val_score(clone(pipeline), X, y, cv=2, scoring="roc_auc").mean() > 0.75
    search = GridSearchCV(pipeline, {"tsetlinclassifier__s": np.array([2.0, 9.0])}, cv=2).fit(X, y)
    assert search.best_estimator_[-1].machine_.settings.s in search.best_params_.values()


@pytest.mark.parametrize("params", [{"s": 0.5}, {"epochs": 0}, {"n_bits": 0}, {"derive": "all"}])
def test_invalid_parameter_is_named_in_the_error(params):
    with pytest.raises(InputError) as error:
        TsetlinClassifier(**params).fit(FRAME, HITS)
    assert error.value.field in params
