"""Makes the archive of what a release stores: its data directory, reports, machines and models.

Run it in a checkout of that release:  PYTHONPATH=. python THIS_FILE OUT.tar.xz
"""

import json
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import tmdiag
from testing.servers import ServerProcess

rng = np.random.default_rng(1)
BITS = rng.integers(0, 2, (400, 8))
XOR = BITS[:, 0] ^ BITS[:, 1]
GUN = {"nBits": 8, "nClasses": 2, "nClauses": 10, "nStates": 64, "s": 3}
QUICK = {"effort": "quick", "epochs": 3, "curvePoints": 2}


def make_samples(bits, labels, **columns):
    columns |= {"labels": labels}
    rows = ["".join(map(str, row)) for row in bits]
    return {"bits": rows} | {name: np.asarray(column).tolist() for name, column in columns.items()}


def iter_trained_machines():
    yield "classic", tmdiag.ClassicTM(8, 2, 10, 64, 3.0, seed=1).fit(BITS, XOR, epochs=5)
    for name, labels, settings in [
        ("coalesced", XOR, {}),
        ("banked", XOR, {"coalesced": False}),
        ("convolutional", XOR, {"dim": (4, 2), "patch_dim": (2, 2)}),
        ("binary", XOR, {"task": "binary"}),
        ("multilabel", BITS[:, :2], {"task": "multilabel"}),
        ("regression", BITS[:, :3].sum(1) / 2, {"task": "regression"}),
    ]:
        fields = {"kind": "weighted", "nBits": 8, "nClasses": 2, "nClauses": 10} | settings
        yield name, tmdiag.load_machine(json.dumps(fields).encode()).fit(BITS, labels, epochs=5)


def write_machines(directory):
    sums = {}
    for name, machine in iter_trained_machines():
        sums[name] = machine.score(BITS[:20]).tolist()
        for suffix in ("json", "npz"):
            tmdiag.save_machine(machine, directory / f"{name}.{suffix}")
    return {"bits": BITS[:20].tolist(), "sums": sums}


def iter_requests(exported):
    """Yield (name, keywords of a POST to /v1/diagnose)."""
    noisy, ticks = XOR ^ (rng.random(400) < 0.2), np.arange(400)
    rare = BITS[:, 0] & BITS[:, 1] & BITS[:, 2] & BITS[:, 3]
    amounts = BITS[:, :3] @ [1.5, 2.25, 0.5] + rng.normal(0, 0.1, 400)
    sweeps = {"sSweep": [2, 5], "inertiaSweep": [8], "explainRows": [0], "targetAccuracy": 0.99}
    bodies = {
        "bits": {"samples": make_samples(BITS, noisy), "machine": GUN, "options": QUICK | sweeps},
        "poor": {"samples": make_samples(BITS, XOR), "machine": GUN | {"nClauses": 2, "s": 1}},
        "leak": {"samples": make_samples(BITS, BITS[:, 3])},
        "imbalanced": {"samples": make_samples(BITS, rare), "machine": GUN},
        "regression": {
            "samples": make_samples(BITS, amounts),
            "machine": {"kind": "weighted", "task": "regression", "nClauses": 20, "T": 20},
        },
        "exported": {
            "samples": make_samples(BITS[:300], XOR[:300]),
            "evalSamples": make_samples(BITS[300:], XOR[300:]),
            "machine": exported,
        },
        "ordered": {
            "samples": make_samples(
                BITS, np.where(ticks < 200, XOR, BITS[:, 5]), order=ticks, resolvedAt=ticks + 5
            ),
            "machine": GUN,
        },
    }
    for name, body in bodies.items():
        yield name, {"json": {"options": QUICK} | body}
    size = rng.normal(size=400).round(2)
    table = pd.DataFrame({"size": size, "colour": rng.choice(["red", "grün"], 400), "same": 1})
    table["label"] = np.where((size > 0) & (table.colour == "red"), "yes", "no")
    yield "table", {"content": table.to_csv(index=False), "params": QUICK | {"label": "label"}}


def write_models(directory, http):
    """Save a tuned model of each kind of label. Return its input rows and its predictions."""
    size = rng.normal(size=200).round(2)
    table = pd.DataFrame({"size": size, "colour": rng.choice(["red", "grün"], 200)})
    is_red = table.colour == "red"
    labels = {"text": np.where((size > 0) & is_red, "yes", "no"), "quantity": size * (1 + is_red)}
    rows, predictions = table[:30].to_dict("records"), {}
    for name, column in labels.items():
        content = table.assign(label=column).to_csv(index=False)
        response = http.post("/v1/tune?effort=quick&independent=true", content=content)
        (directory / f"{name}.json").write_bytes(response.raise_for_status().content)
        predicted = tmdiag.load_model(response.content).predict(rows).tolist()
        predictions[name] = {"job": response.headers["location"], "labels": predicted}
    return {"rows": rows, "predictions": predictions}


