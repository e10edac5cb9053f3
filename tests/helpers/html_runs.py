"""Build synthetic runs for the tests and the benchmark of the renderers."""

import numpy as np

from dldoctor.analysis.ranks import align_ranks
from dldoctor.analysis.run import RunAnalysis
from dldoctor.diagnosis.run import diagnose_analysis
from dldoctor.records import tables
from dldoctor.records.events import SlowSampleDetected
from dldoctor.records.tables import CallKind
from dldoctor.render.charts.page import build_run_charts
from dldoctor.reporting import Report
from tests.helpers import factories

STACK_COSTS = {factories.DECODE: 0.03, factories.AUGMENT: 0.06, factories.READ: 0.01}
"""Seconds per batch."""
COMPUTE_S = 0.01
STALL_S = 30
_USAGE_ROW_COUNT = 200


def make_report(*processes, name="synthetic"):
    """Diagnose a run that consists of `processes`."""
    run = factories.make_run(*processes)
    run.name = name
    job = align_ranks(run)
    analysis = RunAnalysis(job) if job else None
    return Report(diagnose_analysis(run, analysis), analysis)


def make_charts(*processes):
    """Return the chart data of a run that consists of `processes`."""
    report = make_report(*processes)
    return build_run_charts(report.diagnosis, report.analysis)


def make_saturated_loader(waits, *, epochs=1, workers=2, costs=STACK_COSTS, **loader_info):
    """Return a loader whose workers are always busy and finish each batch just before its delivery.

    `waits` holds the wait in seconds of every step of every epoch.
    """
    epoch_steps = len(waits) // epochs
    loader = factories.make_loader(
        costs, workers=workers, steps=epoch_steps, epochs=epochs, compute_s=COMPUTE_S, **loader_info
    )
    calls = loader.tables[tables.CALLS.name]
    is_step = calls["kind"] == CallKind.DELIVERED
    calls["seconds"][is_step] = waits
    call_intervals = calls["seconds"] + np.where(is_step, COMPUTE_S, 0)
    calls["timestamp"] = factories.START_TIME + np.r_[0, np.cumsum(call_intervals)[:-1]]
    delivery_times = (calls["timestamp"] + calls["seconds"])[is_step]
    epoch_start_times = np.repeat(calls["timestamp"][calls["kind"] == CallKind.OPENED], epoch_steps)
    step_worker_ids = np.tile(np.arange(epoch_steps) % max(workers, 1), epochs)
    for worker_id, records in loader.workers.items():
        is_assigned = step_worker_ids == worker_id
        deadlines = delivery_times[is_assigned]
        idle_times = np.maximum(np.r_[0, deadlines[:-1]], epoch_start_times[is_assigned])
        wall_s = (deadlines - idle_times) * 0.99
        records.tables[tables.BATCHES.name] = factories.make_rows(
            tables.BATCHES, len(deadlines), timestamp=deadlines - wall_s * 1.001, wall=wall_s, cpu=wall_s, samples=1
        )
    return loader


def make_usage_rows(duration_s):
    """Return usage rows: the trainer uses 0.25 cores and 1 GB, the workers 1.5 cores and 2 GB.

    The workers' memory is measured in every tenth row.
    """
    elapsed_s = np.linspace(0, duration_s, _USAGE_ROW_COUNT)
    return factories.make_rows(
        tables.USAGE,
        _USAGE_ROW_COUNT,
        timestamp=factories.START_TIME + elapsed_s,
        trainer_cpu=0.25 * elapsed_s,
        workers_cpu=1.5 * elapsed_s,
        busy_cpu=1.75 * elapsed_s,
        trainer_memory=1e9,
        workers_private_memory=np.where(np.arange(_USAGE_ROW_COUNT) % 10, np.nan, 2e9),
        free_memory=64e9,
    )


def make_random_waits(step_count, stall_index=None):
    """Return reproducible, exponentially distributed waits in seconds, with `STALL_S` at `stall_index`."""
    waits = np.random.default_rng(0).exponential(0.04, step_count) + 1e-3
    if stall_index is not None:
        waits[stall_index] = STALL_S
    return waits


def generate_processes(steps=600, ranks=2, user_text="clip.mp4", stall_index=None, epochs=3, workers=2, cores=8):
    """Yield one process per rank, with data for every section of a report.

    `user_text` fills every string field that the job controls.
    """
    user_stack = factories.make_stack("torch.Tensor.float", 12, user_text, transform=user_text)
    costs = {factories.DECODE: 0.03, user_stack: 0.07}
    slow_sample = SlowSampleDetected(
        timestamp=factories.START_TIME, seconds=2, baseline_s=0.1, index=user_text, file=user_text
    )
    for rank in range(ranks):
        waits = make_random_waits(steps, stall_index) / (rank + 1)
        loader = make_saturated_loader(
            waits, epochs=epochs, workers=workers, costs=costs, rank=rank, world_size=ranks, name=user_text
        )
        loader.workers[0].events.append(slow_sample)
        usage = make_usage_rows(waits.sum() + COMPUTE_S * steps)
        yield factories.make_process(loader, cores=cores, usage=usage, host=user_text)
