"""Projects through the API."""

import uuid

import numpy as np
import pytest

import tmdiag
from tmdiag.client import Client, ServiceError

pytestmark = pytest.mark.integration

BITS = np.random.default_rng(0).integers(0, 2, (200, 3))
QUICK = {"nClauses": 4, "epochs": 3, "groups": "accuracy", "independent": "true"}


def build_table(labels):
    return "a,b,c,hit\n" + "".join(
        f"{a},{b},{c},{y}\n" for (a, b, c), y in zip(BITS, labels, strict=True)
    )


GOOD, BAD = build_table(BITS[:, 0]), build_table(np.random.default_rng(1).integers(0, 2, 200))


@pytest.fixture
def project():
    return f"gun {uuid.uuid4().hex}"


def diagnose(http, content, headers=None, **query):
    response = http.post("/v1/diagnose", content=content, params=QUICK | query, headers=headers)
    assert response.is_success, response.text
    return response


def test_metadata_comes_by_query_form_or_json_and_does_not_change_the_report(http, project):
    unlabelled = diagnose(http, GOOD)
    labelled = diagnose(http, GOOD, project=project, case="walls", revision="12e456")
    assert labelled.json() == unlabelled.json()
    form = QUICK | {"project": project, "revision": "12e456"}
    form_response = http.post("/v1/diagnose", files={"file": ("crazy.csv", GOOD)}, data=form)
    assert http.get(form_response.headers["location"][:-24]).json()["name"] == "crazy.csv"
    samples = {"bits": BITS.tolist(), "labels": BITS[:, 0].tolist()}
    body = {"samples": samples, "project": project, "case": "spin", "revision": "12e456"}
    http.post("/v1/diagnose", json=body, params=QUICK).raise_for_status()

    history = http.get(f"/v1/projects/{project}").json()
    assert [item["revision"] for item in history["revisions"]] == ["12e456"]
    assert [item["case"] for item in history["cases"]] == ["crazy", "spin", "walls"]
    (result,) = history["cases"][2]["history"]
    assert result["score"]["value"] == unlabelled.json()["accuracy"]["acc"]
    assert labelled.headers["location"].endswith(result["job"])


def test_a_revisions_gate_covers_all_cases(http, server, project):
    def evaluate_gate(revision, **query):
        path = f"/v1/projects/{project}/revisions/{revision}"
        response = http.get(path, params={"failOn": "regression"} | query)
        message = response.headers.get("tmdiag-gate") or response.json()["detail"]
        return response.status_code, message

    revisions = {
        "main": (GOOD, GOOD),
        "fix/same": (GOOD, GOOD),
        "worse": (GOOD, BAD),
        "half": (GOOD,),
    }
    for revision, tables in revisions.items():
        for case, content in enumerate(tables):
            diagnose(http, content, project=project, case=case, revision=revision)
    assert (
        evaluate_gate("fix/same") == evaluate_gate("fix%2Fsame", against="main") == (200, "passed")
    )
    assert evaluate_gate("worse", against="main", format="junit") == (
        412,
        "failed: the verdict is regressed",
    )
    assert evaluate_gate("half", against="main") == (412, "failed: a case is missing")
    assert evaluate_gate("main") == (412, "failed: the verdict is incomparable")

    labels = {"project": project, "case": 1, "revision": "half"}
    long_job = diagnose(http, BAD, {"Prefer": "respond-async"}, epochs=10**6, **labels)
    assert evaluate_gate("half", against="main") == (412, "failed: a case is unfinished")
    http.delete(long_job.headers["location"])
    diagnose(http, GOOD, {"Prefer": "respond-async"}, **labels)
    path = f"/v1/projects/{project}/revisions/half?against=main&failOn=regression"
    assert http.get(path, headers={"Prefer": "wait=300"}).status_code == 200

    for query, status, message in [
        ({"against": "mian"}, 404, "has no revision 'mian'"),
        ({"against": "half"}, 422, "nothing could ever fail"),
        ({"against": ""}, 422, "against"),
        ({"agianst": "main"}, 422, "unknown parameter"),
        ({"failOn": "model"}, 422, "could never fail"),
    ]:
        assert evaluate_gate("half", **query)[0] == status
        assert message in evaluate_gate("half", **query)[1]
    assert http.get(f"/v1/projects/{project}?failOn=regression").status_code == 422


