"""Turn the phases of a recorded run into the breakdown, the lines and the findings that its report shows."""

import msgspec

from dldoctor.analysis.breakdown import Breakdown, StackCost, sum_seconds
from dldoctor.analysis.phases import StepPhases
from dldoctor.analysis.run import RunAnalysis
from dldoctor.diagnosis.findings import loop
from dldoctor.diagnosis.verdict import LARGE_OTHER_SHARE, PARTLY_DATA_BOUND_THRESHOLD, StepTiming
from dldoctor.formatting import format_percent
from dldoctor.records.events import LoaderInfo
from dldoctor.results import Finding, Hotspot, Phases


def select_breakdown(analysis: RunAnalysis, phases: StepPhases | None) -> Breakdown | None:
    """Return the breakdown of the input work that delays the step most: the loader's, or the loop's own."""
    if phases is None:
        return analysis.breakdown
    costs = phases.input_costs + phases.feeder_costs
    if analysis.source is None:
        costs += phases.loader_costs
    elif analysis.breakdown and sum_seconds(phases.input_costs) <= max(
        analysis.job.wait_s + sum_seconds(phases.feeder_costs), PARTLY_DATA_BOUND_THRESHOLD * analysis.job.step_s
    ):
        return analysis.breakdown
    return phases.create_breakdown(costs) or analysis.breakdown


def rank_other_lines(phases: StepPhases | None, summary: Phases | None, step_s: float) -> list[Hotspot]:
    """Return the lines of the time that is neither input nor model, if that is a large part of `step_s`."""
    if phases is None or summary is None or summary.other_s < LARGE_OTHER_SHARE * step_s:
        return []
    breakdown = phases.create_breakdown(phases.other_costs)
    if breakdown is None:
        return []
    scale = min(breakdown.total_s, summary.other_s) / step_s
    return [
        msgspec.structs.replace(line, stage="other", share=line.share * scale, operand=None)
        for line in breakdown.rank_lines()
    ]


def detect_loop_findings(analysis: RunAnalysis, timing: StepTiming, phases: StepPhases | None) -> list[Finding | None]:
    """Detect the causes that lie in the training process."""
    if phases is None or not timing.is_conclusive:
        return []
    loader = analysis.job.slowest_rank.loop.loader.info
    source_costs = _get_feeder_source_costs(analysis) if loader.is_implicit else []
    return [
        loop.detect_loop_preprocessing(timing, phases, loader) or loop.detect_slow_feeder(timing, phases, source_costs),
        loop.detect_slow_sampler(timing, phases, loader),
    ]


def _get_feeder_source_costs(analysis: RunAnalysis) -> list[StackCost]:
    """Return the costs of the DataLoader that a feeder iterates, if the feeder spends most of its time in next()."""
    if analysis.source is None or analysis.breakdown is None:
        return []
    steps = analysis.source.steps
    is_limiting = steps.compute_mean(steps.host_wait) > steps.compute_mean(steps.compute)
    return analysis.breakdown.costs if is_limiting else []


def get_phase_inconclusive_reason(phases: StepPhases | None, loader: LoaderInfo, step_s: float) -> str | None:
    """Return why input work in the loop cannot be ruled out, or None if it was measured."""
    if phases is None and loader.is_implicit:
        return "The loop has no loader and no model call was detected, so its input work was not measured."
    if phases and phases.unattributed_s >= PARTLY_DATA_BOUND_THRESHOLD * step_s:
        return (
            f"{format_percent(phases.unattributed_s / step_s)} of the step may be input work: too few stack samples "
            "cover it, or it runs between the forward and the backward pass on a GPU."
        )
    return None
