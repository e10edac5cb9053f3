"""The cost of the work outside torch's fetch(): creating a stream's iterator, and the gap after each fetch."""

from dataclasses import dataclass

import numpy as np

from dldoctor.analysis.breakdown import Breakdown, aggregate_stack_samples
from dldoctor.analysis.loops import Loop
from dldoctor.analysis.steady_state import collect_steady_state_rows, get_steady_state_rows
from dldoctor.analysis.thresholds import get_valid_duration_mask
from dldoctor.records import tables
from dldoctor.records.events import StackDefinition
from dldoctor.records.tables import CallKind


@dataclass(frozen=True)
class SetupCost:
    """The time of the dataset's `__iter__`."""

    seconds: float
    """The mean over epochs of the slowest worker's time."""
    breakdown: Breakdown


def compute_setup_cost(source: Loop) -> SetupCost | None:
    """Return the cost of `__iter__` in the epochs of `source` after the first, or None if it took no time."""
    calls = source.loader.get_rows(tables.CALLS)
    iter_times = calls["timestamp"][calls["kind"] == CallKind.OPENED]
    if len(iter_times) < 2:
        return None
    seconds_by_epoch = np.zeros(len(iter_times) + 1)
    for worker in source.loader.workers.values():
        rows = get_steady_state_rows(source, worker, tables.SETUPS.intervals)
        rows = rows[get_valid_duration_mask(rows["seconds"])]
        np.maximum.at(seconds_by_epoch, np.searchsorted(iter_times, rows["timestamp"]), rows["seconds"])
    seconds = float(seconds_by_epoch[2:].sum()) / max(len(source.steps.epoch_starts) - 1, 1)
    return SetupCost(seconds, compute_interval_breakdown(source, tables.SETUPS)) if seconds else None


def compute_gap_seconds(source: Loop) -> float:
    """Return a worker's mean seconds per batch between the end of the fetch and the send, without run-queue delay."""
    rows = collect_steady_state_rows([source], tables.GAPS.intervals)
    rows = rows[get_valid_duration_mask(rows["seconds"])]
    queued = np.nan_to_num(rows["queued"]).clip(0, rows["seconds"])
    batch_count = len(collect_steady_state_rows([source], tables.BATCHES))
    return float((rows["seconds"] - queued).sum(dtype=np.float64)) / max(batch_count, 1)


def compute_interval_breakdown(source: Loop, interval_tables: tables.IntervalTables) -> Breakdown:
    """Return the sampled seconds of each stack in the `interval_tables` of `source`."""
    stacks_by_id = {event.id: event.stack for event in source.loader.get_worker_events(StackDefinition)}
    samples = collect_steady_state_rows([source], interval_tables.stack_samples)
    samples = samples[np.isin(samples["stack"], list(stacks_by_id))]
    costs = aggregate_stack_samples(samples, stacks_by_id)
    return Breakdown(costs, None, len(samples), margin=1 / max(len(samples), 1) ** 0.5)
