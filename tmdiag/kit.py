"""The functions of the Nim kit, with its names and argument order.

`samples` is a list from `make_sample`, a pair `(X, Y)`, or just `X` where labels aren't needed.
Functions with a `template` train new machines with its settings. They take options such as `epochs`
as keywords, and cross-validate if `evaluation` is None.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tmdiag.api import diagnose, inspect
from tmdiag.base.arrays import Bits
from tmdiag.base.errors import InputError, locate_errors
from tmdiag.base.limits import UNLIMITED
from tmdiag.base.validation import as_bits
from tmdiag.data.dataset import Dataset, read_bits
from tmdiag.data.labels import LabelSpace
from tmdiag.data.options import DEFAULT_EPOCHS, Options, Thresholds
from tmdiag.data.request import Request, Sample, as_sample_table
from tmdiag.encoding.features import FeatureSpec
from tmdiag.evaluation.metrics import Metric
from tmdiag.evaluation.preparation import prepare_study
from tmdiag.machine.machine import Machine
from tmdiag.machine.targets import validate_labels
from tmdiag.measurements import automata, clauses, feature_usage, shape, trained_machine
from tmdiag.measurements.ablation import AblationResult
from tmdiag.measurements.accuracy import Accuracy
from tmdiag.measurements.automata import Automata
from tmdiag.measurements.clause_table import ClauseActivity, ClauseTable
from tmdiag.measurements.clauses import ClassBalance, ClauseInfo, ClauseSummary
from tmdiag.measurements.label_checks import DataChecks, ShuffledControl, check_labels
from tmdiag.measurements.learning_curve import Curve
from tmdiag.measurements.shape import Shape
from tmdiag.render.text import describe_automata, format_clause_shape_report, format_section
from tmdiag.reports.schemas import Report

_OPTIONS = Options()
_THRESHOLDS = _OPTIONS.thresholds


@dataclass(frozen=True, eq=False)
class AutomataDiagnostics:
    """A newly trained machine. Fields of `automata`, such as `churn`, are also its attributes."""

    machine: Machine
    automata: Automata
    shape: Shape

    @property
    def summary(self) -> str:
        return trained_machine.summarize_health(self.automata, self.shape)

    def __getattr__(self, name: str) -> Any:
        if name not in Automata.model_fields:
            raise AttributeError(name)
        return getattr(self.automata, name)


def make_sample(
    n_bits: int, raw_bits: Sequence[int], label: int, order: float | None = None
) -> Sample:
    """Return a sample whose literals are `raw_bits` followed by their negations."""
    (bits,) = as_bits([raw_bits], "raw_bits", n_bits)
    with locate_errors():
        return Sample(lits=np.r_[bits, 1 - bits].tolist(), label=label, order=order)


def data_checks(
    labels: Sequence[int], n_classes: int, threshold: float = _THRESHOLDS.class_share
) -> DataChecks:
    """Return class counts and shares, and the classes whose share exceeds `threshold`."""
    if not len(labels):
        raise InputError("labels", "is empty")
    indices = validate_labels(labels, "labels", "multiclass", n_classes)
    space = LabelSpace("multiclass", tuple(map(str, range(n_classes))))
    dataset = Dataset(np.zeros((len(indices), 0), np.uint8), indices, np.arange(len(indices)))
    return check_labels(dataset, Metric.choose_default(space), threshold)


def clause_info(
    machine: Machine, samples: Any = (), spec: FeatureSpec | None = None
) -> list[ClauseInfo]:
    """Describe every clause as a rule, with the number of samples on which it fires."""
    return clauses.list_clause_infos(_measure_activity(machine, samples, spec))


def clause_summary(infos: Sequence[ClauseInfo]) -> ClauseSummary:
    """Count the clauses that are empty or never fire, and summarize their lengths."""
    votes = None if infos and infos[0].votes is None else np.array([info.votes for info in infos])
    return clauses.summarize_clauses(np.array([info.length for info in infos], int), votes)


def top_clauses(infos: Sequence[ClauseInfo], count: int = 10) -> list[ClauseInfo]:
    """Return the `count` non-empty clauses with the largest votes times absolute weight."""
    non_empty = (info for info in infos if info.length)
    return sorted(non_empty, key=lambda info: -(info.votes or 0) * abs(info.weight))[:count]


def clause_balance_by_class(infos: Sequence[ClauseInfo], n_classes: int) -> list[ClassBalance]:
    """Count the non-empty clauses for and against each class."""
    rows = np.array([(i.cls, i.weight, i.length, i.votes or 0) for i in infos]).reshape(-1, 4)
    return [clauses.count_class_balance(k, *rows[rows[:, 0] == k, 1:].T) for k in range(n_classes)]


def necessary_literals(
    machine: Machine, samples: Any, cls: int, share: float = _THRESHOLDS.necessary_share
) -> list[int]:
    """Return the literals that are true in at least `share` of the samples predicted as `cls`."""
    activity = _measure_activity(machine, samples)
    if (output := cls - activity.table.first_class) not in activity.table.outputs:
        raise InputError("cls", f"the machine has no clauses that vote for class {cls}")
    return clauses.find_necessary_literals(activity, output, share).literals


def feature_contributions(
    machine: Machine, samples: Any = (), spec: FeatureSpec | None = None
) -> list[feature_usage.Contribution]:
    """Measure each input's contribution to the clauses' votes."""
    return feature_usage.measure_feature_contributions(_measure_activity(machine, samples, spec))


def constant_inputs(samples: Any, n_bits: int) -> list[int]:
    """Return the indices of the bits that have the same value in every sample."""
    return feature_usage.find_constant_bits(_extract_bits(samples, n_bits))


def accuracy_diagnostics(machine: Machine, samples: Any) -> Accuracy:
    """Score `machine` on `samples`, with the baseline, confusion matrix, recall and precision."""
    report = inspect(machine, _to_request_samples(samples), groups=["accuracy"])
    if report.accuracy is None:
        raise InputError("samples", "is empty")
    return report.accuracy


def clause_shape_diagnostics(
    machine: Machine,
    samples: Any = (),
    spec: FeatureSpec | None = None,
    healthy_lo: float = _THRESHOLDS.healthy_lo,
    healthy_hi: float = _THRESHOLDS.healthy_hi,
    collapsed_max: float = _THRESHOLDS.collapsed_max,
) -> Shape:
    """Measure clause lengths against a healthy range, literals per block, and coverage."""
    band = Thresholds(healthy_lo=healthy_lo, healthy_hi=healthy_hi, collapsed_max=collapsed_max)
    return shape.measure_clause_shape(_measure_activity(machine, samples, spec), band)


def block_length_contributions(
    machine: Machine, spec: FeatureSpec | None = None
) -> list[shape.BlockContribution]:
    """Count the included literals that come from each block of `spec`."""
    table = _build_table(machine, spec)
    return shape.measure_block_contributions(table, table.features)


def clause_coverage(machine: Machine, samples: Any) -> shape.Coverage | None:
    """Measure how the votes are distributed over the clauses. None without samples."""
    return clause_shape_diagnostics(machine, samples).coverage


def commitment(state: int, n_states: int) -> float:
    """Return a classic automaton's distance from the include boundary, scaled to [0, 1]."""
    if n_states < 1 or abs(state) > n_states:
        raise InputError("state", f"{state} is not a state of a machine with nStates {n_states}")
    return abs(state) / n_states


