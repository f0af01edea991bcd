"""Requests of known sizes, for tests and benchmarks of the service."""

import base64
import json
from functools import cache

import numpy as np

from testing.servers import ROOT
from tmdiag import api
from tmdiag.data.request import Request
from tmdiag.evaluation.preparation import prepare_study
from tmdiag.models import tuning

ASYNC_HEADERS = {"Prefer": "respond-async"}


def load_example(name):
    return json.loads((ROOT / "examples" / f"{name}.json").read_text())


def compute_expected_report(body, *, retrains=True):
    """Return the report that the service must give for `body`, computed in this process."""
    return json.loads(_compute_report_json(json.dumps(body), retrains))


@cache
def _compute_report_json(body, retrains):
    return api.run_study(
        prepare_study(Request.from_json(body.encode()), retrains=retrains)
    ).model_dump_json()


def compute_expected_model(body):
    """Return the tuned model's JSON that the service must give for `body`."""
    study = tuning.configure_for_tuning(prepare_study(Request.from_fields(body)))
    return json.loads(api.run_in_process(tuning.tune_model, study).to_json())


def generate_planted_samples(n_rows, n_bits=49, seed=0):
    """Return uniform bits and labels: 2 if bits 0 and 1 are set, else 1 if bits 2 and 3 are."""
    bits = np.random.RandomState(seed).randint(2, size=(n_rows, n_bits), dtype=np.uint8)
    return bits, np.where(bits[:, 0] & bits[:, 1], 2, bits[:, 2] & bits[:, 3])


def pack_samples(bits, labels):
    text = base64.b64encode(np.packbits(bits, axis=1)).decode()
    return {"packedBits": text, "nBits": bits.shape[1], "labels": labels.tolist()}


def make_request(n_rows, *, n_bits=49, n_clauses=40, **options):
    bits, labels = generate_planted_samples(n_rows, n_bits, options.get("seed", 0))
    samples = pack_samples(bits, labels) | {"independent": True}
    return {"samples": samples, "machine": {"nClauses": n_clauses}, "options": options}


def make_quick_request(seed=0):
    """Return a request that takes a few milliseconds."""
    return make_request(100, n_bits=8, n_clauses=8, epochs=2, groups=["automata"], seed=seed)


def make_tuning_request():
    """Return a minimal tuning request."""
    return {"samples": make_request(100, n_bits=8)["samples"], "options": {"effort": "quick"}}


def make_medium_request(seed=0):
    """Return a request of several tasks and about one CPU second, so it can be interrupted."""
    return make_request(3000, n_clauses=200, epochs=60, groups=["accuracy", "automata"], seed=seed)


def make_long_request(**changes):
    """Return a request in which every task takes minutes."""
    return make_request(
        3000, **{"n_clauses": 1000, "epochs": 10_000, "groups": ["accuracy"]} | changes
    )
