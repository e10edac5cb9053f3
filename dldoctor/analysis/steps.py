"""Convert a loader's calls into steps. A step is the wait for a batch, then the compute time until the next call."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from dldoctor.analysis.gpu_idle import compute_idle_per_call
from dldoctor.analysis.summaries import estimate_local_ratio, get_window_mask
from dldoctor.analysis.thresholds import MIN_WARM_UP_STEPS
from dldoctor.records import tables
from dldoctor.records.events import BatchFreed, RecordsDropped
from dldoctor.records.run import LoaderRecords, Rows
from dldoctor.records.tables import CallFlags, CallKind


@dataclass(frozen=True)
class Steps:
    """Parallel arrays with one element per row. Durations are in seconds per step.

    A row is one step or, in a long run, a summary with the means of `count` steps. Use `step_count`, `compute_total`
    and `compute_mean` instead of len(), sum() and mean(), and `number` instead of a row's index.
    """

    delivery_time: Rows
    host_wait: Rows
    """Time inside the loader. An epoch's first step includes its start-up and the previous epoch's shutdown."""
    wait: Rows
    """The part of `host_wait` during which the GPU was idle, or all of it if no GPU was timed."""
    compute: Rows
    is_compute_known: Rows
    """False if the loop left the loader, or ran another one, before its next call. `compute` is then an estimate."""
    epoch: Rows
    optimizer_steps: Rows
    flags: Rows
    number: Rows
    """The zero-based number of the row's first step in its loop. `delivery_time` is that step's."""
    count: Rows
    is_summary: Rows
    max_wait: Rows
    """The longest `host_wait` in a summary, and 0 for a single step."""
    summarized_epoch_count: Rows
    """The number of epochs that start in a summary."""

    def __len__(self) -> int:
        return len(self.wait)

    def __getitem__(self, index: Rows | slice) -> Steps:
        return Steps(*(getattr(self, field.name)[index] for field in fields(self)))

    @property
    def duration(self) -> Rows:
        return self.host_wait + self.compute

    @property
    def epoch_starts(self) -> Rows:
        """The index of each epoch's first step."""
        return np.flatnonzero(np.diff(self.epoch, prepend=-1))

    @property
    def epoch_numbers(self) -> Rows:
        """The one-based epoch number of each row; for a summary, that of its last step."""
        starts_epoch = np.diff(self.epoch, prepend=-1) != 0
        started_counts = np.maximum(starts_epoch, self.summarized_epoch_count)
        return np.cumsum(started_counts, dtype=int)

    @property
    def epoch_count(self) -> int:
        return int(self.epoch_numbers.max(initial=0))

    @property
    def epoch_lengths(self) -> Rows:
        """The step count of each epoch or, if summaries contain epoch starts, the mean for the first and last."""
        if self.summarized_epoch_count.any():
            return np.full(min(self.epoch_count, 2), round(self.step_count / self.epoch_count))
        return np.add.reduceat(self.count, self.epoch_starts)

    @property
    def step_count(self) -> int:
        return int(self.count.sum())

    def compute_total(self, values: Rows) -> float:
        """Return the sum over all steps of `values`, which has one per-step value for each row."""
        return float((values * self.count).sum(dtype=np.float64))

    def compute_mean(self, values: Rows) -> float:
        """Return the mean over all steps of `values`, or 0 if there is no step."""
        return self.compute_total(values) / (self.step_count or 1)

    def renumber(self) -> Steps:
        """Return these steps numbered consecutively from 0."""
        return replace(self, number=np.cumsum(self.count) - self.count)

    def is_mostly_flagged(self, flag: CallFlags) -> bool:
        """Return whether more than half of the steps have `flag`."""
        return self.compute_mean(self.flags & flag.value > 0) * 2 > 1

    def get_training_mask(self, by_optimizer: bool) -> Rows:
        """Return a mask of the steps in training epochs.

        A training epoch has an optimizer step if `by_optimizer` is true, and builds an autograd graph otherwise.
        """
        is_training = self.optimizer_steps > 0 if by_optimizer else (self.flags & CallFlags.BUILT_GRAPH.value) > 0
        is_grad_off = (self.flags & CallFlags.GRAD_OFF.value) > 0
        is_training &= ~is_grad_off
        if self.is_compute_known.any():
            is_training &= self.is_compute_known
        # A summary can span several epochs, so its own flags decide.
        in_training_epoch = np.isin(self.epoch, self.epoch[is_training & (self.summarized_epoch_count == 0)])
        return np.asarray(is_training | (in_training_epoch & ~(self.is_summary & is_grad_off)))


