"""Make the steps of several ranks correspond row by row."""

from dataclasses import replace

import numpy as np

from dldoctor.analysis.loops import Rank
from dldoctor.analysis.steps import Steps, get_gap_mask
from dldoctor.records.events import RecordsDropped
from dldoctor.records.run import Rows


def align_steps(ranks: list[Rank]) -> list[Steps]:
    """Return the steps that all `ranks` recorded outside any gap, with the same rows for each rank."""
    steps_by_rank = [rank.loop.steps for rank in ranks]
    gaps_by_rank = [rank.process.get_events(RecordsDropped) for rank in ranks]
    if any(gaps_by_rank):
        return _align_by_number(_renumber_after_gaps(steps_by_rank, gaps_by_rank))
    if any(steps.is_summary.any() for steps in steps_by_rank):
        return _align_by_number(steps_by_rank)
    return _align_by_epoch(steps_by_rank)


def _align_by_epoch(steps_by_rank: list[Steps]) -> list[Steps]:
    """Truncate each epoch to the steps that all ranks have, so that an extra batch does not shift later epochs."""
    starts_by_rank = [steps.epoch_starts for steps in steps_by_rank]
    epoch_count = min(map(len, starts_by_rank))
    lengths_by_rank = [
        np.diff(epoch_starts, append=len(steps))[:epoch_count]
        for epoch_starts, steps in zip(starts_by_rank, steps_by_rank, strict=True)
    ]
    lengths = np.min(lengths_by_rank, axis=0)
    offsets_in_epoch = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    aligned = []
    for epoch_starts, steps in zip(starts_by_rank, steps_by_rank, strict=True):
        if len(steps) == len(offsets_in_epoch):
            aligned.append(steps)
        else:
            aligned.append(steps[np.repeat(epoch_starts[:epoch_count], lengths) + offsets_in_epoch])
    return aligned


def _align_by_number(steps_by_rank: list[Steps]) -> list[Steps]:
    """Split summaries wherever another rank starts a row, and drop the step numbers that any rank lacks."""
    if not all(map(len, steps_by_rank)):
        return [steps[:0] for steps in steps_by_rank]
    edges = np.unique(np.concatenate([np.r_[steps.number, steps.number + steps.count] for steps in steps_by_rank]))
    numbers = edges[:-1]
    indices_by_rank = [np.searchsorted(steps.number, numbers, "right") - 1 for steps in steps_by_rank]
    is_shared = np.ones(len(numbers), bool)
    for steps, indices in zip(steps_by_rank, indices_by_rank, strict=True):
        is_shared &= (indices >= 0) & (numbers < (steps.number + steps.count)[indices])
    numbers = numbers[is_shared]
    counts = np.diff(edges)[is_shared]

    aligned = []
    for steps, indices in zip(steps_by_rank, indices_by_rank, strict=True):
        parts = steps[indices[is_shared]]
        offsets = numbers - parts.number
        aligned.append(
            replace(
                parts,
                number=numbers,
                count=counts,
                delivery_time=parts.delivery_time + offsets * parts.duration,
                summarized_epoch_count=np.where(offsets == 0, parts.summarized_epoch_count, 0),
            )
        )
    return aligned


def _renumber_after_gaps(steps_by_rank: list[Steps], gaps_by_rank: list[list[RecordsDropped]]) -> list[Steps]:
    """Return the steps outside the gaps, numbered so that steps that end at the same time have the same number."""
    ranks = list(zip(steps_by_rank, gaps_by_rank, strict=True))
    reference_steps, reference_gaps = max(ranks, key=lambda rank: rank[0].step_count)
    reference = _skip_gaps(reference_steps, reference_gaps)
    renumbered = []
    for all_steps, gaps in ranks:
        steps = _skip_gaps(all_steps, gaps)
        if all_steps is not reference_steps and len(steps) and len(reference):
            steps = _match_numbers(steps, reference)
        renumbered.append(steps)
    return renumbered


def _skip_gaps(steps: Steps, gaps: list[RecordsDropped]) -> Steps:
    """Return `steps` without those in `gaps`. Later numbers advance by an estimate of the steps that were lost."""
    in_gap = get_gap_mask(steps, gaps)
    if in_gap.all():
        return steps[:0]
    step_s = steps[~in_gap].compute_mean(steps.duration[~in_gap])
    intervals = np.diff(steps.delivery_time, append=steps.delivery_time[-1])
    step_counts = (intervals / (step_s or np.inf)).round().clip(min=1)
    lost_counts = np.where(in_gap, step_counts, 1).astype(np.int64) - 1
    return replace(steps, number=steps.number + np.cumsum(lost_counts))[~in_gap]


def _match_numbers(steps: Steps, reference: Steps) -> Steps:
    """After each gap of either rank, give `steps` the numbers of the simultaneous `reference` steps."""
    end_times = steps.delivery_time + steps.compute
    reference_end_times = reference.delivery_time + reference.compute
    # Hosts have different clocks. The steps before the first gap give their offset.
    breaks = _find_number_breaks(steps)
    reference_breaks = _find_number_breaks(reference)
    initial_count = min([len(steps), len(reference), *breaks[:1], *reference_breaks[:1]])
    is_same_step = steps.number[:initial_count] == reference.number[:initial_count]
    if is_same_step.any():
        end_times -= np.median((end_times[:initial_count] - reference_end_times[:initial_count])[is_same_step])

    shifts = np.interp(end_times, reference_end_times, reference.number, np.nan, np.nan) - steps.number
    starts = np.union1d(breaks, np.searchsorted(end_times, reference_end_times[reference_breaks - 1], "right"))
    numbers = steps.number.copy()
    for indices in np.split(np.arange(len(steps)), starts)[1:]:
        if np.isfinite(shifts[indices]).any():
            numbers[indices] += round(float(np.nanmedian(shifts[indices])))
    is_increasing = np.r_[True, numbers[1:] >= np.maximum.accumulate(numbers + steps.count)[:-1]]
    return replace(steps, number=numbers)[is_increasing]


def _find_number_breaks(steps: Steps) -> Rows:
    """Return the indices of the rows whose number does not follow the previous row's."""
    return np.flatnonzero(np.diff(steps.number) != steps.count[:-1]) + 1
