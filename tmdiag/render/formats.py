"""The registry of output formats. Importing it also registers the pages that notebooks show."""

import reprlib
from collections.abc import Callable
from pathlib import PurePath
from typing import NamedTuple

from tmdiag.base.display import render_result_page
from tmdiag.base.errors import InputError
from tmdiag.gate import NO_GATE, Gate
from tmdiag.models.tuned_model import TunedModel
from tmdiag.render.junit import format_junit
from tmdiag.render.markdown import format_markdown
from tmdiag.render.text import format_comparison, format_report
from tmdiag.render.view import format_gate_line
from tmdiag.reports.revisions import AnyReport
from tmdiag.reports.schemas import Report
lazy from tmdiag.render.html.page import format_html, format_model


class OutputFormat(NamedTuple):
    name: str
    media_types: tuple[str, ...]
    """The accepted types. Responses use the first."""
    suffixes: tuple[str, ...]
    render: Callable[[AnyReport, Gate], str]


def _format_json(result: AnyReport, gate: Gate) -> str:
    return result.model_dump_json() + "\n"


def _format_text(result: AnyReport, gate: Gate) -> str:
    text = format_report(result) if isinstance(result, Report) else format_comparison(result)
    return f"{text}\n{format_gate_line(gate, gate.failures(result))}\n" if gate else text


_XML_TYPES = ("application/xml", "text/xml", "application/junit+xml")
_FORMAT_LIST = (
    OutputFormat("json", ("application/json",), ("json",), _format_json),
    OutputFormat("text", ("text/plain",), ("txt",), _format_text),
    # The lambda defers the import of Jinja until a page is rendered.
    OutputFormat("html", ("text/html",), ("html", "htm"), lambda *args: format_html(*args)),
    OutputFormat("markdown", ("text/markdown", "text/x-markdown"), ("md",), format_markdown),
    OutputFormat("junit", _XML_TYPES, ("xml",), format_junit),
)
FORMATS = {entry.name: entry for entry in _FORMAT_LIST}

render_result_page.register(AnyReport, lambda result: format_html(result))
render_result_page.register(TunedModel, lambda model: format_model(model))


def find_format(name: str) -> OutputFormat:
    """Return the format with this name or file suffix, such as `markdown` or `md`."""
    for entry in FORMATS.values():
        if name.lower() in (entry.name, *entry.suffixes):
            return entry
    raise InputError("format", f"{reprlib.repr(name)} is unknown. Use {', '.join(FORMATS)}")


def infer_format(path: str | PurePath) -> OutputFormat | None:
    """Return the format that the suffix of `path` implies, if any."""
    suffix = PurePath(path).suffix.lower().removeprefix(".")
    return next((entry for entry in FORMATS.values() if suffix in entry.suffixes), None)


def render(result: AnyReport, format: str = "text", gate: Gate = NO_GATE) -> str:
    """Render a report or comparison. Every format but JSON includes the outcome of `gate`."""
    return find_format(format).render(result, gate)
