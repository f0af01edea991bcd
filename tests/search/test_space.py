"""Search spaces contain only settings that the kind of machine and its library support."""

import numpy as np
import pytest

import tmdiag
from tmdiag.machine.library_profiles import LIBRARY_PROFILES
from tmdiag.machine.settings import FuzzySettings, WeightedSettings
from tmdiag.search.space import get_search_space


def list_two_step_variants(base):
    space = get_search_space(base)
    variants = [
        *space.build_initial_grid(base, 40),
        *space.list_neighbors(base),
        *space.list_smaller_variants(base),
    ]
    return variants + [
        neighbor for settings in variants for neighbor in space.list_neighbors(settings)
    ]


@pytest.mark.parametrize("origin", LIBRARY_PROFILES)
def test_variants_change_only_supported_settings(origin):
    patches = (
        {"dim": (1, 9), "patch_dim": (1, 2)}
        if LIBRARY_PROFILES[origin].supports("patch_dim")
        else {}
    )
    base = WeightedSettings(T=20, origin=origin, negatives="one", learn_weights=False, **patches)
    for settings in list_two_step_variants(base):
        changed_names = {name for name, value in settings if value != getattr(base, name)}
        assert changed_names <= LIBRARY_PROFILES[origin].settings
        assert (settings.n_clauses % 2, settings.T % 1, settings.n_states.bit_count()) == (0, 0, 1)
        settings.build_geometry(9)


@pytest.mark.parametrize("states", [{}, {"n_states": 4, "include_limit": 3}])
def test_fuzzy_variants_are_valid_with_integer_t_and_s(states):
    for settings in list_two_step_variants(FuzzySettings(T=5, S=1, L=1, LF=1, **states)):
        assert FuzzySettings(**dict(settings)) == settings
        assert (settings.T % 1, settings.S % 1) == (0, 0)


@pytest.mark.slow
def test_a_fuzzy_machine_gets_a_fuzzy_fix():
    X = np.random.RandomState(0).randint(2, size=(600, 40))
    Y = np.where(X[:, 0] & X[:, 1], 2, X[:, 2] & X[:, 3])
    machine = tmdiag.FuzzyTM(40, 3, 10, 10, 10, L=100, LF=40, seed=1)
    report = tmdiag.diagnose(X, Y, machine=machine, effort="quick", inertia_sweep=[64])
    assert [point.n_states for point in report.sweeps.inertia] == [64]
    diagnosis = report.diagnosis
    assert (diagnosis.cause, diagnosis.fix.machine["kind"]) == ("model", "fuzzy")
    fixed_machine = tmdiag.import_machine(diagnosis.fix.machine, n_bits=40, n_classes=3)
    fixed_machine.fit(X[:400], Y[:400], epochs=diagnosis.fix.options["epochs"])
    assert (fixed_machine.predict(X[400:]) == Y[400:]).mean() > diagnosis.fix.accuracy - 0.05
