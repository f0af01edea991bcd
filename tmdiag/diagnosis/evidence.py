"""From the score table to the evidence for the decision, and to the figures of the report."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from tmdiag.base.arrays import Indices, Labels, Mask, Scores
from tmdiag.data.dataset import has_prediction
from tmdiag.diagnosis import constants as const
from tmdiag.diagnosis.decision import Decision, Evidence, estimate_row_multiplier
from tmdiag.diagnosis.reference_models import ReferenceModels, is_imbalanced
from tmdiag.evaluation import trials
from tmdiag.evaluation.candidates import Candidate
from tmdiag.evaluation.cross_validation import N_FOLDS
from tmdiag.evaluation.dependence import find_round_starts
from tmdiag.evaluation.metrics import Metric
from tmdiag.evaluation.statistics import Z_95, Estimate, ScoreTable
from tmdiag.evaluation.study import Study
from tmdiag.evaluation.task_runner import TaskRunner
from tmdiag.reports import schemas
from tmdiag.search.evaluator import EQUIVALENCE_MARGIN, CandidateResult

_IN_SAMPLE_BASIS: schemas.MachineBasis = "exported, may have seen the rows"
_TRACE_BLOCKS = 25
_MAX_LIVE_SEGMENTS, _DEFAULT_LIVE_SEGMENTS = 100, 10


@dataclass(frozen=True, eq=False)
class MachineAssessment:
    evidence: Evidence
    basis: schemas.MachineBasis
    machine_scores: Scores  # the user's own, or the very array `twin_scores`
    machine_score: Estimate
    twin_scores: Scores
    best_learner: str
    best_score: Estimate


def assess_machine(
    study: Study,
    table: ScoreTable,
    twin: Scores,
    own: Scores | None,
    curve_slope: float,
    best_fix: CandidateResult | None,
) -> MachineAssessment:
    """Compare the machine with the baseline and with the best learners in `table`.

    `own` holds the scores of the user's predictions, or else of the exported machine. `curve_slope`
    approximates the twin's gain from the rows that its folds lack, and adds to its standard error.
    """
    basis, split = select_machine_basis(study), study.split
    machine = own if own is not None and basis != "twin" else twin
    error, baseline = table.estimate_baseline_error(), table.estimate_mean(table.baseline_scores)
    best_entry, best = table.estimate_best_score()
    # A machine that could choose its inputs is compared with the best learner on any inputs.
    chose_inputs = study.candidate.fitted_bits or not study.has_machine
    best_on_bits = best if chose_inputs else table.estimate_best_score(["bits"])[1]

    def estimate_score(scores: Scores) -> Estimate:
        curve_error = Estimate.from_standard_error(0, curve_slope * (scores is twin))
        return table.estimate_mean(scores) - curve_error

    def estimate_loss(scores: Scores) -> Estimate:
        return (best_on_bits - estimate_score(table.clamp_to_baseline(scores))) / error

    derived_gain = min_loss = None
    if best_fix and best_fix.candidate.derive:
        on_columns = table.find_best_entry(["bits", "columns"]).scores
        advantage = table.estimate_advantage(best_fix.sample_scores, on_columns)
        if advantage.is_significant_effect(EQUIVALENCE_MARGIN):
            derived_gain = (table.estimate_mean(best_fix.sample_scores) - best_on_bits) / error
    # A live machine's final states are not comparable with prequential predictions.
    if basis == "twin" and own is not None and not split.is_prequential:
        min_loss = estimate_loss(own)
        if min_loss.value > estimate_loss(twin).value and min_loss.compute_bound(-Z_95) > 0:
            basis, machine = _IN_SAMPLE_BASIS, own
    score, target = estimate_score(machine), study.options.target_accuracy
    scores = (score, best_on_bits, best)
    is_baseline_error = table.max_scores > table.baseline_scores + 1e-12
    evidence = Evidence(
        n_train_rows=split.effective_train_size,
        n_scored_rows=len(table.truth) * split.scored_dependence.effective_fraction,
        n_baseline_errors=0 if study.samples.has_constant_label else int(is_baseline_error.sum()),
        baseline_error_rate=float(is_baseline_error.mean()),
        gain=(best - baseline) / error,
        gain_on_bits=(best_on_bits - baseline) / error,
        loss=estimate_loss(machine),
        derived_gain=derived_gain,
        min_loss=min_loss,
        target_margins=tuple((s - Estimate(target)) / error for s in scores if target is not None),
    )
    if machine is twin and not (split.is_prequential or split.scores_on_evaluation):
        # Test rows also train the other folds (Nadeau and Bengio, 2003).
        score -= Estimate.from_standard_error(0, score.standard_error / math.sqrt(N_FOLDS - 1))
    return MachineAssessment(evidence, basis, machine, score, twin, best_entry.name, best)


def select_machine_basis(study: Study) -> schemas.MachineBasis:
    """Return whose held-out score stands for the machine's."""
    if study.samples.predictions is not None:
        return "predictions"
    if study.exported_machine:
        return "exported" if study.split.scores_on_evaluation else "twin"
    return "retrained" if study.has_machine else "picked"


