import json
from functools import partial

import numpy as np
import pytest
import scipy.stats

import tmdiag
from testing.reports import REPORT_BUILDERS, build_report, make_diagnosed_report, make_finding
from tmdiag import InputError
from tmdiag.diagnosis.checks import CHECKS
from tmdiag.reports.comparison import INFLATING_FINDING_IDS, compare
from tmdiag.saved import read_report


@pytest.mark.parametrize(
    ("after", "direction", "verdict"),
    [
        (0.74, "worse", "regressed"),
        (0.76, "within noise", "unchanged"),
        (0.84, "within noise", "unchanged"),
        (0.86, "better", "improved"),
    ],
)
def test_score_change_must_exceed_the_combined_intervals(after, direction, verdict):
    comparison = compare(
        make_diagnosed_report(machine=0.8, reach=0.03),
        make_diagnosed_report(machine=after, reach=0.04),
    )
    assert comparison.score.noise == pytest.approx(0.05)
    assert (comparison.score.direction, comparison.verdict) == (direction, verdict)


def test_tolerance_is_the_minimum_significant_change():
    old, new = (
        make_diagnosed_report(machine=0.9, reach=0.001),
        make_diagnosed_report(machine=0.895, reach=0.001),
    )
    assert compare(old, new).verdict == "unchanged"
    assert compare(old, new, tolerance=0).verdict == "regressed"
    for tolerance in (-1, 5, float("nan")):
        with pytest.raises(InputError, match="tolerance"):
            compare(old, new, tolerance)


def test_regression_outweighs_improvement():
    shift = make_finding("label-shift", "critical")
    comparison = compare(
        make_diagnosed_report(machine=0.7), make_diagnosed_report(findings=[shift], machine=0.95)
    )
    assert comparison.verdict == "regressed"
    assert comparison.worse == ["label-shift is a new critical finding"]
    assert comparison.better == ["the machine score rose from 0.700 to 0.950"]


def test_removing_a_leak_improves_and_adding_one_regresses():
    leaky = make_diagnosed_report(
        "inconclusive", [make_finding("label-leak", "critical")], machine=1, best=1
    )
    leak_free = make_diagnosed_report("both", machine=0.6, best=0.7)
    assert compare(leaky, leak_free).verdict == "improved"
    assert (compare(leak_free, leaky).verdict, compare(leak_free, leaky).better) == (
        "regressed",
        [],
    )


def test_inflating_finding_ids_match_the_checks():
    expected = {check.id for check in CHECKS if check.effect == "inflates the scores"}
    assert expected == INFLATING_FINDING_IDS


def make_traced_report(blocks, rows="same", spread=0.0, **fields):
    trace = {"rows": rows, "blocks": list(blocks), "seedSpread": spread}
    return make_diagnosed_report(machine=np.mean(blocks), reach=0.08, trace=trace, **fields)


def test_same_rows_use_a_paired_t_interval():
    rng = np.random.default_rng(0)
    old = rng.uniform(0.4, 0.9, 25)
    new = old - 0.04 + rng.normal(0, 0.03, 25)
    paired = compare(make_traced_report(old), make_traced_report(new), tolerance=0)
    low, high = scipy.stats.ttest_rel(new, old).confidence_interval()
    assert paired.score.noise == pytest.approx((high - low) / 2)
    assert (paired.is_paired, paired.verdict) == (True, "regressed")
    assert (
        compare(make_traced_report(old), make_traced_report(new, rows="other")).verdict
        == "unchanged"
    )
    # Real predictions are assumed to have the seed variance of their twins.
    make_live_report = partial(make_traced_report, spread=0.015, machineBasis="predictions")
    assert compare(make_live_report(old), make_live_report(new)).verdict == "unchanged"


def test_different_metrics_fall_back_to_plain_accuracy():
    def make_report(metric, plain, balanced):
        scores = {"baselineAccuracy": 0.5, "machineAccuracy": balanced, "bestAccuracy": balanced}
        fields = {"metric": metric, "balanced": scores | {"hasHiddenSignal": False}}
        if metric == "accuracy":
            return make_diagnosed_report(machine=plain, **fields)
        plain_scores = {"baselineAccuracy": 0.5, "machineAccuracy": plain}
        fields["plain"] = plain_scores | {"interval": (plain - 0.02, plain + 0.02)}
        return make_diagnosed_report(machine=balanced, **fields)

    before = make_report("balanced", plain=0.93, balanced=0.8)
    comparison = compare(before, make_report("accuracy", plain=0.93, balanced=0.8))
    assert (comparison.verdict, comparison.metric, comparison.score.before) == (
        "unchanged",
        "accuracy",
        0.93,
    )
    assert compare(before, make_report("accuracy", 0.93, 0.5)).worse == [
        "the balanced score fell from 0.800 to 0.500"
    ]
    assert (
        compare(make_report("accuracy", 0.8, 0.8), make_report("r2", 0.9, 0.8)).verdict
        == "improved"
    )


