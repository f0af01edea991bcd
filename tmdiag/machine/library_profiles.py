"""Other libraries' model classes: the settings each supports, and how its training differs."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal


@dataclass(frozen=True)
class LibraryProfile:
    """The training conventions of a model class. The defaults are tmdiag's."""

    settings: frozenset[str] | None = None  # our settings that the class exposes; None means all
    shuffles_rows: bool = True
    squares_error: bool = False  # the feedback probability is (error / T) ** 2
    floors_targets: bool = False  # a regression target is rounded down to an integer class sum
    extrapolates: bool = False  # a class sum above T predicts a label above the label range
    resamples_weight_updates: bool = False  # weight updates are drawn independently of feedback
    allows_zero_weights: bool = False  # a weight that changes sign passes through 0
    budget_blocks_type_ii: bool = False  # a clause over its literal budget gets no Type II feedback
    drops_literals_per_bank: bool = False  # each bank draws its own literal dropout mask

    def supports(self, setting: str) -> bool:
        return self.settings is None or setting in self.settings

    def extend(self, *settings: str) -> LibraryProfile:
        """Return a copy that also supports `settings`."""
        return replace(self, settings=(self.settings or frozenset()) | set(settings))


_BASE = LibraryProfile().extend("n_clauses", "T", "s", "boost_tp_inc")
_BUDGET_AND_DROPOUT = "max_includes", "clause_drop_p", "literal_drop_p"
_TMU = replace(_BASE, resamples_weight_updates=True, allows_zero_weights=True).extend(
    "n_states", "patch_dim", "negated_literals", *_BUDGET_AND_DROPOUT
)
_TMU_REGRESSOR = replace(_TMU, squares_error=True, floors_targets=True, extrapolates=True)
_C_BASE = replace(_BASE, shuffles_rows=False).extend("n_states", "learn_weights")
_C_REGRESSOR = replace(_C_BASE, squares_error=True, floors_targets=True)
_PARALLEL = _C_BASE.extend("negated_literals")
_PYTM = replace(_PARALLEL, shuffles_rows=True, drops_literals_per_bank=True).extend(
    *_BUDGET_AND_DROPOUT
)
_GREEN = replace(_BASE, allows_zero_weights=True).extend("max_includes")
_TORCH = _BASE.extend("n_states", *_BUDGET_AND_DROPOUT)
_TORCH_REGRESSOR = replace(_TORCH, squares_error=True).extend("learn_weights")
_YTM = _BASE.extend("n_states", "max_includes", "patch_dim", "clause_drop_p", "q", "coalesced")

LIBRARY_PROFILES = {
    "tmu.TMClassifier": _TMU.extend("learn_weights", "type_i_ii_ratio"),
    "tmu.TMCoalescedClassifier": _TMU.extend("negatives", "type_i_ii_ratio"),
    "tmu.TMRegressor": _TMU_REGRESSOR.extend("learn_weights"),
    "pyTsetlinMachine.MultiClassTsetlinMachine": _PYTM,
    "pyTsetlinMachine.MultiClassConvolutionalTsetlinMachine2D": _PYTM.extend("patch_dim"),
    "pyTsetlinMachine.RegressionTsetlinMachine": _C_REGRESSOR.extend("max_includes"),
    "pyTsetlinMachineParallel.MultiClassTsetlinMachine": _PARALLEL,
    "pyTsetlinMachineParallel.MultiClassConvolutionalTsetlinMachine2D": _PARALLEL.extend(
        "patch_dim"
    ),
    "pyTsetlinMachineParallel.RegressionTsetlinMachine": _C_REGRESSOR,
    "green_tsetlin.TsetlinMachine": _GREEN,
    "pytsetlin.TsetlinMachine": replace(_GREEN, shuffles_rows=False, budget_blocks_type_ii=True),
    "torchtsetlin.TsetlinMachine": _TORCH.extend("learn_weights", "negatives"),
    "torchtsetlin.ConvTsetlinMachine": _TORCH.extend("learn_weights", "negatives", "patch_dim"),
    "torchtsetlin.Conv1dTsetlinMachine": _TORCH.extend("learn_weights", "negatives", "patch_dim"),
    "torchtsetlin.CoalescedTsetlinMachine": _TORCH.extend("negatives"),
    "torchtsetlin.ConvCoalescedTsetlinMachine": _TORCH.extend("negatives", "patch_dim"),
    "torchtsetlin.RegressionTsetlinMachine": _TORCH_REGRESSOR,
    "torchtsetlin.ConvRegressionTsetlinMachine": _TORCH_REGRESSOR.extend("patch_dim"),
    "ytm.BaseTM": _YTM,
    "ytm.MultiClassTM": _YTM,
    "ytm.MultiOutputTM": _YTM,
    "ytm.BinaryTM": _YTM,
    "ytm.RegressionTM": _YTM,
}

# Pydantic accepts only these names, which matters because generated training code contains them.
if TYPE_CHECKING:
    LibraryClass = str
else:
    LibraryClass = Literal[*LIBRARY_PROFILES]
