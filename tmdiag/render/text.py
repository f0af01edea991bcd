"""Reports and comparisons as plain text."""

import json
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, starmap

from tmdiag.data.schema import TableReport
from tmdiag.evaluation.trials import TrainingSize
from tmdiag.measurements.ablation import Ablation
from tmdiag.measurements.accuracy import Accuracy
from tmdiag.measurements.automata import Automata, StateHistogram, ranked_input_confidence
from tmdiag.measurements.clauses import Clauses
from tmdiag.measurements.explanations import Explanation
from tmdiag.measurements.feature_usage import Features
from tmdiag.measurements.label_checks import DataChecks
from tmdiag.measurements.learning_curve import Curve
from tmdiag.measurements.shape import Shape, shape_line
from tmdiag.measurements.sweeps import Sweeps
from tmdiag.render import view as views
from tmdiag.render.view import ComparisonView, ReportView, escape_unprintable, format_number
from tmdiag.reports.comparison import Comparison
from tmdiag.reports.revisions import RevisionComparison
from tmdiag.reports.schemas import Diagnosis, Finding, Report

_WRAP_WIDTH = 98
_BAR_WIDTH = 40
_TOP_COUNT = 10
_MAX_CONFUSION_CLASSES = 20


def format_section(title: str, lines: Iterable[str]) -> str:
    """Return `title` above the indented and escaped `lines`, or "" if there are no lines."""
    body = "".join(f"  {escape_unprintable(line)}".rstrip() + "\n" for line in lines)
    return f"{title}\n{body}" if body else ""


def _format_sections(sections: Mapping[str, Iterable[str]]) -> str:
    return "\n".join(filter(None, starmap(format_section, sections.items())))


def format_report(report: Report) -> str:
    """Return the report as text: its summary, then a section for each measurement group."""
    classes = report.subject.classes
    sections = {
        "EXPLAINED ROWS": _describe_explanations(report.explanations),
        "TABLE": _describe_table(report.table) if report.table else (),
        "DATA": _describe_data(report.data) if report.data else (),
        "CLAUSES": _describe_clauses(report.clauses, classes) if report.clauses else (),
        "FEATURES": _describe_features(report.features) if report.features else (),
        "ACCURACY": _describe_accuracy(report.accuracy, classes) if report.accuracy else (),
        "LEARNING CURVE": _describe_curve(report.curve) if report.curve else (),
        "ABLATION": _describe_ablation(report.ablation) if report.ablation else (),
        "AUTOMATA": describe_automata(report.automata) if report.automata else (),
        "SHAPE": _describe_shape(report.shape) if report.shape else (),
        "SWEEPS": _describe_sweeps(report.sweeps) if report.sweeps else (),
        "NOT MEASURED": (f"{group}: {reason}" for group, reason in report.unavailable.items()),
    }
    return "\n".join(filter(None, [format_summary(report), _format_sections(sections)]))


def format_summary(report: Report) -> str:
    """Return the diagnosis, findings and health lines as text, without the measurement groups."""
    view, diagnosis, subject = ReportView(report), report.diagnosis, report.subject
    title, lines = "LABEL", [view.label_notice] if view.label_notice else []
    if diagnosis:
        title, lines = f"CAUSE: {diagnosis.cause}", [*lines, *_describe_diagnosis(diagnosis, view)]
    settings = f"machine ({subject.source}): {json.dumps(subject.machine | subject.options)}"
    health = [report.health_line, report.shape_line, settings]
    findings = _describe_findings(report.findings)
    return _format_sections({title: lines, "FINDINGS": findings, "HEALTH": health})


def format_comparison(result: Comparison | RevisionComparison) -> str:
    view = ComparisonView(result)
    rows = [view.table.columns, *view.table.rows] if view.table.rows or view.is_revision else []
    name_width = max(len(row[0]) for row in rows) if view.is_revision else 24
    row_format = f"{{:<{name_width}}}" + "{:>8}{:>8}{:>8}{:>9}  {}"
    sections: dict[str, Iterable[str]] = {
        f"VERDICT: {view.verdict}": [*view.paragraphs, *filter(None, [view.cause_change])],
        view.table.title.upper(): starmap(row_format.format, rows),
    }
    # A new finding includes its remedy, because a CI log may be all that its reader sees.
    for title, findings in zip(("NEW", "GONE"), view.finding_sections.values(), strict=False):
        sections[f"{title} FINDINGS"] = [
            f"[{finding.severity}] {finding.id}: {finding.message}"
            + (f" Remedy: {finding.remedy}" if title == "NEW" else "")
            for finding in findings
        ]
    sections["WHAT CHANGED" if view.is_revision else "SETTINGS"] = view.changes
    return _format_sections(sections)


