"""Group 2: clause counts, defects and weights, and the literals that each class requires."""

import numpy as np
from pydantic import Field

from tmdiag.base.arrays import Indices, Integers, find_top_indices
from tmdiag.base.schema import JsonModel
from tmdiag.data.options import Options
from tmdiag.machine.settings import WeightedSettings
from tmdiag.measurements.clause_table import NO_SAMPLES_REASON, ClauseActivity, Rule, describe_rule

MAX_LISTED_CLAUSES, MAX_LISTED_LITERALS = 2000, 50_000


class ClauseInfo(Rule):
    """One clause and its firing count."""

    votes: int | None
    """Number of samples on which the clause fires. Null without samples."""


class ClauseSummary(JsonModel):
    """Counts over all clauses."""

    total: int
    """Number of clauses."""
    non_empty: int
    """Number of clauses with at least one literal."""
    empty: int
    """Number of clauses without literals."""
    never_fired: int | None
    """Number of non-empty clauses that fire on no sample. Null without samples."""
    length_hist: list[int]
    """Number of clauses of each length, starting at 0."""


class ClauseFaults(JsonModel):
    """Counts of contradictory and redundant clauses."""

    contradictory: int
    """Clauses that include a feature and its negation (LF of them if fuzzy), and so never fire."""
    duplicates: int
    """Non-empty clauses that repeat an earlier one of their class and polarity."""
    padded: int | None
    """Clauses that include a literal that is true in every sample. Null without samples."""
    identical_teams: list[list[int]]
    """Sets of classes that have the same clauses with the same weights."""


class ClassBalance(JsonModel):
    """The non-empty clauses that vote on one class, by polarity."""

    cls: int = Field(alias="class")
    """Class index."""
    positive: int
    """Number of clauses that vote for the class."""
    negative: int
    """Number of clauses that vote against the class."""
    positive_votes: int
    """Total firing count of the positive clauses."""
    negative_votes: int
    """Total firing count of the negative clauses."""


class ClassRule(JsonModel):
    """The literals that hold whenever the machine predicts a class."""

    cls: int = Field(alias="class")
    """Class index."""
    literals: list[int]
    """Literals of the class's positive clauses that are true in nearly all its predictions."""
    text: str
    """The necessary, not always sufficient, condition. Otherwise `n/a` and the reason."""


class WeightStats(JsonModel):
    """Statistics of a weighted machine's clause weights."""

    mean_magnitude: float
    """Mean absolute weight."""
    std: float
    """Standard deviation of the signed weights."""
    min: int
    """Lowest weight."""
    max: int
    """Highest weight."""
    positive_share: float
    """Fraction of the weights that are above 0."""
    polarity_flips: int | None
    """Number of weight sign changes in training (the twin's, if exported). Null without it."""
    clauses_at_budget: int | None
    """Number of clauses with at least `maxIncludes` literals. Null without `maxIncludes`."""


class Clauses(JsonModel):
    """The clause measurements."""

    summary: ClauseSummary
    """Counts over all clauses."""
    faults: ClauseFaults
    """Counts of contradictory and redundant clauses."""
    top_clauses: list[ClauseInfo]
    """Non-empty clauses with the highest votes times absolute weight, without duplicates."""
    balance_by_class: list[ClassBalance]
    """Clauses for and against each class."""
    necessary_literals: list[ClassRule]
    """Necessary literals of each class."""
    weights: WeightStats | None
    """Weight statistics. Null for the classic machine."""
    infos: list[ClauseInfo] | None
    """Every clause. Null above 2,000 clauses or 50,000 literals: raise `topClauses` instead."""


def measure_clauses(activity: ClauseActivity, options: Options, n_flips: int | None) -> Clauses:
    """Compute the `clauses` group. `n_flips` counts the weight sign changes in training."""
    table, min_share = activity.table, options.thresholds.necessary_share
    rules, lengths, counts = table.distinct_rules, table.lengths, activity.firing_counts
    top_clauses = rules[find_top_indices(activity.weighted_counts[rules], options.top_clauses)]
    is_listed = len(table) <= MAX_LISTED_CLAUSES and lengths.sum() <= MAX_LISTED_LITERALS
    return Clauses(
        summary=summarize_clauses(lengths, counts if len(activity) else None),
        faults=_count_faults(activity),
        top_clauses=list_clause_infos(activity, top_clauses),
        balance_by_class=[
            count_class_balance(table.to_class_index(k), weights, lengths[voters], counts[voters])
            for k, (voters, weights) in enumerate(map(table.select_voters, table.outputs))
        ],
        necessary_literals=[find_necessary_literals(activity, k, min_share) for k in table.outputs],
        weights=_summarize_weights(activity, n_flips),
        infos=list_clause_infos(activity) if is_listed else None,
    )


