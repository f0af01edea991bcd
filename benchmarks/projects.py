"""How long a large project takes to open.

The store is filled directly, with three findings in each report. A project exists from its first
job, so the empty one has a single job without a report. Each figure is a real service's CPU
time for a request, which gives the last 10 revisions.
"""

import tempfile
from contextlib import closing
from pathlib import Path

import psutil

from benchmarks.table import BenchmarkRow, print_table
from service.jobs.store import JobStore
from service.routes.examples import EXAMPLE_REPORT_PAIR
from testing.job_stores import store_job
from testing.reports import make_finding
from testing.servers import ServerProcess, read_cpu_seconds
from tmdiag.reports.schemas import Report

_CASES, _REVISIONS = 50, 200
_REQUESTS = {"empty": 300, "large": 100}


def _populate_store(path: Path) -> None:
    findings = [make_finding(name) for name in ("drift", "overfitted", "weak-slices")]
    report = Report.model_validate(EXAMPLE_REPORT_PAIR["after"] | {"findings": findings})
    path.parent.mkdir()
    with closing(JobStore(path)) as store:
        store_job(store, None, project="empty")
        for revision in range(_REVISIONS):
            for case in range(_CASES):
                store_job(store, report, project="large", case=f"case {case}", revision=revision)


def _measure_cpu_ms(server: ServerProcess, url: str, count: int) -> float:
    process = psutil.Process(server.process.pid)
    server.http.get(url)
    start = read_cpu_seconds(process)
    for _ in range(count):
        server.http.get(url).raise_for_status()
    return 1000 * (read_cpu_seconds(process) - start) / count


def measure() -> list[BenchmarkRow]:
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        _populate_store(Path(directory) / "data" / "jobs.sqlite")
        with ServerProcess(directory) as server:
            for name in ("html", "json"):
                empty, large = (
                    _measure_cpu_ms(server, f"/v1/projects/{project}?format={name}", count)
                    for project, count in _REQUESTS.items()
                )
                title = f"A project of {_CASES} cases and {_REVISIONS} revisions as {name}"
                measured = f"{large / empty:.1f} times an empty one: {large:.1f} and {empty:.1f} ms"
                rows.append(BenchmarkRow(title, measured, "at most 10 times", large <= 10 * empty))
    return rows


if __name__ == "__main__":
    print_table(measure())
