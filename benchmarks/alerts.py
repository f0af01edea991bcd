"""How soon a change is flagged, and how often falsely: python -m benchmarks.alerts [BATTLE.csv ...]

The alerts' thresholds were set on other kinds of stream than these. Each run draws a rule of its
own. A change comes after 1,500 to 6,000 samples. In the steady runs a gun with another seed plays
along, with predictions and a snapshot every 500 samples, and an alert of any kind counts as false.

A battle is a file for `examples/nim/replay.nim`. It is played as it is, and then with planted
rules in place of its labels.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import numpy as np

import tmdiag
from benchmarks.table import BenchmarkRow, print_table
from testing.battles import MOVEMENTS, as_samples, simulate_battle
from testing.opponents import TICKS_PER_ROUND, sample_and_hold, slice_columns
from testing.streams import open_stream, post_batch, post_ticks
from tmdiag.data.dataset import Dataset
from tmdiag.evaluation.dependence import build_live_schedule

CHANGE_COUNT, STEADY_RUNS, STEADY_LENGTH, SNAPSHOT_INTERVAL = 20, 4, 25_000, 500
DEADLINE, SAMPLES_PER_FALSE_ALERT = 500, 50_000


def make_autocorrelated_sampler(*holds, density=0.5):
    """Return a sampler of 48 bits, each with a mean hold time drawn from the range `holds`."""

    def sample_bits(rng, count):
        return sample_and_hold(rng, rng.random((count, 48)) < density, rng.uniform(*holds, 48))

    return sample_bits


def sample_bands(rng, count):
    """8 features, each one-hot over 5 bands, that move to a neighbouring band on 1 tick in 5."""
    steps = rng.choice([-1, 0, 1], (count, 8), p=[0.1, 0.8, 0.1])
    return np.eye(5, dtype=bool)[steps.cumsum(axis=0) % 5].reshape(count, 40)


def map_bands_to_labels(rng, bits):
    first, second = bits.reshape(-1, 8, 5).argmax(axis=2).T[rng.permutation(8)[:2]]
    return rng.permutation(np.arange(25) % 5)[5 * first + second]


def map_bits_to_labels(rng, bits):
    return rng.permutation(np.arange(8) % 4)[rng.permutation(bits, axis=1)[:, :3] @ [1, 2, 4]]


def compute_dnf_labels(rng, bits):
    literals = rng.permutation(bits, axis=1)[:, :9] ^ (rng.random(9) < 0.5)
    return literals.reshape(-1, 3, 3).all(axis=2).any(axis=1)


def compute_multiplexer_labels(rng, bits):
    shuffled = rng.permutation(bits, axis=1)
    return shuffled[np.arange(len(bits)), 2 + shuffled[:, :2] @ [1, 2]]


def compute_imbalanced_labels(rng, bits):
    a, b, c, d, e = rng.permutation(bits, axis=1).T[:5]
    return np.select([a & b & c, d & e], [2, 1], 0)


@dataclass(frozen=True)
class StreamGenerator:
    inputs: Callable
    rule: Callable
    n_classes: int
    noise: float = 0.0
    delays: tuple[int, int] = (0, 0)

    def generate_ticks(self, count, seed, change_at=None):
        rng = np.random.default_rng(seed)
        bits = self.inputs(rng, count)
        labels = self.rule(rng, bits).astype(int)
        if change_at:
            labels[change_at:] = self.rule(rng, bits)[change_at:]
        is_noise = rng.random(count) < self.noise
        labels[is_noise] = rng.integers(0, self.n_classes, is_noise.sum())
        rounds, order = np.divmod(np.arange(count), TICKS_PER_ROUND)
        resolved = order + rng.integers(*self.delays, count, endpoint=True)
        columns = {"bits": bits.astype(np.uint8), "labels": labels}
        return columns | {"rounds": rounds, "order": order, "resolvedAt": resolved}


KINDS = {
    "independent ticks, 40% noise": StreamGenerator(
        make_autocorrelated_sampler(1, 1), map_bits_to_labels, 4, noise=0.4
    ),
    "correlated bits, a rule of 9": StreamGenerator(
        make_autocorrelated_sampler(2, 20), compute_dnf_labels, 2, 0.05
    ),
    "correlated one-hot bands": StreamGenerator(
        sample_bands, map_bands_to_labels, 5, 0.1, (15, 45)
    ),
    "labels 100 to 300 ticks late": StreamGenerator(
        make_autocorrelated_sampler(4, 12), compute_multiplexer_labels, 2, 0.05, (100, 300)
    ),
    "classes of 88%, 9% and 3%": StreamGenerator(
        make_autocorrelated_sampler(2, 8, density=0.3), compute_imbalanced_labels, 3, 0.01
    ),
    "bits that flip once in 80 ticks": StreamGenerator(
        make_autocorrelated_sampler(40, 40), map_bits_to_labels, 4
    ),
}


def make_machine_settings(ticks, n_classes):
    return {"nBits": ticks["bits"].shape[1], "nClasses": n_classes}


def collect_alerts_with_gun(ticks, n_classes):
    stream, alerts = open_stream(make_machine_settings(ticks, n_classes)), []
    gun = tmdiag.ClassicTM(ticks["bits"].shape[1], n_classes, 40, 64, 3.0, seed=1)
    for start in range(0, len(ticks["labels"]), SNAPSHOT_INTERVAL):
        batch = slice_columns(ticks, start, start + SNAPSHOT_INTERVAL)
        bits, labels = batch["bits"], batch["labels"]
        times = batch["order"], batch["rounds"], batch["resolvedAt"]
        schedule = build_live_schedule(Dataset(bits, labels, np.arange(len(bits)), *times))
        predictions = gun.run_schedule(gun.prepare_batch(bits, labels), schedule)[0].argmax(axis=1)
        teams = gun.states.reshape(n_classes, -1)
        alerts += post_batch(stream, batch, predictions=predictions, teams=teams).alerts
    return alerts


def measure_detection_delay(generator, seed, latest):
    change_at = int(np.random.default_rng(seed).integers(min(1500, latest - 1), latest))
    ticks = generator.generate_ticks(change_at + DEADLINE, seed, change_at)
    alerts = post_ticks(open_stream(make_machine_settings(ticks, generator.n_classes)), ticks)
    alert_indices = [alert.at_sample for alert in alerts if alert.kind == "behaviour-change"]
    return min((index - change_at for index in alert_indices if index > change_at), default=np.inf)


def measure_alerts(name, generator, runs=STEADY_RUNS, length=STEADY_LENGTH):
    latest = min(6000, length - DEADLINE)
    delays = np.array(
        [measure_detection_delay(generator, seed, latest) for seed in range(CHANGE_COUNT)]
    )
    timely_delays = delays[delays <= DEADLINE]
    measured = f"{len(timely_delays)} of {CHANGE_COUNT} within {DEADLINE} samples"
    measured += f" (their median {np.median(timely_delays):.0f})" if len(timely_delays) else ""
    steady = (generator.generate_ticks(length, CHANGE_COUNT + run) for run in range(runs))
    false_alert_count = sum(
        len(collect_alerts_with_gun(ticks, generator.n_classes)) for ticks in steady
    )
    measured += f"; {false_alert_count} false alerts in {runs * length:,}"
    is_met = (
        len(timely_delays) == CHANGE_COUNT
        and false_alert_count * SAMPLES_PER_FALSE_ALERT < runs * length
    )
    return BenchmarkRow(
        f"Alerts: {name}", measured, f"all; under 1 in {SAMPLES_PER_FALSE_ALERT:,}", is_met
    )


def measure_battle_alerts(path):
    table = np.genfromtxt(path, delimiter=",", names=True)
    times = {"rounds": "round", "order": "turn", "resolvedAt": "resolved_turn"}
    *columns, label = [n for n in table.dtype.names if n not in [*times.values(), "guess_factor"]]
    quantiles = np.arange(1, 7) / 7
    bits = np.hstack([table[n][:, None] > np.quantile(table[n], quantiles) for n in columns])
    ticks = {name: table[column] for name, column in times.items()}
    ticks |= {"bits": bits.astype(np.uint8), "labels": table[label].astype(int)}
    alerts = collect_alerts_with_gun(ticks, int(table[label].max()) + 1)
    yield BenchmarkRow(
        f"Alerts: {Path(path).name} as it is", f"{len(alerts)} in {len(table):,} samples"
    )
    planted = StreamGenerator(lambda _, count: bits[:count], map_bits_to_labels, 4, 0.1, (15, 45))
    yield measure_alerts(f"{Path(path).name} with planted rules", planted, length=len(table))


def measure_bot_alerts():
    """Bots that keep to one movement, and bots that take up another after 3,000 ticks."""

    def detect_changes(log):
        samples = as_samples(log)
        alerts = post_ticks(open_stream(make_machine_settings(samples, 7)), samples)
        return [alert.at_sample for alert in alerts if alert.kind == "behaviour-change"]

    steady = [simulate_battle(name, seed) for name in MOVEMENTS for seed in (10, 11)]
    delays, pairs = [], list(permutations(steady[::2], 2))
    for first, second in pairs:
        log = np.r_[first[:3000], second[:4000]]
        log["round"][3000:] += 100
        delays += [index - 3000 for index in detect_changes(log) if index > 3000][:1]
    false_alert_count = sum(len(detect_changes(log)) for log in steady)
    measured = (
        f"{len(delays)} of {len(pairs)} within 4,000 samples (their median {np.median(delays):.0f})"
    )
    measured += f"; {false_alert_count} false changes in {sum(map(len, steady)):,}"
    return BenchmarkRow(
        "Alerts: simulated bots", measured, "no false change", not false_alert_count
    )


def measure(battles=()) -> list[BenchmarkRow]:
    rows = [measure_alerts(name, generator) for name, generator in KINDS.items()] + [
        measure_bot_alerts()
    ]
    return rows + [row for path in battles for row in measure_battle_alerts(path)]


if __name__ == "__main__":
    print_table(measure(sys.argv[1:]))
