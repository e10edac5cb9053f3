"""The recording session of a training process, which owns its probes, and the state that outlives a fork."""

import atexit
import functools
import multiprocessing.util
import os
import platform
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil
import torch
from msgspec.structs import replace
from torch.utils.data import get_worker_info

from dldoctor.capture import torch_internals
from dldoctor.capture.gpu.batch_mover import PinnedMemoryTracker
from dldoctor.capture.gpu.copy_probe import CopyProbe
from dldoctor.capture.gpu.event_timer import CudaEventTimer
from dldoctor.capture.gpu.idle_probe import GpuIdleProbe
from dldoctor.capture.gpu.interval_timer import PhaseIntervalTimer
from dldoctor.capture.gpu.profiler_plan import GpuTracer
from dldoctor.capture.gpu.transfer_probe import TransferProbe
from dldoctor.capture.guard import isolate_errors, report_probe_error, warning_log
from dldoctor.capture.hangs.supervisor import Supervisor
from dldoctor.capture.identity_map import IdentityMap
from dldoctor.capture.metadata import ranks
from dldoctor.capture.metadata.loader import describe_iterable
from dldoctor.capture.probes.batch import BatchProbe
from dldoctor.capture.probes.decoder import DecoderHooks
from dldoctor.capture.probes.model import ModelProbe
from dldoctor.capture.probes.model_events import ModelEvents
from dldoctor.capture.probes.optimizer import OptimizerProbe
from dldoctor.capture.probes.phases import PhaseProbe
from dldoctor.capture.probes.registry import ProbeRegistry
from dldoctor.capture.probes.resource import ResourceProbe
from dldoctor.capture.probes.step import StepProbe
from dldoctor.capture.probes.training_loop import TrainingLoop
from dldoctor.capture.record_buffer import RecordBuffer
from dldoctor.capture.sampling.sampler import Sampler
from dldoctor.capture.threads import start_background_thread
from dldoctor.capture.writer import FileWriter
from dldoctor.records.events import LoaderInfo, ProcessExited, ProcessStarted, RecordsDropped
from dldoctor.records.tables import IDLE
from dldoctor.results import NO_LOADER_NAME
from dldoctor.system import resources

FLUSH_INTERVAL_S = 0.4
# Each flush costs about a millisecond of CPU time, so an older session flushes less often.
_YOUNG_SESSION_S = 10
_LATE_FLUSH_INTERVAL_S = 1.0
FLUSH_TIMEOUT_S = 5
_EXIT_TASK_TIMEOUT_S = 20


