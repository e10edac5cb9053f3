"""The cached analysis of a recorded run, which findings, predictions and charts share."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from dldoctor.analysis import calibration
from dldoctor.analysis.breakdown import Breakdown, StackCost, compute_breakdown
from dldoctor.analysis.loops import Loop
from dldoctor.analysis.ranks import AlignedRanks
from dldoctor.analysis.resources import CpuUsage, compute_cpu_usage
from dldoctor.analysis.segments import Segmentation, segment_job
from dldoctor.analysis.simulation import Pipeline
from dldoctor.analysis.steady_state import collect_steady_state_rows
from dldoctor.analysis.step_range import StepRange, restrict_job
from dldoctor.analysis.thresholds import MIN_SPEEDUP
from dldoctor.analysis.workload import WorkloadSummary, summarize_workload
from dldoctor.records import tables
from dldoctor.records.run import Rows

MAX_WORKERS = 64
_CURVE_WORKER_COUNTS = (0, 1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64)
_MIN_CURVE_EXTENT = 4
# A step time within this factor of the best one counts as equally good.
_BEST_STEP_TOLERANCE = 1.03
# Lower bounds for divisors.
_MIN_STEP_S = 1e-9
_MIN_CORES_PER_WORKER = 1e-3


@dataclass(frozen=True, eq=False)
class RunAnalysis:
    """Values derived from `job`, each computed on first use."""

    job: AlignedRanks
    parent: RunAnalysis | None = None
    """The analysis that this one restricts to a step range."""
    _restrictions: dict[StepRange, RunAnalysis] = field(default_factory=dict, init=False, repr=False)

    @property
    def whole_run(self) -> RunAnalysis:
        """The analysis of all steps. Linking batches to steps and numbering epochs require it."""
        return self.parent.whole_run if self.parent else self

    def restrict(self, step_range: StepRange) -> RunAnalysis:
        """Return the analysis of only the steps in `step_range`, which must contain a measured step."""
        if step_range not in self._restrictions:
            self._restrictions[step_range] = RunAnalysis(restrict_job(self.job, step_range), self)
        return self._restrictions[step_range]

    @cached_property
    def sources(self) -> list[Loop]:
        """The DataLoader loops that have worker records."""
        return [rank.source for rank in self.job.ranks if rank.source and rank.source.loader.workers]

    @cached_property
    def source(self) -> Loop | None:
        """The DataLoader loop of the slowest rank, unless only other ranks have worker records."""
        slowest_source = self.job.slowest_rank.source
        if self.sources and slowest_source not in self.sources:
            return self.sources[0]
        return slowest_source

    @cached_property
    def batches(self) -> Rows:
        return collect_steady_state_rows(self.sources, tables.BATCHES)

    @cached_property
    def breakdown(self) -> Breakdown | None:
        return compute_breakdown(self.sources)

    @cached_property
    def workload(self) -> WorkloadSummary | None:
        return summarize_workload(self.sources)

    @cached_property
    def cpu_usage(self) -> CpuUsage:
        return compute_cpu_usage(self.job)

    @cached_property
    def pipeline(self) -> Pipeline | None:
        # Without a loader, the loop's wait is not timed per step, so there is nothing to calibrate against.
        if self.source is None or self.job.slowest_rank.loop.loader.info.is_implicit:
            return None
        return calibration.fit_pipeline(self.job, self.source, self.breakdown, self.workload, self.cpu_usage)

    @cached_property
    def segmentation(self) -> Segmentation:
        return segment_job(self.job)

    def predict_speedup(self, modified: Pipeline) -> float:
        """Return the speedup of the `modified` pipeline over the recorded one."""
        assert self.pipeline is not None
        return self.pipeline.step_s / max(modified.step_s, _MIN_STEP_S)

    def apply_savings(self, savings: Iterable[tuple[StackCost, float]]) -> Pipeline:
        """Return the recorded pipeline after `savings`, which pairs each cost with the share of it to remove."""
        assert self.pipeline is not None
        if self.breakdown is None:
            return self.pipeline
        return calibration.apply_savings(self.pipeline, self.breakdown, savings)


def compute_worker_curve(pipeline: Pipeline) -> dict[int, float]:
    """Return the predicted step seconds by worker count, up to twice the count that saturates the cores."""
    saturating_count = compute_saturating_worker_count(pipeline)
    max_count = min(max(2 * saturating_count, _MIN_CURVE_EXTENT), MAX_WORKERS)
    max_count = max(max_count, pipeline.worker_count)
    worker_counts = {count for count in _CURVE_WORKER_COUNTS if count <= max_count}
    worker_counts |= {pipeline.worker_count, saturating_count}
    curve = {}
    for count in sorted(worker_counts):
        variant = pipeline if count == pipeline.worker_count else calibration.set_worker_count(pipeline, count)
        curve[count] = variant.step_s
    return curve


def select_worker_count(pipeline: Pipeline, curve: dict[int, float]) -> int:
    """Return the lowest worker count in `curve` whose step time is near the best, since each worker costs memory.

    Counts above core saturation are ignored. If the speedup is below MIN_SPEEDUP, return the current count.
    """
    saturating_count = compute_saturating_worker_count(pipeline)
    candidates = {count: step_s for count, step_s in curve.items() if count <= saturating_count}
    max_step_s = min(candidates.values()) * _BEST_STEP_TOLERANCE
    best_count = min(count for count, step_s in candidates.items() if step_s <= max_step_s)
    return best_count if pipeline.step_s >= curve[best_count] * MIN_SPEEDUP else pipeline.worker_count


def compute_saturating_worker_count(pipeline: Pipeline) -> int:
    """Return the number of busy workers that use all the cores of `pipeline`. Blocked time needs no core."""
    running_s = float(pipeline.running.mean()) + pipeline.send_s
    batch_s = running_s + float(pipeline.blocked.mean())
    cores_per_worker = max(running_s / (batch_s or 1) * pipeline.worker_threads, _MIN_CORES_PER_WORKER)
    return max(round(min(pipeline.cores / cores_per_worker, MAX_WORKERS)), 1)
