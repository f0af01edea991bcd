"""Checks of the trained machine: its clauses, its settings, its fit and where it errs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
lazy from sklearn.tree import DecisionTreeRegressor

from tmdiag.base.arrays import Bits, Floats, Scores
from tmdiag.diagnosis import constants as const
from tmdiag.diagnosis.checks.base import CheckResult, ReportContext, ScoreContext, check
from tmdiag.diagnosis.checks.implementation import find_twin_deficit
from tmdiag.encoding.features import ConditionFormatter
from tmdiag.evaluation.metrics import Metric
from tmdiag.evaluation.statistics import Z_ONE_SIDED, Z_SIGNIFICANT
from tmdiag.evaluation.study import Study
from tmdiag.reports.formatting import format_count, format_list, format_setting
from tmdiag.reports.schemas import FixChange

_SLICE_DEPTH, _MAX_SLICES, _MAX_SLICE_CELLS = 3, 3, 3_000_000


@check("degenerate-s", ReportContext)
def check_degenerate_s(context: ReportContext) -> CheckResult | None:
    if not context.measurements.shape.degenerate:
        return None
    meaning = "Type I feedback can then only remove literals, and never add one."
    return CheckResult("warning", "s is 1.", meaning, "Use an s above 1. Start with 3.")


@check("untrained", ReportContext)
def check_untrained(context: ReportContext) -> CheckResult | None:
    if (summary := context.measurements.clauses.summary).non_empty:
        return None
    return CheckResult(
        "critical" if context.study.exported_machine else context.model_severity,
        message=f"None of the {summary.total:,} clauses includes a literal.",
        meaning="The machine has learned nothing, and ignores its inputs.",
        remedy="Check that it is trained before it is exported, and that the states above the "
        "middle are the ones that include.",
    )


@check("identical-teams", ReportContext, "exported")
def check_identical_teams(context: ReportContext) -> CheckResult | None:
    clauses, names = context.measurements.clauses, context.study.space.names
    if not (groups := clauses.faults.identical_teams) or not clauses.summary.non_empty:
        return None
    descriptions = "; ".join(format_list(names[k] for k in classes) for classes in groups)
    return CheckResult(
        "critical",
        message=f"These classes have the very same clauses: {descriptions}.",
        meaning="They always tie, so only the first can ever be predicted.",
        remedy="Check that the classes don't share one array, in training or in the export.",
        evidence={"classes": groups},
    )


@check("saturated-votes", ReportContext, "samples")
def check_saturated_votes(context: ReportContext) -> CheckResult | None:
    coverage = context.measurements.shape.coverage
    if not coverage or coverage.saturated_share < const.SATURATED_FRACTION:
        return None
    return CheckResult(
        context.model_severity,
        message=f"{coverage.saturated_share:.0%} of the class sums reach T or -T.",
        meaning="Rows with such sums give no feedback if they are right, so learning has "
        "nearly stopped. If the score is good, the machine is simply done.",
        remedy="If the score is poor, raise T.",
        evidence={"share": coverage.saturated_share},
    )


@check("contradictory-clauses", ReportContext)
def check_contradictory_clauses(context: ReportContext) -> CheckResult | None:
    count, meaning = context.measurements.clauses.faults.contradictory, "They can never fire."
    remedy = "If there are many, lower s, and check the literal layout and Type II feedback."
    return _report_waste(context, count, "include a bit and its negation", meaning, remedy)


@check("duplicate-clauses", ReportContext)
def check_duplicate_clauses(context: ReportContext) -> CheckResult | None:
    count = context.measurements.clauses.faults.duplicates
    meaning = "Copies act as a weight. On a simple rule that is harmless."
    remedy = "If the score is good, fewer clauses will do. If not, lower T or raise s."
    return _report_waste(context, count, "repeat another", meaning, remedy)


@check("padded-clauses", ReportContext, "samples")
def check_padded_clauses(context: ReportContext) -> CheckResult | None:
    count = context.measurements.clauses.faults.padded or 0
    defect = "include a literal that is true in every sample"
    meaning = "That makes them look longer, and they will stop firing if the bit ever changes."
    return _report_waste(context, count, defect, meaning, "Remove the constant inputs.")


def _report_waste(
    context: ReportContext, count: int, defect: str, meaning: str, remedy: str
) -> CheckResult | None:
    """Report `count` clauses with a `defect` if they are many, or any at all in an export."""
    total = context.measurements.clauses.summary.non_empty
    is_common = count >= const.WASTE_INFO_FRACTION * total
    if not count or not (is_common or context.study.exported_machine):
        return None
    severity = context.model_severity if count >= const.WASTE_WARNING_FRACTION * total else "info"
    message = f"{count:,} of the {total:,} non-empty clauses {defect}."
    return CheckResult(severity, message, meaning, remedy, {"clauses": count})


def _check_setting(
    names: str, is_increase: bool | None, meaning: str, context: ReportContext
) -> CheckResult | None:
    """Report a change of the fix that matters, to one of the space-separated settings `names`.

    `is_increase` is its required direction, or None for either. The comparison ignores case, as the
    fuzzy machine has S for s.
    """
    changes = context.diagnosis.fix.changes if context.diagnosis and context.diagnosis.fix else []
    matches = (c for c in changes if c.matters and c.setting.lower() in names.lower().split())
    if not (change := next((c for c in matches if is_increase in (None, _is_increase(c))), None)):
        return None
    others = format_list(other.setting for other in changes if other is not change)
    name, old, new = change.setting, format_setting(change.old), format_setting(change.new)
    gain = context.metric.format_difference(change.accuracy_gained_alone)
    loss = context.metric.format_difference(change.accuracy_lost_without)
    return CheckResult(
        context.model_severity,
        message=f"Changing {name} from {old} to {new} is worth {gain} by itself, and "
        f"{loss} beside the fix's other changes.",
        meaning=meaning,
        remedy=f"Set {name} to {new}" + (f", with the fix's {others}." if others else "."),
        evidence=change.model_dump(),
    )


_SETTING_FINDINGS = {
    "too-few-clauses": ("nClauses", True, "There are too few clauses to hold the rule."),
    "too-few-bins": ("nClasses", True, "A bin's centre is often too far from the label."),
    "s-too-high": ("s", False, "Clauses grow so specific that they learn rows by heart."),
    "s-too-low": ("s", True, "Clauses forget literals too fast to reach the rule's length."),
    "t-too-high": ("T", False, "Feedback never eases off, so clauses all learn the same."),
    "t-too-low": ("T", True, "Feedback stops after a few votes, so single clauses decide."),
    "too-few-states": ("nStates", True, "Automata flip too easily to hold what they learned."),
    "clause-drop-too-high": ("clauseDropP", False, "Too few clauses learn in each epoch."),
    "literal-drop-too-high": ("literalDropP", False, "The rule's literals are seldom all seen."),
    "feedback-ratio": ("typeIIiRatio", None, "One type of feedback drowns out the other."),
    "literal-budget": ("maxIncludes L", None, "The budget doesn't suit the rule's length."),
    "patch-size": ("patchDim", None, "The patch doesn't suit the size of the patterns."),
    "fuzziness": ("LF", None, "Clauses forgive too many false literals, or too few."),
}
SETTING_CHECKS = tuple(
    check(id, ReportContext, "retraining")(partial(_check_setting, *arguments))
    for id, arguments in _SETTING_FINDINGS.items()
)


@check("undertrained", ReportContext, "retraining")
def check_undertraining(context: ReportContext) -> CheckResult | None:
    """Report an export that is far below its twin without a clear bug, or too few epochs."""
    candidate = context.study.candidate
    deficit = context.scores and find_twin_deficit(context.scores)
    if not deficit or deficit.is_bug:
        meaning = "The machine stops before it has learned what it can."
        return _check_setting("epochs", True, meaning, context)
    meaning = "Yours has probably not been trained for long enough"
    meaning += ", or those settings hold it back." if candidate.settings.not_reproduced else "."
    remedy = f"Train it for {format_count(candidate.epochs, 'epoch')} or more."
    return CheckResult("warning", deficit.message, meaning, remedy, deficit.evidence)


@check("overfitted", ReportContext, "retraining")
def check_overfitting(context: ReportContext) -> CheckResult | None:
    """Report a training score far above the upper confidence bound of the held-out score."""
    accuracy, diagnosis = context.accuracy, context.diagnosis
    if not accuracy or not accuracy.held_out or not (training := accuracy.training):
        return None
    # A live machine's final score normally exceeds its prequential one.
    if context.study.split.is_prequential or not (diagnosis and diagnosis.intervals):
        return None
    upper_bound = max(accuracy.interval[1], diagnosis.intervals.machine_accuracy[1])
    gap = training.margin - max(0.0, upper_bound - accuracy.majority_baseline)
    max_gap = const.OVERFIT_GAIN * _get_baseline_error(context)
    if gap <= max_gap or training.interval[0] <= upper_bound:
        return None
    return CheckResult(
        context.model_severity,
        message=f"The machine scores {context.metric.format_score(training.acc)} on its training "
        f"rows, but {context.metric.format_score(accuracy.acc)} on held-out ones.",
        meaning="It learns rows by heart, so a score on them says little.",
        remedy="Lower s, use fewer clauses or epochs, or train on more rows.",
        evidence={"trainingAccuracy": training.acc, "accuracy": accuracy.acc},
    )


@check("more-data-would-help", ReportContext, "retraining")
def check_learning_curve(context: ReportContext) -> CheckResult | None:
    """Report a learning curve that is above the baseline, below perfect and still rising."""
    curve, format_score = context.curve, context.metric.format_score
    if not curve or not curve.is_still_rising or curve.training.is_reduced:
        return None
    gain, middle = curve.accs[-1] - curve.majority_baseline, curve.halfway_index
    if gain <= curve.noise[-1] or gain >= (1 - const.CURVE_MIN_LOSS) * _get_baseline_error(context):
        return None
    return CheckResult(
        "info",
        f"The machine rises from {format_score(curve.accs[middle])} with {curve.points[middle]:,} "
        f"rows to {format_score(curve.accs[-1])} with {curve.points[-1]:,}.",
        meaning="The learning curve has not levelled off.",
        remedy="Collect more rows like these.",
        evidence={"points": curve.points, "accs": curve.accs},
    )


@check("below-fixed-aim", ScoreContext, "retraining")
def check_below_fixed_aim(context: ScoreContext) -> CheckResult | None:
    """Report a live machine that is significantly worse than the best constant prediction."""
    table, is_logged = context.table, context.study.samples.predictions is not None
    scores = context.own if is_logged and context.own is not None else context.twin
    deficit = table.estimate_advantage(table.baseline_scores, scores)
    if not context.study.split.is_prequential or deficit.compute_bound(-Z_ONE_SIDED) <= 0:
        return None
    score, baseline = float(scores.mean()), float(table.baseline_scores.mean())
    return CheckResult(
        "warning",
        message=f"The machine scores {table.metric.format_score(score)}, and always making the "
        f"same guess would have scored {table.metric.format_score(baseline)}.",
        meaning="It is worse than a fixed aim, so what it learns does harm.",
        remedy="Fall back on the guess that has done best so far, until the machine beats it.",
        evidence={"accuracy": score, "fixedAimAccuracy": baseline},
    )


@check("weak-slices", ScoreContext, "retraining")
def check_weak_slices(context: ScoreContext) -> CheckResult | None:
    """Report short rules that select the rows on which the machine does worst."""
    table, runner = context.table, context.evaluator.runner
    if table.metric.name == "balanced":  # a slice's mean of class-weighted scores is meaningless
        return None
    scores = np.atleast_2d(context.twin if context.own is None else context.own).mean(axis=0)
    best = table.find_best_entry(["bits"]).scores.mean(axis=0)
    return runner.submit("weak slices", _find_weak_slices, table.metric, scores, best)()


def _find_weak_slices(
    study: Study, metric: Metric, scores: Scores, best: Scores
) -> CheckResult | None:
    """Find slices with high error on the validation rows, and confirm them on the test rows."""
    table, rows = study.create_score_table(metric), study.held_out_rows
    errors, format_score = table.max_scores - scores, metric.format_score
    if len(rows[table.test_rows]) < const.SLICE_MIN_TEST_ROWS or np.ptp(errors) < 1e-9:
        return None
    train = rows[table.validation_rows][: max(1000, _MAX_SLICE_CELLS // study.n_bits)]
    bits, mean_error = study.scored_samples.bits, float(errors.mean())
    min_error = max(const.SLICE_ERROR_RATIO * mean_error, mean_error + const.SLICE_ERROR_EXCESS)
    slices: list[dict[str, Any]] = []
    for literals in _iter_error_tree_leaves(bits[train], errors[: len(train)]):
        mask = np.ones(len(rows), bool)
        for is_negated, bit in (divmod(literal, study.n_bits) for literal in literals):
            mask &= bits[rows, bit] != is_negated
        mask[table.validation_rows] = False
        error = table.estimate_mean(errors, mask)
        is_weak = error.value > max(min_error, mean_error + Z_SIGNIFICANT * error.standard_error)
        if mask.sum() >= const.SLICE_MIN_ROWS and is_weak:
            rule = {"rule": ConditionFormatter(study.spec).describe(literals), "literals": literals}
            values = {"share": mask[table.test_rows], "accuracy": scores[mask]}
            values["bestAccuracy"] = best[mask]
            slices.append(rule | {name: float(value.mean()) for name, value in values.items()})
    if not slices:
        return None
    slices.sort(key=lambda entry: entry["share"] * (entry["accuracy"] - scores.mean()))
    del slices[_MAX_SLICES:]
    descriptions = format_list(
        f"{format_score(entry['accuracy'])} where {entry['rule']} ({entry['share']:.0%} of the "
        f"rows; the best learner has {format_score(entry['bestAccuracy'])})"
        for entry in slices
    )
    return CheckResult(
        "info",
        message=f"The machine scores {format_score(scores.mean())} overall, but {descriptions}.",
        meaning="Its errors gather there. Where the best learner fails too, the inputs don't "
        "decide those rows.",
        remedy="Add inputs that matter in those situations, or more rows of them.",
        evidence={"slices": slices},
    )


def _iter_error_tree_leaves(bits: Bits, errors: Floats) -> Iterator[list[int]]:
    """Fit a small regression tree to `errors`, and yield the literals on each path to a leaf."""
    leaf_size, penalty = max(const.SLICE_MIN_ROWS, len(bits) // 50), 40 * errors.var() / len(bits)
    learner = DecisionTreeRegressor(
        max_depth=_SLICE_DEPTH, min_samples_leaf=leaf_size, ccp_alpha=penalty, random_state=0
    )
    tree, stack = learner.fit(bits, errors).tree_, [(0, list[int]())]
    while stack:
        node, literals = stack.pop()
        if (bit := int(tree.feature[node])) >= 0:
            stack.append((tree.children_left[node], [*literals, bits.shape[1] + bit]))
            stack.append((tree.children_right[node], [*literals, bit]))
        elif literals:
            yield literals


def _get_baseline_error(context: ReportContext) -> float:
    return context.scores.table.estimate_baseline_error().value if context.scores else 1.0


def _is_increase(change: FixChange) -> bool:
    """Return whether a numeric setting grows. If T was a range, its upper end counts."""
    old = change.old[-1] if isinstance(change.old, list) else change.old
    return isinstance(old, int | float) and isinstance(change.new, int | float) and change.new > old