def build_diagnosis(
    table: ScoreTable,
    references: ReferenceModels,
    assessment: MachineAssessment,
    decision: Decision,
    predictions: list[Labels],
) -> schemas.Diagnosis:
    """Build the figures, without summary or fixes. `predictions` are the machine's, per seed."""
    study, evidence, basis = references.study, assessment.evidence, assessment.basis
    machine, best = assessment.machine_score, assessment.best_score
    gain = float(np.clip(evidence.gain.value, 0, 1))
    gain_on_bits = float(np.clip(evidence.gain_on_bits.value, 0, 1))
    loss = float(np.clip(evidence.loss.value, 0, gain_on_bits))
    min_gain, max_gain = evidence.gain_on_bits.compute_interval()
    if basis != _IN_SAMPLE_BASIS and machine.value > best.value:
        best = machine  # the correction for selection bias must not put the best below the machine
    has_twin = study.has_machine and (basis != "retrained" or study.regime == "live")
    return schemas.Diagnosis(
        cause=decision.cause,
        summary="",
        metric=table.metric.name,
        metric_reason=table.metric.reason,
        regime=study.regime,
        baseline_accuracy=table.baseline_scores.mean(),
        machine_accuracy=machine.value,
        twin_accuracy=assessment.twin_scores.mean() if has_twin else None,
        best_accuracy=best.value,
        budget=schemas.ErrorBudget(
            learned=gain_on_bits - loss,
            lost_by_model=loss,
            left_by_data=1 - gain_on_bits,
            in_other_inputs=max(0.0, gain - gain_on_bits),
        ),
        intervals=schemas.Intervals(
            baseline_accuracy=table.compute_interval(table.estimate_mean(table.baseline_scores)),
            machine_accuracy=table.compute_interval(machine),
            best_accuracy=table.compute_interval(best),
            lost_by_model=evidence.loss.compute_interval(),
            left_by_data=(1 - max_gain, 1 - min_gain),
        ),
        machine_basis=basis,
        best_learner=assessment.best_learner,
        plain=_measure_plain_accuracy(study, table.metric, predictions),
        balanced=_measure_balanced_accuracy(study, references, predictions, best.value),
        rows_scored=len(table.truth),
        independent_rows=study.split.effective_test_size,
        rows_needed=_estimate_rows_needed(study, evidence, decision),
        learners=[
            schemas.LearnerScore(name=entry.name, accuracy=entry.scores.mean(), training_rows=count)
            for entry in table.entries
            if (count := references.n_train_rows.get(entry.name))
        ],
        trace=_build_trace(table, assessment),
    )


