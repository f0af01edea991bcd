import numpy as np
import pandas as pd
import pytest

from tmdiag.base.errors import InputError
from tmdiag.data.sources import read_feature_matrix
from tmdiag.io.columns import ColumnSchema

SCHEMAS = [
    ColumnSchema(name="speed", kind="number", position=1),
    ColumnSchema(name="wall", kind="category", words=["far", "Left"], position=2),
    ColumnSchema(name="gun", kind="category", words=["03", "7"], is_literal=True, position=3),
]
ROWS = [[9, 0.1, "left", 7], [9, None, "new", 3], [9, 2, None, 5]]
FRAME = pd.DataFrame(ROWS, columns=["other", "Speed", "wall", "gun"])
EXPECTED = [[0.1, 1, 1], [np.nan, np.nan, 0], [2, np.nan, np.nan]]


@pytest.mark.parametrize(
    "source",
    [
        FRAME,
        FRAME.iloc[:, ::-1].to_csv(index=False, sep=";", decimal=",").encode(),
        [dict(zip(FRAME.columns, row, strict=True)) for row in ROWS],
        ROWS,
        np.array(ROWS, object)[:, 1:],
    ],
    ids=["frame", "csv", "records", "by position", "in order"],
)
def test_every_source_type_gives_the_schema_columns(source):
    np.testing.assert_array_equal(read_feature_matrix(source, SCHEMAS), EXPECTED)


def test_single_row_fast_path_matches_the_parser():
    schemas = [ColumnSchema(name="a", kind="number"), ColumnSchema(name="b", kind="bit")]
    for source in ({"b": True, "a": 0.1}, {"A": "0.1", "b": 1}, np.float32([[0.1, 1]]), [(0.1, 1)]):
        assert read_feature_matrix(source, schemas).tolist() == [[0.1, 1]]


def test_single_record_maps_categories_to_indices():
    for row, expected in zip(ROWS, EXPECTED, strict=True):
        record = dict(zip(["other", "speed", "wall", "gun"], row, strict=True))
        np.testing.assert_array_equal(read_feature_matrix(record, SCHEMAS), [expected])
    assert read_feature_matrix({"speed": 1, "wall": "Left", "gun": "7"}, SCHEMAS).tolist() == [
        [1, 1, 1]
    ]


def test_dates_and_bit_string_digits_are_parsed():
    schemas = [
        ColumnSchema(name="when", kind="date"),
        *(ColumnSchema(name="walls", kind="bit string", digit=k) for k in (0, 1)),
    ]
    assert read_feature_matrix(b"walls,when\n01,1970-01-02\n", schemas).tolist() == [[86_400, 0, 1]]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (FRAME.drop(columns="wall"), "lacks the column 'wall'"),
        (np.zeros((1, 2)), "has 2 without names, and 3 are needed"),
        (b"speed,wall,gun\nfast,far,7\n", "line 2, column 'speed': 'fast' is not a number"),
    ],
)
def test_missing_column_or_invalid_cell_is_reported(source, message):
    with pytest.raises(InputError, match=message):
        read_feature_matrix(source, SCHEMAS, {"header": True})
