"""Group 3, `features` in the report: each input's contribution to the vote, and the dead inputs."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from tmdiag.base.arrays import Bits
from tmdiag.base.schema import JsonModel
from tmdiag.measurements.clause_table import ClauseActivity


class Contribution(JsonModel):
    """The contribution of one input to the vote."""

    bit: int
    """Input index."""
    name: str
    """Input name."""
    appearances: int
    """Number of clauses that include the input or its negation."""
    positive: int
    """Number of clauses that include the input itself."""
    negated: int
    """Number of clauses that include its negation."""
    weighted: float
    """Sum of those clauses' votes times absolute weights. Without samples, each has one vote."""
    constant: bool = False
    """Whether the input is equal in all samples. It then decides no vote, and `weighted` is 0."""


class Features(JsonModel):
    """The machine's use of its inputs."""

    level: Literal["input bit", "patch feature"]
    """The kind of input that `contributions` lists. `constantInputs` are always input bits."""
    contributions: list[Contribution]
    """Contribution of each input, in input order."""
    ranked_inputs: list[int]
    """Inputs by descending contribution, with constant inputs last."""
    dead_inputs: list[int]
    """Inputs that are constant, unused, or under `thresholds.deadInput` of the top contribution."""
    never_used_inputs: list[int]
    """Inputs that no clause includes."""
    constant_inputs: list[int] | None
    """Inputs that are equal in all samples. Null without samples."""


def measure_features(activity: ClauseActivity, dead_threshold: float) -> Features:
    """Compute the `features` group. `dead_threshold` is a fraction of the top contribution."""
    contributions = measure_feature_contributions(activity)
    return Features(
        level="patch feature" if activity.machine.geometry.is_convolutional else "input bit",
        contributions=contributions,
        ranked_inputs=[entry.bit for entry in ranked_inputs(contributions)],
        dead_inputs=dead_inputs(contributions, dead_threshold),
        never_used_inputs=never_used_inputs(contributions),
        constant_inputs=find_constant_bits(activity.bits) if len(activity) else None,
    )


def measure_feature_contributions(activity: ClauseActivity) -> list[Contribution]:
    """For each feature, count the clauses that include it and sum their weighted firings."""
    positive, negated = activity.table.feature_masks
    is_used = positive | negated
    # A literal that is always true costs a clause nothing, so nearly every clause includes it.
    is_constant = np.zeros(is_used.shape[1], bool)
    if not activity.machine.geometry.is_convolutional:
        is_constant[find_constant_bits(activity.bits)] = True
    totals = np.einsum("c,cf->f", activity.weighted_counts.astype(float), is_used) * ~is_constant
    counts = [mask.sum(axis=0).tolist() for mask in (is_used, positive, negated)]
    names, fields = activity.table.features.names, Contribution.model_fields
    # `columns` must be in the order of `Contribution`'s fields.
    columns = range(len(names)), names, *counts, totals.tolist(), is_constant.tolist()
    rows = zip(*columns, strict=True)
    return [Contribution(**dict(zip(fields, row, strict=True))) for row in rows]


def ranked_inputs(contributions: Sequence[Contribution]) -> list[Contribution]:
    """Sort by descending contribution, with constant inputs last."""
    return sorted(contributions, key=lambda c: (c.constant, -c.weighted, -c.appearances))


def dead_inputs(contributions: Sequence[Contribution], threshold: float = 0.05) -> list[int]:
    """Return the inputs that are constant, unused, or under `threshold` of the top contribution."""
    floor = threshold * max(entry.weighted for entry in contributions)
    return [c.bit for c in contributions if c.constant or c.weighted < floor or not c.appearances]


def never_used_inputs(contributions: Sequence[Contribution]) -> list[int]:
    """Return the inputs that no clause includes."""
    return [entry.bit for entry in contributions if not entry.appearances]


def find_constant_bits(bits: Bits) -> list[int]:
    """Return the constant columns of `bits` (n_rows, n_bits). Without rows there are none."""
    return np.flatnonzero(bits.min(axis=0) == bits.max(axis=0)).tolist() if len(bits) else []
