import numpy as np
import pytest

import tmdiag
from tests.diagnosis.cases import GOOD_MACHINE, find_finding, make_xor, run_diagnosis


@pytest.mark.parametrize(
    ("change", "setting", "id"),
    [
        ({"nClauses": 2, "T": 1}, "nClauses", "too-few-clauses"),
        ({"s": 300}, "s", "s-too-high"),
        ({"nStates": 1}, "nStates", "too-few-states"),
    ],
)
@pytest.mark.slow
def test_the_fix_names_the_setting_that_matters_and_works_on_fresh_rows(change, setting, id):
    report = run_diagnosis(*make_xor(), GOOD_MACHINE | change, effort="normal")
    fix = report.diagnosis.fix
    assert [entry.setting for entry in fix.changes if entry.matters] == [setting]
    assert setting in find_finding(report, id).remedy
    assert fix.reaches_reference
    assert fix.machine["nClauses"] <= 20

    rerun = tmdiag.diagnose(
        *make_xor(),
        fix.machine,
        eval_samples=make_xor(seed=1),
        options=fix.options,
        groups=["accuracy"],
    )
    assert rerun.accuracy.acc > 0.95


def test_too_few_epochs_are_fixed_and_reported():
    report = run_diagnosis(*make_xor(300), epochs=1)
    assert report.diagnosis.fix.changes[0].setting == "epochs"
    assert find_finding(report, "undertrained").severity == "warning"


def test_a_change_back_to_a_default_is_explicit():
    machine = {"kind": "weighted", "nClauses": 20, "maxIncludes": 1, "taInit": 0}
    fix = run_diagnosis(*make_xor(), machine, effort="normal").diagnosis.fix
    rerun = tmdiag.diagnose(
        *make_xor(), machine | fix.machine, options=fix.options, groups=["accuracy"]
    )
    assert rerun.accuracy.acc > 0.95


@pytest.mark.slow
def test_summary_states_when_no_machine_reaches_the_reference():
    bits, _ = make_xor(500, 60)
    diagnosis = run_diagnosis(bits, bits[:, :3].sum(axis=1) % 2, effort="normal").diagnosis
    assert diagnosis.cause == "model"
    assert "no machine that was tried reaches" in diagnosis.summary.lower()


def test_higher_effort_tries_larger_machines():
    bits, labels = make_xor(2000, noise=0.5)
    quick, normal = (
        run_diagnosis(bits, labels, {"nClauses": 2}, effort=e) for e in ("quick", "normal")
    )
    quick_winner, normal_winner = (report.diagnosis.search.tried[0] for report in (quick, normal))
    assert quick_winner.machine["nClauses"] < normal_winner.machine["nClauses"]


@pytest.mark.slow
def test_search_note_states_that_large_data_is_subsampled():
    bits = np.random.RandomState(0).randint(2, size=(30_000, 10), dtype=np.uint8)
    diagnosis = run_diagnosis(bits, bits[:, 0] ^ bits[:, 1], {"nClauses": 2}, epochs=3).diagnosis
    assert "a subsample of the 30,000" in diagnosis.search.note
    assert diagnosis.fix.accuracy > 0.95
