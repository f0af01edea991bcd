"""pytsetlin's machine."""

from typing import Any

from tmdiag.base.arrays import Integers
from tmdiag.machine.importers import conversion
from tmdiag.machine.importers.conversion import Fields, RowShape, TrainingScript

_DEFAULTS = conversion.DEFAULTS | {"origin": "pytsetlin.TsetlinMachine", "coalesced": True}


def read_arrays(states: Integers, weights: Integers) -> Fields:
    """Return the description fields for pytsetlin's arrays `C` and `W` (classes, clauses)."""
    return _DEFAULTS | conversion.convert_int8_arrays(states, weights, include_state=1)


def _read_machine(model: Any, shape: RowShape) -> Fields:
    return (_DEFAULTS if model.C is None else read_arrays(model.C, model.W)) | {
        "n_clauses": model.n_clauses,
        "T": model.threshold,
        "s": model.s,
        "boost_tp_inc": bool(model.boost_true_positives),
        "max_includes": conversion.to_max_includes(model.n_literal_budget),
        "not_reproduced": [],
    }


def generate_code(script: TrainingScript) -> str:
    settings = script.settings
    options = script.select_options(
        n_literal_budget=("max_includes", script.literal_budget, None),
        boost_true_positives=("boost_tp_inc", settings.boost_tp_inc, True),
    )
    required = {"n_clauses": settings.n_clauses, "s": settings.s, "threshold": script.threshold}
    shuffle_code = [
        "order = np.random.default_rng(1).permutation(len(bits))  # it never shuffles by itself",
        "bits, labels = bits[order], labels[order]",
    ]
    return script.render(
        "from pytsetlin import TsetlinMachine",
        "uint8",
        (-1,),
        *(shuffle_code if script.shuffle else []),
        script.format_constructor(**required, **options, seed=1),
        "model.set_train_data(bits, labels)",
        f"model.train({script.epochs}, eval_freq={script.epochs})",
    )


READERS = {"TsetlinMachine": _read_machine}
