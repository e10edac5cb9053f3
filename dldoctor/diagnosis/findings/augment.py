"""Detect `slow-augment`: expensive transforms of decoded data."""

import re

from dldoctor.analysis.breakdown import StackCost, format_operand, get_line_name, get_main_operand, group_costs
from dldoctor.analysis.workload import ImageShape, infer_image_shape
from dldoctor.diagnosis.findings import catalog
from dldoctor.diagnosis.findings.context import Detection, FindingContext
from dldoctor.diagnosis.findings.costs import MIN_COST_SHARE, MIN_WASTE_RATIO, detect_slow_stage, format_location_suffix
from dldoctor.records.stack import Stage
from dldoctor.results import GainKind

_DOWNSCALE_PATTERN = re.compile(r"resiz|interpolat|crop|thumbnail|rescale|\bstack", re.IGNORECASE)
# A resize or crop call, or a slice that is followed by another operation.
_INLINE_DOWNSCALE_PATTERN = re.compile(r"(resiz|interpolat|crop)\w*\(|\[[^\]]*:[^\]]*\]\s*[^\s,]", re.IGNORECASE)
_MAX_MATCHED_LIBRARY_FRAMES = 4


def detect_augment_before_downscale(context: FindingContext) -> Detection | None:
    """Detect transforms that run at full resolution before a crop or resize."""
    delivered = context.workload.delivered if context.workload else None
    if delivered is None:
        return None
    savings = {}
    for cost in context.get_costs(Stage.AUGMENT):
        pixel_ratio = _compute_pixel_ratio(cost, delivered)
        if pixel_ratio >= MIN_WASTE_RATIO and not is_downscale(cost):
            savings[cost] = 1 - 1 / pixel_ratio
    costs = list(savings)
    if context.compute_share(costs) < MIN_COST_SHARE:
        return None
    top_costs = _get_top_transform_costs(costs)
    operand = get_main_operand(top_costs)
    assert operand is not None
    location = top_costs[0].location
    finding = catalog.advise_downscaling_first(format_location_suffix(location)).create_finding(
        f"{_format_transform_name(top_costs[0])} works on {format_operand(operand)}, which is then reduced to "
        f"{delivered.height}x{delivered.width}. Work at full size takes {context.format_cost(costs)}.",
        speedup=context.predict_savings_speedup(savings),
        location=location,
        gain=GainKind.AT_MOST,
    )
    return Detection(finding, costs)


def detect_slow_augment(context: FindingContext) -> Detection | None:
    """Detect an augmentation stage that is expensive without a more specific cause."""
    costs = context.get_costs(Stage.AUGMENT)
    if not any(cost.stack.frames for cost in costs):
        return detect_slow_stage(context, costs, "Augmentation", catalog.OPTIMIZE_AUGMENT)
    top_costs = _get_top_transform_costs(costs)
    transform = _format_transform_name(top_costs[0])
    operand = get_main_operand(top_costs)
    if operand:
        transform += f" on {format_operand(operand)}"
    return detect_slow_stage(context, costs, f"Augmentation, led by {transform},", catalog.REPLACE_TRANSFORM)


def is_downscale(cost: StackCost) -> bool:
    """Return whether the stack of `cost` is a crop or a resize."""
    stack = cost.stack
    user_frame = stack.get_user_frame()
    library_functions = [frame.function for frame in stack.frames if frame is not user_frame]
    names = [stack.transform or "", *stack.referenced_names[:1], *library_functions[-_MAX_MATCHED_LIBRARY_FRAMES:]]
    return bool(_DOWNSCALE_PATTERN.search(" ".join(names)))


def _compute_pixel_ratio(cost: StackCost, delivered: ImageShape) -> float:
    """Return the ratio of the pixels that `cost` processes to the pixels of `delivered`, or 1 if unknown."""
    stack = cost.stack
    shape = infer_image_shape(stack.operand.shape) if stack.operand else None
    if shape is None:
        return 1
    # The operand is the largest array that the line references, and the line itself may downscale it first.
    if not stack.transform and _INLINE_DOWNSCALE_PATTERN.search(stack.source or ""):
        return 1
    area_ratio = shape.height * shape.width / (delivered.height * delivered.width)
    return area_ratio * max(shape.frames / delivered.frames, 1)


def _get_top_transform_costs(costs: list[StackCost]) -> list[StackCost]:
    return group_costs(costs, lambda cost: cost.stack.transform or cost.location or cost.stage)[0]


def _format_transform_name(cost: StackCost) -> str:
    return cost.stack.transform or f"`{get_line_name(cost)}`"
