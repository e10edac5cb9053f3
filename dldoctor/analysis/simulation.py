"""Predict the step time by simulating recorded batches on workers, a prefetch queue and a limited number of cores."""

import heapq
import itertools
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dldoctor.analysis.thresholds import DEFAULT_PREFETCH_FACTOR, count_warm_up_steps
from dldoctor.records.run import Rows

SIMULATED_STEPS = 400
# With many workers, simulate this multiple of the warm-up if that exceeds SIMULATED_STEPS.
_SIMULATED_WARM_UP_MULTIPLE = 6
# A single epoch is simulated for at least this many batches per worker after the warm-up.
_MIN_BATCHES_PER_WORKER = 4
# A smaller standard deviation of the batch time is rounding error.
_MIN_BATCH_STDDEV_S = 1e-6


@dataclass(frozen=True, kw_only=True)
class Residual:
    """The part of the measured step that the simulation of the recorded job lacks, such as other ranks' stalls."""

    seconds: float = 0
    """The measured step time minus the simulated one."""
    baseline_wait_s: float = 0
    """`Pipeline.wait_s` of the recorded job."""
    baseline_stddev_s: float = 0
    """`Pipeline.batch_stddev_s` of the recorded job."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Pipeline:
    """A model of one rank's loader and training loop. Times are in seconds, without CPU contention."""

    running: Rows
    """The on-CPU time of each batch."""
    blocked: Rows
    """The off-CPU time of each batch."""
    tail_share: Rows | float = 0
    """The share of each batch's time that outlier samples added."""
    compute: Rows
    """The duration of each step without its wait."""
    worker_count: int
    cores: float
    prefetch_factor: int = DEFAULT_PREFETCH_FACTOR
    worker_threads: float = 1
    """The number of cores that a running worker uses."""
    compute_on_core: float = 0
    """The share of `compute` during which the loop uses `compute_threads` cores."""
    compute_threads: float = 1
    external_cores: float = 0
    """The number of cores that other programs demand."""
    send_s: float = 0
    """A worker's time to send a batch."""
    receive_s: float = 0
    """The loop's time to receive a batch. It cannot overlap compute."""
    gil_wait_s: float = 0
    """The time that a busy worker adds to a receive by holding its GIL. It scales with `running`."""
    pin_thread_s: float = 0
    """The pin-memory thread's time per batch. It overlaps compute, but there is only one such thread."""
    serial_s: float = 0
    """Other time inside next(), such as the sampler's."""
    startup_s: float = 0
    """The delay between the end of an epoch and the first batch's start in the next."""
    epoch_steps: int
    epoch_count: int = 1
    residual: Residual = Residual()

    @property
    def step_s(self) -> float:
        """The mean step time after the warm-up, over a run as long as the recorded one."""
        residual = self.residual
        if not residual.baseline_wait_s:
            return self._simulated_step_s
        # The residual comes from stalls, so it shrinks with both the wait and the variance of the batch time.
        scale = min(self.wait_s / residual.baseline_wait_s, 1)
        if residual.baseline_stddev_s > _MIN_BATCH_STDDEV_S:
            scale = min(scale, self.batch_stddev_s / residual.baseline_stddev_s)
        return self._simulated_step_s + residual.seconds * scale

    @property
    def wait_s(self) -> float:
        """The mean simulated wait for workers, without the residual."""
        return max(self._simulated_step_s - float(self.compute.mean()) - self.serial_s - self.receive_s, 0)

    @cached_property
    def batch_stddev_s(self) -> float:
        return float((self.running + self.blocked).std())

    @cached_property
    def _simulated_step_s(self) -> float:
        warm_up_steps = count_warm_up_steps(self.worker_count, self.prefetch_factor)
        if self.epoch_count <= 1:
            step_count = max(self.epoch_steps, warm_up_steps + _MIN_BATCHES_PER_WORKER * max(self.worker_count, 1))
            return self._simulate_epoch(step_count, skipped_steps=warm_up_steps) / (step_count - warm_up_steps)
        later_epochs = self.epoch_count - 1
        total_s = later_epochs * self._simulate_epoch(self.epoch_steps)
        step_count = later_epochs * self.epoch_steps
        if self.epoch_steps > warm_up_steps:
            total_s += self._simulate_epoch(self.epoch_steps, skipped_steps=warm_up_steps)
            step_count += self.epoch_steps - warm_up_steps
        return total_s / step_count

    def predict_epoch_s(self, step_count: int) -> float:
        """Return the seconds that an epoch of `step_count` steps takes, including its start-up."""
        return self._simulate_epoch(max(step_count, 1)) + step_count * (self.step_s - self._simulated_step_s)

    def scale_batch_costs(self, running: float = 1, blocked: float = 1) -> Pipeline:
        """Return a copy with each batch's on-CPU and off-CPU time multiplied by `running` and `blocked`."""
        return replace(
            self, running=self.running * running, blocked=self.blocked * blocked, gil_wait_s=self.gil_wait_s * running
        )

    def _simulate_epoch(self, step_count: int, skipped_steps: int = 0) -> float:
        """Return the seconds of an epoch of `step_count` steps, not counting the first `skipped_steps`.

        A long epoch is extrapolated from its beginning. A short one is repeated, to cover more recorded batches.
        """
        warm_up_steps = count_warm_up_steps(self.worker_count, self.prefetch_factor)
        simulated_count = min(step_count, max(SIMULATED_STEPS, _SIMULATED_WARM_UP_MULTIPLE * warm_up_steps))
        repetitions = max(min(SIMULATED_STEPS, len(self.running)) // simulated_count, 1)
        running, blocked = _resample([self.running, self.blocked], simulated_count * repetitions)
        (compute,) = _resample([self.compute], simulated_count * repetitions)
        results = []
        for start in range(0, len(compute), simulated_count):
            epoch = slice(start, start + simulated_count)
            results.append(_EpochSimulator(self, running[epoch], blocked[epoch], compute[epoch]).run())
        step_times = np.mean(results, axis=0)

        total_s = float(step_times[skipped_steps:].sum())
        if step_count > simulated_count:
            total_s += (step_count - simulated_count) * float(step_times[warm_up_steps:].mean())
        return max(total_s, (step_count - skipped_steps) * self.pin_thread_s)


def downsample_by_quantile(columns: list[Rows], count: int) -> list[Rows]:
    """Reduce the parallel `columns` to at most `count` rows, each the mean of one quantile of the row sums.

    Unlike random sampling, this preserves the weight of rare stalls. The result is in approximate time order.
    """
    if len(columns[0]) <= count:
        return columns
    cost_order = np.argsort(np.sum(columns, axis=0), kind="stable")
    edges = np.linspace(0, len(cost_order), count + 1).astype(int)
    time_order = np.argsort(cost_order[(edges[:-1] + edges[1:]) // 2])
    means = (np.add.reduceat(column[cost_order], edges[:-1]) / np.diff(edges) for column in columns)
    return [mean[time_order] for mean in means]


def _resample(columns: list[Rows], count: int) -> list[list[float]]:
    """Downsample or repeat the parallel `columns` to exactly `count` rows."""
    return [np.resize(column, count).tolist() for column in downsample_by_quantile(columns, count)]


# The simulator's inner loop uses plain tuples, which are several times faster to create than named tuples.
# A burst is (seconds, cores). A task yields its next burst, or None to sleep until another task wakes it.
type _Burst = tuple[float, float]
type _Task = Generator[_Burst | None]
# A heap entry is (end time, sequence number, cores, task).
type _HeapEntry = tuple[float, int, float, _Task]


class _EpochSimulator:
    """A discrete-event simulation of one epoch.

    Running tasks share the cores evenly, so they all advance on one CPU clock that contention slows down.
    """

    def __init__(self, pipeline: Pipeline, running: list[float], blocked: list[float], compute: list[float]) -> None:
        self._pipeline = pipeline
        self._running = running
        self._blocked = blocked
        self._compute = compute
        self._wall_time = 0.0
        self._cpu_time = 0.0
        self._core_demand = pipeline.external_cores
        self._cpu_heap: list[_HeapEntry] = []
        self._timer_heap: list[_HeapEntry] = []
        self._sequence_numbers = itertools.count()
        self._sleeping_tasks: set[_Task] = set()
        self._is_batch_ready = [False] * len(compute)
        self._step_end_times = [0.0]
        self._received_count = 0
        self._trainer = self._run_trainer()
        self._workers = [self._run_worker(worker_id) for worker_id in range(pipeline.worker_count)]

    def run(self) -> Rows:
        """Return the duration of each step in seconds."""
        for task in (self._trainer, *self._workers):
            self._resume_task(task)
        cpu_heap = self._cpu_heap
        timer_heap = self._timer_heap
        while cpu_heap or timer_heap:
            slowdown = max(self._core_demand / self._pipeline.cores, 1)
            cpu_end_time = self._wall_time + (cpu_heap[0][0] - self._cpu_time) * slowdown if cpu_heap else np.inf
            timer_end_time = timer_heap[0][0] if timer_heap else np.inf
            event_time = min(cpu_end_time, timer_end_time)
            self._cpu_time += (event_time - self._wall_time) / slowdown
            self._wall_time = event_time
            _, _, cores, task = heapq.heappop(cpu_heap if cpu_end_time <= timer_end_time else timer_heap)
            self._core_demand -= cores
            self._resume_task(task)
        return np.diff(self._step_end_times)

    def _resume_task(self, task: _Task) -> None:
        burst = next(task, None)
        if burst is None:
            self._sleeping_tasks.add(task)
            return
        seconds, cores = burst
        self._core_demand += cores
        if cores:
            heapq.heappush(self._cpu_heap, (self._cpu_time + seconds, next(self._sequence_numbers), cores, task))
        else:
            heapq.heappush(self._timer_heap, (self._wall_time + seconds, next(self._sequence_numbers), 0, task))

    def _wake_task(self, task: _Task) -> None:
        if task in self._sleeping_tasks:
            self._sleeping_tasks.remove(task)
            heapq.heappush(self._timer_heap, (self._wall_time, next(self._sequence_numbers), 0, task))

    def _create_batch_burst(self, index: int, extra_cpu_s: float) -> _Burst:
        """Return the burst for batch `index`. Running and blocking interleave, so it needs a fraction of a core."""
        blocked_s = self._blocked[index]
        seconds = self._running[index] + extra_cpu_s + blocked_s
        cores = self._pipeline.worker_threads * (1 - blocked_s / seconds) if seconds else 0
        return seconds, cores

    def _run_worker(self, worker_id: int) -> _Task:
        pipeline = self._pipeline
        queue_capacity = pipeline.worker_count * pipeline.prefetch_factor
        yield pipeline.startup_s, 0
        for index in range(worker_id, len(self._compute), pipeline.worker_count):
            while index >= self._received_count + queue_capacity:
                yield None
            yield self._create_batch_burst(index, pipeline.send_s)
            self._is_batch_ready[index] = True
            self._wake_task(self._trainer)

    def _run_trainer(self) -> _Task:
        pipeline = self._pipeline
        yield pipeline.startup_s, 0
        for index, compute_s in enumerate(self._compute):
            if pipeline.worker_count:
                while not self._is_batch_ready[index]:
                    yield None
                yield pipeline.receive_s + pipeline.gil_wait_s + pipeline.serial_s, 0
                self._received_count += 1
                self._wake_task(self._workers[index % pipeline.worker_count])
            else:
                yield self._create_batch_burst(index, pipeline.serial_s)
            yield compute_s * pipeline.compute_on_core, pipeline.compute_threads
            yield compute_s * (1 - pipeline.compute_on_core), 0
            self._step_end_times.append(self._wall_time)
