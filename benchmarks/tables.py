"""Reading tables, and the command's start: python -m benchmarks.tables

Reading: CPU time from the path of a file to bits, with encoding, against that of `pandas.read_csv`
alone: the least of three readings each, in one fresh process. Memory is the growth of that
process's peak, after a small table has loaded the libraries. It includes the file itself, and the
bits at a byte each.

Replies: the slowest `/healthz`, asked every 10 ms, while a table is posted and accepted.

The command: wall time of a whole run, the median of five, with the kernels cached.
"""

import resource
import subprocess
import tempfile
import time
import timeit
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import pandas as pd
import polars as pl
import psutil

from benchmarks.table import BenchmarkRow, print_table
from testing.servers import ROOT, CommandProcess, ServerProcess
from tmdiag.data.sources import read_request

_ROWS = 600_000
_NUMBERS = "10 columns of numbers"


def measure() -> list[BenchmarkRow]:
    numbers = _generate_table(_NUMBERS)
    posted = [numbers[:count].write_csv().encode() for count in (20_000, 200_000)]
    return [
        *map(_measure_reading, _COLUMNS),
        *_measure_health_latency(posted),
        *_measure_commands(),
    ]


def _sample_categories(rng: np.random.RandomState, count: int) -> np.ndarray:
    return np.array([f"word {k}" for k in range(count)])[rng.randint(count, size=_ROWS)]


def _sample_log_columns(rng: np.random.RandomState) -> list[np.ndarray]:
    ids = np.char.add("user-", rng.permutation(_ROWS).astype(str))
    times = (np.datetime64("2024-01-01", "s") + 7 * np.arange(_ROWS)).astype(str)
    numbers = np.where(rng.rand(4, _ROWS) < 0.1, np.nan, rng.uniform(0, 800, (4, _ROWS)).round(3))
    return [ids, times, *numbers, *(_sample_categories(rng, 6) for _ in range(3))]


_COLUMNS = {
    _NUMBERS: lambda rng: rng.uniform(0, 800, (10, _ROWS)).round(3),
    "20 columns of counts": lambda rng: rng.randint(1000, size=(20, _ROWS)),
    "12 columns of 8 categories": lambda rng: [_sample_categories(rng, 8) for _ in range(12)],
    "10 columns of 40 categories": lambda rng: [_sample_categories(rng, 40) for _ in range(10)],
    "784 columns of bits": lambda rng: rng.randint(2, size=(784, _ROWS // 20), dtype=np.uint8),
    "ids, times, words and gaps": _sample_log_columns,
}


def _generate_table(name: str) -> pl.DataFrame:
    rng = np.random.RandomState(0)
    frame = pl.DataFrame({f"c{k}": column for k, column in enumerate(_COLUMNS[name](rng))})
    return frame.fill_nan(None).with_columns(label=rng.randint(7, size=len(frame)))


def _measure_reading(name: str) -> BenchmarkRow:
    with tempfile.TemporaryDirectory() as directory:
        _generate_table(name).write_csv(path := Path(directory, "table.csv"))
        size = path.stat().st_size
        with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
            tmdiag_seconds, pandas_seconds, growth, n_bits = pool.submit(
                _measure_reading_in_process, path
            ).result()
    return BenchmarkRow(
        f"{size / 1e6:.0f} MB of CSV to bits: {name}",
        f"{tmdiag_seconds / pandas_seconds:.1f} times pandas' time ({tmdiag_seconds:.2f} s); "
        f"{growth / size:.1f} times its size, {n_bits / size:.1f} of them bits",
        "at most 3; at most 5",
        tmdiag_seconds <= 3 * pandas_seconds and growth <= 5 * size,
    )


def _measure_reading_in_process(path: Path) -> tuple[float, float, int, int]:
    with path.open("rb") as file:
        read_request(b"".join(islice(file, 400)))
    before = psutil.Process().memory_info().rss
    n_bits = read_request(path).samples.bits.size
    growth = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    times = [
        min(timeit.repeat(partial(read, path), timer=time.process_time, number=1, repeat=3))
        for read in (read_request, pd.read_csv)
    ]
    return *times, growth, n_bits


def _measure_health_latency(tables: list[bytes]) -> Iterator[BenchmarkRow]:
    with tempfile.TemporaryDirectory() as directory, ServerProcess(directory) as server:
        for table in tables:
            max_seconds = _measure_max_latency(server, table)
            yield BenchmarkRow(
                f"`/healthz` while {len(table) / 1e6:.1f} MB of CSV are read",
                f"{1e3 * max_seconds:.0f} ms at worst",
            )


def _measure_max_latency(server: ServerProcess, table: bytes) -> float:
    url, headers = f"{server.url}/v1/diagnose", {"Prefer": "respond-async"}
    max_seconds = 0.0
    with ThreadPoolExecutor(1) as thread, httpx.Client(timeout=None, trust_env=False) as http:
        upload = thread.submit(http.post, url, content=table, headers=headers)
        while not upload.done():
            max_seconds = max(max_seconds, server.http.get("/healthz").elapsed.total_seconds())
            time.sleep(0.01)
    server.http.delete(upload.result().raise_for_status().headers["Location"])
    return max_seconds


def _measure_commands() -> Iterator[BenchmarkRow]:
    for arguments in ("diagnose --help", "diagnose examples/shots.csv --ignore miss_by,round,turn"):
        seconds = median(_measure_command_seconds(arguments) for _ in range(5))
        yield BenchmarkRow(f"`tmdiag {arguments}`", f"{seconds:.2f} s")


def _measure_command_seconds(arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run(
        [*CommandProcess.program, *arguments.split()], cwd=ROOT, check=True, capture_output=True
    )
    return time.perf_counter() - start


if __name__ == "__main__":
    print_table(measure())
