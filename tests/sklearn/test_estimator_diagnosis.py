import numpy as np
import pandas as pd
import pytest
from sklearn.feature_selection import SelectKBest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import tmdiag
from tmdiag.sklearn import TsetlinClassifier, TsetlinEncoder, TsetlinRegressor

rng = np.random.RandomState(0)
X = pd.DataFrame(rng.randn(300, 2), columns=["distance", "speed"])
CONTINUOUS_LABELS = X["distance"] + 0.5 * rng.randn(300)
STRING_LABELS = np.where(CONTINUOUS_LABELS > 0, "miss", "hit")
SMALL_PARAMS = {"n_clauses": 20, "epochs": 5, "s": 3, "T": 20, "n_bits": 8}


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (TsetlinClassifier(**SMALL_PARAMS), STRING_LABELS),
        (TsetlinClassifier(**SMALL_PARAMS), np.where(CONTINUOUS_LABELS > 0, 1, -1)),
        (make_pipeline(StandardScaler(), TsetlinRegressor(**SMALL_PARAMS)), CONTINUOUS_LABELS),
        (
            make_pipeline(TsetlinEncoder(8), TsetlinClassifier(**SMALL_PARAMS)),
            CONTINUOUS_LABELS > 0,
        ),
    ],
    ids=["words", "signs", "regression", "encoded"],
)
def test_fitted_estimator_is_scored_without_refitting(model, y):
    model.fit(X[:200], y[:200])
    report = tmdiag.diagnose(
        X[:200], y[:200], model, eval_samples=(X[200:], y[200:]), effort="quick"
    )
    assert report.diagnosis.machine_accuracy == pytest.approx(model.score(X[200:], y[200:]))
    assert report.subject.options["epochs"] == 5
    assert "distance > " in tmdiag.format_report(report)


@pytest.mark.parametrize(
    "model",
    [
        TsetlinClassifier(**SMALL_PARAMS, derive=["projections"]),
        make_pipeline(SelectKBest(k=8), TsetlinClassifier(**SMALL_PARAMS)),
    ],
    ids=["its encoder", "an earlier step"],
)
@pytest.mark.slow
def test_supervised_steps_are_refitted_per_fold(model):
    rng = np.random.RandomState(1)
    noise, labels = rng.randn(300, 200), rng.randint(2, size=300)
    report = tmdiag.diagnose(noise, labels, model.fit(noise, labels), effort="quick")
    # Three standard errors of 300 rows. On the estimator's own bits, both scores are above it.
    assert max(report.diagnosis.machine_accuracy, report.diagnosis.best_accuracy) < 0.587


def test_unsupervised_step_is_not_refitted():
    categories = np.c_[np.where(X["distance"] > 0, "far", "near"), ["rare"] + ["usual"] * 299]
    steps = OneHotEncoder(sparse_output=False), "passthrough", StandardScaler(), SelectKBest(k=2)
    model = make_pipeline(*steps, TsetlinClassifier(**SMALL_PARAMS)).fit(categories, STRING_LABELS)
    report = tmdiag.diagnose(categories, STRING_LABELS, model, groups=["accuracy", "ablation"])
    assert report.accuracy.acc == pytest.approx(model.score(categories, STRING_LABELS), abs=0.03)


@pytest.mark.parametrize("steps", [[], [StandardScaler()], [StandardScaler(), SelectKBest(k=2)]])
def test_ablation_finds_the_informative_column_without_eval_samples(steps):
    model = make_pipeline(*steps, TsetlinClassifier(**SMALL_PARAMS)).fit(X, STRING_LABELS)
    dropped = tmdiag.diagnose(X, STRING_LABELS, model, groups=["ablation"]).ablation.dropped
    assert [result.name for result in dropped if result.is_real] == ["distance"]


def test_frame_may_contain_label_and_order_columns():
    model = TsetlinClassifier(**SMALL_PARAMS).fit(X, STRING_LABELS)
    frame = X.assign(outcome=STRING_LABELS, tick=np.arange(300))
    report = tmdiag.inspect(model, frame, label="outcome", order="tick")
    assert list(report.subject.classes) == ["hit", "miss"]
    assert tmdiag.inspect(model).clauses


def test_unfitted_estimator_is_rejected():
    with pytest.raises(tmdiag.InputError, match="not fitted"):
        tmdiag.diagnose(X, STRING_LABELS, TsetlinClassifier())
