import os
import re
import subprocess
import sys
from contextlib import nullcontext

import httpx
import pytest

import tmdiag
from testing.opponents import Opponent
from testing.servers import ROOT
from tmdiag.client import Client, ServiceError

TICKS = Opponent().generate_ticks(300, 1)


@pytest.mark.parametrize(
    "gun",
    [tmdiag.ClassicTM(40, 3, 10, 64, 3.0), tmdiag.MultiClassTM(20, 10, 3.0, 40, 3)],
    ids=["classic", "weighted"],
)
@pytest.mark.integration
def test_client_sends_arrays_snapshots_and_the_api_key(strict_server, gun):
    bits, labels = TICKS["bits"], TICKS["labels"]
    with Client(strict_server.url, "sesame") as client:
        stream = client.open_stream(gun, name="head")
        stream.send(bits, labels, predictions=gun.predict(bits), order=TICKS["order"])
        receipt = client.resume_stream(stream.id).send(snapshot=gun.fit(bits, labels))
        assert (receipt.seq, receipt.samples_seen, receipt.health_line_of) == (1, 300, "real")
        assert client.list_streams()[0].id == stream.id
        assert stream.fetch_timeline().points[-1].real == stream.fetch_info().real == receipt.real
        assert stream.export(last=7)["samples"]["order"] == list(range(293, 300))
        with pytest.raises(ServiceError, match="the expected seq is 2"):
            stream.send(bits[:1], labels[:1], order=[300])
        stream.delete()


@pytest.mark.integration
def test_a_wrong_api_key_raises_401(strict_server):
    with Client(strict_server.url, "barley") as client, pytest.raises(ServiceError) as caught:
        client.list_streams()
    assert caught.value.status == 401


@pytest.mark.integration
@pytest.mark.slow
def test_duel_example_prints_both_causes_and_an_alert(server):
    env = os.environ | {"TMDIAG_URL": server.url, "PYTHONPATH": str(ROOT)}
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples/duel.py"], env=env, text=True
    )
    assert re.findall(r"Against the (\w+)|cause: (\w+)|(ALERT)", output) == [
        ("predictable", "", ""),
        ("", "healthy", ""),
        ("random", "", ""),
        ("", "data", ""),
        ("switching", "", ""),
        ("", "", "ALERT"),
    ]


@pytest.mark.parametrize(("retry_after", "expected_delays"), [("2", [2, 2]), ("60", [])])
def test_client_honours_retry_after_within_its_timeout(monkeypatch, retry_after, expected_delays):
    statuses, delays = iter([429, 429, 200]), []

    def respond(*_, **__):
        return httpx.Response(next(statuses), headers={"Retry-After": retry_after})

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", respond)
    monkeypatch.setattr("tmdiag.client.time.sleep", delays.append)
    with Client() as client, nullcontext() if expected_delays else pytest.raises(ServiceError):
        assert client.call("GET", "/v1/jobs").status_code == 200
    assert delays == expected_delays
