"""Detect `slow-line`: one expensive source line that is neither decoding nor augmentation."""

from dldoctor.analysis.breakdown import Breakdown, get_line_name, group_costs
from dldoctor.diagnosis.findings import catalog
from dldoctor.diagnosis.findings.context import Detection, FindingContext
from dldoctor.diagnosis.findings.costs import (
    MIN_COST_SHARE,
    TYPICAL_SAVED_SHARE,
    format_location_suffix,
    join_stack_names,
)
from dldoctor.formatting import format_percent
from dldoctor.records.stack import Stage
from dldoctor.results import GainKind, Location
from dldoctor.stacks.classifier import is_import_stack

# Fewer stack samples do not identify a line.
_MIN_STACK_SAMPLES = 3
_MIN_TOP_LINE_SHARE = 0.25


def detect_slow_line(context: FindingContext) -> Detection | None:
    """Detect the most expensive unclaimed line of the read and other stages."""
    stage_costs = context.get_costs(Stage.OTHER, Stage.READ)
    candidates = [cost for cost in stage_costs if cost.stack.frames and not is_import_stack(cost.stack)]
    costs_by_line = group_costs(candidates, lambda cost: cost.location or cost.stack.frames[-1:])
    if not costs_by_line or context.compute_share(costs_by_line[0]) < MIN_COST_SHARE:
        return None
    costs = costs_by_line[0]
    top_cost = costs[0]
    if top_cost.stage == Stage.READ:
        advice = catalog.READ_PARTIALLY
        saved_share = TYPICAL_SAVED_SHARE
        gain = GainKind.PREDICTED
    else:
        advice = catalog.advise_slow_line(join_stack_names(top_cost).split())
        saved_share = 1.0
        gain = GainKind.AT_MOST
    finding = advice.create_finding(
        f"`{get_line_name(top_cost)}`{format_location_suffix(top_cost.location)} takes {context.format_cost(costs)}.",
        speedup=context.predict_savings_speedup(dict.fromkeys(costs, saved_share)),
        location=top_cost.location,
        gain=gain,
    )
    return Detection(finding, costs)


def describe_top_line(breakdown: Breakdown) -> tuple[str, Location | None]:
    """Return a sentence, with a leading space, on the dominant user line of `breakdown`, and that line's location."""
    groups = group_costs(breakdown.costs, lambda cost: cost.location)
    share = breakdown.compute_share(groups[0]) if groups else 0
    if breakdown.stack_sample_count < _MIN_STACK_SAMPLES or share < _MIN_TOP_LINE_SHARE:
        return "", None
    cost = groups[0][0]
    line = f"`{get_line_name(cost)}`{format_location_suffix(cost.location)}"
    return f" {line} takes {format_percent(share)} of that.", cost.location
