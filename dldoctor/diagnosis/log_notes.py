"""Format the report notes on how a log was parsed and on the pattern of its waits."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median, quantiles

from dldoctor.diagnosis.log_statistics import compute_mean_step_s, compute_wait_share
from dldoctor.formatting import format_count, format_duration, format_percent
from dldoctor.records.log import LogRecord, LogWindow

# A cold cache makes the first epoch's wait share at least this multiple of the later ones', plus this margin.
_COLD_CACHE_RATIO = 3
_COLD_CACHE_MARGIN = 0.1
_MIN_BURST_WINDOWS = 4
# Waits are bursty if the median change between consecutive windows is at least this share of the step time.
_BURST_THRESHOLD = 0.1


def format_parsing_notes(record: LogRecord) -> list[str]:
    """Return notes on the format of `record` and on the lines that were excluded."""
    if record.format is None:
        return []
    notes = [f"Read as {record.format}: {record.value_description}.", *record.notes]
    if record.ranks_printed > 1:
        notes.append(f"{record.ranks_printed} ranks print. The slowest determines the step time, so its wait is used.")
    exclusions = []
    if record.warm_up_line_count:
        exclusions.append(format_count(record.warm_up_line_count, "warm-up line"))
    if record.validation_line_count:
        exclusions.append(format_count(record.validation_line_count, "validation or summary line"))
    if record.sleep_s:
        exclusions.append(f"{format_duration(record.sleep_s)} that the runner slept at epoch starts")
    if exclusions:
        note = f"Excluded: {', '.join(exclusions)}."
        if record.restart_count:
            note += f" The log contains {format_count(record.restart_count, 'restart')}."
        notes.append(note)
    return notes


def format_wait_pattern_notes(windows: Sequence[LogWindow]) -> list[str]:
    """Return at most one note: on a slow first epoch, or else on bursty waits."""
    note = _format_cold_cache_note(windows) or _format_burst_note(windows)
    return [note] if note else []


def _format_cold_cache_note(windows: Sequence[LogWindow]) -> str | None:
    first_epoch = [window for window in windows if window.epoch == windows[0].epoch]
    later_epochs = [window for window in windows if window.epoch != windows[0].epoch]
    if not (later_epochs and compute_mean_step_s(first_epoch) and compute_mean_step_s(later_epochs)):
        return None
    first_share = compute_wait_share(first_epoch)
    later_share = compute_wait_share(later_epochs)
    if first_share < _COLD_CACHE_RATIO * later_share + _COLD_CACHE_MARGIN:
        return None
    return (
        f"The log's first epoch waits {format_percent(min(first_share, 1))} and later ones "
        f"{format_percent(later_share)}, as when files are slow until they are cached."
    )


def _format_burst_note(windows: Sequence[LogWindow]) -> str | None:
    waits = [window.data_s for window in windows if not window.epoch_start_count]
    if len(waits) < _MIN_BURST_WINDOWS:
        return None
    median_change_s = median(abs(current - previous) for previous, current in pairwise(waits))
    if median_change_s < _BURST_THRESHOLD * compute_mean_step_s(windows):
        return None
    p5_s, *_, p95_s = quantiles(waits, n=20, method="inclusive")
    return (
        f"The stalls come in bursts: the wait varies between {format_duration(p5_s)} and {format_duration(p95_s)} "
        "per step."
    )