def settledness(machine: Machine, threshold: float = _THRESHOLDS.settled) -> automata.Settledness:
    """Measure the automata's mean commitment, and the fraction that reach `threshold`."""
    return automata.measure_settledness(machine, Thresholds(settled=threshold))


def clause_diversity(machine: Machine, skip_empty: bool = True) -> automata.Diversity:
    """Measure the mean Jaccard index over pairs of clauses with the same polarity."""
    return automata.measure_diversity(ClauseTable(machine), _THRESHOLDS, skip_empty)


def vote_disagreement(machine: Machine, samples: Any) -> automata.Disagreement:
    """Measure the fraction of firing clauses that oppose their class's vote."""
    return automata.measure_disagreement(_measure_activity(machine, samples), _THRESHOLDS)


def per_input_confidence(
    machine: Machine,
    spec: FeatureSpec | None = None,
    samples: Any = (),
    threshold: float = _THRESHOLDS.settled,
) -> list[automata.InputConfidence]:
    """Measure the commitment of each input's automata, and whether the input is constant."""
    constant, table = constant_inputs(samples, machine.n_bits), _build_table(machine, spec)
    return automata.measure_input_confidence(machine, table.features, constant, threshold)


def shuffled_label_control(template: Machine, samples: Any, **options: Any) -> ShuffledControl:
    """Score a machine that is trained on permuted labels, against the baseline."""
    data = _run_group("data", template, samples, None, None, options).data
    return _require_result(data.shuffled_control if data else None)


def learning_curve(
    template: Machine, train: Any, evaluation: Any = None, n_points: int = 10, **options: Any
) -> Curve:
    """Measure the held-out score at `n_points` training set sizes."""
    options["curve_points"] = n_points
    return _require_result(_run_group("curve", template, train, evaluation, None, options).curve)


def ablate_baseline(template: Machine, train: Any, evaluation: Any = None, **options: Any) -> float:
    """Return the held-out score with all inputs."""
    report = _run_group("accuracy", template, train, evaluation, None, options)
    return _require_result(report.accuracy).acc


def ablate_drop_all_blocks(
    template: Machine, train: Any, evaluation: Any, spec: FeatureSpec, **options: Any
) -> list[AblationResult]:
    """Measure the score change, and its noise, when each block of `spec` is dropped."""
    options["scramble_bits"] = ()
    report = _run_group("ablation", template, train, evaluation, spec, options)
    return _require_result(report.ablation).dropped


