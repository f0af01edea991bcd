"""The registry of checks, and the functions that run the checks of one stage."""

from collections.abc import Iterable

from tmdiag.diagnosis.checks import drift, features, implementation, labels, leakage, training
from tmdiag.diagnosis.checks.base import CheckResults, Context, DataContext, list_satisfied_needs
from tmdiag.diagnosis.decision import Effect
from tmdiag.diagnosis.reference_models import ReferenceOutputs
from tmdiag.evaluation.metrics import Metric
from tmdiag.evaluation.study import Study
from tmdiag.evaluation.task_runner import Deferred, TaskRunner
from tmdiag.reports.schemas import SEVERITIES, Finding

# In the order in which findings of equal severity are reported.
CHECKS = (
    leakage.check_label_leak,
    implementation.check_layout,
    training.check_untrained,
    training.check_identical_teams,
    implementation.check_exported_score,
    implementation.check_logged_score,
    drift.check_label_shift,
    labels.check_single_class,
    leakage.check_eval_overlap,
    drift.check_drift,
    drift.check_eval_drift,
    training.check_below_fixed_aim,
    features.check_lossy_encoding,
    features.check_id_columns,
    features.check_clock_columns,
    features.check_constant_bits,
    training.check_degenerate_s,
    *training.SETTING_CHECKS,
    training.check_undertraining,
    training.check_overfitting,
    labels.check_label_noise,
    labels.check_conflicting_labels,
    leakage.check_serial_dependence,
    leakage.check_repeated_rows,
    labels.check_class_imbalance,
    labels.check_unseen_classes,
    features.check_one_hot_blocks,
    training.check_weak_slices,
    training.check_learning_curve,
    leakage.check_dominant_input,
    features.check_redundant_bits,
    training.check_saturated_votes,
    training.check_contradictory_clauses,
    training.check_duplicate_clauses,
    training.check_padded_clauses,
)
_CHECKS_BY_ID = {check.id: check for check in CHECKS}
FINDING_IDS = tuple(_CHECKS_BY_ID)


def submit_data_checks(
    runner: TaskRunner, metric: Metric, outputs: ReferenceOutputs | None, is_variant: bool = False
) -> Deferred[CheckResults]:
    """Run the checks of the data on workers: one task per slow check, and one for the rest."""
    ids = _select_checks(runner.study, DataContext, is_variant)
    batches = [[id] for id in ids if _CHECKS_BY_ID[id].is_slow]
    batches.append([id for id in ids if not _CHECKS_BY_ID[id].is_slow])
    tasks = [runner.submit("checking the data", _run_batch, b, metric, outputs) for b in batches]
    return Deferred(lambda: {id: result for wait in tasks for id, result in wait().items()})


def run_checks(context: Context, *, is_variant: bool = False) -> CheckResults:
    """Run the applicable checks of the stage that `context` belongs to."""
    return _run_by_id(_select_checks(context.study, type(context), is_variant), context)


def collect_effects(results: CheckResults) -> set[Effect]:
    """Return the effects of the critical findings on the cause."""
    critical = (id for id, result in results.items() if result.severity == "critical")
    return {effect for id in critical if (effect := _CHECKS_BY_ID[id].effect)}


def to_findings(results: CheckResults) -> list[Finding]:
    """Convert `results` to findings, ordered by severity and then as in `CHECKS`."""
    fields, ids = Finding.model_fields.keys() - {"id"}, [id for id in FINDING_IDS if id in results]
    ids.sort(key=lambda id: -SEVERITIES.index(results[id].severity))
    return [Finding(id=id, **{name: getattr(results[id], name) for name in fields}) for id in ids]


def _select_checks(study: Study, stage: type[Context], is_variant: bool) -> list[str]:
    """Return the ids of the checks of `stage` whose needs are met.

    A variant runs only those that assign blame: its parent was checked for leaks.
    """
    satisfied = list_satisfied_needs(study) - (set() if study.folds else {"retraining"})
    checks = [check for check in CHECKS if check.stage is stage and check.needs <= satisfied]
    blaming = ("blames the model", "blames the data")
    return [check.id for check in checks if check.effect in blaming or not is_variant]


def _run_batch(
    study: Study, ids: list[str], metric: Metric, outputs: ReferenceOutputs | None
) -> CheckResults:
    return _run_by_id(ids, DataContext(study, metric, outputs))


def _run_by_id(ids: Iterable[str], context: Context) -> CheckResults:
    return {id: result for id in ids if (result := _CHECKS_BY_ID[id].test(context))}
