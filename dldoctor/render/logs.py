"""Terminal output of `dldoctor logs`: the report for one log, and the table for several."""

import os
from collections.abc import Sequence

from msgspec.structs import replace
from rich.text import Text

from dldoctor.diagnosis.log import LogDiagnosis
from dldoctor.formatting import format_count, format_duration, format_percent, format_ratio
from dldoctor.render.screen import WIDTH, create_paragraph, create_paragraphs, create_table, join_sections
from dldoctor.render.terminal import VERDICT_STYLES, render_diagnosis
from dldoctor.results import FindingId, Verdict

_TABLE_HEADER = ("Verdict", "Wait", "Step", "Gain", "Log")
_MAX_NAME_WIDTH = WIDTH - len("partly-data-bound  >=100%  99.9 min  99.9x  ")
_ELLIPSIS = "..."
_MIN_REPORTED_EPOCH_START_S = 0.1


def render_log(diagnosis: LogDiagnosis) -> Text:
    """Render the full report for `diagnosis`, with the epoch times before the notes."""
    report = render_diagnosis(replace(diagnosis, notes=[]))
    epoch_summary = create_paragraph(_describe_epoch(diagnosis))
    return join_sections([[report], epoch_summary, create_paragraphs(diagnosis.notes, "dim")])


def render_log_table(diagnoses: Sequence[LogDiagnosis]) -> Text:
    """Render a table with one row for each of `diagnoses`, followed by sharding warnings and a legend."""
    common_directory = _get_common_directory([diagnosis.name for diagnosis in diagnoses])
    table_rows = []
    warnings = []
    for diagnosis in diagnoses:
        name = diagnosis.name.removeprefix(common_directory)
        table_rows.append(_format_row(diagnosis, name))
        for finding in diagnosis.findings:
            if finding.id == FindingId.UNSHARDED_DATA:
                warnings.append(f"{name}: {finding.evidence}")
    table = create_table(_TABLE_HEADER, table_rows, "<>>><")
    for line, diagnosis in zip(table[1:], diagnoses, strict=True):
        line.stylize(VERDICT_STYLES[diagnosis.verdict], 0, len(diagnosis.verdict))
    legend = create_paragraph(_format_legend(diagnoses, common_directory), "dim")
    return join_sections([table, create_paragraphs(warnings), legend])


def _get_common_directory(paths: Sequence[str]) -> str:
    """Return the longest common prefix of `paths` that ends in a path separator, or an empty string."""
    # os.path.commonpath would normalize the paths, and rejects a mix of absolute and relative ones.
    common_directory = ""
    for components in zip(*(path.split(os.sep)[:-1] for path in paths), strict=False):
        if len(set(components)) > 1:
            break
        common_directory += components[0] + os.sep
    return common_directory


def _format_legend(diagnoses: Sequence[LogDiagnosis], common_directory: str) -> str:
    sentences = []
    if common_directory:
        sentences.append(f"Paths are relative to {common_directory}.")
    sentences.append("Gain is the speedup with a perfect loader.")
    if any(diagnosis.lower_bound for diagnosis in diagnoses):
        sentences.append("A wait with >= is a lower bound.")
    sentences.append("Pass a single log to see its findings, or why it is inconclusive.")
    return " ".join(sentences)


def _describe_epoch(diagnosis: LogDiagnosis) -> str:
    """Describe the epoch duration and the epoch startup wait of `diagnosis`, as far as they are known."""
    sentences = []
    if diagnosis.steps_per_epoch and diagnosis.epoch_s:
        epoch_length = format_count(diagnosis.steps_per_epoch, "step")
        sentence = f"An epoch of {epoch_length} takes {format_duration(diagnosis.epoch_s)}"
        if diagnosis.best_epoch_s and diagnosis.verdict != Verdict.COMPUTE_BOUND:
            sentence += f"; with a perfect loader, {format_duration(diagnosis.best_epoch_s)}"
        sentences.append(f"{sentence}.")
    epoch_start_s = diagnosis.epoch_start_s or 0
    has_startup_finding = any(finding.id == FindingId.EPOCH_STARTUP for finding in diagnosis.findings)
    if epoch_start_s >= _MIN_REPORTED_EPOCH_START_S and not has_startup_finding:
        sentences.append(f"Each epoch's start adds {format_duration(epoch_start_s)} of wait.")
    return " ".join(sentences)


def _format_row(diagnosis: LogDiagnosis, name: str) -> list[str]:
    """Return the cells under `_TABLE_HEADER` for `diagnosis`, labelled `name`."""
    if len(name) > _MAX_NAME_WIDTH:
        # Truncate the start, because the end of a path is what distinguishes jobs.
        name = _ELLIPSIS + name[len(_ELLIPSIS) - _MAX_NAME_WIDTH :]
    share = diagnosis.lost_share
    if share is None or diagnosis.step_s is None:
        return [diagnosis.verdict, "-", "-", "-", name]
    wait = f">={int(share * 100 + 0.5)}%" if diagnosis.lower_bound else format_percent(share)
    gain = format_ratio(diagnosis.max_speedup) if diagnosis.max_speedup else "-"
    return [diagnosis.verdict, wait, format_duration(diagnosis.step_s), gain, name]
