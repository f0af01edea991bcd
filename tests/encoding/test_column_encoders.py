import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tmdiag import ClassicTM
from tmdiag.base.errors import InputError
from tmdiag.data.sources import read_request
from tmdiag.evaluation.preparation import prepare_study


def write_csv(**columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join(",".join(map(str, row)) + "\n" for row in rows).encode()


def read_columns(evaluation=None, fields=None, options=None, **columns):
    columns.setdefault("y", np.arange(len(next(iter(columns.values())))) % 2)
    return read_request(write_csv(**columns), evaluation, fields, options)


def test_each_column_kind_is_encoded_as_one_block():
    request = read_columns(
        near=[0, 1, 1], gun=["lin", "?", "gf"], power=[0.5, 3, ""], walls=["010", "100", "011"]
    )
    assert dict(zip(request.spec.names, request.samples.bits.T.tolist(), strict=True)) == {
        "near": [0, 1, 1],
        "gun = gf": [0, 0, 1],
        "gun = lin": [1, 0, 0],
        "gun is missing": [0, 1, 0],
        "power > 0.5": [0, 1, 0],
        "power is missing": [0, 0, 1],
        "walls[0]": [0, 1, 0],
        "walls[1]": [1, 0, 1],
        "walls[2]": [0, 0, 1],
    }
    assert [block.name for block in request.spec.blocks] == ["near", "gun", "power", "walls"]
    assert pickle.loads(pickle.dumps(request)).table.report == request.table.report


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.floats(allow_nan=False) | st.integers(-3, 3), min_size=2, max_size=60))
def test_threshold_in_a_bit_name_is_exact(values):
    request = read_columns(x=[*values, 0.25], options={"header": True})
    for name, bits in zip(request.spec.names, request.samples.bits.T, strict=True):
        assert bits.tolist() == [value > float(name.split(" > ")[1]) for value in [*values, 0.25]]


def test_thresholds_are_round_and_near_the_quantiles():
    request = read_columns(distance=np.random.RandomState(0).uniform(100, 900, 2000))
    assert all(name.split(" > ")[1].isdecimal() for name in request.spec.names)
    bin_counts = np.bincount(request.samples.bits.sum(axis=1, dtype=int))
    assert bin_counts == pytest.approx([2000 / 11] * 11, rel=0.25)


def test_frequent_value_takes_only_one_threshold():
    request = read_columns(x=[0] * 900 + list(range(1, 101)))
    assert (request.spec.names[0], request.spec.n_bits) == ("x > 0", 10)


def test_bits_can_be_set_for_all_columns_or_for_one():
    request = read_columns(a=range(99), b=range(99), c=list("pqr") * 33, options={"bits": "2,b:20"})
    assert [block.count for block in request.spec.blocks] == [2, 20, 3]


def test_rare_categories_share_a_bit():
    request = read_columns(gun=list("aaabbcd"), options={"bits": {"gun": 3}})
    assert request.spec.names == ["gun = a", "gun = b", "gun is another"]
    assert request.samples.bits.argmax(axis=1).tolist() == [0, 0, 0, 1, 1, 2, 2]


def test_text_among_few_distinct_numbers_makes_categories():
    request = read_columns(doors=[2, 4, "more"] * 3, piece=list("KkQ") * 3)
    assert [block.count for block in request.spec.blocks] == [3, 3]


def test_encoder_is_fitted_to_the_training_table_only():
    columns = {"x": range(50), "gun": ["aa", "bb"] * 25}
    request = read_columns(
        write_csv(y=[0, 1], Gun=["BB", "cc"], other=[1, 2], x=[1000, ""]), **columns
    )
    assert request.spec == read_columns(**columns).spec
    assert request.eval_samples.bits.tolist() == [[1] * 10 + [0, 1], [0] * 12]
    assert len(request.table.report.notes) == 2
    with pytest.raises(InputError, match="evalSamples: lacks the column 'gun'"):
        read_columns(write_csv(x=[1], y=[0]), **columns)
    with pytest.raises(InputError, match="evalSamples, line 2, column 'x': 'far' is not"):
        read_columns(write_csv(x=["far"], gun=["aa"], y=[0]), options={"header": True}, **columns)


@pytest.mark.parametrize(
    ("labels", "names", "indices"),
    [
        (["1.0", "0.0", "1"], ("0", "1"), [1, 0, 1]),
        ([1, -1, 1], ("-1", "1"), [1, 0, 1]),
        ([3, 1, 2], ("1", "2", "3"), [2, 0, 1]),
        ([3, 0, 1], ("0", "1", "2", "3"), [3, 0, 1]),
        ([10, 9, 404], ("9", "10", "404"), [1, 0, 2]),
        ([0.5, 1.5, 0], ("0", "0.5", "1.5"), [1, 2, 0]),
        (["none", "left", "None"], ("left", "none"), [1, 0, 1]),
        (["TRUE", "false", "True"], ("0", "1"), [1, 0, 1]),
    ],
)
def test_labels_become_classes(labels, names, indices):
    study = prepare_study(read_columns(x=[0, 1, 1], y=labels))
    assert (study.space.names, study.samples.labels.tolist()) == (names, indices)


def test_continuous_or_multiple_labels_set_the_task():
    prices = {"x": [0, 1] * 20, "y": np.random.RandomState(0).permutation(40) * 100}
    assert prepare_study(read_columns(**prices)).task == "regression"
    assert prepare_study(read_columns(fields={"machine": {}}, **prices)).space.label_range == (
        0,
        4000,
    )
    study = prepare_study(read_columns(x=[0, 1, 1], a=[1, 1, 0], options={"label": "a,y"}))
    assert (study.task, study.space.names) == ("multilabel", ("a", "y"))


def test_exported_machine_keeps_its_class_indices():
    fields = {"machine": {"teams": ClassicTM(1, 3, 2, 8, 3).export_teams()}}
    assert prepare_study(read_columns(x=[0, 1], y=[2, 1], fields=fields)).samples.labels.max() == 2
    with pytest.raises(InputError, match="line 3, column 'y': 3 is not one of the machine's"):
        prepare_study(read_columns(x=[0, 1], y=[1, 3], fields=fields))
    with pytest.raises(InputError, match="classes: is needed"):
        read_columns(x=[0, 1], y=["b", "a"], fields=fields)
    request = read_columns(x=[0, 1], y=["b", "a"], fields=fields, options={"classes": "c,b,a"})
    assert request.samples.labels.tolist() == [1, 2]


def test_identifier_and_clock_columns_are_detected():
    rng, rows = np.random.RandomState(0), np.arange(600)
    report = read_columns(
        wave=rng.permutation(600),
        name=[f"w{row}" for row in rows],
        turn=rows % 200,
        round=rows // 200,
        elapsed=np.cumsum(rng.uniform(size=600)),
        day=np.datetime64("2024-01-01") + rows // 9,
        ticks_since_reverse=rows % 37,
        turn_rate=rng.normal(size=600),
        price=rng.randint(10**9, size=600),
    ).table.report
    index_kinds = [column.looks_like for column in report.columns]
    assert index_kinds == ["id", "id", "clock", "clock", "clock", "clock", None, None, None, None]
    assert report.columns[1].role == "ignored"
    assert report.columns[5].bit_names[0] == "day > 2024-01-06"
