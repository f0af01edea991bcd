"""What is constant for the life of a stream: its validated request, label mode and cost model."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from tmdiag.base.errors import InputError, locate_errors
from tmdiag.base.limits import UNLIMITED, Limits
from tmdiag.data.dataset import Dataset, read_tolerances
from tmdiag.data.labels import GUESS_FACTOR_RANGE, LabelHints, LabelSpace
from tmdiag.data.request import SampleTable
from tmdiag.encoding.features import PRESETS, FeatureSpec
from tmdiag.evaluation.metrics import Metric
from tmdiag.evaluation.study import derive_seed
from tmdiag.machine.machine import Machine
from tmdiag.machine.settings import MachineSettings
from tmdiag.measurements.cost import estimate_health_bytes, estimate_health_seconds
from tmdiag.streams.change_points import STEP_SIZE
from tmdiag.streams.schemas import BatchRequest, CreateStreamRequest
from tmdiag.streams.serialization import Records

# The initial machine, the twin, two frozen twins, and a snapshot with its copy of the twin.
_N_MACHINES = 6
# Measuring vitals costs as much as hundreds of samples, so a large machine is measured less often.
_LARGE_AUTOMATA, _LARGE_STRIDE = 500_000, 2000
_N_PEERS, _MAX_PARAMETERS_WITH_PEERS = 4, 200_000


class StreamCost:
    """Estimates a stream's memory and CPU time without building its machine."""

    def __init__(self, settings: MachineSettings, n_bits: int, n_classes: int) -> None:
        self._settings, self._n_bits, self._n_classes = settings, n_bits, n_classes
        self._dims = dims = settings.compute_dimensions(n_bits, n_classes)
        n_parameters = max(dims.n_automata, dims.n_outputs * dims.n_clauses)
        # Peers are twins with other seeds. A snapshot keeps a copy of each.
        self.n_peers = _N_PEERS if n_parameters <= _MAX_PARAMETERS_WITH_PEERS else 0
        self._n_machines = _N_MACHINES + 2 * self.n_peers
        self.resident_bytes = 2**21 + self._n_machines * dims.resident_bytes + 500 * n_bits

    def check_machine(self, limits: Limits) -> None:
        limits.check("automata", self._dims.n_automata, "machine")
        limits.check("memory", self.estimate_peak_bytes(), "machine")
        limits.check("work", self.estimate_seconds(1), "machine")

    def check_batch(self, n_rows: int, limits: Limits) -> None:
        limits.check("memory", self.estimate_peak_bytes(n_rows), "")
        limits.check("work", self.estimate_seconds(n_rows), "")

    def choose_stride(self, default: int) -> int:
        """The number of samples between measurements of the twin: `default`, unless it is large."""
        return _LARGE_STRIDE if self._dims.n_automata > _LARGE_AUTOMATA else default

    def estimate_peak_bytes(self, n_rows: int = 0) -> int:
        """Peak memory while the stream processes a batch of `n_rows` samples, or is saved."""
        dims, n_bits = self._dims, self._n_bits
        parameter_bytes = dims.n_automata * dims.state_bytes + 4 * dims.n_outputs * dims.n_clauses
        save_bytes = 4 * self._n_machines * parameter_bytes  # base64, both as str and as bytes
        machine_bytes = self._settings.estimate_memory_bytes(n_bits, self._n_classes)
        update_bytes = machine_bytes + estimate_health_bytes(dims, 500) + 6000 * n_bits
        return self.resident_bytes + max(save_bytes, update_bytes) + n_rows * (300 + 3 * n_bits)

    def estimate_seconds(self, n_rows: int) -> float:
        """Nominal CPU seconds for a batch: training, change detection and measuring vitals."""
        epoch_seconds = self._settings.estimate_seconds(n_rows, self._n_bits, self._n_classes, 1)
        detection_seconds = math.ceil(n_rows / STEP_SIZE) * (1.5e-3 + 2e-6 * self._n_bits)
        # The timeline has a point at each step at first, and is thinned as the stream grows.
        n_steps, n_checks = (n_rows // self.choose_stride(size) for size in (STEP_SIZE, 500))
        n_measurements = 1 + min(n_steps, 200 + n_checks) + bool(n_rows)
        vitals_seconds = n_measurements * estimate_health_seconds(self._dims)
        return (3 + 2 * self.n_peers) * epoch_seconds + detection_seconds + vitals_seconds


@dataclass(frozen=True)
class LabelMode:
    """How a stream's labels are read and scored. Its first samples determine this."""

    is_raw: bool = False  # the labels are continuous, and the machine trains on their bins
    has_within: bool = False

    @property
    def has_numbers(self) -> bool:
        return self.is_raw or self.has_within


@dataclass(frozen=True, eq=False)
class StreamConfig:
    """A validated `CreateStreamRequest`, and what follows from it."""

    request: CreateStreamRequest
    spec: FeatureSpec
    classes: LabelSpace
    cost: StreamCost
    initial_machine: Machine  # only copies of it are trained
    label_mode: LabelMode | None = None  # None until the first samples

    @classmethod
    def from_request(cls, request: CreateStreamRequest, limits: Limits = UNLIMITED) -> Self:
        machine = request.machine
        if machine.task not in ("multiclass", "binary"):
            raise InputError("machine.task", f"a stream needs classes, not {machine.task} labels")
        spec = PRESETS[request.spec]() if isinstance(request.spec, str) else request.spec
        n_bits = spec.n_bits if spec else machine.n_bits
        if machine.n_bits not in (None, n_bits):
            raise InputError("spec", f"gives {n_bits} bits, but machine.nBits is {machine.n_bits}")
        limits.check("bits", n_bits or 0, "machine.nBits")
        with locate_errors("machine"):
            exported = machine.build_exported_machine(n_bits)
        n_bits = exported.n_bits if exported else n_bits or machine.declared_bits
        if not n_bits:
            raise InputError("machine.nBits", "is needed to open a stream without a `spec`")
        classes = _infer_classes(request, (exported or machine).n_classes)

        settings, n_classes = (exported or machine).settings, len(classes.names)
        cost = StreamCost(settings, n_bits, n_classes)
        cost.check_machine(limits)
        initial = Machine(settings, n_bits, n_classes, derive_seed(request.options, "twin"))
        if exported:
            initial.states, initial.weights = exported.states, exported.weights
        config = cls(request, spec or FeatureSpec.from_bit_count(n_bits), classes, cost, initial)
        _ = config.metric  # raises if the metric does not apply to the classes
        return config

    def infer_label_mode(self, table: SampleTable, n_rows: int) -> Self:
        """A copy with the label mode that `table`, the first non-empty batch, implies."""
        options = self.request.options
        within = read_tolerances(options.within if table.within is None else table.within, n_rows)
        if within is None and options.metric == "hit":
            raise InputError("within", "is needed with the metric hit")
        hints = LabelHints(
            self.classes.task,
            len(self.classes.names),
            self.request.classes,
            label_range=options.label_range,
            is_distance_scored=within is not None or options.metric == "r2",
            is_stream=True,
            max_tolerance=None if within is None else float(within.max()),
        )
        is_raw = LabelSpace.infer({"": table.labels}, hints).is_binned
        return replace(self, label_mode=LabelMode(is_raw, within is not None))

    @cached_property
    def _mode(self) -> LabelMode:
        """The label mode, or before the first samples the one that the options imply."""
        options = self.request.options
        has_within = options.within is not None or options.metric == "hit"
        return self.label_mode or LabelMode(options.label_range is not None, has_within)

    @cached_property
    def space(self) -> LabelSpace:
        classes, bounds = self.classes, self.request.options.label_range or GUESS_FACTOR_RANGE
        return classes.as_continuous(len(classes.names), bounds) if self._mode.is_raw else classes

    @cached_property
    def metric(self) -> Metric:
        return Metric.from_options(self.request.options, self.space, self._mode.has_within)

    @cached_property
    def record_dtype(self) -> np.dtype[Any]:
        """The layout of one sample. Stored streams hold these bytes, so it must not change."""
        bits = ("bits", "u1", (-(-self.initial_machine.n_bits // 8),))
        times = [("round", "<i8"), ("order", "<f8"), ("resolved_at", "<f8")]
        numbers = [(name, "<f8") for name in ("number", "within", "aim") if self._mode.has_numbers]
        return np.dtype([bits, ("label", "<i2"), ("prediction", "<i2"), *times, *numbers])

    def extract_targets(self, records: Records) -> Dataset:
        """The records' labels and tolerances, as a dataset without bits for `Metric`."""
        labels, within = records["label"].astype(np.int64), None
        values = self.space.to_numeric(labels) if self.space.values else None
        if self._mode.has_numbers:
            values, within = records["number"], records["within"]
        bits, rows = records["bits"][:, :0], np.arange(len(records))
        return Dataset(bits, labels, rows, numeric_labels=values, within=within)

    def read_snapshot(self, batch: BatchRequest) -> Machine | None:
        """The real machine, from the batch's `teams`, or `states` and `weights`, if it has any."""
        arrays = {"teams": batch.teams, "states": batch.states, "weights": batch.weights}
        if all(array is None for array in arrays.values()):
            return None
        machine, initial = self.request.machine, self.initial_machine
        expected = machine.array_fields
        for name, array in arrays.items():
            if array is not None and name not in expected:
                raise InputError(name, f"a {machine.kind} machine exports {' and '.join(expected)}")
        sizes = {"n_bits": initial.n_bits, "n_classes": initial.n_classes}
        update = dict(initial.settings) | sizes | {name: arrays[name] for name in expected}
        return machine.model_copy(update=update).build_exported_machine(initial.n_bits)


def _infer_classes(request: CreateStreamRequest, n_classes: int | None) -> LabelSpace:
    """The machine's classes, from the request alone."""
    if not (n_classes or request.classes or request.machine.task == "binary"):
        problem = "is needed to open a stream, since the first batch may not contain every class"
        raise InputError("machine.nClasses", problem)
    try:
        return LabelSpace.infer({}, LabelHints(request.machine.task, n_classes, request.classes))
    except InputError as error:
        field = error.field if error.field.startswith("machine") else "classes"
        raise InputError(field, error.problem) from None