def test_different_bin_counts_compare_by_hit_rate():
    bits = np.random.default_rng(0).integers(0, 2, (600, 4))
    factors = bits @ [8, 4, 2, 1] / 7.5 - 1
    options = {"within": 0.08, "independent": True, "groups": ["accuracy"]}
    coarse, fine = (
        tmdiag.diagnose(bits, factors, {"nClasses": bins, "nClauses": 10}, **options)
        for bins in (3, 16)
    )
    comparison = compare(coarse, fine)
    assert (comparison.metric, comparison.verdict) == ("hit", "improved")


def test_rare_class_may_be_absent_from_one_report():
    bits = np.random.default_rng(0).integers(0, 2, (300, 3))

    def make_report(n_grazes):
        labels = np.where(bits[:, 0], "hit", "miss").tolist()
        labels[:n_grazes] = ["graze"] * n_grazes
        return tmdiag.diagnose(bits, labels, {"nClauses": 4}, groups=["data", "accuracy"])

    assert compare(make_report(2), make_report(0)).verdict != "incomparable"
    assert compare(make_report(60), make_report(0)).verdict == "incomparable"


def test_more_severe_finding_counts_as_new():
    old = make_diagnosed_report(
        findings=[
            make_finding("drift", "info"),
            make_finding("overfitted"),
            make_finding("id-column"),
        ]
    )
    new = make_diagnosed_report(
        findings=[make_finding("drift"), make_finding("overfitted", "info")]
    )
    comparison = compare(old, new)
    assert [finding.id for finding in comparison.new_findings] == ["drift"]
    assert [finding.id for finding in comparison.gone_findings] == ["id-column"]


def test_old_seed_variance_widens_the_noise_up_to_a_cap():
    def compute_verdict(old_spread, new_spread, score):
        old, new = (
            make_diagnosed_report(spread=old_spread),
            make_diagnosed_report(machine=score, spread=new_spread),
        )
        return compare(old, new).verdict

    assert compute_verdict(0.015, 0, 0.86) == "unchanged"
    assert compute_verdict(0, 0.3, 0.86) == "regressed"
    assert compute_verdict(0.3, 0.3, 0.8) == "regressed"


def test_reference_score_is_tested_and_best_score_is_not():
    def make_report(best, reference):
        learners = [{"name": "tree", "accuracy": reference, "trainingRows": 100}]
        return make_diagnosed_report("model", machine=0.6, best=best, learners=learners)

    assert compare(make_report(0.99, 0.9), make_report(0.9, 0.9)).verdict == "unchanged"
    assert compare(make_report(0.9, 0.9), make_report(0.8, 0.8)).worse == [
        "the reference score fell from 0.900 to 0.800"
    ]


@pytest.mark.parametrize(
    ("old", "new", "best", "rows", "is_significant"),
    [
        ("healthy", "model", 0.85, 500, True),
        ("healthy", "model", 0.76, 500, False),
        ("data", "both", 0.85, 500, True),
        ("data", "model", 0.85, 500, False),
        ("healthy", "inconclusive", 0.76, 500, False),
        ("healthy", "inconclusive", 0.76, 50, True),
    ],
)
def test_worse_cause_counts_only_if_significant(old, new, best, rows, is_significant):
    before = make_diagnosed_report(old, machine=0.7, best=0.74, rowsScored=500)
    after = make_diagnosed_report(new, machine=0.7, best=best, rowsScored=rows)
    assert compare(before, after).worse == [f"the cause went from {old} to {new}"] * is_significant
    assert compare(after, before).verdict == ("improved" if is_significant else "unchanged")
    assert bool(compare(before, after).notes) != is_significant


@pytest.mark.parametrize(
    ("other", "note"),
    [
        ("regression", "the other by R²"),
        ("many classes", "different classes"),
        ("inspection", "may have seen"),
        ("no groups", "has no score"),
    ],
)
def test_reports_of_different_problems_are_incomparable(other, note):
    comparison = compare(build_report("classic"), build_report(other))
    assert comparison.verdict == "incomparable"
    assert note in " ".join(comparison.notes)
    assert {difference.direction for difference in comparison.differences} <= {"not judged"}


def test_changed_settings_are_listed():
    changes = compare(build_report("classic"), build_report("binary")).settings
    assert ("kind", "classic", "weighted") in [
        (change.setting, change.before, change.after) for change in changes
    ]
    assert "s" not in [change.setting for change in changes]


@pytest.mark.parametrize("kind", REPORT_BUILDERS)
def test_saved_report_round_trips(kind):
    report_json = build_report(kind).model_dump_json()
    job_json = f'\ufeff{{"status": "done",\r\n"report": {report_json}}}\r\n'
    for text in (report_json, job_json):
        assert read_report(text.encode()).model_dump_json() == report_json


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (b"", "is empty"),
        (b"<!doctype html>", "is not JSON"),
        ("{}".encode("utf-16"), "UTF-8"),
        ([1], "is not a report"),
        ({"samples": {}}, "is not a report"),
        ({"status": 422, "detail": "bad row"}, "an error from the service, not a report: bad row"),
        ({"kind": "diagnose", "status": "queued", "report": None}, "its status is 'queued'"),
        ({"schemaVersion": 99, "subject": {}}, "upgrade tmdiag"),
        ({"subject": {}}, "healthLine: Field required"),
    ],
)
def test_read_report_identifies_other_documents(document, message):
    with pytest.raises(InputError, match=message):
        read_report(document if isinstance(document, bytes) else json.dumps(document).encode())
