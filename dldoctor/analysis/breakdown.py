"""Break down the time spent building batches by stage, transform and line.

Timers give exact totals (see exact_totals.py), and stack samples divide each total among stacks.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dldoctor.analysis.exact_totals import (
    TotalKey,
    UnlabeledTotal,
    compute_exact_totals,
    get_default_stage,
    get_total_key,
)
from dldoctor.analysis.loops import Loop
from dldoctor.analysis.steady_state import collect_rows_with_totals, collect_steady_state_rows, compute_outlier_seconds
from dldoctor.records import tables
from dldoctor.records.events import StackDefinition
from dldoctor.records.run import Rows
from dldoctor.records.stack import Frame, Operand, Stack, Stage
from dldoctor.records.tables import ThreadState
from dldoctor.results import Hotspot, Location, StageCost
from dldoctor.stacks.classifier import classify_stack

_EMPTY_STACK = Stack(frames=())
_ARRAY_BUILDERS = {"stack", "torch.stack", "numpy.array", "numpy.asarray", "__array_interface__"}
_MAX_HOTSPOTS = 20
# With fewer stack samples, a breakdown requires that timers attribute all but this share of the time to stages.
_MIN_STACK_SAMPLES = 5
_MAX_UNATTRIBUTED_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class StackCost:
    """The time spent in one stack and one thread state."""

    stack: Stack
    stage: str
    seconds: float
    library: str | None = None
    blocked: bool = False
    """Whether the thread was off the CPU for a reason that more cores would not fix."""
    tail_s: float = 0
    """The part of `seconds` that outlier samples added."""

    @property
    def location(self) -> Location | None:
        frame = self.stack.get_user_frame()
        return Location(frame.file, frame.line) if frame else None


@dataclass(frozen=True, eq=False)
class Breakdown:
    """The time spent building batches, by stack."""

    costs: list[StackCost]
    sample_count: int | None
    """The number of dataset samples that `costs` covers."""
    stack_sample_count: int
    margin: float
    """The margin of error of a share: two standard errors at a share of 0.5."""

    @property
    def total_s(self) -> float:
        return sum_seconds(self.costs)

    def compute_share(self, costs: Iterable[StackCost]) -> float:
        """Return the time of `costs` as a share of the total."""
        return sum_seconds(costs) / (self.total_s or 1)

    def get_stage_costs(self, stage: str) -> list[StackCost]:
        return [cost for cost in self.costs if cost.stage == stage]

    def summarize_stages(self) -> dict[str, StageCost]:
        """Return the cost of every stage, in pipeline order."""
        stages: dict[str, StageCost] = {}
        for stage in Stage:
            costs = self.get_stage_costs(stage)
            stages[stage] = StageCost(ms_per_sample=self._compute_ms_per_sample(costs), share=self.compute_share(costs))
        return stages

    def rank_transforms(self) -> list[Hotspot]:
        """Return the most expensive transforms and custom labels, in descending order."""
        groups = []
        for group in group_costs(self.costs, _get_transform_name):
            # Exclude a lazy PIL decode that the transform triggers, unless decoding is all that it does.
            costs_without_decode = [cost for cost in group if cost.library != "PIL"]
            groups.append(costs_without_decode or group)
        return self._rank_hotspots(groups, _get_transform_name)

    def rank_lines(self) -> list[Hotspot]:
        """Return the most expensive source lines, in descending order."""
        groups = group_costs(self.costs, lambda cost: cost.location or cost.stack.frames[-1:])
        return self._rank_hotspots(groups, get_line_name)

    def get_decoder_library(self) -> str | None:
        """Return the decoder library with the most time, if any."""
        groups = group_costs(self.costs, lambda cost: cost.library)
        return groups[0][0].library if groups else None

    def _rank_hotspots(self, groups: list[list[StackCost]], get_name: Callable[[StackCost], str]) -> list[Hotspot]:
        hotspots = []
        for group in sorted(groups, key=sum_seconds, reverse=True)[:_MAX_HOTSPOTS]:
            top_cost = group_costs(group, lambda cost: cost.stage)[0][0]
            operand = get_main_operand(group) if top_cost.stage == Stage.AUGMENT else None
            hotspots.append(
                Hotspot(
                    name=get_name(top_cost),
                    stage=top_cost.stage,
                    share=self.compute_share(group),
                    ms_per_sample=self._compute_ms_per_sample(group),
                    location=top_cost.location,
                    operand=format_operand(operand) if operand else None,
                )
            )
        return hotspots

    def _compute_ms_per_sample(self, costs: Iterable[StackCost]) -> float | None:
        return sum_seconds(costs) / self.sample_count * 1e3 if self.sample_count else None


def sum_seconds(costs: Iterable[StackCost]) -> float:
    return sum(cost.seconds for cost in costs)


def group_costs(costs: Iterable[StackCost], key: Callable[[StackCost], Hashable]) -> list[list[StackCost]]:
    """Group `costs` by `key`, omitting those with a false key. Groups and their members are in descending order."""
    groups = defaultdict(list)
    for cost in sorted(costs, key=lambda cost: -cost.seconds):
        if group_key := key(cost):
            groups[group_key].append(cost)
    return sorted(groups.values(), key=sum_seconds, reverse=True)


def get_main_operand(costs: Iterable[StackCost]) -> Operand | None:
    """Return the operand with the most time among `costs`, if any."""
    groups = group_costs(costs, lambda cost: cost.stack.operand)
    return groups[0][0].stack.operand if groups else None


def format_operand(operand: Operand) -> str:
    """Format `operand`, for example as "3x224x224 float32"."""
    return f"{'x'.join(map(str, operand.shape))} {operand.dtype}".strip()


def get_line_name(cost: StackCost) -> str:
    """Return the source text of `cost`, or else its function name, or else its stage label."""
    stack = cost.stack
    if stack.source:
        return stack.source
    if not stack.frames:
        return f"stage('{cost.stage}')"
    frame = stack.get_user_frame() or stack.frames[-1]
    return f"{frame.module}.{frame.function}"


def create_stack_cost(stack: Stack, state: int, seconds: float, tail_s: float = 0) -> StackCost:
    """Classify `seconds` spent in `stack` while the thread had the ThreadState `state`."""
    stage, library = classify_stack(stack, state == ThreadState.IN_IO)
    if state == ThreadState.UNKNOWN:
        blocked = stage == Stage.READ
    elif state == ThreadState.RUNNING:
        blocked = False
    else:  # A decoder or a tensor operation that waits is waiting for its own threads or child process.
        blocked = state == ThreadState.ASLEEP or stage in (Stage.READ, Stage.OTHER)
    return StackCost(stack, stage, seconds, library, blocked, tail_s)


def compute_breakdown(sources: Sequence[Loop]) -> Breakdown | None:
    """Return the breakdown over all workers of `sources`, or None if there are too few stack samples."""
    stacks_by_id = {}
    for source in sources:
        for event in source.loader.get_worker_events(StackDefinition):
            stacks_by_id[event.id] = event.stack
    stack_samples = collect_steady_state_rows(sources, tables.STACK_SAMPLES)
    stack_samples = stack_samples[np.isin(stack_samples["stack"], list(stacks_by_id))]
    batches = collect_steady_state_rows(sources, tables.BATCHES)
    all_batches = collect_rows_with_totals(sources, tables.BATCHES)
    totals = compute_exact_totals(all_batches, collect_rows_with_totals(sources, tables.LABELS))
    total_s = sum(totals.values())
    if not total_s:
        return None
    unattributed_share = totals[UnlabeledTotal.DATASET] / total_s
    if len(stack_samples) < _MIN_STACK_SAMPLES and unattributed_share > _MAX_UNATTRIBUTED_SHARE:
        return None

    costs = _scale_to_totals(aggregate_stack_samples(stack_samples, stacks_by_id), totals)
    costs = _reclassify_array_building(costs)
    costs = _reclassify_deallocation(costs)
    retained_share = float(batches["wall"].sum(dtype=np.float64) / (all_batches["wall"].sum() or 1))
    costs = _scale_tails(costs, float(compute_outlier_seconds(batches).sum()) / (retained_share or 1))
    return Breakdown(
        costs=costs,
        sample_count=int(all_batches["samples"].sum()),
        stack_sample_count=len(stack_samples),
        margin=unattributed_share / max(len(stack_samples), 1) ** 0.5,
    )


def _get_transform_name(cost: StackCost) -> str:
    return cost.stack.custom_label or cost.stack.transform or ""


def aggregate_stack_samples(stack_samples: Rows, stacks_by_id: dict[int, Stack]) -> list[StackCost]:
    """Return one cost for each pair of stack and thread state in `stack_samples`."""
    packed_keys = stack_samples["stack"].astype(np.int64) << 8 | stack_samples["state"]
    keys, key_indices = np.unique(packed_keys, return_inverse=True)
    weights = stack_samples["weight"]
    total_seconds = np.bincount(key_indices, weights, len(keys))
    tail_seconds = np.bincount(key_indices, np.where(stack_samples["in_tail"], weights, 0), len(keys))
    return [
        create_stack_cost(stacks_by_id[key >> 8], key & 0xFF, seconds, tail_s)
        for key, seconds, tail_s in zip(keys.tolist(), total_seconds.tolist(), tail_seconds.tolist(), strict=True)
    ]


def _scale_to_totals(sampled_costs: list[StackCost], totals: dict[TotalKey, float]) -> list[StackCost]:
    """Scale `sampled_costs` to sum to `totals`. A total without stack samples becomes a cost with an empty stack."""
    costs_by_total = defaultdict(list)
    for cost in sampled_costs:
        costs_by_total[get_total_key(cost.stack, totals)].append(cost)
    costs = []
    for key, exact_s in totals.items():
        if sampled_s := sum_seconds(costs_by_total[key]):
            costs += [replace(cost, seconds=cost.seconds * exact_s / sampled_s) for cost in costs_by_total[key]]
        elif exact_s:
            costs.append(StackCost(_EMPTY_STACK, get_default_stage(key), exact_s))
    return costs


def _reclassify_array_building(costs: list[StackCost]) -> list[StackCost]:
    """Count np.stack([frame.to_ndarray() ...]) and np.array(Image.open(...)) as decode: they collect its output."""
    decode_locations = {cost.location for cost in costs if cost.stage == Stage.DECODE} - {None}

    def collects_decoder_output(cost: StackCost) -> bool:
        stack = cost.stack
        if cost.stage != Stage.AUGMENT or stack.label or stack.transform or cost.location not in decode_locations:
            return False
        names = {*stack.referenced_names, *(frame.function for frame in stack.frames)}
        return not names.isdisjoint(_ARRAY_BUILDERS)

    return [replace(cost, stage=Stage.DECODE) if collects_decoder_output(cost) else cost for cost in costs]


def _reclassify_deallocation(costs: list[StackCost]) -> list[StackCost]:
    """Attribute the freeing of a large array, on rebinding a name or on return, to the main stage of that line."""
    top_cost_by_prefix: dict[tuple[Frame, ...], StackCost] = {}
    for cost in sorted(costs, key=lambda cost: cost.seconds):
        for depth in range(1, len(cost.stack.frames) + 1):
            top_cost_by_prefix[cost.stack.frames[:depth]] = cost

    def resolve_stage(cost: StackCost) -> str:
        stack = cost.stack
        if cost.stage != Stage.OTHER or cost.blocked or stack.label or stack.command:
            return cost.stage
        top_cost = top_cost_by_prefix.get(stack.frames, cost)
        if top_cost.stage not in (Stage.DECODE, Stage.AUGMENT):
            return cost.stage
        if not stack.referenced_names:
            return top_cost.stage
        callees = top_cost.stack.frames[len(stack.frames) :]
        is_returning = callees and stack.referenced_names[0].endswith(f".{callees[0].function}")
        return top_cost.stage if is_returning else cost.stage

    return [replace(cost, stage=resolve_stage(cost)) for cost in costs]


def _scale_tails(costs: list[StackCost], total_tail_s: float) -> list[StackCost]:
    """Scale the sampled `tail_s` of `costs` to sum to the exact `total_tail_s`."""
    scale = total_tail_s / (sum(cost.tail_s for cost in costs) or 1)
    return [replace(cost, tail_s=min(cost.tail_s * scale, cost.seconds)) for cost in costs]
