"""The supported libraries, and dispatch to their readers and code generators."""

import json
from collections.abc import Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

from tmdiag.base.arrays import Array, Integers
from tmdiag.base.errors import InputError
from tmdiag.machine.importers import (
    green_tsetlin,
    pytsetlin,
    pytsetlinmachine,
    tmu,
    torchtsetlin,
    ytm,
)
from tmdiag.machine.importers.conversion import Fields, RowShape, TrainingScript, build_import_error
from tmdiag.machine.settings import MachineSettings

_IMPORTERS: dict[str, ModuleType] = {
    "tmu": tmu,
    "pyTsetlinMachine": pytsetlinmachine,
    "pyTsetlinMachineParallel": pytsetlinmachine,
    "green_tsetlin": green_tsetlin,
    "pytsetlin": pytsetlin,
    "ytm": ytm,
    "torchtsetlin": torchtsetlin,
}
EXPORTED_ARRAY_NAMES = {"attributes", "planes", "weights"}
"""What `export_tmdiag` writes: JSON, bit planes (banks, words) and weights (classes, clauses)."""
_PARSE_ERRORS = ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError


def generate_training_code(
    settings: MachineSettings,
    epochs: int,
    shuffle: bool = True,
    clause_drop_p: float = 0.0,
    balance_classes: bool = False,
) -> str | None:
    """Return Python code that trains a `model` of class `settings.origin` on `X` and `Y`."""
    if settings.origin is None:
        return None
    library, class_name = settings.origin.split(".")
    clause_drop_p = float(clause_drop_p or settings.clause_drop_p)
    settings = settings.model_copy(update={"clause_drop_p": clause_drop_p})
    options = int(epochs), bool(shuffle), balance_classes
    script = TrainingScript(library, class_name, settings, *options)
    return str(_IMPORTERS[library].generate_code(script))


def read_model(model: Any, row_shape: RowShape, class_paths: list[str] | None = None) -> Fields:
    """Return a model's description fields. `class_paths` overrides its MRO's qualified names."""
    paths = class_paths or [f"{cls.__module__}.{cls.__name__}" for cls in type(model).__mro__]
    library, class_name = _find_origin(model, paths)
    fields: Fields = _IMPORTERS[library].READERS[class_name](model, row_shape)
    return fields | {"origin": f"{library}.{class_name}"}


def _find_origin(model: Any, class_paths: list[str]) -> tuple[str, str]:
    """Return the (library, class name) of the first of `class_paths` that a library defines."""
    # Later ones are not tried: a library's unsupported variants subclass its supported models.
    names = [path.rpartition(".")[2] for path in class_paths]
    for path, name in zip(class_paths, names, strict=True):
        tmu.reject_old_release(path)
        for library, importer in _IMPORTERS.items():
            package = "ytm.simple" if importer is ytm else library
            if path.startswith(f"{package}."):
                if name not in importer.READERS:
                    reason = f"the supported classes are {', '.join(importer.READERS)}"
                    raise build_import_error(f"{package}'s {name}", reason)
                return library, name
    # ytm.simple is two files outside any registry, so it is often vendored under another name.
    if ytm.has_ytm_attributes(model):
        return "ytm", next((name for name in names if name in ytm.READERS), "BaseTM")
    raise build_import_error(class_paths[0], f"the supported libraries are {', '.join(_IMPORTERS)}")


def read_exported_attributes(arrays: Mapping[str, Array]) -> Fields:
    """Return the description fields of a file that `export_tmdiag` of docs/importing.md wrote.

    It holds a tmu or pyTsetlinMachine model's raw attributes, so the usual readers check them.
    """
    try:
        attributes = json.loads(str(arrays["attributes"]))
        model = _build_stub_model(attributes, arrays["planes"], arrays["weights"])
        return read_model(model, (), attributes["classes"])
    except InputError:
        raise
    except _PARSE_ERRORS as error:
        problem = f"is not a trained model as export_tmdiag writes it ({error!r:.200})"
        raise InputError("", problem) from None


def _build_stub_model(attributes: Fields, planes: Integers, weights: Integers) -> SimpleNamespace:
    """Return an object with the attributes and methods that either library's reader uses."""
    model = SimpleNamespace(**attributes["model"])
    if "bank" in attributes:  # tmu
        bank = attributes["bank"]
        model.clause_banks = [SimpleNamespace(**bank, clause_bank=row) for row in planes]
        model.weight_banks = [SimpleNamespace(get_weights=row.copy) for row in weights]
        model.clause_bank, model.weight_bank = model.clause_banks[0], model.weight_banks[0]
    else:
        banks = list(zip(weights, planes, strict=True))
        model.get_state = lambda: banks[0] if hasattr(model, "max_y") else banks
    return model
