"""A simulated duel: a Tsetlin gun aims at three opponents, and streams its samples to the service.

Start `make serve`, then run `.venv/bin/python examples/duel.py`. The predictable opponent ends in
the cause `healthy`, the random one in `data`, and the one that switches strategy raises an alert.
"""

import random
import sys
from collections import deque

import numpy as np

import tmdiag
from tmdiag.client import Client, ServiceError

N_ROUNDS, TICKS_PER_ROUND, FLIGHT_TICKS = 8, 1000, 20
BATCH_SIZE, SNAPSHOT_INTERVAL = 100, 500
FEATURES = {
    "distance": ["close", "middle", "far"],
    "heading": ["clockwise", "anticlockwise"],
    "wall": ["wall ahead", "wall behind", "open field"],
    "speed": ["slow", "fast"],
    "energy": ["weak", "even", "strong"],
}
BIT_NAMES = [name for names in FEATURES.values() for name in names]
REVERSE, STOP, RUN_ON = range(3)


def move_predictably(state, _round):
    if state["wall"] == "wall ahead":
        return REVERSE
    return STOP if state["distance"] == "far" else RUN_ON


def move_randomly(_state, _round):
    return random.choice([REVERSE, STOP, RUN_ON])


def move_with_rule_change(state, round_number):
    if round_number < N_ROUNDS // 2:
        return move_predictably(state, round_number)
    if state["distance"] == "close":
        return REVERSE
    return STOP if state["energy"] == "weak" else RUN_ON


def simulate_waves(opponent, gun):
    """Yield resolved samples. The gun predicts each tick, and trains `FLIGHT_TICKS` later."""
    for round_number in range(N_ROUNDS):
        state = {feature: random.choice(names) for feature, names in FEATURES.items()}
        in_flight = deque()
        for tick in range(TICKS_PER_ROUND + FLIGHT_TICKS):
            if tick >= FLIGHT_TICKS:
                wave = in_flight.popleft()
                gun.fit([wave["bits"]], [wave["labels"]])
                yield wave | {"rounds": round_number, "resolved_at": tick}
            for feature, names in FEATURES.items():
                if random.random() < 0.25:  # consecutive ticks are correlated
                    state[feature] = random.choice(names)
            bits = np.array([name in state.values() for name in BIT_NAMES], np.uint8)
            aim, label = int(gun.predict([bits])[0]), opponent(state, round_number)
            in_flight.append({"bits": bits, "labels": label, "predictions": aim, "order": tick})


def run_duel(client, name, opponent):
    """Stream a battle against `opponent`, print its progress, and return the closed stream."""
    print(f"\nAgainst the {name} opponent")
    gun = tmdiag.ClassicTM(len(BIT_NAMES), 3, n_clauses=20, n_states=64, s=3.0, T=5, seed=1)
    blocks = [
        {"name": key, "count": len(names), "bitNames": names} for key, names in FEATURES.items()
    ]
    stream = client.open_stream(gun, name=f"duel: {name}", spec={"blocks": blocks})
    batch = []
    for count, wave in enumerate(simulate_waves(opponent, gun), 1):
        batch.append(wave)
        if len(batch) < BATCH_SIZE:
            continue
        columns = {key: [sample[key] for sample in batch] for key in wave}
        receipt = stream.send(**columns, snapshot=None if count % SNAPSHOT_INTERVAL else gun)
        batch.clear()
        for alert in receipt.alerts:
            print(f"  ALERT at sample {alert.at_sample}: {alert.message}")
        if count % (2 * TICKS_PER_ROUND) == 0:
            scores = f"{receipt.accuracy:.0%}, baseline {receipt.baseline_accuracy:.0%}"
            print(f"  {count} samples: {scores}")
    print(f"  {receipt.health_line}")
    stream.close()
    return stream


def main():
    random.seed(1)
    with Client() as client:
        for name, opponent in ("predictable", move_predictably), ("random", move_randomly):
            diagnosis = run_duel(client, name, opponent).diagnose().diagnosis
            print(f"  cause: {diagnosis.cause}. {diagnosis.summary}")
        run_duel(client, "switching", move_with_rule_change)


if __name__ == "__main__":
    try:
        main()
    except ServiceError as error:
        sys.exit(f"{error}\nIs `make serve` running, and TMDIAG_URL its address?")
