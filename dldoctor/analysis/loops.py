"""Select a process's training loop among its training, validation and other loops."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from dldoctor.analysis.steps import (
    Steps,
    compute_steps,
    exclude_training_time,
    get_interrupted_mask,
    merge_loader_waits,
)
from dldoctor.records.events import LoaderInfo, RecordsDropped
from dldoctor.records.run import LoaderRecords, ProcessRecords
from dldoctor.records.tables import CallFlags
from dldoctor.results import Location, OtherLoader

# A loop this many times shorter than the longest candidate is not selected as the main loop.
_MAX_STEP_COUNT_RATIO = 5
# A loop that spends less time than this on each batch calls no model; it only collects the batches, as list() does.
_MIN_EVALUATION_S = 5e-5


@dataclass(frozen=True, eq=False)
class Loop:
    """The training steps or the non-training steps of one loader."""

    loader: LoaderRecords
    steps: Steps
    is_training: bool

    @property
    def in_background(self) -> bool:
        """Whether the loop runs on a thread that does not train, so that its wait is not the training loop's."""
        builds_graph = (self.steps.flags & CallFlags.BUILT_GRAPH.value).any()
        return self.steps.is_mostly_flagged(CallFlags.OFF_MAIN_THREAD) and not builds_graph

    @property
    def is_upstream(self) -> bool:
        """Whether the loop supplies batches to another loader, such as a prefetcher."""
        return self.in_background or self.steps.is_mostly_flagged(CallFlags.INSIDE_OTHER_LOADER)

    @property
    def is_dataloader(self) -> bool:
        """Whether the loader is a DataLoader rather than an arbitrary iterable."""
        return self.loader.info.num_workers is not None


class ValidationLoop(NamedTuple):
    """The steps of a validation loader after the start of training, and their source as in Rank."""

    loop: Loop
    source: Loop | None


@dataclass(frozen=True, eq=False)
class Rank:
    """A training process and its loops."""

    process: ProcessRecords
    loop: Loop
    """The main loop. Its steps include the waits for `concurrent_loops`."""
    source: Loop | None
    """The loop of the DataLoader that builds the batches: the main loop, or the one behind a prefetcher."""
    other_loaders: list[OtherLoader]
    concurrent_loops: list[Loop]
    """The loops of other training loaders that the same steps wait for."""
    validation_loops: list[ValidationLoop]


class _LoopPriority(NamedTuple):
    """The sort key for selecting the main loop, most significant field first."""

    is_training: bool
    is_outermost: bool
    is_grad_enabled: bool
    is_wrapped: bool


def find_training_loop(process: ProcessRecords) -> Rank | None:
    """Return `process` with its main loop selected, or None if no loader delivered a batch."""
    loops = _find_loops(process)
    if not loops:
        return None
    main_loop = _select_main_loop(loops)
    other_loops = [loop for loop in loops if loop is not main_loop and not loop.is_upstream]
    steps = main_loop.steps
    for loop in other_loops:
        if loop.loader is not main_loop.loader:
            steps = merge_loader_waits(steps, loop.loader, loop.is_training)
    other_loops = [
        loop if loop.is_training else replace(loop, steps=exclude_training_time(loop.steps, main_loop.steps))
        for loop in other_loops
    ]
    source = _find_source_loop(main_loop, loops)
    upstream_loops = [loop for loop in loops if loop.is_upstream and loop.is_dataloader and loop is not source]
    return Rank(
        process=process,
        loop=Loop(main_loop.loader, steps, main_loop.is_training),
        source=source,
        other_loaders=[_summarize_other_loop(loop, main_loop) for loop in other_loops],
        concurrent_loops=_find_concurrent_loops(steps, [loop for loop in other_loops if loop.is_training]),
        validation_loops=_find_validation_loops(main_loop, other_loops, upstream_loops),
    )


