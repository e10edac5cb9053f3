"""Detect `slow-storage`: samples that block on reads."""

from dldoctor.diagnosis.findings import catalog
from dldoctor.diagnosis.findings.context import AttachContext, Detection, FindingContext, RunContext
from dldoctor.diagnosis.findings.costs import MIN_COST_SHARE, format_location_suffix, get_top_cost
from dldoctor.records.stack import Stage
from dldoctor.results import GainKind

# Workers are storage-bound if they are blocked for more than twice their running time.
_BLOCKED_TO_RUNNING_THRESHOLD = 2
_BLOCKED_SHARE_THRESHOLD = _BLOCKED_TO_RUNNING_THRESHOLD / (_BLOCKED_TO_RUNNING_THRESHOLD + 1)


def detect_slow_storage(context: FindingContext) -> Detection | None:
    """Detect read time during which the worker is off the CPU."""
    costs = [cost for cost in context.get_costs(Stage.READ) if cost.blocked]
    if context.compute_share(costs) < MIN_COST_SHARE:
        return None
    location = get_top_cost(costs).location
    finding = catalog.USE_LOCAL_STORAGE.create_finding(
        f"Reading blocks for {context.format_cost(costs)}{format_location_suffix(location)}.",
        speedup=context.predict_savings_speedup(dict.fromkeys(costs, 1.0)),
        location=location,
        gain=GainKind.AT_MOST,
    )
    return Detection(finding, costs)


def is_storage_bound(context: RunContext) -> bool:
    """Return whether a run's batches are mostly blocked time."""
    pipeline = context.pipeline
    return bool(pipeline.blocked.sum() > _BLOCKED_TO_RUNNING_THRESHOLD * pipeline.running.sum())


def is_attach_storage_bound(context: AttachContext) -> bool:
    """Return whether an attached job's workers are mostly blocked and mostly in the read stage."""
    if context.breakdown is None:
        return False
    read_share = context.compute_share(context.breakdown.get_stage_costs(Stage.READ))
    return min(context.loader.blocked_share or 0, read_share) > _BLOCKED_SHARE_THRESHOLD
