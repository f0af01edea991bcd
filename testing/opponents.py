"""Simulated streams of ticks, with a rule that may change."""

from dataclasses import dataclass

import numpy as np

N_BITS = 40
TICKS_PER_ROUND = 1000


def _classify_by_bit_pairs(bits, *pairs):
    return np.select([bits[:, a] & bits[:, b] > 0 for a, b in pairs], [2, 1], 0)


# Each rule's classes, its labels, and its labels after the change. No change alters the class
# frequencies, which would be easier to detect.
RULES = {
    "pairs": (
        3,
        lambda x: _classify_by_bit_pairs(x, (0, 35), (10, 20)),
        lambda x: _classify_by_bit_pairs(x, (5, 30), (15, 25)),
    ),
    "xor": (2, lambda x: x[:, 0] ^ x[:, 1], lambda x: x[:, 2] ^ x[:, 3]),
    "count": (5, lambda x: x[:, :4].sum(axis=1), lambda x: x[:, 4:8].sum(axis=1)),
    "rare": (2, lambda x: x[:, :4].all(axis=1), lambda x: x[:, 4:8].all(axis=1)),
    "one class": (
        3,
        lambda x: _classify_by_bit_pairs(x, (0, 35), (10, 20)),
        lambda x: _classify_by_bit_pairs(x, (0, 35), (15, 25)),
    ),
}


@dataclass(frozen=True)
class Opponent:
    rule: str = "pairs"
    noise: float = 0.0
    """The fraction of labels that are replaced by a random class."""
    hold: int = 1
    """The mean number of ticks between fresh draws of each bit, and of the noise."""
    delay: int = 0
    """Ticks until a label resolves."""

    @property
    def machine(self):
        return {"nBits": N_BITS, "nClasses": RULES[self.rule][0], "nClauses": 40}

    def generate_ticks(self, count, seed, change_at=None):
        """Return the columns of `count` samples, whose rule changes at row `change_at`."""
        rng = np.random.default_rng(seed)
        n_classes, rule, changed_rule = RULES[self.rule]
        bits = sample_and_hold(rng, rng.integers(0, 2, (count, N_BITS), np.uint8), self.hold)
        labels = rule(bits).astype(np.int64)
        if change_at is not None:
            labels[change_at:] = changed_rule(bits[change_at:])
        noise = np.where(rng.random(count) < self.noise, rng.integers(0, n_classes, count), -1)
        noise = sample_and_hold(rng, noise[:, None], self.hold)[:, 0]
        rounds, order = np.divmod(np.arange(count), TICKS_PER_ROUND)
        columns = {"bits": bits, "labels": np.where(noise < 0, labels, noise)}
        return columns | {"rounds": rounds, "order": order, "resolvedAt": order + self.delay}


def sample_and_hold(rng, values, hold):
    """Repeat each column's value, and take a new one after `hold` rows on average."""
    is_fresh = rng.random(values.shape) < 1 / hold
    source_rows = np.maximum.accumulate(is_fresh * np.arange(len(values))[:, None])
    return np.take_along_axis(values, source_rows, axis=0)


def slice_columns(columns, start, stop):
    return {name: column[start:stop] for name, column in columns.items()}
