"""A machine as JSON: its settings, and its states and weights if it was exported."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, cast

import numpy as np
from pydantic import SkipValidation, Tag, TypeAdapter, WrapSerializer, field_validator
from pydantic.alias_generators import to_snake

from tmdiag.base.arrays import Array
from tmdiag.base.errors import InputError, locate_errors
from tmdiag.base.schema import JsonModel
from tmdiag.base.validation import as_numbers
from tmdiag.machine.machine import Machine, require_shape
from tmdiag.machine.models import LiteralOrder, create_machine, machine_from_teams
from tmdiag.machine.settings import (
    KIND_DISCRIMINATOR,
    ClassicSettings,
    FuzzySettings,
    MachineSettings,
    PositiveCount,
    WeightedSettings,
)

# In memory these fields may hold numpy arrays, which become lists only when they are serialized.
_AS_LISTS = WrapSerializer(
    lambda value, serialize: serialize(value.tolist() if isinstance(value, np.ndarray) else value)
)


class BaseDescription(JsonModel):
    array_fields: ClassVar[tuple[str, ...]]
    """The names of the fields that hold the learned parameters."""
    settings_class: ClassVar[type[MachineSettings]]

    format_version: Literal[1] = 1
    """The version of the saved-machine format."""
    n_bits: PositiveCount | None = None
    """Bits per row. Inferred from the samples, the spec or the states."""
    n_classes: PositiveCount | None = None
    """The number of classes. Inferred from the states or the labels."""

    @field_validator("format_version", mode="before")
    @classmethod
    def _reject_newer_format(cls, version: Any) -> Any:
        if isinstance(version, int) and version > 1:
            raise ValueError(f"format {version} is from a newer release; upgrade tmdiag")
        return version

    @property
    def settings(self) -> MachineSettings:
        return self._extract_settings()

    def build_exported_machine(self, n_bits: int | None) -> Machine | None:
        """Return the trained machine, or None without states. `n_bits` comes from the request."""
        if all(getattr(self, name) is None for name in self.array_fields):
            return None
        machine = self._build_from_arrays(n_bits)
        machine.threads = 1  # a request's tasks already run in parallel
        return machine

    @abstractmethod
    def _build_from_arrays(self, n_bits: int | None) -> Machine: ...

    def _extract_settings(self, **defaults: Any) -> MachineSettings:
        """Return the settings fields alone. `defaults` replace those that were not set."""
        values = {name: getattr(self, name) for name in self.settings_class.model_fields}
        values |= {name: defaults[name] for name in defaults.keys() - self.model_fields_set}
        with locate_errors():
            return self.settings_class(**values)


class ClassicDescription(ClassicSettings, BaseDescription):
    """A classic machine: settings to train with, or exported teams."""

    settings_class, array_fields = ClassicSettings, ("teams",)

    teams: Annotated[SkipValidation[list[list[int]] | None], _AS_LISTS] = None
    """A flat list of states per class, indexed by clause * 2 * nBits + literal."""
    literal_order: LiteralOrder = "positive-first"
    """The order of a clause's literals in `teams`."""

    def _build_from_arrays(self, n_bits: int | None) -> Machine:
        teams = as_numbers(cast(Array, self.teams), "teams")
        if teams.ndim < 2 or teams.size == 0:
            raise InputError("teams", "must be a list of states for each class")
        n_literal_pairs, settings = teams[0].size // 2, dict(self.settings)
        if "n_clauses" in self.model_fields_set:
            n_bits = n_bits or max(1, n_literal_pairs // self.n_clauses)
        elif n_bits is None:
            raise InputError("nBits", "is needed to read the teams, unless nClauses is given")
        else:
            settings["n_clauses"] = max(1, n_literal_pairs // n_bits)
        del settings["kind"]
        settings |= {"literal_order": self.literal_order, "seed": 0}
        return machine_from_teams(n_bits, self.n_classes or len(teams), teams=teams, **settings)


class WeightedDescription(WeightedSettings, BaseDescription):
    """A weighted machine: settings to train with, or exported states and weights."""

    settings_class, array_fields = WeightedSettings, ("states", "weights")

    states: Annotated[SkipValidation[list[list[list[int]]] | None], _AS_LISTS] = None
    """States by bank, clause and literal."""
    weights: Annotated[SkipValidation[list[list[int]] | None], _AS_LISTS] = None
    """Signed weights by class and clause."""

    def _build_from_arrays(self, n_bits: int | None) -> Machine:
        if self.states is None or self.weights is None:
            name = "states" if self.states is None else "weights"
            raise InputError(name, "is missing: an exported machine needs both states and weights")
        states = _validate_array(self.states, "states", "bank", "clause", "literal")
        weights = _validate_array(self.weights, "weights", "class", "clause")
        if len(weights) == 1 and "task" not in self.model_fields_set:
            raise InputError("task", 'is needed with one row of weights: "binary" or "regression"')
        settings = self._extract_settings(n_clauses=states.shape[1], coalesced=len(states) == 1)
        n_features = max(1, states.shape[2] // (2 if self.negated_literals else 1))
        n_bits = n_bits or self.n_bits or self.declared_bits or n_features

        # Shapes are checked first, so that a declared size alone cannot cause an allocation.
        dims = settings.compute_dimensions(n_bits, self.n_classes or len(weights))
        require_shape(states, "states", (dims.n_banks, dims.n_clauses, dims.geometry.n_literals))
        require_shape(weights, "weights", (dims.n_outputs, dims.n_clauses))
        machine = create_machine(settings, n_bits, dims.n_outputs)
        machine.states, machine.weights = states, weights
        return machine


class FuzzyDescription(FuzzySettings, BaseDescription):
    """A fuzzy-pattern machine: settings to train with, or exported states."""

    settings_class, array_fields = FuzzySettings, ("states",)

    states: Annotated[SkipValidation[list[list[list[int]]] | None], _AS_LISTS] = None
    """States by bank, clause and literal. The first half of a bank votes for its class."""

    def _build_from_arrays(self, n_bits: int | None) -> Machine:
        states = _validate_array(self.states, "states", "bank", "clause", "literal")
        task = "binary" if len(states) == 1 else "multiclass"
        settings = self._extract_settings(n_clauses=states.shape[1], task=task)
        n_bits = n_bits or self.n_bits or max(1, states.shape[2] // 2)
        n_banks = 1 if settings.task == "binary" else self.n_classes or len(states)
        require_shape(states, "states", (n_banks, settings.n_clauses, 2 * n_bits))
        machine = create_machine(settings, n_bits, n_banks)
        machine.states = states
        return machine


MachineDescription = Annotated[
    Annotated[ClassicDescription, Tag("<classic>")]
    | Annotated[WeightedDescription, Tag("<weighted>")]
    | Annotated[FuzzyDescription, Tag("<fuzzy>")],
    KIND_DISCRIMINATOR,
]
DESCRIPTION_CLASSES: dict[str, type[MachineDescription]] = {
    "classic": ClassicDescription,
    "weighted": WeightedDescription,
    "fuzzy": FuzzyDescription,
}
_ADAPTER: TypeAdapter[MachineDescription] = TypeAdapter(MachineDescription)
_FIELD_NAMES = {
    to_snake(name): name for cls in DESCRIPTION_CLASSES.values() for name in cls.model_fields
} | {"s_value": "s"}


def parse_description(
    fields: Mapping[str, Any], overrides: Mapping[str, Any]
) -> MachineDescription:
    """Validate a machine's `fields`, with `overrides` applied. Keys are camelCase or snake_case."""
    values, overrides = _normalize_keys(fields), _normalize_keys(overrides)
    if isinstance(names := values.get("not_reproduced"), list | tuple):
        values["not_reproduced"] = [name for name in names if name not in list(overrides)]
    with locate_errors():
        return _ADAPTER.validate_python({**values, **overrides})


def build_machine(description: MachineDescription) -> Machine:
    """Build a described machine: trained if the description has states, else untrained."""
    if machine := description.build_exported_machine(description.n_bits):
        machine.threads = None
        return machine
    n_bits, n_classes = description.n_bits or description.declared_bits, description.n_classes
    if n_bits is None or n_classes is None:
        missing_field = "nClasses" if n_bits else "nBits"
        raise InputError(missing_field, "is needed for a machine without states")
    return create_machine(description.settings, n_bits, n_classes)


def export_learned_arrays(machine: Machine) -> dict[str, Array]:
    """Return a machine's states and weights, as the array fields of its description."""
    if machine.settings.kind == "classic":
        return {"teams": machine.states.reshape(machine.n_classes, -1)}
    names = DESCRIPTION_CLASSES[machine.settings.kind].array_fields
    return {name: getattr(machine, name) for name in names}


def describe_machine(machine: Machine) -> MachineDescription:
    """Return a machine's description, which has no arrays if the machine is untrained."""
    values = dict(machine.settings) | {"n_bits": machine.n_bits, "n_classes": machine.n_classes}
    values |= {} if machine.is_untrained else export_learned_arrays(machine)
    return DESCRIPTION_CLASSES[machine.settings.kind](**values)


def _normalize_keys(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {_FIELD_NAMES.get(to_snake(key), key): value for key, value in fields.items()}


def _validate_array(values: Any, name: str, *axes: str) -> Array:
    """Return `values` as a non-empty numeric array with one dimension for each name in `axes`."""
    array = as_numbers(values, name)
    if array.ndim != len(axes) or array.size == 0:
        raise InputError(name, f"must be a non-empty array of shape [{', '.join(axes)}]")
    return array
