"""All of Fashion-MNIST with 2,000 clauses per class, to its report: `[EPOCHS]` sets the length.

It needs Debian's dataset-fashion-mnist. Growth is as in `fairness`, whose light job runs beside it.
"""

import sys
import tempfile
import time

from benchmarks.reliability.fairness import measure_light_job, measure_memory_bytes
from benchmarks.table import BenchmarkRow, print_table
from testing import workloads
from testing.datasets import load_fashion_mnist_workload
from testing.servers import ServerProcess
from tmdiag.data.request import Request
from tmdiag.diagnosis.cost import estimate_job_cost
from tmdiag.evaluation.preparation import prepare_study


def measure(epochs: int = 15) -> list[BenchmarkRow]:
    data = load_fashion_mnist_workload(60_000, 10_000)
    body = {
        "samples": workloads.pack_samples(data.X, data.Y),
        "evalSamples": workloads.pack_samples(data.test_X, data.test_Y),
        "machine": {"nClauses": 2000, "T": 50, "s": 10},
        "options": {"epochs": epochs},
    }
    estimate = estimate_job_cost(prepare_study(Request.from_fields(body))).estimate_memory(2)
    with tempfile.TemporaryDirectory() as directory, ServerProcess(directory, workers=2) as server:
        server.wait_for_workers(2)
        idle_seconds, initial_bytes, start = (
            measure_light_job(server),
            measure_memory_bytes(server),
            time.perf_counter(),
        )
        url, growth_bytes, loaded_seconds = server.submit_job(body), [], []
        while server.fetch_status(url) in ("queued", "running"):
            growth_bytes.append(measure_memory_bytes(server) - initial_bytes)
            if len(growth_bytes) % 40 == 10:
                loaded_seconds.append(measure_light_job(server))
            time.sleep(0.5)
        seconds, diagnosis = time.perf_counter() - start, server.fetch_report(url)["diagnosis"]
    outcome = f"{diagnosis['cause']} at {diagnosis['machineAccuracy']:.1%} in {seconds:.0f} s"
    memory = f"{max(growth_bytes) / 1e6:.0f} MB; estimated {estimate / 1e6:.0f} MB"
    waits = f"at most {max(loaded_seconds):.1f} s; alone {idle_seconds:.1f} s"
    return [
        BenchmarkRow(f"Fashion-MNIST, {epochs} epochs", outcome, "A report", True),
        BenchmarkRow("Its growth", memory, "Within the estimate", max(growth_bytes) <= estimate),
        BenchmarkRow(
            "A light job beside it",
            waits,
            "5 s + 4 x alone",
            max(loaded_seconds) < 5 + 4 * idle_seconds,
        ),
    ]


if __name__ == "__main__":
    print_table(measure(*map(int, sys.argv[1:])))
