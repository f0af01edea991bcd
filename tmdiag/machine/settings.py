"""The hyperparameters of each kind of machine, and their translation for the shared kernels."""

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import AliasChoices, Discriminator, Field, Tag, model_validator

from tmdiag.base.arrays import Integers
from tmdiag.base.errors import InputError
from tmdiag.base.schema import JsonModel
from tmdiag.machine import engines
from tmdiag.machine.cost import MachineDimensions
from tmdiag.machine.geometry import Geometry, count_words
from tmdiag.machine.kernels import fuzzy, structs
from tmdiag.machine.kernels.simd import TILE_BITS, WORD_BITS
from tmdiag.machine.library_profiles import LIBRARY_PROFILES, LibraryClass, LibraryProfile

_MAX_SETTING = 10**9
MAX_REGRESSION_TARGET = 1e30  # scores square it, and reference models store it as float32

Task = Literal["multiclass", "binary", "multilabel", "regression"]
Polarity = Literal["halves", "alternating", "halves-reversed", "alternating-reversed"]
PositiveCount = Annotated[int, Field(ge=1, le=_MAX_SETTING)]
RegressionTarget = Annotated[float, Field(ge=-MAX_REGRESSION_TARGET, le=MAX_REGRESSION_TARGET)]
_Threshold = Annotated[float, Field(gt=0, le=_MAX_SETTING)]
_ClassSum = Annotated[float, Field(ge=-_MAX_SETTING, le=_MAX_SETTING)]
_Shape = Annotated[tuple[PositiveCount, ...], Field(min_length=1, max_length=3)]


