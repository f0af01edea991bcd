"""The commands, run locally and against a real service."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import tmdiag
from service.cli import app, execution
from testing.servers import ROOT, wait_until
from tmdiag.client import Client

SHOTS = str(ROOT / "examples" / "shots.csv")
NO_LEAK = ("--ignore", "miss_by", "--rounds", "round", "--order", "turn")
QUICK = ("--clauses", "20", "--epochs", "3", "--groups", "data,accuracy")
BITS = np.random.RandomState(0).randint(2, size=(400, 6))
LABELS = BITS[:, 0] ^ BITS[:, 1]


def run_command(*arguments, code=0, **keywords):
    result = CliRunner().invoke(app, list(map(str, arguments)), **keywords)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savetxt("xor.txt", np.c_[BITS, LABELS], "%d")


@pytest.fixture(params=["local", pytest.param("service", marks=pytest.mark.integration)])
def server_flags(request):
    return () if request.param == "local" else ("--server", request.getfixturevalue("server").url)


@pytest.mark.integration
def test_the_commands_report_equals_the_services(http, server_flags):
    query = {"ignore": "miss_by", "rounds": "round", "order": "turn", "nClauses": 20, "epochs": 3}
    query |= {"groups": "data,accuracy", "negatives": "one"}
    response = http.post("/v1/diagnose", content=Path(SHOTS).read_bytes(), params=query)
    result = run_command(
        "diagnose", SHOTS, *NO_LEAK, *QUICK, "--set", "negatives=one", "-f", "json", *server_flags
    )
    assert json.loads(result.stdout) == response.json()
    assert not result.stderr


def test_the_summary_lists_column_roles_and_output_formats_follow_suffixes():
    table = Path(SHOTS).read_bytes()
    result = run_command(
        "diagnose", "-", *NO_LEAK, *QUICK, "-o", "r.json", "-o", "r.xml", input=table
    )
    assert "label: 'outcome', read as the classes hit, miss" in result.stdout
    assert "ignored: 'miss_by'" in result.stdout
    assert json.loads(Path("r.json").read_bytes())["healthLine"] in result.stdout
    assert "<testsuite" in Path("r.xml").read_text()


def test_a_saved_machine_is_inspected_alone_or_with_samples(server_flags):
    machine = tmdiag.ClassicTM(6, 2, 10, 32, 3.0, seed=1)
    machine.fit(BITS, LABELS, epochs=5)
    tmdiag.save_machine(machine, "machine.npz")
    assert (
        tmdiag.inspect(machine).health_line
        in run_command("inspect", "machine.npz", *server_flags).stdout
    )
    for files in (["machine.npz", "xor.txt"], ["xor.txt", "--machine", "machine.npz"]):
        report = json.loads(run_command("inspect", *files, "-f", "json", *server_flags).stdout)
        assert report["accuracy"]["acc"] == np.mean(machine.score(BITS).argmax(axis=1) == LABELS)


@pytest.mark.slow
def test_the_gate_fails_a_leak_and_the_report_is_still_written(server_flags):
    quick = ("--machine", "default", "--effort", "quick", "--groups", "diagnosis", *server_flags)
    result = run_command("diagnose", SHOTS, "--fail-on", "data", "-o", "r.json", *quick, code=1)
    assert "The gate on data failed" in result.stderr
    assert json.loads(Path("r.json").read_bytes())["findings"][0]["id"] == "label-leak"
    result = run_command("diagnose", "xor.txt", "--fail-on", "model,data", *quick)
    assert "CAUSE: healthy" in result.stdout


@pytest.mark.slow
def test_the_demo_shows_each_cause_and_saves_its_cases():
    lines = run_command("demo", "--save", "demo").stdout.splitlines()
    causes = [line.split()[1] for line in lines if line.startswith("CAUSE")]
    assert causes == ["healthy", "model", "data"]
    assert len([*Path("demo").glob("*.csv"), *Path("demo").glob("*.html")]) == 6


def test_compare_fails_on_a_regression():
    run_command("diagnose", "xor.txt", "--groups", "accuracy", "-o", "good.json")
    run_command("diagnose", "xor.txt", "--groups", "accuracy", "--clauses", 2, "-o", "poor.json")
    gate = ("--fail-on", "regression")
    assert "Worse" in run_command("compare", "good.json", "poor.json", *gate, code=1).stdout
    assert "Better" in run_command("compare", "poor.json", "good.json", *gate).stdout
    run_command("compare", "good.json", "poor.json", *gate, "--tolerance", 0.9)
    assert "xor.txt: is not JSON" in run_command("compare", "good.json", "xor.txt", code=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv"], "absent.csv: No such file"),
        ([SHOTS, "--label", "outcom"], "--label: no column is named 'outcom'; did you mean"),
        ([SHOTS, "--label", "wall", "--label", "outcome"], "is not 0 or 1"),
        ([SHOTS, "--label", "caf\udce9"], "\\udce9"),
        ([SHOTS, "--eval", "xor.txt"], "xor.txt: has 7 columns"),
        (["bad.csv"], "bad.csv, line 802, column 'distance': 'far' is not a number"),
        (["bad.csv"], "name the column in --categories or --ignore"),
        ([SHOTS, "--fail-on", "modle"], "--fail-on: 'modle' is unknown"),
        ([SHOTS, "--fail-on", ""], "--fail-on: is empty"),
        ([SHOTS, "--fail-on", "model", "--groups", "data"], "could never fail"),
        ([SHOTS, "--format", "pdf"], "--format: 'pdf' is unknown"),
        ([SHOTS, "--set", "epoks=3"], "did you mean epochs?"),
        ([SHOTS, "--machine", "absent.npz"], "absent.npz: No such file"),
        ([SHOTS, "-o", "absent/report.json"], "an existing directory"),
        (["xor.txt", "-o", "xor.txt"], "is an input"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_file_or_flag(server_flags, arguments, message):
    Path("bad.csv").write_text(Path(SHOTS).read_text() + "9,9,far,1,open,0,5,1,hit\n")
    result = run_command("diagnose", *arguments, *server_flags, code=2)
    assert message in result.stderr
    assert not result.stdout


def test_an_unreachable_service_exits_with_3(monkeypatch):
    monkeypatch.setattr(execution, "Client", partial(Client, patience=0))
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*unused_socket.getsockname())
        result = run_command("diagnose", "xor.txt", "--server", address, code=3)
    assert f"no answer from http://{address}" in result.stderr


@pytest.mark.integration
def test_a_wrong_path_to_the_service_exits_with_3(server):
    result = run_command("diagnose", "xor.txt", "--server", f"{server.url}/api", code=3)
    assert "the service answered 404" in result.stderr


@pytest.mark.integration
def test_a_terminal_shows_progress_and_ctrl_c_cancels_the_job(server, http):
    terminal, child_terminal = pty.openpty()
    arguments = ["xor.txt", "--clauses", "40", "--epochs", "300000", "--groups", "accuracy"]
    command = subprocess.Popen(
        [sys.executable, "-m", "service", "diagnose", *arguments, "--server", server.url],
        stderr=child_terminal,
        env={"PYTHONPATH": str(ROOT), "TERM": "xterm"},
    )
    os.close(child_terminal)
    try:
        wait_until(lambda: b" the machine" in os.read(terminal, 2**16))
        job = http.get("/v1/jobs", params={"status": "running"}).json()["jobs"][0]
        command.send_signal(signal.SIGINT)
        with suppress(OSError):
            while os.read(terminal, 2**16):
                pass
        assert command.wait() == 130
    finally:
        command.kill()
        os.close(terminal)
    assert http.get(f"/v1/jobs/{job['id']}").json()["status"] == "cancelled"


def test_a_directory_is_one_revision_and_is_compared_with_a_baseline(
    server_flags, monkeypatch, tmp_path
):
    monkeypatch.setenv("TMDIAG_DATA_DIR", str(tmp_path / "data"))
    logs = Path(tmp_path.name)  # the project is named after it
    logs.mkdir()
    (logs / "README.md").write_text("Not a log.")
    for name in ("walls.txt", "crazy.txt"):
        np.savetxt(logs / name, np.c_[BITS, LABELS], "%d")

    def diagnose_revision(name, *flags, code=0):
        return run_command(
            "diagnose", logs, "--revision", name, *QUICK, *server_flags, *flags, code=code
        )

    gate = ("--fail-on", "regression", "--against", "007")
    assert "no earlier revision" in diagnose_revision("007").stdout
    assert "2 unchanged" in diagnose_revision("same", *gate).stdout
    np.savetxt(logs / "crazy.txt", np.c_[BITS, LABELS[::-1]], "%d")
    assert "1 regressed (crazy)" in diagnose_revision("worse", *gate, "-o", "r.xml", code=1).stdout
    assert 'name="crazy"' in Path("r.xml").read_text()
    diagnose_revision("still worse", "--fail-on", "regression", code=1)
    run_command("accept", logs, "still worse", *server_flags)
    assert "2 unchanged" in diagnose_revision("next", "--fail-on", "regression").stdout
    (logs / "crazy.txt").unlink()
    assert "a case is missing" in diagnose_revision("half", *gate, code=1).stderr
    (logs / "empty.csv").touch()
    assert "empty.csv" in diagnose_revision("bad", *gate, code=2).stderr
    assert Path("data").exists() == (not server_flags)


def test_the_json_of_a_fix_replaces_an_exported_machine(server_flags):
    fix = {"machine": {"kind": "weighted", "nClauses": 12}, "options": {"epochs": 2}, "accuracy": 1}
    Path("fix.json").write_text(json.dumps(fix))
    request = ROOT / "examples" / "inspect.json"
    for machine in ("fix.json", json.dumps(fix)):
        flags = ("--machine", machine, "-s", 4, "--groups", "data", "--target-accuracy", "57%")
        subject = json.loads(
            run_command("diagnose", request, *flags, "-f", "json", *server_flags).stdout
        )["subject"]
        assert (subject["source"], subject["options"]["epochs"]) == ("trained", 2)
        assert subject["machine"].items() >= (fix["machine"] | {"s": 4}).items()


def test_a_tuned_model_is_saved_and_predicts_new_rows(server_flags):
    def write_table(name, header, rows):
        Path(name).write_text("\n".join(";".join(map(str, row)) for row in [header, *rows]))

    speeds = np.arange(120) % 15
    labels = np.where((speeds > 6) ^ BITS[:120, 0], "hit, hard", "miss")
    write_table(
        "old.csv", ("speed", "near", "outcome"), zip(speeds, BITS[:120, 0], labels, strict=True)
    )
    result = run_command(
        "tune", "old.csv", "--effort", "quick", "--independent", "-o", "m.json", *server_flags
    )
    assert "label: 'outcome'" in result.stdout
    assert "speed >" in result.stdout

    write_table("new.csv", ("near", "speed"), [(0, 12.5), (1, 12.5), (1, 0.5)])
    assert run_command("predict", "m.json", "new.csv").stdout == '"hit, hard"\nmiss\n"hit, hard"\n'
    run_command(
        "predict", "m.json", "old.csv", "--play", "--separator", "semicolon", "-o", "played"
    )
    assert len(Path("played").read_text().splitlines()) == 120
    write_table("new.csv", ("near", "pace"), [(0, 1)])
    assert "'speed'" in run_command("predict", "m.json", "new.csv", code=2).stderr
    assert "new.csv: " in run_command("predict", "new.csv", "old.csv", code=2).stderr
    assert "is an input" in run_command("tune", "old.csv", "-o", "old.csv", code=2).stderr


@pytest.mark.slow
def test_predict_writes_no_label_that_a_spreadsheet_would_evaluate():
    labels = ["=1+1", "@SUM(A1)", "-2+3", "+cmd", "-1", "+", "plain", "a;=1"]
    class_indices = np.arange(160) % len(labels)
    bits = np.eye(len(labels), dtype=int)[class_indices]
    model = tmdiag.tune(bits, np.array(labels)[class_indices], effort="quick", max_clauses=160)
    model.save("m.json")
    np.savetxt("new.txt", bits[: len(labels)], "%d")
    lines = run_command("predict", "m.json", "new.txt").stdout.split()
    assert lines == [f'"\'{label}"' for label in labels[:4]] + [
        f'"{label}"' for label in labels[4:]
    ]
    assert run_command("predict", "m.json", "new.txt", "--raw").stdout.split() == labels
