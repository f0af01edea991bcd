"""The Nim kit's experiments through HTTP, against an independent implementation's figures.

Case A is a planted rule, and case B has its labels shuffled. Each tolerance is the seed noise.
"""

import pytest

from testing.datasets import make_planted_workload, make_shuffled_workload
from testing.workloads import pack_samples

pytestmark = [pytest.mark.integration, pytest.mark.slow]

MACHINE = {"nClauses": 40, "nStates": 64, "sValue": 3.0}
CASES = {"A": make_planted_workload(), "B": make_shuffled_workload()}


def post_diagnosis(http, case, *, spec=None, **options):
    workload = CASES[case]
    body = {
        "samples": pack_samples(workload.X, workload.Y),
        "machine": MACHINE,
        "spec": spec,
        "options": options,
    }
    response = http.post("/v1/diagnose", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def test_a_planted_rule_matches_the_reference_figures(http):
    report = post_diagnosis(http, "A", spec="draft")
    automata = report["automata"]
    assert automata["verdict"] == "settling"
    assert automata["settledness"]["mean"] == pytest.approx(0.967, abs=0.012)
    assert automata["settledness"]["settledFraction"] == pytest.approx(0.995, abs=0.012)
    assert automata["settlednessTrend"]["trend"] == "rising"
    assert automata["diversity"]["overall"] == pytest.approx(0.166, abs=0.025)
    assert automata["disagreement"]["overall"] == pytest.approx(0.013, abs=0.025)
    assert automata["churn"]["trend"] == automata["churn"]["clauses"]["trend"] == "falling"
    assert automata["churn"]["early"] == pytest.approx(2.5e-4, rel=0.35)
    assert automata["churn"]["late"] < 6e-5
    assert report["diagnosis"]["cause"] == "healthy"
    rule = report["clauses"]["necessaryLiterals"][2]["text"]
    assert rule == "class=2 NEEDS dist-wall<50 AND lat DEAD-ON -18..+18"
    significant_blocks = {
        block["name"] for block in report["ablation"]["dropped"] if block["isReal"]
    }
    assert significant_blocks == {"dist-wall", "draft-4..41", "lat"}
    assert report["curve"]["trend"] == "rising"
    control = report["data"]["shuffledControl"]
    assert control["margin"] < control["noise"]


def test_shuffled_labels_match_the_reference_figures(http):
    report = post_diagnosis(http, "B")
    automata = report["automata"]
    assert automata["verdict"] == "mixed"
    assert automata["settledness"]["mean"] == pytest.approx(0.720, abs=0.02)
    assert automata["settledness"]["settledFraction"] == pytest.approx(0.803, abs=0.025)
    assert automata["diversity"]["overall"] == pytest.approx(0.012, abs=0.005)
    assert automata["disagreement"]["overall"] == pytest.approx(0.293, abs=0.04)
    assert automata["churn"]["trend"] == "flat"
    assert automata["churn"]["early"] == pytest.approx(1.0e-3, rel=0.15)
    assert automata["churn"]["late"] == pytest.approx(7.1e-4, rel=0.15)
    assert report["diagnosis"]["cause"] == "data"
    assert not any(result["isReal"] for result in report["ablation"]["dropped"])


@pytest.mark.parametrize(
    ("case", "expected"), [("A", [0.911, 0.944, 0.966, 0.969]), ("B", [0.718, 0.713, 0.715, 0.663])]
)
def test_the_inertia_sweep_matches_the_reference_settledness(http, case, expected):
    report = post_diagnosis(http, case, groups=[], epochs=10, inertiaSweep=[16, 32, 64, 128])
    points = report["sweeps"]["inertia"]
    assert [point["settledness"] for point in points] == pytest.approx(expected, abs=0.025)
    assert {point["churnTrend"] == "falling" for point in points} == {case == "A"}


def test_the_s_sweep_matches_the_reference_clause_lengths(http):
    report = post_diagnosis(http, "A", groups=[], epochs=25, sSweep=[1, 1.5, 2, 3, 5, 10, 20])
    s1_point, *points = report["sweeps"]["s"]
    assert s1_point["degenerate"]
    assert not any(point["degenerate"] for point in points)
    lengths = [point["meanLength"] for point in points]
    assert lengths == pytest.approx([1.72, 1.89, 2.30, 3.01, 4.05, 5.17], abs=0.3)
    assert points[-2]["acc"] == pytest.approx(0.99, abs=0.025)
    assert points[-1]["acc"] == pytest.approx(0.93, abs=0.05)
