"""Every dialect of a table gives the same samples, or an error with its line and column."""

import io
import json
import pickle

import numpy as np
import pandas as pd
import pytest

from tmdiag.base.errors import InputError, LimitError
from tmdiag.base.limits import Limits
from tmdiag.data.sources import read_request
from tmdiag.evaluation.preparation import prepare_study

rng = np.random.RandomState(5)
NAMES = ["distance", "wall side", "moving", "speed", "hit"]
ROWS = [
    [
        round(rng.uniform(50, 2500), 2),
        str(rng.choice(["left", "right", "far away"])),
        rng.randint(2),
        None if row % 11 == 3 else round(rng.uniform(-8, 8), 1),
        str(rng.choice(["hit", "miss"])),
    ]
    for row in range(60)
]


def format_table(separator=",", format_cell=str, header=NAMES, rows=ROWS, missing="", end="\n"):
    lines = [[missing if value is None else format_cell(value) for value in row] for row in rows]
    return "".join(separator.join(line) + end for line in ([header] if header else []) + lines)


def read_text(text, evaluation=None, fields=None, **options):
    return read_request(text.encode(), evaluation and evaluation.encode(), fields, options)


def make_float_formatter(format_float):
    return lambda value: format_float(value) if isinstance(value, float) else str(value)


def insert_line(text, line_number, line):
    lines = text.splitlines()
    return "\n".join([*lines[: line_number - 1], line, *lines[line_number - 1 :]])


def summarize_request(request):
    samples = request.samples
    return request.spec, samples.bits.tolist(), samples.labels.tolist(), samples.classes


