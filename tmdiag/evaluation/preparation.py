"""Builds a `Study` from a `Request`. All input validation finishes here, before any training."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from tmdiag.base.arrays import Bits
from tmdiag.base.errors import InputError, locate_errors
from tmdiag.base.limits import UNLIMITED, Limits
from tmdiag.data import dataset
from tmdiag.data.dataset import Dataset
from tmdiag.data.labels import LabelSpace
from tmdiag.data.options import DEFAULT_EPOCHS, Options, Regime
from tmdiag.data.request import Request, SampleTable, as_sample_table
from tmdiag.encoding.features import PRESETS, FeatureSpec
from tmdiag.evaluation.candidates import Candidate
from tmdiag.evaluation.cross_validation import split_samples
from tmdiag.evaluation.dependence import arrange_samples
from tmdiag.evaluation.metrics import Metric
from tmdiag.evaluation.study import Study, derive_seed
from tmdiag.evaluation.variants import DataRepair
from tmdiag.machine.descriptions import MachineDescription
from tmdiag.machine.settings import ClassicSettings, MachineSettings, WeightedSettings
from tmdiag.machine.targets import with_label_range


def prepare_study(request: Request, *, retrains: bool = True, limits: Limits = UNLIMITED) -> Study:
    """Validate `request` and build the study of a diagnosis or, without `retrains`, inspection."""
    with request.table.translate_error_locations() if request.table else nullcontext():
        study, options = _build_study(request, retrains, limits), request.options
        if options.label_shift or options.since_row:
            study = DataRepair(options.label_shift, options.since_row)(study)
        _validate_options(study)
        size = study.candidate.settings.compute_dimensions(*study.estimate_shape(study.candidate))
        limits.check("automata", size.n_automata, "machine")
        work_field = "options.epochs" if retrains else "samples"
        limits.check("work", estimate_fixed_seconds(study), work_field)
    return study


def estimate_fixed_seconds(study: Study) -> float:
    """Estimate the nominal CPU seconds of the mandatory work. Other work shrinks to a budget."""
    if not study.retrains:
        n_rows = len(study.samples) + len(study.eval_samples or ())
        return study.estimate_seconds(Candidate(study.candidate.settings), n_rows)
    n_fits = len(study.folds) + 1 + 2 * len([*study.options.s_sweep, *study.options.inertia_sweep])
    return n_fits * study.estimate_seconds(study.candidate, len(study.samples))


def _build_study(request: Request, retrains: bool, limits: Limits) -> Study:
    options, machine = request.options, request.machine
    if machine and machine.kind == "weighted" and options.task not in (None, "ordered"):
        machine = machine.model_copy(update={"task": options.task})
    spec = PRESETS[request.spec]() if isinstance(request.spec, str) else request.spec
    tables, bits = _read_tables(request, limits)
    if retrains and "samples" not in tables:
        raise InputError("samples", "a diagnosis needs at least one sample")

    widths = {f"{key}.bits": rows.shape[1] for key, rows in bits.items()}
    widths |= {"machine.nBits": machine.n_bits} if machine and machine.n_bits else {}
    n_bits = _check_bit_counts(widths | ({"spec": spec.n_bits} if spec else {}), limits)
    limits.check("memory", spec.report_bytes if spec else 0, "spec")
    with locate_errors("machine"):
        exported = machine.build_exported_machine(n_bits) if machine else None
    if exported is None and not retrains:
        raise InputError("machine", "an inspection needs an exported machine: teams, or states")
    n_bits = exported.n_bits if exported else bits["samples"].shape[1]

    hints = dataset.collect_label_hints(tables, machine, exported, options)
    space = LabelSpace.infer({key: table.labels for key, table in tables.items()}, hints)
    metric = Metric.from_options(options, space, hints.is_distance_scored)
    sets = {key: _read_sample_set(key, tables[key], bits[key], metric, options) for key in tables}
    no_rows = np.zeros(0, np.int64)
    samples = sets.get("samples") or Dataset(np.zeros((0, n_bits), np.uint8), no_rows, no_rows)
    regime = _infer_regime(samples, options, exported is not None)
    if regime == "live" and samples.subjects is not None:
        problem = "can't be held out from a live machine, which learns every row; set regime=batch"
        raise InputError("samples.subjects", problem)
    if regime == "batch":
        samples = replace(samples, predictions=None)

    settings = exported.settings if exported else _resolve_settings(machine, space)
    settings = with_label_range(settings, samples.labels)
    shuffle = settings.library_profile.shuffles_rows if options.shuffle is None else options.shuffle
    shuffle = shuffle and regime != "live"
    epochs = 1 if regime == "live" else options.epochs or DEFAULT_EPOCHS
    is_search = machine is None or (options.search_rest and exported is None)
    pinned_names = machine.model_fields_set & dict(settings).keys() if machine and is_search else ()
    classic_machine = machine if machine and machine.kind == "classic" else None
    warm_up = options.warm_up if regime == "live" else None
    rng = np.random.RandomState(derive_seed(options, "splits"))
    return Study(
        options=options,
        retrains=retrains,
        spec=spec or FeatureSpec.from_bit_count(n_bits),
        has_spec=spec is not None,
        space=space,
        metric=metric,
        regime=regime,
        candidate=Candidate.from_options(settings, space, options, epochs=epochs, shuffle=shuffle),
        has_machine=not is_search,
        exported_machine=exported,
        split=split_samples(samples, sets.get("evalSamples"), warm_up, rng),
        pinned_settings={name: getattr(settings, name) for name in pinned_names},
        literal_order=classic_machine.literal_order if classic_machine else "positive-first",
        table=request.table and request.table.with_label_description(space.description),
    )


def _read_tables(
    request: Request, limits: Limits
) -> tuple[dict[str, SampleTable], dict[str, Bits]]:
    """Return the non-empty sample sets and their bits, each keyed by JSON field name."""
    tables, bits = {}, {}
    for key, samples in (("samples", request.samples), ("evalSamples", request.eval_samples)):
        if samples is not None:
            with locate_errors(key):
                table = as_sample_table(samples)
                if len(rows := dataset.read_bits(table, limits)):
                    tables[key], bits[key] = table, rows
    return tables, bits


def _check_bit_counts(counts: dict[str, int], limits: Limits) -> int | None:
    """Return the bit count, after checking that all fields agree on it and that it is allowed."""
    first_field = next(iter(counts), "")
    for name, count in counts.items():
        if count != (expected := counts[first_field]):
            raise InputError(name, f"gives {count} bits, but {first_field} has {expected}")
    limits.check("bits", counts.get(first_field, 0), first_field)
    return counts.get(first_field)


def _read_sample_set(
    key: str, table: SampleTable, bits: Bits, metric: Metric, options: Options
) -> Dataset:
    """Read the dataset in field `key`. `predictions` are dropped if none follows the warm-up."""
    with locate_errors(key):
        samples = dataset.read_dataset(table, bits, metric.space)
        if samples.within is None:
            samples = replace(samples, within=dataset.read_tolerances(options.within, len(samples)))
        if metric.name == "hit" and samples.within is None:
            raise InputError("within", "is required in every sample set, as the metric is hit")
    predictions, start = samples.predictions, int(options.warm_up * len(samples))
    if predictions is not None and not dataset.has_prediction(predictions[start:]).any():
        return replace(samples, predictions=None)
    return samples


def _infer_regime(samples: Dataset, options: Options, is_exported: bool) -> Regime:
    """Return `options.regime`, or infer "live" from predictions or from one pass in time order."""
    if options.regime or samples.predictions is not None:
        return options.regime or "live"
    # An exported machine with time columns is assumed to have been trained once, in order.
    is_time_series = samples.has_time_columns and samples.subjects is None
    if is_exported and is_time_series and options.epochs is None:
        return "batch" if options.shuffle else "live"
    is_one_pass = options.epochs == 1 and options.shuffle is False
    with locate_errors("samples"):
        is_live = is_one_pass and arrange_samples(samples, np.random.RandomState(0))[1].is_ordered
    return "live" if is_live else "batch"


def _resolve_settings(machine: MachineDescription | None, space: LabelSpace) -> MachineSettings:
    """Return the settings of an untrained `machine`, or the defaults, for the task of `space`."""
    if machine is None and space.task == "multiclass":
        return ClassicSettings()
    settings = machine.settings if machine else WeightedSettings()
    if settings.task == space.task:
        return settings
    if "task" not in dict(settings):
        raise InputError("options.task", f"{space.task} needs a machine of the kind weighted")
    with locate_errors("machine"):
        return type(settings)(**dict(settings) | {"task": space.task})


def _validate_options(study: Study) -> None:
    """Reject the options that conflict with the study's data, metric or machine."""
    options, settings = study.options, study.candidate.settings
    fitted_bits = study.candidate.fitted_bits
    with locate_errors("machine"):
        is_image = settings.build_geometry(study.n_bits).is_convolutional
    trains_all = settings.negatives in ("all", "sampled") and study.space.task == "multiclass"
    for name, is_set, is_supported, requirement in (
        ("replay", options.replay, study.regime == "live", "the regime live"),
        ("hitTargets", options.hit_targets, study.metric.name == "hit", "the metric hit"),
        ("hitTargets", options.hit_targets, trains_all, 'classes, and negatives "all"'),
        ("derive", "history" in options.derive, study.samples.has_time_columns, "time columns"),
        ("fittedBits", fitted_bits, not is_image, "a machine without patches"),
        ("fittedBits", fitted_bits, not study.exported_machine, "an untrained machine"),
    ):
        if is_set and not is_supported:
            raise InputError(f"options.{name}", f"needs {requirement}")
    for name, indices, count in (
        ("options.scrambleBits", options.scramble_bits or (), study.n_bits),
        ("options.explainRows", options.explain_rows, len(study.eval_samples or study.samples)),
    ):
        for position, index in enumerate(indices):
            if index >= count:
                raise InputError(name, f"index {index} is out of range for size {count}", position)
    input_names = {*study.spec.names, *(name for name, _ in study.spec.list_block_ranges())}
    for index, name in enumerate(options.trusted_inputs):
        if name not in input_names:
            raise InputError("options.trustedInputs", f"no bit or block is named {name!r}", index)
    for n_states in options.inertia_sweep:
        with locate_errors("options.inertiaSweep"):
            type(settings)(**dict(settings) | settings.derive_state_settings(n_states))
