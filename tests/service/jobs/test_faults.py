"""Fault recovery: real processes are killed during a job, and no work is lost."""

import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from testing.servers import ServerProcess, is_alive, wait_for_busy_worker, wait_until
from testing.workloads import (
    ASYNC_HEADERS,
    compute_expected_report,
    make_long_request,
    make_medium_request,
    make_quick_request,
    make_request,
)

pytestmark = [pytest.mark.integration, pytest.mark.slow]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A dedicated service with one worker and capacity for three jobs. Tests leave it idle."""
    directory = tmp_path_factory.mktemp("faults")
    with ServerProcess(directory, max_running_jobs=2, max_queued_jobs=1) as process:
        yield process


def find_busy_worker(server):
    return wait_for_busy_worker(wait_until(server.list_workers))


def test_tasks_of_a_killed_worker_are_rerun(server):
    url = server.submit_job(make_medium_request())
    find_busy_worker(server).kill()
    assert server.fetch_report(url) == compute_expected_report(make_medium_request())
    assert server.read_log_entries("a worker went away")


def test_job_survives_the_loss_of_its_child_processes(server):
    url = server.submit_job(make_medium_request())
    worker = find_busy_worker(server)
    for child in set(worker.parent().children()) - {worker}:
        child.kill()
    assert server.fetch_report(url) == compute_expected_report(make_medium_request())


def test_sigkill_leaves_no_orphans_and_jobs_finish_after_restart(server):
    bodies = [make_medium_request(), make_quick_request(1), make_quick_request(2)]
    headers = ASYNC_HEADERS | {"Idempotency-Key": "survives"}
    first_url = server.http.post("/v1/diagnose", json=bodies[0], headers=headers).headers[
        "location"
    ]
    urls = [first_url, *map(server.submit_job, bodies[1:])]
    find_busy_worker(server)
    children = server.list_descendants()
    server.kill()
    wait_until(lambda: not any(map(is_alive, children)), 10)

    server.start()
    assert list(map(server.fetch_report, urls)) == list(map(compute_expected_report, bodies))
    assert (
        server.http.post("/v1/diagnose", json=bodies[0], headers=headers).headers["location"]
        == first_url
    )


def test_sigterm_exits_cleanly_and_the_job_resumes_after_restart(server):
    with ThreadPoolExecutor(1) as executor:
        pending_post = executor.submit(server.http.post, "/v1/diagnose", json=make_long_request())
        find_busy_worker(server)
        children = server.list_descendants()
        assert server.stop() == 0
    assert pending_post.result().status_code == 503
    assert server.read_log_entries("stopped")
    assert "Traceback" not in server.log_path.read_text()
    wait_until(lambda: not any(map(is_alive, children)), 10)

    server.start()
    url = pending_post.result().headers["location"]
    wait_until(lambda: server.fetch_status(url) == "running")
    server.http.delete(url)


def test_job_that_repeatedly_crashes_workers_fails_alone(server):
    """The test simulates the OOM killer, and kills any worker that uses much memory."""
    server.fetch_report(server.submit_job(make_quick_request()))
    max_rss = wait_until(server.list_workers)[0].memory_info().rss + 100 * 2**20
    large_url = server.submit_job(make_long_request(n_clauses=500_000, epochs=10))
    small_url = server.submit_job(make_medium_request())

    def has_failed():
        for worker in server.list_workers():
            with suppress(psutil.NoSuchProcess):
                if worker.memory_info().rss > max_rss:
                    worker.kill()
        return server.fetch_status(large_url) == "failed"

    wait_until(has_failed)
    assert "workers in a row died" in server.http.get(large_url).json()["error"]["detail"]
    assert server.fetch_report(small_url) == compute_expected_report(make_medium_request())


def test_light_job_runs_while_long_jobs_fill_the_main_lane(server):
    urls = [server.submit_job(make_long_request()) for _ in range(2)]
    find_busy_worker(server)
    light_url = server.submit_job(make_quick_request())
    assert server.fetch_report(light_url) == compute_expected_report(make_quick_request())
    assert [server.fetch_status(url) for url in urls] == ["running"] * 2
    for url in urls:
        server.http.delete(url)


def test_full_queue_returns_429_until_a_slot_is_free(server):
    urls = [server.submit_job(make_long_request()) for _ in range(3)]
    response = server.http.post("/v1/diagnose", json=make_quick_request())
    assert response.status_code == 429
    assert int(response.headers["retry-after"]) > 0
    assert "TMDIAG_MAX_QUEUED_JOBS" in response.json()["detail"]
    assert server.fetch_status(urls[2]) == "queued"

    for url in urls[::-1]:
        server.http.post(f"{url}/cancel")
    assert server.http.post("/v1/diagnose", json=make_quick_request()).status_code == 200


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_failed_write_returns_507_and_leaves_the_store_intact(server):
    earlier_url = server.submit_job(make_quick_request())
    report = server.fetch_report(earlier_url)
    jobs = server.http.get("/v1/jobs").json()
    large_request = make_request(200_000, n_bits=64, epochs=1, groups=["data"])

    old_limits = resource.prlimit(
        server.process.pid, resource.RLIMIT_FSIZE, (2**20, resource.RLIM_INFINITY)
    )
    response = server.http.post("/v1/diagnose", json=large_request)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, old_limits)

    assert response.status_code == 507
    assert "TMDIAG_DATA_DIR" in response.json()["detail"]
    assert (server.http.get("/v1/jobs").json(), server.fetch_report(earlier_url)) == (jobs, report)
    assert server.http.post("/v1/diagnose", json=make_quick_request()).status_code == 200
