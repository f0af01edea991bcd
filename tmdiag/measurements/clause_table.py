"""Shared views of a machine: its clauses as a flat table, their activity, and their rule text."""

from collections.abc import Sequence
from functools import cached_property
from itertools import product

import numpy as np
from pydantic import Field

from tmdiag.base.arrays import Bits, Floats, Indices, Integers, find_top_indices
from tmdiag.base.schema import JsonModel
from tmdiag.data.dataset import compute_row_ids
from tmdiag.encoding.features import ConditionFormatter, FeatureSpec
from tmdiag.machine.geometry import Geometry
from tmdiag.machine.machine import Machine
from tmdiag.machine.targets import decode_class_sums

NO_SAMPLES_REASON = "there are no samples"

_MAX_NAMES = 24  # literals named in a fuzzy clause, which may have thousands
_PIXEL_SYMBOLS = np.array(list(".10X"))


class ClauseTable:
    """The clauses of all banks in bank order, with arrays that are indexed by clause.

    A clause of a shared bank appears once. `main_outputs` holds the output where its weight has
    the largest magnitude, `main_weights` that weight, and `total_weights` the sum of magnitudes.
    """

    def __init__(
        self, machine: Machine, class_names: Sequence[str] = (), spec: FeatureSpec | None = None
    ) -> None:
        self.machine, self._spec, self.outputs = machine, spec, range(machine.n_outputs)
        self.included = machine.included.reshape(-1, machine.n_literals)
        self.lengths: Integers = np.count_nonzero(self.included, axis=1)
        self.weights = weights = machine.weights
        self.is_shared = machine.n_banks < machine.n_outputs
        if self.is_shared:
            self.main_outputs = np.abs(weights).argmax(axis=0)
            self.main_weights = weights[self.main_outputs, np.arange(machine.n_clauses)]
            self.total_weights = np.abs(weights).sum(axis=0)
        else:
            self.main_outputs = np.repeat(np.arange(machine.n_outputs), machine.n_clauses)
            self.main_weights = weights.ravel().astype(np.int64)
            self.total_weights = np.abs(self.main_weights)
        # The single output of a binary machine votes for class 1.
        self.first_class = machine.n_classes - machine.n_outputs
        self.class_names = list(class_names) or [str(k) for k in range(machine.n_classes)]

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def features(self) -> FeatureSpec:
        """The names of the clauses' features: input bits, or a patch's position bits and pixels."""
        if not (geometry := self.machine.geometry).is_convolutional:
            return self._spec or FeatureSpec.from_bit_count(geometry.n_bits)
        features = FeatureSpec()
        for axis, size in zip("yx", geometry.patch_grid, strict=True):
            if geometry.position_literals and size > 1:
                features.add_block(axis, size - 1, [f"{axis}>{k}" for k in range(size - 1)])
        shape = [*geometry.patch, *(size for size in geometry.shape[2:] if size > 1)]
        pixels = [f"pixel({','.join(map(str, index))})" for index in product(*map(range, shape))]
        return features.add_block("pixels", len(pixels), pixels)

    @cached_property
    def feature_masks(self) -> tuple[Bits, Bits]:
        """The include masks of positive and of negated literals, each (n_clauses, n_features)."""
        positive, negated = np.split(self.included, [self.machine.geometry.n_features], axis=1)
        return positive, negated if negated.size else np.zeros_like(positive)

    @cached_property
    def rule_ids(self) -> Integers:
        """An id for each clause, equal for clauses with the same literals."""
        return compute_row_ids(self.included)

    @cached_property
    def distinct_rules(self) -> Indices:
        """The non-empty clauses. Of duplicates in one class and polarity, the heaviest is kept."""
        clauses = find_top_indices(self.total_weights)
        clauses = clauses[self.lengths[clauses] > 0]
        keys = 2 * (self.rule_ids * len(self.outputs) + self.main_outputs) + (self.main_weights > 0)
        return np.sort(clauses[np.unique(keys[clauses], return_index=True)[1]])

    def select_voters(self, output: int) -> tuple[Indices, Integers]:
        """Return the clauses with a nonzero weight for `output`, and those weights."""
        voters = np.flatnonzero(self.weights[output])
        offset = 0 if self.is_shared else output * self.machine.n_clauses
        return offset + voters, self.weights[output, voters]

    def to_class_index(self, output: int) -> int:
        return self.first_class + int(output)

    def to_class_name(self, output: int) -> str:
        return self.class_names[self.to_class_index(output)]