PLAIN_CSV = format_table()
QUOTED_NAMES = [f'"{name}"' for name in NAMES]
format_european = make_float_formatter(
    lambda value: f"{value:,}".translate(str.maketrans(",.", ".,"))
)
RECORDS = [{k: v for k, v in zip(NAMES, row, strict=True) if v is not None} for row in ROWS]
DIALECTS = {
    "tabs": format_table("\t"),
    "pipes": format_table(" | "),
    "spaces after commas": format_table(", "),
    "aligned": format_table(
        "   ", lambda v: f'"{v}"' if v == "far away" else str(v), QUOTED_NAMES, ROWS, "NA"
    ),
    "decimal commas": format_table(
        ";", make_float_formatter(lambda value: str(value).replace(".", ","))
    ),
    "thousands points": format_table(";", format_european),
    "quoted decimal commas": format_table(",", lambda value: f'"{format_european(value)}"'),
    "thousands commas": format_table(",", make_float_formatter(lambda value: f'"{value:,}"')),
    "thousands spaces": format_table(
        ";", make_float_formatter(lambda value: f"{value:,}".replace(",", "\u202f"))
    ),
    "exponents": format_table(format_cell=make_float_formatter(lambda value: f"{value:E}")),
    "typographic minus": format_table(
        format_cell=make_float_formatter(lambda value: str(value).replace("-", "\u2212"))
    ),
    "true and false": format_table(
        format_cell=lambda value: str(bool(value) if type(value) is int else value)
    ),
    "bom and crlf": "\ufeff" + format_table(end="\r\n"),
    "cr": format_table(end="\r"),
    "empty rows": "\n" + insert_line(PLAIN_CSV, 9, "  \n,,,,\n") + "\n,,,,\n\n",
    "title": "Battle log, May\n\n" + PLAIN_CSV,
    "padded titles": "Battle log,,,,\nExported:,2024-05-01,,,\n,,,,\n" + PLAIN_CSV,
    "comments": "# gun 2; power 3\n" + insert_line(PLAIN_CSV, 30, "# round 2"),
    "commented header": "# " + PLAIN_CSV,
    "separator line": "sep=;\n" + format_table(";"),
    "code fence": f"```csv\n{PLAIN_CSV}```\n",
    "header again": insert_line(PLAIN_CSV, 30, ",".join(NAMES)),
    "trailing separators": format_table(end=",\n"),
    "trailing separators below the header": format_table(end=",\n").replace("hit,\n", "hit\n", 1),
    "index of pandas": pd.DataFrame(ROWS, columns=NAMES).to_csv(),
    "row names of R": format_table(rows=[[f'"r{k}"', *row] for k, row in enumerate(ROWS)]),
    "stray case and spaces": PLAIN_CSV.replace("left", " LEFT ", 2).replace("miss\n", "Miss.\n", 1),
    "json lines": "\r\n".join(map(json.dumps, RECORDS)) + "\n\n",
    "json lines with a comment": "# gun 2\r" + "\r".join(map(json.dumps, RECORDS)),
    "json array": json.dumps(RECORDS, indent=1),
    **{
        f"missing as {word}": format_table(missing=word)
        for word in ("?", "NA", "n/a", "NaN", "None", "-")
    },
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gives_the_same_samples(dialect):
    assert summarize_request(read_text(DIALECTS[dialect])) == summarize_request(
        read_text(PLAIN_CSV)
    )


def test_a_frame_and_a_path_give_the_same_samples(tmp_path):
    frame, path = pd.DataFrame(ROWS, columns=NAMES), tmp_path / "log.csv"
    path.write_text(PLAIN_CSV)
    with_separate_labels = read_request(frame.drop(columns="hit"), labels=frame["hit"])
    for request in (read_request(frame), read_request(path), with_separate_labels):
        assert summarize_request(request) == summarize_request(read_text(PLAIN_CSV))


def test_frame_durations_become_seconds_and_arrays_become_columns():
    walls = [np.array([0, 1]), None, np.array([1, 1])]
    flight = pd.to_timedelta([1500, None, 90_000], "ms")
    request = read_request(pd.DataFrame({"walls": walls, "flight": flight, "hit": [0, 1, 1]}))
    assert request.spec.names[::2] == ["walls[0]", "walls[1]", "flight > 1.5"]
    assert request.samples.bits[:, ::2].tolist() == [[0, 1, 0], [0, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize("options", [{"label": "moving"}, {"order": np.arange(60)}])
def test_frame_with_separate_labels_rejects_conflicting_options(options):
    frame = pd.DataFrame(ROWS, columns=NAMES)
    with pytest.raises(InputError, match="column") as raised:
        read_request(frame.drop(columns="hit"), options=options, labels=frame["hit"])
    assert raised.value.field in options


def test_categorical_dtype_makes_numbers_categories():
    frame = pd.DataFrame({"gun": pd.Categorical([3, 1, 2, None]), "hit": [0, 1, 1, 0]})
    names = read_request(frame).spec.names
    assert names == ["gun = 1", "gun = 2", "gun = 3", "gun is missing"]


@pytest.mark.parametrize(
    ("text", "has_header", "n_rows"),
    [
        (format_table(header=None), False, 60),
        ("0 1 1 \n1 0 0 \n1 1 0 \n", False, 3),
        ("Noisy XOR, second try\n0 1 1\n1 0 0\n1 1 0\n", False, 3),
        ("Noisy XOR;;;\nSaved;1.2.2024;;\n;;;\n" + "0;1;1;0\n1;0;1;1\n" * 5, False, 10),
        ("0,1,2,3\n" + "0,1,1,0\n1,0,1,1\n" * 5, True, 10),
        ("0,1,label\n" + "0,1,cat\n1,0,dog\n" * 5, True, 10),
        ("x,o,won\no,x,lost\n" * 5, False, 10),
        ("left,right,result\n" + "x,o,won\no,x,lost\n" * 5, True, 10),
        ("[1, 0.5, 0]\n[0, 2.5, 1]\n", False, 2),
    ],
)
def test_header_is_detected(text, has_header, n_rows):
    report = read_text(text).table.report
    assert (report.has_header, report.n_rows) == (has_header, n_rows)


@pytest.mark.parametrize(
    ("text", "line", "column", "message"),
    [
        (insert_line(PLAIN_CSV, 7, "1,left,0,hit"), 7, None, "has 4 cells where the table has 5"),
        (insert_line(PLAIN_CSV, 7, "1,5,left,0,2,hit"), 7, None, "has 6 cells"),
        (insert_line(PLAIN_CSV, 2, "1,left,0,hit"), 2, None, "has 4 cells"),
        ("1,0\n" + "1,0,1\n0,1,1\n" * 5, 1, None, "has 2 cells"),
        ("a,b\n" + "1,0,1\n0,1,1\n" * 5, 1, None, "has 2 cells"),
        (insert_line(PLAIN_CSV, 7, '1,"left,0,2,hit'), 7, None, "never closed"),
        (
            "Log\n\n" + insert_line(PLAIN_CSV, 7, "about 9,left,0,2,hit"),
            9,
            "distance",
            "'about 9' is not",
        ),
        (insert_line(PLAIN_CSV, 7, "9,left,0,#DIV/0!,hit"), 7, "speed", "not a number"),
        (insert_line(PLAIN_CSV, 7, "9,left,0,(2.5),hit"), 7, "speed", "not a number"),
        (insert_line(PLAIN_CSV, 7, "9,left,0,1_5,hit"), 7, "speed", "not a number"),
        (insert_line(PLAIN_CSV, 7, "9,left,x,1,hit"), 7, "moving", "not a number"),
        (insert_line(PLAIN_CSV, 7, "9,left,0,1,"), 7, "hit", "every row needs its label"),
        (insert_line(PLAIN_CSV, 2, "px,side,flag,px/s,class"), 2, None, "names or units"),
        (insert_line(PLAIN_CSV, 2, "px,,,,"), 2, "distance", "names or units"),
        (
            insert_line(DIALECTS["decimal commas"], 7, "9.5;left;0;1;hit"),
            7,
            "distance",
            "decimal comma",
        ),
        (
            format_table(format_cell=make_float_formatter("{} m".format)),
            2,
            "distance",
            "not a number",
        ),
        ('a,y\n"1,234",0\n999,1\n', 2, "a", "thousands or a fraction"),
        ("a;y\n999;0\n1.234;1\n", 3, "a", "thousands or a fraction"),
        ("day,y\n01/02/2024,0\n01/03/2024,1\n", 2, "day", "day or the month first"),
        ("day,y\n2024-01-01,0\n2024-01-02,1\nsoon,1\n", 4, "day", "not a date"),
        ("gun,n,y\na,1,0\nb,2,1\na,2,1\nTotal,5,2\n", 5, "gun", "totals"),
        ("a,b,y\n" + "a,b,won\nb,a,lost\n" * 9, 1, "x2", "set `header`"),
        ('{"a": 1, "y": 0}\n\n{"a": 2, "y": 1}\n{"a": 3,\n', 4, None, "not JSON"),
        ('{"a": 1, "y": 0}\n[2, 1]\n', 2, None, "like the first"),
        ("x,y\n" + "0110,0\n0011,1\n" * 9 + "011,1\n", 20, "x", "string of 4 bits"),
        ("", None, None, "empty"),
        (PLAIN_CSV.replace("\n", ""), None, None, "--data-binary"),
        ("a,b,y\n", None, None, "no rows"),
        ("a\n1\n2\n", None, None, "one column"),
        ("a,a,y\n1,2,0\n", None, None, "2 columns are named 'a'"),
        ("x,name\n" + "".join(f"1,bot{k}\n" for k in range(40)), None, "name", "`label`"),
    ],
)
def test_malformed_table_is_rejected_with_line_and_column(text, line, column, message):
    with pytest.raises(InputError) as raised:
        read_text(text)
    assert message in raised.value.problem
    assert (raised.value.line, raised.value.column) == (line, column)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a,y\né,1\n".encode("cp1252"), "line 2: is not UTF-8"),
        (PLAIN_CSV.encode("utf-16"), "set `encoding`"),
        (PLAIN_CSV.encode("utf-16-le"), "set `encoding`"),
        (pickle.dumps(ROWS), "pickle"),
        (b"PAR1\x15...", "Parquet"),
    ],
)
def test_unsupported_format_or_encoding_is_identified(data, message):
    with pytest.raises(InputError, match=message):
        read_request(data)


def test_options_override_detection():
    in_utf16 = read_request(PLAIN_CSV.encode("utf-16"), options={"encoding": "utf-16"})
    assert summarize_request(in_utf16) == summarize_request(read_text(PLAIN_CSV))
    assert read_text("a;y\n999;0\n1.234;1\n", decimal="comma").spec.names == ["a > 999"]
    assert read_text("a;y\n999;0\n1.234;1\n", decimal="point").spec.names == ["a > 1.234"]
    assert read_text("a,b,y\n" + "a,b,won\nb,a,lost\n" * 9, header=True).table.report.n_rows == 18
    assert (
        read_text("1,2,3\n" + PLAIN_CSV, skipLines=1, separator="comma").table.report.n_rows == 60
    )


def test_columns_resolve_by_index_or_normalized_name():
    report = read_text(PLAIN_CSV, label=2, ignore="Wall_Side, -1").table.report
    roles = [column.role for column in report.columns]
    assert roles == ["input", "ignored", "label", "input", "ignored"]
    with pytest.raises(
        InputError, match=r"ignore: no column is named 'sped'; did you mean 'speed'"
    ):
        read_text(PLAIN_CSV, ignore="sped")
    with pytest.raises(InputError, match="label: 'hit' is also `ignored`"):
        read_text(PLAIN_CSV, label="hit", ignore="hit")


def test_notes_list_skipped_lines_and_merged_spellings():
    report = read_text(
        "Log\n" + insert_line(PLAIN_CSV, 9, "1,LEFT,0,2,hit\n" + ",".join(NAMES))
    ).table.report
    assert report.notes == [
        "Skipped a title above the table, up to line 1.",
        "Skipped 1 comments or repeated headers, from line 11.",
        "In 'wall side', 'LEFT' was read as 'left'.",
    ]


@pytest.mark.parametrize(
    ("times", "intervals"),
    [
        (["2024-03-01T00:00:00Z", "2024-03-01 02:00:30+02:00", "2024-03-02"], [30, 86_370]),
        (["29.02.2024 23:59", "1.3.2024 00:00", "2.3.2024 00:00"], [60, 86_400]),
        (["2/28/2024", "2/29/2024", "3/1/2024"], [86_400, 86_400]),
        (["28 Feb 2024", "29-Feb-2024", "1 Mar 2024"], [86_400, 86_400]),
        (["1/31/2024 10:00:00.5", "1/31/2024 10:00:01.0", "1/31/2024 10:00:03.0"], [0.5, 2]),
        (["9:59:59", "10:00:00", "10:00:07"], [1, 7]),
    ],
)
def test_date_formats_parse_as_timestamps(times, intervals):
    text = "when,x,y\n" + "".join(f"{time},1,0\n" for time in times)
    assert np.diff(read_text(text, order="when").samples.order).tolist() == intervals


def test_study_validation_errors_have_line_and_column():
    rows = [[round_, turn, turn % 2, turn % 3] for round_ in ("b", "a") for turn in range(20)]
    text = "Log\n" + format_table(header=["battle", "turn", "x", "y"], rows=rows)
    with pytest.raises(InputError, match=r"samples, line 23, column 'turn': restarts.*`rounds`"):
        prepare_study(read_text(text, order="turn"))
    study = prepare_study(read_text(text, order="turn", rounds="battle"))
    assert (study.samples.source_rows.tolist(), study.n_bits) == (list(range(40)), 1)


@pytest.mark.parametrize(("quantity", "limit"), [("rows", 59), ("bits", 20), ("cells", 1000)])
def test_limits_apply_to_tables(quantity, limit):
    with pytest.raises(LimitError, match=quantity):
        read_request(PLAIN_CSV.encode(), limits=Limits({quantity: limit}))


def test_pandas_integer_header_is_not_a_data_row():
    frame = pd.DataFrame({0: rng.rand(30) * 900, 1: rng.randn(30), 2: rng.randint(2, size=30)})
    assert len(read_text(frame.to_csv(index=False)).samples.labels) == 30


def test_a_printed_array_is_not_split_at_its_spaces():
    bits = rng.randint(2, size=(60, 12))
    text = pd.DataFrame({"bits": list(bits), "label": bits[:, 0]}).to_csv(index=False)
    with pytest.raises(InputError, match="line 2, column 'bits'"):
        read_text(text)


def test_values_that_repeat_only_late_in_a_long_table_count_as_equal():
    distances = np.r_[np.arange(40_000), np.arange(40_000) % 7] / 8
    frame = pd.DataFrame({"distance": distances, "far": distances > 1, "hit": distances % 1 > 0})
    request = read_text(frame.to_csv(index=False))
    assert request.table.report.columns[0].distinct == 40_000
    assert summarize_request(request) == summarize_request(read_request(frame, None, None, {}))


LONG_CSV = format_table(rows=ROWS * 6)  # longer than the head, so that its end is parsed in chunks


@pytest.mark.parametrize(
    "line", ["", " ", ",,,,", "# round 2", ",".join(NAMES), "```"], ids=lambda line: f"[{line}]"
)
def test_non_data_lines_are_skipped_in_later_chunks(line):
    assert summarize_request(read_text(insert_line(LONG_CSV, 350, line))) == summarize_request(
        read_text(LONG_CSV)
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1,left,0,hit", "has 4 cells"),
        ('1,"left,right",0,hit', "has 4 cells"),
        ("1,left,0,2,hit,3", "has 6 cells"),
        ("1,left,0,hit\n1,left,0,2,hit,", "has 4 cells"),
        ('1,"left,0,2,hit', "never closed"),
        ("1.50x,left,0,2,hit", "'1.50x' is not a number"),
    ],
)
def test_errors_in_later_chunks_have_their_line(line, message):
    with pytest.raises(InputError, match=f"line 351.*{message}"):
        read_text(insert_line(insert_line(LONG_CSV, 350, line), 9, ""))


