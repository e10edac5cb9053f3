"""Orders rows, detects restarts, and merges the rows that several ranks log for one step."""

from typing import NamedTuple

import numpy as np

from dldoctor.sources.logs.format_spec import CounterKind, Format
from dldoctor.sources.logs.rows import FloatArray, IndexArray, RowArray, get_change_mask

_MAX_RANK_LAG = 2
"""A rank's line may be this many logging intervals late without indicating a restart."""
_INTERLEAVED_REPEAT_SHARE = 0.25
"""Ranks are interleaved if more than this share of rows repeat the previous row's step."""
_MAX_DISTINCT_EPOCH_SHARE = 0.75
"""A counter whose value changes on more than this share of rows is not an epoch."""

_MIN_DUPLICATE_SHARE = 0.4
_MIN_DUPLICATE_COUNT = 4
_STEP_AGREEMENT_RATIO = 5
"""Step times differ at least this many times less between ranks than between consecutive steps."""
_DATA_DISAGREEMENT_RATIO = 2
"""Between ranks, data times differ at least this many times more than step times."""


class MergedRows(NamedTuple):
    """One row per step, and the number of ranks that logged each step."""

    rows: RowArray
    rank_count: int


def merge_ranks(rows: RowArray, log_format: Format) -> MergedRows:
    """Reduce `rows` to one row per step, with the maximum data time over ranks and with restarts flagged.

    `rows` is modified in place.
    """
    _fill_missing_epochs(rows)
    ordinals = _compute_step_ordinals(rows)
    is_sorted_descending = len(rows) > 2 and ordinals[0] > ordinals[-1] + 1 and (np.diff(ordinals) <= 0).all()
    if is_sorted_descending:
        rows = rows[::-1].copy()
        ordinals = ordinals[::-1]
        rows["is_restart"] = np.roll(rows["is_restart"], 1)

    deltas = np.diff(ordinals, prepend=ordinals[0])
    has_exact_steps = log_format.counter_kind is not CounterKind.APPROXIMATE_STEPS
    if has_exact_steps and (deltas[1:] == 0).sum() > _INTERLEAVED_REPEAT_SHARE * len(rows):
        run_ids = np.cumsum(rows["is_restart"] | (deltas < -_MAX_RANK_LAG))
    elif has_exact_steps and _has_concatenated_ranks(rows, ordinals):
        run_ids = np.full(len(rows), int(rows["is_restart"][0]))
    else:
        rows["is_restart"] |= deltas < 0
        return MergedRows(rows, rank_count=1)
    sort_order = np.lexsort((ordinals, run_ids))
    return _merge_sorted_rows(rows[sort_order], ordinals[sort_order], run_ids[sort_order], log_format)


def is_epoch_counter(rows: RowArray) -> bool:
    """Return whether the `step` column of `rows`, such as the 3 of `[3/90]`, is actually the epoch.

    If so, rows with the same value vary in step time, whereas the ranks of one step vary only in data time.
    """
    group_starts = np.flatnonzero(get_change_mask(rows["step"]))
    if len(group_starts) > _MAX_DISTINCT_EPOCH_SHARE * len(rows):
        return False
    contradicts_epoch = np.isfinite(rows["epoch"]) & (rows["epoch"] != rows["step"])
    if contradicts_epoch.any() or (np.diff(rows["step"]) > 1).any():
        return False
    step_range_s = _sum_group_ranges(rows["step_s"], group_starts)
    data_range_s = _sum_group_ranges(rows["data_s"], group_starts)
    group_means_s = np.add.reduceat(rows["step_s"], group_starts) / np.diff(group_starts, append=len(rows))
    between_groups_s = abs(np.diff(group_means_s)).sum()
    return bool(step_range_s > max(data_range_s / 2, between_groups_s))


def _sum_group_ranges(values: FloatArray, group_starts: IndexArray) -> float:
    """Sum the maximum minus the minimum of each group of `values`."""
    return float((np.maximum.reduceat(values, group_starts) - np.minimum.reduceat(values, group_starts)).sum())


