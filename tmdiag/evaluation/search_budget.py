"""The time and memory budgets of the search, which the estimate of a job's cost shares."""

import numpy as np

from tmdiag.evaluation.study import Study

_SECONDS_WITH_MACHINE, _SECONDS_WITHOUT_MACHINE = 2.5, 4.0
_PREQUENTIAL_FACTOR = 3  # a prequential pass can't be split across folds or truncated
_MIN_CANDIDATE_BYTES = 2**26
_MIN_AIM_BINS, _MAX_AIM_BINS = 15, 61


def scale_search_budget(study: Study, seconds: float) -> float:
    """Scale nominal CPU `seconds` by the study's size, effort and regime."""
    return study.scale_budget(seconds) * (_PREQUENTIAL_FACTOR if study.split.is_prequential else 1)


def compute_search_seconds(study: Study) -> float:
    """Return the full search's nominal CPU seconds; for tuning, about 15 boosted-tree fits."""
    if not study.is_tuning:
        seconds = _SECONDS_WITH_MACHINE if study.has_machine else _SECONDS_WITHOUT_MACHINE
        return scale_search_budget(study, seconds)
    n_columns = len(study.table.inputs) if study.table else study.n_bits / 8
    n_trees = study.n_classes if study.n_classes > 2 else 1
    n_trees = count_aim_bins(study) if study.metric.name == "hit" else n_trees
    seconds_per_tree = 1.1 + 1.8e-5 * len(study.samples) * n_columns
    min_seconds = study.scale_budget(_SECONDS_WITHOUT_MACHINE) / study.effort_factor
    return study.effort_factor * max(min_seconds, n_trees * seconds_per_tree)


def compute_max_candidate_bytes(user_machine_bytes: int) -> int:
    """Return the memory limit of a machine that a search may try."""
    return max(_MIN_CANDIDATE_BYTES, 4 * user_machine_bytes)


def count_aim_bins(study: Study) -> int:
    """Return an odd number of label bins, spaced more closely than the median hit tolerance."""
    assert study.samples.within is not None
    low, high = study.space.as_continuous().label_range or (0, 1)
    n_bins = 1.5 * (high - low) / max(float(np.median(study.samples.within)), 1e-30)
    return int(np.clip(n_bins, _MIN_AIM_BINS, _MAX_AIM_BINS)) | 1
