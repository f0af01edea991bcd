"""Conversions in both directions between other libraries' models and `WeightedDescription`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tmdiag.base.arrays import Integers, unpack_bits
from tmdiag.base.errors import InputError
from tmdiag.base.validation import as_integers
from tmdiag.machine.settings import WeightedSettings

Fields = dict[str, Any]
RowShape = tuple[int, ...]
"""The shape of one row of data. An untrained convolutional model does not know its image size."""

DEFAULTS = {"kind": "weighted", "task": "multiclass", "negatives": "one", "empty_clause": 0}
"""The conventions that every library except ytm shares."""


def build_import_error(variant: str, reason: str) -> InputError:
    return InputError("", f"{variant} can't be imported: {reason}")


def require_image_shape(model: Any, shape: RowShape, min_ndim: int = 2) -> RowShape:
    """Return `shape`, or reject the untrained convolutional `model` if it is not an image's."""
    if not min_ndim <= len(shape) <= 3:
        reason = "it has patches and is untrained, so it needs X in the shape of its images"
        raise build_import_error(f"this {type(model).__name__}", reason)
    return shape


def drop_untrained_arrays(fields: Fields) -> Fields:
    """Remove `states` and `weights` if every automaton is in its initial state."""
    if (fields["states"] == fields["n_states"] // 2 - 1).all():
        return {name: value for name, value in fields.items() if name not in ("states", "weights")}
    return fields


def list_enabled(**options: Any) -> list[str]:
    """Return the names of the truthy `options`."""
    return [name for name, is_enabled in options.items() if is_enabled]


def to_max_includes(budget: float | None, n_literals: float = math.inf) -> int | None:
    """Convert a library's literal budget, at which a clause may still grow, to `max_includes`."""
    return None if budget is None or budget >= n_literals else math.floor(budget) + 1


def count_states(n_state_bits: int) -> int:
    if n_state_bits > 16:
        raise build_import_error(f"a machine with {n_state_bits} state bits", "the maximum is 16")
    return 1 << n_state_bits


def decode_bit_planes(planes: Integers, n_clauses: int, n_planes: int, n_literals: int) -> Integers:
    """Return states (clauses, literals) from uint32 planes (clauses, literals / 32, state bits)."""
    chunks = planes.reshape(n_clauses, math.ceil(n_literals / 32), n_planes)
    states = np.zeros((n_clauses, n_literals), np.uint16)
    for bit in range(n_planes):
        states |= unpack_bits(chunks[..., bit], n_literals).astype(np.uint16) << bit
    return states


def convert_width_first(dim: RowShape, patch: tuple[int, int]) -> Fields:
    """Return `dim` and `patch_dim` for tmu and pyTsetlinMachine, whose first axis is the width.

    They reshape instead of transposing, so a row of bits needs no conversion.
    """
    width, height, channels = (*dim, 1)[:3]
    return {"dim": (height, width, channels), "patch_dim": (patch[1], patch[0])}


def convert_int8_arrays(states: Integers, weights: Integers, include_state: int) -> Fields:
    """Convert int8 `states` (clauses, literals) and `weights` (classes, clauses) to fields."""
    min_state = include_state - 128
    states = as_integers(states, "states", min_state, 127).astype(np.int16)
    if states.ndim != 2:
        raise InputError("states", "must have a row of states for each clause")
    return {"states": (states - min_state)[None], "weights": weights, "not_reproduced": ["T", "s"]}


class RawCode(str):
    """A Python expression, which `format_constructor` inserts without quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


N_BITS, N_CLASSES = RawCode("bits.shape[1]"), RawCode("int(labels.max()) + 1")
N_LABELS, Y_RANGE = RawCode("labels.shape[1]"), RawCode("(labels.min(), labels.max())")
_OVERSAMPLING_CODE = [
    "counts = np.bincount(labels)  # rare classes are repeated, to weigh as much as common ones",
    "repeats = np.minimum(50, np.round(counts.max() / counts[labels])).astype(int)",
    "bits, labels = np.repeat(bits, repeats, axis=0), np.repeat(labels, repeats)",
]


@dataclass(frozen=True)
class TrainingScript:
    """The parameters of generated training code, converted to the libraries' conventions.

    Only numbers, Booleans and names from a fixed list reach the code: never a user's text.
    """

    library: str
    class_name: str
    settings: WeightedSettings
    epochs: int
    shuffle: bool
    balance_classes: bool

    @property
    def threshold(self) -> int:
        return max(1, round(self.settings.vote_range[1]))

    @property
    def literal_budget(self) -> int | None:
        """The inverse of `to_max_includes`."""
        max_includes = self.settings.max_includes or 0
        return max_includes - 1 if max_includes > 0 else None

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """(height, width, channels)"""
        return self.settings.build_geometry(self.settings.declared_bits or 1).shape

    @property
    def width_first_shape(self) -> RowShape:
        """The shape of a row for tmu and pyTsetlinMachine: (width, height[, channels]), or flat."""
        height, width, channels = self.image_shape
        return (width, height, channels)[: 2 + (channels > 1)] if self.settings.patch_dim else (-1,)

    def select_options(self, **options: tuple[str, Any, Any]) -> Fields:
        """Return the supported, non-default values of `parameter=(setting, value, default)`."""
        return {
            parameter: value
            for parameter, (setting, value, default) in options.items()
            if self.settings.library_profile.supports(setting) and value != default
        }

    def format_constructor(self, **arguments: Any) -> str:
        lines = (f"    {name}={value!r}," for name, value in arguments.items())
        return "\n".join([f"model = {self.class_name}(", *lines, ")"])

    def render(self, imports: str, dtype: str, shape: RowShape, *body: str) -> str:
        """Return a script that converts `X` to `bits` and `Y` to `labels`, then runs `body`."""
        label_dtype = "int64" if self.library == "torchtsetlin" else "uint32"
        label_dtype = "float64" if self.settings.task == "regression" else label_dtype
        sizes = ", ".join(map(str, shape))
        lines = [
            f"import numpy as np\n{imports}\n",
            f"bits = np.ascontiguousarray(X, np.{dtype}).reshape(len(X), {sizes})",
            f"labels = np.ascontiguousarray(Y, np.{label_dtype})",
        ]
        if self.balance_classes and self.settings.task in ("multiclass", "binary"):
            lines += _OVERSAMPLING_CODE
        return "\n".join([*lines, *body, ""])
