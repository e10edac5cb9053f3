"""Split the mean step into wait, input preparation, transfer, model and other time.

The PHASES table gives the exact length of each interval of the timed steps, and stack samples divide it by role.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dldoctor.analysis.breakdown import Breakdown, StackCost, create_stack_cost, sum_seconds
from dldoctor.analysis.gpu_copies import summarize_site_copies
from dldoctor.analysis.loops import Rank
from dldoctor.analysis.ranks import AlignedRanks
from dldoctor.analysis.steps import Steps
from dldoctor.records import tables
from dldoctor.records.events import ModelCallSite, StackDefinition
from dldoctor.records.run import Rows
from dldoctor.records.tables import Phase
from dldoctor.results import Phases
from dldoctor.stacks.loop_roles import LoopRole, classify_loop_stack, locate_in_loop

_MIN_TIMED_STEPS = 3
# The phases are unknown if no model call was seen during more than this share of the time outside the loader.
_MAX_UNKNOWN_SHARE = 0.5
_MIN_STACK_SAMPLES = 5
# Work that is not input delays the GPU by at most its sampled host time. This factor allows for sampling error.
_MAX_HOST_TIME_SCALE = 1.5

type _CostsByRole = dict[LoopRole, list[StackCost]]


@dataclass(frozen=True, kw_only=True, eq=False)
class StepPhases:
    """One rank's time outside the model. Each cost is in seconds per step."""

    input_costs: list[StackCost]
    """Input work on the training thread, as far as it is on the critical path."""
    copy_costs: list[StackCost]
    """Calls that copy to the GPU, if no timed copy accounts for them."""
    feeder_costs: list[StackCost]
    """Waits for a thread or a process that prepares batches, by the stack of that thread where it was sampled."""
    loader_costs: list[StackCost]
    """Work that the training thread does inside next() and outside the dataset, such as the sampler's."""
    other_costs: list[StackCost]
    model_s: float
    unattributed_s: float
    """Time that may be lost to input: too few stack samples cover it, or queued kernels may hide it."""
    stack_sample_count: int
    on_gpu: bool

    @property
    def lost_s(self) -> float:
        """The time lost to input beyond the loader's wait and the timed copies."""
        return sum_seconds([*self.input_costs, *self.copy_costs, *self.feeder_costs])

    def create_breakdown(self, costs: list[StackCost]) -> Breakdown | None:
        """Return the breakdown of `costs`, or None if it has too few stack samples."""
        if not costs or self.stack_sample_count < _MIN_STACK_SAMPLES:
            return None
        return Breakdown(costs, None, self.stack_sample_count, self.stack_sample_count**-0.5)


class _IntervalMeans(NamedTuple):
    """Seconds per step."""

    prepare_s: float
    model_s: float
    other_s: float
    on_gpu: bool


def find_step_phases(job: AlignedRanks, exposed_transfer_s: float | None) -> StepPhases | None:
    """Return the phases of the rank that loses the most time outside its loader, or None if none were measured.

    `exposed_transfer_s` is the time per step that timed copies add, or None if no copy was timed.
    """
    candidates = []
    for rank, steps in zip(job.ranks, job.steps, strict=True):
        if phases := _compute_rank_phases(rank, steps, job.step_s - job.wait_s, exposed_transfer_s):
            candidates.append(phases)
    return max(candidates, key=lambda phases: phases.lost_s, default=None)


def summarize_phases(job: AlignedRanks, phases: StepPhases | None, exposed_transfer_s: float | None) -> Phases:
    """Return the critical path of the mean step. The parts that were measured sum to the step time."""
    wait_s = min(job.wait_s, job.step_s)
    transfer_s = None if exposed_transfer_s is None else min(exposed_transfer_s, job.step_s - wait_s)
    if phases is None:
        return Phases(wait_s=wait_s, transfer_s=transfer_s, other_s=job.step_s - wait_s - (transfer_s or 0))
    remaining_s = job.step_s - wait_s - (transfer_s or 0)
    scale = min(remaining_s / phases.lost_s, 1) if phases.lost_s else 1
    remaining_s = max(remaining_s - phases.lost_s * scale, 0)
    if phases.copy_costs:
        transfer_s = sum_seconds(phases.copy_costs) * scale
    # The host's model time says nothing of the GPU's. On the CPU, a rare stall in an untimed step is not the model's.
    if phases.on_gpu:
        model_s = max(remaining_s - sum_seconds(phases.other_costs) - phases.unattributed_s, 0)
    else:
        model_s = min(phases.model_s, remaining_s)
    return Phases(
        wait_s=wait_s + sum_seconds(phases.feeder_costs) * scale,
        prepare_s=sum_seconds(phases.input_costs) * scale,
        transfer_s=transfer_s,
        model_s=model_s,
        other_s=remaining_s - model_s,
    )


