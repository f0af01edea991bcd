import numpy as np
import pytest

import tmdiag
from testing.battles import as_samples, simulate_battle
from testing.opponents import Opponent, slice_columns
from testing.streams import open_stream, post_batch, post_ticks

OPPONENTS = [
    Opponent(noise=0.3),
    Opponent(hold=10, delay=30),
    Opponent("xor", noise=0.1, hold=5),
    Opponent("count", hold=10, delay=60),
    Opponent("rare"),
]


def list_alert_kinds(alerts):
    return [(alert.kind, alert.machine) for alert in alerts]


def collect_alerts(train, count=4000, opponent=OPPONENTS[1], sends_predictions=True):
    """Stream a machine that `train(gun, batch, n_seen)` trains, and return the alerts."""
    ticks, stream, alerts = opponent.generate_ticks(count, 6), open_stream(opponent.machine), []
    gun = tmdiag.ClassicTM(40, 3, 40, 64, 3.0, seed=2)
    for start in range(0, count, 50):
        batch = slice_columns(ticks, start, start + 50)
        fields = {"predictions": gun.predict(batch["bits"])} if sends_predictions else {}
        train(gun, batch, start)
        fields |= {"teams": gun.states.reshape(3, -1)} if start % 250 == 0 else {}
        alerts += post_batch(stream, batch, **fields).alerts
    return alerts


def train_in_order(gun, batch, _):
    gun.fit(batch["bits"], batch["labels"], shuffle=False)


@pytest.mark.parametrize("opponent", OPPONENTS, ids=str)
def test_concept_drift_raises_one_alert_within_500_samples(opponent):
    ticks = opponent.generate_ticks(8000, 7, change_at=5030)
    (alert,) = post_ticks(open_stream(opponent.machine), ticks)
    assert (alert.kind, alert.machine) == ("behaviour-change", None)
    assert 5030 < alert.at_sample <= 5530
    assert abs(alert.since_sample - 5030) <= 150


def test_a_change_from_random_to_predictable_labels_raises_an_alert():
    ticks = Opponent(hold=3).generate_ticks(4000, 8)
    ticks["labels"][:3000] = np.random.default_rng(0).permutation(ticks["labels"][:3000])
    (alert,) = post_ticks(open_stream(Opponent().machine), ticks)
    assert alert.kind == "behaviour-change"
    assert 3000 < alert.at_sample <= 3600


@pytest.mark.parametrize("opponent", [Opponent(hold=20, noise=0.1), Opponent(hold=20, noise=1)])
def test_a_stationary_autocorrelated_stream_raises_no_alert(opponent):
    assert post_ticks(open_stream(opponent.machine), opponent.generate_ticks(25_000, 9)) == []


def find_change_alerts(log, n_bins):
    samples = as_samples(log)
    ticks = {name: samples[name] for name in ("bits", "rounds", "order", "resolvedAt")}
    ticks["labels"] = np.minimum(n_bins - 1, (samples["labels"] + 1) * n_bins // 2).astype(int)
    alerts = post_ticks(open_stream({"nBits": ticks["bits"].shape[1], "nClasses": n_bins}), ticks)
    return [alert for alert in alerts if alert.kind == "behaviour-change"]


@pytest.mark.parametrize(("opponent", "n_bins"), [("circles", 3), ("circles", 15), ("orbiting", 7)])
def test_covariate_shift_alone_raises_no_change_alert(opponent, n_bins):
    assert find_change_alerts(simulate_battle(opponent), n_bins) == []


def test_concept_drift_with_covariate_shift_raises_a_change_alert():
    first, second = simulate_battle("seesaw", ticks=3000), simulate_battle("walls", ticks=3000)
    second["round"] += 10
    (alert,) = find_change_alerts(np.r_[first, second], 7)
    assert abs(alert.since_sample - 3000) <= 200


@pytest.mark.parametrize("interval", [200, 1000])
def test_churn_estimated_from_snapshots_matches_the_twin(interval):
    opponent, gun = Opponent(noise=0.4, hold=5), tmdiag.ClassicTM(40, 3, 40, 64, 3.0, seed=2)
    ticks, stream = opponent.generate_ticks(5000, 13), open_stream(opponent.machine)
    for start in range(0, 5000, interval):
        train_in_order(gun, batch := slice_columns(ticks, start, start + interval), start)
        receipt = post_batch(stream, batch, teams=gun.states.reshape(3, -1))
    assert receipt.real.vitals.churn == pytest.approx(receipt.twin.vitals.churn, rel=0.2)
    assert receipt.real.vitals.churn_trend == receipt.twin.vitals.churn_trend == "falling"


def test_inputs_that_are_constant_within_each_round_raise_no_alert():
    ticks = Opponent(hold=5, noise=0.1).generate_ticks(15_000, 10)
    ticks["bits"][:, 21:30] = np.repeat(ticks["bits"][::1000, 21:30], 1000, axis=0)
    assert post_ticks(open_stream(Opponent().machine), ticks) == []


def test_dead_input_alert_names_only_bits_that_used_to_vary():
    ticks = Opponent(hold=5).generate_ticks(4000, 11)
    ticks["bits"][2000:, 7], ticks["bits"][:, 38:] = 1, 0
    (alert,) = post_ticks(open_stream(Opponent().machine, spec="tm_pattern"), ticks)
    assert (alert.kind, alert.inputs) == ("dead-input", [7])
    assert "distance-band[3]" in alert.message
    assert 2000 < alert.at_sample <= 2600


@pytest.mark.parametrize("sends_predictions", [True, False])
def test_a_correctly_trained_machine_raises_no_alert(sends_predictions):
    assert collect_alerts(train_in_order, sends_predictions=sends_predictions) == []


def test_stopping_training_raises_frozen_and_then_behind_twin():
    def train_until_1500(gun, batch, n_seen):
        if n_seen < 1500:
            train_in_order(gun, batch, n_seen)

    alerts = collect_alerts(train_until_1500, opponent=Opponent(noise=0.2))
    assert list_alert_kinds(alerts) == [("frozen", "real"), ("behind-twin", "real")]
    assert 1500 < alerts[0].at_sample <= 2100


def test_emptying_all_clauses_raises_collapsed():
    def train_and_clear(gun, batch, n_seen):
        train_in_order(gun, batch, n_seen)
        if n_seen >= 2000:
            gun.states = np.minimum(gun.states, 0)

    assert list_alert_kinds(collect_alerts(train_and_clear)).count(("collapsed", "real")) == 1


@pytest.mark.parametrize("sends_predictions", [True, False])
def test_training_on_misaligned_labels_raises_behind_twin(sends_predictions):
    def train_misaligned(gun, batch, _):
        gun.fit(batch["bits"], np.roll(batch["labels"], 25))

    assert list_alert_kinds(
        collect_alerts(train_misaligned, sends_predictions=sends_predictions)
    ) == [("behind-twin", "real")]


def test_a_twin_with_too_many_states_raises_collapsed_and_frozen():
    machine = Opponent().machine | {"kind": "weighted", "nStates": 65536, "taInit": 0}
    alerts = post_ticks(open_stream(machine), Opponent().generate_ticks(2000, 12))
    assert list_alert_kinds(alerts) == [("collapsed", "twin"), ("frozen", "twin")]
