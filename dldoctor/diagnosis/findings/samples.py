"""Detect `slow-samples`: a few samples that cost far more than the others."""

import math
from dataclasses import replace

import numpy as np

from dldoctor.analysis.breakdown import group_costs
from dldoctor.analysis.run import RunAnalysis
from dldoctor.analysis.steady_state import collect_steady_state_rows, compute_outlier_seconds
from dldoctor.diagnosis.findings import catalog
from dldoctor.diagnosis.findings.context import Detection, RunContext
from dldoctor.diagnosis.findings.costs import format_location_suffix
from dldoctor.formatting import format_duration, format_percent
from dldoctor.records import tables
from dldoctor.records.run import Rows
from dldoctor.results import SlowSample

_MIN_OUTLIER_SHARE = 0.03
_MIN_STANDARD_DEVIATIONS = 10
_MAX_LISTED_SAMPLES = 3
# In the slowest segment of a run, a sample is healthy up to this multiple of that segment's median sample.
_MAX_HEALTHY_RATIO = 3
_MEDIAN_DEVIATIONS_PER_STANDARD_DEVIATION = 1.48


def exclude_healthy_samples(samples: list[SlowSample], analysis: RunAnalysis) -> list[SlowSample]:
    """Return `samples` without those that are typical of the run's slowest segment.

    Workers detect outliers against their earlier samples, so after a slowdown they report healthy ones.
    """
    if not samples:
        return samples
    max_healthy_s = _compute_max_healthy_seconds(analysis)
    return [sample for sample in samples if sample.seconds > max_healthy_s]


def _compute_max_healthy_seconds(analysis: RunAnalysis) -> float:
    """Return the longest sample time that is no outlier in the slowest segment, or 0 if the run has one segment."""
    step_range = analysis.segmentation.slowest_segment
    if step_range is None:
        return 0
    segment = analysis.restrict(step_range)
    batches = collect_steady_state_rows([segment.source] if segment.source else [], tables.BATCHES)
    if not len(batches):
        return 0
    batch_size = max(float(batches["samples"].mean()), 1)
    sample_counts = batches["samples"].clip(min=1)
    sample_seconds = batches["wall"] / sample_counts
    median_s = float(np.median(sample_seconds))
    deviations_s = abs(sample_seconds - median_s)
    deviation_s = float(np.median(deviations_s)) * _MEDIAN_DEVIATIONS_PER_STANDARD_DEVIATION
    deviation_s = min(deviation_s * math.sqrt(batch_size), median_s)
    return max(_MAX_HEALTHY_RATIO * median_s, median_s + _MIN_STANDARD_DEVIATIONS * deviation_s)


def detect_slow_samples(context: RunContext) -> Detection | None:
    """Detect outlier samples that take a significant share of the batch building time."""
    source = context.analysis.source
    # A stream reads many samples at once, so a slow read does not identify a slow sample.
    if not context.slow_samples or context.loader_info.streaming or source is None:
        return None
    batches = collect_steady_state_rows([source], tables.BATCHES)
    outlier_seconds = compute_outlier_seconds(batches)
    confirmed_s = _sum_confirmed_outlier_seconds(context.analysis, batches)
    outlier_share = confirmed_s / float(batches["wall"].sum())
    if outlier_share < _MIN_OUTLIER_SHARE or not _is_outlier(context.slow_samples[0].seconds, batches):
        return None

    samples = "; ".join(_format_slow_sample(sample) for sample in context.slow_samples[:_MAX_LISTED_SAMPLES])
    evidence = f"A few samples make up {format_percent(outlier_share)} of the cost: {samples}."
    location = None
    outlier_costs = [replace(cost, seconds=cost.tail_s) for cost in context.unclaimed_costs if cost.tail_s]
    if outlier_costs:
        top_cost = group_costs(outlier_costs, lambda cost: cost.stage)[0][0]
        location = top_cost.location
        evidence += f" The extra time is in {top_cost.stage}{format_location_suffix(location)}."
    pipeline = context.pipeline
    remaining_share = 1 - pipeline.tail_share * (confirmed_s / float(outlier_seconds.sum()))
    fixed_pipeline = replace(
        pipeline, running=pipeline.running * remaining_share, blocked=pipeline.blocked * remaining_share
    )
    speedup = context.predict_speedup(fixed_pipeline)
    finding = catalog.FIX_SLOW_SAMPLES.create_finding(evidence, speedup=speedup, location=location)
    return Detection(finding, claims_outlier_time=True)


def _sum_confirmed_outlier_seconds(analysis: RunAnalysis, batches: Rows) -> float:
    """Return the outlier seconds of `batches`, limited in the slowest segment to the excess over its median batch."""
    outlier_seconds = compute_outlier_seconds(batches)
    step_range = analysis.segmentation.slowest_segment
    if step_range is not None:
        in_segment = np.isin(batches["timestamp"], analysis.restrict(step_range).batches["timestamp"])
        if in_segment.any():
            excess_seconds = (batches["wall"] - np.median(batches["wall"][in_segment])).clip(0)
            outlier_seconds = np.where(in_segment, np.minimum(outlier_seconds, excess_seconds), outlier_seconds)
    return float(outlier_seconds.sum())


def _format_slow_sample(sample: SlowSample) -> str:
    identifiers = []
    if sample.index:
        identifiers.append(f"index {sample.index}")
    if sample.file:
        identifiers.append(sample.file)
    return f"{', '.join(identifiers) or 'one'} took {format_duration(sample.seconds)}"


def _is_outlier(sample_s: float, batches: Rows) -> bool:
    """Return whether a sample time of `sample_s` seconds is far outside the distribution of `batches`.

    If all samples vary widely, as under page faults, the slowest are random and removing them gains nothing.
    """
    baseline_wall = batches["wall"] - compute_outlier_seconds(batches)
    batch_size = max(float(batches["samples"].mean()), 1)
    mean_s = float(baseline_wall.mean()) / batch_size
    # Capped, because drift shifts whole batches and would overstate the variance of single samples.
    deviation_s = min(float(baseline_wall.std()) / math.sqrt(batch_size), mean_s)
    return sample_s > mean_s + _MIN_STANDARD_DEVIATIONS * deviation_s
