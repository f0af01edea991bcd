"""The groups that measure one trained machine, computed in one task to avoid transferring it."""

from dataclasses import dataclass, replace
from functools import cache

from tmdiag.evaluation.candidates import Candidate, CandidateTrainer, decode_predictions
from tmdiag.evaluation.study import Study
from tmdiag.machine.machine import Machine
from tmdiag.measurements import automata as automata_group
from tmdiag.measurements.accuracy import MachinePredictions
from tmdiag.measurements.automata import Automata, Churn, TrainingHistory, format_health_line
from tmdiag.measurements.clause_table import ClauseActivity, ClauseTable
from tmdiag.measurements.clauses import Clauses, measure_clauses
from tmdiag.measurements.explanations import Explanation, explain_rows
from tmdiag.measurements.feature_usage import Features, measure_features
from tmdiag.measurements.shape import Shape, measure_clause_shape

_NO_HISTORY = TrainingHistory(Churn(reason="churn needs training, and an inspection doesn't train"))


@dataclass(frozen=True, eq=False)
class MachineMeasurements:
    clauses: Clauses
    features: Features
    automata: Automata
    shape: Shape
    explanations: list[Explanation]
    predictions: MachinePredictions

    @property
    def health_line(self) -> str:
        return summarize_health(self.automata, self.shape)


def measure_machine(study: Study) -> MachineMeasurements:
    """Measure the study's exported machine, or else one trained on all samples."""
    machine, history, options = study.exported_machine, _NO_HISTORY, study.options
    if study.retrains or machine is None:
        new_machine, history = train_with_history(study, study.candidate)
        machine = machine or new_machine
    table = ClauseTable(machine, study.space.names, study.spec)
    measure_activity = cache(lambda dataset: ClauseActivity(table, dataset.bits))
    activities = [measure_activity(dataset) for dataset in (study.samples, study.scored_samples)]
    eval_activity = measure_activity(study.eval_samples or study.samples)
    activity = activities[0] if len(study.samples) else eval_activity
    should_explain = len(eval_activity) and (options.explain_rows or "diagnosis" in options.groups)
    return MachineMeasurements(
        measure_clauses(activity, options, history.polarity_flips),
        measure_features(activity, options.thresholds.dead_input),
        automata_group.measure_automata(activity, history, options),
        measure_clause_shape(activity, options.thresholds),
        explain_rows(study, eval_activity) if should_explain else [],
        MachinePredictions(*(decode_predictions(study.space, a.predictions) for a in activities)),
    )


def train_with_history(study: Study, candidate: Candidate) -> tuple[Machine, TrainingHistory]:
    """Train `candidate` on all samples, recording its churn and its change in settledness."""
    samples, options, seed = study.samples, study.options, study.derive_seed("subject")
    first_tenth = samples.take(slice(-(-len(samples) // 10)))
    trainer = CandidateTrainer(replace(candidate, epochs=1), study.space, first_tenth, seed)
    early = automata_group.compute_mean_commitment(trainer.fit())
    del trainer  # frees its machine before the next is allocated

    trainer = CandidateTrainer(candidate, study.space, samples, seed)
    machine, n_steps = trainer.machine, candidate.epochs * len(samples) * (1 + candidate.replay)
    churn, n_flips = automata_group.measure_churn(machine, trainer.iter_epochs(), n_steps, options)
    measured_on = "twin" if study.exported_machine else "machine"
    churn = churn.model_copy(update={"measured_on": measured_on, "is_shuffled": candidate.shuffle})
    late = automata_group.compute_mean_commitment(machine)
    trend = automata_group.build_settledness_trend(early, late, options.thresholds.settledness_band)
    return machine, TrainingHistory(churn, trend, n_flips)


def summarize_health(automata: Automata, shape: Shape) -> str:
    """Format the health line of a report's `automata` and `shape` groups."""
    measurements = automata.settledness, automata.diversity, automata.churn, automata.disagreement
    return format_health_line(*measurements, shape.summary.mean_length, shape.verdict)
