"""The estimates by which jobs are admitted are upper bounds of their memory."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from testing.streams import open_stream, post_batch
from tmdiag.base.errors import InputError, LimitError
from tmdiag.base.limits import Limits
from tmdiag.data.request import Request
from tmdiag.diagnosis import pipeline
from tmdiag.diagnosis.cost import estimate_job_cost
from tmdiag.diagnosis.learners import import_learners
from tmdiag.evaluation.preparation import prepare_study
from tmdiag.io.text import parse_json

KINDS = {
    "classic": lambda side: {},
    "wide states": lambda side: {"nStates": 1000},
    "coalesced": lambda side: {"kind": "weighted"},
    "banked": lambda side: {"kind": "weighted", "coalesced": False},
    "convolutional": lambda side: {"kind": "weighted", "dim": [side, side], "patchDim": [2, 2]},
    "fuzzy": lambda side: {"kind": "fuzzy"},
}
_MAX_OVERESTIMATE = 12


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def generate_cases(kind, count):
    """Yield random machines and samples, each dominated by its bits, classes or clauses."""
    rng = np.random.default_rng(list(kind.encode()))
    for _ in range(count):
        shares = rng.dirichlet([0.5] * 3)
        side = int(2 * 20 ** shares[0])
        n_classes, n_clauses = int(2 * 150 ** shares[1]), 2 * int(6000 ** shares[2])
        n_rows = int(rng.integers(20, 200))
        bits, labels = rng.integers(0, 2, (n_rows, side**2)), rng.integers(0, n_classes, n_rows)
        sizes = {"nBits": side**2, "nClasses": n_classes, "nClauses": n_clauses}
        yield KINDS[kind](side) | sizes, {"bits": bits, "labels": labels}


@pytest.fixture(scope="module", autouse=True)
def _compile_kernels():
    """Compile first, so that the compiler's memory is not measured."""
    import_learners()
    for kind in KINDS.values():
        samples = {"bits": np.eye(9, dtype=int), "labels": np.arange(9) % 2}
        machine = kind(3) | {"nBits": 9, "nClasses": 2}
        serialize_report(make_study(machine, samples))
        open_stream(machine).warm_up_kernels()


def make_study(machine, samples, spec=None, **overrides):
    options = {"epochs": 1, "groups": ["clauses", "features", "accuracy", "automata", "shape"]}
    fields = {"samples": samples | {"independent": True}, "machine": machine, "spec": spec}
    return prepare_study(Request.from_fields(fields | {"options": options | overrides}))


def serialize_report(study):
    with ThreadPoolExecutor(1) as executor:
        pickle.loads(pickle.dumps(pipeline.generate_report(study, executor))).model_dump_json()


@pytest.mark.parametrize("kind", KINDS)
def test_report_memory_is_within_its_estimate(kind):
    for machine, samples in generate_cases(kind, 3):
        study = make_study(machine, samples)
        cost, peak = (
            estimate_job_cost(study),
            measure_peak_bytes(lambda study=study: serialize_report(study)),
        )
        assert peak <= cost.task_bytes <= _MAX_OVERESTIMATE * peak + 2**25, machine
        assert len(pickle.dumps(study)) <= cost.study_bytes + 2**14


def make_noise(n_rows, n_bits, labels=(0, 1)):
    bits = np.random.default_rng(0).integers(0, 2, (n_rows, n_bits))
    return {"bits": bits, "labels": [labels[row % len(labels)] for row in range(n_rows)]}


def make_export(n_clauses, n_bits):
    teams = np.random.default_rng(0).integers(-60, 2, (2, n_clauses * 2 * n_bits))
    return {"nClauses": n_clauses, "teams": teams}


LONG_CLAUSES = {"nClauses": 200, "s": 50, "T": 200}
VERBOSE_STUDIES = {
    "many rules": lambda: make_study(LONG_CLAUSES, make_noise(20, 1000), topClauses=10_000),
    "many explanations": lambda: make_study(
        LONG_CLAUSES, make_noise(20, 1000), explainRows=[*range(20)]
    ),
    "a long block name": lambda: make_study(
        LONG_CLAUSES, make_noise(20, 100), {"blocks": [{"name": "x" * 2000, "count": 100}]}
    ),
    "a long class name": lambda: make_study(LONG_CLAUSES, make_noise(20, 8, ["a" * 100_000, "b"])),
    "exported teams": lambda: make_study(make_export(2000, 500), make_noise(20, 500)),
}


