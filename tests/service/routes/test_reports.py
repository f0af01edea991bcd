"""Reports and error responses, through a real server."""

import gzip
import json
import math

import pytest

from testing import workloads
from testing.workloads import compute_expected_report, load_example

pytestmark = pytest.mark.integration

BITS, LABELS = [[0, 1, 1], [1, 0, 1], [0, 0, 1], [1, 1, 0]], [1, 0, 1, 0]
SAMPLES = {"bits": BITS, "labels": LABELS}
EMPTY_MACHINE = {"nClauses": 2, "nStates": 8, "teams": [[0] * 12] * 2}


def post_json(http, kind, body):
    """Post with the standard library's encoder, since that of httpx rejects NaN."""
    headers = {"Content-Type": "application/json"}
    return http.post(f"/v1/{kind}", content=json.dumps(body), headers=headers)


@pytest.mark.parametrize("kind", ["diagnose", "inspect"])
def test_example_requests_return_the_library_report(http, kind):
    response = http.post(f"/v1/{kind}", json=load_example(kind))
    expected = compute_expected_report(load_example(kind), retrains=kind == "diagnose")
    assert response.json() == expected


def test_gzipped_body_returns_the_same_report(http):
    content = gzip.compress(json.dumps(workloads.make_quick_request()).encode())
    response = http.post("/v1/diagnose", content=content, headers={"Content-Encoding": "gzip"})
    assert response.json() == compute_expected_report(workloads.make_quick_request())


@pytest.mark.parametrize(("encoding", "status"), [("gzip", 422), ("br", 415)])
def test_wrong_content_encoding_is_named_in_the_error(http, encoding, status):
    response = http.post("/v1/diagnose", content=b"{}", headers={"Content-Encoding": encoding})
    assert response.status_code == status
    assert "Content-Encoding" in response.json()["detail"]


@pytest.mark.parametrize("kind", ["diagnose", "inspect"])
def test_large_body_gives_the_same_report_and_errors(http, kind):
    body = workloads.make_quick_request() if kind == "diagnose" else load_example(kind)
    padding = b" " * 3 * 2**20
    response = http.post(f"/v1/{kind}", content=json.dumps(body).encode() + padding)
    assert response.json() == compute_expected_report(body, retrains=kind == "diagnose")

    invalid_body = {"samples": SAMPLES | {"bits": [*BITS[:3], [0, 7, 0]]}, "machine": EMPTY_MACHINE}
    problem = http.post(f"/v1/{kind}", content=json.dumps(invalid_body).encode() + padding).json()
    assert (problem["field"], problem["row"], problem["column"]) == ("samples.bits", 3, 1)


def replace_last_row(row):
    return {"samples": SAMPLES | {"bits": [*BITS[:3], row]}}


def replace_last_team(team):
    return {"machine": EMPTY_MACHINE | {"teams": [[0] * 12, team]}}


@pytest.mark.parametrize("kind", ["diagnose", "inspect"])
@pytest.mark.parametrize(
    ("change", "location"),
    [
        (replace_last_row([0, 2, 0]), ("samples.bits", 3, 1)),
        (replace_last_row([0, math.nan, 0]), ("samples.bits", 3, 1)),
        (replace_last_row([0, 1]), ("samples.bits", 3, None)),
        ({"samples": [{"lits": "011101", "label": 0}]}, ("samples.lits", 0, 5)),
        (replace_last_team([0] * 11), ("machine.teams", 1, None)),
        (replace_last_team([0] * 11 + [9]), ("machine.teams", 1, 11)),
        ({"samples": SAMPLES | {"labels": [0, 1, 2, 0]}}, ("samples.labels", 2, None)),
        ({"machine": {"kind": "weighted", "yRange": [0, 1e308]}}, ("machine.yRange", 1, None)),
        ({"spec": "draft"}, ("spec", None, None)),
        ({"options": {"epoch": 3}}, ("options.epoch", None, None)),
    ],
)
def test_invalid_input_returns_a_problem_with_its_location(http, kind, change, location):
    response = post_json(http, kind, {"samples": SAMPLES, "machine": EMPTY_MACHINE} | change)
    problem = response.json()
    assert response.headers["content-type"] == "application/problem+json"
    assert response.status_code == problem["status"] == 422
    assert (problem.get("field"), problem.get("row"), problem.get("column")) == location


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("diagnose", {"samples": SAMPLES | {"labels": [0] * 4}}),
        ("diagnose", {"samples": {"bits": ["1"], "labels": [0]}}),
        ("diagnose", {"samples": SAMPLES, "evalSamples": [{"bits": "111", "label": 2}]}),
        ("diagnose", {"samples": SAMPLES, "machine": EMPTY_MACHINE}),
        ("inspect", {"samples": SAMPLES, "machine": EMPTY_MACHINE}),
        ("inspect", {"machine": EMPTY_MACHINE}),
    ],
)
def test_degenerate_input_returns_a_report_without_nan(http, kind, body):
    response = post_json(http, kind, body)
    assert response.status_code == 200, response.text
    assert json.loads(response.text, parse_constant=pytest.fail)["healthLine"]
    assert kind == "diagnose" or "n/a" in response.text


def test_labels_resolved_after_the_last_row_can_be_charted(http):
    samples = SAMPLES | {"order": [0, 1, 2, 3], "resolvedAt": [99] * 4}
    body = {"samples": samples, "machine": {}, "options": {"groups": ["curve"]}}
    assert http.post("/v1/diagnose?format=html", json=body).status_code < 500


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("GET", "/v2", 404), ("GET", "/v1/diagnose", 405), ("GET", "/v1/jobs?limit=0", 422)],
)
def test_every_error_is_a_problem_document(http, method, path, status):
    response = http.request(method, path)
    assert response.headers["content-type"] == "application/problem+json"
    assert response.status_code == response.json()["status"] == status
