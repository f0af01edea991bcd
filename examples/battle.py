"""Simulate a gun's battles, and write a log of each: python -m examples.battle DIRECTORY

docs/gun.md diagnoses these logs. The gun has 15 bins, and shares no code with tmdiag's engine.
"""

import argparse
from pathlib import Path

import numpy as np

from testing.battles import COLUMNS, as_samples, simulate_battle
from testing.reference_gun import GUN_FAULTS, ReferenceGun


def write_battle_log(opponent, seed, fault, path):
    """Simulate a battle, and write its log as CSV with the gun's aim as the last column."""
    log = simulate_battle(opponent, seed)
    samples = as_samples(log)
    gun = ReferenceGun(samples["bits"].shape[1], {"nClasses": 15}, fault)
    aims = gun.predict_and_train(samples)
    rows = np.column_stack([*(log[name] for name in COLUMNS), aims])
    np.savetxt(path, rows, "%.6g", ",", header=",".join([*COLUMNS, "aim"]), comments="")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--mistake", choices=GUN_FAULTS, help="a fault to inject into the gun")
    parser.add_argument("--seed", type=int, default=0, help="the simulation's random seed")
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    for opponent in ("circles", "walls"):
        path = arguments.output_directory / f"{opponent}.csv"
        write_battle_log(opponent, arguments.seed, arguments.mistake, path)
