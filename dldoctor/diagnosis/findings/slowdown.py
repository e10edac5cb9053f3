"""Detect `slowdown`: throughput fell at some step. The evidence compares the steps before and after it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dldoctor.analysis.breakdown import StackCost, get_line_name
from dldoctor.analysis.changes import Change, RangeProfile, find_largest_increase, find_slowed_ranks, profile_range
from dldoctor.analysis.phases import StepPhases
from dldoctor.analysis.ranks import format_ranks
from dldoctor.analysis.run import RunAnalysis
from dldoctor.analysis.segments import Slowdown
from dldoctor.analysis.thresholds import MIN_SPEEDUP
from dldoctor.diagnosis.findings import catalog
from dldoctor.diagnosis.findings.catalog import SlowdownCause
from dldoctor.diagnosis.findings.costs import format_location_suffix
from dldoctor.diagnosis.verdict import StepTiming
from dldoctor.formatting import format_bytes, format_duration
from dldoctor.records.stack import Stage
from dldoctor.results import Finding, GainKind, Location, Phases

# A part explains an increase if it accounts for this share of it.
_MIN_EXPLAINED_SHARE = 0.5
# Batches explain a longer wait if their cost rose by this ratio, and per worker by this share of the added wait.
_MIN_BATCH_COST_RATIO = 1.1
_MIN_BATCH_EXPLAINED_SHARE = 0.25
# Memory and disk figures are mentioned if they changed by this factor and these amounts.
_MIN_RESOURCE_RATIO = 2
_MIN_MEMORY_CHANGE_BYTES = 500e6
_MIN_DISK_CHANGE_BYTES_PER_S = 1e6
_MIN_EXTERNAL_CORE_CHANGE = 0.5


@dataclass(frozen=True)
class _Explanation:
    cause: SlowdownCause
    sentence: str
    location: Location | None = None


def detect_slowdown(analysis: RunAnalysis, timing: StepTiming) -> Finding | None:
    """Detect a lasting drop in throughput, and name what differs between the steps before and after it."""
    slowdown = analysis.segmentation.slowdown
    if slowdown is None or timing.step_s is None:
        return None
    before_job = analysis.restrict(slowdown.before).job
    after_job = analysis.restrict(slowdown.after).job
    slowed_indices = find_slowed_ranks(before_job, after_job)
    rank_indices = slowed_indices or range(len(after_job.ranks))
    before = profile_range(before_job, rank_indices)
    after = profile_range(after_job, rank_indices)

    explanation = _explain_change(before, after)
    has_recovered = slowdown.after.last < analysis.segmentation.segments[-1].last
    sentences = [
        f"At step {slowdown.after.first:,}, the step time rose {_format_change(Change(before.step_s, after.step_s))}"
        + (f", until step {slowdown.after.last:,}." if has_recovered else ".")
    ]
    if slowed_indices:
        rank_numbers = [after_job.ranks[index].process.rank for index in slowed_indices]
        sentences.append(f"The wait for data rose only on {format_ranks(rank_numbers)}.")
    sentences += [explanation.sentence, *_format_resource_changes(before, after)]
    advice = catalog.advise_slowdown(explanation.cause, slowdown.after.first, slowdown.after.last)
    return advice.create_finding(
        " ".join(sentences),
        speedup=_compute_speedup(analysis, slowdown, before.phases.summary, after.phases.summary),
        location=explanation.location,
        gain=GainKind.AT_MOST,
    )


def _compute_speedup(analysis: RunAnalysis, slowdown: Slowdown, before: Phases, after: Phases) -> float | None:
    """Return the whole run's speedup without the input time that `slowdown` added, or None if that is negligible."""
    slow_step_count = analysis.restrict(slowdown.after).job.step_count
    saved_s = min((_sum_input_phases(after) - _sum_input_phases(before)) * slow_step_count, slowdown.added_s)
    total_s = analysis.job.step_s * analysis.job.step_count
    speedup = total_s / (total_s - saved_s)
    return speedup if speedup >= MIN_SPEEDUP else None


