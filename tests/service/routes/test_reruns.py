"""Rerunning a job, and tuning as a job."""

import json

import numpy as np
import pytest

import tmdiag

pytestmark = pytest.mark.integration

BITS = np.random.default_rng(0).integers(0, 2, (300, 4))
XOR = BITS[:, 0] ^ BITS[:, 1]
SAMPLES = {"bits": BITS.tolist(), "labels": XOR.tolist()}


def get_job_url(response):
    return response.raise_for_status().headers["location"]


def test_parameters_replace_or_unset_the_old_ones_and_the_project_is_cleared(http):
    request = {"samples": SAMPLES, "project": "reruns", "revision": "a", "name": "xor"}
    settings = {"nClauses": "4", "epochs": "2", "s": "5", "groups": "data"}
    job_url = get_job_url(
        http.post("/v1/diagnose", files={"file": json.dumps(request)}, data=settings)
    )
    rerun_job = http.get(get_job_url(http.post(f"{job_url}/rerun?clauses=6&epochs="))).json()
    subject = rerun_job["report"]["subject"]
    assert (subject["machine"]["nClauses"], subject["machine"]["s"]) == (6, 5)
    assert subject["options"]["epochs"] == 15
    assert (rerun_job["name"], rerun_job["project"], rerun_job["parent"]) == (
        "xor",
        None,
        job_url[-32:],
    )
    assert http.post(f"{job_url}/rerun?fix=fix").status_code == 409
    assert http.post(f"{job_url}/rerun?epoks=1").status_code == 422
    assert http.get(f"{job_url}/model").status_code == 409


@pytest.mark.parametrize("source", ["settings file", "request", "parameters", "fix file"])
def test_empty_parameter_unsets_a_value_given_as_json(http, source):
    settings = {"machine": {"n_clauses": 4, "s": 5}, "options": {"epochs": 2, "shuffle": False}}
    request = json.dumps({"samples": SAMPLES} | (settings if source == "request" else {}))
    files = {"file": ("request.json", request)}
    if source.endswith("file"):
        files["settings" if source == "settings file" else "machine"] = json.dumps(settings)
    fields = {
        name: json.dumps(section) for name, section in settings.items() if source == "parameters"
    }
    job_url = get_job_url(http.post("/v1/diagnose", files=files, data=fields | {"groups": "data"}))
    rerun_url = get_job_url(http.post(f"{job_url}/rerun?epochs=&nClauses="))
    subject = http.post(f"{rerun_url}/rerun").json()["subject"]
    assert (subject["options"]["epochs"], subject["options"]["shuffle"]) == (15, False)
    assert (subject["machine"]["nClauses"], subject["machine"]["s"]) == (40, 5)


@pytest.mark.parametrize("regime", ["batch", "live"])
@pytest.mark.slow
def test_fix_replaces_the_machine_and_the_predictions(http, regime):
    machine = {"nClauses": 2, "teams": [[0] * 15 + [1], [1] + [0] * 15]}
    live_fields = {"order": list(range(300)), "predictions": [0] * 300} if regime == "live" else {}
    options = {"effort": "quick", "groups": ["diagnosis"]}
    request = {"samples": SAMPLES | live_fields, "machine": machine, "options": options}
    original = http.post("/v1/diagnose", json=request)
    fix = original.json()["diagnosis"]["fix"]
    fixed_report = http.post(f"{get_job_url(original)}/rerun?fix=fix").raise_for_status().json()
    assert (fixed_report["subject"]["machine"], fixed_report["subject"]["given"]) == (
        fix["machine"],
        [],
    )
    assert fixed_report["diagnosis"]["regime"] == regime
    assert fixed_report["diagnosis"]["machineAccuracy"] == pytest.approx(fix["accuracy"], abs=0.05)


@pytest.mark.slow
def test_tune_returns_the_model_and_stores_it_with_the_job(http):
    request = {"samples": SAMPLES | {"independent": True}, "options": {"effort": "quick"}}
    response = http.post("/v1/tune", json=request)
    job_url, model = get_job_url(response), tmdiag.load_model(response.content)
    assert model.predict(BITS).tolist() == XOR.tolist()
    assert http.get(f"{job_url}/model").content == response.content
    stored_job = http.get(job_url).json()
    assert stored_job["tuned"]["rules"] == model.rules()
    assert stored_job["score"]["value"] == model.accuracy
    assert stored_job["report"]["diagnosis"]["search"]["tried"]
    assert "tunedFile" not in stored_job
    assert http.post("/v1/tune?project=gun", json=request).json()["field"] == "project"
