"""Estimate how long the GPU was idle during each loader call, from the calls that CUDA events timed."""

import numpy as np

from dldoctor.records import tables
from dldoctor.records.run import LoaderRecords, Rows
from dldoctor.records.tables import CallKind


def compute_idle_per_call(loader: LoaderRecords) -> Rows | None:
    """Return the GPU idle seconds for each row of the `calls` table of `loader`, or None if no call was timed."""
    calls = loader.get_rows(tables.CALLS)
    timings = loader.get_rows(tables.IDLE)
    if not len(timings) or not len(calls):
        return None
    call_indices = np.searchsorted(calls["timestamp"], timings["timestamp"])
    call_indices = call_indices.clip(max=len(calls) - 1)
    is_matched = calls["timestamp"][call_indices] == timings["timestamp"]
    call_indices = call_indices[is_matched]
    if not len(call_indices):
        return None
    host_wait = calls["seconds"]
    measured_idle = np.minimum(timings["seconds"][is_matched], host_wait[call_indices])

    # The GPU's queue is empty during the first calls of an epoch, so they are not representative.
    is_delivery = calls["kind"] == CallKind.DELIVERED
    is_mid_epoch = is_delivery[call_indices] & is_delivery[call_indices - 1]
    queued_s = _estimate_queued_work(host_wait[call_indices[is_mid_epoch]], measured_idle[is_mid_epoch])
    idle: Rows = np.maximum(host_wait - queued_s, 0).astype(np.float32)
    idle[call_indices] = measured_idle
    return idle


def _estimate_queued_work(host_wait: Rows, idle: Rows) -> float:
    """Return the minimum seconds of queued GPU work that explain the difference between `host_wait` and `idle`."""
    if not len(host_wait):
        return 0
    waits = np.sort(host_wait).astype(float)
    # hidden_wait[i] is the total wait that waits[i] seconds of queued work would hide.
    hidden_wait = np.cumsum(waits) + waits * np.arange(len(waits))[::-1]
    return float(np.interp(waits.sum() - idle.sum(dtype=float), np.r_[0, hidden_wait], np.r_[0, waits]))
