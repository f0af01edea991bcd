"""Three synthetic cases: a healthy one, a bad model and bad data."""

from pathlib import Path

import numpy as np

from service.cli.execution import compute_report
from service.cli.file_io import print_text
from service.requests.submission import Submission
from tmdiag.gate import NO_GATE
from tmdiag.render.formats import render
from tmdiag.render.text import format_summary

_ROW_COUNT, _SPECIFICITY = 2000, 8
_INPUT_NAMES = (
    *("near", "slow", "at_wall", "head_on", "braking", "dodging"),
    *("low_energy", "turning", "firing", "centred", "reversing", "leading"),
)
# Each case's description and number of clauses.
_CASES = {
    "healthy": ("Hits follow a rule, and the machine is large enough to learn it.", 40),
    "bad-model": ("The same log, but the machine has too few clauses for the rule.", 2),
    "bad-data": ("The first machine again, but the log's outcomes were shuffled.", 40),
}


def run_cases(output_directory: Path | None, server: str | None) -> None:
    """Diagnose each case and print its summary. Optionally save its table and HTML report."""
    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
    for name, (description, n_clauses) in _CASES.items():
        table = _generate_table(shuffle_labels=name == "bad-data")
        command = f"tmdiag diagnose {name}.csv --clauses {n_clauses} -s {_SPECIFICITY}"
        print_text(f"=== {name} ===\n{description}\n$ {command}\n\n")
        machine = [("nClauses", str(n_clauses)), ("s", str(_SPECIFICITY))]
        report = compute_report("diagnose", Submission({"file": table}, machine), NO_GATE, server)
        print_text(format_summary(report) + "\n")
        if output_directory:
            (output_directory / f"{name}.csv").write_bytes(table)
            (output_directory / f"{name}.html").write_bytes(render(report, "html").encode())


def _generate_table(shuffle_labels: bool) -> bytes:
    """Return a CSV table of random bits, whose label is a Boolean function of the first five."""
    rng = np.random.RandomState(1)
    bits = rng.randint(2, size=(_ROW_COUNT, len(_INPUT_NAMES)))
    near, slow, at_wall, head_on, braking, *_ = bits.T
    hits = np.where(near, slow | at_wall, head_on & braking)
    outcomes = np.where(rng.permutation(hits) if shuffle_labels else hits, "hit", "miss")
    rows = [(*_INPUT_NAMES, "outcome"), *np.column_stack([bits, outcomes]).tolist()]
    return "".join(",".join(row) + "\n" for row in rows).encode()
