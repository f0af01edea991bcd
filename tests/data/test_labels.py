"""Label inference for arrays, frames, files, streams and estimators."""

import numpy as np
import pandas as pd
import pytest

from tmdiag import InputError
from tmdiag.data.arguments import build_request
from tmdiag.data.dataset import read_predictions
from tmdiag.data.labels import ClassIndexError, LabelHints, LabelSpace, UnknownClassError
from tmdiag.evaluation.preparation import prepare_study

BITS = np.random.RandomState(0).randint(2, size=(120, 3))
ROWS = np.arange(120)


def iter_studies(labels, machine=None, **options):
    frame = pd.DataFrame(BITS, columns=list("abc")).assign(y=labels)
    for X, Y in ((BITS, labels), (frame, None), (frame.to_csv(index=False).encode(), None)):
        yield prepare_study(
            build_request(X, Y, None, machine, None, None, dict(options, independent=True))
        )


@pytest.mark.parametrize(
    ("labels", "machine", "task", "n_classes"),
    [
        (ROWS % 2 * 2 - 1, None, "multiclass", 2),
        (ROWS % 2 * 2 - 1, {"kind": "weighted", "task": "binary"}, "binary", 2),
        (ROWS % 3 + 1, None, "multiclass", 3),
        (ROWS % 3 + 1, {"nClasses": 4}, "multiclass", 4),
        (ROWS % 3 / 2, None, "multiclass", 3),
        (np.full(120, 2.5), None, "multiclass", 1),
        (np.array(["9", "10"])[ROWS % 2], None, "multiclass", 2),
        (ROWS * 37 % 101 * 50, None, "regression", 1),
        (np.sin(ROWS).round(6), None, "regression", 1),
        (np.sin(ROWS).round(6), {"nClasses": 7}, "multiclass", 7),
    ],
)
def test_array_frame_and_csv_give_the_same_label_space(labels, machine, task, n_classes):
    first, *others = iter_studies(labels, machine)
    assert (first.task, first.n_classes) == (task, n_classes)
    for other in others:
        assert (other.task, other.space.names) == (task, first.space.names)
        assert other.samples.labels.tolist() == first.samples.labels.tolist()


def test_guess_factors_get_equal_width_bins_from_minus_one_to_one():
    factors = 0.8 * np.sin(ROWS)
    study = next(iter_studies(factors, {"nClasses": 5}, within=0.1))
    assert study.space.values == pytest.approx([-0.8, -0.4, 0, 0.4, 0.8])
    assert study.samples.labels.tolist() == ((factors + 1) * 2.5).astype(int).tolist()
    ranged_study = next(iter_studies(factors, {"nClasses": 2}, within=0.1, label_range=(0, 1)))
    assert ranged_study.space.values == (0.25, 0.75)


@pytest.mark.parametrize(
    "predictions", [ROWS % 5, (ROWS % 5 - 2) * 0.4], ids=["indices", "centers"]
)
def test_binned_predictions_may_be_bin_indices_or_values(predictions):
    study = next(iter_studies(np.sin(ROWS), {"nClasses": 5}, within=0.1, predictions=predictions))
    assert study.samples.predictions == pytest.approx((ROWS % 5 - 2) * 0.4)


def test_rare_fraction_among_class_indices_is_rejected():
    with pytest.raises(InputError, match=r"row 7: 1\.5 is not an integer"):
        next(iter_studies(np.where(ROWS == 7, 1.5, ROWS % 2)))


@pytest.mark.parametrize(
    ("labels", "hints", "label_range"),
    [
        ([0.5], {}, None),
        ([0, 2], {"label_range": (0, 9)}, (0, 9)),
        ([0.5], {"is_distance_scored": True}, (-1, 1)),
        ([-1], {"is_distance_scored": True}, (-1, 1)),
        ([0], {"is_distance_scored": True, "max_tolerance": 0.3}, (-1, 1)),
        ([0], {"is_distance_scored": True, "max_tolerance": 1}, None),
        ([2], {"is_distance_scored": True, "max_tolerance": 0.3}, None),
        ([0.5], {"is_distance_scored": True, "classes": ["a", "b", "c"]}, None),
    ],
)
def test_first_stream_batch_selects_classes_or_bins(labels, hints, label_range):
    space = LabelSpace.infer({"": labels}, LabelHints(n_classes=3, is_stream=True, **hints))
    assert (len(space.names), space.label_range) == (3, label_range)


@pytest.mark.parametrize(
    ("labels", "task", "n_outputs"),
    [
        (np.where(ROWS == 7, 1.5, ROWS % 2), "multiclass", 3),
        (ROWS % 2 * 2, "multiclass", 2),
        (ROWS.astype(str), "multiclass", 120),
        (ROWS, "regression", 1),
    ],
)
def test_estimator_labels_have_one_class_per_distinct_value(labels, task, n_outputs):
    space = LabelSpace.infer({"y": labels}, LabelHints(classes_are_values=True))
    assert (space.task, len(space.names)) == (task, n_outputs)


@pytest.mark.parametrize(("label", "error_type"), [("c", UnknownClassError), (2, ClassIndexError)])
def test_invalid_label_or_prediction_raises_a_typed_error(label, error_type):
    space = LabelSpace("multiclass", ("a", "b"))
    with pytest.raises(error_type, match="labels, row 0"):
        space.parse_labels([label])
    with pytest.raises(error_type, match="predictions, row 1"):
        read_predictions([None, label], 2, space)
