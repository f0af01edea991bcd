"""`tune` beside the usual choices: python -m benchmarks.tuning FILE ...

A table is split at random: 70% train, at most 6,000, and the rest score, beside LightGBM's defaults
on one thread (pip install lightgbm). A gun's log, which has `half_width`, is tuned on its first 60%
and played from nothing, beside a nearest-neighbour gun. Times are CPU seconds.
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import tmdiag
from benchmarks.table import BenchmarkRow, print_table
from tmdiag.data.sources import read_raw_table
from tmdiag.io.columns import infer_column
from tmdiag.io.options import TableOptions

_COLUMN_ROLES = {
    "order": "turn",
    "rounds": "round",
    "resolved_at": "resolved_turn",
    "within": "half_width",
}


def read_frame(path: str) -> pd.DataFrame:
    columns = [infer_column(cells, ".") for cells in read_raw_table(path, TableOptions()).columns]
    return pd.DataFrame(
        {
            column.name: pd.Categorical.from_codes(
                np.nan_to_num(column.values, nan=-1).astype(int), list(column.categories)
            )
            if column.categories
            else column.values
            for column in columns
            if column.kind != "empty"
        }
    )


def measure_tables(frames: dict[str, pd.DataFrame], seed: int = 0) -> Iterator[BenchmarkRow]:
    from lightgbm import LGBMClassifier

    results = []
    for name, table in frames.items():
        shuffled, split_index = table.sample(frac=1, random_state=seed), int(0.7 * len(table))
        train, test = shuffled[:split_index][:6000], shuffled[split_index:]
        inputs = shuffled.iloc[:, :-1].set_axis(range(table.shape[1] - 1), axis=1)
        labels, start = test.iloc[:, -1].to_numpy(), time.process_time()
        trees = LGBMClassifier(n_jobs=1, verbose=-1).fit(
            inputs[:split_index][:6000], train.iloc[:, -1]
        )
        peer_seconds = time.process_time() - start
        model = tmdiag.tune(train, metric="accuracy")
        tmdiag_seconds = time.process_time() - start - peer_seconds
        tmdiag_rate, peer_rate = (
            np.mean(predictions != labels)
            for predictions in (model.predict(test), trees.predict(inputs[split_index:]))
        )
        results.append((tmdiag_rate, peer_rate, 1 - model.accuracy, tmdiag_seconds, peer_seconds))
        errors = f"{tmdiag_rate:.2%} against {peer_rate:.2%}, {1 - model.accuracy:.2%} promised"
        yield BenchmarkRow(
            f"Errors on {name}", f"{errors}; {tmdiag_seconds / peer_seconds:.0f} times the time"
        )
    tmdiag_rate, peer_rate, _, tmdiag_seconds, peer_seconds = np.mean(results, axis=0)
    error_reduction, time_ratio = 1 - tmdiag_rate / peer_rate, tmdiag_seconds / peer_seconds
    yield BenchmarkRow(
        "Fewer errors, as a mean",
        f"{error_reduction:.0%} ({tmdiag_rate:.2%} against {peer_rate:.2%})",
        "10%",
        error_reduction >= 0.1,
    )
    yield BenchmarkRow(
        "Time, in fits of LightGBM", f"{time_ratio:.0f}", "At most 30", time_ratio <= 30
    )
    max_optimism = 100 * max(result[0] - result[2] for result in results)
    yield BenchmarkRow(
        "The most that it promised too much", f"{max_optimism:.1f} points", "1", max_optimism <= 1
    )


def measure_guns(frames: dict[str, pd.DataFrame]) -> Iterator[BenchmarkRow]:
    results = []
    for name, log in frames.items():
        split_index = int(0.6 * len(log))
        model = tmdiag.tune(log[:split_index], regime="live", **_COLUMN_ROLES)
        start = time.process_time()
        aims = model.play(log)
        tick_microseconds = 1e6 * (time.process_time() - start) / len(log)
        tmdiag_rate, peer_rate = (
            (abs(predictions - log.guess_factor) <= log.half_width)[split_index:].mean()
            for predictions in (aims, _predict_nearest_neighbors(log))
        )
        results.append((tmdiag_rate, peer_rate))
        yield BenchmarkRow(
            f"Hits on {name}",
            f"{tmdiag_rate:.1%} against {peer_rate:.1%}, at {tick_microseconds:.0f} µs a tick",
        )
    tmdiag_rate, peer_rate = np.mean(results, axis=0)
    yield BenchmarkRow(
        "Hits, as a mean",
        f"{tmdiag_rate:.1%} against {peer_rate:.1%}",
        "As many",
        tmdiag_rate >= peer_rate,
    )


def _predict_nearest_neighbors(log: pd.DataFrame) -> np.ndarray:
    """Return, for each row, the aim that hits the most among its nearest resolved waves."""
    inputs = log.drop(columns=[*_COLUMN_ROLES.values(), "guess_factor"])
    if "ticks_since_reverse" in inputs:
        inputs["ticks_since_reverse"] = inputs.ticks_since_reverse.clip(upper=100) ** 0.5
    points, aims = (inputs / inputs.std().clip(lower=1e-9)).to_numpy(), np.linspace(-1, 1, 61)
    sample_times, resolved_times = (
        1e6 * log["round"].to_numpy() + log[c].to_numpy() for c in ("turn", "resolved_turn")
    )
    hits = abs(aims - log[["guess_factor"]].to_numpy()) <= log[["half_width"]].to_numpy()
    predictions = np.zeros(len(log))
    for row in np.flatnonzero(sample_times >= resolved_times.min()):
        resolved_rows = np.flatnonzero(resolved_times <= sample_times[row])
        order = abs(points[resolved_rows] - points[row]).sum(axis=1).argsort()
        votes = hits[resolved_rows[order[: np.clip(len(resolved_rows) // 60, 3, 40)]]].sum(axis=0)
        predictions[row] = np.median(aims[votes == votes.max()])
    return predictions


def measure(paths: list[str]) -> Iterator[BenchmarkRow]:
    frames = {Path(path).stem: read_frame(path) for path in paths}
    tmdiag.tune(next(iter(frames.values()))[:100], effort="quick")  # loads the kernels
    logs = {name: table for name, table in frames.items() if "half_width" in table}
    if others := {name: table for name, table in frames.items() if name not in logs}:
        yield from measure_tables(others)
    yield from measure_guns(logs) if logs else ()


if __name__ == "__main__":
    print_table(measure(sys.argv[1:]))
