"""Checks for bugs in the user's own code: a misread export, and scores far below a twin's."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import batched, combinations, product
from typing import Any, NamedTuple, get_args

import numpy as np

from tmdiag.base.arrays import Bits, Labels
from tmdiag.diagnosis import constants as const
from tmdiag.diagnosis.checks.base import CheckResult, DataContext, ScoreContext, check
from tmdiag.evaluation import trials
from tmdiag.evaluation.candidates import CandidateTrainer, decode_predictions
from tmdiag.evaluation.dependence import find_resolution_rows, find_round_starts
from tmdiag.evaluation.metrics import Metric
from tmdiag.evaluation.statistics import ScoreTable, is_worse_than_twins
from tmdiag.evaluation.study import Study
from tmdiag.evaluation.task_runner import TaskRunner
from tmdiag.machine.machine import FeedbackFault, Machine
from tmdiag.machine.models import LiteralOrder, compute_literal_indices
from tmdiag.machine.settings import ClassicSettings, Polarity
from tmdiag.reports.formatting import format_list

_MAX_LAYOUT_ROWS = 2048
_SEEDS_PER_FAULT = 3
# The classic bugs of a hand-written machine, which are injected into twins, and their remedies.
_FAULTS = {
    "argmax-from-zero": "an argmax that starts at 0, so that it falls back on the first class "
    "whenever no sum is positive. Start it at the first class's own sum",
    "no-forgetting": "Type I feedback that never forgets a true literal. On a clause that doesn't "
    "fire, every automaton must step towards exclude with probability 1/s",
    "no-type-ii": "no Type II feedback. A clause that fires against its class must move its false, "
    "excluded literals towards include",
    "reset-each-round": "a machine that is reset each round. Keep its states from one to the next",
    "swapped-polarity": "swapped polarity: the clauses that learn to vote for a class are counted "
    "against it. Use one polarity in training and in prediction",
    "wrong-tick": "labels paired with the wrong tick. Learn a wave from the bits that it was fired "
    "with, not from those of the tick when it lands",
}


class TwinDeficit(NamedTuple):
    message: str
    evidence: dict[str, Any]
    is_bug: bool  # even a single epoch would have done far better


@check("layout-mismatch", DataContext, "exported", effect="blames the model")
def check_layout(context: DataContext) -> CheckResult | None:
    """Report exported teams that score far better in another literal order or polarity."""
    study, metric = context.study, context.metric
    machine, samples = study.exported_machine, study.samples or study.eval_samples
    if not machine or not samples or not isinstance(machine.settings, ClassicSettings):
        return None
    samples = samples.take(slice(None, None, -(-len(samples) // _MAX_LAYOUT_ROWS)))
    table = ScoreTable(metric, samples, study.dependence)
    own = table.score_samples(decode_predictions(study.space, machine.predict(samples.bits)))
    floor = table.clamp_to_baseline(own)
    if table.estimate_advantage(table.max_scores, floor).value <= const.IMPLEMENTATION_LOSS:
        return None
    layouts = _predict_in_each_layout(machine, machine.settings, study.literal_order, samples.bits)
    results = [(key, table.score_samples(decode_predictions(study.space, y))) for key, y in layouts]
    layout, scores = max(results, key=lambda result: result[1].mean())
    if not table.estimate_advantage(scores, floor).is_significant_effect(const.IMPLEMENTATION_LOSS):
        return None
    declared = {"literalOrder": study.literal_order, "polarity": machine.settings.polarity}
    changes = {name: value for name, value in layout.items() if value != declared[name]}
    fields = format_list(f'"{name}": "{value}"' for name, value in changes.items())
    before, after = float(own.mean()), float(scores.mean())
    return CheckResult(
        "critical",
        message=f"Read with {fields}, the teams score {metric.format_score(after)} on your samples "
        f"instead of {metric.format_score(before)}.",
        meaning="They were trained in another layout than the request states, so every figure "
        "about them here is wrong. If your own code predicts in the stated one, so is your bot.",
        remedy=f"Add {fields} to the machine, and check that your training, prediction and export "
        "agree on it.",
        evidence={"machine": changes, "accuracy": before, "accuracyWithLayout": after},
    )


@check("exported-underperforms", ScoreContext, "retraining", "exported", effect="blames the model")
def check_exported_score(context: ScoreContext) -> CheckResult | None:
    """Report an exported machine that is far below even a twin trained for one epoch."""
    deficit = find_twin_deficit(context)
    if not deficit or not deficit.is_bug:
        return None
    return CheckResult(
        "critical",
        deficit.message,
        meaning="The settings and the data are good enough, so suspect your learning code, or "
        "that it was trained on other rows than these.",
        remedy="Check your learning code: the feedback (its direction, its probabilities, Type II, "
        "the state limits), and that training sees the same bits and labels as you sent.",
        evidence=deficit.evidence,
    )


@check("behind-twin", ScoreContext, "retraining", "predictions", effect="blames the model")
def check_logged_score(context: ScoreContext) -> CheckResult | None:
    """Report logged predictions that are worse than the twins', with the most likely bug."""
    study, table, own = context.study, context.table, context.own
    if own is None or not study.has_machine or not is_worse_than_twins(table, own, context.twin):
        return None
    score, twin_score = float(own.mean()), float(context.twin.mean())
    fault, distances = None, None
    if study.space.has_classes:
        distances = _measure_fault_distances(context.evaluator.runner)
        nearest = min(distances, key=distances.__getitem__)
        is_close = distances[nearest] < const.FAULT_MAX_DISTANCE_RATIO * distances["none"]
        fault = nearest if is_close else None
    remedy = (
        "None of the classic mistakes behaves like it. Check that your code has the settings that "
        "you sent, how it learns and predicts, and when labels reach it."
    )
    scores = {"accuracy": score, "twinAccuracy": twin_score}
    format_score = table.metric.format_score
    return CheckResult(
        "critical",
        message=f"The predictions that your machine really made score {format_score(score)}, "
        f"where fresh ones that learn the same rows in order score {format_score(twin_score)}.",
        meaning="The settings and the data are good enough, so the fault is in your code.",
        remedy=f"It behaves most like a twin with {_FAULTS[fault]}." if fault else remedy,
        evidence={**scores, "likelyMistake": fault, "distances": distances},
    )


