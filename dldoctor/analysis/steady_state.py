"""Select the worker rows that describe a loader after its warm-up."""

from collections.abc import Sequence

import numpy as np

from dldoctor.analysis.loops import Loop
from dldoctor.analysis.steps import Steps
from dldoctor.records import tables
from dldoctor.records.row_compaction import TOTALS_TABLES
from dldoctor.records.run import LoaderRecords, Records, Rows
from dldoctor.records.tables import CallKind

# A worker's first batch includes one-time setup if it exceeds this multiple of the median by this many seconds.
_SETUP_BATCH_RATIO = 4
_SETUP_BATCH_MARGIN_S = 0.25


def get_steady_state_rows(source: Loop, worker: Records, table: tables.Table) -> Rows:
    """Return the rows of `table` for `worker`, without evaluation passes and a first batch with one-time setup."""
    rows = worker.get_rows(table)
    batches = worker.get_rows(tables.BATCHES)
    is_steady_state = np.ones(len(rows), bool)
    wall = batches["wall"]
    # In a step range, the worker's first batch and the iter() call of the first epoch may precede the records.
    has_start = not source.steps.number[:1].any()
    if has_start and len(batches) > 2 and wall[0] > _SETUP_BATCH_MARGIN_S + _SETUP_BATCH_RATIO * np.median(wall):
        is_steady_state &= rows["timestamp"] >= batches["timestamp"][1]
    calls = source.loader.get_rows(tables.CALLS)
    iter_times = calls["timestamp"][calls["kind"] == CallKind.OPENED]
    if len(iter_times) > int(has_start):
        source_epochs = np.searchsorted(iter_times, _get_epoch_delivery_times(source.steps))
        is_steady_state &= np.isin(np.searchsorted(iter_times, rows["timestamp"]), source_epochs)
    return rows if is_steady_state.all() else rows[is_steady_state]


def _get_epoch_delivery_times(steps: Steps) -> Rows:
    """Return the delivery time of the first single step of each epoch of `steps`."""
    single_indices = np.flatnonzero(~steps.is_summary)
    return np.asarray(steps.delivery_time[single_indices[np.diff(steps.epoch[single_indices], prepend=-1) != 0]])


def collect_steady_state_rows(sources: Sequence[Loop], table: tables.Table) -> Rows:
    """Concatenate the steady-state rows of `table` over all workers of `sources`."""
    arrays = [np.empty(0, table.dtype)]
    for source in sources:
        for worker in source.loader.workers.values():
            arrays.append(get_steady_state_rows(source, worker, table))
    return np.concatenate(arrays)


def collect_rows_with_totals(sources: Sequence[Loop], table: tables.Table) -> Rows:
    """Return the steady-state rows of `table` and the sums of those that a long run omits. Only sums are meaningful."""
    totals_table = TOTALS_TABLES[table]
    rows = collect_steady_state_rows(sources, table)[[name for name, _ in totals_table.dtype]]
    return np.concatenate(
        [rows.astype(totals_table.dtype), *(source.loader.get_rows(totals_table) for source in sources)]
    )


def get_discontinuity_times(loader: LoaderRecords) -> Rows:
    """Return the sorted times at which an epoch of `loader` starts, or its worker rows stop being consecutive."""
    calls = loader.get_rows(tables.CALLS)
    is_discontinuity = np.isin(calls["kind"], (CallKind.OPENED, CallKind.SUMMARIZED))
    timestamps: Rows = calls["timestamp"][is_discontinuity]
    return timestamps


def compute_outlier_seconds(batches: Rows) -> Rows:
    """Return the seconds that outlier samples added to each of `batches`, not counting run-queue delay."""
    tail_s = np.nan_to_num(batches["tail"])
    queued_s = np.nan_to_num(batches["queued"])
    outlier_s: Rows = (tail_s - queued_s).clip(0, batches["wall"])
    return outlier_s
