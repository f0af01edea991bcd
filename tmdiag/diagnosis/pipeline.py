"""From a study to its report: which experiments run, in which order, and how they are combined."""

from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tmdiag.base.arrays import Floats, Labels
from tmdiag.data.request import Request
from tmdiag.diagnosis import checks, evidence, fixes
from tmdiag.diagnosis import constants as const
from tmdiag.diagnosis.checks.base import CheckResult, CheckResults, ReportContext, ScoreContext
from tmdiag.diagnosis.decision import DECISION_WITHOUT_EVIDENCE, Decision, decide
from tmdiag.diagnosis.learners import import_learners
from tmdiag.diagnosis.reference_models import ReferenceModels
from tmdiag.diagnosis.summary import SummaryWriter
from tmdiag.encoding.threshold_selection import fit_boosted_trees
from tmdiag.evaluation import trials, variants
from tmdiag.evaluation.candidates import Candidate, decode_predictions
from tmdiag.evaluation.fold_encoding import fit_fold_encoding
from tmdiag.evaluation.metrics import Metric
from tmdiag.evaluation.preparation import prepare_study
from tmdiag.evaluation.study import Study
from tmdiag.evaluation.task_runner import Deferred, Progress, TaskRunner
from tmdiag.evaluation.variants import CandidateView, DataRepair, VariantTaskRunner
from tmdiag.machine.kernels.packing import count_shared_bits, pack_columns
from tmdiag.measurements.ablation import start_ablation
from tmdiag.measurements.accuracy import report_accuracy, summarize_warm_score
from tmdiag.measurements.clause_table import NO_SAMPLES_REASON
from tmdiag.measurements.label_checks import report_data, start_shuffled_control
from tmdiag.measurements.learning_curve import start_curve
from tmdiag.measurements.shape import shape_line
from tmdiag.measurements.sweeps import start_sweeps
from tmdiag.measurements.trained_machine import MachineMeasurements, measure_machine
from tmdiag.reports.schemas import Alternative, Diagnosis, Interpretation, Report, Subject
from tmdiag.search.evaluator import (
    CandidateEvaluator,
    CandidateResult,
    estimate_cv_seconds,
    submit_seed_runs,
)

BestMachine = tuple[CandidateEvaluator, CandidateResult]  # with the evaluator of its rows

NO_HELD_OUT_ROWS = (
    "No row can be held out: there is only one row or one subject, or the labels resolve so late "
    "that each overlaps with all others. Send more of them, and check `resolvedAt`."
)
_SKIPPED: Deferred[Any] = Deferred(lambda: None)
_SEED_RUNS_SECONDS, _MAX_RERUN_SECONDS = 0.35, 1.5
# One machine per kernel: one-byte states, two-byte states, convolution and fuzzy votes.
_WARM_UP_MACHINES = (
    {"nClauses": 4, "nStates": 64},
    {"nClauses": 4, "nStates": 128},
    {"nClauses": 4, "kind": "weighted", "dim": [2, 4], "patchDim": [1, 2]},
    {"nClauses": 4, "kind": "fuzzy"},
)


@dataclass(frozen=True, eq=False)
class Conclusion:
    diagnosis: Diagnosis
    check_results: CheckResults
    context: ScoreContext
    best_machine: BestMachine


