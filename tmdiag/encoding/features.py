"""Names of input bits, and clauses formatted with those names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal, Self

from pydantic import ConfigDict, Field, model_validator

from tmdiag.base.arrays import Bits
from tmdiag.base.errors import InputError, locate_errors
from tmdiag.base.schema import JsonModel

PresetName = Literal["draft", "tm_pattern"]

MAX_DESCRIBED_LITERALS = 100  # for readability; a rule's `literals` field has them all

_REPORT_BYTES_PER_CHARACTER = 30
_NUMBER = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|inf)"
_DATE = r"\d{4}-\d\d-\d\d(?:[T ][\d:.]+)?|\d\d:\d\d:[\d.]+"
_THRESHOLD_NAME = re.compile(
    rf"(?P<input>.*)(?P<sign>>=?|<=?|≥|≤) ?(?:(?P<number>{_NUMBER})|(?P<date>{_DATE}))", re.DOTALL
)


class FeatureBlock(JsonModel):
    """Consecutive bits that encode one input, such as the thresholds of a distance."""

    name: str
    """The block's name."""
    count: int = Field(ge=1, le=10**9)
    """The number of bits."""
    bit_names: tuple[str, ...] = ()
    """Names of the bits. An unnamed bit is `name[k]`, or `name` if `count` is 1."""

    @model_validator(mode="after")
    def _check_bit_names(self) -> Self:
        if len(self.bit_names) > self.count:
            problem = f"{self.name!r} has {len(self.bit_names)} names for {self.count} bits"
            raise InputError("bitNames", problem)
        return self

    @property
    def max_name_length(self) -> int:
        return max([len(self.name) + len(f"[{self.count}]"), *map(len, self.bit_names)])

    def describe(self, offset: int) -> str:
        if offset < len(self.bit_names) and self.bit_names[offset]:
            return self.bit_names[offset]
        return self.name if self.count == 1 else f"{self.name}[{offset}]"


class FeatureSpec(JsonModel):
    """The layout of a row of bits."""

    model_config = ConfigDict(frozen=False)

    blocks: tuple[FeatureBlock, ...] = ()
    """The blocks, in bit order."""

    @classmethod
    def from_bit_count(cls, n_bits: int) -> Self:
        return cls(blocks=(FeatureBlock(name="bit", count=n_bits),))

    def add_block(self, name: str, count: int, bit_names: Sequence[str] = ()) -> FeatureSpec:
        """Append a block, and return the spec so that calls can be chained."""
        with locate_errors():
            self.blocks += (FeatureBlock(name=name, count=count, bit_names=tuple(bit_names)),)
        self.__dict__.pop("names", None)
        return self

    @property
    def n_bits(self) -> int:
        return sum(block.count for block in self.blocks)

    @cached_property
    def names(self) -> list[str]:
        return [block.describe(offset) for block in self.blocks for offset in range(block.count)]

    @property
    def report_bytes(self) -> int:
        """The estimated memory of all bit names in a report, computed without building them."""
        length = sum(block.count * block.max_name_length for block in self.blocks)
        return _REPORT_BYTES_PER_CHARACTER * length

    def list_block_ranges(self) -> list[tuple[str, range]]:
        """Return each block's name and bit indices."""
        bounds = pairwise(accumulate((block.count for block in self.blocks), initial=0))
        return [(block.name, range(*next(bounds))) for block in self.blocks]

    def describe(self, bit: int) -> str:
        """Return the name of `bit` without building `names`, which may be large."""
        for block in self.blocks:
            if bit < block.count:
                return block.describe(bit)
            bit -= block.count
        raise IndexError(f"`bit` is out of range for a spec of {self.n_bits} bits")

    def describe_literal(self, literal: int) -> str:
        """Return the name of `literal`. Literal `n_bits + k` is the negation of bit `k`."""
        is_negated, bit = divmod(literal, len(self.names))
        return f"NOT {self.names[bit]}" if is_negated else self.names[bit]

    def describe_condition(self, literals: Iterable[int]) -> str:
        return " AND ".join(map(self.describe_literal, literals)) or "TRUE (empty clause)"

    def describe_clause(self, literals: Iterable[int], label: int | str) -> str:
        return f"IF {self.describe_condition(literals)} THEN class={label}"


def draft_tm_spec() -> FeatureSpec:
    """Return a reconstruction of the Nim kit's 49-bit draft. Its manual names bits 0 and 45."""
    wall, lateral = _make_guessed_names("dist-wall", 4), _make_guessed_names("lat", 7)
    wall[0], lateral[3] = "dist-wall<50", "lat DEAD-ON -18..+18"
    spec = FeatureSpec().add_block("dist-wall", 4, wall)
    spec.add_block("draft-4..41", 38, [f"draft[{bit}]" for bit in range(4, 42)])
    return spec.add_block("lat", 7, lateral)


