"""Align the ranks of a run by step index. Timestamps are not comparable between hosts."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from dldoctor.analysis.alignment import align_steps
from dldoctor.analysis.attempts import select_latest_attempt
from dldoctor.analysis.gpu import replace_profiled_steps
from dldoctor.analysis.hangs import exclude_hung_batches, get_hung_step_mask
from dldoctor.analysis.loops import Rank, find_feeder_process, find_training_loop
from dldoctor.analysis.steps import Steps
from dldoctor.analysis.summaries import estimate_local_ratio, get_window_mask
from dldoctor.analysis.thresholds import count_warm_up_steps
from dldoctor.errors import InputError
from dldoctor.records.events import ProcessExited, RecordsDropped
from dldoctor.records.run import Rows, Run
from dldoctor.results import RankSummary

MIN_STEPS = 5
# Bounds the work that a corrupt WORLD_SIZE can cause.
_MAX_WORLD_SIZE = 100_000


@dataclass(frozen=True, kw_only=True)
class AbnormalExit:
    """Ranks that ended in the same abnormal way."""

    ranks: list[int]
    error: str | None
    """The name of the uncaught exception, or None if the processes died without recording an exit."""
    step_count: int
    """The lowest step count among these ranks."""


@dataclass(frozen=True, eq=False)
class AlignedRanks:
    """The ranks of a job, with steps that correspond by row. Durations are in seconds per step; see Steps."""

    ranks: list[Rank]
    steps: list[Steps]
    """For each rank, the steps that all ranks completed, without the warm-up."""
    hung_steps: list[Steps]
    """For each rank, the steps that were excluded from `steps` because of a hang."""
    warm_up_step_count: int
    missing_ranks: list[int]
    """The rank numbers below the world size that have no records."""
    abnormal_exits: list[AbnormalExit]
    ignored_process_count: int
    """The number of processes with a loader that were not selected for any rank."""
    restarted_process_count: int
    """The number of processes that belong to an earlier attempt."""

    @property
    def world_size(self) -> int:
        return self.ranks[0].process.world_size

    @property
    def step_count(self) -> int:
        """The number of measured steps."""
        return self.steps[0].step_count

    @property
    def gaps(self) -> dict[int, list[RecordsDropped]]:
        """The intervals in which records were dropped, by the numbers of the ranks that have any."""
        gaps = {rank.process.rank: rank.process.get_events(RecordsDropped) for rank in self.ranks}
        return {number: events for number, events in gaps.items() if events}

    @cached_property
    def is_summary(self) -> Rows:
        """A mask of the rows that are a summary on any rank."""
        return reduce(np.logical_or, (steps.is_summary for steps in self.steps))

    @property
    def hung_step_count(self) -> int:
        return len(self.hung_steps[0])

    @property
    def required_step_count(self) -> int:
        """The minimum for a verdict. Workers deliver round-robin, so a partial round may show all the wait or none."""
        source = self.slowest_rank.source
        if source is None:
            return MIN_STEPS
        return max(MIN_STEPS, source.loader.info.num_workers or 0)

    @cached_property
    def slowest_rank(self) -> Rank:
        """The rank with the longest total wait."""
        return self.ranks[int(np.argmax([steps.compute_total(steps.wait) for steps in self.steps]))]

    @cached_property
    def duration(self) -> Rows:
        """The step durations of the rank with the longest total duration."""
        slowest_steps: Steps = max(self.steps, key=lambda steps: steps.compute_total(steps.duration))
        return slowest_steps.duration

    @cached_property
    def compute(self) -> Rows:
        """The minimum compute time of each step over the ranks. Longer ones include waiting in a collective."""
        computes = [steps.duration - steps.wait for steps in self.steps]
        minimum = np.maximum(reduce(np.minimum, computes), 0)
        return np.minimum(self._estimate_for_summaries(minimum, reduce(np.add, computes)), minimum)

    @cached_property
    def wait(self) -> Rows:
        """The maximum wait of each step over the ranks."""
        waits = [steps.wait for steps in self.steps]
        maximum = reduce(np.maximum, waits)
        return np.maximum(self._estimate_for_summaries(maximum, reduce(np.add, waits)), maximum)

    @property
    def step_s(self) -> float:
        """The mean step duration."""
        return self.compute_mean(self.duration)

    @property
    def wait_s(self) -> float:
        """The mean wait, capped because unsynchronized ranks stall on different steps without delaying each other."""
        max_wait_s = max(self.step_s - self.compute_mean(self.compute), 0)
        return min(self.compute_mean(self.wait), max_wait_s)

    def compute_mean(self, values: Rows) -> float:
        """Return the mean over the measured steps of `values`, which has one per-step value for each row."""
        return self.steps[0].compute_mean(values)

    def _estimate_for_summaries(self, extremes: Rows, sums: Rows) -> Rows:
        """Return `extremes` over the ranks with an estimate for each summary, from its exact `sums` over the ranks.

        The maximum of the ranks' means is below the mean of each step's maximum if they stall at different steps.
        The sample windows give the ratio, without stalls so long that no summary contains one.
        """
        if not self.is_summary.any():
            return extremes
        max_summarized_wait_s = max(steps.max_wait.max() for steps in self.steps)
        is_sampled = get_window_mask(self.is_summary)
        for steps in self.steps:
            is_sampled &= steps.host_wait <= max_summarized_wait_s + steps.host_wait.min()
        if not is_sampled.any():
            return extremes
        estimates = sums * estimate_local_ratio(extremes, sums, is_sampled)
        return np.where(self.is_summary, estimates, extremes)

    def _compute_slowest_share(self, steps: Steps) -> float:
        """Return the share of the wait that is due to the rank with `steps`. Summaries count proportionally."""
        shares = (steps.wait == self.wait).astype(float)
        if self.is_summary.any():
            sums = reduce(np.add, (peer_steps.wait for peer_steps in self.steps))
            np.divide(steps.wait, sums, out=shares, where=self.is_summary & (sums > 0))
        return self.compute_mean(self.wait * shares) / (self.compute_mean(self.wait) or 1)

    def get_steps(self, rank: Rank) -> Steps:
        """Return the aligned steps of `rank`."""
        return self.steps[self.ranks.index(rank)]

    def get_hang_free_mask(self, rank: Rank, times: Rows) -> Rows:
        """Return a mask of the intervals between consecutive `times` that overlap no hung step of `rank`."""
        hung_steps = self.hung_steps[self.ranks.index(rank)]
        start_times = hung_steps.delivery_time - hung_steps.host_wait
        end_times = hung_steps.delivery_time + hung_steps.compute
        is_hang_free = np.ones(len(times[1:]), bool)
        for start_time, end_time in zip(start_times, end_times, strict=True):
            is_hang_free &= (times[1:] <= start_time) | (times[:-1] >= end_time)
        return is_hang_free

    def summarize_ranks(self) -> list[RankSummary]:
        """Return each rank's wait for data and for its peers."""
        return [
            RankSummary(
                rank=rank.process.rank,
                host=rank.process.info.host,
                steps=rank.loop.steps.step_count,
                wait_s=self.compute_mean(steps.wait),
                peer_wait_s=max(round(self.wait_s - self.compute_mean(steps.wait), 6), 0),
                slowest_share=self._compute_slowest_share(steps),
            )
            for rank, steps in zip(self.ranks, self.steps, strict=True)
        ]


