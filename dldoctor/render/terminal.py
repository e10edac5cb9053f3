"""Render a diagnosis for the terminal."""

from rich.text import Text

from dldoctor.formatting import format_duration, format_percent
from dldoctor.render import messages, step_messages
from dldoctor.render.screen import (
    WIDTH,
    create_line,
    create_paragraph,
    create_paragraphs,
    create_table,
    format_bar,
    join_sections,
)
from dldoctor.results import Diagnosis, Hotspot, Verdict

VERDICT_STYLES = {
    Verdict.DATA_BOUND: "bold red",
    Verdict.PARTLY_DATA_BOUND: "bold yellow",
    Verdict.COMPUTE_BOUND: "bold green",
    Verdict.INCONCLUSIVE: "bold",
}
_PHASE_STYLES = {
    "wait": "red",
    "prepare": "magenta",
    "transfer": "yellow",
    "model": "green",
    "compute": "green",
    "other": "dim",
}
_MAX_HOTSPOTS = 3
_MAX_HOST_WIDTH = 26
_BAR_WIDTH = 30
_MIN_GAIN_PADDING = 2


def render_diagnosis(diagnosis: Diagnosis) -> Text:
    """Return the verdict, step time, loader costs, findings and notes of `diagnosis` as styled text."""
    sections = [
        _render_verdict(diagnosis),
        _render_step(diagnosis) + create_paragraphs(messages.describe_device(diagnosis)),
        _render_hotspots(step_messages.OTHER_LINES_TITLE, diagnosis.other_lines),
        _render_segments(diagnosis),
    ]
    if messages.should_show_loader(diagnosis):
        hotspot_lines = _render_hotspots("Costliest transforms", diagnosis.transforms)
        hotspot_lines += _render_hotspots("Costliest lines", diagnosis.lines)
        sections += [_render_stages(diagnosis), hotspot_lines, _render_ranks(diagnosis)]
    sections.append(_render_findings(diagnosis) + create_paragraphs(diagnosis.wont_help))
    sections.append(create_paragraphs(messages.collect_notes(diagnosis), "dim"))
    return join_sections(sections)


def _render_verdict(diagnosis: Diagnosis) -> list[Text]:
    label = diagnosis.verdict.upper()
    prefix = f"{label}  "
    lines = create_paragraph(
        step_messages.format_headline(diagnosis), initial_indent=prefix, subsequent_indent=" " * len(prefix)
    )
    lines[0].stylize(VERDICT_STYLES[diagnosis.verdict], 0, len(label))
    return lines


def _render_step(diagnosis: Diagnosis) -> list[Text]:
    if not diagnosis.step_s:
        return []
    lines = []
    for index, phase in enumerate(step_messages.get_step_phases(diagnosis)):
        title = f"Step {format_duration(diagnosis.step_s)}" if index == 0 else ""
        line = Text(f"{title:<14}{phase.name:<9}")
        line.append(format_bar(phase.seconds / diagnosis.step_s, _BAR_WIDTH), _PHASE_STYLES[phase.name])
        line.append(f"{format_duration(phase.seconds):>10}")
        lines.append(line)
    return lines


def _render_segments(diagnosis: Diagnosis) -> list[Text]:
    rows = step_messages.build_segment_rows(diagnosis)
    return create_table(step_messages.SEGMENT_HEADER, rows, "<>>") if rows else []


def _render_stages(diagnosis: Diagnosis) -> list[Text]:
    if not diagnosis.stages:
        return []
    lines = create_paragraph(messages.format_stages_heading(diagnosis), "bold")
    for stage, cost in diagnosis.stages.items():
        text = f"  {stage:<8}{format_percent(cost.share):>5}"
        if cost.ms_per_sample is not None:
            text += f"{messages.format_milliseconds(cost.ms_per_sample):>9}"
        lines.append(create_line(f"{text}  {cost.detail or ''}"))
    return lines


def _render_hotspots(title: str, hotspots: list[Hotspot]) -> list[Text]:
    top_hotspots = messages.select_top_hotspots(hotspots, _MAX_HOTSPOTS)
    if not top_hotspots:
        return []
    lines = [create_line(title, "bold")]
    for hotspot in top_hotspots:
        lines.append(create_line(f"  {format_percent(hotspot.share):>4}  {messages.format_hotspot(hotspot)}"))
    return lines


def _render_ranks(diagnosis: Diagnosis) -> list[Text]:
    if not diagnosis.ranks:
        return []
    rows = []
    for rank in messages.select_slowest_ranks(diagnosis):
        rank_number, host, *metrics = messages.format_rank_cells(rank)
        rows.append((rank_number, _truncate_host(host), *metrics))
    lines = create_table(messages.RANK_HEADER, rows, "><>>>")
    omitted_count = len(diagnosis.ranks) - len(rows)
    if omitted_count:
        lines.append(create_line(f"{messages.format_omitted_ranks(omitted_count)}; --json lists all ranks.", "dim"))
    return lines


def _truncate_host(host: str) -> str:
    """Shorten `host` to `_MAX_HOST_WIDTH`, keeping the end of its first label, where a job's host names differ."""
    if len(host) <= _MAX_HOST_WIDTH:
        return host
    first_label = host.partition(".")[0]
    if len(first_label) <= _MAX_HOST_WIDTH:
        return first_label
    suffix_length = _MAX_HOST_WIDTH - len("...")
    return f"...{first_label[-suffix_length:]}"


def _render_findings(diagnosis: Diagnosis) -> list[Text]:
    lines = []
    for number, finding in enumerate(diagnosis.findings, 1):
        gain = messages.format_gain(finding)
        evidence_width = WIDTH - len(gain) - _MIN_GAIN_PADDING
        evidence_lines = create_paragraph(
            finding.evidence, initial_indent=f"{number}. ", subsequent_indent="   ", width=evidence_width
        )
        first_line = evidence_lines[0]
        first_line.append(" " * max(_MIN_GAIN_PADDING, WIDTH - first_line.cell_len - len(gain)))
        first_line.append(gain, "bold green")
        lines += evidence_lines
        lines += create_paragraph(finding.fix, "bold", initial_indent="   ", subsequent_indent="   ")
    return lines