def find_feeder_process(rank: Rank, candidates: list[Rank]) -> Rank | None:
    """Return the one of `candidates` that iterates a DataLoader for `rank`, whose loop has no loader of its own."""
    if rank.source or not rank.loop.loader.info.is_implicit:
        return None
    feeders = []
    for candidate in candidates:
        loop = candidate.loop
        is_local = candidate.process.info.host == rank.process.info.host
        is_same_rank = candidate.process.rank == rank.process.rank
        runs_model = loop.is_training or loop.steps.is_mostly_flagged(CallFlags.GRAD_OFF)
        if is_local and is_same_rank and candidate.source and not runs_model and _can_feed(loop, rank.loop):
            feeders.append(candidate)
    return max(feeders, key=lambda feeder: feeder.loop.steps.step_count, default=None)


def get_loader_location(info: LoaderInfo) -> Location | None:
    """Return the source location that `info` recorded, if any."""
    return Location(info.file, info.line) if info.file and info.line else None


def _find_loops(process: ProcessRecords) -> list[Loop]:
    """Return the loops of `process`. A loader that serves both training and evaluation has two."""
    gaps = process.get_events(RecordsDropped)
    steps_by_loader = {loader: compute_steps(loader, gaps) for loader in process.loaders}
    # Validation without no_grad also builds a graph, so optimizer steps are the more reliable signal.
    uses_optimizer = any(steps.get_training_mask(by_optimizer=True).any() for steps in steps_by_loader.values())
    loops = []
    for loader, steps in steps_by_loader.items():
        if not len(steps):
            continue
        is_training = steps.get_training_mask(uses_optimizer)
        if _spans_training(steps, [other for other in steps_by_loader.values() if other is not steps]):
            is_training[:] = False
        if is_training.all() or not is_training.any():
            loops.append(Loop(loader, steps, is_training=bool(is_training[0])))
        else:
            loops.append(Loop(loader, steps[is_training].renumber(), is_training=True))
            loops.append(Loop(loader, steps[~is_training].renumber(), is_training=False))
    return [loop for loop in loops if not _is_between_batches(loop, loops)]


def _spans_training(steps: Steps, other_steps: list[Steps]) -> bool:
    """Return whether the only optimizer steps in `steps` are those of other loaders, between passes of one iterator."""
    has_update = steps.optimizer_steps > 0
    if not has_update.any() or steps.compute_mean(has_update) * 2 > 1 or (steps.optimizer_steps == 1).any():
        return False
    is_interrupted = np.zeros(len(steps), bool)
    for other in other_steps:
        is_interrupted |= get_interrupted_mask(steps, other[other.optimizer_steps == 1])
    return bool(is_interrupted[has_update & steps.is_compute_known].all() and is_interrupted.any())


def _is_between_batches(loop: Loop, loops: list[Loop]) -> bool:
    """Return whether `loop` has only the extra optimizer steps that a training loop took on one of its batches."""
    if not loop.loader.info.is_implicit:
        return False
    end_time = loop.steps.delivery_time[-1]
    return any(
        other.is_training and not other.is_upstream and other.steps.delivery_time[-1] > end_time for other in loops
    )


def _get_priority(loop: Loop) -> _LoopPriority:
    return _LoopPriority(
        is_training=loop.is_training,
        is_outermost=not loop.is_upstream,
        is_grad_enabled=not loop.steps.is_mostly_flagged(CallFlags.GRAD_OFF),
        is_wrapped=loop.loader.info.wrapped,
    )


def _select_main_loop(loops: list[Loop]) -> Loop:
    top_priority = max(map(_get_priority, loops))
    candidates = [loop for loop in loops if _get_priority(loop) == top_priority]
    max_step_count = max(loop.steps.step_count for loop in candidates)
    long_loops = [loop for loop in candidates if loop.steps.step_count * _MAX_STEP_COUNT_RATIO > max_step_count]
    # Among consecutive loops, as when a loader is fixed and rerun in a notebook, the last one is relevant.
    last_loop = max(long_loops, key=lambda loop: loop.steps.delivery_time[-1])
    # Among concurrent loops, the one with the longest wait is relevant.
    concurrent_loops = _find_concurrent_loops(last_loop.steps, candidates)
    return max([last_loop, *concurrent_loops], key=lambda loop: loop.steps.compute_total(loop.steps.wait))


