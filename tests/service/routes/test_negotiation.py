"""Content negotiation, gates and comparisons."""

import json

import pytest

from service.routes.examples import EXAMPLE_REQUESTS
from testing.reports import make_diagnosed_report
from testing.workloads import ASYNC_HEADERS

pytestmark = pytest.mark.integration

INSPECTION = EXAMPLE_REQUESTS["inspect"]
BROWSER_ACCEPT = "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,*/*;q=0.8"


@pytest.fixture(scope="module")
def job_url(http):
    """The URL of a finished inspection."""
    response = http.post("/v1/inspect", json=INSPECTION, headers={"Prefer": "wait=300"})
    return response.headers["location"]


@pytest.mark.parametrize(
    ("accept", "query", "media_type"),
    [
        ("*/*", "", "application/json"),
        ("", "", "application/json"),
        ("application/json, text/plain, */*", "", "application/json"),
        (BROWSER_ACCEPT, "", "text/html"),
        ("TEXT/HTML; charset=utf-8", "", "text/html"),
        ("text/*", "", "text/plain"),
        ("text/html;q=0.2, text/markdown", "", "text/markdown"),
        ("application/junit+xml", "", "application/xml"),
        (BROWSER_ACCEPT, "?format=json", "application/json"),
        ("image/png", "?format=md", "text/markdown"),
    ],
)
def test_format_follows_accept_unless_the_query_sets_one(http, job_url, accept, query, media_type):
    headers = {"Accept": accept}
    post_response = http.post(f"/v1/inspect{query}", json=INSPECTION, headers=headers)
    for response in (post_response, http.get(job_url + query, headers=headers)):
        assert response.status_code == 200
        assert response.headers["content-type"].split(";")[0] == media_type
        assert "Accept" in response.headers["vary"].split(", ")
    assert http.get(f"{job_url}/report{query}", headers=headers).text == post_response.text


@pytest.mark.parametrize("accept", ["image/png", "nonsense", "*/*;q=0", "text/html;q=x/y/z,/,;"])
def test_unsupported_accept_returns_406(http, job_url, accept):
    response = http.get(job_url, headers={"Accept": accept})
    assert response.status_code == 406
    assert "text/markdown" in response.json()["detail"]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("failOn=critcal", "Did you mean 'critical'?"),
        ("failOn=", "is empty"),
        ("failOn=model", "needs retraining"),
        ("fail_on=model", "needs retraining"),
        ("failOn=model&failOn=critical", "needs retraining"),
        ("faillOn=model", "unknown parameter"),
        ("format=pdf", "'pdf' is unknown"),
    ],
)
def test_invalid_gate_or_parameter_returns_422(http, job_url, query, message):
    post_response = http.post(f"/v1/inspect?{query}", json=INSPECTION)
    for response in (
        post_response,
        http.get(f"{job_url}?{query}"),
        http.get(f"{job_url}/report?{query}"),
    ):
        assert response.status_code == 422
        assert message in response.json()["detail"]


@pytest.mark.parametrize("path", ["{url}/model", "{url}/events", "/v1/jobs", "/v1/streams", "/"])
def test_route_without_a_gate_rejects_fail_on(http, job_url, path):
    response = http.get(path.format(url=job_url), params={"fail_on": "critical"})
    assert (response.status_code, response.json()["field"]) == (422, "failOn")


def test_every_prefer_header_is_read_and_location_keeps_the_format(http):
    headers = [("Prefer", "handling=strict"), ("Prefer", "respond-async")]
    url = "/v1/inspect?format=md&checkFailOn=duplicate-clauses"
    response = http.post(url, json=INSPECTION, headers=headers)
    assert response.status_code == 202
    assert response.headers["location"] == f"/v1/jobs/{response.json()['id']}?format=markdown"
    assert http.get(response.headers["location"]).text == http.post(url, json=INSPECTION).text


@pytest.mark.parametrize("parameter", ["failOn", "checkFailOn"])
@pytest.mark.parametrize(("term", "group"), [("model", "shape"), ("eval-overlap", "diagnosis")])
def test_gate_on_an_excluded_group_is_rejected_before_a_job_is_created(
    http, parameter, term, group
):
    body = EXAMPLE_REQUESTS["diagnose"] | {"options": {"groups": [group]}}
    response = http.post(f"/v1/diagnose?{parameter}={term}", json=body, headers=ASYNC_HEADERS)
    assert response.status_code == 422
    assert "location" not in response.headers


