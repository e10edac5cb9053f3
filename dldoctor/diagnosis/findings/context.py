"""The input and the output of a detector. Both are immutable; only the runner derives one context from another."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from dldoctor.analysis.breakdown import Breakdown, StackCost, sum_seconds
from dldoctor.analysis.calibration import COPY_S_PER_BYTE
from dldoctor.analysis.run import RunAnalysis
from dldoctor.analysis.simulation import Pipeline
from dldoctor.analysis.workload import WorkloadSummary
from dldoctor.diagnosis.verdict import StepTiming
from dldoctor.formatting import format_duration, format_percent
from dldoctor.records.attach import Observation, SampledLoop
from dldoctor.records.events import LoaderInfo
from dldoctor.records.stack import Stage
from dldoctor.results import Finding, FindingId, LoaderSummary, SlowSample

# Two speedups count as different only if one exceeds the other by this factor.
SPEEDUP_TOLERANCE = 1.1
# Limits a speedup that is estimated from shares to 100x.
MIN_REMAINING_SHARE = 0.01
_COPIES_PER_COLLATE = 2

type Savings = Mapping[StackCost, float]
"""For each cost, the share of its time (0 to 1) that a fix removes."""


@dataclass(frozen=True)
class Detection:
    """A finding, and how it changes the context of later detectors if the runner accepts it."""

    finding: Finding
    claimed_costs: Collection[StackCost] = ()
    """Costs that the finding explains."""
    claims_outlier_time: bool = False
    """The finding explains the time that slow samples added to every cost."""
    inflates_costs: bool = False
    """Workers mostly wait for a core, so a stage's wall time overstates its cost."""


@dataclass(frozen=True, kw_only=True, eq=False)
class FindingContext(ABC):
    """The measurements that every source with stack samples provides, and the findings accepted so far."""

    timing: StepTiming
    loader: LoaderSummary
    breakdown: Breakdown | None
    workload: WorkloadSummary | None = None
    unclaimed_costs: Sequence[StackCost]
    findings: tuple[Finding, ...] = ()
    has_inflated_costs: bool = False

    @abstractmethod
    def predict_savings_speedup(self, savings: Savings) -> float:
        """Predict the speedup of the whole step after `savings`."""

    @abstractmethod
    def estimate_collate_copy_share(self) -> float | None:
        """Estimate the share of collate time that is an unavoidable copy of the batch, or return None if unknown."""

    @property
    def max_speedup(self) -> float:
        """The speedup with no data wait; infinite if the step is all wait."""
        return self.timing.max_speedup or math.inf

    def has_finding(self, finding_id: FindingId) -> bool:
        return any(finding.id == finding_id for finding in self.findings)

    def get_costs(self, *stages: Stage) -> list[StackCost]:
        """Return the unclaimed costs of `stages`."""
        return [cost for cost in self.unclaimed_costs if cost.stage in stages]

    def compute_share(self, costs: Iterable[StackCost]) -> float:
        """Return the share of the batch building time that `costs` take."""
        return self.breakdown.compute_share(costs) if self.breakdown else 0

    def format_cost(self, costs: Sequence[StackCost]) -> str:
        """Format `costs` as "12 ms per sample (40% of its cost)", or as a share if samples were not counted."""
        percentage = format_percent(self.compute_share(costs))
        if self.breakdown and self.breakdown.sample_count:
            duration = format_duration(sum_seconds(costs) / self.breakdown.sample_count)
            return f"{duration} per sample ({percentage} of its cost)"
        return f"{percentage} of a sample's cost"


@dataclass(frozen=True, kw_only=True, eq=False)
class RunContext(FindingContext):
    """The context of a recorded run. Speedups come from simulating its batches."""

    analysis: RunAnalysis
    pipeline: Pipeline
    loader_info: LoaderInfo
    slow_samples: Sequence[SlowSample]

    def predict_speedup(self, pipeline: Pipeline) -> float:
        """Predict the speedup of the whole step with the modified `pipeline`, at most `max_speedup`."""
        return min(self.analysis.predict_speedup(pipeline), self.max_speedup)

    def predict_savings_speedup(self, savings: Savings) -> float:
        return self.predict_speedup(self.analysis.apply_savings(savings.items()))

    def estimate_collate_copy_share(self) -> float:
        collate_s = float(self.analysis.batches["collate"].mean())
        if not self.workload or not collate_s:
            return 0
        return min(_COPIES_PER_COLLATE * COPY_S_PER_BYTE * self.workload.batch_bytes / collate_s, 1)


@dataclass(frozen=True, kw_only=True, eq=False)
class AttachContext(FindingContext):
    """The context of an attached job. It has no steps to simulate, so speedups come from shares."""

    observation: Observation
    loop: SampledLoop
    """The loop with the largest wait share."""

    def estimate_speedup(self, saved_share: float) -> float:
        """Estimate the speedup of removing `saved_share` of the step time, at most the wait share."""
        saved_share = min(saved_share, self.loop.wait_share)
        return 1 / max(1 - saved_share, MIN_REMAINING_SHARE)

    def predict_savings_speedup(self, savings: Savings) -> float:
        # Busy workers determine the whole step time. Without workers, batches are built only during the wait.
        building_share = 1 if self.loop.worker_count else self.loop.wait_share
        saved_share = sum(self.compute_share([cost]) * share for cost, share in savings.items())
        return self.estimate_speedup(building_share * saved_share)

    def estimate_collate_copy_share(self) -> None:
        """Return None, because attach cannot measure a batch's size."""
