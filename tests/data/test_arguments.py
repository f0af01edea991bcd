"""Arguments of the Python API give the same request as the equivalent file."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import tmdiag
from tmdiag import ClassicTM, InputError
from tmdiag.data.arguments import build_request
from tmdiag.evaluation.preparation import prepare_study
from tmdiag.render.formats import render

rng = np.random.RandomState(0)
X, BITS = rng.poisson(2, (60, 3)) / 2, rng.randint(2, size=(60, 3))
Y = np.where(X[:, 0] > 1, "far", "near")
FRAME = pd.DataFrame(X, columns=["x0", "x1", "x2"])


def build_study(X, Y=None, machine=None, evaluation=None, spec=None, **keywords):
    return prepare_study(build_request(X, Y, evaluation, machine, spec, None, keywords))


def summarize_study(study):
    samples = study.samples
    return study.spec, samples.bits.tolist(), samples.labels.tolist(), study.space.names


@pytest.mark.parametrize(
    "arguments",
    [
        (X, Y),
        (X.tolist(), Y.tolist()),
        (X.astype(np.float32).reshape(60, 3, 1), pd.Series(Y)),
        (scipy.sparse.csr_matrix(X), Y),
        (FRAME.assign(y=Y).to_dict("records"),),
        (FRAME.assign(y=Y).to_numpy(),),
    ],
    ids=["array", "lists", "images", "sparse", "records", "objects"],
)
def test_numbers_are_encoded_as_in_a_frame(arguments):
    assert summarize_study(build_study(*arguments)) == summarize_study(build_study(FRAME, Y))


def test_arrays_accept_table_options_and_an_evaluation_set():
    study = build_study(
        X[:40], Y[:40], evaluation=(X[40:], Y[40:]), bits=1, ignore=1, spec=["a", "b", "c"]
    )
    assert study.spec.names == ["a > 0.5", "c > 0.5"]
    assert study.eval_samples.bits.tolist() == (X[40:, ::2] > 0.5).tolist()


@pytest.mark.parametrize("inputs", [X, BITS, FRAME], ids=["numbers", "bits", "frame"])
def test_auxiliary_columns_can_be_passed_as_arrays(inputs):
    days = pd.date_range("2024-01-01", periods=60, tz=None if inputs is X else "UTC")[::-1]
    auxiliary = {"order": days, "within": pd.Series(X[:, 1]), "subjects": ["a", "b", "c"] * 20}
    samples = build_study(inputs, rng.rand(60), **auxiliary).samples
    # Each subject's rows stay together, from its earliest day on.
    rows = [row for first in (57, 58, 59) for row in range(first, -1, -3)]
    assert samples.source_rows.tolist() == rows
    assert samples.within.tolist() == X[rows, 1].tolist()
    assert samples.subjects.tolist() == [0] * 20 + [1] * 20 + [2] * 20


@pytest.mark.parametrize("inputs", [X, BITS], ids=["numbers", "bits"])
def test_classes_keyword_names_class_indices(inputs):
    assert build_study(inputs, BITS[:, 0], classes=["miss", "hit"]).space.names == ("miss", "hit")


def test_spec_accepts_a_list_of_names():
    assert build_study(BITS, Y, spec=pd.Index(["a", "b", "c"])).spec.names == ["a", "b", "c"]
    for inputs in (BITS, X):
        with pytest.raises(InputError, match="spec"):
            build_study(inputs, Y, spec=["a", "b"])


@pytest.mark.parametrize("inputs", [X, BITS], ids=["numbers", "bits"])
@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ([[0, 2], [1], []], ("0", "1", "2")),
        ([{"a", "c"}, {"b"}, set()], ("a", "b", "c")),
        ([[1, 0, 1], [0, 1, 0], [0, 0, 0]], ("0", "1", "2")),
    ],
)
def test_class_lists_become_multilabel_indicators(inputs, labels, names):
    study = build_study(inputs, labels * 20)
    assert (study.task, study.space.names) == ("multilabel", names)
    source_ordered = study.samples.labels[np.argsort(study.samples.source_rows)]
    assert source_ordered[:3].tolist() == [[1, 0, 1], [0, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize("inputs", [X, BITS], ids=["numbers", "bits"])
def test_constant_numeric_label_is_accepted(inputs):
    assert build_study(inputs, np.full(60, 2.5)).samples.numeric_labels.tolist() == [2.5] * 60


def test_invalid_bit_is_rejected_with_its_row_and_column():
    invalid_bits = BITS.copy()
    invalid_bits[7, 1] = 2
    for arguments in (
        (invalid_bits, Y),
        (invalid_bits + np.eye(60, 3, -9) * 5, Y, ClassicTM(3, 2, 2, 8, 3)),
    ):
        with pytest.raises(InputError, match="row 7, column 1"):
            build_study(*arguments)


@pytest.mark.parametrize("output_format", ["text", "markdown", "html"])
def test_report_header_names_the_default_label_column(output_format):
    table, keywords = FRAME.assign(outcome=Y), {"machine": {}, "groups": ["data"], "epochs": 1}
    implicit, explicit = (
        tmdiag.diagnose(table, label=name, **keywords) for name in (None, "outcome")
    )
    assert (implicit.table.assumed_label, explicit.table.assumed_label) == ("outcome", None)
    assert "as the last column" not in render(explicit, output_format)
    assert "as the last column" in render(implicit, output_format).split("<main")[-1][:600]


def test_duplicate_classes_are_rejected_with_class_lists():
    with pytest.raises(tmdiag.InputError, match="must list each class once"):
        build_study(BITS, [["a"], ["a", "b"]] * 30, classes=["a", "a", "b"])
