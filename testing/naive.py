"""A Tsetlin machine in plain loops over the rules of docs/machines.md, to test the kernels against.

It shares no code with tmdiag. States run from 0, and a literal is included from `n_states // 2`.
"""

import itertools
from dataclasses import dataclass, field

import numpy as np


def extract_patch_literals(row, dim, patch=None, positions=True, negated=True):
    """Return the literals of one row, with shape (n_patches, n_literals)."""
    height, width, channels = (*np.atleast_1d(dim), 1, 1)[:3]
    image = np.reshape(row, (height, width, channels))
    patch_height, patch_width = patch or (height, width)
    patches = []
    for y, x in itertools.product(range(height - patch_height + 1), range(width - patch_width + 1)):
        features = []
        if positions:
            features += [y > k for k in range(height - patch_height)] + [
                x > k for k in range(width - patch_width)
            ]
        features += list(image[y : y + patch_height, x : x + patch_width].ravel() == 1)
        patches.append(features + [not feature for feature in features] * negated)
    return np.array(patches)


def match_patches(included, literals):
    """Return (n_banks, n_clauses, n_patches): whether all included literals are true."""
    return ~(included[:, :, None, :] & ~literals).any(axis=3)


def compute_clause_outputs(included, literals, empty_fires):
    return match_patches(included, literals).any(axis=2) & (empty_fires | included.any(axis=2))


def compute_class_sums(outputs, weights):
    return (outputs * weights).sum(axis=-1)


@dataclass
class NaiveMachine:
    states: np.ndarray
    weights: np.ndarray
    n_states: int
    T: tuple[float, float]
    s: float
    negatives: str = "sampled"
    q: float = 1.0
    max_includes: int | None = None
    boost_tp_inc: bool = True
    boost_tp_dec: bool = False
    learn_weights: bool = True
    allow_polarity_change: bool = True
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    @property
    def included(self):
        return self.states >= self.n_states // 2

    def train_sample(self, literals, target_sums):
        """Train on `literals` (n_patches, n_literals), given each class's target sum."""
        matching = match_patches(self.included, literals)
        fired = matching.any(axis=2)
        patch_indices = (matching * self.rng.random(matching.shape)).argmax(axis=2)
        sums = np.clip(compute_class_sums(fired, self.weights), *self.T)
        errors = (np.array(target_sums) - sums) / (self.T[1] - self.T[0])
        for output in self._select_outputs(np.array(target_sums), errors):
            bank = output % len(self.states)
            for clause in np.flatnonzero(self.rng.random(fired.shape[1]) < abs(errors[output])):
                patch_literals = literals[patch_indices[bank, clause]]
                self.apply_feedback(
                    output, clause, fired[bank, clause], patch_literals, np.sign(errors[output])
                )

    def apply_feedback(self, output, clause, fired, literals, direction):
        bank, weight = output % len(self.states), self.weights[output, clause]
        states, included = self.states[bank, clause], self.included[bank, clause]
        is_type_i = (weight >= 0) == (direction > 0)
        is_below_limit = self.max_includes is None or included.sum() < self.max_includes
        if is_type_i and not (fired and is_below_limit):
            states -= self._draw_mask(states, 1 / self.s)
        elif fired:
            if is_type_i:
                states += literals & self._draw_mask(
                    states, 1 if self.boost_tp_inc else 1 - 1 / self.s
                )
                states -= ~literals & self._draw_mask(
                    states, 1 if self.boost_tp_dec else 1 / self.s
                )
            else:
                states += ~literals & ~included
            if self.learn_weights:
                weight_at_zero = direction if self.allow_polarity_change else weight
                self.weights[output, clause] = weight + direction or weight_at_zero
        np.clip(states, 0, self.n_states - 1, out=states)

    def _draw_mask(self, states, probability):
        return self.rng.random(len(states)) < probability

    def _select_outputs(self, target_sums, errors):
        """Return the positive classes, and the negative ones that `negatives` selects."""
        negative_classes = np.flatnonzero(target_sums != self.T[1])
        if self.negatives == "all" or len(target_sums) == 1:
            selected = negative_classes
        elif self.negatives == "sampled":
            selected = negative_classes[
                self.rng.random(len(negative_classes)) < self.q / (len(target_sums) - 1)
            ]
        else:
            sampling_weights = (
                -errors[negative_classes]
                if self.negatives == "focused"
                else np.ones(len(negative_classes))
            )
            selected = (
                [self.rng.choice(negative_classes, p=sampling_weights / sampling_weights.sum())]
                if sampling_weights.any()
                else []
            )
        return sorted([*np.flatnonzero(target_sums == self.T[1]), *selected])


def compute_fuzzy_votes(included, row, LF):
    """Return each clause's vote, (n_banks, n_clauses): LF minus its false literals, or 0."""
    false_literals = np.concatenate([row == 0, row == 1])
    return np.maximum(0, LF - (included & false_literals).sum(axis=-1))


def apply_fuzzy_feedback(states, row, LF, L, limit, n_states, is_type_i):
    """Return the states of a selected, voting clause after its deterministic feedback."""
    true_literals, included = np.concatenate([row == 1, row == 0]), states >= limit
    if not is_type_i:
        return states + (~true_literals & ~included)
    is_below_limit = included.reshape(2, -1).any(axis=0).sum() < L
    return np.clip(
        states + (true_literals & is_below_limit) - (~true_literals & ~included), 0, n_states - 1
    )
