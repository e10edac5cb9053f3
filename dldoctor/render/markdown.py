"""Render a diagnosis as GitHub Flavored Markdown."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import compress

from dldoctor.formatting import escape_control_characters, format_count, format_duration, format_percent
from dldoctor.render import messages, step_messages
from dldoctor.results import Diagnosis, Hotspot

_MAX_TABLE_ROWS = 5
_PER_SAMPLE_TITLE = "Per sample"
_ALIGNMENT_DELIMITERS = {"<": "---", ">": "--:"}
_INLINE_MARKUP_PATTERN = re.compile(r"[\\`*\[\]<|&~$]|(?<![^\W_])_|_(?![^\W_])")
_BLOCK_MARKER_PATTERN = re.compile(r"^(\d+(?=[.)](?:\s|$))|(?=[-+>#=]))")
# GitHub turns these tokens into links, mentions or emoji even after a backslash, so they become code spans.
_AUTOLINK_PATTERN = re.compile(r"(?<!\S)(\S*(?:@|#\d|://|www\.|:\w+:)\S*)")


def render_markdown(diagnosis: Diagnosis) -> str:
    """Return `diagnosis` as a Markdown document in which all text from the job is escaped."""
    blocks = [
        f"**{diagnosis.verdict.upper()}** {_escape_sentence(step_messages.format_headline(diagnosis))}",
        _render_step(diagnosis),
        *map(_escape_sentence, messages.describe_device(diagnosis)),
        _render_hotspots(step_messages.OTHER_LINES_TITLE, diagnosis.other_lines),
        _render_table(step_messages.SEGMENT_HEADER, step_messages.build_segment_rows(diagnosis), "<>>"),
        _render_findings(diagnosis),
        *map(_escape_sentence, diagnosis.wont_help),
    ]
    if messages.should_show_loader(diagnosis):
        blocks += [
            _render_stages(diagnosis),
            _render_hotspots("Transform", diagnosis.transforms),
            _render_hotspots("Line", diagnosis.lines),
            _render_slow_samples(diagnosis),
            _render_ranks(diagnosis),
        ]
    blocks.append("\n".join(f"- {_escape_sentence(note)}" for note in messages.collect_notes(diagnosis)))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _render_step(diagnosis: Diagnosis) -> str:
    if not diagnosis.step_s:
        return ""
    rows = [
        (phase.name, format_duration(phase.seconds), format_percent(phase.seconds / diagnosis.step_s))
        for phase in step_messages.get_step_phases(diagnosis)
    ]
    title = f"Mean of {format_count(diagnosis.steps, 'step')}" if diagnosis.steps else "Step"
    return _render_table((title, format_duration(diagnosis.step_s), "Share"), rows, "<>>")


def _render_findings(diagnosis: Diagnosis) -> str:
    lines = []
    for number, finding in enumerate(diagnosis.findings, 1):
        lines.append(f"{number}. {_escape_sentence(finding.evidence)}")
        lines.append(f"   **{_escape_sentence(finding.fix)}** ({messages.format_gain(finding)})")
    return "\n".join(lines)


def _render_stages(diagnosis: Diagnosis) -> str:
    if not diagnosis.stages:
        return ""
    rows = []
    for stage, cost in diagnosis.stages.items():
        duration = messages.format_milliseconds(cost.ms_per_sample)
        rows.append((stage, format_percent(cost.share), duration, _escape_sentence(cost.detail or "")))
    table = _render_cost_table(("Stage", "Share", _PER_SAMPLE_TITLE, ""), rows, "<>><")
    return f"{messages.format_stages_heading(diagnosis)}:\n\n{table}"


def _render_hotspots(title: str, hotspots: list[Hotspot]) -> str:
    rows = []
    for hotspot in messages.select_top_hotspots(hotspots, _MAX_TABLE_ROWS):
        duration = messages.format_milliseconds(hotspot.ms_per_sample)
        rows.append((format_percent(hotspot.share), duration, _format_code_cell(messages.format_hotspot(hotspot))))
    return _render_cost_table(("Share", _PER_SAMPLE_TITLE, title), rows, ">><")


def _render_slow_samples(diagnosis: Diagnosis) -> str:
    rows = []
    for sample in diagnosis.slow_samples[:_MAX_TABLE_ROWS]:
        duration, index, file = messages.format_slow_sample_cells(sample)
        rows.append((duration, _format_code_cell(index), _format_code_cell(file)))
    return _render_table(("Slowest samples", *messages.SLOW_SAMPLE_HEADER[1:]), rows, "><<")


def _render_ranks(diagnosis: Diagnosis) -> str:
    rows = []
    for rank in messages.select_slowest_ranks(diagnosis):
        rank_number, host, *metrics = messages.format_rank_cells(rank)
        rows.append((rank_number, _format_code_cell(host), *metrics))
    table = _render_table(messages.RANK_HEADER, rows, "><>>>")
    omitted_count = len(diagnosis.ranks) - len(rows)
    if omitted_count:
        return f"{table}\n\n{messages.format_omitted_ranks(omitted_count)}."
    return table


def _render_cost_table(header: Sequence[str], rows: Sequence[Sequence[str]], alignments: str) -> str:
    """Return a table without its column of times per sample if all of those are empty."""
    time_index = header.index(_PER_SAMPLE_TITLE)
    has_times = any(row[time_index] for row in rows)
    mask = [has_times or index != time_index for index in range(len(header))]
    selected_rows = [compress(row, mask) for row in rows]
    return _render_table(list(compress(header, mask)), selected_rows, "".join(compress(alignments, mask)))


def _render_table(header: Sequence[str], rows: Sequence[Iterable[str]], alignments: str) -> str:
    """Return a table, or "" if `rows` is empty. `alignments` holds "<" or ">" for each column."""
    if not rows:
        return ""
    delimiter_row = [_ALIGNMENT_DELIMITERS[alignment] for alignment in alignments]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, delimiter_row, *rows))


def _escape_sentence(sentence: str) -> str:
    """Escape all inline and block markup in `sentence` except its code spans."""
    escaped = _format_matches_as_code(escape_control_characters(sentence), messages.INLINE_CODE_PATTERN, _escape_text)
    return _BLOCK_MARKER_PATTERN.sub(r"\1\\", escaped.strip())


def _escape_text(text: str) -> str:
    return _format_matches_as_code(text, _AUTOLINK_PATTERN, _escape_inline_markup)


def _escape_inline_markup(text: str) -> str:
    return _INLINE_MARKUP_PATTERN.sub(r"\\\g<0>", text)


def _format_matches_as_code(text: str, pattern: re.Pattern[str], escape: Callable[[str], str]) -> str:
    """Replace each match of `pattern` in `text` with a code span of its one group, and `escape` the other parts."""
    parts = pattern.split(text)
    parts[0::2] = map(escape, parts[0::2])
    parts[1::2] = map(_format_code_span, parts[1::2])
    return "".join(parts)


def _format_code_span(code: str) -> str:
    """Return `code` between delimiters that are longer than any sequence of backticks in it."""
    backtick_sequences = re.findall("`+", code)
    if not backtick_sequences:
        return f"`{code}`"
    delimiter = max(backtick_sequences, key=len) + "`"
    return f"{delimiter} {code} {delimiter}"


def _format_code_cell(code: str) -> str:
    if not code:
        return ""
    return _format_code_span(escape_control_characters(code)).replace("|", r"\|")
