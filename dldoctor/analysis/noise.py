"""Estimate how much the mean step times of two runs can differ by chance."""

import math

import numpy as np

from dldoctor.analysis.run import RunAnalysis

_BLOCK_COUNT = 8
# Student's t at 95% confidence for _BLOCK_COUNT blocks.
_T_CRITICAL_VALUE = 2.4
# Two runs of the same job differ by about this share, which the variance within a run does not show.
_RUN_TO_RUN_NOISE = 0.03
# With this many epochs, blocks consist of whole epochs.
_MIN_EPOCHS_FOR_EPOCH_BLOCKS = 4


def estimate_step_noise(before: RunAnalysis, after: RunAnalysis) -> float:
    """Return the relative difference in mean step time between `before` and `after` that chance can explain."""
    standard_error = math.hypot(_compute_relative_standard_error(before), _compute_relative_standard_error(after))
    return max(_T_CRITICAL_VALUE * standard_error, _RUN_TO_RUN_NOISE)


def _compute_relative_standard_error(analysis: RunAnalysis) -> float:
    """Return the standard error of the mean step time, divided by the mean, from the means of blocks of steps."""
    job = analysis.job
    period = _get_stall_period(analysis)
    block_size = max(job.step_count // _BLOCK_COUNT // period, 1) * period
    if job.step_count < 2 * block_size:
        block_size = 1
    block_count = job.step_count // block_size
    counts = job.steps[0].count
    cumulative_s = np.r_[0, np.cumsum(job.duration * counts, dtype=np.float64)]
    edges = np.arange(block_count + 1) * block_size
    means = np.diff(np.interp(edges, np.r_[0, np.cumsum(counts)], cumulative_s)) / block_size
    return float(means.std(ddof=1) / math.sqrt(block_count) / (means.mean() or 1))


def _get_stall_period(analysis: RunAnalysis) -> int:
    """Return the steps in an epoch or in a round of the workers. Stalls with that period are not noise."""
    steps = analysis.job.steps[0]
    if steps.epoch_count >= _MIN_EPOCHS_FOR_EPOCH_BLOCKS:
        return int(steps.epoch_lengths[:-1].max())
    if analysis.source is None:
        return 1
    return max(analysis.source.loader.info.num_workers or 1, 1)
