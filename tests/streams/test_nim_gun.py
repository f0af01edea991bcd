"""Compares tmgun.nim with the Python model that it loads."""

import json
import subprocess

import numpy as np
import pytest

import tmdiag
from testing.battles import TABLE_OPTIONS, simulate_battle, write_log
from testing.servers import ROOT, TIMEOUT_SECONDS

pytestmark = [pytest.mark.integration, pytest.mark.slow]

LOG = simulate_battle("seesaw", ticks=4000)
INPUTS_OF_EACH_OPERATION = [
    {"op": "column", "columns": [1], "above": [1, 4, 7], "missing": True},
    {"op": "column", "columns": [5], "above": [2, 5, 10, 15, 20, 25, 30]},
    {"op": "earlier", "columns": [1], "lag": 10, "above": [1, 4, 7]},
    {"op": "change", "columns": [0], "lag": 3, "above": [-10, 0, 10]},
    {"op": "difference", "columns": [1, 2], "above": [0, 4]},
    {"op": "sum", "columns": [3, 4], "above": [-1, 0]},
    {"op": "ratio", "columns": [2, 1], "above": [-1, 0, 1], "missing": True},
    {"op": "projection", "columns": [0, 6], "weights": [1, 0.1], "above": [150, 250, 350]},
]
WEIGHTED = {"kind": "weighted", "nClauses": 40, "T": 60, "coalesced": False}
LEARNERS = {
    "hit targets": (WEIGHTED | {"negatives": "all"}, {"replay": 3, "hitTargets": True}),
    "classic": ({"kind": "classic", "T": 8, "negatives": "one"}, {"replay": 2}),
    "focused": (WEIGHTED | {"negatives": "focused", "maxIncludes": 8}, {"replay": 2}),
    "shared": (WEIGHTED | {"coalesced": True, "nClauses": 150, "q": 4}, {"balanceClasses": True}),
    "regression": (WEIGHTED | {"task": "regression", "T": 240, "yRange": [-1, 1]}, {"replay": 2}),
}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    write_log(LOG, path := tmp_path_factory.mktemp("gun") / "battle.csv")
    return path


@pytest.fixture(scope="module")
def tuned(log):
    return tmdiag.tune(log, **TABLE_OPTIONS, effort="quick", max_clauses=1200)


@pytest.fixture(scope="module")
def program(compile_nim):
    return compile_nim(ROOT / "examples/nim/play.nim", "-d:release")


def predict_in_nim(program, model, log, *arguments):
    model.save(path := log.with_name("model.json"))
    output = subprocess.check_output([program, path, log, *arguments], timeout=TIMEOUT_SECONDS)
    return np.array(output.split(), float)


def compute_hit_rate(aims):
    return (np.abs(np.array(aims) - LOG["guess_factor"]) <= LOG["half_width"]).mean()


def make_variant(tuned, machine, options):
    """A copy of the tuned model with `machine`, `options` and one input for each operation."""
    file = json.loads(tuned.to_json())
    file["encoding"]["inputs"], file["options"] = INPUTS_OF_EACH_OPERATION, options
    if "yRange" in machine:
        file |= {"classes": ["value"], "values": None, "labelRange": machine["yRange"]}
    file["machine"] = machine | {"nBits": 28, "nClasses": len(file["classes"])}
    return tmdiag.load_model(json.dumps(file).encode())


def test_nim_hit_rate_is_within_two_points_of_the_tuned_model(program, tuned, log):
    expected = compute_hit_rate(tuned.play(log))
    assert expected > 0.5
    assert compute_hit_rate(predict_in_nim(program, tuned, log)) == pytest.approx(
        expected, abs=0.02
    )


@pytest.fixture(scope="module")
def python_results(tuned, log):
    """Models and aims for four seeds each, since a seed changes the hit rate by up to 2 points."""
    models = {
        name: [make_variant(tuned, machine, options | {"seed": seed}) for seed in range(4)]
        for name, (machine, options) in LEARNERS.items()
    }
    return {name: (group, [model.play(log) for model in group]) for name, group in models.items()}


@pytest.mark.parametrize("learner", LEARNERS)
def test_nim_hit_rate_matches_python_for_each_machine_kind(program, python_results, log, learner):
    models, expected = python_results[learner]
    aims = [predict_in_nim(program, model, log) for model in models]
    assert compute_hit_rate(aims) == pytest.approx(compute_hit_rate(expected), abs=0.02)


def test_nim_predictions_from_saved_states_match_python(program, tuned, log):
    one_round = LOG[LOG["round"] == 0]
    one_round["resolved_turn"] = 10**6
    write_log(one_round, path := log.with_name("unresolved.csv"))
    file = json.loads(make_variant(tuned, *LEARNERS["hit targets"]).to_json())
    shape = len(file["classes"]), 40
    rng = np.random.default_rng(0)
    file["machine"]["states"] = np.where(rng.random((*shape, 56)) < 0.05, 128, 127).tolist()
    file["machine"]["weights"] = rng.choice([-9, -2, 1, 7], shape).tolist()
    for model in tuned, tmdiag.load_model(json.dumps(file).encode()):
        assert predict_in_nim(program, model, path, "trained") == pytest.approx(model.predict(path))


def test_the_error_for_a_missing_input_names_it(program, tuned, log):
    make_variant(tuned, *LEARNERS["classic"]).save(model := log.with_name("model.json"))
    (path := log.with_name("renamed.csv")).write_text(log.read_text().replace("accel", "a"))
    result = subprocess.run([program, model, path], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "the gun needs accel\n")