def _describe_diagnosis(diagnosis: Diagnosis, view: ReportView) -> Iterator[str]:
    yield from _wrap_text(diagnosis.summary)
    yield from _describe_scores(diagnosis, view)
    if diagnosis.live:
        period = view.live_period.removesuffix(" of the rows")
        for name, run in view.live_runs.items():
            useful = "never" if run.useful_after is None else f"after {run.useful_after:,} rows"
            label = "real" if name == "your machine" else name
            yield f"{label}: useful {useful}, {run.tick_microseconds:.1f} µs a tick"
            yield from _wrap_text(f"by {period}: {_format_numbers(run.by_round, '.2f')}", "    ")
    elif diagnosis.warm_accuracy is not None:
        yield f"warm {diagnosis.metric} in live order: {diagnosis.warm_accuracy:.3f}"
    fixes = diagnosis.fix, diagnosis.weighted_fix, diagnosis.best_fix
    for name, fix in zip(("fix", "weighted fix", "best fix"), fixes, strict=True):
        if fix:
            yield from _wrap_text(f"{name}: {fix.summary}")
            yield f"    {views.format_request_json(fix)}"
            if fix.code:
                yield from (f"    {line}".rstrip() for line in ["", *fix.code.splitlines()])
    for derived in (diagnosis.best_fix or diagnosis).derived_inputs:
        yield f"    input worth {derived.accuracy_lost_without:+.3f}: {derived.name}"
    if search := diagnosis.search:
        yield from _wrap_text(f"search: {search.note}")
        sizes = [f"{size.clauses:,} clauses {size.accuracy:.3f}" for size in search.sizes]
        yield from _wrap_text(f"by size: {', '.join(sizes)}") if sizes else ()


def _describe_scores(diagnosis: Diagnosis, view: ReportView) -> Iterator[str]:
    """Yield the scores with their intervals, the error budget, and the secondary metrics."""
    metric = diagnosis.metric
    if diagnosis.intervals and view.budget_shares:
        yield ""
        yield f"metric: {metric}, {diagnosis.metric_reason}; regime: {diagnosis.regime}"
        learners = {"Machine": diagnosis.machine_basis, "Best": diagnosis.best_learner}
        for name, value, interval, _ in view.scores:
            if interval:
                score = f"{format_number(value)} ({interval[0]:.3f} to {interval[1]:.3f})"
                yield f"{name.lower():<8} {metric} {score}  {learners.get(name, 'a blind guess')}"
        shares = (f"{share:.0%} {description}" for _, share, description in view.budget_shares)
        yield f"of the baseline's errors: {', '.join(shares)}"
        if view.other_inputs_share:
            yield f"other inputs remove {view.other_inputs_share:.0%} more"
        effective_size = f"the set is worth {diagnosis.independent_rows} independent ones"
        yield f"{diagnosis.rows_scored} rows scored; {effective_size}"
    if diagnosis.twin_accuracy not in (None, diagnosis.machine_accuracy):
        yield f"twin {metric}: {format_number(diagnosis.twin_accuracy)}"
    if plain := diagnosis.plain:
        scores = f"baseline {plain.baseline_accuracy:.3f}, machine {plain.machine_accuracy:.3f}"
        yield f"plain accuracy: {scores}"
    if balanced := diagnosis.balanced:
        scores = f"machine {balanced.machine_accuracy:.3f}, best {balanced.best_accuracy:.3f}"
        yield f"balanced accuracy: baseline {balanced.baseline_accuracy:.3f}, {scores}"


def _describe_findings(findings: Iterable[Finding]) -> Iterator[str]:
    for finding in findings:
        yield f"[{finding.severity}] {finding.id}"
        yield from _wrap_text(f"{finding.message} {finding.meaning}", "    ")
        yield from _wrap_text(f"Remedy: {finding.remedy}", "    ")


def _describe_explanations(explanations: Iterable[Explanation]) -> Iterator[str]:
    """Yield each row with its clause votes: all for a requested row, else the four largest."""
    for row in explanations:
        outcome = f"predicted {row.predicted}, sums {row.class_sums}, {row.n_fired} clauses fired"
        yield f"{row.source} row {row.row} ({row.why}): label {row.label}, {outcome}"
        largest_votes = sorted(row.votes, key=lambda vote: -abs(vote.vote))[:4]
        for vote in row.votes if row.why == "requested" else largest_votes:
            yield f"    {vote.vote:+5d}  {vote.text}"


