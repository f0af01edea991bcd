import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tmdiag
from testing.opponents import Opponent, slice_columns
from testing.streams import open_stream, post_batch, post_ticks
from tmdiag.base.errors import InputError, LimitError
from tmdiag.machine.descriptions import export_learned_arrays
from tmdiag.streams.stream import Stream

SMALL_MACHINE = {"nBits": 2, "nClasses": 2, "nClauses": 4}


def make_samples(count, **columns):
    return {"bits": ["01"] * count, "labels": [1] * count, **columns}


def generate_delayed_ticks(count, seed, in_resolution_order):
    """Short rounds with label delays from 0 to 40 ticks, so that labels resolve out of order."""
    ticks = Opponent(noise=0.1, hold=3).generate_ticks(count, seed)
    rounds, order = np.divmod(np.arange(count), 170)
    resolved_at = order + np.random.default_rng(seed).integers(0, 41, count)
    ticks |= {"rounds": rounds, "order": order, "resolvedAt": resolved_at}
    sequence = np.lexsort([resolved_at, rounds]) if in_resolution_order else np.arange(count)
    return {name: column[sequence] for name, column in ticks.items()}


def dump_results(stream):
    return stream.build_status().model_dump(exclude={"next_seq"}), stream.build_timeline()


def test_twin_predicts_each_sample_and_trains_only_on_resolved_labels():
    ticks = generate_delayed_ticks(500, 1, in_resolution_order=False)
    ticks["resolvedAt"] += 1
    stream = open_stream(Opponent().machine)
    gun, pending, hits = stream.config.initial_machine.copy(), [], 0
    for row in range(500):
        for index in list(pending):
            is_round_over = ticks["rounds"][index] < ticks["rounds"][row]
            if is_round_over or ticks["resolvedAt"][index] <= ticks["order"][row]:
                pending.remove(index)
                gun.fit(ticks["bits"][[index]], ticks["labels"][[index]], shuffle=False)
        hits += gun.predict(ticks["bits"][[row]])[0] == ticks["labels"][row]
        pending.append(row)

    status = post_batch(stream, ticks)
    assert np.array_equal(stream.state.twin.machine.states, gun.states)
    assert (status.accuracy, status.samples_pending) == (hits / 500, len(pending))
    assert status.baseline_accuracy == np.bincount(ticks["labels"]).max() / 500


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 700), max_size=12), st.booleans(), st.sampled_from(range(4)))
def test_results_do_not_depend_on_batch_boundaries(cuts, in_resolution_order, n_time_columns):
    ticks = generate_delayed_ticks(700, 2, in_resolution_order and n_time_columns == 3)
    for name in ["rounds", "order", "resolvedAt"][n_time_columns:]:
        del ticks[name]
    unsplit, split = open_stream(Opponent().machine), open_stream(Opponent().machine)
    post_ticks(unsplit, ticks)
    post_ticks(split, ticks, cuts)
    assert np.array_equal(unsplit.state.twin.machine.states, split.state.twin.machine.states)
    assert dump_results(unsplit) == dump_results(split)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"nStates": 1000},
        {"kind": "weighted"},
        {"kind": "weighted", "task": "binary"},
        {"kind": "fuzzy", "nStates": 256, "s": 10, "LF": 2, "L": 4},
    ],
    ids=str,
)
def test_a_restored_stream_continues_identically(settings):
    opponent = Opponent("xor", hold=3, delay=20)
    ticks, stream = opponent.generate_ticks(2500, 3, 1850), open_stream(opponent.machine | settings)
    post_ticks(stream, slice_columns(ticks, 0, 1830))
    twin = stream.state.twin.machine
    post_batch(stream, **export_learned_arrays(twin))
    restored = Stream.restore(stream.config, stream.save())
    alerts = post_ticks(stream, slice_columns(ticks, 1830, 2500))
    assert "behaviour-change" in [alert.kind for alert in alerts]
    assert post_ticks(restored, slice_columns(ticks, 1830, 2500)) == alerts
    assert restored.save() == stream.save()


def test_saved_state_keeps_the_keys_of_earlier_releases():
    stream = open_stream(Opponent().machine, options={"metric": "balanced"})
    post_batch(stream, Opponent().generate_ticks(400, 0), teams=[[0] * 3200] * 3)
    state = json.loads(stream.save())
    assert state.keys() >= {"tally", "seen", "dropped", "odometer", "still", "labelling"}
    assert state["tally"].keys() == {"class_counts", "hits", "recent", "earnings"}
    assert state["tally"]["earnings"].keys() == {"by_class", "blind", "recent"}
    assert state["twin"].keys() == {"machine", "pending", "learned", "flips", "peers"}
    assert state["real"].keys() >= {"tally", "last", "snapshots", "odometer", "faced"}
    assert state["real"]["last"].keys() >= {"still_since", "doubts"}
    assert state["inputs"].keys() == {"toggles", "lively_steps", "rest", "longest_rest"}
    assert state["log"].keys() == {"count", "collected", "latest", "standing"}
    assert state["changes"].keys() >= {"witnesses", "of_hits", "of_slips", "of_labels", "suspicion"}


