"""green_tsetlin's dense machine."""

from typing import Any

from tmdiag.base.arrays import Integers
from tmdiag.machine.importers import conversion
from tmdiag.machine.importers.conversion import N_BITS, N_CLASSES, Fields, RowShape, TrainingScript

_DEFAULTS = conversion.DEFAULTS | {  # those of the library's Trainer
    "origin": "green_tsetlin.TsetlinMachine",
    "coalesced": True,
    "negatives": "focused",
    "boost_tp_inc": False,
}


def read_arrays(states: Integers, weights: Integers) -> Fields:
    """Return the description fields for green_tsetlin's arrays `c` and `w` (clauses, classes)."""
    return _DEFAULTS | conversion.convert_int8_arrays(states, weights.T, include_state=0)


def _read_dense_machine(model: Any, shape: RowShape) -> Fields:
    if model._is_multi_label:
        reason = "it has two class sums for each label"
        raise conversion.build_import_error("green_tsetlin's multi_label=True", reason)
    fields = _DEFAULTS if model._state is None else read_arrays(model._state.c, model._state.w)
    return fields | {
        "n_bits": model.n_literals,
        "n_classes": model.n_classes,
        "n_clauses": model.n_clauses,
        "T": model.threshold,
        "s": model.s[0],
        "boost_tp_inc": bool(model.boost_true_positives),
        "max_includes": conversion.to_max_includes(model.literal_budgets[0], 2 * model.n_literals),
        "not_reproduced": conversion.list_enabled(s=len(set(model.s)) > 1),
    }


def generate_code(script: TrainingScript) -> str:
    settings = script.settings
    options = script.select_options(
        literal_budget=("max_includes", script.literal_budget, None),
        boost_true_positives=("boost_tp_inc", settings.boost_tp_inc, False),
    )
    sizes = {"n_literals": N_BITS, "n_clauses": settings.n_clauses, "n_classes": N_CLASSES}
    required = sizes | {"s": float(settings.s), "threshold": script.threshold}
    return script.render(
        "from green_tsetlin import Trainer, TsetlinMachine",
        "uint8",
        (-1,),
        script.format_constructor(**required, **options),
        'every_epoch = {"early_exit_acc": 2, "load_best_state": False}',
        f"trainer = Trainer(model, n_epochs={script.epochs}, seed=1, **every_epoch)",
        "trainer.set_train_data(bits, labels)",
        "trainer.set_eval_data(bits[:100], labels[:100])  # only to show progress",
        "trainer.train()",
    )


READERS = {"TsetlinMachine": _read_dense_machine}
