"""Write the synthetic requests that the docs post: python examples/make_requests.py

A gun picks one of three aims. diagnose.json gives it too few clauses to learn the rule, and
inspect.json holds the exported teams of a machine that has enough.
"""

import json
from pathlib import Path

import numpy as np

import tmdiag

SPEC = {
    "blocks": [
        {"name": "distance", "count": 3, "bitNames": ["near", "mid", "far"]},
        {"name": "movement", "count": 3, "bitNames": ["fast", "clockwise", "reversing"]},
        {"name": "wall", "count": 1, "bitNames": ["at wall"]},
        {"name": "noise", "count": 5},
    ]
}
CLASSES = ["head-on", "left", "right"]


def generate_samples(n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Bits (n_rows, 12) laid out as `SPEC`, and their class indices (n_rows,)."""
    rng = np.random.RandomState(7)
    bits = np.hstack([np.eye(3, dtype=int)[rng.randint(3, size=n_rows)], rng.rand(n_rows, 9) < 0.5])
    near, _, _, fast, clockwise, reversing, at_wall = bits.T[:7]
    is_head_on = near & (1 - fast) | at_wall & (1 - fast)
    return bits, np.where(is_head_on, 0, 1 + (clockwise ^ reversing))


def write_request(
    name: str, machine: dict[str, object], bits: np.ndarray, labels: np.ndarray
) -> None:
    rows = ["".join(map(str, row)) for row in bits]
    samples = {"bits": rows, "labels": labels.tolist(), "classes": CLASSES}
    request = {"spec": SPEC, "machine": machine, "samples": samples}
    lines = [f'  "{key}": {json.dumps(value)}' for key, value in request.items()]
    Path(__file__).with_name(name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    bits, labels = generate_samples(1500)
    write_request(
        "diagnose.json", {"nClauses": 2, "nStates": 64, "s": 3.0}, bits[:1000], labels[:1000]
    )

    trained = tmdiag.ClassicTM(12, 3, 20, 64, 5.0, seed=7)
    trained.fit(bits[:1000], labels[:1000], epochs=15)
    teams = trained.states.reshape(3, -1).tolist()
    machine = {"nClauses": 20, "nStates": 64, "s": 5.0, "teams": teams}
    write_request("inspect.json", machine, bits[1000:], labels[1000:])
