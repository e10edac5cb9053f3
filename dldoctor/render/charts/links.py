"""Link each batch to the step that consumed it. The link is not recorded, but torch delivers in a fixed order."""

import math
from dataclasses import dataclass

import numpy as np

from dldoctor.analysis.loops import Loop, Rank
from dldoctor.analysis.summaries import get_window_mask
from dldoctor.records import tables
from dldoctor.records.events import WorkerStarted
from dldoctor.records.run import LoaderRecords, Rows
from dldoctor.records.tables import CallKind

UNLINKED = -1
# Durations are stored as float32, so times are compared with a tolerance.
_ABSOLUTE_TOLERANCE_S = 1e-5
_RELATIVE_TOLERANCE = 1e-6
_DEFAULT_PREFETCH_FACTOR = 2
_MAX_UNDELIVERED_BATCHES = 8
"""The number of batches per epoch that a prefetching wrapper may fetch and never deliver."""


@dataclass(frozen=True)
class LinkedBatches:
    """The batches of one rank. Each array has one element per batch."""

    rows: Rows
    worker_id: Rows
    step_index: Rows
    """An index into the rank's steps, or UNLINKED if the batch was dropped or its step is unknown."""


def link_batches(rank: Rank) -> LinkedBatches:
    """Return the recorded batches of `rank`, each with its worker and the step that consumed it."""
    source = rank.source
    rows = source.loader.get_worker_rows(tables.BATCHES) if source else np.empty(0, tables.BATCHES.dtype)
    if source is None or not len(rows):
        return LinkedBatches(rows, np.empty(0, int), np.empty(0, int))

    workers = source.loader.workers
    batch_counts = [len(records.get_rows(tables.BATCHES)) for records in workers.values()]
    worker_ids = np.repeat(list(workers), batch_counts)
    step_indices = _link_to_source_steps(source, rows, worker_ids)
    if source.loader is not rank.loop.loader:
        # UNLINKED is -1, so it indexes the appended element and maps to itself.
        wrapper_step_indices = np.append(_link_to_wrapper_steps(source, rank.loop), UNLINKED)
        step_indices = wrapper_step_indices[step_indices]
    return LinkedBatches(rows, worker_ids, step_indices)


def _link_to_source_steps(source: Loop, batches: Rows, worker_ids: Rows) -> Rows:
    """Return the index into `source.steps` of each of `batches`, or UNLINKED."""
    loader = source.loader
    calls = loader.get_rows(tables.CALLS)
    call_epochs = np.cumsum(calls["kind"] == CallKind.OPENED)
    epochs_per_worker = [_assign_batch_epochs(loader, worker_id, call_epochs) for worker_id in loader.workers]
    batch_epochs = np.concatenate(epochs_per_worker)
    end_times = batches["timestamp"] + batches["wall"]
    if loader.info.in_order:  # Round-robin over the workers.
        sort_keys = np.concatenate([_enumerate_within_groups(epochs) for epochs in epochs_per_worker])
    else:
        sort_keys = end_times
    delivery_order = np.lexsort((worker_ids, sort_keys, batch_epochs))

    # A failed or summarized call consumed a batch that has no row, so the later calls of its epoch cannot be matched.
    failure_counts = np.cumsum(np.isin(calls["kind"], (CallKind.FAILED, CallKind.SUMMARIZED)))
    failure_counts_at_epoch_start = failure_counts[np.searchsorted(call_epochs, call_epochs)]
    is_matchable = (calls["kind"] == CallKind.DELIVERED) & (failure_counts == failure_counts_at_epoch_start)
    call_indices = _match_within_groups(batch_epochs[delivery_order], call_epochs[is_matchable])
    call_end_times = (calls["timestamp"] + calls["seconds"])[is_matchable]
    delivery_times = np.full(len(batches), np.inf)
    delivery_times[delivery_order] = np.append(call_end_times, np.inf)[call_indices]

    # Outside the sample windows of a long run, an epoch's first batches have no rows.
    is_summarized = calls["kind"] == CallKind.SUMMARIZED
    if is_summarized.any():
        sampled_epochs = call_epochs[get_window_mask(is_summarized) & (calls["kind"] == CallKind.OPENED)]
        delivery_times[~np.isin(batch_epochs, sampled_epochs)] = np.inf

    # One batch that is delivered before it is complete disproves the assumed order for its whole epoch.
    is_too_early = delivery_times < end_times - _ABSOLUTE_TOLERANCE_S - _RELATIVE_TOLERANCE * batches["wall"]
    delivery_times[np.isin(batch_epochs, batch_epochs[is_too_early])] = np.inf

    # A step's delivery time is later than its call's end if it includes freeing the previous batch.
    steps = source.steps
    all_end_times = (calls["timestamp"] + calls["seconds"])[calls["kind"] == CallKind.DELIVERED]
    step_call_end_times = all_end_times[np.searchsorted(all_end_times, steps.delivery_time, "right") - 1]
    step_indices = np.searchsorted(step_call_end_times, delivery_times).clip(max=len(steps) - 1)
    return np.where(step_call_end_times[step_indices] == delivery_times, step_indices, UNLINKED)


