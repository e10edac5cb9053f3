"""Select the processes of a job to sample, and run their samplers within a CPU budget."""

import os
import random
import time
from collections import Counter
from contextlib import suppress
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

import psutil

from dldoctor.sources.attach.process_sampler import ProcessSampler
from dldoctor.sources.attach.process_tree import (
    ProcessTree,
    TargetProcess,
    find_trainer_pid,
    get_process_status,
    is_python_process,
)
from dldoctor.sources.attach.py_spy import PySpyRecording
from dldoctor.sources.attach.worker_state import get_fetch_progress
from dldoctor.system import resources
from dldoctor.system.procfs import get_process_tree_cpu_s

_MAX_SAMPLED_TRAINERS = 16
_SAMPLED_WORKERS_PER_CORE = 2
_MIN_SAMPLED_WORKERS = 2
_MAX_SAMPLED_WORKERS = 32
# One stack sample of one process costs py-spy about 1 ms, so this rate uses under 2% of the job's cores.
_RATE_PER_CORE_HZ = 15
_MIN_BUDGET_CORES = 2
_MAX_RATE_HZ = 100
# Bounds the memory used for each process, whatever the duration.
_MAX_STACK_SAMPLES = 4000
_STATE_POLL_INTERVAL_S = 0.15
# Randomizes the interval by this fraction, so that polls do not synchronize with the job's steps.
_STATE_POLL_JITTER = 0.5
_SCAN_CPU_SHARE = 0.002
# Starting py-spy costs as much as 20 stack samples, so new workers get samplers at a limited rate.
_CORE_SECONDS_PER_NEW_SAMPLER = 4
_SHELL_NAMES = ("sh", "bash")


class SamplingTotals(NamedTuple):
    elapsed_s: float
    job_cpu_s: float
    busy_cpu_s: float
    """CPU seconds that all processes used on the job's cores."""


