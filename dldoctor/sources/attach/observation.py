"""Run an attach session and assemble its samplers' data into an `Observation`."""

import tempfile
import time
from pathlib import Path

from dldoctor.records.attach import Observation, SampledLoop, StalledProcess
from dldoctor.records.events import HangContext
from dldoctor.sources.attach.loop_analysis import add_loop_samples
from dldoctor.sources.attach.process_sampler import ProcessSampler
from dldoctor.sources.attach.process_tree import ProcessTree, TargetProcess, find_trainer_pid, read_memory_maps
from dldoctor.sources.attach.py_spy import dump_main_thread
from dldoctor.sources.attach.session import AttachSession, SamplingTotals, read_process_rank
from dldoctor.sources.attach.thread_analysis import find_sampled_loop, has_training_step
from dldoctor.sources.attach.worker_state import build_worker_state, get_fetch_progress, is_worker_starting
from dldoctor.stacks.builder import StackBuilder, find_last_frame_in_file
from dldoctor.system.procfs import IDLE_CORES_THRESHOLD, get_process_tree_cpu_s, get_thread_state

_GPU_DEVICE_PATHS = ("/dev/nvidia-uvm", "/dev/kfd")


def observe_job(tree: ProcessTree, duration_s: float) -> Observation:
    """Sample the processes of `tree` for up to `duration_s`. The job is only read."""
    if not tree.trainers:
        return Observation(name=f"process {tree.root.pid}", seconds=0, cores=1)
    with tempfile.TemporaryDirectory(prefix="dldoctor-") as output_directory:
        session = AttachSession(tree, duration_s, Path(output_directory))
        # Read before sampling, since the job may exit during it.
        memory_maps = {trainer.pid: read_memory_maps(trainer.pid) for trainer in session.trainers}
        active_targets = [target for target in session.trainers + tree.workers if not target.was_idle]
        initial_cpu_s = {target.pid: get_process_tree_cpu_s(target.pid) for target in active_targets}
        totals = session.sample_job()
    return _ObservationBuilder(session, totals, memory_maps, initial_cpu_s).build_observation()


