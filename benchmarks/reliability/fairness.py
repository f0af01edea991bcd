"""Small requests that cost much, and light work beside heavy work, at the default settings (Linux).

Each process may map 1 GiB more than it began with. Growth is the peak of the proportional set size
of all the service's processes.
"""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import psutil

from benchmarks.table import BenchmarkRow, print_table
from testing import overloads, workloads
from testing.servers import ServerProcess

_MAX_GROWTH_BYTES, _BATCH_SECONDS = 512e6, 0.5
_GUN = {"nBits": 49, "nClasses": 3, "nClauses": 40}
_LIGHT_JOB = workloads.make_request(500, effort="quick")
_DECREASING_EPOCHS = [10**6] * 4 + [400_000, 150_000, 60_000, 25_000]
_ADMITTED = {
    "4 classes of a million weighted clauses": lambda: overloads.make_diagnosis_post(
        4, 4, kind="weighted", nClauses=10**6
    )
}


def measure_memory_bytes(server: ServerProcess) -> int:
    total = 0
    for process in (psutil.Process(server.process.pid), *server.list_descendants()):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def measure_memory_growth(
    server: ServerProcess, title: str, work: Callable[[], int]
) -> BenchmarkRow:
    before = peak = measure_memory_bytes(server)
    with ThreadPoolExecutor(1) as thread:
        start, future = time.perf_counter(), thread.submit(lambda: (work(), time.perf_counter()))
        while not future.done():
            peak = max(peak, measure_memory_bytes(server))
            time.sleep(0.05)
    status, end = future.result()
    measured = f"{status} in {end - start:.2f} s, {(peak - before) / 1e6:.0f} MB"
    is_met = status in (200, 201, 413, 422) and peak - before < _MAX_GROWTH_BYTES
    return BenchmarkRow(title, measured, "An answer or a refusal, under 512 MB", is_met)


def post(server: ServerProcess, path: str, arguments: dict[str, bytes]) -> int:
    return server.http.post(path, **arguments).status_code


def open_stream(server: ServerProcess, machine: dict[str, object]) -> str:
    return server.http.post("/v1/streams", json={"machine": machine}).headers["location"]


def make_batch_body(seq: int, n_rows: int, n_bits: int, n_classes: int) -> bytes:
    rng = np.random.default_rng(seq)
    bits, labels = rng.integers(0, 2, (n_rows, n_bits)), rng.integers(0, n_classes, n_rows)
    samples = {"bits": bits.tolist(), "labels": labels.tolist()}
    return json.dumps({"seq": seq, "samples": samples}, separators=(",", ":")).encode()


def open_idle_streams(server: ServerProcess) -> int:
    for _ in range(30):
        url = open_stream(server, {"nBits": 1, "nClasses": 2, "nClauses": 150_000})
        status = post(server, f"{url}/batches", {"content": make_batch_body(0, 2, 1, 2)})
    return status


def measure_light_batches(
    server: ServerProcess, title: str, work: Callable[[], int]
) -> BenchmarkRow:
    stream_url, seconds = open_stream(server, _GUN), []
    bodies = [make_batch_body(seq, 100, 49, 3) for seq in range(1000)]
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(work)
        while bodies and not (seconds and future.done()):
            start = time.perf_counter()
            assert post(server, f"{stream_url}/batches", {"content": bodies.pop(0)}) == 200
            seconds.append(time.perf_counter() - start)
            time.sleep(0.05)
    measured = f"at most {max(seconds):.2f} s in {len(seconds)}; that one got {future.result()}"
    return BenchmarkRow(
        f"Light batches beside {title}", measured, "0.5 s", max(seconds) < _BATCH_SECONDS
    )


def prepare_heavy_batch(
    server: ServerProcess, machine: dict[str, object], n_rows: int
) -> Callable[[], int]:
    body = make_batch_body(0, n_rows, machine["nBits"], machine["nClasses"])
    return partial(post, server, f"{open_stream(server, machine)}/batches", {"content": body})


def request_large_report(server: ServerProcess) -> int:
    """Create a report of 46 MB, and then request it as JSON, as a page and in a comparison."""
    samples = {"bits": np.eye(4, 200_000, dtype=int).tolist(), "labels": [0, 1, 0, 1]}
    url = server.submit_job({"samples": samples, "machine": {"nClauses": 2}})
    for path in (f"{url}/report", url.removeprefix("/v1")):
        server.http.get(path).raise_for_status()
    sides = dict.fromkeys(["before", "after"], url.rpartition("/")[2])
    return server.http.post("/v1/compare", json=sides).status_code


def measure_light_job(server: ServerProcess) -> float:
    start = time.perf_counter()
    server.http.post("/v1/diagnose", json=_LIGHT_JOB).raise_for_status()
    return time.perf_counter() - start


def measure_light_jobs(server: ServerProcess) -> Iterator[BenchmarkRow]:
    idle_seconds = min(measure_light_job(server) for _ in range(2))
    make_long_job = partial(workloads.make_request, 100)
    for title, jobs in (
        ("one job of 100,000 epochs", [make_long_job(n_bits=8, epochs=100_000)]),
        ("four such jobs, and two more that wait", [make_long_job(epochs=100_000)] * 6),
        ("six jobs of long kernel calls", [workloads.make_long_request()] * 6),
        (
            "four long jobs, and four that went ahead",
            [make_long_job(epochs=n) for n in _DECREASING_EPOCHS],
        ),
    ):
        urls = list(map(server.submit_job, jobs))
        time.sleep(1)
        loaded_seconds = measure_light_job(server)
        measured = f"{loaded_seconds:.1f} s; alone {idle_seconds:.1f} s"
        yield BenchmarkRow(
            f"A light job beside {title}",
            measured,
            "5 s + 4 x alone",
            loaded_seconds < 5 + 4 * idle_seconds,
        )
        if len(jobs) > 1:
            yield measure_light_batches(
                server, "those jobs", prepare_heavy_batch(server, _GUN, 20_000)
            )
        for url in urls[::-1]:
            server.http.delete(url)


def measure() -> list[BenchmarkRow]:
    many = {"kind": "weighted", "nBits": 4, "nClasses": 1000, "nClauses": 2000}
    wide = {"nBits": 784, "nClasses": 10, "nClauses": 100}
    with tempfile.TemporaryDirectory() as directory, ServerProcess(directory, workers=2) as server:
        server.wait_for_workers(2)
        rows = list(measure_light_jobs(server))
        for title, work in (
            ("2,000 rows of 1,000 classes", prepare_heavy_batch(server, many, 2000)),
            ("a batch of 30 MB", prepare_heavy_batch(server, wide, 19_000)),
            ("a large report", partial(request_large_report, server)),
        ):
            rows.append(measure_light_batches(server, title, work))
        overloads.limit_memory(server, 2**30)
        for title, make in (overloads.AMPLIFICATION_CASES | _ADMITTED).items():
            rows.append(measure_memory_growth(server, title, partial(post, server, *make())))
        return [
            *rows,
            measure_memory_growth(
                server, "30 streams of 150,000 clauses", lambda: open_idle_streams(server)
            ),
        ]


if __name__ == "__main__":
    print_table(measure())
