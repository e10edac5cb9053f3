"""Turn the stack samples of an attached training loop into lines and findings. Costs are shares of the step."""

from collections import Counter

import msgspec

from dldoctor.analysis.breakdown import Breakdown, StackCost, create_stack_cost, get_line_name, sum_seconds
from dldoctor.diagnosis.findings import catalog
from dldoctor.diagnosis.findings.context import MIN_REMAINING_SHARE
from dldoctor.diagnosis.findings.costs import MIN_COST_SHARE, format_location_suffix, get_top_cost
from dldoctor.diagnosis.verdict import LARGE_OTHER_SHARE, PARTLY_DATA_BOUND_THRESHOLD
from dldoctor.formatting import format_percent
from dldoctor.records.attach import LoopActivity, SampledLoop
from dldoctor.records.stack import Stage
from dldoctor.records.tables import ThreadState
from dldoctor.results import Finding, GainKind, Hotspot

_MIN_STACK_SAMPLES = 5


def compute_loop_breakdown(loop: SampledLoop) -> Breakdown | None:
    """Return the breakdown of the input work in `loop` and its feeder, if that delays it more than a loader does."""
    costs = _collect_costs(loop, LoopActivity.PREPARE) + _collect_feeder_costs(loop)
    if loop.has_loader and sum_seconds(costs) <= max(loop.wait_share, PARTLY_DATA_BOUND_THRESHOLD):
        return None
    return _create_breakdown(loop, costs)


def rank_other_lines(loop: SampledLoop) -> list[Hotspot]:
    """Return the lines that are neither input nor model, if they take a large share of the step."""
    costs = _collect_costs(loop, LoopActivity.OTHER)
    undetermined_costs = _collect_costs(loop, LoopActivity.UNDETERMINED)
    is_large = loop.has_model_call and sum_seconds(costs + undetermined_costs) >= LARGE_OTHER_SHARE
    breakdown = _create_breakdown(loop, costs + undetermined_costs) if is_large else None
    if breakdown is None:
        return []
    return [
        msgspec.structs.replace(line, stage="other", share=line.share * breakdown.total_s)
        for line in breakdown.rank_lines()
    ]


def get_undetermined_reason(loop: SampledLoop) -> str | None:
    """Return why input work in `loop` cannot be ruled out, or None if it can."""
    costs = _collect_costs(loop, LoopActivity.UNDETERMINED)
    if not costs or loop.lost_share + sum_seconds(costs) < PARTLY_DATA_BOUND_THRESHOLD:
        return None
    return (
        f"Stack samples cannot tell whether {format_percent(sum_seconds(costs))} of each step is lost to input, "
        f"{_format_top_line(costs)}. 'dldoctor run' measures it."
    )


def detect_loop_preprocessing(loop: SampledLoop) -> Finding | None:
    """Detect input work that the thread of `loop` does itself, or a feeder that it waits for, whichever is larger."""
    costs = _collect_costs(loop, LoopActivity.PREPARE)
    feeder_costs = _collect_feeder_costs(loop)
    if sum_seconds(feeder_costs) > sum_seconds(costs):
        cause = "The training loop waits for a thread or process that feeds it"
        return _create_finding(catalog.PARALLELIZE_FEEDER, cause, feeder_costs)
    advice = catalog.advise_loop_preprocessing(
        worker_count=loop.worker_count if loop.has_loader else None,
        is_array_work=sum_seconds(cost for cost in costs if cost.stage == Stage.AUGMENT) * 2 > sum_seconds(costs),
        on_gpu=loop.on_gpu,
        runs_on_device=False,
    )
    return _create_finding(advice, "The training loop prepares its input itself, in series with the model", costs)


def _create_finding(advice: catalog.Advice, cause: str, costs: list[StackCost]) -> Finding | None:
    share = sum_seconds(costs)
    if share < MIN_COST_SHARE:
        return None
    return advice.create_finding(
        f"{cause}: {format_percent(share)} of each step, {_format_top_line(costs)}.",
        speedup=1 / max(1 - share, MIN_REMAINING_SHARE),
        location=get_top_cost(costs).location,
        gain=GainKind.AT_MOST,
    )


def _format_top_line(costs: list[StackCost]) -> str:
    top_cost = get_top_cost(costs)
    return f"led by `{get_line_name(top_cost)}`{format_location_suffix(top_cost.location)}"


def _collect_costs(loop: SampledLoop, activity: LoopActivity) -> list[StackCost]:
    counts = Counter(sample.stack for sample in loop.samples if sample.activity is activity and sample.stack)
    return [create_stack_cost(stack, ThreadState.UNKNOWN, count / len(loop.samples)) for stack, count in counts.items()]


def _collect_feeder_costs(loop: SampledLoop) -> list[StackCost]:
    scale = loop.compute_share(LoopActivity.FEEDER_WAIT) / (sum(loop.feeder_stacks.values()) or 1)
    return [create_stack_cost(stack, ThreadState.UNKNOWN, count * scale) for stack, count in loop.feeder_stacks.items()]


def _create_breakdown(loop: SampledLoop, costs: list[StackCost]) -> Breakdown | None:
    stack_sample_count = round(sum_seconds(costs) * len(loop.samples))
    if stack_sample_count < _MIN_STACK_SAMPLES:
        return None
    return Breakdown(costs, None, stack_sample_count, stack_sample_count**-0.5)
