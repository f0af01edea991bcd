"""Simulated battles, as logs with a row and a virtual wave for each tick.

The opponents move by Robocode's rules, in the manner of its sample bots. Nothing is fired, so each
keeps to one way of moving from the first round to the last.
"""

import cmath
import math

import numpy as np

WIDTH, HEIGHT, HALF_BOT = 800, 600, 18
TOP_SPEED, BULLET_SPEED = 8, 14
ESCAPE_ANGLE = math.asin(TOP_SPEED / BULLET_SPEED)
INPUTS = (
    *("distance", "abs_lat_vel", "adv_vel", "accel", "turn_rate"),
    *("ticks_since_reverse", "wall_dist"),
)
COLUMNS = ("round", "turn", "resolved_turn", *INPUTS, "half_width", "guess_factor")
TABLE_OPTIONS = {
    "order": "turn",
    "rounds": "round",
    "resolved_at": "resolved_turn",
    "within": "half_width",
    "label": "guess_factor",
    "regime": "live",
}
"""The keywords with which to read a log as a table."""


class Tank:
    """Positions are complex numbers, and angles are in radians."""

    def __init__(self, rng):
        self.position = complex(rng.uniform(60, WIDTH - 60), rng.uniform(60, HEIGHT - 60))
        self.heading, self.speed, self.is_at_wall = rng.uniform(0, math.tau), 0.0, False

    def move(self, speed, turn):
        """Advance one tick toward `speed` and `turn`, within Robocode's limits and the field."""
        max_turn = math.radians(10 - 0.75 * abs(self.speed))
        self.heading += min(max(turn, -max_turn), max_turn)
        acceleration = 2 if (speed - self.speed) * self.speed < 0 else 1
        self.speed += min(max(speed - self.speed, -acceleration), acceleration)
        unclipped = self.position + cmath.rect(self.speed, self.heading)
        x = min(max(unclipped.real, HALF_BOT), WIDTH - HALF_BOT)
        self.position = complex(x, min(max(unclipped.imag, HALF_BOT), HEIGHT - HALF_BOT))
        self.is_at_wall = abs(self.position - unclipped) > 0.1
        self.speed *= not self.is_at_wall

    def compute_turn(self, heading):
        return math.remainder(heading - self.heading, math.tau)


# Each movement yields a (target speed, turn) command for each tick.


def move_along_walls(tank, _enemy, _rng):
    side = round(tank.heading / (math.pi / 2))
    while True:
        while abs(turn := tank.compute_turn(side * math.pi / 2)) > 1e-6:
            yield 0, turn
        while not tank.is_at_wall:
            yield TOP_SPEED, 0
        side += 1


def move_in_circles(_tank, _enemy, _rng):
    while True:
        yield 5, math.pi


def move_back_and_forth(_tank, _enemy, _rng):
    while True:
        for speed in (TOP_SPEED, -TOP_SPEED):
            yield from [(speed, 0)] * 15 + [(0, 0)] * 18


def move_in_arcs(tank, _enemy, _rng):
    speed = TOP_SPEED
    while True:
        for turn in [math.pi] * 22 + [-math.pi] * 45 + [math.pi] * 45:
            speed = -speed if tank.is_at_wall else speed
            yield speed, turn


def move_in_orbit(tank, enemy, rng):
    """Move perpendicular to the enemy, and reverse at a wall or at random."""
    speed = TOP_SPEED
    while True:
        speed = -speed if tank.is_at_wall or rng.random() < 0.015 else speed
        offset = tank.position - enemy.position
        distance_correction = math.copysign(0.3, (abs(offset) - 300) * speed)
        yield speed, tank.compute_turn(cmath.phase(offset) + math.pi / 2 + distance_correction)


MOVEMENTS = {
    "walls": move_along_walls,
    "circles": move_in_circles,
    "seesaw": move_back_and_forth,
    "weaving": move_in_arcs,
    "orbiting": move_in_orbit,
}


def simulate_battle(opponent, seed=0, ticks=7000):
    """Return a structured array with `COLUMNS`, as `numpy.genfromtxt` would read it."""
    rng, rows, round_index = np.random.default_rng(seed), [], 0
    while len(rows) < ticks:
        rows += _simulate_round(round_index, MOVEMENTS[opponent], rng)
        round_index += 1
    return np.array(rows[:ticks], [(name, float) for name in COLUMNS])


def read_log(path):
    return np.genfromtxt(path, delimiter=",", names=True)


def write_log(log, path):
    np.savetxt(path, log, "%.10g", ",", header=",".join(COLUMNS), comments="")


def as_samples(log):
    """Return a request's columns: six quantile bits for each input, and the raw guess factor."""
    thresholds = {name: np.unique(np.quantile(log[name], np.arange(1, 7) / 7)) for name in INPUTS}
    bits = np.hstack([log[name][:, None] > thresholds[name] for name in INPUTS]).astype(np.uint8)
    times = {"rounds": log["round"], "order": log["turn"], "resolvedAt": log["resolved_turn"]}
    return {"bits": bits, "labels": log["guess_factor"], "within": log["half_width"], **times}


def _simulate_round(round_index, movement, rng):
    """Return a row of `COLUMNS` for each tick whose wave reaches the target."""
    gun, target = Tank(rng), Tank(rng)
    moves = [(gun, move_in_orbit(gun, target, rng)), (target, movement(target, gun, rng))]
    ticks = []
    for _ in range(rng.integers(700, 1600)):
        for tank, commands in moves:
            tank.move(*next(commands))
        ticks.append((gun.position, target.position, target.speed, target.heading))
    origins, positions, speeds, headings = map(np.array, zip(*ticks, strict=True))
    target_vectors = positions - origins
    velocities = speeds * np.exp(1j * (headings - np.angle(target_vectors)))
    wall_distances = np.min(
        [positions.real, positions.imag, WIDTH - positions.real, HEIGHT - positions.imag], axis=0
    )
    rows, side, since_reverse = [], 1, 0
    for turn in range(1, len(ticks)):
        lateral, since_reverse = velocities[turn].imag, since_reverse + 1
        if lateral * side < -0.1:
            side, since_reverse = -side, 0
        paths = positions[turn : turn + 80] - origins[turn]
        is_reached = np.abs(paths) <= BULLET_SPEED * np.arange(len(paths))
        if flight_ticks := int(is_reached.argmax()):
            features = abs(target_vectors[turn]), abs(lateral), -velocities[turn].real
            acceleration = abs(speeds[turn]) - abs(speeds[turn - 1])
            turn_rate = side * math.degrees(headings[turn] - headings[turn - 1])
            half_width = math.atan2(HALF_BOT, abs(paths[flight_ticks])) / ESCAPE_ANGLE
            guess_factor = (
                side * cmath.phase(paths[flight_ticks] / target_vectors[turn]) / ESCAPE_ANGLE
            )
            history = acceleration, turn_rate, since_reverse, wall_distances[turn]
            wave = half_width, min(max(guess_factor, -1), 1)
            rows.append(
                (round_index, turn, turn + flight_ticks, *np.round([*features, *history, *wave], 3))
            )
    return rows