def test_state_and_timeline_are_bounded_on_a_long_stream():
    ticks, stream = Opponent().generate_ticks(45_000, 4), open_stream(Opponent().machine)
    post_ticks(stream, slice_columns(ticks, 0, 19_900))
    size = len(stream.save())
    post_ticks(stream, slice_columns(ticks, 19_900, 45_000))
    sample_counts = [point.samples_seen for point in stream.build_timeline().points]
    assert sample_counts == [*range(400, 45_000, 400), 45_000]
    assert len(stream.save()) < 1.1 * size


def test_snapshot_vitals_match_an_inspection():
    ticks, stream = Opponent().generate_ticks(400, 5), open_stream(Opponent().machine)
    gun = tmdiag.ClassicTM(40, 3, 40, 64, 3.0, seed=9)
    assert post_batch(stream, slice_columns(ticks, 0, 0)).health_line_of == "twin"
    for start in range(0, 400, 100):
        batch = slice_columns(ticks, start, start + 100)
        gun.fit(batch["bits"], batch["labels"])
        status = post_batch(stream, batch, teams=gun.export_teams(), predictions=batch["labels"])

    report, vitals = tmdiag.inspect(gun, ticks["bits"], ticks["labels"]), status.real.vitals
    assert (status.health_line_of, status.health_line) == ("real", vitals.health_line)
    assert vitals.settledness == report.automata.settledness.mean
    assert vitals.disagreement == pytest.approx(report.automata.disagreement.overall)
    assert vitals.mean_length == report.shape.summary.mean_length
    assert vitals.churn == pytest.approx(status.twin.vitals.churn, rel=0.3)
    assert (status.accuracy_of, status.accuracy) == ("real", 1.0)
    assert status.twin.score.accuracy < 1


def test_nim_kit_samples_with_named_classes_are_accepted():
    stream = open_stream(SMALL_MACHINE, classes=["left", "right"])
    samples = [
        {"lits": [0, 1, 1, 0], "label": "right", "order": 0, "prediction": "right"},
        {"lits": [1, 1, 0, 0], "label": "left", "order": 1, "prediction": "right"},
        {"lits": [1, 0, 0, 1], "label": "left", "order": 2},
    ]
    score = post_batch(stream, samples).real.score
    assert (score.samples, score.accuracy) == (2, 0.5)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({}, "needs samples or a snapshot"),
        ({"samples": make_samples(2, bits=["011", "011"], order=[90, 91])}, "3 bits, but 2"),
        ({"samples": make_samples(2, labels=[0, 2], order=[90, 91])}, "samples.labels, row 1"),
        (
            {"samples": make_samples(1, labels=["left"], order=[90])},
            "open the stream with `classes`",
        ),
        ({"samples": make_samples(2)}, "order: must be in every batch or in none"),
        ({"samples": make_samples(2, order=[90, 0])}, "order, row 1: restarts .* `rounds`"),
        ({"samples": make_samples(1, order=[90]), "predictions": [0, 1]}, "2 entries for 1 rows"),
        (
            {"samples": make_samples(2, order=[90, 91]), "predictions": [None, 5]},
            "predictions, row 1",
        ),
        ({"samples": make_samples(1, order=[90]), "teams": [[0] * 15] * 2}, "teams, row 0: has 15"),
        ({"teams": [[65] * 16] * 2}, "65 is not a state"),
        ({"states": [[[0]]]}, "a classic machine exports teams"),
    ],
)
def test_an_invalid_batch_is_rejected_and_leaves_the_state_unchanged(batch, message):
    stream = open_stream(SMALL_MACHINE)
    post_batch(stream, make_samples(90, order=list(range(90))))
    before = stream.save()
    with pytest.raises(InputError, match=message):
        post_batch(stream, **batch)
    assert stream.save() == before


def test_a_late_sample_is_not_a_clock_restart():
    order = [0, 1, 2, 20, 21, 22, 3, 23, 4]
    assert post_batch(open_stream(SMALL_MACHINE), make_samples(9, order=order)).samples_seen == 9


def test_too_many_unresolved_labels_are_rejected():
    with pytest.raises(LimitError, match="same clock as order"):
        post_batch(open_stream(SMALL_MACHINE), make_samples(10_001, resolvedAt=[1e12] * 10_001))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"machine": {"nClasses": 2}}, "machine.nBits: is needed"),
        ({"machine": {"nBits": 2}}, "machine.nClasses: is needed"),
        ({"machine": SMALL_MACHINE, "spec": "draft"}, "spec: gives 49 bits"),
        ({"machine": SMALL_MACHINE, "classes": ["a", "b", "c"]}, "classes: there are 3 classes"),
        ({"machine": SMALL_MACHINE | {"kind": "weighted", "task": "regression"}}, "needs classes"),
    ],
)
def test_an_invalid_create_request_is_rejected(fields, message):
    with pytest.raises(InputError, match=message):
        open_stream(**fields)
