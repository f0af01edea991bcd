"""Waiting for, following, listing, cancelling and deleting jobs."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from testing.servers import wait_until
from testing.workloads import (
    ASYNC_HEADERS,
    compute_expected_report,
    load_example,
    make_long_request,
    make_medium_request,
    make_quick_request,
)

pytestmark = pytest.mark.integration


@pytest.fixture
def long_job_url(server):
    """The URL of a job that keeps every worker busy."""
    server.wait_for_workers(2)
    url = server.submit_job(make_long_request())
    server.wait_for_busy_workers(2)
    yield url
    server.http.delete(url)


def iter_events(response):
    for line in response.iter_lines():
        if line.startswith("data:"):
            yield json.loads(line.removeprefix("data:"))


@pytest.mark.slow
def test_light_job_preempts_a_full_light_lane_and_the_preempted_job_restarts(server, http):
    epochs = [10**6] * 4 + [10**6 // 3**k for k in range(1, 5)]
    urls = [server.submit_job(make_long_request(epochs=n, n_clauses=100)) for n in epochs]
    try:
        wait_until(lambda: all(server.fetch_status(url) == "running" for url in urls))
        start_times = [http.get(url).json()["startedAt"] for url in urls]
        light_url = server.submit_job(make_quick_request())
        assert server.fetch_report(light_url) == compute_expected_report(make_quick_request())
        assert [http.get(url).json()["startedAt"] for url in urls[5:]] == start_times[5:]
        assert server.fetch_status(urls[4]) == "queued"
        for url in urls[5:]:
            http.delete(url)
        assert wait_until(lambda: http.get(urls[4]).json()["startedAt"]) > start_times[4]
    finally:
        for url in urls:
            http.delete(url)


def test_job_can_be_polled(server, http):
    url = server.submit_job(make_quick_request())
    wait_until(lambda: server.fetch_status(url) == "done")
    job = http.get(url).json()
    assert (
        job["report"] == compute_expected_report(make_quick_request()) == server.fetch_report(url)
    )
    assert all(job[field] for field in ("createdAt", "startedAt", "finishedAt"))


def test_synchronous_report_is_also_stored(server, http):
    response = http.post("/v1/diagnose", json=make_quick_request())
    assert server.fetch_report(response.headers["location"]) == response.json()


def test_inspection_can_run_as_a_job(server):
    url = server.submit_job(load_example("inspect"), "inspect")
    expected = compute_expected_report(load_example("inspect"), retrains=False)
    assert server.fetch_report(url) == expected


def test_prefer_wait_returns_the_report_or_202(http):
    long_wait = http.post("/v1/diagnose", json=make_quick_request(), headers={"Prefer": "wait=300"})
    no_wait = http.post("/v1/diagnose", json=make_long_request(), headers={"Prefer": "wait=0"})
    http.delete(no_wait.headers["location"])
    assert (long_wait.status_code, no_wait.status_code) == (200, 202)


@pytest.mark.slow
def test_events_show_progress_and_end_with_the_report(server, http):
    url = server.submit_job(make_medium_request())
    with http.stream("GET", f"{url}/events") as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        *earlier_states, final_state = iter_events(response)
    assert any(job["progress"] for job in earlier_states)
    assert final_state["report"] == compute_expected_report(make_medium_request())


def test_jobs_are_paginated_newest_first(server, http):
    urls = [server.submit_job(make_quick_request(seed)) for seed in range(3)]
    for url in urls:
        server.fetch_report(url)
    first_page = http.get("/v1/jobs", params={"limit": 2, "status": "done"}).json()
    second_page = http.get("/v1/jobs", params={"limit": 1, "before": first_page["next"]}).json()
    assert [f"/v1/jobs/{job['id']}" for job in first_page["jobs"] + second_page["jobs"]] == urls[
        ::-1
    ]


@pytest.mark.slow
def test_long_job_starves_nothing_and_can_be_cancelled(server, http, long_job_url):
    assert http.get("/healthz").status_code == 200
    assert http.post("/v1/inspect", json=load_example("inspect")).status_code == 200
    url = server.submit_job(make_medium_request())
    assert server.fetch_report(url) == compute_expected_report(make_medium_request())

    assert http.post(f"{long_job_url}/cancel").json()["status"] == "cancelled"
    assert http.get(f"{long_job_url}/report").status_code == 409


def test_deleting_a_running_job_ends_its_event_stream(http, long_job_url):
    with http.stream("GET", f"{long_job_url}/events") as response:
        assert http.delete(long_job_url).status_code == 204
        assert list(iter_events(response))[-1]["status"] == "cancelled"
    assert http.get(long_job_url).status_code == http.delete(long_job_url).status_code == 404


def test_cancelling_a_finished_job_changes_nothing(server, http):
    url = server.submit_job(make_quick_request())
    report = server.fetch_report(url)
    job = http.post(f"{url}/cancel").json()
    assert (job["status"], job["report"]) == ("done", report)


def test_retries_with_an_idempotency_key_create_one_job(http):
    key = {"Idempotency-Key": uuid.uuid4().hex}

    def post_request(seed=0, **headers):
        return http.post("/v1/diagnose", json=make_quick_request(seed), headers=key | headers)

    with ThreadPoolExecutor(6) as executor:
        responses = list(executor.map(lambda _: post_request(**ASYNC_HEADERS), range(6)))
    responses.append(post_request())
    assert len({response.headers["location"] for response in responses}) == 1
    assert responses[-1].json() == compute_expected_report(make_quick_request())

    mismatched = post_request(seed=1)
    assert (mismatched.status_code, mismatched.json()["field"]) == (422, "Idempotency-Key")
