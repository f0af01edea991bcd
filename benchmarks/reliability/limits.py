"""A request just past each default limit, with 1 GiB of address space to spare and 30 s (Linux).

Then the other side: a request of all Fashion-MNIST's size with 2,000 clauses per class, as JSON.
"""

import json
import tempfile
import time

import numpy as np

from benchmarks.table import BenchmarkRow, print_table
from service.settings import Settings, format_variable_name
from testing import overloads, workloads
from testing.servers import ServerProcess

_SPARE_BYTES, _SECONDS = 2**30, 30


def measure_rejection(server: ServerProcess, case: str) -> BenchmarkRow:
    setting, make = overloads.OVER_LIMIT_CASES[case]
    arguments = make(Settings())
    start = time.perf_counter()
    response = server.http.post("/v1/diagnose", **arguments, timeout=_SECONDS)
    measured = f"{response.status_code} in {time.perf_counter() - start:.2f} s"
    is_met = response.status_code == 413 and format_variable_name(setting) in response.text
    return BenchmarkRow(
        f"Past `{format_variable_name(setting)}`: {case}",
        measured,
        "413, naming the setting",
        is_met,
    )


def measure_admission(server: ServerProcess) -> BenchmarkRow:
    def generate_samples(n_rows: int) -> dict[str, object]:
        rows = workloads.generate_planted_samples(n_rows, 784, seed=n_rows)[0]
        return {"bits": rows.tolist(), "labels": (np.arange(n_rows) % 10).tolist()}

    machine = {"nClauses": 2000, "nStates": 128, "teams": [[-100] * (2000 * 2 * 784)] * 10}
    body = json.dumps(
        {
            "samples": generate_samples(60_000),
            "evalSamples": generate_samples(10_000),
            "machine": machine,
        }
    )
    start = time.perf_counter()
    response = server.http.post("/v1/diagnose", content=body, headers=workloads.ASYNC_HEADERS)
    measured = f"{response.status_code} in {time.perf_counter() - start:.1f} s"
    title = f"70,000 x 784 samples and 10 exported teams of 2,000 clauses: {len(body) / 1e6:.0f} MB"
    return BenchmarkRow(title, measured, "202", response.status_code == 202)


def measure() -> list[BenchmarkRow]:
    with tempfile.TemporaryDirectory() as directory:
        with ServerProcess(directory) as server:
            overloads.limit_memory(server, _SPARE_BYTES)
            rows = [measure_rejection(server, case) for case in overloads.OVER_LIMIT_CASES]
        with ServerProcess(directory) as server:
            return [*rows, measure_admission(server)]


if __name__ == "__main__":
    print_table(measure())
