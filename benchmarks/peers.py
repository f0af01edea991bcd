"""Time one library on one workload, on one thread and in a process of its own.

The other libraries run in the environments that `.ci/install-peers` builds, tmu on Python 3.12.
Each gets its input in its own dtype, and is timed from there: building the machine and packing
rows count.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from testing.datasets import Workload

_ROOT = Path(__file__).parents[1]
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+bmi,+bmi2,+popcnt"}
_MAX_REPEATS, _MIN_TOTAL_SECONDS = 15, 1.0

Predict = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Timing:
    """Median CPU seconds and the mean accuracy, over as many fits as start in a second."""

    seconds: float
    predict_seconds: float
    accuracy: float
    """On the workload's test rows."""


def measure_fit(library: str, workload: Workload, *, avx2: bool = False) -> Timing:
    """`library` is tmdiag, pyTsetlinMachine, tmu or green_tsetlin. `avx2` limits our kernels."""
    environment = _ROOT / (".venv-tmu" if library == "tmu" else ".venv-peers")
    python = Path(sys.executable) if library == "tmdiag" else environment / "bin/python"
    if not python.exists():
        raise SystemExit("The other libraries are missing: run .ci/install-peers")
    arrays = {
        name: value for name, value in vars(workload).items() if isinstance(value, np.ndarray)
    }
    settings = {name: value for name, value in vars(workload).items() if name not in arrays}
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, **arrays)
        result = subprocess.run(
            [python, "-m", __spec__.name, library, file.name, json.dumps(settings)],
            cwd=_ROOT,
            env=os.environ | _ONE_THREAD | (AVX2 if avx2 else {}),
            capture_output=True,
            text=True,
        )
    if result.returncode:
        raise RuntimeError(f"{library} failed on {workload.name}:\n{result.stderr}")
    return Timing(**json.loads(result.stdout.splitlines()[-1]))


def _fit_tmdiag(workload: Workload, seed: int) -> Predict:
    import tmdiag

    shared = {
        "n_clauses": workload.n_clauses,
        "T": workload.T,
        "s": workload.s,
        "n_classes": workload.n_classes,
        "seed": seed,
    }
    weighted = shared | {"dim": workload.X.shape[1:], "boost_tp_inc": False, "empty_clause": 0}
    if workload.coalesced:
        machine = tmdiag.MultiClassTM(**weighted, negatives="focused")
    elif workload.patch:
        per_class = {"coalesced": False, "allow_polarity_change": False, "negatives": "one"}
        machine = tmdiag.MultiClassTM(**weighted, **per_class, patch_dim=workload.patch)
    else:
        # From -127 to 127, the nearest to the others' eight bits.
        machine = tmdiag.ClassicTM(workload.X.shape[1], **shared, n_states=127, negatives="one")
    return machine.fit(workload.X, workload.Y, epochs=workload.epochs).predict


def _fit_pytsetlinmachine(workload: Workload, seed: int) -> Predict:
    from pyTsetlinMachine.tm import MultiClassTsetlinMachine

    model = MultiClassTsetlinMachine(
        workload.n_clauses, workload.T, workload.s, boost_true_positive_feedback=0
    )
    model.fit(workload.X, workload.Y, epochs=workload.epochs)
    return model.predict


def _fit_tmu(workload: Workload, seed: int) -> Predict:
    from tmu.models.classification.vanilla_classifier import TMClassifier

    patches = (
        {"patch_dim": tuple(workload.patch), "weighted_clauses": True} if workload.patch else {}
    )
    model = TMClassifier(
        workload.n_clauses,
        workload.T,
        workload.s,
        boost_true_positive_feedback=0,
        seed=seed,
        **patches,
    )
    for _ in range(workload.epochs):
        model.fit(workload.X, workload.Y)
    return model.predict


def _fit_green_tsetlin(workload: Workload, seed: int) -> Predict:
    import green_tsetlin as gt

    model = gt.TsetlinMachine(
        workload.X.shape[1], workload.n_clauses, workload.n_classes, float(workload.s), workload.T
    )
    every_epoch = {"early_exit_acc": 2.0, "load_best_state": False, "progress_bar": False}
    trainer = gt.Trainer(model, n_epochs=workload.epochs, seed=seed, **every_epoch)
    trainer.set_train_data(workload.X, workload.Y)
    trainer.set_eval_data(workload.X[:1], workload.Y[:1])  # it scores these after each epoch
    trainer.train()
    return lambda rows: np.array(list(map(model.get_predictor().predict, rows)))


_LIBRARIES = {
    "tmdiag": (_fit_tmdiag, np.uint8),
    "pyTsetlinMachine": (_fit_pytsetlinmachine, np.uint32),
    "tmu": (_fit_tmu, np.uint32),
    "green_tsetlin": (_fit_green_tsetlin, np.uint8),
}


def _measure_in_process(library: str, workload: Workload) -> Timing:
    fit, dtype = _LIBRARIES[library]
    shape = (math.isqrt(workload.X.shape[1]),) * 2 if workload.patch else workload.X.shape[1:]
    X, test_X = (rows.reshape(-1, *shape).astype(dtype) for rows in (workload.X, workload.test_X))
    workload = replace(workload, X=X, Y=workload.Y.astype(np.uint32))
    # Imports and compilation are not timed.
    fit(replace(workload, X=X[:100], Y=workload.Y[:100], epochs=1), 1)(test_X[:1])
    fit_seconds, prediction_seconds, accuracies = [], [], []
    while len(fit_seconds) < _MAX_REPEATS and sum(fit_seconds) < _MIN_TOTAL_SECONDS:
        start = time.process_time()
        predict = fit(workload, len(fit_seconds) + 1)
        fit_end = time.process_time()
        predicted = predict(test_X)
        prediction_seconds.append(time.process_time() - fit_end)
        fit_seconds.append(fit_end - start)
        accuracies.append((predicted == workload.test_Y).mean())
    return Timing(
        *map(statistics.median, (fit_seconds, prediction_seconds)), statistics.fmean(accuracies)
    )


if __name__ == "__main__":
    library, path, settings = sys.argv[1:]
    print(
        json.dumps(
            asdict(_measure_in_process(library, Workload(**np.load(path), **json.loads(settings))))
        )
    )
