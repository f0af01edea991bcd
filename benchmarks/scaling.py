"""One job on two single-threaded workers, against one.

The job is the default diagnosis of 20,000 x 200 samples with 200 clauses per class, timed over
HTTP. It is run twice on each service, and the faster run counts. The reports must be equal.
"""

import tempfile
import time

from benchmarks.table import BenchmarkRow, print_table
from testing import workloads
from testing.servers import ServerProcess


def measure_diagnosis(n_workers: int) -> tuple[float, object]:
    body, times = workloads.make_request(20_000, n_bits=200, n_clauses=200), []
    with (
        tempfile.TemporaryDirectory() as directory,
        ServerProcess(directory, workers=n_workers) as server,
    ):
        server.wait_for_workers(n_workers)
        for _ in range(2):
            start = time.perf_counter()
            report = server.fetch_report(server.submit_job(body))
            times.append(time.perf_counter() - start)
    return min(times), report


def measure() -> list[BenchmarkRow]:
    (serial_seconds, serial_report), (parallel_seconds, parallel_report) = (
        measure_diagnosis(1),
        measure_diagnosis(2),
    )
    reports = "equal" if serial_report == parallel_report else "different"
    measured = f"{serial_seconds / parallel_seconds:.2f} times "
    measured += f"({parallel_seconds:.1f} s against {serial_seconds:.1f} s), {reports} reports"
    is_met = serial_report == parallel_report and serial_seconds >= 1.7 * parallel_seconds
    return [
        BenchmarkRow(
            "Two workers against one, on a large job", measured, "At least 1.7 times", is_met
        )
    ]


if __name__ == "__main__":
    print_table(measure())
