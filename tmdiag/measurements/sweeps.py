"""Hyperparameter sweeps: the machine retrained with other values of s or of nStates."""

from dataclasses import replace
from functools import partial

from tmdiag.base.arrays import Labels
from tmdiag.base.schema import JsonModel
from tmdiag.evaluation import trials
from tmdiag.evaluation.candidates import Candidate
from tmdiag.evaluation.statistics import Z_95, ScoreTable
from tmdiag.evaluation.study import Study
from tmdiag.evaluation.task_runner import Deferred, TaskRunner
from tmdiag.measurements.automata import AutomataVerdict, ChurnTrend, measure_automata
from tmdiag.measurements.clause_table import ClauseActivity, ClauseTable
from tmdiag.measurements.shape import ShapeVerdict, measure_clause_shape
from tmdiag.measurements.trained_machine import train_with_history

_SECONDS_PER_POINT = 0.3


class SweepPoint(JsonModel):
    """A new machine, trained with one setting changed."""

    s: float
    """Value of s."""
    n_states: int
    """Value of nStates."""
    degenerate: bool
    """Whether s is 1, where Type I feedback can only remove literals."""
    mean_length: float | None
    """Mean length of the non-empty clauses."""
    max_length: int | None
    """Maximum clause length."""
    non_empty: int
    """Number of non-empty clauses."""
    shape_verdict: ShapeVerdict
    """As `shape.verdict`."""
    settledness: float
    """Mean commitment."""
    churn_trend: ChurnTrend
    """As `automata.churn.trend`."""
    disagreement: float | None
    """As `automata.disagreement.overall`."""
    automata_verdict: AutomataVerdict
    """As `automata.verdict`."""
    acc: float | None = None
    """Held-out score. Null if no row can be held out."""
    noise: float | None = None
    """Half-width of the 95% confidence interval of `acc`."""


class Sweeps(JsonModel):
    """The results for `options.sSweep` and `options.inertiaSweep`."""

    s: list[SweepPoint]
    """One point for each value of s."""
    inertia: list[SweepPoint]
    """One point for each value of nStates."""


def start_sweeps(runner: TaskRunner, table: ScoreTable | None) -> Deferred[Sweeps]:
    """Submit the tasks that measure and cross-validate each sweep point. `table` needs folds."""
    study, options, candidate = runner.study, runner.study.options, runner.study.candidate
    changes = [{"s": s} for s in options.s_sweep]
    changes += [dict(candidate.settings.derive_state_settings(n)) for n in options.inertia_sweep]
    variants = [candidate.with_settings(**change) for change in changes]
    estimate_seconds = partial(study.estimate_seconds, n_rows=len(study.samples))
    get_points = runner.map("sweeps", _measure_point, variants, estimate_seconds)
    full_trials = [trials.make_full_trial(study, variant) for variant in variants if study.folds]
    # Only the folds are reduced: with fewer rows or epochs, a point would be another machine.
    small_trials = (trials.shrink_to_budget(study, t, _SECONDS_PER_POINT) for t in full_trials)
    folds = min((trial.folds for trial in small_trials), key=len, default=())

    def build_sweeps(runs: list[Labels]) -> Sweeps:
        points = get_points()
        for index, predictions in enumerate(runs):
            assert table
            score = table.estimate_mean(table.score_samples(predictions))
            update = {"acc": score.value, "noise": Z_95 * score.standard_error}
            points[index] = points[index].model_copy(update=update)
        return Sweeps(s=points[: len(options.s_sweep)], inertia=points[len(options.s_sweep) :])

    point_trials = [replace(trial, folds=folds) for trial in full_trials]
    return trials.submit_trials(runner, "sweeps", point_trials).map(build_sweeps)


def _measure_point(study: Study, candidate: Candidate) -> SweepPoint:
    """Train `candidate` on all samples, and summarize its clause shape and automata."""
    machine, history = train_with_history(study, candidate)
    activity = ClauseActivity(ClauseTable(machine, spec=study.spec), study.samples.bits)
    automata = measure_automata(activity, history, study.options)
    shape = measure_clause_shape(activity, study.options.thresholds)
    return SweepPoint(
        s=candidate.settings.s,
        n_states=candidate.settings.n_states,
        degenerate=shape.degenerate,
        mean_length=shape.summary.mean_length,
        max_length=shape.summary.max_length,
        non_empty=shape.summary.non_empty,
        shape_verdict=shape.verdict,
        settledness=automata.settledness.mean,
        churn_trend=automata.churn.trend,
        disagreement=automata.disagreement.overall,
        automata_verdict=automata.verdict,
    )
