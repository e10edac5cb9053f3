"""List the common fixes that would not speed up a job."""

from dldoctor.diagnosis.findings.context import SPEEDUP_TOLERANCE, RunContext
from dldoctor.diagnosis.findings.cpu import are_cores_saturated
from dldoctor.formatting import format_ratio
from dldoctor.records.stack import Stage
from dldoctor.results import FindingId

CORES_SATURATED_MESSAGE = "More workers will not help: every core is busy."
# Workers below this busy share are not the bottleneck.
_IDLE_WORKER_THRESHOLD = 0.6
_MIN_DECODE_SHARE = 0.02
_MIN_USEFUL_DECODER_SPEEDUP = 1.5


def list_ineffective_fixes(context: RunContext) -> list[str]:
    """Return the `wont_help` sentences. `context` must contain the accepted findings."""
    if not context.timing.has_data_bottleneck:
        return []
    sentences = [_rule_out_more_workers(context), _rule_out_decoder_change(context)]
    return [sentence for sentence in sentences if sentence]


def _rule_out_more_workers(context: RunContext) -> str | None:
    if not context.pipeline.worker_count or context.has_finding(FindingId.TOO_FEW_WORKERS):
        return None
    if are_cores_saturated(context):
        return CORES_SATURATED_MESSAGE
    busy_share = context.loader.busy_share
    has_idle_workers = busy_share is not None and busy_share < _IDLE_WORKER_THRESHOLD
    if has_idle_workers and not context.has_finding(FindingId.SLOW_SAMPLES):
        return "More workers will not help: the existing workers are often idle."
    return None


def _rule_out_decoder_change(context: RunContext) -> str | None:
    costs = context.breakdown.get_stage_costs(Stage.DECODE) if context.breakdown else []
    if context.compute_share(costs) <= _MIN_DECODE_SHARE:
        return None
    speedup = context.predict_savings_speedup(dict.fromkeys(costs, 1.0))
    max_speedup = context.timing.max_speedup
    if max_speedup and speedup < _MIN_USEFUL_DECODER_SPEEDUP and speedup * SPEEDUP_TOLERANCE < max_speedup:
        return f"Another decoder will do little: even zero decode time would give {format_ratio(speedup)}."
    return None