def align_ranks(run: Run) -> AlignedRanks | None:
    """Return the aligned steady-state steps of `run`, or None if no loader delivered a batch."""
    candidates = list(filter(None, map(find_training_loop, exclude_hung_batches(run).processes)))
    if not candidates:
        return None
    attempt = select_latest_attempt(candidates)
    recorded_ranks = _select_process_per_rank(attempt)
    ignored = [rank for rank in attempt if rank not in recorded_ranks]
    for index, rank in enumerate(recorded_ranks):
        if feeder := find_feeder_process(rank, ignored):
            recorded_ranks[index] = replace(rank, source=feeder.source)
            ignored.remove(feeder)
    # A rank that stopped early would truncate the steps of all the others.
    max_step_count = max(rank.loop.steps.step_count for rank in recorded_ranks)
    ranks = [rank for rank in recorded_ranks if rank.loop.steps.step_count * 2 >= max_step_count]
    return replace(
        align_loops(run, ranks),
        missing_ranks=_find_missing_ranks(recorded_ranks),
        abnormal_exits=_find_abnormal_exits(recorded_ranks),
        ignored_process_count=len(ignored),
        restarted_process_count=len(candidates) - len(attempt),
    )


def align_loops(run: Run, ranks: list[Rank]) -> AlignedRanks:
    """Align the loops of `ranks`, without the warm-up and the steps that hung in `run`."""
    loader_info = (ranks[0].source or ranks[0].loop).loader.info
    warm_up_step_count = count_warm_up_steps(loader_info.num_workers, loader_info.prefetch_factor)
    steps_by_rank = align_steps(ranks)
    steps_by_rank = [steps[warm_up_step_count:] for steps in steps_by_rank]

    is_hung = get_hung_step_mask(run, steps_by_rank)
    hung_steps = [steps[is_hung] for steps in steps_by_rank]
    if is_hung.any():
        steps_by_rank = [steps[~is_hung] for steps in steps_by_rank]
    return AlignedRanks(
        ranks=ranks,
        steps=replace_profiled_steps([rank.process for rank in ranks], steps_by_rank),
        hung_steps=hung_steps,
        warm_up_step_count=warm_up_step_count,
        missing_ranks=[],
        abnormal_exits=[],
        ignored_process_count=0,
        restarted_process_count=0,
    )


