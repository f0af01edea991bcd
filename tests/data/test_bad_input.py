"""Invalid requests are rejected before any training, with the field, the row and the column."""

import base64
import json
import math

import numpy as np
import pytest

from tmdiag.base.errors import InputError
from tmdiag.data.request import Request
from tmdiag.evaluation.preparation import prepare_study

BITS, LABELS = [[0, 1, 1], [1, 0, 1], [0, 0, 1]], [1, 0, 1]
LITS = [[*row, *(1 - bit for bit in row)] for row in BITS]
PACKED = base64.encodebytes(np.packbits(BITS, 1).tobytes()).decode()
TEAMS = [[0] * 12, [1] * 12]


def build_study(body, retrains=True):
    return prepare_study(Request.from_json(json.dumps(body).encode()), retrains=retrains)


def make_body(**overrides):
    table = {"bits": BITS, "labels": LABELS} | overrides
    return {"samples": {name: value for name, value in table.items() if value is not None}}


def with_bit(value):
    return make_body(bits=[BITS[0], [1, 0, value], BITS[2]])


def with_teams(teams=TEAMS, **overrides):
    return make_body(**overrides) | {"machine": {"nClauses": 2, "nStates": 8, "teams": teams}}


def make_sample_list_body(**overrides):
    rows = [{"lits": LITS[k], "label": LABELS[k], "order": k} for k in range(3)]
    return {"samples": [*rows[:2], rows[2] | overrides]}


@pytest.mark.parametrize(
    ("body", "location"),
    [
        *[
            (with_bit(value), ("samples.bits", 1, 2))
            for value in (2, -1, 256, 0.5, math.nan, math.inf, None, "x", "1", {}, [1], 10**30)
        ],
        (
            make_body(labels=[0.5, 1e200, 2])
            | {"machine": {"kind": "weighted", "task": "regression"}},
            ("samples.labels", 1, None),
        ),
        (make_body(bits=["011", "1x1", "001"]), ("samples.bits", 1, 1)),
        (make_body(bits=["011", "10", "001"]), ("samples.bits", 1, None)),
        (make_body(bits=[[0, 1], *BITS[1:]]), ("samples.bits", 0, None)),
        (make_body(bits=[BITS[0], None, BITS[2]]), ("samples.bits", 1, None)),
        (make_body(bits=[[], [], []]), ("samples.bits", 0, None)),
        (make_body(bits=[0, 1, 1]), ("samples.bits", None, None)),
        (make_body(bits="011"), ("samples.bits", None, None)),
        (make_body(bits={"0": [1]}), ("samples.bits", None, None)),
        (make_body(bits=None), ("samples.bits", None, None)),
        (make_body(lits=LITS), ("samples.bits", None, None)),
        (make_body(bits=None, lits=[*LITS[:2], [0, 0, 1, 1, 0, 0]]), ("samples.lits", 2, 4)),
        (make_body(bits=None, lits=BITS), ("samples.lits", 0, None)),
        (make_body(bits=None, lits=LITS, nBits=4), ("samples.lits", None, None)),
        (make_body(bits=None, packedBits="***", nBits=3), ("samples.packedBits", None, None)),
        (make_body(bits=None, packedBits=[1], nBits=3), ("samples.packedBits", None, None)),
        (make_body(bits=None, packedBits="AAAA"), ("samples.nBits", None, None)),
        *[
            (make_body(labels=[1, value, 0]), ("samples.labels", 1, None))
            for value in (math.nan, None, "a", {}, [0, 1], 10**31)
        ],
        (make_body(labels=[0, 1]), ("samples.labels", None, None)),
        (make_body(labels=1), ("samples.labels", None, None)),
        (make_body(labels=[[], [], []]), ("samples.labels", None, None)),
        (make_body(labels=["a", "b", "c"], classes=["a", "b"]), ("samples.labels", 2, None)),
        (make_body(classes=["a", "a"]), ("samples.classes", None, None)),
        (make_body(order=[0, math.nan, 2]), ("samples.order", 1, None)),
        (make_body(order=[0, "soon", 2]), ("samples.order", 1, None)),
        (make_body(order=[0, 1]), ("samples.order", None, None)),
        (make_body(order=[0, 1, 0]), ("samples.order", 2, None)),
        (make_body(order=[0, 1, 2], resolvedAt=[5, 0, 5]), ("samples.resolvedAt", 1, None)),
        (make_body(rounds=[0, "b", 1]), ("samples.rounds", 1, None)),
        (make_body(lables=LABELS), ("samples.lables", None, None)),
        (make_sample_list_body(lits=[0, 0, 1, 1, 0, 0]), ("samples.lits", 2, 4)),
        (make_sample_list_body(lits=[0, 1]), ("samples.lits", 2, None)),
        (make_sample_list_body(order=None), ("samples.order", 2, None)),
        (make_sample_list_body(order=math.nan), ("samples.order", 2, None)),
        (make_sample_list_body(weight=1), ("samples.weight", 2, None)),
        (with_teams([TEAMS[0], [1] * 11]), ("machine.teams", 1, None)),
        (with_teams([[0] * 10] * 2), ("machine.teams", 0, None)),
        (with_teams([TEAMS[0], [0] * 11 + [9]]), ("machine.teams", 1, 11)),
        (with_teams([TEAMS[0], [0] * 11 + [math.nan]]), ("machine.teams", 1, 11)),
        (with_teams(labels=[0, 1, 2]), ("samples.labels", 2, None)),
        (with_teams(labels=["a", "b", "a"]), ("samples.classes", None, None)),
        (make_body() | {"machine": {"nClasses": 1}}, ("samples.labels", 0, None)),
        (make_body() | {"machine": {"nBits": 4}}, ("machine.nBits", None, None)),
        (make_body() | {"machine": {"s": math.nan}}, ("machine.s", None, None)),
        (make_body() | {"spec": {"blocks": [{"name": "a", "count": 4}]}}, ("spec", None, None)),
        (make_body() | {"spec": "draft"}, ("spec", None, None)),
        (
            make_body() | {"evalSamples": [{"bits": "01", "label": 0}]},
            ("evalSamples.bits", None, None),
        ),
        (
            make_body() | {"evalSamples": [{"bits": "010", "label": "a"}]},
            ("evalSamples.labels", None, None),
        ),
        (make_body() | {"options": {"explainRows": [0, 3]}}, ("options.explainRows", 1, None)),
        ({"samples": []}, ("samples", None, None)),
        ({}, ("samples", None, None)),
        ([], ("", None, None)),
    ],
)
def test_invalid_input_error_has_field_row_and_column(body, location):
    with pytest.raises(InputError) as raised:
        build_study(body)
    assert (raised.value.field, raised.value.row, raised.value.column) == location