def list_clause_infos(activity: ClauseActivity, clauses: Indices | None = None) -> list[ClauseInfo]:
    """Describe `clauses` (by default all) as rules with their firing counts."""
    table = activity.table
    return [
        ClauseInfo(
            **vars(describe_rule(table, activity.conditions, clause, table.main_outputs[clause])),
            votes=int(activity.firing_counts[clause]) if len(activity) else None,
        )
        for clause in (range(len(table)) if clauses is None else clauses)
    ]


def summarize_clauses(lengths: Integers, votes: Integers | None) -> ClauseSummary:
    """Count empty and never-firing clauses, from each clause's length and firing count."""
    return ClauseSummary(
        total=len(lengths),
        non_empty=int((lengths > 0).sum()),
        empty=int((lengths == 0).sum()),
        never_fired=None if votes is None else int(((votes == 0) & (lengths > 0)).sum()),
        length_hist=np.bincount(lengths).tolist(),
    )


def count_class_balance(
    cls: int, weights: Integers, lengths: Integers, votes: Integers
) -> ClassBalance:
    """Count the non-empty clauses of class `cls`, and their firings, by polarity."""
    is_positive, is_negative = (weights > 0) & (lengths > 0), (weights < 0) & (lengths > 0)
    return ClassBalance(
        cls=cls,
        positive=int(is_positive.sum()),
        negative=int(is_negative.sum()),
        positive_votes=int(votes[is_positive].sum()),
        negative_votes=int(votes[is_negative].sum()),
    )


def find_necessary_literals(activity: ClauseActivity, output: int, min_share: float) -> ClassRule:
    """Find the literals that hold in at least `min_share` of the rows predicted as a class."""
    table, machine, y_pred = activity.table, activity.machine, activity.predictions
    cls = table.to_class_index(output)
    class_bits = activity.bits[y_pred[:, output] == 1 if y_pred.ndim == 2 else y_pred == cls]
    for is_undefined, reason in (
        (machine.settings.task == "regression", "regression has no classes"),
        (machine.geometry.is_convolutional, "convolutional clauses match at any position"),
        (not len(activity), NO_SAMPLES_REASON),
        (not len(class_bits), "the machine assigns no sample to this class"),
    ):
        if is_undefined:
            return ClassRule(cls=cls, literals=[], text=f"n/a ({reason})")
    voters, weights = table.select_voters(output)
    is_used = table.included[voters[weights > 0]].any(axis=0)
    rates = activity.compute_literal_rates(class_bits)
    # A literal that is true as often in all rows carries no information about the class.
    is_necessary = is_used & (rates >= min_share) & (activity.literal_rates < rates)
    if not (literals := np.flatnonzero(is_necessary).tolist()):
        return ClassRule(cls=cls, literals=[], text="n/a (no literal holds throughout the class)")
    text = f"class={table.to_class_name(output)} NEEDS {activity.conditions.describe(literals)}"
    return ClassRule(cls=cls, literals=literals, text=text)


def _count_faults(activity: ClauseActivity) -> ClauseFaults:
    table, n_padded = activity.table, None
    if len(activity) and not table.machine.geometry.is_convolutional:
        n_padded = int(table.included[:, activity.literal_rates == 1].any(axis=1).sum())
    teams: dict[bytes, list[int]] = {}
    for output, (voters, weights) in enumerate(map(table.select_voters, table.outputs)):
        if table.lengths[voters].any():
            teams.setdefault(np.r_[table.rule_ids[voters], weights].tobytes(), []).append(output)
    contradiction_counts = np.logical_and(*table.feature_masks).sum(axis=1)
    return ClauseFaults(
        contradictory=int((contradiction_counts >= table.machine.settings.max_vote).sum()),
        duplicates=int(np.count_nonzero(table.lengths)) - len(table.distinct_rules),
        padded=n_padded,
        identical_teams=[outputs for outputs in teams.values() if len(outputs) > 1],
    )


def _summarize_weights(activity: ClauseActivity, n_flips: int | None) -> WeightStats | None:
    settings, weights = activity.machine.settings, activity.table.weights
    if not isinstance(settings, WeightedSettings):
        return None
    budget = settings.max_includes or 0
    return WeightStats(
        mean_magnitude=np.abs(weights).mean(),
        std=weights.std(),
        min=int(weights.min()),
        max=int(weights.max()),
        positive_share=(weights > 0).mean(),
        polarity_flips=n_flips,
        clauses_at_budget=int((activity.table.lengths >= budget).sum()) if budget > 0 else None,
    )