def _compute_rank_phases(
    rank: Rank, steps: Steps, compute_s: float, exposed_transfer_s: float | None
) -> StepPhases | None:
    rows = _select_rows(rank.process.get_rows(tables.PHASES), steps)
    step_count = int(rows["step_count"].sum())
    call_site = rank.process.get_last_event(ModelCallSite)
    if step_count < _MIN_TIMED_STEPS or call_site is None:
        return None
    means = _compute_interval_means(rows, step_count, compute_s)
    if means is None:
        return None
    samples = _select_rows(rank.process.get_rows(tables.LOOP_SAMPLES), steps)
    costs = _collect_costs(rank, samples, call_site, step_count)

    prepare_costs = costs[Phase.PREPARE]
    other_costs = costs[Phase.OTHER]
    prepare_s = means.prepare_s
    other_s = means.other_s
    if means.on_gpu:  # A wait for the GPU takes none of the GPU's time.
        prepare_costs.pop(LoopRole.DEVICE_WAIT, None)
        other_costs.pop(LoopRole.DEVICE_WAIT, None)
    else:  # Without a GPU, Tensor.to converts the dtype.
        prepare_costs[LoopRole.INPUT] += prepare_costs.pop(LoopRole.COPY, [])
    site_copies = summarize_site_copies(rank.process, steps)
    if exposed_transfer_s is not None and site_copies and site_copies.transfer:
        # A timed copy is not sampled, so the remaining calls of Tensor.to convert the dtype.
        prepare_costs[LoopRole.INPUT] += prepare_costs.pop(LoopRole.COPY, [])
        prepare_s = max(prepare_s - site_copies.delay_s_by_phase[Phase.PREPARE], 0)
        other_s = max(other_s - site_copies.delay_s_by_phase[Phase.OTHER], 0)
    elif exposed_transfer_s is not None:
        prepare_costs.pop(LoopRole.COPY, None)
        prepare_s = max(prepare_s - exposed_transfer_s, 0)
    prepare_costs = (_scale_device_costs if means.on_gpu else _scale_costs)(prepare_costs, prepare_s)
    other_costs = _scale_costs(other_costs, other_s)
    # Queued kernels hide an unknown part of the work between the forward and the backward pass.
    late_input_costs = costs[Phase.MODEL][LoopRole.INPUT]
    unattributed_s = max(prepare_s - sum_seconds(_flatten(prepare_costs)), 0)
    if means.on_gpu:
        unattributed_s += sum_seconds(late_input_costs)
        late_input_costs = []
    return StepPhases(
        input_costs=prepare_costs[LoopRole.INPUT] + late_input_costs,
        copy_costs=prepare_costs[LoopRole.COPY],
        feeder_costs=prepare_costs[LoopRole.FEEDER_WAIT],
        loader_costs=_flatten(costs[Phase.WAIT]),
        other_costs=prepare_costs[LoopRole.OTHER] + prepare_costs[LoopRole.DEVICE_WAIT] + _flatten(other_costs),
        model_s=max(means.model_s - sum_seconds(late_input_costs), 0),
        unattributed_s=unattributed_s,
        stack_sample_count=len(samples),
        on_gpu=means.on_gpu,
    )


def _select_rows(rows: Rows, steps: Steps) -> Rows:
    """Return the `rows` that begin during `steps`."""
    if not len(steps):
        return rows[:0]
    start_time = steps.delivery_time[0] - steps.host_wait[0]
    selected: Rows = rows[(rows["timestamp"] >= start_time) & (rows["timestamp"] <= steps.delivery_time[-1])]
    return selected


