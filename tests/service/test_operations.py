"""Logs, metrics, warm-up and configuration errors."""

import json
import subprocess
import sys
import textwrap

import pytest
from prometheus_client.parser import text_string_to_metric_families

from service import problems
from service.app import open_context
from service.settings import Settings, SetupError, format_variable_name, load_settings
from testing import workloads
from testing.servers import ROOT, wait_until


@pytest.mark.integration
def test_request_id_appears_in_the_request_and_job_logs(server, http):
    response = http.post(
        "/v1/diagnose", json=workloads.make_quick_request(), headers={"X-Request-ID": "client-id"}
    )
    assert response.headers["x-request-id"] == "client-id"
    for event in ("job accepted", "job finished", "request"):
        wait_until(
            lambda e=event: any(
                entry.get("request_id") == "client-id" for entry in server.read_log_entries(e)
            )
        )

    response = http.get("/v1/jobs/none", headers={"X-Request-ID": "not an id"})
    assert response.json()["requestId"] == response.headers["x-request-id"] != "not an id"


@pytest.mark.integration
def test_metrics_count_requests_by_route(server, http):
    server.fetch_report(server.submit_job(workloads.make_quick_request()))
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    assert {"/v1/diagnose", "/v1/jobs/{id}/report"} <= {
        sample.labels.get("route") for sample in samples
    }
    values = {sample.name: sample.value for sample in samples if sample.value}
    assert {"tmdiag_workers", "tmdiag_job_seconds_count"} <= values.keys()


def test_unexpected_error_exposes_no_details():
    problem = problems.describe_error(KeyError("/secret/path"))
    assert problem.status == 500
    assert "secret" not in problem.model_dump_json()


@pytest.mark.integration
def test_second_service_on_one_store_is_rejected(server):
    settings = Settings(data_dir=server.env["TMDIAG_DATA_DIR"])
    with pytest.raises(SetupError, match="TMDIAG_DATA_DIR"), open_context(settings):
        pass


def test_invalid_setting_is_named_in_the_error(monkeypatch):
    monkeypatch.setenv("TMDIAG_MAX_ROWS", "many")
    with pytest.raises(SetupError, match="TMDIAG_MAX_ROWS"):
        load_settings()


def test_body_limit_above_the_sqlite_maximum_is_rejected():
    with pytest.raises(SetupError, match="TMDIAG_MAX_BODY_BYTES"):
        load_settings(max_body_bytes=2**30)


def test_kubernetes_port_link_is_ignored(monkeypatch):
    monkeypatch.setenv("TMDIAG_PORT", "tcp://10.0.0.11:80")
    assert load_settings().port == 8000


def test_every_setting_is_documented():
    docs = "".join((ROOT / "docs" / name).read_text() for name in ("deployment.md", "streams.md"))
    variables = map(format_variable_name, Settings.model_fields)
    assert [name for name in variables if name not in docs] == []


@pytest.mark.slow
def test_warm_up_leaves_no_kernel_to_compile():
    script = """
        import gc, numba
        from testing import workloads
        from tmdiag.diagnosis import pipeline

        def list_signatures():
            kernels = [k for k in gc.get_objects() if type(k) is numba.core.registry.CPUDispatcher]
            return {(k.__name__, signature) for k in kernels for signature in k.signatures}

        pipeline.warm_up()
        warm_signatures = list_signatures()
        workloads.compute_expected_report(workloads.make_request(100, n_bits=8, effort="quick"))
        workloads.compute_expected_report(workloads.load_example("inspect"), retrains=False)
        assert list_signatures() == warm_signatures, list_signatures() - warm_signatures
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=ROOT, check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a fork server")
@pytest.mark.integration
def test_fork_server_has_one_thread(server):
    server.wait_for_workers(2)
    assert server.list_workers()[0].parent().num_threads() == 1


@pytest.mark.integration
def test_every_log_line_is_json_and_dask_info_messages_are_suppressed(server):
    server.wait_for_workers(2)
    entries = [json.loads(line) for line in server.log_path.read_text().split("\n")[:-1]]
    assert {entry["logger"].split(".")[0] for entry in entries if entry["level"] == "info"} == {
        "service"
    }