def _assign_batch_epochs(loader: LoaderRecords, worker_id: int, call_epochs: Rows) -> Rows:
    """Return the epoch of each batch of worker `worker_id`. Like `call_epochs`, it counts iter() calls from 1."""
    info = loader.info
    worker = loader.workers[worker_id]
    calls = loader.get_rows(tables.CALLS)
    iter_calls = calls[calls["kind"] == CallKind.OPENED]
    start_times = worker.get_rows(tables.BATCHES)["timestamp"]
    first_batch_indices = np.searchsorted(start_times, iter_calls["timestamp"])

    if info.persistent_workers and info.num_workers and len(worker.get_events(WorkerStarted)) < 2:
        # After a `break`, persistent workers finish the previous epoch's requests during the next iter() call.
        max_first_indices = np.searchsorted(start_times, iter_calls["timestamp"] + iter_calls["seconds"])
        delivery_epochs = call_epochs[calls["kind"] == CallKind.DELIVERED]
        delivered_counts = np.bincount(delivery_epochs, minlength=len(iter_calls) + 1)[1:]
        prefetch_count = info.num_workers * (info.prefetch_factor or _DEFAULT_PREFETCH_FACTOR)
        requested_counts = (delivered_counts + prefetch_count).clip(max=info.epoch_steps or None)
        epochs = np.arange(1, len(iter_calls) + 1)
        exhausted_epochs = call_epochs[calls["kind"] == CallKind.EXHAUSTED]
        is_exhausted = np.isin(epochs, exhausted_epochs)
        for index in np.flatnonzero(~is_exhausted[:-1]):
            worker_request_count = math.ceil((int(requested_counts[index]) - worker_id) / info.num_workers)
            next_first_index = max(first_batch_indices[index] + worker_request_count, first_batch_indices[index + 1])
            first_batch_indices[index + 1] = min(next_first_index, max_first_indices[index + 1])

    return np.searchsorted(first_batch_indices, np.arange(len(start_times)), side="right")


def _link_to_wrapper_steps(source: Loop, wrapper: Loop) -> Rows:
    """Return the index into `wrapper.steps` of each step of `source`; all UNLINKED if `wrapper` regroups batches."""
    source_epochs = _renumber_epochs(source.steps.epoch)
    wrapper_epochs = _renumber_epochs(wrapper.steps.epoch)
    if wrapper_epochs[-1] == 1:  # A wrapper may chain several epochs into one stream.
        source_epochs = np.ones_like(source_epochs)
    if source.steps.is_summary.any() or wrapper.steps.is_summary.any():
        return np.full(len(source_epochs), UNLINKED)
    step_indices = _match_within_groups(source_epochs, wrapper_epochs)
    is_linked = step_indices != UNLINKED

    undelivered_count = np.bincount(source_epochs[~is_linked], minlength=1).max()
    max_epoch_length = int(np.bincount(wrapper_epochs).max())
    max_undelivered_count = min(_MAX_UNDELIVERED_BATCHES, max_epoch_length // 2)
    is_one_to_one = is_linked.sum() == len(wrapper_epochs) and undelivered_count <= max_undelivered_count

    wrapper_times = wrapper.steps.delivery_time[step_indices[is_linked]]
    is_too_early = wrapper_times < source.steps.delivery_time[is_linked] - _ABSOLUTE_TOLERANCE_S
    if is_one_to_one and not is_too_early.any():
        return step_indices
    return np.full(len(source_epochs), UNLINKED)


def _renumber_epochs(epochs: Rows) -> Rows:
    """Replace the sorted `epochs` with consecutive numbers that start at 1."""
    return np.cumsum(np.diff(epochs, prepend=-1) != 0)


def _enumerate_within_groups(groups: Rows) -> Rows:
    """Return 0, 1, 2, ... within each sequence of equal values in the sorted array `groups`."""
    offsets: Rows = np.arange(len(groups)) - np.searchsorted(groups, groups)
    return offsets


def _match_within_groups(groups: Rows, target_groups: Rows) -> Rows:
    """Map the n-th element of each group to the index of that group's n-th element in `target_groups`, or UNLINKED."""
    indices = np.searchsorted(target_groups, groups) + _enumerate_within_groups(groups)
    return np.where(indices < np.searchsorted(target_groups, groups, side="right"), indices, UNLINKED)