def _find_source_loop(main_loop: Loop, loops: list[Loop]) -> Loop | None:
    """Return the loop of the DataLoader that builds the batches of `main_loop`, if one was recorded."""
    if main_loop.is_dataloader:
        return main_loop
    upstream_loops = [loop for loop in loops if loop.is_upstream and loop.is_dataloader]
    if main_loop.loader.info.is_implicit:
        upstream_loops = [loop for loop in upstream_loops if _can_feed(loop, main_loop)]
    return _select_main_loop(upstream_loops) if upstream_loops else None


def _can_feed(loop: Loop, consumer: Loop) -> bool:
    """Return whether `loop` delivers batches while `consumer` runs, and not only before it or in a brief pass."""
    times = loop.steps.delivery_time
    in_span = (times >= consumer.steps.delivery_time[0]) & (times <= consumer.steps.delivery_time[-1])
    return loop.steps.compute_total(in_span) * _MAX_STEP_COUNT_RATIO > consumer.steps.step_count


def _find_validation_loops(main_loop: Loop, loops: list[Loop], upstream_loops: list[Loop]) -> list[ValidationLoop]:
    """Return the validation passes among `loops`. One that precedes all training is not part of an epoch."""
    validation_loops = []
    for loop in loops:
        follows_training = loop.steps.delivery_time > main_loop.steps.delivery_time[0]
        if not (main_loop.is_training and follows_training.any() and _infer_role(loop, main_loop) == "validation"):
            continue
        passes = replace(loop, steps=loop.steps[follows_training].renumber())
        sources = [passes] if loop.is_dataloader else [other for other in upstream_loops if _can_feed(other, passes)]
        source = min(sources, key=lambda other: abs(other.steps.step_count - passes.steps.step_count), default=None)
        validation_loops.append(ValidationLoop(passes, source))
    return validation_loops


def _find_concurrent_loops(steps: Steps, loops: list[Loop]) -> list[Loop]:
    """Return the `loops` that deliver more than one batch per two `steps` during the time span of `steps`."""
    start_time = steps.delivery_time[0]
    end_time = steps.delivery_time[-1]
    concurrent_loops = []
    for loop in loops:
        in_span = (loop.steps.delivery_time >= start_time) & (loop.steps.delivery_time <= end_time)
        if loop.steps.compute_total(in_span) * 2 > steps.step_count:
            concurrent_loops.append(loop)
    return concurrent_loops


def _infer_role(loop: Loop, main_loop: Loop) -> Literal["validation", "training", "other"]:
    if loop.is_training:
        return "training"
    follows_training = main_loop.is_training and loop.steps.delivery_time[-1] > main_loop.steps.delivery_time[0]
    uses_batches = np.median(loop.steps.compute) >= _MIN_EVALUATION_S or not main_loop.loader.info.is_implicit
    if (follows_training and uses_batches) or loop.steps.is_mostly_flagged(CallFlags.GRAD_OFF):
        return "validation"
    return "other"


def _summarize_other_loop(loop: Loop, main_loop: Loop) -> OtherLoader:
    total_s = loop.steps.compute_total(loop.steps.duration)
    return OtherLoader(
        name=loop.loader.info.name,
        role=_infer_role(loop, main_loop),
        location=get_loader_location(loop.loader.info),
        steps=loop.steps.step_count,
        total_s=total_s,
        data_wait_share=min(loop.steps.compute_total(loop.steps.wait) / total_s, 1) if total_s else 0,
    )