class _ObservationBuilder:
    """Assemble a finished `session`. `memory_maps` and `initial_cpu_s` are keyed by PID and precede sampling."""

    def __init__(
        self,
        session: AttachSession,
        totals: SamplingTotals,
        memory_maps: dict[int, str],
        initial_cpu_s: dict[int, float],
    ) -> None:
        self._session = session
        self._totals = totals
        self._memory_maps = memory_maps
        self._initial_cpu_s = initial_cpu_s
        self._stack_builder = _create_stack_builder(session)
        self._worker_samplers = [sampler for sampler in session.samplers if sampler.is_worker]
        self._trainer_samplers = [
            sampler for sampler in session.samplers if sampler.target in session.trainers and not sampler.is_worker
        ]
        self._workers = session.tree.workers + self._reclassify_workers()

    def build_observation(self) -> Observation:
        session = self._session
        elapsed_s = self._totals.elapsed_s
        job_exited = not session.is_job_running()
        observation = Observation(
            name=f"process {session.tree.root.pid}",
            seconds=elapsed_s,
            cores=session.usable_cores,
            cores_used=None if job_exited else max(self._totals.job_cpu_s, 0) / elapsed_s,
            cores_busy=self._totals.busy_cpu_s / elapsed_s,
            hang_context=HangContext(
                forked=any(map(_is_forked, session.tree.workers)),
                pyav_in_parent=any("/av/" in maps for maps in self._memory_maps.values()),
            ),
            job_exited=job_exited,
        )
        for trainer_sampler in self._trainer_samplers:
            self._add_trainer(observation, trainer_sampler)
        observation.loops = self._remove_feeder_loops(observation.loops)
        observation.unreadable_files = sorted(self._stack_builder.unreadable_files)
        return observation

    def _remove_feeder_loops(self, loops: list[SampledLoop]) -> list[SampledLoop]:
        """Return `loops` without those of child processes that only iterate a loader for a parent that trains."""
        training_pids = {loop.pid for loop in loops if loop.is_training}
        child_pids = {
            trainer.pid for trainer in self._session.trainers if find_trainer_pid(trainer.process, training_pids)
        }
        return [loop for loop in loops if loop.is_training or loop.pid not in child_pids]

    def _reclassify_workers(self) -> list[TargetProcess]:
        """Return the workers that were listed as trainers, with their `trainer_pid` set.

        That happens to a worker that was still starting, or was unreadable, at its initial dump.
        """
        trainer_pids = {sampler.target.pid for sampler in self._trainer_samplers}
        workers = [sampler.target for sampler in self._worker_samplers if sampler.target in self._session.trainers]
        for worker in workers:
            worker.trainer_pid = find_trainer_pid(worker.process, trainer_pids)
        return workers

    def _add_trainer(self, observation: Observation, trainer_sampler: ProcessSampler) -> None:
        """Add the loop, the worker profiles and the stalled processes of one training process to `observation`."""
        trainer = trainer_sampler.target
        workers = [worker for worker in self._workers if worker.trainer_pid == trainer.pid]
        worker_samplers = [sampler for sampler in self._worker_samplers if sampler.target.trainer_pid == trainer.pid]
        has_active_worker = any(sampler.was_active for sampler in worker_samplers)
        if trainer_sampler.fetch_sample_counts or has_active_worker:
            # Exclude the idle persistent workers of other loaders, such as the validation loader.
            idle_workers = self._find_workers_of_idle_loaders()
            workers = [worker for worker in workers if worker not in idle_workers]
            worker_samplers = [sampler for sampler in worker_samplers if sampler.target not in idle_workers]

        command_counts = self._session.command_counts
        command = command_counts.most_common(1)[0][0] if command_counts else None
        for sampler in worker_samplers:
            observation.worker_profiles.append(sampler.build_profile(self._stack_builder, command))
        if trainer_sampler.fetch_sample_counts:
            observation.worker_profiles.append(trainer_sampler.build_profile(self._stack_builder, command))

        loop = find_sampled_loop(trainer.pid, trainer_sampler.threads, len(workers) or len(worker_samplers))
        if loop is None:
            return
        loop.rank = read_process_rank(trainer.process)
        loop.on_gpu = any(path in self._memory_maps[trainer.pid] for path in _GPU_DEVICE_PATHS)
        loop.loader_was_active = any(loop.waiting) or not worker_samplers or has_active_worker
        add_loop_samples(loop, trainer_sampler.threads, self._stack_builder)
        observation.loops.append(loop)
        if all(loop.waiting):
            observation.stalled_processes += self._find_stalled_processes(trainer, workers)

    def _find_workers_of_idle_loaders(self) -> set[TargetProcess]:
        workers = set()
        for group in self._session.worker_groups:
            if self._are_workers_idle(group):
                workers.update(group)
        return workers

    def _are_workers_idle(self, workers: list[TargetProcess]) -> bool:
        """Return whether all `workers` were idle initially, and at least one was sampled and none became active."""
        samplers = [sampler for sampler in self._session.samplers if sampler.target in workers]
        if not samplers or any(sampler.was_active for sampler in samplers):
            return False
        return all(worker.was_idle for worker in workers)

    def _find_stalled_processes(self, trainer: TargetProcess, workers: list[TargetProcess]) -> list[StalledProcess]:
        """Return the processes that made no progress while the loop of `trainer` waited in every stack sample."""
        # If no worker had a batch to fetch, the training process itself may be stalled.
        all_workers_idle = self._are_workers_idle(workers)
        if all_workers_idle or not workers:
            candidates = [trainer]
            siblings_idle = False
        else:
            candidates = workers
            siblings_idle = sum(worker.was_idle for worker in workers) >= len(workers) / 2
        stalled_processes = []
        for target in candidates:
            initial_progress = get_fetch_progress(target.initial_dump) if target.initial_dump else None
            if initial_progress is None and not all_workers_idle:
                continue
            dump = dump_main_thread(target.pid)
            if dump is None or get_fetch_progress(dump) != initial_progress:
                continue
            thread_state = get_thread_state(target.pid, target.pid)
            cpu_s = get_process_tree_cpu_s(target.pid) - self._initial_cpu_s[target.pid]
            samplers = [sampler for sampler in self._session.samplers if sampler.target is target]
            stalled_process = StalledProcess(
                state=build_worker_state(dump, target.pid, thread_state, self._stack_builder),
                is_idle=cpu_s < IDLE_CORES_THRESHOLD * self._totals.elapsed_s,
                was_scheduled=all(sampler.was_scheduled for sampler in samplers),
                siblings_idle=siblings_idle,
                startup_age_s=time.time() - target.process.create_time() if is_worker_starting(dump) else None,
            )
            stalled_processes.append(stalled_process)
        return stalled_processes


def _create_stack_builder(session: AttachSession) -> StackBuilder:
    """Return a builder that reads source files through a training process that loads data or trains.

    The launcher is unsuitable: it may have started long before the job, and before the last edit of its files.
    """
    loading_pids = {
        sampler.target.trainer_pid or sampler.target.pid
        for sampler in session.samplers
        if sampler.fetch_sample_counts or any(map(has_training_step, sampler.threads))
    }
    trainer = next((trainer for trainer in session.trainers if trainer.pid in loading_pids), session.trainers[0])
    return StackBuilder(trainer.pid, trainer.process.create_time())


def _is_forked(worker: TargetProcess) -> bool:
    return find_last_frame_in_file(worker.initial_frames, "popen_fork.py") is not None