def test_failed_gate_returns_412_with_the_whole_report(http):
    # The example's clauses come in pairs.
    failing_gate, passing_gate = "?failOn=duplicate-clauses", "?failOn=untrained"
    report = http.post("/v1/inspect", json=INSPECTION).json()
    async_response = http.post(f"/v1/inspect{failing_gate}", json=INSPECTION, headers=ASYNC_HEADERS)
    assert "preference-applied" not in async_response.headers
    job_url = async_response.headers["location"]
    for response in (
        async_response,
        http.post(f"/v1/inspect{failing_gate}", json=INSPECTION),
        http.get(job_url + failing_gate),
        http.get(f"{job_url}/report{failing_gate}"),
    ):
        assert (response.status_code, response.json()) == (412, report)
        assert response.headers["tmdiag-gate"].endswith("finding duplicate-clauses")
    passed_response = http.get(job_url + passing_gate)
    assert (passed_response.status_code, passed_response.headers["tmdiag-gate"]) == (200, "passed")
    assert passed_response.json()["report"] == report


def test_gate_on_the_cause_waits_for_the_diagnosis(http):
    body = EXAMPLE_REQUESTS["diagnose"] | {
        "samples": {"bits": ["0" * 6, "1" * 6] * 4, "labels": [1] * 8}
    }
    headers = {"Prefer": "wait=1", "Accept": "application/xml"}
    response = http.post("/v1/diagnose?failOn=model", json=body, headers=headers)
    assert response.status_code == 412
    assert response.headers["tmdiag-gate"] == "failed: the cause is inconclusive"
    assert "<failure" in response.text


def test_reports_are_compared_from_files_or_json(http):
    better_json, worse_json = (
        make_diagnosed_report(machine=score).model_dump_json() for score in (0.9, 0.7)
    )
    url = "/v1/compare?failOn=regression"
    form_response = http.post(url, files={"before": better_json, "after": worse_json})
    post_response = http.post(
        url, json={"before": json.loads(better_json), "after": json.loads(worse_json)}
    )
    assert form_response.status_code == post_response.status_code == 412
    assert form_response.json() == post_response.json()
    assert form_response.json()["worse"] == ["the machine score fell from 0.900 to 0.700"]
    tolerant_response = http.post(
        f"{url}&tolerance=0.3&format=md", files={"before": better_json, "after": worse_json}
    )
    assert (tolerant_response.status_code, tolerant_response.text.split("\n")[0]) == (
        200,
        "## tmdiag: unchanged",
    )


def test_job_is_compared_by_its_id(http, job_url):
    job_id, job_json = job_url.rpartition("/")[2], http.get(job_url).content
    for arguments in (
        {"json": {"before": job_id, "after": job_id}},
        {"files": {"before": job_json}, "data": {"after": job_id}},
    ):
        assert http.post("/v1/compare", **arguments).json()["verdict"] == "unchanged"


@pytest.mark.parametrize(
    ("query", "arguments", "status", "message"),
    [
        ("", {"json": {"before": {}}}, 422, "after: Field required"),
        ("", {"json": {"before": 1, "after": 2}}, 422, "before: is not a report"),
        ("", {"json": {"before": "nobody", "after": "nobody"}}, 404, "nobody"),
        ("", {"files": {"before": b"<html>", "after": b"{}"}}, 422, "before: is not JSON"),
        ("", {"files": {"old": b"{}", "new": b"{}"}}, 422, "`before` and `after`"),
        ("?failOn=regresion", {}, 422, "Did you mean 'regression'?"),
        ("?failsOn=regression", {}, 422, "unknown parameter"),
        ("?tolerance=5", {}, 422, "tolerance"),
    ],
)
def test_invalid_comparison_is_rejected(http, query, arguments, status, message):
    response = http.post(f"/v1/compare{query}", **arguments)
    assert response.status_code == status
    assert message in response.json()["detail"]