def _describe_table(table: TableReport) -> Iterator[str]:
    yield from (f"{column.name} ({column.role}): {column.reading}" for column in table.columns)
    yield from table.notes


def _describe_data(data: DataChecks) -> Iterator[str]:
    yield f"{data.n_samples} rows ({data.arrangement}), baseline {data.majority_accuracy:.3f}"
    for name, count, share in zip(data.classes, data.class_counts, data.class_shares, strict=False):
        yield f"class {name}: {count} ({share:.1%})"
    yield from (f"flag: {flag}" for flag in data.flags)
    if control := data.shuffled_control:
        scores = f"{control.acc:.3f} against a baseline of {control.majority:.3f}"
        margin = f"margin {control.margin:+.3f} ± {control.noise:.3f}"
        yield f"shuffled-label control: {scores} ({margin}, held out)"


def _describe_clauses(clauses: Clauses, classes: Sequence[str]) -> Iterator[str]:
    summary, faults = clauses.summary, clauses.faults
    never_fired, padded = format_number(summary.never_fired, "d"), format_number(faults.padded, "d")
    counts = f"total={summary.total} empty={summary.empty} neverFired={never_fired}"
    counts += f" contradictory={faults.contradictory}"
    yield f"{counts} duplicates={faults.duplicates} padded={padded}"
    yield "top clauses:"
    for info in clauses.top_clauses:
        yield f"    votes={format_number(info.votes, 'd')} weight={info.weight:+d}  {info.text}"
    yield "by class:"
    for balance, rule in zip(clauses.balance_by_class, clauses.necessary_literals, strict=True):
        counts = f"{balance.positive} for, {balance.negative} against"
        yield f"    {classes[balance.cls]}: {counts}; {rule.text}"
    if weights := clauses.weights:
        spread = f"std={weights.std:.2f} meanMagnitude={weights.mean_magnitude:.2f}"
        flips = f"polarityFlips={format_number(weights.polarity_flips, 'd')}"
        at_budget = f"atBudget={format_number(weights.clauses_at_budget, 'd')}"
        yield f"weights: {weights.min} to {weights.max}, {spread} {flips} {at_budget}"


def _describe_features(features: Features) -> Iterator[str]:
    for feature in views.list_top_features(features, _TOP_COUNT):
        yield f"{feature.weighted:>12.0f}  {feature.name} (in {feature.appearances} clauses)"
    for category, names in views.describe_unused_inputs(features).items():
        yield f"{category}: {names}"


def _describe_accuracy(accuracy: Accuracy, classes: Sequence[str]) -> Iterator[str]:
    for name, _, score in views.list_score_summaries(accuracy):
        held_out = "held out" if score.held_out else "not held out"
        rows = f"{score.n_rows} rows, {score.scored_on}, {held_out}"
        baseline = f"baseline {score.majority_baseline:.3f}, margin {score.margin:+.3f}"
        yield f"{name}: {score.acc:.3f}, {baseline} ({rows})"
    metrics = views.list_secondary_metrics(accuracy)
    yield " ".join(f"{name}={value:.3f}" for name, _, value, _ in metrics if name)
    confusion = accuracy.confusion if len(classes) <= _MAX_CONFUSION_CLASSES else None
    for index, recall in enumerate(map(format_number, accuracy.per_class_recall)):
        precision = format_number(accuracy.per_class_precision[index])
        counts = f" predicted as {confusion[index]}" if confusion else ""
        yield f"class {classes[index]}: recall={recall} precision={precision}{counts}"


def _describe_curve(curve: Curve) -> Iterator[str]:
    yield f"trend: {curve.trend} ({_format_training(curve.training)})"
    for row_count, score, noise in zip(curve.points, curve.accs, curve.noise, strict=True):
        yield f"{row_count:>8} rows  {score:.3f} ± {noise:.3f}"


def _describe_ablation(ablation: Ablation) -> Iterator[str]:
    yield f"with all inputs: {ablation.baseline_acc:.3f} ({_format_training(ablation.training)})"
    for operation, results in (("drop", ablation.dropped), ("scramble", ablation.scrambled)):
        for result in sorted(results, key=lambda result: result.delta):
            verdict = "real " if result.is_real else "noise"
            yield f"{result.delta:+.3f} ± {result.noise:.3f} {verdict}  {operation} {result.name}"