class Investigation:
    """The diagnosis of a study that has held-out rows. Construction starts the first experiments.

    A finding with a repair adds a *variant*: an investigation of the repaired rows.
    """

    def __init__(self, runner: TaskRunner, metric: Metric | None = None, depth: int = 0) -> None:
        """`depth` is the number of repairs that were applied to the request's study."""
        self._runner, self._study, self._depth = runner, (study := runner.study), depth
        self.references = ReferenceModels(runner, metric)
        self._variants: dict[DataRepair, Investigation] = {}
        # The held-out predictions of fresh machines like the subject, one array per seed.
        self.twin_runs = self._submit_twins() if study.has_machine else Deferred(self._run_twins)
        self._subsample_runs = self._submit_subsample_run()

    @property
    def subject(self) -> Candidate:
        """The machine that the report is about: the user's, or else the one that is picked."""
        picked = None if self._study.has_machine else self._search.picked
        return picked.candidate if picked else self._study.candidate

    @cached_property
    def _search(self) -> fixes.FixSearch:
        """Lazy, because it blocks on the reference learners: other tasks are submitted first."""
        search = fixes.FixSearch(CandidateEvaluator(self._runner, self.references.fit_all()))
        if not self._study.has_machine:
            search.pick_machine()
        return search

    def conclude(self) -> Conclusion:
        """Diagnose the study and its variants. Each variant is finished before its parent."""
        investigations = self._decide_with_variants()
        for investigation in investigations:  # grows while it is iterated
            if variant := investigation._start_independent_variant():
                investigations += variant._decide_with_variants()
        for investigation in reversed(investigations):
            investigation._build_diagnosis()
        results = {id: self._add_remedy_score(result) for id, result in self._results.items()}
        return Conclusion(self._diagnosis, results, self._context, self._best_machine)

    def _decide_with_variants(self) -> list[Investigation]:
        """Take this investigation and its repaired variants to a decision; list parents first."""
        investigations = [self]
        for investigation in investigations:  # grows while it is iterated
            investigation._score_machine_and_check_data()
            investigations += investigation._start_repaired_variants()
        for investigation in reversed(investigations):
            investigation._search_for_fixes()
            investigation._reject_lagged_labels()
            investigation._check_scores()
            investigation._decide_cause()
            investigation._select_best_machine()
        return investigations

    def _score_machine_and_check_data(self) -> None:
        """Add the machine to the reference learners' score table, while workers check the data."""
        study, runner, metric = self._study, self._runner, self.references.select_metric()
        outputs = self.references.predict_training_rows()
        data_checks = checks.submit_data_checks(runner, metric, outputs, self._depth > 0)
        evaluator, logged = self._search.evaluator, study.samples.predictions
        self._own_predictions = None if logged is None else logged[study.held_out_rows]
        if logged is None and study.exported_machine:
            self._own_predictions = runner.submit("your machine", _predict_exported)()
        table = evaluator.score_table
        twin = table.score_samples(*self.twin_runs())
        own = None if self._own_predictions is None else table.score_samples(self._own_predictions)
        table.add_entry("machine" if own is None else "twin", twin)
        if own is not None and evidence.select_machine_basis(study) != "twin":
            table.add_entry("machine", own)
        self._results = data_checks()
        self._context = ScoreContext(evaluator, self.subject, twin, own, outputs, {*self._results})

    def _start_repaired_variants(self) -> list[Investigation]:
        repairs = [result.repair for result in self._results.values() if result.repair]
        return list(filter(None, map(self._start_variant, repairs)))

    def _search_for_fixes(self) -> None:
        """Search these rows, unless they have a fault that must be repaired first."""
        study, search, twin, own = self._study, self._search, self._context.twin, self._context.own
        faults = [repair for repair in self._variants if not self._is_possible_lag(repair)]
        original = CandidateResult(trials.make_full_trial(study, self.subject), twin)
        if study.has_machine and not any(repair.options for repair in faults):
            search.find_fixes(twin, is_trusted=not faults)
            if own is not None:
                search.add_twin_as_fix(replace(original, predictions=self.twin_runs()), own)
        self._best_result = search.select_best(original)

    def _reject_lagged_labels(self) -> None:
        """Drop a label shift, and its finding, if history inputs beat the realigned labels.

        Tuning always drops it: a tuned model should predict the labels as they are logged.
        """
        error = self._context.table.estimate_baseline_error().value
        for repair in list(filter(self._is_possible_lag, self._variants)):
            advantage = self._best_result.score - self._variants[repair]._best_machine[1].score
            if advantage / error > const.HISTORY_GAIN or self._study.is_tuning:
                del self._variants[repair]
                self._results = {id: r for id, r in self._results.items() if r.repair != repair}

    def _check_scores(self) -> None:
        self._results |= checks.run_checks(self._context, is_variant=self._depth > 0)

    def _decide_cause(self) -> None:
        study, table, twin = self._study, self._context.table, self._context.twin
        runs, best_fix = self._subsample_runs(), self._search.fixes.get("best_fix")
        slope = sum(max(0, (twin - table.score_samples(run)).mean()) for run in runs)
        own, effects = self._context.own, checks.collect_effects(self._results)
        self._assessment = evidence.assess_machine(study, table, twin, own, slope, best_fix)
        later = (variant for repair, variant in self._variants.items() if repair.since_row)
        after_change = next((variant._decision for variant in later), None)
        facts, thresholds = self._assessment.evidence, study.options.thresholds
        self._decision: Decision = decide(facts, effects, thresholds, after_change)
        effects.discard("inflates the scores")
        self._if_trusted = decide(facts, effects, thresholds, after_change)

    def _select_best_machine(self) -> None:
        """Prefer a repaired variant's machine, but keep a leak if nothing is learned without it."""
        usable = (v for repair, v in self._variants.items() if repair.options or v._has_learned())
        own = self._search.evaluator, self._best_result
        self._best_machine: BestMachine = next((variant._best_machine for variant in usable), own)

    def _start_independent_variant(self) -> Investigation | None:
        """If a detected row order leaves too few independent rows, also diagnose without it."""
        is_detected = self._study.dependence.arrangement == "detected order"
        is_in_doubt = is_detected and self._decision.doubt == "few rows"
        return self._start_variant(DataRepair(independent=True)) if is_in_doubt else None

    def _build_diagnosis(self) -> None:
        study, search, table = self._study, self._search, self._context.table
        assessment, decision, own = self._assessment, self._decision, self._own_predictions
        fields: dict[str, Any] = search.describe_fixes()
        fields |= {} if decision.blames_model else {"weighted_fix": None}
        fields |= self._describe_variants() | {"search": search.describe_search()}
        if search.picked:
            fields["derived_inputs"] = fixes.ablate_derived_inputs(search.evaluator, self.subject)
        if study.split.is_prequential:
            live = {name: r.candidate for name, r in search.fixes.items() if name != "weighted_fix"}
            live = {"twin": self.subject} | live
            fields["live"] = evidence.measure_live_scores(self._runner, table, live)
        is_twin = assessment.machine_scores is assessment.twin_scores
        runs = self.twin_runs() if is_twin or own is None else [own]
        diagnosis = evidence.build_diagnosis(table, self.references, assessment, decision, runs)
        diagnosis, decisions = diagnosis.model_copy(update=fields), (decision, self._if_trusted)
        writer = SummaryWriter(
            study, table.metric, diagnosis, assessment.evidence, *decisions, self._results
        )
        self._diagnosis: Diagnosis = diagnosis.model_copy(update={"summary": writer.write()})

    def _describe_variants(self) -> dict[str, Any]:
        """Return the fields of `Diagnosis` that come from the variants' diagnoses."""
        rows = (result.repair.since_row for result in self._results.values() if result.repair)
        fields: dict[str, Any] = {"changed_at": max(rows, default=0) or None, "alternatives": []}
        for repair, variant in self._variants.items():
            repaired, (evaluator, best) = variant._diagnosis, variant._best_machine
            alternative = Alternative(reading=_get_interpretation(repair), diagnosis=repaired)
            fields["alternatives"].append(alternative)
            if not repair.independent:
                fields["changed_at"] = repaired.changed_at or fields["changed_at"]
            if repair.options and variant._has_learned():
                before = self._assessment.machine_scores.mean()
                fields["best_fix"] = fixes.build_repair_fix(
                    repair, repaired, evaluator.study, best.candidate, before
                )
        return fields

    def _add_remedy_score(self, result: CheckResult) -> CheckResult:
        """Add the twin's score on the repaired rows to a finding that has a variant."""
        if result.repair not in self._variants:
            return result
        score = float(self._variants[result.repair]._context.twin.mean())
        score_text = self._context.table.metric.format_score(score)
        remedy = f"{result.remedy} Without the fault, the machine scores {score_text}."
        measurements = result.evidence | {"accuracyWithRemedy": score}
        return replace(result, remedy=remedy, evidence=measurements)

    def _start_variant(self, repair: DataRepair) -> Investigation | None:
        if self._depth >= const.MAX_REPAIR_DEPTH:
            return None
        if (runner := VariantTaskRunner(self._runner, repair)).study.folds:
            metric = self.references.select_metric()
            self._variants[repair] = Investigation(runner, metric, self._depth + 1)
        return self._variants.get(repair)

    def _is_possible_lag(self, repair: DataRepair) -> bool:
        """Labels that fit earlier rows may be logged late, or may truly depend on history."""
        return repair.label_shift > 0 and self._study.samples.has_time_columns

    def _has_learned(self) -> bool:
        evaluator, best = self._best_machine
        return evaluator.is_improvement(best, evaluator.score_table.baseline_scores)

    def _can_rerun(self) -> bool:
        """Return whether the machine is cheap enough to retrain only to measure its variance."""
        return estimate_cv_seconds(self._study, self._study.candidate) <= _MAX_RERUN_SECONDS

    def _submit_twins(self) -> Deferred[list[Labels]]:
        study, trial = self._study, trials.make_full_trial(self._study, self._study.candidate)
        seconds = study.scale_budget(_SEED_RUNS_SECONDS)
        min_runs = 1 + self._can_rerun() if study.samples.predictions is None else const.MIN_TWINS
        return submit_seed_runs(self._runner, "scoring the machine", trial, seconds, min_runs)

    def _run_twins(self) -> list[Labels]:
        """Reuse the picked machine's runs. If none was picked, train the default machine."""
        return self._search.picked.predictions if self._search.picked else self._submit_twins()()

    def _submit_subsample_run(self) -> Deferred[list[Labels]]:
        """Train on 3/5 of the rows, not 4/5, to estimate the slope of the learning curve."""
        study, trial = self._study, trials.make_full_trial(self._study, self._study.candidate)
        trial = replace(trial, max_rows=max(1, 3 * trials.count_training_rows(study, trial) // 4))
        uses_cv = study.regime == "batch" and not study.split.scores_on_evaluation
        is_needed = study.has_machine and uses_cv and self._can_rerun()
        return trials.submit_trials(self._runner, "scoring the machine", [trial] * is_needed)


def generate_report(
    study: Study, executor: Executor, on_progress: Callable[[Progress], None] | None = None
) -> Report:
    """Run the study's tasks on `executor`. The report does not depend on its workers."""
    runner = TaskRunner(study, executor, on_progress)
    try:
        return run_pipeline(runner)[0]
    finally:
        runner.cancel_all()


def warm_up() -> None:
    """Compile the kernels, or load them from the cache, by running minimal studies."""
    import_learners()
    bits = np.unpackbits(np.arange(64, dtype=np.uint8)[:, None], axis=1)
    samples = {"bits": bits, "labels": bits[:, -1] & bits[:, -2], "independent": True}
    options = {"groups": ["automata"], "clauseDropP": 0.1}
    count_shared_bits(pack_columns(bits), pack_columns(bits))
    fit_boosted_trees(np.ascontiguousarray(bits.T), bits[:, :2], 1)
    with ThreadPoolExecutor(1) as executor:
        for machine in _WARM_UP_MACHINES:
            request = {"samples": samples, "machine": machine, "options": options}
            generate_report(prepare_study(Request.from_fields(request)), executor)


def run_pipeline(runner: TaskRunner) -> tuple[Report, Conclusion | None]:
    """Measure the requested groups. The longest tasks start first, and are awaited when needed."""
    study, options = runner.study, runner.study.options
    can_retrain = study.retrains and bool(study.folds)
    experiments = set(options.groups) if can_retrain else set()
    is_needed = "diagnosis" in experiments or (can_retrain and not study.has_machine)
    investigation = Investigation(runner) if is_needed else None
    candidate = investigation.subject if investigation else study.candidate
    view = _create_candidate_runner(runner, candidate)
    measuring = view.submit("examining the machine", measure_machine)
    runs = control = prequential = curve = ablation = sweeps = _SKIPPED
    if experiments & {"accuracy", "diagnosis"}:
        if investigation:
            runs = investigation.twin_runs
        else:
            trial = trials.make_full_trial(study, candidate)
            runs = trials.submit_trials(runner, "scoring the machine", [trial])
        if study.dependence.is_ordered:
            prequential = runner.submit("warm accuracy", trials.predict_prequential, candidate)
    metric = investigation.references.select_metric() if investigation else study.metric
    table = view.study.create_score_table(metric) if can_retrain else None
    if table and "data" in experiments:
        control = start_shuffled_control(view, table)
    if table and experiments & {"curve", "diagnosis"} and not study.is_tuning:
        curve = start_curve(view, table)
    if study.retrains and (options.s_sweep or options.inertia_sweep):
        sweeps = start_sweeps(view, table)
    measurements = measuring()
    if table and "ablation" in experiments:
        ablation = start_ablation(view, table, _get_bit_importances(measurements))

    conclusion = investigation.conclude() if investigation and "diagnosis" in experiments else None
    warm = None if prequential() is None else summarize_warm_score(study, metric, prequential())
    accuracy = report_accuracy(study, metric, measurements.predictions, runs() and runs()[0], warm)
    diagnosis: Diagnosis | None = None
    results: CheckResults = {}
    if conclusion:
        diagnosis = conclusion.diagnosis.model_copy(update={"warm_accuracy": warm and warm.acc})
        figures = conclusion.context, diagnosis, accuracy, curve()
        context = ReportContext(study, metric, measurements, *figures)
        results = conclusion.check_results | checks.run_checks(context)
    elif "diagnosis" in options.groups:
        if study.retrains:
            n_rows = max(const.MIN_ROWS_NEEDED, 2 * len(study.samples))
            decision, summary = DECISION_WITHOUT_EVIDENCE, NO_HELD_OUT_ROWS
            diagnosis = Diagnosis(cause=decision.cause, summary=summary, rows_needed=n_rows)
        results = checks.submit_data_checks(runner, metric, None)()
        results |= checks.run_checks(ReportContext(study, metric, measurements))

    all_groups = {
        "data": report_data(study, metric, control()),
        "clauses": measurements.clauses,
        "features": measurements.features,
        "accuracy": accuracy,
        "curve": curve(),
        "ablation": ablation(),
        "automata": measurements.automata,
        "shape": measurements.shape,
        "diagnosis": diagnosis,
    }
    groups: dict[str, Any] = {name: all_groups[name] for name in options.groups}
    report = Report(
        findings=checks.to_findings(results),
        health_line=measurements.health_line,
        shape_line=shape_line(measurements.shape),
        subject=_describe_subject(study, candidate),
        unavailable={name: _explain_null(study, name) for name in groups if groups[name] is None},
        explanations=measurements.explanations,
        table=study.table.report if study.table else None,
        sweeps=sweeps(),
        **groups,
    )
    return report, conclusion


def _create_candidate_runner(runner: TaskRunner, candidate: Candidate) -> TaskRunner:
    """Return a runner whose study has `candidate` as its machine, and that candidate's bits."""
    if not candidate.fitted_bits:
        is_original = candidate == runner.study.candidate
        return runner if is_original else VariantTaskRunner(runner, CandidateView(candidate, None))
    fold = variants.select_report_fold(runner.study)
    fit = runner.submit("encoding", fit_fold_encoding, candidate, fold)
    return VariantTaskRunner(runner, CandidateView(candidate, fit().encoding))


def _predict_exported(study: Study) -> Labels:
    assert study.exported_machine
    bits = study.scored_samples.bits[study.held_out_rows]
    return decode_predictions(study.space, study.exported_machine.predict(bits))


def _get_interpretation(repair: DataRepair) -> Interpretation:
    if repair.options:
        return "after the change" if repair.since_row else "labels realigned"
    return "without the leak" if repair.hidden_bits else "independent rows"


def _describe_subject(study: Study, candidate: Candidate) -> Subject:
    optional = {"evalSamples": study.eval_samples, "predictions": study.samples.predictions}
    # A machine that was picked for continuous labels may have its own bins.
    space = candidate.resolve_space(study.space) if study.space.label_range else study.space
    source = "trained" if study.has_machine else "picked"
    return Subject(
        source="exported" if study.exported_machine else source,
        machine=candidate.to_machine_json(),
        options=candidate.to_options_json(study.space),
        classes=list(space.names),
        given=[name for name, value in optional.items() if value is not None],
    )


def _get_bit_importances(measurements: MachineMeasurements) -> Floats | None:
    if measurements.features.level != "input bit":
        return None
    return np.array([entry.weighted for entry in measurements.features.contributions])


def _explain_null(study: Study, group: str) -> str:
    """Return the reason why the requested `group` is null."""
    if group in ("data", "accuracy"):
        return f"n/a ({NO_SAMPLES_REASON})"
    if not study.retrains:
        return "n/a (it needs retraining, which an inspection doesn't do)"
    return "n/a (no row can be held out and leave others to train on)"
