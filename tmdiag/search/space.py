"""The hyperparameter search space of each kind of machine.

Candidates keep the input's shape and conventions, and use only settings that the library supports.
"""

import math
from collections.abc import Callable
from typing import Any

from tmdiag.machine.settings import (
    ClassicSettings,
    FuzzySettings,
    MachineSettings,
    WeightedSettings,
)

CLAUSE_COUNTS = (2, 4, 10, 20, 40, 100, 200, 400, 1000, 2000, 4000)

_GRID_S = (2.0, 3.5, 6.0, 10.0, 20.0)
_S_FACTOR, _PATCH_FACTOR = 1.6, 1.5
_FULL_FEEDBACK = {"clause_drop_p": 0.0, "literal_drop_p": 0.0, "type_i_ii_ratio": 1.0}
# (LF, L, S, T / sqrt(nClauses / 2 * LF)). Logical rules need a low LF, and images a high one.
_FUZZY_GRID = (
    *((1, 4, 10, 1), (4, 8, 10, 3), (2, 4, 10, 3), (1, 4, 4, 1), (2, 8, 10, 1), (8, 16, 10, 1)),
    *((16, 32, 10, 1), (16, 32, 40, 3), (32, 64, 40, 1), (64, 128, 150, 1)),
)


class SettingsSpace:
    """The classic machine's space, and the base of the others. Methods vary the settings `base`."""

    _state_settings: tuple[str, ...] = ("n_states",)  # they are only valid together

    def build_initial_grid(self, base: Any, n_clauses: int) -> list[MachineSettings]:
        """Return a coarse grid of s and T, with an `n_states` that is rarely the bottleneck."""
        default_states = type(base)().n_states
        n_states = base.n_states if 0.5 <= base.n_states / default_states <= 2 else default_states
        return [
            _update(_with_size(base, n_clauses, ratio * n_clauses), s=s, n_states=n_states)
            for ratio in self._list_threshold_ratios(base)
            for s in _GRID_S
        ]

    def build_long_training_grid(self, grid: list[MachineSettings]) -> list[MachineSettings]:
        """For hard rules and many epochs: middle s values, with more clauses and a lower T."""
        n_clauses = grid[0].n_clauses
        n_clauses = find_next_clause_count(n_clauses) if n_clauses < 100 else n_clauses
        return [
            _with_size(settings, n_clauses, 0.4 * _scale_threshold(settings, n_clauses, 1))
            for settings in grid
            if settings.s in _GRID_S[1:-1]
        ]

    def list_neighbors(self, base: Any) -> list[MachineSettings]:
        """Return the settings one step from `base` in each dimension except `n_clauses`."""
        threshold = base.vote_range[1]
        neighbors = [self.scale_specificity(base, factor) for factor in (_S_FACTOR, 1 / _S_FACTOR)]
        neighbors += [_with_size(base, base.n_clauses, threshold * factor) for factor in (2, 0.5)]
        is_centered = base.initial_state == base.include_state - 1
        if base.n_states < 1000 and is_centered and base.library_profile.supports("n_states"):
            neighbors.append(_update(base, **base.derive_state_settings(4 * base.n_states)))
        return neighbors

    def list_algorithm_variants(self, base: Any) -> list[MachineSettings]:
        """Return changes to the learning algorithm, which the user's library may not support."""
        return []

    def list_smaller_variants(self, base: Any) -> list[MachineSettings]:
        """Return settings with fewer clauses: with T scaled in two ways, and with a higher s."""
        variants = (base, 0.5), (base, 1), (self.scale_specificity(base, _S_FACTOR), 0.6)
        return [
            self.resize(variant, n_clauses, power)
            for n_clauses in CLAUSE_COUNTS
            if base.n_clauses / 50 <= n_clauses < base.n_clauses
            for variant, power in variants
        ]

    def resize(self, base: Any, n_clauses: int, power: float = 0.75) -> MachineSettings:
        """Change `n_clauses`, and scale T by the ratio of clause counts raised to `power`."""
        return _with_size(base, n_clauses, _scale_threshold(base, n_clauses, power))

    def copy_setting(self, base: Any, source: Any, name: str) -> MachineSettings:
        """Return `base` with the setting `name` from `source`, and any setting coupled to it."""
        # T is a class sum, so it is only meaningful relative to the number of clauses.
        if name == "n_clauses" and base.T is not None:
            return self.resize(base, source.n_clauses)
        if name == "T" and base.n_clauses != source.n_clauses:
            return _update(base, T=self.resize(source, base.n_clauses).T)
        names = self._state_settings if name in self._state_settings else (name,)
        return _update(base, **{field: getattr(source, field) for field in names})

    def scale_specificity(self, base: Any, factor: float) -> MachineSettings:
        """Multiply s - 1 by `factor`, keeping s at 1.3 or more."""
        return _update(base, s=max(1.3, round(1 + (base.s - 1) * factor, 1)))

    def _list_threshold_ratios(self, base: Any) -> tuple[float, ...]:
        """Return the values of T / n_clauses in the initial grid."""
        return 0.1, 0.3


