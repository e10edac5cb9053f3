"""Detect `straggler-rank` in a run, an attached job or a log: a rank whose loader delays the others."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from dldoctor.analysis.loops import Loop, Rank
from dldoctor.analysis.ranks import format_ranks
from dldoctor.analysis.steady_state import collect_steady_state_rows
from dldoctor.diagnosis.findings import catalog
from dldoctor.diagnosis.findings.context import AttachContext, Detection, RunContext
from dldoctor.diagnosis.log_statistics import compute_log_speedup, compute_mean_data_s, count_steps
from dldoctor.formatting import format_duration, format_percent, format_ratio
from dldoctor.records import tables
from dldoctor.records.log import LogWindow
from dldoctor.records.run import Rows
from dldoctor.results import Finding, GainKind

# A straggler's median batch interval exceeds that of the rank at the baseline percentile by this factor.
_INTERVAL_RATIO_THRESHOLD = 1.3
_BASELINE_PERCENTILE = 25
_MIN_CAUSED_WAIT_SHARE = 0.7
# A straggler explains all stage costs if its speedup is within this factor of the maximum, or if its batches
# cost more than this multiple of the other ranks'.
_MAX_SPEEDUP_TOLERANCE = 1.25
_DOMINANT_COST_RATIO = 2
_MIN_ATTACH_WAIT_SHARE_DIFFERENCE = 0.25
_MIN_LOG_WAIT_RATIO = 1.5


def detect_straggler_rank(context: RunContext) -> Detection | None:
    """Detect ranks whose batches cost more than the others'.

    Waits alone are misleading: among nearly equal ranks, the slowest accounts for all of the wait.
    """
    job = context.analysis.job
    intervals = {}
    for rank in job.ranks:
        rank_intervals = compute_batch_intervals(rank.source) if rank.source else None
        if rank_intervals is not None:
            intervals[rank] = rank_intervals
    if len(intervals) < 2 or job.slowest_rank not in intervals:
        return None
    median_s = {rank: float(np.median(rows)) for rank, rows in intervals.items()}
    baseline_s = float(np.percentile(list(median_s.values()), _BASELINE_PERCENTILE, method="lower"))
    stragglers = [rank for rank in intervals if median_s[rank] > _INTERVAL_RATIO_THRESHOLD * baseline_s]
    if job.slowest_rank not in stragglers:
        return None
    summaries = dict(zip(job.ranks, job.summarize_ranks(), strict=True))
    caused_wait_share = sum(summaries[rank].slowest_share for rank in stragglers)
    if caused_wait_share < _MIN_CAUSED_WAIT_SHARE:
        return None

    peer_mean_s = max(rows.mean() for rank, rows in intervals.items() if rank not in stragglers)
    cost_ratio = max(float(intervals[job.slowest_rank].mean() / peer_mean_s), 1)
    speedup = context.predict_speedup(context.pipeline.scale_batch_costs(1 / cost_ratio, 1 / cost_ratio))
    slowest_s = median_s[job.slowest_rank]
    finding = catalog.BALANCE_RANKS.create_finding(
        f"{_format_stragglers(stragglers, intervals.keys())}: batches take {format_duration(slowest_s)}, "
        f"{format_ratio(slowest_s / baseline_s)} the other ranks, "
        f"which causes {format_percent(caused_wait_share)} of the wait.",
        speedup=speedup,
    )
    # The straggler's stage costs describe the same time. Report them only if they also matter on the other ranks.
    if speedup * _MAX_SPEEDUP_TOLERANCE >= context.max_speedup or cost_ratio > _DOMINANT_COST_RATIO:
        return Detection(finding, context.unclaimed_costs)
    return Detection(finding)


def compute_batch_intervals(source: Loop) -> Rows | None:
    """Return each batch's building time in seconds divided by the worker count of `source`, or None if unknown."""
    wall = collect_steady_state_rows([source], tables.BATCHES)["wall"].astype(np.float64)
    if len(wall) and np.median(wall) > 0:
        return wall / max(source.loader.info.num_workers or 1, 1)
    return None


def _format_stragglers(stragglers: list[Rank], all_ranks: Collection[Rank]) -> str:
    """Name `stragglers`, as a host if they are all of that host's ranks."""
    rank_names = format_ranks([rank.process.rank for rank in stragglers])
    hosts = sorted({rank.process.info.host for rank in stragglers})
    if len(hosts) == 1 and len(stragglers) > 1:
        host_ranks = [rank for rank in all_ranks if rank.process.info.host == hosts[0]]
        if len(host_ranks) == len(stragglers):
            return f"Host {hosts[0]} ({rank_names})"
    return f"{rank_names.capitalize()} on {', '.join(hosts)}"


def detect_attach_straggler_rank(context: AttachContext) -> Finding | None:
    """Detect an attached rank whose wait share exceeds every other local rank's by more than the sampling error."""
    loop = context.loop
    peers = [peer for peer in context.observation.loops if peer is not loop and peer.rank is not None]
    if loop.rank is None or not peers:
        return None
    peer_wait_share = max(peer.wait_share for peer in peers)
    excess_share = loop.wait_share - peer_wait_share
    sampling_error = 2 / math.sqrt(len(loop.waiting))
    if excess_share < max(_MIN_ATTACH_WAIT_SHARE_DIFFERENCE, sampling_error):
        return None
    return catalog.BALANCE_RANKS.create_finding(
        f"Rank {loop.rank} waits for data {format_percent(loop.wait_share)} of the time, and no other "
        f"local rank over {format_percent(peer_wait_share)}.",
        speedup=context.estimate_speedup(excess_share),
        gain=GainKind.AT_MOST,
    )


def detect_log_straggler_rank(windows: Sequence[LogWindow]) -> Finding | None:
    """Detect a large difference between the longest and the shortest data time of the ranks in `windows`."""
    multi_rank_windows = [window for window in windows if window.min_data_s is not None]
    if not multi_rank_windows:
        return None
    step_count = count_steps(multi_rank_windows)
    slowest_s = compute_mean_data_s(multi_rank_windows)
    fastest_s = sum((window.min_data_s or 0) * window.step_count for window in multi_rank_windows) / step_count
    # Ranks with similar waits have a slow loader, not a straggler.
    if slowest_s < _MIN_LOG_WAIT_RATIO * fastest_s:
        return None
    return catalog.BALANCE_RANKS.create_finding(
        f"One rank's loader delays the others: the slowest rank waits {format_duration(slowest_s)} "
        f"per step for data, the fastest {format_duration(fastest_s)}.",
        speedup=compute_log_speedup(windows, (slowest_s - fastest_s) * step_count),
        gain=GainKind.AT_MOST,
    )
