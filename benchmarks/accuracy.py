"""How often the diagnosis is right, on rules, faults and machines drawn from a seed.

The truth comes from 100,000 fresh rows: the true rule's score, and the mean of five machines
trained on the case's rows. No case is skipped, however near a threshold that puts it. None states
its metric or that its rows are in time order, so the diagnosis has to notice.
"""

import argparse
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import accuracy_score, balanced_accuracy_score, r2_score

import tmdiag
from benchmarks.table import BenchmarkRow, print_table
from testing import faults
from tmdiag.reports.schemas import Diagnosis

MACHINES: tuple[dict[str, Any], ...] = (
    {"nClauses": 40, "s": 3.0, "T": 20, "nStates": 64},
    {"nClauses": 100, "s": 5.0, "T": 15, "nStates": 64},
    {"nClauses": 200, "s": 4.0, "T": 20, "nStates": 100},
    {"nClauses": 2, "s": 3.0, "T": 1, "nStates": 64},
    {"nClauses": 30, "s": 80.0, "T": 8, "nStates": 64},
    {"nClauses": 30, "s": 1.1, "T": 100, "nStates": 64},
    {"nClauses": 60, "s": 4.0, "T": 12, "nStates": 1},
)
_METRICS = {"accuracy": accuracy_score, "balanced": balanced_accuracy_score, "r2": r2_score}
_TEST_ROW_COUNT = 100_000
_THRESHOLD_MARGIN = 0.05


class GroundTruth(NamedTuple):
    metric: str
    baseline: float
    machine: float
    ideal: float

    @property
    def gain(self) -> float:
        return max(0.0, self.ideal - self.baseline) / (1 - self.baseline)

    @property
    def lost(self) -> float:
        return max(0.0, self.ideal - max(self.machine, self.baseline)) / (1 - self.baseline)

    def decide_cause(self, gain_offset: float = 0, loss_offset: float = 0) -> str:
        """Apply the documented decision rule to the true gain and loss plus these offsets."""
        lost = self.lost + loss_offset
        is_model = lost >= 0.1 or lost >= max(0.05, (1 - self.gain + lost) / 3)
        return [["healthy", "model"], ["data", "both"]][self.gain + gain_offset < 0.25][is_model]

    def list_nearby_causes(self) -> set[str]:
        return {
            self.decide_cause(*offsets)
            for offsets in itertools.product((-_THRESHOLD_MARGIN, 0, _THRESHOLD_MARGIN), repeat=2)
        }


@dataclass(frozen=True)
class Case:
    rule: faults.RuleSampler
    fault: str
    n_rows: int
    machine: dict[str, Any]
    seed: int

    def __str__(self) -> str:
        rule_name = self.rule.__name__.removeprefix("sample_")
        return f"{rule_name}, {self.fault}, {self.n_rows} rows, {self.machine}"

    def diagnose(self, **keywords: Any) -> Diagnosis:
        data = faults.generate_dataset(self.rule, self.fault, self.n_rows, self.seed)
        keywords |= {"subjects": data.subjects, "groups": ["diagnosis"]}
        report = tmdiag.diagnose(data.bits, data.labels, self.machine, **keywords)
        assert report.diagnosis
        return report.diagnosis

    def compute_truth(self, machine: dict[str, Any], options: dict[str, Any]) -> GroundTruth:
        """Score the baseline, five trained machines and the true rule on a new test set."""
        data = faults.generate_dataset(self.rule, self.fault, self.n_rows, self.seed)
        test_set = faults.generate_dataset(self.rule, self.fault, _TEST_ROW_COUNT, self.seed + 1)
        rows, score = np.arange(self.n_rows), _METRICS[data.metric]
        if options.get("balanceClasses"):
            weights = 1 / np.bincount(data.labels)[data.labels]
            rows = np.random.RandomState(0).choice(rows, len(rows), p=weights / weights.sum())
        names, labels = np.unique(data.labels, return_inverse=True)
        sizes = data.bits.shape[1], len(names)
        settings = [machine[name] for name in ("nClauses", "nStates", "s", "T")]
        twins = [tmdiag.ClassicTM(*sizes, *settings, seed=seed) for seed in range(5)]
        for twin in twins:
            twin.fit(data.bits[rows], labels[rows], epochs=options.get("epochs", 15))
        constant_prediction = (
            test_set.labels.mean() if data.metric == "r2" else np.bincount(test_set.labels).argmax()
        )
        baseline = score(test_set.labels, np.full(_TEST_ROW_COUNT, constant_prediction))
        mean = np.mean(
            [score(test_set.labels, names[twin.predict(test_set.bits)]) for twin in twins]
        )
        has_signal = self.fault in faults.WITH_SIGNAL
        ideal = score(test_set.labels, test_set.ideal) if has_signal else baseline
        return GroundTruth(data.metric, baseline, float(mean), ideal)


def generate_cases(seed: int, kinds: tuple[str, ...]) -> Iterator[Case]:
    rng = np.random.RandomState(seed)
    for fault in itertools.cycle(kinds):
        rule, machine = (items[rng.randint(len(items))] for items in (faults.RULES, MACHINES))
        yield Case(rule, fault, int(rng.choice([1500, 3000, 5000])), machine, rng.randint(10**6))