def require_aligned_ranks(run: Run) -> AlignedRanks:
    """Return `align_ranks(run)`, or raise InputError if `run` has too few measured steps for a verdict."""
    job = align_ranks(run)
    if job is None or job.step_count < job.required_step_count or not job.step_s or job.slowest_rank.loop.in_background:
        raise InputError(f"{run.name} has too few training steps; run 'dldoctor report' on it for details")
    return job


def _select_process_per_rank(candidates: list[Rank]) -> list[Rank]:
    """Return one of `candidates` per rank number, in order. A multi-job script records several."""
    candidates = sorted(candidates, key=lambda rank: (rank.loop.is_training, rank.loop.steps.step_count), reverse=True)
    world_size = candidates[0].process.world_size
    ranks_by_number: dict[int, Rank] = {}
    for rank in candidates:
        if rank.process.world_size == world_size:
            ranks_by_number.setdefault(rank.process.rank, rank)
    return [ranks_by_number[number] for number in sorted(ranks_by_number)]


def _find_missing_ranks(ranks: list[Rank]) -> list[int]:
    world_size = ranks[0].process.world_size
    recorded = {rank.process.rank for rank in ranks}
    if len(recorded) >= world_size:
        return []
    return [number for number in range(min(world_size, _MAX_WORLD_SIZE)) if number not in recorded]


def _find_abnormal_exits(ranks: list[Rank]) -> list[AbnormalExit]:
    """Group the `ranks` that raised an exception or died by how they ended."""
    ranks_by_error: dict[str | None, list[Rank]] = {}
    for rank in ranks:
        exit_event = rank.process.get_last_event(ProcessExited)
        if exit_event and exit_event.error:
            ranks_by_error.setdefault(exit_event.error, []).append(rank)
        elif not exit_event and not rank.process.is_running and not _ends_in_gap(rank):
            ranks_by_error.setdefault(None, []).append(rank)
    return [
        AbnormalExit(
            ranks=[rank.process.rank for rank in group],
            error=error,
            step_count=min(rank.loop.steps.step_count for rank in group),
        )
        for error, group in ranks_by_error.items()
    ]


def _ends_in_gap(rank: Rank) -> bool:
    """Return whether no step of `rank` follows its last gap, which may then contain its exit."""
    gap = rank.process.get_last_event(RecordsDropped)
    return gap is not None and bool(gap.end_time >= rank.loop.steps.delivery_time[-1])


def format_ranks(numbers: list[int]) -> str:
    """Format the sorted rank `numbers`, for example as "rank 3" or "ranks 0, 8-15"."""
    is_break = np.diff(numbers) != 1
    span_starts = np.flatnonzero(is_break) + 1
    spans = np.split(numbers, span_starts)
    labels = [f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans]
    noun = "ranks" if len(numbers) > 1 else "rank"
    return f"{noun} {', '.join(labels)}"