def ablate_scramble_feature(
    template: Machine,
    train: Any,
    evaluation: Any,
    spec: FeatureSpec | None,
    bit: int,
    **options: Any,
) -> AblationResult:
    """Measure the score change, and its noise, when `bit` is permuted across the rows."""
    options["scramble_bits"] = (bit,)
    report = _run_group("ablation", template, train, evaluation, spec, options)
    return _require_result(report.ablation).scrambled[0]


def churn_trace(
    template: Machine,
    samples: Any,
    epochs: int = DEFAULT_EPOCHS,
    seed: int = _OPTIONS.seed,
    window: int = _OPTIONS.window,
    shuffle: bool = True,
) -> automata.Churn:
    """Measure how often automata flip and clauses change, in time order unless `shuffle`."""
    options: dict[str, Any] = {"epochs": epochs, "seed": seed, "window": window, "shuffle": shuffle}
    return automata_diagnostics(template, samples, **options).automata.churn


def automata_diagnostics(
    template: Machine,
    samples: Any,
    spec: FeatureSpec | None = None,
    epochs: int = DEFAULT_EPOCHS,
    seed: int = _OPTIONS.seed,
    settle_threshold: float = _THRESHOLDS.settled,
    n_hist_bins: int = _OPTIONS.n_hist_bins,
    window: int = _OPTIONS.window,
    measure_churn: bool = True,
    *,
    shuffle: bool = True,
) -> AutomataDiagnostics:
    """Train a new machine, and measure its automata and its clause shape."""
    options: dict[str, Any] = {"epochs": epochs, "seed": seed, "shuffle": shuffle, "window": window}
    options |= {"nHistBins": n_hist_bins, "thresholds": {"settled": settle_threshold}}
    fields = {"samples": _to_request_samples(samples), "machine": _copy_settings(template)}
    study = prepare_study(Request.from_fields(fields | {"spec": spec, "options": options}))
    machine, history = trained_machine.train_with_history(study, study.candidate)
    if not measure_churn:
        history = automata.TrainingHistory(automata.Churn(reason="measure_churn is off"))
    activity = ClauseActivity(ClauseTable(machine, spec=study.spec), study.samples.bits)
    automata_group = automata.measure_automata(activity, history, study.options)
    shape_group = shape.measure_clause_shape(activity, study.options.thresholds)
    return AutomataDiagnostics(machine, automata_group, shape_group)


def automata_verdict(diagnostics: AutomataDiagnostics) -> automata.AutomataVerdict:
    return diagnostics.automata.verdict


def health_line(diagnostics: AutomataDiagnostics) -> str:
    """Summarize settledness, diversity, churn, disagreement and shape in one line."""
    return diagnostics.summary


def format_automata_report(diagnostics: AutomataDiagnostics) -> str:
    """Return the health line and the AUTOMATA and SHAPE sections of a text report."""
    section = format_section("AUTOMATA", describe_automata(diagnostics.automata))
    return "\n".join([diagnostics.summary, section, format_clause_shape_report(diagnostics.shape)])


def _to_request_samples(samples: Any) -> Any:
    return {"bits": samples[0], "labels": samples[1]} if isinstance(samples, tuple) else samples


def _extract_bits(samples: Any, n_bits: int) -> Bits:
    """Return the bits (rows, n_bits) of `samples`, in the order given."""
    if not len(samples):
        return np.zeros((0, n_bits), np.uint8)
    if isinstance(samples, tuple | dict) or isinstance(samples[0], Sample | dict):
        request = Request.from_fields({"samples": _to_request_samples(samples)})
        samples = read_bits(as_sample_table(request.samples or []), UNLIMITED)
    return as_bits(samples, "samples", n_bits)


def _measure_activity(machine: Machine, samples: Any, spec: Any = None) -> ClauseActivity:
    """Evaluate the clauses of `machine` on `samples`, with features named by `spec`."""
    bits = _extract_bits(samples, machine.n_bits)
    return ClauseActivity(_build_table(machine, spec), bits)


def _build_table(machine: Machine, spec: FeatureSpec | None) -> ClauseTable:
    if spec and spec.n_bits != machine.n_bits:
        raise InputError("spec", f"has {spec.n_bits} bits, but the machine has {machine.n_bits}")
    return ClauseTable(machine, spec=spec)


def _run_group(
    group: str, template: Machine, train: Any, evaluation: Any, spec: Any, options: dict[str, Any]
) -> Report:
    """Return a report with only `group`, on new machines with the settings of `template`."""
    train, evaluation = _to_request_samples(train), _to_request_samples(evaluation)
    settings, options = _copy_settings(template), options | {"groups": [group]}
    return diagnose(train, None, settings, eval_samples=evaluation, spec=spec, options=options)


def _copy_settings(template: Machine) -> dict[str, Any]:
    return dict(template.settings) | {"n_bits": template.n_bits, "n_classes": template.n_classes}


def _require_result[T](result: T | None) -> T:
    if result is None:
        raise InputError("samples", "has too few rows to split into training and held-out rows")
    return result
