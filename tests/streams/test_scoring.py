"""Raw labels, `within`, and the running score in each metric."""

import json

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, r2_score

import tmdiag
from testing.battles import as_samples, simulate_battle
from testing.opponents import Opponent, slice_columns
from testing.reference_gun import ReferenceGun
from testing.streams import open_stream, post_batch, post_ticks
from tmdiag.streams.batches import parse_batch
from tmdiag.streams.export import ExportSelection, StreamExport
from tmdiag.streams.schemas import BatchRequest
from tmdiag.streams.stream import Stream

TICKS = as_samples(simulate_battle("circles", ticks=4000))
MACHINE = {"nBits": TICKS["bits"].shape[1], "nClasses": 7}
SMALL_MACHINE = {"nBits": 2, "nClasses": 5}
PAYOFF = np.array([[1, 0, 0], [-1, 3, 0], [-5, 0, 9]])


def test_hit_rate_and_its_constant_baseline_match_direct_computation():
    aims = TICKS["labels"] + np.random.default_rng(0).normal(0, 0.1, 4000)
    stream = open_stream(MACHINE)
    post_ticks(stream, TICKS | {"predictions": aims}, [1, 777])
    status, hits = stream.build_status(), np.abs(aims - TICKS["labels"]) <= TICKS["within"]
    errors = np.abs(np.linspace(-1, 1, 401)[:, None] - TICKS["labels"])
    assert (status.metric, status.accuracy) == ("hit", pytest.approx(hits.mean()))
    assert status.real.score.recent_accuracy == pytest.approx(hits[-1000:].mean())
    baseline = (errors <= TICKS["within"]).mean(axis=1).max()
    assert status.baseline_accuracy == pytest.approx(baseline, abs=0.01)
    assert baseline + 0.1 < status.twin.score.accuracy < status.twin.score.plain_accuracy


@pytest.mark.parametrize(
    ("options", "score"),
    [
        ({"metric": "balanced"}, balanced_accuracy_score),
        ({"metric": "r2"}, r2_score),
        ({"payoff": PAYOFF.tolist()}, lambda labels, y_pred: PAYOFF[labels, y_pred].mean()),
        ({"within": 1}, lambda labels, y_pred: (np.abs(labels - y_pred) <= 1).mean()),
    ],
)
def test_each_metric_matches_its_reference_across_batches_and_a_restore(options, score):
    ticks = Opponent(noise=0.2).generate_ticks(1500, 0)
    labels, y_pred = ticks["labels"], Opponent().generate_ticks(1500, 0)["labels"]
    ticks["predictions"], stream = y_pred, open_stream(Opponent().machine, options=options)
    initial_config = stream.config
    post_ticks(stream, slice_columns(ticks, 0, 640), [7])
    stream = Stream.restore(initial_config, stream.save())
    real = post_batch(stream, slice_columns(ticks, 640, 1500)).real.score
    assert real.accuracy == pytest.approx(score(labels, y_pred))
    assert real.recent_accuracy == pytest.approx(score(labels[500:], y_pred[500:]))
    baseline = max(score(labels, np.full(1500, k)) for k in range(3))
    assert real.baseline_accuracy == pytest.approx(0 if score is r2_score else baseline)


@pytest.mark.parametrize(("prediction", "hits"), [(0.0, 1), (2, 1), (0, 0), (0.5, 0)])
def test_label_0_is_a_guess_factor_and_an_int_prediction_is_a_bin(prediction, hits):
    sample = {"bits": "01", "label": 0, "within": 0.1, "prediction": prediction}
    stream = open_stream(SMALL_MACHINE)
    assert post_batch(stream, [sample]).accuracy == hits
    assert post_batch(stream, [sample | {"label": -0.4}]).samples_seen == 2


@pytest.mark.parametrize(
    ("options", "batches", "message"),
    [
        ({}, [{"labels": [0.5]}], "labelRange"),
        ({}, [{"labels": [12.5], "within": 3}], "labelRange"),
        ({}, [{"labels": [0.5], "within": [-1]}], "a distance"),
        ({}, [{"labels": [0.5], "within": 0.1}, {"labels": [0.5]}], "every batch"),
        ({}, [{"labels": [1]}, {"labels": [1], "within": 1}], "every batch"),
        ({"metric": "hit"}, [{"labels": [1]}], "needed with the metric hit"),
    ],
)
def test_labels_that_cannot_be_scored_are_rejected(options, batches, message):
    stream = open_stream(SMALL_MACHINE, options=options)
    for batch in batches[:-1]:
        post_batch(stream, batch | {"bits": ["01"]})
    with pytest.raises(tmdiag.InputError, match=message):
        post_batch(stream, batches[-1] | {"bits": ["01"]})


@pytest.mark.parametrize(
    ("field", "value", "remedy"),
    [
        ("label", "left", "`classes`"),
        ("prediction", "left", "`classes`"),
        ("label", 5, "`options.labelRange`"),
        ("prediction", 0.5, "`options.labelRange`"),
    ],
)
def test_an_invalid_class_names_the_stream_setting_that_would_allow_it(field, value, remedy):
    with pytest.raises(tmdiag.InputError, match=f"open the stream with {remedy}$"):
        post_batch(open_stream(SMALL_MACHINE), [{"bits": "01", "label": 0} | {field: value}])


@pytest.mark.parametrize("fault", [None, "no-forgetting"])
@pytest.mark.slow
def test_stream_alerts_agree_with_the_full_diagnosis(fault):
    aims = ReferenceGun(MACHINE["nBits"], {"nClasses": 7}, fault).predict_and_train(TICKS)
    stream = open_stream(MACHINE, options={"effort": "quick"})
    batch = BatchRequest.from_fields({"seq": 0, "samples": TICKS, "predictions": aims})
    validated = stream.validate_batch(parse_batch(batch, stream.config))
    receipt = stream.accept_batch(validated)
    export = StreamExport.from_stream(stream, ExportSelection())
    request = json.loads(b"".join(export.iter_json(validated.batch.records)))
    report = tmdiag.diagnose(request.pop("samples"), **request)
    assert (report.diagnosis.metric, report.diagnosis.regime) == ("hit", "live")
    assert report.automata.churn.trend == receipt.twin.vitals.churn_trend
    assert any(alert.kind == "behind-twin" for alert in receipt.alerts) == bool(fault)
    assert any(finding.id == "behind-twin" for finding in report.findings) == bool(fault)