def find_twin_deficit(context: ScoreContext) -> TwinDeficit | None:
    """Return how far an export is below its twin, if far. Logged predictions take precedence."""
    is_judged = context.study.exported_machine and context.study.samples.predictions is None
    return context.study.compute_once(_measure_twin_deficit, context) if is_judged else None


def _measure_twin_deficit(study: Study, context: ScoreContext) -> TwinDeficit | None:
    table, runner, own, twin = context.table, context.evaluator.runner, context.own, context.twin
    assert own is not None
    if study.split.is_prequential:
        twin = table.score_samples(runner.submit("a finished twin", _predict_in_sample)())
    floor, format_score = table.clamp_to_baseline(own), table.metric.format_score
    if not table.estimate_advantage(twin, floor).is_significant_effect(const.IMPLEMENTATION_LOSS):
        return None
    if runner.submit("other layouts", _has_layout_mismatch, table.metric)():
        return None
    message = f"Your machine scores {format_score(own.mean())}. A fresh one with the same "
    message += f"settings scores {format_score(twin.mean())}"
    one_epoch = twin
    if study.candidate.epochs > 1:
        trial = trials.make_full_trial(study, replace(study.candidate, epochs=1))
        runs = trials.submit_trials(runner, "a twin of one pass", [trial])
        one_epoch = table.score_samples(*runs())
        message += f", and {format_score(one_epoch.mean())} after a single pass"
    if unknown := study.candidate.settings.not_reproduced:
        message += f". It may differ from yours in {format_list(unknown)}"
    scores = {"accuracy": own, "twinAccuracy": twin, "onePassAccuracy": one_epoch}
    evidence = {name: float(values.mean()) for name, values in scores.items()}
    deficit = table.estimate_advantage(one_epoch, floor)
    is_bug = deficit.is_significant_effect(const.IMPLEMENTATION_LOSS) and not unknown
    return TwinDeficit(f"{message}.", evidence, is_bug)


def _predict_in_sample(study: Study) -> Labels:
    """Train a twin on all rows and then predict the held-out ones, as an exported machine does."""
    seed, bits = study.derive_seed("finished"), study.samples.bits[study.held_out_rows]
    trainer = CandidateTrainer(study.candidate, study.space, study.samples, seed)
    return trainer.predict_from_sums(trainer.fit().score(bits))


def _has_layout_mismatch(study: Study, metric: Metric) -> bool:
    return check_layout.test(DataContext(study, metric)) is not None


