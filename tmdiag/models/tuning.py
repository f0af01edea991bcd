"""Tuning: run a study's search, and train its best candidate on all rows."""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from tmdiag.base.errors import InputError
from tmdiag.data.schema import AUXILIARY_ROLES
from tmdiag.diagnosis.pipeline import NO_HELD_OUT_ROWS, Conclusion, run_pipeline
from tmdiag.evaluation.candidates import Candidate, CandidateTrainer
from tmdiag.evaluation.fold_encoding import build_final_encoding, encode_samples
from tmdiag.evaluation.study import Study
from tmdiag.evaluation.task_runner import Progress, TaskRunner
from tmdiag.machine.descriptions import describe_machine
from tmdiag.models.schemas import AuxiliaryColumns, LearningOptions, ModelFile
from tmdiag.models.tuned_model import TunedModel
from tmdiag.reports.formatting import format_list
from tmdiag.search.evaluator import count_clauses, is_within_bounds

OnProgress = Callable[[Progress], None] | None
_MAX_REPLAY = 8


def configure_for_tuning(study: Study) -> Study:
    """Return `study` with `is_tuning` set, and only the diagnosis and explicit `groups`."""
    if not study.folds:
        raise InputError("samples", NO_HELD_OUT_ROWS)
    requested = study.options.groups if "groups" in study.options.model_fields_set else ()
    groups = tuple(dict.fromkeys((*requested, "diagnosis")))
    options = study.options.model_copy(update={"groups": groups})
    return replace(study, is_tuning=True, options=options)


def tune_model(study: Study, executor: Executor, on_progress: OnProgress = None) -> TunedModel:
    """Tune a study from `configure_for_tuning`. The result does not depend on `executor`."""
    runner = TaskRunner(study, executor, on_progress)
    try:
        report, conclusion = run_pipeline(runner)
        assert conclusion
        evaluator, best = conclusion.best_machine
        if not is_within_bounds(evaluator.study, best.candidate):
            message = "no machine within maxClauses and maxTickMicroseconds learns anything here"
            raise InputError("options", message)
        fields = _estimate_test_score(conclusion)
        task = evaluator.runner.submit("training the model", _train_model, best.candidate, fields)
        return TunedModel(task(), report)
    finally:
        runner.cancel_all()


def _estimate_test_score(conclusion: Conclusion) -> dict[str, Any]:
    """Return the `ModelFile` fields that state the best candidate's expected score.

    It is the lower of the scores on the test rows, which are few, and on all held-out rows, which
    has selection bias.
    """
    evaluator, best = conclusion.best_machine
    table, study = evaluator.score_table, evaluator.study
    format_score = table.metric.format_score
    scores = [table.estimate_mean(best.sample_scores, table.test_rows)]
    if not study.split.is_prequential or len(table.truth) <= (table.validation_rows.stop or 0):
        scores.append(table.estimate_mean(best.sample_scores))
    finite_scores = (score for score in scores if score.standard_error < math.inf)
    score = min(finite_scores, key=lambda score: score.value)
    summary = (
        f"A {best.candidate.settings.kind} machine of {count_clauses(study, best.candidate):,} "
        f"clauses should score {format_score(score.value)} on new rows, against "
        f"{format_score(table.baseline_scores.mean())} for a guess that ignores the inputs."
    )
    checks = conclusion.check_results
    if "label-shift" in checks:
        summary += " Its labels were realigned: see label-shift."
    if (row := conclusion.diagnosis.changed_at) is not None:
        summary += f" It learned only from row {row:,} on, where the rule changes."
    if leaks := _list_excluded_sources(study):
        summary += f" It leaves out {format_list(leaks)}, a possible leak, unless in trustedInputs."
    elif "label-leak" in checks:
        summary += f" It relies on {checks['label-leak'].evidence['name']}, a possible leak."
    fields = {"summary": summary, "metric": table.metric.name, "accuracy": score.value}
    return fields | {"interval": table.compute_interval(score)}


def _train_model(study: Study, candidate: Candidate, score_fields: dict[str, Any]) -> ModelFile:
    """Fit the encoder and the machine of `candidate` to all rows. This is a worker's task."""
    encoder, seed = build_final_encoding(study, candidate), study.derive_seed("model")
    dataset = encode_samples(study, encoder, study.samples, slice(None))
    trainer = CandidateTrainer(candidate, study.space, dataset, seed)
    roles = {"label": "label", **AUXILIARY_ROLES}
    columns = {
        roles[column.role]: column.name
        for column in (study.table.report.columns if study.table else [])
        if roles.get(column.role) in AuxiliaryColumns.model_fields
    }
    within = None if "within" in columns else study.samples.within
    options = LearningOptions(
        # Online, replay substitutes for the extra epochs of batch training.
        replay=max(candidate.replay, min(_MAX_REPLAY, candidate.epochs - 1)),
        hit_targets=candidate.hit_targets,
        balance_classes=candidate.balance_classes,
        within=within[0] if within is not None and within.min() == within.max() else None,
        seed=seed,
    )
    original, space = study.space, trainer.space
    is_text = original.is_text or bool(study.table and study.table.has_text_labels)
    is_ordered = space.label_range and not original.label_range
    class_values = zip(original.names, original.values or (), strict=False)
    return ModelFile(
        regime=study.regime,
        classes=space.names,
        values=space.values,
        label_range=space.label_range,
        has_text_labels=is_text and not original.label_range,
        ordered_classes=dict(class_values) if is_ordered else {},
        columns=AuxiliaryColumns(**columns),
        left_out=_list_excluded_sources(study),
        options=options,
        encoding=encoder,
        machine=describe_machine(trainer.fit()),
        **score_fields,
    )


def _list_excluded_sources(study: Study) -> tuple[str, ...]:
    """Return the names of the bits or columns that `study` hides as label leaks."""
    if study.table is None:
        return tuple(study.spec.names[bit] for bit in sorted(study.hidden_bits))
    columns = (column for column in study.table.inputs if study.hidden_bits & set(column.bits))
    return tuple(schema.display_name for column in columns for schema in column.sources)