def compute_steps(loader: LoaderRecords, gaps: Sequence[RecordsDropped] = ()) -> Steps:
    """Return one step for each batch that `loader` delivered. The compute time across `gaps` is unknown."""
    calls = loader.get_rows(tables.CALLS)
    kinds = calls["kind"]
    deliveries = np.flatnonzero(kinds == CallKind.DELIVERED)
    next_calls = np.minimum(deliveries + 1, len(calls) - 1)
    is_last_call = next_calls == deliveries
    delivery_time = calls["timestamp"][deliveries] + calls["seconds"][deliveries]
    time_to_next_call = (calls["timestamp"][next_calls] - delivery_time).clip(min=0)

    def sum_per_step(call_seconds: Rows) -> Rows:
        cumulative = np.cumsum(call_seconds, dtype=np.float64)[deliveries]
        return np.diff(cumulative, prepend=0).astype(np.float32)

    host_wait = sum_per_step(calls["seconds"])
    gpu_idle = compute_idle_per_call(loader)
    # BUILT_GRAPH and `optimizer_steps` describe the time since the previous call, so the next call has this step's.
    graph_flags = np.where(is_last_call, 0, calls["flags"][next_calls] & CallFlags.BUILT_GRAPH.value)
    other_flags = calls["flags"][deliveries] & ~np.uint8(CallFlags.BUILT_GRAPH)
    is_epoch_boundary = (kinds == CallKind.OPENED) | (kinds == CallKind.EXHAUSTED)
    compute = np.where(is_last_call, np.inf, time_to_next_call)
    epoch = np.cumsum(is_epoch_boundary, dtype=np.int32)[deliveries]
    optimizer_steps = np.where(is_last_call, 0, calls["optimizer_steps"][next_calls])
    steps = Steps(
        delivery_time=delivery_time,
        host_wait=host_wait,
        wait=host_wait if gpu_idle is None else sum_per_step(gpu_idle),
        compute=compute.astype(np.float32),
        is_compute_known=~is_last_call & ~tables.get_iter_call_mask(calls)[next_calls],
        epoch=epoch,
        optimizer_steps=optimizer_steps.astype(np.uint8),
        flags=(other_flags | graph_flags).astype(np.uint8),
        number=np.arange(len(deliveries)),
        count=np.ones(len(deliveries), np.int32),
        is_summary=np.zeros(len(deliveries), bool),
        max_wait=np.zeros(len(deliveries), np.float32),
        summarized_epoch_count=np.zeros(len(deliveries), np.int32),
    )
    steps = replace(steps, is_compute_known=steps.is_compute_known & ~get_gap_mask(steps, gaps))
    steps = _estimate_unknown_compute(_insert_summaries(steps, loader.get_rows(tables.STEP_SUMMARIES)))
    return _count_deallocation_as_wait(steps, loader, is_gpu_timed=gpu_idle is not None)


def get_gap_mask(steps: Steps, gaps: Sequence[RecordsDropped]) -> Rows:
    """Return a mask of the single steps that overlap one of `gaps`, up to the next step's request."""
    start_times = steps.delivery_time - steps.host_wait
    end_times = np.append(start_times[1:], steps.delivery_time[-1:])
    started_counts = np.searchsorted(np.sort([gap.timestamp for gap in gaps]), end_times)
    ended_counts = np.searchsorted(np.sort([gap.end_time for gap in gaps]), start_times, "right")
    return np.asarray((started_counts > ended_counts) & ~steps.is_summary)


