import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import tmdiag

pytestmark = pytest.mark.slow

TIME_COLUMNS = {"order": "turn", "rounds": "round", "resolved_at": "landed", "within": "width"}


def make_price_table(row_count, seed):
    rng = np.random.RandomState(seed)
    weight, volume = rng.uniform(1, 9, (2, row_count))
    transport = rng.choice(["air", "road", "sea"], row_count)
    price = np.where(transport == "air", "high", np.where(weight > volume, "middle", "low"))
    age = np.where(rng.rand(row_count) < 0.1, np.nan, rng.rand(row_count))
    return pd.DataFrame(
        {"weight": weight, "volume": volume, "way": transport, "age": age, "price": price}
    )


def make_battle_log(row_count=2400):
    """Return a log whose `aim` is a noisy function of `speed` eight rows earlier."""
    rng, turn = np.random.RandomState(0), np.arange(row_count) % 600
    speed = rng.uniform(-8, 8, row_count // 4).repeat(4)
    aim = np.roll(speed, 8) / 10 + rng.normal(0, 0.02, row_count)
    times = {"round": np.arange(row_count) // 600, "turn": turn, "landed": turn + 12, "width": 0.12}
    return pd.DataFrame({**times, "speed": speed, "range": rng.rand(row_count), "aim": aim})


@pytest.fixture(scope="module")
def model():
    return tmdiag.tune(make_price_table(600, 0), effort="quick")


@pytest.fixture(scope="module")
def live_model():
    return tmdiag.tune(
        make_battle_log()[:1500], regime="live", effort="quick", max_clauses=600, **TIME_COLUMNS
    )


def test_accuracy_on_new_raw_rows_matches_the_estimate(model):
    new_rows = make_price_table(2000, 1)
    assert (model.predict(new_rows) == new_rows.price).mean() >= max(0.96, model.accuracy - 0.02)
    assert "way = air" in " ".join(model.rules())
    sizes = [size.clauses for size in model.report.diagnosis.search.sizes]
    assert sizes == sorted(sizes) != []


def test_saved_model_round_trips(model, tmp_path):
    new_rows = make_price_table(200, 1)
    model.save(tmp_path / "model.json")
    new_rows.drop(columns="price").to_csv(tmp_path / "rows.csv", index=False)
    loaded = tmdiag.load_model(tmp_path / "model.json")
    assert loaded.predict(tmp_path / "rows.csv").tolist() == model.predict(new_rows).tolist()
    assert (loaded.accuracy, loaded.rules()) == (model.accuracy, model.rules())


def test_predict_accepts_unseen_values_and_names_a_missing_column(model):
    row = {"weight": 8, "volume": 2, "way": "drone", "age": None}
    assert model.predict([row, row | {"way": "air", "weight": None}])[1] == "high"
    with pytest.raises(tmdiag.InputError, match="lacks the column 'volume'"):
        model.predict(make_price_table(5, 1).drop(columns="volume"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"formatVersion": 2}, "upgrade tmdiag"),
        ({"format": "other"}, "is not a model"),
        ({"classes": ["one"]}, "classes"),
        ({"encoding": {"sources": [], "inputs": [{"columns": [3], "above": [1]}]}}, "encoding"),
        ({"hasTextLabels": False}, "hasTextLabels: is false"),
        ({"values": [1]}, "values: has 1 entries, but `classes` has 3"),
        ({"orderedClasses": {"low": 1}}, "orderedClasses"),
        ({"labelRange": [5, 5]}, "labelRange"),
        (
            {"encoding": {"sources": [{"name": "x"}], "inputs": [{"op": "sum", "columns": [0]}]}},
            "a sum needs 2 columns",
        ),
    ],
)
def test_inconsistent_file_is_rejected(model, change, message):
    with pytest.raises(tmdiag.InputError, match=message):
        tmdiag.load_model(json.dumps(json.loads(model.to_json()) | change).encode())


def test_tuning_keeps_label_values_drops_a_leak_and_ignores_the_executor():
    bits = np.random.RandomState(0).randint(2, size=(300, 6))
    labels = 2 * (bits[:, 0] ^ bits[:, 1]) - 1
    with ThreadPoolExecutor(1) as serial, ThreadPoolExecutor(3) as parallel:
        first, second = (
            tmdiag.tune(np.c_[bits, labels > 0], labels, effort="quick", executor=pool)
            for pool in (serial, parallel)
        )
    assert first.to_json() == second.to_json()
    assert first.predict(np.c_[bits, labels < 0]).tolist() == labels.tolist()
    assert "bit[6]" in first.summary


def test_live_model_uses_lagged_inputs_within_max_clauses(live_model):
    log = make_battle_log()
    assert (abs(live_model.play(log) - log.aim) <= log.width)[1500:].mean() > 0.8
    assert live_model.machine.n_banks * live_model.machine.n_clauses <= 600
    assert live_model.report.diagnosis.derived_inputs[0].name == "speed 8 rows ago"
    shuffled = log.sample(frac=1, random_state=0)
    assert live_model.predict(shuffled).tolist() == live_model.predict(log)[shuffled.index].tolist()


@pytest.mark.parametrize("replacement", [0.9, np.nan])
def test_unresolved_labels_do_not_affect_predictions(live_model, replacement):
    log = make_battle_log()
    changed = log.assign(aim=np.where(log.index > 1000 - 12, replacement, log.aim))
    assert live_model.play(changed)[:1001].tolist() == live_model.play(log)[:1001].tolist()
    assert live_model.play(changed)[1001:].tolist() != live_model.play(log)[1001:].tolist()


def test_ordered_classes_are_predicted_as_class_names():
    table = pd.DataFrame({"a": np.random.RandomState(0).rand(200)})
    table["size"] = np.array(["small", "medium", "large"])[(3 * table.a).astype(int)]
    options = {"task": "ordered", "effort": "quick", "trusted_inputs": ["a"]}
    with pytest.raises(tmdiag.InputError, match="classes: is needed"):
        tmdiag.tune(table, **options)
    model = tmdiag.tune(table, classes="small,medium,large", **options)
    assert (model.predict(table) == table["size"]).mean() > 0.95
    assert (model.play(table) == table["size"])[100:].mean() > 0.8


def test_leak_is_kept_if_no_other_input_has_signal():
    bits = np.random.RandomState(0).randint(2, size=(200, 4))
    model = tmdiag.tune(bits, bits[:, 2], effort="quick")
    assert (model.predict(bits) == bits[:, 2]).all()
    assert "relies on bit[2]" in model.summary
