"""torchtsetlin's classifiers and regressors, as they predict after `eval()`."""

from typing import Any

import numpy as np

from tmdiag.base.arrays import Array, Indices, Integers
from tmdiag.machine.importers import conversion
from tmdiag.machine.importers.conversion import Fields, RowShape, TrainingScript, build_import_error


def _read_vanilla_classifier(model: Any, shape: RowShape) -> Fields:
    weights = _read_unsigned_weights(model) * _to_numpy(model.clause_polarity)
    return _read_fields(model, shape, weights.reshape(model.n_classes, -1), model.n_classes) | {
        "coalesced": False,
        "learn_weights": model.weighted,
        "allow_polarity_change": False,
    }


def _read_coalesced_classifier(model: Any, shape: RowShape) -> Fields:
    fields = _read_fields(model, shape, _to_numpy(model.weights).T, 1) | {"coalesced": True}
    if model.multi_label:
        n_negatives = model.negative_scale * (model.n_outputs - 1)
        fields |= {"task": "multilabel", "negatives": "sampled", "q": n_negatives}
    return fields


def _read_regressor(model: Any, shape: RowShape) -> Fields:
    if not model.clamp_prediction_votes:
        reason = "tmdiag clips class sums in regression"
        raise build_import_error("torchtsetlin's clamp_prediction_votes=False", reason)
    return _read_fields(model, shape, _read_unsigned_weights(model)[None], 1) | {
        "task": "regression",
        "learn_weights": model.weighted,
        "y_range": None if model.y_min is None else (model.y_min, model.y_max),
    }


def _read_fields(model: Any, shape: RowShape, weights: Integers, n_banks: int) -> Fields:
    """Return the description fields that every torchtsetlin class has."""
    has_dropout = model.drop_clause_p or model.drop_literal_p
    fields = conversion.DEFAULTS | {
        "n_clauses": model.n_clauses,
        "n_classes": len(weights),
        "n_states": 2 * model.n_states,
        "T": model.T,
        "s": model.s,
        "negatives": "focused" if getattr(model, "focused_negative_sampling", False) else "one",
        "boost_tp_inc": model.boost_true_positive,
        "max_includes": conversion.to_max_includes(model.max_included_literals),
        "clause_drop_p": model.drop_clause_p,
        "literal_drop_p": model.drop_literal_p,
        "clip_sums": model.clamp_prediction_votes,
        "not_reproduced": conversion.list_enabled(
            budget_mode=model.max_included_literals is not None and model.budget_mode == "hard",
            drop_granularity=has_dropout and model.drop_granularity == "batch",
            feedback_mode=model.feedback_mode == "batch",
            init=model.init == "random",
            max_weight=model.max_weight,
        ),
    }
    has_patches = hasattr(model, "patch_size")
    fields |= _read_geometry(model, shape) if has_patches else {"n_bits": model.n_features}
    if not model.is_initialized:
        return fields
    states = _to_numpy(model.ta_state).reshape(n_banks, model.n_clauses, -1)
    if has_patches and model.patch_size != model.input_shape[1:]:
        states = states[..., _compute_literal_permutation(model)]
    return conversion.drop_untrained_arrays(fields | {"states": states, "weights": weights})


def _read_geometry(model: Any, shape: RowShape) -> Fields:
    if model.stride != (1, 1):
        raise build_import_error(f"torchtsetlin's stride={model.stride}", "only 1 is supported")
    if not model.input_shape and "Conv1d" in str(type(model).__mro__):
        shape = *conversion.require_image_shape(model, shape, 1)[:-1], 1, shape[-1]
    shape = model.input_shape or (1, *conversion.require_image_shape(model, shape))[-3:]
    channels, height, width = shape
    return {
        "dim": (height, width, channels),
        "patch_dim": model.patch_size,
        "position_literals": model.position_encoding,
        "channels_first": channels > 1,
    }


def _compute_literal_permutation(model: Any) -> Indices:
    """Return indices that reorder literals from (C, H, W) pixels then position bits to ours."""
    channels = model.input_shape[0]
    pixels = np.arange(channels * model.patch_size[0] * model.patch_size[1]).reshape(channels, -1)
    features = np.concatenate([np.arange(pixels.size, model.n_features), pixels.T.ravel()])
    return np.concatenate([features, model.n_features + features])


def _read_unsigned_weights(model: Any) -> Integers:
    weights = _to_numpy(model.weights)
    return weights if model.weighted else np.ones_like(weights)


def _to_numpy(tensor: Any) -> Array:
    return np.asarray(tensor.cpu().numpy())


def generate_code(script: TrainingScript) -> str:
    settings, (height, width, channels) = script.settings, script.image_shape
    shape: RowShape = (-1,)
    arguments: Fields = {"n_features": conversion.N_BITS}
    if patch := settings.patch_dim:
        is_1d = script.class_name == "Conv1dTsetlinMachine"
        shape = (channels, width) if is_1d else (channels, height, width)
        arguments = {"kernel_size": patch[1]} if is_1d else {"patch_size": patch}
        arguments |= {"position_encoding": settings.position_literals, "input_shape": shape}
    if settings.task == "regression":
        arguments["y_range"] = conversion.Y_RANGE
    elif settings.task == "multilabel":
        arguments |= {"n_outputs": conversion.N_LABELS, "multi_label": True}
        arguments["negative_scale"] = conversion.RawCode(f"{settings.q!r} / (labels.shape[1] - 1)")
    else:
        arguments["n_outputs" if settings.coalesced else "n_classes"] = conversion.N_CLASSES
    arguments |= {"n_clauses": settings.n_clauses, "T": script.threshold, "s": settings.s}
    arguments |= script.select_options(
        weighted=("learn_weights", settings.learn_weights, False),
        focused_negative_sampling=("negatives", settings.negatives == "focused", False),
        boost_true_positive=("boost_tp_inc", settings.boost_tp_inc, True),
        max_included_literals=("max_includes", script.literal_budget, None),
        n_states=("n_states", settings.n_states // 2, 128),
        drop_clause_p=("clause_drop_p", settings.clause_drop_p, 0),
        drop_literal_p=("literal_drop_p", settings.literal_drop_p, 0),
    )
    arguments |= {"feedback_mode": "sequential", "drop_granularity": "epoch"}  # as tmdiag trains
    return script.render(
        f"from torchtsetlin import Trainer, {script.class_name}",
        "bool_",
        shape,
        script.format_constructor(**arguments, clamp_prediction_votes=settings.clip_sums),
        f"Trainer(model).fit((bits, labels), epochs={script.epochs}, shuffle={script.shuffle})",
        "model.eval()",
    )


READERS = {
    "TsetlinMachine": _read_vanilla_classifier,
    "ConvTsetlinMachine": _read_vanilla_classifier,
    "Conv1dTsetlinMachine": _read_vanilla_classifier,
    "CoalescedTsetlinMachine": _read_coalesced_classifier,
    "ConvCoalescedTsetlinMachine": _read_coalesced_classifier,
    "RegressionTsetlinMachine": _read_regressor,
    "ConvRegressionTsetlinMachine": _read_regressor,
}
