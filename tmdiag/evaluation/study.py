"""`Study`: a validated request, with everything that a task needs to compute part of a report."""

import zlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import numpy as np

from tmdiag.base.arrays import Bits, Indices
from tmdiag.data.dataset import Dataset
from tmdiag.data.labels import LabelSpace
from tmdiag.data.options import Options, Regime
from tmdiag.data.schema import ParsedTable
from tmdiag.encoding.features import FeatureSpec
from tmdiag.evaluation.candidates import Candidate
from tmdiag.evaluation.cross_validation import DataSplit, Fold
from tmdiag.evaluation.dependence import RowDependence
from tmdiag.evaluation.metrics import Metric
from tmdiag.evaluation.statistics import ScoreTable
from tmdiag.machine.machine import Machine
from tmdiag.machine.models import LiteralOrder
from tmdiag.machine.settings import Task

_EFFORT_FACTORS = {"quick": 0.3, "normal": 1.0, "thorough": 5.0}


@dataclass(frozen=True, eq=False)
class Study:
    options: Options
    retrains: bool
    """False for an inspection."""
    spec: FeatureSpec
    has_spec: bool
    space: LabelSpace
    metric: Metric
    """The requested or default metric. With `auto`, the diagnosis may select another."""
    regime: Regime
    candidate: Candidate
    """The user's machine, or the untrained twin of an exported one."""
    has_machine: bool
    """If False, `candidate` is only the starting point of the search."""
    exported_machine: Machine | None
    split: DataSplit
    pinned_settings: Mapping[str, Any] = field(default_factory=dict)
    """The settings that a search must not change."""
    literal_order: LiteralOrder = "positive-first"
    """The literal layout that the exported teams were read with."""
    table: ParsedTable | None = None
    """The raw columns that the bits encode, if the samples came as a table."""
    is_tuning: bool = False
    """Whether this is a tuning run, whose search has a much larger budget."""
    hidden_bits: frozenset[int] = frozenset()
    """The bits that were set to 0. Their raw columns are withheld from every learner too."""
    refit_bits: Callable[[Indices], tuple[Bits, FeatureSpec]] | None = None
    """For supervised bits: refits the encoder to the given source rows, and encodes all rows."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @property
    def samples(self) -> Dataset:
        """The training samples in time order, possibly empty."""
        return self.split.samples

    @property
    def dependence(self) -> RowDependence:
        return self.split.dependence

    @property
    def eval_samples(self) -> Dataset | None:
        return self.split.eval_samples

    @property
    def scored_samples(self) -> Dataset:
        return self.split.scored_samples

    @property
    def folds(self) -> list[Fold]:
        return self.split.folds

    @property
    def n_bits(self) -> int:
        return self.spec.n_bits

    @property
    def n_classes(self) -> int:
        return len(self.space.names)

    @property
    def task(self) -> Task:
        return self.space.task

    @cached_property
    def held_out_rows(self) -> Indices:
        """The test rows of `scored_samples` in fold order, aligned with held-out predictions."""
        return np.concatenate([np.zeros(0, np.int64), *(fold.test for fold in self.folds)])

    @property
    def validation_folds(self) -> tuple[int, ...]:
        return tuple(range(max(1, 3 * len(self.folds) // 5)))

    def create_score_table(self, metric: Metric) -> ScoreTable:
        """Create a table for the held-out rows, of which about 3/5 are validation rows."""
        n_rows = sum(len(self.folds[fold].test) for fold in self.validation_folds)
        n_validation = n_rows if len(self.folds) > 1 else (3 * n_rows + 4) // 5
        truth = self.scored_samples.take_without_bits(self.held_out_rows)
        return ScoreTable(metric, truth, self.split.scored_dependence, n_validation)

    def compute_once[T](self, function: Callable[..., T], *args: Hashable) -> T:
        """Return `function(study, *args)`, memoized in each process. The cache is not pickled."""
        results = vars(self).setdefault("_results", {})
        if (function, *args) not in results:
            results[function, *args] = function(self, *args)
        return cast(T, results[function, *args])

    def derive_seed(self, *purpose: object) -> int:
        """Derive a separate seed for each `purpose`, so that no result depends on other work."""
        return derive_seed(self.options, *purpose)

    @property
    def effort_factor(self) -> float:
        return _EFFORT_FACTORS[self.options.effort]

    def scale_budget(self, seconds: float) -> float:
        """Scale a budget of nominal CPU `seconds` for small data by the data size and effort."""
        growth = np.clip(self.samples.bits.size / 300_000, 1, 150) ** 0.55
        return float(seconds * growth * self.effort_factor)

    def estimate_shape(self, candidate: Candidate) -> tuple[int, int]:
        """Estimate (n_bits, n_classes) of the candidate's machine."""
        n_bits = candidate.fitted_bits or self.n_bits
        if candidate.fitted_bits and self.table:
            n_bits += sum(len(c.bits) for c in self.table.inputs if c.kind == "category")
        return n_bits, len(candidate.resolve_space(self.space).names)

    def estimate_seconds(self, candidate: Candidate, n_rows: int) -> float:
        """Estimate the nominal CPU seconds to train on `n_rows` and, if live, to predict them."""
        passes = candidate.epochs * (1 + candidate.replay) + (self.regime == "live")
        return candidate.settings.estimate_seconds(n_rows, *self.estimate_shape(candidate), passes)

    def estimate_tick_microseconds(self, candidate: Candidate) -> float:
        """Estimate the marginal cost of one deployed row: prediction and, if live, training."""
        passes = 2 + candidate.replay if self.regime == "live" else 1
        estimate, shape = candidate.settings.estimate_seconds, self.estimate_shape(candidate)
        return 1e6 * (estimate(2, *shape, passes) - estimate(1, *shape, passes))


def derive_seed(options: Options, *purpose: object) -> int:
    """Hash `options.seed` and `purpose` to a 32-bit seed."""
    return zlib.crc32(" ".join(map(str, (options.seed, *purpose))).encode())