def describe_automata(automata: Automata) -> Iterator[str]:
    """Yield the lines of the AUTOMATA section."""
    settledness, diversity, churn = automata.settledness, automata.diversity, automata.churn
    disagreement, trend = automata.disagreement, automata.settledness_trend
    yield f"verdict: {_format_verdict(automata.verdict, automata.reason)}"
    line = f"settledness: {settledness.mean:.3f} ({settledness.verdict}), settled fraction "
    change = trend and f"; in training {trend.early:.3f} -> {trend.late:.3f} ({trend.trend})"
    yield f"{line}{settledness.settled_fraction:.3f}{change or ''}"
    overall, within_classes = map(format_number, (diversity.overall, diversity.within_classes))
    positive, negative = map(format_number, (diversity.positive, diversity.negative))
    parts = f"positive {positive}, negative {negative}, within classes {within_classes}"
    yield f"diversity: {overall} {_format_verdict(diversity.verdict, diversity.reason)}, {parts}"
    if churn.reason:
        yield f"churn: {_format_verdict(churn.trend, churn.reason)}"
    else:
        order = "shuffled" if churn.is_shuffled else "in live order"
        levels = []
        for name, level in (("automata", churn), ("clauses", churn.clauses)):
            early, late = format_number(level.early, ".1e"), format_number(level.late, ".1e")
            levels.append(f"{name} {early} -> {late} ({level.trend})")
        yield f"churn of the {churn.measured_on}, {order}: {', '.join(levels)}"
    verdict = _format_verdict(disagreement.verdict, disagreement.reason)
    by_class = _format_numbers(disagreement.per_class)
    yield f"disagreement: {format_number(disagreement.overall)} {verdict}, by class {by_class}"
    yield from ("states:", *histogram_text(automata.histogram).splitlines())
    yield "most committed inputs:"
    varying_inputs = [entry for entry in automata.input_confidence if not entry.constant]
    for entry in ranked_input_confidence(varying_inputs)[:_TOP_COUNT]:
        yield f"    {entry.mean_commitment:.3f}  {entry.name}"


def histogram_text(histogram: StateHistogram) -> str:
    """Return a histogram of automaton states as text, with a bar of `#` for each bin."""
    max_count = max(histogram.counts)
    return "\n".join(
        f"{low:>9.1f} to {high:>8.1f} {count:>9} {'#' * round(_BAR_WIDTH * count / max_count)}"
        for (low, high), count in zip(pairwise(histogram.edges), histogram.counts, strict=True)
    )


def format_clause_shape_report(shape: Shape) -> str:
    return format_section("SHAPE", _describe_shape(shape))


def _describe_shape(shape: Shape) -> Iterator[str]:
    yield shape_line(shape)
    yield "healthy band: {:g} to {:g}".format(*shape.healthy_band)
    summary = shape.summary
    positive, negative = map(format_number, (summary.pos_mean_length, summary.neg_mean_length))
    by_class = _format_numbers(summary.per_class_mean_length)
    yield f"mean length: for {positive}, against {negative}, by class {by_class}"
    for block in views.list_top_blocks(shape, 2 * _TOP_COUNT):
        yield f"{block.share:>6.1%}  {block.name} (in {block.clauses_using} clauses)"


def _describe_sweeps(sweeps: Sweeps) -> Iterator[str]:
    for point in sweeps.s + sweeps.inertia:
        yield (
            f"s={point.s:g} nStates={point.n_states}: acc={format_number(point.acc)} "
            f"length={format_number(point.mean_length, '.2f')} ({point.shape_verdict}) "
            f"settledness={point.settledness:.3f} churn={point.churn_trend} "
            f"disagreement={format_number(point.disagreement)}{' DEGENERATE' * point.degenerate}"
        )


def _format_numbers(values: Sequence[float | None], format_spec: str = ".3f") -> str:
    return " ".join(format_number(value, format_spec) for value in values)


def _format_verdict(verdict: str, reason: str | None) -> str:
    return f"{verdict} ({reason})" if reason else verdict


def _format_training(training: TrainingSize) -> str:
    subsample = " as a subsample" if training.is_reduced else ""
    return f"held out; {training.rows} rows{subsample}, {training.epochs} epochs"


def _wrap_text(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, _WRAP_WIDTH, initial_indent=indent, subsequent_indent=indent)
