import json
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from testing.reports import (
    HOSTILE_TEXT,
    REPORT_BUILDERS,
    build_report,
    make_diagnosed_report,
    make_finding,
    make_fix,
)
from tmdiag import InputError
from tmdiag.gate import COMPARISON_TERMS, NO_GATE, Gate
from tmdiag.render.formats import FORMATS, infer_format, render
from tmdiag.render.markdown import escape_markdown
from tmdiag.reports.comparison import compare

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
NON_JSON_FORMATS = [name for name in FORMATS if name != "json"]


def list_failed_cases(result, gate=NO_GATE):
    root = ElementTree.fromstring(render(result, "junit", gate))
    cases = root.findall("testsuite/testcase")
    names = [case.get("name") for case in cases if case.find("failure") is not None]
    assert (root.get("tests"), root.get("failures")) == (str(len(cases)), str(len(names)))
    return names


@pytest.mark.parametrize("kind", REPORT_BUILDERS)
def test_every_report_kind_renders_in_every_format(kind):
    report = build_report(kind)
    for name in ("json", "text", "markdown", "junit"):
        assert report.health_line.split(" | ")[0] in render(report, name)
    comparison = compare(build_report("classic"), report)
    for name in FORMATS:
        assert comparison.verdict in render(comparison, name)


@pytest.mark.parametrize("name", ["text", "markdown", "html"])
def test_gate_outcome_is_rendered(name):
    report = make_diagnosed_report("model")
    assert "on model failed: the cause is model" in render(report, name, Gate(("model",)))
    assert "on data passed" in render(report, name, Gate(("data",)))


def test_junit_failures_match_the_gate():
    report = make_diagnosed_report(
        "data", [make_finding("label-leak", "critical"), make_finding("drift")]
    )
    assert list_failed_cases(report) == ["cause", "label-leak"]
    assert list_failed_cases(report, Gate.parse("model,drift")) == ["drift"]
    assert list_failed_cases(make_diagnosed_report("healthy")) == []
    assert 'name="overfitted"' in render(report, "junit", Gate.parse("overfitted"))

    comparison = compare(make_diagnosed_report(), report)
    assert list_failed_cases(comparison) == ["regression"]
    assert list_failed_cases(comparison, Gate.parse("data", COMPARISON_TERMS)) == ["cause"]


def test_junit_case_names_are_unique():
    report = make_diagnosed_report(
        "healthy", [make_finding("drift"), make_finding("drift", "critical")]
    )
    assert list_failed_cases(report) == ["drift", "drift (2)"]


def test_markdown_has_headline_scores_and_fix_json():
    tokens = MARKDOWN.parse(
        render(make_diagnosed_report("model", machine=0.7, fix=make_fix()), "markdown")
    )
    assert tokens[1].content == "tmdiag: The machine is learning badly (`model`)"
    (request,) = [json.loads(token.content) for token in tokens if token.info == "json"]
    assert request == {"machine": make_fix()["machine"], "options": make_fix()["options"]}
    assert {"50.0%", "70.0%", "95.0%"} <= {token.content for token in tokens}


@pytest.mark.parametrize("name", NON_JSON_FORMATS)
def test_markup_and_control_characters_are_escaped(name):
    text = f"{HOSTILE_TEXT}\n\n# title\n```\x00\ufffe"
    findings = [make_finding("drift", "critical", text)]
    report = make_diagnosed_report(
        "model", findings, summary=text, bestLearner=text, fix=make_fix(text)
    )
    for result in (report, compare(make_diagnosed_report(), report)):
        document = render(result, name)
        assert document.replace("\n", "").isprintable()
        if name == "junit":
            assert "<script>alert(1)" in "".join(ElementTree.fromstring(document).itertext())
        elif name != "text":
            html = MARKDOWN.render(document) if name == "markdown" else document
            assert "&lt;script&gt;alert(1)" in html
            assert not any(tag in html for tag in ("<script", "<img", 'href="b"', "<h1>title"))


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.text("\\`*_[]()<>&|~#!:.-+=1a ;", min_size=1, max_size=8).filter(str.strip))
def test_escaped_markdown_parses_to_the_original_text(text):
    opening, inline, _ = MARKDOWN.parse(escape_markdown(text))
    assert opening.type == "paragraph_open"
    assert [(token.type, token.content) for token in inline.children] == [("text", text.strip())]


def test_format_is_found_by_name_or_suffix():
    assert render(make_diagnosed_report(), "MD") == render(make_diagnosed_report(), "markdown")
    assert infer_format("out/Report.XML").name == "junit"
    assert infer_format("report") is None
    with pytest.raises(InputError, match="'pdf' is unknown"):
        render(make_diagnosed_report(), "pdf")
