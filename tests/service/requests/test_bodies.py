"""Tables, uploads and saved machines, posted to a real service."""

import gzip
import io
import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

import tmdiag

pytestmark = pytest.mark.integration

rng = np.random.RandomState(3)
FRAME = pd.DataFrame(
    {
        "distance": rng.uniform(50, 900, 240).round(1),
        "wall": rng.choice(["left", "right", "derrière"], 240),
        "moving": rng.randint(2, size=240),
    }
).assign(hit=lambda frame: np.where((frame.distance < 500) & frame.moving, "hit", "miss"))
CSV = FRAME.to_csv(index=False).encode()
BITS = rng.randint(2, size=(200, 6))
LABELS = BITS[:, 0] ^ BITS[:, 1]
BITS_CSV = pd.DataFrame(np.c_[BITS, LABELS]).to_csv(index=False, header=False).encode()
QUICK_QUERY = {"machine": "default", "epochs": 2, "groups": "data,accuracy"}


def encode_npz(**arrays):
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return file.getvalue()


def post_body(
    http, content=None, media_type=None, route="diagnose", query=QUICK_QUERY, **arguments
):
    headers = {"Content-Type": media_type} if media_type else {}
    return http.post(f"/v1/{route}", content=content, headers=headers, params=query, **arguments)


def extract_report(response):
    assert response.status_code == 200, response.text
    return response.json()


def drop_file_format(report):
    return report | {"table": report["table"]["columns"]}


@pytest.fixture(scope="module")
def expected_report():
    report = tmdiag.diagnose(FRAME, machine={}, epochs=2, groups=["data", "accuracy"])
    return drop_file_format(json.loads(report.model_dump_json()))


@pytest.fixture(scope="module")
def trained_machine():
    machine = tmdiag.ClassicTM(6, 2, 10, 32, 3.0, seed=1)
    machine.fit(BITS, LABELS, epochs=10)
    return machine


def write_to_bytes(write, **keywords):
    write(file := io.BytesIO(), **keywords)
    return file.getvalue()


PARQUET = write_to_bytes(pl.DataFrame(FRAME.to_dict("list")).write_parquet)
BODIES = {
    "application/vnd.apache.parquet": PARQUET,
    "application/vnd.ms-excel": write_to_bytes(FRAME.to_excel, index=False),
    "application/gzip": gzip.compress(CSV),
    "text/csv": CSV,
    "application/x-www-form-urlencoded": CSV,
    "text/csv; charset=windows-1252": FRAME.to_csv(index=False, sep=";", decimal=",").encode(
        "cp1252"
    ),
    "text/tab-separated-values": FRAME.to_csv(index=False, sep="\t").encode(),
    "text/plain": FRAME.to_csv(index=False, sep=" ").encode(),
    "application/x-ndjson": FRAME.to_json(orient="records", lines=True).encode(),
    "application/json": FRAME.to_json(orient="records").encode(),
    "application/octet-stream": encode_npz(**{name: np.array(list(FRAME[name])) for name in FRAME}),
}


@pytest.mark.parametrize("media_type", BODIES)
def test_each_format_gives_the_report_of_the_dataframe(http, expected_report, media_type):
    assert (
        drop_file_format(extract_report(post_body(http, BODIES[media_type], media_type)))
        == expected_report
    )


def test_table_can_be_a_form_file_or_gzipped(http, expected_report):
    files = {"eval": ("", b""), "file": ("shots.parquet", PARQUET)}
    form_response = post_body(http, query={}, files=files, data=QUICK_QUERY | {"label": ""})
    headers = {"Content-Encoding": "gzip"}
    gzip_response = http.post(
        "/v1/diagnose", content=gzip.compress(CSV), headers=headers, params=QUICK_QUERY
    )
    assert [
        drop_file_format(extract_report(response)) for response in (form_response, gzip_response)
    ] == [expected_report] * 2