@pytest.mark.parametrize("body", [b"", b'{"samples": ', b"\xff", b"[" * 100_000], ids=len)
def test_malformed_json_is_rejected(body):
    with pytest.raises(InputError, match="not JSON"):
        Request.from_json(body)


@pytest.mark.parametrize(
    "body",
    [
        make_body(bits=["011", [1, 0, 1], "001"]),
        make_body(bits=np.array(BITS, bool).tolist(), labels=[True, False, True]),
        make_body(bits=np.array(BITS, float).tolist(), labels=[1.0, 0.0, 1.0]),
        make_body(bits=None, lits=LITS),
        make_body(
            bits=None,
            packed_bits=PACKED,
            n_bits=3,
        ),
        make_body(labels=["miss", "hit", "miss"]),
        make_body(labels=["a", "b", "a"], classes=["b", "a"]),
        make_body(order=[0, 1, 2], resolved_at=[4, 5, 6], rounds=["z", "z", "a"]),
        make_sample_list_body()
        | {"machine": {"nBits": 3, "nClasses": 2, "nClauses": 2, "sValue": 3, "teams": TEAMS}},
        make_sample_list_body()
        | {"machine": {"n_clauses": 2, "s_value": 3}, "options": {"target_accuracy": 0.9}},
    ],
)
def test_equivalent_representations_give_the_same_dataset(body):
    dataset = build_study(body).samples
    assert (dataset.bits.tolist(), dataset.labels.tolist()) == (BITS, LABELS)


def test_degenerate_but_valid_input_is_accepted():
    assert build_study(make_body(labels=[0, 0, 0])).n_classes == 1
    assert build_study(make_body() | {"evalSamples": [{"bits": "110", "label": 2}]}).n_classes == 3
    assert len(build_study({"machine": with_teams()["machine"]}, retrains=False).samples) == 0


def test_empty_evaluation_samples_are_none():
    assert Request.from_fields({"evalSamples": {}}).eval_samples is None