class BaseMachineSettings(JsonModel):
    """The settings of every kind. Methods default to a flat machine with Boolean clauses."""

    n_clauses: PositiveCount = 40
    """Clauses in each bank: per class, unless the machine is coalesced."""
    s: float = Field(3.0, ge=1, validation_alias=AliasChoices("s", "sValue", "s_value"))
    """Specificity. Higher values give longer clauses. `sValue` is an alias."""

    if TYPE_CHECKING:  # each kind defines these, as a field or as a constant

        @property
        def task(self) -> Task: ...
        @property
        def coalesced(self) -> bool: ...
        @property
        def negatives(self) -> str: ...
        @property
        def empty_clause(self) -> int: ...
        @property
        def n_states(self) -> int: ...

    @property
    @abstractmethod
    def vote_range(self) -> tuple[float, float]:
        """The class sums that training aims for: the negative and the positive target."""

    @property
    def state_range(self) -> tuple[int, int]:
        """The minimum and maximum automaton state, inclusive."""
        return 0, self.n_states - 1

    @property
    @abstractmethod
    def include_state(self) -> int:
        """The lowest state whose action is include."""

    @property
    def initial_state(self) -> int:
        return self.include_state - 1

    @property
    def max_vote(self) -> int:
        """A clause's output when all its literals are true. Each false literal subtracts 1."""
        return 1

    @property
    def declared_bits(self) -> int | None:
        """The bits per row, if the settings determine it."""
        return None

    def derive_state_settings(self, n_states: int) -> dict[str, int]:
        """Return the fields to update in order to change the number of states to `n_states`."""
        return {"n_states": n_states}

    def adjust_length_range(self, min_length: float, max_length: float) -> tuple[float, float]:
        """Convert the healthy range of mean clause lengths from Boolean clauses to this kind's."""
        return min_length, max_length

    def build_geometry(self, n_bits: int) -> Geometry:
        return Geometry(shape=(n_bits, 1, 1), patch=(n_bits, 1))

    def compute_polarities(self) -> Integers:
        """Return the initial weight of each clause in a bank: +1 or -1."""
        return np.where(np.arange(self.n_clauses) < self.n_clauses // 2, 1, -1)

    def create_engine(self, geometry: Geometry, banks: structs.ClauseBanks) -> engines.Engine:
        return engines.CrispEngine(geometry, banks)

    def build_rules(self, n_literals: int, n_outputs: int) -> structs.LearningRules:
        """Translate the settings for the kernels, whose lowest include state is 0."""
        negatives = self.negatives if n_outputs > 1 else "all"
        return structs.LearningRules(
            n_literals=n_literals,
            n_words=count_words(n_literals),
            min_state=self.state_range[0] - self.include_state,
            max_state=self.state_range[1] - self.include_state,
            min_vote=float(self.vote_range[0]),
            max_vote=float(self.vote_range[1]),
            negatives=structs.NEGATIVE_SAMPLING_MODES.index(negatives),
            empty_clause_fires=bool(self.empty_clause),
        )

    def compute_dimensions(self, n_bits: int, n_classes: int) -> MachineDimensions:
        n_outputs = 1 if self.task in ("binary", "regression") else n_classes
        min_state, max_state = (state - self.include_state for state in self.state_range)
        state_bytes = 1 if min_state >= -128 and max_state <= 127 else 2
        geometry, n_banks = self.build_geometry(n_bits), 1 if self.coalesced else n_outputs
        return MachineDimensions(geometry, n_banks, self.n_clauses, n_outputs, state_bytes)

    def estimate_seconds(self, n_rows: int, n_bits: int, n_classes: int, epochs: int) -> float:
        """Estimate the CPU seconds to construct the machine and train it."""
        dims = self.compute_dimensions(n_bits, n_classes)
        epoch_ns = 5e4 + n_rows * self._estimate_row_ns(dims)
        return 1e-9 * (dims.setup_nanoseconds + epochs * epoch_ns)

    def estimate_memory_bytes(self, n_bits: int, n_classes: int) -> int:
        """Estimate the machine's peak memory on one thread, excluding its input rows."""
        dims = self.compute_dimensions(n_bits, n_classes)
        temporary_bytes = max(dims.construction_bytes, self._estimate_working_bytes(dims))
        return dims.resident_bytes + temporary_bytes

    @abstractmethod
    def _estimate_row_ns(self, dims: MachineDimensions) -> float:
        """Estimate the nanoseconds to train on one row."""

    def _estimate_working_bytes(self, dims: MachineDimensions) -> int:
        return dims.crisp_working_bytes


class UnweightedSettings(BaseMachineSettings):
    """A bank per class, with weights fixed at +1 and -1. Weighted machines' options are off."""

    coalesced: ClassVar[bool] = False
    learn_weights: ClassVar[bool] = False
    clip_sums: ClassVar[bool] = False
    y_range: ClassVar[None] = None
    clause_drop_p: ClassVar[float] = 0.0
    literal_drop_p: ClassVar[float] = 0.0
    origin: ClassVar[None] = None
    library_profile: ClassVar[LibraryProfile] = LibraryProfile()
    not_reproduced: ClassVar[tuple[str, ...]] = ()
    unsupported_options: ClassVar[tuple[str, ...]] = ()


class ClassicSettings(UnweightedSettings):
    """The classic machine: a bank of clauses per class, with weights fixed at +1 and -1."""

    task: ClassVar[Task] = "multiclass"
    include_state: ClassVar[int] = 1

    kind: Literal["classic"] = "classic"
    """The kind of machine."""
    n_states: int = Field(64, ge=1, le=32767)
    """States run from -nStates to nStates, start at 0, and include their literal above 0."""
    T: _Threshold | None = Field(None, alias="T", validation_alias=AliasChoices("T", "t"))
    """The class sum at which feedback stops. By default nClauses / 2."""
    polarity: Polarity = "halves"
    """Which clauses vote for their class: the first half, the even ones, or the reverse."""
    empty_clause: Literal[0, 1] = 0
    """The output of a clause without literals in prediction. In training it is 1."""
    negatives: Literal["all", "one"] = "all"
    """Which other classes get feedback on a sample: all of them, or one at random."""

    @property
    def vote_range(self) -> tuple[float, float]:
        threshold = self.n_clauses / 2 if self.T is None else self.T
        return -threshold, threshold

    @property
    def state_range(self) -> tuple[int, int]:
        return -self.n_states, self.n_states

    def compute_polarities(self) -> Integers:
        clauses = np.arange(self.n_clauses)
        is_halved = self.polarity.startswith("halves")
        is_positive = clauses < self.n_clauses // 2 if is_halved else clauses % 2 == 0
        return np.where(is_positive != self.polarity.endswith("reversed"), 1, -1)

    def _estimate_row_ns(self, dims: MachineDimensions) -> float:
        n_updated = dims.n_outputs if self.negatives == "all" else min(2, dims.n_outputs)
        return dims.estimate_crisp_row_ns(n_updated, n_updated, is_weighted=False)


class WeightedSettings(BaseMachineSettings):
    """The weighted machine, which may be coalesced and convolutional."""

    kind: Literal["weighted"] = "weighted"
    """The kind of machine."""
    task: Task = "multiclass"
    """The type of label: a class index, 0 or 1, a row of 0 and 1, or a number."""
    T: _Threshold | tuple[_ClassSum, _ClassSum] | None = Field(
        None, alias="T", validation_alias=AliasChoices("T", "t")
    )
    """The target class sums: [-T, T], or a pair. For regression [0, T]. By default nClauses."""
    q: float = Field(1.0, ge=0)
    """Each other class gets feedback with probability q / (nClasses - 1)."""
    negatives: Literal["sampled", "all", "one", "focused"] = "sampled"
    """Which other classes get feedback: a sample by q, all, one at random as in the C libraries,
    or one with probability proportional to its error."""
    coalesced: bool = True
    """One bank of clauses for all classes, instead of a bank for each."""
    dim: PositiveCount | _Shape | None = None
    """The input's shape: D, [H, W] or [H, W, C]. By default flat."""
    channels_first: bool = False
    """Rows hold an image channel by channel, as in PyTorch. `dim` is still [H, W, C]."""
    patch_dim: tuple[PositiveCount, PositiveCount] | None = None
    """The convolution window [h, w]. By default the whole input."""
    negative_clauses: bool = True
    """Initialize half of the weights to -1. If false, weights stay at 1 or more."""
    negated_literals: bool = True
    """Give each feature a negated literal too."""
    position_literals: bool = True
    """Give patches thermometer bits for their position."""
    max_includes: Annotated[int, Field(le=_MAX_SETTING)] | None = None
    """A clause with this many literals gets Type Ib feedback, not Ia. 0 or less means no limit."""
    n_states: int = Field(256, ge=2, le=65536)
    """States run from 0 to nStates - 1, and include their literal from nStates // 2 up."""
    ta_init: Literal["middle"] | int = "middle"
    """The initial state. `middle` is the highest exclude state."""
    boost_tp_inc: bool = True
    """Type Ia always increments true literals' states, not with probability (s - 1) / s."""
    boost_tp_dec: bool = False
    """Type Ia always decrements false literals' states, not with probability 1 / s."""
    allow_polarity_change: bool = True
    """Let Type II feedback change a weight's sign."""
    learn_weights: bool = True
    """If false, weights keep their initial values."""
    empty_clause: Literal[0, 1] = 1
    """The output of a clause without literals in prediction. In training it is 1."""
    clip_sums: bool = False
    """Clip class sums to the range of T before taking the argmax."""
    y_range: tuple[RegressionTarget, RegressionTarget] | None = None
    """For regression, the labels at both ends of T. By default the range of the first fit."""
    clause_drop_p: float = Field(0.0, ge=0, lt=1)
    """The fraction of clauses dropped in each epoch, unless the training run sets its own."""
    literal_drop_p: float = Field(0.0, ge=0, lt=1)
    """The fraction of literals dropped in each epoch: they are neither matched nor updated."""
    type_i_ii_ratio: float = Field(1.0, gt=0)
    """The ratio of Type I to Type II feedback probabilities. The rarer type is subsampled."""
    origin: LibraryClass | None = None
    """The library and class of an imported model. Training follows that library's rules."""
    not_reproduced: tuple[str, ...] = ()
    """Training options of an imported model that are unknown, or that retraining ignores."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        range_problem = "must be [low, high] with low < high"
        if self.vote_range[0] >= self.vote_range[1]:
            raise InputError("T", f"{range_problem}, got {list(self.vote_range)}")
        if not 0 <= self.initial_state < self.n_states:
            raise InputError("taInit", f"must be from 0 to {self.n_states - 1} (nStates - 1)")
        if self.y_range and self.y_range[0] >= self.y_range[1]:
            raise InputError("yRange", f"{range_problem}, got {list(self.y_range)}")
        if self.patch_dim and self.dim is None:
            raise InputError("dim", "is required with patchDim, to give the shape of the image")
        if self.negatives in ("one", "focused") and self.task == "multilabel":
            raise InputError("negatives", 'must be "sampled" or "all" when task is "multilabel"')
        return self

    @property
    def vote_range(self) -> tuple[float, float]:
        if isinstance(self.T, tuple):
            return self.T
        threshold = float(self.n_clauses) if self.T is None else self.T
        return (0.0 if self.task == "regression" else -threshold), threshold

    @property
    def include_state(self) -> int:
        return self.n_states // 2

    @property
    def initial_state(self) -> int:
        return self.include_state - 1 if self.ta_init == "middle" else self.ta_init

    @property
    def declared_bits(self) -> int | None:
        return math.prod(self.dim) if isinstance(self.dim, tuple) else self.dim

    @property
    def library_profile(self) -> LibraryProfile:
        return LIBRARY_PROFILES[self.origin] if self.origin else LibraryProfile()

    @property
    def unsupported_options(self) -> tuple[str, ...]:
        """The options that retraining ignores: `not_reproduced`, less an unknown T or s."""
        return tuple(name for name in self.not_reproduced if name not in ("T", "s"))

    @property
    def has_negative_clauses(self) -> bool:
        return self.negative_clauses and self.task != "regression"

    def build_geometry(self, n_bits: int) -> Geometry:
        dim = self.dim if isinstance(self.dim, tuple) else (self.dim or n_bits,)
        height, width, channels = (*dim, 1, 1)[:3]
        if math.prod(dim) != n_bits:
            raise InputError("dim", f"{list(dim)} has {math.prod(dim)} bits; a row has {n_bits}")
        patch = self.patch_dim or (height, width)
        if patch[0] > height or patch[1] > width:
            raise InputError("patchDim", f"{list(patch)} does not fit in dim {[height, width]}")
        layout = self.position_literals, self.negated_literals, self.channels_first
        return Geometry((height, width, channels), patch, *layout)

    def compute_polarities(self) -> Integers:
        polarities = super().compute_polarities()
        return polarities if self.has_negative_clauses else np.ones_like(polarities)

    def build_rules(self, n_literals: int, n_outputs: int) -> structs.LearningRules:
        rules, profile = super().build_rules(n_literals, n_outputs), self.library_profile
        budget = self.max_includes or 0
        may_change_sign = self.allow_polarity_change and self.task != "binary"
        return rules._replace(
            negative_rate=self.q / max(1, n_outputs - 1),
            max_includes=budget if 0 < budget <= n_literals else 0,
            boost_up=self.boost_tp_inc,
            boost_down=self.boost_tp_dec,
            learn_weights=self.learn_weights,
            allow_polarity_change=may_change_sign and self.has_negative_clauses,
            type_i_rate=min(1.0, self.type_i_ii_ratio),
            type_ii_rate=min(1.0, 1 / self.type_i_ii_ratio),
            squares_error=profile.squares_error,
            resamples_weight_updates=profile.resamples_weight_updates,
            allows_zero_weights=profile.allows_zero_weights,
            budget_blocks_type_ii=profile.budget_blocks_type_ii,
        )

    def _estimate_row_ns(self, dims: MachineDimensions) -> float:
        n_negatives = {"all": dims.n_outputs, "sampled": self.q}.get(self.negatives, 1)
        n_updated = min(dims.n_outputs, 1 + n_negatives)
        n_summed = dims.n_outputs if self.negatives == "focused" else n_updated
        return dims.estimate_crisp_row_ns(n_summed, n_updated, self.learn_weights)


# From Hnilov, arXiv:2508.08350, with the parameter names of Tsetlin.jl.
class FuzzySettings(UnweightedSettings):
    """The fuzzy-pattern machine: a clause votes LF minus its included literals that are false."""

    negatives: ClassVar[Literal["all"]] = "all"
    empty_clause: ClassVar[Literal[1]] = 1

    kind: Literal["fuzzy"] = "fuzzy"
    """The kind of machine."""
    task: Literal["multiclass", "binary"] = "multiclass"
    """`multiclass` has a bank per class, and `binary` a single bank."""
    s: float = Field(10.0, ge=1, validation_alias=AliasChoices("S", "s"), alias="S")
    """Specificity: Type Ib decrements round(nBits / S) positive literals, and as many negated."""
    T: _Threshold | None = Field(None, alias="T", validation_alias=AliasChoices("T", "t"))
    """The class sum at which feedback stops. By default round(sqrt(nClauses / 2 * LF))."""
    L: PositiveCount = Field(8, alias="L", validation_alias=AliasChoices("L", "l"))
    """Type I feedback stops adding literals to a fuzzy clause that uses this many inputs."""
    LF: int = Field(4, ge=1, le=60_000, alias="LF", validation_alias=AliasChoices("LF", "lf"))
    """A fuzzy clause's maximum vote. With this many false literals it votes 0."""
    n_states: int = Field(256, ge=2, le=65536)
    """States run from 0 to nStates - 1."""
    include_limit: int = Field(128, ge=1)
    """A fuzzy machine's lowest include state. States start one below it."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        low, high = max(1, self.n_states - 2**15), min(self.n_states - 1, 2**15)
        if not low <= self.include_limit <= high:
            problem = f"must be from {low} to {high} when nStates is {self.n_states}"
            raise InputError("includeLimit", problem)
        if self.n_clauses * self.LF >= 2**31:
            raise InputError("LF", f"LF * nClauses must be less than {2**31}")
        return self

    @property
    def S(self) -> float:
        return self.s

    @property
    def max_vote(self) -> int:
        return self.LF

    @property
    def vote_range(self) -> tuple[float, float]:
        threshold = self.T or max(1, round(math.sqrt(self.n_clauses / 2 * self.LF)))
        return -threshold, threshold

    @property
    def include_state(self) -> int:
        return self.include_limit

    def derive_state_settings(self, n_states: int) -> dict[str, int]:
        limit = max(1, self.include_limit * n_states // self.n_states)
        return {"n_states": n_states, "include_limit": limit}

    def adjust_length_range(self, min_length: float, max_length: float) -> tuple[float, float]:
        # A clause with fewer than LF literals always votes; one with over 2 * L exceeds its budget.
        return max(min_length, self.LF), max(max_length, 2 * self.L, 2 * self.LF)

    def create_engine(self, geometry: Geometry, banks: structs.ClauseBanks) -> engines.Engine:
        rules = fuzzy.FuzzyRules(max_features=self.L, n_decrements=round(geometry.n_bits / self.s))
        return engines.FuzzyEngine(geometry, banks, self.LF, rules)

    def _estimate_row_ns(self, dims: MachineDimensions) -> float:
        n_words, n_decrements = dims.geometry.n_words, round(dims.geometry.n_bits / self.s)
        clause_ns = 3 + 0.04 * n_words + 0.5 * n_decrements
        return 40 + 2 * n_words + dims.n_outputs * (30 + self.n_clauses * clause_ns)

    def _estimate_working_bytes(self, dims: MachineDimensions) -> int:
        vote_bytes = np.dtype(engines.choose_vote_dtype(self.LF)).itemsize
        cache_bytes = self.n_clauses * ((TILE_BITS + WORD_BITS) * vote_bytes + 24)
        row_bytes = dims.n_banks * self.n_clauses * vote_bytes + 4 * dims.n_outputs
        row_bytes += dims.geometry.n_literals // 4
        return cache_bytes + max(engines.FUZZY_CHUNK_BYTES + 2**20, 2 * TILE_BITS * row_bytes)


def _read_kind_tag(machine: Any) -> str:
    """Return the union tag of a machine's settings or JSON object. `kind` defaults to classic."""
    kind = machine.get("kind") if isinstance(machine, dict) else getattr(machine, "kind", None)
    return f"<{kind or 'classic'}>"


KIND_DISCRIMINATOR = Discriminator(
    _read_kind_tag,
    custom_error_type="machine_kind",
    custom_error_message='kind must be "classic", "weighted" or "fuzzy"',
)
MachineSettings = Annotated[
    Annotated[ClassicSettings, Tag("<classic>")]
    | Annotated[WeightedSettings, Tag("<weighted>")]
    | Annotated[FuzzySettings, Tag("<fuzzy>")],
    KIND_DISCRIMINATOR,
]