def merge_loader_waits(steps: Steps, other_loader: LoaderRecords, is_training: bool) -> Steps:
    """Return `steps` corrected for the calls to `other_loader` that fall within their compute time.

    If `is_training` is true, those calls count as wait. Otherwise they are a validation pass, and the compute time
    of a step that contains one is estimated.
    """
    if steps.is_summary.any() or len(other_loader.get_rows(tables.STEP_SUMMARIES)):
        return _merge_summarized_waits(steps, compute_steps(other_loader), is_training)
    calls = other_loader.get_rows(tables.CALLS)
    step_indices = np.searchsorted(steps.delivery_time, calls["timestamp"]) - 1
    step_end_times = (steps.delivery_time + steps.compute)[step_indices]
    in_step = (step_indices >= 0) & steps.is_compute_known[step_indices] & (calls["timestamp"] < step_end_times)
    if not in_step.any():
        return steps

    def sum_per_step(call_seconds: Rows) -> Rows:
        totals = np.bincount(step_indices[in_step], call_seconds[in_step], len(steps))
        return np.minimum(totals, steps.compute).astype(np.float32)

    host_wait = sum_per_step(calls["seconds"])
    if not is_training:
        return _estimate_unknown_compute(replace(steps, is_compute_known=steps.is_compute_known & (host_wait == 0)))
    gpu_idle = compute_idle_per_call(other_loader)
    wait = host_wait if gpu_idle is None else sum_per_step(gpu_idle)
    return replace(
        steps, host_wait=steps.host_wait + host_wait, wait=steps.wait + wait, compute=steps.compute - host_wait
    )


def exclude_training_time(steps: Steps, training: Steps) -> Steps:
    """Return the validation `steps` without the `training` steps that ran between two calls to one iterator."""
    if steps.is_summary.any() or training.is_summary.any():
        steps = _merge_summarized_waits(steps, training, is_training=False)
    is_interrupted = get_interrupted_mask(steps, training)
    if not is_interrupted.any():
        return steps
    next_indices = np.searchsorted(training.delivery_time, steps.delivery_time).clip(max=len(training) - 1)
    request_times = (training.delivery_time - training.host_wait)[next_indices]
    time_to_training = np.clip(request_times - steps.delivery_time, 0, steps.compute)
    compute = np.where(is_interrupted, time_to_training, steps.compute).astype(np.float32)
    is_compute_known = steps.is_compute_known & ~is_interrupted
    return _estimate_unknown_compute(replace(steps, compute=compute, is_compute_known=is_compute_known))


def get_interrupted_mask(steps: Steps, other: Steps) -> Rows:
    """Return a mask of the single `steps` whose compute time contains a delivery of `other`."""
    counts_at_start = np.searchsorted(other.delivery_time, steps.delivery_time)
    counts_at_end = np.searchsorted(other.delivery_time, steps.delivery_time + steps.compute)
    return np.asarray((counts_at_end > counts_at_start) & ~steps.is_summary)


def _merge_summarized_waits(steps: Steps, other: Steps, is_training: bool) -> Steps:
    """Like merge_loader_waits, with the time of each row of `other` spread evenly over its duration."""
    start_times = other.delivery_time - other.host_wait
    next_start_times = np.append(start_times[1:], other.delivery_time[-1])
    end_times = np.where(other.is_summary, next_start_times, other.delivery_time)
    edges = np.column_stack([start_times, end_times]).ravel()
    times = np.maximum.accumulate(edges)
    next_request_times = np.append((steps.delivery_time - steps.host_wait)[1:], steps.delivery_time[-1])
    step_end_times = np.where(steps.is_summary, next_request_times, steps.delivery_time + steps.compute)

    def compute_overlap(other_seconds: Rows) -> Rows:
        row_totals = np.cumsum(other_seconds * other.count, dtype=np.float64)
        cumulative = np.r_[0, np.repeat(row_totals, 2)[:-1]]
        totals = np.interp(step_end_times, times, cumulative) - np.interp(steps.delivery_time, times, cumulative)
        overlap = np.clip(totals / steps.count, 0, steps.compute)
        return np.asarray(overlap * steps.is_compute_known, np.float32)

    host_wait = compute_overlap(other.host_wait)
    if is_training:
        wait = steps.wait + compute_overlap(other.wait)
        return replace(steps, host_wait=steps.host_wait + host_wait, wait=wait, compute=steps.compute - host_wait)
    # Validation between epochs is already outside the compute time, and most passes inside an epoch are retained as
    # long single steps. The remainder is in the summaries.
    typical_s = np.median(steps.compute[~steps.is_summary])
    has_pass = ~steps.is_summary & (host_wait > 0) & (steps.compute > 2 * typical_s)
    span = np.array([steps.delivery_time[0], steps.delivery_time[-1]])
    in_span = (other.delivery_time >= span[0]) & (other.delivery_time <= span[1])
    outside_s = max(span[1] - span[0] - steps.compute_total(steps.duration), 0)
    retained_s = (steps.compute - typical_s)[has_pass].sum(dtype=np.float64)
    remaining_s = max(other.compute_total(other.duration * in_span) - outside_s - retained_s, 0)
    excess = (steps.compute - typical_s).clip(min=0) * steps.is_summary
    compute = steps.compute - excess * np.float32(min(remaining_s / (steps.compute_total(excess) or 1), 1))
    is_compute_known = steps.is_compute_known & ~has_pass
    return _estimate_unknown_compute(replace(steps, compute=compute, is_compute_known=is_compute_known))


