"""Conversions from labels to target class sums, and from class sums to labels."""

import numpy as np
from numpy.typing import ArrayLike

from tmdiag.base.arrays import Floats, Indices, Labels, Scores
from tmdiag.base.errors import InputError
from tmdiag.base.validation import as_bits, as_finite, as_integers
from tmdiag.machine.settings import MachineSettings, Task


def validate_labels(labels: ArrayLike, name: str, task: Task, n_classes: int) -> Labels:
    """Return class indices (rows,), bits (rows, classes) or floats (rows,), as `task` requires."""
    if task == "multilabel":
        return as_bits(labels, name, n_classes)
    if task == "regression":
        values = as_finite(labels, name)
    else:
        rule = f"one of the machine's classes (0 to {n_classes - 1})"
        values = as_integers(labels, name, 0, n_classes - 1, rule).astype(np.int64)
    if values.ndim != 1 and values.shape[1:] != (1,):
        raise InputError(name, f"must have one label per row, got shape {list(values.shape)}")
    return values.ravel()


def with_label_range(settings: MachineSettings, labels: Labels) -> MachineSettings:
    """Return `settings`, with an unset regression `y_range` set to the range of `labels`."""
    if settings.task != "regression" or settings.y_range or not len(labels):
        return settings
    low, high = float(labels.min()), float(labels.max())
    return settings.model_copy(update={"y_range": (low, high if high > low else low + 1)})


def compute_vote_targets(
    settings: MachineSettings, n_outputs: int, labels: Labels
) -> tuple[Indices, Floats]:
    """Return each row's index into a table of target class sums, and that table (n, outputs)."""
    low, high = settings.vote_range
    if settings.task == "multiclass":
        return np.array(labels, np.int64), np.where(np.eye(n_outputs, dtype=bool), high, low)
    if settings.task == "regression":
        table = np.interp(labels, settings.y_range or (0, 1), (low, high))
        table = np.floor(table) if settings.library_profile.floors_targets else table
    else:
        table = np.where(labels, high, low)
    return np.arange(len(labels)), np.ascontiguousarray(table.reshape(-1, n_outputs), dtype=float)


def decode_class_sums(settings: MachineSettings, sums: Scores) -> Labels:
    """Return the labels that class `sums` (rows, outputs) predict. Ties go to the lowest class."""
    low, high = settings.vote_range
    if settings.task == "multiclass":
        return np.asarray((np.clip(sums, low, high) if settings.clip_sums else sums).argmax(axis=1))
    if settings.task == "regression":
        y_min, y_max = settings.y_range or (low, high)
        if settings.library_profile.extrapolates:
            return np.asarray((sums[:, 0] - low) * (y_max - y_min) / (high - low) + y_min)
        return np.asarray(np.interp(sums[:, 0], (low, high), (y_min, y_max)))
    if settings.task == "binary":
        return (sums[:, 0] > 0).astype(np.int64)
    return (sums > 0).astype(np.uint8)
