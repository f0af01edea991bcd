"""Large reports, which are deserialized and rendered in a child process."""

import json
import uuid

import pytest

from testing import workloads

pytestmark = [pytest.mark.integration, pytest.mark.slow]

WIDE_REQUEST = workloads.make_request(8, n_bits=12_000, n_clauses=2, epochs=1, groups=["features"])


def test_large_report_is_served_by_every_route(server, http):
    project, expected = uuid.uuid4().hex, workloads.compute_expected_report(WIDE_REQUEST)
    for revision in "ab":
        response = http.post(
            "/v1/diagnose", json=WIDE_REQUEST | {"project": project, "revision": revision}
        )
    assert len(response.content) > 2**20
    url = response.headers["location"]
    job_id = url.rpartition("/")[2]
    event = http.get(f"{url}/events").text.partition("data:")[2]
    assert (
        response.json() == http.get(url).json()["report"] == json.loads(event)["report"] == expected
    )

    comparison = http.post("/v1/compare", json={"before": expected, "after": job_id}).json()
    (case,) = http.get(f"/v1/projects/{project}/revisions/b").json()["cases"]
    assert comparison["verdict"] == case["verdict"]
    for path in (
        f"{url}/report?format=html",
        f"/jobs/{job_id}",
        f"/compare?job={job_id}&job={job_id}",
        f"/projects/{project}/compare?revision=b",
    ):
        assert "</html>" in http.get(path).raise_for_status().text
    assert http.post(f"{url}/rerun?fix=fix").status_code == 409
