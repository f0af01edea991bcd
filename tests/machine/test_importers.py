"""Importers, on stub models here and on the real libraries in their own environment."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tmdiag
from tmdiag import BinaryTM, ClassicTM, InputError, MultiClassTM, RegressionTM, import_machine
from tmdiag.machine.importers.registry import generate_training_code

ROOT = Path(__file__).parents[2]
PEERS_DIRECTORY = Path(__file__).parent / "peers"
BIT_PAIRS = [[0, 0], [0, 1], [1, 0], [1, 1]]


@pytest.fixture
def run_with_peers():
    python = ROOT / ".venv-peers/bin/python"
    if not python.exists() and not os.environ.get("CI"):
        pytest.skip("run .ci/install-peers first")

    def run_python(*arguments, cwd=ROOT):
        env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        result = subprocess.run(
            [python, *arguments], cwd=cwd, env=env, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr

    return run_python


@pytest.mark.integration
@pytest.mark.slow
@pytest.mark.parametrize("test_file", ["check_libraries.py", "check_fixes.py"])
def test_checks_pass_with_real_libraries(run_with_peers, test_file):
    options = "-q", "--noconftest", "--override-ini=filterwarnings=ignore"
    run_with_peers("-m", "pytest", *options, PEERS_DIRECTORY / test_file)


@pytest.mark.integration
@pytest.mark.slow
def test_the_example_notebook_runs(run_with_peers, tmp_path):
    run_with_peers(PEERS_DIRECTORY / "run_notebook.py", ROOT / "examples/tmu.ipynb", cwd=tmp_path)


@pytest.mark.integration
@pytest.mark.slow
def test_a_tmu_model_gets_the_same_report_in_python_and_over_http(run_with_peers, http, tmp_path):
    run_with_peers(PEERS_DIRECTORY / "diagnose_digits.py", cwd=tmp_path)
    names = {"machine": "machine.npz", "file": "samples.npz", "eval": "eval.npz"}
    files = {part: (name, (tmp_path / name).read_bytes()) for part, name in names.items()}
    report = http.post("/v1/diagnose", files=files).raise_for_status().json()
    assert {group for group, result in report.items() if result is None} == {"table", "sweeps"}
    assert report["subject"]["source"] == "exported"
    assert report == json.loads((tmp_path / "report.json").read_text())


def make_ytm_model(name, module="ytm.simple", **changes):
    """Return a stub of a ytm machine, with the clauses "bit 0 and not bit 1" and "always"."""
    attributes = {
        "states": np.uint32([[[5, 4, 0, 9], [4, 4, 4, 4]]]),
        "weights": np.float32([[3, -1], [-2, 1]]),
        "n_classes": 2,
        "n_states": 10,
        "s": 4.0,
        "q": 2.0,
        "T_min": -5.0,
        "T_max": 8.0,
        "dim": (2, 1, 1),
        "patch_dim": (2, 1),
        "n_patches": 1,
        "n_position_feats": 0,
        "n_literals": 4,
        "max_includes": 3,
        "boost_tp_inc": False,
        "boost_tp_dec": True,
        **dict.fromkeys(["coalesced", "negative_clauses", "negated_literals"], True),
        "allow_polarity_change": False,
    }
    return type(name, (), {"__module__": module} | attributes | changes)()


@pytest.mark.parametrize("module", ["ytm.simple", "my_project.copied"])
def test_ytm_classifier_keeps_class_sums_and_settings(module):
    machine = import_machine(make_ytm_model("MultiClassTM", module))
    assert machine.score(BIT_PAIRS).tolist() == [[-1, 1], [-1, 1], [2, -1], [-1, 1]]
    options = {"max_includes": 3, "n_states": 10, "boost_tp_inc": False, "boost_tp_dec": True}
    expected = MultiClassTM(
        2, (-5, 8), 4, (2, 1, 1), 2, 2, True, (2, 1), allow_polarity_change=False, **options
    )
    assert machine.settings == expected.settings.model_copy(update={"origin": "ytm.MultiClassTM"})


def test_ytm_binary_and_regression_models_keep_predictions():
    binary = import_machine(make_ytm_model("BinaryTM", n_classes=1, weights=np.float32([[3, -1]])))
    assert isinstance(binary, BinaryTM)
    assert binary.predict(BIT_PAIRS).tolist() == [0, 0, 1, 0]
    attributes = {
        "n_classes": 1,
        "weights": np.float32([[9, 2]]),
        "T_min": 0.0,
        "y_range": (10, 50),
    }
    regressor = import_machine(make_ytm_model("RegressionTM", **attributes))
    assert isinstance(regressor, RegressionTM)
    assert regressor.predict(BIT_PAIRS).tolist() == [20, 20, 50, 20]


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (make_ytm_model("MultiOutputTM", decision_threshold=2.0), "decision_threshold"),
        (make_ytm_model("OtherTM"), "ytm.simple's OtherTM"),
        (np.zeros(3), "numpy.ndarray"),
        (None, "NoneType"),
        (type("TMClassifier", (), {"__module__": "tmu.tsetlin_machine"})(), "tmu 0.7.1 or older"),
    ],
)
def test_unsupported_model_is_named_in_error(model, name):
    with pytest.raises(InputError, match=f"{name} can't be imported"):
        import_machine(model)


@pytest.mark.parametrize("name", ["MultiClassTM", "BinaryTM", "RegressionTM"])
def test_ytm_code_runs_on_our_classes_of_the_same_interface(monkeypatch, name):
    monkeypatch.setitem(sys.modules, "ytm.simple", tmdiag)
    one_output = {"n_classes": 1, "weights": np.float32([[9, 2]]), "T_min": 0.0}
    settings = import_machine(
        make_ytm_model(name, **one_output if name != "MultiClassTM" else {})
    ).settings
    exec(generate_training_code(settings, 2), namespace := {"X": BIT_PAIRS, "Y": [0, 1, 1, 0]})
    assert type(namespace["model"]).__name__ == name
    rebuilt_settings = namespace["model"].settings
    assert (
        rebuilt_settings.vote_range,
        rebuilt_settings.max_includes,
        rebuilt_settings.n_states,
    ) == (settings.vote_range, 3, 10)


def make_export_file(changes):
    """Return the file that `export_tmdiag` writes for two classes, two clauses and two bits."""
    model = {"number_of_clauses": 2, "number_of_state_bits": 2, "number_of_features": 4, "T": 5}
    model |= {"s": 3, "s_range": 3, "append_negated": True, "weighted_clauses": False}
    model |= {"boost_true_positive_feedback": 1} | changes
    attributes = {"classes": ["pyTsetlinMachine.tm.MultiClassTsetlinMachine"], "model": model}
    planes, file = np.uint32([[0, 1, 0, 2], [0, 2, 0, 1]]), io.BytesIO()
    np.savez(file, attributes=json.dumps(attributes), planes=planes, weights=[[1, 1], [1, 1]])
    return file.getvalue()


@pytest.mark.integration
@pytest.mark.slow
def test_exported_attributes_are_a_machine_file_for_the_service_too(http):
    assert import_machine(make_export_file({})).score(BIT_PAIRS).tolist() == [
        [0, 0],
        [-1, 1],
        [1, -1],
        [0, 0],
    ]
    for request in (
        {"content": make_export_file({})},
        {"files": {"machine": ("m.npz", make_export_file({}))}},
    ):
        machine = (
            http.post("/v1/inspect", **request).raise_for_status().json()["subject"]["machine"]
        )
        assert machine["origin"] == "pyTsetlinMachine.MultiClassTsetlinMachine"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"number_of_features": 10**12}, "as export_tmdiag writes it"),
        ({"number_of_clauses": "two"}, "as export_tmdiag writes it"),
        ({"number_of_state_bits": 10**12}, "state bits"),
    ],
)
def test_malformed_exported_attributes_are_rejected(changes, message):
    with pytest.raises(InputError, match=message):
        import_machine(make_export_file(changes))


def test_unknown_origin_is_rejected():
    with pytest.raises(InputError, match="origin"):
        import_machine({"kind": "weighted", "origin": "tmu.TMClassifier; print()"})


def test_tmdiag_machine_is_copied_only_to_override_settings():
    machine = ClassicTM(2, 2, 4, 8, 3.0).fit(BIT_PAIRS, [0, 1, 1, 0], epochs=5)
    assert import_machine(machine) is machine
    copy = import_machine(machine, s=7)
    assert (copy.settings.s, copy.export_teams()) == (7, machine.export_teams())
