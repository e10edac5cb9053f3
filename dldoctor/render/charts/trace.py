"""Build the timelines of all ranks on one clock, limited to a size that a trace viewer opens in seconds."""

import numpy as np
from msgspec import Struct

from dldoctor.analysis.loops import Rank
from dldoctor.analysis.ranks import AlignedRanks
from dldoctor.analysis.run import RunAnalysis
from dldoctor.records import tables
from dldoctor.records.run import Rows
from dldoctor.render.charts.timeline import TimelineChart, build_timeline, compute_time_origin
from dldoctor.render.charts.usage import UsageSeries, build_usage_series

_MAX_TRACE_STEPS = 60_000
_MAX_RANKS = 64


class RunTrace(Struct, kw_only=True):
    """The contents of a Perfetto trace."""

    timelines: list[TimelineChart]
    """Ordered by descending total wait."""
    rank_count: int
    """The number of ranks in the job, including those without a timeline."""
    usage: UsageSeries | None
    phase_rows: list[Rows]
    """For each timeline, the PHASES rows that begin in its segments, on its clock."""
    has_loader: bool


def build_run_trace(analysis: RunAnalysis, max_steps: int = _MAX_TRACE_STEPS) -> RunTrace:
    """Return the trace of the `_MAX_RANKS` ranks with the longest wait. They share `max_steps` equally."""
    job = analysis.job
    wait_s_by_rank = {rank: steps.compute_total(steps.wait) for rank, steps in zip(job.ranks, job.steps, strict=True)}
    ranks = sorted(wait_s_by_rank, key=lambda rank: -wait_s_by_rank[rank])[:_MAX_RANKS]
    timelines = [build_timeline(job, rank, max_steps // len(ranks)) for rank in ranks]
    return RunTrace(
        timelines=timelines,
        rank_count=len(job.ranks),
        usage=build_usage_series(analysis),
        phase_rows=[_select_phase_rows(job, rank, timeline) for rank, timeline in zip(ranks, timelines, strict=True)],
        has_loader=not job.slowest_rank.loop.loader.info.is_implicit,
    )


def _select_phase_rows(job: AlignedRanks, rank: Rank, timeline: TimelineChart) -> Rows:
    rows = rank.process.get_rows(tables.PHASES).copy()
    rows["timestamp"] -= compute_time_origin(job, rank)
    is_included = np.zeros(len(rows), bool)
    for segment in timeline.segments:
        is_included |= (rows["timestamp"] >= segment.request_time[0]) & (rows["timestamp"] < segment.end_time[-1])
    selected: Rows = rows[is_included]
    return selected
