"""Time to render reports and streams' timelines.

A report's figure is the least CPU time of five runs, after one that loads the templates. It has
every group and no diagnosis, which takes a fixed few lines. A tenfold one has ten times the bits,
clauses and listed rules.

The stream of `benchmarks.streams` gets about 50 batches a second, while its page is fetched once a
second, as an open browser tab does.
"""

import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import tmdiag
from benchmarks.streams import BATCH_SIZE, OPPONENT, TURN_MS, BatchSender
from benchmarks.table import BenchmarkRow, print_table
from testing.servers import ServerProcess
from tmdiag.data.options import GROUPS
from tmdiag.render.formats import render

_EARLIER_BATCHES, _BATCHES, _BATCHES_PER_SECOND = 150, 500, 50


def _measure_cpu_ms(action: Callable[[], object]) -> float:
    action()
    return 1000 * min(timeit.repeat(action, timer=time.process_time, number=1, repeat=5))


def _build_report(scale: int) -> tmdiag.Report:
    bits = np.random.default_rng(0).integers(0, 2, (600, 49 * scale))
    labels = bits[:, :3].sum(axis=1)
    groups = [group for group in GROUPS if group != "diagnosis"]
    options = {"groups": groups, "effort": "quick", "epochs": 2, "topClauses": 10 * scale}
    return tmdiag.diagnose(bits, labels, {"nClauses": 40 * scale}, options=options)


def _measure_watched_stream(server: ServerProcess) -> BenchmarkRow:
    ticks, sender = (
        OPPONENT.generate_ticks(BATCH_SIZE * (_EARLIER_BATCHES + _BATCHES), seed=1),
        BatchSender(server),
    )
    for _ in range(_EARLIER_BATCHES):
        sender.post(sender.build_body(ticks))
    page = sender.url.replace("/v1/", "/")
    server.http.get(page).raise_for_status()
    batch_ms, page_requests = [], []
    with ThreadPoolExecutor(1) as browser:
        for index, body in enumerate([sender.build_body(ticks) for _ in range(_BATCHES)]):
            if index % _BATCHES_PER_SECOND == 0:
                page_requests.append(browser.submit(server.http.get, page))
            time.sleep(1 / _BATCHES_PER_SECOND)
            batch_ms.append(sender.post(body))
    page_ms = 1000 * np.median(
        [request.result().elapsed.total_seconds() for request in page_requests]
    )
    p99_ms = np.percentile(batch_ms, 99)
    measured = f"99th percentile {p99_ms:.1f} ms; a refresh of the page takes {page_ms:.0f} ms"
    title = "A batch, while its stream's page is open"
    return BenchmarkRow(title, measured, f"at most {TURN_MS} ms", p99_ms <= TURN_MS)


def measure() -> list[BenchmarkRow]:
    reports, rows = (_build_report(1), _build_report(10)), []
    for name in ("html", "json"):
        small, large = (_measure_cpu_ms(partial(render, report, name)) for report in reports)
        sizes = " and ".join(f"{len(render(report, name)) / 1000:.0f}" for report in reports)
        measured = f"{large / small:.1f} times: {small:.2f} and {large:.2f} ms, {sizes} kB"
        title = f"A tenfold report as {name}, against one of 49 bits and 160 clauses"
        rows.append(BenchmarkRow(title, measured, "at most 12 times", large <= 12 * small))
    with tempfile.TemporaryDirectory() as directory, ServerProcess(directory) as server:
        return [*rows, _measure_watched_stream(server)]


if __name__ == "__main__":
    print_table(measure())