class ClauseActivity:
    """The clause outputs on `bits` (n_rows, n_bits), aggregated in one pass for all groups."""

    def __init__(self, table: ClauseTable, bits: Bits) -> None:
        machine = table.machine
        self.table, self.machine, self.bits = table, machine, bits
        self.firing_counts = np.zeros(len(table), np.int64)
        """For each clause, the number of rows on which its output is above 0."""
        sums, absolute_sums, magnitudes = [], [], np.abs(machine.weights)
        for outputs, n_rows in machine.iter_clause_outputs(bits):
            self.firing_counts += machine.count_firings(outputs, n_rows).ravel()
            sums.append(machine.sum_votes(outputs)[:n_rows])
            absolute_sums.append(machine.sum_votes(outputs, magnitudes)[:n_rows])
        self.class_sums, self.absolute_sums = np.concatenate(sums), np.concatenate(absolute_sums)
        """The sums of signed and of absolute votes, each (n_rows, n_outputs)."""
        self.predictions = decode_class_sums(machine.settings, self.class_sums)
        self.weighted_counts = table.total_weights * (self.firing_counts if len(bits) else 1)
        """Firing count times total weight. Without rows, each clause counts once."""

    def __len__(self) -> int:
        return len(self.bits)

    @cached_property
    def literal_rates(self) -> Floats:
        return self.compute_literal_rates(self.bits)

    def compute_literal_rates(self, bits: Bits) -> Floats:
        """Return the fraction of the rows of `bits` in which each literal is true."""
        rates = bits.sum(axis=0, dtype=np.uint32) / len(bits)
        return np.concatenate([rates, 1 - rates])[: self.machine.n_literals]

    @cached_property
    def conditions(self) -> ConditionFormatter:
        bits = None if self.machine.geometry.is_convolutional else self.bits
        return ConditionFormatter(self.table.features, bits)


class Patch(JsonModel):
    """The pixel pattern of a convolutional clause, and the positions where it may match."""

    pixels: list[list[str]]
    """Pixel rows for each channel: 1 must be set, 0 must be clear, . is free, X is both."""
    y_range: tuple[int, int]
    """Lowest and highest row at which the patch may start."""
    x_range: tuple[int, int]
    """Lowest and highest column at which the patch may start."""


class Rule(JsonModel):
    """One clause."""

    cls: int = Field(alias="class")
    """Class that the clause votes on. For a shared clause, the one with its largest weight."""
    index: int
    """Index of the clause in its bank."""
    polarity: int
    """1 if the clause votes for the class, -1 if against."""
    weight: int
    """Signed weight."""
    length: int
    """Number of included literals."""
    literals: list[int]
    """Indices of the included literals: the features come first, then their negations."""
    text: str
    """The vote and its condition. Literals that others imply are omitted."""
    patch: Patch | None = None
    """Pixel pattern and position range, if the machine is convolutional."""


def describe_rule(table: ClauseTable, formatter: ConditionFormatter, row: int, output: int) -> Rule:
    """Describe the clause in `row` of `table` as an IF rule that votes on `output`."""
    geometry, settings = table.machine.geometry, table.machine.settings
    index, literals = int(row) % table.machine.n_clauses, table.included[row].nonzero()[0].tolist()
    weight, patch = int(table.weights[output, index]), None
    if settings.max_vote > 1 and literals:
        # In a fuzzy clause each false literal costs a vote, so implied literals are listed too.
        names = ", ".join(formatter.describe([k]) for k in literals[:_MAX_NAMES])
        suffix = f" and {len(literals) - _MAX_NAMES:,} more" * (len(literals) > _MAX_NAMES)
        condition = f"fewer than {settings.max_vote} of these fail: {names}{suffix}"
    else:
        content_bits = (k for k in literals if k % geometry.n_features >= geometry.n_position_bits)
        condition = formatter.describe(content_bits)
    if geometry.is_convolutional:
        patch = _describe_patch(geometry, *(mask[row] for mask in table.feature_masks))
        position = "y {}..{}, x {}..{}".format(*patch.y_range, *patch.x_range)
        condition = f"a patch at {position} has {condition}"
    if settings.task == "regression":
        vote = f"{weight:+d}"
    else:
        vote = f"{'NOT ' if weight < 0 else ''}class={table.to_class_name(output)}"
    return Rule(
        cls=table.to_class_index(output),
        index=index,
        polarity=-1 if weight < 0 else 1,
        weight=weight,
        length=len(literals),
        literals=literals,
        text=f"{vote} IF {condition}",
        patch=patch,
    )


def _describe_patch(geometry: Geometry, positive: Bits, negated: Bits) -> Patch:
    """Decode one clause's include masks (n_features,): y bits, x bits, then pixels."""
    x_end, (n_y, n_x) = geometry.n_position_bits, geometry.patch_grid
    y_end = min(x_end, n_y - 1)
    symbols = _PIXEL_SYMBOLS[positive[x_end:] + 2 * negated[x_end:]].reshape(*geometry.patch, -1)
    return Patch(
        pixels=[["".join(row) for row in channel] for channel in symbols.transpose(2, 0, 1)],
        y_range=_decode_position_range(positive[:y_end], negated[:y_end], n_y),
        x_range=_decode_position_range(positive[y_end:x_end], negated[y_end:x_end], n_x),
    )


def _decode_position_range(positive: Bits, negated: Bits, n_positions: int) -> tuple[int, int]:
    """Return the lowest and highest coordinate allowed, where bit k means `coordinate > k`."""
    lowest = np.flatnonzero(positive).max(initial=-1) + 1
    return int(lowest), int(np.flatnonzero(negated).min(initial=n_positions - 1))
