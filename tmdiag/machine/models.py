"""The public machine classes: classic, fuzzy-pattern, and weighted with a subclass per task."""

from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike

from tmdiag.base.arrays import Indices, Mask, PackedBits, Scores, pack_bits
from tmdiag.base.errors import InputError, locate_errors
from tmdiag.base.validation import as_integers
from tmdiag.machine.kernels import feedback
from tmdiag.machine.machine import Machine, require_shape
from tmdiag.machine.settings import (
    ClassicSettings,
    FuzzySettings,
    MachineSettings,
    Polarity,
    Task,
    WeightedSettings,
)

LiteralOrder = Literal["positive-first", "negated-first", "interleaved"]
_VoteRange = float | tuple[float, float]
_Dim = int | tuple[int, ...]


class ClassicTM(Machine):
    """A bank of `n_clauses` per class. `ClassicSettings` documents the parameters."""

    threads = None

    def __init__(
        self,
        n_bits: int,
        n_classes: int,
        n_clauses: int,
        n_states: int,
        s: float,
        T: float | None = None,
        negatives: Literal["all", "one"] = "all",
        seed: int | None = None,
        *,
        polarity: Polarity = "halves",
        empty_clause: Literal[0, 1] = 0,
    ) -> None:
        options = {"negatives": negatives, "polarity": polarity, "empty_clause": empty_clause}
        with locate_errors():
            settings = ClassicSettings(n_clauses=n_clauses, n_states=n_states, s=s, T=T, **options)
        super().__init__(settings, n_bits, n_classes, seed)

    def export_teams(self) -> list[list[int]]:
        """Return a flat list of states per class, indexed by `clause * 2 * n_bits + literal`."""
        teams: list[list[int]] = self.states.reshape(self.n_classes, -1).tolist()
        return teams


def machine_from_teams(
    n_bits: int,
    n_classes: int,
    n_clauses: int,
    n_states: int,
    s: float,
    teams: ArrayLike,
    *,
    literal_order: LiteralOrder = "positive-first",
    **settings: Any,
) -> ClassicTM:
    """Build a `ClassicTM` from exported teams of states. Other keywords go to its constructor."""
    states = as_integers(teams, "teams", -n_states, n_states, f"a state in ±{n_states} (nStates)")
    if states.ndim < 2 or len(states) != n_classes:
        raise InputError("teams", f"must be a list of {n_classes} teams, one for each class")
    if states[0].size != n_clauses * 2 * n_bits:
        expected = f"{n_clauses} clauses with 2 x {n_bits} literals need {n_clauses * 2 * n_bits}"
        raise InputError("teams", f"has {states[0].size} states, but {expected}", row=0)
    machine = ClassicTM(n_bits, n_classes, n_clauses, n_states, s, **settings)
    indices = compute_literal_indices(literal_order, n_bits)
    machine.states = states.reshape(n_classes, n_clauses, -1)[..., indices]
    return machine


def compute_literal_indices(literal_order: LiteralOrder, n_bits: int) -> Indices:
    """Return indices that permute a clause's literals from `literal_order` to positive-first."""
    bits = np.arange(n_bits)
    positive_and_negated = {
        "positive-first": (bits, n_bits + bits),
        "negated-first": (n_bits + bits, bits),
        "interleaved": (2 * bits, 2 * bits + 1),
    }
    return np.concatenate(positive_and_negated[literal_order])


class FuzzyTM(Machine):
    """A machine whose clauses vote from 0 to `LF`. `FuzzySettings` documents the parameters."""

    settings: FuzzySettings
    threads = None

    def __init__(
        self,
        n_bits: int,
        n_classes: int,
        n_clauses: int,
        T: float | None,
        S: float,
        L: int,
        LF: int,
        n_states: int = 256,
        include_limit: int = 128,
        seed: int | None = None,
        *,
        task: Literal["multiclass", "binary"] = "multiclass",
    ) -> None:
        if task == "binary" and n_classes != 2:
            raise InputError("nClasses", f'must be 2 when task is "binary", got {n_classes}')
        options = {"T": T, "S": S, "L": L, "LF": LF, "includeLimit": include_limit, "task": task}
        with locate_errors():
            settings = FuzzySettings(n_clauses=n_clauses, n_states=n_states, **options)
        super().__init__(settings, n_bits, n_classes, seed)