def test_numeric_column_is_reread_as_categories():
    text = "zip,doors,y\n" + "007,2,0\n7,4,1\n" * 200 + "7,more,1\n" * 50
    names = read_text(text, categories="zip").spec.names
    assert names == ["zip = 007", "zip = 7", "doors = 2", "doors = 4", "doors = more"]


@pytest.mark.parametrize("late_value", ["2.5", "70000", "", "NA", "3 ", "$3"])
@pytest.mark.parametrize("header", ["a,b,y", "0,1,2"])
def test_integer_column_widens_for_a_later_value(header, late_value):
    text = f"{header}\n" + "1.5,2,0\n2.5,4,1\n" * 200 + f"1.5,{late_value},1\n"
    text_frame = pd.read_csv(io.StringIO(text), dtype=str)
    for suffix in ("", ",,\n", f"{header}\n"):
        assert summarize_request(read_text(text + suffix)) == summarize_request(
            read_request(text_frame)
        )


def test_padded_title_above_a_narrower_header_gives_the_columns_or_the_line():
    request = read_text("Log,,,\nx,y,z\n" + "1,2,0,\n5,6,1,\n" * 9)
    assert [column.name for column in request.table.report.columns] == ["x", "y", "z"]
    with pytest.raises(InputError, match="line 2: has 3 cells where the table has 5"):
        read_text("Log,,,,\nx,y,z\n" + "1,2,3,4,0\n5,6,7,8,1\n" * 9)
