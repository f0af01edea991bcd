"""Whether guns are judged rightly: python -m benchmarks.guns [DIRECTORY]

An independent gun plays each log at 7 and 15 bins: soundly with two seeds, with each classic
mistake, and with the fix that it was given. The logs are simulated, or else the directory's CSV
files with the columns of `battles.COLUMNS`. Hits are counted on the rows that the report scores.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tmdiag
from benchmarks.table import BenchmarkRow, print_table
from testing.battles import MOVEMENTS, as_samples, read_log, simulate_battle
from testing.reference_gun import GUN_FAULTS, ReferenceGun

BINS = (7, 15)
MIN_FAULT_COST = 0.06
FIX_SEEDS = 3


@dataclass(frozen=True)
class GunTrial:
    """One battle of a gun, with the diagnosis's result."""

    name: str
    fault: str | None
    cost: float
    """The hit rate of a correct gun minus this gun's."""
    finding: object
    is_regressed: bool

    @property
    def is_caught(self):
        return self.finding is not None and self.is_regressed


def compute_hits(samples, aims):
    return np.abs(aims - samples["labels"]) <= samples["within"]


def run_gun(samples, machine, fault=None, seed=0):
    return ReferenceGun(samples["bits"].shape[1], machine, fault, seed).predict_and_train(samples)


def diagnose(samples, machine, aims):
    return tmdiag.diagnose(
        samples | {"predictions": aims}, machine=machine, groups=["diagnosis", "accuracy"]
    )


def find_behind_twin(report):
    return next((finding for finding in report.findings if finding.id == "behind-twin"), None)


def evaluate_fix(name, samples, machine, report):
    title, target = f"Gun's fix: {name}", "within 3 points of its promise; loses at most 1"
    if not (fix := report.diagnosis.fix):
        return BenchmarkRow(title, f"none offered, and the cause is {report.diagnosis.cause}")
    scored_rows = slice(-report.accuracy.n_rows, None)
    before, after = (
        np.mean(
            [
                compute_hits(samples, run_gun(samples, settings, seed=seed))[scored_rows]
                for seed in range(FIX_SEEDS)
            ]
        )
        for settings in (machine, machine | fix.machine)
    )
    measured = f"from {before:.1%} to {after:.1%}, promised {fix.accuracy:.1%}"
    return BenchmarkRow(
        title, measured, target, abs(after - fix.accuracy) <= 0.03 and after >= before - 0.01
    )


def iter_fault_trials(name, samples, machine, aims, report):
    for seed, fault in enumerate([None, *GUN_FAULTS], 1):
        other_aims = run_gun(samples, machine, fault, seed)
        cost = compute_hits(samples, aims).mean() - compute_hits(samples, other_aims).mean()
        if fault is None or cost >= MIN_FAULT_COST:
            after = diagnose(samples, machine, other_aims)
            is_regressed = tmdiag.compare(report, after).verdict == "regressed"
            yield GunTrial(name, fault, cost, find_behind_twin(after), is_regressed)


def make_pass_rate_row(title, trials, predicate, min_rate):
    failures = [trial for trial in trials if not predicate(trial)]
    measured = f"{len(trials) - len(failures)} of {len(trials)}"
    misses = "; ".join(
        f"{trial.name}, {trial.fault or 'sound'} ({-trial.cost:+.0%})" for trial in failures
    )
    is_met = len(failures) <= (1 - min_rate) * len(trials) + 1e-9
    return BenchmarkRow(
        title, measured + f". Not: {misses}" * bool(failures), f"{min_rate:.0%}", is_met
    )


def measure(directory=None):
    logs = {name: simulate_battle(name) for name in MOVEMENTS if not directory}
    logs |= (
        {path.stem: read_log(path) for path in sorted(Path(directory).glob("*.csv"))}
        if directory
        else {}
    )
    trials = []
    for opponent, log in logs.items():
        for n_bins in BINS:
            name, samples, machine = (
                f"{opponent}, {n_bins} bins",
                as_samples(log),
                {"nClasses": n_bins},
            )
            aims = run_gun(samples, machine)
            report = diagnose(samples, machine, aims)
            yield evaluate_fix(name, samples, machine, report)
            trials.append(GunTrial(name, None, 0, find_behind_twin(report), False))
            trials += iter_fault_trials(name, samples, machine, aims, report)

    sound, buggy = (
        [trial for trial in trials if bool(trial.fault) is side] for side in (False, True)
    )
    yield make_pass_rate_row(
        "Sound guns left alone", sound, lambda trial: not (trial.finding or trial.is_regressed), 1
    )
    yield make_pass_rate_row(
        "Bugs that cost 6 points, behind-twin and regressed",
        buggy,
        lambda trial: trial.is_caught,
        0.9,
    )
    yield make_pass_rate_row(
        "Of those, the likeliest mistake is the planted one",
        [trial for trial in buggy if trial.is_caught],
        lambda trial: trial.finding.evidence["likelyMistake"] == trial.fault,
        0.9,
    )


if __name__ == "__main__":
    print_table(measure(*sys.argv[1:]))
