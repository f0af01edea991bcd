"""64 clients ask for 10,000 reports at once: `[REPORTS]` sets another number.

Most are small diagnoses and inspections. The rest are reruns, comparisons, judgements of a
revision and tuned models. The queue has room for only 40 jobs, so that it fills; a client that gets
429 tries again when told to. Memory is the proportional set size of all the service's processes,
after each tenth of the reports.
"""

import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

from benchmarks.reliability.fairness import measure_memory_bytes
from benchmarks.table import BenchmarkRow, print_table
from testing import workloads
from testing.servers import ServerProcess

_CLIENTS = 64


class RequestCase(NamedTuple):
    method: str
    path: str
    body: Any
    expected: Any


def build_request_cases(server: ServerProcess) -> list[RequestCase]:
    """Return 200 cases. Expected replies come from the library, or else from the idle service."""
    quick, exported, tuning_request = (
        workloads.make_quick_request(),
        workloads.load_example("inspect"),
        workloads.make_tuning_request(),
    )
    report, inspected = (
        workloads.compute_expected_report(quick),
        workloads.compute_expected_report(exported, retrains=False),
    )
    for revision in "12":
        server.fetch_report(
            job := server.submit_job(quick | {"project": "load", "revision": revision})
        )

    def record_idle_response(method: str, path: str, body: Any = None) -> RequestCase:
        reply = server.http.request(method, path, json=body).raise_for_status()
        return RequestCase(method, path, body, reply.json())

    common_cases = [
        RequestCase("POST", "/v1/diagnose", quick, report),
        RequestCase("POST", "/v1/inspect", exported, inspected),
    ]
    rare_cases = [
        RequestCase("POST", f"{job}/rerun", None, report),
        record_idle_response(
            "POST", "/v1/compare", {"before": report, "after": job.rpartition("/")[2]}
        ),
        record_idle_response("GET", "/v1/projects/load/revisions/2"),
    ]
    tuning = RequestCase(
        "POST", "/v1/tune", tuning_request, workloads.compute_expected_model(tuning_request)
    )
    return [tuning, *islice(cycle(4 * common_cases + rare_cases), 199)]


def send_with_retry(server: ServerProcess, case: RequestCase) -> Counter[str]:
    (method, path, body, expected), outcomes = case, Counter()
    while (response := server.http.request(method, path, json=body)).status_code == 429:
        outcomes["refusals with 429"] += 1
        time.sleep(int(response.headers["retry-after"]))
    outcomes["right answers" if response.json() == expected else "other replies"] += 1
    return outcomes


def measure(n_reports: int = 10_000) -> list[BenchmarkRow]:
    outcomes, memory = Counter(), []
    with (
        tempfile.TemporaryDirectory() as directory,
        ServerProcess(directory, workers=2, max_queued_jobs=36) as server,
        ThreadPoolExecutor(_CLIENTS) as clients,
    ):
        results = clients.map(
            partial(send_with_retry, server), islice(cycle(build_request_cases(server)), n_reports)
        )
        for count, outcome in enumerate(results, 1):
            outcomes += outcome
            if count % (n_reports // 10) == 0:
                memory.append(measure_memory_bytes(server) / 1e6)
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())
    return [
        BenchmarkRow(
            f"{_CLIENTS} clients", counts, "A report or a 429", not outcomes["other replies"]
        ),
        BenchmarkRow(
            "Memory after each tenth",
            ", ".join(f"{size:.0f}" for size in memory) + " MB",
            "Grows by under 3% in the second half",
            memory[-1] < 1.03 * memory[4],
        ),
    ]


if __name__ == "__main__":
    print_table(measure(*map(int, sys.argv[1:])))
