"""Thresholds and helpers for the detectors that attribute time to stacks."""

from pathlib import PurePath

from dldoctor.analysis.breakdown import StackCost, group_costs
from dldoctor.diagnosis.findings.catalog import Advice
from dldoctor.diagnosis.findings.context import SPEEDUP_TOLERANCE, Detection, FindingContext
from dldoctor.formatting import format_ratio
from dldoctor.results import Location

# The speedup assumed for a stage when no measurement predicts one. Switching decoders typically gives this.
TYPICAL_STAGE_SPEEDUP = 1.5
TYPICAL_SAVED_SHARE = 1 - 1 / TYPICAL_STAGE_SPEEDUP
# Minimum share of the batch building time for a finding.
MIN_COST_SHARE = 0.08
# Minimum ratio of processed to delivered frames or pixels for a finding.
MIN_WASTE_RATIO = 2.5
_MIN_SLOW_STAGE_SHARE = 2 * MIN_COST_SHARE


def detect_slow_stage(
    context: FindingContext, costs: list[StackCost], subject: str, advice: Advice
) -> Detection | None:
    """Report `costs` as expensive without a specific cause. `subject` names them in the evidence."""
    if context.compute_share(costs) < _MIN_SLOW_STAGE_SHARE or context.has_inflated_costs:
        return None
    for finding in context.findings:
        if (finding.speedup or 1) * SPEEDUP_TOLERANCE >= context.max_speedup:
            return None  # That finding's fix already removes the wait.
    location = get_top_cost(costs).location
    advice = advice.add_sentence(f"The gain shown is for making it {format_ratio(TYPICAL_STAGE_SPEEDUP)} faster.")
    finding = advice.create_finding(
        f"{subject} takes {context.format_cost(costs)}{format_location_suffix(location)}.",
        speedup=context.predict_savings_speedup(dict.fromkeys(costs, TYPICAL_SAVED_SHARE)),
        location=location,
    )
    return Detection(finding, costs)


def format_location_suffix(location: Location | None) -> str:
    """Format `location` as " (dataset.py:12)", or return "" for None."""
    return f" ({PurePath(location.file).name}:{location.line})" if location else ""


def get_top_cost(costs: list[StackCost]) -> StackCost:
    """Return the largest cost of the most expensive source line in `costs`."""
    return group_costs(costs, lambda cost: cost.location or cost.stage)[0][0]


def join_stack_names(cost: StackCost) -> str:
    """Join the dotted names that the stack of `cost` references or runs, separated by spaces."""
    function_names = [f"{frame.module}.{frame.function}" for frame in cost.stack.frames]
    return " ".join([*cost.stack.referenced_names, *function_names])
