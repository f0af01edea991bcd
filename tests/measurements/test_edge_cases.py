"""Degenerate but valid requests produce a report with reasons, without an exception or a NaN."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tmdiag

UNTRAINED_MACHINE = {"nClauses": 2, "nStates": 8, "teams": [[0] * 12] * 2}
BITS = np.random.RandomState(0).randint(2, size=(60, 3))


def to_strict_json(report):
    assert tmdiag.format_report(report)
    return json.loads(report.model_dump_json(), parse_constant=pytest.fail)


def list_finding_ids(report):
    return [finding.id for finding in report.findings]


def test_one_class_is_inconclusive():
    report = tmdiag.diagnose(BITS, [1] * 60, {"nClauses": 2}, effort="quick")
    assert to_strict_json(report)["diagnosis"]["cause"] == "inconclusive"
    assert list_finding_ids(report)[0] == "single-class"


def test_a_class_only_in_the_evaluation_rows_is_reported_as_unseen():
    evaluation = BITS[:10], [2] * 10
    report = tmdiag.diagnose(BITS, BITS[:, 0], {}, eval_samples=evaluation, effort="quick")
    assert to_strict_json(report)["accuracy"]["perClassRecall"] == [None, None, 0]
    assert "unseen-class" in list_finding_ids(report)


def test_an_untrained_machine_without_samples_is_reported_as_collapsed():
    report = tmdiag.inspect(UNTRAINED_MACHINE)
    assert to_strict_json(report)["shape"]["verdict"] == "n/a"
    assert report.automata.verdict == "collapsed"
    assert set(report.unavailable) == {"data", "accuracy", "curve", "ablation", "diagnosis"}
    assert list_finding_ids(report) == ["untrained"]


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    n_rows=st.sampled_from([1, 2, 3, 7, 35]),
    n_bits=st.sampled_from([1, 2, 65]),
    n_classes=st.sampled_from([1, 2, 9]),
    task=st.sampled_from(["classic", "none", "exported", "regression", "multilabel"]),
    extra=st.sampled_from(["nothing", "evaluation", "late labels", "target"]),
)
def test_fewer_than_30_rows_are_inconclusive(n_rows, n_bits, n_classes, task, extra):
    rng = np.random.RandomState(0)
    bits, labels = rng.randint(2, size=(n_rows, n_bits)), rng.randint(n_classes, size=n_rows)
    machine = {"classic": {"nClauses": 2}, "none": None}.get(
        task, {"kind": "weighted", "task": task}
    )
    if task == "exported":
        machine = tmdiag.ClassicTM(n_bits, 9, 4, 8, 3.0, seed=1).fit(bits, labels)
    labels = {"regression": labels * 1.5, "multilabel": np.c_[labels % 2, labels // 5]}.get(
        task, labels
    )
    keywords = {
        "evaluation": {"eval_samples": (1 - bits[:2], labels[:2])},
        "late labels": {"order": np.arange(n_rows), "resolved_at": np.arange(n_rows) + 99},
        "target": {"target_accuracy": 0.9},
    }.get(extra, {})
    report = tmdiag.diagnose(bits, labels, machine, effort="quick", **keywords)
    diagnosis = to_strict_json(report)["diagnosis"]
    if n_rows < 30:
        assert diagnosis["cause"] == "inconclusive"
    if budget := diagnosis["budget"]:
        assert sum(budget.values()) == pytest.approx(1)
