"""Summarize the segments of steady throughput of a recorded run."""

from dldoctor.analysis.changes import measure_phases
from dldoctor.analysis.run import RunAnalysis
from dldoctor.analysis.step_range import select_steps
from dldoctor.diagnosis.verdict import StepTiming, compute_phase_timing
from dldoctor.results import Segment


def summarize_segments(analysis: RunAnalysis, timing: StepTiming) -> list[Segment]:
    """Return the segments of `analysis`, whose steps together have `timing`. There are none without a step time."""
    if timing.step_s is None:
        return []
    step_ranges = analysis.segmentation.segments
    segments = []
    for step_range in step_ranges:
        step_s = timing.step_s
        lost_share = timing.lost_share
        if len(step_ranges) > 1:
            job = select_steps(analysis.job, step_range)
            step_s = job.step_s
            if lost_share is not None:
                lost_share = compute_phase_timing(step_s, measure_phases(job).summary).lost_share if step_s else None
        segments.append(
            Segment(first_step=step_range.first, last_step=step_range.last, step_s=step_s, lost_share=lost_share)
        )
    return segments
