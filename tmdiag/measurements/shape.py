"""Group 8: clause lengths, the feature blocks that supply the literals, and vote coverage."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from tmdiag.base.arrays import Integers, iter_row_blocks
from tmdiag.base.schema import JsonModel
from tmdiag.data.options import Thresholds
from tmdiag.encoding.features import FeatureSpec
from tmdiag.measurements.clause_table import ClauseActivity, ClauseTable

ShapeVerdict = Literal["healthy", "too long", "short", "collapsed", "n/a"]

_DEFAULTS = Thresholds()


class LengthStats(JsonModel):
    """Lengths of the non-empty clauses, in literals. The statistics are null if there are none."""

    non_empty: int
    """Number of clauses with at least one literal."""
    empty: int
    """Number of clauses without literals."""
    length_hist: list[int]
    """Number of non-empty clauses of each length, starting at 0."""
    mean_length: float | None = None
    """Mean length."""
    median_length: float | None = None
    """Median length."""
    p10_length: float | None = None
    """10th percentile of the lengths."""
    p90_length: float | None = None
    """90th percentile of the lengths."""
    std_length: float | None = None
    """Standard deviation of the lengths."""
    min_length: int | None = None
    """Minimum length."""
    max_length: int | None = None
    """Maximum length."""


class LengthSummary(LengthStats):
    """Clause lengths overall, by polarity and by class."""

    pos_mean_length: float | None
    """Mean length of the clauses that vote for their class."""
    neg_mean_length: float | None
    """Mean length of the clauses that vote against their class."""
    per_class_mean_length: list[float | None]
    """Mean length for each class. In a shared bank, over the clauses that vote for the class."""
    per_class_median_length: list[float | None]
    """Median length for each class."""
    per_class_hist: list[list[int]]
    """Length histogram for each class."""


class BlockContribution(JsonModel):
    """The included literals that belong to one feature block."""

    name: str
    """Block name."""
    total_lits: int
    """Number of the block's literals in all clauses."""
    mean_per_clause: float
    """`totalLits` per non-empty clause."""
    share: float
    """`totalLits` as a fraction of all included literals."""
    clauses_using: int
    """Number of clauses that include one of the block's literals."""
    per_clause_max: int
    """Maximum number of the block's literals in one clause."""


class Coverage(JsonModel):
    """The distribution of votes over the clauses."""

    mean_firing: float
    """Mean number of clauses that fire on a sample."""
    mean_firing_fraction: float
    """`meanFiring` as a fraction of all clauses."""
    effective_clauses: float
    """The inverse Simpson index (Σv)² / Σv², with v a clause's votes times its absolute weight."""
    top3_share: float
    """Fraction of Σv from the top three clauses."""
    saturated_share: float
    """Fraction of the class sums that reach T or -T, where feedback in that direction stops."""


class Shape(JsonModel):
    """The clause shape measurements."""

    verdict: ShapeVerdict
    """The mean length compared with `healthyBand`. A correct, simple rule is reported `short`."""
    reason: str | None
    """Why the verdict is `n/a`."""
    healthy_band: tuple[float, float]
    """`thresholds.healthyLo` and `thresholds.healthyHi`. If fuzzy, at least LF and twice L."""
    degenerate: bool
    """Whether s is 1, where Type I feedback can only remove literals."""
    summary: LengthSummary
    """Clause length statistics."""
    blocks: list[BlockContribution]
    """Included literals by feature block."""
    coverage: Coverage | None
    """Distribution of the votes. Null without samples."""


def measure_clause_shape(activity: ClauseActivity, thresholds: Thresholds) -> Shape:
    """Compute the report's `shape` group."""
    settings, summary = activity.machine.settings, _summarize_lengths(activity.table)
    band = settings.adjust_length_range(thresholds.healthy_lo, thresholds.healthy_hi)
    return Shape(
        verdict=clause_shape_verdict(summary, *band, thresholds.collapsed_max),
        reason=None if summary.non_empty else "every clause is empty",
        healthy_band=band,
        degenerate=settings.s == 1,
        summary=summary,
        blocks=measure_block_contributions(activity.table, activity.table.features),
        coverage=_measure_coverage(activity) if len(activity) else None,
    )


def percentile(values: Sequence[float], p: float) -> float:
    """Return the quantile `p`, from 0 to 1, of `values`, with linear interpolation."""
    return float(np.quantile(values, p))


