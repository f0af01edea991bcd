"""Reports and comparisons as Markdown, short enough for a comment on a pull request."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from tmdiag.gate import NO_GATE, Gate
from tmdiag.render import view as views
from tmdiag.render.view import ComparisonView, ReportView, TableView, escape_unprintable
from tmdiag.reports.revisions import AnyReport
from tmdiag.reports.schemas import Finding, Report

# Characters that start markup, HTML, maths, a table cell, an emoji, a reference or an autolink.
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~$#!]|:(?=\S)|(?<=www)\.|^[-+=](?!\d)", re.I)
_LIST_NUMBER = re.compile(r"^\d+(?=[.)]( |$))")
_MAX_TEXT_LENGTH = 1200


def format_markdown(result: AnyReport, gate: Gate = NO_GATE) -> str:
    if isinstance(result, Report):
        title, *blocks = _iter_report_blocks(ReportView(result))
    else:
        title, *blocks = _iter_comparison_blocks(ComparisonView(result))
    outcome = f"> **{views.format_gate_line(gate, gate.failures(result))}**" if gate else ""
    return "\n\n".join(filter(None, [title, outcome, *blocks])) + "\n"


def escape_markdown(text: str) -> str:
    """Truncate `text`, escape its markup, and break @-mentions with a zero-width space."""
    text = text if len(text) <= _MAX_TEXT_LENGTH else text[:_MAX_TEXT_LENGTH] + "…"
    text = _MARKUP.sub(r"\\\g<0>", escape_unprintable(text).strip())
    return _LIST_NUMBER.sub(r"\g<0>\\", text).replace("@", "@&#8203;")


def _iter_report_blocks(view: ReportView) -> Iterator[str]:
    diagnosis = view.report.diagnosis
    yield f"## tmdiag: {view.headline}" + (f" (`{diagnosis.cause}`)" if diagnosis else "")
    yield escape_markdown(view.label_notice)
    yield escape_markdown(view.summary) if diagnosis else ""
    yield _format_table(view.score_table)
    yield escape_markdown(view.metric_notice.replace("`", ""))
    if view.budget_shares:
        shares = [(f"**{share:.0%}**", description) for _, share, description in view.budget_shares]
        yield "Of the baseline's errors, {} are {}, {} {} and {} {}.".format(*chain(*shares))
    if live_table := view.live_table:
        yield from (f"### {live_table.title}", _format_table(live_table))
    for _, title, fix in view.fixes:
        yield from (f"### {title}", escape_markdown(fix.summary))
        yield _format_code_block([views.format_request_json(fix)], "json")
        yield _format_code_block(fix.code.splitlines(), "python") if fix.code else ""
    yield _format_findings("Findings", view.report.findings)
    yield from ("### Health", _format_code_block(view.report.health_line.split(" | "), "text"))


def _iter_comparison_blocks(view: ComparisonView) -> Iterator[str]:
    yield f"## tmdiag: {view.verdict}"
    yield from map(escape_markdown, view.paragraphs)
    yield _format_table(view.table)
    yield from (_format_findings(*section) for section in view.finding_sections.items())
    yield "### Settings" if view.changes and not view.is_revision else ""
    yield "\n".join(f"- {escape_markdown(change)}" for change in view.changes)


def _format_findings(title: str, findings: Sequence[Finding]) -> str:
    items = "\n".join(
        f"- **{finding.severity}** `{finding.id}`: "
        f"{escape_markdown(f'{finding.message} {finding.meaning}')}\n"
        f"  *Remedy:* {escape_markdown(finding.remedy)}"
        for finding in findings
    )
    return f"### {title}\n\n{items}" if findings else ""


def _format_table(table: TableView) -> str:
    rows = [table.columns, ["---"] * len(table.columns)]
    rows += [list(map(escape_markdown, row)) for row in table.rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows) if table.rows else ""


def _format_code_block(lines: Iterable[str], language: str) -> str:
    # Backticks are replaced, so that no line can close the fence.
    body = "\n".join(escape_unprintable(line).replace("`", "'") for line in lines)
    return f"```{language}\n{body}\n```"
