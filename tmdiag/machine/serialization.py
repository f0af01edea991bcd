"""Saving, loading and importing machines: JSON, npz, and other libraries' models and files."""

import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tmdiag.base.arrays import Array
from tmdiag.base.errors import InputError
from tmdiag.base.files import ZIP_MAGIC, read_npz, write_atomically
from tmdiag.base.limits import UNLIMITED, Limits
from tmdiag.machine import descriptions
from tmdiag.machine.descriptions import MachineDescription, build_machine, parse_description
from tmdiag.machine.importers import green_tsetlin, pytsetlin, registry
from tmdiag.machine.importers.conversion import Fields, RowShape
from tmdiag.machine.machine import Machine

_EXPORT_HINT = (
    "In the program that has the model, run "
    'tmdiag.save_machine(tmdiag.import_machine(model), "machine.npz") and use that file. '
    "Where tmdiag can't be installed, use export_tmdiag of docs/importing.md"
)


def save_machine(machine: Machine, path: str | os.PathLike[str]) -> None:
    """Write a .json or .npz file. Either can be loaded, or posted to the service as it is."""
    path = Path(path)
    serialize = {".json": _serialize_json, ".npz": _serialize_npz}.get(path.suffix.lower())
    if serialize is None:
        raise InputError("path", f"must end in .json or .npz, got {path.name!r}")
    if not isinstance(machine, Machine):
        raise InputError("machine", "is not a tmdiag machine; convert it with import_machine")
    write_atomically(path, serialize(descriptions.describe_machine(machine)))


def load_machine(source: str | os.PathLike[str] | bytes, **settings: Any) -> Machine:
    """Read a machine from a path or from bytes. Keywords override the settings in the file."""
    data = source if isinstance(source, bytes) else Path(source).read_bytes()
    return build_machine(read_description(data, settings=settings))


def import_machine(model: Any, **settings: Any) -> Machine:
    """Convert a model to a machine with the same class sums. Keywords override its settings.

    `model` is a model of a supported library, the path or bytes of a machine file, or the
    `machine` object of a request. Without keywords, a tmdiag machine is returned as it is.
    """
    if isinstance(model, Machine):
        if not settings:
            return model
        model = dict(descriptions.describe_machine(model))
    if isinstance(model, str | os.PathLike | bytes):
        return load_machine(model, **settings)
    if isinstance(model, Mapping):
        return build_machine(parse_description(model, settings))
    description = parse_description(registry.read_model(model, ()), settings)
    has_sizes = (description.n_bits or description.declared_bits) and description.n_classes
    if not has_sizes and getattr(description, description.array_fields[0]) is None:
        problem = "is untrained. Pass it to diagnose with its data, or give n_bits and n_classes"
        raise InputError("", f"this {type(model).__name__} {problem}")
    return build_machine(description)


def describe_model(model: Any, row_shape: RowShape) -> MachineDescription:
    """Describe a machine, a machine file or another library's model, which may be untrained."""
    if isinstance(model, Machine | str | os.PathLike | bytes):
        return descriptions.describe_machine(import_machine(model))
    return parse_description(registry.read_model(model, row_shape), {})


def read_description(
    data: bytes, limits: Limits = UNLIMITED, settings: Mapping[str, Any] | None = None
) -> MachineDescription:
    """Parse the contents of a JSON or npz machine file. `settings` override the file's own."""
    is_zip = data.startswith(ZIP_MAGIC)
    # torch.save writes a zip file whose first member is a pickle.
    if data.startswith(b"\x80") or (is_zip and b"/data.pkl" in data[:512]):
        problem = "is a pickle, which could run code and is never loaded"
        raise InputError("", f"{problem}. {_EXPORT_HINT}")
    fields = read_npz_fields(read_npz(data, limits)) if is_zip else _parse_json_fields(data)
    return parse_description(fields, settings or {})


def _serialize_json(description: MachineDescription) -> bytes:
    return description.model_dump_json().encode() + b"\n"


def _serialize_npz(description: MachineDescription) -> bytes:
    names, file = set(description.array_fields), io.BytesIO()
    arrays = {name: value for name, value in description if name in names and value is not None}
    np.savez_compressed(file, machine=description.model_dump_json(exclude=names), **arrays)
    return file.getvalue()


def contains_machine(arrays: Mapping[str, Array]) -> bool:
    """Return whether npz `arrays` are a saved machine, and not table columns with those names."""
    if arrays.keys() in ({"c", "w"}, {"C", "W"}):
        return all(array.ndim > 1 for array in arrays.values())
    if arrays.keys() == registry.EXPORTED_ARRAY_NAMES:
        return not arrays["attributes"].ndim
    return "machine" in arrays and not arrays["machine"].ndim


def read_npz_fields(arrays: dict[str, Array]) -> Fields:
    """Return the description fields in the arrays of any supported npz machine file."""
    if "machine" in arrays:
        return _parse_json_fields(str(arrays.pop("machine"))) | arrays
    if arrays.keys() == registry.EXPORTED_ARRAY_NAMES:
        return registry.read_exported_attributes(arrays)
    if arrays.keys() == {"c", "w"}:
        return green_tsetlin.read_arrays(arrays["c"], arrays["w"])
    if arrays.keys() == {"C", "W"}:
        return pytsetlin.read_arrays(arrays["C"], arrays["W"])
    raise InputError(
        "",
        f"holds the arrays {sorted(arrays)[:10]}: not a machine saved by tmdiag, "
        f"by green_tsetlin's dense machine (c, w) or by pytsetlin (C, W). {_EXPORT_HINT}",
    )


def _parse_json_fields(text: bytes | str) -> Fields:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError("", f"is neither npz nor JSON ({error}). {_EXPORT_HINT}") from None
    if not isinstance(fields, dict):
        raise InputError("", "must hold one JSON object: the machine")
    return fields
