"""Workers that exit, freeze or exceed their memory are replaced. One holding the GIL is not."""

import sys
import time

import psutil
import pytest
from distributed import Client

from service.workers.cluster.security import create_mutual_tls
from testing import workloads
from testing.servers import (
    CommandProcess,
    ServerProcess,
    find_free_port,
    is_alive,
    wait_for_busy_worker,
    wait_until,
)
from testing.workloads import compute_expected_report

pytestmark = [pytest.mark.integration, pytest.mark.slow]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    directory = tmp_path_factory.mktemp("supervised")
    with ServerProcess(directory, workers=3, max_worker_memory="400MiB") as server:
        yield server


def get_restart_reasons(command):
    return [entry["reason"] for entry in command.read_log_entries("restarting a worker")]


def test_every_worker_joins_at_the_first_attempt(service):
    service.wait_for_workers(3)
    assert get_restart_reasons(service) == []


def test_a_frozen_worker_is_replaced_and_its_job_finishes(service):
    service.wait_for_workers(3)
    frozen_worker = service.list_workers()[0]
    frozen_worker.suspend()
    url = service.submit_job(workloads.make_medium_request())
    assert service.fetch_report(url) == compute_expected_report(workloads.make_medium_request())
    wait_until(lambda: not is_alive(frozen_worker), 60)
    wait_until(lambda: "it was frozen for 10 s" in get_restart_reasons(service))
    wait_until(lambda: service.read_log_entries("a worker went away"))
    service.wait_for_workers(3)


def test_workers_that_close_by_themselves_are_replaced(service):
    workers = service.list_workers()
    for worker in workers:
        worker.terminate()
    assert service.fetch_report(
        service.submit_job(workloads.make_quick_request())
    ) == compute_expected_report(workloads.make_quick_request())
    wait_until(lambda: len(set(service.list_workers()) - set(workers)) == 3)


def test_a_job_that_exceeds_the_memory_limit_fails_with_the_settings_name(service):
    url = service.submit_job(workloads.make_long_request(n_clauses=800_000, epochs=2))
    response = service.http.get(f"{url}/report")
    assert response.status_code == 500
    assert "TMDIAG_MAX_WORKER_MEMORY" in response.json()["detail"]
    assert any("TMDIAG_MAX_WORKER_MEMORY" in reason for reason in get_restart_reasons(service))
    assert service.fetch_report(
        service.submit_job(workloads.make_quick_request())
    ) == compute_expected_report(workloads.make_quick_request())


def test_the_scheduler_keeps_a_worker_that_holds_the_gil_until_its_host_freezes(tmp_path):
    port, key_file, ttl_seconds = find_free_port(), tmp_path / "key", 5
    address = f"tls://127.0.0.1:{port}"
    scheduler = CommandProcess(
        tmp_path / "scheduler", "scheduler", "--port", port, cluster_key_file=key_file
    )
    script = f"from service.workers.cluster import nodes; nodes._WORKER_TTL_SECONDS = {ttl_seconds}"
    scheduler.program = (sys.executable, "-c", f"{script}; import service.__main__")
    with scheduler:
        scheduler.wait_for_log_entry("listening")
        with (
            CommandProcess(
                tmp_path / "worker", "worker", address, cluster_key_file=key_file
            ) as worker,
            Client(address, security=create_mutual_tls(key_file.read_text())) as client,
        ):
            worker.wait_for_log_entry("joined the scheduler")
            future = client.submit(sum, range(10**15))
            wait_for_busy_worker(worker.list_workers())
            time.sleep(ttl_seconds + 2)
            assert (len(client.nthreads()), future.status) == (1, "pending")
            supervisor = psutil.Process(worker.process.pid)
            supervisor.suspend()
            try:
                wait_until(lambda: not client.nthreads(), 60)
            finally:
                supervisor.resume()
