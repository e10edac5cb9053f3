"""Detect input work outside the workers: in the training loop, in a feeder thread, or in the sampler."""

from dataclasses import replace

from dldoctor.analysis.breakdown import StackCost, get_line_name, group_costs, sum_seconds
from dldoctor.analysis.phases import StepPhases
from dldoctor.diagnosis.findings import catalog
from dldoctor.diagnosis.findings.costs import format_location_suffix
from dldoctor.diagnosis.verdict import StepTiming
from dldoctor.formatting import format_duration, format_percent
from dldoctor.records.events import LoaderInfo
from dldoctor.records.stack import Stage
from dldoctor.results import Finding, GainKind
from dldoctor.stacks.patterns import SAMPLER_CALLER

_MIN_STEP_SHARE = 0.08


def detect_loop_preprocessing(timing: StepTiming, phases: StepPhases, loader: LoaderInfo) -> Finding | None:
    """Detect input work that the training thread does itself, in series with the model."""
    costs = phases.input_costs
    if loader.num_workers is None and not loader.is_implicit:  # A wrapped generator works inside next().
        costs = costs + phases.loader_costs
    if not _is_significant(costs, timing):
        return None
    top_cost = _get_top_cost(costs)
    advice = catalog.advise_loop_preprocessing(
        worker_count=loader.num_workers,
        is_array_work=sum_seconds(cost for cost in costs if cost.stage == Stage.AUGMENT) * 2 > sum_seconds(costs),
        on_gpu=phases.on_gpu,
        runs_on_device=top_cost.stack.on_device,
    )
    evidence = f"The training loop prepares its input itself, in series with the model: {_format_costs(costs, timing)}."
    return _create_finding(advice, evidence, costs, timing)


def detect_slow_feeder(timing: StepTiming, phases: StepPhases, source_costs: list[StackCost]) -> Finding | None:
    """Detect a thread or a process, other than a DataLoader's worker, that prepares batches too slowly.

    `source_costs` are those of the DataLoader that limits the feeder, if any. They locate the cause.
    """
    costs = phases.feeder_costs
    if not _is_significant(costs, timing):
        return None
    if source_costs:
        costs = [replace(_get_top_cost(source_costs), seconds=sum_seconds(costs))]
    evidence = f"The training loop waits for a thread or process that feeds it: {_format_costs(costs, timing)}."
    return _create_finding(catalog.PARALLELIZE_FEEDER, evidence, costs, timing)


def detect_slow_sampler(timing: StepTiming, phases: StepPhases, loader: LoaderInfo) -> Finding | None:
    """Detect a sampler that limits the loader. It runs in the training process, whatever the number of workers."""
    costs = list(filter(_is_in_sampler, phases.loader_costs))
    if loader.num_workers is None or not _is_significant(costs, timing):
        return None
    evidence = f"The sampler runs in the training process, not in the workers: {_format_costs(costs, timing)}."
    return _create_finding(catalog.MOVE_SAMPLER_WORK, evidence, costs, timing)


def _is_in_sampler(cost: StackCost) -> bool:
    """Return whether the stack of `cost` passes through the method in which torch advances the sampler."""
    return any(frame.function == SAMPLER_CALLER for frame in cost.stack.frames)


def _is_significant(costs: list[StackCost], timing: StepTiming) -> bool:
    return timing.has_data_bottleneck and sum_seconds(costs) >= _MIN_STEP_SHARE * (timing.step_s or 0)


def _get_top_cost(costs: list[StackCost]) -> StackCost:
    return group_costs(costs, lambda cost: cost.location or cost.stack.frames[-1:])[0][0]


def _get_saved_s(costs: list[StackCost], timing: StepTiming) -> float:
    return min(sum_seconds(costs), (timing.lost_share or 0) * (timing.step_s or 0))


def _format_costs(costs: list[StackCost], timing: StepTiming) -> str:
    top_cost = _get_top_cost(costs)
    seconds = _get_saved_s(costs, timing)
    return (
        f"{format_duration(seconds)} per step ({format_percent(seconds / (timing.step_s or seconds))}), "
        f"led by `{get_line_name(top_cost)}`{format_location_suffix(top_cost.location)}"
    )


def _create_finding(advice: catalog.Advice, evidence: str, costs: list[StackCost], timing: StepTiming) -> Finding:
    """Create a finding whose gain is that of removing `costs` from the step, which no fix can exceed."""
    step_s = timing.step_s or 0
    remaining_s = step_s - _get_saved_s(costs, timing)
    speedup = step_s / remaining_s if remaining_s > 0 else None
    return advice.create_finding(
        evidence, speedup=speedup, location=_get_top_cost(costs).location, gain=GainKind.AT_MOST
    )