def measure(n_cases: int = 140, n_null: int = 200, seed: int = 2) -> Iterator[BenchmarkRow]:
    if n_cases:
        kinds = faults.WITH_SIGNAL + faults.WITHOUT_SIGNAL
        yield from _measure_causes(list(itertools.islice(generate_cases(seed, kinds), n_cases)))
    if n_null:
        kinds = ("all noise", "slow noise", "all noise", "drifting noise")
        diagnoses = [
            case.diagnose(**({} if case.fault == "all noise" else {"order": range(case.n_rows)}))
            for case in itertools.islice(generate_cases(seed + 1, kinds), n_null)
        ]
        causes = Counter(diagnosis.cause for diagnosis in diagnoses)
        blamed_count, fix_count = (
            causes["model"] + causes["both"],
            sum(bool(d.best_fix) for d in diagnoses),
        )
        cause_counts = ", ".join(f"{count} {cause}" for cause, count in causes.most_common())
        title = "Sets without signal, half of them in stated time, blamed on the model"
        yield BenchmarkRow(
            title,
            f"{blamed_count} of {n_null} ({cause_counts})",
            "1%",
            blamed_count <= n_null / 100,
        )
        yield BenchmarkRow(
            "Those that get a `bestFix`",
            f"{fix_count} of {n_null}",
            "1%",
            fix_count <= n_null / 100,
        )


def _measure_causes(cases: list[Case]) -> Iterator[BenchmarkRow]:
    outcomes, truths = Counter[str](), Counter[str]()
    coverage, closed_fractions = defaultdict[str, list[bool]](list), []
    for case in cases:
        diagnosis = case.diagnose()
        if case.fault == "changed rule":
            cause, outcome = "changed", "right" if diagnosis.changed_at else "other"
        else:
            truth = case.compute_truth(case.machine, {})
            cause, outcome = truth.decide_cause(), _classify_outcome(truth, diagnosis.cause)
            for name, is_covered in _check_intervals(truth, diagnosis):
                coverage[name].append(is_covered)
            if cause == "model" and truth.lost >= 0.25 and truth.metric == "accuracy":
                closed_fractions.append(_measure_closed_gap(case, truth, diagnosis))
                if closed_fractions[-1] < 0.8:
                    print(f"<!-- the fix closes {closed_fractions[-1]:.0%}: {case} -->", flush=True)
        outcomes[outcome] += 1
        truths[cause] += 1
        if outcome != "right":
            print(f"<!-- {outcome}: {cause} read as {diagnosis.cause}: {case} -->", flush=True)
    count, right_count = len(cases), outcomes["right"]
    yield BenchmarkRow(
        "Cases, by true cause", ", ".join(f"{n} {name}" for name, n in truths.most_common())
    )
    yield BenchmarkRow("Right cause", f"{right_count} of {count}")
    yield BenchmarkRow(
        f"Across a threshold that the truth is within {_THRESHOLD_MARGIN} of", str(outcomes["near"])
    )
    yield BenchmarkRow(
        "Inconclusive; or half of `both`", f"{outcomes['unsure']}; {outcomes['half']}"
    )
    yield BenchmarkRow(
        "Misleading answers", str(outcomes["misleading"]), "0", not outcomes["misleading"]
    )
    yield BenchmarkRow("Other wrong answers", str(outcomes["other"]))
    for name, hits in coverage.items():
        measured = f"{np.mean(hits):.1%} of {len(hits)}"
        yield BenchmarkRow(
            f"95% intervals of {name} that hold the truth", measured, "90%", np.mean(hits) >= 0.9
        )
    measured = f"{np.mean(closed_fractions):.1%}, mean of {len(closed_fractions)}"
    yield BenchmarkRow(
        "Gap to the true rule that the fix closes",
        measured,
        "90%",
        np.mean(closed_fractions) >= 0.9,
    )


def _classify_outcome(truth: GroundTruth, predicted_cause: str) -> str:
    """An answer misleads if it blames only the wrong side, or calls data without signal healthy."""
    cause = truth.decide_cause()
    if predicted_cause == cause or predicted_cause in truth.list_nearby_causes():
        return "right" if predicted_cause == cause else "near"
    if predicted_cause == "inconclusive" or (
        cause == "both" and predicted_cause in ("model", "data")
    ):
        return "unsure" if predicted_cause == "inconclusive" else "half"
    return "misleading" if "data" in (cause, predicted_cause) else "other"


def _check_intervals(truth: GroundTruth, diagnosis: Diagnosis) -> Iterator[tuple[str, bool]]:
    """Yield each interval's name, and whether it covers the true value."""
    intervals = diagnosis.intervals
    if intervals and diagnosis.metric == truth.metric:
        for name, value, (low, high) in (
            ("the baseline", truth.baseline, intervals.baseline_accuracy),
            ("the machine", truth.machine, intervals.machine_accuracy),
            # The best learner only bounds what the true rule scores, so this bounds the loss.
            ("`lostByModel`, as a lower bound,", truth.lost, (intervals.lost_by_model[0], 1)),
        ):
            yield name, low - 1e-9 <= value <= high + 1e-9


def _measure_closed_gap(case: Case, truth: GroundTruth, diagnosis: Diagnosis) -> float:
    """Return the fraction of the gap between the machine and the true rule that the fix closes."""
    if not (fix := diagnosis.fix):
        return 0.0
    after = case.compute_truth(fix.machine, fix.options).machine
    return (after - truth.machine) / (truth.ideal - truth.machine)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("--cases", 140), ("--null", 200), ("--seed", 2)):
        parser.add_argument(name, type=int, default=default)
    arguments = parser.parse_args()
    print_table(measure(arguments.cases, arguments.null, arguments.seed))