class BaseTM(Machine):
    """A weighted Tsetlin Machine, coalesced or with a bank per class, flat or convolutional.

    `WeightedSettings` documents the parameters, and the further keywords in `options`.
    """

    settings: WeightedSettings
    threads = None
    _task: ClassVar[Task] = "multiclass"

    def __init__(
        self,
        n_clauses: int,
        T: _VoteRange,
        s: float,
        dim: _Dim,
        n_classes: int,
        q: float = 1.0,
        coalesced: bool = True,
        patch_dim: tuple[int, int] | None = None,
        negative_clauses: bool = True,
        negated_literals: bool = True,
        position_literals: bool = True,
        max_includes: int | None = None,
        n_states: int = 256,
        ta_init: Literal["middle"] | int = "middle",
        boost_tp_inc: bool = True,
        boost_tp_dec: bool = False,
        allow_polarity_change: bool = True,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        # Every named parameter except n_classes and seed is a field of the settings.
        fields = {k: v for k, v in locals().items() if k in WeightedSettings.model_fields}
        with locate_errors():
            settings = WeightedSettings(**fields | {"task": self._task} | options)
        super().__init__(settings, settings.declared_bits or 0, n_classes, seed)

    def score(self, X: ArrayLike) -> Scores:
        """Return the unclipped class sums (rows, outputs) as float32."""
        return super().score(X).astype(np.float32)

    def calc_class_sums(self, clause_outputs: ArrayLike, clip: bool) -> Scores:
        """Return the class sums (rows, outputs) of `clause_outputs` (rows, banks, clauses)."""
        outputs = as_integers(clause_outputs, "clause_outputs", 0, 1)
        require_shape(outputs, "clause_outputs", (*outputs.shape[:1], self.n_banks, self.n_clauses))
        sums = self.sum_votes(pack_bits(outputs.astype(bool).transpose(1, 2, 0)))[: len(outputs)]
        return (np.clip(sums, *self.settings.vote_range) if clip else sums).astype(np.float32)

    def feedback(
        self,
        class_id: int,
        X: ArrayLike,
        co: ArrayLike,
        dropped: ArrayLike,
        target: int,
        prob: float,
    ) -> None:
        """Train one class's sum up (`target` +1) or down (-1), as `fit` does for a sample.

        `X` (clauses, literals) holds the literals that each clause sees, and `co` the clause
        outputs. Each clause that is not `dropped` is selected with probability `prob`.
        """
        as_integers(class_id, "class_id", 0, self.n_outputs - 1)
        if target not in (1, -1):
            raise InputError("target", f"must be +1 or -1, got {target}")
        if not 0 <= prob <= 1:
            raise InputError("prob", f"must be from 0 to 1, got {prob}")
        feedback.apply_output_feedback(
            *(self._banks, self._rules, self._rng.tables, self._rng.reserve_key(1)),
            int(class_id),
            float(target * prob),
            pack_bits(_validate_mask(co, "co", self.n_clauses)),
            pack_bits(~_validate_mask(dropped, "dropped", self.n_clauses)),
            self._pack_literals(X),
        )
        self.is_untrained = False

    def t1a(self, bank: int, clause_filter: ArrayLike, X: ArrayLike) -> None:
        """Apply Type Ia feedback: increment true literals' states, and decrement false ones'."""
        self._apply_feedback(feedback.TYPE_IA, bank, clause_filter, self._pack_literals(X))

    def t1b(self, bank: int, clause_filter: ArrayLike) -> None:
        """Apply Type Ib feedback: decrement each literal's state with probability 1/s."""
        no_literals = np.zeros((self.n_clauses, 0), np.int64)
        self._apply_feedback(feedback.TYPE_IB, bank, clause_filter, no_literals)

    def t2(self, bank: int, clause_filter: ArrayLike, X: ArrayLike) -> None:
        """Apply Type II feedback: increment the states of excluded false literals."""
        self._apply_feedback(feedback.TYPE_II, bank, clause_filter, self._pack_literals(X))

    def _apply_feedback(
        self, kind: int, bank: int, clause_filter: ArrayLike, literals: PackedBits
    ) -> None:
        """Apply feedback `kind` to those clauses of `bank` for which `clause_filter` is true."""
        as_integers(bank, "bank", 0, self.n_banks - 1)
        clause_mask = pack_bits(_validate_mask(clause_filter, "clause_filter", self.n_clauses))
        context = self._banks, self._rules, self._rng.tables, self._rng.reserve_key(1)
        feedback.apply_clause_feedback(*context, kind, int(bank), clause_mask, literals)
        self.is_untrained = False

    def _pack_literals(self, literals: ArrayLike) -> PackedBits:
        return pack_bits(_validate_mask(literals, "X", self.n_clauses, self.n_literals))


class MultiClassTM(BaseTM):
    """Each row has one class, from 0 to `n_classes - 1`."""


class MultiOutputTM(BaseTM):
    """Each row has any number of labels: a row of `n_classes` bits."""

    _task = "multilabel"


class BinaryTM(BaseTM):
    """Each label is 0 or 1. There is one output, and clauses keep their polarity."""

    _task = "binary"

    def __init__(
        self, n_clauses: int, T: _VoteRange, s: float, dim: _Dim, n_classes: int = 2, **options: Any
    ) -> None:
        as_integers(n_classes, "n_classes", 1, 2, "1 or 2; MultiClassTM takes more")
        super().__init__(n_clauses, T, s, dim, n_classes, **options)


class RegressionTM(BaseTM):
    """Each label is a number. `y_range`, by default that of the first `fit`, maps to [0, T]."""

    _task = "regression"

    def __init__(
        self,
        n_clauses: int,
        T: _VoteRange,
        s: float,
        dim: _Dim,
        y_range: tuple[float, float] | None = None,
        *,
        n_classes: int = 1,
        **options: Any,
    ) -> None:
        as_integers(n_classes, "n_classes", 1, 1, "1: regression has one output")
        super().__init__(n_clauses, T, s, dim, n_classes, y_range=y_range, **options)


def _validate_mask(values: ArrayLike, name: str, *shape: int) -> Mask:
    mask = as_integers(values, name, 0, 1, "true or false")
    require_shape(mask, name, shape)
    return mask.astype(bool)


def create_machine(settings: MachineSettings, n_bits: int, n_classes: int) -> Machine:
    """Return an untrained machine with seed 0, of the public class that matches `settings`."""
    weighted = {cls._task: cls for cls in (MultiClassTM, MultiOutputTM, BinaryTM, RegressionTM)}
    cls = {"classic": ClassicTM, "fuzzy": FuzzyTM}.get(settings.kind, weighted[settings.task])
    machine: Machine = object.__new__(cls)
    Machine.__init__(machine, settings, n_bits, n_classes, seed=0)
    return machine
