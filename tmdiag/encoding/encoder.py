"""The serializable `Encoder`: inputs derived from raw columns, and the bits of each input."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

from tmdiag.base.arrays import Array, Bits, Floats, Indices
from tmdiag.base.errors import InputError
from tmdiag.base.schema import JsonModel
from tmdiag.encoding.features import FeatureBlock, FeatureSpec
from tmdiag.io.columns import ColumnSchema

Operation = Literal["column", "earlier", "change", "difference", "sum", "ratio", "projection"]
DerivationFamily = Literal["history", "combinations", "projections"]

_BINARY_OPERATORS = {"difference": "-", "sum": "+", "ratio": "/"}
_BINARY_UFUNCS = {"difference": np.subtract, "sum": np.add, "ratio": np.divide}
_MAX_NAMED_TERMS = 4


class InputExpression(JsonModel):
    """A raw column, or a function of columns that are known at prediction time."""

    op: Operation = "column"
    """`earlier` is the value `lag` rows back, clamped to the start of the round, and `change` is
    the column minus that value. A `projection` is a weighted sum."""
    columns: tuple[NonNegativeInt, ...] = Field(min_length=1)
    """The operands, as indices into `sources`."""
    lag: int = Field(0, ge=0, le=10**6)
    """The lag in rows, for `earlier` and `change`."""
    weights: tuple[float, ...] = ()
    """For a projection, the weight of each column."""

    def evaluate(self, raw: Array, age: Indices) -> Floats:
        """Return the value for each row of `raw` (rows, sources). `age` is its index in a round."""
        first, last = (raw[:, self.columns[end]].astype(float) for end in (0, -1))
        with np.errstate(all="ignore"):  # 0 / 0 is a missing value
            if self.op in ("earlier", "change"):
                lagged = first[np.arange(len(raw)) - np.minimum(self.lag, age)]
                return first - lagged if self.op == "change" else lagged
            if self.op == "projection":
                return np.asarray((raw[:, self.columns] * self.weights).sum(axis=1))
            return _BINARY_UFUNCS[self.op](first, last) if self.op in _BINARY_UFUNCS else first

    def format_name(self, sources: Sequence[ColumnSchema]) -> str:
        names = [sources[column].display_name for column in self.columns]
        if self.op == "projection":
            terms = [f"{w:+.3g} {name}" for w, name in zip(self.weights, names, strict=True)]
            if len(terms) > _MAX_NAMED_TERMS:
                terms[_MAX_NAMED_TERMS:] = [f"and {len(terms) - _MAX_NAMED_TERMS} more"]
            return f"({' '.join(terms)})"
        if self.op in _BINARY_OPERATORS:
            return f"({names[0]} {_BINARY_OPERATORS[self.op]} {names[1]})"
        lag = f"{self.lag} row{'s' * (self.lag != 1)}"
        suffixes = {"earlier": f" {lag} ago", "change": f"'s change in {lag}"}
        return names[0] + suffixes.get(self.op, "")


class EncodedInput(InputExpression):
    """An input and its bits, in this order: thresholds, categories, missing indicator."""

    above: tuple[float, ...] = ()
    """Thresholds. Each has a bit that is set if the input is greater."""
    equals: tuple[NonNegativeInt, ...] = ()
    """Category indices. Each has a bit that is set if the input equals it."""
    missing: bool = False
    """Whether a last bit is set for a missing value."""

    @property
    def n_bits(self) -> int:
        return len(self.above) + len(self.equals) + self.missing

    def format_bit_names(self, sources: Sequence[ColumnSchema]) -> tuple[str, ...]:
        name, source = self.format_name(sources), sources[self.columns[0]]
        kind = source.kind if self.op in ("column", "earlier") else "number"
        if kind in ("bit", "bit string"):
            above = [name] * len(self.above)
        elif kind == "date":
            above = [f"{name} > {np.datetime64(int(threshold), 's')}" for threshold in self.above]
        else:
            above = [f"{name} > {threshold:.12g}" for threshold in self.above]
        equals = [f"{name} = {source.words[index]}" for index in self.equals]
        return (*above, *equals, *[f"{name} is missing"] * self.missing)


class Encoder(JsonModel):
    """The fitted mapping from raw rows to a machine's input bits."""

    sources: tuple[ColumnSchema, ...]
    """The raw columns."""
    inputs: tuple[EncodedInput, ...]
    """The blocks of bits, in order."""

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        for index, block in enumerate(self.inputs):
            if problem := self._find_problem(block):
                raise InputError("inputs", problem, index)
        return self

    def _find_problem(self, block: EncodedInput) -> str | None:
        if (index := max(block.columns)) >= len(self.sources):
            return f"`columns` has index {index}, but `sources` has {len(self.sources)} entries"
        n_words, n_columns = len(self.sources[block.columns[0]].words), len(block.columns)
        if (index := max(block.equals, default=-1)) >= n_words:
            return f"`equals` has index {index}, but its source has {n_words} categories"
        if block.op in _BINARY_OPERATORS and n_columns != 2:
            return f"a {block.op} needs 2 columns, but `columns` has {n_columns}"
        if len(block.weights) != (n_weights := n_columns * (block.op == "projection")):
            return f"`op` {block.op} needs {n_weights} `weights`, but has {len(block.weights)}"
        return None

    @property
    def n_bits(self) -> int:
        return sum(block.n_bits for block in self.inputs)

    @cached_property
    def spec(self) -> FeatureSpec:
        blocks = []
        for block in self.inputs:
            name, bit_names = block.format_name(self.sources), block.format_bit_names(self.sources)
            blocks.append(FeatureBlock(name=name, count=block.n_bits, bit_names=bit_names))
        return FeatureSpec(blocks=tuple(blocks))

    def encode(self, raw: Array, age: Indices, rows: Array | slice = slice(None)) -> Bits:
        """Return the bits of `rows`. `raw` (all rows, sources) also supplies lagged values."""
        if not any(block.lag for block in self.inputs):
            raw, age, rows = raw[rows], age[rows], slice(None)
        bits, start = np.empty((self.n_bits, len(age[rows])), bool), 0
        for block in self.inputs:
            values = block.evaluate(raw, age)[rows]
            for compare, operands in ((np.less, block.above), (np.equal, block.equals)):
                compare(np.array(operands)[:, None], values, out=bits[start:][: len(operands)])
                start += len(operands)
            if block.missing:
                bits[start], start = np.isnan(values), start + 1
        return np.ascontiguousarray(bits.T).view(np.uint8)
