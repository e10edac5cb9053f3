"""Select and build the charts of an HTML page."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from dldoctor.analysis.breakdown import Breakdown
from dldoctor.analysis.phases import find_step_phases
from dldoctor.analysis.run import RunAnalysis, compute_worker_curve
from dldoctor.diagnosis.run_phases import select_breakdown
from dldoctor.records.log import LogRecord
from dldoctor.render.charts.flame import FlameNode, build_flame_graph
from dldoctor.render.charts.step_times import StepTimeSeries, build_log_step_times, build_run_step_times
from dldoctor.render.charts.timeline import TimelineChart, build_timeline
from dldoctor.render.charts.usage import UsageSeries, build_usage_series
from dldoctor.render.messages import has_sample_costs
from dldoctor.results import Diagnosis

_MAX_CHARTED_LOGS = 50
_MAX_SIMULATION_ERROR = 0.25
"""If the simulated step time has a larger relative error, it cannot predict other worker counts."""


class WorkerScalingChart(Struct, kw_only=True):
    """The predicted step time for each worker count."""

    worker_counts: list[int]
    step_s: list[float]
    current_worker_count: int
    compute_s: float


class Charts(Struct, kw_only=True):
    """The chart data of one diagnosis. A chart that is None or empty is omitted from the page."""

    step_times: StepTimeSeries | None = None
    timeline: TimelineChart | None = None
    flame: list[FlameNode] = []
    usage: UsageSeries | None = None
    scaling: WorkerScalingChart | None = None


def build_run_charts(diagnosis: Diagnosis, analysis: RunAnalysis | None) -> Charts:
    """Return the charts of a recorded run. There are none if `analysis` is None."""
    if analysis is None:
        return Charts()
    job = analysis.whole_run.job  # Charts over time show a step range in its context.
    charts = Charts(usage=build_usage_series(analysis.whole_run))
    if breakdown := _select_flame_breakdown(diagnosis, analysis):
        charts.flame = build_flame_graph(breakdown)
    if job.slowest_rank.loop.in_background:  # A background thread's wait is not the training loop's wait.
        return charts
    charts.timeline = build_timeline(job, job.slowest_rank)
    if diagnosis.compute_s is not None:
        charts.step_times = build_run_step_times(job)
        charts.scaling = _build_scaling_chart(analysis, diagnosis.compute_s)
    return charts


def build_log_charts(diagnoses: Sequence[Diagnosis], records_by_name: Mapping[str, LogRecord]) -> list[Charts]:
    """Return the charts of each of `diagnoses`, which is sorted by descending lost share.

    Only the first `_MAX_CHARTED_LOGS` get a chart. An inconclusive log gets none, as a chart would imply a verdict.
    """
    charts_per_log = []
    for index, diagnosis in enumerate(diagnoses):
        charts = Charts()
        if diagnosis.lost_share is not None and index < _MAX_CHARTED_LOGS:
            charts.step_times = build_log_step_times(records_by_name[diagnosis.name])
        charts_per_log.append(charts)
    return charts_per_log


def _select_flame_breakdown(diagnosis: Diagnosis, analysis: RunAnalysis) -> Breakdown | None:
    """Return the breakdown that the stages of `diagnosis` summarize: the loader's, or the training loop's own."""
    if not diagnosis.stages or has_sample_costs(diagnosis):
        return analysis.breakdown
    exposed_ms = diagnosis.transfer.exposed_ms_per_step if diagnosis.transfer else None
    return select_breakdown(analysis, find_step_phases(analysis.job, None if exposed_ms is None else exposed_ms / 1e3))


def _build_scaling_chart(analysis: RunAnalysis, compute_s: float) -> WorkerScalingChart | None:
    pipeline = analysis.pipeline
    if pipeline and abs(pipeline.step_s / analysis.job.step_s - 1) <= _MAX_SIMULATION_ERROR:
        step_s_by_worker_count = compute_worker_curve(pipeline)
        return WorkerScalingChart(
            worker_counts=list(step_s_by_worker_count),
            step_s=[float(step_s) for step_s in step_s_by_worker_count.values()],
            current_worker_count=pipeline.worker_count,
            compute_s=compute_s,
        )
    return None
