"""Estimates of a report's time and memory, by which the service admits jobs. Nothing is trained."""

from dataclasses import dataclass

from tmdiag.base.limits import Limits
from tmdiag.diagnosis.reference_models import estimate_reference_bytes
from tmdiag.evaluation import trials
from tmdiag.evaluation.preparation import estimate_fixed_seconds
from tmdiag.evaluation.search_budget import compute_max_candidate_bytes, compute_search_seconds
from tmdiag.evaluation.study import Study
from tmdiag.measurements.cost import estimate_listing_bytes, estimate_measurement_bytes

_BASE_SECONDS, _BASE_BYTES = 0.5, 2**24
_EXPERIMENT_GROUPS = {"diagnosis", "curve", "ablation", "data"}
_EXPERIMENT_SECONDS = 3.0  # the part of their budgets that all experiments typically use
_TYPICAL_FIT_COUNT = 60


@dataclass(frozen=True)
class JobCost:
    seconds: float  # nominal CPU time
    study_bytes: int  # one copy of the study
    task_bytes: int  # the peak of the largest task, or of the pipeline's work on the results
    dominant_field: str = "machine"  # the request field that accounts for most of the memory

    def estimate_memory(self, n_workers: int = 1) -> int:
        """Return peak bytes; the pipeline and each worker hold the study pickled and unpickled."""
        return (3 + 2 * n_workers) * self.study_bytes + n_workers * self.task_bytes

    def check_limits(self, limits: Limits) -> None:
        limits.check("memory", self.estimate_memory(), self.dominant_field)


def estimate_job_cost(study: Study) -> JobCost:
    """Estimate the CPU seconds, and upper bounds of the memory, of the report on `study`."""
    settings, shape = study.candidate.settings, study.estimate_shape(study.candidate)
    sizes = settings.compute_dimensions(*shape)
    machine_bytes = settings.estimate_memory_bytes(*shape)
    n_rows = len(study.samples) + len(study.eval_samples or ())
    n_columns = len(study.table.inputs) if study.table else 0
    n_cells = n_rows * max(study.n_bits, shape[0])

    study_bytes = 2 * n_cells + n_rows * (100 + 24 * n_columns) + 100 * study.n_bits
    study_bytes += 2000 * n_columns + study.spec.report_bytes // 10
    study_bytes += sum(map(len, study.space.names))
    study_bytes += machine_bytes if study.exported_machine else 0
    copies_bytes = (2 if study.retrains else 1) * machine_bytes
    row_bytes, listing_bytes = 3 * n_cells + 200 * n_rows, estimate_listing_bytes(sizes, study)
    task_bytes = copies_bytes + estimate_measurement_bytes(sizes, n_rows) + listing_bytes
    if study.exported_machine or study.regime == "live":  # checks copy its states to other machines
        state_bytes = 16 * sizes.n_automata + 32 * sizes.n_outputs * sizes.n_clauses
        task_bytes = max(task_bytes, 2 * machine_bytes + state_bytes)
    seconds = _BASE_SECONDS + estimate_fixed_seconds(study)
    if study.retrains and (not study.has_machine or _EXPERIMENT_GROUPS & {*study.options.groups}):
        reference_bytes = 8 * n_cells + estimate_reference_bytes(study, n_rows)
        search_bytes = machine_bytes + compute_max_candidate_bytes(machine_bytes)
        task_bytes = max(task_bytes, reference_bytes, search_bytes)
        row_bytes += 40 * n_rows * study.n_classes  # every reference learner's outputs
        # A table's columns as numbers and as ranks, and the derived columns.
        row_bytes += n_rows * (60 * n_columns + 3000) if n_columns else 0
        seconds += _estimate_experiment_seconds(study) + 2e-6 * n_rows * study.n_classes
        seconds += compute_search_seconds(study) if study.is_tuning else 0
    total_bytes = task_bytes + row_bytes
    is_machine_large = 2 * (copies_bytes + estimate_measurement_bytes(sizes, 0)) > total_bytes
    field = "machine" if is_machine_large else "samples"
    field = "options" if 2 * listing_bytes > total_bytes else field
    return JobCost(seconds, study_bytes, _BASE_BYTES + total_bytes, field)


def _estimate_experiment_seconds(study: Study) -> float:
    """Return the experiments' budget, or more if the machine's smallest trials exceed it."""
    if not study.folds:
        return 0
    smallest = trials.shrink_to_budget(study, trials.make_full_trial(study, study.candidate), 0)
    options, seconds_per_fit = study.options, trials.estimate_trial_seconds(study, smallest)
    n_fits = _TYPICAL_FIT_COUNT + options.curve_points + len(options.scramble_bits or ())
    return max(study.scale_budget(_EXPERIMENT_SECONDS), n_fits * seconds_per_fit)
