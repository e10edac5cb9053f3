"""Detect `epoch-startup` in a run, an attached job or a log."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dldoctor.analysis.intervals import SetupCost, compute_setup_cost
from dldoctor.analysis.loops import get_loader_location
from dldoctor.analysis.thresholds import MIN_SPEEDUP
from dldoctor.diagnosis.findings import catalog
from dldoctor.diagnosis.findings.context import MIN_REMAINING_SHARE, AttachContext, Detection, RunContext
from dldoctor.diagnosis.findings.lines import describe_top_line
from dldoctor.diagnosis.findings.ranking import is_reportable
from dldoctor.diagnosis.log_statistics import compute_epoch_start_s, compute_log_speedup, sum_step_seconds
from dldoctor.formatting import format_count, format_duration, format_percent
from dldoctor.records.log import LogWindow
from dldoctor.results import Finding, FindingId, GainKind

# Above this busy share the workers are the bottleneck, and longer epochs would not help.
_BUSY_WORKER_THRESHOLD = 0.8
# Fewer restarts in a short observation do not show how often they occur.
_MIN_ATTACH_RESTARTS = 3


def detect_epoch_startup(context: RunContext) -> Detection | None:
    """Detect a run that loses time restarting its workers, or refilling its prefetch queue, at each epoch."""
    pipeline = context.pipeline
    loader_info = context.loader_info
    steps = context.analysis.job.slowest_rank.loop.steps
    epoch_lengths = steps.epoch_lengths
    # A short trial pass before the main one does not count as an epoch.
    if pipeline.epoch_count <= 1 or not np.any(epoch_lengths[:-1] * 2 > epoch_lengths.max()):
        return None
    epoch = f"each epoch of {format_count(int(epoch_lengths.max()), 'step')}"
    setup = compute_setup_cost(context.analysis.source) if context.analysis.source else None
    setup_s = min(setup.seconds, pipeline.startup_s) if setup else 0
    if setup and setup_s > pipeline.startup_s / 2:
        finding = _create_setup_finding(context, setup, epoch)
        if is_reportable(finding):
            return Detection(finding)
    # Persistent workers still call the dataset's __iter__.
    speedup = context.predict_speedup(replace(pipeline, startup_s=setup_s))
    restarts_workers = bool(pipeline.worker_count and not loader_info.persistent_workers and speedup >= MIN_SPEEDUP)
    if restarts_workers:
        startup_time = format_duration(pipeline.startup_s - setup_s)
        evidence = f"Workers restart for {epoch}, by {loader_info.start_method}, which takes {startup_time}."
    elif context.has_finding(FindingId.TOO_FEW_WORKERS) or (context.loader.busy_share or 0) > _BUSY_WORKER_THRESHOLD:
        return None
    else:
        total_steps = pipeline.epoch_steps * pipeline.epoch_count
        speedup = context.predict_speedup(replace(pipeline, epoch_count=1, epoch_steps=total_steps))
        evidence = f"The loop waits for the loader to restart at {epoch}."
    advice = catalog.advise_epoch_startup(restarts_workers=restarts_workers, epoch_steps=pipeline.epoch_steps)
    return Detection(advice.create_finding(evidence, speedup=speedup, location=get_loader_location(loader_info)))


def _create_setup_finding(context: RunContext, setup: SetupCost, epoch: str) -> Finding:
    """Create the finding for a stream whose `__iter__` delays the first batch of `epoch`."""
    pipeline = context.pipeline
    simulated_speedup = context.predict_speedup(replace(pipeline, startup_s=max(pipeline.startup_s - setup.seconds, 0)))
    # The simulation retains the stalls that it cannot explain, so it alone is no upper bound.
    saved_s = setup.seconds * (1 - 1 / pipeline.epoch_count) / pipeline.epoch_steps
    remaining_share = max(1 - saved_s / pipeline.step_s, MIN_REMAINING_SHARE)
    line_sentence, location = describe_top_line(setup.breakdown)
    return catalog.CACHE_STREAM_SETUP.create_finding(
        f"The dataset's __iter__ runs for {format_duration(setup.seconds)} before {epoch}.{line_sentence}",
        speedup=max(simulated_speedup, min(1 / remaining_share, context.max_speedup)),
        location=location or get_loader_location(context.loader_info),
        gain=GainKind.AT_MOST,
    )


def detect_attach_epoch_startup(context: AttachContext) -> Finding | None:
    """Detect an attached loop that was repeatedly sampled while starting or stopping workers."""
    loop = context.loop
    if not loop.worker_count or loop.restart_count < _MIN_ATTACH_RESTARTS:
        return None
    restart_share = loop.restart_sample_count / len(loop.waiting)
    return catalog.advise_epoch_startup(restarts_workers=True, epoch_steps=None).create_finding(
        f"The loop spends {format_percent(restart_share)} of its time starting and stopping workers.",
        speedup=context.estimate_speedup(restart_share),
    )


def detect_log_epoch_startup(windows: Sequence[LogWindow]) -> Finding | None:
    """Detect extra data time in the `windows` that start an epoch."""
    epoch_start_s = compute_epoch_start_s(windows)
    if not epoch_start_s:
        return None
    lost_s = epoch_start_s * sum(window.epoch_start_count for window in windows)
    return catalog.advise_epoch_startup(restarts_workers=None, epoch_steps=None).create_finding(
        f"Each epoch starts with {format_duration(epoch_start_s)} of extra wait, "
        f"{format_percent(lost_s / sum_step_seconds(windows))} of the training time.",
        speedup=compute_log_speedup(windows, lost_s),
        gain=GainKind.AT_MOST,
    )
