"""The classifiers and the regressor of pyTsetlinMachine and pyTsetlinMachineParallel."""

import ctypes
import math
import sys
from typing import Any

import numpy as np

from tmdiag.machine.importers import conversion, tmu
from tmdiag.machine.importers.conversion import Fields, RowShape, TrainingScript

# The constructors take tmu's parameters, and name these two differently.
_PARAMETER_NAMES = {
    "feature_negation": "append_negated",
    "number_of_state_bits_ta": "number_of_state_bits",
}


def _read_classifier(model: Any, shape: RowShape) -> Fields:
    fields = _read_settings(model)
    fields |= {"negated_literals": bool(model.append_negated), "clip_sums": True}
    if _is_trained(model):
        fields |= _decode_banks(model, model.get_state())
        fields["weights"] *= np.resize([1, -1], model.number_of_clauses)
    return fields


def _read_convolutional_classifier(model: Any, shape: RowShape) -> Fields:
    if _is_trained(model):
        shape = model.dim_x, model.dim_y, model.dim_z
    shape = conversion.require_image_shape(model, shape)
    return _read_classifier(model, shape) | conversion.convert_width_first(shape, model.patch_dim)


def _read_regressor(model: Any, shape: RowShape) -> Fields:
    fields = _read_settings(model) | {"task": "regression"}
    if _is_trained(model):
        fields["y_range"] = float(model.min_y), float(model.max_y)
        fields |= _decode_banks(model, [_fetch_regressor_state(model)])
    return fields


def _fetch_regressor_state(model: Any) -> Any:
    """Return a trained regressor's (clause weights, bit planes of states)."""
    if hasattr(model, "get_state"):
        return model.get_state()
    # The parallel regressor lacks get_state, but its already loaded C library has getters.
    library = sys.modules["pyTsetlinMachineParallel.tm"]._lib
    n_words = model.number_of_clauses * model.number_of_ta_chunks * model.number_of_state_bits
    weights, planes = np.zeros(model.number_of_clauses, np.uint32), np.zeros(n_words, np.uint32)
    library.tm_get_clause_weights(model.rtm, weights.ctypes.data_as(ctypes.c_void_p))
    library.tm_get_ta_state(model.rtm, planes.ctypes.data_as(ctypes.c_void_p))
    return weights, planes


def _is_trained(model: Any) -> bool:
    return hasattr(model, "number_of_features")


def _read_settings(model: Any) -> Fields:
    budget = getattr(model, "max_included_literals", None)
    n_literals = getattr(model, "number_of_features", math.inf)
    return conversion.DEFAULTS | {
        "n_clauses": model.number_of_clauses,
        "coalesced": False,
        "n_states": conversion.count_states(model.number_of_state_bits),
        "T": model.T,
        "s": model.s,
        "boost_tp_inc": model.boost_true_positive_feedback == 1,
        "learn_weights": bool(model.weighted_clauses),
        "allow_polarity_change": False,
        "max_includes": conversion.to_max_includes(budget, n_literals),
        "clause_drop_p": getattr(model, "clause_drop_p", 0),
        "literal_drop_p": getattr(model, "literal_drop_p", 0),
        "not_reproduced": conversion.list_enabled(s_range=model.s_range != model.s),
    }


def _decode_banks(model: Any, banks: list[Any]) -> Fields:
    """Return the `states` and `weights` fields from each bank's (weights, bit planes)."""
    sizes = model.number_of_clauses, model.number_of_state_bits, model.number_of_features
    return {
        "states": np.array([conversion.decode_bit_planes(planes, *sizes) for _, planes in banks]),
        "weights": np.array([weights for weights, _ in banks], np.int64),
    }


def generate_code(script: TrainingScript) -> str:
    tmu_arguments = tmu.build_constructor_arguments(script)
    arguments = {_PARAMETER_NAMES.get(name, name): value for name, value in tmu_arguments.items()}
    fit_code = [f"model.fit(bits, labels, epochs={script.epochs})"]
    if script.shuffle and not script.settings.library_profile.shuffles_rows:
        fit_code = [
            "random = np.random.default_rng(1)",
            f"for _ in range({script.epochs}):  # this class never shuffles by itself",
            "    order = random.permutation(len(bits))",
            "    model.fit(bits[order], labels[order], epochs=1, incremental=True)",
        ]
    imports = f"from {script.library}.tm import {script.class_name}"
    constructor = script.format_constructor(**arguments)
    return script.render(imports, "uint32", script.width_first_shape, constructor, *fit_code)


READERS = {
    "MultiClassTsetlinMachine": _read_classifier,
    "MultiClassConvolutionalTsetlinMachine2D": _read_convolutional_classifier,
    "RegressionTsetlinMachine": _read_regressor,
}
