"""Render the comparison of two runs. The HTML page uses the same headline, rows and notes."""

from collections.abc import Callable
from typing import NamedTuple

from rich.text import Text

from dldoctor.diagnosis.comparison import Change, RunComparison
from dldoctor.formatting import format_duration, format_percent, format_ratio
from dldoctor.render.messages import format_milliseconds
from dldoctor.render.screen import create_paragraph, create_paragraphs, create_table, join_sections
from dldoctor.render.step_messages import has_preparation

_OUTCOME_STYLES = {"faster": "bold green", "slower": "bold red", "same": "bold"}


class MetricRow(NamedTuple):
    """The formatted cells of one row of the comparison table."""

    metric: str
    before: str
    after: str
    change: str


def render_comparison(comparison: RunComparison) -> Text:
    """Return `comparison` as styled terminal text."""
    label = "NO CLEAR CHANGE" if comparison.outcome == "same" else comparison.outcome.upper()
    return join_sections(
        [
            create_paragraph(f"{label}  {format_headline(comparison)}", _OUTCOME_STYLES[comparison.outcome]),
            create_table(("", "Before", "After", "Change"), build_metric_rows(comparison), "<>>>"),
            create_paragraphs(collect_notes(comparison)),
        ]
    )


def format_headline(comparison: RunComparison) -> str:
    """Return the sentence that states the speedup and whether it exceeds the noise."""
    relation = "beyond" if comparison.beyond_noise else "within"
    speedup = format_ratio(comparison.speedup)
    return f"{speedup} the throughput, {relation} the noise of {format_percent(comparison.noise)}."


def build_metric_rows(comparison: RunComparison) -> list[MetricRow]:
    """Return one row for each metric that both runs measured."""
    rows = [
        _build_metric_row("Samples per second", comparison.samples_per_s, "{:,.1f}".format),
        _build_metric_row("Step", comparison.step_s, format_duration),
    ]
    if comparison.epoch_s:
        rows.append(_build_metric_row("Epoch", comparison.epoch_s, format_duration))
    wait_before = format_percent(comparison.before.data_wait_share or 0)
    wait_after = format_percent(comparison.after.data_wait_share or 0)
    rows.append(MetricRow("Wait for data", wait_before, wait_after, ""))
    diagnoses = (comparison.before, comparison.after)
    if any(map(has_preparation, diagnoses)):
        lost_before, lost_after = (format_percent(diagnosis.lost_share or 0) for diagnosis in diagnoses)
        rows.append(MetricRow("Lost to data", lost_before, lost_after, ""))
    for stage, change in comparison.stages.items():
        rows.append(_build_metric_row(f"{stage}, per sample", change, format_milliseconds))
    return rows


def collect_notes(comparison: RunComparison) -> list[str]:
    """Return `comparison.notes`, followed by the ids of the resolved and the new findings."""
    notes = list(comparison.notes)
    if comparison.findings_gone:
        notes.append(f"Resolved findings: {', '.join(comparison.findings_gone)}.")
    if comparison.findings_new:
        notes.append(f"New findings: {', '.join(comparison.findings_new)}.")
    return notes


def _build_metric_row(metric: str, change: Change, format_value: Callable[[float], str]) -> MetricRow:
    if not change.beyond_noise:
        relative_change = "within noise"
    elif change.before:
        relative_change = f"{change.after / change.before - 1:+.0%}"
    else:
        relative_change = "new"
    return MetricRow(metric, format_value(change.before), format_value(change.after), relative_change)
