"""The Jinja environment, its filters, and the pages of reports, comparisons and tuned models."""

import re
from collections.abc import Sequence
from itertools import compress

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from tmdiag.data.schema import ColumnReport
from tmdiag.evaluation.metrics import TITLES
from tmdiag.evaluation.trials import TrainingSize
from tmdiag.gate import NO_GATE, Gate
from tmdiag.models.tuned_model import TunedModel, build_model_card
from tmdiag.render import view
from tmdiag.render.html import charts
from tmdiag.reports.comparison import Comparison, has_run_checks
from tmdiag.reports.revisions import AnyReport, RevisionComparison
from tmdiag.reports.schemas import Finding, Fix, Report


def _escape_expression(value: object) -> object:
    """Escape control characters in a template's output: bidi controls could reorder its text."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return view.escape_unprintable(str(value)) if is_text else value


def _format_code_spans(text: str) -> Markup:
    """Escape `text` as HTML, and turn its spans between backticks into `<code>` elements."""
    html = str(escape(view.escape_unprintable(text)))
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", html))


def _format_label(value: int | float | list[int], classes: Sequence[str]) -> str:
    """Format a class index, a continuous value or a multi-hot list."""
    if isinstance(value, list):
        return ", ".join(compress(classes, value)) or "none"
    return f"{value:.6g}" if isinstance(value, float) else classes[value]


def _format_fix_size(fix: Fix) -> str:
    clauses = f"{fix.clauses:,} clauses" if fix.clauses else ""
    latency = f"{fix.tick_microseconds:,.1f} µs a row" if fix.tick_microseconds else ""
    return ", ".join(filter(None, [clauses, latency]))


def _format_subsample_notice(training: TrainingSize) -> str:
    return f" A subsample of {training.rows:,} rows was used." if training.is_reduced else ""


def _select_columns(columns: Sequence[ColumnReport], max_count: int) -> list[ColumnReport]:
    """Return at most `max_count` columns in file order, dropping unremarkable inputs first."""
    is_plain = [column.role == "input" and not column.looks_like for column in columns]
    indices = sorted(range(len(columns)), key=is_plain.__getitem__)[:max_count]
    return [columns[index] for index in sorted(indices)]


def _list_suspect_rows(finding: Finding, classes: Sequence[str]) -> list[tuple[int, str, str]]:
    """Return (row, given label, likelier label) for each row in `label-noise` evidence."""
    columns = (finding.evidence.get(key, ()) for key in ("rows", "labels", "likelyLabels"))
    rows = zip(*columns, strict=False)
    return [(row, classes[label], classes[likely_label]) for row, label, likely_label in rows]


LOADER = PackageLoader("tmdiag.render.html")
TEMPLATES = Environment(
    loader=LOADER,
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_escape_expression,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.globals |= {"charts": charts, "views": view, "METRIC_TITLES": TITLES}
TEMPLATES.filters |= {
    "number": view.format_number,
    "score": view.format_score,
    "thousands": lambda count: view.format_number(count, ",d"),
    "with_code": _format_code_spans,
    "label": _format_label,
    "fix_size": _format_fix_size,
    "subsample_notice": _format_subsample_notice,
    "select_columns": _select_columns,
    "suspect_rows": _list_suspect_rows,
}


def format_html(result: AnyReport, gate: Gate = NO_GATE) -> str:
    context = {"gate": gate, "failures": gate.failures(result)}
    if isinstance(result, RevisionComparison):
        return TEMPLATES.get_template("revision.html").render(context, revision=result)
    if isinstance(result, Comparison):
        return TEMPLATES.get_template("comparison.html").render(context, comparison=result)
    return TEMPLATES.get_template("report.html").render(context | build_report_context(result))


def format_model(model: TunedModel) -> str:
    """Return the HTML page of `model`, with its report unless it was loaded from a file."""
    context = build_report_context(model.report) if model.report else {}
    return TEMPLATES.get_template("model.html").render(context, card=build_model_card(model))


def build_report_context(report: Report) -> dict[str, object]:
    """Return the variables that the templates under report/ require."""
    return {
        "report": report,
        "view": view.ReportView(report),
        "has_run_checks": has_run_checks(report),
        "metric": view.get_metric_title(report),
        "classes": report.subject.classes,
    }
