"""Schemathesis on every operation but a stream's endless events: `[SEED [EXAMPLES]]`."""

import sys
import tempfile
from collections import Counter

from benchmarks.table import BenchmarkRow, print_table
from testing import fuzzing
from testing.servers import ServerProcess


def measure(seed: int = 1, n_examples: int = 500) -> list[BenchmarkRow]:
    with (
        tempfile.TemporaryDirectory() as directory,
        ServerProcess(directory, **fuzzing.SMALL_LIMITS) as server,
    ):
        process, requests = fuzzing.run_schemathesis(
            server, "--seed", seed, "--max-examples", n_examples
        )
        errors = server.read_log_entries("unexpected error")
    if process.returncode:
        print(process.stdout, *{error["exception"] for error in errors}, sep="\n", file=sys.stderr)
    classes = Counter(f"{request['status'] // 100}xx" for request in requests)
    measured = ", ".join(f"{classes[name]:,} {name}" for name in ("2xx", "4xx", "5xx"))
    is_met = len(requests) > 20 * n_examples and not process.returncode and not classes["5xx"]
    return [
        BenchmarkRow(
            f"{len(requests):,} generated requests", measured, "No 5xx, schemas kept", is_met
        )
    ]


if __name__ == "__main__":
    print_table(measure(*map(int, sys.argv[1:])))