def _sum_input_phases(phases: Phases) -> float:
    return phases.wait_s + (phases.prepare_s or 0) + (phases.transfer_s or 0)


def _explain_change(before: RangeProfile, after: RangeProfile) -> _Explanation:
    """Explain the increase of the phase that grew the most."""
    before_phases = before.phases.summary
    after_phases = after.phases.summary
    step_increase_s = after.step_s - before.step_s
    wait = Change(before_phases.wait_s, after_phases.wait_s)
    if wait.increase >= _MIN_EXPLAINED_SHARE * step_increase_s:
        return _explain_batch_change(before, after, wait) or _explain_wait_change(before, after, wait)

    queued = _create_change(before.trainer_queued_s, after.trainer_queued_s)
    if queued and queued.increase >= _MIN_EXPLAINED_SHARE * step_increase_s:
        sentence = f"The training process's wait for a core rose {_format_change(queued)} per step."
        return _Explanation(SlowdownCause.CORES, sentence)

    prepare = _create_change(before_phases.prepare_s, after_phases.prepare_s)
    transfer = _create_change(before_phases.transfer_s, after_phases.transfer_s)
    model = _create_change(before_phases.model_s, after_phases.model_s)
    other = Change(before_phases.other_s, after_phases.other_s) if model else None
    candidates: list[tuple[Change | None, str, SlowdownCause, Callable[[StepPhases], list[StackCost]]]] = [
        (prepare, "Input work in the loop", SlowdownCause.INPUT, lambda phases: phases.input_costs),
        (transfer, "The copy to the device", SlowdownCause.INPUT, lambda phases: phases.copy_costs),
        (model, "The model's time", SlowdownCause.NOT_INPUT, lambda phases: []),
        (other, "Time outside input and the model", SlowdownCause.NOT_INPUT, lambda phases: phases.other_costs),
    ]
    for change, subject, cause, get_costs in candidates:
        if change and change.increase >= _MIN_EXPLAINED_SHARE * step_increase_s:
            costs = _get_loop_costs(before, after, get_costs)
            return _explain_with_line(cause, f"{subject} rose {_format_change(change)} per step", change, *costs)
    compute = Change(before.step_s - wait.before, after.step_s - wait.after)
    return _Explanation(SlowdownCause.UNKNOWN, f"The time outside the loader rose {_format_change(compute)} per step.")


def _explain_batch_change(before: RangeProfile, after: RangeProfile, wait: Change) -> _Explanation | None:
    """Explain the longer `wait` by the cost of building batches, or return None if that cost does not explain it."""
    if before.batches is None or after.batches is None:
        return None
    wall = Change(before.batches.wall_s, after.batches.wall_s)
    step_cost = Change(before.batches.step_cost_s, after.batches.step_cost_s)
    if wall.after < _MIN_BATCH_COST_RATIO * wall.before:
        return None
    if step_cost.increase < _MIN_BATCH_EXPLAINED_SHARE * wait.increase:
        return None
    queued = _create_change(before.batches.queued_s, after.batches.queued_s)
    if queued and queued.increase >= _MIN_EXPLAINED_SHARE * wall.increase:
        sentence = f"The loader's wait for a core rose {_format_change(queued)} per sample."
        return _Explanation(SlowdownCause.CORES, sentence)

    before_costs = before.batches.costs
    after_costs = after.batches.costs
    stage = find_largest_increase(before_costs, after_costs, lambda cost: cost.stage) if before_costs else None
    margin_s = math.hypot(before.batches.margin_s, after.batches.margin_s)
    if stage is None or stage.seconds.increase < max(_MIN_EXPLAINED_SHARE * wall.increase, margin_s):
        sentence = f"The loader's cost rose {_format_change(wall)} per sample."
        blocked = _create_change(before.batches.blocked_s, after.batches.blocked_s)
        if blocked and blocked.increase >= _MIN_EXPLAINED_SHARE * wall.increase:
            sentence += f" Its time blocked, such as on reads or locks, rose {_format_change(blocked)}."
        return _Explanation(SlowdownCause.INPUT, sentence)
    cause = SlowdownCause.INPUT
    subject = f"The {stage.top_cost.stage} stage"
    seconds = stage.seconds
    if stage.top_cost.stage == Stage.OTHER:
        subject = "The loader's cost"
        seconds = wall
    elif stage.top_cost.stage == Stage.READ and stage.top_cost.blocked:
        cause = SlowdownCause.STORAGE
        subject = "Blocked reads"
    clause = f"{subject} rose {_format_change(seconds)} per sample"
    return _explain_with_line(cause, clause, seconds, before_costs, after_costs)


