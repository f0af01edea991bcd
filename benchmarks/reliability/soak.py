"""Kill a worker, the scheduler or the server 50 times under load: `[KILLS]` sets another number.

The processes are those of compose.yaml. Four clients post diagnoses, tunings and reruns with
idempotency keys, and retry as a real client would. Each kill is a SIGKILL while a worker computes.
A job that meets ten kills fails by design, so after every nine the jobs of that moment may finish.
In the end, every job that was acknowledged must have the library's report or model, its project
must list every diagnosis, and no other job and no orphaned process may exist.
"""

import random
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched
from pathlib import Path

import httpx

from benchmarks.table import BenchmarkRow, print_table
from testing import workloads
from testing.clusters import ComposeCluster
from testing.servers import ServerProcess, is_alive, wait_for_busy_worker, wait_until

_BODIES = [
    workloads.make_quick_request(),
    workloads.make_medium_request(),
    workloads.make_request(500, effort="quick"),
]
_TUNING = len(_BODIES)
_CLIENTS = 4
_KILLS_PER_SERIES = 9


def retry_request(send) -> httpx.Response:
    """Call `send` until it returns a response other than 429 or 503."""

    def try_request() -> httpx.Response | None:
        with suppress(httpx.TransportError):
            if (response := send()).status_code not in (429, 503):
                return response
        time.sleep(0.2)
        return None

    return wait_until(try_request, 900)


def run_client(api: ServerProcess, seed: int, stop_event: threading.Event) -> dict[str, int]:
    """Post jobs one after another. Returns the index of each job's body, by its URL."""
    rng, jobs = random.Random(seed), {}

    def post(index: int, path: str, body: object) -> str:
        key = uuid.uuid4().hex
        metadata = {} if index == _TUNING else {"project": "soak", "revision": "1", "case": key}
        arguments = {
            "json": body,
            "params": metadata,
            "headers": workloads.ASYNC_HEADERS | {"Idempotency-Key": key},
        }
        url = (
            retry_request(lambda: api.http.post(path, **arguments))
            .raise_for_status()
            .headers["location"]
        )
        jobs[url] = index
        retry_request(lambda: api.http.get(f"{url}/report"))
        return url

    while not stop_event.is_set():
        if (index := rng.randrange(_TUNING + 1)) == _TUNING:
            post(index, "/v1/tune", workloads.make_tuning_request())
        else:
            url = post(index, "/v1/diagnose", _BODIES[index])
            if rng.random() < 0.3:
                post(index, f"{url}/rerun", None)
    return jobs


def kill_and_restart(compose: ComposeCluster, target: str) -> int:
    """Kill the `target` process and restart it. Return the number of orphans that it left."""
    compose.api.wait_for_workers(1)
    busy = wait_for_busy_worker(
        wait_until(
            lambda: [worker for command in compose.workers for worker in command.list_workers()]
        )
    )
    if target == "worker":
        busy.kill()
        return 0
    command = compose.api if target == "server" else compose.scheduler
    children = command.list_descendants()
    command.kill()
    command.start().wait_for_log_entry("listening")
    with suppress(AssertionError):
        wait_until(lambda: not any(map(is_alive, children)), 10)
    return sum(map(is_alive, children))


def wait_for_current_jobs(api: ServerProcess) -> None:
    for job in retry_request(lambda: api.http.get("/v1/jobs")).json()["jobs"]:
        if job["status"] in ("queued", "running"):
            api.http.get(f"/v1/jobs/{job['id']}/report")


def measure(n_kills: int = 50) -> list[BenchmarkRow]:
    targets = (["worker", "scheduler", "server"] * n_kills)[:n_kills]
    random.Random(0).shuffle(targets)
    expected = [
        *map(workloads.compute_expected_report, _BODIES),
        workloads.compute_expected_model(workloads.make_tuning_request()),
    ]
    stop_event = threading.Event()
    with (
        tempfile.TemporaryDirectory() as directory,
        ComposeCluster(Path(directory)) as compose,
        ThreadPoolExecutor(_CLIENTS) as threads,
    ):
        clients = [
            threads.submit(run_client, compose.api, seed, stop_event) for seed in range(_CLIENTS)
        ]
        try:
            orphans = 0
            for series in batched(targets, _KILLS_PER_SERIES, strict=False):
                for target in series:
                    orphans += kill_and_restart(compose, target)
                    time.sleep(2)
                wait_for_current_jobs(compose.api)
        finally:
            stop_event.set()
        jobs = {url: index for client in clients for url, index in client.result().items()}
        results = {
            url: compose.api.http.get(f"{url}/{'model' if index == _TUNING else 'report'}").json()
            for url, index in jobs.items()
        }
        cases = compose.api.http.get("/v1/projects/soak/revisions/1").json()["cases"]
        page = compose.api.http.get("/v1/jobs", params={"limit": 1000}).json()["jobs"]
    correct_count = sum(results[url] == expected[index] for url, index in jobs.items())
    extra_count = sum(f"/v1/jobs/{job['id']}" not in jobs for job in page)
    filed = {f"/v1/jobs/{case['jobAfter']}" for case in cases if case["verdict"] == "new"}
    unfiled = sum(url not in filed for url, index in jobs.items() if index != _TUNING)
    kills = ", ".join(f"{count} of a {name}" for name, count in Counter(targets).items())
    measured = f"{correct_count} of {len(jobs)} right, {extra_count} extra, "
    measured += f"{unfiled} unfiled, {orphans} orphans"
    measured += "".join(f"; {job['error']['detail']}" for job in page if job["error"])
    is_met = correct_count == len(jobs) and extra_count == unfiled == orphans == 0
    return [BenchmarkRow(f"Kills under load: {kills}", measured, "Nothing lost", is_met)]


if __name__ == "__main__":
    print_table(measure(*map(int, sys.argv[1:])))
