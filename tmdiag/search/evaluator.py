"""Racing: candidates are compared on the same rows and seeds, and only the best continue.

Tuning libraries either depend on the order in which workers finish or own the parallelism, and a
report must do neither.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from tmdiag.base.arrays import Labels, Scores
from tmdiag.evaluation import statistics, trials
from tmdiag.evaluation.candidates import Candidate
from tmdiag.evaluation.search_budget import compute_max_candidate_bytes
from tmdiag.evaluation.statistics import Z_95, Z_ONE_SIDED, Estimate, InputLevel, ScoreTable
from tmdiag.evaluation.study import Study
from tmdiag.evaluation.task_runner import Deferred, TaskRunner
from tmdiag.evaluation.trials import Trial
from tmdiag.search.space import CLAUSE_COUNTS, get_search_space

EQUIVALENCE_MARGIN = 0.02  # scores closer than this fraction of the baseline error are equivalent
PROMISING_Z = 1.5  # the standard errors that a possible gain needs for a search to continue
_FIRST_RACE_RUN = 100  # lower run indices are reserved for the final scores
_MAX_SEEDS = 5
_MAX_LIVE_TICK_MICROSECONDS = 300


@dataclass(frozen=True, eq=False)
class CandidateResult:
    trial: Trial
    sample_scores: Scores  # on the validation rows in a race, on all held-out rows once confirmed
    predictions: list[Labels] = field(default_factory=list)  # per seed, once confirmed

    @property
    def candidate(self) -> Candidate:
        return self.trial.candidate

    @property
    def score(self) -> float:
        return float(self.sample_scores.mean())


class CandidateEvaluator:
    """Cross-validates candidates within time budgets, and records each one's latest result."""

    def __init__(self, runner: TaskRunner, score_table: ScoreTable) -> None:
        self.runner, self.study, self.score_table = runner, runner.study, score_table
        self.history: dict[Candidate, CandidateResult] = {}
        self._next_run = _FIRST_RACE_RUN

    def rank(
        self, candidates: Iterable[Candidate], seconds: float, max_runs: int = 1
    ) -> list[CandidateResult]:
        """Race `candidates` on the validation rows, record the results, and return best first."""
        results = sorted(self.evaluate(candidates, seconds, max_runs), key=lambda r: -r.score)
        latest = {result.candidate: result for result in results}
        self.history = latest | self.history | latest  # the latest come first, and win
        return results

    def evaluate(
        self, candidates: Iterable[Candidate], seconds: float, max_runs: int = 1
    ) -> list[CandidateResult]:
        """Score `candidates` on the same validation rows; cheap ones get up to `max_runs` seeds."""
        study, table = self.study, self.score_table
        group = [Trial(entry, study.validation_folds) for entry in dict.fromkeys(candidates)]
        costs = [trials.estimate_trial_seconds(study, trial) for trial in group]
        size = trials.shrink_to_budget(study, group[0], seconds * costs[0] / sum(costs))
        group = [replace(trial, folds=size.folds, max_rows=size.max_rows) for trial in group]
        costs = [trials.estimate_trial_seconds(study, trial) for trial in group]
        run_counts = [int(np.clip(seconds / len(group) // cost, 1, max_runs)) for cost in costs]
        runs = [
            replace(trial, run_index=self._next_run + offset)
            for trial, n_runs in zip(group, run_counts, strict=True)
            for offset in range(n_runs)
        ]
        self._next_run += max_runs
        predictions = iter(trials.submit_trials(self.runner, "searching", runs)())
        rows = table.validation_rows
        scores = (table.score_samples(*islice(predictions, n))[..., rows] for n in run_counts)
        return list(map(CandidateResult, group, scores, strict=True))

    def confirm(self, candidate: Candidate, seconds: float) -> CandidateResult:
        """Score `candidate` on all held-out rows with fresh seeds, subsampling only if needed."""
        study, trial = self.study, trials.make_full_trial(self.study, candidate)
        if not study.split.is_prequential:
            budget = max(seconds, estimate_cv_seconds(study, study.candidate)) / len(study.folds)
            size = trials.shrink_to_budget(study, replace(trial, folds=(0,)), budget)
            trial = replace(trial, max_rows=size.max_rows)
        predictions = submit_seed_runs(self.runner, "testing the fix", trial, seconds / 3)()
        return CandidateResult(trial, self.score_table.score_samples(*predictions), predictions)

    def is_improvement(self, result: CandidateResult, incumbent: Scores) -> bool:
        """Test for a significant gain over `incumbent`, both overall and on the test rows alone."""
        table, floor = self.score_table, self.score_table.clamp_to_baseline(incumbent)
        overall = self.compare(result, floor)
        on_test_rows = table.estimate_advantage(result.sample_scores, floor, table.test_rows)
        is_large = overall.value >= EQUIVALENCE_MARGIN / 2 and overall.compute_bound(-Z_95) > 0
        return is_large and on_test_rows.compute_bound(-Z_ONE_SIDED) > 0

    def has_headroom(
        self, incumbent: Scores, levels: Iterable[InputLevel] = statistics.ALL_INPUT_LEVELS
    ) -> bool:
        """Return whether the best learner on the input `levels` probably beats `incumbent`."""
        table = self.score_table
        gap = table.estimate_best_score(levels)[1] - table.estimate_mean(incumbent)
        headroom = gap / table.estimate_baseline_error()
        return headroom.value >= EQUIVALENCE_MARGIN and headroom.compute_bound(-PROMISING_Z) > 0

    def compare(self, result: CandidateResult, other: Scores) -> Estimate:
        """Estimate the advantage of `result` over `other`, as a fraction of the baseline error."""
        return self.score_table.estimate_advantage(result.sample_scores, other)

    def apply_constraints(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Apply the pinned settings, and shrink each candidate into the bounds or drop it."""
        feasible: list[Candidate] = []
        for candidate in candidates:
            smaller = list_smaller_candidates(candidate)
            variants = [candidate, *smaller, *(replace(variant, replay=0) for variant in smaller)]
            pinned = filter(None, map(self._apply_pinned_settings, variants))
            feasible += islice((c for c in pinned if is_within_bounds(self.study, c)), 1)
        return list(dict.fromkeys(feasible))

    def _apply_pinned_settings(self, candidate: Candidate) -> Candidate | None:
        study = self.study
        if not study.has_machine and study.options.epochs and study.regime == "batch":
            candidate = replace(candidate, epochs=study.options.epochs)
        if study.pinned_settings and candidate.settings.kind != study.candidate.settings.kind:
            return None
        return candidate.with_settings(**study.pinned_settings)


def submit_seed_runs(
    runner: TaskRunner, stage: str, trial: Trial, seconds: float, min_runs: int = 1
) -> Deferred[list[Labels]]:
    """Run `trial` with as many seeds as fit in `seconds`, to measure the training variance."""
    affordable_runs = seconds // trials.estimate_trial_seconds(runner.study, trial)
    n_runs = int(np.clip(affordable_runs, min_runs, _MAX_SEEDS))
    return trials.submit_trials(runner, stage, [replace(trial, run_index=i) for i in range(n_runs)])


def estimate_cv_seconds(study: Study, candidate: Candidate) -> float:
    """Estimate the nominal CPU seconds to train `candidate` on every fold."""
    return trials.estimate_trial_seconds(study, trials.make_full_trial(study, candidate))


def resize_candidate(candidate: Candidate, n_clauses: int, power: float = 0.75) -> Candidate:
    """Set the clause count, and scale T by the ratio of the counts raised to `power`."""
    space = get_search_space(candidate.settings)
    return replace(candidate, settings=space.resize(candidate.settings, n_clauses, power))


def list_smaller_candidates(candidate: Candidate) -> list[Candidate]:
    """Return `candidate` at each smaller standard clause count, largest first."""
    counts = [count for count in reversed(CLAUSE_COUNTS) if count < candidate.settings.n_clauses]
    return [resize_candidate(candidate, count) for count in counts]


def count_clauses(study: Study, candidate: Candidate) -> int:
    """Count the candidate's clauses over all classes."""
    settings, (n_bits, n_classes) = candidate.settings, study.estimate_shape(candidate)
    n_automata = settings.compute_dimensions(n_bits, n_classes).n_automata
    return n_automata // settings.build_geometry(n_bits).n_literals


def is_within_bounds(study: Study, candidate: Candidate) -> bool:
    """Return whether `candidate` meets the limits on clause count, time per row and memory."""
    options, original = study.options, study.candidate
    max_tick = options.max_tick_microseconds or np.inf
    if study.regime == "live" and not options.max_tick_microseconds:
        max_tick = max(_MAX_LIVE_TICK_MICROSECONDS, 2 * study.estimate_tick_microseconds(original))
    n_bytes = candidate.settings.estimate_memory_bytes(*study.estimate_shape(candidate))
    original_bytes = original.settings.estimate_memory_bytes(*study.estimate_shape(original))
    return (
        count_clauses(study, candidate) <= (options.max_clauses or np.inf)
        and study.estimate_tick_microseconds(candidate) <= max_tick
        and n_bytes <= compute_max_candidate_bytes(original_bytes)
    )
