"""The Python entry points: `diagnose`, `tune` and `inspect`."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from html import escape
from typing import Any

from threadpoolctl import threadpool_limits

from tmdiag.data.arguments import build_request, find_fitted_pipeline, make_refit_function
from tmdiag.data.options import Options
from tmdiag.diagnosis.learners import import_learners
from tmdiag.diagnosis.pipeline import generate_report
from tmdiag.encoding.features import FeatureSpec
from tmdiag.evaluation.preparation import prepare_study
from tmdiag.evaluation.study import Study
from tmdiag.evaluation.task_runner import CancellableThreadPool, Progress
from tmdiag.models.tuned_model import TunedModel
from tmdiag.models.tuning import OnProgress, configure_for_tuning, tune_model
from tmdiag.reports.schemas import Report

SpecLike = FeatureSpec | Mapping[str, Any] | Sequence[str] | str | None

_BAR_DELAY_SECONDS, _BAR_INTERVAL_SECONDS = 0.5, 0.25


def diagnose(
    X: Any,
    Y: Any = None,
    machine: Any = None,
    *,
    eval_samples: Any = None,
    spec: SpecLike = None,
    options: Options | Mapping[str, Any] | None = None,
    executor: Executor | None = None,
    on_progress: OnProgress = None,
    **keywords: Any,
) -> Report:
    """Diagnose a machine and its data, and return the report of `POST /v1/diagnose`.

    `X` is a matrix (rows, columns) with the labels `Y`, or a table: a DataFrame or a path.
    `eval_samples` is another `(X, Y)` or table. `machine` is a `Machine`, another library's model,
    a fitted `tmdiag.sklearn` estimator, a saved file, or settings as in a request; it is never
    modified. `spec` may be a list of column names. Other keywords are options (`epochs=`), a column
    name or per-row values (`order=`), or table options (`label=`).
    """
    study = prepare_study(build_request(X, Y, eval_samples, machine, spec, options, keywords))
    if (pipeline := find_fitted_pipeline(machine)) and not study.split.scores_on_evaluation:
        refit_bits = make_refit_function(pipeline, X, Y, spec, keywords.get("label"))
        study = replace(study, refit_bits=refit_bits)
    return run_in_process(generate_report, study, executor, on_progress)


def tune(
    X: Any,
    Y: Any = None,
    machine: Any = None,
    *,
    eval_samples: Any = None,
    spec: SpecLike = None,
    options: Options | Mapping[str, Any] | None = None,
    executor: Executor | None = None,
    on_progress: OnProgress = None,
    **keywords: Any,
) -> TunedModel:
    """Search for the best encoder and machine, and fit them to all rows. See `diagnose`."""
    # An estimator's machine is tied to its own bits, whereas a tuned model takes raw rows.
    machine = None if find_fitted_pipeline(machine) else machine
    study = prepare_study(build_request(X, Y, eval_samples, machine, spec, options, keywords))
    return run_in_process(tune_model, configure_for_tuning(study), executor, on_progress)


def inspect(
    machine: Any,
    X: Any = None,
    Y: Any = None,
    *,
    eval_samples: Any = None,
    spec: SpecLike = None,
    options: Options | Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Report:
    """Measure a trained machine without retraining, and return the report of `POST /v1/inspect`."""
    request = build_request(X, Y, eval_samples, machine, spec, options, keywords)
    return run_study(prepare_study(request, retrains=False))


def run_study(study: Study, on_progress: OnProgress = None) -> Report:
    return run_in_process(generate_report, study, on_progress=on_progress)


def run_in_process[R](
    pipeline: Callable[[Study, Executor, OnProgress], R],
    study: Study,
    executor: Executor | None = None,
    on_progress: OnProgress = None,
) -> R:
    """Run `pipeline` on `study`, with its tasks on `executor` or else on one thread per core."""
    if study.retrains:
        import_learners()
    progress_bar = show_notebook_progress(on_progress)
    with threadpool_limits(1), CancellableThreadPool() as threads, progress_bar as callback:
        return pipeline(study, executor or threads, callback)


@contextmanager
def show_notebook_progress(on_progress: OnProgress) -> Iterator[OnProgress]:
    """Yield `on_progress` or, if it is None in a notebook, a callback that draws a progress bar.

    The bar is plain HTML, so it needs no widgets. It is cleared on exit.
    """
    ipython = sys.modules.get("IPython")
    if on_progress or not (ipython and hasattr(ipython.get_ipython(), "kernel")):
        yield on_progress
        return
    handle: Any = None
    start_time = time.monotonic()
    next_update = start_time + _BAR_DELAY_SECONDS

    def update_bar(progress: Progress) -> None:
        nonlocal handle, next_update
        if (now := time.monotonic()) < next_update:
            return
        next_update = now + _BAR_INTERVAL_SECONDS
        text = f"{progress.stage}: {progress.done} of {progress.total} tasks so far"
        text += f", {now - start_time:.0f} s"
        bar = f'<progress value="{progress.done}" max="{progress.total}"></progress>'
        bundle = {"text/plain": text, "text/html": f"{bar} {escape(text)}"}
        if handle is None:
            handle = ipython.display.display(bundle, raw=True, display_id=True)
        else:
            handle.update(bundle, raw=True)

    try:
        yield update_bar
    finally:
        if handle is not None:
            handle.update({"text/plain": "", "text/html": ""}, raw=True)
