"""Detect `slow-collate`: an expensive collate_fn."""

from dldoctor.analysis.breakdown import get_line_name, group_costs
from dldoctor.diagnosis.findings import catalog
from dldoctor.diagnosis.findings.context import Detection, FindingContext
from dldoctor.diagnosis.findings.costs import detect_slow_stage, format_location_suffix
from dldoctor.records.stack import Stack, Stage, is_user_file
from dldoctor.results import GainKind

_MIN_COLLATE_SHARE = 0.1
_ARRAY_MODULE_PREFIXES = ("torch.", "numpy")


def detect_slow_collate(context: FindingContext) -> Detection | None:
    """Detect a collate_fn that costs more than copying the batch."""
    costs = context.get_costs(Stage.COLLATE)
    if context.compute_share(costs) < _MIN_COLLATE_SHARE:
        return None
    evidence = f"collate_fn takes {context.format_cost(costs)}"
    location = None
    costs_by_line = group_costs(costs, lambda cost: cost.location)
    if costs_by_line:
        top_cost = costs_by_line[0][0]
        if _calls_non_array_library(top_cost.stack):
            return detect_slow_stage(context, costs, "collate_fn", catalog.MOVE_COLLATE_LIBRARY)
        location = top_cost.location
        evidence += f", led by `{get_line_name(top_cost)}`{format_location_suffix(location)}"
    copy_share = context.estimate_collate_copy_share()
    advice = catalog.advise_collate(has_source_line=location is not None, is_batch_size_unknown=copy_share is None)
    finding = advice.create_finding(
        f"{evidence}.",
        speedup=context.predict_savings_speedup(dict.fromkeys(costs, 1 - (copy_share or 0))),
        location=location,
        gain=GainKind.AT_MOST,
    )
    return Detection(finding, costs)


def _calls_non_array_library(stack: Stack) -> bool:
    return not all(
        frame.module.startswith(_ARRAY_MODULE_PREFIXES) or is_user_file(frame.file) for frame in stack.frames
    )