@pytest.mark.parametrize("case", VERBOSE_STUDIES)
def test_estimate_covers_the_reports_listings(case):
    study = VERBOSE_STUDIES[case]()
    peak = measure_peak_bytes(lambda: serialize_report(study))
    assert 2**22 < peak <= estimate_job_cost(study).task_bytes <= _MAX_OVERESTIMATE * peak + 2**25


def test_block_names_are_limited_before_they_are_expanded_per_bit():
    spec = {"blocks": [{"name": "x" * 50_000, "count": 20_000}]}
    request = Request.from_fields({"samples": make_noise(2, 20_000), "spec": spec})

    def assert_rejected():
        with pytest.raises(LimitError, match="spec: memory"):
            prepare_study(request, limits=Limits({"memory": 2**33}))

    assert measure_peak_bytes(assert_rejected) < 2**22
    assert measure_peak_bytes(lambda: request.spec.describe(19_999)) < 2**18


def test_estimate_counts_experiments_that_exceed_their_budget():
    machine, samples = {"nClauses": 100_000}, make_noise(20, 256)
    one_bit, all_bits = (
        estimate_job_cost(
            make_study(machine, samples, groups=["ablation"], scrambleBits=[*range(n)])
        ).seconds
        for n in (1, 256)
    )
    assert all_bits > 3 * one_bit


@pytest.mark.slow
def test_a_small_diagnosis_is_within_its_estimate_and_light():
    rng = np.random.default_rng(0)
    samples = {"bits": rng.integers(0, 2, (300, 8)), "labels": rng.integers(0, 2, 300)}
    options = {"effort": "quick", "groups": ["diagnosis"]}
    fields = {"samples": samples, "machine": {"nClauses": 10}, "options": options}
    study = prepare_study(Request.from_fields(fields))
    assert (
        measure_peak_bytes(lambda: serialize_report(study))
        <= estimate_job_cost(study).task_bytes
        < 2**27
    )


@pytest.mark.parametrize("kind", KINDS)
def test_stream_memory_is_within_its_estimate(kind):
    for machine, samples in generate_cases(kind, 2):

        def run_stream(machine=machine, samples=samples):
            post_batch(stream := open_stream(machine), samples)
            stream.save()

        estimate = open_stream(machine).config.cost.estimate_peak_bytes(200)
        peak = measure_peak_bytes(run_stream)
        assert peak <= estimate <= _MAX_OVERESTIMATE * peak + 2**25, machine


@pytest.mark.parametrize(
    "fields",
    [
        {"spec": {"blocks": [{}] * 100_000}},
        {"samples": {"bits": ["1"], "labels": [0], "classes": [0] * 100_000}},
        {"options": {"payoff": [["a"] * 300] * 300}},
        {"options": dict.fromkeys(map(str, range(100_000)))},
    ],
    ids=["models", "names", "nested", "unknown fields"],
)
def test_validation_memory_does_not_grow_with_the_error_count(fields):
    def assert_rejected():
        with pytest.raises(InputError, match=next(iter(fields))):
            Request.from_fields(fields)

    assert measure_peak_bytes(assert_rejected) < 2**20


@pytest.mark.parametrize("item", [b"0", b"-100", b"0.5", b"[]", b'"#"', b'{"a": [1], "b": 2}'])
def test_json_is_rejected_if_parsing_would_exceed_the_memory_limit(item):
    text = b"[" + b", ".join(item.replace(b"#", b"%d" % k) for k in range(20_000)) + b"]"
    peak = measure_peak_bytes(lambda: parse_json(text))
    with pytest.raises(LimitError, match="memory"):
        parse_json(text, Limits({"memory": peak}))
    parse_json(text, Limits({"memory": _MAX_OVERESTIMATE * peak}))
