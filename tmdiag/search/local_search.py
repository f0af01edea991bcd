"""The two hill-climbing searches: for the user's settings, and for the best machine of any kind."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

import numpy as np

from tmdiag.base.arrays import Scores
from tmdiag.data.options import DEFAULT_EPOCHS
from tmdiag.encoding.encoder import DerivationFamily
from tmdiag.evaluation.candidates import DEFAULT_FITTED_BITS, Candidate
from tmdiag.evaluation.search_budget import (
    compute_search_seconds,
    count_aim_bins,
    scale_search_budget,
)
from tmdiag.evaluation.study import Study
from tmdiag.machine.settings import MachineSettings, WeightedSettings
from tmdiag.search.evaluator import (
    EQUIVALENCE_MARGIN,
    PROMISING_Z,
    CandidateEvaluator,
    CandidateResult,
    estimate_cv_seconds,
    list_smaller_candidates,
    resize_candidate,
)
from tmdiag.search.space import (
    CLAUSE_COUNTS,
    find_next_clause_count,
    get_search_space,
    list_other_kinds,
)

_MAX_GRID_ROWS = 5000
_BIN_COUNTS = (3, 5, 7, 11, 15, 21, 31, 41, 61)
_MAX_STEP_EPOCHS = 400

# SettingsSearch
_GRID_SECONDS, _RACE_SECONDS, _CONFIRM_SECONDS, _LONG_TRAINING_SECONDS = 0.5, 0.55, 1.0, 1.5
_CLIMB_STEPS_BY_EFFORT = {"quick": 1, "normal": 3, "thorough": 6}
_LARGE_DEFICIT, _LONG_TRAINING_EPOCHS = 0.1, 60  # that far below the reference, train this long
_N_FINALISTS, _MAX_FINALIST_RUNS = 3, 5

# FullSearch; the shares are of its time budget
_INPUT_SHARE, _GRID_SHARE, _CLIMB_SHARE, _GROWTH_SHARE, _FINAL_SHARE = 0.14, 0.12, 0.07, 0.1, 0.4
_CLIMB_STEPS, _STEP_Z = 2, 1.0
_START_EPOCHS, _MAX_GROWN_EPOCHS, _START_REPLAY = 20, 100, 4
_MAX_REFITTED_COLUMNS = 1000
_MAX_KIND_COST_RATIO = 2
_MIN_NOISY_ERROR_RATE = 0.05  # above this, try training without the suspected mislabelled rows
_GROWTH_CLAUSE_COUNTS = (40, 60, 100, 150, 200, 300, 400, 600, 800, 1000, 1500, 2000)


class SettingsSearch:
    """The search for `fix`, which keeps the user's kind of machine, bits and regime.

    It runs a coarse grid, climbs from the best point, and then reduces the clause count.
    """

    def __init__(self, evaluator: CandidateEvaluator, reference: Scores) -> None:
        """`reference` holds the scores of the best learner on the same bits."""
        self._evaluator, self._study, self._reference = evaluator, evaluator.study, reference
        self._table = evaluator.score_table
        self._space = get_search_space(self._study.candidate.settings)

    def run(self, incumbent: Scores | None) -> CandidateResult | None:
        """Return the smallest of the best candidates, or None if none can beat `incumbent`."""
        evaluator, study = self._evaluator, self._study
        if not (grid := self._build_grid()):
            return None
        leaders = self._rank(grid, _GRID_SECONDS)
        best, starts = leaders[0], [result.candidate for result in leaders[:2]]
        if incumbent is not None:
            advantage = evaluator.compare(best, incumbent)
            has_headroom = evaluator.has_headroom(incumbent, ["bits"])
            if not has_headroom and advantage.compute_bound(-2) < EQUIVALENCE_MARGIN / 2:
                return None
            if advantage.value < 0:  # the user's machine, too costly for the grid, may start better
                starts = evaluator.apply_constraints([study.candidate, best.candidate])
        if not self._has_converged(best):
            best = self._run_hill_climb(starts, _CLIMB_STEPS_BY_EFFORT[study.options.effort])
        deficit = -evaluator.compare(best, self._reference).value
        if deficit > _LARGE_DEFICIT and study.regime == "batch":
            settings = self._space.build_long_training_grid([point.settings for point in grid])
            template = replace(best.candidate, epochs=_LONG_TRAINING_EPOCHS)
            longer = self._with_settings(template, settings)
            leaders = self._rank([best.candidate, *longer], _LONG_TRAINING_SECONDS)
            best = self._run_hill_climb([result.candidate for result in leaders[:2]], 1)
        return self._confirm_smallest(best.candidate)

    def _confirm_smallest(self, best: Candidate) -> CandidateResult:
        """Score the smallest equivalent variant of `best` on all held-out rows."""
        evaluator, seconds = self._evaluator, scale_search_budget(self._study, _CONFIRM_SECONDS)
        smaller = self._with_settings(best, self._space.list_smaller_variants(best.settings))
        finalists = self._select_equivalent(self._rank([best, *smaller]))[:_N_FINALISTS]
        if finalists != [best]:
            # Small machines vary more between seeds, but are cheap enough for many more runs.
            results = self._rank([best, *finalists], max_runs=_MAX_FINALIST_RUNS)
            finalists = self._select_equivalent(results)
        winner = evaluator.confirm(finalists[0], seconds)
        advantage = evaluator.compare(winner, evaluator.history[best].sample_scores)
        if finalists[0] == best or advantage.value > -EQUIVALENCE_MARGIN:
            return winner
        results, rows = [winner, evaluator.confirm(best, seconds)], self._table.validation_rows
        return max(results, key=lambda result: result.sample_scores[..., rows].mean())

    def _build_grid(self) -> list[Candidate]:
        """Build the initial grid at the largest clause count that the budget and rows allow."""
        study, start, metric = self._study, self._study.candidate, self._table.metric.name
        if study.regime == "batch":
            start = replace(start, epochs=DEFAULT_EPOCHS, shuffle=True, clause_drop_p=0.0)
        if metric == "balanced":
            start = replace(start, balance_classes=True)
        if start.n_bins and metric == "hit":
            target = 0.6 * count_aim_bins(study)
            start = replace(start, n_bins=min(_BIN_COUNTS, key=lambda n: abs(n - target)))
        n_rows, seconds = _count_grid_rows(study), scale_search_budget(study, _GRID_SECONDS)
        for count in reversed(CLAUSE_COUNTS[3:]):  # the smallest is the fallback
            grid = self._with_settings(start, self._space.build_initial_grid(start.settings, count))
            cost = sum(study.estimate_seconds(point, n_rows) for point in grid)
            if count <= max(40, n_rows / 5) and cost <= seconds:
                break
        return grid

    def _run_hill_climb(self, leaders: list[Candidate], n_steps: int) -> CandidateResult:
        """Race the two leaders against the first one's untried neighbours, `n_steps` times."""
        study, evaluator, space = self._study, self._evaluator, self._space
        user_seconds = study.estimate_seconds(study.candidate, len(study.samples))
        max_seconds = max(scale_search_budget(study, _RACE_SECONDS), user_seconds) / 2
        for _ in range(n_steps):
            current, settings = leaders[0], leaders[0].settings
            larger = space.resize(settings, find_next_clause_count(settings.n_clauses))
            steps = self._with_settings(current, [*space.list_neighbors(settings), larger])
            steps += evaluator.apply_constraints(_list_training_steps(evaluator, current))
            steps = [step for step in steps if step not in evaluator.history]
            n_rows = _count_grid_rows(study)
            steps = [step for step in steps if study.estimate_seconds(step, n_rows) <= max_seconds]
            results = self._rank([*leaders, *steps])
            leaders = [result.candidate for result in results[:2]]
            if leaders[0] == current or self._has_converged(results[0]):
                break
        return results[0]

    def _has_converged(self, result: CandidateResult) -> bool:
        """Test for a perfect score, or the reference's: tied learners are near the limit."""
        error = -self._evaluator.compare(result, self._table.max_scores).value
        distance = abs(self._evaluator.compare(result, self._reference).value)
        return error <= EQUIVALENCE_MARGIN or distance <= EQUIVALENCE_MARGIN / 2

    def _select_equivalent(self, results: list[CandidateResult]) -> list[Candidate]:
        """Return the best candidate of each size that is close to `results[0]`, smallest first."""
        error = -self._evaluator.compare(results[0], self._table.max_scores).value
        margin = min(EQUIVALENCE_MARGIN, 0.005 + error / 10)
        by_size: dict[int, Candidate] = {}
        for result in results:
            if self._evaluator.compare(results[0], result.sample_scores).value <= margin:
                by_size.setdefault(result.candidate.settings.n_clauses, result.candidate)
        return [by_size[size] for size in sorted(by_size)]

    def _with_settings(self, base: Candidate, grid: Iterable[MachineSettings]) -> list[Candidate]:
        return self._evaluator.apply_constraints(replace(base, settings=point) for point in grid)

    def _rank(
        self, candidates: list[Candidate], seconds: float = _RACE_SECONDS, max_runs: int = 1
    ) -> list[CandidateResult]:
        return self._evaluator.rank(candidates, scale_search_budget(self._study, seconds), max_runs)


