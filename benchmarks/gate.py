"""How often the gate on a revision of twelve cases is wrong: python -m benchmarks.gate

Each case is a rule on twelve bits, with label noise that limits accuracy to 65% to 95%. A
revision has fresh rows for every case, and a fresh training seed. In a revision that loses, one
case has 5 points more of its labels flipped. Each case is diagnosed in full a few times either way,
and revisions are drawn from those reports, so the rates have that small sample's uncertainty.

The group `ablation`, which is on by default, also measures the variance between training seeds, so
the rates are given without it too.
"""

from collections.abc import Iterator

import numpy as np

import tmdiag
from benchmarks.table import BenchmarkRow, print_table
from tmdiag.gate import COMPARISON_TERMS, Gate
from tmdiag.reports.revisions import CaseJob, compare_revisions

CASES, ROWS, LOSS = 12, 4000, 0.05
_UNCHANGED_COUNT, _DEGRADED_COUNT, _REVISION_COUNT = 20, 2, 600
_GROUPS = ["diagnosis", "ablation"]
_GATE = Gate.parse("regression", COMPARISON_TERMS)
_RULES = (
    lambda x: x[0] ^ x[1],
    lambda x: np.where(x[0], x[1], x[2]),
    lambda x: x[:3].sum(axis=0) > 1,
)


def _diagnose_case(case: int, seed: int, loss: float = 0) -> CaseJob:
    rng = np.random.default_rng([case, seed])
    bits = rng.integers(0, 2, (ROWS, 12))
    noise = np.linspace(0.05, 0.35, CASES)[case] + loss
    labels = _RULES[case % len(_RULES)](bits.T) ^ (rng.random(ROWS) < noise)
    options = {"seed": seed, "effort": "quick", "groups": _GROUPS, "independent": True}
    report = tmdiag.diagnose(bits, labels, {"nClauses": 40, "T": 15, "s": 4}, **options)
    return CaseJob("", "done", report)


def estimate_failure_rates(
    unchanged: list[list[CaseJob]], degraded: list[list[CaseJob]]
) -> tuple[float, float]:
    """Return the gate's failure rates for unchanged revisions, and with one degraded case."""
    rng, failures = np.random.default_rng(0), np.zeros(2)
    for index in range(_REVISION_COUNT):
        pairs = [[pool[k] for k in rng.permutation(len(pool))[:2]] for pool in unchanged]
        before, same = (
            {str(case): pair[side] for case, pair in enumerate(pairs)} for side in (0, 1)
        )
        case = index % len(degraded)
        worse = same | {str(case): degraded[case][rng.integers(len(degraded[case]))]}
        for kind, after in enumerate((same, worse)):
            comparison = compare_revisions(before, after, project="", revision="b", against="a")
            failures[kind] += bool(_GATE.failures(comparison))
    return tuple(failures / _REVISION_COUNT)


def _drop_ablation(pools: list[list[CaseJob]]) -> list[list[CaseJob]]:
    return [
        [job._replace(report=job.report.model_copy(update={"ablation": None})) for job in pool]
        for pool in pools
    ]


def _iter_rows(
    unchanged: list[list[CaseJob]], degraded: list[list[CaseJob]]
) -> Iterator[BenchmarkRow]:
    for suffix, pools in (("", unchanged), (", without `ablation`", _drop_ablation(unchanged))):
        false_positive_rate, true_positive_rate = estimate_failure_rates(pools, degraded)
        yield BenchmarkRow(
            f"An unchanged revision fails{suffix}",
            f"{false_positive_rate:.1%}",
            "at most 5%",
            false_positive_rate <= 0.05,
        )
        title = f"A loss of 5 points in one case fails{suffix}"
        yield BenchmarkRow(
            title, f"{true_positive_rate:.1%}", "at least 90%", true_positive_rate >= 0.9
        )


def measure() -> Iterator[BenchmarkRow]:
    seeds = range(_UNCHANGED_COUNT + _DEGRADED_COUNT)
    return _iter_rows(
        [
            [_diagnose_case(case, seed) for seed in seeds[:_UNCHANGED_COUNT]]
            for case in range(CASES)
        ],
        [
            [_diagnose_case(case, seed, LOSS) for seed in seeds[_UNCHANGED_COUNT:]]
            for case in range(CASES)
        ],
    )


if __name__ == "__main__":
    print_table(measure())
