"""Analyze each validation loader like a training loader, and relate its time to the epoch."""

from dataclasses import dataclass, replace

import numpy as np

from dldoctor.analysis.loops import Loop, Rank
from dldoctor.analysis.ranks import AlignedRanks, align_loops
from dldoctor.analysis.run import RunAnalysis
from dldoctor.analysis.steps import Steps
from dldoctor.records.run import Rows, Run


@dataclass(frozen=True, eq=False)
class ValidationAnalysis:
    """One validation loader. An epoch is one of its passes, the training before it and any other validation."""

    analysis: RunAnalysis
    pass_s: float
    wait_s: float
    """The part of `pass_s` that is spent waiting for data."""
    epoch_s: float

    def compute_epoch_speedup(self, pass_speedup: float) -> float:
        """Return the speedup of the epoch if this loader's pass becomes `pass_speedup` times faster."""
        return self.epoch_s / (self.epoch_s - self.pass_s + self.pass_s / pass_speedup)


@dataclass(frozen=True, eq=False)
class _ValidationRanks(AlignedRanks):
    """Aligned validation steps. Resource usage is measured only between the training intervals."""

    training_times: dict[int, Rows]
    """The delivery times of the training steps, by rank number."""

    def get_hang_free_mask(self, rank: Rank, times: Rows) -> Rows:
        training_step_counts = np.searchsorted(self.training_times[rank.process.rank], times)
        has_no_training = np.diff(training_step_counts) == 0
        return np.asarray(super().get_hang_free_mask(rank, times) & has_no_training)


def analyze_validation(run: Run, job: AlignedRanks) -> list[ValidationAnalysis]:
    """Return an analysis of each validation loader of `job` that ran after training began and has enough steps."""
    # Often only one rank validates, while the others wait for it.
    rank = max(job.ranks, key=_compute_validation_seconds)
    if not rank.validation_loops:
        return []
    training = rank.loop.steps
    end_time = max(validation.loop.steps.delivery_time[-1] for validation in rank.validation_loops)
    training_step_s = job.step_s or training.compute_mean(training.duration)
    total_s = training_step_s * training.compute_total(training.delivery_time < end_time)
    total_s += _compute_validation_seconds(rank)

    analyses = []
    for validation in rank.validation_loops:
        aligned = _align_validation(run, job, validation.loop)
        if aligned.step_count < aligned.required_step_count or not aligned.step_s:
            continue
        steps = validation.loop.steps
        pass_count = _count_passes(steps, training)
        steady_state_s = aligned.step_s * steps.step_count
        analyses.append(
            ValidationAnalysis(
                analysis=RunAnalysis(aligned),
                pass_s=steady_state_s / pass_count,
                wait_s=aligned.wait_s * steps.step_count / pass_count,
                epoch_s=(total_s - steps.compute_total(steps.duration) + steady_state_s) / pass_count,
            )
        )
    return analyses


def _compute_validation_seconds(rank: Rank) -> float:
    all_steps = [validation.loop.steps for validation in rank.validation_loops]
    return sum(steps.compute_total(steps.duration) for steps in all_steps)


def _count_passes(steps: Steps, training: Steps) -> int:
    """Return the number of groups into which the `training` steps divide the validation `steps`."""
    if steps.is_summary.any() or training.is_summary.any():
        return max(steps.epoch_count, 1)
    training_step_counts = np.searchsorted(training.delivery_time, steps.delivery_time)
    return len(np.unique(training_step_counts))


def _align_validation(run: Run, job: AlignedRanks, loop: Loop) -> AlignedRanks:
    """Align `loop` with the same validation loop on the other ranks of `job`."""
    info = loop.loader.info
    ranks = []
    for rank in job.ranks:
        for validation in rank.validation_loops:
            peer_info = validation.loop.loader.info
            is_same_loader = (peer_info.loader_id, peer_info.name) == (info.loader_id, info.name)
            if is_same_loader and validation.loop.steps.step_count * 2 >= loop.steps.step_count:
                ranks.append(replace(rank, loop=validation.loop, source=validation.source, concurrent_loops=[]))
    aligned = align_loops(run, ranks)
    training_times = {rank.process.rank: rank.loop.steps.delivery_time for rank in job.ranks}
    return _ValidationRanks(**vars(aligned), training_times=training_times)