class FullSearch:
    """The search for the best Tsetlin Machine: its inputs, kind, settings and training.

    It starts from settings that suit most tables, selects with small machines, and grows the
    winner. A step needs a validation gain of `_STEP_Z` standard errors, to limit selection bias.
    """

    def __init__(self, evaluator: CandidateEvaluator) -> None:
        self._evaluator, self._study = evaluator, evaluator.study
        self._table, self._seconds = evaluator.score_table, compute_search_seconds(self._study)
        self.best: CandidateResult | None = None  # scored on all held-out rows
        self.sizes: list[CandidateResult] = []  # the winner at other sizes, on the validation rows

    def run(self, incumbent: Scores) -> CandidateResult | None:
        """Return the best machine, or None if no learner or first trial beats `incumbent`."""
        evaluator = self._evaluator
        if not (starts := evaluator.apply_constraints([self._build_start()])):
            return None
        best = self._select(self._list_input_variants(starts[0]), _INPUT_SHARE)
        is_promising = evaluator.compare(best, incumbent).compute_bound(-PROMISING_Z) > 0
        if not (is_promising or self._study.is_tuning or evaluator.has_headroom(incumbent)):
            return None
        if not self._is_perfect(best):
            best = self._select([best.candidate, *self._build_grid(best.candidate)], _GRID_SHARE)
        for _ in range(_CLIMB_STEPS):
            steps = [step for step in self._list_steps(best) if step not in evaluator.history]
            if self._is_perfect(best) or not steps:
                break
            previous, best = best, self._select([best.candidate, *steps], _CLIMB_SHARE)
            if best.candidate == previous.candidate:
                break
        winner, self.sizes = self._select_size(best)
        self.best = evaluator.confirm(winner, _FINAL_SHARE * self._seconds)
        return self.best

    def _build_start(self) -> Candidate:
        """Build the first candidate: weighted, unless the user's is pinned or convolutional."""
        study, metric, original = self._study, self._table.metric.name, self._study.candidate
        start = replace(original, clause_drop_p=0.0, balance_classes=metric == "balanced")
        if study.regime == "batch":
            epochs = _START_EPOCHS // 2 if metric == "hit" else _START_EPOCHS
            start = replace(start, epochs=epochs, shuffle=True)
        else:
            start = replace(start, replay=_START_REPLAY)
        if study.pinned_settings or original.settings.build_geometry(study.n_bits).is_convolutional:
            grid = get_search_space(original.settings).build_initial_grid(original.settings, 40)
            return replace(start, settings=grid[1])
        task = "multiclass" if study.space.has_classes or metric == "hit" else study.task
        if metric == "r2":
            task, start = "regression", replace(start, n_bins=None)
        elif metric == "hit":
            n_bins = (2 * count_aim_bins(study) // 3) | 1 if study.space.label_range else None
            start = replace(start, n_bins=n_bins, hit_targets=True)
        is_focused = task == "multiclass" and metric != "hit" and study.n_classes > 2
        settings = WeightedSettings(
            task=task,
            T=40.0 * (10 if task == "regression" else 2),
            s=2.5,
            negatives="focused" if is_focused else "all",
            coalesced=False,
            y_range=study.space.as_continuous().label_range if task == "regression" else None,
        )
        start, n_rows = replace(start, settings=settings), _count_grid_rows(study)
        # With few clauses, a regression's output is so coarse that noise decides the races.
        n_clauses = 200 if task == "regression" else CLAUSE_COUNTS[3]
        for count in CLAUSE_COUNTS[3:8]:
            seconds_per_fit = study.estimate_seconds(resize_candidate(start, count), n_rows)
            if 3 * 8 * seconds_per_fit <= _GRID_SHARE * self._seconds:  # 3 folds of 8 grid points
                n_clauses = max(n_clauses, count)
        return resize_candidate(start, n_clauses, power=1)

    def _list_input_variants(self, start: Candidate) -> list[Candidate]:
        """List `start` on the given bits and on each family of fitted ones, simplest first."""
        study = self._study
        inputs = study.table.inputs if study.table else ()
        n_numeric = sum(column.is_numeric for column in inputs)
        is_fixed = study.options.scramble_bits or getattr(start.settings, "dim", None)
        if is_fixed or len(inputs or study.spec.names) > _MAX_REFITTED_COLUMNS or start.fitted_bits:
            return [start]
        is_lossy = any(column.lossy_thresholds is not None for column in inputs)
        families: list[tuple[DerivationFamily, ...]] = [()] * is_lossy
        families += [("combinations", "projections")] * (n_numeric > 1)
        if study.samples.has_time_columns:
            families += [("history",)]
            families += [("history", "combinations")] * (n_numeric > 1)
        n_bits = int(np.clip(30 * n_numeric or 2 * study.n_bits, 60, DEFAULT_FITTED_BITS))
        return [start, *(replace(start, fitted_bits=n_bits, derive=kinds) for kinds in families)]

    def _build_grid(self, start: Candidate) -> list[Candidate]:
        """Build a grid of settings around `start`, plus one candidate of each other kind."""
        study, settings = self._study, start.settings
        points = get_search_space(settings).build_initial_grid(settings, settings.n_clauses)
        grid = [replace(start, settings=point) for point in points if getattr(point, "s", 0) <= 10]
        is_convolutional = settings.build_geometry(study.n_bits).is_convolutional
        if study.regime == "batch" and not start.hit_targets and not is_convolutional:
            # The winner grows until the budget is spent, so kinds are compared at similar cost.
            max_seconds = _MAX_KIND_COST_RATIO * estimate_cv_seconds(study, start)
            for other in (replace(start, settings=kind) for kind in list_other_kinds(settings)):
                sizes = (other, *list_smaller_candidates(other))
                affordable = (c for c in sizes if estimate_cv_seconds(study, c) <= max_seconds)
                grid += islice(affordable, 1)
        return grid

    def _list_steps(self, best: CandidateResult) -> list[Candidate]:
        """List the neighbours of `best` in its settings, training and number of fitted bits."""
        current, space = best.candidate, get_search_space(best.candidate.settings)
        variants = space.list_algorithm_variants(current.settings)
        if current.hit_targets:
            variants = [variant for variant in variants if variant.negatives == "all"]
        neighbors = space.list_neighbors(current.settings) + variants
        steps = [replace(current, settings=settings) for settings in neighbors]
        steps += _list_training_steps(self._evaluator, current)
        if n_bits := current.fitted_bits:
            steps += [replace(current, fitted_bits=max(8, int(n_bits * k))) for k in (0.4, 2)]
        if self._study.regime == "live":
            steps.append(replace(current, replay=min(16, 2 * current.replay or 1)))
        elif self._table.metric.name == "accuracy" and best.score < 1 - _MIN_NOISY_ERROR_RATE:
            steps.append(replace(current, drop_suspects=not current.drop_suspects))
        return self._evaluator.apply_constraints(steps)

    def _select(self, candidates: list[Candidate], time_share: float) -> CandidateResult:
        """Race `candidates`, and keep an earlier one unless the winner leads by `_STEP_Z` errors.

        If the budget did not cover all validation folds, the leaders are raced again on more.
        """
        evaluator, seconds = self._evaluator, time_share * self._seconds
        candidates = evaluator.apply_constraints(candidates)
        results = evaluator.rank(candidates, seconds, max_runs=2)
        if len(candidates) > 4 and len(results[0].trial.folds) < len(self._study.validation_folds):
            leaders = [candidates[0], *(result.candidate for result in results[:2])]
            results = evaluator.rank(leaders, seconds / 2, max_runs=2)
        by_candidate = {result.candidate: result for result in results}
        preferred = candidates[:1] if len(candidates) > 5 else candidates
        for result in filter(None, map(by_candidate.get, preferred)):
            if evaluator.compare(results[0], result.sample_scores).compute_bound(-_STEP_Z) <= 0:
                return result
        return results[0]

    def _select_size(self, best: CandidateResult) -> tuple[Candidate, list[CandidateResult]]:
        """Return the size of `best` to use, and the results at all sizes, smallest first.

        More clauses and epochs seldom hurt, so the largest wins unless a smaller is significantly
        better. It is also tried with fewer epochs, which leaves more of the budget for clauses.
        """
        evaluator, current = self._evaluator, best.candidate
        largest = [current]
        if not self._is_perfect(best):
            shorter = replace(current, epochs=min(current.epochs, _START_EPOCHS))
            largest = evaluator.apply_constraints(map(self._scale_to_budget, [current, shorter]))
        half = min(candidate.settings.n_clauses for candidate in largest) / 2
        smaller = [resize_candidate(current, n) for n in CLAUSE_COUNTS[2:] if n <= half]
        candidates = evaluator.apply_constraints([*largest, current, *smaller])
        results = evaluator.rank(candidates, _GROWTH_SHARE * self._seconds)
        default = next(result for result in results if result.candidate in largest)
        results.sort(key=lambda result: result.candidate.settings.n_clauses)
        better = (
            result
            for result in results
            if self._is_perfect(result)
            or evaluator.compare(result, default.sample_scores).is_significant_effect(0)
        )
        return max(better, key=lambda result: result.score, default=default).candidate, results

    def _scale_to_budget(self, candidate: Candidate) -> Candidate:
        """Add as many clauses as the final budget allows, then double the epochs if they fit."""
        study, seconds, largest = self._study, _FINAL_SHARE * self._seconds, candidate
        for count in _GROWTH_CLAUSE_COUNTS:
            if candidate.settings.n_clauses < count <= max(100, len(study.samples)):
                larger = resize_candidate(candidate, count)
                is_affordable = estimate_cv_seconds(study, larger) <= seconds
                if is_affordable and self._evaluator.apply_constraints([larger]) == [larger]:
                    largest = larger
        longer = _multiply_epochs(largest, 2, _MAX_GROWN_EPOCHS)
        can_extend = study.regime == "batch" and estimate_cv_seconds(study, longer) <= seconds
        return longer if can_extend else largest

    def _is_perfect(self, result: CandidateResult) -> bool:
        return self._evaluator.compare(result, self._table.max_scores).value > -1e-3


def _list_training_steps(evaluator: CandidateEvaluator, current: Candidate) -> list[Candidate]:
    """List the changes that any training loop can make: epochs, class balance and label bins."""
    metric, steps = evaluator.score_table.metric.name, []
    if evaluator.study.regime == "batch":
        steps.append(_multiply_epochs(current, 3, _MAX_STEP_EPOCHS))
    if metric in ("balanced", "payoff"):
        steps.append(replace(current, balance_classes=not current.balance_classes))
    if current.n_bins and metric in ("hit", "r2"):
        fewer = [count for count in _BIN_COUNTS if count < current.n_bins]
        more = [count for count in _BIN_COUNTS if count > current.n_bins]
        steps += [replace(current, n_bins=count) for count in fewer[-1:] + more[:1]]
    return steps


def _multiply_epochs(candidate: Candidate, factor: int, max_epochs: int) -> Candidate:
    epochs = min(max_epochs, factor * candidate.epochs)
    return replace(candidate, epochs=max(candidate.epochs, epochs))


def _count_grid_rows(study: Study) -> int:
    return min(len(study.folds[-1].train), _MAX_GRID_ROWS)