def write_project(http):
    """File two revisions, of which the second regresses. Return the API's answers by path."""
    for revision, labels in (("r1", XOR), ("r2", rng.integers(0, 2, 400))):
        for case, column in (("walls", XOR), ("crazy", labels)):
            body = {"samples": make_samples(BITS, column), "machine": GUN, "options": QUICK}
            metadata = {"project": "gun", "revision": revision, "case": case}
            http.post("/v1/diagnose", json=body | metadata).raise_for_status()
    paths = ("/v1/projects", "/v1/projects/gun", "/v1/projects/gun/revisions/r2")
    return {path: http.get(path).raise_for_status().json() for path in paths}


def run_stream(http, machine, n_batches):
    """Post batches with a rule change, a bit that becomes constant, and identical snapshots."""
    stream_request = {"name": machine["kind"], "machine": machine, "classes": ["left", "right"]}
    path = http.post("/v1/streams", json=stream_request).raise_for_status().headers["location"]
    batches = []
    for seq in range(n_batches + 1):
        bits, ticks = rng.integers(0, 2, (10, 8)), np.arange(10) + 10 * seq
        bits[:, 7] *= seq < 50
        labels = bits[:, 0] if seq < 120 else bits[:, 1]
        batch = {
            "seq": seq,
            "samples": make_samples(bits, labels, order=ticks, resolvedAt=ticks + 3),
        }
        batch["predictions"] = rng.integers(0, 2, 10).tolist()
        if seq % 50 == 5:
            batch |= {key: machine[key] for key in ("teams", "states", "weights") if key in machine}
        batches.append(batch)
    replies = [
        http.post(f"{path}/batches", json=batch).raise_for_status() for batch in batches[:-1]
    ]
    return path, {"last": batches[-2], "receipt": replies[-1].json(), "next": batches[-1]}


def write_service(directory):
    machines = [
        (directory / f"machines/{name}.json").read_text() for name in ("classic", "coalesced")
    ]
    classic, weighted = map(json.loads, machines)
    with (
        tempfile.TemporaryDirectory() as working_directory,
        ServerProcess(working_directory, data_dir=directory / "data") as server,
    ):
        http, jobs = server.http, {}
        for name, request in iter_requests(classic):
            reply = http.post("/v1/diagnose", headers={"Idempotency-Key": name}, **request)
            (directory / f"reports/{name}.json").write_bytes(reply.raise_for_status().content)
        inspection = {"machine": weighted, "samples": make_samples(BITS, XOR)}
        report = http.post("/v1/inspect", json=inspection).raise_for_status()
        (directory / "reports/inspection.json").write_bytes(report.content)
        streams = dict([run_stream(http, classic, 230), run_stream(http, weighted, 20)])
        http.post(f"{list(streams)[1]}/close")
        pages = [path + page for path in streams for page in ("", "/timeline", "/export")]
        answers = {page: http.get(page).json() for page in pages}
        answers |= write_project(http)
        models = write_models(directory / "models", http)

        endless = {
            "samples": make_samples(BITS, XOR),
            "machine": GUN,
            "options": {"epochs": 100_000},
        }
        jobs["cancelled"] = server.submit_job(endless)
        http.post(f"{jobs['cancelled']}/cancel")
        jobs["failed"] = server.submit_job(endless)
        while server.fetch_status(jobs["failed"]) != "failed":
            for worker in server.list_workers():
                time.sleep(1)
                with suppress(psutil.NoSuchProcess):
                    worker.kill()
        for job in http.get("/v1/jobs").json()["jobs"]:
            answers[f"/v1/jobs/{job['id']}"] = http.get(f"/v1/jobs/{job['id']}").json()
        queued = {"samples": make_samples(BITS, XOR), "machine": GUN, "options": QUICK}
        jobs["queued"] = server.submit_job(queued)
    return {"answers": answers, "streams": streams, "jobs": jobs, "models": models}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, tarfile.open(sys.argv[1], "w:xz") as archive:
        root = Path(temporary)
        for name in ("machines", "models", "reports"):
            (root / name).mkdir()
        expected = write_machines(root / "machines") | write_service(root)
        (root / "expected.json").write_text(json.dumps(expected))
        for path in root.glob("data/*-spare"):  # random bytes that only reserve disk space
            path.unlink()
        for path in sorted(root.iterdir()):
            archive.add(path, path.name)
