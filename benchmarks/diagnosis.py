"""A whole default diagnosis over HTTP on two workers, in fits of another library.

The small ones are medians of five, with a new seed each time, posted as JSON arrays. The large one
is posted as packed bits and runs once. Memory is the highest peak among the service's processes.
"""

import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.peers import measure_fit
from benchmarks.serving import measure_median_seconds, measure_seconds
from benchmarks.table import BenchmarkRow, print_table
from testing import datasets
from testing.servers import ServerProcess
from testing.workloads import pack_samples

_MAX_FITS = 4
_MAX_MEMORY_BYTES = 2e9


def measure() -> Iterator[BenchmarkRow]:
    with tempfile.TemporaryDirectory() as directory, ServerProcess(directory, workers=2) as server:
        server.wait_for_workers(2)
        fit_seconds = measure_fit("pyTsetlinMachine", datasets.make_shuffled_workload()).seconds
        for name, data, machine in (
            ("healthy", datasets.make_planted_workload(), {"nClauses": 40}),
            ("bad data", datasets.make_shuffled_workload(), {"nClauses": 40}),
            (
                "bad model, with its fix",
                datasets.make_planted_workload(),
                {"nClauses": 40, "s": 60},
            ),
        ):
            elapsed = _measure_diagnosis_seconds(server, data, machine)
            yield _make_row(
                f"Diagnosis of 3,000 x 49, {name}", elapsed, fit_seconds, "fits of pyTsetlinMachine"
            )
        yield from _measure_large_diagnosis(server)


def _measure_diagnosis_seconds(
    server: ServerProcess, data: datasets.Workload, machine: dict[str, Any]
) -> float:
    samples = {"bits": data.X.tolist(), "labels": data.Y.tolist()}
    bodies = [
        json.dumps({"samples": samples, "machine": machine, "options": {"seed": seed}})
        for seed in range(5)
    ]
    return measure_median_seconds(5, lambda: _post(server, bodies.pop()))[0]


def _measure_large_diagnosis(server: ServerProcess) -> Iterator[BenchmarkRow]:
    data = datasets.load_fashion_mnist_workload(60_000)
    epoch_seconds = measure_fit("tmu", replace(data, epochs=1)).seconds
    machine = {"nClauses": data.n_clauses, "T": data.T, "s": data.s}
    body = json.dumps({"samples": pack_samples(data.X, data.Y), "machine": machine})
    elapsed = measure_seconds(lambda: _post(server, body))
    yield _make_row(
        "Diagnosis of all Fashion-MNIST, 500 clauses per class",
        elapsed,
        epoch_seconds,
        "epochs of tmu",
    )
    peak = max(
        _read_peak_bytes(process.pid) for process in (server.process, *server.list_descendants())
    )
    yield BenchmarkRow(
        "Its memory, per process", f"{peak / 1e9:.2f} GB", "Under 2 GB", peak < _MAX_MEMORY_BYTES
    )


def _post(server: ServerProcess, body: str) -> None:
    server.http.post("/v1/diagnose", content=body).raise_for_status()


def _read_peak_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def _make_row(title: str, elapsed: float, unit_seconds: float, name: str) -> BenchmarkRow:
    measured = f"{elapsed / unit_seconds:.1f} {name} ({elapsed:.2f} s against {unit_seconds:.2f} s)"
    return BenchmarkRow(
        title, measured, f"At most {_MAX_FITS}", elapsed <= _MAX_FITS * unit_seconds
    )


if __name__ == "__main__":
    print_table(measure())