def _compute_interval_means(rows: Rows, step_count: int, compute_s: float) -> _IntervalMeans | None:
    """Return the mean intervals of `rows`, which on the CPU sum to at most `compute_s`."""

    def compute_mean(column: str) -> float:
        return float(np.nansum(rows[column], dtype=np.float64)) / step_count

    known_s = compute_mean("prepare") + compute_mean("model") + compute_mean("other")
    if compute_mean("unknown") > _MAX_UNKNOWN_SHARE * (known_s + compute_mean("unknown")):
        return None
    if np.isfinite(rows["device_prepare"]).any():
        return _compute_device_means(rows, compute_mean("model"))
    scale = min(compute_s / known_s, 1) if known_s else 1
    return _IntervalMeans(
        compute_mean("prepare") * scale, compute_mean("model") * scale, compute_mean("other") * scale, on_gpu=False
    )


def _compute_device_means(rows: Rows, model_s: float) -> _IntervalMeans | None:
    """Return the mean time by which the intervals of `rows` delayed the GPU, or None if it is unknown."""
    rows = rows[np.isfinite(rows["device_prepare"])]
    # Without a model call, as in a CUDA graph's replay, the device time includes the model's kernels. The host
    # time of such a step is short, so the steps are counted instead.
    is_unknown = rows["unknown"] > _MAX_UNKNOWN_SHARE * (rows["unknown"] + rows["prepare"] + rows["model"])
    step_count = int(rows["step_count"][~is_unknown].sum())
    if step_count <= (1 - _MAX_UNKNOWN_SHARE) * rows["step_count"].sum():
        return None
    prepare_s = float(np.nansum(rows["device_prepare"][~is_unknown], dtype=np.float64)) / step_count
    other_s = float(np.nansum(rows["device_other"][~is_unknown], dtype=np.float64)) / step_count
    return _IntervalMeans(prepare_s, model_s, other_s, on_gpu=True)


def _collect_costs(rank: Rank, samples: Rows, call_site: ModelCallSite, step_count: int) -> dict[Phase, _CostsByRole]:
    """Return the seconds per step that `samples` represent, by phase and role."""
    stacks = {definition.id: definition.stack for definition in rank.process.get_events(StackDefinition)}
    has_loader = not rank.loop.loader.info.is_implicit
    keys, key_indices = np.unique(samples[["stack", "state", "phase", "is_helper"]], return_inverse=True)
    weights = np.bincount(key_indices, samples["weight"], len(keys))
    costs: dict[Phase, _CostsByRole] = {phase: defaultdict(list) for phase in Phase}
    for (stack_id, state, phase, is_helper), weight_s in zip(keys.tolist(), weights.tolist(), strict=True):
        stack = stacks.get(stack_id)
        if stack is None or phase not in costs:
            continue
        position = locate_in_loop(stack, call_site.frames)
        is_input_expected = phase == Phase.PREPARE and (has_loader or position.precedes_model)
        role = classify_loop_stack(
            stack, position.loop_depth, is_input_expected=is_input_expected, is_helper=bool(is_helper)
        )
        costs[Phase(phase)][role].append(create_stack_cost(stack, state, weight_s / step_count))
    return costs


def _scale_costs(costs: _CostsByRole, total_s: float) -> _CostsByRole:
    """Return `costs` scaled to sum to `total_s`."""
    scale = total_s / (sum_seconds(_flatten(costs)) or 1)
    scaled_costs: _CostsByRole = defaultdict(list)
    for role, role_costs in costs.items():
        scaled_costs[role] = [replace(cost, seconds=cost.seconds * scale) for cost in role_costs]
    return scaled_costs


def _scale_device_costs(costs: _CostsByRole, device_s: float) -> _CostsByRole:
    """Return `costs` scaled to at most `device_s`. Time far beyond the host's is input work that runs on the GPU."""
    scaled_costs = _scale_costs(costs, min(device_s, _MAX_HOST_TIME_SCALE * sum_seconds(_flatten(costs))))
    input_costs = {role: scaled_costs.pop(role, []) for role in (LoopRole.INPUT, LoopRole.COPY)}
    scaled_costs.update(_scale_costs(input_costs, max(device_s - sum_seconds(_flatten(scaled_costs)), 0)))
    return scaled_costs


def _flatten(costs: _CostsByRole) -> list[StackCost]:
    flat_costs = []
    for role_costs in costs.values():
        flat_costs += role_costs
    return flat_costs
