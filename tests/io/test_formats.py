"""Every format of a table gives the same samples, and is checked against limits before loading."""

import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file

from service.settings import Settings
from tmdiag.base.errors import InputError, LimitError
from tmdiag.base.limits import Limits
from tmdiag.data.request import Request, Sample
from tmdiag.data.sources import read_column_names, read_request
from tmdiag.io.detection import REQUEST_KEYS, SAMPLE_KEYS
from tmdiag.io.options import TableOptions

rng = np.random.RandomState(3)
N_ROWS = 400  # more than header detection reads
FRAME = pl.DataFrame(
    {
        "distance": rng.uniform(50, 2500, N_ROWS).round(2),
        "wall side": rng.choice(["left", "right", "far, away"], N_ROWS),
        "moving": rng.randint(2, size=N_ROWS),
        "speed": pl.Series(rng.choice([0.1, 0.7, 8, np.nan], N_ROWS)).fill_nan(None),
        "when": np.datetime64("2024-01-01", "us") + rng.randint(999, size=N_ROWS).astype("m8[h]"),
        "hit": rng.choice(["hit", "miss"], N_ROWS),
    }
)
CSV = FRAME.write_csv().encode()
X, Y = rng.choice([0, 0, 0, 1.5, 2], (N_ROWS, 4)), rng.randint(3, size=N_ROWS)


def write_bytes(write, *arguments, **keywords):
    write(file := io.BytesIO(), *arguments, **keywords)
    return file.getvalue()


def write_workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return write_bytes(book.save)


