"""Per-row explanations: the clauses whose votes decided a prediction."""

from typing import Literal

import numpy as np

from tmdiag.base.arrays import Indices, Integers, Labels, Scores, find_top_indices
from tmdiag.base.schema import JsonModel
from tmdiag.evaluation.study import Study
from tmdiag.measurements.clause_table import ClauseActivity, Rule, describe_rule

_MAX_ERRORS, _MAX_OUTPUTS, _MAX_RULES = 3, 3, 20  # per report, per row, per output


class Vote(Rule):
    """A clause that fired, together with its duplicates."""

    copies: int
    """Number of clauses of the class with the same literals and polarity."""
    vote: int
    """Their total contribution to the class sum."""


class Explanation(JsonModel):
    """The votes on one row."""

    row: int
    """Index of the row in the request."""
    source: Literal["samples", "evalSamples"]
    """The sample set that contains the row."""
    why: Literal["requested", "confident error"]
    """Whether the row is in `explainRows`, or among the errors with the largest margin."""
    label: int | float | list[int]
    """True label."""
    predicted: int | float | list[int]
    """The machine's prediction."""
    class_sums: list[int]
    """Vote sum of each class."""
    n_fired: int
    """Number of clauses that fired, over all classes."""
    votes: list[Vote]
    """The 20 largest votes on the predicted class, and on the true class or the runner-up."""


def count_max_explanations(n_requested: int, n_clauses: int, n_outputs: int) -> tuple[int, int]:
    """Return upper bounds on the number of explained rows, and of rules in all explanations."""
    n_rows = n_requested + _MAX_ERRORS
    return n_rows, n_rows * min(n_outputs, _MAX_OUTPUTS) * min(n_clauses, _MAX_RULES)


def explain_rows(study: Study, activity: ClauseActivity) -> list[Explanation]:
    """Explain `options.explain_rows` and the most confident errors.

    The rows, and `activity`, are those of the evaluation samples, or else the training samples.
    """
    samples, sums = study.eval_samples or study.samples, activity.class_sums
    requested_rows = np.argsort(samples.source_rows)[list(study.options.explain_rows)].tolist()
    error_rows = _find_confident_errors(activity, samples.labels).tolist()
    rows = requested_rows + [row for row in error_rows if row not in requested_rows]
    clause_outputs = activity.machine.clause_outputs(samples.bits[rows])
    return [
        Explanation(
            row=int(samples.source_rows[row]),
            source="evalSamples" if study.eval_samples else "samples",
            why="requested" if row in requested_rows else "confident error",
            label=samples.labels[row].tolist(),
            predicted=activity.predictions[row].tolist(),
            class_sums=sums[row].tolist(),
            n_fired=np.count_nonzero(firings),
            votes=[
                vote
                for output in _select_decisive_outputs(sums[row], samples.labels[row])
                for vote in _list_votes(activity, firings.ravel(), output)
            ],
        )
        for row, firings in zip(rows, clause_outputs, strict=True)
    ]


def _find_confident_errors(activity: ClauseActivity, labels: Labels) -> Indices:
    """Return the mispredicted rows with the largest margins. Ties have margin 0 and are skipped."""
    sums = activity.class_sums
    if labels.ndim == 2:
        margins = (np.abs(sums) * (activity.predictions != labels)).sum(axis=1)
    elif labels.dtype.kind == "f":
        margins = np.abs(activity.predictions - labels)
    elif sums.shape[1] == 1:
        margins = np.abs(sums[:, 0]) * (activity.predictions != labels)
    else:
        margins = sums.max(axis=1) - sums[np.arange(len(labels)), labels]
    error_rows = np.flatnonzero(margins > 0)
    return error_rows[find_top_indices(margins[error_rows], _MAX_ERRORS)]


def _select_decisive_outputs(sums: Scores, label: Labels) -> list[int]:
    """Return the outputs to explain for a row with these class `sums` (n_outputs,) and `label`."""
    if label.ndim:
        return list(map(int, find_top_indices(np.where(label, -sums, sums), _MAX_OUTPUTS)))
    if len(sums) == 1:
        return [0]
    winner, runner_up = map(int, find_top_indices(sums, 2))
    return [winner, runner_up if winner == label else int(label)]


def _list_votes(activity: ClauseActivity, firings: Integers, output: int) -> list[Vote]:
    """List the largest votes on `output`, merging duplicates, from one row's clause outputs."""
    table, (voters, weights) = activity.table, activity.table.select_voters(output)
    voters, weights = voters[firings[voters] > 0], weights[firings[voters] > 0]
    keys = 2 * table.rule_ids[voters] + (weights > 0)
    _, first_indices, groups = np.unique(keys, return_index=True, return_inverse=True)
    copies, totals = np.bincount(groups), np.bincount(groups, weights * firings[voters])
    return [
        Vote(
            **vars(describe_rule(table, activity.conditions, voters[first_indices[group]], output)),
            copies=int(copies[group]),
            vote=int(totals[group]),
        )
        for group in find_top_indices(np.abs(totals), _MAX_RULES)
    ]