def measure_live_scores(
    runner: TaskRunner, table: ScoreTable, candidates: dict[str, Candidate]
) -> schemas.LiveScores:
    """Score `candidates`, keyed by their field of `LiveScores`, prequentially in each round."""
    study, metric, samples = runner.study, table.metric, runner.study.samples
    task, n_rows = trials.predict_prequential, len(samples)
    pending = {name: runner.submit("playing", task, c) for name, c in candidates.items()}
    starts = find_round_starts(samples)
    if not (is_by_round := 1 < len(starts) <= _MAX_LIVE_SEGMENTS):
        starts = np.unique(np.linspace(0, n_rows, _DEFAULT_LIVE_SEGMENTS + 1)[:-1].astype(int))
    aim = metric.predict_baseline(table.truth)[0]
    baseline = metric.score_samples(samples, np.broadcast_to(aim, (n_rows, *aim.shape)))

    def summarize_run(predictions: Labels, mask: Mask, candidate: Candidate) -> schemas.LiveRun:
        scores = np.zeros(n_rows)
        scores[mask] = metric.score_samples(samples.take_without_bits(mask), predictions[mask])
        totals, counts = np.add.reduceat(scores, starts), np.add.reduceat(mask.astype(int), starts)
        return schemas.LiveRun(
            by_round=[total / n if n else None for total, n in zip(totals, counts, strict=True)],
            useful_after=_find_half_advantage_row(np.flatnonzero(mask), (scores - baseline)[mask]),
            tick_microseconds=study.estimate_tick_microseconds(candidate),
        )

    all_rows = np.ones(n_rows, bool)
    runs = {name: summarize_run(pending[name](), all_rows, c) for name, c in candidates.items()}
    if (logged := samples.predictions) is not None:
        runs["real"] = summarize_run(logged, has_prediction(logged), study.candidate)
    first_rows = samples.source_rows[starts].tolist()
    return schemas.LiveScores(
        is_by_round=is_by_round, first_rows=first_rows, fixed_aim=aim.tolist(), **runs
    )


def _find_half_advantage_row(rows: Indices, advantage: Scores) -> int | None:
    """Find where the moving average of `advantage` first reaches half of its late mean."""
    final = advantage[len(advantage) // 2 :].mean()
    window = min(len(advantage), max(const.LIVE_MIN_WINDOW, len(advantage) // 20))
    moving_average = np.convolve(advantage, np.full(window, 1 / window), "valid")
    indices = np.flatnonzero(moving_average >= final / 2)
    is_useful = final > const.LIVE_MIN_ADVANTAGE and len(indices)
    return int(rows[indices[0] + window // 2]) if is_useful else None


def _measure_plain_accuracy(
    study: Study, metric: Metric, predictions: list[Labels]
) -> schemas.PlainAccuracy | None:
    if metric.name == "accuracy" or study.task == "regression":
        return None
    table = study.create_score_table(Metric("accuracy", study.space))
    score = table.estimate_mean(table.score_samples(*predictions))
    return schemas.PlainAccuracy(
        baseline_accuracy=table.baseline_scores.mean(),
        machine_accuracy=score.value,
        interval=table.compute_interval(score),
    )


def _measure_balanced_accuracy(
    study: Study, references: ReferenceModels, predictions: list[Labels], best: float
) -> schemas.BalancedAccuracy | None:
    """Score imbalanced classes by mean recall. `best` is in the diagnosis's own metric."""
    main_metric = references.select_metric().name
    if not is_imbalanced(study) or main_metric in ("hit", "r2"):
        return None
    table = references.build_score_table(Metric("balanced", study.space))
    machine = table.score_samples(*predictions).mean()
    if main_metric != "balanced":
        best = max(machine, table.estimate_best_score()[1].value)
    return schemas.BalancedAccuracy(
        baseline_accuracy=table.baseline_scores.mean(),
        machine_accuracy=machine,
        best_accuracy=best,
        has_hidden_signal=references.has_hidden_signal(table.metric),
    )


def _estimate_rows_needed(study: Study, evidence: Evidence, decision: Decision) -> int | None:
    """Estimate the row count that would resolve the doubt, rounded up to one significant digit."""
    if not (factor := estimate_row_multiplier(evidence, decision.doubt, study.options.thresholds)):
        return None
    n_rows = factor * len(study.samples)
    step = 10 ** math.floor(math.log10(n_rows))
    return int(math.ceil(n_rows / step) * step)


def _build_trace(table: ScoreTable, assessment: MachineAssessment) -> schemas.ScoreTrace:
    truth, runs = table.truth, np.atleast_2d(assessment.twin_scores)
    labels = truth.labels if truth.numeric_labels is None else truth.numeric_labels
    scores = np.atleast_2d(assessment.machine_scores).mean(axis=0)
    return schemas.ScoreTrace(
        rows=hashlib.sha256(labels.astype(float).tobytes()).hexdigest()[:16],
        blocks=[block.mean() for block in np.array_split(scores, min(_TRACE_BLOCKS, len(scores)))],
        seed_spread=runs.mean(axis=1).std(ddof=1) if len(runs) > 1 else 0.0,
    )
