"""What the service adds: its start, an inspection, and the way to the workers and back.

Start to ready: from starting `tmdiag serve` with two workers until `/readyz` counts both, against
a Python that imports numpy, numba, scikit-learn's ensembles, Dask, FastAPI and uvicorn. Medians
of three. The uncached start has an empty kernel cache, and is timed once.

Inspection: a trained machine of 5 classes with 40 clauses each on 40 bits, and 3,000 samples as
JSON arrays. The whole POST on an open connection, against `json.loads` of its body. Medians of 30.

Overhead: the default diagnosis of 3,000 x 49 samples over HTTP, against the library on threads,
both from the same JSON text. Medians of five.

Cancelling: both workers are in trainings of minutes. From the cancel until a job of a few
milliseconds, queued behind it, has its report. The slowest of five.

Parsing: the slowest `/healthz` while 70,000 x 784 bits are posted as JSON arrays and accepted.
"""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np

import tmdiag
from benchmarks.table import BenchmarkRow, print_table
from testing import workloads
from testing.servers import ServerProcess
from tmdiag import api
from tmdiag.data.request import Request
from tmdiag.evaluation.preparation import prepare_study

_IMPORTS = "import numpy, numba, sklearn.ensemble, distributed, fastapi, uvicorn"
_JSON = {"Content-Type": "application/json"}


def measure_seconds(action) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measure_median_seconds(count: int, *actions) -> list[float]:
    """Return each action's median time. Runs are interleaved, so that load affects all equally."""
    rounds = [[measure_seconds(action) for action in actions] for _ in range(count)]
    return [median(times) for times in zip(*rounds, strict=True)]


def measure_startup_seconds(**env: str) -> float:
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        with ServerProcess(directory, workers=2, env=env) as server:
            server.wait_for_workers(2)
            return time.perf_counter() - start


def measure_startup() -> list[BenchmarkRow]:
    (import_seconds,) = measure_median_seconds(
        3, lambda: subprocess.run([sys.executable, "-c", _IMPORTS], check=True)
    )
    cached = median(measure_startup_seconds() for _ in range(3))
    with tempfile.TemporaryDirectory() as cache:
        uncached = measure_startup_seconds(NUMBA_CACHE_DIR=cache)
    measured = (
        f"{cached / import_seconds:.1f} times ({cached:.1f} s against {import_seconds:.1f} s)"
    )
    target = "At most 3 times importing its libraries"
    return [
        BenchmarkRow(
            "Start to ready, kernels cached", measured, target, cached <= 3 * import_seconds
        ),
        BenchmarkRow("Start to ready, kernels not cached", f"{uncached:.0f} s"),
    ]


def measure_inspection(server: ServerProcess) -> BenchmarkRow:
    bits, labels = workloads.generate_planted_samples(3000, 40)
    labels = np.where(bits[:, 4] & bits[:, 5], 3 + bits[:, 6], labels)
    teams = tmdiag.ClassicTM(40, 5, 40, 64, 3.0, seed=1).fit(bits, labels, epochs=5).states
    machine = {"nClauses": 40, "nStates": 64, "teams": teams.reshape(5, -1).tolist()}
    samples = {"bits": bits.tolist(), "labels": labels.tolist()}
    body = json.dumps({"machine": machine, "samples": samples}).encode()
    parse_seconds, post_seconds = measure_median_seconds(
        30,
        lambda: json.loads(body),
        lambda: server.http.post("/v1/inspect", content=body, headers=_JSON).raise_for_status(),
    )
    return BenchmarkRow(
        "`/v1/inspect` of 200 clauses x 40 bits, 3,000 samples",
        f"{post_seconds / parse_seconds:.1f} times "
        f"({1e3 * post_seconds:.0f} ms against {1e3 * parse_seconds:.1f} ms)",
        "At most 12 times `json.loads` of its body",
        post_seconds <= 12 * parse_seconds,
    )


def measure_overhead(server: ServerProcess) -> BenchmarkRow:
    body = json.dumps(workloads.make_request(3000)).encode()
    library_seconds, service_seconds = measure_median_seconds(
        5,
        lambda: api.run_study(prepare_study(Request.from_json(body))),
        lambda: server.http.post("/v1/diagnose", content=body, headers=_JSON).raise_for_status(),
    )
    measured = f"{service_seconds / library_seconds:.2f} times "
    measured += f"({service_seconds:.2f} s against {library_seconds:.2f} s)"
    return BenchmarkRow("`/v1/diagnose` against the library", measured)


def measure_cancellation(server: ServerProcess) -> BenchmarkRow:
    def cancel() -> float:
        long_job = server.submit_job(workloads.make_long_request())
        server.wait_for_busy_workers(2)
        short_job = server.submit_job(workloads.make_quick_request())
        return measure_seconds(
            lambda: (server.http.post(f"{long_job}/cancel"), server.fetch_report(short_job))
        )

    slowest = max(cancel() for _ in range(5))
    return BenchmarkRow(
        "Cancelling frees the workers", f"{slowest:.2f} s", "About a second", slowest < 1.5
    )


def measure_parsing(server: ServerProcess) -> BenchmarkRow:
    row = json.dumps([0, 1] * 392).encode()
    rows, labels = b",".join([row] * 70_000), json.dumps([0, 1] * 35_000).encode()
    body = b'{"samples": {"bits": [%b], "labels": %b}}' % (rows, labels)
    command = ["curl", "-sf", f"{server.url}/v1/diagnose", "-H", "Prefer: respond-async"]
    times = []
    with tempfile.NamedTemporaryFile() as file, ThreadPoolExecutor(1) as thread:
        file.write(body)
        file.flush()
        upload = thread.submit(subprocess.check_output, [*command, "-XPOST", "-T", file.name])
        start = time.perf_counter()
        while not upload.done():
            times.append(measure_seconds(lambda: server.http.get("/healthz")))
            time.sleep(0.005)
    elapsed = time.perf_counter() - start
    server.http.delete(f"/v1/jobs/{json.loads(upload.result())['id']}")
    measured = f"{1e3 * max(times):.0f} ms at most, over the {elapsed:.1f} s that it takes"
    return BenchmarkRow(f"`/healthz` while {len(body) / 1e6:.0f} MB of JSON is read", measured)


def measure() -> list[BenchmarkRow]:
    with tempfile.TemporaryDirectory() as directory, ServerProcess(directory, workers=2) as server:
        server.wait_for_workers(2)
        rows = [
            measure_row(server)
            for measure_row in (
                measure_inspection,
                measure_overhead,
                measure_cancellation,
                measure_parsing,
            )
        ]
    return rows + measure_startup()


if __name__ == "__main__":
    print_table(measure())
