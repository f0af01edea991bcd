"""Whether every start gets all its workers, and what a frozen worker costs: `[STARTS]`, or 50.

Each start is `tmdiag serve --workers 3` beside a busy loop. A worker is frozen by SIGSTOP: alone,
which its supervisor detects, and with its supervisor, which only the scheduler can detect.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.table import BenchmarkRow, print_table
from testing import workloads
from testing.clusters import ComposeCluster
from testing.servers import ServerProcess, wait_for_busy_worker, wait_until

_WORKER_COUNT = 3
_MAX_DELAY_SECONDS = 30


def measure_starts(start_count: int) -> BenchmarkRow:
    complete_count = restart_count = 0
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_loop:
        try:
            for _ in range(start_count):
                with (
                    tempfile.TemporaryDirectory() as directory,
                    ServerProcess(directory, workers=_WORKER_COUNT) as server,
                    suppress(AssertionError),
                ):
                    wait_until(
                        lambda: len(server.read_log_entries("a worker is ready")) >= _WORKER_COUNT,
                        60,
                    )
                    time.sleep(1)
                    complete_count += server.http.get("/readyz").json()["workers"] == _WORKER_COUNT
                    restart_count += len(server.read_log_entries("restarting a worker"))
        finally:
            busy_loop.kill()
    measured = f"{complete_count} of {start_count}, with {restart_count} restarts"
    return BenchmarkRow(
        "Starts that get every worker", measured, "All", complete_count == start_count
    )


def measure_freeze(
    title: str,
    api: ServerProcess,
    list_processes: Callable[[], list[psutil.Process]],
    *,
    is_mid_task: bool,
) -> BenchmarkRow:
    """Measure a job's delay when processes are suspended. The first of them must be a worker."""
    request = workloads.make_request(3000, n_clauses=200, epochs=30)
    api.wait_for_workers(2)
    start = time.monotonic()
    expected = api.fetch_report(api.submit_job(request))
    normal_seconds, processes, url = time.monotonic() - start, list_processes(), None
    start = time.monotonic()
    if is_mid_task:
        url = api.submit_job(request)
        wait_for_busy_worker(processes[:1])
    for process in processes:
        process.suspend()
    try:
        report = api.fetch_report(url or api.submit_job(request))
        frozen_seconds = time.monotonic() - start
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()
    delay = frozen_seconds - normal_seconds
    measured = f"{delay:.1f} s ({frozen_seconds:.1f} s against {normal_seconds:.1f} s)"
    is_met = delay < _MAX_DELAY_SECONDS and report == expected
    return BenchmarkRow(
        title, measured, f"Under {_MAX_DELAY_SECONDS} s, with the same report", is_met
    )


def measure(start_count: int = 50) -> list[BenchmarkRow]:
    rows = [measure_starts(start_count)]
    with tempfile.TemporaryDirectory() as directory:
        for is_mid_task, when in ((False, "before the job"), (True, "in mid-task")):
            with ServerProcess(directory, workers=2) as server:
                title, list_processes = (
                    f"Delay by a worker frozen {when}",
                    lambda: server.list_workers()[:1],
                )
                rows.append(measure_freeze(title, server, list_processes, is_mid_task=is_mid_task))
        with ComposeCluster(Path(directory)) as compose:
            command, title = compose.workers[0], "Delay by a host frozen in mid-task"
            processes = [*command.list_workers(), psutil.Process(command.process.pid)]
            rows.append(measure_freeze(title, compose.api, lambda: processes, is_mid_task=True))
    return rows


if __name__ == "__main__":
    print_table(measure(*map(int, sys.argv[1:])))