def tm_pattern_spec() -> FeatureSpec:
    """Return a reconstruction of the Nim kit's 40-bit encoding. Its manual fixes bits 38 and 39."""
    bit_counts = {"wall-near": 4, "distance-band": 4, "flight-band": 3, "radial-frac": 3}
    bit_counts |= {"speed-band": 3, "closing": 3, "other": 18}
    spec = FeatureSpec()
    for name, count in bit_counts.items():
        spec.add_block(f"{name} (guessed)", count, _make_guessed_names(name, count))
    return spec.add_block("UNUSED", 2, ["UNUSED-38", "UNUSED-39"])


def _make_guessed_names(name: str, count: int) -> list[str]:
    """Return bit names that end in "(guessed)", so that every output shows the caveat."""
    return [f"{name}[{offset}] (guessed)" for offset in range(count)]


PRESETS = {"draft": draft_tm_spec, "tm_pattern": tm_pattern_spec}


class ConditionFormatter:
    """Formats a clause without the literals that its other literals imply.

    Bits named like `speed > 2` and `speed > 5` form a thermometer code, and a block's bits named
    like `colour = red` a one-hot code. Names can mislead, as when `d<50` and `d<100` are disjoint
    bins, so a code is ignored if the rows `bits` (rows, bits) contradict it.
    """

    def __init__(self, spec: FeatureSpec, bits: Bits | None = None) -> None:
        self._spec = spec
        chains, groups = _iter_thermometer_codes(spec), _iter_one_hot_codes(spec)
        if bits is not None:
            chains = (code for code in chains if (bits[:, code[:-1]] >= bits[:, code[1:]]).all())
            groups = (code for code in groups if (bits[:, code].sum(axis=1) <= 1).all())
        # A code is identified by its first bit.
        self._ranks = {bit: (code[0], rank) for code in chains for rank, bit in enumerate(code)}
        self._groups = {bit: code[0] for code in groups for bit in code}

    def describe(self, literals: Iterable[int]) -> str:
        literals = self.remove_implied_literals(literals)
        n_omitted = len(literals) - MAX_DESCRIBED_LITERALS
        suffix = f" and {n_omitted:,} more" if n_omitted > 0 else ""
        return self._spec.describe_condition(literals[:MAX_DESCRIBED_LITERALS]) + suffix

    def remove_implied_literals(self, literals: Iterable[int]) -> list[int]:
        """Return the literals that no other literal implies, in bit order."""
        n_bits = len(self._spec.names)
        pairs = [divmod(int(literal), n_bits) for literal in literals]
        positive_bits = {bit for is_negated, bit in pairs if not is_negated}
        decided_groups = {self._groups[bit] for bit in positive_bits if bit in self._groups}
        bounds: dict[tuple[int, int], tuple[int, int]] = {}  # the tightest, by code and polarity
        result = []
        for is_negated, bit in pairs:
            if bit in self._ranks:
                code, rank = self._ranks[bit]
                bound = (-rank if is_negated else rank, bit)
                bounds[code, is_negated] = max(bound, bounds.get((code, is_negated), bound))
            elif bit in positive_bits or self._groups.get(bit) not in decided_groups:
                result.append((bit, is_negated))
        result += [(bit, is_negated) for (_, is_negated), (_, bit) in bounds.items()]
        return [bit + is_negated * n_bits for bit, is_negated in sorted(result)]


def _iter_thermometer_codes(spec: FeatureSpec) -> Iterator[list[int]]:
    """Yield lists of bit indices in which, by their names, each bit implies the previous one."""
    thresholds_by_input = defaultdict(list)
    for bit, name in enumerate(spec.names):
        if match := _THRESHOLD_NAME.fullmatch(name):
            value = match["date"] or float(match["number"])
            thresholds_by_input[match["input"], match["sign"], type(value)].append((value, bit))
    for (_, sign, _), thresholds in thresholds_by_input.items():
        if len(dict(thresholds)) == len(thresholds) > 1:
            yield [bit for _, bit in sorted(thresholds, reverse=sign[0] in "<≤")]


def _iter_one_hot_codes(spec: FeatureSpec) -> Iterator[list[int]]:
    """Yield lists of bit indices of which, by their names, at most one is set."""
    for name, bits in spec.list_block_ranges():
        prefixes = f"{name} = ", f"{name}=", f"{name} is another", f"{name} is missing"
        if len(code := [bit for bit in bits if spec.names[bit].startswith(prefixes)]) > 1:
            yield code