class AttachSession:
    """One sampling of `tree` for `duration_s`. py-spy writes its profiles to `output_directory`."""

    def __init__(self, tree: ProcessTree, duration_s: float, output_directory: Path) -> None:
        self.tree = tree
        self.trainers = tree.trainers[:_MAX_SAMPLED_TRAINERS]
        self.worker_groups = tree.group_workers_by_loader()
        self.samplers: list[ProcessSampler] = []
        self.command_counts = Counter[str]()
        """For each non-Python program, how many times a scan found it running under the job."""
        self._duration_s = duration_s
        self._output_directory = output_directory
        self._cores: set[int] = set()
        self._known_pids: set[int] = set()
        for target in tree.trainers + tree.workers:
            self._cores.update(_get_cpu_affinity(target.process))
            self._known_pids.add(target.pid)
        self.usable_cores = min(len(self._cores), _get_core_quota(tree.root) or len(self._cores))
        worker_limit = round(_SAMPLED_WORKERS_PER_CORE * self.usable_cores)
        self._worker_limit = min(max(worker_limit, _MIN_SAMPLED_WORKERS), _MAX_SAMPLED_WORKERS)
        self._rate_budget_hz = _RATE_PER_CORE_HZ * max(self.usable_cores, _MIN_BUDGET_CORES)
        if tree.workers:
            # The data wait depends only on the trainers' stack samples, so they get as many as all workers together.
            self._rate_budget_hz /= 2
        self._new_worker_count = 0

    def sample_job(self) -> SamplingTotals:
        """Sample until the duration elapses, the job exits or the user presses Ctrl-C, and fill `samplers`."""
        root_pid = self.tree.root.pid
        start_time = time.perf_counter()
        initial_job_cpu_s = get_process_tree_cpu_s(root_pid)
        initial_busy_cpu_s = resources.get_busy_cpu_s(self._cores)
        try:
            self._start_initial_samplers()
            with suppress(KeyboardInterrupt):  # The stack samples collected so far are still reported.
                self._poll_samplers(start_time)
            return SamplingTotals(
                elapsed_s=time.perf_counter() - start_time,
                job_cpu_s=get_process_tree_cpu_s(root_pid) - initial_job_cpu_s,
                busy_cpu_s=resources.get_busy_cpu_s(self._cores) - initial_busy_cpu_s,
            )
        finally:
            for sampler in self.samplers:
                sampler.recording.stop()
            for sampler in self.samplers:
                sampler.collect_samples()

    def is_job_running(self) -> bool:
        return any(get_process_status(trainer.process) for trainer in self.trainers)

    def _start_initial_samplers(self) -> None:
        # Launchers and loggers are Python processes too. They get the minimum rate.
        likely_trainers = list(filter(self._is_likely_trainer, self.trainers)) or self.trainers
        for trainer in self.trainers:
            budget_share = 1 / len(likely_trainers) if trainer in likely_trainers else 0
            self._start_sampler(trainer, budget_share)
        # Round-robin over the loaders, so that the limit does not exclude a whole loader.
        workers = [worker for worker in chain.from_iterable(zip_longest(*self.worker_groups)) if worker]
        workers = workers[: self._worker_limit]
        for worker in workers:
            self._start_sampler(worker, 1 / len(workers))

    def _is_likely_trainer(self, target: TargetProcess) -> bool:
        has_workers = any(worker.trainer_pid == target.pid for worker in self.tree.workers)
        is_fetching = target.initial_dump is not None and get_fetch_progress(target.initial_dump) is not None
        return has_workers or is_fetching or read_process_rank(target.process) is not None

    def _start_sampler(self, target: TargetProcess, budget_share: float) -> None:
        """Start sampling `target` at `budget_share` of the rate budget, and at no less than 1 Hz."""
        rate_hz = min(self._rate_budget_hz * budget_share, _MAX_RATE_HZ, _MAX_STACK_SAMPLES / self._duration_s)
        recording = PySpyRecording(target.pid, max(round(rate_hz), 1), self._duration_s, self._output_directory)
        self.samplers.append(ProcessSampler(target, recording))

    def _poll_samplers(self, start_time: float) -> None:
        deadline = start_time + self._duration_s
        next_scan_time = start_time
        while (now := time.perf_counter()) < deadline and self.is_job_running():
            if now >= next_scan_time:
                initial_cpu_s = time.process_time()
                self._scan_descendants(elapsed_s=now - start_time)
                scan_cpu_s = time.process_time() - initial_cpu_s
                next_scan_time = now + scan_cpu_s / (_SCAN_CPU_SHARE * self.usable_cores)
            interval_s = _STATE_POLL_INTERVAL_S * random.uniform(1 - _STATE_POLL_JITTER, 1 + _STATE_POLL_JITTER)
            time.sleep(min(interval_s, deadline - now))
            for sampler in self.samplers:
                if sampler.recording.is_running:
                    sampler.poll_thread_state()

    def _scan_descendants(self, elapsed_s: float) -> None:
        """Track the workers that a new epoch starts, and count the programs that the job runs."""
        trainer_pids = {trainer.pid for trainer in self.trainers}
        try:
            descendants = self.tree.root.children(recursive=True)
        except psutil.Error:
            return
        for process in descendants:
            with suppress(psutil.Error):
                if process.pid in self._known_pids or os.getpid() in (process.pid, process.ppid()):
                    continue
                if is_python_process(process):
                    if trainer_pid := find_trainer_pid(process, trainer_pids):
                        self._track_new_worker(TargetProcess(process, None, trainer_pid), elapsed_s)
                elif process.name() not in _SHELL_NAMES:
                    self.command_counts[process.name()] += 1

    def _track_new_worker(self, worker: TargetProcess, elapsed_s: float) -> None:
        running_count = sum(sampler.recording.is_running for sampler in self.samplers if sampler.target.trainer_pid)
        new_worker_limit = self._worker_limit + elapsed_s * self.usable_cores / _CORE_SECONDS_PER_NEW_SAMPLER
        if running_count >= self._worker_limit or self._new_worker_count >= new_worker_limit:
            return
        self._new_worker_count += 1
        self._known_pids.add(worker.pid)
        expected_worker_count = min(len(self.tree.workers), self._worker_limit) or self._worker_limit
        self._start_sampler(worker, 1 / expected_worker_count)


def read_process_rank(process: psutil.Process) -> int | None:
    """Return the RANK environment variable of `process`, or None if it is unset or unreadable."""
    with suppress(psutil.Error, KeyError, ValueError):
        return int(process.environ()["RANK"])
    return None


def _get_cpu_affinity(process: psutil.Process) -> list[int]:
    with suppress(psutil.Error, AttributeError):
        return process.cpu_affinity()
    return resources.get_allowed_cores()


def _get_core_quota(process: psutil.Process) -> float | None:
    """Return the CPU quota of `process` in cores. It is known only if `process` is in this process's cgroup."""
    with suppress(OSError):
        if Path(f"/proc/{process.pid}/cgroup").read_bytes() == resources.CGROUP_MEMBERSHIP_PATH.read_bytes():
            return resources.get_core_quota()
    return None