def test_form_adds_an_evaluation_table_and_settings_that_parameters_override(http):
    settings = {
        "machine": {"n_clauses": 6, "sValue": 5},
        "options": {"epochs": 2, "groups": ["data"]},
        "table": {"label": "moving", "ignore": ["wall"]},
    }
    files = {
        "file": CSV,
        "eval": FRAME[::-1][:40].iloc[:, ::-1].to_csv(index=False),
        "settings": json.dumps(settings),
    }
    report = extract_report(post_body(http, query={"nClauses": 8}, files=files, data={"s": "4"}))
    machine, table = report["subject"]["machine"], report["table"]
    assert (machine["nClauses"], machine["s"], table["nEvalRows"]) == (8, 4, 40)
    assert [column["role"] for column in table["columns"]] == ["input", "ignored", "label", "input"]


@pytest.mark.parametrize("suffix", ["json", "npz"])
def test_saved_machine_is_accepted_unchanged(http, trained_machine, tmp_path, suffix):
    tmdiag.save_machine(trained_machine, path := tmp_path / f"machine.{suffix}")
    machine_report = extract_report(
        post_body(http, path.read_bytes(), route="inspect", query={"s": 7})
    )
    assert machine_report["shapeLine"] == tmdiag.inspect(trained_machine).shape_line
    assert machine_report["subject"]["machine"]["s"] == 7

    files = {"machine": path.read_bytes(), "file": BITS_CSV}
    scored_report = extract_report(post_body(http, route="inspect", query={}, files=files))
    assert scored_report["accuracy"]["acc"] == np.mean(
        trained_machine.score(BITS).argmax(axis=1) == LABELS
    )


TRUNCATED_FORM = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + CSV


@pytest.mark.parametrize(
    ("arguments", "location", "message"),
    [
        ({"content": CSV + b"far,left,1,hit\n"}, ("samples", 242, "distance"), "not a number"),
        ({"content": CSV, "query": {"label": "hti"}}, ("label", None, None), "mean 'hit'"),
        ({"content": CSV, "query": {"lable": "hit"}}, ("lable", None, None), "mean label"),
        ({"content": CSV, "query": {"s": "0.5"}}, ("machine.s", None, None), "1"),
        ({"content": CSV, "media_type": "application/json"}, (None, None, None), "not JSON"),
        ({"content": b"7", "media_type": "application/json"}, (None, None, None), "object"),
        ({"content": b'{"sample": []}'}, ("sample", None, None), "unknown field"),
        ({"content": b""}, ("samples", None, None), "empty"),
        ({"files": {"file": CSV, "eval": b"a,b\n1,2\n"}}, ("evalSamples", None, None), "lacks"),
        ({"files": {"csv": CSV}}, ("csv", None, None), "unknown file"),
        ({"files": [("file", CSV), ("file", CSV)]}, ("file", None, None), "second"),
        ({"files": {"file": CSV, "settings": b"[]"}}, ("settings", None, None), "object"),
        ({"files": {"file": CSV}, "data": {"failOn": "data"}}, ("failOn", None, None), "URL"),
        ({"files": {"machine": pickle.dumps({})}}, ("machine", None, None), "pickle"),
        (
            {"content": TRUNCATED_FORM, "media_type": "multipart/form-data; boundary=b"},
            (None, None, None),
            "cut off",
        ),
        ({"content": CSV, "media_type": "multipart/form-data"}, (None, None, None), "boundary"),
    ],
)
def test_invalid_body_is_rejected_with_its_location(http, arguments, location, message):
    response = post_body(http, **arguments)
    problem = response.json()
    assert response.status_code == 422
    assert tuple(map(problem.get, ("field", "line", "column"))) == location
    assert message in problem["detail"]


@pytest.mark.parametrize("role", ["file", "eval", "machine", "settings", "spec"])
def test_json_limits_apply_to_every_file(http, role):
    response = post_body(http, files={"file": CSV, role: b"[" * 100 + b"]" * 100})
    assert response.status_code == 413
