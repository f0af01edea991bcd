"""Write shots.csv, the synthetic gun log that the docs use: python examples/make_shots.py"""

import csv
import random
from pathlib import Path

rng = random.Random(7)


def generate_shot(round_number: int, turn: int) -> dict[str, object]:
    """One row of the log. The outcome follows a fixed rule, with 3% label noise."""
    distance, speed = rng.uniform(60, 800), rng.uniform(0, 8)
    wall = rng.choice(["open", "open", "side", "corner"])
    is_easy = distance < 220 or (speed < 3 and distance < 600) or (wall == "corner" and speed < 6)
    is_hit = is_easy != (rng.random() < 0.03)
    return {
        "round": round_number,
        "turn": turn,
        "distance": round(distance, 1),
        "lateral_speed": round(speed, 2),
        "wall": wall,
        "reversing": int(rng.random() < 0.2),
        "enemy_energy": rng.randint(1, 100) if rng.random() < 0.95 else "",
        # Known only once the bullet has landed, so it leaks the label.
        "miss_by": round(rng.uniform(0, 18) if is_hit else rng.uniform(18.1, 200), 1),
        "outcome": "hit" if is_hit else "miss",
    }


if __name__ == "__main__":
    rows = [generate_shot(number, turn) for number in range(1, 11) for turn in range(30, 1230, 15)]
    with Path(__file__).with_name("shots.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