def _fill_missing_epochs(rows: RowArray) -> None:
    """Forward-fill the `epoch` column of `rows`, or derive it from the step numbers if no row has an epoch."""
    has_epoch = np.isfinite(rows["epoch"])
    if has_epoch.any():
        source_indices = np.maximum.accumulate(np.where(has_epoch, np.arange(len(rows)), has_epoch.argmax()))
        rows["epoch"] = rows["epoch"][source_indices]
        return
    # An epoch starts where the step number wraps from near the total to near zero.
    steps = rows["step"]
    deltas = np.diff(steps)
    interval = np.median(deltas[deltas > 0]) if (deltas > 0).any() else 0
    is_wrap = (steps[:-1] >= rows["total"][:-1] - interval) & (deltas < 0) & (steps[1:] <= interval)
    if is_wrap.any():
        rows["epoch"] = np.append(0, np.cumsum(is_wrap))


def _compute_step_ordinals(rows: RowArray) -> IndexArray:
    """Number the distinct (epoch, step) pairs of `rows` in ascending order, from 0."""
    keys = np.nan_to_num(rows["epoch"]) * (rows["step"].max() + 1) + rows["step"]
    return np.unique_inverse(keys).inverse_indices


def _has_concatenated_ranks(rows: RowArray, ordinals: IndexArray) -> bool:
    """Return whether repeated `ordinals` come from the buffered or concatenated output of several ranks.

    A restart also repeats steps, but only ranks log the same step time for them.
    """
    sort_order = np.argsort(ordinals, kind="stable")
    is_duplicate = ~get_change_mask(ordinals[sort_order])[1:]
    if is_duplicate.sum() < max(_MIN_DUPLICATE_SHARE * len(rows), _MIN_DUPLICATE_COUNT) or is_duplicate.all():
        return False
    step_deltas_s = abs(np.diff(rows["step_s"][sort_order]))
    data_deltas_s = abs(np.diff(rows["data_s"][sort_order]))
    has_same_step_time = step_deltas_s < np.median(step_deltas_s[~is_duplicate]) / _STEP_AGREEMENT_RATIO
    has_different_data_time = data_deltas_s > _DATA_DISAGREEMENT_RATIO * step_deltas_s
    is_other_rank = (has_same_step_time & has_different_data_time)[is_duplicate]
    return bool(is_other_rank.sum() > len(is_other_rank) / 2)


def _merge_sorted_rows(rows: RowArray, ordinals: IndexArray, run_ids: IndexArray, log_format: Format) -> MergedRows:
    """Merge the adjacent `rows` that have equal `ordinals` and `run_ids`. A run ends at a restart."""
    group_starts = np.flatnonzero(get_change_mask(ordinals) | get_change_mask(run_ids))
    group_sizes = np.diff(group_starts, append=len(rows))
    group_run_ids = run_ids[group_starts]
    merged_rows = rows[group_starts]
    merged_rows["step_s"] = np.add.reduceat(rows["step_s"], group_starts) / group_sizes
    merged_rows["data_s"] = np.maximum.reduceat(rows["data_s"], group_starts)
    min_data_s = np.minimum.reduceat(rows["data_s"], group_starts)

    mean_sizes = np.bincount(group_run_ids, group_sizes)[group_run_ids] / np.bincount(group_run_ids)[group_run_ids]
    if log_format.statistic.is_cumulative:
        # Differencing running means requires every rank at every step.
        is_complete = group_sizes >= np.rint(mean_sizes)
    else:
        # A step that lacks most ranks probably lacks the slowest.
        is_complete = group_sizes > mean_sizes / 2

    rank_count = 1
    # Identical lines come from duplicate log handlers, not from ranks.
    if (min_data_s != merged_rows["data_s"]).any():
        rank_count = int(np.median(group_sizes[is_complete]).round())
    if rank_count > 1:
        merged_rows["min_data_s"] = min_data_s
    merged_rows = merged_rows[is_complete]
    merged_rows["is_restart"] = np.diff(group_run_ids[is_complete], prepend=0) > 0
    return MergedRows(merged_rows, rank_count)