def _predict_in_each_layout(
    machine: Machine, settings: ClassicSettings, declared: LiteralOrder, bits: Bits
) -> Iterator[tuple[dict[str, str], Labels]]:
    """Yield each literal order and polarity, with the predictions of the same teams in it."""
    raw_states = machine.states[..., np.argsort(compute_literal_indices(declared, machine.n_bits))]
    copy = Machine(settings, machine.n_bits, machine.n_classes, 0)
    for order in get_args(LiteralOrder):
        copy.states = raw_states[..., compute_literal_indices(order, machine.n_bits)]
        batches = copy.iter_clause_outputs(bits)
        for polarity, (outputs, n_rows) in product(get_args(Polarity), batches):
            signs = settings.model_copy(update={"polarity": polarity}).compute_polarities()
            sums = copy.sum_votes(outputs, np.broadcast_to(signs, copy.weights.shape))
            yield {"literalOrder": order, "polarity": polarity}, sums[:n_rows].argmax(axis=1)


def _measure_fault_distances(runner: TaskRunner) -> dict[str, float]:
    """Return the distance from the user's machine to twins with each fault, and with "none".

    It combines excess disagreement, class frequencies and, for an export, mean clause length.
    """
    study, rows = runner.study, runner.study.held_out_rows
    assert study.samples.predictions is not None
    has_rounds = study.samples.rounds is not None
    faults = [None, *(fault for fault in _FAULTS if has_rounds or fault != "reset-each-round")]
    seconds = study.estimate_seconds(study.candidate, len(study.samples))
    cases = list(product(faults, range(_SEEDS_PER_FAULT)))
    runs = runner.map("mistaken twins", _run_faulty_twin, cases, lambda _: seconds)()
    logged, distances = study.space.to_targets(study.samples.predictions[rows]), {}
    for fault, twins in zip(faults, batched(runs, _SEEDS_PER_FAULT, strict=True), strict=True):
        predictions = [study.space.to_targets(y_pred[rows]) for y_pred, _ in twins]
        # Subtract the disagreement between seeds, or an erratic twin would be far from any machine.
        between = np.mean([(logged != y_pred).mean() for y_pred in predictions])
        within = np.mean([(a != b).mean() for a, b in combinations(predictions, 2)])
        excess = float(between - within)
        pair = logged, np.concatenate(predictions)
        own_shares, twin_shares = (np.bincount(y, minlength=study.n_classes) / len(y) for y in pair)
        distance = abs(excess) + max(0.0, excess) / 2 + np.abs(own_shares - twin_shares).sum() / 4
        if study.exported_machine:
            own_length = _compute_mean_clause_length(study.exported_machine)
            twin_length = np.mean([length for _, length in twins])
            distance += 0.1 * abs(np.log((1 + own_length) / (1 + twin_length)))
        distances[fault or "none"] = float(distance)
    return distances


def _run_faulty_twin(study: Study, case: tuple[str | None, int]) -> tuple[Labels, float]:
    """Run a twin with (fault, seed index); return its live predictions and mean clause length."""
    fault, samples, seed = case[0], study.samples, study.derive_seed("mistake", *case)
    feedback_fault = next((name for name in get_args(FeedbackFault) if name == fault), None)
    trainer = CandidateTrainer(study.candidate, study.space, samples, seed, feedback_fault)
    batch, schedule, n_rows = trainer.batch, trainer.build_schedule(), len(samples)
    if fault == "wrong-tick":
        # The rows are doubled: one copy is predicted, and the other, with later bits, is learned.
        resolved_at = np.minimum(find_resolution_rows(samples), n_rows - 1)
        doubled = samples.take(np.tile(np.arange(n_rows), 2))
        doubled = replace(doubled, bits=samples.bits[np.r_[np.arange(n_rows), resolved_at]])
        batch = CandidateTrainer(study.candidate, study.space, doubled, seed).batch
        schedule = np.where(schedule >= 0, schedule + n_rows, schedule)
    resets = find_round_starts(samples)[1:][: None if fault == "reset-each-round" else 0]
    machine, sums = trainer.machine, np.zeros((n_rows, trainer.machine.n_outputs), np.int64)
    initial = machine.states, machine.weights
    for index, steps in enumerate(np.split(schedule, np.flatnonzero(np.isin(~schedule, resets)))):
        if index:
            machine.states, machine.weights = initial
        sums += machine.run_schedule(batch, steps)[0][:n_rows]
    if fault == "argmax-from-zero":
        sums = np.maximum(sums, 0)
    predictions = trainer.predict_from_sums(-sums if fault == "swapped-polarity" else sums)
    return predictions, _compute_mean_clause_length(machine)


def _compute_mean_clause_length(machine: Machine) -> float:
    return float(machine.included.sum(axis=2).mean())
