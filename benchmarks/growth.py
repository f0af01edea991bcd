"""Time and memory of each group at ten times the rows, the bits and the clauses.

The base is 10,000 rows of 100 bits with 10% noise, and 100 clauses per class, through the Python
API. Each group runs alone, and includes training the machine. An inspection has all its groups and
no training. Time is CPU time. Memory is the peak that tracemalloc sees, numpy's arrays included.
"""

import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import tmdiag
from benchmarks.table import BenchmarkRow, print_table
from testing import datasets

_BASE = {"rows": 10_000, "bits": 100, "clauses": 100}
_MAX_GROWTH = 12
# Clauses, features and shape come from the same examination as the automata.
_GROUPS = ("data", "accuracy", "curve", "ablation", "automata", "diagnosis")


def measure() -> Iterator[BenchmarkRow]:
    _measure_groups({"rows": 200, "bits": 49, "clauses": 4})  # loads the kernels and the learners
    base = _measure_groups(_BASE)
    for axis, size in _BASE.items():
        larger = _measure_groups(_BASE | {axis: 10 * size})
        worst = [max((larger[name][k] / base[name][k], name) for name in base) for k in (0, 1)]
        measured = "; ".join(
            f"{title} {ratio:.1f} times ({name})"
            for title, (ratio, name) in zip(("time", "memory"), worst, strict=True)
        )
        is_met = max(worst)[0] <= _MAX_GROWTH
        yield BenchmarkRow(
            f"Ten times the {axis}, worst group", measured, f"At most {_MAX_GROWTH} times", is_met
        )


def _measure_groups(size: dict[str, int]) -> dict[str, tuple[float, int]]:
    data = datasets.make_planted_workload(size["rows"], size["bits"])
    labels = np.where(np.arange(len(data.Y)) % 10, data.Y, data.Y[::-1])
    settings = {"nClauses": size["clauses"], "T": size["clauses"] // 4}
    machine = tmdiag.ClassicTM(size["bits"], 3, size["clauses"], 64, 3.0, settings["T"], seed=1)
    machine.fit(data.X, labels)
    with ThreadPoolExecutor(1) as executor:
        diagnose = partial(tmdiag.diagnose, data.X, labels, settings, executor=executor)
        runs = {group: partial(diagnose, groups=[group]) for group in _GROUPS}
        runs["inspection"] = partial(tmdiag.inspect, machine, data.X, labels)
        return {name: _measure_time_and_memory(run) for name, run in runs.items()}


def _measure_time_and_memory(run: Callable[[], object]) -> tuple[float, int]:
    """Tracing slows Python down, so the time comes from a run of its own."""
    start = time.process_time()
    run()
    elapsed = time.process_time() - start
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return elapsed, peak


if __name__ == "__main__":
    print_table(measure())
