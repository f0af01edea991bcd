"""The service on a cluster of separate processes: ours as compose runs it, and Dask's own."""

import os
import re
import statistics
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from service.settings import Settings
from service.workers import process_pool
from service.workers.cluster.dispatcher import JobPayload
from service.workers.cluster.pool import WorkerPool
from service.workers.process_pool import PickledValue
from testing import workloads
from testing.clusters import COMPOSE_SERVICES, ComposeCluster
from testing.servers import (
    ROOT,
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
def compose(tmp_path_factory):
    with ComposeCluster(tmp_path_factory.mktemp("compose")) as cluster:
        yield cluster


def test_only_the_api_is_published_and_only_on_loopback():
    published = {
        name: service["ports"] for name, service in COMPOSE_SERVICES.items() if "ports" in service
    }
    assert published == {"api": ["127.0.0.1:${TMDIAG_PORT:-8000}:8000"]}


def test_every_health_check_passes(compose):
    assert all(map(compose.is_healthy, (compose.scheduler, compose.api, *compose.workers)))


def test_one_job_keeps_every_worker_busy(compose):
    url = compose.api.submit_job(workloads.make_long_request())
    for command in compose.workers:
        assert wait_for_busy_worker(command.list_workers())
    assert compose.api.http.delete(url).status_code == 204
    assert not any((command.directory / "data").exists() for command in compose.workers)


@pytest.fixture
def dispatcher(compose, monkeypatch):
    """A second client of the cluster, which runs any call."""
    env = compose.api.env
    key_file = env["TMDIAG_CLUSTER_KEY_FILE"]
    settings = Settings(scheduler=env["TMDIAG_SCHEDULER"], cluster_key_file=key_file)
    monkeypatch.setattr(process_pool, "start_spare_children", list)
    with closing(WorkerPool(settings)) as pool:
        wait_until(lambda: pool.is_ready and pool.ready_worker_count == 2)
        yield pool.dispatcher


def submit_sleeps(dispatcher, count, **options):
    """Each task sleeps, and returns its worker's process id."""
    job = JobPayload(
        PickledValue.from_value("__import__('time').sleep(0.3) or __import__('os').getpid()"), 1
    )
    job = replace(job, **options)
    return [dispatcher.submit(job, PickledValue.from_value((eval, (), {}))) for _ in range(count)]


def test_each_job_is_spread_over_as_many_workers_as_it_has_memory_for(dispatcher):
    jobs = [submit_sleeps(dispatcher, 4, max_workers=1), submit_sleeps(dispatcher, 4)]
    assert [len({task.result(60).value for task in tasks}) for tasks in jobs] == [1, 2]


def test_a_tasks_exception_is_set_on_its_future(dispatcher):
    task = dispatcher.submit(
        JobPayload(PickledValue.from_value("text"), 1), PickledValue.from_value((int, (), {}))
    )
    assert isinstance(task.exception(60), ValueError)


def test_a_task_survives_the_crashes_of_several_other_jobs(dispatcher, tmp_path):
    def submit_code(code):
        return dispatcher.submit(
            JobPayload(PickledValue.from_value(code), 1), PickledValue.from_value((exec, ({},), {}))
        )

    done_path = tmp_path / "done"
    healthy_task = submit_code(
        f"import os, time\nwhile not os.path.exists('{done_path}'): time.sleep(0.1)"
    )
    for _ in range(4):
        wait_until(lambda: len(dispatcher.workers) == 2)
        time.sleep(0.3)
        workers = list(dispatcher.workers)
        crashing_tasks = [submit_code("import os; os._exit(1)") for _ in workers]
        wait_until(lambda: all(worker.state == "dead" for worker in workers))  # noqa: B023
        for task in crashing_tasks:
            task.cancel()
    done_path.touch()
    assert healthy_task.result(60).value is None


def test_a_worker_that_is_stuck_in_a_cancelled_task_is_replaced(compose, dispatcher):
    workers = [worker for command in compose.workers for worker in command.list_workers()]
    job = JobPayload(PickledValue.from_value(range(10**15)), 1)
    task = dispatcher.submit(job, PickledValue.from_value((statistics.mean, (), {})))
    stuck_worker = wait_for_busy_worker(workers)
    task.cancel()
    wait_until(lambda: not is_alive(stuck_worker), 60)
    wait_until(lambda: all(command.list_workers() for command in compose.workers))
    compose.api.wait_for_workers(2)


def test_a_killed_workers_task_moves_to_its_replacement(compose):
    def count_retries():
        return float(
            re.search(r"\ntmdiag_task_retries_total (.*)", api.http.get("/metrics").text)[1]
        )

    api = compose.api
    api.wait_for_workers(2)
    retry_count, url = count_retries(), api.submit_job(workloads.make_long_request())
    workers = [wait_for_busy_worker(command.list_workers()) for command in compose.workers]
    joined_count = len(compose.workers[0].read_log_entries("joined the scheduler"))
    workers[0].kill()
    wait_until(lambda: count_retries() > retry_count, 60)
    wait_until(
        lambda: len(compose.workers[0].read_log_entries("joined the scheduler")) > joined_count, 60
    )
    assert wait_for_busy_worker(compose.workers[0].list_workers())
    api.http.delete(url)
    wait_until(lambda: all(map(compose.is_healthy, compose.workers)))


def test_a_job_survives_a_restart_of_the_scheduler(compose):
    api = compose.api
    url = api.submit_job(workloads.make_medium_request())
    wait_for_busy_worker(
        [worker for command in compose.workers for worker in command.list_workers()]
    )
    compose.scheduler.kill()
    wait_until(lambda: api.http.get("/readyz").status_code == 503)
    assert api.fetch_status(url) == "running"
    queued_url = api.submit_job(workloads.make_quick_request())
    wait_until(lambda: not compose.is_healthy(compose.workers[0]))
    assert not compose.is_healthy(api)

    compose.scheduler.start()
    assert api.fetch_report(url) == compute_expected_report(workloads.make_medium_request())
    assert api.fetch_report(queued_url) == compute_expected_report(workloads.make_quick_request())
    api.wait_for_workers(2)


def test_a_job_survives_the_permanent_loss_of_a_worker(compose):
    url = compose.api.submit_job(workloads.make_medium_request())
    wait_for_busy_worker(compose.workers[0].list_workers())
    compose.workers[0].kill()
    assert compose.api.fetch_report(url) == compute_expected_report(workloads.make_medium_request())
    wait_until(lambda: not (compose.workers[0].directory / "ready").exists(), 10)


def test_the_health_check_fails_when_all_of_a_workers_processes_are_killed(compose):
    command = compose.workers[1]
    processes = [psutil.Process(command.process.pid), *command.list_descendants()]
    for process in processes:
        process.suspend()
    for process in processes:
        process.kill()
    wait_until(lambda: not compose.is_healthy(command), 30)


def test_docker_compose_accepts_the_file():
    program = ROOT / ".venv-compose/bin/docker-compose"
    if not program.exists() and not os.environ.get("CI"):
        pytest.skip("run .ci/install-compose first")
    command = [program, "--file", ROOT / "compose.yaml", "config", "--services"]
    assert set(subprocess.check_output(command, text=True).split()) == set(COMPOSE_SERVICES)


class DaskProcess(CommandProcess):
    program = (sys.executable, "-m", "dask")


def test_the_service_runs_on_a_stock_dask_scheduler_and_multithreaded_worker(tmp_path):
    address = f"tcp://127.0.0.1:{find_free_port()}"
    no_dashboard = ("--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    with (
        DaskProcess(tmp_path / "scheduler", "scheduler", "--host", address, *no_dashboard),
        DaskProcess(
            tmp_path / "worker", "worker", address, "--nthreads", 2, "--no-nanny", *no_dashboard
        ),
        ServerProcess(tmp_path / "api", scheduler=address, require_cluster_key=False) as api,
    ):
        assert api.fetch_report(
            api.submit_job(workloads.make_quick_request())
        ) == compute_expected_report(workloads.make_quick_request())
        assert not api.list_workers()


def test_a_scheduler_started_with_sigint_ignored_still_stops(tmp_path):
    arguments = ("scheduler", "--port", find_free_port())
    scheduler = CommandProcess(tmp_path, *arguments, cluster_key_file=tmp_path / "key")
    scheduler.program = ("sh", "-c", 'trap "" INT; exec "$@"', "sh", *CommandProcess.program)
    scheduler.start().wait_for_log_entry("listening")
    assert scheduler.stop() == 0
