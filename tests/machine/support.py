"""Data, machine factories and assertions that the machine tests share."""

import hashlib

import numpy as np
from scipy.stats import binom

from tmdiag import ClassicTM, FuzzyTM, MultiClassTM

X = np.random.RandomState(0).randint(0, 2, (300, 289))
Y = X[:, 0] + (X[:, 1] & X[:, 70])
FACTORIES = {
    "classic": lambda seed: ClassicTM(289, 3, 70, 20, 3.9, seed=seed),
    "coalesced": lambda seed: MultiClassTM(70, 50, 5, 289, 3, seed=seed, negatives="focused"),
    "convolutional": lambda seed: MultiClassTM(20, 20, 5, (17, 17), 3, patch_dim=(3, 3), seed=seed),
    "fuzzy": lambda seed: FuzzyTM(289, 3, 70, 20, 30, 40, 10, seed=seed),
}


def hash_machine(machine):
    """Return a digest of a machine's states, weights and class sums on `X`."""
    arrays = machine.states, machine.weights, machine.score(X)
    return hashlib.sha256(str([array.tolist() for array in arrays]).encode()).hexdigest()


def hash_trained_machines():
    """Train each kind of machine with a fixed seed, and return the digests."""
    machines = (make_machine(7) for make_machine in FACTORIES.values())
    return [hash_machine(machine.fit(X, Y, clause_drop_p=0.1, epochs=3)) for machine in machines]


def make_prequential_schedule(rows):
    """Return steps that predict each of `rows` and then train on it."""
    return np.column_stack([~rows, rows]).ravel()


def assert_rate(hits, trials, probability):
    """Assert that `hits` is in the binomial interval with a false alarm rate of 1e-7."""
    low, high = binom.interval(1 - 1e-7, trials, probability)
    assert np.all((low <= hits) & (hits <= high)), f"{hits} of {trials} at {probability}"
