"""Data sets with a known rule and a known fault, so that the right diagnosis is known too."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tmdiag.base.arrays import Bits, Indices, Labels

Rng = np.random.RandomState
RuleSampler = Callable[[Rng, int], tuple[Bits, Labels]]
"""Returns bits (n_rows, n_bits) and their true labels (n_rows,)."""


def _sample_bits(rng: Rng, n_rows: int, n_bits: int, density: float = 0.5) -> Bits:
    return rng.binomial(1, density, (n_rows, n_bits)).astype(np.uint8)


def sample_conjunctions(rng: Rng, n_rows: int) -> tuple[Bits, Labels]:
    x = _sample_bits(rng, n_rows, 24)
    return x, x[:, 0] & x[:, 5] | x[:, 2] & x[:, 9] & ~x[:, 14] & 1 | x[:, 17] & x[:, 20] & x[:, 3]


def sample_parity(rng: Rng, n_rows: int) -> tuple[Bits, Labels]:
    x = _sample_bits(rng, n_rows, 16)
    return x, x[:, 1] ^ x[:, 6] ^ x[:, 11]


def sample_majority(rng: Rng, n_rows: int) -> tuple[Bits, Labels]:
    x = _sample_bits(rng, n_rows, 32)
    return x, x[:, 4:11].sum(axis=1) > 3


def sample_comparison(rng: Rng, n_rows: int) -> tuple[Bits, Labels]:
    x = _sample_bits(rng, n_rows, 18)
    return x, x[:, 0:4] @ [8, 4, 2, 1] > x[:, 4:8] @ [8, 4, 2, 1]


def sample_bands(rng: Rng, n_rows: int) -> tuple[Bits, Labels]:
    """Five thermometer-coded numbers. The sum of two determines one of three classes."""
    values = rng.randint(9, size=(n_rows, 5))
    x = (values[:, :, None] > np.arange(8)).reshape(n_rows, -1).astype(np.uint8)
    return x, np.digitize(values[:, 0] + values[:, 3], [7, 10])


def sample_keywords(rng: Rng, n_rows: int) -> tuple[Bits, Labels]:
    x = _sample_bits(rng, n_rows, 120, density=0.08)
    return x, x[:, 10:16].any(axis=1) & ~x[:, 50:52].any(axis=1)


def sample_priorities(rng: Rng, n_rows: int) -> tuple[Bits, Labels]:
    """The class is the index of the first set bit among four, or 4 if none is set."""
    x = _sample_bits(rng, n_rows, 28, density=0.3)
    return x, np.c_[x[:, [3, 8, 13, 21]], np.ones(n_rows)].argmax(axis=1)


def sample_rare_event(rng: Rng, n_rows: int) -> tuple[Bits, Labels]:
    x = _sample_bits(rng, n_rows, 40)
    return x, (x[:, 2] ^ x[:, 30]) & x[:, 12] & x[:, 25]


RULES: tuple[RuleSampler, ...] = (
    *(sample_conjunctions, sample_parity, sample_majority, sample_comparison),
    *(sample_bands, sample_keywords, sample_priorities, sample_rare_event),
)
WITH_SIGNAL = (
    *("none", "some noise", "much noise", "mostly noise", "slow rows"),
    *("rare class", "ordered bins", "changed rule", "subjects"),
)
WITHOUT_SIGNAL = ("all noise", "late labels", "slow noise", "drifting noise", "noisy subjects")

_NOISE = {"some noise": 0.1, "much noise": 0.3, "mostly noise": 0.8, "all noise": 1.0}


@dataclass(frozen=True)
class FaultDataset:
    bits: Bits
    labels: Labels
    ideal: Labels
    """The Bayes-optimal predictions under `metric`."""
    metric: str = "accuracy"
    subjects: Indices | None = None


def generate_dataset(rule: RuleSampler, fault: str, n_rows: int, seed: int) -> FaultDataset:
    """Sample `n_rows` rows from `rule`, and inject `fault`."""
    rng = Rng(seed)
    bits, true_labels = rule(rng, n_rows)
    labels = true_labels = true_labels.astype(np.int64)
    if fault in _NOISE:
        labels = np.where(
            rng.rand(n_rows) < _NOISE[fault], rng.choice(true_labels, n_rows), true_labels
        )
    elif fault == "late labels":
        labels = np.roll(true_labels, 2)
    elif fault == "slow rows":
        indices = _sample_repeated_indices(rng, n_rows, 4)
        bits, labels, true_labels = bits[indices], true_labels[indices], true_labels[indices]
    elif fault == "slow noise":
        indices = _sample_repeated_indices(rng, n_rows, 10)
        bits, labels = bits[indices], rng.choice(true_labels, n_rows)[indices]
    elif fault == "drifting noise":  # the bits and the label are independent, autocorrelated series
        bits = np.column_stack(
            [column[_sample_repeated_indices(rng, n_rows, 25)] for column in bits.T]
        )
        labels = rng.choice(true_labels, n_rows)[_sample_repeated_indices(rng, n_rows, 12)]
    elif fault == "rare class":  # one row in 40 or fewer, and nearly all where the rule holds
        is_rule_true = (true_labels == 1) & (bits[:, -1] == bits[:, -2])
        labels = rng.rand(n_rows) < np.where(
            is_rule_true, min(0.3, 0.025 / is_rule_true.mean()), 0.001
        )
        return FaultDataset(
            bits, labels.astype(np.int64), is_rule_true.astype(np.int64), "balanced"
        )
    elif fault == "ordered bins":
        centers = (
            10 + 4 * (true_labels > 0) + 1.5 * (bits[:, -6:] - bits[:, -6:].mean()).sum(axis=1)
        )
        labels = np.clip(np.rint(centers + rng.normal(0, 1.2, n_rows)), 0, 24).astype(np.int64)
        return FaultDataset(bits, labels, centers, "r2")
    elif fault == "changed rule":
        start = int(n_rows * rng.uniform(0.25, 0.75))
        labels = true_labels = np.r_[
            true_labels[:start], bits[start:, -1] ^ (true_labels[start:] > 0)
        ]
    elif "subjects" in fault:  # each has a dozen rows, which differ in a few bits
        subjects = rng.randint(n_rows // 12, size=n_rows)
        bits, labels, true_labels = bits[subjects], labels[subjects], true_labels[subjects]
        if fault == "subjects":
            return FaultDataset(bits, labels, true_labels, subjects=subjects)
        bits, labels = (
            bits ^ _sample_bits(rng, *bits.shape, 0.03),
            rng.permutation(rule(rng, n_rows)[1]),
        )
        return FaultDataset(
            bits, labels.astype(np.int64)[subjects], 0 * subjects, subjects=subjects
        )
    majority_labels = np.full(n_rows, np.bincount(labels).argmax())
    return FaultDataset(bits, labels, true_labels if fault in WITH_SIGNAL else majority_labels)


def _sample_repeated_indices(rng: Rng, n_rows: int, mean_run_length: int) -> Indices:
    """Return ascending row indices, each repeated a geometrically distributed number of times."""
    return np.repeat(np.arange(n_rows), rng.geometric(1 / mean_run_length, n_rows))[:n_rows]