class WeightedSpace(SettingsSpace):
    _state_settings = "n_states", "ta_init"

    def build_initial_grid(self, base: WeightedSettings, n_clauses: int) -> list[MachineSettings]:
        """Turn off the options that withhold feedback, and for images try other patch sizes too."""
        full_feedback = _update(base, **_FULL_FEEDBACK)
        grid = super().build_initial_grid(_update(full_feedback, ta_init="middle"), n_clauses)
        patches = _list_patches(base, lambda size, _: size, lambda size, _: (size + 1) // 2)
        subgrid = [settings for settings in grid if settings.s in _GRID_S[1::2]]
        if full_feedback != base:
            grid.append(self.resize(full_feedback, n_clauses))
        return grid + [_update(point, patch_dim=patch) for patch in patches for point in subgrid]

    def list_neighbors(self, base: WeightedSettings) -> list[MachineSettings]:
        updates: list[dict[str, Any]] = [{name: value} for name, value in _FULL_FEEDBACK.items()]
        updates += [{"max_includes": None}] if base.max_includes else []
        patches = _list_patches(
            base,
            lambda _, size: math.ceil(size * _PATCH_FACTOR),
            lambda _, size: round(size / _PATCH_FACTOR),
        )
        updates += [{"patch_dim": patch} for patch in patches]
        if base.origin:  # options that the libraries leave off by default
            updates += [{"negated_literals": True}, {"max_includes": base.max_includes or 16}]
            updates += [{"negatives": "focused"}] if base.task == "multiclass" else []
            if not base.learn_weights:
                updates.append({"learn_weights": True, "T": 5.0 * round(base.vote_range[1])})
        supports = base.library_profile.supports
        variants = [_update(base, **update) for update in updates if all(map(supports, update))]
        return super().list_neighbors(base) + [variant for variant in variants if variant != base]

    def list_algorithm_variants(self, base: WeightedSettings) -> list[MachineSettings]:
        updates: list[dict[str, Any]] = [{"max_includes": 8}, {"clause_drop_p": 0.25}]
        if base.task == "multiclass":
            updates += [{"negatives": mode} for mode in ("all", "focused")]
        if base.task in ("multiclass", "multilabel") and not base.coalesced:
            updates.append({"coalesced": True, "n_clauses": 3 * base.n_clauses})
        return [_update(base, origin=None, **update) for update in updates]

    def _list_threshold_ratios(self, base: WeightedSettings) -> tuple[float, ...]:
        if base.learn_weights:
            return (4.0, 15.0) if base.task == "regression" else (0.5, 3.0)
        return (0.3, 1.0) if base.task == "regression" else (0.1, 0.3)


class FuzzySpace(SettingsSpace):
    """Keeps S an integer, as Tsetlin.jl requires."""

    _state_settings = "n_states", "include_limit"

    def build_initial_grid(self, base: FuzzySettings, n_clauses: int) -> list[MachineSettings]:
        start = base if base.n_states >= 128 else _update(base, n_states=256, include_limit=128)
        grid = []
        for LF, L, S, ratio in _FUZZY_GRID:
            settings = _with_size(start, n_clauses, ratio * math.sqrt(n_clauses / 2 * LF))
            grid.append(_update(settings, s=float(S), L=L, LF=LF))
        return grid

    def list_neighbors(self, base: FuzzySettings) -> list[MachineSettings]:
        neighbors = super().list_neighbors(base)
        for factor in (2, 0.5):
            max_vote = min(_round_positive(base.LF * factor), max(base.LF, 1000))
            threshold = base.vote_range[1] * math.sqrt(max_vote / base.LF)
            neighbors.append(_update(_with_size(base, base.n_clauses, threshold), LF=max_vote))
            neighbors.append(_update(base, L=_round_positive(base.L * factor)))
        return [neighbor for neighbor in neighbors if neighbor != base]

    def resize(self, base: FuzzySettings, n_clauses: int, power: float = 0.75) -> MachineSettings:
        return super().resize(base, n_clauses, power * 2 / 3)

    def scale_specificity(self, base: FuzzySettings, factor: float) -> MachineSettings:
        return _update(base, s=float(_round_positive(base.s * factor**2)))


_SPACES = {"classic": SettingsSpace(), "weighted": WeightedSpace(), "fuzzy": FuzzySpace()}


def get_search_space(settings: MachineSettings) -> SettingsSpace:
    return _SPACES[settings.kind]


def list_other_kinds(base: MachineSettings) -> list[MachineSettings]:
    """Return initial settings for each other kind of machine, with the same task and size."""
    defaults: list[MachineSettings] = [ClassicSettings(negatives="one"), WeightedSettings()]
    defaults += [FuzzySettings(), FuzzySettings(task="binary")]
    return [
        get_search_space(settings).build_initial_grid(settings, base.n_clauses)[1]
        for settings in defaults
        if settings.kind != base.kind and settings.task == base.task
    ]


def find_next_clause_count(n_clauses: int) -> int:
    """Return the first of `CLAUSE_COUNTS` that is at least twice `n_clauses`, else `n_clauses`."""
    return next((count for count in CLAUSE_COUNTS if count >= 2 * n_clauses), n_clauses)


def _list_patches(base: WeightedSettings, *resizers: Callable[[int, int], int]) -> list[Any]:
    """Return new `patch_dim` values. Each resizer maps an axis's (image size, patch size)."""
    if not base.patch_dim or not base.library_profile.supports("patch_dim"):
        return []
    geometry = base.build_geometry(base.declared_bits or 1)
    if geometry.shape[1] == 1 and not geometry.is_convolutional:  # a flat input
        return []
    axes = list(zip(geometry.shape, base.patch_dim, strict=False))
    patches = (tuple(min(axis[0], resize(*axis)) for axis in axes) for resize in resizers)
    return [patch for patch in dict.fromkeys(patches) if patch != base.patch_dim]


def _scale_threshold(base: MachineSettings, n_clauses: int, power: float) -> float:
    return float(base.vote_range[1] * (n_clauses / base.n_clauses) ** power)


def _round_positive(value: float) -> int:
    return max(1, round(value))


def _with_size(base: MachineSettings, n_clauses: int, threshold: float) -> MachineSettings:
    """Return `base` with `n_clauses`, and with T set to `threshold` as a positive integer."""
    return _update(base, n_clauses=n_clauses, T=float(_round_positive(threshold)))


def _update(settings: MachineSettings, **changes: Any) -> MachineSettings:
    """Return a copy of `settings` with `changes`, without validation."""
    return settings.model_copy(update=changes)