def test_a_second_log_without_a_case_is_rejected_and_replaces_no_job(http, project):
    labels = {"project": project, "revision": "r1"}
    diagnose(http, BAD, **labels)
    repeated = diagnose(http, BAD, **labels)
    for payload in ({"content": GOOD}, {"files": {"file": GOOD.encode()}}):
        query = QUICK | labels
        if "files" in payload:  # the upload's name is a placeholder too
            http.post("/v1/diagnose", params=query, files={"file": BAD.encode()}).raise_for_status()
        response = http.post("/v1/diagnose", params=query, **payload)
        assert (response.status_code, response.json()["field"]) == (422, "case")
    case = http.get(f"/v1/projects/{project}").json()["cases"][0]
    assert repeated.headers["location"].endswith(case["history"][0]["job"])
    diagnose(http, GOOD, case="default", **labels)


def test_a_regression_fails_every_revision_until_it_is_fixed_or_accepted(http, project):
    def evaluate_revision(revision, content=None, **query):
        if content:
            diagnose(http, content, project=project, case="walls", revision=revision)
        response = http.get(f"{path}/{revision}", params={"failOn": "regression"} | query)
        return response.status_code, response.json()["against"]

    path = f"/v1/projects/{project}/revisions"
    assert evaluate_revision("r1", GOOD) == (412, None)
    assert evaluate_revision("r2", BAD) == evaluate_revision("r/3", BAD) == (412, "r1")
    assert evaluate_revision("r/3", against="r2") == (200, "r2")
    diagnose(http, BAD, project=project, case="walls", revision="r4")
    assert evaluate_revision("r4") == (412, "r1")
    assert http.get(f"{path}/r4?checkFailOn=regression").status_code == 422
    assert http.post(f"{path}/r/3/accept").status_code == 204
    assert evaluate_revision("r4") == (200, "r/3")
    revisions = http.get(f"/v1/projects/{project}").json()["revisions"]
    assert [revision["accepted"] for revision in revisions] == [False, False, True, False]
    assert http.delete(f"{path}/r/3/accept").status_code == 204
    assert evaluate_revision("r4") == (412, "r1")
    assert http.post(f"{path}/r9/accept").status_code == 404


def test_a_diagnosis_of_part_of_a_stream_does_not_change_its_revision(server, project):
    def get_job_ids():
        return [case["history"][0]["job"] for case in client.project(project)["cases"]]

    with Client(server.url) as client:
        machine = {"nBits": 3, "nClasses": 2, "nClauses": 4}
        stream = client.open_stream(machine, name="walls", project=project, revision="r1")
        stream.send(BITS, BITS[:, 0])
        path, options = f"/v1/streams/{stream.id}/diagnose", {"options": {"groups": ["accuracy"]}}
        client.call("POST", path, options)
        original_job_ids = get_job_ids()
        for query in ({"since": 100}, {"last": 100}):
            client.call("POST", path, options, params=query)
        assert get_job_ids() == original_job_ids
        client.call("POST", path, options, params={"since": 100, "case": "walls, late"})
        assert len(get_job_ids()) == 2


def test_the_client_adds_diagnoses_to_a_project_and_compares_revisions(server, project, tmp_path):
    path = tmp_path / "walls.csv"
    settings = {"n_clauses": 4, "epochs": 3, "groups": ["accuracy", "data"], "independent": True}
    with Client(server.url) as client:
        for revision, content in (("a/1", GOOD), ("a/2", BAD)):
            path.write_text(content)
            report = client.diagnose(path, project=project, revision=revision, **settings)
        assert report.data
        assert not report.curve
        assert client.project(project)["cases"][0]["case"] == "walls"
        assert client.revision(project, "a/2").verdict == "regressed"
        with pytest.raises(ServiceError, match="412"):
            client.revision(project, "a/2", failOn="regression")
        assert client.revision(project, "a/1", against="a/2").verdict == "improved"
        request = {"samples": {"bits": BITS, "labels": BITS[:, 0]}}
        machine = tmdiag.ClassicTM(3, 2, 4, 32, 3.0, seed=0)
        machine.fit(BITS, BITS[:, 0], epochs=3)
        report = client.diagnose(request, machine=machine, groups="accuracy", s_sweep=[2, 4])
        assert (report.subject.source, report.accuracy.acc) == ("exported", 1)
        assert [point.s for point in report.sweeps.s] == [2, 4]
