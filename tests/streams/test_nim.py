import json
import socket
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from testing.opponents import Opponent
from testing.servers import TIMEOUT_SECONDS, wait_until

pytestmark = [pytest.mark.integration, pytest.mark.slow]


@pytest.fixture(scope="module")
def program(compile_nim):
    return compile_nim(Path(__file__).with_name("game.nim"))


@contextmanager
def start_game(program, url, key=""):
    """Run game.nim, and yield a function that sends it commands and returns its last state."""
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    env = {"TMDIAG_URL": url, "TMDIAG_API_KEY": key}
    # Unmap an exited thread's stack immediately, so that a use after free crashes.
    env["GLIBC_TUNABLES"] = "glibc.pthread.stack_cache_size=0"
    with subprocess.Popen([program], env=env, text=True, **pipes) as process:
        watchdog = threading.Timer(TIMEOUT_SECONDS, process.kill)
        watchdog.start()

        def run_commands(*commands):
            for command in commands:
                print(command, file=process.stdin, flush=True)
                state = json.loads(process.stdout.readline())
                run_commands.alerts += state["alerts"]
            return state

        run_commands.alerts = []
        try:
            yield run_commands
        finally:
            watchdog.cancel()
    assert process.returncode == 0


def test_client_sends_samples_and_snapshots_and_drops_invalid_ones(program, strict_server):
    with start_game(program, strict_server.url, "sesame") as run_commands:
        run_commands(
            "follow 0", "follow 0", "snapshot 3", "drain 0", "label 2", "follow 1", "snapshot 99"
        )
        final = run_commands("close 60000")
    info = strict_server.http.get(f"/v1/streams/{final['status']['id']}").json()
    assert (info["name"], info["status"], info["snapshots"]) == ("game", "closed", 1)
    assert (info["samplesSeen"], info["samplesDropped"], info["samplesPending"]) == (3000, 1, 5)
    assert (info["project"], info["case"], info["revision"]) == ("gun", "walls", "v2")
    assert (final["dropped"], final["droppedSnapshots"]) == (1, 1)
    assert (final["status"]["healthLine"], final["status"]["accuracy"]) == (info["healthLine"], 1)
    assert final["status"]["twinAccuracy"] == info["twin"]["score"]["accuracy"] < 1
    assert "99 is not a state" in final["error"]
    assert "behaviour-change" in [alert["kind"] for alert in run_commands.alerts]


def test_client_survives_a_server_restart_and_reports_dropped_samples(program, strict_server):
    with start_game(program, strict_server.url, "sesame") as run_commands:
        run_commands("follow 0", "drain 0")
        strict_server.kill()
        try:
            offline = run_commands(*["follow 0"] * 4)
        finally:
            strict_server.start()
        final = run_commands("drain 0", "follow 0", "close 60000")
    assert (offline["queued"], offline["dropped"], final["dropped"]) == (3000, 1000, 1000)
    info = strict_server.http.get(f"/v1/streams/{final['status']['id']}").json()
    assert (info["samplesSeen"], info["samplesDropped"]) == (5000, 1000)


def test_close_times_out_if_the_server_never_responds(program, capfd):
    listener = socket.create_server(("127.0.0.1", 0))
    with (
        listener,
        start_game(program, f"http://127.0.0.1:{listener.getsockname()[1]}") as run_commands,
    ):
        final = run_commands(*["follow 0", "snapshot 1"] * 20, "close 1", "follow 0")
    assert (final["dropped"], final["droppedSnapshots"]) == (21_000, 20)
    assert "tmdiag: 20000 samples were dropped" in capfd.readouterr().err


def test_opening_and_closing_many_streams_does_not_crash(program, server):
    with start_game(program, server.url) as run_commands:
        assert run_commands("battles 2", "close 60000")["error"] == ""


def test_diagnose_accepts_options_and_raises_gate_error(program, server):
    with start_game(program, server.url) as run_commands:
        gate = run_commands("follow 0", "close 60000", "gate 800")["gate"]
    assert gate["report"]["diagnosis"]["cause"] in gate["message"]
    assert gate["report"]["curve"] is None


def test_sender_retries_when_the_server_closes_during_a_long_request(program):
    listener = socket.create_server(("127.0.0.1", 0))
    listener.settimeout(TIMEOUT_SECONDS)
    with (
        listener,
        start_game(program, f"http://127.0.0.1:{listener.getsockname()[1]}") as run_commands,
    ):
        run_commands("follow 0")
        with listener.accept()[0] as connection:  # a chunked response, as a proxy may send
            connection.recv(10_000)
            head = b"HTTP/1.1 201 Created\r\nTransfer-Encoding: chunked\r\n\r\n"
            connection.sendall(head + b'6\r\n{"id":\r\n4\r\n"x"}\r\n0\r\n\r\n')
        for _ in range(3):
            listener.accept()[0].close()
        assert run_commands("close 1")["status"]["id"] == "x"


def test_a_wrong_api_key_is_reported(program, strict_server):
    with start_game(program, strict_server.url, "barley") as run_commands:
        assert "API key" in wait_until(lambda: run_commands("wait 0")["error"])


def test_replaying_random_labels_gives_the_cause_data(program, server, tmp_path):
    ticks = Opponent("count", noise=1, hold=8, delay=25).generate_ticks(3000, 1)
    times = [ticks[name] for name in ("rounds", "order", "resolvedAt")]
    features = ticks["bits"].reshape(-1, 4, 10).sum(axis=2).T
    table = np.c_[*times, *features, np.full(3000, 0.1), ticks["labels"] / 2.5 - 0.8]
    header = "round,turn,resolved_turn,a,b,c,d,half_width,guess_factor"
    np.savetxt(tmp_path / "battle.csv", table, "%g", ",", header=header, comments="")
    output = subprocess.check_output(
        [program, tmp_path / "battle.csv"], env={"TMDIAG_URL": server.url}, timeout=TIMEOUT_SECONDS
    )
    assert b": 3000 samples" in output
    assert b"\nhit 0." in output
    assert b"cause: data" in output
