"""tmu's vanilla and coalesced classifiers, and its regressor."""

from typing import Any

import numpy as np

from tmdiag.base.arrays import Integers
from tmdiag.machine.importers import conversion
from tmdiag.machine.importers.conversion import Fields, RowShape, TrainingScript, build_import_error

_MODULES = {
    "TMClassifier": "classification.vanilla_classifier",
    "TMCoalescedClassifier": "classification.coalesced_classifier",
    "TMRegressor": "regression.vanilla_regressor",
}


def reject_old_release(class_path: str) -> None:
    """Reject a class of tmu 0.7.1 or older, which kept all its classes in one module."""
    if class_path.startswith("tmu.tsetlin_machine."):
        raise build_import_error(
            "a model of tmu 0.7.1 or older",
            "that release has other attributes and can't train on numpy 2, but pip picks it on "
            "Python 3.13 and later. Run `pip install git+https://github.com/cair/tmu`, or train "
            "with tmu 0.8.3 on Python 3.12 and use export_tmdiag of docs/importing.md",
        )


def _read_vanilla_classifier(model: Any, shape: RowShape) -> Fields:
    fields = _read_settings(model, shape) | {"coalesced": False, "allow_polarity_change": False}
    fields["learn_weights"] = bool(model.weighted_clauses)
    if model.initialized:
        classes = range(model.number_of_classes)
        banks = [model.clause_banks[label] for label in classes]
        fields |= _read_banks(model, banks, [model.weight_banks[label] for label in classes])
    return fields


def _read_coalesced_classifier(model: Any, shape: RowShape) -> Fields:
    negatives = "focused" if model.focused_negative_sampling else "one"
    fields = _read_settings(model, shape) | {"coalesced": True, "negatives": negatives}
    if model.initialized:
        weight_banks = [model.weight_banks[label] for label in range(model.number_of_classes)]
        fields |= _read_banks(model, [model.clause_bank], weight_banks)
    return fields


def _read_regressor(model: Any, shape: RowShape) -> Fields:
    fields = _read_settings(model, shape)
    fields |= {"task": "regression", "learn_weights": bool(model.weighted_clauses)}
    if model.initialized:
        fields["y_range"] = float(model.min_y), float(model.max_y)
        fields |= _read_banks(model, [model.clause_bank], [model.weight_bank])
    return fields


def _read_settings(model: Any, shape: RowShape) -> Fields:
    if model.platform == "CPU_sparse":
        reason = "it has no state for absorbed literals"
        raise build_import_error('tmu\'s platform="CPU_sparse"', reason)
    fields = conversion.DEFAULTS | {
        "n_clauses": model.number_of_clauses,
        "n_states": conversion.count_states(model.number_of_state_bits_ta),
        "T": model.T,
        "s": model.s,
        "negated_literals": bool(model.feature_negation),
        "boost_tp_inc": bool(model.boost_true_positive_feedback),
        "max_includes": conversion.to_max_includes(model.max_included_literals or None),
        "clause_drop_p": model.clause_drop_p,
        "literal_drop_p": model.literal_drop_p,
        "type_i_ii_ratio": model.type_i_ii_ratio,
        "not_reproduced": _list_unsupported_options(model),
    }
    if model.initialized or not model.patch_dim:
        return fields
    shape = conversion.require_image_shape(model, shape)
    return fields | conversion.convert_width_first(shape, model.patch_dim)


def _read_banks(model: Any, clause_banks: list[Any], weight_banks: list[Any]) -> Fields:
    """Return the states, weights and geometry fields of an initialized tmu model."""
    bank, states = clause_banks[0], np.array([_read_states(bank) for bank in clause_banks])
    # Without feature negation tmu still stores the negated literals, but never includes them.
    features, negations = np.split(states, 2, axis=2)
    includes_negations = (negations >= 2 ** (bank.number_of_state_bits_ta - 1)).any()
    has_negations = bool(model.feature_negation or includes_negations)
    max_includes = conversion.to_max_includes(bank.max_included_literals, bank.number_of_literals)
    return _read_geometry(bank) | {
        "states": states if has_negations else features,
        "weights": np.array([weight_bank.get_weights() for weight_bank in weight_banks]),
        "s": bank.s,
        "negated_literals": has_negations,
        "max_includes": max_includes,
    }


def _read_states(bank: Any) -> Integers:
    if hasattr(bank, "synchronize_clause_bank"):  # the states are on a GPU
        bank.synchronize_clause_bank()
    sizes = bank.number_of_clauses, bank.number_of_state_bits_ta, bank.number_of_literals
    return conversion.decode_bit_planes(bank.clause_bank, *sizes)


def _read_geometry(bank: Any) -> Fields:
    if bank.patch_dim[0] > bank.dim[0]:
        reason = "tmu reads no pixels then. Flatten the images, or set patch_dim"
        raise build_import_error("a tmu model that was given images without patch_dim", reason)
    if bank.number_of_patches == 1 and bank.dim[1] == 1:
        return {"dim": bank.number_of_features}
    return conversion.convert_width_first(bank.dim, bank.patch_dim)


def _list_unsupported_options(model: Any) -> list[str]:
    """Return the names of a tmu model's non-default options that retraining cannot reproduce."""
    max_positive = getattr(model, "max_positive_clauses", None) or model.number_of_clauses
    return conversion.list_enabled(
        confidence_driven_updating=model.confidence_driven_updating,
        max_positive_clauses=max_positive < model.number_of_clauses,
        output_balancing=model.output_balancing,
        reuse_random_feedback=model.reuse_random_feedback,
        type_i_feedback=not model.type_i_feedback,
        type_ia_ii_feedback_ratio=model.type_ia_ii_feedback_ratio,
        type_ii_feedback=not model.type_ii_feedback,
        type_iii_feedback=model.type_iii_feedback,
    )


def build_constructor_arguments(script: TrainingScript) -> Fields:
    settings = script.settings
    required = {"number_of_clauses": settings.n_clauses, "T": script.threshold, "s": settings.s}
    return required | script.select_options(
        patch_dim=("patch_dim", settings.patch_dim[::-1] if settings.patch_dim else None, None),
        weighted_clauses=("learn_weights", settings.learn_weights, False),
        focused_negative_sampling=("negatives", settings.negatives == "focused", False),
        feature_negation=("negated_literals", settings.negated_literals, True),
        boost_true_positive_feedback=("boost_tp_inc", int(settings.boost_tp_inc), 1),
        max_included_literals=("max_includes", script.literal_budget, None),
        number_of_state_bits_ta=("n_states", (settings.n_states - 1).bit_length(), 8),
        clause_drop_p=("clause_drop_p", settings.clause_drop_p, 0),
        literal_drop_p=("literal_drop_p", settings.literal_drop_p, 0),
        type_i_ii_ratio=("type_i_ii_ratio", settings.type_i_ii_ratio, 1),
    )


def generate_code(script: TrainingScript) -> str:
    return script.render(
        f"from tmu.models.{_MODULES[script.class_name]} import {script.class_name}",
        "uint32",
        script.width_first_shape,
        script.format_constructor(**build_constructor_arguments(script), seed=1),
        f"for _ in range({script.epochs}):  # each call of fit is one epoch",
        f"    model.fit(bits, labels{'' if script.shuffle else ', shuffle=False'})",
    )


READERS = {
    "TMClassifier": _read_vanilla_classifier,
    "TMCoalescedClassifier": _read_coalesced_classifier,
    "TMRegressor": _read_regressor,
}