def length_stats(lengths: Sequence[int] | Integers) -> LengthStats:
    """Compute summary statistics of the nonzero clause lengths."""
    values = np.sort(np.asarray(lengths, np.int64))
    values = values[values > 0]
    if not len(values):
        return LengthStats(non_empty=0, empty=len(lengths), length_hist=[])
    p10, median, p90 = np.interp([0.1, 0.5, 0.9], np.linspace(0, 1, len(values)), values)
    return LengthStats(
        non_empty=len(values),
        empty=len(lengths) - len(values),
        length_hist=np.bincount(values).tolist(),
        mean_length=values.mean(),
        median_length=median,
        p10_length=p10,
        p90_length=p90,
        std_length=values.std(),
        min_length=int(values[0]),
        max_length=int(values[-1]),
    )


def clause_shape_verdict(
    summary: LengthStats,
    healthy_lo: float = _DEFAULTS.healthy_lo,
    healthy_hi: float = _DEFAULTS.healthy_hi,
    collapsed_max: float = _DEFAULTS.collapsed_max,
) -> ShapeVerdict:
    """Classify the mean clause length against the healthy range and the collapse threshold."""
    if summary.mean_length is None:
        return "n/a"
    if summary.mean_length > healthy_hi:
        return "too long"
    if summary.mean_length < collapsed_max:
        return "collapsed"
    return "short" if summary.mean_length < healthy_lo else "healthy"


def measure_block_contributions(table: ClauseTable, spec: FeatureSpec) -> list[BlockContribution]:
    """Count the included literals that belong to each feature block of `spec`."""
    blocks = spec.list_block_ranges()
    starts = [bits.start for _, bits in blocks]
    totals, clause_counts, maximums = np.zeros((3, len(blocks)), np.int64)
    for masks in zip(*map(iter_row_blocks, table.feature_masks), strict=True):
        counts = np.add(*(np.add.reduceat(mask, starts, axis=1, dtype=np.int32) for mask in masks))
        totals += counts.sum(axis=0)
        clause_counts += np.count_nonzero(counts, axis=0)
        maximums = np.maximum(maximums, counts.max(axis=0))
    n_clauses, n_literals = max(1, np.count_nonzero(table.lengths)), max(1, table.lengths.sum())
    return [
        BlockContribution(
            name=name,
            total_lits=int(totals[index]),
            mean_per_clause=totals[index] / n_clauses,
            share=totals[index] / n_literals,
            clauses_using=int(clause_counts[index]),
            per_clause_max=int(maximums[index]),
        )
        for index, (name, _) in enumerate(blocks)
    ]


def shape_line(shape: Shape) -> str:
    """Format the clause lengths and the coverage as one line."""
    summary, coverage = shape.summary, shape.coverage
    parts = [f"shape=n/a ({shape.reason})"]
    if summary.mean_length is not None:
        parts = [
            f"shape={summary.mean_length:.2f} ({shape.verdict})",
            f"median={summary.median_length:.2f} p10={summary.p10_length:.2f} "
            f"p90={summary.p90_length:.2f} max={summary.max_length}",
        ]
    parts.append(f"nonEmpty={summary.non_empty}/{summary.non_empty + summary.empty}")
    if coverage:
        parts.append(
            f"firing={coverage.mean_firing_fraction:.1%} "
            f"effectiveClauses={coverage.effective_clauses:.2f} top3Share={coverage.top3_share:.1%}"
        )
    return " | ".join(parts + ["s=1 (degenerate)"] * shape.degenerate)


def _measure_coverage(activity: ClauseActivity) -> Coverage:
    votes = np.sort(activity.weighted_counts.astype(float))
    total, mean_firing = votes.sum(), activity.firing_counts.sum() / len(activity)
    low, high = activity.machine.settings.vote_range
    return Coverage(
        mean_firing=mean_firing,
        mean_firing_fraction=mean_firing / len(votes),
        effective_clauses=total**2 / (votes @ votes) if total else 0,
        top3_share=votes[-3:].sum() / total if total else 0,
        saturated_share=((activity.class_sums <= low) | (activity.class_sums >= high)).mean(),
    )


def _summarize_lengths(table: ClauseTable) -> LengthSummary:
    class_stats = [
        length_stats(table.lengths[voters[weights > 0] if table.is_shared else voters])
        for voters, weights in map(table.select_voters, table.outputs)
    ]
    return LengthSummary(
        **vars(length_stats(table.lengths)),
        pos_mean_length=length_stats(table.lengths[table.main_weights > 0]).mean_length,
        neg_mean_length=length_stats(table.lengths[table.main_weights < 0]).mean_length,
        per_class_mean_length=[stats.mean_length for stats in class_stats],
        per_class_median_length=[stats.median_length for stats in class_stats],
        per_class_hist=[stats.length_hist for stats in class_stats],
    )
