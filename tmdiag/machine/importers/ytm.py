"""ytm.simple, whose layout and learning rules are those of our weighted machine."""

from typing import Any

from tmdiag.machine.importers import conversion
from tmdiag.machine.importers.conversion import Fields, RowShape, TrainingScript

_TASKS = {
    "MultiClassTM": "multiclass",
    "MultiOutputTM": "multilabel",
    "BinaryTM": "binary",
    "RegressionTM": "regression",
}
_SHARED_FIELDS = (
    *("states", "weights", "n_states", "s", "q", "dim", "patch_dim", "coalesced"),
    *("negative_clauses", "negated_literals", "boost_tp_inc", "boost_tp_dec"),
    "allow_polarity_change",
)


def has_ytm_attributes(model: Any) -> bool:
    return all(hasattr(model, name) for name in (*_SHARED_FIELDS, "T_min", "n_position_feats"))


def _read_machine(model: Any, shape: RowShape) -> Fields:
    if getattr(model, "decision_threshold", 0):
        raise conversion.build_import_error("ytm's decision_threshold", "only 0 is supported")
    tasks = (_TASKS[cls.__name__] for cls in type(model).__mro__ if cls.__name__ in _TASKS)
    task = next(tasks, "multiclass" if model.n_classes > 1 else "binary")
    fields = {name: getattr(model, name) for name in _SHARED_FIELDS} | {
        "n_clauses": model.states.shape[1],
        "n_classes": 2 if task == "binary" else model.n_classes,
        "kind": "weighted",
        "task": task,
        "T": (model.T_min, model.T_max),
        "position_literals": model.n_position_feats > 0 or model.n_patches == 1,
        "max_includes": model.max_includes if model.max_includes < model.n_literals else None,
        "y_range": getattr(model, "y_range", None),
        "not_reproduced": conversion.list_enabled(
            allow_polarity_change=task == "binary" and model.allow_polarity_change,
            negative_clauses=task == "regression" and model.negative_clauses,
        ),
    }
    return conversion.drop_untrained_arrays(fields)


def generate_code(script: TrainingScript) -> str:
    settings, task = script.settings, script.settings.task
    low, high = settings.vote_range
    required: Fields = {"n_clauses": settings.n_clauses, "T": high if low == -high else (low, high)}
    required |= {"s": settings.s, "dim": script.image_shape}
    if task == "regression":
        required |= {"T": high, "y_range": conversion.Y_RANGE}
    elif task == "multilabel":
        required["n_classes"] = conversion.N_LABELS
    elif task == "multiclass" or script.class_name == "BaseTM":
        required["n_classes"] = conversion.N_CLASSES if task == "multiclass" else 1
    names = {*_SHARED_FIELDS, "position_literals", "max_includes"} - required.keys()
    options = settings.model_dump(by_alias=False, include=names, exclude_defaults=True)
    options |= {"allow_polarity_change": False} if task == "binary" else {}
    options |= {"negative_clauses": False} if task == "regression" else {}
    return script.render(
        f"from ytm.simple import {script.class_name}",
        "uint8",
        (-1,),
        script.format_constructor(**required, **options, seed=1),
        f"for _ in range({script.epochs}):",
        f"    model.fit(bits, labels, {script.shuffle}, clause_drop_p={settings.clause_drop_p!r})",
    )


READERS = dict.fromkeys(["BaseTM", *_TASKS], _read_machine)
