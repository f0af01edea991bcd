"""What earlier releases stored opens whole. `make.py` made each archive, with that release."""

import json
import tarfile
from pathlib import Path

import pytest

import tmdiag
from testing.servers import ServerProcess, wait_until
from tmdiag.render.formats import FORMATS
from tmdiag.reports.migrations import SCHEMA_VERSION, migrate_report
from tmdiag.reports.schemas import Report
from tmdiag.saved import read_report

pytestmark = [pytest.mark.integration, pytest.mark.slow]


@pytest.fixture(scope="module", params=Path(__file__).parent.glob("*.tar.xz"), ids=lambda p: p.name)
def stored(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    with tarfile.open(request.param) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="module")
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


@pytest.fixture(scope="module")
def service(stored):
    with ServerProcess(stored) as server:
        yield server


def contains_fields(new, old):
    """Return whether `new` has every value of the JSON `old`. It may have more fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(name in new and contains_fields(new[name], old[name]) for name in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(new) == len(old) and all(map(contains_fields, new, old, strict=True))
    return new == old


def test_machines_give_the_same_sums(stored, expected):
    for name, sums in expected["sums"].items():
        for suffix in ("json", "npz"):
            machine = tmdiag.load_machine(stored / "machines" / f"{name}.{suffix}")
            assert machine.score(expected["bits"]).tolist() == sums


def test_reports_keep_their_values_and_can_be_compared(stored, service):
    assert Report.model_fields["schema_version"].default == SCHEMA_VERSION
    paths = list((stored / "reports").iterdir())
    assert len(paths) >= 9
    for path in paths:
        old, report = json.loads(path.read_bytes()), read_report(path.read_bytes())
        assert contains_fields(report.model_dump(mode="json"), migrate_report(old)), path.name
        assert report == Report.model_validate_json(path.read_bytes())
        assert len(report.findings) == len(old["findings"])
        if old["diagnosis"]:
            stable_fields = ("cause", "summary", "machineAccuracy")
            assert contains_fields(
                report.diagnosis.model_dump(), {k: old["diagnosis"][k] for k in stable_fields}
            )
        assert service.http.post("/v1/compare", json={"before": old, "after": old}).is_success


def test_finished_jobs_are_unchanged(service, expected):
    jobs = {url: job for url, job in expected["answers"].items() if url.startswith("/v1/jobs")}
    assert {job["status"] for job in jobs.values()} == {"done", "failed", "cancelled"}
    for url, job in jobs.items():
        assert contains_fields(
            service.http.get(url).json(), job | {"report": migrate_report(job["report"])}
        )
        for name in FORMATS if job["report"] else ():
            assert service.http.get(f"{url}/report", params={"format": name}).status_code == 200


def test_a_job_that_was_queued_runs(service, expected):
    url = expected["jobs"]["queued"]
    wait_until(lambda: service.fetch_status(url) not in ("queued", "running"))
    assert service.fetch_report(url)["diagnosis"]["cause"]


def test_streams_are_unchanged_and_accept_batches(service, expected):
    http = service.http
    for url, answer in expected["answers"].items():
        if url.startswith("/v1/streams"):
            assert contains_fields(http.get(url).json(), answer), url
    for url, stream in expected["streams"].items():
        assert contains_fields(
            http.post(f"{url}/batches", json=stream["last"]).json(), stream["receipt"]
        )
        reply = http.post(f"{url}/batches", json=stream["next"])
        if expected["answers"][url]["status"] == "closed":
            assert reply.status_code == 409
        else:
            assert reply.json()["samplesSeen"] == stream["receipt"]["samplesSeen"] + 10


def test_tuned_models_give_the_same_predictions(stored, service, expected):
    if "models" not in expected:
        pytest.skip("this release had no tuned models")
    for name, saved in expected["models"]["predictions"].items():
        content = (stored / "models" / f"{name}.json").read_bytes()
        assert service.http.get(f"{saved['job']}/model").content == content
        model = tmdiag.load_model(content)
        assert model.predict(expected["models"]["rows"]).tolist() == saved["labels"]
        assert contains_fields(json.loads(model.to_json()), json.loads(content))


def test_a_project_keeps_its_history_and_its_baseline(service, expected):
    answers = {url: answer for url, answer in expected["answers"].items() if "/projects" in url}
    if not answers:
        pytest.skip("this release had no projects")
    for url, answer in answers.items():
        assert contains_fields(service.http.get(url).json(), answer), url
    for case in answers["/v1/projects/gun/revisions/r2"]["cases"]:
        metadata = {"project": "gun", "revision": "r3", "case": case["case"]}
        service.http.post(f"/v1/jobs/{case['jobAfter']}/rerun", params=metadata).raise_for_status()
    response = service.http.get("/v1/projects/gun/revisions/r3?failOn=regression")
    assert (response.status_code, response.json()["against"]) == (412, "r1")