def _explain_wait_change(before: RangeProfile, after: RangeProfile, wait: Change) -> _Explanation:
    """Explain a longer `wait` that the dataset does not explain, such as a sampler's or a feeder thread's."""
    costs = _get_loop_costs(before, after, lambda phases: phases.loader_costs + phases.feeder_costs)
    clause = f"The wait for data rose {_format_change(wait)} per step"
    return _explain_with_line(SlowdownCause.INPUT, clause, wait, *costs)


def _get_loop_costs(
    before: RangeProfile, after: RangeProfile, get_costs: Callable[[StepPhases], list[StackCost]]
) -> tuple[list[StackCost], list[StackCost]]:
    """Return the costs that `get_costs` selects in both ranges, or none if either has too few stack samples."""
    before_details = before.phases.details
    after_details = after.phases.details
    if before_details is None or after_details is None or not after_details.create_breakdown(get_costs(after_details)):
        return [], []
    return get_costs(before_details), get_costs(after_details)


def _explain_with_line(
    cause: SlowdownCause, clause: str, change: Change, before: Sequence[StackCost], after: Sequence[StackCost]
) -> _Explanation:
    """End `clause` with the source line that accounts for most of `change`, if the costs have one."""
    line = find_largest_increase(before, after, lambda cost: cost.location)
    if line is None or line.seconds.increase < _MIN_EXPLAINED_SHARE * change.increase:
        return _Explanation(cause, f"{clause}.")
    location = line.top_cost.location
    sentence = f"{clause}, mostly in `{get_line_name(line.top_cost)}`{format_location_suffix(location)}."
    return _Explanation(cause, sentence, location)


def _format_resource_changes(before: RangeProfile, after: RangeProfile) -> list[str]:
    """Return a sentence for each resource whose use changed substantially. They may or may not be the cause."""
    sentences = []
    cores = _create_change(before.external_cores, after.external_cores)
    if cores and cores.increase >= _MIN_EXTERNAL_CORE_CHANGE:
        sentences.append(f"Other programs went from {cores.before:.1f} to {cores.after:.1f} of the job's cores.")
    for subject, change, min_change_bytes in (
        ("Memory use", _create_change(before.used_memory, after.used_memory), _MIN_MEMORY_CHANGE_BYTES),
        (
            "Disk reads per step",
            _create_change(before.disk_bytes_per_step, after.disk_bytes_per_step),
            _MIN_DISK_CHANGE_BYTES_PER_S * after.step_s,
        ),
    ):
        if change and change.increase >= min_change_bytes and change.after >= _MIN_RESOURCE_RATIO * change.before:
            sentences.append(f"{subject} rose {_format_change(change, format_bytes)}.")
    free = _create_change(before.free_memory, after.free_memory)
    if free and -free.increase >= _MIN_MEMORY_CHANGE_BYTES and free.before >= _MIN_RESOURCE_RATIO * free.after:
        sentences.append(f"Free memory fell {_format_change(free, format_bytes)}.")
    return sentences


def _create_change(before: float | None, after: float | None) -> Change | None:
    return None if before is None or after is None else Change(before, after)


def _format_change(change: Change, format_value: Callable[[float], str] = format_duration) -> str:
    return f"from {format_value(change.before)} to {format_value(change.after)}"