class Session:
    """Records one training process into its own subdirectory of `run_directory`.

    Probes add records to a buffer. After `start`, a monitor thread runs the periodic tasks and passes the records
    to the writer thread, so the job's threads do no I/O. Without `start`, everything runs on the calling thread.
    """

    def __init__(self, run_directory: Path, process: ProcessState) -> None:
        self.run_directory = run_directory
        self.buffer = RecordBuffer()
        self.buffer.write_event(_describe_process())
        self.writer = FileWriter(run_directory / f"{ranks.get_host_name()}-{os.getpid()}-{os.urandom(2).hex()}")
        self.registry = ProbeRegistry(self._create_step_probe, self._record_rank_change)
        self.probe_listeners: list[Callable[[StepProbe], None]] = []
        self.supervisor = Supervisor(self.buffer)
        self.resource_probe = ResourceProbe(self.buffer)
        self._event_timer = CudaEventTimer(self.buffer)
        self.transfer_probe = TransferProbe(self.buffer, self._event_timer, process.optimizer)
        self.gpu_tracer = GpuTracer(self.registry, self._event_timer, self.buffer, self.writer, process.optimizer)
        self.copy_probe = CopyProbe(self.buffer, self._event_timer, lambda: self.training_loop.phases.phase)
        self.sampler = Sampler()
        phase_probe = PhaseProbe(
            self.buffer, self.sampler, process.model_events, PhaseIntervalTimer(self._event_timer, self.copy_probe)
        )
        self.training_loop = TrainingLoop(phase_probe, self._create_implicit_probe)
        self.periodic_tasks: dict[str, Callable[[], None]] = {
            "resource monitoring": self.resource_probe.poll,
            "hang detection": self.supervisor.check,
        }
        """Run on the monitor thread, by the name that a warning gives them."""
        self.exit_tasks: list[Callable[[], None]] = []
        """Run on the writer thread after the last flush, with a timeout."""
        self._process = process
        self._batch_probes: dict[StepProbe, BatchProbe] = {}
        self._collect_lock = threading.RLock()  # Never held during I/O.
        self._last_complete_time = perf_counter()
        self._gap_start_time: float | None = None
        self._closed = threading.Event()

    def start(self) -> None:
        self.writer.start()
        start_background_thread(self._monitor)
        atexit.register(self.close)
        if multiprocessing.parent_process():  # A forked rank runs these finalizers, but no atexit handler.
            multiprocessing.util.Finalize(None, self.close, exitpriority=0)

    def get_batch_probe(self, probe: StepProbe) -> BatchProbe:
        """Return the probe for the batches that the loader of `probe` fetches in this process."""
        if probe not in self._batch_probes:
            owner = (probe.info.loader_id, 0)
            is_distributed = probe.info.world_size > 1
            hooks = self._process.decoder_hooks
            self._batch_probes[probe] = BatchProbe(self.buffer, owner, self.sampler, hooks, is_distributed)
        return self._batch_probes[probe]

    def flush(self) -> bool:
        """Write all records so far. Return False if the run directory does not respond within FLUSH_TIMEOUT_S."""
        self.writer.submit(self._collect_records)  # Queued behind a trace that is still being processed.
        if self.writer.flush(FLUSH_TIMEOUT_S):
            return True
        message = f"{self.run_directory} did not respond within {FLUSH_TIMEOUT_S} s, so the last records may be lost."
        warning_log.warn("flush", message)
        return False

    def close(self) -> None:
        """Record the exit of the process and run the exit tasks. Every wait has a timeout."""
        if self._closed.is_set() or self._process.session is not self:
            return
        self._closed.set()
        with isolate_errors("the final report"):
            self.supervisor.record_exits(can_reap=True)
            self.buffer.write_event(ProcessExited(timestamp=perf_counter(), error=_get_exit_error_type()))
            if self.flush():
                for task in self.exit_tasks:
                    self.writer.submit(task).wait(_EXIT_TASK_TIMEOUT_S)

    def _create_step_probe(self, info: LoaderInfo) -> StepProbe:
        write_idle_row = self.buffer.open_table(IDLE, info.loader_id)
        idle_probe = GpuIdleProbe(self._event_timer, write_idle_row, self.gpu_tracer.interrupt)
        probe = StepProbe(info, self.buffer, self._process.optimizer, idle_probe, self.training_loop)
        idle_probe.on_device_found = functools.partial(self.gpu_tracer.add_probe, probe)
        if info.world_size > 1:
            probe.step_listeners.append(ModelProbe(self.buffer, self._process.optimizer).inspect_once)
        self.supervisor.watch_loader(probe)
        for listener in self.probe_listeners:
            listener(probe)
        return probe

    def _record_rank_change(self, probe: StepProbe) -> None:
        self.buffer.write_event(probe.info)
        probe.step_listeners.append(ModelProbe(self.buffer, self._process.optimizer).inspect_once)

    def _create_implicit_probe(self) -> StepProbe | None:
        def describe() -> LoaderInfo:
            return replace(describe_iterable(NO_LOADER_NAME, is_wrapped=False), is_implicit=True)

        return self.registry.get_or_create_probe(self, describe)

    def _monitor(self) -> None:
        start_time = perf_counter()
        while not self._closed.is_set():
            for name, task in list(self.periodic_tasks.items()):
                try:
                    task()
                except Exception as error:
                    del self.periodic_tasks[name]
                    report_probe_error(name, error)
            with isolate_errors("recording"):
                self._collect_records()
            is_young = perf_counter() - start_time < _YOUNG_SESSION_S
            self._closed.wait(FLUSH_INTERVAL_S if is_young else _LATE_FLUSH_INTERVAL_S)

    def _collect_records(self) -> None:
        """Pass the workers' records and this process's to the writer, and mark any interval that lost some."""
        with self._collect_lock:
            now = perf_counter()
            is_complete = self.supervisor.collect_records()
            is_complete &= self.writer.append(self.buffer.drain()) and not self.buffer.has_overflowed
            if not is_complete and self._gap_start_time is None:
                self._gap_start_time = self._last_complete_time
                warning_log.warn("dropped", "records are being dropped because the buffer is full. Training continues.")
            if self._gap_start_time is not None and (is_complete or self._closed.is_set()):
                self.buffer.write_event(RecordsDropped(timestamp=self._gap_start_time, end_time=now))
                self.writer.append(self.buffer.drain())
                self._gap_start_time = None
            self._last_complete_time = now


