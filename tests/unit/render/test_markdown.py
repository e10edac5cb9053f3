"""Test the Markdown report as a CommonMark parser reads it."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from msgspec.structs import replace

from dldoctor.formatting import escape_control_characters
from dldoctor.render.markdown import render_markdown
from dldoctor.results import Diagnosis, Finding, FindingId, SlowSample, Verdict
from tests.helpers.html_runs import generate_processes, make_report

MARKUP_TOKENS = [*"`|*_\\<>[]()#-+=~&!$ \n1.a", "<b>", "@team", "#12", "https://x.y", "&amp;", "__init__", "```"]
MARKUP_STRINGS = st.lists(st.sampled_from(MARKUP_TOKENS), min_size=1, max_size=8).map("".join).filter(str.strip)
EMPTY_DIAGNOSIS = Diagnosis(source="run", name="run", verdict=Verdict.INCONCLUSIVE)


@pytest.fixture(scope="module")
def report():
    return make_report(*generate_processes())


def parse_inline_tokens(document):
    """Return the inline tokens of each paragraph, list item and table cell in `document`."""
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(document)
    return [token.children for token in tokens if token.type == "inline"]


def test_report_sections(report):
    document = report.to_markdown()

    assert document.startswith("**DATA-BOUND** ")
    assert re.search(r"^1\. .+\n   \*\*.+\*\* \(.*\dx\)$", document, re.MULTILINE)
    assert "| decode | 30% |" in document
    assert "| 2.00 s | `clip.mp4` | `clip.mp4` |" in document
    assert "| 1 | `clip.mp4` |" in document


@pytest.mark.parametrize(("verdict", "expect_loader"), [(Verdict.DATA_BOUND, True), (Verdict.COMPUTE_BOUND, False)])
def test_loader_details_depend_on_verdict(report, verdict, expect_loader):
    resources = replace(report.diagnosis.resources, peak_memory_bytes=123 * 10**9)
    diagnosis = replace(report.diagnosis, verdict=verdict, findings=[], resources=resources)

    document = render_markdown(diagnosis)

    assert document.startswith(f"**{verdict.upper()}**")
    assert ("| decode |" in document) == expect_loader
    assert ("123 GB" in document) == expect_loader


@settings(max_examples=300, deadline=None, derandomize=True)
@given(MARKUP_STRINGS)
def test_user_text_is_escaped(user_text):
    diagnosis = replace(
        EMPTY_DIAGNOSIS,
        notes=[user_text],
        slow_samples=[SlowSample(index="1", file=user_text, seconds=1)],
        findings=[Finding(id=FindingId.HANG, evidence=user_text, fix="Fix it.", speedup=None)],
    )

    _verdict, finding_tokens, *_cells, file_tokens, note_tokens = parse_inline_tokens(render_markdown(diagnosis))

    line_break_index = [token.type for token in finding_tokens].index("softbreak")
    expected_text = escape_control_characters(user_text).replace("`", "").strip()
    for tokens in (finding_tokens[:line_break_index], file_tokens, note_tokens):
        assert {token.type for token in tokens} <= {"text", "code_inline"}
        assert "".join(token.content for token in tokens).replace("`", "").strip() == expected_text
        assert not any(re.search(r"@|#\d|://", token.content) for token in tokens if token.type == "text")


def test_code_span_is_not_escaped():
    diagnosis = replace(EMPTY_DIAGNOSIS, notes=["`a * b[0]`, or c * d"])

    assert render_markdown(diagnosis).endswith("- `a * b[0]`, or c \\* d\n")