def write_zip(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def write_libsvm(inputs, labels, **keywords):
    return write_bytes(lambda file: dump_svmlight_file(inputs, labels, file, **keywords))


def write_arff(sparse=False):
    header = """% A log\n@RELATION log\n\n@attribute distance REAL
        @attribute 'wall side'{left, right,'far, away'}\n@attribute moving {0,1}
        @attribute speed numeric % in px\n@attribute when date "yyyy-MM-dd HH:mm:ss"
        @attribute hit {hit,miss}\n@data\n"""
    rows = [
        [a, f"'{b}'", c, "?" if d is None else d, f'"{e}"', f] for a, b, c, d, e, f in FRAME.rows()
    ]
    if sparse:
        rows = [
            [f"{k} {v}" for k, v in enumerate(r) if v not in (0, "hit", "'left'")] for r in rows
        ]
    template = "{{{}}}" if sparse else "{} % a shot"
    return (header + "\n".join(template.format(", ".join(map(str, row))) for row in rows)).encode()


def read_and_summarize(source, **keywords):
    request = read_request(source, **keywords)
    samples = request.samples
    report = request.table.report
    return report.columns, samples.bits.tolist(), samples.labels.tolist(), samples.classes


SPARSE_TYPES = scipy.sparse.csr_matrix, scipy.sparse.csc_array, scipy.sparse.coo_array
ROWS = [FRAME.columns, *FRAME.rows()]
NARROW = FRAME.cast({"speed": pl.Float32, "distance": pl.Float32, "moving": pl.Boolean})
SOURCES = {
    "polars": FRAME,
    "pandas": pd.DataFrame(FRAME.to_dict(as_series=False)),
    "records": FRAME.to_dicts(),
    "parquet": write_bytes(FRAME.write_parquet, row_group_size=150),
    "parquet of narrow types": write_bytes(NARROW.write_parquet),
    "parquet with an index": write_bytes(FRAME.with_columns(__index_level_0__=1).write_parquet),
    "parquet with a named index": write_bytes(
        FRAME.select(pl.exclude("distance"), "distance").write_parquet,
        metadata={"pandas": json.dumps({"index_columns": ["distance"], "columns": []})},
    ),
    **{
        f"feather, {codec}": write_bytes(FRAME.write_ipc, compression=codec)
        for codec in ("lz4", "zstd")
    },
    "feather": write_bytes(FRAME.write_ipc),
    "xlsx": write_workbook(log=ROWS),
    "xlsx with a title": write_workbook(log=[[None, "Log"], [], *([None, *row] for row in ROWS)]),
    "arff": write_arff(),
    "sparse arff": write_arff(sparse=True),
    "gzip": gzip.compress(CSV),
    "bzip2": bz2.compress(CSV),
    "xz": lzma.compress(write_arff()),
    "zip": write_zip(log=CSV),
}


@pytest.mark.parametrize("format_name", SOURCES)
def test_every_format_gives_the_same_samples(format_name):
    assert read_and_summarize(SOURCES[format_name]) == read_and_summarize(CSV)


@pytest.mark.parametrize(
    "source",
    [
        write_libsvm(X, Y, comment="from 0"),
        write_libsvm(X, Y, zero_based=False),
        *(write_bytes(scipy.sparse.save_npz, convert(np.c_[X, Y])) for convert in SPARSE_TYPES),
        scipy.sparse.csr_array(np.c_[X, Y]),
        np.c_[X, Y].astype(np.float32),
    ],
    ids=range(7),
)
def test_formats_without_names_give_the_same_bits(source):
    assert (
        read_and_summarize(source)[1:]
        == read_and_summarize(write_bytes(np.savetxt, np.c_[X, Y], "%g", ","))[1:]
    )


def test_omitted_libsvm_columns_are_zero():
    request = read_request(b"1 1:1 3:1\n-1 2:1\n-1\n", b"-1 2:1\n1 1:1 7:1\n")
    assert request.spec.names == ["x1", "x2", "x3"]
    assert request.eval_samples.bits.tolist() == [[0, 1, 0], [1, 0, 0]]
    assert request.samples.labels.tolist() == [1, -1, -1]


def test_libsvm_supports_multilabel_rows():
    samples = read_request(b"0,2 1:1\n1 2:1\n 1:1 2:1\n").samples
    assert samples.labels.tolist() == [[1, 0, 1], [0, 1, 0], [0, 0, 0]]


def test_arff_nominal_numbers_are_categories():
    text = b"@relation r\n@attribute a {1,2,3}\n@attribute y {0,1,2}\n@data\n1,0\n3,2\n?,1\n"
    request = read_request(text)
    assert request.spec.names == ["a = 1", "a = 3", "a is missing"]
    assert request.samples.labels.tolist() == [0, 2, 1]


@pytest.mark.parametrize("sheet", ["SHOTS", 2])
def test_sheet_is_selected_by_name_or_index(sheet):
    data = write_workbook(notes=[["Read me"]], shots=ROWS[:20])
    assert read_column_names(data, TableOptions(sheet=sheet)) == FRAME.columns


ARFF = "@relation r\n@attribute a real\n@attribute y {p,q}\n@data\n1,p\n"
BAD_INDEX = {"format": "csr", "shape": [2, 2], "data": [1], "indices": [9], "indptr": [0, 1, 1]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (write_workbook(a=ROWS[:3], b=ROWS[:3]), "the sheets 'a', 'b'; name one with `sheet`"),
        (
            write_workbook(a=[["x", "y"], [1, 0], [], [2, 1], ["#N/V", 1]]),
            "line 5, column 'x': '#N/V'",
        ),
        (write_workbook(), "is empty"),
        (write_zip(**{"xl/workbook.xml": "", "other": ""}), "damaged workbook"),
        (write_zip(a=CSV, b=CSV), "zip of several files"),
        (gzip.compress(CSV)[:-20], "damaged gzip"),
        (SOURCES["parquet"][:-20], "Parquet file that is damaged"),
        (SOURCES["feather"][:-20], "Feather file that is damaged"),
        (f"{ARFF}2\n".encode(), "line 6: has 1 cells where the table has 2"),
        (f"{ARFF}far,q\n".encode(), "line 6, column 'a': 'far' is not a number"),
        (f"{ARFF}{{2 q}}\n".encode(), "line 6: is not {INDEX VALUE"),
        (ARFF.replace("real", "relational").encode(), "line 2: the type 'relational'"),
        (b"1 1:1\n0 2:1\n1 2:1 1:1\n", "line 3: '1 2:1 1:1' is not a label, then"),
        (write_bytes(np.savez, **BAD_INDEX), "damaged sparse matrix"),
        (b"\x89PNG\r\n\x1a\n", "is an image, and isn't a table"),
        (b"%PDF-1.7\n", "is a PDF, and isn't a table"),
        (b"<!DOCTYPE html>\n<p>Sign in, please</p>", "is a web page"),
        (json.dumps([{"k" * 18_000: [0] * 9000}]).encode(), "has over 1,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_states_the_cause(data, message):
    with pytest.raises(InputError, match=message):
        read_request(data)


@pytest.mark.parametrize("encoding", ["\0", "rot13", "nonsense"])
def test_unknown_encoding_is_rejected(encoding):
    with pytest.raises(InputError, match="not a text encoding"):
        read_request(CSV, options={"encoding": encoding})


def write_wide_workbook():
    book = openpyxl.Workbook()
    for row in range(1, 400):
        book.active.cell(row, 16_000, 1)
    return write_bytes(book.save)


def make_long_list_frame():
    return pl.select(v=pl.repeat(0, 2_000_000, dtype=pl.UInt8).implode(), y=1)


def make_repeated_text_frame():
    return pl.DataFrame({"text": ["word" * 10_000]}).select(pl.col("text").gather([0] * 5000))


HIGH_EXPANSION_FILES = {
    "gzip": lambda: gzip.compress(b"0,1\n" * 6_000_000, 1),
    "wide npz": lambda: write_bytes(
        np.savez_compressed, X=np.full((4, 400_000), 2, "u1"), y=range(4)
    ),
    "long key": lambda: json.dumps([{"k" * 900: [0] * 20_000}]).encode(),
    "new keys": lambda: "\n".join(f'{{"k{row}": 1, "y": 0}}' for row in range(20_000)).encode(),
    "wide csv": lambda: b"1," * 50_000 + b"1\n",
    "libsvm": lambda: b"1 1:1\n0 2000000000:1\n",
    "sparse npz": lambda: write_bytes(
        scipy.sparse.save_npz, scipy.sparse.coo_array((10**5, 10**3))
    ),
    "xlsx": write_wide_workbook,
    "parquet rows": lambda: write_bytes(pl.select(a=pl.repeat(0, 2_000_000)).write_parquet),
    "parquet lists": lambda: write_bytes(make_long_list_frame().write_parquet),
    "parquet text": lambda: write_bytes(
        make_repeated_text_frame().cast(pl.Categorical).write_parquet
    ),
    "feather lists": lambda: write_bytes(make_long_list_frame().write_ipc, compression="zstd"),
}


@pytest.mark.parametrize("format_name", HIGH_EXPANSION_FILES)
def test_limits_are_checked_before_allocation(format_name):
    data = HIGH_EXPANSION_FILES[format_name]()
    tracemalloc.start()
    try:
        with pytest.raises(LimitError) as raised:
            read_request(data, limits=Limits({"bytes": 2e7, "memory": 4e7}))
        assert tracemalloc.get_traced_memory()[1] < 8e6
    finally:
        tracemalloc.stop()
    assert len(str(raised.value)) < 200


@pytest.mark.parametrize("format_name", ["wide npz", "long key", "new keys"])
def test_excessive_column_names_are_rejected_under_default_limits(format_name):
    with pytest.raises(LimitError):
        read_request(HIGH_EXPANSION_FILES[format_name](), limits=Settings().limits)


@pytest.mark.parametrize(("model", "keys"), [(Request, REQUEST_KEYS), (Sample, SAMPLE_KEYS)])
def test_detection_keys_match_the_model_fields(model, keys):
    assert keys == {*model.model_fields, *(field.alias for field in model.model_fields.values())}


def test_import_does_not_load_polars():
    code = "import sys, tmdiag, service.requests.bodies; sys.exit('polars' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def write_random_table(format_name, rng):
    """Serialize 20,000 cells, with a log-uniform number of columns."""
    n_columns = int(2 * 200 ** rng.rand())
    values = rng.rand(20_000 // n_columns, n_columns).round(rng.choice([0, 1, 9]))
    frame = pl.DataFrame(values).with_columns(label=pl.Series(rng.choice(["a", "b"], len(values))))
    labels = rng.randint(2, size=len(values))
    header = "".join(f"@attribute {name} real\n" for name in frame.columns[:-1])
    return {
        "csv": lambda: frame.write_csv().encode(),
        "json": lambda: frame.write_ndjson().encode(),
        "parquet": lambda: write_bytes(frame.write_parquet),
        "feather": lambda: write_bytes(frame.write_ipc, compression="zstd"),
        "xlsx": lambda: write_workbook(log=[frame.columns, *frame[: len(frame) // 4].rows()]),
        "arff": lambda: (
            f"{header}@attribute y {{a,b}}\n@data\n".encode()
            + frame.write_csv(include_header=False).encode()
        ),
        "libsvm": lambda: write_libsvm(values, labels),
        "npz": lambda: write_bytes(np.savez_compressed, X=values + 2, y=labels),
    }[format_name]()


@pytest.mark.slow
@pytest.mark.parametrize(
    "format_name", ["csv", "json", "parquet", "feather", "xlsx", "arff", "libsvm", "npz"]
)
def test_memory_estimate_bounds_the_measured_peak(format_name):
    """tracemalloc traces Python and NumPy only. Polars holds little more than one chunk."""
    for seed in range(2):
        read_request(
            data := write_random_table(
                format_name, np.random.RandomState([seed, *format_name.encode()])
            )
        )
        tracemalloc.start()
        try:
            read_request(data)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        with pytest.raises(LimitError, match="memory"):
            read_request(data, limits=Limits({"memory": peak}))
        read_request(data, limits=Limits({"memory": 12 * peak + 2**24}))