class ProcessState:
    """The state of the hooks, which a forked process inherits, and the process's own session, which it does not."""

    def __init__(self) -> None:
        self.session: Session | None = None
        self.session_listeners: list[Callable[[Session], None]] = []
        """Called with each new session, in this process and in ranks forked from it."""
        self.optimizer = OptimizerProbe()
        self.model_events = ModelEvents()
        self.decoder_hooks = DecoderHooks()
        self.pinned_memory = PinnedMemoryTracker()
        self.wrapped_datasets: IdentityMap[Any] = IdentityMap()
        self._session_lock = threading.RLock()

    def get_or_create_session(self) -> Session:
        if self.session is None:
            with self._session_lock:
                if self.session is None:
                    session = Session(ranks.get_run_directory(), self)
                    for listener in self.session_listeners:
                        listener(session)
                    self.session = session
                    session.start()
        return self.session

    def is_in_worker(self) -> bool:
        """Return whether a DataLoader's worker is calling. Worker threads leave get_worker_info() set for all."""
        if get_worker_info() is None:
            return False
        is_training_process = self.session is not None or multiprocessing.parent_process() is None
        return not is_training_process or torch_internals.find_current_worker_id() is not None

    def add_session_listener(self, listener: Callable[[Session], None]) -> None:
        """Call `listener` with the current session, if there is one, and with each later one."""
        if listener not in self.session_listeners:
            self.session_listeners.append(listener)
            if self.session:
                listener(self.session)

    def end_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Pass an optimizer step to the session, which a job without a loader does not have yet."""
        try:
            if self.session or not self.is_in_worker():
                self.get_or_create_session().training_loop.end_optimizer_step(optimizer)
        except Exception as error:
            report_probe_error("step detection", error)

    def reset_after_fork(self) -> None:
        self.model_events.disarm()
        self.model_events.set_backward_listener(None)
        if self.session:
            self.session.sampler.switch_interval.end_sampling()
        self.session = None
        self.decoder_hooks.active_probe = None
        self._session_lock = threading.RLock()


process_state = ProcessState()


def _describe_process() -> ProcessStarted:
    shared_memory = resources.get_shared_memory_usage()
    return ProcessStarted(
        timestamp=perf_counter(),
        host=platform.node(),
        pid=os.getpid(),
        create_time=psutil.Process().create_time(),
        script=os.path.basename(sys.argv[0]) if sys.argv else "",
        python=platform.python_version(),
        torch=str(torch.__version__),
        cores=resources.get_allowed_cores(),
        host_cores=resources.get_host_core_count(),
        core_quota=resources.get_core_quota(),
        shared_memory_limit=shared_memory[1] if shared_memory else None,
        rendezvous=ranks.get_rendezvous_digest(),
    )


def _get_exit_error_type() -> str | None:
    """Return the type name of the exception that is ending a non-interactive process, if there is one."""
    error = getattr(sys, "last_exc", None) or sys.exception()
    return type(error).__name__ if isinstance(error, Exception) and not hasattr(sys, "ps1") else None