def _insert_summaries(steps: Steps, summaries: Rows) -> Steps:
    """Return the single `steps` and the rows of the `step_summaries` table in time order."""
    if not len(summaries) or not len(steps):
        return steps
    counts = summaries["step_count"].astype(np.int64)
    known_counts = (counts - summaries["unknown_count"]).clip(min=0)
    typical_s = np.divide(
        summaries["compute"], known_counts, out=np.full(len(counts), tables.MAX_DURATION_S), where=known_counts > 0
    )
    unknown_s = np.minimum(summaries["unknown_compute"], summaries["unknown_count"] * typical_s)
    indices = np.searchsorted(steps.delivery_time, summaries["timestamp"], "right")
    host_wait = summaries["wait"] / counts
    columns = {
        "delivery_time": summaries["timestamp"] + host_wait,
        "host_wait": host_wait,
        "wait": host_wait,
        "compute": (summaries["compute"] + unknown_s) / counts,
        "is_compute_known": known_counts > 0,
        "epoch": steps.epoch[np.maximum(indices - 1, 0)],
        "optimizer_steps": summaries["optimizer_steps"] > 0,
        "flags": summaries["flags"],
        "number": 0,
        "count": counts,
        "is_summary": True,
        "max_wait": summaries["max_wait"],
        "summarized_epoch_count": summaries["epoch_count"],
    }
    steps = Steps(**{name: np.insert(getattr(steps, name), indices, values) for name, values in columns.items()})
    # The GPU's idle time is recorded per call, so a summary takes its share of the wait from the sample windows.
    is_sampled = get_window_mask(steps.is_summary) & (steps.host_wait <= steps.max_wait.max())
    idle_share = estimate_local_ratio(steps.wait, steps.host_wait, is_sampled)
    estimated_wait = steps.host_wait * idle_share
    wait = np.where(steps.is_summary, estimated_wait, steps.wait).astype(np.float32)
    return replace(steps, wait=wait, epoch=steps.epoch + np.cumsum(steps.summarized_epoch_count)).renumber()


def _estimate_unknown_compute(steps: Steps) -> Steps:
    """Return `steps` with each unknown compute time capped at the typical compute time."""
    known_compute = steps.compute[steps.is_compute_known]
    if len(known_compute) > MIN_WARM_UP_STEPS:
        counts = steps.count[steps.is_compute_known]
        # The first steps include compilation.
        typical_s = np.float32(np.average(known_compute[MIN_WARM_UP_STEPS:], weights=counts[MIN_WARM_UP_STEPS:]))
    elif len(known_compute):
        typical_s = known_compute[-1]
    else:  # The loop calls next(iter(loader)) on every step.
        finite_compute = steps.compute[np.isfinite(steps.compute)]
        typical_s = np.median(finite_compute) if len(finite_compute) else 0
    capped_compute = np.minimum(steps.compute, typical_s)
    compute = np.where(steps.is_compute_known, steps.compute, capped_compute)
    return replace(steps, compute=compute)


def _count_deallocation_as_wait(steps: Steps, loader: LoaderRecords, is_gpu_timed: bool) -> Steps:
    """Move the time to free the previous batch from compute to wait: the loop frees it before it can compute."""
    events = loader.get_events(BatchFreed)
    if not events or not len(steps):
        return steps
    median_s = np.median([event.seconds for event in events]).clip(0)
    deallocation = np.minimum(steps.compute, median_s, dtype=np.float32)
    # In the steps where the probe timed the deallocation, it did not run on the loop.
    timed_indices = np.searchsorted(steps.delivery_time, [event.timestamp for event in events]) - 1
    deallocation[timed_indices[~steps.is_summary[timed_indices]]] = 0
    added_wait = deallocation
    if is_gpu_timed:
        is_gpu_idle = steps.wait > steps.host_wait / 2
        added_wait = np.where(is_gpu_idle, deallocation, 0)
    return replace(
        steps,
        delivery_time=steps.delivery_time + deallocation,
        host_wait=steps.host_wait + deallocation,
        wait=steps.wait + added_wait,
        compute=steps.compute - deallocation,
    )
