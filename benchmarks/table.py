"""The rows that benchmarks measure, and the table that shows them."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class BenchmarkRow:
    title: str
    measured: str
    """The ratio, followed by the figures that it comes from."""
    target: str = ""
    is_met: bool | None = None


def print_table(rows: Iterable[BenchmarkRow]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print("| What | Measured | Target | Met |\n|---|---|---|---|")
    for row in rows:
        status = {True: "yes", False: "**no**", None: ""}[row.is_met]
        print(f"| {row.title} | {row.measured} | {row.target} | {status} |", flush=True)
